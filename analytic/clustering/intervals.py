"""Credible intervals for a mixture's weights, means and sds, under flat priors and with no sampling.

The observed information gives each parameter's posterior variance (Laplace's approximation). The interval then takes
the shape that is exact for separate clusters, with as many rows as that variance is worth:

    weight π, of variance v         Beta(nπ + ½, n(1 − π) + ½)      n = π(1 − π)/v, at most N
    log σ², of variance v           σ² ~ mσ̂²/χ²(cm)                 m = 2/v, at least 1/c
    mean, of variance v             μ̂ + t(cm) √(v/c)

Here c is the fraction of the degrees of freedom that remains after fitting the means:
1 − 1/Nₖ, or 1 − K/N if the volumes are equal.

The approximation fails where overlapping clusters have too few rows per parameter. No intervals are given there.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from bayestwin.analytic.clustering.collinearity import CollinearColumns
from bayestwin.analytic.clustering.covariance import CovarianceType, compute_sds
from bayestwin.analytic.clustering.degeneracy import count_required_rows
from bayestwin.analytic.clustering.expectation import (
    Data,
    Sums,
    compute_responsibilities,
    estimate_row_cost,
    run_e_step,
    score_rows,
)
from bayestwin.analytic.clustering.gradient import LocalTransform
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.arrays import EPSILON, TINY, Array, compute_outer, get_diagonal, to_floats
from bayestwin.analytic.numerics.blocks import Rows, add

# The Hessian's cost, as parameters × covariance entries:
_CHEAP_HESSIAN_SIZE = 2**22  # up to this it is always computed
_MAX_HESSIAN_SIZE = 2**25  # and up to this where the labels or the missing cells matter
# Under these, treating the labels or the missing cells as known narrows an interval by about 5% at most:
_NEGLIGIBLE_LABEL_UNCERTAINTY = 0.005
_NEGLIGIBLE_MISSING_FRACTION = 0.1

_MIN_DOF_FRACTION = 0.1  # for c, so that a component of one row still has an interval
# The observed information:
_MIN_STEP = 1e-4  # in sds, over which the gradient is linear. Means far from 0 need more, because of rounding
_MAX_WORK = 5e9  # rows × row cost, over all P mixtures: a second or two. Beyond it, a sample of the rows is used
_MIN_INFORMATION = 1e-7  # of the information with the labels known: a direction with less is not identified
_MIN_ROWS_PER_PARAMETER = 4  # in that sample, whatever the work
_BATCH_CELLS = 2**20  # covariance entries of the nearby mixtures that are in memory at once
# Overlap:
MAX_OVERFITTING = 0.15  # of `Overlap.overfitting`: in simulations, the intervals' coverage falls steeply beyond it
_MAX_OPTIMISM = 500  # in log density, so that its exponential does not underflow


class NoIntervalsError(ValueError):
    """Credible intervals for this fit would not have their stated coverage. The message gives the reason."""


class Intervals(NamedTuple):
    """Credible intervals that have this `probability`. Each last axis holds the lower and the upper bound."""

    probability: float
    weights: Array  # (K, 2)
    means: Array  # (K, D, 2)
    sds: Array  # (K, D, 2)
    allow_for_overlap: bool  # False if the overlap is negligible, and each row's cluster was taken as known


def compute_intervals(
    data: Data, fit: Mixture, covariance_type: CovarianceType, collinear_columns: CollinearColumns, probability: float
) -> Intervals:
    """Return equal-tailed intervals by Laplace's approximation, or raise `NoIntervalsError`.

    Parameters
    ----------
    data : Data
        The rows that were fitted.
    fit : Mixture
        The maximum-likelihood fit.
    covariance_type : CovarianceType
    collinear_columns : CollinearColumns
        The intervals also cover its dependent columns.
    probability : float

    Returns
    -------
    Intervals
    """
    row_count, total_weight = data.reduce(lambda rows: to_floats([len(rows.x), rows.total_weight]), add)
    weights, means, log_variances = _compute_quantities(fit, collinear_columns)
    sizes = total_weight * weights[:, None]
    variances = _estimate_variances(data, fit, covariance_type, collinear_columns, int(row_count), total_weight)
    allow_for_overlap = variances is not None
    if variances is None:
        variances = [
            weights * (1 - weights) / total_weight,
            np.exp(log_variances) / sizes,
            np.broadcast_to(2 / sizes, means.shape),
        ]

    quantile_levels = (1 + probability * np.array([-1, 1])) / 2
    n = np.minimum(weights * (1 - weights) / np.maximum(variances[0], TINY), total_weight)[:, None]
    weight_intervals = special.betaincinv(
        n * weights[:, None] + 1 / 2, n * (1 - weights[:, None]) + 1 / 2, quantile_levels
    )
    if len(fit.all_weights) == 1:
        weight_intervals = np.ones((1, 2))

    rows_per_mean = sizes.mean() if covariance_type.code[0] == "E" else sizes[..., None]
    c = np.maximum(1 - 1 / rows_per_mean, _MIN_DOF_FRACTION)
    m = np.maximum(2 / variances[2][..., None], 1 / c)
    mean_intervals = means[..., None] + special.stdtrit(c * m, quantile_levels) * np.sqrt(variances[1][..., None] / c)
    sd_intervals = np.sqrt(m * np.exp(log_variances)[..., None] / special.chdtri(c * m, quantile_levels))
    return Intervals(probability, weight_intervals, mean_intervals, sd_intervals, allow_for_overlap)


def _estimate_variances(
    data: Data,
    fit: Mixture,
    covariance_type: CovarianceType,
    collinear_columns: CollinearColumns,
    row_count: int,
    total_weight: float,
) -> list[Array] | None:
    """Return the posterior variances of the weights (K,), the means (K, D) and the log variances (K, D).

    Return None where the clusters are so well separated that the variances for known labels can replace them.
    """
    parameter_count = covariance_type.count_parameters(*fit.means.shape)
    overlap = measure_overlap(data, fit, covariance_type, total_weight)
    if overlap.overfitting > MAX_OVERFITTING:
        raise NoIntervalsError(
            f"the clusters overlap too much for {total_weight:,.0f} rows to determine {parameter_count:,} parameters, "
            f"so the estimates may be far off (overfitting index {overlap.overfitting:.2f}, limit {MAX_OVERFITTING}). "
            "Try fewer components, fewer columns or a simpler covariance type"
        )
    can_assume_labels = (
        overlap.label_uncertainty <= _NEGLIGIBLE_LABEL_UNCERTAINTY
        and overlap.missing_fraction <= _NEGLIGIBLE_MISSING_FRACTION
    )
    hessian_size = parameter_count * fit.cholesky_factors.size
    if can_assume_labels and hessian_size > _CHEAP_HESSIAN_SIZE:
        return None
    if hessian_size > _MAX_HESSIAN_SIZE:
        raise NoIntervalsError(
            f"the clusters overlap or many cells are missing, and {parameter_count:,} parameters in "
            f"{fit.means.shape[1]} columns are too many to allow for that. Try fewer components or fewer columns"
        )

    def summarize(mixtures: Mixture) -> Array:
        return np.hstack([part.reshape(len(part), -1) for part in _compute_quantities(mixtures, collinear_columns)])

    variances = compute_posterior_variances(data, fit, covariance_type, row_count, total_weight, summarize)
    if variances is None:
        if can_assume_labels:
            return None
        raise NoIntervalsError("the fit is not a local maximum of the likelihood of these rows")
    component_count = len(fit.weights)
    return [variances[:component_count], *variances[component_count:].reshape(2, component_count, -1)]


def _compute_quantities(mixture: Mixture, collinear_columns: CollinearColumns) -> tuple[Array, Array, Array]:
    """Return the weights (..., K) of `mixture`, and its means and log variances (..., K, D) in all columns."""
    factors = mixture.cholesky_factors
    if len(collinear_columns.dependent_indices):
        factors = collinear_columns.coefficients @ factors
    return mixture.weights, collinear_columns.restore_dependent(mixture.means), 2 * np.log(compute_sds(factors))


# ---- The observed information ----


def compute_posterior_variances(
    data: Data,
    fit: Mixture,
    covariance_type: CovarianceType,
    row_count: int,
    total_weight: float,
    summarize: Callable[[Mixture], Array],
) -> Array | None:
    """Return the approximate posterior variances of functions of the parameters, by the delta method.

    One E step at each of P nearby mixtures gives the gradient there, whatever the constraint, missing cells or labels.
    Finite differences of those gradients give the Hessian of the log-likelihood in its P free parameters.

    Parameters
    ----------
    data : Data
        The rows that were fitted.
    fit : Mixture
        The maximum-likelihood fit.
    covariance_type : CovarianceType
    row_count : int
    total_weight : float
        The sum of the row weights.
    summarize : callable
        Maps mixtures (S,) to the M quantities of interest, (S, M).

    Returns
    -------
    (M,) array or None
        None if the Hessian shows that `fit` is not a local maximum.
    """
    transform = LocalTransform(fit, covariance_type, total_weight)
    rounding = EPSILON * np.sqrt(total_weight) * np.max(np.abs(fit.means) / get_diagonal(fit.cholesky_factors))
    step = float(np.clip(rounding / _MIN_STEP, _MIN_STEP, 1))
    points = step * np.eye(transform.size + 1, transform.size, k=-1)  # the fit itself comes first

    work_per_row = len(points) * len(fit.weights) * estimate_row_cost(fit.means.shape[1], covariance_type.correlated)
    sample_size = max(_MAX_WORK / work_per_row, _MIN_ROWS_PER_PARAMETER * transform.size)
    compute_sums = _make_e_step(data, fit, covariance_type, None if row_count <= sample_size else sample_size)

    gradient_batches = []
    summary_batches = []
    for batch in np.array_split(
        points, min(math.ceil(len(points) * fit.cholesky_factors.size / _BATCH_CELLS), len(points))
    ):
        mixtures = transform.to_mixtures(batch)
        gradient_batches.append(transform.compute_gradient(batch, compute_sums(mixtures)))
        summary_batches.append(summarize(mixtures))
    gradients = np.vstack(gradient_batches)  # (1 + P, P)
    summaries = np.vstack(summary_batches)  # (1 + P, M)

    information = (gradients[0] - gradients[1:]) / step
    eigenvalues, eigenvectors = np.linalg.eigh((information + information.T) / 2)
    if eigenvalues[0] < -_MIN_STEP:
        return None
    jacobian = eigenvectors.T @ (summaries[1:] - summaries[0]) / step  # (P, M)
    return to_floats(1 / np.maximum(eigenvalues, _MIN_INFORMATION) @ np.square(jacobian))


def _make_e_step(
    data: Data, fit: Mixture, covariance_type: CovarianceType, sample_size: float | None
) -> Callable[[Mixture], Sums]:
    """Return the E step for mixtures (S,) near `fit`: on all rows, or estimated from at most about `sample_size`.

    The sums at the fit's own responsibilities take one pass over all rows. The sample estimates only how they change
    as the responsibilities and the imputed cells do, which is the missing information (Louis, 1982).
    """
    if sample_size is None:
        return lambda mixtures: run_e_step(data, mixtures, correlated=covariance_type.correlated)
    sample = _sample_uncertain_rows(data, fit, sample_size)
    sums_of_table = run_e_step(data, fit)
    sums_of_sample = run_e_step(sample, fit)

    def estimate_sums(mixtures: Mixture) -> Sums:
        moved = run_e_step(sample, mixtures, correlated=covariance_type.correlated)
        table = _recenter(sums_of_table, fit, mixtures)
        fixed = _recenter(sums_of_sample, fit, mixtures)
        return replace(
            moved,
            n=table.n + (moved.n - fixed.n),
            first=table.first + (moved.first - fixed.first),
            second=table.second + (moved.second - fixed.second),
        )

    return estimate_sums


def _recenter(sums: Sums, fit: Mixture, others: Mixture) -> Sums:
    """Return the `fit`'s sums, taken about the means of the `others` (S,) instead of its own."""
    moments = sums.to_moments(fit)
    offsets = moments.mean - others.means
    sizes = moments.n[:, None]
    counts = np.broadcast_to(sums.n, others.all_weights.shape)
    return replace(
        sums, n=counts, first=sizes * offsets, second=moments.scatter + sizes[..., None] * compute_outer(offsets)
    )


