"""Simulation-based calibration."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import signal, stats

from bayestwin.comparisons import Claim, calibrate
from bayestwin.comparisons.studies.framework.running import load_study
from helpers import EXAMPLES, subsample_cases


def create_poisson_model():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 3, 2), observed=[4, 7, 5])
    return model


def create_gamma_posterior(shape_error=0):
    return lambda data: {"rate": stats.gamma(3 + data["y"].sum() + shape_error, scale=1 / (2 + 3))}


def create_normal_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", shape=2), observed=np.zeros((3, 2)))
    return model


def create_ar1_sampler(sd_ratio=1.0, autocorrelation=0.0, length=100, convert=lambda draws: {"mu": draws}):
    """Return a sampler of the posterior N(∑y/4, 1/4), whose draws (length, 2) have this lag-1 `autocorrelation`."""
    rng = np.random.default_rng(0)
    innovation_sds = np.r_[1, np.full(length - 1, np.sqrt(1 - autocorrelation**2))]

    def sample_posterior(data):
        innovations = rng.normal(size=(length, 2)) * innovation_sds[:, None]
        standardized = signal.lfilter([1], [1, -autocorrelation], innovations, axis=0)
        return convert(data["y"].sum(axis=0) / 4 + sd_ratio / 2 * standardized)

    return sample_posterior


@pytest.mark.parametrize("study", subsample_cases(["sine-noise", "tiny-mixture", "two-groups-em", "two-groups"], 4))
def test_a_studys_twins_pass(cli, study):
    result = cli("calibrate", study, "--replications", 50, "--json").json
    assert [(case["name"], case["verdict"]) for case in result["studies"][0]["checks"]] == [
        ("closed form", "agree"),
        ("NUTS", "agree"),
    ]


def test_a_correct_update_passes_and_a_biased_one_gets_a_hint(tmp_path):
    assert calibrate(create_poisson_model(), 200, posterior=create_gamma_posterior()).result.verdict == "agree"
    biased = calibrate(create_poisson_model(), 400, posterior=create_gamma_posterior(shape_error=-1))
    assert not biased
    assert biased.result.hints[0].startswith("rate: its posterior is too low")
    assert "Verdict: disagree" in biased.write_report(tmp_path / "new" / "report.html").read_text()


def test_only_the_likelihood_exposes_a_posterior_that_ignores_the_data():
    result = calibrate(create_poisson_model(), 100, posterior=lambda data: stats.gamma(3, scale=0.5)).result
    assert result.verdict == "disagree"
    assert result.checks[0].detail.endswith("for log-likelihood")


def test_nuts_is_tested_by_default_and_leaves_the_model_unchanged():
    model = create_poisson_model()
    assert calibrate(model, 50).result.verdict == "agree"
    assert list(model.rvs_to_values[model["y"]].data) == [4, 7, 5]


@pytest.mark.parametrize(
    ("posterior", "verdict"),
    [
        (create_ar1_sampler(convert=lambda draws: draws), "agree"),
        (create_ar1_sampler(convert=lambda draws: pd.DataFrame(draws, columns=["mu[0]", "mu[1]"])), "agree"),
        (
            create_ar1_sampler(autocorrelation=0.9, length=1000),
            "agree",
        ),  # ranked unthinned, these would look too narrow
        (create_ar1_sampler(autocorrelation=0.99), "inconclusive"),
        (create_ar1_sampler(sd_ratio=0.6), "disagree"),
    ],
)
def test_the_verdict_on_a_samplers_draws_depends_on_their_width_and_ess(posterior, verdict):
    assert calibrate(create_normal_model(), 100, posterior=posterior).result.verdict == verdict


def test_ties_are_broken_at_random():
    with pm.Model() as model:
        pm.Bernoulli("y", 0.2 + 0.6 * pm.Bernoulli("ill", 0.5), observed=1)
    for slope, verdict in ((0.6, "agree"), (0.2, "disagree")):
        result = calibrate(
            model, 300, posterior=lambda data, slope=slope: stats.bernoulli(0.5 + slope * (data["y"] - 0.5))
        )
        assert result.result.verdict == verdict


def test_marginals_make_no_claim_about_the_likelihood():
    def build_marginal_claim(data):
        return Claim.marginals({"mu": stats.norm(data["y"].sum(axis=0) / 4, 0.5)})

    assert "only marginals" in calibrate(create_normal_model(), 5, posterior=build_marginal_claim).result.not_checked[0]


@pytest.mark.parametrize(
    ("posterior", "message"),
    [
        (lambda data: None, "returned None"),
        (lambda data: {"rat": stats.gamma(2)}, "no variable 'rat'"),
        (lambda data: Claim([1.0], [[1.0]]), "must have a sampler"),
        (lambda data: {"rate": np.full(100, np.nan)}, "NaN"),
        (stats.gamma(2), "must be a function"),
    ],
)
def test_a_posterior_that_cannot_be_ranked_is_refused(posterior, message):
    with pytest.raises((TypeError, ValueError), match=message):
        calibrate(create_poisson_model(), 5, posterior=posterior)


def test_other_processes_give_the_same_ranks_for_a_users_study():
    study = load_study(str(EXAMPLES / "gamma_poisson.py"))
    arguments = study.calibration(study.Settings(), None) | {"replications": 6}
    assert np.array_equal(calibrate(**arguments, jobs=2).ranks, calibrate(**arguments).ranks)


def test_a_custom_distribution_keeps_its_density_with_several_jobs():
    with pm.Model() as model:
        mean = pm.Normal("mean")
        pm.CustomDist(
            "y",
            mean,
            dist=lambda m, size: pm.Normal.dist(m, size=size),
            logp=lambda y, m: -((y - m) ** 2) / 2,
            observed=0.0,
        )
    assert calibrate(model, 4, posterior=lambda data: stats.norm(data["y"] / 2, 0.5**0.5), jobs=2).ranks.shape == (4, 2)


def create_observed_parent_model():
    with pm.Model() as model:
        x = pm.Normal("x", 0, 3, observed=0.5)
        theta = pm.Normal("theta", x, 1)
        y = pm.Normal("y", theta, 1, observed=1.0)
        pm.Deterministic("residual", y - theta)
    return model


@pytest.mark.parametrize(
    ("posterior", "verdict"),
    [
        (lambda data: {"theta": stats.norm((data["x"] + data["y"]) / 2, 0.5**0.5)}, "agree"),
        (lambda data: {"residual": stats.norm((data["y"] - data["x"]) / 2, 0.5**0.5)}, "agree"),
        (lambda data: {"theta": stats.norm(10 / 11 * data["y"], (10 / 11) ** 0.5)}, "disagree"),  # it ignores x
        (None, "agree"),
    ],
)
def test_a_parameter_with_an_observed_parent(posterior, verdict):
    result = calibrate(create_observed_parent_model(), 300 if posterior else 60, posterior=posterior).result
    assert result.verdict == verdict


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(("correlation", "verdict"), [(0.9, "agree"), (0, "disagree")])
def test_a_missing_cell_is_simulated_with_its_row(correlation, verdict):
    with pm.Model() as model:
        pm.MvNormal("y", np.zeros(2), [[1, 0.9], [0.9, 1]], observed=np.array([[1, np.nan]]))

    def impute(data):
        return {"y_unobserved": stats.norm(correlation * data["y_observed"], np.sqrt(1 - correlation**2))}

    assert calibrate(model, 200, posterior=impute).result.verdict == verdict
