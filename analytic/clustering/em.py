"""EM for the estimator: the fast form of `mixture.em`, for many starts at once, each with its own covariance type.

`EMProblem` holds what all runs for one model share. `run_squarem` is SQUAREM (Varadhan and Roland, 2008), which the
search uses throughout. `run_final_em` takes the search's best mode to convergence on all rows.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from bayestwin.analytic.clustering import degeneracy
from bayestwin.analytic.clustering.config import SearchConfig
from bayestwin.analytic.clustering.covariance import (
    MAX_SWEEPS,
    CovarianceCodes,
    CovarianceType,
    compute_sds,
    fit_covariances,
    is_linear,
    split_codes,
)
from bayestwin.analytic.clustering.data_summary import DataSummary, NoMaximumError, RepeatedValuesError
from bayestwin.analytic.clustering.expectation import Data, run_e_step
from bayestwin.analytic.clustering.gradient import run_lbfgs
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior, append_noise_count
from bayestwin.analytic.numerics.arrays import Array, Mask, get_diagonal, to_floats
from bayestwin.analytic.numerics.moments import Moments

Stopping = Literal["projected", "gain", "means"]

STEPS_PER_CYCLE = 3  # two to find the direction, and one to stabilize the extrapolation
_MAX_GAIN_MULTIPLIER = 1e3  # caps the estimate of 1/(1 − ρ), which rounding inflates near the maximum
_MIN_SD_RATIO = 0.01  # an extrapolation that shrinks an sd further risks a collapse, and is rejected
_MIN_LOG_WEIGHT = -200  # keeps extrapolated weights above zero
_MIN_CURVATURE = 1e-200  # stands in for ‖v‖² = 0 without overflowing ‖r‖²/‖v‖²
_MAX_TOLERANCE_ROWS = 1e6  # the total tolerance grows no further, so a fit stops within 0.05 sd of its mode


@dataclass(frozen=True)
class EMStep:
    """One EM step: towards the maximum likelihood, or with a `prior` towards the MAP."""

    data: Data
    floor: Array  # added to each variance, (D,)
    prior: MixturePrior | None = None
    sweeps: int = 1  # of an iterative M step. One raises the objective, and the next EM step continues from it

    def __call__(self, mixture: Mixture, covariance_codes: CovarianceCodes) -> tuple[Array, Mixture]:
        """Return the objective (S,) at `mixture` (S,), and the mixture after one step under the `covariance_codes`."""
        sums = run_e_step(self.data, mixture, correlated=split_codes(covariance_codes)[2] != "I")
        next_mixture = self.maximize(sums.to_moments(mixture), sums.n_noise, covariance_codes, mixture)
        return sums.log_likelihood + self.log_prior(mixture), next_mixture

    def maximize(
        self, moments: Moments, n_noise: Array, covariance_codes: CovarianceCodes, previous: Mixture
    ) -> Mixture:
        """Return the M step from `previous`, for the components' `moments` (S, K) and the noise counts `n_noise`."""
        if self.prior is not None:
            return self.prior.update(moments).with_noise_rows(n_noise).mode(previous, self.sweeps)
        scatter = moments.add_variance(self.floor).scatter
        factors = fit_covariances(scatter, moments.n, covariance_codes, previous.cholesky_factors, self.sweeps)
        counts = moments.n if previous.box is None else append_noise_count(moments.n, n_noise)
        return Mixture.from_counts(counts, moments.mean, factors, previous.box)

    def log_prior(self, mixture: Mixture) -> Array | float:
        """Return the log prior density of `mixture`, (S,), or 0 if there is no prior."""
        return 0.0 if self.prior is None else self.prior.to_distribution(mixture.weights.shape[-1]).log_density(mixture)


@dataclass(frozen=True)
class EMRun:
    """The final mixtures of a batch of EM runs, and their history."""

    mixture: Mixture
    objectives: Array  # before each step, (steps, ...); it never falls
    path: list[Mixture]  # the mixtures that those belong to, with `keep_path`
    converged: Mask  # (...)

    def __getitem__(self, index: int) -> EMRun:
        path = [mixture[index] for mixture in self.path]
        return EMRun(self.mixture[index], self.objectives[:, index], path, self.converged[index])


@dataclass(frozen=True)
class PruningRule:
    """When to stop a run that is far behind a converged one. A run's score is its objective less its penalty."""

    min_margin: float = np.inf  # how far behind the best score a run must be
    catch_up_cycles: int = 0  # and it must be unable to catch up in this many cycles, at its present gain
    penalties: Array | float = 0.0  # (S,)
    best_score: float = -np.inf  # of earlier runs


