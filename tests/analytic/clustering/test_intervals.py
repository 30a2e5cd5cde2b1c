"""A mixture's credible intervals: exact for separate clusters, and near the sampled posterior's otherwise."""

from dataclasses import replace

import dask.array
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bayestwin.analytic import GaussianMixture, NoIntervalsError, gibbs, relabel
from bayestwin.analytic.clustering import intervals
from benchmarks import cluster_coverage
from helpers import make_default_prior, simulate_clusters


def test_separate_clusters_get_the_textbook_intervals():
    x = simulate_clusters(0, 45, 2, 3, separation=100)[:-1]
    actual = GaussianMixture(3, random_state=0).fit(x).intervals(x, 0.8)
    for k, rows in enumerate(x[k::3] for k in range(3)):
        n = len(rows)
        squares = rows.var(axis=0) * len(rows)
        assert_allclose(actual.weights[k], stats.beta.interval(0.8, n + 0.5, 44 - n + 0.5), rtol=1e-4)
        assert_allclose(actual.means[k].T, stats.t.interval(0.8, n - 1, rows.mean(axis=0), stats.sem(rows)), atol=1e-4)
        assert_allclose(actual.sds[k].T ** 2, stats.invgamma.interval(0.8, (n - 1) / 2, scale=squares / 2), rtol=1e-3)


def test_overlap_widens_the_intervals_as_it_does_the_sampled_posterior(monkeypatch):
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=(900, 1)), rng.normal(3.5, 1.3, (600, 1))]
    fitted = GaussianMixture(2, random_state=0).fit(x)
    weak = replace(make_default_prior(x, 2, "full"), concentration=1, count=1e-3, dof=0.1, scale=np.array([[0.1]]))
    draws = relabel(gibbs(x, weak, fitted.mixture_[None][np.zeros(16, dtype=int)], 1000, rng), fitted.mixture_)

    def compute_max_error(actual):
        pairs = zip(actual[1:4], (draws.weights, draws.means, draws.cholesky_factors[..., 0]), strict=True)
        ends = [
            (bounds, np.moveaxis(np.quantile(samples, [0.05, 0.95], axis=(0, 1)), 0, -1)) for bounds, samples in pairs
        ]
        return max(np.max(np.abs(bounds - sampled) / np.diff(sampled)) for bounds, sampled in ends)

    assert compute_max_error(fitted.intervals(x)) < 0.1
    monkeypatch.setattr(intervals, "_CHEAP_HESSIAN_SIZE", 0)
    monkeypatch.setattr(intervals, "_NEGLIGIBLE_LABEL_UNCERTAINTY", 1)
    narrow = fitted.intervals(x)
    assert not narrow.allow_for_overlap
    assert compute_max_error(narrow) > 0.2


def test_a_sample_of_a_large_table_gives_nearly_the_same_widths(monkeypatch):
    x = simulate_clusters(1, 60_000, 2, 2, separation=3)
    fitted = GaussianMixture(2, covariance_type="EVE", random_state=0).fit(x)
    expected = fitted.intervals(x)
    monkeypatch.setattr(intervals, "_MAX_WORK", 3e6)
    for actual_ends, expected_ends in zip(fitted.intervals(x)[1:4], expected[1:4], strict=True):
        assert 0 < np.abs(np.diff(actual_ends) / np.diff(expected_ends) - 1).max() < 0.05


def test_importance_sampling_keeps_the_widths_with_missing_cells_weights_and_dask(monkeypatch):
    rng = np.random.default_rng(0)
    x = simulate_clusters(1, 30_000, 4, 2, separation=2)
    x[rng.random(len(x)) < 0.05, 1] = np.nan
    weights = rng.uniform(0.5, 2, len(x))
    fitted = GaussianMixture(2, random_state=0).fit(x, sample_weight=weights)
    expected = fitted.intervals(x, sample_weight=weights)
    monkeypatch.setattr(intervals, "_MAX_WORK", 2e6)  # a tenth of the rows
    monkeypatch.setattr(intervals, "_BATCH_CELLS", 500)
    for convert in (np.asarray, lambda array: dask.array.from_array(array, chunks=10_000)):
        actual = fitted.intervals(convert(x), sample_weight=convert(weights))
        for actual_ends, expected_ends in zip(actual[1:4], expected[1:4], strict=True):
            assert_allclose(np.diff(actual_ends), np.diff(expected_ends), rtol=0.05)


