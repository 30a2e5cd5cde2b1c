"""Forward sampling of many draws at once, against SciPy."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.conditional import ifelse
from scipy import stats

from bayestwin.models.evaluation.model_graph import add_data
from bayestwin.models.evaluation.simulator import CannotSimulateError, Simulator
from bayestwin.models.variants import irregular_rows

X = np.array([0.5, 1, 2])
COUNTS = np.array([1, 0, 6])


def build_two_outcome_model():
    with pm.Model() as model:
        rate = pm.Gamma("rate", 3, 2)
        pm.Poisson("counts", pm.Deterministic("mean", X * rate), observed=COUNTS)
        pm.Normal("y", pm.Normal("mu", rate), 2, observed=0.3)
    return model


def test_the_densities_and_means_are_scipys():
    simulator = Simulator(build_two_outcome_model())
    values = simulator.sample_prior(5, np.random.default_rng(0)).parameters
    rate, mu = values.values()
    terms = simulator.compute_log_terms(["rate", "mu", "counts"], values)
    assert_allclose(terms["rate"], stats.gamma.logpdf(rate, 3, scale=0.5))
    assert_allclose(terms["mu"], stats.norm.logpdf(mu, rate))
    assert_allclose(terms["counts"], stats.poisson.logpmf(COUNTS, np.outer(rate, X)))
    data_terms = simulator.sum_data_terms(add_data(values, {"counts": COUNTS + 1, "y": np.array(4.0)}))
    expected = stats.norm.logpdf(4, mu, 2) + stats.poisson.logpmf(COUNTS + 1, np.outer(rate, X)).sum(axis=1)
    assert_allclose(data_terms, expected)
    assert_allclose(simulator.compute_means("counts", values), simulator.compute_variables(["mean"], values)["mean"])
    subset = Simulator(build_two_outcome_model(), {"counts": np.array([True, False, True])})
    assert_allclose(subset.compute_log_terms(["counts"], values)["counts"], terms["counts"][:, [0, 2]])


def draw_custom_normal(mean, rng, size):
    assert np.size(mean) == 1  # this function cannot take a batch of states
    return rng.normal(mean, 1, size)


@pytest.mark.parametrize(
    "declare",
    [
        lambda m: pm.Normal("y", m, observed=[0.0, 0]),
        lambda m: pm.MvNormal("y", m * np.ones(2), np.eye(2), observed=[0.0, 0]),
        lambda m: pm.NormalMixture("y", [1e-12, 1 - 1e-12], mu=m + np.array([9, 0]), sigma=1, observed=[0.0, 0]),
        lambda m: pm.CustomDist("y", m, random=draw_custom_normal, observed=[0.0, 0]),
        lambda m: pm.AR("y", [m, 0], constant=True, init_dist=pm.Normal.dist(m), observed=[0.0, 0]),
    ],
)
def test_every_state_gets_independent_noise(declare):
    with pm.Model() as model:
        declare(pm.Normal("m", 0, 10))
    simulator = Simulator(model)
    rng = np.random.default_rng(1)
    values = simulator.sample_prior(400, rng).parameters
    noise = simulator.simulate(values, rng)["y"] - values["m"][:, None]
    assert len(np.unique(noise)) == 800
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(values["m"] / 10, "norm").pvalue > 1e-3


def test_categories_are_drawn_with_each_states_own_probabilities():
    with pm.Model() as model:
        pm.Categorical("y", pm.Dirichlet("p", np.ones(3)), observed=np.zeros(4000, dtype=int))
    probabilities = np.array([[0.2, 0, 0.8], [0.1, 0.6, 0.3]])
    draws = Simulator(model).simulate({"p": probabilities}, np.random.default_rng(0))["y"]
    assert_allclose(np.eye(3)[draws].mean(axis=1), probabilities, atol=0.03)


def test_a_general_solve_is_numpys():
    with pm.Model() as model:
        pm.Deterministic("x", pt.linalg.solve(pm.Normal("a", shape=(3, 3)), X))
    simulator = Simulator(model)
    values = simulator.sample_prior(5, np.random.default_rng(0)).parameters
    assert_allclose(np.matvec(values["a"], simulator.compute_variables(["x"], values)["x"]), np.tile(X, (5, 1)))


def test_irregular_rows_are_simulated_with_their_missing_cells():
    x = np.array([[0, 1], [np.nan, 2], [3, 0.0]])
    prior = {"concentration": 4, "centre": np.zeros(2), "count": 1, "scale": np.eye(2), "dof": 4}
    simulator = Simulator(irregular_rows.model(x, 2, **prior))
    parameters = {"weights": [0.25, 0.75], "means": [[0.0, 0], [40, 0]], "covariances": [np.eye(2)] * 2}
    values = {name: np.array([value] * 400) for name, value in parameters.items()}
    rows = simulator.simulate(values, np.random.default_rng(0))["x"]
    assert (np.isnan(rows) == np.isnan(x)).all()
    assert np.mean(rows[:, [0, 2], 0] > 20) == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: pm.Flat("a"), "improper"),
        (lambda: pm.Potential("tilt", pm.Normal("a")), "Potential 'tilt'"),
        (lambda: pm.Normal("a", [9, 0], transform=pm.distributions.transforms.ordered), "under 1 in 1,000 prior draws"),
    ],
)
def test_a_prior_that_forward_sampling_cannot_draw_is_rejected(declare, cause):
    with pm.Model() as model:
        declare()
    with pytest.raises(CannotSimulateError, match=cause):
        Simulator(model).sample_prior(30, np.random.default_rng(0))


def test_a_transform_restricts_the_draws_as_it_does_the_density():
    with pm.Model() as model:
        pm.Uniform("pair", shape=2, transform=pm.distributions.transforms.ordered)
        pm.Normal("positive", transform=pm.distributions.transforms.log, initval=1)
    pair, positive = Simulator(model).sample_prior(500, np.random.default_rng(0)).parameters.values()
    assert stats.kstest(pair[:, 1], stats.beta(2, 1).cdf).pvalue > 1e-3
    assert stats.kstest(positive, "halfnorm").pvalue > 1e-3


def test_a_rejected_draw_does_not_reach_its_children():
    with pm.Model() as model:
        sd = pm.Normal("sd", transform=pm.distributions.transforms.log, initval=1)
        pm.Normal("y", pm.Normal("mu", 0, sd), sd, observed=0.0)
    parameters, data = Simulator(model).sample_prior(500, np.random.default_rng(0))
    assert stats.kstest((data["y"] - parameters["mu"]) / parameters["sd"], "norm").pvalue > 1e-3


def test_a_transform_onto_a_subspace_is_rejected():
    with pm.Model() as model:
        pm.Uniform("x", shape=3, default_transform=pm.distributions.transforms.simplex, initval=np.ones(3) / 3)
    with pytest.raises(CannotSimulateError, match="transform of 'x'"):
        Simulator(model).sample_prior(5, np.random.default_rng(0))


def declare_observed_parent():
    x = pm.Normal("x", 0, 3, observed=0.5)
    pm.Normal("y", pm.Normal("theta", pm.Deterministic("doubled", 2 * x)), observed=1.0)


def declare_missing_cell():
    pm.MvNormal("y", pm.Normal("mu", shape=2), [[1, 0.9], [0.9, 1]], observed=np.array([[1, np.nan], [0.5, 2]]))


def declare_truncated_counts():
    pm.Truncated("y", pm.Poisson.dist(pm.Uniform("rate", 1, 15)), lower=1, upper=20, observed=[1, 2])


def declare_branches_and_masks():
    z = pm.Bernoulli("z", 0.5, shape=3)
    effects = pm.Normal("effects", shape=3)
    pm.Normal("y", ifelse(z.any(), effects[pt.eq(z, 1)].sum(), pt.median(effects)), 0.3, observed=0.0)


def declare_compound_distributions():
    labels = pm.Categorical("labels", pm.Dirichlet("weights", np.ones(3)), shape=2)
    walk = pm.GaussianRandomWalk("walk", init_dist=pm.Normal.dist(), steps=2)
    pm.Censored("y", pm.Normal.dist(walk[labels]), upper=1, observed=[0.0, 1])
    pm.ZeroInflatedPoisson("counts", 0.7, pt.exp(walk[0]), observed=1)


def compute_min_pvalue(sample, reference):
    """Two-sample tests of each entry and of each difference of two entries, which shows their dependence."""
    tables = [
        np.column_stack([np.reshape(draws[name], (len(draws[name]), -1)) for name in sample])
        for draws in (sample, reference)
    ]
    first, second = np.triu_indices(tables[0].shape[1], 1)
    features = [np.hstack([table, table[:, first] - table[:, second]]) for table in tables]
    pvalues = stats.ks_2samp(*features, method="asymp").pvalue
    return pvalues.min() * len(pvalues)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    "declare",
    [
        declare_observed_parent,
        declare_missing_cell,
        declare_truncated_counts,
        declare_branches_and_masks,
        declare_compound_distributions,
    ],
)
def test_prior_draws_match_pymcs(declare):
    with pm.Model() as model:
        declare()
        tree = pm.sample_prior_predictive(800, random_seed=0)
    reference = {
        name: draws.values[0] for group in ("prior", "prior_predictive") for name, draws in tree[group].items()
    }
    rng = np.random.default_rng(1)
    parameters, data = Simulator(model).sample_prior(800, rng)
    assert compute_min_pvalue(parameters | data, reference) > 1e-3
    unpaired_data = {name: rng.permutation(draws) for name, draws in data.items()}
    assert compute_min_pvalue(parameters | unpaired_data, reference) < 1e-3
