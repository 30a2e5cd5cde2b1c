"""With missing cells, the mixture's density is the plain model's, integrated over them."""

from types import SimpleNamespace

import numpy as np
import pytensor
import pytest
from scipy import integrate, special, stats

from bayestwin.models import mixture
from bayestwin.models.evaluation.simulator import Simulator
from bayestwin.models.sampling.target import Target
from bayestwin.models.variants import irregular_rows
from helpers import simulate_clusters


def create_prior(size):
    return {"concentration": 4, "centre": np.ones(size), "count": 0.5, "scale": np.eye(size), "dof": size + 2.5}


def test_quadrature_over_a_missing_cell_gives_the_same_density():
    x = simulate_clusters(0, row_count=5)
    complete_x = pytensor.shared(x.copy())
    plain = Target(mixture.model(complete_x, np.full(2, 4.0), SimpleNamespace(**create_prior(2))))
    x[3, 1] = np.nan
    variant = Target(irregular_rows.model(x, 2, **create_prior(2)))
    point = np.random.default_rng(0).normal(0, 0.5, len(plain.initial_point))

    def compute_density_ratio(cell):
        complete_x.set_value(np.where(np.isnan(x), cell, x))
        return np.exp(plain.log_density_at(point) - variant.log_density_at(point))

    assert integrate.quad(compute_density_ratio, -40, 40)[0] == pytest.approx(1, rel=1e-7)


@pytest.mark.parametrize("complete_row_count", [0, 10])
def test_the_likelihood_matches_scipys_marginals(complete_row_count):
    x = simulate_clusters(1, row_count=20, column_count=4)
    rng = np.random.default_rng(1)
    for row in x[complete_row_count:]:
        row[rng.choice(4, rng.integers(1, 4), replace=False)] = np.nan
    weights = rng.uniform(0.5, 2, 20)
    target = Target(irregular_rows.model(x, 2, **create_prior(4), row_weights=weights))
    point = rng.normal(0, 0.5, len(target.initial_point))
    components = list(zip(*target.compute_variables(["weights", "means", "covariances"], point).values(), strict=True))

    def compute_log_likelihood(row):
        is_observed = ~np.isnan(row)
        log_densities = [
            stats.multivariate_normal(mean[is_observed], covariance[np.ix_(is_observed, is_observed)]).logpdf(
                row[is_observed]
            )
            for _, mean, covariance in components
        ]
        return special.logsumexp(log_densities, b=[weight for weight, _, _ in components])

    values = target.compute_variables(["weights", "means", "covariances"], point[None])
    terms = Simulator(target.model).compute_log_terms(["x"], values)
    assert terms["x"].sum() == pytest.approx(weights @ [compute_log_likelihood(row) for row in x], rel=1e-12)
