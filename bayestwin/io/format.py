"""The options for reading a table, and the normalisation of names. This module imports no slow library."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """The reading options that the user passed. An option that is None is inferred from the file."""

    encoding: str | None = None  # the name of a Python codec
    separator: str | None = None
    decimal: str | None = None  # the decimal mark: "." or ","
    dates: str | None = None  # the order of a date's fields: "dmy", "mdy" or "ymd"
    sheet: str | None = None  # the name of a spreadsheet's sheet
    na: str | None = None  # "level" or "missing": how a marker such as NA is read in a text column
    header: int | None = None  # the header's row number
    keep_rows: Sequence[str] = ()  # each is a cell's text, or row numbers such as 7,12-14
    skip_rows: Sequence[str] = ()  # in the same form
    requested_columns: Sequence[str] = ()  # the names in the command, which help to find the header


def normalize_spacing(name: str) -> str:
    """Return `name` in Unicode's NFKC form, stripped, with each run of spaces and underscores as one space."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip()


def normalize_name(name: str) -> str:
    """Return `name` case-folded, after normalising its spacing and its Unicode form."""
    return normalize_spacing(name).casefold()


def to_column_key(name: str) -> str:
    """Return the key by which the column `name` is matched: it ignores case, spacing and the # of NumPy's header."""
    return normalize_name(re.sub(r"^# ?(?=\w)", "", name))
