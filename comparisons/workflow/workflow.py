"""`Workflow`, which runs the steps in order and holds their results."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from xarray import DataTree

from bayestwin.comparisons.derivation.derive import DerivedPosterior
from bayestwin.comparisons.reporting import page
from bayestwin.comparisons.reporting.section import Case, Failure, Section
from bayestwin.comparisons.reporting.wording import describe_failure, describe_verdict, format_outcome
from bayestwin.comparisons.result import ALPHA, CheckResult, CheckType, Result, Verdict
from bayestwin.comparisons.workflow.context import WorkflowContext, select_scalars
from bayestwin.comparisons.workflow.steps.diagnostics import diagnose_sampler
from bayestwin.comparisons.workflow.steps.loo import CandidateModel, compare_models, run_loo
from bayestwin.comparisons.workflow.steps.predictive import check_posterior_predictive, check_prior_predictive
from bayestwin.comparisons.workflow.steps.sensitivity import check_prior_sensitivity
from bayestwin.comparisons.workflow.steps.step import Step
from bayestwin.text import escape_controls

_STEP_ALPHA_RATIO = 0.25  # the total false-alarm rate of the steps' comparisons, over that of the agreement test
AGREEMENT_ALPHA = ALPHA / (1 + _STEP_ALPHA_RATIO)  # so that the agreement test and the steps add up to ALPHA
_COMPARISON_COUNT = 4  # with a closed form, in all the steps
_MAX_SUMMARY_ROWS = 30
_GOODNESS_OF_FIT = "how well the model fits the data, which the workflow's other numbers describe"


@dataclass(frozen=True, repr=False)
class Workflow:
    """The results of the Bayesian workflow for one model.

    Attributes
    ----------
    result : Result
        The agreement test, with the steps' comparisons against closed forms. Its `draws` have all of ArviZ's groups.
    steps : dict
        Each `Step` by name, in the order of the report.
    closed_form : DerivedPosterior or None
        The posterior that `derive` found for a PyMC model.
    """

    result: Result
    steps: dict[str, Step]
    closed_form: DerivedPosterior | None = None

    @classmethod
    def run_steps(
        cls,
        context: WorkflowContext,
        result: Result,
        candidates: Iterable[CandidateModel] = (),
        evidence_label: str = "log evidence",
    ) -> Self:
        """Run every step. Each comparison of a closed form with Monte Carlo counts towards the verdict.

        Parameters
        ----------
        context : WorkflowContext
            The model and its draws.
        result : Result
            The agreement test's result.
        candidates : iterable of CandidateModel
            The models for the model comparison step. With none, that step is omitted.
        evidence_label : str
            The heading of the candidates' `log_evidence` column.

        Returns
        -------
        Workflow
        """
        logging.getLogger(__name__).info("running the workflow's checks")
        candidates = list(candidates)
        alpha = result.alpha * _STEP_ALPHA_RATIO / _COMPARISON_COUNT
        context = replace(context, alpha=alpha, has_reliable_draws=_has_reliable_draws(result))
        agreement = Step(Section("agreement", "Agreement"))
        with np.errstate(all="ignore"):  # draws from a vague prior overflow, and so do those of divergent chains
            steps = [
                check_prior_predictive(context),
                diagnose_sampler(context, result.diagnostics),
                agreement,
                check_posterior_predictive(context),
            ]
            sensitivity_step = check_prior_sensitivity(
                context
            )  # before leave-one-out exhausts the budget of `context.exact`
            steps.append(run_loo(context))
            if candidates:
                steps.append(compare_models(candidates, evidence_label))
            steps.append(sensitivity_step)

        checks = [step.closed_form_check for step in steps if step.closed_form_check]
        result = _add_step_checks(replace(result, draws=context.tree), checks)
        agreement.facts["verdict"] = result.verdict
        agreement.section.say(describe_verdict([Case("", result, 0)]))
        agreement.section.add_error_figure(result)
        return cls(result, {step.section.name: step for step in steps})

    @property
    def draws(self) -> DataTree | None:
        """ArviZ's DataTree, with the posterior, prior, predictive and log-likelihood groups."""
        return self.result.draws

    @property
    def failures(self) -> list[Failure]:
        """Each diagnostic that is past its threshold, in the order of the steps."""
        return [failure for step in self.steps.values() for failure in step.section.failures]

    @property
    def warnings(self) -> list[str]:
        """A sentence for each of the `failures`."""
        return [describe_failure(failure) for failure in self.failures]

    def to_dict(self) -> dict[str, Any]:
        """Return each step's numbers and warnings, by the step's name."""
        return {name: step.to_dict() for name, step in self.steps.items()}

    def write_report(self, path: str | Path, title: str = "The Bayesian workflow") -> Path:
        """Write one HTML file with any warnings, the posterior, the verdict, and then each step.

        Parameters
        ----------
        path : str or Path
            The file to write.
        title : str
            The page's title.

        Returns
        -------
        Path
            The file that was written.
        """
        section = Section("workflow", "The posterior", answer_first=True, steps_expanded=True)
        if self.closed_form:
            section.say("    " + str(self.closed_form))
        if self.draws is not None:
            section.table("From the draws", ["parameter", "mean", "sd", "5%", "95%"], _summarize_draws(self.draws))
        self.add_to(section)
        return page.write(path, title, [section])

    def add_to(self, section: Section) -> dict[str, Any]:
        """Add the verdict and the steps to a report's `section`, and return them as entries for its JSON."""
        section.record("", self.result)
        section.steps = [step.section for step in self.steps.values()]
        return {"verification": self.result.to_dict(), "workflow": self.to_dict()}

    def __repr__(self) -> str:
        lines = [str(self.closed_form)] if self.closed_form else []
        for step in self.steps.values():
            paragraphs = [escape_controls(item) for item in step.section.body if isinstance(item, str)]
            lines.append("\n  ".join([step.section.title, *paragraphs]))
        lines += [f"Warning: {escape_controls(warning)}" for warning in self.warnings]
        verdict = f"Verdict: {format_outcome(self.result.outcome, len(self.failures))}"
        lines.append("\n  ".join([verdict, *self.result.summarize()]))
        return "\n".join(lines)


