"""Where the spaces go in printed English."""

import re
import unicodedata
from collections.abc import Sequence


def plain(caption: str) -> str:
    """A caption with single spaces, with é as one character, and no unpaired surrogates."""
    whole = caption.encode(errors="ignore").decode()
    return " ".join(unicodedata.normalize("NFC", whole).split())


_NO_SPACE_BEFORE = re.compile(r"""[.,;:!?%°)”’'"/*-]|\):|’’|[’'](s|re|ve|ll|d|m)|n[’']t""", re.I)
_NO_SPACE_AFTER = re.compile(r"[(“‘£€¥₹#/-]|[A-Z]{0,2}\$")
_UNIT = r"\S*\d ([ap]m|m\.?|[gG]|[ckm]m|[km]g|km/h|ft|lb|mph)|° [CF]\.?"  # £3m, 5pm, 41°C
_ONE_WORD = re.compile(rf"[Cc]an not|gon na|got ta|([Ww]e|I) d|{_UNIT}")  # that spaCy splits
_AFTER_A_DASH = "a an and but despite from her his or the were which yet".split()


def _is_dash(words: Sequence[str], i: int) -> bool:
    """A hyphen stands for a dash in "she said - and left", but not in "hit-and-run"."""
    if words[i] != "-" or i + 1 == len(words):
        return False
    hyphen_follows = "-" in words[i + 2 : i + 3]
    return words[i + 1] in _AFTER_A_DASH and not hyphen_follows


def _opens(words: Sequence[str], i: int) -> bool:
    """Whether this mark belongs to the word after it, unless it closes a quotation."""
    if words[i] in ("'", "’") and re.fullmatch(r"\d0s", "".join(words[i + 1 : i + 2])):
        return True  # the ’90s
    if words[i] == "'" and i > 0 and re.fullmatch(r"\w{2,}s", words[i - 1]):
        return words[i - 1] in ("says", "was", "his")  # else it is the boys' club
    return words[i] == '"' or (words[i] == "'" and "'" in words[i + 1 :])


def detokenize(words: Sequence[str]) -> str:
    """Undo spaCy's tokenisation, so that a caption reads as English.

    >>> detokenize(["Ana", "’s", "(", "long", "-", "lost", ")", "£", "3", "m", "boat", "."])
    'Ana’s (long-lost) £3m boat.'
    """
    text = ""
    glued = True  # whether the word before wants no space after it
    open_quotes: set[str] = set()
    for i, word in enumerate(words):
        opens = word not in open_quotes and _opens(words, i)
        if opens:
            open_quotes.add(word)
        else:
            open_quotes.discard(word)
        alone = _is_dash(words, i)
        closes = not opens and not alone and _NO_SPACE_BEFORE.fullmatch(word)
        was_split = i > 0 and _ONE_WORD.fullmatch(f"{words[i - 1]} {word}")
        text += word if glued or closes or was_split else f" {word}"
        glued = opens or (bool(_NO_SPACE_AFTER.fullmatch(word)) and not alone)
    return text
