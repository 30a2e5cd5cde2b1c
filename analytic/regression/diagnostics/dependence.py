"""Tests for dependent rows: a trend or autocorrelation in time, and residuals that cluster by a grouping column."""

import itertools
import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from bayestwin.analytic.numerics.arrays import Array, Indices, to_floats
from bayestwin.analytic.regression.diagnostics.finding import (
    ALPHA,
    MAX_TESTED_INPUTS,
    MIN_EXPLAINED_FRACTION,
    CandidateTerm,
    FormulaChange,
    Misspecification,
)
from bayestwin.analytic.regression.diagnostics.residuals import Residuals, build_rank_spline, run_anova
from bayestwin.analytic.regression.formula.formula import Formula, Input
from bayestwin.analytic.validation.tables import is_text, to_numbers

if TYPE_CHECKING:
    from pandas import Series


TIME = re.compile(r"(?i)t|(.*[\W_])?(time|timestamp|date|year|yr|quarter|month|week|day|hour)([\W_].*)?")
"""Matches the names of numeric columns that are treated as times."""
_MIN_DISTINCT_TIMES = 12  # for the autocorrelation test
_MIN_AUTOCORRELATION = 0.1  # a smaller one widens a standard error by under 10%
_MIN_SORTED_FRACTION = 0.75  # of the row-to-row steps in y with one sign, for rows sorted by y; a random order has 0.5
_TREND_SIZE = 4  # the function count of the spline that tests for a trend
_MAX_EXACT_TEST_LEVELS = 50  # above it the exact F test is slow, and a conservative one-way ANOVA replaces it
_MAX_SUGGESTED_LEVELS = 200  # of a category that is suggested as a term
_MAX_DISTINCT_FRACTION = 0.6  # distinct values per row, for a column of integers to count as group labels
_LEVELS_PER_TREND_TERM = 3
_MIN_WIDENING = 1.05  # the smallest factor on an interval's width that is reported
_TOLERANCE = 1e-9
_CONSEQUENCE = "so the rows are not independent, and the intervals are too narrow"


def propose_trends(residuals: Residuals) -> Iterator[CandidateTerm]:
    """Yield a spline, F-tested on the `residuals`, for each time column that the model does not use."""
    for name, values in _iter_times(residuals):
        if name and name not in residuals.formula.columns and np.isfinite(values).all():
            columns = build_rank_spline(values, _TREND_SIZE)
            observation = f"The residuals have a trend in '{name}', which the model does not use."
            describe = partial(_describe_time_dependence, residuals.formula, name, observation)
            yield CandidateTerm(("time", name), *residuals.test_columns(columns), columns, describe)


def check_autocorrelation(
    residuals: Residuals, errors: Array, explained_fraction: float, reported_keys: Collection[object]
) -> list[Misspecification]:
    """Test the lag-1 autocorrelation along each time column, with a Bonferroni correction.

    Parameters
    ----------
    residuals
        The rows and the formula, which give the time columns.
    errors
        The residuals to test, (n,).
    explained_fraction
        The fraction of their variance that other findings explain. It is subtracted from the autocorrelation.
    reported_keys
        The `CandidateTerm.key` of each of those findings. No time column is reported twice.

    Returns
    -------
    list of Misspecification
        The most significant autocorrelation, or an empty list.
    """
    tests = [
        (*_test_autocorrelation(errors, values, explained_fraction), name) for name, values in _iter_times(residuals)
    ]
    if not tests:
        return []
    p_value, correlation, name = min(tests, key=lambda test: test[0])
    if p_value < ALPHA / len(tests) and ("time", name) not in reported_keys:
        order = f"'{name}'" if name else "the order of the rows"
        observation = f"Along {order}, the residuals' lag-1 autocorrelation is {correlation:.2f}, {_CONSEQUENCE}."
        return [_describe_time_dependence(residuals.formula, name, observation, has_curve=name in reported_keys)]
    return []


def _iter_times(residuals: Residuals) -> Iterator[tuple[str | None, Array]]:
    """Yield the name and values (n,) of each date column, and of each numeric column that is named as a time.

    If there is none, yield the row order, named after an input that increases along it. Without such an input its
    name is None, and it is skipped if the rows are sorted by y.
    """
    frame = residuals.frame
    has_time_column = False
    for name in _list_non_response_columns(residuals):
        if frame[name].dtype.kind == "M" or (TIME.fullmatch(name) and not is_text(frame[name])):
            has_time_column = True
            yield name, to_numbers(frame[name])
    if has_time_column:
        return
    increasing_columns = [
        name
        for name in residuals.formula.columns
        if not is_text(frame[name]) and np.all(np.diff(to_numbers(frame[name])) > 0)
    ]
    steps = np.sign(np.diff(residuals.y))
    if increasing_columns or max(np.mean(steps >= 0), np.mean(steps <= 0)) < _MIN_SORTED_FRACTION:
        yield next(iter(increasing_columns), None), np.arange(len(residuals.y), dtype=float)


