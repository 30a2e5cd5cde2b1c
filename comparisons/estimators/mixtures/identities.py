"""Identities between the PyMC model and EM, or the Gibbs sampler's two steps, which hold with no Monte Carlo error."""

from typing import Any

import numpy as np

from bayestwin.analytic.clustering.expectation import compute_responsibilities, prepare_data, run_e_step
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.numerics.arrays import Array, Values
from bayestwin.analytic.numerics.moments import Moments
from bayestwin.comparisons.algorithms.conditionals import verify_conditionals
from bayestwin.comparisons.claim import Claim
from bayestwin.comparisons.derivation.derive import ignore_float_errors
from bayestwin.comparisons.derivation.identity import BULK_SIZE, DensityIdentity
from bayestwin.comparisons.estimators.mixtures.twin import MixtureProblem, get_hyperparameters
from bayestwin.comparisons.exact.identity_check import check_density, check_evidence
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Result, Verdict
from bayestwin.models.evaluation.transforms import StateTransform
from bayestwin.models.sampling.run import Run
from bayestwin.models.variants import explicit_labels

_DIRECTION_COUNT = 8  # a gradient in any direction shows in a few random ones
_STEP = 0.003  # posterior sds: short enough that the log density is quadratic, and long enough to exceed rounding
_MIN_CURVATURE = 1e-7  # a hundredth of the second difference that such a step should give
_MAX_MODE_DISTANCE = 1e-3  # posterior sds: far above the error of so short a step, and far below any real mistake


def check_stationarity(problem: MixtureProblem, mode: Mixture, run: Run, rng: np.random.Generator) -> CheckResult:
    """Check that `mode`, the result of MAP-EM, is a stationary point of the PyMC density of `problem`.

    `rng` picks a few directions from the draws in `run`. Along each, central differences give
    gradient / √curvature, which is the distance to the maximum in posterior sds.
    """

    def compute_log_densities(points: Array) -> Array:
        return problem.joint(problem.to_states(points))

    mode_point = problem.to_point(mode)
    draws = run.points.reshape(-1, len(mode_point))
    steps = _STEP * (draws[rng.choice(len(draws), _DIRECTION_COUNT)] - draws.mean(axis=0)) / np.sqrt(len(mode_point))
    forward = compute_log_densities(mode_point + steps)
    backward = compute_log_densities(mode_point - steps)
    central = compute_log_densities(mode_point[None])
    curvature = np.maximum(2 * central - forward - backward, _MIN_CURVATURE)
    distance = float(np.max(np.abs(forward - backward) / 2 / np.sqrt(curvature)))
    verdict = Verdict.from_bool(distance < _MAX_MODE_DISTANCE)
    return CheckResult(CheckType.MODE, verdict, CheckReason.DISTANCE_TO_MODE, {"distance": distance})


@ignore_float_errors
def compare_densities(
    problem: MixtureProblem, run: Run, rng: np.random.Generator, log_evidence: float | None = None
) -> list[CheckResult]:
    """Check that prior × likelihood is the same function in both twins of `problem`.

    The probes are draws from `run`, chosen by `rng`, and points three times as far from their median. With
    `log_evidence`, the function must also integrate to that value.
    """
    draws = run.points.reshape(-1, run.points.shape[-1])
    bulk_points = draws[rng.choice(len(draws), BULK_SIZE, replace=False)]
    centre = np.median(draws, axis=0)
    tail_points = centre - 3 * (bulk_points - centre)
    joint = problem.joint
    states = problem.to_states(np.vstack([bulk_points, tail_points]))
    transform = StateTransform(joint.blocks)
    identity = DensityIdentity(joint, transform, np.diag(transform.unconstrain(states[:BULK_SIZE]).std(axis=0)))

    def compute_closed_form(states: Array) -> Array:
        return problem.log_joint(joint.compute_variables(problem.variables, states)) - (log_evidence or 0)

    match = identity.test(compute_closed_form, states, rng)
    checks = [check_density(match)]
    if not match.fault:
        evidence = check_evidence(match, log_evidence or 0.0)
        # Without `log_evidence` the two densities must still differ by a constant of 0, which is reported only if not.
        if log_evidence is not None or evidence.verdict != Verdict.AGREE:
            checks.append(evidence)
    return checks


def verify_gibbs(x: Array, n_components: int, prior: MixturePrior, **options: Any) -> Result:
    """Check the Gibbs sampler's two conditionals against the PyMC model with explicit labels.

    The mixture has `n_components` and this `prior`, and the rows `x` (N, D) have no missing cells. `options` are passed
    to `verify_conditionals`.
    """

    def build_labels_claim(parameters: Values) -> Claim:
        mixture = Mixture.from_values(parameters, prior.covariance_type)
        probabilities = compute_responsibilities(x, mixture)  # (N, K)

        def sample(size: int, rng: np.random.Generator) -> Array:
            copies = mixture[None][np.zeros(size, dtype=int)]
            return np.column_stack([run_e_step(prepare_data(row[None]), copies, rng).n.argmax(axis=1) for row in x])

        def log_density(labels: Array) -> Array:
            one_hot = labels[..., None] == np.arange(n_components)
            return np.asarray(np.log((one_hot * probabilities).sum(axis=2)).sum(axis=1))

        return Claim(sample=sample, log_density=log_density, names="labels")

    def build_parameters_claim(state: Values) -> Claim:
        conjugate = prior.update(Moments.from_rows(x, np.eye(n_components)[state["labels"].astype(int)].T))
        return Claim(
            sample=lambda size, rng: conjugate.sample(rng, (size,)).to_values(prior.covariance_type),
            log_density=lambda values: conjugate.log_density(Mixture.from_values(values, prior.covariance_type)),
        )

    steps = {"labels": build_labels_claim, ("weights", "means", "covariances"): build_parameters_claim}
    return verify_conditionals(steps, explicit_labels.model(x, n_components, **get_hyperparameters(prior)), **options)
