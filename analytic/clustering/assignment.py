"""Per-row outputs of a fitted mixture: the cluster, its probabilities, and the distance from the clusters.

In every function, `x` (N, D) holds the rows, and `labels` (N,) holds each row's known component or −1.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from bayestwin.analytic.clustering.expectation import compute_log_densities, compute_responsibilities, score_rows
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.arrays import LOG_2PI, Array, Indices, Mask, log_det, to_floats
from bayestwin.analytic.numerics.blocks import Rows

OUTLIER = -1
OUTLIER_NAME = "outlier"  # replaces `OUTLIER` where the clusters' names are text
FAR_TAIL_PROBABILITY = 1e-9
"""A row of a component exceeds the distance that counts as far with this probability: 6.1 sds in one column."""


def assign_clusters(x: Array, mixture: Mixture, labels: Array | None = None) -> Indices:
    """Return each row's most probable component of `mixture`, or `OUTLIER` for the noise component, (N,)."""
    cluster_indices = np.append(np.arange(len(mixture.weights)), OUTLIER)
    return score_rows(Rows(x, labels), mixture, lambda _, block: cluster_indices[block.argmax(axis=1)])


def compute_probabilities(x: Array, mixture: Mixture, labels: Array | None = None) -> Array:
    """Return each row's probability of each Gaussian of `mixture`, given that it is not an outlier, (N, K)."""
    return compute_responsibilities(x, replace(mixture, box=None), labels)


def compute_outlier_scores(x: Array, mixture: Mixture, labels: Array | None = None) -> Array:
    """Return each row's probability of the noise component of `mixture`, (N,)."""
    n_components = len(mixture.weights)
    return to_floats(score_rows(Rows(x, labels), mixture, lambda _, block: block[:, n_components:].sum(axis=1)))


def compute_squared_distances(x: Array, mixture: Mixture) -> Array:
    """Return each row's squared Mahalanobis distance to the nearest component, over its observed cells.

    A Gaussian's log density is d²/2 lower at distance d than at its mean, so the E step's kernel gives d².

    Parameters
    ----------
    x : (N, D) array
        NaN marks a missing cell.
    mixture : Mixture
        A single mixture. Its weights and its noise component are ignored.

    Returns
    -------
    (N,) array
        Zero for an empty row, and infinite where the square overflows.
    """
    component_count, column_count = mixture.means.shape
    gaussians = Mixture(np.ones((component_count, 1)), mixture.means[:, None], mixture.cholesky_factors[:, None])
    log_density_at_rows = compute_log_densities(x, gaussians).T  # (K, N)
    log_density_at_means = -log_det(mixture.cholesky_factors) - column_count * LOG_2PI / 2  # (K,)
    differences = log_density_at_means[:, None] - log_density_at_rows

    incomplete = np.flatnonzero(_count_observed_cells(x) < column_count)
    is_missing = np.isnan(x[incomplete])
    for k, mean in enumerate(mixture.means):
        marginal_at_mean = compute_log_densities(np.where(is_missing, np.nan, mean), gaussians[k])
        differences[k, incomplete] = marginal_at_mean - log_density_at_rows[k, incomplete]
    return to_floats(2 * np.maximum(np.fmin.reduce(differences, axis=0, initial=np.inf), 0))


def is_far_from_clusters(x: Array, mixture: Mixture, tail_probability: float = FAR_TAIL_PROBABILITY) -> Mask:
    """Return whether each row's squared distance to every component exceeds a χ² quantile.

    Parameters
    ----------
    x : (N, D) array
        NaN marks a missing cell. The χ² distribution has one degree of freedom for each observed cell.
    mixture : Mixture
        A single mixture.
    tail_probability : float
        The probability of exceeding the quantile.

    Returns
    -------
    (N,) boolean array
        False for an empty row.
    """
    quantiles = np.append(np.inf, special.chdtri(np.arange(1, x.shape[1] + 1), tail_probability))
    thresholds: Array = quantiles[_count_observed_cells(x)]
    return compute_squared_distances(x, mixture) > thresholds


def _count_observed_cells(x: Array) -> Indices:
    """Return the number of cells that are not NaN in each row of `x` (N, D), as an (N,) array."""
    missing_rows = np.flatnonzero(np.isnan(x)) // x.shape[1]
    return np.asarray(x.shape[1] - np.bincount(missing_rows, minlength=len(x)))
