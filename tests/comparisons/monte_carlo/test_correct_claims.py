"""Correct claims that are prone to false alarms, each with a wrong claim as its negative control."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

from bayestwin.comparisons import Claim, check, check_samplers, verify, verify_conditionals
from bayestwin.comparisons.monte_carlo import nuts_check
from benchmarks import distributions
from benchmarks.gallery import build_example, create_gamma
from helpers import list_failed_checks, subsample_cases

DRAWS_SHAPE = (4, 3000)


def round_to_six_digits(values):
    scale = 10.0 ** (5 - np.floor(np.log10(np.abs(values) + 1e-200)))
    return np.round(values * scale) / scale


ROUNDINGS = {
    "in full": lambda values: values,
    "to 6 digits": round_to_six_digits,
    "to 6 decimals": lambda values: np.round(values, 6),
    "as float32": lambda values: np.float32(values).astype(float),
}


def make_rng():
    """Return a generator with `check`'s default seed: sharing that stream must cause no false alarm."""
    return np.random.default_rng(0)


def split_chains(values):
    return values.reshape(*DRAWS_SHAPE, *values.shape[1:])


def sample_chains(distribution):
    size = np.prod(DRAWS_SHAPE)
    if hasattr(distribution, "icdf"):
        return split_chains(distribution.sample(size, rng=make_rng()))
    return split_chains(distribution.rvs(size=size, random_state=make_rng()))


def get_verdicts(*results):
    return [result.verdict for result in results]


def verify_coarsely(claim, model, method="both"):
    return verify(claim, model, method, resolution=0.2, max_draws=20_000)


# Singular claims


def compute_gp_posterior(noise_sd, x, test_x):
    """Return a Gaussian process's posterior mean and covariance, with no jitter."""

    def compute_kernel(a, b):
        return np.exp(-(np.subtract.outer(a, b) ** 2) / 2)

    gain = np.linalg.solve(compute_kernel(x, x) + noise_sd**2 * np.eye(len(x)), compute_kernel(x, test_x)).T
    return gain @ np.sin(x), compute_kernel(test_x, test_x) - gain @ compute_kernel(x, test_x)


DIRICHLET = stats.dirichlet([3, 4, 6])
SINGULAR = {
    "zero sum of 3": (np.zeros(3), np.eye(3) - 1 / 3),
    "zero sum of 4": (np.zeros(4), np.eye(4) - 1 / 4),
    "a Dirichlet's entries": (DIRICHLET.mean(), DIRICHLET.cov()),
    "a Gaussian process": compute_gp_posterior(0.2, np.linspace(-3, 3, 12), np.linspace(-3, 3, 50)),
    "one with no noise": compute_gp_posterior(0, np.linspace(-3, 3, 4), np.linspace(-3, 3, 31)),
    "a constant entry": (np.array([1, 1 / 3, 200.0]), np.array([[2, 0, 1], [0, 0, 0], [1, 0, 3]]) / 7),
}


def sample_singular(name, rng):
    if "Dirichlet" in name:
        return rng.dirichlet(DIRICHLET.alpha, DRAWS_SHAPE)
    return rng.multivariate_normal(*SINGULAR[name], DRAWS_SHAPE)


def add_noise_outside_subspace(name, draws):
    """Return `draws` plus noise of a tenth of the largest sd, along the direction of smallest variance."""
    variances, eigenvectors = np.linalg.eigh(SINGULAR[name][1])
    return (
        draws
        + 0.1 * np.sqrt(variances[-1]) * np.random.default_rng(1).normal(size=(*DRAWS_SHAPE, 1)) * eigenvectors[:, 0]
    )


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", SINGULAR)
def test_a_singular_covariance(name, rounding):
    round_values = ROUNDINGS[rounding]
    draws = sample_singular(name, make_rng())
    names = [f"x{i}" for i in range(draws.shape[2])]
    family = None if "Dirichlet" in name else "normal"
    for mean, covariance in (SINGULAR[name], map(round_values, SINGULAR[name])):
        claim = Claim(mean, covariance, names=names, family=family)
        result = check(claim, round_values(draws))
        assert result.verdict == "agree" and "the rest determine them" in result.not_checked[0]
        assert check(claim, round_values(add_noise_outside_subspace(name, draws))).verdict == "disagree"
        assert check(claim, round_values(mean + 1.3 * (draws - mean))).verdict == "disagree"


