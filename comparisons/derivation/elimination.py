"""Variable elimination: x with a known conditional is marginalized by p(z) = p(x, z) / p(x | z), at any x."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayestwin.comparisons.derivation import normal
from bayestwin.comparisons.derivation.distributions import Distribution, NormalDistribution, ScaleDistribution
from bayestwin.comparisons.derivation.families import Conditional
from bayestwin.comparisons.derivation.recognition import Recognizer
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.models.evaluation.log_density import LogDensityFunction
from bayestwin.models.evaluation.newton import split_into_chunks
from bayestwin.models.evaluation.transforms import Block, Columns, get_columns

type _Group = tuple[list[Block], Conditional | None]
"""Variables that are eliminated together, and their full conditional if it is already known."""


@dataclass(frozen=True)
class Factor:
    """One factor p(blocks | parents, data) of the posterior."""

    blocks: list[Block]
    parents: list[Block]
    conditional: Conditional
    scaling: Array | None = None  # V or κ, if it is a normal with covariance vV or Σ/κ for a parent v or Σ

    @property
    def columns(self) -> Columns:
        """The indices of the factor's entries in a state."""
        return get_columns(self.blocks)

    def split_into_chunks(self, states: Array) -> list[Columns]:
        """Return the row indices of `states` (S, Q), in chunks whose distributions fit in memory together."""
        has_common_matrix = not self.parents or (self.scaling is not None and self.scaling.ndim == 2)
        return split_into_chunks(len(states), states.shape[1] * (1 if has_common_matrix else len(self.columns)))


@dataclass(frozen=True)
class MarginalDensity:
    """The log density `target` with the variables of `factor` marginalized. Their entries in a state are ignored."""

    target: LogDensityFunction
    factor: Factor
    fallback: Array  # the factor's entries in the bulk, (n,), for the states at which its conditional has no center

    def __call__(self, states: Array) -> Array:
        """Return the log density (S,) at `states` (S, Q). It is NaN where the conditional could not be fitted."""
        log_marginal = np.empty(len(states))
        for rows in self.factor.split_into_chunks(states):
            distribution = self.factor.conditional(states[rows])
            x = np.broadcast_to(distribution.center, (len(rows), len(self.fallback)))
            log_conditional = distribution.log_density(x)
            centered_states = states[rows]
            centered_states[:, self.factor.columns] = np.where(np.isfinite(log_conditional)[:, None], x, self.fallback)
            log_joint = self.target(centered_states)
            log_conditional = np.where(np.isinf(log_conditional), np.nan, log_conditional)
            log_marginal[rows] = np.where(log_joint == -np.inf, log_joint, log_joint - log_conditional)
        return log_marginal

    def gradient(self, states: Array) -> None:
        """Return None for any `states`: a marginal has no analytic gradient."""
        return None


@dataclass(frozen=True)
class Elimination:
    """The result of eliminating variables in one order."""

    factors: list[Factor]  # in the order of elimination: each one's parents are eliminated later, or remain
    remaining_blocks: list[Block]
    marginal: LogDensityFunction  # the unnormalized log density of the variables that were not eliminated


def iter_eliminations(
    target: LogDensityFunction,
    blocks: Sequence[Block],
    retained_blocks: Sequence[Block],
    recognizer: Recognizer,
    needs_moments: bool = True,
) -> Iterator[Elimination]:
    """Eliminate as many variables as possible, in each of up to three orders.

    Parameters
    ----------
    target : callable
        The log joint density.
    blocks : sequence of Block
        The variables to eliminate.
    retained_blocks : sequence of Block
        The other variables. They can be parents, but are not listed among the remaining blocks.
    recognizer : Recognizer
    needs_moments : bool
        Whether the moments must follow exactly from the factors. A factor's parent is then eliminated only if it is a
        variance that scales the factor. Any other parent remains, for summation or quadrature.

    Yields
    ------
    Elimination
    """
    state = recognizer.bulk_states[0]
    for order in _list_elimination_orders(target, blocks, recognizer):
        elimination = Elimination([], [*blocks, *retained_blocks], target)
        for group in order:
            elimination = _eliminate_group(elimination, group, target, recognizer, needs_moments) or elimination
        eliminated_blocks = [block for factor in elimination.factors for block in factor.blocks]
        factors = [_mask_non_parents(factor, eliminated_blocks, state) for factor in elimination.factors]
        remaining_blocks = [block for block in elimination.remaining_blocks if block not in retained_blocks]
        yield Elimination(factors, remaining_blocks, _marginalize_factors(target, factors, state))


