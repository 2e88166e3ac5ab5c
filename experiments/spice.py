"""SPICE's idea (Anderson et al. 2016), on spaCy's parse: the F-score between two captions' tuples
of (object), (object, attribute) and (subject, relation, object).

It has neither SPICE's scene-graph parser nor its synonyms, so `spice_spacy` is not comparable
with the Java scorer, nor with the papers' figures.

    python -m experiments.spice predictions.jsonl
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from support.base.aliases import Argv
from support.base.flags import Parser
from support.base.messages import progress, run_command
from support.base.spacy_pipelines import SPACY, load_parser
from support.reading.predictions import read_predictions, sides

if TYPE_CHECKING:
    from spacy.tokens import Doc, Token

Tuples = set[tuple[str, ...]]
_ATTRIBUTES = ("amod", "nummod", "compound")


def _is_object(token: Token) -> bool:
    return token.pos_ in ("NOUN", "PROPN") and token.dep_ not in _ATTRIBUTES


def _children(token: Token, *kinds: str) -> list[Token]:
    return [child for child in token.children if child.dep_ in kinds]


def tuples(doc: Doc) -> Tuples:
    """'A young girl rides a horse' has (girl), (horse), (girl, young) and (girl, ride, horse)."""
    found: list[list[Token]] = []
    for token in filter(_is_object, doc):
        found += [[token], *([token, word] for word in _children(token, *_ATTRIBUTES))]
        verbs = _children(token, "acl", "relcl")  # a girl riding, a girl who rides
        verbs += [token.head] if token.dep_ in ("nsubj", "nsubjpass") else []
        links = [link for word in (token, *verbs) for link in _children(word, "prep", "agent")]
        for verb in verbs:
            found += [[token, word] for word in _children(verb, "acomp")]  # the girl is young
            if verb.pos_ == "VERB" and not _children(verb, "dobj"):
                found.append([token, verb])
        for link in verbs + links:
            others = filter(_is_object, _children(link, "dobj", "attr", "pobj"))
            found += [[token, link, other] for other in others]
    return {tuple(word.lemma_.lower() for word in words) for words in found}


def f_score(generated: Tuples, wanted: Tuples) -> float:
    return 2 * len(generated & wanted) / max(1, len(generated) + len(wanted))


def spice_each(
    references: Sequence[Sequence[str]], generations: Sequence[str], spacy: str = SPACY
) -> list[float]:
    """The F-score of each generation against the union of its references' tuples."""
    texts = list(dict.fromkeys([*generations, *(text for some in references for text in some)]))
    docs = progress(load_parser(spacy).pipe(texts), "Parsing", total=len(texts))
    of = dict(zip(texts, map(tuples, docs), strict=True))
    pairs = zip(references, generations, strict=True)
    return [f_score(of[text], set().union(*map(of.__getitem__, some))) for some, text in pairs]


def main(argv: Argv = None) -> None:
    parser = Parser(prog="python -m experiments.spice", description=__doc__)
    parser.add_path("file", "FILE", "a table of 'caption' and 'generation'")
    parser.add_argument("--spacy", default=SPACY, help="(default: %(default)s)")
    parser.add_json()
    args = parser.parse_args(argv)
    references, generations = sides(read_predictions(args.file))
    each = spice_each(references, generations, args.spacy)
    score = 100 * sum(each) / len(each)
    text = f"spice_spacy {score:.1f} (not comparable with SPICE's Java scorer)"
    print(json.dumps({"n": len(each), "spice_spacy": score}) if args.json else text)


if __name__ == "__main__":
    run_command(main)