NO_PRUNING = PruningRule()


class StoppingRule(NamedTuple):
    """The estimator's settings for the final run."""

    method: Stopping
    tol: float  # per row, or in sds for the method "means"
    max_iter: int
    keep_path: bool
    allow_lbfgs: bool


@dataclass(frozen=True)
class EMProblem:
    """One model to fit to one table. Without a `prior`, a batch of runs may mix other covariance types in too."""

    data: Data
    summary: DataSummary
    n_components: int
    covariance_type: CovarianceType
    floor: Array  # added to each variance, (D,)
    prior: MixturePrior | None = None
    box: Array | None = None  # of a noise component, (D,)
    config: SearchConfig = field(default_factory=SearchConfig)

    @property
    def model(self) -> tuple[int, CovarianceType]:
        """The number of components and the covariance type."""
        return self.n_components, self.covariance_type

    @property
    def parameter_count(self) -> int:
        """The number of free parameters."""
        return self.covariance_type.count_parameters(
            self.n_components, len(self.summary.mean), noise=self.box is not None
        )

    @property
    def subsample(self) -> Data:
        """The smallest subsample, on which the search runs."""
        return self.summary.sorted_subsamples[0]

    @property
    def pruning(self) -> PruningRule:
        """The default pruning rule, whose margin is wider on a subsample."""
        margin = 0 if self.summary.exact else self.config.pruning_margin_per_row * self.summary.total_weight
        return PruningRule(max(margin, self.config.min_pruning_margin), self.config.catch_up_cycles)

    def make_codes(self, count: int) -> CovarianceCodes:
        """Return the covariance type's code for each of `count` mixtures."""
        return np.full(count, self.covariance_type.code)

    def make_step(self, data: Data) -> EMStep:
        """Return this model's EM step on `data`."""
        return EMStep(data, self.floor, self.prior)

    def run_em(
        self,
        data: Data,
        starts: Mixture,
        covariance_codes: CovarianceCodes,
        max_iter: int,
        tol: float,
        pruning: PruningRule | None = None,
        keep_path: bool = False,
    ) -> EMRun:
        """Run `run_squarem` on `data` from `starts` (S,), with `tol` per row. `pruning` defaults to the problem's."""
        step = self.make_step(data)
        total_tol = tol * self.summary.total_weight
        pruning = pruning or self.pruning
        growth = self.config.step_growth
        return run_squarem(
            step, starts, covariance_codes, max_iter, total_tol, self.is_valid, pruning, keep_path, growth
        )

    def find_degeneracies(self, mixtures: Mixture, covariance_codes: CovarianceCodes) -> Mask:
        """Return which of `degeneracy.REASONS` apply to each of the `mixtures`, (S, 5)."""
        return degeneracy.find_degeneracies(mixtures, covariance_codes, self.summary, self.prior is not None)

    def is_valid(self, mixtures: Mixture, covariance_codes: CovarianceCodes) -> Mask:
        """Return whether each of the `mixtures` has no degenerate component, (S,)."""
        return np.asarray(~self.find_degeneracies(mixtures, covariance_codes).any(axis=1))

    def require_enough_rows(self) -> None:
        """Raise `NoMaximumError` if there are too few distinct rows for any start to succeed."""
        column_count = len(self.summary.mean)
        distinct_count = len(self.summary.subsamples[0].x)
        rows_per_component = int(degeneracy.count_required_rows(self.make_codes(1), column_count)[0])
        pooled_rows = self.n_components + (column_count if self.covariance_type.correlated else 1)
        required_count = max(self.n_components * rows_per_component, pooled_rows)
        can_collapse = self.prior is None and self.summary.exact and distinct_count < required_count
        if self.n_components > distinct_count or can_collapse:
            raise self.make_error(
                f"that needs {required_count} distinct rows of {column_count} columns, or a variance can shrink to "
                f"zero; there are {distinct_count}"
            )

    def diagnose_collapse(self, mixtures: Mixture) -> NoMaximumError:
        """Return the error for a search whose fits, `mixtures` (S,), are all degenerate."""
        covariance_codes = self.make_codes(len(mixtures.weights))
        reason, column = degeneracy.diagnose_collapse(mixtures, covariance_codes, self.summary, self.prior is not None)
        if column and self.covariance_type.code[1] == "I" and self.summary.types_compete:
            return NoMaximumError(f"its spherical components would collapse onto repeated values of column {column}")
        return self.make_error(f"from every start, {reason}", column)

    def make_error(self, reason: str, column: str | None = None) -> NoMaximumError:
        """Return the error that this model has no maximum. `column` names one whose repeated values are the cause."""
        error_type = NoMaximumError if column is None else RepeatedValuesError
        return error_type(
            f"no maximum exists for {self.n_components} components with {self.covariance_type} covariance: {reason}. "
            "Try fewer components, fewer columns or a simpler covariance type"
        )


