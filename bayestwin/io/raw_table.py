"""A file's cells before they are parsed, with the report of its dropped rows; and reading Parquet and spreadsheets.

Rows are numbered from 1, as a spreadsheet shows them.
"""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow
import python_calamine

from bayestwin.comparisons.parameters.layout import Array
from bayestwin.io.decoding import require_size
from bayestwin.io.matching import Indices, Mask
from bayestwin.text import format_rows, suggest_name

MAX_COLUMNS = 20_000
MAX_CELLS = 500_000_000  # for formats whose size on disk does not bound their size in memory
_MAX_JSON_ROWS = 10_000  # listed for each reason


class RowReason(StrEnum):
    """Why a row was dropped. The values are the JSON's."""

    SKIPPED = "skipped on request"
    BLANK = "blank"
    COMMENT = "comments"
    ABOVE_HEADER = "above the header"
    NOTE = "notes"
    SUMMARY = "summaries"
    MISSING_VALUES = "with missing values"
    MISSING_VALUES_OR_ZERO_WEIGHT = "with missing values or zero weight"


_SINGULAR_REASONS = {RowReason.COMMENT: "comment", RowReason.NOTE: "note", RowReason.SUMMARY: "summary"}


@dataclass(frozen=True)
class RowReport:
    """A file's `total` row count, its header's row number, and the rows that were dropped for each reason."""

    total: int
    header: int | None = None  # Parquet has none
    left_out: Mapping[RowReason, Indices] = field(default_factory=dict)

    def add_dropped_rows(self, rows: pd.Index, reason: RowReason) -> RowReport:
        """Return a copy that has the sorted `rows` under a new `reason`."""
        if not len(rows):
            return self
        return replace(self, left_out={**self.left_out, reason: np.asarray(rows, dtype=np.intp)})

    def list_notices(self) -> list[str]:
        """Return one sentence for each reason, which lists its rows."""
        return [f"Left out, as {reason}: {format_rows(rows)}." for reason, rows in self.left_out.items()]

    def describe(self, used: int) -> str:
        """Return the sentence that adds up the file's rows, of which `used` were used."""
        terms = ["1 header"] if self.header else []
        terms.append(f"{used:,} used")
        for reason, rows in self.left_out.items():
            phrase = _SINGULAR_REASONS.get(reason, reason) if len(rows) == 1 else reason
            terms.append(f"{len(rows):,} {phrase}")
        return f"Rows in the file: {self.total:,} = {' + '.join(terms)}."

    def as_dict(self, used: int) -> dict[str, Any]:
        """Return the JSON's `file_rows`, given that `used` rows were used."""
        dropped = [
            {"reason": reason.value, "count": len(rows), "rows": rows[:_MAX_JSON_ROWS]}
            for reason, rows in self.left_out.items()
        ]
        return {"total": self.total, "header_row": self.header, "used": used, "left_out": dropped}


class RawTable(NamedTuple):
    """The remaining rows of a file, and the report of the others."""

    cells: pd.DataFrame  # indexed by row number: text, or Parquet's own types
    row_report: RowReport
    separator: str | None = None  # only delimited text has one
    stored_numbers: pd.DataFrame | None = None  # shaped like `cells`: a spreadsheet's numeric cells, and NaN elsewhere
    comments: Sequence[str] = ()  # those above the table
    notices: Sequence[str] = ()
    unclosed_quote_rows: Sequence[int] = ()  # the rows in which a quoted cell spans lines of data
    stream_digest: str | None = None  # SHA-256 of the text, if it came from a stream

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> RawTable:
        """Wrap a `frame` that already has its column names and types. A named index becomes a column."""
        frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
        return cls(set_row_numbers(frame.rename(columns=str)), RowReport(len(frame)))

    def drop_rows(self, rows: pd.Index, reason: RowReason) -> RawTable:
        """Return a copy without the `rows`, which are reported under `reason`."""
        if not len(rows):
            return self
        remaining = self.filter_rows(~self.cells.index.isin(rows))
        return remaining._replace(row_report=self.row_report.add_dropped_rows(rows, reason))

    def filter_rows(self, mask: Mask) -> RawTable:
        """Return the rows where `mask` is set, without reporting the others."""
        stored_numbers = None if self.stored_numbers is None else self.stored_numbers[mask]
        return self._replace(cells=self.cells[mask], stored_numbers=stored_numbers)

    def select_columns(self, indices: list[int], names: list[str]) -> RawTable:
        """Return the columns at `indices`, under `names`."""
        cells = self.cells.iloc[:, indices].set_axis(names, axis=1)
        if self.stored_numbers is None:
            return self._replace(cells=cells)
        return self._replace(cells=cells, stored_numbers=self.stored_numbers.iloc[:, indices].set_axis(names, axis=1))


