"""The noise component: on request, and by default for gross outliers."""

import dask.array
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import adjusted_rand_score

from bayestwin.analytic import GaussianMixture
from helpers import simulate_clusters

CLEAN = simulate_clusters(0, 200, 2, 2, separation=8)
OUTLIERS = {
    "a misplaced decimal point": [[8, 80]],
    "a sentinel value": [[-999, -999]] * 3,
    "huge": [[1e12, 3]],
    "several": [[300, 0], [0, -200], [90, 90], [-150, 40]],
    "with a missing cell": [[np.nan, 500]],
}


@pytest.mark.parametrize("name", OUTLIERS)
@pytest.mark.parametrize("components", [2, "auto"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_extreme_rows_are_outliers_and_never_a_cluster(name, components):
    x = np.r_[CLEAN, OUTLIERS[name]]
    with pytest.warns(UserWarning, match="far from every cluster"):
        fitted = GaussianMixture(components, random_state=0).fit(x)
    predicted = fitted.predict(x)
    assert list(np.flatnonzero(predicted == -1)) == list(range(200, len(x)))
    assert adjusted_rand_score(np.arange(200) % 2, predicted[:200]) == 1
    assert_allclose(fitted.means_, [CLEAN[::2].mean(axis=0), CLEAN[1::2].mean(axis=0)], atol=0.01)


def test_a_row_that_is_extreme_only_against_the_correlation():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=(300, 1)) + rng.normal(0, 0.05, (300, 2)), [[1, -1]]]
    with pytest.warns(UserWarning, match="far from every cluster"):
        assert list(np.flatnonzero(GaussianMixture(random_state=0).fit_predict(x))) == [300]


@pytest.mark.parametrize("seed", range(8))
def test_clean_tables_get_no_noise_component(seed):
    x = simulate_clusters(seed, 40 * (1 + seed), 1 + seed % 4)
    fitted = GaussianMixture(3, n_init=5, random_state=0).fit(x)
    assert fitted.noise_weight_ == 0 and not fitted.outlier_scores(x).any()


def test_the_noise_component_can_be_disabled():
    x = np.r_[CLEAN, OUTLIERS["huge"]]
    assert (
        GaussianMixture(3, covariance_type="tied", noise=False, random_state=0).fit(x / [1e9, 1]).weights_[2] == 1 / 201
    )


def test_a_uniform_background_is_recovered_with_the_stated_density():
    rng = np.random.default_rng(1)
    x = np.r_[simulate_clusters(1, 900, 2, 2, separation=8), rng.uniform(-15, 25, (300, 2))]
    fitted = GaussianMixture(noise=True, random_state=0).fit(x)
    assert fitted.n_components_ == 2 and fitted.noise_weight_ == pytest.approx(0.25, abs=0.02)

    parts = zip(fitted.weights_, fitted.means_, fitted.mixture_.covariances, strict=True)
    clusters = np.column_stack([weight * stats.multivariate_normal.pdf(x, *part) for weight, *part in parts])
    noise = fitted.noise_weight_ / np.ptp(x, axis=0).prod()
    assert_allclose(fitted.score_samples(x), np.log(clusters.sum(axis=1) + noise))
    assert_allclose(fitted.outlier_scores(x), noise / (clusters.sum(axis=1) + noise))
    assert_allclose(fitted.predict_proba(x)[:900], (clusters / clusters.sum(axis=1, keepdims=True))[:900], atol=1e-12)
    assert fitted.bic(x) == pytest.approx(fitted.bic_)


@pytest.mark.parametrize(("sentinel", "count"), [(999, 8), (-9999, 30)])
def test_a_frequent_sentinel_value_is_not_a_cluster(sentinel, count):
    x = CLEAN.copy()
    x[:count, 1] = sentinel
    with pytest.warns(UserWarning, match="far from") as caught:
        fitted = GaussianMixture(random_state=0).fit(x)
    assert fitted.n_components_ == 2 and list(np.flatnonzero(fitted.predict(x) == -1)) == list(range(count))
    assert any(f"{sentinel} in column x1" in str(warning.message) for warning in caught)


def test_a_fit_with_noise_restarts_from_its_own_attributes():
    x = np.r_[CLEAN, OUTLIERS["several"]]
    first = GaussianMixture(2, noise=True, random_state=0).fit(x)
    start = {"weights_init": first.weights_, "means_init": first.means_, "precisions_init": first.precisions_}
    again = GaussianMixture(2, noise=True, max_iter=1, tol=0, **start).fit(x)
    assert again.lower_bound_ * len(x) == pytest.approx(first.log_likelihood_)


