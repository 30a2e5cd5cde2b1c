"""Figures of curves and densities."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bayestwin.comparisons import style
from bayestwin.comparisons.parameters.layout import Array

MAX_PLOTTED_POINTS = 2000


def get_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or if it is None, the axes of a new figure."""
    axes: Axes = style.get_or_create_axes(ax)
    return axes


def plot_points(x: Array, y: Array, ax: Axes | None = None, label: str = "data") -> Axes:
    """Plot the points `x` and `y` (N,) on `ax`, under this legend `label`. A large table is evenly subsampled."""
    ax = get_axes(ax)
    stride = max(len(x) // MAX_PLOTTED_POINTS, 1)
    alpha = 0.8 if len(x) < 200 else 0.3
    ax.scatter(x[::stride], y[::stride], s=10, color="black", alpha=alpha, linewidths=0, zorder=3, label=label)
    return ax


def plot_band(grid: Array, band: Array, label: str, ax: Axes | None = None, alpha: float = 0.3) -> Axes:
    """Shade on `ax` a closed-form `band` (2, G) over the `grid` (G,), with this legend `label` and opacity `alpha`."""
    ax = get_axes(ax)
    ax.fill_between(grid, band[0], band[1], color=style.EXACT, alpha=alpha, linewidth=0, label=label)
    return ax


def plot_sampled_band(grid: Array, curves: Array, ax: Axes | None = None, label: str = "NUTS, 90%") -> Axes:
    """Plot on `ax` the 5% and 95% quantiles of `curves` (S, G) over the `grid` (G,), dashed, under this `label`."""
    ax = get_axes(ax)
    lines = ax.plot(grid, np.quantile(curves, [0.05, 0.95], axis=0).T, "--", color=style.RED, linewidth=1.2)
    lines[0].set_label(label)
    return ax


def plot_draws(grid: Array, curves: Array, ax: Axes | None = None) -> Axes:
    """Plot each of the `curves` (S, G) over the `grid` (G,) on `ax`."""
    ax = get_axes(ax)
    lines = ax.plot(grid, curves.T, color=style.GREY, alpha=0.35, linewidth=0.6)
    lines[0].set_label(f"{len(curves)} posterior curves")
    return ax


def plot_lines(grid: ArrayLike, lines: Mapping[str, ArrayLike], ax: Axes | None = None, markers: bool = False) -> Axes:
    """Plot the named `lines` over the `grid` on `ax`, in different dashes and colours, and with `markers` if set."""
    ax = get_axes(ax)
    for index, (name, values) in enumerate(lines.items()):
        line_style = style.get_group_style(index)
        if not markers:
            line_style["marker"] = ""
        ax.plot(grid, values, linestyle=["-", "--", "-.", ":"][index % 4], markersize=4, label=name, **line_style)
    return ax


def plot_histogram(draws: Array, ax: Axes | None = None, label: str = "NUTS") -> Axes:
    """Plot a normalized histogram of the `draws` on `ax`, under this `label`, to compare with a density curve."""
    ax = get_axes(ax)
    ax.hist(np.ravel(draws), 50, density=True, histtype="stepfilled", color=style.GREY, alpha=0.3, label=label)
    return ax
