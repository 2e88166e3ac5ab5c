"""What running any model needs: its settings, a training run, evaluation, and the commands.

Nothing here comes from the papers. `python goodnews.py train` makes these calls:

    Captioner.main              reads the flags
        train_run               opens the corpus with data.prepare, and finds the run's folder
            _train              makes the model with goodnews.build, and a `Run` for it
                goodnews.train  is the training loop, which gets its batches from that `Run`

    1. Settings                 What a Config's fields are, and how they become flags
    2. The contract             What a model's file provides: `Model` and `Captioner`
    3. A training run           `Run`: the order of batches, validation and checkpoints

A first reader can skip the rest, except for `train_run` and `_train` in section 6.

    4. Checkpoints              7. `eval`
    5. The run folder           8. `caption`
    6. `train`                  9. The command line
"""

import argparse
import importlib.metadata
import inspect
import json
import math
import os
import platform
import re
import shlex
import sys
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import count
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import data  # first, as it sets how PyTorch's threads wait

# isort: split
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import metrics
from data import Caption, Corpus, Indices, Parts
from support.base.aliases import Argv, Fields, Numbers, StrPath, TextFields
from support.base.devices import (
    autocast,
    compile_for_training,
    device_of,
    keep_freed_memory,
    pick_device,
)
from support.base.digests import code_digest, digest
from support.base.files import (
    check_ours,
    is_taken,
    json_line,
    locked,
    rename,
    replacing,
    stored_json,
    write_json,
)
from support.base.flags import Options, Parser, add_flags, flag, given, option, share_out
from support.base.messages import UserError, printable, progress, quoted, run_command, say
from support.base.ranks import joined, on_first_process, process_group, rank, world_size
from support.base.signals import held_signals
from support.decoding import beam
from support.reading.articles import names_a_file, read_article, story_of
from support.reading.demo import SIGN_OFF, demo_source
from support.reading.layouts import SPLITS
from support.reading.photos import Photo
from support.reading.preparation import OWN_FEATURES, Preparation, add_preparation_flags
from support.runs import comparing
from support.showing import gallery
from support.showing.attention_page import write_explanation
from support.showing.curves import draw_curves
from support.showing.errors import find_causes, format_causes

# ---- 1. Settings -----------------------------------------------------------------------------


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """The fields that every model's Config has. A Config may repeat one, with its own default."""

    image: bool = option(True, "use the image")
    batch_size: int = option(32, "samples in a step, over all processes")
    epochs: int = option(10, "passes over the training split, at most")
    patience: int = option(0, "stop after this many epochs with no gain; 0 never does", low=0)
    seed: int = option(0, "for the weights, the order, dropout and crops", low=0)
    train_size: int = option(0, "train on the first N training samples only; 0 is all", low=0)


@dataclass(frozen=True)
class Execution(Options):
    """How the work is carried out. A run can be resumed with any of these changed."""

    device: str = option("auto", "cpu, cuda, cuda:N or mps; auto takes the best there is")
    workers: int = option(
        -1,
        "processes that load batches; -1 suits the cores and the shared memory",
        low=-1,
        high=256,
    )
    compile: bool = option(False, "run the model through torch.compile")
    checkpoint_every: float = option(300.0, "seconds between checkpoints within an epoch", low=0)


# ---- 2. The contract: what a model's file provides -------------------------------------------
# docs/extending.md has a whole model that is written against it.


class Fitted(Protocol):
    """A named tuple of what the training split fixes before training, such as the vocabulary."""

    @property
    def image_dim(self) -> int: ...  # the channels of an image region, or 0 to use no images
    def _asdict(self) -> Fields: ...


class Model(Protocol):
    """An nn.Module that also has these four."""

    @property
    def config(self) -> Settings: ...
    @property
    def fitted(self) -> Fitted: ...
    def collate(self, corpus: Corpus, /) -> data.Collate: ...
    def forward(self, batch: Any, /) -> Any: ...  # the loss, summed over the batch


C = TypeVar("C", bound=Settings)
D = TypeVar("D", bound=Options)
M = TypeVar("M", bound=Model)


@dataclass(frozen=True, kw_only=True)
class Captioner(Generic[C, D, M]):
    """A model's file, as the commands see it. Its methods are those commands."""

    name: str
    presets: Mapping[str, C]  # `train` starts from "demo" or, with --data, from "paper"
    decoding: D  # the default decoding, whose fields become flags
    build: Callable[[C, Corpus], M]  # a new model
    restore: Callable[[C, Fields], M]  # a model from its `fitted`, ready for its stored weights
    train: Callable[[M, Corpus, "Run"], None]
    predict: Callable[[M, Corpus, Indices, D], list[Caption]]

    # The rest may be left out.
    description: str | None = None  # for --help
    paper_decoding: Fields = field(default_factory=dict)  # what `--decoding paper` changes
    needs_vectors: bool = False  # if so, a corpus with other word vectors than its own is refused
    needs_image: bool = True  # if not, a model that was trained with images can go without
    reads_headline: Callable[[M], bool] = lambda _: False
    # For `eval --errors`: the part of each article that the model reads, if it reads only a part.
    reads: Callable[[M, Corpus, Indices], list[str]] | None = None
    explain: Callable[[M, Corpus, Caption], Any] | None = None  # for --explain
    also_uses: tuple[str, ...] = ()  # other files of code that shape its results
    shipped: Path | None = None  # a checkpoint to use when there is no run

    def learn(self, source: StrPath | None = None, **settings: Any) -> M:
        """The `train` command, on a corpus or else the demo, with its flags as keywords:
        learn(preset="small", epochs=3). Returns the best epoch's model."""
        folder, _ = train_run(self, source, **settings)
        return self.load(folder, settings.get("device", "auto"))

    def load(self, run: StrPath | None = None, device: str = "auto") -> M:
        """The best epoch of a run folder, by default of the latest run."""
        hardware = pick_device(device)
        path = find_checkpoint(run, self)
        model = _restore(self, read_checkpoint(path, self), path)
        _module(model).to(hardware).eval()
        return model

    def evaluate(
        self, model: M, source: StrPath | None = None, split: str | None = None, **settings: Any
    ) -> Fields:
        """The scores of the `eval` command, on a corpus or else the model's own, with its flags as
        keywords: evaluate(model, beam=3, shuffle_images=True)."""
        return evaluate_source(self, model, source, split, **settings).scores

    def caption(
        self,
        model: M,
        article: StrPath,
        image: Photo | None = None,
        *,
        headline: str = "",
        explain: StrPath | None = None,
        moved: TextFields | None = None,
        image_features: StrPath | None = None,
        **decoding: Any,
    ) -> Caption:
        """Caption an image file or a PIL image, given its article's text or a Path to it.

        `explain` names an .html or .png file for the attention. `moved` says where the model's own
        "resnet", "spacy" or "vectors" is now. `image_features` is a .npy file to use for the image.
        The other keywords are fields of the model's Decoding.
        """
        if decoding.get("gold_templates"):
            raise UserError("A new article has no reference. Drop gold_templates.")
        if explain and not self.explain:
            raise UserError(f"{self.name} has no page of attention. Drop --explain.")
        how = decoding_for(self, origin_of(model).decoding, **decoding)
        corpus = new_sample(self, model, article, image, headline, moved, image_features)
        [result] = write_captions(self, model, corpus, np.array([0]), how)
        if explain and self.explain:
            write_explanation(Path(explain), self.explain(model, corpus, result), image)
        return result

    def main(self, argv: Argv = None, prog: str | None = None) -> None:
        """A command, such as main(["train", "--epochs", "3"]). A mistake raises UserError."""
        args = _parser(self, prog).parse_args(argv)
        if args.command == "train":
            folder, corpus = train_run(self, args.data, **_train_settings(self, args))
            _print_results(self, folder, corpus, args)
        elif args.command == "runs":
            _runs_command(self, args)
        else:
            _use_model(self, args)

    def command(self) -> None:
        """`main` as a program, in which a mistake gives one line and exit status 2."""
        run_command(self.main)


AnyCaptioner = Captioner[Any, Any, Any]


class Origin(NamedTuple):
    """What a model was trained from. A checkpoint stores each field under its name."""

    parts: Parts  # another corpus must be prepared with the same ones
    data: str  # the prepared folder, if any
    source: str  # a hash of that folder's raw source
    held_out: str  # a hash of which samples were for validation and test
    synthetic: bool
    decoding: Fields  # the fields of the Decoding that it was validated with

    @property
    def folder(self) -> Path | None:
        """The prepared folder, if it is still there."""
        return Path(self.data) if self.data and data.is_prepared(Path(self.data)) else None


