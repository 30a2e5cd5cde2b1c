"""Leave-one-out cross-validation (LOO), and model comparison by stacking (Yao et al., 2018).

PSIS-LOO (Vehtari, Gelman and Gabry, 2017) estimates log p(yᵢ | y₋ᵢ) by Pareto-smoothed importance sampling of the
posterior draws. The shape k of the Pareto tail that it fits to a row's importance ratios measures its reliability.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import arviz_stats
import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from arviz_stats.utils import ELPDDataLOO
from numpy.typing import NDArray
from scipy import special

from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.reporting.figures import workflow as figures
from bayestwin.comparisons.reporting.section import Reason, Section, find_failures
from bayestwin.comparisons.result import CheckResult, CheckType, Verdict
from bayestwin.comparisons.workflow.context import WorkflowContext
from bayestwin.comparisons.workflow.steps.step import Step

MAX_PARETO_K = 0.7
# A log-likelihood's variance is at least k²/2, so this keeps k under ½, and the importance ratios' variance finite.
_MAX_LOG_LIKELIHOOD_VARIANCE = 0.1
_MAX_STANDARD_ERRORS = 8.5  # high, because thousands of rows are tested and their importance ratios are skewed
_BIAS_COEFFICIENT = 0.3  # times k³, it bounds the bias of Pareto smoothing
_ROUNDING_TOLERANCE = 1e-6  # of an exact value: a row that depends on no parameter has a Monte Carlo error of 0
_MAX_DERIVED_ROWS = 8  # each needs a separate derivation


class CandidateModel(NamedTuple):
    """One of the models in a model comparison."""

    name: str
    log_evidence: float | None
    exact_loo: Array | None  # log p(yᵢ | y₋ᵢ) from a formula, (N,)
    log_likelihood: Array  # of each row under each posterior draw, (S, N)


def run_loo(context: WorkflowContext) -> Step:
    """Run PSIS-LOO on the model in `context`, compare it with any exact values, and return the step."""
    step = Step(Section("loo", "Leave-one-out"))
    log_likelihood = context.pointwise_log_likelihood
    omitted_names = [name for name in context.model.data if name not in context.log_likelihoods]
    for name in omitted_names:
        step.section.say(
            f"Leave-one-out cannot run on '{name}': its rows have missing cells, "
            "which can be integrated out only for an MvNormal or an MvStudentT."
        )
    if log_likelihood.shape[1] < 2:
        if not omitted_names:
            step.section.say("The model does not have its data as separate observations, so none can be left out.")
        return step

    estimates, pareto_k = compute_psis_loo(log_likelihood, compute_relative_ess(context.tree))
    in_sample = special.logsumexp(log_likelihood, axis=0) - np.log(len(log_likelihood))
    elpd, standard_error, p_loo, _ = array_stats.loo_summary(estimates, in_sample - estimates)
    unreliable_count = int((pareto_k > MAX_PARETO_K).sum())
    step.facts = {
        "psis": float(elpd),
        "standard_error": float(standard_error),
        "p_loo": float(p_loo),
        "max_pareto_k": float(np.fmax.reduce(pareto_k)),
        "rows": len(pareto_k),
        "unreliable_rows": unreliable_count,
    }
    k_by_label = dict(zip(context.observation_labels, pareto_k, strict=True))
    step.section.failures = find_failures(Reason.PARETO_K, k_by_label, MAX_PARETO_K)
    step.section.say(
        f"Leave-one-out (LOO) predicts each of the {len(pareto_k):,} rows from the others. The sum of their log "
        "predictive densities is the elpd (expected log predictive density). Pareto-smoothed importance sampling "
        f"(PSIS) estimates it by reweighting the draws: {elpd:.2f} ± {standard_error:.2f}. Pareto k measures a row's "
        f"influence, and above {MAX_PARETO_K} its estimate is unreliable, as it is for {unreliable_count} of the rows."
    )

    exact = _derive_exact_loo(context, pareto_k) if context.exact_loo is None else context.exact_loo
    has_exact = np.isfinite(exact)
    if has_exact.all():
        step.facts["exact"] = float(exact.sum())
        step.section.say(f"The exact elpd is {exact.sum():.2f}.")
    elif has_exact.any():
        corrected = float(np.where(has_exact, exact, estimates).sum())
        step.facts["corrected"] = corrected
        step.section.say(f"With exact values for {has_exact.sum():,} of the rows, the elpd is {corrected:.2f}.")
    if context.has_reliable_draws:
        check = _compare_with_exact("leave-one-out from draws", log_likelihood, estimates, exact, pareto_k)
        if check:
            step.record_check(check)
    _add_figure(step.section, estimates, pareto_k, exact)
    return step


def compare_models(candidates: Sequence[CandidateModel], evidence_label: str) -> Step:
    """Return the step that tabulates the `candidates`' LOO, stacking weights and, under `evidence_label`, evidence."""
    step = Step(Section("model_comparison", "Model comparison"))
    estimates: dict[str, Array] = {}
    pareto_k: dict[str, Array] = {}
    for candidate in candidates:
        estimates[candidate.name], pareto_k[candidate.name] = compute_psis_loo(candidate.log_likelihood)
    weights = _compute_stacking_weights(estimates)
    models = [
        {
            "name": name,
            "log_evidence": log_evidence,
            "exact_loo": None if exact is None else float(exact.sum()),
            "psis_loo": float(estimates[name].sum()),
            "unreliable_rows": int((pareto_k[name] > MAX_PARETO_K).sum()),
            "weight": weights[name],
        }
        for name, log_evidence, exact, _ in candidates
    ]
    step.facts = {"models": models}
    step.section.say(
        "The evidence measures how well a model's prior predicted the data, and LOO how well its posterior predicts "
        "a new row. Higher is better. The stacking weights give the weighted average of the models that predicts best."
    )
    header = ["model", evidence_label, "exact LOO", "PSIS-LOO", f"rows with k > {MAX_PARETO_K}", "stacking weight"]
    rows = ([f"{value:.2f}" if isinstance(value, float) else value for value in model.values()] for model in models)
    step.section.table("", header, rows)

    checks = []
    for name, _, exact, log_likelihood in candidates:
        if exact is None or not np.isfinite(exact).all():
            continue
        label = "alternative models' leave-one-out"
        check = _compare_with_exact(label, log_likelihood, estimates[name], exact, pareto_k[name])
        if check:
            checks.append(check.wrap(CheckReason.FOR_MODEL, name=name))
    failed_checks = [check for check in checks if check.verdict != Verdict.AGREE]
    if failed_checks:
        step.record_check(failed_checks[0])
    elif checks:
        summary = replace(checks[0], reason=CheckReason.LOO_MATCHES_FOR_MODELS, figures={"model_count": len(checks)})
        step.record_check(summary)
    return step


