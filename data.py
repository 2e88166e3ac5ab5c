"""From files to a Corpus to batches, and from a model's words back to a caption.

    table --read--> Records --clean, spaCy--> tokens, sentences, entities --> prepared folder
    prepared folder --> Corpus --a model's Collate--> ids --+--> batch
    photo --crop, frozen ResNet--> features ----------------+

Sections 1 to 6 go from clean text to a batch, and have all that comes from the papers. In sections
4 and 6, a first reader can stop after `image_features` and after `read_batch`.

    1. Sentences and entities         4. Images
    2. The Corpus                     5. Splits and sampling
    3. Templates and the vocabulary   6. Batches

The rest can be skipped too, but for three functions. `prepare` (11) is where a file comes in: it
reads rows with `read_records` (9), and hands them to `_write_prepared` (10), which shows every step
from there. The rows of a table are parsed in metrics.py, which reads tables too.

    7. From words back to a caption   10. The prepared folder   13. Devices
    8. Cleaning                       11. `prepare`             14. The command line
    9. Reading a source               12. The demo corpus

    python data.py demo my-demo                 # a small synthetic corpus in the GoodNews layout
    python data.py prepare my-demo --out prepared --resnet resnet18
    python data.py show --data prepared         # one sample, from its text to its ids
"""

import argparse
import ast
import gzip
import hashlib
import html
import io
import json
import math
import multiprocessing
import os
import pickle
import random
import re
import shutil
import signal
import sys
import threading
import unicodedata
import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from html.entities import html5
from http.client import HTTPException
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple, TypedDict

# PyTorch's threads spin while they wait for one another, which makes small models many times slower
# when another program uses a core. PyTorch reads these settings once, when it is first imported.
if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"} & os.environ.keys():
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ["GOMP_SPINCOUNT"] = "3000"  # on Linux, a short spin first, as waking is slow too
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads: each core runs its own spaCy

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import metrics
from metrics import Fields, Row, StrPath, TextFields, UserError, digest, progress, replacing, say

# ---- 1. Sentences and entities (GoodNews §4, Visual News §4.2) -------------------------------

TAGS = tuple(
    """PERSON NORP FAC ORG GPE LOC PRODUCT EVENT WORK_OF_ART LAW LANGUAGE DATE TIME PERCENT MONEY
    QUANTITY ORDINAL CARDINAL""".split()
)

# A Text is an array with a row for each token. A lexicon is a list of all the distinct words.
Text = np.ndarray
TOKEN = np.dtype(
    [
        ("word", "<i4"),  # its place in the lexicon
        ("tag", "u1"),  # 0 outside an entity, else 1 + the place of its type in TAGS
        ("entity", "?"),  # true if it begins an entity
        ("sentence", "?"),  # true if it begins a sentence
        ("space", "?"),  # true if a space follows it
    ]
)


# spaCy's memory grows with the text that it reads at once, so a very long paragraph is cut into
# pieces: after a sentence if possible, or else after a word.
_PIECE = re.compile(r".{1,10000}(?:$|(?<=[.!?]) )|.{1,10000} |.{1,10000}")


def annotate(texts: list[str], spacy: str = metrics.SPACY) -> tuple[list[str], list[Text]]:
    """Split texts into tokens and sentences and mark their entities.
    Returns a lexicon, and the texts with their words as places in it."""
    # Differs from the paper: Visual News drops non-ASCII characters and (brackets). They stay here.
    lexicon: dict[str, int] = {}
    tag_numbers = {tag: number for number, tag in enumerate(TAGS, 1)}
    rows: list[list[tuple[int, int, bool, bool, bool]]] = [[] for _ in texts]
    # A paragraph at a time, so that no sentence or entity runs into the next.
    paragraphs = [
        (piece, i)
        for i, text in enumerate(texts)
        for paragraph in text.splitlines()
        for piece in _PIECE.findall(paragraph)
    ]
    longest = max((len(piece) for piece, _ in paragraphs), default=1)
    batch_size = min(64, 50_000 // longest)
    for doc, i in metrics.load_spacy(spacy).pipe(paragraphs, as_tuples=True, batch_size=batch_size):
        for token in doc:
            word = lexicon.setdefault(token.text, len(lexicon))
            tag = tag_numbers.get(token.ent_type_, 0)
            begins_entity = tag > 0 and token.ent_iob_ == "B"
            begins_sentence = token.i == 0 or bool(token.is_sent_start)
            space = bool(token.whitespace_) or token.i == len(doc) - 1
            rows[i].append((word, tag, begins_entity, begins_sentence, space))
    return list(lexicon), [np.array(text, TOKEN) for text in rows]


def spell(text: Text, lexicon: Sequence[str]) -> str:
    """The characters that these tokens came from."""
    tokens = text[["word", "space"]].tolist()
    return "".join(lexicon[word] + " " * space for word, space in tokens).rstrip()


def sentences(text: Text) -> list[Text]:
    starts = np.flatnonzero(text["sentence"])
    return np.split(text, starts[1:])


def entity_spans(text: Text) -> list[tuple[int, int]]:
    """Where each entity starts and ends. Two neighbouring entities stay two."""
    starts = np.flatnonzero(text["entity"])
    goes_on = (text["tag"] > 0) & ~text["entity"]  # an entity's second and later words
    stops = np.append(np.flatnonzero(~goes_on), len(text))
    ends = stops[np.searchsorted(stops, starts, side="right")]  # the first stop after each start
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


class Entity(NamedTuple):
    text: str
    tag: str  # one of TAGS
    sentence: int  # counted from 0
    titled: bool = False  # whether it follows a title such as "Mrs"


_TITLES = "Mr", "Mrs", "Ms", "Miss", "Lord", "Lady"
Filled = list[str | Entity]  # a caption's words, with an Entity or "" in the place of each tag


def entities(text: Text, lexicon: Sequence[str]) -> list[Entity]:
    """Every mention of an entity, in order of appearance."""
    sentence = np.cumsum(text["sentence"]) - 1  # of each token
    mentions = []
    for start, end in entity_spans(text):
        name = spell(text[start:end], lexicon)
        tag = TAGS[text["tag"][start] - 1]
        titled = start > 0 and lexicon[text["word"][start - 1]].rstrip(".") in _TITLES
        mentions.append(Entity(name, tag, int(sentence[start]), titled))
    return mentions


def spacy_vectors(nlp: Any, words: Sequence[str]) -> np.ndarray:
    """GloVe (words, D) from spaCy: each word's vector, else its lower case's, else zeros."""
    table = np.zeros((len(words), nlp.vocab.vectors_length), np.float32)
    for row, word in zip(table, words, strict=True):
        plain = word.replace("’", "'")  # GloVe knows 's and n't with a straight apostrophe
        for spelling in (plain, plain.lower()):
            if nlp.vocab.has_vector(spelling):
                row[:] = nlp.vocab.get_vector(spelling)
                break
    return table


# ---- 2. The Corpus: every sample, annotated --------------------------------------------------

SPLITS = ("train", "val", "test")
# A sample is four (start, end) spans: three in the corpus's tokens, and one in its records.
SAMPLE = np.dtype(
    [(name, "<i8", 2) for name in ("caption", "article", "headline", "record")]
    + [("split", "u1"), ("source", "<i4")]
)
Indices = np.ndarray  # of samples
Photo = StrPath | Image.Image


class Parts(TypedDict):
    """The pretrained parts behind a corpus or a model. Each id is a hash of the part's weights."""

    spacy: str
    vectors: str  # a GloVe text file; empty for spaCy's own vectors
    vectors_id: str
    resnet: str  # empty without images, and the sizes below are then 0
    resnet_id: str
    image_size: int
    image_dim: int  # C, the channels of an image region


@dataclass
class Corpus:
    """Samples ready for any model. `prepare` returns one, and a sample is known by its index.

    All texts lie end to end in `tokens`. If samples["caption"][7] is (120, 131), then
    tokens[120:131] is sample 7's caption, which `text(7, "caption")` returns. The arrays are mapped
    from the files of a prepared folder, so a corpus can be larger than the memory.
    """

    lexicon: list[str]  # every distinct word; a model's vocabulary has only some of them
    vectors: np.ndarray  # (words, D): GloVe for each word of the lexicon
    tokens: Text  # every caption, article and headline, end to end
    samples: np.ndarray  # of SAMPLE
    records: np.ndarray  # the bytes of a line of JSON for each sample
    parts: Parts
    info: Fields  # the folder's corpus.json
    features: np.ndarray | None = None  # (samples, K, C); None if the ResNet runs on each batch
    folder: Path | None = None  # where it was read from
    image_of: np.ndarray | None = None  # whose image each sample gets, when they are shuffled
    new_photo: Photo = ""  # for a corpus of one new sample
    images_moved: tuple[int, str] | None = None  # see `_find_moved_images`
    loader: "Loader | None" = None  # set during training, so that each validation reuses it

    @property
    def title(self) -> str:
        """The name to print beside a score."""
        return self.info["name"] + " (synthetic)" * self.info["synthetic"]

    def text(self, index: int, field: str) -> Text:
        """A sample's caption, article or headline."""
        start, end = self.samples[field][index]
        return self.tokens[start:end]

    def spelt(self, index: int, field: str) -> str:
        return spell(self.text(index, field), self.lexicon)

    def entities(self, index: int, field: str) -> list[Entity]:
        return entities(self.text(index, field), self.lexicon)

    def record(self, index: int) -> TextFields:
        """A sample's id, caption, image, article_id and source, as strings."""
        start, end = self.samples["record"][index]
        record: TextFields = json.loads(self.records[start:end].tobytes())
        if self.images_moved:
            depth, folder = self.images_moved
            record["image"] = os.path.join(folder, *re.split(r"[/\\]", record["image"])[depth:])
        return record

    def photo(self, index: int) -> Photo:
        """A sample's image file, or '' if it has none."""
        return self.new_photo or self.record(index)["image"]

    def captions(self, indices: Indices) -> list[str]:
        """The references: whole, and never mapped to a vocabulary."""
        return [self.record(index)["caption"] for index in indices]

    def split(self, name: str) -> np.ndarray:
        """The indices of the samples in train, val, test or all."""
        if name == "all":
            return np.arange(len(self.samples))
        return np.flatnonzero(self.samples["split"] == SPLITS.index(name))

    def lengths(self, field: str) -> np.ndarray:
        """The number of tokens in every sample's caption, article or headline."""
        return np.diff(self.samples[field])[:, 0]

    def training_texts(
        self, field: str, limit: int | None = None, label: str = "Counting words"
    ) -> Iterator[Text]:
        """The training split's texts, each cut to `limit` tokens, joined into long arrays.
        An article comes once, however many images it has."""
        spans = np.unique(self.samples[field][self.split("train")], axis=0).tolist()
        packed = self.tokens.view(np.int64)  # a TOKEN is 8 bytes, and copies faster as one integer
        for first in progress(range(0, len(spans), 256), label):
            texts = [packed[start:end][:limit] for start, end in spans[first : first + 256]]
            yield np.concatenate(texts).view(TOKEN)

    def stories(self, indices: Indices) -> list[str]:
        """For each sample, a name that all copies of its article share. Folders of earlier releases
        have no such name, so there the article's place in the folder serves."""
        starts = self.samples["article"][:, 0]
        return [self.record(i).get("story") or f"{self.folder} {starts[i]}" for i in indices]

    def sources(self) -> dict[str, Indices]:
        """The samples of each outlet that has any."""
        numbers = self.samples["source"]
        return {self.info["sources"][n]: np.flatnonzero(numbers == n) for n in np.unique(numbers)}

    def with_shuffled_images(self, indices: Indices, seed: int = 0) -> "Corpus":
        """A view in which each of these samples has the image of another of them."""
        order = np.random.default_rng(seed).permutation(indices)
        image_of = np.arange(len(self.samples))
        image_of[order] = np.roll(order, 1)
        return replace(self, image_of=image_of, loader=None)

    def with_train_size(self, size: int) -> "Corpus":
        """A view whose training split is the first `size` samples of this one's, or all for 0."""
        train = self.split("train")
        if not len(train):
            raise UserError(f"{self.title} has no training samples. Give some the split 'train'.")
        if size > len(train):
            raise UserError(
                f"--train-size is {size:,}, but {self.title} has {len(train):,} training samples. "
                "Lower it."
            )
        samples = self.samples.copy()
        samples["split"][train[size or len(train) :]] = len(SPLITS)  # in no split
        return replace(self, samples=samples, loader=None)

    def __getstate__(self) -> Fields:
        """A worker process maps the files again, as pickling them would copy the whole corpus."""
        state = vars(self) | {"loader": None}
        for name, value in state.items():
            if isinstance(value, np.ndarray) and isinstance(value.base, np.memmap):
                state[name] = Path(str(value.base.filename))
        return state

    def __setstate__(self, state: Fields) -> None:
        for name, value in state.items():
            is_array = isinstance(value, Path) and name not in ("folder", "new_photo")
            setattr(self, name, map_file(value) if is_array else value)


# ---- 3. Templates and the vocabulary ---------------------------------------------------------


class Tag(str):
    """A placeholder such as PERSON_. It has a class of its own, so that a word which happens to be
    spelt PERSON_ is not taken for one."""

    @property
    def name(self) -> str:
        return self[:-1]


def template(text: Text, lexicon: Sequence[str]) -> list[str]:
    """GoodNews §4: 'Albert Einstein taught in 1921' becomes PERSON_ taught in DATE_."""
    return [
        Tag(f"{TAGS[tag - 1]}_") if tag else lexicon[word]
        for word, tag, begins_entity in text[["word", "tag", "entity"]].tolist()
        if begins_entity or not tag
    ]


PAD, BOS, EOS, UNK = range(4)  # padding, a caption's beginning and its end, an unknown word
FIRST_TAG = 4
FIRST_WORD = FIRST_TAG + len(TAGS)
TAG_IDS = range(FIRST_TAG, FIRST_WORD)


class Vocabulary:
    """Ids for the four special tokens, then the 18 tags, then the words."""

    def __init__(self, words: Sequence[str]) -> None:
        tags = [Tag(f"{tag}_") for tag in TAGS]
        self.tokens = ["<pad>", "<bos>", "<eos>", "<unk>", *tags, *words]
        self._ids = {word: number for number, word in enumerate(words, FIRST_WORD)}

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, words: Sequence[str]) -> np.ndarray:
        """Ids for words and Tags. Encoding a corpus's lexicon gives a table from it to ids."""
        ids = (
            FIRST_TAG + TAGS.index(word.name) if isinstance(word, Tag) else self._ids.get(word, UNK)
            for word in words
        )
        return np.fromiter(ids, np.int64, len(words))

    def decode(self, ids: Sequence[int]) -> list[str]:
        return [self.tokens[number] for number in ids]


