"""The commands: their results, their files, and their refusals."""

import itertools
import json
import re
import subprocess
import sys
import warnings
import zipfile
from compression import zstd
from decimal import Decimal
from pathlib import Path

import arviz as az
import h5netcdf
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayestwin
from bayestwin.analytic import BasisRegression, GaussianMixture, RegressionWarning
from helpers import FAST_OPTIONS, HOUSES, IRIS, get_reference_path

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{i}" for i in range(1, 6))]


@pytest.mark.parametrize(
    ("code", "slow_modules"),
    [
        ("import bayestwin.analytic", "pymc pytensor arviz arviz_stats matplotlib"),
        ("from bayestwin.cli.app import app; app(['--help'], standalone_mode=False)", "numpy pandas"),
        ("import bayestwin.commands.regress, bayestwin.commands.cluster", "pymc arviz arviz_stats dask"),
        ("import bayestwin.commands.predict", "pymc arviz_stats matplotlib"),
        ("import bayestwin.commands.check", "pymc sklearn matplotlib"),
    ],
)
def test_no_slow_module_is_imported_unless_needed(code, slow_modules):
    script = f"{code}\nimport sys; sys.exit(', '.join(set({slow_modules.split()}) & set(sys.modules)) or 0)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision")
@pytest.mark.parametrize("name", NIST)
def test_nist(cli, name):
    certified = json.loads(get_reference_path("nist", "certified.json").read_text())[name]
    options = ["--basis", "polynomial", "--terms", certified["degree"] + 1] if certified["degree"] else []
    options += [] if certified["intercept"] else ["--no-intercept"]
    path = get_reference_path("nist", f"{name}.csv")
    errors = [float(v) for v in certified["standard_errors"]]
    table = pd.read_csv(path)
    powers = "".join(f" + I({table.columns[1]}^{k})" for k in range(2, (certified["degree"] or 0) + 1))
    by_formula = BasisRegression(formula=f"y ~ .{powers} + {int(certified['intercept'])}")
    with warnings.catch_warnings(action="ignore", category=RegressionWarning):
        by_formula.fit(table)
    for mle in (cli("regress", path, "--y", "y", *options, *FAST_OPTIONS, "--json").json["mle"], vars(by_formula.mle_)):
        assert_allclose(mle["coefficients"], [float(Decimal(v)) for v in certified["coefficients"]], rtol=1e-11)
        assert_allclose(mle["standard_errors"], errors, rtol=1e-9, atol=0 if any(errors) else 1e-9)


def test_an_exact_quintic_keeps_its_digits_and_has_nothing_to_verify(cli):
    x = np.arange(21.0)
    pd.DataFrame({"x": x, "y": np.polyval(np.ones(6), x)}).to_csv("t.csv", index=False)
    outcome = cli("regress", "t.csv", "--y", "y", "--terms", 6, "--json")
    assert (outcome.status, outcome.json["verdict"]) == (0, None) and "noise is zero" in outcome.json["notes"][0]
    assert_allclose(outcome.json["mle"]["coefficients"], 1, rtol=1e-11 if np.finfo(np.longdouble).eps < 1e-18 else 1e-7)


def test_cluster_writes_assignments_that_predict_repeats(cli):
    flowers = pd.read_csv(IRIS)
    flowers.iloc[0, :4] = np.nan
    flowers.iloc[1, 0] = np.nan
    flowers.to_csv("t.csv")
    result = cli(
        "cluster", "t.csv", "--components", 3, "--covariance", "tied", "--labels", "species", *FAST_OPTIONS, "--json"
    ).json
    live = GaussianMixture(3, covariance_type="tied", random_state=0).fit(flowers.iloc[:, :4])
    assert (result["rows_used"], np.shape(result["covariances"])) == (149, (3, 4, 4))
    assert result["log_likelihood"] == pytest.approx(live.log_likelihood_) and result["adjusted_rand_index"] > 0.9
    assert cli("predict", "out", "t.csv", "--out", "new").status == 0
    assert Path("out/assignments.csv").read_text() == Path("new/predictions.csv").read_text()
    written = pd.read_csv("out/assignments.csv")
    assert_allclose(written.filter(like="probability")[1:], live.predict_proba(flowers.iloc[1:, :4]), atol=1e-12)
    assert np.isnan(written.loc[0, "cluster"])


