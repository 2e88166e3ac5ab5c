"""Warnings about text that a model cannot read well, and scores that could mislead."""

import re
from collections import Counter

import numpy as np

import metrics
from data import Caption, Corpus
from support.base.messages import say


def some_articles(corpus: Corpus) -> str:
    indices = np.unique(np.linspace(0, len(corpus.samples) - 1, 20).astype(int))
    return " ".join(corpus.spelt(index, "article") for index in indices)


def warn_about_text(corpus: Corpus) -> None:
    text = some_articles(corpus)
    words = re.findall(r"[^\W\d_]+", text.lower())
    letters = "".join(words)
    # A third or more of English is function words. Other languages share a few, such as "in".
    function_words = sum(word in metrics.FUNCTION_WORDS for word in words)
    has_few = len(words) >= 15 and function_words < 0.15 * len(words)
    if has_few or sum(map(str.isascii, letters)) < len(letters) / 2:
        say("Warning: this text does not look like English, which is all that the models read.")
    elif text.islower() or text.isupper():
        say("Warning: this text is all in one case, and names are found by their capitals.")


def _is_only_names(caption: Caption) -> bool:
    rest = caption.caption
    for entity in caption.entities:
        rest = rest.replace(entity["text"], "")
    words = set(re.findall(r"\w+", rest.lower()))
    return bool(caption.entities) and words <= metrics.FUNCTION_WORDS


def warn_about_scores(captions: list[Caption]) -> None:
    total = len(captions)
    if total < 200:
        say(f"Warning: scores on only {total} samples move a lot by chance. Use 200 or more.")
    [(template, same)] = Counter(caption.template for caption in captions).most_common(1)
    if same > max(1, total / 2):
        say(f"Warning: {same} of {total} captions are the same, names aside: {template!r}")
    if (bare := sum(map(_is_only_names, captions))) > total / 2:
        say(f"Warning: {bare} of {total} captions are nothing but names, which CIDEr overrates.")
