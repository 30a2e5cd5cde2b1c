"""Models as a PyMC user would first write them. This file imports nothing from bayestwin."""

import numpy as np
import pymc as pm


def build_polynomial_regression():
    """Return a regression on eight raw powers of x at 60 points, whose posterior is ill-conditioned."""
    x = np.linspace(-5, 5, 60)
    input_noise, output_noise = np.random.default_rng(0).normal(0, 0.2, (2, 60))
    design = np.vander(x + input_noise, 8, increasing=True)
    y = np.sin(x) + output_noise
    with pm.Model() as model:
        w = pm.Normal("w", 0, 0.5, shape=design.shape[1])
        pm.Normal("y", design @ w, np.sqrt(0.2), observed=y)
    return model


def build_gaussian_process():
    """Return a latent Gaussian process at 60 points, with a squared exponential kernel."""
    x = np.linspace(-5, 5, 60)
    y = np.sin(x) + np.random.default_rng(0).normal(0, 0.2, 60)
    kernel = np.exp(-(np.subtract.outer(x, x) ** 2) / 2) + 1e-6 * np.eye(60)
    with pm.Model() as model:
        f = pm.MvNormal("f", np.zeros(60), kernel)
        pm.Normal("y", f, 0.2, observed=y)
    return model


def build_eight_schools():
    """Return the model of Rubin's (1981) data, in the usual non-centred form."""
    effects = [28, 8, -3, 7, -1, 1, 18, 12]
    errors = [15, 10, 16, 11, 9, 11, 10, 18]
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        pm.Normal("y", mu + tau * pm.Normal("z", shape=8), errors, observed=effects)
    return model


TUMOUR_COUNTS = np.array([
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 5, 2, 5, 3,
    2, 7, 7, 3, 3, 2, 9, 10, 4, 4, 4, 4, 4, 4, 4, 10, 4, 4, 4, 5, 11, 12, 5, 5, 6, 5, 6, 6, 6, 6, 16, 15, 15, 9, 4,
])  # fmt: skip
RAT_COUNTS = np.array([
    20, 20, 20, 20, 20, 20, 20, 19, 19, 19, 19, 18, 18, 17, 20, 20, 20, 20, 19, 19, 18, 18, 25, 24,
    23, 20, 20, 20, 20, 20, 20, 10, 49, 19, 46, 27, 17, 49, 47, 20, 20, 13, 48, 50, 20, 20, 20, 20,
    20, 20, 20, 48, 19, 19, 19, 22, 46, 49, 20, 20, 23, 19, 22, 20, 20, 20, 52, 46, 47, 24, 14,
])  # fmt: skip


def build_rat_tumours():
    """Return the model of Tarone's (1982) 71 experiments. Its joint density is unbounded in kappa, so has no mode."""
    with pm.Model() as model:
        phi = pm.Uniform("phi", 0, 1)
        kappa = pm.Pareto("kappa", 1.5, 1)
        theta = pm.Beta("theta", phi * kappa, (1 - phi) * kappa, shape=len(RAT_COUNTS))
        pm.Binomial("y", RAT_COUNTS, theta, observed=TUMOUR_COUNTS)
    return model


def build_logistic_regression():
    """Return a logistic regression on 500 rows of five columns."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 5))
    y = rng.random(500) < 1 / (1 + np.exp(-x @ [1, -1, 0.5, 0, 0]))
    with pm.Model() as model:
        intercept = pm.Normal("intercept", 0, 2.5)
        slopes = pm.Normal("slopes", 0, 2.5, shape=5)
        pm.Bernoulli("y", logit_p=intercept + x @ slopes, observed=y)
    return model


def build_mixture():
    """Return a mixture of two normals with ordered means, on 400 points."""
    x = np.random.default_rng(0).normal(np.repeat([-2, 3], 200), np.repeat([1.5, 2], 200))
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", [4, 4])
        means = pm.Normal("means", 0, 5, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
        pm.NormalMixture("x", weights, means, pm.HalfNormal("sds", 5, shape=2), observed=x)
    return model


def sample_with_pymc(model, seed, **options):
    """Run `pm.sample` on four chains, with no output and no diagnostics."""
    settings = {"chains": 4, "progressbar": False, "quiet": True, "compute_convergence_checks": False}
    return pm.sample(model=model, random_seed=seed, **settings | options)
