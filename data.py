"""Everything that both papers share, on the way from a line of JSON to a trained model.

    line of JSON --> record --spaCy--> tokens, sentences, entities --> Corpus
    Corpus --a model's Collate--> ids --+--> batch --> loss --> the best epoch's weights
    photo --crop, frozen ResNet---------+

In order, this file has: entities; the Corpus and its splits; templates and the vocabulary; the way
from written words back to a caption; image features; batches; and the record of a training run.
Its last section is the command line, where `_plain_train` and `model_main` join the steps.
Where support/ is present, its fuller command line calls the same steps. The commands below need it.

    python data.py demo my-demo                 # a small synthetic corpus in the GoodNews layout
    python data.py prepare my-demo --out prepared --resnet resnet18
    python data.py stats --data prepared
"""

import argparse
import copy
import hashlib
import json
import math
import os
import re
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypedDict, TypeVar

# PyTorch's threads spin while they wait for one another, which makes small models many times slower
# when another program uses a core. PyTorch reads these settings once, when it is first imported.
if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"} & os.environ.keys():
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ["GOMP_SPINCOUNT"] = "3000"  # on Linux, a short spin first, as waking is slow too
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's; support/ runs a spaCy on each core

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from torch import Tensor, nn

import metrics
from metrics import (
    SPACY,
    Argv,
    Fields,
    Numbers,
    StrPath,
    TextFields,
    UserError,
    from_support,
    load_spacy,
    progress,
    run_command,
    say,
)

# ---- Sentences and entities (GoodNews §4, Visual News §4.2) ----------------------------------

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


def annotate(texts: list[str], spacy: str = SPACY) -> tuple[list[str], list[Text]]:
    """Split texts into tokens and sentences and mark their entities.
    Returns a lexicon, and the texts with their words as places in it."""
    # Differs from the paper: Visual News drops non-ASCII characters and (brackets). They stay here.
    lexicon: dict[str, int] = {}
    tag_numbers = {tag: number for number, tag in enumerate(TAGS, 1)}
    rows: list[list[tuple[int, int, bool, bool, bool]]] = [[] for _ in texts]
    # A paragraph at a time, so that no sentence or entity runs into the next.
    paragraphs = [(part, i) for i, text in enumerate(texts) for part in text.split("\n\n") if part]
    for doc, i in load_spacy(spacy).pipe(paragraphs, as_tuples=True, batch_size=64):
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


Filled = list[str | Entity]  # a caption's words, with an Entity or "" in the place of each tag


def entities(text: Text, lexicon: Sequence[str]) -> list[Entity]:
    """Every mention of an entity, in order of appearance."""
    sentence = np.cumsum(text["sentence"]) - 1  # of each token
    return [
        Entity(spell(text[start:end], lexicon), TAGS[text["tag"][start] - 1], int(sentence[start]))
        for start, end in entity_spans(text)
    ]


# ---- The Corpus: every sample, annotated -----------------------------------------------------

SPLITS = ("train", "val", "test")
# A sample is (start, end) spans: three of the corpus's tokens, and one of its records' bytes.
SAMPLE = np.dtype(
    [(name, "<i8", 2) for name in ("caption", "article", "headline", "record")]
    + [("split", "u1"), ("source", "<i4")]
)
Indices = np.ndarray  # of samples
Photo = StrPath | Image.Image
_C = TypeVar("_C", bound="Corpus")


class Parts(TypedDict):
    """The pretrained parts behind a corpus or a model. An id is a fingerprint of their numbers."""

    spacy: str
    vectors: str  # a GloVe text file; empty for spaCy's own vectors
    vectors_id: str
    resnet: str  # empty without images, and the sizes below are then 0
    resnet_id: str
    image_size: int
    image_dim: int  # C, the channels of an image region


@dataclass
class Corpus:
    """Samples ready for either model. A sample is known by its index.

    All texts lie end to end in `tokens`. If samples["caption"][7] is (120, 131), then
    tokens[120:131] is sample 7's caption, which `text(7, "caption")` returns.
    """

    lexicon: list[str]  # every distinct word; a model's vocabulary has only some of them
    vectors: np.ndarray  # (words, D): GloVe for each word of the lexicon
    tokens: Text  # every caption, article and headline, end to end
    samples: np.ndarray  # of SAMPLE
    records: np.ndarray  # the bytes of a line of JSON for each sample
    parts: Parts
    info: Fields  # its "name", and whether it is "synthetic"
    features: np.ndarray | None = None  # (samples, K, C); None if the ResNet runs on each batch
    folder: Path | None = None  # where it was read from
    image_of: np.ndarray | None = None  # whose image each sample gets, when they are shuffled
    new_photo: Photo = ""  # for a corpus of one new sample

    @property
    def title(self) -> str:
        """The name to print beside a score."""
        return self.info["name"] + " (synthetic)" * self.info["synthetic"]

    def text(self, index: int, field: str) -> Text:
        """A sample's caption, article or headline."""
        start, end = self.samples[field][index]
        return self.tokens[start:end]

    def record(self, index: int) -> TextFields:
        """A sample's id, caption, image, article_id and source, as strings."""
        start, end = self.samples["record"][index]
        return json.loads(self.records[start:end].tobytes())

    def photo(self, index: int) -> Photo:
        """A sample's image file, or '' if it has none."""
        return self.new_photo or self.record(index)["image"]

    def image(self, index: int) -> Image.Image:
        return upright_rgb(Image.open(str(self.photo(index))))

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

    def with_shuffled_images(self: _C, indices: Indices, seed: int = 0) -> _C:
        """A view in which each of these samples has the image of another of them."""
        order = np.random.default_rng(seed).permutation(indices)
        corpus = copy.copy(self)
        corpus.image_of = np.arange(len(self.samples))
        corpus.image_of[order] = np.roll(order, 1)
        return corpus

    def with_train_size(self: _C, size: int) -> _C:
        """A view whose training split is the first `size` samples of this one's, or all for 0."""
        train = self.split("train")
        if size > len(train):
            raise UserError(
                f"--train-size is {size:,}, but {self.title} has {len(train):,} training samples. "
                "Lower it."
            )
        if not len(train):
            raise UserError(f"{self.title} has no training samples. Give some the split 'train'.")
        corpus = copy.copy(self)
        if size:
            corpus.samples = self.samples.copy()
            corpus.samples["split"][train[size:]] = len(SPLITS)  # in no split
        return corpus

    def load_each(self, load: Callable[[Any], Any], jobs: list[Any], device: torch.device) -> Any:
        """load(job) for each job in turn. support/ shares the jobs out among processes."""
        return map(load, jobs)