def _sample_uncertain_rows(data: Data, fit: Mixture, sample_size: float) -> Data:
    """Return an importance sample of the rows, with inverse-probability weights. It is the same at every call.

    A complete row whose label is certain adds no missing information. So a row's importance is its weight times the
    sum of its label's uncertainty and its fraction of missing cells.
    """

    def compute_importance(rows: Rows) -> Array:
        uncertainty = score_rows(rows, fit, lambda _, probabilities: 1 - probabilities.max(axis=1))
        importance = np.maximum(uncertainty, 0) + np.isnan(rows.x).mean(axis=1)
        return to_floats(importance if rows.weights is None else importance * rows.weights)

    total_importance = data.reduce(lambda rows: float(compute_importance(rows).sum()), add)

    def sample_part(rows: Rows) -> Rows:
        probabilities = np.minimum(sample_size * compute_importance(rows) / max(total_importance, TINY), 1)
        indices = np.flatnonzero(np.random.default_rng(0).random(len(rows.x)) < probabilities)
        sample = rows.take(indices)
        weights = 1.0 if sample.weights is None else sample.weights
        return sample._replace(weights=weights / probabilities[indices])

    return data.map(sample_part)


# ---- How much the unknown labels and the missing cells matter ----


class Overlap(NamedTuple):
    """Measures of the missing information. Each is the largest over the components, and Nₖ = ∑ r."""

    label_uncertainty: float  # ∑ r(1 − r)/Nₖ
    missing_fraction: float  # of the component's cells in one column
    overfitting: float  # ∑ |r − leave-one-out r|, in units of the binomial sd of Nₖ


