"""What support/ adds to `data.TrainingRun`: resuming, several processes, and speed."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import data
from data import Checkpoint, Indices, Model, option
from metrics import Fields, Numbers, say
from support.corpus.prepared import Corpus
from support.files import locked, replacing, write_json
from support.training import checkpoints, devices, folders
from support.training.checkpoints import Config
from support.training.curves import curves
from support.training.devices import world_size
from support.training.graphs import Graphed
from support.training.loading import Batches, spare_workers
from support.training.signals import Signals, Stopped


@dataclass(frozen=True)
class Execution(data.Checked):
    """How training is carried out. None of it makes a different run."""

    device: str = option("auto", "cpu, cuda, cuda:N or mps; auto takes the best there is")
    compile: bool = option(False, "run the model through torch.compile")
    checkpoint_every: float = option(300.0, "seconds between checkpoints within an epoch", low=0)
    _: KW_ONLY
    graphs: bool = option(False, "replay each step as a CUDA graph; not yet tried on a GPU")


def speed_up(model: Any, execution: Execution) -> Any:
    """What a training loop calls in place of the model."""
    alone = world_size() == 1
    if execution.graphs:
        if data.device_of(model).type == "cuda" and alone and not execution.compile:
            return Graphed(model)
        say("Training without --graphs, which is for one CUDA device and no --compile.")
    if not alone:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return torch.compile(model, dynamic=True) if execution.compile else model


@contextmanager
def open_run(
    folder: Path,
    model: str,
    config: Config,
    corpus: Corpus,
    execution: Execution,
    remember: bool,
    fresh: bool = False,
    decoding: Fields | None = None,
) -> Iterator["Run"]:
    """Start or resume a run. Under torchrun only the first process touches the folder.
    `decoding` has the fields of the model's Decoding that validation changes."""
    first = devices.rank() == 0
    checkpoint = None
    with locked(folder, wait=False) if first else nullcontext():
        if first:
            if fresh:
                folders.set_aside(folder)
            folders.claim(folder, model, config, corpus, decoding)
            saved = [path for path in (folder / "last.pt", folder / "best.pt") if path.exists()]
            checkpoint = checkpoints.read(saved[0], model) if saved else None
            if remember:
                checkpoints.remember_latest(folder, model)
        run = Run(folder, model, config, corpus, execution, devices.broadcast(checkpoint))
        run.decoding = decoding or {}
        del checkpoint  # the run lets go of its own copy once it has resumed
        try:
            with run._signals.handled():
                yield run
        except Stopped as stopped:
            say(f"Stopped in epoch {len(run.history) + 1}. Run the same command to go on.")
            sys.exit(128 + stopped.args[0])
        finally:
            if run._unsaved:  # it was stopped, or validation failed
                run._save("last.pt")
            run.batches = None  # which ends its workers


class Run(data.TrainingRun):
    """A run that can be stopped and resumed, and shared among several processes."""

    def __init__(
        self,
        folder: Path,
        model: str,
        config: Config,
        corpus: Corpus,
        execution: Execution,
        checkpoint: Checkpoint | None,
    ) -> None:
        super().__init__(folder, model, config, corpus)
        self.checkpoint = checkpoint
        self._execution = execution
        self._rank = devices.rank()
        self.validation = np.array_split(self.validation, world_size())[self._rank]
        self.batches: Any = None  # the loader, which lasts from epoch to epoch
        self.slow_hint = ""  # printed with an estimate of the epoch's time
        self.weight = 1.0  # turns this process's summed loss into its part of the batch's mean
        self._signals = Signals()
        self._unsaved = False  # whether there are steps to save, and none is half taken
        self._saved_at = time.monotonic()
        if checkpoint:
            done = checkpoint["progress"]
            self.history = done["history"]
            self.step = done["step"]
            self._batch = done["batch"]
            self._sums = {"loss": done["loss"], **done.get("terms", {})}
        self._first_step = self.step

    def resume(self, model: Model, optimizer: torch.optim.Optimizer) -> Model:
        """Restore both from any checkpoint. Returns the model wrapped for speed."""
        if self.checkpoint:
            model.load_state_dict(self.checkpoint["weights"])
            groups = optimizer.state_dict()["param_groups"]  # this machine's, not the writer's
            optimizer.load_state_dict(
                {"state": self.checkpoint["optimizer"], "param_groups": groups}
            )
            self.checkpoint = None
        return speed_up(super().resume(model, optimizer), self._execution)

    def remaining(self, batches: Sequence[Indices]) -> list[np.ndarray]:
        """This process's share of each batch of the epoch that is not done yet."""
        self._sizes = [len(batch) for batch in batches]
        # With more processes than samples, a spare one works on a copy that counts for nothing.
        world = world_size()
        return [batch[self._rank % len(batch) :: world] for batch in batches[self._batch :]]

    def _load(self, corpus: data.Corpus, order: list[Indices], seed: tuple[int, int]) -> Any:
        if not self.batches:
            device = data.device_of(self._model)
            images = self._model.fitted.image_dim > 0
            workers = spare_workers(device, len(order))
            self.batches = Batches(corpus, self.collate, device, images, workers)
        return self.batches(self.remaining(order), seed)

    @contextmanager
    def _one_step(self) -> Iterator[None]:
        size = self._sizes[self._batch]
        self.weight = world_size() / size * (self._rank < size)
        with self._signals.held():
            self._unsaved = False
            yield
            self._unsaved = True
        done = self.step - self._first_step
        if self.slow_hint and (done == 3 or self._batch == len(self._sizes)):
            seconds = (time.monotonic() - self._started) / done * len(self._sizes)
            say(f"An epoch will take about {tqdm.format_interval(seconds)} here. {self.slow_hint}")
            self.slow_hint = ""
        if time.monotonic() - self._saved_at >= self._execution.checkpoint_every:
            self._save("last.pt")

    def take_loss(self, output: Any) -> Tensor:
        """The training loop divides by this process's samples, and the processes' gradients are
        then averaged. Their shares of a batch can differ, so each is weighed by its own."""
        size = self._sizes[self._batch]
        world = world_size()
        own = len(range(self._rank, size, world))
        return super().take_loss(output) * (world * own / size)

    def _add(self, name: str, value: Tensor) -> None:
        if name != "loss":  # a term is summed over this process's samples alone
            value = value * self.weight * self._sizes[self._batch]
        super()._add(name, value)

    def _from_all_gpus(self, values: list[Any]) -> list[Any]:
        return devices.joined(values)

    def finish_epoch(self, cider: float, val_loss: float | Numbers | None = None) -> None:
        with self._signals.held():
            self._unsaved = False
            super().finish_epoch(cider, val_loss)
            self._save("last.pt")
            if self._rank == 0:
                with replacing(self.folder / "curves.png") as file:
                    file.write(curves(self.history, f"{self._name} on {self._corpus.title}"))

    def _save(self, name: str) -> None:
        self._unsaved = False
        if self._rank == 0:
            checkpoints.save(self.folder / name, self._checkpoint())
            if name == "best.pt":  # any test scores were those of the weights before
                (self.folder / "results.json").unlink(missing_ok=True)
            write_json(self.folder / "history.json", self.history)
        self._saved_at = time.monotonic()
