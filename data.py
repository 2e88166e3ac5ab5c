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

import gzip
import hashlib
import json
import math
import multiprocessing
import os
import re
import shutil
import signal
import sys
import threading
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, TypedDict

import support.base.threads  # noqa: F401 (first, as it sets how PyTorch's threads wait)

# isort: split
from functools import reduce

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from data import Source
from support.base.aliases import Argv, Fields, StrPath, TextFields
from support.base.devices import autocast, cores, device_of, full_precision, pick_device, to_device  # noqa: F401
from support.base.digests import ROOT, code_digest, digest, file_digest, fingerprint
from support.base.files import (
    cache_folder,
    is_taken,
    json_line,
    locked_unless,
    publish,
    rename,
    replacing,
    write_json,
)
from support.base.flags import Parser, given
from support.base.messages import UserError, printable, progress, run_command, say
from support.base.resnets import load_resnet
from support.base.spacing import detokenize
from support.base.spacy_pipelines import SPACY, load_spacy
from support.base.workers import Job, Reader, default_workers, leave_signals_to_parent, unchanged
from support.collecting import pages
from support.reading import stats
from support.reading.articles import BYLINE, MAX_ARTICLE
from support.reading.cleaning import clean, clean_caption
from support.reading.columns import Columns
from support.reading.demo import DEMO, DEMO_SIZE, demo_source, write_demo
from support.reading.layouts import SPLITS, find_tables
from support.reading.photos import BadImage, Photo, open_image, photo_digest
from support.reading.preparation import (
    OWN_FEATURES,
    Preparation,
    add_preparation_flags,
    refuse_other_options,
)
from support.reading.records import Record, read_records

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


def annotate(texts: list[str], spacy: str = SPACY) -> tuple[list[str], list[Text]]:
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
    for doc, i in load_spacy(spacy).pipe(paragraphs, as_tuples=True, batch_size=batch_size):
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

# A sample is four (start, end) spans: three in the corpus's tokens, and one in its records.
SAMPLE = np.dtype(
    [(name, "<i8", 2) for name in ("caption", "article", "headline", "record")]
    + [("split", "u1"), ("source", "<i4")]
)
Indices = np.ndarray  # of samples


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
    images_moved: tuple[int, str] | None = None  # see `find_moved_images`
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
        self._workers = workers  # -1 is as many as are worthwhile
        self._jobs: list[Job] = []
        self._loader: DataLoader[Any] | None = None

    def __call__(
        self, batches: Sequence[Indices], crop_seed: tuple[int, ...] = ()
    ) -> Iterator[Any]:
        """A Batch for each array of samples. Crops are random if there is a `crop_seed`."""
        self._jobs[:] = [(indices, crop_seed) for indices in batches]
        if self._loader is None:
            self._loader = data_loader(self._read, self._jobs, self._workers, self._device)
        for batch in self._loader:
            if isinstance(batch, str):
                raise UserError(batch)
            batch = to_device(batch, self._device)
            if batch.image is not None:
                image = image_features(batch.image, self._resnet) if self._resnet else batch.image
                batch = batch._replace(image=image.float())  # (B, K, C)
            yield batch


def data_loader(
    read: Callable[[Job], Any], jobs: list[Job], workers: int, device: torch.device
) -> DataLoader[Any]:
    """Each pass over it gives read(job) for the `jobs` that the list then holds, or a mistake as
    text. With -1 `workers`, their number is chosen here."""
    if workers < 0:
        # A CPU has no cores to spare, and workers take seconds to start on Windows and macOS.
        worthwhile = device.type != "cpu" and len(jobs) > 50
        workers = default_workers(read(jobs[0])) if worthwhile else 0
    return DataLoader(
        Reader(read),
        sampler=jobs,
        batch_size=None,
        collate_fn=unchanged,
        num_workers=workers,
        persistent_workers=workers > 0,
        worker_init_fn=leave_signals_to_parent,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # else it would draw from the generator that dropout uses
    )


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


def before_end(written: Tensor, end: int = EOS) -> list[list[int]]:
    """Each row of ids (B, T), up to its first EOS."""
    return [row[: row.index(end)] if end in row else row for row in written.tolist()]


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


# ---- 9. Reading a source: from its tables to Records -----------------------------------------
# `metrics.read_rows` gives the rows of one table, and `read_records` turns them into Records.