# ---- From a JSON Lines file to a Corpus ------------------------------------------------------
# This is the whole way when the four files run alone. support/ goes through the same functions, but
# it also reads other formats, removes HTML and [notes] first, and keeps the result on the disk.

_FIELDS = "caption", "article", "headline", "image", "id", "article_id", "source", "split"


def read_jsonl(path: Path) -> list[TextFields]:
    """A record for each line, such as {"caption": "...", "article": "...", "image": "pier.jpg"}."""
    records = []
    for where, row in metrics.json_lines(path):
        values = {name: "" if row.get(name) is None else row[name] for name in _FIELDS}
        if not all(type(value) in (str, int) for value in values.values()):
            raise UserError(f"{path}, {where}: give each field as one text.")
        record = {name: str(value).strip() for name, value in values.items()}
        if not record["caption"] or not record["article"]:
            raise UserError(f"{path}, {where}: give a 'caption' and an 'article'.")
        if record["split"] not in ("", *SPLITS):
            raise UserError(f"{path}, {where}: name the split train, val or test.")
        record["id"] = record["id"] or where
        record["caption"] = _single_spaced(record["caption"].replace("\n", " "))
        record["image"] = record["image"] and os.path.abspath(path.parent / record["image"])
        records.append(record)
    if len({bool(record["image"]) for record in records}) > 1:
        raise UserError(f"{path} has an 'image' on some lines only. Give one on all, or on none.")
    return records


def digest(*values: Any) -> str:
    """A short name for anything that JSON can write."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def article_groups(keys: Sequence[tuple[str, str, str]]) -> list[str]:
    """Group the records that share an article, an article_id or a photo, directly or through other
    records. `keys` has those three for each record, with hashes for the article and the photo.
    Returns for each record the hash of its group's first article."""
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
    return [keys[first_of(record)][0] for record in range(len(keys))]


def assign_splits(groups: list[str], given: list[str]) -> list[str]:
    """Keep the splits that are given. Split the other records about 91/4/5 by their group's hash,
    so that no article is on both sides."""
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


def fingerprint(values: ArrayLike) -> str:
    """Tells one set of pretrained numbers from another, whatever its file is called."""
    return hashlib.sha256(np.asarray(values, dtype="<f4").tobytes()).hexdigest()[:16]


def describe_parts(spacy: str, resnet: str, image_size: int) -> Parts:
    """Load the pretrained parts and fingerprint them. An empty `resnet` means no images."""
    resnet_id, image_dim = describe_resnet(resnet) if resnet else ("", 0)
    return Parts(
        spacy=spacy,
        vectors="",
        vectors_id=fingerprint(spacy_vectors(load_spacy(spacy), ["the", "news", "Paris"])),
        resnet=resnet,
        resnet_id=resnet_id,
        image_size=image_size if resnet else 0,
        image_dim=image_dim,
    )


def _spans(pieces: Sequence[Text | bytes]) -> np.ndarray:
    """Where each piece starts and ends once they are joined: (pieces, 2)."""
    ends = np.cumsum([0, *map(len, pieces)])
    return np.stack([ends[:-1], ends[1:]], 1)


def _single_spaced(text: str) -> str:
    """One space between words, one blank line between paragraphs, and é as one character."""
    text = unicodedata.normalize("NFC", text)
    return "\n\n".join(" ".join(part.split()) for part in re.split(r"\n\s*\n", text))


def make_corpus(records: Sequence[TextFields], parts: Parts, name: str) -> Corpus:
    """Annotate records that have their splits. An article with several photos is stored once."""
    N = len(records)
    articles: dict[str, int] = {}  # each distinct article, with its number
    article_of = [articles.setdefault(record["article"], len(articles)) for record in records]
    captions = [record["caption"] for record in records]
    headlines = [record["headline"] for record in records]
    strings = [_single_spaced(text) for text in (*captions, *headlines, *articles)]
    lexicon, texts = annotate(strings, parts["spacy"])
    lines = [json.dumps(record | {"article": ""}).encode() for record in records]

    samples = np.zeros(N, SAMPLE)
    spans = _spans(texts)
    samples["caption"] = spans[:N]
    samples["headline"] = spans[N : 2 * N]
    samples["article"] = spans[2 * N :][article_of]
    samples["record"] = _spans(lines)
    samples["split"] = [SPLITS.index(record["split"]) for record in records]
    return Corpus(
        lexicon=lexicon,
        vectors=spacy_vectors(load_spacy(parts["spacy"]), lexicon),
        tokens=np.concatenate(texts),
        samples=samples,
        records=np.frombuffer(b"".join(lines), np.uint8),
        parts=parts,
        info={"name": name, "synthetic": False},
    )


