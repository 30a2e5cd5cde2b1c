"""Importance sampling: the KL divergence of a wrong claim from the posterior, and a check of stated moments."""

from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy import special

from bayestwin.comparisons.draws.diagnostics import CONVERGENCE
from bayestwin.comparisons.estimates import Distance
from bayestwin.comparisons.exact.densities import ClaimDensity
from bayestwin.comparisons.exact.identity_check import DensityTest
from bayestwin.comparisons.monte_carlo.moments import compute_critical_value
from bayestwin.comparisons.parameters.covariance import Whitener
from bayestwin.comparisons.parameters.layout import Array, Values
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Verdict
from bayestwin.models.evaluation.mode_search import ModeSearchResult

_PROPOSAL_DOF = 5  # of the Student-t proposal, whose tails should be heavier than the posterior's
_MAX_PARETO_K = 0.7  # for reliable importance sampling (Vehtari and others, 2024)
_NORMALIZATION_TOLERANCE = 0.15  # in log density: an omitted normalizing constant is seldom so small
_ERROR_INFLATION = 1.3  # on the standard errors of weighted averages, which skewed weights understate


class _ImportanceSample(NamedTuple):
    states: Array  # (S, Q)
    log_weights: Array  # (S,); the mean weight estimates the model's normalizer


def estimate_distance(test: DensityTest) -> Distance | None:
    """Estimate KL(q ‖ p) = log p(data) − E_q[log p(θ, data) − log q(θ)], from draws of the claim q.

    Parameters
    ----------
    test : DensityTest
        The claim and the model.

    Returns
    -------
    Distance or None
        None if the claim has no sampler, or too few of its draws have a finite log ratio.
    """
    density = test.claim_density
    claim = density.claim
    transform = test.search.density.transform
    if not claim.can_draw:
        return None
    draw_count = min(_choose_draw_count(transform.size), 8 * test.max_probes)
    draws = claim.draw(draw_count, test.rng)
    states, is_inverted = density.to_states(draws, test.search.state)
    is_usable = ~transform.is_on_boundary(states) | ~is_inverted
    log_ratios = np.where(is_inverted, test.identity.target(states) - density(states), -np.inf)[is_usable]
    if np.any(log_ratios == -np.inf):
        return Distance(np.inf, 0.0, np.nan)
    count = len(log_ratios)
    if count < draw_count / 2 or not np.isfinite(log_ratios).all():
        return None

    pareto_k = _estimate_pareto_k(log_ratios)
    is_normalized = claim.is_from_library or claim.log_evidence is not None or _is_normalized(density, draws)
    normalizer_estimate = _estimate_log_normalizer(test) if is_normalized else None
    if normalizer_estimate is None:
        # The claim's own weights estimate the normalizer. They omit any mass that the claim omits, so KL is a bound.
        weights = special.softmax(log_ratios) * count
        kl = special.logsumexp(log_ratios) - np.log(count) - log_ratios.mean()
        error = (weights - log_ratios).std() / np.sqrt(count)
        return Distance(float(kl), float(error), pareto_k, at_least=True)

    log_normalizer, normalizer_error = normalizer_estimate
    terms = log_normalizer - log_ratios
    # p/q − 1 has mean 0 unless q omits some of p. As a control variate, it cancels most of the noise in a small KL.
    control_variate = np.expm1(log_ratios - log_normalizer)
    has_zero_mean = abs(control_variate.mean()) < 4 * control_variate.std() / np.sqrt(count)
    if has_zero_mean and (terms + control_variate).std() < terms.std() / 2:
        terms = terms + control_variate
    error = np.hypot(terms.std() / np.sqrt(count), normalizer_error)
    return Distance(max(float(terms.mean()), 0.0), float(error), pareto_k)


