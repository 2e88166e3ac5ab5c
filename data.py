"""From a photo, an article and a caption to tensors, for both papers.

    raw text --clean--> spaCy --annotate--> tokens, sentences, entities --> templates --> ids
    image ---resize, crop--> frozen ResNet --> K regions of C channels

This slow work is done once and kept in a prepared folder, which both models map from the disk.
A `Text` is an array with a row for each token: its `word` in the corpus's lexicon, its entity
`tag`, and whether it begins an `entity`, begins a `sentence`, and has a `space` after it.

    python data.py demo my-demo                 # a small synthetic corpus in the GoodNews layout
    python data.py prepare my-demo --out prepared --resnet resnet18
    python data.py stats --data prepared
"""

import html
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence

from support import data_cli, devices, prepared, preparing, pretrained
from support.console import UserError, progress, run_command
from support.english import HTML_BLOCK, HTML_INLINE
from support.images import open_image
from support.prepared import TOKEN, Corpus, Parts, Preparation, Text
from support.readers import MAX_ARTICLE
from support.reports import Caption
from support.runs import Run

# ---- Cleaning -------------------------------------------------------------------------------

# Only HTML's own names count as tags, so "3 < 5" and "<unk>" are left alone.
_ATTRIBUTES = r"(?:\s[^<>=]{0,200}=[^<>]{0,2000}|\s*/?)>"
_BLOCK_TAG = re.compile(rf"</?(?:{HTML_BLOCK}){_ATTRIBUTES}", re.I)
_INLINE_TAG = re.compile(rf"</?(?:{HTML_INLINE}){_ATTRIBUTES}|<!doctype[^<>]*>", re.I)
_HIDDEN = re.compile(r"<!--.*?(?:-->|$)|<(script|style)\b[^<>]*>.*?(?:</\1\s*>|$)", re.I | re.S)
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u200b\u2060\ufeff\ud800-\udfff]")
_NOTE = re.compile(r"\[[^\[\]]{0,500}\]")
_RUN_TOGETHER = re.compile(r"""(?<=\w\w[.!?])(["”’)]?)(?=["“‘]?(?:[A-Z][a-z’']|[AI]\s[a-z]))""")


def _separate_sentences(paragraph: str) -> str:
    """'said Sunday.Investigators' gets its space back, on the right side of any quotation mark."""

    def with_space(match: re.Match[str]) -> str:
        opens = match[1] == '"' and paragraph.count('"', 0, match.start()) % 2 == 0
        return ' "' if opens else f"{match[1]} "

    return _RUN_TOGETHER.sub(with_space, paragraph)


def clean(text: str) -> str:
    """Drop HTML and [bracketed] notes. Paragraphs come back separated by a blank line.

    >>> clean("<b>Jos&eacute;</b> [left] won on Sunday.Fans cheered")
    'José won on Sunday. Fans cheered'
    """
    # Differs from the paper: Visual News drops non-ASCII characters, which would spoil names.
    text = _INLINE_TAG.sub("", _BLOCK_TAG.sub("\n\n", _HIDDEN.sub(" ", text)))
    text = re.sub(r"&#?\w{1,32};", lambda match: html.unescape(match[0]), text)
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    paragraphs = []
    for paragraph in re.split(r"\n[^\S\n]*\n", re.sub(r"\r\n?", "\n", text)):
        paragraph = " ".join(_NOTE.sub("\0", _NOTE.sub("\0", paragraph)).split())  # \0 marks a note
        paragraph = re.sub(r" \0+(?=[.,;:!?])|\0", "", paragraph)
        paragraphs.append(_separate_sentences(" ".join(paragraph.split())))
    return "\n\n".join(filter(None, paragraphs))


# ---- Sentences and entities (GoodNews §4, Visual News §4.2) ----------------------------------

TAGS = (
    "PERSON", "NORP", "FAC", "ORG", "GPE", "LOC", "PRODUCT", "EVENT", "WORK_OF_ART", "LAW",
    "LANGUAGE", "DATE", "TIME", "PERCENT", "MONEY", "QUANTITY", "ORDINAL", "CARDINAL",
)  # fmt: skip


