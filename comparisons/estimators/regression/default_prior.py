"""The default prior, derived again from the twin's rows. It takes only the smoothing parameters λ from the fit.

The weights are flat but for each curve's penalty, and for combinations of flat terms that no row determines. The prior
of σ is the one that gives it the posterior RSS/σ² ~ χ²(N − tr H), where H is the hat matrix.
`audit_smoothing` compares λ with the twin's own optimum of the restricted likelihood.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, stats

from bayestwin.comparisons.estimators.audit import EXACT, Audit, CheckGroup, ExpectedValue, ReportedValues, audit_values
from bayestwin.comparisons.estimators.regression.penalties import (
    Product,
    TwinPenalty,
    build_penalty_rows,
    build_twin_penalties,
    decompose_product_penalty,
)
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.models.variants import bases

_PRIOR_DOF = 0.5  # of σ, where the rows leave fewer
_NULL_SDS = 10  # of y: the prior sd of an undetermined combination of standardized terms
_RANK_TOLERANCE = 1e-11  # on the singular values of unit-length columns
_CONSTANT_TOLERANCE = 1e-15  # an input that varies by less than this fraction of its value is constant
_MIN_NULL_STRENGTH = 1e-8  # on unit-length columns

_UNDERSMOOTHING = 3  # the fit's λ are the optimum over this
_SEARCH_RADIUS = 2.0  # in log λ, on each side of the fit's
_DEVIANCE_TOLERANCE = 2e-3  # the fit's iteration stops near the optimum, where a factor of 1.1 in λ costs about 0.01
_MIN_DOF = 0.5
_POOLING_DOF = 1.0  # κ
_MIN_RELATIVE_NORM = 1e-18  # of a penalty's columns: if the flat terms leave less, the data say nothing of its λ


class TwinSummary(NamedTuple):
    """What the default prior depends on."""

    rows: Array  # at most K + 1 of [Φ y], with the likelihood of all
    total_weight: float
    counted_weight: float  # with duplicate rows discounted
    distinct_row_count: float
    ranges: Array  # each input's minimum and maximum, (2, D)
    inputs: Sequence[bases.TwinInput]
    products: Sequence[Product]


class ZellnerModel(NamedTuple):
    """The proper model whose evidence is reported: wₖ ~ N(0, σ² sdsₖ²), and σ² ~ InverseGamma(1, variance)."""

    rows: Array  # of [X Z y]: orthonormal flat terms, the penalized terms' residuals on them, and the centred y
    row_count: float
    sds: Array
    variance: float


@dataclass(frozen=True)
class DefaultPrior:
    """p(w, σ) ∝ σ^(−noise_power) exp(−(‖Pw‖² + noise_squares)/2σ²), where P is `penalty_rows`."""

    penalty_rows: Array  # (any, K)
    noise_power: float
    noise_squares: float
    penalties: list[TwinPenalty]
    strengths: Array  # λ for each penalty
    smoothed_rows: Array  # [Z y], with the flat terms projected out; each penalty is a ridge on its columns of Z
    groups: Array  # for each penalty, the index of the first that is of the same product
    total_norms: Array  # the squared norm of each penalty's curve over all levels, before that projection
    smoothed_dof: float  # the counted weight less the rank of the flat terms
    zellner: ZellnerModel

    def compute_tail_variance(self, features: Array) -> Array:
        """Return the variance over σ², (N,), that the splines add past their ends, at the `features` (N, D)."""
        variance = np.zeros(len(features))
        for penalty, strength in zip(self.penalties, self.strengths, strict=True):
            variance += penalty.compute_tail_variance(features) / strength
        return variance


def derive_default_prior(summary: TwinSummary, intercept: bool, strengths: Array) -> DefaultPrior:
    """Return the default prior for the rows in `summary`, with or without an `intercept`.

    `strengths` are the fit's smoothing parameters λ, one for each penalty.
    """
    row_count = summary.total_weight
    design = summary.rows[:, :-1]
    constant = design[:, : int(intercept)] / math.sqrt(row_count)
    y = _project_out(constant, summary.rows[:, -1])
    y_variance = float(y @ y / row_count)
    penalties = build_twin_penalties(summary.inputs, summary.products, intercept, summary.ranges)
    strengths = np.resize(np.append(strengths, 1), len(penalties))  # a wrong count is a disagreement, not a crash
    flat_basis, null_rows = _decompose_flat_terms(summary, constant)

    blocks = [penalty.build_ridge_columns(design) for penalty in penalties]
    smoothed_rows = _project_out(flat_basis, np.column_stack([*blocks, y]))
    column_strengths = np.repeat(strengths, [len(penalty.rows) for penalty in penalties])
    weights, scale_matrix = solve_ridge(smoothed_rows, np.diag(np.sqrt(column_strengths)))
    residual_squares = np.sum((smoothed_rows @ np.append(weights, -1)) ** 2)
    flat_rank = flat_basis.shape[1]
    dof = row_count - flat_rank - np.sum((smoothed_rows[:, :-1] @ scale_matrix) ** 2)
    prior_squares = 0.0
    is_saturated = dof < _PRIOR_DOF or summary.distinct_row_count <= flat_rank < design.shape[1]
    if is_saturated:
        dof = _PRIOR_DOF
        prior_squares = dof * y_variance * float(stats.norm.ppf(0.95) / stats.t.ppf(0.95, dof)) ** 2
    variance = (residual_squares + prior_squares) / dof

    penalty_rows = build_penalty_rows(penalties, strengths, design.shape[1])
    null_sd = np.sqrt(row_count) * (1 if is_saturated else _NULL_SDS * np.sqrt(y_variance / variance))
    penalty_rows.append(max(1 / null_sd, _MIN_NULL_STRENGTH) * null_rows)
    g = max(row_count, np.sum((y @ flat_basis) ** 2) / variance)
    sds = np.r_[np.full(flat_rank, math.sqrt(g)), column_strengths**-0.5]
    keys = [(penalty.product, [index for index, _ in penalty.levels]) for penalty in penalties]
    groups = np.array([keys.index(key) for key in keys], dtype=int)
    return DefaultPrior(
        penalty_rows=np.vstack(penalty_rows),
        noise_power=dof + 1 + design.shape[1] - row_count,
        noise_squares=prior_squares - float(column_strengths @ weights**2),
        penalties=penalties,
        strengths=strengths,
        smoothed_rows=smoothed_rows,
        groups=groups,
        total_norms=np.bincount(groups, [np.sum(block**2) for block in blocks])[groups],
        smoothed_dof=summary.counted_weight - flat_rank,
        zellner=ZellnerModel(np.column_stack([flat_basis, smoothed_rows[:, :-1], y]), row_count, sds, variance),
    )


def solve_ridge(rows: Array, penalty_rows: Array) -> tuple[Array, Array]:
    """Return the w (K,) that minimizes ‖y − Zw‖² + ‖Pw‖², and a square root (K, K) of (ZᵀZ + PᵀP)⁻¹.

    `rows` is [Z y], and `penalty_rows` is P.
    """
    stacked = np.vstack([rows[:, :-1], penalty_rows])
    lengths = np.hypot.reduce(stacked, axis=0, initial=0)
    left, singular_values, right = np.linalg.svd(stacked / lengths, full_matrices=False)
    scale_matrix = right.T / singular_values / lengths[:, None]
    return scale_matrix @ (rows[:, -1] @ left[: len(rows)]), scale_matrix


def _project_out(orthonormal: Array, columns: Array) -> Array:
    return np.asarray(columns - orthonormal @ (orthonormal.T @ columns))


def _decompose_flat_terms(summary: TwinSummary, constant: Array) -> tuple[Array, Array]:
    """Return orthonormal columns that span the flat terms, and rows (any, K) for the combinations that vanish.

    Those rows are orthonormal in the coefficients of the centred, unit-length terms.
    """
    blocks = [np.empty((constant.shape[1], 0))]
    blocks += [decompose_product_penalty(summary.inputs, product)[1] for product in summary.products]
    directions = linalg.block_diag(*blocks)
    columns = summary.rows[:, :-1] @ directions
    centred = _project_out(constant, columns)
    lengths = np.hypot.reduce(centred, axis=0, initial=0)
    sizes = np.hypot.reduce(columns, axis=0, initial=0)

    start = 0
    for product, block in zip(summary.products, blocks[1:], strict=True):
        span = slice(start, start + block.shape[1])
        start = span.stop
        slopes = [summary.inputs[index] for index, _ in product if summary.inputs[index].is_linear]
        unit_length = abs(math.prod(slope.centre or 1 for slope in slopes)) * math.sqrt(summary.total_weight)
        rounding = _CONSTANT_TOLERANCE * unit_length if len(product) == 1 and slopes and slopes[0].centre else 0
        is_constant = lengths[span] <= np.maximum(_RANK_TOLERANCE * sizes[span], rounding)
        centred[:, span][:, is_constant] = 0
        lengths[span][is_constant] = lengths[span][~is_constant].max(initial=0) or unit_length
    left, singular_values, right = np.linalg.svd(centred / lengths)
    rank = np.count_nonzero(singular_values > _RANK_TOLERANCE)
    return np.column_stack([constant, left[:, :rank]]), (right[rank:] * lengths) @ directions.T


def audit_smoothing(prior: DefaultPrior, rounding: float) -> Audit:
    """Check that L-BFGS finds no better λ near those of the `prior`. `rounding` is in posterior sds.

    The deviance is log det(I + ZΛ⁻¹Zᵀ) + (n − 1) log Q + Σ λⱼ/‖Zⱼ‖², with Q the penalized sum of squares.
    The levels of one product have λ̄/Σ‖Zⱼ‖² + κ Σ log(λ̄/λⱼ) for their part of the last sum, where λ̄ is their mean.
    """
    rows = prior.smoothed_rows
    sizes = [len(penalty.rows) for penalty in prior.penalties]
    blocks = np.repeat(np.arange(len(sizes)), sizes)
    norms = np.bincount(blocks, np.sum(rows[:, :-1] ** 2, axis=0))
    has_data = norms > _MIN_RELATIVE_NORM * prior.total_norms
    membership = (np.unique(prior.groups[has_data])[:, None] == prior.groups) & has_data  # (groups, penalties)
    group_sizes = membership.sum(axis=1)
    group_norms = membership @ norms
    dof = max(prior.smoothed_dof - 1, _MIN_DOF)

    def compute_deviance(log_strengths: Array) -> tuple[float, Array]:
        strengths = np.exp(log_strengths)
        weights, scale_matrix = solve_ridge(rows, np.diag(np.sqrt(strengths[blocks])))
        penalties = strengths * np.bincount(blocks, weights**2)
        squares = np.sum((rows @ np.append(weights, -1)) ** 2) + penalties.sum()
        log_determinant = -2 * np.linalg.slogdet(scale_matrix).logabsdet - log_strengths[blocks].sum()
        traces = strengths * np.bincount(blocks, np.sum(scale_matrix**2, axis=1))
        means = membership @ strengths / group_sizes
        pooling = group_sizes @ np.log(means) - log_strengths[has_data].sum()
        deviance = log_determinant + dof * np.log(squares) + np.sum(means / group_norms) + _POOLING_DOF * pooling
        mean_gradient = 1 / (group_sizes * group_norms) + _POOLING_DOF / means
        prior_gradient = strengths * (mean_gradient @ membership) - _POOLING_DOF * has_data
        return float(deviance), traces - sizes + dof * penalties / squares + prior_gradient

    start = np.log(_UNDERSMOOTHING * prior.strengths)
    default = np.log(np.where(prior.total_norms > 0, prior.total_norms, 1) / prior.zellner.row_count)
    radius = _SEARCH_RADIUS * has_data
    bounds = optimize.Bounds(start - radius, start + radius)
    optimum = optimize.minimize(compute_deviance, start, jac=True, bounds=bounds, options={"ftol": 0, "gtol": 1e-4})
    deviance = "the deviance of λ above its minimum"
    unused = "log λ of a curve with no data"
    reported = {deviance: compute_deviance(start)[0] - optimum.fun, unused: start[~has_data]}
    expected = {
        deviance: ExpectedValue(0, _DEVIANCE_TOLERANCE + rounding * np.sqrt(dof)),
        unused: ExpectedValue(default[~has_data], EXACT + rounding),
    }
    group = CheckGroup("prior", CheckReason.FIT_SMOOTHING_MATCHES, expected)
    return audit_values([group], [ReportedValues("in the default prior", reported)])
