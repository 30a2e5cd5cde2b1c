"""The log-likelihood's gradient in unconstrained coordinates around a fitted mixture, and L-BFGS on that gradient.

By Fisher's identity it equals the gradient of EM's lower bound, which follows from the E step's sums. L-BFGS is for
fits where EM converges slowly: with more components than the data support, the likelihood has a long, flat ridge.
"""

import contextlib
from collections.abc import Callable

import numpy as np
import scipy
from scipy import linalg

from bayestwin.analytic.clustering.covariance import (
    CovarianceType,
    compute_common_axes,
    compute_principal_axes,
    compute_triangular_axes,
    make_rotation,
)
from bayestwin.analytic.clustering.expectation import Data, Sums, run_e_step
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.arrays import Array, factor_semidefinite, get_diagonal, to_floats

_MAX_ANGLE = 10  # radians per sd, for axes of equal variance, whose rotation changes nothing
_MIN_NOISE_COUNT = 0.1  # rows: a smaller noise weight is on its bound of 0, and is held there
_HISTORY_SIZE = 60  # steps whose curvature L-BFGS keeps. Each costs far less than an E step
_GRADIENT_TOLERANCE = 1e-5  # per unit of θ, which is about one sd


class LocalTransform:
    """Coordinates θ (..., P) around a fit, whose unit is about one sd if each row's component were known.

    With Σ = F diag(e) Fᵀ, they move the log weights, the whitened means, the log variances e, and the axes F.
    """

    def __init__(self, fit: Mixture, covariance_type: CovarianceType, total_weight: float) -> None:
        self._fit = fit
        self._rotated = covariance_type.rotated
        n_components, column_count = fit.means.shape
        if not covariance_type.rotated:
            self._axes, self._variances = compute_triangular_axes(fit.cholesky_factors)
        else:
            is_shared = covariance_type.code[2] == "E"
            axes = compute_common_axes(fit.cholesky_factors) if is_shared else compute_principal_axes(fit.covariances)
            self._axes = axes
            self._variances = np.square(axes.mT @ fit.cholesky_factors).sum(axis=-1)
        self._pairs = np.tril_indices(column_count if covariance_type.correlated else 0, -1)

        counts = total_weight * fit.all_weights
        is_free = np.arange(len(counts)) != counts[:n_components].argmax()
        is_free[n_components:] &= counts[n_components:] > _MIN_NOISE_COUNT
        sharing_matrices = {
            "I": np.zeros((n_components, 0)),
            "E": np.ones((n_components, 1)),
            "V": np.eye(n_components),
        }
        volume, shape, orientation = (sharing_matrices[letter] for letter in covariance_type.code)
        contrasts = linalg.helmert(column_count).T if column_count > 1 else np.zeros((1, 0))
        blocks = [  # map the free parameters to those of each component
            np.eye(len(counts))[:, is_free],
            np.eye(n_components * column_count),
            np.hstack([np.kron(volume, np.ones((column_count, 1))), np.kron(shape, contrasts)]),
            np.kron(orientation, np.eye(len(self._pairs[0]))),
        ]
        self._split_indices = np.cumsum([len(part) for part in blocks])[:-1]

        n = counts[:n_components, None]
        ratios = self._variances[:, self._pairs[1]] / self._variances[:, self._pairs[0]]
        if covariance_type.rotated:
            axis_information = n * ((ratios - 1) ** 2 / ratios) + 1 / _MAX_ANGLE**2
        else:
            axis_information = n * ratios
        information = np.concatenate(
            [counts, np.repeat(n, column_count), np.repeat(n / 2, column_count), axis_information.ravel()]
        )
        jacobian = linalg.block_diag(*blocks)
        self._jacobian = jacobian / np.sqrt(information @ jacobian**2)
        self.size = jacobian.shape[1]

    def to_mixtures(self, theta: Array) -> Mixture:
        """Return the mixtures (S,) at `theta` (S, P)."""
        return self._decompose(theta)[0]

    def _decompose(self, theta: Array) -> tuple[Mixture, Array, Array, Array]:
        """Return the mixtures at `theta`, their axes and variances, and the lower triangles Θ that moved the axes."""
        fit = self._fit
        shape = (len(theta), *self._fit.means.shape)
        log_weights, shifts, log_variances, angles = np.split(theta @ self._jacobian.T, self._split_indices, axis=1)
        lower = np.zeros((*shape, shape[-1]))
        lower[..., *self._pairs] = angles.reshape(*shape[:2], len(self._pairs[0]))
        axes = self._axes @ (make_rotation(lower) if self._rotated else np.eye(shape[-1]) + lower)
        variances = self._variances * np.exp(log_variances.reshape(shape))
        factors = axes * np.sqrt(variances)[..., None, :]
        factors = factor_semidefinite(factors @ factors.mT) if self._rotated else factors
        means = fit.means + np.matvec(fit.cholesky_factors, shifts.reshape(shape))
        return (
            Mixture.from_counts(fit.all_weights * np.exp(log_weights), means, factors, fit.box),
            axes,
            variances,
            lower,
        )

    def compute_gradient(self, theta: Array, sums: Sums) -> Array:
        """Return the gradient (S, P) of EM's bound at `theta`, from `sums` taken about those mixtures' means.

        With X = F⁻¹(Σ r ddᵀ)F⁻ᵀ, the derivative in log eᵢ is ½(Xᵢᵢ/eᵢ − Nₖ).
        The derivative in Eᵢⱼ, where F → F(I + E), is Xᵢⱼ/eᵢ.
        """
        mixtures, axes, variances, lower = self._decompose(theta)
        inverses = axes.mT if self._rotated else np.linalg.inv(axes)
        scaled = inverses @ sums.second @ inverses.mT / variances[..., None]
        mean_gradients = np.matvec(inverses.mT, np.matvec(inverses, sums.first) / variances)  # Σ⁻¹ Σ r d
        identity = np.eye(variances.shape[-1])
        if self._rotated:  # a change dΘ makes E = (I + Θ/2)⁻¹ dΘ (I − Θ/2)⁻¹
            cayley_inverse = np.linalg.inv(identity + (lower - lower.mT) / 2)
            axis_gradients = cayley_inverse.mT @ (scaled - scaled.mT) @ cayley_inverse
        else:  # and here E = (I + Θ)⁻¹ dΘ
            axis_gradients = np.linalg.solve((identity + lower).mT, scaled)
        blocks = [
            sums.n - sums.n.sum(axis=-1, keepdims=True) * mixtures.all_weights,
            np.matvec(self._fit.cholesky_factors.mT, mean_gradients),
            (get_diagonal(scaled) - sums.n[..., : variances.shape[1], None]) / 2,
            axis_gradients[..., *self._pairs],
        ]
        return to_floats(np.hstack([part.reshape(len(theta), -1) for part in blocks]) @ self._jacobian)


