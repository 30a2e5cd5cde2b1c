"""Tests for missing terms: a curve in one input, a product of two, or the constant.

One missing term mimics others, so `select_missing_terms` uses forward selection: it adds the most significant term to
the design, and tests the rest again.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.analytic.regression.basis import FAMILIES, Part, multiply_functions
from bayestwin.analytic.regression.diagnostics import dependence
from bayestwin.analytic.regression.diagnostics.finding import (
    ALPHA,
    MAX_TESTED_INPUTS,
    MIN_EXPLAINED_FRACTION,
    MIN_RESIDUAL_DOF,
    CandidateTerm,
    Finding,
    FormulaChange,
    Misspecification,
)
from bayestwin.analytic.regression.diagnostics.residuals import Residuals, build_rank_spline
from bayestwin.analytic.regression.formula.expressions import CallNode, Expression, format_label, list_columns
from bayestwin.analytic.regression.formula.formula import Formula, Input

_SPLINE_SIZES = (2, 6, 16)  # the function counts of the splines that test for curvature
_REFERENCE_SPLINE_SIZE = 6  # of the spline that a logarithm is compared with
_MAX_PAIRED_INPUTS = 12  # that are tested in products
_MAX_PAIRED_TERMS = 12  # of each such input
_MIN_DOF_PER_TERM = 4  # for a test to have any power
_AIC_PENALTY = 2  # for each term, in units of σ²
_MAX_MISSING_TERMS = 4


def propose_curves(residuals: Residuals) -> Iterator[CandidateTerm]:
    """Yield more flexible functions of each input, F-tested on the `residuals`."""
    for index, term in enumerate(residuals.formula.inputs[:MAX_TESTED_INPUTS]):
        for columns, replacement in _iter_extensions(residuals, index):
            if _MIN_DOF_PER_TERM * columns.shape[1] <= residuals.dof:
                describe = partial(_describe_curvature, residuals, index, replacement)
                yield CandidateTerm(term.expression, *residuals.test_columns(columns), columns, describe)


def _iter_extensions(residuals: Residuals, index: int) -> Iterator[tuple[Array, Input]]:
    """Yield design columns (n, q) that input `index` may lack, each with the input that would supply them."""
    term = residuals.formula.inputs[index]
    basis = residuals.basis
    values = residuals.x[:, index]
    value_count = len(np.unique(values))
    if term.family == "levels" or value_count <= 2:
        return
    if term.family == "fourier" and term.size is not None:
        u = (values - basis.centre[index]) / basis.half_width[index]
        yield FAMILIES["fourier"](u, term.size + 4).T, term._replace(size=None)
    same_expression = [other for other in residuals.formula.inputs if other.expression == term.expression]
    if any(other.family in {"spline", "gaussian"} and other.size is None for other in same_expression):
        return  # model selection has already compared every size
    size_offset = basis.counts[index] - 1 if term.family in {"spline", "gaussian"} else 0
    for size in sorted({min(size + 2 * size_offset, value_count - 1) for size in _SPLINE_SIZES}):
        yield build_rank_spline(values, size), Input(term.expression, "spline")


def _describe_curvature(residuals: Residuals, index: int, replacement: Input) -> Misspecification:
    """Suggest the `replacement` for input `index`, or its logarithm if that fits as well."""
    inputs = residuals.formula.inputs
    term = inputs[index]
    observation = (
        f"The residuals show curvature in '{format_label(term.expression)}', so the model misses part of its effect."
    )
    if term.family == "fourier" and replacement.family != "fourier":
        return Misspecification("curvature", observation, FormulaChange((replacement,)))
    if term.is_plain_column and _is_logarithm_sufficient(residuals, index):
        replacement = Input(CallNode("log", (term.expression,)))
    if replacement.family == "spline":  # it spans the line and the low powers, which would be redundant beside it
        replacement = Input(_strip_power(term.expression), "spline")
    redundant = [
        other
        for other in inputs
        if other.family == "linear" and _strip_power(other.expression) == replacement.expression
    ]
    return Misspecification(
        "curvature", observation, FormulaChange((replacement,), tuple(dict.fromkeys([term, *redundant])))
    )


def _strip_power(expression: Expression) -> Expression:
    """Return x if the `expression` is x² or x³, and otherwise the expression itself."""
    match expression:
        case CallNode("^", (base, 2.0 | 3.0)):
            return base
    return expression


def _is_logarithm_sufficient(residuals: Residuals, index: int) -> bool:
    """Return whether the logarithm of input `index` fits as well as the input itself and, by AIC, as a spline."""
    values = residuals.x[:, index]
    if values.min() <= 0:
        return False
    x = residuals.x.copy()
    x[:, index] = np.log(values)
    with_spline = residuals.with_columns(build_rank_spline(values, _REFERENCE_SPLINE_SIZE))
    max_squares = with_spline.sum_of_squares * (1 + _AIC_PENALTY * _REFERENCE_SPLINE_SIZE / max(with_spline.dof, 1))
    return replace(residuals, x=x).sum_of_squares <= min(max_squares, residuals.sum_of_squares)


def propose_constant(residuals: Residuals) -> Iterator[CandidateTerm]:
    """Yield the constant, F-tested on the `residuals`, if the model has none."""
    if not residuals.formula.intercept:
        ones = np.ones((len(residuals.y), 1))
        observation = "The residuals' mean is not zero, as the model has no constant."
        describe = partial(Misspecification, "constant", observation, FormulaChange(()))
        yield CandidateTerm((), *residuals.test_columns(ones), ones, describe)


def propose_products(residuals: Residuals) -> Iterator[CandidateTerm]:
    """Yield the product of each pair of linear inputs and categories, F-tested on the `residuals`."""
    formula = residuals.formula
    basis = residuals.basis
    indices = [i for i, term in enumerate(formula.inputs) if not term.is_curve and basis.counts[i] <= _MAX_PAIRED_TERMS]
    functions = {
        i: basis.evaluate_part(Part(i, basis.families[i] == "levels"), residuals.x[:, i])
        for i in indices[:_MAX_PAIRED_INPUTS]
    }
    for i, j in itertools.combinations(functions, 2):
        first = formula.inputs[i]
        second = formula.inputs[j]
        common_columns = set(list_columns(first.expression)).intersection(list_columns(second.expression))
        if (i, j) not in formula.products and not common_columns:
            columns = to_floats(multiply_functions(functions[i], functions[j]).T)
            yield CandidateTerm(
                (i, j), *residuals.test_columns(columns), columns, partial(_describe_product, first, second)
            )


def _describe_product(first: Input, second: Input) -> Misspecification:
    observation = f"The effect of '{format_label(first.expression)}' depends on '{format_label(second.expression)}'."
    return Misspecification("product", observation, FormulaChange((first, second)))


type TermProposer = Callable[[Residuals], Iterator[CandidateTerm]]

_PROPOSERS = (propose_curves, propose_products, dependence.propose_trends, dependence.propose_groups)


def select_missing_terms(
    residuals: Residuals, proposers: Sequence[TermProposer] = _PROPOSERS
) -> tuple[list[CandidateTerm], Residuals]:
    """Find missing terms by forward selection.

    Parameters
    ----------
    residuals
        Those of the current model.
    proposers
        Each yields the candidates of one kind. The constant is always tested, and first, as any curve would mimic it.

    Returns
    -------
    terms, residuals
        The significant terms in the order of their selection, and the residuals with those terms in the design.
    """
    selected = _select_significant(propose_constant(residuals), set())
    residuals = residuals.with_columns(*(term.columns for term in selected if term.columns is not None))
    while len(selected) < _MAX_MISSING_TERMS and residuals.dof >= MIN_RESIDUAL_DOF:
        selected_keys = {term.key for term in selected}
        significant = [term for propose in proposers for term in _select_significant(propose(residuals), selected_keys)]
        if not significant:
            break
        best = min(significant, key=_get_sort_key)
        selected.append(best)
        if best.columns is None:  # these groups cannot join the design, so any related column would be significant too
            proposers = [propose for propose in proposers if propose is not dependence.propose_groups]
        else:
            residuals = residuals.with_columns(best.columns)
    return selected, residuals


def _select_significant(candidates: Iterator[CandidateTerm], selected_keys: set[object]) -> list[CandidateTerm]:
    """Return a list of the best new candidate if it is significant after a Bonferroni correction, or an empty list."""
    best: list[CandidateTerm] = []
    test_count = 0
    for candidate in candidates:
        test_count += 1
        if candidate.key not in selected_keys and candidate.explained_fraction >= MIN_EXPLAINED_FRACTION:
            best = [min([*best, candidate], key=_get_sort_key)]
    return [candidate for candidate in best if candidate.p_value < ALPHA / test_count]


def _get_sort_key(candidate: CandidateTerm) -> tuple[float, float]:
    """Order by p-value. The explained fraction breaks ties, since on a large table several p-values underflow to 0."""
    return candidate.p_value, -candidate.explained_fraction


def accumulate_findings(misspecifications: list[Misspecification], formula: Formula) -> list[Finding]:
    """Return a finding for each of the `misspecifications`, whose formula is `formula` with all changes so far."""
    findings = []
    for misspecification in misspecifications:
        findings.append(misspecification.to_finding(formula))
        if isinstance(misspecification.suggestion, FormulaChange):
            formula = misspecification.suggestion.apply(formula)
    return findings
