"""Regression with unknown noise."""

import numpy as np
from numpy.testing import assert_allclose

from bayestwin.analytic import unknown_noise
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma

rng = np.random.default_rng(0)
DESIGN = rng.normal(size=(12, 3))
Y = rng.normal(size=12)
WEIGHTS = Normal.of([0.5, -1, 2], [[2, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]], 3)
JOINT = NormalInverseGamma(WEIGHTS, 2.5, 1.5)


def test_sequential_updates_equal_one_update():
    first = unknown_noise.posterior(DESIGN[:5], Y[:5], JOINT)
    second = unknown_noise.posterior(DESIGN[5:], Y[5:], first)
    expected = unknown_noise.posterior(DESIGN, Y, JOINT)
    assert_allclose(second.covariance, expected.covariance)
    assert_allclose(first.log_evidence + second.log_evidence, expected.log_evidence)
