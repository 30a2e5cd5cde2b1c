"""Diagnosis of draws that disagree with a claim: the error's size and direction, and a mistake that explains it."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from bayestwin.comparisons.estimates import Statistic, StatisticFamily
from bayestwin.comparisons.parameters.covariance import Whitener
from bayestwin.comparisons.parameters.layout import TINY, Array

_KS_CRITICAL_VALUE = 1.63  # of the Kolmogorov–Smirnov statistic times √n, at the 1% level
_MAX_NULL_CORRELATION = 0.05  # the largest correlation that a sample of independent draws shows by chance
_MAX_SWAP_CANDIDATES = 6  # parameters, with the largest errors, whose pairs are tried


class ErrorLocation(NamedTuple):
    """The size and the direction of the largest error in the mean, or in the sds."""

    size: float  # the distance between the means in claimed sds, or the ratio of the sds
    loadings: dict[str, float]  # a unit vector on the standardised parameters, the largest entries first

    @property
    def leading_loadings(self) -> dict[str, float]:
        """Up to four loadings, each over a third of the largest."""
        first, *others = itertools.islice(self.loadings.items(), 4)
        return dict([first, *(item for item in others if abs(item[1]) > abs(first[1]) / 3)])


def locate_error(claimed: Whitener, sampled: Whitener, labels: list[str], in_mean: bool) -> ErrorLocation:
    """Return where the `sampled` moments differ most from the `claimed`: in the mean if `in_mean`, else in an sd.

    `labels` name the parameters.
    """
    if in_mean:
        direction = (sampled.mean - claimed.mean) / claimed.sd
        size = np.linalg.norm(claimed(sampled.mean[None]))
    else:
        whitened_factor = np.linalg.solve(claimed.cholesky_factor, sampled.cholesky_factor)
        singular_vectors, sd_ratios, _ = np.linalg.svd(whitened_factor)
        worst_index = np.abs(np.log(np.maximum(sd_ratios, TINY))).argmax()
        direction = claimed.cholesky_factor @ singular_vectors[:, worst_index] / claimed.sd
        direction *= np.sign(direction[np.abs(direction).argmax()])
        size = sd_ratios[worst_index]
    direction /= max(float(np.linalg.norm(direction)), TINY)
    return ErrorLocation(float(size), {labels[i]: float(direction[i]) for i in np.argsort(-np.abs(direction))})


def suggest_mistakes(
    claimed: Whitener, sampled: Whitener, points: Array, labels: list[str], statistics: list[Statistic]
) -> list[str]:
    """Undo each common mistake in a claim, and report those after which it fits the draws.

    Parameters
    ----------
    claimed, sampled : Whitener
        The moments of the claim and of the draws.
    points : array (S, d)
        The draws.
    labels : list of str
        The d parameters' labels.
    statistics : list of Statistic
        The test's statistics, whose bands define what fits.

    Returns
    -------
    list of str
        At most two hints, and none if no mistake explains the error.
    """
    mean_band = _get_max_null_band(statistics, "means")
    variance_band = _get_max_null_band(statistics, "variances")

    def is_within_bands(candidate: Whitener, observed: Whitener = sampled) -> bool:
        if candidate.is_singular or np.abs(candidate(observed.mean[None])).max() > mean_band:
            return False
        whitened_factor = np.linalg.solve(candidate.cholesky_factor, observed.cholesky_factor)
        return bool(np.abs(whitened_factor @ whitened_factor.T - np.eye(len(labels))).max() <= variance_band)

    if is_within_bands(claimed):
        return _suggest_student_t(claimed(points), statistics)
    corrections = _iter_corrections(claimed, sampled, labels)
    if hints := [hint for hint, corrected in corrections if is_within_bands(corrected)]:
        return hints[:2]
    if hints := _suggest_dropped_correlations(claimed, sampled, mean_band, variance_band):
        return hints

    log_sd_ratios = np.log(np.diag(claimed.cholesky_factor) / np.maximum(np.diag(sampled.cholesky_factor), TINY))
    variance_ratio = float(np.exp(2 * log_sd_ratios.mean()))
    if abs(np.log(variance_ratio)) > variance_band / 2:
        rescaled = Whitener(claimed.mean, claimed.cholesky_factor / np.sqrt(variance_ratio))
        if is_within_bands(rescaled):
            return [f"The claimed covariance is off by a constant factor: it is {variance_ratio:.3g} times the draws'."]

    for label, column in zip(labels, points.T, strict=True):
        if not column.min() > 0:
            continue
        for power in (1, -1):
            if is_within_bands(claimed, _compute_weighted_moments(points, column**-power)):
                cause = "as a Jacobian or another prior would give"
                return [f"The claim fits once it has a factor {label}^{power}, {cause}."]
    return []


def _get_max_null_band(statistics: list[Statistic], family: StatisticFamily) -> float:
    """Return the widest band among the `statistics` of `family`, from their standard errors if the claim is right."""
    members = [statistic for statistic in statistics if statistic.family == family]
    return max(statistic.critical_value * statistic.null_standard_error for statistic in members)


def _compute_weighted_moments(points: Array, weights: Array) -> Whitener:
    """Return the moments of `points` (S, d) under the unnormalised importance `weights` (S,)."""
    weights = weights / np.sum(weights)
    mean = weights @ points
    return Whitener.from_factor(mean, (points - mean).T * np.sqrt(weights))


def _list_sd_corrections(sd: Array) -> list[tuple[str, Array]]:
    """Return each common mistake in the claimed `sd` (d,), with the sds that the claim would have without it."""
    return [("A variance was used as an sd", np.sqrt(sd)), ("An sd was used as a variance", sd**2)]


def _compute_max_correlation(moments: Whitener) -> float:
    """Return the largest absolute correlation between two entries."""
    correlation_factor = moments.cholesky_factor / moments.sd[:, None]
    return float(np.abs(np.tril(correlation_factor @ correlation_factor.T, -1)).max())


def _suggest_dropped_correlations(
    claimed: Whitener, sampled: Whitener, mean_band: float, variance_band: float
) -> list[str]:
    """Return a hint if the draws are correlated, the claim is not, and its marginal moments fit or can be corrected."""
    if _compute_max_correlation(claimed) > _MAX_NULL_CORRELATION or _compute_max_correlation(sampled) < variance_band:
        return []
    if np.any(np.abs(sampled.mean - claimed.mean) > mean_band * sampled.sd):
        return []
    for mistake, sd in [("The sds are right", claimed.sd), *_list_sd_corrections(claimed.sd)]:
        if np.abs((sampled.sd / sd) ** 2 - 1).max() <= variance_band:
            return [f"{mistake}, and the correlations were dropped."]
    return []


def _iter_corrections(claimed: Whitener, sampled: Whitener, labels: list[str]) -> Iterator[tuple[str, Whitener]]:
    """Yield the hint for each common mistake, with the moments that `claimed` would have without it."""
    mean = claimed.mean
    factor = claimed.cholesky_factor
    sd = claimed.sd
    for mistake, corrected_sd in _list_sd_corrections(sd):
        yield f"{mistake}.", Whitener(mean, factor * (corrected_sd / sd)[:, None])
    yield "The claimed covariance is the precision: invert it.", Whitener.from_factor(mean, np.linalg.inv(factor).T)

    errors = np.abs(sampled.mean - mean) / sampled.sd + np.abs(np.log(sd / sampled.sd))
    worst_indices = np.argsort(-errors)[:_MAX_SWAP_CANDIDATES]
    for i, j in itertools.combinations(sorted(worst_indices), 2):
        order = np.arange(len(sd))
        order[[i, j]] = j, i
        mistake = f"{labels[i]} and {labels[j]} are swapped"
        yield f"{mistake}.", Whitener.from_factor(mean[order], factor[order])
        yield f"{mistake} in the mean.", Whitener(mean[order], factor)


def _suggest_student_t(whitened_points: Array, statistics: list[Statistic]) -> list[str]:
    """Return a hint if only the tails are wrong, and a Student-t fits the radii of `whitened_points` (S, d).

    The squared radius of a Student-t has a scaled F distribution, whose fit is tested by Kolmogorov–Smirnov.
    """
    failures = [statistic for statistic in statistics if statistic.is_significant]
    if len(failures) != 1 or not failures[0].measures_tails or failures[0].error < 0:
        return []
    size = whitened_points.shape[1]
    squared_radii = np.square(whitened_points).sum(axis=1)
    dofs = np.geomspace(2.5, 200, 40)[:, None]
    candidates = stats.f(size, dofs, scale=size * (dofs - 2) / dofs)
    levels = np.linspace(0, 1, 201)[1:-1]
    ks_distances = np.abs(candidates.cdf(np.quantile(squared_radii, levels)) - levels).max(axis=1)
    if ks_distances.min() > _KS_CRITICAL_VALUE / np.sqrt(failures[0].ess):
        return []
    alternative = f"a Student-t with about {dofs[ks_distances.argmin(), 0]:.0f} degrees of freedom fits"
    return [f"The moments fit, but the claimed tails are too light: {alternative}."]
