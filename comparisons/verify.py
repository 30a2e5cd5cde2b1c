"""`verify`: a claim against a PyMC model, by its density (`exact/`), by NUTS's draws (`monte_carlo/`), or by both."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from bayestwin.comparisons.claim import Claim, ClaimLike
from bayestwin.comparisons.draws.names import normalize_label
from bayestwin.comparisons.monte_carlo.check import (
    MARGINALS_ONLY,
    Seed,
    add_limits_of_draws,
    check,
    format_dependence_hint,
    validate_settings,
)
from bayestwin.comparisons.monte_carlo.nuts_check import CHAIN_COUNT, MAX_DRAWS, PILOT_LENGTH, NutsCheck, is_pymc_model
from bayestwin.comparisons.reasons import CheckReason, format_labels
from bayestwin.comparisons.result import ALPHA, FINE_RESOLUTION, CheckResult, CheckType, Result, Verdict, merge_results

if TYPE_CHECKING:  # PyMC is slow to import, so the functions import what needs it
    from pymc import Model

    from bayestwin.comparisons.exact.check import ExactCheck

METHODS = ("both", "exact", "draws")
_EXACT_ALPHA_FRACTION = 0.02  # for the exact check's one random test, that of the claim's own sampler
_MAX_DRAWS_AFTER_MISMATCH = 8 * CHAIN_COUNT * PILOT_LENGTH  # the draws then only describe the error
_MAX_VALUES_AFTER_MATCH = 8_000_000  # draws times parameters: the draws then only confirm the verdict


def verify(
    claim: ClaimLike,
    model: Model,
    method: str = "both",
    *,
    alpha: float = ALPHA,
    resolution: float | tuple[float, float] = FINE_RESOLUTION,
    max_draws: int = MAX_DRAWS,
    seed: Seed = 0,
    **nuts_options: Any,
) -> Result:
    """Check a claimed posterior against a PyMC model.

    Parameters
    ----------
    claim : Claim, or anything that `Claim.of` takes
        It may name free variables, Deterministics, or an observed variable for its posterior predictive.
    model : pymc.Model
        The prior, the likelihood and the data. It must be in float64, with no minibatches.
    method : {"both", "exact", "draws"}
        "exact" compares the two densities, with nothing compiled or sampled. "draws" tests the claim against NUTS.
        "both" does each where it can.
    alpha : float
        The false-alarm rate: the largest probability that a correct claim gets "disagree".
    resolution : float or (float, float)
        NUTS draws until it would detect these errors: in a mean, in posterior sds, and a relative one in an sd.
    max_draws : int
        The limit on NUTS's draws, over all chains.
    seed : int or numpy.random.Generator
        The source of randomness for NUTS, the exact check's test points and the claim's own sampler.
    **nuts_options
        `tune`, `target_accept`, and `start`, a dict of free variables' values. Any other is nutpie's, which then
        does the sampling. Where nutpie is not installed, only `maxdepth` is accepted.

    Returns
    -------
    Result
        The verdict with its checks. If NUTS ran, its `draws` is ArviZ's DataTree.
    """
    from bayestwin.comparisons.exact.check import ExactCheck

    _validate_arguments(model, method, nuts_options)
    target = validate_settings(alpha, resolution)
    claim = create_claim_for_model(claim, model)
    rng = np.random.default_rng(seed)
    nuts = NutsCheck(claim, model, target, rng, nuts_options)
    exact = ExactCheck(claim, model, nuts.replicates, rng, nuts_options.get("start"))

    if method == "exact":
        result = exact.run(alpha)
    elif method == "draws":
        result = add_limits_of_draws(nuts.run(alpha, max_draws, exact.find_start), claim)
    else:
        result = _run_both(exact, nuts, alpha, max_draws)
    return replace(result, alpha=alpha, not_checked=result.not_checked + _list_unclaimed(claim, model))


def _run_both(exact: ExactCheck, nuts: NutsCheck, alpha: float, max_draws: int) -> Result:
    """Compare the densities, test the claim against NUTS's draws, and merge the two results."""
    from bayestwin.models.sampling.run import CannotSampleError

    density_result = exact.run(alpha * _EXACT_ALPHA_FRACTION)

    if nuts.obstacle and exact.obstacle:
        raise ValueError(f"{nuts.obstacle}; and there is no exact check, as {exact.obstacle.detail}")
    if nuts.obstacle:
        return _report_density_only(density_result, nuts.obstacle)
    has_density = exact.claim.has_density
    draws_alpha = alpha * (1 - _EXACT_ALPHA_FRACTION) if has_density else alpha
    max_draws = _limit_draws(max_draws, density_result.verdict, exact.claim)
    try:
        draws_result = nuts.run(draws_alpha, max_draws, exact.find_start, search_first=has_density)
    except CannotSampleError as error:
        if exact.obstacle:
            raise
        return _report_density_only(density_result, str(error))

    if exact.obstacle:
        return _report_draws_only(draws_result, exact, exact.obstacle)
    if density_result.get_verdict(CheckType.DENSITY) == Verdict.AGREE:
        density_result, draws_result = _reconcile_with_density_match(density_result, draws_result, exact)
    elif density_result.verdict == Verdict.DISAGREE:
        draws_result = replace(draws_result, hints=_list_hints_after_mismatch(draws_result, exact))
    merged = merge_results([density_result, draws_result], alpha)
    return replace(merged, checks=sorted(merged.checks, key=lambda check: list(CheckType).index(check.type)))