def read_corpus(
    path: Path, spacy: str = SPACY, resnet: str = "resnet152", image_size: int = 224
) -> Corpus:
    """From a JSON Lines file. Its images are read later, for each batch or by `all_features`."""
    records = read_jsonl(path)
    keys = []
    for record in records:
        photo = record["image"] and hashlib.sha256(Path(record["image"]).read_bytes()).hexdigest()
        keys.append((digest(_single_spaced(record["article"])), record["article_id"], photo))
    splits = assign_splits(article_groups(keys), [record["split"] for record in records])
    records = [record | {"split": split} for record, split in zip(records, splits, strict=True)]
    parts = describe_parts(spacy, resnet if records[0]["image"] else "", image_size)
    say(f"Annotating {len(records):,} records of {path}")
    return replace(make_corpus(records, parts, path.stem), folder=path.resolve())


# ---- Templates and the vocabulary -----------------------------------------------------------


class Tag(str):
    """A placeholder such as PERSON_. Its type sets it apart from a word spelt the same."""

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
    """Visual News §4.2: the article's distinct entities, in order of first mention. `ids` has a
    number for each token: its id, or its place. Returns the numbers at each first mention."""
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


# ---- From words back to a caption -----------------------------------------------------------
# Most of this is rules for spacing and for names. On a first reading, go straight to `finish`.


def block_repeats(log_probs: Tensor, written: Tensor, n: int) -> Tensor:
    """Set to -inf, in `log_probs` (B, V), each next word that would repeat n words in a row that
    are already `written` (B, t). With n = 0 nothing is blocked, as in the papers."""
    t = written.shape[1]
    if not 0 < n <= t:
        return log_probs
    grams = written.unfold(1, n, 1)  # every n-gram so far: (B, t - n + 1, n)
    begun = written[:, None, t - n + 1 :]  # the last n - 1 words
    repeats = (grams[..., :-1] == begun).all(-1)  # the n-grams that start with those words
    penalty = torch.where(repeats, -torch.inf, 0).to(log_probs.dtype)
    return log_probs.scatter_add(1, grams[..., -1], penalty)  # on their last word


def before_end(written: Tensor, end: int = EOS) -> list[list[int]]:
    """Each row of ids (B, T), up to its first EOS."""
    return [row[: row.index(end)] if end in row else row for row in written.tolist()]


_NO_SPACE_BEFORE = re.compile(r"""[.,;:!?%)”’'"/—*-]|\):|’’|[’'](s|re|ve|ll|d|m)|n[’']t""", re.I)
_NO_SPACE_AFTER = ("(", "“", "‘", "$", "US$", "£", "€", "#", "/", "-", "—")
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


def with_full_names(mentions: Sequence[Entity]) -> list[Entity]:
    """Spell each person's mentions the same, so that nobody is named twice in one caption. An
    article says "Ann Lee" once and then "Lee", and spaCy often counts an ’s as part of a name.

    >>> mentions = [Entity("Ann Lee’s", "PERSON", 0), Entity("Lee", "ORG", 3)]
    >>> [tuple(entity) for entity in with_full_names(mentions)]
    [('Ann Lee', 'PERSON', 0), ('Ann Lee', 'PERSON', 3)]
    """
    # Differs from the paper, unless --no-repeat-ngram is 0: both put in a mention as it stands.
    # It is a rule of thumb: "McDonald’s" loses its ’s, and beside Paris Hilton, "Paris" is her.
    mentions = [e._replace(text=re.sub(r"(?<=\w)['’]s?$", "", e.text)) for e in mentions]
    full_names: TextFields = {}  # for a first or last name, the first person who has it
    for entity in mentions:
        first, *later = entity.text.split(" ")
        if entity.tag == "PERSON" and later:
            full_names.setdefault(later[-1], entity.text)
            full_names.setdefault(first, entity.text)
    return [
        Entity(full_names[e.text], "PERSON", e.sentence) if e.text in full_names else e
        for e in mentions
    ]


def with_a_subject(template: Sequence[str], mentions: Sequence[Entity]) -> list[str]:
    """A caption that loses its first word is no sentence. So if the article cannot fill an opening
    tag, ask for the type of its first person, organisation or place."""
    tags = [f"{entity.tag}_" for entity in mentions]
    others = [tag for tag in tags if tag in ("PERSON_", "ORG_", "GPE_")]
    if template and isinstance(template[0], Tag) and template[0] not in tags and others:
        return [Tag(others[0]), *template[1:]]
    return list(template)


def without_repeats(filled: Filled) -> Filled:
    """Different tags can be filled with the same words, which no search can foresee. So drop a name
    that was put in before, and an "a" or "the" that comes before a name with its own "the".

    >>> un = Entity("the UN", "ORG", 0)
    >>> without_repeats(["The", un, "and", un])
    ['', Entity(text='the UN', tag='ORG', sentence=0), 'and', '']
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
    """Spell out a template, and the same `filled` with an entity or '' in the place of each tag.
    `known` are the article's entities, which a model may also have written word by word."""
    filled = close_holes(template, [*filled])
    words = [word.text if isinstance(word, Entity) else word for word in filled if word]
    caption = detokenize(words).lstrip(",;: ")  # a dropped tag may leave punctuation at the start,
    caption = re.sub(r",+(?=,|[’”]?\.)", "", caption)  # or a comma before a comma or a full stop
    inserted = [word for word in filled if isinstance(word, Entity)]
    names = mentioned(caption, [*known, *inserted])
    return Caption(caption, detokenize(template), names, reference, template, filled)


# ---- Images (GoodNews §4.4, Visual News §4.1 and §5.1) ---------------------------------------

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


