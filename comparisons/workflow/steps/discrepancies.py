"""The test statistics of the posterior predictive check, or *discrepancies*, and the choice of those that suit."""

from collections.abc import Callable

import numpy as np

from bayestwin.comparisons.parameters.layout import TINY, Array

type Discrepancy = Callable[[Array], Array]
"""A function from S data sets (S, rows, columns) to a number for each, (S,)."""
type _ColumnStatistic = Callable[[Array], Array]
"""A function from one column of S data sets (S, rows) to a number for each, (S,)."""

_MAX_COLUMNS = 4
_MIN_ROWS_FOR_SHAPE = 4  # with fewer, skewness and kurtosis are uninformative


def select_discrepancies(
    observed: Array,
    replicated: Array,
    means: Array | None,
    column_names: list[str],
    sort_key: Array | None,
    is_vector: bool,
) -> dict[str, Discrepancy]:
    """Choose the discrepancies that suit one observed variable.

    Parameters
    ----------
    observed : array of shape (rows, columns)
        The observed data.
    replicated : array of shape (S, rows, columns)
        The posterior predictive data sets.
    means : array of shape (S, rows, columns) or None
        The mean of the data under each draw. If it differs between rows, the discrepancies are of the residuals.
    column_names : list of str
        The name of each column.
    sort_key : array of shape (rows,) or None
        The values by which residuals are sorted. By default, the fitted values.
    is_vector : bool
        Whether the variable has one axis, so that the order of its rows may matter.

    Returns
    -------
    dict
        Each discrepancy, by the name that the report gives it.
    """
    columns = list(enumerate(column_names[:_MAX_COLUMNS]))
    if len(observed) < _MIN_ROWS_FOR_SHAPE:
        return {f"mean of {name}": _apply_to_column(column, _compute_mean) for column, name in columns}
    shape_statistics: dict[str, _ColumnStatistic] = {"skew": _compute_skewness, "kurtosis": _compute_kurtosis}
    if not is_vector:
        return {
            f"{label} of {name}": _apply_to_column(column, statistic)
            for column, name in columns
            for label, statistic in shape_statistics.items()
        }

    (name,) = column_names
    discrepancies = {}
    is_integer = np.all(replicated == np.round(replicated))
    if is_integer and observed.min() == 0:
        discrepancies[f"fraction of zeros in {name}"] = _apply_to_column(0, lambda values: _compute_mean(values == 0))
    if means is not None and np.ptp(means, axis=1).any():
        return discrepancies | _build_residual_discrepancies(replicated[..., 0], means[..., 0], sort_key)

    statistics: dict[str, _ColumnStatistic] = {}
    if not is_binary(replicated):  # the fraction of zeros determines every moment of binary data
        statistics = {"mean": _compute_mean, "spread": _compute_sd, **shape_statistics}
    statistics["lag-1 autocorrelation"] = _compute_autocorrelation
    for label, statistic in statistics.items():
        discrepancies[f"{label} of {name}"] = _apply_to_column(0, statistic)
    return discrepancies


def is_binary(data: Array) -> bool:
    """Return whether every entry of `data` is 0 or 1."""
    return bool(((data == 0) | (data == 1)).all())


def _build_residual_discrepancies(replicated: Array, means: Array, sort_key: Array | None) -> dict[str, Discrepancy]:
    """Return discrepancies of the residuals from `means` (S, rows), each divided by its sd over `replicated`."""
    order = np.argsort(means.mean(axis=0) if sort_key is None else sort_key, kind="stable")
    sd = np.maximum((replicated - means).std(axis=0), TINY**0.25)  # so that a fourth power stays finite
    trend = np.linspace(-1, 1, len(order))
    statistics: dict[str, _ColumnStatistic] = {
        "root mean square of the residuals": lambda residuals: np.sqrt(_compute_mean(residuals * residuals)),
        "lag-1 autocorrelation of the residuals": _compute_autocorrelation,
        "trend in the residuals' spread": lambda residuals: np.abs(_standardize(residuals)) @ trend / len(trend),
        "skew of the residuals": _compute_skewness,
        "largest residual": lambda residuals: np.abs(residuals).max(axis=1),
    }

    def apply_to_residuals(statistic: _ColumnStatistic) -> Discrepancy:
        return lambda datasets: statistic(((datasets[..., 0] - means) / sd)[:, order])

    return {label: apply_to_residuals(statistic) for label, statistic in statistics.items()}


def _apply_to_column(column: int, statistic: _ColumnStatistic) -> Discrepancy:
    return lambda datasets: statistic(datasets[..., column])


def _standardize(values: Array) -> Array:
    """Shift and scale each data set in `values` (S, rows) to mean 0 and sd 1. Missing cells become 0."""
    centered = values - np.nanmean(values, axis=1, keepdims=True)
    return np.asarray(np.nan_to_num(centered / np.maximum(_compute_sd(values)[:, None], TINY)))


def _compute_mean(values: Array) -> Array:
    return np.asarray(np.nanmean(values, axis=1))


def _compute_sd(values: Array) -> Array:
    return np.asarray(np.nanstd(values, axis=1))


def _compute_skewness(values: Array) -> Array:
    z = _standardize(values)
    return np.asarray((z * z * z).mean(axis=1))


def _compute_kurtosis(values: Array) -> Array:
    return np.asarray(np.square(np.square(_standardize(values))).mean(axis=1))


def _compute_autocorrelation(values: Array) -> Array:
    """Return the lag-1 autocorrelation (S,) of each data set in `values` (S, rows)."""
    z = _standardize(values)
    return np.asarray((z[:, 1:] * z[:, :-1]).mean(axis=1))
