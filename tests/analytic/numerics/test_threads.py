"""Fits limit BLAS to one thread, which keeps them fast on a busy machine, and use their own thread pool."""

import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from bayestwin.analytic import BasisRegression, GaussianMixture
from bayestwin.analytic.clustering import em
from bayestwin.analytic.numerics.threads import limit_blas_threads, reduce_in_threads
from helpers import simulate_clusters, simulate_curve


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_has_one_thread_in_a_fit_and_its_own_afterwards(monkeypatch):
    thread_counts = set()
    step = em.EMStep.__call__

    def record_thread_counts(x):
        thread_counts.update(get_blas_thread_counts())
        return x

    monkeypatch.setattr(
        em.EMStep,
        "__call__",
        lambda self, mixture, covariance_codes: step(self, record_thread_counts(mixture), covariance_codes),
    )
    with threadpool_limits(2):
        x, y = simulate_curve(0, 50, 2)
        BasisRegression(record_thread_counts).fit(x, y).predict_interval(x)
        GaussianMixture(2, n_init=1, random_state=0).fit(simulate_clusters(0, 100))
        with pytest.raises(ValueError, match="NaN"):
            BasisRegression().fit(x, y * np.nan)
        assert thread_counts == {1} and get_blas_thread_counts() == {2}


def test_a_regression_on_two_threads_equals_that_on_one():
    x, y = simulate_curve(0, 100_000, 2)
    fits = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            fits.append(BasisRegression("spline", terms=8).fit(x, y).predict_interval(x))
    assert np.allclose(*fits, rtol=0, atol=1e-10)


def test_work_within_a_fit_still_gets_the_threads():
    barrier = threading.Barrier(2, timeout=20)
    with threadpool_limits(2), limit_blas_threads():
        assert reduce_in_threads(lambda _: {barrier.wait()}, range(2), set.union) == {0, 1}
