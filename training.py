"""What a model provides, what its training loop calls, and `train` from its flags to that loop.

Nothing here comes from the papers. `python goodnews.py train` makes these calls:

    Captioner.main          reads the flags
        train_run           gets a Corpus from data.prepare, and a model from goodnews.build
            goodnews.train  is the training loop, which gets its batches from a `Run`

    1. What a model provides: `Settings`, `Model` and `Captioner`
    2. What its loop calls: `Run`, for the order of batches, validation and checkpoints
    3. `train_run`

`option` makes a field of a Config or a Decoding, which is then a flag too.
"""

import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import data  # first, as it sets how PyTorch's threads wait

# isort: split
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import metrics
from data import Caption, Corpus, Indices
from support.base.aliases import Argv, Fields, Numbers, StrPath, TextFields
from support.base.devices import autocast, compile_for_training, pick_device
from support.base.digests import digest
from support.base.flags import Options, option
from support.base.messages import UserError, progress, run_command, say
from support.base.ranks import joined, on_first_process, process_group, rank, world_size
from support.base.signals import held_signals
from support.reading.photos import Photo
from support.runs.captioning import new_sample, repeated
from support.runs.checkpoints import find_checkpoint, read_checkpoint, restore_model
from support.runs.commands import print_results, train_settings, use_model
from support.runs.comparing import runs_command
from support.runs.evaluating import evaluate_source, write_captions
from support.runs.folders import RunFolder
from support.runs.jobs import decoding_for, read_job
from support.runs.model_flags import model_parser
from support.runs.origins import Origin, made_from, origin_of  # noqa: F401 (for the models)
from support.runs.resuming import open_run
from support.runs.stopping import is_finished
from support.showing.attention_page import write_explanation
from support.showing.curves import draw_curves

# ---- 1. What a model provides ----------------------------------------------------------------
# docs/extending.md has a whole model that is written against this.


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """The fields that every model's Config has. A Config may repeat one, with its own default."""

    image: bool = option(True, "use the image")
    batch_size: int = option(32, "global batch size, over all GPUs")
    epochs: int = option(10, "passes over the training split, at most")
    patience: int = option(0, "early stopping: epochs with no gain in CIDEr; 0 is off", low=0)
    seed: int = option(0, "for the weights, the order, dropout and crops", low=0)
    train_size: int = option(0, "train on the first N training samples only; 0 is all", low=0)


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
    init_keeps: Sequence[str] = ()  # fields that give weights their meaning, so --init keeps them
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
        model: M = restore_model(self, read_checkpoint(path, self), path).to(hardware).eval()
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
        samples: int = 0,
        explain: StrPath | None = None,
        moved: TextFields | None = None,
        image_features: StrPath | None = None,
        **decoding: Any,
    ) -> Caption | list[Caption]:
        """Caption an image file or a PIL image, given its article's text or a Path to it.

        With `samples` and a temperature, it returns a list of that many captions. `explain` names
        an .html or .png file for the attention. `moved` says where the model's own "resnet",
        "spacy" or "vectors" is now. `image_features` is a .npy file to use for the image. The other
        keywords are fields of the model's Decoding.
        """
        if decoding.get("gold_templates"):
            raise UserError("A new article has no reference. Drop gold_templates.")
        if explain and not self.explain:
            raise UserError(f"{self.name} has no page of attention. Drop --explain.")
        how = decoding_for(self, origin_of(model).decoding, **decoding)
        corpus = new_sample(self, model, article, image, headline, moved, image_features)
        results = write_captions(self, model, corpus, repeated(np.array([0]), samples, how), how)
        if explain and self.explain:
            write_explanation(Path(explain), self.explain(model, corpus, results[0]), image)
        return results if samples else results[0]

    def main(self, argv: Argv = None, prog: str | None = None) -> None:
        """A command, such as main(["train", "--epochs", "3"]). A mistake raises UserError."""
        args = model_parser(self, prog).parse_args(argv)
        if args.command == "train":
            folder, corpus = train_run(self, args.data, **train_settings(self, args))
            print_results(self, folder, corpus, args)
        elif args.command == "runs":
            runs_command(self, args)
        else:
            use_model(self, args)

    def command(self) -> None:
        """`main` as a program, in which a mistake gives one line and exit status 2."""
        run_command(self.main)


AnyCaptioner = Captioner[Any, Any, Any]


