"""Run folders and checkpoints, and the commands that use them."""
