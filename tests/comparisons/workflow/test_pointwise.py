"""What the steps count as data: leave-one-out against ArviZ, imputed cells, and random Deterministics."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

from bayestwin.comparisons import run_workflow
from bayestwin.comparisons.monte_carlo.nuts_check import build_datatree
from bayestwin.comparisons.workflow import context as context_module
from bayestwin.comparisons.workflow.context import WorkflowContext
from bayestwin.comparisons.workflow.pointwise import PointwiseModel
from bayestwin.comparisons.workflow.steps import loo, predictive

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

COVARIANCE = np.array([[1, 0.6], [0.6, 2]])
ROWS = np.array([[1, 2], [np.nan, 3], [0.5, np.nan], [2, 1]])


def compute_exact_loo(rows, covariance, prior_sd):
    """Return each row's log density given the others. With the mean integrated out, all cells are jointly normal."""
    row_count, column_count = rows.shape
    joint = np.kron(np.eye(row_count), covariance)
    joint += np.kron(np.ones((row_count, row_count)), prior_sd**2 * np.eye(column_count))
    cells = rows.ravel()
    row_of_cell = np.repeat(np.arange(row_count), column_count)

    def compute_log_density(mask):
        return stats.multivariate_normal(cov=joint[np.ix_(mask, mask)]).logpdf(cells[mask])

    observed = ~np.isnan(cells)
    others = [compute_log_density(observed & (row_of_cell != row)) for row in range(row_count)]
    return compute_log_density(observed) - np.array(others)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize("outlier", [1.0, 12.0])
def test_leave_one_out_matches_arviz(outlier):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5)
        pm.Deterministic("pair", pm.math.stack([mu, 1.0]))
        pm.Normal("y", mu, pm.HalfNormal("sigma", 3), observed=[0.1, -0.4, 1.2, 0.7, -1.1, 0.3, 0.5, outlier])
    workflow = run_workflow(model)
    facts = workflow.steps["loo"].facts
    expected = az.loo(workflow.draws, pointwise=True)
    assert facts["psis"] == pytest.approx(expected.elpd)
    assert facts["standard_error"] == pytest.approx(expected.se)
    assert facts["p_loo"] == pytest.approx(expected.p)
    assert facts["max_pareto_k"] == pytest.approx(expected.pareto_k.max().item())
    unreliable = {f"y[{row}]": k for row, k in enumerate(expected.pareto_k.values) if k > 0.7}
    reported = {row: k for failure in workflow.steps["loo"].section.failures for row, k in failure.items.items()}
    assert reported == pytest.approx(unreliable)
    assert ("y[7]" in reported) == (outlier > 10)


@pytest.mark.parametrize(
    "rows",
    [ROWS, np.insert(ROWS, 1, np.nan, axis=0), np.array([[1, 2], [np.nan, np.nan], [0.5, 1], [2, 1], [1, 1]])],
    ids=["missing cells", "missing cells and a missing row", "a missing row"],
)
def test_leave_one_out_integrates_out_missing_cells(rows):
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("mu", 0, 3, shape=2), COVARIANCE, observed=rows)
    workflow = run_workflow(model)
    facts = workflow.steps["loo"].facts
    assert compute_exact_loo(ROWS, COVARIANCE, 3).sum() == pytest.approx(-9.760, abs=5e-4)
    assert facts["exact"] == pytest.approx(compute_exact_loo(rows, COVARIANCE, 3).sum())
    assert facts["psis"] == pytest.approx(facts["exact"], abs=0.25)
    assert facts["psis"] == pytest.approx(az.loo(workflow.draws).elpd)
    assert facts["rows"] == 4
    assert list(workflow.steps["sensitivity"].facts["scores"]) == ["mu[0]", "mu[1]"]
    assert list(workflow.draws["log_prior"].data_vars) == ["mu"]
    assert workflow.result.verdict == "agree"


@pytest.mark.parametrize("shape", [(3,), (12, 3), (4, 3, 3)])
@pytest.mark.parametrize("has_heavy_tails", [False, True])
def test_the_marginal_log_likelihood_matches_scipy(shape, has_heavy_tails):
    rng = np.random.default_rng(0)
    data = rng.normal(size=shape)
    data[rng.random(shape) < 0.3] = np.nan
    offsets = rng.normal(size=shape)
    matrix = np.cov(rng.normal(size=(3, 10)))
    with pm.Model() as model:
        location = offsets + pm.Normal("mu")
        scale = matrix * pm.HalfNormal("variance")
        if has_heavy_tails:
            pm.MvStudentT("y", nu=pm.Gamma("nu", 2, 0.1), mu=location, scale=scale, observed=data)
        else:
            pm.MvNormal("y", location, scale, observed=data)
    values = {variable.name: rng.gamma(3, size=5) for variable in model.free_RVs}
    values["y_unobserved"] = rng.normal(size=(5, np.isnan(data).sum()))
    actual = PointwiseModel(model, 2000, rng).compute_log_likelihood(values)["y_observed"]

    residuals = [row[~np.isnan(row)] for row in (data - offsets).reshape(-1, 3)]
    masks = ~np.isnan(data).reshape(-1, 3)
    for draw in range(5):
        degrees_of_freedom = values["nu"][draw] if has_heavy_tails else np.inf
        expected = []
        for residual, mask in zip(residuals, masks, strict=True):
            if mask.any():
                marginal = stats.multivariate_t(
                    shape=values["variance"][draw] * matrix[np.ix_(mask, mask)], df=degrees_of_freedom
                )
                expected.append(marginal.logpdf(residual - values["mu"][draw]))
        assert actual[draw] == pytest.approx(expected)


