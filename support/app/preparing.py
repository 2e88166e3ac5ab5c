"""From a raw source to a Corpus, through a cache that is keyed by all that went into it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from torch import Tensor

import data
import metrics
from data import FORMAT, Indices, Parts, Photo, Text, describe_parts, digest
from metrics import StrPath, UserError, cache_folder, say
from support import released
from support.app.annotating import write_prepared
from support.corpus import cleaning, demo, features
from support.corpus.articles import MAX_ARTICLE
from support.corpus.columns import Columns
from support.corpus.images import open_image
from support.corpus.layouts import find_tables
from support.corpus.prepared import OWN_FEATURES, Corpus, Preparation, is_prepared, open_prepared
from support.corpus.readers import Record, find_source, read_records
from support.corpus.shards import survey
from support.files import code_digest, file_digest, is_taken, locked_unless_done
from support.training.devices import choose_device

DEMO = Preparation(resnet="resnet18", image_size=demo.PICTURE)
_EDITED = "The code that cleans, annotates, splits or samples a corpus, or its images, has changed"


def _code() -> str:
    """A digest of the code whose results a prepared folder keeps."""
    kept = """annotate article_groups assign_splits spacy_vectors upright_rgb crop image_features
        sampling_problem balance_sources"""
    ours = code_digest(data.__file__, kept.split()), code_digest(metrics.__file__, ["load_spacy"])
    code = digest(ours, data.TAGS, code_digest(cleaning.__file__))
    return released.SAME_CODE.get(code, code)


def _is_stale(corpus: Corpus) -> bool:
    return corpus.info.get("code", released.FIRST_CODE) != _code()


def _absolute(name: str) -> str:
    """A file's name must hold from any working directory; a model's name stays as it is."""
    is_local = os.path.isfile(name) or os.path.isfile(f"{name}/config.cfg")
    return str(Path(name).resolve()) if is_local else name


def _content(name: str) -> object:
    path = Path(name)
    if not path.is_absolute():
        return name
    return [file_digest(file) for file in sorted([path, *path.rglob("*")]) if file.is_file()]


def demo_source() -> Path:
    """The demo corpus, generated on first use."""
    folder = cache_folder("data") / f"demo-source-{file_digest(Path(demo.__file__))}"
    with locked_unless_done(folder, folder.exists()):
        if not folder.exists():
            demo.write_demo(folder)
    return folder


def prepare_text(
    source: Path,
    out: Path | None,
    how: Preparation,
    clean: Callable[[str], str],
    annotate: Callable[..., tuple[list[str], list[Text]]],
    captioned: bool = True,
) -> Corpus:
    """Everything but the ResNet's features, in `out` or else in the cache. Done work is reused."""
    how = replace(how, resnet=_absolute(how.resnet), spacy=_absolute(how.spacy))
    columns = Columns(how.columns, captioned)

    def records(limit: int = how.limit) -> Iterator[Record]:
        every = read_records(source, Path(how.images) if how.images else None, captioned, columns)
        for record in islice(every, limit or None):
            if how.image_features:  # the photo is not read, but is noted for the gallery
                record = record._replace(image="", detail=record.detail or record.image)
            yield record

    seen = survey(records())
    if not seen.records:
        raise UserError(f"{find_source(source)} has no records. Check that it was copied whole.")
    if not seen.synthetic:
        say(columns.report(source, seen.has_images or bool(how.image_features)))
    resnet = how.resnet if seen.has_images else ""
    key = digest(
        FORMAT, seen.digest, _content(how.spacy), resnet and (_content(resnet), how.image_size)
    )
    if how.sampling != "all":
        key = digest(key, how.sampling)
    if not captioned:
        key = digest(key, "captions and images may be blank")
    own = None
    if how.image_features:
        if len(find_tables(source)) > 1:
            raise UserError(
                f"{source} has several tables, so the order of {how.image_features}'s rows is "
                "unclear. Join them into one table with a 'split' column, in that order."
            )
        own = features.read_own(how.image_features, sum(1 for _ in records(limit=0)))
        key = digest(key, file_digest(Path(how.image_features)))
    name = source.resolve().name if source.is_dir() else source.name.split(".")[0] or "data"
    name = "demo" if seen.synthetic else name
    if not out:  # The images' paths are in the cache's key because live features read from them.
        out = cache_folder("data") / f"prepared-{digest(key, seen.paths)}"
        if is_prepared(out) and _is_stale(open_prepared(out)):
            out = out.with_name(f"{out.name}-{_code()}")
            if not is_prepared(out):
                say(f"{_EDITED} since {source} was prepared, so it is prepared again.")
    out = out.resolve()
    with locked_unless_done(out, is_prepared(out)):
        if not is_prepared(out):
            if is_taken(out):
                raise UserError(f"{out} exists and is no prepared folder. Choose another --out.")
            say(f"Preparing {seen.records:,} records of {source} in {out}")
            cleaned = (
                record._replace(
                    caption=" ".join(clean(record.caption).split()),
                    article=clean(record.article),
                    headline=clean(record.headline),
                )
                for record in records()
            )
            with_spacy = partial(annotate, spacy=how.spacy)
            parts = describe_parts(how.spacy, resnet, how.image_size)
            info = {"name": name, "digest": key, "code": _code()}
            sample = how.sampling == "visualnews"
            write_prepared(
                out, source, cleaned, seen, with_spacy, parts, info, sample, own, captioned
            )
    corpus = open_prepared(out)
    if corpus.info["digest"] != key:
        raise UserError(
            f"{out} was prepared from other data or with other options. "
            "Choose another --out, or delete it."
        )
    if how.images and seen.has_images and not os.path.isfile(corpus.record(0)["image"]):
        corpus.find_images(how.images)
    corpus.info["name"] = name  # the cache may know the same content by another name
    return corpus


