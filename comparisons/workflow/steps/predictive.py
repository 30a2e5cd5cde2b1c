"""Prior and posterior predictive checks, which compare simulated data sets with the observed one.

The posterior predictive p-values are those of Gelman, Meng and Stern (1996).
"""

import numpy as np

from bayestwin.comparisons.monte_carlo.moments import check_expectations
from bayestwin.comparisons.parameters.layout import TINY, Array, Values
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.reporting.figures import workflow as figures
from bayestwin.comparisons.reporting.section import Failure, Reason, Section, find_failures
from bayestwin.comparisons.workflow.context import PRIOR_DRAWS, WorkflowContext
from bayestwin.comparisons.workflow.steps.discrepancies import is_binary, select_discrepancies
from bayestwin.comparisons.workflow.steps.step import Step

MIN_TAIL_PROBABILITY = 0.005  # a p-value that is nearer than this to 0 or to 1 is flagged
_MAX_FIGURES = 3  # one for each observed variable
_TIE_TOLERANCE = 1e-9  # relative: two statistics that are nearer than this differ only in the order of summation
_MAX_LOG_LIKELIHOOD_VARIANCE = 0.5  # below this, the likelihood's mean over 1,000 draws is approximately normal


def check_prior_predictive(context: WorkflowContext) -> Step:
    """Return the step that simulates data from the prior of the model in `context`, and reports their range."""
    step = Step(Section("prior_predictive", "Prior predictive check"))
    draws = context.prior_draws
    if isinstance(draws, str):
        step.section.say(f"No data can be simulated from this model's prior, as {draws}.")
        return step
    draw_count = len(draws[context.model.free_names[0]])
    if draw_count < PRIOR_DRAWS:
        step.section.say(
            f"Some of the prior's draws are too extreme to simulate data from. This step uses {draw_count} others."
        )

    for name, data in context.model.data.items():
        simulated = context.to_tables(name, draws[name])
        observed = context.to_tables(name, data[None])[0]
        values = simulated[..., 0]
        label = context.get_column_names(name)[0]
        if is_binary(simulated):
            values = values.sum(axis=1)
            label = f"the total of {label}"
        lower, upper = np.nanquantile(values, [0.05, 0.95]) + context.display.offset
        step.section.say(f"Under the prior, {label} is between {lower:.4g} and {upper:.4g} with 90% probability.")
        sd_ratio = np.nanstd(simulated, axis=(0, 1)) / np.maximum(np.nanstd(observed, axis=0), TINY)
        if not step.facts:  # they describe the first observed variable
            step.facts = {"interval": np.array([lower, upper]), "spread_ratio": sd_ratio}

    log_evidence = context.exact.posterior.log_evidence if context.exact else None
    if log_evidence is not None:
        step.facts["log_evidence"] = log_evidence
        step.section.say(
            f"The log evidence, the log density of the observed data under the prior, is exactly {log_evidence:.4f}."
        )
    _add_figures(step.section, context, draws, "prior")
    return step


def check_posterior_predictive(context: WorkflowContext) -> Step:
    """Return the step that compares data simulated from the posterior in `context` with the observed data."""
    step = Step(Section("posterior_predictive", "Posterior predictive check"))
    replicated = context.replicated_data
    if isinstance(replicated, str):
        step.section.say(f"No data can be simulated from this model, as {replicated}.")
        return step
    p_values = compute_p_values(context)
    flagged = list_flagged(p_values)
    step.facts = {"p_values": p_values, "flagged": flagged}
    step.section.failures = _find_failures(p_values)
    if not flagged:
        step.section.say("Data simulated from the posterior resemble the observed data in every test statistic.")
    title = "Each p-value is the fraction of simulated data sets whose statistic exceeds the observed one"
    rows = ([name, f"{p_value:.3f}", "flagged" if name in flagged else ""] for name, p_value in p_values.items())
    step.section.table(title, ["test statistic", "p-value", ""], rows)
    _check_predictive_density(step, context)
    _add_figures(step.section, context, replicated, "posterior")
    return step


