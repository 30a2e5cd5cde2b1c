"""The verdict on draws, from the tested statistics and from tests for outliers.

Outliers need separate tests: however far out they lie, an average counts k of them as about √k standard errors.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayestwin.comparisons.draws.diagnostics import CONVERGENCE, create_draws_check
from bayestwin.comparisons.estimates import Parameter, Statistic
from bayestwin.comparisons.monte_carlo import hints
from bayestwin.comparisons.monte_carlo.moments import SAFETY_FACTOR
from bayestwin.comparisons.monte_carlo.power import DetectableErrors
from bayestwin.comparisons.monte_carlo.scores import ScoreMap, ScoreSensitivity, is_nearly_constant
from bayestwin.comparisons.parameters.covariance import Whitener
from bayestwin.comparisons.parameters.layout import NORMAL_IQR, TINY, Array, Layout, Values
from bayestwin.comparisons.reasons import CheckReason, format_labels
from bayestwin.comparisons.result import CheckResult, Resolution, Result, Verdict

_DRAWS_NEEDED_MARGIN = 1.1  # on the estimate of the draws that would just reach the target resolution


@dataclass(frozen=True)
class OutlierLimits:
    """The thresholds at which a few draws count against a claim."""

    false_alarm_rate: float = 1e-9  # of the bound on the scores, however they are correlated: negligible beside alpha
    range_tolerance: float = 0.01  # of the claim's central 68%: a draw so near its range is on the same bound
    max_sd_ratio: float = 3  # which no light-tailed sample exceeds by chance
    max_rare_fraction: float = 0.1  # a rarer event can be missing from a sample with the smallest ESS allowed
    max_light_kurtosis: float = 15  # five times a normal's: with more, a sample sd is unreliable


_OUTLIERS = OutlierLimits()


@dataclass(frozen=True)
class Comparison:
    """Draws, and what they are compared with: stated moments, reference draws, or both."""

    labels: list[str]
    points: Array  # (S, d)
    reference_points: Array | None  # (S′, d)
    stated_moments: Whitener | None
    score_map: ScoreMap
    has_randomized_scores: bool = False  # as a claim's normal scores are, at any jump in its CDF

    @functools.cached_property
    def sampled_moments(self) -> Whitener:
        return Whitener.from_sample(self.points)

    @functools.cached_property
    def claimed_moments(self) -> Whitener:
        """The stated moments, or else those of the reference draws."""
        return self.stated_moments or Whitener.from_sample(np.asarray(self.reference_points))


def decide_verdict(
    screening: Result,
    statistics: list[Statistic],
    comparison: Comparison,
    target: Resolution,
    outlier_check: CheckResult | None,
) -> Result:
    """Decide the verdict on draws that passed screening.

    Parameters
    ----------
    screening : Result
        The draws' diagnostics, with no check yet.
    statistics : list of Statistic
        The tested moments of the scores.
    comparison : Comparison
        The draws and the claim.
    target : Resolution
        The resolution that "agree" needs.
    outlier_check : CheckResult or None
        A failed test for outliers. It decides the verdict unless one of the `statistics` is significant.

    Returns
    -------
    Result
        `screening` with one check, the estimates and the resolution.
    """
    rare_labels = [comparison.labels[i] for i in np.flatnonzero(is_nearly_constant(comparison.points))]
    detectable = _compute_detectable_errors(statistics, comparison, rare_labels)
    notes = list(screening.notes)
    if rare_labels:
        names = format_labels(rare_labels)
        notes.append(f"The resolution is coarser than stated for {names}, where one value is nearly certain.")
    ess = min(statistic.ess for statistic in statistics)
    result = replace(
        screening,
        statistics=statistics,
        diagnostics=replace(screening.diagnostics, ess=ess),
        resolution=detectable.resolution,
        growth_factor=detectable.compute_growth_factor(target),
        parameters=_summarize_parameters(comparison),
        notes=notes,
    )

    if any(statistic.is_significant and statistic.ess >= CONVERGENCE.min_ess for statistic in statistics):
        return _report_disagreement(result, comparison)
    if outlier_check:
        return replace(result, checks=[outlier_check])
    if ess < CONVERGENCE.min_ess or not result.resolution.reaches(target):
        growth_factor = max(result.growth_factor, CONVERGENCE.min_ess / ess)
        draws_needed = int(float(f"{_DRAWS_NEEDED_MARGIN * len(comparison.points) * growth_factor:.2g}"))  # 2 digits
        figures = {"resolution": result.resolution, "target": target, "draws_needed": draws_needed}
        check = create_draws_check(Verdict.INCONCLUSIVE, CheckReason.RESOLUTION_NOT_REACHED, **figures)
        return replace(result, checks=[check], draws_needed=draws_needed)
    rhat = result.diagnostics.rhat
    if rhat > CONVERGENCE.max_rhat_to_agree:
        check = create_draws_check(
            Verdict.INCONCLUSIVE, CheckReason.HIGH_RHAT, rhat=rhat, max_rhat=CONVERGENCE.max_rhat_to_agree
        )
        return replace(result, checks=[check])
    return replace(result, checks=[create_draws_check(Verdict.AGREE, CheckReason.DRAWS_MATCH)])


def _compute_detectable_errors(
    statistics: list[Statistic], comparison: Comparison, rare_labels: list[str]
) -> DetectableErrors:
    """Return the errors that the `statistics` can detect, with the rare events in `rare_labels` counted as normal."""
    sensitivity = ScoreSensitivity()
    if comparison.reference_points is not None:
        sensitivity = ScoreSensitivity.from_draws(
            comparison.score_map, comparison.reference_points, comparison.has_randomized_scores
        )
    statistics = [
        _limit_null_standard_error(statistic) if statistic.label in rare_labels else statistic
        for statistic in statistics
    ]
    detectable = DetectableErrors.from_statistics(statistics, len(comparison.labels), sensitivity.sd)
    return replace(detectable, mean=detectable.mean / sensitivity.mean)


def _limit_null_standard_error(statistic: Statistic) -> Statistic:
    """Return `statistic` with a null standard error no larger than that of a normal's variance.

    A rare event's sd follows from its mean, and would take far more draws to resolve than any other statistic.
    """
    normal_standard_error = SAFETY_FACTOR * np.sqrt(2 / statistic.ess)
    return replace(statistic, null_standard_error=min(statistic.null_standard_error, normal_standard_error))


def _report_disagreement(result: Result, comparison: Comparison) -> Result:
    """Return `result` with its worst error. Means come first, as they shift the variances, and those the shape."""
    priority = {"mean": 2, "variance": 1, "covariance": 1, "shape": 0}
    worst = max(
        result.statistics, key=lambda statistic: (statistic.is_significant, priority[statistic.kind], statistic.excess)
    )
    z_score = abs(worst.error) / worst.standard_error
    claimed = comparison.claimed_moments
    if claimed.is_singular:
        check = create_draws_check(Verdict.DISAGREE, CheckReason.STATISTIC_DIFFERS, label=worst.label, z_score=z_score)
        return replace(result, checks=[check])

    sampled = comparison.sampled_moments
    suggestions = hints.suggest_mistakes(claimed, sampled, comparison.points, comparison.labels, result.statistics)
    if worst.kind == "shape":
        check = create_draws_check(Verdict.DISAGREE, CheckReason.SHAPE_DIFFERS, label=worst.label, z_score=z_score)
        return replace(result, checks=[check], hints=suggestions)
    error = hints.locate_error(claimed, sampled, comparison.labels, in_mean=worst.kind == "mean")
    reason = CheckReason.MEAN_DIFFERS if worst.kind == "mean" else CheckReason.SD_DIFFERS
    check = create_draws_check(
        Verdict.DISAGREE, reason, size=error.size, loadings=error.leading_loadings, z_score=z_score
    )
    return replace(result, checks=[check], hints=suggestions, direction=error.loadings)


def is_heavy_tailed(points: Array) -> NDArray[np.bool_]:
    """Return a mask (d,) of the columns of `points` (S, d) whose kurtosis makes their sample sd unreliable."""
    squares = np.square(points - points.mean(axis=0))
    kurtosis = np.square(squares / np.maximum(squares.mean(axis=0), TINY)).mean(axis=0)
    return np.asarray(kurtosis > _OUTLIERS.max_light_kurtosis)


def _summarize_parameters(comparison: Comparison) -> list[Parameter]:
    """Return each parameter's claimed and sampled mean and sd, or robust estimates if the reference is heavy-tailed."""
    claimed = comparison.claimed_moments
    sampled = comparison.sampled_moments
    columns = [claimed.mean, sampled.mean, claimed.sd, sampled.sd]
    reference_points = comparison.reference_points
    if comparison.stated_moments is None and reference_points is not None and is_heavy_tailed(reference_points).any():
        claimed_median, claimed_iqr = _compute_median_and_iqr(reference_points)
        sampled_median, sampled_iqr = _compute_median_and_iqr(comparison.points)
        if np.all(claimed_iqr > 0):
            columns = [claimed_median, sampled_median, claimed_iqr / NORMAL_IQR, sampled_iqr / NORMAL_IQR]
    return [Parameter(label, *map(float, row)) for label, *row in zip(comparison.labels, *columns, strict=True)]


