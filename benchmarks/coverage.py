"""How often the default prior's 90% intervals cover the true value: `python -m benchmarks.coverage [RUNS]`.

It prints five tables: real designs, slopes and curves with few rows for each term, and splines across a gap in all rows
or in one level.
Tables that the project does not ship are read from the directory in BAYESTWIN_REFERENCE_DATA, if that is set.
"""

import os
import string
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.preprocessing import PolynomialFeatures

from bayestwin.analytic import BasisRegression, RegressionWarning
from benchmarks.timing import print_header, print_row

RUNS = 1000
CURVE_NOISE_SD = 0.2
SIGNALS = {
    "null": lambda count: np.zeros(count),
    "weak": lambda count: np.eye(count)[0],
    "strong": lambda count: np.linspace(10, 1, count),
}
"""The true slopes, in noise sds for each sd of an input."""
CURVES = {
    "sin x": np.sin,
    "cos x": np.cos,
    "sin 1.5x": lambda x: np.sin(1.5 * x),
    "a damped cosine": lambda x: 2 * np.exp(-x / 5) * np.cos(x),
    "a logistic step": lambda x: 2 / (1 + np.exp(1.5 * (5 - x))),
    "a Gaussian": lambda x: np.exp(-((x - 5) ** 2) / 8),
    "an absolute value": lambda x: np.abs(x - 5) / 2,
    "a parabola": lambda x: (x - 4) ** 2 / 12,
    "log(1 + x)": np.log1p,
    "a line": lambda x: x / 5,
}


class Design(NamedTuple):
    """Standard normal inputs, and noise of sd 1."""

    row_count: int
    input_count: int
    intercept: bool = True
    weighted: bool = False  # the inputs are 0 or 1, y is rounded to halves, and equal rows become one with a weight


SIMULATED_DESIGNS = [
    *(Design(row_count, 1) for row_count in (3, 4, 6, 10)),
    Design(12, 9),
    Design(30, 20),
    Design(50, 40),
    Design(42, 40),
    Design(6, 5, intercept=False),
    Design(30, 2, weighted=True),
    Design(41, 40),
    Design(20, 40),
]
SMALL_CURVES = [
    ("spline(x, 8)", 11),
    ("spline(x, 8)", 20),
    ("bumps(x, 8)", 11),
    ("fourier(x, 6.283, 4)", 11),
    ("spline(x)", 12),
    ("spline(x)", 30),
    ("poly(x)", 12),
    ("poly(x)", 30),
]
"""Each with a row count."""


def build_products(frame):
    """Return the columns of the `frame`, and the product of each pair."""
    return PolynomialFeatures(interaction_only=True, include_bias=False).fit_transform(frame)


def build_penguin_design(penguins):
    """Return X, which is flipper length, species and their products, and y, which is body mass."""
    penguins = penguins.dropna(subset=["flipper_length_mm", "body_mass_g"])
    flipper = penguins[["flipper_length_mm"]].to_numpy()
    species = pd.get_dummies(penguins["species"]).to_numpy()[:, 1:]
    return np.column_stack([flipper, species, flipper * species]), penguins["body_mass_g"]


def load_bundled_designs():
    """Return X, y and the estimator's settings by name, for the tables that come with scikit-learn."""
    diabetes, progress = datasets.load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    cancer = datasets.load_breast_cancer().data
    exercises, body = datasets.load_linnerud(return_X_y=True)
    iris = datasets.load_iris().data
    crossed = {"basis": PolynomialFeatures(interaction_only=True)}
    return {
        "Diabetes": (diabetes, progress, {}),
        "Diabetes, the first 22 rows": (diabetes[:22], progress[:22], {}),
        "Diabetes, with all products": (build_products(diabetes), progress, {}),
        "Breast cancer, radius on the rest": (cancer[:, 1:], cancer[:, 0], {}),
        "Linnerud, with products as the basis": (exercises, body[:, 0], crossed),
        "Iris, cubics": (iris[:, :3], iris[:, 3], {"basis": "polynomial", "terms": 4}),
    }


