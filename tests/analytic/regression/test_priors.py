"""The default prior: the coverage of its intervals, its evidence, and its invariances."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler

from bayestwin.analytic import BasisRegression, NormalInverseGammaPrior
from bayestwin.comparisons import verify_regression
from benchmarks.coverage import (
    SIGNALS,
    SIMULATED_DESIGNS,
    Design,
    build_penguin_design,
    load_bundled_designs,
    measure_design,
    measure_real_design,
    measure_small_curve,
)
from helpers import get_reference_path, simulate_table

pytestmark = pytest.mark.filterwarnings("ignore::bayestwin.analytic.RegressionWarning")
DESIGNS = load_bundled_designs()
CURVE_BASES = ["polynomial", "gaussian", "spline", "fourier"]


def simulate_sine(x, rng):
    return np.sin(2 * np.pi * x) + rng.normal(0, 0.2, len(x))


def measure_max_error(model, x):
    grid = np.linspace(x.min(), x.max(), 300)
    return np.abs(model.predict(grid[:, None]) - np.sin(2 * np.pi * grid)).max()


@pytest.mark.parametrize("name", [name for name in DESIGNS if "all products" not in name])
def test_every_slopes_interval_covers_on_a_real_design(name):
    """At 400 runs, a fraction of 0.9 has a standard error of 0.015."""
    slopes = measure_real_design(*DESIGNS[name], 400, np.random.default_rng(0))[:-2]
    assert slopes.min() >= 0.85
    assert slopes.max() <= 0.96


def test_the_coverage_count_rejects_a_prior_that_shrinks():
    ridge = NormalInverseGammaPrior(mean=0, covariance=1, shape=1, scale=1)
    rng = np.random.default_rng(0)
    assert measure_real_design(*DESIGNS["Diabetes, the first 22 rows"], 50, rng, ridge)[:-2].min() < 0.5
    assert measure_design(Design(50, 40), "strong", 50, rng, ridge).min() < 0.5


@pytest.mark.parametrize("design", SIMULATED_DESIGNS, ids=str)
def test_slope_noise_and_prediction_intervals_cover_with_few_rows_per_term(design):
    """At 600 runs, a fraction of 0.9 has a standard error of 0.012."""
    rng = np.random.default_rng(0)
    assert np.mean([measure_design(design, signal, 200, rng) for signal in SIGNALS], axis=0).min() >= 0.85


@pytest.mark.parametrize("curve", ["spline(x, 8)", "bumps(x, 8)", "fourier(x, 6.283, 4)"])
def test_intervals_cover_beside_a_curve_with_one_residual_degree_of_freedom(curve):
    assert measure_small_curve(curve, 11, 400, np.random.default_rng(0)).min() >= 0.85


@pytest.mark.parametrize(("row_count", "input_count"), [(3, 1), (12, 9), (50, 40), (200, 3)])
def test_intervals_of_slopes_are_those_of_statsmodels(row_count, input_count):
    rng = np.random.default_rng(row_count)
    x = rng.normal(size=(row_count, input_count))
    y = x[:, 0] + rng.normal(size=row_count)
    expected = sm.OLS(y, sm.add_constant(x)).fit()
    model = BasisRegression().fit(x, y)
    assert_allclose(model.posterior_.interval(0.9).T, expected.conf_int(0.1), atol=1e-9)
    assert_allclose(model.predict_interval(x), expected.get_prediction().conf_int(obs=True, alpha=0.1), atol=1e-9)


def test_the_evidence_is_a_multivariate_t_density_under_zellners_prior():
    rng = np.random.default_rng(0)
    design = sm.add_constant(rng.normal(size=(15, 3)))
    y = design @ [5, 3, 0, 1] + rng.normal(size=15)
    least_squares = sm.OLS(y, design).fit()
    g = least_squares.ess / least_squares.scale
    shape = least_squares.scale * (np.eye(15) + g * design @ np.linalg.pinv(design))
    expected = stats.multivariate_t(np.full(15, y.mean()), shape, df=2).logpdf(y)
    assert g > 15
    assert BasisRegression().fit(design[:, 1:], y).log_evidence_ == pytest.approx(expected)


@pytest.mark.parametrize("copies", [1, 3])
def test_intervals_show_that_more_terms_than_rows_are_not_identified(copies):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 40))
    y = 5 * x[:, 0] + rng.normal(size=20)
    model = BasisRegression().fit(x.repeat(copies, axis=0), y.repeat(copies))
    low, high = model.posterior_.interval(0.9)[:, 1:]
    assert np.all((low < 0) & (high > 0) & (high - low > y.std()))
    low, high = model.posterior_.noise_interval(0.9)
    assert low < 0.05 * y.std() and high > y.std()
    assert not model.fit_.is_noiseless


def test_a_duplicated_column_leaves_the_other_intervals_classical():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, 3))
    y = x @ [1, 2, 3] + rng.normal(0, 0.1, 8)
    plain = BasisRegression().fit(x, y).posterior_
    duplicated = BasisRegression().fit(np.c_[x, 100 * x[:, 2]], y).posterior_
    assert_allclose(duplicated.interval(0.9)[:, :3], plain.interval(0.9)[:, :3])
    assert_allclose(duplicated.noise_interval(0.9), plain.noise_interval(0.9))
    assert np.diff(duplicated.interval(0.9)[:, 3]) > 10 * np.diff(plain.interval(0.9)[:, 3])


@pytest.mark.parametrize(
    "formula", ["spline(t, 5) * poly(b, 2)", "spline(t) + spline(b):a + a", "a * g * C(k) + t + spline(t, 4)"]
)
@pytest.mark.parametrize("row_count", [15, 60])
def test_products_and_undetermined_terms_do_not_depend_on_units_or_offsets(formula, row_count):
    table = simulate_table(row_count, row_count)
    rescaled = table.assign(t=37 * table["t"] - 500, b=table["b"] / 3e3 + 1, a=table["a"] * 7, y=table["y"] * 1e4 + 9)
    plain = BasisRegression(formula=f"y ~ {formula}").fit(table)
    other = BasisRegression(formula=f"y ~ {formula}").fit(rescaled)
    intervals = other.predict_interval(rescaled.assign(t=rescaled["t"] + 37 * 2))
    assert_allclose((intervals - 9) / 1e4, plain.predict_interval(table.assign(t=table["t"] + 2)), rtol=1e-6)
    assert other.log_evidence_ + row_count * np.log(1e4) == pytest.approx(plain.log_evidence_)


def test_the_penguins_product_is_near_least_squares():
    model = BasisRegression().fit(*build_penguin_design(pd.read_csv(get_reference_path("mixtures", "penguins.csv"))))
    assert model.coef_[-1] == pytest.approx(21.8, abs=0.1)
    assert np.sqrt(model.posterior_.covariance[-1, -1]) == pytest.approx(6.9, abs=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_the_fit_does_not_depend_on_how_columns_are_combined_or_centred(seed):
    rng = np.random.default_rng(seed)
    x, new = rng.normal(size=(2, 12 + 10 * seed, 4))
    y = x[:, 0] + rng.normal(size=len(x))
    mix = rng.normal(size=(4, 4))
    shift = 100 * rng.normal(size=4)
    plain = BasisRegression().fit(x, y)
    mixed = BasisRegression().fit(x @ mix + shift, y)
    assert_allclose(mixed.predict_interval(new @ mix + shift), plain.predict_interval(new), atol=1e-8)
    assert mixed.log_evidence_ == pytest.approx(plain.log_evidence_)


@pytest.mark.parametrize(
    "settings",
    [*({"basis": basis} for basis in CURVE_BASES), *({"basis": basis, "terms": 14} for basis in CURVE_BASES[1:])],
)
def test_a_curves_error_is_bounded_across_a_gap(settings):
    """The sine's amplitude is 1, so a curve that only flattens has a smaller error than that."""
    for rng in np.random.default_rng(0).spawn(5):
        x = np.r_[rng.uniform(0, 0.3, 25), rng.uniform(0.7, 1, 25)]
        assert measure_max_error(BasisRegression(**settings).fit(x[:, None], simulate_sine(x, rng)), x) < 1.5