def made_from(model: M, corpus: Corpus) -> M:
    """Note a new model's Origin, so that it can caption without a checkpoint."""
    vars(model)["origin"] = Origin(
        parts=corpus.parts,
        data=str(corpus.folder or ""),
        source=corpus.info.get("source") or corpus.info.get("digest", ""),
        held_out=_held_out(corpus),
        synthetic=corpus.info["synthetic"],
        decoding={},
    )
    return model


def _held_out(corpus: Corpus) -> str:
    return digest(corpus.split("val").tolist(), corpus.split("test").tolist())


def origin_of(model: Model) -> Origin:
    origin: Origin = vars(model)["origin"]
    return origin


def _module(model: Model) -> nn.Module:
    return cast(nn.Module, model)


def count_parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in _module(model).parameters())


# ---- 3. A training run -----------------------------------------------------------------------


def loss_and_terms(output: Any) -> dict[str, Tensor]:
    """What a model returns, by name. That is its loss, or (loss, {"name": term, ...}) to have
    other terms logged too. Each is summed over the batch, and only the loss is minimised."""
    is_pair = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], dict)
    loss, terms = output if is_pair else (output, {})
    if not all(isinstance(value, Tensor) and value.ndim == 0 for value in (loss, *terms.values())):
        raise UserError(
            'forward must return the loss, or (loss, {"name": term}). '
            "Each must be a tensor of one number, summed over the batch."
        )
    for name in terms:
        if not isinstance(name, str) or re.fullmatch("loss|cider|seconds|val_.*", name):
            raise UserError(f"forward returns a term named {name!r}. Give it another name.")
    return {"loss": loss, **terms}


def is_finished(config: Settings, history: list[Numbers]) -> bool:
    """After `epochs` epochs, or after `patience` epochs in a row with no better CIDEr."""
    scores = [epoch["cider"] for epoch in history]
    waited = len(scores) - 1 - int(np.argmax(scores)) if scores else 0
    return len(scores) >= config.epochs or 0 < config.patience <= waited


class Run:
    """The bookkeeping of a training loop. A loop calls these methods, in this order:

        network = run.start(optimizer)
        for epoch in run.epochs():
            for batch in run.batches():
                loss = run.record(network(batch)) / len(batch.caption)
                ...
            cider = run.validate(captions)
            if cider >= run.best_cider:
                run.save_best()

    The order of samples, dropout and crops depend only on the seed and the step. So a run that is
    stopped and resumed reaches the same weights as an unbroken one.
    """

    def __init__(
        self,
        model: Model,
        corpus: Corpus,
        decoding: Any,
        folder: "RunFolder",
        execution: Execution = Execution(),
        checkpoint: Fields | None = None,
    ) -> None:
        self.model = model
        self.corpus = corpus
        self.decoding = decoding  # for validation
        self.folder = folder
        self.execution = execution
        self.device = device_of(model)
        self.validation = np.array_split(corpus.split("val"), world_size())[rank()]
        self.slow_hint = ""  # printed with an estimate of the epoch's time
        progress = checkpoint["progress"] if checkpoint else {}
        self.history: list[Numbers] = progress.get("history", [])  # an entry for each epoch
        self.step: int = progress.get("step", 0)  # counted from the start of training
        self._batch: int = progress.get("batch", 0)  # counted from the start of the epoch
        # Each batch's mean loss, and any other terms, summed over the epoch so far.
        self._sums: Fields = {"loss": progress.get("loss", 0.0), **progress.get("terms", {})}
        self._optimizer_state = checkpoint["optimizer"] if checkpoint else None
        self._stopping = _stopping(model.config, corpus)
        self._loader: data.Loader | None = None
        self._size = 1  # of the present batch, over all processes
        self._val_captions: list[Caption] = []
        self._saved_at = self._drawn_at = time.monotonic()

    @property
    def total_steps(self) -> int:
        config = self.model.config
        return config.epochs * math.ceil(len(self.corpus.split("train")) / config.batch_size)

    @property
    def best_cider(self) -> float:
        return max(epoch["cider"] for epoch in self.history)

    def start(self, optimizer: torch.optim.Optimizer, to_compile: str = "forward") -> nn.Module:
        """Restore the optimizer, if the run is being resumed. Returns the model to call, which is
        wrapped if there are several GPUs. --compile compiles the method named `to_compile`."""
        self._optimizer = optimizer
        if self._optimizer_state:
            groups = optimizer.state_dict()["param_groups"]  # this machine's, not the writer's
            optimizer.load_state_dict({"state": self._optimizer_state, "param_groups": groups})
            self._optimizer_state = None
        network = _module(self.model)
        if self.execution.compile:
            compile_for_training(network, to_compile)
        if world_size() > 1:
            return nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
        return network

    def epochs(self) -> Iterator[int]:
        """The remaining epochs, counted from 0, until `epochs` or `patience` runs out."""
        while not is_finished(self._stopping, self.history):
            self._started = time.monotonic()
            epoch = len(self.history)
            _module(self.model).train()
            yield epoch
            if len(self.history) == epoch:
                raise UserError("The training loop must call run.validate once in each epoch.")
            is_due = time.monotonic() - self._drawn_at > 60  # seconds, as drawing is slow
            if rank() == 0 and (is_due or is_finished(self._stopping, self.history)):
                draw_curves(self.folder.path / "curves.png", self.history)
                self._drawn_at = time.monotonic()
            self._save("last.pt")  # after the curves, so that a finished run always has them

    def batches(self, lengths: np.ndarray | None = None) -> Iterator[Any]:
        """This epoch's batches, on the device. Samples of similar `lengths` share a batch, which
        saves padding. By default those are the captions' lengths."""
        config = self.model.config
        seed = config.seed, len(self.history)
        lengths = self.corpus.lengths("caption") if lengths is None else lengths
        order = data.similar_batches(self.corpus.split("train"), lengths, config.batch_size, seed)
        left = order[self._batch :]
        # Under torchrun, each process takes its share of a batch. If the batch is too small for
        # that, the spare processes repeat a sample, and `record` gives their loss a weight of 0.
        shares = [indices[rank() % len(indices) :: world_size()] for indices in left]
        if self._loader is None:
            self._loader = data.loader_for(self.model, self.corpus, self.execution.workers)
        label = f"Epoch {len(self.history) + 1}"
        batches = self._loader(shares, seed)
        bar = progress(batches, label, initial=self._batch, total=len(order))
        with bar, held_signals() as signals:
            for done, (batch, indices) in enumerate(zip(bar, left, strict=True), 1):
                self._size = len(indices)
                torch.manual_seed(int(digest(config.seed, self.step, rank()), 16))  # for dropout
                yield batch
                self.step += 1
                self._batch += 1
                if self.step % 100 == 0:  # seldom, as reading a loss makes Python wait for the GPU
                    bar.set_postfix(self._means(), refresh=False)
                if done == min(3, len(left)) and self.slow_hint:
                    self._estimate_epoch(len(order) / done)
                is_due = time.monotonic() - self._saved_at >= self.execution.checkpoint_every
                if signals or is_due or done == len(left):  # the last, in case validation fails
                    self._save("last.pt")
                if signals:
                    command = "it again without --fresh" if self.folder.fresh else "it again"
                    say(f"Stopped in epoch {len(self.history) + 1}. Run {command} to go on.")
                    sys.exit(128 + signals[0])
        if len(left) < len(order):  # its number of workers suited only the rest of this epoch
            self._loader = None

    def record(self, output: Any) -> Tensor:
        """Log what the model returned for this batch, and return its summed loss."""
        # Under torchrun, each process has some of the batch's samples, and the gradients are
        # averaged over the processes. With one process, `own` is the batch's size.
        own = len(range(rank(), self._size, world_size()))
        terms = loss_and_terms(output)
        for name, term in terms.items():
            mean = term.detach().float() * (world_size() if own else 0) / self._size
            self._sums[name] = self._sums.get(name, 0) + mean
        return terms["loss"] * (world_size() * own / self._size)

    def validate(self, captions: list[Caption], with_loss: bool = True) -> float:
        """End the epoch: score the captions of `self.validation`, and log. Returns CIDEr × 100."""
        self._val_captions = captions = joined(captions)
        pairs = metrics.pair_up([c.reference for c in captions], [c.caption for c in captions])
        cider = 100 * metrics.cider(pairs)
        means = joined([self._means()])
        losses = {name: float(np.mean([one[name] for one in means])) for name in means[0]}
        entry = losses | {"cider": cider}
        can_validate = len(captions) > 1  # one caption's CIDEr is always 0
        if with_loss and can_validate:
            sums = joined([self._summed_losses()])
            entry |= {f"val_{n}": sum(one[n] for one in sums) / len(captions) for n in sums[0]}
        entry["seconds"] = time.monotonic() - self._started
        self.history.append(entry)
        self._batch = 0
        self._sums = {"loss": 0.0}
        line = [f"Epoch {len(self.history):>2}", f"{entry['seconds']:3.0f} s"]
        line += [f"{name} {value:.2f}" for name, value in losses.items()]
        if can_validate:
            line.append(f"validation CIDEr {cider:.1f}{' *' if cider >= self.best_cider else ''}")
        say("  ".join(line))
        return cider

    def save_best(self) -> None:
        """Keep these weights in best.pt, which `eval` and `caption` load."""
        self._save("best.pt")
        if rank() == 0:
            (self.folder.path / "results.json").unlink(missing_ok=True)  # the earlier weights'
            validation = self.corpus.split("val")
            path = self.folder.path / "val.jsonl"
            write_predictions(path, self.corpus, validation, self._val_captions)

    @torch.no_grad()
    def _summed_losses(self) -> Counter[str]:
        network = _module(self.model).eval()
        sums = Counter[str]()
        for _, batch in data.eval_batches(self.model, self.corpus, self.validation):
            with autocast(self.device):
                terms = loss_and_terms(network(batch))
            sums.update({name: value.item() for name, value in terms.items()})
        return sums

    def _estimate_epoch(self, times_as_long: float) -> None:
        seconds = (time.monotonic() - self._started) * times_as_long
        say(f"An epoch will take about {tqdm.format_interval(seconds)} here. {self.slow_hint}")
        self.slow_hint = ""

    def _means(self) -> Numbers:
        means = {name: float(total) / max(1, self._batch) for name, total in self._sums.items()}
        self._check_finite(means["loss"])
        return means

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"{self.folder.path}: the loss is not finite by step {self.step}. Any earlier "
                "checkpoint is untouched. Start a new run with a lower --learning-rate."
            )

    def _save(self, name: str) -> None:
        self._saved_at = time.monotonic()
        weights = _module(self.model).state_dict()
        self._check_finite(self._means()["loss"] + sum(float(w.sum()) for w in weights.values()))
        if rank() > 0:
            return
        terms = {name: float(total) for name, total in self._sums.items()}
        place = {"step": self.step, "batch": self._batch, "loss": terms.pop("loss"), "terms": terms}
        checkpoint = as_checkpoint(self.folder.model, self.model, self.decoding)
        checkpoint["optimizer"] = self._optimizer.state_dict()["state"]
        finished = is_finished(self._stopping, self.history)
        checkpoint["progress"] = {"history": self.history, "finished": finished, **place}
        if not self.folder.claimed:
            self.folder.claim()
        save_checkpoint(self.folder.path / name, checkpoint)
        self.folder.make_latest()
        write_json(self.folder.path / "history.json", self.history)


