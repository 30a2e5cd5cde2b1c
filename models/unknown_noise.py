"""Regression on basis functions, with noise of unknown size.

σ² ~ InverseGamma(a₀, b₀)       `variance`      a₀: `shape`, b₀: `scale`, σ: `sigma`
w ~ N(μ₀, σ²V₀)                 `w`             or, improper, p(w, σ) ∝ 1 or 1/σ
y ~ N(Φw, σ²I)                  `y`             Φ: `design`

Φ is (N, K): a row for each of the N values of y, and a column for each of the K weights.
"""

import pymc as pm

from bayestwin.models.numerics.arrays import Array


def model(
    design: Array, y: Array, *, prior_mean: Array, prior_covariance: Array, shape: float, scale: float
) -> pm.Model:
    """σ² ~ InverseGamma(a₀, b₀), w ~ N(μ₀, σ²V₀), and y ~ N(Φw, σ²I)."""
    with pm.Model() as regression:
        variance = pm.InverseGamma("variance", shape, scale)
        sigma = pm.Deterministic("sigma", pm.math.sqrt(variance))
        w = pm.MvNormal("w", prior_mean, variance * prior_covariance)
        pm.Normal("y", design @ w, sigma, observed=y)
    return regression


def improper_model(design: Array, y: Array, *, noise_power: int) -> pm.Model:
    """p(w, σ) ∝ σ^(−noise_power): 0 is the flat prior, and 1 the reference prior."""
    with pm.Model() as regression:
        sigma = pm.HalfFlat("sigma")
        if noise_power:
            pm.Potential("noise_prior", -noise_power * pm.math.log(sigma))
        w = pm.Flat("w", shape=design.shape[1])
        pm.Normal("y", design @ w, sigma, observed=y)
    return regression
