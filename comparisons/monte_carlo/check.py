"""`check` and `check_samplers`: given draws against a claim, or against another sampler's draws.

The draws are screened (`screening.py`), mapped to scores (`scores.py`), and the scores' moments are tested
(`moments.py`). `judgement.py` turns those statistics into a verdict.
"""

import math
from dataclasses import replace

import numpy as np

from bayestwin.comparisons import distributions
from bayestwin.comparisons.claim import SCORE_CAP, Claim, ClaimLike
from bayestwin.comparisons.draws.diagnostics import create_draws_check
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.estimates import Statistic
from bayestwin.comparisons.monte_carlo import judgement
from bayestwin.comparisons.monte_carlo.judgement import Comparison, decide_verdict
from bayestwin.comparisons.monte_carlo.moments import ScoreSample, compute_statistics
from bayestwin.comparisons.monte_carlo.scores import compute_scores, fit_pooled_score_map, is_nearly_constant
from bayestwin.comparisons.monte_carlo.screening import screen_draws
from bayestwin.comparisons.parameters.covariance import RoundedMoments, Whitener
from bayestwin.comparisons.parameters.layout import Array, Layout, Values
from bayestwin.comparisons.reasons import CheckReason, format_labels
from bayestwin.comparisons.result import (
    ALPHA,
    COARSE_RESOLUTION,
    CheckResult,
    CheckType,
    Resolution,
    Result,
    Verdict,
    merge_results,
)

type Seed = int | np.random.Generator
MARGINALS_ONLY = "how the variables depend on each other, as only marginals were claimed"
_NO_DENSITY = "the claim's density and evidence, which only verify()'s exact check can test"
_NO_SHAPE = "the posterior's shape, as only a mean and a covariance were claimed"
_LIMITS_OF_DRAWS = "modes that no chain visited, and errors finer than the resolution"
_MAX_TESTED_PARAMETERS = 500  # the test's time and memory grow with their number times the draw count
_SELF_TEST_ALPHA_FRACTION = 0.05  # for each test of a claim against itself


def check(
    claim: ClaimLike,
    draws: object,
    *,
    alpha: float = ALPHA,
    resolution: float | tuple[float, float] = COARSE_RESOLUTION,
    seed: Seed = 0,
) -> Result:
    """Test whether `draws` come from the claimed posterior.

    Parameters
    ----------
    claim : Claim, or anything that `Claim.of` takes
        The claimed posterior. It needs moments or a sampler: a density alone cannot be tested on draws.
    draws
        An array (chain, draw, parameter), a dict of arrays (chain, draw, ...), ArviZ's DataTree, a DataFrame, or
        another form that docs/files.md lists.
    alpha : float
        The false-alarm rate: the largest probability that a correct claim gets "disagree".
    resolution : float or (float, float)
        "agree" needs enough draws to detect these errors: in a mean, in posterior sds, and a relative one in an sd.
    seed : int or numpy.random.Generator
        The source of randomness for the claim's own sampler.

    Returns
    -------
    Result
        The verdict, with its checks, the draws' diagnostics and the resolution that was reached.
    """
    claim = Claim.of(claim)
    target = validate_settings(alpha, resolution)
    if obstacle := find_draws_obstacle(claim):
        raise ValueError(obstacle)
    result = compare_with_draws(claim, Draws.from_container(draws), alpha, target, np.random.default_rng(seed))
    return add_limits_of_draws(result, claim)


def check_samplers(
    reference: object,
    draws: object,
    *,
    alpha: float = ALPHA,
    resolution: float | tuple[float, float] = COARSE_RESOLUTION,
) -> Result:
    """Test whether two sets of chains have the same distribution, over all variables of `reference`.

    Parameters
    ----------
    reference, draws
        The two samplers' draws, in any form that `check` takes.
    alpha : float
        The false-alarm rate: the largest probability that two correct samplers get "disagree".
    resolution : float or (float, float)
        "agree" needs enough draws to detect these differences: in a mean, in sds, and a relative one in an sd.

    Returns
    -------
    Result
        As from `check`, with `reference` as the claim.
    """
    target = validate_settings(alpha, resolution)
    reference = Draws.from_container(reference)
    draws = Draws.from_container(draws)
    examples = {name: np.asarray(value[0, :200], dtype=float) for name, value in reference.variables.items()}
    layout = Layout.from_examples(examples)
    values = draws.select(layout)
    layout = _restrict_to_sample_subspace(layout, reference.select(layout), values)
    reference_points, reference_screening = screen_draws(reference, layout, alpha)
    points, screening = _screen_with_subspace(draws, values, layout, alpha, None)
    if reference_screening.checks:
        failure = replace(reference_screening.worst_check, type=CheckType.REFERENCE_DRAWS)
        return replace(reference_screening, checks=[failure])
    if screening.checks:
        return screening
    rhat = max(screening.diagnostics.rhat, reference_screening.diagnostics.rhat)
    screening = replace(
        screening,
        diagnostics=replace(screening.diagnostics, rhat=rhat),
        not_checked=[*screening.not_checked, _LIMITS_OF_DRAWS],
    )
    return _run_two_sample_test(layout.labels, points, reference_points, None, screening, alpha, target)


