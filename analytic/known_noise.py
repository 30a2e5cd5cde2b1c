"""Regression on basis functions, with noise of known size.

w ~ N(μ₀, Σ₀), or flat          `w`
y ~ N(Φw, σ²I)                  `y`             Φ: `design`, σ: `noise_sd`

Φ is (N, K): a row for each of the N values of y, and a column for each of the K weights.

The posterior is normal too. `regression/posterior.py` has the same results by QR, for ill-conditioned designs.
"""

from dataclasses import replace

import numpy as np
import scipy

from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.analytic.numerics.distributions import FrozenDistribution
from bayestwin.analytic.numerics.distributions import Normal as Normal  # users write known_noise.Normal
from bayestwin.analytic.numerics.normal_equations import complement_leverages, solve, validate_data


def mle(design: Array, y: Array) -> tuple[Array, float]:
    """ŵ = (ΦᵀΦ)⁻¹Φᵀy, and the noise variance ‖y − Φŵ‖² / N."""
    design, y = validate_data(design, y)
    w = solve(design.T @ design, design.T @ y)
    return w, float(np.mean((y - design @ w) ** 2))


def posterior(design: Array, y: Array, prior: Normal | None, noise_sd: float) -> Normal:
    """w | y ~ N(μ, Σ). A `prior` of None is flat.

    Σ⁻¹ = ΦᵀΦ/σ² + Σ₀⁻¹
    μ = Σ(Φᵀy/σ² + Σ₀⁻¹μ₀), which is also the MAP and the ridge estimate
    """
    if prior is None:
        return flat_posterior(design, y, noise_sd)
    design, y = validate_data(design, y, len(prior.mean), noise_sd=noise_sd)

    precision = design.T @ design / noise_sd**2 + prior.precision
    mean = solve(precision, design.T @ y / noise_sd**2 + prior.precision @ prior.mean)

    fitted = Normal.from_precision(mean, precision)
    return replace(fitted, log_evidence=compute_log_evidence(design, y, prior, fitted, noise_sd))


def flat_posterior(design: Array, y: Array, noise_sd: float) -> Normal:
    """w | y ~ N(ŵ, σ²(ΦᵀΦ)⁻¹) under the flat prior, which has no evidence."""
    design, y = validate_data(design, y, noise_sd=noise_sd)
    w, _ = mle(design, y)
    return Normal.from_precision(w, design.T @ design / noise_sd**2)


def compute_log_evidence(design: Array, y: Array, prior: Normal, fitted: Normal, noise_sd: float) -> float:
    """p(y) = (2πσ²)^(−N/2) exp(−Q/2) |Σ|^½ / |Σ₀|^½, where Q = ‖y − Φμ‖²/σ² + (μ − μ₀)ᵀΣ₀⁻¹(μ − μ₀)."""
    residuals = y - design @ fitted.mean
    shift = fitted.mean - prior.mean
    squares = residuals @ residuals / noise_sd**2 + shift @ prior.precision @ shift
    log_fit = -len(y) / 2 * np.log(2 * np.pi * noise_sd**2) - squares / 2
    return float(log_fit + fitted.log_normalizer - prior.log_normalizer)


def predictive(design: Array, fitted: Normal, noise_sd: float) -> FrozenDistribution:
    """A new y at each row φ of `design` is N(φᵀμ, σ² + φᵀΣφ)."""
    mean, variance = fitted.curve(design)
    return scipy.stats.norm(mean, np.sqrt(noise_sd**2 + variance))


def leave_one_out(design: Array, y: Array, fitted: Normal, noise_sd: float) -> Array:
    """log p(yᵢ | the others), (N,). With residual e and leverage h = φᵀΣφ/σ², e/(1 − h) ~ N(0, σ²/(1 − h))."""
    mean, variance = fitted.curve(design)
    one_minus_h = complement_leverages(variance / noise_sd**2)
    return to_floats(scipy.stats.norm.logpdf((y - mean) / one_minus_h, scale=noise_sd / np.sqrt(one_minus_h)))
