"""Parsing numbers and missing values.

A *plain* number is stored as a number, or written as a program writes it: -1234.5. A *formatted* number has a decimal
comma, thousands separators, a currency or percent sign, or an accountant's minus: (1.234,50 €).
"""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute as arrow

from bayestwin.comparisons.parameters.layout import Array
from bayestwin.io.dates import DATE_LIKE
from bayestwin.io.matching import contains, is_full_match, replace_matches
from bayestwin.io.raw_table import RawTable, as_text, get_stored_kind, to_floats

_MISSING_MARKERS = frozenset(
    ["", *"na n/a n.a. #n/a #na <na> nan -nan nat null none missing . - -- – — ? \\n".split()]  # noqa: SIM905
)
_PLAIN_MISSING_MARKERS = pyarrow.array(["", "NA"])
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"  # not \d, which also matches other scripts' digits
_PLAIN_NUMBER = rf"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}|(?i:inf|infinity))"
_LEADING_GROUP = "[-+]?[1-9][0-9]{0,2}"  # the digits before the first thousands separator
_NUMBER_BY_DECIMAL_MARK = {
    ".": _PLAIN_NUMBER + "|" + _LEADING_GROUP + r"(?:,[0-9]{2,3})*,[0-9]{3}(?:\.[0-9]*)?",
    ",": _PLAIN_NUMBER.replace(r"\.", ",") + "|" + _LEADING_GROUP + r"(?:\.[0-9]{3})+(?:,[0-9]*)?",
}
_GROUP_SEPARATOR = "[ '’\u00a0\u202f]"  # the thousands separators that cannot be decimal marks
_CURRENCY = "[$€£¥]"
_DIGITS = rf"(?:[0-9]{{1,3}}(?:{_GROUP_SEPARATOR}[0-9]{{3}})+(?:[.,][0-9]*)?|[.,]?[0-9][0-9.,]*)"
NUMBER_LIKE = rf"[-+−(]*(?:{_CURRENCY} ?)?[-+−(]?{_DIGITS}{_EXPONENT}{_GROUP_SEPARATOR}?[%$€£¥]?[-)]?"
_SPREADSHEET_ERROR = r"#[A-Z][A-Z/0_]+[!?]"  # #DIV/0!, #NAME?: an invalid value, where #N/A is a missing one
VALUE_LIKE = f"{NUMBER_LIKE}|{_SPREADSHEET_ERROR}|[-+]?(?i:inf|infinity)|{DATE_LIKE}"
_NOTE_START = r"[#*](?:[^0-9].*)?|[^:]+:(?: .*)?"


@dataclass(frozen=True)
class NumberConfig:
    """The sample size and the thresholds that decide a column's type."""

    sample_size: int = 2000  # cells; estimates a fraction to about 1%, at a cost that does not grow with the rows
    min_numeric_fraction: float = 1 / 3  # low, so that stray words are errors and do not make the column text
    min_date_fraction: float = 0.5  # a majority, since codes such as 1-2-30 resemble dates
    probe_size: int = 100  # cells that the fast parser tries first, since each cell that fails is slow


CONFIG = NumberConfig()


def is_missing(cells: pd.Series) -> pd.Series:
    """Return whether each of the text `cells` is empty or a missing-value marker, such as NA, in any case."""
    return cells.str.lower().isin(_MISSING_MARKERS)


def is_value(cells: pd.Series) -> pd.Series:
    """Return whether each of the text `cells` resembles a number or a date: a fast test, for classifying rows."""
    return is_full_match(cells, VALUE_LIKE)


def is_note_start(cells: pd.Series) -> pd.Series:
    """Return whether each of the text `cells` can start a note, as "Source: the lab" and "* provisional" do."""
    is_match = is_full_match(cells, _NOTE_START)
    if not is_match.any():
        return is_match
    return is_match & ~is_value(cells) & ~is_missing(cells)


def is_number(cells: pd.Series) -> pd.Series:
    """Return whether each of the text `cells` is a valid number under either decimal mark."""
    is_valid = _match_by_decimal_mark(cells)
    return is_valid["."] | is_valid[","]


