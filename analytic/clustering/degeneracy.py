"""Detecting degenerate fits, whose likelihood is high only because a component has collapsed or emptied."""

import numpy as np

from bayestwin.analytic.clustering.covariance import CovarianceCodes, split_codes
from bayestwin.analytic.clustering.data_summary import MAX_OUTLIER_GROUP, DataSummary
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.arrays import Array, Mask, compute_outer, factor_semidefinite, log_det

EMPTIED = "a component emptied"
TOO_FEW_ROWS = "a component has too few rows for a nonsingular covariance"
SINGULAR = "a component collapsed onto repeated or collinear rows, so its variance tends to zero"
SPURIOUS = "a component collapsed onto a few rows that lie close together by chance"
OUTLYING = "a component holds only outliers"
REASONS = (EMPTIED, TOO_FEW_ROWS, SINGULAR, SPURIOUS, OUTLYING)

COUNT_TOLERANCE = 0.5  # Nₖ is a sum of responsibilities, so it is compared with integers after rounding
_MAX_OUTLIER_GROUP_FRACTION = 0.1  # of the rows; in a small table this limits the size of a group of outliers
# Variances in units of h², for data that were rounded to a step h:
_MIN_COLUMN_VARIANCE = 1 / 4  # once its sd is under h/2, a component gains by collapsing onto one grid value
_MIN_AXIS_VARIANCE = 1 / 48  # rounding alone leaves h²/12 in any direction, and this is a quarter of that
_MIN_EIGENVALUE = 1e-10  # a correlation matrix with so small an eigenvalue is singular
_MIN_RELATIVE_VARIANCE = 1e-3  # of the pooled variance: a tiny component this narrow in some direction is spurious
_MIN_SQUARED_STEP = 1e-16  # of a column's variance, since float64 rounds too


def find_degeneracies(
    mixture: Mixture, covariance_codes: CovarianceCodes, summary: DataSummary, has_prior: bool = False
) -> Mask:
    """Return which of `REASONS` apply to each mixture. None of the tests depends on units.

    Parameters
    ----------
    mixture : Mixture, (S,)
    covariance_codes : (S,) array of str
    summary : DataSummary
    has_prior : bool
        A prior rules out every reason but the last.

    Returns
    -------
    (S, 5) boolean array
    """
    sizes = mixture.weights * summary.total_weight
    degeneracies = np.zeros((len(covariance_codes), len(REASONS)), dtype=bool)
    if mixture.box is not None:
        degeneracies[:, -1] = is_outlying(mixture, summary).any(axis=1)
    if not has_prior:
        min_rows = count_required_rows(covariance_codes, len(summary.mean))[:, None]
        is_empty = sizes < COUNT_TOLERANCE
        has_too_few_rows = sizes < min_rows - COUNT_TOLERANCE
        is_singular = _is_singular(mixture, covariance_codes, summary)
        is_spurious = _is_spurious(mixture, sizes < 2 * min_rows + COUNT_TOLERANCE)
        degeneracies[:, :-1] = np.stack([is_empty, has_too_few_rows, is_singular, is_spurious], axis=1).any(axis=2)
    return degeneracies


def is_outlying(mixture: Mixture, summary: DataSummary) -> Mask:
    """Return which unlabelled components (..., K) of `mixture` hold only a few rows or lie at a sentinel value."""
    max_rows = min(MAX_OUTLIER_GROUP, int(_MAX_OUTLIER_GROUP_FRACTION * summary.total_weight))
    is_outlier_group = mixture.weights * summary.total_weight < max_rows + COUNT_TOLERANCE
    for sentinel in summary.sentinels:
        is_outlier_group |= np.abs(mixture.means[..., sentinel.column] - sentinel.value) < sentinel.gap / 2
    return np.asarray(is_outlier_group & (np.arange(mixture.weights.shape[-1]) >= len(summary.label_counts) - 1))


