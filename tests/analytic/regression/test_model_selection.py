"""Choosing the curves' sizes, and the sketch that makes it fast on a large table."""

from unittest.mock import Mock

import numpy as np
import pytest

from bayestwin.analytic import BasisRegression
from bayestwin.analytic.regression import model_selection, sketch
from bayestwin.analytic.regression.model_selection import get_best_sizes
from helpers import simulate_table

pytestmark = pytest.mark.filterwarnings("ignore::bayestwin.analytic.RegressionWarning")


def fit_and_count_passes(monkeypatch, formula, table, weights=None, **settings):
    """Return the fit, and its number of exact passes over the rows."""
    summarize_rows = Mock(wraps=model_selection.summarize_rows)
    with monkeypatch.context() as patch:
        patch.setattr(model_selection, "summarize_rows", summarize_rows)
        fit = BasisRegression(formula=formula, **settings).fit(table, sample_weight=weights)
    return fit, summarize_rows.call_count


def test_each_curve_gets_its_own_size():
    table = simulate_table(0, 1000)
    table["y"] = np.sin(2 * table["t"]) + table["b"] ** 2 + np.random.default_rng(1).normal(0, 0.3, 1000)
    fit = BasisRegression(formula="y ~ spline(t) + poly(b) + poly(a)").fit(table)
    t_size, b_size, a_size = get_best_sizes(fit.candidates_)
    assert t_size > 10 and (b_size, a_size) == (2, 0)


@pytest.mark.parametrize(
    "terms", ["spline(t)", "g * bumps(t) + a", "poly(t) + spline(b):a", "fourier(t, 2.1) + spline(b) + C(k) - 1"]
)
def test_the_sketch_chooses_as_exact_passes_do(monkeypatch, terms):
    table = simulate_table(1, 4000)
    weights = np.random.default_rng(1).uniform(0.5, 2, 4000)
    sketched, pass_count = fit_and_count_passes(monkeypatch, f"log(y) ~ {terms}", table, weights)
    monkeypatch.setattr(model_selection, "_MIN_SKETCH_ROWS", np.inf)
    exact, _ = fit_and_count_passes(monkeypatch, f"log(y) ~ {terms}", table, weights)
    assert pass_count == 1 and sketched.terms_ == exact.terms_ and sketched.log_evidence_ == exact.log_evidence_
    evidences = {sizes: candidate.log_evidence for sizes, candidate in exact.candidates_.items()}
    expected = {sizes: evidence for sizes, evidence in evidences.items() if evidence > exact.log_evidence_ - 20}
    assert {sizes: sketched.candidates_[sizes].log_evidence for sizes in expected} == pytest.approx(expected, abs=0.05)


def test_a_wrong_sketch_or_an_exact_fit_falls_back_on_exact_passes(monkeypatch):
    table = simulate_table(2, 4000)
    fit, pass_count = fit_and_count_passes(monkeypatch, "y ~ poly(t)", table.assign(y=table["t"] ** 3))
    assert len(fit.terms_) == 4 and pass_count > 1
    expected, _ = fit_and_count_passes(monkeypatch, "y ~ spline(t)", table)
    compute_cross_gram = sketch._compute_cross_gram
    monkeypatch.setattr(sketch, "_compute_cross_gram", lambda *pair: 0.99 * compute_cross_gram(*pair))
    fit, pass_count = fit_and_count_passes(monkeypatch, "y ~ spline(t)", table)
    assert fit.terms_ == expected.terms_ and pass_count > 1
