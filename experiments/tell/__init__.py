"""Transform and Tell (Tran et al. 2020). Start at tell.py."""

from experiments.tell.tell import *  # noqa: F403
