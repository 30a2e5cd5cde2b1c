"""An exception in a model's graph: it is raised inside the support, and means a density of zero outside it."""

import math
import pickle

import numpy as np
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.ops import wrap_py
from pytensor.conditional import ifelse
from scipy import sparse, special, stats

from bayestwin.comparisons import NoClosedFormError, calibrate, derive, run_workflow, verify, verify_conditionals
from benchmarks.gallery import build_example

EXPOSURES = np.array([1.0, 2.0, 4.0])
Y = np.array([0.3, -1.1, 2.0, 1.4])


def declare_one_based_sites():
    exposure = pm.Data("exposure", EXPOSURES)
    site = pm.Data("site", np.array([1, 2, 3, 3]))
    pm.Poisson("y", pm.Gamma("rate", 2, 1) * exposure[site], observed=[1, 2, 5, 3])


def declare_one_based_effects():
    pm.Normal("y", pm.Normal("rate", shape=3)[pm.Data("site", np.array([1, 2, 3, 3]))], observed=Y)


def declare_one_based_constants():
    pm.Normal("y", pm.Normal("rate", shape=3)[pt.constant([1, 2, 3], name="site")].sum(), observed=1)


def declare_free_index():
    site = pm.DiscreteUniform("site", 0, 3)
    pm.Poisson("y", pm.Gamma("rate", 2, 1) * pt.as_tensor(EXPOSURES)[site], observed=2)


def create_claim(model):
    return {"rate": stats.gamma(np.full(model["rate"].type.shape, 4))}


@pytest.mark.parametrize(
    "declare", [declare_one_based_sites, declare_one_based_effects, declare_one_based_constants, declare_free_index]
)
@pytest.mark.parametrize(
    "run",
    [
        derive,
        lambda model: verify(create_claim(model), model, "exact"),
        lambda model: verify_conditionals({"rate": lambda state: create_claim(model)}, model),
        lambda model: calibrate(model, 50, posterior=lambda data: create_claim(model)),
    ],
)
def test_an_index_out_of_range_is_an_error(declare, run):
    with pm.Model() as model:
        declare()
    with pytest.raises(IndexError, match=r"(?s)index 3 is out of bounds.*size 3.*site"):
        run(model)


def test_an_index_that_a_potential_excludes_is_no_error():
    with pm.Model() as model:
        site = pm.DiscreteUniform("site", 0, 5)
        pm.Poisson("y", pt.as_tensor(EXPOSURES)[site], observed=2)
        pm.Potential("known_sites", pt.switch(site < 3, 0, -np.inf))
    assert derive(model).mean["site"] == pytest.approx(special.softmax(stats.poisson.logpmf(2, EXPOSURES)) @ range(3))


def test_a_label_that_indexes_a_vector_is_summed_out():
    with pm.Model() as model:
        label = pm.Categorical("z", [0.5, 0.5])
        pm.Normal("y", pm.Normal("mu", [-1, 1], 1)[label], 1, observed=0.7)
    log_joint = np.log(0.5) + stats.norm.logpdf(0.7, [-1, 1], np.sqrt(2))
    posterior = derive(model)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(log_joint))
    assert posterior.mean["z"] == pytest.approx(special.softmax(log_joint)[1])


@pytest.mark.parametrize(
    ("create_mean", "compute_mean"),
    [
        (lambda k: 2**k, lambda k: 2**k),
        (lambda k: pt.repeat(pt.as_tensor(Y), k).sum(), lambda k: k * Y.sum()),
        (lambda k: pt.as_tensor(Y)[:k].sum(), lambda k: Y[:k].sum()),
        (lambda k: pt.median(k * Y), lambda k: np.median(k * Y)),
        (lambda k: ifelse(k < 3, pt.as_tensor(EXPOSURES)[k], np.float64(0)), lambda k: [*EXPOSURES, 0, 0][k]),
    ],
)
def test_functions_of_a_discrete_variable_are_summed_over_its_support(create_mean, compute_mean):
    with pm.Model() as model:
        pm.Normal("y", create_mean(pm.DiscreteUniform("k", 0, 4)), observed=3)
    log_joint = stats.norm.logpdf(3, [compute_mean(k) for k in range(5)]) - np.log(5)
    posterior = derive(model)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(log_joint))
    assert posterior.mean["k"] == pytest.approx(special.softmax(log_joint) @ range(5))


