"""`cluster`, with its verdict."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import FAST_OPTIONS, IRIS, ROOT, get_reference_path, simulate_clusters


@pytest.mark.long
@pytest.mark.parametrize(("name", "n_columns"), [("galaxies", 1), ("penguins", 4)])
def test_cluster_agrees_on_real_tables(cli, name, n_columns):
    """The galaxies' posterior has a higher mode than the one nearest the fit, which the result must name."""
    result = cli("cluster", get_reference_path("mixtures", f"{name}.csv"), "--json").json
    verification = result["verification"]
    assert (result["verdict"], len(result["columns"])) == ("agree", n_columns)
    if name == "galaxies":
        assert max(verification["resolution"].values()) <= 0.1
    else:
        assert result["covariance_type"] == "VEE" and "rests on the exact checks" in str(verification["not_checked"])
    assert any("a mode that is higher" in note for note in verification["notes"]) == (name == "galaxies")


def test_only_measurements_are_clustered_by_default(cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"length": rng.normal(size=60), "grams": rng.integers(1900, 2100, 60)})
    table = table.assign(BirthYear=rng.integers(1950, 2000, 60), site=rng.integers(4, size=60), visit=np.arange(60))
    table.assign(**{"years of school": rng.integers(8, 20, 60)}).to_csv("t.csv", index=False)
    result = cli("cluster", "t.csv", "--no-verify", "--json").json
    assert result["columns"] == ["length", "grams", "years of school"] and len(result["notices"]) == 3

    ratings = pd.DataFrame(rng.integers(1, 6, (60, 2)), columns=["taste", "smell"]).assign(price=table["length"])
    ratings.to_csv("t.csv", index=False)
    assert cli("cluster", "t.csv", "--no-verify", "--json").json["columns"] == ["taste", "smell", "price"]


def test_known_classes_an_outlier_and_a_total_are_verified_and_stored(cli):
    table = pd.read_csv(IRIS)
    table.loc[7, "petal_width"] = 200
    table["some"] = table["species"].where(table.index % 10 == 0).replace("setosa", "=column")
    table.loc[60, "some"] = "Versicolor "
    table["total"] = table["sepal_length"] + table["sepal_width"]
    table.to_csv("t.csv", index=False)
    result = cli("cluster", "t.csv", "--known", "some", "--labels", "species", "--out", "out", "--json").json
    assert result["verdict"] == "agree" and result["cluster_names"] == ["=column", "versicolor", "virginica"]
    assert result["outliers"] == {"count": 1, "rows": [9]} and result["adjusted_rand_index"] > 0.9
    assert "total" not in result["columns"] and any("collinear with" in notice for notice in result["notices"])
    assert any("rests on the exact checks" in item for item in result["verification"]["not_checked"])

    assert cli("predict", "out", "t.csv", "--out", "new").status == 0
    for name in ("out/assignments.csv", "new/predictions.csv"):
        written = pd.read_csv(name)
        assert list(written["cluster"][[0, 7, 51, 149]]) == ["'=column", "outlier", "versicolor", "virginica"]
        assert list(np.flatnonzero(written["outlier_score"] > 0.5)) == [7]


def test_the_chosen_model_is_explained(cli):
    printed = cli("cluster", IRIS, "--covariance", "vve", "--criterion", "ICL", *FAST_OPTIONS).out
    assert (
        "VVE stands for: same orientation, different shapes and sizes" in printed
        and "depends on the columns' units" in printed
    )
    assert "by ICL" in printed and "Credible intervals, 90%" in printed
    assert "units" not in cli("cluster", IRIS, "--covariance", "VEE", "--components", 2, *FAST_OPTIONS).out


