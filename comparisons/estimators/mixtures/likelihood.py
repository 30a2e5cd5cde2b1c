"""The twin's likelihood on all of a user's rows, with its gradient, and whether a fit is its maximum.

A maximum that is d posterior sds from the fit is about d²/2 higher, so an optimizer's gain measures the distance.
"""

import functools
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph import rewrite_graph
from scipy import optimize

from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.comparisons.derivation.derive import ignore_float_errors
from bayestwin.comparisons.estimators.audit import EPSILON
from bayestwin.comparisons.estimators.mixtures.twin import get_free_values, get_hyperparameters
from bayestwin.comparisons.estimators.rows import RowBlock, UserRows
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Verdict
from bayestwin.models.evaluation import graphs
from bayestwin.models.evaluation.graphs import without_compiler
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.program import Program
from bayestwin.models.evaluation.transforms import StateTransform
from bayestwin.models.variants import mixture_parts

_BLOCK_CELLS = 2**17  # of the rows at a time, which a processor's cache can hold
_MIN_PATTERN_COST = 4000  # rows × columns² of a missingness pattern, above which a separate call is cheaper

MAX_DISTANCE = 0.1  # from the fit to the maximum, in posterior sds
_START_PERTURBATION = 0.03  # sds in each coordinate: an optimizer that started exactly at a saddle would never leave it
# A gradient per complete-data sd. It hides less than 0.1 sd, unless 99.99% of the information is missing.
_GRADIENT_TOLERANCE = 1e-3
_MAX_ITERATIONS = 300
_HESSIAN_STEP = 1e-4  # sds, over which the gradient is linear. Means far from 0 need more, to exceed their rounding
_MIN_CURVATURE = 1e-7  # as a fraction of the complete-data curvature: a direction with less is not identified
_MAX_LOG_SD = 10  # of a log or an angle that the data do not determine, such as a noise weight that tends to 0
_JACOBIAN_STEP = 1e-6  # as a fraction of a coordinate's scale


class Point(NamedTuple):
    """A mixture's parameters as they are reported."""

    weights: Array  # (K,)
    means: Array  # (K, D)
    covariances: Array  # (K, D, D)
    box: Array | None = None  # the widths (D,) of a uniform component, which has the rest of the weight

    @property
    def all_weights(self) -> Array:
        """The weights of the K components, followed by that of any noise component."""
        return self.weights if self.box is None else np.append(self.weights, max(1 - self.weights.sum(), EPSILON))


class Totals(NamedTuple):
    """Sums over the rows that have any value."""

    n_rows: float
    total_weight: float
    log_likelihood: float
    log_certainty: float  # the sum of the logs of each row's largest probability


class _RowGroup(NamedTuple):
    """Rows whose log densities are computed in one call."""

    rows: slice | NDArray[np.intp]
    columns: NDArray[np.intp]
    x: Array  # those rows and columns
    has_missing: bool  # whether `x` has NaN cells


def compute_responsibilities(
    point: Point, x: Array, known: Array | None = None, groups: list[_RowGroup] | None = None
) -> tuple[Array, Array]:
    """Return each component's probability (K, N) and the mixture's log density (N,) for the rows `x` (N, D).

    The mixture is `point`, and any noise component comes last. `known` (N,) is each row's component, counted from 1, or
    0. `groups` is `_group_rows(x)`, if the caller already has it.
    """
    log_joint = np.log(point.all_weights)[:, None] + np.zeros(len(x))
    if point.box is not None:
        log_joint[-1] -= ~np.isnan(x) @ np.log(point.box)
    if known is not None and known.any():
        log_joint[(known > 0) & (known != 1 + np.arange(len(log_joint))[:, None])] = -np.inf
    for rows, columns, group_x, has_missing in groups or _group_rows(x):
        log_density_program, _ = _compile_programs(has_missing)
        for k, (mean, covariance) in enumerate(zip(point.means[:, columns], point.covariances, strict=True)):
            inputs = [mean, covariance[np.ix_(columns, columns)], group_x]
            log_joint[k, rows] += log_density_program.run(inputs, [False] * 3)[0][0]
    maxima = log_joint.max(axis=0)
    scaled = np.exp(log_joint - maxima)
    return scaled / scaled.sum(axis=0), maxima + np.log(scaled.sum(axis=0))