def compute_relative_ess(tree: xr.DataTree) -> float:
    """Return the mean ESS per draw of the posterior in `tree`, from which `az.loo` takes the Pareto tail's length."""
    sizes = np.concatenate([array.values.ravel() for array in arviz_stats.ess(tree, method="mean").data_vars.values()])
    posterior = tree["posterior"]
    return float(np.nanmean(sizes) / (posterior.sizes["chain"] * posterior.sizes["draw"]))


def compute_psis_loo(log_likelihood: Array, relative_ess: float = 1.0) -> tuple[Array, Array]:
    """Estimate each row's leave-one-out log density by Pareto-smoothed importance sampling.

    Parameters
    ----------
    log_likelihood : array of shape (S, N)
        The log-likelihood of each row under each posterior draw.
    relative_ess : float
        The effective sample size per draw.

    Returns
    -------
    estimates : array of shape (N,)
        The estimates of log p(yᵢ | y₋ᵢ).
    pareto_k : array of shape (N,)
        The fitted Pareto shapes. A row that depends on no parameter needs no reweighting, and has k = 0.
    """
    estimates = log_likelihood[0].copy()
    pareto_k = np.zeros(log_likelihood.shape[1])
    is_varying = np.ptp(log_likelihood, axis=0) > 0
    if is_varying.any():
        rows = np.ascontiguousarray(log_likelihood.T[is_varying])
        with warnings.catch_warnings(action="ignore"):  # the step itself reports a high Pareto k
            log_weights, pareto_k[is_varying] = array_stats.psislw(rows, r_eff=relative_ess)
        estimates[is_varying] = special.logsumexp(log_weights + rows, axis=1) - special.logsumexp(log_weights, axis=1)
    return estimates, pareto_k


