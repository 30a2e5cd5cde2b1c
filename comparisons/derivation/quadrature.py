"""Summation over the discrete variables that remain after elimination, and quadrature over up to two continuous ones.

The quadrature is the trapezoid rule on a grid in t, for unconstrained coordinates u = center + scale_matrix · sinh t.
For a smooth density its error falls faster than any power of the step, even with heavy tails (Takahasi and Mori,
1974). Each mode has its own grid, and a partition of unity assigns each region mostly to the grid that is finest there.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, special

from bayestwin.comparisons.derivation import boundaries
from bayestwin.comparisons.derivation.identity import TOLERANCE
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.models.evaluation import integers
from bayestwin.models.evaluation.log_density import LogDensityFunction
from bayestwin.models.evaluation.mode_search import MIN_START_COUNT, NEGLIGIBLE_DROP, ModeSearchResult, find_modes
from bayestwin.models.evaluation.newton import UnconstrainedDensity, maximize_log_density, split_into_chunks
from bayestwin.models.evaluation.transforms import Block, Columns, Interval, Mask, OrderedPair, StateTransform

# Size
MAX_NODES = 400_000
MAX_CONTINUOUS_DIMENSIONS = 2
MAX_DISCRETE_DIMENSIONS = int(math.log2(MAX_NODES))  # each has at least two values
_TYPICAL_NODES_PER_AXIS = 64  # for estimating the cost of an elimination order
_MIN_NODES_FOR_FULL_SEARCH = 30_000  # with a smaller budget, the density is too costly for a search from many starts
_MAX_MODES = 6

# Range
_HALF_WIDTHS = (9, 40)  # in t: 4,000 sds, and 1e17 sds if that is not enough
_MAX_LOG_DISTANCE = 22.0  # in a log coordinate; past this, rounding in terms such as log Γ(α) often swamps the density
_WIDE_HALF_WIDTH = 150.0  # in t, or in a log coordinate: the square of a value there still fits in float64
_MAX_WIDE_NODES = 200_000
_MIN_TAIL_DECAY = 1e-4  # in log density, over the last tenth of the distance to the border; with less, a tail is flat

# Accuracy
_INITIAL_STEP = 1 / 4
_MIN_STEP = 2.0**-11  # only a kink or a discontinuity needs less, and each halving then gains little
_CONVERGENCE_TOLERANCE = 1e-7  # for the change on halving the step; the remaining error is usually far smaller
_PARTITION_EXPONENT = 12  # a grid's weight goes as spacing⁻¹², which is smooth enough for the coarser grid to resolve
_ENVELOPE_MARGIN = 0.15  # the largest excess of a log density inside a cell over its corners, on a converged grid
_BOUND_TOLERANCE = 1e-12  # relative, between two searches for one boundary


@dataclass(frozen=True)
class Patches:
    """The placement of the grids: one *patch* for each of C values of the discrete variables and each of M modes."""

    integrand: UnconstrainedDensity  # the log density in unconstrained coordinates
    mode_states: Array  # (C, M, Q)
    origins: Array  # the modes' unconstrained coordinates, (C, M, d)
    scale_matrices: Array  # (C, M, d, d)
    is_truncated: Mask  # whether a value is the last one of an infinite sum, (C,)
    max_log_distance: float = math.inf  # from an origin; the density is not evaluated further out

    def evaluate(self, patch_indices: Columns, t: Array) -> tuple[Array, Array]:
        """Return the states (S, Q) at `t` (S, d) on the patches `patch_indices` (S,), and the log integrand (S,).

        The integrand is the density of t, times the patch's weight in the partition of unity.
        """
        transform = self.integrand.transform
        value, mode = np.divmod(patch_indices, self.mode_states.shape[1])
        u = self.origins[value, mode] + np.matvec(self.scale_matrices[value, mode], np.sinh(t))
        states, _ = transform.constrain(self.mode_states[value, mode], u)

        log_dets = np.linalg.slogdet(self.scale_matrices)[1][value]
        z = np.matvec(np.linalg.inv(self.scale_matrices)[value], u[:, None] - self.origins[value])
        log_spacings = log_dets / max(t.shape[1], 1) + np.log1p(np.square(z).sum(axis=2)) / 2
        log_partition = special.log_softmax(-_PARTITION_EXPONENT * log_spacings, axis=1)
        log_weights = (log_partition + log_dets)[np.arange(len(t)), mode] + np.log(np.cosh(t)).sum(axis=1)

        log_distances = np.abs(u - self.origins[value, mode])[:, transform.is_log_scale]
        in_range = (log_distances < self.max_log_distance).all(axis=1)
        log_densities = np.full(len(t), np.nan)
        log_densities[in_range] = self.integrand.compute_log_densities(states[in_range], u[in_range, None])[:, 0]
        return states, log_densities + log_weights


@dataclass(frozen=True)
class Grid:
    """The trapezoid rule on every patch, with the integrand at each node."""

    patches: Patches
    ticks: list[Array]  # the values of t along each of the d axes
    step: float
    nodes: Array  # states, (C × M, *ticks, Q)
    log_values: Array  # of the integrand, (C × M, *ticks); NaN where it could not be evaluated

    @classmethod
    def from_patches(cls, patches: Patches, ticks: list[Array], step: float) -> Grid:
        """Evaluate the integrand on all `patches`, at each combination of the `ticks`, which are `step` apart."""
        shape = (math.prod(patches.mode_states.shape[:2]), *map(len, ticks))
        index = np.indices(shape).reshape(len(shape), -1)
        t = np.reshape([axis[i] for axis, i in zip(ticks, index[1:], strict=True)], (len(ticks), index.shape[1])).T
        chunks = [
            patches.evaluate(index[0, rows], t[rows]) for rows in split_into_chunks(len(t), patches.mode_states[0].size)
        ]
        nodes, log_values = map(np.concatenate, zip(*chunks, strict=True))
        return cls(patches, ticks, step, nodes.reshape(*shape, -1), log_values.reshape(shape))

    @property
    def term_count(self) -> int:
        """The number of values of the discrete variables that have positive probability."""
        return int(np.isfinite(self.log_values).reshape(len(self.patches.is_truncated), -1).any(axis=1).sum())

    @property
    def log_integral(self) -> float:
        """The log of the integral, summed over the discrete values."""
        return float(special.logsumexp(self._valid_log_values) + len(self.ticks) * np.log(self.step))

    @property
    def weights(self) -> Array:
        """Each node's fraction of the integral, (C × M, *ticks)."""
        return np.asarray(special.softmax(self._valid_log_values))

    @property
    def is_border(self) -> Mask:
        """Whether each node is next to the end of the grid or to a NaN, or is in the last term of a truncated sum."""
        window = (1, *[3] * len(self.ticks))
        is_adjacent = ndimage.maximum_filter(np.isnan(self.log_values), window, mode="constant", cval=True)
        is_truncated = np.repeat(self.patches.is_truncated, self.patches.mode_states.shape[1])
        return np.asarray(is_adjacent | is_truncated.reshape(-1, *[1] * len(self.ticks)))

    @functools.cached_property
    def truncation_error(self) -> float:
        """The estimated fraction of the mass that lies beyond the border. It is infinite if a tail does not decay."""
        has_failed_patch = np.isnan(self.log_values).reshape(len(self.log_values), -1).all(axis=1).any()
        if has_failed_patch or self._has_flat_tail():
            return math.inf
        return float(self.weights[self.is_border].sum()) / self.step ** min(len(self.ticks), 1)

    @functools.cached_property
    def discretization_error(self) -> float:
        """The largest relative change in the integral, a location or a scale, on using only every other node."""
        weights = self.weights
        d = len(self.ticks)
        u = self.patches.integrand.transform.unconstrain(self.nodes.reshape(weights.size, -1))
        u[weights.ravel() == 0] = 0
        u -= weights.ravel() @ u
        bounded_u = np.tanh(u / (weights.ravel() @ np.abs(u)) / 2)  # whose moments always exist
        bounded_u = bounded_u.T.reshape(d, *weights.shape)
        integrands = [weights, *(weights * (1 + bounded_u)), *(weights * bounded_u**2)]
        subgrids = itertools.product([slice(0, None, 2), slice(1, None, 2)], repeat=d)
        ratios = [2**d * terms[:, *subgrid].sum() / terms.sum() for subgrid in subgrids for terms in integrands]
        return float(np.max([abs(ratio - 1) for ratio in ratios]))

    @property
    def error(self) -> float:
        """The estimated error of `log_integral`, and of a mean in sds."""
        return self.discretization_error + self.truncation_error

    def extend_range(self) -> Grid | None:
        """Return a one-dimensional grid over the widest range that float64 allows, for moments with heavy tails.

        Return None if this grid has another dimension, if the wider one would be too large, or if rounding error in
        the density's tails changes the integral.
        """
        if len(self.ticks) != 1 or self.log_values.size * _WIDE_HALF_WIDTH > _MAX_WIDE_NODES * np.ptp(self.ticks[0]):
            return None
        ticks = np.arange(-_WIDE_HALF_WIDTH, _WIDE_HALF_WIDTH, self.step)
        wide_grid = Grid.from_patches(replace(self.patches, max_log_distance=_WIDE_HALF_WIDTH), [ticks], self.step)
        return wide_grid if abs(wide_grid.log_integral - self.log_integral) < 10 * self.error + TOLERANCE else None

    def choose_nodes(self, size: int, rng: np.random.Generator) -> Array:
        """Return `size` nodes (size, Q), drawn by `rng` uniformly from those with any mass, to cover the tails."""
        return np.asarray(rng.choice(self.nodes[self.weights > TOLERANCE * self.weights.max()], size))

    def contains(self, states: Array) -> Mask:
        """Return whether each of `states` (S, Q) is within the bounds and the range of the sum, (S,)."""
        transform = self.patches.integrand.transform
        summed_values = self.patches.mode_states[:, 0, transform.integer_columns]
        values = states[:, transform.integer_columns]
        in_range = (values >= summed_values.min(axis=0)) & (values <= summed_values.max(axis=0))
        return np.asarray(in_range.all(axis=1) & ~np.isnan(transform.unconstrain(states)).any(axis=1))

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        """Return `size` states (size, Q) from `rng`, by rejection sampling with a constant envelope on each cell.

        The draws therefore follow the density itself, and do not lie on the nodes.
        """
        d = len(self.ticks)
        log_envelope = self._valid_log_values
        for axis in range(1, d + 1):
            log_envelope = np.maximum(np.delete(log_envelope, 0, axis), np.delete(log_envelope, -1, axis))
        probabilities = special.softmax(log_envelope).ravel()
        draws = np.empty((0, self.nodes.shape[-1]))
        while len(draws) < size:
            cells = rng.choice(len(probabilities), math.ceil((size - len(draws)) * (1 + d / 3)), p=probabilities)
            if not d:
                return np.asarray(self.nodes[cells])
            patch_indices, *index = np.unravel_index(cells, log_envelope.shape)
            corners = np.column_stack([axis[i] for axis, i in zip(self.ticks, index, strict=True)])
            states, log_values = self.patches.evaluate(patch_indices, corners + self.step * rng.random(corners.shape))
            log_acceptance = log_values - log_envelope.ravel()[cells] - _ENVELOPE_MARGIN
            draws = np.vstack([draws, states[log_acceptance > -rng.exponential(size=len(cells))]])
        return draws[:size]

    def _has_flat_tail(self) -> bool:
        """Return whether the density has stopped decaying at the border node of largest weight, however small it is."""
        border_weights = np.where(self.is_border, self.weights, 0)
        if not (self.ticks and border_weights.any()):
            return False
        index = np.unravel_index(border_weights.argmax(), border_weights.shape)
        integrand = self.patches.integrand
        state = self.nodes[index][None]
        u = integrand.transform.unconstrain(state)
        origin = self.patches.origins.reshape(len(border_weights), -1)[index[0]]
        outer, inner = integrand.compute_log_densities(state, np.vstack([u, 0.9 * u + 0.1 * origin])[None])[0]
        return bool(abs(inner - outer) < _MIN_TAIL_DECAY)

    @property
    def _valid_log_values(self) -> Array:
        return np.where(np.isfinite(self.log_values), self.log_values, -np.inf)


