"""`verify_conditionals`: each step of a Gibbs sampler against the model, by Grosse and Duvenaud's (2014) test.

A correct step q has log q(x′ | z) − log q(x | z) = log p(x′, z) − log p(x, z). That is the density identity, with the
other variables z fixed.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pymc import Model

from bayestwin.comparisons.algorithms.gibbs_step import (
    GibbsStep,
    InvalidDistributionError,
    StepFailedError,
    StepFunction,
)
from bayestwin.comparisons.derivation.derive import ignore_float_errors
from bayestwin.comparisons.exact import hints
from bayestwin.comparisons.exact.check import check_consistency
from bayestwin.comparisons.exact.densities import NotApplicableError
from bayestwin.comparisons.exact.identity_check import DensityTest
from bayestwin.comparisons.monte_carlo.check import Seed
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import ALPHA, NO_RESOLUTION, CheckResult, CheckType, Result, Verdict, merge_results
from bayestwin.models.evaluation import integers
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.mode_search import ModeSearchResult, find_model_modes, find_modes
from bayestwin.models.evaluation.transforms import StateTransform, get_columns

_BULK_STATE_COUNT = 4  # from the model's bulk; as many again come from Gibbs sweeps
_MIN_STATES = 4  # at which a step must run, for the verdict "agree"
_FALLBACK_STATE_COUNT = 16  # that may be tried to reach that number
_DRAW_FRACTION = 1 / 3  # of the draws that test a step's sampler at its most uncertain state, for each other state


@ignore_float_errors
def verify_conditionals(
    steps: Mapping[Any, StepFunction], model: Model, *, alpha: float = ALPHA, seed: Seed = 0
) -> Result:
    """Check each full conditional of a PyMC model exactly.

    Parameters
    ----------
    steps : dict
        A key is a free variable's name, one entry such as "z[3]", or a tuple of names for a block. Its function takes
        a dict of the other free variables' values. It returns a SciPy distribution, a list of them along the first
        axis, a `Claim`, or an array (..., K) of the probabilities of K labels. For a block, the claim names them.
    model : pymc.Model
    alpha : float
        The false-alarm rate of the tests of the steps' own samplers, all together.
    seed : int or numpy.random.Generator
        For the states at which the steps are tested, and for their draws.

    Returns
    -------
    Result
        With one check for each step, under its name.
    """
    if not isinstance(model, Model):
        raise TypeError(f"verify_conditionals() takes a PyMC model, not a {type(model).__name__}")
    if not (isinstance(steps, Mapping) and steps and all(map(_is_step_function, steps.values()))):
        example = "{'mu': lambda state: stats.norm(...)}"
        raise TypeError(f"verify_conditionals() takes a dict of functions by variable, such as {example}")
    joint = JointLogDensity(model)
    rng = np.random.default_rng(seed)
    gibbs_steps = [GibbsStep(joint, key, function) for key, function in steps.items()]

    states = _choose_states(joint, gibbs_steps, rng)
    fallback_states = _draw_fallback_states(joint, rng)
    results = [_check_step(step, states, fallback_states, alpha / len(steps), rng) for step in gibbs_steps]
    result = merge_results(results, alpha)
    return replace(result, not_checked=result.not_checked + _list_missing_steps(joint, gibbs_steps))


def _is_step_function(step: object) -> bool:
    """Return whether `step` is callable, and not a SciPy family such as `stats.norm`."""
    return callable(step) and not hasattr(step, "rvs")


def _list_missing_steps(joint: JointLogDensity, steps: list[GibbsStep]) -> list[str]:
    """Return a `not_checked` item for any variables or entries that none of the `steps` covers."""
    covered = get_columns([block for step in steps for block in step.blocks])
    masks = [(block, ~np.isin(block.columns, covered)) for block in joint.blocks]
    names = [block.name if mask.all() else block.select_entries(mask).name for block, mask in masks if mask.any()]
    return [f"{', '.join(names)}, for which no conditional was given"] if names else []


def _check_step(
    step: GibbsStep, states: Array, fallback_states: Array, alpha: float, rng: np.random.Generator
) -> Result:
    """Test `step` at each of the `states` (S, Q) at which it runs. If those are too few, add `fallback_states`."""
    tests: list[DensityTest] = []
    errors: list[StepFailedError | NotApplicableError] = []
    for index, state in enumerate([*states, *fallback_states]):
        if index >= len(states) and len(tests) >= _MIN_STATES:
            break
        try:
            density = step.evaluate(state)
            search = find_modes(step.joint, StateTransform(density.claimed_blocks), state[None], rng)
            test = DensityTest(density, search, rng)
            verdict = test.check.verdict
        except InvalidDistributionError as error:
            failure = CheckResult(CheckType.CONDITIONAL, Verdict.DISAGREE, error.reason)
            return Result([_report_at_state(failure, step, state)])
        except (StepFailedError, NotApplicableError) as error:
            errors.append(error)
            continue
        if verdict == Verdict.DISAGREE:
            step_hints = [f"{step.name}: {hint}" for hint in hints.list_hints(test, ["the rest"])]
            return Result([_report_at_state(test.check, step, test.search.state)], hints=step_hints)
        tests.append(test)

    state_count = len(errors) + len(tests)
    if not tests and isinstance(errors[0], StepFailedError):
        raise errors[0]
    if len(tests) < _MIN_STATES:
        figures = {"failure_count": len(errors), "state_count": state_count, "error": str(errors[0])}
        check = CheckResult(CheckType.CONDITIONAL, Verdict.INCONCLUSIVE, CheckReason.TOO_FEW_STATES, figures, step.name)
        return Result([check])
    not_checked = [f"{step.name} at {len(errors)} of {state_count} states: {errors[0]}"] if errors else []
    return replace(_check_step_sampler(step, tests, alpha), not_checked=not_checked)


def _check_step_sampler(step: GibbsStep, tests: list[DensityTest], alpha: float) -> Result:
    """Test the step's own sampler at the state of each of the `tests`, none of which disagrees with the model.

    An error in the sampler of a nearly deterministic step is hard to detect. So the state at which the step is least
    certain, with the lowest density at its mode, gets the most draws.
    """
    by_certainty = sorted(tests, key=lambda test: test.claim_density(test.search.state[None])[0])
    resolution = None
    checks_and_states = [(test.check, test.search.state) for test in tests]
    for index, test in enumerate(by_certainty):
        consistency = check_consistency(test, alpha / len(tests), _DRAW_FRACTION if index else 1.0)
        resolution = resolution or consistency.resolution
        checks_and_states += [(check, test.search.state) for check in consistency.checks]
        if any(check.verdict == Verdict.DISAGREE for check in consistency.checks):
            break
    worst, state = max(checks_and_states, key=lambda pair: pair[0].verdict.severity)
    if worst.verdict == Verdict.AGREE:
        figures = {
            "point_count": sum(len(test.identity_result.log_ratios) for test in tests),
            "state_count": len(tests),
        }
        check = CheckResult(CheckType.CONDITIONAL, Verdict.AGREE, CheckReason.CONDITIONAL_MATCHES, figures, step.name)
    else:
        check = _report_at_state(worst, step, state)
    return Result([check], resolution=resolution or NO_RESOLUTION)


def _report_at_state(check: CheckResult, step: GibbsStep, state: Array) -> CheckResult:
    """Return `check` under the name of `step`, with the values of the other variables at `state`."""
    values = step.format_state(state)
    if values:
        check = check.wrap(CheckReason.AT_STATE, state=values)
    return replace(check, type=CheckType.CONDITIONAL, label=step.name)


def _choose_states(joint: JointLogDensity, steps: list[GibbsStep], rng: np.random.Generator) -> Array:
    """Return states (S, Q) from the model's bulk, from the `steps`, and at each end of the discrete variables' ranges.

    The ends expose off-by-one errors, and the handling of an empty cluster.
    """
    search = _search_model(joint, steps, rng)

    def is_interior(state: Array) -> bool:
        return bool(np.isfinite(joint(state[None])[0]) and not search.density.transform.is_on_boundary(state[None])[0])

    states = list(search.sample_bulk(_BULK_STATE_COUNT, rng))
    state = states[0]
    for _ in range(_BULK_STATE_COUNT):
        state = _run_sweep(state, steps, is_interior, rng)
        states.append(state)
    discrete_blocks = [block for block in joint.blocks if not block.size]
    for block in discrete_blocks:
        low, high, is_bounded = integers.find_support_range(joint, state, block.columns)
        if not is_bounded:
            continue
        for end, direction in ((low, 1), (high, -1)):
            candidates = np.tile(state, (integers.MAX_SUPPORT_RADIUS // len(block.columns) + 1, 1))
            candidates[:, block.columns] = end + direction * np.arange(len(candidates))[:, None]
            states += list(candidates[np.isfinite(joint(candidates))][:1])
    return np.array(states)


def _search_model(joint: JointLogDensity, steps: list[GibbsStep], rng: np.random.Generator) -> ModeSearchResult:
    """Find the model's modes. If its initial point has zero density, as in a probit model, a sweep gives a start."""
    starts = joint.initial_state[None]
    if not np.isfinite(joint(starts)).any():
        starts = np.vstack([starts, _run_sweep(joint.initial_state, steps, lambda state: True, rng)])
    return find_model_modes(joint, starts, rng)


def _run_sweep(
    state: Array, steps: list[GibbsStep], is_allowed: Callable[[Array], bool], rng: np.random.Generator
) -> Array:
    """Return `state` after a draw from each of the `steps` that can give an allowed one."""
    for step in steps:
        with contextlib.suppress(InvalidDistributionError, StepFailedError):
            density = step.evaluate(state)
            if density.claim.can_draw:
                (proposed,), _ = density.to_states(density.claim.draw(1, rng), state)
                if is_allowed(proposed):
                    state = proposed
    return state


def _draw_fallback_states(joint: JointLogDensity, rng: np.random.Generator) -> Array:
    """Return states (S, Q) with positive density near PyMC's initial point.

    The mode search may follow a hierarchical model's funnel to scales at which a step's linear algebra fails. These
    states have moderate scales.
    """
    transform = StateTransform(joint.blocks)
    jitter = rng.uniform(-1, 1, (_FALLBACK_STATE_COUNT, transform.size))
    states, _ = transform.constrain(joint.initial_state, transform.unconstrain(joint.initial_state[None]) + jitter)
    return np.asarray(states[np.isfinite(joint(states))])
