"""From a source to a Corpus, from a Corpus to batches, and from a model's words back to a caption.

    table --read--> Records --clean, spaCy--> tokens, sentences, entities --> prepared folder
    prepared folder --> Corpus --a model's Collate--> ids --+--> batch
    photo --crop, frozen ResNet--> features ----------------+

`prepare` takes a source through sections 1, 4 and 5 to a Corpus. A model uses sections 3, 7 and 8.

    1. Sentences and entities         4. Images                 7. Batches
    2. The Corpus                     5. Splits and sampling    8. From words back to a caption
    3. Templates and the vocabulary   6. `prepare`              9. The command line

    python data.py demo my-demo                 # a small synthetic corpus in the GoodNews layout
    python data.py prepare my-demo --out prepared --resnet resnet18
    python data.py show --data prepared         # one sample, with its entities and template
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import support.base.threads  # noqa: F401 (first, as it sets how PyTorch's threads wait)

# isort: split
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from support import collecting
from support.base.aliases import Argv, Fields, StrPath, TextFields
from support.base.devices import autocast, device_of, pick_device, to_device
from support.base.devices import full_precision as full_precision  # for the models
from support.base.digests import digest, weights_digest
from support.base.files import locked_unless
from support.base.flags import given
from support.base.messages import UserError, printable, progress, run_command, say
from support.base.resnets import load_resnet
from support.base.spacing import detokenize
from support.base.spacy_pipelines import SPACY, load_spacy
from support.base.workers import Request, data_loader
from support.reading import stats, stored
from support.reading.cleaning import clean, clean_caption
from support.reading.data_flags import data_parser
from support.reading.demo import DEMO, demo_source, write_demo
from support.reading.features import copy_with_features, write_features, write_own_features
from support.reading.layouts import SPLITS
from support.reading.photos import Photo, find_moved_images, open_image
from support.reading.preparation import OWN_FEATURES, Preparation, refuse_other_options
from support.reading.records import Record
from support.reading.sameness import fingerprints
from support.reading.shards import annotate_in_shards
from support.reading.sources import RawSource, preparing_code, survey
from support.reading.vectors import read_vectors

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

# A sample has three (start, end) spans in the corpus's tokens. A fourth leads to its record: a line
# of JSON with its id and its photo's path. Its `source` is the number of its news outlet.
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

    def glove(self, text: Text) -> Tensor:
        """The GloVe vector of each token: (tokens, D)."""
        return torch.from_numpy(self.vectors[text["word"]])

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
            setattr(self, name, stored.map_file(value) if is_array else value)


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
        self.capitalised = torch.tensor([False] * FIRST_WORD + [w[:1].isupper() for w in words])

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
    """Rows of ids or of vectors as one tensor (B, longest, ...), filled with PAD, which is 0."""
    padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    if not padded.shape[1]:  # every entity set may be empty, but attention needs one position
        padded = padded.new_zeros(len(rows), 1, *padded.shape[2:])
    return padded if padded.is_floating_point() else padded.long()


# ---- 4. Images (GoodNews §4.4, Visual News §4.1 and §5.1) ------------------------------------


def crop(image: Image.Image, size: int = 224, rng: np.random.Generator | None = None) -> Tensor:
    """Resize to 256 × 256 and crop to 224 × 224: at random given `rng`, else in the centre."""
    # Differs from the paper: cached features come from the centre crop. Crops are random only with
    # --features live, which runs the ResNet on each batch, as the paper preset does on a GPU.
    side = size * 256 // 224
    top = left = (side - size) // 2
    if rng:
        top, left = rng.integers(side - size + 1, size=2)
    pixels = np.array(image.resize((side, side), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels[top : top + size, left : left + size])  # (size, size, 3)


def normalise(pixels: Tensor) -> Tensor:
    """From crops (B, 224, 224, 3) with values up to 255 to a ResNet's input (B, 3, 224, 224)."""
    mean = (0.485, 0.456, 0.406)  # ImageNet's, for red, green and blue
    deviation = (0.229, 0.224, 0.225)
    channels = [(pixels[..., c] / 255 - mean[c]) / deviation[c] for c in range(3)]
    return torch.stack(channels, -1).permute(0, 3, 1, 2)