def _list_elimination_orders(
    target: LogDensityFunction, blocks: Sequence[Block], recognizer: Recognizer
) -> list[list[_Group]]:
    """Return those that differ of three orders: normal variables first, largest first, and continuous ones only."""
    normal_groups = recognizer.find_normal_groups(target, blocks)
    normal_blocks = [block for members, _ in normal_groups for block in members]
    other_blocks = [block for block in reversed(blocks) if block not in normal_blocks]
    other_blocks.sort(key=lambda block: (not block.size, -len(block.columns)))
    normal_first: list[_Group] = [*normal_groups[::-1], *(([block], None) for block in other_blocks)]
    largest_first = sorted(normal_first, key=lambda group: -len(get_columns(group[0])))
    continuous_only = [(members, conditional) for members, conditional in normal_first if members[0].size]
    orders = [normal_first, largest_first, continuous_only]
    return [order for index, order in enumerate(orders) if order not in orders[:index]]


def _mask_non_parents(factor: Factor, eliminated_blocks: list[Block], state: Array) -> Factor:
    """Return `factor`, fitted with the eliminated variables that are not its parents fixed at a typical `state` (Q,).

    Its distribution does not depend on them, but an extreme value of one would add rounding error to the fit.
    """
    columns = get_columns([block for block in eliminated_blocks if block not in factor.parents])

    def fit_conditional(states: Array) -> Distribution:
        masked_states = states.copy()
        masked_states[:, columns] = state[columns]
        return factor.conditional(masked_states)

    return replace(factor, conditional=fit_conditional)


def _marginalize_factors(target: LogDensityFunction, factors: list[Factor], state: Array) -> LogDensityFunction:
    for factor in factors:
        target = MarginalDensity(target, factor, state[factor.columns])
    return target


def _eliminate_group(
    elimination: Elimination, group: _Group, target: LogDensityFunction, recognizer: Recognizer, needs_moments: bool
) -> Elimination | None:
    """Return `elimination` extended by `group`, or None if the group cannot be eliminated next."""
    blocks, conditional = group
    states = recognizer.bulk_states
    factors = list(elimination.factors)
    child_indices = [index for index, factor in enumerate(factors) if any(block in factor.parents for block in blocks)]
    remaining_blocks = [block for block in elimination.remaining_blocks if block not in blocks]
    if child_indices or conditional is None:
        # If no factor depends on the group, it has the same conditional under the joint density, which is cheaper.
        log_density = elimination.marginal if child_indices else target
        conditional = recognizer.find_conditional(log_density, blocks, is_unconditional=not remaining_blocks)
    if conditional is None:
        return None

    distribution = conditional(states[:1])
    for index in child_indices:
        child = factors[index]
        if isinstance(distribution, ScaleDistribution) and normal.is_scale_mixture(
            child.conditional, distribution, blocks[0], states[0], recognizer.rng
        ):
            if child.parents == blocks:
                scaled_form = normal.find_scaled_form(child.conditional, distribution, blocks[0], states[:2])
                if scaled_form:
                    factors[index] = replace(child, conditional=scaled_form[0], scaling=scaled_form[1])
        elif needs_moments:
            return None

    parents = recognizer.find_parents(conditional, remaining_blocks)
    # A claim's marginal is probed in the tails, where a dependence may begin that the bulk does not show.
    is_constant = not parents and (needs_moments or isinstance(distribution, NormalDistribution))
    factors.append(Factor(blocks, parents, (lambda states: distribution) if is_constant else conditional))
    return Elimination(factors, remaining_blocks, _marginalize_factors(target, factors, states[0]))