def assert_agrees(claim: ClaimLike, model_or_draws: object, **options: Any) -> Result:
    """Assert that the verdict on a claim is "agree".

    Parameters
    ----------
    claim : Claim, or anything that `Claim.of` takes
        The claimed posterior.
    model_or_draws
        A PyMC model for `verify`, or draws for `check`.
    **options
        Passed to that function.

    Returns
    -------
    Result
        If it agrees.

    Raises
    ------
    AssertionError
        If it disagrees or is inconclusive. The message is the printed result.
    """
    __tracebackhide__ = True
    compare = verify if is_pymc_model(model_or_draws) else check
    result = compare(claim, model_or_draws, **options)
    if result.verdict != Verdict.AGREE:
        raise AssertionError(repr(result))
    return result


def create_claim_for_model(source: ClaimLike, model: Model) -> Claim:
    """Return `source` as a claim about `model`.

    SciPy's normal-inverse-gamma has the mean first, where a model must declare the variance first. So its two
    entries are matched by their supports, and not by their order.
    """
    if not isinstance(source, type(stats.normal_inverse_gamma())) or len(model.free_RVs) != 2:
        return Claim.of(source)
    mean_first = sorted(model.free_RVs, key=lambda variable: model.rvs_to_transforms[variable] is not None)
    return Claim.of(source, names=[variable.name for variable in mean_first])