def count_required_rows(covariance_codes: CovarianceCodes, column_count: int) -> Array:
    """Return the number of rows that a component needs under each of the `covariance_codes`, (S,).

    That is one for a mean, two for a variance of its own, and D + 1 for a full covariance in D = `column_count`.
    """
    volume, shape, orientation = split_codes(covariance_codes) == "V"
    return np.where(shape & orientation, column_count + 1.0, 1.0 + (volume | shape | orientation))


def diagnose_collapse(
    mixtures: Mixture, covariance_codes: CovarianceCodes, summary: DataSummary, has_prior: bool
) -> tuple[str, str | None]:
    """Return the most frequent reason that the `mixtures` (S,) are degenerate, and a column's name or None.

    The column is one whose repeated values caused the collapse in most of them.
    """
    degeneracies = find_degeneracies(mixtures, covariance_codes, summary, has_prior)
    reason = REASONS[np.bincount(degeneracies.argmax(axis=1)).argmax()]
    variances = np.vecdot(mixtures.cholesky_factors, mixtures.cholesky_factors)
    is_collapsed = variances < _MIN_COLUMN_VARIANCE * _compute_squared_steps(covariance_codes, summary)
    fraction = is_collapsed.any(axis=1).mean(axis=0)
    if reason == SINGULAR and fraction.max() > 1 / 2:
        column = summary.names[fraction.argmax()]
        return f"a component collapsed onto repeated values of column {column}, so its variance tends to zero", column
    return reason, None


def _is_singular(mixture: Mixture, covariance_codes: CovarianceCodes, summary: DataSummary) -> Mask:
    """Return which components (S, K) are singular, or narrower than the data's rounding allows.

    A correlation matrix's eigenvalues exceed its determinant over e, which decides most cases without computing them.
    """
    variances = np.vecdot(mixture.cholesky_factors, mixture.cholesky_factors)
    steps = _compute_squared_steps(covariance_codes, summary) / variances
    is_singular: Mask = np.any(steps * _MIN_COLUMN_VARIANCE > 1, axis=-1)
    bound = np.exp(2 * log_det(mixture.cholesky_factors) - np.log(variances).sum(axis=-1) - 1)
    is_undecided = ~is_singular & (bound < _MIN_AXIS_VARIANCE * steps.max(axis=-1) + _MIN_EIGENVALUE)
    if is_undecided.any():
        correlations = mixture[is_undecided].covariances / np.sqrt(compute_outer(variances[is_undecided]))
        floor = _MIN_AXIS_VARIANCE * steps[is_undecided, :, None] * np.eye(len(summary.mean))
        is_singular[is_undecided] = np.linalg.eigvalsh(correlations - floor)[:, 0] < _MIN_EIGENVALUE
    return is_singular


def _is_spurious(mixture: Mixture, is_tiny: Mask) -> Mask:
    """Return which of the components that `is_tiny` (S, K) marks are far narrower than the pooled covariance."""
    spurious = np.zeros_like(is_tiny)
    has_tiny = is_tiny.any(axis=1)
    if has_tiny.any():
        mixture = mixture[has_tiny]
        s, k = np.nonzero(is_tiny[has_tiny])
        pooled = (mixture.weights[..., None, None] * mixture.covariances).sum(axis=1)
        relative = np.linalg.solve(factor_semidefinite(pooled)[s], mixture.cholesky_factors[s, k])
        spurious[is_tiny] = np.linalg.eigvalsh(relative @ relative.mT)[:, 0] < _MIN_RELATIVE_VARIANCE
    return spurious


def _compute_squared_steps(covariance_codes: CovarianceCodes, summary: DataSummary) -> Array:
    """Return the squared rounding step that each variance is compared with, (S, 1, D).

    A sphere has one variance, which can collapse only below every column's step, so it gets the smallest step.
    It still gains from one column's repeated values, so it gets no such allowance when compared with other types.
    """
    squared = summary.step**2 + _MIN_SQUARED_STEP * summary.core_scales[1]
    spheres = (split_codes(covariance_codes)[1] == "I") & (not summary.types_compete)
    return np.where(spheres[:, None, None], squared.min(), squared)
