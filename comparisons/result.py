"""The outcome of a comparison.

A `Result` holds one `CheckResult` for each check, and its verdict is the worst of theirs. A check is data: a type, a
verdict, a reason code and figures. Its sentence is made from those, by `reasons.py`, when it is displayed.
`merge_results` makes one result of several.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum, auto
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bayestwin.comparisons.estimates import Distance, Parameter, Statistic, plot_errors
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.text import escape_controls, to_json, to_json_types

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame
    from xarray import DataTree

ALPHA = 0.001  # the default false-alarm rate


class Verdict(StrEnum):
    """The status of one check, or of a whole comparison."""

    AGREE = "agree"
    DISAGREE = "disagree"
    INCONCLUSIVE = "inconclusive"

    @classmethod
    def from_bool(cls, passed: object) -> Verdict:
        """Return "agree" if `passed` is true, and else "disagree"."""
        return cls.AGREE if passed else cls.DISAGREE

    @classmethod
    def find_worst(cls, verdicts: Iterable[Verdict]) -> Verdict:
        """Return the most severe of the `verdicts`: agreement needs all of them to agree."""
        return max(verdicts, key=lambda verdict: verdict.severity)

    @property
    def severity(self) -> int:
        """0 for "agree", 1 for "inconclusive" and 2 for "disagree"."""
        return [Verdict.AGREE, Verdict.INCONCLUSIVE, Verdict.DISAGREE].index(self)


class CheckType(StrEnum):
    """What a check compares. `verify` lists its checks in this order."""

    DENSITY = auto()  # the claim's density with the model's
    EVIDENCE = auto()  # the claim's log evidence with the model's
    DRAWS = auto()  # the claim with a sampler's draws
    SAMPLER = auto()  # the claim's own sampler with its distribution
    MOMENTS = auto()  # the claim's stated moments with its distribution
    REFERENCE_DRAWS = auto()  # the diagnostics of the reference in `check_samplers`
    EXPECTATIONS = auto()  # averages of draws with their exact values
    CONDITIONAL = auto()  # a Gibbs step with the model's full conditional

    REPORTED_VALUES = auto()  # a fit's numbers with its twin's
    PRECISION = auto()  # a fit's rounding error with its posterior sds
    SIZE = auto()  # a fit's parameter count with the limit for sampling
    MAXIMUM = auto()  # a mixture fit with the nearest maximum of its twin's likelihood
    BEST_MODE = auto()  # a mixture fit with a second search's
    MODE = auto()  # MAP-EM's fixed point with the mode of the twin's posterior
    CONJUGATE_UPDATE = auto()  # NUTS's draws of a mixture with the closed form given labels
    GIBBS = auto()  # NUTS's draws of a mixture with a Gibbs sampler's
    POINT_ESTIMATE = auto()  # EM's parameters with the posterior means
    PARTITION = auto()  # two clusterings of the same rows

    CLOSED_FORM = auto()  # whether the workflow has a posterior to compare its draws with
    LEAVE_ONE_OUT = auto()  # PSIS-LOO with exact leave-one-out
    RANKS = auto()  # a calibration's ranks with the uniform distribution
    KNOWN_GAP = auto()  # an approximation's error with the error that is expected of it


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check.

    Attributes
    ----------
    type : CheckType
        What was compared.
    verdict : Verdict
        The check's status.
    reason : CheckReason
        Why it has that verdict.
    figures : mapping
        The numbers and names that the reason refers to.
    label : str, optional
        The check's name, where its type is not specific enough.
    """

    type: CheckType
    verdict: Verdict
    reason: CheckReason
    figures: Mapping[str, object] = field(default_factory=dict, hash=False)
    label: str | None = None

    @property
    def name(self) -> str:
        """The `label`, or else the type."""
        return self.label or self.type.replace("_", " ")

    @property
    def detail(self) -> str:
        """The reason and its figures as a sentence."""
        return self.reason.format(self.figures)

    def wrap(self, reason: CheckReason, verdict: Verdict | None = None, **figures: object) -> CheckResult:
        """Return a copy with another `reason`, `figures` and any `verdict`. The original is the figure `cause`."""
        return replace(self, verdict=verdict or self.verdict, reason=reason, figures={**figures, "cause": self})

    def to_dict(self) -> dict[str, Any]:
        """Return the check's fields as JSON-serialisable values, with its sentence as "detail"."""
        figures = {
            name: figure.to_dict() if isinstance(figure, CheckResult | Resolution) else to_json_types(figure)
            for name, figure in self.figures.items()
        }
        return {
            "name": self.name,
            "verdict": self.verdict,
            "detail": self.detail,
            "type": self.type,
            "reason": self.reason.code,
            "figures": figures,
        }