def run_final_em(problem: EMProblem, modes: Mixture, stopping: StoppingRule) -> EMRun:
    """Run EM on all rows until the user's stopping rule holds.

    Parameters
    ----------
    problem : EMProblem
    modes : Mixture, (S,)
        Starts, best first. Accelerated EM tries the next if one collapses.
    stopping : StoppingRule

    Returns
    -------
    EMRun
        Of a single mixture.

    Raises
    ------
    NoMaximumError
        If the fit is degenerate. With `tol=0`, which asks for a fixed number of steps, that is only a warning.
    """
    total_weight = problem.summary.total_weight
    if stopping.method == "projected" and stopping.tol > 0 and stopping.max_iter >= STEPS_PER_CYCLE:
        tol = stopping.tol * min(1, _MAX_TOLERANCE_ROWS / total_weight)
        return run_to_convergence(problem, modes, stopping.max_iter, tol, stopping.keep_path, stopping.allow_lbfgs)

    covariance_codes = problem.make_codes(1)
    tol = stopping.tol if stopping.method == "means" else stopping.tol * total_weight
    step = problem.make_step(problem.data)
    run = run_plain_em(step, modes[:1], covariance_codes, stopping.max_iter, tol, stopping.method, stopping.keep_path)
    degeneracies = problem.find_degeneracies(run.mixture, covariance_codes)
    if degeneracies.any():
        reason = degeneracy.REASONS[degeneracies.argmax()]
        if stopping.tol > 0:
            raise problem.make_error(reason)
        warnings.warn(f"after max_iter={stopping.max_iter} steps, {reason}", ConvergenceWarning, stacklevel=5)
    return run[0]


def run_to_convergence(
    problem: EMProblem, modes: Mixture, max_iter: int, tol: float, keep_path: bool = False, allow_lbfgs: bool = False
) -> EMRun:
    """Run accelerated EM on all rows from the first of the `modes` (S,) that does not collapse, with `tol` per row.

    With `allow_lbfgs`, a slow run alternates with L-BFGS. EM still decides when it has converged.
    """
    config = problem.config
    data = problem.subsample if problem.summary.exact else problem.data
    covariance_codes = problem.make_codes(1)
    is_small = modes.cholesky_factors[0].size <= config.lbfgs_max_entries
    use_lbfgs = allow_lbfgs and is_small and not keep_path and problem.prior is None
    em_steps = config.em_steps_before_lbfgs

    def is_valid(mixture: Mixture) -> bool:
        return bool(problem.is_valid(mixture[None], covariance_codes)[0])

    def run_from(start: Mixture) -> EMRun:
        steps = min(em_steps, max_iter) if use_lbfgs else max_iter
        run = problem.run_em(data, start[None], covariance_codes, steps, tol, keep_path=keep_path)[0]
        while not run.converged and is_valid(run.mixture):
            steps = min(config.lbfgs_steps, max_iter - len(run.objectives) - 2 * em_steps)  # a line search may overrun
            if steps < 1:
                break
            mixture, objectives = run_lbfgs(
                data, run.mixture, problem.covariance_type, problem.summary.total_weight, steps, is_valid
            )
            next_run = problem.run_em(data, mixture[None], covariance_codes, em_steps, tol)[0]
            run = replace(next_run, objectives=np.concatenate([run.objectives, objectives, next_run.objectives]))
        return run

    for index in range(min(len(modes.weights), config.max_final_runs)):
        run = run_from(modes[index])
        if is_valid(run.mixture):
            return run
    if use_lbfgs and not problem.summary.types_compete:  # its longer steps may have passed a valid mode
        return run_to_convergence(problem, modes[:1], max_iter, tol)
    reason, column = degeneracy.diagnose_collapse(
        run.mixture[None], covariance_codes, problem.summary, problem.prior is not None
    )
    raise problem.make_error(reason, column)


