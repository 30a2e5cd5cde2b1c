"""Recognizing the family of a full conditional: fit each candidate, and test it by the density identity."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from bayestwin.comparisons.derivation import families, normal
from bayestwin.comparisons.derivation.distributions import Categorical, Distribution, NormalDistribution
from bayestwin.comparisons.derivation.families import Conditional
from bayestwin.comparisons.derivation.identity import MAX_TOLERANCE, TOLERANCE, DensityIdentity, Fault
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.models.evaluation.log_density import LogDensityFunction
from bayestwin.models.evaluation.mode_search import ModeSearchResult
from bayestwin.models.evaluation.transforms import Block, Interval, StateTransform, get_columns

_STATE_COUNT = 8  # in the bulk; a family is tested at two, and all are used to find its parents
_DRAW_COUNT = 12
_SCALE_FACTORS = (1, 3, 10, 100)  # of the draws about their center: a similar family differs only in the tails
_FAMILY_TOLERANCE = 1e-9  # in log density: a family must match to within rounding error
_MAX_DEPTH = 1e4  # the drop in log density down to which it must match: 140 sds of a normal
_MAX_LOG_DISTANCE = 8.0  # in a log coordinate: further out, a parameter's rounding error exceeds the tolerance
_MIN_CORRELATION = 1e-9


@dataclass(frozen=True)
class Recognizer:
    """The states at which candidate families are fitted and tested."""

    bulk_states: Array  # (S, Q)
    distant_states: Array  # the modes, and states far from any mode, (S′, Q)
    rng: np.random.Generator

    @classmethod
    def from_search(cls, search: ModeSearchResult, rng: np.random.Generator) -> Recognizer:
        """Return a recognizer with states from the mode `search`, which keeps `rng` for its own draws."""
        stride = len(search.visited_states) // _STATE_COUNT + 1
        distant_states = np.vstack([search.modes.states, search.visited_states[::stride]])
        return cls(search.sample_bulk(_STATE_COUNT, rng), distant_states, rng)

    def find_conditional(
        self, target: LogDensityFunction, blocks: Sequence[Block], is_unconditional: bool = False
    ) -> Conditional | None:
        """Find the family of a full conditional.

        Parameters
        ----------
        target : callable
            The log joint density.
        blocks : sequence of Block
            One variable, or several that may be jointly normal.
        is_unconditional : bool
            Whether `target` depends on no other variable, so that a test at one state is enough.

        Returns
        -------
        Conditional or None
            The first candidate that satisfies the density identity, if any does.
        """
        for candidate in self._iter_candidates(target, blocks):
            if self._test_conditional(target, blocks, candidate, is_unconditional):
                return candidate
        return None

    def find_normal_groups(
        self, target: LogDensityFunction, blocks: Sequence[Block]
    ) -> list[tuple[list[Block], Conditional]]:
        """Return the groups of `blocks` that are jointly normal under `target`, each with its conditional.

        Variables in different groups are conditionally independent.
        """
        # A variable with a wide uniform prior can be normal. One with a bound at 0 seldom is, and is only tried alone.
        candidates = [block for block in blocks if isinstance(block, Interval) and not (block.low == 0).any()]
        if not candidates:
            return []
        group: list[Block] = list(candidates)
        conditional = self._fit_normal(target, group)
        if not self._test_conditional(target, group, conditional):
            if len(candidates) == 1:
                return []
            group = []
            for block in sorted(candidates, key=lambda block: -block.size):
                extended_conditional = self._fit_normal(target, [*group, block])
                if self._test_conditional(target, [*group, block], extended_conditional):
                    group.append(block)
                    conditional = extended_conditional
            if not group:
                return []
        parts = _split_uncorrelated(group, conditional(self.bulk_states[:1])) if len(group) > 1 else [group]
        parts = [sorted(part, key=lambda block: block.columns[0]) for part in parts]
        return [(part, conditional if part == group else self._fit_normal(target, part)) for part in parts]

    def find_parents(self, conditional: Conditional, candidates: Sequence[Block]) -> list[Block]:
        """Return those of the `candidates` whose value changes the distribution that `conditional` gives."""
        if not candidates:
            return []
        reference = conditional(self.bulk_states[:1])
        points = np.vstack([reference.center, reference.sample(2, self.rng)])
        parents = []
        for block in candidates:
            values = self.bulk_states[:, block.columns]
            was_never_varied = (values == values[0]).all()
            furthest_rows = np.argsort(-np.abs(values - values[0]).sum(axis=1))[: 1 if block.size else 3]
            states = np.tile(self.bulk_states[0], (len(furthest_rows), 1))
            states[:, block.columns] = values[furthest_rows]
            perturbed = conditional(states)
            for point in points:
                changes = perturbed.log_density(np.tile(point, (len(states), 1))) - reference.log_density(point[None])
                if was_never_varied or not (np.abs(changes) < TOLERANCE).all():
                    parents.append(block)
                    break
        return parents

    def _iter_candidates(self, target: LogDensityFunction, blocks: Sequence[Block]) -> Iterator[Conditional]:
        """Yield the conditionals to test. The normal comes first, unless the variable is bounded."""
        first = blocks[0]
        others = families.iter_candidates(target, first, self.bulk_states[0]) if len(blocks) == 1 else ()
        if not all(isinstance(block, Interval) for block in blocks):
            yield from others
        elif isinstance(first, Interval) and first.is_bounded:
            yield from others
            yield self._fit_normal(target, blocks)
        else:
            yield self._fit_normal(target, blocks)
            yield from others

    def _fit_normal(self, target: LogDensityFunction, blocks: Sequence[Block]) -> Conditional:
        sd = self.bulk_states.std(axis=0)
        return normal.fit_conditional(target, blocks, self.bulk_states[0], np.where(sd > 0, sd, 1))

    def _test_conditional(
        self,
        target: LogDensityFunction,
        blocks: Sequence[Block],
        conditional: Conditional,
        is_unconditional: bool = False,
    ) -> bool:
        """Return whether `conditional` satisfies the density identity, at values that it was not fitted to."""
        transform = StateTransform(blocks)
        for state in self.bulk_states[: 1 if is_unconditional else 2]:
            distribution = conditional(state[None])
            if not np.isfinite(distribution.log_density(distribution.center)).all():
                return False
            if not self._test_at_state(target, transform, distribution, state):
                return False
        return True

    def _test_at_state(
        self, target: LogDensityFunction, transform: StateTransform, distribution: Distribution, state: Array
    ) -> bool:
        """Return whether `distribution` is proportional to `target`, with the other variables at `state` (Q,)."""
        columns = get_columns(transform.blocks)
        draw_count = _DRAW_COUNT if len(distribution.center[0]) > 1 else _DRAW_COUNT // 2

        def log_density(states: Array) -> Array:
            return distribution.log_density(states[:, columns])

        draws = np.tile(state, (1 + draw_count, 1))
        draws[:, columns] = np.vstack([distribution.center, distribution.sample(draw_count, self.rng)])
        draws = draws[~transform.is_on_boundary(draws)]
        if not len(draws) or not np.ptp(target(draws) - log_density(draws)) < MAX_TOLERANCE:
            return False

        u = transform.unconstrain(draws)
        distant_states = np.tile(state, (len(self.distant_states), 1))
        distant_states[:, columns] = self.distant_states[:, columns]
        states = np.vstack([draws[:1], self._extend_into_tails(transform, distribution, draws, u), distant_states])
        log_distances = np.abs(transform.unconstrain(states) - u[0]) * transform.is_log_scale
        states = states[~transform.is_on_boundary(states) & ~(log_distances > _MAX_LOG_DISTANCE).any(axis=1)]
        if isinstance(distribution, NormalDistribution) and not transform.is_log_scale.any():
            scale_matrix = distribution.scale_matrix[0]
        else:
            scale_matrix = np.diag(u.std(axis=0))
        identity = DensityIdentity(target, transform, np.nan_to_num(scale_matrix), _FAMILY_TOLERANCE, _MAX_DEPTH)
        return identity.test(log_density, states, self.rng).fault in {None, Fault.TOO_FEW_STATES}

    def _extend_into_tails(
        self, transform: StateTransform, distribution: Distribution, draws: Array, u: Array
    ) -> Array:
        """Return the `draws` (S, Q), whose unconstrained coordinates are `u`, and states far outside their range."""
        if isinstance(distribution, Categorical):
            states = np.repeat(draws, 2, axis=0)
            is_redrawn = self.rng.random(states[:, transform.integer_columns].shape) < self.rng.random((len(states), 1))
            uniform_draws = self.rng.choice(distribution.categories, is_redrawn.shape)
            states[:, transform.integer_columns] = np.where(is_redrawn, uniform_draws, distribution.center)
            return np.vstack([draws, states])
        u = u[np.isfinite(u).all(axis=1)]
        steps = [factor * (u[1:] - u[0]) for factor in _SCALE_FACTORS]
        if not isinstance(distribution, NormalDistribution):  # by factors of e, however narrow the bulk is
            steps.append(self.rng.standard_normal(u.shape) * transform.is_log_scale)
        return transform.constrain(draws[0], u[0] + np.vstack(steps))[0]


def _split_uncorrelated(group: list[Block], distribution: Distribution) -> list[list[Block]]:
    """Split `group` into the connected components of the correlation graph of its normal `distribution`."""
    assert isinstance(distribution, NormalDistribution)
    scale_matrix = distribution.scale_matrix[0]
    normalized = scale_matrix / np.linalg.norm(scale_matrix, axis=1, keepdims=True)
    is_correlated = np.abs(normalized @ normalized.T) > _MIN_CORRELATION
    membership = np.repeat(np.eye(len(group)), [block.size for block in group], axis=0)
    count, labels = connected_components(membership.T @ is_correlated @ membership)
    return [[block for block, label in zip(group, labels, strict=True) if label == k] for k in range(count)]
