"""A Gibbs sampler from the conjugate conditionals, with all its chains in step, and the relabelling of its draws.

A mixture is the same under any renumbering of its components, so draws must be relabelled before they are averaged.
"""

import numpy as np
import scipy

from bayestwin.analytic.clustering.expectation import prepare_data, run_e_step
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.numerics.arrays import Array, Indices, log_det


def gibbs(
    x: Array,
    prior: MixturePrior,
    starts: Mixture,
    draws: int,
    rng: np.random.Generator,
    warm_up: int = 200,
    labels: Array | None = None,
) -> Mixture:
    """Sample a mixture's posterior by Gibbs sampling with data augmentation.

    Each sweep draws the labels and any missing cells given the parameters, and then the parameters given those.

    Parameters
    ----------
    x : (N, D) array
        NaN marks a missing cell.
    prior : MixturePrior
        Its covariance type must be conjugate.
    starts : Mixture, (chain,)
    draws : int
        The number of sweeps to record in each chain.
    rng : numpy.random.Generator
    warm_up : int
        The number of sweeps to discard first.
    labels : (N,) array, optional
        Each row's known component, or −1.

    Returns
    -------
    Mixture, (chain, draw)
    """
    data = prepare_data(x, labels=labels)
    state = starts
    traces = [np.empty((len(array), draws, *array.shape[1:])) for array in starts.arrays]
    for sweep in range(-warm_up, draws):
        sums = run_e_step(data, state, rng, prior.covariance_type.correlated)
        state = prior.update(sums.to_moments(state)).with_noise_rows(sums.n_noise).sample(rng)
        if sweep >= 0:
            for trace, array in zip(traces, state.arrays, strict=True):
                trace[:, sweep] = array
    return Mixture(traces[0], traces[1], traces[2], prior.box)


def relabel(draws: Mixture, pivot: Mixture) -> Mixture:
    """Undo label switching: permute each draw's components to match a pivot, in O(K³) per draw rather than K!.

    Parameters
    ----------
    draws : Mixture, (...)
    pivot : Mixture
        A single mixture, such as the EM fit.

    Returns
    -------
    Mixture, (...)
    """
    order = match_components(draws, pivot)
    return draws[*np.indices(order.shape, sparse=True)[:-1], order]


def match_components(draws: Mixture, pivot: Mixture) -> Indices:
    """Return the index of the component of each of `draws` that matches the k-th of `pivot`, (..., K).

    Pairing j with k costs πⱼ times the expected −log density of j's rows under the pivot's k:
    −log π̃ₖ + log|L̃ₖ| + ½ tr(Σ̃ₖ⁻¹(Σⱼ + ddᵀ)), where d is the difference of their means.
    """
    n_components = len(pivot.weights)
    inverses = np.linalg.inv(pivot.cholesky_factors)
    covariances = draws.covariances
    costs = np.empty((*draws.weights.shape, n_components))
    for k, precision in enumerate(inverses.mT @ inverses):
        differences = draws.means - pivot.means[k]
        costs[..., k] = (np.tensordot(covariances, precision, 2) + np.vecdot(differences @ precision, differences)) / 2
    costs = (costs + log_det(pivot.cholesky_factors) - np.log(pivot.weights)) * draws.weights[..., None]
    costs = costs.reshape(-1, n_components, n_components)

    matches = costs.argmin(axis=2)  # optimal, unless two components have the same best match
    for draw in np.flatnonzero((np.sort(matches, axis=1) != np.arange(n_components)).any(axis=1)):
        matches[draw] = scipy.optimize.linear_sum_assignment(costs[draw])[1]
    return np.argsort(matches, axis=1).reshape(draws.weights.shape)
