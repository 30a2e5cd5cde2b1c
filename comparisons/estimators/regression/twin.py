"""A fitted regression's PyMC twin, built from the user's rows, weights and settings.

The twin shares the parsed formula and the levels' names with the estimator. It evaluates the formula, builds the
basis and counts the distinct rows with its own code.
"""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayestwin.analytic import BasisRegression, GaussianPrior
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma, RegressionDistribution
from bayestwin.analytic.regression.formula.expressions import CallNode, Expression, list_columns
from bayestwin.analytic.regression.formula.formula import Formula
from bayestwin.comparisons.estimators.regression.default_prior import DefaultPrior, TwinSummary, derive_default_prior
from bayestwin.comparisons.estimators.rows import RowBlock, UserRows, to_floats
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.models.variants import bases

if TYPE_CHECKING:
    import pymc as pm

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
    "negative": operator.neg,
    "log": np.log,
    "sqrt": np.sqrt,
    "exp": np.exp,
}

_MAX_DISTINCT_ROWS = 1000  # with more, duplicate rows are not discounted

_BLOCK_CELLS = 2**18  # of the design at a time, which a processor's cache can hold
_MAX_DISTINCT_VALUES = 2001  # of an input in a block: more than a model may have terms
_PRIOR_PERTURBATION = 1e-15  # relative: a few machine epsilons
_MIN_ROWS_PER_TERM = 20  # in a block, so that merging the blocks costs little

type TwinPrior = RegressionDistribution | DefaultPrior | str
"""A prior on the weights of the twin's basis, or the name "flat" or "reference"."""


@dataclass(frozen=True)
class TwinFormula:
    """The twin's own evaluation of a parsed formula.

    A "table" here is a float array (N, C) of the `columns`. A purely categorical column holds its level's index.
    """

    formula: Formula
    levels: tuple[tuple[str, ...] | None, ...]  # by input

    @classmethod
    def from_estimator(cls, fitted: BasisRegression) -> TwinFormula | None:
        """Return the formula of `fitted`, or None if the estimator reads its columns by position."""
        return cls(fitted.formula_, fitted.levels_) if fitted.encoder_ else None

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns on both sides of the formula."""
        return list(dict.fromkeys(self.formula.columns + self.formula.response_columns))

    @cached_property
    def categories(self) -> dict[str, tuple[str, ...]]:
        """The levels of each column that is never used as a number."""
        numeric_columns = {*self.formula.response_columns, *self.formula.numeric_columns}
        return {
            term.expression: levels
            for term, levels in zip(self.formula.inputs, self.levels, strict=True)
            if levels and isinstance(term.expression, str) and term.expression not in numeric_columns
        }

    @property
    def is_response_transformed(self) -> bool:
        """Whether the left side is more than a column."""
        return isinstance(self.formula.response, CallNode)

    def read_partition(self, X: Any, y: Any) -> tuple[Array, Any]:
        """Return the table of one partition `X` of the user's data, and its `y` on the scale that is fitted."""
        frame = _to_pandas(X)
        table = np.empty((len(frame), len(self.columns)), order="F")
        for column, name in zip(table.T, self.columns, strict=True):
            cells = frame[name] if name in frame else y
            if name in self.categories:
                column[:] = _get_level_indices(cells, self.categories[name])
            else:
                column[:] = to_floats(cells).ravel()
        if self.formula.response is not None:
            y = self._evaluate(self.formula.response, table)
        return table, y

    def to_frame(self, table: Array) -> pd.DataFrame:
        """Return `table` as the data frame that the estimator takes."""
        frame = pd.DataFrame(table, columns=self.columns)
        for name, levels in self.categories.items():
            frame[name] = pd.Categorical.from_codes(frame[name].astype(int), levels)
        return frame

    def evaluate_inputs(self, table: Array) -> Array:
        """Return the formula's inputs (N, D) for the rows of `table`. A category's value is its level's index."""
        x = np.empty((len(table), len(self.levels)), order="F")
        for column, term, levels in zip(x.T, self.formula.inputs, self.levels, strict=True):
            column[:] = self._evaluate(term.expression, table)
            if levels and term.expression in self.categories:
                indices = _get_level_indices(self.categories[str(term.expression)], levels)
                column[:] = np.append(indices, -1)[column.astype(int)]
            elif levels:
                column[:] = _get_level_indices(column, levels)
        return x

    @np.errstate(all="ignore")
    def invert_response(self, values: Array) -> Array:
        """Return `values` in the user's units, by inverting the left side's operations from the outside in.

        It stops at an operation in which more than one argument has columns.
        """
        node = self.formula.response
        while isinstance(node, CallNode):
            variables = [argument for argument in node.arguments if list_columns(argument)]
            if len(variables) != 1:
                break
            constants = [self._evaluate(argument, values) for argument in node.arguments if not list_columns(argument)]
            values = _invert_operation(node.operation, node.arguments[0] == variables[0], values, *constants)
            node = variables[0]
        return values

    @np.errstate(all="ignore")
    def _evaluate(self, expression: Expression, table: Array) -> Any:
        """Return the value of `expression` for the rows of `table`: an array (N,), or a scalar if it is constant."""
        if isinstance(expression, CallNode):
            arguments = [self._evaluate(argument, table) for argument in expression.arguments]
            return _OPERATIONS[expression.operation](*arguments)
        return table[:, self.columns.index(expression)] if isinstance(expression, str) else np.float64(expression)


