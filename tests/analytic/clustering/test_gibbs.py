"""The Gibbs sampler, against the exact sum."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

from bayestwin.analytic import GaussianMixture, MixturePrior
from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.enumeration import ExactPosterior
from bayestwin.analytic.clustering.gibbs import gibbs
from bayestwin.comparisons import Claim, check
from bayestwin.comparisons.estimators.mixtures.draw_statistics import compute_log_predictive
from bayestwin.comparisons.studies import tiny_mixture
from helpers import list_failed_checks, make_default_prior, simulate_clusters

SMALL_TABLE = simulate_clusters(0, row_count=7, component_count=2, separation=2)


@pytest.mark.parametrize(
    "covariance_type",
    [covariance_type for covariance_type in CovarianceType.list_distinct(2) if covariance_type.conjugate],
)
def test_gibbs_matches_the_exact_sum(covariance_type):
    prior = make_default_prior(SMALL_TABLE, 2, covariance_type)
    rng = np.random.default_rng(0)
    exact = ExactPosterior.from_data(SMALL_TABLE, 2, prior)
    draws = gibbs(SMALL_TABLE, prior, exact.sample(16, rng), 1200, rng)
    points = SMALL_TABLE[:4]
    claim = Claim(sample=lambda size, rng: compute_log_predictive(points, exact.sample(size, rng)[None])[0])
    assert check(claim, compute_log_predictive(points, draws)).verdict == "agree"


def test_gibbs_on_many_blocks_does_not_depend_on_the_threads():
    x = simulate_clusters(0, 60_000, separation=8)
    fitted = GaussianMixture(3, prior="auto", n_init=3, random_state=0).fit(x)
    runs = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            runs.append(gibbs(x, fitted.prior_, fitted.mixture_[None], 5, np.random.default_rng(0), warm_up=0).means)
    assert_allclose(*runs, atol=1e-9)
    assert_allclose(runs[0][0, -1], fitted.means_, atol=0.05)


def test_the_exact_sum_rejects_a_planted_error_in_one_conditional():
    class WrongConcentrationPrior(MixturePrior):
        def update(self, data):
            return replace(super().update(data), concentration=1 + data.n)

    x = SMALL_TABLE[:, :1]
    rng = np.random.default_rng(0)
    exact = ExactPosterior.from_data(x, 2, tiny_mixture.Settings().prior)
    draws = gibbs(x, WrongConcentrationPrior(**vars(tiny_mixture.Settings().prior)), exact.sample(16, rng), 1000, rng)
    assert list_failed_checks(tiny_mixture.compare_with_exact(exact, x, draws, rng))[:2] == ["draws", "co-clustering"]
