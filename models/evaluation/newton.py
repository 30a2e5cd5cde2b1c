"""Newton's method and gradient ascent on a log density, from many starts at once.

Derivatives are taken along the columns of a *scale matrix* A, an estimate of a square root of the covariance. In those
directions the density is about a standard normal, so one finite-difference step suits variables of any units.

The sampler has a Newton search of its own, and `models/sampling/whitening.py` says why.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bayestwin.models.evaluation.log_density import LogDensityFunction
from bayestwin.models.evaluation.transforms import Mask, StateTransform, compute_cholesky
from bayestwin.models.numerics.arrays import Array

_MAX_FINITE_DIFFERENCE_SIZE = 3  # up to this many coordinates, finite differences cost less than building a gradient
_MAX_CHUNK_ENTRIES = 2_000_000  # of the states in memory at one time
_MAX_ITERATIONS = 60  # a mode takes about ten, and three more for each factor of ten in an unknown scale
_MAX_STALLED_ITERATIONS = 6  # with no increase in log mass, after which the search is taken to be in a funnel
_MAX_WIDENING_ITERATIONS = 8  # in which the scale of a flat direction may grow, by 1e24 in all
_STEP_TOLERANCE = 0.05  # in sds; a shorter Newton step means convergence
_MIN_DIFFERENCE_STEP = 0.05  # in sds; long enough to exceed the rounding error of terms as large as 1e12
_MIN_CURVATURE = 1e-6  # in any direction, whose scale may therefore grow a thousandfold in one iteration
_MAX_LOG_STEP = 2.0  # in a log-scale coordinate; a density's shape changes over a few factors of e, even where flat
_STEP_MULTIPLES = np.array([1e-9, 1e-6, 1e-4, 0.003, 0.03, 0.15, 0.5, 1, 2, 6, 30])  # that a line search evaluates


@dataclass(frozen=True)
class LaplaceApproximations:
    """S normal approximations in unconstrained coordinates, each u = centre + A · z with z ~ N(0, I).

    Attributes
    ----------
    states : array, (S, Q)
        The centres, as states.
    scale_matrices : array, (S, d, d)
        Each A.
    log_densities : array, (S,)
        The log density of u at each centre.
    log_masses : array, (S,)
        The log density plus log|det A|. It is −∞ where the Hessian was not negative definite, or was not measurable.
    """

    states: Array
    scale_matrices: Array
    log_densities: Array
    log_masses: Array

    def __getitem__(self, index: Mask | NDArray[np.intp] | list[int] | slice) -> LaplaceApproximations:
        return LaplaceApproximations(
            self.states[index], self.scale_matrices[index], self.log_densities[index], self.log_masses[index]
        )

    def __len__(self) -> int:
        return len(self.states)


def concatenate_approximations(batches: Sequence[LaplaceApproximations]) -> LaplaceApproximations:
    """Return the approximations of all `batches`, in order."""
    return LaplaceApproximations(
        np.concatenate([batch.states for batch in batches]),
        np.concatenate([batch.scale_matrices for batch in batches]),
        np.concatenate([batch.log_densities for batch in batches]),
        np.concatenate([batch.log_masses for batch in batches]),
    )


@dataclass(frozen=True)
class UnconstrainedDensity:
    """A `log_density_function` in the d coordinates of a `transform`, with the log Jacobian added.

    In each method, `states` (S, Q) supply the entries that the transform holds fixed.
    """

    log_density_function: LogDensityFunction
    transform: StateTransform

    def compute_log_densities(self, states: Array, u: Array) -> Array:
        """Return the log density (S, m) at m coordinates `u` (S, m, d) for each state, with NaN on a boundary."""
        state_count, point_count, size = u.shape
        flat_u = u.reshape(state_count * point_count, size)
        log_densities = np.empty(len(flat_u))
        for rows in split_into_chunks(len(flat_u), states.shape[1]):
            new_states, log_jacobian = self.transform.constrain(states[rows // point_count], flat_u[rows])
            is_on_boundary = self.transform.is_on_boundary(new_states)
            log_densities[rows] = np.where(is_on_boundary, np.nan, self.log_density_function(new_states) + log_jacobian)
        return log_densities.reshape(state_count, point_count)

    def compute_gradients(self, states: Array, u: Array, scale_matrices: Array, step_sizes: Array) -> Array:
        """Return the gradient (S, m, d) at coordinates `u` (S, m, d), along the columns of `scale_matrices` (S, d, d).

        Where finite differences are used, their steps are `step_sizes` (S,) times those columns.
        """
        _, point_count, size = u.shape
        if size <= _MAX_FINITE_DIFFERENCE_SIZE:
            return self._compute_central_differences(states, u, scale_matrices, step_sizes)
        new_states, _ = self.transform.constrain(np.repeat(states, point_count, axis=0), u.reshape(-1, size))
        state_gradients = self.log_density_function.gradient(new_states)
        if state_gradients is None:
            return self._compute_central_differences(states, u, scale_matrices, step_sizes)

        gradients = self.transform.transform_gradient(new_states, state_gradients).reshape(u.shape) @ scale_matrices
        failed = np.flatnonzero(~np.isfinite(gradients).all(axis=(1, 2)))
        if len(failed):  # as when a `switch` propagates the NaN of the branch that it did not take
            rows = failed[np.isfinite(self.compute_log_densities(states[failed], u[failed])).all(axis=1)]
            gradients[rows] = self._compute_central_differences(
                states[rows], u[rows], scale_matrices[rows], step_sizes[rows]
            )
        return np.asarray(gradients)

    def compute_derivatives(
        self, states: Array, u: Array, scale_matrices: Array, step_sizes: Array
    ) -> tuple[Array, Array]:
        """Return the gradient (S, d) and the curvature, or negative Hessian, (S, d, d) at coordinates `u` (S, d).

        Both are along the columns of `scale_matrices` (S, d, d). The curvature is a forward difference of gradients,
        with steps of `step_sizes` (S,) times those columns.
        """
        offsets = np.concatenate([np.zeros_like(u)[:, None], step_sizes[:, None, None] * scale_matrices.mT], axis=1)
        gradients = self.compute_gradients(states, u[:, None] + offsets, scale_matrices, step_sizes)
        curvature = (gradients[:, :1] - gradients[:, 1:]) / step_sizes[:, None, None]
        return gradients[:, 0], (curvature + curvature.mT) / 2

    def _compute_central_differences(self, states: Array, u: Array, scale_matrices: Array, step_sizes: Array) -> Array:
        """Return what `compute_gradients` does, from the log density alone."""
        state_count, point_count, size = u.shape
        offsets = step_sizes[:, None, None] * scale_matrices.mT
        gradients = np.empty(u.shape)
        for chunk in split_into_chunks(point_count, max(2 * scale_matrices.size, 1)):
            points = u[:, chunk, None] + np.hstack([offsets, -offsets])[:, None]
            log_densities = self.compute_log_densities(states, points.reshape(state_count, len(chunk) * 2 * size, size))
            pairs = log_densities.reshape(state_count, len(chunk), 2, size)
            gradients[:, chunk] = (pairs[:, :, 0] - pairs[:, :, 1]) / (2 * step_sizes[:, None, None])
        return gradients


def split_into_chunks(row_count: int, entries_per_row: int) -> list[NDArray[np.intp]]:
    """Return the indices of `row_count` rows, in chunks that fit in memory if each row has `entries_per_row`."""
    chunk_size = max(_MAX_CHUNK_ENTRIES // entries_per_row, 1)
    return [np.arange(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size)]


def maximize_log_density(
    density: UnconstrainedDensity, states: Array, scale_matrix: Array, max_iterations: int = _MAX_ITERATIONS
) -> LaplaceApproximations:
    """Run Newton's method with a line search from each of `states`.

    Parameters
    ----------
    density
        The function to maximize.
    states
        The starts, (S, Q).
    scale_matrix
        A first estimate of the scale matrix, (d, d).
    max_iterations
        The limit for each start.

    Returns
    -------
    LaplaceApproximations
        For each start, the approximation along its path that has the most mass, density × |det A|. That is usually at
        the mode. In a funnel it is earlier, as the density there rises without bound while the mass falls.
    """
    transform = density.transform
    start_count = len(states)
    u = transform.unconstrain(states)
    log_densities = density.compute_log_densities(states, u[:, None])[:, 0]
    scales = np.tile(scale_matrix, (start_count, 1, 1))
    log_dets = np.full(start_count, np.linalg.slogdet(scale_matrix)[1])  # of the scale matrices
    best = LaplaceApproximations(states.copy(), scales.copy(), log_densities.copy(), np.full(start_count, -np.inf))
    if not transform.size:
        return best
    best_iterations = np.zeros(start_count)
    active = np.flatnonzero(np.isfinite(log_densities))  # the indices of the starts that are still running
    for iteration in range(max_iterations):
        if not len(active):
            break
        # Rescale so that the curvature is the identity. The Newton step is then A times the gradient.
        step_sizes = _choose_difference_steps(log_densities[active])
        gradient, curvature = density.compute_derivatives(states[active], u[active], scales[active], step_sizes)
        is_step_over_sd = np.diagonal(curvature, axis1=1, axis2=2).max(axis=1) * step_sizes**2 > 1
        inverse_sqrt, log_det_change, is_concave = _compute_inverse_sqrt(curvature)
        new_scales = scales[active] @ inverse_sqrt
        shrinkage = np.abs(new_scales[:, transform.is_log_scale]).max(axis=1, initial=_MAX_LOG_STEP) / _MAX_LOG_STEP
        scales[active] = new_scales / shrinkage[:, None]
        gradient = np.vecmat(gradient, inverse_sqrt) / shrinkage
        log_dets[active] += log_det_change - np.log(shrinkage).sum(axis=1)

        # Record the approximation if it has the most mass so far. On a plateau, the scale measures no mass.
        has_mass = is_concave & ~is_step_over_sd & np.isfinite(curvature).all(axis=(1, 2))
        log_masses = np.where(has_mass, log_densities[active] + log_dets[active], -np.inf)
        needs_rescaling = is_step_over_sd | (~is_concave & (iteration < _MAX_WIDENING_ITERATIONS))
        is_converged = (np.linalg.norm(gradient, axis=1) < _STEP_TOLERANCE) & ~needs_rescaling
        margins = np.where(is_converged, transform.size, 0)  # a mode is preferred even with a little less mass
        is_improved = log_masses >= best.log_masses[active] - margins
        improved = active[is_improved]
        best.states[improved], _ = transform.constrain(states[improved], u[improved])
        best.scale_matrices[improved] = scales[improved]
        best.log_densities[improved] = log_densities[improved]
        best.log_masses[improved] = log_masses[is_improved]
        best_iterations[improved] = iteration

        # If a finite difference left the support, use a smaller scale in the next iteration.
        is_near_boundary = ~np.isfinite(gradient).all(axis=1)
        scales[active[is_near_boundary]] /= 10
        log_dets[active[is_near_boundary]] -= transform.size * np.log(10)

        previous_log_densities = log_densities[active]
        newton_steps = np.matvec(scales[active], gradient)
        u[active], log_densities[active] = _run_line_search(
            density, states[active], u[active], previous_log_densities, newton_steps
        )
        is_ascending = (log_densities[active] > previous_log_densities) & ~is_converged
        is_stalled = iteration > best_iterations[active] + _MAX_STALLED_ITERATIONS
        active = active[(is_ascending | is_near_boundary | needs_rescaling) & ~is_stalled]
    return best


def run_gradient_ascent(
    density: UnconstrainedDensity, states: Array, scale_matrix: Array, max_iterations: int
) -> tuple[Array, Array]:
    """Return the states (S, Q) and the log densities (S,) after gradient ascent on `density` from `states`.

    Each of up to `max_iterations` steps is preconditioned by the fixed `scale_matrix` (d, d), and is d times cheaper
    than a Newton step.
    """
    u = density.transform.unconstrain(states)
    log_densities = density.compute_log_densities(states, u[:, None])[:, 0]
    scale_matrices = np.broadcast_to(scale_matrix, (len(states), *scale_matrix.shape))
    for _ in range(max_iterations if len(states) else 0):
        step_sizes = _choose_difference_steps(log_densities)
        gradient = density.compute_gradients(states, u[:, None], scale_matrices, step_sizes)[:, 0]
        u, log_densities = _run_line_search(density, states, u, log_densities, gradient @ scale_matrix.T)
        if not (np.linalg.norm(gradient, axis=1) > _STEP_TOLERANCE).any():
            break
    return density.transform.constrain(states, u)[0], log_densities


def _choose_difference_steps(log_densities: Array) -> Array:
    """Return finite-difference steps (S,) in sds. They are longer where rounding error would hide the curvature."""
    return np.asarray(np.maximum(_MIN_DIFFERENCE_STEP, np.sqrt(np.abs(log_densities) * np.finfo(float).eps) * 100))


def _run_line_search(
    density: UnconstrainedDensity, states: Array, u: Array, log_densities: Array, steps: Array
) -> tuple[Array, Array]:
    """Return the coordinates and the log density of the best among `u` (S, d) and `u` plus multiples of `steps`."""
    offsets = _STEP_MULTIPLES[:, None] * np.nan_to_num(steps)[:, None]
    offsets = np.where(density.transform.is_log_scale, np.clip(offsets, -_MAX_LOG_STEP, _MAX_LOG_STEP), offsets)
    candidates = u[:, None] + offsets
    candidate_values = density.compute_log_densities(states, candidates)
    points = np.hstack([u[:, None], candidates])
    values = np.column_stack([log_densities, np.where(np.isfinite(candidate_values), candidate_values, -np.inf)])
    return points[np.arange(len(u)), values.argmax(axis=1)], values.max(axis=1)


def _compute_inverse_sqrt(curvature: Array) -> tuple[Array, Array, Mask]:
    """Return B with BᵀHB = ±I for each H in `curvature` (S, d, d), log|det B|, and whether H is positive definite.

    Otherwise the eigenvalues' absolute values are used, so that a step leads away from a saddle point, as in the
    saddle-free Newton method (Dauphin et al., 2014).
    """
    identity = np.eye(curvature.shape[1])
    curvature = np.where(np.isfinite(curvature).all(axis=(1, 2))[:, None, None], curvature, identity)
    factors = compute_cholesky(curvature)
    pivots = np.diagonal(factors, axis1=1, axis2=2)
    is_definite = (pivots**2 > _MIN_CURVATURE).all(axis=1)
    inverse_sqrt = np.empty_like(curvature)
    inverse_sqrt[is_definite] = np.linalg.inv(factors[is_definite]).mT
    log_det = -np.log(pivots).sum(axis=1)

    eigenvalues, eigenvectors = np.linalg.eigh(curvature[~is_definite])
    sds = np.maximum(np.abs(eigenvalues), _MIN_CURVATURE) ** -0.5
    inverse_sqrt[~is_definite] = eigenvectors * sds[:, None]
    log_det[~is_definite] = np.log(sds).sum(axis=1)
    return inverse_sqrt, log_det, is_definite