def compare_with_draws(
    claim: Claim, draws: Draws, alpha: float, target: Resolution, rng: np.random.Generator
) -> Result:
    """Test `claim` against `draws` as `check` does, with `alpha` and the `target` resolution already validated.

    `rng` drives the claim's sampler. If only the claim's independence fails, the result has a hint that says so.
    """
    if claim.marginal_factors:
        return _compare_marginals(claim, draws, alpha, target, rng)
    result = _compare_jointly(claim, draws, alpha, target, rng)
    if result.verdict == Verdict.DISAGREE and _has_dependent_marginals(claim, draws, alpha):
        coarse = Resolution.find_coarsest([target, COARSE_RESOLUTION])  # the draw count was set for the joint test
        marginals = _compare_marginals(claim, draws, alpha, coarse, rng)
        if marginals.verdict == Verdict.AGREE:
            hint = format_dependence_hint(marginals.resolution)
            return replace(result, hints=[*result.hints, hint], marginal_resolution=marginals.resolution)
    return result


def add_limits_of_draws(result: Result, claim: Claim) -> Result:
    """Return `result` with the parts of `claim` in `not_checked` that no test on draws alone covers."""
    not_checked = [MARGINALS_ONLY] if claim.marginal_factors else []
    if claim.log_evidence is not None or (claim.has_density and not claim.has_scores):
        not_checked.append(_NO_DENSITY)
    return replace(result, not_checked=not_checked + result.not_checked)


def format_dependence_hint(resolution: Resolution | None = None) -> str:
    """Return the hint for a claim whose marginals fit, exactly or to within `resolution`, but not their product."""
    tolerance = f", to within {resolution}" if resolution else ""
    return (
        f"The marginals fit{tolerance}, but the claim also says that they are independent, and they are not. "
        "To claim only the marginals, use Claim.marginals({...})."
    )


def find_draws_obstacle(claim: Claim) -> str | None:
    """Return the error message for a `claim` that no draws can test, or None."""
    if claim.is_density_only:
        return "draws cannot test a claim that is only a density; the exact check of verify() can"
    size = len(claim.layout.labels)
    if size > _MAX_TESTED_PARAMETERS:
        return f"draws can test at most {_MAX_TESTED_PARAMETERS} parameters, and the claim has {size:,}"
    return None


def validate_settings(alpha: float, resolution: float | tuple[float, float]) -> Resolution:
    """Validate `alpha` and `resolution`, and return the second as a `Resolution`."""
    target = Resolution(*np.broadcast_to(np.asarray(resolution, dtype=float), 2).tolist())
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must be between 0 and 1; got {alpha}")
    if not (target.mean > 0 and target.sd > 0):
        raise ValueError(f"resolution must be positive; got {resolution}")
    return target


