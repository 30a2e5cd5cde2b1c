"""`fit.json`: a fit as plain, versioned JSON. It holds the posterior itself, so its predictions never change.

The classes' fields are the file's keys, so they cannot be renamed.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.arrays import factor_user_matrix, to_floats
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma
from bayestwin.analytic.regression.basis import MAX_TERMS, Basis, Part
from bayestwin.analytic.regression.estimator import BasisRegression
from bayestwin.analytic.regression.extent import CellSupport, InputSupport
from bayestwin.analytic.regression.formula.encoding import Encoding
from bayestwin.analytic.regression.formula.expressions import Response, format_term, list_columns
from bayestwin.analytic.regression.formula.parsing import parse, read_expression
from bayestwin.analytic.regression.predictor import Predictor
from bayestwin.analytic.regression.smoothing import Tail
from bayestwin.io.columns import Column
from bayestwin.io.dataset import Dataset
from bayestwin.io.decoding import read_text
from bayestwin.io.errors import add_error_context
from bayestwin.io.migrations import migrate_regression

VERSION = 5
_WEIGHT_SUM_TOLERANCE = 1e-6


class _FiniteModel(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _StoredFit(_FiniteModel):
    format: Literal["bayestwin fit"] = "bayestwin fit"
    version: Annotated[int, Field(ge=1, le=VERSION)]
    columns: list[Column]


class StoredInput(_FiniteModel):
    """One input of a regression, and its basis functions. They take (input − `centre`) / `half_width`."""

    expression: str  # of the columns, as in a formula
    family: Literal["linear", "levels", "polynomial", "gaussian", "spline", "fourier"]
    count: Annotated[int, Field(ge=0, le=MAX_TERMS)]  # of its basis functions, or of its levels
    centre: float
    half_width: PositiveFloat
    levels: list[str] | None = None
    intervals: Annotated[list[tuple[float, float]], Field(min_length=1)] | None = None  # that hold the fitted values

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.family == "levels":
            is_consistent = self.levels is not None and len(set(self.levels)) == self.count > 0
        else:
            is_consistent = self.levels is None and (self.family != "linear" or self.count == 1)
        if not is_consistent:
            raise ValueError("the count does not match the family or the levels")
        read_expression(self.expression)  # raises if it is invalid
        return self


class StoredTail(_FiniteModel):
    """The fields of a `Tail`: the variance that a spline gains where its input is below `low` or above `high`."""

    input: NonNegativeInt
    low: float
    high: float
    multipliers: list[tuple[NonNegativeInt, Literal[0, 1]]]
    variances: list[PositiveFloat]

    def to_tail(self) -> Tail:
        """Return the `Tail` that these fields describe."""
        multipliers = tuple(Part(*part) for part in self.multipliers)
        return Tail(self.input, self.low, self.high, multipliers, to_floats(self.variances))


class StoredCellSupport(_FiniteModel):
    """The fields of a `CellSupport`, except the level counts, which the inputs hold."""

    input: NonNegativeInt
    categories: list[NonNegativeInt]
    intervals: list[list[tuple[float, float]]]

    @classmethod
    def from_support(cls, support: CellSupport) -> Self:
        """Return the stored form of `support`."""
        intervals = [cell_intervals.tolist() for cell_intervals in support.intervals]
        return cls(input=support.input, categories=list(support.categories), intervals=intervals)

    def to_support(self, inputs: list[StoredInput]) -> CellSupport:
        """Return the `CellSupport` that these fields describe, with the level counts of the regression's `inputs`."""
        level_counts = tuple(inputs[index].count for index in self.categories)
        intervals = [to_floats(cell_intervals).reshape(-1, 2) for cell_intervals in self.intervals]
        return CellSupport(self.input, tuple(self.categories), level_counts, intervals)

    def is_consistent_with(self, inputs: list[StoredInput]) -> bool:
        """Return whether it names categories among the `inputs`, and has intervals for each combination of levels."""
        if max([self.input, *self.categories]) >= len(inputs):
            return False
        cell_count = math.prod(len(inputs[index].levels or []) for index in self.categories)
        return 0 < cell_count == len(self.intervals) <= MAX_TERMS


