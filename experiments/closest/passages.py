"""Which parts of an article can stand as a caption: its prose, in whole clauses.

`closest` uses `prose` and `Breaks`. The rest keeps what plus.py copies in whole clauses, and has
that file's shapes. These rules know no grammar, so some cuts leave a fragment.
"""

import re
from collections.abc import Container

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
from data import BOS, EOS, Text, spell
from metrics import FUNCTION_WORDS

# A sentence that is cut before one of these is usually still a sentence.
CLAUSE_OPENERS = frozenset(
    """. ; : – — | after although amid as because before but despite during following if since
    unless until when while""".split()
)
# So is one that is cut at a comma, if a clause opener or one of these follows the comma.
AFTER_COMMA = frozenset("and so then where which who with".split())
# A cut may not follow one of these, a clause opener or a function word.
UNFINISHED = frozenset(", - ! ? described even just known only seen used versus well".split())
# spaCy takes the full stop after these titles and ranks for a token, and often for an ending.
TITLES = frozenset(
    """Amb Asst Atty Brig Capt Cdr Ch Cllr Cmdr Col Const Cpl Dep Det Fr Ft Hon Insp Lt Maj Mgr Msgr
    Ofc Pfc Pres Pte Pvt Revd Rt Sec Sgt Snr Spc Sr Ste Supt""".split()
)

_SENTENCE_END = re.compile(r"""[.!?…][”’"')\s]*$""")
_DASH = re.compile(r"—|--|(?<!\S)[-–](?= )")  # but not the one in "US–China"
# What stands before a dateline's dash or colon: "OSLO, May 5 –", "Oslo (Reuters) –" or "OSLO:".
_DATELINE = re.compile(rf"(?:[A-Z]{{2}}.*?|.*?\) ?|)(?:{_DASH.pattern})|[A-Z]{{2}}[^a-z]*?: ")


def _without_dateline(sentence: Text, lexicon: list[str]) -> Text:
    """A dateline has no word in lower case, and nor has the word after it."""
    text = spell(sentence, lexicon)
    if not (dateline := _DATELINE.match(text)):
        return sentence
    if len(_DASH.findall(text)) == 2 and not re.search("[,(]", dateline[0]):
        return sentence  # "NASA – Europe's partner – sent a team"
    words = [lexicon[word] for word in sentence["word"]]
    ends = np.cumsum([len(word) for word in words] + sentence["space"])  # of each token, in `text`
    first = int(np.searchsorted(ends, dateline.end())) + 1  # the token after the dateline
    if first == len(words) or any(word.islower() for word in words[: first + 1]):
        return sentence
    rest = sentence[first:].copy()
    rest["sentence"][0] = True
    return rest


def whole_sentences(text: Text, lexicon: list[str]) -> list[Text]:
    """As `data.sentences`, but none ends at a title such as "Det."."""
    text = text.copy()
    for start in np.flatnonzero(text["sentence"][2:]) + 2:
        title, stop = (lexicon[word] for word in text["word"][start - 2 : start])
        text["sentence"][start] = not (title in TITLES and stop == ".")
    return data.sentences(text)


def prose(sentences: list[Text], lexicon: list[str]) -> list[Text]:
    """The story's own sentences, or all of them if none looks like one.

    Bylines, dates, menus and credits seldom end as a sentence does. Those that do are nearly all
    names and numbers, with few words in lower case.
    """
    kept = []
    for sentence in sentences:
        text = spell(sentence, lexicon)
        in_lower_case = sum(word.islower() for word in text.split())
        if _SENTENCE_END.search(text) and in_lower_case >= 5:
            kept.append(_without_dateline(sentence, lexicon))
    return kept or sentences


class Breaks:
    """For each place of a text and its end: 2 between sentences, 1 where one could be cut."""

    def __init__(self, lexicon: list[str]) -> None:
        def among(words: Container[str]) -> np.ndarray:
            return np.array([word in words for word in lexicon])

        participle = np.array([word.islower() and word.endswith("ing") for word in lexicon])
        self._opener = among(CLAUSE_OPENERS)
        self._comma = among({","})
        self._after_comma = among(CLAUSE_OPENERS | AFTER_COMMA) | participle
        self._loose = among(FUNCTION_WORDS | CLAUSE_OPENERS | UNFINISHED | TITLES)
        self._quote = among(set("'\"‘’“”()"))

    def __call__(self, text: Text) -> np.ndarray:
        """A cut comes before a clause, after four tokens with no comma that end in a content word,
        and neither inside a name nor inside a quotation that this sentence opened."""
        word = text["word"]
        places = np.arange(len(text))
        start = np.maximum.accumulate(places * text["sentence"])  # of each token's sentence
        last_mark = np.maximum(start, np.maximum.accumulate(places * self._quote[word]))
        opens = self._quote[word] & ~text["space"] & np.roll(text["space"], 1)
        unfinished = np.roll(self._loose[word] | opens[last_mark], 1)
        follows_comma = np.roll(self._comma[word], 1)
        phrase_start = np.maximum(start, np.maximum.accumulate(places * follows_comma))
        clause = self._opener[word] | (self._comma[word] & np.roll(self._after_comma[word], -1))
        cut = clause & ~unfinished & (places >= phrase_start + 4)
        cut &= text["entity"] | (text["tag"] == 0)
        return np.append(np.where(text["sentence"], 2, cut), 2)


def first_two_sentences(breaks: Tensor) -> Tensor:
    """The breaks of those alone. As a rule they are the headline and the best sentence."""
    return breaks * ((breaks == 2).cumsum(1) <= 2)


def block_repeats(log_p: Tensor, words: Tensor, may_repeat: Tensor) -> Tensor:
    """Forbid each content word among `words` (R, t), and whatever followed the last one before."""
    blocked = ~may_repeat[words.clamp(max=len(may_repeat) - 1)] | (words >= len(may_repeat))
    blocked[:, 1:] |= words[:, :-1] == words[:, -1:]
    return log_p.scatter(1, words * blocked, -torch.inf)  # the others land on PAD, never written


def splices(ahead: Tensor, ids: Tensor, breaks: Tensor, stop: int, W: int) -> tuple[Tensor, Tensor]:
    """How badly each next word (R, W) would break the passage that is being copied, and the places
    that would not. `ahead` has the places at which it goes on. All are shaped as `breaks` is."""
    reached = (breaks * ahead).amax(1, keepdim=True)
    free = ahead | ((reached == 2) & (breaks == 2))  # after one sentence, any other may start
    count = torch.ones(len(ids), W, device=ids.device)
    # Ending in mid-clause reads worst: a full stop belongs at a cut, and EOS after a sentence.
    count[:, stop] = 2.5 * (reached[:, 0] != 1)
    count[:, EOS] = 2.5 * (reached[:, 0] != 2)
    return count.scatter(1, ids * free, 0), free


def follow_passage(word: Tensor, ids: Tensor, breaks: Tensor, stop: int, free: Tensor) -> Tensor:
    """The places after `word` (R, 1): in the passage if it kept to it, else wherever it stands.
    At the start, and after a full stop that cut a passage short, those of every sentence."""
    same = ids == word
    left = ~(same & free).any(1, keepdim=True)
    anew = left & ((word == stop) | (word == BOS))
    return torch.where(anew, breaks == 2, F.pad(same & (free | left), (1, -1)))