def _invert_operation(operation: str, comes_first: bool, z: Array, c: Any = None) -> Any:
    """Return the v for which `operation` of v and any constant `c` is `z`. `comes_first` says that v is its first
    operand.

    If `z` is outside the operation's range, v is at the boundary of its domain.
    """
    clipped = np.where(z > 0, z, 0.0)
    match operation, comes_first:
        case "log", _:
            return np.e**z
        case "sqrt", _:
            return clipped * clipped
        case "exp", _:
            return np.log(clipped)
        case "^", _:
            return np.exp(np.log(clipped) / c) if comes_first else np.log2(clipped) / np.log2(c)
        case "/", _:
            return c * z if comes_first else np.where(c * z > 0, c / z, np.inf)
        case "*", _:
            return z / c
        case "-", _:
            return c + z if comes_first else c - z
    return -z if c is None else z - c


def _to_pandas(X: Any) -> pd.DataFrame:
    wrapped = nw.from_native(X, eager_only=True, pass_through=True)
    frame = pd.DataFrame(wrapped.to_pandas() if isinstance(wrapped, nw.DataFrame) else X)
    return frame.rename(columns="x{}".format if isinstance(frame.columns, pd.RangeIndex) else str)


def _get_level_indices(cells: Any, levels: tuple[str, ...]) -> NDArray[np.intp]:
    """Return the index in `levels` of each of `cells`, or −1. They are matched as text, or else as dates or numbers."""
    by_name = {level: index for index, level in enumerate(levels)}
    by_value = {float(level): index for level, index in by_name.items() if re.fullmatch(r"-?[0-9]+\.?[0-9]*", level)}
    by_value |= {float(value): by_name[str(value)] for value in (False, True) if str(value) in by_name}

    def find_index(cell: Any) -> int:
        without_time = cell.date() if isinstance(cell, pd.Timestamp) else cell
        return by_name.get(str(cell), by_name.get(str(without_time), by_value.get(cell, -1)))

    codes, distinct_cells = pd.factorize(pd.Series(cells))
    return np.asarray(np.array([*map(find_index, distinct_cells), -1])[codes])


def _sum_weights_by_row(block: RowBlock) -> pd.Series | None:
    """Return the total weight of each distinct row [x, y] of `block`, or None if there are too many."""
    columns = [*block.x.T, block.y]
    if any(len(pd.unique(column[: 2 * _MAX_DISTINCT_ROWS])) > _MAX_DISTINCT_ROWS for column in columns):
        return None
    totals = pd.Series(block.weights).groupby(columns).sum()
    return totals if len(totals) <= _MAX_DISTINCT_ROWS else None


def _count_distinct_rows(block_weights: Sequence[pd.Series], total_weight: float) -> tuple[float, float]:
    """Return the number of distinct rows, and their weight if an x that has only one y counts at most once.

    `block_weights` has `_sum_weights_by_row` of each block. With too many distinct rows, their number is infinite.
    """
    if any(weights is None for weights in block_weights):
        return np.inf, total_weight
    levels = list(range(block_weights[0].index.nlevels))
    rows = pd.concat(block_weights).groupby(level=levels).sum()
    if len(rows) > _MAX_DISTINCT_ROWS:
        return np.inf, total_weight
    keys = rows.index.to_frame(index=False)
    has_single_y = ~keys.iloc[:, :-1].assign(constant=0).duplicated(keep=False).to_numpy()  # a model may have no input
    return len(rows), total_weight - float((rows[has_single_y] - 1).clip(lower=0).sum())


