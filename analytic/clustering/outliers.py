"""The default noise component: it is added only for a few gross outliers, never for a skewed or heavy tail."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from bayestwin.analytic.clustering import assignment, degeneracy
from bayestwin.analytic.clustering.assignment import compute_squared_distances, is_far_from_clusters
from bayestwin.analytic.clustering.data_summary import MAX_OUTLIER_GROUP, DataSummary, NoMaximumError
from bayestwin.analytic.clustering.expectation import Data
from bayestwin.analytic.clustering.model_selection import SelectedModel
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.arrays import EPSILON, Array, Mask, to_floats
from bayestwin.analytic.numerics.blocks import Rows, add

type FitFunction = Callable[[Array | None], SelectedModel]
"""Fits the mixture with a noise component that has these box widths (D,), or without one for None."""

MAX_NOISE_FRACTION = 0.02  # of the rows; in a small table the limit is `MAX_OUTLIER_GROUP` gross outliers
_MIN_ROW_COUNT = 20  # fewer rows do not determine the tail of the distances
_TAIL_FRACTION = 0.1  # of the rows, among which a gap in the distances is sought
_REFERENCE_SPACING_COUNT = 15  # below a gap, from which the tail index is estimated
_GAP_SIGNIFICANCE = 0.02  # for the gap below the most distant row; the m-th gap is tested at 1/m² of this
_OUTLIER_TAIL_PROBABILITY = 1e-12  # 7 to 8 sds in a few columns
_FEW_ROWS_PER_COLUMN = 4  # in a cluster: at this ratio, the tail probability is squared
_MAX_TAIL_EXPONENT = 10
_VOLUME_FACTORS = (1e12, 1e48, 1e192)  # with these, the noise takes rows beyond about 9, 15 and 30 sds


class _Tail(NamedTuple):
    """The largest distinct Mahalanobis distances in descending order, and the total row weight at each."""

    distances: Array  # (M,)
    weights: Array  # (M,)


def compute_box(data: Data) -> Array:
    """Return each column's range in `data`, (D,): the default widths of the noise component's box."""

    def compute_extremes(rows: Rows) -> Array:
        """Return each column's maximum and its negated minimum, (2, D)."""
        return np.array([np.fmax.reduce(rows.x, initial=-np.inf), -np.fmin.reduce(rows.x, initial=np.inf)])

    return to_floats(data.reduce(compute_extremes, lambda first, second: np.maximum(first, second)).sum(axis=0))


def fit_with_default_noise(fit: FitFunction, data: Data, summary: DataSummary) -> SelectedModel:
    """Fit with a noise component if the table has a few gross outliers, and without one otherwise.

    A plain fit can mask an outlier by giving it a component or by stretching one. So outliers are identified by a
    preliminary fit with noise. Rows that hold a sentinel value, such as 999, are outliers however many they are.

    Parameters
    ----------
    fit : FitFunction
    data : Data
        All rows.
    summary : DataSummary
        The summary of `data`.

    Returns
    -------
    SelectedModel
    """
    if summary.total_weight < _MIN_ROW_COUNT or not summary.label_counts[0]:
        return fit(None)
    fit_plain = functools.cache(lambda: fit(None))

    def has_far_rows_without_noise() -> bool:
        mixture = fit_plain().run.mixture
        clusters = mixture[~degeneracy.is_outlying(mixture, summary)]
        return bool(clusters.weights.size) and _has_far_rows(data, summary, _undo_masking(clusters, summary))

    if not summary.far_rows.any() and not has_far_rows_without_noise():
        return fit_plain()
    try:
        noise_fit = fit(compute_box(data))
    except NoMaximumError:
        return fit_plain()
    if not _has_far_rows(data, summary, noise_fit.run.mixture):
        return fit_plain()

    # More than a few far rows may be a cluster, and BIC decides.
    if noise_fit.run.mixture.all_weights[-1] * summary.total_weight > MAX_OUTLIER_GROUP + degeneracy.COUNT_TOLERANCE:
        with contextlib.suppress(NoMaximumError):
            if fit_plain().final.bic < noise_fit.final.bic and not has_far_rows_without_noise():
                return fit_plain()
    return _restrict_to_outliers(fit, noise_fit, data, summary) or fit_plain()