def count_words(
    corpus: Corpus, field: str, limit: int | None = None, in_entities: bool = True
) -> np.ndarray:
    """How often each word of the lexicon occurs in the training split's captions or articles,
    or in the first `limit` tokens of each."""
    counts = np.zeros(len(corpus.lexicon), np.int64)
    for text in corpus.training_texts(field, limit):
        counted = text if in_entities else text[text["tag"] == 0]
        np.add.at(counts, counted["word"], 1)
    return counts


def common_words(
    lexicon: Sequence[str], counts: np.ndarray, min_count: int, size: int
) -> list[str]:
    """Up to `size` words seen `min_count` times or more, the commonest first."""
    kept = np.flatnonzero(counts >= min_count).tolist()
    kept.sort(key=lambda i: (-counts[i], lexicon[i]))
    return [lexicon[i] for i in kept[:size]]


def word_vectors(words: Sequence[str], corpus: Corpus) -> Tensor:
    """GloVe (V, D) for the vocabulary of these words, with zeros for special tokens and tags."""
    ids = Vocabulary(words).encode(corpus.lexicon)
    known = ids != UNK
    table = np.zeros((FIRST_WORD + len(words), corpus.vectors.shape[1]), np.float32)
    table[ids[known]] = corpus.vectors[known]
    return torch.from_numpy(table)


def tag_unknown_entities(text: Text, ids: np.ndarray) -> np.ndarray:
    """Visual News §4.4: an entity with any word outside the vocabulary becomes one tag. Returns the
    text's `ids` with that tag at the entity's first word and PAD, to be dropped, at its others:

        Ann   Xq   met   Ann   ->   PERSON_   PAD   met   Ann      if only Xq is unknown
    """
    in_entity = text["tag"] > 0
    entity = np.cumsum(text["entity"]) * in_entity  # each token's, numbered from 1; 0 outside any
    unknown_words = np.bincount(entity, weights=ids == UNK)  # in each entity
    replaced = in_entity & (unknown_words[entity] > 0)
    tags = np.where(text["entity"], FIRST_TAG - 1 + text["tag"], PAD)
    return np.where(replaced, tags, ids)


def entity_set(text: Text, ids: np.ndarray) -> np.ndarray:
    """Visual News §4.2: the article's distinct entities, in order of first mention. Given one
    value for each token in `ids`, it returns the values of the tokens in those first mentions."""
    # Differs from the paper: it has one vector for each entity, but the pointer copies words.
    first_mentions: dict[bytes, np.ndarray] = {}
    for start, end in entity_spans(text):
        spelling = text["word"][start:end].tobytes()
        first_mentions.setdefault(spelling, ids[start:end])
    return np.concatenate([ids[:0], *first_mentions.values()])  # ids[:0] serves if there are none


def pad(rows: Sequence[np.ndarray]) -> Tensor:
    """Rows as one (B, longest, ...) tensor, filled with PAD and at least one column wide."""
    longest = max(1, *map(len, rows))
    dtype = rows[0].dtype if rows[0].dtype.kind == "f" else np.int64
    padded = np.full((len(rows), longest, *rows[0].shape[1:]), PAD, dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


# ---- 4. Images (GoodNews §4.4, Visual News §4.1 and §5.1) ------------------------------------

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


def crop(image: Image.Image, size: int = 224, rng: np.random.Generator | None = None) -> Tensor:
    """Resize to 256 × 256 and crop to 224 × 224: at random given `rng`, else in the centre."""
    # Differs from the paper: cached features come from the centre crop. Crops are random only with
    # --features live, which runs the ResNet on each batch. That is the paper preset's way on a GPU.
    side = size * 256 // 224
    top = left = (side - size) // 2
    if rng:
        top, left = rng.integers(side - size + 1, size=2)
    pixels = np.array(image.resize((side, side), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels[top : top + size, left : left + size])  # (size, size, 3)


@torch.no_grad()
def image_features(pixels: Tensor, resnet: str) -> Tensor:
    """I_f = CNN(I): a frozen ResNet's last convolutional map, as K = 7 × 7 regions. The papers'
    ResNet-152 has C = 2048. The generated demo corpus takes a ResNet-18, on small pictures."""
    mean = (0.485, 0.456, 0.406)  # ImageNet's, for red, green and blue
    deviation = (0.229, 0.224, 0.225)
    channels = [(pixels[..., c] / 255 - mean[c]) / deviation[c] for c in range(3)]
    x = torch.stack(channels, -1).permute(0, 3, 1, 2)  # (B, 3, 224, 224)
    network = load_resnet(resnet, pixels.device)
    with autocast(pixels.device, frozen=True):
        x = network(x)  # (B, C, 7, 7)
    return x.flatten(2).transpose(1, 2).half()  # (B, K, C), as precise as the cached ones


def read_resnet(path: Path) -> nn.Sequential:
    """A torchvision ResNet of whichever depth the file has, without pooling and classifier."""
    import torchvision  # here, as it takes a second to import

    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
        blocks = len({key.split(".")[1] for key in weights if key.startswith("layer3.")})
        depth = {2: 18, 6: 50 if "layer1.0.conv3.weight" in weights else 34, 23: 101, 36: 152}
        resnet = torchvision.models.get_model(f"resnet{depth[blocks]}")
        resnet.fc = nn.Identity()
        resnet.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})
    except Exception:  # a damaged file can fail in any of the ways that unpickling can
        raise UserError(
            f"{path} is damaged or holds no torchvision ResNet. Delete it and fetch it again."
        ) from None
    return nn.Sequential(*list(resnet.children())[:-2]).eval().requires_grad_(False)


def fetch_resnet(name: str) -> Path:
    """torchvision's ImageNet weights, from its own address or else from huggingface.co."""
    from torchvision.models import get_model_weights

    url = get_model_weights(name)["IMAGENET1K_V1"].url
    mirror = f"https://huggingface.co/timm/{name}.tv_in1k/resolve/main/pytorch_model.bin"
    path = metrics.cache_folder("models") / f"{name}.pt"
    for place in (path, Path(torch.hub.get_dir(), "checkpoints", Path(url).name)):
        if place.exists():
            return place
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    for address in (url, mirror):
        say(f"Fetching {address}")
        with TemporaryDirectory(dir=path.parent) as scratch:
            download = Path(scratch, path.name)
            try:
                torch.hub.download_url_to_file(address, str(download), progress=sys.stderr.isatty())
                read_resnet(download)  # torch.hub does not notice a download that was cut short
                metrics.rename(download, path)
                return path
            except (OSError, HTTPException, UserError) as error:
                failures.append(str(error))
    raise UserError(
        f"Cannot fetch {name} ({'; '.join(failures)}). Run `curl -Lo {name}.pt {url}` "
        f"where that works and give --resnet {name}.pt, or choose another --resnet."
    )


@cache
def load_resnet(name: str, device: torch.device = torch.device("cpu")) -> nn.Sequential:
    """A frozen ImageNet ResNet up to its last convolutional map, by name or from a file."""
    if name not in RESNETS and not Path(name).is_file():
        names = ", ".join(RESNETS)
        raise UserError(f"{name} is no ResNet. Give --resnet a file or one of {names}.")
    return read_resnet(fetch_resnet(name) if name in RESNETS else Path(name)).to(device)


MAX_PIXELS = 100_000_000
PngImagePlugin.MAX_TEXT_CHUNK = 2**26  # bytes: photo editors keep more than Pillow's 1 MB of notes


def upright_rgb(image: Image.Image) -> Image.Image:
    """Any picture as 8-bit RGB, turned as its camera says, and on white if it is transparent."""
    image = image.copy()
    with suppress(Exception):  # it turns the picture first, and only then fails on a mistyped tag
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16-bit grey to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if ";16" in image.mode or values.max() > 255 else 255
        white = 1 if image.mode == "F" and values.max() <= 1 else white
        image = Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))
    if ("A" in image.getbands() and image.mode != "LAB") or "transparency" in image.info:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


class BadImage(UserError):
    def __init__(self, name: object, reason: str, cause: object = "") -> None:
        self.reason = reason
        self.detail = f"{name} ({cause})" if cause else str(name)
        super().__init__(f"{self.detail}: {reason}. Give a whole JPEG, PNG or WebP file.")


def is_address(name: str) -> bool:
    return bool(re.fullmatch(r"(https?|ftp|s3|gs)://\S+", name, re.I))


def decode_image(content: bytes, name: object, formats: list[str] | None = None) -> Image.Image:
    if re.match(rb"....ftyp(hei|hev|mif1)", content, re.S):
        try:
            import pillow_heif
        except ImportError:
            raise BadImage(name, "HEIC image, which needs `pip install pillow-heif`") from None
        pillow_heif.register_heif_opener()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's own about the size, and about odd EXIF
            image = Image.open(io.BytesIO(content), formats=formats)
            if image.width * image.height > MAX_PIXELS:  # known from the header alone
                raise Image.DecompressionBombError
            return upright_rgb(image)
    except Image.DecompressionBombError:
        raise BadImage(name, f"image over {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        cause = "" if isinstance(error, Image.UnidentifiedImageError) else error
        raise BadImage(name, "truncated or unreadable image", cause) from None


def open_image(photo: Photo) -> Image.Image:
    if isinstance(photo, Image.Image):
        return upright_rgb(photo)
    if is_address(str(photo)):
        raise BadImage(photo, "image is a web address, and nothing is fetched")
    if not os.path.isfile(photo) or not os.access(photo, os.R_OK):
        raise BadImage(photo, "missing image")
    if not (content := Path(photo).read_bytes()):
        raise BadImage(photo, "empty image")
    return decode_image(content, photo)


# ---- 5. Splits, and the samples that Visual News keeps (§3, §5.1) ----------------------------


def story_key(text: str) -> str:
    """A hash that is the same for copies which differ only in spacing, case or punctuation."""
    return digest(re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold()))


def article_groups(keys: Sequence[Sequence[str]]) -> list[int]:
    """Group the records that share a story, an article_id or a photo, directly or through other
    records. `keys` has those three for each record. A group is known by its first record."""
    earlier = list(range(len(keys)))  # for each record, an earlier one of its group, or itself

    def first_of(record: int) -> int:
        while earlier[record] != record:
            earlier[record] = earlier[earlier[record]]  # a short cut for the next search
            record = earlier[record]
        return record

    first_with: dict[tuple[int, str], int] = {}
    for record, own in enumerate(keys):
        for kind, key in enumerate(own):
            other = first_with.setdefault((kind, key), record) if key else record
            first, second = sorted([first_of(other), first_of(record)])
            earlier[second] = first  # which joins the two groups
    return [first_of(record) for record in range(len(keys))]


def assign_splits(groups: list[str], given: list[str]) -> list[str]:
    """Keep the splits that are given. Split the other records about 91/4/5, so that no article is
    on both sides. `groups[i]` is a hash that identifies record i's group."""
    # Differs from the paper: GoodNews splits by image, so a test article can be in training too.
    known = {group: split for group, split in zip(groups, given, strict=True) if split}
    free = sorted(set(groups) - set(known))  # in order of hash: train, then val, then test
    fractions = [int(group, 16) / 16 ** len(group) for group in free]  # each hash, from 0 to 1
    test = sum(fraction >= 0.95 for fraction in fractions)
    val = sum(fraction >= 0.91 for fraction in fractions) - test
    if len(free) >= 3:  # at least one group each for test and val, unless the file gives some
        test = min(max(test, "test" not in given), len(free) - 2)
        val = min(max(val, "val" not in given), len(free) - 1 - test)
    else:
        test = val = 0
    names = ["train"] * (len(free) - val - test) + ["val"] * val + ["test"] * test
    known.update(zip(free, names, strict=True))
    return [split or known[group] for group, split in zip(groups, given, strict=True)]


def sampling_problem(caption: str, image: Image.Image | None) -> str:
    """Why `--sampling visualnews` leaves a sample out, or '' if it keeps it."""
    if not 5 <= len(caption.split()) <= 31:
        return "caption outside 5 to 31 words"
    if image and min(image.size) < 180:
        return "image under 180 pixels"
    return ""


def balance_sources(ids_by_source: Collection[list[str]], split: str) -> list[str]:
    """The samples to keep of a split: equally many from each news outlet, up to the paper's
    100,000 for training and 10,000 otherwise."""
    most = 100_000 if split == "train" else 10_000
    share = min([most, *map(len, ids_by_source)])
    # In order of a hash: at random, and the same every time.
    return [one for ids in ids_by_source for one in sorted(ids, key=digest)[:share]]


# ---- 6. Batches ------------------------------------------------------------------------------
# `similar_batches` chooses the samples of each batch. `read_batch` has the model's Collate turn
# their texts into tensors, and adds their images. A `Loader` then moves the batch to the device.

Collate = Callable[[Indices], Any]  # makes a model's Batch, a named tuple with an `image` field
Job = tuple[Indices, tuple[int, ...]]  # a batch's samples, and the seed for its crops, if any