def upright_rgb(image: Image.Image) -> Image.Image:
    """Any picture as 8-bit RGB, turned as its camera says, and on white if it is transparent."""
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16-bit grey to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if ";16" in image.mode or values.max() > 255 else 255
        white = 1 if image.mode == "F" and values.max() <= 1 else white
        image = Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))
    if ("A" in image.getbands() and image.mode != "LAB") or "transparency" in image.info:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def crop(image: Image.Image, size: int = 224, rng: np.random.Generator | None = None) -> Tensor:
    """Resize to 256 × 256 and crop to 224 × 224: at random given `rng`, else in the centre."""
    # Differs from the paper: crops are random only if the ResNet runs on each batch, as it does for
    # the paper preset on a GPU. Features that are worked out once are those of the centre.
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
    network = load_resnet(resnet).to(pixels.device)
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


@cache
def load_resnet(name: str) -> nn.Sequential:
    """A frozen ImageNet ResNet up to its last convolutional map, by name or from a file."""
    if name not in RESNETS:
        if not Path(name).is_file():
            names = ", ".join(RESNETS)
            raise UserError(f"{name} is no ResNet. Give --resnet a file or one of {names}.")
        return read_resnet(Path(name))
    if downloads := from_support("corpus.pretrained"):  # it knows a second address too
        return read_resnet(downloads.fetch_resnet(name))
    path = metrics.cache_folder("models") / f"{name}.pt"
    if not path.exists():
        from torchvision.models import get_model_weights

        say(f"Fetching {name}. If that fails, give --resnet a file of its weights.")
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(get_model_weights(name)["IMAGENET1K_V1"].url, str(path))
    return read_resnet(path)


def describe_resnet(name: str) -> tuple[str, int]:
    """A fingerprint of the weights, and the number of channels in the last map."""
    last = list(load_resnet(name).parameters())[-1]  # the last batch norm's bias
    return fingerprint(last.cpu()), len(last)


# ---- Which samples Visual News keeps (§3, §5.1): `--sampling visualnews` ---------------------


def shorter_side(path: str) -> int:
    """In pixels, or 0 for a file that is no picture."""
    try:
        with Image.open(path) as image:
            return min(image.size)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        return 0


def sampling_problem(caption: str, image: str) -> str:
    """Why a sample is left out, or '' if it is not."""
    if not 5 <= len(caption.split()) <= 31:
        return "caption outside 5 to 31 words"
    if image and 0 < shorter_side(image) < 180:
        return "image under 180 pixels"
    return ""


def balance_sources(ids_by_source: Collection[list[str]], split: str) -> list[str]:
    """The samples to keep of a split: from each source, as many as the smallest one has."""
    most = 100_000 if split == "train" else 10_000
    share = min([most, *map(len, ids_by_source)])
    # In order of a hash: at random, and the same every time.
    return [one for ids in ids_by_source for one in sorted(ids, key=digest)[:share]]


# ---- Devices ---------------------------------------------------------------------------------


class Model(Protocol):
    """What the code below needs of a model, which is also an nn.Module."""

    config: Any  # a dataclass with at least image, batch_size, epochs, patience and seed
    fitted: Any  # a named tuple with at least words and image_dim
    needs_vectors: bool  # whether it reads GloVe

    def collate(self, corpus: Corpus) -> Any: ...  # makes a batch from samples' indices
    def __call__(self, batch: Any) -> Any: ...  # the loss, summed over the batch
    def __getattr__(self, name: str) -> Any: ...  # parameters(), eval() and so on
    def __setattr__(self, name: str, value: Any) -> None: ...


def pick_device(name: str = "auto") -> torch.device:
    """By its name, or for "auto" the first there is of CUDA, Apple's MPS and the CPU."""
    if name == "auto":
        other = "mps" if torch.backends.mps.is_available() else "cpu"
        name = "cuda" if torch.cuda.is_available() else other
    if name.startswith("cuda"):
        torch.set_float32_matmul_precision("high")  # TF32
    return torch.device(name)


def device_of(model: Model | nn.Module) -> torch.device:
    return next(model.parameters()).device


def autocast(device: torch.device, frozen: bool = False) -> AbstractContextManager[object]:
    """bfloat16 on the GPUs that have it, as it needs no loss scaling. A `frozen` network has no
    gradients to scale, so it also takes the fast float16 of a T4 or V100."""
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    if generation >= 8:
        return torch.autocast("cuda", torch.bfloat16)
    if generation == 7 and frozen:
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


# ---- Batches ---------------------------------------------------------------------------------
# `similar_batches` chooses each batch's samples. `batches_of` then takes them through `read_batch`,
# where the model's Collate turns texts into ids, and `send_batch`, which moves them to the device.

Load = Callable[[np.ndarray], Any]  # a model's Collate: from samples' indices to its Batch
Job = tuple[np.ndarray, tuple[int, ...]]  # a batch's indices, and the seed for its crops, if any
FEATURE_BATCH = 32


