"""Line charts, such as a run's curves, drawn with Pillow."""

import io
import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from metrics import Numbers, UserError
from support.files import check_ours, replacing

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
    notes = PngInfo()
    notes.add_text("Software", "news-captioning")
    picture.save(file, "PNG", pnginfo=notes)
    return file.getvalue()


def check_plot(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise UserError(f"Cannot draw in {path}. Give --plot a .png file.")
    check_ours(path, "--plot", b"Software\0news-captioning")


def write_plot(path: Path, picture: bytes) -> None:
    check_plot(path)
    with replacing(path) as file:
        file.write(picture)


Lines = Mapping[str, Sequence[tuple[float, float]]]  # each named line's points
History = Sequence[Numbers]  # an entry for each epoch
_PANELS = {"loss": "Training loss", "val_loss": "Validation loss", "cider": "Validation CIDEr"}
_LINES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000", "#999999")


def curves(history: History, title: str) -> bytes:
    return overlay({title: history})


def overlay(histories: Mapping[str, History]) -> bytes:
    """Each named run's losses per caption, any other terms and CIDEr, epoch by epoch."""
    keys = [key for history in histories.values() for epoch in history for key in epoch]
    panels = {
        _PANELS.get(key, key): {
            name: [(x, epoch[key]) for x, epoch in enumerate(history, 1) if key in epoch]
            for name, history in histories.items()
        }
        for key in [*_PANELS, *keys]
        if key != "seconds"
    }
    epochs = max(2, *map(len, histories.values()))
    step = math.ceil(epochs / 10)
    return chart(panels, "epoch", {x: str(x) for x in range(1, epochs + step, step)})


def chart(
    panels: Mapping[str, Lines], across: str, ticks: dict[float, str], width: int = 360
) -> bytes:
    """Titled panels side by side, with the same lines and `ticks`, over one legend."""
    names = list(next(iter(panels.values())))
    picture = Image.new("RGB", (40 + (width + 90) * len(panels), 410 + 24 * len(names)), "white")
    pen = ImageDraw.Draw(picture)
    pen.font = font(15)
    for number, (title, lines) in enumerate(panels.items()):
        left = 80 + (width + 90) * number
        values = [y for points in lines.values() for _, y in points] or [0]
        span = max(values) - min(values) or 1
        unit = 10 ** math.floor(math.log10(span / 6))
        step = next(unit * n for n in (1, 2, 5, 10) if span / (unit * n) <= 6)  # a round number
        levels = step * np.arange(min(values) // step, max(values) // step + 2)
        x_of = partial(np.interp, xp=[min(ticks), max(ticks)], fp=[left, left + width])
        y_of = partial(np.interp, xp=levels[[0, -1]], fp=[345, 50])
        pen.text((left, 12), title, "black")
        pen.text((left + width / 2, 379), across, "#555555", anchor="mt")
        for level in levels:
            pen.line((left, y_of(level), left + width, y_of(level)), "#dddddd")
            pen.text((left - 10, y_of(level)), f"{level:g}", "#555555", anchor="rm")
        for x, label in ticks.items():
            pen.text((x_of(x), 355), label, "#555555", anchor="mt")
        for points, colour in zip(lines.values(), cycle(_LINES)):
            pixels = [(x_of(x), y_of(y)) for x, y in points]
            pen.line(pixels, colour, 3)
            for x, y in pixels:
                pen.ellipse((x - 4, y - 4, x + 4, y + 4), colour)
    for row, (name, colour) in enumerate(zip(names, cycle(_LINES))):
        height = 412 + 24 * row
        pen.line((80, height, 110, height), colour, 5)
        pen.text((120, height), name, "black", anchor="lm")
    return png(picture)
