"""Measurements: the verdict's error rates, and speed beside other tools."""
