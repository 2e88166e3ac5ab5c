"""What a model looked at for each word of a caption, gathered for a page or a picture."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import data
from data import BOS, TAG_IDS, Caption, Corpus, Entity, Tag, spell
from support.reading.photos import Photo

Model = Any  # a GoodNews or a VisualNews, whose files import this one

SHARES = ("generated", "copied from the article", "copied from the entities")
COLOURS = ("#999999", "#e69f00", "#0072b2")  # of the SHARES, distinct with any colour vision
MARGIN = 0.0625  # of the photo, on each side of the centre crop that the ResNet sees


class Step(NamedTuple):
    word: str  # as the model wrote it
    name: str | None  # what replaced the word: None if nothing did, "" if it was dropped
    image: list[float]  # attention over the regions; empty without images
    texts: list[list[float]]  # attention over each of the explanation's texts
    shares: list[float]  # of the word's probability, as in SHARES; empty without a pointer
    sentence: int | None = None  # the one that the name came from
    note: str = ""  # what the page says about this step, in whole sentences
    copied: Sequence[int | None] = ()  # in each text, the piece that the word was copied from

    @property
    def shown(self) -> str:
        return self.word if self.name is None else self.name or "(dropped)"


class Explanation(NamedTuple):
    caption: Caption
    steps: list[Step]
    # The article, then any entity set, in the pieces that attention weighs. In the entity set, the
    # last piece of each name ends with a newline.
    texts: list[list[str]]
    by_sentence: bool  # else by token
    photo: Photo  # empty without images
    heading: str = ""  # above the first text, if it is not the article
    shading: str = "attention"  # what the photo's brightness shows


def _outcome(word: str, filled: str | Entity, entities: list[Entity]) -> tuple[str | None, str]:
    """What became of a word when the names went in: a Step's name, and a note."""
    if isinstance(filled, Entity):
        note = f"{word} became “{filled.text}”."
        if word != f"{filled.tag}_":
            note += f" That is a {filled.tag}: a caption's first tag takes another type if need be."
        return filled.text, note
    if filled == word:
        return None, ""
    if not isinstance(word, Tag):
        change = f"became “{filled}”" if filled else "was dropped"
        return filled, f"“{word}” {change}, to suit the name or the gap beside it."
    if any(entity.tag == word.name for entity in entities):
        return "", f"{word} was dropped: it would repeat a name, or tags are not being filled."
    return "", f"{word} was dropped: the article has no name of this type."


def _why_that_sentence(name: Entity, weights: list[float], entities: list[Entity]) -> str:
    """Where a name came from, and why, if that is not the sentence with the most attention."""
    note = f" It is from sentence {name.sentence + 1} (outlined)."
    if weights[name.sentence] == max(weights):
        return note
    lit = int(np.argmax(weights))
    note += f" Sentence {lit + 1} has the most attention, but"
    if any(entity.sentence == lit and entity.tag == name.tag for entity in entities):
        return f"{note} its {name.tag} is used already, or --insertion is not att."
    return f"{note} it has no name of this type."


@torch.no_grad()
def by_sentence(model: Model, corpus: Corpus, result: Caption) -> Explanation:
    """GoodNews: β over sentences. Those past the last row all show that row's."""
    sentences = [spell(part, corpus.lexicon) for part in data.sentences(corpus.text(0, "article"))]
    entities = corpus.entities(0, "article")
    alpha, beta = model.attention(data.one_batch(model, corpus, [0]), [result.words])
    rows = np.arange(len(sentences)).clip(max=model.config.sentences - 1)
    steps = []
    for t, (word, filled) in enumerate(zip(result.words, result.filled, strict=True)):
        image = [] if alpha is None else alpha[0, t].tolist()
        weights = [0.0] * len(rows) if beta is None else beta[0, t, rows].tolist()
        name, note = _outcome(word, filled, entities)
        origin = None
        if isinstance(filled, Entity):
            origin = filled.sentence
            note += _why_that_sentence(filled, weights, entities)
        steps.append(Step(word, name, image, [weights], [], origin, note))
    return Explanation(result, steps, [sentences], True, corpus.photo(0))


@torch.no_grad()
def by_token(model: Model, corpus: Corpus, result: Caption) -> Explanation:
    """Visual News: the last layer's attention, and each source's share of a word's probability.
    The shares are the model's own, before any --copy-bias."""
    collate = model.collate(corpus)
    text = collate.with_headline(0)
    # Show a space before each sentence, or the headline would run into the article.
    text["space"][:-1] |= text["sentence"][1:]
    ids = collate.ids(text)
    ends = dict(data.entity_spans(text))

    def piece(i: int, in_entity_set: bool) -> str:
        end = ends[i] if int(ids[i]) in TAG_IDS else i + 1  # a tag stands for its whole entity
        ends_a_name = in_entity_set and end in ends.values()
        after = "\n" if ends_a_name else " " * int(text["space"][end - 1])
        return spell(text[i:end], corpus.lexicon) + after

    opening, names = collate.places(text, ids)
    texts = [[piece(i, False) for i in opening]]
    if model.config.entity_guide:
        texts.append([piece(i, True) for i in names])
    entities = data.entities(text, corpus.lexicon)
    written = model.vocabulary.encode(result.words).tolist()
    batch = data.one_batch(model, corpus, [0])
    memory = model.encode(batch)
    out = model.follow(batch.caption.new_tensor([[BOS, *written]]), memory)
    steps = []
    for t, (word, filled) in enumerate(zip(result.words, result.filled, strict=True)):
        weights = [a[0, t] for a in out.weights]
        shares, copied = [], []
        if out.switches is not None:  # the terms of Eq. 18, as shares of their sum
            terms = [model.output(out.x[0, t]).softmax(0)[written[t]]]
            pairs = zip(weights, memory.tokens, strict=False)
            on_word = [a * (tokens[0] == written[t]) for a, tokens in pairs]  # at its own places
            terms += [a.sum() for a in on_word]
            shares = F.normalize(out.switches[0, t] * torch.stack(terms), 1, 0, 1e-37).tolist()
            for a, share in zip(on_word, shares[1:], strict=True):
                copied.append(int(a.argmax()) if round(100 * share) else None)
        image = weights[-1].tolist() if model.fitted.image_dim else []
        over = [a[: len(pieces)].tolist() for a, pieces in zip(weights, texts, strict=False)]
        name, note = _outcome(word, filled, entities)
        if isinstance(filled, Entity):
            note += " Tag-cleaning takes the candidate that the article mentions most often."
        steps.append(Step(word, name, image, over, shares, note=note, copied=copied))
    return Explanation(result, steps, texts, False, corpus.photo(0))
