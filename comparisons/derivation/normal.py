"""Fitting a normal full conditional to the log joint density, and testing whether a parent only scales it."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayestwin.comparisons.derivation.distributions import NormalDistribution, ScaleDistribution, Wishart
from bayestwin.comparisons.derivation.families import Conditional
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.models.evaluation.log_density import LogDensityFunction
from bayestwin.models.evaluation.newton import UnconstrainedDensity
from bayestwin.models.evaluation.transforms import Block, Interval, StateTransform, compute_cholesky, get_columns

_MAX_ITERATIONS = 5
_MIN_RELATIVE_PIVOT = 1e-4  # a squared pivot of the precision over its diagonal entry; a smaller one is inaccurate
_MAX_NEWTON_STEP = 1e3  # in sds; a longer step gives an inaccurate mean
_MAX_STANDARDIZED_MEAN = 1e13  # mean / sd; past this, float64 cannot distinguish values in the bulk
_RIDGE = 1e-13  # added to a precision that rounding has made indefinite, so that the next iteration can run
_TOLERANCE = 1e-7  # between two fits of one normal, in sds or in a correlation


def fit_conditional(
    target: LogDensityFunction, blocks: Sequence[Block], state: Array, initial_sd: Array
) -> Conditional:
    """Return the normal conditional that has the gradient and the Hessian of a log density.

    Parameters
    ----------
    target : callable
        The log joint density. Whether its conditional is normal is not tested here.
    blocks : sequence of Block
        The variables, whose bounds are ignored.
    state : array (Q,)
        A state in the bulk. The fit there is the initial guess for every other state.
    initial_sd : array (Q,)
        A guess at each entry's sd.

    Returns
    -------
    Conditional
    """
    columns = get_columns(blocks)
    infinity = np.full(len(columns), np.inf)
    unbounded = Interval("", columns.shape, columns, -infinity, infinity)
    fit = functools.partial(_fit_by_newton, UnconstrainedDensity(target, StateTransform([unbounded])))
    guess = NormalDistribution.from_mean_and_sd(state[columns], initial_sd[columns])
    return functools.partial(fit, fit(guess, state[None]))


def _fit_by_newton(objective: UnconstrainedDensity, guess: NormalDistribution, states: Array) -> NormalDistribution:
    """Fit a normal at each of `states` (S, Q) by Newton's method. The mean is NaN where that does not converge.

    One step is exact for a normal. Further steps, in coordinates whitened by the last fit, only reduce rounding error.
    """
    state_count = len(states)
    mean = np.repeat(guess.mean, state_count, axis=0)
    scale_matrix = np.repeat(guess.scale_matrix, state_count, axis=0)
    whitening_matrix = np.repeat(guess.whitening_matrix, state_count, axis=0)
    log_det = np.repeat(guess.log_det, state_count, axis=0)
    is_converged = np.zeros(state_count, dtype=bool)
    rows = np.arange(state_count if np.isfinite(guess.mean).all() else 0)
    for _ in range(_MAX_ITERATIONS):
        if not len(rows):
            break
        # A quadratic has no truncation error, so long differences are used to outweigh the rounding of large values.
        log_densities = objective.compute_log_densities(states[rows], mean[rows, None])[:, 0]
        standardized_mean = np.linalg.norm(np.matvec(np.abs(whitening_matrix[rows]), np.abs(mean[rows])), axis=1)
        step = np.maximum(1, np.maximum(1e-2 * np.sqrt(np.abs(log_densities)), 1e-4 * standardized_mean))
        gradient, precision = objective.compute_derivatives(states[rows], mean[rows], scale_matrix[rows], step)
        diagonal = np.diagonal(precision, axis1=1, axis2=2)
        is_valid = np.isfinite(log_densities) & np.isfinite(precision).all(axis=(1, 2)) & (diagonal > 0).all(axis=1)
        is_valid &= standardized_mean < _MAX_STANDARDIZED_MEAN
        rows = rows[is_valid]
        diagonal = diagonal[is_valid]

        ridge = _RIDGE * diagonal[:, None] * np.eye(precision.shape[1])
        cholesky_factor = compute_cholesky(precision[is_valid] + ridge)
        pivots = np.diagonal(cholesky_factor, axis1=1, axis2=2)
        inverse_factor = np.linalg.inv(cholesky_factor)
        scale_matrix[rows] = scale_matrix[rows] @ inverse_factor.mT
        whitening_matrix[rows] = cholesky_factor.mT @ whitening_matrix[rows]
        log_det[rows] -= np.log(pivots).sum(axis=1)
        newton_step = np.matvec(inverse_factor, gradient[is_valid])
        mean[rows] += np.matvec(scale_matrix[rows], newton_step)
        is_well_conditioned = (pivots**2 > _MIN_RELATIVE_PIVOT * np.maximum(diagonal, 1)).all(axis=1)
        is_converged[rows] = is_well_conditioned & (np.linalg.norm(newton_step, axis=1) < _MAX_NEWTON_STEP)
        rows = rows[~is_converged[rows] & np.isfinite(mean[rows]).all(axis=1)]
    return NormalDistribution(np.where(is_converged[:, None], mean, np.nan), scale_matrix, whitening_matrix, log_det)


def is_scale_mixture(
    child: Conditional, parent: ScaleDistribution, parent_block: Block, state: Array, rng: np.random.Generator
) -> bool:
    """Return whether `child` is a normal whose mean is constant, and whose covariance is linear, in a variance.

    That variance is the variable `parent_block`, with the distribution `parent`. It is tested at three values from
    `rng`, with the other variables at `state` (Q,). If it passes, the child's marginal moments are its conditional
    moments at the expected variance.
    """
    first, second = np.split(parent.to_variance(parent.sample(2, rng)), 2)
    states = np.tile(state, (3, 1))
    states[:, parent_block.columns] = parent.from_variance(np.vstack([first, (first + 3 * second) / 2, 3 * second]))
    fitted = child(states)
    if not isinstance(fitted, NormalDistribution):
        return False
    whitening_matrix = fitted.whitening_matrix[1]
    start, midpoint, end = (_whiten_covariance(whitening_matrix, matrix) for matrix in fitted.scale_matrix)
    mean_shifts = (fitted.mean - fitted.mean[1]) @ whitening_matrix.T
    rounding_errors = np.finfo(float).eps * np.abs(whitening_matrix) @ np.abs(fitted.mean[1])
    is_linear = np.abs((start + end) / 2 - midpoint).max() < _TOLERANCE
    return bool(is_linear and np.abs(mean_shifts).max() < _TOLERANCE + 10 * rounding_errors.max())


def find_scaled_form(
    child: Conditional, parent: ScaleDistribution, parent_block: Block, states: Array
) -> tuple[Conditional, Array] | None:
    """Write a normal conditional as N(m, vV) for a variance v, or as N(m, Σ/κ) for a covariance Σ.

    Parameters
    ----------
    child : Conditional
        The normal conditional.
    parent : ScaleDistribution
        The distribution of the variable that sets v or Σ.
    parent_block : Block
        That variable.
    states : array (2, Q)
        The form is fitted at the first state, and tested at the second.

    Returns
    -------
    tuple of Conditional and array, or None
        The conditional in that form, which no longer evaluates the model, with V or κ. None if it has neither form.
    """
    fitted = child(states)
    assert isinstance(fitted, NormalDistribution)
    first = NormalDistribution(
        fitted.mean[:1], fitted.scale_matrix[:1], fitted.whitening_matrix[:1], fitted.log_det[:1]
    )
    size = first.mean.shape[1]
    variance = parent.to_variance(states[:1, parent_block.columns])
    if isinstance(parent, Wishart) and variance.size == size**2:
        scaling = np.asarray(variance[0, 0] / first.covariance[0, 0, 0])

        def rescale(states: Array) -> NormalDistribution:
            covariance = parent.to_variance(states[:, parent_block.columns]).reshape(-1, size, size)
            factor = compute_cholesky(covariance / scaling)
            log_det = np.log(np.diagonal(factor, axis1=1, axis2=2)).sum(axis=1)
            return NormalDistribution(first.mean, factor, np.linalg.inv(factor), log_det)

    elif not isinstance(parent, Wishart) and variance.size in {1, size}:
        scaling = replace(first, multiplier=variance**-0.5).covariance[0]

        def rescale(states: Array) -> NormalDistribution:
            return replace(first, multiplier=np.sqrt(parent.to_variance(states[:, parent_block.columns]) / variance))

    else:
        return None
    second = rescale(states[1:2])
    whitened = _whiten_covariance(fitted.whitening_matrix[1], second.multiplier[0][:, None] * second.scale_matrix[0])
    return (rescale, scaling) if np.abs(whitened - np.eye(size)).max() < _TOLERANCE else None


def _whiten_covariance(whitening_matrix: Array, scale_matrix: Array) -> Array:
    """Return WRRᵀWᵀ, for the `whitening_matrix` W and the `scale_matrix` R."""
    product = whitening_matrix @ scale_matrix
    return product @ product.T
