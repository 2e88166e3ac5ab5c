"""The photo chooses a sentence of the article (Feng and Lapata 2013; see GoodNews §2).

Nothing is written: the caption is the headline or a sentence, cut at a clause. Each candidate
scores a weighted sum of CLUES, of which the first is its cosine with what matching.py sees in the
photo. The weights make softmax(score) proportional to the CIDEr that a candidate can expect.

    python -m experiments.baselines caption --model closest --image photo.jpg --article story.txt
    python -m experiments.baselines train --model closest --data news.jsonl
"""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import data
import metrics
from data import Caption
from experiments import matching
from experiments.passages import Breaks
from support import options
from support.app import commands
from support.app.explaining import Explanation, Step
from support.console import progress, say
from support.corpus.english import FUNCTION_WORDS
from support.corpus.images import Photo
from support.corpus.prepared import Corpus, Text
from support.options import option
from support.training import devices
from support.training.checkpoints import Checkpoint
from support.training.runs import Run

CLUES = "photo headline first place place² length names central quoted".split()


@dataclass(frozen=True)
class Config(options.Checked):
    image: bool = option(True, "let the photo count")
    ridge: float = option(3000.0, "λ of the regression from photos to captions", low=1e-3)
    epochs: int = option(1, "one fits it wholly")
    patience: int = option(0, "makes no difference here", low=0)
    seed: int = option(0, "makes no difference here", low=0)


@dataclass(frozen=True)
class Decoding(options.Checked):
    """There is nothing to choose."""


class Fitted(NamedTuple):
    words: list[str]  # the captions' commonest, to say what it sees in
    word_vectors: Tensor  # (words, D): their meanings
    image_dim: int
    match: dict[str, Any]  # the fields of a matching.Match
    length: float  # the median caption's, in tokens


class Closest(nn.Module):
    needs_vectors = True
    needs_image = False

    def __init__(self, config: Config, fitted: Fitted) -> None:
        super().__init__()
        self.config = config
        self.fitted = fitted
        self.match = matching.Match(**fitted.match)
        self.weights = nn.Parameter(torch.zeros(len(CLUES)))
        self.held_out: dict[int, Tensor] = {}  # see matching.fit

    def forward(self, clues: Tensor) -> Tensor:
        return clues @ self.weights.cpu()


class Candidates:
    """A sample's headline, if it has one, and its sentences: each cut, and with its clues."""

    def __init__(self, model: Closest, corpus: Corpus) -> None:
        self.model = model
        self.corpus = corpus
        self._breaks = Breaks(corpus.lexicon)
        self._quote = np.array([word in ('"', "“", "”", "?") for word in corpus.lexicon])

    def _cut(self, sentence: Text) -> Text:
        ends = np.flatnonzero(self._breaks(sentence))[1:]
        end = ends[np.abs(ends - self.model.fitted.length).argmin()]
        return sentence if end >= len(sentence) - 1 else sentence[:end]

    def __call__(self, index: int, seen: Tensor) -> tuple[list[Text], Tensor]:
        """The cut texts, and their clues (texts, CLUES), given the photo's meaning `seen` (D,)."""
        title = self.corpus.text(index, "headline")
        titles = [title] if len(title) else []
        sentences = data.sentences(self.corpus.text(index, "article"))
        texts = titles + [self._cut(sentence) for sentence in sentences]
        meanings = matching.meanings(self.model.match, texts, self.corpus)
        central = meanings @ F.normalize(meanings.mean(0), dim=0)
        clues = []
        for i, text in enumerate(texts):
            number = i - len(titles)  # -1 for the headline
            place = math.log1p(max(0, number)) / math.log1p(len(sentences))  # from 0 to under 1
            length = abs(math.log(len(text) / self.model.fitted.length))
            names = np.mean(text["tag"] > 0)
            quoted = self._quote[text["word"]].any()
            photo = meanings[i] @ seen
            clues.append(
                [photo, number < 0, number == 0, place, place**2, length, names, central[i], quoted]
            )
        return texts, torch.tensor(np.array(clues, np.float32))


def build(config: Config, corpus: Corpus) -> Closest:
    match, held_out = matching.fit(corpus, config.ridge, config.image)
    counts = data.count_words(corpus, "caption", in_entities=False)
    common = data.common_words(corpus.lexicon, counts, min_count=2, size=2000)
    words = [w for w in common if w.isalpha() and w.islower() and w not in FUNCTION_WORDS][:1000]
    vectors = F.normalize(data.word_vectors(words, corpus)[data.FIRST_WORD :] - match.centre)
    length = float(np.median(corpus.lengths("caption")[corpus.split("train")]))
    model = Closest(
        config, Fitted(words, vectors.half(), len(match.weight), match._asdict(), length)
    )
    model.held_out = held_out
    return model