def compute_squared_distances(point: Point, x: Array) -> Array:
    """Return the squared Mahalanobis distance (N,) from each non-empty row of `x` (N, D) to the nearest component.

    The components are those of `point`. The distance is twice the drop in the twin's log density from the component's
    mean to the row, over the observed cells.
    """
    is_incomplete = np.isnan(x).any(axis=1)
    patterns = np.vstack([np.zeros(x.shape[1], dtype=bool), np.isnan(x[is_incomplete])])  # a complete row comes first
    pattern_indices = np.where(is_incomplete, np.cumsum(is_incomplete), 0)
    row_groups = _group_rows(x)
    distances = np.full(len(x), np.inf)
    for mean, covariance in zip(point.means, point.covariances, strict=True):
        gaussian = Point(np.ones(1), mean[None], covariance[None])
        at_mean = compute_responsibilities(gaussian, np.where(patterns, np.nan, mean))[1]
        at_rows = compute_responsibilities(gaussian, x, groups=row_groups)[1]
        distances = np.fmin(distances, 2 * (at_mean[pattern_indices] - at_rows))
    return distances


def compute_totals(points: list[Point], data: UserRows) -> list[Totals]:
    """Return the `Totals` of each of the mixtures `points`, in one pass over `data`."""

    def sum_block(block: RowBlock) -> Array:
        x, known, weights = _drop_empty_rows(block)
        groups = _group_rows(x)
        sums = []
        for point in points:
            responsibilities, log_densities = compute_responsibilities(point, x, known, groups)
            log_certainty = weights @ np.log(responsibilities.max(axis=0))
            sums.append([len(x), weights.sum(), weights @ log_densities, log_certainty])
        return np.array(sums)

    block_sums = data.map_blocks(sum_block, _choose_block_size(points[0]))
    return [Totals(*row) for row in np.sum(block_sums, axis=0).tolist()]


def compute_value_and_gradient(point: Point, data: UserRows) -> tuple[float, list[Array]]:
    """Return the log-likelihood of `point` on `data`, and its gradients in the weights, means and covariances.

    By the chain rule, each row contributes to a component's gradient in proportion to its responsibility.
    """

    def sum_block(block: RowBlock) -> tuple[Array, ...]:
        x, known, weights = _drop_empty_rows(block)
        groups = _group_rows(x)
        responsibilities, log_densities = compute_responsibilities(point, x, known, groups)
        counts = responsibilities * weights
        mean_gradient = np.zeros_like(point.means)
        covariance_gradient = np.zeros_like(point.covariances)
        for rows, columns, group_x, has_missing in groups:
            _, gradient_program = _compile_programs(has_missing)
            for k, (mean, covariance) in enumerate(zip(point.means[:, columns], point.covariances, strict=True)):
                inputs = [mean, covariance[np.ix_(columns, columns)], group_x, counts[k, rows]]
                gradients, _ = gradient_program.run(inputs, [False] * 4)
                mean_gradient[k, columns] += gradients[0]
                covariance_gradient[k, *np.ix_(columns, columns)] += gradients[1]
        weight_gradient, noise_gradient = np.split(counts.sum(axis=1) / point.all_weights, [len(point.weights)])
        return weights @ log_densities, weight_gradient - noise_gradient.sum(), mean_gradient, covariance_gradient

    block_sums = data.map_blocks(sum_block, _choose_block_size(point))
    log_likelihood, *gradients = (np.sum(terms, axis=0) for terms in zip(*block_sums, strict=True))
    return float(log_likelihood), gradients


def _choose_block_size(point: Point) -> int:
    return _BLOCK_CELLS // len(point.means.T)


def _drop_empty_rows(block: RowBlock) -> RowBlock:
    if not np.isnan(block.x).any():
        return block
    has_value = ~np.isnan(block.x).all(axis=1)
    return RowBlock(*(array[has_value] for array in block))


