"""The estimator's QR forms equal the textbook formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayestwin.analytic import BasisRegression, GaussianPrior, NormalInverseGammaPrior, known_noise, unknown_noise
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma
from bayestwin.analytic.numerics.qr import QRFactor
from bayestwin.analytic.regression.posterior import solve_improper, solve_known_noise, solve_unknown_noise

SEEDS = range(20)


def make_problem(seed, extra_rows=0):
    """Return a design whose columns differ in scale, a response, and a correlated prior. N may be less than K."""
    rng = np.random.default_rng(seed)
    term_count = rng.integers(1, 7)
    row_count = rng.choice([1, 4, 40]) + extra_rows
    scales = 10.0 ** rng.integers(-3, 4, term_count)
    design = rng.normal(size=(row_count, term_count)) * scales
    y = design @ (rng.normal(size=term_count) / scales) + rng.normal(size=row_count)
    root = rng.normal(size=(term_count, term_count + 2)) / scales[:, None]
    return design, y, Normal.of(rng.normal(size=term_count) / scales, root @ root.T, term_count)


def assert_same_distribution(actual, expected):
    values = expected.sample(50, np.random.default_rng(0))
    assert_allclose(actual.log_density(values), expected.log_density(values), rtol=1e-9, atol=1e-9)
    if expected.log_evidence is None:
        assert actual.log_evidence is None
    else:
        assert_allclose(actual.log_evidence, expected.log_evidence, rtol=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_known_noise_by_qr_equals_the_textbook(seed):
    design, y, prior = make_problem(seed)
    data = QRFactor.from_arrays(design[::2], y[::2]) + QRFactor.from_arrays(design[1::2], y[1::2])
    expected = known_noise.posterior(design, y, prior, 0.7)
    assert_same_distribution(solve_known_noise(data, prior, 0.7), expected)
    with pytest.raises(AssertionError):
        assert_same_distribution(solve_known_noise(data, prior, 0.7001), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_unknown_noise_by_qr_equals_the_textbook(seed):
    design, y, weights = make_problem(seed)
    prior = NormalInverseGamma(weights, 2.5, 1.5)
    expected = unknown_noise.posterior(design, y, prior)
    assert_same_distribution(solve_unknown_noise(QRFactor.from_arrays(design, y), prior), expected)
    with pytest.raises(AssertionError):
        assert_same_distribution(solve_unknown_noise(QRFactor.from_arrays(design, 1.0001 * y), prior), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_improper_priors_by_qr_equal_the_textbook(seed):
    design, y, _ = make_problem(seed, extra_rows=8)
    noise_power = seed % 2
    expected = unknown_noise.improper_posterior(design, y, noise_power)
    assert_same_distribution(solve_improper(QRFactor.from_arrays(design, y), noise_power), expected)
    with pytest.raises(AssertionError):
        assert_same_distribution(solve_improper(QRFactor.from_arrays(design, y), 1 - noise_power), expected)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("prior_name", ["known noise", "unknown noise", "flat", "reference"])
def test_a_weighted_fit_equals_the_textbook_on_repeated_rows(prior_name, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 3, 30)
    y = 5 + np.sin(x) + rng.normal(0, 0.3, 30)
    counts = rng.integers(0, 4, 30)
    terms = 2 + seed % 3
    design = np.vander(np.repeat(x, counts), terms, increasing=True)
    repeated_y = np.repeat(y, counts)
    new_x = np.linspace(0, 2, 5)
    new_design = np.vander(new_x, terms, increasing=True)

    if prior_name == "known noise":
        prior = GaussianPrior(mean=0.5, covariance=4, noise_sd=0.3)
        expected = known_noise.posterior(design, repeated_y, Normal.of(0.5, 4, terms), 0.3)
        predictive = known_noise.predictive(new_design, expected, 0.3)
    elif prior_name == "unknown noise":
        prior = NormalInverseGammaPrior(mean=0.5, covariance=4, shape=2, scale=0.3)
        expected = unknown_noise.posterior(design, repeated_y, NormalInverseGamma(Normal.of(0.5, 4, terms), 2, 0.3))
        predictive = unknown_noise.predictive(new_design, expected)
    else:
        prior = prior_name
        expected = unknown_noise.improper_posterior(design, repeated_y, int(prior_name == "reference"))
        predictive = unknown_noise.predictive(new_design, expected)

    fitted = BasisRegression("polynomial", terms=terms, prior=prior).fit(x[:, None], y, counts)
    assert_same_distribution(fitted.posterior_, expected)
    assert_allclose(fitted.mle_.coefficients, known_noise.mle(design, repeated_y)[0], rtol=1e-9)
    assert_allclose(fitted.predict_interval(new_x[:, None], 0.9).T, predictive.interval(0.9), rtol=1e-9)
