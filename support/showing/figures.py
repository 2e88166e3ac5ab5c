"""An explanation as a picture for a slide: a card for each word of the caption."""

import io
import math
import textwrap
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from support.base.messages import extra
from support.reading.photos import open_image
from support.showing.explaining import COLOURS, MARGIN, SHARES, Explanation, Step


def _passage(step: Step, explanation: Explanation) -> str:
    """The name's sentence, or else the piece of text with the most attention."""
    if explanation.by_sentence:
        [weights] = step.texts
        j = int(np.argmax(weights)) if step.sentence is None else step.sentence
        weight = f", {weights[j]:.2f}" if max(weights) else ""
        return f"[{j + 1}{weight}] {explanation.texts[0][j]}" if weight or step.name else ""
    n = int(step.shares[2:] > step.shares[1:2])  # the entity set, if it gave more than the article
    i = int(np.argmax(step.texts[n]))
    pieces = [piece.replace("\n", " · ") for piece in explanation.texts[n][: i + 5]]
    token = pieces[i].rstrip(" ·")
    pieces[i] = pieces[i].replace(token, f"[{token}]", 1)
    return f"{step.texts[n][i]:.2f}: {''.join(pieces[max(0, i - 4) :])}"


def _draw_card(card: Any, step: Step, passage: str, photo: Image.Image | None) -> None:
    """From the top: the word, the photo dimmed where attention is low, the shares, the passage."""
    card.set(xlim=(0, 1), ylim=(1.6 if photo else 0.6, 0))
    card.set_axis_off()
    title = step.shown if step.name is None else f"{step.word} → {step.shown}"
    card.set_title(textwrap.fill(title, 18, max_lines=2, placeholder="…"), loc="left")
    if photo:
        box = (0, photo.width / max(photo.size), photo.height / max(photo.size), 0)
        card.imshow(photo, extent=box)
        if step.image:
            grid = np.reshape(step.image, (math.isqrt(len(step.image)), -1))
            veil = np.zeros((*grid.shape, 4))  # black, with an opacity for each region
            veil[..., 3] = 0.5 * (1 - grid / grid.max())
            card.imshow(veil, extent=box, interpolation="bilinear")
    top = 1.0 if photo else 0.0
    card.barh(top + 0.04, step.shares, 0.04, np.cumsum([0, *step.shares])[:-1], color=COLOURS)
    passage = textwrap.fill(passage, 24, max_lines=5, placeholder="…")
    card.text(0, top + 0.1, passage, size=9, verticalalignment="top")


def draw(explanation: Explanation) -> bytes:
    matplotlib = extra("matplotlib", "matplotlib", "--explain with a .png file")
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    photo = None
    if explanation.photo:
        photo = open_image(explanation.photo)
        photo.thumbnail((256, 256))
        photo = ImageOps.crop(photo, (round(MARGIN * photo.width), round(MARGIN * photo.height)))
    steps = explanation.steps
    columns = min(10, max(5, math.ceil(len(steps) / 2)))
    rows = max(1, math.ceil(len(steps) / columns))
    height = 1.1 + rows * (3.4 if photo else 1.6)  # inches, of which 1.1 are the heading's
    key = "[sentence, its attention]" if explanation.by_sentence else "the most attended [token]"
    key = key.replace("attention", "probability") if explanation.heading else key
    file = io.BytesIO()
    # matplotlib would read "$5 to $10" as a formula, and warn of each letter that its font lacks.
    as_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
    with as_text, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(2 * columns, height))
        figure.subplots_adjust(0.01, 0, 0.99, 1 - 1.6 / height, wspace=0.08, hspace=0.2)
        title = textwrap.fill(explanation.caption.caption, 14 * columns, max_lines=2)
        figure.suptitle(title, x=0.01, y=1 - 0.1 / height, size=17, horizontalalignment="left")
        legend = [Patch(visible=False, label=f"Under each word: {key}")]
        for n in range(len(steps[0].shares) if steps else 0):
            legend.append(Patch(color=COLOURS[n], label=SHARES[n]))
        figure.legend(handles=legend, loc=(0, 1 - 1.05 / height), ncols=4, frameon=False)
        for t, step in enumerate(steps):
            card = figure.add_subplot(rows, columns, t + 1)
            _draw_card(card, step, _passage(step, explanation), photo)
        figure.savefig(file, format="png", dpi=100, metadata={"Software": "news-captioning"})
    return file.getvalue()
