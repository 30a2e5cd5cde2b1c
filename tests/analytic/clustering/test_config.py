"""Each heuristic of the search can be disabled on its own."""

from dataclasses import replace

import numpy as np
import pytest

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering import em
from bayestwin.analytic.clustering.config import SearchConfig
from helpers import simulate_clusters

X = simulate_clusters(0, 90, separation=8)
SMALL_SEARCH = SearchConfig(max_starts=20)


def fit_with_config(x, config, **parameters):
    estimator = GaussianMixture(random_state=0, **parameters)
    estimator.search_config = config
    return estimator.fit(x)


@pytest.mark.parametrize(
    "changes",
    [
        {"start_methods": ()},
        {"start_methods": ("random_means",)},
        {"min_starts": 1, "max_starts": 1},
        {"finalist_fraction": 1},
        {"min_pruning_margin": np.inf},
        {"step_growth": 1},
        {"moves_per_start": 0},
        {"nested_splits": False},
        {"scout_types": ()},
        {"max_alternatives": 0},
        {"omit_far_rows": False, "prescreen_below_starts": 0, "lbfgs_max_entries": 0, "max_final_runs": 1},
        {"min_rows_per_component": 0, "min_rows_per_dimension": 0, "min_abandon_margin": np.inf},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_separate_clusters_are_found_without_a_heuristic(changes):
    fitted = fit_with_config(X, replace(SMALL_SEARCH, **changes), n_components=3, covariance_type="auto")
    assert fitted.converged_
    assert len(set(zip(fitted.predict(X), np.arange(len(X)) % 3, strict=True))) == 3


def test_the_stall_limit_sets_the_largest_component_count():
    for stalled_count in (1, 3):
        fitted = fit_with_config(X, replace(SMALL_SEARCH, max_stalled_counts=stalled_count), covariance_type="full")
        assert fitted.n_components_ == 3
        assert max(row.components for row in fitted.selection_) == 3 + stalled_count


def test_a_step_growth_of_one_takes_plain_em_steps():
    x = simulate_clusters(0, 200, separation=1)
    start = {"n_components": 3, "init_params": "kmeans", "max_iter": 4 * em.STEPS_PER_CYCLE}
    expected = fit_with_config(x, SearchConfig(), tol=0, **start).means_
    with pytest.warns(UserWarning, match="not converged"):
        plain = fit_with_config(x, SearchConfig(step_growth=1), **start).means_
        accelerated = fit_with_config(x, SearchConfig(), **start).means_
    assert plain == pytest.approx(expected, abs=1e-10)
    assert accelerated != pytest.approx(expected, abs=1e-3)
