"""A mean and a covariance of any rank, stored as a matrix factor.

`Whitener` maps a full-rank covariance to mean 0 and covariance I. In a singular one, some entries are constant or
linear functions of the others: `RoundedMoments` finds them to within rounding, and `Subspace` holds those functions.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from scipy.linalg import solve_triangular

from bayestwin.comparisons.parameters.digits import Precision, estimate_rounding_error

type Array = NDArray[np.float64]
MAX_PARAMETERS = 5000  # whose covariance takes 200 MB
_EPS = float(np.finfo(float).eps)
_MAX_ASYMMETRY = 1e-6  # in a correlation: a covariance that was typed or saved has about six digits
_ZERO_VARIANCE = 1e-8  # relative to the largest variance: the asymmetry of a row with less is rounding error
_SINGULAR_SD_RATIO = 1e-14  # conditional sd over sd: the rounding error of a parameter that the others determine


@dataclass(frozen=True)
class RankTolerances:
    """The thresholds at which a covariance counts as singular, and draws as inside its subspace."""

    margin: float = 100  # a variance is tested only at this multiple of its rounding error, which then adds 1% at most
    max_residual_fraction: float = 0.01  # of a variance: an entry with more is not a function of the others
    jitter: float = 1e-8  # relative to a variance: samplers add about this much to factor a singular covariance
    safety_factor: float = 3  # on the sd that rounding explains, since that sd is itself approximate
    saved_error: float = 5e-6  # the relative rounding error of six digits
    cancellation_error: float = 1e-10  # relative to the largest variance: the error of a difference of covariances
    max_zero_roundings: float = 10  # a variance of no more rounding errors than this counts as zero


_RANK = RankTolerances()


@dataclass(frozen=True)
class Subspace:
    """The affine subspace of points x (n,) at which the m residuals `normals` @ (x − `mean`) are zero.

    The free entries of x determine the m implied entries, to within a tolerance that rounding explains.
    """

    free_mask: NDArray[np.bool_]  # (n,)
    mean: Array  # (n,)
    normals: Array  # (m, n), with an identity matrix in the columns of the implied entries
    tolerance_factor: Array  # the Cholesky factor of the largest covariance that the residuals may have, (m, m)
    is_exact: bool  # whether the covariance is singular to its last digits

    @property
    def max_residual_sds(self) -> Array:
        """The largest marginal sd that each residual may have, (m,)."""
        return np.asarray(np.hypot.reduce(self.tolerance_factor, axis=1, initial=0))

    def complete_points(self, free_entries: Array) -> Array:
        """Return the points (S, n) of the subspace that have these `free_entries` (S, n − m)."""
        offsets = np.zeros((len(free_entries), len(self.mean)))
        offsets[:, self.free_mask] = free_entries - self.mean[self.free_mask]
        points = np.empty_like(offsets)
        points[:, self.free_mask] = free_entries
        points[:, ~self.free_mask] = self.mean[~self.free_mask] - offsets @ self.normals.T
        return points

    def compute_residuals(self, points: Array) -> Array:
        """Return the implied entries of `points` (..., n) minus the values that the free entries give, (S, m)."""
        return np.asarray((points.reshape(-1, len(self.mean)) - self.mean) @ self.normals.T)

    def whiten_residuals(self, residuals: Array) -> Array:
        """Return the `residuals` (S, m) in units of their tolerance."""
        return np.asarray(solve_triangular(self.tolerance_factor, residuals.T, lower=True).T)


@dataclass(frozen=True)
class RoundedMoments:
    """A mean and a covariance of any rank, with bounds on their rounding errors."""

    mean: Array  # (n,)
    factor: Array  # R with covariance RRᵀ, (n, n); lower triangular unless the covariance is singular
    variance_error: Array  # the error that the covariance's rounding may cause in each entry's variance, (n,)
    value_error: Array  # the rounding error of each entry's values, (n,)

    @classmethod
    def from_sample(cls, points: Array) -> RoundedMoments:
        """Return the moments of `points` (S, n), whose sampler may itself have factored a rounded covariance."""
        offsets = points - points[0]
        is_constant = np.ptp(points, axis=0) <= _RANK.max_zero_roundings * _EPS * np.abs(points[0])
        offsets[:, is_constant] = 0
        mean_offset = offsets.mean(axis=0)
        size = len(mean_offset)
        factor = np.linalg.qr(offsets - mean_offset, mode="r").T / np.sqrt(len(points))
        variance = np.square(factor).sum(axis=1)
        variance_error = _RANK.max_zero_roundings * size * _EPS * variance
        if _count_resolved_entries(factor, variance_error) < size:
            is_zero = _is_negligible(variance)
            factor[is_zero] = 0
            variance_error[is_zero] = _RANK.cancellation_error * variance.max()
        return cls(points[0] + mean_offset, factor, variance_error, estimate_rounding_error(points))

    @classmethod
    def from_covariance(cls, mean: Array, covariance: Array) -> RoundedMoments:
        """Factor `covariance` (n, n) by Cholesky, or by eigendecomposition if it is singular. `mean` is (n,).

        Raise a ValueError if it is further from positive semidefinite than rounding to six digits explains.
        """
        precision = Precision.from_values(covariance)
        size = len(mean)
        covariance = (covariance + covariance.T) / 2
        variance = np.maximum(np.diag(covariance), 0)
        is_zero = _is_negligible(variance) | (variance <= _RANK.max_zero_roundings * precision.absolute)
        sd = np.sqrt(np.where(variance > 0, variance, np.inf))
        correlation = np.clip(covariance / sd / sd[:, None], -1, 1)
        relative_error = precision.relative * np.linalg.norm(correlation, axis=1) + size * _EPS
        variance_error = relative_error * variance + precision.absolute * np.sqrt(size)
        value_error = estimate_rounding_error(mean[None])
        factor = _compute_cholesky(covariance)
        if factor is not None and _count_resolved_entries(factor, variance_error) == size:
            return cls(mean, factor, variance_error, value_error)

        # Gershgorin's bound on how far the rounding of a row can lower an eigenvalue.
        cancellation_error = _RANK.cancellation_error * variance.max()
        max_eigenvalue_error = (
            _RANK.saved_error * np.abs(correlation).sum(axis=1) * variance
            + size * precision.absolute
            + cancellation_error
        )
        if is_zero.all() or _compute_cholesky(covariance + np.diag(max_eigenvalue_error)) is None:
            raise ValueError("the covariance is not positive definite, nor singular to within its rounding")
        eigenvalues, eigenvectors = np.linalg.eigh(correlation * np.outer(~is_zero, ~is_zero))
        factor = np.where(is_zero, 0, sd)[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
        variance_error += np.where(is_zero, variance + cancellation_error, max(-eigenvalues[0], 0) * variance)
        return cls(mean, factor, variance_error, value_error)

    def with_rounding_of(self, points: Array) -> RoundedMoments:
        """Return these moments, with the rounding error of `points` (..., n) added to `value_error`."""
        return replace(self, value_error=self.value_error + estimate_rounding_error(points))

    def find_subspace(self) -> Subspace | None:
        """Return the subspace that holds the distribution, by QR with column pivoting.

        Return None if no entry is a function of the others, or if all entries are constant.
        """
        variance = np.square(self.factor).sum(axis=1)
        size = len(self.mean)
        if not variance.any():
            return None
        is_triangular = not np.triu(self.factor, 1).any()
        if is_triangular and _count_resolved_entries(self.factor, self.variance_error + self.value_error**2) == size:
            return None

        variance_error = np.maximum(self.variance_error, _RANK.jitter * variance)
        noise = np.where(variance > 0, variance_error + self.value_error**2, 1)
        upper, order = linalg.qr(self.factor.T / np.sqrt(noise), mode="r", pivoting=True)  # the best resolved first
        rank = _count_resolved_entries(upper.T * np.sqrt(noise[order, None]), noise[order])
        if rank == size:
            return None
        free_indices = order[:rank]
        implied_indices = order[rank:]
        free_mask = np.isin(np.arange(size), free_indices)
        normals = np.eye(size)[implied_indices]
        normals[:, free_indices] = -solve_triangular(upper[:rank, :rank], upper[:rank, rank:]).T
        normals = (normals * np.sqrt(noise[implied_indices, None] / noise))[np.argsort(implied_indices)]

        # Equal means all round in the same direction, so their errors add up: hence the factor √n.
        value_error = np.sqrt(size) * (self.value_error + _RANK.max_zero_roundings * _EPS * np.abs(self.mean))
        residual_factor = normals @ self.factor
        rounding_factor = normals * np.sqrt(variance_error + value_error**2 + np.finfo(float).tiny)
        tolerance_factor = np.linalg.qr(np.hstack([residual_factor, rounding_factor]).T, mode="r").T
        residual_variance = np.square(residual_factor).sum(axis=1) + normals**2 @ self.variance_error
        is_inexact = residual_variance > _RANK.cancellation_error * (normals**2 @ variance)
        is_exact = not is_inexact[variance[~free_mask] > 0].any()
        return Subspace(free_mask, self.mean, normals, _RANK.safety_factor * tolerance_factor, is_exact)


def validate_moments(mean: Array, covariance: Array, size: int) -> None:
    """Raise a ValueError unless `mean` and `covariance` are finite, for `size` entries, and the second symmetric."""
    if size == 0 or mean.size != size or covariance.shape != (size, size):
        raise ValueError(
            f"for {size} parameters the covariance must be {size} × {size}; "
            f"got a mean of size {mean.size} and a covariance of shape {covariance.shape}"
        )
    if not (np.isfinite(mean).all() and np.isfinite(covariance).all()):
        raise ValueError("the mean and the covariance must be finite")
    variances = np.abs(np.diag(covariance))
    sd = np.sqrt(variances + _ZERO_VARIANCE * variances.max())
    is_asymmetric = np.abs(covariance - covariance.T) > _MAX_ASYMMETRY * np.outer(sd, sd)
    if is_asymmetric.any():
        i, j = np.argwhere(is_asymmetric)[0]
        raise ValueError(
            f"the covariance is not symmetric: [{i}][{j}] is {covariance[i, j]:g}, [{j}][{i}] is {covariance[j, i]:g}"
        )


def _is_negligible(variance: Array) -> NDArray[np.bool_]:
    """Return a mask (n,) of the entries whose `variance` is rounding error beside the largest.

    Use it only for a singular covariance: in any other, a tiny variance means that the entry has tiny units.
    """
    return np.asarray(variance <= _RANK.margin * len(variance) * _EPS * variance.max())


def _compute_cholesky(covariance: Array) -> Array | None:
    """Return the Cholesky factor of `covariance`, or None if it is not positive definite."""
    try:
        return np.asarray(np.linalg.cholesky(covariance))
    except np.linalg.LinAlgError:
        return None


def _count_resolved_entries(factor: Array, noise: Array) -> int:
    """Count the leading entries whose variance, given those before them, is well above the `noise` (n,) in variances.

    Row i of the inverse of the lower triangular `factor` (n, n) gives entry i's standardised conditional residual.
    """
    sd = np.hypot.reduce(factor, axis=1, initial=0)
    size = int(np.cumprod(np.abs(np.diag(factor)) > _EPS * sd).sum())
    if not size:
        return 0
    inverse, _ = linalg.lapack.dtrtri(factor[:size, :size] / sd[:size, None], lower=True)
    noise_fractions = np.minimum(noise[:size] / sd[:size] / sd[:size], _RANK.max_residual_fraction / _RANK.margin)
    with np.errstate(all="ignore"):
        return int(np.cumprod(np.square(inverse) @ noise_fractions < 1 / _RANK.margin).sum())


@dataclass(frozen=True)
class Whitener:
    """The whitening map θ → L⁻¹(θ − mean), and the normal distribution with that mean and the covariance LLᵀ."""

    mean: Array  # (d,)
    cholesky_factor: Array  # L, lower triangular, (d, d)

    @classmethod
    def from_sample(cls, points: Array) -> Whitener:
        """Return the whitener for the sample mean and covariance of `points` (S, d), by QR."""
        mean = points.mean(axis=0)
        return cls.from_factor(mean, (points - mean).T / np.sqrt(len(points) - 1))

    @classmethod
    def from_factor(cls, mean: Array, factor: Array) -> Whitener:
        """Return the whitener for `mean` (d,) and the covariance RRᵀ, where R is any `factor` (d, m)."""
        is_triangular = factor.shape[0] == factor.shape[1] and not np.triu(factor, 1).any()
        upper = factor.T if is_triangular else np.linalg.qr(factor.T, mode="r")
        return cls(mean, upper.T * np.where(np.diag(upper) < 0, -1, 1))

    @property
    def sd(self) -> Array:
        """The marginal sd of each entry, (d,)."""
        return np.asarray(np.hypot.reduce(self.cholesky_factor, axis=1, initial=0))

    @property
    def is_singular(self) -> bool:
        """Whether some entry is a linear function of the others, to within rounding."""
        return bool(np.any(np.diag(self.cholesky_factor) <= _SINGULAR_SD_RATIO * self.sd))

    @property
    def variance_inflation(self) -> float:
        """The sum of the variance inflation factors, by which the covariance's rounding error is amplified."""
        return float(np.square(solve_triangular(self.cholesky_factor, np.diag(self.sd), lower=True)).sum())

    def __call__(self, points: Array) -> Array:
        """Return the whitened `points` (S, d)."""
        offsets = (points - self.mean).T
        return np.asarray(solve_triangular(self.cholesky_factor, offsets, lower=True, check_finite=False).T)

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        """Return `size` independent normal draws (size, d), from `rng`."""
        return self.mean + rng.standard_normal((size, len(self.mean))) @ self.cholesky_factor.T

    def gradient(self, points: Array) -> Array:
        """Return the gradient (S, d) of `log_density` at `points` (S, d)."""
        whitened = self(points).T
        precision_offsets = solve_triangular(self.cholesky_factor, whitened, lower=True, trans="T", check_finite=False)
        return np.asarray(-precision_offsets.T)

    def log_density(self, points: Array) -> Array:
        """Return the normal log density (S,) at `points` (S, d)."""
        squares = (self(points) ** 2 + np.log(2 * np.pi)).sum(axis=1)
        return np.asarray(-squares / 2 - np.log(np.diag(self.cholesky_factor)).sum())