class StoredRegression(_StoredFit):
    """A fitted regression. Its weights are those of the scaled basis, for the response minus `y_centre`."""

    model: Literal["regression"] = "regression"
    formula: str | None = None  # for information only: predictions use the fields below
    response: str
    y_centre: float
    inputs: list[StoredInput]
    products: list[list[tuple[NonNegativeInt, Literal[0, 1]]]]  # (input index, 1 if its baseline has no term)
    intercept: bool
    straight_tails: bool = False  # before version 5, a spline extrapolates its outermost polynomials
    tails: list[StoredTail] = []
    cell_supports: list[StoredCellSupport] = []
    ranges: dict[str, tuple[float, float]] | None = None  # of the fitted rows, by column
    most_leverage: PositiveFloat | None = None  # set if the design is rank-deficient: above it, the prior decides
    mean: list[float]  # (M,), of the weights' posterior
    root: list[list[float]]  # (M, M), upper triangular: the covariance is root @ root.T
    noise_sd: PositiveFloat | None = None  # if the noise is known; else σ² is InverseGamma(shape, scale)
    shape: PositiveFloat | None = None
    scale: PositiveFloat | None = None

    @classmethod
    def from_estimator(cls, model: BasisRegression, data: Dataset) -> Self:
        """Return the stored form of the `model`, which was fitted to `data`."""
        predictor = model.fit_.predictor
        formula = model.formula_
        basis = predictor.basis
        weights = predictor.weights
        intervals = {support.input: support.intervals.tolist() for support in model.fit_.supports}
        inputs = [
            {
                "expression": format_term(term.expression),
                "family": basis.families[index],
                "count": basis.counts[index],
                "centre": basis.centre[index],
                "half_width": basis.half_width[index],
                "levels": model.levels_[index],
                "intervals": intervals.get(index),
            }
            for index, term in enumerate(formula.inputs)
        ]
        fields: dict[str, Any] = {
            "version": VERSION,
            "columns": [column for column in data.columns if column.name in formula.columns],
            "formula": model.formula,
            "response": format_term(formula.response or data.y.name),
            "y_centre": predictor.y_centre,
            "inputs": inputs,
            "products": basis.products,
            "intercept": basis.intercept,
            "straight_tails": basis.straight_tails,
            "tails": [tail._asdict() | {"variances": tail.variances.tolist()} for tail in predictor.tails],
            "cell_supports": list(map(StoredCellSupport.from_support, model.fit_.cell_supports)),
            "ranges": data.compute_ranges(formula.numeric_columns),
            "most_leverage": model.fit_.max_leverage,
            "mean": weights.mean.tolist(),
            "root": weights.covariance_factor.tolist(),
        }
        if isinstance(predictor.posterior, NormalInverseGamma):
            return cls(**fields, shape=predictor.posterior.shape, scale=predictor.posterior.scale)
        return cls(**fields, noise_sd=predictor.noise_sd)

    @model_validator(mode="before")
    @classmethod
    def _migrate_fields(cls, fields: object) -> object:
        if isinstance(fields, dict) and fields.get("version") in (1, 2, 3) and "inputs" not in fields:
            return migrate_regression(fields)
        return fields

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        """Raise `ValueError` if the formula or an expression does not parse, or if the fields contradict each other."""
        if self.formula is not None:
            parse(self.formula)
        read_expression(self.response)
        self._validate_columns()
        if not all(map(self._is_consistent_product, self.products)):
            raise ValueError("the products do not match the inputs")
        if not all(map(self._is_consistent_tail, self.tails)):
            raise ValueError("the tails do not match the products")
        if not all(support.is_consistent_with(self.inputs) for support in self.cell_supports):
            raise ValueError("cell_supports do not match the inputs")
        if {len(self.mean), len(self.root), *map(len, self.root)} != {self.to_basis().term_count}:
            raise ValueError("the posterior does not match the basis")
        if not (self.noise_sd or (self.shape and self.scale)):
            raise ValueError("the noise needs either noise_sd, or both shape and scale")
        return self

    def _validate_columns(self) -> None:
        """Raise `ValueError` unless `columns` has every column of the inputs and the ranges, with a suitable type."""
        text_names = {column.name for column in self.columns if column.kind == "text"}
        numeric_names = set(self.ranges or {})
        for term in self.inputs:
            expression = read_expression(term.expression)
            is_text_category = term.levels and expression in text_names
            if not is_text_category:
                numeric_names.update(list_columns(expression))
        if not numeric_names <= {column.name for column in self.columns}:
            raise ValueError("the inputs do not match the columns")
        if numeric_names & text_names:
            raise ValueError("a column of text is used as a number")

    def _is_consistent_product(self, product: Sequence[tuple[int, int]]) -> bool:
        """Return whether the `product` has factors, each is an input, and only categories omit a baseline."""
        for index, omits_baseline in product:
            if index >= len(self.inputs) or (omits_baseline and not self.inputs[index].levels):
                return False
        return len(product) > 0

    def _is_consistent_tail(self, tail: StoredTail) -> bool:
        """Return whether the `tail` belongs to one of the products, with a variance for each multiplying function."""
        tail_inputs = sorted([tail.input, *(index for index, _ in tail.multipliers)])
        if tail_inputs not in ([index for index, _ in product] for product in self.products):
            return False
        function_counts = [self.inputs[index].count - omits_baseline for index, omits_baseline in tail.multipliers]
        return len(tail.variances) == math.prod(function_counts)

    def get_supports(self) -> list[InputSupport]:
        """Return the intervals that hold each numeric input's fitted values. A fit before version 5 has none."""
        return [
            InputSupport(index, to_floats(term.intervals)) for index, term in enumerate(self.inputs) if term.intervals
        ]

    def to_encoding(self) -> Encoding:
        """Return the `Encoding` that computes the inputs from a frame's columns."""
        expressions = tuple(read_expression(term.expression) for term in self.inputs)
        levels = tuple(tuple(term.levels) if term.levels else None for term in self.inputs)
        return Encoding(expressions, levels)

    def to_basis(self) -> Basis:
        """Return the `Basis` that computes the design matrix from the inputs."""
        families = tuple(term.family for term in self.inputs)
        counts = tuple(term.count for term in self.inputs)
        centre = to_floats([term.centre for term in self.inputs])
        half_width = to_floats([term.half_width for term in self.inputs])
        products = tuple(tuple(Part(*part) for part in product) for product in self.products)
        return Basis(families, counts, centre, half_width, products, self.intercept, self.straight_tails)

    def to_predictor(self) -> Predictor:
        """Return the `Predictor` that computes the posterior predictive distribution from the inputs."""
        weights = Normal(to_floats(self.mean), to_floats(self.root))
        response = Response(read_expression(self.response))
        tails = tuple(tail.to_tail() for tail in self.tails)
        if self.noise_sd or self.shape is None or self.scale is None:
            return Predictor(self.to_basis(), self.y_centre, weights, self.noise_sd, response, tails)
        posterior = NormalInverseGamma(weights, self.shape, self.scale)
        return Predictor(self.to_basis(), self.y_centre, posterior, None, response, tails)