def test_every_row_is_accounted_for(cli):
    houses = pd.read_csv(HOUSES)
    houses.loc[3, "area"] = np.nan
    total = f"Total,{houses['area'].sum()},{houses['age'].sum()},\n"
    Path("t.csv").write_text(f"Houses\n\n{houses.to_csv(index=False)}# a comment\n{total}Source: made up\n")
    result = cli("regress", "t.csv", "--y", "price", *FAST_OPTIONS, "--json").json
    left_out = {entry["reason"]: entry["rows"] for entry in result["file_rows"].pop("left_out")}
    assert result["file_rows"] == {"total": 126, "header_row": 3, "used": 119}
    assert sorted(left_out.values()) == [[1], [2], [7], [124], [125], [126]] and left_out["summaries"] == [125]
    assert "Left out, as summaries: row 125." in Path("out/report.html").read_text()
    for command in (
        ["regress", "t.csv", "--y", "price", *FAST_OPTIONS],
        ["cluster", "t.csv", *FAST_OPTIONS],
        ["predict", "out", "t.csv"],
    ):
        total, parts = re.search(r"Rows in the file: (\d+) = (.*)", cli(*command).out).groups()
        assert int(total) == sum(map(int, re.findall(r"\d+", parts))) == 126


def test_an_ambiguous_row_stops_a_fit_only_if_it_would_be_used(cli):
    Path("t.csv").write_text(HOUSES.read_text() + "1,1,,Total\n")
    regress = ["regress", "t.csv", "--y", "price", *FAST_OPTIONS, "--json"]
    assert cli(*regress).json["rows_used"] == 120
    assert cli(*regress, "--exclude", "age").is_input_error("t.csv", "row 122 ('Total')", "--skip-rows 122")
    for option, used in (("--keep-rows", 121), ("--skip-rows", 120)):
        result = cli(*regress, "--exclude", "age", option, 122).json
        assert (result["columns"], result["rows_used"]) == (["area"], used)
    assert cli("cluster", "t.csv", *FAST_OPTIONS).is_input_error("row 122")
    assert (
        cli("cluster", IRIS, "--exclude", "sepal_width", "--components", 2, "--no-verify", "--json").json["columns"][1]
        == "petal_length"
    )


def test_users_text_stays_text(cli):
    hostile_name = "<script>$x_{\x1b[31m[bold]$"
    table = (
        pd.read_csv(HOUSES)
        .rename(columns={"area": hostile_name})
        .assign(**{"=id": ["=1+1", "-5", "@a", "+b", "-c", "007"] * 20})
    )
    table.to_csv("t.csv", index=False)
    outcome = cli("regress", "t.csv", "--y", "price", "--x", hostile_name, *FAST_OPTIONS)
    page = Path("out/report.html").read_text()
    assert "<script>$x_{\\x1b[31m[bold]$" in outcome.out and "<script" not in page and "&lt;script&gt;$x_{" in page
    cli("predict", "out", "t.csv", "--out", "new")
    assert list(pd.read_csv("new/predictions.csv", dtype=str)["'=id"][:6]) == [
        "'=1+1",
        "-5",
        "'@a",
        "'+b",
        "'-c",
        "007",
    ]


