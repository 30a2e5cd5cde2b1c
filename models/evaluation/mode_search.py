"""Multistart optimization that finds a density's support, its modes and its bulk, with no Markov chain.

The *bulk* is the region around the main mode that holds nearly all of that mode's mass.
"""

import contextlib
import functools
from dataclasses import dataclass

import numpy as np

from bayestwin.models.evaluation import integers
from bayestwin.models.evaluation.log_density import JointLogDensity, LogDensityFunction
from bayestwin.models.evaluation.newton import (
    LaplaceApproximations,
    UnconstrainedDensity,
    concatenate_approximations,
    maximize_log_density,
    run_gradient_ascent,
    split_into_chunks,
)
from bayestwin.models.evaluation.transforms import Mask, StateTransform
from bayestwin.models.numerics.arrays import Array

MAX_PARAMETERS = 5000  # continuous ones, as the search holds dense matrices
NEGLIGIBLE_DROP = 36.0  # in log density: e⁻³⁶ is below the rounding error of 1
MIN_START_COUNT = 4
_START_COUNT = 24
_SEARCH_BUDGET = 200_000  # the number of starts times the array entries that one state costs
_BULK_DROP = 10.0  # in log density from the mode, plus 1 for each dimension, within which a state is in the bulk
_MAX_CANDIDATE_DROP = 10  # in multiples of a negligible drop; an ascent that is still so low may lead to a mode
_MAX_UNSCREENED_SIZE = 3  # with more coordinates, gradient ascent screens the starts, and only the best two continue
_SCREENING_ITERATIONS = 6
_RESTART_ITERATIONS = 16  # of Newton's method, once the scales are known
_SEGMENT_FRACTIONS = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])  # at which the line between two modes is evaluated
_MIN_DROP = 0.1  # in log density, that separates two modes or that shows rounding error
_ROUNDING_STEP = 1e-11  # relative; it changes only the rounding error of a log density
_SHIFTS = np.outer([1, -1], 2.0 ** np.arange(-1, 40)).ravel()  # tried if the first state is outside the support
_DESCENT_STEPS = np.outer(4.0 ** np.arange(8), [1, -1]).ravel()  # in one unconstrained coordinate, the shortest first
_MAX_DESCENT_ITERATIONS = 50


class NoSupportError(ValueError):
    """The search found no state with a positive density."""


class TooManyParametersError(ValueError):
    """The model exceeds `MAX_PARAMETERS`. The search's memory grows with the square of the number of parameters."""


@dataclass(frozen=True)
class ModeSearchResult:
    """The modes that a search found.

    Attributes
    ----------
    density
        The function that was maximized.
    modes
        The distinct modes, in descending order of mass. The first is the *main mode*.
    visited_states
        Other states (S, Q) with a positive density that the search evaluated.
    """

    density: UnconstrainedDensity
    modes: LaplaceApproximations
    visited_states: Array

    @property
    def state(self) -> Array:
        """The main mode, (Q,)."""
        return np.asarray(self.modes.states[0])

    @property
    def scale_matrix(self) -> Array:
        """A square root (d, d) of the covariance of the Laplace approximation at the main mode."""
        return np.asarray(self.modes.scale_matrices[0])

    def shift_mode(self, offsets: Array) -> Array:
        """Return the states (S, Q) whose coordinates are the main mode's plus `offsets` (S, d)."""
        transform = self.density.transform
        return transform.constrain(self.state, transform.unconstrain(self.state[None]) + offsets)[0]

    def with_density(
        self, log_density_function: LogDensityFunction, states: Array, transform: StateTransform | None = None
    ) -> ModeSearchResult:
        """Return a result for another `log_density_function`, with the same scale matrix and no new search.

        `states` (S, Q) must be in its support, and the first, which stands for the mode, in its bulk. If another
        `transform` is given, the scales are the sds of the `states` in its coordinates.
        """
        density = UnconstrainedDensity(log_density_function, transform or self.density.transform)
        u = density.transform.unconstrain(states)
        scale_matrix = np.diag(u.std(axis=0)) if transform else self.scale_matrix
        log_density = density.compute_log_densities(states[:1], u[:1, None])[0]
        modes = LaplaceApproximations(states[:1], scale_matrix[None], log_density, log_density)
        return ModeSearchResult(density, modes, states[np.isfinite(u).all(axis=1)])

    def sample_bulk(self, size: int, rng: np.random.Generator) -> Array:
        """Return `size` varied states (size, Q) in the bulk, using `rng`.

        They are draws from the Laplace approximation, shrunk towards the mode if too few of those are in the bulk.
        """
        transform = self.density.transform
        draw_count = 2 * size
        offsets = rng.standard_normal((draw_count, transform.size)) @ self.scale_matrix.T
        # From a mode on the boundary, the direction to a visited state leads into the support.
        visited_states = self.visited_states[rng.integers(len(self.visited_states), size=draw_count)]
        inward_directions = transform.unconstrain(visited_states) - transform.unconstrain(self.state[None])
        inward_offsets = [inward_directions * rng.random((draw_count, 1)) / 10**power for power in range(7)]

        min_log_density = self.modes.log_densities[0] - _BULK_DROP - transform.size
        accepted = np.empty((0, len(self.state)))
        for candidate_offsets in (offsets, offsets / 3, offsets / 30, *inward_offsets):
            candidates = self.shift_mode(candidate_offsets)
            accepted = np.vstack([accepted, candidates[_evaluate_states(self.density, candidates) > min_log_density]])
            if len(accepted) >= size:
                break
        states = np.vstack([accepted, np.tile(self.state, (size, 1))])[:size]
        return integers.perturb_states(self.density.log_density_function, states, transform.integer_columns, rng)