@pytest.mark.parametrize("is_truncated", [False, True], ids=["two variables", "PartialObservedRV"])
def test_univariate_missing_values_change_nothing(is_truncated):
    rng = np.random.default_rng(0)
    y = rng.normal(1, 1, 12)
    mu = rng.normal(y.mean(), 12**-0.5, (4, 500))
    results = []
    for data in (y, np.ma.masked_invalid(np.insert(y, [2, 9], np.nan))):
        with pm.Model() as model:
            location = pm.Normal("mu", 0, 2)
            if is_truncated:
                pm.Truncated("y", pm.Logistic.dist(location, 0.55), lower=-5, observed=data)
            else:
                pm.Normal("y", location, 1, observed=data)
        draws = {"mu": mu, "y_unobserved": rng.normal(50, 1, (4, 500, 2))}
        context = WorkflowContext.from_draws(
            model, build_datatree(model, {name: draws[name] for name in draws if name in model}), rng
        )
        assert not predictive.check_posterior_predictive(context).section.failures
        results.append((loo.compute_psis_loo(context.pointwise_log_likelihood)[0], context.log_prior))
    for complete, imputed in zip(*results, strict=True):
        assert imputed == pytest.approx(complete)


def test_leave_one_out_says_why_it_cannot_integrate_out_missing_cells():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 3, shape=(2, 2))
        pm.Mixture("y", [0.5, 0.5], pm.MvNormal.dist(mu, COVARIANCE), observed=ROWS)
    rng = np.random.default_rng(0)
    draws = {"mu": rng.normal(size=(4, 250, 2, 2)), "y_unobserved": rng.normal(size=(4, 250, 2))}
    context = WorkflowContext.from_draws(model, build_datatree(model, draws), rng)
    step = loo.run_loo(context)
    assert step.facts == {}
    assert "cannot run on 'y_observed': its rows have missing cells" in step.section.body[0]
    assert "log_likelihood" not in context.tree
    assert predictive.check_posterior_predictive(context).facts["p_values"]


def test_a_subsample_of_incomplete_rows_keeps_their_indices(monkeypatch):
    monkeypatch.setattr(context_module, "MAX_ROWS", 10)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30, 2))
    rows[:, 1] = np.nan
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("mu", shape=2), COVARIANCE, observed=rows)
    draws = {"mu": rng.normal(size=(4, 50, 2)), "y_unobserved": rng.normal(size=(4, 50, 30))}
    context = WorkflowContext.from_draws(model, build_datatree(model, draws), rng)
    indices = [context.locate_observation(column)[1].argmax() for column in range(10)]
    assert context.observation_labels == [f"y_observed[{index}]" for index in indices]
    assert context.pointwise_log_likelihood == pytest.approx(
        stats.norm.logpdf(rows[indices, 0], context.values["mu"][:, :1])
    )
    assert context.replicated_data["y_observed"].shape == (200, 10)


@pytest.mark.parametrize(("noise_sd", "is_flagged"), [(1, False), (3, True)])
def test_a_response_is_replicated_at_its_observed_covariates(noise_sd, is_flagged):
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    y = rng.normal(3 * x, noise_sd)
    x[:4] = np.nan
    with pm.Model() as model:
        covariate = pm.Normal("x", pm.Normal("mu", 0, 10), 1, observed=x)
        pm.Normal("y", pm.Normal("slope", 0, 10) * covariate, 1, observed=y)
    flagged = run_workflow(model).steps["posterior_predictive"].facts["flagged"]
    assert ("y: root mean square of the residuals" in flagged) == is_flagged


@pytest.mark.parametrize(("prior_sd", "is_complete"), [(1, True), (18, False)])
def test_a_few_extreme_prior_draws_do_not_end_the_prior_predictive_check(prior_sd, is_complete):
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Normal("log_rate", 0, prior_sd)), observed=[1, 0, 2])
    rng = np.random.default_rng(0)
    context = WorkflowContext.from_draws(model, build_datatree(model, {"log_rate": rng.normal(size=(4, 50))}), rng)
    step = predictive.check_prior_predictive(context)
    assert step.facts["interval"][1] > 1
    assert (len(context.prior_draws["y"]) == 1000) == is_complete
    assert ("too extreme" in step.section.body[0]) != is_complete


def test_a_random_deterministic_is_drawn():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 10)
        pm.Normal("y", mu, 1, observed=[1, 2, 0.5, 1.2, 0.1])
        pm.Deterministic("new", mu + pm.Normal.dist(0, 2))
    workflow = run_workflow(model)
    assert workflow.result.verdict == "agree"
    for group in ("prior", "posterior"):
        noise = workflow.draws[group]["new"] - workflow.draws[group]["mu"]
        assert stats.kstest(noise.values.ravel(), stats.norm(0, 2).cdf).pvalue > 1e-3
