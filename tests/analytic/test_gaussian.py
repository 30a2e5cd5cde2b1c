"""One Gaussian, against SciPy."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from bayestwin.analytic import gaussian

rng = np.random.default_rng(0)
ROWS = rng.normal(size=(15, 2))
WISHART = gaussian.NormalInverseWishart(np.array([1.0, -1]), 0.7, np.array([[2, 0.3], [0.3, 1]]), 4.5)


def test_the_log_density_matches_scipy_in_any_units():
    units = np.array([1e-6, 1e6])  # their product is 1, so the density is unchanged
    expected = stats.multivariate_normal(WISHART.centre, WISHART.scale).logpdf(ROWS)
    assert_allclose(gaussian.log_density(ROWS, WISHART.centre, WISHART.scale), expected)
    assert_allclose(
        gaussian.log_density(ROWS * units, WISHART.centre * units, WISHART.scale * np.outer(units, units)), expected
    )


def test_gaussian_density_and_evidence_match_scipy():
    def log_density(niw, mean, covariance):
        mean_log_density = stats.multivariate_normal(niw.centre, covariance / niw.count).logpdf(mean)
        return mean_log_density + stats.invwishart(niw.dof, niw.scale).logpdf(covariance)

    posterior = gaussian.posterior(ROWS, WISHART)
    values = posterior.sample(1, np.random.default_rng(1))
    point = values["mean"][0], values["covariance"][0]
    assert_allclose(posterior.log_density(values), log_density(posterior, *point))
    log_joint = log_density(WISHART, *point) + stats.multivariate_normal(*point).logpdf(ROWS).sum()
    assert_allclose(posterior.log_evidence, log_joint - log_density(posterior, *point))
    assert_allclose(gaussian.mle(ROWS)[1], np.cov(ROWS.T, bias=True))
