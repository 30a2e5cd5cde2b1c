"""A failed diagnostic reaches `warnings`, the terminal and the top of the report. A well-specified model gives none."""

import html

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import signal

from bayestwin.comparisons import run_study, run_workflow
from bayestwin.comparisons.draws.diagnostics import diagnose_chains
from bayestwin.comparisons.monte_carlo.nuts_check import build_datatree
from bayestwin.comparisons.reporting import page, terminal
from bayestwin.comparisons.reporting.section import Failure, Reason, Section, find_failures
from bayestwin.comparisons.reporting.wording import describe_failure
from bayestwin.comparisons.studies import eight_schools
from bayestwin.comparisons.workflow.context import WorkflowContext
from bayestwin.comparisons.workflow.priors import select_prior_names
from bayestwin.comparisons.workflow.steps.diagnostics import diagnose_sampler
from bayestwin.comparisons.workflow.steps.sensitivity import check_prior_sensitivity
from benchmarks.gallery import build_example

NO_WARNING_TEXT = "the same answer in every check"
PARAMETER_COUNT = 40


def get_top_of_page(text):
    """Return the page's text between its title and its first section."""
    return html.unescape(text.partition("</h1>")[2].partition("<h2>")[0])


def create_normal_model(prior_sd, y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, prior_sd), 1, observed=y)
    return model


def diagnose_draws(draws, bfmi=1.0, divergences=0):
    """Return the diagnostics step's failures by reason, for `draws` (chain, draw, parameter)."""
    with pm.Model() as model:
        pm.Normal("x", shape=draws.shape[2])
    tree = build_datatree(model, {"x": draws})
    tree["sample_stats"] = az.from_dict({"sample_stats": {"energy": draws[..., 0]}})["sample_stats"]
    tree["sample_stats"].attrs["bfmi"] = bfmi
    run = diagnose_chains(draws, [f"x[{index}]" for index in range(draws.shape[2])], divergences)
    step = diagnose_sampler(WorkflowContext.from_draws(model, tree, np.random.default_rng(0)), run)
    return {failure.reason: failure for failure in step.section.failures}


@pytest.fixture
def draws():
    return np.random.default_rng(0).normal(size=(4, 1000, PARAMETER_COUNT))


def test_independent_draws_give_no_warning(draws):
    assert diagnose_draws(draws) == {}


def test_one_divergence_and_a_low_bfmi_each_warn(draws):
    assert diagnose_draws(draws, divergences=1) == {"divergences": Failure(Reason.DIVERGENCES, 1, 0, 4000)}
    assert diagnose_draws(draws, bfmi=0.29) == {"bfmi": Failure(Reason.BFMI, 0.29, 0.3)}


def test_rhat_is_checked_for_every_parameter(draws):
    draws[0, :, -1] += 0.4
    failure = diagnose_draws(draws)["rhat"]
    assert 1.01 < failure.value < 1.05
    assert failure.items == {"x[39]": pytest.approx(az.rhat(draws[..., -1]))}
    assert failure.total == PARAMETER_COUNT


def test_a_low_bulk_ess_warns_with_arvizs_value(draws):
    draws[..., -1] = signal.lfilter([1], [1, -0.9], draws[..., -1], axis=1)
    expected = az.summary(az.from_dict({"posterior": {"x": draws[..., -1]}}), round_to="none")["ess_bulk"].item()
    assert diagnose_draws(draws)["ess_bulk"].items == {"x[39]": pytest.approx(expected)}


def test_a_low_tail_ess_warns_where_the_bulk_ess_is_high(draws):
    for chain in draws[..., -1]:
        lowest = np.argsort(chain)[:60]
        chain[:] = np.insert(np.delete(chain, lowest), 300, chain[lowest])
    expected = az.summary(az.from_dict({"posterior": {"x": draws[..., -1]}}), round_to="none")["ess_tail"].item()
    assert diagnose_draws(draws)["ess_tail"].items == {"x[39]": pytest.approx(expected)}


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_draws_that_have_no_rhat_warn(draws, value):
    draws[..., 0] = value
    assert list(diagnose_draws(draws)) == ["invalid_draws"]


def test_failing_values_are_listed_worst_first():
    values = {"a": 300.0, "b": 400.0, "c": 20.0, "d": np.nan}
    (failure,) = find_failures(Reason.ESS_BULK, values, 400, is_minimum=True)
    assert list(failure.items.items()) == [("c", 20), ("a", 300)]
    assert "below 400 for 2 of 4 parameters: c (20), a (300)." in describe_failure(failure)
    assert find_failures(Reason.RHAT, values, 400) == []


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_centred_eight_schools_warns_of_each_failure(tmp_path):
    workflow = run_workflow(eight_schools.model(eight_schools.Settings(), centred=True))
    failures = {failure.reason: failure for failure in workflow.failures}
    facts = workflow.to_dict()
    assert failures["divergences"].value == facts["diagnostics"]["divergences"] > 0
    assert failures["bfmi"].value == facts["diagnostics"]["bfmi"] < 0.3
    assert failures["tail_probability"].value < 0.01
    assert len(failures["prior_sensitivity"].items) > 5
    assert ("pareto_k" in failures) == (az.loo(workflow.draws, pointwise=True).pareto_k.max() > 0.7)
    assert workflow.warnings == [warning["message"] for step in facts.values() for warning in step["warnings"]]

    text = workflow.write_report(tmp_path / "report.html").read_text()
    headline = f"Verdict: agree, with {len(failures)} warnings"
    assert headline in text
    assert headline in repr(workflow)
    assert NO_WARNING_TEXT not in text
    for warning in workflow.warnings:
        assert warning in get_top_of_page(text)
        assert warning in repr(workflow)