def measure_overlap(data: Data, fit: Mixture, covariance_type: CovarianceType, total_weight: float) -> Overlap:
    """Measure the overlap of a maximum-likelihood fit's components, in one pass over the rows.

    A row's own contribution to component k raises its log density there by about r times the component's optimism.
    Removing that approximates its leave-one-out responsibilities. Where they differ much from the fitted ones, rows
    belong to a component because it was fitted to them: the fit is biased, and its curvature understates its error.

    Parameters
    ----------
    data : Data
        The rows that were fitted.
    fit : Mixture
    covariance_type : CovarianceType
    total_weight : float
        The sum of the row weights, N.

    Returns
    -------
    Overlap
    """
    component_count, column_count = fit.means.shape
    sizes = total_weight * fit.weights
    optimism = np.zeros(len(fit.all_weights))  # a noise component has none
    optimism[:component_count] = _estimate_optimism(sizes, column_count, covariance_type)

    def sum_block(rows: Rows) -> Array:
        """Return the three sums for each component, as the rows of a (2 + D, K) array."""
        weights = np.ones(len(rows.x)) if rows.weights is None else rows.weights
        fitted = compute_responsibilities(rows.x, fit, rows.y)
        loo_responsibilities = fitted * np.exp(-fitted * optimism)
        loo_responsibilities /= loo_responsibilities.sum(axis=1, keepdims=True)
        label_variances = weights @ (fitted * (1 - fitted))
        changes = weights @ np.abs(fitted - loo_responsibilities)
        missing_weights = np.isnan(rows.x).T @ (weights[:, None] * fitted)
        return np.vstack([label_variances, changes, missing_weights])[:, :component_count]

    def sum_part(rows: Rows) -> Array:
        return np.sum([sum_block(block) for block in rows.split(column_count + component_count)], axis=0)

    sums = data.reduce(sum_part, add)
    size_sds = np.sqrt(np.maximum(sizes * (1 - fit.weights), 1))
    return Overlap(
        label_uncertainty=float(np.max(sums[0] / np.maximum(sizes, TINY))),
        missing_fraction=float(np.max(sums[2:] / np.maximum(sizes, TINY))),
        overfitting=float(np.max(sums[1] / size_sds)),
    )


def _estimate_optimism(sizes: Array, column_count: int, covariance_type: CovarianceType) -> Array:
    """Return how far a fitted row's log density exceeds a new row's on average, for components of `sizes` (K,) rows.

    For a Gaussian with p free parameters and n rows, that is p/(n − D − 2), as in the corrected AIC (Hurvich and Tsai).
    Only a component's own parameters count, since the shared ones favour no component.
    """
    single_count = covariance_type.count_parameters(1, column_count)
    component_parameter_count = covariance_type.count_parameters(2, column_count) - single_count
    residual_dof = sizes - count_required_rows(np.array([covariance_type.code]), column_count) - 1
    return np.minimum(component_parameter_count / np.maximum(residual_dof, 1), _MAX_OPTIMISM)
