"""`derive` against the closed forms and against direct integration, at any scale, and its printed output."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from bayestwin.analytic.clustering.enumeration import ExactPosterior
from bayestwin.comparisons import Claim, NoClosedFormError, check, derive
from bayestwin.comparisons.estimators.mixtures.twin import get_hyperparameters
from bayestwin.comparisons.studies import tiny_mixture
from bayestwin.models.variants import explicit_labels
from benchmarks.gallery import ROWS, Y, build_example
from benchmarks.mistakes import CONJUGATE


@pytest.mark.parametrize("name", CONJUGATE)
def test_the_conjugate_posteriors_are_derived_from_their_twins(name):
    twin, claims = CONJUGATE[name]()
    posterior = derive(twin)
    expected = claims["no mistake"]
    assert posterior.error == 0 and posterior.log_evidence == pytest.approx(expected.log_evidence, abs=1e-9)
    draws = expected.sample(20, np.random.default_rng(0))
    twin_values = dict(draws)
    log_jacobian = 0
    if "sigma" in draws:  # the twin's free variable is σ²
        twin_values["variance"] = draws["sigma"] ** 2
        log_jacobian = np.log(2 * draws["sigma"])
    assert_allclose(posterior.log_density(twin_values) + log_jacobian, expected.log_density(draws), atol=1e-8)


def test_the_evidence_of_a_small_mixture_matches_enumeration():
    x = Y[:6, None]
    posterior = derive(explicit_labels.model(x, 2, **get_hyperparameters(tiny_mixture.Settings().prior)))
    assert posterior.log_evidence == pytest.approx(
        ExactPosterior.from_data(x, 2, tiny_mixture.Settings().prior).log_evidence, abs=1e-9
    )


@pytest.mark.parametrize("seed", range(8))
def test_normal_gamma_in_any_units(seed):
    rng = np.random.default_rng(seed)
    unit = 10 ** rng.uniform(-14, 14)
    n = rng.integers(1, 300)
    prior_mean = unit * 10 ** rng.uniform(-1, 4)
    kappa, a, b = 10 ** rng.uniform(-2, 1, 3)
    y = rng.normal(prior_mean, unit, n)
    with pm.Model() as model:
        tau = pm.Gamma("tau", a, b * unit**2)
        pm.Normal("y", pm.Normal("mu", prior_mean, tau=kappa * tau), tau=tau, observed=y)
    parameters = derive(model, seed=seed).parameters
    rate = b * unit**2 + n * y.var() / 2 + kappa * n / (kappa + n) * (y.mean() - prior_mean) ** 2 / 2
    assert parameters["tau"] == pytest.approx({"shape": a + n / 2, "rate": rate}, rel=1e-7, abs=0)
    assert parameters["mu"]["mean"] == pytest.approx(
        (kappa * prior_mean + y.sum()) / (kappa + n), rel=0, abs=1e-7 * unit
    )
    assert parameters["mu"]["variance factor"] == pytest.approx(1 / (kappa + n), rel=1e-7)


def test_an_extreme_value_of_one_factor_adds_no_rounding_error_to_another():
    marginal = derive(build_example("change_point")[0])._solution.marginal
    assert np.ptp(marginal(np.array([[1880, 3, 1], [1880, 2e-8, 3e11]]))) < 1e-10


def test_the_draws_of_a_quadrature_are_exact_and_seeded():
    posterior = derive(build_example("a_constraint_as_a_potential")[0])
    draws = posterior.sample(40_000, np.random.default_rng(0))["x"]
    assert len(np.unique(draws)) == len(draws) and (posterior.sample(5, 1)["x"] == posterior.sample(5, 1)["x"]).all()
    assert stats.kstest(draws, stats.truncnorm(1, np.inf).cdf).pvalue > 0.001
    assert check(posterior, {"x": draws.reshape(4, -1)}) and not check(posterior, {"x": 1.05 * draws.reshape(4, -1)})


def test_the_error_estimate_bounds_the_actual_error_across_an_oblique_boundary():
    with pm.Model() as model:
        pm.Potential("ordered", pt.switch(pm.Normal("a") < pm.Normal("b"), 0, -np.inf))
    for seed in range(3):
        posterior = derive(model, seed=seed)
        errors = [
            posterior.log_evidence - np.log(0.5),
            posterior.mean["a"] + np.pi**-0.5,
            posterior.mean["b"] - np.pi**-0.5,
        ]
        assert np.abs(errors).max() < posterior.error < 0.02


def test_quadrature_over_two_scales_and_moments_that_do_not_exist():
    """Gelman and others' (2013) beta-binomial hierarchy, against a uniform grid in the log odds and the log size."""
    rng = np.random.default_rng(0)
    trials = rng.integers(10, 50, 30)
    y = rng.binomial(trials, rng.beta(2, 8, 30))
    with pm.Model() as model:
        a = pm.HalfFlat("a")
        b = pm.HalfFlat("b")
        pm.Potential("prior", -2.5 * pt.log(a + b))
        pm.Binomial("y", trials, pm.Beta("p", a, b, shape=30), observed=y)
    posterior = derive(model)
    log_odds, log_size = np.mgrid[-3:0.5:0.04, -2:14:0.1].reshape(2, -1, 1)
    a, b = np.exp(log_size) * special.expit([log_odds, -log_odds])
    log_densities = stats.betabinom.logpmf(y, trials, a, b).sum(axis=1) + (np.log(a * b) - 2.5 * log_size)[:, 0]
    assert posterior.log_normalizer == pytest.approx(special.logsumexp(log_densities) + np.log(0.004), abs=1e-6)
    assert_allclose(posterior.mean["p"], special.softmax(log_densities) @ ((a + y) / (a + b + trials)), rtol=1e-6)
    with pm.Model() as model:
        pm.Cauchy("x", 0, 1)
        pm.InverseGamma("v", 1.5, 1)
    posterior = derive(model)
    assert (
        np.isnan(posterior.mean["x"])
        and posterior.mean["v"] == pytest.approx(2)
        and posterior.sd == {"x": np.inf, "v": np.inf}
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_support_that_depends_on_another_variable(seed):
    with pm.Model() as model:
        k = pm.DiscreteUniform("k", 0, pm.DiscreteUniform("n", 1, 60))
        pm.Normal("y", k, 30, observed=0)
    n, k = np.mgrid[1:61, 0:61]
    weights = (k <= n) / 60 / (n + 1) * stats.norm.pdf(k, 0, 30)
    posterior = derive(model, seed=seed)
    assert posterior.log_evidence == pytest.approx(np.log(weights.sum()), abs=1e-9)
    assert posterior.mean["k"] == pytest.approx(np.average(k, weights=weights))


@pytest.mark.parametrize(("seed", "width"), [(0, 0.1), (1, 0.01), (2, 0.001), (3, 1e-6)])
def test_a_narrow_spike_in_the_prior(seed, width):
    weights = np.array([0.5, 0.5])
    means = np.array([0, 0.5])
    sds = np.array([10, width])
    with pm.Model() as model:
        pm.Normal("y", pm.NormalMixture("a", w=weights, mu=means, sigma=sds), 1, observed=1.5)
    evidence = weights @ stats.norm.pdf(1.5, means, np.hypot(sds, 1))
    assert derive(model, seed=seed).log_evidence == pytest.approx(np.log(evidence), abs=1e-6)


def test_moments_that_barely_exist_and_the_family_of_a_parent():
    with pm.Model() as model:
        pm.StudentT("x", nu=2.1)
    assert derive(model).sd["x"] == pytest.approx(21**0.5, rel=1e-5)
    with pm.Model() as model:
        rate = pm.Gamma("rate", 0.1, 1)
        pm.Exponential("y", rate, observed=[1, 2])
        pm.Exponential("new", rate)
    posterior = derive(model)
    assert str(posterior) == "rate | y ~ Gamma(shape=2.1, rate=4)\nnew | rate, y ~ Gamma(shape=1, rate=rate)"
    assert posterior.sd["new"] == pytest.approx(stats.lomax(2.1, scale=4).std(), rel=1e-4)  # its tail falls as x^-0.1
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=Y[:3])  # mu is Cauchy
    assert np.isnan(derive(model).mean["mu"])