@pytest.mark.parametrize(("row_count", "column_count"), [(6000, 31), (600, 31), (1000, 12)])
def test_an_overfitted_mixture_has_no_intervals(row_count, column_count):
    true_mixture = cluster_coverage.make_three_clusters(column_count, gap=3)
    x = true_mixture.sample(row_count, np.random.default_rng(0))[0]
    fitted = GaussianMixture(3, random_state=0).fit(x)
    with pytest.raises(NoIntervalsError, match=f"overlap too much for {row_count:,} rows"):
        fitted.intervals(x)


@pytest.mark.parametrize(
    ("covariance_type", "row_count", "column_count", "gap", "run_count"),
    [("VVV", 6000, 31, 8, 8), ("EEE", 3000, 12, 3, 20), pytest.param("VVV", 6000, 31, 6, 8, marks=pytest.mark.long)],
)
def test_intervals_in_many_columns_cover(covariance_type, row_count, column_count, gap, run_count):
    true_mixture = cluster_coverage.make_three_clusters(column_count, gap)
    design = cluster_coverage.Design(true_mixture, covariance_type, row_count, gap, run_count=run_count)
    coverage = cluster_coverage.measure_coverage(design, np.random.default_rng(0))
    assert coverage.fraction_with_intervals >= 0.75
    assert min(coverage.means, coverage.sds) >= 0.85
    # The weights of one table miss together, so they count as one binomial trial.
    assert coverage.weights * run_count >= stats.binom.ppf(0.01, run_count, 0.9)


def test_labels_are_taken_as_known_only_for_separate_clusters(monkeypatch):
    separate = simulate_clusters(0, 600, 3, 2, separation=12)
    overlapping = simulate_clusters(0, 600, 3, 2, separation=1.5)
    incomplete = separate.copy()
    incomplete[::3, 0] = np.nan
    fitted = GaussianMixture(2, random_state=0).fit(separate)
    expected = fitted.intervals(separate)
    monkeypatch.setattr(intervals, "_CHEAP_HESSIAN_SIZE", 0)
    actual = fitted.intervals(separate)
    assert not actual.allow_for_overlap
    assert_allclose(np.diff(actual.means), np.diff(expected.means), rtol=0.01)

    for x in (overlapping, incomplete):
        fitted = GaussianMixture(2, random_state=0).fit(x)
        assert fitted.intervals(x).allow_for_overlap
        with monkeypatch.context() as patch:
            patch.setattr(intervals, "_MAX_HESSIAN_SIZE", 0)
            with pytest.raises(NoIntervalsError, match="19 parameters in 3 columns are too many"):
                fitted.intervals(x)


def test_a_saddle_point_has_no_intervals():
    x = simulate_clusters(3, 2000, 1, 2)
    start = {"weights_init": [0.5, 0.5], "means_init": [[0.0], [0.0]], "precisions_init": np.ones((2, 1, 1))}
    saddle = GaussianMixture(2, max_iter=5, tol=0, **start).fit(x)
    with pytest.raises(NoIntervalsError, match="not a local maximum"):
        saddle.intervals(x)


def test_a_prior_or_an_invalid_probability_is_an_error():
    with pytest.raises(ValueError, match="no prior"):
        GaussianMixture(1, prior="auto").fit(simulate_clusters(0)).intervals(simulate_clusters(0))
    with pytest.raises(ValueError, match="between 0 and 1; got 90"):
        GaussianMixture(1).fit(simulate_clusters(0)).intervals(simulate_clusters(0), 90)
