"""The rows that hold no data: blank rows, comments, titles, the header and notes. Summaries are in summaries.py."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayestwin.io import dates, delimited, numerals
from bayestwin.io.format import Format, to_column_key
from bayestwin.io.matching import Indices, Mask, is_full_match
from bayestwin.io.raw_table import RawTable, RowReason


@dataclass(frozen=True)
class HeaderConfig:
    """How much of a table the search for its header reads."""

    max_rows: int = 200  # more than the metadata that instruments write above a table
    max_columns: int = 60  # enough to tell names from data, at a cost that does not grow with the width
    lookahead_rows: int = 30  # searched below the first numbers, which may be metadata, for the requested names
    max_title_cells: int = 2  # a title often contains one separator, as "Sales, May" does


CONFIG = HeaderConfig()
_ROW_RANGES = r"([0-9]{1,12}(-[0-9]{1,12})?(, ?|$))+"  # 7,12-14
_QUALIFIED_VALUE = rf"[<>≤≥~]? ?(?:{numerals.VALUE_LIKE})[*+]*"  # <0.1 and 7* are invalid data, and not notes


class Header(NamedTuple):
    """A table's header, and what the search for it learned about the columns."""

    row: int  # its row number in the file
    names: list[str]  # one for each column; "" where it has none
    value_columns: Indices  # those of the first `max_columns` columns that hold numbers or dates


class _CellType(IntEnum):
    MISSING = 0
    WORD = 1
    NUMBER = 2
    DATE = 3


def parse_row_options(raw: RawTable, format: Format) -> tuple[pd.Index, pd.Index]:
    """Return the row numbers of `raw` that `format.keep_rows` selects, and those that `format.skip_rows` selects."""
    forced_rows = _select_rows(raw.cells, format.keep_rows, "--keep-rows")
    skipped_rows = _select_rows(raw.cells, format.skip_rows, "--skip-rows")
    conflicts = forced_rows.intersection(skipped_rows)
    if len(conflicts):
        raise ValueError(f"row {conflicts[0]} is selected by both --keep-rows and --skip-rows; remove it from one")
    return forced_rows, skipped_rows


def _select_rows(cells: pd.DataFrame, selectors: Sequence[str], option: str) -> pd.Index:
    """Return the numbers of the rows that match any selector: ranges such as 7,12-14, or the text of a cell."""
    is_selected = np.zeros(len(cells), dtype=bool)
    for selector in selectors:
        is_match = np.zeros_like(is_selected)
        if re.fullmatch(_ROW_RANGES, selector):
            for first, last in re.findall(r"(\d+)(?:-(\d+))?", selector):
                is_match[max(int(first) - 1, 0) : int(last or first)] = True
        else:
            for _, column in cells.select_dtypes("str").items():
                is_match |= column.str.lower() == selector.strip().lower()
        if not is_match.any():
            raise ValueError(f"{option} {selector} matches no row; pass a label, or row numbers such as 7,12-14")
        is_selected |= is_match
    return cells.index[is_selected]


def require_closed_quotes(raw: RawTable, forced_rows: pd.Index) -> None:
    """Raise `ValueError` if a quoted cell of `raw` spans lines of data, unless its row is among the `forced_rows`."""
    rows = sorted(set(raw.unclosed_quote_rows).difference(forced_rows))
    if rows:
        suggestion = f"close or remove it, or pass --keep-rows {rows[0]} if they are one cell"
        raise ValueError(f"row {rows[0]}: a quote is not closed, so its cell includes the lines below; {suggestion}")


def find_blank_rows_and_comments(raw: RawTable) -> tuple[pd.Index, pd.Index]:
    """Return the row numbers of the blank rows of `raw`, and of its comments. Neither has a cell after the first."""
    if raw.cells.empty:
        raise ValueError("the file is empty")
    first_cells = raw.cells.iloc[:, 0]
    for _, column in raw.cells.iloc[:, 1:].items():
        first_cells = first_cells[_select_cells(column, first_cells.index) == ""]
        if first_cells.empty:
            break
    return first_cells.index[first_cells == ""], first_cells.index[first_cells == delimited.COMMENT_PLACEHOLDER]


