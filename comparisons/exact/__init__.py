"""The exact check: a test of whether a claimed density is proportional to the model's."""
