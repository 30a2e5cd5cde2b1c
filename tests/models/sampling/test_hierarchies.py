"""Hierarchical models, whose joint mode is the tip of a funnel or does not exist, and the fallback sampler."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_array_equal
from scipy import special, stats

from bayestwin.comparisons import check
from bayestwin.models.sampling import jax_sampler
from bayestwin.models.sampling.jax_sampler import JaxSampler
from bayestwin.models.sampling.nuts import SamplerWithFallback, start_nuts
from bayestwin.models.sampling.pymc_sampler import PymcSampler
from bayestwin.models.sampling.run import Run
from bayestwin.models.sampling.target import Target
from benchmarks import textbook
from helpers import get_reference_path

EFFECTS = np.array([28, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18])


def sample_on_jax(target, seed, min_ess):
    """Return 4 × 1,000 points, after checking that JAX drew them with few gradients and that the chains mixed."""
    sampler = start_nuts(target, np.random.default_rng(seed))
    run = sampler.sample(1000)
    assert isinstance(sampler.sampler, JaxSampler)
    assert run.stats["n_steps"].mean() < 32
    assert array_stats.ess(np.moveaxis(run.points, 2, 0)).min() > min_ess
    return run.points


def compute_z_score(draws, expected_mean):
    return abs(draws.mean() - expected_mean) / array_stats.mcse(draws)


def compute_grid_mean(values, log_weights):
    return (values * special.softmax(log_weights)).sum()


def test_rat_tumours_mix_and_match_quadrature():
    """With theta integrated out, the counts are beta-binomial."""
    phi, log_kappa = np.meshgrid(np.linspace(0.05, 0.3, 100), np.linspace(0, 7, 100))
    kappa = np.exp(log_kappa)
    counts = stats.betabinom(textbook.RAT_COUNTS, (phi * kappa)[..., None], ((1 - phi) * kappa)[..., None])
    log_weights = counts.logpmf(textbook.TUMOUR_COUNTS).sum(axis=-1) - 1.5 * log_kappa
    target = Target(textbook.build_rat_tumours())
    for seed in range(3):
        draws = target.compute_variables(["phi", "kappa"], sample_on_jax(target, seed, min_ess=400))
        assert compute_z_score(draws["phi"], compute_grid_mean(phi, log_weights)) < 4
        assert compute_z_score(np.log(draws["kappa"]), compute_grid_mean(log_kappa, log_weights)) < 4
    assert compute_z_score(np.log(draws["kappa"]), compute_grid_mean(log_kappa, log_weights + 1.5 * log_kappa)) > 4


def test_a_beta_binomial_hierarchy_mixes():
    rng = np.random.default_rng(1)
    with pm.Model() as model:
        rates = pm.Beta("rates", pm.HalfCauchy("a", 5), pm.HalfCauchy("b", 5), shape=40)
        pm.Binomial("y", 40, rates, observed=rng.binomial(40, rng.beta(4, 12, 40)))
    target = Target(model)
    for seed in range(2):
        sample_on_jax(target, seed, min_ess=1000)


@pytest.mark.parametrize(("is_centred", "min_ess"), [(False, 1000), (True, 30)])
def test_eight_schools_match_quadrature(is_centred, min_ess):
    """No NUTS reaches the neck of the centred form, so only the mean of mu is compared."""
    with pm.Model() as centred_model:
        effects = pm.Normal("effects", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        pm.Normal("y", effects, ERRORS, observed=EFFECTS)
    mu, tau = np.meshgrid(np.linspace(-15, 25, 200), np.linspace(0.1, 59.9, 300))
    log_likelihood = stats.norm(mu[..., None], np.hypot(tau[..., None], ERRORS)).logpdf(EFFECTS).sum(axis=-1)
    log_weights = log_likelihood + stats.norm(0, 5).logpdf(mu) + stats.halfcauchy(0, 5).logpdf(tau)
    target = Target(centred_model if is_centred else textbook.build_eight_schools())
    points = start_nuts(target, np.random.default_rng(0)).sample(1000).points
    assert array_stats.ess(np.moveaxis(points, 2, 0)).min() > min_ess
    assert compute_z_score(target.compute_variables(["mu"], points)["mu"], compute_grid_mean(mu, log_weights)) < 4


def test_rat_growth_curves_mix_from_a_distant_start():
    """Newton's method takes some chains into the funnel's neck, where they exceed their budget and are restarted."""
    data = json.loads(get_reference_path("posteriordb/hierarchical/rats_data.json").read_text())
    rat = np.array(data["rat"]) - 1
    with pm.Model() as model:
        intercepts = pm.Normal("intercepts", pm.Normal("intercept", 0, 100), pm.HalfFlat("intercept_sd"), shape=30)
        slopes = pm.Normal("slopes", pm.Normal("slope", 0, 100), pm.HalfFlat("slope_sd"), shape=30)
        mean = intercepts[rat] + slopes[rat] * (np.array(data["x"]) - data["xbar"])
        pm.Normal("y", mean, pm.HalfFlat("noise_sd"), observed=data["y"])
    sample_on_jax(Target(model), 0, min_ess=1000)


def build_normal_target():
    with pm.Model() as model:
        pm.Normal("x", 3, 2)
    return Target(model)


def assert_samples_the_normal(sampler):
    draws = {"x": sampler.sample(500).points[..., 0]}
    assert check({"x": stats.norm(3, 2)}, draws, resolution=0.5).verdict == "agree"
    assert check({"x": stats.norm(4, 2)}, draws, resolution=0.5).verdict == "disagree"


def test_a_warm_up_over_its_budget_falls_back_with_the_same_draws_for_a_seed(monkeypatch):
    monkeypatch.setattr(jax_sampler, "_MAX_GRADIENTS_PER_DRAW", 0)
    monkeypatch.setattr(jax_sampler, "_MIN_GRADIENT_BUDGET", 300)
    target = build_normal_target()
    sampler = start_nuts(target, np.random.default_rng(0))
    assert not isinstance(sampler, SamplerWithFallback)
    monkeypatch.setattr(jax_sampler, "_CHUNK_SECONDS", 1e-9)
    assert_array_equal(start_nuts(target, np.random.default_rng(0)).sample(20).points, sampler.sample(20).points)
    assert_samples_the_normal(sampler)


def create_sampler(behaviour):
    """Return a sampler whose runs have only log densities, of which the first chain's show `behaviour`."""

    def sample(draws):
        log_densities = np.random.default_rng(0).normal(size=(4, draws))
        noise = log_densities[0]
        first_chain = {"mixes": noise, "other mode": noise - 50, "drifts": noise + np.arange(draws), "stuck": 0}
        log_densities[0] = first_chain[behaviour]
        return Run(np.empty((4, draws, 0)), {"lp": log_densities})

    return SimpleNamespace(sample=sample)


