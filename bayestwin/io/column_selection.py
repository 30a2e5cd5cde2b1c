"""Selecting the input columns. The default is the numeric ones, without identifiers and, for a mixture, codes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayestwin.comparisons.parameters.layout import Array
from bayestwin.io.errors import InputError
from bayestwin.io.matching import is_quantity_name, split_words
from bayestwin.io.table import UNNAMED, TypedTable

_ENTITIES = "customer|client|account|user|member|patient|subject|participant|respondent|student|employee|invoice|sku"
_NUMBER_WORDS = r"#|no\.?|nr\.?"
_IDENTIFIER_NAME = re.compile(
    rf"(.+[ .-])?id|{_NUMBER_WORDS}|code|key|row ?(names?|number)?"
    rf"|({_ENTITIES})[ .-]?(id|{_NUMBER_WORDS}|num|number|code|key)?"
)
_YEAR_NAME = re.compile(r"(?<![a-z])(year|yr)(?![a-z])")
_MAX_LISTED_NAMES = 12


@dataclass(frozen=True)
class SelectionConfig:
    """The thresholds that separate identifiers, codes and years from measurements."""

    min_distinct_fraction: float = 0.9  # identifiers may repeat by coincidence, or in a duplicated row
    min_identifier: int = 10_000  # five digits; distinct integers that are shorter are usually measurements
    min_rows: int = 8  # in fewer, consecutive or distinct integers occur by coincidence
    max_code_values: int = 7  # with so few integers, a component gains most by collapsing onto one of them
    min_rows_per_code: int = 5  # a small table has few values in any column
    min_year: int = 1500  # outside these, a column named as a year holds a duration or an amount per year
    max_year: int = 2200


CONFIG = SelectionConfig()


def select_columns(
    table: TypedTable,
    requested: Sequence[str],
    reserved: Sequence[str | None],
    excluded: Sequence[str],
    option: str,
    max_columns: int,
) -> list[str]:
    """Select the input columns of a fit.

    Parameters
    ----------
    table
        The table. It receives a notice for each group of columns that is left out.
    requested
        The columns that the user named. If there are none, the numeric columns that are not identifiers are selected.
    reserved
        The columns that have another role, such as the response. None stands for a role without a column.
    excluded
        The columns of --exclude.
    option
        The option that names input columns, such as "--x", for error messages.
    max_columns
        The limit on the number of columns that are selected by default.

    Returns
    -------
    list of str
        The selected names, as the table spells them.
    """
    excluded = list(map(table.find_column, excluded))
    names = list(dict.fromkeys(map(table.find_column, requested)))
    conflicts = (set(names) & set(reserved)) | (set(excluded) & {*names, *reserved})
    if conflicts:
        raise InputError(f"{table.source}: column '{conflicts.pop()}' cannot have two roles")
    if requested:
        return names

    all_names = table.cells.columns
    candidates = [name for name in all_names.unique() if name not in reserved and name not in excluded]
    if "" in candidates and (all_names == "").sum() > 1:
        raise InputError(f"{table.source}: several columns have no name; give them names, or choose some with {option}")
    names = [name for name in candidates if table.infer_kind(name) == "number"]
    if len(names) > max_columns:
        problem = f"at most {max_columns} columns can be used, not {len(names)}"
        raise InputError(f"{table.source}: {problem}; name some with {option}")

    identifiers = []
    if len(names) > 1:
        identifiers = [name for name in names if is_row_identifier(table, name, option)]
    add_unused_notice(table, "not numeric", [name for name in candidates if name not in names])
    add_unused_notice(table, "row identifiers", identifiers)
    names = [name for name in names if name and name not in identifiers]
    if not names:
        problem = f"found no numeric column to use among {', '.join(table.names[:_MAX_LISTED_NAMES])}"
        raise InputError(f"{table.source}: {problem}; name columns with {option}")
    return names


def add_unused_notice(table: TypedTable, reason: str, names: list[str]) -> None:
    """Add a notice to `table` that the columns `names`, if there are any, are left out for `reason`."""
    if names:
        name_list = ", ".join(name or "(no name)" for name in names)
        table.add_notice_once(("unused", *names), f"Left out, as {reason}: {name_list}.")


def is_row_identifier(table: TypedTable, name: str, option: str) -> bool:
    """Return whether the numeric column `name` of `table` only identifies the rows.

    Both its name and its values must show that: 1, 2, 3, … may be a time, and NO a gas. An ambiguous column raises
    `InputError`, which suggests `option` for naming the columns to use.
    """
    is_unnamed = UNNAMED.fullmatch(name) is not None
    if not is_unnamed and not _IDENTIFIER_NAME.fullmatch(split_words(name)):
        return False
    values = np.sort(table.coerce_numbers(name))
    values = values[np.isfinite(values)]
    if _is_integer_valued(values) and (is_unnamed or np.all(np.diff(values) == 1)):
        return True
    if is_unnamed or _has_distinct_integers(values):
        raise _build_identifier_error(table, name, option)
    return False


def select_measurements(table: TypedTable, names: list[str]) -> list[str]:
    """Select the columns to cluster by default: those that are not binary, counters, years or integer codes.

    Parameters
    ----------
    table
        The table. It receives a notice for each group of columns that is left out.
    names
        Its numeric columns.

    Returns
    -------
    list of str
        The remaining `names`. A rule that would remove them all is not applied.
    """
    values = {}
    for name in names:
        numbers = table.parse_numbers(name)
        values[name] = numbers[~np.isnan(numbers)]
    code_names = [name for name in names if _is_code(values[name])]
    if 2 * len(code_names) > len(names):  # when most columns look like codes, they are ratings
        code_names = []
    names_by_reason = {
        "having at most two values": [name for name in names if _is_binary(values[name])],
        "row counters": [name for name in names if _is_counter(values[name])],
        "years": [name for name in names if _is_year(name, values[name])],
        "codes, with only a few integer values": code_names,
    }
    for reason, matching_names in names_by_reason.items():
        dropped_names = [name for name in names if name in matching_names]
        if 0 < len(dropped_names) < len(names):
            table.add_notice(f"Left out, as {reason}: {', '.join(dropped_names)}. Name columns with --columns.")
            names = [name for name in names if name not in dropped_names]
    for name in names:
        if len(names) > 1 and _is_possible_identifier(name, values[name]):
            raise _build_identifier_error(table, name, "--columns")
    return names


def _build_identifier_error(table: TypedTable, name: str, option: str) -> InputError:
    """Return the error for a column that may hold identifiers. `option` is the one that names input columns."""
    problem = "holds numbers but has no name" if UNNAMED.fullmatch(name) else "could be an identifier or a measurement"
    suggestion = f"pass --exclude '{name}', or name the columns to use with {option}"
    return InputError(f"{table.source}: column '{name}' {problem}; {suggestion}")


def _is_possible_identifier(name: str, values: Array) -> bool:
    """Return whether `values` are distinct integers of one width, five digits or more, under no quantity's name.

    Numbers that all end in 0 are rounded amounts.
    """
    if len(values) < CONFIG.min_rows or values.min() < CONFIG.min_identifier or is_quantity_name(name):
        return False
    has_fixed_width = len(f"{values.min():.0f}") == len(f"{values.max():.0f}")
    return has_fixed_width and _has_distinct_integers(values) and bool(np.any(values % 10))


def _is_integer_valued(values: Array) -> bool:
    return bool(np.all(values == np.round(values)))


def _has_distinct_integers(values: Array) -> bool:
    """Return whether the finite `values` (N,) are all integers, and nearly all distinct."""
    return _is_integer_valued(values) and len(np.unique(values)) >= CONFIG.min_distinct_fraction * len(values)


def _is_binary(values: Array) -> bool:
    """Return whether there are at most two distinct `values`: none is strictly between the minimum and the maximum."""
    return not np.any((values > values.min(initial=np.inf)) & (values < values.max(initial=-np.inf)))


def _is_code(values: Array) -> bool:
    """Return whether the `values` are a few distinct integers, and more than two."""
    max_distinct = min(CONFIG.max_code_values, len(values) // CONFIG.min_rows_per_code)
    return _is_integer_valued(values) and not _is_binary(values) and len(np.unique(values)) <= max_distinct


def _is_counter(values: Array) -> bool:
    """Return whether the `values` increase by 1 in each row."""
    return len(values) >= CONFIG.min_rows and bool(np.all(np.diff(values) == 1))


def _is_year(name: str, values: Array) -> bool:
    """Return whether both a column's `name` and its `values` are those of calendar years."""
    if not _YEAR_NAME.search(split_words(name)) or not _is_integer_valued(values):
        return False
    return bool(np.all((CONFIG.min_year <= values) & (values <= CONFIG.max_year)))
