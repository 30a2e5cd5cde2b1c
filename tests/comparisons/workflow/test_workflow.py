"""The workflow's steps, and their checks against the closed forms."""

import arviz as az
import numpy as np
import pyarrow as pa
import pymc as pm
import pytest
from scipy import stats

from bayestwin.analytic import BasisRegression, coin
from bayestwin.comparisons import run_workflow
from bayestwin.comparisons.monte_carlo.nuts_check import build_datatree
from bayestwin.comparisons.studies import data
from bayestwin.comparisons.workflow.context import WorkflowContext
from bayestwin.comparisons.workflow.counterparts import Counterparts
from bayestwin.comparisons.workflow.steps import loo, predictive, sensitivity
from benchmarks.gallery import build_example
from helpers import simulate_curve, subsample_cases


@pytest.mark.parametrize(("terms", "is_flagged"), subsample_cases([(2, True), (8, False)], 2))
def test_the_workflow_on_the_large_sine_set(terms, is_flagged):
    x, y = data.generate_sine(60, 0)
    fit = BasisRegression("polynomial", terms=terms).fit(x[:, None], y)
    workflow = run_workflow(fit, x[:, None], y)
    facts = workflow.to_dict()
    assert workflow.result.verdict == "agree"
    assert bool(facts["posterior_predictive"]["flagged"]) == is_flagged
    assert [step["closed_form"]["verdict"] for step in facts.values() if "closed_form" in step] == ["agree"] * 4
    arviz_loo = az.loo(workflow.draws, pointwise=True)
    _, leverage = fit.posterior_.weights.curve(data.build_polynomial_design(x, terms))
    is_reliable = leverage < 0.7  # the true Pareto k, which its estimate can miss by 0.3
    assert np.abs(arviz_loo.elpd_i.values - fit.leave_one_out(x[:, None], y))[is_reliable].max() < 0.1


@pytest.mark.filterwarnings("error:X does not have valid feature names")
def test_a_table_of_another_library_keeps_its_column_names():
    x, y = simulate_curve(3)
    table = pa.table({"x": x[:, 0]})
    assert run_workflow(BasisRegression().fit(table, y), table, y).result.verdict == "agree"


def create_poisson_model(y=(4, 7, 5, 0, 7, 3), shape=3):
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", shape, 2), observed=np.array(y))
    return model


def test_a_conjugate_model_gets_every_exact_counterpart(tmp_path):
    y = np.array([4, 7, 5, 0, 7, 3])
    workflow = run_workflow(create_poisson_model())
    facts = workflow.to_dict()
    shape = 3 + y.sum()
    rate = 2 + len(y)
    assert workflow.result.verdict == "agree"
    assert str(workflow.closed_form) == "rate | y ~ Gamma(shape=29, rate=8)"
    assert [step["closed_form"]["verdict"] for step in facts.values() if "closed_form" in step] == ["agree"] * 3
    assert facts["loo"]["exact"] == pytest.approx(stats.nbinom.logpmf(y, shape - y, (rate - 1) / rate).sum())
    prediction = facts["posterior_predictive"]["exact"]
    assert prediction["log_density"] == pytest.approx(
        stats.nbinom.logpmf(y[prediction["row"]], shape, rate / (rate + 1))
    )
    power = facts["sensitivity"]["exact"]["power"]
    shift = (2 * power + 1 + y.sum()) / (2 * power + len(y)) - shape / rate
    assert facts["sensitivity"]["exact"]["largest_shift"] == pytest.approx(abs(shift) / (shape**0.5 / rate))
    assert az.loo(workflow.draws).elpd == pytest.approx(facts["loo"]["psis"], abs=0.01)
    assert "Gamma(shape=29" in workflow.write_report(tmp_path / "report.html").read_text()


def test_each_closed_form_check_of_the_workflow_can_fail():
    model = create_poisson_model()
    rng = np.random.default_rng(0)
    exact = Counterparts.from_model(model, rng)
    for shape, verdict in ((29, "agree"), (35, "disagree")):
        context = WorkflowContext.from_draws(
            model, build_datatree(model, {"rate": rng.gamma(shape, 1 / 8, (4, 1000))}), rng, exact=exact
        )
        for run_step in (predictive.check_posterior_predictive, loo.run_loo, sensitivity.check_prior_sensitivity):
            assert run_step(context).closed_form_check.verdict == verdict


