"""The Monte Carlo test of the scores' moments.

Scores z have shape (d, chain, draw). If the claim is right, they have mean 0 and covariance I: that is the null
hypothesis. Each moment is estimated with a standard error from its ESS, and tested with Bonferroni's correction.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy import special

from bayestwin.comparisons.claim import SCORE_CAP
from bayestwin.comparisons.draws.diagnostics import CONVERGENCE
from bayestwin.comparisons.estimates import Statistic, StatisticFamily, StatisticKind
from bayestwin.comparisons.parameters.layout import TINY, Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Verdict

STAGE_COUNT = 8  # directions are learned again for each eighth of the draws
SAFETY_FACTOR = 1.1  # on every standard error, because the ESS behind it is itself an estimate
_MAX_TESTED_PAIRS = 8  # of parameters, whose covariance gets an ESS of its own
_BATCH_COUNT = 2000  # per chain, at least, when a long chain is averaged in batches
_ALPHA_FRACTIONS = {"means": 0.15, "variances": 0.1, "covariances": 0.1, "overall": 0.1, "directions": 0.55}
"""Each family's fraction of the false-alarm rate, which is split evenly among its statistics."""


@dataclass(frozen=True)
class ScoreSample:
    """Scores (d, chain, draw), and whether their draws are known to be independent."""

    scores: Array
    is_independent: bool = False


class MomentSeries(NamedTuple):
    """m functions of the scores, at each draw, with their mean and variance if the scores are standard normal."""

    family: StatisticFamily
    kind: StatisticKind
    labels: list[str]
    values: Array  # (m, chain, draw)
    null_mean: float
    null_variance: float
    measures_tails: bool = False


