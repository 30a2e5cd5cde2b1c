"""The regressions as the estimator needs them: with a factored or the default prior, and on sufficient statistics.

The likelihood depends on the rows only through N and ‖y − Φw‖². K + 1 rows can match that sum for every w.
A model takes those, and one more row with a zero residual and a weight of N − K − 1 restores the count.
A NUTS step then costs the same for any N.
"""

import numpy as np
import pymc as pm
import pytensor

from bayestwin.models.numerics.arrays import Array, Tensor


def compress_rows(rows: Array) -> Array:
    """Return at most K + 1 rows with the same ‖y − Φw‖² as the `rows` (N, K + 1) of [Φ y].

    They are diag(s)Vᵀ, from the singular value decomposition. Compressed blocks can be stacked and compressed again.
    """
    norms = np.hypot.reduce(rows, axis=0, initial=0)  # columns of unit norm keep the SVD accurate in any units
    _, singular_values, right_vectors = np.linalg.svd(rows / np.where(norms > 0, norms, 1), full_matrices=False)
    return np.asarray(singular_values[:, None] * right_vectors * norms)  # a column of zeros stays exactly zero


def add_zero_residual_rows(model: pm.Model, weight: float, noise_sd: float | None) -> None:
    """Add to `model` the likelihood of `weight` rows with a zero residual. A `noise_sd` of None means its `sigma`."""
    with model:
        residual = pm.Normal.dist(0, model["sigma"] if noise_sd is None else np.float64(noise_sd))
        pm.Potential("row_weights", np.float64(weight) * pm.logp(residual, 0))


def build_known_noise_model(
    design: Array, y: Array, prior_mean: Array, prior_factor: Array, noise_sd: float
) -> pm.Model:
    """Return `known_noise.model` for Σ₀ = CCᵀ, where C is `prior_factor` (K, K), without forming CCᵀ."""
    with pm.Model() as regression:
        w = pm.MvNormal("w", prior_mean, chol=_create_shared_cholesky(prior_factor))
        pm.Normal("y", design @ w, noise_sd, observed=y)
    return regression


def build_unknown_noise_model(
    design: Array, y: Array, prior_mean: Array, prior_factor: Array, shape: float, scale: float
) -> pm.Model:
    """Return `unknown_noise.model` for V₀ = CCᵀ, where C is `prior_factor` (K, K), without forming CCᵀ."""
    with pm.Model() as regression:
        variance = pm.InverseGamma("variance", shape, scale)
        sigma = pm.Deterministic("sigma", pm.math.sqrt(variance))
        w = pm.MvNormal("w", prior_mean, chol=sigma * _create_shared_cholesky(prior_factor))
        pm.Normal("y", design @ w, sigma, observed=y)
    return regression


def build_penalized_model(
    design: Array, y: Array, penalty_rows: Array, noise_power: float, noise_squares: float
) -> pm.Model:
    """Return the regression with the improper prior p(w, σ) ∝ σ^(−noise_power) exp(−(‖Pw‖² + noise_squares)/2σ²).

    `design` is Φ, (N, K), `y` is (N,), and `penalty_rows` is P, (any, K).
    """
    with pm.Model() as regression:
        sigma = pm.HalfFlat("sigma")
        w = pm.Flat("w", shape=design.shape[1])
        squares = np.float64(noise_squares)
        if len(penalty_rows):
            squares += pm.math.sum((penalty_rows @ w) ** 2)
        pm.Potential("default_prior", -np.float64(noise_power) * pm.math.log(sigma) - squares / (2 * sigma**2))
        pm.Normal("y", design @ w, sigma, observed=y)
    return regression


def build_zellner_model(rows: Array, row_count: float, sds: Array, variance: float) -> pm.Model:
    """Return the regression with independent wₖ ~ N(0, σ² sdsₖ²), and σ² ~ InverseGamma(1, `variance`).

    `rows` (any, K + 1) of [Φ y] stand for `row_count` rows. On orthonormal columns, equal `sds` are Zellner's g-prior.
    """
    model = build_unknown_noise_model(rows[:, :-1], rows[:, -1], np.zeros(len(sds)), np.diag(sds), 1.0, variance)
    add_zero_residual_rows(model, row_count - len(rows), None)
    return model


def _create_shared_cholesky(factor: Array) -> Tensor:
    """Return the Cholesky factor of CCᵀ for any `factor` C (K, K), by QR and without forming the product.

    It is a shared variable, since PyMC would multiply a constant factor out and lose half its digits.
    """
    order = np.argsort(-np.abs(factor).max(axis=0))  # QR is then accurate for the small columns
    lower = np.linalg.qr(factor.T[order], mode="r").T
    return pytensor.shared(lower * np.sign(np.diag(lower)), "prior_cholesky", shape=factor.shape)