def annotate(texts: list[str], spacy: str = pretrained.SPACY) -> tuple[list[str], list[Text]]:
    """Split cleaned texts into tokens and sentences and mark their entities.
    Returns a lexicon, and the texts with their words as places in it."""
    lexicon: dict[str, int] = {}
    tag_ids = {tag: number for number, tag in enumerate(TAGS, 1)}
    rows: list[list[tuple[int, int, bool, bool, bool]]] = [[] for _ in texts]
    # A paragraph at a time, so that no sentence or entity runs into the next.
    paragraphs = [(part, i) for i, text in enumerate(texts) for part in text.split("\n\n") if part]
    for doc, i in pretrained.load_spacy(spacy).pipe(paragraphs, as_tuples=True, batch_size=64):
        for token in doc:
            word = lexicon.setdefault(token.text, len(lexicon))
            tag = tag_ids.get(token.ent_type_, 0)
            space = bool(token.whitespace_) or token.i == len(doc) - 1
            begins = tag > 0 and token.ent_iob_ == "B"
            rows[i].append((word, tag, begins, token.i == 0 or bool(token.is_sent_start), space))
    return list(lexicon), [np.array(text, TOKEN) for text in rows]


def spell(text: Text, lexicon: Sequence[str]) -> str:
    """The characters that these tokens came from."""
    return "".join(lexicon[word] + " " * space for word, *_, space in text.tolist()).rstrip()


def entity_spans(text: Text) -> list[tuple[int, int]]:
    """Where each entity starts and ends. Two neighbouring entities stay two."""
    starts = np.flatnonzero(text["entity"])
    breaks = np.flatnonzero(np.append(text["entity"] | (text["tag"] == 0), True))
    ends = breaks[np.searchsorted(breaks, starts, side="right")]
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


class Entity(NamedTuple):
    text: str
    tag: str  # one of TAGS
    sentence: int  # counted from 0


def entities(text: Text, lexicon: Sequence[str]) -> list[Entity]:
    """Every mention of an entity, in order of appearance."""
    sentence, tags = np.cumsum(text["sentence"]) - 1, text["tag"]
    return [
        Entity(spell(text[start:end], lexicon), TAGS[tags[start] - 1], int(sentence[start]))
        for start, end in entity_spans(text)
    ]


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
        for word, tag, begins, *_ in text.tolist()
        if begins or not tag
    ]


PAD, BOS, EOS, UNK = range(4)
FIRST_TAG, FIRST_WORD = 4, 4 + len(TAGS)


class Vocabulary:
    """Ids for the four special tokens, then the 18 tags, then the words."""

    def __init__(self, words: Sequence[str]) -> None:
        self.tokens = ["<pad>", "<bos>", "<eos>", "<unk>", *(Tag(f"{t}_") for t in TAGS), *words]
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


def tag_unknown_entities(text: Text, ids: np.ndarray) -> np.ndarray:
    """Visual News §4.4: an entity with any word outside the vocabulary becomes one tag. Returns the
    text's `ids` with that tag at the entity's first word and PAD, to be dropped, at its others."""
    entity = np.cumsum(text["entity"]) * (text["tag"] > 0)  # numbered from 1; 0 outside any
    has_unknown = np.bincount(entity, ids == UNK) > 0
    tags = np.where(text["entity"], FIRST_TAG - 1 + text["tag"], PAD)
    return np.where(has_unknown[entity] & (entity > 0), tags, ids)


def entity_set(text: Text, ids: np.ndarray) -> np.ndarray:
    """Visual News §4.2: the ids of the article's distinct entities, in order of first mention."""
    # Differs from the paper: it has one vector for each entity, but the pointer copies words.
    first: dict[bytes, np.ndarray] = {}
    for start, end in entity_spans(text):
        first.setdefault(text["word"][start:end].tobytes(), ids[start:end])
    return np.concatenate([ids[:0], *first.values()])


def count_words(
    corpus: Corpus, field: str, limit: int | None = None, in_entities: bool = True
) -> np.ndarray:
    """How often each word of the lexicon occurs in the training split's captions or articles."""
    counts = np.zeros(len(corpus.lexicon), np.int64)
    for text in corpus.training_texts(field, limit):
        np.add.at(counts, text["word"] if in_entities else text["word"][text["tag"] == 0], 1)
    return counts