# ---- 10. The prepared folder, which docs/data.md describes -----------------------------------
# Records are annotated in shards, on every core. Each shard is saved, so that an interrupted
# `prepare` can go on. The shards are then joined into the folder's arrays.

FORMAT = 1
SHARD = 256  # records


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
Annotate = Callable[[list[str], str], tuple[list[str], list[np.ndarray]]]  # data.annotate
Sampling = Callable[[str, Image.Image | None], str]  # data.sampling_problem


class Annotated(NamedTuple):
    rows: list[Fields]  # each Record's fields, with its three `texts` as numbers
    ends: np.ndarray  # text number i lies between ends[i] and ends[i + 1] of all the tokens
    shards: list[Path]  # the files with those tokens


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
            row["photo"] = photo_digest(record.image)
        rows.append(row)
        if len(rows) == SHARD or sum(map(len, texts)) > 1_000_000:
            yield rows, texts
            earlier += len(texts)
            rows, texts = [], []
    if rows:
        yield rows, texts


def _write_shard(
    path: Path, shard: Shard, how: Preparation, annotate: Annotate, sampling_problem: Sampling
) -> None:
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
    tokens = np.concatenate(annotated) if annotated else np.zeros(0)
    with replacing(path) as file:
        np.savez(file, notes=json.dumps(notes).encode(), tokens=tokens)


def read_shard(path: Path) -> tuple[Fields, np.ndarray]:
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


def annotate_in_shards(
    records: Iterable[Record],
    source: Source,
    folder: Path,
    annotate: Annotate,
    sampling_problem: Sampling,
) -> Annotated:
    how = source.how
    write = partial(_write_shard, how=how, annotate=annotate, sampling_problem=sampling_problem)
    workers = min(cores(), math.ceil(source.size / SHARD), 61)  # Windows allows no more
    # Forked workers share one loaded spaCy. Elsewhere forking is unsafe, and each loads its own.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    made_by = preparing_code(), how.spacy, how.sampling, bool(how.resnet), how.captioned
    paths = []
    pending: deque[Future[None]] = deque()
    pool = ProcessPoolExecutor(workers, context, _start_worker)
    try:
        for shard in _shards(progress(records, "Annotating", total=source.size, unit=" records")):
            # A shard is named for its content, so one left by an earlier attempt cannot be stale.
            paths.append(path := folder / "shards" / f"{digest(made_by, shard)}.npz")
            if workers == 1 and not path.exists():
                write(path, shard)
            elif not path.exists():
                pending.append(pool.submit(write, path, shard))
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
    rows, lengths = [], [0]
    for notes, _ in map(read_shard, paths):
        rows += notes["rows"]
        lengths += notes["lengths"]
    return Annotated(rows, np.cumsum(lengths), paths)


def usable(rows: list[Fields]) -> list[Fields]:
    return [row for row in rows if not row["problem"]]


def skip_repeats(rows: list[Fields]) -> None:
    """Give each row an id of its own, or the `problem` that it repeats another."""
    ids, samples = set(), set()
    for row in usable(rows):
        sample = row["id"], row["caption"], row["article"], row["image"], row["split"]
        if sample in samples:
            row["problem"] = "repeated record"
        elif row["id"] in ids:  # each photo of a story may carry the story's id
            row["id"] += f" ({row['where']})"
        ids.add(row["id"])
        samples.add(sample)


def _split_rows(rows: list[Fields]) -> None:
    """Give each row of a source its split, or else the `problem` that keeps it out."""
    kept = usable(rows)
    firsts = article_groups([(row["story"], row["article_id"], row["photo"]) for row in kept])
    splits = assign_splits([kept[i]["article"] for i in firsts], [row["split"] for row in kept])
    pairs = [(row["story"], story_key(row["caption"])) for row in kept]
    held_out = {pair for pair, split in zip(pairs, splits, strict=True) if split != "train"}
    for row, pair, split in zip(kept, pairs, splits, strict=True):
        row["split"] = split
        if split == "train" and pair in held_out:
            row["problem"] = "also in validation or test"


def _balance_rows(rows: list[Fields]) -> None:
    for split in SPLITS:
        members = [row for row in usable(rows) if row["split"] == split]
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


