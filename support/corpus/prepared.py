"""The prepared folder: annotated text and image features, memory-mapped. See docs/data.md."""

import copy
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from support import options
from support.console import UserError, progress
from support.corpus import pretrained
from support.corpus.images import Photo
from support.corpus.readers import SPLITS
from support.options import option

FORMAT = 1
# A text is an array of tokens. `word` indexes the corpus's lexicon. `tag` is 0 outside an entity,
# else 1 + its place in data.TAGS. The flags: begins an entity, begins a sentence, a space follows.
TOKEN = np.dtype(
    [("word", "<i4"), ("tag", "u1"), ("entity", "?"), ("sentence", "?"), ("space", "?")]
)
# A sample is three (start, end) spans of tokens.npy and one of the bytes of records.jsonl.
SAMPLE = np.dtype(
    [(name, "<i8", 2) for name in ("caption", "article", "headline", "record")]
    + [("split", "u1"), ("source", "<i4")]
)
Text = np.ndarray
OWN_FEATURES = "--image-features"


@dataclass(frozen=True)
class Preparation(options.Checked):
    """How a raw source becomes a prepared folder."""

    images: str = option("", "the folder of images, if it is not beside the source")
    resnet: str = option("resnet152", "a torchvision ResNet, or a file of its weights")
    spacy: str = option(pretrained.SPACY, "a spaCy pipeline, or its folder")
    limit: int = option(0, "read only the first N records; 0 reads all", low=0)
    sampling: str = option(
        "all",
        "visualnews keeps, as that paper does, captions of 5 to 31 words, images of 180 pixels "
        "or more, and equal numbers from each source",
        choices=("all", "visualnews"),
    )
    image_size: int = option(224, "side of the crop that the ResNet sees", low=32, high=1024)
    features: str = option(
        "auto",
        "keep image features on disk, or run the ResNet while training, with a random crop; "
        "auto is cached, except for the paper preset on a GPU",
        choices=("auto", "cached", "live"),
    )
    image_features: str = option(
        "", "a .npy file of your own encoder's features, (K, C) or (C) for each record"
    )
    _: KW_ONLY
    columns: Sequence[str] = option((), "a table's own names, as in article=body image=photo")


class Parts(TypedDict):
    """The pretrained parts behind a corpus or a model. An id is a fingerprint of the numbers."""

    spacy: str
    vectors: str  # a GloVe text file; empty for spaCy's own
    vectors_id: str
    resnet: str  # empty without images, and the sizes below are then 0; or OWN_FEATURES
    resnet_id: str  # for OWN_FEATURES, their shape: "K x C"
    image_size: int
    image_dim: int


def describe_parts(spacy: str, resnet: str, image_size: int) -> Parts:
    """Load the pretrained parts and fingerprint them. An empty `resnet` means no images."""
    vectors = pretrained.spacy_vectors(pretrained.load_spacy(spacy), ["the", "news", "Paris"])
    parts = Parts(
        spacy=spacy,
        vectors="",
        vectors_id=pretrained.fingerprint(vectors),
        resnet=resnet,
        resnet_id="",
        image_size=0,
        image_dim=0,
    )
    if resnet:
        parts["resnet_id"], parts["image_dim"] = pretrained.describe_resnet(resnet)
        parts["image_size"] = image_size
    return parts


