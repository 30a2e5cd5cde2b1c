"""Regression on basis functions, with noise of unknown size.

σ² ~ InverseGamma(a₀, b₀)       `variance`      a₀: `shape`, b₀: `scale`, σ: `sigma`
w ~ N(μ₀, σ²V₀)                 `w`             or, improper, p(w, σ) ∝ 1 or 1/σ
y ~ N(Φw, σ²I)                  `y`             Φ: `design`

Φ is (N, K): a row for each of the N values of y, and a column for each of the K weights.

The posterior is in the prior's family, and the MLE is that of `known_noise`.
`regression/posterior.py` has the same results by QR, for ill-conditioned designs.
"""

from dataclasses import replace

import numpy as np
import scipy

from bayestwin.analytic.numerics.arrays import LOG_2PI, Array, to_floats
from bayestwin.analytic.numerics.distributions import FrozenDistribution, Normal, NormalInverseGamma
from bayestwin.analytic.numerics.normal_equations import complement_leverages, solve, validate_data


def posterior(design: Array, y: Array, prior: NormalInverseGamma) -> NormalInverseGamma:
    """σ² | y ~ InverseGamma(a, b), and w | σ, y ~ N(μ, σ²V).

    V⁻¹ = ΦᵀΦ + V₀⁻¹
    μ = V(Φᵀy + V₀⁻¹μ₀)
    a = a₀ + N/2
    b = b₀ + [‖y − Φμ‖² + (μ − μ₀)ᵀV₀⁻¹(μ − μ₀)] / 2
    """
    design, y = validate_data(design, y, len(prior.mean))

    precision = design.T @ design + prior.weights.precision
    mean = solve(precision, design.T @ y + prior.weights.precision @ prior.mean)
    residuals = y - design @ mean
    shift = mean - prior.mean
    shape = prior.shape + len(y) / 2
    scale = prior.scale + (residuals @ residuals + shift @ prior.weights.precision @ shift) / 2

    fitted = NormalInverseGamma(Normal.from_precision(mean, precision), shape, float(scale))
    return replace(fitted, log_evidence=compute_log_evidence(len(y), prior, fitted))


def compute_log_evidence(row_count: float, prior: NormalInverseGamma, fitted: NormalInverseGamma) -> float:
    """p(y) = (2π)^(−N/2) Z / Z₀, where Z = |V|^½ Γ(a) / bᵃ is the posterior's normalizer and Z₀ the prior's."""
    return fitted.log_normalizer - prior.log_normalizer - row_count * LOG_2PI / 2


def improper_posterior(design: Array, y: Array, noise_power: int) -> NormalInverseGamma:
    """Under p(w, σ) ∝ σ^(−p), V = (ΦᵀΦ)⁻¹, μ = VΦᵀy and b = ‖y − Φμ‖² / 2.

    p = 0 is the flat prior; p = 1, the reference prior, gives the classical t intervals.
    """
    design, y = validate_data(design, y)
    shape = compute_improper_shape(len(y), design.shape[1], noise_power)
    precision = design.T @ design
    mean = solve(precision, design.T @ y)
    residuals = y - design @ mean
    return NormalInverseGamma(Normal.from_precision(mean, precision), shape, float(residuals @ residuals / 2))


def compute_improper_shape(row_count: float, term_count: int, noise_power: int) -> float:
    """a = (N − K + p − 1) / 2 under p(w, σ) ∝ σ^(−p). The posterior is proper only if a > 0."""
    shape = (row_count - term_count + noise_power - 1) / 2
    if shape <= 0:
        raise ValueError(
            f"with {term_count} terms an improper prior needs at least {term_count + 2 - noise_power} rows; "
            f"got {row_count:g}"
        )
    return shape


def predictive(design: Array, fitted: NormalInverseGamma) -> FrozenDistribution:
    """A new y at each row φ of `design` is Student-t(2a), with centre φᵀμ and squared scale (b/a)(1 + φᵀVφ)."""
    mean, leverage = fitted.weights.curve(design)
    return scipy.stats.t(2 * fitted.shape, mean, np.sqrt(fitted.scale / fitted.shape * (1 + leverage)))


@np.errstate(divide="ignore", invalid="ignore")  # NaN where the other rows leave an improper posterior
def leave_one_out(design: Array, y: Array, fitted: NormalInverseGamma) -> Array:
    """log p(yᵢ | the others), (N,). With residual e and leverage h = φᵀVφ, removing row i gives

    a′ = a − ½,  b′ = b − e² / 2(1 − h),  e/(1 − h) ~ Student-t(2a′) with squared scale b′ / a′(1 − h).
    """
    mean, leverage = fitted.weights.curve(design)
    residuals = y - mean
    one_minus_h = complement_leverages(leverage)
    shape = fitted.shape - 0.5
    scale = fitted.scale - residuals**2 / (2 * one_minus_h)
    t_scale = np.sqrt(scale / (shape * one_minus_h))
    return to_floats(scipy.stats.t.logpdf(residuals / one_minus_h, 2 * shape, scale=t_scale))
