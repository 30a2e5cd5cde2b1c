"""Whether the search finds the best fit: against mclust's, and on tables that mislead simple starts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import adjusted_rand_score

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering import search
from bayestwin.analytic.clustering.config import SearchConfig
from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.initialization import merge_groups
from bayestwin.analytic.numerics.moments import Moments
from benchmarks.mclust import load_table
from helpers import get_reference_path, simulate_clusters


@pytest.mark.parametrize("name", ["iris", "faithful", "wine", "banknote"])
def test_mclusts_choice_is_matched(name):
    """One component has one maximum, so those fits and their counts of parameters must be mclust's own."""
    mclust_fits = pd.read_csv(get_reference_path("mixtures", "mclust.csv")).query("data == @name").dropna()
    fitted = GaussianMixture(random_state=0).fit(load_table(get_reference_path("mixtures"), name))
    assert fitted.bic_ <= mclust_fits["bic"].min() + 0.01 and fitted.noise_weight_ == 0
    bics = {row.covariance_type.code: row.bic for row in fitted.selection_ if row.components == 1}
    assert bics == pytest.approx(dict(mclust_fits.query("components == 1")[["covariance", "bic"]].values), abs=0.002)
    for row in mclust_fits.itertuples():
        assert CovarianceType(row.covariance).count_parameters(row.components, fitted.n_features_in_) == row.parameters


@pytest.mark.parametrize("code", ["VVV", "EEE", "VVE"])
def test_three_clusters_of_wines(code):
    mclust_fits = pd.read_csv(get_reference_path("mixtures", "mclust.csv")).set_index(
        ["data", "covariance", "components"]
    )
    fitted = GaussianMixture(3, covariance_type=code, random_state=0).fit(
        load_table(get_reference_path("mixtures"), "wine")
    )
    assert fitted.log_likelihood_ >= mclust_fits["log_likelihood"]["wine", code, 3] - 0.05


@pytest.mark.parametrize("seed", range(4))
def test_clusters_that_differ_in_one_narrow_direction(seed):
    rng = np.random.default_rng(seed)
    true_labels = np.repeat(np.arange(3), 100)
    x = np.c_[rng.normal(0, 40, (300, 9)), rng.normal(6 * true_labels)] @ stats.special_ortho_group.rvs(
        10, random_state=rng
    )
    assert adjusted_rand_score(true_labels, GaussianMixture(3, random_state=seed).fit_predict(x)) > 0.9


def test_restarts_under_a_prior_find_a_maximum_that_few_starts_reach(monkeypatch):
    """Whether one fit gains depends on its random draws, so the test takes several tables."""

    def fit_tables():
        fits = [
            GaussianMixture(4, random_state=seed).fit(simulate_clusters(seed, 300, 3, 3, separation=3))
            for seed in range(6)
        ]
        return np.array([fit.log_likelihood_ for fit in fits])

    with_restarts = fit_tables()
    monkeypatch.setattr(GaussianMixture, "search_config", SearchConfig(max_restarts=0))
    gains = with_restarts - fit_tables()
    assert gains.min() > -0.01
    assert gains.max() > 1


def test_a_maximum_that_many_starts_reach_costs_no_restart(monkeypatch):
    monkeypatch.delattr(search, "_search_with_prior")
    assert GaussianMixture(3, random_state=0).fit(simulate_clusters(0, 300, 3, 3, separation=6)).converged_


def test_agglomeration_follows_shapes_where_distances_mislead():
    """Two long parallel clusters, each cut in four. A group's nearest neighbour is in the other cluster."""
    rng = np.random.default_rng(0)
    group = np.arange(800) % 8
    x = np.c_[10 * (group // 2) + rng.uniform(0, 10, 800), rng.normal(3 * (group % 2), 0.1)]
    groups = Moments.from_rows(x, (group == np.arange(8)[:, None])[None].astype(float))
    levels = merge_groups(groups, Moments(np.array(1.0), np.array(0.0), 0.01 * np.eye(2)))
    assert [len(np.unique(level)) for level in levels] == list(range(1, 9))
    assert list(levels[1][0]) == [0, 1] * 4


def test_the_choice_recovers_a_common_orientation():
    rng = np.random.default_rng(0)
    rotation = stats.special_ortho_group.rvs(3, random_state=0)
    sds = np.array([[4, 1, 0.3], [0.5, 3, 1], [0.3, 0.4, 1.5]])
    fitted = GaussianMixture(random_state=0).fit(
        np.vstack([rng.normal(9 * k, sds[k], (150, 3)) for k in range(3)]) @ rotation
    )
    assert (fitted.n_components_, fitted.covariance_type_) == (3, "VVE")
    assert len({row.covariance_type.code for row in fitted.selection_}) == 14


def test_icl_prefers_separate_clusters_to_overlapping_ones():
    x = np.random.default_rng(0).normal(np.repeat([0, 3, 20], 300))[:, None]
    by_bic, by_icl = (GaussianMixture(criterion=name, random_state=0).fit(x) for name in ("bic", "icl"))
    assert (by_bic.n_components_, by_icl.n_components_) == (3, 2)
    assert by_icl.icl_ == min(row.icl for row in by_icl.selection_)


@pytest.mark.parametrize(
    ("mclust_name", "sklearn_name"), [("VVV", "full"), ("EEE", "tied"), ("VVI", "diag"), ("VII", "spherical")]
)
def test_two_names_are_one_model(mclust_name, sklearn_name):
    fits = [
        GaussianMixture(3, covariance_type=name, n_init=3, random_state=0).fit(simulate_clusters(0))
        for name in (mclust_name, sklearn_name)
    ]
    assert [fit.covariance_type_ for fit in fits] == [mclust_name, sklearn_name]
    assert_allclose(fits[0].covariances_, fits[1].covariances_)


def test_blocks_of_missing_columns():
    rng = np.random.default_rng(0)
    true_labels = np.arange(600) % 2
    x = rng.normal(size=(600, 20)) + rng.normal(size=(600, 1)) + 3 * np.outer(true_labels, rng.normal(size=20))
    x[:200, :7] = np.nan
    x[200:400, 7:14] = np.nan
    fitted = GaussianMixture(2, random_state=0).fit(x)
    assert fitted.converged_ and adjusted_rand_score(true_labels, fitted.predict(x)) > 0.95


def test_small_tables_of_noise_seldom_have_clusters():
    tables = np.random.default_rng(0).normal(size=(10, 20, 4))
    assert sum(GaussianMixture(random_state=0).fit(x).n_components_ > 1 for x in tables) <= 3


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_too_many_components_converge_in_hundreds_of_steps():
    """A fit that keeps its path is by EM alone."""
    tables = np.random.default_rng(1).normal(size=(5, 3000, 1))
    steps = {}
    for keep_path in (False, True):
        fits = [GaussianMixture(3, init_params="kmeans", keep_path=keep_path, random_state=0).fit(x) for x in tables]
        assert all(np.diff(fit.lower_bounds_).min() > -1e-12 for fit in fits)
        steps[keep_path] = np.median([fit.n_iter_ for fit in fits])
    assert steps[False] < min(500, steps[True] / 2)
