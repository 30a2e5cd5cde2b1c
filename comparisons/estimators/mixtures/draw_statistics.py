"""Statistics of a mixture's draws. Some need relabelled components, and others are invariant to label switching."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.expectation import compute_log_densities, compute_responsibilities
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.arrays import Array, Values, to_floats
from bayestwin.comparisons.parameters.layout import Layout
from bayestwin.comparisons.partitions import compute_rand_index
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Verdict

MAX_MODE_DISTANCE = 3.0  # posterior sds: a mode lies within about two of the mean, even where the posterior is skewed
_CONFIDENT_PROBABILITY = 0.75  # a row's posterior probability, below which its cluster is uncertain
_MIN_RAND_INDEX = 0.95  # a Rand index that leaves room for about one row in a hundred
_BLOCK_CELLS = 2**11  # of means at a time: with a few hundred rows each, that is a few megabytes
_MEMBERSHIP_DRAWS = 500  # enough for a probability to about 0.02


def subsample_draws(draws: Mixture, size: int) -> Mixture:
    """Return about `size` evenly spaced `draws` (chain, draw), as one batch of mixtures (S,)."""
    thinned = draws[:, :: max(draws.weights[..., 0].size // size, 1)]
    return thinned.map(lambda array: array.reshape(-1, *array.shape[2:]))


def map_draws(statistic: Callable[[Mixture], Array], draws: Mixture) -> Array:
    """Return `statistic` of the `draws` (chain, draw), computed in chunks, as (chain, draw, M).

    `statistic` maps a chunk (chain, n) to an array (M, chain, n).
    """
    draw_count = draws.weights.shape[1]
    chunk_size = max(_BLOCK_CELLS // draws.means[:, 0].size, 1)
    chunks = [statistic(draws[:, start : start + chunk_size]) for start in range(0, draw_count, chunk_size)]
    return np.moveaxis(np.concatenate(chunks, axis=2), 0, 2)


def compute_log_predictive(points: Array, draws: Mixture) -> Array:
    """Return the log density of each of the `draws` (chain, draw) at the `points` (M, D), as (chain, draw, M)."""
    return map_draws(lambda chunk: compute_log_densities(points, chunk), draws)


def compute_co_clustering(x: Array, draws: Mixture) -> Array:
    """Return the probability that rows i > j of `x` have the same component, under each of the `draws`.

    The shape is (chain, draw, N(N − 1)/2).
    """
    first, second = np.tril_indices(len(x), -1)

    def compute_pair_probabilities(chunk: Mixture) -> Array:
        probabilities = compute_responsibilities(x, chunk)
        return to_floats(np.vecdot(probabilities[first], probabilities[second]))

    return map_draws(compute_pair_probabilities, draws)


def compute_membership(x: Array, relabelled: Mixture, labels: Array | None = None) -> Array:
    """Return the posterior probability (N, K) of each component for the rows `x`, from the `relabelled` draws.

    `labels` (N,) are the rows' known components, or −1.
    """
    return to_floats(compute_responsibilities(x, subsample_draws(relabelled, _MEMBERSHIP_DRAWS), labels).mean(axis=1))


def check_proximity(fit: Mixture, draws: Values, covariance_type: CovarianceType) -> CheckResult:
    """Check that EM's `fit`, of this `covariance_type`, is near the mean of the relabelled `draws`.

    EM finds a mode, not a mean, so the distance is in posterior sds and not in Monte Carlo errors.
    """
    flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in draws.items()}
    distances = {}
    for name, value in fit.to_values(covariance_type).items():
        layout = Layout.from_examples({name: flat[name][:50]})
        sampled = layout.flatten(flat)
        errors = np.abs(layout.flatten({name: value}) - sampled.mean(axis=0))
        distances[name] = float(np.max(errors / sampled.std(axis=0)))
    verdict = Verdict.from_bool(max(distances.values()) <= MAX_MODE_DISTANCE)
    return CheckResult(
        CheckType.POINT_ESTIMATE, verdict, CheckReason.DISTANCES_TO_MEANS, {"distances": distances}, "EM's parameters"
    )


def compare_partitions(fitted: Array, sampled: Array) -> CheckResult:
    """Check that the membership probabilities `fitted` and `sampled` (N, K) give the same partition.

    The verdict ignores rows whose cluster is uncertain under the posterior.
    """
    fitted_labels = fitted.argmax(axis=1)
    sampled_labels = sampled.argmax(axis=1)
    is_confident = sampled.max(axis=1) >= _CONFIDENT_PROBABILITY
    index = compute_rand_index(fitted_labels[is_confident], sampled_labels[is_confident])
    verdict = Verdict.from_bool(is_confident.any() and index >= _MIN_RAND_INDEX)
    figures = {
        "rand_index": compute_rand_index(fitted_labels, sampled_labels),
        "confident_rand_index": index,
        "confident_count": is_confident.sum(),
    }
    return CheckResult(CheckType.PARTITION, verdict, CheckReason.PARTITIONS_COMPARED, figures, "EM's partition")


def check_label_recovery(
    name: str, true_labels: NDArray[Any], labels: NDArray[Any], min_rand_index: float
) -> CheckResult:
    """Return a check called `name` that `labels` have a Rand index of at least `min_rand_index` with `true_labels`."""
    index = compute_rand_index(true_labels, labels)
    figures = {"rand_index": index, "min_rand_index": min_rand_index}
    return CheckResult(
        CheckType.PARTITION, Verdict.from_bool(index >= min_rand_index), CheckReason.LABELS_COMPARED, figures, name
    )