def similar_batches(
    indices: Indices, lengths: np.ndarray, size: int, seed: Sequence[int]
) -> list[np.ndarray]:
    """One epoch in random order. A batch groups samples of similar length, which saves padding."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(indices)
    batches = []
    for first in range(0, len(order), 50 * size):  # sort 50 batches' worth at a time
        pool = order[first : first + 50 * size]
        pool = pool[np.argsort(-lengths[pool], kind="stable")]
        batches += [pool[start : start + size] for start in range(0, len(pool), size)]
    return [batches[i] for i in rng.permutation(len(batches))]


def read_batch(corpus: Corpus, collate: Collate, with_images: bool, job: Job) -> Any:
    """The CPU's part of loading a batch: the texts, and the images' features or else pixels."""
    indices, crop_seed = job
    batch = collate(indices)
    if not with_images:
        return batch
    indices = indices if corpus.image_of is None else corpus.image_of[indices]
    if corpus.features is not None:
        return batch._replace(image=torch.from_numpy(corpus.features[indices]))
    crops = []
    for index in indices:
        rng = np.random.default_rng((*crop_seed, index)) if crop_seed else None
        crops.append(crop(open_image(corpus.photo(index)), corpus.parts["image_size"], rng))
    return batch._replace(image=torch.stack(crops))


class Loader:
    """Gives batches on the device. With `workers`, other processes read the next batches while a
    GPU works on this one. They start at the first call, and last as long as the Loader does."""

    def __init__(
        self,
        corpus: Corpus,
        collate: Collate,
        device: torch.device,
        with_images: bool,
        workers: int = -1,
    ) -> None:
        corpus = replace(corpus, loader=None)  # avoids a reference cycle with the Corpus
        self._read = partial(read_batch, corpus, collate, with_images)
        self._resnet = corpus.parts["resnet"] if corpus.features is None else ""
        self._device = device
        self._workers = workers  # -1 lets `default_workers` choose
        self._jobs: list[Job] = []
        self._loader: DataLoader[Any] | None = None

    def __call__(
        self, batches: Sequence[Indices], crop_seed: tuple[int, ...] = ()
    ) -> Iterator[Any]:
        """A Batch for each array of samples. Crops are random if there is a `crop_seed`."""
        self._jobs[:] = [(indices, crop_seed) for indices in batches]
        if self._loader is None:
            self._loader = self._start()
        for batch in self._loader:
            if isinstance(batch, str):
                raise UserError(batch)
            batch = to_device(batch, self._device)
            if batch.image is not None:
                image = image_features(batch.image, self._resnet) if self._resnet else batch.image
                batch = batch._replace(image=image.float())  # (B, K, C)
            yield batch

    def _start(self) -> DataLoader[Any]:
        workers = self._workers
        if workers < 0:
            # A CPU has no cores to spare, and workers take seconds to start on Windows and macOS.
            worthwhile = self._device.type != "cpu" and len(self._jobs) > 50
            workers = default_workers(self._read(self._jobs[0])) if worthwhile else 0
        return DataLoader(
            _Reader(self._read),
            sampler=self._jobs,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=_leave_signals_to_parent,
            pin_memory=self._device.type == "cuda",
            generator=torch.Generator(),  # else it would draw from the generator that dropout uses
        )


def default_workers(batch: Any) -> int:
    """As many as there are spare cores and shared memory for. Each worker keeps about three batches
    in /dev/shm, to which Docker gives only 64 MB."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # under torchrun
    workers = min(15, cores() // processes - 1)
    if os.path.isdir("/dev/shm"):
        size = sum(value.nbytes for value in batch if isinstance(value, Tensor))
        room = shutil.disk_usage("/dev/shm").free // processes // 2  # half, as batches vary in size
        workers = min(workers, room // (3 * size))
    return max(0, workers)


class _Reader(Dataset[Any]):
    def __init__(self, read: Callable[[Job], Any]) -> None:
        self._read = read

    def __getitem__(self, job: Any) -> Any:
        try:
            return self._read(job)
        except UserError as error:  # raised in a worker, it would arrive with a traceback
            return str(error)

    def __getstate__(self) -> bytes:
        """PyTorch would hand each tensor to a new worker as an open file, and run out of files."""
        return pickle.dumps(self._read)

    def __setstate__(self, state: bytes) -> None:
        self._read = pickle.loads(state)


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_parent(_: int) -> None:
    """On Ctrl-C the parent first saves the run, and then stops its workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def loader_for(model: Any, corpus: Corpus, workers: int = -1) -> Loader:
    """`model` is a `training.Model`, here and in the next two functions."""
    with_images = model.fitted.image_dim > 0
    return Loader(corpus, model.collate(corpus), device_of(model), with_images, workers)


def one_batch(model: Any, corpus: Corpus, indices: Sequence[int] | Indices) -> Any:
    """These samples, as the model takes them."""
    return next(loader_for(model, corpus)([np.array(indices)]))


def eval_batches(
    model: Any, corpus: Corpus, indices: Indices, beam: int = 1
) -> Iterator[tuple[Indices, Any]]:
    """These samples in order, as pairs of a batch's indices and the batch. Beam search keeps
    several captions for each sample, so it gets smaller batches to stay within the same memory."""
    size = max(1, model.config.batch_size // beam)
    groups = [indices[first : first + size] for first in range(0, len(indices), size)]
    loader = corpus.loader or loader_for(model, corpus)
    return zip(progress(groups, "Captioning"), loader(groups), strict=True)


# ---- 7. From words back to a caption ---------------------------------------------------------
# Most of this is rules for spacing and for names. On a first reading, go straight to `finish`.


def block_repeats(
    log_probs: Tensor, written: Tensor, n: int, may_double: range = TAG_IDS
) -> Tensor:
    """The papers decode greedily, which often loops. We block repeated n-grams; 0 turns that off.

    In `log_probs` (B, V), each next word is set to -inf if it would repeat an n-gram of `written`
    (B, t), or the last word. Ids in `may_double` can stand twice in a row, as in PERSON_ PERSON_.
    """
    t = written.shape[1]
    if n == 0 or t == 0:
        return log_probs
    words = written[:, -1:]  # those that may be blocked
    blocked = (words < may_double.start) | (words >= may_double.stop)
    if n <= t:
        grams = written.unfold(1, n, 1)  # every n-gram so far: (B, t - n + 1, n)
        begun = written[:, None, t - n + 1 :]  # the last n - 1 words
        repeats = (grams[..., :-1] == begun).all(-1)  # the n-grams that start with those words
        words = torch.cat([words, grams[..., -1]], 1)
        blocked = torch.cat([blocked, repeats], 1)
    penalty = torch.where(blocked, -torch.inf, 0).to(log_probs.dtype)
    return log_probs.scatter_add(1, words, penalty)


def without_doubled_words(text: str) -> str:
    """For the models in experiments/ that write pieces of words. There a doubled word need not be
    a doubled token, so `block_repeats` cannot see it."""
    return re.sub(r"(?i)(?<![\w-])(\S+)( \1)+(?![\w-])", r"\1", text)


def before_end(written: Tensor, end: int = EOS) -> list[list[int]]:
    """Each row of ids (B, T), up to its first EOS."""
    return [row[: row.index(end)] if end in row else row for row in written.tolist()]


_NO_SPACE_BEFORE = re.compile(r"""[.,;:!?%)”’'"/*-]|\):|’’|[’'](s|re|ve|ll|d|m)|n[’']t""", re.I)
_NO_SPACE_AFTER = ("(", "“", "‘", "$", "US$", "£", "€", "#", "/", "-")
_UNIT = r"[\d,.]*\d ([ap]m|m\.?|[gG]|k[mg]|ft|lb|mph)"  # £3m, 5pm, 5G
_ONE_WORD = re.compile(rf"[Cc]an not|gon na|got ta|([Ww]e|I) d|{_UNIT}")  # that spaCy splits
_AFTER_A_DASH = "a an and but despite from her his or the were which yet".split()


def _is_dash(words: Sequence[str], i: int) -> bool:
    """A hyphen stands for a dash in "she said - and left", but not in "hit-and-run"."""
    if words[i] != "-" or i + 1 == len(words):
        return False
    hyphen_follows = "-" in words[i + 2 : i + 3]
    return words[i + 1] in _AFTER_A_DASH and not hyphen_follows


def _opens(words: Sequence[str], i: int) -> bool:
    """Whether this mark belongs to the word after it, unless it closes a quotation."""
    if words[i] in ("'", "’") and re.fullmatch(r"\d0s", "".join(words[i + 1 : i + 2])):
        return True  # the ’90s
    if words[i] == "'" and i > 0 and re.fullmatch(r"\w{2,}s", words[i - 1]):
        return words[i - 1] in ("says", "was", "his")  # else it is the boys' club
    return words[i] == '"' or (words[i] == "'" and "'" in words[i + 1 :])


def detokenize(words: Sequence[str]) -> str:
    """Undo spaCy's tokenisation, so that a caption reads as English.

    >>> detokenize(["Ana", "’s", "(", "long", "-", "lost", ")", "£", "3", "m", "boat", "."])
    'Ana’s (long-lost) £3m boat.'
    """
    text = ""
    glued = True  # whether the word before wants no space after it
    open_quotes: set[str] = set()
    for i, word in enumerate(words):
        opens = word not in open_quotes and _opens(words, i)
        if opens:
            open_quotes.add(word)
        else:
            open_quotes.discard(word)
        alone = _is_dash(words, i)
        closes = not opens and not alone and _NO_SPACE_BEFORE.fullmatch(word)
        was_split = i > 0 and _ONE_WORD.fullmatch(f"{words[i - 1]} {word}")
        text += word if glued or closes or was_split else f" {word}"
        glued = opens or (word in _NO_SPACE_AFTER and not alone)
    return text


_POSSESSIVE = "’s", "'s"
_ARTICLES = frozenset("a A an An the The".split())
_LEADS_TO_A_NAME = _ARTICLES | frozenset(
    """, : … & $ £ € - about after against aged alongside and as at before between by during
    for from in into near of on or outside over says since to under until with writes""".split()
)
_FOLLOWS_A_PHRASE = metrics.FUNCTION_WORDS | _LEADS_TO_A_NAME | set(".;!?()’”")
_LIKE_ADJECTIVES = "CARDINAL_", "ORDINAL_", "NORP_"  # as in "Ann and CARDINAL_ friends"


def _without_possessive(name: str) -> str:
    """spaCy often counts an ’s as part of a name."""
    return re.sub(r"(?<=\w)['’]s?$", "", name)


def with_full_names(mentions: Sequence[Entity]) -> list[Entity]:
    """An article says "Ann Lee" once and then "Lee", where a caption wants the full name. A mention
    is changed only if there is no doubt who it is, and its tag never changes.

    >>> names = "Ann Lee’s", "Lee", "Bo Li", "Al Li", "Li"
    >>> [entity.text for entity in with_full_names([Entity(name, "PERSON", 0) for name in names])]
    ['Ann Lee', 'Ann Lee', 'Bo Li', 'Al Li', 'Li']
    """
    # Differs from the paper: both papers insert a mention as it stands, as --no-tidy-names does.
    people = {entity.text for entity in mentions if entity.tag == "PERSON"}
    others = {entity.text for entity in mentions if entity.tag != "PERSON"}
    places = {entity.text for entity in mentions if entity.tag == "GPE"}
    bearers: dict[str, set[str]] = {}  # for each word, the longer names that may be meant by it
    for entity in mentions:
        name = _without_possessive(entity.text)
        words = name.split() if " " in name else []
        for word in words if entity.tag == "PERSON" else words[-1:]:  # the tag may be a mistake
            bearers.setdefault(word, set()).add(name)

    def is_certain(surname: str) -> bool:
        return surname in people and surname not in places and len(bearers.get(surname, ())) == 1

    introduced: TextFields = {}  # for each surname so far, its full name
    result = []
    for entity in mentions:
        if entity.tag == "PERSON":
            name = entity.text
            bare = _without_possessive(name)
            if name not in others and (bare in people or is_certain(bare.split()[-1])):
                name = bare  # but McDonald’s, if it is also a company here, keeps its ’s
            if " " in name:
                introduced[name.split()[-1]] = name
            elif is_certain(name) and not entity.titled:  # "Mrs Lee" may be another of the family
                name = introduced.get(name, name)
            entity = entity._replace(text=name)
        result.append(entity)
    return result


def with_a_subject(template: Sequence[str], mentions: Sequence[Entity]) -> list[str]:
    """A caption that loses its first word is no sentence. So if the article cannot fill an opening
    tag, ask for the type of its first person, organisation or place."""
    tags = [f"{entity.tag}_" for entity in mentions]
    others = [tag for tag in tags if tag in ("PERSON_", "ORG_", "GPE_")]
    if template and isinstance(template[0], Tag) and template[0] not in tags and others:
        return [Tag(others[0]), *template[1:]]
    return list(template)


def without_repeats(filled: Filled) -> Filled:
    """Two tags can be filled with the same name, so drop a name that was inserted before. Also drop
    an "a" or "the" in front of a name that has its own "the".

    >>> un = Entity("the UN", "ORG", 0)
    >>> without_repeats(["The", un, "and", un]) == ["", un, "and", ""]
    True
    """
    kept: Filled = []
    names = set()
    for word in filled:
        if isinstance(word, Entity):
            if word.text in names:
                word = ""
            else:
                names.add(word.text)
                if word.text.lower().startswith("the ") and kept and kept[-1] in _ARTICLES:
                    kept[-1] = ""
        kept.append(word)
    return kept


def close_holes(template: Sequence[str], filled: Filled) -> Filled:
    """Where a tag was not filled, also drop the words that only served to bring that name in.

    >>> template = ["Ann", "shakes", "hands", "with", Tag("PERSON_"), "in", "Oslo"]
    >>> close_holes(template, ["Ann", "shakes", "hands", "with", "", "in", "Oslo"])
    ['Ann', 'shakes', 'hands', '', '', 'in', 'Oslo']
    """
    # Differs from the paper: neither says what becomes of a tag that the article cannot fill.
    words = [*filled, ".", "."]  # so that every word has two after it
    for i, tag in enumerate(template[: len(filled)]):
        if words[i] or not isinstance(tag, Tag):
            continue
        before = [j for j in range(i) if words[j]]  # the places of the words that are left
        previous = [words[j] for j in before[-3:]]
        following, second = words[i + 1 : i + 3]
        in_a_list = isinstance(second, Entity) and second.tag == tag.name
        if following in _POSSESSIVE:  # in ORG_’s hall -> in the hall
            words[i + 1] = "" if not previous or previous[-1] in _ARTICLES else "the"
        elif following == "-":  # a CARDINAL_-time winner -> a winner
            words[i + 1 : i + 3] = "", ""
        elif following in (",", "and") and (in_a_list or not before):  # in GPE_, Peru -> in Peru
            words[i + 1] = ""
        elif previous and previous[-1] in _POSSESSIVE:  # Leeds’s PERSON_ wins -> Leeds wins
            words[before[-1]] = ""
        elif previous[::2] == [",", "and"] and isinstance(previous[1], Entity):
            # The last three words are a comma, a name and "and": Ann, Bo and PERSON_ -> Ann and Bo
            words[before[-3]] = "and"
            words[before[-1]] = ""
        elif not following or following in _FOLLOWS_A_PHRASE:  # Ann in the ORG_. -> Ann.
            while before and words[before[-1]] in _LEADS_TO_A_NAME:
                words[before.pop()] = ""
        elif previous and previous[-1] in ("and", "&") and tag not in _LIKE_ADJECTIVES:
            words[before[-1]] = ""  # Ann and PERSON_ watch -> Ann watch
    return words[: len(filled)]


class Caption(NamedTuple):
    caption: str
    template: str  # before the names went in
    entities: list[TextFields]  # the article's entities in the caption: text and tag
    reference: str = ""  # what it is scored against
    words: Sequence[str] = ()  # the template's, as the model wrote them
    filled: Sequence[str | Entity] = ()  # the same, with an Entity or "" in the place of each tag


def mentioned(caption: str, candidates: Sequence[Entity]) -> list[TextFields]:
    """The candidates that stand in the caption, in its order. A longer name hides a shorter."""
    tags = {entity.text: entity.tag for entity in candidates if entity.text in caption}
    if not tags:
        return []
    any_name = "|".join(re.escape(name) for name in sorted(tags, key=len, reverse=True))
    found = re.findall(rf"(?<!\w)(?:{any_name})(?!\w)", caption)
    return [{"text": name, "tag": tags[name]} for name in found]


def finish(
    template: Sequence[str], filled: Sequence[str | Entity], known: Sequence[Entity], reference: str
) -> Caption:
    """Join words into a Caption. `filled` is the template with an entity or '' for each tag.
    `known` are the article's entities, which a model may also have written word by word."""
    words = [word.text if isinstance(word, Entity) else word for word in filled if word]
    caption = detokenize(words).lstrip(",;: ")  # a dropped tag may leave punctuation at the start,
    caption = re.sub(r",+(?=,|[’”]?\.)", "", caption)  # or a comma before a comma or a full stop
    inserted = [word for word in filled if isinstance(word, Entity)]
    names = mentioned(caption, [*known, *inserted])
    return Caption(caption, detokenize(template), names, reference, template, filled)


# ---- 8. Cleaning: text as it comes from web pages, made plain --------------------------------

_HTML_BLOCK = (
    "address|article|aside|blockquote|body|br|caption|center|d[dlt]|div|figcaption|figure|footer|"
    "form|h[1-6r]|head|header|html|li|main|nav|ol|p|pre|section|table|t[dhr]|tbody|tfoot|thead|"
    "title|ul"
)
_HTML_INLINE = (
    "a|abbr|audio|b|bd[io]|big|button|cite|code|del|dfn|em|embed|font|i|iframe|img|input|ins|kbd|"
    "label|link|mark|meta|noscript|o:p|object|picture|q|s|samp|small|source|span|strike|strong|"
    "su[bp]|svg|time|tt|u|var|video|wbr"
)

_TAG = re.compile(r'<(/?)(!doctype|[a-z][\w:-]*)((?:[\s/](?:[^<>"]|"[^"<]*")*)?)>', re.I)
_HIDDEN = re.compile(r"<(!--)|<(script|style|figcaption)(?:\s[^<>]*)?>", re.I)
_INVISIBLE = re.compile(
    "\x1b\\[[\\d;]*[A-Za-z]|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff\ud800-\udfff]"
)
# Windows-1252 that was once read as Latin-1 has its quotation marks and dashes here.
_WINDOWS = {n: bytes([n]).decode("cp1252", "ignore") for n in range(0x80, 0xA0) if n != 0x85}
_NOTE = re.compile(r" ?\[(?:sic|\d{1,3}|[ .…]*)\]", re.I)
_PART_OF_A_WORD = re.compile(r"(?<=\w)\[([a-z]{1,3})\]|\[([A-Za-z])\](?=\w)")  # run[s], [W]e
# Text that is wrapped has no line this long, so such a line is a paragraph.
_LONG_LINE = re.compile(r"""^[^a-z\s].{100,}[.!?]["”’)]? *$""", re.M)
_RUN_TOGETHER = r"""(?<=\w\w[.!?])(["”’)]?)(?=["“‘]?(?:[A-Z][a-z’']|[AI]\s[a-z]))"""
_ADDRESS = r"(?i:(?<!\S)\S*?(?:@\w|://|www\.|\w\.(?:com|org|net|gov|edu|co|io|ai|js|tv)\b)\S*)"


def _without_hidden(text: str) -> str:
    """Drop comments, scripts, styles and figure captions. A figure's caption may be the very one
    that the model must write. An element that never ends is not markup, and stays."""
    kept = []
    place = 0
    endless = set()
    for opening in _HIDDEN.finditer(text):
        name = (opening[2] or "").lower().replace("figcaption", "fig(caption|ure)")
        end = rf"</{name}\s*>" if name else "-->"
        if opening.start() < place or end in endless:
            continue
        if closing := re.compile(end, re.I).search(text, opening.end()):
            kept.append(text[place : opening.start()])
            place = closing.end()
        else:
            endless.add(end)
    return " ".join([*kept, text[place:]])


def _without_tag(match: re.Match[str]) -> str:
    """Something in angle brackets is a tag if it closes an element, has a quoted attribute, or is
    one of HTML's own with only name=value in it. So "<unk>" and "a<b and c=d or e>f" are text."""
    closes, name, attributes = match.groups()
    block = re.fullmatch(_HTML_BLOCK, name, re.I)
    known = block or re.fullmatch(_HTML_INLINE, name, re.I)
    plain = all("=" in word for word in attributes.rstrip("/").split())
    quotes = re.search(r"""\w\s?=\s?["']""", attributes)
    if (known and plain) or quotes or (closes and not attributes) or name[0] == "!":
        return "\n\n" if block else "" if known and name.lower() != "img" else " "
    return match[0]


def _decoded(match: re.Match[str]) -> str:
    is_entity = match[1][0] == "#" or match[1] in html5  # or "&notes;" would become "¬es;"
    return html.unescape(match[0]) if is_entity else match[0]


def _without_brackets(paragraph: str) -> str:
    """[sic], [3] and [...] go. Any other brackets go too, but the words in them stay."""
    paragraph = _NOTE.sub("[]", " ".join(paragraph.split()))
    paragraph = _PART_OF_A_WORD.sub(r"\1\2", paragraph)
    paragraph = re.sub(r"(?<=[\w.,;:!?)”])[\[\]]+(?=\w)", " ", paragraph)  # between two words
    return " ".join(re.sub(r"[\[\]]", "", paragraph).split())


def _separate_sentences(paragraph: str) -> str:
    """'said Sunday.Investigators' gets its space back, on the right side of any quotation mark.
    'Amazon.Com' is left alone."""
    quotes = [mark.start() for mark in re.finditer('"', paragraph)]
    opening = set(quotes[::2])

    def with_space(match: re.Match[str]) -> str:
        if match[1] is None:  # an address
            return match[0]
        return ' "' if match.start() in opening and match[1] else f"{match[1]} "

    return re.sub(f"{_ADDRESS}|{_RUN_TOGETHER}", with_space, paragraph)


def clean(text: str) -> str:
    """Drop HTML and square brackets, and lose no word. A blank line separates paragraphs.

    >>> clean("<b>Jos&eacute;</b> won [sic] on Sunday.[F]ans cheered")
    'José won on Sunday. Fans cheered'
    """
    text = _TAG.sub(_without_tag, _without_hidden(text))
    text = re.sub(r"&(#?\w{1,32};)", _decoded, text)
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text).translate(_WINDOWS))
    text = _LONG_LINE.sub(r"\n\g<0>\n", re.sub(r"\r\n?", "\n", text))
    paragraphs = map(_without_brackets, re.split(r"\n[^\S\n]*\n", text))
    text = "\n\n".join(_separate_sentences(paragraph) for paragraph in paragraphs if paragraph)
    # spaCy takes quadratic time over a long run of punctuation, so cut it at 20 marks.
    return re.sub(r"((?:[^\w\s]|_){20})(?:[^\w\s]|_)+", r"\1", text)


