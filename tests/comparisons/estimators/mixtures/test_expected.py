"""A mixture's reported parameters against the twin's likelihood on all rows. None of this samples."""

import inspect
from dataclasses import replace

import dask.array
import numpy as np
import pytest
from scipy import stats

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering import covariance
from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.comparisons.estimators.mixtures.expected import FitAuditor, ReportedFit
from bayestwin.comparisons.estimators.mixtures.likelihood import Point, compute_responsibilities
from bayestwin.comparisons.estimators.mixtures.modes import Modes
from bayestwin.comparisons.estimators.mixtures.twin import MixtureProblem
from bayestwin.comparisons.estimators.rows import UserRows
from benchmarks import mutations
from benchmarks.mutants import MUTANTS
from helpers import simulate_clusters

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def find_failed_checks(fitted, x, weights=None, search=True, intervals=None):
    """Return the verdict of each check that does not agree, by name."""
    data = UserRows(x, None, weights)
    rng = np.random.default_rng(0)
    problem = MixtureProblem.from_estimator(fitted, data.subsample(1000))
    auditor = FitAuditor(ReportedFit.from_estimator(fitted, intervals=intervals), data, problem.prior)
    checks = auditor.audit(rng).checks
    if search:
        checks += auditor.check_best_mode(Modes.from_search(problem, fitted.mixture_, fitted.prior_, rng)).checks
    return {check.name: check.verdict for check in checks if check.verdict != "agree"}


def fit_from_start(x, weights, means, precisions, **settings):
    starts = {"weights_init": weights, "means_init": means, "precisions_init": precisions}
    return GaussianMixture(len(weights), **starts, **settings).fit(x)


def test_the_twins_density_is_scipys_for_common_and_rare_missingness_patterns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 3))
    factor = rng.normal(size=(2, 3, 3))
    x[:600, 0] = np.nan
    x[600:605, 1:] = np.nan
    point = Point(np.array([0.3, 0.7]), rng.normal(size=(2, 3)), factor @ factor.mT)
    log_densities = compute_responsibilities(point, x)[1]
    for row in (0, 602, 1000):
        is_observed = ~np.isnan(x[row])
        parts = zip(*point[:3], strict=True)
        density = sum(
            w * stats.multivariate_normal(m[is_observed], c[is_observed][:, is_observed]).pdf(x[row, is_observed])
            for w, m, c in parts
        )
        assert log_densities[row] == pytest.approx(np.log(density))


@pytest.mark.parametrize(
    ("kind", "prior"),
    [(kind, None) for kind in CovarianceType.list_distinct(3)] + [(kind, "auto") for kind in ("full", "EEI", "VVE")],
)
def test_correct_fits_agree_and_perturbed_ones_do_not(kind, prior):
    rng = np.random.default_rng(1)
    x = (simulate_clusters(1, 300, 3, 2) + 1e4) * 1e-3
    weights = rng.uniform(0.5, 2, 300)
    x[:, 1:][rng.random((300, 2)) < 0.2] = np.nan
    fitted = GaussianMixture(2, covariance_type=kind, prior=prior, random_state=0).fit(x, sample_weight=weights)
    intervals = None if prior else fitted.intervals(x, sample_weight=weights)
    assert not find_failed_checks(fitted, x, weights, intervals=intervals)
    fitted.mixture_ = replace(fitted.mixture_, means=fitted.means_ + 3e-3)
    assert (
        find_failed_checks(fitted, x, weights, search=False).items()
        >= {"likelihood": "disagree", "maximum": "disagree"}.items()
    )


@pytest.mark.parametrize(("sds", "expected"), [(0.07, {}), (0.13, {"maximum": "disagree"})])
def test_the_distance_to_the_maximum_is_in_posterior_sds(sds, expected):
    """One Gaussian's mean has a posterior sd of σ/√N. The log-likelihood that is reported is the moved fit's own."""
    x = np.random.default_rng(2).normal(size=(400, 1))
    fitted = GaussianMixture(1).fit(x)
    fitted.mixture_ = replace(fitted.mixture_, means=fitted.means_ + sds * x.std() / 20)
    assert {name: verdict for name, verdict in find_failed_checks(fitted, x).items() if name == "maximum"} == expected


