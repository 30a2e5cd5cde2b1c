"""Jobs side by side."""

import math
import multiprocessing
import time

import pytest

from bayestwin.commands.studies import map_in_processes


def test_results_come_in_order():
    with map_in_processes(math.sqrt, [9, 4, 1]) as results:
        assert list(results) == [3, 2, 1]


def test_a_failure_stops_the_other_workers():
    before = set(multiprocessing.active_children())
    with pytest.raises(ValueError, match="non-negative"), map_in_processes(time.sleep, [-1, 3600]) as results:
        list(results)
    assert set(multiprocessing.active_children()) <= before
