"""Regular expressions on a column's cells and on its name.

Cells are matched by Arrow, since for many patterns pandas would fall back to Python's `re`, which is 20 times slower.
"""

import re

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute as arrow
from numpy.typing import NDArray

from bayestwin.io.format import normalize_name

type Mask = NDArray[np.bool_]
type Indices = NDArray[np.intp]

_QUANTITY_NAME = re.compile(
    r"\b(price|cost|income|salary|wage|revenue|sales|spend|amount|value|balance|total|count|population|area|volume"
    r"|distance|mileage|weight|mass)s?\b"
)


def contains(cells: pd.Series, pattern: str) -> pd.Series:
    """Return whether each of the text `cells` contains a match of `pattern`."""
    has_match = arrow.match_substring_regex(pyarrow.array(cells), pattern).fill_null(False)
    return pd.Series(has_match.to_numpy(zero_copy_only=False), cells.index)


def is_full_match(cells: pd.Series, pattern: str) -> pd.Series:
    """Return whether each of the text `cells` matches `pattern` from start to end."""
    return contains(cells, f"^(?:{pattern})$")


def replace_matches(cells: pd.Series, pattern: str, replacement: str) -> pd.Series:
    """Return the text `cells` with `replacement` substituted for each match of `pattern`."""
    new_cells = arrow.replace_substring_regex(pyarrow.array(cells), pattern, replacement)
    return pd.Series(pd.array(new_cells, dtype="str"), cells.index)


def split_words(name: str) -> str:
    """Return a column's `name` as lower-case words with spaces: "order date" for OrderDate and order_date."""
    return normalize_name(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))


def is_quantity_name(name: str) -> bool:
    """Return whether a column's `name` is that of an amount, whose numbers are neither identifiers nor dates."""
    return _QUANTITY_NAME.search(split_words(name)) is not None
