"""The course kit behind `python -m experiments.exercises`. A handout gets only check.py."""