@torch.no_grad()
def image_features(pixels: Tensor, resnet: str) -> Tensor:
    """GoodNews Eq. 2, I_f = CNN(I): a frozen ResNet's last feature map, as K = 7 × 7 regions. The
    papers' ResNet-152 has C = 2048. The generated demo takes a ResNet-18, on small pictures."""
    network = load_resnet(resnet, pixels.device)
    with autocast(pixels.device, frozen=True):
        x = network(normalise(pixels))  # (B, C, 7, 7)
    return x.flatten(2).transpose(1, 2).half()  # (B, K, C), as precise as the cached ones


# ---- 5. Splits, and the samples that Visual News keeps (§3, §5.1) ----------------------------


def article_groups(keys: Sequence[Sequence[str]]) -> list[int]:
    """Group the records that share any of their `keys`, such as a story or a photo, directly or
    through other records. This is union-find, and a group is known by its first record."""
    earlier = list(range(len(keys)))  # for each record, an earlier one of its group, or itself

    def first_of(record: int) -> int:
        while earlier[record] != record:
            earlier[record] = earlier[earlier[record]]  # a short cut for the next search
            record = earlier[record]
        return record

    first_with: dict[str, int] = {}
    for record, own in enumerate(keys):
        for key in filter(None, own):
            other = first_with.setdefault(key, record)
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
        least_test = 0 if "test" in given else 1
        least_val = 0 if "val" in given else 1
        test = min(max(test, least_test), len(free) - 2)
        val = min(max(val, least_val), len(free) - 1 - test)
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


def _split_rows(rows: list[Fields]) -> None:
    """Give each row of a source its split, or else the `problem` that keeps it out.
    A row's `article`, `story` and `photo` are hashes."""
    kept = stored.usable(rows)
    same = fingerprints([row["marks"] for row in kept])  # rows that share one are the same sample
    keys = [[row["story"], row["article_id"], row["photo"], *same[i]] for i, row in enumerate(kept)]
    groups = [kept[first]["article"] for first in article_groups(keys)]
    splits = assign_splits(groups, [row["split"] for row in kept])
    held_out = {key for i, split in enumerate(splits) if split != "train" for key in same[i]}
    for row, own, split in zip(kept, same, splits, strict=True):
        row["split"] = split
        if split == "train" and held_out.intersection(own):
            row["problem"] = "also in validation or test"


def _balance_rows(rows: list[Fields]) -> None:
    if len({row["source"] for row in stored.usable(rows)}) == 1:
        say("Warning: this source has one outlet, where the Visual News paper has four.")
    for split in SPLITS:
        members = [row for row in stored.usable(rows) if row["split"] == split]
        by_source: dict[str, list[str]] = {}
        for row in members:
            by_source.setdefault(row["source"], []).append(row["id"])
        chosen = set(balance_sources(by_source.values(), split))
        for row in members:
            row["problem"] = "" if row["id"] in chosen else "more than its source's share"


# ---- 6. `prepare`: from a source to a Corpus ------------------------------------------------
# docs/data.md describes the prepared folder.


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
    if stored.is_prepared(source) and how.image_features and out:
        # A new folder gets the same text and splits, with the features of another image encoder.
        copy_with_features(open_prepared(source), how.image_features, Path(out).resolve())
        source, options = Path(out), options | {"image_features": ""}
    if stored.is_prepared(source):
        corpus = open_prepared(source)
        refuse_other_options(corpus, source, out, options)
    else:
        corpus = _prepare_source(source, Path(out).resolve() if out else None, how)
    if corpus.info.get("code") != preparing_code():
        say(
            f"{corpus.folder} was prepared by other code, and is used as it is. For the current "
            "cleaning and splits, prepare its source again in a new folder."
        )
    if how.images and corpus.parts["resnet"]:
        find_moved_images(corpus, how.images)
    if how.features == "live" and corpus.parts["resnet"] != OWN_FEATURES:
        return replace(corpus, features=None)
    return with_cached_features(corpus, hardware)


