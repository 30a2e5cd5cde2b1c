"""`BasisRegression`: against reference results, on ill-conditioned inputs, and its invariances."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from bayestwin.analytic import BasisRegression, GaussianPrior, NormalInverseGammaPrior, RegressionWarning
from bayestwin.analytic.regression.basis import FAMILIES
from helpers import simulate_curve

pytestmark = pytest.mark.filterwarnings("ignore::bayestwin.analytic.RegressionWarning")
GRID = np.linspace(-2, 2, 7)[:, None]


@parametrize_with_checks([BasisRegression(), BasisRegression("spline", terms=4)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_cubic_in_calendar_years():
    u = np.arange(1990, 2021) - 2005.0
    with pytest.warns(RegressionWarning, match="noise is zero"):
        fit = BasisRegression("polynomial", terms=4).fit(u[:, None] + 2005, 3 + 0.5 * u + 0.02 * u**2 + 0.001 * u**3)
    assert_allclose([fit.coef_[1:], fit.mle_.coefficients[2:]], [[-5.995, 0.001]] * 2, rtol=1e-10)


def test_columns_of_very_different_sizes():
    x = np.random.default_rng(0).normal(size=(100, 2)) * [1e6, 0.1]
    assert_allclose(BasisRegression().fit(x, x @ [1e-6, 10]).coef_, [1e-6, 10], rtol=1e-9)


def test_timestamps():
    assert_allclose(
        BasisRegression().fit(1.7e9 + np.arange(50)[:, None], 2 + 0.5 * np.arange(50)).coef_, 0.5, rtol=1e-12
    )


def test_a_huge_response():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 1))
    assert_allclose(BasisRegression().fit(x, 1e6 * (1 + 2 * x[:, 0] + rng.normal(0, 0.1, 100))).coef_, 2e6, rtol=0.02)


def test_intervals_include_the_intercepts_uncertainty():
    x = np.arange(2000.0, 2010)[:, None]
    y = np.random.default_rng(0).normal(size=10) + np.arange(10)
    new_x = np.array([[2004.5], [2004], [2005], [0]])
    assert BasisRegression().fit(x, y).predict(new_x, return_std=True)[1].argmin() == 0
    fit = BasisRegression(prior="reference").fit(x, y)
    classical = 1.8595480375 * fit.mle_.residual_sd * np.sqrt(1 + 1 / 10 + (new_x[:, 0] - 2004.5) ** 2 / 82.5)
    assert_allclose(np.diff(fit.predict_interval(new_x))[:, 0] / 2, classical)


def test_more_columns_than_rows():
    x, y = simulate_curve(0, 4, 9)
    with pytest.warns(RegressionWarning, match="MLE is not unique: there are 4 rows for 9 terms"):
        fit = BasisRegression(prior=GaussianPrior(covariance=2, noise_sd=0.5), fit_intercept=False).fit(x, y)
    assert_allclose(fit.posterior_.covariance, np.linalg.inv(x.T @ x / 0.25 + np.eye(9) / 2), atol=1e-12)
    assert "ridge" not in fit.notes_[0]
    with pytest.warns(RegressionWarning, match="do not identify.*fewer inputs.*GaussianPrior.*--prior gaussian"):
        assert np.linalg.matrix_rank(BasisRegression().fit(x, y).posterior_.weights.covariance) == 10


@pytest.mark.parametrize("extra", [lambda x: 0 * x + 7, lambda x: 2.54 * x])
def test_a_constant_or_duplicated_column_is_named(extra):
    x, y = simulate_curve(0)
    table = pd.DataFrame({"size": x[:, 0], "extra": extra(x[:, 0])})
    with pytest.warns(RegressionWarning, match="'extra'"):
        fit = BasisRegression().fit(table, y)
    assert fit.mle_ is None and fit.terms_ == ["constant", "size", "extra"]
    assert_allclose(fit.predict(table), BasisRegression().fit(x, y).predict(x), atol=0.02)
    with pytest.raises(ValueError, match="'extra'"):
        BasisRegression(prior="flat").fit(table, y)


@pytest.mark.parametrize("prior", ["auto", "flat"])
@pytest.mark.parametrize("level", [0.0, 0.1])
def test_a_constant_response(prior, level):
    with pytest.warns(RegressionWarning, match="noise is zero"):
        mean, sd = (
            BasisRegression(prior=prior).fit(simulate_curve(0)[0], np.full(60, level)).predict(GRID, return_std=True)
        )
    assert_allclose(mean, level, atol=1e-12)
    assert np.all(sd < 1e-9)


def test_redundant_terms_do_not_make_a_noisy_fit_exact():
    x, y = simulate_curve(0, 12)
    assert not BasisRegression("spline", terms=14).fit(x.round(), y).fit_.is_noiseless
    assert BasisRegression("spline", terms=4).fit(np.c_[x, x], x[:, 0] ** 2).fit_.is_noiseless


def test_integer_inputs_do_not_overflow():
    x = np.arange(1000, 2001, 50)[:, None]
    assert_allclose(BasisRegression("polynomial", terms=7).fit(x, x[:, 0].astype(float) ** 6).predict([[2000]]), 6.4e19)


@pytest.mark.parametrize("basis", FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_units_offsets_and_row_order_change_nothing(basis, seed):
    x, y = simulate_curve(seed, column_count=2)
    rng = np.random.default_rng(seed)
    unit = 10 ** rng.uniform(-4, 4, 3)
    offset = rng.normal(0, 1e3, 3)
    order = rng.permutation(60)
    plain = BasisRegression(basis, terms=5).fit(x, y)
    transformed = BasisRegression(basis, terms=5).fit(
        ((x + offset[:2]) * unit[:2])[order], ((y + offset[2]) * unit[2])[order]
    )
    assert_allclose(
        transformed.predict_interval((x + offset[:2]) * unit[:2]) / unit[2] - offset[2],
        plain.predict_interval(x),
        atol=1e-7,
    )
    assert_allclose(transformed.log_evidence_ + 60 * np.log(unit[2]), plain.log_evidence_, atol=1e-6)


@pytest.mark.parametrize("basis", FAMILIES)
@pytest.mark.parametrize("prior", ["auto", "flat", GaussianPrior(mean=0.2, covariance=3, noise_sd=0.3)])
def test_batches_equal_one_fit(basis, prior):
    x, y = simulate_curve(1)
    settings = {"terms": 5, "prior": prior, "domain": None if basis == "polynomial" else (-3, 3)}
    expected = BasisRegression(basis, **settings).fit(x, y)
    batched = BasisRegression(basis, **settings)
    for rows in np.split(np.argsort(x[:, 0]), [1, 4, 30]):
        batched.partial_fit(x[rows], y[rows])
    assert_allclose(batched.posterior_.mean, expected.posterior_.mean, atol=1e-8)
    assert_allclose(batched.posterior_.covariance, expected.posterior_.covariance, atol=1e-8)


def test_blocks_and_weights_equal_plain_rows():
    x, y = simulate_curve(2, 3000)
    counts = np.random.default_rng(2).integers(0, 40, 3000)
    weighted = BasisRegression("gaussian", terms=6).fit(x, y, counts)
    repeated = BasisRegression("gaussian", terms=6).fit(x.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(weighted.predict_interval(GRID), repeated.predict_interval(GRID))
    assert_allclose(weighted.mle_.standard_errors, repeated.mle_.standard_errors)


def test_a_linear_fit_ignores_nan_in_a_row_of_weight_zero():
    x, y = simulate_curve(2)
    x[0] = np.nan
    assert_allclose(BasisRegression().fit(x, y, np.arange(60) > 0).coef_, BasisRegression().fit(x[1:], y[1:]).coef_)


def test_a_stated_prior_is_in_raw_units():
    x, y = simulate_curve(3)
    design = np.vander(x[:, 0] + 10, 3, increasing=True)
    mean = np.array([5, -1, 0.1])
    covariance = np.diag([9, 4, 0.01]) + 0.005
    fit = BasisRegression(
        "polynomial", terms=3, prior=NormalInverseGammaPrior(mean=mean, covariance=covariance, shape=2, scale=1)
    ).fit(x + 10, y)
    precision = np.linalg.inv(covariance)
    assert_allclose(
        fit.posterior_.mean, np.linalg.solve(design.T @ design + precision, design.T @ y + precision @ mean), rtol=1e-8
    )
    assert_allclose(fit.prior_.weights.covariance, covariance)


def test_evidence_chooses_the_true_degree():
    rng = np.random.default_rng(5)
    x = rng.uniform(-2, 2, (200, 1))
    fit = BasisRegression("polynomial").fit(x, x[:, 0] ** 3 - x[:, 0] + rng.normal(0, 0.3, 200))
    assert len(fit.terms_) == max(fit.selection_, key=lambda row: row[1])[0] == 4


@pytest.mark.parametrize(("prior", "rows"), [("auto", 15), ("auto", 60), ("reference", 8)])
def test_predictive_intervals_cover(prior, rows):
    rng = np.random.default_rng(6)
    hits = []
    for _ in range(400):
        x = rng.normal(size=(rows + 50, 2))
        y = 3 + x @ rng.normal(size=2) + rng.normal(size=len(x))
        low, high = BasisRegression(prior=prior).fit(x[:rows], y[:rows]).predict_interval(x[rows:]).T
        hits.append(np.mean((low < y[rows:]) & (y[rows:] < high)))
    assert np.mean(hits) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("prior", ["flat", GaussianPrior(covariance=4, noise_sd=0.3)])
def test_leave_one_out_matches_refits(prior):
    x, y = simulate_curve(7, 20)
    model = BasisRegression("polynomial", terms=4, prior=prior)
    refits = [
        model.fit(np.delete(x, i, 0), np.delete(y, i)).fit_.predictor.predictive(x[[i]]).logpdf(y[i])[0]
        for i in range(20)
    ]
    assert_allclose(model.fit(x, y).leave_one_out(x, y), refits, atol=1e-9, rtol=0)


@pytest.mark.parametrize("basis", [PolynomialFeatures(3), lambda x: np.c_[x, x**2, x**3]])
def test_a_custom_basis(basis):
    x, y = simulate_curve(8)
    assert_allclose(BasisRegression(basis, prior="flat").fit(x, y).posterior_.mean, np.polyfit(x[:, 0], y, 3)[::-1])


def test_pipelines_and_grid_search():
    search = GridSearchCV(
        make_pipeline(StandardScaler(), BasisRegression("polynomial")), {"basisregression__terms": [1, 2, 6]}
    )
    assert search.fit(*simulate_curve(9)).best_params_ == {"basisregression__terms": 6}


@pytest.mark.parametrize("basis", ["polynomial", "fourier", "spline"])
@pytest.mark.parametrize("prior", ["auto", "reference"])
def test_inputs_with_few_values_do_not_limit_the_other_curves_sizes(basis, prior):
    x, y = simulate_curve(10, 200)
    rng = np.random.default_rng(10)
    table = np.c_[x, rng.integers(2, size=200), rng.integers(3, size=200)]
    fit = BasisRegression(basis, prior=prior).fit(table, y + 3 * table[:, 1])
    assert_allclose(fit.predict([[np.pi / 2, 0, 1], [np.pi / 2, 1, 1]]), [1, 4], atol=0.2)


def test_irrelevant_columns_do_not_shrink_a_real_effect():
    rng = np.random.default_rng(11)
    covered = []
    for _ in range(200):
        x = rng.normal(size=(100, 30))
        low, high = BasisRegression().fit(x, x[:, 0] + rng.normal(size=100)).posterior_.interval(0.9)[:, 1]
        covered.append(low < 1 < high)
    assert np.mean(covered) > 0.8


def test_a_column_that_varies_only_by_rounding_is_constant():
    x, y = simulate_curve(12)
    fit = BasisRegression().fit(np.c_[x, np.resize([0.3, 0.1 + 0.2], 60)], y)
    assert "'x1'" in fit.notes_[0] and abs(fit.coef_[1]) < 1e-6


def test_heavy_weights_do_not_make_selection_interpolate():
    x = np.arange(10.0)[:, None]
    fit = BasisRegression("polynomial").fit(x, 2 * x[:, 0] + np.random.default_rng(13).normal(size=10), np.full(10, 50))
    assert len(fit.terms_) <= 8 and not fit.notes_


def test_coefficients_that_cancel_are_flagged_and_columns_are_checked():
    x, y = simulate_curve(14)
    assert "cancel" in BasisRegression("polynomial", terms=4).fit(x + 1.7e9, y).notes_[0]
    with pytest.raises(ValueError, match="linear_columns"):
        BasisRegression("spline", linear_columns=["size"]).fit(x, y)


def test_dates_are_days_however_they_are_stored():
    days = np.arange(19_000.0, 19_040)
    y = 2 * days + np.cos(days)
    other = np.sin(days)
    plain = BasisRegression().fit(np.c_[days, other], y)
    dates = pd.Series(days.astype("datetime64[D]").astype("datetime64[s]"))
    fit = BasisRegression().fit(pd.DataFrame({"date": dates, "other": other}), y)
    assert_allclose(fit.coef_, plain.coef_)
    for stored in (dates.dt.as_unit("ns"), dates.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")):
        assert_allclose(fit.predict(pd.DataFrame({"date": stored, "other": other})), plain.predict(np.c_[days, other]))
    assert_allclose(BasisRegression().fit(dates.to_numpy()[:, None], y).coef_, 2, atol=0.01)
