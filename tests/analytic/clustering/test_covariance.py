"""The M step under each constraint, against a general optimiser; and the types' names and counts."""

import typing

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize

from bayestwin.analytic.clustering.covariance import CovarianceType, fit_covariances
from bayestwin.cli.app import Covariance

ALL_TYPES = CovarianceType.list_distinct(3)
N = np.array([30.0, 12, 20])


def draw_scatters(seed, column_count=3):
    rng = np.random.default_rng(seed)
    rows = [
        rng.normal(size=(int(n), column_count))
        @ (np.diag(2.0 ** np.arange(column_count)) + rng.normal(size=(column_count, column_count)))
        for n in N
    ]
    return np.array([x.T @ x for x in rows])


def compute_loss(covariances, scatter):
    return N @ np.linalg.slogdet(covariances)[1] + np.trace(np.linalg.solve(covariances, scatter).sum(axis=0))


def from_free_parameters(free, covariance_codes):
    """λ D A Dᵀ for three components of three columns, with D a matrix exponential."""
    numbers = free.reshape(3, 6)
    volume, shape, angles = (
        {"V": part, "E": part[[0, 0, 0]], "I": 0 * part}[letter]
        for part, letter in zip(np.split(numbers, [1, 3], axis=1), covariance_codes, strict=True)
    )
    axes = linalg.expm(np.cross(angles[:, None], np.eye(3)))
    return (axes * np.exp(volume + np.c_[shape, -shape.sum(axis=1)])[:, None]) @ axes.mT


@pytest.mark.parametrize("covariance_type", ALL_TYPES)
def test_the_m_step_reaches_the_constrained_optimum(covariance_type):
    scatter = draw_scatters(0)
    rng = np.random.default_rng(0)
    factors = fit_covariances(scatter, N, covariance_type.code)
    results = [
        optimize.minimize(
            lambda free: compute_loss(from_free_parameters(free, covariance_type.code), scatter),
            rng.normal(0, 0.3, 18),
            jac="3-point",
        )
        for _ in range(2)
    ]
    best = min(results, key=lambda result: result.fun)
    assert_allclose(factors @ factors.mT, from_free_parameters(best.x, covariance_type.code), atol=2e-3)
    assert compute_loss(factors @ factors.mT, scatter) <= best.fun + 1e-8
    jacobian = optimize.approx_fprime(best.x, lambda free: from_free_parameters(free, covariance_type.code).ravel())
    assert np.linalg.matrix_rank(jacobian, rtol=1e-5) == covariance_type.count_parameters(3, 3) - 2 - 9


@pytest.mark.parametrize("seed", range(6))
def test_no_sweep_fits_worse_and_a_batch_equals_its_parts(seed):
    """The columns' units differ by up to a million."""
    units = 10.0 ** np.random.default_rng(seed).uniform(-3, 3, 6)
    scatter = draw_scatters(seed, 6) * np.outer(units, units)
    covariance_codes = np.array([member.code for member in ALL_TYPES])
    batch = np.tile(scatter, (14, 1, 1, 1))
    counts = np.tile(N, (14, 1))
    factors = fit_covariances(batch * np.array([1, 9, 0.1])[:, None, None], counts, covariance_codes, sweeps=2)
    for _ in range(4):
        before = factors
        factors = fit_covariances(batch, counts, covariance_codes, factors, sweeps=1)
        for code, old, new in zip(covariance_codes, before, factors, strict=True):
            scaled = [
                factor / units[:, None] for factor in (old, new, fit_covariances(scatter, N, code, old, sweeps=1))
            ]
            previous_loss, batch_loss, single_loss = (
                compute_loss(factor @ factor.mT, draw_scatters(seed, 6)) for factor in scaled
            )
            assert batch_loss <= previous_loss + 1e-6 and batch_loss == pytest.approx(single_loss, abs=1e-6)


@pytest.mark.parametrize("covariance_type", ALL_TYPES)
def test_which_types_depend_on_units(covariance_type):
    units = np.array([1, 30, 0.1])
    rescaled = fit_covariances(draw_scatters(1) * np.outer(units, units), N, covariance_type.code) / units[:, None]
    assert (
        np.allclose(rescaled, fit_covariances(draw_scatters(1), N, covariance_type.code))
        != covariance_type.depends_on_units
    )


def test_codes_and_descriptions_are_unique():
    assert (
        len({covariance_type.code for covariance_type in ALL_TYPES})
        == len({covariance_type.description for covariance_type in ALL_TYPES})
        == 14
    )
    assert CovarianceType("vve").description == "same orientation, different shapes and sizes"
    assert set(typing.get_args(Covariance)) == {*CovarianceType, "auto"}
