"""Fitted regressions against their PyMC twins."""

import json
from dataclasses import replace

import arviz as az
import dask.dataframe
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bayestwin.analytic import BasisRegression, GaussianPrior, NormalInverseGammaPrior
from bayestwin.analytic.regression import basis as basis_module
from bayestwin.analytic.regression import estimator, fit, priors, smoothing
from bayestwin.analytic.regression.basis import FAMILIES
from bayestwin.analytic.regression.formula import encoding
from bayestwin.analytic.regression.formula.expressions import Response
from bayestwin.analytic.validation import tables
from bayestwin.comparisons import check, exact_draws, verify_regression
from bayestwin.comparisons.estimators.regression.integration import integrate
from bayestwin.comparisons.result import COARSE_RESOLUTION
from bayestwin.models import unknown_noise as twin
from helpers import get_reference_path, list_failed_checks, simulate_curve, simulate_table, subsample_cases

PRIORS = [
    "auto",
    "flat",
    "reference",
    GaussianPrior(mean=0.1, covariance=2, noise_sd=0.4),
    NormalInverseGammaPrior(covariance=9, shape=2, scale=0.3),
]


@pytest.mark.parametrize(
    ("basis", "prior"), subsample_cases([(basis, prior) for basis in FAMILIES for prior in PRIORS], 6)
)
def test_every_basis_with_every_prior(basis, prior):
    x, y = simulate_curve(0, column_count=3 if basis == "linear" else 1)
    fit = BasisRegression(basis, terms=4, prior=prior).fit(x, y)
    result = verify_regression(fit, x, y, resolution=COARSE_RESOLUTION)
    assert result.verdict == "agree"
    assert check(fit, result.draws).verdict == "agree"  # in the user's units too


def test_a_large_weighted_table_and_the_wrong_table():
    x, y = simulate_curve(1, 200_000)
    weights = np.random.default_rng(1).uniform(0, 3, 200_000)
    fit = BasisRegression("polynomial", terms=4).fit(x + 2000, y, weights)
    assert verify_regression(fit, x + 2000, y, weights, resolution=COARSE_RESOLUTION).verdict == "agree"
    assert "density" in list_failed_checks(
        verify_regression(fit, x[1:] + 2000, y[1:], weights[1:], resolution=COARSE_RESOLUTION)
    )


def verify_exactly(fit, *data):
    return verify_regression(fit, *data, method="exact")


@pytest.mark.parametrize("seed", range(12))
def test_correct_fits_agree_in_any_units(seed):
    rng = np.random.default_rng(seed)
    x, y = simulate_curve(seed, rng.choice([12, 60, 3000]), column_count=2)
    x = (x + rng.choice([0, 2000])) * 10.0 ** rng.integers(-6, 7)
    y = (y + rng.choice([0, 1e4])) * 10.0 ** rng.integers(-9, 9)
    x[:, 1] = x[:, 1] > np.median(x[:, 1]) if seed % 2 else x[:, 1]
    weights = [None, rng.integers(1, 4, len(y)), rng.uniform(0.5, 3, len(y))][seed % 3]
    basis = list(FAMILIES)[seed % 5]
    prior = rng.choice(["auto", "flat", "reference"])
    fit = BasisRegression(basis, terms=int(rng.integers(2, 5)), prior=str(prior), fit_intercept=seed % 4 > 0)
    assert verify_exactly(fit.fit(x, y, weights), x, y, weights).verdict == "agree"


