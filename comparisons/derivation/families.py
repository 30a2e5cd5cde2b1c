"""Fitting the parameters of a full conditional to the log joint density, for each family but the normal.

In an exponential family, log p(x | rest) = η · T(x) + constant. With k sufficient statistics T, the density at k + 1
values of x gives the natural parameters η by a linear solve. `recognition.py` then tests whether the family is right.

Throughout, `target` is the log joint density, `states` is (S, Q), `columns` (n,) indexes the variable's entries in a
state, and `center` (S, n) is the value of those entries around which the density is evaluated.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np
from scipy import special

from bayestwin.comparisons.derivation import boundaries
from bayestwin.comparisons.derivation.distributions import (
    ZERO_TOLERANCE,
    BetaDistribution,
    Categorical,
    Dirichlet,
    Distribution,
    Gamma,
    LogNormal,
    Pareto,
    Wishart,
    invert_positive_definite,
)
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.models.evaluation import integers
from bayestwin.models.evaluation.log_density import LogDensityFunction
from bayestwin.models.evaluation.newton import split_into_chunks
from bayestwin.models.evaluation.transforms import Block, Columns, Interval, PositiveDefinite, Simplex, compute_cholesky

type Conditional = Callable[[Array], Distribution]
"""A function from states (S, Q) to a variable's distribution given the other variables of each state."""
type _FitFunction = Callable[[LogDensityFunction, Array, Columns, Array], tuple[Any, Array]]
"""A function from (target, states, columns, center) to the fitted distribution's dataclass and the next center."""

_MAX_ITERATIONS = 8
_MAX_CENTER_RATIO = 10.0  # a fit is accurate if the next center is within this factor of the current one
_MIN_RATE = 1e-6  # in units of the center: a smaller rate is mostly rounding error, and only gives a direction
_MAX_ENTRIES_WITHOUT_GRADIENT = 8  # with more, one gradient is cheaper than perturbing each entry
_MAX_TABLE_SIZE = 20_000  # probabilities of a categorical variable at one state
_PERTURBATIONS = np.array([0.5, 2.0])  # factors on the center


def iter_candidates(target: LogDensityFunction, block: Block, state: Array) -> Iterator[Conditional]:
    """Yield an untested conditional for each family, but the normal, that a variable's support allows.

    Parameters
    ----------
    target : callable
        The log joint density.
    block : Block
        The variable.
    state : array (Q,)
        A state in the bulk of `target`.

    Yields
    ------
    Conditional
    """
    start = state[block.columns]
    fit_functions: list[_FitFunction] = []
    if isinstance(block, Simplex):
        fit_functions = [functools.partial(_fit_dirichlet, block.shape[-1])]
    elif isinstance(block, PositiveDefinite):
        fit_functions = [functools.partial(_fit_wishart, block.shape[-1], power) for power in (-1, 1)]
    elif isinstance(block, Interval) and (start > 0).all():
        fit_functions = [functools.partial(_fit_gamma, power) for power in (1, -1, -2, 2)] + [_fit_log_normal]
        if (start < 1).all():
            is_probability = (block.high == 1).all()
            fit_functions.insert(0 if is_probability else len(fit_functions), _fit_beta)
    elif not block.size:
        low, high, is_bounded = integers.find_support_range(target, state, block.columns)
        if is_bounded:
            categories = np.arange(low.min(), high.max() + 1)
            if len(categories) * len(start) <= _MAX_TABLE_SIZE:
                yield functools.partial(_fit_categorical, target, block.columns, start, categories)
    for fit_function in fit_functions:
        yield functools.partial(_fit_iteratively, fit_function, target, block.columns, start)
    is_positive = (start > 0).all()
    if isinstance(block, Interval) and is_positive and (boundaries.tighten_bounds(target, state, block).low > 0).all():
        yield functools.partial(_fit_pareto, target, block.columns, start)


