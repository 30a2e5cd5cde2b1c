"""Verification of `bayestwin regress`: its posterior, its summary, and the predictions of fit.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayestwin.analytic import BasisRegression, GaussianPrior
from bayestwin.commands.twin_rows import TwinRows, audit_options
from bayestwin.comparisons.estimators.audit import Audit, CheckGroup, ExpectedValue, ReportedValues, audit_values
from bayestwin.comparisons.estimators.regression.compare import compare_regression
from bayestwin.comparisons.estimators.regression.expected import PROBABILITY
from bayestwin.comparisons.estimators.regression.summary import RegressionSummary
from bayestwin.comparisons.estimators.regression.twin import RegressionTwin, build_user_rows
from bayestwin.comparisons.estimators.rows import CHECKED_ROWS
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.reporting import terminal
from bayestwin.comparisons.reporting.section import Section
from bayestwin.comparisons.workflow.fits import run_regression_workflow
from bayestwin.comparisons.workflow.workflow import AGREEMENT_ALPHA
from bayestwin.io.columns import Column
from bayestwin.io.dataset import Dataset, to_pandas
from bayestwin.io.fit_file import StoredRegression
from bayestwin.io.predictions import compute_added_columns
from bayestwin.io.table import TypedTable
from bayestwin.io.table_formula import resolve_baselines, resolve_formula


@dataclass(frozen=True)
class RegressResults:
    """What the command has computed. Verification changes none of it."""

    model: BasisRegression
    sample: Dataset  # the rows of the summary's leave-one-out log density
    summary: RegressionSummary
    fit_json: str


def verify_fit(
    results: RegressResults,
    rows: TwinRows,
    raw_options: Mapping[str, Any],
    section: Section,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Check a fitted regression and the command's outputs against the PyMC twin.

    Parameters
    ----------
    results : RegressResults
        What the command has computed.
    rows : TwinRows
        The twin's own reading of the table.
    raw_options : mapping
        The command's options, before any conversion.
    section : Section
        The report's section, to which the verdict and the workflow are added.
    rng : Generator
        For NUTS and the workflow.

    Returns
    -------
    dict
        The verification's entries in result.json.
    """
    terminal.notify("Verifying with NUTS. The model compiles first, which is slow only the first time.")
    model = results.model
    twin = RegressionTwin.from_estimator(model, *rows.used)
    sample = rows.select_sample(results.sample)
    inputs = rows.inputs.dropna() if rows.is_directory else rows.used[0]
    points = inputs.iloc[:: len(inputs) // CHECKED_ROWS + 1]

    fit = StoredRegression.model_validate_json(results.fit_json)
    predictions, is_outside = _predict_from_file(fit, rows.table, points.index)
    reported = [results.summary.to_reported_values(model.fit_.is_selected_by_reported_evidence), predictions]
    x = build_user_rows(model, points, np.ones(len(points)), None).collect().x
    result = compare_regression(
        model, twin, build_user_rows(model, *sample).collect(), x, reported, alpha=AGREEMENT_ALPHA, seed=rng
    )

    columns = results.sample.columns
    audit = rows.audit_table(results.summary.table, columns, raw_options["x"])
    audit += _audit_options(model, raw_options, rows.table, columns)
    audit += _audit_ranges(fit, rows, is_outside)
    audit += Audit(not_checked=["the findings on whether the model suits the data, and the figures"])
    return run_regression_workflow(model, twin, audit.add_to(result), rows.used, sample, rng).add_to(section)


def _predict_from_file(fit: StoredRegression, table: TypedTable, indices: pd.Index) -> tuple[ReportedValues, pd.Series]:
    """Return what `bayestwin predict` gives for the rows at `indices`, and which it marks as outside the range."""
    wide = pd.DataFrame(compute_added_columns(fit, table, PROBABILITY)).iloc[indices]
    narrow = pd.DataFrame(compute_added_columns(fit, table, 0.5)).iloc[indices]
    values = {
        "the prediction": wide["prediction"].to_numpy(),
        "the predictive interval": wide[["lower", "upper"]].to_numpy(),
        "the 50% predictive interval": narrow[["lower", "upper"]].to_numpy(),
    }
    return ReportedValues("from fit.json", values), wide["outside_range"]


def _audit_ranges(fit: StoredRegression, rows: TwinRows, is_outside: pd.Series) -> Audit:
    """Audit the inputs' ranges in fit.json. No fitted row may be marked in `is_outside`."""
    x = rows.used[0]
    ranges = fit.ranges or {}
    twin_ranges = [(to_pandas(x[name].min()), to_pandas(x[name].max())) for name in ranges]
    values: dict[str, object] = {"the fitted range": list(ranges.values())}
    expected = {"the fitted range": ExpectedValue(twin_ranges)}
    if not rows.is_directory:
        values["the number of rows outside it"] = is_outside.sum()
        expected["the number of rows outside it"] = ExpectedValue(0)
    group = CheckGroup("ranges", CheckReason.FIT_RANGES_MATCH, expected)
    return audit_values([group], [ReportedValues("in fit.json", values)])


def _audit_options(
    model: BasisRegression, raw_options: Mapping[str, Any], table: TypedTable, columns: list[Column]
) -> Audit:
    """Convert the parameters that both twins were given back to options, and compare those with `raw_options`."""
    prior = model.prior
    default_basis = "polynomial" if raw_options["terms"] else "linear"
    prior_names = {GaussianPrior: "gaussian", str: prior}
    pairs = {
        "--basis": (model.basis, raw_options["basis"] or default_basis),
        "--terms": (str(model.terms), (raw_options["terms"] or "auto").lower().lstrip("0")),
        "--period": (model.period or 0, raw_options["period"] or 0),
        "--intercept": (model.fit_intercept, raw_options["intercept"]),
        "--prior": (prior_names.get(type(prior), "normal-inverse-gamma"), raw_options["prior"]),
    }
    if raw_options["formula"] is not None:
        y = raw_options["y"] and table.find_column(raw_options["y"])
        weights = raw_options["weights"] and table.find_column(raw_options["weights"])
        formula = resolve_formula(table, raw_options["formula"], y, weights, raw_options["exclude"] or [])
        pairs["--formula"] = (model.formula, str(resolve_baselines(formula, columns)))
    if isinstance(prior, str):
        return audit_options(pairs)

    sds = np.sqrt(np.ravel(prior.covariance))
    if isinstance(prior, GaussianPrior):
        noise_sd = prior.noise_sd
    else:
        noise_sd = np.sqrt(prior.scale / prior.shape)
        sds *= noise_sd
        pairs["--noise-rows"] = (2 * prior.shape, raw_options["noise_rows"])
    pairs["--prior-mean"] = (np.ravel(prior.mean), raw_options["prior_mean"] or [0])
    pairs["--prior-sd"] = (sds, raw_options["prior_sd"])
    pairs["--noise-sd"] = (noise_sd, raw_options["noise_sd"])
    return audit_options(pairs)