def compute_p_values(context: WorkflowContext) -> dict[str, float]:
    """Return P(T(replicated) ≥ T(observed)) by the name of each discrepancy T, for `context`. A tie counts as half."""
    replicated_data = context.replicated_data
    assert not isinstance(replicated_data, str)
    p_values = {}
    for name, data in context.model.data.items():
        replicated = context.to_tables(name, replicated_data[name])
        observed = context.to_tables(name, data[None])
        is_vector = data.ndim == 1
        means = _compute_finite_means(context, name) if is_vector else None
        column_names = context.get_column_names(name)
        discrepancies = select_discrepancies(observed[0], replicated, means, column_names, context.sort_key, is_vector)
        prefix = f"{name}: " if len(replicated_data) > 1 else ""
        for label, discrepancy in discrepancies.items():
            replicated_values = discrepancy(replicated)
            observed_values = discrepancy(observed)
            is_tied = np.isclose(replicated_values, observed_values, rtol=_TIE_TOLERANCE, atol=0)
            signs = np.where(is_tied, 0, np.sign(replicated_values - observed_values))
            p_values[prefix + label] = float(np.nanmean(signs + 1) / 2)
    return p_values


def list_flagged(p_values: dict[str, float]) -> list[str]:
    """Return the names of the `p_values` that are within `MIN_TAIL_PROBABILITY` of 0 or of 1, in their order."""
    failed_names = {name for failure in _find_failures(p_values) for name in failure.items}
    return [name for name in p_values if name in failed_names]


def _find_failures(p_values: dict[str, float]) -> list[Failure]:
    tails = {name: min(p_value, 1 - p_value) for name, p_value in p_values.items()}
    return find_failures(Reason.POSTERIOR_PREDICTIVE, tails, MIN_TAIL_PROBABILITY, is_minimum=True)


def _compute_finite_means(context: WorkflowContext, name: str) -> Array | None:
    """Return the mean (S, rows, columns) of the observed variable `name` under each draw, or None if not finite."""
    means = context.model.compute_means(name, context.values)
    if means is None or not np.isfinite(means).all():
        return None
    return context.to_tables(name, means)


def _check_predictive_density(step: Step, context: WorkflowContext) -> None:
    """Compare the Monte Carlo estimate of p(ỹ | y) = E[p(ỹ | θ) | y] with its exact value, at ỹ = one observation.

    The observation is the one whose log-likelihood has the highest variance below `_MAX_LOG_LIKELIHOOD_VARIANCE`.
    """
    log_likelihood = context.pointwise_log_likelihood
    variances = log_likelihood.var(axis=0)
    is_eligible = (variances > 0) & (variances < _MAX_LOG_LIKELIHOOD_VARIANCE)
    if context.exact is None or not is_eligible.any():
        return
    row = int(np.where(is_eligible, variances, 0).argmax())
    exact = context.exact.compute_predictive_log_density(*context.locate_observation(row))
    if np.isnan(exact):
        return
    step.facts["exact"] = {"row": row, "log_density": exact}
    step.section.say(f"The log predictive density at the value of observation {row} is exactly {exact:.4f}.")
    if context.has_reliable_draws:
        ratios = np.exp(log_likelihood[:, row] - exact).reshape(context.chain_count, -1, 1)
        check = check_expectations("predictive density", np.ones(1), ratios, context.alpha)
        step.record_check(check.wrap(CheckReason.PREDICTIVE_RATIO, ratio=ratios.mean()))


def _add_figures(section: Section, context: WorkflowContext, datasets: Values, source: str) -> None:
    """Plot the first column of each observed variable against its simulated `datasets`, drawn from the `source`.

    For a single value or for binary data, the plot is of the total.
    """
    caption = f"Data sets simulated from the {source}, with the observed one as a black line."
    offset = context.display.offset
    for index, name in enumerate(list(context.model.data)[:_MAX_FIGURES]):
        simulated = context.to_tables(name, datasets[name])[..., 0]
        observed = context.to_tables(name, context.model.data[name][None])[0, :, 0]
        label = context.get_column_names(name)[0]
        figure_name = section.name.replace("_", "-")
        if index > 0:
            figure_name += f"-{index + 1}"
        with section.figure(figure_name, caption, height=2.5) as ax:
            if len(observed) == 1 or is_binary(simulated):
                figures.plot_totals(simulated + offset, observed + offset, label, ax)
            else:
                figures.plot_predictive(simulated + offset, observed + offset, label, ax)
