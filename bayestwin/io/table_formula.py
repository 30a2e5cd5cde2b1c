"""Resolving a formula against a table: the columns that its names and its dot stand for, and the type of each."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayestwin.analytic.regression.basis import MAX_TERMS
from bayestwin.analytic.regression.diagnostics.dependence import TIME
from bayestwin.analytic.regression.formula.encoding import format_level
from bayestwin.analytic.regression.formula.expressions import list_columns
from bayestwin.analytic.regression.formula.formula import Formula, FormulaError, Input
from bayestwin.analytic.regression.formula.parsing import DotExpander, parse
from bayestwin.io.column_selection import add_unused_notice, is_row_identifier
from bayestwin.io.columns import Column, find_level_codes
from bayestwin.io.dataset import Dataset
from bayestwin.io.errors import InputError
from bayestwin.io.raw_table import as_text
from bayestwin.io.table import ColumnKind, TypedTable

_MICROSECONDS_PER_DAY = 86_400e6


@dataclass(frozen=True)
class FormulaColumnConfig:
    """The limits on what is inferred about columns that a formula does not describe."""

    max_context_columns: int = 30  # unused columns that the residuals are tested against, which bounds the cost
    max_code_values: int = 20  # with so few distinct cells, a word among numbers is more likely a level than a typo


CONFIG = FormulaColumnConfig()


def list_formula_columns(text: str) -> list[str]:
    """Return the column names in the formula `text`, the response's first, as they were typed."""
    formula = _parse_formula(text)
    return formula.response_columns + formula.columns


def resolve_formula(
    table: TypedTable, text: str, y: str | None, weights: str | None, excluded: Sequence[str]
) -> Formula:
    """Parse a formula, and resolve its names and its dot against a table.

    Parameters
    ----------
    table
        The table. It receives a notice for each column that the dot leaves out.
    text
        The value of --formula.
    y
        The column of --y, which is the response if the formula has no left side; or None.
    weights
        The column of row weights, or None.
    excluded
        The columns of --exclude.

    Returns
    -------
    Formula
        It has a response, uses the table's spelling of each name, and has C() around text columns.
    """
    excluded = list(map(table.find_column, excluded))

    def expand_dot(response_names: list[str], explicit_names: list[str]) -> list[str]:
        reserved = {*response_names, *excluded, y, weights}
        names = [name for name in table.names if name not in reserved]
        if len(names) > MAX_TERMS:
            raise InputError(f"{table.source}: at most {MAX_TERMS} columns can be used, not {len(names)}")
        return [name for name in names if name in explicit_names or _is_default_input(table, table.find_column(name))]

    formula = _parse_formula(text, table.find_column, expand_dot)
    if formula.response is None and y is None:
        raise InputError("the formula has no left side: write it as in y ~ x, or pass --y")
    if y is not None and formula.response is not None and formula.response_columns != [y]:
        raise InputError("the formula's left side names the response, so leave --y out")
    formula = _wrap_categories(table, replace(formula, response=formula.response or y))
    used_names = {*formula.columns, *formula.response_columns}
    conflicts = used_names.intersection([*excluded, weights]) or {y}.intersection(formula.columns)
    if conflicts:
        raise InputError(f"{table.source}: column '{conflicts.pop()}' cannot have two roles")
    return formula


def _parse_formula(
    text: str, find_column: Callable[[str], str] = str, expand_dot: DotExpander = lambda *_: []
) -> Formula:
    """Call `parse`, and re-raise its `FormulaError` as an `InputError`."""
    try:
        return parse(text, find_column, expand_dot)
    except FormulaError as error:
        raise InputError(str(error)) from None


def _wrap_categories(table: TypedTable, formula: Formula) -> Formula:
    """Put C() around text and boolean inputs, so that a boolean is a category even where it is read as 0 and 1."""
    categories = {Input(name): Input(name, "levels") for name in formula.columns if table.infer_kind(name) == "text"}
    return formula.with_inputs([categories.get(term, term) for term in formula.inputs])


def _is_default_input(table: TypedTable, name: str) -> bool:
    """Return whether the dot includes column `name`. If it does not, a notice gives the reason."""
    kind = table.infer_kind(name)
    if kind == "number" and is_row_identifier(table, name, "the formula"):
        add_unused_notice(table, "row identifiers", [name])
        return False
    if kind == "text" and not _is_categorical(table, name):
        add_unused_notice(table, "text that is not categorical", [name])
        return False
    return True


def _is_categorical(table: TypedTable, name: str) -> bool:
    """Return whether the text column `name` has at least two levels, and not too many for a category."""
    try:
        return len(Column.from_table(table, name).levels) > 1
    except InputError:
        return False


