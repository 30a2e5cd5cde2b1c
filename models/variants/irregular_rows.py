"""The mixture for rows that have missing cells, that have a known label, or that may be outliers.

Missing cells are integrated out. A normal's marginal is the normal with those rows and columns of μ and Σ removed.
To keep one shape for all rows, a missing cell is instead set to 0 and given an independent N(0, 1/2π), whose density
there is exactly 1.
"""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayestwin.models.numerics.arrays import Array, Tensor
from bayestwin.models.variants.constrained_mixture import declare_covariances, declare_weights


def model(
    x: Array,
    n_components: int,
    *,
    concentration: float,
    centre: Array,
    count: float,
    scale: Array,
    dof: float,
    covariance_type: str = "full",
    reference_axes: Array | None = None,
    row_weights: Array | None = None,
    labels: Array | None = None,
    box: Array | None = None,
) -> pm.Model:
    """Return `constrained_mixture.model`, whose parameters this takes, for `x` (N, D) with NaN in missing cells.

    `labels` (N,) has each row's component, or −1 if it is unknown. A `box` of widths (D,) adds a last component, for
    noise, that is uniform on the box.
    """
    weight_count = n_components if box is None else n_components + 1
    distribution = _RowDistribution(x, np.full(len(x), -1) if labels is None else labels, row_weights, box)
    with pm.Model() as mixture:
        weights = declare_weights(weight_count, concentration)
        covariances = declare_covariances(covariance_type, n_components, scale, dof, reference_axes)
        means = pm.MvNormal("means", centre, covariances / count)
        pm.CustomDist(
            "x",
            weights,
            means,
            covariances,
            logp=distribution.log_density,
            random=distribution.draw,
            signature="(w),(k,d),(k,d,d)->(d)",
            observed=pt.constant(x),  # PyMC would impute an array's NaN
        )
    return mixture


class _RowDistribution(NamedTuple):
    """The distribution of rows with the missing cells of `x`. PyMC gives each parameter a first axis of length 1."""

    x: Array
    labels: Array
    row_weights: Array | None
    box: Array | None

    def log_density(self, x: Tensor, weights: Tensor, means: Tensor, covariances: Tensor) -> Tensor:
        """Return log ∑ₖ πₖ N(xₙ | μₖ, Σₖ), (N,), over each row's observed cells and the components its label allows."""
        is_observed = ~np.isnan(self.x)
        is_complete = is_observed.all(axis=1)
        zero_filled_x = pt.where(is_observed, x, 0)

        # Each of the P patterns of missing cells takes one Cholesky factorization for each component.
        patterns, pattern_indices = np.unique(is_observed[~is_complete], axis=0, return_inverse=True)
        is_pair_observed = patterns[:, None, :, None] & patterns[:, None, None, :]  # (P, 1, D, D)
        missing_covariance = np.eye(self.x.shape[1]) / (2 * np.pi)
        factors = pt.linalg.cholesky(pt.where(is_pair_observed, covariances, missing_covariance))
        marginals = pm.MvNormal.dist(is_observed[~is_complete, None] * means, chol=factors[pattern_indices])

        groups = [
            (np.flatnonzero(is_complete), pm.MvNormal.dist(means, covariances)),
            (np.flatnonzero(~is_complete), marginals),
        ]
        group_terms = [pm.logp(normal, zero_filled_x[rows, None]) for rows, normal in groups if len(rows)]
        component_terms = pt.concatenate(group_terms)  # log N(xₙ | μₖ, Σₖ), (N, K)
        if is_complete.any() and not is_complete.all():  # restore the order of the rows
            component_terms = component_terms[np.argsort(np.concatenate([rows for rows, _ in groups]))]
        if self.box is not None:
            component_terms = pt.concatenate([component_terms, is_observed @ -np.log(self.box)[:, None]], axis=1)

        labels = self.labels[:, None]
        is_allowed = (labels < 0) | (labels == np.arange(weights.type.shape[-1]))
        log_densities = pt.logsumexp(pt.log(weights) + component_terms + np.where(is_allowed, 0, -np.inf), axis=1)
        return log_densities if self.row_weights is None else self.row_weights * log_densities

    def draw(
        self, weights: Array, means: Array, covariances: Array, rng: np.random.Generator, size: tuple[int, ...] | None
    ) -> Array:
        """Return new rows (N, D). Those of the noise component are uniform over the range of `x`."""
        components = rng.choice(weights.size, len(self.x), p=weights[0])
        rows = rng.uniform(np.nanmin(self.x, axis=0), np.nanmax(self.x, axis=0), self.x.shape)
        for k, (mean, covariance) in enumerate(zip(means[0], covariances[0], strict=True)):
            is_member = components == k
            rows[is_member] = rng.multivariate_normal(mean, covariance, is_member.sum(), method="cholesky")
        return np.where(np.isnan(self.x), np.nan, rows)