def write_samples(folder: Path, annotated: Annotated, sample: np.dtype, source: Path) -> Fields:
    """Write samples.npy, records.jsonl and skipped.jsonl, and return their counts."""
    rows, ends, _ = annotated
    kept = usable(rows)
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
                file.write(json_line({"reason": row["problem"]} | entry))
    sources: dict[str, int] = {}
    samples = np.zeros(len(kept), sample)
    with replacing(folder / "records.jsonl") as file:
        for index, row in enumerate(kept):
            start = file.tell()
            names = "id", "caption", "image", "article_id", "source", "story"
            file.write(json_line({name: row[name] for name in names}))
            spans = [ends[number : number + 2] for number in row["texts"]]
            outlet = sources.setdefault(row["source"], len(sources))
            samples[index] = *spans, (start, file.tell()), SPLITS.index(row["split"]), outlet
    with replacing(folder / "samples.npy") as file:
        np.save(file, samples)
    splits = {name: sum(row["split"] == name for row in kept) for name in SPLITS}
    return {"splits": splits, "skipped": dict(skipped), "sources": list(sources)}


def write_header(file: IO[bytes], dtype: Any, shape: tuple[int, ...]) -> None:
    """Begin a .npy file whose rows are then appended, so that they are never all in memory."""
    descr = np.lib.format.dtype_to_descr(np.dtype(dtype))
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def write_tokens(folder: Path, annotated: Annotated, token: np.dtype) -> list[str]:
    """Write tokens.npy and lexicon.json, and return the lexicon. Each shard has a lexicon of its
    own, so its words are numbered again."""
    lexicon: dict[str, int] = {}
    with replacing(folder / "tokens.npy") as file:
        write_header(file, token, (int(annotated.ends[-1]),))
        for notes, tokens in map(read_shard, progress(annotated.shards, "Joining", unit=" shards")):
            ids = [lexicon.setdefault(word, len(lexicon)) for word in notes["lexicon"]]
            tokens = tokens.astype(token)  # a shard with no text has no type
            tokens["word"] = np.array(ids, np.int32)[tokens["word"]]
            file.write(tokens.tobytes())
    write_json(folder / "lexicon.json", list(lexicon))
    return list(lexicon)


def write_vectors(
    folder: Path, lexicon: list[str], look_up: Callable[[list[str]], np.ndarray]
) -> None:
    with replacing(folder / "vectors.npy") as file:
        write_header(file, "<f4", (len(lexicon), look_up([]).shape[1]))
        for first in progress(range(0, len(lexicon), 10_000), "Looking up vectors"):
            file.write(look_up(lexicon[first : first + 10_000]).tobytes())


def write_own_features(folder: Path, path: str, places: Iterable[int], parts: Any) -> None:
    """Keep these rows of a user's .npy file as the folder's features, and name them in `parts`."""
    own = read_own_features(path)
    describe_own_features(parts, own)
    rows = [own[place] for place in places]
    with replacing(folder / "features.npy") as file:
        write_header(file, "<f2", (len(rows), *own.shape[1:]))
        file.writelines(row.astype("<f2").tobytes() for row in rows)


def begin_folder(out: Path) -> Path:
    """The folder's temporary name, until it is whole. An earlier attempt's shards are kept."""
    if is_taken(out):
        raise UserError(f"{out} exists and is no prepared folder. Choose another --out.")
    folder = out.with_name(f".{out.name}.partial")
    (folder / "features.npy").unlink(missing_ok=True)
    return folder


def finish_folder(folder: Path, out: Path, info: Fields) -> None:
    write_json(folder / "corpus.json", info)
    shutil.rmtree(folder / "shards", ignore_errors=True)
    publish(folder, out, last="corpus.json")


def _write_prepared(out: Path, source: Source) -> None:
    """Every step from a source's records to the files that a Corpus reads."""
    how = source.how
    folder = begin_folder(out)
    say(f"Preparing {source.size:,} records of {source.path} in {out}")
    parts = describe_parts(how.spacy, how.resnet, how.image_size)
    records = (_cleaned(record, how) for record in source.records())
    annotated = annotate_in_shards(records, source, folder, annotate, sampling_problem)

    rows = annotated.rows  # a dictionary for each record
    info = source.info | {"gives_splits": any(row["split"] for row in rows), "parts": parts}
    skip_repeats(rows)
    _split_rows(rows)
    if how.sampling == "visualnews":
        _balance_rows(rows)

    info |= write_samples(folder, annotated, SAMPLE, source.path)
    lexicon = write_tokens(folder, annotated, TOKEN)
    write_vectors(folder, lexicon, partial(spacy_vectors, load_spacy(how.spacy)))
    if how.image_features:
        kept = (place for place, row in enumerate(rows) if not row["problem"])
        write_own_features(folder, how.image_features, kept, parts)
    finish_folder(folder, out, info)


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


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise _damaged(path) from None


