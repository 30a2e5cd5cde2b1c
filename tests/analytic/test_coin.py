"""The coin, against quadrature and refits."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import integrate, stats

from bayestwin.analytic import coin


def test_coin_matches_its_closed_form_and_quadrature():
    posterior = coin.posterior(7, 10, coin.Beta(2, 3))
    assert (coin.mle(7, 10), posterior.a, posterior.b, posterior.mode) == (0.7, 9, 6, 8 / 13)
    evidence = integrate.quad(lambda p: stats.binom.pmf(7, 10, p) * stats.beta.pdf(p, 2, 3), 0, 1)[0]
    assert_allclose(posterior.log_evidence, np.log(evidence))
    assert_allclose(stats.beta.cdf(posterior.interval(0.8), 9, 6), [0.1, 0.9])
    assert coin.Beta(0.5, 3).mode == 0


def test_coin_leave_one_out_matches_refits():
    outcomes = np.array([1.0, 0, 1, 1])
    prior = coin.Beta(2, 3)
    refits = [coin.predictive(1, coin.posterior(int(3 - toss), 3, prior)).logpmf(toss) for toss in outcomes]
    assert_allclose(coin.leave_one_out(outcomes, coin.posterior(3, 4, prior)), refits, atol=1e-12)
