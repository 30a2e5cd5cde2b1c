"""Solving for a posterior: a product of factors with known families, times a grid for the variables that remain."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayestwin.comparisons.derivation import quadrature
from bayestwin.comparisons.derivation.distributions import ZERO_TOLERANCE, ScaleDistribution
from bayestwin.comparisons.derivation.elimination import Elimination, Factor, MarginalDensity, iter_eliminations
from bayestwin.comparisons.derivation.identity import TOLERANCE, DensityIdentity, generate_probes
from bayestwin.comparisons.derivation.quadrature import Grid
from bayestwin.comparisons.derivation.recognition import Recognizer
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import format_labels
from bayestwin.models.evaluation.log_density import LogDensityFunction
from bayestwin.models.evaluation.mode_search import ModeSearchResult
from bayestwin.models.evaluation.transforms import Block, StateTransform, get_columns

_MAX_TRUNCATION_ERROR = 1e-4  # an improper posterior has a larger fraction of its mass beyond any grid
_MAX_QUADRATURE_ERROR = 2e-2  # it is approached only across a boundary that is oblique to the grid
_MAX_GRID_COST = 3e7  # nodes times the squared sizes of the factors at each: a few seconds
_PROBE_DRAW_COUNT = 128  # from a solution, for confirming it

# Limits on the fraction of a moment that comes from the border of the grid
_HEAVY_TAIL_FRACTION = 1e-8  # past this, a wider grid is tried
_DIVERGENT_FRACTION = 1e-3  # past this, the moment is taken not to exist
_SAME_SIGN_FRACTION = 0.9  # of the border's contribution: with more of one sign, a divergent mean is ±∞, and not NaN


class UnsolvedError(Exception):
    """No closed form was found. The message gives the reason."""


@dataclass(frozen=True)
class Solution:
    """A normalized posterior: p(remaining blocks | data) on a grid, times each factor given its parents."""

    factors: list[Factor]  # parents first
    remaining_blocks: list[Block]
    marginal: LogDensityFunction  # the unnormalized log density of the remaining blocks
    grid: Grid | None  # None if no block remains
    bulk: Array  # typical states, (S, Q)
    log_normalizer: float
    quadrature_solution: Solution | None = None  # the same posterior, if the factors alone do not give the moments

    @property
    def typical_state(self) -> Array:
        """One state in the bulk, (Q,)."""
        return np.asarray(self.bulk[0])

    @property
    def error(self) -> float:
        """The estimated error of the quadrature or the truncated sum, or 0 if there is none."""
        grid = (self.quadrature_solution or self).grid
        return grid.error if grid else 0.0

    def log_density(self, states: Array) -> Array:
        """Return the log density (S,) at `states` (S, Q). It is NaN where rounding prevents the fit of a factor."""
        total = self.marginal(states) - self.log_normalizer if self.remaining_blocks else np.zeros(len(states))
        for factor in self.factors:
            for rows in factor.split_into_chunks(states):
                total[rows] += factor.conditional(states[rows]).log_density(states[rows][:, factor.columns])
        return total

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        """Return `size` independent states (size, Q) from `rng`, by ancestral sampling."""
        states = self.grid.sample(size, rng) if self.grid else np.tile(self.typical_state, (size, 1))
        for factor in self.factors:
            for rows in factor.split_into_chunks(states):
                states[rows[:, None], factor.columns] = factor.conditional(states[rows]).sample(len(rows), rng)
        return states

    @functools.cached_property
    def mean_and_sd(self) -> tuple[Array, Array]:
        """Each entry's mean and sd, each (Q,)."""
        if self.quadrature_solution:
            return self.quadrature_solution.mean_and_sd
        if self.grid is None:
            means, variances = _compute_conditional_moments(self.factors, self.typical_state[None].copy())
            return means[0], np.sqrt(variances[0])
        mean, sd, is_heavy_tailed = _integrate_moments(self.factors, self.grid)
        wide_grid = self.grid.extend_range() if is_heavy_tailed else None
        if wide_grid:
            mean, sd, _ = _integrate_moments(self.factors, wide_grid)
        return mean, sd


