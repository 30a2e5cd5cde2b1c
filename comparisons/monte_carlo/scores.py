"""Maps from parameters to scores, which are standard normal if the claim is right."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayestwin.comparisons.monte_carlo.moments import ScoreSample
from bayestwin.comparisons.parameters.covariance import Whitener
from bayestwin.comparisons.parameters.layout import Array

type ScoreMap = Callable[[Array], Array]
"""A function from points (S, d) to their scores (S, d)."""

_MAX_SCORE = 1e30  # whose eighth power is still finite
_SD_PERTURBATION = 0.02  # the relative step of a finite difference: small enough to act linearly
_MIN_SD_SENSITIVITY = 0.2  # below this, the estimate is noise from a heavy tail
_MAX_RARE_FRACTION = 1 / 16  # of the draws: if no more differ from one value, a score or a square says little of them


def compute_scores(score_map: ScoreMap, points: Array) -> ScoreSample:
    """Apply `score_map` to `points`, which are chains (chain, draw, d) or independent draws (S, d).

    Scores are clipped so that their powers do not overflow, and are NaN outside the support.
    """
    size = points.shape[-1]
    try:
        scores = np.clip(score_map(points.reshape(-1, size)), -_MAX_SCORE, _MAX_SCORE)
    except np.linalg.LinAlgError:  # a matrix that is not positive definite is outside the support
        scores = np.full_like(points, np.nan).reshape(-1, size)
    scores = np.ascontiguousarray(scores.T).reshape(size, -1, points.shape[-2])
    return ScoreSample(scores, is_independent=points.ndim == 2)


def fit_pooled_score_map(first: Array, second: Array) -> ScoreMap:
    """Return one score map for the samples `first` and `second`, each (S, d).

    It whitens the pooled sample, and then maps each coordinate's pooled quantiles to a standard normal's.
    """
    pooled = np.vstack([_thin_points(points, 20_000) for points in (first, second)])
    whitener = Whitener.from_sample(pooled)
    if whitener.is_singular:  # as it appears to be if one outlier dominates the covariance
        whitener = Whitener(whitener.mean, np.diag(np.where(whitener.sd > 0, whitener.sd, 1)))
    knots = np.linspace(-1, 1, 41) * special.ndtri(1 - 4 / len(pooled))
    quantile_maps = [_fit_quantile_map(column, knots) for column in whitener(pooled).T]

    def map_to_scores(points: Array) -> Array:
        columns = zip(whitener(points).T, quantile_maps, strict=True)
        return np.array([np.interp(column, quantiles, scores) for column, (quantiles, scores) in columns]).T

    return map_to_scores


def _thin_points(points: Array, min_count: int) -> Array:
    """Return evenly spaced rows of `points` (S, d): at least `min_count`, or all of them."""
    return points[:: max(len(points) // min_count, 1)]


def _fit_quantile_map(values: Array, knots: Array) -> tuple[Array, Array]:
    """Return the quantiles of `values` (S,) at the normal scores `knots`, and a score for each.

    Tied quantiles, as those of a count are, are merged and get the mean of their scores.
    """
    quantiles = np.quantile(values, special.ndtr(knots), method="nearest")
    distinct_quantiles, groups = np.unique(quantiles, return_inverse=True)
    if len(distinct_quantiles) == len(knots):
        return quantiles, knots
    scores = np.bincount(groups, knots) / np.bincount(groups)
    value_scores = np.interp(values, distinct_quantiles, scores)
    return distinct_quantiles, (scores - value_scores.mean()) / (value_scores.std() or 1)


def is_nearly_constant(points: Array) -> NDArray[np.bool_]:
    """Return a mask (d,) of the columns of `points` (S, d) that nearly always have one value, as a rare event does."""
    points = _thin_points(points, 4000)
    return np.asarray((points != np.median(points, axis=0)).mean(axis=0) < _MAX_RARE_FRACTION)


class ScoreSensitivity(NamedTuple):
    """The fractions of an error in a mean and in an sd that appear in the scores. Both are 1 for a normal claim.

    Each is the minimum over the entries that are not nearly constant.
    """

    mean: float = 1.0
    sd: float = 1.0

    @classmethod
    def from_draws(cls, score_map: ScoreMap, points: Array, is_randomized: bool) -> ScoreSensitivity:
        """Estimate the sensitivity of `score_map` from the claim's `points` (S, d), by a finite difference.

        If the map `is_randomized` at tied values, as for a count, only the variance between distinct values is signal.
        """
        points = _thin_points(points, 4000)
        scores = score_map(points)
        perturbed_scores = score_map(points + _SD_PERTURBATION * (points.mean(axis=0) - points))
        with np.errstate(all="ignore"):
            sd_ratios = perturbed_scores.std(axis=0) / scores.std(axis=0)
            sd_sensitivities = np.nan_to_num((1 - sd_ratios) / _SD_PERTURBATION, nan=1)
        signal_fractions = np.ones(len(sd_sensitivities))
        for i, (values, value_scores) in enumerate(zip(points.T, scores.T, strict=True)):
            _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
            if is_randomized and len(counts) < len(values):
                group_means = np.bincount(groups, value_scores) / counts
                signal_fractions[i] = group_means[groups].var() / value_scores.var()
                if np.all(values == np.round(values)):
                    sd_sensitivities[i] = signal_fractions[i]
            if len(counts) <= 2:  # the mean of a 0/1 entry determines its sd
                sd_sensitivities[i] = 1
        varies = ~is_nearly_constant(points)
        return cls(
            mean=float(np.sqrt(signal_fractions[varies].min(initial=1))),
            sd=float(np.clip(sd_sensitivities[varies].min(initial=1), _MIN_SD_SENSITIVITY, 1)),
        )
