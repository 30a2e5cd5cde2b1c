"""Undoing label switching."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose

from bayestwin.analytic.clustering.gibbs import relabel
from bayestwin.analytic.clustering.parameters import Mixture


def test_relabelling_twenty_components():
    rng = np.random.default_rng(4)
    pivot = Mixture.of(np.full(20, 0.05), rng.normal(0, 10, (20, 3)), np.tile(np.eye(3), (20, 1, 1)))
    shuffled = pivot[rng.permuted(np.tile(np.arange(20), (50, 1)), axis=1)]
    assert_allclose(relabel(shuffled, pivot).means, np.tile(pivot.means, (50, 1, 1)))
    crowded = replace(shuffled, means=shuffled.means / 5)  # several components now have the same best match
    assert_allclose(np.sort(relabel(crowded, pivot).means, axis=1), np.sort(crowded.means, axis=1))
