"""What each command does with its flags, and what it prints."""

import argparse
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import data
import metrics
from data import Caption, Corpus, Indices
from support.base.aliases import Fields, TextFields
from support.base.files import check_ours
from support.base.flags import given
from support.base.messages import UserError, printable, quoted, say
from support.reading.preparation import OWN_FEATURES, Preparation
from support.runs.captioning import repeated
from support.runs.checkpoints import find_checkpoint
from support.runs.contract import Captioner, Model, config_class
from support.runs.corpora import corpus_for
from support.runs.descriptions import changed, code_digests, corpus_digests
from support.runs.evaluating import (
    Evaluation,
    evaluate_source,
    stored_results,
    write_captions,
    write_predictions,
)
from support.runs.jobs import Execution, decoding_for
from support.runs.origins import origin_of
from support.showing import gallery
from support.showing.errors import format_causes


def _moved(args: argparse.Namespace) -> TextFields:
    return {name: path for name in ("resnet", "spacy", "vectors") if (path := getattr(args, name))}


def _workers(args: argparse.Namespace) -> int:
    return Execution(**given(args, Execution)).workers


def _decoding_flags(captioner: Captioner, args: argparse.Namespace) -> Fields:
    return given(args, captioner.decoding) | {"decoding": args.decoding}


def train_settings(captioner: Captioner, args: argparse.Namespace) -> Fields:
    settings = given(args, config_class(captioner), Execution, Preparation)
    for name in ("preset", "out", "init", "fresh", "resume", "vectors"):
        settings[name] = getattr(args, name)
    return settings | _decoding_flags(captioner, args)


def check_outputs(args: argparse.Namespace) -> None:
    """Refuse a bad --predictions or --gallery before the slow work."""
    if args.gallery:
        gallery.check(args.gallery)
    if args.predictions:
        if re.search(r"\.(tsv|xlsx?|parquet|gz|html?)$", args.predictions.name, re.I):
            raise UserError(f"Cannot write {args.predictions}. Name a .jsonl or a .csv file.")
        mark = rb'^({"id": .*"generation": .*"template": |...id,caption,generation,template)'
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
        with_image = args.command == "caption"
        write_predictions(args.predictions, corpus, indices, captions, causes, with_image)
    if args.gallery:
        run = args.run.parent.name if "run" in args else ""  # not its path, as pages are shared
        title = f"{run or 'Captions'} on {corpus.title}, {split}"
        spacy = args.spacy or corpus.parts["spacy"]
        gallery.write(args.gallery, title, corpus, indices, captions, spacy, causes)


def _heading(result: Evaluation, own: Corpus | None) -> str:
    """A report's first line. Given splits may put one article on both sides, so it counts those."""
    corpus, split, indices, *_ = result
    which = "every sample" if split == "all" else f"{split} split"
    if len(indices) < len(corpus.split(split)):
        which += " less those trained on"
    noun = "caption" if len(indices) == 1 else "captions"
    line = f"{printable(corpus.title)}, {which}, {len(indices):,} {noun}"
    if own and split != "train":
        seen = set(own.stories(own.split("train")))
        if shared := sum(story in seen for story in corpus.stories(indices)):
            line += f", of which {shared:,} share their article with a training sample"
    return line


def print_report(result: Evaluation, own: Corpus | None, as_json: bool) -> None:
    """`own` is the corpus that the model was trained on, if that is at hand."""
    if as_json:
        say(_heading(result, own))
        return print(json.dumps(result.scores))
    print(_heading(result, own), metrics.format_scores(result.scores), sep="\n")
    for caption in result.captions[:3]:
        print(f"\nreference  {caption.reference}\ngenerated  {caption.caption}")
    if result.causes:
        print(f"\n{format_causes(result.scores)}")


def print_evaluation(args: argparse.Namespace, result: Evaluation, own: Corpus | None) -> None:
    corpus, split, indices, captions, _, causes = result
    write_outputs(args, corpus, indices, captions, split, causes)
    print_report(result, own, args.json)


def print_results(
    captioner: Captioner, folder: Path, corpus: Corpus, args: argparse.Namespace
) -> None:
    if os.environ.get("RANK", "0") != "0":  # under torchrun, only the first process reports
        return
    if not len(corpus.split("test")):
        say("The test split is empty, so nothing is scored. Try `eval --split val`.")
        return print(json.dumps({"n": 0}) if args.json else folder)
    result = stored_results(captioner, folder, corpus, args.device or "auto")
    print_report(result, corpus, args.json)


def _caption_fields(result: Caption) -> Fields:
    return {name: getattr(result, name) for name in ("caption", "template", "entities")}


def _caption_article(captioner: Captioner, model: Model, args: argparse.Namespace) -> None:
    if args.predictions or args.gallery or args.images:
        raise UserError("--predictions, --gallery and --images are for a table. Give --data.")
    results = captioner.caption(
        model,
        args.article,
        args.image,
        headline=args.headline,
        samples=args.samples or 1,
        explain=args.explain,
        moved=_moved(args),
        image_features=args.image_features,
        **_decoding_flags(captioner, args),
    )
    rows = [_caption_fields(result) for result in results]
    fields = rows[0] | ({"captions": rows} if args.samples else {})
    print(json.dumps(fields) if args.json else "\n".join(row["caption"] for row in rows))


def _caption_table(captioner: Captioner, model: Model, args: argparse.Namespace) -> None:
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
    indices = repeated(indices, args.samples, how)
    captions = write_captions(captioner, model, corpus, indices, how, _workers(args))
    write_outputs(args, corpus, indices, captions, "all")
    rows = [
        {"id": record["id"], "image": record["image"]} | _caption_fields(one)
        for record, one in zip(map(corpus.record, indices), captions, strict=True)
    ]
    text = "\n".join(f"{printable(row['id'])}\t{row['caption']}" for row in rows)
    print(json.dumps({"captions": rows}) if args.json else text)


def use_model(captioner: Captioner, args: argparse.Namespace) -> None:
    """`eval` and `caption`."""
    check_outputs(args)
    decoding_for(captioner, {}, **_decoding_flags(captioner, args))  # to check it now
    args.run = find_checkpoint(args.run, captioner)
    model = captioner.load(args.run, args.device or "auto")
    say(f"Loaded {args.run}")
    if files := changed(args.run.parent, code_digests(captioner)):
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