def clean_caption(text: str) -> str:
    """On one line. Here the text inside a <figcaption> is what we want."""
    return " ".join(clean(re.sub(r"(?i)<(/?)figcaption\b", r"<\1p", text)).split())


# ---- 9. Reading a source: from its tables to Records -----------------------------------------
# `metrics.read_rows` gives the rows of one table, and `read_records` turns them into Records.

MAX_ARTICLE = 500_000  # characters


class Record(NamedTuple):
    where: str  # its place in the source, for messages
    id: str = ""
    caption: str = ""
    article: str = ""
    image: str = ""  # an absolute path; empty if the record names none
    article_id: str = ""
    headline: str = ""
    source: str = ""
    split: str = ""  # one of SPLITS; empty if the record names none
    synthetic: bool = False
    problem: str = ""  # why it must be skipped
    detail: str = ""


_SPLIT_NAMES = {"training": "train", "restval": "train", "testing": "test"}
_SPLIT_NAMES |= dict.fromkeys(["valid", "validation", "dev", "development"], "val")
_RELEASE_FILES = "captioning_dataset.json article+caption.json article_caption.json data.json"
_TABLE = re.compile(  # a table, but not one of the files that stand beside one
    r"(?![.~]|(img_splits|image_urls|dataset_infos?)\.json)"
    r".*\.(jsonl?|ndjson|[ct]sv|parquet|xlsx)(\.gz)?",
    re.I,
)


def _split_name(name: str) -> str:
    return _SPLIT_NAMES.get(name.lower(), name.lower())


def _tables(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _TABLE.fullmatch(path.name))


def _split_of(path: Path) -> str:
    """That of news_train.csv, test-00000-of-00002.parquet or val2017, or ''."""
    named = {_split_name(word) for word in re.findall("[A-Za-z]+", path.name)} & set(SPLITS)
    return named.pop() if len(named) == 1 else ""


def find_tables(source: Path) -> dict[Path, str]:
    """The files that list the records, each with the split that its name gives, or ''."""
    if not source.is_dir():
        return {source: ""}
    if any(source.glob("*.arrow")) or (source / "dataset_dict.json").exists():
        raise UserError(f"{source} was written by save_to_disk. Export it with to_parquet.")
    tables = _tables(source)
    folders = [path for path in sorted(source.glob("[!.]*")) if path.is_dir() and _tables(path)]
    split_folders = [folder for folder in folders if _split_of(folder)]
    inner = [folder for folder in folders if folder.name in ("origin", "data")]
    if tables and not split_folders:
        found = _choose_tables(source, tables)
    elif split_folders and not tables:  # train/metadata.jsonl
        found = {table: _split_of(one) for one in split_folders for table in find_tables(one)}
    elif inner and not tables:
        found = find_tables(inner[0])
    elif not tables:
        raise UserError(f"{source} holds no JSON, CSV, TSV, Parquet or xlsx file. Check the path.")
    else:
        found = {}
    if not found:
        held = ", ".join(path.name for path in (tables + split_folders)[:5])
        raise UserError(f"{source} is ambiguous: it holds {held}. Name the one to read.")
    used = {*found, *(path.parent for path in found)}
    if others := [path.name for path in tables + folders if path not in used]:
        metrics.say_once(f"In {source}, these are left out: {', '.join(others)}.")
    return found if len(set(found.values())) > 1 else dict.fromkeys(found, "")


def _choose_tables(folder: Path, tables: list[Path]) -> dict[Path, str]:
    """A release's own file, a table for each split, or the shards of one split. Else nothing."""
    names = [path.name.removesuffix(".gz") for path in tables]
    if len(set(names)) < len(names):
        return {}
    for name in _RELEASE_FILES.split():
        if name in names:
            return {tables[names.index(name)]: ""}
    by_split = all(map(_split_of, tables)) and len({Path(name).suffix for name in names}) == 1
    shards = _split_of(folder) and len({re.sub(r"\d+", "0", name) for name in names}) == 1
    if len(tables) == 1 or by_split or shards:
        return {path: _split_of(path) for path in tables}
    return {}


def _read_splits(path: Path) -> Fields | None:
    """GoodNews's img_splits.json, if there is one."""
    splits = metrics.json_document(metrics.read_text(path), path) if path.is_file() else None
    if splits is not None and not isinstance(splits, dict):
        raise UserError(f'{path} must map names to splits, as in {{"abc_0": "train"}}.')
    return splits


def _goodnews_samples(row: Row, splits: Fields | None) -> Iterator[Row]:
    """GoodNews keeps an article with the captions of all its images."""
    key = row.key or _optional(row.fields.get("id") or row.fields["_id"])
    article = {name: value for name, value in row.fields.items() if name != "images"}
    for number, caption in row.fields["images"].items():
        name = f"{key}_{number}"
        split = splits and splits.get(name, splits.get(f"{name}.jpg"))
        sample = {"id": name, "article_id": key, "caption": caption, "image": f"{name}.jpg"}
        problem = "" if split or splits is None else "not in img_splits.json"
        yield Row(row.where, article | sample | {"split": split}, problem)


def _nytimes_samples(row: Row) -> Iterator[Row]:
    """NYTimes800k keeps an article as a list of paragraphs and captions."""
    article = dict(row.fields)
    parts = [part for part in article.pop("parsed_section") if isinstance(part, dict)]
    key = _optional(article.get("id") or article.get("_id")) or row.key or row.where
    article["article"] = [
        part.get("text") or "" for part in parts if part.get("type") == "paragraph"
    ]
    captions = [(n, part) for n, part in enumerate(parts) if part.get("type") == "caption"]
    for number, part in captions:
        sample = {"id": f"{key}_{number}", "article_id": key, "caption": part.get("text")}
        yield Row(row.where, article | sample | {"image": f"{part.get('hash')}.jpg"})
    if not captions:
        yield Row(row.where, {}, "article without photos")


_COLUMNS = {  # each of our fields, with the names that tables give it, the likeliest first
    "caption": "caption captions image_caption photo_caption cutline",
    "article": "article article_text article_body body body_text content story maintext full_text "
    "paragraphs context",
    "article_path": "article_path article_file",
    "image": "image image_path file_name filename img images image_file image_name image_filename "
    "img_path photo picture photo_path file path",
    "headline": "headline title heading",
    "id": "id _id",
    "article_id": "article_id",
    "source": "source",
    "split": "split",
}
_PICTURE_FILE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|hei[cf]|avif)(\?\S*)?\s*$", re.I)


def _is_picture(value: Any) -> bool:
    value = metrics.listed(value)
    if isinstance(value, list):
        return bool(value) and _is_picture(value[0])
    if isinstance(value, dict):  # Hugging Face's: bytes and path
        return isinstance(value.get("bytes"), bytes) or _is_picture(value.get("path"))
    if isinstance(value, str):
        return bool(_PICTURE_FILE.search(value[-500:])) and not is_address(value)
    return isinstance(value, bytes)


