"""`bayestwin predict`: write a table's rows with the predictions of a saved fit."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from bayestwin.analytic.regression.formula.expressions import format_label
from bayestwin.commands.invocation import Invocation, prepare_output
from bayestwin.comparisons.reporting import terminal
from bayestwin.comparisons.reporting.section import Section
from bayestwin.io.errors import InputError
from bayestwin.io.fit_file import StoredMixture, StoredRegression, read_fit
from bayestwin.io.output import make_slug
from bayestwin.io.predictions import (
    AddedColumns,
    compute_added_columns,
    list_numeric_columns,
    predict_regression,
    require_compatible_parsing,
    write_rows,
)
from bayestwin.io.raw_table import RowReport
from bayestwin.io.reader import Source
from bayestwin.io.table import TypedTable
from bayestwin.text import format_rows, to_json

_PRINTED_ROWS = 10
_MAX_JSON_ROWS = 10_000
_FILE_NAME = "predictions.csv"


def run(invocation: Invocation, fit_path: Path, source: Source, probability: float) -> int:
    """Write the rows of `source` with the predictions of the fit at `fit_path`, and return the exit status.

    `invocation` has the common options, and `probability` is that of a regression's predictive intervals.
    """
    if not 0 < probability < 1:
        raise InputError(f"--probability must be between 0 and 1; got {probability}")
    if fit_path.is_dir():
        fit_path = fit_path / "fit.json"
    fit = read_fit(fit_path)
    fitted_names = [*(column.name for column in fit.columns), *list_numeric_columns(fit)]  # with the response
    source = replace(source, format=replace(source.format, requested_columns=fitted_names))
    table = source.read_first_partition()
    default_name = f"predict-{make_slug(source.path.stem)}"
    output = prepare_output(invocation, default_name, [fit_path, source.path], [_FILE_NAME], table.stream_digest)

    collector = _PredictionCollector(fit, probability)
    parts = source.iter_all_partitions(table)
    output.write({_FILE_NAME: lambda path: write_rows(path, parts, collector.predict_part, list_numeric_columns(fit))})

    row_report = None if source.path.is_dir() else table.row_report
    if invocation.as_json:
        print(to_json(_render_json(collector, row_report, output.directory / _FILE_NAME)))
    else:
        terminal.print_body(_render_section(collector, row_report, output.directory / _FILE_NAME))
    return 0


@dataclass
class _PredictionCollector:
    """Predicts a table's parts as they are written, counting the rows and keeping the first predictions."""

    fit: StoredRegression | StoredMixture
    probability: float
    row_count: int = 0
    blank_count: int = 0  # of rows with no prediction, for any cause
    new_level_count: int = 0
    undefined_count: int = 0  # of rows where the formula is not defined
    outside_count: int = 0  # of rows outside the fitted range
    notices: list[str] = field(default_factory=list)
    first_frames: list[pd.DataFrame] = field(default_factory=list)

    def predict_part(self, table: TypedTable) -> AddedColumns:
        """Return the predictions for `table`, which is one part of the input, and update the counts."""
        require_compatible_parsing(self.fit, table)
        if isinstance(self.fit, StoredRegression):
            columns, has_new_level, is_undefined = predict_regression(self.fit, table, self.probability)
            self.new_level_count += int(has_new_level.sum())
            self.undefined_count += int(is_undefined.sum())
            self.outside_count += int(columns["outside_range"].sum()) if "outside_range" in columns else 0
        else:
            columns = compute_added_columns(self.fit, table)
            is_far = columns["far_from_clusters"].to_numpy(dtype=bool, na_value=False)
            if is_far.any() and self.fit.noise_box is None:
                far_rows = format_rows(table.cells.index[is_far])
                table.add_notice(f"Far from every cluster, and given the nearest all the same: {far_rows}.")
        self.notices += table.notices
        terminal.notify(*table.notices)
        frame = pd.DataFrame(columns, index=table.cells.index.rename("row"))
        self.first_frames.append(frame.head(max(_MAX_JSON_ROWS - self.row_count, 0)))
        self.row_count += len(frame)
        self.blank_count += int(frame.iloc[:, 0].isna().sum())
        return columns

    def get_first_predictions(self) -> pd.DataFrame:
        """Return the predictions that were kept, with their row numbers, and None for a blank."""
        frame = pd.concat(self.first_frames).reset_index()
        return frame.astype(object).where(frame.notna(), None)


def _render_json(collector: _PredictionCollector, row_report: RowReport | None, path: Path) -> dict[str, object]:
    fit = collector.fit
    result: dict[str, object] = {
        "model": fit.model,
        "rows": collector.row_count,
        "rows_without_prediction": collector.blank_count,
        "rows_with_new_levels": collector.new_level_count,
        "file_rows": row_report.as_dict(collector.row_count) if row_report else None,
        "notices": collector.notices,
    }
    if isinstance(fit, StoredRegression):
        result["probability"] = collector.probability
        result["prediction_is"] = "median" if fit.to_predictor().response.is_transformed else "mean"
        result["rows_outside_range"] = None if fit.ranges is None else collector.outside_count
    return result | {"file": str(path), "predictions": collector.get_first_predictions().to_dict("records")}


def _render_section(collector: _PredictionCollector, row_report: RowReport | None, path: Path) -> Section:
    title = "Clusters"
    if isinstance(collector.fit, StoredRegression):
        response = collector.fit.to_predictor().response
        medians = f": medians, as {format_label(response.expression)} was fitted" if response.is_transformed else ""
        title = (
            f"{format_label(response.quantity)}{medians}, with {100 * collector.probability:.6g}% predictive intervals"
        )
    predictions = collector.get_first_predictions().head(_PRINTED_ROWS)
    section = Section("predict", "")
    section.table(title, list(predictions.columns), predictions.itertuples(index=False))
    if row_report:
        section.say(row_report.describe(collector.row_count))
    blank_counts = {
        "missing values": collector.blank_count - collector.new_level_count - collector.undefined_count,
        "levels that were not fitted": collector.new_level_count,
        "values that the formula cannot take": collector.undefined_count,
    }
    causes = [f"{count:,} left blank for {cause}" for cause, count in blank_counts.items() if count]
    blanks = f" ({', '.join(causes)})" if causes else ""
    section.say(f"Wrote {collector.row_count:,} rows{blanks} to {path}")
    return section
