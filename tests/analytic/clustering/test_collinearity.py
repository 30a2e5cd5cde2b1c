"""Tables in which some columns are collinear."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayestwin.analytic import GaussianMixture
from helpers import simulate_clusters

PARTS = 20 + simulate_clusters(0, 150, 3)
PERCENTAGES = 100 * np.exp(simulate_clusters(1, 150, 3) / 8 * [1, 0.5, -1])
PERCENTAGES /= PERCENTAGES.sum(axis=1, keepdims=True) / 100


@pytest.mark.parametrize(
    ("x", "independent"),
    [
        (np.c_[PARTS, PARTS.sum(axis=1)], [0, 1, 2]),
        (np.c_[PARTS[:, 0], 32 + 1.8 * PARTS[:, 0], PARTS[:, 1:], PARTS[:, 1] - PARTS[:, 2]], [0, 2, 3]),
        (np.c_[PARTS, PARTS.sum(axis=1)].round(2), [0, 1, 2]),
        (PERCENTAGES, [0, 1]),
        (PERCENTAGES.round(1), [0, 1]),
        (PERCENTAGES.astype(np.float32), [0, 1]),
    ],
)
def test_independent_columns_are_clustered_and_all_columns_are_described(x, independent):
    with pytest.warns(UserWarning, match="collinear with the other columns"):
        fitted = GaussianMixture(3, random_state=0).fit(x)
    reduced_fit = GaussianMixture(3, random_state=0).fit(x[:, independent])
    probabilities = fitted.predict_proba(x)
    assert_allclose(probabilities, reduced_fit.predict_proba(x[:, independent]), atol=1e-3)
    assert_allclose(fitted.means_, probabilities.T @ x / probabilities.sum(axis=0)[:, None], atol=0.02)
    assert_allclose(fitted.covariances_[0], np.cov(x.T, aweights=probabilities[:, 0], ddof=0), rtol=0.03, atol=0.02)
    assert fitted.intervals(x).sds.shape == (3, x.shape[1], 2) and fitted.sample(2)[0].shape == (2, x.shape[1])


def test_a_close_correlation_is_not_collinearity():
    x = np.c_[PARTS, PARTS.sum(axis=1) + np.random.default_rng(0).normal(0, 0.05, 150)].round(2)
    assert len(GaussianMixture(3, n_init=1, random_state=0).fit(x).collinear_columns_.independent_indices) == 4


def test_a_total_with_a_few_entry_errors_is_still_collinear():
    errors = np.where(np.arange(150) % 13, 0, np.random.default_rng(0).normal(0, 2, 150))
    with pytest.warns(UserWarning, match="collinear with the other columns: x3"):
        GaussianMixture(3, n_init=1, random_state=0).fit(np.c_[PARTS, PARTS.sum(axis=1) + errors])


def test_wide_gaps_in_a_small_table_are_not_taken_for_rounding():
    steps = np.arange(16.0)[:, None] + np.random.default_rng(0).normal(0, 0.1, (16, 2))
    assert len(GaussianMixture(1).fit(steps.round(3)).collinear_columns_.independent_indices) == 2
