"""`regress`, with its verdict."""

import json

import arviz as az
import numpy as np
import pandas as pd
import pytest

from helpers import EXAMPLES


def test_regress_end_to_end(cli, tmp_path):
    command = ["regress", EXAMPLES / "houses.csv", "--y", "price", "--x", "area", "--x", "district", "--json"]
    outputs = [cli(*command, "--out", name).json for name in "ab"]
    assert outputs[0]["verdict"] == "agree"
    assert outputs[0] == outputs[1] == json.loads((tmp_path / "a/result.json").read_text())
    assert "--x district --json --out a</pre>" in (tmp_path / "a/report.html").read_text()
    assert 0.5 < outputs[0]["workflow"]["diagnostics"]["bfmi"] < 1.5  # thinned draws would give about 2
    draws = az.from_netcdf(tmp_path / "a/draws.nc")
    assert "w[district=suburb]" in az.summary(draws).index
    assert len(az.compare({"a": draws, "b": az.from_netcdf(tmp_path / "b/draws.nc")})) == 2
    assert az.loo(draws).elpd == pytest.approx(120 * outputs[0]["loo"]["mean_log_density"], abs=0.5)


def test_a_long_verification_says_what_it_is_doing(cli, monkeypatch):
    monkeypatch.setattr("bayestwin.commands.publish.PROGRESS_INTERVAL", 0.05)
    outcome = cli("regress", EXAMPLES / "houses.csv", "--y", "price", "--json")
    assert outcome.json["verdict"] == "agree" and " s: running the workflow's checks" in outcome.err


@pytest.mark.long
def test_the_most_terms_that_can_be_verified(cli):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 3000)
    pd.DataFrame({"x": x, "y": rng.normal(np.sin(3 * x), 0.2)}).to_csv("t.csv", index=False)
    outcome = cli("regress", "t.csv", "--y", "y", "--basis", "spline", "--terms", 400, "--json")
    assert (outcome.json["verdict"], outcome.json["terms"]) == ("agree", 400) and "Ctrl-C stops" in outcome.err
