"""The estimators' data, validated as scikit-learn validates them: arrays, DataFrames and Dask collections.

`read_numeric` takes columns by position, `read_frames` takes them by name, and `encode_labels` takes class labels.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import narwhals as nw
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.analytic.numerics.blocks import Partitions, Rows
from bayestwin.analytic.numerics.threads import limit_blas_threads
from bayestwin.analytic.validation import on_dask
from bayestwin.analytic.validation.numbers import NUMERIC_KINDS, TIME_KINDS, Data, as_numbers
from bayestwin.analytic.validation.on_dask import DaskCollection

if TYPE_CHECKING:
    import pandas as pd

type FiniteCheck = bool | Literal["allow-nan"]
"""The values of scikit-learn's `ensure_all_finite`."""

UNKNOWN = -1  # the label of a row without a class, as in scikit-learn's semi-supervised estimators
# The results of pandas's `infer_dtype` that count as numeric.
_NUMERIC_INFERRED_TYPES = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


class Frame(NamedTuple):
    """N rows of a table, none of weight zero: named `columns`, and optionally `y` (N,) and `weights` (N,)."""

    columns: pd.DataFrame
    y: Array | None
    weights: Array | None


# Numeric columns, by position


def read_numeric(
    estimator: BaseEstimator, x: Data, y: Data, weights: Data, *, reset: bool = True, finite: FiniteCheck = True
) -> Partitions[Rows]:
    """Validate the data of a fit, and convert them to floats.

    Parameters
    ----------
    estimator
        The estimator whose `n_features_in_` and `feature_names_in_` describe the columns.
    x
        The inputs, (N, D).
    y
        The response or the encoded labels, (N,), or None.
    weights
        The row weights, (N,), or one weight for all rows, or None.
    reset
        If True, store the columns of `x` on the estimator. If False, they must match the stored ones.
    finite
        True rejects NaN and infinity, and "allow-nan" only infinity. False lets float arrays skip the check, for a
        caller that detects those values itself.

    Returns
    -------
    Partitions
        The rows whose weight is not zero: one partition in memory, or Dask's delayed partitions.
    """
    allow_nan = finite == "allow-nan"
    if on_dask.is_dask(x):
        validate_data(estimator, _make_placeholder(x), reset=reset, skip_check_array=True)
        return on_dask.pair_partitions(x, y, weights, functools.partial(on_dask.to_numeric_rows, allow_nan=allow_nan))
    float_arrays = _read_float_arrays(estimator, x, y) if reset and not finite else None
    if float_arrays is not None:
        x, y = float_arrays
    elif allow_nan:
        x = as_numbers(x)
        y = as_numbers(y)
        x = validate_data(estimator, x, reset=reset, dtype=np.float64, ensure_all_finite=finite)
        if y is not None and len(y) != len(x):
            raise ValueError(f"X has {len(x)} rows, but there are {len(y)} labels")
    else:
        x, y = validate_data(estimator, as_numbers(x), as_numbers(y), reset=reset, dtype=np.float64, y_numeric=True)
    if weights is not None:
        weights = _validate_weights(weights, len(x))
    return Partitions.from_rows(Rows(x, None if y is None else to_floats(y), weights))


@limit_blas_threads()
def map_rows(
    estimator: BaseEstimator,
    x: Data,
    function: Callable[[Array], Any],
    *,
    finite: FiniteCheck = True,
    ordered: bool = True,
) -> Any:
    """Validate new rows, and compute a result for each.

    Parameters
    ----------
    estimator
        The fitted estimator, whose columns `x` must have.
    x
        The rows, (N, D).
    function
        Maps a block of rows (B, D) to an array (B,) or (B, M).
    finite
        True rejects NaN and infinity in an in-memory `x`, and "allow-nan" only infinity.
    ordered
        False for a caller that only sums the results, and so accepts rows that Dask shuffles.

    Returns
    -------
    array
        The results, (N,) or (N, M): a NumPy array, or a lazy Dask array if `x` is a Dask collection.
    """
    if not on_dask.is_dask(x):
        x = validate_data(estimator, as_numbers(x), reset=False, dtype=np.float64, ensure_all_finite=finite)
        return function(x)
    validate_data(estimator, _make_placeholder(x), reset=False, skip_check_array=True)
    if ordered:
        on_dask.require_stable_order(x)
    x = on_dask.as_array(x)
    empty_result = function(np.empty((0, x.shape[1])))
    if empty_result.ndim == 1:
        return x.map_blocks(function, meta=empty_result, drop_axis=1)
    return x.map_blocks(function, meta=empty_result, chunks=(x.chunks[0], empty_result.shape[1:]))