def find_model_modes(joint: JointLogDensity, initial_states: Array, rng: np.random.Generator) -> ModeSearchResult:
    """Find the modes of a model over all of its free variables.

    A model of many rows gets fewer starts, as each costs more and its data constrain the posterior more.

    Parameters
    ----------
    joint
        The model's log joint density.
    initial_states
        Candidates (S, Q) for the first start. They may be outside the support.
    rng
        The source of the further starts, which include prior draws.

    Returns
    -------
    ModeSearchResult

    Raises
    ------
    TooManyParametersError, NoSupportError
    """
    transform = StateTransform(joint.blocks)
    if transform.size > MAX_PARAMETERS:
        raise TooManyParametersError(
            f"the model has {transform.size:,} continuous parameters, and the limit is {MAX_PARAMETERS:,}"
        )
    max_starts = max(_SEARCH_BUDGET // joint.cost, MIN_START_COUNT)
    prior_states = joint.sample_prior_states(rng)
    search = functools.partial(find_modes, joint, transform, rng=rng, extra_starts=prior_states, max_starts=max_starts)
    with contextlib.suppress(NoSupportError):
        return search(initial_states)
    state = find_feasible_state(joint, initial_states[0])
    if joint(state[None])[0] == -np.inf:
        raise NoSupportError(joint.explain_zero_density())
    return search(state[None])


def find_modes(
    log_density_function: LogDensityFunction,
    transform: StateTransform,
    initial_states: Array,
    rng: np.random.Generator,
    *,
    extra_starts: Array | None = None,
    max_starts: int | None = None,
) -> ModeSearchResult:
    """Run Newton's method from the best initial state, and then restart it at many distances from that mode.

    Parameters
    ----------
    log_density_function
        The function to maximize.
    transform
        Its blocks are the variables to maximize over.
    initial_states
        Candidates (S, Q) for the first start.
    rng
        The source of the restarts.
    extra_starts
        States (S, Q) for the restarts, such as draws from a vague prior. They serve as the first start only if no
        initial state is in the support, as the best of them may be deep in a funnel.
    max_starts
        The limit on the restarts. Those with the highest density are used.

    Returns
    -------
    ModeSearchResult

    Raises
    ------
    NoSupportError
        If the density is zero at every state that was tried.
    """
    density = UnconstrainedDensity(log_density_function, transform)
    visited_states = _select_feasible(density, initial_states)
    if extra_starts is not None:
        visited_states = np.vstack([visited_states, _select_feasible(density, extra_starts)])
    if not len(visited_states):
        visited_states = _select_feasible(density, _create_shifted_states(transform, initial_states[0], rng))
    if not len(visited_states):
        raise NoSupportError("the model's density is zero at every state that was tried: give a variable an initval")
    first_mode = _find_local_mode(density, visited_states[0])
    first_result = ModeSearchResult(density, first_mode, visited_states)
    if not transform.size:
        return first_result

    starts = _select_feasible(density, _create_dispersed_starts(first_result, rng))
    visited_states = np.vstack([visited_states[:_START_COUNT], starts])
    starts = starts[:max_starts]
    scale_matrix = first_mode.scale_matrices[0]
    if transform.size > _MAX_UNSCREENED_SIZE:
        candidates, log_densities = run_gradient_ascent(density, starts, scale_matrix, _SCREENING_ITERATIONS)
        visited_states = np.vstack([visited_states, candidates])
        starts = _select_promising_starts(transform, first_mode, candidates, log_densities)
    other_modes = maximize_log_density(density, starts, scale_matrix, _RESTART_ITERATIONS)
    other_modes = other_modes[_is_numerically_smooth(density, other_modes.states)]
    modes = _select_distinct_modes(density, concatenate_approximations([first_mode, other_modes]))
    return ModeSearchResult(density, modes, visited_states)


def _find_local_mode(density: UnconstrainedDensity, state: Array) -> LaplaceApproximations:
    """Maximize from one `state` (Q,), over the discrete and the continuous variables in turn, at most twice each."""
    columns = density.transform.integer_columns
    state = integers.maximize_coordinatewise(density.log_density_function, state, columns)
    mode = maximize_log_density(density, state[None], np.eye(density.transform.size))
    state = integers.maximize_coordinatewise(density.log_density_function, mode.states[0], columns)
    if np.array_equal(state, mode.states[0]):
        return mode
    return maximize_log_density(density, state[None], mode.scale_matrices[0])


def _evaluate_states(density: UnconstrainedDensity, states: Array) -> Array:
    """Return the log density (S,) of the coordinates of `states` (S, Q)."""
    return density.compute_log_densities(states, density.transform.unconstrain(states)[:, None])[:, 0]


def _select_feasible(density: UnconstrainedDensity, states: Array) -> Array:
    """Return the `states` (S, Q) that have a finite log density, in descending order of it."""
    log_densities = _evaluate_states(density, states)
    order = np.argsort(-log_densities, kind="stable")
    return np.asarray(states[order[np.isfinite(log_densities[order])]])


def _create_shifted_states(transform: StateTransform, state: Array, rng: np.random.Generator) -> Array:
    """Return copies of `state` (Q,) with each block shifted, and then all blocks, by each of `_SHIFTS`.

    A shift is applied once to all entries equally, and four times in a random direction.
    """
    batches = []
    for blocks in [*([block] for block in transform.blocks), transform.blocks]:
        partial_transform = StateTransform(blocks)
        size = partial_transform.size
        integer_columns = partial_transform.integer_columns
        noise = rng.standard_normal((4 * len(_SHIFTS), size + len(integer_columns)))
        directions = np.vstack([np.ones_like(noise[: len(_SHIFTS)]), noise])
        shifts = np.tile(_SHIFTS, 5)[:, None] * directions
        u = np.nan_to_num(partial_transform.unconstrain(state[None])) + shifts[:, :size]
        states, _ = partial_transform.constrain(state, u)
        states[:, integer_columns] += np.round(shifts[:, size:])
        batches.append(states)
    return np.vstack(batches)


def _create_dispersed_starts(result: ModeSearchResult, rng: np.random.Generator) -> Array:
    """Return starts (S, Q): 3 to 3,000 sds from the main mode, around the origin, and at the mode's reflections."""
    transform = result.density.transform
    count = _START_COUNT // 3
    mode = transform.unconstrain(result.state[None])
    noise = rng.standard_normal((2, count, transform.size))
    offsets = np.geomspace(3, 3000, count)[:, None] * noise[0] @ result.scale_matrix.T
    near_origin = np.geomspace(0.3, 30, count)[:, None] * noise[1]
    visited = transform.unconstrain(result.visited_states[:_START_COUNT])
    u = np.vstack([mode + offsets, mode - offsets, near_origin, -mode, 0 * mode, visited])

    relabelled = result.state.copy()  # with each variable's first axis reversed, as in a mixture's label switching
    for block in transform.blocks:
        relabelled[block.columns] = np.flip(relabelled[block.columns].reshape(block.shape or 1), axis=0).ravel()
    relabelled, _ = transform.constrain(relabelled, transform.unconstrain(relabelled[None]))  # symmetrizes a matrix
    return np.vstack([transform.constrain(result.state, u)[0], relabelled])


def _select_promising_starts(
    transform: StateTransform, mode: LaplaceApproximations, candidates: Array, log_densities: Array
) -> Array:
    """Return the best two `candidates` (S, Q) among those that suggest another mode.

    Their `log_densities` (S,) are well above the Laplace approximation at `mode`, and not far below its maximum.
    """
    offsets = transform.unconstrain(candidates) - transform.unconstrain(mode.states)
    expected_drops = np.square(np.linalg.solve(mode.scale_matrices[0], offsets.T)).sum(axis=0) / 2
    drops = mode.log_densities[0] - log_densities
    max_drop = _MAX_CANDIDATE_DROP * (NEGLIGIBLE_DROP + transform.size)
    indices = np.flatnonzero((drops < expected_drops / 2 - 1) & (drops < max_drop))
    return np.asarray(candidates[indices[np.argsort(drops[indices])[:2]]])


def _is_numerically_smooth(density: UnconstrainedDensity, states: Array) -> Mask:
    """Return a mask (S,) of the `states` at which the log density is not dominated by rounding error.

    Far from the bulk, huge terms cancel, and their rounding error can exceed the density at any real mode.
    """
    u = density.transform.unconstrain(states)[:, None]
    log_densities = density.compute_log_densities(states, u + _ROUNDING_STEP * np.arange(7)[:, None] * np.abs(u))
    is_noisy = (np.abs(np.diff(log_densities, 3, axis=1)) > _MIN_DROP).any(axis=1)
    return np.asarray(~is_noisy | np.isinf(log_densities).any(axis=1))


def _select_distinct_modes(density: UnconstrainedDensity, modes: LaplaceApproximations) -> LaplaceApproximations:
    """Return the `modes` whose mass is not negligible, in descending order of mass, without duplicates.

    Two modes are distinct if the density on the line between them falls below its value at both.
    """
    order = np.argsort(-modes.log_masses, kind="stable")
    u = density.transform.unconstrain(modes.states)
    selected = [order[0]]
    remaining = order[1:][modes.log_masses[order[1:]] > modes.log_masses[order[0]] - NEGLIGIBLE_DROP]
    while len(remaining):
        latest = selected[-1]
        segments = u[remaining, None] + _SEGMENT_FRACTIONS[:, None] * (u[latest] - u[remaining, None])
        segment_minima = density.compute_log_densities(modes.states[remaining], segments).min(axis=1)
        endpoint_minima = np.minimum(modes.log_densities[remaining], modes.log_densities[latest])
        remaining = remaining[segment_minima < endpoint_minima - _MIN_DROP]
        selected.extend(remaining[:1])
        remaining = remaining[1:]
    return modes[selected]


def find_feasible_state(joint: JointLogDensity, state: Array) -> Array:
    """Return the state (Q,) that violates the fewest constraints of `joint`, by greedy coordinate descent from `state`.

    Each iteration finds the best step for each coordinate alone. It then takes all of those steps, the ones that
    remove exactly one violation, or only the shortest, whichever leaves the fewest violations.
    """
    transform = StateTransform(joint.blocks)
    size = transform.size + len(transform.integer_columns)

    def apply_steps(steps: Array) -> Array:
        """Return `state` moved by each of `steps` (S, size), whose last columns are for the discrete variables."""
        u = np.nan_to_num(transform.unconstrain(state[None])) + steps[:, : transform.size]
        states, _ = transform.constrain(state, u)
        states[:, transform.integer_columns] += steps[:, transform.size :]
        return states

    for _ in range(_MAX_DESCENT_ITERATIONS):
        if np.isfinite(joint(state[None])[0]):
            break
        counts = np.empty((size, len(_DESCENT_STEPS)))
        for indices in split_into_chunks(size, len(_DESCENT_STEPS) * len(state)):
            directions = np.arange(size) == indices[:, None]
            neighbours = apply_steps(np.kron(directions, _DESCENT_STEPS[:, None]))
            counts[indices] = joint.count_violations(neighbours).reshape(len(indices), len(_DESCENT_STEPS))
        gains = joint.count_violations(state[None]) - counts.min(axis=1)
        if not (gains > 0).any():
            break
        steps = np.where(gains > 0, _DESCENT_STEPS[counts.argmin(axis=1)], 0)
        is_shortest = np.arange(size) == np.where(gains > 0, np.abs(steps), np.inf).argmin()
        candidates = apply_steps(np.array([steps, steps * (gains == 1), steps * is_shortest]))
        state = candidates[joint.count_violations(candidates).argmin()]
    return state
