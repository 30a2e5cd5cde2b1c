"""An exchangeable-pair test of whether a claim's sampler draws from the claim's density.

If it does, a draw x and the result x′ of one Metropolis–Hastings step from it are exchangeable. So for any test
function g, each D = g(x′) − g(x) is symmetric about 0, and by Hoeffding's inequality |∑D| / √∑D² exceeds t with
probability under 2 exp(−t²/2). That needs no normalizing constant, no moments and no large sample.

If the sampler instead draws from the density times 1 + δg, that statistic is about δ√∑D² / 2, which gives the
test's resolution.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from bayestwin.comparisons.exact.densities import ClaimDensity
from bayestwin.comparisons.parameters.covariance import Whitener
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import NO_RESOLUTION, CheckResult, CheckType, Resolution, Verdict
from bayestwin.models.evaluation.transforms import Mask, compute_cholesky

type _Proposal = Callable[[Array], tuple[Array, Array | float]]
"""A function from points x (S, d) to proposed points x′ and the log Hastings ratio, log q(x | x′) − log q(x′ | x)."""

_PILOT_SIZE = 100  # draws on which each proposal is tried
_AUTOCORRELATIONS = (0.0, 0.8, 0.97)  # of the Crank–Nicolson proposals
_MAX_Z = 4.0  # standardized entries are clipped to this, as outliers would only add noise
_UNDERFLOW_THRESHOLD = 1e-290  # a smaller entry has lost precision
_SIMPLEX_THRESHOLD = 1e-12  # a smaller entry of a simplex has lost precision in the sum to 1
_POWER = 0.95  # with which an error the size of the resolution is detected
_MAX_SIZE_FOR_CORRELATIONS = 100  # free entries


class _Points(NamedTuple):
    x: Array  # the claim's free entries, (S, d)
    log_densities: Array  # the claim's, (S,)

    @classmethod
    def concatenate(cls, batches: Sequence[_Points]) -> _Points:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def select_rows(self, rows: slice | Mask) -> _Points:
        return _Points(self.x[rows], self.log_densities[rows])


class _Standardizer:
    """Two maps to values of order one, a whitening and a rank transform, fitted to `training_draws` (S, d)."""

    def __init__(self, training_draws: Array) -> None:
        self.training_draws = training_draws
        draw_count, dimension = training_draws.shape
        sd = training_draws.std(axis=0)
        diagonal = Whitener(training_draws.mean(axis=0), np.diag(np.where(sd > 0, sd, 1)))
        full = Whitener.from_sample(training_draws) if draw_count > 4 * dimension else diagonal
        self.whitener = diagonal if full.is_singular else full
        self._quantiles = np.quantile(training_draws, np.linspace(0, 1, 33), axis=0)

    def to_z_scores(self, x: Array) -> Array:
        """Return `x` (S, d), whitened and clipped."""
        return np.clip(self.whitener(x), -_MAX_Z, _MAX_Z)

    def to_ranks(self, x: Array) -> Array:
        """Return the rank of each entry of `x` (S, d) among the training draws, scaled to run from −1 to 1."""
        indices = [np.searchsorted(edges, column) for edges, column in zip(self._quantiles.T, x.T, strict=True)]
        return np.asarray(2 * np.column_stack(indices) / len(self._quantiles) - 1)


def choose_draw_count(dimension: int) -> int:
    """Return the number of draws for a claim with `dimension` free entries. With few, 0.07 sd in a mean is detected."""
    return int(np.clip(120_000 // dimension, 4000, 24_000))


def check_sampler(
    density: ClaimDensity, draws: Array, alpha: float, rng: np.random.Generator
) -> tuple[CheckResult, Resolution]:
    """Test a claim's draws against its density.

    Parameters
    ----------
    density : ClaimDensity
    draws : array (S, d)
        Of the claim's free entries. The first sixth are not tested, but train the proposals and the test functions.
    alpha : float
        The false-alarm rate.
    rng : numpy.random.Generator

    Returns
    -------
    check : CheckResult
    resolution : Resolution
        The smallest errors that the test detects in the median parameter.
    """

    def report(verdict: Verdict, reason: CheckReason, **figures: object) -> CheckResult:
        return CheckResult(CheckType.SAMPLER, verdict, reason, {"draw_count": len(draws), **figures})

    labels = density.display_labels
    is_discrete = density.is_discrete[density.claim.layout.free_mask]
    is_constant = ~is_discrete & (np.ptp(draws, axis=0) == 0)
    if is_constant.any():
        return report(Verdict.DISAGREE, CheckReason.SAMPLER_CONSTANT, label=labels[is_constant.argmax()]), NO_RESOLUTION
    training_draws, x = np.split(draws, [len(draws) // 6])
    x = x[~_is_rounded_to_bound(density, x)]
    if len(x) < 2 * _PILOT_SIZE:
        return report(Verdict.INCONCLUSIVE, CheckReason.SAMPLER_ON_BOUND), NO_RESOLUTION
    points = _Points(x, _evaluate_density(density, x))
    if (points.log_densities == -np.inf).any():
        return report(Verdict.DISAGREE, CheckReason.SAMPLER_AT_ZERO_DENSITY), NO_RESOLUTION

    standardizer = _Standardizer(training_draws)
    points = points.select_rows(points.log_densities < np.inf)
    before, after = _generate_pairs(density, points, standardizer, is_discrete, rng)
    quantity_groups, statistic_groups = zip(*_iter_statistics(before, after, standardizer, labels), strict=True)
    statistics = np.concatenate(statistic_groups)
    threshold = np.sqrt(2 * np.log(2 * len(statistics) / alpha))  # Hoeffding's bound, with Bonferroni's correction
    resolution = _estimate_resolution(before.x, after.x, threshold)
    if statistics.max() <= threshold:
        return report(Verdict.AGREE, CheckReason.SAMPLER_MATCHES_DENSITY), resolution
    quantity = list(itertools.chain(*quantity_groups))[statistics.argmax()]
    return report(Verdict.DISAGREE, CheckReason.SAMPLER_CONTRADICTS_DENSITY, quantity=quantity), resolution


def _estimate_resolution(before: Array, after: Array, threshold: float) -> Resolution:
    """Return the resolution for the median parameter, from the draws (S, d) `before` and `after` a Metropolis step.

    With z a standardized parameter, a factor 1 + δz moves its mean by δ sds, and 1 + δz² changes its sd by about δ.
    """
    varies = before.std(axis=0) > 0
    if not varies.any():
        return NO_RESOLUTION
    pairs = np.stack([before[:, varies], after[:, varies]])
    z = np.clip((pairs - pairs[0].mean(axis=0)) / pairs[0].std(axis=0), -_MAX_Z, _MAX_Z)
    norms = [np.median(np.linalg.norm(g[1] - g[0], axis=0)) for g in (z, z**2)]
    return Resolution(*(2 * (threshold + special.ndtri(_POWER)) / np.array(norms)).tolist())


def _generate_pairs(
    density: ClaimDensity, points: _Points, standardizer: _Standardizer, is_discrete: Mask, rng: np.random.Generator
) -> tuple[_Points, _Points]:
    """Return draws before and after one Metropolis–Hastings step.

    The proposals with the largest squared jump distance are chosen on a pilot sample, which is not returned.
    """
    pilot = points.select_rows(slice(_PILOT_SIZE))

    def run_step(proposal: _Proposal, current: _Points) -> _Points:
        x, log_hastings_ratio = proposal(current.x)
        log_densities = np.where(_is_rounded_to_bound(density, x), -np.inf, _evaluate_density(density, x))
        log_acceptance = log_densities - current.log_densities + log_hastings_ratio
        is_accepted = (log_densities < np.inf) & (log_acceptance > -rng.exponential(size=len(x)))
        return _Points(
            np.where(is_accepted[:, None], x, current.x), np.where(is_accepted, log_densities, current.log_densities)
        )

    def measure_jump_distance(proposal: _Proposal) -> float:
        jumps = standardizer.to_ranks(run_step(proposal, pilot).x) - standardizer.to_ranks(pilot.x)
        return float(np.square(jumps).sum())

    proposals = sorted(_list_proposals(standardizer, is_discrete, rng), key=measure_jump_distance)[-2:]
    if is_discrete.any():  # a value that the sampler never returns is detected only by a step onto it
        unit_step = _create_unit_step_proposal(is_discrete, rng)
        proposals = [proposals[-1], unit_step, unit_step]
    before = [points.select_rows(slice(len(pilot.x) + index, None, len(proposals))) for index in range(len(proposals))]
    after = [run_step(proposal, batch) for proposal, batch in zip(proposals, before, strict=True)]
    return _Points.concatenate(before), _Points.concatenate(after)


def _iter_statistics(
    before: _Points, after: _Points, standardizer: _Standardizer, labels: list[str]
) -> Iterator[tuple[list[str], Array]]:
    """Yield groups of test functions g: the quantity that each measures, and its statistic |∑D| / √∑D²."""

    def normalize_sum(total: Array, sum_of_squares: Array) -> Array:
        return np.where(sum_of_squares > np.sqrt(np.finfo(float).eps), np.abs(total) / np.sqrt(sum_of_squares), 0)

    def compute_statistics(differences: Array) -> Array:
        return normalize_sum(differences.sum(axis=0), np.square(differences).sum(axis=0))

    z0 = standardizer.to_z_scores(before.x)
    z1 = standardizer.to_z_scores(after.x)
    rank0 = standardizer.to_ranks(before.x)
    rank1 = standardizer.to_ranks(after.x)
    for quantity, differences in [
        ("location", z1 - z0),
        ("location", rank1 - rank0),
        ("scale", z1 * z1 - z0 * z0),
        ("scale", rank1 * rank1 - rank0 * rank0),
        ("skewness", z1 * (z1 * z1 - 3) - z0 * (z0 * z0 - 3)),
    ]:
        yield [f"the {quantity} of {label}" for label in labels], compute_statistics(differences)
    density_differences = np.arcsinh(after.log_densities - before.log_densities)
    radius_differences = (z1 * z1 - z0 * z0).sum(axis=1)
    yield ["their overall scale"] * 2, compute_statistics(np.column_stack([density_differences, radius_differences]))
    if 1 < len(labels) <= _MAX_SIZE_FOR_CORRELATIONS:
        rows, columns = np.tril_indices(len(labels), -1)
        sums_of_squares = (z1 * z1).T @ (z1 * z1) + (z0 * z0).T @ (z0 * z0) - 2 * (z0 * z1).T @ (z0 * z1)
        statistics = normalize_sum(z1.T @ z1 - z0.T @ z0, sums_of_squares)[rows, columns]
        pairs = zip(rows, columns, strict=True)
        yield [f"the correlation of {labels[j]} and {labels[i]}" for i, j in pairs], statistics


def _list_proposals(standardizer: _Standardizer, is_discrete: Mask, rng: np.random.Generator) -> list[_Proposal]:
    """Return the candidate proposals, with several step sizes and fractions of the entries."""
    draws = standardizer.training_draws
    d = len(is_discrete)
    if is_discrete.any():
        proposals = [_create_resampling_proposal(draws, is_discrete, fraction, rng) for fraction in (1, d**-0.5)]
    else:
        proposals = [_create_crank_nicolson_proposal(standardizer.whitener, rho, rng) for rho in _AUTOCORRELATIONS]
    for step_size in (1, min(0.3, d**-0.5)):
        proposals.append(_create_difference_proposal(draws, is_discrete, step_size, 1, rng))
    for fraction in (1.5 / d, d**-0.5):
        if fraction < 1:
            proposals.append(_create_difference_proposal(draws, is_discrete, 1, fraction, rng))
    return proposals


def _create_crank_nicolson_proposal(whitener: Whitener, rho: float, rng: np.random.Generator) -> _Proposal:
    """Return the preconditioned Crank–Nicolson proposal z′ = ρz + √(1 − ρ²)ε, in the coordinates of `whitener`."""

    def propose(x: Array) -> tuple[Array, Array]:
        z = whitener(x)
        new_z = rho * z + np.sqrt(1 - rho**2) * rng.standard_normal(z.shape)
        return whitener.mean + new_z @ whitener.cholesky_factor.T, (np.square(new_z) - np.square(z)).sum(axis=1) / 2

    return propose


def _create_difference_proposal(
    draws: Array, is_discrete: Mask, step_size: float, fraction: float, rng: np.random.Generator
) -> _Proposal:
    """Return a differential-evolution proposal, which is symmetric.

    It moves a `fraction` of the entries by `step_size` times the difference of two of the `draws` (S, d).
    """

    def propose(x: Array) -> tuple[Array, float]:
        first, second = draws[rng.integers(len(draws), size=(2, len(x)))]
        steps = step_size * (first - second) * (rng.random(x.shape) < fraction)
        return x + np.where(is_discrete, np.trunc(steps), steps), 0.0

    return propose


def _create_resampling_proposal(
    draws: Array, is_discrete: Mask, fraction: float, rng: np.random.Generator
) -> _Proposal:
    """Return a proposal that redraws a `fraction` of the discrete entries, each from its values in `draws` (S, d)."""
    columns = np.sort(draws[:, is_discrete], axis=0).T

    def count_matches(values: Array) -> Array:
        """Return how often each entry of `values` (S, n) occurs among the draws."""
        pairs = zip(columns, values.T, strict=True)
        return np.column_stack([column.searchsorted(x, "right") - column.searchsorted(x) for column, x in pairs])

    def propose(x: Array) -> tuple[Array, Array]:
        current = x[:, is_discrete]
        redrawn = columns[np.arange(len(columns)), rng.integers(len(draws), size=current.shape)]
        is_redrawn = rng.random(current.shape) < fraction
        proposed = x.copy()
        proposed[:, is_discrete] = np.where(is_redrawn, redrawn, current)
        log_ratios = np.log(count_matches(current) / count_matches(redrawn))
        return proposed, np.where(is_redrawn, log_ratios, 0).sum(axis=1)

    return propose


def _create_unit_step_proposal(is_discrete: Mask, rng: np.random.Generator) -> _Proposal:
    """Return a symmetric proposal that adds ±1 to one discrete entry."""

    def propose(x: Array) -> tuple[Array, float]:
        proposed = x.copy()
        columns = rng.choice(np.flatnonzero(is_discrete), len(x))
        proposed[np.arange(len(x)), columns] += rng.choice([-1, 1], len(x))
        return proposed, 0.0

    return propose


def _is_rounded_to_bound(density: ClaimDensity, x: Array) -> Mask:
    """Return whether each point of `x` (S, d) has an entry that rounds to 0 or 1, as half of Gamma(0.001)'s do."""
    layout = density.claim.layout
    entries = np.hstack([value.reshape(len(x), value[:1].size) for value in layout.unflatten(x).values()])
    is_simplex = np.concatenate(
        [np.full(variable.free_mask.size, variable.kind == "simplex") for variable in layout.variables]
    )
    is_near_zero = np.abs(entries) < np.where(is_simplex, _SIMPLEX_THRESHOLD, _UNDERFLOW_THRESHOLD)
    return np.asarray(((is_near_zero | (entries == 1)) & ~density.is_discrete).any(axis=1))


def _evaluate_density(density: ClaimDensity, x: Array) -> Array:
    """Return the claim's log density (S,) at its free entries `x` (S, d).

    Outside a simplex or the positive definite matrices it is −∞, and the claim is not called.
    """
    layout = density.claim.layout
    values = layout.unflatten(x)
    in_domain = np.ones(len(x), dtype=bool)
    for variable in layout.variables:
        if variable.kind != "plain":
            value = values[variable.name]
            is_valid = value > 0 if variable.kind == "simplex" else np.isfinite(compute_cholesky(value))
            in_domain &= is_valid.reshape(len(x), -1).all(axis=1)
    log_densities = np.full(len(x), -np.inf)
    log_densities[in_domain] = density.evaluate_claim({name: value[in_domain] for name, value in values.items()})
    return np.where(np.isnan(log_densities), -np.inf, log_densities)
