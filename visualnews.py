"""Visual News: Benchmark and Challenges in News Image Captioning (Liu et al. 2021).

A Transformer reads the article and its set of named entities, gated by the photo (the Visual
Selective Layer), and writes the caption word by word. Each word is generated, or copied from one of
the two texts. A name outside the vocabulary is written as its tag, which tag-cleaning replaces.

    photo ----> ResNet -> V -----------+--------------+
                                       v              v
    article --> embed -> AoA -> visual gate -> A -> decoder -> pointer -> PERSON_ wins in Miami
    entities -> embed -> AoA -> visual gate -> E ---^                          | tag-cleaning
                                                                  LeBron James wins in Miami

Shapes: B samples, K image regions of C channels, L article tokens, M entity tokens, S for any of
K, L and M, T caption tokens, H hidden units, W words in the vocabulary. In the paper's setting
K = 49, C = 2048, L = 300 and H = 512. As in the paper, V is the image here, not the vocabulary.

    1. Configuration    4. Decoder              7. Initialisation    10. The commands
    2. Batches          5. Pointer-generator    8. Tag-cleaning
    3. Text encoder     6. The model            9. Training

"§", "Eq.", EG, VS and PE are the paper's. AoA is attention on attention.

    python visualnews.py train
    python visualnews.py eval --beam 3
    python visualnews.py caption --image photo.jpg --article story.txt

The first trains on a generated demo corpus. For your own corpus, add --data news.jsonl.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import data  # first, as it sets how PyTorch's threads wait

# isort: split
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import training
from data import (
    BOS,
    EOS,
    FIRST_TAG,
    FIRST_WORD,
    PAD,
    UNK,
    Caption,
    Corpus,
    Entity,
    Filled,
    Indices,
    Tag,
    Text,
    Vocabulary,
)
from support.decoding import (
    beam_search,
    block_name_bigrams,
    block_repeats,
    close_holes,
    find_name_bigrams,
    with_fillable_opening,
    with_full_names,
    without_repeats,
)
from support.showing.explaining import by_token
from training import Fields, UserError, option, say

# ---- 1. Configuration (§5.1) -----------------------------------------------------------------


@dataclass(frozen=True, kw_only=True)
class Config(training.Settings):
    """Each field is a flag of `train`, and Settings adds a few more, such as --seed and --no-image.
    The head count, layer counts and FFN width are from the paper's code. The vocabulary's limits,
    the warm-up, the epochs and the lengths of a caption and of the entity set are ours. The other
    defaults are the paper's, as the table in docs/visualnews.md shows."""

    entity_guide: bool = option(True, "EG: attend to the article's entity set")
    pointer: bool = option(True, "copy words from the article and the entity set")
    visual_selective: bool = option(True, "VS: gate the text by the image")
    position_lstm: bool = option(True, "PE: pass the position embeddings through an LSTM")
    entity_tags: bool = option(True, "for tag-cleaning, an unknown name becomes its tag, not UNK")
    article_length: int = option(300, "tokens read from the article", high=100_000)
    entity_length: int = option(100, "tokens in the entity set, at most", high=100_000)
    max_length: int = option(50, "tokens in a caption, at most", high=5000)
    min_count: int = option(4, "rarer words are left out of the vocabulary")
    max_words: int = option(42_000, "words in the vocabulary, at most")
    hidden: int = option(512, "H, the width of the embeddings and the layers", high=16384)
    heads: int = option(8, "attention heads; must divide H")
    feed_forward: int = option(512, "width inside each FFN", high=65536)
    encoder_layers: int = option(1, "layers in the encoder", high=100)
    decoder_layers: int = option(2, "layers in the decoder", high=100)
    dropout: float = option(0.1, "on embeddings and before each residual sum", low=0, high=0.99)
    batch_size: int = option(64, "global batch size, over all GPUs")
    learning_rate: float = option(0.0005, "for Adam, after the warm-up", low=1e-12)
    warmup: int = option(4000, "steps of linear learning-rate warm-up", low=0)
    decay: float = option(1.0, "learning-rate decay: its factor each epoch", low=1e-3, high=1)
    decay_after: int = option(0, "epochs before the decay starts", low=0)
    weight_decay: float = option(0.0, "decoupled, as in AdamW; the paper has none", low=0)
    hold_switches: int = option(0, "epochs for which the copy probabilities are frozen", low=0)
    epochs: int = option(200, "passes over the training split, at most")
    patience: int = option(20, "early stopping: epochs with no gain in CIDEr; 0 is off", low=0)
    clip: float = option(0.0, "gradient clipping: the largest norm; 0 is off", low=0)
    headline_length: int = option(0, "tokens of the headline put before the article", low=0)
    linear_fall: bool = option(False, "linear learning-rate decay, to 0 at the last step")
    glove_init: bool = option(False, "initialise the embeddings and the output layer from GloVe")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden % self.heads:
            raise UserError(f"--heads {self.heads} must divide --hidden {self.hidden}.")


