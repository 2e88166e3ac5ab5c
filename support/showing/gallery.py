"""`--gallery`: many captions on one self-contained page, from gallery.html."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

import metrics
from data import Caption, Corpus, Indices
from support.base.aliases import TextFields
from support.base.files import check_ours, replacing
from support.base.messages import UserError, progress
from support.base.spacing import plain
from support.base.spacy_pipelines import NoSpacy
from support.reading.photos import BadImage
from support.showing.attention_page import TEMPLATES, jpeg
from support.showing.errors import CAUSES, name_pattern

MOST_CARDS = 300
LONGEST_ARTICLE = 20_000  # characters that a card shows in full
_MARK = b'<meta name="generator" content="caption gallery">'


def check(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"Cannot write the gallery to {path}. Name an .html file.")
    check_ours(path, "--gallery", _MARK)


def _choose(ciders: list[float]) -> list[int]:
    """The samples to show. If there are too many: the worst, the best, and others at random."""
    shuffled = np.random.default_rng(0).permutation(len(ciders)).tolist()
    ranked = sorted(shuffled, key=ciders.__getitem__)
    quarter = MOST_CARDS // 4
    distinct = dict.fromkeys(ranked[:quarter] + ranked[-quarter:] + shuffled)
    return sorted(list(distinct)[:MOST_CARDS])


def _names(texts: list[str], spacy: str) -> list[list[str]]:
    try:
        return [[name for name, _ in found] for found in metrics.find_entities(texts, spacy)]
    except NoSpacy:
        return [[] for _ in texts]


def _marked(text: str, names: list[str], others: list[str], miss: str) -> list[tuple[str, str]]:
    """The text in pieces, each with its class. A name is 'right' if one of the `others` matches it,
    'repeated' if its match is taken by an earlier mention, and else `miss`."""
    matched = metrics.match_entities(others, names, partial=False)
    text = plain(text)  # as the NER model saw it
    pieces = []
    for j, name in enumerate(names):
        if found := name_pattern(name).search(text):
            is_repeat = metrics.match_entities(others, [name], partial=False)
            kind = "right" if j in matched else "repeated" if is_repeat else miss
            pieces += [(text[: found.start()], ""), (found[0], kind)]
            text = text[found.end() :]
    return [*pieces, (text, "")]


def _with_names_marked(text: str, kinds: TextFields) -> list[tuple[str, str]]:
    """An article in pieces, each with its class. A very long one is shortened between the names."""
    any_name = "|".join(name_pattern(name).pattern for name in sorted(kinds, key=len, reverse=True))
    parts = re.split(f"({any_name})", text) if kinds else [text]  # plain text and names in turn
    room = max(100, LONGEST_ARTICLE // len(parts)) if len(text) > LONGEST_ARTICLE else len(text)
    pieces = []
    for number, part in enumerate(parts):
        kind = next((kinds[n] for n in kinds if number % 2 and name_pattern(n).fullmatch(part)), "")
        is_long = not kind and len(part) > 2 * room
        pieces.append((f"{part[:room]} […] {part[-room:]}" if is_long else part, kind))
    return pieces


def write(
    path: Path,
    title: str,
    corpus: Corpus,
    indices: Indices,
    captions: list[Caption],
    spacy: str,
    causes: Sequence[list[TextFields]] = (),
) -> None:
    """`causes` are those of `errors.find_causes`. With them, the page can filter by cause."""
    references = [caption.reference for caption in captions]
    generations = [caption.caption for caption in captions]
    ciders = metrics.cider_each(metrics.pair_up(references, generations))  # with the idf of all
    shown = _choose(ciders)
    wanted = _names([references[i] for i in shown], spacy)
    written = _names([generations[i] for i in shown], spacy)
    cards = []
    for n, i in enumerate(progress(shown, "Drawing the gallery")):
        photo = ""
        with suppress(BadImage):  # there is none, or it has been moved
            seen = indices[i] if corpus.image_of is None else corpus.image_of[indices[i]]
            photo = jpeg(corpus.photo(seen), 280)
        judged = bool(references[i])
        reference = _marked(references[i], wanted[n], written[n], "missed")
        inserted = [entity["text"] for entity in captions[i].entities]
        kinds = {name: kind for name, kind in reference if kind == "missed"}
        kinds |= dict.fromkeys([*written[n], *inserted], "chosen")
        card = {
            "id": corpus.record(indices[i])["id"],
            "jpeg": photo,
            "cider": 100 * ciders[i] if judged else None,
            "reference": reference,
            "generation": _marked(generations[i], written[n], wanted[n], "wrong" if judged else ""),
            "template": captions[i].template,
            "headline": _with_names_marked(corpus.spelt(indices[i], "headline"), kinds),
            "article": _with_names_marked(corpus.spelt(indices[i], "article"), kinds),
            "causes": causes[i] if causes else [],
        }
        cards.append(card)
    page = TEMPLATES.get_template("gallery.html").render(
        title=title,
        cards=cards,
        total=len(captions),
        causes=CAUSES if causes else {},
        counts=Counter(cause for i in shown if causes for cause in {e["cause"] for e in causes[i]}),
    )
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))