def load_reference_designs(directory):
    """Return X, y and the estimator's settings by name, for the tables in the reference data's `directory`."""
    longley = pd.read_csv(directory / "nist" / "Longley.csv")
    filip = pd.read_csv(directory / "nist" / "Filip.csv")
    return {
        "Penguins, flipper × species": (
            *build_penguin_design(pd.read_csv(directory / "mixtures" / "penguins.csv")),
            {},
        ),
        "Longley": (longley.drop(columns="y"), longley["y"], {}),
        "Filip, degree 10": (filip[["x"]], filip["y"], {"basis": "polynomial", "terms": 11}),
    }


def count_hits(intervals, expected):
    """Return 1 where an interval (..., 2) contains the `expected` value, and 0 elsewhere."""
    return 1.0 * ((intervals[..., 0] < expected) & (expected < intervals[..., 1]))


def measure_fit(model, slopes, noise_sd, new_x, new_y):
    """Return the hits of each slope's interval and then of σ's, and the fraction of `new_y` that is covered."""
    slope_hits = count_hits(model.posterior_.interval(0.9).T[-len(slopes) :], slopes)
    noise_hit = count_hits(model.posterior_.noise_interval(0.9), noise_sd)
    return np.r_[slope_hits, noise_hit, count_hits(model.predict_interval(new_x), new_y).mean()]


def measure_real_design(x, y, settings, runs, rng, prior="auto"):
    """Return the coverage of each slope, of σ and of new rows, (K + 1,), with least squares as the true model."""
    x = np.asarray(x, dtype=float)
    reference = BasisRegression(**settings, prior="reference").fit(x, y)
    curve = reference.predict(x)
    noise_sd = reference.mle_.residual_sd
    hits = []
    for _ in range(runs):
        model = BasisRegression(**settings, prior=prior).fit(x, rng.normal(curve, noise_sd))
        hits.append(measure_fit(model, reference.coef_, noise_sd, x, rng.normal(curve, noise_sd)))
    return np.mean(hits, axis=0)


def measure_design(design, signal, runs, rng, prior="auto"):
    """Return the coverage of the first slope, of σ and of new rows, (3,), for a `Design` and one of the `SIGNALS`."""
    slopes = SIGNALS[signal](design.input_count)
    hits = []
    for _ in range(runs):
        x = rng.normal(size=(2, design.row_count, design.input_count))
        x = 1.0 * (x > 0) if design.weighted else x
        y = rng.normal(x @ slopes + 5 * design.intercept)
        rows = np.column_stack([x[0], y[0]])
        weights = None
        if design.weighted:
            rows, weights = np.unique(np.round(2 * rows) / 2, axis=0, return_counts=True)
        model = BasisRegression(prior=prior, fit_intercept=design.intercept).fit(rows[:, :-1], rows[:, -1], weights)
        hits.append(measure_fit(model, slopes, 1, x[1], y[1])[[0, -2, -1]])
    return np.mean(hits, axis=0)


def measure_small_curve(curve, row_count, runs, rng):
    """Return the coverage of a slope, of σ and of new rows, (3,), for a slope beside `curve` of sin x on [0, 6]."""
    hits = []
    for _ in range(runs):
        table = pd.DataFrame({"x": rng.uniform(0, 6, 2 * row_count), "z": rng.normal(size=2 * row_count)})
        table["y"] = rng.normal(np.sin(table["x"]) + table["z"], CURVE_NOISE_SD)
        model = BasisRegression(formula=f"y ~ {curve} + z").fit(table[:row_count])
        hits.append(measure_fit(model, [1], CURVE_NOISE_SD, table[row_count:], table["y"][row_count:].to_numpy()))
    return np.mean(hits, axis=0)


def measure_gap(curve, runs, rng, row_count=80, **settings):
    """Return how often a spline's intervals cover the `curve` among the rows, in a gap and past the end, (3,).

    The rows lie in [0, 3] and [7, 10]. The gap is tested on [4, 6], and the end on [10, 12].
    """
    grids = np.array(
        [np.r_[np.linspace(0.2, 2.8, 5), np.linspace(7.2, 9.8, 5)], *np.linspace([4, 10.2], [6, 12], 10).T]
    )
    hits = []
    for _ in range(runs):
        x = rng.uniform(0, 3, row_count) + 7 * (np.arange(row_count) % 2)
        model = BasisRegression("spline", **settings).fit(x[:, None], rng.normal(curve(x), CURVE_NOISE_SD))
        intervals = model.predict_interval(grids.reshape(-1, 1), noise=False).reshape(*grids.shape, 2)
        hits.append(count_hits(intervals, curve(grids)).mean(axis=1))
    return np.mean(hits, axis=0)