def _has_reliable_draws(result: Result) -> bool:
    """Return whether the draws passed both their diagnostics and the test against the closed form.

    Chains that missed a mode pass the first and fail the second.
    """
    has_failed_test = any(check.type == CheckType.DRAWS and check.verdict != Verdict.AGREE for check in result.checks)
    return not (has_failed_test or result.diagnostics.failure)


def _add_step_checks(result: Result, checks: list[CheckResult]) -> Result:
    """Return `result` with the steps' `checks`. An inconclusive one goes in `not_checked`, and changes no verdict."""
    conclusive = []
    not_checked = list(result.not_checked)
    for check in checks:
        if check.verdict == Verdict.INCONCLUSIVE:
            not_checked.append(f"{check.name}, as too few draws remain after thinning")
        else:
            conclusive.append(check)
    if not _has_reliable_draws(result):
        not_checked.append("the workflow's Monte Carlo estimates, as NUTS's draws are unreliable")
    not_checked.append(_GOODNESS_OF_FIT)
    alpha = result.alpha * (1 + _STEP_ALPHA_RATIO)
    return replace(result, checks=result.checks + conclusive, not_checked=not_checked, alpha=alpha)


def _summarize_draws(tree: DataTree) -> list[list[str]]:
    """Return a table row for each of the posterior's first entries: its label, mean, sd, and 5% and 95% quantiles."""
    rows = []
    for name, draws in select_scalars(tree, _MAX_SUMMARY_ROWS).items():
        sd = draws.std()
        # Two significant digits of the sd: Monte Carlo error makes any further digit meaningless.
        decimals = max(1 - int(np.floor(np.log10(sd))), 0) if np.isfinite(sd) else 0
        numbers = [draws.mean(), sd, *np.quantile(draws, [0.05, 0.95])]
        rows.append([name, *(f"{number:.{decimals}f}" for number in numbers)])
    return rows
