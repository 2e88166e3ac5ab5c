"""Beyond the papers: the Visual News model, with a switch for each of a few further ideas.

With ten thousand captions there is little to learn about the world, and much about what to copy.
So these ideas make copying easy, tell the model which words matter, and keep what it copies in
whole clauses. docs/results.md has its scores. Shapes are those of visualnews.py, with S = L + M
places to copy from and R captions being written.

    python -m experiments.plus train --data news.jsonl --preset small
    python -m experiments.plus eval --split val --no-block-repeats
    python -m experiments.plus caption --article story.txt --headline "Pier opens at last"
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import metrics
import visualnews
from data import BOS, EOS, FIRST_TAG, FIRST_WORD, PAD, UNK, Vocabulary
from support import cli, speed
from support.beam import beam_search, select
from support.console import UserError, run_command
from support.english import CLAUSE_OPENERS, FUNCTION_WORDS
from support.options import option
from support.prepared import TOKEN, Corpus, Text
from support.reports import Caption
from support.runs import Run
from visualnews import Decoded, Memory


@dataclass(frozen=True)
class Config(visualnews.Config):
    copy_unknown: bool = option(True, "copy words outside the vocabulary (See et al. 2017)")
    facts: bool = option(True, "embed each token's entity type, frequency and sentence")
    continuation: bool = option(True, "favour the token after the one just written")
    glove: bool = option(True, "add one projection of GloVe to the embeddings and the output")
    headline: bool = option(True, "read the headline before the article")
    splice_cost: float = option(25.0, "log-probability lost for leaving the article's text", low=0)
    self_critical: float = option(50.0, "weight of the reward for CIDEr; 0 has none", low=0)
    self_critical_after: int = option(20, "epochs before the reward starts", low=0)
    samples: int = option(4, "captions drawn for each reward", low=2)
    temperature: float = option(0.5, "at which they are drawn", low=0.01)
    drawn_cost: float = option(0.16, "share of the splice cost that they pay", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.pointer:
            raise UserError("These ideas all work through the pointer. Drop --no-pointer.")
        if self.max_length < 2:
            raise UserError("Here --max-length counts the caption's end too. Give 2 or more.")


_DEMO = Config(**asdict(visualnews.PRESETS["demo"]))
PRESETS = {
    "demo": replace(_DEMO, splice_cost=0.0, hold_switches=4, epochs=6, self_critical_after=5),
    "small": Config(
        hidden=96, heads=2, feed_forward=192, decoder_layers=1, article_length=110,
        entity_length=30, max_length=32, max_words=2000, batch_size=32, learning_rate=0.003,
        warmup=100, decay=0.5, decay_after=2, epochs=6, self_critical_after=5,
    ),
    "paper": Config(),
}  # fmt: skip


@dataclass(frozen=True)
class Decoding(visualnews.Decoding):
    beam: int = option(3, "beam width; 1 is greedy", high=1000)
    block_repeats: bool = option(True, "write no content word, and no pair of words, twice")
    splice_share: float = option(1.0, "share of the run's splice cost to pay", low=0)
    length_penalty: float = option(1.0, "a beam ranks by log P / length to this power", low=0)


class Fitted(NamedTuple):
    words: list[str]
    image_dim: int
    word_vectors: Tensor  # (W, D)


def fit(config: Config, corpus: Corpus) -> Fitted:
    if config.copy_unknown:  # the articles' words can be copied, so only the captions' are needed
        counts = data.count_words(corpus, "caption")
        words = data.common_words(corpus.lexicon, counts, config.min_count, config.max_words)
    else:
        words = visualnews.fit(config, corpus).words
    words += ["."] * ("." not in words)  # to end a passage with
    image_dim = corpus.parts["image_dim"] if config.image else 0
    return Fitted(words, image_dim, data.word_vectors(words, corpus))


class Batch(NamedTuple):
    image: Tensor | None
    article: Tensor  # (B, L). Id W + k is the sample's k-th unknown word.
    entities: Tensor  # (B, M)
    caption: Tensor  # (B, T + 1)
    facts: Tensor  # (B, S, 6): for each place, rows of one table of embeddings
    vectors: Tensor  # (B, S, D): GloVe, which knows most words that the vocabulary lacks
    breaks: Tensor  # (B, L + 1): 2 before a sentence or at the end, 1 where one could be cut
    spellings: list[list[str]]  # each sample's unknown words
    references: list[str]


_FACTS = np.cumsum([0, 2 * (len(data.TAGS) + 1), 6, 2, 8, 2, 2])  # where each kind's rows start


class Collate(data.TextCollate):
    def __init__(self, config: Config, vocabulary: Vocabulary, corpus: Corpus) -> None:
        super().__init__(config, vocabulary, corpus)
        self.capital = np.array([word[0].isupper() for word in corpus.lexicon])
        kinds = CLAUSE_OPENERS, FUNCTION_WORDS | {*".?!,;:-–—|"}, {*"'\"‘’“”()"}, {*".?!"}
        self._opener, self._loose, self._quote, self._final = (
            np.array([word in kind for word in corpus.lexicon]) for kind in kinds
        )
        stops = [(corpus.lexicon.index("."), 0, 0, 0, 1)] if "." in corpus.lexicon else []
        self._stop = np.array(stops, TOKEN)

    def _breaks(self, text: Text) -> np.ndarray:
        """A cut comes before a clause, after four tokens that end in a content word, and neither
        inside a name nor inside a quotation that this sentence opened."""
        word, places = text["word"], np.arange(len(text))
        start = np.maximum.accumulate(places * text["sentence"])
        last_mark = np.maximum(start, np.maximum.accumulate(places * self._quote[word]))
        quoted = (self._quote[word] & ~text["space"] & np.roll(text["space"], 1))[last_mark]
        cut = self._opener[word] & ~np.roll(self._loose[word] | quoted, 1) & (places >= start + 4)
        cut &= text["entity"] | (text["tag"] == 0)
        return np.append(np.where(text["sentence"], 2, cut), 2)

    def _read(self, index: int) -> tuple[Any, ...]:
        """A sample's three texts as ids, its unknown words, and what is known of its sources."""
        config, caption = self.config, self.corpus.text(index, "caption")
        title = self.corpus.text(index, "headline")[: config.article_length // 2 * config.headline]
        if len(title) and not self._final[title["word"][-2:]].any():  # or a copy would run on
            title = np.concatenate([title, self._stop])
        text = np.concatenate([title, self.corpus.text(index, "article")])
        word, places = text["word"], np.arange(len(text))
        ids, target = self.table[word], self.table[caption["word"]]
        if not config.copy_unknown:
            ids, target = self.ids(text), self.ids(caption)
        opening, names = places[: config.article_length], data.entity_set(text, places)
        sources = opening[ids[opening] != PAD], names[ids[names] != PAD][: config.entity_length]
        unknown = np.unique(word[np.hstack(sources[: 1 + config.entity_guide])])
        unknown = unknown[(self.table[unknown] == UNK) & config.copy_unknown]
        for row, words in ((ids, word), (target, caption["word"])):
            found = np.isin(words, unknown)
            row[found] = len(self.vocabulary) + np.searchsorted(unknown, words[found])
        _, which, counts = np.unique(word, return_inverse=True, return_counts=True)
        sentence = np.cumsum(text["sentence"] & (places >= len(title)))  # 0 in the headline
        facts = np.stack([
            2 * text["tag"] + text["entity"], np.digitize(counts[which], [2, 3, 4, 6, 9]),
            np.isin(word, np.intersect1d(title["word"], word[len(title) :])), sentence.clip(max=7),
            text["sentence"], self.capital[word],
        ], 1) + _FACTS[:-1]  # fmt: skip
        target = np.hstack([BOS, target[target != PAD][: config.max_length], EOS])
        texts, vectors = [ids[s] for s in sources], [self.corpus.vectors[word[s]] for s in sources]
        texts += [target, self._breaks(text)[np.append(sources[0], len(opening))]]
        return texts, unknown, [facts[s] for s in sources], vectors

    def words(self, index: int, ids: Sequence[int]) -> list[str]:
        return _spell(ids, self.vocabulary, [self.corpus.lexicon[w] for w in self._read(index)[1]])

    def __call__(self, indices: np.ndarray) -> Any:
        texts, unknown, facts, vectors = zip(*map(self._read, indices), strict=True)
        article, entities, caption, breaks = map(data.pad, zip(*texts, strict=True))
        spellings = [[self.corpus.lexicon[word] for word in words] for words in unknown]
        about = (torch.cat([*map(data.pad, zip(*x, strict=True))], 1) for x in (facts, vectors))
        rest = *about, breaks, spellings, self.corpus.captions(indices)
        return Batch(None, article, entities, caption, *rest)  # type: ignore[arg-type]


def _spell(ids: Sequence[int], vocabulary: Vocabulary, unknown: list[str]) -> list[str]:
    W = len(vocabulary)
    return [vocabulary.tokens[i] if i < W else unknown[i - W] for i in ids]


def copy_clues(same: Tensor) -> Tensor:
    """From same (B, T, S), true where word t stands at place s, four clues (B, T, S, 4): whether
    the place follows the last word, the last two and the last three, and is already written."""
    one = F.pad(same, (1, -1))
    two = one & F.pad(one, (1, -1, 1, -1))
    three = one & F.pad(two, (1, -1, 1, -1))
    return torch.stack([one, two, three, same.cumsum(1) > 0], -1)


def block_repeats(log_p: Tensor, words: Tensor, may_repeat: Tensor) -> Tensor:
    """Forbid each content word among `words` (R, t), and whatever followed the last one before."""
    blocked = ~may_repeat[words.clamp(max=len(may_repeat) - 1)] | (words >= len(may_repeat))
    blocked[:, 1:] |= words[:, :-1] == words[:, -1:]
    return log_p.scatter(1, words * blocked, -torch.inf)  # the others land on PAD, never written


def splices(ahead: Tensor, ids: Tensor, breaks: Tensor, stop: int, W: int) -> tuple[Tensor, Tensor]:
    """How badly each next word (R, W) would break the passage that is being copied, and the places
    that would not. `ahead` has the places at which it goes on. All are shaped as `breaks` is."""
    reached = (breaks * ahead).amax(1, keepdim=True)
    free = ahead | (reached == 2) & (breaks == 2)  # after one sentence, any other may start
    count = torch.ones(len(ids), W, device=ids.device)
    # Ending in mid-clause reads worst: a full stop belongs at a cut, and EOS after a sentence.
    count[:, stop], count[:, EOS] = 2.5 * (reached[:, 0] != 1), 2.5 * (reached[:, 0] != 2)
    return count.scatter(1, ids * free, 0), free


def follow_passage(word: Tensor, ids: Tensor, breaks: Tensor, stop: int, free: Tensor) -> Tensor:
    """The places after `word` (R, 1): in the passage if it kept to it, else wherever it stands.
    At the start, and after a full stop that cut a passage short, those of every sentence."""
    same = ids == word
    left = ~(same & free).any(1, keepdim=True)
    anew = left & ((word == stop) | (word == BOS))
    return torch.where(anew, breaks == 2, F.pad(same & (free | left), (1, -1)))


class Plus(visualnews.VisualNews):
    needs_vectors = True
    config: Config
    word_vectors: Tensor
    may_repeat: Tensor

    def __init__(self, config: Config, fitted: Any) -> None:
        super().__init__(config, fitted)
        H, D = config.hidden, fitted.word_vectors.shape[1]
        self.decoding = Decoding()
        self.history: list[Any] = []  # `train` sets these two
        self.rarity: metrics.Idf | None = None
        self.glove = nn.Linear(D, H, bias=False) if config.glove else None
        self.facts = nn.EmbeddingBag(int(_FACTS[-1]), H, mode="mean") if config.facts else None
        self.read_back = nn.Linear(H, H, bias=False) if config.copy_unknown else None
        self.clue_weights = nn.ModuleList(nn.Linear(H, 4) for _ in range(2 * config.continuation))
        plain = [w.lower() in FUNCTION_WORDS or not w[0].isalnum() for w in fitted.words]
        self.register_buffer("may_repeat", torch.tensor([False] * FIRST_WORD + plain), False)
        self.register_buffer("word_vectors", fitted.word_vectors, False)

    def collate(self, corpus: Corpus) -> Collate:
        return Collate(self.config, self.vocabulary, corpus)

    def _known(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids >= len(self.vocabulary), UNK)

    def _encode(self, batch: Any) -> tuple[Memory, Tensor]:
        """The paper's memory, and the encoded places (B, S, H)."""
        texts = (batch.article, batch.entities)[: 1 + self.config.entity_guide]
        sizes, embedding = [text.shape[1] for text in texts], self.encoder.embedding
        facts, vectors = batch.facts[:, : sum(sizes)], batch.vectors[:, : sum(sizes)]
        w, positions = (
            embedding.word(self._known(torch.cat(texts, 1))),
            embedding.positions(max(sizes)),
        )
        if self.facts:
            w = w + self.facts(facts.flatten(0, 1)).view_as(w)
        if self.glove:
            w = w + self.glove(vectors)
        embedded = [embedding.dropout(x + positions[: x.shape[1]]) for x in w.split(sizes, 1)]
        encoded = self.encoder.read(embedded, texts, batch.image)
        return self.remember(batch, encoded), torch.cat(encoded, 1)

    def _shared(self, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """The decoder's word table, positions and output weights: the same at every step."""
        tied = self.glove(self.word_vectors) if self.glove else 0
        table, output = self.embedding.word.weight + tied, self.output.weight + tied / 4
        return table, self.embedding.positions(length), output

    def _advance(
        self, words: Tensor, memory: tuple[Memory, Tensor], shared: Any, cache: Any = ()
    ) -> tuple[Decoded, Tensor]:
        """Decode along `words` (B, t), or with a cache only the last. Both texts come back as one
        source: `switches` (B, T, 2) and `weights[0]` (B, T, S), with its ids (B, S)."""
        (paper, encoded), (table, positions, _) = memory, shared
        ids, new = torch.cat(paper.tokens, 1), slice(-1 if cache else 0, None)
        same = words[:, :, None] == ids[:, None]
        x = F.embedding(self._known(words[:, new]), table) + positions[: words.shape[1]][new]
        if self.read_back:  # an unknown word has no embedding, so read it where it stands
            x = x + self.read_back(F.normalize(same[:, new].to(encoded.dtype), 1, -1) @ encoded)
        out = self.decode(self.embedding.dropout(x), paper, cache)
        assert out.switches is not None
        shares = out.switches.exp().split(1, -1)
        copy = torch.cat([p * a for p, a in zip(shares[1:], out.weights, strict=False)], -1)
        if self.clue_weights:  # a place's share is multiplied by exp(clues · learnt weights)
            by_step, by_place = self.clue_weights[0](out.x), self.clue_weights[1](encoded)
            each = same.split([text.shape[1] for text in paper.tokens], -1)
            clues = torch.cat([copy_clues(one)[:, new] for one in each], 2)
            bias = (clues * (by_step[:, :, None] + by_place[:, None])).sum(-1)
            copy = copy * bias.float().clamp(-15, 15).exp()
        total = shares[0] + copy.sum(-1, keepdim=True)
        switches = F.pad(out.switches[..., :1], (0, 1)) - total.log()
        return out._replace(switches=switches, weights=[copy]), ids

    def log_likelihoods(self, captions: Tensor, memory: tuple[Memory, Tensor]) -> Tensor:
        """log P* (B,) of each whole caption."""
        shared, target = self._shared(captions.shape[1]), captions[:, 1:].flatten()
        out, ids = self._advance(captions[:, :-1], memory, shared)
        assert out.switches is not None
        x, bias = out.x.flatten(0, 1), self.output.bias
        log_p = speed.log_probability(x, shared[2], bias, self._known(target))
        log_p = log_p.masked_fill(target >= len(self.vocabulary), -1e4)  # it can only be copied
        copy, ids = out.weights[0].flatten(0, 1), ids.repeat_interleave(out.x.shape[1], 0)
        log_p = visualnews.mixture_at(target, log_p, out.switches.flatten(0, 1), [copy], [ids])
        return (log_p * (target != PAD)).view(len(captions), -1).sum(1)

    def _search(self, memory: Any, breaks: Tensor, beam: int, temperature: float = 0) -> Any:
        config, how, shared = self.config, self.decoding, self._shared(self.config.max_length)
        cost = config.splice_cost * (config.drawn_cost if temperature else how.splice_share)
        stop = int(self.vocabulary.encode(["."])[0])

        def step(t: int, word: Tensor, state: Any, given: Any) -> tuple[Tensor, Any]:
            (words, cache, free), (memory, breaks) = state, given
            words = torch.cat([words, word[:, None]], 1)
            article = F.pad(memory[0].tokens[0], (0, 1))  # with a place for its end
            out, ids = self._advance(words, memory, shared, cache)
            assert out.switches is not None
            log_p = F.linear(out.x[:, -1], shared[2], self.output.bias).float().log_softmax(-1)
            log_p = F.pad(log_p, (0, ids.shape[1]), value=-torch.inf)  # room for unknown words
            log_p = visualnews.mixture(log_p, out.switches[:, -1], [out.weights[0][:, -1]], [ids])
            log_p[:, [PAD, BOS, UNK]] = -torch.inf
            if config.copy_unknown or not config.entity_tags:
                log_p[:, FIRST_TAG:FIRST_WORD] = -torch.inf
            ahead = follow_passage(word[:, None], article, breaks, stop, free)
            count, free = splices(ahead, article, breaks, stop, log_p.shape[1])
            if how.block_repeats:  # but the passage that is being copied may repeat itself
                spared = article * (ahead & (breaks < 2) & (cost > 0))
                blocked = block_repeats(log_p, words, self.may_repeat)
                log_p = blocked.scatter(1, spared, log_p.gather(1, spared))
            if t == config.max_length - 1:
                log_p[:, EOS + 1 :] = -torch.inf  # so that running out of room pays for its ending
            count[:, EOS] += 5 * (t == 0)  # anything rather than no caption
            log_p = log_p - cost * count
            if temperature:  # draw one of the 20 likeliest, and leave the search no other choice
                top, choices = log_p.topk(20)
                drawn = choices.gather(1, (top / temperature).softmax(-1).multinomial(1))
                log_p = torch.full_like(log_p, -torch.inf).scatter_(1, drawn, 0)
            return log_p, (words, out.cache, free)

        start = torch.full_like(breaks[:, 0], BOS)
        state = start[:, None][:, :0], (), breaks == 2
        limits: Any = dict(max_length=config.max_length, length_penalty=how.length_penalty)
        return beam_search(step, start, state, (memory, breaks), end=EOS, beam=beam, **limits)

    def generate(self, batch: Any, beam: int = 1) -> list[list[int]]:
        return self._search(self._encode(batch), batch.breaks, beam)

    def rewards(self, batch: Batch, drawn: list[list[int]]) -> Tensor:
        """(B, samples): CIDEr with the training split's idf, or 0 for a caption that ran out."""
        K, pairs = self.config.samples, []
        for i, ids in enumerate(drawn):
            text = data.detokenize(_spell(ids, self.vocabulary, batch.spellings[i // K]))
            written = metrics.sentence(text if len(ids) < self.config.max_length - 1 else "")
            pairs.append((written, [metrics.sentence(batch.references[i // K])]))
        return torch.tensor(metrics.cider_each(pairs, rarity=self.rarity)).view(-1, K)

    def forward(self, batch: Any) -> Tensor:
        """Eq. 19 and, after `self_critical_after` epochs, -(r - mean r) log P* of drawn captions
        (Rennie et al. 2017). Unlike theirs, the baseline is the draws' mean, and the draws are not
        from P* itself but sharpened and steered by `_search`, which biases the gradient."""
        config, memory = self.config, self._encode(batch)
        loss = -self.log_likelihoods(batch.caption, memory).sum()
        if not config.self_critical or len(self.history) < config.self_critical_after:
            return loss
        rows = torch.arange(len(batch.caption), device=loss.device)
        memory, breaks = select((memory, batch.breaks), rows.repeat_interleave(config.samples))
        training = self.training
        with torch.no_grad():
            drawn = self.eval()._search(memory, breaks, 1, config.temperature)
        if self.embedding.lstm:  # no dropout yet, but cuDNN takes no gradient in eval mode
            self.embedding.lstm.train()
        reward = self.rewards(batch, drawn).to(loss.device)
        # An EOS that was forced counts too: it was not drawn, but leaving it out scores worse.
        captions = data.pad([np.array([BOS, *ids, EOS]) for ids in drawn]).to(loss.device)
        gain = (reward - reward.mean(1, keepdim=True)).flatten() / config.samples
        likelihoods = self.log_likelihoods(captions, memory)
        self.train(training)
        return loss - config.self_critical * gain @ likelihoods


def predict(
    model: Plus, corpus: Corpus, indices: np.ndarray, decoding: Decoding = Decoding()
) -> list[Caption]:
    model.decoding = decoding
    return visualnews.predict(model, corpus, indices, decoding)


def train(model: Plus, corpus: Corpus, run: Run) -> None:
    model.history = run.history
    if model.config.self_critical and model.config.self_critical_after < model.config.epochs:
        some = corpus.split("train")[:50_000]  # enough to tell what is rare
        references = [[metrics.sentence(text)] for text in corpus.captions(some)]
        model.rarity = metrics.inverse_document_frequency(references)
    visualnews.train(model, corpus, run, model.decoding)


METHOD = visualnews.METHOD._replace(
    name="plus", description=__doc__ or "", presets=PRESETS, decoding=Decoding(), fit=fit,
    fitted=Fitted, model=Plus, train=train, predict=predict, explain=None,
)  # fmt: skip
load, caption = METHOD.load, METHOD.caption
main = partial(cli.main, METHOD, prog="python -m experiments.plus")

if __name__ == "__main__":
    run_command(main)
