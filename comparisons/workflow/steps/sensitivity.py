"""Power-scaling sensitivity (Kallioinen et al., 2024): how the posterior moves when the prior is raised to a power."""

import warnings

import arviz_stats
import numpy as np
from arviz_base import from_dict

from bayestwin.comparisons.monte_carlo.judgement import is_heavy_tailed
from bayestwin.comparisons.monte_carlo.moments import check_expectations
from bayestwin.comparisons.parameters.layout import Array, Values
from bayestwin.comparisons.reporting.section import Reason, Section, find_failures
from bayestwin.comparisons.workflow.context import WorkflowContext, select_scalars
from bayestwin.comparisons.workflow.imputation import find_imputed_names
from bayestwin.comparisons.workflow.steps.step import Step

SENSITIVITY_THRESHOLD = 0.05  # ArviZ's
STRONG_SENSITIVITY_THRESHOLD = 0.1
_MAX_PARAMETERS = 60
_MAX_TABLE_ROWS = 6
_FLAT_PRIOR_TOLERANCE = 1e-9  # a log prior whose range over the draws is smaller varies only by rounding
_MAX_POWER_INCREMENT = 0.1
_MAX_LOG_WEIGHT_RANGE = 2.0  # of the importance weights: with more, a few draws would dominate the average


def check_prior_sensitivity(context: WorkflowContext) -> Step:
    """Return the step that measures how sensitive each parameter of the model in `context` is to the prior."""
    step = Step(Section("sensitivity", "Sensitivity to the prior"))
    if not np.ptp(context.log_prior) > _FLAT_PRIOR_TOLERANCE:
        step.section.say("The prior density is the same at every draw, so raising it to a power changes nothing.")
        return step
    scores = _compute_scores(context)
    sensitive_names = [name for name, score in scores.items() if score > SENSITIVITY_THRESHOLD]
    step.facts = {"scores": scores, "sensitive": sensitive_names}
    # Weakly informative priors often put one parameter, or a minority, just over ArviZ's threshold.
    is_widespread = len(sensitive_names) > max(len(scores) / 2, 1)
    threshold = SENSITIVITY_THRESHOLD if is_widespread else STRONG_SENSITIVITY_THRESHOLD
    step.section.failures = find_failures(Reason.PRIOR_SENSITIVITY, scores, threshold)
    step.section.say(
        "Power-scaling sensitivity is how far the posterior moves when the prior density is raised to a power near 1. "
        f"Above {SENSITIVITY_THRESHOLD}, the prior matters: it does for {len(sensitive_names)} of {len(scores)} "
        "parameters."
    )
    names = sorted(scores, key=lambda name: -scores[name])[:_MAX_TABLE_ROWS]
    rows = ([name, f"{scores[name]:.3f}"] for name in names)
    step.section.table("The most sensitive", ["parameter", "sensitivity"], rows)
    _check_power_scaled_means(step, context)
    return step


def _compute_scores(context: WorkflowContext) -> dict[str, float]:
    """Return ArviZ's power-scaling sensitivity to the prior, by parameter."""
    parameters = select_scalars(context.tree, _MAX_PARAMETERS, excluded=find_imputed_names(context.model.model))
    if not parameters:
        return {}
    draws = np.stack(list(parameters.values()), axis=-1)  # (chain, draw, parameter)
    log_prior = context.log_prior.reshape(draws.shape[:2])
    tree = from_dict({"posterior": {"parameters": draws}, "log_prior": {"total": log_prior}})
    with warnings.catch_warnings(action="ignore"):
        scores = arviz_stats.psense(tree, group="prior")["parameters"].values
    return dict(zip(parameters, scores.tolist(), strict=True))


def _check_power_scaled_means(step: Step, context: WorkflowContext) -> None:
    """Check that the draws, weighted by prior^(power − 1), average to the exact means under the power-scaled prior."""
    if context.exact is None:
        return
    log_prior = context.log_prior
    increment = min(_MAX_POWER_INCREMENT, _MAX_LOG_WEIGHT_RANGE / float(np.ptp(log_prior)))
    power = 1 + increment
    scaled_posterior = context.exact.derive_power_scaled(context.log_priors, power)
    if scaled_posterior is None:
        return
    names = [name for name in scaled_posterior.mean if name in context.values]
    if not names:
        return

    scaled_mean = _concatenate_entries(scaled_posterior.mean, names)
    mean = _concatenate_entries(context.exact.posterior.mean, names)
    sd = _concatenate_entries(context.exact.posterior.sd, names)
    has_moments = np.isfinite(scaled_mean) & np.isfinite(sd) & (sd > 0)
    if not has_moments.any():
        return
    max_shift = float(np.max(np.abs(scaled_mean[has_moments] - mean[has_moments]) / sd[has_moments]))
    step.facts["exact"] = {"power": power, "largest_shift": max_shift}
    step.section.say(f"With the prior to the power {power:.4g}, no exact mean moves by more than {max_shift:.2g} sd.")

    draws = np.hstack([context.values[name].reshape(len(log_prior), -1) for name in names])  # (S, entry)
    # The standard error of a heavy-tailed or constant entry's average cannot be estimated well.
    mask = has_moments & ~is_heavy_tailed(draws) & (np.ptp(draws, axis=0) > 0)
    if context.has_reliable_draws and mask.any():
        weights = np.exp(increment * (log_prior - log_prior.max()))
        errors = (weights / weights.mean())[:, None] * (draws[:, mask] - scaled_mean[mask]) / sd[mask]
        errors = errors.reshape(context.chain_count, -1, mask.sum())
        label = f"means with the prior to the power {power:.4g}"
        step.record_check(check_expectations(label, np.zeros(mask.sum()), errors, context.alpha))


def _concatenate_entries(values: Values, names: list[str]) -> Array:
    return np.hstack([np.ravel(values[name]) for name in names])
