"""Parsing one call in a formula, such as `poly(log(x), 3)`, to an `Input`.

Python's parser gives the call's syntax tree, and only the nodes that are listed here are accepted.
"""

import ast
import math
import re
from collections.abc import Callable

from bayestwin.analytic.regression.formula.expressions import (
    FUNCTIONS,
    PLAIN_NAME,
    CallNode,
    Expression,
    evaluate,
    format_expression,
    list_columns,
    unescape,
)
from bayestwin.analytic.regression.formula.formula import ALLOWED_SYNTAX, CURVE_FAMILIES, FormulaError, Input

_MAX_CALL_TOKENS = 400  # keeps a call's tree within Python's recursion limit
_CALL_TOKEN = re.compile(
    rf"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    | (?P<name>{PLAIN_NAME})
    | (?P<mark>[`"'])(?P<quoted>(?:\\.|(?!(?P=mark)).)*+)(?P=mark)
    | (?P<symbol>\S)""",
    re.VERBOSE | re.DOTALL,
)
_BINARY_OPERATORS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}
_PARAMETERS = {
    "C": ["baseline"],
    "poly": ["size"],
    "spline": ["size"],
    "bumps": ["size"],
    "fourier": ["period", "size"],
}
_SYNONYMS = {"degree": "size", "df": "size", "ref": "baseline", "base": "baseline", "reference": "baseline"}
_SUGGESTIONS = {  # for the function names of other tools
    **{name: f"{name}(x)" for name in FUNCTIONS},
    **dict.fromkeys(["factor", "c"], "C(g)"),
    **dict.fromkeys(["s", "bs", "ns", "cr"], "spline(x)"),
    "ln": "log(x)",
    "log1p": "log(x + 1)",
    "log2": "I(log(x) / log(2))",
    "log10": "I(log(x) / log(10))",
    "relevel": "C(g, baseline)",
}
_IDENTITY_FUNCTIONS = {"I", "Q"}  # Q("a name") is how statsmodels quotes
_TREATMENTS = {"Treatment", "contr.treatment"}  # how statsmodels and formulaic give a baseline


class CallParser:
    """Parses the call in `text`. `resolve_name` returns the table's name for a column name in it, or raises.

    Python's parser sees each name and number as a placeholder _0, _1, …, so any spelling works and no text is code.
    """

    def __init__(self, text: str, resolve_name: Callable[[str], str]) -> None:
        self._resolve_name = resolve_name
        self._tokens = list(_CALL_TOKEN.finditer(text))
        if len(self._tokens) > _MAX_CALL_TOKENS:
            raise FormulaError(f"a call may have at most {_MAX_CALL_TOKENS} names, numbers and operators")
        functions = {*FUNCTIONS, *_PARAMETERS, *_IDENTITY_FUNCTIONS, *_TREATMENTS}
        for token, next_token in zip(self._tokens, [*self._tokens[1:], None], strict=False):
            if token["name"] and next_token and next_token[0] == "(" and token[0] not in functions:
                suggestion = _SUGGESTIONS.get(token[0].rpartition(".")[2].lower())
                raise _build_unsupported_error(f"the function '{token[0]}'", suggestion)
            if token["symbol"] and token[0] not in "+-*/^(),=":
                raise _build_unsupported_error(f"'{token[0]}'")
        source = "".join(token["symbol"] or f" _{i} " for i, token in enumerate(self._tokens)).replace("^", "**")
        try:
            self._tree = ast.parse(source.strip(), mode="eval").body
        except SyntaxError:
            raise FormulaError("a name, a number, an operator or a bracket is missing or misplaced") from None

    def parse(self) -> Input:
        """Return the call as an input, or raise a `FormulaError`."""
        tree = self._tree
        if not isinstance(tree, ast.Call) or self._get_function_name(tree) not in _PARAMETERS:
            return Input(self._parse_column_expression(tree))
        name = self._get_function_name(tree)
        arguments = self._bind_arguments(name, tree)
        expression = self._parse_column_expression(tree.args[0])
        if name == "C":
            return Input(expression, "levels", baseline=self._parse_level(arguments["baseline"]) if arguments else None)
        numbers = {key: self._parse_positive(f"{name}'s {key}", node) for key, node in arguments.items()}
        size = numbers.get("size")
        if size is not None and size % 1:
            raise FormulaError(f"{name}'s size must be an integer; got {size}")
        functions_per_size = 2 if name == "fourier" else 1  # a sine and a cosine
        function_count = None if size is None else int(size) * functions_per_size
        return Input(expression, CURVE_FAMILIES[name], function_count, numbers.get("period"))

    def _bind_arguments(self, name: str, call: ast.Call) -> dict[str, ast.expr]:
        """Return the arguments after the first in a `call` of the function `name`, by parameter."""
        parameters = _PARAMETERS[name]
        pairs = list(zip(parameters, call.args[1:], strict=False))
        for keyword in call.keywords:
            key = self._get_text(keyword.arg)
            if not (name == "poly" and key == "raw" and self._parse_level(keyword.value) in {"TRUE", "True", "T"}):
                pairs.append((_SYNONYMS.get(key, key), keyword.value))
        arguments = dict(pairs)
        if (
            not 1 <= len(call.args) <= 1 + len(parameters)
            or len(arguments) < len(pairs)
            or arguments.keys() - parameters
        ):
            raise FormulaError(f"{name} takes a column, and optionally its {' and '.join(parameters)}")
        return arguments

    def _parse_expression(self, node: ast.expr) -> Expression:
        match node:
            case ast.Name(id=placeholder) if self._get_token(placeholder)["number"]:
                return self._parse_number(placeholder)
            case ast.Name(id=placeholder):
                return self._resolve_name(self._get_text(placeholder))
            case ast.BinOp(left, operator, right) if type(operator) in _BINARY_OPERATORS:
                operands = (self._parse_expression(left), self._parse_expression(right))
                return CallNode(_BINARY_OPERATORS[type(operator)], operands)
            case ast.UnaryOp(ast.USub(), operand):
                return CallNode("negative", (self._parse_expression(operand),))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._parse_expression(operand)
            case ast.Call(args=[argument], keywords=[]) if self._get_function_name(node) in _IDENTITY_FUNCTIONS:
                return self._parse_expression(argument)
            case ast.Call(args=[argument], keywords=[]) if self._get_function_name(node) in FUNCTIONS:
                return CallNode(self._get_function_name(node), (self._parse_expression(argument),))
            case ast.Call() if name := self._get_function_name(node):
                is_unary = name in {*FUNCTIONS, *_IDENTITY_FUNCTIONS}
                raise FormulaError(f"{name} takes one argument" if is_unary else f"{name} cannot be inside a call")
        raise _build_unsupported_error("this arithmetic")

    def _parse_column_expression(self, node: ast.expr) -> Expression:
        expression = self._parse_expression(node)
        if not list_columns(expression):
            raise FormulaError("it names no column; a name that is a number needs quotes")
        return expression

    def _parse_positive(self, name: str, node: ast.expr) -> float:
        expression = self._parse_expression(node)
        value = math.nan if list_columns(expression) else float(evaluate(expression, {}))
        if not 0 < value < math.inf:
            raise FormulaError(f"{name} must be a number above 0; got {format_expression(expression)}")
        return value

    def _parse_level(self, node: ast.expr) -> str:
        match node:
            case ast.Name(id=placeholder) if self._get_token(placeholder)["number"]:
                return format_expression(self._parse_number(placeholder))
            case ast.Name(id=placeholder):
                return self._get_text(placeholder)
            case ast.UnaryOp(ast.USub(), operand):
                return "-" + self._parse_level(operand)
            case ast.Call(args=[level], keywords=[]) | ast.Call(args=[], keywords=[ast.keyword(value=level)]):
                if self._get_function_name(node) in _TREATMENTS:
                    return self._parse_level(level)
        raise FormulaError("a baseline must be the name of a level, in quotes")

    def _parse_number(self, placeholder: str) -> float:
        value = float(self._get_token(placeholder)[0])
        if math.isinf(value):
            raise FormulaError("a number in it is too large")
        return value

    def _get_function_name(self, call: ast.Call) -> str:
        """Return the name of the function in the `call`, or "" if the callee is not a plain name."""
        if not isinstance(call.func, ast.Name):
            return ""
        return self._get_token(call.func.id)["name"] or ""

    def _get_text(self, placeholder: str | None) -> str:
        if placeholder is None:
            raise _build_unsupported_error("'**' before an argument")
        token = self._get_token(placeholder)
        return unescape(token["quoted"]) if token["mark"] else token[0]

    def _get_token(self, placeholder: str) -> re.Match[str]:
        return self._tokens[int(placeholder[1:])]


def _build_unsupported_error(syntax: str, suggestion: str | None = None) -> FormulaError:
    hint = f"; write {suggestion}" if suggestion else ""
    return FormulaError(f"{syntax} is not allowed{hint}. A formula may use {ALLOWED_SYNTAX}")
