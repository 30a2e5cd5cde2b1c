"""The agreement test on given draws."""

import json

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bayestwin.analytic import coin, unknown_noise
from bayestwin.comparisons import Claim, assert_agrees, check, check_samplers
from bayestwin.comparisons.monte_carlo.moments import check_expectations
from benchmarks.error_rates import measure_false_alarms
from benchmarks.synthetic import simulate_normal_chains
from helpers import get_reference_path, list_failed_checks

MEAN = np.array([1.0, -4.0, 9.0])
COVARIANCE = np.array([[4.0, 1.2, 0.0], [1.2, 1.0, -0.15], [0.0, -0.15, 0.09]])
SD = np.sqrt(np.diag(COVARIANCE))
DRAWS = np.random.default_rng(0).multivariate_normal(MEAN, COVARIANCE, (4, 3000))
CORRECT_CLAIM = Claim(mean=MEAN, covariance=COVARIANCE)


def sample_chains(distribution, seed=0):
    values = distribution.rvs(size=12_000, random_state=seed)
    return values.reshape(4, 3000, *values.shape[1:])


def test_a_correct_claim_agrees_in_every_form():
    named_claim = Claim(MEAN, COVARIANCE, names=["w[0]", "w[1]", "w[2]"])
    table = pd.DataFrame(DRAWS.reshape(-1, 3), columns=["w.1", "w.2", "w.3"]).assign(
        chain=np.repeat(range(4), 3000), other="text"
    )
    tree = az.from_dict({"posterior": {"w": DRAWS}})
    results = [
        check(CORRECT_CLAIM, DRAWS),
        check(CORRECT_CLAIM, tree),
        check(named_claim, tree),
        check(Claim({"w": MEAN}, COVARIANCE), table),
    ]
    assert [result.verdict for result in results] == ["agree"] * 4
    assert len({result.resolution for result in results}) == 1
    assert check(CORRECT_CLAIM, DRAWS.reshape(1, -1, 3)).verdict == "agree"


@pytest.mark.parametrize(
    ("mean", "covariance", "hint"),
    [
        (MEAN, COVARIANCE * np.outer(SD, SD), "variance was used as an sd"),
        (MEAN, COVARIANCE / np.sqrt(np.outer(SD, SD)), "sd was used as a variance"),
        (MEAN, np.linalg.inv(COVARIANCE), "precision"),
        (MEAN, np.diag(SD**2), "correlations were dropped"),
        (MEAN, 2 * COVARIANCE, "constant factor"),
        (MEAN[[1, 0, 2]], COVARIANCE[np.ix_([1, 0, 2], [1, 0, 2])], "θ[0] and θ[1] are swapped"),
    ],
)
def test_common_mistakes_get_their_own_hint(mean, covariance, hint):
    result = check(Claim(mean, covariance), DRAWS)
    assert result.verdict == "disagree"
    assert len(result.hints) == 1 and hint in result.hints[0]


def test_an_unexplained_error_is_located_but_gets_no_hint():
    result = check(Claim(MEAN + np.array([0, 0, 0.09]), COVARIANCE), DRAWS)
    assert (result.verdict, result.hints, next(iter(result.direction))) == ("disagree", [], "θ[2]")
    assert result.largest_error == pytest.approx(0.3, abs=0.03)


def test_light_tails_are_wrong_only_if_the_shape_is_claimed():
    draws = sample_chains(stats.multivariate_t(MEAN, COVARIANCE * 10 / 12, 12))
    result = check(Claim(MEAN, COVARIANCE, family="normal"), draws)
    assert result.verdict == "disagree" and "tails are too light" in result.hints[0]
    assert check(CORRECT_CLAIM, draws).verdict == "agree"


def test_a_missing_jacobian_is_detected_in_draws():
    assert "Jacobian" in check(stats.gamma(9), sample_chains(stats.gamma(10))[..., None]).hints[0]


def test_an_oblique_error_in_many_dimensions_is_found():
    rng = np.random.default_rng(1)
    draws = rng.normal(size=(4, 3000, 44))
    unit = np.ones(44) / np.sqrt(44)
    claim = Claim(np.zeros(44), np.eye(44), family="normal")
    assert check(claim, draws).verdict == "agree"
    assert check(claim, draws + 0.15 * (draws @ unit)[..., None] * unit).verdict == "disagree"


