"""Searches over discrete variables, one entry at a time.

Throughout, `columns` (n,) are the indices of the discrete entries in a state (Q,).
"""

from typing import NamedTuple

import numpy as np

from bayestwin.models.evaluation.log_density import LogDensityFunction
from bayestwin.models.evaluation.newton import split_into_chunks
from bayestwin.models.evaluation.transforms import Columns
from bayestwin.models.numerics.arrays import Array

MAX_SUPPORT_RADIUS = 4096  # a support that extends further from a state is treated as unbounded
_TRUNCATION_DROP = 200.0  # in log density, where an unbounded support is truncated; other variables may raise its tail
_MAX_FINE_SEARCH_SIZE = 8  # up to this many entries, finely spaced offsets and repeated sweeps are affordable
_MAX_SWEEPS = 20
_PERTURBATION_ROUNDS = 12


class IntegerRange(NamedTuple):
    """Inclusive bounds `low` and `high`, each (n,), around each entry's support or the part that is not negligible."""

    low: Array
    high: Array
    is_bounded: bool  # whether they cover the whole support


def create_offsets(entry_count: int) -> Array:
    """Return ascending nonzero integer offsets: all small ones, then a geometric sequence in each direction.

    A larger `entry_count` gets fewer offsets.
    """
    small = np.arange(1, np.clip(256 // max(entry_count, 1), 3, 128) + 1)
    geometric = 1.25 ** np.arange(90) if entry_count <= _MAX_FINE_SEARCH_SIZE else 4.0 ** np.arange(8)
    positive = np.union1d(small, np.round(geometric))
    return np.concatenate([-positive[::-1], positive])


def create_neighbours(state: Array, columns: Columns, offsets: Array) -> Array:
    """Return copies (n · m, Q) of `state`, with each of `offsets` (m,) added to each of its `columns` in turn."""
    states = np.tile(state, (len(columns) * len(offsets), 1))
    states[np.arange(len(states)), np.repeat(columns, len(offsets))] += np.tile(offsets, len(columns))
    return states


def maximize_coordinatewise(log_density_function: LogDensityFunction, state: Array, columns: Columns) -> Array:
    """Return a state (Q,) at which `log_density_function` is no lower than at `state`, by changing its `columns`.

    Each sweep finds the best offset for each entry alone. It applies them all or only the best, whichever is better.
    """
    state = state.copy()
    if not len(columns):
        return state
    offsets = create_offsets(len(columns))
    sweep_count = _MAX_SWEEPS if len(columns) <= _MAX_FINE_SEARCH_SIZE else 1
    for _ in range(sweep_count):
        log_densities = _evaluate_neighbours(log_density_function, state, columns, offsets)
        gains = log_densities - log_density_function(state[None])[0]
        steps = np.where(gains.max(axis=1) > 0, offsets[gains.argmax(axis=1)], 0)
        if not steps.any():
            break
        candidates = np.tile(state, (2, 1))
        candidates[0, columns] += steps
        best_entry = gains.max(axis=1).argmax()
        candidates[1, columns[best_entry]] += steps[best_entry]
        state = candidates[log_density_function(candidates).argmax()]
    return state


def perturb_states(
    log_density_function: LogDensityFunction, states: Array, columns: Columns, rng: np.random.Generator
) -> Array:
    """Return `states` (S, Q) after small random steps in some `columns` that keep `log_density_function` finite."""
    states = states.copy()
    if not len(columns):
        return states
    for _ in range(_PERTURBATION_ROUNDS):
        uniforms = rng.random((len(states), len(columns)))
        probabilities = len(columns) ** -rng.random((len(states), 1))  # log-uniform, from one entry to all
        is_selected = uniforms < probabilities
        proposals = states.copy()
        proposals[:, columns] += is_selected * rng.choice([-2, -1, -1, 1, 1, 2], is_selected.shape)
        is_feasible = np.isfinite(log_density_function(proposals))
        states[is_feasible] = proposals[is_feasible]
    return states


def find_support_range(log_density_function: LogDensityFunction, state: Array, columns: Columns) -> IntegerRange:
    """Return the range of each of `columns` under `log_density_function`, with the other entries of `state` fixed."""
    offsets = create_offsets(len(columns))
    log_densities = _evaluate_neighbours(log_density_function, state, columns, offsets)
    is_bounded = bool(np.isinf(log_densities[:, np.abs(offsets) > MAX_SUPPORT_RADIUS]).all())
    if is_bounded:
        is_included = np.isfinite(log_densities)
    else:
        is_included = log_densities > log_density_function(state[None])[0] - _TRUNCATION_DROP
    included_offsets = np.where(is_included, offsets, 0)
    # The range ends just inside the nearest excluded offset on each side.
    lower_indices = np.searchsorted(offsets, included_offsets.min(axis=1), side="left") - 1
    upper_indices = np.searchsorted(offsets, included_offsets.max(axis=1), side="right")
    low = state[columns] + offsets[np.maximum(lower_indices, 0)] + 1
    high = state[columns] + offsets[np.minimum(upper_indices, len(offsets) - 1)] - 1
    return IntegerRange(low, high, is_bounded)


def _evaluate_neighbours(
    log_density_function: LogDensityFunction, state: Array, columns: Columns, offsets: Array
) -> Array:
    """Return the log density (n, m) of the states from `create_neighbours`, with −∞ for NaN."""
    chunks = split_into_chunks(len(columns), len(offsets) * len(state))
    batches = [log_density_function(create_neighbours(state, columns[chunk], offsets)) for chunk in chunks]
    log_densities = np.concatenate([np.empty(0), *batches])
    return np.where(np.isnan(log_densities), -np.inf, log_densities).reshape(len(columns), len(offsets))