def _test_autocorrelation(errors: Array, times: Array, explained_fraction: float) -> tuple[float, float]:
    """Return the one-sided p-value and the lag-1 autocorrelation of `errors` (n,). Rows at one time are pooled."""
    has_time = np.isfinite(times)
    _, time_indices, counts = np.unique(times[has_time], return_inverse=True, return_counts=True)
    if len(counts) < _MIN_DISTINCT_TIMES:
        return 1.0, 0.0
    pooled = np.bincount(time_indices, errors[has_time] - errors[has_time].mean()) / np.sqrt(counts)
    excess = float(pooled[1:] @ pooled[:-1] / (pooled @ pooled or 1)) - explained_fraction
    p_value = float(special.ndtr(-excess * np.sqrt(len(pooled)))) if excess >= _MIN_AUTOCORRELATION else 1.0
    return p_value, excess + explained_fraction


def _describe_time_dependence(
    formula: Formula, name: str | None, observation: str, has_curve: bool = False
) -> Misspecification:
    """Suggest a spline in the time column `name`, or a lagged response if the model already has such a curve."""
    if name is None:
        return Misspecification(
            "time", observation, "adding the variable that orders the rows, such as the time or the batch"
        )
    families = {term.family for term in formula.inputs if term.expression == name and term.is_curve}
    if has_curve or families - {"fourier"}:
        suggestion = "adding the previous row's response as a column, or averaging over longer periods"
        return Misspecification("time", observation, suggestion)
    replaced = (Input(name),) if Input(name) in formula.inputs else ()
    return Misspecification("time", observation, FormulaChange((Input(name, "spline"),), replaced))


def propose_groups(residuals: Residuals) -> Iterator[CandidateTerm]:
    """Yield a mean for each level, F-tested on the `residuals`, for each column of group labels that is unused."""
    import pandas as pd

    frame = residuals.frame
    unused = [name for name in _list_non_response_columns(residuals) if name not in residuals.formula.columns]
    for name in itertools.islice((name for name in unused if _has_group_labels(frame[name])), MAX_TESTED_INPUTS):
        codes: Indices = pd.factorize(frame[name], use_na_sentinel=False)[0]
        level_count = int(codes.max()) + 1
        trend_size = min(level_count // _LEVELS_PER_TREND_TERM, _TREND_SIZE)
        detrended = residuals
        if not is_text(frame[name]) and trend_size:
            # A smooth effect of a number, such as an age in years, is not a difference between groups.
            detrended = residuals.with_columns(build_rank_spline(to_numbers(frame[name]), trend_size))
        columns = None
        if level_count <= _MAX_EXACT_TEST_LEVELS:
            columns = to_floats(codes[:, None] == np.arange(level_count))
            test = detrended.test_columns(columns)
        else:
            test = run_anova(detrended.values, codes, detrended.dof)
        yield CandidateTerm(name, *test, columns, partial(_describe_groups, residuals, name, codes))


def _has_group_labels(column: Series) -> bool:
    """Return whether the `column` is text, or repeated integers that are not named as a time."""
    if is_text(column):
        return True
    if column.dtype.kind not in "biuf" or TIME.fullmatch(column.name):
        return False
    values = to_numbers(column)
    values = values[~np.isnan(values)]
    is_integer = bool(np.all(values == np.round(values)))
    return is_integer and 1 < len(np.unique(values)) < _MAX_DISTINCT_FRACTION * len(values)


def _describe_groups(residuals: Residuals, name: str, codes: Indices) -> Misspecification:
    """Suggest C(name), unless its levels are too many or are confounded with a term of the model.

    With an intraclass correlation ρ, an estimate that weights the rows by a unit vector q has its variance multiplied
    by 1 + ρ(Σ (the sum of q in each group)² − 1).
    """
    sizes = np.bincount(codes)
    column_sums = [np.bincount(codes, column) for column in residuals.orthonormal_design.T]
    group_sums = np.column_stack([np.zeros(len(sizes)), *column_sums])
    correlation = max(run_anova(residuals.values, codes, residuals.dof)[1], MIN_EXPLAINED_FRACTION)
    widening = np.sqrt(1 + correlation * (np.linalg.norm(group_sums, 2) ** 2 - 1))
    observation = f"The residuals cluster by '{name}', which explains {correlation:.0%} of their variance."
    if widening >= _MIN_WIDENING:
        observation += f" So the intervals are too narrow, by a factor of up to {widening:.1f}."
    # A direction of the design that is constant within each group has a singular value of 1 here.
    between_fractions = np.linalg.svdvals(group_sums / np.sqrt(sizes)[:, None])
    has_constant = np.square(group_sums.sum(axis=0)).sum() > (1 - _TOLERANCE) * len(codes)
    is_confounded = np.count_nonzero(between_fractions > 1 - _TOLERANCE) > has_constant
    if not is_confounded and len(sizes) <= _MAX_SUGGESTED_LEVELS:
        return Misspecification("groups", observation, FormulaChange((Input(name, "levels"),)))
    reason = "would absorb terms of the model" if is_confounded else f"would add {len(sizes) - 1:,} terms"
    model = "a group-level (mixed) model with a random intercept for each of its values, as in Bambi or PyMC"
    return Misspecification("groups", observation, f"{model}: a coefficient for each {reason}")


def _list_non_response_columns(residuals: Residuals) -> list[str]:
    names = residuals.frame.columns
    return [name for name in names[~names.duplicated(keep=False)] if name not in residuals.formula.response_columns]
