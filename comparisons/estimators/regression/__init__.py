"""Comparing a fitted `BasisRegression`, and every number that it gives, with its PyMC twin."""