PRESETS = {  # `train --data` starts from paper, or from --preset. A flag overrides its field.
    "demo": Config(
        hidden=64,
        heads=4,
        feed_forward=64,
        decoder_layers=1,
        dropout=0.0,
        batch_size=16,
        learning_rate=0.002,
        warmup=100,
        hold_switches=8,
        epochs=13,
    ),
    "small": Config(
        hidden=96,
        heads=2,
        feed_forward=192,
        decoder_layers=1,
        entity_length=48,
        max_length=32,
        max_words=6000,
        batch_size=16,
        learning_rate=0.004,
        warmup=100,
        decay=0.55,
        decay_after=5,
        weight_decay=0.15,
        glove_init=True,
        epochs=8,
    ),
    "medium": Config(
        hidden=128,
        heads=4,
        feed_forward=256,
        article_length=120,
        headline_length=24,
        entity_length=48,
        max_length=32,
        max_words=8000,
        batch_size=32,
        learning_rate=0.002,
        warmup=300,
        linear_fall=True,
        weight_decay=0.05,
        glove_init=True,
        epochs=2,
    ),
    "paper": Config(),
}


@dataclass(frozen=True)
class Decoding(training.Options):
    """Each field is a flag of `eval` and `caption`, and of `train` for validation."""

    # If off, tags are dropped. The paper's rows without tag-cleaning need train --no-entity-tags.
    tag_cleaning: bool = option(True, "replace the tags that the model writes with names")
    beam: int = option(1, "beam width; 1 is greedy", high=1000)
    # Differs from the paper: the fields below are ours, and `--decoding paper` turns them all off.
    # Greedy decoding often loops, so we block repeated n-grams, doubled words and repeated names.
    no_repeat_ngram: int = option(2, "repeat no sequence of N words; 0 allows all", low=0)
    tidy_names: bool = option(True, "insert a person's full name, and no name twice")
    close_holes: bool = option(True, "drop the 'in' or 'and' before a tag that stays unfilled")
    copy_bias: float = option(0.0, "added to the logits of the two copy probabilities", low=0)
    temperature: float = option(0.0, "sample each word at this temperature; 0 is greedy", low=0)
    name_bigrams: bool = option(True, "allow only capitalised pairs from article or captions")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature and self.beam > 1:
            raise UserError("Beam search does not sample. Give --beam 1, or drop --temperature.")


# ---- 2. Batches, and the vocabulary ----------------------------------------------------------


class Fitted(NamedTuple):
    """What is computed from the training split before training. It is stored in the checkpoint."""

    words: list[str]  # one vocabulary for articles, entities and captions
    image_dim: int  # C, or 0 without images
    name_bigrams: Tensor | None = None  # for --name-bigrams. Checkpoints before 0.6 have none.


def fit(config: Config, corpus: Corpus) -> Fitted:
    """The vocabulary is the common part of the lexicon, which is every word of the corpus."""
    counts = data.count_words(corpus, "caption")
    counts += data.count_words(corpus, "article", config.article_length)
    words = data.common_words(corpus.lexicon, counts, config.min_count, config.max_words)
    image_dim = corpus.parts["image_dim"] if config.image else 0  # the ResNet's channels
    return Fitted(words, image_dim, find_name_bigrams(corpus, Vocabulary(words)))


class Batch(NamedTuple):
    image: Tensor | None  # V: (B, K, C). `data.read_batch` adds it.
    article: Tensor  # (B, L)
    entities: Tensor  # (B, M)
    caption: Tensor  # (B, T + 1): BOS, the words, EOS. All three texts are padded with PAD.


