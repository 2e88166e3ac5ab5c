"""Visual News with further ideas, for small corpora. Start at plus.py."""

from experiments.plus.plus import *  # noqa: F403