# ---- 2. What a training loop calls -----------------------------------------------------------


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

    def __init__(self, model: Any, folder: RunFolder) -> None:
        self.model = model
        self.folder = folder
        self.corpus = folder.begin(model)  # the folder's, with a loader for validation
        self.device = folder.job.device
        self.decoding: Any = folder.job.decoding  # for validation
        self.validation = np.array_split(folder.validation, world_size())[rank()]
        saved = folder.progress  # empty for a new run
        self.history: list[Numbers] = saved.get("history", [])  # an entry for each epoch
        self.step: int = saved.get("step", 0)  # counted from the start of training
        self._batch: int = saved.get("batch", 0)  # counted from the start of the epoch
        # Each batch's mean loss, and any other terms, summed over the epoch so far.
        self._sums: Fields = {"loss": saved.get("loss", 0.0), **saved.get("terms", {})}
        self._execution = folder.job.execution
        self._slow_hint = folder.slow_hint()  # printed with an estimate of the epoch's time
        self._loader: data.Loader | None = None
        self.indices: Indices = np.zeros(0, int)  # the samples of the present batch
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
        if state := self.folder.checkpoint.get("optimizer"):
            groups = optimizer.state_dict()["param_groups"]  # as set up now, not as saved
            optimizer.load_state_dict({"state": state, "param_groups": groups})
        self.folder.checkpoint.clear()
        network: nn.Module = self.model
        if self._execution.compile:
            compile_for_training(network, to_compile)
        if world_size() > 1:
            return nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
        return network

    def epochs(self) -> Iterator[int]:
        """The remaining epochs, counted from 0, until `epochs` or `patience` runs out."""
        while not is_finished(self.folder.stopping, self.history):
            self._started = time.monotonic()
            epoch = len(self.history)
            self.model.train()
            yield epoch
            if len(self.history) == epoch:
                raise UserError("The training loop must call run.validate once in each epoch.")
            is_due = time.monotonic() - self._drawn_at > 60  # seconds, as drawing is slow
            if rank() == 0 and (is_due or is_finished(self.folder.stopping, self.history)):
                draw_curves(self.folder.path / "curves.png", {"": [self.history]})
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
            self._loader = data.loader_for(self.model, self.corpus, self._execution.workers)
        label = f"Epoch {len(self.history) + 1}"
        batches = self._loader(shares, seed)
        bar = progress(batches, label, initial=self._batch, total=len(order))
        with bar, held_signals() as signals:
            for done, (batch, indices) in enumerate(zip(bar, left, strict=True), 1):
                self.indices = shares[done - 1]
                self._size = len(indices)
                torch.manual_seed(int(digest(config.seed, self.step, rank()), 16))  # for dropout
                yield batch
                self.step += 1
                self._batch += 1
                if self.step % 100 == 0:  # seldom, as reading a loss makes Python wait for the GPU
                    bar.set_postfix(self._means(), refresh=False)
                if done == min(3, len(left)) and self._slow_hint:
                    self._estimate_epoch(len(order) / done)
                is_due = time.monotonic() - self._saved_at >= self._execution.checkpoint_every
                if signals or is_due or done == len(left):  # the last, in case validation fails
                    self._save("last.pt")
                if signals:
                    command = "it again without --fresh" if self.folder.job.fresh else "it again"
                    say(f"Stopped in epoch {len(self.history) + 1}. Run {command} to resume.")
                    sys.exit(128 + signals[0])
        torch.manual_seed(config.seed)  # for a validation that samples its captions
        if len(left) < len(order):  # a resumed epoch is short, so its loader has too few workers
            self._loader = None

    def record(self, output: Any) -> Tensor:
        """Log what the model returned for this batch, and return its summed loss. With several
        processes, that is weighted by this one's share of the batch."""
        # Under torchrun, each process has some of the batch's samples, and the gradients are
        # averaged over the processes. With one process, the loss is returned as it came.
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
            self.folder.save_validation(self._val_captions)

    @torch.no_grad()
    def _summed_losses(self) -> Counter[str]:
        network = self.model.eval()
        sums = Counter[str]()
        for _, batch in data.eval_batches(self.model, self.corpus, self.validation):
            with autocast(self.device):
                terms = loss_and_terms(network(batch))
            sums.update({name: value.item() for name, value in terms.items()})
        return sums

    def _estimate_epoch(self, times_as_long: float) -> None:
        seconds = (time.monotonic() - self._started) * times_as_long
        say(f"An epoch will take about {tqdm.format_interval(seconds)} here. {self._slow_hint}")
        self._slow_hint = ""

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
        weights = self.model.state_dict()
        self._check_finite(self._means()["loss"] + sum(float(w.sum()) for w in weights.values()))
        terms = {name: float(total) for name, total in self._sums.items()}
        place = {"history": self.history, "step": self.step, "batch": self._batch}
        place |= {"loss": terms.pop("loss"), "terms": terms}
        if rank() == 0:
            self.folder.save(name, self.model, self._optimizer.state_dict()["state"], place)


# ---- 3. `train` ------------------------------------------------------------------------------


def train_run(
    captioner: AnyCaptioner, source: StrPath | Corpus | None = None, **settings: Any
) -> tuple[Path, Corpus]:
    """Train on a source or else the demo, from wherever this run had got to. The `settings` are the
    other flags of `train`. Returns the run's folder and its corpus."""
    job = read_job(captioner, source, **settings)  # a preset's Config, changed by the flags
    with process_group(job.device):  # there is one process, unless torchrun started several
        if isinstance(source, Corpus):
            corpus = source
        else:
            corpus = on_first_process(data.prepare, job.source, **job.preparation)
        with open_run(job, corpus) as folder:  # finds the run, or refuses another's folder
            if not folder.has_finished:
                torch.manual_seed(job.config.seed)
                model = folder.restore() or captioner.build(job.config, folder.corpus)
                run = Run(model, folder)
                captioner.train(model, run.corpus, run)
    return folder.path, folder.corpus