class Collate:
    """Turns samples of any corpus into a Batch, with the model's own vocabulary."""

    def __init__(self, config: Config, vocabulary: Vocabulary, corpus: Corpus) -> None:
        self.config = config
        self.vocabulary = vocabulary
        self.corpus = corpus
        self.table = vocabulary.encode(corpus.lexicon)  # from the corpus's word list to our ids

    def with_headline(self, index: int) -> Text:
        """A sample's article, after the first `headline_length` tokens of its headline."""
        # Differs from the paper, unless --headline-length is 0: the paper reads the article alone.
        headline = self.corpus.text(index, "headline")[: self.config.headline_length]
        return np.concatenate([headline, self.corpus.text(index, "article")])

    def ids(self, text: Text) -> np.ndarray:
        """An id for each token. Where a name became one tag, its later words are PAD."""
        ids = self.table[text["word"]]
        return data.tag_unknown_entities(text, ids) if self.config.entity_tags else ids

    def places(self, text: Text, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the tokens that form the encoder's article, and its entity set."""
        every = np.arange(len(text))
        in_article = every[: self.config.article_length]
        in_set = data.entity_set(text, every)
        in_article = in_article[ids[in_article] != PAD]
        in_set = in_set[ids[in_set] != PAD]
        return in_article, in_set[: self.config.entity_length]

    def words_and_entities(self, index: int, ids: Sequence[int]) -> tuple[list[str], list[Entity]]:
        """The words that a model wrote, and the article's entities that can fill its tags."""
        entities = data.entities(self.with_headline(index), self.corpus.lexicon)
        return self.vocabulary.decode(ids), entities

    def __call__(self, indices: Indices) -> Batch:
        articles = []
        entities = []
        captions = []
        for index in indices:
            text = self.with_headline(index)
            ids = self.ids(text)
            in_article, in_set = self.places(text, ids)
            articles.append(ids[in_article])
            entities.append(ids[in_set])
            target = self.ids(self.corpus.text(index, "caption"))
            target = target[target != PAD][: self.config.max_length]
            captions.append(np.hstack([BOS, target, EOS]))
        return Batch(None, data.pad(articles), data.pad(entities), data.pad(captions))


# ---- 3. Text encoder (§4.2) ------------------------------------------------------------------


class Embedding(nn.Module):
    """Eq. 1, 2: w'_i = w_i + LSTM(p)_i."""

    def __init__(self, config: Config, words: int, length: int) -> None:
        super().__init__()
        self.word = nn.Embedding(words, config.hidden)
        self.position = nn.Embedding(length, config.hidden)
        self.lstm = nn.LSTM(config.hidden, config.hidden) if config.position_lstm else None
        self.dropout = nn.Dropout(config.dropout)

    def positions(self, length: int) -> Tensor:
        """The LSTM sees positions and no words, so it runs once for a whole batch."""
        embedded = self.position.weight[:length]  # Eq. 2's p
        with data.full_precision(embedded.device):  # in bfloat16, the cell would drift
            return self.lstm(embedded)[0] if self.lstm else embedded  # (length, H)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.dropout(self.word(tokens) + positions[: tokens.shape[1]])  # (B, S, H)


class KeysValues(NamedTuple):
    """What an attention reads, projected once however many queries come."""

    keys: Tensor  # (B, heads, S, H / heads)
    values: Tensor  # the same shape
    mask: Tensor | None  # true where a query may look; broadcasts to (B, heads, T, S)


# A result (B, T, H) and, if `weigh` (PyTorch's need_weights), the heads' mean weights (B, T, S).
Attended = tuple[Tensor, Tensor | None]


def attention(queries: Tensor, source: KeysValues) -> tuple[Tensor, Tensor]:
    """softmax(queries · keysᵀ / √d) · values for each head, and the weights (B, heads, T, S)."""
    d = queries.shape[-1]  # H / heads
    scores = (queries / math.sqrt(d)) @ source.keys.transpose(-1, -2)  # (B, heads, T, S)
    if source.mask is not None:
        scores = scores.masked_fill(~source.mask, -torch.inf)
    weights = scores.float().softmax(-1)
    return weights.to(source.values.dtype) @ source.values, weights


class MultiHead(nn.Module):
    """Eq. 3a: v_att = MHAtt(q, K, V)."""

    def __init__(self, hidden: int, heads: int, source_dim: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(hidden, hidden)
        self.out = nn.Linear(hidden, hidden)
        self.key = nn.Linear(source_dim, hidden, bias=False)  # the softmax would cancel a bias
        self.value = nn.Linear(source_dim, hidden)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, heads, S, H / heads)

    def source(self, x: Tensor, mask: Tensor | None = None) -> KeysValues:
        """Project x, which the queries will attend to, to keys and values."""
        return KeysValues(self._split(self.key(x)), self._split(self.value(x)), mask)

    def forward(self, q: Tensor, source: KeysValues, weigh: bool = False) -> Attended:
        heads, weights = attention(self._split(self.query(q)), source)
        joined = heads.transpose(1, 2).flatten(2)  # (B, T, H)
        return self.out(joined), weights.mean(1) if weigh else None


class AoA(nn.Module):
    """Eq. 3: attention on attention, σ(W_g [v_att; q]) ⊙ W_a [v_att; q].

    Attention returns something even when nothing is relevant. The gate lets the query refuse it.
    q is the query, which in the encoder is the paper's T'. The pointer's q is unrelated.
    """

    def __init__(self, hidden: int, heads: int, source_dim: int = 0) -> None:
        super().__init__()
        self.attention = MultiHead(hidden, heads, source_dim or hidden)
        self.gate = nn.Linear(2 * hidden, hidden)  # W_g
        self.information = nn.Linear(2 * hidden, hidden)  # W_a

    def source(self, x: Tensor, mask: Tensor | None = None) -> KeysValues:
        return self.attention.source(x, mask)

    def forward(self, q: Tensor, source: KeysValues, weigh: bool = False) -> Attended:
        v, weights = self.attention(q, source, weigh)  # Eq. 3a
        both = torch.cat([v, q], -1)  # (B, T, 2H)
        return self.gate(both).sigmoid() * self.information(both), weights  # Eq. 3b to 3d


class FeedForward(nn.Module):
    """Eq. 7, 14: LayerNorm(x + FFN(x))."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        H = config.hidden
        inner = config.feed_forward
        self.ffn = nn.Sequential(nn.Linear(H, inner), nn.ReLU(), nn.Linear(inner, H))
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(H)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.dropout(self.ffn(x)))


class VisualSelective(nn.Module):
    """Eq. 4 to 6: the text as a whole asks the image which of its features matter."""

    def __init__(self, hidden: int, heads: int, image_dim: int) -> None:
        super().__init__()
        self.aoa = AoA(hidden, heads, image_dim)
        # Differs from the paper: W_v has a bias, which `start_weights` sets to 1: an open gate.
        self.gate = nn.Linear(hidden, hidden)  # W_v

    def forward(self, w: Tensor, mask: Tensor, image: KeysValues) -> Tensor:
        weights = mask / mask.sum(1, keepdim=True)  # (B, S): `mask` comes from `padding_mask`
        pooled = weights[:, None] @ w  # Eq. 4: (B, 1, H)
        attended, _ = self.aoa(pooled, image)
        g = self.gate(attended).tanh()  # Eq. 5
        return w * g  # Eq. 6


def padding_mask(tokens: Tensor) -> Tensor:
    """(B, S): true where attention may look, and false on padding. Position 0 is always true, or
    an empty text would make the softmax NaN."""
    first = torch.arange(tokens.shape[1], device=tokens.device) == 0
    return (tokens != PAD) | first


class EncoderLayer(nn.Module):
    def __init__(self, config: Config, image_dim: int) -> None:
        super().__init__()
        H = config.hidden
        self.aoa = AoA(H, config.heads)
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(H)
        gated = config.visual_selective and image_dim > 0
        self.visual_selective = VisualSelective(H, config.heads, image_dim) if gated else None
        self.feed_forward = FeedForward(config)

    def forward(self, w: Tensor, mask: Tensor, image: KeysValues | None) -> Tensor:
        own = self.aoa.source(w, mask[:, None, None])  # the text attends to itself
        attended, _ = self.aoa(w, own)  # Eq. 3
        # Differs from the paper: here and after Eq. 8, the Transformer's usual residual and norm.
        w = self.norm(w + self.dropout(attended))  # w̃
        if self.visual_selective:
            w = self.visual_selective(w, mask, image)
        return self.feed_forward(w)  # Eq. 7


class Encoder(nn.Module):
    """One set of weights for the article and for the entity set."""

    def __init__(self, config: Config, words: int, image_dim: int) -> None:
        super().__init__()
        self.embedding = Embedding(config, words, max(config.article_length, config.entity_length))
        layers = [EncoderLayer(config, image_dim) for _ in range(config.encoder_layers)]
        self.layers = cast(list[EncoderLayer], nn.ModuleList(layers))

    def forward(self, texts: Sequence[Tensor], image: Tensor | None) -> list[Tensor]:
        """From the ids of the article and the entity set to A (B, L, H) and E (B, M, H)."""
        positions = self.embedding.positions(max(text.shape[1] for text in texts))
        embedded = [self.embedding(text, positions) for text in texts]
        return self.apply_layers(embedded, texts, image)

    def apply_layers(
        self, w: list[Tensor], texts: Sequence[Tensor], image: Tensor | None
    ) -> list[Tensor]:
        """Pass each embedded text w through the layers. Its ids tell where its padding is."""
        masks = [padding_mask(text) for text in texts]
        for layer in self.layers:
            regions = None
            if layer.visual_selective and image is not None:
                regions = layer.visual_selective.aoa.source(image)  # once for both texts
            w = [layer(one, mask, regions) for one, mask in zip(w, masks, strict=True)]
        return w


# ---- 4. Decoder (§4.3) -----------------------------------------------------------------------


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, sources: int) -> None:
        super().__init__()
        H = config.hidden
        self.masked = AoA(H, config.heads)
        multi_modal = [AoA(H, config.heads) for _ in range(sources)]  # article, entities, image
        self.multi_modal = cast(list[AoA], nn.ModuleList(multi_modal))
        self.masked_norm = nn.LayerNorm(H)
        self.context_norm = nn.LayerNorm(H)
        self.dropout = nn.Dropout(config.dropout)
        self.feed_forward = FeedForward(config)

    def forward(
        self,
        x: Tensor,
        past: KeysValues | None,
        sources: Sequence[KeysValues],
        nonempty: Tensor,
        last: bool,
    ) -> tuple[Tensor, KeysValues, list[Attended]]:
        """x (B, T, H) is a whole caption, or one new token after the cached `past`. Returns x*,
        the next `past`, and A', E' and V', with their weights if this is the `last` layer.
        `nonempty` (B, sources) says which sources have any tokens."""
        keys, values, _ = self.masked.source(x)
        if past:
            keys = torch.cat([past.keys, keys], 2)
            values = torch.cat([past.values, values], 2)
        T = x.shape[1]
        seen = keys.shape[2]  # the past's tokens, and these T
        causal_mask = torch.ones(T, seen, dtype=torch.bool, device=x.device).tril(seen - T)
        attended, _ = self.masked(x, KeysValues(keys, values, causal_mask))  # Eq. 8
        x = self.masked_norm(x + self.dropout(attended))  # x^a
        contexts = []
        for i, aoa in enumerate(self.multi_modal):
            vector, weights = aoa(x, sources[i], weigh=last)  # Eq. 9 to 11
            vector = vector * nonempty[:, i, None, None]  # 0 for an empty entity set
            contexts.append((vector, weights))
        context = sum(vector for vector, _ in contexts)  # Eq. 12
        x = self.context_norm(x + self.dropout(context))  # Eq. 13
        return self.feed_forward(x), KeysValues(keys, values, None), contexts  # Eq. 14


# ---- 5. Pointer-generator (§4.3) -------------------------------------------------------------


def switch(logits: Tensor, nonempty: Tensor) -> Tensor:
    """(1 - p - q, p, q), from the logits (..., 2) of Eq. 16 and 17.

    p is the probability of copying from the article, and q from the entity set. `nonempty` says
    which of those two have any tokens.
    """
    # Differs from the paper: with two sigmoids p + q can pass 1, and Eq. 18 then goes negative.
    # A softmax over 0 and the two logits cannot, and with one source it is the paper's sigmoid.
    logits = logits.float().masked_fill(~nonempty, -torch.inf)  # an empty source gets nothing
    return F.pad(logits, (1, 0)).softmax(-1)  # the vocabulary's 0 goes in front


def mixture(P: Tensor, switches: Tensor, a: Sequence[Tensor], ids: Sequence[Tensor]) -> Tensor:
    """Eq. 18: P* = p a^A + q a^E + (1 - p - q) P, of shape (..., W).

    `a` holds a^A (the paper's a^V) and a^E, (..., S) each. `ids` holds the tokens that they
    attend to. If a word occurs several times, its attention weights are summed.
    """
    generate, *copy = switches.split(1, -1)  # 1 - p - q, and then p and q: (..., 1) each
    mixed = generate * P
    for share, weights, words in zip(copy, a, ids, strict=True):
        mixed.scatter_add_(-1, words.expand_as(weights), share * weights)
    return mixed


def safe_log(probabilities: Tensor) -> Tensor:
    """A probability can underflow to 0, which would make the loss and its gradient infinite."""
    return (probabilities + 1e-30).log()


# ---- 6. The model ----------------------------------------------------------------------------


class Memory(NamedTuple):
    """All that the decoder needs from the encoder. Source order: article, entities, image."""

    sources: tuple[tuple[KeysValues, ...], ...]  # for each decoder layer
    tokens: tuple[Tensor, ...]  # the ids of the texts, to copy from
    nonempty: Tensor  # (B, sources): false for an empty entity set


Cache = tuple[KeysValues, ...]  # each decoder layer's keys and values for the caption so far


class Decoded(NamedTuple):
    x: Tensor  # x*: (B, T, H)
    switches: Tensor | None  # (1 - p - q, p, q): (B, T, 1 + texts)
    weights: list[Tensor]  # the last layer's attention over each source: (B, T, S)
    cache: Cache


class VisualNews(nn.Module):
    """The encoder, the decoder and the pointer-generator, joined."""

    def __init__(self, config: Config, fitted: Fitted) -> None:
        super().__init__()
        self.config = config
        self.fitted = fitted
        self.vocabulary = Vocabulary(fitted.words)
        H = config.hidden
        W = len(self.vocabulary)
        texts = ["article", "entities"] if config.entity_guide else ["article"]
        images = ["image"] if fitted.image_dim else []
        self.source_names = texts + images  # what the decoder attends to, in this order
        self.encoder = Encoder(config, W, fitted.image_dim)
        self.resize_image = nn.Linear(fitted.image_dim, H) if images else None  # V to Ṽ
        # Differs from the paper: §4.3 embeds captions with "the encoder", but Table 5's parameter
        # counts need a second embedding matrix and position LSTM.
        self.embedding = Embedding(config, W, config.max_length + 1)
        layers = [DecoderLayer(config, len(texts + images)) for _ in range(config.decoder_layers)]
        self.layers = cast(list[DecoderLayer], nn.ModuleList(layers))
        self.output = nn.Linear(H, W)
        self.switches = nn.ModuleList()  # W_p and W_q
        if config.pointer:
            self.switches.extend(nn.Linear((2 + len(images)) * H, 1) for _ in texts)
        start_weights(self)  # it overwrites many of the weights made above

    def collate(self, corpus: Corpus) -> Collate:
        return Collate(self.config, self.vocabulary, corpus)

    def encode(self, batch: Batch) -> Memory:
        """Read the article, the entity set and the image, once for the whole caption."""
        texts = (batch.article, batch.entities) if self.config.entity_guide else (batch.article,)
        return self.project_memory(batch, self.encoder(texts, batch.image))

    def project_memory(self, batch: Batch, inputs: list[Tensor]) -> Memory:
        """Project the `inputs` A and E, and Ṽ, to each layer's keys and values, once for all t."""
        texts = (batch.article, batch.entities)[: len(inputs)]
        masks: list[Tensor | None] = [padding_mask(text)[:, None, None] for text in texts]
        nonempty = torch.stack([text[:, 0] != PAD for text in texts], 1)  # (B, texts)
        if self.resize_image:
            inputs = [*inputs, self.resize_image(batch.image)]
            masks.append(None)
            nonempty = F.pad(nonempty, (0, 1), value=True)
        sources = tuple(
            tuple(aoa.source(inputs[i], masks[i]) for i, aoa in enumerate(layer.multi_modal))
            for layer in self.layers
        )
        return Memory(sources, texts, nonempty)

    def decode(self, x_t: Tensor, memory: Memory, cache: Sequence[KeysValues] = ()) -> Decoded:
        """Run the decoder layers and the switches on the embedded tokens x_t (B, T, H)."""
        x = x_t
        new_cache = []
        for i, layer in enumerate(self.layers):
            past = cache[i] if cache else None
            last = i == len(self.layers) - 1
            x, past, contexts = layer(x, past, memory.sources[i], memory.nonempty, last)
            new_cache.append(past)
        vectors, weights = zip(*contexts, strict=True)  # of the last layer
        switches = None
        if self.config.pointer:
            attended = dict(zip(self.source_names, vectors, strict=True))  # A', E' and V'
            image = [attended["image"]] if "image" in attended else []
            logits = self.switches[0](torch.cat([x_t, attended["article"], *image], -1))  # Eq. 16
            if self.config.entity_guide:
                q = self.switches[1](torch.cat([x_t, attended["entities"], *image], -1))  # Eq. 17
                logits = torch.cat([logits, q], -1)  # (B, T, 2)
            switches = switch(logits, memory.nonempty[:, None, : len(self.switches)])
        return Decoded(x, switches, list(weights), tuple(new_cache))

    def follow(self, words: Tensor, memory: Memory) -> Decoded:
        """Teacher forcing: `decode` along the given words (B, T), all at once."""
        positions = self.embedding.positions(words.shape[1])
        return self.decode(self.embedding(words, positions), memory)

    def probabilities(self, out: Decoded, memory: Memory) -> Tensor:
        """P* (B, T, W) for the word after each token, in training and in decoding."""
        P = self.output(out.x).float().softmax(-1)  # Eq. 15
        if out.switches is None:
            return P
        ids = [text[:, None] for text in memory.tokens]  # (B, 1, S): the same at every t
        return mixture(P, out.switches, out.weights[: len(ids)], ids)  # Eq. 18

    def forward(self, batch: Batch) -> Tensor:
        """Eq. 19: -Σ_t log P*(target_t), summed over the batch."""
        memory = self.encode(batch)
        out = self.follow(batch.caption[:, :-1], memory)
        targets = batch.caption[:, 1:, None]  # (B, T, 1)
        log_p = safe_log(self.probabilities(out, memory).gather(2, targets))  # (B, T, 1)
        return -log_p.masked_fill(targets == PAD, 0).sum()

    @torch.no_grad()
    def generate(
        self,
        batch: Batch,
        beam: int = 1,
        no_repeat_ngram: int = 0,
        copy_bias: float = 0.0,
        temperature: float = 0.0,
        name_bigrams: bool = False,
    ) -> list[list[int]]:
        """Each sample's caption as ids, without BOS and EOS. A beam of 1 is greedy decoding."""
        length = self.config.max_length
        positions = self.embedding.positions(length)

        def next_word(t: int, word: Tensor, cache: Cache, memory: Memory) -> tuple[Tensor, Cache]:
            x_t = self.embedding(word[:, None], positions[t:])  # (B, 1, H)
            out = self.decode(x_t, memory, cache)
            # Differs from the paper, unless --copy-bias is 0: the likeliest word is often a safe
            # one that fits any article, so this makes copying likelier.
            if out.switches is not None and copy_bias:
                logits = out.switches.log()
                logits[..., 1:] += copy_bias
                out = out._replace(switches=logits.softmax(-1))
            log_p = safe_log(self.probabilities(out, memory))[:, 0]  # (B, W)
            log_p[:, [PAD, BOS, UNK]] = -torch.inf  # Differs from the paper: UNK is never written.
            if not self.config.entity_tags:
                log_p[:, FIRST_TAG:FIRST_WORD] = -torch.inf  # the ids of all tags
            if name_bigrams and (known := self.fitted.name_bigrams) is not None:
                texts = torch.cat(memory.tokens, 1)
                log_p = block_name_bigrams(log_p, word, texts, known, self.vocabulary.capitalised)
            return log_p, out.cache

        memory = self.encode(batch)
        cache: Cache = ()
        written = batch.caption[:, :1]  # BOS: (B, 1)
        # `capitalised` marks the vocabulary's words that may be names.
        block = partial(block_repeats, n=no_repeat_ngram, capitalised=self.vocabulary.capitalised)
        if beam > 1:
            return beam_search(next_word, written[:, 0], cache, memory, length, beam, block)
        for t in range(length):
            log_p, cache = next_word(t, written[:, -1], cache, memory)
            log_p = block(log_p, written[:, 1:])
            if temperature:
                word = (log_p / temperature).softmax(-1).multinomial(1)  # (B, 1)
            else:
                word = log_p.argmax(-1, keepdim=True)
            written = torch.cat([written, word], 1)  # (B, t + 2)
            if (written == EOS).any(1).all():
                break
        return data.before_end(written[:, 1:])


# ---- 7. Initialisation -----------------------------------------------------------------------
# Differs from the paper, which gives no initialisation. With PyTorch's default, attention starts
# out uniform, and its output is small beside the residual. A token then needs many thousands of
# steps to learn to read its neighbours. With the weights below it reads them from the start.


def _init_embedding(embedding: Embedding) -> None:
    """Small word embeddings, sinusoidal positions, and an LSTM that passes them through."""
    length, H = embedding.position.weight.shape
    nn.init.normal_(embedding.word.weight, std=0.3)
    unit = torch.arange(H)
    angles = torch.arange(length)[:, None] * 100 ** (-2 * (unit // 2) / H)  # (length, H)
    waves = torch.sin(angles + unit % 2 * torch.pi / 2)  # sines and cosines in turn
    size = 1.4 if embedding.lstm else 0.75  # the LSTM's two tanh take 1.4 down to about 0.7
    embedding.position.weight.copy_(size * waves)
    if embedding.lstm:  # its four blocks are the input, forget, cell and output gates
        lstm = dict(embedding.lstm.named_parameters())
        lstm["weight_ih_l0"].view(4, H, H)[2] = torch.eye(H)  # the candidate is the input
        # The input and output gates start open, and the forget gate shut.
        lstm["bias_ih_l0"].view(4, H).copy_(torch.tensor([[3.0], [-3.0], [0.0], [3.0]]))


def _init_variance_preserving(aoa: AoA, reads_image: bool = False) -> None:
    """Xavier initialisation, with a gain that keeps the output about as large as the input.
    ResNet features are large already, so their projection keeps PyTorch's smaller weights."""
    nn.init.xavier_uniform_(aoa.attention.out.weight, gain=1.5)
    nn.init.xavier_uniform_(aoa.information.weight, gain=1.5)
    if not reads_image:
        nn.init.xavier_uniform_(aoa.attention.value.weight, gain=1.5)


def _init_local_attention(attention: MultiHead) -> None:
    """If queries and keys have the same projection, a token attends to similar tokens. Nearby
    positions have similar embeddings, so it attends to its neighbours."""
    d = attention.query.out_features / attention.heads
    nn.init.orthogonal_(attention.query.weight, gain=4 / d**0.25)
    attention.key.weight.copy_(attention.query.weight)


@torch.no_grad()
def start_weights(model: VisualNews) -> None:
    _init_embedding(model.encoder.embedding)
    _init_embedding(model.embedding)
    model.embedding.word.weight.copy_(model.encoder.embedding.word.weight)
    for encoder in model.encoder.layers:
        _init_variance_preserving(encoder.aoa)
        _init_local_attention(encoder.aoa.attention)
        if encoder.visual_selective:
            _init_variance_preserving(encoder.visual_selective.aoa, reads_image=True)
            nn.init.ones_(encoder.visual_selective.gate.bias)  # the gate starts open
    for decoder in model.layers:
        for aoa in (decoder.masked, *decoder.multi_modal):
            _init_variance_preserving(aoa)
    for weights in model.switches.parameters():
        nn.init.zeros_(weights)  # each source starts with an equal share


@torch.no_grad()
def init_from_glove(model: VisualNews, corpus: Corpus) -> None:
    """Initialise the words' weights with the first H principal components of their GloVe vectors,
    and the output's bias with the log of each token's frequency in the captions. A word without a
    vector keeps its random weights, and so do the units past GloVe's width D if H is larger."""
    # Differs from the paper, which learns its embeddings from the captions alone.
    glove = data.word_vectors(model.fitted.words, corpus)  # (W, D)
    known = glove.any(1)
    unit = F.normalize(glove[known])
    U = torch.linalg.svd(unit - unit.mean(0), full_matrices=False).U[:, : model.config.hidden]
    vectors = 0.3 * math.sqrt(len(U)) * U  # a standard deviation of 0.3, as in `_init_embedding`
    width = vectors.shape[1]
    model.encoder.embedding.word.weight[known, :width] = vectors
    model.embedding.word.weight[known, :width] = vectors
    model.output.weight[known, :width] = vectors / 4

    ids = np.concatenate([*map(model.collate(corpus).ids, corpus.training_texts("caption"))])
    counts = 1 + np.bincount(ids[ids != PAD], minlength=len(glove))  # add-one smoothing
    counts[EOS] += len(corpus.split("train"))
    model.output.bias.copy_(torch.tensor(counts / counts.sum()).log())


# ---- 8. Tag-cleaning (§4.4) ------------------------------------------------------------------


def clean_tags(words: Sequence[str], entities: Sequence[Entity]) -> Filled:
    """Replace each tag by the article's most frequent entity of that type. Ties go to the first
    mention, and a tag that the article cannot fill becomes ''."""
    counts = Counter((entity.text, entity.tag) for entity in entities)

    def commonest(tag: Tag) -> str | Entity:
        candidates = [entity for entity in entities if entity.tag == tag.name]
        return max(candidates, key=lambda entity: counts[entity.text, entity.tag], default="")

    return [commonest(word) if isinstance(word, Tag) else word for word in words]


def clean_tags_in_turn(words: Sequence[str], entities: Sequence[Entity]) -> Filled:
    """As `clean_tags`, but a tag takes the most frequent entity that the caption lacks so far."""
    # Differs from the paper, which gives every PERSON_ the same name, as --no-tidy-names does.
    written = data.detokenize([word for word in words if not isinstance(word, Tag)])
    mentions = with_full_names(entities)
    used = {name["text"] for name in data.mentioned(written, mentions)}
    unused = [entity for entity in mentions if entity.text not in used]
    filled = []
    for word in with_fillable_opening(words, unused):  # an unfillable first tag takes another type
        [name] = clean_tags([word], unused)
        filled.append(name)
        if isinstance(name, Entity):
            unused = [entity for entity in unused if entity.text != name.text]
    return without_repeats(filled)


def to_caption(collate: Collate, index: int, ids: Sequence[int], decoding: Decoding) -> Caption:
    """From the ids that the model wrote for a sample to its finished caption."""
    words, entities = collate.words_and_entities(index, ids)
    clean = clean_tags_in_turn if decoding.tidy_names else clean_tags
    filled = clean(words, entities if decoding.tag_cleaning else [])
    if decoding.close_holes:
        filled = close_holes(words, filled)
    return data.finish(words, filled, entities, collate.corpus.record(index)["caption"])


def predict(
    model: VisualNews, corpus: Corpus, indices: Indices, decoding: Decoding = Decoding()
) -> list[Caption]:
    """Write and tag-clean the captions of these samples of a corpus."""
    model.eval()
    collate = model.collate(corpus)
    how = decoding.beam, decoding.no_repeat_ngram, decoding.copy_bias, decoding.temperature
    results = []
    for samples, batch in data.eval_batches(model, corpus, indices, decoding.beam):
        with data.autocast(data.device_of(model)):
            generated = model.generate(batch, *how, decoding.name_bigrams)
        for index, ids in zip(samples, generated, strict=True):
            results.append(to_caption(collate, index, ids, decoding))
    return results


# ---- 9. Training (§5.1) ----------------------------------------------------------------------


def build(config: Config, corpus: Corpus) -> VisualNews:
    """A new model. The `train` command seeds PyTorch, calls this, and then calls `train`."""
    model = VisualNews(config, fit(config, corpus))
    if config.glove_init:
        init_from_glove(model, corpus)
    return training.made_from(model, corpus)  # notes the corpus, for the checkpoint


def learning_rate(config: Config, step: int, epoch: int, total_steps: int) -> float:
    """Linear warm-up to 0.0005. The paper names no decay, so its preset has none."""
    warm = min(1, (step + 1) / max(1, config.warmup))
    rate = config.learning_rate * warm * config.decay ** max(0, epoch - config.decay_after)
    return rate * (1 - step / total_steps) if config.linear_fall else rate


def train(model: VisualNews, corpus: Corpus, run: training.Run) -> None:
    """The `run` shuffles the training split into batches, logs the losses and saves checkpoints."""
    config = model.config
    epochs = min(config.epochs, config.patience or config.epochs)
    if config.warmup > epochs * len(corpus.split("train")) / config.batch_size:
        say("Training may stop before the warm-up ends on so few samples. Lower --warmup.")
    # A batch groups articles of similar length, which saves padding. Caption lengths break ties.
    lengths = corpus.lengths("article").clip(max=config.article_length)
    lengths = lengths + corpus.lengths("caption") / 10_000
    # Differs from the paper, which has no weight decay. We offer it against memorising captions.
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=config.weight_decay, fused=True)
    network = run.start(optimizer)  # the model, wrapped if there are several GPUs
    for epoch in run.epochs():  # from 0, until config.epochs or config.patience runs out
        for batch in run.batches(lengths):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, run.step, epoch, run.total_steps)
            with data.autocast(run.device):  # bfloat16, on a GPU that has it
                loss_sum = run.record(network(batch))  # logs the loss, and scales it for multi-GPU
                loss = loss_sum / len(batch.caption)  # the mean over captions
            loss.backward()
            # Differs from the paper, unless --hold-switches is 0: if p or q falls to 0 early, that
            # pointer gets no gradient and never recovers, so both are frozen at first.
            if epoch < config.hold_switches:
                model.switches.zero_grad()  # so AdamW leaves W_p and W_q as they are
            if config.clip:
                nn.utils.clip_grad_norm_(model.parameters(), config.clip)
            optimizer.step()
            optimizer.zero_grad()
        cider = run.validate(predict(model, corpus, run.validation, run.decoding))
        if cider >= run.best_cider:
            run.save_best()


# ---- 10. The commands ------------------------------------------------------------------------


def restore(config: Config, fitted: Fields) -> VisualNews:
    return VisualNews(config, Fitted(**fitted))


def input_texts(model: VisualNews, corpus: Corpus, indices: Indices) -> list[str]:
    """For `eval --errors`: the text of each article's opening, and then of its entity set."""
    collate = model.collate(corpus)
    results = []
    for text in map(collate.with_headline, indices):
        _, in_set = collate.places(text, collate.ids(text))
        starts = set(in_set.tolist()) if model.config.entity_guide else set()
        names = [text[start:end] for start, end in data.entity_spans(text) if start in starts]
        pieces = [text[: model.config.article_length], *names]
        results.append("\n".join(data.spell(piece, corpus.lexicon) for piece in pieces))
    return results


CAPTIONER = training.Captioner(
    name="visualnews",
    description=__doc__,
    presets=PRESETS,
    decoding=Decoding(),
    paper_decoding=dict(beam=1, no_repeat_ngram=0, copy_bias=0.0, temperature=0.0)
    | dict(tidy_names=False, close_holes=False, name_bigrams=False),
    # The settings that cannot change when training starts from another run, with --init.
    init_keeps="entity_guide pointer position_lstm entity_tags min_count max_words heads".split(),
    build=build,
    restore=restore,
    train=train,
    predict=predict,
    reads_headline=lambda model: model.config.headline_length > 0,
    reads=input_texts,  # the text that the model saw, for eval --errors
    explain=by_token,
)
# The commands, from Python: `learn` is `train`. `training.Captioner` describes each.
learn = CAPTIONER.learn
load = CAPTIONER.load
evaluate = CAPTIONER.evaluate
caption = CAPTIONER.caption
main = CAPTIONER.main

if __name__ == "__main__":
    CAPTIONER.command()