@pytest.mark.parametrize(
    "settings",
    [
        {"basis": "polynomial", "terms": 14},
        {"basis": PolynomialFeatures(12)},
        {"basis": lambda x: np.exp(-12 * (x - np.linspace(0, 1, 12)) ** 2)},
    ],
)
def test_intervals_of_powers_and_custom_features_cover_across_a_gap(settings):
    """They have no penalty, so the curve may oscillate there, and its intervals must widen to match."""
    hits = []
    for rng in np.random.default_rng(0).spawn(200):
        x = np.r_[rng.uniform(0, 0.3, 25), rng.uniform(0.7, 1, 25)]
        model = BasisRegression(**settings).fit(x[:, None], simulate_sine(x, rng))
        low, high = model.predict_interval([[0.45]], noise=False)[0]
        hits.append(low < np.sin(0.9 * np.pi) < high)
    assert np.mean(hits) >= 0.85


@pytest.mark.parametrize("basis", CURVE_BASES)
def test_weights_and_copies_give_one_fit_near_the_sine(basis):
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 1, 12)
    y = simulate_sine(x, rng)
    weighted = BasisRegression(basis).fit(x[:, None], y, np.full(12, 6))
    order = rng.permutation(72) % 12
    copied = BasisRegression(basis).fit(x[order, None], y[order])
    assert_allclose(copied.selection_, weighted.selection_)
    assert_allclose(copied.posterior_.interval(0.9), weighted.posterior_.interval(0.9), atol=1e-6)
    assert measure_max_error(copied, x) < 0.8
    assert verify_regression(copied, x[order, None], y[order], method="exact").verdict == "agree"


def test_a_transformer_is_fitted_with_the_weights():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(20, 2))
    y = rng.normal(size=20)
    counts = rng.integers(1, 5, 20)
    weighted = BasisRegression(StandardScaler()).fit(x, y, counts)
    copied = BasisRegression(StandardScaler()).fit(x.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(weighted.coef_, copied.coef_)


def test_a_one_hot_encoder_is_evaluated_only_at_its_codes():
    codes = np.arange(60.0)[:, None] % 3
    y = 2 * (codes[:, 0] == 1) + np.random.default_rng(3).normal(0, 0.1, 60)
    assert_allclose(BasisRegression(OneHotEncoder(drop="first")).fit(codes, y).coef_, [2, 0], atol=0.1)
