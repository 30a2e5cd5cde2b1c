"""Figures of mixtures and partitions."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bayestwin.comparisons import style
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reporting.figures.curves import MAX_PLOTTED_POINTS, get_axes

if TYPE_CHECKING:
    from bayestwin.analytic.clustering.model_selection import CandidateModel

_OUTLIER_MARGIN = 0.3  # of the clusters' range, at which far outliers are drawn
_MAX_COVARIANCE_TYPES = 6  # more lines could not be told apart
_MIN_SCORE_RANGE = 20  # above the best BIC: twice the difference that counts as very strong evidence
_MIN_VISIBLE_MODELS = 6  # however far their scores are above the best


def plot_groups(points: Array, labels: ArrayLike, names: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Plot `points` (N, 2) on `ax` by their integer `labels` (N,), where −1 is an outlier. `names` are the groups'.

    Of a large table, only evenly spaced rows are plotted.
    """
    ax = get_axes(ax)
    stride = max(len(points) // MAX_PLOTTED_POINTS, 1)
    points = points[::stride]
    labels = np.asarray(labels)[::stride]
    if np.any(labels < 0):
        x, y = points[labels < 0].T
        ax.scatter(x, y, s=24, color="black", marker="x", linewidths=1, label="outlier", zorder=3)
    for group in np.unique(labels[labels >= 0]):
        name = style.format_label(names[group]) if names is not None else f"cluster {group}"
        x, y = points[labels == group].T
        ax.scatter(x, y, s=12, alpha=0.7, linewidths=0, label=name, **style.get_group_style(group))
    return ax


def clip_outliers(x: Array, labels: ArrayLike) -> Array:
    """Return `x` (N, D) clipped to just beyond the rows whose `labels` are not −1, so that outliers set no limits."""
    inliers = x[np.asarray(labels) >= 0]
    low = np.fmin.reduce(inliers, initial=np.nan)
    high = np.fmax.reduce(inliers, initial=np.nan)
    margin = _OUTLIER_MARGIN * (high - low)
    return np.asarray(np.clip(x, low - margin, high + margin))


def plot_ellipses(
    means: Array,
    covariances: Array,
    ax: Axes | None = None,
    levels: Sequence[float] = (0.9,),
    colours: Sequence[str] = (),
) -> Axes:
    """Plot on `ax` the contours of Gaussians with these `means` (K, 2) and `covariances` (K, 2, 2).

    Each contour holds one of the probabilities `levels`. The default `colours` are those of `plot_groups`.
    """
    colours = colours or [style.get_group_style(k)["color"] for k in range(len(means))]
    ax = get_axes(ax)
    angles = np.linspace(0, 2 * np.pi, 100)
    for mean, cholesky_factor, colour in zip(means, np.linalg.cholesky(covariances), colours, strict=True):
        for level in levels:
            circle = np.sqrt(-2 * np.log1p(-level)) * np.array([np.cos(angles), np.sin(angles)])
            ax.plot(*(mean[:, None] + cholesky_factor @ circle), color=colour, linewidth=1.3)
    return ax


def plot_densities(
    x: Array,
    responsibilities: Array,
    weights: Array,
    means: Array,
    variances: Array,
    ax: Axes | None = None,
    names: Sequence[str] | None = None,
) -> Axes:
    """Plot on `ax` the weighted densities of a univariate mixture, above its rows `x` (N,).

    `weights`, `means` and `variances` are (K,), and `names` label the components. Each row's colour mixes the
    components' colours by its `responsibilities` (N, K).
    """
    from matplotlib.colors import to_rgb

    ax = get_axes(ax)
    stride = max(len(x) // MAX_PLOTTED_POINTS, 1)
    grid = np.linspace(np.nanmin(x), np.nanmax(x), 400)
    densities = weights / np.sqrt(2 * np.pi * variances) * np.exp(-((grid[:, None] - means) ** 2) / (2 * variances))
    colours = np.array([to_rgb(style.get_group_style(k)["color"]) for k in range(len(weights))])
    for k, colour in enumerate(colours):
        ax.plot(
            grid,
            densities[:, k],
            ["-", "--", "-."][k % 3],
            color=colour,
            label=style.format_label(names[k]) if names else f"component {k}",
        )
    x = x[::stride]
    shades = np.clip(responsibilities[::stride] @ colours, 0, 1)
    jitter = np.arange(len(x)) * 0.618 % 1  # the golden ratio spreads the points evenly
    offsets = -densities.max() * (0.05 + 0.15 * jitter)  # below the axis
    ax.scatter(x, offsets, s=8, c=shades, linewidths=0)
    ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= tick <= densities.max() * 1.05])
    return ax