def prepare(
    source: StrPath,
    out: StrPath | None = None,
    how: Preparation | None = None,
    device: str = "auto",
    captioned: bool = True,
) -> Corpus:
    """Open a prepared folder, or prepare a raw source in `out` or else in the cache.
    Unless it is `captioned`, records without a caption are kept."""
    source = Path(source)
    how = how or Preparation()
    hardware = choose_device(device)
    if not is_prepared(source):
        corpus = prepare_text(
            source, Path(out) if out else None, how, cleaning.clean, data.annotate, captioned
        )
    elif how.image_features:
        raise UserError(f"{source} is prepared already. Give --image-features with its raw source.")
    elif out and Path(out).resolve() != source.resolve():
        raise UserError(f"{source} is prepared already. Copy it to {out}, or drop --out.")
    else:
        corpus = open_prepared(source)
        if how.images:
            corpus.find_images(how.images)
    corpus._device = hardware
    if _is_stale(corpus):
        say(f"Warning: {_EDITED} since {corpus.folder} was prepared. Prepare it again.")
    if how.features == "live" and corpus.parts["resnet"] != OWN_FEATURES:
        corpus.features = None
    elif corpus.parts["resnet"] and corpus.features is None:

        def compute(batches: list[Indices]) -> Iterator[Tensor]:
            return (batch.image for batch in data.batches_of(corpus, batches, None, hardware))

        corpus.features = features.cache_features(corpus, compute)
    return corpus


def prepare_one(article: str, image: Photo | None, parts: Parts, headline: str = "") -> Corpus:
    """A corpus of one new article, through the same steps and pretrained `parts` as in training."""
    if len(article) > MAX_ARTICLE:
        raise UserError(f"The article is over {MAX_ARTICLE:,} characters. Shorten it.")
    if not (article := cleaning.clean(article)):
        raise UserError("The article is blank. Give one with some text.")
    if image:
        open_image(image)  # a bad file is reported before the slow loading below
    found = describe_parts(parts["spacy"], parts["resnet"] if image else "", parts["image_size"])
    path = str(image) if isinstance(image, StrPath) else ""
    record = {"id": "", "caption": "", "image": path, "split": "test"}
    record |= {"article": article, "headline": cleaning.clean(headline)}
    corpus = Corpus(**vars(data.make_corpus([record], found, "the article")))
    corpus.new_photo = path or image or ""
    if parts["vectors"]:
        corpus.use_vectors(Path(parts["vectors"]))
    return corpus


def summary(corpus: Corpus) -> str:
    splits = ", ".join(f"{count:,} {name}" for name, count in corpus.info["splits"].items())
    kind = "" if corpus.parts["resnet"] else " (text only)"
    text = f"{corpus.title}{kind}: {len(corpus.samples):,} samples ({splits})"
    if skipped := corpus.info["skipped"]:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in skipped.items())
        text += f"\nSkipped {reasons}. Each is listed in {corpus.folder}{os.sep}skipped.jsonl"
    return text
