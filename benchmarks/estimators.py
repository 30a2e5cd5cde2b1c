"""The two estimators beside scikit-learn's, statsmodels' and oneDAL's, and as their input grows."""

import importlib.util
import time
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn import mixture
from sklearn.datasets import load_iris
from sklearn.linear_model import BayesianRidge, LinearRegression

from bayestwin.analytic import BasisRegression, GaussianMixture
from benchmarks.timing import (
    compare_calls,
    format_seconds,
    get_resident_megabytes,
    measure_megabytes,
    measure_seconds,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
)


def simulate_clusters(row_count, column_count, component_count, seed=0):
    """Return rows (N, D) from correlated Gaussians that overlap a little."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count, column_count))
    labels = rng.integers(component_count, size=row_count)
    for k in range(component_count):
        noise = rng.standard_normal((column_count, column_count))
        factor = np.eye(column_count) + 0.4 * noise / np.sqrt(column_count)
        x[labels == k] = x[labels == k] @ factor + rng.normal(0, 5 / np.sqrt(column_count), column_count)
    return x


def simulate_regression(row_count, column_count, seed=0):
    """Return standard normal inputs (N, D), and a linear response (N,) with unit noise."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count, column_count))
    return x, x @ rng.standard_normal(column_count) + rng.standard_normal(row_count)


def measure_iteration(fit, extra_iterations):
    """Return the seconds of one iteration: a long fit's time less a short one's, over the extra iterations.

    `fit(max_iter)` returns the number of iterations that it took.
    """
    start = time.perf_counter()
    iteration_count = fit(1 + extra_iterations)
    long_seconds = time.perf_counter() - start
    return (long_seconds - measure_seconds(partial(fit, 1))) / (iteration_count - 1)


def compare_em_iteration(row_count, column_count, component_count):
    """Print the time of one EM iteration with full covariances, from one start, beside each peer's."""
    x = simulate_clusters(row_count, column_count, component_count)
    weights = np.ones(component_count) / component_count
    means = x[:component_count]
    identities = np.tile(np.eye(column_count), (component_count, 1, 1))
    options = {"weights_init": weights, "means_init": means, "precisions_init": identities, "tol": 0, "reg_covar": 0}

    def fit_bayestwin(max_iter):
        return GaussianMixture(component_count, max_iter=max_iter, random_state=0, **options).fit(x)

    def fit_scikit_learn(max_iter):
        estimator = mixture.GaussianMixture(
            component_count, max_iter=max_iter, init_params="random_from_data", **options
        )
        return estimator.fit(x)

    def fit_onedal(max_iter):
        import daal4py

        algorithm = daal4py.em_gmm(
            component_count, maxIterations=max_iter, accuracyThreshold=0, regularizationFactor=1e-12
        )
        return algorithm.compute(x, weights[None], means.copy(), list(identities.copy()))

    shape = f"N, D, K = {row_count:,}, {column_count}, {component_count}"
    measure_bayestwin = partial(measure_iteration, lambda max_iter: fit_bayestwin(max_iter).n_iter_, 40)
    assert_allclose(fit_bayestwin(2).covariances_, fit_scikit_learn(2).covariances_, atol=1e-8)
    megabytes = [measure_megabytes(partial(fit, 1)) for fit in (fit_bayestwin, fit_scikit_learn)]
    measure_peer = partial(measure_iteration, lambda max_iter: fit_scikit_learn(max_iter).n_iter_, 3)
    print_comparison(f"scikit-learn, {shape}", measure_bayestwin, measure_peer, 3, megabytes)
    if importlib.util.find_spec("daal4py"):
        assert_allclose(fit_bayestwin(2).means_, fit_onedal(2).means, atol=1e-6)
        measure_peer = partial(measure_iteration, lambda max_iter: fit_onedal(max_iter).nIterations.item(), 20)
        print_comparison(f"oneDAL, {shape}", measure_bayestwin, measure_peer, 3)


def benchmark_em():
    print_comparison_header()
    for shape in [(10**6, 4, 3), (200_000, 16, 8), (50_000, 64, 8)]:
        compare_em_iteration(*shape)