def sample_cells(cells: pd.Series) -> pd.Series:
    """Return at most `sample_size` of the text `cells`, evenly spaced, without the missing ones."""
    cells = cells[cells != ""]
    cells = cells.iloc[:: len(cells) // CONFIG.sample_size + 1]
    return cells[~is_missing(cells)]


class NumberParser:
    """Parses the columns of one table as numbers, and infers their decimal marks.

    Parameters
    ----------
    raw
        The table's rows of data.
    decimal_mark
        The value of --decimal, or None to infer it.
    list_numeric_text_columns
        Returns the names of the numeric columns that the file holds as text. It is called only when one column is not
        enough evidence, since it has to infer every column's type.
    """

    def __init__(
        self, raw: RawTable, decimal_mark: str | None, list_numeric_text_columns: Callable[[], Iterable[str]]
    ) -> None:
        self._raw = raw
        self._decimal_mark = decimal_mark
        self._list_numeric_text_columns = list_numeric_text_columns
        self._plain_cache: dict[str, Array | None] = {}

    def get_text_cells(self, name: str) -> pd.Series:
        """Return the cells of column `name` as text, with "" for those that a spreadsheet stores as numbers."""
        cells = as_text(self._raw.cells[name])
        if self._raw.stored_numbers is None:
            return cells
        return cells.where(self._raw.stored_numbers[name].isna(), "")

    def parse_plain(self, name: str) -> Array | None:
        """Return column `name` as floats (N,) if all its numbers are plain, and None otherwise. This is cached."""
        if name not in self._plain_cache:
            self._plain_cache[name] = self._parse_plain_uncached(name)
        return self._plain_cache[name]

    def _parse_plain_uncached(self, name: str) -> Array | None:
        column = self._raw.cells[name]
        stored_numbers = self._raw.stored_numbers
        if get_stored_kind(column) == "number":
            return to_floats(column)
        if stored_numbers is not None and stored_numbers[name].notna().any():
            has_text_cells = (self.get_text_cells(name) != "").any()
            return None if has_text_cells else np.asarray(stored_numbers[name].to_numpy())
        return None if self._decimal_mark == "," else _parse_plain_cells(as_text(column))

    def parse_formatted(self, name: str, decimal_mark: str) -> Array:
        """Return column `name` as floats (N,), read with `decimal_mark`. A cell that is not a number is NaN."""
        values = _parse_formatted_cells(self.get_text_cells(name), decimal_mark)
        if self._raw.stored_numbers is None:
            return values
        return np.where(np.isnan(values), self._raw.stored_numbers[name], values)

    def infer_decimal_mark(self, name: str) -> str | None:
        """Return the decimal mark of column `name`: from --decimal, its cells or the other columns; or None."""
        return self.infer_column_decimal_mark(name) or self.file_decimal_mark

    def infer_column_decimal_mark(self, name: str) -> str | None:
        """Return the decimal mark of column `name`, from --decimal or its own cells only; or None."""
        cells = self.get_text_cells(name)
        first_cells = cells.iloc[: CONFIG.sample_size]
        return self._decimal_mark or _detect_decimal_mark(first_cells) or _detect_decimal_mark(cells)

    @functools.cached_property
    def file_decimal_mark(self) -> str | None:
        """The decimal mark that the numeric columns show, or None if they show none or both."""
        decimal_marks = {_detect_decimal_mark(sample_cells(cells)) for cells in self._numeric_text_cells} - {None}
        return decimal_marks.pop() if len(decimal_marks) == 1 else None

    def uses_missing_marker(self, marker: str) -> bool:
        """Return whether `marker` stands for a missing number in any numeric column, as NA does in R's files."""
        return any((cells == marker).any() for cells in self._numeric_text_cells)

    @functools.cached_property
    def _numeric_text_cells(self) -> list[pd.Series]:
        return [self.get_text_cells(name) for name in self._list_numeric_text_columns()]


def _strip_formatting(cells: pd.Series) -> pd.Series:
    """Remove currency signs, and spaces and apostrophes between thousands. Each negative gets a leading ASCII minus."""
    if not contains(cells, "[^-+0-9.,eE]|-$").any():
        return cells
    cells = replace_matches(cells.str.replace("−", "-"), rf"^([-+(]?){_CURRENCY} ?", r"\1")
    cells = replace_matches(cells, rf"{_GROUP_SEPARATOR}?{_CURRENCY}(\)?)$", r"\1")
    cells = replace_matches(cells, r"^\(([\d.,].*)\)$|^([\d.,]+)-$", r"-\1\2")  # (3.00) and 3.00- are negative
    cells = replace_matches(cells, "[ \u00a0\u202f]?%$", "e-2")  # 12% is 0.12, as in a spreadsheet
    is_grouped = is_full_match(cells, rf"[-+]?\d{{1,3}}(?:{_GROUP_SEPARATOR}\d{{3}})+(?:[.,]\d*)?")
    if not is_grouped.any():
        return cells
    return cells.where(~is_grouped, replace_matches(cells, _GROUP_SEPARATOR, ""))


def _match_by_decimal_mark(cells: pd.Series) -> dict[str, pd.Series]:
    """Return, for each decimal mark, which `cells` are valid numbers under it."""
    cells = _strip_formatting(cells)
    return {mark: is_full_match(cells, pattern) for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items()}


def _detect_decimal_mark(cells: pd.Series) -> str | None:
    """Return the decimal mark that more of the `cells` require, or None for a tie."""
    is_valid = _match_by_decimal_mark(cells[cells.str.contains("[.,]")])
    point_count = (is_valid["."] & ~is_valid[","]).sum()
    comma_count = (is_valid[","] & ~is_valid["."]).sum()
    if point_count == comma_count:
        return None
    return "." if point_count > comma_count else ","


def _parse_plain_cells(cells: pd.Series) -> Array | None:
    """Return the text `cells` as floats (N,) by Arrow's fast cast, or None if they need `_parse_formatted_cells`.

    That includes a column such as 1.200, 2.400, in which each point could be a thousands separator.
    """
    strings = pyarrow.array(cells)
    try:
        if len(strings) > CONFIG.probe_size:
            _cast_plain_strings(strings[: CONFIG.probe_size])
        values = _cast_plain_strings(strings)
    except pyarrow.ArrowInvalid:
        return None
    with_point = strings.filter(arrow.match_substring(strings, "."))[: CONFIG.probe_size]
    could_be_grouped = arrow.all(arrow.match_substring_regex(with_point, rf"^{_LEADING_GROUP}\.[0-9]{{3}}$")).as_py()
    return None if could_be_grouped or np.isnan(values).all() else values


def _parse_formatted_cells(cells: pd.Series, decimal_mark: str) -> Array:
    """Return the text `cells` as floats (N,), with NaN for those that are not numbers under `decimal_mark`."""
    thousands_separator = "," if decimal_mark == "." else "."
    is_formatted = ~is_full_match(cells, _PLAIN_NUMBER.replace(r"\.", re.escape(decimal_mark)))
    stripped = _strip_formatting(cells[is_formatted])
    is_valid = is_full_match(stripped, _NUMBER_BY_DECIMAL_MARK[decimal_mark])
    cells = cells.copy()
    cells[is_formatted] = stripped.str.replace(thousands_separator, "").where(is_valid)
    return _cast_to_floats(pyarrow.array(cells.str.replace(",", ".")))


def _cast_plain_strings(strings: pyarrow.Array) -> Array:
    """Return `strings` as floats, with NaN for "" and NA. Any other word raises `pyarrow.ArrowInvalid`."""
    return _cast_to_floats(arrow.if_else(arrow.is_in(strings, _PLAIN_MISSING_MARKERS), None, strings))


def _cast_to_floats(strings: pyarrow.Array) -> Array:
    """Return `strings` as correctly rounded floats, with NaN for a null."""
    return np.asarray(strings.cast("float64").to_numpy(zero_copy_only=False))