def test_a_row_that_bounds_the_parameter_can_be_left_out():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("top", 2, 4, initval=20), observed=[2.1, 9.5, 7.3])
    exact = Counterparts.from_model(model, np.random.default_rng(0))
    log_density = exact.compute_loo_log_density("y", np.array([False, True, False]))
    assert log_density == pytest.approx(np.log(4 / 5 * 7.3**4 / 9.5**5), abs=1e-5)


def test_a_model_with_no_closed_form_runs_every_step_and_a_misfit_is_flagged():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    with pm.Model() as model:
        w = pm.StudentT("w", 5, shape=3)
        pm.Poisson("y", pm.math.exp(w[0] + w[1] * x + w[2] * x**2), observed=rng.negative_binomial(1, 0.1, 60))
    workflow = run_workflow(model)
    assert list(workflow.steps) == [
        "prior_predictive",
        "diagnostics",
        "agreement",
        "posterior_predictive",
        "loo",
        "sensitivity",
    ]
    assert workflow.closed_form is None
    assert workflow.result.verdict == "inconclusive"
    assert "root mean square of the residuals" in workflow.warnings[0]
    assert all(step.facts for step in workflow.steps.values())


def test_a_wrong_claim_disagrees_and_invalid_arguments_are_refused():
    assert (
        run_workflow(create_poisson_model(), claim={"rate": stats.gamma(28, scale=1 / 8)}).result.verdict == "disagree"
    )
    for arguments in ([object()], [create_poisson_model(), stats.gamma(2)], [BasisRegression()]):
        with pytest.raises(TypeError, match="run_workflow"):
            run_workflow(*arguments)


def test_a_comparison_in_a_step_counts_towards_the_exit_status(cli, monkeypatch):
    original = coin.leave_one_out
    monkeypatch.setattr(coin, "leave_one_out", lambda *args: original(*args) + 0.1)
    outcome = cli("compare", "coin")
    assert outcome.status == 1
    assert "density: agree" in outcome.out


def test_rows_of_high_leverage_raise_no_false_alarm():
    """The two end rows have a true k of 0.75 and 0.88, and one run in eight estimates one of them under 0.7."""
    x, y = data.generate_sine(60, 0)
    fit = BasisRegression("polynomial", terms=8).fit(x[:, None], y)
    design = data.build_polynomial_design(x, 8)
    for seed in range(20):
        values = fit.posterior_.sample(2000, np.random.default_rng(seed))
        log_likelihood = stats.norm.logpdf(y, values["w"] @ design.T, values["sigma"][:, None])
        _, pareto_k = loo.compute_psis_loo(log_likelihood)
        is_reliable = loo._find_reliable_rows(log_likelihood, pareto_k)
        assert is_reliable.mean() > 1 / 3
        assert not is_reliable[[0, -1]].any()


def test_chains_that_miss_a_mode_show_no_mistake_in_a_step():
    assert run_workflow(build_example("two_modes")[0]).result.verdict == "inconclusive"


def test_leave_one_out_and_stacking_match_arviz():
    rng = np.random.default_rng(0)
    y = rng.standard_t(3, 30)
    log_likelihoods = {f"sd {sd}": stats.norm.logpdf(y, rng.normal(0, 0.2, (1000, 1)), sd) for sd in (1, 3)}
    candidates = [loo.CandidateModel(name, None, None, values) for name, values in log_likelihoods.items()]
    step = loo.compare_models(candidates, "")
    trees = {name: az.from_dict({"log_likelihood": {"y": values[None]}}) for name, values in log_likelihoods.items()}
    table = az.compare({name: az.loo(tree, pointwise=True, reff=1) for name, tree in trees.items()}, round_to="none")
    for model in step.facts["models"]:
        expected = table.loc[model["name"], ["elpd", "weight"]]
        assert [model["psis_loo"], model["weight"]] == pytest.approx(list(expected), abs=1e-4)


def test_a_discrete_model_is_drawn_from_its_closed_form():
    workflow = run_workflow(build_example("who_is_ill")[0])
    assert workflow.result.verdict == "agree"
    assert "independent draws" in workflow.result.notes[-1]
    assert workflow.steps["posterior_predictive"].facts["p_values"]
