"""Verification of `bayestwin cluster`: its summary and files on all rows, and its posterior on a subsample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.numerics.arrays import Array, Indices
from bayestwin.commands.twin_rows import TwinRows, audit_options
from bayestwin.comparisons.estimators.audit import EXACT, Audit, CheckGroup, ExpectedValue, ReportedValues, audit_values
from bayestwin.comparisons.estimators.mixtures.compare import compare_fit
from bayestwin.comparisons.estimators.mixtures.expected import (
    FitAuditor,
    ReportedFit,
    compute_expected_assignments,
    get_cluster_indices,
)
from bayestwin.comparisons.estimators.mixtures.likelihood import Point
from bayestwin.comparisons.estimators.mixtures.modes import Modes
from bayestwin.comparisons.estimators.mixtures.summary import ConfusionTable, MixtureSummary
from bayestwin.comparisons.estimators.mixtures.twin import MixtureProblem
from bayestwin.comparisons.estimators.rows import RowBlock, UserRows
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.reporting import terminal
from bayestwin.comparisons.reporting.section import Section
from bayestwin.comparisons.result import CheckResult, CheckType, Result, Verdict
from bayestwin.comparisons.workflow.fits import MAX_MIXTURE_DRAWS, run_mixture_workflow
from bayestwin.comparisons.workflow.workflow import AGREEMENT_ALPHA
from bayestwin.io.dataset import Dataset
from bayestwin.io.fit_file import StoredMixture
from bayestwin.io.predictions import compute_added_columns

MAX_SAMPLED_ROWS = 1000
MAX_SAMPLED_PARAMETERS = 500
_MAX_WEIGHTED_ROWS = 100 * MAX_SAMPLED_ROWS  # from which the rows for NUTS are drawn by weight
_MAX_CELL_VISITS = 4e8  # NUTS's draws times the cells that each of its steps reads: about half a minute
_MIN_DRAW_LIMIT = 20_000  # enough to resolve the largest models, where their chains mix


@dataclass(frozen=True)
class ClusterResults:
    """What the command has computed. Verification changes none of it."""

    model: GaussianMixture
    data: Dataset
    redundant_columns: Sequence[str]  # which the fit left out as collinear
    summary: MixtureSummary
    fit_json: str
    assignments_path: Path


def verify_fit(
    results: ClusterResults,
    rows: TwinRows,
    raw_options: Mapping[str, Any],
    section: Section,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Check a fitted mixture and the command's outputs against the PyMC twin.

    Parameters
    ----------
    results : ClusterResults
        What the command has computed.
    rows : TwinRows
        The twin's own reading of the table.
    raw_options : mapping
        The command's options, before any conversion.
    section : Section
        The report's section, to which the verdict and the workflow are added.
    rng : Generator
        For the subsample, the search for modes and the samplers.

    Returns
    -------
    dict
        The verification's entries in result.json.
    """
    model = results.model
    sample, has_all_rows = _sample_rows(results.data, rng)
    problem = MixtureProblem.from_estimator(model, sample)
    fit = ReportedFit.from_estimator(model, [results.summary.to_reported_values()], results.summary.intervals)
    auditor = FitAuditor(fit, UserRows(*rows.used), problem.prior)
    audit = _audit_command(results, rows, raw_options, auditor.point)

    parameter_count = model.covariance_type_.count_parameters(*model.means_.shape)
    if parameter_count > MAX_SAMPLED_PARAMETERS:
        figures = {"parameter_count": parameter_count, "limit": MAX_SAMPLED_PARAMETERS}
        too_large = CheckResult(CheckType.SIZE, Verdict.INCONCLUSIVE, CheckReason.TOO_LARGE_TO_SAMPLE, figures)
        result = (auditor.audit(rng) + audit).add_to(Result([too_large]))
        return {"verification": section.record("", result).to_dict()}

    terminal.notify("Verifying with the PyMC twin. The model compiles first, which is slow only the first time.")
    cell_count = problem.n_components * (problem.x.size + len(problem.x))
    max_draws = int(np.clip(_MAX_CELL_VISITS / cell_count, _MIN_DRAW_LIMIT, MAX_MIXTURE_DRAWS))
    modes = Modes.from_search(problem, model.mixture_, None, rng)
    comparison = compare_fit(problem, problem.rows, auditor, modes, rng, AGREEMENT_ALPHA, max_draws=max_draws)
    result = audit.add_to(comparison.result)
    row_count = results.data.rows_used if has_all_rows else len(problem.x)
    if not has_all_rows:
        note = f"The fit was checked on all rows, the posterior on a random subsample of {row_count:,}."
        result = replace(result, notes=[note, *result.notes])
    workflow = run_mixture_workflow(comparison.problem, result, list(results.summary.column_labels), rng)
    return workflow.add_to(section) | {"rows_verified": row_count}