def learn(model: Closest, corpus: Corpus, indices: np.ndarray) -> Tensor:
    """Minimise -Σ_j CIDEr_j log softmax(score)_j over these samples. Returns its mean."""
    indices = indices[:10_000]  # plenty for so few weights
    candidates = Candidates(model, corpus)
    references = [[metrics.sentence(text)] for text in corpus.captions(indices)]
    rarity = metrics.inverse_document_frequency(references)
    seen = matching.see(model.match, corpus, indices)
    rows, gains = [], []
    for i, index in enumerate(progress(indices, "Scoring sentences")):
        texts, clues = candidates(index, model.held_out.get(index, seen[i]))
        written = [metrics.sentence(data.spell(text, corpus.lexicon)) for text in texts[:100]]
        pairs = [(one, references[i]) for one in written]
        rows.append(clues[:100])
        gains.append(torch.tensor(metrics.cider_each(pairs, rarity=rarity)))
    clues = pad_sequence(rows, batch_first=True)  # (samples, texts, CLUES)
    cider = pad_sequence(gains, batch_first=True, padding_value=-1)  # (samples, texts)
    optimizer = torch.optim.LBFGS([model.weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        log_p = model(clues).masked_fill(cider < 0, -1e4).log_softmax(1)
        total = -(cider.clamp(min=0) * log_p).sum() + 0.01 * model.weights.cpu().square().sum()
        mean = total / len(indices)
        mean.backward()
        return mean.detach()

    optimizer.step(loss)
    return loss()


@torch.no_grad()
def predict(
    model: Closest, corpus: Corpus, indices: np.ndarray, decoding: Decoding = Decoding()
) -> list[Caption]:
    candidates = Candidates(model, corpus)
    results = []
    for index, seen in zip(indices, matching.see(model.match, corpus, indices), strict=True):
        texts, clues = candidates(index, seen)
        best = texts[int(model(clues).argmax())]
        text = data.spell(best, corpus.lexicon)
        names = [{"text": e.text, "tag": e.tag} for e in data.entities(best, corpus.lexicon)]
        results.append(Caption(text, text, names, corpus.record(index)["caption"]))
    return results


def train(model: Closest, corpus: Corpus, run: Run) -> None:
    run.resume(model, torch.optim.SGD(model.parameters()))  # `learn` keeps no state to save
    model.held_out = (
        model.held_out or matching.fit(corpus, model.config.ridge, model.config.image)[1]
    )
    references = corpus.captions(corpus.split("val"))
    for _ in run.epochs():
        run.record(learn(model, corpus, corpus.split("train")))
        captions = devices.joined([c.caption for c in predict(model, corpus, run.validation)])
        run.finish_epoch(metrics.cider(metrics.pair_up(references, captions)))


def as_checkpoint(model: Closest) -> Checkpoint:
    """As much of one as `restore` needs."""
    return {
        "config": asdict(model.config),
        "fitted": model.fitted._asdict(),
        "weights": model.state_dict(),
    }


def restore(checkpoint: Checkpoint) -> Closest:
    model = Closest(Config(**checkpoint["config"]), Fitted(**checkpoint["fitted"]))
    model.load_state_dict(checkpoint["weights"])
    return model


def load(run: str | Path | None = None, device: str = "cpu") -> Closest:
    """A run folder's model, or the latest run's, or without any the weights that come with it."""
    return commands.load(CAPTIONER, run, device)


@torch.no_grad()
def caption(
    model: Closest,
    article: str | Path,
    image: Photo | None = None,
    *,
    headline: str = "",
    explain: str | Path | None = None,
    moved: dict[str, str] | None = None,
    image_features: str | Path | None = None,
) -> Caption:
    """As `goodnews.caption`, but the image may be left out. It says which words it sees there."""
    corpus = commands.one_sample(model, article, image, headline, moved, image_features)
    [result] = predict(model, corpus, np.array([0]))
    [seen] = matching.see(model.match, corpus, np.array([0]))
    texts, clues = Candidates(model, corpus)(0, seen)
    meanings = matching.meanings(model.match, texts, corpus)
    scores = model(clues)
    shown = [("the caption", meanings[scores.argmax()], scores)]
    if seen.any():
        vectors = model.fitted.word_vectors.float()
        for i in (vectors @ seen).argsort(descending=True)[:5]:
            shown.append((model.fitted.words[i], vectors[i], 10 * meanings @ vectors[i]))
        say(f"In the photo it sees: {', '.join(word for word, *_ in shown[1:])}")
    if explain:
        regions = matching.regions(model.match, corpus)
        steps = [
            Step(
                word,
                None,
                (regions @ vector).softmax(0).tolist(),
                [weights.softmax(0).tolist()],
                [],
            )
            for word, vector, weights in shown
        ]
        pieces = [data.spell(text, corpus.lexicon) for text in texts]
        commands.write_explanation(
            explain, Explanation(result, steps, [pieces], True, corpus.photo(0)), image
        )
    return result


CAPTIONER = commands.Captioner(
    name="closest",
    description=__doc__,
    presets=dict.fromkeys(("demo", "small", "paper"), Config()),
    decoding=Decoding(),
    build=build,
    train=train,
    restore=restore,
    predict=predict,
    caption=caption,
    also_uses=(matching.__file__, str(Path(__file__).with_name("passages.py"))),
    shipped=Path(__file__).with_name("closest.pt"),
)
