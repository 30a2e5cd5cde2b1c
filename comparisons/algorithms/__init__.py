"""Checks of the steps of an inference algorithm against a PyMC model."""