def estimate_node_count(target: LogDensityFunction, blocks: Sequence[Block], state: Array) -> float:
    """Return about how many nodes it takes to integrate `target` over `blocks`, or infinity for too many dimensions.

    The ranges of the discrete variables are measured at `state` (Q,).
    """
    transform = StateTransform(blocks)
    if transform.size > MAX_CONTINUOUS_DIMENSIONS or len(transform.integer_columns) > MAX_DISCRETE_DIMENSIONS:
        return math.inf
    low, high, _ = integers.find_support_range(target, state, transform.integer_columns)
    return float(np.prod(high - low + 1) * _TYPICAL_NODES_PER_AXIS**transform.size)


def integrate(
    target: LogDensityFunction, blocks: Sequence[Block], states: Array, max_nodes: int, rng: np.random.Generator
) -> Grid:
    """Sum and integrate a density over some of its variables.

    Parameters
    ----------
    target : callable
        The log density.
    blocks : sequence of Block
        The variables, with at most two continuous dimensions.
    states : array (S, Q)
        Starts for the mode search. The first three are in the bulk, and the others may be at other modes.
    max_nodes : int
        The step is not halved if the grid would then exceed this size.
    rng : numpy.random.Generator

    Returns
    -------
    Grid
        It has converged only if its `error` is small.
    """
    transform = StateTransform(
        [_restrict_to_support(target, block, states) if isinstance(block, Interval) else block for block in blocks]
    )
    start_limit = None if max_nodes > _MIN_NODES_FOR_FULL_SEARCH else MIN_START_COUNT
    patches = _build_patches(find_modes(target, transform, states, rng, max_starts=start_limit))
    grid = _refine_grid(replace(patches, max_log_distance=_MAX_LOG_DISTANCE), max_nodes)
    if not transform.is_log_scale.any():
        return grid
    if grid.truncation_error > max(grid.discretization_error / 10, 10 * _CONVERGENCE_TOLERANCE):
        return min(grid, _refine_grid(patches, max_nodes), key=lambda grid: grid.error)
    return grid