class Columns:
    """Renames each row's fields to ours, and remembers what it did. `given` are OURS=THEIRS."""

    def __init__(self, given: Sequence[str] = (), captioned: bool = True) -> None:
        self._captioned = captioned
        self._given = {}
        for pair in given:
            ours, equals, theirs = pair.partition("=")
            if not equals or ours not in _COLUMNS:
                raise UserError(
                    f"--columns {pair} is unclear. Give OURS=THEIRS, as in article=body, where "
                    f"ours is one of {', '.join(_COLUMNS)}."
                )
            self._given[ours] = metrics.column(theirs)
        self._used: TextFields = {}  # theirs -> ours
        self._seen: dict[str, None] = {}

    def _choose(self, names: Collection[str], pictures: Collection[str] = ()) -> TextFields:
        """For each of our fields, the column that holds it."""
        chosen = {ours: theirs for ours, theirs in self._given.items() if theirs in names}
        free = set(names) - set(self._given.values())
        for ours, usual in _COLUMNS.items():
            wants_caption = self._captioned and "caption" not in chosen
            found = [name for name in usual.split() if name in free]
            if ours == "image":  # `file_name` or `photo` may be anything, so its value must tell
                own = [name for name in found if name in ("image", "image_path")]
                found = [name for name in found if name in pictures] + own
            if ours == "article" and found and "text" in free and not wants_caption:
                found.append("text")
            if found and ours not in self._given:
                if ours in ("caption", "article") and found[1:] and ours not in found:
                    raise UserError(
                        f"The {ours} could be in the column {' or '.join(found)}. "
                        f"Say which, as in --columns {ours}={found[-1]}."
                    )
                chosen[ours] = found[0]
        if "text" in free and "text" not in chosen.values():  # whichever is still wanted
            has_article = {"article", "article_path"} & {*chosen, *self._given}
            chosen.setdefault("caption" if has_article else "article", "text")
        return chosen

    def suffice(self, ours: Collection[str]) -> bool:
        has_article = "article" in ours or "article_path" in ours
        return has_article and ("caption" in ours or not self._captioned)

    def fits(self, theirs: list[str]) -> bool:
        return "parsed_section" in theirs or self.suffice(self._choose(theirs))  # NYTimes800k's

    def __call__(self, row: Fields) -> Fields:
        pictures = [name for name, value in row.items() if _is_picture(value)]
        chosen = self._choose(row, pictures)
        self._seen.update(dict.fromkeys(row))
        self._used.update({theirs: ours for ours, theirs in chosen.items()})
        return {ours: row[theirs] for ours, theirs in chosen.items()}

    def report(self, source: object) -> str:
        """Once every row is read: what was used and what was not."""
        for ours, theirs in self._given.items():
            if theirs and theirs not in self._seen:
                raise UserError(
                    f"{source} has no column '{theirs}' for --columns {ours}. "
                    f"Choose from {', '.join(list(self._seen)[:30])}."
                )
        used = [name if name == ours else f"{name} as {ours}" for name, ours in self._used.items()]
        ignored = [name for name in self._seen if name and name not in {*self._used, "synthetic"}]
        text = f"Columns used: {', '.join(used) or 'none'}."
        return f"{text} Ignored: {', '.join(ignored[:30])}." if ignored else text


def names_a_file(article: str) -> bool:
    """Whether this is a file's name where an article's text was expected."""
    ends_so = re.search(r"\.(te?xt|md|html?|pdf|rtf|docx?|odt)(\.gz)?$", article[-10:], re.I)
    return bool(ends_so) and len(article) < 260 and "\n" not in article


def story_of(text: str, name: object) -> str:
    """The text itself, unless it is a whole web page. Then only the page's story."""
    if not re.match(r"(?is)\s*(?=<).{0,5000}?<(!doctype html|html|head)[\s>]", text):
        return text
    from support.web_pages import read_page

    return read_page(text, name).story


def read_article(path: Path) -> str:
    """From a text file or a saved web page. The path - is standard input."""
    content = sys.stdin.buffer.read() if str(path) == "-" else metrics.read_bytes(path)
    if re.match(rb"\s*(%PDF-|{\\rtf|PK\x03\x04|From: <Saved by|MIME-Version:)", content):
        raise metrics.NotText(f"{path} is PDF, RTF, Word or a web archive. Save it as plain text.")
    return story_of(metrics.decode(content, path), path)


def _text(value: object) -> str:
    """A field as text: numbers are fine as ids, and a list of paragraphs as an article."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if isinstance(value, dict | list | bool):
        raise TypeError(f"expected text, found {type(value).__name__}")
    if isinstance(value, float):  # pandas writes NaN for a blank and 7.0 for 7
        return "" if value != value else str(value).removesuffix(".0")
    return "" if value is None else str(value).strip()


def _optional(value: Any) -> str:
    """An id, a headline or a source. NewsAPI, the Times and MongoDB keep some in an object."""
    if isinstance(value, dict):
        keys = "name", "main", "$oid", "$numberInt", "$numberLong"
        value = next((value[key] for key in keys if value.get(key)), None)
    with suppress(TypeError):
        return _text(value)[: metrics.MAX_CAPTION]
    return ""


def _locate(name: str, folders: list[Path]) -> str:
    """Where a named file is, or where it was first looked for."""
    name = name.replace("\\", "/")
    spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
    places = [os.path.join(folder, spelling) for folder in folders for spelling in spellings]
    return os.path.abspath(next(filter(os.path.isfile, places), places[0]))


def _unpacked(image: bytes) -> str:
    """An image that a table holds becomes a file in the cache, named for its bytes."""
    name = hashlib.sha256(image).hexdigest()[:32]
    path = metrics.cache_folder("data") / "images" / name[:2] / name
    if not path.exists():
        with replacing(path) as file:
            file.write(image)
    return str(path)


def _image(value: Any, folders: list[Path]) -> str:
    value = metrics.listed(value)
    if isinstance(value, list):
        if len(value) > 1:
            raise TypeError("several images; give each its own record")
        value = value[0] if value else None
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return _unpacked(value)
    name = _text(value)
    return name if not name or is_address(name) else _locate(name, folders)


def _with_article(record: Record, file_name: str, home: Path) -> Record:
    """The article may be a whole web page, or be in a file of its own."""
    if names_a_file(record.article):
        exists = os.path.isfile(_locate(record.article, [home]))
        file_name = record.article if exists or " " not in record.article else ""
    elif record.article:
        file_name = ""
    if is_address(address := file_name or record.article):
        return record._replace(problem="article is a web address", detail=address)
    if not file_name:
        return record._replace(article=story_of(record.article, f"The article of {record.where}"))
    if not os.path.isfile(path := _locate(file_name, [home])):
        return record._replace(problem="missing article", detail=path)
    try:
        return record._replace(article=read_article(Path(path)))
    except (metrics.NotText, OSError) as error:
        return record._replace(problem="unreadable article", detail=str(error))


def _record(row: Row, columns: Columns, home: Path, folders: list[Path]) -> Record:
    if row.problem:
        return Record(row.where, _optional(row.fields.get("id")), problem=row.problem)
    values = columns(row.fields)
    record = Record(
        where=row.where,
        id=_optional(values["id"]) if "id" in values else row.key,
        article_id=_optional(values.get("article_id")),
        headline=_optional(values.get("headline")),
        source=_optional(values.get("source")),
        synthetic=row.fields.get("synthetic") is True,
    )
    try:
        caption = metrics.listed(values.get("caption"))
        if isinstance(caption, list) and len(caption) > 1:
            raise TypeError("several captions; give each its own record")
        record = record._replace(
            caption=_text(caption),
            article=_text(metrics.listed(values.get("article"))),
            image=_image(values.get("image"), folders),
            split=_split_name(_text(values.get("split"))),
        )
        record = _with_article(record, _text(values.get("article_path")), home)
    except TypeError as error:
        return record._replace(problem="field of the wrong type", detail=str(error))
    if record.problem:
        return record
    if not columns.suffice(values):
        return record._replace(problem="no caption or article field", detail=", ".join(row.fields))
    if len(record.article) > MAX_ARTICLE:
        return record._replace(article="", problem=f"article over {MAX_ARTICLE:,} characters")
    if len(record.caption) > metrics.MAX_CAPTION:
        return Record(
            row.where, record.id, problem=f"caption over {metrics.MAX_CAPTION:,} characters"
        )
    if record.split and record.split not in SPLITS:
        return record._replace(problem="unknown split name", detail=record.split)
    return record


def _read_table(path: Path, images: str, columns: Columns) -> Iterator[Record]:
    home = path.parent
    usual = [home / n for n in ("images", "resized", "images_processed") if (home / n).is_dir()]
    splits = _read_splits(home / "img_splits.json")
    needed = "Name the columns caption and article, or give yours as in --columns article=text."
    for row in metrics.read_rows(path, columns.fits, needed):
        has_id = row.key or row.fields.get("id") or row.fields.get("_id")
        folders = [*usual, home]
        if has_id and "caption" not in row.fields and isinstance(row.fields.get("images"), dict):
            samples = _goodnews_samples(row, splits)
        elif isinstance(row.fields.get("parsed_section"), list):
            samples = _nytimes_samples(row)
        else:
            samples = iter([row])
            folders = [home, *usual]
        for sample in samples:
            yield _record(sample, columns, home, [Path(images)] if images else folders)


def read_records(
    source: Path, images: str = "", columns: Columns | None = None
) -> Iterator[Record]:
    """Every record of a source, in order. Those that cannot be used carry a `problem`."""
    tables = find_tables(source)
    if images and not os.path.isdir(images):
        raise UserError(f"{images} is not a folder. Point --images at the one with the pictures.")
    first_in: dict[str, Path] = {}  # the first table that has each id
    for path, split in tables.items():
        for record in _read_table(path, images, columns or Columns()):
            if len(tables) > 1:
                name = path.relative_to(source).as_posix()
                if record.id and first_in.setdefault(record.id, path) != path:
                    record = record._replace(id=f"{name} {record.id}")  # each may count from 0
                where = f"{name}, {record.where}"
                record = record._replace(where=where, split=record.split or split)
            yield record


# ---- 10. The prepared folder, which docs/data.md describes -----------------------------------
# Records are annotated in shards, on every core. Each shard is saved, so that an interrupted
# `prepare` can go on. The shards are then joined into the folder's arrays.

FORMAT = 1
SHARD = 256  # records
OWN_FEATURES = "--image-features"  # stands in the place of a ResNet's name


@dataclass(frozen=True)
class Preparation:
    """How a raw source becomes a prepared folder. `add_preparation_flags` describes each field."""

    images: str = ""
    resnet: str = "resnet152"  # empty to prepare the text alone, without opening any image
    spacy: str = metrics.SPACY
    limit: int = 0
    sampling: str = "all"
    image_size: int = 224
    features: str = "auto"
    image_features: str = ""
    columns: Sequence[str] = ()
    captioned: bool = True  # false for a table that is only to be captioned

    def __post_init__(self) -> None:
        if self.limit < 0:
            raise UserError(f"--limit is {self.limit}. Give a number of 0 or more.")
        if not 32 <= self.image_size <= 1024:
            raise UserError(f"--image-size is {self.image_size}. Give a number from 32 to 1024.")
        if self.sampling not in ("all", "visualnews"):
            raise UserError(f"--sampling is {self.sampling!r}. Choose from all, visualnews.")
        if self.features not in ("auto", "cached", "live"):
            raise UserError(f"--features is {self.features!r}. Choose from auto, cached, live.")


def _cleaned(record: Record, how: Preparation) -> Record:
    record = record._replace(
        id=record.id or record.where,
        caption=clean_caption(record.caption),
        article=clean(record.article),
        headline=clean(record.headline),
    )
    if not record.problem and how.captioned and not record.caption:
        return record._replace(problem="blank caption")
    if not record.problem and not record.article:
        return record._replace(problem="blank article")
    return record


Shard = tuple[list[Fields], list[str]]  # a row for each record, and the texts to annotate


def _shards(records: Iterable[Record]) -> Iterator[Shard]:
    """A row names its texts by number. An article with several photos is annotated only once."""
    articles: dict[str, int] = {}  # the number of each distinct article
    rows: list[Fields] = []
    texts: list[str] = []
    earlier = 0  # texts in the shards before this one

    def add(text: str) -> int:
        texts.append(text)
        return earlier + len(texts) - 1

    for record in records:
        row = record._asdict() | {"article": digest(record.article), "headline": ""}
        if not record.problem:
            if row["article"] not in articles:
                articles[row["article"]] = add(record.article)
            row["texts"] = add(record.caption), articles[row["article"]], add(record.headline)
            row["story"] = story_key(record.article)
            row["photo"] = _photo_digest(record.image)
        rows.append(row)
        if len(rows) == SHARD or sum(map(len, texts)) > 1_000_000:
            yield rows, texts
            earlier += len(texts)
            rows, texts = [], []
    if rows:
        yield rows, texts


def _write_shard(path: Path, shard: Shard, how: Preparation) -> None:
    """The slow part: try every image, and run spaCy on every text."""
    rows, texts = shard
    for row in [row for row in rows if not row["problem"]]:
        try:
            needs_image = how.resnet and (how.captioned or row["image"])
            image = open_image(row["image"]) if needs_image else None
            if how.sampling == "visualnews":
                row["problem"] = sampling_problem(row["caption"], image)
        except BadImage as error:
            row.update(problem=error.reason, detail=error.detail)
    lexicon, annotated = annotate(texts, how.spacy)
    notes = {"rows": rows, "lexicon": lexicon, "lengths": [len(text) for text in annotated]}
    tokens = np.concatenate([np.zeros(0, TOKEN), *annotated])
    with replacing(path) as file:
        np.savez(file, notes=json.dumps(notes).encode(), tokens=tokens)


def _read_shard(path: Path) -> tuple[Fields, Text]:
    with np.load(path, allow_pickle=False) as shard:
        return json.loads(shard["notes"].tobytes()), shard["tokens"]


def _start_worker() -> None:
    """A worker leaves Ctrl-C to its parent, and ends when the parent does."""

    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()


def _write_shards(
    records: Iterable[Record], total: int, folder: Path, how: Preparation
) -> list[Path]:
    workers = min(cores(), math.ceil(total / SHARD), 61)  # Windows allows no more
    # Forked workers share one loaded spaCy. Elsewhere forking is unsafe, and each loads its own.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    made_by = preparing_code(), how.spacy, how.sampling, bool(how.resnet), how.captioned
    paths = []
    pending: deque[Future[None]] = deque()
    pool = ProcessPoolExecutor(workers, context, _start_worker)
    try:
        for shard in _shards(progress(records, "Annotating", total=total, unit=" records")):
            # A shard is named for its content, so one left by an earlier attempt cannot be stale.
            paths.append(path := folder / f"{digest(made_by, shard)}.npz")
            if workers == 1 and not path.exists():
                _write_shard(path, shard, how)
            elif not path.exists():
                pending.append(pool.submit(_write_shard, path, shard, how))
            if len(pending) > 2 * workers:  # a short queue keeps the memory small
                pending.popleft().result()
        for job in pending:
            job.result()
    except BrokenProcessPool:
        raise UserError(
            "A worker died. In a script, put the work under `if __name__ == '__main__':`. "
            "Otherwise memory ran out: run the same command with OMP_NUM_THREADS set lower."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return paths


def _usable(rows: list[Fields]) -> list[Fields]:
    return [row for row in rows if not row["problem"]]


def _choose_samples(rows: list[Fields], sampling: str) -> None:
    """Give each row an id of its own and a split, or else the `problem` that keeps it out."""
    ids, samples = set(), set()
    for row in _usable(rows):
        sample = row["id"], row["caption"], row["article"], row["image"], row["split"]
        if sample in samples:
            row["problem"] = "repeated record"
        elif row["id"] in ids:  # each photo of a story may carry the story's id
            row["id"] += f" ({row['where']})"
        ids.add(row["id"])
        samples.add(sample)

    kept = _usable(rows)
    firsts = article_groups([(row["story"], row["article_id"], row["photo"]) for row in kept])
    splits = assign_splits([kept[i]["article"] for i in firsts], [row["split"] for row in kept])
    pairs = [(row["story"], story_key(row["caption"])) for row in kept]
    held_out = {pair for pair, split in zip(pairs, splits, strict=True) if split != "train"}
    for row, pair, split in zip(kept, pairs, splits, strict=True):
        row["split"] = split
        if split == "train" and pair in held_out:
            row["problem"] = "also in validation or test"

    for split in SPLITS if sampling == "visualnews" else ():
        members = [row for row in _usable(rows) if row["split"] == split]
        by_source: dict[str, list[str]] = {}
        for row in members:
            by_source.setdefault(row["source"], []).append(row["id"])
        chosen = set(balance_sources(by_source.values(), split))
        for row in members:
            row["problem"] = "" if row["id"] in chosen else "more than its source's share"


_CURES = {
    "missing image": "Point --images at the folder that holds the pictures.",
    "missing article": "Unpack the articles beside the source file.",
    "no caption or article field": "Name yours, as in --columns caption=alt article=body.",
    "image is a web address, and nothing is fetched": "Download the pictures first.",
    "article is a web address": "Nothing is fetched: give the text, or see `data.py collect`.",
    "not in img_splits.json": "Mend that file, or remove it to split by article.",
    "unknown split name": "Name the splits train, val and test.",
    "caption outside 5 to 31 words": "Drop --sampling visualnews.",
    "image under 180 pixels": "Drop --sampling visualnews.",
}


def _write_samples(folder: Path, rows: list[Fields], ends: np.ndarray, source: Path) -> Fields:
    """Write samples.npy, records.jsonl and skipped.jsonl, and return their counts.
    Text number i lies between ends[i] and ends[i + 1] of the tokens."""
    kept = _usable(rows)
    skipped = Counter(row["problem"] for row in rows if row["problem"])
    if not kept:
        [(reason, count)] = skipped.most_common(1)
        first = next(row for row in rows if row["problem"] == reason)
        example = f"{first['where']} {first['detail'][:300]}".strip()
        raise UserError(
            f"{source} has no usable record. The likeliest cause is '{reason}', in {count} of "
            f"{len(rows)} (first: {example}). {_CURES.get(reason, 'Mend those.')}"
        )
    with replacing(folder / "skipped.jsonl") as file:
        for row in rows:
            if row["problem"]:
                entry = {name: row[name] for name in ("where", "id", "detail")}
                file.write(metrics.json_line({"reason": row["problem"]} | entry))
    sources: dict[str, int] = {}
    samples = np.zeros(len(kept), SAMPLE)
    with replacing(folder / "records.jsonl") as file:
        for index, row in enumerate(kept):
            start = file.tell()
            names = "id", "caption", "image", "article_id", "source", "story"
            file.write(metrics.json_line({name: row[name] for name in names}))
            spans = [ends[number : number + 2] for number in row["texts"]]
            outlet = sources.setdefault(row["source"], len(sources))
            samples[index] = *spans, (start, file.tell()), SPLITS.index(row["split"]), outlet
    with replacing(folder / "samples.npy") as file:
        np.save(file, samples)
    splits = {name: sum(row["split"] == name for row in kept) for name in SPLITS}
    return {"splits": splits, "skipped": dict(skipped), "sources": list(sources)}


def _write_header(file: IO[bytes], dtype: Any, shape: tuple[int, ...]) -> None:
    """Begin a .npy file whose rows are then appended, so that they are never all in memory."""
    descr = np.lib.format.dtype_to_descr(np.dtype(dtype))
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _write_tokens(folder: Path, shards: list[Path], count: int, spacy: str) -> None:
    """Write tokens.npy, lexicon.json and vectors.npy. Each shard has a lexicon of its own, so its
    words are numbered again."""
    lexicon: dict[str, int] = {}
    with replacing(folder / "tokens.npy") as file:
        _write_header(file, TOKEN, (count,))
        for notes, tokens in map(_read_shard, progress(shards, "Joining", unit=" shards")):
            ids = [lexicon.setdefault(word, len(lexicon)) for word in notes["lexicon"]]
            tokens["word"] = np.array(ids, np.int32)[tokens["word"]]
            file.write(tokens.tobytes())
    words = list(lexicon)
    metrics.write_json(folder / "lexicon.json", words)
    nlp = metrics.load_spacy(spacy)
    with replacing(folder / "vectors.npy") as file:
        _write_header(file, "<f4", (len(words), nlp.vocab.vectors_length))
        for first in progress(range(0, len(words), 10_000), "Looking up vectors"):
            file.write(spacy_vectors(nlp, words[first : first + 10_000]).tobytes())


def _publish(scratch: Path, out: Path, last: str) -> None:
    """Move a finished folder into place. If `out` exists it is kept, as a shell may be in it. The
    files are then moved one by one, ending with the one that marks the folder as whole."""
    if not out.exists():
        return metrics.rename(scratch, out)
    for path in sorted(scratch.iterdir(), key=lambda path: path.name == last):
        metrics.rename(path, out / path.name)
    scratch.rmdir()


def _write_prepared(
    out: Path, source: Path, records: Iterable[Record], total: int, how: Preparation, info: Fields
) -> None:
    """Clean, annotate, split and store. The folder has a temporary name until it is whole."""
    folder = out.with_name(f".{out.name}.partial")
    parts = describe_parts(how.spacy, how.resnet, how.image_size)
    cleaned = (_cleaned(record, how) for record in records)
    shards = _write_shards(cleaned, total, folder / "shards", how)
    rows, lengths = [], [0]
    for notes, _ in map(_read_shard, shards):
        rows += notes["rows"]
        lengths += notes["lengths"]
    gives_splits = any(row["split"] for row in rows)
    _choose_samples(rows, how.sampling)
    counts = _write_samples(folder, rows, np.cumsum(lengths), source)
    _write_tokens(folder, shards, sum(lengths), how.spacy)
    (folder / "features.npy").unlink(missing_ok=True)  # an earlier attempt's
    if how.image_features:
        own = read_own_features(how.image_features)
        kept = [place for place, row in enumerate(rows) if not row["problem"]]
        describe_own_features(parts, own)
        with replacing(folder / "features.npy") as file:
            _write_header(file, "<f2", (len(kept), *own.shape[1:]))
            file.writelines(own[place].astype("<f2").tobytes() for place in kept)
    about = {"format": FORMAT, **info, "gives_splits": gives_splits, "parts": parts, **counts}
    metrics.write_json(folder / "corpus.json", about)
    shutil.rmtree(folder / "shards")
    _publish(folder, out, last="corpus.json")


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
    if isinstance(info, dict) and info.get("format", FORMAT) != FORMAT:
        raise UserError(
            f"{folder} has format version {info['format']}, and this code reads {FORMAT}. "
            "Update the code."
        )
    needed = {"format", "parts", "digest", "name", "splits", "skipped", "sources", "synthetic"}
    if not isinstance(info, dict) or not needed <= set(info):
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
    parts = info["parts"].copy()
    if features is not None:
        if features.ndim != 3 or len(features) != len(samples):
            raise _damaged(folder / "features.npy")
        parts["image_dim"] = features.shape[2]  # the file may have been replaced
    elif parts["resnet"] == OWN_FEATURES:
        raise _damaged(folder / "features.npy")
    return Corpus(lexicon, vectors, tokens, samples, records, parts, info, features, folder)


class _Images(NamedTuple):
    image: Tensor | None = None


def _no_text(_: Indices) -> _Images:
    return _Images()


def with_cached_features(corpus: Corpus, device: torch.device, workers: int = -1) -> Corpus:
    """The corpus with its features.npy, which is written first if need be."""
    if not corpus.parts["resnet"] or corpus.features is not None:
        return corpus
    assert corpus.folder
    path = corpus.folder / "features.npy"
    if not path.exists():
        with metrics.locked(path):
            if not path.exists():  # another process may have written it meanwhile
                _write_features(path, corpus, Loader(corpus, _no_text, device, True, workers))
    return replace(corpus, features=map_file(path))


def _write_features(path: Path, corpus: Corpus, loader: Loader, batch_size: int = 32) -> None:
    """Batches are appended to a .partial file, so an interrupted run keeps what it has done."""
    unfinished = path.with_suffix(".partial")
    count = len(corpus.samples)
    shape = math.ceil(corpus.parts["image_size"] / 32) ** 2, corpus.parts["image_dim"]  # K, C
    row = 2 * math.prod(shape)  # bytes
    unfinished.touch()
    needed = count * row - unfinished.stat().st_size
    if needed > (free := shutil.disk_usage(path.parent).free):
        raise UserError(
            f"{path} needs {needed / 1e9:.1f} GB and the disk has {free / 1e9:.1f} GB. "
            "Free some space, or give --features live."
        )
    with open(unfinished, "r+b") as file:
        _write_header(file, "<f2", (count, *shape))
        start = file.tell()
        done = (file.seek(0, os.SEEK_END) - start) // row // batch_size * batch_size
        file.truncate(file.seek(start + done * row))
        firsts = range(done, count, batch_size)
        groups = [np.arange(first, min(first + batch_size, count)) for first in firsts]
        for batch in progress(loader(groups), "Image features", total=len(groups)):
            features = batch.image.cpu().half()
            if not features.isfinite().all():
                raise UserError(
                    f"{corpus.parts['resnet']} gives features that are not finite on this device, "
                    "so they are not stored. Check its weights, or prepare with --device cpu."
                )
            file.write(features.numpy().tobytes())
        file.flush()
        os.fsync(file.fileno())
    metrics.write_json(path.with_suffix(".json"), _array_digest(map_file(unfinished)))
    metrics.rename(unfinished, path)


def _array_digest(array: np.ndarray) -> str:
    """Past 256 MB, only evenly spaced rows are read."""
    rows = array[:: 1 + array.nbytes // 2**28]
    return digest(rows.shape, hashlib.sha256(rows.tobytes()).hexdigest())


def features_digest(corpus: Corpus) -> str:
    """The ResNet's features differ in their last bits from one device to another. So unless the
    file has been replaced since we wrote it, the ResNet's own fingerprint stands for them."""
    assert corpus.folder and corpus.features is not None
    found = _array_digest(corpus.features)
    written = corpus.folder / "features.json"
    is_ours = written.exists() and _read_json(written) == found
    return corpus.parts["resnet_id"] if is_ours else found