@pytest.fixture
def draws(cli):
    """The same draws in three formats, and a claim about them."""
    values = np.random.default_rng(0).normal([1, 2, 3], [1, 2, 0.5], (4, 1000, 3))
    az.from_dict(
        {"posterior": {"b": values[..., :2], "s": values[..., 2]}}, dims={"b": ["i"]}, coords={"i": [1, 2]}
    ).to_netcdf("d.nc")
    frames = [pd.DataFrame(chain, columns=["b.1", "b.2", "s"]) for chain in values]
    pd.concat(frames, keys=range(4), names=["chain", "draw"]).sample(frac=1, random_state=0).assign(note="text").to_csv(
        "d.csv"
    )
    for number, frame in enumerate(frames):
        rows = (
            pd.concat([frame[:50] * 100, frame])
            .assign(lp__=0.0, divergent__=0)[["lp__", "divergent__", *frame]]
            .to_csv(index=False)
            .splitlines(True)
        )
        Path(f"stan{number}.csv").write_text(
            "".join(["# num_warmup = 50\n# save_warmup = true\n", *rows[:51], "# 1, 2, 3\n", *rows[51:], "# Elapsed\n"])
        )
    Path("claim.json").write_text(
        json.dumps({"names": ["s", "b[1]", "b[2]"], "mean": [3, 1, 2], "covariance": np.diag([0.25, 1, 4]).tolist()})
    )


def test_check_reads_each_format(cli, draws):
    results = [
        cli("check", "claim.json", *files, "--json").json
        for files in (["d.nc"], ["d.csv"], [f"stan{i}.csv" for i in range(4)])
    ]
    assert [result["verdict"] for result in results] == ["agree"] * 3
    assert results[0]["resolution"] == pytest.approx(results[1]["resolution"]) == results[2]["resolution"]


def test_check_exit_statuses(cli, draws):
    assert cli("check", "claim.json", "d.nc", "--resolution", 0.01).status == 3
    Path("wrong.json").write_text(Path("claim.json").read_text().replace("4.0", "16.0").replace("0.25", "0.0625"))
    outcome = cli("check", "wrong.json", "d.nc", "--out", "out")
    assert outcome.status == 1 and "variance was used as an sd" in outcome.out and Path("out/report.html").exists()
    Path("names.json").write_text(Path("claim.json").read_text().replace("b[2]", "b[3]"))
    Path("cut.nc").write_bytes(Path("d.nc").read_bytes()[:3000])
    assert cli("check", "names.json", "d.csv").is_input_error("d.csv", "no 'b[3]'")
    assert cli("check", "claim.json", "cut.nc").is_input_error("cut.nc", "netCDF")
    assert cli("check", "d.csv", "d.nc").is_input_error("d.csv", "JSON")
    assert cli("check", "claim.json", "d.nc", "d.nc").is_input_error("twice")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["regress", "absent.csv", "--y", "y"], ["absent.csv", "No such file"]),
        (["regress", HOUSES, "--y", "prize"], ["did you mean 'price'"]),
        (["regress", HOUSES, "--y", "district"], ["row 2, column 'district'"]),
        (["regress", HOUSES, "--y", "price", "--x", "price"], ["two roles"]),
        (["regress", HOUSES, "--y", "price", "--terms", 10**9], ["--terms", "2000"]),
        (["regress", HOUSES, "--y", "price", "--basis", "spline", "--terms", 900], ["400", "--no-verify"]),
        (["regress", HOUSES, "--y", "price", "--terms", 99], ["degree", "40"]),
        (["regress", HOUSES, "--y", "price", "--prior", "gaussian"], ["--noise-sd"]),
        (["regress", HOUSES, "--y", "price", "--out", HOUSES / "out"], ["cannot write"]),
        (["regress", HOUSES], ["--y"]),
        (["cluster", IRIS, "--components", 199], ["no maximum exists", "149"]),
        (["cluster", IRIS, "--components", 10**6], ["--components", "200"]),
        (["cluster", IRIS, "--columns", "species"], ["row 2, column 'species'"]),
        (["predict", HOUSES, HOUSES], ["not a valid fit.json"]),
        (["compare", "sine-bays"], ["did you mean 'sine-bayes'"]),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(cli, tmp_path, arguments, words):
    assert cli(*arguments).is_input_error(*words)
    assert not list(tmp_path.iterdir())


