"""Known classes in a Parquet directory are encoded across all its partitions."""

import pandas as pd
import pytest

from bayestwin.io.columns import KnownClasses
from bayestwin.io.dataset import Dataset
from bayestwin.io.errors import InputError
from bayestwin.io.format import Format
from bayestwin.io.reader import Source


def read_partitioned_dataset(directory, weights):
    """Write six rows with these `weights` as two partitions, of which only the second has class c, and read them."""
    frame = pd.DataFrame({"x": [1.5, 2, 4, 7, 8, 9], "label": ["a", "b", None, "a", "c", "c"], "weight": weights})
    # With most columns unread, Dask's optimiser merges the partitions.
    frame = frame.assign(**{f"unused_{index}": 0.5 for index in range(10)})
    frame[:3].to_parquet(directory / "0.parquet")
    frame[3:].to_parquet(directory / "1.parquet")
    source = Source(directory, Format())
    table = source.read_first_partition()
    return Dataset.from_table(source, table, ["x"], None, "weight", KnownClasses.from_source(source, table, "label"))


def test_classes_are_collected_from_every_partition(tmp_path):
    dataset = read_partitioned_dataset(tmp_path, [1, 1, 1, 1, 1, 1])
    assert dataset.y.compute().tolist() == [0, 1, -1, 0, 2, 2]


def test_a_class_whose_rows_are_all_dropped_is_an_error(tmp_path):
    with pytest.raises(InputError, match="every row of class 'c'"):
        read_partitioned_dataset(tmp_path, [1, 1, 1, 1, 0, 0])