def is_prepared(path: Path) -> bool:
    return (path / "corpus.json").is_file() and any(path.glob("*.npy"))


def open_prepared(folder: Path) -> Corpus:
    return Corpus(**read_folder(folder, TOKEN, SAMPLE))


def read_folder(folder: Path, token: np.dtype, sample: np.dtype) -> Fields:
    """The fields of a Corpus. `token` and `sample` are the types that its arrays must have."""
    folder = folder.resolve()
    info = read_json(folder / "corpus.json")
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
    lexicon = read_json(folder / "lexicon.json")
    if samples.dtype != sample or samples["record"].max() != len(records):
        raise _damaged(folder / "records.jsonl")
    if tokens.dtype != token or samples["caption"].max() > len(tokens):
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
    arrays = dict(vectors=vectors, tokens=tokens, samples=samples, records=records)
    return dict(lexicon=lexicon, parts=parts, info=info, features=features, folder=folder, **arrays)


class Photos(NamedTuple):
    image: Tensor | None = None  # (B, K, C). `read_batch` adds it.


def no_text(_: Indices) -> Photos:
    """The Collate of a batch that has only photos."""
    return Photos()


def with_cached_features(corpus: Corpus, device: torch.device, workers: int = -1) -> Corpus:
    """The corpus with its features.npy. The first call runs the ResNet on every photo."""
    if not corpus.parts["resnet"] or corpus.features is not None:
        return corpus
    assert corpus.folder
    path = corpus.folder / "features.npy"
    with locked_unless(path.exists, path) as is_missing:
        if is_missing:
            loader = Loader(corpus, no_text, device, with_images=True, workers=workers)
            write_features(path, len(corpus.samples), corpus.parts, loader)
    return replace(corpus, features=map_file(path))


def write_features(path: Path, count: int, parts: Any, loader: Any, batch_size: int = 32) -> None:
    """`loader` is a data.Loader of `count` photos. Its batches are appended to a .partial file, so
    an interrupted run keeps what it has done."""
    unfinished = path.with_suffix(".partial")
    shape = math.ceil(parts["image_size"] / 32) ** 2, parts["image_dim"]  # K, C
    row = 2 * math.prod(shape)  # bytes
    unfinished.touch()
    needed = count * row - unfinished.stat().st_size
    if needed > (free := shutil.disk_usage(path.parent).free):
        raise UserError(
            f"{path} needs {needed / 1e9:.1f} GB and the disk has {free / 1e9:.1f} GB. "
            "Free some space, or give --features live."
        )
    with open(unfinished, "r+b") as file:
        write_header(file, "<f2", (count, *shape))
        start = file.tell()
        done = (file.seek(0, os.SEEK_END) - start) // row // batch_size * batch_size
        file.truncate(file.seek(start + done * row))
        firsts = range(done, count, batch_size)
        groups = [np.arange(first, min(first + batch_size, count)) for first in firsts]
        for batch in progress(loader(groups), "Image features", total=len(groups)):
            features = batch.image.cpu().half()
            if not features.isfinite().all():
                raise UserError(
                    f"{parts['resnet']} gives features that are not finite on this device, "
                    "so they are not stored. Check its weights, or prepare with --device cpu."
                )
            file.write(features.numpy().tobytes())
        file.flush()
        os.fsync(file.fileno())
    write_json(path.with_suffix(".json"), array_digest(map_file(unfinished)))
    rename(unfinished, path)