@dataclass(frozen=True)
class SeriesEstimate:
    """The mean, central moments and ESS of each of m series. Each field is (m,)."""

    mean: Array
    variance: Array
    fourth_moment: Array
    ess: Array

    @property
    def upper_variance(self) -> Array:
        """The variance plus three of its own standard errors, to allow for tails not yet visited."""
        standard_error: Array = np.sqrt(np.maximum(self.fourth_moment - self.variance**2, 0) / self.ess)
        return self.variance + 3 * standard_error

    @classmethod
    def from_values(cls, values: Array, is_independent: bool = False) -> SeriesEstimate:
        """Estimate from `values` (m, chain, draw). The ESS is ArviZ's, or the draw count if `is_independent`.

        A long chain is first reduced to batch means, which preserves the standard error of its mean.
        """
        series_count, chain_count, draw_count = values.shape
        mean = values.mean(axis=(1, 2))
        centered = values - mean[:, None, None]
        squares = np.square(centered).reshape(series_count, -1)
        variance = squares.mean(axis=1)
        fourth_moment = np.einsum("mn,mn->m", squares, squares) / squares.shape[1]
        ess = np.full(series_count, float(chain_count * draw_count))
        if not is_independent:
            batch_size = max(draw_count // _BATCH_COUNT, 1)
            truncated = centered[..., : draw_count - draw_count % batch_size]
            batches = truncated.reshape(series_count, chain_count, -1, batch_size)
            batch_means = batches @ np.full(batch_size, 1 / batch_size)
            batch_sd = batch_means.std(axis=(1, 2))
            varies = batch_sd > 0
            if varies.any():  # standardised, because ArviZ treats any series of tiny values as constant
                batch_ess = array_stats.ess(batch_means[varies] / batch_sd[varies, None, None], method="mean")
                ess[varies] = batch_ess * variance[varies] / batch_sd[varies] ** 2
        return cls(mean, variance, fourth_moment, ess)


def compute_statistics(
    sample: ScoreSample, labels: list[str], alpha: float, *, is_normal: bool, reference: ScoreSample | None = None
) -> list[Statistic]:
    """Test the moments of scores against their null values, or against those of a second sample.

    Parameters
    ----------
    sample : ScoreSample
        The scores (d, chain, draw) to test.
    labels : list of str
        The d parameters' labels.
    alpha : float
        The false-alarm rate of all statistics together.
    is_normal : bool
        Whether the null hypothesis is N(0, I), and not only mean 0 and covariance I.
    reference : ScoreSample, optional
        A second sample, for a two-sample test.

    Returns
    -------
    list of Statistic
        Each with its error, standard error and critical value.
    """
    samples = [sample, reference] if reference else [sample]
    reference_scores = reference.scores if reference else None
    directions = _learn_directions(sample.scores, reference_scores)
    include_shape = is_normal or bool(reference)
    series_by_sample = [_iter_series(source.scores, labels, directions, include_shape) for source in samples]
    statistics = []
    for series in zip(*series_by_sample, strict=True):
        statistics += _estimate_statistics(series, samples, is_normal)
    test_counts = Counter(statistic.family for statistic in statistics)

    if len(labels) > 1:
        variance_ess = np.array([statistic.ess for statistic in statistics if statistic.family == "variances"])
        pairs = _select_covariance_pairs(sample.scores, reference_scores, variance_ess)
        covariances = [_compute_covariance_series(source.scores, labels, pairs) for source in samples]
        statistics += _estimate_statistics(covariances, samples, is_normal)
        test_counts["covariances"] = len(labels) * (len(labels) - 1) // 2

    total_fraction = sum(_ALPHA_FRACTIONS[family] for family in test_counts)
    critical_values = {
        family: compute_critical_value(alpha * _ALPHA_FRACTIONS[family] / total_fraction, test_count)
        for family, test_count in test_counts.items()
    }
    return [replace(statistic, critical_value=critical_values[statistic.family]) for statistic in statistics]


def compute_critical_value(alpha: float, test_count: int) -> float:
    """Return the normal critical value of `test_count` two-sided tests that share `alpha` (Bonferroni)."""
    return float(-special.ndtri(alpha / test_count / 2))


def check_expectations(name: str, expected: Array, series: Array, alpha: float) -> CheckResult:
    """Test the averages of draws against their exact values, with Bonferroni's correction.

    Parameters
    ----------
    name : str
        The check's label.
    expected : array (m,)
        The exact expectations.
    series : array (chain, draw, m)
        The m quantities at each draw. They may be many, and linearly dependent.
    alpha : float
        The false-alarm rate of all m tests together.

    Returns
    -------
    CheckResult
        Inconclusive if the ESS of any quantity is too small.
    """
    estimate = SeriesEstimate.from_values(np.ascontiguousarray(np.moveaxis(series, 2, 0)))
    errors = np.abs(estimate.mean - expected)
    standard_errors = SAFETY_FACTOR * np.sqrt(estimate.upper_variance / estimate.ess)
    bands = compute_critical_value(alpha, len(expected)) * standard_errors
    has_enough_draws = estimate.ess.min() >= CONVERGENCE.min_ess
    verdict = Verdict.from_bool(np.all(errors <= bands)) if has_enough_draws else Verdict.INCONCLUSIVE
    figures = {"count": len(expected), "error": errors.max(), "band": bands.max()}
    return CheckResult(CheckType.EXPECTATIONS, verdict, CheckReason.EXPECTATIONS_COMPARED, figures, label=name)


def _learn_directions(scores: Array, reference_scores: Array | None) -> Array:
    """Return the directions (STAGE_COUNT − 1, 3, d) in which the scores up to each stage deviate most.

    They are those of the mean's error, the largest variance and the smallest. Each set is tested only on the stage
    that follows the draws it was learned from, so the search causes no false alarms.
    """
    size = len(scores)
    directions = []
    mean_difference = np.zeros(size)
    second_moment_difference = np.zeros((size, size))
    for stage in range(STAGE_COUNT - 1):
        for sign, source in ((1, scores), (-1, reference_scores)):
            if source is not None:
                stage_scores = _split_stages(source)[stage].reshape(size, -1)
                mean_difference += sign * stage_scores.mean(axis=1)
                second_moment_difference += sign * stage_scores @ stage_scores.T / stage_scores.shape[1]
        eigenvectors = np.linalg.eigh(second_moment_difference)[1]
        mean_direction = mean_difference / max(float(np.linalg.norm(mean_difference)), TINY)
        directions.append([mean_direction, eigenvectors[:, -1], eigenvectors[:, 0]])
    return np.array(directions)


def _split_stages(scores: Array) -> list[Array]:
    """Split `scores` (d, chain, draw) into `STAGE_COUNT` consecutive ranges of draws."""
    edges = np.linspace(0, scores.shape[2], STAGE_COUNT + 1).astype(int)
    return [scores[..., start:stop] for start, stop in itertools.pairwise(edges)]


def _select_covariance_pairs(scores: Array, reference_scores: Array | None, ess: Array) -> list[tuple[int, int]]:
    """Return the pairs of parameters whose covariances deviate most, given their variances' `ess` (d,).

    All d(d − 1)/2 pairs are screened by two matrix products, and all count towards the false-alarm rate.
    Only the selected few can decide the verdict, so only they need an ESS of their own.
    """
    size = len(scores)
    difference = np.zeros((size, size))
    variance = np.ones((size, size))
    for sign, source in ((1, scores), (-1, reference_scores)):
        if source is not None:
            flat = source.reshape(size, -1)
            squares = np.square(flat)
            mean_products = flat @ flat.T / flat.shape[1]
            difference = difference + sign * mean_products
            variance = np.maximum(variance, squares @ squares.T / flat.shape[1] - mean_products**2)
    rows, columns = np.triu_indices(size, 1)
    squared_z_scores = (difference**2 / variance / np.add.outer(1 / ess, 1 / ess))[rows, columns]
    selected = np.sort(np.argsort(-squared_z_scores)[:_MAX_TESTED_PAIRS])
    return [(int(rows[k]), int(columns[k])) for k in selected]


def _compute_covariance_series(scores: Array, labels: list[str], pairs: list[tuple[int, int]]) -> MomentSeries:
    """Return the product of the `scores` (d, chain, draw) for each of the `pairs` of parameters."""
    products = np.array([scores[i] * scores[j] for i, j in pairs])
    return MomentSeries("covariances", "covariance", [f"{labels[i]} × {labels[j]}" for i, j in pairs], products, 0, 1)


def _iter_series(scores: Array, labels: list[str], directions: Array, include_shape: bool) -> Iterator[MomentSeries]:
    """Yield the series for each mean and variance, the radius, the learned `directions`, and the tails and skews."""
    size = len(scores)
    squares = np.square(scores)
    yield MomentSeries("means", "mean", labels, scores, 0, 1)
    yield MomentSeries("variances", "variance", labels, squares, 1, 2)
    squared_radius = squares.sum(axis=0, keepdims=True)
    if size > 1:
        yield MomentSeries("overall", "variance", ["all together"], squared_radius / size, 1, 2 / size)
        stages = zip(directions, _split_stages(scores)[1:], strict=True)
        projections = np.concatenate([np.tensordot(vectors, stage, 1) for vectors, stage in stages], axis=2)
        yield MomentSeries("directions", "mean", ["the worst direction"], projections[:1], 0, 1)
        extreme_labels = ["the widest direction", "the narrowest direction"]
        yield MomentSeries("directions", "variance", extreme_labels, projections[1:] ** 2, 1, 2)
    if include_shape:
        radius_scores = np.clip(special.ndtri(special.chdtrc(size, squared_radius)), -SCORE_CAP, SCORE_CAP)
        radius_labels = ["the spread of the radius"]
        yield MomentSeries("overall", "shape", radius_labels, radius_scores**2, 1, 2, measures_tails=True)
        skew_labels = [f"the skew of {label}" for label in labels]
        yield MomentSeries("overall", "shape", skew_labels, (squares - 3) * scores, 0, 6)  # Hermite polynomial He₃


class _MomentErrors(NamedTuple):
    """The fields of m `Statistic`s that are estimated from draws. Each is (m,)."""

    error: Array
    standard_error: Array
    null_standard_error: Array
    ess: Array


def _estimate_statistics(
    series_by_sample: Sequence[MomentSeries], samples: Sequence[ScoreSample], is_normal: bool
) -> list[Statistic]:
    """Return the statistics of one series, from one sample or from two. They have no critical value yet."""
    estimates = [
        SeriesEstimate.from_values(series.values, sample.is_independent)
        for series, sample in zip(series_by_sample, samples, strict=True)
    ]
    series = series_by_sample[0]
    if len(estimates) == 2:
        errors = _compute_two_sample_errors(series, *estimates)
    else:
        errors = _compute_one_sample_errors(series, estimates[0], is_normal)
    rows = zip(series.labels, np.column_stack(errors).tolist(), strict=True)
    return [
        Statistic(series.family, series.kind, label, error, se, null_se, ess, measures_tails=series.measures_tails)
        for label, (error, se, null_se, ess) in rows
    ]


def _compute_one_sample_errors(series: MomentSeries, estimate: SeriesEstimate, is_normal: bool) -> _MomentErrors:
    """Compare `estimate` with the null mean of `series`, using the larger of the null and the observed variance.

    Averages of squares are skewed: the observed variance guards the long tail, and the null variance the short one.
    Unless `is_normal`, the null variance of a square is unknown. It is then an upper estimate from the draws, scaled to
    the claim.
    """
    null_variance = np.full_like(estimate.mean, series.null_variance)
    observed_variance = estimate.variance
    if not is_normal and series.kind != "mean":
        observed_variance = estimate.upper_variance
        if series.kind == "variance":
            null_variance = np.maximum(null_variance, observed_variance / np.maximum(estimate.mean**2, TINY))
    variance = np.maximum(null_variance, observed_variance)
    return _MomentErrors(
        error=estimate.mean - series.null_mean,
        standard_error=SAFETY_FACTOR * np.sqrt(variance / estimate.ess),
        null_standard_error=SAFETY_FACTOR * np.sqrt(null_variance / estimate.ess),
        ess=estimate.ess,
    )


def _compute_two_sample_errors(
    series: MomentSeries, sample: SeriesEstimate, reference: SeriesEstimate
) -> _MomentErrors:
    """Compare the means of `series` in `sample` and `reference`, using the largest of their and the null variances."""
    inverse_ess = 1 / sample.ess + 1 / reference.ess
    null_variance = np.maximum(series.null_variance, reference.variance)
    variance = np.maximum(null_variance, sample.variance)
    return _MomentErrors(
        error=sample.mean - reference.mean,
        standard_error=SAFETY_FACTOR * np.sqrt(variance * inverse_ess),
        null_standard_error=SAFETY_FACTOR * np.sqrt(null_variance * inverse_ess),
        ess=np.minimum(sample.ess, reference.ess),
    )
