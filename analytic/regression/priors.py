"""The priors of `BasisRegression`. Those with values are stated in raw units.

The default, "auto", does not depend on the units or offsets of x and y.

    slopes, categories, powers, and a spline's line    flat
    spline, Gaussian and Fourier bases                 ∝ exp(−λ‖Dw‖²/2σ²), with one λ for each product and level
    directions that no row determines                  normal, with an sd of 10 sd(y); or of σ, if no residual is left
    σ                                                  such that its posterior is RSS/σ² ~ χ²(N − effective terms)

With only flat terms of full rank this is the reference prior, whose intervals are the classical ones. With curves it
gives Wahba's (1983) intervals. A flat prior has no evidence, so the evidence replaces it by Zellner's g-prior.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayestwin.analytic.numerics.arrays import LOG_2PI, Array, require_positive, to_floats
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma
from bayestwin.analytic.numerics.qr import QRFactor, compute_r_factor
from bayestwin.analytic.regression.basis import Basis
from bayestwin.analytic.regression.extent import Extent
from bayestwin.analytic.regression.smoothing import Penalty, Smoothing, count_components, estimate_smoothing

NOISE_POWERS = {"flat": 0, "reference": 1}
"""The improper priors, p(w, σ) ∝ σ^(−power)."""
_PRIOR_DOF = 0.5  # of σ where no residual is left: its 90% interval then runs from 0.02 to 10 times sd(y)
_MATCHED_QUANTILE = 0.95  # at which a Student-t prior is as wide as the normal that it stands for
_NULL_SDS = 10  # the prior sd of an undetermined combination of standardized terms, in sds of y
_RANK_TOLERANCE = 1e-11  # a singular value of unit-length columns that is rounding
_MIN_NULL_STRENGTH = 1e-8  # on unit-length columns: below it, rounding would outweigh the prior


@dataclass(frozen=True, kw_only=True)
class GaussianPrior:
    """The prior w ~ N(mean, covariance), with known noise, in the user's units.

    Parameters
    ----------
    mean
        A number, or (K,) with the constant first.
    covariance
        (K, K). A number or a vector (K,) stands for a diagonal matrix.
    noise_sd
        The known sd of the noise. It must be positive.
    """

    mean: ArrayLike = 0.0
    covariance: ArrayLike
    noise_sd: float

    def __post_init__(self) -> None:
        require_positive(noise_sd=self.noise_sd)


@dataclass(frozen=True, kw_only=True)
class NormalInverseGammaPrior:
    """The prior σ² ~ InverseGamma(shape, scale) and w ~ N(mean, σ² · covariance), in the user's units.

    Parameters
    ----------
    mean
        A number, or (K,) with the constant first.
    covariance
        (K, K), in units of σ². A number or a vector (K,) stands for a diagonal matrix.
    shape, scale
        Those of the noise variance's prior. They must be positive.
    """

    mean: ArrayLike = 0.0
    covariance: ArrayLike
    shape: float
    scale: float

    def __post_init__(self) -> None:
        require_positive(shape=self.shape, scale=self.scale)


type Prior = str | GaussianPrior | NormalInverseGammaPrior


@dataclass(frozen=True)
class AutoPrior:
    """The default prior for one table, in the scaled basis."""

    penalties: list[Penalty]
    strengths: Array  # λ for each component of each penalty
    null_rows: Array  # (any, K): the rows of P that are for the undetermined combinations
    dof: float  # of the posterior of σ
    noise_variance: float  # s², the residual sum of squares over `dof`
    log_evidence: float

    def compute_posterior(self, data: QRFactor) -> NormalInverseGamma:
        """Return the posterior. Its weights are least squares on the `data` with the rows [P 0] below them.

        The prior of the weights is ∝ exp(−‖Pw‖²/2σ²).
        """
        blocks = []
        start = 0
        for penalty in self.penalties:
            blocks.append(penalty.build_rows(self.strengths[start : start + len(penalty.loadings)], data.terms))
            start += len(penalty.loadings)
        rows = np.vstack([*blocks, self.null_rows])
        if len(rows):
            data += QRFactor.from_rows(np.column_stack([rows, np.zeros(len(rows))]), 0)
        shape = self.dof / 2
        return NormalInverseGamma(Normal(*data.solve()), shape, shape * self.noise_variance, self.log_evidence)


class _Projection(NamedTuple):
    """The data after the F flat terms are projected out."""

    rank: int  # of the flat terms, with the constant
    explained_squares: float  # of y, by the flat terms other than the constant
    factor: Array  # the QR factor of the residuals of [Z y], where Z holds the penalized columns
    null_rows: Array  # (F − rank, K): they map w to the undetermined combinations of unit-length flat terms


def fit_auto_prior(
    data: QRFactor, basis: Basis, extent: Extent, penalties: list[Penalty], min_noise_sd: float
) -> AutoPrior:
    """Set the default prior from the data.

    Parameters
    ----------
    data
        The QR factor of [Φ y] in the scaled `basis`.
    basis, extent
        The terms, and the summary of the rows.
    penalties
        Those of the curves. Every other direction has a flat prior.
    min_noise_sd
        The noise that rounding alone gives y.

    Returns
    -------
    AutoPrior
    """
    first = int(basis.intercept)
    row_count = data.n_rows
    if row_count < 1 + first:
        raise ValueError(
            f"the default prior needs more than 1 sample, and row weights are counts; got a total of {row_count:g}"
        )
    min_squares = row_count * min_noise_sd**2
    y_variance = max(np.square(data.factor[first:, -1]).sum(), min_squares) / row_count
    penalized_columns: list[Array] = []
    total_norms = []
    for penalty in penalties:
        blocks = penalty.build_ridge_columns(data.factor)
        penalized_columns.extend(blocks)
        total_norms += [np.square(blocks).sum() / len(penalty.crossings) or 1.0] * len(blocks)
    component_counts = [count_components(basis, crossing) for penalty in penalties for crossing in penalty.crossings]
    projection = _project_flat_terms(data, basis, penalties, penalized_columns)
    smoothing = estimate_smoothing(
        projection.factor,
        [columns.shape[1] for columns in penalized_columns],
        to_floats(total_norms),
        row_count,
        row_count * extent.repeats.effective_fraction - projection.rank,
        min_squares,
        np.arange(len(component_counts)).repeat(component_counts),
    )

    dof = row_count - projection.rank - smoothing.effective_dof
    squares = max(smoothing.residual_squares, min_squares)
    null_sd = _NULL_SDS * math.sqrt(y_variance * max(dof, 0) / squares)  # over σ
    if dof < _PRIOR_DOF or extent.is_underdetermined(projection.rank, data.terms):
        dof = _PRIOR_DOF
        squares += dof * y_variance / _compute_t_widening(dof) ** 2  # so σε has the 90% interval of N(0, var(y))
        null_sd = 1.0
    noise_variance = squares / dof

    null_rows = projection.null_rows
    if len(null_rows):
        null_rows = null_rows * max(1 / (null_sd * math.sqrt(row_count)), _MIN_NULL_STRENGTH)
    log_evidence = _compute_log_evidence(row_count, projection, smoothing, noise_variance)
    return AutoPrior(penalties, smoothing.strengths, null_rows, dof, noise_variance, log_evidence)


def _compute_t_widening(dof: float) -> float:
    """Return the width of a Student-t's 90% interval over that of a normal with the same scale."""
    return float(special.stdtrit(dof, _MATCHED_QUANTILE) / special.ndtri(_MATCHED_QUANTILE))


