"""The rows that a command fits: one file in memory, or a Parquet directory on Dask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayestwin.comparisons.estimators.rows import TableSummary
from bayestwin.io.columns import Column, KnownClasses, encode_columns, to_frame
from bayestwin.io.errors import InputError
from bayestwin.io.raw_table import RowReason, RowReport, is_boolean
from bayestwin.io.reader import Source
from bayestwin.io.table import ColumnKind, TypedTable

if TYPE_CHECKING:
    import dask.dataframe

type AnyFrame = pd.DataFrame | dask.dataframe.DataFrame
type AnySeries = pd.Series | dask.dataframe.Series


@dataclass(frozen=True)
class Dataset:
    """The encoded rows of a fit. They are pandas objects for a file, and Dask collections for a Parquet directory."""

    columns: list[Column]
    x: AnyFrame  # (N, D), with text as categoricals. A file's rows are indexed by their zero-based position in it
    y: AnySeries  # (N,): the response; or each row's known class, or −1; or None for a mixture without known classes
    weights: AnySeries | None  # (N,)
    rows_used: int
    rows_dropped: int  # for missing values or zero weight
    sparsest_column: str | None = None  # the one with the most missing values, if a regression dropped a file's rows
    row_report: RowReport | None = None  # None for a directory

    @classmethod
    def from_table(
        cls,
        source: Source,
        table: TypedTable,
        names: Sequence[str],
        y: str | None,
        weights: str | None,
        known: KnownClasses | None = None,
        kinds: Mapping[str, ColumnKind] | None = None,
    ) -> Dataset:
        """Encode the columns of a fit, and drop the rows that it cannot use.

        A regression drops the rows with any missing value, and a mixture only those in which every input is missing.
        Both drop the rows of weight zero.

        Parameters
        ----------
        source
            The file or the Parquet directory.
        table
            The file's table, or the directory's first partition.
        names
            The input columns.
        y
            The response column of a regression, or None for a mixture.
        weights
            The column of row weights, or None.
        known
            A mixture's known classes, or None.
        kinds
            The types of some input columns, by name. The others are inferred. A mixture has no text.

        Returns
        -------
        Dataset
            The remaining rows, with the counts of those used and dropped.
        """
        kinds = kinds or {}
        is_regression = bool(y)
        is_directory = source.path.is_dir()
        y_and_weights = [name for name in (y, weights) if name]
        if is_directory:
            columns, frame = _encode_directory(source, table, names, y_and_weights, known, kinds)
            if is_regression:
                columns, frame = _encode_booleans(table, columns, frame, kinds)
        else:
            table.require_unambiguous_rows(
                [*names, *y_and_weights] if is_regression else names, needs_all=is_regression
            )
            columns, frame = _encode_file(table, names, y, weights, kinds)
            if known:
                frame[known.name] = known.encode(table)

        labels = [column.name if is_regression else column.label for column in columns]
        row_count = len(frame)
        all_rows = frame.rename(columns=dict(zip(names, labels, strict=True)))
        frame = all_rows.dropna(subset=labels, how="any" if is_regression else "all").dropna(subset=y_and_weights)
        if weights:
            frame = frame[frame[weights] != 0]
        used_count = len(frame)
        if used_count == 0:
            quantifier = "every" if is_regression else "any"
            required = ", ".join([*names, *y_and_weights])
            raise InputError(f"{table.source}: no row has a value in {quantifier} one of {required}")
        reason = _get_drop_reason(is_weighted=bool(weights))
        if known:
            _require_all_classes(table, known, frame, reason)

        sparsest_column = None
        row_report = None
        if not is_directory:
            dropped_rows = np.delete(table.cells.index, frame.index)
            row_report = table.row_report.add_dropped_rows(dropped_rows, reason)
            if is_regression and used_count < row_count and all_rows.isna().any(axis=None):
                sparsest_column = str(all_rows.isna().sum().idxmax())
        y_name = known.name if known else y
        return cls(
            columns,
            x=frame[labels],
            y=frame[y_name] if y_name else None,
            weights=frame[weights] if weights else None,
            rows_used=used_count,
            rows_dropped=row_count - used_count,
            sparsest_column=sparsest_column,
            row_report=row_report,
        )

    @property
    def rows(self) -> tuple[AnyFrame, AnySeries, AnySeries | None]:
        """The tuple (x, y, weights)."""
        return self.x, self.y, self.weights

    def sample(self, size: int, rng: np.random.Generator) -> Dataset:
        """Return at most `size` rows in memory, drawn by `rng` without replacement. From Dask, it is about `size`."""
        x, y, weights = self.rows
        if hasattr(x, "to_delayed"):
            fraction = min(size / self.rows_used, 1)
            seed = int(rng.integers(2**31))
            # They are sampled as one frame, so that their rows stay paired.
            combined = x.assign(**{series.name: series for series in (y, weights) if series is not None})
            frame = combined.sample(frac=fraction, random_state=seed).compute()
            x = frame[list(x)]
            y = None if y is None else frame[y.name]
            weights = None if weights is None else frame[weights.name]
        elif self.rows_used > size:
            indices = np.sort(rng.choice(self.rows_used, size, replace=False))
            x = x.iloc[indices]
            y = None if y is None else y.iloc[indices]
            weights = None if weights is None else weights.iloc[indices]
        return Dataset(self.columns, x, y, weights, rows_used=len(x), rows_dropped=0)

    def compute_ranges(self, names: list[str]) -> dict[str, tuple[float, float]]:
        """Return the minimum and the maximum of each of the numeric columns `names`."""
        if not names:
            return {}
        numbers = self.x[names]
        minima = to_pandas(numbers.min())
        maxima = to_pandas(numbers.max())
        return {name: (float(minima[name]), float(maxima[name])) for name in numbers.columns}

    def select_columns(self, indices: Sequence[int]) -> Dataset:
        """Return a mixture's dataset with only the columns at `indices`."""
        columns = [self.columns[index] for index in indices]
        return replace(self, columns=columns, x=self.x[[column.label for column in columns]])

    def summarize(self, notices: Sequence[str]) -> TableSummary:
        """Return the columns and the row counts for a fit's summary, with the reader's `notices`."""
        reason = _get_drop_reason(is_weighted=self.weights is not None)
        return TableSummary(
            column_names=[column.name for column in self.columns],
            date_columns=[column.name for column in self.columns if column.kind == "date"],
            weights_column=None if self.weights is None else str(self.weights.name),
            rows_used=self.rows_used,
            rows_dropped=self.rows_dropped,
            dropped_row_numbers=self.row_report.left_out.get(reason, []) if self.row_report else None,
            emptiest_column=self.sparsest_column,
            file_rows=self.row_report,
            notices=list(notices),
        )


