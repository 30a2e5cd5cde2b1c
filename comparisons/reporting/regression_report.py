"""Rendering a `RegressionSummary` as JSON, and as a section for the terminal and the report."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist

from bayestwin.analytic import BasisRegression
from bayestwin.analytic.numerics.arrays import to_floats
from bayestwin.comparisons import style
from bayestwin.comparisons.estimators.regression.summary import RegressionSummary
from bayestwin.comparisons.reporting.figures import curves
from bayestwin.comparisons.reporting.figures.effects import Effects
from bayestwin.comparisons.reporting.section import RenderedFigure, Section
from bayestwin.comparisons.reporting.wording import describe_table

_MAX_TABLE_ROWS = 60
_MAX_CANDIDATES = 8
_MAX_PANELS = 12
_MAX_FORMULA_LENGTH = 400  # characters. The JSON has a longer one in full
_LIKELIHOOD = r"y \sim \mathcal{N}(\Phi w, \sigma^2 I)"
_PRIORS = {
    "auto": r"p(w \mid \sigma) \propto \exp(-\Sigma_j \lambda_j \Vert D_j w \Vert^2 / 2 \sigma^2), "
    r"\quad \text{flat in slopes}",
    "normal-inverse-gamma": r"w \mid \sigma \sim \mathcal{N}(\mu_0, \sigma^2 V_0), "
    r"\quad \sigma^2 \sim \mathrm{InvGamma}(a_0, b_0)",
    "flat": r"p(w, \sigma) \propto 1",
    "reference": r"p(w, \sigma) \propto 1 / \sigma",
    "gaussian": r"w \sim \mathcal{N}(\mu_0, \Sigma_0), \quad \sigma \text{ known}",
}


def render_json(summary: RegressionSummary) -> dict[str, Any]:
    """Return `summary` as the fit's entries in result.json."""
    posterior: dict[str, object] = {
        "mean": summary.posterior_mean,
        "covariance": summary.covariance,
        "interval": summary.interval,
    }
    if summary.noise_interval is not None:
        posterior["degrees_of_freedom"] = summary.degrees_of_freedom
        posterior["noise_sd_interval"] = summary.noise_interval
    return {
        **summary.table.to_dict(),
        "y": summary.response_column,
        "columns": summary.table.column_names,
        "formula": summary.formula,
        "basis": summary.basis,
        "prior": summary.prior,
        "terms": len(summary.term_names),
        "term_names": summary.term_names,
        "mle": asdict(summary.mle) if summary.mle else None,
        "map": summary.posterior_mean,
        "posterior": posterior,
        "r_squared": summary.r_squared,
        "log_evidence": summary.log_evidence,
        "loo": {
            "rmse": summary.loo_rmse,
            "mean_log_density": summary.loo_mean_log_density,
            "rows": summary.loo_row_count,
        },
        "prediction_is": "median" if summary.is_response_transformed else "mean",
        "selection": [
            {"terms": candidate.term_count, "sizes": candidate.curve_sizes, "log_evidence": candidate.log_evidence}
            for candidate in summary.candidates
        ],
        "findings": [finding._asdict() for finding in summary.findings],
        "notes": summary.notes,
        "notices": summary.table.notices,
    }


def render_section(summary: RegressionSummary, figures: Sequence[RenderedFigure]) -> Section:
    """Return the tables and paragraphs of `summary`, coefficients first, with the `figures` from `render_figures`."""
    title = f"{_describe_model(summary)}, {summary.prior} prior"
    section = Section("regress", title, equations=[_LIKELIHOOD, _PRIORS[summary.prior]], answer_first=True)
    _add_coefficient_table(section, summary)
    if not summary.is_noiseless:
        section.say(*_describe_quality(summary))
    if summary.is_response_transformed:
        section.say(f"Predictions are medians of {summary.quantity}. The other figures are for {summary.response}.")
    section.say(*summary.notes)
    for finding in summary.findings:
        section.say(f"Check the model: {finding.message}")
        if finding.formula and len(finding.formula) <= _MAX_FORMULA_LENGTH:
            section.say(f"    --formula {shlex.quote(finding.formula)}")
    section.body += figures
    section.say(*describe_table(summary.table))
    if summary.table.date_columns:
        section.say("Dates are counted in days since 1970-01-01.")
    if summary.candidates:
        _add_selection_table(section, summary)
    return section


def render_figures(
    summary: RegressionSummary, model: BasisRegression, x: pd.DataFrame, y: pd.Series
) -> list[RenderedFigure]:
    """Return the figures of each input's effect in `model` and of the residuals, for the rows `x` and `y`.

    `summary` gives the names.
    """
    section = Section("regress", "")
    (rows,) = model.read_rows(x, y).parts
    fitted = model.fit_.predictor.predict_mean(rows.x)
    residuals = to_floats(rows.y) - fitted
    if model.formula_.columns:
        _add_effects_figure(section, summary, Effects(model, x, residuals, list(summary.table.date_columns)))
    caption = "Residuals against fitted values. A pattern here is something that the model has missed."
    with section.figure("residuals", caption, height=2.6) as ax:
        curves.plot_points(fitted, residuals, ax).axhline(0, color=style.EXACT, linewidth=1)
        ax.set(xlabel=f"fitted {style.format_label(summary.response)}", ylabel="residual")
        style.limit_ticks(ax)
    return section.figures


