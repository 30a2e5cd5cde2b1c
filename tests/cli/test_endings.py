"""How a command ends: interrupted, crashed, cut off from its terminal, or in a directory that was used before."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from bayestwin.analytic import BasisRegression
from helpers import FAST_OPTIONS, HOUSES, IRIS


def test_a_second_run_leaves_only_its_own_results(cli):
    cli("cluster", IRIS, "--components", 2, *FAST_OPTIONS)
    Path("out/figures/mine.png").write_text("the user's own")
    files = cli("regress", IRIS, "--y", "sepal_length", *FAST_OPTIONS, "--json").json["files"]
    written = {path.relative_to("out").as_posix() for path in Path("out").rglob("*.*")}
    assert written == {*files, "result.json", "figures/mine.png"}


@pytest.mark.parametrize(
    ("command", "step"),
    [
        (["regress", HOUSES, "--y", "price"], "regress_verification.compare_regression"),
        (["cluster", IRIS, "--components", 2], "cluster_verification.Modes.from_search"),
    ],
)
def test_ctrl_c_during_verification_keeps_the_fit(cli, monkeypatch, command, step):
    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"bayestwin.commands.{step}", raise_interrupt)
    assert cli(*command, "--out", "out").status == 130
    result = json.loads(Path("out/result.json").read_text())
    assert result["verdict"] is None and result["notices"][0].startswith("Unverified")
    assert "Unverified" in Path("out/report.html").read_text() and cli("predict", "out", command[1]).status == 0


def list_staging_directories():
    return list(Path().rglob(".writing-*"))


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (ZeroDivisionError, 4)])
@pytest.mark.parametrize(
    ("step", "keeps_fit"),
    [
        ("commands.cluster._Assigner.assign_part", False),
        ("commands.cluster._render_report", False),
        ("commands.cluster_verification.verify_fit", True),
        ("io.output.hash_file", False),
    ],
)
def test_an_interrupted_cluster_removes_its_staging_directories(cli, monkeypatch, step, keeps_fit, error, status):
    staged = []

    def raise_error(*arguments):
        staged.extend(list_staging_directories())
        raise error

    monkeypatch.setattr(f"bayestwin.{step}", raise_error)
    assert cli("cluster", IRIS, "--components", 2, "--covariance", "full", "--out", "out").status == status
    assert staged
    assert not list_staging_directories()
    assert Path("out/assignments.csv").exists() == keeps_fit


@pytest.mark.parametrize("output_directory", ["out", "parts", "parts/out"])
def test_a_killed_runs_staging_directory_does_not_affect_the_next_run(cli, output_directory):
    """The killed run stages its file in the input directory if the output directory is, or will be, inside it."""
    Path("parts").mkdir()
    pd.read_csv(IRIS).to_parquet("parts/0.parquet")
    arguments = ["cluster", "parts", "--components", "2", "--covariance", "full", "--no-verify"]
    code = (
        "import os; from bayestwin.cli.main import main; from bayestwin.commands import cluster\n"
        f"cluster._render_report = lambda *arguments: os._exit(9); main({[*arguments, '--out', output_directory]})"
    )
    expected = cli(*arguments, "--json", "--out", "reference").json
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    (abandoned,) = list_staging_directories()
    (abandoned / "assignments.csv").write_text("cut short")

    assert cli(*arguments, "--json", "--out", output_directory).json == expected
    assert Path(output_directory, "assignments.csv").read_text() == Path("reference/assignments.csv").read_text()
    assert list_staging_directories() == [abandoned]


def test_a_closed_pipe_and_an_ascii_terminal_change_nothing(tmp_path):
    (tmp_path / "t.csv").write_text(HOUSES.read_text().replace("area", "面积"), encoding="utf-8")
    command = [sys.executable, "-m", "bayestwin", "regress", "t.csv", "--y", "price", *FAST_OPTIONS]
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, stdout=writer, stderr=writer)
    os.close(writer)
    assert process.returncode == 0 and (tmp_path / "out/fit.json").exists()


def test_a_crash_is_not_a_disagreement(cli, monkeypatch):
    monkeypatch.delenv("BAYESTWIN_DEBUG", raising=False)
    monkeypatch.setattr(BasisRegression, "fit", lambda *arguments: 1 / 0)
    outcome = cli("regress", HOUSES, "--y", "price")
    assert outcome.status == 4 and "Traceback" not in outcome.err


def test_ctrl_c_stops_a_command_and_writes_nothing(tmp_path):
    # A test run in the background inherits an ignored SIGINT, so the handler is set as a terminal would leave it.
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from bayestwin.cli.main import main; main(['compare', 'iris-mixture'])"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert "Running" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert not list(tmp_path.iterdir())
