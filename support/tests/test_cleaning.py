"""Cleaning drops markup, and loses no word."""

import random
import re
import time
import unicodedata

import pytest

from support.reading.cleaning import clean
from support.tests.helpers import (
    in_scratch_folder,  # noqa: F401
    text_corpus,
)


@pytest.mark.parametrize(
    "raw, cleaned",
    [
        (
            '<p class="x">One <a href="/?a=1&b=2">link</a>.</p><p>Two<br/>three</p>',
            "One link.\n\nTwo\n\nthree",
        ),
        ("<script>if (a<b) go()</script><!-- note -->Text", "Text"),
        ('<script>go("<!--")</script>Text<!-- note -->', "Text"),
        ("Fish &amp; chips &#8364;3&nbsp;each, R&D&notes", "Fish & chips €3 each, R&D&notes"),
        ("3 < 5 and 7 > 2, a <b and c> d", "3 < 5 and 7 > 2, a <b and c> d"),
        ("Jose\u0301 and Jos\u00e9", "José and José"),
        ("👩\u200d🚀 北京 Москва مصر", "👩\u200d🚀 北京 Москва مصر"),
        ("a\u00a0b\u202fc\u200b co\u00adop\0", "a b c coop"),
        (
            "said Sunday.Investigators came in 2013.The end",
            "said Sunday. Investigators came in 2013. The end",
        ),
        ('died."I loved him."The end', 'died. "I loved him." The end'),
        ("U.S.Army, a Ph.D in 3.5, example.com", "U.S.Army, a Ph.D in 3.5, example.com"),
        ("He [the mayor [sic]] left [1].", "He the mayor left."),
        ("The [far right] and [left] lost [...] it", "The far right and left lost it"),
        ("[W]e saw boat[s] of Ruiz[the mayor]", "We saw boats of Ruiz the mayor"),
        ("“[Ana][Ruiz] won,[12]and left”", "“Ana Ruiz won, and left”"),
        ("One<figure><img><FIGCAPTION id=a><p>Ann</p></FIGCAPTION></figure>Two", "One\n\nTwo"),
        ("One<figure><figcaption>Ann, never closed</figure>Two", "One\n\nTwo"),
        ("Ann.Lee@post.test, www.Post.Test", "Ann.Lee@post.test, www.Post.Test"),
        ("hard\r\nwrapped\r\n \r\nnext", "hard wrapped\n\nnext"),
        ("<unk> <pad> <eos> PERSON_", "<unk> <pad> <eos> PERSON_"),
    ],
)
def test_cleaning(raw, cleaned):
    assert clean(raw) == cleaned


@pytest.mark.parametrize("seed", range(10))
def test_cleaning_keeps_every_word_and_is_stable(seed):
    rng = random.Random(seed)
    words = ["Zoë", "said.", "北京", "3", "<", ">", "&", "😀", "don’t", "PERSON_", '"Yes"']
    noise = [" ", "\u00a0", "\n", "\r\n\r\n", " <b>", "</p>", " [sic] ", "&nbsp;", "\t\ufeff"]
    for _ in range(50):
        kept = rng.choices(words, k=rng.randint(0, 12))
        raw = "".join(word + rng.choice(noise) for word in kept)
        cleaned = clean(unicodedata.normalize(rng.choice(["NFC", "NFD"]), raw))
        assert cleaned.split() == kept and clean(cleaned) == cleaned


@pytest.mark.parametrize("seed", range(5))
def test_text_with_no_markup_keeps_all_its_words(seed):
    rng = random.Random(seed)
    pieces = "Ann Amazon.Com <!-- <script> <3 a<b 5>4 R&D &c [ [Ana “[W]e Zoë x_y 3.5 said".split()
    for _ in range(200):
        text = " ".join(rng.choices(pieces, k=rng.randint(1, 12)))
        words = re.findall(r"\w+", text.replace("[W]", "W"))
        assert re.findall(r"\w+", clean(text)) == words and "Amazon. " not in clean(text)


@pytest.mark.parametrize(
    "piece", ["!", '"', '"a." ', "<!--", "<script>", "[", "<a ", "ab.Cd", "<figcaption>"]
)
def test_cleaning_takes_linear_time(piece):
    started = time.process_time()
    assert clean("Ann " + piece * (200_000 // len(piece))).startswith("Ann")
    assert time.process_time() - started < 5


def test_a_figures_caption_is_no_part_of_the_article_but_can_be_the_caption():
    caption = "<figcaption>Ann waves.</figcaption>"
    corpus = text_corpus((f"<p>It opened.</p><figure>{caption}</figure><p>It rained.</p>", caption))
    assert corpus.spelt(0, "article") == "It opened. It rained."
    assert corpus.spelt(0, "caption") == "Ann waves."
