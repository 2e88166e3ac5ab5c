"""The papers' tables, on any corpus. Start at paper_tables.py."""

from experiments.tables.paper_tables import *  # noqa: F403
