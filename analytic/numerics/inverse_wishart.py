"""The inverse-Wishart distribution, on Cholesky factors and for stacks of matrices.

With Σ = LLᵀ ~ InverseWishart(Ψ, ν) and Ψ = GGᵀ, the lower triangular M = L⁻¹G has independent
entries (Bartlett): Mᵢᵢ² ~ χ²(ν − D + i) for i = 1…D, and Mᵢⱼ ~ N(0, 1) below the diagonal.
In every function, `scale` is Ψ (..., D, D), `dof` is ν (...), and `cholesky_factors` are L (..., D, D).
"""

import numpy as np
from scipy import special

from bayestwin.analytic.numerics.arrays import Array, get_diagonal, log_det, to_floats, to_normal_from_gamma


def _compute_diagonal_dof(dof: Array | float, dimension: int) -> Array:
    """Return the degrees of freedom (..., D) of the χ² variables on M's diagonal."""
    return to_floats(dof)[..., None] - dimension + np.arange(1, dimension + 1)


def sample_cholesky_factors(scale: Array, dof: Array, rng: np.random.Generator) -> Array:
    """Draw L = GM⁻¹, (..., D, D), for each entry of `dof`, by the Bartlett decomposition."""
    dimension = scale.shape[-1]
    bartlett = np.tril(rng.standard_normal((*dof.shape, dimension, dimension)), -1)
    bartlett += np.sqrt(rng.chisquare(_compute_diagonal_dof(dof, dimension)))[..., None] * np.eye(dimension)
    return to_floats(np.linalg.solve(bartlett.mT, np.linalg.cholesky(scale).mT).mT)


def to_normal_scores(cholesky_factors: Array, scale: Array, dof: Array | float) -> Array:
    """Map the lower triangle of M, row by row, to standard normals (..., D(D + 1)/2)."""
    dimension = scale.shape[-1]
    scores = -to_floats(np.linalg.solve(cholesky_factors, np.linalg.cholesky(scale)))
    scores[..., range(dimension), range(dimension)] = -to_normal_from_gamma(
        get_diagonal(scores) ** 2 / 2, _compute_diagonal_dof(dof, dimension) / 2
    )
    return scores[..., *np.tril_indices(dimension)]


def log_normalizer(scale: Array, dof: Array | float) -> Array:
    """Return log [2^(νD/2) Γ_D(ν/2) |Ψ|^(−ν/2)], (...)."""
    dimension = scale.shape[-1]
    log_det_factor = log_det(to_floats(np.linalg.cholesky(scale)))
    return to_floats(dof * (dimension * np.log(2) / 2 - log_det_factor) + special.multigammaln(dof / 2, dimension))


def log_kernel(cholesky_factors: Array, scale: Array, dof: Array | float) -> Array:
    """Return −(ν/2) log|Σ| − ½ tr(ΨΣ⁻¹), (...). The trace is ‖M‖²."""
    trace = (np.linalg.solve(cholesky_factors, np.linalg.cholesky(scale)) ** 2).sum(axis=(-2, -1))
    return to_floats(-dof * log_det(cholesky_factors) - trace / 2)


def log_density(cholesky_factors: Array, scale: Array, dof: Array | float) -> Array:
    """Return the log density of Σ, (...): `log_kernel` with ν + D + 1 for ν, minus the log normalizer."""
    return log_kernel(cholesky_factors, scale, dof + scale.shape[-1] + 1) - log_normalizer(scale, dof)


def compute_moments(scale: Array, dof: float) -> tuple[Array, Array]:
    """Return E[Σ] = Ψ/r, (D, D), and a factor (D², D² + 1) of the covariance of Σ's entries. With r = ν − D − 1,

    Cov[Σᵢⱼ, Σₖₗ] = (2ΨᵢⱼΨₖₗ + r(ΨᵢₖΨⱼₗ + ΨᵢₗΨⱼₖ)) / (r + 1)r²(r − 2)
    """
    r = dof - len(scale) - 1
    scale_factor = np.linalg.cholesky(scale)
    products = np.einsum("ia,jb->ijab", scale_factor, scale_factor)
    pairs = (products + products.mT).reshape(scale.size, -1)
    covariance_factor = np.column_stack([np.sqrt(2) * scale.ravel(), np.sqrt(r / 2) * pairs])
    return scale / r, covariance_factor / np.sqrt((r + 1) * r**2 * (r - 2))
