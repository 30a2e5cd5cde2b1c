"""`regress --formula`, its answer, and `predict` from it."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bayestwin.analytic import BasisRegression
from helpers import FAST_OPTIONS, HOUSES, ROOT, simulate_table

STORED = ROOT / "tests/stored"


def test_the_answer_comes_first_and_its_numbers_are_verified(cli):
    table = simulate_table(0).assign(n=np.arange(200) % 3).rename(columns={"b": "Dose (mg)"})
    table.assign(g=table["g"].mask(table.index == 5)).to_csv("t.csv", index=False)
    formula = "log(Y) ~ a * C(g, 'Q') + log('dose (mg)') + C(k) + spline(t)"
    outcome = cli("regress", "t.csv", "--formula", formula, "--weights", "n", "--out", "out")
    assert outcome.status == 0 and outcome.out.startswith("Coefficients for log(y)") and "a:g=p" in outcome.out
    order = [
        "Coefficients",
        "Noise sd",
        "R²",
        "Leave-one-out error",
        "medians of y",
        "partial residuals",
        "Verdict: agree",
    ]
    page = Path("out/report.html").read_text().partition("<body>")[2]
    assert list(map(page.index, order)) == sorted(map(page.index, order))


def test_predictions_are_medians_and_odd_rows_are_marked(cli):
    table = simulate_table(1)
    formula = "log(y) ~ log(b) * g + C(k)"
    table.to_csv("t.csv", index=False)
    Path("new.csv").write_text("b,g,k\n2,p,4\n50,Q,6.0\n-1,p,4\n2,p,5\n2,z,4\n,p,4\n")
    assert cli("regress", "t.csv", "--formula", formula, *FAST_OPTIONS).status == 0
    outcome = cli("predict", "out", "new.csv", "--out", "new")
    written = pd.read_csv("new/predictions.csv")
    fit = BasisRegression(formula=formula).fit(table)
    rows = pd.DataFrame({"b": [2, 50], "g": ["p", "q"], "k": [4, 6]})
    assert_allclose(written[["prediction", "lower", "upper"]][:2], np.c_[fit.predict(rows), fit.predict_interval(rows)])
    assert written["outside_range"][:2].tolist() == [False, True] and written.iloc[2:, 3:].isna().all(axis=None)
    assert "medians" in outcome.out and "1 left blank for missing values, 2 left blank for levels" in outcome.out
    for words in ("range of 'b'", "as b is -1: row 4", "level '5' of 'k': row 5", "level 'z' of 'g': row 6"):
        assert words in outcome.err


def test_a_findings_formula_can_be_pasted_back(cli):
    table = pd.read_csv(HOUSES).rename(columns={"district": "owner's district"}).sort_values("age")
    table.to_csv("t.csv", index=False)
    lines = cli("regress", "t.csv", "--y", "price", *FAST_OPTIONS).out.splitlines()
    suggested_options = shlex.split(next(line for line in lines if "--formula" in line))
    assert suggested_options[1] == "price ~ area + age + C(`owner's district`)"
    assert cli("regress", "t.csv", *suggested_options, *FAST_OPTIONS, "--json").json["findings"] == []
    assert (
        cli("regress", "t.csv", "--y", "price", "--exclude", "owner's district", *FAST_OPTIONS, "--json").json[
            "findings"
        ]
        == []
    )


def test_the_dot_and_codes_that_are_partly_words(cli):
    table = simulate_table(2)[["y", "a", "g"]].assign(id=range(200), name=[f"n{i}" for i in range(200)])
    table.assign(rooms=np.resize(["1", "2", "3+"], 200)).to_csv("t.csv", index=False)
    outcome = cli("regress", "t.csv", "--formula", "y ~ . + C(rooms)", *FAST_OPTIONS, "--json")
    assert outcome.json["term_names"] == ["constant", "a", "g=q", "g=r", "rooms=2", "rooms=3+"]
    assert cli("regress", "t.csv", "--formula", "y ~ rooms").is_input_error("row 4", "'3+'", "write C(rooms)")
    assert "row identifiers: id" in outcome.err and "not categorical: name" in outcome.err


def test_a_parquet_directory_gives_the_files_fit(cli):
    table = simulate_table(3).sort_values("k")
    formula = "log(y / b) ~ a * C(k) + b + spline(t)"
    table.to_parquet("t.parquet")
    Path("parts").mkdir()
    for i, rows in enumerate(np.array_split(np.arange(200), 3)):
        table.iloc[rows].to_parquet(f"parts/{i}.parquet")
    file_result, directory_result = (
        cli("regress", name, "--formula", formula, "--no-verify", "--json").json for name in ("t.parquet", "parts")
    )
    assert file_result["term_names"] == directory_result["term_names"]
    assert_allclose(
        [*directory_result["map"], directory_result["loo"]["rmse"]], [*file_result["map"], file_result["loo"]["rmse"]]
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["price ~ aera"], ["houses.csv", "no column 'aera'", "'area'"]),
        (["price ~ log(age - 10)"], ["houses.csv", "row 7, column 'age'", "log(age - 10)"]),
        (["price ~ area + * age"], ["character 16"]),
        (["price ~ log(district)"], ["row 2, column 'district'", "not a number"]),
        (["price ~ I(open('touched', 'w'))"], ["'open' is not allowed", "poly, spline"]),
        (["area + age"], ["no left side"]),
        (["price ~ area", "--x", "age"], ["leave out --x"]),
        (["price ~ area", "--y", "age"], ["leave --y out"]),
        (["price ~ area", "--weights", "area"], ["two roles"]),
        (["price ~ spline(age, 1e9)"], ["at most 2000 terms"]),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(cli, tmp_path, options, words):
    outcome = cli("regress", HOUSES, "--formula", *options)
    assert outcome.is_input_error(*words) and len(outcome.err.splitlines()) == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("key", ["formula", "response", "expression"])
def test_a_stored_fit_that_calls_a_function_is_refused(cli, tmp_path, key):
    fit = json.loads((STORED / "regression-4.json").read_text())
    (fit["inputs"][0] if key == "expression" else fit)[key] = "log(open('touched', 'w'))"
    Path("fit.json").write_text(json.dumps(fit))
    assert cli("predict", "fit.json", HOUSES).is_input_error("fit.json", "'open' is not allowed", "poly, spline")
    assert [path.name for path in tmp_path.iterdir()] == ["fit.json"]


@pytest.mark.parametrize(
    ("version", "expected"),
    [(3, [193.86157484293, 141.10404421147, 246.6191054744]), (4, [190.76171824184, 162.23370189303, 224.30624908364])],
)
def test_stored_regressions_predict_what_their_own_release_did(cli, version, expected):
    row = cli("predict", STORED / f"regression-{version}.json", HOUSES, "--json").json["predictions"][60]
    assert [row["prediction"], row["lower"], row["upper"]] == pytest.approx(expected, rel=1e-11)


EXTRAPOLATIONS = {
    3: [
        [42.64730850252515, -28.71389570690077, 114.00851271195],
        [929.432872694235, 604.0513014546598, 1254.8144439338],
    ],
    4: [
        [57.19558764689412, 40.45179561482969, 80.869963781639],
        [900.6193771379749, 757.7263681024007, 1070.4593328429],
    ],
    5: [[75.60607394975, 52.11923749911, 109.6769387348], [910.46235995, 771.4412166855, 1074.536453273]],
}


@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_stored_splines_keep_their_tails(cli, version):
    """They are cubic up to version 4. A regression of version 2 has the fields of version 3."""
    stored = json.loads((STORED / f"regression-{max(version, 3)}.json").read_text())
    Path("fit.json").write_text(json.dumps(stored | {"version": version}))
    Path("new.csv").write_text("area,age,district\n20,-15,suburb\n300,40,harbour\n")
    rows = pd.DataFrame(cli("predict", "fit.json", "new.csv", "--json").json["predictions"])
    assert_allclose(rows[["prediction", "lower", "upper"]], EXTRAPOLATIONS[max(version, 3)], rtol=1e-11)


@pytest.mark.parametrize("change", [{"input": 0}, {"multipliers": [[9, 0]]}, {"variances": [1, 1, 1]}])
def test_a_stored_tail_that_matches_no_product_is_refused(cli, change):
    stored = json.loads((STORED / "regression-5.json").read_text())
    stored["tails"][-1] |= change
    Path("fit.json").write_text(json.dumps(stored))
    assert cli("predict", "fit.json", HOUSES).is_input_error("fit.json", "tails do not match")


def test_a_combination_of_levels_that_was_never_fitted_is_marked(cli):
    simulate_table(4).query("not (g == 'p' and k == 4)").to_csv("t.csv", index=False)
    Path("new.csv").write_text("g,k\np,4\np,6\nr,4\n")
    assert cli("regress", "t.csv", "--formula", "y ~ g * C(k, '06')", *FAST_OPTIONS).status == 0
    result = cli("predict", "out", "new.csv", "--json").json
    assert [row["outside_range"] for row in result["predictions"]] == [True, False, False]
    assert result["rows_outside_range"] == 1


def test_true_and_false_count_as_1_and_0_where_numbers_are_needed(cli):
    table = simulate_table(5).assign(flag=lambda t: t["g"] == "q")
    table.to_csv("t.csv", index=False)
    slope = cli("regress", "t.csv", "--formula", "y ~ I(flag * a)", *FAST_OPTIONS, "--json").json["mle"][
        "coefficients"
    ][1]
    assert slope == pytest.approx(np.polyfit(table["flag"] * table["a"], table["y"], 1)[0])
    assert "'flag' is 0 or 1" in cli("regress", "t.csv", "--formula", "flag ~ a", *FAST_OPTIONS).out
