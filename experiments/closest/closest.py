"""The photo chooses a sentence of the article (Feng and Lapata 2013; see GoodNews §2).

Nothing is written: the caption is the headline or a sentence, cut at a clause. Each candidate
scores a weighted sum of its clues (candidates.py), such as its cosine with what matching.py sees in
the photo. The weights make softmax(score) proportional to the CIDEr that a candidate can expect.

    python -m experiments.baselines caption --model closest --image photo.jpg --article story.txt
    python -m experiments.baselines train --model closest --data news.jsonl
"""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import data
import metrics
from data import (
    FIRST_WORD,
    Caption,
    Captioner,
    Checked,
    Checkpoint,
    Corpus,
    Indices,
    common_words,
    count_words,
    load_model,
    made_from,
    option,
    spell,
)
from experiments.closest import matching
from experiments.closest.candidates import Candidates, Clues
from experiments.closest.salience import Salience, WordClues
from metrics import FUNCTION_WORDS, Fields, StrPath, progress, say
from support.app import pipeline
from support.app.explaining import Explanation, Step
from support.training import devices
from support.training.runs import Run


@dataclass(frozen=True)
class Config(Checked):
    image: bool = option(True, "let the photo count")
    ridge: float = option(3000.0, "λ of the regression from photos to captions", low=1e-3)
    epochs: int = option(1, "one fits it wholly")
    patience: int = option(0, "makes no difference here", low=0)
    seed: int = option(0, "makes no difference here", low=0)
    _: KW_ONLY
    train_size: int = option(0, "train on the first N training samples only; 0 is all", low=0)


@dataclass(frozen=True)
class Decoding(Checked):
    no_repeat_ngram: int = option(3, "pass over a sentence that has N words in a row twice", low=0)


class Fitted(NamedTuple):
    words: list[str]  # the captions' commonest, to say what it sees in
    word_vectors: Tensor  # (words, D): their meanings
    image_dim: int
    match: Fields  # the fields of a matching.Match
    length: float  # the median caption's, in tokens


class Closest(nn.Module):
    needs_vectors = True
    needs_image = False
    collate: Any = None  # it is not trained in batches

    def __init__(self, config: Config, fitted: Fitted) -> None:
        super().__init__()
        self.config = config
        self.fitted = fitted
        self.match = matching.Match(**fitted.match)
        self.weights = nn.Parameter(torch.zeros(len(Clues._fields)))
        self.word_weights = nn.Parameter(torch.zeros(len(WordClues._fields)))
        self.held_out: dict[int, matching.Seen] = {}  # see matching.fit

    def candidates(self, corpus: Corpus) -> Candidates:
        word_weights = self.word_weights.detach().cpu()
        return Candidates(self.match, word_weights, self.fitted.length, corpus)

    def forward(self, clues: Tensor) -> Tensor:
        return clues @ self.weights.cpu()


def build(config: Config, corpus: Corpus) -> Closest:
    match, held_out = matching.fit(corpus, config.ridge, config.image)
    counts = count_words(corpus, "caption", in_entities=False)
    common = common_words(corpus.lexicon, counts, min_count=2, size=2000)
    words = [w for w in common if w.isalpha() and w.islower() and w not in FUNCTION_WORDS][:1000]
    vectors = matching.directions(match, data.word_vectors(words, corpus)[FIRST_WORD:])
    length = float(np.median(corpus.lengths("caption")[corpus.split("train")]))
    model = Closest(
        config, Fitted(words, vectors.half(), len(match.weight), match._asdict(), length)
    )
    model.held_out = held_out
    return made_from(model, corpus)


def _minimise(loss: Callable[[], Tensor], weights: Tensor, samples: int) -> Tensor:
    """Set the weights to where their loss, with a slight penalty, is least. Returns its mean."""
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def step() -> Tensor:
        optimizer.zero_grad()
        mean = (loss() + 0.01 * weights.cpu().square().sum()) / samples
        mean.backward()
        return mean.detach()

    optimizer.step(step)
    return step()


def _learn_words(model: Closest, corpus: Corpus, photos: dict[int, matching.Seen]) -> None:
    """By the cross-entropy of whether the caption has each word. Rare words count for most."""
    salience = Salience(model.match, corpus)
    samples = {index: salience.words(index, seen) for index, seen in photos.items()}
    counts = [salience.counts(words, corpus.text(i, "caption")) for i, words in samples.items()]
    used = (torch.cat(counts) > 0).float()  # (all samples' words,)
    clues = torch.cat([words.clues for words in samples.values()])
    worth = torch.cat([words.rarity for words in samples.values()]) ** 2

    def loss() -> Tensor:
        logits = clues @ model.word_weights.cpu()
        return F.binary_cross_entropy_with_logits(logits, used, worth, reduction="sum")

    _minimise(loss, model.word_weights, len(samples))


def learn(model: Closest, corpus: Corpus, indices: Indices) -> Tensor:
    """Fit the words' weights, then minimise -Σ_j CIDEr_j log softmax(score)_j over these samples.
    Returns its mean."""
    indices = indices[:10_000]  # plenty for so few weights
    seen = matching.see(model.match, corpus, indices)
    photos = {index: model.held_out.get(index, seen[i]) for i, index in enumerate(indices)}
    _learn_words(model, corpus, photos)
    candidates = model.candidates(corpus)
    references = [[metrics.sentence(text)] for text in corpus.captions(indices)]
    rarity = metrics.inverse_document_frequency(references)
    rows, gains = [], []
    for i, index in enumerate(progress(indices, "Scoring sentences")):
        texts, clues = candidates(index, photos[index])
        written = [metrics.sentence(spell(text, corpus.lexicon)) for text in texts[:100]]
        pairs = [(one, references[i]) for one in written]
        rows.append(clues[:100])
        gains.append(torch.tensor(metrics.cider_each(pairs, rarity=rarity)))
    clues = pad_sequence(rows, batch_first=True)  # (samples, texts, Clues)
    cider = pad_sequence(gains, batch_first=True, padding_value=-1)  # (samples, texts)

    def loss() -> Tensor:
        log_p = model(clues).masked_fill(cider < 0, -1e4).log_softmax(1)
        return -(cider.clamp(min=0) * log_p).sum()

    return _minimise(loss, model.weights, len(indices))