def _describe_model(summary: RegressionSummary) -> str:
    if not summary.formula:
        return f"{summary.response}: {summary.basis} basis"
    if len(summary.formula) > _MAX_FORMULA_LENGTH:
        return summary.formula[:_MAX_FORMULA_LENGTH] + "…"
    return summary.formula


def _add_coefficient_table(section: Section, summary: RegressionSummary) -> None:
    term_count = len(summary.term_names)
    tail = (1 - summary.probability) / 2
    undefined = np.full(term_count, np.nan)
    columns = {
        "term": summary.term_names,
        "posterior mean": summary.posterior_mean,
        "sd": summary.posterior_sd,
        f"{tail:.0%}": summary.interval[:, 0],
        f"{1 - tail:.0%}": summary.interval[:, 1],
        "MLE": summary.mle.coefficients if summary.mle else undefined,
        "std. error": summary.mle.standard_errors if summary.mle else undefined,
    }
    title = f"Coefficients for {summary.response}"
    if term_count > _MAX_TABLE_ROWS:
        title += f" (the first {_MAX_TABLE_ROWS}; result.json has all)"
    rows = list(zip(*columns.values(), strict=True))
    section.table(title, list(columns), rows[:_MAX_TABLE_ROWS])


def _describe_quality(summary: RegressionSummary) -> list[str]:
    """Return up to three paragraphs: on the noise, the leave-one-out error, and the log scores."""
    noise = []
    if summary.noise_interval is not None:
        low, high = summary.noise_interval
        noise.append(f"Noise sd {low:.4g} to {high:.4g}, with {summary.probability:.0%} probability.")
    if summary.mle and np.isfinite(summary.mle.residual_sd):
        noise.append(f"Residual sd {summary.mle.residual_sd:.6g}.")
    if np.isfinite(summary.r_squared):
        noise.append(f"R² {summary.r_squared:.4f}.")

    error = []
    if np.isfinite(summary.loo_rmse):
        error.append(
            f"Leave-one-out error {summary.loo_rmse:.4g}, in the units of {summary.quantity}: "
            "the typical miss on a new row."
        )

    scores = []
    if summary.log_evidence is not None:
        scores.append(f"Log evidence {summary.log_evidence:.2f}.")
    if np.isfinite(summary.loo_mean_log_density):
        is_subsample = summary.loo_row_count < summary.table.rows_used
        scope = f", on {summary.loo_row_count:,} random rows" if is_subsample else ""
        scores.append(f"Leave-one-out log density {summary.loo_mean_log_density:.4f} a row{scope}.")
    return [" ".join(sentences) for sentences in (noise, error, scores) if sentences]


def _add_selection_table(section: Section, summary: RegressionSummary) -> None:
    """With a formula the table has the best candidates and each curve's size. Without one it has all, in order."""
    candidates = summary.candidates
    best_evidence = max(candidate.log_evidence for candidate in candidates)
    title = "Sizes by evidence"
    curve_names = []
    if summary.formula:
        curve_names = list(candidates[0].curve_sizes)
        if len(candidates) > _MAX_CANDIDATES:
            title += f" (the best {_MAX_CANDIDATES} of {len(candidates)})"
        candidates = sorted(candidates, key=lambda candidate: -candidate.log_evidence)[:_MAX_CANDIDATES]
    else:
        title += ": the terms for each input, counting the constant"
    if summary.candidates_use_zellner_prior:
        title += ", under Zellner's prior"
    if summary.candidates_discount_copies:
        title += ", with mere copies of a row counted once"

    rows = []
    for candidate in candidates:
        sizes = [candidate.curve_sizes[name] for name in curve_names]
        difference = (
            f"{candidate.log_evidence - best_evidence:.2f}" if candidate.log_evidence < best_evidence else "chosen"
        )
        rows.append([*sizes, candidate.term_count, candidate.log_evidence, difference])
    section.table(title, [*curve_names, "terms", "log evidence", "less the best"], rows)


def _add_effects_figure(section: Section, summary: RegressionSummary, effects: Effects) -> None:
    names = effects.model.formula_.columns
    centre = "median" if summary.is_response_transformed else "mean"
    caption = f"Each input's effect: the posterior {centre}, with 90% bands."
    if len(names) > 1:
        caption += (
            " A panel holds the other inputs at their medians or commonest levels."
            " Its points are partial residuals: each row's residual, added to the curve."
        )
    if len(names) > _MAX_PANELS:
        caption += f" These are the first {_MAX_PANELS} inputs."
    names = names[:_MAX_PANELS]
    column_count = 2 if len(names) == 4 else min(len(names), 3)
    row_count = math.ceil(len(names) / column_count)
    with section.figure("fit", caption, row_count, column_count, squeeze=False, sharey=True) as axes:
        legend: dict[str, Artist] = {}
        for ax, name in zip(axes.flat, names, strict=False):
            effects.plot(name, ax).set_xlabel(style.format_label(name, 26))
            if ax.get_legend() is None:
                handles, labels = ax.get_legend_handles_labels()
                legend = dict(zip(labels, handles, strict=True)) | legend
        for ax in axes[:, 0]:
            ax.set_ylabel(style.format_label(summary.quantity))
        for ax in axes.flat[len(names) :]:
            ax.set_axis_off()
        if legend:
            axes[0, 0].figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