def _refine_grid(patches: Patches, max_nodes: int) -> Grid:
    """Find the bounding box of the mass on a coarse grid, and then halve the step until the integral converges."""
    d = patches.integrand.transform.size
    for half_width in _HALF_WIDTHS:
        grid = Grid.from_patches(patches, [np.arange(-half_width, half_width + 1.0)] * d, 1.0)
        threshold = grid.log_integral - 2 * NEGLIGIBLE_DROP  # twice the usual drop, as moments have heavier tails
        t = np.argwhere(grid.log_values > threshold)[:, 1:] - half_width
        low = t.min(axis=0, initial=0) - 1
        high = t.max(axis=0, initial=0) + 1
        if (np.abs([low, high]) <= half_width).all():
            break
    step = _INITIAL_STEP
    while d and step >= _MIN_STEP:
        ticks = [np.arange(start, stop + step / 2, step) for start, stop in zip(low, high, strict=True)]
        grid = Grid.from_patches(patches, ticks, step)
        needs_refinement = grid.discretization_error > max(_CONVERGENCE_TOLERANCE, grid.truncation_error)
        if not needs_refinement or grid.log_values.size * 2**d > max_nodes:
            break
        step /= 2
    return grid


def _restrict_to_support(target: LogDensityFunction, block: Interval, states: Array) -> Interval | OrderedPair:
    """Return `block` with a bound at each boundary of the support that is the same at the first three `states`.

    If each of two entries is instead the other's boundary, return them as an ordered pair.
    """
    intervals = [boundaries.tighten_bounds(target, state, block) for state in states[:3]]
    bounds = np.array([(interval.low, interval.high) for interval in intervals])
    entries = states[:3, block.columns]
    tolerance = _BOUND_TOLERANCE * np.abs(entries).max(axis=0)  # a boundary at 0 is located to the entries' precision
    is_fixed = np.isclose(bounds, bounds[0], rtol=_BOUND_TOLERANCE, atol=tolerance).all(axis=0)
    low, high = np.where(is_fixed, bounds[0], [block.low, block.high])
    if block.size == 2:
        smaller, larger = np.argsort(entries[0])
        if np.allclose(bounds[:, 1, smaller], entries[:, larger], rtol=0, atol=tolerance.max()):
            interval = replace(block, low=np.full(2, low[smaller]), high=np.full(2, high[larger]))
            return OrderedPair(block.name, block.shape, block.columns, interval, sign=larger - smaller)
    return replace(block, low=low, high=high)