class StoredMixture(_StoredFit):
    """A fitted Gaussian mixture of K components in D columns."""

    model: Literal["mixture"] = "mixture"
    covariance_type: CovarianceType
    weights: Annotated[list[PositiveFloat], Field(min_length=1)]  # (K,)
    means: list[list[float]]  # (K, D)
    covariances: list[list[list[float]]]  # (K, D, D)
    noise_box: list[PositiveFloat] | None = None  # (D,): the widths of a uniform component with the remaining weight
    names: list[str] | None = None  # (K,), of the clusters; None if they are numbered

    @classmethod
    def from_mixture(
        cls, mixture: Mixture, columns: list[Column], covariance_type: CovarianceType, names: list[str] | None = None
    ) -> Self:
        """Return the stored form of a `mixture` of this `covariance_type`, with its `columns` and cluster `names`."""
        return cls(
            version=VERSION,
            columns=columns,
            covariance_type=covariance_type,
            weights=mixture.weights.tolist(),
            means=mixture.means.tolist(),
            covariances=mixture.covariances.tolist(),
            noise_box=None if mixture.box is None else mixture.box.tolist(),
            names=names,
        )

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        """Raise `ValueError` if the shapes differ, or if the weights or the covariances are invalid."""
        component_count = len(self.weights)
        column_count = len(self.columns)
        shape = (component_count, column_count)
        has_valid_shapes = np.shape(self.means) == shape and np.shape(self.covariances) == (*shape, column_count)
        excess_weight = sum(self.weights) - 1
        if self.noise_box is None:  # without a noise component, a sum below 1 is invalid too
            excess_weight = abs(excess_weight)
        if column_count == 0 or not has_valid_shapes or excess_weight > _WEIGHT_SUM_TOLERANCE:
            raise ValueError("the weights, means and covariances do not match the columns or each other")
        if self.noise_box is not None and len(self.noise_box) != column_count:
            raise ValueError("noise_box must have one width for each column")
        if self.names is not None and not len(self.names) == len(set(self.names)) == component_count:
            raise ValueError("names must have one distinct name for each cluster")
        self.to_mixture()  # raises unless the covariances are positive definite
        return self

    def to_mixture(self) -> Mixture:
        """Return the `Mixture` that these fields describe."""
        cholesky_factors = factor_user_matrix(to_floats(self.covariances), "covariances")
        noise_box = None if self.noise_box is None else to_floats(self.noise_box)
        return Mixture(to_floats(self.weights), to_floats(self.means), cholesky_factors, noise_box)


def read_fit(path: Path) -> StoredRegression | StoredMixture:
    """Read and validate a stored fit of any format version up to `VERSION`.

    Parameters
    ----------
    path
        A fit.json, or the directory that holds one.

    Returns
    -------
    StoredRegression or StoredMixture
        The fit, in the current fields. An invalid file raises `InputError`.
    """
    if path.is_dir():
        path = path / "fit.json"
    adapter: TypeAdapter[StoredRegression | StoredMixture]
    adapter = TypeAdapter(Annotated[StoredRegression | StoredMixture, Field(discriminator="model")])
    with add_error_context(path):
        try:
            return adapter.validate_json(read_text(path))
        except ValidationError as error:
            first_error = error.errors()[0]
            if first_error["loc"][-1:] == ("version",) and first_error["type"] == "less_than_equal":
                problem = f"this fit has format version {first_error['input']}, which needs a newer bayestwin"
            else:
                location = ".".join(map(str, first_error["loc"][1:]))  # the first entry is the model's tag
                problem = ": ".join(filter(None, ["this is not a valid fit.json", location, first_error["msg"]]))
            raise ValueError(problem) from error