@pytest.mark.parametrize(("name", "rounding"), list(zip(SINGULAR, ["in full", "to 6 digits"] * 3, strict=True)))
def test_singular_samplers(name, rounding):
    round_values = ROUNDINGS[rounding]
    mean, covariance = SINGULAR[name]
    draws, reference = (sample_singular(name, np.random.default_rng(seed)) for seed in (2, 3))
    claim = Claim(
        sample=lambda size, rng: (
            rng.dirichlet(DIRICHLET.alpha, size)
            if "Dirichlet" in name
            else rng.multivariate_normal(mean, covariance, size, method="eigh")
        ),
        names=[f"x{i}" for i in range(len(mean))],
    )
    for rounded_draws, verdict in (
        (round_values(draws), "agree"),
        (round_values(add_noise_outside_subspace(name, draws)), "disagree"),
    ):
        assert (
            get_verdicts(check(claim, rounded_draws), check_samplers(round_values(reference), rounded_draws))
            == [verdict] * 2
        )
        assert bool(check_samplers(rounded_draws, reference)) == (verdict == "agree")


def test_a_zero_sum_normal():
    with pm.Model() as model:
        pm.ZeroSumNormal("x", shape=4)
    mean, covariance = SINGULAR["zero sum of 4"]
    scipy_normal = stats.multivariate_normal(mean, covariance, allow_singular=True)
    for claim in (Claim(mean, covariance), Claim(mean, covariance, family="normal"), {"x": scipy_normal}):
        assert get_verdicts(verify_coarsely(claim, model), verify_coarsely(claim, model, "draws")) == ["agree"] * 2
    assert verify(scipy_normal, model, "exact").verdict == "agree"
    assert list_failed_checks(verify(Claim(mean, np.exp(0.001) * covariance, family="normal"), model, "exact")) == [
        "density"
    ]

    signs = np.array([1, 1, 1, -1])  # the free entries have the correct distribution, but another subspace
    reflected = Claim(mean, covariance * np.outer(signs, signs), family="normal")
    result = verify_coarsely(reflected, model)
    assert list_failed_checks(result) == ["density", "draws"] and all(
        "subspace" in item.detail for item in result.checks
    )
    assert verify_coarsely(Claim(mean, np.eye(4)), model).verdict == "disagree"

    draws = {"x": sample_chains(scipy_normal), "y": np.random.default_rng(1).gamma(2, size=DRAWS_SHAPE)}
    assert get_verdicts(*(check({"x": scipy_normal, "y": stats.gamma(a)}, draws) for a in (2, 2.3))) == [
        "agree",
        "disagree",
    ]


def test_a_dirichlets_entries_by_name_against_its_model():
    model, answer = build_example("multinomial_dirichlet")
    correct = answer.claim["p"]
    names = ["p[0]", "p[1]", "p[2]"]
    assert verify_coarsely(Claim(correct.mean(), correct.cov(), names=names), model).verdict == "agree"
    assert verify_coarsely(Claim(correct.mean() + 0.002, correct.cov(), names=names), model).verdict == "disagree"


def test_a_gaussian_process_with_no_jitter_against_its_model():
    x = np.linspace(-3, 3, 30)
    variances, eigenvectors = np.linalg.eigh(np.exp(-(np.subtract.outer(x, x) ** 2) / 2))
    with pm.Model() as model:
        f = pm.Deterministic("f", eigenvectors * np.sqrt(np.maximum(variances, 0)) @ pm.Normal("z", shape=30))
        pm.Normal("y", f, 0.2, observed=np.sin(x))
    for noise_sd, verdict in ((0.2, "agree"), (0.3, "disagree")):
        assert (
            verify_coarsely(Claim(*compute_gp_posterior(noise_sd, x, x), names="f", family="normal"), model).verdict
            == verdict
        )


def test_a_covariance_whose_last_digits_set_its_density_is_left_to_the_draws():
    x = np.linspace(-3, 3, 30)
    kernel = np.exp(-(np.subtract.outer(x, x) ** 2) / 2) + 1e-10 * np.eye(30)
    with pm.Model() as model:
        pm.Normal("y", pm.MvNormal("f", np.zeros(30), kernel), 0.2, observed=np.sin(x))
    for noise_sd, verdict in ((0.2, "inconclusive"), (0.21, "disagree")):
        gain = np.linalg.solve(kernel + noise_sd**2 * np.eye(30), kernel).T
        claim = Claim(gain @ np.sin(x), kernel - gain @ kernel, family="normal")
        assert verify(claim, model, "exact").verdict == verdict


