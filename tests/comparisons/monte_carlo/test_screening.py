"""The screening of draws: copied, stuck, unmixed and rounded chains."""

import numpy as np
import pytest
from scipy import stats

from bayestwin.comparisons import Claim, check, check_samplers
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.monte_carlo.screening import screen_draws
from given_draws import (
    DRAWS,
    FLAT_DRAWS,
    NORMAL_DRAWS,
    assert_inconclusive,
    assert_shift_is_detected,
    make_scalar_claim,
    make_unnamed_claim,
    simulate_chains,
)

COPIES = {
    "four from one seed": DRAWS[[0, 0, 0, 0]],
    "two of four": DRAWS[[0, 1, 2, 1]],
    "draws first": DRAWS[[0, 0, 0, 0]].swapaxes(0, 1),
    "joined end to end": DRAWS[[0, 1, 2, 1]].reshape(-1, 3),
    "overlapping windows": np.stack([FLAT_DRAWS[start : start + 1000] for start in (0, 150, 2000, 3000)]),
    "one seed and four starts": DRAWS[[0, 0, 0, 0]] + 0.01 * simulate_chains(DRAWS.shape, seed=5),
}


@pytest.mark.parametrize("kind", COPIES)
def test_copied_chains_are_inconclusive(kind):
    assert_inconclusive(make_unnamed_claim(), COPIES[kind], "the chains are copies")


def test_copies_of_an_indicator_or_of_a_reference_are_detected_too():
    assert_inconclusive(make_scalar_claim(0.5, 0.5), NORMAL_DRAWS[[0, 1, 2, 1]] > 0, "chains 2 and 4")
    assert "copies" in check_samplers(COPIES["two of four"], DRAWS).checks[0].detail


def round_to_six_digits(values):
    return np.strings.mod("%.6g", values).astype(float)


ROUNDED = {
    "six digits": (2024.35, 0.004, round_to_six_digits),
    "six digits of a large number": (2024351, 4, round_to_six_digits),
    "float32": (1e5, 0.003, np.float32),
    "float32, printed": (1e5, 0.003, lambda values: np.float32(values).astype(str).astype(float)),
    "two decimals": (0.503, 0.005, lambda values: values.round(2)),
    "two decimals in float32": (0.503, 0.005, lambda values: np.float32(values.round(2))),
    "halves": (3.1, 0.3, lambda values: np.round(2 * values) / 2),
    "large whole numbers": (1757252.4, 0.6, np.round),
    "whole numbers": (3.2, 0.6, np.round),
}


@pytest.mark.parametrize("family", [None, "normal"])
@pytest.mark.parametrize("kind", ROUNDED)
def test_too_few_digits_are_inconclusive_unless_the_claim_has_a_large_error(kind, family):
    mean, sd, round_values = ROUNDED[kind]
    draws = round_values(mean + sd * NORMAL_DRAWS)
    assert_inconclusive(make_scalar_claim(mean, sd, family=family), draws, "too few digits")
    assert check(make_scalar_claim(mean + 5 * sd, sd, family=family), draws).verdict == "disagree"


def test_too_few_digits_across_a_constraint_or_in_another_samplers_draws():
    values = simulate_chains((4, 1000, 4))
    values = (values - values.mean(axis=2, keepdims=True)).round(2)
    assert_inconclusive(Claim(np.zeros(4), np.eye(4) - 1 / 4), values, "too few digits")
    assert (
        check(Claim(np.zeros(4), np.eye(4) - 1 / 4), (values + NORMAL_DRAWS[..., None] / 10).round(2)).verdict
        == "disagree"
    )
    assert (
        "too few digits"
        in check_samplers(2024.35 + 0.004 * NORMAL_DRAWS, round_to_six_digits(2024.35 - 0.004 * NORMAL_DRAWS))
        .checks[0]
        .detail
    )


@pytest.mark.parametrize("sd", [0.05, 1])
def test_enough_digits_are_tested_even_with_draws_exactly_at_the_centre(sd):
    assert_shift_is_detected(
        round_to_six_digits(2024.35 + sd * simulate_chains((4, 2000))),
        lambda shift: stats.norm(2024.35 + shift * sd, sd),
    )


def test_a_simplex_with_three_decimals_is_still_a_simplex():
    draws = np.random.default_rng(0).dirichlet([30, 40, 50, 20, 30, 40], (4, 1000)).round(3)
    assert_shift_is_detected(draws, lambda shift: stats.dirichlet([30 + 10 * shift, 40, 50, 20, 30, 40]))


