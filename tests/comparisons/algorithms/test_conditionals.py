"""`verify_conditionals`, on correct and incorrect Gibbs steps."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from bayestwin.analytic.clustering.expectation import run_e_step
from bayestwin.analytic.clustering.parameters import MixturePrior
from bayestwin.comparisons import Claim, verify_conditionals
from bayestwin.comparisons.estimators.mixtures import identities as mixture_steps
from bayestwin.comparisons.studies import change_point
from benchmarks.gallery import ROWS, Y, build_example, create_gamma
from helpers import list_failed_checks, make_default_prior, simulate_clusters, subsample_cases

POINTS = ROWS.ravel()


def count_labels(state):
    return np.bincount(state["z"], minlength=3)


def compute_means_conditional(state, prior_precision=1 / 9):
    precision = count_labels(state) + prior_precision
    return stats.norm(np.bincount(state["z"], POINTS, 3) / precision, precision**-0.5)


def compute_squared_residuals(state):
    return (POINTS[:, None] - state["means"]) ** 2


MIXTURE_STEPS = {
    "z": lambda state: special.softmax(np.log(state["weights"]) - compute_squared_residuals(state) / 2, axis=1),
    "weights": lambda state: stats.dirichlet(1 + count_labels(state)),
    "means": compute_means_conditional,
}


def test_correct_steps_with_labels_a_simplex_and_a_vector():
    def list_conditionals(state):
        conditional = compute_means_conditional(state)
        return [stats.norm(*pair) for pair in zip(conditional.mean(), conditional.std(), strict=True)]

    result = verify_conditionals(MIXTURE_STEPS | {"means": list_conditionals}, build_example("gaussian_mixture")[0])
    assert [(check.name, check.verdict) for check in result.checks] == [(name, "agree") for name in MIXTURE_STEPS]
    assert not result.not_checked


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("z", lambda state: special.softmax(-compute_squared_residuals(state) / 2, axis=1)),
        ("z", lambda state: np.exp(-compute_squared_residuals(state) / 2)),
        (
            "weights",
            lambda state: stats.dirichlet(np.maximum(count_labels(state), 1) + 1),
        ),  # wrong only for an empty cluster
        ("means", lambda state: compute_means_conditional(state, 1 / 3)),
        ("means", lambda state: stats.norm(np.zeros(3), -1)),
    ],
)
def test_the_wrong_step_is_named(name, step):
    assert list_failed_checks(
        verify_conditionals(MIXTURE_STEPS | {name: step}, build_example("gaussian_mixture")[0])
    ) == [name]


def test_a_step_that_is_wrong_only_at_the_end_of_a_range():
    def compute_conditional(state):
        return change_point.compute_rate_conditional(1, 1, 1, {"switch": min(state["switch"], 1960)})

    result = verify_conditionals({"late": compute_conditional}, change_point.model(1, 1))
    assert "given switch = 1961" in result.checks[0].detail and "shape: claimed 2, is 1" in result.hints[0]
    assert result.not_checked == ["switch, early, for which no conditional was given"]


def test_single_sites_and_labels_that_start_at_one():
    with pm.Model() as model:
        z = pm.DiscreteUniform("z", 1, 3, shape=3)
        pm.Potential("coupling", (z[1:] - z[:-1]) ** 2 * -0.7)

    def create_step(neighbour):
        return lambda state: special.softmax(-0.7 * (np.arange(1, 4) - state["z"][neighbour]) ** 2)

    result = verify_conditionals({"z[0]": create_step(1), "z[1]": create_step(0)}, model)
    assert list_failed_checks(result) == ["z[1]"] and result.not_checked == ["z[2], for which no conditional was given"]


def test_a_probit_model_whose_initial_point_has_zero_density():
    signs = np.sign(POINTS)
    with pm.Model() as model:
        pm.Potential("signs", pm.math.switch(signs * pm.Normal("z", pm.Flat("mu"), shape=45) > 0, 0, -np.inf))

    def compute_z_conditional(state):
        low, high = np.where(signs > 0, [[0], [np.inf]], [[-np.inf], [0]]) - state["mu"]
        return stats.truncnorm(low, high, state["mu"])

    assert verify_conditionals(
        {"z": compute_z_conditional, "mu": lambda state: stats.norm(state["z"].mean(), 45**-0.5)}, model
    )


@pytest.mark.parametrize("covariance_type", subsample_cases(["full", "tied", "diag", "spherical"], 4))
def test_the_mixtures_gibbs_sampler(covariance_type):
    x = simulate_clusters(0, row_count=12)
    assert mixture_steps.verify_gibbs(x, 2, make_default_prior(x, 2, covariance_type)).verdict == "agree"


def test_mutations_of_the_mixtures_gibbs_sampler_are_detected(monkeypatch):
    class WrongDof(MixturePrior):
        def update(self, data):
            return replace(super().update(data), dofs=self.dof + data.n + 1)

    def assign_labels(data, mixture, rng):
        return run_e_step(data, mixture)  # so that each row gets its most probable label, with no draw

    x = simulate_clusters(0, row_count=12, separation=1)
    monkeypatch.setattr(mixture_steps, "run_e_step", assign_labels)
    result = mixture_steps.verify_gibbs(x, 2, WrongDof(**vars(make_default_prior(x, 2, "full"))))
    assert list_failed_checks(result) == ["labels", "weights, means, covariances"]


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        ({"nu": lambda state: stats.norm()}, ValueError, "no free variable 'nu'; it has mu, tau"),
        (
            {"mu": lambda state: stats.norm()},
            ValueError,
            r"of mu cannot be used: 'mu' has shape \(\) in the claim but \(2,\)",
        ),
        ({"tau": lambda state: create_gamma([1, 1], 1)}, ValueError, "of tau cannot be used: 'tau' has shape"),
        ({"tau": lambda state: create_gamma(state["sigma"], 1)}, ValueError, "asks for 'sigma', but the state has mu"),
        ({"tau": lambda state: 1.0}, ValueError, "of tau cannot be used: expected a Claim"),
        ({"tau": lambda state: Claim(1, 1)}, ValueError, "no density"),
        ({("mu", "tau"): lambda state: {"tau": create_gamma(1, 1)}}, ValueError, "covers only tau"),
        ({"tau": create_gamma(1, 1)}, TypeError, "dict of functions"),
    ],
)
def test_bad_input_gets_one_clear_error(steps, error, message):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", shape=2), tau=pm.Gamma("tau", 2, 1), observed=Y.reshape(6, 2))
    with pytest.raises(error, match=message):
        verify_conditionals(steps, model)


def create_spike_and_slab_model(y):
    with pm.Model() as model:
        is_slab = pm.Bernoulli("g", 0.5, shape=np.shape(y))
        pm.Normal("y", pm.Normal("b", 0, pm.math.switch(is_slab, 2.0, 0.1)), 0.1, observed=y)
    return model


@pytest.mark.parametrize("y", [0.8, 0.9, [0.8, 0.7, 0.1]])
@pytest.mark.parametrize("as_table", [False, True])
def test_rounding_in_the_complement_of_a_probability_is_no_error(y, as_table):
    def create_step(prior_odds):
        def compute_conditional(state):
            slab = prior_odds * stats.norm.pdf(state["b"], 0, 2)
            p = slab / (slab + stats.norm.pdf(state["b"], 0, 0.1))
            return np.stack([1 - p, p], axis=-1) if as_table else stats.bernoulli(p)

        return compute_conditional

    model = create_spike_and_slab_model(y)
    assert all(verify_conditionals({"g": create_step(1)}, model, seed=seed) for seed in range(3))
    assert verify_conditionals({"g": create_step(1.01)}, model).verdict == "disagree"


def test_a_tiny_probability_with_full_precision_is_still_compared():
    with pm.Model() as model:
        pm.Normal("y", 12 * pm.Bernoulli("z", 0.3), observed=12)
    log_likelihood = stats.norm.logpdf(12, [0, 12])
    assert verify_conditionals({"z": lambda state: special.softmax(log_likelihood + np.log([0.7, 0.3]))}, model)
    assert list_failed_checks(verify_conditionals({"z": lambda state: special.softmax(log_likelihood)}, model)) == ["z"]


CHAIN_DATA = np.random.default_rng(1).normal(1.5 * np.array([0, 0, 0, 1, 1, 1, 1, 0, 0, 1, 1, 1]))


def create_path_step(transpose):
    """Forward filtering, backward sampling. With `transpose`, the backward pass uses the wrong transition matrix."""
    length = len(CHAIN_DATA)

    def compute_conditional(state):
        stay = state["stay"]
        transitions = np.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]])
        emissions = stats.norm.pdf(CHAIN_DATA[:, None], [0, 1.5])
        filtered = emissions.copy()
        for t in range(1, length):
            filtered[t] *= filtered[t - 1] @ transitions / filtered[t - 1].sum()

        def sample(size, rng):
            z = np.zeros((size, length), dtype=int)
            weights = filtered[-1] * np.ones((size, 1))
            for t in reversed(range(length)):
                z[:, t] = rng.random(size) < weights[:, 1] / weights.sum(axis=1)
                weights = filtered[t - 1] * (transitions if transpose else transitions.T)[z[:, t]]
            return z

        def log_density(values):
            z = np.clip(values, 0, 1).astype(int)
            log_prior = np.log(transitions[z[:, :-1], z[:, 1:]]).sum(axis=1)
            log_likelihood = np.log(emissions[range(length), z]).sum(axis=1)
            return np.where((z == values).all(axis=1), log_prior + log_likelihood, -np.inf)

        return Claim(sample=sample, log_density=log_density, names="z")

    return compute_conditional


@pytest.mark.parametrize("seed", subsample_cases(range(20), 7))
def test_a_path_sampler_with_a_transposed_transition_matrix_is_detected(seed):
    with pm.Model() as model:
        stay = pm.Beta("stay", 4, 2, shape=2)
        z = pm.Bernoulli("z", 0.5, shape=len(CHAIN_DATA))
        pm.Potential("chain", pm.math.log(pm.math.where(pm.math.eq(z[1:], z[:-1]), stay[z[:-1]], 1 - stay[z[:-1]])))
        pm.Normal("y", 1.5 * z, observed=CHAIN_DATA)
    correct = verify_conditionals({"z": create_path_step(transpose=False)}, model, seed=seed)
    wrong = verify_conditionals({"z": create_path_step(transpose=True)}, model, seed=seed)
    assert (correct.verdict, wrong.verdict) == ("agree", "disagree")
    assert np.isfinite(correct.resolution.mean) and f"resolution: {wrong.resolution}" in repr(wrong)


def test_an_error_the_size_of_the_resolution_is_detected():
    def create_step(shift, scale):
        claim = Claim(sample=lambda size, rng: rng.normal(shift, scale, size), log_density=stats.norm.logpdf)
        return {"x": lambda state: claim}

    with pm.Model() as model:
        pm.Normal("x")
    resolution = verify_conditionals(create_step(0, 1), model).resolution
    assert resolution.mean < 0.15 and resolution.sd < 0.1
    assert list_failed_checks(verify_conditionals(create_step(resolution.mean, 1), model)) == ["x"]
    assert list_failed_checks(verify_conditionals(create_step(0, 1 + resolution.sd), model)) == ["x"]
    assert verify_conditionals(create_step(resolution.mean / 10, 1), model)


DESIGN = np.random.default_rng(0).normal(size=(40, 12))
RESPONSE = 3 * DESIGN[:, 0] + np.random.default_rng(1).normal(size=40)


def test_a_step_is_tested_at_the_states_where_it_runs():
    with pm.Model() as model:
        global_variance = pm.InverseGamma("tau2", 0.5, 1 / pm.InverseGamma("xi", 0.5, 1))
        local_variances = pm.InverseGamma("lambda2", 0.5, 1 / pm.InverseGamma("nu", 0.5, 1, shape=12))
        variance = pm.InverseGamma("variance", 1, 1)
        beta = pm.Normal("beta", 0, pm.math.sqrt(global_variance * local_variances * variance))
        pm.Normal("y", DESIGN @ beta, pm.math.sqrt(variance), observed=RESPONSE)

    def create_step(power):
        def compute_conditional(state):
            inverse = np.linalg.inv(DESIGN.T @ DESIGN + np.diag((state["tau2"] * state["lambda2"]) ** -power))
            return stats.multivariate_normal(inverse @ DESIGN.T @ RESPONSE, state["variance"] * inverse)

        return {"beta": compute_conditional}

    result = verify_conditionals(create_step(1), model)
    assert result.verdict == "agree" and "the step for beta raised LinAlgError" in result.not_checked[0]
    assert list_failed_checks(verify_conditionals(create_step(0.5), model)) == ["beta"]


@pytest.mark.parametrize("step", [lambda state: np.linalg.inv(np.zeros((2, 2))), lambda state: state["mu"][2]])
def test_an_error_in_a_step_names_the_step_and_the_state(step):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", shape=2), tau=pm.Gamma("tau", 2, 1), observed=Y.reshape(6, 2))
    with pytest.raises(ValueError, match=r"given mu = \[.*the step for tau raised (LinAlg|Index)Error"):
        verify_conditionals({"tau": step}, model)


@pytest.mark.parametrize(
    "define_signs",
    [
        lambda agrees: pm.Potential("signs", pm.math.switch(agrees, 0, -np.inf).sum()),
        lambda agrees: pm.Potential("signs", pm.math.switch(agrees.all(), 0, -np.inf)),
        lambda agrees: pm.Potential("signs", pm.math.switch((~agrees).any(), -np.inf, 0)),
        lambda agrees: pm.Bernoulli("signs", pm.math.switch(agrees, 1.0, 0.0), observed=np.ones(40)),
    ],
)
def test_the_coefficients_step_alone_of_a_probit_sampler(define_signs):
    with pm.Model() as model:
        z = pm.Normal("z", DESIGN @ pm.Normal("beta", shape=12))
        define_signs(np.sign(RESPONSE) * z > 0)
    covariance = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(12))

    def create_step(factor):
        return {
            "beta": lambda state: stats.multivariate_normal(covariance @ DESIGN.T @ state["z"], factor * covariance)
        }

    assert verify_conditionals(create_step(1), model).verdict == "agree"
    assert verify_conditionals(create_step(1.1), model).verdict == "disagree"


def test_a_reported_state_is_abbreviated_and_uses_the_models_names():
    with pm.Model() as model:
        pm.Normal("matrix", shape=(5, 10))
        for index in range(9):
            pm.Normal(f"x{index}")
        pm.Gamma("tau", 3, 1)
    result = verify_conditionals({"tau": lambda state: Claim.of(create_gamma(2, 1))}, model)
    state = result.checks[0].figures["state"]
    assert state.startswith("matrix = <5×10 values>, x0 = ") and state.endswith(", and 5 more variables")
    assert result.hints[-1] == "tau: The claim lacks a factor tau^1."
