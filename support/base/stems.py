"""METEOR's stemmer: Snowball English (Porter 2001)."""

import re
from functools import lru_cache

from support.base.aliases import TextFields


def _pairs(text: str) -> TextFields:
    return {old: new for old, _, new in (item.partition(">") for item in text.split())}


_IRREGULAR = _pairs(
    "skis>ski skies>sky dying>die lying>lie tying>tie idly>idl gently>gentl ugly>ugli early>earli "
    "only>onli singly>singl sky>sky news>news howe>howe atlas>atlas cosmos>cosmos bias>bias "
    "andes>andes"
)
_WHOLE = "inning outing canning herring earring proceed exceed succeed".split()
_STEP_2 = _pairs(
    "tional>tion enci>ence anci>ance abli>able entli>ent izer>ize ization>ize ational>ate "
    "ation>ate ator>ate alism>al aliti>al alli>al fulness>ful ousli>ous ousness>ous iveness>ive "
    "iviti>ive biliti>ble bli>ble ogi>og fulli>ful lessli>less li"
)
_STEP_3 = _pairs("tional>tion ational>ate alize>al icate>ic iciti>ic ical>ic ful ness ative")
_STEP_4 = _pairs("al ance ence er ic able ible ant ement ment ent ism ate iti ous ive ize ion")
_MUST_FOLLOW = {"ogi": "l", "li": "cdeghkmnrt", "ion": "st"}
_VOWEL = re.compile("[aeiouy]")
_SYLLABLE = re.compile("[aeiouy][^aeiouy]")
_SHORT_ENDING = re.compile("([^aeiouy][aeiouy][^aeiouywxY]|^[aeiouy][^aeiouy])$")


def _region(word: str, start: int) -> int:
    match = _SYLLABLE.search(word, start)
    return match.end() if match else len(word)


def _strip_inflection(word: str, r1: int) -> str:
    if match := re.search("eed(ly)?$", word):
        return word[: match.start()] + "ee" if match.start() >= r1 else word
    match = re.search("(ed|ing)(ly)?$", word)
    if not match or not _VOWEL.search(word, 0, match.start()):
        return word
    word = word[: match.start()]
    if re.search(r"([bdfgmnprt])\1$", word):
        return word[:-1]
    short = len(word) <= r1 and _SHORT_ENDING.search(word)
    return word + "e" if short or word.endswith(("at", "bl", "iz")) else word


@lru_cache(maxsize=200_000)
def stem(word: str) -> str:
    """Martin Porter's second algorithm, for a word without apostrophes.

    >>> stem("running"), stem("generously"), stem("ponies")
    ('run', 'generous', 'poni')
    """
    if len(word) <= 2 or word in _IRREGULAR:
        return _IRREGULAR.get(word, word)
    word = re.sub("(^|[aeiouy])y", r"\1Y", word)  # Y is y as a consonant
    prefix = re.match("gener|commun|arsen", word)
    r1 = prefix.end() if prefix else _region(word, 0)  # suffixes go only if they lie past r1 or r2
    r2 = _region(word, r1)
    if word.endswith("sses"):
        word = word[:-2]
    elif word.endswith(("ied", "ies")):
        word = word[:-2] if len(word) > 4 else word[:-1]
    elif re.search("[aeiouy].*[^us]s$", word):
        word = word[:-1]
    if word in _WHOLE:
        return word
    word = re.sub("(?<=.[^aeiouy])[yY]$", "i", _strip_inflection(word, r1))
    for rules, region in ((_STEP_2, r1), (_STEP_3, r1), (_STEP_4, r2)):
        if suffix := max(filter(word.endswith, rules), key=len, default=""):
            rest = word[: -len(suffix)]
            far_enough = len(rest) >= (r2 if suffix == "ative" else region)
            if far_enough and rest[-1] in _MUST_FOLLOW.get(suffix, rest[-1]):
                word = rest + rules[suffix]
    rest = word[:-1]
    silent_e = len(rest) >= r2 or (len(rest) >= r1 and not _SHORT_ENDING.search(rest))
    if (word.endswith("e") and silent_e) or (word.endswith("ll") and len(rest) >= r2):
        word = rest
    return word.replace("Y", "y")
