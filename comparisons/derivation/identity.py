"""The density identity: log p(θ, data) − log q(θ) is constant if and only if q is the posterior.

It needs no Monte Carlo, so it detects errors far too small for draws to show. It is tested at *probes*: states in the
bulk, in the tails, and on both sides of every bound. The *log ratio* at a state is the left side above, and the
state's *depth* is the drop in log density from the mode to it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from bayestwin.comparisons.derivation import boundaries
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.models.evaluation import integers
from bayestwin.models.evaluation.mode_search import NEGLIGIBLE_DROP, ModeSearchResult
from bayestwin.models.evaluation.newton import split_into_chunks
from bayestwin.models.evaluation.transforms import Columns, Interval, StateTransform, get_columns

type LogDensity = Callable[[Array], Array]
"""A function from states (S, Q) to log densities (S,)."""

# Tolerances, in log density
TOLERANCE = 1e-6  # in the bulk: far above ordinary rounding error, and far below any real mistake
MAX_TOLERANCE = 1e-2  # with more rounding error than this, a match is inconclusive
_STRAY_MASS_DEPTH = 16.0  # a fraction e⁻¹⁶ = 1e-7 of the mass moves the constant by well under the tolerance
_DEPTH_PER_TOLERANCE = 10.0  # each such depth adds one tolerance, as errors in parameters grow in the tails
_MAX_DEPTH = 100.0  # past this, plus two for each dimension, many implementations of a density underflow
_ANCHOR_COUNT = 15  # the states of smallest depth, whose median log ratio is the constant
_MIN_STATES = 12

# Estimating rounding error
_NOISE_STEP = 1e-3  # in sds: so short that the third differences of a smooth function vanish
_NOISE_POINT_COUNT = 7
_PERTURBATIONS = np.array([1e-12, 1e-12, 1e-12, 1e-15, -1e-15])
"""Relative steps that change a density measurably but linearly; then smaller ones, for a state next to a boundary."""
_SAFETY_FACTOR = 16  # on the estimated rounding error
_PROBABILITY_ERROR = _SAFETY_FACTOR * np.finfo(float).eps  # absolute, in a probability that was computed as 1 − p
_MIN_COMPLEMENT = np.finfo(float).epsneg / 2  # a smaller positive probability was not computed as 1 − p

# Probes
BULK_SIZE = 32  # the number of probes in the bulk
_MAX_PROBE_ENTRIES = 2_000_000  # over all probes of one type; past this, a random subset of the coordinates is probed
_TAIL_STEPS = np.array([-8, -5, -2.5, 2.5, 5, 8])  # in sds of one coordinate, with the others at their conditional mean
_FAR_STEPS = np.array([-1e4, -300, -30, 30, 300, 1e4])  # the same, for heavy tails and distant bounds
_LOG_STEPS = np.array([-30, -12, -4, 4, 12, 30])  # towards a bound, in a log or in log odds
_STEPS_PAST_BOUND = np.array([1e-6, 0.1, 1])  # in units of the distance from the mode to the bound
_MAX_BOUNDARY_SEARCHES = 24


class Fault(Enum):
    """The reason that the density identity fails."""

    NOT_CONSTANT = auto()  # the log ratio varies
    SUPPORT_TOO_WIDE = auto()  # the claim is positive where the model is zero
    SUPPORT_TOO_NARROW = auto()  # the claim is zero where the model is positive
    TOO_FEW_STATES = auto()  # too few distinct probes have positive density under both


@dataclass(frozen=True)
class IdentityResult:
    """The outcome of one test of the density identity."""

    fault: Fault | None  # None if the identity holds
    worst_state: Array  # the state that shows the fault, (Q,)
    compared_states: Array  # those at which both densities are positive and not too deep, (S, Q)
    log_ratios: Array  # model minus claim at those states, (S,)
    constant: float = np.nan  # the log ratio near the mode
    tolerance: float = np.nan  # in the bulk, including rounding error


@dataclass(frozen=True)
class DensityIdentity:
    """The density identity for one model, against which any number of claims can be tested."""

    target: LogDensity  # the model's unnormalized log density
    transform: StateTransform  # to the unconstrained coordinates of the variables that are compared
    scale_matrix: Array  # of the posterior in those coordinates, (d, d)
    min_tolerance: float = TOLERANCE
    max_depth: float = _MAX_DEPTH

    def test(self, claimed: LogDensity, states: Array, rng: np.random.Generator) -> IdentityResult:
        """Test whether a claimed log density differs from the model's by a constant.

        Parameters
        ----------
        claimed : callable
            The claim's log density. NaN counts as zero density, and a state with +∞ is skipped.
        states : array (S, Q)
            The probes. The first is at or near the mode, and the first dozen are in the bulk.
        rng : numpy.random.Generator
            For the estimate of rounding error.

        Returns
        -------
        IdentityResult
        """
        log_p = self.target(states)
        log_q = claimed(states)
        is_usable = (log_p < np.inf) & ~(log_q == np.inf)
        states = states[is_usable]
        log_p = log_p[is_usable]
        log_q = np.where(np.isnan(log_q), -np.inf, log_q)[is_usable]
        in_both_supports = np.isfinite(log_p) & np.isfinite(log_q)
        log_ratios = log_p - log_q
        if not in_both_supports.any():
            return IdentityResult(Fault.SUPPORT_TOO_NARROW, states[0], states[:0], log_ratios[:0])

        # Depths are in unconstrained coordinates, where a pole of the density at a bound is not mistaken for mass.
        log_jacobians = self.transform.log_jacobian(states)
        log_p_at_mode = log_p[:1].sum() + np.nan_to_num(log_jacobians[:1] - log_jacobians)
        depths = log_p_at_mode - log_p
        by_depth = np.argsort(np.abs(depths[in_both_supports]), kind="stable")
        anchors = np.flatnonzero(in_both_supports)[by_depth[:_ANCHOR_COUNT]]
        # A discrete value that is rarer than this window may have an inaccurate probability.
        window = NEGLIGIBLE_DROP if self.transform.size else _STRAY_MASS_DEPTH
        constant = float(np.median(log_ratios[anchors[np.abs(depths[anchors]) <= np.abs(depths[anchors[0]]) + window]]))
        min_depths = np.minimum(depths, log_p_at_mode - log_q - constant)  # of the model's and the claim's
        is_compared = in_both_supports & (min_depths < self.max_depth + 2 * self.transform.size)

        def report(fault: Fault | None, index: int, tolerance: float = np.nan) -> IdentityResult:
            return IdentityResult(
                fault, states[index], states[is_compared], log_ratios[is_compared], constant, tolerance
            )

        # A claim may have mass outside the model's support if that leaves the constant unchanged. It may be zero only
        # where the model's mass is negligible, or where a probability computed as 1 − p has rounded to 0.
        depth_limits = np.where(np.isfinite(log_q), _STRAY_MASS_DEPTH, NEGLIGIBLE_DROP)
        depth_limits += max(self.transform.size - 1, 0)
        support_differs = ~in_both_supports & (min_depths - _compute_log_distances(states) < depth_limits)
        zeros = np.flatnonzero(support_differs & np.isfinite(log_p))
        support_differs[zeros] = np.isfinite(self._bound_complement_errors(claimed, states[zeros], states[0]))

        errors = np.where(is_compared, np.abs(log_ratios - constant), 0)
        base_tolerances = self.min_tolerance * (1 + np.where(is_compared, np.abs(depths), 0) / _DEPTH_PER_TOLERANCE)
        outliers = np.argsort(-errors / base_tolerances)[: np.sum(errors > base_tolerances)]
        constant_error = 0.0
        if len(outliers):
            constant_error = float(np.median(self.estimate_rounding_error(claimed, states[anchors], rng)))
        for batch in (outliers[:_ANCHOR_COUNT], outliers[_ANCHOR_COUNT:]):  # a wrong claim usually fails in the first
            if not len(batch):
                continue
            rounding_errors = self.estimate_rounding_error(claimed, states[batch], rng)
            tolerances = base_tolerances[batch] + constant_error + rounding_errors
            tolerances += self._bound_complement_errors(claimed, states[batch], states[0])
            failures = batch[errors[batch] > tolerances]
            if len(failures) and not support_differs.any():
                return report(Fault.NOT_CONSTANT, failures[0])
        if support_differs.any():
            worst = int(np.where(support_differs, min_depths, np.inf).argmin())
            return report(Fault.SUPPORT_TOO_WIDE if np.isfinite(log_q[worst]) else Fault.SUPPORT_TOO_NARROW, worst)
        distinct_count = len(set(map(bytes, states[is_compared][: 4 * _MIN_STATES])))
        has_too_few = self.transform.size and distinct_count < _MIN_STATES
        return report(Fault.TOO_FEW_STATES if has_too_few else None, 0, self.min_tolerance + constant_error)

    def estimate_rounding_error(self, claimed: LogDensity, states: Array, rng: np.random.Generator) -> Array:
        """Return a bound (S,) on the rounding error of the log ratio of the model to `claimed`, at `states` (S, Q).

        It covers the noise of evaluating the densities, and the rounding of the states themselves. Both are measured
        along directions drawn from `rng`.
        """
        noise = self._measure_noise(claimed, states, rng)
        input_error = np.finfo(float).eps * self._measure_sensitivity(states, rng)
        return np.asarray(_SAFETY_FACTOR * np.nan_to_num([noise, input_error], posinf=0).sum(axis=0))

    def _measure_noise(self, claimed: LogDensity, states: Array, rng: np.random.Generator) -> Array:
        """Return the computational noise (S,), by third differences along a short line (Moré and Wild, 2011)."""
        transform = self.transform
        state_count = len(states)
        offsets = np.arange(_NOISE_POINT_COUNT)
        directions = rng.standard_normal((state_count, transform.size))
        steps = _NOISE_STEP * directions @ self.scale_matrix.T / np.sqrt(max(transform.size, 1))
        u = transform.unconstrain(states)[:, None] + offsets[:, None] * steps[:, None]
        repeated = np.repeat(states, len(offsets), axis=0)
        lines, _ = transform.constrain(repeated, u.reshape(len(repeated), transform.size))
        # A very large count is moved as a continuous variable is.
        discrete = transform.integer_columns
        integer_steps = np.trunc(_NOISE_STEP * np.sqrt(np.abs(states[:, discrete])))
        lines[:, discrete] += (offsets[:, None] * integer_steps[:, None]).reshape(len(lines), len(discrete))

        log_p = self.target(lines).reshape(state_count, len(offsets))
        log_q = claimed(lines).reshape(state_count, len(offsets))
        ratio_noise = np.abs(np.diff(log_p - log_q, 3, axis=1)).max(axis=1)
        model_noise = np.median(np.abs(np.diff(log_p, 3, axis=1)), axis=1)  # in the ratio, equal errors may cancel
        noise = np.fmax(ratio_noise, np.where(np.isfinite(model_noise), model_noise, 0))
        return np.asarray(noise / np.sqrt(20))  # 20 = 1² + 3² + 3² + 1²

    def _measure_sensitivity(self, states: Array, rng: np.random.Generator) -> Array:
        """Return (S,): the model's |log p|, plus its change per unit of relative change in `states` (S, Q)."""
        columns = get_columns([block for block in self.transform.blocks if isinstance(block, Interval)])
        signs = rng.choice([-1, 1], (len(states), 3, len(columns)))[:, [0, 1, 2, 0, 0]]
        perturbed = np.repeat(states[:, None], 1 + len(_PERTURBATIONS), axis=1)
        perturbed[:, 1:, columns] *= 1 + _PERTURBATIONS[:, None] * signs
        log_p = self.target(perturbed.reshape(-1, states.shape[1])).reshape(len(states), -1)
        derivatives = np.nan_to_num(np.abs((log_p[:, 1:] - log_p[:, :1]) / _PERTURBATIONS), posinf=0)
        return np.asarray(derivatives.max(axis=1) + np.abs(log_p[:, 0]))

    def _bound_complement_errors(self, claimed: LogDensity, states: Array, mode: Array) -> Array:
        """Return (S,): the error in the claimed log density at `states` (S, Q) that computing 1 − p can explain.

        A rare value's probability, as 1 − p, has an absolute error of about 1e-16, and may round to 0. Each discrete
        entry's probability is measured against that of its value at the `mode` (Q,). The bound is infinite where
        both sides are under that error, and 0 where the claim is too small to have been computed as 1 − p.
        """
        columns = self.transform.integer_columns
        rows, entries = np.nonzero(states[:, columns] != mode[columns])
        bounds = np.zeros(len(states))
        for chunk in split_into_chunks(len(rows), len(mode)):
            adjacent_states = np.tile(mode, (len(chunk), 1))
            changed = columns[entries[chunk]]
            adjacent_states[np.arange(len(chunk)), changed] = states[rows[chunk], changed]
            model_ratios = np.exp(self.target(adjacent_states) - self.target(mode[None]))
            claimed_ratios = np.exp(claimed(adjacent_states) - claimed(mode[None]))
            relative_errors = np.minimum(_PROBABILITY_ERROR / np.maximum(model_ratios, claimed_ratios), 1)
            may_be_complement = (claimed_ratios >= _MIN_COMPLEMENT) | ((claimed_ratios == 0) & (model_ratios > 0))
            np.add.at(bounds, rows[chunk], np.where(may_be_complement, -np.log1p(-relative_errors), 0))
        return bounds