class Resolution(NamedTuple):
    """The smallest errors that are detected with 95% power, in any direction."""

    mean: float  # in posterior sds
    sd: float  # relative

    def __str__(self) -> str:
        if self.sd == math.inf:
            return "nothing reliably"
        return f"{self.mean:.2g} sd in a mean and {self.sd:.1%} in an sd"

    @classmethod
    def find_coarsest(cls, resolutions: Sequence[Resolution]) -> Resolution:
        """Return the resolution that all of the `resolutions` reach. With none, no error is detected."""
        return cls(*np.max(resolutions, axis=0).tolist()) if resolutions else NO_RESOLUTION

    def reaches(self, target: Resolution) -> bool:
        """Return whether this resolution is at least as fine as `target`, in both the mean and the sd."""
        return self.mean <= target.mean and self.sd <= target.sd

    def to_dict(self) -> dict[str, float]:
        return self._asdict()


FINE_RESOLUTION = Resolution(0.05, 0.03)  # the default where the test can sample more
COARSE_RESOLUTION = Resolution(0.2, 0.2)  # the default for draws that are given
NO_RESOLUTION = Resolution(math.inf, math.inf)


@dataclass(frozen=True)
class Diagnostics:
    """The convergence diagnostics of the draws behind a result."""

    draws: int = 0  # over all chains
    ess: float = math.nan  # the smallest of any parameter
    rhat: float = math.nan  # the largest rank-normalised split R-hat
    divergences: int = 0
    failure: CheckResult | None = None  # why the draws cannot be tested

    @property
    def problem(self) -> str | None:
        """The `failure` as a sentence."""
        return self.failure.detail if self.failure else None

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("draws", "ess", "rhat", "divergences", "problem")}


