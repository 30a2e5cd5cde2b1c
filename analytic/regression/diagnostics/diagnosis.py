"""Running every diagnostic on a fitted regression's rows."""

from typing import TYPE_CHECKING

import numpy as np

from bayestwin.analytic.numerics.arrays import Array, Indices, to_floats
from bayestwin.analytic.numerics.blocks import Rows, map_blocks
from bayestwin.analytic.regression.diagnostics import dependence, influence, missing_terms, response_scale
from bayestwin.analytic.regression.diagnostics.finding import MIN_RESIDUAL_DOF, CandidateTerm, Finding
from bayestwin.analytic.regression.diagnostics.residuals import Residuals
from bayestwin.analytic.regression.fit import RegressionFit
from bayestwin.analytic.regression.formula.formula import Formula

if TYPE_CHECKING:
    from pandas import DataFrame


_MAX_SAMPLE_ROWS = 10_000  # enough to detect a term that explains `MIN_EXPLAINED_FRACTION`
_MAX_SAMPLE_CELLS = 2_000_000  # of the sample's design matrix
_EXTREME_ROW_COUNT = 30  # the rows with the largest residuals, and as many by leverage, are always in the sample
_ROUNDING_FACTOR = 1000  # a bound on a least-squares residual's rounding error, in units of y's own


def diagnose(fit: RegressionFit, formula: Formula, frame: DataFrame, rows: Rows) -> list[Finding]:
    """Test a fit for misspecification.

    Parameters
    ----------
    fit
        The fitted regression.
    formula
        Its formula, with a left side.
    frame
        The user's columns for the `rows`. Columns that the formula does not use are tested too.
    rows
        The encoded inputs (N, D), the response on the fitted scale (N,), and the weights.

    Returns
    -------
    list of Finding
        Those on the response, then missing terms and dependence, then influential rows.
    """
    y = to_floats(rows.y)
    all_rows = Residuals(formula, fit.basis, frame, rows.x, y)
    findings = response_scale.check_binary_response(all_rows)
    if findings or fit.is_noiseless:
        return findings

    def compute_block_residuals(block: Array) -> Array:
        return np.column_stack(fit.predictor.compute_residuals(block[:, :-1], block[:, -1]))

    errors, leverages = map_blocks(compute_block_residuals, np.column_stack([rows.x, y]), 2 * fit.basis.term_count).T
    sample_indices = _select_sample(errors, leverages, fit.basis.term_count)
    sample = all_rows.select_rows(sample_indices)
    if sample.dof < MIN_RESIDUAL_DOF:
        return []

    outliers, outlier_errors = influence.find_outliers(sample, len(y))
    # Each outlier gets an indicator column, or it would be mistaken for curvature.
    adjusted = sample.with_columns(to_floats(np.arange(len(sample_indices))[:, None] == outliers))
    terms: list[CandidateTerm] = []
    if _has_noise(adjusted, fit):
        terms, adjusted = missing_terms.select_missing_terms(adjusted)
    misspecifications = [term.describe() for term in terms]

    if _has_noise(adjusted, fit):
        reported_keys = {term.key for term in terms}
        if len(sample_indices) == len(y):
            misspecifications += dependence.check_autocorrelation(adjusted, adjusted.values, 0.0, reported_keys)
        else:  # a sample has few consecutive rows, so all rows are tested
            errors[sample_indices[outliers]] = 0
            explained_fraction = sum(term.explained_fraction for term in terms)
            misspecifications += dependence.check_autocorrelation(all_rows, errors, explained_fraction, reported_keys)
        findings += response_scale.check_scale(sample, adjusted, bool(misspecifications or len(outliers)))
    findings += missing_terms.accumulate_findings(misspecifications, formula)

    added_columns = [term.columns for term in terms if term.columns is not None]
    if len(outliers) and added_columns:  # a row that the missing terms explain is not an outlier
        is_confirmed = np.isin(outliers, influence.find_outliers(sample.with_columns(*added_columns), len(y))[0])
        outliers = outliers[is_confirmed]
        outlier_errors = outlier_errors[is_confirmed]
    row_indices = sample_indices[outliers]
    influential = influence.check_influence(
        fit, rows.take(row_indices), outlier_errors, frame.index[row_indices].tolist()
    )
    return findings + (influential or influence.check_single_row_slopes(all_rows))


def _has_noise(residuals: Residuals, fit: RegressionFit) -> bool:
    """Return whether the `residuals` are larger than the `fit`'s rounding error."""
    return residuals.sum_of_squares > (_ROUNDING_FACTOR * fit.rounding_sd) ** 2 * len(residuals.y)


def _select_sample(errors: Array, leverages: Array, term_count: int) -> Indices:
    """Return the sorted indices of all rows, or of a fixed random sample together with the most extreme rows."""
    size = max(min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // term_count), 3 * term_count)
    if len(errors) <= size + 2 * _EXTREME_ROW_COUNT:
        return np.arange(len(errors))
    extremes = [
        np.argpartition(-np.abs(values), _EXTREME_ROW_COUNT)[:_EXTREME_ROW_COUNT] for values in (errors, leverages)
    ]
    return np.unique(np.concatenate([np.random.default_rng(0).choice(len(errors), size, replace=False), *extremes]))
