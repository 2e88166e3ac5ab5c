"""An explanation as a picture for a slide."""

import math
import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from support.app.explaining import SHARES, Explanation, Step
from support.corpus.images import open_image
from support.training.curves import COLOURS, font, png

MARGIN = 0.0625  # of the photo, on each side of the centre crop
_CARD = 190  # pixels
_GAP = 18


def _wrap(text: str, size: int, width: int, lines: int) -> str:
    """At most this many lines of this width."""
    letters = width * len(text) // max(1, int(1.1 * font(size).getlength(text)))  # in a line
    return textwrap.fill(text, max(4, letters), max_lines=lines, placeholder="...")


def _lit(photo: Image.Image, weights: list[float]) -> Image.Image:
    """The photo, dimmed where there is less attention, but never below half."""
    grid = np.array(weights, np.float32).reshape(math.isqrt(len(weights)), -1) / max(weights)
    mask = Image.fromarray((128 + 127 * grid).astype(np.uint8))
    mask = mask.resize(photo.size, Image.Resampling.BILINEAR)
    return Image.composite(photo, Image.new("RGB", photo.size), mask)


def _passage(step: Step, explanation: Explanation) -> str:
    """The name's sentence, or else the piece of text with most attention."""
    if explanation.by_sentence:
        [beta] = step.texts
        [sentences] = explanation.texts
        j = int(np.argmax(beta)) if step.sentence is None else step.sentence
        weight = f", {beta[j]:.2f}" if max(beta) else ""
        return f"[{j + 1}{weight}] {sentences[j]}" if weight or step.name else ""
    n = int(step.shares[2:] > step.shares[1:2])  # the entity set, if it gave more than the article
    i = int(np.argmax(step.texts[n]))
    pieces = explanation.texts[n]
    before = "".join(pieces[max(0, i - 4) : i])
    after = "".join(pieces[i + 1 : i + 5])
    return f"{step.texts[n][i]:.2f}: {before} [{pieces[i].strip()}] {after}"


def _seen(width: int, height: int) -> tuple[float, float, float, float]:
    """The box of a photo that the ResNet sees."""
    return MARGIN * width, MARGIN * height, (1 - MARGIN) * width, (1 - MARGIN) * height


def attention(explanation: Explanation) -> bytes:
    """A card for each word: where it looked in the photo and in the text."""
    steps = explanation.steps
    photo = None
    if explanation.photo:
        whole = open_image(explanation.photo)
        photo = whole.crop(_seen(*whole.size))
        photo = ImageOps.contain(photo, (_CARD, _CARD))
    columns = min(10, max(5, math.ceil(len(steps) / 2)))
    width = columns * (_CARD + _GAP) + _GAP
    height = 160 + (photo.height if photo else 0)  # of a card
    picture = Image.new("RGB", (width, 130 + height * math.ceil(len(steps) / columns)), "white")
    pen = ImageDraw.Draw(picture)
    title = _wrap(explanation.caption.caption, 28, width - 2 * _GAP, 2)
    pen.text((_GAP, 14), title, "black", font(28))
    key = "Under each word: [sentence, its attention] that the name came from, or that had most."
    key = key if explanation.by_sentence else "Under each word: the token with most attention."
    pen.text((_GAP, 92), key, "#555555", font(16))
    x = _GAP + font(16).getlength(key)
    for how, colour in zip(SHARES[: len(steps[0].shares) if steps else 0], COLOURS, strict=False):
        pen.rectangle((x + 14, 96, x + 26, 108), colour)
        pen.text((x + 31, 92), how, "#555555", font(16))
        x += 31 + font(16).getlength(how)
    for t, step in enumerate(steps):
        x = _GAP + t % columns * (_CARD + _GAP)
        y = 130 + t // columns * height
        pen.text((x, y), _wrap(step.shown, 20, _CARD, 1), "black", font(20))
        pen.text((x, y + 24), "" if step.name is None else step.word, COLOURS[2], font(13))
        if photo:
            picture.paste(_lit(photo, step.image) if step.image else photo, (x, y + 44))
        y += height - 112
        edges = x + _CARD * np.cumsum([0, *step.shares])
        for left, right, colour in zip(edges, edges[1:], COLOURS, strict=False):
            if right - left >= 1:
                pen.rectangle((left, y, right - 1, y + 7), colour)
        pen.text((x, y + 12), _wrap(_passage(step, explanation), 13, _CARD, 5), "black", font(13))
    return png(picture)