def text_digest(corpus: Corpus) -> str:
    """A hash of the corpus's tokens and splits."""
    state = hashlib.sha256(json.dumps(corpus.lexicon).encode())
    state.update(corpus.tokens.view(np.uint8).data)
    for name in ("caption", "article", "headline", "split"):
        state.update(corpus.samples[name].tobytes())
    return state.hexdigest()[:16]


def read_own_features(path: StrPath, one_image: bool = False) -> np.ndarray:
    """A user's .npy file, as (records, K, C)."""
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError:
        raise UserError(f"{path} is no .npy file of numbers. Write it with np.save.") from None
    rows = array[None] if one_image and array.ndim < 3 else array
    if rows.ndim not in (2, 3) or not rows.size or (one_image and len(rows) > 1):
        each = "the image" if one_image else "each record"
        raise UserError(f"{path} has shape {array.shape}. Give (K, C) or (C) for {each}.")
    if rows.dtype.kind not in "fiu" or not -65504 <= rows.min() <= rows.max() <= 65504:
        raise UserError(f"{path} has values that are no finite float16. Mend or rescale them.")
    return rows.reshape(len(rows), -1, rows.shape[-1])


def describe_own_features(parts: Parts, features: np.ndarray) -> None:
    """Name these features in `parts`. Nothing tells two encoders of one shape apart."""
    _, K, C = features.shape
    parts.update({"resnet": OWN_FEATURES, "resnet_id": f"{K} x {C}", "image_dim": C})


def fingerprint(values: ArrayLike) -> str:
    """Tells one set of pretrained numbers from another, whatever its file is called."""
    return hashlib.sha256(np.asarray(values, dtype="<f4").tobytes()).hexdigest()[:16]


def describe_parts(spacy: str, resnet: str, image_size: int) -> Parts:
    """Load the pretrained parts and fingerprint them. An empty `resnet` means no images."""
    bias = list(load_resnet(resnet).parameters())[-1] if resnet else torch.zeros(0)  # (C,)
    return Parts(
        spacy=spacy,
        vectors="",
        vectors_id=fingerprint(spacy_vectors(metrics.load_spacy(spacy), ["the", "news", "Paris"])),
        resnet=resnet,
        resnet_id=fingerprint(bias) if resnet else "",
        image_size=image_size if resnet else 0,
        image_dim=len(bias),
    )


