"""Visual News: Benchmark and Challenges in News Image Captioning (Liu et al. 2021).

A Transformer reads the article and its set of named entities, gated by the photo, and writes the
caption word by word. Each word is either generated or copied from one of the two texts. A name
outside the vocabulary is written as its tag, which tag-cleaning then replaces.

    photo ----> ResNet -> V -----------+--------------+
                                       v              v
    article --> embed -> AoA -> visual gate -> A -> decoder -> pointer -> PERSON_ wins in Miami
    entities -> embed -> AoA -> visual gate -> E ---^                          | tag-cleaning
                                                                  LeBron James wins in Miami

Shapes: B samples, K image regions of C channels, L article tokens, M entity tokens, S for any of
K, L and M, T caption tokens, N real tokens in a batch, H hidden units, W words in the vocabulary.

    python visualnews.py train
    python visualnews.py eval --beam 3
    python visualnews.py caption --image photo.jpg --article story.txt
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import metrics
from data import BOS, EOS, FIRST_TAG, FIRST_WORD, PAD, UNK, Entity, Tag, TextBatch, Vocabulary
from support import cli, commands, devices, explaining, initial, options, speed
from support.beam import beam_search
from support.console import UserError, run_command
from support.options import option
from support.prepared import Corpus
from support.reports import Caption
from support.runs import Run

# ---- Configuration (§5.1) -------------------------------------------------------------------


@dataclass(frozen=True)
class Config:
    """The defaults are the paper's, or its released code's where it is silent."""

    entity_guide: bool = option(True, "EG: attend to the article's entity set")
    pointer: bool = option(True, "copy words from the article and the entity set")
    visual_selective: bool = option(True, "VS: gate the text by the image")
    position_lstm: bool = option(True, "PE: pass the position embeddings through an LSTM")
    entity_tags: bool = option(True, "TC: an unknown name becomes its tag, not UNK")
    image: bool = option(True, "use the image")
    article_length: int = option(300, "tokens read from the article", high=100_000)
    entity_length: int = option(100, "tokens in the entity set, at most", high=100_000)
    max_length: int = option(50, "tokens in a caption, at most", high=5000)
    min_count: int = option(4, "rarer words are left out of the vocabulary")
    max_words: int = option(42_000, "words in the vocabulary, at most")
    hidden: int = option(512, "H", high=16384)
    heads: int = option(8, "attention heads; must divide H")
    feed_forward: int = option(512, "width inside each FFN", high=65536)
    encoder_layers: int = option(1, "layers in the encoder", high=100)
    decoder_layers: int = option(2, "layers in the decoder", high=100)
    dropout: float = option(0.1, "on embeddings and before each residual sum", low=0, high=0.99)
    batch_size: int = option(64, "samples in a step, over all processes")
    learning_rate: float = option(0.0005, "for Adam, after the warm-up", low=1e-12)
    warmup: int = option(4000, "steps over which the learning rate rises", low=0)
    decay: float = option(1.0, "factor on the learning rate, each epoch", low=1e-3, high=1)
    decay_after: int = option(0, "epochs before the decay starts", low=0)
    weight_decay: float = option(0.0, "decoupled, as in AdamW; the paper has none", low=0)
    hold_switches: int = option(0, "epochs before the pointer's switches start to learn", low=0)
    epochs: int = option(200, "passes over the training split, at most")
    patience: int = option(20, "stop after this many epochs with no gain; 0 never does", low=0)
    seed: int = option(0, "for the weights, the order, dropout and crops", low=0)

    def __post_init__(self) -> None:
        options.check(self)
        if self.hidden % self.heads:
            raise UserError(f"--heads {self.heads} must divide --hidden {self.hidden}.")


PRESETS = {
    "demo": Config(
        hidden=64, heads=4, feed_forward=64, decoder_layers=1, dropout=0.0, batch_size=16,
        learning_rate=0.002, warmup=100, hold_switches=8, epochs=11,
    ),
    "small": Config(
        hidden=96, heads=2, feed_forward=192, decoder_layers=1, article_length=64, entity_length=24,
        max_length=20, max_words=6000, batch_size=16, learning_rate=0.004, warmup=100, decay=0.55,
        decay_after=5, weight_decay=0.15, epochs=11,
    ),
    "paper": Config(),
}  # fmt: skip


@dataclass(frozen=True)
class Decoding(options.Checked):
    tag_cleaning: bool = option(True, "replace a written tag by an entity; without, drop it")
    beam: int = option(1, "beam width; 1 is greedy", high=1000)


class Fitted(NamedTuple):
    """What the training split fixes before training starts. It is stored in the checkpoint."""

    words: list[str]  # one vocabulary for articles, entities and captions
    image_dim: int  # C, or 0 without images


def fit(config: Config, corpus: Corpus) -> Fitted:
    counts = data.count_words(corpus, "caption")
    counts += data.count_words(corpus, "article", config.article_length)
    words = data.common_words(corpus.lexicon, counts, config.min_count, config.max_words)
    return Fitted(words, corpus.parts["image_dim"] if config.image else 0)


# ---- Text encoder (§4.2) --------------------------------------------------------------------


class Embedding(nn.Module):
    """Eq. 1, 2: w'_i = w_i + LSTM(p)_i."""

    def __init__(self, config: Config, words: int, length: int) -> None:
        super().__init__()
        self.word = nn.Embedding(words, config.hidden)
        self.position = nn.Embedding(length, config.hidden)
        self.lstm = nn.LSTM(config.hidden, config.hidden) if config.position_lstm else None
        self.dropout = speed.Dropout(config.dropout)

    def positions(self, length: int) -> Tensor:
        """The LSTM sees positions and no words, so it runs once for a whole batch."""
        p = self.position.weight[:length]
        with devices.full_precision(p.device):
            return self.lstm(p)[0] if self.lstm else p  # (length, H)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.dropout(self.word(tokens) + positions[: tokens.shape[1]])  # (B, S, H)