def common_words(
    lexicon: Sequence[str], counts: np.ndarray, min_count: int, size: int
) -> list[str]:
    """Up to `size` words seen `min_count` times or more, the commonest first."""
    kept = np.flatnonzero(counts >= min_count).tolist()
    return [lexicon[i] for i in sorted(kept, key=lambda i: (-counts[i], lexicon[i]))[:size]]


def word_vectors(words: Sequence[str], corpus: Corpus) -> Tensor:
    """GloVe (V, D) for the vocabulary of these words, with zeros for special tokens and tags."""
    ids = Vocabulary(words).encode(corpus.lexicon)
    table = np.zeros((FIRST_WORD + len(words), corpus.vectors.shape[1]), np.float32)
    table[ids[ids != UNK]] = corpus.vectors[ids != UNK]
    return torch.from_numpy(table)


def detokenize(words: Sequence[str]) -> str:
    """Undo spaCy's tokenisation, so that a caption reads as English.

    >>> detokenize(["Ana", "’s", "(", "long", "-", "lost", ")", "boat", "."])
    'Ana’s (long-lost) boat.'
    """
    text, glued, open_quotes = "", True, set[str]()
    for i, word in enumerate(words):
        # A straight quote opens if it is not open yet; a single one only if another follows.
        opens = word not in open_quotes and (word == '"' or word == "'" and word in words[i + 1 :])
        open_quotes = open_quotes | {word} if opens else open_quotes - {word}
        closes = re.fullmatch(r"""[.,;:!?%)”’'"/…-]|[’'](s|re|ve|ll|d|m)|n[’']t""", word, re.I)
        cannot = word == "not" and i and words[i - 1].lower() == "can"
        text += word if glued or cannot or closes and not opens else f" {word}"
        glued = opens or word in ("(", "“", "‘", "$", "£", "€", "#", "/", "-")
    return text


def finish(
    template: Sequence[str], filled: Sequence[str | Entity], known: Sequence[Entity], reference: str
) -> Caption:
    """Print a template, and the same `filled` with an entity or '' in the place of each tag."""
    caption = detokenize([w.text if isinstance(w, Entity) else w for w in filled if w])
    caption = re.sub(r"^[,;: ]+|,+(?=[,.])", "", caption)  # commas that a dropped tag left behind
    # List the article's entities that the caption has, whether inserted or written word by word.
    inserted = [word for word in filled if isinstance(word, Entity)]
    tags = {entity.text: entity.tag for entity in [*known, *inserted] if entity.text in caption}
    names = "|".join(map(re.escape, sorted(tags, key=len, reverse=True)))
    found = re.findall(rf"(?<!\w)(?:{names})(?!\w)", caption) if tags else []
    listed = [{"text": name, "tag": tags[name]} for name in found]
    return Caption(caption, detokenize(template), listed, reference, template, filled)


# ---- Images (GoodNews §4.4, Visual News §4.1 and §5.1) ---------------------------------------


