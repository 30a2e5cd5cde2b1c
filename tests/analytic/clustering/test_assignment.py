"""Mahalanobis distances to the nearest cluster, and the flag for far rows."""

import dask.array
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.spatial.distance import mahalanobis

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering.assignment import compute_squared_distances, is_far_from_clusters
from bayestwin.analytic.clustering.parameters import Mixture
from helpers import simulate_clusters


@pytest.mark.parametrize("column_count", [1, 3, 14])
def test_distances_equal_scipys_over_the_observed_cells(column_count):
    rng = np.random.default_rng(column_count)
    covariances = stats.wishart(column_count + 2, np.eye(column_count)).rvs(3, random_state=rng)
    covariances = covariances.reshape(3, column_count, column_count)
    mixture = Mixture.of(np.array([0.1, 0.2, 0.7]), rng.normal(size=(3, column_count)), covariances)
    x = rng.normal(0, 10, (40, column_count))
    x[:, 1:][rng.random((40, column_count - 1)) < 0.2] = np.nan

    expected = np.full(len(x), np.inf)
    for index, row in enumerate(x):
        observed = ~np.isnan(row)
        for mean, covariance in zip(mixture.means, covariances, strict=True):
            precision = np.linalg.inv(covariance[np.ix_(observed, observed)])
            expected[index] = min(expected[index], mahalanobis(row[observed], mean[observed], precision) ** 2)
    assert_allclose(compute_squared_distances(x, mixture), expected, atol=1e-9)


def test_the_threshold_follows_the_number_of_observed_cells():
    mixture = Mixture.of(np.ones(1), np.zeros((1, 2)), np.eye(2)[None])
    x = np.array([[6.0, np.nan], [6.2, np.nan], [6.2, 0], [6.5, 0], [np.nan, np.nan], [1e200, 0]])
    assert is_far_from_clusters(x, mixture).tolist() == [False, True, False, True, False, True]


@pytest.mark.parametrize("noise", [False, True])
def test_the_estimator_flags_far_rows_in_memory_and_on_dask(noise):
    x = simulate_clusters(0, 300, 2, 2, separation=40)
    fitted = GaussianMixture(2, noise=noise, random_state=0).fit(x)
    new_rows = np.r_[x, [[20, 20], [-500, 0]]]  # the first lies between the clusters
    expected = np.arange(len(new_rows)) >= len(x)
    assert_array_equal(fitted.is_far_from_clusters(new_rows), expected)
    assert_array_equal(fitted.is_far_from_clusters(dask.array.from_array(new_rows, chunks=100)).compute(), expected)