def test_the_default_does_not_assign_a_broad_group_to_the_noise():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(0, 1, 60), rng.uniform(10, 1000, 40)][:, None]
    assert GaussianMixture(noise=True, random_state=0).fit(x).noise_weight_ > 0.3
    assert GaussianMixture(random_state=0).fit(np.r_[x, [[5000]]]).noise_weight_ < 0.1


@pytest.mark.parametrize("seed", range(6))
def test_log_normal_rows_get_the_sample_mean_and_covariance(seed):
    x = np.random.default_rng(seed).lognormal(size=(300, 3))
    fitted = GaussianMixture(1, random_state=0).fit(x)
    assert fitted.noise_weight_ == 0
    assert_allclose(fitted.means_[0], x.mean(axis=0))
    assert_allclose(fitted.covariances_[0], np.cov(x.T, ddof=0))


@pytest.mark.filterwarnings("ignore:Some rows")
@pytest.mark.parametrize("distribution", [stats.lognorm(1.5), stats.t(2), stats.cauchy, stats.pareto(2)])
@pytest.mark.parametrize("shape", [(300, 1), (1000, 4)])
def test_heavy_tails_seldom_get_noise_and_never_over_two_percent(distribution, shape):
    outlier_counts = []
    for seed in range(8):
        x = distribution.rvs(size=shape, random_state=seed)
        fitted = GaussianMixture(1, n_init=4, random_state=0).fit(x)
        assert fitted.noise_weight_ <= 0.02
        outlier_counts.append(np.count_nonzero(fitted.predict(x) == -1))
    assert max(outlier_counts) <= 0.02 * len(x)
    assert np.count_nonzero(outlier_counts) <= 2


@pytest.mark.parametrize(
    ("row_count", "outlier_count", "distance"), [(24, 1, 60), (30, 3, 1000), (60, 5, 60), (100, 1, 20), (1000, 15, 30)]
)
@pytest.mark.parametrize("seed", range(3))
def test_a_few_gross_outliers_leave_the_clusters_intact(row_count, outlier_count, distance, seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % 2
    angles = rng.uniform(0, 2 * np.pi, outlier_count)
    outliers = 4 + distance * np.c_[np.cos(angles), np.sin(angles)]
    x = np.r_[rng.normal(size=(row_count, 2)) + 8 * labels[:, None], outliers]
    with pytest.warns(UserWarning, match="far from every cluster"):
        predicted = GaussianMixture(2, random_state=0).fit_predict(x)
    assert np.all(predicted[row_count:] == -1)
    assert adjusted_rand_score(labels, predicted[:row_count]) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_a_gross_outlier_does_not_take_the_tails_of_skewed_clusters_with_it(seed):
    labels = np.arange(300) % 2
    skewed = np.random.default_rng(seed).lognormal(size=(300, 3)) + 30 * labels[:, None]
    x = np.r_[skewed, [[2000, 1, 1]]]
    with pytest.warns(UserWarning, match="far from every cluster"):
        predicted = GaussianMixture(2, random_state=0).fit_predict(x)
    assert predicted[-1] == -1
    assert np.mean(predicted == -1) <= 0.02
    assert adjusted_rand_score(labels, predicted[:-1]) > 0.95
    assert np.mean(GaussianMixture(2, noise=True, random_state=0).fit_predict(x) == -1) > 0.02


def test_too_many_outliers_for_the_default_are_reported():
    angles = np.linspace(0, 6, 12)
    x = np.r_[CLEAN, 100 * np.c_[np.cos(angles), np.sin(angles)]]
    with pytest.warns(UserWarning, match="over 2% of the rows.*noise=True"):
        assert GaussianMixture(2, random_state=0).fit(x).noise_weight_ == 0
    assert np.all(GaussianMixture(2, noise=True, random_state=0).fit_predict(x)[200:] == -1)


@pytest.mark.filterwarnings("ignore:Some rows")
def test_weights_and_partitions_do_not_change_the_outliers():
    x = np.r_[CLEAN, [[300, 0], [0, -200]]]
    counts = np.random.default_rng(0).integers(1, 4, len(x))
    repeated = x.repeat(counts, axis=0)
    weighted = GaussianMixture(2, random_state=0).fit(x, sample_weight=counts)
    assert weighted.noise_weight_ * counts.sum() == pytest.approx(counts[200:].sum(), abs=0.5)
    for table in (repeated, dask.array.from_array(repeated, chunks=(150, 2))):
        fitted = GaussianMixture(2, random_state=0).fit(table)
        assert fitted.noise_weight_ == pytest.approx(weighted.noise_weight_, rel=1e-4)


@pytest.mark.filterwarnings("ignore:Some rows")
def test_an_outlier_among_rounded_values_is_found():
    x = np.r_[np.random.default_rng(0).normal(50, 2, (300, 1)).round(), [[500]]]
    assert list(np.flatnonzero(GaussianMixture(1, random_state=0).fit_predict(x) == -1)) == [300]
