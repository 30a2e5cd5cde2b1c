"""Bayesian regression and Gaussian mixtures, in closed form and in PyMC, checked against each other."""

__version__ = "0.10.0"
