"""`bayestwin cluster`: fit a Gaussian mixture to a table, verify it, and write the results."""

import functools
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering.assignment import OUTLIER, OUTLIER_NAME
from bayestwin.analytic.clustering.estimator import MAX_COLUMNS
from bayestwin.analytic.numerics.arrays import Indices
from bayestwin.commands.invocation import Invocation, prepare_fit_output, stage_file
from bayestwin.commands.publish import FitReport, publish_fit, save_fit_if_interrupted
from bayestwin.comparisons.estimators.mixtures.summary import ConfusionTable, MixtureSummary
from bayestwin.comparisons.partitions import build_contingency_table
from bayestwin.comparisons.reporting import mixture_report, terminal
from bayestwin.io.column_selection import select_columns, select_measurements
from bayestwin.io.columns import KnownClasses
from bayestwin.io.dataset import Dataset
from bayestwin.io.errors import InputError, add_error_context
from bayestwin.io.fit_file import StoredMixture
from bayestwin.io.output import Output
from bayestwin.io.predictions import AddedColumns, compute_added_columns, list_numeric_columns, write_rows
from bayestwin.io.reader import Source
from bayestwin.io.table import ColumnKind, TypedTable

_PLOTTED_ROWS = 2000


@dataclass(frozen=True)
class ClusterOptions:
    """The command's options. Column names are as the user typed them."""

    columns: list[str]
    excluded: list[str]
    labels: str | None
    known: str | None
    weights: str | None
    estimator_parameters: Mapping[str, Any]  # of `GaussianMixture`
    verify: bool


def run(invocation: Invocation, source: Source, options: ClusterOptions) -> int:
    """Fit a mixture to the table in `source`, verify it, and write the results. Return the exit status.

    `invocation` has the options that all commands share, and `options` this command's own.
    """
    rng = np.random.default_rng(invocation.seed)
    table = source.read_first_partition()
    output = prepare_fit_output(invocation, "cluster", source.path, table.stream_digest, options.verify)
    data, known, labels_column = _select_data(source, table, options)
    model, data, redundant_columns = _fit_mixture(table, data, options, invocation.seed)
    cluster_names = known.list_cluster_names(model.n_components_) if known else None
    fit = StoredMixture.from_mixture(model.mixture_, data.columns, model.covariance_type_, cluster_names)
    fit_json = fit.model_dump_json(indent=1)

    with stage_file(output, "assignments.csv") as assignments_path:
        outlier_rows, confusion_table = _assign_rows(assignments_path, output, source, table, fit, known, labels_column)
        table_summary = data.summarize(table.notices)
        summary = MixtureSummary.from_fit(model, table_summary, data.rows, cluster_names, outlier_rows, confusion_table)
        report = _render_report(source, summary, model, data.sample(_PLOTTED_ROWS, rng))
        report.files["fit.json"] = fit_json
        report.files["assignments.csv"] = functools.partial(shutil.move, assignments_path)
        if not invocation.as_json:
            terminal.print_body(report.section)
        report.section.body[:0] = summary.table.notices  # the terminal has printed them already

        if options.verify:
            with save_fit_if_interrupted(invocation, output, report):
                from bayestwin.commands import cluster_verification as verification
                from bayestwin.commands.twin_rows import TwinRows

                raw_options = invocation.raw_options
                twin_rows = TwinRows.from_table(source, table, data, raw_options, known)
                results = verification.ClusterResults(
                    model, data, redundant_columns, summary, fit_json, assignments_path
                )
                report.result.update(verification.verify_fit(results, twin_rows, raw_options, report.section, rng))
        return publish_fit(invocation, output, report)


def _select_data(
    source: Source, table: TypedTable, options: ClusterOptions
) -> tuple[Dataset, KnownClasses | None, str | None]:
    """Return the rows to fit, their known classes, and the name of the column to compare with the clusters."""
    role_columns = [name and table.find_column(name) for name in (options.labels, options.known, options.weights)]
    labels_column, known_column, weights_column = role_columns
    if known_column and known_column == weights_column:
        raise InputError(f"{table.source}: column '{weights_column}' cannot have two roles")
    names = _select_columns(source, table, options, role_columns)
    known = KnownClasses.from_source(source, table, known_column) if known_column else None
    kinds: dict[str, ColumnKind] = {name: "number" for name in names if table.infer_kind(name) == "text"}  # booleans
    data = Dataset.from_table(source, table, names, None, weights_column, known, kinds)
    if labels_column:
        table.parse_text(labels_column)  # for its notices
    terminal.notify(*table.notices)
    return data, known, labels_column