def _stopping(config: C, corpus: Corpus) -> C:
    """With fewer than two validation samples CIDEr is always 0, so patience would mean nothing."""
    return config if len(corpus.split("val")) > 1 else replace(config, patience=0)


# ---- 4. Checkpoints, which docs/runs.md describes --------------------------------------------

FORMAT = 2
RUNS = Path("runs")


def as_checkpoint(name: str, model: Model, decoding: Options) -> Fields:
    """All of a checkpoint but the state of its training."""
    return origin_of(model)._asdict() | {
        "format": FORMAT,
        "model": name,
        "config": asdict(model.config),
        "decoding": asdict(decoding),
        "fitted": model.fitted._asdict(),
        "weights": _module(model).state_dict(),
        "optimizer": {},
        "progress": {},
    }


def save_checkpoint(path: Path, checkpoint: Fields) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)


def _from_format_1(checkpoint: Fields, path: Path, captioner: AnyCaptioner) -> Fields:
    """Format 1 kept the copy bias in the Config. There, a no_repeat_ngram of 0 also turned off that
    bias and the rules for names."""
    decoding = checkpoint.get("decoding", {})
    decoding["copy_bias"] = checkpoint["config"].pop("copy_bias", 0.0)
    if decoding.get("no_repeat_ngram") == 0:
        decoding |= {"tidy_names": False, "copy_bias": 0.0}
    decoding = {name: decoding[name] for name in decoding.keys() & vars(captioner.decoding)}
    source = describe_run(path.parent).get("settings", {}).get("data", "")
    missing = {"source": source, "synthetic": "-demo-" in path.parent.name}
    return missing | checkpoint | {"decoding": decoding}


def read_checkpoint(path: Path, captioner: AnyCaptioner) -> Fields:
    """A checkpoint of this model on the CPU, wherever it was written. No code in it is run."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load itself would take flipped bits for weights
                raise ValueError
        checkpoint: Fields = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["format"]
        needed = {"model", "config", "fitted", "parts", "data", "weights", "optimizer", "progress"}
        if version <= FORMAT and not needed <= set(checkpoint):
            raise ValueError
    except (PermissionError, MemoryError):
        raise
    except Exception:  # a damaged file can fail in any of the ways that unpickling can
        other = path.with_name("best.pt" if path.name == "last.pt" else "last.pt")
        cure = f"Delete it to use {other.name}" if other.exists() else "Copy it again"
        raise UserError(f"{path} is damaged, or is no checkpoint of ours. {cure}.") from None
    if version > FORMAT:
        raise UserError(
            f"{path} has format version {version}, and this code reads {FORMAT}. Update the code."
        )
    if (theirs := checkpoint["model"]) != captioner.name:
        raise UserError(
            f"{path} is a {theirs} checkpoint, not {captioner.name}. Use that model's command."
        )
    return _from_format_1(checkpoint, path, captioner) if version == 1 else checkpoint


def find_checkpoint(run: StrPath | None, captioner: AnyCaptioner) -> Path:
    """The checkpoint to use, given one, or a run folder, or nothing for the latest run."""
    if run is None:
        latest = RUNS / f"latest-{captioner.name}.txt"
        if captioner.shipped and not latest.exists():
            return captioner.shipped
        if not latest.exists():
            place = RUNS.resolve()
            raise UserError(
                f"There is no {captioner.name} run in {place}. Train one, or give --run."
            )
        run = os.fsdecode(latest.read_bytes())
    for path in (Path(run), Path(run, "best.pt"), Path(run, "last.pt")):
        if path.is_file():
            return path
    raise UserError(f"{run} holds no checkpoint. Give --run a folder that `train` wrote.")


@contextmanager
def _fitting_the_code(path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError) as error:  # weights or settings that the code no longer has
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{path} does not fit the code ({cause}). Undo the edit, or train with --fresh."
        ) from None


def _restore(captioner: Captioner[C, D, M], checkpoint: Fields, path: Path) -> M:
    with _fitting_the_code(path):
        config = config_class(captioner)(**checkpoint["config"])
        model = captioner.restore(config, checkpoint["fitted"])
        _module(model).load_state_dict(checkpoint["weights"])
    vars(model)["origin"] = _origin_in(checkpoint)
    return model


def _origin_in(checkpoint: Fields) -> Origin:
    stored: Fields = {"held_out": ""} | checkpoint  # format 1 did not record it
    return Origin(*(stored[name] for name in Origin._fields))


def config_class(captioner: Captioner[C, D, M]) -> type[C]:
    return type(next(iter(captioner.presets.values())))


def decoding_for(
    captioner: Captioner[C, D, M], stored: Fields, decoding: str | None = None, **changes: Any
) -> D:
    """Start from a run's `stored` decoding, then apply `--decoding`, and then the other flags."""
    if decoding not in (None, "ours", "paper"):
        raise UserError(f"--decoding is {decoding!r}. Choose from ours, paper.")
    share_out(changes, captioner.decoding)  # which refuses an unknown name
    paper = captioner.paper_decoding
    ours = {name: getattr(captioner.decoding, name) for name in paper}
    chosen = {None: {}, "ours": ours, "paper": paper}[decoding]
    known = {name: stored[name] for name in stored.keys() & vars(captioner.decoding)}
    return replace(captioner.decoding, **known | chosen | changes)


# ---- 5. The run folder -----------------------------------------------------------------------
# Its name comes from the settings, so that the same command finds it again. Its run.json also has
# digests of the code and of the corpus, so that a run is never mixed up with one from other code.