def _compute_median_and_iqr(points: Array) -> tuple[Array, Array]:
    """Return the median and the interquartile range of each column of `points` (S, d)."""
    lower, median, upper = np.quantile(points, [0.25, 0.5, 0.75], axis=0)
    return median, upper - lower


def find_score_outliers(scores: Array, comparison: Comparison) -> CheckResult | None:
    """Return a failed check if any of the normal `scores` (d, S) of the `comparison`'s draws is too large for chance.

    It is only inconclusive if those draws lie within the range of the claim's own: the CDF has then lost precision.
    """
    max_score = -special.ndtri(_OUTLIERS.false_alarm_rate / 2 / scores.size)
    is_extreme = (np.abs(scores) > max_score).any(axis=0)
    if not is_extreme.any():
        return None
    is_outlier = is_extreme
    reference_points = comparison.reference_points
    if reference_points is not None:
        tolerance = _OUTLIERS.range_tolerance * np.subtract(*np.quantile(reference_points, [0.84, 0.16], axis=0))
        is_below = comparison.points < reference_points.min(axis=0) - tolerance
        is_above = comparison.points > reference_points.max(axis=0) + tolerance
        is_outlier = is_extreme & (is_below | is_above).any(axis=1)
    if is_outlier.any():
        return create_draws_check(Verdict.DISAGREE, CheckReason.OUTLYING_DRAWS, count=is_outlier.sum())
    return create_draws_check(Verdict.INCONCLUSIVE, CheckReason.DRAWS_NEAR_BOUND, count=is_extreme.sum())


