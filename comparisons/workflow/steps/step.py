"""The result of one step of the workflow."""

from dataclasses import asdict, dataclass, field
from typing import Any

from bayestwin.comparisons.reporting.section import Section
from bayestwin.comparisons.reporting.wording import describe_failure
from bayestwin.comparisons.result import CheckResult


@dataclass
class Step:
    """The result of one step of the workflow.

    Attributes
    ----------
    section : Section
        The step's part of the report. Its failed diagnostics are in `section.failures`.
    facts : dict
        The step's numbers, by name, as they appear in the JSON.
    closed_form_check : CheckResult or None
        The comparison of its Monte Carlo estimate with the closed form, if one was made.
    """

    section: Section
    facts: dict[str, Any] = field(default_factory=dict)
    closed_form_check: CheckResult | None = None

    def record_check(self, check: CheckResult) -> None:
        """Store `check`, a comparison with the closed form, and add it to the facts and the report."""
        self.closed_form_check = check
        self.facts["closed_form"] = check.to_dict()
        self.section.say(f"Against the closed form ({check.name}): {check.verdict}; {check.detail}.")

    def to_dict(self) -> dict[str, Any]:
        """Return the `facts`, with the failed diagnostics under "warnings"."""
        warnings = [asdict(failure) | {"message": describe_failure(failure)} for failure in self.section.failures]
        return self.facts | {"warnings": warnings}