def similar_batches(
    indices: Indices, lengths: np.ndarray, size: int, seed: Sequence[int]
) -> list[np.ndarray]:
    """One epoch in random order, in batches of similar length, so that little is padding."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(indices)
    batches = []
    for first in range(0, len(order), 50 * size):  # sort 50 batches' worth at a time
        pool = order[first : first + 50 * size]
        pool = pool[np.argsort(-lengths[pool], kind="stable")]
        batches += [pool[start : start + size] for start in range(0, len(pool), size)]
    return [batches[i] for i in rng.permutation(len(batches))]


class _Images(NamedTuple):
    image: Tensor | None = None


def read_batch(corpus: Corpus, collate: Load | None, with_images: bool, job: Job) -> Any:
    """The CPU's part of loading a batch: the texts, and the images' features or else pixels."""
    indices, crop_seed = job
    batch = collate(indices) if collate else _Images()
    if not with_images:
        return batch
    indices = indices if corpus.image_of is None else corpus.image_of[indices]
    if corpus.features is not None:
        return batch._replace(image=torch.from_numpy(corpus.features[indices]))
    crops = []
    for index in indices:
        rng = np.random.default_rng((*crop_seed, index)) if crop_seed else None
        crops.append(crop(corpus.image(index), corpus.parts["image_size"], rng))
    return batch._replace(image=torch.stack(crops))


def send_batch(batch: Any, corpus: Corpus, device: torch.device, with_images: bool) -> Any:
    """The device's part: move the batch there, and run the ResNet if it has pixels."""
    batch = to_device(batch, device)
    if not with_images:
        return batch
    if corpus.features is None:
        batch = batch._replace(image=image_features(batch.image, corpus.parts["resnet"]))
    return batch._replace(image=batch.image.float())


def batches_of(
    corpus: Corpus,
    batches: Sequence[Indices],
    collate: Load | None,
    device: torch.device,
    with_images: bool = True,
    crop_seed: tuple[int, ...] = (),
) -> Iterator[Any]:
    """A Batch on the device for each array of indices. Crops are random given a `crop_seed`."""
    read = partial(read_batch, corpus, collate, with_images)
    for batch in corpus.load_each(read, [(indices, crop_seed) for indices in batches], device):
        yield send_batch(batch, corpus, device, with_images)


def all_features(corpus: Corpus, device: torch.device) -> np.ndarray:
    """The features (samples, K, C) of each image's centre crop, to be worked out only once."""
    groups = np.split(corpus.split("all"), range(FEATURE_BATCH, len(corpus.samples), FEATURE_BATCH))
    batches = progress(batches_of(corpus, groups, None, device), "Features", total=len(groups))
    return np.concatenate([batch.image.half().cpu().numpy() for batch in batches])


def one_batch(model: Model, corpus: Corpus, indices: Sequence[int] | np.ndarray) -> Any:
    """These samples, as the model takes them."""
    collate = model.collate(corpus)
    images = model.fitted.image_dim > 0
    return next(batches_of(corpus, [np.array(indices)], collate, device_of(model), images))


def eval_batches(
    model: Model, corpus: Corpus, indices: Indices, collate: Load, beam: int
) -> Iterator[tuple[np.ndarray, Any]]:
    """These samples in order: each batch, after its samples' indices. A beam keeps several captions
    for each sample, so it takes fewer samples, and needs no more memory than training does."""
    size = max(1, model.config.batch_size // beam)
    groups = [indices[first : first + size] for first in range(0, len(indices), size)]
    batches = batches_of(corpus, groups, collate, device_of(model), model.fitted.image_dim > 0)
    return zip(progress(groups, "Captioning"), batches, strict=True)


# ---- A training run: its order of batches, its scores and its best epoch ---------------------

FORMAT = 1  # of checkpoints and prepared folders
Checkpoint = Fields  # see `TrainingRun._checkpoint`


def loss_and_terms(output: Any) -> dict[str, Tensor]:
    """What a model returns, by name. That is its loss, or (loss, {"name": term, ...}) to have
    other terms logged too. Each is summed over the batch, and only the loss is minimised."""
    is_pair = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], dict)
    loss, terms = output if is_pair else (output, {})
    if not all(isinstance(value, Tensor) and value.ndim == 0 for value in (loss, *terms.values())):
        raise UserError(
            'forward must return the loss, or (loss, {"name": term}). '
            "Each must be a tensor of one number, summed over the batch."
        )
    for name in terms:
        if not isinstance(name, str) or re.fullmatch("loss|cider|seconds|val_.*", name):
            raise UserError(f"forward returns a term named {name!r}. Give it another name.")
    return {"loss": loss, **terms}


@torch.no_grad()
def summed_losses(model: Model, corpus: Corpus, indices: Indices) -> Counter[str]:
    """The loss and any other terms, over these samples and without dropout."""
    model.eval()
    sums = Counter[str]()
    for _, batch in eval_batches(model, corpus, indices, model.collate(corpus), beam=1):
        with autocast(device_of(model)):
            terms = loss_and_terms(model(batch))
        sums.update({name: value.item() for name, value in terms.items()})
    return sums


def is_finished(config: Any, history: list[Numbers]) -> bool:
    """After `epochs` epochs, or after `patience` epochs in a row with no better CIDEr."""
    scores = [epoch["cider"] for epoch in history]
    waited = len(scores) - 1 - int(np.argmax(scores)) if scores else 0
    return len(scores) >= config.epochs or 0 < config.patience <= waited


