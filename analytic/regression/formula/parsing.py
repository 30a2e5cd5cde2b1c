"""Parsing a formula's text to a `Formula`, in Wilkinson-Rogers notation as R implements it.

a + b        both                    a:b          their product           a * b     a + b + a:b
a - b        a without b             (a + b)^2    all, and every pair     .         the other columns

`parse` expands those operators. Only formulaic's parser is used for the syntax tree, as the rest of formulaic evaluates
Python. Each call, such as `poly(log(x), 3)`, is a leaf of that tree, which `calls.py` parses.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from bayestwin.analytic.regression.formula.calls import CallParser
from bayestwin.analytic.regression.formula.expressions import (
    CallNode,
    Expression,
    list_columns,
    unescape,
)
from bayestwin.analytic.regression.formula.formula import ALLOWED_SYNTAX, Formula, FormulaError, Input

if TYPE_CHECKING:
    from formulaic.parser.types import ASTNode, Token


_MAX_PRODUCTS = 5000  # at any step of the expansion. No model may have so many, and each * in a * b * … doubles them
_MAX_PAIRS = 200_000  # that one operator may multiply out
_FAMILIES_WITH_SLOPE = {"levels", "polynomial", "spline"}  # their functions span the input's straight line
_MAX_CHARACTERS = 200_000  # 100 for each of `MAX_TERMS`
_OPERATORS = {"~", "+", "-", "*", ":", "^", "**"}
_EXCERPT_LENGTH = 24  # of the text that an error quotes


class _Leaf(NamedTuple):
    kind: str  # "name", "quoted", "call", "number" or "."
    text: str
    start: int  # its index in the formula's text


class _Operation(NamedTuple):
    operator: str
    operands: tuple[_Node, ...]


type _Node = _Leaf | _Operation
type _Products = dict[frozenset[Input], tuple[Input, ...]]
"""An ordered set of products, keyed by their unordered inputs."""
type DotExpander = Callable[[list[str], list[str]], Sequence[str]]
"""Returns the columns that a dot stands for, given the response's columns and those that the right side names."""


def parse(text: str, resolve_name: Callable[[str], str] = str, expand_dot: DotExpander = lambda *_: []) -> Formula:
    """Parse a formula. No part of it is evaluated as Python.

    Parameters
    ----------
    text
        Such as "log(y) ~ a * b + C(g)". The left side is optional.
    resolve_name
        Returns the table's name for a column name in the `text`, or raises.
    expand_dot
        Returns the columns that `.` stands for. By default there are none.

    Returns
    -------
    Formula

    Raises
    ------
    FormulaError
        If the syntax is invalid or unsupported. The message gives the position.
    """
    try:
        return _FormulaParser(text, resolve_name, expand_dot).parse()
    except FormulaError as error:
        raise FormulaError(f"the formula, {error}") from None