def _sample_rows(data: Dataset, rng: np.random.Generator) -> tuple[RowBlock, bool]:
    """Return the rows for NUTS, and whether they are the whole table. Weighted rows are drawn by their weights."""
    sample = data.sample(MAX_SAMPLED_ROWS if data.weights is None else _MAX_WEIGHTED_ROWS, rng)
    labels = None if sample.y is None else sample.y + 1
    if sample.weights is None:
        return UserRows(sample.x, labels).collect(), sample.rows_used == data.rows_used
    weights = sample.weights.to_numpy()
    if max(weights.sum(), len(weights)) <= MAX_SAMPLED_ROWS:
        return UserRows(sample.x, labels, weights).collect(), True
    row_count = min(MAX_SAMPLED_ROWS, round(weights.sum()))
    indices = np.sort(rng.choice(len(weights), row_count, p=weights / weights.sum()))
    return UserRows(sample.x.iloc[indices], None if labels is None else labels.iloc[indices]).collect(), False


def _audit_command(results: ClusterResults, rows: TwinRows, raw_options: Mapping[str, Any], point: Point) -> Audit:
    """Audit what the command adds to the estimator: rows, options, files, outliers and the confusion table."""
    summary = results.summary
    inputs = rows.inputs.to_numpy()
    expected = compute_expected_assignments(point, inputs, rows.known)
    expected_if_unlabelled = compute_expected_assignments(point, inputs) if raw_options["known"] else expected
    requested_columns = raw_options["columns"] or []
    columns = [name for name in requested_columns if rows.table.find_column(name) not in results.redundant_columns]

    audit = rows.audit_table(summary.table, results.data.columns, columns)
    audit += _audit_options(results.model, raw_options)
    audit += _audit_files(results, rows, expected, expected_if_unlabelled)
    if raw_options["noise"] is None:
        audit += Audit(not_checked=["whether the table calls for a noise component, which the default decided"])
    if summary.outlier_rows is not None:
        audit += _audit_outliers(summary.outlier_rows, rows, expected["the cluster"])
    if summary.confusion:
        audit += _audit_confusion(summary.confusion, rows, raw_options["labels"], expected["the cluster"].value)
    return audit


def _audit_options(model: GaussianMixture, raw_options: Mapping[str, Any]) -> Audit:
    """Compare the fitted model with each option that was not left to be chosen."""
    noise = raw_options["noise"]
    pairs = {
        "--components": (str(model.n_components_), raw_options["components"].lower().lstrip("0")),
        "--covariance": (str(model.covariance_type_), raw_options["covariance"]),
        "--criterion": (model.criterion, raw_options["criterion"]),
        "--noise": (str(model.mixture_.box is not None), "auto" if noise is None else str(noise)),
    }
    return audit_options(
        {option: (fitted, requested) for option, (fitted, requested) in pairs.items() if requested != "auto"}
    )


def _audit_files(
    results: ClusterResults,
    rows: TwinRows,
    expected: Mapping[str, ExpectedValue],
    expected_if_unlabelled: Mapping[str, ExpectedValue],
) -> Audit:
    """Audit assignments.csv as it was written, and what `bayestwin predict` computes from fit.json."""
    summary = results.summary
    names = list(summary.cluster_names or map(str, range(summary.component_count)))
    has_noise = results.model.mixture_.box is not None
    headings = ["cluster", "uncertainty", *(f"probability_{name}" for name in names)]
    if has_noise:
        headings.append("outlier_score")
    headings.append("far_from_clusters")
    expected_in_files = {
        "the heading": ExpectedValue([heading.rstrip("_") for heading in headings]),
        "the input": ExpectedValue(list(rows.inputs)),
    }
    reported = [ReportedValues("in the summary", {"the input": summary.column_labels})]

    written = _read_added_columns(results.assignments_path, rows)
    predicted = pd.DataFrame(compute_added_columns(StoredMixture.model_validate_json(results.fit_json), rows.table))
    for source, frame, twin_values, suffix in (
        ("in assignments.csv", written, expected, ""),
        ("from fit.json", predicted, expected_if_unlabelled, " for a new row"),
    ):
        values: dict[str, object] = {"the heading": [heading.rstrip("_") for heading in frame]}
        for quantity, value in _split_added_columns(frame, names, has_noise).items():
            values[quantity + suffix] = value
            expected_in_files[quantity + suffix] = twin_values[quantity]
        reported.append(ReportedValues(source, values))
    group = CheckGroup("files", CheckReason.FIT_FILES_MATCH, expected_in_files, {"row_count": len(written)})
    return audit_values([group], reported)


