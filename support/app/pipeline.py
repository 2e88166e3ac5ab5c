"""The steps of `train`, `eval` and `caption` for every model, with their checks."""

import inspect
import json
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import data
import metrics
from data import Caption, Captioner, Checkpoint, Indices, Model, Parts, Photo, device_of
from metrics import Fields, StrPath, TextFields, UserError, say
from support.app import attention_page, doubts, figures, preparing
from support.app.explaining import Explanation
from support.corpus import features
from support.corpus.articles import names_a_file, read_article, story_of, tidy
from support.corpus.prepared import OWN_FEATURES, Corpus, Preparation, is_prepared, open_prepared
from support.files import check_ours, code_digest, json_line, replacing, same_file, write_json
from support.training import checkpoints, devices, folders, runs
from support.training.checkpoints import Config

Scores = Fields  # see docs/metrics.md
_DRAW = {".html": attention_page.render, ".htm": attention_page.render, ".png": figures.attention}


def _code_files(captioner: Captioner) -> list[str]:
    modules = map(inspect.getmodule, (captioner.build, captioner.train, data))
    files = *(getattr(module, "__file__", "") for module in modules), *captioner.also_uses
    return [file for file in files if os.path.isfile(file)]


def code_digests(captioner: Captioner) -> folders.Digests:
    return {Path(file).name: code_digest(file) for file in _code_files(captioner)}


def digests(captioner: Captioner, config: Config, corpus: Corpus) -> folders.Digests:
    """Of what shapes a run's results, besides its settings."""
    return code_digests(captioner) | folders.features_digest(config, corpus)


def _restore(captioner: Captioner, checkpoint: Checkpoint, place: Path) -> Model:
    try:
        return data.restored(captioner, checkpoint)
    except (RuntimeError, TypeError) as error:  # weights or settings that the code no longer has
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{place} does not fit the code ({cause}). Undo the edit, or train with --fresh."
        ) from None


def restore(kind: Any, config: Any, fitted: Any, checkpoint: Checkpoint) -> Any:
    """As `goodnews.restore`, given the classes of a model, its Config and its Fitted."""
    model = kind(config(**checkpoint["config"]), fitted(**checkpoint["fitted"]))
    model.load_state_dict(checkpoint["weights"])
    return model


def load(captioner: Captioner, run: StrPath | None = None, device: str = "auto") -> Model:
    """The best model of a run folder; by default, of the latest run. It knows the pretrained
    `parts` and the prepared folder, `data`, that it learnt from."""
    chosen = devices.choose_device(device)
    path = checkpoints.find(run, captioner.name, captioner.shipped)
    checkpoint = checkpoints.read(path, captioner.name)
    model = _restore(captioner, checkpoint, path)
    model.synthetic = checkpoint.get("synthetic", "-demo-" in path.parent.name)
    return model.to(chosen).eval()


def open_corpus(
    data: Path | None,
    given: Fields,
    device: str = "auto",
    vectors: str = "",
    prefer_live: bool = False,
    captioned: bool = True,
) -> Corpus:
    """The corpus behind --data, or the demo. `given` has the preparation flags that were set."""
    how = replace(Preparation() if data else preparing.DEMO, **given)
    if vectors and not os.path.isfile(vectors):
        raise UserError(f"{vectors} does not exist. Give --vectors a GloVe text file.")
    if data and is_prepared(data):
        ready = open_prepared(data)
        for name in given.keys() - {"features", "image_features", "images"}:
            if given[name] != ready.parts.get(name):
                was = f" with {ready.parts.get(name)}" if ready.parts.get(name) else ""
                raise UserError(
                    f"{data} is already prepared{was}, so --{name.replace('_', '-')} "
                    f"{given[name]} cannot apply. Drop it, or give --data the raw source."
                )
        # It may have come without its images.
        prefer_live &= bool(how.images) or os.path.isfile(ready.record(0)["image"])
    if how.features == "auto" and prefer_live:
        how = replace(how, features="live")
    corpus = preparing.prepare(data or preparing.demo_source(), None, how, device, captioned)
    if vectors:
        corpus.use_vectors(Path(vectors))
    say(preparing.summary(corpus))
    doubts.about_text(corpus)
    return corpus


def decoding_changes(captioner: Captioner) -> Fields:
    """The fields of its decoding that are not the defaults."""
    default = type(captioner.decoding)()
    return dict(vars(captioner.decoding).items() - vars(default).items())


