"""Encoding a user's table as rows of inputs: by column name through a formula, or through a custom basis."""

import difflib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import has_fit_parameter

from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.analytic.numerics.blocks import Partitions, Rows
from bayestwin.analytic.regression.formula import encoding
from bayestwin.analytic.regression.formula.encoding import BOOLEAN_LEVELS, Encoding
from bayestwin.analytic.regression.formula.expressions import Response, format_label
from bayestwin.analytic.regression.formula.formula import Formula, FormulaError, Input
from bayestwin.analytic.regression.formula.parsing import parse
from bayestwin.analytic.validation import tables
from bayestwin.analytic.validation.tables import Frame

if TYPE_CHECKING:
    from pandas import Series


_RESPONSE_TOLERANCE = 1e-6  # the relative difference allowed between y and its column of X, as after a cast to float32
_MAX_LISTED_NAMES = 12  # in a message


def parse_formula(text: str, columns: list[str], has_y: bool) -> Formula:
    """Parse the formula `text` for a table with these `columns`. If `has_y`, one name on the left side may be new."""
    formula = _parse_cached(text, tuple(columns))
    unknown = [name for name in formula.response_columns if name not in columns]
    if has_y:
        unknown = unknown[1:]
    unknown += [name for name in formula.columns if name not in columns]
    if unknown:
        raise _build_missing_column_error(unknown[0], columns)
    if formula.response is None and not has_y:
        raise FormulaError("the formula has no left side, so fit needs y")
    return formula


@functools.lru_cache(maxsize=32)
def _parse_cached(text: str, columns: tuple[str, ...]) -> Formula:
    def expand_dot(response_columns: list[str], named_columns: list[str]) -> list[str]:
        unknown = [name for name in named_columns if name not in {*columns, *response_columns}]
        if unknown:  # a misspelling in ". - name" would otherwise remove nothing
            raise _build_missing_column_error(unknown[0], list(columns))
        return [name for name in columns if name not in response_columns]

    return parse(text, expand_dot=expand_dot)


def _build_missing_column_error(name: str, columns: list[str]) -> ValueError:
    by_casefold = {column.casefold(): column for column in columns}
    matches = difflib.get_close_matches(name.casefold(), by_casefold, n=1)
    hint = f"did you mean '{by_casefold[matches[0]]}'?" if matches else f"it has {_format_names(columns)}"
    return ValueError(f"X has no column '{name}'; {hint}")


def _format_names(names: Sequence[str]) -> str:
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    return f"{text}, …" if len(names) > _MAX_LISTED_NAMES else text


def _is_boolean(column: Series) -> bool:
    """Return whether a pandas column of objects holds only True and False."""
    import pandas as pd

    return bool(pd.api.types.infer_dtype(column) == "boolean")


@dataclass(frozen=True)
class FormulaEncoder:
    """Encodes a table's named columns for a formula, with the levels that its categories have had so far."""

    formula: Formula
    encoding: Encoding
    y_name: str | None  # the response column that a separate y argument stands for
    text_columns: frozenset[str]  # the columns that are categories only because they hold text

    @classmethod
    def from_formula(cls, formula: Formula, X: Any) -> FormulaEncoder:
        """Return the encoder of a `formula` for the table X. Only the levels of boolean columns are known yet.

        Text and booleans are categories, with or without C().
        """
        header = tables.get_header(X)
        y_name = min(formula.response_columns, key=lambda name: name in header, default=None)
        tables.require_columns(header, formula.columns)
        linear_expressions = {term.expression for term in formula.inputs if term.family == "linear"}
        dtypes = list(zip(header.columns.tolist(), header.dtypes.tolist(), strict=True))
        object_columns = [name for name, dtype in dtypes if name in linear_expressions and dtype.kind not in "fiubMm"]
        if object_columns:  # only their values show whether they are text or booleans
            header = (
                tables.read_frames(X, None, None, object_columns).find_first(lambda part: len(part.columns) > 0).columns
            )
        text_columns = {name for name in object_columns if tables.is_text(header[name])}
        boolean_columns = {name for name, dtype in dtypes if dtype.kind == "b"}
        boolean_columns |= {name for name in object_columns if _is_boolean(header[name])}
        if text_columns or boolean_columns:
            categories = {Input(name): Input(name, "levels") for name in text_columns | boolean_columns}
            formula = formula.with_inputs([categories.get(term, term) for term in formula.inputs])
        known_levels = [BOOLEAN_LEVELS if term.expression in boolean_columns else () for term in formula.inputs]
        levels = tuple(
            known if term.family == "levels" else None for term, known in zip(formula.inputs, known_levels, strict=True)
        )
        expressions = tuple(term.expression for term in formula.inputs)
        return cls(formula, Encoding(expressions, levels), y_name, frozenset(text_columns))

    @functools.cached_property
    def response(self) -> Response:
        """The formula's left side, or the identity if it has none."""
        return Response() if self.formula.response is None else Response(self.formula.response)

    def with_new_levels(self, X: Any, y: Any, weights: Any) -> FormulaEncoder:
        """Return this encoder with the levels in X added, except those that occur only in rows of zero `weights`."""
        categories = {i: term for i, term in enumerate(self.formula.inputs) if term.family == "levels"}
        if not categories:
            return self

        def find_partition_levels(partition: Frame) -> list[set[str]]:
            return [encoding.find_levels(term.expression, partition.columns) for term in categories.values()]

        table = tables.read_frames(X, y, weights, self.formula.columns)
        dtypes = tables.get_header(X).dtypes
        observed = table.reduce(
            find_partition_levels, lambda left, right: list(map(operator.or_, left, right, strict=True))
        )
        levels = list(self.encoding.levels)
        for (i, term), names in zip(categories.items(), observed, strict=True):
            declared = getattr(dtypes[term.expression], "categories", []) if isinstance(term.expression, str) else []
            levels[i] = encoding.sort_levels(names.union(levels[i] or ()), declared, term.baseline)
        return replace(self, encoding=replace(self.encoding, levels=tuple(levels)))

    def require_contrasts(self, row_count: int) -> None:
        """Raise if a category lacks its baseline or a second level, or is an identifier of the `row_count` rows."""
        for term, levels in zip(self.formula.inputs, self.encoding.levels, strict=True):
            if levels is None:
                continue
            name = format_label(term.expression)
            if len(levels) < 2:
                raise ValueError(f"column '{name}' needs at least two different values")
            if term.expression in self.text_columns and encoding.is_mostly_distinct(len(levels), row_count):
                raise ValueError(
                    f"column '{name}' is text that differs in most rows, such as '{levels[0][:30]}'. "
                    "Convert it if it holds dates or numbers, or put C() around it"
                )
            if term.baseline not in {None, levels[0]}:
                raise ValueError(
                    f"'{name}' has no level '{term.baseline}' for a baseline; it has {_format_names(levels)}"
                )

    def read_rows(self, X: Any, y: Any, weights: Any) -> Partitions[Rows]:
        """Return the encoded inputs of X, with y on the fitted scale and the row `weights`, by partition."""
        if y is None and self.y_name is None:
            raise FormulaError("the formula has no left side, so y must be given")
        X = tables.prepare_table(X)
        is_y_separate = y is not None and self.y_name is not None and self.y_name not in tables.get_header(X)
        response_columns = [
            name for name in self.formula.response_columns if not (is_y_separate and name == self.y_name)
        ]
        columns = list(dict.fromkeys(self.formula.columns + response_columns))
        return tables.read_frames(X, y, weights, columns).map(self._encode_partition)

    def map_rows(self, X: Any, function: Callable[[Array], Any]) -> Any:
        """Return the `function` of the encoded inputs (N, D) of X; on Dask, lazily for each partition."""
        return tables.map_frames(X, self.formula.columns, lambda frame: function(self.encoding.encode_strictly(frame)))

    def _encode_partition(self, partition: Frame) -> Rows:
        frame = partition.columns
        name = self.y_name
        y = partition.y
        if y is not None and name is not None and name in frame:
            if not np.allclose(tables.to_numbers(frame[name]), y, rtol=_RESPONSE_TOLERANCE, atol=0, equal_nan=True):
                raise ValueError(
                    f"y differs from X's column '{name}'. The formula applies any transformation, so leave y out"
                )
        elif y is not None and name is not None:
            frame = frame.assign(**{name: y})
        if name is not None:
            y = encoding.evaluate_response(self.response, frame)
        elif y is not None and not np.isfinite(y).all():
            raise ValueError(f"row {frame.index[np.isfinite(y).argmin()]}: y is NaN or infinite")
        return Rows(self.encoding.encode_strictly(frame), y, partition.weights)


