"""The multi-start search for one model's highest modes. EM alone finds only the mode nearest to its start.

`find_modes` works on subsamples, in four phases:

1. Short runs from all starts, and long runs from the best of them (Biernacki, Celeux and Govaert, 2003).
2. Split-and-merge moves from the best fit (Ueda et al., 2000).
3. If few starts approached the best fit, restarts under a weak prior.
4. For a large table, short runs of the best fits on a larger subsample.
"""

import contextlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayestwin.analytic.clustering import em
from bayestwin.analytic.clustering.covariance import CovarianceCodes
from bayestwin.analytic.clustering.data_summary import NoMaximumError
from bayestwin.analytic.clustering.em import EMProblem, PruningRule
from bayestwin.analytic.clustering.expectation import Data, compute_totals, estimate_row_cost, run_e_step
from bayestwin.analytic.clustering.initialization import WIDE_TABLE_COLUMNS, Initializer
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.numerics.arrays import Array, Index, Mask
from bayestwin.analytic.numerics.moments import Moments

_INITIAL_SWEEPS = 3  # of the M step, where a start is first projected onto its constraint
_TIE_DIGITS = 8  # objectives that agree to this many digits rank in their starts' order, so rounding does not decide


class SearchBudget(NamedTuple):
    """How much work `find_modes` does."""

    start_count: int
    move_count: int  # in each round of split-and-merge moves
    max_restarts: int
    prescreen: bool  # whether to drop poor starts before any EM step


@dataclass(frozen=True)
class FitBatch:
    """S fitted mixtures, each with its own covariance type."""

    mixture: Mixture  # (S,)
    covariance_codes: CovarianceCodes  # (S,)
    objectives: Array  # the log-likelihood, plus the log prior if there is one, (S,)
    is_valid: Mask  # whether no component is degenerate, (S,)
    converged: Mask  # (S,)

    def __len__(self) -> int:
        return len(self.covariance_codes)

    def __getitem__(self, index: Index) -> FitBatch:
        return FitBatch(*(field[index] for field in vars(self).values()))

    def __add__(self, other: FitBatch) -> FitBatch:
        return FitBatch(
            self.mixture.concatenate(other.mixture),
            np.concatenate([self.covariance_codes, other.covariance_codes]),
            np.concatenate([self.objectives, other.objectives]),
            np.concatenate([self.is_valid, other.is_valid]),
            np.concatenate([self.converged, other.converged]),
        )


def plan_search(problem: EMProblem, n_init: int | None = None, effort: float = 1.0) -> SearchBudget:
    """Return the budget of a search. Raise `NoMaximumError` if there are too few rows for any start to succeed.

    Parameters
    ----------
    problem : EMProblem
    n_init : int or None
        The user's number of starts, which disables prescreening, moves and restarts. None chooses it by cost.
    effort : float
        The fraction of a full search's starts. Only a full search restarts.

    Returns
    -------
    SearchBudget
    """
    problem.require_enough_rows()
    if n_init is not None:
        return SearchBudget(n_init, move_count=0, max_restarts=0, prescreen=False)
    config = problem.config
    start_count = count_affordable_starts(problem, problem.covariance_type.correlated, effort)
    prescreen = start_count < config.prescreen_below_starts and len(problem.summary.mean) >= WIDE_TABLE_COLUMNS
    has_labels = len(problem.summary.label_counts) > 1  # a move would separate labelled rows from their component
    can_move = not prescreen and not has_labels and problem.n_components > 1
    move_count = int(config.moves_per_start * start_count) if can_move else 0
    max_restarts = config.max_restarts if effort == 1 and start_count > 1 else 0
    return SearchBudget(start_count, move_count, max_restarts, prescreen)


def count_affordable_starts(problem: EMProblem, correlated: bool, effort: float) -> int:
    """Return the number of starts that `effort` pays for: 1 for a single Gaussian, or if every row has a label."""
    if (problem.n_components == 1 and problem.box is None) or not problem.summary.label_counts[0]:
        return 1
    config = problem.config
    x = problem.summary.subsamples[0].x
    work = (
        problem.n_components
        * estimate_row_cost(x.shape[1], correlated)
        * (len(x) + config.m_step_rows + np.isnan(x).sum())
    )
    return int(max(effort * min(config.start_budget / work, config.max_starts), config.min_starts))


