"""The studies, end to end."""

import arviz as az
import numpy as np
import pytest
from sklearn.cluster import KMeans

from bayestwin.analytic import GaussianMixture
from bayestwin.comparisons import Resolution, compare_mixture, run_study
from bayestwin.comparisons.estimators.mixtures.draw_statistics import check_label_recovery
from bayestwin.comparisons.partitions import compute_rand_index
from bayestwin.comparisons.studies import data
from bayestwin.comparisons.studies.framework.catalogue import STUDIES
from helpers import list_failed_checks

CASE_COUNTS = {"two-groups": 2, "tiny-mixture": 3, "eight-schools": 3, "change-point": 3}
FAST_STUDIES = {"coin", "variational", "change-point"}  # the rest run with -m long, and in `make run`


@pytest.mark.parametrize(
    "name", [name if name in FAST_STUDIES else pytest.param(name, marks=pytest.mark.long) for name in STUDIES]
)
def test_each_study_agrees(name):
    lesson = run_study(name, workflow=name not in {"sine-mle", "two-groups-em", "ellipses"})
    assert lesson.verdict == "agree"
    assert lesson.figures
    assert lesson.question
    assert all(lesson.twins)
    assert len(lesson.cases) == (9 if name.startswith("sine") else CASE_COUNTS.get(name, 1))
    step_check_names = {
        step["closed_form"]["name"] for step in lesson.facts.get("workflow", {}).values() if "closed_form" in step
    }
    assert step_check_names <= {check.name for case in lesson.cases for check in case.result.checks}
    if name == "iris-mixture":
        result = lesson.cases[0].result
        assert az.summary(result.draws, round_to="none")["r_hat"].max() <= 1.01
        assert result.diagnostics.divergences == 0
        assert result.resolution.reaches(Resolution(0.1, 0.1))
    if name == "sine-bayes":
        assert any("“disagree”. A variance was used as an sd" in item for item in lesson.body if isinstance(item, str))


def test_k_means_fails_on_the_ellipses():
    for seed in range(11):
        x, true_labels, _ = data.generate_ellipses(seed)
        labels = KMeans(3, n_init=10, random_state=seed).fit_predict(x)
        assert compute_rand_index(true_labels, labels) < 0.7
        assert check_label_recovery("k-means", true_labels, labels, 0.9).verdict == "disagree"


@pytest.mark.long
def test_a_mixture_fitted_to_shuffled_columns_disagrees():
    x = data.load_iris().x
    fitted = GaussianMixture(3, random_state=0).fit(np.random.default_rng(0).permuted(x, axis=0))
    assert {"likelihood", "EM's parameters", "EM's partition"} <= set(
        list_failed_checks(compare_mixture(fitted, x, max_draws=6000).to_strict_result())
    )


def test_an_ill_conditioned_sine_case_is_checked_against_draws_only():
    lesson = run_study("sine-bayes", sizes=5, terms=[4, 12], workflow=False)
    has_density_check = [any(check.name == "density" for check in case.result.checks) for case in lesson.cases]
    assert lesson.verdict == "agree"
    assert has_density_check == [True, False]
    assert "At N=5 K=12, the closed form is checked against NUTS's draws only" in repr(lesson)


def test_a_singular_sine_case_is_refused_in_one_line(cli, tmp_path):
    outcome = cli("compare", "sine-bayes", "--set", "sizes=2", "--set", "terms=12")
    assert outcome.is_input_error("sine-bayes", "12 weights is singular", "use fewer terms")
    assert not list(tmp_path.iterdir())
