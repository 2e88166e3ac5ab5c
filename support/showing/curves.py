"""A picture of what training logged in each epoch, for one run or for several groups of runs."""

from itertools import chain
from pathlib import Path
from textwrap import fill

import numpy as np

from support.base.aliases import Numbers
from support.base.files import check_ours, replacing
from support.base.messages import UserError, extra

History = list[Numbers]  # an entry for each epoch
_MARK = "news-captioning"  # in each picture, so that we replace only our own
_MARKED_AS = {".png": "Software", ".pdf": "Creator", ".svg": "Creator"}


def check_plot(path: Path) -> None:
    extra("matplotlib", "matplotlib", "--plot")
    if path.suffix.lower() not in _MARKED_AS:
        raise UserError(f"Cannot draw in {path}. Give --plot a .png, .pdf or .svg file.")
    check_ours(path, "--plot", rf"(Software\x00|/Creator \(|<dc:title>){_MARK}".encode())


def draw_curves(path: Path, groups: dict[str, list[History]]) -> None:
    """A panel for each logged value. A line is a group's mean, in a band that spans its seeds.
    Without matplotlib, there is no picture."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        return
    epochs = [epoch for runs in groups.values() for history in runs for epoch in history]
    keys = [key for key in dict.fromkeys(chain(*epochs)) if key != "seconds"] or ["cider"]
    names = [fill(name, 70).replace("$", r"\$") for name in groups if name]  # $ begins a formula
    rows = (len(keys) + 1) // 2  # of two panels, in the 6.5 inches of a page's text
    figure = Figure(figsize=(6.5, 2.4 * rows + 0.3 * len(names)), layout="constrained")
    for number, key in enumerate(keys, 1):
        panel = figure.add_subplot(rows, min(2, len(keys)), number)
        for runs in groups.values():
            length = min(map(len, runs))  # the epochs that every seed has
            values = np.array([[epoch.get(key, np.nan) for epoch in one[:length]] for one in runs])
            steps = np.arange(1, length + 1)
            panel.plot(steps, values.mean(0), "o-")
            panel.fill_between(steps, values.min(0), values.max(0), alpha=0.2)
        panel.set(title="validation CIDEr" if key == "cider" else key, xlabel="epoch")
        panel.locator_params(axis="x", integer=True)
    if names:
        legend = figure.legend(panel.lines, [" "] * len(names), loc="outside lower left")
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)  # given as a label, a name that begins with _ would be hidden
    kind = path.suffix.lower()
    with replacing(path) as file, rc_context({"pdf.fonttype": 42}):  # TrueType, not Type 3
        figure.savefig(file, format=kind[1:], metadata={_MARKED_AS[kind]: _MARK})