def _compute_log_evidence(row_count: float, projection: _Projection, smoothing: Smoothing, variance: float) -> float:
    """Return log p(y) with the flat terms X given Zellner's prior, and σ² ~ InverseGamma(1, s²) for s² = `variance`.

    That prior is N(ȳ, gσ²(XᵀX)⁻¹), where ȳ stands for the constant curve and g = max(N, explained squares / s²).
    """
    g = max(row_count, projection.explained_squares / variance)
    shape = 1 + row_count / 2
    scale = variance + (smoothing.penalized_squares + projection.explained_squares / (1 + g)) / 2
    log_volume = projection.rank * math.log1p(g) + smoothing.log_determinant + row_count * LOG_2PI
    return math.lgamma(shape) + math.log(variance) - shape * math.log(scale) - log_volume / 2


def _project_flat_terms(
    data: QRFactor, basis: Basis, penalties: list[Penalty], penalized_columns: list[Array]
) -> _Projection:
    """Project out the unpenalized terms. If they are collinear, an SVD finds their rank and their null space."""
    first = int(basis.intercept)
    directions = np.eye(data.terms)  # from the flat terms' coefficients to w, (K, F)
    if penalties:
        is_flat = np.ones(data.terms, dtype=bool)
        for penalty in penalties:
            nullity = penalty.null_space.shape[1]
            directions[penalty.columns[:, :, None], penalty.columns[:, None, :nullity]] = penalty.null_space
            is_flat[penalty.columns[:, nullity:]] = False
        directions = directions[:, is_flat]
        columns = np.column_stack([data.factor[:, :-1] @ directions, *penalized_columns, data.factor[:, -1]])
        data = QRFactor.from_rows(columns, data.n_rows)
    flat_count = directions.shape[1]
    factor = data.factor
    if min(data.find_redundant_terms(), default=flat_count) >= flat_count:
        explained_squares = float(np.square(factor[first:flat_count, -1]).sum())
        return _Projection(flat_count, explained_squares, factor[flat_count:, flat_count:], directions.T[:0])

    flat = slice(first, flat_count)  # below the constant's row, the factor is that of the centred columns
    norms = np.hypot.reduce(factor[flat, flat], axis=0)
    is_varying = norms > _RANK_TOLERANCE * np.hypot.reduce(factor[:, flat], axis=0)
    norms = _fill_constant_norms(norms * is_varying, directions[:, flat], basis, data.n_rows)
    left, singular_values, right = np.linalg.svd(factor[flat, flat] * is_varying / norms)
    rank = int(np.count_nonzero(singular_values > _RANK_TOLERANCE))
    rotated = left.T @ factor[flat, flat_count:]
    residual_factor = compute_r_factor(np.vstack([rotated[rank:], factor[flat_count:, flat_count:]]))
    null_rows = (right[rank:] * norms) @ directions[:, flat].T
    return _Projection(first + rank, float(np.square(rotated[:rank, -1]).sum()), residual_factor, null_rows)


def _fill_constant_norms(norms: Array, directions: Array, basis: Basis, row_count: float) -> Array:
    """Replace each zero among the centred flat terms' `norms` (F,) by a norm in that term's units.

    A combination of levels that no row has takes the largest norm in its product. A constant input takes its value.
    """
    filled = norms.copy()
    for product, span in zip(basis.products, basis.spans, strict=True):
        in_product = directions[span].any(axis=0)
        values = [basis.centre[index] or 1.0 for index, _ in product if basis.families[index] == "linear"]
        fallback = norms[in_product].max(initial=0) or abs(math.prod(values)) * math.sqrt(row_count)
        filled[in_product & (norms == 0)] = fallback
    return filled