@pytest.mark.parametrize(
    ("correct", "wrong"),
    [
        (stats.gamma([2, 5]), stats.gamma([2, 5.4])),
        (stats.multivariate_normal(MEAN, COVARIANCE), stats.multivariate_normal(MEAN, 1.3 * COVARIANCE)),
        (stats.dirichlet([3, 4, 5]), stats.dirichlet([3, 4, 6])),
        (stats.invwishart(6, COVARIANCE), stats.invwishart(7, COVARIANCE)),
        (stats.multivariate_t(MEAN, COVARIANCE, 2), stats.multivariate_t(MEAN, COVARIANCE, 4)),
    ],
)
def test_scipy_distributions_over_vectors_simplexes_and_matrices(correct, wrong):
    draws = {"v": correct.rvs(size=(4, 3000, 2), random_state=0) if hasattr(correct, "ppf") else sample_chains(correct)}
    assert check({"v": correct}, draws).verdict == "agree"
    assert check({"v": wrong}, draws).verdict == "disagree"


def test_moments_of_a_simplex_may_have_a_singular_covariance():
    dirichlet = stats.dirichlet([3, 4, 5])
    claim = Claim({"p": dirichlet.mean()}, dirichlet.cov())
    assert check(claim, {"p": sample_chains(dirichlet)}).verdict == "agree"
    assert check(claim, {"p": sample_chains(dirichlet) + np.array([0, 0, 0.1])}).verdict == "disagree"


def test_a_claims_own_sampler_and_moments_are_tested_too():
    class BadSampler(coin.Beta):
        def sample(self, size, rng):
            return {"p": rng.beta(self.b, self.a, size)}

    class BadMoments(coin.Beta):
        def moments(self):
            return {"p": np.array(0.4)}, np.array([[0.2]])

    draws = {"p": sample_chains(stats.beta(4, 6))}
    assert list_failed_checks(check(coin.Beta(4, 6), draws)) == []
    assert "sampler" in list_failed_checks(check(BadSampler(4, 6), draws))
    assert list_failed_checks(check(BadMoments(4, 6), draws)) == ["moments"]
    assert check(coin.Beta(4, 6), {"p": draws["p"] + 0.3}).verdict == "disagree"


def test_one_sampler_against_another():
    rng = np.random.default_rng(2)
    first, second = (np.exp(simulate_normal_chains(rho, 4000, 3, rng)) for rho in (0.5, -0.3))
    assert check_samplers(first, second).verdict == "agree"
    assert check_samplers(first, second**1.2).verdict == "disagree"
    assert check_samplers(first[:, :, :1] * 0, second[:, :, :1]).verdict == "inconclusive"


def test_exact_expectations():
    assert check_expectations("means", MEAN, DRAWS, 0.001).verdict == "agree"
    assert check_expectations("means", MEAN + 0.1 * SD, DRAWS, 0.001).verdict == "disagree"