def _restrict_to_outliers(
    fit: FitFunction, noise_fit: SelectedModel, data: Data, summary: DataSummary
) -> SelectedModel | None:
    """Return a fit whose noise component takes only a few rows, or None if there are no or too many gross outliers.

    If the `noise_fit`'s noise also takes the tails of skewed clusters, a larger box lowers its density.
    """
    max_noise_weight = MAX_NOISE_FRACTION * summary.total_weight
    tail_weight = max(_TAIL_FRACTION * summary.total_weight, MAX_OUTLIER_GROUP)
    weights_beyond_gaps = _find_gaps(_collect_tail(data, summary, noise_fit.run.mixture, tail_weight), tail_weight)
    is_within_limit = weights_beyond_gaps <= max(max_noise_weight, MAX_OUTLIER_GROUP)
    if is_within_limit.any() or summary.sentinels:
        outlier_weight = weights_beyond_gaps[is_within_limit].max(initial=0)
        max_noise_weight = max(max_noise_weight, outlier_weight + degeneracy.COUNT_TOLERANCE)
        if _sum_noise_weight(data, summary, noise_fit.run.mixture) <= max_noise_weight:
            return noise_fit
        for volume_factor in _VOLUME_FACTORS:
            box_scale = volume_factor ** (1 / len(summary.mean))
            with contextlib.suppress(NoMaximumError):
                widened = fit(box_scale * to_floats(noise_fit.run.mixture.box))
                mixture = widened.run.mixture
                if mixture.all_weights[-1] * summary.total_weight < degeneracy.COUNT_TOLERANCE:
                    break
                if _sum_noise_weight(data, summary, mixture) <= max_noise_weight:
                    return replace(widened, box_scale=box_scale)
    if weights_beyond_gaps.size:
        warnings.warn(
            f"Some rows lie far from the rest, but a noise component would take over {MAX_NOISE_FRACTION:.0%} of the "
            "rows, so the clusters include them. To treat them as outliers, pass noise=True or --noise.",
            UserWarning,
            stacklevel=5,
        )
    return None


def _undo_masking(mixture: Mixture, summary: DataSummary) -> Mixture:
    """Shrink the covariances so that a fitted row is far if it would be far from the fit to the other rows.

    In a cluster of n rows, a squared distance t from the other rows' fit becomes about tn/(n + t) from the full fit.
    """
    threshold = special.chdtri(len(summary.mean), _compute_tail_probability(mixture, summary))
    sizes = mixture.weights * summary.total_weight
    return replace(
        mixture, cholesky_factors=mixture.cholesky_factors * np.sqrt(sizes / (sizes + threshold))[:, None, None]
    )


def _compute_tail_probability(mixture: Mixture, summary: DataSummary) -> float:
    """Return the χ² tail probability of a far row. It is lower where few rows per column estimate each covariance."""
    exponent = 1 + _FEW_ROWS_PER_COLUMN * mixture.means.size / summary.total_weight
    return float(_OUTLIER_TAIL_PROBABILITY ** min(exponent, _MAX_TAIL_EXPONENT))


def _has_far_rows(data: Data, summary: DataSummary, mixture: Mixture) -> bool:
    """Return whether an unlabelled row is far from every component."""
    tail_probability = _compute_tail_probability(mixture, summary)

    def count_far_rows(rows: Rows) -> int:
        is_far = is_far_from_clusters(rows.x, mixture, tail_probability)
        return int(np.count_nonzero(is_far if rows.y is None else is_far & (rows.y < 0)))

    def count_in_blocks(rows: Rows) -> int:
        return sum(map(count_far_rows, rows.split(len(mixture.weights))))  # the distances are (K, N)

    return data.reduce(count_in_blocks, add) > 0