def infer_column_kinds(table: TypedTable, formula: Formula) -> dict[str, ColumnKind]:
    """Return the types that `formula` imposes on columns of `table`, by name.

    A column in C() is text, so that its levels stay as typed. A text column that is used in arithmetic is a number.
    """
    column_kinds: dict[str, ColumnKind] = {}
    for name in _list_arithmetic_columns(formula):
        if table.infer_kind(name) == "text":
            column_kinds[name] = "number"
    for name in formula.numeric_columns:
        has_invalid_cells = table.infer_kind(name) == "number" and not table.is_all_numbers(name)
        if has_invalid_cells and table.cells[name].nunique() <= CONFIG.max_code_values:
            # This raises the error for the first such cell.
            table.parse_numbers(name, suggestion=f"If it holds categories, write {Input(name, 'levels')}")
    categories = [term.expression for term in formula.inputs if term.family == "levels"]
    for name in [expression for expression in categories if isinstance(expression, str)]:
        if table.cells[name].dtype.kind == "f":  # a stored float has no spelling
            continue
        if name in formula.numeric_columns or name in formula.response_columns:
            _require_unique_spellings(table, name)
        else:
            column_kinds[name] = "text"
    return column_kinds


def _list_arithmetic_columns(formula: Formula) -> set[str]:
    """Return the columns that are the response, or the argument of a function or a curve."""
    terms = [term for term in formula.inputs if term.is_curve or not isinstance(term.expression, str)]
    return {*formula.response_columns, *(name for term in terms for name in list_columns(term.expression))}


def _require_unique_spellings(table: TypedTable, name: str) -> None:
    """Reject a column that is both a category and a number if reading it as numbers would merge levels."""
    if table.is_all_numbers(name):
        values = pd.Series(table.parse_numbers(name), table.cells.index)
        is_merged = values.notna() & values.duplicated() & ~table.cells[name].duplicated()
        problem = "equals another level as a number; to use it both in C() and as a number, copy the column"
        table.reject_cells(name, is_merged.to_numpy(), problem)


def resolve_baselines(formula: Formula, columns: Sequence[Column]) -> Formula:
    """Return `formula` with each baseline spelled as that level is in the fitted `columns`.

    Like a cell, a baseline may be typed in another case, or as 06 for 6.
    """
    levels_by_name = {column.name: column.levels for column in columns}

    def resolve_baseline(term: Input) -> Input:
        levels = levels_by_name.get(term.expression) if isinstance(term.expression, str) else None
        if levels is None or term.baseline is None:
            return term
        if levels:
            [code] = find_level_codes([term.baseline], levels)
            return term._replace(baseline=levels[code]) if code >= 0 else term
        # The column was read as numbers, so the estimator names its levels.
        if re.fullmatch(r"-?[0-9]+\.?[0-9]*", term.baseline):
            return term._replace(baseline=format_level(float(term.baseline)))
        return term

    return formula.with_inputs(list(map(resolve_baseline, formula.inputs)))


def add_context_columns(table: TypedTable, data: Dataset, unused_names: Sequence[str]) -> pd.DataFrame:
    """Build the frame against which a regression's residuals are tested for dependence.

    Parameters
    ----------
    table
        The file's table.
    data
        Its fitted rows.
    unused_names
        The columns that were not fitted. Of these, text, dates, and numbers that are named as times are added.

    Returns
    -------
    pandas.DataFrame
        `data.x` with its dates as datetimes, followed by at most `max_context_columns` more columns.
    """
    frame = data.x.copy(deep=False)
    context_columns = dict[str, pd.api.extensions.ExtensionArray]()
    for name in unused_names:
        if len(context_columns) == CONFIG.max_context_columns:
            break
        values = _read_context_column(table, name)
        if values is not None:
            context_columns[name] = values.iloc[frame.index].array
    date_columns = {column.name: _to_datetimes(frame[column.name]) for column in data.columns if column.kind == "date"}
    for name, values in (context_columns | date_columns).items():
        frame[name] = values
    return frame


def _read_context_column(table: TypedTable, name: str) -> pd.Series | None:
    """Return column `name` if it is text, dates or a time, and None otherwise. An unfitted column raises no error."""
    with contextlib.suppress(InputError):
        kind = table.infer_kind(name)
        if kind == "text":
            return as_text(table.cells[name])
        if kind == "date":
            parsed = table.coerce_dates(name, None)
            return None if parsed.is_ambiguous.any() else _to_datetimes(pd.Series(parsed.days))
        if TIME.fullmatch(name):
            return pd.Series(table.coerce_numbers(name))
    return None


def _to_datetimes(days: pd.Series) -> pd.Series:
    """Return `days` since 1970-01-01 as datetimes, rounded to microseconds."""
    return pd.Series(np.round(days.to_numpy() * _MICROSECONDS_PER_DAY).astype("datetime64[us]"), days.index)
