"""Expression trees over columns, limited to the operations listed here, and their inverses for the response."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayestwin.analytic.numerics.arrays import Array, to_floats

FUNCTIONS = ("log", "sqrt", "exp")
OPERATIONS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "negative": np.negative,
    "^": np.power,
    "log": np.log,
    "sqrt": np.sqrt,
    "exp": np.exp,
}
PLAIN_NAME = r"(?:[^\W\d]|\.(?=[^\W\d]))[\w.]*"  # a column name that needs no quotes; as in R, it may have dots
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "negative": 3, "^": 4}
# Keyed by the operation and the index of the argument that contains y.
# Each returns that argument from the result z and the other argument c.
_INVERSES: dict[tuple[str, int], Callable[[Array, float], Array]] = {
    ("log", 0): lambda z, _: np.exp(z),
    ("sqrt", 0): lambda z, _: _clip_at_zero(z) ** 2,
    ("exp", 0): lambda z, _: np.log(_clip_at_zero(z)),
    ("negative", 0): lambda z, _: -z,
    ("+", 0): lambda z, c: z - c,
    ("+", 1): lambda z, c: z - c,
    ("-", 0): lambda z, c: z + c,
    ("-", 1): lambda z, c: c - z,
    ("*", 0): lambda z, c: z / c,
    ("*", 1): lambda z, c: z / c,
    ("/", 0): lambda z, c: z * c,
    ("/", 1): lambda z, c: 1 / _clip_at_zero(z / c),
    ("^", 0): lambda z, c: _clip_at_zero(z) ** (1 / np.float64(c)),
    ("^", 1): lambda z, c: np.log(_clip_at_zero(z)) / np.log(c),
}
_NEEDS_NONNEGATIVE_OPERAND = {("/", 1), ("^", 0)}


class CallNode(NamedTuple):
    """An operation applied to its arguments: an inner node of an expression tree."""

    operation: str  # a key of `OPERATIONS`
    arguments: tuple[Expression, ...]


type Expression = str | float | CallNode
"""A column's name, a number, or an operation on expressions."""


def list_columns(expression: Expression) -> list[str]:
    """Return the column names in the `expression` from left to right, with repeats."""
    if isinstance(expression, CallNode):
        return [name for argument in expression.arguments for name in list_columns(argument)]
    return [expression] if isinstance(expression, str) else []


@np.errstate(all="ignore")
def evaluate(expression: Expression, columns: Mapping[str, Array]) -> Array | float:
    """Return the `expression`'s values (N,) on the `columns`, or a number if it has none. They may be NaN or inf."""
    if isinstance(expression, CallNode):
        arguments = [evaluate(argument, columns) for argument in expression.arguments]
        return to_floats(OPERATIONS[expression.operation](*arguments))
    return columns[expression] if isinstance(expression, str) else expression


def format_expression(expression: Expression, outer_precedence: int = 0) -> str:
    """Return the `expression` as text, in parentheses if its precedence is below `outer_precedence`."""
    if isinstance(expression, str):
        return expression if re.fullmatch(PLAIN_NAME, expression) else quote(expression, "`")
    if not isinstance(expression, CallNode):
        return repr(float(expression)).removesuffix(".0")
    operation, arguments = expression
    if operation in FUNCTIONS:
        return f"{operation}({format_expression(arguments[0])})"
    precedence = _PRECEDENCE[operation]
    if operation == "negative":
        text = f"-{format_expression(arguments[0], precedence)}"
    elif operation == "^":
        text = f"{format_expression(arguments[0], precedence + 1)}^{format_expression(arguments[1], precedence)}"
    else:
        left = format_expression(arguments[0], precedence)
        right = format_expression(arguments[1], precedence + 1)
        text = f"{left} {operation} {right}"
    return f"({text})" if precedence < outer_precedence else text


def format_term(expression: Expression) -> str:
    """Return the `expression` as a formula term, with any arithmetic inside I()."""
    is_arithmetic = isinstance(expression, CallNode) and expression.operation not in FUNCTIONS
    return f"I({format_expression(expression)})" if is_arithmetic else format_expression(expression)


def format_label(expression: Expression) -> str:
    """Return the `expression` as a label for tables and figures, where a column name needs no quotes."""
    return expression if isinstance(expression, str) else format_term(expression)


def quote(text: str, quote_mark: str) -> str:
    """Return the `text` between two of the `quote_mark`, with backslashes and that mark escaped."""
    return quote_mark + text.replace("\\", "\\\\").replace(quote_mark, "\\" + quote_mark) + quote_mark


def unescape(text: str) -> str:
    """Return the `text` of a quoted name with its backslash escapes resolved."""
    return re.sub(r"""\\([\\`"'])""", r"\1", text)


def _clip_at_zero(values: Array) -> Array:
    """Map negative `values`, which are outside the range of a function such as sqrt, to +0."""
    return to_floats(np.abs(np.maximum(values, 0)))


@dataclass(frozen=True)
class Response:
    """A formula's left side. Of `log(y + 1)` the predicted quantity is y, and of `log(y / n)` it is y / n.

    A monotone function preserves quantiles, so its inverse maps an interval to an interval and the mean to the median.
    """

    expression: Expression = "y"

    @functools.cached_property
    def _steps(self) -> list[tuple[CallNode, int]]:
        """Each operation, outermost first, that has columns in only one argument, with that argument's index."""
        steps = []
        node = self.expression
        while isinstance(node, CallNode):
            indices = [index for index, argument in enumerate(node.arguments) if list_columns(argument)]
            if len(indices) > 1:
                break
            steps.append((node, indices[0]))
            node = node.arguments[indices[0]]
        return steps

    @property
    def is_transformed(self) -> bool:
        """Whether the fitted scale differs from that of the `quantity`."""
        return bool(self._steps)

    @property
    def quantity(self) -> Expression:
        """The expression that is predicted: the left side without its invertible operations."""
        if not self._steps:
            return self.expression
        call, index = self._steps[-1]
        return call.arguments[index]

    @property
    def nonnegative_operands(self) -> list[Expression]:
        """The subexpressions that must not be negative for the transformation to be invertible."""
        return [call.arguments[i] for call, i in self._steps if (call.operation, i) in _NEEDS_NONNEGATIVE_OPERAND]

    @np.errstate(all="ignore")
    def invert(self, fitted: Array) -> Array:
        """Return the `quantity` for `fitted`, an array on the fitted scale. The inverse may be decreasing."""
        for call, index in self._steps:
            constant = float(evaluate(call.arguments[1 - index], {})) if len(call.arguments) > 1 else 0.0
            fitted = _INVERSES[call.operation, index](fitted, constant)
        return fitted