@dataclass(frozen=True)
class TwinBasis:
    """The twin's own basis functions.

    From the fit it takes how many functions each input has, where they are centred, and which are multiplied.
    """

    inputs: list[bases.TwinInput]
    products: Sequence[Sequence[tuple[int, int]]]  # each one's inputs, with the first function that it takes of each
    intercept: bool
    y_centre: float
    custom: Callable[[Array], Array] | None  # the user's own function of x
    formula: TwinFormula | None

    @classmethod
    def from_estimator(cls, fitted: BasisRegression) -> TwinBasis:
        """Return the twin's version of the basis of `fitted`."""
        basis = fitted.fit_.basis
        intercept = bool(fitted.fit_intercept and fitted.formula_.intercept)
        families = [family.replace("linear", "polynomial") for family in basis.families]
        is_linear = [family == "linear" for family in basis.families]
        fields = zip(families, basis.counts, basis.centre, basis.half_width, is_linear, strict=True)
        inputs = list(map(bases.TwinInput._make, fields))
        y_centre = fitted.fit_.y_centre if intercept else 0.0
        formula = TwinFormula.from_estimator(fitted)
        return cls(inputs, basis.products, intercept, y_centre, fitted.custom_basis_, formula)

    @cached_property
    def terms(self) -> list[bases.Term]:
        """The K terms, in the order of the design's columns."""
        return bases.create_terms(self.inputs, self.products, self.intercept)

    def compute_features(self, x: Array) -> Array:
        """Return the inputs (N, D) of the basis functions, from the table's own columns `x`."""
        if self.formula:
            return self.formula.evaluate_inputs(x)
        return self.custom(x) if self.custom else x

    def build_design(self, x: Array) -> Array:
        """Return the design matrix (N, K) for the table's own columns `x`."""
        return self.build_feature_design(self.compute_features(x))

    def build_feature_design(self, features: Array) -> Array:
        """Return the design matrix (N, K) for the `features` (N, D)."""
        return bases.build_design_matrix(features, self.inputs, self.terms)

    def invert_response(self, values: Array) -> Array:
        """Return `values` of the response, which are on the scale that was fitted, in the user's units."""
        return self.formula.invert_response(values) if self.formula else values

    @cached_property
    def to_raw(self) -> Array:
        """The matrix T (K, K) for which Tw + `shift` are the coefficients in the user's units."""
        return bases.to_raw(self.inputs, self.terms)

    @property
    def shift(self) -> Array:
        """The offset (K,) that restores the centre of y to the constant."""
        return np.append(self.y_centre, np.zeros(len(self.to_raw) - 1))

    def to_coefficients(self, weights: Array) -> Array:
        """Return `weights` (..., K) as coefficients in the user's units."""
        return np.asarray(weights @ self.to_raw.T + self.shift)


@dataclass(frozen=True)
class _BlockSummary:
    """What the twin keeps of one block of rows."""

    rows: Array  # at most K + 1 of [Φ y], with the likelihood of the block
    row_count: int
    total_weight: float
    ranges: Array  # (2, D)
    distinct_values: list[Array]  # by input
    weights_by_row: pd.Series | None