class TrainingRun:
    """What both papers' training loops keep track of. support/ has a subclass that can also stop
    and resume, and share the work among several GPUs."""

    _rank = 0  # which of several GPUs this is

    def __init__(self, folder: Path, model: str, config: Any, corpus: Corpus) -> None:
        self.folder = folder
        self._name = model
        self._config = config
        self._corpus = corpus
        self.decoding: Fields = {}  # the fields of Decoding that validation changes
        self.validation = corpus.split("val")
        self._can_validate = len(self.validation) > 1  # one caption's CIDEr is always 0
        self.history: list[Numbers] = []  # each finished epoch's losses and CIDEr
        self.step = 0  # counted from the start of training
        self._batch = 0  # counted from the start of the epoch
        self._sums: Fields = {}  # of the batches' mean losses, over the epoch so far
        self.collate: Any = None

    def resume(self, model: Model, optimizer: torch.optim.Optimizer) -> Model:
        """Remember the model and the optimizer. Only support/ can resume from a checkpoint.
        Returns the model to call, which support/ may wrap for speed."""
        self._model = model
        self._optimizer = optimizer
        return model

    @property
    def finished(self) -> bool:
        config = self._config if self._can_validate else replace(self._config, patience=0)
        return is_finished(config, self.history)

    def epochs(self) -> Iterator[int]:
        """The epochs that are still to do, counted from 0."""
        while not self.finished:
            self._started = time.monotonic()
            yield len(self.history)

    def epoch_batches(self, model: Model, corpus: Corpus, epoch: int) -> Iterator[Any]:
        """The training split, in an order that depends only on the seed and the epoch."""
        self.collate = self.collate or model.collate(corpus)
        seed = self._config.seed, epoch
        size = self._config.batch_size
        order = similar_batches(corpus.split("train"), self.collate.lengths, size, seed)
        self._sizes = [len(indices) for indices in order]
        return self.steps(self._load(corpus, order, seed))

    def _load(self, corpus: Corpus, order: list[Indices], seed: tuple[int, int]) -> Any:
        images = self._model.fitted.image_dim > 0
        return batches_of(corpus, order, self.collate, device_of(self._model), images, seed)

    def steps(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield each batch, and count it once the training loop has taken its step."""
        label = f"Epoch {len(self.history) + 1}"
        with progress(batches, label, initial=self._batch, total=len(self._sizes)) as bar:
            for batch in bar:
                with self._one_step():
                    # Dropout depends on the step alone, so a resumed run repeats an unbroken one.
                    torch.manual_seed(int(digest(self._config.seed, self.step, self._rank), 16))
                    yield batch
                    self.step += 1
                    self._batch += 1
                if self.step % 100 == 0:  # seldom, as reading a loss makes Python wait for the GPU
                    bar.set_postfix(self._means(), refresh=False)

    def _one_step(self) -> AbstractContextManager[None]:
        return nullcontext()  # support/ holds back Ctrl-C here, and saves now and then

    def take_loss(self, output: Any) -> Tensor:
        """The summed loss in what a model returned. Any other terms are logged."""
        terms = loss_and_terms(output)
        loss = terms.pop("loss")
        for name, term in terms.items():
            self._add(name, term / self._sizes[self._batch])
        return loss

    def record(self, loss: Tensor) -> None:
        """Log a batch's mean loss."""
        self._add("loss", loss)

    def _add(self, name: str, value: Tensor) -> None:
        self._sums[name] = self._sums.get(name, 0) + value.detach().float()

    def _means(self) -> Numbers:
        means = {name: float(total) / max(1, self._batch) for name, total in self._sums.items()}
        self._check_finite(means.get("loss", 0))
        return means

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"{self.folder}: the loss is not finite by step {self.step}. The last good "
                "checkpoint is untouched. Start a new run with a lower --learning-rate."
            )

    def _from_all_gpus(self, values: list[Any]) -> list[Any]:
        return values

    def validate(self, captions: list[Caption]) -> tuple[float, Numbers]:
        """The CIDEr of the validation split's captions, and that split's mean losses."""
        losses = Counter[str]()
        for sums in self._from_all_gpus(
            [summed_losses(self._model, self._corpus, self.validation)]
        ):
            losses.update(sums)
        captions = self._from_all_gpus(captions)
        pairs = metrics.pair_up([c.reference for c in captions], [c.caption for c in captions])
        return metrics.cider(pairs), {name: losses[name] / len(captions) for name in losses}

    def finish_epoch(self, cider: float, val_loss: float | Numbers | None = None) -> None:
        """Log the epoch. Keep its weights in best.pt if no earlier epoch had a higher CIDEr."""
        is_best = all(100 * cider >= epoch["cider"] for epoch in self.history)
        every = self._from_all_gpus([self._means()])
        losses = {name: float(np.mean([means[name] for means in every])) for name in every[0]}
        seconds = time.monotonic() - self._started
        entry = losses | {"cider": 100 * cider, "seconds": seconds}
        if val_loss is not None and self._can_validate:
            held_out = val_loss if isinstance(val_loss, dict) else {"loss": val_loss}
            entry |= {f"val_{name}": value for name, value in held_out.items()}
        self.history.append(entry)
        self._batch = 0
        self._sums = {}
        if is_best:
            self._save("best.pt")
        line = [f"Epoch {len(self.history):>2}", f"{seconds:3.0f} s"]
        line += [f"{name} {value:.2f}" for name, value in losses.items()]
        if self._can_validate:
            line.append(f"validation CIDEr {100 * cider:.1f}{' *' * is_best}")
        say("  ".join(line))

    def _checkpoint(self) -> Checkpoint:
        weights = self._model.state_dict()
        self._check_finite(float(sum(values.sum() for values in weights.values())))
        self._means()  # which checks the loss too
        sums = {"loss": 0.0} | {name: float(total) for name, total in self._sums.items()}
        place = {"step": self.step, "batch": self._batch, "loss": sums.pop("loss"), "terms": sums}
        return {
            "format": FORMAT,
            "model": self._name,
            "config": asdict(self._config),
            "decoding": self.decoding,
            "fitted": self._model.fitted._asdict(),
            "parts": self._corpus.parts,
            "data": str(self._corpus.folder),
            "synthetic": self._corpus.info["synthetic"],
            "weights": weights,
            "optimizer": self._optimizer.state_dict()["state"],
            "progress": {"history": self.history, **place},
        }

    def _save(self, name: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        torch.save(self._checkpoint(), self.folder / "unfinished.tmp")
        os.replace(self.folder / "unfinished.tmp", self.folder / name)


# ---- Settings and the command line: nothing below is from the papers -------------------------

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Model)


