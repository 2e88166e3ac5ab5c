"""A picture of what training logged in each epoch."""

import math
from pathlib import Path

from support.base.aliases import Numbers
from support.base.files import replacing


def draw_curves(path: Path, history: list[Numbers]) -> None:
    """A panel for each logged value. Without matplotlib, there is no picture."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return
    names = [name for name in history[-1] if name != "seconds"]
    figure = Figure(figsize=(4 * len(names), 3.2))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.15)
    for panel, name in zip(figure.subplots(1, len(names)), names, strict=True):
        values = [epoch.get(name, math.nan) for epoch in history]
        panel.plot(range(1, len(history) + 1), values, "o-")
        panel.set(title="validation CIDEr" if name == "cider" else name, xlabel="epoch")
        panel.locator_params(axis="x", integer=True)
    with replacing(path) as file:
        figure.savefig(file, format="png")
