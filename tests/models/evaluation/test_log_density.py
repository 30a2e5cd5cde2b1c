"""The log joint density of many states at once, against PyMC's own of one."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.distributions import transforms
from pytensor.sparse import structured_dot
from scipy import sparse

from bayestwin.models.evaluation.graphs import create_numpy_function, without_compiler
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.newton import UnconstrainedDensity
from bayestwin.models.evaluation.transforms import StateTransform
from bayestwin.models.numerics.inverse_wishart import InverseWishart

X = np.random.default_rng(0).normal(size=(6, 3))


def declare_indexing():
    a = pm.Normal("a", shape=5)
    walk = pm.GaussianRandomWalk("walk", init_dist=pm.Normal.dist(), steps=5)
    z = pm.Categorical("z", pm.Dirichlet("p", np.ones(5)), shape=4)
    pm.Normal("y", a[[0, 1, 1, 3]] + walk[1:5].cumsum() + a[z], observed=X[:4, 0])
    pm.Bernoulli("b", logit_p=X @ a[:3], observed=X[:, 1] > 0)
    pm.Potential("set", -(pt.stack([a[:3], a[2:]])[0, 1:].set(walk[0]) ** 2).prod(axis=0))


def declare_matrices():
    mean = pm.MvNormal("mean", np.zeros(3), tau=pm.Wishart("precision", 5, np.eye(3)))
    pm.MvNormal("x", mean, InverseWishart("covariances", np.eye(3), 5.5, (2,))[:, None], observed=np.stack([X, -X]))


def declare_bounds():
    low = pm.Uniform("low", [-1, 0], [2, 5])
    pm.Uniform("inner", low[0], 3)
    pm.TruncatedNormal("capped", 0, 1, upper=1)
    pm.VonMises("angle", 1, 2)
    sd = pm.HalfCauchy("sd", 1) * pm.Beta("fraction", 2, 3)
    pm.Censored("y", pm.StudentT.dist(4, mu=low[1], sigma=sd), upper=1, observed=np.minimum(X[:, 0], 1))


def declare_constraints():
    means = pm.Normal("means", shape=2, transform=transforms.ordered, initval=[-1, 1])
    pm.NormalMixture("y", [0.4, 0.6], means, 1, observed=X[:, 0])
    factor, *_ = pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("x", pm.ZeroSumNormal("effects", shape=3), chol=factor, observed=X)


def declare_dims_and_sparse_data():
    mu = pmd.Normal("mu", dims="column")
    pmd.Normal("y", mu, pmd.HalfNormal("sd"), observed=pmd.Data("rows", X, dims=("row", "column")))
    pm.Potential("sparse", -(structured_dot(pytensor.shared(sparse.csr_matrix(X)), mu.values[:, None]) ** 2))


def declare_scan():
    rho = pm.Normal("rho", 0, 0.5)
    path = pytensor.scan(lambda last, r: last * r + 1, None, pt.zeros(()), rho, n_steps=6, return_updates=False)
    pm.Normal("y", path, observed=X[:, 0])


@without_compiler
def compute_pymc_log_densities(model, values):
    """Return the log density at each of `values`, in the variables' own units."""
    inputs = {variable: variable.type() for variable in model.free_RVs}
    observed = {variable: model.rvs_to_values[variable] for variable in model.observed_RVs}
    terms = [*pm.logprob.conditional_logp(inputs | observed).values()]
    terms += pm.logprob.utils.replace_rvs_by_values(model.potentials, rvs_to_values=inputs)
    total = sum(pt.as_tensor(term, allow_xtensor_conversion=True).sum() for term in terms)
    total = pytensor.graph.rewrite_graph(total, include=["lower_xtensor"])
    function = create_numpy_function(list(inputs.values()), [total])
    return [function(*row)[0] for row in zip(*values.values(), strict=True)]


@pytest.mark.parametrize(
    "declare",
    [
        declare_indexing,
        declare_matrices,
        declare_bounds,
        declare_constraints,
        declare_dims_and_sparse_data,
        declare_scan,
    ],
)
@np.errstate(all="ignore")
def test_the_density_matches_pymc_and_its_gradient_matches_finite_differences(declare):
    with pm.Model(coords={"row": range(6), "column": range(3)}) as model:
        declare()
    joint = JointLogDensity(model)
    rng = np.random.default_rng(1)
    transform = StateTransform(joint.blocks)
    u = transform.unconstrain(joint.initial_state[None]) + rng.uniform(-0.4, 0.4, (7, transform.size))
    states, _ = transform.constrain(joint.initial_state, u)
    states[:, transform.integer_columns] = rng.integers(5, size=(7, len(transform.integer_columns)))
    assert_allclose(transform.unconstrain(states), u, atol=1e-12)
    expected = compute_pymc_log_densities(
        model, joint.compute_variables([variable.name for variable in model.free_RVs], states)
    )
    assert_allclose(joint(states), expected, rtol=1e-7)

    steps = 1e-5 * np.eye(transform.size)
    density = UnconstrainedDensity(joint, transform)
    forward = density.compute_log_densities(states, u[:, None] + steps)
    backward = density.compute_log_densities(states, u[:, None] - steps)
    gradient = transform.transform_gradient(states, joint.gradient(states))
    assert_allclose(gradient, (forward - backward) / 2e-5, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("declare", "name", "value"),
    [
        (declare_indexing, "z", 5),
        (declare_indexing, "z", 0.5),
        (declare_bounds, "inner", -0.9),
        (declare_constraints, "means", [1, -1]),
    ],
)
def test_a_state_outside_the_support_does_not_affect_other_states(declare, name, value):
    with pm.Model() as model:
        declare()
    joint = JointLogDensity(model)
    states = np.tile(joint.initial_state, (3, 1))
    states[1, next(block.columns for block in joint.blocks if block.name == name)] = value
    assert list(np.isfinite(joint(states))) == [True, False, True]