def _build_patches(search: ModeSearchResult) -> Patches:
    """Return a patch for each mode and each value of the discrete variables.

    The range of each discrete entry is extended until the mass past its ends is negligible.
    """
    integrand = search.density
    modes = search.modes[:_MAX_MODES]
    columns = integrand.transform.integer_columns
    low, high, _ = integers.find_support_range(integrand.log_density_function, search.state, columns)
    while True:
        sizes = (high - low + 1).astype(int)
        values = low + np.indices(sizes.tolist()).reshape(len(columns), sizes.prod()).T
        patch_modes = modes
        if len(columns):
            starts = np.tile(modes.states, (len(values), 1))
            starts[:, columns] = np.repeat(values, len(modes), axis=0)
            patch_modes = maximize_log_density(integrand, starts, search.scale_matrix)
        log_densities = integrand.log_density_function(patch_modes.states)
        max_log_density = np.max(log_densities, where=np.isfinite(log_densities), initial=-np.inf)

        is_truncated = np.zeros(len(patch_modes), dtype=bool)
        extension = np.zeros((2, len(columns)))  # below and above each entry's range
        for i, (side, step, ends) in itertools.product(range(len(columns)), [(0, -1, low), (1, 1, high)]):
            rows = np.flatnonzero(patch_modes.states[:, columns[i]] == ends[i])
            next_states = patch_modes.states[rows]
            next_states[:, columns[i]] += step
            next_log_densities = integrand.log_density_function(next_states)
            is_truncated[rows] |= np.isfinite(next_log_densities)
            if (next_log_densities > max_log_density - 2 * NEGLIGIBLE_DROP).any():
                extension[side, i] = sizes[i]
        node_count = np.prod(sizes + extension.sum(axis=0)) * _TYPICAL_NODES_PER_AXIS**integrand.transform.size
        if not extension.any() or node_count > MAX_NODES:
            break
        low = low - extension[0]
        high = high + extension[1]

    # The principal axes run along any ridge of the density, which the grid then follows into the tails.
    directions, singular_values, _ = np.linalg.svd(patch_modes.scale_matrices)
    arrays = (
        patch_modes.states,
        integrand.transform.unconstrain(patch_modes.states),
        directions * singular_values[:, None],
    )
    states, origins, scale_matrices = (array.reshape(len(values), len(modes), *array.shape[1:]) for array in arrays)
    return Patches(integrand, states, origins, scale_matrices, is_truncated.reshape(len(values), -1).any(axis=1))
