"""A parsed formula: its inputs, and which of them are multiplied together."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from bayestwin.analytic.regression.formula.expressions import (
    Expression,
    format_expression,
    format_label,
    format_term,
    list_columns,
    quote,
)

CURVE_FAMILIES = {"poly": "polynomial", "spline": "spline", "bumps": "gaussian", "fourier": "fourier"}
"""The family of basis functions for each function name in a formula."""
ALLOWED_SYNTAX = (
    "+ - * : ^ ( ) . - 1, names in quotes, I(arithmetic), log, sqrt, exp, C, poly, spline, bumps and fourier"
)


class FormulaError(ValueError):
    """A formula cannot be parsed, or does not match the table's columns."""


class Input(NamedTuple):
    """One of a formula's factors: `log(x)`, `C(g)` or `spline(t, 5)`."""

    expression: Expression
    family: str = "linear"  # or "levels" for a category, or a value of `CURVE_FAMILIES`
    size: int | None = None  # a curve's function count; None if the evidence is to choose it
    period: float | None = None  # of a Fourier basis; None for the input's range
    baseline: str | None = None  # the level that the others are measured from; None for the first

    @property
    def is_curve(self) -> bool:
        """Whether the input has a nonlinear basis."""
        return self.family not in {"linear", "levels"}

    @property
    def is_open(self) -> bool:
        """Whether the input is a curve whose size the evidence is to choose."""
        return self.size is None and self.is_curve

    @property
    def is_plain_column(self) -> bool:
        """Whether the input is a slope in an untransformed column."""
        return self == Input(self.expression) and isinstance(self.expression, str)

    @property
    def stated_size(self) -> int:
        """The size as a formula states it, in which a sine and its cosine count as one."""
        size = self.size or 0
        return (size + 1) // 2 if self.family == "fourier" else size

    def __str__(self) -> str:
        if self.family == "linear":
            return format_term(self.expression)
        arguments = [format_expression(self.expression)]
        if self.baseline is not None:
            arguments.append(quote(self.baseline, '"'))
        if self.period is not None:
            arguments.append(format_expression(float(self.period)))
        if self.size is not None:
            keyword = "size=" if self.family == "fourier" and self.period is None else ""
            arguments.append(f"{keyword}{self.stated_size}")
        name = next((name for name, family in CURVE_FAMILIES.items() if family == self.family), "C")
        return f"{name}({', '.join(arguments)})"


@dataclass(frozen=True)
class Formula:
    """A regression model as a sum of products of inputs."""

    response: Expression | None  # the left side, if there is one
    inputs: tuple[Input, ...]
    products: tuple[tuple[int, ...], ...]  # each as indices into `inputs`; a main effect has one
    intercept: bool

    @classmethod
    def from_products(
        cls, response: Expression | None, products: Iterable[Sequence[Input]], intercept: bool
    ) -> Formula:
        """Return the formula `response ~ products`, with inputs indexed by first appearance and no repeated product."""
        products = list(products)
        inputs = tuple(dict.fromkeys(term for product in products for term in product))
        indices = {term: index for index, term in enumerate(inputs)}
        indexed_products = dict.fromkeys(tuple(sorted({indices[term] for term in product})) for product in products)
        return cls(response, inputs, tuple(indexed_products), intercept)

    @cached_property
    def columns(self) -> list[str]:
        """The distinct column names on the right side."""
        return list(dict.fromkeys(name for term in self.inputs for name in list_columns(term.expression)))

    @cached_property
    def numeric_columns(self) -> list[str]:
        """The `columns` that are used as numbers, not only as categories."""
        inputs = (term for term in self.inputs if term.family != "levels" or not isinstance(term.expression, str))
        return list(dict.fromkeys(name for term in inputs for name in list_columns(term.expression)))

    @property
    def response_columns(self) -> list[str]:
        """The distinct column names on the left side."""
        return [] if self.response is None else list(dict.fromkeys(list_columns(self.response)))

    @property
    def labels(self) -> list[str]:
        """The inputs' names in tables. Several Fourier bases of one expression are distinguished by their periods."""
        fourier_counts = Counter(term.expression for term in self.inputs if term.family == "fourier")
        labels = []
        for term in self.inputs:
            suffix = f" (period {term.period:g})" if term.period and fourier_counts[term.expression] > 1 else ""
            labels.append(format_label(term.expression) + suffix)
        return labels

    def with_inputs(self, inputs: Sequence[Input]) -> Formula:
        """Return this formula with each input replaced by the one at the same index of `inputs`."""
        products = ([inputs[i] for i in product] for product in self.products)
        return self.from_products(self.response, products, self.intercept)

    def with_product(self, *product: Input) -> Formula:
        """Return this formula with the `product` of these inputs added."""
        inputs = (*self.inputs, *product)
        indices = tuple(range(len(self.inputs), len(inputs)))
        return replace(self, products=(*self.products, indices)).with_inputs(inputs)

    def __str__(self) -> str:
        """Return the formula's text, with every product expanded."""
        right = " + ".join(":".join(str(self.inputs[i]) for i in product) for product in self.products) or "1"
        left = "" if self.response is None else f"{format_term(self.response)} ~ "
        return left + right if self.intercept else f"{left}{right} - 1"
