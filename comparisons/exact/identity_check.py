"""The density identity and the log evidence of one claim, as checks with a verdict and a reason."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from bayestwin.comparisons.claim import BadClaimError
from bayestwin.comparisons.derivation.evidence import UNIT_MASS, NoEvidenceReason, PriorMass
from bayestwin.comparisons.derivation.identity import (
    BULK_SIZE,
    MAX_TOLERANCE,
    DensityIdentity,
    Fault,
    IdentityResult,
    generate_probes,
)
from bayestwin.comparisons.derivation.printing import format_array
from bayestwin.comparisons.derivation.solution import Solution, solve_or_none
from bayestwin.comparisons.exact.densities import ClaimDensity, NotApplicableError
from bayestwin.comparisons.parameters.layout import Array, Values
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Verdict
from bayestwin.models.evaluation.mode_search import NEGLIGIBLE_DROP, ModeSearchResult
from bayestwin.models.evaluation.transforms import Interval, Mask, get_columns

_CLAIM_DRAW_COUNT = 128  # that serve as probes
_MAX_JACOBIAN_COST = 3e10  # probes times the cube of the number of derived entries: about a second
_MIN_PROBES = 48
_MAX_INVERSION_ERROR = 1e-5  # in sds: far under the step over which the identity measures noise, so that it shows there
_INVERSION_ERROR_FACTOR = 10  # times the inversion error at the mode, if that is a larger limit
_COVARIANCE_ROUNDING = 1e-12  # relative: float64's, in a difference of covariances 1e4 times as large
_MAX_LOCATION_ENTRIES = 3


@dataclass(frozen=True)
class DensityTest:
    """The density identity between one claim and the model. Each step is computed on first use."""

    claim_density: ClaimDensity
    search: ModeSearchResult  # of the model's density, marginalized to the claimed variables
    rng: np.random.Generator

    @functools.cached_property
    def identity(self) -> DensityIdentity:
        """The model's side of the identity."""
        return DensityIdentity(
            self.search.density.log_density_function, self.search.density.transform, self.search.scale_matrix
        )

    @functools.cached_property
    def claim_draws(self) -> tuple[Array, Mask]:
        """The claim's draws as states (S, Q), and whether a state was found for each, (S,)."""
        claim = self.claim_density.claim
        if not claim.can_draw:
            return self.search.state[None][:0], np.empty(0, dtype=bool)
        draws = claim.draw(min(_CLAIM_DRAW_COUNT, self.max_probes // 4), self.rng)
        is_finite = claim.find_finite(draws)
        finite_draws = {name: value[is_finite] for name, value in draws.items()}
        return self.claim_density.to_states(finite_draws, self.search.state)

    @functools.cached_property
    def probes(self) -> Array:
        """The states (S, Q) at which the identity is tested: from the model's density, and from the claim's draws."""
        density = self.claim_density
        draws, is_inverted = self.claim_draws
        draws = draws[is_inverted]
        columns = get_columns([block for block in density.claimed_blocks if isinstance(block, Interval)])
        overdispersed = draws[: len(draws) // 4].copy()
        overdispersed[:, columns] += 2 * (overdispersed[:, columns] - self.search.state[columns])
        states = generate_probes(self.search, np.vstack([draws, overdispersed]), self.rng)
        for block in density.angle_blocks:  # outside this range a circular density is periodic, and PyMC's is zero
            angles = states[:, block.columns]
            states = states[((block.low <= angles) & (angles <= block.high)).all(axis=1)]
        return self._select_invertible(states) if density.source_transform.size else states

    @functools.cached_property
    def identity_result(self) -> IdentityResult:
        """The outcome of the identity at the probes, after checks that the claim's density is usable."""
        density = self.claim_density
        bulk_values = density.to_claim_values(self.probes[:4])
        log_densities = density.evaluate_claim(bulk_values)
        if not np.isfinite(log_densities).any() and not np.isfinite(density(self.probes)).any():
            density.claim.log_density(bulk_values)  # if it raises at every probe, the user gets that exception
        if not np.array_equal(log_densities, density.evaluate_claim(bulk_values), equal_nan=True):
            raise BadClaimError(
                "the claimed density is random: log_density returned two values at one point; make it deterministic"
            )
        draws, is_inverted = self.claim_draws
        draws = draws[is_inverted & ~self.search.density.transform.is_on_boundary(draws)]
        if density.claim.is_from_library and len(draws):
            log_densities = density.evaluate_claim(density.to_claim_values(draws))
            if not np.isfinite(log_densities).any():
                raise NotApplicableError(CheckReason.SCIPY_OVERFLOW)
        return self.identity.test(density, self.probes, self.rng)

    @functools.cached_property
    def solution(self) -> Solution | None:
        """The closed form of the model's side, if it has one."""
        return solve_or_none(self.search, self.rng)

    @functools.cached_property
    def check(self) -> CheckResult:
        """The verdict on the claim's density."""
        result = self.identity_result
        draws, is_inverted = self.claim_draws
        if not is_inverted.all():
            # Newton's method ends far in a tail if the model cannot give the value, and in the bulk if it only stalled.
            end_states = draws[~is_inverted]
            model_density = self.search.density
            log_densities = model_density.compute_log_densities(
                end_states, model_density.transform.unconstrain(end_states)[:, None]
            )
            if not (log_densities > self.search.modes.log_densities[0] - NEGLIGIBLE_DROP).all():
                figures = {"count": np.sum(~is_inverted), "draw_count": len(draws)}
                return CheckResult(CheckType.DENSITY, Verdict.DISAGREE, CheckReason.UNREACHABLE_VALUES, figures)
        claim = self.claim_density.claim
        if result.fault is Fault.NOT_CONSTANT and claim.is_normal and claim.moments:
            tolerance = _COVARIANCE_ROUNDING * claim.moments.variance_inflation
            relaxed = replace(self.identity, min_tolerance=tolerance)
            is_looser = tolerance > self.identity.min_tolerance
            if is_looser and not relaxed.test(self.claim_density, self.probes, self.rng).fault:
                raise NotApplicableError(CheckReason.ILL_CONDITIONED_CLAIM)
        return check_density(result, self._format_location(result.worst_state))

    @property
    def max_probes(self) -> int:
        """The number of probes at which the Jacobian of the derived entries is affordable."""
        return max(int(_MAX_JACOBIAN_COST / max(self.claim_density.source_transform.size, 1) ** 3), _MIN_PROBES)

    def is_match_at(self, values: Values) -> bool:
        """Return whether the identity also holds at these `values` (S, ...) of the claim's variables."""
        states, is_inverted = self.claim_density.to_states(values, self.search.state)
        states = np.vstack([self.probes, states[~self.search.density.transform.is_on_boundary(states)]])
        return bool(is_inverted.all()) and not self.identity.test(self.claim_density, states, self.rng).fault

    def estimate_evidence_tolerance(self) -> float:
        """Return the tolerance of the constant, which has the rounding error of terms that cancel between probes."""
        rounding_error = self.identity.estimate_rounding_error(self.claim_density, self.probes[:1], self.rng)[0]
        return self.identity_result.tolerance + float(rounding_error)

    def _select_invertible(self, states: Array) -> Array:
        """Return at most `max_probes` of `states` (S, Q), at which the derived entries determine their sources."""
        density = self.claim_density
        sds = density.source_transform.unconstrain(states[:BULK_SIZE]).std(axis=0)
        if len(states) > self.max_probes:
            states = states[np.r_[0, 1 + self.rng.permutation(len(states) - 1)[: self.max_probes]]]
        signs, _ = density.compute_log_jacobian(states)
        log_densities = self.identity.target(states)
        changes_sign = np.any((signs == -signs[0]) & (log_densities > log_densities[0] - NEGLIGIBLE_DROP))
        if changes_sign or not signs[0]:
            raise NotApplicableError(CheckReason.NOT_ONE_TO_ONE)
        states = states[signs == signs[0]]
        errors = (density.estimate_inversion_error(states) / sds).max(axis=1)
        return np.asarray(states[~(errors > max(_MAX_INVERSION_ERROR, _INVERSION_ERROR_FACTOR * errors[0]))])

    def _format_location(self, state: Array) -> str:
        """Return `state` (Q,) as text in the claim's variables. Only the entries furthest from the mode appear."""
        density = self.claim_density
        points = density.claim.layout.flatten(density.to_claim_values(np.vstack([state, self.probes[:_MIN_PROBES]])))
        distances = np.nan_to_num(np.abs(points[0] - points[1]) / np.nanstd(points[1:], axis=0))
        indices = np.sort(np.argsort(-distances, kind="stable")[:_MAX_LOCATION_ENTRIES])
        items = [f"{density.display_labels[index]} = {format_array(points[0, index])}" for index in indices]
        if len(distances) > _MAX_LOCATION_ENTRIES:
            items.append("…")
        return ", ".join(items)


def check_density(result: IdentityResult, location: str | None = None) -> CheckResult:
    """Return the identity's `result` as a check. `location` is its worst state, as text in the claim's variables."""
    point_count = len(result.log_ratios)
    variation = np.ptp(result.log_ratios) if point_count else np.nan
    figures: dict[str, object] = {"variation": variation, "point_count": point_count, "tolerance": result.tolerance}
    if result.fault is None and result.tolerance > MAX_TOLERANCE:
        return CheckResult(CheckType.DENSITY, Verdict.INCONCLUSIVE, CheckReason.DENSITY_ROUNDING, figures)
    verdict, reason = {
        None: (Verdict.AGREE, CheckReason.DENSITIES_MATCH),
        Fault.NOT_CONSTANT: (Verdict.DISAGREE, CheckReason.DENSITIES_DIFFER),
        Fault.SUPPORT_TOO_WIDE: (Verdict.DISAGREE, CheckReason.SUPPORT_TOO_WIDE),
        Fault.SUPPORT_TOO_NARROW: (Verdict.DISAGREE, CheckReason.SUPPORT_TOO_NARROW),
        Fault.TOO_FEW_STATES: (Verdict.INCONCLUSIVE, CheckReason.TOO_FEW_POINTS),
    }[result.fault]
    if verdict == Verdict.DISAGREE:
        figures["location"] = location
    return CheckResult(CheckType.DENSITY, verdict, reason, figures)


def check_evidence(
    result: IdentityResult, log_evidence: float, prior_mass: PriorMass | NoEvidenceReason = UNIT_MASS
) -> CheckResult:
    """Compare a claimed log evidence with the model's.

    Parameters
    ----------
    result : IdentityResult
        Of a claim that passed. Its constant is the model's log normalizer.
    log_evidence : float
        The claimed value.
    prior_mass : PriorMass or NoEvidenceReason
        The evidence is the normalizer over this mass. If there is none, the claim is compared with the normalizer,
        and the verdict may be inconclusive.

    Returns
    -------
    CheckResult
    """
    if isinstance(prior_mass, PriorMass):
        expected = result.constant - prior_mass.log_mass
        verdict = Verdict.from_bool(abs(log_evidence - expected) <= result.tolerance + prior_mass.error)
        figures: dict[str, object] = {"claimed": log_evidence, "expected": expected}
        return CheckResult(CheckType.EVIDENCE, verdict, CheckReason.EVIDENCE_COMPARED, figures)
    is_normalizer = abs(log_evidence - result.constant) <= result.tolerance
    verdict = {
        NoEvidenceReason.IMPROPER_PRIOR: Verdict.from_bool(is_normalizer),
        NoEvidenceReason.AMBIGUOUS_POTENTIAL: Verdict.AGREE if is_normalizer else Verdict.INCONCLUSIVE,
        NoEvidenceReason.UNKNOWN_PRIOR_MASS: Verdict.INCONCLUSIVE,
    }[prior_mass]
    figures = {"claimed": log_evidence, "expected": result.constant, "prior": prior_mass.value}
    return CheckResult(CheckType.EVIDENCE, verdict, CheckReason.NORMALIZER_COMPARED, figures)