def _validate_weights(weights: Data, row_count: int) -> Array:
    """Return the row weights (N,), given one for each row or one for all rows."""
    weights = as_numbers(weights)
    if np.ndim(weights) == 0:
        weights = np.full(row_count, weights)
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},); got {weights.shape}")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row")
    return to_floats(weights)


def _read_float_arrays(estimator: BaseEstimator, x: Data, y: Data) -> tuple[Array, Array] | None:
    """Return `x` (N, D) and `y` (N,) if they are float arrays or numeric pandas objects, and None otherwise.

    This is a fast path: on a small table, scikit-learn's validation takes as long as the fit.
    """
    column_names = x.columns.tolist() if _is_pandas_frame(x) else None
    if column_names is not None:
        has_distinct_names = set(map(type, column_names)) == {str} and len(set(column_names)) == len(column_names)
        if has_distinct_names and all(map(_is_numpy_numeric, x.dtypes.tolist())):
            x = x.to_numpy(float)
    if hasattr(y, "iloc") and y.ndim == 1 and y.dtype == np.float64:
        y = y.to_numpy()
    are_float_arrays = all(type(data) is np.ndarray and data.dtype == np.float64 for data in (x, y))
    if not (are_float_arrays and x.ndim == 2 and x.size > 0 and y.shape == x.shape[:1]):
        return None
    store_columns(estimator, x.shape[1], column_names)
    return x, y


def _is_pandas_frame(x: Data) -> bool:
    """Return whether `x` has the interface of a pandas DataFrame, without importing pandas."""
    return hasattr(x, "iloc") and x.ndim == 2


def _is_numpy_numeric(dtype: object) -> bool:
    """Return whether `dtype` is a numeric type of NumPy, and not an extension type of pandas."""
    return isinstance(dtype, np.dtype) and dtype.kind in NUMERIC_KINDS


def _make_placeholder(x: DaskCollection) -> pd.DataFrame | Array:
    """Return one uninitialised row with the columns of the Dask collection `x`, for scikit-learn to validate."""
    if x.ndim != 2:
        raise ValueError(f"X must have two dimensions; got {x.ndim}")
    import pandas as pd

    row = np.empty((1, x.shape[1]))
    return pd.DataFrame(row, columns=x.columns) if hasattr(x, "columns") else row


# An estimator's columns


def store_columns(estimator: BaseEstimator, column_count: int, column_names: list[str] | None) -> None:
    """Store `column_count` as the `estimator`'s `n_features_in_`, and any `column_names` as `feature_names_in_`."""
    estimator.n_features_in_ = column_count
    vars(estimator).pop("feature_names_in_", None)
    if column_names is not None:
        estimator.feature_names_in_ = np.array(column_names, dtype=object)


def get_column_names(estimator: BaseEstimator) -> list[str]:
    """Return the names of the columns that the `estimator` was fitted to, or x0, x1, … if they had none."""
    default_names = [f"x{index}" for index in range(estimator.n_features_in_)]
    return list(map(str, getattr(estimator, "feature_names_in_", default_names)))


def find_column_indices(estimator: BaseEstimator, columns: Collection[str | int], setting_name: str) -> list[int]:
    """Return the indices of the `estimator`'s `columns`, each of which is a name or an index, possibly negative.

    The error for an unknown column names the setting `setting_name`.
    """
    if not len(columns):
        return []
    indices = {name: index for index, name in enumerate(get_column_names(estimator))}
    indices |= {str(index): index for index in range(-len(indices), len(indices))}
    for column in columns:
        if str(column) not in indices:
            raise ValueError(f"{setting_name} must hold column names or indices; got {column!r}")
    return [indices[str(column)] for column in columns]


# Columns of any type, by name


