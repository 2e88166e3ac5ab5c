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

import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast

import data  # first, as it sets how PyTorch's threads wait

# isort: split
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import metrics
from data import Caption, Corpus, Indices
from support.base.aliases import Argv, Fields, Numbers, StrPath, TextFields
from support.base.devices import (
    autocast,
    compile_for_training,
    device_of,
    keep_freed_memory,
    pick_device,
)
from support.base.digests import digest
from support.base.files import (
    locked,
    write_json,
)
from support.base.flags import Options, option, share_out
from support.base.messages import UserError, progress, run_command, say
from support.base.ranks import joined, on_first_process, process_group, rank, world_size
from support.base.signals import held_signals
from support.reading.photos import Photo
from support.reading.preparation import Preparation
from support.reading.stats import summary
from support.runs.captioning import new_sample
from support.runs.checkpoints import (
    as_checkpoint,
    find_checkpoint,
    read_checkpoint,
    restore_model,
    save_checkpoint,
)
from support.runs.commands import print_results, runs_command, train_settings, use_model
from support.runs.contract import config_class
from support.runs.corpora import check_parts, open_corpus, own_folder
from support.runs.evaluating import evaluate_source, write_captions, write_predictions
from support.runs.folders import RunFolder
from support.runs.jobs import Execution, Job, decoding_for, stored_run
from support.runs.model_flags import model_parser
from support.runs.origins import made_from, origin_of
from support.runs.resuming import choose_features, open_run
from support.runs.stopping import is_finished, stopping_rule
from support.showing.attention_page import write_explanation
from support.showing.curves import draw_curves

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
        model = restore_model(self, read_checkpoint(path, self), path)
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
        self._stopping = stopping_rule(model.config, corpus)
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


# ---- 4. `train` ------------------------------------------------------------------------------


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
        config, origin = stored_run(captioner, Path(out))
        is_large = False  # as no preset is in use
        stored_decoding = origin.decoding
        source = source or (origin.folder if origin.synthetic else own_folder(origin))
        vectors = vectors or origin.parts["vectors"]
    config = replace(config, **changes)
    how = decoding_for(captioner, stored_decoding, decoding, **decoding_changes)
    execution = Execution(**hardware)
    device = pick_device(execution.device)
    job = Job(captioner, config, how, execution, device, out, fresh, resume, is_large)

    def get_ready() -> tuple[RunFolder, Corpus, Fields]:
        corpus = open_corpus(source, preparation, vectors, config.image)
        say(summary(corpus))
        features = choose_features(job, corpus, preparation.get("features", "auto"))
        folder, corpus, checkpoint = open_run(job, corpus, features, latest)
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
    if checkpoint and is_finished(
        stopping_rule(job.config, corpus), checkpoint["progress"]["history"]
    ):
        say(f"{folder.path} has finished.")
        return folder.make_latest()
    torch.manual_seed(job.config.seed)
    if checkpoint:
        model = restore_model(captioner, checkpoint | {"config": asdict(job.config)}, folder.path)
        check_parts(captioner, model, corpus)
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