@pytest.mark.parametrize("seed", range(4))
def test_a_shape_parameter_exactly_at_the_threshold_of_divergence(seed):
    with pm.Model() as model:
        pm.InverseGamma("v", 2, 0.7)
        pm.Pareto("top", 2, 0.3)
    assert derive(model, seed=seed).sd == {"v": np.inf, "top": np.inf}
    with pm.Model() as model:  # no counts under the 1/rate prior leave Gamma(0, 2.1)
        rate = pm.HalfFlat("rate")
        pm.Potential("prior", -pt.log(rate))
        pm.Poisson("y", 0.7 * rate, observed=[0, 0, 0])
    with pytest.raises(NoClosedFormError, match="improper"):
        derive(model, seed=seed)


def test_a_sum_with_too_many_terms_is_refused_with_its_size():
    with pm.Model() as model:
        pm.Normal("y", pm.DiscreteUniform("k", 0, 199, shape=3).sum(), 500, observed=300)
    message = r"summation over 'k' needs an estimated [\d.]+e\+0[67] terms .* the limit is 400,000"
    with pytest.raises(NoClosedFormError, match=message):
        derive(model)


def test_a_printed_formula_holds_throughout_the_posterior():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, pm.Gamma("t", 0.001, 0.001), shape=8), 1, observed=np.arange(8.0))
    assert str(derive(model)).endswith("Normal(mean=a function of t, sd=a function of t)")