def _collect_tail(data: Data, summary: DataSummary, mixture: Mixture, max_weight: float) -> _Tail:
    """Return the largest distances of rows without sentinel values, up to `max_weight`, and those just below."""

    def truncate(distances: Array, weights: Array) -> _Tail:
        negated, inverse = np.unique(-distances, return_inverse=True)
        totals = to_floats(np.bincount(inverse, weights))
        length = np.count_nonzero(np.cumsum(totals) <= max_weight) + _REFERENCE_SPACING_COUNT + 1
        return _Tail(-negated[:length], totals[:length])

    def collect(rows: Rows) -> _Tail:
        rows = _drop_sentinel_rows(rows, summary)
        return truncate(np.sqrt(compute_squared_distances(rows.x, mixture)), _get_weights(rows))

    def merge(first: _Tail, second: _Tail) -> _Tail:
        return truncate(np.append(first.distances, second.distances), np.append(first.weights, second.weights))

    return data.reduce(collect, merge)


def _find_gaps(tail: _Tail, max_weight: float) -> Array:
    """Return the total row weight beyond each significant gap in the sorted distances, up to `max_weight`.

    In a Pareto tail, the scaled log spacings zₘ = m log(dₘ/dₘ₊₁) are independent exponentials (Rényi's representation).
    The mean of the next k is Hill's estimator of their scale, so zₘ over that mean has the F(2, 2k) distribution.
    A heavy tail therefore has no significant gap, however far it reaches. Using 1 + d keeps zₘ bounded near d = 0.
    With weighted or repeated rows, m is the cumulative weight, and each spacing is taken per unit of weight.
    """
    cumulative_weights = np.cumsum(tail.weights)
    spacings = -cumulative_weights[:-1] * np.diff(np.log1p(np.nan_to_num(tail.distances)))
    cumulative_spacings = np.cumsum(spacings)

    gaps = np.flatnonzero(cumulative_weights[:-2] <= max_weight)  # the last spacing has no reference below it
    ends = np.minimum(gaps + _REFERENCE_SPACING_COUNT, len(spacings) - 1)
    reference_weights = cumulative_weights[ends + 1] - cumulative_weights[gaps + 1]
    scales = (cumulative_spacings[ends] - cumulative_spacings[gaps]) / reference_weights
    p_values = special.fdtrc(2, 2 * (ends - gaps), spacings[gaps] / tail.weights[gaps] / np.maximum(scales, EPSILON))
    return to_floats(cumulative_weights[gaps[p_values < _GAP_SIGNIFICANCE / (gaps + 1) ** 2]])


def _sum_noise_weight(data: Data, summary: DataSummary, mixture: Mixture) -> float:
    """Return the noise component's weight among rows without sentinel values: the larger of expected and assigned."""

    def sum_part(rows: Rows) -> Array:
        rows = _drop_sentinel_rows(rows, summary)
        scores = assignment.compute_outlier_scores(rows.x, mixture, rows.y)
        is_outlier = assignment.assign_clusters(rows.x, mixture, rows.y) == assignment.OUTLIER
        return to_floats([scores, is_outlier]) @ _get_weights(rows)

    return float(data.reduce(sum_part, add).max())


def _drop_sentinel_rows(rows: Rows, summary: DataSummary) -> Rows:
    """Return the `rows` that hold none of the summary's sentinel values."""
    has_sentinel: Mask = np.zeros(len(rows.x), dtype=bool)
    for sentinel in summary.sentinels:
        has_sentinel |= rows.x[:, sentinel.column] == sentinel.value
    return rows.take(np.flatnonzero(~has_sentinel))


def _get_weights(rows: Rows) -> Array:
    return np.ones(len(rows.x)) if rows.weights is None else rows.weights