def solve(search: ModeSearchResult, rng: np.random.Generator, allow_quadrature: bool = True) -> Solution:
    """Find the closed form of a density, and confirm it by the density identity.

    Parameters
    ----------
    search : ModeSearchResult
        The mode search of the density.
    rng : numpy.random.Generator
    allow_quadrature : bool
        Whether variables that have no known family may be summed or integrated numerically.

    Returns
    -------
    Solution

    Raises
    ------
    UnsolvedError
        With the reason that the cheapest elimination order failed.
    """
    recognizer = Recognizer.from_search(search, rng)
    errors: list[UnsolvedError] = []
    for elimination in _iter_feasible_eliminations(search, recognizer, allow_quadrature):
        try:
            solution = _build_solution(elimination, recognizer, rng)
        except UnsolvedError as error:
            errors.append(error)
            continue
        counterexample = _find_counterexample(solution, search, rng)
        if counterexample is None:
            return solution
        recognizer = replace(recognizer, distant_states=np.vstack([counterexample, recognizer.distant_states]))
        message = "the form that was fitted in the bulk fails the density identity at new points"
        errors.append(UnsolvedError(f"{message}, with tolerance {TOLERANCE:g}"))
    raise errors[0]


def solve_or_none(search: ModeSearchResult, rng: np.random.Generator, allow_quadrature: bool = True) -> Solution | None:
    """Return `solve(search, rng, allow_quadrature)`, or None if it finds no closed form."""
    try:
        return solve(search, rng, allow_quadrature)
    except UnsolvedError:
        return None


def _iter_feasible_eliminations(
    search: ModeSearchResult, recognizer: Recognizer, allow_quadrature: bool
) -> Iterator[Elimination]:
    """Yield the complete eliminations, and then those whose remaining variables fit on a grid, the cheapest first."""
    target = search.density.log_density_function
    blocks = search.density.transform.blocks
    incomplete = []
    for elimination in iter_eliminations(target, blocks, [], recognizer):
        if elimination.remaining_blocks:
            incomplete.append(elimination)
        else:
            yield elimination
    if not allow_quadrature:
        raise UnsolvedError("some variables have no known family, and allow_quadrature is False")
    if all(elimination.factors for elimination in incomplete):
        incomplete.append(Elimination([], blocks, target))
    first_by_remaining = {tuple(elimination.remaining_blocks): elimination for elimination in reversed(incomplete)}
    candidates = list(first_by_remaining.values())

    state = recognizer.bulk_states[0]
    node_counts = [
        quadrature.estimate_node_count(candidate.marginal, candidate.remaining_blocks, state)
        for candidate in candidates
    ]
    if not min(node_counts) <= quadrature.MAX_NODES:
        index = int(np.argmin([len(get_columns(candidate.remaining_blocks)) for candidate in candidates]))
        raise UnsolvedError(_explain_size_limit(candidates[index].remaining_blocks, node_counts[index]))
    for index in np.argsort(node_counts, kind="stable"):
        if node_counts[index] <= quadrature.MAX_NODES:
            yield candidates[index]


def _explain_size_limit(blocks: Sequence[Block], node_count: float) -> str:
    """Return the limit of `quadrature.py` that the remaining `blocks` exceed, with their sizes."""
    transform = StateTransform(blocks)
    context = "after marginalizing the conjugate variables"
    if transform.size > quadrature.MAX_CONTINUOUS_DIMENSIONS:
        sizes = format_labels([f"{block.name}: {block.size}" for block in blocks if block.size])
        limit = quadrature.MAX_CONTINUOUS_DIMENSIONS
        return f"{transform.size} continuous dimensions remain {context} ({sizes}); the limit is {limit}"
    if len(transform.integer_columns) > quadrature.MAX_DISCRETE_DIMENSIONS:
        sizes = format_labels([f"{block.name}: {len(block.columns)}" for block in blocks if not block.size])
        limit = quadrature.MAX_DISCRETE_DIMENSIONS
        return f"{len(transform.integer_columns)} discrete dimensions remain {context} ({sizes}); the limit is {limit}"
    limit = quadrature.MAX_NODES
    return f"{_describe_integral(blocks)} needs an estimated {node_count:.2g} terms {context}; the limit is {limit:,}"


