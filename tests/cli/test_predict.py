"""`predict`, from new fits and from stored ones."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bayestwin.analytic import BasisRegression, GaussianPrior
from helpers import FAST_OPTIONS, HOUSES, IRIS, ROOT


@pytest.mark.parametrize(
    ("options", "model"),
    [
        (["--basis", "spline", "--terms", 5], BasisRegression("spline", terms=5)),
        (
            ["--prior", "gaussian", "--prior-sd", 90, "--noise-sd", 25],
            BasisRegression(prior=GaussianPrior(covariance=8100, noise_sd=25)),
        ),
    ],
)
def test_a_saved_regression_predicts_as_the_live_one(cli, options, model):
    houses = pd.read_csv(HOUSES)
    houses.loc[3, "area"] = np.nan
    houses.to_csv("t.csv", index=False)
    result = cli(
        "regress", "t.csv", "--y", "Price", "--x", "area", "--x", "district", *options, *FAST_OPTIONS, "--json"
    ).json
    assert (result["rows_used"], result["rows_dropped"]) == (119, 1)
    assert cli("predict", "out/fit.json", "t.csv", "--out", "new").status == 0
    written = pd.read_csv("new/predictions.csv")
    x = pd.get_dummies(houses[["area", "district"]], drop_first=True).drop(3)
    model.fit(x, houses["price"].drop(3))
    assert_allclose(
        written[["prediction", "lower", "upper"]].drop(3),
        np.c_[model.predict(x), model.predict_interval(x)],
        rtol=1e-12,
    )
    assert np.isnan(written.loc[3, "prediction"]) and written.iloc[:, :4].equals(houses)


@pytest.mark.parametrize("name", ["regression", "mixture"])
def test_fits_of_format_1_still_open(cli, name):
    stored = ROOT / "tests/stored"
    predictions = cli("predict", stored / f"{name}-1.json", HOUSES if name == "regression" else IRIS, "--json").json[
        "predictions"
    ]
    if name == "mixture":
        assert predictions[60].pop("far_from_clusters") is False
    assert predictions[60] == pytest.approx(json.loads((stored / "expected-1.json").read_text())[name])


def test_columns_that_were_not_fitted_are_written_as_typed(cli):
    typed = ["1,2", "1.234", "007", "-", "-$3,50", "+49 30 1234", "12,0 %", "NA"]
    table = pd.DataFrame({"x": [f"{i},5" for i in range(8)], "code": typed, "y": [1, 3, 2, 5, 4, 7, 9, 8]})
    table.to_csv("t.csv", sep=";", index=False)
    table.assign(blob=[b"\xff\x00"] * 8, parts=[[1, 2]] * 8).to_parquet("t.parquet")
    for name in ("t.csv", "t.parquet"):
        assert cli("regress", name, "--y", "y", "--exclude", "code", "--no-verify", "--out", f"{name}-out").status == 0
        assert cli("predict", f"{name}-out", name, "--out", f"{name}-out").status == 0
        written = pd.read_csv(f"{name}-out/predictions.csv", dtype=str, keep_default_na=False)
        assert list(written["code"]) == typed and written["x"][1] == "1.5"
    assert written["blob"][0] == "ff00"


def test_a_fit_reads_years_of_two_digits_as_it_did_when_it_was_made(cli):
    Path("t.csv").write_text("day,y\n" + "".join(f"13/01/{year},{year + year % 2 / 10}\n" for year in range(55, 77)))
    Path("new.csv").write_text("day\n13/01/45\n")
    assert "1955 to 1976" in cli("regress", "t.csv", "--y", "y", "--x", "day", *FAST_OPTIONS).err
    assert cli("predict", "out", "new.csv", "--json").json["predictions"][0]["prediction"] == pytest.approx(45, abs=0.2)


def test_an_old_fit_on_dates_predicts_as_it_did_or_says_to_fit_again(cli):
    """The stored fits were made by the first release of format 1, which took Jan-21 for a day of year 1."""
    Path("t.csv").write_text("month\nMar-21\n")
    assert cli("predict", ROOT / "tests/stored/months-1.json", "t.csv").is_input_error("'month'", "fit the model again")
    Path("t.csv").write_text("month\n13/03/21\n")
    expected = json.loads((ROOT / "tests/stored/expected-1.json").read_text())["days"]
    assert cli("predict", ROOT / "tests/stored/days-1.json", "t.csv", "--json").json["predictions"][0] == pytest.approx(
        expected
    )
    Path("t.csv").write_text("month\n13/03/72\n")
    assert cli("predict", ROOT / "tests/stored/days-1.json", "t.csv").is_input_error("fit the model again")


@pytest.mark.parametrize(
    ("change", "words"), [({"version": 99}, "newer"), ({"mean": [1]}, "does not match"), ({"shape": -1}, "shape")]
)
def test_a_damaged_fit(cli, change, words):
    Path("fit.json").write_text(json.dumps(json.loads((ROOT / "tests/stored/regression-1.json").read_text()) | change))
    assert cli("predict", "fit.json", HOUSES).is_input_error("fit.json", words)


def test_a_stored_mixture_of_an_unknown_covariance_type(cli):
    stored = json.loads((ROOT / "tests/stored/mixture-1.json").read_text())
    Path("fit.json").write_text(json.dumps(stored | {"covariance_type": "diagonal"}))
    assert cli("predict", "fit.json", IRIS).is_input_error("fit.json", "covariance_type", "spherical")


def test_an_unseen_level_is_left_blank_and_an_input_is_never_overwritten(cli):
    fit = ROOT / "tests/stored/regression-1.json"
    text = HOUSES.read_text().replace("harbour", "moon")
    Path("predictions.csv").write_text(text)
    assert cli("predict", fit, "predictions.csv", "--out", ".").is_input_error("overwrite the input")
    outcome = cli("predict", fit, "predictions.csv", "--json")
    unseen = pd.read_csv(HOUSES)["district"] == "harbour"
    assert [row["prediction"] is None for row in outcome.json["predictions"]] == list(unseen)
    assert outcome.json["rows_with_new_levels"] == unseen.sum() and "'moon' of 'district'" in outcome.err
    assert Path("predictions.csv").read_text() == text


def test_a_stored_mixture_with_names_and_noise(cli):
    """Format 3. The first row is a setosa, and the second has a slipped decimal point."""
    Path("t.csv").write_text("sepal_length,sepal_width,petal_length,petal_width\n5.1,3.5,1.4,0.2\n51,3.5,1.4,0.2\n")
    first, second = cli("predict", ROOT / "tests/stored/mixture-3.json", "t.csv", "--json").json["predictions"]
    assert (first["cluster"], second["cluster"]) == ("setosa", "outlier")
    assert first["outlier_score"] < 0.01 and second["outlier_score"] == 1
