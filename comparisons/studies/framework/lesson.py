"""`Lesson`, in which a study records its text, figures and verdicts, in the order that the report shows them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm

from bayestwin.comparisons.claim import ClaimLike
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reporting import page
from bayestwin.comparisons.reporting.section import Listing, Section, Table
from bayestwin.comparisons.reporting.wording import describe_verdict, list_warnings
from bayestwin.comparisons.result import Result, Verdict
from bayestwin.comparisons.verify import verify
from bayestwin.comparisons.workflow.context import REDUCED_MAX_DRAWS, DisplayOptions, WorkflowContext
from bayestwin.comparisons.workflow.counterparts import Counterparts
from bayestwin.comparisons.workflow.posterior import attach_draws, sample_posterior
from bayestwin.comparisons.workflow.steps.loo import CandidateModel
from bayestwin.comparisons.workflow.workflow import Workflow
from bayestwin.text import escape_controls

type _Functions = Callable[..., object] | Sequence[Callable[..., object]]

ALPHA = 0.0002
"""The false-alarm rate of each case. With fewer than 50 cases, that of a whole run is under 0.01."""


@dataclass(repr=False)
class Lesson(Section):
    """A study's section of the report. It is true if its verdict is "agree".

    The report shows the first `figure`. It collapses the later ones, and the tables.

    Attributes
    ----------
    seed : int
        The seed of the run.
    rng : numpy.random.Generator
        The generator for that seed.
    with_workflow : bool
        Whether the workflow's steps are enabled.
    """

    seed: int = 0
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    with_workflow: bool = False

    def introduce(self, title: str, question: str, *equations: str, summary: str = "") -> None:
        """Set the opening of the lesson.

        Parameters
        ----------
        title : str
            The lesson's heading.
        question : str
            The question that it answers.
        *equations : str
            The model, as lines of LaTeX.
        summary : str
            A paragraph that explains the model.
        """
        self.title = title
        self.question = question
        self.equations = equations
        self.summary = summary

    def show_twins(self, closed_form: _Functions, pymc: _Functions) -> None:
        """Show the source of the two twins side by side in the report.

        Parameters
        ----------
        closed_form, pymc : callable or list of callables
            The functions that make up each twin.
        """
        self.twins = [_list_sources(closed_form), _list_sources(pymc)]

    def verify(
        self, claim: ClaimLike, model: pm.Model, method: str = "both", *, case: str = "", **options: Any
    ) -> Result:
        """Check a claimed posterior against a PyMC model, and record the result as a case of this lesson.

        Parameters
        ----------
        claim, model, method, **options
            As in `bayestwin.comparisons.verify`. The lesson supplies `alpha` and `seed`.
        case : str
            A name that distinguishes this case from the study's others.

        Returns
        -------
        Result
            The verdict, with NUTS's draws thinned.
        """
        return self.record(case, verify(claim, model, method, alpha=ALPHA, seed=self.rng, **options))

    def workflow(
        self,
        model: pm.Model,
        *,
        case: int = -1,
        exact_loo: Array | None = None,
        candidates: Iterable[CandidateModel] = (),
        column_names: list[str] | None = None,
        sort_key: Array | None = None,
    ) -> None:
        """Run the workflow on a model that was verified, and add its steps. Do nothing unless `with_workflow`.

        Parameters
        ----------
        model : pm.Model
            The model of that case.
        case : int
            The index of the case whose draws to use. By default, the last.
        exact_loo : array of shape (N,), optional
            log p(yᵢ | y₋ᵢ) from a formula, to compare with PSIS-LOO.
        candidates : iterable of CandidateModel
            The models for the model comparison step.
        column_names : list of str, optional
            The names of the observed variable's columns.
        sort_key : array of shape (N,), optional
            The values by which residuals are sorted to test for autocorrelation. By default, the fitted values.
        """
        if not self.with_workflow:
            return
        result = self.cases[case].result
        exact = Counterparts.from_model(model, self.rng)
        if result.draws is None:
            result = attach_draws(result, sample_posterior(model, exact, ALPHA, self.rng, {}))
        context = WorkflowContext.from_draws(
            model,
            result.draws,
            self.rng,
            REDUCED_MAX_DRAWS,
            exact=exact,
            exact_loo=exact_loo,
            sort_key=sort_key,
            display=DisplayOptions(column_names),
        )
        self.attach_workflow(Workflow.run_steps(context, result, candidates), case)

    def attach_workflow(self, workflow: Workflow, case: int = -1) -> None:
        """Add the steps of `workflow`, and replace the result at the index `case` with the workflow's."""
        self.cases[case] = replace(self.cases[case], result=workflow.result)
        self.steps = [step.section for step in workflow.steps.values()]
        if name := self.cases[case].name:
            self.steps[0].summary = f"These steps are for the case “{name}”."
        self.facts["workflow"] = workflow.to_dict()

    @property
    def warnings(self) -> list[str]:
        """A sentence for each of the workflow's failed diagnostics."""
        return list_warnings([self])

    def write_report(self, path: str | Path) -> Path:
        """Write the lesson as one HTML file at `path`, and return its path."""
        return page.write(path, "One model, solved twice", [self], seed=self.seed)

    def __bool__(self) -> bool:
        """Return whether the verdict is "agree", so that `assert run_study(...)` can fail."""
        return self.verdict == Verdict.AGREE

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        lines = [f"{self.title}: {settings}"]
        for item in self.body:
            if isinstance(item, Table):
                lines.append(f"{item.title}:")
                for row in item.rows:
                    cells = [f"{heading} {cell}" for heading, cell in zip(item.header, row, strict=True)]
                    lines.append(f"  {', '.join(cells)}")
            elif isinstance(item, str):
                lines.append(item)
        lines.append(describe_verdict(self.cases) if self.cases else "Nothing was verified.")
        lines += [f"Warning: {escape_controls(warning)}" for warning in self.warnings]
        return "\n".join(lines)


def _list_sources(functions: _Functions) -> list[Listing]:
    if callable(functions):
        functions = [functions]
    return [Listing.from_function(function) for function in functions]