def find_subspace_violation(layout: Layout, values: Values, is_stated: bool) -> CheckResult | None:
    """Return a failed check if `values` leave the subspace of `layout`, or None.

    If the subspace was not `is_stated` but inferred from a sample, a rare event may leave it. That is inconclusive.
    """
    subspace = layout.subspace
    if not subspace:
        return None
    labels = layout.implied_labels
    residuals = subspace.compute_residuals(layout.flatten_with_implied(values))
    if not np.isfinite(residuals).all():
        return create_draws_check(Verdict.INCONCLUSIVE, CheckReason.NON_FINITE_IMPLIED_DRAWS, labels=labels)
    whitened_residuals = subspace.whiten_residuals(residuals)
    is_violated = np.hypot.reduce(whitened_residuals, axis=0) > np.sqrt(len(residuals))  # root mean square above 1
    if not is_violated.any():
        return None
    violation_fractions = (np.abs(whitened_residuals) > 1).mean(axis=0)
    worst = int(np.where(is_violated, violation_fractions, -1).argmax())
    constraint = "follow from the other entries" if np.count_nonzero(subspace.normals[worst]) > 1 else "be constant"
    figures = {"label": labels[worst], "constraint": constraint, "distance": np.abs(residuals[:, worst]).max()}
    if is_stated or violation_fractions[worst] > _OUTLIERS.max_rare_fraction:
        return create_draws_check(Verdict.DISAGREE, CheckReason.DRAWS_OUTSIDE_SUBSPACE, **figures)
    return create_draws_check(Verdict.INCONCLUSIVE, CheckReason.DRAWS_RARELY_OUTSIDE_SUBSPACE, **figures)


def find_one_sided_outliers(comparison: Comparison) -> CheckResult | None:
    """Return an inconclusive check if one sample of the `comparison` is light-tailed and the other's sd is far larger.

    Two samples are scored by rank, which hides how far out an outlier lies.
    """
    sampled_sd = comparison.sampled_moments.sd
    claimed_sd = comparison.claimed_moments.sd
    samples = (
        (comparison.points, sampled_sd, claimed_sd),
        (np.asarray(comparison.reference_points), claimed_sd, sampled_sd),
    )
    for points, sd, other_sd in samples:
        is_mismatched = (other_sd > _OUTLIERS.max_sd_ratio * sd) & ~is_heavy_tailed(points)
        if is_mismatched.any():
            label = comparison.labels[is_mismatched.argmax()]
            return create_draws_check(Verdict.INCONCLUSIVE, CheckReason.ONE_SIDED_OUTLIERS, label=label)
    return None