def option(
    default: _T, help: str, low: float = 1, high: float = 2**31 - 1, choices: Sequence[str] = ()
) -> _T:
    """A field with its help. A number must lie from `low` to `high`, a text among `choices`."""
    return field(default=default, metadata=dict(help=help, low=low, high=high, choices=choices))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check(options: Any) -> None:
    """Refuse a field out of range, whether it came from a flag or from Python."""
    for spec in fields(options):
        value = getattr(options, spec.name)
        _, low, high, choices = spec.metadata.values()
        if choices and value not in choices:
            raise UserError(f"{flag(spec.name)} is {value!r}. Choose from {', '.join(choices)}.")
        if type(value) in (int, float) and not low <= value <= high:
            bounds = (
                f"from {low} to {high}" if high < 2**31 - 1 or value > high else f"of {low} or more"
            )
            kind = "a number" if math.isfinite(value) else "a finite number"
            raise UserError(f"{flag(spec.name)} is {value}. Give {kind} {bounds}.")


class Checked:
    """For a dataclass of options that has no other check."""

    def __post_init__(self) -> None:
        check(self)


def add_flags(
    parser: argparse.ArgumentParser,
    presets: Mapping[str, Any],
    title: str,
    only: Sequence[str] = (),
) -> None:
    """A flag for each field of the presets' dataclass. Flags that are not given stay None."""
    group = parser.add_argument_group(title)
    for spec in fields(next(iter(presets.values()))):
        if only and spec.name not in only:
            continue
        values = {name: getattr(preset, spec.name) for name, preset in presets.items()}
        shown = ", ".join(f"{name} {value}" for name, value in values.items())
        if len(distinct := set(values.values())) == 1:
            shown = "" if isinstance(spec.default, tuple) else str(*distinct)
        text = spec.metadata["help"] + (f" (default: {shown})" if shown else "")
        settings: Fields = {"type": type(spec.default)}
        if isinstance(spec.default, bool):
            settings = {"action": argparse.BooleanOptionalAction}
        elif isinstance(spec.default, tuple):
            settings = {"nargs": "+", "action": "extend", "metavar": "OURS=THEIRS"}
        elif spec.metadata["choices"]:
            settings["choices"] = spec.metadata["choices"]
        else:
            settings["metavar"] = {int: "N", float: "X", str: "NAME"}[type(spec.default)]
        group.add_argument(flag(spec.name), help=text.replace("%", "%%"), **settings)


