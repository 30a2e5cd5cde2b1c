"""Models that Bambi builds, with its variable names, data containers and Deterministics."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bayestwin.comparisons import derive, verify, verify_conditionals
from bayestwin.models.evaluation.graphs import create_numpy_function, without_compiler
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.simulator import Simulator

pytestmark = pytest.mark.filterwarnings("ignore:::bambi")


def create_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=24), "g": np.repeat(list("abcd"), 6)})
    table["y"] = table["x"] + np.repeat(rng.normal(size=4), 6) + rng.normal(size=24)
    return table.assign(count=rng.poisson(3, 24), level=pd.Categorical(rng.choice(list("pqr"), 24), ordered=True))


def build_model(formula, **options):
    model = bambi.Model(formula, create_table(), **options)
    model.build()
    return model.backend.model


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x + (1 + x | g)", "gaussian"),
        ("y ~ bs(x, df=4) + C(g)", "t"),
        ("count ~ x + (1 | g)", "negativebinomial"),
        ("level['p'] ~ x * g", "bernoulli"),
        ("level ~ x", "categorical"),
        ("level ~ x", "cumulative"),
    ],
)
@without_compiler
@np.errstate(all="ignore")
def test_the_density_is_pymcs_at_draws_from_the_prior(formula, family):
    model = build_model(formula, family=family)
    parameters, _ = Simulator(model).sample_prior(4, np.random.default_rng(0))
    inputs = {variable: variable.type() for variable in model.free_RVs}
    observed = {variable: model.rvs_to_values[variable] for variable in model.observed_RVs}
    terms = pm.logprob.conditional_logp(inputs | observed).values()
    total = pytensor.graph.rewrite_graph(
        sum(pt.as_tensor(term, allow_xtensor_conversion=True).sum() for term in terms),
        include=["lower_xtensor", "canonicalize", "stabilize"],
    )
    reference = create_numpy_function(list(inputs.values()), [total])
    joint = JointLogDensity(model)
    expected = [reference(*state)[0] for state in zip(*parameters.values(), strict=True)]
    assert np.isfinite(expected).all()
    assert_allclose(joint(joint.to_states(parameters)), expected, rtol=1e-7)


def test_varying_intercepts_with_known_variances_are_solved_and_verified():
    normal = bambi.Prior("Normal", mu=0, sigma=2)
    group_prior = bambi.Prior("Normal", mu=0, sigma=bambi.Prior("HalfNormal", sigma=1))
    model = build_model("y ~ 0 + x + (1 | g)", priors={"x": normal, "1|g": group_prior, "sigma": 1})
    table = create_table()
    membership = pd.get_dummies(table["g"]).to_numpy(float)

    sds = np.linspace(0, 8, 801)
    fixed_covariance = 4 * np.outer(table["x"], table["x"]) + np.eye(24)
    likelihood = [
        stats.multivariate_normal.pdf(table["y"], cov=fixed_covariance + sd**2 * membership @ membership.T)
        for sd in sds
    ]
    posterior = derive(model)
    assert posterior.log_evidence == pytest.approx(np.log(np.trapezoid(likelihood * stats.halfnorm.pdf(sds), sds)))
    assert verify(posterior, model, "exact").verdict == "agree"

    def create_step(row_count):
        def compute_conditional(state):
            precision = 1 + row_count * state["1|g_sigma"] ** 2
            sums = membership.T @ (table["y"] - state["x"] * table["x"])
            return stats.norm(state["1|g_sigma"] * sums / precision, precision**-0.5)

        return {"1|g_offset": compute_conditional}

    assert verify_conditionals(create_step(6), model).verdict == "agree"
    assert verify_conditionals(create_step(5), model).verdict == "disagree"
