"""No command replaces or removes a file that it did not write for the same input."""

import io
import json
import stat
import sys
from pathlib import Path

import pytest

from helpers import EXAMPLES, FAST_OPTIONS, HOUSES, IRIS, ROOT

FIT = ROOT / "tests/stored/regression-1.json"
REGRESS = ["regress", HOUSES, "--y", "price"]
CLUSTER = ["cluster", IRIS, "--components", 2, "--covariance", "full"]
CHECK = ["check", EXAMPLES / "claim.json", EXAMPLES / "draws.csv"]
SLOW_STEPS = {
    "regress": "regress.BasisRegression",
    "cluster": "cluster.GaussianMixture",
    "predict": "predict.write_rows",
    "check": "check.check",
    "compare": "compare.map_in_processes",
    "calibrate": "calibrate.calibrate_study",
}


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_text(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (REGRESS, "report.html"),
        (REGRESS, "fit.json"),
        (REGRESS, "draws.nc"),
        (REGRESS, "figures/regress-fit.png"),
        (CLUSTER, "assignments.csv"),
        (["predict", FIT, HOUSES], "predictions.csv"),
        (CHECK, "result.json"),
        (["compare", "coin"], "report.html"),
        (["compare", "coin", "iris-gaussian"], "draws/coin.nc"),
        (["calibrate", "coin"], "report.html"),
    ],
)
def test_a_users_file_is_refused_before_the_slow_step(cli, monkeypatch, command, name):
    monkeypatch.setattr(f"bayestwin.commands.{SLOW_STEPS[command[0]]}", None)
    write_text(f"out/{name}", "user")
    outcome = cli(*command, "--out", "out")
    assert outcome.is_input_error(f"out/{name}", "move or delete", "--out")
    assert len(outcome.err.splitlines()) == 1
    assert read_tree("out") == {Path("out", name): b"user"}
    assert cli(*command, "--out", "empty").status == 4  # the slow step is reached


def test_edited_assignments_are_kept(cli):
    assert cli(*CLUSTER, *FAST_OPTIONS).status == 0
    with Path("out/assignments.csv").open("a") as file:
        file.write("reviewed\n")
    before = read_tree("out")
    assert cli(*CLUSTER, *FAST_OPTIONS).is_input_error("out/assignments.csv", "edited")
    assert read_tree("out") == before
    assert cli("regress", IRIS, "--y", "sepal_length", *FAST_OPTIONS).status == 0
    assert Path("out/assignments.csv").read_text().endswith("reviewed\n")


def test_two_inputs_with_one_name_get_two_default_directories(cli):
    write_text("2023/data.csv", HOUSES.read_text())
    write_text("2024/data.csv", "".join(HOUSES.read_text().splitlines(keepends=True)[:50]))
    options = ["--y", "price", "--no-verify"]
    assert cli("regress", "2023/data.csv", *options).status == 0
    before = read_tree("results/regress-data")
    for _ in range(2):
        assert "go to results/regress-data-2." in cli("regress", "2024/data.csv", *options).err
    assert cli("regress", "2024/data.csv", *options, "--out", "results/regress-data").is_input_error("another input")
    assert read_tree("results/regress-data") == before
    assert sorted(path.name for path in Path("results").iterdir()) == ["regress-data", "regress-data-2"]


def test_a_rerun_on_an_updated_input_replaces_the_results_and_keeps_their_mode(cli):
    write_text("out/data.csv", HOUSES.read_text())
    write_text("out/draws.nc", "not written without verification")
    assert cli("regress", "out/data.csv", "--y", "price", *FAST_OPTIONS).status == 0
    assert cli("predict", "out", "out/data.csv", "--out", "out").status == 0
    Path("out/result.json").chmod(0o600)
    write_text("out/data.csv", "".join(HOUSES.read_text().splitlines(keepends=True)[:50]))
    assert cli("regress", Path("out/data.csv").absolute(), "--y", "price", "--seed", 1, *FAST_OPTIONS).status == 0
    assert json.loads(Path("out/result.json").read_text())["rows_used"] == 49
    assert stat.S_IMODE(Path("out/result.json").stat().st_mode) == 0o600
    assert Path("out/predictions.csv").exists()
    assert cli("predict", "out/fit.json", "out/data.csv", "--out", "out").status == 0
    assert cli("predict", FIT, "out/data.csv", "--out", "out").is_input_error("predictions.csv", "another input")


def test_results_without_a_manifest_are_refused(cli):
    write_text("results/compare/result.json", json.dumps({"verdict": "agree", "files": ["report.html"]}))
    write_text("results/compare/report.html", "from an earlier release")
    assert cli("compare", "coin").is_input_error("no record", "report.html, result.json in results/compare")


@pytest.mark.parametrize(
    ("command", "path"),
    [(["predict", FIT, "-"], HOUSES), (["check", EXAMPLES / "claim.json", "-"], EXAMPLES / "draws.csv")],
)
def test_standard_input_is_identified_by_its_content(cli, monkeypatch, command, path):
    def run_on(lines):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"".join(lines))))
        return cli(*command, "--out", "out")

    lines = path.read_bytes().splitlines(keepends=True)
    assert run_on(lines).status == 0
    assert run_on(lines).status == 0
    assert run_on(lines[:-1]).is_input_error("another input")


@pytest.mark.long
def test_compare_reruns_with_other_studies_seeds_and_settings(cli):
    assert cli("compare", "coin", "--no-workflow").status == 0
    assert cli("compare", "coin", "--no-workflow", "--seed", 1, "--set", "tosses=30").status == 0
    files = cli("compare", "iris-gaussian", "--no-workflow", "--json").json["files"]
    assert set(read_tree("results")) == {Path("results/compare", name) for name in [*files, "result.json"]}
