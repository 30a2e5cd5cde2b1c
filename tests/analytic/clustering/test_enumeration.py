"""The exact sum over labellings."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from bayestwin.analytic import gaussian
from bayestwin.analytic.clustering.enumeration import ExactPosterior, compute_log_joint
from helpers import make_default_prior, simulate_clusters

SMALL_TABLE = simulate_clusters(0, row_count=7, component_count=2, separation=2)


@pytest.mark.parametrize("seed", range(4))
def test_each_term_is_the_textbook_one(seed):
    rng = np.random.default_rng(seed)
    n_components = 2 + seed % 2
    x = simulate_clusters(seed, row_count=5, column_count=1 + seed)
    prior = make_default_prior(x, n_components, "full")
    exact = ExactPosterior.from_data(x, n_components, prior)
    for index in [0, *rng.choice(len(exact.probabilities), 5)]:  # the first labelling leaves components empty
        labels = exact.membership[index].argmax(axis=0)
        expected = np.log(exact.probabilities[index]) + exact.log_evidence
        concentration = np.full(n_components, prior.concentration)
        assert compute_log_joint(x, labels, concentration, prior.component_prior) == pytest.approx(expected, rel=1e-11)
        assert compute_log_joint(x, labels, 2 * concentration, prior.component_prior) != pytest.approx(expected)


def test_the_exact_sum_matches_a_loop_over_labellings():
    prior = make_default_prior(SMALL_TABLE, 2, "full")
    component_prior = gaussian.NormalInverseWishart(prior.centre, prior.count, prior.scale, prior.dof)
    labellings = np.array(list(itertools.product([False, True], repeat=7)))
    log_joint = [
        special.betaln(4 + z.sum(), 4 + (~z).sum())
        - special.betaln(4, 4)
        + sum(gaussian.posterior(SMALL_TABLE[m], component_prior).log_evidence for m in (z, ~z))
        for z in labellings
    ]
    exact = ExactPosterior.from_data(SMALL_TABLE, 2, prior)
    assert_allclose(exact.log_evidence, special.logsumexp(log_joint))
    assert_allclose(exact.co_clustering[0, 1], special.softmax(log_joint) @ (labellings[:, 0] == labellings[:, 1]))
    assert_allclose(
        np.log(exact.predictive(np.ones((1, 2)))),
        ExactPosterior.from_data(np.r_[SMALL_TABLE, [[1, 1]]], 2, prior).log_evidence - exact.log_evidence,
    )
    with pytest.raises(ValueError, match="too many"):
        ExactPosterior.from_data(simulate_clusters(0, row_count=40), 2, prior)
