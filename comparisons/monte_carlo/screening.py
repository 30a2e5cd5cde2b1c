"""Screening before the test: whether the draws converged, have enough digits, and satisfy the claim's constraints.

Rounding to a step h adds about h²/12 to a variance. That matters only where the test could detect it, which may be
in one narrow direction of a correlated posterior, or at the edge of the support. So the claim's own draws are
rounded in the same way, to measure how far their scores move.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from bayestwin.comparisons.claim import SCORE_CAP, Claim
from bayestwin.comparisons.draws.diagnostics import create_draws_check, diagnose_chains
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.monte_carlo.moments import SeriesEstimate, compute_critical_value
from bayestwin.comparisons.monte_carlo.scores import ScoreMap, compute_scores
from bayestwin.comparisons.parameters.covariance import Whitener
from bayestwin.comparisons.parameters.digits import MIN_FILE_DIGITS, Digits, is_integer_valued
from bayestwin.comparisons.parameters.layout import TINY, Array, Layout, Values, Variable
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, Result, Verdict


@dataclass(frozen=True)
class RoundingLimits:
    """The thresholds at which the rounding of saved draws matters to the test."""

    constraint_tolerance: float = 1e-3  # for a simplex or a symmetric matrix: files have as few as six digits
    max_harmless_shift: float = 0.5  # standard errors: the test's safety factor covers a smaller shift
    max_explained_error: float = 6  # standard errors from the rounded claim: draws that are further disagree
    simulated_values: int = 20_000  # drawn from the claim and rounded, over all parameters: bounds the cost
    min_simulated_draws: int = 2000  # which estimate a shift in a score to about 0.02
    dithered_quantiles: tuple[float, float] = (0.15, 0.85)  # draws between them are far from any bound


_ROUNDING = RoundingLimits()


def screen_draws(draws: Draws, layout: Layout, alpha: float, claim: Claim | None = None) -> tuple[Array, Result]:
    """Decide whether draws can be tested, and return them as points.

    Parameters
    ----------
    draws : Draws
        A sampler's output.
    layout : Layout
        The variables to select from it.
    alpha : float
        The test's false-alarm rate.
    claim : Claim, optional
        It shows how rounding would affect the test. Without one, only rounding to six or more digits is detected.

    Returns
    -------
    points : array (chain, draw, d)
        The free entries, dithered if they were rounded.
    screening : Result
        The diagnostics. It has a check only if the draws cannot be tested, or violate a variable's constraint.
    """
    values = draws.select(layout)
    if not all(value.size for value in values.values()):
        raise ValueError("there are no draws")
    points = layout.flatten(values)
    diagnostics = diagnose_chains(points, layout.labels, draws.divergences)
    rounding = _RoundedDraws.detect(points, layout, claim) if np.isfinite(diagnostics.ess) else None
    if rounding:
        failure = rounding.find_failure(layout.labels, alpha) or _find_rounding_outside_subspace(layout, values)
        diagnostics = replace(diagnostics, failure=failure or diagnostics.failure)
        points = rounding.dither_points()
    if diagnostics.failure:
        return points, Result([diagnostics.failure], diagnostics, alpha)
    violations = [
        create_draws_check(
            Verdict.DISAGREE, CheckReason.CONSTRAINT_VIOLATED, name=variable.name, constraint=variable.kind
        )
        for variable in layout.variables
        if not _is_constraint_satisfied(variable, values[variable.name])
    ]
    return points, Result(violations, diagnostics, alpha)


def _find_rounding_outside_subspace(layout: Layout, values: Values) -> CheckResult | None:
    """Return a failed check if fixed decimals explain why `values` violate a linear constraint, such as a zero sum."""
    subspace = layout.subspace
    if not subspace:
        return None
    entries = layout.flatten_with_implied(values)
    if not np.isfinite(entries).all():
        return None
    steps = np.array([_infer_decimal_step(column) for column in np.moveaxis(entries, 2, 0)])
    residuals = np.abs(subspace.compute_residuals(entries))
    is_violated = np.sqrt(np.square(residuals).mean(axis=0)) > subspace.max_residual_sds
    max_rounded_residuals = subspace.max_residual_sds + np.abs(subspace.normals) @ steps / 2
    if is_violated.any() and np.all(residuals <= max_rounded_residuals):
        return _report_too_few_digits(layout.implied_labels[is_violated.argmax()], steps.max())
    return None


def _infer_decimal_step(values: Array) -> float:
    """Return the step of `values` that have fixed decimals; 0 for integers, which satisfy a constraint exactly."""
    return Digits.from_draws(values.ravel()).fixed_step % 1


def _is_constraint_satisfied(variable: Variable, values: Array) -> bool:
    """Return whether `values` satisfy the constraint of `variable`. Rounding moves a sum by half a step per entry."""
    tolerance = _ROUNDING.constraint_tolerance
    if variable.kind == "simplex" and np.isfinite(values).all():
        tolerance += variable.shape[-1] * _infer_decimal_step(values) / 2
    return variable.is_satisfied_by(values, tolerance)


class _GridCause(IntEnum):
    """Why an entry's draws lie on a grid, in order of increasing evidence for rounding."""

    NOT_ROUNDING = 0  # there is no grid, or the quantity is discrete
    AMBIGUOUS = 1  # moments alone do not say whether the quantity is discrete
    ROUNDING = 2  # the claim is continuous
    LAST_DIGIT = 3  # the step is the last of all the digits that a file or a float32 has