def plot_pairs(
    x: Array,
    labels: ArrayLike,
    means: Array,
    covariances: Array,
    names: Sequence[str],
    axes: Any = None,
    groups: Sequence[str] | None = None,
) -> Any:
    """Plot every pair of the columns of `x` (N, D) on `axes` (D − 1, D − 1), with the components' 90% ellipses.

    `labels` (N,) are the rows' clusters, and `means` (K, D) and `covariances` (K, D, D) the components'. `names` label
    the columns, and `groups` the clusters.
    """
    size = x.shape[1] - 1
    axes = np.reshape(style.get_or_create_axes(axes, size, size), (size, size))
    for (row, column), ax in np.ndenumerate(axes):
        if column > row:
            ax.set_axis_off()
            continue
        pair = [column, row + 1]
        plot_groups(x[:, pair], labels, groups, ax)
        plot_ellipses(means[:, pair], covariances[:, pair][:, :, pair], ax)
        ax.set(xlabel=style.format_label(names[column], 22), ylabel=style.format_label(names[row + 1], 22))
        ax.locator_params(nbins=4)
        ax.label_outer()
    return axes


def plot_uncertainty(sampled: Array, fitted: Array, ax: Axes | None = None) -> Axes:
    """Plot on `ax` each row's probability of not being in its likeliest cluster.

    `sampled` and `fitted` are the membership probabilities (N, K) from NUTS and from EM.
    """
    ax = get_axes(ax)
    rows = np.arange(len(fitted))
    ax.vlines(rows, 0, 1 - sampled.max(axis=1), color=style.SAMPLED, label="NUTS, averaged over the posterior")
    ax.plot(rows, 1 - fitted.max(axis=1), ".", color=style.EXACT, markersize=4, label="EM, at its one fit")
    ax.set(xlabel="row", ylabel="probability of another cluster")
    return ax


def plot_matrix(matrix: Array, title: str, ax: Axes | None = None) -> Axes:
    """Plot a `matrix` (N, N) of co-clustering probabilities on `ax`, under this `title`."""
    ax = get_axes(ax)
    ax.imshow(matrix, vmin=0, vmax=1, cmap="cividis")
    ax.set(title=title, xlabel="row", ylabel="row")
    return ax


def plot_selection(candidates: Sequence[CandidateModel], axes: Any = None) -> Any:
    """Plot BIC and ICL against K on two `axes`, for the best covariance types among the `candidates`.

    Each axis is scaled to the best models, since the scores at the smallest K would flatten their curves.
    """
    axes = style.get_or_create_axes(axes, 1, 2)
    fitted = [model for model in candidates if not model.problem]
    best_first = [min(fitted, key=lambda model: model.icl), *sorted(fitted, key=lambda model: model.bic)]
    covariance_types = list(dict.fromkeys(model.covariance_type for model in best_first))[:_MAX_COVARIANCE_TYPES]
    plotted = [model for model in fitted if model.covariance_type in covariance_types]
    for ax, criterion in zip(axes, ("bic", "icl"), strict=True):
        get_score = operator.attrgetter(criterion)
        for index, covariance_type in enumerate(covariance_types):
            models = [model for model in candidates if model.covariance_type == covariance_type]
            counts = [model.components for model in models]
            scores = [get_score(model) for model in models]
            ax.plot(counts, scores, markersize=4, label=covariance_type.code, **style.get_group_style(index))
        ranked = sorted(plotted, key=get_score)
        min_score = get_score(ranked[0])
        differences = np.array([get_score(model) for model in ranked]) - min_score
        span = 1.15 * max(_MIN_SCORE_RANGE, differences[:_MIN_VISIBLE_MODELS].max())
        visible = [model.components for model, difference in zip(ranked, differences, strict=True) if difference < span]
        ax.plot(ranked[0].components, min_score, "o", markersize=11, color="black", fillstyle="none", label="the best")
        ax.set(xlabel="components", ylabel=f"{criterion.upper()} (lower is better)")
        ax.set_xlim(max(min(visible) - 1.2, 0.8), max(visible) + 1.2)
        ax.set_ylim(min_score - span / 10, min_score + span)
        ax.ticklabel_format(axis="y", useOffset=False)
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    style.add_legend_above(axes[0])
    return axes
