"""A run's curves, drawn with Pillow."""

import io
import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

COLOURS = ("#999999", "#e69f00", "#0072b2")  # told apart with any colour vision


@cache
def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):  # Pillow's own has few accents
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)


def png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def curves(history: Sequence[dict[str, float]], title: str) -> bytes:
    """The training loss and the validation CIDEr of each epoch."""
    picture = Image.new("RGB", (1100, 440), "white")
    pen = ImageDraw.Draw(picture)
    pen.font = font(15)
    pen.text((20, 12), title, "black", font(18))
    panels = ("loss", "Training loss per caption"), ("cider", "Validation CIDEr")
    for left, colour, (key, label) in zip((80, 630), COLOURS[1:], panels, strict=True):
        values = [epoch[key] for epoch in history]
        low = min(values)
        span = max(values) - low or 1
        xs = np.linspace(left, left + 440, max(2, len(values))).tolist()
        pen.text((left, 48), label, colour)
        for tick in np.linspace(0, 1, 5).tolist():
            y = 380 - 295 * tick
            pen.line((left, y, left + 440, y), "#dddddd")
            pen.text((left - 10, y), f"{low + span * tick:.1f}", "#555555", anchor="rm")
        for epoch in range(0, len(values), math.ceil(len(values) / 12)):
            pen.text((xs[epoch], 390), str(epoch + 1), "#555555", anchor="mt")
        pen.text((left + 220, 414), "epoch", "#555555", anchor="mt")
        points = [(x, 380 - 295 * (v - low) / span) for x, v in zip(xs, values, strict=False)]
        pen.line(points, colour, 3)
        for x, y in points:
            pen.ellipse((x - 4, y - 4, x + 4, y + 4), colour)
    return png(picture)