def _read_added_columns(path: Path, rows: TwinRows) -> pd.DataFrame:
    """Return the columns of assignments.csv that follow the user's own. Of a directory, read the first part."""
    row_count, first_index = rows.table.cells.shape
    column_count = len(pd.read_csv(path, nrows=0).columns)
    return pd.read_csv(
        path,
        usecols=range(first_index, column_count),
        nrows=row_count if rows.is_directory else None,
        dtype={first_index: str},
        keep_default_na=False,
        na_values=[""],
    )


def _split_added_columns(frame: pd.DataFrame, names: Sequence[str], has_noise: bool) -> dict[str, Array]:
    """Return the values in `frame` by quantity. `names` are the clusters'."""
    clusters = frame.iloc[:, 0].astype("str").fillna("")
    clusters = clusters.where(clusters.isin(names), clusters.str.removeprefix("'"))  # the escape of a formula
    numbers = frame.iloc[:, 1:].to_numpy(dtype=float, na_value=np.nan)
    values = {
        "the cluster": get_cluster_indices(clusters, names),
        "the uncertainty": numbers[:, 0],
        "the probability": numbers[:, 1 : 1 + len(names)],
    }
    if has_noise:
        values["the outlier score"] = numbers[:, -2]
    values["the far-row flag"] = numbers[:, -1]
    return values


def _audit_outliers(outlier_rows: Indices, rows: TwinRows, clusters: ExpectedValue) -> Audit:
    """Compare `outlier_rows` with the rows that the twin's `clusters` give to the noise component."""
    if rows.is_directory:
        return Audit(not_checked=["the count of outliers, for a Parquet directory"])
    expected_rows = rows.table.cells.index[clusters.value == -1].to_numpy()
    if np.isinf(clusters.tolerance).any() and len(expected_rows) != len(outlier_rows):
        return Audit(not_checked=["the count of outliers, as some row is tied between two components"])
    expected = {"the count": ExpectedValue(len(expected_rows)), "the row": ExpectedValue(expected_rows)}
    reported = ReportedValues("in the summary", {"the count": len(outlier_rows), "the row": outlier_rows})
    return audit_values([CheckGroup("outliers", CheckReason.FIT_OUTLIERS_MATCH, expected)], [reported])


def _audit_confusion(confusion: ConfusionTable, rows: TwinRows, labels_column: str, clusters: Array) -> Audit:
    """Compare `confusion` with the twin's `clusters`, counted by pandas and scored by scikit-learn."""
    if rows.is_directory:
        return Audit(not_checked=["the table of labels against clusters, for a Parquet directory"])
    labels = rows.table.parse_text(rows.table.find_column(labels_column)).to_numpy()
    is_counted = (labels != "") & ~np.isnan(clusters)
    labels = labels[is_counted]
    numbers = clusters[is_counted].astype(int)
    counts = pd.crosstab(labels, numbers)
    expected = {
        "the label": ExpectedValue(list(counts.index)),
        "the cluster's number": ExpectedValue(list(counts.columns)),
        "the count": ExpectedValue(counts.to_numpy()),
        "the Rand index": ExpectedValue(adjusted_rand_score(pd.factorize(labels)[0], numbers), EXACT),
    }
    values = {
        "the label": confusion.labels,
        "the cluster's number": confusion.clusters,
        "the count": confusion.counts,
        "the Rand index": confusion.adjusted_rand_index,
    }
    group = CheckGroup("labels", CheckReason.FIT_CONFUSION_MATCHES, expected)
    return audit_values([group], [ReportedValues("in the summary", values)])