@dataclass(frozen=True, repr=False)
class Result:
    """The checks of one comparison. It is true only if all of them agree.

    The verdict says nothing of what is in `not_checked`. That list, `hints` and `notes` are sentences for the
    reader: a program decides from the `checks`.

    Attributes
    ----------
    checks : list of CheckResult
        The outcome of each check. `verdict` is the worst of theirs.
    diagnostics : Diagnostics
        The draws' count, ESS, R-hat and divergences.
    alpha : float
        The false-alarm rate.
    passing : str
        The displayed name of "agree". It differs where the check expects a known error.
    hints, notes, not_checked : list of str
        Likely causes of a disagreement, remarks on the verdict, and what no check covered.
    distance : Distance or None
        The claim's KL divergence from the posterior, if the densities differ.
    draws : xarray.DataTree or None
        NUTS's draws, if `verify` sampled.
    parameters : list of Parameter
        Each parameter's claimed and sampled mean and sd.
    statistics : list of Statistic
        The averages that the test on draws compared.
    resolution : Resolution
        The smallest errors that the test detects with 95% power.
    growth_factor : float
        The factor on the draw count that would just reach the target resolution.
    draws_needed : int or None
        The total draw count for a verdict, if too few draws left it inconclusive.
    direction : dict
        The loadings of the worst error, on the standardised parameters.
    marginal_resolution : Resolution or None
        The resolution to which the marginals fit, if only their independence fails.
    """

    checks: list[CheckResult]
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    alpha: float = ALPHA
    passing: str = Verdict.AGREE
    hints: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    # From the test on densities
    distance: Distance | None = None

    # From the test on draws
    draws: DataTree | Any = None  # Any: the caller knows whether it is None, and a type checker cannot
    parameters: list[Parameter] = field(default_factory=list)
    statistics: list[Statistic] = field(default_factory=list)
    resolution: Resolution = NO_RESOLUTION
    growth_factor: float = math.nan
    draws_needed: int | None = None
    direction: dict[str, float] = field(default_factory=dict)
    marginal_resolution: Resolution | None = None

    @property
    def verdict(self) -> Verdict:
        """The worst verdict of the `checks`."""
        return self.worst_check.verdict

    @property
    def worst_check(self) -> CheckResult:
        """The check that decides the verdict: the first of those with the worst verdict."""
        return max(self.checks, key=lambda check: check.verdict.severity)

    @property
    def outcome(self) -> str:
        """The verdict as it is displayed."""
        return self._format_verdict(self.verdict)

    @property
    def largest_error(self) -> float:
        """The largest error in a mean, in posterior sds."""
        return max((abs(parameter.error) for parameter in self.parameters), default=math.nan)

    def __bool__(self) -> bool:
        return self.verdict == Verdict.AGREE

    def get_verdict(self, check_type: CheckType) -> Verdict | None:
        """Return the worst verdict of the checks of `check_type`, or None if there is no such check."""
        verdicts = [check.verdict for check in self.checks if check.type == check_type]
        return Verdict.find_worst(verdicts) if verdicts else None

    def summarize(self) -> list[str]:
        """Return a line for each check, each item that was not checked, the resolution, and each hint and note."""
        lines = [f"{check.name}: {self._format_verdict(check.verdict)}; {check.detail}" for check in self.checks]
        lines += [f"not checked: {item}" for item in self.not_checked]
        if self.statistics or math.isfinite(self.resolution.mean):
            lines.append(f"resolution: {self.resolution}, at a false-alarm rate of {self.alpha:g}")
        if self.statistics:
            diagnostics = self.diagnostics
            lines.append(
                f"chains: {diagnostics.draws:,} draws, minimum ESS {diagnostics.ess:,.0f}, "
                f"R-hat {diagnostics.rhat:.3f}, {diagnostics.divergences} divergences"
            )
        if self.distance:
            lines.append(f"distance: {self.distance}")
        lines += [f"hint: {hint}" for hint in self.hints]
        return [escape_controls(line) for line in lines + self.notes]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `to_json` writes. The draws and the statistics are not among them."""
        return {
            "verdict": self.verdict,
            "outcome": self.outcome,
            "checks": [check.to_dict() for check in self.checks],
            "not_checked": self.not_checked,
            "alpha": self.alpha,
            "resolution": self.resolution.to_dict(),
            "draws_needed": self.draws_needed,
            "largest_error": self.largest_error,
            "direction": self.direction,
            "distance": asdict(self.distance) if self.distance else None,
            "hints": self.hints,
            "notes": self.notes,
            "diagnostics": self.diagnostics.to_dict(),
            "parameters": self._list_parameter_rows(),
        }

    def to_json(self) -> str:
        """Return `to_dict` as JSON text."""
        return to_json(self.to_dict())

    def to_dataframe(self) -> DataFrame:
        """Return one row for each parameter, with its claimed and sampled mean and sd."""
        import pandas as pd

        columns = ["name", "claimed_mean", "sampled_mean", "claimed_sd", "sampled_sd", "error_in_sds"]
        return pd.DataFrame(self._list_parameter_rows(), columns=columns).set_index("name")

    def plot(self, axes: Sequence[Axes] | None = None) -> Sequence[Axes]:
        """Plot the errors against their Monte Carlo bands, and return the pair of `axes`, which are new by default."""
        return plot_errors(self.statistics, axes)

    def __repr__(self) -> str:
        return "\n  ".join([f"Verdict: {self.outcome}", *self.summarize()])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{escape(line)}</li>" for line in self.summarize())
        table = self.to_dataframe().to_html(float_format="{:.4g}".format, max_rows=20) if self.parameters else ""
        return f"<div class='tex2jax_ignore'><p><b>Verdict: {self.outcome}</b></p><ul>{items}</ul>{table}</div>"

    def _format_verdict(self, verdict: Verdict) -> str:
        return self.passing if verdict == Verdict.AGREE else verdict

    def _list_parameter_rows(self) -> list[dict[str, Any]]:
        return [asdict(parameter) | {"error_in_sds": parameter.error} for parameter in self.parameters]


def merge_results(results: Sequence[Result], alpha: float) -> Result:
    """Merge the results of several tests into one, with the worst of their verdicts, diagnostics and resolutions.

    Of checks with the same type and name, the worst is kept. A result whose checks are all displaced in that way
    loses its hints, notes and `not_checked` too, since they explain those checks.

    Parameters
    ----------
    results : sequence of Result
        At least one. Those with draws must all be about the same draws.
    alpha : float
        The false-alarm rate that the tests shared.

    Returns
    -------
    Result
        With the checks and the sentences in the order of `results`.
    """
    ranked = sorted(results, key=_get_merge_priority, reverse=True)
    checks = {(check.type, check.name): check for result in results for check in result.checks}
    for check in [check for result in reversed(ranked) for check in result.checks]:
        if check.verdict.severity >= checks[check.type, check.name].verdict.severity:
            checks[check.type, check.name] = check
    retained_ids = set(map(id, checks.values()))
    sources = [result for result in results if not result.checks or retained_ids.intersection(map(id, result.checks))]
    merged = replace(
        ranked[0],
        checks=list(checks.values()),
        alpha=alpha,
        hints=[hint for result in sources for hint in result.hints],
        notes=[note for result in sources for note in result.notes],
        not_checked=[item for result in sources for item in result.not_checked],
        distance=next((result.distance for result in sources if result.distance), None),
    )
    sampled = [result for result in results if result.diagnostics.draws]
    if sampled:
        return _pool_estimates(merged, sampled)
    resolutions = [result.resolution for result in results if result.resolution != NO_RESOLUTION]
    return replace(merged, resolution=Resolution.find_coarsest(resolutions))


def _get_merge_priority(result: Result) -> tuple[bool, int, float]:
    """Return a sort key that is largest for a result with draws, the worst verdict, and the most draws needed."""
    severity = max((check.verdict.severity for check in result.checks), default=0)
    growth_factor = math.inf if math.isnan(result.growth_factor) else result.growth_factor
    return result.diagnostics.draws > 0, severity, growth_factor


def _pool_estimates(merged: Result, sampled: list[Result]) -> Result:
    """Return `merged` with the estimates of all the `sampled` results, and their worst diagnostics and resolution."""
    diagnostics = replace(
        merged.diagnostics,
        ess=float(np.min([result.diagnostics.ess for result in sampled])),
        rhat=float(np.max([result.diagnostics.rhat for result in sampled])),
        failure=next((result.diagnostics.failure for result in sampled if result.diagnostics.failure), None),
    )
    statistics = [statistic for result in sampled for statistic in result.statistics]
    return replace(
        merged,
        diagnostics=diagnostics,
        parameters=[parameter for result in sampled for parameter in result.parameters],
        statistics=statistics if merged.statistics else [],
        resolution=Resolution.find_coarsest([result.resolution for result in sampled]),
        growth_factor=float(np.max([result.growth_factor for result in sampled])),
    )