def _limit_draws(max_draws: int, exact_verdict: Verdict, claim: Claim) -> int:
    """Return `max_draws`, or fewer where the exact check has already decided."""
    if exact_verdict == Verdict.DISAGREE:
        return min(max_draws, _MAX_DRAWS_AFTER_MISMATCH)
    if exact_verdict == Verdict.AGREE:
        return min(max_draws, _MAX_VALUES_AFTER_MATCH // len(claim.layout.labels))
    return max_draws


def _report_density_only(density_result: Result, obstacle: str) -> Result:
    """Return `density_result`, with the draws listed as not checked because of `obstacle`."""
    return replace(density_result, not_checked=[*density_result.not_checked, f"draws from the model, since {obstacle}"])


def _report_draws_only(draws_result: Result, exact: ExactCheck, obstacle: CheckResult) -> Result:
    """Return `draws_result`, with what `obstacle` left unchecked, and the closed form as a hint if it disagrees."""
    claim = exact.claim
    checks = []
    if claim.log_evidence is not None:
        checks.append(replace(obstacle.wrap(CheckReason.EVIDENCE_UNCHECKED), type=CheckType.EVIDENCE))
    not_checked = []
    if claim.has_density:
        not_checked.append(f"the claim's density, as {obstacle.detail}")
    if claim.marginal_factors:
        not_checked.append(MARGINALS_ONLY)
    if draws_result.verdict == Verdict.DISAGREE:
        draws_result = replace(draws_result, hints=draws_result.hints + exact.suggest_closed_form())
    return merge_results([Result(checks, not_checked=not_checked), draws_result], draws_result.alpha)


def _reconcile_with_density_match(
    density_result: Result, draws_result: Result, exact: ExactCheck
) -> tuple[Result, Result]:
    """Return both results as they count, given that the densities match.

    Inconclusive draws do not undo the match. Draws that contradict it do, unless the densities match at those draws
    too. The claim's sampler and its moments need only one of the two tests to decide them.
    """
    checks_by_type = {check.type: check for check in draws_result.checks}
    decided_checks = {key: check for key, check in checks_by_type.items() if check.verdict != Verdict.INCONCLUSIVE}
    failed_types = {key for key, check in checks_by_type.items() if check.verdict == Verdict.DISAGREE}
    is_decided = len(decided_checks) == len(checks_by_type)
    covered_types = {CheckType.SAMPLER, CheckType.MOMENTS} if is_decided else set(decided_checks)
    notes = list(density_result.notes)
    not_checked = list(density_result.not_checked)

    if CheckType.DRAWS not in decided_checks:
        detail = checks_by_type[CheckType.DRAWS].detail
        notes.append(f"The verdict rests on the exact check, as NUTS's draws were inconclusive: {detail}.")
        not_checked.append("NUTS's draws, which could not be tested")
    if density_result and failed_types == {CheckType.DRAWS} and exact.is_match_at(draws_result.draws):
        decided_checks[CheckType.DRAWS] = checks_by_type[CheckType.DRAWS].wrap(
            CheckReason.DENSITIES_MATCH_AT_DRAWS, Verdict.INCONCLUSIVE
        )
        draws_result = replace(draws_result, hints=[])
    elif density_result and failed_types:
        notes.append("The densities match wherever they were compared, but converged chains contradict the claim.")

    checks = [
        check
        for check in density_result.checks
        if check.verdict != Verdict.INCONCLUSIVE or check.type not in covered_types
    ]
    draws_needed = draws_result.draws_needed if is_decided else None
    return (
        replace(density_result, checks=checks, notes=notes, not_checked=not_checked),
        replace(draws_result, checks=list(decided_checks.values()), not_checked=[], draws_needed=draws_needed),
    )


def _list_hints_after_mismatch(draws_result: Result, exact: ExactCheck) -> list[str]:
    """Return the hint that only independence fails, if the draws show it and the exact check did not test it."""
    if exact.marginals_fit is None and draws_result.marginal_resolution:
        return [format_dependence_hint(draws_result.marginal_resolution)]
    return []


def _list_unclaimed(claim: Claim, model: Model) -> list[str]:
    """Return a `not_checked` item for any free variables that `claim` neither names nor is a function of."""
    from pytensor.graph.traversal import ancestors

    if claim.names is None:
        return []
    names = {*claim.names, *(normalize_label(name).partition("[")[0] for name in claim.names)}
    deterministics = [variable for variable in model.deterministics if variable.name in names]
    inputs = set(ancestors(deterministics, blockers=model.free_RVs))
    unclaimed = [
        variable.name
        for variable in model.free_RVs
        if variable not in inputs and names.isdisjoint({variable.name, model.rvs_to_values[variable].name})
    ]
    return [f"{format_labels(unclaimed)}, of which the claim says nothing"] if unclaimed else []


def _validate_arguments(model: object, method: str, nuts_options: dict[str, Any]) -> None:
    """Raise a TypeError or a ValueError if `verify` does not accept its `model`, `method` or `nuts_options`."""
    if not is_pymc_model(model):
        raise TypeError(f"verify() takes a PyMC model, not a {type(model).__name__}; for draws, use check()")
    if reserved := nuts_options.keys() & {"draws", "chains", "random_seed"}:
        raise TypeError(
            f"verify() takes no '{reserved.pop()}': it draws until `resolution` or `max_draws`, from `seed`"
        )
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}")