def _fit_iteratively(
    fit_function: _FitFunction, target: LogDensityFunction, columns: Columns, start: Array, states: Array
) -> Distribution:
    """Refit at the center of the previous fit until it converges, beginning at `start` (n,).

    Far from the bulk, one sufficient statistic dominates the density, and the others are lost in its rounding error.
    """
    center = np.tile(start, (len(states), 1))
    active_rows = np.arange(len(states))
    parameters: dict[str, Array] = {}
    for _ in range(_MAX_ITERATIONS):
        fitted, next_center = fit_function(target, states[active_rows], columns, center[active_rows])
        ratios = np.abs(_get_magnitudes(fitted, next_center) / _get_magnitudes(fitted, center[active_rows]))
        is_converged = (np.maximum(ratios, 1 / ratios) < _MAX_CENTER_RATIO).all(axis=1)
        for field in fields(fitted):
            value = getattr(fitted, field.name)
            if np.ndim(value):
                parameter = parameters.setdefault(field.name, np.full((len(states), *value.shape[1:]), np.nan))
                parameter[active_rows[is_converged]] = value[is_converged]
        center[active_rows] = next_center
        active_rows = active_rows[~is_converged & np.isfinite(next_center).all(axis=1)]
        if not len(active_rows):
            break
    distribution: Distribution = replace(fitted, **parameters)
    return distribution


def _get_magnitudes(distribution: Distribution, x: Array) -> Array:
    """Return the numbers (S, m) whose order of magnitude sets the accuracy of a fit centered at `x` (S, n)."""
    if isinstance(distribution, Wishart):
        matrices = x.reshape(len(x), -1, *distribution.rate.shape[2:])
        return np.diagonal(matrices, axis1=2, axis2=3).reshape(len(x), -1)
    return x / (1 - x) if isinstance(distribution, BetaDistribution) else x


