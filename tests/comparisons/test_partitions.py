"""Comparing partitions."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from bayestwin.comparisons.partitions import compute_rand_index


@pytest.mark.parametrize("seed", range(5))
def test_the_rand_index_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(seed + 1, size=80)
    other_labels = np.where(rng.random(80) < 0.1 * seed, rng.integers(3, size=80), labels)
    assert compute_rand_index(labels, other_labels) == pytest.approx(adjusted_rand_score(labels, other_labels))