class _FormulaParser:
    """Expands a formula's syntax tree to a sum of products."""

    def __init__(self, text: str, resolve_name: Callable[[str], str], expand_dot: DotExpander) -> None:
        self._text = text
        self._resolve_name = resolve_name
        self._expand_dot = expand_dot
        self._dot_inputs: list[Input] = []

    def parse(self) -> Formula:
        tree = _build_tree(self._text)
        left = None
        right = tree
        if isinstance(tree, _Operation) and tree.operator == "~":
            left = tree.operands[0] if len(tree.operands) > 1 else None
            right = tree.operands[-1]
        for leaf in _iter_leaves(tree):  # unsupported syntax is reported before any column is looked up
            if leaf.kind == "call":
                self._parse_call(leaf, str)
        response = None if left is None else self._parse_response(left)
        response_columns = [] if response is None else list_columns(response)
        if any(leaf.kind == "." for leaf in _iter_leaves(right)):
            self._dot_inputs = self._list_dot_inputs(right, response_columns)

        intercept = True
        terms: list[_Node] = []
        summands = right.operands if isinstance(right, _Operation) and right.operator == "+" else (right,)
        for term in summands:
            match term:
                case _Leaf("number", "1") | _Operation("-", (_Leaf("number", "0"),)):
                    intercept = True
                case _Leaf("number", "0") | _Operation("-", (_Leaf("number", "1"),)):
                    intercept = False
                case _:
                    terms.append(term)
        products = self._expand(_Operation("+", tuple(terms))).values()
        formula = _merge_powers(Formula.from_products(response, products, intercept))
        if "" in response_columns + formula.columns:
            raise FormulaError("as it is written, has quotes with no name between them")
        if len(response_columns) == 1 and response_columns[0] in formula.columns:
            raise FormulaError(f"as it is written, has '{response_columns[0]}' on both sides")
        return formula

    def _parse_response(self, node: _Node) -> Expression:
        if isinstance(node, _Leaf) and node.kind not in {".", "number"} and self._parse_input(node).family == "linear":
            return self._parse_input(node).expression
        problem = "the left side must be one column, or log, sqrt, exp or I() of columns"
        raise _build_syntax_error(self._text, next(_iter_leaves(node)).start, problem)

    def _list_dot_inputs(self, right: _Node, response_columns: list[str]) -> list[Input]:
        """Return a slope for each column of the dot, except those whose curve or levels already span it."""
        named = [self._parse_input(leaf) for leaf in _iter_leaves(right) if leaf.kind not in {".", "number"}]
        spanned = {term.expression for term in named if term.family in _FAMILIES_WITH_SLOPE}
        columns = self._expand_dot(response_columns, [name for term in named for name in list_columns(term.expression)])
        return [Input(name) for name in columns if name not in spanned]

    def _expand(self, node: _Node) -> _Products:
        """Return the products that the `node` stands for."""
        match node:
            case _Leaf("."):
                return {frozenset([term]): (term,) for term in self._dot_inputs}
            case _Leaf("number"):
                problem = "a number goes inside I(), as in I(2 * x); a name that is a number needs quotes"
                raise _build_syntax_error(self._text, node.start, problem)
            case _Leaf():
                term = self._parse_input(node)
                return {frozenset([term]): (term,)}
            case _Operation("+", operands):
                products: _Products = {}
                for operand in operands:
                    if isinstance(operand, _Operation) and operand.operator == "-":
                        for key in self._expand(operand.operands[0]):
                            products.pop(key, None)
                    else:
                        products |= self._expand(operand)
                return products
            case _Operation(":", (first, second)):
                return _multiply(self._expand(first), self._expand(second))
            case _Operation("*", (first, second)):
                left = self._expand(first)
                right = self._expand(second)
                return left | right | _multiply(left, right)
            case _Operation("^", (base, _Leaf("number", power, start))) if power.isdecimal() and 0 < float(power) < 100:
                return self._expand_power(self._expand(base), int(power), start)
        raise _build_syntax_error(
            self._text, list(_iter_leaves(node))[-1].start, "^ needs an integer after it, from 1 to 99"
        )

    def _expand_power(self, base: _Products, power: int, start: int) -> _Products:
        if len(base) == 1 and power > 1:  # R would silently fit the slope alone
            raise _build_syntax_error(
                self._text, start, f"outside a call, ^ makes products; for a power write I(x^{power})"
            )
        products = base
        for _ in range(min(power, len(base)) - 1):
            products = products | _multiply(products, base)
        return products

    def _parse_input(self, leaf: _Leaf) -> Input:
        if leaf.kind == "call":
            return self._parse_call(leaf, self._resolve_name)
        return Input(self._resolve_name(unescape(leaf.text) if leaf.kind == "quoted" else leaf.text))

    def _parse_call(self, leaf: _Leaf, resolve_name: Callable[[str], str]) -> Input:
        try:
            return CallParser(leaf.text, resolve_name).parse()
        except FormulaError as error:
            raise _build_syntax_error(self._text, leaf.start, error) from None


def _iter_leaves(node: _Node) -> Iterator[_Leaf]:
    if isinstance(node, _Leaf):
        yield node
    else:
        for operand in node.operands:
            yield from _iter_leaves(operand)


def _multiply(left: _Products, right: _Products) -> _Products:
    if len(left) * len(right) <= _MAX_PAIRS:
        products = {a | b: (*left[a], *right[b]) for a in left for b in right}
        if len(products) <= _MAX_PRODUCTS:
            return products
    raise FormulaError(f"multiplied out, has more than {_MAX_PRODUCTS:,} terms")


def _merge_powers(formula: Formula) -> Formula:
    """Rewrite x + I(x^2) + I(x^3) as poly(x, 3), whose powers are centred and so better conditioned."""
    interacting = {i for product in formula.products if len(product) > 1 for i in product}
    products: list[list[Input]] = []
    base = None  # the input that the next power would extend
    base_index = 0
    for product in formula.products:
        term = formula.inputs[product[0]]
        is_mergeable = product[0] not in interacting and term.family == "linear"
        degree = (base.size or 1) + 1 if base else 1
        if is_mergeable and base and term.expression == CallNode("^", (base.expression, float(degree))):
            base = Input(base.expression, "polynomial", degree)
            products[base_index] = [base]
            continue
        if len(product) == 1:
            base = term if is_mergeable else None
            base_index = len(products)
        products.append([formula.inputs[i] for i in product])
    return Formula.from_products(formula.response, products, formula.intercept)


def _build_syntax_error(text: str, start: int, problem: object) -> FormulaError:
    """Return an error that states the `problem`, and quotes the `text` from index `start`."""
    excerpt = text[start : start + _EXCERPT_LENGTH]
    if len(text) > start + _EXCERPT_LENGTH:
        excerpt += "…"
    location = f"at character {start + 1} ('{excerpt}')" if excerpt else "at its end"
    return FormulaError(f"{location}: {problem}")