def _prepare_source(path: Path, out: Path | None, how: Preparation) -> Corpus:
    """Open the folder that has this source, after writing it if there is none yet."""
    source = survey(path, how)  # reads it once, to count and hash its records
    folder = out or source.place_in_cache
    with locked_unless(partial(stored.is_prepared, folder), folder) as is_missing:
        if is_missing:
            _write_prepared(folder, source)
    corpus = open_prepared(folder)
    stored.check_digest(folder, source.info)
    corpus.info["name"] = source.info["name"]  # the cache may know the same content by another name
    return corpus


def _write_prepared(out: Path, source: RawSource) -> None:
    """Every step from a source's records to the files that a Corpus reads."""
    how = source.how
    folder = stored.begin_folder(out)
    say(f"Preparing {source.size:,} records of {source.path} in {out}")
    parts = describe_parts(how.spacy, how.resnet, how.image_size)
    # Each row of the source's table becomes a Record, with a caption, an article, a headline and a
    # photo's path. It goes through `_cleaned`, and its three texts then go through `annotate`.
    cleaned = partial(_cleaned, how=how)
    annotated = annotate_in_shards(source, folder, cleaned, annotate, sampling_problem)

    rows = annotated.rows  # a dictionary for each record
    info = source.info | {"gives_splits": any(row["split"] for row in rows), "parts": parts}
    if how.captioned:  # a table that is only to be captioned keeps every row
        stored.skip_repeats(rows, how.image_features)
        _split_rows(rows)
    stored.give_ids(rows)
    if how.sampling == "visualnews":
        _balance_rows(rows)

    info |= stored.write_samples(folder, annotated, SAMPLE, source.path)
    lexicon = stored.write_tokens(folder, annotated, TOKEN)  # one lexicon for all the texts
    stored.write_vectors(folder, lexicon, partial(spacy_vectors, load_spacy(how.spacy)))
    if how.image_features:
        kept = (place for place, row in enumerate(rows) if not row["problem"])
        write_own_features(folder, how.image_features, kept, parts)
    stored.finish_folder(folder, out, info)


def _cleaned(record: Record, how: Preparation) -> Record:
    """Without HTML and square brackets. Case, accents and punctuation stay."""
    record = record._replace(
        caption=clean_caption(record.caption),
        article=clean(record.article),
        headline=clean(record.headline),
    )
    if not record.problem and how.captioned and not record.caption:
        return record._replace(problem="blank caption")
    if not record.problem and not record.article:
        return record._replace(problem="blank article")
    return record


def open_prepared(folder: Path) -> Corpus:
    return Corpus(**stored.read_folder(folder, TOKEN, SAMPLE))


def describe_parts(spacy: str, resnet: str, image_size: int) -> Parts:
    """Load the pretrained parts and hash their weights. An empty `resnet` means no images."""
    bias = list(load_resnet(resnet).parameters())[-1] if resnet else torch.zeros(0)  # (C,)
    return Parts(
        spacy=spacy,
        vectors="",
        vectors_id=weights_digest(spacy_vectors(load_spacy(spacy), ["the", "news", "Paris"])),
        resnet=resnet,
        resnet_id=weights_digest(bias) if resnet else "",
        image_size=image_size if resnet else 0,
        image_dim=len(bias),
    )


