"""What a model looked at for each word of a caption, gathered for a page or a picture."""

from typing import Any, NamedTuple

import numpy as np
import torch

import data
from data import (
    BOS,
    FIRST_TAG,
    FIRST_WORD,
    Caption,
    Entity,
    Photo,
    entity_spans,
    one_batch,
    spell,
)
from data import Corpus

Model = Any  # a GoodNews or a VisualNews, whose files import this one

SHARES = ("generated", "copied from the article", "copied from the entities")


class Step(NamedTuple):
    word: str  # as the model wrote it
    name: str | None  # what replaced a tag: None for other words, "" if it was dropped
    image: list[float]  # attention over the regions; empty without images
    texts: list[list[float]]  # attention over each of the explanation's texts
    shares: list[float]  # of the word's probability, as in SHARES; empty without a pointer
    sentence: int | None = None  # the one that the name came from
    note: str = ""  # a sentence that the page shows for this step

    @property
    def shown(self) -> str:
        return self.word if self.name is None else self.name or "(dropped)"


class Explanation(NamedTuple):
    caption: Caption
    steps: list[Step]
    texts: list[list[str]]  # the article, then any entity set, in the pieces that attention weighs
    by_sentence: bool  # else by token
    photo: Photo  # empty without images


def _name(word: str, filled: str | Entity) -> str | None:
    if isinstance(filled, Entity):
        return filled.text
    return None if filled == word else ""


@torch.no_grad()
def by_sentence(model: Model, corpus: Corpus, result: Caption) -> Explanation:
    """GoodNews: β over sentences. Those past the last row all show that row's."""
    parts = data.sentences(corpus.text(0, "article"))
    sentences = [spell(part, corpus.lexicon) for part in parts]
    alpha, beta = model.attention(one_batch(model, corpus, [0]), [result.words])
    rows = np.arange(len(sentences)).clip(max=model.config.sentences - 1)
    steps = []
    for t, (word, filled) in enumerate(zip(result.words, result.filled, strict=True)):
        image = [] if alpha is None else alpha[0, t].tolist()
        article = [0.0] * len(rows) if beta is None else beta[0, t, rows].tolist()
        origin = getattr(filled, "sentence", None)
        steps.append(Step(word, _name(word, filled), image, [article], [], origin))
    return Explanation(result, steps, [sentences], True, corpus.photo(0))


@torch.no_grad()
def by_token(model: Model, corpus: Corpus, result: Caption) -> Explanation:
    """Visual News: the last layer's attention, and each source's share of a word's probability."""
    collate = model.collate(corpus)
    text = collate.with_headline(0)
    # Show a space before each sentence, or the headline would run into the article.
    text["space"][:-1] |= text["sentence"][1:]
    ids = collate.ids(text)
    ends = dict(entity_spans(text))

    def shown(i: int) -> str:  # a tag stands for its whole entity
        end = ends[i] if FIRST_TAG <= ids[i] < FIRST_WORD else i + 1
        return spell(text[i:end], corpus.lexicon) + " " * int(text["space"][end - 1])

    opening, names = collate.places(text, ids)
    texts = [[shown(i) for i in opening]]
    if model.config.entity_guide:
        texts.append([shown(i).rstrip() + " " for i in names])
    written = model.vocabulary.encode(result.words).tolist()
    batch = one_batch(model, corpus, [0])
    memory = model.encode(batch)
    out = model.follow(batch.caption.new_tensor([[BOS, *written]]), memory)
    steps = []
    for t, (word, filled) in enumerate(zip(result.words, result.filled, strict=True)):
        weights = [a[0, t] for a in out.weights]
        shares = []
        if out.switches is not None:
            terms = [model.output(out.x[0, t]).softmax(0)[written[t]]]
            for a, tokens in zip(weights, memory.tokens, strict=False):
                terms.append(a[tokens[0] == written[t]].sum())
            shares = (out.switches[0, t] + torch.stack(terms).log()).softmax(0).tolist()
        image = weights[-1].tolist() if model.fitted.image_dim else []
        over = [a[: len(pieces)].tolist() for a, pieces in zip(weights, texts, strict=False)]
        steps.append(Step(word, _name(word, filled), image, over, shares))
    return Explanation(result, steps, texts, False, corpus.photo(0))
