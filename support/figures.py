"""Pictures drawn with Pillow: an explanation for a slide, and a run's curves."""

import io
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from support.explaining import SHARES, Explanation, Step
from support.images import open_image

COLOURS = ("#999999", "#e69f00", "#0072b2")  # told apart with any colour vision
MARGIN = 16 / 256  # of the photo, on each side of the centre crop
_CARD, _GAP = 190, 18  # pixels


@cache
def _font(size: int) -> Any:
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):  # Pillow's own has few accents
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)


def _wrap(text: str, size: int, width: int, lines: int) -> str:
    """At most this many lines of this width."""
    rows = [""]
    for word in text.split():
        while _font(size).getlength(word) > width:
            word = word[: min(200, len(word) - 4)] + "..."
        if rows[-1] and _font(size).getlength(f"{rows[-1]} {word}") > width:
            if len(rows) == lines:
                return "\n".join(rows)[:-2] + "..."
            rows.append("")
        rows[-1] = f"{rows[-1]} {word}".strip()
    return "\n".join(rows)


def _png(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _lit(photo: Image.Image, weights: list[float]) -> Image.Image:
    """The photo, darker where there is less attention."""
    grid = np.array(weights, np.float32).reshape(math.isqrt(len(weights)), -1) / max(weights)
    mask = Image.fromarray((50 + 205 * grid).astype(np.uint8))
    mask = mask.resize(photo.size, Image.Resampling.BILINEAR)
    return Image.composite(photo, Image.new("RGB", photo.size), mask)


def _passage(step: Step, explanation: Explanation) -> str:
    """The name's sentence, or else the piece of text with most attention."""
    if explanation.by_sentence:
        [beta], [sentences] = step.texts, explanation.texts
        j = int(np.argmax(beta)) if step.sentence is None else step.sentence
        weight = f", {beta[j]:.2f}" if max(beta) else ""
        return f"[{j + 1}{weight}] {sentences[j]}" if weight or step.name else ""
    n = int(step.shares[2:] > step.shares[1:2])  # the entity set, if it gave more than the article
    i, pieces = int(np.argmax(step.texts[n])), explanation.texts[n]
    before, after = "".join(pieces[max(0, i - 4) : i]), "".join(pieces[i + 1 : i + 5])
    return f"{step.texts[n][i]:.2f}: {before} [{pieces[i].strip()}] {after}"


def attention(explanation: Explanation) -> bytes:
    """A card for each word: where it looked in the photo and in the text."""
    steps, photo = explanation.steps, None
    if explanation.photo:
        whole = open_image(explanation.photo)
        crop = [side * share for share in (MARGIN, 1 - MARGIN) for side in whole.size]
        photo = whole.resize((_CARD, _CARD), box=(crop[0], crop[1], crop[2], crop[3]))
    columns = min(10, max(5, math.ceil(len(steps) / 2)))
    width, height = columns * (_CARD + _GAP) + _GAP, 150 + _CARD * bool(photo)
    picture = Image.new("RGB", (width, 130 + height * math.ceil(len(steps) / columns)), "white")
    pen = ImageDraw.Draw(picture)
    title = _wrap(explanation.caption.caption, 28, width - 2 * _GAP, 2)
    pen.text((_GAP, 14), title, "black", _font(28))
    key = "Under each word: [sentence, its attention] that the name came from, or that had most."
    key = key if explanation.by_sentence else "Under each word: the token with most attention."
    pen.text((_GAP, 92), key, "#555555", _font(16))
    x = _GAP + _font(16).getlength(key)
    for how, colour in zip(SHARES[: len(steps[0].shares) if steps else 0], COLOURS, strict=False):
        pen.rectangle((x + 14, 96, x + 26, 108), colour)
        pen.text((x + 31, 92), how, "#555555", _font(16))
        x += 31 + _font(16).getlength(how)
    for t, step in enumerate(steps):
        x, y = _GAP + t % columns * (_CARD + _GAP), 130 + t // columns * height
        word = step.word if step.name is None else step.name or "(dropped)"
        pen.text((x, y), _wrap(word, 20, _CARD, 1), "black", _font(20))
        pen.text((x, y + 24), "" if step.name is None else step.word, COLOURS[2], _font(13))
        if photo:
            picture.paste(_lit(photo, step.image) if step.image else photo, (x, y + 44))
        y, edges = y + height - 102, x + _CARD * np.cumsum([0, *step.shares])
        for left, right, colour in zip(edges, edges[1:], COLOURS, strict=False):
            if right - left >= 1:
                pen.rectangle((left, y, right - 1, y + 7), colour)
        pen.text((x, y + 12), _wrap(_passage(step, explanation), 13, _CARD, 5), "black", _font(13))
    return _png(picture)


def curves(history: Sequence[dict[str, float]], title: str) -> bytes:
    """The training loss and the validation CIDEr of each epoch."""
    picture = Image.new("RGB", (1100, 440), "white")
    pen, font = ImageDraw.Draw(picture), _font(15)
    pen.text((20, 12), title, "black", _font(18))
    panels = ("loss", "Training loss per caption"), ("cider", "Validation CIDEr")
    for left, colour, (key, label) in zip((80, 630), COLOURS[1:], panels, strict=True):
        values = [epoch[key] for epoch in history]
        low, span = min(values), max(values) - min(values) or 1
        xs = np.linspace(left, left + 440, max(2, len(values))).tolist()
        pen.text((left, 48), label, colour, font)
        for tick in np.linspace(0, 1, 5).tolist():
            y = 380 - 295 * tick
            pen.line((left, y, left + 440, y), "#dddddd")
            pen.text((left - 10, y), f"{low + span * tick:.1f}", "#555555", font, "rm")
        for epoch in range(0, len(values), -(-len(values) // 12)):
            pen.text((xs[epoch], 390), str(epoch + 1), "#555555", font, "mt")
        pen.text((left + 220, 414), "epoch", "#555555", font, "mt")
        points = [(x, 380 - 295 * (v - low) / span) for x, v in zip(xs, values, strict=False)]
        pen.line(points, colour, 3)
        for x, y in points:
            pen.ellipse((x - 4, y - 4, x + 4, y + 4), colour)
    return _png(picture)
