"""Penalized splines: their smoothing, their tails, and their intervals where there are no rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate, optimize, stats

from bayestwin.analytic import BasisRegression, ExtrapolationWarning, RegressionWarning
from bayestwin.analytic.numerics.qr import compute_r_factor
from bayestwin.analytic.regression import model_selection, smoothing
from bayestwin.analytic.regression.smoothing import estimate_smoothing
from benchmarks.coverage import CURVES, measure_gap, measure_level_gap, simulate_level_gap
from helpers import read_co2, simulate_curve, simulate_table

pytestmark = pytest.mark.filterwarnings("ignore::bayestwin.analytic.RegressionWarning")


def measure_mean_gap_coverage(runs):
    rng = np.random.default_rng(0)
    return np.mean([measure_gap(function, runs, rng) for function in CURVES.values()], axis=0)


def test_intervals_cover_among_the_rows_across_a_gap_and_past_the_end(monkeypatch):
    assert measure_mean_gap_coverage(12).min() >= 0.85
    monkeypatch.setattr(model_selection, "_GAP_SIZE", 0)
    assert measure_mean_gap_coverage(6)[1] < 0.8


def test_a_sine_is_covered_across_a_gap():
    assert measure_gap(np.sin, 60, np.random.default_rng(0))[1] >= 0.8


@pytest.mark.parametrize("name", ["sin x", "a line"])
def test_intervals_widen_in_a_gap_and_past_the_ends(name):
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(0, 3, 50), rng.uniform(7, 10, 50)]
    model = BasisRegression("spline").fit(x[:, None], rng.normal(CURVES[name](x), 0.2))
    inside, gap, near, far = np.diff(model.predict_interval([[1.5], [5], [11], [14]], noise=False))[:, 0]
    assert min(gap, near) > 1.5 * inside and far > 3 * near


def test_the_warning_over_a_gap_says_that_the_posterior_is_unique():
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(0, 3, 50), rng.uniform(7, 10, 50)]
    table = pd.DataFrame({"x": x, "y": rng.normal(np.sin(x), 0.2)})
    model = BasisRegression(formula="y ~ spline(x, 20)")
    with pytest.warns(RegressionWarning, match="MLE is not unique.*'x: spline 10'.*posterior is unique.*penalty"):
        model.fit(table)
    assert model.mle_ is None
    assert np.linalg.matrix_rank(model.posterior_.covariance) == 21
    with pytest.warns(RegressionWarning, match="10 rows for 21 terms. The posterior is unique"):
        model.fit(table[::10])
    assert "do not identify" not in model.notes_[0]

    # The penalty does not cover a slope that the spline already spans.
    with pytest.warns(RegressionWarning, match="MLE is not unique") as warnings:
        BasisRegression(formula="y ~ x + spline(x, 20)").fit(table)
    assert "posterior is unique" not in str(warnings[0].message)


@pytest.mark.parametrize("prior", ["auto", "reference"])
@pytest.mark.parametrize("terms", [2, 3, 4, 9])
def test_tails_are_the_tangents_at_the_ends(prior, terms):
    x, y = simulate_curve(0)
    model = BasisRegression("spline", terms=terms, prior=prior).fit(x, y)
    for end, direction in [(x.min(), -1), (x.max(), 1)]:
        grid = end + direction * np.array([-1e-6, 0, 1, 5, 100])
        slopes = np.diff(model.predict(grid[:, None])) / np.diff(grid)
        assert_allclose(slopes, slopes[0], rtol=1e-4)


def test_with_a_knot_at_each_row_the_fit_is_scipys_smoothing_spline():
    """Rows at the knots make the penalized spline the exact minimizer over all curves."""
    u = np.linspace(-1, 1, 15)
    y = np.random.default_rng(0).normal(np.sin(3 * u), 0.2)
    model = BasisRegression("spline", terms=17).fit(u[:, None], y)
    expected = interpolate.make_smoothing_spline(u, y, lam=model.fit_.auto_prior.strengths[0])
    grid = np.linspace(-1, 1, 50)
    assert_allclose(model.predict(grid[:, None]), expected(grid), atol=1e-9)


def test_past_the_end_the_variance_is_that_of_a_spline_with_more_knots():
    """The wider basis has the same knots among the rows. Its λ and its scale of u differ by factors that cancel."""
    x, y = simulate_curve(1)
    narrow = BasisRegression("spline", terms=15, domain=(-3, 3)).fit(x, y)
    wide = BasisRegression("spline", terms=39, domain=(-9, 9)).fit(x, y)
    points = [[-7], [5], [8]]
    assert_allclose(narrow.predict_interval(points, noise=False), wide.predict_interval(points, noise=False), rtol=0.05)


def test_smoothing_parameters_are_a_third_of_the_optimum_of_a_dense_likelihood():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(40, 12))
    y = design @ np.r_[rng.normal(0, 3, 5), rng.normal(0, 0.3, 7)] + rng.normal(size=40)
    norms = np.array([np.sum(design[:, :5] ** 2), np.sum(design[:, 5:] ** 2)])

    def compute_negative_log_posterior(logs):
        strengths = np.exp(logs[:2])
        covariance = np.exp(2 * logs[2]) * (np.eye(40) + design / np.repeat(strengths, [5, 7]) @ design.T)
        return np.sum(strengths / norms) / 2 - logs[2] - stats.multivariate_normal(cov=covariance).logpdf(y)

    expected = np.exp(optimize.minimize(compute_negative_log_posterior, np.zeros(3)).x[:2]) / 3
    result = estimate_smoothing(compute_r_factor(np.c_[design, y]), [5, 7], norms, 40, 40, 1e-30)
    assert_allclose(result.strengths, expected, rtol=2e-3)


def test_each_curve_has_its_own_smoothing():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(0, 10, (300, 2)), columns=["a", "b"])
    table["y"] = rng.normal(np.sin(2 * table["a"]) + table["b"], 0.2)
    wave, line = BasisRegression(formula="y ~ spline(a, 20) + spline(b, 20)").fit(table).fit_.auto_prior.strengths
    assert line > 1000 * wave


@pytest.mark.parametrize("level_count", [2, 5])
def test_intervals_cover_a_gap_in_one_level(level_count):
    rng = np.random.default_rng(0)
    assert np.mean([measure_level_gap(function, 3, rng, level_count) for function in CURVES.values()]) >= 0.8


@pytest.mark.parametrize(("query", "is_raised"), [("x < 3 or x > 7", True), ("x < 4", True), ("x > 0", False)])
def test_an_interval_that_one_level_lacks_raises_the_minimum_size(query, is_raised):
    table = simulate_level_gap(CURVES["a line"], np.random.default_rng(0), level_count=3)
    model = BasisRegression(formula="y ~ spline(x) * g").fit(table.query(f"g == 'b' or (g == 'c' and ({query}))"))
    assert (min(model.candidates_) == (10,)) == is_raised


@pytest.mark.parametrize(
    "formula",
    ["spline(t, 8) * {g}", "spline(t, 5) * ({g} + C(k))", "{g} * spline(t, 4) * a", "{g} * bumps(t, 5) * C(k)"],
)
def test_the_prior_does_not_depend_on_the_baseline(formula):
    table = simulate_table(0)
    new_rows = simulate_table(1, 20).assign(t=np.linspace(-2, 12, 20))
    first, last = (BasisRegression(formula="y ~ " + formula.format(g=f"C(g, '{level}')")).fit(table) for level in "pr")
    assert_allclose(first.predict_interval(new_rows), last.predict_interval(new_rows), rtol=1e-6)
    assert first.log_evidence_ == pytest.approx(last.log_evidence_)


def test_a_level_borrows_a_shared_curve_across_its_gap():
    rng = np.random.default_rng(0)
    table = simulate_level_gap(np.sin, rng, level_count=5)
    table["y"] = rng.normal(np.sin(1.5 * table["x"]), 0.2)
    grid = pd.DataFrame({"x": np.linspace(4, 6, 10), "g": "a"})
    crossed = BasisRegression(formula="y ~ spline(x) * g").fit(table)
    separate = BasisRegression(formula="y ~ g + spline(x):g").fit(table)
    crossed_error, separate_error = (np.abs(fit.predict(grid) - np.sin(1.5 * grid["x"])) for fit in (crossed, separate))
    assert crossed_error.max() < 0.3 < separate_error.max()


def test_levels_with_few_rows_pool_their_smoothing(monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(0, 10, 100), "g": np.arange(100) % 20})
    table["y"] = rng.normal(np.sin(0.6 * table["x"]), 0.2)

    def measure_strength_ratio():
        strengths = BasisRegression(formula="y ~ spline(x, 5) * C(g)").fit(table).fit_.auto_prior.strengths[1:]
        return strengths.max() / strengths.min()

    assert measure_strength_ratio() < 10
    monkeypatch.setattr(smoothing, "_POOLING_DOF", 0)
    assert measure_strength_ratio() > 100


def test_co2_three_years_ahead():
    table = read_co2()
    model = BasisRegression(formula="co2 ~ spline(date) + fourier(date, 365.25)").fit(table[table["date"] < "1999"])
    last = table.tail(1)
    with pytest.warns(ExtrapolationWarning, match="'date' is past the fitted range"):
        low, high = model.predict_interval(last)[0]
    assert low < 371.5 < high
    assert model.predict(last)[0] == pytest.approx(371.5, abs=6)
    assert model.is_outside_range(last).all()
