"""Padded rows change no density, and are used only where that is certain."""

import jax
import numpy as np
import pymc as pm
import pytest

from bayestwin.models.sampling.target import Target
from bayestwin.models.sampling.translation import translate


def declare_regression(x, y):
    pm.StudentT("y", 4, mu=x @ pm.Normal("w", shape=3), sigma=pm.HalfNormal("sigma"), observed=y)


def declare_column_means(x, y):
    pm.Normal("x", pm.Normal("means", shape=3), 1.5, observed=x)


def declare_row_effects(x, y):
    pm.Normal("y", pm.Normal("effects", shape=len(y)), observed=y)


def declare_inner_sum(x, y):
    pm.Potential("fit", -pm.math.sqrt(((y - pm.Normal("mu")) ** 2).sum()))


def declare_product_over_rows(x, y):
    pm.Potential("fit", -((x.T @ pm.math.exp(y * pm.Normal("mu"))) ** 2))


def declare_cumulative_sum(x, y):
    pm.Normal("y", pm.math.cumsum(pm.math.exp(x[:, 0] * pm.Normal("mu"))[::-1]), observed=y)


def declare_parameter_of_padded_length(x, y):
    pm.Normal("y", pm.Normal("parts", shape=64).sum(), observed=y)


@pytest.mark.parametrize(
    ("declare", "is_shared"),
    [
        (declare_regression, True),
        (declare_column_means, True),
        (declare_inner_sum, True),
        (declare_row_effects, False),
        (declare_product_over_rows, False),
        (declare_cumulative_sum, False),
        (declare_parameter_of_padded_length, False),
    ],
)
def test_padding_keeps_the_density_and_shares_compiled_code_where_that_is_safe(declare, is_shared):
    rng = np.random.default_rng(0)
    log_densities = []
    for row_count in (3, 7, 63):  # the first is also the number of columns
        with pm.Model() as model:
            declare(rng.normal(size=(row_count, 3)), rng.normal(size=row_count))
        target = Target(model)
        log_density, read_data = translate(target)
        point = rng.normal(size=len(target.initial_point))
        with jax.enable_x64():
            assert log_density(point, read_data()) == pytest.approx(target.log_density_at(point), rel=1e-12)
        log_densities.append(log_density)
    assert (log_densities[1] is log_densities[2]) == is_shared