def count_parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def train(
    captioner: Captioner,
    config: Config,
    corpus: Corpus,
    folder: Path,
    execution: runs.Execution,
    slow_hint: str = "",
    remember: bool = True,
    fresh: bool = False,
) -> None:
    """Train in `folder` from wherever it had got to. A finished run is left as it is.
    `remember` makes it the latest run, which `eval` and `caption` default to."""
    device = devices.choose_device(execution.device)
    corpus = corpus.with_train_size(config.train_size)
    decoding = decoding_changes(captioner)
    with runs.open_run(
        folder, captioner.name, config, corpus, execution, remember, fresh, decoding
    ) as run:
        if devices.rank() == 0:
            folders.record_digests(folder, digests(captioner, config, corpus))
        if run.finished:
            say(f"{folder} has finished, after {len(run.history)} epochs.")
            return
        if devices.rank() == 0:
            folders.keep_code(folder, [*_code_files(captioner), metrics.__file__])
        if (count := len(corpus.split("val"))) < 2:
            say(f"The val split is too small to validate on ({count}), so the last epoch is kept.")
        torch.manual_seed(config.seed)
        if run.checkpoint:
            model = _restore(captioner, run.checkpoint | {"config": asdict(config)}, folder)
            _check_parts(model, corpus)
        else:
            model = captioner.build(config, corpus)
        size = count_parameters(model) / 1e6
        verb = f"Resuming at step {run.step:,}" if run.checkpoint else "Training"
        words = len(model.fitted.words)
        say(f"{verb} in {folder}: {size:.1f}M parameters, {words:,} words, on {device}")
        run.slow_hint = slow_hint
        if device.type == "cpu":
            devices.keep_freed_memory()
        model.to(device)
        if len(trial := run.validation[: getattr(config, "batch_size", 0)]):
            captioner.predict(model, corpus, trial, captioner.decoding)  # to fail now, if at all
        captioner.train(model.train(), corpus, run)


def _check_parts(model: Model, corpus: Corpus) -> None:
    optional = not corpus.parts["resnet"] and not getattr(model, "needs_image", True)
    images = model.fitted.image_dim > 0 and not optional
    checkpoints.check_parts(
        model.parts, corpus.parts, corpus.info["name"], images, model.needs_vectors
    )


def corpus_for(
    model: Model, data: Path | None, given: Fields, parts: Parts, captioned: bool = True
) -> Corpus:
    """The corpus to evaluate on. A raw source is prepared with the model's own pretrained parts."""
    if not data and model.data and not (is_prepared(model.data) or model.data.is_file()):
        raise UserError(f"{model.data}, which this run was trained on, is gone. Give --data.")
    data = data or model.data or preparing.demo_source()  # shipped weights have no corpus
    if is_prepared(data):
        given = {name: value for name, value in given.items() if name != "spacy"}
    else:
        own = parts["resnet"] == OWN_FEATURES
        if own and "image_features" not in given:
            raise UserError(f"The model was trained with {OWN_FEATURES}. Give those of {data}.")
        names = ["spacy"] if own else ["spacy", "resnet", "image_size"]
        given = {name: parts.get(name) for name in names if parts.get(name)} | given
    vectors = parts["vectors"] if model.needs_vectors else ""
    # One split needs few of the features, so they are used if cached, but not cached for it.
    device = str(device_of(model))
    corpus = open_corpus(data, {"features": "live"} | given, device, vectors, captioned=captioned)
    if "features" not in given and corpus.folder and (corpus.folder / "features.npy").exists():
        corpus.features = open_prepared(corpus.folder).features
    return corpus


def predict(
    captioner: Captioner, model: Model, corpus: Corpus, indices: Indices, decoding: Any
) -> list[Caption]:
    """The captioner's own, once the corpus is seen to suit the model."""
    _check_parts(model, corpus)
    doubts.about_model(model, corpus)
    return captioner.predict(model, corpus, indices, decoding)


def evaluate(
    captioner: Captioner,
    model: Model,
    corpus: Corpus,
    split: str,
    decoding: Any,
    shuffle_images: bool = False,
    cased: bool = False,
    spacy: str = "",
) -> tuple[Scores, list[Caption]]:
    """The scores on a split, and the captions behind them."""
    indices = corpus.split(split)
    if len(indices) < 1 + shuffle_images:
        raise UserError(
            f"The {split} split of {corpus.info['name']} is too small to score ({len(indices)}). "
            "Choose another --split."
        )
    if shuffle_images and not model.fitted.image_dim:
        raise UserError("This model sees no images, so there are none to shuffle. Drop the flag.")
    shown = corpus.with_shuffled_images(indices) if shuffle_images else corpus
    captions = predict(captioner, model, shown, indices, decoding)
    doubts.about_scores(captions)
    references = [caption.reference for caption in captions]
    recogniser = spacy or model.parts["spacy"]
    if references != corpus.captions(indices):
        say("Entity scores are left out: templates have no names to compare.")
        recogniser = None
    return captioner.score(references, [c.caption for c in captions], cased, recogniser), captions


