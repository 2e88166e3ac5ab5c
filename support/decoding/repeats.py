"""Keeping a caption from repeating its words, and from splicing names."""

import re

import torch
from torch import Tensor

from data import FIRST_TAG, FIRST_WORD, Corpus, Vocabulary


def block_repeats(
    log_probs: Tensor, written: Tensor, n: int, capitalised: Tensor | None = None
) -> Tensor:
    """The papers decode greedily, which often loops. We block repeated n-grams; 0 turns that off.

    In `log_probs` (B, V), each next word is set to -inf if it would repeat an n-gram of `written`
    (B, t), or the last word. A tag can stand twice in a row, as in PERSON_ PERSON_.

    After "Ann Lee", a second "Ann" would have to take another surname, and so make up a person.
    So a word is also blocked once it has come before another, if both are `capitalised` (V,).
    """
    t = written.shape[1]
    if n == 0 or t == 0:
        return log_probs
    words = written  # those that may be blocked
    blocked = torch.zeros_like(written, dtype=torch.bool)
    blocked[:, -1] = (written[:, -1] < FIRST_TAG) | (written[:, -1] >= FIRST_WORD)
    if capitalised is not None:
        has_capital = capitalised.to(written.device)[written]  # (B, t)
        blocked[:, :-1] = has_capital[:, :-1] & has_capital[:, 1:]
    if n <= t:
        grams = written.unfold(1, n, 1)  # every n-gram so far: (B, t - n + 1, n)
        begun = written[:, None, t - n + 1 :]  # the last n - 1 words
        repeats = (grams[..., :-1] == begun).all(-1)  # the n-grams that start with those words
        words = torch.cat([words, grams[..., -1]], 1)
        blocked = torch.cat([blocked, repeats], 1)
    penalty = torch.where(blocked, -torch.inf, 0).to(log_probs.dtype)
    return log_probs.scatter_add(1, words, penalty)


def find_name_bigrams(corpus: Corpus, vocabulary: Vocabulary) -> Tensor:
    """The ids (P, 2) of the capitalised words that stand side by side in a training caption."""
    table = torch.from_numpy(vocabulary.encode(corpus.lexicon))
    ids = torch.cat([table[text["word"].tolist()] for text in corpus.training_texts("caption")])
    pairs = torch.stack([ids[:-1], ids[1:]], 1)
    return pairs[vocabulary.capitalised[pairs].all(1)].unique(dim=0)


def block_name_bigrams(
    log_probs: Tensor, word: Tensor, story: Tensor, known: Tensor, capitalised: Tensor
) -> Tensor:
    """A model that writes names word by word can make up a person, such as "Ann Lind" from Ann Lee
    and Bo Lind. So after a capitalised `word` (B,), another is set to -inf in `log_probs` (B, V)
    unless the `story` (B, S) or the `known` pairs have the two side by side."""
    known, capitalised = known.to(word.device), capitalised.to(word.device)
    in_story = story[:, 1:] * (story[:, :-1] == word[:, None])  # what follows the word, or PAD
    in_captions = known[:, 1] * (known[:, 0] == word[:, None])
    blocked = capitalised[word, None] & capitalised
    blocked = blocked.scatter(1, torch.cat([in_story, in_captions], 1), False)
    return log_probs.masked_fill(blocked, -torch.inf)


def without_loops(caption: str, longest: int, article: str) -> str:
    """Where a sentence, or a phrase of up to `longest` words, comes twice or more in a row, keep
    it once, unless the article has it so too. This is for the models in experiments/ that write BPE
    tokens. Blocking one would make them misspell a name, so they write freely and are tidied after.

    >>> without_loops("Duran Duran play in the park in the park, Oslo, Oslo.", 8, "By Duran Duran")
    'Duran Duran play in the park, Oslo.'
    """
    if not longest:
        return caption
    phrase = rf"(?<!\S)(\S+(?: \S+){{0,{longest - 1}}}?|\S.*?[.!?][”’\"]?)"
    word_ends = r"(?=[,.;:!?)”’\"]*(?: |$))"
    again = rf"(?: \1{word_ends}|, \1(?=[,.]|$){word_ends})+"
    shorter = re.sub(phrase + again, lambda m: m[0] if m[0] in article else m[1], caption)
    return caption if shorter == caption else without_loops(shorter, longest, article)
