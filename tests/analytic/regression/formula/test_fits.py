"""Fits from formulas: against statsmodels on real tables, and through every entry point."""

import functools
import pickle

import dask.dataframe
import numpy as np
import pandas as pd
import pyarrow
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn.model_selection import cross_val_score

from bayestwin.analytic import BasisRegression, RegressionWarning
from helpers import HOUSES, IRIS, simulate_table

STATSMODELS_CASES = [
    ("longley", "TOTEMP ~ .", "TOTEMP ~ GNPDEFL + GNP + UNEMP + ARMED + POP + YEAR"),
    ("stackloss", "STACKLOSS ~ (AIRFLOW + WATERTEMP + ACIDCONC)^2", "STACKLOSS ~ (AIRFLOW + WATERTEMP + ACIDCONC)**2"),
    ("engel", "log(foodexp) ~ poly(log(income), 2)", "np.log(foodexp) ~ np.log(income) + I(np.log(income)**2)"),
    (
        "grunfeld",
        "log(invest) ~ log(value) * firm + I(year - 1935)",
        "np.log(invest) ~ np.log(value) * firm + I(year - 1935)",
    ),
    ("grunfeld", "invest ~ firm + firm:capital - 1", "invest ~ firm + firm:capital - 1"),
    (
        "grunfeld",
        "I(invest / value) ~ C(firm, 'IBM') + C(year)",
        "I(invest / value) ~ C(firm, Treatment('IBM')) + C(year)",
    ),
    (
        "statecrime",
        "sqrt(murder) ~ poverty + I(poverty^2) + exp(-urban / 50)",
        "np.sqrt(murder) ~ poverty + I(poverty**2) + np.exp(-urban / 50)",
    ),
    ("ccard", "AVGEXP ~ AGE * INCOME * C(OWNRENT)", "AVGEXP ~ AGE * INCOME * C(OWNRENT)"),
    ("anes96", "selfLR ~ C(PID) * C(vote) + age:C(educ)", "selfLR ~ C(PID) * C(vote) + age:C(educ)"),
    ("fair", "yrs_married ~ C(religious):C(rate_marriage) + age", "yrs_married ~ C(religious):C(rate_marriage) + age"),
    ("nile", "volume ~ spline(year, 5)", "volume ~ bs(year, knots=[1904, 1937])"),
    (
        "sunspots",
        "SUNACTIVITY ~ fourier(YEAR, 11, 1)",
        "SUNACTIVITY ~ np.sin((YEAR - 1700) / 11 * 2 * np.pi) + np.cos((YEAR - 1700) / 11 * 2 * np.pi)",
    ),
    (
        "iris",
        "sepal_length ~ species * poly(petal_width, 2)",
        "sepal_length ~ species * (petal_width + I(petal_width**2))",
    ),
]
FORMULA = "log(y) ~ a * g + C(k) + poly(b, 2):g + spline(t, 4)"


@functools.cache
def load_table(name):
    return pd.read_csv(IRIS) if name == "iris" else getattr(sm.datasets, name).load_pandas().data


@pytest.mark.parametrize(("name", "formula", "reference_formula"), STATSMODELS_CASES)
def test_least_squares_and_intervals_match_statsmodels(name, formula, reference_formula):
    """statsmodels orders the terms differently, so both are sorted by coefficient."""
    table = load_table(name)
    fit = BasisRegression(formula=formula, prior="reference").fit(table)
    reference = smf.ols(reference_formula, table).fit(method="qr")
    order = np.argsort(fit.mle_.coefficients)
    reference_order = np.argsort(reference.params.to_numpy())
    assert_allclose(fit.mle_.coefficients[order], reference.params.iloc[reference_order], rtol=1e-7)
    assert_allclose(fit.mle_.standard_errors[order], reference.bse.iloc[reference_order], rtol=1e-6)
    invert = {"log": np.exp, "sqr": lambda z: np.maximum(z, 0) ** 2}.get(formula[:3], np.asarray)
    expected = invert(reference.get_prediction().conf_int(obs=True, alpha=0.1))
    assert_allclose(fit.predict_interval(table), expected, rtol=1e-6)
    assert fit.quality(table).r_squared == pytest.approx(1 - reference.ssr / reference.centered_tss)


def test_terms_are_named_in_rs_order():
    fit = BasisRegression(formula="y ~ a:g + C(k, 10) + poly(log(b), 2) + g + fourier(t, 5, 1):a + I(a / b)").fit(
        simulate_table(0)
    )
    assert fit.terms_ == [
        *("constant", "k=4", "k=6", "log(b)", "log(b)^2", "g=q", "g=r", "I(a / b)"),
        *("a:g=p", "a:g=q", "a:g=r", "a:(t: sin 1)", "a:(t: cos 1)"),
    ]