def crop(image: Image.Image, size: int = 224, rng: np.random.Generator | None = None) -> Tensor:
    """Resize to 256 × 256 and crop to 224 × 224: at random given `rng`, else in the centre."""
    side = size * 256 // 224
    top, left = rng.integers(side - size + 1, size=2) if rng else ((side - size) // 2,) * 2
    pixels = np.array(image.resize((side, side), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels[top : top + size, left : left + size])  # (size, size, 3)


@torch.no_grad()
def image_features(pixels: Tensor, resnet: str) -> Tensor:
    """I_f = CNN(I): the frozen ResNet's last convolutional map, as K = 7 × 7 regions."""
    mean, deviation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
    channels = [(pixels[..., c] / 255 - mean[c]) / deviation[c] for c in range(3)]
    x = torch.stack(channels, -1).permute(0, 3, 1, 2)  # (B, 3, 224, 224), channels last in memory
    with devices.autocast(pixels.device):
        x = pretrained.load_resnet(resnet).to(pixels.device)(x)  # (B, C, 7, 7)
    return x.flatten(2).transpose(1, 2).half()  # (B, K, C), as precise as the cached ones


# ---- Batches --------------------------------------------------------------------------------


def pad(rows: Sequence[np.ndarray]) -> Tensor:
    """Rows as one (B, longest, ...) tensor, filled with PAD and at least one column wide."""
    shape = len(rows), max(1, *map(len, rows)), *rows[0].shape[1:]
    padded = np.full(shape, PAD, rows[0].dtype if rows[0].dtype.kind == "f" else np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def pack(captions: Sequence[list[str]], vocabulary: Vocabulary) -> PackedSequence:
    """Captions without padding: all first words, then all second words, longest caption first."""
    ids = [vocabulary.encode(words).tolist() for words in captions]
    return pack_sequence([torch.tensor([[BOS, *w], [*w, EOS]]).T for w in ids], False)


def unpack(steps: Sequence[Tensor], packed: PackedSequence) -> Tensor:
    """A tensor for each step along packed captions, as one (B, T, ...) on the CPU."""
    return pad_packed_sequence(packed._replace(data=torch.cat(list(steps)).float().cpu()), True)[0]


class TextBatch(NamedTuple):
    """What Visual News reads. GoodNews reads sentence vectors, and makes its own batches."""

    image: Tensor | None  # V: (B, K, C)
    article: Tensor  # (B, L)
    entities: Tensor  # (B, M)
    caption: Tensor  # (B, T + 1): BOS, the words, EOS
    real: Tensor  # (N,): the places in a flattened (B, T) that have a word to predict


class TextCollate:
    """Turns samples of any corpus into a TextBatch, with the model's own vocabulary."""

    def __init__(self, config: Any, vocabulary: Vocabulary, corpus: Corpus) -> None:
        self.config, self.vocabulary, self.corpus = config, vocabulary, corpus
        self.table = vocabulary.encode(corpus.lexicon)
        # Batches are alike in the article's length and, as most articles are cut, the caption's.
        articles = corpus.lengths("article").clip(max=config.article_length)
        self.lengths = articles + corpus.lengths("caption") / 10_000

    def ids(self, text: Text) -> np.ndarray:
        ids = self.table[text["word"]]
        return tag_unknown_entities(text, ids) if self.config.entity_tags else ids

    def words(self, index: int, ids: Sequence[int]) -> list[str]:
        """What the ids written for a sample stand for."""
        return self.vocabulary.decode(ids)

    def __call__(self, indices: np.ndarray) -> TextBatch:
        config, articles, entities, captions = self.config, [], [], []
        for index in indices:
            text = self.corpus.text(index, "article")
            ids, words = self.ids(text), self.ids(self.corpus.text(index, "caption"))
            opening, names = ids[: config.article_length], entity_set(text, ids)
            articles.append(opening[opening != PAD])
            entities.append(names[names != PAD][: config.entity_length])
            captions.append(np.hstack([BOS, words[words != PAD][: config.max_length], EOS]))
        caption = pad(captions)
        real = (caption[:, 1:] != PAD).flatten().nonzero()[:, 0]
        return TextBatch(None, pad(articles), pad(entities), caption, real)


def similar_batches(
    indices: np.ndarray, lengths: np.ndarray, size: int, seed: Sequence[int]
) -> list[np.ndarray]:
    """One epoch in random order, in batches of similar length, so that little is padding."""
    rng = np.random.default_rng(seed)
    order, batches = rng.permutation(indices), []
    for first in range(0, len(order), 50 * size):  # sorting only within a pool keeps it random
        pool = order[first : first + 50 * size]
        pool = pool[np.argsort(-lengths[pool], kind="stable")]
        batches += [pool[start : start + size] for start in range(0, len(pool), size)]
    return [batches[i] for i in rng.permutation(len(batches))]


class _Images(NamedTuple):
    image: Tensor | None = None


def _load(
    corpus: Corpus, collate: Callable[[np.ndarray], Any] | None, with_images: bool,
    crop_seed: tuple[int, ...], indices: np.ndarray,
) -> Any:  # fmt: skip
    batch = collate(indices) if collate else _Images()
    if not with_images:
        return batch
    indices = indices if corpus.image_of is None else corpus.image_of[indices]
    if corpus.features is not None:
        return batch._replace(image=torch.from_numpy(corpus.features[indices]))
    crops = []
    for i in indices:
        rng = np.random.default_rng((*crop_seed, i)) if crop_seed else None
        crops.append(crop(open_image(corpus.record(i)["image"]), corpus.parts["image_size"], rng))
    return batch._replace(image=torch.stack(crops))


def load_batches(
    corpus: Corpus, batches: Sequence[np.ndarray], collate: Callable[[np.ndarray], Any] | None,
    device: torch.device, with_images: bool = True, crop_seed: tuple[int, ...] = (),
) -> Iterator[Any]:  # fmt: skip
    """collate(indices) for each batch: a named tuple, on the device, with its `image` filled in.
    Live features take a random crop if there is a `crop_seed`."""
    load = partial(_load, corpus, collate, with_images, crop_seed)
    for batch in devices.load_ahead(load, batches, device):
        batch = devices.to_device(batch, device)
        if with_images and corpus.features is None:
            batch = batch._replace(image=image_features(batch.image, corpus.parts["resnet"]))
        yield batch._replace(image=batch.image.float()) if with_images else batch


def training_batches(model: Any, corpus: Corpus, run: Run, epoch: int) -> Iterator[Any]:
    """What is left of an epoch. The run shows its progress, and saves a checkpoint now and then."""
    collate, seed = model.collate(corpus), (model.config.seed, epoch)
    order = similar_batches(corpus.split("train"), collate.lengths, model.config.batch_size, seed)
    device, images = devices.device_of(model), model.fitted.image_dim > 0
    return run.steps(load_batches(corpus, run.remaining(order), collate, device, images, seed))


def in_order(
    model: Any, corpus: Corpus, indices: np.ndarray, collate: Callable[[np.ndarray], Any], beam: int
) -> Iterator[tuple[np.ndarray, Any]]:
    """Batches to decode, each with its samples' indices. A wider beam takes fewer samples."""
    device = devices.device_of(model)
    size = max(1, (256 if device.type == "cuda" else 64) // beam)
    groups = [indices[first : first + size] for first in range(0, len(indices), size)]
    batches = load_batches(corpus, groups, collate, device, model.fitted.image_dim > 0)
    return zip(progress(groups, "Captioning"), batches, strict=True)


# ---- Corpora --------------------------------------------------------------------------------


def prepare(
    source: str | Path, out: str | Path | None = None, how: Preparation | None = None,
    device: str = "auto",
) -> Corpus:  # fmt: skip
    """Open a prepared folder, or prepare a raw source in `out` or else in the cache."""
    source, how, hardware = Path(source), how or Preparation(), devices.choose_device(device)
    if prepared.is_prepared(source):
        if out and Path(out).resolve() != source.resolve():
            raise UserError(f"{source} is prepared already. Copy it to {out}, or drop --out.")
        corpus = prepared.open_prepared(source)
    else:
        corpus = preparing.prepare_text(source, Path(out) if out else None, how, clean, annotate)
    if how.features == "live":
        corpus.features = None
    elif corpus.parts["resnet"] and corpus.features is None:

        def compute(batches: list[np.ndarray]) -> Iterator[Tensor]:
            for batch in load_batches(corpus, batches, None, hardware):
                yield batch.image

        corpus.features = preparing.cache_features(corpus, compute)
    return corpus


def prepare_one(article: str, image: str | Path | None, parts: Parts, headline: str = "") -> Corpus:
    """A corpus of one new article, through the same steps and pretrained parts as in training."""
    if len(article) > MAX_ARTICLE:
        raise UserError(f"The article is over {MAX_ARTICLE:,} characters. Shorten it.")
    if not (article := clean(article)):
        raise UserError("The article is blank. Give one with some text.")
    if image:
        open_image(str(image))  # a bad file is reported before the slow loading below
    resnet = parts["resnet"] if image else ""
    found = preparing.describe_parts(parts["spacy"], resnet, parts["image_size"])
    lexicon, texts = annotate([article, clean(headline)], parts["spacy"])
    vectors = pretrained.spacy_vectors(pretrained.load_spacy(parts["spacy"]), lexicon)
    corpus = prepared.single_sample(lexicon, vectors, texts, str(image or ""), found)
    if parts["vectors"]:
        corpus.use_vectors(Path(parts["vectors"]))
    return corpus


main = partial(data_cli.main, __doc__, prepare, entities)

if __name__ == "__main__":
    run_command(main)
