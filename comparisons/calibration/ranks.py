"""Tests of a calibration's ranks, which are uniform if the posterior is correct."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy import special, stats

from bayestwin.comparisons import style
from bayestwin.comparisons.calibration.replications import LOG_LIKELIHOOD
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.reporting import page
from bayestwin.comparisons.reporting.figures.workflow import plot_ecdf_differences
from bayestwin.comparisons.reporting.section import Section
from bayestwin.comparisons.result import CheckResult, CheckType, Diagnostics, Result, Verdict

TITLE = "Simulation-based calibration"
ALPHA = 0.0005  # the false-alarm rate for each twin of each study, so under 0.01 for all together
ECDF_GRID = np.linspace(0, 1, 21)
_TEST_COUNT = 3  # for each quantity: its ranks' ECDF, mean and variance
_MIN_DRAWS = 8  # independent draws per replication: among fewer, the random tie-breaking dominates a rank
_MIN_REPLICATIONS_TO_AGREE = 50  # with fewer, a posterior that is biased by one sd can pass
_MAX_HINTS = 5
_ROUNDING_TOLERANCE = 1e-12  # an ECDF that is on the edge of its band is inside it


@dataclass(frozen=True, repr=False)
class Calibration:
    """The ranks from simulation-based calibration. It is true if the verdict of its `result` is "agree".

    Attributes
    ----------
    twin : str
        The source of the posteriors, such as "NUTS".
    names : list of str
        The Q quantities that were ranked.
    ranks : array of shape (replications, Q)
        Each true value's rank among its posterior draws, scaled to (0, 1).
    draw_counts : array of shape (replications,)
        The number of draws among which each replication was ranked.
    not_checked : list of str
        What these ranks cannot test.
    """

    twin: str
    names: list[str]
    ranks: Array
    draw_counts: Array
    not_checked: list[str] = field(default_factory=list)

    @property
    def ecdf_differences(self) -> Array:
        """The empirical CDF of each quantity's ranks minus the uniform CDF, at the G points of `ECDF_GRID`: (Q, G)."""
        return np.asarray((self.ranks.T[:, None] <= ECDF_GRID[:, None]).mean(axis=2) - ECDF_GRID)

    @property
    def confidence_band(self) -> Array:
        """The limits (2, G) of `ecdf_differences`: binomial intervals, made simultaneous by Bonferroni's correction."""
        replication_count = len(self.ranks)
        confidence = 1 - self._alpha / (len(ECDF_GRID) - 2)
        limits = np.asarray(stats.binom.interval(confidence, replication_count, ECDF_GRID))
        return limits / replication_count - ECDF_GRID

    @property
    def result(self) -> Result:
        """The verdict, with hints for the first quantities whose ranks are not uniform."""
        problems = self._diagnose_quantities()
        hints = [f"{name}: {problem}" for name, problem in problems.items()]
        checks = [self._check_ranks(list(problems))]
        diagnostics = Diagnostics(int(self.draw_counts.sum()))
        return Result(checks, diagnostics, ALPHA, hints=hints[:_MAX_HINTS], not_checked=self.not_checked)

    def write_report(self, path: str | Path) -> Path:
        """Write one HTML file at `path`, with the verdict and a plot of the ranks. Return its path."""
        return page.write(path, TITLE, [build_calibration_section("calibration", [self])], calibration=True)

    def __bool__(self) -> bool:
        return bool(self.result)

    def __repr__(self) -> str:
        return f"Calibration of {self.twin}. {self.result!r}"

    @property
    def _alpha(self) -> float:
        """The false-alarm rate of one test of one quantity."""
        return ALPHA / _TEST_COUNT / len(self.names)

    def _check_ranks(self, failed_names: list[str]) -> CheckResult:
        def build_result(verdict: Verdict, reason: CheckReason, **figures: object) -> CheckResult:
            return CheckResult(CheckType.RANKS, verdict, reason, {"replication_count": len(self.ranks), **figures})

        if failed_names:
            return build_result(Verdict.DISAGREE, CheckReason.RANKS_NOT_UNIFORM, names=failed_names)
        if len(self.ranks) < _MIN_REPLICATIONS_TO_AGREE:
            reason = CheckReason.TOO_FEW_REPLICATIONS
            return build_result(Verdict.INCONCLUSIVE, reason, min_count=_MIN_REPLICATIONS_TO_AGREE)
        ess = np.median(self.draw_counts)
        if ess < _MIN_DRAWS:
            return build_result(Verdict.INCONCLUSIVE, CheckReason.TOO_FEW_DRAWS_TO_RANK, ess=ess, min_ess=_MIN_DRAWS)
        resolution = (stats.norm.isf(self._alpha / 2) + stats.norm.ppf(0.95)) / np.sqrt(len(self.ranks))
        return build_result(Verdict.AGREE, CheckReason.RANKS_UNIFORM, names=self.names, resolution=resolution)

    def _diagnose_quantities(self) -> dict[str, str]:
        """Return a description of the error in the posterior, for each quantity whose ranks are not uniform.

        Under a correct posterior, the n scores z = Φ⁻¹(rank) are N(0, 1). So is √n z̄, and ∑(z − z̄)² is χ²(n − 1).
        """
        scores = special.ndtri(self.ranks)
        replication_count = len(self.ranks)
        mean_statistic = scores.mean(axis=0) * np.sqrt(replication_count)
        critical_value = stats.norm.isf(self._alpha / 2)
        sum_of_squares = scores.var(axis=0) * replication_count
        min_sum, max_sum = stats.chi2.interval(1 - self._alpha, replication_count - 1)
        masks = {
            "too low": mean_statistic > critical_value,
            "too high": mean_statistic < -critical_value,
            "too narrow, or biased in a direction that varies with the data": sum_of_squares > max_sum,
            "too wide": sum_of_squares < min_sum,
        }
        lower, upper = self.confidence_band
        differences = self.ecdf_differences
        is_outside_band = (differences < lower - _ROUNDING_TOLERANCE) | (differences > upper + _ROUNDING_TOLERANCE)

        problems = {}
        for index, name in enumerate(self.names):
            descriptions = [description for description, mask in masks.items() if mask[index]]
            if descriptions:
                problems[name] = f"its posterior is {' and '.join(descriptions)}"
            elif is_outside_band[index].any():
                problems[name] = "its posterior is of the wrong shape"
        if LOG_LIKELIHOOD in problems:  # the direction of its error says little about the parameters
            problems[LOG_LIKELIHOOD] = "the posterior's draws do not fit the data as the true values do"
        return problems


def build_calibration_section(name: str, calibrations: list[Calibration]) -> Section:
    """Return a report's section called `name`, with a verdict and a plot for each of the `calibrations`."""
    section = Section(name, name)
    section.facts["ranks"] = {
        calibration.twin: dict(zip(calibration.names, calibration.ecdf_differences, strict=True))
        for calibration in calibrations
    }
    caption = (
        "The empirical CDF of the ranks (the fraction of them below each value), minus that of uniform ranks. "
        "For a correct posterior it stays in the band. It rises above the band if the posterior is too high, falls "
        "below it if the posterior is too low, and is S-shaped if the posterior has the wrong width."
    )
    with section.figure("ranks", caption, 1, len(calibrations), sharey=True, squeeze=False) as axes:
        for ax, calibration in zip(axes[0], calibrations, strict=True):
            section.record(calibration.twin, calibration.result)
            differences = calibration.ecdf_differences
            plot_ecdf_differences(ECDF_GRID, differences, calibration.confidence_band, calibration.names, ax)
            ax.set_title(calibration.twin)
            ax.label_outer()
        style.add_legend_above(axes[0, 0])
    return section