def _select_cells(column: pd.Series, rows: pd.Index) -> pd.Series:
    """Return `column[rows]`, without a copy if the `rows` are all of its rows."""
    return column if len(rows) == len(column) else column[rows]


def find_header(raw: RawTable, comment_rows: pd.Index, format: Format) -> Header:
    """Find the header: the row that --header gives, or else the best row of names down to the first row of data.

    Parameters
    ----------
    raw
        The file's cells, without its blank rows.
    comment_rows
        The row numbers of the comments. Only the last comment above the table can be the header.
    format
        The reading options. A row that has the requested column names ranks above any other.

    Returns
    -------
    Header
        Its row number and its names. If no row can be the header, `ValueError` names the option to pass.
    """
    head = _TableHead(_read_head(raw, comment_rows), is_space_separated=raw.separator == " ")
    if format.header:
        if format.header not in head.rows:
            allowed = f"one of the first {CONFIG.max_rows} rows that are not blank"
            raise ValueError(f"--header must be {allowed}; got {format.header}")
        return head.to_header(int(np.searchsorted(head.rows, format.header)))

    requested_counts = head.count_names(format.requested_columns)
    best = head.find_best_row(requested_counts)
    if head.is_data[best] and head.has_row_names():  # R and pandas write no header cell above row names
        header = head.to_header(head.first_data_index - 1)
        return header._replace(names=["", *header.names[:-1]])
    if requested_counts[best]:
        return head.to_header(best)
    if requested_counts.any():
        index = int(requested_counts.argmax())
        if not head.is_full_width[index]:
            problem = "has more cells than the header; is the separator right (--separator)?"
            raise ValueError(f"row {head.rows[head.first_data_index]} {problem}")
        if head.is_data.any():
            problem = "has the columns' names, but there are numbers above it"
            raise ValueError(f"row {head.rows[index]} {problem}; if it is the header, pass --header {head.rows[index]}")
        return head.to_header(index)
    if head.is_data[best] and not head.has_integer_names(best):
        problem = "has numbers where the column names should be, or more cells than the header"
        suggestion = "check the separator (--separator) and the header's row (--header)"
        raise ValueError(f"row {head.rows[best]} {problem}; {suggestion}")
    return head.to_header(best)


def _read_head(raw: RawTable, comment_rows: pd.Index) -> pd.DataFrame:
    """Return the first rows. The last comment above them is included, since NumPy writes the header as a comment."""
    rows = raw.cells.index.difference(comment_rows)[: CONFIG.max_rows]
    if rows.empty:
        raise ValueError("the file has no rows but comments" if len(comment_rows) else "the file is empty")
    head = raw.cells.loc[rows].astype(object)
    if raw.separator and raw.comments and rows[0] - 1 in comment_rows:
        comment = raw.comments[-1].lstrip("# ") if raw.separator == " " else raw.comments[-1]
        names = delimited.split_line(comment, raw.separator)
        if len(names) < head.shape[1] and any(names):
            padding = [""] * (head.shape[1] - len(names))
            head.loc[rows[0] - 1] = [name.strip(' "') for name in names] + padding
    return head.sort_index()


