"""The estimates that a `Result` carries beside its checks, and the plot of their errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type StatisticFamily = Literal["means", "variances", "covariances", "overall", "directions"]
"""Statistics that share one fraction of the false-alarm rate."""
type StatisticKind = Literal["mean", "variance", "covariance", "shape"]
"""The property of the distribution that a statistic measures."""

CAPTION = "Each tested average's error, inside the band that Monte Carlo noise allows. A cross marks one outside."
_MAX_PLOTTED_STATISTICS = 12  # in each panel


@dataclass(frozen=True)
class Statistic:
    """One average that the test on draws compares with its expected value."""

    family: StatisticFamily
    kind: StatisticKind
    label: str
    error: float  # observed minus expected, in the scores' units
    standard_error: float
    null_standard_error: float  # the standard error if the claim were right: it does not depend on the error
    ess: float
    critical_value: float = math.nan  # in standard errors
    measures_tails: bool = False  # whether a positive error means heavier tails than claimed

    @property
    def band(self) -> float:
        """The largest error that is not significant."""
        return self.critical_value * self.standard_error

    @property
    def excess(self) -> float:
        """The ratio of the absolute error to its band."""
        return abs(self.error) / self.band

    @property
    def is_significant(self) -> bool:
        """Whether the error lies outside its band, which is a disagreement."""
        return self.excess > 1


@dataclass(frozen=True)
class Parameter:
    """One parameter's claimed and sampled mean and sd. For heavy tails these are the median and IQR/1.349."""

    name: str
    claimed_mean: float
    sampled_mean: float
    claimed_sd: float
    sampled_sd: float

    @property
    def error(self) -> float:
        """The error of the mean, in posterior sds."""
        return (self.sampled_mean - self.claimed_mean) / self.claimed_sd


@dataclass(frozen=True)
class Distance:
    """The Kullback–Leibler divergence of a wrong claim from the posterior."""

    kl: float  # KL(claim ‖ posterior), in nats
    kl_error: float  # its standard error
    pareto_k: float  # of the claim as an importance sampler; above 0.7, reweighting is unreliable
    at_least: bool = False  # whether `kl` is only a lower bound

    def __str__(self) -> str:
        if self.kl == math.inf:
            return "KL(claim ‖ posterior) is infinite, as the claim gives probability to impossible values"
        bound = "at least " if self.at_least else ""
        pareto_text = "" if math.isnan(self.pareto_k) else f", and Pareto k is {self.pareto_k:.2f}"
        return f"KL(claim ‖ posterior) is {bound}{self.kl:.3g} ± {self.kl_error:.1g}{pareto_text}"


def plot_errors(statistics: list[Statistic], axes: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """Plot the errors of the `statistics` against their bands, and return the pair of `axes`, which are new by default.

    One panel has the means, and the other the second moments. Of many, each shows those with the largest excess.
    """
    from bayestwin.comparisons import style  # matplotlib is slow to import

    panel_axes: Sequence[Axes] = style.get_or_create_axes(axes, 1, 2)
    panels = (
        ({"mean"}, "error in a mean\n(posterior sds)"),
        ({"variance", "covariance"}, "error in a whitened\n(co)variance"),
    )
    for ax, (kinds, label) in zip(panel_axes, panels, strict=True):
        candidates = [statistic for statistic in statistics if statistic.kind in kinds]
        worst = sorted(candidates, key=lambda statistic: -statistic.excess)[:_MAX_PLOTTED_STATISTICS]
        plotted = [statistic for statistic in candidates if statistic in worst]
        rows = np.arange(len(plotted))
        errors = np.array([statistic.error for statistic in plotted])
        bands = np.array([statistic.band for statistic in plotted])
        is_outside = np.abs(errors) > bands
        ax.barh(rows, 2 * bands, left=-bands, height=0.7, color=style.SKY, alpha=0.35)
        ax.plot(errors[~is_outside], rows[~is_outside], "o", color=style.BLUE, markersize=4)
        ax.plot(errors[is_outside], rows[is_outside], "X", color=style.RED, markersize=7)
        ax.axvline(0, color=style.GREY, linewidth=0.6)
        ax.set_yticks(rows, [style.format_label(statistic.label) for statistic in plotted], fontsize=8)
        is_truncated = len(candidates) > _MAX_PLOTTED_STATISTICS
        ax.set(xlabel=label, title=f"the worst {_MAX_PLOTTED_STATISTICS}" if is_truncated else "")
        ax.use_sticky_edges = False
        ax.locator_params(axis="x", nbins=4)
        ax.set_ylim(max(len(plotted), 4) - 0.4, -0.6)
    return panel_axes