def test_a_mask_that_depends_on_the_labels():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3, shape=4)
        pm.Potential("likelihood", -pt.square(pt.as_tensor(Y)[pt.eq(z, 1)] - 1).sum())
    assert_allclose(derive(model).mean["z"], special.expit(special.logit(0.3) - (Y - 1) ** 2))


def test_a_sparse_matrix_times_a_parameter():
    matrix = pytensor.sparse.as_sparse_variable(sparse.csr_matrix(np.diag(EXPOSURES)))
    with pm.Model() as model:
        pm.Normal("y", pytensor.sparse.dot(matrix * pm.Normal("slope"), pt.ones(3)), observed=Y[:3])
    precision = 1 + EXPOSURES @ EXPOSURES
    assert verify(stats.norm(EXPOSURES @ Y[:3] / precision, precision**-0.5), model, "exact").verdict == "agree"


def create_python_model(function):
    """A Poisson rate with a Gamma(3, 2) prior, which passes through `function` on its way to a count of 4."""
    operation = wrap_py([pt.dscalar], [pt.dscalar])(lambda rate: np.asarray(function(float(rate))))
    with pm.Model() as model:
        pm.Poisson("y", operation(pm.Gamma("rate", 3, 2)), observed=4)
    return model


def test_python_code_may_raise_outside_the_support():
    model = create_python_model(lambda rate: math.sqrt(rate) ** 2)
    assert verify(stats.gamma(7, scale=1 / 3), model).verdict == "agree"
    assert verify(stats.gamma(6, scale=1 / 3), model).verdict == "disagree"


def test_python_code_that_raises_inside_the_support_names_the_state():
    model = create_python_model(lambda rate: rate + 0 * math.sqrt(5 - rate))
    with pytest.raises(ValueError, match=r"Raised at rate = \d"):
        derive(model)


def test_the_workflow_runs_on_python_code_with_no_gradient():
    workflow = run_workflow(create_python_model(lambda rate: rate))
    assert workflow.result.verdict == "agree"


def test_a_claim_about_a_random_deterministic_is_left_to_the_draws():
    with pm.Model() as model:
        mu = pm.Normal("mu")
        pm.Normal("y", mu, observed=2.0)
        pm.Deterministic("new", pm.Normal.dist(mu))
    assert verify({"new": stats.norm(1, 1.5**0.5)}, model, "exact").verdict == "inconclusive"
    assert calibrate(model, 60, posterior=lambda data: {"mu": stats.norm(data["y"] / 2, 0.5**0.5)})


@pytest.mark.parametrize("run", [derive, run_workflow, lambda model: verify(stats.norm(), model, "draws")])
def test_a_nan_in_the_data_is_named(run):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), shape=3)
    with pytest.raises(ValueError, match="the data of 'y' include 1 NaN"):
        run(pm.observe(model, {"y": [1, np.nan, 3]}))


def test_impossible_data_are_named():
    with pm.Model() as model:
        pm.Poisson("counts", pm.Gamma("rate", 2, 1), observed=[1, -2])
    with pytest.raises(ValueError, match="'counts' has zero density"):
        derive(model)


@pytest.mark.parametrize("size", [5001, 50_000])
def test_too_many_parameters_are_rejected(size):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", shape=size).sum(), observed=1)
    with pytest.raises(NoClosedFormError, match=f"{size:,} continuous parameters, and the limit is 5,000"):
        derive(model)


@pytest.mark.parametrize("name", ["normal_inverse_wishart", "eight_schools_centred", "change_point"])
def test_a_derived_posterior_survives_pickling(name):
    posterior = derive(build_example(name)[0])
    restored = pickle.loads(pickle.dumps(posterior))
    assert (str(restored), restored.log_evidence) == (str(posterior), posterior.log_evidence)
    draws = restored.sample(5, 0)
    np.testing.assert_equal(draws, posterior.sample(5, 0))
    np.testing.assert_equal(restored.log_density(draws), posterior.log_density(draws))
