"""A line of warning wherever captions or scores are not to be trusted."""

import re
from collections import Counter

import numpy as np

import data
from data import Caption, Model
from metrics import FUNCTION_WORDS, say
from support.corpus.demo import SIGN_OFF
from support.corpus.prepared import Corpus


def _some_articles(corpus: Corpus) -> str:
    indices = np.unique(np.linspace(0, len(corpus.samples) - 1, 20).astype(int))
    return " ".join(data.spell(corpus.text(i, "article"), corpus.lexicon) for i in indices)


def about_text(corpus: Corpus) -> None:
    text = _some_articles(corpus)
    words = re.findall(r"[^\W\d_]+", text.lower())
    letters = "".join(words)
    # A third or more of English is such words. Other languages share a few, such as "a" and "in".
    few = len(words) >= 15 and sum(word in FUNCTION_WORDS for word in words) < 0.15 * len(words)
    if few or sum(map(str.isascii, letters)) < len(letters) / 2:
        say("Warning: this text does not look like English, which is all that the models read.")
    elif text.islower() or text.isupper():
        say("Warning: this text is all in one case, and names are found by their capitals.")


def about_model(model: Model, corpus: Corpus) -> None:
    if getattr(model, "synthetic", False) and SIGN_OFF not in _some_articles(corpus):
        say(
            "Warning: this model was trained on the synthetic demo, and writes nonsense for other "
            "text. Train on real data, or try `python -m experiments.baselines caption --model "
            "closest`."
        )


def _only_names(caption: Caption) -> bool:
    rest = caption.caption
    for entity in caption.entities:
        rest = rest.replace(entity["text"], "")
    return bool(caption.entities) and set(re.findall(r"\w+", rest.lower())) <= FUNCTION_WORDS


def about_scores(captions: list[Caption]) -> None:
    count = len(captions)
    if count < 200:
        say(f"Warning: scores on only {count} samples move a lot by chance. Use 200 or more.")
    [(template, same)] = Counter(caption.template for caption in captions).most_common(1)
    if same > max(1, count / 2):
        say(f"Warning: {same} of {count} captions are the same, names aside: {template!r}")
    if (bare := sum(map(_only_names, captions))) > count / 2:
        say(f"Warning: {bare} of {count} captions are nothing but names, which CIDEr overrates.")