def with_vectors(corpus: Corpus, path: Path) -> Corpus:
    """The corpus with the word vectors of a GloVe text file in place of spaCy's."""
    vectors, vectors_id = read_vectors(path, corpus.lexicon)
    parts = corpus.parts.copy()
    parts.update({"vectors": str(path.resolve()), "vectors_id": vectors_id})
    return replace(corpus, vectors=vectors, parts=parts)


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
    path = stored.features_file(corpus.folder)
    with locked_unless(path.exists, path) as is_missing:
        if is_missing:
            loader = Loader(corpus, no_text, device, with_images=True, workers=workers)
            write_features(path, len(corpus.samples), corpus.parts, loader)
    return replace(corpus, features=stored.map_file(path))


# ---- 7. Batches ------------------------------------------------------------------------------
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


def read_batch(corpus: Corpus, collate: Collate, with_images: bool, request: Request) -> Any:
    """The CPU's part of loading a batch: the texts, and the images' features or else pixels."""
    indices, crop_seed = request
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
        self._requests: list[Request] = []
        self._loader: DataLoader[Any] | None = None

    def __call__(
        self, batches: Sequence[Indices], crop_seed: tuple[int, ...] = ()
    ) -> Iterator[Any]:
        """A Batch for each array of samples. Crops are random if there is a `crop_seed`."""
        self._requests[:] = [(indices, crop_seed) for indices in batches]
        if self._loader is None:
            self._loader = data_loader(self._read, self._requests, self._workers, self._device)
        for batch in self._loader:
            if isinstance(batch, str):  # a worker's error, such as a missing photo
                raise UserError(batch)
            batch = to_device(batch, self._device)
            if batch.image is not None:
                image = image_features(batch.image, self._resnet) if self._resnet else batch.image
                batch = batch._replace(image=image.float())  # (B, K, C)
            yield batch


def loader_for(model: Any, corpus: Corpus, workers: int = -1) -> Loader:
    """`model` is a `training.Model`, here and in the next two functions. One that has its own image
    encoder sets `reads_pixels = True`, and then gets the crops in place of their features."""
    if getattr(model, "reads_pixels", False):
        corpus = replace(corpus, features=None, parts=corpus.parts | {"resnet": ""})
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


# ---- 8. From words back to a caption ---------------------------------------------------------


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


# ---- 9. The command line ---------------------------------------------------------------------


def show(corpus: Corpus, name: str | None = None) -> str:
    """The sample with this id, or the first, with its sentences, entities and template."""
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

    article = corpus.text(index, "article")
    caption = corpus.text(index, "caption")
    rows += [
        ("entity set", " ".join(corpus.lexicon[i] for i in entity_set(article, article["word"]))),
        ("caption", record["caption"]),
        ("  tokens", " | ".join(corpus.lexicon[word] for word in caption["word"])),
        ("  entities", names_in(caption)),
        ("  template", " ".join(template(caption, corpus.lexicon))),
    ]
    return "\n".join(f"{label:<14}{printable(value)}" for label, value in rows)


def main(argv: Argv = None) -> None:
    args = data_parser(__doc__).parse_args(argv)
    options = given(args, Preparation)
    if args.command == "demo":
        write_demo(args.out, args.size, args.seed)
        return print(f"Wrote {args.size:,} synthetic articles to {args.out}")
    if args.command == "collect":
        result = collecting.collect(args.source, args.out, args.delay, args.nyt)
        return print(json.dumps(result) if args.json else collecting.as_text(result))
    if args.command == "prepare":
        corpus = prepare(args.data, args.out, args.device, **options)
        result = {"out": str(corpus.folder), "kept": len(corpus.samples)}
        result |= {key: corpus.info[key] for key in ("skipped", "splits")}
        text = f"{stats.summary(corpus)}\nPrepared in {corpus.folder}"
        return print(json.dumps(result) if args.json else text)
    corpus = prepare(args.data, None, "cpu", **options | {"features": "live"})
    if args.command == "show":
        return print(show(corpus, args.id))
    result = stats.describe(corpus)
    text = f"{stats.summary(corpus)}\n\n{stats.as_text(result)}"
    print(json.dumps(result) if args.json else text)


def command() -> None:
    run_command(main)


if __name__ == "__main__":
    command()