@dataclass
class Corpus:
    """Samples ready for either model. Only the lexicon is in memory."""

    lexicon: list[str]  # every distinct word of the corpus
    vectors: np.ndarray  # (words, D): GloVe, zeros for a word it lacks
    tokens: Text
    samples: np.ndarray  # of SAMPLE
    records: np.ndarray  # the bytes of records.jsonl
    parts: Parts
    info: dict[str, Any]  # corpus.json
    features: np.ndarray | None = None  # (samples, K, C) in float16; None if live or text-only
    folder: Path | None = None
    image_of: np.ndarray | None = None  # whose image each sample gets, when they are shuffled
    new_photo: Photo = ""  # that of a single new sample
    _images_moved: tuple[int, str] | None = None  # each path's folders to drop, and the new one

    @property
    def title(self) -> str:
        """The name to print beside a score."""
        return self.info["name"] + " (synthetic)" * self.info["synthetic"]

    def text(self, index: int, field: str) -> Text:
        """A sample's caption, article or headline."""
        start, end = self.samples[field][index]
        return self.tokens[start:end]

    def record(self, index: int) -> dict[str, str]:
        """A sample's id, caption, image, article_id and source, as strings."""
        start, end = self.samples["record"][index]
        record = json.loads(self.records[start:end].tobytes())
        if self._images_moved:
            depth, folder = self._images_moved
            record["image"] = os.path.join(folder, *re.split(r"[/\\]", record["image"])[depth:])
        return record

    def find_images(self, folder: str) -> None:
        """Look for the photos in the folder that they have moved to."""
        some = np.linspace(0, len(self.samples) - 1, 50).astype(int)
        self._images_moved = None
        first = self.record(0)["image"]
        for depth in range(1, len(re.split(r"[/\\]", first))):
            self._images_moved = depth, os.path.abspath(folder)
            if all(os.path.isfile(self.record(index)["image"]) for index in some):
                return
        raise UserError(f"{folder} lacks images such as {first or 'any'}. Check --images.")

    def photo(self, index: int) -> Photo:
        """What `open_image` takes, or '' if the sample has none."""
        return self.new_photo or self.record(index)["image"]

    def captions(self, indices: np.ndarray) -> list[str]:
        """The references: whole, and never mapped to a vocabulary."""
        return [self.record(index)["caption"] for index in indices]

    def split(self, name: str) -> np.ndarray:
        if name == "all":
            return np.arange(len(self.samples))
        return np.flatnonzero(self.samples["split"] == SPLITS.index(name))

    def sources(self) -> dict[str, np.ndarray]:
        """The samples of each outlet that has any."""
        numbers = self.samples["source"]
        return {self.info["sources"][n]: np.flatnonzero(numbers == n) for n in np.unique(numbers)}

    def lengths(self, field: str) -> np.ndarray:
        return np.diff(self.samples[field])[:, 0]

    def training_texts(
        self, field: str, limit: int | None = None, label: str = "Counting words"
    ) -> Iterator[Text]:
        """The training split's texts, each cut to `limit` tokens, joined into long arrays.
        An article comes once, however many images it has."""
        spans = np.unique(self.samples[field][self.split("train")], axis=0).tolist()
        packed = self.tokens.view(np.int64)  # plain integers copy several times faster
        for first in progress(range(0, len(spans), 256), label):
            texts = [packed[start:end][:limit] for start, end in spans[first : first + 256]]
            yield np.concatenate(texts).view(TOKEN)

    def with_shuffled_images(self, indices: np.ndarray, seed: int = 0) -> "Corpus":
        """A view in which each of these samples has the image of another of them."""
        order = np.random.default_rng(seed).permutation(indices)
        corpus = copy.copy(self)
        corpus.image_of = np.arange(len(self.samples))
        corpus.image_of[order] = np.roll(order, 1)
        return corpus

    def with_train_size(self, size: int) -> "Corpus":
        """A view whose training split is the first `size` samples of this one's, or all for 0."""
        train = self.split("train")
        if size > len(train):
            raise UserError(
                f"--train-size is {size:,}, but {self.title} has {len(train):,} training samples. "
                "Lower it."
            )
        corpus = copy.copy(self)
        if size:
            corpus.samples = self.samples.copy()
            corpus.samples["split"][train[size:]] = len(SPLITS)  # in no split
        return corpus

    def use_vectors(self, path: Path) -> None:
        """Take word vectors from a GloVe text file in place of the prepared ones."""
        self.vectors, self.parts["vectors_id"] = pretrained.file_vectors(path, self.lexicon)
        self.parts["vectors"] = str(path.resolve())

    def __getstate__(self) -> dict[str, Any]:
        """A loader process maps the files again; pickling them would copy the whole corpus."""
        return {
            name: Path(str(value.base.filename))
            if isinstance(getattr(value, "base", None), np.memmap) and name != "folder"
            else value
            for name, value in vars(self).items()
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            is_file = isinstance(value, Path) and name != "folder"
            setattr(self, name, map_file(value) if is_file else value)


def map_file(path: Path) -> np.ndarray:
    """Map an array without reading it. Pickled arrays are refused: they could run code."""
    try:
        if path.suffix == ".jsonl":
            return np.asarray(np.memmap(path, np.uint8, "r"))
        writable = path.name == "vectors.npy"  # torch wants to be able to, though it never does
        return np.asarray(np.load(path, "c" if writable else "r", allow_pickle=False))
    except (OSError, ValueError, EOFError):
        raise _damaged(path) from None


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is missing or damaged. Delete {path.parent} and prepare it again.")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise _damaged(path) from None


def is_prepared(path: Path) -> bool:
    return (path / "corpus.json").is_file() and any(path.glob("*.npy"))


def open_prepared(folder: Path) -> Corpus:
    folder = folder.resolve()
    info = _read_json(folder / "corpus.json")
    if not isinstance(info, dict) or "format" not in info:
        raise _damaged(folder / "corpus.json")
    if info["format"] != FORMAT:
        raise UserError(
            f"{folder} has format version {info['format']}, and this code reads {FORMAT}. "
            "Update the code."
        )
    if not {"parts", "digest", "name", "splits", "skipped", "sources", "synthetic"} <= set(info):
        raise _damaged(folder / "corpus.json")
    names = ("vectors.npy", "tokens.npy", "samples.npy", "records.jsonl")
    vectors, tokens, samples, records = (map_file(folder / name) for name in names)
    features = map_file(folder / "features.npy") if (folder / "features.npy").exists() else None
    lexicon = _read_json(folder / "lexicon.json")
    if samples.dtype != SAMPLE or samples["record"].max() != len(records):
        raise _damaged(folder / "records.jsonl")
    if tokens.dtype != TOKEN or samples["caption"].max() > len(tokens):
        raise _damaged(folder / "tokens.npy")
    if len(vectors) != len(lexicon):
        raise _damaged(folder / "vectors.npy")
    parts = copy.copy(info["parts"])
    if features is not None:
        if features.ndim != 3 or len(features) != len(samples):
            raise _damaged(folder / "features.npy")
        parts["image_dim"] = features.shape[2]  # the file may have been replaced
    elif parts["resnet"] == OWN_FEATURES:
        raise _damaged(folder / "features.npy")
    return Corpus(lexicon, vectors, tokens, samples, records, parts, info, features, folder)


def single_sample(
    lexicon: list[str], vectors: np.ndarray, texts: list[Text], image: Photo, parts: Parts
) -> Corpus:
    """A corpus in memory of one article and its headline, with no caption."""
    article, headline = texts
    path = str(image) if isinstance(image, str | Path) else ""
    record = json.dumps({"id": "", "caption": "", "image": path}).encode()
    spans = (0, 0), (0, len(article)), (len(article), len(article) + len(headline))
    samples = np.array([(*spans, (0, len(record)), SPLITS.index("test"), 0)], SAMPLE)
    tokens = np.concatenate(texts)
    records = np.frombuffer(record, np.uint8)
    return Corpus(
        lexicon,
        vectors,
        tokens,
        samples,
        records,
        parts,
        {"name": "the article"},
        new_photo=path or image,
    )