def to_pandas(data: AnyFrame | AnySeries) -> pd.DataFrame | pd.Series:
    """Return `data` in memory: a Dask collection is computed, and a pandas object is returned unchanged."""
    return data.compute() if hasattr(data, "compute") else data


def _encode_file(
    table: TypedTable, names: Sequence[str], y: str | None, weights: str | None, kinds: Mapping[str, ColumnKind]
) -> tuple[list[Column], pd.DataFrame]:
    """Return the encodings of the input columns `names`, and all rows of those columns, `y` and `weights`."""
    y_and_weights = {name: table.parse_numbers(name) for name in (y, weights) if name}
    if weights:
        table.reject_cells(weights, y_and_weights[weights] < 0, "is negative, but a row weight must be at least 0")
    columns = [Column.from_table(table, name, kind=kinds.get(name)) for name in names]
    values = encode_columns(table, columns)

    # A level that occurs only in dropped rows must not become a term.
    text_indices = [index for index, column in enumerate(columns) if column.kind == "text"]
    if text_indices:
        is_used = ~np.isnan(np.column_stack([values, *y_and_weights.values()])).any(axis=1)
        if weights:
            is_used &= y_and_weights[weights] != 0
        if not is_used.all():
            for index in text_indices:
                columns[index] = Column.from_table(table, names[index], is_used, "text")
                values[:, index] = columns[index].encode(table)

    frame = to_frame(values, columns)
    for name, numbers in y_and_weights.items():
        frame[name] = numbers
    return columns, frame


