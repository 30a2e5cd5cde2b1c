"""Comparing a fitted mixture with its twin: the reported values, the exact identities, and then the samplers."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayestwin.analytic import GaussianMixture, NoIntervalsError
from bayestwin.analytic.clustering.expectation import compute_responsibilities
from bayestwin.analytic.clustering.gibbs import relabel
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.mixture import MixtureParameters
from bayestwin.analytic.numerics.arrays import Array
from bayestwin.comparisons.draws.diagnostics import diagnose_chains
from bayestwin.comparisons.estimators.audit import ReportedValues
from bayestwin.comparisons.estimators.mixtures import draw_statistics, identities
from bayestwin.comparisons.estimators.mixtures.expected import FitAuditor, ReportedFit
from bayestwin.comparisons.estimators.mixtures.modes import Modes
from bayestwin.comparisons.estimators.mixtures.sampled import MonteCarloCheck
from bayestwin.comparisons.estimators.mixtures.twin import MixtureProblem
from bayestwin.comparisons.estimators.rows import RowBlock, UserRows, encode_labels
from bayestwin.comparisons.monte_carlo.check import Seed, validate_settings
from bayestwin.comparisons.monte_carlo.nuts_check import CHAIN_COUNT, build_datatree, draw_until_resolved
from bayestwin.comparisons.parameters.layout import Layout
from bayestwin.comparisons.result import ALPHA, CheckResult, Resolution, Result, Verdict
from bayestwin.models.sampling.run import Run

RESOLUTION = Resolution(0.1, 0.1)
_PILOT_DRAWS = 3000  # per chain, which reaches that resolution for most mixtures
_UNTESTED_DRAWS = 500  # per chain, if they only describe the posterior and give points for the exact checks
_MAX_DRAWS = 300_000  # from NUTS, over all chains
_DRAW_MARGIN = 1.1  # a factor on the estimated number of draws needed, since a mixture's ESS varies from run to run
_FAR_POSTERIOR_NOTE = (
    "The posterior lies away from the fit. The formulas hold exactly, so the cause is the prior, a weakly determined "
    "component, or sampling variation in a subsample"
)
_NO_GIBBS_REASON = (
    "the samplers, as {} covariances have no conjugate Gibbs sampler: the verdict rests on the exact checks"
)
_FRACTIONAL_WEIGHTS_REASON = (
    "the samplers, as rows with such weights cannot be labelled one by one: the exact checks are all there is"
)


@dataclass(frozen=True)
class MixtureComparison:
    """The result of comparing a mixture's twins, with the posterior that NUTS sampled."""

    result: Result
    proximity_checks: list[CheckResult]  # of EM's fit to the posterior. The prior or another mode can fail these
    problem: MixtureProblem
    draws: Mixture  # NUTS's, relabelled to match EM's components: (chain, draw)
    membership: Array  # each row's posterior probability of each component, (N, K)

    def to_strict_result(self, *extra_checks: CheckResult) -> Result:
        """Return `result` with `proximity_checks` and `extra_checks`, for data on which they must all hold."""
        return replace(self.result, checks=[*self.result.checks, *self.proximity_checks, *extra_checks])