def find_modes(
    problem: EMProblem,
    starts: Mixture,
    budget: SearchBudget,
    initializer: Initializer,
    previous_fit: Mixture | None = None,
) -> Mixture:
    """Return the distinct modes that EM reaches on the subsamples, best first.

    Parameters
    ----------
    problem : EMProblem
    starts : Mixture, (S,)
    budget : SearchBudget
    initializer : Initializer
        Supplies the starts of the moves and the restarts.
    previous_fit : Mixture or None
        The model's best fit so far, which competes with the `starts`.

    Returns
    -------
    Mixture, (M,)

    Raises
    ------
    NoMaximumError
        If every run collapses.
    """
    config = problem.config
    candidates = starts if previous_fit is None else previous_fit[None].concatenate(starts)
    if budget.prescreen:
        candidates = _drop_poor_starts(problem, candidates)
    best, short_run_objectives = _run_tournament(problem, candidates)
    best = _run_moves(problem, best, budget, initializer)

    is_hit = short_run_objectives > best.objectives[0] - config.hit_tol * problem.summary.total_weight
    if is_hit.mean() < config.min_hit_fraction:
        best = _run_restarts(problem, best, budget, initializer)
    if problem.summary.exact:
        return best.mixture

    best = best[: config.min_finalists]
    for subsample in problem.summary.sorted_subsamples[1:]:
        with contextlib.suppress(NoMaximumError):
            fits = run_batch(problem, subsample, best.mixture, best.covariance_codes, config.short_run_steps)
            best = _rank_fits(problem, fits)
    # All of those may fit a few rows of the subsample, and collapse on the table. The k-means start is the fallback.
    return (best + evaluate_batch(problem, starts[:1], best.covariance_codes[:1])).mixture


def _drop_poor_starts(problem: EMProblem, starts: Mixture) -> Mixture:
    """Return the `starts` whose objective is within `prescreen_margin` of the best, before any EM step."""
    fits = evaluate_batch(problem, starts, problem.make_codes(len(starts.weights)))
    best_objective = fits.objectives.max(where=fits.is_valid, initial=-np.inf)
    return starts[fits.objectives >= best_objective - problem.config.prescreen_margin * problem.summary.total_weight]


def _run_tournament(problem: EMProblem, starts: Mixture, best_objective: float = -np.inf) -> tuple[FitBatch, Array]:
    """Return the finalists' fits, best first, and each start's objective (S,) after its short run: −∞ if degenerate."""
    config = problem.config
    start_count = len(starts.weights)
    pruning = replace(problem.pruning, best_score=best_objective)
    short_runs = start_batch(problem, starts, problem.make_codes(start_count), pruning)
    remaining = _rank_fits(problem, short_runs)
    finalist_count = max(int(config.finalist_fraction * start_count), config.min_finalists)
    while True:  # if all the finalists collapse, the next best replace them
        fits = remaining[:finalist_count]
        remaining = remaining[finalist_count:]
        if not fits.converged.all():
            fits = run_batch(
                problem, problem.subsample, fits.mixture, fits.covariance_codes, config.long_run_steps, pruning
            )
        if fits.is_valid.any() or not len(remaining):
            return _rank_fits(problem, fits), np.where(short_runs.is_valid, short_runs.objectives, -np.inf)


def _run_moves(problem: EMProblem, best: FitBatch, budget: SearchBudget, initializer: Initializer) -> FitBatch:
    """Return the `best` fits and those from rounds of split-and-merge moves, which repeat while the best improves."""
    config = problem.config
    for _ in range(config.max_move_rounds if budget.move_count else 0):
        previous_objective = best.objectives[0]
        starts = initializer.draw_moves(relax_covariances(problem, best.mixture[:1])[0], budget.move_count)
        with contextlib.suppress(NoMaximumError):
            new_fits, _ = _run_tournament(problem, starts, previous_objective)
            best = _rank_fits(problem, best + new_fits)
        if best.objectives[0] - previous_objective < config.min_move_gain * problem.summary.total_weight:
            break
    return best


def _run_restarts(problem: EMProblem, best: FitBatch, budget: SearchBudget, initializer: Initializer) -> FitBatch:
    """Return the `best` fits and those of further searches under a prior, which repeat while the best improves."""
    config = problem.config
    for _ in range(budget.max_restarts):
        previous_objective = best.objectives[0]
        with contextlib.suppress(NoMaximumError):
            new_fits = _search_with_prior(problem, best[: config.min_finalists], budget, initializer)
            best = _rank_fits(problem, best + new_fits)
        if best.objectives[0] - previous_objective < config.ranking_tol * problem.summary.total_weight:
            break
        best = _run_moves(problem, best, budget, initializer)
    return best