def test_a_mixture_too_large_to_verify_is_written_and_inconclusive(cli):
    pd.DataFrame(np.random.default_rng(0).normal(size=(200, 31))).add_prefix("c").to_csv("t.csv", index=False)
    outcome = cli("cluster", "t.csv", "--components", 1, "--covariance", "full", "--out", "out")
    assert outcome.status == 3 and "527 parameters" in outcome.out and Path("out/fit.json").exists()


@pytest.mark.parametrize(
    ("command", "limit"), [(["regress", "--y", "c0", "--no-verify"], "2000 columns"), (["cluster"], "500 columns")]
)
def test_too_many_columns_are_refused(cli, command, limit):
    pd.DataFrame(np.random.default_rng(0).normal(size=(4, 2100))).add_prefix("c").to_parquet("t.parquet")
    assert cli(command[0], "t.parquet", *command[1:]).is_input_error(limit)


def test_input_past_a_limit_is_refused_before_it_is_loaded(tmp_path):
    """Each of these would need far more than the 3 GB that the process may have."""
    with (tmp_path / "huge.csv").open("w") as file:
        file.truncate(5 * 2**30)  # a sparse file, which takes no disk space
    with h5netcdf.File(tmp_path / "long.nc", "w") as file:
        file.dimensions = {"chain": 4, "draw": 10**9, "row": 10**8}
        file.create_variable("a", ("chain", "draw"), float, chunks=(1, 100))
        file.create_variable("b", ("chain", "draw", "row"), float, chunks=(1, 100, 1))
    for name, names in (("a", ["a"]), ("b", ["b[0]"]), ("many", [f"p{i}" for i in range(501)])):
        claim = {"names": names, "mean": [0] * len(names), "covariance": np.eye(len(names)).tolist()}
        (tmp_path / f"{name}.json").write_text(json.dumps(claim))
    levels = np.random.default_rng(0).integers(190, size=(200_000, 11))
    pd.DataFrame(levels).add_prefix("g").map("k{}".format).assign(y=1.0).to_parquet(tmp_path / "levels.parquet")
    with (tmp_path / "huge.csv.zst").open("wb") as file:
        file.writelines(itertools.repeat(zstd.compress(b"1,2\n" * 2**22), 300))
    np.lib.format.open_memmap(tmp_path / "long.npy", "w+", float, (4, 10**8))  # a sparse file
    for name, shapes in (("long", {"a": (4, 10**8)}), ("wide", {"a": (4, 100), "other": (4, 100, 10**7)})):
        with zipfile.ZipFile(tmp_path / f"{name}.npz", "w") as archive:
            for variable, shape in shapes.items():
                with archive.open(f"{variable}.npy", "w") as file:
                    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
    refusals = {
        "regress huge.csv.zst --y y": "at most 4,096 MB",
        "check a.json long.npy": "thin the draws",
        "check a.json long.npz": "thin the draws",
        "check a.json wide.npz": "at most 4,096 MB",
        "regress huge.csv --y y": "at most 4,096 MB",
        "predict huge.csv huge.csv": "at most 4,096 MB",
        "check huge.csv long.nc": "at most 20 MB",
        "check a.json huge.csv": "at most 4,096 MB",
        "check a.json long.nc": "thin the draws",
        "check b.json long.nc": "at most 1,000,000 entries",
        "check many.json long.nc": "at most 500 parameters",
        "regress levels.parquet --y y " + " ".join(f"--x g{i}" for i in range(11)): "at most 2000 terms",
    }
    code = f"""
import resource; resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
from bayestwin.cli.main import main
for command in {list(refusals)}:
    try: main(command.split())
    except SystemExit as stop: print(stop.code)
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.split() == ["2"] * len(refusals), process.stderr
    for line, words in zip(process.stderr.splitlines(), refusals.values(), strict=True):
        assert words in line


def test_the_version(cli):
    assert cli("--version")[:2] == (0, f"bayestwin {bayestwin.__version__}\n")
