"""Finding a start and a whitening, on densities whose answers are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayestwin.models.sampling.whitening import find_normal_approximation, refine_scale_matrix


def create_normal_derivatives(mean, precision_sqrt):
    def compute_derivatives(point, direction):
        z = precision_sqrt @ (point - mean)
        return -z @ z / 2, -precision_sqrt.T @ z, -precision_sqrt.T @ (precision_sqrt @ direction)

    return compute_derivatives


def compute_funnel_derivatives(point, direction):
    """Ten x ~ N(0, e^2v) with v ~ N(0, 3²). The mode is at v = −90, thirty sds from the bulk."""
    v = point[0]
    x = point[1:]
    precision = np.exp(-2 * v)
    hessian = -precision * np.eye(11)
    hessian[0] = np.r_[-1 / 9 - 2 * precision * x @ x, 2 * precision * x]
    hessian[1:, 0] = 2 * precision * x
    gradient = np.r_[-v / 9 - 10 + precision * x @ x, -precision * x]
    return -(v**2) / 18 - 10 * v - precision * x @ x / 2, gradient, hessian @ direction


@pytest.mark.parametrize("seed", range(10))
def test_any_normal_is_found_and_whitened(seed):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(6, 6)))[0]
    scales = 10 ** rng.uniform(-12, 12, 6)
    precision_sqrt = np.logspace(0, 6, 6)[:, None] * rotation / scales
    mean = 1e3 * scales * rng.normal(size=6)
    approximation = find_normal_approximation(create_normal_derivatives(mean, precision_sqrt), np.zeros(6))
    assert np.abs(precision_sqrt @ (approximation.centre - mean)).max() < 0.1
    assert_allclose(np.linalg.svd(precision_sqrt @ approximation.scale_matrix, compute_uv=False), 1, atol=1e-2)


@pytest.mark.parametrize("seed", range(5))
def test_the_newton_search_does_not_end_in_a_funnel(seed):
    with np.errstate(all="ignore"):
        approximation = find_normal_approximation(
            compute_funnel_derivatives, np.random.default_rng(seed).uniform(-1, 1, 11)
        )
        assert abs(approximation.centre[0]) < 9


def test_draws_and_gradients_whiten_a_normal_even_if_the_draws_have_the_wrong_covariance():
    rng = np.random.default_rng(0)
    precision_sqrt = np.array([[1.0, 0, 0], [0.8, 1, 0], [0, 1, 2]]) / [1, 1e3, 1e-3]
    positions = 0.01 * rng.normal(size=(5000, 3)) * [1, 1e3, 1e-3]
    scale_matrix = refine_scale_matrix(np.eye(3), positions, -positions @ precision_sqrt.T @ precision_sqrt)
    assert_allclose(np.linalg.svd(precision_sqrt @ scale_matrix, compute_uv=False), 1, atol=0.02)


def test_a_chain_that_never_moved_keeps_its_scale_matrix():
    scale_matrix = np.diag([2.0, 3])
    with np.errstate(all="ignore"):
        assert_allclose(refine_scale_matrix(scale_matrix, np.ones((50, 2)), np.ones((50, 2))), scale_matrix)