@functools.lru_cache(maxsize=32)
def _build_tree(text: str) -> _Node:
    """Return the syntax tree of the formula operators in `text`. Each call is one leaf."""
    from formulaic.errors import FormulaSyntaxError
    from formulaic.parser import DefaultFormulaParser
    from formulaic.parser.algos import tokenize

    if len(text) > _MAX_CHARACTERS:
        raise FormulaError(f"at {len(text):,} characters, is longer than the limit of {_MAX_CHARACTERS:,}")
    tokens: list[Token] = []
    try:
        for token in tokenize(text):
            tokens += _split_operators(token) if token.kind.value == "operator" else [token]
    except FormulaSyntaxError:
        end = 0
        if tokens:
            has_closing_backtick = text[tokens[-1].source_start] == "`"
            end = tokens[-1].source_end + 1 + int(has_closing_backtick)
        start = len(text) - len(text[end:].lstrip())
        raise _build_syntax_error(text, start, "a bracket or a quote is not closed, or is misplaced") from None
    _validate_tokens(text, tokens)
    operators = [*map(_get_operator, tokens), ""]
    tokens = [token for i, token in enumerate(tokens) if operators[i : i + 2] != ["+", "-"]]
    try:
        return _convert_node(DefaultFormulaParser().get_ast_from_tokens(tokens, context={}), text)
    except RecursionError:
        raise FormulaError("as it is nested, is too deep to read") from None


def _split_operators(token: Token) -> Iterator[Token]:
    """Yield each operator in the `token`, as formulaic joins consecutive operators into one."""
    for operator in re.finditer(r"\*\*|\S", token.source[token.source_start : token.source_end + 1]):
        start = token.source_start + operator.start()
        yield type(token)(operator[0], kind="operator", source=token.source, source_start=start, source_end=start)


def _get_operator(token: Token) -> str:
    """Return the `token`'s operator or bracket, or "" if it is a term."""
    return str(token.token) if token.kind.value in {"operator", "context"} else ""


def _validate_tokens(text: str, tokens: list[Token]) -> None:
    """Raise unless terms and supported operators alternate within matching brackets. formulaic gives no position."""
    expects_term = True
    has_tilde = False
    open_brackets: list[int] = []
    previous = ""
    for token in tokens:
        start = token.source_start
        operator = _get_operator(token)
        if text[start] == "{" or (operator and operator not in {*_OPERATORS, "(", ")"}):
            hint = "; for a ratio write I(a / b)" if operator == "/" else ""
            raise _build_syntax_error(
                text, start, f"'{operator or '{'}' is not allowed{hint}. A formula may use {ALLOWED_SYNTAX}"
            )
        is_unary = (operator == "~" and not previous) or (operator == "-" and previous in {"", "~", "+"})
        if expects_term and operator not in {"", "("} and not is_unary:
            raise _build_syntax_error(text, start, f"a term is missing before '{operator}'")
        if not expects_term and operator in {"", "("}:
            raise _build_syntax_error(
                text, start, "an operator such as + is missing here. A name with spaces needs quotes"
            )
        if operator == "~":
            if has_tilde or open_brackets:
                raise _build_syntax_error(text, start, "a formula has one ~, outside any brackets")
            has_tilde = True
        elif operator == "(":
            open_brackets.append(start)
        elif operator == ")":
            if not open_brackets:
                raise _build_syntax_error(text, start, "this bracket was never opened")
            open_brackets.pop()
        expects_term = operator not in {"", ")"}
        previous = operator or "term"
    if expects_term:
        raise _build_syntax_error(text, len(text), "a term is missing")
    if open_brackets:
        raise _build_syntax_error(text, open_brackets[-1], "this bracket is never closed")


def _convert_token(text: str, token: Token) -> _Leaf:
    start = token.source_start
    if token.kind.value == "python":
        return _Leaf("call", token.token, start)
    if text[start] in "`\"'":
        return _Leaf("quoted", token.token if text[start] == "`" else token.token[1:-1], start)
    if token.kind.value == "name":
        return _Leaf("name", token.token, start)
    return _Leaf("." if token.token == "." else "number", token.token, start)


def _convert_node(node: ASTNode | Token, text: str) -> _Node:
    """Convert formulaic's tree. A sum becomes one node with negated subtrahends, so a long one needs no recursion."""
    if not hasattr(node, "args"):
        return _convert_token(text, node)
    if node.operator.symbol not in "+-" or len(node.args) == 1:
        operator = node.operator.symbol.replace("**", "^")
        return _Operation(operator, tuple(_convert_node(operand, text) for operand in node.args))
    operands = list[_Node]()
    while hasattr(node, "args") and node.operator.symbol in "+-" and len(node.args) == 2:
        last = _convert_node(node.args[1], text)
        operands.append(_Operation("-", (last,)) if node.operator.symbol == "-" else last)
        node = node.args[0]
    return _Operation("+", (_convert_node(node, text), *reversed(operands)))


def read_expression(text: str) -> Expression:
    """Parse `text` as a column or arithmetic on columns. A basis or a category raises a `FormulaError`."""
    term = CallParser(text, str).parse()
    if term.family != "linear":
        raise FormulaError("a column, or log, sqrt, exp or I() of columns, is needed here")
    return term.expression
