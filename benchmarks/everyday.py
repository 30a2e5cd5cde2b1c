"""The library's other methods and the commands, on a small and a large input."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import (
    call_in_subprocess,
    format_seconds,
    measure_megabytes,
    measure_seconds,
    print_header,
    print_row,
)

ROW_COUNTS = (700, 700_000)
COMMANDS = [
    "regress DATA --y a --no-verify",
    "regress DATA --y a",
    "predict FIT DATA",
    "cluster DATA --no-verify",
    "cluster DATA",
    "check CLAIM DRAWS --resolution 1",
]


def create_method_calls(row_count):
    """Return a call of each method on a table of `row_count` rows, by its description."""
    from bayestwin.analytic import BasisRegression, GaussianMixture
    from benchmarks.estimators import simulate_clusters, simulate_regression

    x = simulate_clusters(row_count, 5, 4)
    incomplete = np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.nan, x)
    inputs, y = simulate_regression(row_count, 3)
    mixture = GaussianMixture(4, random_state=0).fit(x)
    spline = BasisRegression("spline", terms=9).fit(inputs, y)
    return {
        "mixture fit, D, K = 5, 4": partial(GaussianMixture(4, random_state=0).fit, x),
        "the same with 5% of cells missing": partial(GaussianMixture(4, random_state=0).fit, incomplete),
        "the same with K and the type chosen": partial(GaussianMixture(random_state=0).fit, x),
        "a mixture's `intervals`": partial(mixture.intervals, x),
        "a mixture's `predict_proba`": partial(mixture.predict_proba, x),
        "spline regression, 3 inputs, `terms=9`": partial(BasisRegression("spline", terms=9).fit, inputs, y),
        "the same with `terms` chosen": partial(BasisRegression("spline").fit, inputs, y),
        "its `predict_interval`": partial(spline.predict_interval, inputs),
        "its `leave_one_out`": partial(spline.leave_one_out, inputs, y),
    }


def benchmark_methods():
    from bayestwin.comparisons import Claim, check

    print_header("library call", *(f"N = {count:,}" for count in ROW_COUNTS))
    calls_by_size = [create_method_calls(count) for count in ROW_COUNTS]
    for name in calls_by_size[0]:
        print_row(name, *(format_seconds(measure_seconds(calls[name])) for calls in calls_by_size))

    print_header("`check`, 4 × 12,000 draws", "time", "memory in MB")
    for size in (8, 44, 300):
        claim = Claim(np.zeros(size), np.eye(size), family="normal")
        call = partial(check, claim, np.random.default_rng(0).normal(size=(4, 12_000, size)))
        print_row(f"{size} parameters", format_seconds(measure_seconds(call)), f"{measure_megabytes(call):.0f}")


def write_inputs(directory, row_count):
    """Write a table of five columns, as many draws of five parameters and a claim, and return their paths."""
    from benchmarks.estimators import simulate_clusters

    paths = {name: Path(directory, f"{row_count}-{name}") for name in ("DATA", "DRAWS", "CLAIM", "FIT")}
    names = list("abcde")
    pd.DataFrame(simulate_clusters(row_count, 5, 3).round(5), columns=names).to_csv(paths["DATA"], index=False)
    draws = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 5)).round(5), columns=names)
    draws.assign(chain=np.arange(row_count) % 2).to_csv(paths["DRAWS"], index=False)
    paths["CLAIM"].write_text(json.dumps({"names": names, "mean": [0] * 5, "covariance": np.eye(5).tolist()}))
    return paths


def run_command(arguments):
    """Run the command line in this process, and require an exit status of 0."""
    from bayestwin.cli.main import main

    try:
        main(arguments)
    except SystemExit as stop:
        assert not stop.code, f"{arguments} ended with status {stop.code}"


def measure_command(command, paths):
    """Return the seconds and the resident megabytes of `command` as a new process, on the files at `paths`."""
    words = command.split()
    output_directory = paths["FIT"] if words[0] == "regress" else f"{paths['FIT']}-{words[0]}"
    arguments = [str(paths.get(word, word)) for word in words] + ["--out", str(output_directory)]
    start = time.perf_counter()
    _, megabytes = call_in_subprocess(run_command, arguments)
    return time.perf_counter() - start, megabytes


def benchmark_commands():
    """Time whole processes. One that samples is run once beforehand, so that its model is compiled."""
    print_header("command", *(f"N = {count:,}" for count in ROW_COUNTS), "resident MB, for the larger")
    with tempfile.TemporaryDirectory() as directory:
        small_paths, large_paths = (write_inputs(directory, count) for count in ROW_COUNTS)
        for command in COMMANDS:
            if command.startswith(("regress", "cluster")) and "--no-verify" not in command:
                measure_command(command, small_paths)
            small_seconds, _ = measure_command(command, small_paths)
            large_seconds, megabytes = measure_command(command, large_paths)
            print_row(f"`{command}`", format_seconds(small_seconds), format_seconds(large_seconds), f"{megabytes:.0f}")