def _repeats(text: str, n: int) -> bool:
    words = metrics.normalise(text)
    grams = [tuple(words[i : i + n]) for i in range(len(words) - n + 1)]
    return n > 0 and len(set(grams)) < len(grams)


def _with_both_quotes(text: str) -> str:
    """A sentence may begin or end inside a quotation."""
    for opening, closing in ("“”", '""'):
        if re.match(rf"[^{opening}]*[^\s\d({opening}]{closing}(?!\w)", text):
            text = opening + text
        if re.search(rf"(?<!\w){opening}\w[^{closing}]*$", text):
            text += closing
    return text


@torch.no_grad()
def predict(
    model: Closest, corpus: Corpus, indices: Indices, decoding: Decoding = Decoding()
) -> list[Caption]:
    candidates = model.candidates(corpus)
    results = []
    for index, seen in zip(indices, matching.see(model.match, corpus, indices), strict=True):
        texts, clues = candidates(index, seen)
        spelt = [spell(text, corpus.lexicon) for text in texts]
        repeats = torch.tensor([_repeats(text, decoding.no_repeat_ngram) for text in spelt])
        best = int((model(clues) - 100 * repeats).argmax())
        names = [{"text": e.text, "tag": e.tag} for e in data.entities(texts[best], corpus.lexicon)]
        reference = corpus.record(index)["caption"]
        results.append(Caption(_with_both_quotes(spelt[best]), spelt[best], names, reference))
    return results


def train(model: Closest, corpus: Corpus, run: Run) -> None:
    run.resume(model, torch.optim.SGD(model.parameters()))  # `learn` keeps no state to save
    model.held_out = (
        model.held_out or matching.fit(corpus, model.config.ridge, model.config.image)[1]
    )
    references = corpus.captions(corpus.split("val"))
    for _ in run.epochs():
        run.record(learn(model, corpus, corpus.split("train")))
        results = predict(model, corpus, run.validation, Decoding(**run.decoding))
        captions = devices.joined([result.caption for result in results])
        run.finish_epoch(metrics.cider(metrics.pair_up(references, captions)))


def as_checkpoint(model: Closest) -> Checkpoint:
    """As much of one as `restore` needs."""
    return {
        "config": asdict(model.config),
        "fitted": model.fitted._asdict(),
        "weights": model.state_dict(),
    }


restore = partial(pipeline.restore, Closest, Config, Fitted)


def load(run: StrPath | None = None, device: str = "cpu") -> Closest:
    """A run folder's model, or the latest run's, or without any the weights that come with it."""
    return load_model(CAPTIONER, run, device)


def _look(model: Closest, corpus: Corpus) -> list[int]:
    """The five words that are most like the first photo."""
    [seen] = matching.see(model.match, corpus, np.array([0]))
    likeness = model.fitted.word_vectors.float() @ seen.meaning
    return likeness.argsort(descending=True)[:5].tolist() if seen.meaning.any() else []


@torch.no_grad()
def _explain(model: Closest, corpus: Corpus, result: Caption) -> Explanation:
    """For the caption, each candidate's score; for each word that it sees, the candidates like it.
    For all, the regions of the photo that are like them."""
    texts, clues = model.candidates(corpus)(0, *matching.see(model.match, corpus, np.array([0])))
    pieces = [spell(text, corpus.lexicon) for text in texts]
    meanings = matching.meanings(model.match, texts, corpus)
    regions = matching.regions(model.match, corpus)

    def step(word: str, vector: Tensor, scores: Tensor) -> Step:
        over_photo = (3 * regions @ vector).softmax(0).tolist()  # sharpened, to be visible
        return Step(word, None, over_photo, [scores.softmax(0).tolist()], [])

    best = pieces.index(result.template)
    scores = model(clues)
    scores[scores > scores[best]] = -torch.inf  # these were passed over, as they repeat words
    steps = [step("the caption", meanings[best], scores)._replace(sentence=best)]
    for i in _look(model, corpus):
        vector = model.fitted.word_vectors[i].float()
        steps.append(step(model.fitted.words[i], vector, 10 * meanings @ vector))
    return Explanation(result, steps, [pieces], True, corpus.photo(0))


def _predict_aloud(model: Closest, corpus: Corpus, *rest: Any) -> list[Caption]:
    if words := _look(model, corpus):
        say(f"In the photo it sees: {', '.join(model.fitted.words[i] for i in words)}")
    return predict(model, corpus, *rest)


# As `goodnews.caption`, but the image may be left out.
caption = partial(pipeline.caption, _predict_aloud, Decoding(), _explain)
_HELPER_FILES = [
    str(Path(__file__).with_name(f"{name}.py"))
    for name in ("candidates", "matching", "passages", "salience")
]
CAPTIONER = Captioner(
    name="closest",
    description=__doc__,
    presets=dict.fromkeys(("demo", "small", "medium", "paper"), Config()),
    decoding=Decoding(),
    build=build,
    train=train,
    restore=restore,
    predict=predict,
    caption=caption,
    also_uses=(*_HELPER_FILES, metrics.__file__),
    shipped=Path(__file__).with_name("closest.pt"),
)