def _describe_integral(blocks: Sequence[Block]) -> str:
    """Return a phrase such as "quadrature over 'tau'"."""
    method = "quadrature" if any(block.size for block in blocks) else "summation"
    names = format_labels([f"'{block.name}'" for block in blocks])
    return f"{method} over {names}"


def _find_counterexample(solution: Solution, search: ModeSearchResult, rng: np.random.Generator) -> Array | None:
    """Return a state (Q,) at which `solution` fails the density identity, or None if it passes.

    The identity's constant must equal the solution's log normalizer. The probes include the solution's own draws.
    """
    identity = DensityIdentity(search.density.log_density_function, search.density.transform, search.scale_matrix)

    def log_density(states: Array) -> Array:
        log_densities = solution.log_density(states)
        if solution.grid or solution.quadrature_solution:
            # The grid's error already covers the states at which a factor could not be fitted, and +∞ skips them.
            log_densities = np.where(np.isnan(log_densities), np.inf, log_densities)
        return np.where(solution.grid.contains(states), log_densities, -np.inf) if solution.grid else log_densities

    probes = generate_probes(search, solution.sample(_PROBE_DRAW_COUNT, rng), rng)
    result = identity.test(log_density, probes, rng)
    excess = abs(result.constant - solution.log_normalizer) - result.tolerance
    is_normalized = (
        excess <= 0
        or excess <= identity.estimate_rounding_error(solution.log_density, solution.typical_state[None], rng)[0]
    )
    return result.worst_state if result.fault or not is_normalized else None


def _build_solution(elimination: Elimination, recognizer: Recognizer, rng: np.random.Generator) -> Solution:
    """Return the solution that `elimination` gives, after summation and quadrature over its remaining variables."""
    factors = elimination.factors[::-1]
    blocks = elimination.remaining_blocks
    marginal = elimination.marginal
    states = recognizer.bulk_states
    if not blocks:
        return Solution(factors, [], marginal, None, states, float(marginal(states[:1])[0]))

    cost_per_node = 1 + sum(len(factor.columns) ** 2 for factor in factors if factor.parents)
    max_nodes = min(quadrature.MAX_NODES, int(_MAX_GRID_COST / cost_per_node))
    grid = quadrature.integrate(marginal, blocks, np.vstack([states, recognizer.distant_states]), max_nodes, rng)
    _require_convergence(grid, blocks)
    bulk = np.vstack([states[:1], grid.choose_nodes(len(states), rng)])
    solution = Solution(factors, blocks, marginal, grid, bulk, grid.log_integral)

    # A variable may remain only because others depend on it. If its marginal has a known family, that is reported.
    may_have_family = len(blocks) == 1 and blocks[0].size and factors
    conditional = recognizer.find_conditional(marginal, blocks, is_unconditional=True) if may_have_family else None
    if conditional is None:
        return solution
    distribution = conditional(states[:1])
    first_factor = Factor(blocks, [], lambda states: distribution)
    log_normalizer = MarginalDensity(marginal, first_factor, states[0, first_factor.columns])(states[:1])[0]
    return Solution([first_factor, *factors], [], marginal, None, bulk, float(log_normalizer), solution)