def _derive_exact_loo(context: WorkflowContext, pareto_k: Array) -> Array:
    """Return exact LOO log densities (N,) for the rows of highest `pareto_k`, and for some others; NaN for the rest.

    The others are evenly spaced in the ranking by k, and test PSIS where it should be reliable.
    Rows with the same log-likelihood under every draw are duplicates, and share one derivation.
    """
    exact = np.full(len(pareto_k), np.nan)
    if context.exact is None:
        return exact
    _, unique_rows, inverse = np.unique(
        context.pointwise_log_likelihood, axis=1, return_index=True, return_inverse=True
    )
    ranking = np.argsort(-pareto_k[unique_rows], kind="stable")
    half_count = _MAX_DERIVED_ROWS // 2
    highest = ranking[:half_count]
    remaining = ranking[half_count:]
    evenly_spaced = np.linspace(0, len(remaining) - 1, min(len(remaining), half_count)).round().astype(int)
    for index in [*highest, *remaining[evenly_spaced]]:
        name, row_mask = context.locate_observation(unique_rows[index])
        exact[inverse.ravel() == index] = context.exact.compute_loo_log_density(name, row_mask)
    return exact


def _compute_stacking_weights(estimates: Mapping[str, Array]) -> dict[str, float]:
    """Return each model's stacking weight, given its leave-one-out log densities (N,) in `estimates`."""
    if len(estimates) == 1:
        return dict.fromkeys(estimates, 1.0)
    with warnings.catch_warnings(action="ignore"):
        elpds = {name: _to_elpd_data(log_densities) for name, log_densities in estimates.items()}
        weights = arviz_stats.compare(elpds, round_to="none")["weight"]
    return {name: float(weights[name]) for name in estimates}


def _to_elpd_data(log_densities: Array) -> ELPDDataLOO:
    """Wrap leave-one-out `log_densities` (N,) for ArviZ. The fields that stacking does not use are placeholders."""
    pointwise = xr.DataArray(log_densities, dims="row")
    return ELPDDataLOO(
        elpd=log_densities.sum(),
        se=np.sqrt(len(log_densities) * log_densities.var(ddof=1)),
        elpd_i=pointwise,
        n_data_points=len(log_densities),
        scale="log",
        p=0,
        n_samples=0,
        warning=False,
        good_k=MAX_PARETO_K,
        pareto_k=0 * pointwise,
    )


def _compare_with_exact(
    label: str, log_likelihood: Array, estimates: Array, exact: Array, pareto_k: Array
) -> CheckResult | None:
    """Compare PSIS-LOO's `estimates` with the `exact` values, on reliable rows. Return None if there is no such row.

    PSIS's standard error is that of a mean of the ratios 1/p(yᵢ | θ): their relative sd over √S. Smoothing adds a bias.
    """
    mask = _find_reliable_rows(log_likelihood, pareto_k) & np.isfinite(exact)
    if not mask.any():
        return None
    ratios = np.exp(exact[mask] - log_likelihood[:, mask])
    standard_errors = np.sqrt(np.mean((ratios - 1) ** 2, axis=0) / len(ratios))
    max_bias = _BIAS_COEFFICIENT * np.maximum(pareto_k[mask], 0) ** 3
    tolerances = _MAX_STANDARD_ERRORS * standard_errors + _ROUNDING_TOLERANCE + max_bias
    errors = np.abs(estimates - exact)[mask]
    verdict = Verdict.from_bool(np.all(errors <= tolerances))
    statistics = {"row_count": mask.sum(), "max_error": errors.max(), "mean_error": errors.mean()}
    return CheckResult(CheckType.LEAVE_ONE_OUT, verdict, CheckReason.LOO_COMPARED, statistics, label=label)


def _find_reliable_rows(log_likelihood: Array, pareto_k: Array) -> NDArray[np.bool_]:
    """Return a mask (N,) of the rows whose Pareto k is at least three standard errors below the threshold.

    That standard error is (1 + k)/√M, where the tail is fitted to M = 3√S draws. k is underestimated when the draws
    miss the tail, which is also when PSIS's error is largest. So a row's `log_likelihood` (S, N) must also have a low
    variance, which any draws estimate well.
    """
    margin = 3 * (1 + MAX_PARETO_K) / np.sqrt(3 * np.sqrt(len(log_likelihood)))
    has_low_variance = log_likelihood.var(axis=0) < _MAX_LOG_LIKELIHOOD_VARIANCE
    return np.asarray((pareto_k < MAX_PARETO_K - margin) & has_low_variance)


def _add_figure(section: Section, estimates: Array, pareto_k: Array, exact: Array) -> None:
    if np.isfinite(exact).any():
        panel_count = 2
        caption = "Each row's Pareto k, and PSIS-LOO against the exact value. Crosses mark unreliable rows."
    else:
        panel_count = 1
        caption = "Each row's Pareto k. Crosses mark unreliable rows."
    with section.figure("loo", caption, 1, panel_count, height=2.8, squeeze=False) as axes:
        figures.plot_loo(estimates, pareto_k, exact, MAX_PARETO_K, axes[0])
