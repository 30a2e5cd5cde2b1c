"""The sentences for a verdict, a failed diagnostic, and the rows that a fit used."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bayestwin.comparisons.reporting.section import Case, Failure, Reason, Section, get_overall_outcome
from bayestwin.comparisons.result import CheckType, Verdict
from bayestwin.text import format_rows

if TYPE_CHECKING:
    from bayestwin.comparisons.estimators.rows import TableSummary

MEANINGS = {
    "agree": (
        "The two sides gave the same answer in every check. That cannot show a mistake which both "
        "share, nor that the model fits the data. The list of checks also says what was left out."
    ),
    "disagree": (
        "The two sides differ by more than rounding or chance allows. One of them has a mistake, or they describe "
        "different models. The checks below say where."
    ),
    "inconclusive": "No mistake was shown, but one could not be ruled out. The checks below say why.",
    None: "These are closed-form results. They were not checked against a sampler.",
}
AGREE_WITH_WARNINGS = (
    "The closed form passed its comparison with the PyMC model. That says only that it is this model's posterior: "
    "the warnings at the top of this page are about the sampler or the model itself."
)
KNOWN_GAP = "The two sides are known to differ, and the checks found that difference."
CALIBRATION_MEANINGS = {
    "agree": "On data simulated from the prior, the posteriors put the true values where they should, "
    "as often as they should.",
    "disagree": "On data simulated from the prior, a posterior was too narrow, too wide or off centre more often than "
    "chance allows. The checks below say for which quantities.",
    "inconclusive": MEANINGS["inconclusive"],
}
LEGEND = (
    "error: the largest error in a mean, in posterior sds. resolution: the smallest error in a mean (in sds), and in "
    "an sd, that is detected 95% of the time. ESS: effective sample size, the equivalent number of independent draws. "
    "R-hat: near 1 if the chains have converged. div.: divergences, the sampler's failed trajectories. "
    "An exact check has none of these."
)
_MAX_NAMED_ITEMS = 3


def describe_table(table: TableSummary) -> list[str]:
    """Return a paragraph each on the columns in `table`, the file's rows, and the rows that the fit used."""
    paragraphs = [f"Columns used: {', '.join(table.column_names)}."]
    if table.file_rows:
        paragraphs.append(table.file_rows.describe(table.rows_used))
    text = f"Rows used: {table.rows_used:,}"
    if table.rows_dropped:
        cause = "missing values" if table.weights_column is None else "missing values or zero weight"
        text += f"; {table.rows_dropped:,} dropped for {cause}"
        if table.dropped_row_numbers is not None:
            text += f" ({format_rows(table.dropped_row_numbers)})"
    if table.emptiest_column:
        text += f", most of all in '{table.emptiest_column}'"
    if table.weights_column is not None:
        text += f". Each row counts '{table.weights_column}' times"
    return [*paragraphs, f"{text}."]