def set_row_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` indexed from 1."""
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def read_parquet(path: Path) -> RawTable:
    """Read the Parquet file at `path`, after checking its shape against the limits. The columns keep their types."""
    from pyarrow import parquet

    with path.open("rb") as file:
        metadata = parquet.read_metadata(file)
    require_shape(metadata.num_rows, metadata.num_columns)
    # With a missing value, pandas would convert 64-bit integers to floats, which merges those past 2⁵³.
    nullable_types = {pyarrow.int64(): pd.Int64Dtype(), pyarrow.uint64(): pd.UInt64Dtype()}
    return RawTable.from_frame(parquet.read_table(path).to_pandas(types_mapper=nullable_types.get))


def read_sheet(path: Path, name: str | None) -> RawTable:
    """Read one sheet of a spreadsheet.

    Parameters
    ----------
    path
        An Excel or OpenDocument workbook.
    name
        The sheet, in any case. None selects the largest visible one, which skips a cover sheet or a page of notes.

    Returns
    -------
    RawTable
        Every cell as text, and the numeric cells also in `stored_numbers`.
    """
    sheets, hidden_titles = _load_sheets(path, name)
    cell_counts = {title: sheet.height * sheet.width for title, sheet in sheets.items() if sheet.height}
    if not cell_counts:
        if name is not None:
            raise ValueError(f"sheet '{name}' is empty")
        hint = f"; to read a hidden one, pass --sheet '{hidden_titles[0]}'" if hidden_titles else ""
        raise ValueError(f"every visible sheet is empty{hint}")
    title = max(cell_counts, key=cell_counts.__getitem__)
    sheet = sheets[title]
    require_shape(sheet.total_height, sheet.total_width)

    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    cells = set_row_numbers(pd.DataFrame(values, dtype=object))
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or []:
        if left == right < cells.shape[1] and top < len(cells):  # a vertically merged cell is copied to each row
            cells.iloc[top : bottom + 1, left] = cells.iloc[top, left]
    notices = []
    if name is None and len(cell_counts) + len(hidden_titles) > 1:
        notices.append(f"Read the largest visible sheet, '{title}'; --sheet selects another.")
    return RawTable(
        cells.map(_convert_cell_to_text).astype("str"),
        RowReport(len(cells)),
        stored_numbers=cells.map(_convert_cell_to_number),
        notices=notices,
    )


def _load_sheets(path: Path, name: str | None) -> tuple[dict[str, python_calamine.CalamineSheet], list[str]]:
    """Return the sheet `name`, or else all visible sheets, by title; and the titles of the hidden sheets."""
    require_size(path.stat().st_size)
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                require_size(sum(member.file_size for member in archive.infolist()))
        with python_calamine.CalamineWorkbook.from_path(path) as workbook:
            visible = python_calamine.SheetVisibleEnum.Visible
            hidden_titles = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible != visible]
            if name is None:
                titles = [title for title in workbook.sheet_names if title not in hidden_titles]
            else:
                titles = [_find_sheet(name, workbook.sheet_names)]
            sheets = {title: workbook.get_sheet_by_name(title, load_merged_cells=True) for title in titles}
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(f"this is not a readable spreadsheet ({error})") from error
    return sheets, hidden_titles


def _find_sheet(name: str, titles: list[str]) -> str:
    for title in titles:
        if title.casefold() == name.casefold():
            return title
    raise ValueError(f"there is no sheet '{name}'; {suggest_name(name, titles)}")


def _convert_cell_to_number(cell: object) -> float:
    """Return a spreadsheet's numeric `cell` as a float, a duration in days, and any other cell as NaN."""
    if type(cell) is timedelta:
        return cell / timedelta(days=1)
    return float(cell) if type(cell) is float or type(cell) is int else np.nan


def _convert_cell_to_text(cell: object) -> str:
    """Return a spreadsheet's `cell` as a CSV file would hold it: a date in ISO 8601, an error as #DIV/0! or #N/A."""
    if type(cell) is str:
        return cell.strip()
    if type(cell) is python_calamine.CellError:
        return cell.value
    if type(cell) in (float, timedelta):
        return repr(_convert_cell_to_number(cell)).removesuffix(".0")
    return str(cell)


def require_shape(row_count: int, column_count: int, max_cells: int = MAX_CELLS) -> None:
    """Raise `ValueError` if `column_count` exceeds `MAX_COLUMNS`, or `row_count` rows have over `max_cells` cells."""
    if column_count > MAX_COLUMNS:
        raise ValueError(f"a table may have at most {MAX_COLUMNS:,} columns; got {column_count:,}")
    if row_count * column_count > max_cells:
        raise ValueError(
            f"a file may have at most {MAX_CELLS:,} cells; got {row_count:,} rows of {column_count:,}, "
            "so split it into a directory of Parquet files"
        )


def get_stored_kind(column: pd.Series) -> Literal["number", "date"] | None:
    """Return the type that Parquet stores for `column`, or None for text. Booleans and durations are numbers."""
    inferred_type = pd.api.types.infer_dtype(column) if column.dtype.kind == "O" else None
    if column.dtype.kind in "fiubm" or inferred_type in {"decimal", "boolean"}:
        return "number"
    if column.dtype.kind == "M" or inferred_type in {"date", "datetime"}:
        return "date"
    return None


def is_boolean(column: pd.Series) -> bool:
    """Return whether `column` is stored as booleans. With missing values, pandas holds them as objects."""
    if column.dtype.kind == "O":
        return bool(pd.api.types.infer_dtype(column) == "boolean")
    return bool(column.dtype.kind == "b")


def to_floats(column: pd.Series) -> Array:
    """Return a `column` that is stored as numbers as floats (N,), with durations in days and NaN where missing."""
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(days=1)
    return np.asarray(column.to_numpy(dtype=float, na_value=np.nan))


def as_text(column: pd.Series) -> pd.Series:
    """Return `column` as strings, with "" for a missing value, and Parquet's bytes in hexadecimal."""
    if column.dtype == "str" and not column.hasnans:
        return column
    if column.dtype == object or isinstance(column.dtype, pd.ArrowDtype):
        column = column.map(lambda cell: cell.hex() if isinstance(cell, bytes) else str(cell), na_action="ignore")
    return column.astype("str").fillna("")
