"""`caption`: a new article and its photo, as a corpus of one sample."""

import os
from pathlib import Path

import numpy as np

from data import (
    SAMPLE,
    Corpus,
    Indices,
    Parts,
    annotate,
    describe_parts,
    spacy_vectors,
    with_vectors,
)
from support.base.aliases import StrPath, TextFields
from support.base.files import json_line
from support.base.messages import UserError, say
from support.base.spacy_pipelines import load_spacy
from support.reading.articles import BYLINE, MAX_ARTICLE, names_a_file, read_article, story_of
from support.reading.cleaning import clean
from support.reading.layouts import SPLITS
from support.reading.own_features import describe_own_features, read_own_features
from support.reading.photos import Photo, open_image
from support.reading.preparation import OWN_FEATURES
from support.runs.cautions import warn_about_text
from support.runs.contract import Captioner, Model
from support.runs.corpora import parts_of


def repeated(indices: Indices, samples: int, decoding: object) -> Indices:
    """Each index, once for each of the --samples."""
    if not 0 <= samples <= 1000 or (samples > 1 and not getattr(decoding, "temperature", 0)):
        raise UserError(f"--samples is {samples}. Give 1 to 1000, and a --temperature above 0.")
    return indices.repeat(max(1, samples))


def new_sample(
    captioner: Captioner,
    model: Model,
    article: StrPath,
    image: Photo | None,
    headline: str = "",
    moved: TextFields | None = None,
    image_features: StrPath | None = None,
) -> Corpus:
    """A corpus of one new article, prepared with the model's own pretrained parts."""
    parts = parts_of(model, moved)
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
    corpus = prepare_one(text, None if image_features else image, parts, headline)
    if image_features:
        corpus.features = read_own_features(image_features, one_image=True).astype("float16")
        corpus.info["name"] = image_features
        describe_own_features(corpus.parts, corpus.features)
    warn_about_text(corpus)
    return corpus


def prepare_one(article: str, image: Photo | None, parts: Parts, headline: str = "") -> Corpus:
    """A corpus of one new article, cleaned and annotated as in training, with an empty caption."""
    if len(article) > MAX_ARTICLE:
        raise UserError(f"The article is over {MAX_ARTICLE:,} characters. Shorten it.")
    if byline := BYLINE.match(article):  # the reporter would be the story's first PERSON
        say(f"The byline is left out: {byline[0].strip()}")
        article = article[byline.end() :]
    if not (article := clean(article)):
        raise UserError("The article is blank. Give one with some text.")
    if image:
        open_image(image)  # a bad file is reported before the slow loading below
    lexicon, texts = annotate([article, clean(headline)], parts["spacy"])
    record = json_line({"id": "", "caption": "", "image": ""})
    ends = np.cumsum([len(text) for text in texts])
    sample = (0, 0), (0, ends[0]), ends, (0, len(record)), SPLITS.index("test"), 0
    corpus = Corpus(
        lexicon=lexicon,
        vectors=spacy_vectors(load_spacy(parts["spacy"]), lexicon),
        tokens=np.concatenate(texts),
        samples=np.array([sample], SAMPLE),
        records=np.frombuffer(record, np.uint8),
        parts=describe_parts(parts["spacy"], parts["resnet"] if image else "", parts["image_size"]),
        info={"name": "the article", "synthetic": False},
        new_photo=image or "",
    )
    return with_vectors(corpus, Path(parts["vectors"])) if parts["vectors"] else corpus
