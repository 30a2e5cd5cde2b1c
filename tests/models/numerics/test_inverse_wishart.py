"""The inverse Wishart for PyMC, against SciPy's."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bayestwin.comparisons import Claim, check
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.simulator import Simulator
from bayestwin.models.numerics.inverse_wishart import InverseWishart

SCALE = np.array([[2, 0.6, 0], [0.6, 1, -0.3], [0, -0.3, 4]])


def build_model(dof, size=()):
    with pm.Model() as model:
        InverseWishart("covariance", SCALE, dof, size)
    return model


@pytest.mark.parametrize("dof", [2.25, 7.5])
def test_the_density_is_scipys_for_fractional_degrees_of_freedom(dof):
    matrices = stats.wishart(4, np.eye(3)).rvs((5, 2), np.random.default_rng(0))
    expected = [sum(stats.invwishart(dof, SCALE).logpdf(matrix) for matrix in pair) for pair in matrices]
    assert_allclose(JointLogDensity(build_model(dof, (2,)))(matrices.reshape(5, -1)), expected)


def test_the_draws_are_scipys():
    draws = Simulator(build_model(9.5, (300,))).sample_prior(40, np.random.default_rng(0)).parameters["covariance"]
    for dof, verdict in ((9.5, "agree"), (9, "disagree")):
        claim = Claim.of(stats.invwishart(dof, SCALE), names="covariance")
        assert check(claim, {"covariance": draws.reshape(4, -1, 3, 3)}).verdict == verdict
