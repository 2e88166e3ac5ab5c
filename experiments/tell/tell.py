"""Transform and Tell (Tran et al. 2020), without its face and object streams.

The third answer to unknown names, after templates and the pointer: write BPE tokens, of which any
word can be made. A frozen RoBERTa reads the article, and the decoder looks back over its own
caption with dynamic convolutions, not with attention.

    article -> RoBERTa -> mix of its layers -> attention --+
    caption so far -> GLU -> dynamic convolution ----------+-> FFN -> adaptive softmax
    photo -> ResNet -------------------------> attention --+

Shapes: B samples, S BPE tokens of the article, L outputs of RoBERTa of width D, T BPE tokens of
the caption, H hidden units, K places in a kernel, V BPE tokens in all.

    python -m experiments.tell train
    python -m experiments.tell eval --beam 3
    python -m experiments.tell caption --image photo.jpg --article story.txt
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import training
import visualnews
from data import Caption, Corpus, Indices, pad, spell
from experiments import hub
from experiments.tell import roberta
from experiments.tell.roberta import BOS, EOS, PAD, UNK
from support.base.messages import UserError
from support.base.ranks import rank, world_size
from support.decoding.beam import beam_search
from support.decoding.repeats import without_loops
from training import option
from visualnews import KeysValues, MultiHead

# ---- Configuration --------------------------------------------------------------------------

CUTOFFS = 5_000, 20_000  # RoBERTa numbers its BPE tokens from the commonest to the rarest


@dataclass(frozen=True, kw_only=True)
class Config(training.Settings):
    """Each field is a flag of `train`. The defaults are the released configuration's."""

    roberta: str = option("FacebookAI/roberta-large", "its name on huggingface.co, or a folder")
    standardise: bool = option(False, "scale each of RoBERTa's channels; the paper does not")
    copy_init: bool = option(False, "initialise the decoder to copy BPE tokens; the paper does not")
    article_length: int = option(512, "BPE tokens of the headline and article", low=3, high=512)
    max_length: int = option(100, "BPE tokens in a caption, at most", high=5000)
    hidden: int = option(1024, "H", high=16384)
    heads: int = option(16, "of the attentions and the convolutions; must divide H")
    feed_forward: int = option(4096, "width inside each FFN", high=65536)
    layers: int = option(4, "in the decoder; their kernels are 3, 7, 15, 31, ...", high=8)
    dropout: float = option(0.1, "on embeddings, kernels and residual sums", low=0, high=0.99)
    batch_size: int = option(16, "global batch size, over all GPUs")
    learning_rate: float = option(1e-4, "for Adam, at its peak", low=1e-12)
    warmup_share: float = option(0.05, "of the steps, over which it rises", low=0, high=0.99)
    clip: float = option(0.1, "largest norm of a step's gradient", low=1e-9)
    epochs: int = option(16, "passes over the training split; the learning rate decays to 0")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "roberta", hub.located(self.roberta))  # as the class is frozen
        if self.hidden % self.heads:
            raise UserError(f"--heads {self.heads} must divide --hidden {self.hidden}.")


_LIGHT = Config(
    roberta="distilbert/distilroberta-base",
    standardise=True,
    max_length=40,
    hidden=96,
    heads=2,
    feed_forward=192,
    layers=2,
    learning_rate=0.001,
)
PRESETS = {
    "demo": replace(_LIGHT, dropout=0.0, epochs=24),
    "small": replace(
        _LIGHT, copy_init=True, article_length=64, hidden=256, feed_forward=512, epochs=3
    ),
    "paper": Config(),
}
PRESETS["medium"] = PRESETS["small"]  # it has no settings of its own for a larger corpus


@dataclass(frozen=True)
class Decoding(training.Options):
    beam: int = option(1, "beam width; 1 is greedy", high=1000)
    # Differs from the paper, unless it is 0: trained on little data, the model often loops.
    no_repeat_ngram: int = option(8, "write no phrase of up to N words twice in a row", low=0)


# ---- Batches --------------------------------------------------------------------------------


class Fitted(NamedTuple):
    words: list[str]  # RoBERTa's BPE tokens
    image_dim: int  # or 0 without images
    text_layers: int  # L
    text_dim: int  # D


