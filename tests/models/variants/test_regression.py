"""On compressed rows or with a factored prior, each regression has the plain model's density and constant."""

import functools

import numpy as np
import pytest
from scipy import stats

from bayestwin.models import known_noise, unknown_noise
from bayestwin.models.sampling.target import Target
from bayestwin.models.variants.regression import (
    add_zero_residual_rows,
    build_known_noise_model,
    build_unknown_noise_model,
    compress_rows,
)

FACTOR = np.triu(np.ones((3, 3)))
PRIOR = {"prior_mean": np.array([1.0, 0, -1]), "prior_covariance": FACTOR @ FACTOR.T}
MODELS = [
    (functools.partial(known_noise.model, **PRIOR, noise_sd=0.7), 0.7),
    (functools.partial(unknown_noise.model, **PRIOR, shape=2.0, scale=0.3), None),
    (functools.partial(unknown_noise.improper_model, noise_power=1), None),
]


@pytest.mark.parametrize(("build_model", "noise_sd"), MODELS)
@pytest.mark.parametrize("row_count", [2, 500])
def test_the_density_is_the_plain_models(build_model, noise_sd, row_count):
    rng = np.random.default_rng(row_count)
    rows = rng.normal(size=(row_count, 4)) * [1, 1e3, 1e-3, 1]
    compressed_rows = compress_rows(np.vstack([compress_rows(half) for half in np.split(rows, 2)]))

    def build_compressed_target(weight):
        model = build_model(compressed_rows[:, :-1], compressed_rows[:, -1])
        add_zero_residual_rows(model, weight, noise_sd)
        return Target(model)

    expected = Target(build_model(rows[:, :-1], rows[:, -1]))
    compressed = build_compressed_target(row_count - len(compressed_rows))
    wrong = build_compressed_target(row_count - len(compressed_rows) + 1)
    assert len(compressed_rows) <= 4
    for point in 1e-2 * rng.normal(size=(5, len(expected.initial_point))):
        assert compressed.log_density_at(point) == pytest.approx(expected.log_density_at(point), rel=1e-12)
        assert wrong.log_density_at(point) != pytest.approx(expected.log_density_at(point), rel=1e-9)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("textbook", "build_factored", "noise"),
    [
        (known_noise.model, build_known_noise_model, {"noise_sd": 0.7}),
        (unknown_noise.model, build_unknown_noise_model, {"shape": 2.0, "scale": 0.3}),
    ],
)
def test_a_factored_prior_has_the_textbook_models_density(textbook, build_factored, noise, seed):
    rng = np.random.default_rng(seed)
    term_count = 1 + 2 * seed
    design = rng.normal(size=(7, term_count))
    y = rng.normal(size=7)
    mean = rng.normal(size=term_count)
    factor = rng.normal(size=(term_count, term_count))
    expected = Target(textbook(design, y, prior_mean=mean, prior_covariance=factor @ factor.T, **noise))
    factored = Target(build_factored(design, y, mean, factor, **noise))
    wrong = Target(build_factored(design, y, mean, 1.01 * factor, **noise))
    for point in rng.normal(size=(5, len(expected.initial_point))):
        assert factored.log_density_at(point) == pytest.approx(expected.log_density_at(point), rel=1e-10)
        assert wrong.log_density_at(point) != pytest.approx(expected.log_density_at(point), rel=1e-6)


def test_a_prior_too_ill_conditioned_to_square_keeps_its_precision():
    factor = np.array([[1, 1e10], [0, 1.0]])
    z = np.array([0.5, -0.25])
    target = Target(build_known_noise_model(np.zeros((1, 2)), np.zeros(1), np.zeros(2), factor, noise_sd=1.0))
    assert target.log_density_at(factor @ z) == pytest.approx(stats.norm.logpdf([*z, 0]).sum(), abs=1e-5)
