"""The results of the diagnostics, and the thresholds that they share."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from bayestwin.analytic.numerics.arrays import Array
from bayestwin.analytic.regression.formula.formula import Formula, Input

ALPHA = 0.003  # for each of the seven kinds of test, divided among its inputs: about 2% of runs have a false positive
MIN_EXPLAINED_FRACTION = 0.01  # of the residual variance; on a large table less can be significant but is negligible
MIN_RESIDUAL_DOF = 5  # for any test
MAX_TESTED_INPUTS = 100  # only the first inputs are tested


class Finding(NamedTuple):
    """One sign that a regression is misspecified, as `BasisRegression.diagnose` reports it.

    Attributes
    ----------
    kind
        "response", "spread", "curvature", "product", "constant", "time", "groups" or "rows".
    message
        The observation and the suggestion.
    formula
        The suggested model, or None if no formula expresses it.
    rows
        The index labels of the influential rows.
    """

    kind: str
    message: str
    formula: str | None = None
    rows: tuple[object, ...] = ()

    def __str__(self) -> str:
        return f"{self.message} Formula: {self.formula}" if self.formula else self.message


class FormulaChange(NamedTuple):
    """Adds the product of the `new` inputs, or replaces the `old` inputs by one. With neither, it adds the constant."""

    new: tuple[Input, ...]
    old: tuple[Input, ...] = ()

    def apply(self, formula: Formula) -> Formula:
        """Return the `formula` with this change."""
        if self.old:
            return formula.with_inputs([self.new[0] if term in self.old else term for term in formula.inputs])
        return formula.with_product(*self.new) if self.new else replace(formula, intercept=True)

    def __str__(self) -> str:
        new = ":".join(map(str, self.new)) or "the constant"
        return f"{new} in place of {' and '.join(map(str, self.old))}" if self.old else f"adding {new}"


class Misspecification(NamedTuple):
    """A finding whose suggestion has not yet been applied to a formula."""

    kind: str  # as in `Finding`
    observation: str
    suggestion: FormulaChange | str  # text if no formula expresses it

    def to_finding(self, formula: Formula) -> Finding:
        """Return the finding, with the suggestion applied to the `formula`."""
        new_formula = str(self.suggestion.apply(formula)) if isinstance(self.suggestion, FormulaChange) else None
        return Finding(self.kind, f"{self.observation} Try {self.suggestion}.", new_formula)


class CandidateTerm(NamedTuple):
    """A term that the model may lack, with the result of its F test."""

    key: object  # the input, pair or column that it concerns; each key gets at most one finding
    p_value: float
    explained_fraction: float  # of the residual variance
    columns: Array | None  # of the design, (n, q); None if they are too many to add
    describe: Callable[[], Misspecification]  # called only if the term is selected