@dataclass(frozen=True)
class _RoundedDraws:
    """Draws that were rounded, with unrounded draws of the claim on which that rounding is simulated."""

    points: Array  # as given, (chain, draw, d)
    digits: list[Digits]  # of each entry; the default where the grid is not attributed to rounding
    cause: _GridCause  # the strongest among the entries
    claim_points: Array  # (S, d)
    score_map: ScoreMap
    is_shape_claimed: bool  # whether more than moments is claimed

    @classmethod
    def detect(cls, points: Array, layout: Layout, claim: Claim | None) -> _RoundedDraws | None:
        """Return the rounding of the finite `points` (chain, draw, d), or None if they show none.

        Without a `claim`, independent normals with the points' means and sds are used as one.
        """
        size = points.shape[2]
        flat_points = points.reshape(-1, size)
        inferred_digits = [Digits.from_draws(column) for column in flat_points.T]
        if not any(digits.is_rounded for digits in inferred_digits):
            return None
        draw_count = max(_ROUNDING.simulated_values // size, _ROUNDING.min_simulated_draws)
        rng = np.random.default_rng(0)
        score_map: ScoreMap
        if claim is None:
            mean = flat_points.mean(axis=0)
            sd = flat_points.std(axis=0) + TINY
            claim_points = rng.normal(mean, sd, (draw_count, size))
            score_map = Whitener(mean, np.diag(sd))
        else:
            claim_points = layout.flatten(claim.draw(draw_count, rng))
            has_only_sampler = claim.has_sampler and not claim.has_scores
            score_map = Whitener.from_sample(claim_points) if has_only_sampler else claim.compute_scores
        is_shape_claimed = claim is not None and (claim.has_sampler or claim.has_scores)
        causes = [
            _classify_grid(digits, column, claim_column, is_shape_claimed)
            for digits, column, claim_column in zip(inferred_digits, flat_points.T, claim_points.T, strict=True)
        ]
        if max(causes) == _GridCause.NOT_ROUNDING:
            return None
        rounding_digits = [
            Digits() if cause == _GridCause.NOT_ROUNDING else digits
            for digits, cause in zip(inferred_digits, causes, strict=True)
        ]
        return cls(points, rounding_digits, max(causes), claim_points, score_map, is_shape_claimed)

    def find_failure(self, labels: list[str], alpha: float) -> CheckResult | None:
        """Return a failed check, about one of the `labels`, if the test at `alpha` would mistake rounding for an error.

        Return None if it cannot detect the rounding, or if the draws differ from the claim by more than that explains.
        """
        rounded_points = self._apply_digits(Digits.round_values, self.claim_points)
        unrounded_scores = self._compute_scores(self.claim_points)
        rounded_scores = self._compute_scores(rounded_points)
        score_errors = (rounded_scores - unrounded_scores)[:, 0]
        added_covariance = score_errors @ score_errors.T / len(rounded_points)
        # The entries of the scores' covariance have standard errors of √(2 / ESS).
        max_harmless_ess = 2 * _ROUNDING.max_harmless_shift**2 / max(float(np.square(added_covariance).sum()), TINY)
        if self.points[..., 0].size <= max_harmless_ess:
            return None
        observed = SeriesEstimate.from_values(_stack_moment_series(self._compute_scores(self.points)))
        variance_ess = observed.ess[len(labels) : 2 * len(labels)]
        if variance_ess.max() <= max_harmless_ess:
            return None

        unrounded_series = _stack_moment_series(unrounded_scores)
        rounded_series = _stack_moment_series(rounded_scores)
        rms_score_errors = np.sqrt(np.diag(added_covariance))
        if not self._can_explain(observed, unrounded_series, rounded_series, rms_score_errors, alpha):
            return None
        mean_errors = np.abs(rounded_points - self.claim_points).mean(axis=0)
        worst = int(np.argmax(mean_errors / (self.claim_points.std(axis=0) + TINY)))
        step = float(self.digits[worst].compute_step(np.abs(self.points[..., worst]).max()))
        return _report_too_few_digits(labels[worst], step)

    def dither_points(self) -> Array:
        """Return the points (chain, draw, d), with the central ones spread uniformly over their rounding intervals.

        The test of shape would detect even a fine grid there, since it counts the draws very near the centre.
        """
        if not self.is_shape_claimed:
            return self.points
        low, high = np.quantile(self.claim_points, _ROUNDING.dithered_quantiles, axis=0)
        is_central = np.all((self.points >= low) & (self.points <= high), axis=2)
        points = self.points.copy()
        points[is_central] = self._apply_digits(Digits.dither_values, points[is_central])
        is_count = [is_integer_valued(column) for column in self.claim_points.T]
        return np.where(is_count, np.round(points), points)

    def _can_explain(
        self,
        observed: SeriesEstimate,
        unrounded_series: Array,
        rounded_series: Array,
        rms_score_errors: Array,
        alpha: float,
    ) -> bool:
        """Return whether the `observed` moments are those of the claim once it is rounded.

        The two series are the claim's. Rounding moves its scores by `rms_score_errors` (d,).

        Moments do not say whether a quantity is discrete. Multiples of 0.1 then count as rounded only if the unrounded
        claim does not fit them; and integers only if they are also no more skewed than a normal.
        """
        size = len(rms_score_errors)
        claim_draw_count = len(self.claim_points)
        unrounded = SeriesEstimate.from_values(unrounded_series, is_independent=True)
        rounding_effect = SeriesEstimate.from_values(rounded_series - unrounded_series, is_independent=True)
        error_variance = np.maximum(observed.variance, unrounded.variance) / observed.ess
        if self.is_shape_claimed:
            error = observed.mean - unrounded.mean
            error_variance = error_variance + unrounded.variance / claim_draw_count
        else:
            error = observed.mean - np.r_[np.zeros(size), np.ones(size), 1, np.zeros(size)]
        residual = np.abs(error - rounding_effect.mean)
        residual_sd = np.sqrt(error_variance + rounding_effect.variance / claim_draw_count)

        if self.cause >= _GridCause.ROUNDING:
            tolerance = _ROUNDING.max_explained_error * residual_sd
            if self.cause == _GridCause.LAST_DIGIT:
                # The last digit may have been rounded twice, or no shape may be claimed, so the simulation is inexact.
                # A mean and an sd still move by no more than the draws do.
                variance_errors = (1 + rms_score_errors) ** 2 - 1
                tolerance += np.r_[rms_score_errors, variance_errors, variance_errors.mean(), np.full(size, np.inf)]
            return bool(np.all(np.minimum(residual, np.abs(error)) <= tolerance))

        max_z_score = compute_critical_value(alpha, len(error))
        moment_count = 2 * size + 1  # the means, the variances and the radius, which precede the skews
        is_tested = np.r_[np.ones(moment_count, dtype=bool), [digits.fixed_step >= 1 for digits in self.digits]]
        fits_unrounded = np.all((np.abs(error) <= max_z_score * np.sqrt(error_variance))[:moment_count])
        fits_rounded = np.all((residual <= max_z_score * residual_sd)[is_tested])
        return bool(fits_rounded and not fits_unrounded)

    def _apply_digits(self, operation: Callable[[Digits, Array, np.random.Generator], Array], points: Array) -> Array:
        """Apply `operation`, a method of `Digits`, to each column of `points` (S, d) with that column's digits."""
        rng = np.random.default_rng(1)
        columns = zip(self.digits, points.T, strict=True)
        return np.column_stack([operation(digits, column, rng) for digits, column in columns])

    def _compute_scores(self, points: Array) -> Array:
        """Return the scores (d, chain, draw) of `points`, and the largest score where rounding left the support."""
        return np.nan_to_num(compute_scores(self.score_map, points).scores, nan=SCORE_CAP)


def _report_too_few_digits(label: str, step: float) -> CheckResult:
    return create_draws_check(Verdict.INCONCLUSIVE, CheckReason.TOO_FEW_DIGITS, label=label, step=step)


def _classify_grid(digits: Digits, draws: Array, claim_draws: Array, is_shape_claimed: bool) -> _GridCause:
    """Return why one entry's `draws` (S,) have these `digits`, given the unrounded `claim_draws` (S′,)."""
    if not digits.is_rounded or len(np.unique(claim_draws)) <= len(claim_draws) / 2:
        return _GridCause.NOT_ROUNDING
    max_magnitude = np.abs(draws).max()
    step = digits.compute_step(max_magnitude)
    if step <= 1 and is_integer_valued(claim_draws):  # a count so large that its values seldom repeat
        return _GridCause.NOT_ROUNDING
    if step != 1 and max_magnitude >= step * 10 ** (MIN_FILE_DIGITS - 1):  # no discrete quantity has so fine a step
        return _GridCause.LAST_DIGIT
    if is_shape_claimed:
        return _GridCause.ROUNDING
    is_indicator = step == 1 and max_magnitude == 1 and draws.min() == 0
    return _GridCause.NOT_ROUNDING if is_indicator else _GridCause.AMBIGUOUS


def _stack_moment_series(scores: Array) -> Array:
    """Return the (3d + 1, chain, draw) series of the means, variances, radius and skews of `scores`."""
    squares = np.square(scores)
    return np.concatenate([scores, squares, squares.mean(axis=0, keepdims=True), (squares - 3) * scores])
