"""The false positive rate of `diagnose` on data that follow the model, and its power against known misspecifications.

`python -m benchmarks.findings [RUNS]` prints both tables.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import signal

from bayestwin.analytic import BasisRegression
from benchmarks.timing import print_header, print_row


def simulate_table(row_count, rng):
    """Return inputs of several distributions, the noise e, and unused columns: a date and two of text."""
    return pd.DataFrame(
        {
            "a": rng.normal(size=row_count),
            "b": rng.uniform(0, 4, row_count),
            "skewed": rng.lognormal(size=row_count),
            "g": rng.permutation(np.resize(list("pqqrrr"), row_count)),
            "date": pd.date_range("2020-01-01", periods=row_count),
            "site": rng.choice(list("ABCDEFGH"), row_count),
            "subject": [f"s{i}" for i in rng.integers(max(row_count // 4, 2), size=row_count)],
            "e": rng.normal(size=row_count),
        }
    )


def compute_mean(frame):
    return 20 + frame["a"] + 2 * frame["b"]


def add_outliers(frame, count, shift):
    """Return y, and then add `shift` to the input a in the first `count` rows of the `frame`."""
    y = compute_mean(frame) + frame["e"]
    frame.loc[: count - 1, "a"] += shift
    return y


def sort_by_response(frame):
    """Sort the `frame` by y in place, remove its date, and return y."""
    del frame["date"]
    frame.iloc[:] = frame.iloc[np.argsort(compute_mean(frame) + frame["e"])].reset_index(drop=True)
    return compute_mean(frame) + frame["e"]


CORRECT_MODELS = {
    "two slopes": ("y ~ a + b", lambda frame: compute_mean(frame) + frame["e"]),
    "a skewed input": ("y ~ a + skewed", lambda frame: frame["a"] + frame["skewed"] + frame["e"]),
    "a product with a category": (
        "y ~ a * g + b",
        lambda frame: compute_mean(frame) + frame["a"] * (frame["g"] == "q") + frame["e"],
    ),
    "a logarithm": ("log(y) ~ a + log(skewed)", lambda frame: frame["skewed"] * np.exp(frame["a"] + 0.3 * frame["e"])),
    "a spline of chosen size": (
        "y ~ a + spline(b)",
        lambda frame: frame["a"] + np.sin(2 * frame["b"]) + 0.5 * frame["e"],
    ),
    "rounded to integers": ("y ~ a + b", lambda frame: (100 + compute_mean(frame) + 5 * frame["e"]).round()),
    "no effect at all": ("y ~ a + b + skewed + g", lambda frame: frame["e"]),
    "sorted by the response": ("y ~ a + b", sort_by_response),
}
MISSPECIFICATIONS = {
    "a quadratic": ("curvature", lambda frame: compute_mean(frame) + (frame["b"] - 2) ** 2 + frame["e"]),
    "a sine": ("curvature", lambda frame: compute_mean(frame) + 1.5 * np.sin(4 * frame["b"]) + frame["e"]),
    "a missing product": ("product", lambda frame: compute_mean(frame) + frame["a"] * frame["b"] + frame["e"]),
    "variance that grows with the mean": (
        "spread",
        lambda frame: compute_mean(frame) + np.exp(0.3 * (compute_mean(frame) - 24)) * frame["e"],
    ),
    "autocorrelation 0.6 from day to day": (
        "time",
        lambda frame: compute_mean(frame) + signal.lfilter([1], [1, -0.6], frame["e"]),
    ),
    "an effect of site": ("groups", lambda frame: compute_mean(frame) + frame["site"].map(ord) % 3 + frame["e"]),
    "one outlier": ("rows", lambda frame: add_outliers(frame, 1, 12)),
    "four outliers together": ("rows", lambda frame: add_outliers(frame, 4, 12)),
    "0 or 1": ("response", lambda frame: 1.0 * (frame["a"] + frame["e"] > 0)),
    "counts": ("response", lambda frame: np.floor(np.exp(0.5 * frame["a"] + 0.7 * frame["e"]))),
}


def diagnose_simulation(formula, response, row_count, rng):
    """Return the kinds of the findings on one simulated table, whose y is `response(frame)`."""
    frame = simulate_table(row_count, rng)
    frame["y"] = response(frame)
    with warnings.catch_warnings(action="ignore"):
        model = BasisRegression(formula=formula).fit(frame)
    return {finding.kind for finding in model.diagnose(frame.drop(columns="e"))}


def measure_finding_rates(formula, response, row_count, runs, seed=0):
    """Return the fraction of the `runs` that have a finding of each kind, and under "any" of any kind."""
    counts = Counter()
    for rng in np.random.default_rng([seed, row_count]).spawn(runs):
        kinds = diagnose_simulation(formula, response, row_count, rng)
        counts.update(kinds)
        counts["any"] += bool(kinds)
    return Counter({kind: count / runs for kind, count in counts.items()})


def main(runs):
    sizes = [20, 60, 300, 3000]
    cases = [*CORRECT_MODELS.values(), *(("y ~ a + b", response) for _, response in MISSPECIFICATIONS.values())]
    jobs = (
        delayed(measure_finding_rates)(*case, row_count, runs, seed)
        for seed, case in enumerate(cases)
        for row_count in sizes
    )
    results = iter(Parallel(-1)(jobs))
    print_header("the model is right: any finding", *(f"{row_count:,} rows" for row_count in sizes))
    for name in CORRECT_MODELS:
        print_row(name, *(f"{next(results)['any']:.1%}" for _ in sizes))
    print_header("the model misses this: its own finding", *(f"{row_count:,} rows" for row_count in sizes))
    for name, (kind, _) in MISSPECIFICATIONS.items():
        print_row(name, *(f"{next(results)[kind]:.0%}" for _ in sizes))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
