"""The corpus that suits a model: prepared with the model's own pretrained parts."""

import os
from pathlib import Path
from typing import cast

import data
from data import Corpus, Parts
from support.base.aliases import Fields, StrPath, TextFields
from support.base.devices import device_of
from support.base.messages import UserError, say
from support.reading.demo import demo_source
from support.reading.preparation import OWN_FEATURES, Preparation
from support.reading.stats import summary
from support.reading.stored import is_prepared
from support.runs.cautions import warn_about_text
from support.runs.contract import Captioner, Model
from support.runs.descriptions import with_stored_features
from support.runs.origins import Origin, origin_of


def without_features(source: object, options: Fields, with_images: bool) -> Fields:
    """The keywords with which data.prepare computes no image features yet."""
    Preparation(**options)  # which checks them
    options = options | {"features": "live", "device": "cpu"}
    if source and not with_images:
        options["resnet"] = ""  # so that neither the images nor a ResNet is needed
    return options


def own_folder(origin: Origin) -> Path:
    if origin.data and not os.path.exists(origin.data):
        raise UserError(f"{origin.data}, which this run was trained on, is gone. Give --data.")
    return Path(origin.data or demo_source())  # shipped weights have no corpus


def parts_of(model: Model, moved: TextFields | None) -> Parts:
    return cast(Parts, origin_of(model).parts | (moved or {}))


def own_parts(parts: Parts, source: object) -> Fields:
    """The options that give a raw source the pretrained parts that a model was trained with."""
    if not isinstance(source, str | Path) or is_prepared(Path(source)):
        return {}
    has_resnet = parts["resnet"] not in ("", OWN_FEATURES)
    names = ["spacy", "resnet", "image_size"] if has_resnet else ["spacy"]
    return {name: parts.get(name) for name in names} | ({} if parts["resnet"] else {"resnet": ""})


def corpus_for(
    captioner: Captioner,
    model: Model,
    source: StrPath | None,
    preparation: Fields,
    moved: TextFields | None = None,
) -> Corpus:
    """The corpus to caption. A raw source is prepared with the model's own pretrained parts."""
    parts = parts_of(model, moved)
    with_images = model.fitted.image_dim > 0
    source = source or own_folder(origin_of(model))
    options = own_parts(parts, source) | preparation
    if is_prepared(Path(source)):
        options.pop("spacy", None)
    elif with_images and parts["resnet"] == OWN_FEATURES and "image_features" not in options:
        raise UserError(f"The model was trained with {OWN_FEATURES}. Give those of {source}.")
    corpus = data.prepare(source, **without_features(source, options, with_images))
    warn_about_text(corpus)
    if captioner.needs_vectors and parts["vectors"]:
        corpus = data.with_vectors(corpus, Path(parts["vectors"]))
    if skipped := summary(corpus).partition("\n")[2]:  # its splits may not be the ones used
        say(skipped)
    features = preparation.get("features", "auto") if with_images else "live"
    if features == "auto":  # one split needs few of them, so no cache is made for it
        return with_stored_features(corpus)
    return corpus if features == "live" else data.with_cached_features(corpus, device_of(model))


def _encoder(parts: Parts) -> str:
    if parts["resnet"] == OWN_FEATURES:
        return f"{OWN_FEATURES} of shape {parts['resnet_id']}"
    return f"{parts['resnet']} at {parts['image_size']} pixels ({parts['image_dim']} channels)"


def check_parts(captioner: Captioner, model: Model, corpus: Corpus) -> None:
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
