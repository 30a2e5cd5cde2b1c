"""The exact check: supports, rounding, a claim's consistency, marginals, predictives, hints and distances."""

import subprocess
import sys

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from bayestwin.comparisons import Claim, check, derive, verify
from benchmarks.gallery import DESIGN, Y, build_example, create_gamma, create_normal
from helpers import ROOT, list_failed_checks

RATE = create_gamma(19, 5)


def verify_exact(claim, model, **options):
    """Run the exact check against `model`, which may be the name of one in the gallery."""
    if isinstance(model, str):
        model, _ = build_example(model)
    return verify(claim, model, "exact", **options)


def test_nothing_is_compiled_or_sampled():
    code = """
import sys, numba, pymc as pm, pytensor.link.c.cmodule as c
from benchmarks.gallery import build_example
from bayestwin.comparisons import derive, verify
numba.core.dispatcher.Dispatcher.compile = c.GCC_compiler.compile_str = pm.sample = None
for name in ("normal_inverse_wishart", "change_point", "kalman_smoother", "censored_lifetimes"):
    model, answer = build_example(name)
    assert verify(answer.claim, model, "exact") and derive(model)
assert "bayestwin.models.sampling.nuts" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("define", "claim", "message"),
    [
        (lambda: pm.Normal("x"), stats.truncnorm(-6, np.inf), "zero or undefined"),
        (lambda: pm.Exponential("x", 1), stats.expon(1e-6), "zero or undefined"),
        (
            lambda: pm.Cauchy("x", 0, 1),
            Claim(log_density=lambda values: np.log((abs(values["x"]) < 1e3) / (1 + values["x"] ** 2))),
            "zero or",
        ),
        (
            lambda: pm.Poisson("x", 3),
            Claim(log_density=lambda values: np.log(stats.poisson.pmf(values["x"], 3) * (values["x"] < 15))),
            "zero or",
        ),
        (lambda: pm.TruncatedNormal("x", 5, 1, lower=0), stats.norm(5), "positive where"),
        (lambda: pm.Truncated("x", pm.Cauchy.dist(0, 1), upper=1e5), stats.cauchy(), "positive where"),
        (lambda: pm.HalfNormal("x"), Claim(log_density=stats.norm.logpdf), "positive where"),
        (lambda: pm.Truncated("x", pm.Poisson.dist(3), upper=14), stats.poisson(3), "positive where"),
        (lambda: pm.Deterministic("x", 2 * pm.HalfNormal("h")), {"x": stats.norm(0, 2)}, "cannot give"),
    ],
)
def test_a_wrong_support_fails_though_the_bulk_matches(define, claim, message):
    with pm.Model() as model:
        define()
    result = verify_exact(claim, model)
    assert result.verdict == "disagree" and message in result.checks[0].detail
    assert any("must be zero elsewhere" in hint for hint in result.hints) == (message == "positive where")


def test_a_far_mode_in_many_dimensions():
    means = np.outer([0, 40], np.ones(12))
    with pm.Model() as model:
        pm.Mixture("x", [0.9, 0.1], [pm.MvNormal.dist(mean, np.eye(12)) for mean in means], initval=means[0])
    assert list_failed_checks(verify_exact(stats.multivariate_normal(means[0]), model)) == ["density"]


@pytest.mark.parametrize("seed", range(6))
def test_the_tolerance_scales_with_the_magnitude_of_the_terms(seed):
    rng = np.random.default_rng(seed)
    total = 10 ** rng.uniform(1, 9.3)
    heads = int(total * rng.uniform(0.01, 0.99))
    with pm.Model() as model:
        pm.Binomial("y", int(total), pm.Beta("p", 2, 2), observed=heads)
    correct = stats.beta(2 + heads, 2 + int(total) - heads)
    shift = 1e-4 * np.sqrt(np.prod(correct.args, dtype=float) / total)
    assert verify_exact(Claim.of(correct, log_evidence=derive(model).log_evidence), model, seed=seed)
    shifted = stats.beta(correct.args[0] + shift, correct.args[1] - shift)
    assert list_failed_checks(verify_exact(shifted, model, seed=seed)) == ["density"]


def test_a_density_swamped_by_rounding_error_does_not_agree():
    def log_density(values):
        rate = values["rate"]
        return RATE.logpdf(rate) + 1e15 * rate - 1e15 * rate * (1 + 0 * rate)

    assert verify_exact(Claim(log_density=log_density), "poisson_gamma").verdict != "agree"


@pytest.mark.long
def test_a_normal_claim_in_2000_dimensions():
    y = np.linspace(-1, 1, 2000)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", shape=2000), observed=y)
    result = verify(Claim({"x": y / 2}, np.eye(2000) / 2, family="normal"), model)
    assert result.verdict == "agree" and "at most 500 parameters" in result.not_checked[0]


def test_a_claims_sampler_and_moments_must_match_its_density():
    def create_claim(distribution, **moments):
        return Claim(**moments, sample=lambda n, rng: distribution.rvs(n, random_state=rng), log_density=RATE.logpdf)

    assert verify_exact(create_claim(RATE, mean=3.8, covariance=0.76), "poisson_gamma")
    for distribution in (
        create_gamma(19.5, 5),
        create_gamma(19 * 1.25, 5 * 1.25),
        stats.norm(3.8, 0.76**0.5),
        stats.uniform(3.8, 1e-300),
    ):
        assert list_failed_checks(verify_exact(create_claim(distribution), "poisson_gamma")) == ["sampler"]
    assert list_failed_checks(verify_exact(create_claim(RATE, mean=3.9, covariance=0.76), "poisson_gamma")) == [
        "moments"
    ]
    for variance, failures in ((0.76, []), (0.85, ["moments"])):
        result = verify_exact(Claim(3.8, variance, log_density=RATE.logpdf), "poisson_gamma")
        assert (
            list_failed_checks(result) == failures
            and result.checks[1].name == "moments"
            and result.verdict != "inconclusive"
        )

    model, answer = build_example("regression_with_known_noise")
    correct = answer.claim["w"]
    independent = Claim(
        sample=lambda n, rng: rng.normal(correct.mean, answer.sd["w"], (n, 3)), log_density=correct.logpdf
    )
    assert list_failed_checks(verify_exact(independent, model)) == ["sampler"]
    model, answer = build_example("thinned_counts")
    wrong_rate = Claim(sample=lambda n, rng: 30 + rng.poisson(8, n), log_density=answer.claim["n"].logpmf)
    assert list_failed_checks(verify_exact(wrong_rate, model)) == ["sampler"]


def test_the_false_alarm_rate_for_a_correct_sampler_is_at_most_alpha():
    with pm.Model() as model:
        pm.LogNormal("x", 0, 2)
    claim = Claim(sample=lambda n, rng: rng.lognormal(0, 2, n), log_density=stats.lognorm(2).logpdf)
    assert sum(not verify_exact(claim, model, alpha=0.1, seed=seed) for seed in range(20)) <= 2


def test_only_converged_chains_can_overturn_an_exact_match():
    model, answer = build_example("uniform_pareto")
    result = verify(answer.claim, model, max_draws=6000)
    assert result.verdict == "agree" and "rests on the exact check" in result.notes[0] and "diverged" in result.notes[0]
    assert verify(answer.claim, model, "draws", max_draws=6000, start={"top": 10}).verdict == "inconclusive"

    # The density is correct, but the test on draws uses these incorrect scores.
    claim = Claim(
        sample=lambda n, rng: RATE.rvs(n, random_state=rng), log_density=RATE.logpdf, normal_scores=lambda x: x - 3
    )
    result = verify(claim, build_example("poisson_gamma")[0], resolution=0.2)
    assert (
        "draws" in list_failed_checks(result)
        and "density" not in list_failed_checks(result)
        and "contradict" in result.notes[0]
    )


def test_a_start_finds_a_support_that_the_search_would_miss():
    with pm.Model() as model:
        pm.Potential("window", pm.math.switch(abs(pm.Flat("x") - 123.4) < 0.01, 0, -np.inf))
    uniform = Claim(log_density=lambda x: np.where(abs(x - 123.4) < 0.01, 0, -np.inf), names="x")
    assert verify_exact(uniform, model, start={"x": 123.405})
    with pytest.raises(ValueError, match="initval"):
        verify_exact(uniform, model)


def test_deterministics_through_their_jacobian_and_those_that_have_none():
    with pm.Model() as model:
        x = pm.Normal("x", 1, 1)
        pm.Deterministic("exponential", pm.math.exp(3 * x))
        pm.Deterministic("square", x**2)
    assert verify_exact({"exponential": stats.lognorm(3, scale=np.exp(3))}, model)
    assert list_failed_checks(verify_exact({"exponential": stats.lognorm(3, scale=np.exp(3.001))}, model)) == [
        "density"
    ]
    assert "one-to-one" in verify_exact({"square": stats.ncx2(1, 1)}, model).checks[0].detail
    assert verify({"square": stats.ncx2(1, 1)}, model, resolution=0.2).verdict == "agree"


def test_marginals_make_no_claim_about_dependence():
    model, _ = build_example("regression_with_unknown_noise")
    unit_normal = create_normal(DESIGN.T @ DESIGN + np.eye(3) / 4, DESIGN.T @ Y)
    scale = 2 + Y @ (Y - DESIGN @ unit_normal.mean) / 2
    scales = np.sqrt(scale / 9 * np.diag(unit_normal.cov))
    correct = {"variance": stats.invgamma(9, scale=scale), "w": stats.t(18, unit_normal.mean, scales)}
    result = verify(Claim.marginals(correct), model, resolution=0.2)
    assert [(item.name, item.verdict) for item in result.checks] == [("density", "agree"), ("draws", "agree")]
    assert list_failed_checks(verify_exact(correct, model)) == ["density"] and list_failed_checks(
        check(correct, result.draws)
    ) == ["draws"]
    wrong = Claim.marginals(correct | {"w": stats.t(18, unit_normal.mean, scales * [1, 1.3, 1])})
    assert "marginal of w[1]," in verify_exact(wrong, model).checks[0].detail and not check(wrong, result.draws)

    model, answer = build_example("kalman_smoother", steps=200)
    assert verify_exact(Claim.marginals({"x": stats.norm(answer.mean["x"], answer.sd["x"])}), model)
    constant_sd = Claim.marginals({"x": stats.norm(answer.mean["x"], answer.sd["x"][1])})
    assert "sd[199]: claimed 0.420266, is 0.45509" in verify_exact(constant_sd, model).hints[0]
    approximate = Claim.marginals({"mu": stats.norm(4.4, 3.3)})
    assert verify_exact(approximate, "eight_schools_centred").verdict == "inconclusive"


def test_a_posterior_predictive():
    model, _ = build_example("poisson_gamma")
    assert verify({"y": stats.nbinom(19, 5 / 6)}, model, resolution=0.2).verdict == "agree"
    assert verify_exact(Claim.marginals({"rate": RATE, "y": stats.nbinom(19, 5 / 6)}), model)
    assert (
        "marginal of y,"
        in verify_exact(Claim.marginals({"rate": RATE, "y": stats.poisson(3.8)}), model).checks[0].detail
    )
    plug_in = verify({"y": stats.poisson(3.8)}, model, resolution=0.2)
    assert list_failed_checks(plug_in) == ["density", "draws"] and "new y | y" in plug_in.hints[0]
    with pm.Model() as model:
        mu = pm.Normal("mu")
        pm.Normal("y", mu * np.array([1, 2]), 1, observed=[2, 5])
        pm.Normal("at 3", 3 * mu, 1)
    assert verify_exact({"at 3": stats.norm(6, np.sqrt(1 + 9 / 6))}, model)
    assert not verify_exact({"at 3": stats.norm(6, 1)}, model)
    assert verify_exact({"y": stats.multivariate_normal([2, 4], np.eye(2) + np.outer([1, 2], [1, 2]) / 6)}, model)
    with pytest.raises(ValueError, match="new 'y' must have 2 entries, as its rows may differ"):
        verify_exact({"y": stats.norm()}, model)


def test_predictives_whose_support_depends_on_a_marginalized_variable():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("top", 2, 1), observed=[1.2, 0.4, 3])

    def create_claim(power):
        return Claim(log_density=lambda y: np.where(y >= 0, -power * np.log(np.maximum(y, 3)), -np.inf), names="y")

    assert verify_exact(create_claim(6), model) and "(mean=1.87" in verify_exact(create_claim(5), model).hints[0]
    with pm.Model() as model:  # b truncates a only far into b's tail
        pm.Potential("ordered", pm.math.switch(pm.Normal("a") < pm.Normal("b", 12), 0, -np.inf))
    correct = Claim(log_density=lambda b: stats.norm.logpdf(b, 12) + stats.norm.logcdf(b), names="b")
    assert verify_exact(correct, model).verdict != "disagree"


def test_a_predicted_count_is_marginalized_and_a_dirichlet_has_marginals():
    with pm.Model() as model:
        rate = pm.Gamma("rate", 3, 2)
        pm.Poisson("y", rate, observed=[4, 7, 5])
        pm.Poisson("new", 2 * rate)
    assert verify({rate: RATE}, model) and not verify_exact({"rate": create_gamma(18, 5)}, model)
    assert verify_exact({"new": stats.nbinom(19, 5 / 7)}, model)
    assert verify_exact(Claim.marginals({"p": stats.beta([5, 9, 8], [17, 13, 14])}), "multinomial_dirichlet")
    wrong = verify_exact(Claim.marginals({"p": stats.beta([5, 9, 8], [17, 13, 22])}), "multinomial_dirichlet")
    assert wrong.hints[0].startswith("b[2]: claimed 22, is 14.")


def test_hints_give_both_answers_and_only_verified_corrections():
    assert verify_exact({"rate": create_gamma(18, 5)}, "poisson_gamma").hints == [
        "shape: claimed 18, is 19. The right answer is rate | y ~ Gamma(shape=19, rate=5).",
        "The claim lacks a factor rate^1.",
    ]
    model, mutated = build_example("normal_inverse_wishart", 1)
    assert verify_exact(mutated.claim, model).hints[0].startswith("mean's κ: claimed 15, is 17.")
    with pm.Model() as model:
        pm.StudentT("x", nu=4, shape=6)

    def create_claim(tilt):
        return Claim(log_density=lambda values: stats.t.logpdf(values["x"], 4).sum(axis=1) + tilt(values["x"]))

    assert verify_exact(create_claim(lambda x: x.sum(axis=1) / 100), model).hints[0].count("-0.01·x[") == 6
    result = verify_exact(create_claim(lambda x: x[:, 0] / 100 + 1e-5 * np.sin(x[:, 1])), model)
    assert (result.verdict, result.hints) == ("disagree", [])
    assert (
        verify(Claim([3.4], [[0.76]]), build_example("poisson_gamma")[0], resolution=0.2).hints[-1].endswith("rate=5).")
    )


def test_an_unnamed_claim_is_described_in_the_models_variable_names():
    assert verify_exact(create_gamma(18, 5), "poisson_gamma").hints[1] == "The claim lacks a factor rate^1."
    with pm.Model() as model:
        pm.Normal("a")
        pm.Normal("b", shape=2)
    shifted = verify_exact(Claim([0, 0, 0.1], np.eye(3), family="normal"), model)
    assert shifted.hints[-1].endswith("the largest error is in b[1].")
    assert shifted.checks[0].figures["location"].startswith("a = ")
    model, mutated = build_example("covariance_matrix", 1)
    assert verify_exact(mutated.claim["covariance"], model).hints[1] == "The claim lacks a factor det(covariance)^-0.5."


def test_a_hint_abbreviates_large_arrays():
    def get_hint(size):
        with pm.Model() as model:
            pm.MvNormal("w", np.ones(size), np.eye(size) + 1)
        return verify_exact({"w": stats.multivariate_normal(np.ones(size), np.eye(size) + 2)}, model).hints[0]

    assert get_hint(3).endswith("covariance=[[2, 1, 1], [1, 2, 1], [1, 1, 2]]).")
    assert get_hint(5).startswith("25 entries of the covariance differ")
    assert get_hint(5).endswith("MultivariateNormal(mean=[1, 1, 1, 1, 1], covariance=<5×5 values>).")


def test_the_kl_divergence_of_an_approximation():
    model, answer = build_example("gaussian_process")
    precision = np.linalg.inv(answer.claim["f"].cov)
    mean_field = verify_exact(Claim(answer.mean, np.diag(1 / np.diag(precision)), family="normal"), model)
    kl = (np.log(np.diag(precision)).sum() - np.linalg.slogdet(precision)[1]) / 2
    assert abs(mean_field.distance.kl - kl) < 4 * mean_field.distance.kl_error < kl / 50
    assert mean_field.distance.pareto_k > 0.7 and mean_field.to_dict()["distance"]["kl"] == mean_field.distance.kl

    with pm.Model() as model:
        pm.Logistic("x", 0, 1, shape=3)
    laplace = verify_exact(Claim(np.zeros(3), 2 * np.eye(3), family="normal"), model).distance
    kl = 3 * stats.norm(0, 2**0.5).expect(lambda x: stats.norm.logpdf(x, 0, 2**0.5) - stats.logistic.logpdf(x))
    assert abs(laplace.kl - kl) < 4 * laplace.kl_error < kl / 2
    for constant in (0, 5):  # a user-defined density, with and without its normalising constant
        claim = Claim(
            sample=lambda n, rng: rng.normal(0, 2**0.5, (n, 3)),
            log_density=lambda x, constant=constant: stats.norm.logpdf(x, 0, 2**0.5).sum(axis=1) + constant,
        )
        distance = verify_exact(claim, model).distance
        assert distance.at_least == bool(constant) and 0 < distance.kl < kl + 4 * distance.kl_error
    assert verify_exact(build_example("uniform_pareto", 1)[1].claim, "uniform_pareto").distance.kl == np.inf


@pytest.mark.parametrize(
    ("claim", "method", "message"),
    [
        ({"rat": RATE}, "exact", "no variable 'rat'; it has rate"),
        ({"rate": create_gamma([19, 19], 5)}, "exact", r"shape \(2,\) in the claim but \(\) in the model"),
        (Claim(log_density=lambda values: values["lambda"]), "exact", "asks for 'lambda', but gets rate"),
        (Claim(log_density=lambda values: 0.0), "exact", "one number for each"),
        (Claim(log_density=lambda values: np.random.default_rng().normal(size=len(values["rate"]))), "exact", "random"),
        (Claim(log_density=RATE.logpdf), "draws", "only a density"),
        (RATE, "Exact", "one of both, exact, draws"),
    ],
)
def test_bad_input_gets_one_clear_error(claim, method, message):
    with pytest.raises(ValueError, match=message):
        verify(claim, build_example("poisson_gamma")[0], method)


def test_a_state_at_which_rounding_makes_a_deterministic_singular_is_not_probed():
    """At τ = 1e-20, μ + τz is μ whatever z is. A third of all seeds send a probe that far."""

    def build_schools(is_centered, sd=1):
        with pm.Model() as schools:
            mu = pm.Normal("mu", 0, 5)
            tau = pm.HalfCauchy("tau", 5)
            if is_centered:
                theta = pm.Normal("theta", mu, tau, shape=8)
            else:
                theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", 0, sd, shape=8))
            pm.Normal("y", theta, 10, observed=[28, 8, -3, 7, -1, 1, 18, 12])
        return schools

    posterior = derive(build_schools(is_centered=True))
    non_centered = build_schools(is_centered=False)
    assert [verify(posterior, non_centered, "exact", seed=seed).verdict for seed in range(5)] == ["agree"] * 5
    assert verify(posterior, build_schools(is_centered=False, sd=1.001), "exact").verdict == "disagree"
