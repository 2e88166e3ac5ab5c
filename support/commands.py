"""`train`, `eval` and `caption`, written once for every model."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from support import checkpoints, devices, figures, page, preparing, runs
from support.console import UserError, say
from support.explaining import Explain
from support.files import replacing, write_json
from support.prepared import Corpus, Parts, Preparation, is_prepared, open_prepared
from support.reports import Caption

_DRAW = {".html": page.render, ".htm": page.render, ".png": figures.attention}


class Method(NamedTuple):
    """A paper's file, as the commands see it."""

    name: str
    description: str
    presets: dict[str, Any]  # Configs
    decoding: Any  # the default of a dataclass, whose fields are eval's own flags
    fit: Callable[[Any, Corpus], Any]  # (config, corpus) -> what the training split fixes
    fitted: Any  # the named tuple that `fit` returns
    model: Callable[[Any, Any], Any]  # (config, fitted) -> nn.Module
    train: Callable[[Any, Corpus, runs.Run], None]
    predict: Callable[..., list[Caption]]  # (model, corpus, indices, decoding)
    data: ModuleType  # data.py, which is built on this package and so cannot be imported here
    score: Callable[..., dict[str, Any]]  # metrics.score
    explain: Explain | None

    def load(self, run: str | Path | None = None, device: str = "auto") -> Any:
        """The best model of a run folder; by default, of the latest run. It knows the pretrained
        `parts` and the prepared folder, `data`, that it learnt from."""
        chosen, path = devices.choose_device(device), checkpoints.find(run, self.name)
        checkpoint = checkpoints.read(path, self.name)
        config = type(self.presets["paper"])(**checkpoint["config"])
        model = self.model(config, self.fitted(**checkpoint["fitted"]))
        model.load_state_dict(checkpoint["weights"])
        model.parts, model.data = checkpoint["parts"], Path(checkpoint["data"])
        return model.to(chosen).eval()

    def caption(
        self, model: Any, article: str, image: str | Path | None = None, *, headline: str = "",
        explain: str | Path | None = None, moved: dict[str, str] | None = None, **decoding: Any,
    ) -> Caption:  # fmt: skip
        """Caption an image file, given its article's text. `explain` names an .html or .png file
        for the attention. `moved` says where the model's own "resnet", "spacy" or "vectors" is
        now. Other keywords are the fields of the model's Decoding."""
        if explain and not (self.explain and Path(explain).suffix.lower() in _DRAW):
            cure = "Name an .html or a .png file" if self.explain else "This model has no such page"
            raise UserError(f"Cannot write the explanation to {explain}. {cure}.")
        if explain and image and Path(explain).resolve() == Path(image).resolve():
            raise UserError(f"{explain} is the photo itself. Give --explain another name.")
        corpus = _one_sample(self, model, article, image, headline, moved or {})
        [result] = self.predict(model, corpus, np.arange(1), replace(self.decoding, **decoding))
        if explain and self.explain:
            draw = _DRAW[Path(explain).suffix.lower()]
            with replacing(Path(explain)) as file:
                file.write(draw(self.explain(self.data, model, corpus, result)))
        return result


def open_corpus(
    method: Method, data: Path | None, given: dict[str, Any], device: str = "auto",
    vectors: str = "", prefer_live: bool = False,
) -> Corpus:  # fmt: skip
    """The corpus behind --data, or the demo. `given` has the preparation flags that were set."""
    how = replace(Preparation() if data else preparing.DEMO, **given)
    if vectors and not os.path.isfile(vectors):
        raise UserError(f"{vectors} does not exist. Give --vectors a GloVe text file.")
    if data and is_prepared(data):
        ready = open_prepared(data)
        for name in given.keys() - {"features"}:
            if given[name] != ready.parts.get(name):
                was = f" with {ready.parts.get(name)}" if ready.parts.get(name) else ""
                raise UserError(
                    f"{data} is already prepared{was}, so --{name.replace('_', '-')} "
                    f"{given[name]} cannot apply. Drop it, or give --data the raw source."
                )
        prefer_live &= os.path.isfile(ready.record(0)["image"])  # it may have come without them
    if how.features == "auto" and prefer_live:
        how = replace(how, features="live")
    corpus = method.data.prepare(data or preparing.demo_source(), None, how, device)
    if vectors:
        corpus.use_vectors(Path(vectors))
    say(preparing.summary(corpus))
    return corpus


def train(
    method: Method, config: Any, corpus: Corpus, folder: Path, execution: runs.Execution,
    slow_hint: str = "", remember: bool = True,
) -> None:  # fmt: skip
    """Train in `folder` from wherever it had got to. A finished run is left as it is.
    `remember` makes it the latest run, which `eval` and `caption` default to."""
    device, name = devices.choose_device(execution.device), corpus.info["name"]
    if not len(corpus.split("train")):
        raise UserError(f"{name} has no training samples. Mark some with the split 'train'.")
    with runs.open_run(folder, method.name, config, corpus, execution, remember) as run:
        if run.finished:
            say(f"{folder} has finished, after {len(run.history)} epochs.")
            return
        if (count := len(corpus.split("val"))) < 2:
            say(f"The val split is too small to validate on ({count}), so the last epoch is kept.")
        epochs = min(config.epochs, config.patience or config.epochs)
        if getattr(config, "warmup", 0) > epochs * len(corpus.split("train")) / config.batch_size:
            say("Training may stop before the warm-up ends on so few samples. Lower --warmup.")
        fitted = (
            method.fitted(**run.checkpoint["fitted"])
            if run.checkpoint
            else method.fit(config, corpus)
        )
        torch.manual_seed(config.seed)
        model = method.model(config, fitted).to(device)
        size = sum(parameter.numel() for parameter in model.parameters()) / 1e6
        verb = f"Resuming at step {run.step:,}" if run.checkpoint else "Training"
        say(f"{verb} in {folder}: {size:.1f}M parameters, {len(fitted.words):,} words, on {device}")
        run.slow_hint = slow_hint
        if device.type == "cpu":
            devices.keep_freed_memory()
        method.train(model, corpus, run)


