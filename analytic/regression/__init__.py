"""Regression on a user's table: `BasisRegression`, with its bases, priors and choice of sizes."""
