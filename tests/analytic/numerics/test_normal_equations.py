"""The textbook regressions refuse bad arrays and nearly singular systems, and estimate their rounding error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayestwin.analytic import known_noise, unknown_noise
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma
from bayestwin.analytic.numerics.normal_equations import estimate_rounding_error
from bayestwin.analytic.numerics.qr import QRFactor
from bayestwin.analytic.regression.posterior import solve_known_noise
from bayestwin.comparisons.studies.data import build_polynomial_design, generate_sine

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(6.0)
PRIOR = Normal.of(0, 1e20, 2)
SOLVERS = [
    known_noise.mle,
    lambda design, y: known_noise.posterior(design, y, None, 1.0),
    lambda design, y: known_noise.posterior(design, y, PRIOR, 1.0),
    lambda design, y: unknown_noise.posterior(design, y, NormalInverseGamma(PRIOR, 1, 1)),
    lambda design, y: unknown_noise.improper_posterior(design, y, 1),
]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("design", "y", "message"),
    [
        (X, X, r"shape \(N, K\)"),
        (build_polynomial_design(X, 2), X[:, None], r"got \(6, 2\) and \(6, 1\)"),
        (build_polynomial_design(X, 2), X[1:], r"got \(6, 2\) and \(5,\)"),
        (build_polynomial_design(X, 2), X + np.nan, "NaN"),
        (np.column_stack([X, 3 * X]), X, "singular"),
        (build_polynomial_design(X + 1e9, 2), X, "singular"),
    ],
)
def test_bad_data_are_refused(solver, design, y, message):
    solver(build_polynomial_design(X, 2), X**2)
    with pytest.raises(ValueError, match=message):
        solver(design, y)


def test_a_prior_of_another_size_is_not_broadcast():
    with pytest.raises(ValueError, match="2 columns"):
        known_noise.posterior(build_polynomial_design(X, 2), X, Normal.of(0, 1, 1), 1.0)


@pytest.mark.parametrize("prior", [None, PRIOR])
def test_noise_sd_must_be_positive(prior):
    with pytest.raises(ValueError, match="noise_sd"):
        known_noise.posterior(build_polynomial_design(X, 2), X, prior, -1.0)


def test_integer_lists_do_not_overflow():
    weights, _ = known_noise.mle([[1, 10**10], [1, 2 * 10**10], [1, 3 * 10**10]], [3, 5, 7])
    assert_allclose(weights, [1, 2e-10])


@pytest.mark.parametrize("row_count", [10, 60])
@pytest.mark.parametrize(("terms", "noise_sd"), [(8, 0.45), (12, 0.45), (8, 1e-4)])
def test_the_estimate_has_the_magnitude_of_the_rounding_error(row_count, terms, noise_sd):
    x, y = generate_sine(row_count, 0)
    prior = Normal.of(0, 0.25, terms)
    textbook = known_noise.posterior(build_polynomial_design(x, terms), y, prior, noise_sd)
    reference = solve_known_noise(QRFactor.from_arrays(build_polynomial_design(x, terms), y), prior, noise_sd)
    mean_error = np.linalg.norm(reference.normal_scores({"w": textbook.mean[None]}))
    factor_error = np.abs(
        np.linalg.svdvals(np.linalg.solve(reference.covariance_factor, textbook.covariance_factor)) - 1
    ).max()
    estimate = estimate_rounding_error(textbook.mean, textbook.precision)
    assert estimate / 1000 < mean_error + factor_error < 3 * estimate