# The first release's fields are always part of a folder's name. A later field is part of it only if
# it is set, so that adding a field to a Config leaves every earlier run's name as it was.
FIRST_FIELDS = frozenset(
    """article_length batch_size continuation copy_unknown decay decay_after decay_every
    decoder_layers drawn_cost dropout encoder_layers encoding entity_guide entity_length entity_tags
    epochs facts feed_forward glove heads headline hidden hold_switches image learning_rate
    max_length max_words min_count patience pointer position_lstm rescale samples seed self_critical
    self_critical_after sentences sif_a splice_cost temperature templates visual_selective warmup
    weight_decay""".split()
)


def run_settings(config: Settings, decoding: Options, corpus: Corpus, features: str) -> Fields:
    """What makes one run differ from another. `epochs` and `patience` only say when to stop."""
    settings = asdict(config) | dict(asdict(decoding).items() - asdict(type(decoding)()).items())
    del settings["epochs"], settings["patience"]
    return settings | {
        "data": corpus.info["digest"],
        "resnet": corpus.parts["resnet_id"],
        "vectors": corpus.parts["vectors_id"],
        "features": features,
    }


def default_settings(captioner: AnyCaptioner) -> Fields:
    """A run that does not record one of these had this value."""
    return asdict(config_class(captioner)()) | asdict(captioner.decoding)


def default_folder(
    name: str, config: Settings, decoding: Options, corpus: Corpus, features: str = "cached"
) -> Path:
    settings = run_settings(config, decoding, corpus, features)
    for spec in fields(config):
        if spec.name not in FIRST_FIELDS and settings[spec.name] == spec.default:
            del settings[spec.name]
    return RUNS / f"{name}-{corpus.info['name']}-{digest(settings)[:6]}"


def code_files(captioner: AnyCaptioner, decoding: Options) -> list[Path]:
    """The files of code that shape a run's results."""
    functions = captioner.build, captioner.train, captioner.predict
    files = [getattr(inspect.getmodule(function), "__file__", "") for function in functions]
    files += [__file__, data.__file__, metrics.__file__, *captioner.also_uses]
    if getattr(decoding, "beam", 1) > 1:
        files.append(beam.__file__)
    return [Path(file) for file in dict.fromkeys(files) if os.path.isfile(file)]


def code_digests(captioner: AnyCaptioner, decoding: Options) -> TextFields:
    files = code_files(captioner, decoding)
    return {file.name: code_digest(file) for file in files}


def corpus_digests(corpus: Corpus, with_features: bool) -> TextFields:
    digests = {"corpus": data.text_digest(corpus)}
    if with_features and corpus.parts["resnet"]:
        corpus = _with_stored_features(corpus)
        digests["features.npy"] = corpus.parts["resnet_id"]  # as it will be once they are cached
        if corpus.features is not None:
            digests["features.npy"] = data.features_digest(corpus)
    return digests


def _with_stored_features(corpus: Corpus) -> Corpus:
    """The corpus with its cached image features, if it has any. None are computed."""
    is_cached = corpus.folder and (corpus.folder / "features.npy").exists()
    return data.with_cached_features(corpus, torch.device("cpu")) if is_cached else corpus