class Source(NamedTuple):
    """What an attention reads, projected once however many queries come."""

    keys: Tensor  # (B, heads, S, H / heads)
    values: Tensor
    mask: Tensor | None  # true where a query may look; broadcasts to (B, heads, T, S)


# A result (B, T, H) and, if asked to `weigh`, the heads' mean weights (B, T, S).
Attended = tuple[Tensor, Tensor | None]


def attention(queries: Tensor, source: Source) -> tuple[Tensor, Tensor]:
    """softmax(Q Kᵀ / √d) V for each head, and the weights (B, heads, T, S)."""
    scores = (queries / math.sqrt(queries.shape[-1])) @ source.keys.transpose(-1, -2)
    if source.mask is not None:
        scores = scores.masked_fill(~source.mask, -torch.inf)
    weights = scores.float().softmax(-1)
    return weights.to(source.values.dtype) @ source.values, weights


class MultiHead(nn.Module):
    """Eq. 3a: v_att = MHAtt(q, K, V)."""

    def __init__(self, hidden: int, heads: int, source_dim: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.out = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)
        self.key = nn.Linear(source_dim, hidden, bias=False)  # the softmax would cancel a bias
        self.value = nn.Linear(source_dim, hidden)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, heads, S, H / heads)

    def source(self, x: Tensor, mask: Tensor | None = None) -> Source:
        return Source(self._split(self.key(x)), self._split(self.value(x)), mask)

    def forward(self, q: Tensor, source: Source, weigh: bool = False) -> Attended:
        queries, weights = self._split(self.query(q)), None
        if weigh:
            heads, weights = attention(queries, source)
            weights = weights.mean(1)
        else:  # the same, in a kernel that never stores the weights
            heads = F.scaled_dot_product_attention(queries, *source)
        return self.out(heads.transpose(1, 2).flatten(2)), weights


class AoA(nn.Module):
    """Eq. 3: attention on attention, σ(W_g [v_att; q]) ⊙ W_a [v_att; q].

    Attention returns something even when nothing is relevant. The gate lets the query refuse it.
    """

    def __init__(self, hidden: int, heads: int, source_dim: int = 0) -> None:
        super().__init__()
        self.attention = MultiHead(hidden, heads, source_dim or hidden)
        self.gate = nn.Linear(2 * hidden, hidden)  # W_g
        self.information = nn.Linear(2 * hidden, hidden)  # W_a
        self.source = self.attention.source

    def forward(self, q: Tensor, source: Source, weigh: bool = False) -> Attended:
        v, weights = self.attention(q, source, weigh)  # Eq. 3a
        both = torch.cat([v, q], -1)  # (B, T, 2H)
        return self.gate(both).sigmoid() * self.information(both), weights  # Eq. 3b to 3d


