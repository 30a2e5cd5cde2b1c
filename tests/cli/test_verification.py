"""What `regress` and `cluster` verify: their summaries and files, and they say what they do not."""

from dataclasses import fields, is_dataclass, replace
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering.intervals import Intervals
from bayestwin.commands import cluster
from bayestwin.comparisons.estimators.audit import audit_values
from bayestwin.comparisons.estimators.mixtures import expected
from bayestwin.comparisons.estimators.regression import compare
from bayestwin.comparisons.reporting import mixture_report, regression_report
from benchmarks import mutations
from benchmarks.mutants import MUTANTS, RENDERER_TESTS
from helpers import EXAMPLES, ROOT, subsample_cases

QUICK_MUTATIONS = ["95% intervals in the summary", "weights squared in the QR", "assignments shifted past an empty row"]


def perturb_each_number(value):
    """Yield a copy of `value` for each finite number in it, with that number changed."""
    if isinstance(value, np.ndarray):
        yield from map(np.array, perturb_each_number(value.tolist()))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], new, *value[index + 1 :]] for new in perturb_each_number(item))
    elif isinstance(value, Intervals):
        for name in ("weights", "means", "sds"):
            yield from (value._replace(**{name: new}) for new in perturb_each_number(getattr(value, name)))
    elif is_dataclass(value):
        for name in [field.name for field in fields(value) if field.compare]:
            yield from (replace(value, **{name: new}) for new in perturb_each_number(getattr(value, name)))
    elif isinstance(value, float) and np.isfinite(value):
        yield value + 0.01 * (1 + abs(value))
    elif isinstance(value, int) and not isinstance(value, bool):
        yield value + 1


def list_regression_values(summary):
    return [summary.to_reported_values(chosen_by_own_evidence=True)]


def list_mixture_values(summary):
    return [summary.to_reported_values(), expected.collect_interval_values(summary.intervals)]


@pytest.mark.parametrize(
    ("run", "checker", "renderer", "list_reported", "other_fields"),
    [
        ("sizes", compare, regression_report, list_regression_values, {"candidates"}),
        ("choice", expected, mixture_report, list_mixture_values, {"confusion"}),
    ],
    ids=["regress", "cluster"],
)
def test_every_number_is_audited_and_all_three_outputs_list_the_same_checks(
    cli, monkeypatch, run, checker, renderer, list_reported, other_fields
):
    """`other_fields` have a check of their own, as the row counts have, or are listed as not checked."""
    groups = []
    summaries = []
    render_json = renderer.render_json
    monkeypatch.setattr(
        checker, "audit_values", lambda new, reported: groups.extend(new) or audit_values(new, reported)
    )
    monkeypatch.setattr(renderer, "render_json", lambda summary: summaries.append(summary) or render_json(summary))
    mutations.write_tables(Path())
    outcome = cli(*mutations.RUNS[run].split(), "--out", "out")
    verification = pd.read_json("out/result.json", typ="series")["verification"]
    page = unescape(Path("out/report.html").read_text())
    assert outcome.status == 0 and len(verification["not_checked"]) >= 3
    lines = [f"{check['name']}: agree; {check['detail']}" for check in verification["checks"]]
    for line in lines + [f"not checked: {item}" for item in verification["not_checked"]]:
        assert line in outcome.out and line in page

    def is_accepted(summary):
        checks = audit_values(groups, list_reported(summary)).checks
        return all(check.verdict == "agree" for check in checks)

    (summary,) = summaries
    unaudited_fields = {
        field.name
        for field in fields(summary)
        for value in perturb_each_number(getattr(summary, field.name))
        if is_accepted(replace(summary, **{field.name: value}))
    }
    assert is_accepted(summary)
    assert unaudited_fields == {"table", *other_fields}


def test_cluster_assigns_the_rows_once_and_leaves_no_staging_directory(cli, monkeypatch):
    calls = []
    compute_added_columns = cluster.compute_added_columns
    monkeypatch.setattr(
        cluster,
        "compute_added_columns",
        lambda *args, **kwargs: calls.append(args) or compute_added_columns(*args, **kwargs),
    )
    mutations.write_tables(Path())
    result = cli(*mutations.RUNS["wild"].split(), "--labels", "kind", "--no-verify", "--json", "--out", "out").json
    assert len(calls) == 1
    assert result["outliers"]["count"] == result["confusion"]["counts"][0][0] + result["confusion"]["counts"][1][0] > 0
    assert not list(Path().rglob(".writing-*"))


def test_a_date_column_is_verified_under_its_label(cli):
    days = np.random.default_rng(0).normal(0, 100, 40).round()
    pd.DataFrame({"day": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")}).to_csv("t.csv", index=False)
    result = cli("cluster", "t.csv", "--columns", "day", "--components", 1, "--json").json
    assert (result["columns"], result["verdict"]) == (["day (days)"], "agree")


def test_verification_reports_a_better_fit_and_does_not_adopt_it(cli, monkeypatch):
    x = np.random.default_rng(4).normal(np.repeat([-30, 0, 8], 40))[:, None]
    starts = {"weights_init": [0.7, 0.3], "means_init": [[-15.0], [8]], "precisions_init": [[[0.01]], [[1]]]}
    monkeypatch.setattr("bayestwin.commands.cluster.GaussianMixture", lambda **settings: GaussianMixture(2, **starts))
    pd.DataFrame(x, columns=["x"]).to_csv("t.csv", index=False)
    result = cli("cluster", "t.csv", "--json", "--out", "verified").json
    cli("cluster", "t.csv", "--no-verify", "--out", "unverified")
    for name in ("fit.json", "assignments.csv"):
        assert Path("verified", name).read_text() == Path("unverified", name).read_text()
    verdicts = {check["name"]: check["verdict"] for check in result["verification"]["checks"]}
    assert verdicts["best mode"] == result["verdict"] == "inconclusive"


def test_a_users_names_are_not_taken_for_results(cli):
    table = pd.read_csv(EXAMPLES / "houses.csv").rename(columns={"area": "Log evidence 3", "age": "Rows used: 7"})
    table.to_csv("t.csv", index=False)
    assert cli("regress", "t.csv", "--y", "price", "--prior", "flat", "--weights", "Rows used: 7").status == 0


@pytest.mark.long
def test_a_subsample_that_leaves_a_column_constant(cli):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 1)), columns=["x"]).assign(weight=[1e9] + [1e3] * 39)
    table.to_csv("t.csv", index=False)
    result = cli("cluster", "t.csv", "--weights", "weight", "--components", 1, "--json").json
    assert result["verdict"] == "agree" and "too few different values" in " ".join(
        result["verification"]["not_checked"]
    )


def test_each_mutation_matches_once_in_the_source():
    assert len(MUTANTS) >= 40
    assert [
        name for name, (path, mutation) in MUTANTS.items() if (ROOT / path).read_text().count(mutation.old) != 1
    ] == []


@pytest.mark.parametrize("name", subsample_cases(QUICK_MUTATIONS, 3))
def test_a_mutation_in_the_source_ends_in_disagree(name):
    assert mutations.run_mutation(MUTANTS[name][1].run, name).verdict == "disagree"


@pytest.mark.parametrize(("name", "verdict"), [(None, "agree"), ("ICL printed as BIC", "tests fail")])
def test_a_mutation_in_a_renderer_fails_the_renderer_tests(name, verdict):
    assert mutations.run_mutation(RENDERER_TESTS, name).verdict == verdict