def test_a_singular_claim_in_a_file(cli, tmp_path):
    round_values = ROUNDINGS["to 6 digits"]
    name = "a Dirichlet's entries"
    mean, covariance = (round_values(part).tolist() for part in SINGULAR[name])
    (tmp_path / "claim.json").write_text(json.dumps({"names": list("abc"), "mean": mean, "covariance": covariance}))
    draws = sample_singular(name, make_rng())
    for values, status in ((draws, 0), (add_noise_outside_subspace(name, draws), 1)):
        table = pd.DataFrame(values.reshape(-1, 3), columns=list("abc")).assign(
            chain=np.repeat(range(4), DRAWS_SHAPE[1])
        )
        table.to_csv(tmp_path / "draws.csv", index=False, float_format="%.6g")
        assert cli("check", "claim.json", "draws.csv").status == status


@pytest.mark.parametrize("covariance", [np.eye(4) - 0.2501, np.diag([1, 1, 1, -1e-6]), np.zeros((4, 4))])
def test_an_indefinite_covariance_is_rejected(covariance):
    with pytest.raises(ValueError, match="not positive definite"):
        Claim(np.zeros(4), covariance)


def test_a_narrow_direction_that_the_digits_resolve_is_tested_in_full():
    def make_covariance(variance):
        return np.array([[1, 1], [1, 1 + variance]]) / 3

    draws = make_rng().multivariate_normal([0, 0], make_covariance(1e-10), DRAWS_SHAPE, method="cholesky")
    results = [check(Claim([0, 0], make_covariance(variance)), draws) for variance in (1e-10, 2e-10)]
    assert get_verdicts(*results) == ["agree", "disagree"]


# Circles, bounds and huge numbers


@pytest.mark.parametrize("low", [None, -np.pi, 0])
def test_an_angle(low):
    with pm.Model() as model:
        if low is None:
            pm.VonMises("x", 2, 2)
        else:
            pm.Potential("von_mises", 2 * pm.math.cos(pm.Uniform("x", low, low + 2 * np.pi) - 2))
    correct = stats.vonmises(2, loc=2)
    wrong = stats.vonmises(2, loc=2.3)
    assert get_verdicts(verify(correct, model, "exact"), verify(wrong, model, "exact")) == ["agree", "disagree"]
    draws = {"x": (sample_chains(correct) - (low or 0)) % (2 * np.pi) + (low or 0)}
    assert get_verdicts(check(correct, draws), check(wrong, draws)) == ["agree", "disagree"]
    if low is None:
        assert get_verdicts(verify_coarsely(correct, model), verify_coarsely(correct, model, "draws")) == ["agree"] * 2


@pytest.mark.parametrize(
    ("name", "wrong"),
    subsample_cases(
        [
            ("a_billion_counts", create_gamma(1e9 + 1e4, 1)),
            ("no_counts_under_a_vague_prior", create_gamma(0.002, 3.001)),
            ("categorical_with_a_sparse_prior", stats.dirichlet([5.1, 0.2, 0.1, 0.1])),
            ("all_heads_under_jeffreys_prior", stats.beta(12.5, 1)),
        ],
        4,
    ),
)
def test_posteriors_at_the_limits_of_float64(name, wrong):
    model, answer = build_example(name)
    ((variable, correct),) = answer.claim.items()
    assert get_verdicts(verify_coarsely(answer.claim, model), verify_coarsely({variable: wrong}, model)) == [
        "agree",
        "disagree",
    ]
    assert verify_coarsely(answer.claim, model, "draws").verdict != "disagree"
    assert get_verdicts(*(check(claim, {variable: sample_chains(correct)}) for claim in (correct, wrong))) == [
        "agree",
        "disagree",
    ]


def test_constraints_written_as_potentials():
    with pm.Model() as model:
        pm.Potential("above", pm.math.switch(pm.Normal("x") > 1, 0, -np.inf))
    assert get_verdicts(*(verify_coarsely(stats.truncnorm(low, np.inf), model) for low in (1, 0.9))) == [
        "agree",
        "disagree",
    ]

    def make_ordered_claim(offset):
        return Claim(log_density=lambda v: np.log(v["a"] < v["b"] + offset) - (v["a"] ** 2 + v["b"] ** 2) / 2)

    with pm.Model() as model:
        pm.Potential("ordered", pm.math.switch(pm.Normal("a") < pm.Normal("b"), 0, -np.inf))
    assert get_verdicts(
        verify_coarsely(make_ordered_claim(0), model), verify_coarsely(make_ordered_claim(0.1), model)
    ) == ["agree", "disagree"]
    assert (
        verify_coarsely(Claim.marginals({"a": stats.skewnorm(-1), "b": stats.skewnorm(1)}), model).verdict != "disagree"
    )