def as_frame(x: Data) -> pd.DataFrame:
    """Return the in-memory table `x` as a pandas DataFrame with string column names. An array's are x0, x1, …"""
    import pandas as pd

    if not isinstance(x, pd.DataFrame):
        wrapped = nw.from_native(x, eager_only=True, pass_through=True)
        if isinstance(wrapped, nw.DataFrame):
            x = wrapped.to_pandas()
        elif isinstance(x, Mapping):
            x = pd.DataFrame(x)
        elif np.ndim(x) == 2:
            x = pd.DataFrame(as_numbers(x), copy=False)
        else:
            raise ValueError(f"X must be a data frame, or have two dimensions; got {np.ndim(x)}")
    if isinstance(x.columns, pd.RangeIndex):
        return x.add_prefix("x")
    return x if x.columns.inferred_type == "string" else x.rename(columns=str)


def prepare_table(x: Data) -> pd.DataFrame | DaskCollection:
    """Return an in-memory `x` as a pandas DataFrame, so that it is converted only once, and a Dask `x` unchanged."""
    return x if on_dask.is_dask(x) else as_frame(x)


def get_header(x: Data) -> pd.DataFrame:
    """Return a pandas DataFrame with the column names and types of `x`. For a Dask collection it has no rows."""
    import pandas as pd

    if not on_dask.is_dask(x):
        return as_frame(x)
    if not hasattr(x, "columns"):
        return as_frame(np.empty((0, *x.shape[1:])))
    return as_frame(pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in x.dtypes.items()}))


def has_named_categories(x: Data) -> bool:
    """Return whether `x` is a DataFrame with a categorical column whose categories are strings."""
    dtypes = x.dtypes.tolist() if _is_pandas_frame(x) else []
    return any(hasattr(dtype, "categories") and dtype.categories.inferred_type == "string" for dtype in dtypes)


def is_text(column: pd.Series) -> bool:
    """Return whether `column` is categorical: by its dtype, or as its cells are not numbers, dates or durations."""
    import pandas as pd

    if column.dtype.kind in NUMERIC_KINDS + TIME_KINDS:
        return False
    if column.dtype == "category":
        return True
    column = as_numbers(column)
    return column.dtype.kind != "f" and pd.api.types.infer_dtype(column) not in _NUMERIC_INFERRED_TYPES


def to_numbers(column: pd.Series) -> Array:
    """Return `column` as floats (N,), with NaN for a missing cell. Text raises `ValueError`."""
    if _is_numpy_numeric(column.dtype):
        return to_floats(column.values)
    values = as_numbers(column)
    if isinstance(values, np.ndarray):
        return to_floats(values)
    if values.dtype == "category" and values.cat.categories.dtype.kind in NUMERIC_KINDS:
        return to_floats(values)
    if is_text(values):
        raise ValueError(f"column '{column.name}' holds text, where numbers are needed")
    return to_floats(values.to_numpy(float, na_value=np.nan) if values.dtype.kind == "O" else values.to_numpy(float))


def read_frames(x: Data, y: Data, weights: Data, column_names: Sequence[str]) -> Partitions[Frame]:
    """Validate the data of a fit that selects its columns by name.

    Parameters
    ----------
    x
        A table of N rows.
    y, weights
        The response and the row weights, each (N,) or None. They are paired with `x` by position, not by index.
    column_names
        The columns that `x` must have. Dask reads no others.

    Returns
    -------
    Partitions
        The rows whose weight is not zero: one partition in memory, or Dask's delayed partitions.
    """
    if on_dask.is_dask(x):
        x = _project_columns(x, column_names)
        return on_dask.pair_partitions(x, y, weights, functools.partial(_build_frame, column_names))
    x = as_frame(x)
    if y is not None:
        y = to_floats(as_numbers(y))
        if y.shape not in {(len(x),), (len(x), 1)}:
            raise ValueError(f"X has {len(x)} rows, so y must have shape ({len(x)},); got {y.shape}")
        y = y.ravel()
    if weights is not None:
        weights = _validate_weights(weights, len(x))
    return Partitions([_build_frame(column_names, x, y, weights)])