@pytest.mark.parametrize(
    ("owner", "name", "change", "caught_by"),
    [
        (basis_module.Basis, "_compute_rescaling", lambda matrix: matrix.T, "coefficients"),
        (basis_module.Basis, "build_design", lambda design: 1.001 * design, "density"),
        (BasisRegression, "predict_interval", lambda ends: ends + 1e-3, "predictions"),
        (BasisRegression, "leave_one_out", lambda logs: logs + 1e-3, "leave-one-out"),
        (fit, "fit_auto_prior", lambda prior: replace(prior, dof=prior.dof + 1), "density"),
        (
            estimator,
            "solve_least_squares",
            lambda mle: replace(mle, residual_sd=1.001 * mle.residual_sd),
            "least squares",
        ),
        (priors, "_compute_log_evidence", lambda value: value + 1e-3, "evidence"),
        (tables, "_validate_weights", np.square, "density"),
    ],
)
def test_a_small_error_in_any_result_is_caught(monkeypatch, owner, name, change, caught_by):
    x, y = simulate_curve(4)
    weights = np.linspace(1, 2, 60)
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))
    fit = BasisRegression("polynomial", terms=3).fit(x + 1, y, weights)
    assert caught_by in list_failed_checks(verify_exactly(fit, x + 1, y, weights))


@pytest.mark.parametrize(
    "formula",
    [
        "log(y) ~ a * g + C(k, 10) * poly(b, 2) + spline(t)",
        "I(5 - 1 / sqrt(y)) ~ g:C(k) + g:I(b + 2000) + fourier(t, 6.3):a",
        "log(y / b + 1) ~ bumps(t, 3):g + exp(-a^2) - 1",
    ],
)
@pytest.mark.parametrize("prior", ["auto", PRIORS[3]])
def test_a_formulas_fit_agrees(formula, prior):
    table = simulate_table(0)
    weights = np.arange(200) % 3
    fit = BasisRegression(formula=formula, prior=prior).fit(table, sample_weight=weights)
    assert verify_exactly(fit, table, None, weights).verdict == "agree"


@pytest.mark.parametrize(
    ("owner", "name", "change", "caught_by"),
    [
        (encoding, "evaluate", lambda values: 1.001 * values, "density"),
        (basis_module, "multiply_functions", lambda rows: rows[::-1], "density"),
        (basis_module, "encode_products", lambda products: products[:-1], "terms"),
        (basis_module.Basis, "list_term_names", lambda names: [names[0], *names[:0:-1]], "terms"),
        (Response, "invert", lambda values: 1.001 * values, "predictions"),
        (estimator, "compute_quality", lambda quality: quality._replace(loo_rmse=1.001 * quality.loo_rmse), "quality"),
        (
            estimator,
            "compute_quality",
            lambda quality: quality._replace(r_squared=1.001 * quality.r_squared),
            "quality",
        ),
    ],
)
def test_an_error_under_a_formula_is_caught(monkeypatch, owner, name, change, caught_by):
    table = simulate_table(1)
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: change(original(*args)))
    assert caught_by in list_failed_checks(
        verify_exactly(BasisRegression(formula="log(y) ~ log(b) * g").fit(table), table)
    )


