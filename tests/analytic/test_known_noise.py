"""Regression with known noise, against mpmath."""

import mpmath
import numpy as np
from numpy.testing import assert_allclose

from bayestwin.analytic import known_noise
from bayestwin.analytic.numerics.distributions import Normal
from bayestwin.comparisons.studies.data import build_polynomial_design, generate_sine


def test_known_noise_on_an_ill_conditioned_design_matches_mpmath():
    x, y = generate_sine(10, 0)
    posterior = known_noise.posterior(build_polynomial_design(x, 8), y, Normal.of(0, 0.25, 8), np.sqrt(0.2))
    with mpmath.workdps(60):
        design = mpmath.matrix(build_polynomial_design(x, 8).tolist())
        covariance = (design.T * design / 0.2 + 4 * mpmath.eye(8)) ** -1
        mean = covariance * design.T * mpmath.matrix(y.tolist()) / 0.2
    assert_allclose(posterior.mean, np.array(mean.tolist(), dtype=float).ravel(), rtol=1e-9)
    assert_allclose(posterior.covariance, np.array(covariance.tolist(), dtype=float), rtol=1e-8)
