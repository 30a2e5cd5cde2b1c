"""Marking the rows whose prediction is an extrapolation."""

import json
import warnings
from pathlib import Path

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayestwin.analytic import BasisRegression, ExtrapolationWarning, RegressionWarning
from benchmarks.coverage import simulate_level_gap
from helpers import FAST_OPTIONS, simulate_table

NEW_ROWS = pd.DataFrame({"x": [-1, 1.5, 4, 6, 8.5, 11]})
EXPECTED = [True, False, True, True, False, True]


def make_gap_table(row_count):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 3, row_count) + 7 * (np.arange(row_count) % 2))
    return pd.DataFrame({"x": x, "y": rng.normal(np.sin(x), 0.2)})


@pytest.mark.parametrize("row_count", [20, 100, 20_000])
@pytest.mark.parametrize("curve", ["spline(x)", "poly(x, 5)", "bumps(x, 6)"])
def test_rows_in_a_gap_or_past_the_ends_are_marked(curve, row_count):
    table = make_gap_table(row_count)
    model = BasisRegression(formula=f"y ~ {curve}").fit(table)
    assert_array_equal(model.is_outside_range(NEW_ROWS), EXPECTED)
    assert not model.is_outside_range(table).any()
    with pytest.warns(ExtrapolationWarning, match="in 4 of 6 rows"):
        model.predict(NEW_ROWS)
    with warnings.catch_warnings(action="error"):
        model.predict(table)


def test_batches_and_dask_partitions_find_the_same_gap():
    table = make_gap_table(200)
    batches = BasisRegression(formula="y ~ spline(x, 6)", domain=(0, 10))
    for rows in np.split(np.arange(200), [20, 100, 130]):
        batches.partial_fit(table.iloc[rows])
    assert_array_equal(batches.is_outside_range(NEW_ROWS), EXPECTED)
    model = BasisRegression(formula="y ~ spline(x, 6)").fit(dask.dataframe.from_pandas(table, npartitions=4))
    assert_array_equal(model.is_outside_range(dask.dataframe.from_pandas(NEW_ROWS, npartitions=2)).compute(), EXPECTED)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("row_count", [10, 1001, 70_001])
def test_slopes_are_marked_exactly_past_their_ranges(order, row_count):
    rng = np.random.default_rng(0)
    x = np.array(rng.normal(size=(row_count, 3)), order=order)
    x[-1, 0] = 9
    model = BasisRegression().fit(x, rng.normal(size=row_count))
    ends = np.array([x.min(axis=0), x.max(axis=0)])
    assert not model.is_outside_range(ends).any()
    for column in np.eye(3):
        assert model.is_outside_range(ends + 1e-9 * np.array([-column, column])).all()


NEW_LEVEL_ROWS = pd.DataFrame({"x": [1.5, 5, 8.5] * 3, "g": np.repeat(list("abc"), 3)})
EXPECTED_BY_LEVEL = [False, True, False, False, False, False, False, True, True]


def make_level_gap_table(row_count=80):
    """Level a has a gap from 3 to 7, level b has rows from 0 to 10, and level c ends at 4."""
    table = simulate_level_gap(np.sin, np.random.default_rng(0), 3, row_count)
    return table.query("g != 'c' or x < 4").reset_index(drop=True)


@pytest.mark.parametrize("row_count", [80, 5000])
@pytest.mark.parametrize("terms", ["spline(x) * g", "C(g, 'b') * poly(x, 3)", "bumps(x, 4):g"])
@pytest.mark.filterwarnings("ignore:The MLE is not unique")
def test_rows_in_a_levels_gap_or_past_its_ends_are_marked(terms, row_count):
    table = make_level_gap_table(row_count)
    model = BasisRegression(formula=f"y ~ {terms}").fit(table)
    assert_array_equal(model.is_outside_range(NEW_LEVEL_ROWS), EXPECTED_BY_LEVEL)
    assert not model.is_outside_range(table).any()
    with pytest.warns(ExtrapolationWarning, match="in 3 of 9 rows"):
        model.predict(NEW_LEVEL_ROWS)


