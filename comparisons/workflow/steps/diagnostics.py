"""Convergence diagnostics of the sampler.

R-hat, bulk ESS and tail ESS are the rank-normalized ones of Vehtari et al. (2021), with that paper's thresholds.
BFMI is Betancourt's (2016) energy diagnostic.
"""

import numpy as np
from arviz_base import rcParams
from arviz_stats.base import array_stats

from bayestwin.comparisons.draws.diagnostics import CONVERGENCE
from bayestwin.comparisons.parameters.layout import Values, merge_chains
from bayestwin.comparisons.reporting.figures import workflow as figures
from bayestwin.comparisons.reporting.section import Failure, Reason, Section, find_failures
from bayestwin.comparisons.result import Diagnostics
from bayestwin.comparisons.workflow.context import WorkflowContext, select_scalars
from bayestwin.comparisons.workflow.steps.step import Step

MIN_BFMI = 0.3
MIN_ESS = 400
TAIL_PROBABILITY = 0.02
_MAX_TAIL_RATIO = 2  # between the draws' tail probability and the exact one
_EXACT_DRAW_COUNT = 20_000  # these estimate TAIL_PROBABILITY with a relative error of 5%
_MAX_TAIL_PARAMETERS = 200  # so that the exact draws take at most 32 MB
_MAX_TABLE_ROWS = 12
_MAX_TRACES = 3
_TRACE_LENGTH = 300  # draws per chain: longer traces are too dense to read


def diagnose_sampler(context: WorkflowContext, run: Diagnostics) -> Step:
    """Return the step that diagnoses every parameter in `context`. `run` describes the draws before thinning."""
    step = Step(Section("diagnostics", "Sampler diagnostics"))
    parameters = select_scalars(context.diagnostic_tree)
    statistics = _compute_statistics(parameters)
    bfmi = context.draws["sample_stats"].attrs.get("bfmi") if "sample_stats" in context.draws else None
    step.facts = {
        "rhat": np.fmax.reduce(list(statistics[Reason.RHAT].values()), initial=np.nan),
        "bfmi": bfmi,
        "divergences": run.divergences,
        "ess_bulk": np.fmin.reduce(list(statistics[Reason.ESS_BULK].values()), initial=np.nan),
        "ess_tail": np.fmin.reduce(list(statistics[Reason.ESS_TAIL].values()), initial=np.nan),
    }

    failures = _find_sampler_failures(run, bfmi, statistics)
    if failures or not context.has_reliable_draws:
        failures += _find_tail_failures(context)
    step.section.failures = failures

    step.section.say(
        "The effective sample size (ESS) is the number of independent draws that would give the same precision, and "
        f"should be at least {MIN_ESS}. R-hat compares the variance between chains with that within them, and should "
        f"be at most {CONVERGENCE.max_rhat_to_agree}."
    )
    if parameters:
        _add_table(step.section, parameters, statistics)
        _add_traces(step.section, select_scalars(context.diagnostic_tree, _MAX_TRACES))
    return step


def _compute_statistics(parameters: Values) -> dict[Reason, dict[str, float]]:
    """Return R-hat, bulk ESS and tail ESS by parameter, as in `az.summary`. Each parameter is (chain, draw)."""
    tail = (1 - rcParams["stats.ci_prob"]) / 2
    return {
        Reason.RHAT: {name: float(array_stats.rhat(draws)) for name, draws in parameters.items()},
        Reason.ESS_BULK: {name: float(array_stats.ess(draws, method="bulk")) for name, draws in parameters.items()},
        Reason.ESS_TAIL: {
            name: float(array_stats.ess(draws, method="tail", prob=tail)) for name, draws in parameters.items()
        },
    }


def _find_sampler_failures(
    run: Diagnostics, bfmi: float | None, statistics: dict[Reason, dict[str, float]]
) -> list[Failure]:
    failures = []
    if run.divergences:
        failures.append(Failure(Reason.DIVERGENCES, int(run.divergences), 0, run.draws))
    if bfmi is not None and bfmi < MIN_BFMI:
        failures.append(Failure(Reason.BFMI, bfmi, MIN_BFMI))
    failures += find_failures(Reason.RHAT, statistics[Reason.RHAT], CONVERGENCE.max_rhat_to_agree)
    failures += find_failures(Reason.ESS_BULK, statistics[Reason.ESS_BULK], MIN_ESS, is_minimum=True)
    failures += find_failures(Reason.ESS_TAIL, statistics[Reason.ESS_TAIL], MIN_ESS, is_minimum=True)
    if run.problem and not failures:  # constant, non-finite or duplicated chains, which these statistics miss
        failures.append(Failure(Reason.INVALID_DRAWS, np.nan, np.nan, run.draws, detail=run.problem))
    return failures


def _find_tail_failures(context: WorkflowContext) -> list[Failure]:
    """Measure the bias of unreliable draws: report the closed form's tail probability that they estimate worst."""
    if context.exact is None or sum(value[0].size for value in context.values.values()) > _MAX_TAIL_PARAMETERS:
        return []
    exact = context.exact.posterior.sample(_EXACT_DRAW_COUNT, context.rng)
    sampled = merge_chains(context.diagnostic_values)
    names = [variable.name for variable in context.model.model.free_RVs if variable.dtype == "float64"]
    probabilities = {}
    for name in names:
        lower, upper = np.quantile(exact[name], [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY], axis=0)
        for index in np.ndindex(lower.shape):
            if lower[index] == upper[index]:  # a constant entry, such as a correlation matrix's diagonal
                continue
            label = f"{name}{list(index) or ''}"
            draws = sampled[name][:, *index]
            probabilities[f"P({label} < {lower[index]:.3g})"] = float(np.mean(draws < lower[index]))
            probabilities[f"P({label} > {upper[index]:.3g})"] = float(np.mean(draws > upper[index]))

    errors = {event: abs(np.log(probability / TAIL_PROBABILITY)) for event, probability in probabilities.items()}
    worst = max(errors, key=lambda event: errors[event], default=None)
    if worst is None or errors[worst] <= np.log(_MAX_TAIL_RATIO):
        return []
    value = probabilities[worst]
    return [Failure(Reason.TAIL_PROBABILITY, value, TAIL_PROBABILITY, len(probabilities), {worst: value})]


def _add_table(section: Section, parameters: Values, statistics: dict[Reason, dict[str, float]]) -> None:
    bulk = statistics[Reason.ESS_BULK]
    tail = statistics[Reason.ESS_TAIL]
    rhat = statistics[Reason.RHAT]
    names = list(parameters)
    title = f"Of {parameters[names[0]].size:,} draws"
    if len(names) > _MAX_TABLE_ROWS:
        title += f": the {_MAX_TABLE_ROWS} of {len(names):,} parameters with the lowest ESS"
        names = sorted(names, key=lambda name: min(bulk[name], tail[name]))[:_MAX_TABLE_ROWS]
    rows = ([name, f"{bulk[name]:.0f}", f"{tail[name]:.0f}", f"{rhat[name]:.3f}"] for name in names)
    section.table(title, ["parameter", "bulk ESS", "tail ESS", "R-hat"], rows)


def _add_traces(section: Section, parameters: Values) -> None:
    traces = {name: draws[:, :_TRACE_LENGTH] for name, draws in parameters.items()}
    caption = "Trace plots of the first draws, with one colour for each chain. Well-mixed chains overlap everywhere."
    with section.figure("chains", caption, len(traces), height=0.6 + 1.1 * len(traces), squeeze=False) as axes:
        figures.plot_traces(traces, axes[:, 0])
