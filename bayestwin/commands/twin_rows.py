"""The twin's own reading of a table's cells and a command's options, and their audit.

It repeats the work of `Dataset`, so that a mistake there does not reach both twins.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bayestwin.comparisons.estimators.audit import Audit, CheckGroup, ExpectedValue, ReportedValues, audit_values
from bayestwin.comparisons.estimators.rows import TableSummary, encode_labels
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.io.columns import Column, KnownClasses, get_class_cells
from bayestwin.io.dataset import Dataset
from bayestwin.io.format import normalize_name, normalize_spacing
from bayestwin.io.reader import Source
from bayestwin.io.table import TypedTable

_SHARED_READING = "how the file was read, and which columns are used by default: both twins start from the same cells"


@dataclass(frozen=True)
class TwinRows:
    """A table's rows, as the twin reads them.

    From `Dataset` it takes only the columns' kinds and levels. Everything else follows the command's raw options.
    """

    table: TypedTable  # the file, or the first part of a Parquet directory
    inputs: pd.DataFrame  # all that table's rows, with text as categoricals
    used: tuple[Any, Any, Any]  # x, y and the weights, as in `Dataset`
    rows_read: int
    is_directory: bool
    known: Array | None = None  # the class of each row of `table`, counted from 1, or 0 if it is unknown

    @classmethod
    def from_table(
        cls,
        source: Source,
        table: TypedTable,
        data: Dataset,
        raw_options: Mapping[str, Any],
        known: KnownClasses | None = None,
    ) -> TwinRows:
        """Read the columns of `data` again from `source`, whose file or first part is `table`.

        `raw_options` name the response, the weights and the column of classes. `known` lists those classes, if any.
        """
        y = raw_options.get("y") and table.find_column(raw_options["y"])
        weights = raw_options["weights"] and table.find_column(raw_options["weights"])
        role_columns = [name for name in (y, weights) if name]
        inputs = pd.DataFrame(
            {column.name if y else column.label: _read_values(table, column) for column in data.columns},
            range(len(table.cells)),
        )
        is_directory = source.path.is_dir()
        if is_directory:
            frame = source.read_directory(list(dict.fromkeys([*inputs, *role_columns]))).astype(float)
            for name in [column.name for column in data.columns if column.kind == "text"]:  # only booleans are
                levels = frame[name].map({0.0: "False", 1.0: "True"}, meta=(name, "str"))
                frame[name] = levels.astype(pd.CategoricalDtype(["False", "True"]))
        else:
            frame = inputs.assign(**{name: table.parse_numbers(name) for name in role_columns})
        has_value = frame[list(inputs)].notnull()
        is_usable = has_value.all(axis=1) & frame[y].notnull() if y else has_value.any(axis=1)
        if weights:
            is_usable = is_usable & (frame[weights] > 0)
        used_frame = frame[is_usable]
        used_x = used_frame[list(inputs)]
        used_y = used_frame[y] if y else None
        used_weights = used_frame[weights] if weights else None
        used = (used_x, used_y, used_weights)
        if known is None:
            return cls(table, inputs, used, len(frame), is_directory)
        cells = get_class_cells(table, table.find_column(raw_options["known"]), known.classes)
        labels = cells.map({cell: _match_level(cell, known.classes) for cell in cells.unique()})
        classes = encode_labels(labels, known.classes)
        if is_directory:
            used = (data.x, data.y + 1, data.weights)
        else:
            used = (used_x, classes.iloc[used_frame.index], used_weights)
        return cls(table, inputs, used, len(frame), is_directory, classes.to_numpy())

    def select_sample(self, sample: Dataset) -> tuple[Any, Any, Any]:
        """Return the twin's x, y and weights for the rows in `sample`.

        A Parquet directory's rows have no numbers to look up, so there the values are those of `sample`.
        """
        if self.is_directory:
            return sample.rows
        is_sampled = self.used[0].index.isin(sample.x.index)
        x, y, weights = (part if part is None else part[is_sampled] for part in self.used)
        return x, y, weights

    def audit_table(
        self, summary: TableSummary, columns: Sequence[Column], requested_names: Sequence[str] | None
    ) -> Audit:
        """Audit the row counts and columns in `summary`, against `requested_names` or else the default `columns`."""
        names = [column.name for column in columns]
        if requested_names:
            names = list(dict.fromkeys(map(self.table.find_column, requested_names)))
        row_count = len(self.used[0])
        expected = {
            "the rows used": ExpectedValue(row_count),
            "the rows dropped": ExpectedValue(self.rows_read - row_count),
            "the column": ExpectedValue(names),
        }
        values: dict[str, object] = {
            "the rows used": summary.rows_used,
            "the rows dropped": summary.rows_dropped,
            "the column": summary.column_names,
        }
        if file_rows := summary.file_rows:
            left_out_count = sum(map(len, file_rows.left_out.values()))
            values["the rows in the file"] = file_rows.total
            values["the sum of those rows"] = bool(file_rows.header) + summary.rows_used + left_out_count
            expected["the rows in the file"] = ExpectedValue(self.table.row_report.total)
            expected["the sum of those rows"] = ExpectedValue(self.table.row_report.total)
        group = CheckGroup("rows", CheckReason.FIT_ROWS_MATCH, expected, {"row_count": row_count})
        return Audit(not_checked=[_SHARED_READING]) + audit_values([group], [ReportedValues("in the summary", values)])


def audit_options(pairs: Mapping[str, tuple[object, object]]) -> Audit:
    """Compare the two values in each of `pairs`: an option's in the fitted model, and as it was typed."""
    expected = {option: ExpectedValue(requested) for option, (_, requested) in pairs.items()}
    reported = ReportedValues("in the model", {option: fitted for option, (fitted, _) in pairs.items()})
    return audit_values([CheckGroup("options", CheckReason.FIT_OPTIONS_MATCH, expected)], [reported])


def _read_values(table: TypedTable, column: Column) -> Array | pd.Categorical:
    """Return `column`'s values. A cell that matches no fitted level becomes a new level, which fails the audit."""
    if column.kind != "text":
        return (
            table.parse_numbers(column.name)
            if column.kind == "number"
            else table.parse_days(column.name, column.middle_year)
        )
    cells = table.parse_text(column.name)
    return pd.Categorical(cells.map({cell: _match_level(cell, column.levels) or None for cell in cells.unique()}))


def _match_level(cell: str, levels: list[str]) -> str:
    """Return the level that equals `cell` but for spacing, or else but for case. With no match, return `cell`."""
    return next(
        (
            level
            for normalize in (normalize_spacing, normalize_name)
            for level in levels
            if normalize(level) == normalize(cell)
        ),
        cell,
    )