@limit_blas_threads()
def map_frames(x: Data, column_names: Sequence[str], function: Callable[[pd.DataFrame], Any]) -> Any:
    """Compute a result for each row of a table whose columns are selected by name.

    Parameters
    ----------
    x
        A table of N rows.
    column_names
        The columns that `x` must have. Dask reads no others.
    function
        Maps a DataFrame of B rows to an array (B,) or (B, M).

    Returns
    -------
    array
        The results, (N,) or (N, M): a NumPy array, or a lazy Dask array if `x` is a Dask collection.
    """

    def map_partition(partition: Data) -> Any:
        return function(_build_frame(column_names, partition, None, None).columns)

    if not on_dask.is_dask(x):
        return map_partition(x)
    import dask
    import dask.array

    on_dask.require_stable_order(x)
    empty_result = map_partition(get_header(x))
    x = _project_columns(x, column_names)
    if hasattr(x, "chunks"):
        row_counts = x.chunks[0]
        x = x.rechunk({1: -1})
    else:
        row_counts = [np.nan] * x.npartitions  # Dask's marker for an unknown length
    blocks = []
    for partition, row_count in zip(np.ravel(x.to_delayed()), row_counts, strict=True):
        shape = (row_count, *empty_result.shape[1:])
        blocks.append(dask.array.from_delayed(dask.delayed(map_partition)(partition), shape, meta=empty_result))
    return dask.array.concatenate(blocks)


def require_columns(frame: pd.DataFrame, column_names: Sequence[str]) -> None:
    """Raise `ValueError` unless `frame` has each of the `column_names` exactly once."""
    name_counts = Counter(frame.columns.tolist())
    for name in column_names:
        if name_counts[name] == 0:
            raise ValueError(f"X has no column '{name}'")
        if name_counts[name] > 1:
            raise ValueError(f"X has more than one column '{name}'")


def _project_columns(x: DaskCollection, column_names: Sequence[str]) -> DaskCollection:
    """Select the `column_names` of a Dask DataFrame that has them all, so that Dask reads no other column."""
    if hasattr(x, "columns") and column_names and set(column_names) <= set(x.columns):
        return x[list(column_names)]
    return x


def _build_frame(column_names: Sequence[str], x: Data, y: Array | None, weights: Array | None) -> Frame:
    """Return an in-memory partition without its rows of weight zero. `x` must have the `column_names`."""
    frame = as_frame(x)
    require_columns(frame, column_names)
    if weights is None:
        return Frame(frame, y, None)
    # The row indices stand in for x, to learn which rows remain.
    remaining = Rows(np.arange(len(frame), dtype=float), y, weights).without_zero_weights()
    if len(remaining.x) < len(frame):
        frame = frame.iloc[remaining.x.astype(int)]
    return Frame(frame, remaining.y, remaining.weights)


# Class labels


def find_classes(labels: Data) -> list[Hashable]:
    """Return the distinct `labels` (N,), sorted with numbers first. None, NaN, a masked entry, "" and −1 are none."""
    if on_dask.is_dask(labels):
        import dask

        partition_classes = [dask.delayed(_collect_classes)(part) for part in np.ravel(labels.to_delayed())]
        classes = set().union(*dask.compute(*partition_classes))
    else:
        classes = _collect_classes(labels)
    return sorted(classes, key=lambda label: (isinstance(label, str), label))


def encode_labels(labels: Data, classes: list[Hashable]) -> Array | DaskCollection:
    """Return the index in `classes` of each of the `labels` (N,), as a float, or −1. A Dask collection stays lazy."""
    if not on_dask.is_dask(labels):
        return _encode_to_array(labels, classes)
    if hasattr(labels, "chunks"):
        return labels.map_blocks(_encode_to_array, classes, meta=np.empty(0))
    return labels.map_partitions(_encode_to_series, classes, meta=(labels.name, float))


def _to_label_series(labels: Data) -> pd.Series:
    import pandas as pd

    if np.ma.isMaskedArray(labels):
        labels = np.ma.array(labels, dtype=object).filled(np.nan)
    if np.ndim(labels) != 1:
        raise ValueError(f"labels must have one entry for each row; got shape {np.shape(labels)}")
    return labels if isinstance(labels, pd.Series) else pd.Series(np.asarray(labels, dtype=object))


def _collect_classes(labels: Data) -> set[Hashable]:
    return set(_to_label_series(labels).dropna().unique().tolist()) - {"", UNKNOWN}


def _encode_to_array(labels: Data, classes: list[Hashable]) -> Array:
    import pandas as pd

    return to_floats(pd.Index(classes, dtype=object).get_indexer(_to_label_series(labels).astype(object)))


def _encode_to_series(labels: pd.Series, classes: list[Hashable]) -> pd.Series:
    return type(labels)(_encode_to_array(labels, classes), labels.index, name=labels.name)
