"""The workflow's figures."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bayestwin.comparisons import style
from bayestwin.comparisons.parameters.layout import Array, Values
from bayestwin.comparisons.reporting.figures.curves import get_axes

_PLOTTED_DATA_SETS = 20
_MAX_BINS = 60


def plot_predictive(simulated: Array, observed: Array, name: str, ax: Axes) -> Axes:
    """Plot on `ax` the empirical CDFs of some `simulated` data sets (S, N) and of the `observed` one (N,).

    `name` is the variable's. Rows where `observed` is NaN are left out.
    """
    is_observed = np.isfinite(observed)
    stride = max(len(simulated) // _PLOTTED_DATA_SETS, 1)
    replicates = simulated[::stride, is_observed][:_PLOTTED_DATA_SETS]
    fractions = np.arange(is_observed.sum() + 1) / is_observed.sum()

    def plot_ecdfs(data: Array, colour: str, alpha: float | None = None, width: float | None = None) -> None:
        ordered = np.sort(data, axis=1)
        steps = np.hstack([ordered[:, :1], ordered]).T
        ax.step(steps, fractions, where="post", color=colour, alpha=alpha, linewidth=width)

    plot_ecdfs(replicates, style.SKY, alpha=0.5, width=0.8)
    plot_ecdfs(observed[None, is_observed], "black")
    low, high = _choose_limits(replicates, observed[is_observed])
    ax.set(xlabel=style.format_label(name), ylabel="empirical CDF", xlim=(low, high), yticks=[0, 0.5, 1])
    style.limit_ticks(ax)
    return ax


def plot_totals(simulated: Array, observed: Array, name: str, ax: Axes) -> Axes:
    """Plot on `ax` the totals of the `simulated` data sets (S, N) and of the `observed` one (N,), of the variable
    `name`.
    """
    totals = simulated.sum(axis=1)
    observed_total = observed.sum()
    low, high = _choose_limits(totals, observed_total)
    bins = np.linspace(low, high, _MAX_BINS)
    if np.all(totals == np.round(totals)):
        step = np.ceil((high - low) / _MAX_BINS)
        bins = np.arange(np.floor(low), high + 2 * step, step) - 0.5
        ax.locator_params(axis="x", integer=True)
    ax.hist(totals, bins.tolist(), weights=np.full(len(totals), 1 / len(totals)), rwidth=0.85, color=style.SKY)
    ax.axvline(observed_total, color="black")
    label = style.format_label(name)
    if len(observed) > 1:
        label += f", in all {len(observed):,} rows"
    ax.set(xlabel=label, ylabel="fraction of data sets")
    return ax


def _choose_limits(simulated: Array, observed: ArrayLike) -> tuple[float, float]:
    """Return axis limits that include the `observed` values and the central 96% of the `simulated` ones."""
    ends = np.append(np.quantile(simulated[np.isfinite(simulated)], [0.02, 0.98]), observed)
    margin = 0.05 * np.ptp(ends) or 1.0
    return ends.min() - margin, ends.max() + margin


def plot_traces(draws: Values, axes: Sequence[Axes]) -> Sequence[Axes]:
    """Plot a trace of each scalar in `draws`, (chain, draw), on its own one of the `axes`."""
    for ax, (name, chains) in zip(axes, draws.items(), strict=True):
        ax.plot(chains.T, linewidth=0.4)
        ax.set(title=style.format_label(name, 60), xlabel="draw", ylabel="value")
        ax.label_outer()
    return axes


def plot_loo(sampled: Array, shapes: Array, exact: Array, limit: float, axes: Sequence[Axes]) -> Sequence[Axes]:
    """Plot each row's Pareto k, `shapes` (N,), on the first of the `axes`, and mark those above `limit`.

    A second axes, if there is one, compares the `sampled` leave-one-out log densities (N,) with the `exact` ones.
    """
    is_reliable = ~(shapes > limit)
    pairs = [(np.arange(len(shapes)), shapes), (exact, sampled)]
    for ax, (x, y) in zip(axes, pairs, strict=False):
        ax.plot(x[is_reliable], y[is_reliable], ".", color=style.BLUE, markersize=4)
        ax.plot(x[~is_reliable], y[~is_reliable], "X", color=style.RED)
    axes[0].axhline(limit, color=style.GREY, linestyle="--", linewidth=0.8)
    axes[0].set(xlabel="row", ylabel="Pareto k")
    axes[0].locator_params(axis="x", integer=True)
    if len(axes) > 1:
        anchor = float(np.nanmax(exact))
        axes[1].axline((anchor, anchor), slope=1, color=style.GREY, linewidth=0.8)
        axes[1].set(xlabel="exact log density", ylabel="PSIS-LOO")
    return axes


def plot_ecdf_differences(
    grid: Array, differences: Array, band: Array, names: list[str], ax: Axes | None = None
) -> Axes:
    """Plot on `ax` the `differences` (Q, G) of rank ECDFs from the uniform CDF over the `grid` (G,).

    `band` (2, G) is their simultaneous confidence band, and `names` are the Q quantities'. The last is highlighted: it
    is the log-likelihood, where that was ranked.
    """
    ax = get_axes(ax)
    ax.fill_between(grid, band[0], band[1], color=style.SKY, alpha=0.3, linewidth=0, label="simultaneous band")
    for line in ax.plot(grid, differences[:-1].T, color=style.GREY, linewidth=0.8)[:1]:
        line.set_label(style.format_label(names[0]) if len(names) == 2 else "other quantities")
    ax.plot(grid, differences[-1], color=style.RED, linewidth=1.8, label=style.format_label(names[-1]))
    ax.set(xlabel="fractional rank of the true value", ylabel="ECDF minus uniform CDF")
    return ax
