"""The evidence is p(data) under a normalised prior, or None."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from scipy import stats

from bayestwin.comparisons import Claim, derive, verify

LOG_EVIDENCE_OF_SUM = stats.norm.logpdf(1, 0, np.sqrt(3))  # of y = x₀ + x₁ + noise, whatever the order of x


@pytest.mark.parametrize("transform", [transforms.ordered, transforms.Ordered(ascending=False)])
def test_an_ordered_prior_is_normalized(transform):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", shape=2, transform=transform).sum(), observed=1)
    posterior = derive(model)
    assert posterior.log_evidence == pytest.approx(LOG_EVIDENCE_OF_SUM, abs=1e-7)
    assert posterior.log_normalizer == pytest.approx(LOG_EVIDENCE_OF_SUM - np.log(2), abs=1e-7)
    assert np.ptp(posterior.mean["x"]) == pytest.approx(2 / np.sqrt(np.pi))
    assert verify(posterior, model, "exact").verdict == "agree"
    unnormalized = Claim(
        sample=posterior.sample, log_density=posterior.log_density, log_evidence=posterior.log_normalizer
    )
    assert verify(unnormalized, model, "exact").verdict == "disagree"


def test_an_ordered_prior_with_unequal_means_is_integrated():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", [0.5, -0.5], transform=transforms.ordered).sum(), observed=1)
    assert derive(model).log_evidence == pytest.approx(LOG_EVIDENCE_OF_SUM, abs=1e-6)


def test_an_ordered_prior_of_many_entries_keeps_one_permutation():
    y = np.array([-60.0, -20, 20, 60])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 0, 50, shape=4, transform=transforms.ordered, initval=y), 0.01, observed=y)
    assert derive(model).log_evidence == pytest.approx(stats.norm.logpdf(y, 0, np.hypot(50, 0.01)).sum() + np.log(24))


@pytest.mark.parametrize(
    ("define_restricted", "define_normalized"),
    [
        (lambda: pm.Normal("x", 1, 2, transform=transforms.log), lambda: pm.TruncatedNormal("x", 1, 2, lower=0)),
        (
            lambda: pm.Gamma("x", 2, 1, default_transform=transforms.Interval(1, 3), initval=2),
            lambda: pm.Truncated("x", pm.Gamma.dist(2, 1), lower=1, upper=3),
        ),
        (lambda: pm.CustomDist("x", logp=lambda x: -(x**2) / 2), lambda: pm.Normal("x")),
        (lambda: pmd.HalfNormal("x", 2).values, lambda: pm.HalfNormal("x", 2)),
    ],
)
def test_the_evidence_does_not_depend_on_how_the_prior_is_written(define_restricted, define_normalized):
    evidences = []
    for define in (define_restricted, define_normalized):
        with pm.Model() as model:
            pm.Normal("y", define(), observed=[1.5, 0.4])
        evidences.append(derive(model).log_evidence)
    assert evidences[0] == pytest.approx(evidences[1], abs=1e-6)


def define_constrained_mean():
    x = pm.Normal("x")
    pm.Potential("positive", pt.switch(x > 0, 0, -np.inf))
    return x


@pytest.mark.parametrize(
    ("define", "log_normalizer"),
    [
        (lambda: pm.Flat("x"), 0),
        (lambda: pm.HalfFlat("x"), stats.norm.logcdf(1)),
        (lambda: pm.CustomDist("x", logp=lambda x: pt.zeros_like(x)), 0),
        (define_constrained_mean, stats.norm.logpdf(1, 0, np.sqrt(2)) + stats.norm.logcdf(0.5**0.5)),
    ],
)
def test_an_improper_or_ambiguous_prior_has_only_a_normalizer(define, log_normalizer):
    with pm.Model() as model:
        pm.Normal("y", define(), observed=1)
    posterior = derive(model)
    assert posterior.log_evidence is None
    assert posterior.log_normalizer == pytest.approx(log_normalizer, abs=1e-6)


@pytest.mark.parametrize(("log_evidence", "verdict"), [(0, "agree"), (0.1, "disagree")])
def test_a_claimed_evidence_under_a_flat_prior_is_read_as_the_normalizer(log_evidence, verdict):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("x"), observed=1)
    evidence = verify(Claim.of(stats.norm(1), log_evidence=log_evidence), model, "exact").checks[1]
    assert evidence.verdict == verdict and "only a log normaliser" in evidence.detail