def test_one_step_from_a_poor_start_and_a_saddle_are_no_maxima():
    x = simulate_clusters(3, 200, 1, 2)
    assert (
        find_failed_checks(fit_from_start(x, [0.5, 0.5], [[-2.0], [0]], np.ones((2, 1, 1)), max_iter=1, tol=0), x)[
            "maximum"
        ]
        == "disagree"
    )
    saddle = fit_from_start(x, [0.3, 0.7], [[0.0], [0]], np.ones((2, 1, 1)), max_iter=5, tol=0)
    assert (
        saddle.means_[0] == pytest.approx(saddle.means_[1]) and find_failed_checks(saddle, x)["maximum"] == "disagree"
    )


def test_a_local_maximum_is_reported():
    x = np.random.default_rng(4).normal(np.repeat([-30, 0, 8], 60))[:, None]
    local_fit = fit_from_start(x, [0.7, 0.3], [[-15.0], [8]], np.array([[[0.01]], [[1]]]))
    assert find_failed_checks(local_fit, x) == {"best mode": "inconclusive"}
    assert not find_failed_checks(GaussianMixture(2, random_state=0).fit(x), x)


def test_a_higher_spurious_maximum_is_reported_without_a_verdict():
    """Four clusters are fitted to three, from one start."""
    x = simulate_clusters(0, 300, 3, 3, separation=3)
    fitted = GaussianMixture(4, n_init=1, random_state=0).fit(x)
    problem = MixtureProblem.from_estimator(fitted, UserRows(x).collect())
    modes = Modes.from_search(problem, fitted.mixture_, None, np.random.default_rng(0))
    outcome = FitAuditor(ReportedFit.from_estimator(fitted), UserRows(x), problem.prior).check_best_mode(modes)
    assert not outcome.checks
    assert "an overfitted one whose log-likelihood is higher" in outcome.not_checked[0]


def test_a_widened_noise_box_is_checked_against_the_column_ranges():
    x = np.r_[np.random.default_rng(2).lognormal(size=(300, 3)), [[2000, 1, 1]]]
    fitted = GaussianMixture(1, random_state=0).fit(x)
    assert fitted.noise_box_scale_ > 1
    assert not find_failed_checks(fitted, x, intervals=fitted.intervals(x))
    fitted.noise_box_scale_ *= 2
    assert find_failed_checks(fitted, x, search=False)["likelihood"] == "disagree"


def test_wrong_far_row_flags_disagree(monkeypatch):
    x = simulate_clusters(1, 300, 3, 2)
    x[::4, 0] = np.nan
    x[8, 1] = 60
    fitted = GaussianMixture(2, covariance_type="tied", noise=True, random_state=0).fit(x)
    assert not find_failed_checks(fitted, x, search=False)
    monkeypatch.setattr(fitted, "is_far_from_clusters", lambda rows: np.zeros(len(rows), dtype=bool))
    assert find_failed_checks(fitted, x, search=False) == {"assignments": "disagree"}


def test_all_rows_count_in_memory_and_on_dask():
    x = simulate_clusters(5, 150_000, 2, 2)
    fitted = GaussianMixture(2, random_state=0).fit(x)
    assert not find_failed_checks(fitted, x) and not find_failed_checks(
        fitted, dask.array.from_array(x, chunks=(40_000, 1))
    )
    assert find_failed_checks(fitted, x[:-1])["likelihood"] == "disagree"


def test_other_weights_and_narrower_intervals_disagree():
    x = simulate_clusters(1, 200, 2, 2, separation=2)
    weights = np.linspace(0.5, 2, 200)
    fitted = GaussianMixture(2, covariance_type="VEV", random_state=0).fit(x, sample_weight=weights)
    assert find_failed_checks(fitted, x, weights**2, search=False)["likelihood"] == "disagree"
    narrow = fitted.intervals(x, sample_weight=1.15 * weights)
    assert find_failed_checks(fitted, x, weights, search=False, intervals=narrow) == {"intervals": "disagree"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance_code", mutations.TYPES)
def test_a_mutation_in_each_types_m_step_is_caught(covariance_code, monkeypatch):
    """`make mutations` applies the same mutations to the whole command."""
    (mutation,) = (mutation for _, mutation in MUTANTS.values() if mutation.run == covariance_code)
    x = mutations.make_dissimilar_clusters()
    model = GaussianMixture(2, covariance_type=covariance_code, n_init=1, max_iter=60, random_state=0)
    assert not find_failed_checks(model.fit(x), x, search=False)
    mutated_namespace = {}
    exec(inspect.getsource(covariance).replace(mutation.old, mutation.new), mutated_namespace)
    monkeypatch.setattr(covariance, "_run_sweep", mutated_namespace["_run_sweep"])
    assert "disagree" in find_failed_checks(model.fit(x), x, search=False).values()
