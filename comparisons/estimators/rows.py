"""A user's rows and weights as the PyMC twins take them, and the summary of which rows and columns a fit used.

The estimators have their own input conversion. It is not used here, since a bug in it would then affect both twins.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, NamedTuple, Protocol

import narwhals as nw
import numpy as np
import pandas as pd

from bayestwin.comparisons.parameters.layout import Array

CHECKED_ROWS = 2000  # for per-row results: a sample is enough, since every row uses the same formula


type Converter = Callable[[Any, Any], tuple[Array, Any]]


class FileRows(Protocol):
    """The file reader's report on every row in a file."""

    @property
    def total(self) -> int: ...

    @property
    def header(self) -> int | None:
        """The header's row number, if there is one."""

    @property
    def left_out(self) -> Mapping[Any, Collection[int]]:
        """The numbers of the rows that were not used, by reason."""

    def describe(self, used: int) -> str: ...

    def as_dict(self, used: int) -> dict[str, Any]: ...


@dataclass(frozen=True)
class TableSummary:
    """The columns and rows that a fit used."""

    column_names: Sequence[str]
    date_columns: Sequence[str]
    weights_column: str | None
    rows_used: int
    rows_dropped: int  # for missing values or zero weight
    dropped_row_numbers: Collection[int] | None  # None for a Parquet directory
    emptiest_column: str | None  # the one with the most missing values, if any rows were dropped for them
    file_rows: FileRows | None  # None for a Parquet directory
    notices: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the row counts, as the JSON has them."""
        file_rows = self.file_rows.as_dict(self.rows_used) if self.file_rows else None
        return {"rows_used": self.rows_used, "rows_dropped": self.rows_dropped, "file_rows": file_rows}


class RowBlock(NamedTuple):
    """A block of rows, with their responses and weights."""

    x: Array  # (n, D)
    y: Array  # (n,); zeros where there is no response
    weights: Array  # (n,)


class UserRows:
    """A table that is processed block by block. Dates count as days since 1970-01-01.

    Parameters
    ----------
    X : (N, D) array or data frame
        In memory or on Dask.
    y, weights : (N,) array or Series, optional
        The response (by default 0) and the row weights (by default 1). Rows of weight 0 are skipped.
    convert : callable, optional
        Maps each partition's X and y to the float array and the response that are fitted.
    """

    def __init__(self, X: Any, y: Any = None, weights: Any = None, convert: Converter | None = None) -> None:
        self.inputs = (X, y, weights)
        self.in_memory = not hasattr(X, "to_delayed")
        if self.in_memory:
            self._partitions = [_build_block(X, y, weights, convert)]
            self._row_count = len(self._partitions[0].x)
            return
        import dask

        # Optimised one by one, X and y would each run a shuffle for themselves, and get their rows in different orders.
        columns = [_list_partitions(data, like=X) for data in (X, y, weights)]
        self._partitions = [dask.delayed(_build_block)(*part, convert) for part in zip(*columns, strict=False)]
        self._row_count = sum(dask.compute(*map(dask.delayed(len), columns[0])))

    def map_blocks[Output](self, function: Callable[[RowBlock], Output], max_rows: int) -> list[Output]:
        """Return `function` of each block of at most `max_rows` rows. On Dask it runs on the workers."""
        if self.in_memory:
            return _map_partition(function, max_rows, self._partitions[0])
        import dask

        tasks = [dask.delayed(_map_partition)(function, max_rows, partition) for partition in self._partitions]
        return [output for outputs in dask.compute(*tasks) for output in outputs]

    def collect(self) -> RowBlock:
        """Return all the rows, in memory."""
        return self.subsample(self._row_count)

    def subsample(self, size: int) -> RowBlock:
        """Return about `size` evenly spaced rows, or all if there are fewer, in memory."""
        stride = math.ceil(self._row_count / size)
        chunks = self.map_blocks(lambda block: [array[::stride].copy() for array in block], stride * size)
        return RowBlock(*map(np.concatenate, zip(*chunks, strict=True)))


def add_feature_names(fitted: object, x: Array) -> Array | pd.DataFrame:
    """Return `x` (N, D) with the column names that the estimator `fitted` was fitted with, if it had any."""
    return pd.DataFrame(x, columns=fitted.feature_names_in_) if hasattr(fitted, "feature_names_in_") else x


def encode_labels(labels: Any, classes: Sequence[object]) -> Any:
    """Return the 1-based index in `classes` of each of `labels` (N,), or 0 for any other label, as floats.

    A Series or a Dask collection stays one.
    """
    indices = {name: index for index, name in enumerate(classes, 1)}

    def encode_partition(partition: Any) -> Array | pd.Series:
        values = partition.tolist() if hasattr(partition, "tolist") else partition
        codes = np.array([indices.get(label, 0) for label in values], float)
        return pd.Series(codes, partition.index) if isinstance(partition, pd.Series) else codes

    if hasattr(labels, "map_partitions"):
        return labels.map_partitions(encode_partition, meta=(None, float))
    if hasattr(labels, "map_blocks"):
        return labels.map_blocks(encode_partition, meta=np.empty(0))
    return encode_partition(labels)


def to_floats(data: Any) -> Array:
    """Return the in-memory `data` as an array of floats. Dates and durations become days, and masked values NaN."""
    frame = nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(frame, nw.DataFrame | nw.Series) and not isinstance(data, pd.DataFrame | pd.Series):
        data = frame.to_pandas()
    if isinstance(data, pd.DataFrame) and any(dtype.kind not in "fiub" for dtype in data.dtypes):
        return np.column_stack([to_floats(column) for _, column in data.items()])
    if isinstance(data, pd.DataFrame | pd.Series):
        dtype_kind = data.dtype.kind if data.ndim == 1 else "f"
        data = data.to_numpy({"M": "M8[us]", "m": "m8[us]", "O": object}.get(dtype_kind, float))
    if isinstance(data, list | tuple):
        data = np.ma.array(data)
    mask = np.ma.getmask(data)
    values = np.asarray(data)
    if values.dtype == object:
        values = np.vectorize(_convert_cell, otypes=[float])(values)
    if values.dtype.kind == "M":
        values = values - np.datetime64("1970-01-01")
    values = np.asarray(values / np.timedelta64(1, "D") if values.dtype.kind == "m" else values, dtype=float)
    return np.where(mask, np.nan, values) if mask.any() else values


def _convert_cell(cell: Any) -> float:
    if pd.isna(cell):
        return np.nan
    if isinstance(cell, pd.Period):
        cell = cell.start_time
    if isinstance(cell, date | np.datetime64):
        cell = pd.Timestamp(cell).to_datetime64() - np.datetime64("1970-01-01")
    return float(cell / np.timedelta64(1, "D") if isinstance(cell, timedelta | np.timedelta64) else cell)


def _build_block(x: Any, y: Any, weights: Any, convert: Converter | None) -> RowBlock:
    """Return one partition as arrays of floats, still with any rows of weight zero."""
    if convert:
        x, y = convert(x, y)
    else:
        x = to_floats(x)
    y = np.full(len(x), 0.0 if y is None else to_floats(y).ravel())
    weights = np.full(len(x), 1.0 if weights is None else to_floats(weights).ravel())
    return RowBlock(x, y, weights)


def _list_partitions(data: Any, like: Any) -> Iterable[Any]:
    """Return the delayed partitions of `data`. A Dask array is rechunked into whole rows, aligned with `like`."""
    if data is None:
        return itertools.repeat(None)
    if hasattr(data, "chunks"):
        has_known_sizes = hasattr(like, "chunks") and not np.isnan(like.shape[0] + data.shape[0])
        data = data.rechunk((like.chunks[0] if has_known_sizes else None, -1)[: data.ndim])
    return list(np.ravel(data.to_delayed(optimize_graph=False)))


def _map_partition[Output](function: Callable[[RowBlock], Output], max_rows: int, partition: RowBlock) -> list[Output]:
    """Return `function` of each block of at most `max_rows` of the rows of positive weight in `partition`."""
    indices = np.flatnonzero(partition.weights > 0)
    chunks = (indices[start : start + max_rows] for start in range(0, len(indices), max_rows))
    return [function(RowBlock(*(array[chunk] for array in partition))) for chunk in chunks]
