"""Visual News with further ideas, for small corpora. Start at plus.py."""

from experiments.plus.plus import *  # noqa: F403
from metrics import keep_old_names

keep_old_names(__name__)