def test_a_support_that_the_data_truncate():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("t", 2, 4), observed=[2.1, 7.3, 9.5, 4])
    correct = stats.pareto(6, scale=9.5)
    wrong = stats.pareto(6, scale=4)
    assert verify_coarsely(correct, model).verdict == "agree" and "density" in list_failed_checks(
        verify_coarsely(wrong, model)
    )
    assert (
        verify_coarsely(correct, model, "draws").verdict != "disagree"
    )  # with no `start`, though PyMC's is impossible


def test_chains_that_miss_a_spike_do_not_override_an_exact_match():
    with pm.Model() as model:
        pm.NormalMixture("x", [0.5, 0.5], 0, [1e-6, 1e3])
    spike = stats.Normal(mu=0, sigma=1e-6)
    slab = stats.Normal(mu=0, sigma=1e3)
    result = verify(stats.Mixture([spike, slab]), model, max_draws=6000, start={"x": 0.0})
    assert result.verdict == "inconclusive" and "missed a mode" in result.checks[1].detail
    assert verify_coarsely(stats.Mixture([spike, slab], weights=[0.4, 0.6]), model, "exact").verdict == "disagree"


def test_chains_that_find_a_mode_which_the_search_missed_do_override_it(monkeypatch):
    with pm.Model() as model:
        pm.Potential("two", pm.logp(pm.NormalMixture.dist([0.5, 0.5], [0, 1234.5], [1, 1e-4]), pm.Flat("x")))
    claim = stats.norm()
    distant_draws = {"x": 1234.5 + 1e-4 * make_rng().normal(size=DRAWS_SHAPE)}
    assert verify(claim, model, "exact").verdict == "agree"
    monkeypatch.setattr(
        nuts_check.NutsCheck, "run", lambda *_, **__: replace(check(claim, distant_draws), draws=distant_draws)
    )
    assert list_failed_checks(verify(claim, model)) == ["draws"]


def test_data_changed_in_place_and_the_model_built_again():
    mu = np.zeros(2)

    def build_model():
        with pm.Model() as model:
            pm.Normal("b", mu, 1.0)
        return model

    old = stats.norm(mu.copy())
    assert verify_coarsely(old, build_model()).verdict == "agree"
    mu[0] = 5
    assert verify_coarsely(stats.norm(mu), build_model(), "draws").verdict == "agree"
    assert list_failed_checks(verify_coarsely(old, build_model())) == ["density", "draws"]


@pytest.mark.parametrize("method", ["both", "exact", "draws"])
def test_minibatches_are_rejected(method):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=pm.Minibatch(np.zeros(12), batch_size=3), total_size=12)
    with pytest.raises(ValueError, match="density is random"):
        verify(stats.norm(0, 13**-0.5), model, method)


@pytest.mark.parametrize(("steps", "checks"), subsample_cases([(1000, ["density"]), (100, ["density", "draws"])], 2))
def test_a_kalman_smoother(steps, checks):
    model, answer = build_example("kalman_smoother", steps=steps)
    result = verify_coarsely(answer.claim, model)
    assert result.verdict == "agree" and [item.name for item in result.checks] == checks
    if steps == 100:
        assert verify(build_example("kalman_smoother", 1, steps=steps)[1].claim, model, "exact").verdict == "disagree"


# Marginals, and independence


def build_correlated_model():
    with pm.Model() as model:
        pm.Normal("b", 0.8 * pm.Normal("a"), 0.6)
    return model


def count_independence_hints(result):
    assert result.verdict == "disagree"
    return sum("marginals fit" in hint and "Claim.marginals" in hint for hint in result.hints)