@pytest.mark.parametrize(
    ("behaviour", "fallback_behaviour", "is_replaced"),
    [
        ("mixes", "mixes", False),
        ("other mode", "mixes", False),
        ("drifts", "mixes", True),
        ("stuck", "mixes", True),
        ("drifts", "stuck", False),
    ],
)
def test_the_fallback_takes_over_only_if_it_alone_mixes(behaviour, fallback_behaviour, is_replaced):
    fallback = create_sampler(fallback_behaviour)
    sampler = SamplerWithFallback(create_sampler(behaviour), lambda: fallback)
    run = sampler.sample(1000)
    assert (sampler.sampler is fallback) == is_replaced
    assert_array_equal(run.stats["lp"], sampler.sampler.sample(1000).stats["lp"])


def test_the_compiled_fallback_follows_changed_data():
    with pm.Model() as model:
        pm.Normal("x", pm.Data("mean", 0.0))
    target = Target(model)
    for mean in (0.0, 50.0):
        model.set_data("mean", mean)
        assert abs(start_nuts(target, np.random.default_rng(0), maxdepth=10).sample(200).points.mean() - mean) < 0.5


def test_without_nutpie_pymcs_own_nuts_is_the_fallback(monkeypatch):
    monkeypatch.setitem(sys.modules, "nutpie", None)
    sampler = start_nuts(build_normal_target(), np.random.default_rng(0), tune=200, maxdepth=10)
    assert isinstance(sampler, PymcSampler)
    assert_samples_the_normal(sampler)
    with pytest.raises(TypeError, match="no option 'adaptation'"):
        start_nuts(build_normal_target(), np.random.default_rng(0), adaptation="low_rank")


def test_ctrl_c_stops_pymcs_own_nuts(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setitem(sys.modules, "nutpie", None)
    sampler = start_nuts(build_normal_target(), np.random.default_rng(0), tune=10, maxdepth=10)
    monkeypatch.setattr(pm.NUTS, "stop_tuning", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        sampler.sample(100)