def benchmark_mixtures():
    """Time whole fits with each side's defaults, given K and the covariance type. bayestwin's must be as good."""
    print_comparison_header()
    cases = [
        ("iris", load_iris().data, 3, "full"),
        ("simulated", simulate_clusters(10**6, 4, 3), 3, "full"),
        ("simulated", simulate_clusters(20_000, 100, 3, seed=1), 3, "full"),
        ("simulated", simulate_clusters(20_000, 100, 3, seed=1), 3, "diag"),
        ("simulated", simulate_clusters(5000, 100, 4, seed=1), 4, "diag"),
    ]
    for name, x, component_count, covariance_type in cases:
        estimator = GaussianMixture(component_count, covariance_type=covariance_type, random_state=0)
        peer = mixture.GaussianMixture(component_count, covariance_type=covariance_type, random_state=0)
        assert np.round(estimator.fit(x).score(x) - peer.fit(x).score(x), 8) >= 0
        label = f"{name}, `{covariance_type}`, N, D, K = {len(x):,}, {x.shape[1]}, {component_count}"
        compare_calls(label, partial(estimator.fit, x), partial(peer.fit, x), 3)


def benchmark_regressions():
    """Time arrays beside `BayesianRidge`, and formulas beside statsmodels. Each fit is held to least squares."""
    print_comparison_header()
    for row_count, column_count in [(60, 8), (10**6, 8), (600_000, 17), (10**5, 100)]:
        x, y = simulate_regression(row_count, column_count)
        estimator = BasisRegression().fit(x, y)
        expected = LinearRegression().fit(x, y).coef_
        assert_allclose(estimator.coef_, expected, atol=1e-9)
        assert np.all(np.abs(BayesianRidge().fit(x, y).coef_ - expected) <= estimator.mle_.standard_errors[1:])
        calls = [partial(model.fit, x, y) for model in (BasisRegression(), BayesianRidge())]
        compare_calls(f"`BayesianRidge`, {row_count:,} × {column_count}", *calls, 5 if row_count > 100 else 201)

    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(10**6, 6)), columns=list("abcdef"))
    table["g"] = rng.choice(list("pqrst"), len(table))
    table["y"] = rng.normal(table["a"] * table["b"])
    for formula in ("y ~ a * b + c + d + e + f", "y ~ a * b + c + g"):
        fit = partial(BasisRegression(formula=formula).fit, table)

        def fit_peer(formula=formula):
            return smf.ols(formula, table).fit()

        assert_allclose(np.sort(fit().mle_.coefficients), np.sort(fit_peer().params), atol=1e-9)
        compare_calls(f"statsmodels, `{formula}`, {len(table):,} rows", fit, fit_peer, 3)


def benchmark_growth():
    print_header("fit", "N = 1,000,000", "N = 10,000,000", "growth", "memory over the input's size")
    cases = [
        ("mixture, D, K = 4, 3", GaussianMixture(3, random_state=0), lambda: [simulate_clusters(10**7, 4, 3)]),
        ("regression, 8 columns", BasisRegression(), lambda: simulate_regression(10**7, 8)),
    ]
    for name, estimator, simulate in cases:
        arrays = simulate()
        fit_small = partial(estimator.fit, *(array[: 10**6] for array in arrays))
        fit_large = partial(estimator.fit, *arrays)
        seconds = [np.median([measure_seconds(fit) for _ in range(3)]) for fit in (fit_small, fit_large)]
        memory_ratio = measure_megabytes(fit_large) * 1e6 / sum(array.nbytes for array in arrays)
        print_row(name, *map(format_seconds, seconds), f"{seconds[1] / seconds[0]:.1f}×", f"{memory_ratio:.2f}")


def benchmark_dask():
    """Fit 100 million rows that are generated on two worker processes, and never gathered."""
    import dask.array as da
    from distributed import Client, LocalCluster

    print_header("regression on Dask", "time", "resident MB: client, each worker")
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        rng = da.random.default_rng(0)
        slopes = np.arange(8.0)
        x = rng.standard_normal((10**8, 8), chunks=(500_000, 8))
        y = (x * slopes).sum(axis=1) + rng.standard_normal(10**8, chunks=500_000)
        estimator = BasisRegression()
        seconds = measure_seconds(partial(estimator.fit, x, y))
        assert_allclose(estimator.coef_, slopes, atol=1e-3)
        megabytes = [get_resident_megabytes(), *client.run(get_resident_megabytes).values()]
    print_row("100,000,000 × 8", format_seconds(seconds), ", ".join(f"{value:.0f}" for value in megabytes))
