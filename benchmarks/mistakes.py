"""Derivation mistakes, injected one at a time into correct posteriors.

Each `build_*_mistakes` returns a PyMC model, and claims about it by the name of their mistake.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import stats

from bayestwin.analytic import GaussianMixture, coin, gaussian, known_noise, unknown_noise
from bayestwin.analytic.clustering.parameters import MixturePrior
from bayestwin.comparisons import Claim, compare_mixture, verify
from bayestwin.comparisons.studies import data, sine_bayes, sine_noise, two_groups
from bayestwin.models import coin as coin_twin
from bayestwin.models import gaussian as gaussian_twin
from bayestwin.models import unknown_noise as unknown_noise_twin


def build_coin_mistakes():
    correct = coin.posterior(140, 200, coin.Beta(4, 4))
    return coin_twin.model(140, 200, a=4, b=4), {
        "no mistake": correct,
        "prior ignored": coin.Beta(141, 61),
        "a − 1 and b − 1 for a and b": coin.Beta(correct.a - 1, correct.b - 1),
        "binomial coefficient left out of the evidence": replace(
            correct, log_evidence=correct.log_evidence - np.log(float(math.comb(200, 140)))
        ),
        "normal approximation": {
            "p": stats.norm(stats.beta(correct.a, correct.b).mean(), stats.beta(correct.a, correct.b).std())
        },
    }


def build_known_noise_mistakes():
    x, y = data.generate_sine(30, 0)
    settings = sine_bayes.Settings()
    _, _, correct, model, _ = sine_bayes.fit_twice(x, y, 4, settings)
    design = data.build_polynomial_design(x, 4)
    prior = settings.build_prior(4)
    noise_sd = np.sqrt(settings.noise_variance)
    return model, {
        "no mistake": correct,
        "mean off by 1e-4 sd": replace(correct, mean=correct.mean + 1e-4 * correct.covariance_factor[:, 0]),
        "sign error in the evidence": replace(correct, log_evidence=-correct.log_evidence),
        "prior term dropped": known_noise.posterior(design, y, None, noise_sd),
        "noise sd taken for the variance": known_noise.posterior(design, y, prior, np.sqrt(noise_sd)),
        "correlations dropped (moments only)": Claim({"w": correct.mean}, np.diag(correct.sd**2)),
        "precision for covariance (moments only)": Claim({"w": correct.mean}, np.linalg.inv(correct.covariance)),
        "all sds 4% small (moments only)": Claim({"w": correct.mean}, 0.96**2 * correct.covariance),
        "drawn one by one, variance as sd": Claim(
            sample=lambda size, rng: {"w": rng.normal(correct.mean, correct.sd**2, (size, 4))}
        ),
    }


def build_unknown_noise_mistakes():
    x, y = data.generate_sine(30, 0)
    prior = sine_noise.Settings().build_prior(4)
    design = data.build_polynomial_design(x, 4)
    correct = unknown_noise.posterior(design, y, prior)
    model = unknown_noise_twin.model(
        design,
        y,
        prior_mean=prior.mean,
        prior_covariance=prior.weights.covariance,
        shape=prior.shape,
        scale=prior.scale,
    )
    return model, {
        "no mistake": correct,
        "Jacobian of σ² left out": replace(correct, shape=correct.shape + 0.5),
        "prior's penalty left out of b": replace(
            correct, scale=prior.scale + np.sum((y - design @ correct.mean) ** 2) / 2
        ),
        "(N − K)/2 for N/2": replace(correct, shape=correct.shape - 2),
        "normal weights for Student-t": Claim({"w": correct.mean}, correct.covariance, family="normal"),
    }


def build_gaussian_mistakes():
    x = data.generate_two_groups(0).x[:200]
    prior = gaussian.NormalInverseWishart(**two_groups.Settings().prior)
    correct = gaussian.posterior(x, prior)
    model = gaussian_twin.model(x, centre=prior.centre, count=prior.count, scale=prior.scale, dof=prior.dof)
    return model, {
        "no mistake": correct,
        "shrinkage term left out of Ψ": replace(correct, scale=prior.scale + len(x) * gaussian.mle(x)[1]),
        "ν₀ + N − 1 for ν₀ + N": replace(correct, dof=correct.dof - 1),
        "κ = N, without κ₀": replace(correct, count=len(x)),
    }


class _InflatedMeanVariancePrior(MixturePrior):
    def update(self, data):
        fitted = super().update(data)
        return replace(fitted, counts=np.where(data.n > 0, fitted.counts / 2, fitted.counts))


class _HalvedCountsPrior(MixturePrior):
    def update(self, data):
        return replace(super().update(data), concentration=self.concentration + data.n / 2)


def compare_wrong_mixture(name):
    """Return the result of `compare_mixture` for a fit or a prior with the mistake `name`."""
    x = data.generate_two_groups(0).x
    fitted = GaussianMixture(2, random_state=0).fit(x)
    prior = MixturePrior.default(x.mean(axis=0), x.var(axis=0), 2, fitted.covariance_type_)
    if name == "2π left out of the likelihood":
        fitted.log_likelihood_ += len(x) * np.log(2 * np.pi) / 2
    prior_classes = {
        "means' conditional twice too variable": _InflatedMeanVariancePrior,
        "counts halved in the weights' conditional": _HalvedCountsPrior,
    }
    prior_class = prior_classes.get(name, MixturePrior)
    return compare_mixture(fitted, x, prior=prior_class(**vars(prior)), max_draws=12_000).result


CONJUGATE = {
    "coin": build_coin_mistakes,
    "known noise": build_known_noise_mistakes,
    "unknown noise": build_unknown_noise_mistakes,
    "Gaussian": build_gaussian_mistakes,
}
MIXTURE = [
    "means' conditional twice too variable",
    "counts halved in the weights' conditional",
    "2π left out of the likelihood",
]
MISTAKES = [(model, name) for model, build in CONJUGATE.items() for name in build()[1] if name != "no mistake"]
MISTAKES += [("mixture", name) for name in MIXTURE]


def run_trial(model, name):
    """Return the result for the mistake `name` in `model`, and whether a simple tolerance would accept that claim.

    The tolerance is 10% or 0.1 sd in each mean, and 10% in each variance.
    """
    if model == "mixture":
        result = compare_wrong_mixture(name)
    else:
        twin, claims = CONJUGATE[model]()
        result = verify(claims[name], twin)
    return result, all(map(_is_within_tolerance, result.parameters))


def _is_within_tolerance(parameter):
    mean_error = abs(parameter.sampled_mean - parameter.claimed_mean)
    variance_error = abs((parameter.sampled_sd / parameter.claimed_sd) ** 2 - 1)
    return mean_error <= 0.1 * max(abs(parameter.claimed_mean), parameter.claimed_sd) and variance_error <= 0.1