def _select_columns(
    source: Source, table: TypedTable, options: ClusterOptions, role_columns: list[str | None]
) -> list[str]:
    """Return the columns to cluster. By default, those that cannot be Gaussian within a cluster are left out."""
    names = select_columns(table, options.columns, role_columns, options.excluded, "--columns", MAX_COLUMNS)
    table.require_unambiguous_rows(names, needs_all=False)
    for name in names:
        if table.infer_kind(name) == "text":
            table.parse_numbers(name)  # raises, and names the first cell that is not a number
    if options.columns or source.path.is_dir():
        return names
    return select_measurements(table, names)


def _fit_mixture(
    table: TypedTable, data: Dataset, options: ClusterOptions, seed: int
) -> tuple[GaussianMixture, Dataset, Sequence[str]]:
    """Return the model and the data without any collinear columns, and those columns' names."""
    model = GaussianMixture(**options.estimator_parameters, random_state=seed)
    with (
        add_error_context(table.source),
        warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught,
    ):
        model.fit(data.x, sample_weight=data.weights, labels=data.y)
    notices = [str(warning.message) for warning in caught]
    terminal.notify(*notices)
    table.notices += notices
    redundant_columns = [data.columns[index].name for index in model.collinear_columns_.dependent_indices]
    return (
        model.drop_collinear_columns(),
        data.select_columns(model.collinear_columns_.independent_indices.tolist()),
        redundant_columns,
    )


@dataclass
class _Assigner:
    """Assigns the rows of each part of a table, and collects the outliers and the counts of the labels."""

    fit: StoredMixture
    known: KnownClasses | None
    labels_column: str | None
    outlier_rows: list[Indices] = field(default_factory=list)
    label_counts: list[pd.DataFrame] = field(default_factory=list)

    def assign_part(self, part: TypedTable) -> AddedColumns:
        columns = compute_added_columns(self.fit, part, known=self.known)
        clusters = pd.Series(columns["cluster"], part.cells.index)
        if self.fit.names:
            numbers = {OUTLIER_NAME: OUTLIER} | {name: index for index, name in enumerate(self.fit.names)}
            clusters = clusters.map(numbers).astype("Int64")
        self.outlier_rows.append(clusters.index[clusters.isin([OUTLIER])].to_numpy())
        if self.labels_column:
            labels = part.parse_text(self.labels_column)
            self.label_counts.append(build_contingency_table(labels.where(labels != "").to_numpy(), clusters.array))
        return columns


def _assign_rows(
    path: Path,
    output: Output,
    source: Source,
    table: TypedTable,
    fit: StoredMixture,
    known: KnownClasses | None,
    labels_column: str | None,
) -> tuple[Indices | None, ConfusionTable | None]:
    """Write assignments.csv to `path`, in one pass. Return the outliers' rows and the confusion table."""
    assigner = _Assigner(fit, known, labels_column)
    with add_error_context(f"cannot write to {output.directory}"):
        write_rows(path, source.iter_all_partitions(table), assigner.assign_part, list_numeric_columns(fit))
    outlier_rows = np.concatenate(assigner.outlier_rows) if fit.noise_box else None
    if not labels_column:
        return outlier_rows, None
    with add_error_context(table.source):
        return outlier_rows, ConfusionTable.from_parts(labels_column, assigner.label_counts)


def _render_report(source: Source, summary: MixtureSummary, model: GaussianMixture, sample: Dataset) -> FitReport:
    figures = mixture_report.render_figures(summary, model, sample.x, sample.y)
    section = mixture_report.render_section(summary, figures)
    return FitReport(f"Clusters in {source.path.name}", section, mixture_report.render_json(summary))