def _encode_directory(
    source: Source,
    table: TypedTable,
    names: Sequence[str],
    y_and_weights: list[str],
    known: KnownClasses | None,
    kinds: Mapping[str, ColumnKind],
) -> tuple[list[Column], dask.dataframe.DataFrame]:
    """Return the encodings of the input columns `names`, and a lazy frame of floats with every column of the fit.

    The columns' types are checked on `table`, the first partition.
    """
    numeric_names = [*names, *y_and_weights]
    for name in numeric_names:
        if not pd.api.types.is_numeric_dtype(table.cells[name]):
            raise InputError(f"{source.path}: column '{name}' is not numeric, as a Parquet directory's columns must be")
    for name in names:
        if table.infer_kind(name) == "date":
            problem = "holds dates, which are not supported in a Parquet directory; store them as a number of days"
            raise InputError(f"{source.path}: column '{name}' {problem}")
    columns = [Column(name, "number", exact_name=table.has_similar_name(name)) for name in names]
    if known:
        frame = source.read_directory([*numeric_names, known.name])
        float_dtypes = dict.fromkeys(frame.columns, float)
        frame = frame.map_partitions(known.encode_partition, source, meta=float_dtypes, enforce_metadata=False)
    else:
        frame = source.read_directory(numeric_names)
    frame = frame.astype(float)
    _require_exact_codes(source, frame, [name for name, kind in kinds.items() if kind == "text"])
    return columns, frame


def _encode_booleans(
    table: TypedTable, columns: list[Column], frame: dask.dataframe.DataFrame, kinds: Mapping[str, ColumnKind]
) -> tuple[list[Column], dask.dataframe.DataFrame]:
    """Return a directory's `columns` and its `frame`, with booleans as categories unless `kinds` says "number"."""
    new_columns = []
    for column in columns:
        name = column.name
        if is_boolean(table.cells[name]) and kinds.get(name) != "number":
            column = replace(column, kind="text", levels=["False", "True"])
            levels = frame[name].map(dict(enumerate(column.levels)), meta=(name, "str"))
            frame = frame.assign(**{name: levels.astype(pd.CategoricalDtype(column.levels))})
        new_columns.append(column)
    return new_columns, frame


def _require_exact_codes(source: Source, frame: dask.dataframe.DataFrame, names: list[str]) -> None:
    """Raise `InputError` if a directory's categories `names` have integers too large to be distinct as floats."""
    if not names:
        return
    maxima = to_pandas(frame[names].abs().max())
    if maxima.max() >= 2**53:
        problem = "has codes of 2⁵³ or more, too large for a Parquet directory; number them from 0, or use one file"
        raise InputError(f"{source.path}: column '{maxima.idxmax()}' {problem}")


def _require_all_classes(table: TypedTable, known: KnownClasses, frame: AnyFrame, reason: RowReason) -> None:
    """Raise `InputError` if one of the `known` classes has no row in `frame`, after rows were dropped for `reason`."""
    present_codes = to_pandas(frame[known.name].unique())
    absent_codes = set(range(len(known.classes))).difference(present_codes)
    if absent_codes:
        problem = f"every row of class '{known.classes[min(absent_codes)]}' is left out, {reason}"
        raise InputError(f"{table.source}: column '{known.name}': {problem}")


def _get_drop_reason(is_weighted: bool) -> RowReason:
    return RowReason.MISSING_VALUES_OR_ZERO_WEIGHT if is_weighted else RowReason.MISSING_VALUES
