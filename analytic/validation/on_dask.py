"""Reading X, y and the row weights from Dask collections, with their rows kept paired.

A Dask shuffle can order its rows differently each time it runs, so X and y must come from the same run of it.
"""

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.analytic.numerics.blocks import Partitions, Rows
from bayestwin.analytic.validation.numbers import Data, as_numbers

if TYPE_CHECKING:
    import dask.array
    import dask.dataframe
    import pandas as pd

type DaskCollection = dask.array.Array | dask.dataframe.DataFrame | dask.dataframe.Series

# The name of the task that outputs a shuffle's rows.
_SHUFFLE_TASK = re.compile(r"\w*(shuffle|p2p)\w*-[0-9a-f]+")
# An intermediate task of a disk, peer-to-peer or task shuffle, or of a broadcast join. A persisted result has none.
_REORDERING_TASK = re.compile(r"(barrier|shuffle-barrier|group-\w*shuffle|inter-broadcastjoin)-[0-9a-f]+")
_UNPAIRED_MESSAGE = (
    "X, y and sample_weight were shuffled separately, so their rows cannot be paired. "
    "Pass them as columns of one Dask DataFrame, without converting them to arrays"
)


def is_dask(data: object) -> bool:
    """Return whether `data` is a Dask collection, without importing Dask."""
    return hasattr(data, "to_delayed")


def pair_partitions[Part](
    x: DaskCollection, y: Data, weights: Data, convert: Callable[[Data, Array | None, Array | None], Part]
) -> Partitions[Part]:
    """Combine the corresponding partitions of Dask collections, lazily.

    Parameters
    ----------
    x
        A Dask array or DataFrame, (N, D).
    y, weights
        Dask collections (N,) whose rows are partitioned as those of `x` are, or None.
    convert
        Called with each partition's x as it is stored, and its y and weights as float arrays or None.

    Returns
    -------
    Partitions
        One delayed result of `convert` for each partition.
    """
    import dask

    arguments = {"x": x, "y": y, "weights": weights}
    collections = {name: data for name, data in arguments.items() if data is not None}
    if not all(map(is_dask, collections.values())):
        raise ValueError("when X is a Dask collection, y, labels and sample_weight must be too")
    collections = {name: _rechunk_by_rows(data, reference=x) for name, data in collections.items()}
    if len(collections) > 1 and len(set(map(_find_shuffle_tasks, collections.values()))) > 1:
        raise ValueError(_UNPAIRED_MESSAGE)
    partition_counts = [data.npartitions for data in collections.values()]
    if len(set(partition_counts)) > 1:
        raise ValueError(
            "X, y and sample_weight must have the same partitions, as columns of one DataFrame do; "
            f"got partition counts {partition_counts}"
        )

    load_partition = functools.partial(_load_partition, list(collections), convert)
    if any(hasattr(data, "chunks") for data in collections.values()):
        # The graphs are not optimised, so that the tasks they share still run only once.
        delayed_parts = [np.ravel(data.to_delayed(optimize_graph=False)) for data in collections.values()]
        return Partitions([dask.delayed(load_partition)(*parts) for parts in zip(*delayed_parts, strict=True)], True)

    # Frames are combined in one expression. Tuning is off, as it merges a file's partitions when few columns are read.
    _, *y_and_weights = collections.values()
    combined = x.map_partitions(
        load_partition, *y_and_weights, meta=(None, object), enforce_metadata=False, align_dataframes=False
    )
    with dask.config.set({"optimization.tune.active": False}):
        return Partitions(combined.to_delayed(), True)


def require_stable_order(x: DaskCollection) -> None:
    """Raise `ValueError` if computing the Dask collection `x` would run a shuffle or a join.

    Per-row results are an array with no index, so they match the rows only if every run gives those in one order.
    """
    if any(map(_REORDERING_TASK.fullmatch, _list_task_names(x))):
        raise ValueError(
            "X comes from a Dask shuffle, merge or sort, which can order its rows differently in each run, so results "
            "cannot be paired with them. Call frame = frame.persist() first, and use that frame for both"
        )


def as_array(x: DaskCollection) -> dask.array.Array:
    """Return `x` as a Dask array of floats (N, D), each of whose blocks has all D columns."""
    if hasattr(x, "columns"):
        return x.map_partitions(lambda part: as_numbers(part).astype(float), meta=dict.fromkeys(x, float)).values
    return x.rechunk({1: -1}).map_blocks(lambda block: to_floats(as_numbers(block)), meta=np.empty((0, 0)))


def to_numeric_rows(x: Data, y: Array | None, weights: Array | None, *, allow_nan: bool) -> Rows:
    """Return one partition's `x` (N, D), `y` (N,) and `weights` (N,) as floats, without the rows of weight zero.

    Unless `allow_nan` is set or `y` is None, NaN or infinity in `x` or `y` raises `ValueError`.
    """
    x = to_floats(as_numbers(x))
    if y is not None and not allow_nan and not (np.isfinite(y).all() and np.isfinite(x).all()):
        raise ValueError("X or y contains NaN or infinity; drop those rows before fitting")
    return Rows(x, y, weights).without_zero_weights()


def _rechunk_by_rows(data: DaskCollection, reference: DaskCollection) -> DaskCollection:
    """Give a Dask array one chunk of columns, and the row chunks of `reference` if both lengths are known."""
    if not hasattr(data, "chunks"):
        return data
    chunks_by_axis = {}
    if hasattr(reference, "chunks") and np.isfinite([reference.shape[0], data.shape[0]]).all():
        chunks_by_axis[0] = reference.chunks[0]
    if data.ndim == 2:
        chunks_by_axis[1] = -1
    return data.rechunk(chunks_by_axis)


def _find_shuffle_tasks(data: DaskCollection) -> frozenset[str]:
    """Return the names of the shuffles in the task graph of `data`."""
    return frozenset(filter(_SHUFFLE_TASK.fullmatch, _list_task_names(data)))


def _list_task_names(data: DaskCollection) -> set[str]:
    return {str(key[0] if isinstance(key, tuple) else key) for key in data.__dask_graph__()}


def _load_partition[Part](
    names: list[str], convert: Callable[[Data, Array | None, Array | None], Part], *parts: Data
) -> Part:
    """Check that the `parts` of one partition have the same rows, and `convert` them. `names` says which is which."""
    parts_by_name = dict(zip(names, parts, strict=True))
    x = parts_by_name["x"]
    y = _align_column(parts_by_name.get("y"), x)
    weights = _align_column(parts_by_name.get("weights"), x)
    return convert(x, y, weights)


def _align_column(column: Data, x: Data) -> Array | None:
    """Return a partition's `column` as floats (N,), or raise `ValueError` if its rows are not those of `x`."""
    if column is None:
        return None
    if len(column) != len(x):
        raise ValueError(
            f"X, y and sample_weight must have the same rows in each partition; got {len(x)} and {len(column)} rows"
        )
    if _is_reordered(getattr(x, "index", None), getattr(column, "index", None)):
        raise ValueError(_UNPAIRED_MESSAGE)
    return to_floats(as_numbers(column)).ravel()


def _is_reordered(index: pd.Index | None, other_index: pd.Index | None) -> bool:
    """Return whether the two indexes have the same labels in different orders."""
    if index is None or other_index is None or index.equals(other_index):
        return False
    return bool(index.sort_values().equals(other_index.sort_values()))
