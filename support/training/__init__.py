"""Run folders, checkpoints, devices, loading and beam search."""
