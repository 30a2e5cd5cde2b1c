"""The protocols through which a posterior becomes a claim."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from bayestwin.analytic import BasisRegression
from bayestwin.comparisons import Claim, check, derive, verify
from bayestwin.comparisons.claim import FittedEstimator, HeavyTailedPosterior, Posterior, SupportsClaim
from given_draws import NORMAL_DRAWS


class StandardNormal:
    """A user's posterior, which inherits from nothing."""

    log_evidence = None

    def sample(self, size, rng):
        return {"x": rng.normal(size=size)}

    def log_density(self, values):
        return stats.norm.logpdf(values["x"])

    def normal_scores(self, values):
        return values["x"][:, None]

    def moments(self):
        return {"x": np.array(0.0)}, np.eye(1)


@pytest.fixture
def model():
    with pm.Model() as model:
        pm.Normal("x")
    return model


def test_any_class_with_the_methods_is_a_posterior():
    assert [check(StandardNormal(), {"x": NORMAL_DRAWS + shift}).verdict for shift in (0, 0.3)] == ["agree", "disagree"]
    assert Claim.of(StandardNormal(), names={"x": "y"}).names == ["y"]


@pytest.mark.parametrize(("tail_index", "has_moments"), [(3, False), (30, True)])
def test_moments_are_claimed_only_with_light_tails(tail_index, has_moments):
    posterior = StandardNormal()
    posterior.tail_index = tail_index
    assert (Claim.of(posterior).moments is not None) == has_moments


def test_a_class_that_lacks_a_method_is_rejected():
    class DensityOnly:
        log_density = StandardNormal.log_density

    with pytest.raises(TypeError, match="got DensityOnly"):
        Claim.of(DensityOnly())


def test_estimators_and_derived_posteriors_satisfy_their_protocols(model):
    fitted = BasisRegression(basis="linear").fit(NORMAL_DRAWS[0, :30, None], NORMAL_DRAWS[1, :30])
    assert isinstance(fitted, FittedEstimator) and not isinstance(fitted, Posterior)
    assert isinstance(fitted.posterior_, HeavyTailedPosterior)
    assert isinstance(derive(model), SupportsClaim)


def test_a_claim_of_the_wrong_shape_is_rejected_with_its_own_names(model):
    with pytest.raises(ValueError, match=r"'x' has shape \(2,\) in the claim but \(\) in the model"):
        verify({"x": stats.gamma([1, 2])}, model, "exact")
    with pytest.raises(ValueError, match="the claim has 2 parameters but the model has 1"):
        verify(stats.gamma([1, 2]), model, "exact")