def describe(config: Config, image_dim: int) -> Fitted:
    """Nothing is fitted on the corpus: the BPE tokens come with RoBERTa."""
    tokeniser = hub.tokeniser(config.roberta)
    words = tokeniser.convert_ids_to_tokens(list(range(len(tokeniser))))
    if words[:3] != ["<s>", "<pad>", "</s>"] or len(words) <= CUTOFFS[-1]:
        raise UserError(f"{config.roberta} does not have RoBERTa's BPE tokens. Change --roberta.")
    return Fitted(words, image_dim, *roberta.shape(config.roberta))


class Batch(NamedTuple):
    image: Tensor | None  # the ResNet's regions, which the loader adds
    article: Tensor  # (B, S)
    article_mask: Tensor  # (B, S): false on padding
    outputs: Tensor | None  # RoBERTa's for the article, (B, S, L, D), if they are cached
    caption: Tensor  # (B, T + 1): BOS, the BPE tokens, EOS
    caption_mask: Tensor


class Collate:
    def __init__(self, config: Config, corpus: Corpus) -> None:
        self.config = config
        self.corpus = corpus

    def article(self, index: int) -> np.ndarray:
        length = self.config.article_length
        texts = [self.corpus.text(index, field)[:length] for field in ("headline", "article")]
        spelt = "\n\n".join(spell(text, self.corpus.lexicon) for text in texts)
        return roberta.encode(self.config.roberta, spelt.strip(), length)

    def __call__(self, indices: Indices) -> Batch:
        name = self.config.roberta
        articles = [self.article(index) for index in indices]
        length = self.config.max_length + 2
        captions = [roberta.encode(name, text, length) for text in self.corpus.captions(indices)]
        return Batch(
            image=None,
            article=pad(articles),
            article_mask=roberta.mask(articles),
            outputs=roberta.cached(name, articles),
            caption=pad(captions),
            caption_mask=roberta.mask(captions),
        )


# ---- The pieces -----------------------------------------------------------------------------


def mix_layers(outputs: Tensor, logits: Tensor) -> Tensor:
    """x_i = Σ_l softmax(logits)_l g_li. Low layers keep a word's spelling, high ones its sense."""
    return (logits.softmax(0)[None] @ outputs.float())[..., 0, :]  # (B, S, D)


class DynamicConvolution(nn.Module):
    """y_t = Σ_k softmax(W x_t)_k x_t-K+1+k, with a kernel for each head (Wu et al. 2019).

    Like attention it averages earlier tokens, but only the last K, and the weights come from the
    present token alone.
    """

    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.size = size  # K
        self.heads = config.heads
        self.kernel = nn.Linear(config.hidden, config.heads * size, bias=False)  # W
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, past: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """x (B, T, H) follows the K - 1 inputs in `past`. Returns y, and the next `past`."""
        B, T, H = x.shape
        if past is None:
            past = x.new_zeros(B, self.size - 1, H)
        seen = torch.cat([past, x], 1)  # (B, K - 1 + T, H)
        windows = seen.unfold(1, self.size, 1)  # (B, T, H, K): each ends at its own token
        windows = windows.unflatten(2, (self.heads, -1))  # (B, T, heads, H / heads, K)
        kernels = self.kernel(x).view(B, T, self.heads, 1, self.size).softmax(-1)
        y = (self.dropout(kernels) * windows).sum(-1)
        return y.flatten(2), seen[:, T:]


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, size: int, source_dims: Sequence[int]) -> None:
        super().__init__()
        H = config.hidden
        self.into = nn.Linear(H, 2 * H)
        self.convolution = DynamicConvolution(config, size)
        self.out = nn.Linear(H, H)
        self.norm = nn.LayerNorm(H)
        # Differs from the released code: the attention's weights have no dropout.
        attentions = [MultiHead(H, config.heads, width) for width in source_dims]
        self.attentions = cast(list[MultiHead], nn.ModuleList(attentions))
        self.source_norms = nn.ModuleList(nn.LayerNorm(H) for _ in source_dims)
        self.join = nn.Linear(len(source_dims) * H, H)
        self.feed_forward = visualnews.FeedForward(cast(visualnews.Config, config))
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, past: Tensor | None, sources: Sequence[KeysValues]
    ) -> tuple[Tensor, Tensor]:
        value, gate = self.into(self.dropout(x)).chunk(2, -1)
        convolved, past = self.convolution(value * gate.sigmoid(), past)  # after the GLU
        x = self.norm(x + self.dropout(self.out(convolved)))
        reads = []
        for attention, norm, source in zip(
            self.attentions, self.source_norms, sources, strict=True
        ):
            attended, _ = attention(x, source)  # each source in parallel, from the same x
            reads.append(norm(x + self.dropout(attended)))
        return self.feed_forward(self.join(torch.cat(reads, -1))), past


