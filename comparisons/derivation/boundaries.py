"""Locating boundaries of the support that the model does not declare, as a Potential or a uniform likelihood sets."""

from dataclasses import replace

import numpy as np

from bayestwin.models.evaluation.log_density import LogDensityFunction
from bayestwin.models.evaluation.mode_search import NEGLIGIBLE_DROP
from bayestwin.models.evaluation.transforms import Interval, StateTransform
from bayestwin.models.numerics.arrays import Array

_SECTION_COUNT = 16  # into which each iteration divides a bracket
_FULL_PRECISION_ITERATIONS = 15  # 16¹⁵ exceeds the relative precision of float64
_SEARCH_STEPS = 4.0 ** np.arange(-2, 20)  # in an unconstrained coordinate


def find_boundary(
    target: LogDensityFunction, inside: Array, outside: Array, iteration_count: int = _FULL_PRECISION_ITERATIONS
) -> tuple[Array, Array]:
    """Narrow brackets around the boundary of a support by multisection, the many-point form of bisection.

    Parameters
    ----------
    target : callable
        The log density.
    inside, outside : array (S, Q)
        The ends of each bracket: a state with positive density, and one with zero density.
    iteration_count : int
        Each iteration shortens the brackets 16 times.

    Returns
    -------
    inside, outside : array (S, Q)
        The ends of the narrowed brackets.
    """
    if not len(inside):
        return inside, outside
    rows = np.arange(len(inside))
    fractions = np.linspace(0, 1, _SECTION_COUNT + 1)[:, None]
    for _ in range(iteration_count):
        segments = inside[:, None] + fractions * (outside - inside)[:, None]
        segments[:, -1] = outside
        in_support = target(segments[:, 1:].reshape(-1, segments.shape[2])).reshape(len(segments), -1) > -np.inf
        last_inside = np.minimum(np.cumprod(in_support, axis=1).sum(axis=1), _SECTION_COUNT - 1)
        inside = segments[rows, last_inside]
        outside = segments[rows, last_inside + 1]
    return inside, outside


def tighten_bounds(target: LogDensityFunction, state: Array, block: Interval) -> Interval:
    """Return `block` with its bounds moved in to where the log density `target` falls to −∞.

    Each entry is moved alone, from `state` (Q,). A boundary at which the density is already negligible is ignored,
    as it is probably an overflow.
    """
    transform = StateTransform([block])
    size = block.size
    bounds = []
    for sign, declared_bound in ((-1, block.low), (1, block.high)):
        steps = sign * np.eye(size)[:, None] * _SEARCH_STEPS[:, None]
        states, _ = transform.constrain(state, transform.unconstrain(state[None]) + steps.reshape(-1, size))
        is_outside = ((target(states) == -np.inf) & ~transform.is_on_boundary(states)).reshape(size, -1)
        bounded_entries = np.flatnonzero(is_outside.any(axis=1))
        rays = np.hstack([np.tile(state, (size, 1, 1)), states.reshape(size, len(_SEARCH_STEPS), -1)])[bounded_entries]
        last_inside = is_outside[bounded_entries].argmax(axis=1)  # in a ray, which starts at `state`
        rows = np.arange(len(bounded_entries))
        inside, _ = find_boundary(target, rays[rows, last_inside], rays[rows, last_inside + 1])
        has_mass = target(inside) > target(state[None]) - 2 * NEGLIGIBLE_DROP
        bound = declared_bound.copy()
        bound[bounded_entries[has_mass]] = inside[rows, block.columns[bounded_entries]][has_mass]
        bounds.append(bound)
    return replace(block, low=bounds[0], high=bounds[1])