@pytest.mark.parametrize("noise", [2, 0.9])  # with less noise, the divergent tail lies far below the mode
def test_the_improper_prior_on_a_hierarchys_scale_is_refused(noise):
    with pm.Model() as model:
        tau = pm.HalfFlat("tau")
        pm.Potential("prior", -pt.log(tau))
        pm.Normal("y", tau * pm.Normal("z", shape=12), noise, observed=Y)
    with pytest.raises(NoClosedFormError, match="improper"):
        derive(model)


def test_joint_forms_are_printed_and_names_are_escaped():
    assert str(derive(build_example("normal_gamma")[0])).endswith(
        "mu | tau, y ~ Normal(mean=1.99178, variance=0.08 / tau)"
    )
    assert "rate=beta + [94.32, 15.72," in str(derive(build_example("pump_failures")[0]))
    with pm.Model() as model:
        precision = pm.Wishart("<b>\x1b", 4, np.eye(3))
        pm.MvNormal("x", pm.MvNormal("m", np.zeros(3), tau=2 * precision), tau=precision, observed=ROWS)
    posterior = derive(model)
    assert str(posterior).endswith(r"covariance=<b>\x1b⁻¹ / 17)")
    assert r"&lt;b&gt;\x1b | x ~ Wishart(dof=19" in posterior._repr_html_()


def test_the_data_are_copied_and_invalid_models_are_refused():
    y = Y.copy()
    with pm.Model() as model:
        pm.StudentT("y", nu=3, mu=pm.Flat("mu"), observed=y)
    posterior = derive(model)
    before = posterior.log_density({"mu": np.ones(1)})
    y += 5
    assert (
        posterior.log_density({"mu": np.ones(1)}) == before
        and Claim.of(posterior).log_evidence == posterior.log_evidence
    )
    with pm.Model() as minibatch:
        pm.Normal("y", pm.Normal("mu"), observed=pm.Minibatch(Y, batch_size=3), total_size=12)
    with pm.Model() as infeasible:
        pm.Poisson("y", pm.Exponential("rate", 1), observed=-1)
    for model, message in (
        (minibatch, "random"),
        (infeasible, "zero at every state"),
        (pm.Model(), "no free variable"),
    ):
        with pytest.raises(ValueError, match=message):
            derive(model)
    with pytest.raises(TypeError, match="PyMC model"):
        derive(Y)