def test_too_few_draws_say_how_many_are_needed():
    result = check(CORRECT_CLAIM, DRAWS[:, :100])
    assert result.verdict == "inconclusive" and not result
    assert check(CORRECT_CLAIM, DRAWS[:, : result.draws_needed // 3]).verdict == "agree"


@pytest.mark.parametrize("defect", ["constant", "nan", "unmixed", "divergent", "three draws"])
def test_invalid_or_unconverged_draws_are_inconclusive(defect):
    draws = {
        "constant": np.broadcast_to(MEAN, DRAWS.shape),
        "nan": np.where(np.arange(3000)[:, None] == 5, np.nan, DRAWS),
        "unmixed": DRAWS + np.arange(4)[:, None, None],
        "divergent": az.from_dict({"posterior": {"w": DRAWS}, "sample_stats": {"diverging": DRAWS[..., 0] > 5}}),
        "three draws": DRAWS[:, :3],
    }[defect]
    assert check(CORRECT_CLAIM, draws).verdict == "inconclusive"


@pytest.mark.parametrize("shift", [0, 0.3])
def test_tiny_units_change_nothing(shift):
    plain, tiny = (check(Claim((MEAN + shift) * unit, COVARIANCE * unit**2), DRAWS * unit) for unit in (1, 1e-18))
    assert tiny.verdict == plain.verdict == ("disagree" if shift else "agree")
    assert tiny.resolution == pytest.approx(plain.resolution)


def test_false_alarms_are_rare_on_autocorrelated_skewed_chains():
    *_, tested_count, false_alarm_rate, _ = measure_false_alarms(3, "moments only", True, "ρ = 0.9", 150)
    assert tested_count > 100 and float(false_alarm_rate.split()[0]) <= 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Claim(MEAN, np.triu(COVARIANCE)), "not symmetric"),
        (lambda: Claim(MEAN, COVARIANCE - np.eye(3)), "positive definite"),
        (lambda: Claim(MEAN, np.eye(2)), "3 × 3"),
        (lambda: Claim(MEAN, COVARIANCE, names=["a", "a", "b"]), "different name"),
        (lambda: Claim(MEAN * np.nan, COVARIANCE), "finite"),
        (lambda: check(Claim(np.zeros(501), np.eye(501)), np.zeros((4, 99, 501))), "at most 500"),
        (lambda: Claim(np.zeros(5001), [[1]]), "at most 5,000"),
        (lambda: check(CORRECT_CLAIM, DRAWS[0].T), "chain, draw, parameter"),
        (lambda: check(CORRECT_CLAIM, DRAWS[..., :2]), "3 parameters but the draws have 2"),
        (lambda: check(Claim({"beta": MEAN}, COVARIANCE), {"betas": DRAWS}), "no 'beta'.*betas"),
        (lambda: check(CORRECT_CLAIM, DRAWS, alpha=2), "alpha"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_results_convert_and_assert():
    result = assert_agrees(Claim(MEAN, COVARIANCE, names=["<b>", "y", "z"]), DRAWS)
    assert json.loads(result.to_json())["resolution"]["mean"] == result.resolution.mean
    assert result.to_dataframe().loc["y", "claimed_mean"] == -4
    assert "&lt;b&gt;" in result._repr_html_() and "Verdict: agree" in repr(result)
    assert len(result.plot()) == 2
    with pytest.raises(AssertionError, match="disagree"):
        assert_agrees(Claim(MEAN + 1, COVARIANCE), DRAWS)


@pytest.mark.parametrize(
    ("name", "noise_power", "verdict"),
    [
        ("earnings-earn_height", 0, "agree"),
        ("mesquite-logmesquite_logvolume", 0, "agree"),
        ("mesquite-logmesquite_logvolume", 1, "disagree"),
    ],
)
def test_stans_reference_draws(name, noise_power, verdict):
    table = pd.read_csv(get_reference_path("posteriordb", name, "data.csv")).to_numpy()
    posterior = unknown_noise.improper_posterior(np.c_[np.ones(len(table)), table[:, 1:]], table[:, 0], noise_power)
    result = check(
        Claim.of(posterior, names={"w": "beta"}), pd.read_csv(get_reference_path("posteriordb", name, "draws.csv"))
    )
    assert result.verdict == verdict
    assert verdict == "agree" or next(iter(result.direction)) == "sigma"


def test_a_few_outlying_draws_never_agree():
    clean = np.random.default_rng(3).normal(size=(4, 1000, 1))
    contaminated = np.where(np.arange(1000)[:, None] % 500 == 7, 1000, clean)
    for claim in (Claim([0], [[1]], family="normal"), stats.norm()):
        assert check(claim, contaminated).verdict == "disagree"
    assert check(Claim([0], [[1]]), contaminated).verdict == "inconclusive"
    assert check_samplers(clean[::-1, ::-1] * -1, contaminated).verdict == "inconclusive"


def test_draws_rounded_to_a_bound_are_inconclusive():
    beta = stats.beta(1000.5, 0.5)
    assert check(beta, sample_chains(beta).round(6)[..., None]).verdict == "inconclusive"


def test_an_untested_evidence_is_listed_as_not_checked():
    assert "evidence" in check(Claim(MEAN, COVARIANCE, family="normal", log_evidence=1e9), DRAWS).not_checked[0]