def simulate_metropolis(rng, shape=(4, 8000)):
    """Return normal chains of `shape` that repeat each draw about five times."""
    last_move_indices = np.maximum.accumulate(np.where(rng.random(shape) < 0.2, np.arange(shape[1]), 0), axis=1)
    return np.take_along_axis(rng.normal(size=shape), last_move_indices, axis=1).round(5)


TIED = {  # mean, sd and draws
    "counts": (3, 3**0.5, lambda rng: rng.poisson(3, (4, 1000))),
    "small counts": (0.3, 0.3**0.5, lambda rng: rng.poisson(0.3, (4, 2000))),
    "tenths": (0.3, 0.021**0.5, lambda rng: rng.binomial(10, 0.3, (4, 1000)) / 10),
    "thirds to six digits": (0.1, 0.21**0.5 / 3, lambda rng: rng.binomial(1, 0.3, (4, 1000)) * 0.333333),
    "indicator": (0.3, 0.21**0.5, lambda rng: rng.random((4, 1000)) < 0.3),
    "as many 0s as 1s": (0.5, 0.5, lambda rng: rng.permutation(np.arange(4000) % 2).reshape(4, -1)),
    "indicator that mostly flips": (0.5, 0.5, lambda rng: np.cumsum(rng.random((4, 1000)) < 0.95, axis=1) % 2),
    "Metropolis": (0, 1, simulate_metropolis),
    "float32": (20, 1, lambda rng: np.float32(rng.normal(20, 1, (4, 1000)))),
}


@pytest.mark.parametrize("kind", TIED)
def test_discrete_and_repeated_draws_are_tested(kind):
    mean, sd, draw = TIED[kind]
    draws = draw(np.random.default_rng(0))
    assert_shift_is_detected(draws, lambda shift: make_scalar_claim(mean + shift * sd, sd))
    assert check(make_scalar_claim(mean, 0.8 * sd), draws).verdict == "disagree"


@pytest.mark.parametrize("kind", TIED)
def test_screening_accepts_valid_draws(kind):
    mean, sd, draw = TIED[kind]
    claim = make_scalar_claim(mean, sd)
    for rng in map(np.random.default_rng, range(12)):
        assert not screen_draws(Draws.from_container(draw(rng)), claim.layout, 0.001, claim)[1].checks


def test_a_rare_indicator_may_be_constant_in_a_chain_but_a_common_one_is_stuck():
    rare = np.abs(NORMAL_DRAWS) > 3
    common = NORMAL_DRAWS > 1
    rare[0] = common[0] = False
    assert [check(stats.bernoulli(p), rare).verdict for p in (0.0027, 0.1)] == ["agree", "disagree"]
    assert_inconclusive(stats.bernoulli(0.16), common, "constant in a chain")


def test_one_rare_event_at_the_same_draw_of_two_chains_is_no_copy():
    events = np.zeros((4, 1000), dtype=bool)
    events[[0, 1, 2, 3], [500, 500, 200, 800]] = True
    assert check(stats.bernoulli(0.001), events).verdict == "agree"


def test_unmixed_chains_with_as_many_zeros_as_ones_have_a_high_rhat():
    rng = np.random.default_rng(0)
    draws = np.array([rng.permutation(np.arange(1000) < count) for count in (200, 200, 800, 800)])
    assert_inconclusive(make_scalar_claim(0.5, 0.5), draws, "have not mixed")


def test_the_diagnostics_do_not_depend_on_a_large_offset():
    draws = simulate_chains((4, 1000), 0.99)
    expected = check(stats.norm(), draws).diagnostics
    assert check(stats.norm(1e9, 1e-3), 1e9 + 1e-3 * draws).diagnostics.ess == pytest.approx(expected.ess, rel=0.01)


def test_an_indicator_is_not_mistaken_for_a_rounded_normal():
    assert check(make_scalar_claim(0.5, 0.2), NORMAL_DRAWS > 0).verdict == "disagree"


def test_skewed_counts_are_not_mistaken_for_a_rounded_normal():
    counts = np.random.default_rng(0).poisson(0.5, (4, 4000))
    assert check(make_scalar_claim(0.5, (0.5 - 1 / 12) ** 0.5), counts).verdict == "disagree"
