"""Beyond the papers: the Visual News model, with a switch for each of a few further ideas.

With ten thousand captions there is little to learn about the world, and much about what to copy.
So these ideas make copying easy, tell the model which words matter, and keep what it copies in
whole clauses. Shapes are as in visualnews.py, with S = L + M places to copy from and R captions.

CIDEr rewards names that are spliced together anyhow, and a model that is paid in CIDEr learns to
write them. The splice cost keeps captions readable. It is free to start at any sentence, to go on
copying, and to stop at the sentence's end or before a clause (closest/passages.py). Any other word
pays the cost. The demo preset has no cost, as its captions are not passages of its articles.

    python -m experiments.plus train --data news.jsonl --preset small
    python -m experiments.plus eval --split val --no-block-repeats
    python -m experiments.plus caption --article story.txt --headline "Pier opens at last"
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import metrics
import training
import visualnews
from data import BOS, EOS, FIRST_TAG, FIRST_WORD, PAD, UNK, Caption, Corpus, Entity, Indices, Text
from experiments import closest
from experiments.closest import matching
from experiments.closest.candidates import Clues
from experiments.closest.passages import (
    Breaks,
    block_repeats,
    first_two_sentences,
    follow_passage,
    splices,
    whole_sentences,
)
from experiments.plus import reranking
from metrics import FUNCTION_WORDS
from support.base.aliases import Argv, Fields, Numbers
from support.base.messages import UserError
from support.decoding import repeats
from support.decoding.beam import beam_search, select
from training import option
from visualnews import Cache, Decoded, Memory, safe_log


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
    _: KW_ONLY
    photo_match: bool = option(
        False, "read first, and start with, the sentence that `closest` chooses by the photo"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.pointer:
            raise UserError("These ideas all work through the pointer. Drop --no-pointer.")
        if self.headline_length or self.glove_init:
            raise UserError("--headline-length and --glove-init are for Visual News. Drop them.")
        if self.max_length < 2:
            raise UserError("Here --max-length counts the caption's end too. Give 2 or more.")


_DEMO = Config(**asdict(visualnews.PRESETS["demo"]))
PRESETS = {
    "demo": replace(_DEMO, splice_cost=0.0, hold_switches=4, epochs=6, self_critical_after=5),
    "small": Config(
        hidden=96,
        heads=2,
        feed_forward=192,
        decoder_layers=1,
        article_length=110,
        entity_length=30,
        max_length=32,
        max_words=2000,
        batch_size=32,
        learning_rate=0.003,
        warmup=100,
        decay=0.5,
        decay_after=2,
        epochs=6,
        self_critical_after=5,
        photo_match=True,
    ),
    "paper": Config(),
}
PRESETS["medium"] = PRESETS["small"]  # it has no settings of its own for a larger corpus


@dataclass(frozen=True)
class Decoding(visualnews.Decoding):
    beam: int = option(3, "beam width; 1 is greedy", high=1000)
    block_repeats: bool = option(True, "write no content word, and no pair of words, twice")
    splice_share: float = option(1.0, "share of the run's splice cost to pay", low=0)
    length_penalty: float = option(1.0, "a beam ranks by log P / length to this power", low=0)
    _: KW_ONLY
    no_repeat_ngram: int = option(3, "write no N words in a row twice, even in a passage", low=0)
    rerank: float = option(20.0, "with a photo match, weight of a caption's expected CIDEr", low=0)
    # These three are for Visual News alone, so they are no flags here.
    copy_bias: ClassVar[float] = 0.0  # type: ignore[misc]
    temperature: ClassVar[float] = 0.0  # type: ignore[misc]
    name_bigrams: ClassVar[bool] = False  # type: ignore[misc]


class Fitted(NamedTuple):
    words: list[str]
    image_dim: int
    word_vectors: Tensor  # (W, D)
    chooser: Fields | None = None  # a `closest` model, stored, with photos and `photo_match`
    lengths: list[float] | None = None  # of captions, for reranking with that model


def fit(config: Config, corpus: Corpus) -> Fitted:
    if config.copy_unknown:  # the articles' words can be copied, so only the captions' are needed
        counts = data.count_words(corpus, "caption")
        words = data.common_words(corpus.lexicon, counts, config.min_count, config.max_words)
    else:
        words = visualnews.fit(config, corpus).words
    if "." not in words:
        words.append(".")  # to end a passage with
    image_dim = corpus.parts["image_dim"] if config.image else 0
    fitted = Fitted(words, image_dim, data.word_vectors(words, corpus))
    if not config.photo_match or not image_dim:
        return fitted
    chooser = closest.build(closest.Config(), corpus)
    closest.learn(chooser, corpus, corpus.split("train"))
    stored = {"fitted": chooser.fitted._asdict(), "weights": chooser.state_dict()}
    return fitted._replace(chooser=stored, lengths=reranking.caption_lengths(corpus))


class Batch(NamedTuple):
    image: Tensor | None
    article: Tensor  # (B, L). Id W + k is the sample's k-th unknown word.
    entities: Tensor  # (B, M)
    caption: Tensor  # (B, T + 1)
    facts: Tensor  # (B, S, 6 or 8): for each place, rows of one table of embeddings
    vectors: Tensor  # (B, S, D): GloVe, which knows most words that the vocabulary lacks
    breaks: Tensor  # (B, L + 1): 2 before a sentence or at the end, 1 where one could be cut
    spellings: list[list[str]]  # each sample's unknown words
    references: list[str]
    expected: Sequence[reranking.Expected] = ()  # for each sample, if captions are reranked


_FACTS = np.cumsum([0, 2 * (len(data.TAGS) + 1), 6, 2, 8, 2, 2])  # where each kind's rows start
_COSINES = [-0.05, 0.03, 0.1, 0.17, 0.25]  # bounds of the rows for a cosine with the photo


class _Sample(NamedTuple):
    """One row of a Batch, whose facts and vectors are still apart for the two texts."""

    article: np.ndarray
    entities: np.ndarray
    caption: np.ndarray
    breaks: np.ndarray
    article_facts: np.ndarray
    entity_facts: np.ndarray
    article_vectors: np.ndarray
    entity_vectors: np.ndarray


class Collate(visualnews.Collate):
    config: Config

    def __init__(
        self,
        config: Config,
        vocabulary: data.Vocabulary,
        corpus: Corpus,
        chooser: closest.Closest | None = None,
        caption_lengths: list[float] | None = None,
    ) -> None:
        super().__init__(config, vocabulary, corpus)
        self._chooser = chooser
        self._caption_lengths = caption_lengths
        self._candidates = chooser.candidates(corpus) if chooser else None
        self._chosen: dict[int, tuple[Text, np.ndarray]] = {}
        self.capital = np.array([word[0].isupper() for word in corpus.lexicon])
        self._final = np.array([word in (".", "?", "!") for word in corpus.lexicon])
        self._breaks = Breaks(corpus.lexicon)
        stops = [(corpus.lexicon.index("."), 0, 0, 0, 1)] if "." in corpus.lexicon else []
        self._stop = np.array(stops, data.TOKEN)

    def _headline(self, index: int) -> Text:
        room = self.config.article_length // 2 if self.config.headline else 0
        title = self.corpus.text(index, "headline")[:room]
        if len(title) and not self._final[title["word"][-2:]].any():  # or a copy would run on
            return np.concatenate([title, self._stop])
        return title

    def _seen(self, index: int) -> matching.Seen:
        assert self._chooser
        if index in self._chooser.held_out:
            return self._chooser.held_out[index]
        return self._chooser.see(self.corpus, np.array([index]))[0]

    def _expected(self, indices: Indices) -> list[reranking.Expected]:
        if not self._candidates or not self._caption_lengths:
            return []
        return [
            reranking.expect(self._candidates, index, self._seen(index), self._caption_lengths)
            for index in indices
        ]

    @torch.no_grad()
    def _choose(self, index: int) -> tuple[Text, np.ndarray]:
        """The article with its best sentences first, and for each token two cosines with the photo:
        its sentence's and its own."""
        assert self._chooser and self._candidates
        seen = self._seen(index)
        sentences = whole_sentences(self.corpus.text(index, "article"), self.corpus.lexicon)
        clues = self._candidates(index, seen)[1][-len(sentences) :]  # without the headline's
        order = self._chooser(clues).argsort(descending=True, stable=True).tolist()
        text = np.concatenate([sentences[i] for i in order])
        lengths = [len(sentences[i]) for i in order]
        by_sentence = np.repeat(clues[order, Clues._fields.index("photo")].numpy(), lengths)
        by_word = self._candidates.salience.directions[text["word"].tolist()] @ seen.meaning
        return text, np.stack([by_sentence, by_word.numpy()], 1)

    def _article(self, index: int) -> tuple[Text, np.ndarray]:
        """As it is read, and with what the photo says of each token, if anything."""
        if not self._candidates:
            text = self.corpus.text(index, "article")
            return text, np.zeros((len(text), 0))
        if index in self._chosen:
            return self._chosen[index]
        chosen = self._choose(index)
        if len(self._chosen) < 10_000:
            self._chosen[index] = chosen
        return chosen

    def with_headline(self, index: int) -> Text:
        return np.concatenate([self._headline(index), self._article(index)[0]])

    def ids(self, text: Text) -> np.ndarray:
        """A name that can be copied word by word needs no tag."""
        return self.table[text["word"]] if self.config.copy_unknown else super().ids(text)

    def _facts(self, text: Text, title: int) -> np.ndarray:
        """Six for each token of a text whose first `title` tokens are the headline."""
        word = text["word"]
        _, which, counts = np.unique(word, return_inverse=True, return_counts=True)
        sentence = np.cumsum(text["sentence"] & (np.arange(len(text)) >= title))  # the headline: 0
        facts = [
            2 * text["tag"] + text["entity"],
            np.digitize(counts[which], [2, 3, 4, 6, 9]),
            np.isin(word, np.intersect1d(word[:title], word[title:])),
            sentence.clip(max=7),
            text["sentence"],
            self.capital[word],
        ]
        return np.stack(facts, 1) + _FACTS[:-1]

    def _read(self, index: int) -> tuple[_Sample, list[str]]:
        """A sample, and its unknown words."""
        config = self.config
        title = self._headline(index)
        article, cosines = self._article(index)
        text = np.concatenate([title, article])
        caption = self.corpus.text(index, "caption")
        word = text["word"]
        ids = self.ids(text)
        target = self.ids(caption)
        opening, names = self.places(text, ids)
        unknown = np.unique(word[np.append(opening, names) if config.entity_guide else opening])
        unknown = unknown[(self.table[unknown] == UNK) & config.copy_unknown]
        for row, words in ((ids, word), (target, caption["word"])):
            found = np.isin(words, unknown)
            row[found] = len(self.vocabulary) + np.searchsorted(unknown, words[found])
        rows = np.digitize(np.pad(cosines, ((len(title), 0), (0, 0))), _COSINES)
        rows += _FACTS[-1] + (len(_COSINES) + 1) * np.arange(rows.shape[1])
        facts = np.hstack([self._facts(text, len(title)), rows])
        sample = _Sample(
            article=ids[opening],
            entities=ids[names],
            caption=np.hstack([BOS, target[target != PAD][: config.max_length], EOS]),
            breaks=self._breaks(text)[np.append(opening, min(len(text), config.article_length))],
            article_facts=facts[opening],
            entity_facts=facts[names],
            article_vectors=self.corpus.vectors[word[opening]],
            entity_vectors=self.corpus.vectors[word[names]],
        )
        return sample, [self.corpus.lexicon[number] for number in unknown]

    def words_and_entities(self, index: int, ids: Sequence[int]) -> tuple[list[str], list[Entity]]:
        _, unknown = self._read(index)
        return _spell(ids, self.vocabulary, unknown), self.corpus.entities(index, "article")

    def __call__(self, indices: Indices) -> Batch:  # type: ignore[override]
        samples, spellings = zip(*map(self._read, indices), strict=True)
        article, entities, caption, breaks, *about = map(data.pad, zip(*samples, strict=True))
        return Batch(
            image=None,
            article=article,
            entities=entities,
            caption=caption,
            facts=torch.cat(about[:2], 1),
            vectors=torch.cat(about[2:], 1),
            breaks=breaks,
            spellings=list(spellings),
            references=self.corpus.captions(indices),
            expected=self._expected(indices),
        )


