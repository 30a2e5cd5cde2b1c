"""Disable each heuristic of `GaussianMixture`'s search in turn, on the tables that it was made for.

`python -m benchmarks.ablation DIRECTORY [HEURISTIC ...]` reads galaxies.csv and banknote.csv from DIRECTORY.
Each row compares the fits without one heuristic to the default fits. Work counts the densities that the E steps
evaluate: one for each row and component. Unlike CPU time, it does not depend on the machine.

Any change to the search changes its random draws. So a heuristic that makes as many fits worse as better does nothing.
"""

import functools
import sys
import time
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy import stats
from sklearn.datasets import load_wine

from bayestwin.analytic import GaussianMixture, NoMaximumError
from bayestwin.analytic.clustering.config import SearchConfig
from bayestwin.analytic.numerics import kernel
from benchmarks.estimators import simulate_clusters
from benchmarks.mclust import load_table
from benchmarks.timing import print_header, print_row

BIC_TOLERANCE = 0.1

# For each heuristic: the settings that disable it, and its suite in `build_suites`.
ABLATIONS = {
    "subsample": ({"subsample_rows": 10**9}, "100,000 rows"),
    "agglomeration": ({"start_methods": ("projection", "random_means")}, "12 clusters"),
    "projection": ({"start_methods": ("agglomeration", "random_means")}, "one narrow direction"),
    "random_means": ({"start_methods": ("agglomeration", "projection")}, "galaxies"),
    "omit_far_rows": ({"omit_far_rows": False}, "gross outliers"),
    "many_starts": ({"min_starts": 1, "max_starts": 1}, "galaxies"),
    "prescreening": ({"prescreen_below_starts": 0}, "100 columns"),
    "short_runs": ({"finalist_fraction": 1}, "wines"),
    "pruning": ({"min_pruning_margin": np.inf}, "choice on 20,000 rows"),
    "squarem": ({"step_growth": 1}, "overlap, with a prior"),
    "moves": ({"moves_per_start": 0}, "wines"),
    "nested_splits": ({"nested_splits": False}, "one Gaussian, K = 2"),
    "restarts": ({"max_restarts": 0}, "one component too many"),
    "lbfgs": ({"lbfgs_max_entries": 0}, "one Gaussian, K = 3"),
    "next_best_mode": ({"max_final_runs": 1}, "one Gaussian, K = 4"),
    "scouts": ({"scout_types": ()}, "choice on classic tables"),
    "rows_per_component": ({"min_rows_per_component": 0}, "choice on 12 rows of noise"),
    "rows_per_dimension": ({"min_rows_per_dimension": 0}, "choice on 20 rows of noise"),
    "stall_limit": ({"max_stalled_counts": 20}, "choice on classic tables"),
    "abandoning": ({"min_abandon_margin": np.inf}, "choice on classic tables"),
    "alternatives": ({"max_alternatives": 0}, "choice on 20,000 rows"),
}


class Measurement(NamedTuple):
    """The results and the cost of one suite's fits."""

    bics: np.ndarray  # of each fit, and infinite where it raised `NoMaximumError`
    density_count: int
    cpu_seconds: float


def draw_normal(seed, *shape):
    """Return standard normal values of this `shape`, drawn from `seed`."""
    return np.random.default_rng(seed).normal(size=shape)


def draw_narrow_clusters(seed):
    """Return three clusters in 10 columns that differ only in the direction of least variance."""
    x = draw_normal(seed, 300, 10)
    x[:, :9] *= 40
    x[:, 9] += 6 * (np.arange(300) % 3)
    return x @ stats.special_ortho_group.rvs(10, random_state=seed)


def draw_clusters_with_outliers(seed):
    """Return four clusters in 30 columns with three gross outliers, drawn from `seed`."""
    x = simulate_clusters(1500, 30, 4, seed)
    x[:3] *= 1000
    return x


def build_suites(directory):
    """Return each suite's cases by name. A case is a table and the estimator's parameters. Its index is its seed."""

    def make_cases(tables, n_components="auto", **parameters):
        return [(x, {"n_components": n_components, **parameters}) for x in tables]

    return {
        "100,000 rows": make_cases([simulate_clusters(100_000, 5, 4, seed=1)], 4),
        "100 columns": make_cases([simulate_clusters(5000, 100, 4, seed=1)], 4),
        "12 clusters": make_cases([simulate_clusters(1500, 8, 12, seed) for seed in range(4)], 12),
        "one narrow direction": make_cases(map(draw_narrow_clusters, range(4)), 3),
        "gross outliers": make_cases(map(draw_clusters_with_outliers, range(2)), 4),
        "galaxies": make_cases([load_table(directory, "galaxies")] * 5, 4),
        "wines": make_cases([load_wine().data] * 6, 3),
        "overlap, with a prior": make_cases(
            [simulate_clusters(5000, 2, 2, seed) for seed in range(2)], 3, prior="auto"
        ),
        "one component too many": make_cases([simulate_clusters(300, 3, 3, seed) for seed in range(6)], 4),
        "one Gaussian, K = 2": make_cases([draw_normal(seed, 300, 1) for seed in range(6)], 2),
        "one Gaussian, K = 3": make_cases(draw_normal(1, 5, 3000, 1), 3, init_params="kmeans"),
        "one Gaussian, K = 4": make_cases([draw_normal(0, 8000, 4)], 4, noise=False),
        "choice on 12 rows of noise": make_cases(draw_normal(7, 5, 12, 2)),
        "choice on 20 rows of noise": make_cases(draw_normal(0, 6, 20, 4)),
        "choice on classic tables": make_cases([load_table(directory, "iris"), load_table(directory, "banknote")]),
        "choice on 20,000 rows": make_cases([simulate_clusters(20_000, 5, 6, seed=2)]),
    }


def measure_fits(cases, config):
    """Fit each of the `cases` with `config` as the search's settings."""
    density_counts = []  # appending is thread-safe
    sweep = kernel.sweep

    def count_and_sweep(x, inputs, components, results):
        density_counts.append(len(x) * components.log_constants.size)
        sweep(x, inputs, components, results)

    bics = []
    start_time = time.process_time()
    with mock.patch.object(kernel, "sweep", count_and_sweep):
        for seed, (x, parameters) in enumerate(cases):
            estimator = GaussianMixture(**parameters, random_state=seed)
            estimator.search_config = config
            try:
                bics.append(estimator.fit(x).bic_)
            except NoMaximumError:
                bics.append(np.inf)
    return Measurement(np.array(bics), sum(density_counts), time.process_time() - start_time)


def main(directory, *heuristics):
    """Print one row for each of the `heuristics`, or for all of them, with data sets from `directory`."""
    suites = build_suites(directory)
    measure_default = functools.cache(lambda suite: measure_fits(suites[suite], SearchConfig()))
    GaussianMixture(2, n_init=1).fit(load_table(directory, "iris"))  # loads the compiled kernel
    print_header("disabled", "suite", "fits", "changes in BIC (inf: no fit)", "work", "CPU time")
    for heuristic in heuristics or ABLATIONS:
        settings, suite = ABLATIONS[heuristic]
        default = measure_default(suite)
        ablated = measure_fits(suites[suite], SearchConfig(**settings))
        changes = [change for change in ablated.bics - default.bics if abs(change) > BIC_TOLERANCE]
        print_row(
            heuristic,
            suite,
            len(default.bics),
            ", ".join(f"{change:+.1f}" for change in changes),
            f"{ablated.density_count / default.density_count:.2f}×",
            f"{ablated.cpu_seconds / default.cpu_seconds:.1f}×",
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
