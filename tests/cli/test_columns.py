"""How a file's columns reach a model: levels, booleans, similar names and identifiers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose

from helpers import FAST_OPTIONS, simulate_two_clusters, write_table

NOISE = np.repeat([-0.1, 0.1, -0.2, 0.2], 6)  # sums to zero within each of two or three alternating groups
LARGE_IDS = [2**53, 2**53 + 1, 2**53 + 2]


def make_groups(levels):
    """Return 24 rows whose group means are 10, 20, …, in the order of `levels`."""
    codes = np.arange(24) % len(levels)
    return pd.DataFrame({"g": np.array(levels, dtype=object)[codes], "y": 10.0 * (codes + 1) + NOISE})


def fit_formula(cli, path, formula):
    result = cli("regress", path, "--formula", formula, "--prior", "reference", *FAST_OPTIONS, "--json").json
    return dict(zip(result["term_names"], result["mle"]["coefficients"], strict=True))


def predict_cells(cli, header, cells):
    Path("new.csv").write_text("\n".join([header, *map(str, cells)]))
    return [row["prediction"] for row in cli("predict", "out", "new.csv", "--json").json["predictions"]]


@pytest.mark.parametrize(
    "levels", [["1.1", "1.10", "1.2"], ["001", "01", "1"], LARGE_IDS, ["02139", "10001"], ["4", "6", "10"]], ids=str
)
def test_levels_are_as_typed(cli, levels):
    expected = {f"g={level}": 10 * (index + 1) for index, level in enumerate(levels)}
    coefficients = fit_formula(cli, write_table(make_groups(levels), "csv"), "y ~ 0 + C(g)")
    assert list(coefficients) == list(expected)
    assert coefficients == pytest.approx(expected)
    assert predict_cells(cli, "g", levels) == pytest.approx(list(expected.values()))


def test_large_parquet_integers_with_a_missing_value_stay_distinct(cli):
    table = make_groups(LARGE_IDS)
    pyarrow.parquet.write_table(pyarrow.table({"g": [*table["g"], None], "y": [*table["y"], 0]}), "t.parquet")
    assert list(fit_formula(cli, "t.parquet", "y ~ 0 + C(g)")) == [f"g={level}" for level in LARGE_IDS]


@pytest.mark.parametrize(
    ("levels", "cells", "expected"),
    [
        (["02139", "10001"], ["2139", "10001.0", "2140"], [10, 20, None]),
        (["1.1", "1.2"], ["1.10", "1.2"], [None, 20]),
        (["01", "1", "2"], ["001", "02"], [None, None]),
    ],
)
def test_another_spelling_matches_only_an_unambiguous_level(cli, levels, cells, expected):
    fit_formula(cli, write_table(make_groups(levels), "csv"), "y ~ C(g)")
    assert predict_cells(cli, "g", cells) == pytest.approx(expected)


def test_a_stored_fit_with_numeric_levels_matches_its_file(cli):
    """Up to format 4, a column of numeric codes is stored as numbers, and 02139 as the level 2139."""
    fit_formula(cli, write_table(make_groups(["2139", "10001"]), "csv"), "y ~ C(g)")
    fit = json.loads(Path("out/fit.json").read_text())
    Path("out/fit.json").write_text(json.dumps(fit | {"version": 4, "columns": [{"name": "g", "kind": "number"}]}))
    assert predict_cells(cli, "g", ["02139", "10001"]) == pytest.approx([10, 20])


def test_numeric_codes_may_have_many_levels_and_missing_values(cli):
    table = pd.DataFrame({"g": [*np.arange(300) % 250, "None", "NA"], "y": np.random.default_rng(0).normal(size=302)})
    assert list(fit_formula(cli, write_table(table, "csv"), "y ~ 0 + C(g)")) == [f"g={code}" for code in range(250)]


def test_levels_are_not_merged_by_another_use_as_numbers(cli):
    write_table(make_groups(["1.1", "1.10", "1.2"]).assign(x=np.arange(24) % 5), "csv")
    assert cli("regress", "t.csv", "--formula", "y ~ C(g) + I(g * x)").is_input_error(
        "row 3", "'1.10'", "copy the column"
    )


@pytest.mark.parametrize(
    ("suffix", "levels"),
    [
        ("csv", ["False", "True"]),
        ("csv", ["FALSE", "TRUE"]),
        ("csv", ["false", "true"]),
        ("parquet", [False, True]),
        ("xlsx", [False, True]),
    ],
)
@pytest.mark.parametrize("has_missing", [False, True])
def test_a_boolean_is_a_category_in_every_format(cli, suffix, levels, has_missing):
    table = make_groups(levels).assign(x=np.random.default_rng(0).normal(size=24))
    if has_missing:
        table.loc[24] = [None, 5.0, 1.0]
    path = write_table(table.infer_objects(), suffix)
    assert list(fit_formula(cli, path, "y ~ x:g")) == ["constant", "x:g=False", "x:g=True"]
    assert len(fit_formula(cli, path, "y ~ 0 + g + I(g * x)")) == 3
    assert fit_formula(cli, path, "y ~ 0 + g") == pytest.approx({"g=False": 10, "g=True": 20})
    assert predict_cells(cli, "g", ["TRUE", "false"]) == pytest.approx([20, 10])


@pytest.mark.long
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_typed_levels_booleans_and_compact_dates_are_verified(cli, suffix):
    table = make_groups(["1.1", "1.10", "1.2"]).assign(flag=np.arange(24) % 5 < 2, date=np.arange(20231201, 20231225))
    result = cli("regress", write_table(table, suffix), "--formula", "y ~ C(g) + flag + date", "--json").json
    assert result["term_names"] == ["constant", "g=1.10", "g=1.2", "flag=True", "date"]
    assert result["verdict"] == "agree"


def write_parquet_directory(table):
    Path("parts").mkdir()
    table[:10].to_parquet("parts/0.parquet")
    table[10:].to_parquet("parts/1.parquet")
    return "parts"


def test_a_boolean_is_a_category_in_a_parquet_directory(cli):
    path = write_parquet_directory(make_groups([False, True]).infer_objects())
    assert fit_formula(cli, path, "y ~ 0 + g") == pytest.approx({"g=False": 10, "g=True": 20})
    assert predict_cells(cli, "g", ["TRUE", "false"]) == pytest.approx([20, 10])
    result = cli("regress", path, "--y", "y", "--x", "g", "--no-intercept", *FAST_OPTIONS, "--json").json
    assert result["mle"]["coefficients"] == pytest.approx([10, 20])


@pytest.mark.long
def test_a_parquet_directory_with_a_boolean_is_verified(cli):
    table = make_groups([False, True]).astype({"g": "boolean"}).assign(x=np.arange(24) % 5)
    table.loc[3, "g"] = None
    result = cli("regress", write_parquet_directory(table), "--formula", "y ~ x * g", "--json").json
    assert result["term_names"] == ["constant", "x", "g=True", "x:g=True"]
    assert result["verdict"] == "agree"


def test_a_parquet_directory_refuses_what_floats_would_misread(cli):
    path = write_parquet_directory(make_groups(LARGE_IDS).infer_objects().assign(date=np.arange(20231201, 20231225)))
    assert cli("regress", path, "--formula", "y ~ C(g)").is_input_error("column 'g'", "one file")
    assert cli("regress", path, "--formula", "y ~ date").is_input_error("column 'date'", "number of days")


@pytest.mark.parametrize(
    ("formula", "is_old_fit"), [("y ~ t + T", False), ("y ~ t", False), ("y ~ t + T", True), ("T ~ t", True)]
)
def test_one_column_does_not_serve_for_a_name_in_another_case(cli, formula, is_old_fit):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=["t", "T", "y"])
    fit_formula(cli, write_table(table, "csv"), formula)
    if is_old_fit:
        fit = json.loads(Path("out/fit.json").read_text())
        for column in fit["columns"]:
            del column["exact_name"]
        Path("out/fit.json").write_text(json.dumps(fit))
    table[["T", "y"]].to_csv("new.csv", index=False)
    assert cli("predict", "out", "new.csv").is_input_error("there is no column 't'")
    assert cli("regress", "new.csv", "--formula", "y ~ t + T").is_input_error("there is no column 't'")
    assert cli("predict", "out", "t.csv").status == 0


def test_a_name_in_another_case_matches_where_it_is_unambiguous(cli):
    fit_formula(cli, write_table(make_groups(["a", "b"]), "csv"), "y ~ g")
    assert_allclose(predict_cells(cli, "G", ["a", "b"]), [10, 20])


def run_cluster(cli, name, values, *options):
    write_table(pd.DataFrame({name: values, "x": simulate_two_clusters()[:, 0]}), "csv")
    return cli("cluster", "t.csv", "--components", 2, "--covariance", "diag", *options, *FAST_OPTIONS, "--json")


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("code", 10**4, 10**6),
        ("customer", 10**5, 10**6),
        ("CustomerNo", 1, 10**4),
        ("Kunde", 10**5, 10**6),
        ("phone", 10**9, 10**10),
    ],
)
def test_cluster_asks_about_a_column_of_identifiers(cli, name, low, high):
    identifiers = np.random.default_rng(0).integers(low, high, 200)
    identifiers[1] = identifiers[0]
    assert run_cluster(cli, name, identifiers).is_input_error(f"--exclude '{name}'", "--columns")
    assert run_cluster(cli, name, identifiers, "--exclude", name).json["columns"] == ["x"]


@pytest.mark.parametrize(
    ("name", "low", "high", "scale"),
    [
        ("sale_price", 10**5, 10**6, 1),
        ("Preis", 10**4, 10**5, 10),
        ("views", 10**4, 10**6, 1),
        ("customers", 1, 999, 1),
    ],
)
def test_cluster_uses_a_column_of_amounts(cli, name, low, high, scale):
    amounts = scale * np.random.default_rng(0).integers(low, high, 200)
    assert run_cluster(cli, name, amounts).json["columns"] == [name, "x"]


def run_regress(cli, name, values, *options):
    y = np.arange(len(values)) + np.random.default_rng(0).normal(0, 0.01, len(values))
    write_table(pd.DataFrame({name: values, "y": y}), "csv")
    return cli("regress", "t.csv", "--formula", f"y ~ {name}", *options, *FAST_OPTIONS, "--json")


@pytest.mark.parametrize(("name", "count"), [("yearweek", 52), ("quarter", 4)])
def test_a_year_followed_by_a_period_is_refused_where_it_spans_years(cli, name, count):
    codes = [100 * year + period for year in range(2018, 2023) for period in range(1, count + 1)]
    assert run_regress(cli, name, codes).is_input_error(name, "201801", "first day")
    assert run_regress(cli, name, codes[:count]).status == 0


def test_short_dates_named_day_need_their_order(cli):
    days = pd.date_range("2023-12-10", periods=36).strftime("%y%m%d").astype(int)
    assert run_regress(cli, "day", days).is_input_error("--dates")
    assert run_regress(cli, "day", days, "--dates", "ymd").json["r_squared"] > 0.999


def test_an_amount_is_never_a_date(cli):
    months = pd.date_range("2020-01-01", periods=30, freq="MS").strftime("%Y%m").astype(int)
    assert "dates" in run_regress(cli, "stamp", months).err
    assert "dates" not in run_regress(cli, "cost", months).err