@pytest.mark.parametrize("method", ["both", "exact", "draws"])
def test_right_marginals_of_correlated_variables(method):
    model = build_correlated_model()
    correct = {"a": stats.norm(), "b": stats.Normal()}
    assert count_independence_hints(verify_coarsely(correct, model, method)) == 1
    assert verify_coarsely(Claim.marginals(correct), model, method).verdict == "agree"
    assert not count_independence_hints(
        verify_coarsely(correct | {"b": stats.norm(0, 1.3 if method == "draws" else 1.001)}, model, method)
    )


def test_a_constant_among_the_models_variables():
    model = build_correlated_model()
    with model:
        pm.Deterministic("c", 0 * model["a"] + 2.5)
    claims = (Claim([0, level], np.diag([1, 0]), names=["a", "c"]) for level in (2.5, 2.501))
    assert get_verdicts(*(verify_coarsely(claim, model) for claim in claims)) == ["agree", "disagree"]


def test_marginals_that_only_draws_can_test():
    with pm.Model() as model:
        a = pm.Normal("a")
        pm.Potential("tilt", pm.math.log(1 + pm.math.tanh(a) * pm.math.tanh(pm.Normal("b"))))
    correct = {"a": stats.norm(), "b": stats.norm()}
    assert [count_independence_hints(verify_coarsely(correct, model, method)) for method in ("exact", "both")] == [0, 1]


def test_independent_marginals_need_no_integral():
    with pm.Model() as model:
        pm.Logistic("x", [0, 1])
    correct, wrong = (verify(Claim.marginals({"x": stats.logistic([0, loc])}), model, "exact") for loc in (1, 1.1))
    assert get_verdicts(correct, wrong) == ["agree", "inconclusive"]


def test_independence_hint_appears_only_if_the_draws_lack_it():
    correlated_draws = sample_chains(stats.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]]))
    assert count_independence_hints(check(stats.norm([0, 0]), correlated_draws))
    assert count_independence_hints(check({"p": stats.beta([3, 4, 6], [10, 9, 7])}, {"p": sample_chains(DIRICHLET)}))
    assert not count_independence_hints(check(stats.norm([0, 0.3]), correlated_draws))
    wide_draws = make_rng().normal(0, 1.008, (*DRAWS_SHAPE, 40))  # too little for any one marginal to show
    assert not count_independence_hints(check(stats.norm(np.zeros(40)), wide_draws))


# SciPy's other distributions

NEW_STYLE = {
    "normal": (lambda shift: stats.Normal(mu=shift, sigma=2), lambda: pm.Normal("x", 0, 2)),
    "uniform": (lambda shift: stats.Uniform(a=0, b=2 + shift), lambda: pm.Uniform("x", 0, 2)),
    "binomial": (lambda shift: stats.Binomial(n=9, p=0.3 + shift / 9), lambda: pm.Binomial("x", 9, 0.3)),
    "made": (lambda shift: stats.make_distribution(stats.gamma)(a=2 + shift), lambda: pm.Gamma("x", 2, 1)),
    "made discrete": (lambda shift: stats.make_distribution(stats.poisson)(mu=3 + shift), lambda: pm.Poisson("x", 3)),
    "shifted and scaled": (lambda shift: 2 * stats.Logistic() + 1 + 2 * shift, lambda: pm.Logistic("x", 1, 2)),
    "truncated": (lambda shift: stats.truncate(stats.Normal() + shift, 0), lambda: pm.HalfNormal("x")),
    "mixture": (
        lambda shift: stats.Mixture([stats.Normal(), stats.Normal(mu=3 + shift)], weights=[0.3, 0.7]),
        lambda: pm.NormalMixture("x", [0.3, 0.7], [0, 3], 1),
    ),
    "vector": (lambda shift: stats.Binomial(n=3, p=[0.3, 0.4 + shift]), lambda: pm.Binomial("x", 3, [0.3, 0.4])),
}


@pytest.mark.parametrize("name", NEW_STYLE)
def test_scipys_new_distributions(name):
    distribution, declare = NEW_STYLE[name]
    with pm.Model() as model:
        declare()
    draws = {"x": sample_chains(distribution(0))}
    for shift, verdict in ((0, "agree"), (0.5, "disagree")):
        shifted = distribution(shift)
        for claim in (shifted, {"x": shifted}, Claim.marginals({"x": shifted})):
            assert get_verdicts(check(claim, draws), verify(claim, model, "exact")) == [verdict] * 2