def simulate_level_gap(curve, rng, level_count=2, row_count=80):
    """Return a table with `row_count` rows for each level of g.

    Level "a" follows the `curve` on [0, 3] and [7, 10]. The others follow x/5 on [0, 10].
    """
    levels = np.repeat(list(string.ascii_lowercase[:level_count]), row_count)
    x = rng.uniform(0, 10, len(levels))
    x[:row_count] = rng.uniform(0, 3, row_count) + 7 * (np.arange(row_count) % 2)
    return pd.DataFrame(
        {"x": x, "g": levels, "y": rng.normal(np.where(levels == "a", curve(x), x / 5), CURVE_NOISE_SD)}
    )


def measure_level_gap(curve, runs, rng, level_count=2):
    """Return how often the intervals of spline(x) * g cover the `curve` on [4, 6], where only its level has no rows."""
    grid = pd.DataFrame({"x": np.linspace(4, 6, 10), "g": "a"})
    hits = []
    for _ in range(runs):
        model = BasisRegression(formula="y ~ spline(x) * g").fit(simulate_level_gap(curve, rng, level_count))
        hits.append(count_hits(model.predict_interval(grid, noise=False), curve(grid["x"].to_numpy())))
    return np.mean(hits)


def format_fractions(fractions):
    return [f"{fraction:.2f}" for fraction in fractions]


def print_real_designs(runs, rng):
    directory = os.environ.get("BAYESTWIN_REFERENCE_DATA")
    real_designs = load_bundled_designs() | (load_reference_designs(Path(directory)) if directory else {})
    print_header("Design", "Rows", "Terms", "Worst slope", "Best slope", "σ", "New y")
    for name, (x, y, settings) in real_designs.items():
        *slopes, noise, new_rows = measure_real_design(x, y, settings, runs, rng)
        print_row(name, len(y), len(slopes) + 1, *format_fractions([min(slopes), max(slopes), noise, new_rows]))


def print_simulated_designs(runs, rng):
    print_header("Design", "Rows", "Terms", "Slope", "σ", "New y")
    for design in SIMULATED_DESIGNS:
        by_signal = np.array([measure_design(design, signal, runs, rng) for signal in SIGNALS])
        name = f"{design.input_count} input{'s' if design.input_count > 1 else ''}"
        if design.weighted:
            name += ", weighted"
        elif not design.intercept:
            name += ", no constant"
        cells = [", ".join(format_fractions(fractions)) for fractions in by_signal.T]
        print_row(name, design.row_count, design.input_count + design.intercept, *cells)


def print_small_curves(runs, rng):
    print_header("Model", "Rows", "Slope", "σ", "New y")
    for curve, row_count in SMALL_CURVES:
        print_row(f"`{curve} + z`", row_count, *format_fractions(measure_small_curve(curve, row_count, runs // 2, rng)))


def print_curves(fractions_by_curve):
    for name, fractions in (fractions_by_curve | {"Mean": np.mean(list(fractions_by_curve.values()), axis=0)}).items():
        print_row(name, *format_fractions(fractions))


def print_gaps(runs, rng):
    print_header("Curve", "Among the rows", "In the gap", "Past the end")
    print_curves({name: measure_gap(curve, runs // 10, rng) for name, curve in CURVES.items()})


def print_level_gaps(runs, rng):
    print_header("Curve", "2 levels", "5 levels")
    print_curves(
        {name: [measure_level_gap(curve, runs // 40, rng, count) for count in (2, 5)] for name, curve in CURVES.items()}
    )


def main(runs):
    warnings.simplefilter("ignore", RegressionWarning)
    for print_table in (print_real_designs, print_simulated_designs, print_small_curves, print_gaps, print_level_gaps):
        print_table(runs, np.random.default_rng(0))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else RUNS)
