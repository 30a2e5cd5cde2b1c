"""Comparison of two partitions of the same rows, by their contingency table and the adjusted Rand index."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayestwin.comparisons.parameters.layout import Array


def build_contingency_table(labels: ArrayLike, clusters: ArrayLike) -> pd.DataFrame:
    """Return the number of rows for each pair of `labels` (N,) and `clusters` (N,). Tables of chunks can be added."""
    return pd.DataFrame({"label": labels, "cluster": clusters}).value_counts().unstack(fill_value=0)


def compute_rand_index(labels: ArrayLike, other_labels: ArrayLike) -> float:
    """Return the adjusted Rand index of `labels` and `other_labels`, each (N,): 1 if equal, about 0 if independent."""
    return compute_rand_index_from_counts(build_contingency_table(labels, other_labels))


def compute_rand_index_from_counts(counts: pd.DataFrame) -> float:
    """Return the adjusted Rand index (Hubert and Arabie, 1985) of the contingency table `counts`.

    scikit-learn's function needs every row's labels in memory, which a directory of Parquet files does not allow.
    """
    table = counts.to_numpy(dtype=float)
    joint_pairs = _count_pairs(table)
    row_pairs = _count_pairs(table.sum(axis=1))
    column_pairs = _count_pairs(table.sum(axis=0))
    expected_pairs = row_pairs * column_pairs / max(_count_pairs(table.sum()), 1)
    max_pairs = (row_pairs + column_pairs) / 2
    return (joint_pairs - expected_pairs) / (max_pairs - expected_pairs) if max_pairs > expected_pairs else 1.0


def _count_pairs(group_sizes: Array) -> float:
    """Return the number of pairs of rows that are in the same group, over groups with these `group_sizes`."""
    return float(np.sum(group_sizes * (group_sizes - 1) / 2))
