"""Encoding a data frame as one numeric column for each of a formula's inputs. A category becomes its level's index."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bayestwin.analytic.numerics.arrays import Array, Indices, to_floats
from bayestwin.analytic.regression.formula.expressions import (
    CallNode,
    Expression,
    Response,
    evaluate,
    format_expression,
    format_label,
    list_columns,
)
from bayestwin.analytic.validation.tables import is_text, to_numbers

if TYPE_CHECKING:
    from pandas import DataFrame


_MAX_LEVELS = 2000  # as many as a model may have terms
BOOLEAN_LEVELS = ("False", "True")


type Levels = tuple[tuple[str, ...] | None, ...]
"""For each input, its level names with the baseline first, or None if it is not a category."""


@dataclass(frozen=True)
class Encoding:
    """The expression of each of a formula's D inputs, and the levels that the fit found for each category."""

    expressions: tuple[Expression, ...]
    levels: Levels

    def encode(self, frame: DataFrame) -> Array:
        """Return the inputs (N, D) of the `frame`, column-major.

        A missing cell, a new level and an undefined expression each give NaN.
        """
        x = np.empty((len(self.expressions), len(frame)))
        for row, expression, levels in zip(x, self.expressions, self.levels, strict=True):
            if levels is None:
                row[:] = evaluate_column(expression, frame)
            else:
                indices, names = _factorize(expression, frame)
                codes = {level: code for code, level in enumerate(levels)}
                if codes.keys() == set(BOOLEAN_LEVELS):  # a column that arithmetic also uses may come as numbers
                    codes |= {"0": codes["False"], "1": codes["True"]}
                row[:] = to_floats([*(codes.get(name, np.nan) for name in names), np.nan])[indices]
        x[np.isinf(x)] = np.nan
        return x.T

    def encode_strictly(self, frame: DataFrame) -> Array:
        """Return the inputs (N, D) of the `frame`, or raise a ValueError that names a row where one is NaN."""
        x = self.encode(frame)
        for index in np.flatnonzero(np.isnan(x).any(axis=0)):
            _require_defined(np.isnan(x[:, index]), self.expressions[index], frame)
        return x


def evaluate_column(expression: Expression, frame: DataFrame) -> Array:
    """Return the `expression`'s value in each row of the `frame`, (N,)."""
    return to_floats(evaluate(expression, {name: to_numbers(frame[name]) for name in set(list_columns(expression))}))


def evaluate_response(response: Response, frame: DataFrame) -> Array:
    """Return the `response` (N,) of the `frame` on the fitted scale, or raise if it is undefined or not invertible."""
    y = evaluate_column(response.expression, frame)
    _require_defined(~np.isfinite(y), response.expression, frame)
    for operand in response.nonnegative_operands:
        is_negative = evaluate_column(operand, frame) < 0
        if is_negative.any():
            problem = (
                f"{format_expression(operand)} is negative, so {format_label(response.expression)} is not invertible"
            )
            raise ValueError(f"{_format_location(frame, int(is_negative.argmax()), operand)}: {problem}")
    return y


def is_mostly_distinct(level_count: int, row_count: int) -> bool:
    """Return whether text with `level_count` distinct values in `row_count` rows is identifiers, not a category."""
    return level_count > max(0.6 * row_count, 12)


def find_levels(expression: Expression, frame: DataFrame) -> set[str]:
    """Return the names of the `expression`'s distinct values in the `frame`."""
    return set(_factorize(expression, frame)[1])


def sort_levels(levels: Iterable[str], declared: Sequence[object], baseline: str | None) -> tuple[str, ...]:
    """Sort `levels`: the `baseline` first, then in a categorical's `declared` order, then by value, then as text."""
    declared_indices = {format_level(value): index for index, value in enumerate(declared)}

    def get_sort_key(level: str) -> tuple[bool, float, float, str, str]:
        is_number = level.removeprefix("-").replace(".", "", 1).isdecimal()
        value = float(level) if is_number else math.inf
        return level != baseline, declared_indices.get(level, math.inf), value, level.casefold(), level

    return tuple(sorted(levels, key=get_sort_key))


def reindex_levels(x: Array, old: Levels, new: Levels) -> Array:
    """Return the inputs x (N, D) with each index into a category's `old` levels converted to one into the `new`."""
    x = x.copy()
    for index, (old_levels, new_levels) in enumerate(zip(old, new, strict=True)):
        if old_levels and new_levels:
            x[:, index] = np.take([new_levels.index(level) for level in old_levels], x[:, index].astype(int))
    return x


def format_level(value: object) -> str:
    """Return the name of the level `value`. It is the same for 4 and 4.0, and for a date and its midnight."""
    if isinstance(value, float | np.floating):
        return np.format_float_positional(value + 0, trim="-")
    return str(value).removesuffix(" 00:00:00")


def _factorize(expression: Expression, frame: DataFrame) -> tuple[Indices, list[str]]:
    """Return each row's index (N,) into the distinct values, or −1 where it is missing, and those values' names."""
    import pandas as pd

    if isinstance(expression, str):
        indices, distinct = pd.factorize(frame[expression])
    else:
        values = evaluate_column(expression, frame)
        indices, distinct = pd.factorize(np.where(np.isinf(values), np.nan, values))
    if len(distinct) > _MAX_LEVELS:
        raise ValueError(
            f"{format_label(expression)} has {len(distinct):,} different values, too many for a category; "
            f"the limit is {_MAX_LEVELS:,}"
        )
    return indices, [format_level(value) for value in distinct]


def _require_defined(is_undefined: NDArray[np.bool_], expression: Expression, frame: DataFrame) -> None:
    if is_undefined.any():
        row = int(is_undefined.argmax())
        raise ValueError(
            f"{_format_location(frame, row, expression)}: {explain_undefined(expression, frame.iloc[[row]])}"
        )


def explain_undefined(expression: Expression, row: DataFrame) -> str:
    """Return why the `expression` has no value in `row`, a one-row frame. The innermost failure is the cause."""
    if not isinstance(expression, CallNode):
        if row[expression].isna().any():
            return "the value is missing (NaN)"
        if not is_text(row[expression]) and np.isinf(evaluate_column(expression, row)).any():
            return "the value is infinite"
        return f"the fit has no level '{format_level(row[expression].iloc[0])}'"
    operands: Mapping[Expression, float] = {
        operand: evaluate_column(operand, row).item() for operand in expression.arguments
    }
    for operand, value in operands.items():
        if list_columns(operand) and not math.isfinite(value):
            return explain_undefined(operand, row)
    result = evaluate_column(expression, row).item()
    if math.isfinite(result):
        return f"the fit has no level '{format_level(result)}' of {format_label(expression)}"
    causes = [
        f"{format_expression(operand)} is {value:.6g}" for operand, value in operands.items() if list_columns(operand)
    ]
    return f"{format_expression(expression)} is not a finite number, as {' and '.join(causes)}"


def _format_location(frame: DataFrame, row: int, expression: Expression) -> str:
    names = [f"'{name}'" for name in dict.fromkeys(list_columns(expression))]
    noun = "columns" if len(names) > 1 else "column"
    return f"row {frame.index[row]}, {noun} {' and '.join(names)}"