def _compare_jointly(claim: Claim, draws: Draws, alpha: float, target: Resolution, rng: np.random.Generator) -> Result:
    """Test the joint distribution of the draws, and the claim's own sampler if it has one."""
    values = draws.select(claim.layout)
    entries = claim.layout.flatten_with_implied(values)
    draw_count = math.prod(entries.shape[:2])
    claim = claim.with_precision_of(entries)
    layout = claim.layout
    claim_draws = None
    if claim.has_sampler:
        claim_draw_count = max(draw_count // 2, 4000) if claim.has_scores else max(draw_count, 20_000)
        claim_draws = claim.draw(claim_draw_count, rng)
        is_finite = claim.find_finite(claim_draws)
        claim_draws = {name: value[is_finite] for name, value in claim_draws.items()}
        if not (claim.has_scores or claim.moments):
            layout = _restrict_to_sample_subspace(layout, claim_draws, values)

    points, screening = _screen_with_subspace(draws, values, layout, alpha, claim)
    if screening.checks:
        return screening
    limits = [_LIMITS_OF_DRAWS] if claim.has_scores or claim.has_sampler else [_NO_SHAPE, _LIMITS_OF_DRAWS]
    screening = replace(screening, not_checked=screening.not_checked + limits)
    if claim_draws is None:
        return _run_one_sample_test(claim, points, None, screening, alpha, target)

    self_checks = _run_self_checks(claim, claim_draws, alpha * _SELF_TEST_ALPHA_FRACTION) if is_finite.all() else []
    draws_alpha = alpha * (1 - _SELF_TEST_ALPHA_FRACTION * len(self_checks))
    claim_points = layout.flatten(claim_draws)
    result = _compare_with_sampler(claim, layout.labels, points, claim_points, screening, draws_alpha, target)
    return replace(result, checks=result.checks + self_checks)


def _compare_marginals(
    claim: Claim, draws: Draws, alpha: float, target: Resolution, rng: np.random.Generator
) -> Result:
    """Test each marginal separately, at an equal fraction of `alpha`. A self-test is listed only if it fails."""
    values = draws.select(claim.layout)
    marginals = list(distributions.iter_marginals(claim.factors))
    results = []
    for marginal in marginals:
        marginal_claim = Claim.of({marginal.label: marginal.distribution})
        marginal_draws = Draws(marginal.select_values(values), draws.divergences)
        result = _compare_jointly(marginal_claim, marginal_draws, alpha / len(marginals), target, rng)
        checks = [check for check in result.checks if check.type == CheckType.DRAWS or check.verdict != Verdict.AGREE]
        results.append(replace(result, checks=checks))
    return merge_results(results, alpha)


def _compare_with_sampler(
    claim: Claim,
    labels: list[str],
    points: Array,
    claim_points: Array,
    screening: Result,
    alpha: float,
    target: Resolution,
) -> Result:
    """Test `points` (chain, draw, d) against a `claim` whose sampler gave the independent `claim_points` (S, d)."""
    if not claim.has_scores:
        return _run_two_sample_test(labels, points, claim_points, claim.moments, screening, alpha, target)
    is_rare = is_nearly_constant(claim_points) | is_nearly_constant(points.reshape(-1, len(labels)))
    if is_rare.any():  # a rare event's randomised scores are mostly noise, so compare its frequency too
        alpha = alpha / 2
        rare_labels = np.array(labels)[is_rare].tolist()
        frequency_result = _run_two_sample_test(
            rare_labels, points[..., is_rare], claim_points[:, is_rare], None, screening, alpha, target
        )
        if frequency_result.verdict == Verdict.DISAGREE:
            return frequency_result
    return _run_one_sample_test(claim, points, claim_points, screening, alpha, target)


def _restrict_to_sample_subspace(layout: Layout, reference: Values, values: Values) -> Layout:
    """Return `layout` with any subspace that holds the `reference` draws, allowing for the rounding of `values`."""
    reference_points = layout.flatten_with_implied(reference).reshape(-1, len(layout.labels))
    if len(reference_points) <= 2 * len(layout.labels) or not np.isfinite(reference_points).all():
        return layout
    moments = RoundedMoments.from_sample(reference_points).with_rounding_of(layout.flatten_with_implied(values))
    return replace(layout, subspace=moments.find_subspace())


def _screen_with_subspace(
    draws: Draws, values: Values, layout: Layout, alpha: float, claim: Claim | None
) -> tuple[Array, Result]:
    """Run `screen_draws`, and add a failed check if the draws' `values` leave the layout's subspace."""
    points, screening = screen_draws(draws, layout, alpha, claim)
    if screening.checks or not layout.subspace:
        return points, screening
    if failure := judgement.find_subspace_violation(layout, values, is_stated=bool(claim and claim.moments)):
        return points, replace(screening, checks=[failure])
    implied = format_labels(layout.implied_labels)
    limit = f"variation in {implied} as small as rounding: to that precision, the rest determine them"
    return points, replace(screening, not_checked=[*screening.not_checked, limit])


def _has_dependent_marginals(claim: Claim, draws: Draws, alpha: float) -> bool:
    """Return whether the `draws` of the claim's marginals are dependent, at the false-alarm rate `alpha`.

    A different circular shift of each marginal's draws removes the dependence and preserves the marginals. The shifted
    draws are then compared with the original ones.
    """
    marginals = list(distributions.iter_marginals(claim.factors))
    if len(marginals) < 2:
        return False
    values = draws.select(claim.layout)
    shifted = {name: np.array(value, order="C") for name, value in values.items()}
    for index, marginal in enumerate(marginals):
        for view in marginal.select_values(shifted).values():
            rows = view.reshape(-1, *view.shape[2:])
            view[...] = np.roll(rows, index * len(rows) // len(marginals), axis=0).reshape(view.shape)
    statistics = check_samplers(shifted, values, alpha=alpha).statistics
    return any(statistic.is_significant for statistic in statistics if statistic.family != "directions")


def _run_one_sample_test(
    claim: Claim, points: Array, claim_points: Array | None, screening: Result, alpha: float, target: Resolution
) -> Result:
    """Test `points` (chain, draw, d) against the claim's normal scores, or against its moments if it has none."""
    labels = claim.layout.labels
    sample = compute_scores(claim.compute_scores, points)
    if not np.isfinite(sample.scores).all():
        return replace(screening, checks=[create_draws_check(Verdict.DISAGREE, CheckReason.DRAWS_OUTSIDE_SUPPORT)])
    flat_points = points.reshape(-1, len(labels))
    comparison = Comparison(labels, flat_points, claim_points, claim.moments, claim.compute_scores, claim.has_scores)
    outlier_check = None
    if claim.has_scores:
        outlier_check = judgement.find_score_outliers(sample.scores.reshape(len(labels), -1), comparison)
    if outlier_check and outlier_check.verdict == Verdict.INCONCLUSIVE:
        return replace(screening, checks=[outlier_check])
    statistics = compute_statistics(sample, labels, alpha, is_normal=claim.has_scores)
    return decide_verdict(screening, statistics, comparison, target, outlier_check)


def _run_two_sample_test(
    labels: list[str],
    points: Array,
    reference_points: Array,
    stated_moments: Whitener | None,
    screening: Result,
    alpha: float,
    target: Resolution,
) -> Result:
    """Test `points` (chain, draw, d) against `reference_points`: chains too, or independent draws (S, d)."""
    flat_points = points.reshape(-1, len(labels))
    flat_reference = reference_points.reshape(-1, len(labels))
    score_map = fit_pooled_score_map(flat_points, flat_reference)
    sample = compute_scores(score_map, points)
    reference = compute_scores(score_map, reference_points)
    statistics = compute_statistics(sample, labels, alpha, is_normal=False, reference=reference)
    comparison = Comparison(labels, flat_points, flat_reference, stated_moments, score_map)
    return decide_verdict(screening, statistics, comparison, target, judgement.find_one_sided_outliers(comparison))


def _run_self_checks(claim: Claim, claim_draws: Values, alpha: float) -> list[CheckResult]:
    """Test the claim's own draws against its normal scores and its stated moments, each at `alpha`."""
    checks = []
    if claim.has_scores:
        checks.append(_check_sampler_against_scores(claim, claim_draws, alpha))
    if claim.moments:
        checks.append(check_sampler_against_moments(claim, claim_draws, alpha))
    return checks


def _check_sampler_against_scores(claim: Claim, claim_draws: Values, alpha: float) -> CheckResult:
    """Test whether the normal scores of the claim's own draws are standard normal."""
    sample = compute_scores(claim.compute_scores, claim.layout.flatten(claim_draws))
    if not np.isfinite(sample.scores).all():
        return CheckResult(CheckType.SAMPLER, Verdict.DISAGREE, CheckReason.SAMPLER_OUTSIDE_SUPPORT)
    if (np.abs(sample.scores) == SCORE_CAP).any():
        return CheckResult(CheckType.SAMPLER, Verdict.INCONCLUSIVE, CheckReason.CDF_SATURATED)
    statistics = compute_statistics(sample, claim.layout.labels, alpha, is_normal=True)
    agrees, figures = _summarize_statistics(statistics, sample)
    reason = CheckReason.SAMPLER_MATCHES_CDF if agrees else CheckReason.SAMPLER_CONTRADICTS_CDF
    return CheckResult(CheckType.SAMPLER, Verdict.from_bool(agrees), reason, figures)


def check_sampler_against_moments(claim: Claim, claim_draws: Values, alpha: float) -> CheckResult:
    """Test `claim_draws`, each (S, ...), against the stated moments of `claim`, at the false-alarm rate `alpha`."""
    assert claim.moments is not None
    if judgement.find_subspace_violation(claim.layout, claim_draws, is_stated=True):
        return CheckResult(CheckType.MOMENTS, Verdict.DISAGREE, CheckReason.SAMPLER_OUTSIDE_SUBSPACE)
    sample = compute_scores(claim.moments, claim.layout.flatten(claim_draws))
    if not np.isfinite(sample.scores).all():
        return CheckResult(CheckType.MOMENTS, Verdict.DISAGREE, CheckReason.SAMPLER_OUTSIDE_SUPPORT)
    statistics = compute_statistics(sample, claim.layout.labels, alpha, is_normal=False)
    agrees, figures = _summarize_statistics(statistics, sample)
    reason = CheckReason.SAMPLER_MATCHES_MOMENTS if agrees else CheckReason.SAMPLER_CONTRADICTS_MOMENTS
    return CheckResult(CheckType.MOMENTS, Verdict.from_bool(agrees), reason, figures)


def _summarize_statistics(statistics: list[Statistic], sample: ScoreSample) -> tuple[bool, dict[str, object]]:
    """Return whether all `statistics` are within their bands, and the figures of the worst one."""
    worst = max(statistics, key=lambda statistic: statistic.excess)
    return worst.excess <= 1, {"draw_count": sample.scores.shape[-1], "kind": worst.kind, "label": worst.label}