def _evaluate_design(
    target: LogDensityFunction, states: Array, columns: Columns, center: Array, design: Array
) -> Array:
    """Return the log density (S, parts, k) with one part at a time moved from `center` to each of its k design points.

    `design` is (S, parts, k, w), for parts of w entries.
    """
    state_count, part_count, point_count, width = design.shape
    points = design.reshape(-1, width)
    log_densities = np.empty(len(points))
    for rows in split_into_chunks(len(points), states.shape[1]):
        state_indices = rows // (part_count * point_count)
        part_columns = columns.reshape(part_count, width)[rows // point_count % part_count]
        perturbed = states[state_indices]
        perturbed[:, columns] = center[state_indices]
        perturbed[np.arange(len(rows))[:, None], part_columns] = points[rows]
        log_densities[rows] = target(perturbed)
    return log_densities.reshape(state_count, part_count, point_count)


def _solve_natural_parameters(statistics: Array, log_densities: Array) -> Array:
    """Return η (..., k), from the `statistics` T (..., k + 1, k) and `log_densities` (..., k + 1) at k + 1 points."""
    return _solve_or_nan(
        statistics[..., 1:, :] - statistics[..., :1, :], log_densities[..., 1:] - log_densities[..., :1]
    )


def _solve_or_nan(matrices: Array, vectors: Array) -> Array:
    """Solve a batch of linear systems, with NaN as the solution of those that are singular or not finite."""
    has_determinant = np.isfinite(np.linalg.slogdet(np.nan_to_num(matrices))[1])
    is_invertible = has_determinant & np.isfinite(matrices).all(axis=(-2, -1))
    matrices = np.where(is_invertible[..., None, None], matrices, np.nan * np.eye(vectors.shape[-1]))
    return np.asarray(np.linalg.solve(matrices, vectors[..., None])[..., 0])


def _fit_elementwise(
    target: LogDensityFunction,
    states: Array,
    columns: Columns,
    center: Array,
    points: Array,
    compute_statistics: Callable[[Array], list[Array]],
) -> Array:
    """Return the two natural parameters (2, S, n) of each entry, from two `points` (S, n, 2) near its center."""
    if len(columns) > _MAX_ENTRIES_WITHOUT_GRADIENT:
        perturbed = np.repeat(states, 2, axis=0)
        perturbed[:, columns] = points.mT.reshape(len(perturbed), -1)
        gradient = target.gradient(perturbed)
        if gradient is not None and np.isfinite(gradient[:, columns]).any():
            step = 1e-20 * points  # complex-step differentiation gives T′ to full precision
            derivatives = np.stack(compute_statistics(points + 1j * step), axis=-1).imag / step[..., None]
            eta = _solve_or_nan(derivatives, gradient[:, columns].reshape(len(states), 2, -1).mT)
            return np.moveaxis(eta, -1, 0)
    design = np.concatenate([center[..., None], points], axis=2)
    log_densities = _evaluate_design(target, states, columns, center, design[..., None])
    eta = _solve_natural_parameters(np.stack(compute_statistics(design), axis=-1), log_densities)
    return np.moveaxis(eta, -1, 0)


def _mask_nonpositive(parameter: Array) -> Array:
    """Return NaN where `parameter` is not positive. An improper conditional's 0 may round to just above 0."""
    return np.where(parameter > ZERO_TOLERANCE, parameter, np.nan)


def _fit_gamma(
    power: int, target: LogDensityFunction, states: Array, columns: Columns, center: Array
) -> tuple[Gamma, Array]:
    """Fit (ap − 1) log x − b xᵖ, for the `power` p."""

    def compute_statistics(x: Array) -> list[Array]:
        return [np.log(x / center[..., None]), -((x / center[..., None]) ** power)]

    points = center[..., None] * _PERTURBATIONS ** (1 / power)
    exponent, scaled_rate = _fit_elementwise(target, states, columns, center, points, compute_statistics)
    shape = (exponent + 1) / power
    unit = center**power
    may_be_positive = scaled_rate > -_MIN_RATE * (1 + np.abs(shape))
    clipped_rate = np.where(may_be_positive, np.maximum(scaled_rate, _MIN_RATE), np.nan)
    next_center = Gamma(shape, clipped_rate / unit, power).center
    return Gamma(_mask_nonpositive(shape), _mask_nonpositive(scaled_rate) / unit, power), next_center


def _fit_beta(
    target: LogDensityFunction, states: Array, columns: Columns, center: Array
) -> tuple[BetaDistribution, Array]:
    """Fit (a − 1) log x + (b − 1) log(1 − x)."""
    points = special.expit(special.logit(center)[..., None] + np.log(_PERTURBATIONS))
    a, b = _fit_elementwise(target, states, columns, center, points, lambda x: [np.log(x), np.log1p(-x)]) + 1
    return BetaDistribution(_mask_nonpositive(a), _mask_nonpositive(b)), BetaDistribution(a, b).center


def _fit_log_normal(
    target: LogDensityFunction, states: Array, columns: Columns, center: Array
) -> tuple[LogNormal, Array]:
    """Fit −log x − (log x − μ)² / 2σ²."""

    def compute_statistics(x: Array) -> list[Array]:
        return [np.log(x / center[..., None]), -(np.log(x / center[..., None]) ** 2) / 2]

    points = center[..., None] * _PERTURBATIONS
    exponent, precision = _fit_elementwise(target, states, columns, center, points, compute_statistics)
    fitted = LogNormal(np.log(center) + (exponent + 1) / precision, _mask_nonpositive(precision) ** -0.5)
    return fitted, np.where(precision > 0, fitted.center, np.nan)


def _fit_pareto(target: LogDensityFunction, columns: Columns, start: Array, states: Array) -> Pareto:
    """Fit −(a + 1) log x, above a lower bound that is located for each state, beginning at `start` (n,)."""
    inside = states.copy()
    inside[:, columns] = start
    for _ in range(_MAX_ITERATIONS):
        rows_below_bound = np.flatnonzero(target(inside) == -np.inf)
        if not len(rows_below_bound):
            break
        inside[rows_below_bound[:, None], columns] *= _MAX_CENTER_RATIO**2

    # There is one bracket for each entry of each state.
    inside = np.repeat(inside, len(columns), axis=0)
    bracket_columns = np.tile(columns, len(states))
    outside = np.where(np.arange(states.shape[1]) == bracket_columns[:, None], 0, inside)
    boundary, _ = boundaries.find_boundary(target, inside, outside)
    minimum = boundary[np.arange(len(boundary)), bracket_columns].reshape(len(states), -1)

    design = minimum[..., None, None] * np.array([[2], [4]])
    log_densities = _evaluate_design(target, states, columns, 2 * minimum, design)
    exponent = _solve_natural_parameters(np.log(design), log_densities)[..., 0]
    return Pareto(_mask_nonpositive(-exponent - 1), minimum)


def _fit_dirichlet(
    category_count: int, target: LogDensityFunction, states: Array, columns: Columns, center: Array
) -> tuple[Dirichlet, Array]:
    """Fit ∑ₖ (αₖ − 1) log xₖ."""
    design = center.reshape(len(states), -1, 1, category_count) * (1 + np.eye(category_count + 1, category_count, -1))
    design /= design.sum(axis=3, keepdims=True)
    alpha = _solve_natural_parameters(np.log(design), _evaluate_design(target, states, columns, center, design)) + 1
    return Dirichlet(_mask_nonpositive(alpha)), Dirichlet(alpha).center


def _fit_wishart(
    dimension: int, power: int, target: LogDensityFunction, states: Array, columns: Columns, center: Array
) -> tuple[Wishart, Array]:
    """Fit A log|Y| − ½ tr BY for Y = Xᵖ, where A = (ν − p(D + 1))/2, p is `power` and D is `dimension`.

    The design points are Y = LZLᵀ, for fixed matrices Z and the Cholesky factor L of Y at the center.
    """

    def apply_power(matrices: Array) -> Array:
        return matrices if power > 0 else invert_positive_definite(matrices)

    cholesky_factor = compute_cholesky(apply_power(center.reshape(len(states), -1, dimension, dimension)))
    i, j = np.tril_indices(dimension)
    identity = np.eye(dimension)
    pairs = np.maximum(identity[i], identity[j])
    z = np.concatenate([[identity, identity / 2], identity + pairs[:, :, None] * pairs[:, None]])
    design = apply_power(cholesky_factor[:, :, None] @ z @ cholesky_factor.mT[:, :, None])
    design = design.reshape(*cholesky_factor.shape[:2], len(z), -1)
    statistics = np.column_stack([np.linalg.slogdet(z)[1], -z[:, i, j] / np.where(i == j, 2, 1)])
    eta = _solve_natural_parameters(statistics, _evaluate_design(target, states, columns, center, design))

    whitened_rate = np.empty_like(cholesky_factor)
    whitened_rate[..., i, j] = eta[..., 1:]
    whitened_rate[..., j, i] = eta[..., 1:]
    inverse_factor = np.linalg.inv(cholesky_factor)
    rate = inverse_factor.mT @ whitened_rate @ inverse_factor
    dof = 2 * eta[..., 0] + power * (dimension + 1)
    fitted = Wishart(_mask_nonpositive(dof - dimension + 1) + dimension - 1, rate, power)
    return fitted, replace(fitted, dof=dof).center


def _fit_categorical(
    target: LogDensityFunction, columns: Columns, start: Array, categories: Array, states: Array
) -> Categorical:
    """Tabulate each entry's probabilities of the `categories` (K,), with the other entries at `start` (n,).

    Another variable may move the ends of the support, so the value past each end is evaluated too. If it has positive
    density, the probabilities are NaN.
    """
    padded = np.arange(categories[0] - 1, categories[-1] + 2)
    design = np.broadcast_to(padded[:, None], (len(states), len(columns), len(padded), 1))
    log_densities = _evaluate_design(target, states, columns, np.tile(start, (len(states), 1)), design)
    is_truncated = np.isfinite(log_densities[..., [0, -1]]).any(axis=2, keepdims=True)
    log_densities = np.where(is_truncated, np.nan, log_densities[..., 1:-1])
    return Categorical(categories, log_densities - special.logsumexp(log_densities, axis=2, keepdims=True))
