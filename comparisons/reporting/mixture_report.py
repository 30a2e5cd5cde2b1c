"""Rendering a `MixtureSummary` as JSON, and as a section for the terminal and the report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering import assignment
from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.intervals import Intervals
from bayestwin.analytic.numerics.arrays import Array
from bayestwin.comparisons import style
from bayestwin.comparisons.estimators.mixtures.summary import ConfusionTable, MixtureSummary
from bayestwin.comparisons.reporting.figures import clusters
from bayestwin.comparisons.reporting.section import RenderedFigure, Section
from bayestwin.comparisons.reporting.wording import describe_table
from bayestwin.text import format_rows

_MAX_PLOTTED_COLUMNS = 5
_MAX_JSON_ROWS = 10_000
_SELECTION_KEYS = ("components", "covariance_type", "log_likelihood", "bic", "icl", "problem")
_UNITS_NOTE = (
    "This covariance model depends on the columns' units: rescaling a column can change the clusters. "
    "Those that do not are EEI, VEI, EVI, VVI, EEE, VEE, EVV and VVV."
)


def render_json(summary: MixtureSummary) -> dict[str, Any]:
    """Return `summary` as the fit's entries in result.json."""
    outliers = None
    if summary.outlier_rows is not None:
        rows = summary.outlier_rows[:_MAX_JSON_ROWS] if summary.table.file_rows else None
        outliers = {"count": len(summary.outlier_rows), "rows": rows}
    result = {
        **summary.table.to_dict(),
        "columns": summary.column_labels,
        "components": summary.component_count,
        "cluster_names": summary.cluster_names,
        "covariance_type": summary.covariance_type,
        "covariance_model": summary.covariance_type.code,
        "depends_on_units": _depends_on_units(summary),
        "criterion": summary.criterion,
        "log_likelihood": summary.log_likelihood,
        "bic": summary.bic,
        "icl": summary.icl,
        "converged": summary.converged,
        "weights": summary.weights,
        "means": summary.means,
        "covariances": summary.covariances,
        "intervals": None if summary.intervals is None else summary.intervals._asdict(),
        "no_intervals_reason": summary.no_intervals_reason,
        "noise_weight": summary.noise_weight,
        "outliers": outliers,
        "selection": [{key: getattr(model, key) for key in _SELECTION_KEYS} for model in summary.candidates],
    }
    if confusion := summary.confusion:
        result["confusion"] = {"labels": confusion.labels, "clusters": confusion.clusters, "counts": confusion.counts}
        result["adjusted_rand_index"] = confusion.adjusted_rand_index
    result["notices"] = summary.table.notices
    return result


def render_section(summary: MixtureSummary, figures: Sequence[RenderedFigure]) -> Section:
    """Return the tables and paragraphs of `summary`, clusters first, with the `figures` from `render_figures`."""
    title = _describe_model(summary)
    equation = r"x_n \sim \sum_k \pi_k\, \mathcal{N}(\mu_k, \Sigma_k)"
    if summary.outlier_rows is not None:
        equation += r" + \pi_0 / V"
    section = Section("cluster", title, equations=[equation], answer_first=True)
    _add_estimate_table(section, summary)
    section.body += figures
    rows = summary.outlier_rows
    if rows is not None:
        row_list = f" ({format_rows(rows)})" if len(rows) and summary.table.file_rows else ""
        weight = round(summary.noise_weight, 9)
        section.say(f"Outliers: {len(rows):,}{row_list}. The noise component's weight is {weight:.3g}.")
    if summary.intervals is None:
        section.say(f"No credible intervals: {summary.no_intervals_reason}.")
    else:
        _add_interval_table(section, summary, summary.intervals)
    section.say(f"{title}: log-likelihood {summary.log_likelihood:.3f}, BIC {summary.bic:.2f}, ICL {summary.icl:.2f}.")
    meaning = _describe_covariance_type(summary, summary.covariance_type)
    section.say(f"{summary.covariance_type.code} stands for: {meaning}.")
    if _depends_on_units(summary):
        section.say(_UNITS_NOTE)
    section.say(*describe_table(summary.table))
    if len(summary.candidates) > 1:
        _add_selection(section, summary)
    if summary.confusion:
        _add_confusion_table(section, summary, summary.confusion)
    return section