def _spell(ids: Sequence[int], vocabulary: data.Vocabulary, unknown: list[str]) -> list[str]:
    W = len(vocabulary)
    return [vocabulary.tokens[i] if i < W else unknown[i - W] for i in ids]


def copy_clues(same: Tensor) -> Tensor:
    """From same (B, T, S), true where word t stands at place s, four clues (B, T, S, 4): whether
    the place follows the last word, the last two and the last three, and is already written."""
    one = F.pad(same, (1, -1))
    two = one & F.pad(one, (1, -1, 1, -1))
    three = one & F.pad(two, (1, -1, 1, -1))
    return torch.stack([one, two, three, same.cumsum(1) > 0], -1)


_Encoded = tuple[Memory, Tensor]  # the paper's memory, and the encoded places (B, S, H)
_State = tuple[Tensor, Cache, Tensor]  # the words so far, the cache, and `splices`'s free places


class _Shared(NamedTuple):
    """The decoder's weights that are the same at every step."""

    words: Tensor
    positions: Tensor
    output: Tensor


class Plus(visualnews.VisualNews):
    config: Config
    fitted: Fitted  # type: ignore[assignment]
    word_vectors: Tensor
    may_repeat: Tensor

    def __init__(self, config: Config, fitted: Fitted) -> None:
        super().__init__(config, fitted)  # type: ignore[arg-type]
        H = config.hidden
        D = fitted.word_vectors.shape[1]
        self.decoding = Decoding()
        self.history: list[Numbers] = []  # `train` sets these three
        self.held_out: dict[int, matching.Seen] = {}  # see matching.fit
        self.rarity: metrics.Idf | None = None
        self.glove = nn.Linear(D, H, bias=False) if config.glove else None
        rows = int(_FACTS[-1]) + (2 * (len(_COSINES) + 1) if fitted.chooser else 0)
        self.facts = nn.Embedding(rows, H) if config.facts else None
        self.read_back = nn.Linear(H, H, bias=False) if config.copy_unknown else None
        self.clue_weights = nn.ModuleList()
        if config.continuation:
            self.clue_weights.extend([nn.Linear(H, 4), nn.Linear(H, 4)])
        plain = [w.lower() in FUNCTION_WORDS or not w[0].isalnum() for w in fitted.words]
        self.register_buffer("may_repeat", torch.tensor([False] * FIRST_WORD + plain), False)
        self.register_buffer("word_vectors", fitted.word_vectors, False)

    def collate(self, corpus: Corpus) -> Collate:
        chooser = None
        if stored := self.fitted.chooser:
            chooser = closest.restore(closest.Config(), stored["fitted"])
            chooser.load_state_dict(stored["weights"])
            chooser.held_out = self.held_out if self.training else {}
        lengths = None if self.training else self.fitted.lengths  # training reranks nothing
        return Collate(self.config, self.vocabulary, corpus, chooser, lengths)

    def _known(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids >= len(self.vocabulary), UNK)

    def _encode(self, batch: Batch) -> _Encoded:
        texts = (batch.article, batch.entities) if self.config.entity_guide else (batch.article,)
        sizes = [text.shape[1] for text in texts]
        embedding = self.encoder.embedding
        w = embedding.word(self._known(torch.cat(texts, 1)))  # (B, S, H)
        if self.facts:
            w = w + self.facts(batch.facts[:, : sum(sizes)]).mean(2)
        if self.glove:
            w = w + self.glove(batch.vectors[:, : sum(sizes)])
        positions = embedding.positions(max(sizes))
        embedded = [embedding.dropout(x + positions[: x.shape[1]]) for x in w.split(sizes, 1)]
        encoded = self.encoder.apply_layers(embedded, texts, batch.image)
        return self.project_memory(batch, encoded), torch.cat(encoded, 1)  # type: ignore[arg-type]

    def _shared(self, length: int) -> _Shared:
        tied = self.glove(self.word_vectors) if self.glove else 0
        words = self.embedding.word.weight + tied
        return _Shared(words, self.embedding.positions(length), self.output.weight + tied / 4)

    def _copying(self, out: Decoded, same: Tensor, memory: _Encoded) -> Tensor:
        """p a^A and q a^E side by side (B, T, S), each place times exp(clues · learnt weights)."""
        paper, encoded = memory
        assert out.switches is not None
        shares = out.switches[..., 1:].split(1, -1)
        copy = torch.cat([p * a for p, a in zip(shares, out.weights, strict=False)], -1)
        if not self.clue_weights:
            return copy
        by_step = self.clue_weights[0](out.x)[:, :, None]
        by_place = self.clue_weights[1](encoded)[:, None]
        each = same.split([text.shape[1] for text in paper.tokens], -1)
        clues = torch.cat([copy_clues(one)[:, -copy.shape[1] :] for one in each], 2)
        bias = (clues * (by_step + by_place)).sum(-1)
        return copy * bias.float().clamp(-15, 15).exp()

    def _advance(
        self, words: Tensor, memory: _Encoded, shared: _Shared, cache: Cache = ()
    ) -> tuple[Tensor, Cache]:
        """P* (B, T, W + S) after each of `words` (B, T), or with a cache only the last."""
        paper, encoded = memory
        ids = torch.cat(paper.tokens, 1)  # (B, S)
        same = words[:, :, None] == ids[:, None]  # (B, T, S)
        new = slice(-1 if cache else 0, None)
        x = F.embedding(self._known(words[:, new]), shared.words)
        x = x + shared.positions[: words.shape[1]][new]
        if self.read_back:  # an unknown word has no embedding, so read it where it stands
            x = x + self.read_back(F.normalize(same[:, new].to(encoded.dtype), 1, -1) @ encoded)
        out = self.decode(self.embedding.dropout(x), paper, cache)

        assert out.switches is not None
        generate = out.switches[..., :1]
        copy = self._copying(out, same, memory)
        total = generate + copy.sum(-1, keepdim=True)  # the clues have moved it from 1
        switches = F.pad(generate, (0, 1), value=1) / total
        P = F.linear(out.x, shared.output, self.output.bias).float().softmax(-1)
        P = F.pad(P, (0, ids.shape[1]))  # unknown words can only be copied
        return visualnews.mixture(P, switches, [copy], [ids[:, None]]), out.cache

    def log_likelihoods(self, captions: Tensor, memory: _Encoded) -> Tensor:
        """log P* (B,) of each whole caption."""
        P, _ = self._advance(captions[:, :-1], memory, self._shared(captions.shape[1]))
        targets = captions[:, 1:, None]
        return (safe_log(P.gather(2, targets)) * (targets != PAD)).sum((1, 2))

    def _search(
        self,
        memory: _Encoded,
        breaks: Tensor,
        beam: int,
        temperature: float = 0,
        no_repeat_ngram: int = 0,
        rerank: Callable[[int, list[int]], float] | None = None,
    ) -> list[list[int]]:
        config = self.config
        how = self.decoding
        shared = self._shared(config.max_length)
        cost = config.splice_cost * (config.drawn_cost if temperature else how.splice_share)
        if rerank:
            beam *= 3  # to have captions to choose from
            cost *= 1 + how.rerank  # or the CIDEr to be gained would pay for splices
        stop = int(self.vocabulary.encode(["."])[0])

        def step(
            t: int, word: Tensor, state: _State, given: tuple[_Encoded, Tensor]
        ) -> tuple[Tensor, _State]:
            words, cache, free = state
            memory, breaks = given
            if t == 0 and self.fitted.chooser:  # it chooses a start better than the likelihood does
                breaks = first_two_sentences(breaks)
            words = torch.cat([words, word[:, None]], 1)
            P, cache = self._advance(words, memory, shared, cache)
            log_p = P[:, 0].log()  # -inf for an id that no unknown word of this sample has
            log_p[:, [PAD, BOS, UNK]] = -torch.inf
            if config.copy_unknown or not config.entity_tags:
                log_p[:, FIRST_TAG:FIRST_WORD] = -torch.inf
            article = F.pad(memory[0].tokens[0], (0, 1))  # with a place for its end
            ahead = follow_passage(word[:, None], article, breaks, stop, free)
            count, free = splices(ahead, article, breaks, stop, log_p.shape[1])
            if how.block_repeats:  # but the passage that is being copied may repeat itself
                spared = article * (ahead & (breaks < 2) & (cost > 0))
                blocked = block_repeats(log_p, words, self.may_repeat)
                log_p = blocked.scatter(1, spared, log_p.gather(1, spared))
            if t == config.max_length - 1:
                log_p[:, EOS + 1 :] = -torch.inf  # so that running out of room pays for its ending
            if t == 0:
                count[:, EOS] += 5  # anything rather than no caption
            log_p = log_p - cost * count
            if temperature:  # draw one of the 20 likeliest, and leave the search no other choice
                top, choices = log_p.topk(20)
                drawn = choices.gather(1, (top / temperature).softmax(-1).multinomial(1))
                log_p = torch.full_like(log_p, -torch.inf).scatter_(1, drawn, 0)
            return log_p, (words, cache, free)

        bos = torch.full_like(breaks[:, 0], BOS)
        state = breaks[:, :0], (), breaks == 2
        block = partial(repeats.block_repeats, n=no_repeat_ngram)
        search = partial(beam_search, length_penalty=how.length_penalty, rerank=rerank)
        return search(step, bos, state, (memory, breaks), config.max_length, beam, block)

    @torch.no_grad()
    def generate(  # type: ignore[override]
        self, batch: Batch, beam: int = 1, no_repeat_ngram: int = 0, *_: object
    ) -> list[list[int]]:
        def expected_cider(first: int, sample: int, ids: list[int]) -> float:
            words = _spell(ids, self.vocabulary, batch.spellings[first + sample])
            return self.decoding.rerank * batch.expected[first + sample].log_cider(words)

        given = self._encode(batch), batch.breaks
        if not batch.expected or not self.decoding.rerank:
            return self._search(*given, beam, 0, no_repeat_ngram)
        size = max(1, len(batch.breaks) // 3)  # as reranking triples the beam
        written = []
        for first in range(0, len(batch.breaks), size):
            memory, breaks = select(given, slice(first, first + size))
            rerank = partial(expected_cider, first)
            written += self._search(memory, breaks, beam, 0, no_repeat_ngram, rerank)
        return written

    def rewards(self, batch: Batch, drawn: list[list[int]]) -> Tensor:
        """(B, samples): CIDEr with the training split's idf, or 0 for a caption that ran out."""
        samples = self.config.samples
        texts, references = [], []
        for i, ids in enumerate(drawn):
            text = data.detokenize(_spell(ids, self.vocabulary, batch.spellings[i // samples]))
            texts.append(text if len(ids) < self.config.max_length - 1 else "")
            references.append(batch.references[i // samples])
        pairs = metrics.pair_up(references, texts)
        return torch.tensor(metrics.cider_each(pairs, rarity=self.rarity)).view(-1, samples)

    def forward(self, batch: Batch) -> Tensor:  # type: ignore[override]
        """Eq. 19 and, after `self_critical_after` epochs, -(r - mean r) log P* of drawn captions
        (Rennie et al. 2017). Unlike theirs, the baseline is the draws' mean, and the draws are not
        from P* itself but sharpened and steered by `_search`, which biases the gradient."""
        config = self.config
        memory = self._encode(batch)
        loss = -self.log_likelihoods(batch.caption, memory).sum()
        rewarding = config.self_critical and len(self.history) >= config.self_critical_after
        if not rewarding or not torch.is_grad_enabled():  # validation's loss is Eq. 19 alone
            return loss
        rows = torch.arange(len(batch.caption), device=loss.device)
        memory, breaks = select((memory, batch.breaks), rows.repeat_interleave(config.samples))
        was_training = self.training
        with torch.no_grad():
            drawn = self.eval()._search(memory, breaks, 1, config.temperature)
        if self.embedding.lstm:  # no dropout yet, but cuDNN takes no gradient in eval mode
            self.embedding.lstm.train()
        reward = self.rewards(batch, drawn).to(loss.device)
        # An EOS that was forced counts too: it was not drawn, but leaving it out scores worse.
        captions = data.pad([np.array([BOS, *ids, EOS]) for ids in drawn]).to(loss.device)
        gain = (reward - reward.mean(1, keepdim=True)).flatten() / config.samples
        likelihoods = self.log_likelihoods(captions, memory)
        self.train(was_training)
        return loss - config.self_critical * gain @ likelihoods


def build(config: Config, corpus: Corpus) -> Plus:
    return training.made_from(Plus(config, fit(config, corpus)), corpus)


def predict(
    model: Plus, corpus: Corpus, indices: Indices, decoding: Decoding = Decoding()
) -> list[Caption]:
    model.decoding = decoding
    if model.fitted.chooser:
        # Pool the photos now, as a loader's workers cannot use the GPU.
        matching.pooled(corpus, indices, data.device_of(model))
    return visualnews.predict(model, corpus, indices, decoding)


def train(model: Plus, corpus: Corpus, run: training.Run) -> None:
    model.history = run.history
    if model.fitted.chooser:
        used = np.append(corpus.split("train"), run.validation)
        matching.pooled(corpus, used, run.device)  # as in `predict`
        corpus.loader = None  # it was made from a copy of the corpus, which lacks those
        _, model.held_out = matching.fit(corpus, closest.Config().ridge)
    if model.config.self_critical and model.config.self_critical_after < model.config.epochs:
        some = corpus.split("train")[:50_000]  # enough to tell what is rare
        references = [[metrics.sentence(text)] for text in corpus.captions(some)]
        model.rarity = metrics.inverse_document_frequency(references)
    model.decoding = run.decoding
    visualnews.train(model, corpus, run)


def restore(config: Config, fitted: Fields) -> Plus:
    return Plus(config, Fitted(**fitted))


_OURS_OFF = dict(block_repeats=False, splice_share=0.0, rerank=0.0, no_repeat_ngram=0)
CAPTIONER = training.Captioner(
    name="plus",
    description=__doc__,
    presets=PRESETS,
    decoding=Decoding(),
    paper_decoding=dict(beam=1, tidy_names=False, close_holes=False) | _OURS_OFF,
    init_keeps=(*visualnews.CAPTIONER.init_keeps, "copy_unknown", "photo_match"),
    build=build,
    restore=restore,
    train=train,
    predict=predict,
    needs_vectors=True,
    reads_headline=lambda model: model.config.headline,
    reads=visualnews.input_texts,
    also_uses=(visualnews.__file__, reranking.__file__, *closest.CAPTIONER.also_uses),
)
learn = CAPTIONER.learn
load = CAPTIONER.load
evaluate = CAPTIONER.evaluate
caption = CAPTIONER.caption


def main(argv: Argv = None, prog: str = "python -m experiments.plus") -> None:
    CAPTIONER.main(argv, prog)