def write_predictions(path: Path, corpus: Corpus, split: str, captions: list[Caption]) -> None:
    """In the form that metrics.py reads."""
    with replacing(path) as file:
        for index, one in zip(corpus.split(split), captions, strict=True):
            row = {"id": corpus.record(index)["id"], "caption": one.reference}
            row |= {"generation": one.caption, "template": one.template}
            file.write(json_line(row))


def results(
    captioner: Captioner, folder: Path, corpus: Corpus, device: str
) -> tuple[Scores, list[Caption]]:
    """A finished run's test scores and first few captions. They are kept until the best model,
    the code or the features change."""
    path = folder / "results.json"
    best = checkpoints.find(folder, captioner.name).stat()
    model = load(captioner, folder, device)
    made_by = digests(captioner, model.config, corpus), code_digest(metrics.__file__)
    stamp = [best.st_size, best.st_mtime_ns, *made_by]
    try:
        stored = json.loads(path.read_bytes())
        if stored["checkpoint"] == stamp:
            return stored["scores"], [Caption(*example) for example in stored["examples"]]
    except (OSError, ValueError, KeyError, TypeError):
        pass  # not there yet, or spoilt: either way it can be worked out again
    decoding = data.decoding_for(model, captioner.decoding, {})
    scores, captions = evaluate(captioner, model, corpus, "test", decoding)
    write_predictions(folder / "test.jsonl", corpus, "test", captions)
    examples = [caption[:4] for caption in captions[:3]]
    write_json(path, {"checkpoint": stamp, "scores": scores, "examples": examples})
    return scores, captions[:3]


def _is_a_file(article: str) -> bool:
    """Even one that is missing: nobody wants a caption for the words "story.txt"."""
    return os.path.isfile(article) or (names_a_file(article) and len(article.split()) < 5)


def one_sample(
    model: Model,
    article: StrPath,
    image: Photo | None,
    headline: str = "",
    moved: TextFields | None = None,
    image_features: StrPath | None = None,
) -> Corpus:
    """`preparing.prepare_one`, checked against what the model was trained on."""
    own = model.parts["resnet"] == OWN_FEATURES
    if not model.fitted.image_dim:
        if image or image_features:
            say("This model was trained without images, so the image is ignored.")
        image = image_features = None
    elif own and not image_features:
        raise UserError(f"This model was trained with {OWN_FEATURES}. Give the image's.")
    elif not image and not image_features and getattr(model, "needs_image", True):
        raise UserError("This model was trained with images. Give --image.")
    parts = model.parts | (moved or {})
    if not model.needs_vectors:
        parts["vectors"] = ""
    if isinstance(article, Path) or _is_a_file(article):
        article = read_article(Path(article))
    else:
        article = story_of(article, "The article")
    corpus = preparing.prepare_one(
        tidy(article), None if image_features else image, parts, headline
    )
    if image_features:
        corpus.features = features.read_own(image_features).astype("float16")
        corpus.info["name"] = image_features
        features.describe_own(corpus.parts, corpus.features)
    _check_parts(model, corpus)
    doubts.about_text(corpus)
    doubts.about_model(model, corpus)
    return corpus


def caption(
    predict: Callable[..., list[Caption]],
    default: Any,
    explainer: Any,
    model: Model,
    article: StrPath,
    image: Photo | None = None,
    *,
    headline: str = "",
    explain: StrPath | None = None,
    moved: TextFields | None = None,
    image_features: StrPath | None = None,
    **decoding: Any,
) -> Caption:
    """As `goodnews.caption`. The first three arguments are the model's `predict`, its default
    Decoding, and what makes its attention page, or None."""
    if explain and not explainer:
        raise UserError(f"Cannot write the explanation to {explain}. This model has no such page.")
    corpus = one_sample(model, article, image, headline, moved, image_features)
    [result] = predict(model, corpus, np.array([0]), data.decoding_for(model, default, decoding))
    if explain:
        write_explanation(explain, explainer(model, corpus, result), image)
    return result


def write_explanation(path: StrPath, explanation: Explanation, image: Photo | None) -> None:
    path = Path(path)
    if path.suffix.lower() not in _DRAW:
        raise UserError(f"Cannot write the explanation to {path}. Name an .html or a .png file.")
    if isinstance(image, StrPath) and same_file(path, image):
        raise UserError(f"{path} is the photo itself. Give --explain another name.")
    check_ours(path, "--explain", b'Software\0news-captioning|"application/json" id="steps"')
    with replacing(path) as file:
        file.write(_DRAW[path.suffix.lower()](explanation))
