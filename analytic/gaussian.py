"""One Gaussian of unknown mean and covariance.

Σ ~ InverseWishart(Ψ₀, ν₀)      `covariance`    Ψ₀: `scale`, ν₀: `dof`
μ ~ N(m₀, Σ/κ₀)                 `mean`          m₀: `centre`, κ₀: `count`
xₙ ~ N(μ, Σ)                    `x`
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import scipy
from numpy.typing import ArrayLike
from scipy import special

from bayestwin.analytic.numerics.arrays import Array, log_determinant, to_floats, validate_rows
from bayestwin.analytic.numerics.normal_inverse_wishart import NormalInverseWishart as NormalInverseWishart

if TYPE_CHECKING:
    from scipy.stats._multivariate import multivariate_t_frozen


def log_density(x: Array, mean: Array, covariance: Array) -> Array:
    """log N(xₙ | μ, Σ) = −½ [(xₙ − μ)ᵀΣ⁻¹(xₙ − μ) + log|2πΣ|], (N,), for rows x (N, D)."""
    deviations = validate_rows(x, len(mean)) - mean
    squared_distances = np.vecdot(deviations, np.linalg.solve(covariance, deviations.T).T)
    return to_floats(-(squared_distances + log_determinant(2 * np.pi * covariance)) / 2)


def mle(x: ArrayLike) -> tuple[Array, Array]:
    """μ = x̄ and Σ = S/N, for rows x (N, D)."""
    x = validate_rows(x)
    mean = x.mean(axis=0)
    scatter = (x - mean).T @ (x - mean)
    return mean, scatter / len(x)


def posterior(x: ArrayLike, prior: NormalInverseWishart) -> NormalInverseWishart:
    """The posterior for rows x (N, D), with mean x̄ and scatter S = ∑ₙ (xₙ − x̄)(xₙ − x̄)ᵀ.

    κ = κ₀ + N,    m = (κ₀m₀ + Nx̄)/κ,    ν = ν₀ + N,
    Ψ = Ψ₀ + S + (κ₀N/κ)(x̄ − m₀)(x̄ − m₀)ᵀ

    The evidence is (2π)^(−ND/2) times the ratio of the two normalisers.
    """
    x = validate_rows(x, len(prior.centre))
    n = len(x)
    mean = x.sum(axis=0) / max(n, 1)  # with no rows, any value serves
    scatter = (x - mean).T @ (x - mean)
    shift = mean - prior.centre

    count = prior.count + n
    centre = (prior.count * prior.centre + n * mean) / count
    dof = prior.dof + n
    scale = prior.scale + scatter + prior.count * n / count * np.outer(shift, shift)

    fitted = NormalInverseWishart(centre, count, scale, dof)
    log_ratio = fitted.log_normalizer - prior.log_normalizer
    return replace(fitted, log_evidence=log_ratio - x.size / 2 * np.log(2 * np.pi))


def predictive(fitted: NormalInverseWishart) -> multivariate_t_frozen:
    """A new row: Student-t(ν − D + 1) at m with shape Ψ(κ + 1) / κ(ν − D + 1), frozen from SciPy."""
    dof = fitted.dof - len(fitted.centre) + 1
    return scipy.stats.multivariate_t(fitted.centre, fitted.scale * (1 + 1 / fitted.count) / dof, dof)


def leave_one_out(x: Array, fitted: NormalInverseWishart) -> Array:
    """log p(xᵢ | the others), (N,): the evidence with row i over the evidence without it.

    Removing the row multiplies |Ψ| by 1 − κ/(κ − 1) · (xᵢ − m)ᵀΨ⁻¹(xᵢ − m).
    """
    d = x.shape[1]
    ratio = fitted.count / (fitted.count - 1)
    deviations = x - fitted.centre
    shrinkage = 1 - ratio * np.vecdot(deviations, np.linalg.solve(fitted.scale, deviations.T).T)
    log_gammas = special.gammaln(fitted.dof / 2) - special.gammaln((fitted.dof - d) / 2)
    log_volume = log_determinant(np.pi * ratio * fitted.scale) / 2
    return to_floats(log_gammas - log_volume + (fitted.dof - 1) / 2 * np.log(shrinkage))