def array_digest(array: np.ndarray) -> str:
    """Past 256 MB, only evenly spaced rows are read."""
    rows = array[:: 1 + array.nbytes // 2**28]
    return digest(rows.shape, hashlib.sha256(rows.tobytes()).hexdigest())


def features_digest(corpus: Any) -> str:
    """The ResNet's features differ in their last bits from one device to another. So unless the
    file has been replaced since we wrote it, the ResNet's own fingerprint stands for them."""
    assert corpus.folder and corpus.features is not None
    found = array_digest(corpus.features)
    written = corpus.folder / "features.json"
    is_ours = written.exists() and read_json(written) == found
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


def describe_own_features(parts: Any, features: np.ndarray) -> None:
    """Name these features in `parts`. Nothing tells two encoders of one shape apart."""
    _, K, C = features.shape
    parts.update({"resnet": OWN_FEATURES, "resnet_id": f"{K} x {C}", "image_dim": C})


def describe_parts(spacy: str, resnet: str, image_size: int) -> Parts:
    """Load the pretrained parts and fingerprint them. An empty `resnet` means no images."""
    bias = list(load_resnet(resnet).parameters())[-1] if resnet else torch.zeros(0)  # (C,)
    return Parts(
        spacy=spacy,
        vectors="",
        vectors_id=fingerprint(spacy_vectors(load_spacy(spacy), ["the", "news", "Paris"])),
        resnet=resnet,
        resnet_id=fingerprint(bias) if resnet else "",
        image_size=image_size if resnet else 0,
        image_dim=len(bias),
    )


def with_vectors(corpus: Corpus, path: Path) -> Corpus:
    """The corpus with the word vectors of a GloVe text file in place of spaCy's."""
    vectors, vectors_id = read_vectors(path, corpus.lexicon)
    parts = corpus.parts.copy()
    parts.update({"vectors": str(path.resolve()), "vectors_id": vectors_id})
    return replace(corpus, vectors=vectors, parts=parts)


def read_vectors(path: Path, lexicon: list[str]) -> tuple[np.ndarray, str]:
    """Each word's vector, else its lower case's, else zeros; and a hash of the whole file."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. Give --vectors a GloVe text file.")
    words = [word.replace("’", "'") for word in lexicon]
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
    return table, state.hexdigest()[:16]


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
        refuse_other_options(corpus, source, out, options)
    else:
        corpus = _prepare_source(source, Path(out).resolve() if out else None, how)
    if corpus.info.get("code") != preparing_code():
        say(
            f"{corpus.folder} was prepared by other code, and keeps the text and splits that it "
            "has. To get this code's, prepare its source again in a new folder."
        )
    if how.images and corpus.parts["resnet"]:
        find_moved_images(corpus, how.images)
    if how.features == "live" and corpus.parts["resnet"] != OWN_FEATURES:
        return replace(corpus, features=None)
    return with_cached_features(corpus, hardware)


def _prepare_source(path: Path, out: Path | None, how: Preparation) -> Corpus:
    """A source is prepared only if no folder has it yet."""
    source = survey(path, how)  # reads it once, to count and hash its records
    folder = out or source.place_in_cache
    with locked_unless(partial(is_prepared, folder), folder) as is_missing:
        if is_missing:
            _write_prepared(folder, source)
    corpus = open_prepared(folder)
    if corpus.info["digest"] != source.info["digest"]:
        raise UserError(
            f"{folder} was prepared from other data or with other options. "
            "Choose another --out, or delete it."
        )
    corpus.info["name"] = source.info["name"]  # the cache may know the same content by another name
    return corpus


class Source(NamedTuple):
    path: Path
    how: Preparation  # with no ResNet if the source names no image
    size: int  # the number of its records
    info: Fields  # the start of its corpus.json
    place_in_cache: Path

    def records(self) -> Iterator[Record]:
        columns = Columns(self.how.columns, self.how.captioned)
        return islice(read_records(self.path, self.how.images, columns), self.size)


def survey(path: Path, how: Preparation) -> Source:
    """One pass over the records, which tells whether a folder has them already."""
    columns = Columns(how.columns, how.captioned)
    records = islice(read_records(path, how.images, columns), how.limit or None)
    size = 0
    content = ""  # a hash of the text and the images' bytes
    image_paths = ""  # and one of where the images are
    synthetic = False
    for record in progress(records, "Reading", unit=" records"):
        image = "" if how.image_features else record.image  # such a photo is only for the gallery
        photo = photo_digest(image) or bool(image)
        content = digest(content, record._replace(image="", detail=""), photo)
        image_paths = digest(image_paths, image) if image else image_paths
        synthetic |= record.synthetic
        size += 1
    if not size:
        raise UserError(f"{path} has no records. Check that it was copied whole.")
    if not synthetic:
        say(columns.report(path))
    if how.image_features:
        _check_own_features(path, how)

    resnet = _absolute(how.resnet) if image_paths else ""
    how = replace(how, resnet=resnet, spacy=_absolute(how.spacy))
    name = path.resolve().name if path.is_dir() else path.name.split(".")[0] or "data"
    info = {"format": FORMAT, "name": "demo" if synthetic else name, "synthetic": synthetic}
    info |= {"digest": _with_options(content, how), "source": content, "code": preparing_code()}
    # The images' paths are part of the folder's name, because live features are read from them.
    folder = f"prepared-{digest(info['digest'], image_paths, info['code'])}"
    return Source(path, how, size, info, cache_folder("data") / folder)


def _with_options(content: str, how: Preparation) -> str:
    """A hash of a source's content and of the options that shape its corpus. Stored runs know
    their corpus by it, so an option adds to it only when it is set."""
    encoder = how.resnet and (_part_digest(how.resnet), how.image_size)
    options = (
        how.sampling != "all" and how.sampling,
        not how.captioned and "captions and images may be blank",
        how.image_features and file_digest(Path(how.image_features)),
    )
    first = digest(FORMAT, content, _part_digest(how.spacy), encoder)
    return reduce(digest, filter(None, options), first)


def _check_own_features(source: Path, how: Preparation) -> None:
    path = how.image_features
    if len(find_tables(source)) > 1:
        raise UserError(
            f"{source} has several tables, so the order of {path}'s rows is unclear. "
            "Join them into one table with a 'split' column, in that order."
        )
    records = sum(1 for _ in read_records(source, how.images, Columns(how.columns, how.captioned)))
    if (rows := len(read_own_features(path))) != records:
        raise UserError(f"{path} has {rows:,} rows. Give one for each of the {records:,} records.")


def find_moved_images(corpus: Any, folder: str) -> None:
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


def summary(corpus: Any) -> str:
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


# The files whose work a prepared folder keeps. Those that read a source are not among them, because
# the records that they give are hashed themselves.
PREPARING_FILES = """data.py support/base/digests.py support/base/resnets.py
    support/base/spacy_pipelines.py support/reading/cleaning.py support/reading/photos.py""".split()


@cache
def preparing_code() -> str:
    """After an edit to any of those files, the cache prepares a source again."""
    return digest([code_digest(ROOT / name) for name in PREPARING_FILES])


# ---- 12. The demo corpus: generated, in the GoodNews layout ----------------------------------
# An article reports three or four events. The picture shows the activity of one, and nothing else
# tells which event the caption is about. The papers' ideas show here by construction, so scores on
# it illustrate them and are no evidence for them.


# ---- 13. Devices -----------------------------------------------------------------------------


# ---- 14. The command line --------------------------------------------------------------------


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
    return "\n".join(f"{label:<13}{printable(value)}" for label, value in rows)


def _parser() -> Parser:
    parser = Parser(description=__doc__)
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
    what = collect.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "source",
        nargs="?",
        metavar="URLS|FOLDER",
        help="a file of addresses, a sitemap, a feed, one address, or a folder of saved pages",
    )
    what.add_argument("--nyt", metavar="FROM:TO", help="or the Times's months, with NYT_API_KEY")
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


def main(argv: Argv = None) -> None:
    args = _parser().parse_args(argv)
    options = given(args, Preparation)
    if args.command == "demo":
        write_demo(args.out, args.size, args.seed)
        return print(f"Wrote {args.size:,} synthetic articles to {args.out}")
    if args.command == "collect":
        result = pages.collect(args.source, args.out, args.delay, args.nyt)
        return print(json.dumps(result) if args.json else pages.as_text(result))
    if args.command == "prepare":
        corpus = prepare(args.data, args.out, args.device, **options)
        result = {"out": str(corpus.folder), "kept": len(corpus.samples)}
        result |= {key: corpus.info[key] for key in ("skipped", "splits")}
        text = f"{summary(corpus)}\nPrepared in {corpus.folder}"
        return print(json.dumps(result) if args.json else text)
    corpus = prepare(args.data, None, "cpu", **options | {"features": "live"})
    if args.command == "show":
        return print(show(corpus, args.id))
    result = stats.describe(corpus)
    print(json.dumps(result) if args.json else f"{summary(corpus)}\n\n{stats.as_text(result)}")


def command() -> None:
    run_command(main)


if __name__ == "__main__":
    command()