def run_plain_em(
    step: EMStep,
    start: Mixture,
    covariance_codes: CovarianceCodes,
    max_iter: int,
    tol: float,
    stopping: Stopping,
    keep_path: bool = False,
) -> EMRun:
    """Run unaccelerated EM.

    Parameters
    ----------
    step : EMStep
    start : Mixture, (S,)
    covariance_codes : (S,) array of str
    max_iter : int
    tol : float
        The runs stop when the objective gains less than this.
    stopping : Stopping
        With "means", they stop instead when no mean moves by `tol` of its sd.
    keep_path : bool
        Whether to record the mixture before each step.

    Returns
    -------
    EMRun
    """
    mixture = start
    objectives = list[Array]()
    path = []
    step = replace(step, sweeps=MAX_SWEEPS)
    converged = np.zeros(len(covariance_codes), dtype=bool)
    while len(objectives) < max_iter and not converged.all():
        objective, next_mixture = step(mixture, covariance_codes)
        if stopping == "means":
            shifts = np.abs(next_mixture.means - mixture.means) / compute_sds(mixture.cholesky_factors)
            converged = shifts.max(axis=(-2, -1)) < tol
        elif objectives:
            converged = np.abs(objective - objectives[-1]) < tol
        objectives.append(objective)
        if keep_path:
            path.append(mixture)
        mixture = next_mixture
    return EMRun(mixture, to_floats(objectives), path, converged)


def run_squarem(
    step: EMStep,
    start: Mixture,
    covariance_codes: CovarianceCodes,
    max_iter: int,
    tol: float,
    is_valid: Callable[[Mixture, CovarianceCodes], Mask] | None = None,
    pruning: PruningRule = NO_PRUNING,
    keep_path: bool = False,
    step_growth: float = SearchConfig.step_growth,
) -> EMRun:
    """Run EM with an extrapolation after every two steps: SQUAREM (Varadhan and Roland, 2008).

    With r = θ₁ − θ₀ and v = θ₂ − 2θ₁ + θ₀, a = ‖r‖/‖v‖ estimates 1/(1 − ρ) for EM's rate ρ, and θ₀ + 2ar + a²v
    estimates the limit of the steps. That extrapolation is accepted only if the objective rises.

    A small gain does not show convergence, since about a times as much is still to come.
    So a run stops only when that projected gain, and the gain of the last cycle, are under `tol`.

    Parameters
    ----------
    step : EMStep
    start : Mixture, (S,)
    covariance_codes : (S,) array of str
    max_iter : int
        The maximum number of EM steps. A cycle takes three.
    tol : float
        In the total objective.
    is_valid : callable, optional
        A run ends early if it fails this test.
    pruning : PruningRule
    keep_path : bool
        Whether to record the mixture before each step.
    step_growth : float
        The factor by which the maximum of a grows after an accepted extrapolation, and shrinks after a rejected one.

    Returns
    -------
    EMRun
    """
    final_mixtures = start.map(np.array)
    converged = np.zeros(len(covariance_codes), dtype=bool)
    objectives = [np.zeros(len(covariance_codes))]
    path = list[Mixture]()
    mixture = start
    running = np.arange(len(covariance_codes))
    max_step = np.ones(len(covariance_codes))
    gain_multiplier = np.ones(len(covariance_codes))
    penalties = np.broadcast_to(pruning.penalties, len(covariance_codes))
    best_score = pruning.best_score
    while len(running) and len(objectives) + STEPS_PER_CYCLE <= max_iter + 1:
        running_codes = covariance_codes[running]
        start_objective, first = step(mixture, running_codes)
        first_objective, second = step(first, running_codes)
        step_length, extrapolated = _extrapolate(mixture, first, second, running_codes, max_step)
        extrapolated_objective, stabilized = step(extrapolated, running_codes)
        is_accepted = extrapolated_objective >= first_objective
        objective = np.where(is_accepted, extrapolated_objective, first_objective)
        for values in (start_objective, first_objective, objective):
            objectives.append(objectives[-1].copy())
            objectives[-1][running] = values
        if keep_path:
            path += [mixture, first, _select_mixtures(is_accepted, extrapolated, first)]
        mixture = _select_mixtures(is_accepted, stabilized, second)

        gain_multiplier = np.maximum(gain_multiplier, np.minimum(step_length, _MAX_GAIN_MULTIPLIER))
        gain = objective - start_objective
        is_plain_step = max_step == 1
        last_gain = np.abs(extrapolated_objective - first_objective)
        is_stationary = is_plain_step & (last_gain * gain_multiplier < tol)
        is_converged = is_stationary | (np.maximum((first_objective - start_objective) * gain_multiplier, gain) < tol)
        converged[running] = is_converged

        longer = np.where(step_length >= max_step, step_growth * max_step, max_step)
        shorter = np.maximum(np.minimum(step_length, max_step) / step_growth, 1)
        max_step = np.where(is_accepted, longer, shorter)

        is_degenerate = np.zeros(len(running_codes), dtype=bool)
        if is_valid is not None:
            is_degenerate = ~is_valid(mixture, running_codes)
        score = objective - penalties[running]
        best_score = score.max(where=is_converged & ~is_degenerate, initial=best_score)
        is_pruned = best_score - score > np.maximum(pruning.min_margin, pruning.catch_up_cycles * gain)
        for store, array in zip(final_mixtures.arrays, mixture.arrays, strict=True):
            store[running] = array
        is_active = ~(is_converged | is_degenerate | is_pruned)
        if not is_active.all():
            mixture = mixture[is_active]
            running = running[is_active]
            max_step = max_step[is_active]
            gain_multiplier = gain_multiplier[is_active]
    return EMRun(final_mixtures, to_floats(objectives[1:]), path, converged)