def _compute_log_distances(states: Array) -> Array:
    """Return the log (S,) of each state's distance from the first, in interquartile ranges of the bulk.

    The mass of a tail is about its density times that distance.
    """
    iqr = np.subtract(*np.quantile(states[:_MIN_STATES], [0.75, 0.25], axis=0))
    distances = np.abs(states - states[0])[:, iqr > 0] / iqr[iqr > 0]
    return np.asarray(np.log(distances.max(axis=1, initial=1)))


def generate_probes(search: ModeSearchResult, extra_states: Array, rng: np.random.Generator) -> Array:
    """Generate the states at which to test the density identity.

    Parameters
    ----------
    search : ModeSearchResult
        The mode search of the model's density.
    extra_states : array (S′, Q)
        These are probed too, and so is any boundary of the support between them and the bulk.
    rng : numpy.random.Generator

    Returns
    -------
    array (S, Q)
        The main mode first, then the bulk, then all others. None lies exactly on a declared bound.
    """
    transform = search.density.transform
    z = rng.standard_normal((BULK_SIZE // 2, transform.size))
    overdispersed = search.shift_mode(z @ (2 * search.scale_matrix.T))
    bulk = search.sample_bulk(BULK_SIZE, rng)
    states = np.vstack(
        [search.state[None], bulk, overdispersed, search.modes.states[1:], search.visited_states, extra_states]
    )
    states = np.vstack([states, *_probe_tails(search, rng), _probe_integers(search, rng)])
    states = np.vstack([states, *_probe_undeclared_bounds(search, states, rng), *_probe_declared_bounds(search, rng)])
    return np.asarray(states[~transform.is_on_boundary(states)])


def _subsample_indices(count: int, entries_per_index: int, rng: np.random.Generator) -> Columns:
    """Return a sorted random subset of range(`count`), small enough for its probes to fit in memory."""
    return np.sort(rng.permutation(count)[: max(_MAX_PROBE_ENTRIES // entries_per_index, 1)])


def _probe_tails(search: ModeSearchResult, rng: np.random.Generator) -> list[Array]:
    """Return states in both tails of each continuous coordinate."""
    transform = search.density.transform
    scale_matrix = search.scale_matrix
    indices = _subsample_indices(transform.size, len(_TAIL_STEPS) * len(search.state), rng)
    sds = np.linalg.norm(scale_matrix[indices], axis=1)
    covariance_directions = scale_matrix[indices] @ scale_matrix.T / sds[:, None]
    log_directions = np.eye(transform.size)[indices[transform.is_log_scale[indices]]]
    rays = [
        (covariance_directions, _TAIL_STEPS),
        (rng.permutation(covariance_directions)[:BULK_SIZE], _FAR_STEPS),
        (log_directions, _LOG_STEPS),
    ]
    return [search.shift_mode(np.kron(directions, steps[:, None])) for directions, steps in rays if len(directions)]


def _probe_integers(search: ModeSearchResult, rng: np.random.Generator) -> Array:
    """Return states that differ from the mode in one discrete entry."""
    columns = search.density.transform.integer_columns
    steps = integers.create_offsets(len(columns))
    indices = _subsample_indices(len(columns), len(steps) * len(search.state), rng)
    return integers.create_neighbours(search.state, columns[indices], steps)


def _probe_undeclared_bounds(search: ModeSearchResult, states: Array, rng: np.random.Generator) -> list[Array]:
    """Return states on both sides of the boundaries between the bulk and those `states` that have zero density.

    They are one bracket's length from the boundary, to allow for the rounding of its position.
    """
    target = search.density.log_density_function
    transform = search.density.transform
    if not transform.size:
        return []
    interior_state = states[1]
    states = states[~transform.is_on_boundary(states)]
    states[:, transform.integer_columns] = interior_state[transform.integer_columns]
    outside = states[target(states) == -np.inf]
    distances = np.abs(outside - interior_state).max(axis=1, initial=0)
    nearest_rows = np.argsort(distances)[: _MAX_BOUNDARY_SEARCHES // 2]
    random_rows = rng.permutation(len(outside))[: _MAX_BOUNDARY_SEARCHES // 2]
    outside = outside[np.union1d(nearest_rows, random_rows)]
    inside = np.broadcast_to(interior_state, outside.shape)
    inside, outside = boundaries.find_boundary(target, inside, outside, iteration_count=5)
    return [2 * inside - outside, 2 * outside - inside]


def _probe_declared_bounds(search: ModeSearchResult, rng: np.random.Generator) -> list[Array]:
    """Return copies of the mode with one entry moved past a bound that the model declares."""
    mode = search.state
    probes = []
    for block in search.density.transform.blocks:
        if isinstance(block, Interval):
            for bound in (block.low, block.high):
                entries = rng.permutation(np.flatnonzero(np.isfinite(bound)))[:BULK_SIZE]
                columns = block.columns[entries]
                offsets = (bound[entries] - mode[columns])[:, None] * _STEPS_PAST_BOUND
                states = np.tile(mode, (len(entries), len(_STEPS_PAST_BOUND), 1))
                states[np.arange(len(entries)), :, columns] = bound[entries, None] + offsets
                probes.append(states.reshape(-1, len(mode)))
    return probes