def check_moments(test: DensityTest, alpha: float) -> CheckResult:
    """Check the stated mean and covariance of a claim that has no sampler, by self-normalized importance sampling.

    Parameters
    ----------
    test : DensityTest
        The claim and the model. Their densities must match, as the draws are weighted by the model's.
    alpha : float
        The false-alarm rate.

    Returns
    -------
    CheckResult
    """
    density = test.claim_density
    moments = density.claim.moments
    assert moments is not None
    inconclusive = CheckResult(CheckType.MOMENTS, Verdict.INCONCLUSIVE, CheckReason.MOMENTS_NEED_DRAWS)
    sample = _draw_importance_sample(test.search, test.rng)
    if sample is None:
        return inconclusive
    weights = special.softmax(sample.log_weights)
    ess = 1 / np.square(weights).sum()
    if ess < 2 * CONVERGENCE.min_ess or not _estimate_pareto_k(sample.log_weights) < _MAX_PARETO_K:
        return inconclusive

    # If the moments are right, the whitened entries z have E[(1, z)(1, z)ᵀ] = I.
    w = weights[weights > 0, None]
    z = moments(density.claim.layout.flatten(density.to_claim_values(sample.states[weights > 0])))
    z = np.column_stack([np.ones(len(z)), z])
    means = (w * z).T @ z
    variances = np.square(w * z).T @ np.square(z) - 2 * means * ((w**2 * z).T @ z) + means**2 * np.square(w).sum()
    standard_errors = np.sqrt(np.maximum(variances, np.square(w).sum()))
    rows, columns = (indices[1:] for indices in np.tril_indices(len(means)))
    z_scores = (np.abs(means - np.eye(len(means))) / standard_errors)[rows, columns]
    if z_scores.max() <= _ERROR_INFLATION * compute_critical_value(alpha, len(z_scores)):
        return CheckResult(CheckType.MOMENTS, Verdict.AGREE, CheckReason.DENSITY_MATCHES_MOMENTS)
    worst = z_scores.argmax()
    figures = {"label": density.display_labels[rows[worst] - 1], "kind": "covariance" if columns[worst] else "mean"}
    return CheckResult(CheckType.MOMENTS, Verdict.DISAGREE, CheckReason.DENSITY_CONTRADICTS_MOMENTS, figures)


def _is_normalized(density: ClaimDensity, draws: Values) -> bool:
    """Return whether the claimed density q integrates to 1, by reciprocal importance sampling on its `draws`.

    If it does, g/q has mean 1 under q for any density g. Here g is a normal, fitted to the first half of the draws.
    """
    points = density.claim.layout.flatten(draws)
    training_rows, test_rows = np.array_split(np.arange(len(points)), 2)
    fitted_normal = Whitener.from_sample(points[training_rows])
    if len(training_rows) <= points.shape[1] or fitted_normal.is_singular:
        return False
    log_ratios = fitted_normal.log_density(points[test_rows]) - density.evaluate_claim(draws)[test_rows]
    return bool(abs(special.logsumexp(log_ratios) - np.log(len(test_rows))) < _NORMALIZATION_TOLERANCE)


def _choose_draw_count(dimension: int) -> int:
    return int(np.clip(200_000 // max(dimension, 1), 500, 4000))


def _estimate_log_normalizer(test: DensityTest) -> tuple[float, float] | None:
    """Return the model's log normalizer and its error: from the closed form, or by reliable importance sampling."""
    if test.solution:
        return test.solution.log_normalizer, test.solution.error
    sample = _draw_importance_sample(test.search, test.rng)
    if sample is None or not _estimate_pareto_k(sample.log_weights) < _MAX_PARETO_K:
        return None
    count = len(sample.log_weights)
    error = special.softmax(sample.log_weights).std() * np.sqrt(count)
    return float(special.logsumexp(sample.log_weights) - np.log(count)), float(error)


def _draw_importance_sample(search: ModeSearchResult, rng: np.random.Generator) -> _ImportanceSample | None:
    """Return draws from an equal mixture of Student-t's, one at each mode. Return None for a discrete model."""
    transform = search.density.transform
    modes = search.modes
    d = transform.size
    nu = _PROPOSAL_DOF
    if len(transform.integer_columns):
        return None
    centers = transform.unconstrain(modes.states)
    count = 5 * _choose_draw_count(d) // len(modes)
    t = rng.standard_normal((len(modes), count, d)) / np.sqrt(rng.chisquare(nu, (len(modes), count, 1)) / nu)
    u = (centers[:, None] + t @ modes.scale_matrices.mT).reshape(-1, d)

    squared_distances = np.square(np.linalg.solve(modes.scale_matrices, (u - centers[:, None]).mT)).sum(axis=1)
    log_components = (
        -(nu + d) / 2 * np.log1p(squared_distances / nu) - np.linalg.slogdet(modes.scale_matrices)[1][:, None]
    )
    log_constant = special.gammaln((nu + d) / 2) - special.gammaln(nu / 2) - d / 2 * np.log(nu * np.pi)
    log_proposal = special.logsumexp(log_components, axis=0) + log_constant - np.log(len(modes))
    log_target = search.density.compute_log_densities(search.state[None], u[None])[0]
    states, _ = transform.constrain(search.state, u)
    return _ImportanceSample(states, np.where(np.isfinite(log_target), log_target - log_proposal, -np.inf))


def _estimate_pareto_k(log_weights: Array) -> float:
    """Return the PSIS tail shape k of `log_weights` (S,), or NaN if the largest weights are equal and have no tail."""
    try:
        return float(array_stats.psislw(-log_weights[np.isfinite(log_weights)])[1])
    except ValueError:
        return np.nan
