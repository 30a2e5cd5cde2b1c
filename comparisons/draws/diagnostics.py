"""Convergence diagnostics of chains: ESS, R-hat, divergences, and chains that are constant or copies of one another.

Unmixed chains would raise false alarms, so these come before any test. Copies pass R-hat, and inflate the ESS.
"""

from dataclasses import dataclass

import numpy as np
from arviz_stats.base import array_stats
from pandas.util import hash_array

from bayestwin.comparisons.parameters.layout import TINY, Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Diagnostics, Verdict

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # any large odd number


@dataclass(frozen=True)
class ConvergenceLimits:
    """The limits that chains must satisfy before they are tested."""

    min_draws: int = 40  # per chain, which split R-hat needs
    min_ess: int = 100  # below this, the ESS is itself too uncertain to give a standard error
    max_rhat: float = 1.05  # the older convention
    max_rhat_to_agree: float = 1.01  # Vehtari and others (2021)
    max_divergent_fraction: float = 0.001  # more may mean that part of the posterior was missed
    min_moves_if_stuck: int = 20  # where chains average so many, one with none is stuck, however rare an indicator is
    thinned_size: int = 8000  # draws: ranking is slow, and R-hat and a lower bound on the ESS need no more
    max_unthinned_length: int = 2000  # draws per chain: many short chains are not thinned


@dataclass(frozen=True)
class CopyDetection:
    """The thresholds at which chains count as copies of one another."""

    max_parameters: int = 8  # that are inspected. These three sizes are enough to detect a shared seed
    max_chains: int = 64
    max_draws: int = 2000
    min_correlation: float = 0.8  # of the signs of two chains' increments: independent ones have 0, and copies 1
    min_z_score: float = 6  # of that correlation, so that no pair of chains reaches it by chance
    window_length: int = 64  # moves, a power of 2: not even a 0/1 chain repeats so many by chance
    max_repeated_fraction: float = 0.05  # of the windows: fewer change the ESS by less than its own error


CONVERGENCE = ConvergenceLimits()
_COPIES = CopyDetection()


def create_draws_check(verdict: Verdict, reason: CheckReason, **figures: object) -> CheckResult:
    """Return a check of type `DRAWS`, with the given `verdict`, `reason` and `figures`."""
    return CheckResult(CheckType.DRAWS, verdict, reason, figures)