def _require_convergence(grid: Grid, blocks: Sequence[Block]) -> None:
    """Raise `UnsolvedError` if the error of the `grid` over the `blocks` exceeds a tolerance."""
    failure = f"{_describe_integral(blocks)} did not converge"
    if not grid.truncation_error < _MAX_TRUNCATION_ERROR:
        if math.isfinite(grid.truncation_error):
            evidence = f"estimated truncation error {grid.truncation_error:.2g}, tolerance {_MAX_TRUNCATION_ERROR:g}"
        else:
            evidence = "the truncation error is unbounded"
        cause = "the posterior is improper, or has mass beyond the range of float64"
        raise UnsolvedError(f"{failure}: {evidence}; {cause}")
    if not grid.error < _MAX_QUADRATURE_ERROR:
        raise UnsolvedError(f"{failure}: estimated error {grid.error:.2g}, tolerance {_MAX_QUADRATURE_ERROR:g}")


def _integrate_moments(factors: Sequence[Factor], grid: Grid) -> tuple[Array, Array, bool]:
    """Return each entry's mean and sd (Q,) over `grid`, by the laws of total expectation and total variance.

    The third result is whether the grid's border contributes to any moment, which then needs a wider grid.
    """
    has_mass = grid.weights > 0
    weights = grid.weights[has_mass][:, None]
    is_border = grid.is_border[has_mass]
    means, variances = _compute_conditional_moments(factors, grid.nodes[has_mass])
    mean = (weights * means).sum(axis=0)

    # Each node's term in E[x − x₀], in about E|x − x₀|, and in Var[x], for a typical value x₀
    signed_terms = weights * (means - means[weights.argmax()])
    absolute_terms = np.abs(signed_terms) + weights * np.sqrt(np.nan_to_num(variances, posinf=0))
    variance_terms = weights * (variances + (means - mean) ** 2)
    mean_border_fraction = absolute_terms[is_border].sum(axis=0) / absolute_terms.sum(axis=0) / grid.step
    variance_border_fraction = variance_terms[is_border].sum(axis=0) / variance_terms.sum(axis=0) / grid.step

    border_sum = signed_terms[is_border].sum(axis=0)
    has_same_sign = np.abs(border_sum) > _SAME_SIGN_FRACTION * np.abs(signed_terms[is_border]).sum(axis=0)
    divergent_mean = np.where(has_same_sign, np.inf * border_sum, np.nan)
    divergent_mean[np.abs(border_sum) < _DIVERGENT_FRACTION * absolute_terms[is_border].sum(axis=0)] = np.nan
    sd = np.sqrt(variance_terms.sum(axis=0))
    mean_diverges = mean_border_fraction > _DIVERGENT_FRACTION
    sd_diverges = mean_diverges | (variance_border_fraction > _DIVERGENT_FRACTION) | np.isnan(sd)
    is_heavy_tailed = bool((np.fmax(mean_border_fraction, variance_border_fraction) > _HEAVY_TAIL_FRACTION).any())
    return np.where(mean_diverges, divergent_mean, mean), np.where(sd_diverges, np.inf, sd), is_heavy_tailed


def _compute_conditional_moments(factors: Sequence[Factor], states: Array) -> tuple[Array, Array]:
    """Return the means and variances (S, Q) given the remaining variables in `states` (S, Q), which is overwritten.

    A variance that scales a normal is set to its expectation, which gives that normal's marginal moments.
    """
    means = states.copy()
    variances = np.zeros_like(states)
    student_dofs = np.full(states.shape, np.inf)  # of the marginal of a normal that the entry scales
    for factor in factors:
        for rows in factor.split_into_chunks(states):
            distribution = factor.conditional(states[rows])
            index = (rows[:, None], factor.columns)
            mean, variance = distribution.compute_moments()
            parent_dofs = student_dofs[rows][:, get_columns(factor.parents)]
            dof = parent_dofs.min(axis=1, initial=np.inf)[:, None] - ZERO_TOLERANCE
            means[index] = np.where(dof > 1, mean, np.nan)
            variances[index] = np.where(dof > 2, variance, np.inf)
            states[index] = distribution.center
            if isinstance(distribution, ScaleDistribution):
                value = distribution.from_variance(distribution.expected_variance)
                states[index] = np.where(np.isnan(value), distribution.center, value)
                student_dofs[index] = distribution.student_dof.min(axis=1, keepdims=True)
    return means, variances