def test_numbered_classes_keep_their_numbers(cli):
    table = pd.read_csv(IRIS)
    table["species"] = table["species"].map({"setosa": 10, "versicolor": 2, "virginica": 7}).where(table.index % 5 == 0)
    table.to_csv("t.csv", index=False)
    assert cli("cluster", "t.csv", "--known", "species", *FAST_OPTIONS, "--json").json["cluster_names"] == [
        "2",
        "7",
        "10",
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--known", "one"], ["t.csv", "column 'one' has one class, 'setosa'"]),
        (["--known", "species", "--components", 2], ["3 classes"]),
        (["--known", "species", "--columns", "species"], ["two roles"]),
        (["--covariance", "VIV"], ["VIV", "vve"]),
        (["--criterion", "aic"], ["aic", "icl"]),
    ],
)
def test_refusals(cli, options, words):
    table = pd.read_csv(IRIS)
    table.assign(one=table["species"].where(table.index < 9)).to_csv("t.csv", index=False)
    assert cli("cluster", "t.csv", *options, *FAST_OPTIONS).is_input_error(*words)


def test_minus_one_is_unknown_among_numbered_classes(cli):
    table = pd.read_csv(IRIS).assign(species=np.where(np.arange(150) % 5, -1, np.arange(150) // 50))
    table.to_csv("t.csv", index=False)
    outcome = cli("cluster", "t.csv", "--known", "species", *FAST_OPTIONS, "--json")
    assert outcome.json["cluster_names"] == ["0", "1", "2"] and "Read as unknown" in outcome.err
    table.assign(species=np.where(np.arange(150) < 50, -1, 1)).to_csv("t.csv", index=False)
    assert cli("cluster", "t.csv", "--known", "species", *FAST_OPTIONS, "--json").json["cluster_names"] == ["-1", "1"]


def test_typos_in_labelled_rows_and_far_new_rows_are_named(cli):
    table = pd.read_csv(IRIS)
    table.loc[5, "sepal_length"] = 54
    table.loc[9, "species"] = "setossa"
    table.to_csv("t.csv", index=False)
    printed = cli("cluster", "t.csv", "--known", "species", *FAST_OPTIONS).err
    assert "sepal_length has 54" in printed and "Only one row has the class 'setossa'" in printed
    assert not cli("cluster", IRIS, "--known", "species", "--no-verify").err
    assert "Far from every cluster, and given the nearest all the same: row 7." in cli("predict", "out", "t.csv").err


@pytest.mark.parametrize(
    "fit_path", ["out", ROOT / "tests/stored/mixture-1.json", ROOT / "tests/stored/mixture-3.json"]
)
def test_predict_marks_a_row_that_is_far_from_every_cluster(cli, fit_path):
    cli("cluster", IRIS, "--components", 3, *FAST_OPTIONS)
    table = pd.read_csv(IRIS).head(4)
    table.loc[1, "sepal_length"] = 51
    table.loc[2, "sepal_width"] = np.nan
    table.iloc[3, :4] = np.nan
    table.to_csv("t.csv", index=False)
    assert cli("predict", fit_path, "t.csv", "--out", "new").status == 0
    flags = pd.read_csv("new/predictions.csv", dtype=str, keep_default_na=False)["far_from_clusters"]
    assert flags.tolist() == ["false", "true", "false", ""]


def test_assignments_mark_a_far_row_that_keeps_its_cluster(cli):
    x = simulate_clusters(0, 1000, 2, 2, separation=10)
    x[5] = [-15, 15]
    pd.DataFrame(x, columns=["a", "b"]).to_csv("t.csv", index=False)
    cli("cluster", "t.csv", "--components", 2, "--covariance", "tied", "--no-noise", *FAST_OPTIONS)
    assignments = pd.read_csv("out/assignments.csv")
    assert np.flatnonzero(assignments["far_from_clusters"]).tolist() == [5]
    assert assignments["cluster"].min() == 0


@pytest.mark.long
def test_withheld_intervals_are_explained_and_the_rest_is_verified(cli):
    outcome = cli("cluster", IRIS, "--components", 5, "--covariance", "EVV", "--out", "out")
    result = pd.read_json("out/result.json", typ="series")
    assert result["intervals"] is None
    assert "overlap too much for 150 rows" in result["no_intervals_reason"]
    for text in (outcome.out, Path("out/report.html").read_text()):
        assert "No credible intervals: the clusters overlap" in text
        assert "Credible intervals, 90%" not in text
    verdicts = {check["name"]: check["verdict"] for check in result["verification"]["checks"]}
    assert verdicts["likelihood"] == verdicts["files"] == "agree"
    assert "intervals" not in verdicts
