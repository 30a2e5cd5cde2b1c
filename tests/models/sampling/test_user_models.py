"""The sampler gives a user's model the meaning that PyMC gives it, or raises an error."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile.ops import wrap_py
from pytensor.conditional import ifelse
from scipy import stats

from bayestwin.comparisons import check, verify
from bayestwin.models.sampling.jax_sampler import JaxSampler
from bayestwin.models.sampling.nuts import start_nuts
from bayestwin.models.sampling.run import CannotSampleError
from bayestwin.models.sampling.target import Target


@wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
def double_in_python(x):
    return np.asarray(2 * x)


def build_model_without_gradient():
    """The posterior of x is N(0.4, 0.2)."""
    with pm.Model() as model:
        pm.Normal("y", double_in_python(pm.Normal("x")), 1, observed=1.0)
    return model


def test_a_model_without_a_gradient_gets_the_exact_verdict():
    model = build_model_without_gradient()
    result = verify({"x": stats.norm(0.4, np.sqrt(0.2))}, model)
    assert result.verdict == "agree"
    assert any("gradient" in item for item in result.not_checked)
    assert verify({"x": stats.norm(0.5, np.sqrt(0.2))}, model).verdict == "disagree"


def test_models_that_nuts_cannot_run_raise_one_exception_type():
    with pm.Model() as discrete_model:
        pm.Poisson("count", 3)
    with pm.Model() as zero_density_model:
        pm.Potential("constraint", pt.switch(pm.Normal("x") > 20, 0, -np.inf))
    for model in (build_model_without_gradient(), discrete_model, zero_density_model):
        with pytest.raises(CannotSampleError):
            start_nuts(Target(model), np.random.default_rng(0))


def draw_variable(model, name, draws=1000, **options):
    target = Target(model)
    run = start_nuts(target, np.random.default_rng(0), **options).sample(draws)
    return target.compute_variables([name], run.points)[name]


def assert_distributed_as(distribution, draws):
    assert check({"x": distribution}, {"x": draws}, resolution=0.5).verdict == "agree"


@pytest.mark.parametrize(("formula", "family"), [("y ~ x + (1 + x | g)", "gaussian"), ("z ~ x + (1 | g)", "bernoulli")])
def test_bambi_models_are_sampled(formula, family):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(8), 25)
    x = rng.normal(size=200)
    mean = 1.5 * x + rng.normal(0, 0.7, 8)[group]
    table = pd.DataFrame({"x": x, "g": group.astype(str), "y": rng.normal(mean), "z": 1 * (rng.logistic(mean) > 0)})
    bambi_model = bambi.Model(formula, table, family=family)
    bambi_model.build()
    model = bambi_model.backend.model

    target = Target(model)
    sampler = start_nuts(target, rng)
    run = sampler.sample(1000)
    values = target.compute_variables(["x", "1|g_offset", "1|g"], run.points)
    assert isinstance(sampler.sampler, JaxSampler)
    assert array_stats.ess(np.moveaxis(run.points, 2, 0)).min() > 300
    assert abs(values["x"].mean() - 1.5) < 3 * values["x"].std()
    assert values["1|g"].shape == (4, 1000, 8)
    point = run.points[0, 0]
    free_values = target.compute_variables([variable.name for variable in model.free_RVs], point)
    assert_allclose(target.to_point(free_values), point)


@pytest.mark.parametrize("options", [{}, {"maxdepth": 10}], ids=["jax", "nutpie"])
def test_any_variable_names_work(options):
    with pm.Model() as model:
        x = pm.Normal("1|g (a, b)", pm.Data("point", 1.0), pm.Data("float64", 1.0))
        pm.Normal("lambda", x, pm.Data("log_density", 1.0), observed=pm.Data("y: 'é'", 3.0))
    assert_distributed_as(stats.norm(2, np.sqrt(0.5)), draw_variable(model, "1|g (a, b)", **options))


def test_a_random_deterministic_is_drawn_anew_at_each_point():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Deterministic("noisy", x + pm.Normal.dist(0, 2))
    draws = draw_variable(model, "noisy")
    assert_distributed_as(stats.norm(0, np.sqrt(5)), draws)
    assert_array_equal(draw_variable(model, "noisy"), draws)


def index_data_by_data(index):
    pm.Poisson("y", pm.Gamma("x", 2, 1) * pm.Data("exposure", [1.0, 2, 3])[pm.Data("site", index)], observed=[1, 2, 3])


def index_variable_by_data(index):
    pm.Normal("y", pm.Normal("x", shape=3)[pm.Data("site", index)], observed=[1, 2, 3])


def index_variable_by_constant(index):
    pm.Normal("y", pm.Normal("x", shape=3)[index], observed=[1, 2, 3])


def increment_by_data(index):
    pm.Normal("y", pt.zeros(3)[pm.Data("site", index)].inc(pm.Normal("x", shape=3)), observed=[1, 2, 3])


def index_in_a_prior(index):
    pm.Normal("x", pm.Normal("means", shape=3)[pm.Data("site", index)])


@pytest.mark.parametrize(
    "declare",
    [index_data_by_data, index_variable_by_data, index_variable_by_constant, increment_by_data, index_in_a_prior],
)
def test_an_index_out_of_range_is_an_error(declare):
    with pm.Model() as valid_model:
        declare(np.array([0, 1, 2]))
    target = Target(valid_model)
    assert not target.needs_bounds_checks(target.initial_point)
    for options in ({}, {"maxdepth": 10}):
        with pytest.raises(IndexError, match=r"\Aindex 3 is out of bounds.*(\nThe model raised this.*)?\Z"):
            with pm.Model() as model:
                declare(np.array([1, 2, 3]))
            draw_variable(model, "x", **options)


def test_an_index_is_checked_again_after_the_data_change():
    with pm.Model() as model:
        index_variable_by_data(np.array([0, 1, 2]))
    target = Target(model)
    start_nuts(target, np.random.default_rng(0))
    model.set_data("site", np.array([0, 1, -4]))
    with pytest.raises(IndexError, match="index -4"):
        start_nuts(target, np.random.default_rng(0))


@pytest.mark.parametrize("is_in_range", [True, False])
def test_an_index_that_depends_on_a_free_variable_is_checked_at_every_point(is_in_range):
    """The index is 2 at the initial point, and 3 only in the top tenth of the support."""
    with pm.Model() as model:
        x = pm.Uniform("x", 0, 1)
        log_weights = pt.as_tensor([0, 0.1, 0.2, 0.3] if is_in_range else [0, 0.1, 0.2])
        pm.Potential("weight", log_weights[2 + (x > 0.9)])
    if is_in_range:
        assert draw_variable(model, "x", 300, chains=1, tune=200).max() > 0.9
    else:
        with pytest.raises(IndexError, match="out of bounds"):
            draw_variable(model, "x", 300, chains=1, tune=200)


def test_an_index_out_of_range_in_a_branch_that_the_start_does_not_take_is_an_error():
    with pm.Model() as model:
        x = pm.Normal("x", shape=3)
        pm.Potential("tail", ifelse(x[0] > 1.5, -(x[pm.Data("site", np.array([1, 3]))] ** 2).sum(), x[0] / 10))
    with pytest.raises(IndexError, match="out of bounds"):
        draw_variable(model, "x", 300, chains=1, tune=200)


@pytest.mark.parametrize(("ignore_duplicates", "slope"), [(False, 2), (True, 1)])
def test_duplicate_indices_are_added_as_in_pytensor(ignore_duplicates, slope):
    """Both settings give the same density at the start, x = 0."""
    with pm.Model() as model:
        total = pt.inc_subtensor(pt.zeros(2)[[0, 0]], pm.Flat("x"), ignore_duplicates=ignore_duplicates)
        pm.Normal("y", total[0], 1, observed=4.0)
    assert_distributed_as(stats.norm(4 / slope, 1 / slope), draw_variable(model, "x", start={"x": 0.0}))


@pytest.mark.parametrize("options", [{}, {"maxdepth": 10}], ids=["jax", "nutpie"])
def test_clip_with_lower_above_upper_is_pytensors(options):
    """PyTensor gives `lower` wherever x < lower, and NumPy would give `upper`."""
    with pm.Model() as model:
        pm.Normal("x", pt.clip(pm.Normal("u"), 10, -10), 1)
    assert_distributed_as(stats.norm(10, 1), draw_variable(model, "x", **options))