def describe_failure(failure: Failure) -> str:
    """Return a warning that gives the figures of `failure`, its threshold, and its consequence."""
    threshold = f"{failure.threshold:g}"
    count = f"{len(failure.items):,} of {failure.total:,}"
    match failure.reason:
        case Reason.DIVERGENCES:
            return (
                f"Divergences: {failure.value:,.0f} of {failure.total:,} draws diverged, and none should. The draws "
                "may miss part of the posterior: raise target_accept, or write a hierarchy in non-centred form."
            )
        case Reason.BFMI:
            return (
                f"BFMI is {failure.value:.3f} in the worst chain, below {threshold}. The sampler explores the "
                "posterior's tails slowly: reparameterize the model."
            )
        case Reason.RHAT:
            return (
                f"R-hat is above {threshold} for {count} parameters: {_format_items(failure, '.3f')}. "
                "The chains have not converged to one distribution."
            )
        case Reason.ESS_BULK:
            return (
                f"Bulk ESS is below {threshold} for {count} parameters: {_format_items(failure, '.0f')}. "
                "Means and medians from the draws are unreliable."
            )
        case Reason.ESS_TAIL:
            return (
                f"Tail ESS is below {threshold} for {count} parameters: {_format_items(failure, '.0f')}. "
                "Intervals from the draws are unreliable."
            )
        case Reason.INVALID_DRAWS:
            return f"The sampler's draws cannot be trusted: {failure.detail}."
        case Reason.TAIL_PROBABILITY:
            (event,) = failure.items
            return (
                f"{event} is {failure.value:.3f} in the draws, and {failure.threshold:.3f} in the closed form. "
                "Use the closed form."
            )
        case Reason.POSTERIOR_PREDICTIVE:
            return (
                f"The model does not reproduce {count} features of the data, whose posterior predictive tail "
                f"probability is below {threshold}: {_format_items(failure, '.4f', len(failure.items))}."
            )
        case Reason.PARETO_K:
            return (
                f"Pareto k is above {threshold} for {count} rows: {_format_items(failure, '.2f')}. "
                "Such a row has a strong influence on the posterior, and PSIS-LOO is unreliable for it."
            )
        case Reason.PRIOR_SENSITIVITY:
            return (
                f"Prior sensitivity is above {threshold} for {count} parameters: {_format_items(failure, '.3f')}. "
                "The prior is strong or conflicts with the data: check that it is the one you intend."
            )


def _format_items(failure: Failure, format_spec: str, max_count: int = _MAX_NAMED_ITEMS) -> str:
    items = [f"{name} ({value:{format_spec}})" for name, value in failure.items.items()]
    if len(items) > max_count:
        return f"{', '.join(items[:max_count])} and {len(items) - max_count:,} more"
    return ", ".join(items)


def list_warnings(sections: Sequence[Section]) -> list[str]:
    """Return a sentence for each failure in the sections' steps. With several sections, it starts with the name."""
    warnings = []
    for section in sections:
        prefix = f"{section.name}: " if len(sections) > 1 else ""
        warnings += [prefix + describe_failure(failure) for failure in section.step_failures]
    return warnings


def format_outcome(outcome: str, warning_count: int) -> str:
    """Return `outcome` with any `warning_count`, so that "agree" alone means that no step failed."""
    if not warning_count:
        return outcome
    return f"{outcome}, with {warning_count} {'warning' if warning_count == 1 else 'warnings'}"


def format_headline(sections: Sequence[Section]) -> str | None:
    """Return the sections' overall verdict with their number of warnings, or None if nothing was verified."""
    outcome = get_overall_outcome(sections)
    return outcome and format_outcome(outcome, sum(len(section.step_failures) for section in sections))


def describe_verdict(cases: Sequence[Case]) -> str:
    """Return a sentence on the `cases`: their first worst check or, if all agree, the resolution."""
    verdict = Verdict.find_worst(case.result.verdict for case in cases)
    worst_case = next(case for case in cases if case.result.verdict == verdict)
    check = worst_case.result.worst_check
    if worst_case.result.outcome != Verdict.AGREE:
        location = f" for {worst_case.name}" if worst_case.name else ""
        opening = (
            "The twins disagree" if verdict == Verdict.DISAGREE else f"The verdict is “{worst_case.result.outcome}”"
        )
        return f"{opening}{location} ({check.name}: {check.detail})."

    reasons = []
    if all(case.result.get_verdict(CheckType.DENSITY) for case in cases):
        reasons.append("their densities match at every point that was tried")
    resolutions = [case.result.resolution for case in cases if math.isfinite(case.result.resolution.sd)]
    if resolutions:
        mean, sd = map(max, zip(*resolutions, strict=True))
        reasons.append(f"the draws would have shown an error of {mean:.2g} sd in a mean, or of {sd:.0%} in an sd")
    scope = {1: "", 2: " in both cases"}.get(len(cases), f" in all {len(cases)} cases")
    return f"The twins agree{scope}: {', and '.join(reasons) or 'every exact check holds to within rounding'}."