@dataclass(frozen=True)
class RegressionTwin:
    """A regression's rows, reduced to sufficient statistics, and its prior. `model` is their PyMC model."""

    basis: TwinBasis
    data: UserRows
    rows: Array  # at most K + 1 of [Φ y], with the likelihood of all
    n_rows: int
    total_weight: float
    distinct_row_count: float  # infinite if they are too many to count
    ranges: Array  # each input's minimum and maximum, (2, D)
    distinct_value_counts: Array  # a lower bound for each input, or 0 if it is linear and was not counted, (D,)
    prior: TwinPrior
    noise_sd: float | None  # if it is known

    @classmethod
    def from_estimator(cls, fitted: BasisRegression, X: Any, y: Any, weights: Any) -> RegressionTwin:
        """Return the twin of `fitted`, in one pass over the `X`, `y` and `weights` that it was fitted to."""
        from bayestwin.models.variants.regression import compress_rows

        basis = TwinBasis.from_estimator(fitted)
        data = build_user_rows(fitted, X, y, weights)
        has_curves = any(term.is_curve for term in fitted.formula_.inputs)
        has_curves = has_curves or (fitted.basis != "linear" and not basis.custom)
        is_counted = [has_curves or twin_input.family == "levels" for twin_input in basis.inputs]

        def summarize_block(block: RowBlock) -> _BlockSummary:
            block = block._replace(x=basis.compute_features(block.x))
            rows = np.column_stack([basis.build_feature_design(block.x), block.y - basis.y_centre])
            distinct_values = [
                pd.unique(column)[:_MAX_DISTINCT_VALUES] if counted else np.empty(0)
                for column, counted in zip(block.x.T, is_counted, strict=True)
            ]
            return _BlockSummary(
                rows=compress_rows(np.sqrt(block.weights)[:, None] * rows),
                row_count=len(rows),
                total_weight=block.weights.sum(),
                ranges=np.array([block.x.min(axis=0), block.x.max(axis=0)]),
                distinct_values=distinct_values,
                weights_by_row=_sum_weights_by_row(block),
            )

        blocks = data.map_blocks(summarize_block, choose_block_size(len(fitted.terms_)))
        rows = compress_rows(np.vstack([block.rows for block in blocks]))
        row_count = sum(block.row_count for block in blocks)
        total_weight = float(sum(block.total_weight for block in blocks))
        extremes = np.vstack([block.ranges for block in blocks])
        ranges = np.array([extremes.min(axis=0), extremes.max(axis=0)])
        values_by_input = zip(*(block.distinct_values for block in blocks), strict=True)
        value_counts = np.array([len(np.unique(np.concatenate(values))) for values in values_by_input])
        distinct_count, counted_weight = _count_distinct_rows([block.weights_by_row for block in blocks], total_weight)

        noise_sd = fitted.prior.noise_sd if isinstance(fitted.prior, GaussianPrior) else None
        prior: TwinPrior
        if fitted.prior == "auto":
            summary = TwinSummary(
                rows, total_weight, counted_weight, min(distinct_count, row_count), ranges, basis.inputs, basis.products
            )
            prior = derive_default_prior(summary, basis.intercept, fitted.fit_.auto_prior.strengths)
        else:
            prior = _transform_prior(fitted, basis)
        return cls(basis, data, rows, row_count, total_weight, distinct_count, ranges, value_counts, prior, noise_sd)

    @cached_property
    def model(self) -> pm.Model:
        """The PyMC model, which has the likelihood of all rows."""
        from bayestwin.models.variants.regression import add_zero_residual_rows

        model = build_twin_model(self.prior, self.noise_sd, self.rows[:, :-1], self.rows[:, -1])
        add_zero_residual_rows(model, self.total_weight - len(self.rows), self.noise_sd)
        return model

    def perturb_prior(self, rng: np.random.Generator) -> RegressionTwin:
        """Return a copy in which `rng` has changed the last digits of the prior, which must be proper."""

        def perturb(array: Array) -> Array:
            return array * (1 + _PRIOR_PERTURBATION * rng.normal(size=array.shape))

        prior = self.prior
        assert isinstance(prior, Normal | NormalInverseGamma)
        weights = prior if isinstance(prior, Normal) else prior.weights
        weights = Normal(perturb(weights.mean), perturb(weights.covariance_factor))
        return replace(self, prior=weights if isinstance(prior, Normal) else replace(prior, weights=weights))


def build_user_rows(fitted: BasisRegression, X: Any, y: Any, weights: Any) -> UserRows:
    """Return `X`, `y` and `weights` as the twin reads them, through any formula of `fitted`."""
    formula = TwinFormula.from_estimator(fitted)
    return UserRows(X, y, weights, formula.read_partition if formula else None)


def choose_block_size(term_count: int) -> int:
    """Return the number of rows to process at a time, for a design with `term_count` columns."""
    return max(_BLOCK_CELLS // term_count, _MIN_ROWS_PER_TERM * term_count)


def build_twin_model(prior: TwinPrior, noise_sd: float | None, design: Array, y: Array) -> pm.Model:
    """Return the PyMC model of `y` (N,) on `design` (N, K) under `prior`. `noise_sd` is σ, if it is known."""
    from bayestwin.models import unknown_noise
    from bayestwin.models.variants.regression import (
        build_known_noise_model,
        build_penalized_model,
        build_unknown_noise_model,
    )

    if isinstance(prior, DefaultPrior):
        return build_penalized_model(design, y, prior.penalty_rows, prior.noise_power, prior.noise_squares)
    if isinstance(prior, str):
        return unknown_noise.improper_model(design, y, noise_power=int(prior == "reference"))
    if isinstance(prior, Normal):
        return build_known_noise_model(design, y, prior.mean, prior.covariance_factor, noise_sd or 0)
    return build_unknown_noise_model(design, y, prior.mean, prior.weights.covariance_factor, prior.shape, prior.scale)


def _transform_prior(fitted: BasisRegression, basis: TwinBasis) -> RegressionDistribution | str:
    """Return the prior on the weights w under which the coefficients Tw + s have the prior stated for `fitted`."""
    stated = fitted.prior
    if isinstance(stated, str):
        return stated
    covariance = np.asarray(stated.covariance, dtype=float)
    if covariance.ndim < 2:
        covariance = np.diag(np.broadcast_to(covariance, len(basis.shift)))
    # The factor is upper triangular, as T is, which avoids cancellation in their product.
    factor = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    from_raw = bases.from_raw(basis.inputs, basis.terms)
    weights = Normal(from_raw @ (np.asarray(stated.mean) - basis.shift), from_raw @ factor)
    return weights if isinstance(stated, GaussianPrior) else NormalInverseGamma(weights, stated.shape, stated.scale)
