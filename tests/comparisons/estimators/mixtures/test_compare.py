"""A fitted mixture against its PyMC twin."""

from dataclasses import replace

import numpy as np
import pytest

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.parameters import Conjugate
from bayestwin.comparisons import compare_mixture
from bayestwin.comparisons.estimators.mixtures import identities
from bayestwin.comparisons.estimators.mixtures.modes import Modes
from bayestwin.comparisons.estimators.mixtures.sampled import GIBBS, UPDATE
from bayestwin.comparisons.estimators.mixtures.twin import MixtureProblem
from bayestwin.comparisons.studies import data
from bayestwin.models.sampling.run import Run
from benchmarks.mistakes import MIXTURE, run_trial
from helpers import list_failed_checks, make_default_prior, simulate_clusters, simulate_two_clusters, subsample_cases


@pytest.mark.parametrize(
    ("covariance_type", "irregular"),
    [(covariance_type, False) for covariance_type in CovarianceType.list_distinct(3)] + [("full", True), ("EEV", True)],
)
def test_the_identities_hold_for_every_variant_and_can_fail(covariance_type, irregular):
    """They need no NUTS: any points near the mode will do. Irregular rows have missing cells, labels and noise."""
    x = simulate_clusters(1, 60, 3, 2)
    rng = np.random.default_rng(1)
    x[:, 1:][rng.random((60, 2)) < 0.25 * irregular] = np.nan
    weights = rng.uniform(0.5, 2, 60)
    labels = np.where(np.arange(60) < 6, np.arange(60) % 2, -1.0) if irregular else None
    fitted = GaussianMixture(2, covariance_type=covariance_type, noise=irregular, n_init=3, random_state=0)
    fitted.fit(x, sample_weight=weights, labels=labels)
    prior = replace(make_default_prior(x, 2, covariance_type), dof=5.5, centre=np.ones(3), box=fitted.mixture_.box)
    problem = MixtureProblem(
        x, 2, replace(prior, scale=prior.scale + 0.2 * prior.covariance_type.correlated), weights, labels
    )
    mode = problem.find_mode(fitted.mixture_)
    problem = replace(problem, origin=mode)
    mode_point = problem.to_point(mode)
    run = Run(mode_point + 0.1 * rng.normal(size=(1, 100, len(mode_point))), {})
    other = replace(problem, prior=replace(problem.prior, count=0.11))
    vars(other).update(target=problem.target, joint=problem.joint)  # the closed form has another prior than the twin

    assert identities.check_stationarity(problem, mode, run, rng).verdict == "agree"
    assert identities.check_stationarity(problem, fitted.mixture_, run, rng).verdict == "disagree"
    assert [check.verdict for check in identities.compare_densities(problem, run, rng)] == ["agree"]
    assert identities.compare_densities(other, run, rng)[0].verdict == "disagree"


def test_gibbs_and_nuts_agree_with_missing_cells_labels_and_an_outlier():
    x = simulate_clusters(2, 90, 2, 2, separation=6)
    x[::5, 0] = np.nan
    x[1::7, 1] = np.nan
    x[13] = 90
    labels = ["low", "high"] * 2 + [None] * 86
    fitted = GaussianMixture(2, covariance_type="tied", noise=True, random_state=0).fit(x, labels=labels)
    result = compare_mixture(fitted, x, labels=labels).to_strict_result()
    assert result.verdict == "agree" and {GIBBS, UPDATE} <= {check.name for check in result.checks}


@pytest.mark.parametrize("name", subsample_cases(MIXTURE, 3))
def test_planted_mistakes_are_caught(name):
    assert run_trial("mixture", name)[0].verdict == "disagree"


def test_a_prior_that_pulls_the_posterior_away_is_not_blamed_on_the_formulas():
    x = data.generate_two_groups(0).x
    x[200:] += 8
    comparison = compare_mixture(
        GaussianMixture(2, random_state=0).fit(x),
        x,
        prior=replace(make_default_prior(x, 2, "full"), scale=np.array([[900.0]])),
    )
    assert comparison.result.verdict == "agree" and "the prior" in comparison.result.notes[-1]
    assert list_failed_checks(comparison.to_strict_result()) == ["EM's parameters"]


@pytest.mark.parametrize("extent", ["some draws", "one chain"])
def test_draws_that_are_moved_far_never_agree(monkeypatch, extent):
    original = MixtureProblem.to_mixtures
    x = data.generate_two_groups(0).x

    def shift_means(problem, points):
        draws = original(problem, points)
        rng = np.random.default_rng(0)
        draws.means[0 if extent == "one chain" else rng.random(points.shape[:2]) < 0.15] += 1000
        return draws

    monkeypatch.setattr(MixtureProblem, "to_mixtures", shift_means)
    result = compare_mixture(GaussianMixture(2, random_state=0).fit(x), x, max_draws=12_000).result
    assert next(check.name for check in result.checks if check.verdict != "agree") == UPDATE


def test_a_mutation_in_the_gibbs_sampler_alone_is_caught(monkeypatch):
    original = Conjugate.sample
    x = data.generate_two_groups(0).x
    monkeypatch.setattr(
        Conjugate, "sample", lambda posterior, *args: original(replace(posterior, counts=posterior.counts / 1.5), *args)
    )
    assert list_failed_checks(
        compare_mixture(GaussianMixture(2, random_state=0).fit(x), x, max_draws=12_000).result
    ) == [GIBBS]


@pytest.mark.long
def test_components_that_swap_their_labels_agree():
    x = data.generate_two_groups(1).x[::4]
    assert compare_mixture(GaussianMixture(3, random_state=1).fit(x), x, max_draws=40_000, resolution=0.15).result


def test_fractional_weights_have_the_exact_checks_and_say_so():
    x = simulate_two_clusters()
    weights = np.linspace(0.5, 1.5, 200)
    result = compare_mixture(
        GaussianMixture(2, random_state=0).fit(x, sample_weight=weights), x, sample_weight=weights
    ).result
    assert result.verdict == "agree" and not result.statistics
    assert [check.name for check in result.checks] == [
        "likelihood",
        "assignments",
        "intervals",
        "maximum",
        "best mode",
        "mode",
        "density",
    ]
    assert any("the exact checks are all there is" in item for item in result.not_checked)


def test_dispersed_starts_find_an_alternative_mode():
    rng = np.random.default_rng(3)
    cluster = rng.normal(size=(50, 1)) - 8
    middle = rng.normal(size=(25, 1))
    for x, expected in [(np.r_[cluster, -cluster, middle, -middle], True), (np.r_[cluster, -cluster], False)]:
        fitted = GaussianMixture(2, prior="auto", random_state=0).fit(x)
        assert (
            bool(
                Modes.from_search(
                    MixtureProblem(x, 2, fitted.prior_), fitted.mixture_, fitted.prior_, rng
                ).alternative_note
            )
            == expected
        )
