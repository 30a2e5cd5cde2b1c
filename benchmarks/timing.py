"""Measuring time and memory, and printing the results as Markdown tables."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

_BLAS_SPIN_SECONDS = 0.3  # after a large job, BLAS's threads spin about this long, and would slow the next one
_MIN_LARGE_JOB_SECONDS = 0.005
_SUBPROCESS_CODE = """
import importlib, json, sys
from benchmarks.timing import get_resident_megabytes
module, name, arguments = json.loads(sys.argv[1])
result = getattr(importlib.import_module(module), name)(*arguments)
print(json.dumps([result, get_resident_megabytes()]))
"""


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    """Start a Markdown table with these column names."""
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_seconds(seconds):
    """Return a duration to three figures, in seconds or milliseconds."""
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{1000 * seconds:.3g} ms"


def measure_seconds(function):
    """Return the wall time of one call of `function`."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_megabytes(function):
    """Return the largest size of the arrays that `function` holds at once, beyond those that exist already."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def get_resident_megabytes():
    """Return this process's maximum resident size, on Linux. `getrusage` would count its parent's too."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def call_in_subprocess(function, *arguments, environment=None):
    """Call a module's `function` in a new interpreter, and return its result and the maximum resident megabytes.

    The arguments and the result pass as JSON.
    """
    call = json.dumps([function.__module__, function.__name__, arguments])
    command = [sys.executable, "-c", _SUBPROCESS_CODE, call]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise RuntimeError(process.stdout + process.stderr)
    return json.loads(process.stdout.splitlines()[-1])


@contextlib.contextmanager
def create_cold_environment():
    """Yield environment variables under which no compiled model is cached."""
    with tempfile.TemporaryDirectory() as directory:
        yield os.environ | {"XDG_CACHE_HOME": directory, "PYTENSOR_FLAGS": f"base_compiledir={directory}/pytensor"}


def print_comparison_header():
    """Start a table for `print_comparison`."""
    print_header("work", "bayestwin", "peer", "ratio (range)", "memory in MB, bayestwin / peer")


def print_comparison(name, measure_bayestwin, measure_peer, round_count=5, megabytes=()):
    """Call two functions that return a time in seconds alternately, and print their medians and ratio."""
    rounds = []
    for _ in range(round_count):
        rounds.append([_measure_and_wait(measure_bayestwin), _measure_and_wait(measure_peer)])
    times = [format_seconds(median(column)) for column in zip(*rounds, strict=True)]
    ratios = [peer_seconds / seconds for seconds, peer_seconds in rounds]
    ratio = f"{median(ratios):.1f}× ({min(ratios):.1f}–{max(ratios):.1f})"
    print_row(name, *times, ratio, " / ".join(f"{value:,.1f}" for value in megabytes))


def compare_calls(name, call_bayestwin, call_peer, round_count=5):
    """Print a row that compares the time and the memory of two calls."""
    megabytes = [measure_megabytes(call_bayestwin), measure_megabytes(call_peer)]
    print_comparison(
        name, lambda: measure_seconds(call_bayestwin), lambda: measure_seconds(call_peer), round_count, megabytes
    )


def _measure_and_wait(measure):
    seconds = measure()
    if seconds > _MIN_LARGE_JOB_SECONDS:
        time.sleep(_BLAS_SPIN_SECONDS)
    return seconds