class FeedForward(nn.Module):
    """Eq. 7, 14: LayerNorm(x + FFN(x))."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        H, inner = config.hidden, config.feed_forward
        self.ffn = nn.Sequential(nn.Linear(H, inner), nn.ReLU(inplace=True), nn.Linear(inner, H))
        self.dropout, self.norm = speed.Dropout(config.dropout), nn.LayerNorm(H)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.dropout(self.ffn(x)))


class VisualSelective(nn.Module):
    """Eq. 4 to 6: the text as a whole asks the image which of its features matter."""

    def __init__(self, hidden: int, heads: int, image_dim: int) -> None:
        super().__init__()
        self.aoa = AoA(hidden, heads, image_dim)
        # Differs from the paper: W_v has a bias, starting at 1, so that the gate starts open.
        self.gate = nn.Linear(hidden, hidden)  # W_v

    def forward(self, w: Tensor, real: Tensor, image: Source) -> Tensor:
        share = real / real.sum(1, keepdim=True)  # (B, S): padding has none
        pooled = share[:, None] @ w  # Eq. 4: (B, 1, H)
        g = self.gate(self.aoa(pooled, image)[0]).tanh()  # Eq. 5
        return w * g  # Eq. 6


def visible(tokens: Tensor) -> Tensor:
    """Where attention may look: (B, S). An empty text shows one PAD, as a softmax needs a term."""
    return (tokens != PAD) | (torch.arange(tokens.shape[1], device=tokens.device) == 0)


class EncoderLayer(nn.Module):
    def __init__(self, config: Config, image_dim: int) -> None:
        super().__init__()
        H, gated = config.hidden, config.visual_selective and image_dim
        self.aoa = AoA(H, config.heads)
        self.dropout, self.norm = speed.Dropout(config.dropout), nn.LayerNorm(H)
        self.visual_selective = VisualSelective(H, config.heads, image_dim) if gated else None
        self.feed_forward = FeedForward(config)

    def forward(self, w: Tensor, real: Tensor, image: Source | None) -> Tensor:
        attended, _ = self.aoa(w, self.aoa.source(w, real[:, None, None]))  # Eq. 3
        # Differs from the paper: here and after Eq. 8, the Transformer's usual residual and norm.
        w = self.norm(w + self.dropout(attended))  # w̃
        if self.visual_selective:
            w = self.visual_selective(w, real, image)
        return self.feed_forward(w)  # Eq. 7


class Encoder(nn.Module):
    """One set of weights for the article and for the entity set."""

    def __init__(self, config: Config, words: int, image_dim: int) -> None:
        super().__init__()
        self.embedding = Embedding(config, words, max(config.article_length, config.entity_length))
        layers = [EncoderLayer(config, image_dim) for _ in range(config.encoder_layers)]
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, texts: Sequence[Tensor], image: Tensor | None) -> list[Tensor]:
        positions = self.embedding.positions(max(text.shape[1] for text in texts))
        return self.read([self.embedding(text, positions) for text in texts], texts, image)

    def read(self, w: list[Tensor], texts: Sequence[Tensor], image: Tensor | None) -> list[Tensor]:
        for layer in self.layers:
            regions = layer.visual_selective and layer.visual_selective.aoa.source(image)
            w = [layer(one, visible(text), regions) for one, text in zip(w, texts, strict=True)]
        return w  # A (B, L, H) and E (B, M, H)


# ---- Decoder (§4.3) -------------------------------------------------------------------------


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, sources: int) -> None:
        super().__init__()
        H = config.hidden
        self.masked = AoA(H, config.heads)
        self.multi_modal = nn.ModuleList(AoA(H, config.heads) for _ in range(sources))
        self.masked_norm, self.context_norm = nn.LayerNorm(H), nn.LayerNorm(H)
        self.dropout, self.feed_forward = speed.Dropout(config.dropout), FeedForward(config)

    def forward(
        self, x: Tensor, past: Source | None, sources: Sequence[Source], filled: Tensor, last: bool
    ) -> tuple[Tensor, Source, list[Attended]]:
        """x (B, T, H) is a whole caption, or one new token after the cached `past`."""
        keys, values, _ = self.masked.source(x)
        if past:
            keys, values = torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2)
        T, seen = x.shape[1], keys.shape[2]
        earlier = torch.ones(T, seen, dtype=torch.bool, device=x.device).tril(seen - T)
        attended, _ = self.masked(x, Source(keys, values, earlier))  # Eq. 8
        x = self.masked_norm(x + self.dropout(attended))  # x^a
        reads = []  # A', E' and V', with their weights in the last layer
        for i, (aoa, source) in enumerate(zip(self.multi_modal, sources, strict=True)):
            vector, weights = aoa(x, source, last)  # Eq. 9 to 11
            reads.append((vector * filled[:, i, None, None], weights))  # 0 if there are no entities
        context = sum(vector for vector, _ in reads)  # Eq. 12
        x = self.context_norm(x + self.dropout(context))  # Eq. 13
        return self.feed_forward(x), Source(keys, values, None), reads  # Eq. 14


# ---- Pointer-generator (§4.3) ---------------------------------------------------------------


def switch(logits: Tensor, filled: Tensor) -> Tensor:
    """log of (1 - p - q, p, q), from the logits (..., 2) of Eq. 16 and 17."""
    # Differs from the paper: with two sigmoids p + q can pass 1, and Eq. 18 then goes negative.
    # A softmax with 0 for the vocabulary cannot, and with one source it is the paper's sigmoid.
    return F.pad(logits.float().masked_fill(~filled, -torch.inf), (1, 0)).log_softmax(-1)


def _log(x: Tensor) -> Tensor:
    """log, whose gradient at 0 is 0 and not NaN."""
    return torch.where(x > 0, x.clamp_min(1e-30).log(), -torch.inf)


def mixture(log_p: Tensor, switches: Tensor, a: Sequence[Tensor], ids: Sequence[Tensor]) -> Tensor:
    """Eq. 18: log P* (N, W), where P* = p a^A + q a^E + (1 - p - q) P.

    `a` holds a^A (the paper's a^V) and a^E, (N, S) each. `ids` say which word is at each place.
    """
    copied = torch.zeros_like(log_p)
    for i, (weights, words) in enumerate(zip(a, ids, strict=True), 1):
        copied = copied.scatter_add(1, words, switches[:, i, None].exp() * weights)
    return torch.logaddexp(switches[:, :1] + log_p, _log(copied))


def mixture_at(
    target: Tensor, log_p: Tensor, switches: Tensor, a: Sequence[Tensor], ids: Sequence[Tensor]
) -> Tensor:
    """Eq. 18 for the target words (N,) alone, given their log P (N,): all that the loss needs."""
    copied = [(w * (words == target[:, None])).sum(1) for w, words in zip(a, ids, strict=True)]
    return (switches + torch.stack([log_p, *map(_log, copied)], 1)).logsumexp(1)  # (N,)


# ---- The model ------------------------------------------------------------------------------


class Memory(NamedTuple):
    """All that the decoder needs from the encoder. Sources run: article, entities, image."""

    sources: tuple[tuple[Source, ...], ...]  # for each layer
    tokens: tuple[Tensor, ...]  # of the texts, to copy from
    filled: Tensor  # (B, sources): false for an empty entity set


class Decoded(NamedTuple):
    x: Tensor  # x*: (B, T, H)
    switches: Tensor | None  # (B, T, 1 + texts)
    weights: list[Tensor]  # over each source: (B, T, S)
    cache: tuple[Source, ...]  # each layer's keys and values for the caption so far


class VisualNews(nn.Module):
    needs_vectors = False

    def __init__(self, config: Config, fitted: Fitted) -> None:
        super().__init__()
        self.config, self.fitted, self.vocabulary = config, fitted, Vocabulary(fitted.words)
        H, W, C = config.hidden, len(self.vocabulary), fitted.image_dim
        texts, images = 1 + config.entity_guide, int(C > 0)
        self.encoder = Encoder(config, W, C)
        self.resize_image = nn.Linear(C, H) if C else None  # V to Ṽ
        # Differs from the paper: §4.3 embeds captions with "the encoder", but Table 5's parameter
        # counts need a second table and position LSTM.
        self.embedding = Embedding(config, W, config.max_length + 1)
        layers = [DecoderLayer(config, texts + images) for _ in range(config.decoder_layers)]
        self.layers: Any = nn.ModuleList(layers)
        self.output = nn.Linear(H, W)
        gates = [nn.Linear((2 + images) * H, 1) for _ in range(texts * config.pointer)]
        self.switches = nn.ModuleList(gates)  # W_p, W_q
        initial.start_visual_news(self)  # Differs from the paper, which gives no starting weights.

    def collate(self, corpus: Corpus) -> data.TextCollate:
        return data.TextCollate(self.config, self.vocabulary, corpus)

    def encode(self, batch: TextBatch) -> Memory:
        texts = (batch.article, batch.entities) if self.config.entity_guide else (batch.article,)
        return self.remember(batch, self.encoder(texts, batch.image))

    def remember(self, batch: TextBatch, inputs: list[Tensor]) -> Memory:
        """Project A, E and Ṽ to each layer's keys and values, once for all steps."""
        texts = (batch.article, batch.entities)[: len(inputs)]
        masks: list[Tensor | None] = [visible(text)[:, None, None] for text in texts]
        filled = torch.stack([text[:, 0] != PAD for text in texts], 1)
        if self.resize_image:
            inputs, masks = [*inputs, self.resize_image(batch.image)], [*masks, None]
            filled = F.pad(filled, (0, 1), value=True)
        sources = tuple(
            tuple(aoa.source(inputs[i], masks[i]) for i, aoa in enumerate(layer.multi_modal))
            for layer in self.layers
        )
        return Memory(sources, texts, filled)

    def decode(self, x_t: Tensor, memory: Memory, cache: Sequence[Source] = ()) -> Decoded:
        """From the embedded tokens x_t (B, T, H) to everything that Eq. 15 and 18 need."""
        x, new_cache, switches = x_t, [], None
        for i, layer in enumerate(self.layers):
            past, last = cache[i] if cache else None, i == len(self.layers) - 1
            x, own, reads = layer(x, past, memory.sources[i], memory.filled, last)
            new_cache.append(own)
        vectors, weights = zip(*reads, strict=True)
        if self.config.pointer:  # Eq. 16, 17: W_p [x_t; A'; V'] and W_q [x_t; E'; V']
            V = vectors[len(memory.tokens) :]  # empty without images
            logits = [W(torch.cat([x_t, vectors[i], *V], -1)) for i, W in enumerate(self.switches)]
            switches = switch(torch.cat(logits, -1), memory.filled[:, None, : len(logits)])
        return Decoded(x, switches, list(weights), tuple(new_cache))

    def follow(self, words: Tensor, memory: Memory) -> Decoded:
        """`decode` along the given words (B, T), all at once."""
        return self.decode(self.embedding(words, self.embedding.positions(words.shape[1])), memory)

    def forward(self, batch: TextBatch) -> Tensor:
        """Eq. 19: -Σ_t log P*(target_t), summed over the batch."""

        def real(x: Tensor) -> Tensor:  # (B, T, ...) to (N, ...): no output layer for padding
            return x.flatten(0, 1).index_select(0, batch.real)

        memory, target = self.encode(batch), real(batch.caption[:, 1:])
        out = self.follow(batch.caption[:, :-1], memory)
        # Eq. 15 at the target alone: log softmax(W x*)[target], of shape (N,).
        log_p = speed.log_probability(real(out.x), self.output.weight, self.output.bias, target)
        if out.switches is not None:
            tokens = [text[batch.real // out.x.shape[1]] for text in memory.tokens]
            weights = [real(a) for a in out.weights[: len(tokens)]]
            log_p = mixture_at(target, log_p, real(out.switches), weights, tokens)
        return -log_p.sum()

    def distribution(self, out: Decoded, memory: Memory) -> Tensor:
        """log P* (B, W) for the word after the last."""
        log_p = self.output(out.x[:, -1]).float().log_softmax(-1)  # Eq. 15
        if out.switches is None:
            return log_p
        weights = [a[:, -1] for a in out.weights[: len(memory.tokens)]]
        return mixture(log_p, out.switches[:, -1], weights, memory.tokens)

    def generate(self, batch: TextBatch, beam: int = 1) -> list[list[int]]:
        start, memory, length = batch.caption[:, 0], self.encode(batch), self.config.max_length
        positions = self.embedding.positions(length)

        def step(t: int, words: Tensor, cache: Any, memory: Memory) -> tuple[Tensor, Any]:
            out = self.decode(self.embedding(words[:, None], positions[t:]), memory, cache)
            log_p = self.distribution(out, memory)
            log_p[:, [PAD, BOS, UNK]] = -torch.inf  # Differs from the paper: UNK is never written.
            if not self.config.entity_tags:
                log_p[:, FIRST_TAG:FIRST_WORD] = -torch.inf
            return log_p, out.cache

        return beam_search(step, start, (), memory, end=EOS, max_length=length, beam=beam)


# ---- Tag-cleaning (§4.4) --------------------------------------------------------------------


def clean_tags(words: Sequence[str], entities: Sequence[Entity]) -> list[str | Entity]:
    """Replace each tag by the article's most frequent entity of that type. Ties go to the first
    mention, and a tag that the article cannot fill becomes ''."""
    counts = Counter((entity.text, entity.tag) for entity in entities)

    def commonest(tag: Tag) -> str | Entity:
        candidates = [entity for entity in entities if entity.tag == tag.name]
        return max(candidates, key=lambda entity: counts[entity.text, entity.tag], default="")

    return [commonest(word) if isinstance(word, Tag) else word for word in words]


@torch.no_grad()
def predict(
    model: VisualNews, corpus: Corpus, indices: np.ndarray, decoding: Decoding = Decoding()
) -> list[Caption]:
    collate, results = model.eval().collate(corpus), []
    for samples, batch in data.in_order(model, corpus, indices, collate, decoding.beam):
        with devices.autocast(devices.device_of(model)):
            generated = model.generate(batch, decoding.beam)
        for index, ids in zip(samples, generated, strict=True):
            entities = data.entities(corpus.text(index, "article"), corpus.lexicon)
            words = collate.words(index, ids)
            cleaned = clean_tags(words, entities if decoding.tag_cleaning else [])
            results.append(data.finish(words, cleaned, entities, corpus.record(index)["caption"]))
    return results


# ---- Training (§5.1) ------------------------------------------------------------------------


def learning_rate(config: Config, step: int, epoch: int) -> float:
    """A linear rise to 0.0005. The paper names no decay, so its preset has none."""
    warm = min(1, (step + 1) / max(1, config.warmup))
    return config.learning_rate * warm * config.decay ** max(0, epoch - config.decay_after)


def train(model: VisualNews, corpus: Corpus, run: Run, decoding: Decoding = Decoding()) -> None:
    config, device = model.config, devices.device_of(model)
    # Differs from the paper, unless 0: weight decay, against memorising a small corpus.
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=config.weight_decay, fused=True)
    network = run.resume(model, optimizer)  # the model, wrapped for several GPUs if there are any
    references = corpus.captions(corpus.split("val"))
    for epoch in run.epochs():  # it stops when validation CIDEr has not risen for `patience` epochs
        model.train()
        for batch in data.training_batches(model, corpus, run, epoch):
            optimizer.param_groups[0]["lr"] = learning_rate(config, run.step, epoch)
            with devices.autocast(device):
                loss = network(batch) * run.weight  # the mean over captions
            loss.backward()
            # Differs from the paper, unless 0: a source that is shut early never learns to point.
            if epoch < config.hold_switches:
                model.switches.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
            run.record(loss)
        written = predict(model, corpus, run.validation, decoding)
        captions = devices.joined([c.caption for c in written])
        run.finish_epoch(metrics.cider(metrics.pair_up(references, captions)))


# ---- From a notebook, and from the command line ---------------------------------------------

METHOD = commands.Method(
    "visualnews", __doc__ or "", PRESETS, Decoding(), fit, Fitted, VisualNews, train, predict,
    data, metrics.score, explaining.by_token,
)  # fmt: skip
load = METHOD.load  # model = load("runs/..."), or load() for the latest run
caption = METHOD.caption  # caption(model, "The article's text.", "photo.jpg", beam=3)
main = partial(cli.main, METHOD)

if __name__ == "__main__":
    run_command(main)
