"""A table's columns by name, parsed as numbers, dates or text. Errors name the file, the row and the column."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from bayestwin.comparisons.parameters.layout import Array
from bayestwin.io import dates, numerals
from bayestwin.io.errors import InputError, add_error_context
from bayestwin.io.format import Format, to_column_key
from bayestwin.io.matching import Mask, contains
from bayestwin.io.raw_table import RawTable, as_text, get_stored_kind, is_boolean, to_floats
from bayestwin.text import format_rows, suggest_name

type ColumnKind = Literal["number", "date", "text"]

# An empty column name, or one that pandas, R or Arrow generates for a column that has none.
UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.\d+|__\w*index\w*__")
# The missing-value markers that can also be levels, and the pattern that the column's other levels then match.
_SIBLING_LEVEL_PATTERNS = {"NA": "[A-Z]{2,5}", "Na": "[A-Z][a-z]?", "-": r"[-+/±]+", "--": r"[-+/±]+"}
_BOOLEAN_WORDS = {"YES", "NO", "TRUE", "FALSE"}
_POSSIBLE_THOUSANDS = r"\d[.,]\d{3}\b"
_AMBIGUOUS_DECIMAL_PROBLEM = "could have a thousands separator or a decimal mark; pass the decimal mark as --decimal"
_MAX_QUOTED_CHARACTERS = 60  # of a cell, in an error
_MAX_SUGGESTED_ROWS = 50


class Ambiguity(NamedTuple):
    """The evidence that a row may be a summary or a note, and not data."""

    label: str  # the cell that labels the row, or ""
    description: str  # continues "row 9 …" in the error


class TypedTable:
    """A file's N rows of data. Each column's type is inferred, and its cells are parsed, on first use.

    Parameters
    ----------
    source
        What errors call the table, such as its path.
    raw
        The rows of data, under their column names.
    format
        The reading options that the user passed.

    Attributes
    ----------
    cells
        The unparsed cells, indexed by their row numbers in the file.
    notices
        Sentences for the user about the rows that were dropped and what was assumed. Parsing a column can add more.
    ambiguities
        The rows that may not be data, by row number.
    """

    def __init__(self, source: object, raw: RawTable, format: Format) -> None:
        self.source = source
        self.cells = raw.cells
        self.comments = raw.comments
        self.stream_digest = raw.stream_digest
        self.row_report = raw.row_report
        self.notices = [*raw.notices, *self.row_report.list_notices()]
        self.ambiguities: Mapping[int, Ambiguity] = {}
        if self.cells.empty:
            raise InputError(" ".join([f"{source}: there is a header but no rows.", *self.notices]))
        self.stores_numbers = raw.separator is None  # a spreadsheet or Parquet
        self._separator = raw.separator
        self._format = format
        self._name_counts = Counter(self.cells.columns.tolist())
        self._unique_names = [name for name, count in self._name_counts.items() if count == 1]
        self._notice_keys: set[Hashable] = set()
        self._kind_cache: dict[str, ColumnKind] = {}
        self._date_cache: dict[tuple[str, int | None], dates.ParsedDates] = {}  # by name and middle year
        self._parser = numerals.NumberParser(raw, format.decimal, self._list_numeric_text_columns)

    # Column names

    @functools.cached_property
    def names(self) -> list[str]:
        """The names of the columns, without those that are empty or generated."""
        return [name for name in self._name_counts.elements() if not UNNAMED.fullmatch(name)]

    def find_column(self, name: str, exact: bool = False) -> str:
        """Return the table's name for the column `name`, which may differ from it in case or spacing.

        Only the same spelling matches if `exact`, or if the command names two such columns, as in t and T.
        """
        if self._name_counts[name] == 1:
            return name
        key = to_column_key(name)
        candidates = []
        if not exact and self._requested_key_counts[key] < 2:
            candidates = [column for column in self._name_counts.elements() if to_column_key(column) == key]
        if self._name_counts[name] > 1 or len(candidates) > 1:
            raise InputError(f"{self.source}: more than one column is called '{name}'; rename one")
        if not candidates:
            raise InputError(f"{self.source}: there is no column '{name}'; {suggest_name(name, self.names)}")
        return str(candidates[0])

    def has_similar_name(self, name: str) -> bool:
        """Return whether another column's name differs from `name` only in case or spacing."""
        return self._key_counts[to_column_key(name)] > 1

    @functools.cached_property
    def _key_counts(self) -> Counter[str]:
        return Counter(map(to_column_key, self._name_counts))

    @functools.cached_property
    def _requested_key_counts(self) -> Counter[str]:
        return Counter(map(to_column_key, set(self._format.requested_columns)))

    # Notices and errors

    def add_notice(self, notice: str) -> None:
        """Append `notice` to `notices`."""
        self.notices.append(notice)

    def add_notice_once(self, key: Hashable, notice: str) -> None:
        """Append `notice` unless one with this `key` was added: a column may be parsed several times."""
        if key not in self._notice_keys:
            self._notice_keys.add(key)
            self.add_notice(notice)

    def reject_cells(self, name: str, is_invalid: Mask, problem: str) -> None:
        """Raise `InputError` for the first cell of column `name` where `is_invalid` (N,) is set, if there is one.

        The message quotes the cell, and ends with `problem`.
        """
        if is_invalid.any():
            index = int(np.argmax(is_invalid))
            cell = str(self.cells[name].iloc[index])[:_MAX_QUOTED_CHARACTERS]
            raise InputError(f"{self.source}: row {self.cells.index[index]}, column '{name}': '{cell}' {problem}")

    def _reject_unparsed_cells(self, name: str, values: Array, problem: str) -> None:
        """Reject the cells of column `name` that are NaN in `values` (N,), unless they are missing values."""
        is_unparsed = np.isnan(values)
        is_unparsed[is_unparsed] = ~numerals.is_missing(as_text(self.cells[name][is_unparsed])).to_numpy()
        self.reject_cells(name, is_unparsed, problem)

    def require_unambiguous_rows(self, names: Sequence[str], needs_all: bool) -> None:
        """Raise `InputError` if a fit to the columns `names` would use a row that may not be data.

        The fit uses a row that has a value in all those columns if `needs_all` is set, and in any of them otherwise.
        """
        if not self.ambiguities:
            return
        cells = self.cells.loc[sorted(self.ambiguities), names]
        has_value = ~cells.apply(lambda column: numerals.is_missing(as_text(column)))
        is_used = has_value.all(axis=1) if needs_all else has_value.any(axis=1)
        rows = has_value.index[is_used].tolist()
        if not rows:
            return
        label, description = self.ambiguities[rows[0]]
        has_common_label = len(rows) > 1 and label != "" and all(self.ambiguities[row].label == label for row in rows)
        selector = f"'{label}'" if has_common_label else ",".join(map(str, rows[:_MAX_SUGGESTED_ROWS]))
        location = f"row {rows[0]} ('{label[:_MAX_QUOTED_CHARACTERS]}')" if label else f"row {rows[0]}"
        other_rows = f" Also ambiguous: {format_rows(rows[1:])}." if len(rows) > 1 else ""
        suggestion = f"Pass --skip-rows {selector} or --keep-rows {selector}"
        raise InputError(f"{self.source}: {location} {description}.{other_rows} {suggestion}")

    # Column types

    def infer_kind(self, name: str) -> ColumnKind:
        """Return the type of column `name`: "number", "date" or "text". It is inferred once, and cached."""
        if name not in self._kind_cache:
            self._kind_cache[name] = self._infer_kind_uncached(self.find_column(name))
        return self._kind_cache[name]

    def _infer_kind_uncached(self, name: str) -> ColumnKind:
        column = self.cells[name]
        if is_boolean(column):
            return "text"  # a category, as True and False are in every other format
        stored_kind = get_stored_kind(column)
        if stored_kind == "date":
            return "date"
        if stored_kind == "number":
            values: Array | None = to_floats(column.iloc[:: len(column) // numerals.CONFIG.sample_size + 1])
        else:
            values = self._parser.parse_plain(name)
        if values is not None:
            return "date" if dates.is_date_column(name, values) else "number"
        cells = numerals.sample_cells(as_text(column))
        if dates.is_date_like(cells).mean() > numerals.CONFIG.min_date_fraction:
            return "date"
        if numerals.is_number(cells).mean() < numerals.CONFIG.min_numeric_fraction:
            return "text"
        return "date" if dates.is_date_column(name, dates.parse_digits(cells)) else "number"

    def is_all_numbers(self, name: str) -> bool:
        """Return whether column `name` is numeric, and each of its cells is a finite number or missing."""
        try:
            if self.infer_kind(name) != "number":
                return False
            self.parse_numbers(name)
        except InputError:
            return False
        return True

    def list_numeric_names(self, max_count: int, row_indices: pd.Index) -> list[str]:
        """Return the first `max_count` numeric columns that are not empty at all the zero-based `row_indices`."""
        cells = self.cells.iloc[row_indices]
        filled_names = (name for name in self._unique_names if (as_text(cells[name]) != "").any())
        numeric_names = (name for name in filled_names if self.infer_kind(name) == "number")
        return list(itertools.islice(numeric_names, max_count))

    def list_label_columns(self, leading_count: int) -> list[pd.Series]:
        """Return the columns that can hold a row's label, as text.

        They are the first `leading_count` columns and the first text column, without those that hold only numbers.
        """
        text_names = (name for name in self._unique_names if self.infer_kind(name) == "text")
        candidates = dict.fromkeys([*self._unique_names[:leading_count], *itertools.islice(text_names, 1)])
        names = [name for name in candidates if not get_stored_kind(self.cells[name])]
        return [as_text(self.cells[name]) for name in names if self._parser.parse_plain(name) is None]

    def _list_numeric_text_columns(self) -> list[str]:
        names = [name for name in self._unique_names if not get_stored_kind(self.cells[name])]
        return [name for name in names if self.infer_kind(name) == "number"]

    # Text

    def parse_text(self, name: str, levels: Sequence[str] | None = None) -> pd.Series:
        """Parse a column as text.

        Parameters
        ----------
        name
            The column.
        levels
            The fitted levels: a missing-value marker such as NA is kept if it is among them. With None, --na or the
            column's other cells decide. Among words, "None" is always a level, as in "garage: none".

        Returns
        -------
        pandas.Series
            The N cells as strings, with "" for a missing one.
        """
        cells = as_text(self.cells[name])
        distinct_cells = cells.drop_duplicates()
        is_marker = numerals.is_missing(distinct_cells)
        is_none = distinct_cells.str.lower() == "none"
        if is_none.any() and not self.is_all_numbers(name) and self._parse_booleans(name) is None:
            is_marker &= ~is_none
        markers = [marker for marker in distinct_cells[is_marker] if marker]
        if levels is None:
            levels = [marker for marker in markers if self._is_level(name, marker, distinct_cells[~is_marker].tolist())]
        return cells.mask(cells.isin(set(markers).difference(levels)), "")

    def _is_level(self, name: str, marker: str, other_levels: list[str]) -> bool:
        """Return whether the missing-value `marker` is a level of column `name`, and add a notice that says which."""
        if self._format.na:
            is_level = self._format.na == "level"
        else:
            is_level = _is_plausible_level(marker, other_levels) and not self._parser.uses_missing_marker(marker)
        if is_level:
            notice = f"'{marker}' in '{name}' was read as a level; pass --na missing to override."
        else:
            notice = f"'{marker}' in '{name}' was read as missing; pass --na level to override."
        self.add_notice_once(("missing marker", name, marker), notice)
        return is_level

    # Numbers

    def parse_numbers(self, name: str, allow_infinite: bool = False, suggestion: str = "") -> Array:
        """Parse a column as numbers. A cell that is invalid or ambiguous raises `InputError`.

        Parameters
        ----------
        name
            The column. True and False are 1 and 0.
        allow_infinite
            Whether an infinite number is valid.
        suggestion
            A sentence that ends the error for a cell that is not a number.

        Returns
        -------
        ndarray
            The numbers, (N,), with NaN for a missing cell.
        """
        values = self._parser.parse_plain(name)
        if values is None:
            values = self._parse_booleans(name)
        if values is None:
            values = self._parser.parse_formatted(name, self._resolve_decimal_mark(name))
            problem = f"is not a number. {suggestion}" if suggestion else "is not a number"
            self._reject_unparsed_cells(name, values, problem)
            has_percent_sign = self._parser.get_text_cells(name).str.endswith("%").to_numpy()
            if has_percent_sign.any():
                is_invalid = ~has_percent_sign & (np.abs(values) > 1)
                self.reject_cells(name, is_invalid, "has no percent sign, but other cells in the column have one")
        if not allow_infinite:
            self.reject_cells(name, np.isinf(values), "is infinite")
        return values

    def coerce_numbers(self, name: str) -> Array:
        """Return column `name` as floats (N,), with NaN for any cell that is not a number. No cell is an error."""
        values = self._parser.parse_plain(name)
        if values is None:
            values = self._parser.parse_formatted(name, self._parser.infer_decimal_mark(name) or ".")
        return values

    def _parse_booleans(self, name: str) -> Array | None:
        """Return column `name` as 1 for true, 0 for false and NaN for missing (N,), or None if it has another cell."""
        if self.infer_kind(name) != "text":
            return None
        cells = as_text(self.cells[name]).str.lower()
        values = np.select([cells == "true", cells == "false"], [1.0, 0.0], np.nan)
        return values if numerals.is_missing(cells[np.isnan(values)]).all() else None

    def detect_number_marks(self, name: str) -> str:
        """Return the characters for `Column.marks`: "," if column `name` has decimal commas, and "%" if percentages."""
        marks = "," if self.has_decimal_commas(name) else ""
        if self._parser.parse_plain(name) is None and self._parser.get_text_cells(name).str.endswith("%").any():
            marks += "%"
        return marks

    def has_decimal_commas(self, name: str) -> bool:
        """Return whether the numbers of column `name` are written with a decimal comma."""
        return self._parser.parse_plain(name) is None and self._parser.infer_decimal_mark(name) == ","

    def require_unambiguous_numbers(self, name: str, fitted_marks: str) -> None:
        """Reject the numbers of column `name` that have a second reading, given the fit's `fitted_marks`.

        After decimal commas, 5.200 may be 5200. After percentages, 30 may be 30%.
        """
        if "," in fitted_marks and not get_stored_kind(self.cells[name]) and not self._parser.infer_decimal_mark(name):
            is_ambiguous = contains(self._parser.get_text_cells(name), _POSSIBLE_THOUSANDS).to_numpy()
            self.reject_cells(name, is_ambiguous, _AMBIGUOUS_DECIMAL_PROBLEM)
        if "%" in fitted_marks and "%" not in self.detect_number_marks(name):
            is_ambiguous = np.abs(self.parse_numbers(name)) > 1
            self.reject_cells(name, is_ambiguous, "has no percent sign, but the fitted numbers had one")

    def _resolve_decimal_mark(self, name: str) -> str:
        """Return the decimal mark of column `name`: from its cells, else from the other columns, else a point.

        The default is unsafe if the file is separated by semicolons, or if the column has commas and the separator is
        not a comma. A number such as 1.234 is then rejected.
        """
        column_mark = self._parser.infer_column_decimal_mark(name)
        if column_mark:
            return column_mark
        cells = self._parser.get_text_cells(name)
        is_ambiguous = contains(cells, _POSSIBLE_THOUSANDS).to_numpy()
        file_mark = self._parser.file_decimal_mark
        if not file_mark and (self._separator == ";" or (self._separator != "," and cells.str.contains(",").any())):
            self.reject_cells(name, is_ambiguous, _AMBIGUOUS_DECIMAL_PROBLEM)
        decimal_mark = file_mark or "."
        thousands_separator = "," if decimal_mark == "." else "."
        if cells.str.contains(thousands_separator, regex=False)[is_ambiguous].any():
            noun = "Commas" if thousands_separator == "," else "Points"
            suggestion = f"pass --decimal {thousands_separator} to override"
            notice = f"{noun} in '{name}' were read as thousands separators; {suggestion}."
            self.add_notice_once(("thousands", name), notice)
        return decimal_mark

    # Dates

    def parse_days(self, name: str, middle_year: int | None = None) -> Array:
        """Parse a column as dates. A cell that is invalid or ambiguous raises `InputError`.

        Parameters
        ----------
        name
            The column.
        middle_year
            A two-digit year is expanded to the year nearest this one. With None, the column decides the century.

        Returns
        -------
        ndarray
            The days since 1970-01-01, (N,), with NaN for a missing cell.
        """
        if dates.is_period_name(name):
            problem = "is a year and a week or a quarter, which jumps at each new year; write each period's first day"
            self.reject_cells(name, dates.is_period_code(as_text(self.cells[name])), problem)
        parsed = self.coerce_dates(name, middle_year)
        self.reject_cells(name, parsed.is_ambiguous, "is a date in an ambiguous order; pass --dates dmy, mdy or ymd")
        self._reject_unparsed_cells(name, parsed.days, "is not a date with a year")
        if parsed.is_compact:
            self.add_notice_once(("compact dates", name), f"The numbers in '{name}' were read as dates.")
        if years := parsed.expanded_years:
            notice = f"Two-digit years in '{name}' were read as {years[0]} to {years[-1]}."
            self.add_notice_once(("two-digit years", name, years[0]), notice)
        return np.asarray(parsed.days)

    def coerce_dates(self, name: str, middle_year: int | None) -> dates.ParsedDates:
        """Return column `name` as dates, with NaN for a cell that is not one, and two-digit years near `middle_year`.

        The result is cached. Only a column whose order of day and month is contradictory or unreadable is an error.
        """
        column = self.cells[name]
        if get_stored_kind(column) == "date":
            return dates.ParsedDates(dates.to_days(column), np.zeros(len(column), dtype=bool), [])
        cached = self._date_cache.get((name, None))
        if cached is not None and not cached.expanded_years:  # so `middle_year` would change nothing
            return cached
        if (name, middle_year) not in self._date_cache:
            with add_error_context(f"{self.source}: column '{name}'"):
                parsed = dates.parse_dates(as_text(column), self._format.dates, middle_year)
            self._date_cache[name, middle_year] = parsed
        return self._date_cache[name, middle_year]


def _is_plausible_level(marker: str, other_levels: Sequence[str]) -> bool:
    """Return whether a missing-value `marker` resembles the `other_levels`: NA among EU and APAC, Na among K and Ca."""
    if marker not in _SIBLING_LEVEL_PATTERNS or not other_levels:
        return False
    pattern = _SIBLING_LEVEL_PATTERNS[marker]
    return all(re.fullmatch(pattern, level) and level not in _BOOLEAN_WORDS for level in other_levels)