def _search_with_prior(
    problem: EMProblem, leaders: FitBatch, budget: SearchBudget, initializer: Initializer
) -> FitBatch:
    """Find posterior modes from new starts and from the `leaders`, and run EM on the `problem`'s objective from each.

    A weak prior keeps small components from collapsing early, so it leads to maxima that plain EM seldom reaches.
    """
    mean, variance = problem.summary.core_scales
    prior = problem.prior or MixturePrior.default(mean, variance, problem.n_components, problem.covariance_type)
    regularized = replace(problem, prior=replace(prior, box=problem.box))
    data = problem.subsample
    steps = problem.config.long_run_steps
    tol = problem.config.restart_tol

    modes, _ = _run_tournament(regularized, initializer.draw_starts(problem, budget.start_count))
    modes = _run_moves(regularized, modes, budget, initializer)
    modes += run_batch(regularized, data, leaders.mixture, leaders.covariance_codes, steps, em.NO_PRUNING, tol)
    return run_batch(problem, data, modes.mixture, modes.covariance_codes, steps, tol=tol)


def _rank_fits(problem: EMProblem, fits: FitBatch) -> FitBatch:
    """Return the valid fits, best first, one for each distinct objective. Raise `NoMaximumError` if none is valid."""
    if not fits.is_valid.any():
        raise problem.diagnose_collapse(fits.mixture)
    valid = np.flatnonzero(fits.is_valid)
    objectives = fits.objectives[valid] / problem.summary.total_weight
    order = np.argsort(np.round(objectives.max() - objectives, _TIE_DIGITS), kind="stable")
    is_distinct = np.r_[True, -np.diff(objectives[order]) > problem.config.ranking_tol]
    return fits[valid[order[is_distinct]]]


# ---- Operations on a batch of S mixtures, which model selection uses too ----


def run_batch(
    problem: EMProblem,
    data: Data,
    starts: Mixture,
    covariance_codes: CovarianceCodes,
    max_iter: int,
    pruning: PruningRule | None = None,
    tol: float | None = None,
) -> FitBatch:
    """Run accelerated EM on `data` from the `starts`. `tol` is per row, and by default only enough to rank the fits."""
    tol = problem.config.ranking_tol if tol is None else tol
    run = problem.run_em(data, starts, covariance_codes, max_iter, tol, pruning)
    return FitBatch(
        run.mixture,
        covariance_codes,
        run.objectives[-1],
        problem.is_valid(run.mixture, covariance_codes),
        run.converged,
    )


def start_batch(
    problem: EMProblem, starts: Mixture, covariance_codes: CovarianceCodes, pruning: PruningRule
) -> FitBatch:
    """Project the `starts` onto their `covariance_codes`, and give each a short run on the first subsample."""
    starts = em.constrain_covariances(starts, covariance_codes, _INITIAL_SWEEPS)
    return run_batch(problem, problem.subsample, starts, covariance_codes, problem.config.short_run_steps, pruning)


def evaluate_batch(problem: EMProblem, mixtures: Mixture, covariance_codes: CovarianceCodes) -> FitBatch:
    """Project the `mixtures` onto their `covariance_codes`, and evaluate them on the first subsample."""
    mixtures = em.constrain_covariances(mixtures, covariance_codes, _INITIAL_SWEEPS)
    log_prior = problem.make_step(problem.subsample).log_prior(mixtures)
    objectives = compute_totals(problem.subsample, mixtures).log_likelihood + log_prior
    return FitBatch(
        mixtures,
        covariance_codes,
        objectives,
        problem.is_valid(mixtures, covariance_codes),
        np.zeros(len(covariance_codes), bool),
    )


def relax_covariances(problem: EMProblem, fits: Mixture) -> Mixture:
    """Return one unconstrained EM step from the `fits`. One pseudo-row keeps small components' covariances regular."""
    sums = run_e_step(problem.subsample, fits)
    moments = sums.to_moments(fits)
    regularized = Moments(moments.n + 1, moments.mean, moments.scatter + fits.covariances)
    covariance_codes = np.full(len(fits.weights), "VVV")
    return em.EMStep(problem.data, problem.floor).maximize(regularized, sums.n_noise, covariance_codes, fits)
