"""Paths, simulated data and small utilities that several test files use."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bayestwin.analytic import MixturePrior

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
HOUSES = EXAMPLES / "houses.csv"
IRIS = EXAMPLES / "iris.csv"
FAST_OPTIONS = ("--no-verify", "--out", "out")  # command-line options that skip the verification


def get_reference_path(*parts):
    """Return the path `parts` in the directory of third-party reference data, or skip the test if there is none."""
    directory = os.environ.get("BAYESTWIN_REFERENCE_DATA")
    if not directory:
        pytest.skip("BAYESTWIN_REFERENCE_DATA is not set")
    return Path(directory, *parts)


def subsample_cases(cases, stride):
    """Return `cases` as pytest parameters, of which every `stride`-th runs by default, and the rest with -m long."""
    parameters = []
    for index, case in enumerate(cases):
        arguments = case if isinstance(case, tuple) else (case,)
        marks = [] if index % stride == 0 else [pytest.mark.long]
        parameters.append(pytest.param(*arguments, marks=marks))
    return parameters


def simulate_two_clusters():
    """Return 100 draws of N(0, 1), then 100 of N(8, 1), as one column, (200, 1)."""
    rng = np.random.default_rng(0)
    return np.r_[rng.normal(size=100), rng.normal(8, 1, 100)][:, None]


def simulate_clusters(seed, row_count=120, column_count=2, component_count=3, separation=4):
    """Return rows (N, D) from correlated Gaussian clusters in rotation, `separation` apart in every column."""
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % component_count
    scale_matrices = np.eye(column_count) + 0.3 * rng.normal(size=(component_count, column_count, column_count))
    deviations = np.matvec(scale_matrices[labels], rng.normal(size=(row_count, column_count)))
    return deviations + separation * labels[:, None]


def simulate_curve(seed, row_count=60, column_count=1):
    """Return inputs x (N, D) and a response (N,), which is the sum of their sines plus Gaussian noise."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, (row_count, column_count))
    return x, np.sin(x).sum(axis=1) + rng.normal(0, 0.3, row_count)


def simulate_table(seed, row_count=200):
    """Return a DataFrame with numbers a, b and t, a category g, a numeric code k, and a positive response y."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"a": rng.normal(size=row_count), "b": rng.uniform(1, 5, row_count), "t": rng.uniform(0, 10, row_count)}
    )
    table["g"] = rng.choice(list("pqr"), row_count)
    table["k"] = rng.choice([4, 6, 10], row_count)
    log_median = 1 + 0.2 * table["a"] * (table["g"] == "q") + 0.1 * table["b"] + 0.4 * np.sin(table["t"])
    return table.assign(y=np.exp(rng.normal(log_median, 0.15)))


def read_co2():
    """Return the weekly CO₂ at Mauna Loa that comes with statsmodels, with the columns date and co2."""
    from statsmodels.datasets import co2

    return co2.load_pandas().data.dropna().rename_axis("date").reset_index()


def list_failed_checks(result):
    """Return the names of the checks in `result` that disagree."""
    return [check.name for check in result.checks if check.verdict == "disagree"]


def make_default_prior(x, component_count, covariance_type):
    """Return the default mixture prior for the rows `x` (N, D), ignoring NaN."""
    return MixturePrior.default(np.nanmean(x, axis=0), np.nanvar(x, axis=0), component_count, covariance_type)


def write_table(table, suffix):
    """Write `table` to the working directory with the `suffix` csv, parquet or xlsx, and return the file's name."""
    write = {"csv": table.to_csv, "parquet": table.to_parquet, "xlsx": table.to_excel}[suffix]
    write(f"t.{suffix}", index=False)
    return f"t.{suffix}"
