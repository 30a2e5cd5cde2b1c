"""Longer NUTS runs, until the target resolution is reached."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from bayestwin.comparisons import check, verify
from bayestwin.comparisons.monte_carlo.nuts_check import draw_until_resolved
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Diagnostics, Result, Verdict
from bayestwin.models.sampling.nuts import start_nuts
from bayestwin.models.sampling.target import Target


def list_chain_lengths(divergences, max_draws):
    chain_lengths = []

    def sample_and_test(draws):
        chain_lengths.append(draws or 1500)
        count = divergences[len(chain_lengths) - 1]
        failure = CheckResult(CheckType.DRAWS, Verdict.INCONCLUSIVE, CheckReason.DIVERGENCES) if count else None
        return Result([], Diagnostics(4 * chain_lengths[-1], 1e3, 1.0, count, failure), 0.001)

    draw_until_resolved(sample_and_test, max_draws)
    return chain_lengths


def test_only_diagnostics_decide_on_another_run():
    assert list_chain_lengths([0], 10**6) == [1500]  # as when draws lie outside the claim's support
    assert list_chain_lengths([60, 0], 10**6) == [1500, 1500]
    assert list_chain_lengths([60, 60], 6000) == [1500, 1500]
    assert list_chain_lengths([600] * 4, 10**6) == [1500, 1500, 4500, 13500]


def build_funnel():
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 1.5) / 2))
    return model


def test_a_mild_funnel_is_tested_after_smaller_steps():
    results = [verify({"v": stats.norm(0, sd)}, build_funnel(), "draws", resolution=0.2) for sd in (1.5, 2)]
    assert [result.verdict for result in results] == ["agree", "disagree"]


def test_nutpie_takes_smaller_steps_after_divergences():
    sampler = start_nuts(Target(build_funnel()), np.random.default_rng(0), maxdepth=10)
    first, second = (sampler.sample(1500).stats for _ in range(2))
    assert second["diverging"].sum() < first["diverging"].sum() / 2
    assert second["step_size"].mean() < 0.8 * first["step_size"].mean()


@pytest.mark.parametrize("step", [1, 1000])
def test_huge_counts_remain_integers(step):
    """Counts near 5e8, unrounded and rounded to six digits."""
    draws = np.round(np.random.default_rng(0).poisson(5e8, (4, 2000, 1)) / step) * step
    assert check(stats.poisson(5e8), draws).verdict == "agree"
    assert check(stats.poisson(5e8 + 1e4), draws).verdict == "disagree"