def _check_parts(model: Any, corpus: Corpus) -> None:
    needs = bool(model.fitted.image_dim), model.needs_vectors
    checkpoints.check_parts(model.parts, corpus.parts, corpus.info["name"], *needs)


def corpus_for(
    method: Method, model: Any, data: Path | None, given: dict[str, Any], parts: Parts
) -> Corpus:
    """The corpus to evaluate on. A raw source is prepared with the model's own pretrained parts."""
    if not data and not is_prepared(model.data):
        raise UserError(f"{model.data}, which this run was trained on, is gone. Give --data.")
    data = data or model.data
    if is_prepared(data):
        given = {name: value for name, value in given.items() if name != "spacy"}
    else:
        given = {k: parts.get(k) for k in ("spacy", "resnet", "image_size") if parts.get(k)} | given
    vectors = parts["vectors"] if model.needs_vectors else ""
    # One split needs few of the features, so they are used if cached, but not cached for it.
    device = str(devices.device_of(model))
    corpus = open_corpus(method, data, {"features": "live"} | given, device, vectors)
    if "features" not in given and corpus.folder and (corpus.folder / "features.npy").exists():
        corpus.features = open_prepared(corpus.folder).features
    return corpus


def evaluate(
    method: Method, model: Any, corpus: Corpus, split: str, decoding: Any,
    shuffle_images: bool = False, cased: bool = False, spacy: str = "",
) -> tuple[dict[str, Any], list[Caption]]:  # fmt: skip
    """The scores on a split, and the captions behind them."""
    _check_parts(model, corpus)
    indices = corpus.split(split)
    if len(indices) < 1 + shuffle_images:
        raise UserError(
            f"The {split} split of {corpus.info['name']} is too small to score ({len(indices)}). "
            "Choose another --split."
        )
    if shuffle_images and not model.fitted.image_dim:
        raise UserError("This model sees no images, so there are none to shuffle. Drop the flag.")
    shown = corpus.with_shuffled_images(indices) if shuffle_images else corpus
    captions = method.predict(model, shown, indices, decoding)
    references = [caption.reference for caption in captions]
    if references != corpus.captions(indices):
        say("Entity scores are left out: templates have no names to compare.")
        recogniser = None
    else:
        recogniser = spacy or model.parts["spacy"]
    return method.score(references, [c.caption for c in captions], cased, recogniser), captions


def write_predictions(path: Path, corpus: Corpus, split: str, captions: list[Caption]) -> None:
    """In the form that metrics.py reads."""
    with replacing(path) as file:
        for index, one in zip(corpus.split(split), captions, strict=True):
            row = {"id": corpus.record(index)["id"], "caption": one.reference}
            row |= {"generation": one.caption, "template": one.template}
            file.write(json.dumps(row).encode() + b"\n")


def results(
    method: Method, folder: Path, corpus: Corpus, device: str
) -> tuple[dict[str, Any], list[Caption]]:
    """A finished run's test scores and first few captions, worked out once for each best model."""
    path, best = folder / "results.json", checkpoints.find(folder, method.name)
    stamp = [best.stat().st_size, best.stat().st_mtime_ns]
    try:
        stored = json.loads(path.read_bytes())
        if stored["checkpoint"] == stamp:
            return stored["scores"], [Caption(*example) for example in stored["examples"]]
    except (OSError, ValueError, KeyError, TypeError):
        pass  # not there yet, or spoilt: either way it can be worked out again
    model = method.load(folder, device)
    scores, captions = evaluate(method, model, corpus, "test", method.decoding)
    write_predictions(folder / "test.jsonl", corpus, "test", captions)
    write_json(
        path, {"checkpoint": stamp, "scores": scores, "examples": [c[:4] for c in captions[:3]]}
    )
    return scores, captions[:3]


def _one_sample(
    method: Method, model: Any, article: str, image: str | Path | None, headline: str,
    moved: dict[str, str],
) -> Corpus:  # fmt: skip
    """A new article and photo as a corpus of one, checked against what the model was trained on."""
    if model.fitted.image_dim and not image:
        raise UserError("This model was trained with images. Give --image.")
    if image and not model.fitted.image_dim:
        say("This model was trained without images, so the image is ignored.")
        image = None
    parts = model.parts | moved | ({} if model.needs_vectors else {"vectors": ""})
    corpus = method.data.prepare_one(article, image, parts, headline)
    _check_parts(model, corpus)
    return corpus
