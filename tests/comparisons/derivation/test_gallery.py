"""Textbook models against answers derived analytically, and models that have no closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayestwin.comparisons import NoClosedFormError, derive, verify
from benchmarks.gallery import EXPECTED_CONDITIONALS, GALLERY, REFUSED, build_example
from helpers import subsample_cases

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:bayestwin")


@pytest.mark.parametrize("name", subsample_cases(GALLERY, 3))
def test_the_closed_form_is_derived_and_a_mutation_is_detected(name):
    model, answer = build_example(name)
    posterior = derive(model)
    assert str(posterior).startswith(GALLERY[name].__doc__.splitlines()[0])
    assert posterior.mean.keys() == answer.mean.keys() and posterior.error < 1e-6
    for variable, mean in answer.mean.items():
        sd = np.ravel(answer.sd[variable])
        assert np.abs((np.ravel(posterior.mean[variable]) - np.ravel(mean)) / sd).max() < 1e-7
        assert_allclose(np.ravel(posterior.sd[variable]), sd, rtol=1e-7)
    if answer.log_evidence is not None:
        assert posterior.log_evidence == pytest.approx(answer.log_evidence, abs=1e-8)

    assert verify(answer.claim, model, "exact").verdict == "agree"
    result = verify(posterior, model, "exact")
    expected = ["density", "sampler"] if posterior.log_evidence is None else ["density", "evidence", "sampler"]
    assert [(check.name, check.verdict) for check in result.checks] == [(name, "agree") for name in expected]
    mutated_result = verify(build_example(name, mutation=1)[1].claim, model, "exact")
    assert mutated_result.verdict == "disagree" and "The right answer is" in mutated_result.hints[0]


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_with_no_closed_form_is_refused_with_its_conditionals(name):
    with pytest.raises(NoClosedFormError, match="no closed form") as refusal:
        derive(build_example(name)[0])
    expected = EXPECTED_CONDITIONALS[name]
    assert refusal.value.conditionals == expected
    assert all(f"{variable} | the rest ~ {family}" in str(refusal.value) for variable, family in expected.items())


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gaussian_mixture", r"5 continuous dimensions remain .* \(weights: 2, means: 3\); the limit is 2\."),
        ("ising_chain", r"40 discrete dimensions remain .* \(spins: 40\); the limit is 18\."),
        ("an_improper_posterior", "quadrature over 'a' did not converge: .* improper"),
    ],
)
def test_a_refusal_names_the_variables_and_the_limit(name, reason):
    with pytest.raises(NoClosedFormError, match=reason):
        derive(build_example(name)[0])