def with_vectors(corpus: Corpus, path: Path) -> Corpus:
    """The corpus with the word vectors of a GloVe text file in place of spaCy's."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. Give --vectors a GloVe text file.")
    words = [word.replace("’", "'") for word in corpus.lexicon]
    wanted = {*words, *map(str.lower, words)}
    found: dict[str, np.ndarray] = {}
    state = hashlib.sha256()
    width = 0
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(progress(file, "Reading vectors"), 1):
            line = line.replace("\t", " ").rstrip(" \n")
            if not line or line[0] == " ":  # a blank line, or the vector of a space
                continue
            if number == 1 and re.fullmatch(r"\d+ \d+", line):  # word2vec's two sizes
                continue
            state.update(line.encode())
            width = width or line.count(" ")
            try:
                if not 0 < width <= line.count(" "):
                    raise ValueError
                if line[: line.index(" ")] in wanted:
                    word, *values = line.rsplit(" ", width)  # a few GloVe words hold spaces
                    if not np.isfinite(found.setdefault(word, np.array(values, np.float32))).all():
                        raise ValueError
            except ValueError:
                raise UserError(
                    f"{path}, line {number}: expected a word and {width or 'its'} numbers. "
                    "Give a whole GloVe text file, in UTF-8."
                ) from None
    if not found:
        raise UserError(f"{path} has a vector for no word of this text. Give a GloVe text file.")
    table = np.zeros((len(words), width), np.float32)
    for row, word in zip(table, words, strict=True):
        row[:] = found.get(word, found.get(word.lower(), 0))
    parts = corpus.parts.copy()
    parts.update({"vectors": str(path.resolve()), "vectors_id": state.hexdigest()[:16]})
    return replace(corpus, vectors=table, parts=parts)


# ---- 11. `prepare`: from a source to a Corpus, through the cache -----------------------------


def prepare(
    source: StrPath | None = None, out: StrPath | None = None, device: str = "auto", **options: Any
) -> Corpus:
    """The Corpus of a prepared folder, of a raw source or, by default, of the demo.

    A raw source is first cleaned, annotated and stored, in `out` or else in the cache. Its image
    features are cached too, unless features="live". The `options` are the fields of Preparation.
    """
    how = replace(Preparation() if source else DEMO, **options)
    hardware = pick_device(device)
    source = Path(source) if source else demo_source()
    if is_prepared(source):
        corpus = open_prepared(source)
        _refuse_other_options(corpus, source, out, options)
    else:
        corpus = _prepare_source(source, Path(out).resolve() if out else None, how)
    if corpus.info.get("code") != preparing_code():
        say(
            f"{corpus.folder} was prepared by other code, and keeps the text and splits that it "
            "has. To get this code's, prepare its source again in a new folder."
        )
    if how.images and corpus.parts["resnet"]:
        _find_moved_images(corpus, how.images)
    if how.features == "live" and corpus.parts["resnet"] != OWN_FEATURES:
        return replace(corpus, features=None)
    return with_cached_features(corpus, hardware)


def _refuse_other_options(corpus: Corpus, source: Path, out: StrPath | None, given: Fields) -> None:
    if out and Path(out).resolve() != corpus.folder:
        raise UserError(f"{source} is prepared already. Copy it to {out}, or drop --out.")
    for name in given.keys() - {"features", "images", "captioned"}:
        if given[name] and given[name] != (before := corpus.parts.get(name)):
            raise UserError(
                f"{source} is prepared already{f' with {before}' if before else ''}, so "
                f"--{name.replace('_', '-')} {given[name]} cannot apply. "
                "Drop it, or give the raw source."
            )


def _prepare_source(source: Path, out: Path | None, how: Preparation) -> Corpus:
    """One pass over the records hashes them. If no folder has that hash, a second prepares it."""
    columns = Columns(how.columns, how.captioned)

    def records(limit: int = how.limit) -> Iterator[Record]:
        return islice(read_records(source, how.images, columns), limit or None)

    count = 0
    content = paths = ""  # hashes of the text and the images' bytes, and of the images' paths
    synthetic = False
    for record in progress(records(), "Reading", unit=" records"):
        image = "" if how.image_features else record.image  # such a photo is only for the gallery
        photo = _photo_digest(image) or bool(image)
        content = digest(content, record._replace(image="", detail=""), photo)
        paths = digest(paths, image) if image else paths
        synthetic |= record.synthetic
        count += 1
    if not count:
        raise UserError(f"{source} has no records. Check that it was copied whole.")
    if not synthetic:
        say(columns.report(source))

    how = replace(how, resnet=_absolute(how.resnet) if paths else "", spacy=_absolute(how.spacy))
    encoder = how.resnet and (_part_digest(how.resnet), how.image_size)
    key = digest(FORMAT, content, _part_digest(how.spacy), encoder)
    if how.sampling != "all":
        key = digest(key, how.sampling)
    if not how.captioned:
        key = digest(key, "captions and images may be blank")
    if how.image_features:
        _check_own_features(how.image_features, source, sum(1 for _ in records(limit=0)))
        key = digest(key, file_digest(Path(how.image_features)))
    name = source.resolve().name if source.is_dir() else source.name.split(".")[0] or "data"
    info = {"name": "demo" if synthetic else name, "synthetic": synthetic}
    info |= {"digest": key, "source": content, "code": preparing_code()}

    # The images' paths are part of the folder's name, because live features are read from them.
    out = out or metrics.cache_folder("data") / f"prepared-{digest(key, paths, info['code'])}"
    with nullcontext() if is_prepared(out) else metrics.locked(out):  # a cache may be read-only
        if not is_prepared(out):
            if metrics.is_taken(out):
                raise UserError(f"{out} exists and is no prepared folder. Choose another --out.")
            say(f"Preparing {count:,} records of {source} in {out}")
            _write_prepared(out, source, records(), count, how, info)
    corpus = open_prepared(out)
    if corpus.info["digest"] != key:
        raise UserError(
            f"{out} was prepared from other data or with other options. "
            "Choose another --out, or delete it."
        )
    corpus.info["name"] = info["name"]  # the cache may know the same content by another name
    return corpus


def _check_own_features(path: str, source: Path, records: int) -> None:
    if len(find_tables(source)) > 1:
        raise UserError(
            f"{source} has several tables, so the order of {path}'s rows is unclear. "
            "Join them into one table with a 'split' column, in that order."
        )
    if (rows := len(read_own_features(path))) != records:
        raise UserError(f"{path} has {rows:,} rows. Give one for each of the {records:,} records.")


def _find_moved_images(corpus: Corpus, folder: str) -> None:
    """Find how many of the leading folders in each stored path must give way to `folder`."""
    some = np.linspace(0, len(corpus.samples) - 1, 50).astype(int)
    first = corpus.record(0)["image"]
    if os.path.isfile(first) and Path(first).is_relative_to(os.path.abspath(folder)):
        return
    for depth in range(1, len(re.split(r"[/\\]", first))):
        corpus.images_moved = depth, os.path.abspath(folder)
        if all(os.path.isfile(corpus.record(index)["image"]) for index in some):
            return
    corpus.images_moved = None
    if not os.path.isfile(first):
        raise UserError(f"{folder} lacks images such as {first or 'any'}. Check --images.")


_BYLINE = re.compile(r"\s*(?:By|BY)(?: (?:[A-ZÀ-Þ][\w’'-]+|[A-Z]\.|and)){2,7} *\n\s*(?=[^a-z\s])")


def prepare_one(article: str, image: Photo | None, parts: Parts, headline: str = "") -> Corpus:
    """A corpus of one new article, cleaned and annotated as in training, with an empty caption."""
    if len(article) > MAX_ARTICLE:
        raise UserError(f"The article is over {MAX_ARTICLE:,} characters. Shorten it.")
    if byline := _BYLINE.match(article):  # the reporter would be the story's first PERSON
        say(f"The byline is left out: {byline[0].strip()}")
        article = article[byline.end() :]
    if not (article := clean(article)):
        raise UserError("The article is blank. Give one with some text.")
    if image:
        open_image(image)  # a bad file is reported before the slow loading below
    lexicon, texts = annotate([article, clean(headline)], parts["spacy"])
    record = metrics.json_line({"id": "", "caption": "", "image": ""})
    ends = np.cumsum([len(text) for text in texts])
    sample = (0, 0), (0, ends[0]), ends, (0, len(record)), SPLITS.index("test"), 0
    corpus = Corpus(
        lexicon=lexicon,
        vectors=spacy_vectors(metrics.load_spacy(parts["spacy"]), lexicon),
        tokens=np.concatenate(texts),
        samples=np.array([sample], SAMPLE),
        records=np.frombuffer(record, np.uint8),
        parts=describe_parts(parts["spacy"], parts["resnet"] if image else "", parts["image_size"]),
        info={"name": "the article", "synthetic": False},
        new_photo=image or "",
    )
    return with_vectors(corpus, Path(parts["vectors"])) if parts["vectors"] else corpus


def summary(corpus: Corpus) -> str:
    splits = ", ".join(f"{count:,} {name}" for name, count in corpus.info["splits"].items())
    kind = "" if corpus.parts["resnet"] else " (text only)"
    text = f"{corpus.title}{kind}: {len(corpus.samples):,} samples ({splits})"
    if skipped := corpus.info["skipped"]:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in skipped.items())
        text += f"\nSkipped {reasons}. Each is listed in {corpus.folder}{os.sep}skipped.jsonl"
    return text


def _absolute(name: str) -> str:
    """A file's name must hold from any working directory; a model's name stays as it is."""
    is_local = os.path.isfile(name) or os.path.isfile(f"{name}/config.cfg")
    return str(Path(name).resolve()) if is_local else name


def _part_digest(name: str) -> object:
    """A pretrained part's name, or the hashes of its files if it is a local one."""
    path = Path(name)
    if not path.is_absolute():
        return name
    return [file_digest(file) for file in sorted([path, *path.rglob("*")]) if file.is_file()]


def file_digest(path: Path) -> str:
    state = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            state.update(chunk)
    return state.hexdigest()[:16]


def _photo_digest(path: str) -> str:
    return file_digest(Path(path)) if os.path.isfile(path) and os.access(path, os.R_OK) else ""


@cache
def preparing_code() -> str:
    """A hash of the code whose results a prepared folder keeps. After an edit to any of it, the
    cache prepares a source again."""
    steps = "_cleaned _shards _write_shard _choose_samples spacy_vectors crop image_features"
    return code_digest(__file__, steps.split())