def _group_rows(x: Array) -> list[_RowGroup]:
    """Group the rows of `x` (N, D) by missingness pattern, since those of one pattern share a marginal normal.

    The rows of rare patterns are grouped together, and keep their NaN cells.
    """
    column_count = x.shape[1]
    is_observed = ~np.isnan(x)
    all_columns = np.arange(column_count)
    if is_observed.all():
        return [_RowGroup(slice(None), all_columns, x, has_missing=False)]
    packed = np.ascontiguousarray(np.packbits(is_observed, axis=1))
    _, patterns, counts = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_inverse=True, return_counts=True)
    is_common = counts * column_count**2 >= _MIN_PATTERN_COST
    groups = []
    for pattern in np.flatnonzero(is_common):
        rows = np.flatnonzero(patterns == pattern)
        mask = is_observed[rows[0]]
        groups.append(_RowGroup(rows, all_columns[mask], x[rows][:, mask], has_missing=False))
    rare_rows = np.flatnonzero(~is_common[patterns])
    chunk_size = max(_BLOCK_CELLS // column_count**2, 1)
    for start in range(0, len(rare_rows), chunk_size):
        rows = rare_rows[start : start + chunk_size]
        groups.append(_RowGroup(rows, all_columns, x[rows], has_missing=True))
    return groups


@functools.cache
@without_compiler
def _compile_programs(has_missing: bool) -> tuple[Program, Program]:
    """Return programs for one component's log density of each row, and for the gradient of their weighted sum."""
    inputs = [pt.tensor(shape=(None,) * ndim, dtype="float64") for ndim in (1, 2, 2, 1)]
    mean, covariance, x, counts = inputs
    (log_densities,) = graphs.lower_graphs(
        [mixture_parts.log_density(mean, covariance, x, has_missing)], check_bounds=True
    )
    log_densities = rewrite_graph(log_densities, include=["canonicalize", "stabilize", "specialize"], clone=True)
    gradients = pytensor.grad((counts * log_densities).sum(), [mean, covariance])
    return Program(inputs[:3], [log_densities]), Program(inputs, gradients)


def compute_ranges(data: UserRows) -> Array:
    """Return the maximum minus the minimum of each column of `data`, (D,)."""
    extremes = data.map_blocks(lambda block: [np.fmin.reduce(block.x), np.fmax.reduce(block.x)], _BLOCK_CELLS)
    return np.asarray(np.fmax.reduce(extremes)[1] - np.fmin.reduce(extremes)[0])


class Objective:
    """The twin's log-likelihood on `data`, as a function of its free variables near `fit`.

    `prior` gives the covariance type. If `with_prior`, its log density is added to the objective.
    `point` is the twin's own mixture at the variables of `fit`. The two differ if the fit violates its constraint.
    """

    @ignore_float_errors
    def __init__(self, data: UserRows, fit: Mixture, prior: MixturePrior, with_prior: bool) -> None:
        self._data = data
        self._with_prior = with_prior
        self._column_count = len(prior.centre)
        self._box = fit.box
        values, axes = get_free_values(fit, prior.covariance_type)
        model = mixture_parts.build_prior_model(
            len(fit.weights), **get_hyperparameters(prior), reference_axes=axes, has_noise=fit.box is not None
        )
        self._joint = JointLogDensity(model)
        self._transform = StateTransform(self._joint.blocks)
        self._state = self._joint.to_states(values)
        self._origin = self._transform.unconstrain(self._state)[0]
        self.point = self._to_point(self._state)

    @property
    def log_prior(self) -> float:
        """The log prior density at the fit, or 0 if the objective is the likelihood."""
        return float(self._joint(self._state)[0]) if self._with_prior else 0.0

    @ignore_float_errors
    def compute_posterior_variances(self, total_weight: float) -> list[list[Array]]:
        """Return the variances by Laplace's approximation: an estimate, a lower bound and an upper bound.

        Each holds those of the weights (K,), means (K, D) and log variances (K, D). `total_weight` is the rows'.
        The Hessian comes from finite differences of the twin's gradient, so its asymmetry shows its error. In other
        coordinates it would differ by about the gradient that remains at the fit, which the bounds also allow for.
        """
        scale_matrix = self._compute_scale_matrix(total_weight)
        sds = np.sqrt(np.diagonal(self.point.covariances, axis1=1, axis2=2))
        rounding = EPSILON * np.sqrt(total_weight) * np.max(np.abs(self.point.means) / sds)
        step_size = float(np.clip(rounding / _HESSIAN_STEP, _HESSIAN_STEP, 1))
        steps = step_size * scale_matrix.T
        gradients = np.array([self._evaluate(step)[1] for step in [0 * self._origin, *steps]]) @ scale_matrix
        curvature = (gradients[0] - gradients[1:]) / step_size
        error = np.linalg.norm(curvature - curvature.T, 2) + np.linalg.norm(gradients[0]) + _HESSIAN_STEP
        eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2)

        weight_jacobian, mean_jacobian, covariance_jacobian = self._differentiate_parameters(steps, step_size)
        log_variance_jacobian = np.diagonal(covariance_jacobian, axis1=2, axis2=3) / sds**2
        jacobians = (weight_jacobian, mean_jacobian, log_variance_jacobian)
        squares = [np.tensordot(eigenvectors.T, jacobian, 1) ** 2 for jacobian in jacobians]
        inverses = (1 / np.maximum(eigenvalues + shift, _MIN_CURVATURE) for shift in (0, error, -error))
        return [[np.tensordot(inverse, square, 1) for square in squares] for inverse in inverses]

    @ignore_float_errors
    def check_maximum(self, fit_value: float, total_weight: float, rng: np.random.Generator) -> CheckResult:
        """Check by L-BFGS that the objective has no value much above `fit_value`, its value at the fit.

        `total_weight` is the rows'. `rng` perturbs the starting point.
        """
        scale_matrix = self._compute_scale_matrix(total_weight)
        gains = [0.0]

        def compute_loss(z: Array) -> tuple[float, Array]:
            value, gradient = self._evaluate(scale_matrix @ z)
            if not np.isfinite(value + gradient.sum()):
                return np.inf, np.zeros(len(z))
            gains.append(value - fit_value)
            return -gains[-1], -gradient @ scale_matrix

        def stop_if_decided(intermediate_result: optimize.OptimizeResult) -> None:
            if max(gains) > MAX_DISTANCE**2 / 2:
                raise StopIteration

        options = {"gtol": _GRADIENT_TOLERANCE, "ftol": 0, "maxiter": _MAX_ITERATIONS}
        start = _START_PERTURBATION * rng.standard_normal(len(scale_matrix))
        optimize.minimize(compute_loss, start, jac=True, method="L-BFGS-B", callback=stop_if_decided, options=options)
        distance = np.sqrt(2 * max(gains))
        objective_name = "posterior" if self._with_prior else "likelihood"
        figures = {"objective": objective_name, "gain": max(gains), "distance": distance, "tolerance": MAX_DISTANCE}
        if distance > MAX_DISTANCE:
            return CheckResult(CheckType.MAXIMUM, Verdict.DISAGREE, CheckReason.NOT_AT_MAXIMUM, figures)
        if len(gains) == 1:
            return CheckResult(CheckType.MAXIMUM, Verdict.INCONCLUSIVE, CheckReason.UNDEFINED_OBJECTIVE, figures)
        return CheckResult(CheckType.MAXIMUM, Verdict.AGREE, CheckReason.AT_MAXIMUM, figures)

    def _evaluate(self, step: Array) -> tuple[float, Array]:
        """Return the objective at a `step` (P,) from the fit, and its gradient in unconstrained coordinates."""
        state = self._move_state(step[None])
        value, parameter_gradients = compute_value_and_gradient(self._to_point(state), self._data)
        cotangent = np.column_stack([part.reshape(len(part), -1) for part in parameter_gradients])
        gradient = np.asarray(self._joint.differentiate_variables(["components"], state, cotangent.reshape(1, -1)))
        if self._with_prior:
            value = value + self._joint(state)[0]
            gradient = gradient + np.asarray(self._joint.gradient(state))
        return value, self._transform.transform_gradient(state, gradient, jacobian_weight=0)[0]

    def _move_state(self, steps: Array) -> Array:
        """Return the states at `steps` (S, P) from the fit, in unconstrained coordinates."""
        return self._transform.constrain(self._state, self._origin + steps)[0]

    def _differentiate_parameters(self, steps: Array, step_size: float) -> list[Array]:
        """Return the central differences of `_to_parameters` over `steps` (S, P), per unit of `step_size`."""
        forward = self._to_parameters(self._move_state(steps))
        backward = self._to_parameters(self._move_state(-steps))
        return [(upper - lower) / (2 * step_size) for upper, lower in zip(forward, backward, strict=True)]

    def _to_point(self, state: Array) -> Point:
        weights, means, covariances = self._to_parameters(state)
        return Point(weights[0], means[0], covariances[0], self._box)

    def _to_parameters(self, states: Array) -> tuple[Array, Array, Array]:
        """Return the weights (S, K), means (S, K, D) and covariances (S, K, D, D) at `states`."""
        components = self._joint.compute_variables(["components"], states)["components"]
        size = self._column_count
        covariances = components[..., 1 + size :].reshape(*components.shape[:2], size, size)
        return components[..., 0], components[..., 1 : 1 + size], covariances

    def _compute_scale_matrix(self, total_weight: float) -> Array:
        """Return a preconditioner (P, P): directions of about one sd each, under the complete-data information.

        With Σ = LLᵀ, that information is the one of unit noise on 2√Nₖ, √Nₖ L⁻¹μ and √(Nₖ/2) L⁻¹ΣL⁻ᵀ.
        """
        weights, _, covariances, _ = self.point
        whitening = np.linalg.inv(np.linalg.cholesky(covariances))
        sqrt_counts = np.sqrt(total_weight * weights)[..., None]
        has_units = np.concatenate(
            [np.full(block.size, block.name in {"means", "covariances"}) for block in self._transform.blocks]
        )
        has_units &= ~self._transform.is_log_scale
        steps = _JACOBIAN_STEP * (np.abs(self._origin) + np.where(has_units, np.sqrt(np.abs(covariances).max()), 1))
        weight_changes, mean_changes, covariance_changes = self._differentiate_parameters(np.diag(steps), 1)
        whitened_changes = [
            sqrt_counts * (weight_changes / weights)[..., None],
            sqrt_counts * np.matvec(whitening, mean_changes),
            sqrt_counts[..., None] / np.sqrt(2) * (whitening @ covariance_changes @ whitening.mT),
        ]
        jacobian = np.hstack([change.reshape(len(steps), -1) for change in whitened_changes]).T / steps
        jacobian = np.vstack([jacobian, np.diag(self._transform.is_log_scale / _MAX_LOG_SD)])
        return np.asarray(np.linalg.inv(np.linalg.qr(jacobian, mode="r")))