def render_figures(
    summary: MixtureSummary, model: GaussianMixture, x: pd.DataFrame, labels: pd.Series | None
) -> list[RenderedFigure]:
    """Return the figure of the rows `x` in the clusters of `model`, whose `summary` gives the names.

    `labels` are the rows' known components, or −1.
    """
    section = Section("cluster", "")
    cluster_indices = assignment.assign_clusters(
        x.to_numpy(), model.mixture_, None if labels is None else labels.to_numpy()
    )
    points = clusters.clip_outliers(x.to_numpy(), cluster_indices)
    outlier_note = " Far outliers are drawn at the edge." if np.any(cluster_indices == assignment.OUTLIER) else ""
    columns = list(summary.column_labels)
    if len(columns) == 1:
        caption = f"Each component's weighted density, above the rows shaded by their probabilities.{outlier_note}"
        probabilities = model.predict_proba(x) * (1 - model.outlier_scores(x))[:, None]
        means = summary.means[:, 0]
        variances = summary.covariances[:, 0, 0]
        with section.figure("clusters", caption) as ax:
            clusters.plot_densities(
                points[:, 0], probabilities, summary.weights, means, variances, ax, summary.cluster_names
            )
            ax.set(xlabel=style.format_label(columns[0]), ylabel="density")
            style.add_legend_above(ax)
        return section.figures

    plotted_count = min(len(columns), _MAX_PLOTTED_COLUMNS)
    caption = f"The rows by likeliest cluster, with the ellipses that hold 90% of each component.{outlier_note}"
    if plotted_count < len(columns):
        caption += f" Only the first {plotted_count} columns are shown."
    height = 3.8 if plotted_count == 2 else 7.2
    headings = _list_headings(summary)
    with section.figure(
        "clusters", caption, plotted_count - 1, plotted_count - 1, height=height, sharex="col", sharey="row"
    ) as axes:
        axes = clusters.plot_pairs(
            points[:, :plotted_count], cluster_indices, summary.means, summary.covariances, columns, axes, headings
        )
        style.add_legend_above(axes[0, 0])
    return section.figures


def _describe_model(summary: MixtureSummary) -> str:
    covariance_type = summary.covariance_type
    code = covariance_type.code
    name = code if covariance_type == code else f"{covariance_type} ({code})"
    noun = "component" if summary.component_count == 1 else "components"
    return f"{summary.component_count} {noun}, {name} covariance"


def _describe_covariance_type(summary: MixtureSummary, covariance_type: CovarianceType) -> str:
    """Return the meaning of `covariance_type`. With one column, a covariance has no shape and no orientation."""
    if len(summary.column_labels) > 1:
        return covariance_type.description
    return "same variance" if covariance_type.code[0] == "E" else "different variances"


def _depends_on_units(summary: MixtureSummary) -> bool:
    return summary.covariance_type.depends_on_units and len(summary.column_labels) > 1


def _list_headings(summary: MixtureSummary) -> list[str]:
    return list(summary.cluster_names or (f"cluster {k}" for k in range(summary.component_count)))


def _add_estimate_table(section: Section, summary: MixtureSummary) -> None:
    rows = [["weight", *(f"{weight:.3f}" for weight in summary.weights)]]
    for name, means, sds in zip(summary.column_labels, summary.means.T, summary.sds.T, strict=True):
        rows.append([name, *map(_format_mean_and_sd, means, sds, strict=True)])
    section.table("Clusters: mean ± sd", ["column", *_list_headings(summary)], rows)


def _add_interval_table(section: Section, summary: MixtureSummary, intervals: Intervals) -> None:
    rows = [["weight", *map(_format_interval, intervals.weights)]]
    for index, name in enumerate(summary.column_labels):
        rows.append([f"{name}: mean", *map(_format_interval, intervals.means[:, index])])
        rows.append([f"{name}: sd", *map(_format_interval, intervals.sds[:, index])])
    section.table(f"Credible intervals, {intervals.probability:.0%}", ["column", *_list_headings(summary)], rows)


def _add_selection(section: Section, summary: MixtureSummary) -> None:
    """Add the table of the leading models and, if several component counts were tried, their figure."""
    rows = [
        [
            model.covariance_type.code,
            model.components,
            f"{model.log_likelihood:.1f}",
            f"{model.bic:.1f}",
            f"{model.icl:.1f}",
            _describe_covariance_type(summary, model.covariance_type),
        ]
        for model in summary.leading_candidates
    ]
    title = f"The leading models, by {summary.criterion.upper()}: lower is better, and the first is the choice"
    section.table(title, ["model", "components", "log-likelihood", "BIC", "ICL", "meaning"], rows)
    if len({model.components for model in summary.candidates}) > 1:
        caption = "The best candidates. BIC weighs fit against the number of parameters. ICL also penalizes overlap."
        with section.figure("selection", caption, 1, 2) as axes:
            clusters.plot_selection(summary.candidates, axes)


def _add_confusion_table(section: Section, summary: MixtureSummary, confusion: ConfusionTable) -> None:
    headings = dict(enumerate(_list_headings(summary))) | {assignment.OUTLIER: "outliers"}
    title = f"'{confusion.column}' against the clusters: adjusted Rand index {confusion.adjusted_rand_index:.3f}"
    rows = [[label, *counts] for label, counts in zip(confusion.labels, confusion.counts, strict=True)]
    section.table(title, [confusion.column, *(headings[cluster] for cluster in confusion.clusters)], rows)


def _format_mean_and_sd(mean: float, sd: float) -> str:
    return f"{mean:.{_count_digits(mean, sd, 5)}g} ± {sd:.{_count_digits(sd, sd, 3)}g}"


def _format_interval(ends: Array) -> str:
    width = ends[1] - ends[0]
    return " to ".join(f"{end:.{_count_digits(end, width, 3)}g}" for end in ends)


def _count_digits(value: float, spread: float, min_digits: int) -> int:
    """Return how many significant digits of `value` show two of `spread`, and all of an integer part of up to six."""
    if not (value and 0 < spread < np.inf):
        return min_digits
    integer_digits = np.floor(np.log10(abs(value))) + 1
    digits = integer_digits - np.floor(np.log10(spread)) + 1
    if integer_digits <= 6:
        digits = max(digits, integer_digits)
    return int(np.clip(digits, min_digits, 15))
