"""Regression on basis functions, with noise of known size.

w ~ N(μ₀, Σ₀), or flat          `w`
y ~ N(Φw, σ²I)                  `y`             Φ: `design`, σ: `noise_sd`

Φ is (N, K): a row for each of the N values of y, and a column for each of the K weights.
"""

import pymc as pm

from bayestwin.models.numerics.arrays import Array


def model(design: Array, y: Array, *, prior_mean: Array, prior_covariance: Array, noise_sd: float) -> pm.Model:
    """w ~ N(μ₀, Σ₀), and y ~ N(Φw, σ²I)."""
    with pm.Model() as regression:
        w = pm.MvNormal("w", prior_mean, prior_covariance)
        pm.Normal("y", design @ w, noise_sd, observed=y)
    return regression


def flat_model(design: Array, y: Array, *, noise_sd: float) -> pm.Model:
    """p(w) ∝ 1, and y ~ N(Φw, σ²I)."""
    with pm.Model() as regression:
        w = pm.Flat("w", shape=design.shape[1])
        pm.Normal("y", design @ w, noise_sd, observed=y)
    return regression
