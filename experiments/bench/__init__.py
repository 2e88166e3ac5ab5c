"""Speed and memory. Start at bench.py."""

from experiments.bench.bench import *  # noqa: F403
from metrics import keep_old_names

keep_old_names(__name__)
