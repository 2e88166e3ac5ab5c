"""A run's curves, drawn with Pillow."""

import io
import math
from collections.abc import Sequence
from functools import cache
from itertools import cycle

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


History = Sequence[dict[str, float]]  # an entry for each epoch
_PANELS = {"loss": "Training loss", "val_loss": "Validation loss", "cider": "Validation CIDEr"}
_LINES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000", "#999999")


def curves(history: History, title: str) -> bytes:
    return overlay({title: history})


def overlay(histories: dict[str, History]) -> bytes:
    """Each named run's loss per caption and CIDEr, epoch by epoch."""
    picture = Image.new("RGB", (1380, 410 + 24 * len(histories)), "white")
    pen = ImageDraw.Draw(picture)
    pen.font = font(15)
    epochs = max(2, *map(len, histories.values()))
    for left, (key, label) in zip((80, 530, 980), _PANELS.items(), strict=True):
        values = [e[key] for history in histories.values() for e in history if key in e] or [0]
        low = min(values)
        span = max(values) - low or 1
        xs = np.linspace(left, left + 360, epochs).tolist()
        pen.text((left, 12), label, "black")
        for tick in np.linspace(0, 1, 5).tolist():
            y = 345 - 295 * tick
            pen.line((left, y, left + 360, y), "#dddddd")
            pen.text((left - 10, y), f"{low + span * tick:.1f}", "#555555", anchor="rm")
        for epoch in range(0, epochs, math.ceil(epochs / 10)):
            pen.text((xs[epoch], 355), str(epoch + 1), "#555555", anchor="mt")
        pen.text((left + 180, 379), "epoch", "#555555", anchor="mt")
        for history, colour in zip(histories.values(), cycle(_LINES)):
            known = [(x, e[key]) for x, e in zip(xs, history, strict=False) if key in e]
            points = [(x, 345 - 295 * (value - low) / span) for x, value in known]
            pen.line(points, colour, 3)
            for x, y in points:
                pen.ellipse((x - 4, y - 4, x + 4, y + 4), colour)
    for row, (name, colour) in enumerate(zip(histories, cycle(_LINES))):
        y = 412 + 24 * row
        pen.line((80, y, 110, y), colour, 5)
        pen.text((120, y), name, "black", anchor="lm")
    return png(picture)
