"""What holds for every conjugate model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from bayestwin.analytic import coin, gaussian, known_noise, unknown_noise
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma

rng = np.random.default_rng(0)
DESIGN = rng.normal(size=(12, 3))
Y = rng.normal(size=12)
WEIGHTS = Normal.of([0.5, -1, 2], [[2, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]], 3)
JOINT = NormalInverseGamma(WEIGHTS, 2.5, 1.5)
ROWS = rng.normal(size=(15, 2))
WISHART = gaussian.NormalInverseWishart(np.array([1.0, -1]), 0.7, np.array([[2, 0.3], [0.3, 1]]), 4.5)


def test_regression_evidence_is_the_marginal_density_of_y():
    curve_covariance = DESIGN @ WEIGHTS.covariance @ DESIGN.T
    centre = DESIGN @ WEIGHTS.mean
    normal = stats.multivariate_normal(centre, curve_covariance + 0.49 * np.eye(12))
    student = stats.multivariate_t(centre, 1.5 / 2.5 * (curve_covariance + np.eye(12)), 5)
    assert_allclose(known_noise.posterior(DESIGN, Y, WEIGHTS, 0.7).log_evidence, normal.logpdf(Y))
    assert_allclose(unknown_noise.posterior(DESIGN, Y, JOINT).log_evidence, student.logpdf(Y))


def test_modes_maximise_the_densities():
    def compute_loss(v):
        return -JOINT.log_density({"w": v[None, :3], "sigma": np.exp(v[3:])})[0]

    best = optimize.minimize(compute_loss, np.zeros(4)).x
    assert_allclose([*best[:3], np.exp(best[3])], [*JOINT.mode["w"], JOINT.mode["sigma"]], atol=1e-4)
    scales = np.array([0.99, 1, 1.01])[:, None, None]
    near = {"mean": np.tile(WISHART.centre, (3, 1)), "covariance": scales * WISHART.mode["covariance"]}
    assert WISHART.log_density(near).argmax() == 1


MODELS = {
    "known": (
        lambda rows: known_noise.posterior(DESIGN[rows], Y[rows], WEIGHTS, 0.7),
        lambda fit: known_noise.leave_one_out(DESIGN, Y, fit, 0.7),
        12,
    ),
    "unknown": (
        lambda rows: unknown_noise.posterior(DESIGN[rows], Y[rows], JOINT),
        lambda fit: unknown_noise.leave_one_out(DESIGN, Y, fit),
        12,
    ),
    "gaussian": (
        lambda rows: gaussian.posterior(ROWS[rows], WISHART),
        lambda fit: gaussian.leave_one_out(ROWS, fit),
        15,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_exact_leave_one_out_matches_refits(name):
    fit, loo, row_count = MODELS[name]
    posterior = fit(np.arange(row_count))
    refits = [posterior.log_evidence - fit(np.arange(row_count) != row).log_evidence for row in range(row_count)]
    assert_allclose(loo(posterior), refits, atol=1e-9, rtol=0)


def test_predictives_are_ratios_of_evidence():
    last = DESIGN[-1:]
    known, unknown = (MODELS[name][0](np.arange(11)) for name in ("known", "unknown"))
    densities = {
        "known": known_noise.predictive(last, known, 0.7).logpdf(Y[-1]),
        "unknown": unknown_noise.predictive(last, unknown).logpdf(Y[-1]),
        "gaussian": gaussian.predictive(gaussian.posterior(ROWS[:-1], WISHART)).logpdf(ROWS[-1]),
    }
    for name, (fit, _, row_count) in MODELS.items():
        assert_allclose(
            densities[name], fit(np.arange(row_count)).log_evidence - fit(np.arange(row_count - 1)).log_evidence
        )


@pytest.mark.parametrize(
    "build",
    [
        lambda: coin.Beta(0, 1),
        lambda: coin.posterior(5, 4, coin.Beta(1, 1)),
        lambda: Normal.of(0, [[1, 2], [2, 1]], 2),
        lambda: Normal.of([0, 0, 0], 1, 2),
        lambda: known_noise.mle(DESIGN[:2], Y[:2]),
        lambda: unknown_noise.improper_posterior(DESIGN[:4], Y[:4], 0),
        lambda: gaussian.NormalInverseWishart(np.zeros(2), 1, np.eye(2), 1),
    ],
)
def test_impossible_arguments_are_refused(build):
    with pytest.raises(ValueError):
        build()