def test_products_of_calendar_years_keep_their_precision():
    table = simulate_table(0).assign(year=lambda t: 1990 + np.arange(len(t)) % 31)
    u = table["year"] - 2005
    table["y"] = (u**3 + 7 * u) * (1 + (table["g"] == "q"))
    with pytest.warns(RegressionWarning, match="exact"):
        fit = BasisRegression(formula="y ~ poly(year, 3) * g").fit(table)
    cubic = [-(2005.0**3) - 7 * 2005, 3 * 2005.0**2 + 7, -3 * 2005, 1]
    assert_allclose(fit.mle_.coefficients[[0, 1, 2, 3, 4, 6, 7, 8]], cubic * 2, rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"basis": "polynomial", "terms": 4}, "poly(t, 3)"),
        ({"basis": "spline"}, "spline(t)"),
        ({"basis": "gaussian", "terms": 6, "fit_intercept": False}, "bumps(t, 5) - 1"),
        ({"basis": "fourier", "period": 6.3}, "fourier(t, 6.3)"),
    ],
)
def test_the_options_are_a_formula(options, formula):
    table = simulate_table(1)
    by_options = BasisRegression(**options).fit(table[["t"]], table["y"])
    by_formula = BasisRegression(formula=formula).fit(table, table["y"])
    assert (by_options.terms_, by_options.log_evidence_) == (by_formula.terms_, by_formula.log_evidence_)


def assert_same_fit(fit, other, rows):
    assert fit.terms_ == other.terms_
    assert_allclose(fit.posterior_.interval(0.9), other.posterior_.interval(0.9), atol=1e-7)
    assert_allclose(fit.predict_interval(rows), other.predict_interval(rows), rtol=1e-7)


def test_weights_are_copies_and_a_row_of_weight_zero_is_not_read():
    table = simulate_table(2)
    counts = np.random.default_rng(2).integers(0, 4, 200)
    table.loc[counts == 0, ["g", "y"]] = "never", -1.0
    copies = table.loc[table.index.repeat(counts)]
    assert_same_fit(
        BasisRegression(formula=FORMULA).fit(table, sample_weight=counts),
        BasisRegression(formula=FORMULA).fit(copies),
        copies,
    )


@pytest.mark.parametrize("formula", [FORMULA, "y ~ g:C(k) + a - 1", "y ~ C(k, 10) * b + g:C(k):a"])
@pytest.mark.parametrize("ascending", [True, False])
def test_batches_that_bring_new_levels_equal_one_fit(formula, ascending):
    """In descending order, each new level becomes the baseline."""
    table = simulate_table(3).sort_values(["g", "k"], ascending=ascending)
    domain = {"t": (0, 10)} if "spline" in formula else None
    batches = BasisRegression(formula=formula, domain=domain)
    for rows in np.split(np.arange(200), [5, 40, 100, 150]):
        batches.partial_fit(table.iloc[rows])
    assert_same_fit(batches, BasisRegression(formula=formula, domain=domain).fit(table), table)


def test_dask_with_levels_that_only_some_partitions_have():
    table = simulate_table(4).sort_values("g", ignore_index=True)
    parts = dask.dataframe.from_pandas(table, npartitions=4)
    formula = FORMULA.replace("t, 4", "t")
    fit = BasisRegression(formula=formula).fit(parts)
    expected = BasisRegression(formula=formula).fit(table)
    assert_same_fit(fit, expected, table)
    assert_allclose(fit.predict_interval(parts).compute(), expected.predict_interval(table))
    assert_allclose([*fit.quality(parts), fit.score(parts)], [*expected.quality(table), expected.score(table)])
    shuffled = parts.shuffle("k")
    assert_same_fit(BasisRegression(formula=formula).fit(shuffled.drop(columns="y"), shuffled["y"]), expected, table)


def test_other_containers_and_scikit_learns_tools():
    table = simulate_table(5)
    fit = BasisRegression(formula=FORMULA).fit(table)
    for other in (
        pyarrow.Table.from_pandas(table),
        table.to_dict("list"),
        table.astype({"g": object, "k": "category"}),
    ):
        assert_same_fit(BasisRegression(formula=FORMULA).fit(other), pickle.loads(pickle.dumps(fit)), other)
    assert cross_val_score(BasisRegression(formula=FORMULA), table.drop(columns="y"), table["y"]).mean() > 0.5
    assert BasisRegression(formula="x0 * x1").fit(table[["a", "b"]].to_numpy(), table["y"]).terms_[-1] == "x0:x1"