def given(args: argparse.Namespace, kind: Any) -> Fields:
    """The fields of the dataclass `kind` that the user set."""
    values = {spec.name: getattr(args, spec.name, None) for spec in fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


class OldMethods:
    """A base class to which support/released.py adds the methods of earlier releases, so that old
    programs keep running. A subclass's own layers and methods always come first."""


class Captioner(NamedTuple):
    """A model's file, as the commands see it. goodnews.py shows what each function does."""

    name: str
    description: str | None
    presets: Mapping[str, Any]
    decoding: Any  # the default of a dataclass, whose fields are eval's own flags
    build: Callable[..., Any]
    train: Callable[..., None]
    restore: Callable[[Checkpoint], Any]
    predict: Callable[..., list[Caption]]
    caption: Callable[..., Caption]
    explains: bool = True  # whether `caption` takes `explain`
    also_uses: tuple[str, ...] = ()  # files of code besides data.py and the model's own
    score: Callable[..., Fields] = metrics.score
    shipped: Path | None = None  # a checkpoint to use when there is no run


def made_from(model: _M, corpus: Corpus) -> _M:
    """Note on a new model which pretrained parts its inputs need, and where its corpus is."""
    model.parts = corpus.parts
    model.data = corpus.folder
    return model


def restored(captioner: Captioner, checkpoint: Checkpoint) -> Any:
    """A checkpoint's model, with the same notes, and the decoding that it was validated with."""
    model = captioner.restore(checkpoint)
    model.parts = checkpoint["parts"]
    model.data = Path(checkpoint["data"]) if checkpoint["data"] else None
    model.run_decoding = checkpoint.get("decoding", {})
    return model


def decoding_for(model: Model, default: _T, changes: Mapping[str, Any]) -> _T:
    """The decoding that the model was validated with, and then these changes."""
    return type(default)(**vars(default) | getattr(model, "run_decoding", {}) | dict(changes))


def load_model(captioner: Captioner, run: StrPath | None = None, device: str = "auto") -> Any:
    """The best epoch of a run folder, by default of the latest run."""
    if pipeline := from_support("app.pipeline"):  # the same, with checks
        return pipeline.load(captioner, run, device)
    latest = Path("runs", f"latest-{captioner.name}.txt")
    if not run and not latest.exists():
        raise UserError(f"There is no {captioner.name} run here. Train one, or give --run.")
    path = Path(run or latest.read_text("utf-8"), "best.pt")
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    if checkpoint["model"] != captioner.name:
        raise UserError(f"{path} is a {checkpoint['model']} checkpoint. Use that model's command.")
    return restored(captioner, checkpoint).to(pick_device(device)).eval()


def new_sample(
    model: Model, article: StrPath, image: Photo | None, headline: str = "", **more: Any
) -> Corpus:
    """A corpus of one new article, given as its text or a Path to it, with an empty caption."""
    if pipeline := from_support("app.pipeline", "That option" if any(more.values()) else ""):
        return pipeline.one_sample(model, article, image, headline, **more)  # with cleaning
    text = article.read_text("utf-8-sig", "replace") if isinstance(article, Path) else article
    if not text.strip() or "\ufffd" in text:
        raise UserError("The article is blank, or is not UTF-8. Give one with some plain text.")
    if model.fitted.image_dim and not image:
        raise UserError("This model was trained with images. Give --image.")
    texts = {"article": text, "headline": headline, "image": str(image or ""), "split": "test"}
    return make_corpus([dict.fromkeys(_FIELDS, "") | texts], model.parts, "the article")


def _plain_parser(captioner: Captioner, prog: str | None) -> metrics.Parser:
    parser = metrics.Parser(prog=prog, description=captioner.description)
    commands = parser.add_subparsers(dest="command", required=True)
    train, evaluate, caption = map(commands.add_parser, ("train", "eval", "caption"))
    for command in (train, evaluate, caption):
        command.epilog = "The docs' other flags need the project's support/ folder."
        command.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps")
        command.add_argument("--spacy", help=f"a pipeline or its folder (default: {SPACY})")
        command.add_argument("--resnet", help="a name or a file (default: resnet152)")
        command.add_json()
        add_flags(command, {"": captioner.decoding}, "decoding")
    train.add_path("--data", "FILE.jsonl", required=True)
    train.add_argument("--preset", choices=list(captioner.presets), default="paper")
    train.add_path("--out", "RUN", "(default: a folder in runs/)")
    add_flags(train, captioner.presets, "model and training")
    for command in (evaluate, caption):
        command.add_argument("--run", help="a run folder (default: the latest)")
    evaluate.add_path("--data", "FILE.jsonl", "(default: the run's)")
    evaluate.add_argument("--split", choices=[*SPLITS, "all"], default="test")
    caption.add_path("--article", "FILE", required=True)
    caption.add_argument("--image", metavar="FILE")
    return parser


def _plain_train(captioner: Captioner, args: argparse.Namespace) -> tuple[Path, Corpus]:
    config = captioner.presets[args.preset]
    config = replace(config, **given(args, config))
    decoding = given(args, captioner.decoding)  # the flags that the user typed
    if replace(captioner.decoding, **decoding).beam > 1:  # refuse now what validation would
        from_support("training.beam", "--beam")
    folder = args.out or Path("runs", f"{captioner.name}-{digest(str(args))[:6]}")
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} exists, and going on with a run needs support/. Change --out.")
    device = pick_device(args.device)
    resnet = (args.resnet or "resnet152") if config.image else ""
    corpus = read_corpus(args.data, args.spacy or SPACY, resnet).with_train_size(config.train_size)
    random_crops = args.preset == "paper" and device.type != "cpu"
    if corpus.parts["resnet"] and not random_crops:
        corpus.features = all_features(corpus, device)
    torch.manual_seed(config.seed)
    model = captioner.build(config, corpus).to(device)
    run = TrainingRun(folder, captioner.name, config, corpus)
    run.decoding = decoding
    say(f"Training in {folder}, on {device}")
    Path("runs").mkdir(exist_ok=True)
    Path("runs", f"latest-{captioner.name}.txt").write_text(str(folder), "utf-8")
    captioner.train(model, corpus, run)
    (folder / "history.json").write_text(json.dumps(run.history, indent=1))
    return folder, corpus


def model_main(captioner: Captioner, argv: Argv, prog: str | None) -> None:
    """`train`, `eval` and `caption`: with every flag if support/ is here, else the plain ones."""
    if full := from_support("app.model_cli"):
        return full.main(captioner, argv, prog)
    args = _plain_parser(captioner, prog).parse_args(argv)
    run, corpus = _plain_train(captioner, args) if args.command == "train" else (args.run, None)
    model = load_model(captioner, run, args.device)
    spacy = args.spacy or model.parts["spacy"]
    resnet = (args.resnet or model.parts["resnet"]) if model.fitted.image_dim else ""
    parts = describe_parts(spacy, resnet, model.parts["image_size"])
    if any(parts.get(key) not in ("", model.parts[key]) for key in ("vectors_id", "resnet_id")):
        raise UserError("The model was trained with another --spacy or --resnet. Give its own.")
    model.parts = parts
    changes = given(args, captioner.decoding)
    if args.command == "caption":
        result = captioner.caption(model, args.article, args.image, **changes)
        shown = {name: getattr(result, name) for name in ("caption", "template", "entities")}
        return print(json.dumps(shown) if args.json else result.caption)
    corpus = corpus or read_corpus(args.data or model.data, spacy, resnet, parts["image_size"])
    split = getattr(args, "split", "test")
    if not len(indices := corpus.split(split)):
        raise UserError(f"The {split} split of {corpus.title} is empty. Try `eval --split all`.")
    decoding = decoding_for(model, captioner.decoding, changes)
    results = captioner.predict(model, corpus, indices, decoding)
    scores = metrics.score(
        [r.reference for r in results], [r.caption for r in results], spacy=spacy
    )
    print(json.dumps(scores) if args.json else format_report(corpus, split, scores, results))


def format_examples(captions: Sequence[Caption]) -> str:
    return "\n\n".join(f"reference  {c.reference}\ngenerated  {c.caption}" for c in captions)


def format_report(corpus: Corpus, split: str, scores: Fields, some: list[Caption]) -> str:
    heading = f"{metrics.printable(corpus.title)}, {split} split, {scores['n']:,} captions"
    return f"{heading}\n{metrics.format_scores(scores)}\n\n{format_examples(some[:3])}"


def main(argv: Argv = None) -> None:
    from_support("app.data_cli", "The command line of data.py").main(argv)


def _command() -> None:
    run_command(main)


if __name__ == "__main__":
    _command()
else:
    metrics.keep_old_names(__name__)
