"""The photo chooses a sentence of the article. Start at closest.py."""

from experiments.closest.closest import *  # noqa: F403
