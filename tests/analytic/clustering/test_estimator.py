"""`GaussianMixture`: against scikit-learn and published fits, on inputs that others get wrong, and its invariances."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn import mixture as sklearn_mixture
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_info, threadpool_limits

from bayestwin.analytic import GaussianMixture, NoMaximumError
from bayestwin.comparisons.studies.data import load_iris
from helpers import get_reference_path, simulate_clusters, simulate_two_clusters

SKLEARN_TYPES = ["full", "tied", "diag", "spherical"]
IRIS_MEANS = [
    [5.006, 3.428, 1.462, 0.246],
    [5.9170732, 2.77804839, 4.20540364, 1.29848217],
    [6.54639415, 2.94946365, 5.48364578, 1.98726565],
]
IRIS_COVARIANCES = [
    [0.121765, 0.097232, 0.016028, 0.010124, 0.140817,
     0.011464, 0.009112, 0.029557, 0.005948, 0.010885],
    [0.2755171, 0.09662295, 0.18547072, 0.05478901, 0.09255152,
     0.09103431, 0.04299899, 0.20235849, 0.06171383, 0.03233775],
    [0.38744093, 0.09223276, 0.30244302, 0.06087397, 0.11040914,
     0.08385112, 0.05574334, 0.32589574, 0.07276776, 0.08484505],
]  # fmt: skip


def fit(x, components, covariance_type="full", weights=None, **settings):
    return GaussianMixture(components, covariance_type=covariance_type, **{"random_state": 0} | settings).fit(
        x, sample_weight=weights
    )


def with_missing_cells(x, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < 0.15, np.nan, x)


@parametrize_with_checks([GaussianMixture(), GaussianMixture(2, covariance_type="spherical", prior="auto")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_iris_under_scikit_learns_settings():
    x, species, _ = load_iris()
    early = fit(x, 3, init_params="kmeans", reg_covar=1e-6, stopping="gain", tol=1e-3)
    order = early.means_[:, 0].argsort()
    assert_allclose(early.means_[order], IRIS_MEANS, atol=1e-7, rtol=0)
    assert_allclose(early.covariances_[order][:, *np.triu_indices(4)], IRIS_COVARIANCES, atol=1e-7, rtol=0)
    assert early.n_iter_ == 17
    assert list(np.flatnonzero(order.argsort()[early.predict(x)] != species)) == [68, 70, 72, 77, 83]


@pytest.mark.parametrize("seed", range(10))
def test_iris_reaches_its_maximum_by_default(seed):
    assert GaussianMixture(3, random_state=seed).fit(load_iris().x).log_likelihood_ == pytest.approx(
        -180.1855, abs=1e-4
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance_type", SKLEARN_TYPES)
@pytest.mark.parametrize("steps", [1, 7])
def test_steps_equal_scikit_learns(covariance_type, steps):
    x = simulate_clusters(0, 30_000, 3, separation=2)
    matrix = np.eye(3) + 0.3
    precisions = {
        "full": np.array([matrix] * 3),
        "tied": matrix,
        "diag": np.full((3, 3), 0.5),
        "spherical": np.ones(3),
    }[covariance_type]
    settings = {
        "weights_init": [0.2, 0.3, 0.5],
        "means_init": x[:3],
        "precisions_init": precisions,
        "max_iter": steps,
        "tol": 0,
    }
    fitted = fit(x, 3, covariance_type, **settings)
    sklearn_fit = sklearn_mixture.GaussianMixture(
        3, covariance_type=covariance_type, reg_covar=0, init_params="random", random_state=0, **settings
    ).fit(x)
    for name in (
        "weights_",
        "means_",
        "covariances_",
        "precisions_",
        "precisions_cholesky_",
        "lower_bound_",
        "n_iter_",
    ):
        assert_allclose(getattr(fitted, name), getattr(sklearn_fit, name), atol=1e-9, rtol=0)
    for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        assert_allclose(getattr(fitted, method)(x), getattr(sklearn_fit, method)(x), atol=1e-9, rtol=1e-10)


@pytest.mark.parametrize("case", range(10))
def test_published_fits_are_reached_from_every_seed(case):
    case = json.loads(get_reference_path("mixtures", "published.json").read_text())[case]
    x = pd.read_csv(get_reference_path("mixtures", case["data"]))[case["columns"]] / case["divide_by"]
    expected = case["published_log_likelihood"] or case["sklearn_best_of_30_tight_starts"]
    assert (
        min(fit(x, case["components"], case["covariance"], random_state=seed).log_likelihood_ for seed in range(10))
        >= expected - 0.01
    )


@pytest.mark.parametrize("covariance_type", SKLEARN_TYPES)
@pytest.mark.parametrize("x", [simulate_two_clusters() + 1.7e9, (simulate_two_clusters() + 1e4).astype(np.float32)])
def test_large_offsets_do_not_change_the_covariances(x, covariance_type):
    assert_allclose(
        fit(x, 2, covariance_type).covariances_.ravel(),
        [0.920] if covariance_type == "tied" else [0.926, 0.913],
        atol=1e-3,
    )


def test_a_high_variance_column_does_not_hide_the_clusters():
    x = np.c_[1000 * np.random.default_rng(1).normal(size=200), simulate_two_clusters()]
    assert adjusted_rand_score(np.arange(200) < 100, fit(x, 2).predict(x)) == 1


def test_tiny_units_and_far_clusters():
    plain = fit(simulate_two_clusters(), 2)
    assert_allclose(fit(simulate_two_clusters() * 1e-5, 2).covariances_, plain.covariances_ * 1e-10, rtol=1e-6)
    assert_allclose(
        fit(simulate_two_clusters() + 1e7 * (np.arange(200) >= 100)[:, None], 2).covariances_,
        plain.covariances_,
        rtol=1e-3,
    )


def test_slow_convergence_does_not_trigger_the_stopping_rule():
    rng = np.random.default_rng(0)
    slow = fit(np.r_[rng.normal(size=1600), rng.normal(2.5, 1, 400)][:, None], 2)
    assert_allclose(
        [slow.weights_[1], slow.means_[1, 0], slow.log_likelihood_], [0.170, 2.568, -3422.159], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("seed", range(4))
def test_rounded_values_are_not_clusters(seed):
    fitted = GaussianMixture(random_state=0).fit(np.random.default_rng(seed).normal(size=(300, 1)).round())
    assert fitted.n_components_ == 1 and any(row.problem for row in fitted.selection_)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.repeat([[10.0], [20.0]], 20, axis=0), "distinct rows"),
        (np.random.default_rng(0).normal(size=(12, 6)), "21 distinct rows"),
        (np.c_[simulate_clusters(0), np.full(120, 0.1)], "x2 is constant"),
    ],
)
def test_no_maximum_exists(x, message):
    with pytest.raises(NoMaximumError, match=f"no maximum exists.*{message}"):
        fit(x, 3)


def test_integers_equal_floats():
    x = (simulate_clusters(1, column_count=1) * 10_000).astype(int)
    assert fit(x, 3).score(x) == fit(x.astype(float), 3).score(x.astype(float))


def test_a_far_start_says_that_a_component_emptied():
    with pytest.raises(NoMaximumError, match="emptied"):
        fit(
            simulate_two_clusters(),
            2,
            means_init=[[0], [1e4]],
            weights_init=[0.5, 0.5],
            precisions_init=np.ones((2, 1, 1)),
        )


def test_a_small_far_cluster_in_a_large_table():
    x = np.r_[simulate_clusters(2, 100_000, component_count=2), np.random.default_rng(2).normal(60, 1, (20, 2))]
    with threadpool_limits(1):
        serial_fit = fit(x, 3)
    assert_allclose(serial_fit.weights_[2] * len(x), 20)
    with threadpool_limits(2):
        assert_allclose(fit(x, 3).means_, serial_fit.means_, atol=1e-9)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(24))
def test_collapsing_starts_end_in_a_fit_or_a_reason(seed):
    """Rounded, repeated and extreme rows make some scatter matrices numerically indefinite."""
    rng = np.random.default_rng(seed)
    x = simulate_clusters(seed, 60, int(rng.integers(2, 7)), separation=rng.choice([3, 1e3, 1e6]))
    x = [x.round(), np.r_[x, x[[0] * 30]], np.r_[x, 1e4 * x[1:2]]][seed % 3]
    try:
        assert np.isfinite(fit(x, 4, n_init=30).log_likelihood_)
    except NoMaximumError as error:
        assert "no maximum exists" in str(error)


def test_a_failed_fit_is_not_fitted():
    model = GaussianMixture(2)
    with pytest.raises(NoMaximumError):
        model.fit(np.ones((9, 1)))
    with pytest.raises(NotFittedError):
        model.predict(np.ones((9, 1)))


def test_fits_in_several_threads_leave_blas_as_it_was():
    with threadpool_limits(2), ThreadPoolExecutor(3) as pool:
        x = simulate_clusters(0, 60_000)
        before = threadpool_info()
        fits = list(pool.map(lambda _: fit(x, 3, n_init=1), range(3)))
        assert threadpool_info() == before
    assert_allclose(fits[0].means_, fits[2].means_, atol=1e-9)


@pytest.mark.parametrize("covariance_type", SKLEARN_TYPES)
@pytest.mark.parametrize("prior", [None, "auto"])
@pytest.mark.parametrize("stopping", ["projected", "gain"])
def test_the_objective_never_falls(covariance_type, prior, stopping):
    x = with_missing_cells(simulate_clusters(3, separation=2))
    path = fit(x, 3, covariance_type, init_params="kmeans", prior=prior, stopping=stopping, tol=1e-6).lower_bounds_
    assert len(path) > 3 and np.diff(path).min() > -1e-11


@pytest.mark.parametrize("covariance_type", SKLEARN_TYPES[:3])
@pytest.mark.parametrize("seed", range(3))
def test_rescaling_a_column_changes_nothing(covariance_type, seed):
    x = simulate_clusters(seed, separation=2)
    unit = np.array([1e-4, 1e5])
    assert_allclose(
        fit((x + 50) * unit, 3, covariance_type).predict_proba((x + 50) * unit),
        fit(x, 3, covariance_type).predict_proba(x),
        atol=1e-4,
    )


@pytest.mark.parametrize("covariance_type", SKLEARN_TYPES)
def test_integer_weights_equal_repeated_rows(covariance_type):
    x = with_missing_cells(simulate_clusters(4))
    counts = np.random.default_rng(4).integers(0, 4, 120)
    weighted = fit(x, 3, covariance_type, counts)
    repeated = fit(x.repeat(counts, axis=0), 3, covariance_type)
    assert_allclose(weighted.covariances_, repeated.covariances_, atol=1e-8)
    assert_allclose(weighted.bic_, repeated.bic_)


def test_missing_cells_are_marginalised_and_the_fit_is_a_maximum():
    x = with_missing_cells(simulate_clusters(5, column_count=3))
    x = x[~np.isnan(x).all(axis=1)]
    model = fit(x, 3)

    def compute_log_densities(means, covariances):
        def compute_row_log_density(row, is_observed):
            component_log_densities = [
                stats.multivariate_normal.logpdf(row[is_observed], m[is_observed], c[np.ix_(is_observed, is_observed)])
                for m, c in zip(means, covariances, strict=True)
            ]
            return special.logsumexp(component_log_densities, b=model.weights_)

        return np.array([compute_row_log_density(row, ~np.isnan(row)) for row in x])

    assert_allclose(model.score_samples(x), compute_log_densities(model.means_, model.covariances_))
    gradient = optimize.approx_fprime(
        [0, 0], lambda v: compute_log_densities(model.means_ + v[0], model.covariances_ * (1 + v[1])).sum(), 1e-7
    )
    assert np.abs(gradient).max() < 0.01


@pytest.mark.parametrize("covariance_type", ["diag", "spherical"])
def test_wide_diagonal_steps_equal_scikit_learns(covariance_type):
    x = np.random.default_rng(0).normal(size=(400, 40)) + 0.3 * (np.arange(400) % 2)[:, None]
    precisions = np.ones((2, 40) if covariance_type == "diag" else 2)
    settings = {"weights_init": [0.4, 0.6], "means_init": x[:2], "precisions_init": precisions, "max_iter": 4, "tol": 0}
    sklearn_fit = sklearn_mixture.GaussianMixture(2, covariance_type=covariance_type, reg_covar=0, **settings)
    with pytest.warns(ConvergenceWarning):
        assert_allclose(fit(x, 2, covariance_type, **settings).covariances_, sklearn_fit.fit(x).covariances_)


@pytest.mark.parametrize("column_count", [3, 40])
def test_one_diagonal_component_with_missing_cells_has_each_columns_own_variance(column_count):
    x = with_missing_cells(np.random.default_rng(1).normal(5, np.arange(1, column_count + 1), (200, column_count)))
    model = fit(x, 1, "diag", tol=1e-13)
    assert_allclose(model.covariances_[0], np.nanvar(x, axis=0), rtol=1e-5)
    assert_allclose(model.score_samples(np.full((1, column_count), np.nan)), 0, atol=1e-10)


def test_missing_cells_keep_their_digits_among_nearly_equal_columns():
    rng = np.random.default_rng(2)
    x = 1e4 + rng.normal(size=(300, 1)) + 1e-4 * rng.normal(size=(300, 3))
    model = fit(x, 1)
    expected = stats.norm.logpdf(x[:, 2], x[:, 2].mean(), x[:, 2].std())
    assert_allclose(model.score_samples(np.where([True, True, False], np.nan, x)), expected, atol=1e-6)


def test_selection_finds_the_generating_model_and_samples_resemble_it():
    rng = np.random.default_rng(6)
    fitted = GaussianMixture(random_state=0).fit(
        rng.normal(size=(600, 2)) @ [[1, 0.8], [0, 0.5]] + rng.choice([-6, 0, 6], (600, 1))
    )
    assert (fitted.n_components_, fitted.covariance_type_) == (3, "tied")
    assert fitted.bic_ == min(row.bic for row in fitted.selection_) <= fitted.icl_
    rows, labels = fitted.sample(30_000)
    assert_allclose(np.cov(rows[labels == 1].T), fitted.covariances_, atol=0.05)


@pytest.mark.parametrize("rows", [8, 12])
def test_a_small_sample_is_not_split_into_its_rows(rows):
    samples = np.random.default_rng(7).normal(size=(5, rows, 2))
    assert max(GaussianMixture(random_state=0).fit(x).n_components_ for x in samples) <= rows // 5


def test_a_column_that_collapses_the_right_model_is_named():
    table = pd.DataFrame({"size": simulate_two_clusters()[:, 0], "flag": np.arange(200) // 100})
    with pytest.warns(UserWarning, match="selection is unreliable.*column flag"):
        GaussianMixture(random_state=0).fit(table)


def test_a_prior_does_not_select_empty_components():
    x = np.r_[simulate_clusters(8, component_count=2, separation=8), [[99999, 0]]]
    fitted = GaussianMixture(prior="auto", random_state=0).fit(x)
    assert fitted.predict_proba(x).sum(axis=0).min() > 0.5