class Adaptive(nn.Module):
    """One table for reading and writing BPE tokens, in bands by frequency (Baevski and Auli 2019).

    The head is a softmax over the commonest band and a class for each other band. For a rarer
    token, P(w) = P(band) P(w | band), so training seldom needs the large softmaxes.
    """

    def __init__(self, hidden: int, words: int) -> None:
        super().__init__()
        self.bands = list(pairwise([0, *CUTOFFS, words]))
        self.table = nn.Embedding(words, hidden)
        nn.init.normal_(self.table.weight, std=hidden**-0.5)
        self.inputs = nn.ModuleList(nn.Linear(hidden, hidden, bias=False) for _ in self.bands)
        self.classes = nn.Linear(hidden, len(CUTOFFS), bias=False)
        self.tails = nn.ModuleList(nn.Linear(hidden, hidden, bias=False) for _ in CUTOFFS)

    def embed(self, ids: Tensor) -> Tensor:
        vectors = self.table(ids) * math.sqrt(self.table.embedding_dim)  # (B, T, H)
        embedded = torch.zeros_like(vectors)
        for (first, end), project in zip(self.bands, self.inputs, strict=True):
            in_band = (first <= ids) & (ids < end)
            embedded = embedded + project(vectors) * in_band[..., None]
        return embedded

    def _head(self, x: Tensor, common: Tensor) -> Tensor:
        return torch.cat([x @ common.T, self.classes(x)], -1).float().log_softmax(-1)

    def _tail(self, x: Tensor, i: int, band: Tensor) -> Tensor:
        return (self.tails[i](x) @ band.T).float().log_softmax(-1)  # log P(w | band)

    def _tables(self) -> Sequence[Tensor]:
        return self.table.weight.split([end - first for first, end in self.bands])

    def log_probabilities(self, x: Tensor) -> Tensor:
        """(N, V), from x (N, H)."""
        common, *rare = self._tables()
        words, classes = self._head(x, common).split([len(common), len(rare)], -1)
        tails = [classes[:, i, None] + self._tail(x, i, band) for i, band in enumerate(rare)]
        return torch.cat([words, *tails], -1)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """-Σ log P(target), with each tail worked out only where the target is in it.
        A target of -100 is ignored, as is usual in PyTorch."""
        common, *rare = self._tables()
        band = torch.stack([targets >= cutoff for cutoff in CUTOFFS]).sum(0)
        sizes = F.one_hot(band, len(self.bands)).sum(0).tolist()  # a step's only wait for the GPU
        in_head = torch.where(band > 0, len(common) + band - 1, targets)  # a rare token's class
        total = F.nll_loss(self._head(x, common), in_head, reduction="sum")
        for i, rows in enumerate(band.argsort().split(sizes)[1:]):
            log_p = self._tail(x[rows], i, rare[i])
            total = total + F.nll_loss(log_p, targets[rows] - CUTOFFS[i], reduction="sum")
        return total


