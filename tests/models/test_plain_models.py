"""The five PyMC models work with PyMC's own functions, and share their docstrings with the closed forms."""

import importlib
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from pytensor.compile import Mode
from scipy import special, stats

from bayestwin.models import coin, gaussian, known_noise, mixture, unknown_noise
from bayestwin.models.sampling.target import Target
from bayestwin.models.variants import constrained_mixture
from helpers import simulate_clusters

X = simulate_clusters(0, row_count=12)
Y = X @ [1, -1] + np.arange(12) % 3
PRIOR = {"prior_mean": np.array([0.5, -1]), "prior_covariance": np.array([[5.0, 3], [3, 9]])}
WISHART = {"centre": np.ones(2), "count": 0.5, "scale": np.array([[2, 0.3], [0.3, 1]]), "dof": 4.5}


def build_mixture(covariance_type="full", n_components=2, **options):
    return constrained_mixture.model(
        X, n_components, concentration=4, **WISHART, covariance_type=covariance_type, **options
    )


def compute_mixture_log_likelihood(draw):
    components = zip(draw["means"], draw["covariances"], strict=True)
    densities = [stats.multivariate_normal(mean, covariance).logpdf(X) for mean, covariance in components]
    return special.logsumexp(np.log(draw["weights"])[:, None] + densities, axis=0)


MODELS = {  # each with its free variables, and its rows' log-likelihood by SciPy
    "coin": (lambda: coin.model(13, 20, a=4, b=4), ["p"], lambda draw: stats.binom.logpmf(13, 20, draw["p"])),
    "known_noise": (
        lambda: known_noise.model(X, Y, **PRIOR, noise_sd=2.0),
        ["w"],
        lambda draw: stats.norm.logpdf(Y, X @ draw["w"], 2),
    ),
    "unknown_noise": (
        lambda: unknown_noise.model(X, Y, **PRIOR, shape=2.0, scale=3.0),
        ["variance", "w"],
        lambda draw: stats.norm.logpdf(Y, X @ draw["w"], draw["sigma"]),
    ),
    "gaussian": (
        lambda: gaussian.model(X, **WISHART),
        ["covariance", "mean"],
        lambda draw: stats.multivariate_normal(draw["mean"], draw["covariance"]).logpdf(X),
    ),
    "mixture": (
        lambda: mixture.model(X, np.full(2, 4.0), SimpleNamespace(**WISHART)),
        ["weights", "covariances", "means"],
        compute_mixture_log_likelihood,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_twin_docstrings_state_the_same_model(name):
    closed_form, twin = (importlib.import_module(f"bayestwin.{side}.{name}").__doc__ for side in ("analytic", "models"))
    assert closed_form.startswith(twin)
    assert all(variable in twin.replace("`", " ").split() for variable in MODELS[name][1])


@pytest.mark.parametrize("name", MODELS)
def test_pymc_functions_run_on_the_unmodified_model(name):
    """They run on NumPy here, to save compiling. The benchmarks run `pm.sample` with its defaults."""
    build, free_names, log_likelihood = MODELS[name]
    with pytensor.config.change_flags(cxx="", mode=Mode("py", "fast_compile")), build() as model:
        prior = pm.sample_prior_predictive(3, random_seed=0)
        step = pm.NUTS(max_treedepth=2, early_max_treedepth=2)
        tree = pm.sample(5, tune=5, chains=1, step=step, random_seed=0, progressbar=False)
        pm.compute_log_likelihood(tree, progressbar=False)
    assert [variable.name for variable in model.free_RVs] == free_names
    assert not model.potentials
    (observed,) = (variable.name for variable in model.observed_RVs)
    last_draw = {variable: values.values[0, -1] for variable, values in tree["posterior"].items()}
    assert_allclose(tree["log_likelihood"][observed].values[0, -1], log_likelihood(last_draw))
    assert prior["prior_predictive"][observed].shape[2:] == model.rvs_to_values[model[observed]].data.shape


def test_potentials_are_only_for_the_reference_prior_and_row_weights():
    flat_models = [known_noise.flat_model(X, Y, noise_sd=1.0), unknown_noise.improper_model(X, Y, noise_power=0)]
    assert not any(model.potentials for model in [*flat_models, *map(build_mixture, ["tied", "diag", "spherical"])])
    reference_model = unknown_noise.improper_model(X, Y, noise_power=1)
    assert [potential.name for potential in reference_model.potentials] == ["noise_prior"]
    assert [potential.name for potential in build_mixture(row_weights=np.ones(12)).potentials] == ["row_weights"]


@pytest.mark.parametrize("n_components", [1, 2])
def test_a_weighted_row_is_a_repeated_row(n_components):
    weights = np.arange(12) % 3
    weighted = Target(build_mixture("full", n_components, row_weights=weights))
    repeated = Target(
        constrained_mixture.model(np.repeat(X, weights, axis=0), n_components, concentration=4, **WISHART)
    )
    point = np.random.default_rng(0).normal(size=len(weighted.initial_point))
    assert weighted.log_density_at(point) == pytest.approx(repeated.log_density_at(point), rel=1e-12)


@pytest.mark.parametrize("seed", range(2))
def test_the_general_mixture_with_full_covariances_is_the_textbook_one(seed):
    n_components = 2 + seed
    textbook = Target(mixture.model(X, np.full(n_components, 4.0), SimpleNamespace(**WISHART)))
    point = np.random.default_rng(seed).normal(size=len(textbook.initial_point))
    expected = textbook.log_density_at(point)
    assert Target(build_mixture("full", n_components)).log_density_at(point) == pytest.approx(expected, rel=1e-12)
    weighted = Target(build_mixture("full", n_components, row_weights=np.full(12, 1.1)))
    assert weighted.log_density_at(point) != pytest.approx(expected)


def test_an_unknown_covariance_type_is_an_error():
    with pytest.raises(ValueError, match=r"full, tied, diag, spherical, EII, .*VVV; got 'diagonal'"):
        build_mixture("diagonal")