@dataclass(frozen=True)
class CustomBasis:
    """A user's function or scikit-learn transformer. Its features enter the model as linear inputs."""

    transform: Callable[[Array], Any]
    names: list[str]
    has_constant: bool = False  # whether its first feature is a column of ones, which the intercept replaces

    @classmethod
    def from_table(
        cls,
        basis: Callable[[Array], object] | BaseEstimator,
        table: Partitions[Rows],
        input_names: list[str],
        intercept: bool,
    ) -> CustomBasis:
        """Wrap a function, or clone a transformer and fit it.

        Parameters
        ----------
        basis
            The user's function or transformer.
        table
            The rows. On Dask, a transformer is fitted to the first partition that has any.
        input_names
            The columns' names, from which a transformer names its features.
        intercept
            Whether the model has a constant, which then replaces a first feature of ones.

        Returns
        -------
        CustomBasis
        """
        rows = table.find_first(lambda part: len(part.x) > 0)
        transformer: BaseEstimator | None = None
        if hasattr(basis, "transform"):  # it gets copies, since some transformers modify their input
            is_weighted = rows.weights is not None and has_fit_parameter(basis, "sample_weight")
            weights = {"sample_weight": np.copy(to_floats(rows.weights))} if is_weighted else {}
            transformer = clone(basis).fit(rows.x.copy(), np.copy(to_floats(rows.y)), **weights)
        transform = basis if transformer is None else transformer.transform
        features = cls(transform, [])(rows.x)
        names = [f"φ{k}" for k in range(features.shape[1])]
        if transformer is not None and hasattr(transformer, "get_feature_names_out"):
            names = [str(name) for name in transformer.get_feature_names_out(input_names)]
        has_constant = bool(intercept and len(names) > 1 and np.all(features[:, 0] == 1))
        return cls(transform, names[has_constant:], has_constant)

    def transform_table(self, table: Partitions[Rows]) -> Partitions[Rows]:
        """Return the `table` with each partition's inputs replaced by their features."""
        return table.map(lambda rows: rows._replace(x=self(rows.x)))

    def __call__(self, x: Array) -> Array:
        """Return the features (N, M) of x (N, D)."""
        if not len(x):
            return np.empty((0, len(self.names)))
        features = self.transform(x.copy())
        features = to_floats(features.toarray() if sparse.issparse(features) else features)
        if features.ndim not in {1, 2} or len(features) != len(x) or not np.isfinite(features).all():
            raise ValueError(
                f"the basis must return finite features of shape ({len(x)}, M); got shape {features.shape}"
            )
        features = features.reshape(len(x), -1)
        if self.has_constant and np.any(features[:, 0] != 1):
            raise ValueError(
                "the basis's first feature was 1 for every fitted row, so it became the intercept; here it is not 1"
            )
        return features[:, int(self.has_constant) :]
