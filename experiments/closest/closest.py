"""The photo chooses a sentence of the article (Feng and Lapata 2013; see GoodNews §2).

Nothing is written: the caption is the headline or a sentence, cut at a clause. Each candidate
scores a weighted sum of its clues (candidates.py), such as its cosine with what matching.py sees in
the photo. The weights make softmax(score) proportional to the CIDEr that a candidate can expect.

The shipped weights, which ship.py makes, have seen few news photos and recognise no faces.

    python -m experiments.baselines caption --model closest --image photo.jpg --article story.txt
    python -m experiments.baselines train --model closest --data news.jsonl
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import data
import goodnews
import metrics
import training
from data import Caption, Corpus, Indices, Text, spell
from experiments.closest import matching
from experiments.closest.candidates import Candidates, Clues, reasons
from experiments.closest.passages import whole_sentences
from experiments.closest.salience import Salience, WordClues
from support.base.aliases import Fields
from support.base.messages import progress
from support.showing.explaining import Explanation, Step
from training import option


@dataclass(frozen=True)
class Config(training.Settings):
    image: bool = option(True, "let the photo count")
    ridge: float = option(3000.0, "λ of the regression from photos to captions", low=1e-3)
    epochs: int = option(1, "one fits it wholly")
    patience: int = option(0, "makes no difference here", low=0)
    seed: int = option(0, "makes no difference here", low=0)
    # It is not trained in batches, so this is no flag.
    batch_size: ClassVar[int] = 32  # type: ignore[misc]


@dataclass(frozen=True)
class Decoding(training.Options):
    no_repeat_ngram: int = option(3, "pass over a sentence that has N words in a row twice", low=0)
    only_prose: bool = option(True, "pass over bylines, datelines, menus and the like")


class Fitted(NamedTuple):
    image_dim: int
    match: Fields  # the fields of a matching.Match
    length: float  # the median caption's, in tokens


class Closest(nn.Module):
    def __init__(self, config: Config, fitted: Fitted) -> None:
        super().__init__()
        self.config = config
        self.fitted = fitted
        self.match = matching.Match(**fitted.match)
        self.weights = nn.Parameter(torch.zeros(len(Clues._fields)))
        self.word_weights = nn.Parameter(torch.zeros(len(WordClues._fields)))
        self.held_out: dict[int, matching.Seen] = {}  # see matching.fit
        # For `explain`: the last sample's candidates, their clues and their scores.
        self.last_choice: tuple[list[Text], Tensor, Tensor]

    def collate(self, _: Corpus) -> data.Collate:
        return data.no_text

    def see(self, corpus: Corpus, indices: Indices) -> list[matching.Seen]:
        return matching.see(self.match, corpus, indices, data.device_of(self))

    def candidates(self, corpus: Corpus) -> Candidates:
        word_weights = self.word_weights.detach().cpu()
        return Candidates(self.match, word_weights, self.fitted.length, corpus)

    def forward(self, clues: Tensor) -> Tensor:
        return clues @ self.weights.cpu()


def build(config: Config, corpus: Corpus) -> Closest:
    match, held_out = matching.fit(corpus, config.ridge, config.image)
    length = float(np.median(corpus.lengths("caption")[corpus.split("train")]))
    model = Closest(config, Fitted(len(match.weight), match._asdict(), length))
    model.held_out = held_out
    return training.made_from(model, corpus)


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
    seen = model.see(corpus, indices)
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


def as_caption(text: Text, corpus: Corpus, reference: str) -> Caption:
    """A passage as it stands."""
    spelt = spell(text, corpus.lexicon)
    names = [{"text": e.text, "tag": e.tag} for e in data.entities(text, corpus.lexicon)]
    return Caption(spelt, spelt, names, reference)


@torch.no_grad()
def predict(
    model: Closest, corpus: Corpus, indices: Indices, decoding: Decoding = Decoding()
) -> list[Caption]:
    candidates = model.candidates(corpus)
    results = []
    for index, seen in zip(indices, model.see(corpus, indices), strict=True):
        texts, clues = candidates(index, seen, decoding.only_prose)
        spelt = [spell(text, corpus.lexicon) for text in texts]
        repeats = [_repeats(text, decoding.no_repeat_ngram) for text in spelt]
        scores = model(clues) - 100 * torch.tensor(repeats)
        best = as_caption(texts[int(scores.argmax())], corpus, corpus.record(index)["caption"])
        results.append(best._replace(caption=_with_both_quotes(best.caption)))
        model.last_choice = texts, clues, scores
    return results


def train(model: Closest, corpus: Corpus, run: training.Run) -> None:
    run.start(torch.optim.SGD(model.parameters()))  # `learn` has its own, with no state to save
    if not model.held_out:  # a resumed run was not built here
        _, model.held_out = matching.fit(corpus, model.config.ridge, model.config.image)
    for _ in run.epochs():
        run.record(learn(model, corpus, corpus.split("train")))
        captions = predict(model, corpus, run.validation, run.decoding)
        if run.validate(captions, with_loss=False) >= run.best_cider:
            run.save_best()


def restore(config: Config, fitted: Fields) -> Closest:
    """Checkpoints of earlier releases also hold a list of words, which is not needed."""
    return Closest(config, Fitted(**{name: fitted[name] for name in Fitted._fields}))


@torch.no_grad()
def explain(model: Closest, corpus: Corpus, result: Caption) -> Any:
    """For the caption that `predict` last chose: each candidate's score, why the best one won, and
    the regions of the photo that are like it."""
    texts, clues, scores = model.last_choice
    order = scores.argsort(descending=True, stable=True).tolist()
    best = order[0]
    note = "Number 1 (outlined) is the only candidate."
    if len(texts) > 1:
        why = reasons(clues[best], clues[order[1]], model.weights.cpu())
        if model(clues)[order[1]] > model(clues)[best]:  # it lost by `no_repeat_ngram` alone
            why = ["does not repeat itself"]
        note = "Number 1 (outlined) beats the runner-up, number 2: "
        note += f"it {'; it '.join(why or ['scores the same, and comes first'])}."
    pieces = [_with_its_cut(texts[i], corpus) for i in order]
    [meaning] = matching.meanings(model.match, [texts[best]], corpus)
    likeness = matching.regions(model.match, corpus) @ meaning
    over_photo = (3 * likeness).softmax(0).tolist()  # sharpened, to be visible
    step = Step("the caption", None, over_photo, [scores[order].softmax(0).tolist()], [], 0, note)
    heading = "The candidates, from the likeliest, each with its probability"
    shading = "its likeness to the caption"
    return Explanation(result, [step], [pieces], True, corpus.photo(0), heading, shading)


def _with_its_cut(candidate: Text, corpus: Corpus) -> str:
    """A candidate, and the rest of its sentence if it was cut short."""
    kept = spell(candidate, corpus.lexicon)
    texts = whole_sentences(corpus.text(0, "article"), corpus.lexicon)
    sentences = [spell(text, corpus.lexicon) for text in texts]
    if kept == corpus.spelt(0, "headline") or any(one.endswith(kept) for one in sentences):
        return kept
    rest = next(one.partition(kept)[2] for one in sentences if kept in one)
    return f"{kept} [cut here, before “{rest.strip(', ')}”]"


def input_texts(_: Closest, corpus: Corpus, indices: Indices) -> list[str]:
    return [f"{corpus.spelt(i, 'headline')}\n{corpus.spelt(i, 'article')}" for i in indices]


_FILES = "closest.py", "candidates.py", "matching.py", "passages.py", "salience.py"
CAPTIONER = training.Captioner(
    name="closest",
    description=__doc__,
    presets=dict.fromkeys(("demo", "small", "medium", "paper"), Config()),
    decoding=Decoding(),
    paper_decoding=dict(no_repeat_ngram=0, only_prose=False),
    build=build,
    restore=restore,
    train=train,
    predict=predict,
    needs_vectors=True,
    needs_image=False,
    reads_headline=lambda _: True,
    reads=input_texts,
    explain=explain,
    also_uses=(goodnews.__file__, *(str(Path(__file__).with_name(name)) for name in _FILES)),
    shipped=Path(__file__).with_name("closest.pt"),
)
load = CAPTIONER.load  # without any run, the shipped weights
evaluate = CAPTIONER.evaluate
caption = CAPTIONER.caption  # the image may be left out
