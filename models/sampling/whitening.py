"""Whitening: a linear change to coordinates in which a posterior is about a standard normal.

It is estimated first from the curvature along a Newton search, and then from warm-up draws.

This Newton search is separate from the one in `models/evaluation/newton.py`. It has exact Hessian-vector products and a
doubling line search, where that one has finite differences and a fixed set of step lengths. From a distant start, that
search ends in a hierarchical model's funnel, where the warm-up then fails.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayestwin.models.numerics.arrays import Array

type Derivatives = Callable[[Array, Array], tuple[float, Array, Array]]
"""A function from a point and a direction, each (P,), to the log density, gradient and Hessian-vector product."""

_MAX_ITERATIONS = 500  # a mode takes about ten, and three more for each factor of ten in an unknown scale
_MAX_STALLED_ITERATIONS = 10  # with no increase in log mass, after which the search is taken to be in a funnel
_STEP_TOLERANCE = 0.1  # in sds; a shorter Newton step means that the point is within the posterior's bulk
_MAX_LINE_SEARCH_STEPS = 60  # doublings or halvings of one step, which span float64's precision
_MIN_RELATIVE_EIGENVALUE = 1e-14  # of a matrix with unit diagonal; a smaller one is rounding error


class Whitening(NamedTuple):
    """The map from whitened coordinates z to the point `centre` + `scale_matrix` · z."""

    centre: Array  # (P,)
    scale_matrix: Array  # (P, P)


def find_normal_approximation(compute_derivatives: Derivatives, point: Array) -> Whitening:
    """Return one of the Laplace approximations along the path of Newton's method.

    As in Pathfinder (Zhang et al., 2022), the path need not end at a mode. In a funnel the density rises without
    bound, while the mass, density × |det scale_matrix|, stays about constant until rounding errors dominate it. So a
    later approximation replaces an earlier one only if its log mass is higher by over P/2, the typical drop of a
    normal's log density. A mode is preferred unless its log mass is lower by as much.

    Parameters
    ----------
    compute_derivatives
        The log density with its derivatives.
    point
        The start, (P,).

    Returns
    -------
    Whitening
    """
    margin = len(point) / 2
    scale_matrix = np.eye(len(point))
    best = Whitening(point, scale_matrix)
    best_log_mass = -np.inf
    best_iteration = 0
    for iteration in range(_MAX_ITERATIONS):
        # The curvature is measured in the last whitened coordinates, so that ill-conditioning costs no precision.
        derivatives = [compute_derivatives(point, direction) for direction in scale_matrix.T]
        log_density, gradient, _ = derivatives[0]
        curvature = -np.array([hessian_product for _, _, hessian_product in derivatives]) @ scale_matrix
        if np.isfinite(curvature).all():
            scale_matrix = scale_matrix @ _compute_inverse_sqrt(curvature)
        whitened_gradient = gradient @ scale_matrix
        is_mode = np.linalg.norm(whitened_gradient) < _STEP_TOLERANCE
        log_mass = log_density + np.linalg.slogdet(scale_matrix).logabsdet
        if log_mass > best_log_mass + (-margin if is_mode else margin):
            best = Whitening(point, scale_matrix)
            best_log_mass = log_mass
            best_iteration = iteration
        if is_mode or iteration >= best_iteration + _MAX_STALLED_ITERATIONS:
            break
        newton_step = scale_matrix @ whitened_gradient
        step = _run_line_search(lambda u: compute_derivatives(u, u)[0], point, log_density, newton_step)
        if not step.any():
            break
        point = point + step
    return best


def _compute_inverse_sqrt(curvature: Array) -> Array:
    """Return B (P, P) with BᵀHB = ±I, for the negative Hessian H in `curvature`.

    The eigenvalues' absolute values are used, so that a step leads away from a saddle point. A coordinate with no
    curvature keeps its scale.
    """
    is_flat = ~curvature.any(axis=0)
    curvature = curvature + np.diag(is_flat)
    scale = np.sqrt(np.abs(np.diag(curvature)))
    scale[scale == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(curvature / scale / scale[:, None])
    magnitudes = np.maximum(np.abs(eigenvalues), _MIN_RELATIVE_EIGENVALUE * np.abs(eigenvalues).max())
    return np.asarray(eigenvectors / np.sqrt(magnitudes) / scale[:, None])


def _run_line_search(log_density: Callable[[Array], float], point: Array, value: float, step: Array) -> Array:
    """Return the multiple of `step` (P,) that most raises `log_density` from its `value` at `point`, or else zero.

    A step that raises it is doubled, and any other is halved, until the log density has risen and stops rising.
    """
    factor = 2.0 if log_density(point + step) > value else 0.5
    best_step = np.zeros_like(step)
    best_value = value
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        candidate_value = log_density(point + step)
        if best_value < candidate_value < np.inf:
            best_step = step
            best_value = candidate_value
        elif best_step.any():
            break
        step = factor * step
    return best_step


def refine_scale_matrix(scale_matrix: Array, positions: Array, gradients: Array) -> Array:
    """Return a scale matrix that is refitted to a chain's draws.

    With C and G the covariances of the draws and of their gradients, the new covariance M solves MGM = C. That
    minimises the Fisher divergence from a standard normal, as nutpie does, and for a normal it is exact however little
    the chain has moved.

    Parameters
    ----------
    scale_matrix
        The current one, (P, P).
    positions, gradients
        The draws and the log density's gradients at them, each (n, P) in the current whitened coordinates.

    Returns
    -------
    array, (P, P)
    """
    draw_count, size = positions.shape
    position_sds = positions.std(axis=0)
    gradient_sds = gradients.std(axis=0)
    is_usable = np.isfinite(np.log(position_sds * gradient_sds))  # False if the chain is stuck, or has overflowed
    scale = np.sqrt(np.divide(position_sds, gradient_sds, out=np.ones(size), where=is_usable))
    if not is_usable.all():
        return np.asarray(scale_matrix * scale)
    ridge = size / draw_count * np.diag(position_sds * gradient_sds)  # with few draws, the correlations barely change
    position_covariance = np.cov(positions / scale, rowvar=False) + ridge
    gradient_cholesky = np.linalg.cholesky(np.cov(gradients * scale, rowvar=False) + ridge)
    eigenvalues, eigenvectors = np.linalg.eigh(gradient_cholesky.T @ position_covariance @ gradient_cholesky)
    eigenvalues = np.maximum(eigenvalues, _MIN_RELATIVE_EIGENVALUE * eigenvalues.max())
    covariance_sqrt = np.linalg.solve(gradient_cholesky.T, eigenvectors * eigenvalues**0.25)
    return np.asarray(scale_matrix * scale @ covariance_sqrt)
