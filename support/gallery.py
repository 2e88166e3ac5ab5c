"""Many captions on one self-contained page, from gallery.html."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

import metrics
from data import Caption, Indices
from metrics import NoSpacy, progress
from support.app.attention_page import TEMPLATES, jpeg
from support.corpus.images import BadImage
from support.corpus.prepared import Corpus
from support.files import replacing

MARK = b'<meta name="generator" content="caption gallery">'
_MOST = 300  # samples


def _names(texts: list[str], spacy: str) -> list[list[str]]:
    try:
        return [[name for name, _ in found] for found in metrics.find_entities(texts, spacy)]
    except NoSpacy:
        return [[] for _ in texts]


def _marked(text: str, names: list[str], others: list[str], miss: str) -> list[tuple[str, str]]:
    """The text in pieces, each with its class: '' for no name, 'right' if matched, else `miss`."""
    matched = metrics.match_entities(others, names, partial=False)
    pieces = []
    for j, name in enumerate(names):
        before, *after = re.split(rf"(?<!\w){re.escape(name)}(?!\w)", text, maxsplit=1)
        if after:
            pieces += [(before, ""), (name, "right" if j in matched else miss)]
            [text] = after
    return [*pieces, (text, "")]


def is_gallery(path: Path) -> bool:
    return MARK in path.read_bytes()


def write(
    path: Path, title: str, corpus: Corpus, indices: Indices, captions: list[Caption], spacy: str
) -> None:
    references = [caption.reference for caption in captions]
    generations = [caption.caption for caption in captions]
    ciders = metrics.cider_each(metrics.pair_up(references, generations))  # with the idf of all
    shuffled = np.random.default_rng(0).permutation(len(captions)).tolist()
    ranked = sorted(shuffled, key=ciders.__getitem__)
    chosen = dict.fromkeys(
        ranked[: _MOST // 4] + ranked[-_MOST // 4 :] + shuffled
    )  # worst, best, any
    shown = sorted(list(chosen)[:_MOST])
    wanted = _names([references[i] for i in shown], spacy)
    written = _names([generations[i] for i in shown], spacy)
    cards = []
    for n, i in enumerate(progress(shown, "Drawing the gallery")):
        photo = ""
        with suppress(BadImage):  # there is none, or it has been moved
            seen = indices[i] if corpus.image_of is None else corpus.image_of[indices[i]]
            photo = jpeg(corpus.photo(seen), 280)
        judged = bool(references[i])
        card = {
            "id": corpus.record(indices[i])["id"],
            "jpeg": photo,
            "cider": 100 * ciders[i] if judged else None,
            "reference": _marked(references[i], wanted[n], written[n], "missed"),
            "generation": _marked(generations[i], written[n], wanted[n], "wrong" if judged else ""),
        }
        cards.append(card)
    page = TEMPLATES.get_template("gallery.html").render(
        title=title, cards=cards, total=len(captions)
    )
    with replacing(path) as file:
        file.write(page.encode())
