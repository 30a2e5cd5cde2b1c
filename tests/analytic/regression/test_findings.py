"""`diagnose`: no findings for a correct model, and suggestions that correct a misspecified one."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from bayestwin.analytic import BasisRegression
from bayestwin.analytic.regression.diagnostics import missing_terms
from bayestwin.analytic.regression.diagnostics.residuals import Residuals
from benchmarks.findings import (
    CORRECT_MODELS,
    MISSPECIFICATIONS,
    compute_mean,
    diagnose_simulation,
    measure_finding_rates,
    simulate_table,
)
from helpers import FAST_OPTIONS, read_co2, simulate_curve


def fit_and_diagnose(formula, frame):
    return BasisRegression(formula=formula).fit(frame).diagnose(frame.drop(columns="e", errors="ignore"))


def test_data_that_follow_the_model_seldom_have_a_finding(monkeypatch):
    """Of 320 runs, 5% is 16."""
    assert (
        np.mean(
            [measure_finding_rates(*case, 50, 40, seed)["any"] for seed, case in enumerate(CORRECT_MODELS.values())]
        )
        < 0.05
    )
    monkeypatch.setattr(missing_terms, "ALPHA", 0.2)
    assert measure_finding_rates(*CORRECT_MODELS["two slopes"], 50, 20)["any"] > 0.05


@pytest.mark.parametrize("rows", [400, 15_000])
@pytest.mark.parametrize("name", MISSPECIFICATIONS)
def test_each_misspecification_gets_its_finding(name, rows):
    kind, response = MISSPECIFICATIONS[name]
    assert kind in diagnose_simulation("y ~ a + b", response, rows, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("formula", "response", "expected"),
    [
        ("y ~ a + b", lambda frame: compute_mean(frame) + np.sin(3 * frame["b"]) + frame["e"], "y ~ a + spline(b)"),
        ("y ~ skewed", lambda frame: 3 * np.log(frame["skewed"]) + frame["e"], "y ~ log(skewed)"),
        ("y ~ b + a + I(b^2)", lambda frame: 2 * np.sin(3 * frame["b"]) + frame["e"], "y ~ spline(b) + a"),
        ("y ~ a + b", lambda frame: np.exp(0.3 * (compute_mean(frame) + frame["e"])), "log(y) ~ a + b"),
        ("y ~ skewed", lambda frame: frame["skewed"] ** 2 * np.exp(0.3 * frame["e"]), "log(y) ~ log(skewed)"),
        ("y ~ b - 1", lambda frame: 10 - frame["b"] + frame["e"], "y ~ b"),
        ("y ~ a + g", lambda frame: frame["a"] * (frame["g"] == "q") + frame["e"], "y ~ a + C(g) + a:C(g)"),
        ("y ~ a", lambda frame: frame["site"].map(ord) % 3 + frame["e"], "y ~ a + C(site)"),
        ("y ~ a", lambda frame: np.sin(frame.index / 100) + frame["e"], "y ~ a + spline(date)"),
        (
            "y ~ fourier(date, 30)",
            lambda frame: frame.index / 100 + np.sin(frame.index / 4.775) + frame["e"],
            "y ~ fourier(date, 30) + spline(date)",
        ),
    ],
)
def test_the_first_suggested_formula_has_no_findings(formula, response, expected):
    frame = simulate_table(500, np.random.default_rng(1))
    frame["y"] = response(frame)
    assert fit_and_diagnose(formula, frame)[0].formula == expected and fit_and_diagnose(expected, frame) == []


def test_suggestions_accumulate_and_a_rounded_measurement_is_not_a_count():
    frame = simulate_table(500, np.random.default_rng(1))
    frame["y"] = 3 * np.sin(3 * frame["b"]) + frame["site"].map(ord) % 3 + frame["e"]
    assert [finding.formula for finding in fit_and_diagnose("y ~ b", frame)] == [
        "y ~ spline(b)",
        "y ~ spline(b) + C(site)",
    ]
    frame["y"] = np.exp(4 + 0.3 * frame["b"] + 0.3 * frame["e"]).round()
    assert fit_and_diagnose("y ~ b", frame)[0][::2] == ("spread", "log(y) ~ b")


def read_dietox():
    return pd.read_csv(Path(sm.__file__).parent / "regression/tests/results/dietox.csv")


@pytest.mark.parametrize("dtype", [int, float, str])
def test_groups_that_are_confounded_with_a_term_get_a_group_level_model(dtype):
    frame = read_dietox().astype({"Pig": dtype})
    formula = "Weight ~ Time + C(Evit) + C(Cu)"
    (finding,) = (finding for finding in fit_and_diagnose(formula, frame) if finding.kind == "groups")
    assert all(fragment in finding.message for fragment in ["'Pig'", "too narrow", "group-level"])
    assert finding.formula is None
    ratios = smf.mixedlm(formula, frame, groups="Pig").fit().bse_fe / smf.ols(formula, frame).fit().bse
    assert float(re.search(r"up to (\d\.\d)", finding.message)[1]) == pytest.approx(ratios.max(), rel=0.1)


def test_the_command_finds_groups_in_a_numeric_column(cli):
    read_dietox().to_csv("t.csv", index=False)
    result = cli("regress", "t.csv", "--formula", "Weight ~ Time + C(Evit) + C(Cu)", *FAST_OPTIONS, "--json").json
    assert ["'Pig'" in finding["message"] for finding in result["findings"] if finding["kind"] == "groups"] == [True]


def test_integers_are_groups_only_if_their_effect_is_not_smooth():
    rng = np.random.default_rng(3)
    frame = simulate_table(500, rng).assign(code=rng.integers(20, 50, 500))
    assert fit_and_diagnose("y ~ a", frame.assign(y=frame["code"] / 10 + frame["e"])) == []
    assert fit_and_diagnose("y ~ a", frame.assign(y=frame["code"] % 3 + frame["e"]))[0].formula == "y ~ a + C(code)"


def test_findings_on_co2_state_the_figures_that_were_measured():
    frame = read_co2()
    model = BasisRegression(formula="co2 ~ spline(date) + fourier(date, 365.25)").fit(frame)
    messages = {finding.kind: finding.message for finding in model.diagnose(frame)}
    design = model.fit_.basis.build_design(model.encode_inputs(frame))
    plain = sm.OLS(frame["co2"].to_numpy(), design).fit()
    logged = sm.OLS(np.log(frame["co2"]), design).fit()
    assert f"higher by {logged.llf - np.log(frame['co2']).sum() - plain.llf:.0f}." in messages["spread"]
    assert f"autocorrelation is {sm.tsa.acf(plain.resid)[1]:.2f}," in messages["time"]


def test_anscombes_quartet():
    """Anscombe (1973): four tables with one line, which suits only the first."""
    x = [10, 8, 13, 9, 11, 14, 6, 4, 12, 7, 5]
    quartet = [
        (x, [8.04, 6.95, 7.58, 8.81, 8.33, 9.96, 7.24, 4.26, 10.84, 4.82, 5.68], []),
        (x, [9.14, 8.14, 8.74, 8.77, 9.26, 8.10, 6.13, 3.10, 9.13, 7.26, 4.74], [("curvature", ())]),
        (x, [7.46, 6.77, 12.74, 7.11, 7.81, 8.84, 6.08, 5.39, 8.15, 6.42, 5.73], [("rows", (2,))]),
        (
            [8] * 7 + [19] + [8] * 3,
            [6.58, 5.76, 7.71, 8.84, 8.47, 7.04, 5.25, 12.50, 5.56, 7.91, 6.89],
            [("rows", (7,))],
        ),
    ]
    for x, y, expected in quartet:
        assert [
            (finding.kind, finding.rows) for finding in fit_and_diagnose("y ~ x", pd.DataFrame({"x": x, "y": y}))
        ] == expected


def test_the_f_test_is_statsmodels():
    frame = simulate_table(40, np.random.default_rng(2)).rename(columns={"e": "y"})
    fit = BasisRegression(formula="y ~ a * g").fit(frame)
    residuals = Residuals(fit.formula_, fit.fit_.basis, frame, fit.encode_inputs(frame), frame["y"].to_numpy())
    restricted = smf.ols("y ~ a * g", frame).fit()
    full = smf.ols("y ~ a * g + b + skewed", frame).fit()
    p_value, _ = residuals.test_columns(frame[["b", "a", "skewed"]].to_numpy())
    assert p_value == pytest.approx(full.compare_f_test(restricted)[1])


def test_diagnose_accepts_arrays_and_a_custom_basis():
    x, y = simulate_curve(0, 200)
    assert BasisRegression().fit(x, y).diagnose(x, y)[0].formula == "y ~ spline(x0)"
    assert BasisRegression(np.sin).fit(x, y).diagnose(x, y) == []
    assert BasisRegression(np.cbrt).fit(x, y).diagnose(x, y)[0][::2] == ("curvature", None)