def diagnose_chains(points: Array, labels: list[str], divergences: int = 0) -> Diagnostics:
    """Compute the convergence diagnostics of chains, with ArviZ's ESS and rank-normalised split R-hat.

    Parameters
    ----------
    points : array (chain, draw, d)
        The draws.
    labels : list of str
        The d parameters' labels, for the failure's figures.
    divergences : int
        The number of divergent transitions, over all chains.

    Returns
    -------
    Diagnostics
        Its `failure` is the first limit that the chains fail, or None.
    """
    chain_count, draw_count, _ = points.shape
    total_count = chain_count * draw_count
    failure = _find_too_few_draws(points) or _find_degenerate_chains(points, labels) or _find_copies(points)
    if failure:
        return Diagnostics(total_count, divergences=divergences, failure=failure)

    stride = max(total_count // CONVERGENCE.thinned_size, 1) if draw_count > CONVERGENCE.max_unthinned_length else 1
    series = np.moveaxis(points, 2, 0)[..., ::stride]
    if chain_count == 1:
        series = series[..., : series.shape[2] // 2 * 2].reshape(len(series), 2, -1)
    scale = np.abs(series).max(axis=(1, 2), keepdims=True) + TINY  # ArviZ treats tiny values as constant
    rhats = _compute_rhats(series)
    ess_values = array_stats.ess(series / scale, method="mean")
    rhat = float(rhats.max())
    ess = float(ess_values.min())
    if not rhat <= CONVERGENCE.max_rhat:
        failure = _create_failure(CheckReason.NOT_MIXED, label=labels[rhats.argmax()], rhat=rhat)
    elif not ess >= CONVERGENCE.min_ess:
        label = labels[ess_values.argmin()]
        failure = _create_failure(CheckReason.LOW_ESS, label=label, ess=ess, min_ess=CONVERGENCE.min_ess)
    elif divergences > CONVERGENCE.max_divergent_fraction * total_count:
        failure = _create_failure(CheckReason.DIVERGENCES, count=divergences, draw_count=total_count)
    return Diagnostics(total_count, ess, rhat, divergences, failure)


def _create_failure(reason: CheckReason, **figures: object) -> CheckResult:
    return create_draws_check(Verdict.INCONCLUSIVE, reason, **figures)


def _find_too_few_draws(points: Array) -> CheckResult | None:
    """Return a failed check if `points` (chain, draw, d) are too few for split R-hat or for a covariance."""
    chain_count, draw_count, size = points.shape
    if draw_count >= CONVERGENCE.min_draws and chain_count * draw_count > 2 * size:
        return None
    reason = CheckReason.MORE_CHAINS_THAN_DRAWS if chain_count > draw_count else CheckReason.TOO_FEW_DRAWS
    return _create_failure(reason, chain_count=chain_count, draw_count=draw_count)


def _find_degenerate_chains(points: Array, labels: list[str]) -> CheckResult | None:
    """Return a failed check if a parameter of `points` (chain, draw, d) is not finite, or constant in a chain."""
    move_counts = np.count_nonzero(points[:, 1:] != points[:, :-1], axis=1)  # (chain, d)
    should_move = move_counts.mean(axis=0) >= CONVERGENCE.min_moves_if_stuck
    masks = {
        CheckReason.NON_FINITE_DRAWS: ~np.isfinite(points).all(axis=(0, 1)),
        CheckReason.CONSTANT_DRAWS: ~move_counts.any(axis=0),
        CheckReason.STUCK_CHAIN: (move_counts == 0).any(axis=0) & should_move,
    }
    for reason, mask in masks.items():
        if mask.any():
            return _create_failure(reason, label=labels[mask.argmax()])
    return None


def _compute_rhats(series: Array) -> Array:
    """Return the R-hat of each of `series` (d, chain, draw), and 1 for a rare indicator that thinning left constant."""
    with np.errstate(invalid="ignore", divide="ignore"):
        rhats = array_stats.rhat(series)
    return np.where(np.isnan(rhats), 1, rhats)


def _find_copies(points: Array) -> CheckResult | None:
    """Return a failed check if the finite `points` (chain, draw, d) repeat themselves."""
    columns = np.unique(np.linspace(0, points.shape[2] - 1, _COPIES.max_parameters).astype(int))
    points = points[..., columns]
    if pair := _find_correlated_chains(points[: _COPIES.max_chains, -_COPIES.max_draws :]):
        return _create_failure(CheckReason.CORRELATED_CHAINS, first=pair[0], second=pair[1], chain_count=len(points))
    fraction = _compute_repeated_fraction(points)
    if fraction > _COPIES.max_repeated_fraction:
        return _create_failure(CheckReason.REPEATED_DRAWS, fraction=fraction)
    return None


def _find_correlated_chains(points: Array) -> tuple[int, int] | None:
    """Return two chains of `points` (chain, draw, d), numbered from 1, whose increments have correlated signs.

    A shared seed causes that even from different initial points.
    """
    signs = np.sign(np.diff(points, axis=1)).transpose(2, 0, 1).copy()  # (d, chain, draw), contiguous for BLAS
    has_moved = np.abs(signs)
    sign_products = signs @ signs.mT  # (d, chain, chain)
    joint_move_counts = has_moved @ has_moved.mT
    move_counts = np.diagonal(joint_move_counts, axis1=1, axis2=2)
    threshold = np.maximum(
        _COPIES.min_correlation * np.sqrt(move_counts[:, :, None] * move_counts[:, None, :]),
        _COPIES.min_z_score * np.sqrt(joint_move_counts),
    )
    pairs = np.argwhere(np.triu((np.abs(sign_products) > threshold).any(axis=0), 1))
    return (int(pairs[0, 0]) + 1, int(pairs[0, 1]) + 1) if len(pairs) else None


def _compute_repeated_fraction(points: Array) -> float:
    """Return the fraction of sliding windows of moves in `points` (chain, draw, d) that duplicate another window.

    Windows start at every offset, since copies may be concatenated or shifted. A move is a draw that differs from the
    draw two steps earlier, with the number of steps until the next move. So a Metropolis chain that rejects, or a 0/1
    chain that alternates, adds nothing that could repeat by chance.
    """
    draw_hashes = np.zeros(points.shape[0] * points.shape[1], dtype=np.uint64)
    for column in np.moveaxis(points, 2, 0)[::3]:  # a few parameters are enough to distinguish draws
        draw_hashes = draw_hashes * _HASH_MULTIPLIER + hash_array(column.ravel())
    move_indices = np.flatnonzero(np.r_[True, True, draw_hashes[2:] != draw_hashes[:-2]])
    durations = np.diff(move_indices, append=len(draw_hashes)).astype(np.uint64)
    window_hashes = hash_array(draw_hashes[move_indices] + durations)
    length = 1
    while length < _COPIES.window_length:  # each pass combines the hashes of two adjacent windows
        window_hashes = hash_array(window_hashes[:-length] * _HASH_MULTIPLIER + window_hashes[length:])
        length *= 2
    window_hashes.sort()
    return np.count_nonzero(window_hashes[1:] == window_hashes[:-1]) / max(len(window_hashes), 1)
