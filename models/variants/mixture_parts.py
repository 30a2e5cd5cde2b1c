"""The mixture's prior and one component's log density, kept separate so that rows can be evaluated in blocks."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayestwin.models.numerics.arrays import Array, Tensor
from bayestwin.models.variants.constrained_mixture import declare_covariances, declare_weights


def build_prior_model(
    n_components: int,
    *,
    concentration: float,
    centre: Array,
    count: float,
    scale: Array,
    dof: float,
    covariance_type: str = "full",
    reference_axes: Array | None = None,
    has_noise: bool = False,
) -> pm.Model:
    """Return `constrained_mixture.model`, whose parameters this takes, with no observed rows.

    `has_noise` adds a last weight, for a uniform noise component. The Deterministic `components`, (K, 1 + D + D²),
    holds each Gaussian's weight, mean and flattened covariance.
    """
    weight_count = n_components + 1 if has_noise else n_components
    with pm.Model() as mixture:
        weights = declare_weights(weight_count, concentration)
        covariances = declare_covariances(covariance_type, n_components, scale, dof, reference_axes)
        means = pm.MvNormal("means", centre, covariances / count)
        columns = [weights[:n_components, None], means, covariances.reshape((n_components, scale.size))]
        pm.Deterministic("components", pt.concatenate(columns, axis=1))
    return mixture


def log_density(mean: Tensor, covariance: Tensor, x: Tensor, has_missing: bool) -> Tensor:
    """Return log N(xₙ | `mean`, `covariance`), (N,), for the rows of `x` (N, D).

    If `has_missing`, NaN cells are integrated out as in `irregular_rows`.
    """
    if not has_missing:
        return pm.logp(pm.MvNormal.dist(mean, covariance), x)
    is_observed = ~pt.isnan(x)
    is_pair_observed = is_observed[:, :, None] & is_observed[:, None, :]
    marginal_covariances = pt.where(is_pair_observed, covariance, pt.eye(x.shape[1]) / (2 * np.pi))
    return pm.logp(pm.MvNormal.dist(is_observed * mean, marginal_covariances), pt.where(is_observed, x, 0))
