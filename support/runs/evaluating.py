"""`eval`: captioning a split, and scoring the captions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import data
import metrics
from data import Caption, Corpus, Indices
from support.base.aliases import Fields, StrPath, TextFields
from support.base.files import json_line, replacing, stored_json, write_json
from support.base.flags import Options, share_out
from support.base.messages import UserError, say
from support.base.sheets import as_csv
from support.reading.demo import SIGN_OFF
from support.reading.layouts import SPLITS
from support.reading.preparation import Preparation
from support.reading.stored import is_prepared
from support.runs.cautions import some_articles, warn_about_scores
from support.runs.checkpoints import find_checkpoint
from support.runs.contract import Captioner, Model
from support.runs.corpora import check_parts, corpus_for, parts_of
from support.runs.descriptions import code_digests, corpus_digests
from support.runs.fingerprints import new_samples
from support.runs.jobs import decoding_for
from support.runs.origins import origin_of, trained_on
from support.showing.errors import find_causes


class Evaluation(NamedTuple):
    corpus: Corpus
    split: str
    indices: Indices  # the samples of that split which were scored
    captions: list[Caption]
    scores: Fields
    causes: Sequence[Any] = ()  # for each sample, what became of its reference's entities


def evaluate_source(
    captioner: Captioner,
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
    corpus = corpus_for(captioner, model, source, preparation, moved)
    known = None if split in ("train", "all") else trained_on(model, corpus)
    split = split or default_split(source, corpus)
    indices = samples_to_score(corpus, split, known, at_least=1 + shuffle_images)
    if shuffle_images:
        corpus = corpus.with_shuffled_images(indices)
    captions = write_captions(captioner, model, corpus, indices, how, workers)
    spacy = preparation.get("spacy") or parts_of(model, moved)["spacy"]
    scores = score_captions(corpus, indices, captions, spacy, cased, protocol)
    if left_out := len(corpus.split(split)) - len(indices):
        scores["n_trained_on"] = left_out
    result = Evaluation(corpus, split, indices, captions, scores)
    if not errors:
        return result
    reads = captioner.reads(model, corpus, indices) if captioner.reads else None
    return with_causes(result, spacy, reads, protocol)


def with_causes(
    result: Evaluation, spacy: str, reads: Sequence[str] | None, protocol: str
) -> Evaluation:
    corpus, _, indices, captions, scores, _ = result
    causes, totals = find_causes(corpus, indices, captions, spacy, reads, protocol)
    return result._replace(scores=scores | totals, causes=causes)


def default_split(source: StrPath | None, corpus: Corpus) -> str:
    """A file that gives no splits is a test set."""
    is_raw = source and not is_prepared(Path(source))
    return "all" if is_raw and not corpus.info["gives_splits"] else "test"


def samples_to_score(
    corpus: Corpus, split: str, known: Tensor | None = None, at_least: int = 1
) -> Indices:
    """The split's samples, less those with the `known` fingerprints of training samples."""
    if split not in (*SPLITS, "all"):
        raise UserError(f"There is no split {split}. Choose from {', '.join(SPLITS)}, all.")
    every = corpus.split(split)
    indices = every if known is None else new_samples(corpus, every, known)
    if len(indices) < at_least <= len(every):
        raise UserError(
            f"Too few of these samples of {corpus.title} are new to the model ({len(indices)}). "
            "Give other --data, or --split all to score those that it was trained on."
        )
    if len(indices) < at_least:
        raise UserError(
            f"The {split} split of {corpus.title} is too small to score ({len(indices)}). "
            "Choose another --split."
        )
    return indices


def write_captions(
    captioner: Captioner,
    model: Model,
    corpus: Corpus,
    indices: Indices,
    decoding: Options,
    workers: int = -1,
) -> list[Caption]:
    """The captioner's own `predict`, once the corpus is seen to suit the model."""
    check_parts(captioner, model, corpus)
    if origin_of(model).synthetic and SIGN_OFF not in some_articles(corpus):
        say("Warning: this model knows only the synthetic demo, so it garbles other text.")
    if captioner.reads_headline(model) and not corpus.lengths("headline")[indices].any():
        say("This model reads headlines, and was given none. It writes better captions with one.")
    model.eval()
    if workers >= 0:
        corpus = replace(corpus, loader=data.loader_for(model, corpus, workers))
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(model.config.seed)  # so that a temperature gives the same captions again
        return captioner.predict(model, corpus, indices, decoding)


def score_captions(
    corpus: Corpus,
    indices: Indices,
    captions: list[Caption],
    spacy: str | None,
    cased: bool = False,
    protocol: str = "ours",
) -> Fields:
    warn_about_scores(captions)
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
    with_image: bool = False,
) -> None:
    """In the form that metrics.py reads: JSON Lines, or CSV if the file is named so."""
    rows = []
    for number, (record, one) in enumerate(zip(map(corpus.record, indices), captions, strict=True)):
        row: Fields = {"id": record["id"], "caption": one.reference, "generation": one.caption}
        row |= {"template": one.template} | ({"image": record["image"]} if with_image else {})
        rows.append(row | ({"causes": causes[number]} if causes else {}))
    with replacing(path) as file:
        if path.suffix.lower() == ".csv":
            file.write(as_csv(rows, list(rows[0])).encode("utf-8-sig", "replace"))
        else:
            file.writelines(map(json_line, rows))


def stored_results(
    captioner: Captioner, folder: Path, corpus: Corpus, device: str = "auto"
) -> Evaluation:
    """A finished run's test scores and its first few captions. They are stored, and used again
    until the best weights, the code or the corpus change."""
    best = find_checkpoint(folder, captioner).stat()
    model = captioner.load(folder, device)
    decoding = decoding_for(captioner, origin_of(model).decoding)
    with_features = model.config.image and corpus.features is not None
    digests = code_digests(captioner) | corpus_digests(corpus, with_features)
    stamp = [best.st_size, best.st_mtime_ns, digests]
    indices = samples_to_score(corpus, "test", trained_on(model, corpus))
    stored = stored_json(folder / "results.json")
    if isinstance(stored, dict) and stored.get("checkpoint") == stamp:
        examples = [Caption(*example) for example in stored["examples"]]
        return Evaluation(corpus, "test", indices, examples, stored["scores"])
    captions = write_captions(captioner, model, corpus, indices, decoding)
    scores = score_captions(corpus, indices, captions, corpus.parts["spacy"])
    write_predictions(folder / "test.jsonl", corpus, indices, captions)
    results = {"checkpoint": stamp, "scores": scores, "examples": [c[:4] for c in captions[:3]]}
    write_json(folder / "results.json", results)
    return Evaluation(corpus, "test", indices, captions[:3], scores)
