"""Claims against PyMC models: the density identity, NUTS, and injected mistakes."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
from pytensor.sparse import structured_dot
from scipy import sparse, stats

from bayestwin.analytic import unknown_noise
from bayestwin.comparisons import Claim, assert_agrees, verify
from bayestwin.comparisons.result import COARSE_RESOLUTION
from bayestwin.comparisons.studies import data, sine_bayes
from bayestwin.models import unknown_noise as twin
from benchmarks.mistakes import CONJUGATE, MISTAKES, run_trial
from helpers import list_failed_checks

EXPECTED_HINTS = {
    "mean off by 1e-4 sd": "by 0.0001 posterior sd",
    "sign error in the evidence": "wrong sign",
    "Jacobian of σ² left out": "sigma^1",
    "a − 1 and b − 1 for a and b": "p^1 · (1 − p)^1",
    "drawn one by one, variance as sd": "variance was used as an sd",
}


@pytest.mark.parametrize("model", CONJUGATE)
def test_the_correct_claims_agree_at_the_fine_resolution(model):
    result, _ = run_trial(model, "no mistake")
    assert [check.name for check in result.checks] == ["density", "evidence", "draws", "sampler", "moments"]
    assert result.verdict == "agree" and result.resolution.mean <= 0.05 and result.resolution.sd <= 0.03


@pytest.mark.parametrize(("model", "name"), [pair for pair in MISTAKES if pair[0] != "mixture"])
def test_injected_mistakes_are_detected(model, name):
    result, _ = run_trial(model, name)
    assert result.verdict == "disagree"
    assert EXPECTED_HINTS.get(name, "") in " ".join(result.hints)


def test_tails_too_heavy_for_moments():
    x, y = data.generate_sine(10, 0)
    design = data.build_polynomial_design(x, 8)
    model = twin.improper_model(design, y, noise_power=1)
    assert_agrees(unknown_noise.improper_posterior(design, y, 1), model, resolution=COARSE_RESOLUTION)
    result = verify(unknown_noise.improper_posterior(design, y, 0), model, resolution=COARSE_RESOLUTION)
    assert list_failed_checks(result) == ["density", "draws"]


def test_a_users_model_with_a_simplex_and_a_derived_variable():
    with pm.Model(coords={"face": list("abc")}) as model:
        pm.Multinomial("counts", 20, pm.Dirichlet("p", np.ones(3), dims="face"), observed=[3, 7, 10])
        precision = pm.Gamma("precision", 12, 6)
        pm.Deterministic("variance", 1 / precision)
    correct = {"p": stats.dirichlet([4, 8, 11]), "variance": stats.invgamma(12, scale=6)}
    result = assert_agrees(Claim.of(correct, log_evidence=-np.log(21 * 22 / 2)), model, resolution=COARSE_RESOLUTION)
    assert result.checks[1].name == "evidence" and list(result.draws["posterior"]["face"]) == list("abc")
    wrong = verify(correct | {"variance": stats.invgamma(10, scale=6)}, model, resolution=COARSE_RESOLUTION)
    assert "precision's shape: claimed 10, is 12" in wrong.hints[0] and "variance^-2" in wrong.hints[1]
    assert [check.name for check in assert_agrees({"p": correct["p"]}, model, resolution=COARSE_RESOLUTION).checks] == [
        "density",
        "draws",
    ]
    with pytest.raises(ValueError, match="no variable 'q'"):
        verify({"q": correct["p"]}, model)


def test_too_low_max_draws_is_inconclusive_and_a_seed_is_reproducible():
    cell = sine_bayes.fit_twice(*data.generate_sine(30, 0), 4, sine_bayes.Settings())
    first, second = (verify(cell.posterior, cell.model, "draws", max_draws=8000, seed=3) for _ in range(2))
    assert first.verdict == "inconclusive" and first.draws_needed > 8000 >= first.diagnostics.draws
    assert first.to_json() == second.to_json()


def test_a_rate_given_as_a_scale_and_invalid_arguments():
    with pm.Model() as model:
        pm.Poisson("counts", pm.Gamma("rate", 3, 2), observed=[4, 7, 5])
    assert "exp(-4.8·rate)" in verify({"rate": stats.gamma(19, scale=5)}, model, resolution=COARSE_RESOLUTION).hints[1]
    for arguments, options, message in (
        (({"rate": stats.gamma}, model), {}, "with its parameters"),
        (({"rate": stats.gamma(19)}, np.ones((4, 99, 1))), {}, "use check"),
        (({"rate": stats.gamma(19)}, model), {"draws": 99}, "max_draws"),
    ):
        with pytest.raises(TypeError, match=message):
            verify(*arguments, **options)


OBSERVED = np.array([0.3, 1.2, 0.9])


def declare_with_named_dimensions():
    pmd.Normal("y", pmd.Normal("mu"), 1, observed=pmd.Data("observed", OBSERVED, dims="row"))


def declare_with_sparse_data():
    ones = pytensor.shared(sparse.csr_matrix(np.ones((3, 1))))
    pm.Normal("y", structured_dot(ones, pm.Normal("mu")[None, None])[:, 0], observed=OBSERVED)


def declare_with_invalid_region():
    mu = pm.Normal("mu")
    pm.Normal("y", mu, pm.math.switch(mu > -2.5, 1.0, -1.0), observed=OBSERVED)


@pytest.mark.parametrize(
    "declare", [declare_with_named_dimensions, declare_with_sparse_data, declare_with_invalid_region]
)
def test_other_ways_to_write_a_model(declare):
    with pm.Model(coords={"row": range(3)}) as model:
        declare()
    assert_agrees({"mu": stats.norm(OBSERVED.sum() / 4, 0.5)}, model, resolution=COARSE_RESOLUTION)
    assert list_failed_checks(
        verify({"mu": stats.norm(OBSERVED.mean(), 0.7)}, model, resolution=COARSE_RESOLUTION)
    ) == [
        "density",
        "draws",
    ]


def test_discrete_and_single_precision_variables_are_rejected():
    with pm.Model() as model:
        pm.Poisson("n", 3)
    with pytest.raises(ValueError, match="discrete"):
        verify(Claim([3], [[3]]), model)
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        pm.Normal("x")
    with pytest.raises(ValueError, match="float64"):
        verify(Claim([0], [[1]]), model)


def test_draws_do_not_decide_an_evidence_that_the_exact_check_cannot():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("penalty", -(x**2) / 2)
        pm.Normal("y", x, observed=0.0)
    claim = Claim.of({"x": stats.norm(0, 3**-0.5)}, log_evidence=5.0)
    result = verify(claim, model, resolution=COARSE_RESOLUTION)
    verdicts = {check.name: check.verdict for check in result.checks}
    assert (verdicts["density"], verdicts["evidence"], verdicts["draws"]) == ("agree", "inconclusive", "agree")