@pytest.mark.parametrize(
    ("formula", "row_count"),
    [
        ("y ~ g * C(k) * a + flag", 12),
        ("y ~ a + I(2 * a) + I(0 * a + 7) + b", 5),
        ("y ~ t + spline(t, 30) - 1", 12),
        ("y ~ spline(t, 4) * poly(b, 2) + flag + I(flag * a)", 80),
        ("y ~ spline(t, 4) * spline(b, 3)", 80),
        ("y ~ g * spline(t, 5) * poly(b, 2)", 120),
        ("y ~ spline(t, 4) * (g + C(k, 6)) + bumps(b, 3) * g", 80),
        ("y ~ C(k) * spline(t, 4) * g", 16),
        ("y ~ spline(I(0 * a), 3) + b", 20),
        ("y ~ 1", 4),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.filterwarnings("ignore::bayestwin.analytic.RegressionWarning")
def test_the_twin_derives_the_default_prior_for_undetermined_and_multiplied_terms(formula, row_count, weighted):
    table = simulate_table(3, row_count).assign(flag=lambda t: t["b"] > 3)
    weights = np.linspace(0.5, 3, row_count) if weighted else None
    model = BasisRegression(formula=formula).fit(table, sample_weight=weights)
    assert verify_exactly(model, table, None, weights).verdict == "agree"


@pytest.mark.parametrize(("row_count", "input_count"), [(3, 1), (4, 9)])
@pytest.mark.filterwarnings("ignore::bayestwin.analytic.RegressionWarning")
def test_the_twin_agrees_with_a_default_posterior_that_has_no_mean(row_count, input_count):
    x, y = simulate_curve(0, row_count, input_count)
    result = verify_regression(BasisRegression().fit(x, y), x, y, resolution=COARSE_RESOLUTION)
    assert result.verdict == "agree"
    assert (result.draws is None) == (input_count > row_count)


@pytest.mark.parametrize(
    ("owner", "name", "change", "caught_by"),
    [
        (smoothing, "_UNDERSMOOTHING", lambda factor: 1.2 * factor, "prior"),
        (smoothing, "compute_term_scales", lambda original: lambda *args: 1.001 * original(*args), "density"),
        (priors, "_NULL_SDS", lambda sds: 1.001 * sds, "density"),
        (smoothing.Tail, "compute_variance", lambda original: lambda *args: 1.01 * original(*args), "predictions"),
    ],
)
@pytest.mark.filterwarnings("ignore::bayestwin.analytic.RegressionWarning")
def test_a_small_error_in_the_default_prior_is_caught(monkeypatch, owner, name, change, caught_by):
    x, y = simulate_curve(4)
    x = np.column_stack([x, x > 0, x > 0])
    model = BasisRegression("spline", terms=9)
    assert verify_exactly(model.fit(x, y), x, y).verdict == "agree"
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    assert caught_by in list_failed_checks(verify_exactly(model.fit(x, y), x, y))


def test_an_error_in_the_pooling_of_the_levels_smoothing_is_caught(monkeypatch):
    table = simulate_table(0)
    model = BasisRegression(formula="y ~ spline(t, 6) * C(k)")
    table["y"] += (table["k"] == 4) * np.cos(table["t"])
    assert verify_exactly(model.fit(table), table).verdict == "agree"
    monkeypatch.setattr(smoothing, "_POOLING_DOF", 1.5)
    assert "prior" in list_failed_checks(verify_exactly(model.fit(table), table))


def test_the_twins_integrals_match_scipy_and_refitting():
    """From a poor start, so the closed form has no part in them."""
    x, y = simulate_curve(5, 15)
    factor = np.array([[2.0, 1], [0, 3]])
    design = np.column_stack([np.ones(15), x])
    model = twin.model(design, y, prior_mean=np.ones(2), prior_covariance=factor @ factor.T, shape=2, scale=0.5)
    posterior = integrate(model, None, np.full(2, 9.0), np.eye(2), 1)

    def log_evidence(rows):
        shape = (np.eye(15) + design @ factor @ factor.T @ design.T)[np.ix_(rows, rows)] / 4
        return stats.multivariate_t(design[rows].sum(axis=1), shape, df=4).logpdf(y[rows])

    all_rows = np.arange(15)
    assert (posterior.log_evidence, posterior.dof) == pytest.approx((log_evidence(all_rows), 19))
    refitted = [log_evidence(all_rows) - log_evidence(np.delete(all_rows, row)) for row in all_rows]
    residuals = y - design @ posterior.mean
    leverages = np.square(design @ posterior.scale_matrix).sum(axis=1)
    assert posterior.compute_loo_log_density(residuals, leverages) == pytest.approx(refitted)


def test_dates_batches_own_functions_and_dask():
    x, y = simulate_curve(6, 200)
    frame = pd.DataFrame({"day": pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(x[:, 0], "D"), "y": y})
    frame["weight"] = np.arange(200) % 3
    for table in (frame, dask.dataframe.from_pandas(frame, npartitions=3)):
        data = (table[["day"]], table["y"], table["weight"])
        assert verify_exactly(BasisRegression("spline", terms=5).fit(*data), *data).verdict == "agree"
    batches = BasisRegression("gaussian", terms=4).partial_fit(x[:20], y[:20]).partial_fit(x[20:], y[20:])
    assert verify_exactly(batches, x, y).verdict == "agree"
    custom_result = verify_exactly(BasisRegression(np.sin).fit(x, y), x, y)
    assert custom_result.verdict == "agree" and any("your own basis" in item for item in custom_result.not_checked)


def test_a_row_that_no_other_can_predict_has_no_leave_one_out():
    x, y = simulate_curve(8)
    x = np.column_stack([x, np.arange(60) == 7])
    fit = BasisRegression(prior="reference").fit(x, y)
    assert (
        list(np.flatnonzero(np.isnan(fit.leave_one_out(x, y)))) == [7] and verify_exactly(fit, x, y).verdict == "agree"
    )


def test_the_noises_own_sd_with_huge_weights():
    x, y = simulate_curve(9)
    posterior = BasisRegression().fit(x, y, np.full(60, 1e12)).posterior_
    with mpmath.workdps(60):
        a = mpmath.mpf(posterior.shape)
        b = mpmath.mpf(posterior.scale)
        sd = mpmath.sqrt(b / (a - 1) - b * mpmath.exp(2 * (mpmath.loggamma(a - 0.5) - mpmath.loggamma(a))))
    assert posterior.moments()[1][-1, -1] == pytest.approx(float(sd), rel=1e-6, abs=0)


def test_a_design_whose_condition_number_is_1e10():
    x, y = simulate_curve(10)
    x = np.column_stack([x + 13, np.eye(3)[np.arange(60) % 3]])
    fit = BasisRegression("polynomial", terms=9, prior="reference", fit_intercept=False).fit(x, y)
    assert (
        np.abs(fit.fit_.data.factor[:-1, :-1] @ fit.fit_.predictor.weights.covariance_factor - np.eye(11)).max() < 1e-4
    )
    assert verify_regression(fit, x, y, resolution=COARSE_RESOLUTION).verdict == "agree"


def test_a_prior_that_depends_on_its_last_digits_is_inconclusive():
    x, y = simulate_curve(7)
    fit = BasisRegression("polynomial", terms=16, prior=PRIORS[3]).fit(10 * x + 2000, y)
    assert [(check.name, check.verdict) for check in verify_exactly(fit, 10 * x + 2000, y).checks] == [
        ("precision", "inconclusive")
    ]


def test_exact_draws_are_labelled_for_arviz():
    x, y = simulate_curve(2)
    fit = BasisRegression().fit(pd.DataFrame({"size": x[:, 0]}), y)
    assert list(az.summary(exact_draws(fit)).index) == ["w[constant]", "w[size]", "sigma"]
    assert check(fit, exact_draws(fit, draws=3000)).verdict == "agree"


@pytest.mark.parametrize(
    "name",
    [
        "earnings-earn_height",
        "kidiq_with_mom_work-kidscore_interaction_c",
        "mesquite-logmesquite_logvolume",
        "mesquite-mesquite",
    ],
)
def test_stans_reference_moments(name):
    table = pd.read_csv(get_reference_path("posteriordb", name, "data.csv"))
    stan = json.loads(get_reference_path("posteriordb", name, "reference.json").read_text())
    fit = BasisRegression(prior="flat").fit(table.iloc[:, 1:], table.iloc[:, 0])
    mean, factor = fit.posterior_.moments()
    assert np.abs((np.r_[mean["w"], mean["sigma"]] - stan["mean"]) / stan["mcse_mean"]).max() < 4
    assert np.abs((np.linalg.norm(factor, axis=1) - stan["sd"]) / stan["mcse_sd"]).max() < 4
    assert verify_regression(fit, table.iloc[:, 1:], table.iloc[:, 0]).verdict == "agree"
