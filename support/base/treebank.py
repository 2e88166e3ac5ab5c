"""COCO's tokeniser, for `--protocol coco`.

COCO's scorer runs Stanford's Java PTBTokenizer. docs/metrics.md says how closely this follows it.
"""

import re
import unicodedata

_SPELLINGS = str.maketrans(
    {"’": "'", "‘": " ", "“": " ", "”": " ", "…": " ", "–": " ", "—": " ", "£": " # ", "€": " $ "}
)
_BRACKETS = dict(zip("()[]{}", "-lrb- -rrb- -lsb- -rsb- -lcb- -rcb-".split(), strict=True))
_ABBREVIATIONS = (
    "mr mrs ms dr prof st mt ft jr sr inc ltd co corp bros vs etc gen gov sen rep rev lt col sgt "
    "capt jan feb aug sept oct nov dec ph.d al hon mo reps"
)
_CLITIC = r"(?:n't|'(?:s|re|ve|ll|d|m))\b"
_WORD = r"(?:[dlo]'(?=\w\w))?(?:(?!n't\b)\w)+"
_TOKEN = re.compile(
    rf"""
      {_CLITIC} | 'n' | '\d0s | '\d\d(?=\s) | '(?:em|cause)\b
    | can(?=not\b) | (?:gon|wan)(?=na\b) | got(?=ta\b)
    | (?:{"|".join(map(re.escape, _ABBREVIATIONS.split()))})\. | (?:no|ca|fig)\.(?=\ ?\d)
    | (?:[a-z]\.)+(?!\w)(?:-\w+)*                # u.s.
    | [a-z]{{0,3}}\$ | [\#@][a-z]\w*
    | \d+(?:[.,:]\d+)+(?:[a-z]*(?:-\w+)+)?       # 3.5, 1,000-year-old
    | (?-i:[A-Z]+(?:[&+][A-Z]+)+)                # R&B
    | [a-z]\w*(?:[.!?][a-z]\w*)+                 # example.com
    | (?-i:[A-HJ-XZ])'[a-z]{{3,}} | [a-z]+[aeiouy]'[aeiou][a-z]*  # N'Golo, Shi'ite
    | {_WORD}(?:[-/]{_WORD})*
    | [?!]+ | \*+ | \S
    """,
    re.I | re.X,
)


def treebank_words(caption: str, cased: bool = False) -> list[str]:
    """Clitics come off, hyphens stay, and most punctuation is dropped.

    >>> treebank_words("José’s well-earned win (U.S. Open).")
    ['josé', "'s", 'well-earned', 'win', '-lrb-', 'u.s.', 'open', '-rrb-']
    """
    tokens = _TOKEN.findall(unicodedata.normalize("NFC", caption).translate(_SPELLINGS))
    kept = [_BRACKETS.get(token, token) for token in tokens if token not in set("\"'`.?!,:;-")]
    return kept if cased else [token.lower() for token in kept]