class _TableHead:
    """The first N rows that are not blank, each classified as data or not. An index counts these rows from 0."""

    def __init__(self, head: pd.DataFrame, is_space_separated: bool) -> None:
        self.is_space_separated = is_space_separated
        self.rows = head.index.to_numpy()  # (N,)
        self.cells = head.to_numpy()  # (N, columns)
        self.types = _classify_cells(head.iloc[:, : CONFIG.max_columns])

        # The table's width is the mode over the later half of the rows with values, which is past any metadata.
        self.widths = self.cells.shape[1] - np.argmax(self.cells[:, ::-1] != "", axis=1)
        has_value = (self.types >= _CellType.NUMBER).any(axis=1)
        body_widths = self.widths[has_value] if has_value.any() else self.widths
        width_counts = Counter(body_widths[len(body_widths) // 2 :])
        self.width = max(sorted(width_counts), key=width_counts.__getitem__)
        self.is_full_width = self.widths >= self.width

        body_types = self.types[self.is_full_width]
        number_counts = np.sum(body_types == _CellType.NUMBER, axis=0)
        date_counts = np.sum(body_types == _CellType.DATE, axis=0)
        filled_counts = np.sum(body_types != _CellType.MISSING, axis=0)
        value_fractions = (number_counts + date_counts) / np.maximum(filled_counts, 1)
        self.value_columns = np.flatnonzero(value_fractions >= numerals.CONFIG.min_numeric_fraction)

        # A row is data if most of its values have their column's type. "Rows:,4" is metadata, unless all are like it.
        column_types = np.where(date_counts > number_counts, _CellType.DATE, _CellType.NUMBER)
        match_counts = (self.types == column_types)[:, self.value_columns].sum(axis=1)
        is_data = self.is_full_width & (2 * match_counts > len(self.value_columns))
        is_unlabelled_data = is_data & ~numerals.is_note_start(head.iloc[:, 0].astype("str")).to_numpy()
        self.is_data = is_unlabelled_data if is_unlabelled_data.any() else is_data
        self.first_data_index = int(np.argmax(self.is_data if self.is_data.any() else self.is_full_width))

    def to_header(self, index: int) -> Header:
        """Return the row at `index` as the header, with each run of whitespace in a name as one space."""
        names = [" ".join(name.split()) for name in self.cells[index]]
        return Header(int(self.rows[index]), names, self.value_columns)

    def count_names(self, names: Sequence[str]) -> Indices:
        """Return how many of the `names` each row contains, down to `lookahead_rows` below the first data."""
        keys = set(map(to_column_key, names))
        rows = self.cells[: self.first_data_index + CONFIG.lookahead_rows]
        return np.array([len(keys.intersection(map(to_column_key, row))) for row in rows])

    def find_best_row(self, requested_counts: Indices) -> int:
        """Return the index of the full-width row, down to the first data, that ranks highest as a header.

        The first criterion is `requested_counts`, the number of requested column names in each row.
        """
        word_counts = (self.types[:, self.value_columns] == _CellType.WORD).sum(axis=1)
        blank_counts = np.cumsum(np.diff(self.rows, prepend=0) > 1)
        title_can_be_full_width = self.width <= CONFIG.max_title_cells or self.is_space_separated

        def rank_row(index: int) -> tuple[int, ...]:
            return (
                requested_counts[index],
                not self.is_data[index],
                word_counts[index],
                min(len(set(self.cells[index]) - {""}), self.width),  # a row of column groups repeats its names
                not self.cells[index, 0].startswith("# "),
                blank_counts[index],  # a blank row separates a title from the table
                index if title_can_be_full_width else -index,  # a title is above the names, and units are below
            )

        return max(np.flatnonzero(self.is_full_width[: self.first_data_index + 1]).tolist(), key=rank_row)

    def has_row_names(self) -> bool:
        """Return whether the data have one more cell than the row above them, which names their rows."""
        if not self.first_data_index or self.widths[self.first_data_index - 1] != self.width - 1:
            return False
        labels: list[str] = self.cells[self.first_data_index :, 0].tolist()
        if self.is_space_separated:
            return len(set(labels)) == len(labels)
        return labels[:3] == ["1", "2", "3"][: len(labels)]  # any other cell could be split at a decimal comma

    def has_integer_names(self, index: int) -> bool:
        """Return whether the row at `index` can be a header despite its numbers: years, or pandas's 0, 1, 2."""
        cells = self.cells[index, : CONFIG.max_columns]
        if not all(map(str.isdecimal, cells[self.types[index] == _CellType.NUMBER])):
            return False
        return _CellType.WORD in self.types[index] or list(cells[:2]) in (["0", "1"], ["", "0"], ["0", ""])


def _classify_cells(cells: pd.DataFrame) -> NDArray[np.int_]:
    """Return each cell's `_CellType`, in the shape of `cells`."""
    flat = pd.Series(cells.to_numpy().ravel(), dtype="str")
    conditions = [numerals.is_missing(flat), dates.is_date_like(flat), numerals.is_value(flat)]
    types = np.select(conditions, [_CellType.MISSING, _CellType.DATE, _CellType.NUMBER], _CellType.WORD)
    return types.reshape(cells.shape)


def drop_through_header(raw: RawTable, header: Header) -> RawTable:
    """Return the rows of `raw` below the `header`, and record the header and the rows above it in the report."""
    raw = raw.drop_rows(raw.cells.index[raw.cells.index < header.row], RowReason.ABOVE_HEADER)
    raw = raw.filter_rows(raw.cells.index != header.row)
    return raw._replace(row_report=replace(raw.row_report, header=header.row))


def find_notes(raw: RawTable, header: Header) -> pd.Index:
    """Return the row numbers of the notes in `raw`: units, headings, footnotes and repeats of the `header`.

    A note holds only words. A row that could be data with missing values, or with one invalid cell, is not one.
    """
    rows = _find_rows_without_values(raw.cells, header)  # (M,)
    if len(rows) in {0, len(raw.cells)}:
        return rows[:0]
    data_rows = raw.cells.index.difference(rows)
    cells = raw.cells.loc[rows]
    is_filled = cells.to_numpy() != ""  # (M, columns)
    is_named = np.array(header.names) != ""
    is_value_column = np.isin(range(len(is_named)), header.value_columns)
    is_label_column = is_named & ~is_value_column

    word_counts = (is_value_column & ~cells.apply(numerals.is_missing).to_numpy()).sum(axis=1)  # in columns of values
    has_labels = is_filled[:, is_label_column].all(axis=1) & is_label_column.any()  # as a row of data has
    is_below_data = rows > data_rows[-1]

    is_note: Mask = (cells.to_numpy() == np.array(header.names)).all(axis=1)
    if not numerals.is_note_start(raw.cells.iloc[:, 0].loc[data_rows[:1]]).item():
        is_note |= numerals.is_note_start(cells.iloc[:, 0]).to_numpy()
    follows_blank_row = rows - data_rows[-1] > np.cumsum(is_below_data)
    is_note |= is_below_data & follows_blank_row
    if is_named.sum() > 1:  # in a single column, a word is an invalid cell
        is_heading = (word_counts == 1) & is_filled[:, 0] & (is_filled.sum(axis=1) == 1)
        # With its labels filled in, a row that has a single word is data with an invalid cell.
        is_units = (rows < data_rows[0]) & (word_counts > np.where(has_labels, 1, 0))
        is_footnote = is_below_data & (word_counts > 0) & ~has_labels
        is_note |= is_heading | is_units | is_footnote
    return rows[is_note]


def _find_rows_without_values(cells: pd.DataFrame, header: Header) -> pd.Index:
    """Return the numbers of the rows in which no cell resembles a number or a date."""
    rows = cells.index
    for index in dict.fromkeys([*header.value_columns, *range(cells.shape[1])]):  # value columns first, to end early
        rows = rows[~is_full_match(_select_cells(cells.iloc[:, index], rows), _QUALIFIED_VALUE)]
        if rows.empty:
            break
    return rows


def set_column_names(raw: RawTable, names: list[str]) -> RawTable:
    """Return `raw` under the column `names`, and without the unnamed columns that are blank."""
    last_named = max(index for index, name in enumerate(names) if name)
    if raw.separator == " ":
        is_short = raw.cells.iloc[:, last_named] == ""
        if is_short.any():
            problem = "the row lacks a cell, and spaces do not show which"
            raise ValueError(f"row {is_short.idxmax()}: {problem}; write NA there, or drop the row with --skip-rows")
    is_filled = {index: raw.cells.iloc[:, index] != "" for index, name in enumerate(names) if not name}
    indices = [index for index, name in enumerate(names) if name or is_filled[index].any()]
    if raw.separator and indices[-1] > last_named:
        row, index = min((is_filled[index].idxmax(), index) for index in indices if index > last_named)
        raise ValueError(f"row {row}, column {index + 1}: the row has more cells than the header has names")
    return raw.select_columns(indices, [names[index] for index in indices])