def run_lbfgs(
    data: Data,
    start: Mixture,
    covariance_type: CovarianceType,
    total_weight: float,
    max_iter: int,
    is_valid: Callable[[Mixture], bool],
) -> tuple[Mixture, Array]:
    """Maximize the log-likelihood by L-BFGS. The first step is close to EM's.

    Parameters
    ----------
    data : Data
    start : Mixture
        A single mixture.
    covariance_type : CovarianceType
    total_weight : float
        The sum of the row weights.
    max_iter : int
        The approximate limit on E steps.
    is_valid : callable
        The run ends if its best mixture fails this test.

    Returns
    -------
    best : Mixture
    objectives : (steps,) array
        The best log-likelihood so far at each E step.
    """
    transform = LocalTransform(start, covariance_type, total_weight)
    objectives: list[float] = []
    best = start

    def compute_loss(theta: Array) -> tuple[float, Array]:
        nonlocal best
        mixtures = transform.to_mixtures(theta[None])
        sums = run_e_step(data, mixtures, correlated=covariance_type.correlated)
        objective = float(sums.log_likelihood[0])
        best_objective = max(objectives[-1:], default=-np.inf)
        gradient = transform.compute_gradient(theta[None], sums)[0]
        if not np.isfinite(objective + gradient.sum()):
            raise np.linalg.LinAlgError
        best = mixtures[0] if objective > best_objective else best
        objectives.append(max(objective, best_objective))
        return objectives[0] - objective, -gradient

    def stop_if_degenerate(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        if not is_valid(best):
            raise StopIteration

    options = {"maxfun": max_iter, "maxcor": _HISTORY_SIZE, "gtol": _GRADIENT_TOLERANCE, "ftol": 0}
    # A trial step can go so far that a covariance is singular. The best point until then still stands.
    with contextlib.suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
        scipy.optimize.minimize(
            compute_loss,
            np.zeros(transform.size),
            jac=True,
            method="L-BFGS-B",
            callback=stop_if_degenerate,
            options=options,
        )
    return best, to_floats(objectives)