def constrain_covariances(mixture: Mixture, covariance_codes: CovarianceCodes, sweeps: int = 1) -> Mixture:
    """Project the covariances of `mixture` (S,) onto its `covariance_codes`, by `sweeps` of the M step."""
    scatter = mixture.covariances * mixture.weights[..., None, None]
    factors = fit_covariances(scatter, mixture.weights, covariance_codes, mixture.cholesky_factors, sweeps)
    return Mixture(mixture.weights, mixture.means, factors, mixture.box)


def _extrapolate(
    start: Mixture, first: Mixture, second: Mixture, covariance_codes: CovarianceCodes, max_step: Array
) -> tuple[Array, Mixture]:
    """Return the step length a (S,), in each component's sds, and the extrapolation with a capped at `max_step`."""

    def get_coordinates(mixture: Mixture) -> tuple[Array, Array, Array]:
        return np.log(mixture.all_weights), mixture.means - first.means, mixture.cholesky_factors

    theta_0 = get_coordinates(start)
    theta_1 = get_coordinates(first)
    theta_2 = get_coordinates(second)
    r = [new - old for old, new in zip(theta_0, theta_1, strict=True)]
    v = [new - old - r_part for old, new, r_part in zip(theta_1, theta_2, r, strict=True)]
    scales = first.weights[..., None] / np.vecdot(first.cholesky_factors, first.cholesky_factors)

    def compute_squared_norm(log_weights: Array, means: Array, factors: Array) -> Array:
        weight_term = means.shape[-1] * np.vecdot(first.all_weights, log_weights**2)
        return to_floats(weight_term + (scales * (means**2 + np.vecdot(factors, factors))).sum(axis=(1, 2)))

    with np.errstate(over="ignore", invalid="ignore"):  # a collapsing component overflows both norms, and then a = 1
        curvature = np.maximum(compute_squared_norm(*v), _MIN_CURVATURE)
        step_length = np.fmax(np.sqrt(compute_squared_norm(*r) / curvature), 1)
    a = np.minimum(step_length, max_step)
    if np.all(a == 1):
        return step_length, second
    log_weights, means, factors = (
        (origin.T + 2 * a * r_part.T + a**2 * v_part.T).T for origin, r_part, v_part in zip(theta_0, r, v, strict=True)
    )
    counts = np.exp(np.maximum(log_weights - log_weights.max(axis=1, keepdims=True), _MIN_LOG_WEIGHT))
    is_valid = (get_diagonal(factors) > _MIN_SD_RATIO * get_diagonal(second.cholesky_factors)).all(axis=(1, 2))
    extrapolated = Mixture.from_counts(counts, first.means + means, factors, first.box)
    extrapolated = _select_mixtures(is_valid, extrapolated, second)
    if not is_linear(covariance_codes).all():
        extrapolated = constrain_covariances(extrapolated, covariance_codes)
    return step_length, extrapolated


def _select_mixtures(mask: Mask, if_true: Mixture, if_false: Mixture) -> Mixture:
    """Return the mixtures of `if_true` where `mask` (S,) holds, and those of `if_false` elsewhere."""
    if mask.all():
        return if_true

    def select(first: Array, second: Array) -> Array:
        return np.where(mask.reshape(-1, *[1] * (first.ndim - 1)), first, second)

    return if_true.map(select, if_false)
