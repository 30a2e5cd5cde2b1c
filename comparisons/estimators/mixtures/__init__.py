"""Comparing the twins of a Gaussian mixture, whose posterior has no closed form of its own."""