def compare_mixture(
    fitted: GaussianMixture,
    x: Any,
    *,
    prior: MixturePrior | None = None,
    sample_weight: Any = None,
    labels: Any = None,
    alpha: float = ALPHA,
    resolution: float | tuple[float, float] = RESOLUTION,
    max_draws: int = _MAX_DRAWS,
    seed: Seed = 0,
) -> MixtureComparison:
    """Check a fitted `GaussianMixture` against its PyMC twin.

    Parameters
    ----------
    fitted : GaussianMixture
        The fitted estimator.
    x : (N, D) array or data frame
        The rows that were fitted.
    prior : MixturePrior, optional
        The twin's prior. By default it is the fit's own or, if the fit has none, a weak one.
    sample_weight, labels : (N,) array, optional
        The same as were passed to `fit`.
    alpha : float
        The false-alarm rate.
    resolution : float or (float, float)
        The errors that must be detectable for "agree": in a mean (in posterior sds), and in an sd (as a fraction).
    max_draws : int
        The limit on the number of NUTS draws, over all chains.
    seed : int or Generator
        For the samplers, and the search for other modes.

    Returns
    -------
    MixtureComparison
        The verdict is in its `result`.
    """
    intervals = None
    if not (fitted.prior_ or fitted.reg_covar):
        with contextlib.suppress(NoIntervalsError):  # the fit then publishes none to check
            intervals = fitted.intervals(x, sample_weight=sample_weight, labels=labels)
    if len(fitted.collinear_columns_.dependent_indices):
        columns = fitted.collinear_columns_.independent_indices
        x = x.iloc[:, columns] if hasattr(x, "iloc") else x[:, columns]
        if intervals:
            intervals = intervals._replace(means=intervals.means[:, columns], sds=intervals.sds[:, columns])
        fitted = fitted.drop_collinear_columns()
    if (labels is None) == bool(fitted.known_classes_):
        raise ValueError("pass the labels that the mixture was fitted with, or none if it had none")
    known = None if labels is None else encode_labels(labels, fitted.known_classes_)
    data = UserRows(x, known, sample_weight)
    rng = np.random.default_rng(seed)
    problem = MixtureProblem.from_estimator(fitted, data.collect(), prior)
    modes = Modes.from_search(problem, fitted.mixture_, fitted.prior_, rng)
    auditor = FitAuditor(ReportedFit.from_estimator(fitted, intervals=intervals), data, problem.prior)
    return compare_fit(problem, UserRows(x, known).collect(), auditor, modes, rng, alpha, resolution, max_draws)


def compare_em_fit(
    x: Array, parameters: MixtureParameters, log_likelihood: float, *, alpha: float = ALPHA, seed: Seed = 0
) -> MixtureComparison:
    """Check the end of `analytic.mixture.em` against the PyMC twin, under the default weak prior.

    Parameters
    ----------
    x : (N, D) array
        The rows that were fitted.
    parameters : MixtureParameters
        EM's final weights, means and full covariances.
    log_likelihood : float
        EM's log-likelihood at `parameters`.
    alpha : float
        The false-alarm rate.
    seed : int or Generator
        For the samplers, and the search for other modes.

    Returns
    -------
    MixtureComparison
    """
    rng = np.random.default_rng(seed)
    fit = Mixture.of(*parameters)
    component_count = len(parameters.weights)
    prior = MixturePrior.default(x.mean(axis=0), x.var(axis=0), component_count)
    problem = MixtureProblem(x, component_count, prior)
    reported = ReportedValues("in EM's path", {"the log-likelihood": log_likelihood})
    auditor = FitAuditor(ReportedFit(fit, None, [reported]), UserRows(x), prior)
    return compare_fit(problem, problem.rows, auditor, Modes.from_search(problem, fit, None, rng), rng, alpha)


