"""The compiled E step, against a reference that is computed row by row with SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from bayestwin.analytic.clustering.expectation import (
    compute_log_densities,
    compute_responsibilities,
    prepare_data,
    run_e_step,
)
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.blocks import Partitions, Rows


def draw_mixture(rng, column_count, gap=1.0, box=None):
    factors = np.eye(column_count) + rng.normal(size=(3, column_count, column_count)) / np.sqrt(4 * column_count)
    weights = np.array([0.2, 0.3, 0.5]) * (1 if box is None else 0.9)
    return Mixture.of(weights, gap * rng.normal(size=(3, column_count)), factors @ factors.mT, box)


def compute_reference(x, mixture, labels):
    """Return the log joint density (N, K or K + 1), and each component's expected d and ddᵀ."""
    joint = np.log(mixture.all_weights) + np.zeros((len(x), 1))
    first = []
    second = []
    for row, logs, label in zip(x, joint, labels, strict=True):
        is_observed = ~np.isnan(row)
        for k, (mean, covariance) in enumerate(zip(mixture.means, mixture.covariances, strict=True)):
            marginal_covariance = covariance[np.ix_(is_observed, is_observed)]
            logs[k] += stats.multivariate_normal.logpdf(row[is_observed], mean[is_observed], marginal_covariance)
            gain = covariance[:, is_observed] @ np.linalg.inv(marginal_covariance)
            first.append(gain @ (row - mean)[is_observed])
            second.append(np.outer(first[-1], first[-1]) + covariance - gain @ covariance[is_observed])
        if mixture.box is not None:
            logs[-1] -= np.log(mixture.box[is_observed]).sum()
        logs[(label >= 0) & (np.arange(len(logs)) != label)] = -np.inf
    return joint, np.reshape(first, (len(x), 3, -1)), np.reshape(second, (len(x), 3, x.shape[1], -1))


@pytest.mark.parametrize(("column_count", "gap"), [(1, 1), (2, 1), (3, 1), (6, 1), (13, 5)])
@pytest.mark.parametrize("irregular", [False, True])
def test_sums_and_row_outputs_match_the_reference(column_count, gap, irregular):
    """Odd and even widths fill the tiles differently, and far clusters in 13 columns drop each other's rows."""
    rng = np.random.default_rng(column_count)
    mixture = draw_mixture(rng, column_count, gap, rng.uniform(3, 9, column_count) if irregular else None)
    (x, true_labels) = mixture.sample(250, rng)
    weights = rng.uniform(0.1, 3, 250)
    labels = np.where(irregular & (rng.random(250) < 0.2), (true_labels + 1) % 3, -1.0)
    x[:, 1:][rng.random((250, column_count - 1)) < 0.3 * irregular] = np.nan
    joint, first, second = compute_reference(x, mixture, labels)
    probabilities = special.softmax(joint, axis=1)

    assert_allclose(
        compute_log_densities(np.asfortranarray(x), mixture, labels), special.logsumexp(joint, axis=1), rtol=1e-11
    )
    assert_allclose(compute_responsibilities(x, mixture, labels), probabilities, rtol=1e-9, atol=1e-120)
    for data in (prepare_data(x, weights, labels), Partitions([Rows(x, labels, weights)])):
        sums = run_e_step(data, mixture)
        counts = weights[:, None] * probabilities
        assert_allclose(sums.log_likelihood, weights @ special.logsumexp(joint, axis=1), rtol=1e-12)
        assert_allclose(sums.log_certainty, weights @ np.log(probabilities.max(axis=1)), atol=1e-9)
        assert_allclose(sums.n, counts.sum(axis=0), rtol=1e-10)
        assert_allclose(sums.first, np.einsum("nk,nki->ki", counts[:, :3], first), atol=1e-8)
        assert_allclose(sums.second, np.einsum("nk,nkij->kij", counts[:, :3], second), atol=1e-7)


def test_the_exponential_and_the_logarithm_are_accurate_to_rounding():
    """With unit Gaussians at ±½, the log odds of the second are x."""
    x = np.r_[np.linspace(-290, 290, 2001), np.linspace(-2, 2, 2001)]
    mixture = Mixture.of(np.full(2, 0.5), np.array([[-0.5], [0.5]]), np.ones((2, 1, 1)))
    errors = np.abs(compute_responsibilities(x[:, None], mixture)[:, 1] / special.expit(x) - 1)
    assert np.all(errors < 1e-15 * (2 + x**2))
    expected = np.logaddexp(stats.norm.logpdf(x, -0.5), stats.norm.logpdf(x, 0.5)) - np.log(2)
    assert_allclose(compute_log_densities(x[:, None], mixture), expected, rtol=2e-15)


def test_drawn_labels_and_cells_average_to_the_expected_sums():
    rng = np.random.default_rng(0)
    mixture = draw_mixture(rng, 4, box=np.full(4, 4.0))
    x = mixture.sample(30, rng)[0]
    x[:, 1:][rng.random((30, 3)) < 0.5] = np.nan
    exact = run_e_step(prepare_data(x), mixture)
    drawn = run_e_step(prepare_data(x), mixture[None][np.zeros(20_000, dtype=int)], rng)
    for name in ("n", "first", "second"):
        draws = getattr(drawn, name)
        assert np.all(np.abs(draws.mean(axis=0) - getattr(exact, name)) < 4.5 * stats.sem(draws))
