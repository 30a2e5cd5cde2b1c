"""Influential rows: outliers whose removal changes the coefficients or the noise.

Outliers mask each other, since each draws the fit towards the rest. So they are deleted one at a time, and then all
are tested against the fit to the remaining rows.
"""

import numpy as np
from scipy import special

from bayestwin.analytic.numerics.arrays import TINY, Array, Indices, to_floats
from bayestwin.analytic.numerics.blocks import Rows
from bayestwin.analytic.regression.diagnostics.finding import ALPHA, MAX_TESTED_INPUTS, Finding
from bayestwin.analytic.regression.diagnostics.residuals import Residuals
from bayestwin.analytic.regression.fit import RegressionFit
from bayestwin.analytic.regression.formula.expressions import format_label

_MAX_OUTLIERS = 10
_MAX_OUTLIER_FRACTION = 0.15  # of the residual degrees of freedom
_MIN_COEFFICIENT_SHIFT = 1.0  # in posterior sds, for outliers to be influential
_MIN_SQUARES_FRACTION = 0.1  # of Σe², for outliers to inflate the noise
_DOMINANT_ROW_FRACTION = 0.9999  # of an input's sum of squares; even Cauchy data seldom give one row so much
_MEDIAN_SAMPLE_SIZE = 1000
_MIN_LEVERAGE_COMPLEMENT = 1e-8  # of 1 − h; below it the row alone determines a term, and its residual is zero


def find_outliers(residuals: Residuals, row_count: int) -> tuple[Indices, Array]:
    """Find outliers by sequential deletion, in the order of Cook's distance and in that of the studentized residual.

    Parameters
    ----------
    residuals
        The rows to search.
    row_count
        The size of the full table, for the Bonferroni correction.

    Returns
    -------
    indices, errors
        The larger of the two sets of outliers, and their errors against the fit to the other rows: (m,) each.
    """
    results = [_delete_sequentially(residuals, row_count, by_cooks_distance) for by_cooks_distance in (True, False)]
    return max(results, key=lambda result: len(result[0]))


def _delete_sequentially(residuals: Residuals, row_count: int, by_cooks_distance: bool) -> tuple[Indices, Array]:
    """Return the indices and errors of the outliers that one order of deletion finds.

    Without row i, the hat matrix H gains HᵢHᵢᵀ/(1 − hᵢ), the residuals gain Hᵢeᵢ/(1 − hᵢ), and Σe² loses eᵢ²/(1 − hᵢ).
    The row's own e and h then become its error against the fit to the other rows, and that fit's variance there.
    """
    design = residuals.orthonormal_design
    errors = residuals.values
    leverages = residuals.leverages
    sum_of_squares = residuals.sum_of_squares
    inverse_gram = np.eye(design.shape[1])
    deleted: list[int] = []
    outliers = np.empty(0, dtype=np.intp)
    outlier_errors = np.empty(0)
    max_deletions = min(_MAX_OUTLIERS, max(int(_MAX_OUTLIER_FRACTION * residuals.dof), 1))
    for _ in range(max_deletions):
        complements = np.maximum(1 - leverages, _MIN_LEVERAGE_COMPLEMENT)
        scores = errors**2 / complements
        if by_cooks_distance:
            scores = scores * (leverages / complements)
        scores = np.where(complements > _MIN_LEVERAGE_COMPLEMENT, scores, -1.0)
        scores[deleted] = -1
        row = int(scores.argmax())
        deleted.append(row)

        direction = inverse_gram @ design[row]
        hat_column = design @ direction
        reduction = errors[row] ** 2 / complements[row]
        errors = errors + hat_column * errors[row] / complements[row]
        leverages = leverages + hat_column**2 / complements[row]
        sum_of_squares = sum_of_squares - reduction
        inverse_gram = inverse_gram + np.outer(direction, direction) / complements[row]

        dof = residuals.dof - len(deleted)
        critical_value = -special.stdtrit(dof, ALPHA / 4 / row_count)  # two tails, two orders, and any of the rows
        variance = max(sum_of_squares / dof, residuals.sum_of_squares * np.finfo(float).eps, TINY)
        if reduction > critical_value**2 * variance:
            is_outlier = errors[deleted] ** 2 > critical_value**2 * variance * (1 + leverages[deleted])
            outliers = np.array(deleted)[is_outlier]
            outlier_errors = to_floats(errors[outliers])
    return outliers, outlier_errors


def check_influence(fit: RegressionFit, outliers: Rows, errors: Array, labels: list[object]) -> list[Finding]:
    """Return a finding if the `outliers`, with these index `labels`, shift the `fit` or inflate its noise.

    Deleting rows whose `errors` (m,) against the fit to the other rows are d shifts the coefficients by V Σ wφd.
    """
    posterior = fit.predictor.weights
    row_weights = 1.0 if outliers.weights is None else outliers.weights
    sum_of_squares = np.sum((fit.data.factor @ np.append(posterior.mean, -1)) ** 2)
    noise_sd = np.sqrt(sum_of_squares / max(fit.data.n_rows - fit.data.terms, 1))
    shift = np.linalg.norm(row_weights * errors @ fit.basis.build_design(outliers.x) @ posterior.covariance_factor) / (
        fit.noise_sd or 1
    )
    is_influential = shift >= _MIN_COEFFICIENT_SHIFT * noise_sd
    if not is_influential and np.sum(row_weights * errors**2) < _MIN_SQUARES_FRACTION * sum_of_squares:
        return []
    labels = [labels[index] for index in np.argsort(-np.abs(errors))]
    if len(labels) == 1:
        effect = "shifts the coefficients" if is_influential else "inflates the noise"
        message = f"Row {labels[0]} is an outlier, and {effect}. Check it, and try without it."
    else:
        effect = "shift the coefficients" if is_influential else "inflate the noise"
        message = f"Rows {', '.join(map(str, labels))} are outliers, and {effect}. Check them, and try without them."
    return [Finding("rows", message, rows=tuple(labels))]


def check_single_row_slopes(residuals: Residuals) -> list[Finding]:
    """Return a finding for the first slope that one row of the `residuals` determines, unless its input is 0 or 1.

    Such a row has a leverage near 1, so no residual can reveal it.
    """
    for term, values in zip(residuals.formula.inputs[:MAX_TESTED_INPUTS], residuals.x.T, strict=False):
        if term.family != "linear":
            continue
        squares = (values - np.median(values[:_MEDIAN_SAMPLE_SIZE])) ** 2
        if squares.max() > _DOMINANT_ROW_FRACTION * squares.sum() and not np.isin(values, [0, 1]).all():
            row = residuals.frame.index[squares.argmax()]
            message = (
                f"Row {row} alone determines the slope of '{format_label(term.expression)}', which is almost "
                "constant in the other rows. Check it, and try without that input."
            )
            return [Finding("rows", message, rows=(row,))]
    return []
