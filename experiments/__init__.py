"""Work built on the five top-level modules. Run each as `python -m experiments.NAME`."""

import data  # noqa: F401 (before torch, to set how its threads wait)