@pytest.mark.parametrize("terms", ["spline(x) + g", "x * g"])
def test_levels_share_one_range_unless_a_curve_is_crossed_with_them(terms):
    model = BasisRegression(formula=f"y ~ {terms}").fit(make_level_gap_table())
    assert not model.is_outside_range(NEW_LEVEL_ROWS).any()


def test_each_combination_of_levels_has_its_own_range():
    table = simulate_table(0, 600).query("not (g == 'q' and k == 4 and t > 5)")
    model = BasisRegression(formula="y ~ poly(t, 2) * g * C(k)").fit(table)
    new_rows = pd.DataFrame({"t": [7.5, 7.5, 7.5, 2.5], "g": list("qqpq"), "k": [4, 6, 4, 4]})
    assert_array_equal(model.is_outside_range(new_rows), [True, False, False, False])


def test_batches_and_dask_partitions_find_the_same_gap_in_a_level():
    table = make_level_gap_table()
    batches = BasisRegression(formula="y ~ poly(x, 3) * C(g, 'c')")
    for levels in ["cb", "a"]:  # the new level moves the index of level b
        for _, rows in table[table["g"].isin(list(levels))].groupby(lambda index: index % 2):
            batches.partial_fit(rows)
    assert_array_equal(batches.is_outside_range(NEW_LEVEL_ROWS), EXPECTED_BY_LEVEL)
    model = BasisRegression(formula="y ~ poly(x, 3) * g").fit(dask.dataframe.from_pandas(table, npartitions=4))
    assert_array_equal(model.is_outside_range(NEW_LEVEL_ROWS), EXPECTED_BY_LEVEL)


@pytest.mark.parametrize("change", [{"input": 9}, {"categories": [0]}, {"intervals": [[[0, 1]]]}])
def test_the_csv_marks_each_levels_rows_and_a_mismatched_support_is_refused(cli, change):
    make_level_gap_table().to_csv("t.csv", index=False)
    pd.concat([NEW_LEVEL_ROWS, pd.DataFrame({"x": [5], "g": ["new"]})]).to_csv("new.csv", index=False)
    assert cli("regress", "t.csv", "--formula", "y ~ poly(x, 3) * g", *FAST_OPTIONS).status == 0
    rows = cli("predict", "out", "new.csv", "--json").json["predictions"]
    assert [row["outside_range"] for row in rows] == [*EXPECTED_BY_LEVEL, None]
    stored = json.loads(Path("out/fit.json").read_text())
    stored["cell_supports"][0] |= change
    Path("fit.json").write_text(json.dumps(stored))
    assert cli("predict", "fit.json", "new.csv").is_input_error("fit.json", "cell_supports do not match")


def test_evenly_spaced_values_have_no_gaps():
    x = np.arange(5.0).repeat(4)[:, None]
    model = BasisRegression("polynomial", terms=3).fit(x, np.random.default_rng(0).normal(size=20))
    assert not model.is_outside_range([[0.5], [3.5]]).any()


def test_a_new_combination_of_levels_is_marked():
    with pytest.warns(RegressionWarning, match="not unique"):
        model = BasisRegression(formula="y ~ g * C(k)").fit(simulate_table(4).query("not (g == 'p' and k == 4)"))
    assert_array_equal(model.is_outside_range(pd.DataFrame({"g": ["p", "p"], "k": [4, 6]})), [True, False])


@pytest.mark.filterwarnings("ignore::bayestwin.analytic.ExtrapolationWarning")
def test_the_csv_has_the_same_marks_and_intervals(cli):
    table = make_gap_table(100).assign(g=["p", "q", "q", "p"] * 25)
    new_rows = NEW_ROWS.assign(g=["p", "q"] * 3)
    table.to_csv("t.csv", index=False)
    new_rows.to_csv("new.csv", index=False)
    assert cli("regress", "t.csv", "--formula", "y ~ g * spline(x)", *FAST_OPTIONS).status == 0
    assert "In a gap of the fitted values of 'x'" in cli("predict", "out", "new.csv", "--out", "new").err
    written = pd.read_csv("new/predictions.csv")
    assert_array_equal(written["outside_range"], EXPECTED)
    model = BasisRegression(formula="y ~ g * spline(x)").fit(table)
    assert_allclose(written[["lower", "upper"]], model.predict_interval(new_rows), rtol=1e-8)