def test_a_well_specified_model_gives_no_warning(tmp_path):
    workflow = run_workflow(create_normal_model(10, np.random.default_rng(0).normal(1, 1, 30)))
    text = workflow.write_report(tmp_path / "report.html").read_text()
    assert workflow.warnings == []
    assert "Verdict: agree\n" in repr(workflow)
    assert NO_WARNING_TEXT in text
    assert get_top_of_page(text).strip() == ""


def test_exact_draws_of_a_certain_posterior_give_no_warning():
    with pm.Model() as model:
        pm.Normal("y", 100 * pm.Bernoulli("z", 0.5), 1, observed=[100.0, 101.0])
    assert run_workflow(model).warnings == []


def test_chains_that_miss_a_mode_warn():
    workflow = run_workflow(build_example("two_modes")[0])
    assert workflow.result.verdict == "inconclusive"
    assert {"tail_probability", "rhat"} & {failure.reason for failure in workflow.failures}


@pytest.mark.parametrize(("prior_sd", "is_sensitive"), [(10, False), (0.3, True)])
def test_a_prior_that_conflicts_with_the_data_warns(prior_sd, is_sensitive):
    rng = np.random.default_rng(0)
    model = create_normal_model(prior_sd, np.full(10, 2.0))
    precision = 10 + prior_sd**-2
    tree = build_datatree(model, {"mu": rng.normal(20 / precision, precision**-0.5, (4, 1000))})
    context = WorkflowContext.from_draws(model, tree, rng)
    step = check_prior_sensitivity(context)
    assert step.facts["scores"]["mu"] == pytest.approx(az.psense(context.tree, group="prior")["mu"].item())
    assert bool(step.section.failures) == is_sensitive


def test_only_top_level_priors_are_scaled():
    group = np.arange(6) % 3
    with pm.Model() as model:
        tau = pm.HalfNormal("tau")
        sigma = pm.HalfNormal("sigma")
        centered = pm.Normal("centered", pm.Normal("mu"), tau, shape=3)
        noncentered = pm.Normal("noncentered", shape=3)[group] * pm.HalfNormal("scales", shape=6)
        correlated = pm.math.dot(tau * np.eye(6), pm.Normal("correlated", shape=6))
        conjugate = np.eye(6) @ pm.Normal("conjugate", 0, sigma, shape=6)
        slopes = pm.math.exp(np.eye(6) @ pm.Normal("slopes", shape=6)) * sigma
        pm.Potential("penalty", -tau)
        pm.Normal("y", centered[group] + noncentered + correlated + conjugate + slopes, sigma, observed=np.zeros(6))
    assert select_prior_names(model) == ["tau", "sigma", "mu", "scales", "conjugate", "slopes", "penalty"]


def test_a_name_in_a_warning_stays_text(capsys):
    failures = find_failures(Reason.RHAT, {"<script>[red]\x1b": 2.0}, 1.01)
    section = Section("fit", "Fit", steps=[Section("diagnostics", "Diagnostics", failures=failures)])
    assert "<script>" not in page.render("Report", [section])
    terminal.print_warnings([section])
    assert r"<script>[red]\x1b (2.000)" in capsys.readouterr().out


@pytest.mark.parametrize("has_outlier", [False, True])
def test_regress_warns_of_an_influential_row(cli, tmp_path, has_outlier):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(-1, 1, 60)})
    table["y"] = 2 * table["x"] + rng.normal(0, 0.5, 60)
    if has_outlier:
        table.loc[7] = [15, 20]
    table.to_csv(tmp_path / "data.csv", index=False)
    outcome = cli("regress", "data.csv", "--y", "y", "--out", "out")
    top = get_top_of_page((tmp_path / "out" / "report.html").read_text())
    assert outcome.status == 0
    assert ("Warning: Pareto k is above 0.7 for 1 of 60 rows: y[7]" in outcome.out) == has_outlier
    assert ("Pareto k is above 0.7" in top) == has_outlier
    assert ("Verdict: agree\n" in outcome.out) != has_outlier


@pytest.mark.long
@pytest.mark.parametrize("is_skewed", [False, True])
def test_cluster_warns_of_a_failed_predictive_check(cli, tmp_path, is_skewed):
    rng = np.random.default_rng(0)
    values = rng.gamma(3, size=300) if is_skewed else rng.normal(size=300)
    pd.DataFrame({"x": values}).to_csv(tmp_path / "data.csv", index=False)
    outcome = cli("cluster", "data.csv", "--components", "1", "--no-noise", "--out", "out", "--json")
    reasons = [warning["reason"] for step in outcome.json["workflow"].values() for warning in step["warnings"]]
    top = get_top_of_page((tmp_path / "out" / "report.html").read_text())
    assert ("posterior_predictive" in reasons) == bool(reasons) == is_skewed
    assert ("Warning: The model does not reproduce" in outcome.err) == is_skewed
    assert ("skew of x" in top) == is_skewed


def test_a_study_warns_of_a_strong_prior(cli, tmp_path):
    assert run_study("coin").warnings == []
    lesson = run_study("coin", a=5, b=40)
    assert lesson.warnings[-1].startswith("Prior sensitivity")
    assert lesson.warnings[-1] in repr(lesson)

    outcome = cli("compare", "coin", "--set", "a=5", "--set", "b=40", "--out", "out")
    assert f"Warning: {lesson.warnings[-1]}\nVerdict: agree, with " in outcome.out
    assert lesson.warnings[-1] in get_top_of_page((tmp_path / "out" / "report.html").read_text())
