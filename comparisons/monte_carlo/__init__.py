"""The Monte Carlo test of whether a sampler's draws come from the claimed posterior. Start at `check.py`."""