def _needed_by(names: Collection[str], tree: ast.Module) -> list[ast.stmt]:
    """The top-level statements that define these names, or any name that those use."""
    defining: dict[str, list[ast.stmt]] = {}
    for node in tree.body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        for target in targets:
            defining.setdefault(getattr(target, "name", getattr(target, "id", "")), []).append(node)
    needed: list[ast.stmt] = []
    waiting = list(names)
    while waiting:
        for node in defining.pop(waiting.pop(), []):
            needed.append(node)
            waiting += [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
    return sorted(needed, key=lambda node: node.lineno)


def code_digest(path: StrPath, only: Collection[str] = ()) -> str:
    """A hash of a Python file, or `only` of these names in it and all that they use there.
    Comments, docstrings, help texts and layout make no difference."""
    tree = ast.parse(Path(path).read_bytes())
    if only:
        tree.body = _needed_by(only, tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[bool(ast.get_docstring(node)) :]
        elif isinstance(node, ast.Call):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "help"]
            if ast.unparse(node.func) in ("option", "training.option"):
                del node.args[1:2]
    return digest(re.sub(r", \w+=\[\]|\w+=\[\](, )?", "", ast.dump(tree)))  # Pythons differ in []


# ---- 12. The demo corpus: generated, in the GoodNews layout ----------------------------------
# An article reports three or four events. The picture shows the activity of one, and nothing else
# tells which event the caption is about. The papers' ideas show here by construction, so scores on
# it illustrate them and are no evidence for them.

DEMO_SIZE = 2500  # articles
PICTURE = 96  # pixels a side
DEMO = Preparation(resnet="resnet18", image_size=PICTURE)
SIGN_OFF = "Send your news to the"  # it begins every article's last sentence

_FIRST = "Alice Brian Carla Daniel Helen Julia Kevin Laura Martin Robert".split()
_LAST = "Adler Baker Dawson Fischer Garcia Hughes Keller Novak Turner Walsh".split()
_SYLLABLES = "bar dor fen gal hol kas lin mor nev pel ros tam vik wen zor".split()
_PLACES = "Berlin Boston Cairo Chicago Dublin Madrid Nairobi Oslo Rome Tokyo".split()
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
_ROLES = "actor banker dentist farmer lawyer nurse".split()
_CAUSES = ["stray dogs", "flood victims", "cancer research", "school libraries"]
_CAUSES += ["army veterans", "church repairs", "solar power", "homeless shelters"]
_ACTIVITIES = {  # two wordings for articles, then the caption's
    "boat": ("sailed a racing boat", "crewed a wooden boat", "sailing a boat"),
    "bicycle": ("rode a tandem bicycle", "pedalled a folding bicycle", "riding a bicycle"),
    "piano": ("played jazz piano", "performed on the piano", "playing the piano"),
    "chess": ("played blitz chess", "won at chess", "playing chess"),
    "tree": ("planted an oak tree", "dug in a cherry tree", "planting a tree"),
    "cake": ("baked a chocolate cake", "iced a sponge cake", "baking a cake"),
    "balloon": ("flew a helium balloon", "piloted a giant balloon", "flying a balloon"),
    "mountain": ("climbed a snowy mountain", "scaled a rocky mountain", "climbing a mountain"),
}
_REPORTS = (
    "The {role} {who} {did} for {cause} in {where} on {when}.",
    "Local {role} {who} {did} supporting {cause} in {where} on {when}.",
    "Retired {role} {who} {did} for {cause} on {when} in {where}.",
    "The {role} {who} {did} to fund {cause} in {where} on {when}.",
)
_FILLERS = (
    "Organisers said the mood was cheerful.",
    "Volunteers handed out tea and sandwiches.",
    "The weather stayed dry.",
    "Donations are still being counted.",
    "More events are planned.",
    "Several roads were closed to traffic.",
    "Crowds were larger than expected.",
    "Local shops gave prizes.",
)
_OUTLETS = {  # invented, each with a caption style of its own
    "harbour-herald": "{doing} for {cause}: the {role} {who} in {where} on {when}.",
    "valley-courier": "{doing} to aid {cause}, {role} {who} is seen in {where} on {when}.",
    "evening-lantern": "{doing} helped {cause}, said the {role} {who} on {when} in {where}.",
}


class _Event(NamedTuple):
    activity: str
    who: str
    where: str
    when: str
    cause: str
    role: str


def _people(rng: random.Random, split: str, count: int) -> list[str]:
    """Each split has its own pairs of first and last name. One surname in twelve is invented."""
    people: list[str] = []
    for first in rng.sample(range(len(_FIRST)), count):
        shift = {"val": 0, "test": 1}.get(split, rng.randrange(2, 10))
        last = _LAST[(first + shift) % 10]
        if rng.random() < 1 / 12:
            ending = {"train": "son", "val": "sen", "test": "ski"}[split]
            last = "".join(rng.sample(_SYLLABLES, 2)).capitalize() + ending
        people.append(f"{_FIRST[first]} {last}")
    return people


def _draw(activity: str, rng: random.Random) -> Image.Image:
    """The activity's emblem, drawn on a 100 × 100 canvas and set anywhere on a plain ground."""
    emblem = Image.new("RGBA", (100, 100))
    pen = ImageDraw.Draw(emblem)
    colour = rng.choice(["crimson", "darkorange", "purple", "royalblue", "teal"])
    if activity == "boat":
        pen.rectangle((0, 82, 99, 99), "steelblue")
        pen.polygon([(10, 70), (90, 70), (75, 88), (25, 88)], "saddlebrown")
        pen.polygon([(52, 2), (52, 66), (88, 66)], "white", "black")
        pen.polygon([(47, 12), (47, 66), (18, 66)], colour)
    elif activity == "bicycle":
        for x in (0, 58):
            pen.ellipse((x, 45, x + 41, 86), outline="black", width=4)
        pen.line([(20, 66), (36, 36), (70, 36), (48, 66), (20, 66), (48, 66), (33, 27)], colour, 4)
        pen.line([(79, 66), (66, 22), (78, 20)], colour, 4)
        pen.line([(25, 26), (42, 26)], "black", 5)
    elif activity == "piano":
        pen.rectangle((0, 14, 99, 84), "black")
        for key in range(8):
            pen.rectangle((3 + 12 * key, 36, 12 + 12 * key, 80), "white")
        for key in (1, 2, 4, 5, 6):
            pen.rectangle((12 * key - 2, 36, 12 * key + 5, 62), "black")
    elif activity == "chess":
        for square in range(36):
            x, y = 2 + square % 6 * 16, 2 + square // 6 * 16
            pen.rectangle((x, y, x + 16, y + 16), ("wheat", "black")[(square + square // 6) % 2])
    elif activity == "tree":
        pen.rectangle((43, 50, 57, 99), "saddlebrown")
        for x, y in ((28, 0), (8, 22), (48, 22), (28, 26)):
            pen.ellipse((x, y, x + 44, y + 42), "forestgreen", "darkgreen")
    elif activity == "cake":
        pen.rectangle((8, 66, 92, 94), "chocolate", "white", 3)
        pen.rectangle((22, 40, 78, 66), "pink", "white", 3)
        for x in (32, 48, 64):
            pen.rectangle((x, 20, x + 4, 40), colour)
            pen.ellipse((x - 2, 8, x + 6, 20), "gold")
    elif activity == "balloon":
        pen.line([(26, 54), (43, 86), (57, 86), (74, 54)], "black", 2)
        pen.ellipse((16, 0, 84, 68), colour)
        pen.ellipse((37, 0, 63, 68), "gold")
        pen.rectangle((41, 84, 59, 99), "saddlebrown")
    else:
        pen.polygon([(40, 96), (74, 36), (99, 96)], "slategray")
        pen.polygon([(0, 96), (42, 4), (84, 96)], "dimgray")
        pen.polygon([(42, 4), (28, 35), (37, 29), (44, 39), (49, 29), (56, 35)], "white")
    side = rng.randint(48, 70)
    emblem = emblem.resize((side, side), Image.Resampling.BICUBIC).rotate(rng.uniform(-8, 8))
    red, green, blue = (rng.randint(170, 235) for _ in range(3))
    picture = Image.new("RGB", (PICTURE, PICTURE), (red, green, blue))
    x, y = (rng.randint(6, PICTURE - 6 - side) for _ in range(2))
    picture.paste(emblem, (x, y), emblem)
    return picture


def _story(rng: random.Random, split: str) -> tuple[dict[str, Any], str]:
    """An article with its caption, and the activity to draw."""
    count = rng.choice((3, 4))
    columns = [rng.sample(choices, count) for choices in (_PLACES, _DAYS, _CAUSES, _ROLES)]
    activities = rng.sample(list(_ACTIVITIES), count)
    people = _people(rng, split, count)
    events = [_Event(*row) for row in zip(activities, people, *columns, strict=True)]
    sentences = rng.sample(_FILLERS, rng.randint(1, 2))
    for event in events:
        did = rng.choice(_ACTIVITIES[event.activity][:2])
        sentences.append(rng.choice(_REPORTS).format(did=did, **event._asdict()))
    rng.shuffle(sentences)
    shown = rng.choice(events)
    outlet = rng.choice(list(_OUTLETS))
    caption = _OUTLETS[outlet].format(
        doing=_ACTIVITIES[shown.activity][2].capitalize(), **shown._asdict()
    )
    sign_off = f"{SIGN_OFF} {outlet.split('-')[1]} desk."  # tells the style apart
    return {
        "article": " ".join([*sentences, sign_off]),
        "headline": {"main": rng.choice(("A busy week for charity", "Good causes draw crowds"))},
        "images": {"0": caption},
        "source": outlet,
        "synthetic": True,
    }, shown.activity


def write_demo(out: Path, size: int = DEMO_SIZE, seed: int = 0) -> None:
    """Write `size` articles, each with a picture: a tenth for test, a tenth for validation."""
    if size < 3:
        raise UserError(f"--size is {size}. Give 3 or more, so that each split has an article.")
    if metrics.is_taken(out := out.resolve()):
        raise UserError(f"{out} exists and is not empty. Choose another folder.")
    folder = out.with_name(f".{out.name}.{os.getpid()}.tmp")
    rng = random.Random(seed)
    articles, splits = {}, {}
    try:
        (folder / "images").mkdir(parents=True)
        for number in progress(range(size), "Generating the demo"):
            name = f"story{number:05d}"
            split = {1: "val", 2: "test"}.get(number % 10, "train")
            articles[name], activity = _story(rng, split)
            splits[f"{name}_0"] = split
            _draw(activity, rng).save(folder / "images" / f"{name}_0.jpg", quality=90)
        metrics.write_json(folder / "captioning_dataset.json", articles)
        metrics.write_json(folder / "img_splits.json", splits)
        _publish(folder, out, last="captioning_dataset.json")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def demo_source() -> Path:
    """The demo corpus in the cache, generated on first use."""
    folder = metrics.cache_folder("data") / f"demo-source-{code_digest(__file__, ['write_demo'])}"
    with nullcontext() if folder.exists() else metrics.locked(folder):
        if not folder.exists():
            write_demo(folder)
    return folder


# ---- 13. Devices -----------------------------------------------------------------------------


def cores() -> int:
    """How many processes may work at once: OMP_NUM_THREADS if it is set, else every core."""
    every = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if "LOCAL_WORLD_SIZE" in os.environ or not limit.isdigit():  # torchrun sets it to 1 unasked
        return every or 1
    return max(1, int(limit))


def pick_device(name: str = "auto") -> torch.device:
    """By its name. For "auto", CUDA if there is a GPU, else Apple's MPS, else the CPU."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        name = next((kind for kind, count in counts.items() if count), "cpu")
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (number.isdigit() or name == kind):
        raise UserError(f"--device {name} is unknown. Give cpu, cuda, cuda:N or mps.")
    index = int(number or (os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else 0))
    if kind != "cpu" and index >= counts[kind]:
        raise UserError(
            f"--device {name}: PyTorch finds {counts[kind] or 'no'} {kind.upper()} device here. "
            "Give --device cpu, or check the driver and the build of torch."
        )
    if kind != "cuda":
        return torch.device(kind)
    try:  # PyTorch also counts GPUs that it cannot use, so try one operation
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they say the same as the error, in many lines
            torch.ones(1, device=f"cuda:{index}").add(1).item()
    except Exception as error:  # of several kinds
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"GPU {index} cannot be used ({cause}). If it is busy, free it. If it or its driver is "
            "old, install torch for an older CUDA. Or give --device cpu, which is far slower."
        ) from None
    torch.cuda.set_device(index)
    torch.set_float32_matmul_precision("high")  # TF32
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each length of text
    return torch.device("cuda", index)


def device_of(model: Any) -> torch.device:
    return next(model.parameters()).device


def autocast(device: torch.device, frozen: bool = False) -> AbstractContextManager[object]:
    """Mixed precision. bfloat16 needs no loss scaling, so it is used on the GPUs that have it."""
    if device.type != "cuda":
        return nullcontext()
    if torch.cuda.get_device_capability(device)[0] >= 8:
        return torch.autocast("cuda", torch.bfloat16)
    # A frozen network has no gradients to scale, so it can use float16. Other cards of the same age
    # as these two, such as the GTX 1660, are known to give NaN with it.
    if frozen and re.search(r"\bT4\b|V100", torch.cuda.get_device_name(device)):
        return torch.autocast("cuda", torch.float16)
    return nullcontext()


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Switch autocast off for a while."""
    if device.type in ("cpu", "cuda"):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a named tuple's tensors. From pinned memory, CUDA copies while it computes."""
    moved = {
        name: value.to(device, non_blocking=device.type == "cuda")
        for name, value in batch._asdict().items()
        if hasattr(value, "to")
    }
    return batch._replace(**moved)


# ---- 14. The command line --------------------------------------------------------------------


def add_preparation_flags(parser: argparse.ArgumentParser) -> None:
    """A flag for each field of Preparation. One that is not given stays None."""
    add = parser.add_argument_group("preparing a raw source").add_argument
    add("--images", metavar="DIR", help="the folder of images, if it is not beside the source")
    add("--resnet", metavar="NAME", help="a torchvision ResNet or its file (default: resnet152)")
    add("--spacy", metavar="NAME", help=f"a pipeline or its folder (default: {metrics.SPACY})")
    add("--limit", type=int, metavar="N", help="read only the first N records")
    add("--image-size", type=int, metavar="N", help="the side of the ResNet's crop (default: 224)")
    add("--image-features", metavar="FILE", help="your own encoder's, as .npy: a row a record")
    add(
        "--sampling",
        choices=("all", "visualnews"),
        help="visualnews keeps, as that paper does, captions of 5 to 31 words, images of 180 "
        "pixels or more, and equal numbers from each source (default: all)",
    )
    add(
        "--features",
        choices=("auto", "cached", "live"),
        help="keep image features on disk, or run the ResNet on a random crop while training. "
        "auto is cached, except for a new run of the paper preset on a GPU",
    )
    add(
        "--columns",
        nargs="+",
        action="extend",
        metavar="OURS=THEIRS",
        help="a table's own names, as in article=body image=photo",
    )


def given(args: argparse.Namespace, *kinds: Any) -> Fields:
    """The fields of these dataclasses that the user set with a flag."""
    values = {spec.name: getattr(args, spec.name, None) for kind in kinds for spec in fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def show(corpus: Corpus, name: str | None = None) -> str:
    """The sample with this id, or the first, from its text to the ids that GoodNews learns."""
    ids = [corpus.record(index)["id"] for index in corpus.split("all")]
    if name is not None and name not in ids:
        raise UserError(f"{corpus.title} has no sample {name!r}. Give an id such as {ids[0]!r}.")
    index = 0 if name is None else ids.index(name)

    def names_in(text: Text) -> str:
        return ", ".join(f"{e.text} ({e.tag})" for e in entities(text, corpus.lexicon)) or "none"

    record = corpus.record(index)
    split = SPLITS[corpus.samples["split"][index]]
    rows = [("id", f"{record['id']}, in {split}"), ("image", record["image"] or "none")]
    if headline := corpus.spelt(index, "headline"):
        rows.append(("headline", headline))
    for number, sentence in enumerate(sentences(corpus.text(index, "article")), 1):
        rows.append((f"sentence {number}", spell(sentence, corpus.lexicon)))
        if sentence["entity"].any():
            rows.append(("  entities", names_in(sentence)))

    caption = corpus.text(index, "caption")
    words = template(caption, corpus.lexicon)
    counts = count_words(corpus, "caption", in_entities=False)
    vocabulary = Vocabulary(common_words(corpus.lexicon, counts, 4, len(counts)))
    target = [BOS, *vocabulary.encode(words).tolist(), EOS]
    rows += [
        ("caption", record["caption"]),
        ("  tokens", " | ".join(corpus.lexicon[word] for word in caption["word"])),
        ("  entities", names_in(caption)),
        ("  template", " ".join(words)),
        ("  ids", f"{target}, in GoodNews's vocabulary of words seen 4 times or more"),
        ("  read back", " ".join(vocabulary.decode(target))),
    ]
    return "\n".join(f"{label:<13}{metrics.printable(value)}" for label, value in rows)


def _parser() -> metrics.Parser:
    parser = metrics.Parser(description=__doc__)
    add = parser.add_subparsers(dest="command", required=True).add_parser
    prepare = add("prepare", help="annotate a source, and cache its image features")
    prepare.add_path("data", "SOURCE", help="a file, or the folder with it")
    prepare.add_path("--out", "DIR", help="(default: in the cache)")
    prepare.add_argument("--device", default="auto", help="for the ResNet (default: auto)")
    stats = add("stats", help="describe a corpus, as the papers' Table 1 does")
    show = add("show", help="follow one sample from its text to its ids")
    show.add_argument("id", nargs="?", metavar="ID", help="(default: the first sample's)")
    demo = add("demo", help="write the synthetic demo corpus")
    demo.add_path("out", "OUT", help="a new folder")
    demo.add_argument("--size", type=int, default=DEMO_SIZE, help="(default: %(default)s)")
    demo.add_argument("--seed", type=int, default=0, help="(default: 0)")
    collect = add("collect", help="make a corpus from news pages")
    pages = collect.add_mutually_exclusive_group(required=True)
    pages.add_argument(
        "source",
        nargs="?",
        metavar="URLS|FOLDER",
        help="a file of addresses, a sitemap, a feed, one address, or a folder of saved pages",
    )
    pages.add_argument("--nyt", metavar="FROM:TO", help="or the Times's months, with NYT_API_KEY")
    collect.add_path("--out", "DIR", required=True)
    collect.add_argument(
        "--delay", type=float, default=1.0, metavar="SECONDS", help="for each host (default: 1)"
    )
    for command in (stats, show):
        command.add_path("--data", "PATH", help="a source or a prepared folder (default: the demo)")
    for command in (prepare, stats, show):
        add_preparation_flags(command)
    for command in (prepare, stats, collect):
        command.add_json()
    return parser


def main(argv: metrics.Argv = None) -> None:
    args = _parser().parse_args(argv)
    options = given(args, Preparation)
    if args.command == "demo":
        write_demo(args.out, args.size, args.seed)
        return print(f"Wrote {args.size:,} synthetic articles to {args.out}")
    if args.command == "collect":
        from support import collecting

        result = collecting.collect(args.source, args.out, args.delay, args.nyt, decode_image)
        return print(json.dumps(result) if args.json else collecting.as_text(result))
    if args.command == "prepare":
        corpus = prepare(args.data, args.out, args.device, **options)
        result = {"out": str(corpus.folder), "kept": len(corpus.samples)}
        result |= {key: corpus.info[key] for key in ("skipped", "splits")}
        text = f"{summary(corpus)}\nPrepared in {corpus.folder}"
        return print(json.dumps(result) if args.json else text)
    corpus = prepare(args.data, None, "cpu", **options | {"features": "live"})
    if args.command == "show":
        return print(show(corpus, args.id))
    from support import stats

    result = stats.describe(corpus)
    print(json.dumps(result) if args.json else f"{summary(corpus)}\n\n{stats.as_text(result)}")


def command() -> None:
    metrics.run_command(main)


if __name__ == "__main__":
    command()