def test_a_normal_inverse_gamma_names_two_variables():
    with pm.Model() as model:
        pm.Normal("mu", 1, pm.math.sqrt(pm.InverseGamma("variance", 3, 4) / 2))
    mu, variance = stats.normal_inverse_gamma(1, 2, 3, 4).rvs(DRAWS_SHAPE, random_state=make_rng())
    for kappa, verdict in ((2, "agree"), (3, "disagree")):
        distribution = stats.normal_inverse_gamma(1, kappa, 3, 4)
        assert (
            get_verdicts(check(distribution, np.stack([mu, variance], axis=2)), verify(distribution, model, "exact"))
            == [verdict] * 2
        )
        for claim in (Claim.of(distribution, names=["mu", "variance"]), {("mu", "variance"): distribution}):
            assert (
                get_verdicts(check(claim, {"variance": variance, "mu": mu}), verify(claim, model, "exact"))
                == [verdict] * 2
            )


@pytest.mark.parametrize(
    ("correct", "wrong"),
    [
        (stats.poisson(3), stats.poisson(3.3)),
        (stats.poisson(3), stats.nbinom(6, 2 / 3)),
        (stats.bernoulli(0.5), stats.bernoulli(0.58)),
        (stats.bernoulli(0.1), stats.bernoulli(0.15)),
        (stats.bernoulli(0.01), stats.bernoulli(0.03)),
        (stats.geom(0.3), stats.geom(0.3, loc=1)),
    ],
)
def test_discrete_claims_on_draws(correct, wrong):
    draws = {"k": sample_chains(correct), "other": np.random.default_rng(1).poisson(2, DRAWS_SHAPE)}
    for distribution, verdict in ((correct, "agree"), (wrong, "disagree")):
        moments = Claim([distribution.mean(), 2], np.diag([distribution.var(), 2]), names=["k", "other"])
        sampler = Claim(
            sample=lambda size, rng, distribution=distribution: {"k": distribution.rvs(size, random_state=rng)}
        )
        for claim in ({"k": distribution}, {"k": distribution, "other": stats.poisson(2)}, moments, sampler):
            assert check(claim, draws).verdict == verdict
    assert check({"k": correct}, {"k": draws["k"] + 0.5}).verdict == "disagree"


def test_a_rare_event_is_no_constraint():
    def make_events(count):
        return np.isin(np.arange(np.prod(DRAWS_SHAPE)), DRAWS_SHAPE[1] * np.arange(count) + 7).reshape(DRAWS_SHAPE)

    first, second = make_rng().normal(size=(2, *DRAWS_SHAPE))
    assert (
        check_samplers({"x": first, "z": make_events(0)}, {"x": second, "z": make_events(4)}).verdict == "inconclusive"
    )
    assert check_samplers({"x": first, "z": make_events(0)}, {"x": second, "z": first > 0}).verdict == "disagree"


# A subset of benchmarks/distributions.py


def test_the_sweep_accounts_for_all_of_pymcs_distributions():
    assert distributions.list_missing_distributions() == []


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("DirichletMultinomial", 0),
        ("Multinomial", 3),
        ("MvStudentT", 0),
        ("MatrixNormal", 0),
        ("Wishart", -1),
        ("Gamma", 3),
        ("Beta", 2),
        ("Triangular", 0),
    ],
)
def test_distributions_that_pymc_and_scipy_share(name, case):
    family = distributions.FAMILIES[name]
    for arguments, verdict in (((family.cases[case], None), "agree"), ((family.cases[0], family.wrong), "disagree")):
        assert [actual for _, actual, _ in distributions.iter_outcomes(name, *arguments, ["exact", "check"])] == [
            verdict
        ] * 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scipys_own_overflow_does_not_reject_the_claim():
    with pm.Model() as model:
        pm.InverseGamma("x", 0.001, 0.001)
    vague, other = (stats.invgamma(shape, scale=0.001) for shape in (0.001, 0.002))
    assert get_verdicts(verify(vague, model, "exact"), verify(other, model, "exact")) == ["agree", "disagree"]
    assert check(vague, {"x": sample_chains(stats.invgamma(3))}).verdict == "disagree"
    ((_, verdict, reason),) = distributions.iter_outcomes("SkewStudentT", (1e6, 1e6, 0, 1), methods=["exact"])
    assert verdict == "inconclusive" and "SciPy's density is not finite" in reason
    steps = {"x": lambda state: stats.jf_skew_t(1e6, 1e6)}
    assert verify_conditionals(steps, distributions.build_model("SkewStudentT", (1e6, 1e6, 0, 1))).verdict == verdict
