"""Predictions from a regression's posterior, a block of rows at a time, and their goodness of fit."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from bayestwin.analytic import known_noise, unknown_noise
from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.analytic.numerics.blocks import Partitions, Rows, add, map_blocks
from bayestwin.analytic.numerics.distributions import FrozenDistribution, Normal, RegressionDistribution
from bayestwin.analytic.numerics.moments import Moments
from bayestwin.analytic.numerics.normal_equations import complement_leverages
from bayestwin.analytic.numerics.threads import reduce_in_threads
from bayestwin.analytic.regression.basis import Basis
from bayestwin.analytic.regression.formula.expressions import Response
from bayestwin.analytic.regression.smoothing import Tail


@dataclass(frozen=True)
class Predictor:
    """A posterior of the scaled basis's weights, for y less its centre, with all else that prediction needs.

    `predict_median`, `predict_interval` and `predict_sd` are in the user's units. The other methods use the fitted
    scale, such as log y.
    """

    basis: Basis
    y_centre: float
    posterior: RegressionDistribution
    noise_sd: float | None  # where it is known
    response: Response
    tails: tuple[Tail, ...] = ()

    def predict_mean(self, x: Array) -> Array:
        """Return the curve's posterior centre (N,) at each row of x (N, D)."""
        curve = map_blocks(lambda block: self.basis.build_design(block) @ self.posterior.mean, x, self.basis.term_count)
        return curve + self.y_centre

    def predict_median(self, x: Array) -> Array:
        """Return the median (N,) of a new y at each row of x (N, D). Unless y was transformed, it is also the mean."""
        return self.response.invert(self.predict_mean(x))

    def predictive(self, x: Array, noise: bool = True) -> FrozenDistribution:
        """Return the distribution of a new y, or without `noise` of the curve, at each row of x (N, D).

        It is the `predictive` of `known_noise` or `unknown_noise`, by blocks and with the splines' `tails`.
        """

        def compute_block_moments(block: Array) -> Array:
            mean, variance = self.weights.curve(self.basis.build_design(block))
            for tail in self.tails:
                variance += tail.compute_variance(self.basis, block)
            return np.column_stack([mean, variance])

        mean, variance = map_blocks(compute_block_moments, x, self.basis.term_count).T
        centre = mean + self.y_centre
        posterior = self.posterior
        if isinstance(posterior, Normal):
            noise_variance = (self.noise_sd or 0) ** 2 if noise else 0
            return scipy.stats.norm(centre, np.sqrt(noise_variance + variance))
        relative_variance = 1 + variance if noise else variance
        scale = np.sqrt(posterior.scale / posterior.shape * relative_variance)
        return scipy.stats.t(2 * posterior.shape, centre, scale)

    def predict_interval(self, x: Array, probability: float, noise: bool = True) -> Array:
        """Return equal-tailed intervals (N, 2) of this `probability` at x (N, D), with or without the `noise`.

        The rows' distributions differ only in location and scale, so the quantiles are computed once.
        """
        if not 0 < probability < 1:
            raise ValueError(f"probability must be between 0 and 1; got {probability}")
        predictive = self.predictive(x, noise)
        *shape, centre, scale = predictive.args
        ends = self.response.invert(centre[:, None] + np.outer(scale, predictive.dist.interval(probability, *shape)))
        return np.sort(ends, axis=1) if self.response.is_transformed else ends

    def predict_sd(self, x: Array) -> Array:
        """Return the sd (N,) of a new y at x (N, D). It is infinite for a Student-t with at most 2 degrees of freedom.

        exp(Student-t) has no sd, so a transformed y gets half the distance between the images of centre ± sd.
        """
        predictive = self.predictive(x)
        sd = to_floats(np.nan_to_num(predictive.std(), nan=np.inf, posinf=np.inf))
        if not self.response.is_transformed:
            return sd
        centre = predictive.args[-2]
        return to_floats(np.abs(self.response.invert(centre + sd) - self.response.invert(centre - sd)) / 2)

    def compute_residuals(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Return e = y − φᵀμ and the leverage h, the curve's variance over the noise's, (N,) each, at x (N, D)."""
        mean, variance = self.weights.curve(self.basis.build_design(x))
        return y - self.y_centre - mean, variance / (self.noise_sd or 1) ** 2

    def compute_leverages(self, x: Array) -> Array:
        """Return the leverage h at each row of x (N, D)."""
        return map_blocks(
            lambda block: self.compute_residuals(block, np.zeros(len(block)))[1], x, self.basis.term_count
        )

    def leave_one_out(self, x: Array, y: Array) -> Array:
        """Return log p(yᵢ | the other rows), (N,), for fitted rows x (N, D) and y (N,). The prior is held fixed."""

        def compute_block_densities(block: Array) -> Array:
            design = self.basis.build_design(block[:, :-1])
            centred = block[:, -1] - self.y_centre
            if isinstance(self.posterior, Normal):
                return known_noise.leave_one_out(design, centred, self.posterior, float(self.noise_sd or 0))
            return unknown_noise.leave_one_out(design, centred, self.posterior)

        return map_blocks(compute_block_densities, np.column_stack([x, y]), self.basis.term_count)

    @property
    def weights(self) -> Normal:
        """The weights' posterior. With unknown noise, its covariance is in units of σ²."""
        return self.posterior if isinstance(self.posterior, Normal) else self.posterior.weights


class Quality(NamedTuple):
    """A regression's goodness of fit."""

    r_squared: float  # 1 − Σ(y − ŷ)² / Σ(y − ȳ)², on the scale that was fitted
    loo_rmse: float  # the root mean square error in the user's units, when each row is predicted from the others


def compute_quality(predictor: Predictor, table: Partitions[Rows]) -> Quality:
    """Return the `predictor`'s R² and leave-one-out error on the `table` that it was fitted to.

    Left out, a row's residual e becomes e/(1 − h). A row that the others cannot predict is not counted.
    """
    response = predictor.response

    def compute_block_moments(block: Rows) -> Moments:
        y = to_floats(block.y)
        weights = np.ones(len(block.x)) if block.weights is None else block.weights
        residuals, leverages = predictor.compute_residuals(block.x, y)
        errors = response.invert(y) - response.invert(y - residuals / complement_leverages(leverages))
        is_defined = ~np.isnan(errors)
        columns = np.array([y, residuals, np.where(is_defined, errors, 0)])
        return Moments.from_rows(columns[..., None], np.array([weights, weights, weights * is_defined]))

    with np.errstate(all="ignore"):
        moments = table.reduce(
            lambda rows: reduce_in_threads(compute_block_moments, rows.split(2 * predictor.basis.term_count), add), add
        )
        squares = moments.scatter[:, 0, 0] + moments.n * moments.mean[:, 0] ** 2
        return Quality(float(1 - squares[1] / moments.scatter[0, 0, 0]), float(np.sqrt(squares[2] / moments.n[2])))


def compute_r_squared(predictor: Predictor, table: Partitions[Rows]) -> float:
    """Return the `predictor`'s R² on any `table`, in the user's units."""

    def compute_partition_moments(rows: Rows) -> Moments:
        y: Array = predictor.response.invert(to_floats(rows.y))
        return Moments.from_rows(np.column_stack([y, y - predictor.predict_median(rows.x)]), rows.weights)

    moments = table.reduce(compute_partition_moments, add)
    return float(1 - (moments.scatter[1, 1] + moments.n * moments.mean[1] ** 2) / moments.scatter[0, 0])