def sinusoids(positions: Tensor, hidden: int) -> Tensor:
    unit = torch.arange(hidden, device=positions.device)
    angles = positions[:, None] * 10_000 ** (-2 * (unit // 2) / hidden)
    return torch.sin(angles + unit % 2 * torch.pi / 2)  # (T, H): sines and cosines in turn


# ---- The model ------------------------------------------------------------------------------

Memory = tuple[tuple[KeysValues, ...], ...]  # for each layer, the article and then the image
Cache = tuple[Tensor, ...]  # each layer's `past`


class Tell(nn.Module):
    def __init__(self, config: Config, fitted: Fitted) -> None:
        super().__init__()
        self.config = config
        self.fitted = fitted
        self.layer_logits = nn.Parameter(torch.zeros(fitted.text_layers))
        self.text_mean = nn.Buffer(torch.zeros(fitted.text_dim))  # `build` may set these two
        self.text_deviation = nn.Buffer(torch.ones(fitted.text_dim))
        self.adaptive = Adaptive(config.hidden, len(fitted.words))
        self.adaptive.table.requires_grad_(not config.copy_init)
        self.dropout = nn.Dropout(config.dropout)
        widths = [fitted.text_dim, fitted.image_dim] if fitted.image_dim else [fitted.text_dim]
        layers = [DecoderLayer(config, 2 ** (i + 2) - 1, widths) for i in range(config.layers)]
        self.layers = cast(list[DecoderLayer], nn.ModuleList(layers))

    def collate(self, corpus: Corpus) -> Collate:
        return Collate(self.config, corpus)

    def encode(self, batch: Batch) -> Memory:
        outputs = batch.outputs
        if outputs is None:
            outputs = roberta.outputs(self.config.roberta, batch.article, batch.article_mask)
        article = (mix_layers(outputs, self.layer_logits) - self.text_mean) / self.text_deviation
        memory = []
        for layer in self.layers:
            sources = [layer.attentions[0].source(article, batch.article_mask[:, None, None])]
            if batch.image is not None:
                sources.append(layer.attentions[1].source(batch.image))
            memory.append(tuple(sources))
        return tuple(memory)

    def decode(
        self, ids: Tensor, memory: Memory, cache: Cache = (), first: int = 0
    ) -> tuple[Tensor, Cache]:
        """ids (B, T) are a whole caption, or go on from the `cache` at position `first`."""
        positions = first + torch.arange(ids.shape[1], device=ids.device)
        x = self.dropout(self.adaptive.embed(ids) + sinusoids(positions, self.config.hidden))
        new_cache = []
        for i, layer in enumerate(self.layers):
            x, past = layer(x, cache[i] if cache else None, memory[i])
            new_cache.append(past)
        return x, tuple(new_cache)  # (B, T, H)

    def forward(self, batch: Batch) -> Tensor:
        """-Σ_t log P(target_t), summed over the batch."""
        x, _ = self.decode(batch.caption[:, :-1], self.encode(batch))
        targets = batch.caption.masked_fill(~batch.caption_mask, -100)[:, 1:]
        return self.adaptive.loss(x.flatten(0, 1), targets.flatten())

    def generate(self, batch: Batch, beam: int = 1) -> list[list[int]]:
        def next_token(t: int, last: Tensor, cache: Cache, memory: Memory) -> tuple[Tensor, Cache]:
            x, cache = self.decode(last[:, None], memory, cache, t)
            log_p = self.adaptive.log_probabilities(x[:, 0])
            log_p[:, [BOS, PAD, UNK, -1]] = -torch.inf  # the last is RoBERTa's <mask>
            return log_p, cache

        start, memory = batch.caption[:, 0], self.encode(batch)
        return beam_search(next_token, start, (), memory, self.config.max_length, beam, end=EOS)


@torch.no_grad()
def predict(
    model: Tell, corpus: Corpus, indices: Indices, decoding: Decoding = Decoding()
) -> list[Caption]:
    model.eval()
    results = []
    for samples, batch in data.eval_batches(model, corpus, indices, decoding.beam):
        with data.autocast(data.device_of(model)):
            generated = model.generate(batch, decoding.beam)
        for index, ids in zip(samples, generated, strict=True):
            text = hub.spell_out(model.config.roberta, ids)
            text = without_loops(text, decoding.no_repeat_ngram, corpus.spelt(index, "article"))
            entities = corpus.entities(index, "article")
            results.append(data.finish([text], [text], entities, corpus.record(index)["caption"]))
    return results


# ---- Training -------------------------------------------------------------------------------


def article_tokens(model: Tell, corpus: Corpus, count: int) -> tuple[Tensor, Tensor]:
    """The BPE tokens (N,) of the first training articles, and RoBERTa's mixed outputs (N, D)."""
    collate = model.collate(corpus)
    articles = [torch.tensor(collate.article(i))[None] for i in corpus.split("train")[:count]]
    mixed = []
    for ids in articles:
        outputs = roberta.outputs(model.config.roberta, ids, torch.ones_like(ids).bool())
        mixed.append(mix_layers(outputs, model.layer_logits.detach()))
    return torch.cat(articles, 1)[0], torch.cat(mixed, 1)[0]


@torch.no_grad()
def initialise_to_copy(model: Tell, corpus: Corpus) -> None:
    """Start as a model that writes whichever BPE token of the article it attends to.

    Training then only has to teach it where to look, and that carries over to names it never saw.
    """
    H = model.config.hidden
    D = model.fitted.text_dim
    if H > D:
        raise UserError(f"--copy-init needs a --hidden of at most {D}, RoBERTa's width. Lower it.")
    # The table is RoBERTa's own, cut down to its first H principal components.
    embeddings = roberta.embeddings(model.config.roberta)  # (V, D)
    components = torch.linalg.svd(embeddings - embeddings.mean(0), full_matrices=False).U
    table = F.normalize(components[:, :H])  # (V, H), each row of length 1
    model.adaptive.table.weight.copy_(table)
    for projection in (*model.adaptive.inputs, *model.adaptive.tails):
        nn.init.eye_(projection.weight)

    # Ridge regression finds the W that turns RoBERTa's output for a token into its embedding.
    ids, mixed = article_tokens(model, corpus, 300)
    x = (mixed - model.text_mean) / model.text_deviation  # (N, D)
    y = math.sqrt(H) * table[ids]  # (N, H)
    W = torch.linalg.solve(x.T @ x + 0.01 * len(x) * torch.eye(D), x.T @ y)  # (D, H)
    for layer in model.layers:
        attention = layer.attentions[0]  # over the article
        attention.value.weight.copy_(W.T)
        attention.out.weight.copy_(2 * torch.eye(H))  # so that the copy outweighs the residual
        nn.init.eye_(layer.join.weight)


def build(config: Config, corpus: Corpus) -> Tell:
    roberta.check(config.roberta, config.article_length)
    model = Tell(config, describe(config, corpus.parts["image_dim"] if config.image else 0))
    # Differs from the paper, if set: a few of RoBERTa's channels are many times larger than the
    # rest. On little data the model then memorises captions before it learns to read the article.
    if config.standardise:
        _, mixed = article_tokens(model, corpus, 64)
        model.text_mean.copy_(mixed.mean(0))
        model.text_deviation.copy_(mixed.std(0) + 1e-6)
    # Differs from the paper, if set: it learns its table from 400,000 captions. From 10,000 most
    # BPE tokens are never seen, and the model cannot write them.
    if config.copy_init:
        initialise_to_copy(model, corpus)
    return training.made_from(model, corpus)


def learning_rate(config: Config, step: int, steps: int) -> float:
    """Linear warm-up over the first 5% of the steps, then linear decay to 0."""
    rise = (step + 1) / max(1, config.warmup_share * steps)
    fall = (1 - step / steps) / (1 - config.warmup_share)
    return config.learning_rate * min(1, rise, fall)


def train(model: Tell, corpus: Corpus, run: training.Run) -> None:
    config = model.config
    used = np.concatenate([corpus.split(name) for name in data.SPLITS])  # after --train-size
    own = used[rank() :: world_size()]
    roberta.fill_cache(config.roberta, map(model.collate(corpus).article, own), run.device)
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.98), eps=1e-6, weight_decay=1e-5, fused=True
    )
    network = run.start(optimizer)
    for _ in run.epochs():
        for batch in run.batches():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, run.step, run.total_steps)
            with data.autocast(run.device):
                loss = run.record(network(batch)) / len(batch.caption)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), config.clip)
            optimizer.step()
            optimizer.zero_grad()
        cider = run.validate(predict(model, corpus, run.validation, run.decoding))
        if cider >= run.best_cider:
            run.save_best()


# ---- The commands ---------------------------------------------------------------------------


def input_texts(model: Tell, corpus: Corpus, indices: Indices) -> list[str]:
    """For `eval --errors`: the opening of each article, as far as the model reads it."""
    articles = map(model.collate(corpus).article, indices)
    return [hub.spell_out(model.config.roberta, ids[1:-1].tolist()) for ids in articles]


CAPTIONER = training.Captioner(
    name="tell",
    description=__doc__,
    presets=PRESETS,
    decoding=Decoding(),
    paper_decoding=dict(beam=1, no_repeat_ngram=0),
    init_keeps=("roberta", "heads", "standardise", "copy_init"),
    build=build,
    restore=lambda config, fitted: Tell(config, Fitted(**fitted)),
    train=train,
    predict=predict,
    reads_headline=lambda _: True,
    reads=input_texts,
    also_uses=(visualnews.__file__, roberta.__file__, hub.__file__),
)
learn = CAPTIONER.learn
load = CAPTIONER.load
evaluate = CAPTIONER.evaluate
caption = CAPTIONER.caption
main = CAPTIONER.main
