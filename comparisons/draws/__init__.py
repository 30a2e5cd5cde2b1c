"""A sampler's draws: converted from any container, matched to a claim's variables, and diagnosed."""