def compare_fit(
    problem: MixtureProblem,
    rows: RowBlock,
    auditor: FitAuditor,
    modes: Modes,
    rng: np.random.Generator,
    alpha: float,
    resolution: float | tuple[float, float] = RESOLUTION,
    max_draws: int = _MAX_DRAWS,
) -> MixtureComparison:
    """Audit a fit, check the exact identities, and compare NUTS with the conjugate update and with Gibbs.

    Parameters
    ----------
    problem : MixtureProblem
        The prior and the rows that the samplers use, which may be a subsample.
    rows : RowBlock
        The rows whose membership probabilities are returned.
    auditor : FitAuditor
        The fit and its reported values, on all rows.
    modes : Modes
        The result of the search for other modes.
    rng : Generator
        For the samplers and the checks.
    alpha, resolution, max_draws
        As in `compare_mixture`.

    Returns
    -------
    MixtureComparison
    """
    target_resolution = validate_settings(alpha, resolution)
    fit = Mixture.of(*auditor.point)
    covariance_type = problem.prior.covariance_type
    if covariance_type.rotated:
        problem = replace(problem, origin=modes.highest)
    skip_reason = _find_skip_reason(problem)
    audit = auditor.audit(rng) + auditor.check_best_mode(modes)
    sampler = problem.build_sampler(modes.highest, rng)
    run = sampler.sample(min(_UNTESTED_DRAWS if skip_reason else _PILOT_DRAWS, max_draws // CHAIN_COUNT))
    exact_checks = [
        *audit.checks,
        identities.check_stationarity(problem, modes.highest, run, rng),
        *identities.compare_densities(problem, run, rng),
    ]
    monte_carlo = None if skip_reason else MonteCarloCheck(problem, modes, alpha, target_resolution, rng)
    relabelled = fit  # replaced by each call of `test_draws`

    def test_draws(draw_count: int | None) -> Result:
        """Extend the run to `draw_count` draws per chain, unless that is None, and test them all."""
        nonlocal run, relabelled
        if draw_count is not None:
            reusable_runs = [] if run.needs_smaller_steps else [run]
            reused_count = sum(reusable.points.shape[1] for reusable in reusable_runs)
            run = _concatenate_runs([*reusable_runs, sampler.sample(max(draw_count - reused_count, 1))])
        sampled = problem.to_mixtures(run.points)
        relabelled = relabel(sampled, modes.highest) if problem.labels is None else sampled
        values = dict(relabelled.to_values(covariance_type))
        divergences = int(run.stats["diverging"].sum())
        if monte_carlo:
            result = monte_carlo.run(sampled, divergences)
        else:
            result = _build_untested_result(values, divergences, alpha, str(skip_reason))
        free_values = None
        if not covariance_type.conjugate:
            free_values = problem.target.compute_variables(
                [variable.name for variable in problem.model.free_RVs], run.points
            )
        return replace(result, draws=build_datatree(problem.model, values, run, free_values))

    is_decided = monte_carlo is None or any(check.verdict == Verdict.DISAGREE for check in exact_checks)
    result = test_draws(None) if is_decided else draw_until_resolved(test_draws, max_draws, margin=_DRAW_MARGIN)

    membership = draw_statistics.compute_membership(rows.x, relabelled, rows.y - 1)
    proximity_checks = [
        draw_statistics.check_proximity(fit, relabelled.to_values(covariance_type), covariance_type),
        draw_statistics.compare_partitions(compute_responsibilities(rows.x, fit, rows.y - 1), membership),
    ]
    notes = []
    if modes.alternative_note:
        notes.append(modes.alternative_note)
    elif not is_decided and any(check.verdict == Verdict.DISAGREE for check in proximity_checks):
        details = "; ".join(f"{check.name}: {check.detail}" for check in proximity_checks)
        notes.append(f"{_FAR_POSTERIOR_NOTE}: {details}.")
    not_checked = [*audit.not_checked, *result.not_checked, "modes that no start and no chain found"]
    result = replace(result, checks=[*exact_checks, *result.checks], not_checked=not_checked, notes=notes)
    return MixtureComparison(result, proximity_checks, problem, relabelled, membership)


def _find_skip_reason(problem: MixtureProblem) -> str | None:
    """Return why the Monte Carlo checks cannot run on `problem`, or None if they can."""
    if not problem.prior.covariance_type.conjugate:
        return _NO_GIBBS_REASON.format(problem.prior.covariance_type)
    return None if problem.row_weights is None else _FRACTIONAL_WEIGHTS_REASON


def _concatenate_runs(runs: list[Run]) -> Run:
    stats = {name: np.concatenate([run.stats[name] for run in runs], axis=1) for name in runs[0].stats}
    return Run(np.concatenate([run.points for run in runs], axis=1), stats)


def _build_untested_result(values: dict[str, Array], divergences: int, alpha: float, skip_reason: str) -> Result:
    """Return a result with no checks, but with the diagnostics of the draws `values` (chain, draw, ...)."""
    layout = Layout.from_examples({name: value[0] for name, value in values.items()})
    diagnostics = diagnose_chains(layout.flatten(values), layout.labels, divergences)
    return Result([], diagnostics, alpha, not_checked=[skip_reason])