def describe_run(folder: Path) -> Fields:
    """Its run.json, or nothing if no training has been saved there."""
    path = folder / "run.json"
    if not path.is_file() or not (any(folder.glob("*.pt")) or (folder / "history.json").exists()):
        return {}
    try:
        stored: Fields = json.loads(path.read_bytes())
        return stored | {"model": str(stored["model"]), "settings": dict(stored["settings"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or change --out.") from None


def changed(folder: Path, digests: TextFields) -> str:
    """Those of these digests that differ from the ones which the folder's run recorded."""
    before = describe_run(folder).get("digests", {})
    return " and ".join(name for name, now in digests.items() if before.get(name, now) != now)


def _went_too_far(history: list[Numbers], config: Settings) -> bool:
    """Whether a run has trained for longer than this config allows."""
    return any(is_finished(config, history[:done]) for done in range(len(history)))


@dataclass
class RunFolder:
    """Nothing is written before the first checkpoint, so an early failure leaves nothing."""

    path: Path
    model: str
    about: Fields  # the settings and the digests, for run.json
    code: dict[str, bytes]  # each file as it was at the start, since it may be edited meanwhile
    fresh: bool
    latest: bool  # whether `eval` and `caption` should default to this run
    claimed: bool = False

    def claim(self) -> None:
        """Write run.json, and copy the code. An edited file goes beside its first copy."""
        if self.fresh and (self.path / "run.json").is_file():
            self._set_aside()
        for leftover in self.path.glob(".*.tmp"):  # of a process that was killed while writing
            leftover.unlink()
        stored = describe_run(self.path) or self._new_description()
        digests = stored.get("digests", {}) | self.about["digests"]
        if changed(self.path, digests):  # so that it is never pooled with runs of one code only
            digests["resumed.from"] = digest(stored["digests"])
        write_json(self.path / "run.json", stored | self.about | {"digests": digests})
        for name, content in self.code.items():
            copy = self.path / name
            if copy.exists() and copy.read_bytes() != content:
                copy = copy.with_stem(f"{copy.stem}-{digest(content.hex())[:6]}")
            with replacing(copy) as target:
                target.write(content)
        self.claimed = True

    def make_latest(self) -> None:
        """A run below the working directory is noted by a relative path, so both can be moved."""
        run = self.path.resolve()
        here = Path.cwd().resolve()
        if self.latest and rank() == 0 and os.access(RUNS if RUNS.exists() else here, os.W_OK):
            with replacing(RUNS / f"latest-{self.model}.txt") as file:
                file.write(os.fsencode(run.relative_to(here) if run.is_relative_to(here) else run))
        self.latest = False

    def _new_description(self) -> Fields:
        versions = {"python": platform.python_version()}
        for package in ("torch", "torchvision", "numpy", "spacy", "pillow"):
            with suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        command = shlex.join(sys.orig_argv)
        return {"format": FORMAT, "model": self.model, "command": command, "versions": versions}

    def _set_aside(self) -> None:
        names = (Path(f"{self.path.resolve()}.old{number}") for number in count(1))
        aside = next(name for name in names if not name.exists())
        aside.mkdir()
        for path in list(self.path.iterdir()):  # the folder itself stays, as a shell may be in it
            rename(path, aside / path.name)
        say(f"The run that was in {self.path} is now in {aside}")


# ---- 6. `train` ------------------------------------------------------------------------------


class Job(NamedTuple):
    """What one `train` command asks for."""

    captioner: AnyCaptioner
    config: Settings
    decoding: Options
    execution: Execution
    device: torch.device
    out: StrPath | None
    fresh: bool
    resume: bool
    is_large: bool  # whether the preset is meant for a GPU


def train_run(
    captioner: AnyCaptioner,
    source: StrPath | Corpus | None = None,
    *,
    preset: str | None = None,
    out: StrPath | None = None,
    fresh: bool = False,
    resume: bool = False,
    vectors: StrPath | None = None,
    decoding: str | None = None,
    latest: bool = True,
    dry_run: bool = False,
    **settings: Any,
) -> tuple[Path, Corpus]:
    """Prepare the corpus, find the run's folder, and train from wherever that run had got to.
    The `settings` are the other flags of `train`. Returns the folder and the corpus. With
    `dry_run`, it returns them without training."""
    kinds = config_class(captioner), captioner.decoding, Execution, Preparation
    changes, decoding_changes, hardware, preparation = share_out(settings, *kinds)
    preset = preset or ("paper" if source else "demo")
    if preset not in captioner.presets:
        raise UserError(f"There is no preset {preset}. Give {' or '.join(captioner.presets)}.")
    if fresh and resume:
        raise UserError("--fresh starts again, and --resume goes on. Give only one of them.")
    config = captioner.presets[preset]
    is_large = preset == "paper" and config != captioner.presets.get("small", config)
    stored_decoding: Fields = {}
    if resume and out:  # a preset or the demo may have changed too, so take the run's own
        config, origin = _stored_run(captioner, Path(out))
        is_large = False  # as no preset is in use
        stored_decoding = origin.decoding
        source = source or (origin.folder if origin.synthetic else _own_folder(origin))
        vectors = vectors or origin.parts["vectors"]
    config = replace(config, **changes)
    how = decoding_for(captioner, stored_decoding, decoding, **decoding_changes)
    execution = Execution(**hardware)
    device = pick_device(execution.device)
    job = Job(captioner, config, how, execution, device, out, fresh, resume, is_large)

    def get_ready() -> tuple[RunFolder, Corpus, Fields]:
        corpus = _open_corpus(source, preparation, vectors, config.image)
        say(data.summary(corpus))
        features = _choose_features(job, corpus, preparation.get("features", "auto"))
        folder, corpus, checkpoint = _open_run(job, corpus, features, latest)
        corpus = corpus.with_train_size(config.train_size)
        if not dry_run:
            lock.enter_context(locked(folder.path, wait=False))
            if config.image and features == "cached":
                corpus = data.with_cached_features(corpus, device, execution.workers)
        return folder, corpus, checkpoint

    with process_group(device), ExitStack() as lock:
        folder, corpus, checkpoint = on_first_process(get_ready)
        if not dry_run:
            _train(job, folder, corpus, checkpoint)
            joined([])  # so that no process returns before the first has saved the run
    return folder.path, corpus


def _train(job: Job, folder: RunFolder, corpus: Corpus, checkpoint: Fields) -> None:
    """Build or restore the model, and hand it to its own training loop."""
    captioner = job.captioner
    if checkpoint and is_finished(_stopping(job.config, corpus), checkpoint["progress"]["history"]):
        say(f"{folder.path} has finished.")
        return folder.make_latest()
    torch.manual_seed(job.config.seed)
    if checkpoint:
        model = _restore(captioner, checkpoint | {"config": asdict(job.config)}, folder.path)
        _check_parts(captioner, model, corpus)
    else:
        model = captioner.build(job.config, corpus)
    made_from(model, corpus).to(job.device).eval()
    run = Run(model, corpus, job.decoding, folder, job.execution, checkpoint)
    checkpoint.clear()  # it is as large as the model and the optimizer together

    verb = f"Resuming at step {run.step:,}" if run.step else "Training"
    size = count_parameters(model) / 1e6
    say(f"{verb} in {folder.path}: {size:.1f}M parameters, on {job.device}")
    if (samples := len(corpus.split("val"))) < 2:
        say(f"The val split is too small to validate on ({samples}), so the last epoch is kept.")
    if job.device.type == "cpu":
        keep_freed_memory()
        if job.is_large:
            smaller = "medium" if len(corpus.split("train")) >= 30_000 else "small"
            say(f"The paper preset is meant for a GPU. On a CPU, try --preset {smaller}.")
            run.slow_hint = f"With --preset {smaller} it is many times faster."
    if len(trial := run.validation[: job.config.batch_size]):  # so that any failure comes now
        captioner.predict(model, corpus, trial, job.decoding)
    run.corpus = replace(corpus, loader=data.loader_for(model, corpus, job.execution.workers))
    captioner.train(model, run.corpus, run)


def _open_corpus(
    source: StrPath | Corpus | None, preparation: Fields, vectors: StrPath | None, with_images: bool
) -> Corpus:
    """The corpus behind --data, or the demo. Its image features are not computed yet."""
    if isinstance(source, Corpus):
        return source
    Preparation(**preparation)  # which checks them
    options = preparation | {"features": "live"}
    if source and not with_images:
        options["resnet"] = ""  # so that neither the images nor a ResNet is needed
    corpus = data.prepare(source, None, "cpu", **options)
    if vectors:
        corpus = data.with_vectors(corpus, Path(vectors))
    _warn_about_text(corpus)
    return corpus


def _first_choice(job: Job, corpus: Corpus, features: str) -> Path:
    default = default_folder(job.captioner.name, job.config, job.decoding, corpus, features)
    return Path(job.out or default)


def _choose_features(job: Job, corpus: Corpus, asked: str) -> str:
    """Cached or live. A run that has begun keeps its kind, on whichever device it goes on."""
    if asked == "live" and corpus.parts["resnet"] == OWN_FEATURES:
        raise UserError(f"There is no ResNet to run with {OWN_FEATURES}. Drop --features live.")
    if not job.config.image or corpus.parts["resnet"] in ("", OWN_FEATURES):
        return "cached"
    if asked != "auto":
        return asked
    has_photos = os.path.isfile(corpus.record(0)["image"])  # a folder may come without them
    prefers_live = job.is_large and job.device.type != "cpu" and has_photos
    preferred = ["live", "cached"] if prefers_live else ["cached", "live"]
    for features in [] if job.fresh else preferred:
        begun = describe_run(_first_choice(job, corpus, features))
        if begun and begun["settings"].get("features") == features:
            return features
    return preferred[0]


def _digests(job: Job, corpus: Corpus, features: str) -> TextFields:
    with_features = job.config.image and features == "cached"
    return code_digests(job.captioner, job.decoding) | corpus_digests(corpus, with_features)


def _choose_folder(job: Job, corpus: Corpus, features: str) -> Path:
    """--out, or the default folder, or one beside that if the run in it cannot be this one."""
    folder = _first_choice(job, corpus, features)
    if job.out or not describe_run(folder):
        return folder
    reason = ""
    digests = _digests(job, corpus, features)
    beside = folder.with_name(f"{folder.name}-{digest(digests)[:6]}")
    if (files := changed(folder, digests)) and (beside.exists() or not job.resume):
        reason = f"{files} changed since {folder} began, so a new run starts. "
        reason += f"To go on with the old one, give --out {quoted(folder)} --resume"
        folder = beside
    config = _stopping(job.config, corpus)
    if _went_too_far(stored_json(folder / "history.json") or [], config):
        reason = f"{folder} has trained for longer than this, so a new run starts."
        patience = f"-patience{config.patience}" if config.patience else ""
        folder = folder.with_name(f"{folder.name}-epochs{config.epochs}{patience}")
    if reason and not folder.exists():
        say(reason)
    return folder


def _open_run(
    job: Job, corpus: Corpus, features: str, latest: bool
) -> tuple[RunFolder, Corpus, Fields]:
    """The run's folder, its corpus, and its last checkpoint if it has one. A folder that holds
    anything but this run is refused."""
    name = job.captioner.name
    path = _choose_folder(job, corpus, features)
    if not (path / "run.json").is_file() and is_taken(path):
        raise UserError(f"{path} exists and is no run folder. Choose another --out.")
    begun = {} if job.fresh else describe_run(path)
    if begun and begun["model"] != name:
        raise UserError(f"{path} is a {begun['model']} run, not {name}. Choose another --out.")
    checkpoint = {} if job.fresh else _last_checkpoint(job.captioner, path, needed=job.resume)
    if checkpoint and (job.resume or "digests" not in begun):
        corpus = _with_own_splits(_origin_in(checkpoint), corpus)
    settings = run_settings(job.config, job.decoding, corpus, features)
    about = {"settings": settings, "digests": _digests(job, corpus, features)}
    if checkpoint:
        stored = begun["settings"] | checkpoint["decoding"]
        _refuse_other_settings(job.captioner, path, stored, settings)
        if not job.resume and (files := changed(path, about["digests"])):
            raise UserError(
                f"{files} changed since {path} began. Give --fresh to set that run aside and "
                "start again, or --resume to go on with it."
            )
        if _went_too_far(checkpoint["progress"]["history"], _stopping(job.config, corpus)):
            raise UserError(
                f"{path} has trained for longer than --epochs {job.config.epochs} and --patience "
                f"{job.config.patience} allow. Raise them, choose another --out, or give --fresh."
            )
    elif begun:
        raise UserError(f"{path} has lost its checkpoints. Give --fresh, or choose another --out.")
    code = {file.name: file.read_bytes() for file in code_files(job.captioner, job.decoding)}
    return RunFolder(path, name, about, code, job.fresh, latest), corpus, checkpoint


def _refuse_other_settings(captioner: AnyCaptioner, path: Path, old: Fields, new: Fields) -> None:
    defaults = default_settings(captioner)
    before = defaults | old
    differences = "; ".join(
        f"{flag(name)} was {before.get(name, 'unset')}, now {now}"
        for name, now in (defaults | new).items()
        if before.get(name) != now
    )
    if differences:
        raise UserError(f"{path} has other settings: {differences}. Choose another --out.")


def _last_checkpoint(captioner: AnyCaptioner, folder: Path, needed: bool) -> Fields:
    for path in (folder / "last.pt", folder / "best.pt"):
        if path.is_file():
            return read_checkpoint(path, captioner)
    if needed:
        raise UserError(f"{folder} holds no run to go on with. Check --out, or drop --resume.")
    return {}


def _stored_run(captioner: AnyCaptioner, folder: Path) -> tuple[Any, Origin]:
    checkpoint = _last_checkpoint(captioner, folder, needed=True)
    say(f"{folder} goes on with its own settings, in place of a preset's.")
    with _fitting_the_code(folder):
        return config_class(captioner)(**checkpoint["config"]), _origin_in(checkpoint)


def _own_folder(origin: Origin) -> Path:
    if origin.data and not os.path.exists(origin.data):
        raise UserError(f"{origin.data}, which this run was trained on, is gone. Give --data.")
    return Path(origin.data or demo_source())  # shipped weights have no corpus


def _is_own(origin: Origin, corpus: Corpus) -> bool:
    """Whether this corpus was prepared from the source that the model was trained on."""
    if origin.source in (corpus.info.get("source"), corpus.info["digest"]):
        return True
    own = data.open_prepared(origin.folder) if origin.folder else None
    if not own or "source" in own.info or corpus.parts["resnet"]:
        return False
    # An earlier release's hash also covers the ResNet, which a text-only model no longer loads.
    return own.captions(own.split("all")) == corpus.captions(corpus.split("all"))


def _with_own_splits(origin: Origin, corpus: Corpus) -> Corpus:
    """Newer code may split the model's own source differently, which would move samples that it
    was trained on into the test split. So such a corpus gives way to the run's prepared folder."""
    is_as_old = not origin.held_out and "source" not in corpus.info  # both predate these hashes
    if is_as_old or origin.held_out == _held_out(corpus) or not _is_own(origin, corpus):
        return corpus
    own = data.open_prepared(origin.folder) if origin.folder else None
    if own and _is_own(origin, own) and origin.held_out in ("", _held_out(own)):
        say(f"To keep the splits that this run was trained with, it reads {own.folder}")
        return _open_corpus(own.folder, {}, corpus.parts["vectors"], with_images=True)
    if not origin.held_out and corpus.info["gives_splits"]:
        return corpus
    raise UserError(
        f"{corpus.title} is no longer split as it was for this run, which may have trained on its "
        f"test samples. Give --data a copy of {origin.data} as it was, or train with --fresh."
    )


def stored_results(
    captioner: AnyCaptioner, folder: Path, corpus: Corpus, device: str = "auto"
) -> tuple[Fields, list[Caption]]:
    """A finished run's test scores and its first few captions. They are stored, and used again
    until the best weights, the code or the corpus change."""
    best = find_checkpoint(folder, captioner).stat()
    model = captioner.load(folder, device)
    decoding = decoding_for(captioner, origin_of(model).decoding)
    with_features = model.config.image and corpus.features is not None
    digests = code_digests(captioner, decoding) | corpus_digests(corpus, with_features)
    stamp = [best.st_size, best.st_mtime_ns, digests]
    stored = stored_json(folder / "results.json")
    if isinstance(stored, dict) and stored.get("checkpoint") == stamp:
        return stored["scores"], [Caption(*example) for example in stored["examples"]]
    indices = corpus.split("test")
    captions = write_captions(captioner, model, corpus, indices, decoding)
    scores = score_captions(corpus, indices, captions, corpus.parts["spacy"])
    write_predictions(folder / "test.jsonl", corpus, indices, captions)
    results = {"checkpoint": stamp, "scores": scores, "examples": [c[:4] for c in captions[:3]]}
    write_json(folder / "results.json", results)
    return scores, captions[:3]


# ---- 7. `eval` -------------------------------------------------------------------------------


class Evaluation(NamedTuple):
    corpus: Corpus
    split: str
    captions: list[Caption]
    scores: Fields
    causes: Sequence[Any] = ()  # for each sample, what became of its reference's entities


def evaluate_source(
    captioner: AnyCaptioner,
    model: Model,
    source: StrPath | None = None,
    split: str | None = None,
    *,
    shuffle_images: bool = False,
    cased: bool = False,
    protocol: str = "ours",
    errors: bool = False,
    decoding: str | None = None,
    moved: TextFields | None = None,
    workers: int = -1,
    **settings: Any,
) -> Evaluation:
    """Caption a split and score it. The `settings` are fields of Decoding and of Preparation."""
    changes, preparation = share_out(settings, captioner.decoding, Preparation)
    how = decoding_for(captioner, origin_of(model).decoding, decoding, **changes)
    if shuffle_images and not model.fitted.image_dim:
        raise UserError("This model sees no images, so there are none to shuffle. Drop the flag.")
    corpus = corpus_for(captioner, model, source, preparation, moved, keep_splits=split != "all")
    if not split:  # a file with no splits of its own is a test set, unless the run trained on it
        is_raw = source and not data.is_prepared(Path(source))
        has_no_splits = is_raw and not corpus.info.get("gives_splits", True)
        split = "all" if has_no_splits and not _is_own(origin_of(model), corpus) else "test"
    indices = samples_to_score(corpus, split, at_least=1 + shuffle_images)
    if shuffle_images:
        corpus = corpus.with_shuffled_images(indices)
    captions = write_captions(captioner, model, corpus, indices, how, workers)
    spacy = preparation.get("spacy") or _parts_of(model, moved)["spacy"]
    scores = score_captions(corpus, indices, captions, spacy, cased, protocol)
    if not errors:
        return Evaluation(corpus, split, captions, scores)
    reads = captioner.reads(model, corpus, indices) if captioner.reads else None
    causes, totals = find_causes(corpus, indices, captions, spacy, reads, protocol)
    return Evaluation(corpus, split, captions, scores | totals, causes)


def _parts_of(model: Model, moved: TextFields | None) -> Parts:
    return cast(Parts, origin_of(model).parts | (moved or {}))


def corpus_for(
    captioner: AnyCaptioner,
    model: Model,
    source: StrPath | None,
    preparation: Fields,
    moved: TextFields | None = None,
    keep_splits: bool = False,
) -> Corpus:
    """The corpus to caption. A raw source is prepared with the model's own pretrained parts."""
    parts = _parts_of(model, moved)
    with_images = model.fitted.image_dim > 0
    source = source or _own_folder(origin_of(model))
    if data.is_prepared(Path(source)):
        options = {name: value for name, value in preparation.items() if name != "spacy"}
    elif with_images and parts["resnet"] != OWN_FEATURES:
        own = {name: parts.get(name) for name in ("spacy", "resnet", "image_size")}
        options = own | preparation
    elif with_images and "image_features" not in preparation:
        raise UserError(f"The model was trained with {OWN_FEATURES}. Give those of {source}.")
    else:
        options = {"spacy": parts["spacy"]} | preparation
    vectors = parts["vectors"] if captioner.needs_vectors else ""
    corpus = _open_corpus(source, options, vectors, with_images)
    if skipped := data.summary(corpus).partition("\n")[2]:  # its splits may not be the ones used
        say(skipped)
    if keep_splits:
        corpus = _with_own_splits(origin_of(model), corpus)
    features = preparation.get("features", "auto") if with_images else "live"
    if features == "auto":  # one split needs few of them, so no cache is made for it
        return _with_stored_features(corpus)
    if features == "live":
        return corpus
    return data.with_cached_features(corpus, device_of(model))


def samples_to_score(corpus: Corpus, split: str, at_least: int = 1) -> Indices:
    if split not in (*SPLITS, "all"):
        raise UserError(f"There is no split {split}. Choose from {', '.join(SPLITS)}, all.")
    if len(indices := corpus.split(split)) < at_least:
        raise UserError(
            f"The {split} split of {corpus.title} is too small to score ({len(indices)}). "
            "Choose another --split."
        )
    return indices


def _encoder(parts: Parts) -> str:
    if parts["resnet"] == OWN_FEATURES:
        return f"{OWN_FEATURES} of shape {parts['resnet_id']}"
    return f"{parts['resnet']} at {parts['image_size']} pixels ({parts['image_dim']} channels)"


def _check_parts(captioner: AnyCaptioner, model: Model, corpus: Corpus) -> None:
    """Refuse image features or word vectors that are not the ones the model was trained on."""
    ours, theirs = origin_of(model).parts, corpus.parts
    name = corpus.info["name"]
    if model.fitted.image_dim and not theirs["resnet"] and captioner.needs_image:
        raise UserError(f"The model was trained with images, and {name} has none. Give it some.")
    same = all(ours.get(key) == theirs.get(key) for key in ("resnet_id", "image_size", "image_dim"))
    if model.fitted.image_dim and theirs["resnet"] and not same:
        raise UserError(
            f"The model was trained on features from {_encoder(ours)}, and {name} has those of "
            f"{_encoder(theirs)}. Use the model's --resnet and --image-size, or {OWN_FEATURES}."
        )
    if captioner.needs_vectors and ours["vectors_id"] != theirs["vectors_id"]:
        a, b = (f"{p['vectors'] or p['spacy']} ({p['vectors_id'][:6]})" for p in (ours, theirs))
        raise UserError(
            f"The model was trained on the word vectors of {a}, and {name} has those of {b}. "
            "Use the model's --spacy or --vectors."
        )


def write_captions(
    captioner: AnyCaptioner,
    model: Model,
    corpus: Corpus,
    indices: Indices,
    decoding: Options,
    workers: int = -1,
) -> list[Caption]:
    """The captioner's own `predict`, once the corpus is seen to suit the model."""
    _check_parts(captioner, model, corpus)
    if origin_of(model).synthetic and SIGN_OFF not in _some_articles(corpus):
        say("Warning: this model knows only the synthetic demo, so it garbles other text.")
    if captioner.reads_headline(model) and not corpus.lengths("headline")[indices].any():
        say("This model reads headlines, and was given none. It writes better captions with one.")
    _module(model).eval()
    if workers >= 0:
        corpus = replace(corpus, loader=data.loader_for(model, corpus, workers))
    with torch.no_grad():
        return captioner.predict(model, corpus, indices, decoding)


def score_captions(
    corpus: Corpus,
    indices: Indices,
    captions: list[Caption],
    spacy: str | None,
    cased: bool = False,
    protocol: str = "ours",
) -> Fields:
    _warn_about_scores(captions)
    references = [caption.reference for caption in captions]
    if references != corpus.captions(indices):
        say("Entity scores are left out: templates have no names to compare.")
        spacy = None
    return metrics.score(references, [c.caption for c in captions], cased, spacy, protocol)


def write_predictions(
    path: Path,
    corpus: Corpus,
    indices: Indices,
    captions: list[Caption],
    causes: Sequence[Any] = (),
) -> None:
    """In the form that metrics.py reads."""
    with replacing(path) as file:
        for number, (index, one) in enumerate(zip(indices, captions, strict=True)):
            row = {"id": corpus.record(index)["id"], "caption": one.reference}
            row |= {"generation": one.caption, "template": one.template}
            file.write(json_line(row | ({"causes": causes[number]} if causes else {})))


def heading(corpus: Corpus, split: str, trained_on: Corpus | None) -> str:
    """A report's first line. Given splits may put one article on both sides, so it counts those."""
    indices = corpus.split(split)
    which = "every sample" if split == "all" else f"{split} split"
    noun = "caption" if len(indices) == 1 else "captions"
    line = f"{printable(corpus.title)}, {which}, {len(indices):,} {noun}"
    if trained_on and split != "train":
        seen = set(trained_on.stories(trained_on.split("train")))
        if shared := sum(story in seen for story in corpus.stories(indices)):
            line += f", of which {shared:,} share their article with a training sample"
    return line


def print_report(first_line: str, scores: Fields, captions: list[Caption], as_json: bool) -> None:
    if as_json:
        say(first_line)
        return print(json.dumps(scores))
    print(first_line, metrics.format_scores(scores), sep="\n")
    for caption in captions[:3]:
        print(f"\nreference  {caption.reference}\ngenerated  {caption.caption}")


def _some_articles(corpus: Corpus) -> str:
    indices = np.unique(np.linspace(0, len(corpus.samples) - 1, 20).astype(int))
    return " ".join(corpus.spelt(index, "article") for index in indices)


def _warn_about_text(corpus: Corpus) -> None:
    text = _some_articles(corpus)
    words = re.findall(r"[^\W\d_]+", text.lower())
    letters = "".join(words)
    # A third or more of English is function words. Other languages share a few, such as "in".
    function_words = sum(word in metrics.FUNCTION_WORDS for word in words)
    has_few = len(words) >= 15 and function_words < 0.15 * len(words)
    if has_few or sum(map(str.isascii, letters)) < len(letters) / 2:
        say("Warning: this text does not look like English, which is all that the models read.")
    elif text.islower() or text.isupper():
        say("Warning: this text is all in one case, and names are found by their capitals.")


def _is_only_names(caption: Caption) -> bool:
    rest = caption.caption
    for entity in caption.entities:
        rest = rest.replace(entity["text"], "")
    words = set(re.findall(r"\w+", rest.lower()))
    return bool(caption.entities) and words <= metrics.FUNCTION_WORDS


def _warn_about_scores(captions: list[Caption]) -> None:
    total = len(captions)
    if total < 200:
        say(f"Warning: scores on only {total} samples move a lot by chance. Use 200 or more.")
    [(template, same)] = Counter(caption.template for caption in captions).most_common(1)
    if same > max(1, total / 2):
        say(f"Warning: {same} of {total} captions are the same, names aside: {template!r}")
    if (bare := sum(map(_is_only_names, captions))) > total / 2:
        say(f"Warning: {bare} of {total} captions are nothing but names, which CIDEr overrates.")


# ---- 8. `caption` ----------------------------------------------------------------------------


def new_sample(
    captioner: AnyCaptioner,
    model: Model,
    article: StrPath,
    image: Photo | None,
    headline: str = "",
    moved: TextFields | None = None,
    image_features: StrPath | None = None,
) -> Corpus:
    """A corpus of one new article, prepared with the model's own pretrained parts."""
    parts = _parts_of(model, moved)
    if not model.fitted.image_dim:
        if image or image_features:
            say("This model was trained without images, so the image is ignored.")
        image = image_features = None
    elif parts["resnet"] == OWN_FEATURES and not image_features:
        raise UserError(f"This model was trained with {OWN_FEATURES}. Give the image's.")
    elif not image and not image_features and captioner.needs_image:
        raise UserError("This model was trained with images. Give --image.")
    if not captioner.needs_vectors:
        parts["vectors"] = ""
    # Nobody wants a caption for the words "story.txt", even if there is no such file.
    name = str(article)
    is_a_name = os.path.isfile(name) or (names_a_file(name) and len(name.split()) < 5)
    if isinstance(article, Path) or is_a_name:
        text = read_article(Path(article))
    else:
        text = story_of(article, "The article")
    corpus = data.prepare_one(text, None if image_features else image, parts, headline)
    if image_features:
        corpus.features = data.read_own_features(image_features, one_image=True).astype("float16")
        corpus.info["name"] = image_features
        data.describe_own_features(corpus.parts, corpus.features)
    _warn_about_text(corpus)
    return corpus


def _caption_fields(result: Caption) -> Fields:
    return {name: getattr(result, name) for name in ("caption", "template", "entities")}


def _caption_article(captioner: AnyCaptioner, model: Model, args: argparse.Namespace) -> None:
    if args.predictions or args.gallery or args.images:
        raise UserError("--predictions, --gallery and --images are for a table. Give --data.")
    result = captioner.caption(
        model,
        args.article,
        args.image,
        headline=args.headline,
        explain=args.explain,
        moved=_moved(args),
        image_features=args.image_features,
        **_decoding_flags(captioner, args),
    )
    print(json.dumps(_caption_fields(result)) if args.json else result.caption)


def _caption_table(captioner: AnyCaptioner, model: Model, args: argparse.Namespace) -> None:
    if args.image or args.headline or args.explain:
        raise UserError("--image, --headline and --explain are for one --article. Drop them.")
    how = decoding_for(captioner, origin_of(model).decoding, **_decoding_flags(captioner, args))
    preparation = given(args, Preparation) | {"captioned": False}
    corpus = corpus_for(captioner, model, args.data, preparation, _moved(args))
    indices = corpus.split("all")
    if corpus.parts["resnet"] not in ("", OWN_FEATURES) and captioner.needs_image:
        has_photo = np.array([bool(corpus.photo(index)) for index in indices])
        if model.fitted.image_dim and not has_photo.all():
            say(f"Skipped {sum(~has_photo):,} rows with no image, as this model needs one.")
            indices = indices[has_photo]
    captions = write_captions(captioner, model, corpus, indices, how, _workers(args))
    write_outputs(args, corpus, indices, captions, "all")
    ids = [corpus.record(index)["id"] for index in indices]
    rows = [{"id": name} | _caption_fields(one) for name, one in zip(ids, captions, strict=True)]
    text = "\n".join(f"{printable(row['id'])}\t{row['caption']}" for row in rows)
    print(json.dumps({"captions": rows}) if args.json else text)


# ---- 9. The command line ---------------------------------------------------------------------


def add_outputs(parser: Parser) -> None:
    parser.add_path("--predictions", "FILE", help="write the captions here, as JSON Lines")
    parser.add_path("--gallery", "OUT.html", help="show them on one page")


def add_scoring_flags(parser: Parser) -> None:
    parser.add_argument(
        "--split",
        choices=[*SPLITS, "all"],
        help="(default: test, or all of another file that gives no splits)",
    )
    parser.add_switch("--cased", help="keep the case when scoring")
    parser.add_argument(
        "--protocol", choices=metrics.PROTOCOLS, default="ours", help="see docs/metrics.md"
    )
    parser.add_switch("--errors", help="give a cause for each entity of the references")
    add_outputs(parser)


def check_outputs(args: argparse.Namespace) -> None:
    """Refuse a bad --predictions or --gallery before the slow work."""
    if args.gallery:
        gallery.check(args.gallery)
    if args.predictions:
        if re.search(r"\.([ct]sv|xlsx?|parquet|gz|html?)$", args.predictions.name, re.I):
            raise UserError(f"{args.predictions} would be JSON Lines. Name a .jsonl file.")
        mark = rb'^{"id": .*"generation": .*"template": '
        check_ours(args.predictions, "--predictions", mark)


def write_outputs(
    args: argparse.Namespace,
    corpus: Corpus,
    indices: Indices,
    captions: list[Caption],
    split: str,
    causes: Sequence[Any] = (),
) -> None:
    if args.predictions:
        write_predictions(args.predictions, corpus, indices, captions, causes)
    if args.gallery:
        run = args.run.parent.name if "run" in args else ""  # not its path, as pages are shared
        title = f"{run or 'Captions'} on {corpus.title}, {split}"
        spacy = args.spacy or corpus.parts["spacy"]
        gallery.write(args.gallery, title, corpus, indices, captions, spacy, causes)


def print_evaluation(
    args: argparse.Namespace, result: Evaluation, trained_on: Corpus | None
) -> None:
    corpus, split, captions, scores, causes = result
    write_outputs(args, corpus, corpus.split(split), captions, split, causes)
    print_report(heading(corpus, split, trained_on), scores, captions, args.json)
    if args.errors and not args.json:
        print(f"\n{format_causes(scores)}")


def _parser(captioner: AnyCaptioner, prog: str | None) -> Parser:
    parser = Parser(prog=prog, description=captioner.description)
    add = parser.add_subparsers(dest="command", required=True).add_parser

    train = add("train", help="train, then score on the test split")
    train.add_path("--data", "PATH", help="a raw source or a prepared folder (default: the demo)")
    train.add_argument(
        "--preset", choices=list(captioner.presets), help="(default: paper with --data, else demo)"
    )
    train.add_path("--out", "RUN", help="(default: in runs/, with a name for the settings)")
    train.add_switch("--fresh", help="set the run aside and start again")
    train.add_switch("--resume", help="go on with the run although the code has changed")
    add_flags(train, captioner.presets, "model and training")
    add_preparation_flags(train)

    evaluate = add("eval", help="score a run on a split")
    evaluate.add_path("--data", "PATH", help="a source or a prepared folder (default: the run's)")
    add_scoring_flags(evaluate)
    evaluate.add_switch("--shuffle-images", help="give each article another's image")
    add_preparation_flags(evaluate)

    caption = add("caption", help="caption a photo, or a table")
    what = caption.add_mutually_exclusive_group(required=True).add_argument
    what("--article", type=Path, metavar="FILE", help="its text or page; - is standard input")
    what("--data", type=Path, metavar="TABLE", help="or many, in columns 'article' and 'image'")
    caption.add_argument("--image", metavar="FILE", help="the photo, unless the model is text-only")
    caption.add_argument("--headline", default="", metavar="TEXT", help="for models that read one")
    caption.add_argument("--explain", metavar="OUT", help="show attention in an .html or .png")
    add_outputs(caption)
    add_preparation_flags(caption)

    for command in (evaluate, caption):
        command.add_argument("--run", help="a run folder or a checkpoint (default: the latest run)")
    for command in (train, evaluate, caption):
        command.add_argument("--vectors", metavar="FILE", help="a GloVe text file, for spaCy's own")
        command.add_argument(
            "--decoding",
            choices=("ours", "paper"),
            help="paper sets the decoding flags to the paper's values; a flag overrides its field",
        )
        title = "decoding, in validation" if command is train else "decoding (by default the run's)"
        only_eval = () if command is evaluate else ("gold_templates",)
        add_flags(command, {"": captioner.decoding}, title, without=only_eval)
        only_train = () if command is train else ("compile", "checkpoint_every")
        add_flags(command, {"": Execution()}, "hardware", without=only_train)

    runs = add("runs", help="list or compare runs")
    runs.add_path("runs", "RUN", help="(default: all in runs/)", nargs="*")
    runs.add_switch("--compare", help="pool the seeds, and test each group against the first")
    runs.add_argument(
        "--split", choices=("test", "val"), default="test", help="to compare on (default: test)"
    )
    runs.add_path("--plot", "OUT.png", help="overlay their curves")
    runs.add_switch("--csv", help="print the comparison as CSV")
    for command in (train, evaluate, caption, runs):
        command.add_json()
    return parser


def _moved(args: argparse.Namespace) -> TextFields:
    return {name: path for name in ("resnet", "spacy", "vectors") if (path := getattr(args, name))}


def _workers(args: argparse.Namespace) -> int:
    return Execution(**given(args, Execution)).workers


def _decoding_flags(captioner: AnyCaptioner, args: argparse.Namespace) -> Fields:
    return given(args, captioner.decoding) | {"decoding": args.decoding}


def _train_settings(captioner: AnyCaptioner, args: argparse.Namespace) -> Fields:
    settings = given(args, config_class(captioner), Execution, Preparation)
    for name in ("preset", "out", "fresh", "resume", "vectors"):
        settings[name] = getattr(args, name)
    return settings | _decoding_flags(captioner, args)


def _print_results(
    captioner: AnyCaptioner, folder: Path, corpus: Corpus, args: argparse.Namespace
) -> None:
    if os.environ.get("RANK", "0") != "0":  # under torchrun, only the first process reports
        return
    if not len(corpus.split("test")):
        say("The test split is empty, so nothing is scored. Try `eval --split val`.")
        return print(json.dumps({"n": 0}) if args.json else folder)
    scores, captions = stored_results(captioner, folder, corpus, args.device or "auto")
    print_report(heading(corpus, "test", trained_on=corpus), scores, captions, args.json)


def _use_model(captioner: AnyCaptioner, args: argparse.Namespace) -> None:
    """`eval` and `caption`."""
    check_outputs(args)
    decoding = decoding_for(captioner, {}, **_decoding_flags(captioner, args))  # to check it now
    args.run = find_checkpoint(args.run, captioner)
    model = captioner.load(args.run, args.device or "auto")
    say(f"Loaded {args.run}")
    if files := changed(args.run.parent, code_digests(captioner, decoding)):
        say(f"Warning: {files} changed since this run began. Its weights run with the new code.")
    if args.command == "caption":
        return (_caption_table if args.data else _caption_article)(captioner, model, args)

    folder = origin_of(model).folder
    own = data.open_prepared(folder) if folder else None
    if own and not args.data:
        digests = corpus_digests(own, model.config.image and own.features is not None)
        if what := changed(args.run.parent, digests):
            raise UserError(
                f"{what} in {own.folder} changed since this run began. Train again, or to score "
                f"it as it is, give --data {quoted(own.folder)}"
            )
    settings = {name: getattr(args, name) for name in ("shuffle_images", "cased", "protocol")}
    settings |= {"errors": args.errors, "moved": _moved(args), "workers": _workers(args)}
    settings |= given(args, Preparation) | _decoding_flags(captioner, args)
    result = evaluate_source(captioner, model, args.data, args.split, **settings)
    print_evaluation(args, result, own and own.with_train_size(model.config.train_size))


def _runs_command(captioner: AnyCaptioner, args: argparse.Namespace) -> None:
    if args.csv and (args.json or not args.compare):
        raise UserError("--csv goes with --compare, and in place of --json.")
    found = [path.parent for path in sorted(RUNS.glob("*/run.json"), key=os.path.getmtime)]
    runs = {folder: describe_run(folder) for folder in args.runs or found}
    if not args.runs:
        runs = {folder: run for folder, run in runs.items() if run.get("model") == captioner.name}
    if not runs:
        place = RUNS.resolve()
        raise UserError(f"There is no {captioner.name} run in {place}. Train one, or name some.")
    for folder, run in runs.items():
        if not run:
            raise UserError(f"{folder} is no run folder. Name ones that `train` wrote.")
        run |= {name: stored_json(folder / f"{name}.json") for name in ("history", "results")}
    print(comparing.report(runs, default_settings(captioner), args))