@pytest.mark.parametrize(
    ("left", "forward"),
    [
        ("log(y + 1)", np.log1p),
        ("sqrt(y)", np.sqrt),
        ("exp(y / 10)", lambda y: np.exp(y / 10)),
        ("I(100 - 2 * y)", lambda y: 100 - 2 * y),
        ("I(-1 / y)", lambda y: -1 / y),
        ("I(y^-0.5 - 3)", lambda y: y**-0.5 - 3),
        ("I(0.9^y)", lambda y: 0.9**y),
    ],
)
def test_predictions_are_in_the_users_units(left, forward):
    table = simulate_table(6)
    fit = BasisRegression(formula=f"{left} ~ a + g").fit(table)
    plain = BasisRegression(formula="a + g").fit(table, forward(table["y"]))
    ends = fit.predict_interval(table, 0.5)
    assert_allclose(forward(fit.predict(table)), plain.predict(table))
    assert_allclose(np.sort(forward(ends)), plain.predict_interval(table, 0.5))
    assert np.all(ends[:, 0] < ends[:, 1])


def test_the_leave_one_out_error_is_that_of_refits_in_the_users_units():
    table = pd.read_csv(HOUSES)[:30]
    model = BasisRegression(formula="log(price) ~ area + district", prior="flat")
    errors = [table["price"][i] - model.fit(table.drop(i)).predict(table.loc[[i]])[0] for i in range(30)]
    assert model.fit(table).quality(table).loo_rmse == pytest.approx(np.sqrt(np.mean(np.square(errors))))


@pytest.mark.parametrize("dtype", [bool, object, "boolean", "bool[pyarrow]", "category"])
def test_a_boolean_column_is_a_category(dtype):
    table = simulate_table(8)
    flag = table["g"] == "q"
    table = table.assign(flag=flag.astype(dtype), y=np.where(flag, 20, 10) + table["b"] - 3)
    means = BasisRegression(formula="y ~ 0 + flag").fit(table)
    assert means.terms_ == ["flag=False", "flag=True"]
    assert_allclose(means.coef_, table["y"].groupby(flag).mean())
    assert_allclose(means.predict(pd.DataFrame({"flag": [0, 1]})), means.coef_)
    assert BasisRegression(formula="y ~ a:flag").fit(table).terms_ == ["constant", "a:flag=False", "a:flag=True"]


def test_a_boolean_is_a_category_in_every_container_and_a_number_in_arithmetic():
    table = simulate_table(8).assign(flag=lambda t: t["g"] == "q")
    formula = "y ~ flag + I(flag * a)"
    expected = BasisRegression(formula=formula).fit(table)
    assert expected.terms_ == ["constant", "flag=True", "I(flag * a)"]
    for other in (pyarrow.Table.from_pandas(table), dask.dataframe.from_pandas(table, npartitions=2)):
        assert_same_fit(BasisRegression(formula=formula).fit(other), expected, table)
    with pytest.warns(RegressionWarning, match="'flag=True'"):
        BasisRegression(formula="y ~ flag + a").fit(table.assign(flag=False))


def test_a_combination_of_levels_with_no_rows_stays_uncertain():
    table = simulate_table(7).query("not (g == 'r' and k == 10)")
    with pytest.warns(RegressionWarning, match="'g=r:k=10'"):
        fit = BasisRegression(formula="y ~ g * C(k)").fit(table)
    sds = np.sqrt(np.diag(fit.posterior_.covariance))
    assert sds[-1] > 2 * sds[:-1].max()


@pytest.mark.parametrize(
    ("formula", "pattern"),
    [
        ("y ~ a + tt", "no column 'tt'; did you mean 't'"),
        ("y ~ . - G", "did you mean 'g'"),
        ("y ~ log(a)", r"row 1, column 'a': log\(a\) is not a finite number, as a is -0.132"),
        ("log(y - 3) ~ a", r"column 'y': log\(y - 3\) is not a finite number"),
        ("I(a^2) ~ b", "a is negative"),
        ("y ~ sqrt(g)", "'g' holds text"),
        ("y ~ C(g, 'z')", "no level 'z' for a baseline; it has p, q, r"),
        ("y ~ C(I(0 * k))", "two different values"),
        ("a + b", "needs y"),
    ],
)
def test_a_formula_that_does_not_match_the_table_raises(formula, pattern):
    with pytest.raises(ValueError, match=pattern):
        BasisRegression(formula=formula).fit(simulate_table(0))


def test_rows_and_settings_that_do_not_match_the_formula_raise():
    table = simulate_table(0)
    model = BasisRegression(formula="log(y) ~ a + g")
    with pytest.raises(ValueError, match="leave y out"):
        model.fit(table, np.log(table["y"]))
    for rows, pattern in [
        (table.assign(g="z"), "no level 'z'"),
        (table.assign(a=np.nan), "missing"),
        (table[["g"]], "no column"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            model.fit(table).predict(rows)
    with pytest.raises(ValueError, match="differs in most rows"):
        model.fit(table.assign(g=pd.date_range("2020", periods=200).astype(str)))
    with pytest.raises(ValueError, match="leave out basis"):
        BasisRegression("spline", formula="y ~ a").fit(table)
