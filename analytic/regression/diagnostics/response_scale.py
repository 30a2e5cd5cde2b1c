"""Tests of the response: whether it is binary or a count, has unequal variance, or needs a transformation.

Unequal variance (heteroscedasticity) is tested on the residuals' Fligner-Killeen scores, which are robust to heavy
tails. The Box-Cox transformations that are tried are y, √y and log y. A lower power stabilizes a variance that grows
with the mean. It also changes each effect's shape, so it is scored and suggested together with the inputs that suit it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from bayestwin.analytic.numerics.arrays import TINY, Array
from bayestwin.analytic.regression.diagnostics import missing_terms
from bayestwin.analytic.regression.diagnostics.finding import (
    ALPHA,
    MAX_TESTED_INPUTS,
    MIN_EXPLAINED_FRACTION,
    MIN_RESIDUAL_DOF,
    Finding,
    FormulaChange,
)
from bayestwin.analytic.regression.diagnostics.residuals import Residuals, compute_ranks, run_anova
from bayestwin.analytic.regression.formula.expressions import CallNode, Expression, Response, format_label
from bayestwin.analytic.regression.formula.formula import Input

_BOX_COX_POWERS = {None: 1.0, "sqrt": 0.5, "log": 0.0}  # by the function's name
_MIN_RESPONSE_GAIN = 10.0  # in log-likelihood, to suggest a transformation of y without unequal variance
_MIN_INPUT_GAIN = 2.0  # in log-likelihood, to replace an input by its logarithm
_MAX_LOGGED_INPUTS = 12  # that are tried as logarithms
_MIN_BOUNDARY_FRACTION = 0.01  # of rows at 0, or of predictions below it, for integers to count as bounded by 0
_POISSON_DISPERSION = (0.6, 1.6)  # the range of the noise variance over the mean
_MAX_SMALL_COUNT = 10  # up to this median, Poisson dispersion alone identifies a count
_MAX_LEVERAGE = 0.3  # above it, as in a group of two or three rows, the residuals are strongly correlated
_MIN_ROWS = 12  # for the test of unequal variance
_CONSEQUENCE = "so the intervals are too narrow for some rows and too wide for others"


class _TransformedModel(NamedTuple):
    score: float  # the log-likelihood of y in its own units, less 1 for each term
    response: Expression
    changes: list[FormulaChange]  # to the inputs


class _Heteroscedasticity(NamedTuple):
    observation: str
    subsets: str  # names the rows that could be fitted separately
    direction: int = 0  # 1 if the variance grows with the fitted value, and −1 if it shrinks


def check_binary_response(residuals: Residuals) -> list[Finding]:
    """Return a finding if the response of the `residuals` has exactly two values."""
    y = residuals.y
    low = y.min()
    high = y.max()
    if len(y) <= MIN_RESIDUAL_DOF or low == high or not np.all((y == low) | (y == high)):
        return []
    values = "is 0 or 1" if low == 0 and high == 1 else "has only two values"
    name = format_label(residuals.formula.response or "y")
    observation = f"'{name}' {values}, so its noise is not normal, and predictions can fall outside its range."
    return [Finding("response", f"{observation} Try a logistic regression, as with pm.Bernoulli in PyMC.")]


def check_scale(residuals: Residuals, adjusted: Residuals, has_other_findings: bool) -> list[Finding]:
    """Test whether the response is a count, has unequal variance, or fits better after a transformation.

    Parameters
    ----------
    residuals
        Those of the user's model.
    adjusted
        Those of that model with its missing terms, and an indicator for each outlier.
    has_other_findings
        Whether another diagnostic found anything. If not, only unequal variance prompts a transformation.

    Returns
    -------
    list of Finding
        At most one.
    """
    unequal_variance = _find_heteroscedasticity(adjusted)
    direction = unequal_variance.direction if unequal_variance else 0
    response = residuals.formula.response or "y"
    quantity = Response(response).quantity
    if response == quantity and _is_count(adjusted, is_variance_increasing=direction > 0):
        observation = f"'{format_label(quantity)}' looks like a count: its values are non-negative integers."
        if direction > 0:
            observation += " Its variance grows with the fitted value."
        model = _fit_transformed(residuals, "sqrt")
        return [_build_finding("response", observation, residuals, model, ", or a Poisson regression")]

    power = {_build_response(name, quantity): value for name, value in _BOX_COX_POWERS.items()}.get(response)
    minimum = float(Response(response).invert(residuals.y).min())
    if power is not None and minimum >= 0 and (direction or has_other_findings):
        names = [name for name, new_power in _BOX_COX_POWERS.items() if (power - new_power) * (direction or 1) > 0]
        models = [_fit_transformed(residuals, name) for name in names if name != "log" or minimum > 0]
        if models:
            best = max(models, key=lambda model: model.score)
            if unequal_variance and direction:
                return [_build_finding("spread", unequal_variance.observation, residuals, best)]
            gain = best.score - _compute_score(adjusted, power, residuals)
            if gain > _MIN_RESPONSE_GAIN:
                observation = f"On another scale, the log-likelihood less the number of terms is higher by {gain:,.0f}."
                return [_build_finding("spread", observation, residuals, best)]
    if unequal_variance is None:
        return []
    return [Finding("spread", f"{unequal_variance.observation} Try fitting {unequal_variance.subsets} separately.")]


def _is_count(residuals: Residuals, is_variance_increasing: bool) -> bool:
    """Return whether y is integers that are bounded by 0 or have Poisson dispersion. Others may be rounded values."""
    y = residuals.y
    variance = residuals.sum_of_squares / residuals.dof
    if y.min() < 0 or np.any(y % 1):
        return False
    negative_fraction = special.ndtr((-0.5 - residuals.fitted_values) / np.sqrt(variance)).mean()
    if y.min() == 0:
        return bool(is_variance_increasing or max(negative_fraction, np.mean(y == 0)) > _MIN_BOUNDARY_FRACTION)
    has_poisson_dispersion = _POISSON_DISPERSION[0] < variance / y.mean() < _POISSON_DISPERSION[1]
    return bool(has_poisson_dispersion and (is_variance_increasing or np.median(y) <= _MAX_SMALL_COUNT))


def _build_response(function: str | None, quantity: Expression) -> Expression:
    return CallNode(function, (quantity,)) if function else quantity


def _fit_transformed(residuals: Residuals, function: str | None) -> _TransformedModel:
    """Fit this `function` of y, with each input as its logarithm where that is better, and with any missing curves."""
    response = Response(residuals.formula.response or "y")
    power = _BOX_COX_POWERS[function]
    y = response.invert(residuals.y)
    current = replace(residuals, y=np.log(y) if function == "log" else y**power)
    changes = []
    for index, term in enumerate(residuals.formula.inputs[:_MAX_LOGGED_INPUTS]):
        if term.is_plain_column and residuals.x[:, index].min() > 0:
            x = current.x.copy()
            x[:, index] = np.log(x[:, index])
            inputs = list(current.formula.inputs)
            inputs[index] = Input(CallNode("log", (term.expression,)))
            logged = replace(current, x=x, formula=replace(current.formula, inputs=tuple(inputs)))
            gain = len(y) / 2 * np.log(max(current.sum_of_squares, TINY) / max(logged.sum_of_squares, TINY))
            if gain > _MIN_INPUT_GAIN:
                current = logged
                changes.append(FormulaChange((inputs[index],), (term,)))
    curves, current = missing_terms.select_missing_terms(current, [missing_terms.propose_curves])
    suggestions = [curve.describe().suggestion for curve in curves]
    changes += [suggestion for suggestion in suggestions if isinstance(suggestion, FormulaChange)]
    return _TransformedModel(
        _compute_score(current, power, residuals), _build_response(function, response.quantity), changes
    )


def _compute_score(transformed: Residuals, power: float, original: Residuals) -> float:
    """Return −(n/2) log Σe² + Σ log |dz/dy| − terms, where z is y to this `power`, or log y for 0."""
    y = Response(original.formula.response or "y").invert(original.y)
    log_jacobians = np.log(power or 1) + (power - 1) * np.log(np.where(y > 0, y, y[y > 0].min() / 2))
    term_count = len(y) - transformed.dof
    return float(-len(y) / 2 * np.log(max(transformed.sum_of_squares, TINY)) + log_jacobians.sum() - term_count)


def _build_finding(
    kind: str, observation: str, residuals: Residuals, model: _TransformedModel, alternative: str = ""
) -> Finding:
    formula = replace(residuals.formula, response=model.response)
    for change in model.changes:
        formula = change.apply(formula)
    inputs = ", with inputs to suit it" if model.changes else ""
    return Finding(
        kind, f"{observation} Try {format_label(model.response)} as the response{inputs}{alternative}.", str(formula)
    )


def _find_heteroscedasticity(residuals: Residuals) -> _Heteroscedasticity | None:
    """Test the residuals' variance against the fitted value, and then against each input."""
    rows = np.flatnonzero(residuals.leverages < _MAX_LEVERAGE)
    if len(rows) < _MIN_ROWS:
        return None
    magnitudes = np.abs(residuals.values[rows]) / np.sqrt(1 - residuals.leverages[rows])
    scores = special.ndtri((1 + compute_ranks(magnitudes)) / 2)
    p_value, fraction, is_increasing = _test_rank_correlation(scores, residuals.fitted_values[rows])
    if p_value < ALPHA / 2 and fraction >= MIN_EXPLAINED_FRACTION:
        trend = "grows" if is_increasing else "shrinks"
        observation = f"The residuals' variance {trend} with the fitted value, {_CONSEQUENCE}."
        return _Heteroscedasticity(observation, "the rows with low and with high values", 1 if is_increasing else -1)

    tests = []
    for term, values in zip(residuals.formula.inputs[:MAX_TESTED_INPUTS], residuals.x[rows].T, strict=False):
        if term.family == "levels":
            p_value, fraction = run_anova(scores, values.astype(np.intp), len(rows) - 1)
            relation = "differs between the levels of"
        else:
            p_value, fraction, is_increasing = _test_rank_correlation(scores, values)
            relation = "grows with" if is_increasing else "shrinks with"
        tests.append((p_value, fraction, relation, term))
    if not tests:
        return None
    p_value, fraction, relation, term = min(tests, key=lambda test: test[0])
    if p_value < ALPHA / 2 / len(tests) and fraction >= MIN_EXPLAINED_FRACTION:
        name = format_label(term.expression)
        subsets = "each level" if term.family == "levels" else f"the rows with low and with high '{name}'"
        return _Heteroscedasticity(f"The residuals' variance {relation} '{name}', {_CONSEQUENCE}.", subsets)
    return None


def _test_rank_correlation(scores: Array, values: Array) -> tuple[float, float, bool]:
    """Return the p-value of the correlation r of `scores` with the ranks of `values`, r², and whether r is positive."""
    scale = np.abs(values).max() or 1.0
    scores = scores - scores.mean()
    ranks = compute_ranks(np.round(values / scale, 12)) - 0.5  # rounded, or floating-point error would break ties
    r = float(scores @ ranks / (np.linalg.norm(scores) * np.linalg.norm(ranks) or 1))
    return float(2 * special.ndtr(-abs(r) * np.sqrt(len(scores) - 1))), r**2, r > 0
