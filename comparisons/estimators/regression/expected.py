"""The twin's value of each of a regression's terms and numbers, in the user's units, with its tolerance."""

import functools
import itertools
import math
from collections.abc import Mapping

import numpy as np

from bayestwin.analytic import BasisRegression
from bayestwin.analytic.regression.formula.expressions import format_label
from bayestwin.analytic.regression.formula.formula import Formula, Input
from bayestwin.comparisons.estimators.audit import EPSILON, EXACT, ROUNDING_FACTOR, CheckGroup, ExpectedValue
from bayestwin.comparisons.estimators.regression.default_prior import DefaultPrior, solve_ridge
from bayestwin.comparisons.estimators.regression.integration import (
    IntegratedPosterior,
    estimate_row_rounding,
    integrate,
)
from bayestwin.comparisons.estimators.regression.twin import RegressionTwin, choose_block_size
from bayestwin.comparisons.estimators.rows import RowBlock, to_floats
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason

PROBABILITY = 0.9  # of the intervals that are printed, and checked
_MAX_RELATIVE_TOLERANCE = (
    0.01  # a tolerance on a log density, relative to its size, past which a match would say little
)
_MAX_CHECKED_LEVERAGE = 1 - 1e-9  # where a fit may decline to give a value

_BATCH_REASON = "the first batch of rows determined it"

_MIN_ONE_MINUS_LEVERAGE = 1e-10  # of 1 − h, for a row to count as one that the others can predict


@np.errstate(all="ignore")
def build_check_groups(
    fitted: BasisRegression,
    twin: RegressionTwin,
    posterior: IntegratedPosterior,
    rounding: float,
    rows: RowBlock,
    x: Array,
) -> list[CheckGroup]:
    """Return the twin's value of everything that a regression reports.

    Parameters
    ----------
    fitted : BasisRegression
        The fitted estimator. Its settings say which values to expect.
    twin : RegressionTwin
        Its twin.
    posterior : IntegratedPosterior
        The twin's posterior.
    rounding : float
        That posterior's rounding error, in posterior sds.
    rows : RowBlock
        The fitted rows for leave-one-out.
    x : (M, D) array
        The points for the predictions.

    Returns
    -------
    list of CheckGroup
    """
    groups = [_build_terms_group(fitted, twin), _build_coefficients_group(twin, posterior, EXACT + rounding)]
    if fitted.mle_:
        groups.append(_build_least_squares_group(twin))
    if isinstance(twin.prior, DefaultPrior):
        groups.append(_build_evidence_group(twin, posterior, _integrate_zellner_model(twin.prior), rounding))
    elif not isinstance(twin.prior, str):
        groups.append(_build_evidence_group(twin, posterior, posterior.log_evidence, rounding))
    groups.append(_build_quality_group(twin, posterior, rounding))
    return [
        *groups,
        _build_predictions_group(twin, posterior, x, EXACT + rounding),
        _build_loo_group(twin, posterior, rows, rounding),
    ]


def _build_coefficients_group(
    twin: RegressionTwin, posterior: IntegratedPosterior, relative_tolerance: float
) -> CheckGroup:
    mean, scale_matrix, cancellation_error = _to_raw_units(twin, posterior.mean, posterior.scale_matrix)
    unit_sds = np.hypot.reduce(scale_matrix, axis=1, initial=0)
    sd = posterior.noise_rms * unit_sds
    covariance = posterior.noise_rms**2 * scale_matrix @ scale_matrix.T
    intervals = _build_intervals(mean, posterior.compute_half_width(PROBABILITY) * unit_sds)
    mean_tolerance = relative_tolerance * posterior.noise_scale * unit_sds + cancellation_error
    interval_tolerance = relative_tolerance * (intervals[:, 1] - intervals[:, 0]) + cancellation_error
    expected = {
        "the posterior mean": ExpectedValue(mean, mean_tolerance),
        "the intervals' probability": ExpectedValue(PROBABILITY),
        "the posterior sd": ExpectedValue(sd, _scale_finite(relative_tolerance, sd)),
        "the covariance": ExpectedValue(covariance, _scale_finite(2 * relative_tolerance, np.outer(sd, sd))),
        "the interval": ExpectedValue(intervals, interval_tolerance[:, None]),
    }
    if twin.noise_sd is None:
        noise = posterior.compute_noise_interval(PROBABILITY)
        expected["the noise's interval"] = ExpectedValue(noise, relative_tolerance * (noise[1] - noise[0]))
        expected["the degrees of freedom"] = ExpectedValue(
            posterior.dof, EXACT + ROUNDING_FACTOR * EPSILON * twin.total_weight
        )
    return CheckGroup("coefficients", CheckReason.FIT_COEFFICIENTS_MATCH, expected, {"tolerance": relative_tolerance})


def _integrate_zellner_model(prior: DefaultPrior) -> float:
    """Return the log evidence of the proper model that stands in for the default prior."""
    from bayestwin.models.variants.regression import build_zellner_model

    model = build_zellner_model(prior.zellner.rows, prior.zellner.row_count, prior.zellner.sds, prior.zellner.variance)
    weights, scale_matrix = solve_ridge(prior.zellner.rows, np.diag(1 / prior.zellner.sds))
    return integrate(model, None, weights, scale_matrix, np.sqrt(prior.zellner.variance)).log_evidence


def _build_evidence_group(
    twin: RegressionTwin, posterior: IntegratedPosterior, log_evidence: float, rounding: float
) -> CheckGroup:
    """Return the expected `log_evidence`. A sum of squares has a rounding error proportional to its square root."""
    residual_norm = np.hypot.reduce(twin.rows @ np.append(posterior.mean, -1), initial=0) / posterior.noise_scale
    summation_error = ROUNDING_FACTOR * EPSILON * twin.total_weight * np.log(2 + twin.total_weight)
    evidence = ExpectedValue(log_evidence, EXACT + rounding * (1 + residual_norm) + summation_error)
    expected = dict.fromkeys(["the log evidence", "the best size's log evidence"], evidence)
    return CheckGroup("evidence", CheckReason.FIT_EVIDENCE_MATCHES, expected, {"tolerance": evidence.tolerance})


def _build_least_squares_group(twin: RegressionTwin) -> CheckGroup:
    """Return the expected least-squares fit, by the SVD of the twin's design with unit-length columns."""
    design = twin.rows[:, :-1]
    y = twin.rows[:, -1]
    lengths = np.hypot.reduce(design, axis=0, initial=0)
    svd = np.linalg.svd(design / lengths, full_matrices=False)
    scale_matrix = svd.Vh.T / svd.S / lengths[:, None]
    weights = scale_matrix @ (svd.U.T @ y)
    residual_dof = twin.total_weight - len(lengths)
    divisor = residual_dof if residual_dof > 0 else 1
    noise_scale = np.hypot.reduce(y - design @ weights, initial=0) / np.sqrt(divisor)
    rounding = estimate_row_rounding(twin, weights, scale_matrix, noise_scale)
    tolerance = EXACT * noise_scale + rounding / np.sqrt(min(divisor, 1))
    coefficients, raw_scale_matrix, cancellation_error = _to_raw_units(twin, weights, scale_matrix)
    unit_sds = np.hypot.reduce(raw_scale_matrix, axis=1, initial=0)
    residual_sd = noise_scale if residual_dof > 0 else np.nan
    expected = {
        "the MLE": ExpectedValue(coefficients, tolerance * unit_sds + cancellation_error),
        "the standard error": ExpectedValue(residual_sd * unit_sds, tolerance * unit_sds),
        "the residual sd": ExpectedValue(residual_sd, tolerance),
    }
    return CheckGroup("least squares", CheckReason.FIT_LEAST_SQUARES_MATCH, expected)


def _build_predictions_group(
    twin: RegressionTwin, posterior: IntegratedPosterior, x: Array, relative_tolerance: float
) -> CheckGroup:
    """Return the expected predictions and intervals at `x` (M, D), in the user's units."""
    design = twin.basis.build_design(x)
    mean = design @ posterior.mean + twin.basis.y_centre
    curve_scale = np.linalg.norm(design @ posterior.scale_matrix, axis=1)  # in units of σ
    if isinstance(twin.prior, DefaultPrior):
        tail_variance = twin.prior.compute_tail_variance(twin.basis.compute_features(x))
        curve_scale = np.hypot(curve_scale, np.sqrt(tail_variance))
    predictive_scale = np.hypot(1, curve_scale)
    predictive_sd = posterior.noise_rms * predictive_scale
    summation_error = ROUNDING_FACTOR * EPSILON * np.abs(design) @ np.abs(posterior.mean)
    half_width = posterior.compute_half_width(PROBABILITY)
    quartile_half_width = posterior.compute_half_width(0.5)
    mean_tolerance = relative_tolerance * posterior.noise_scale * predictive_scale + summation_error
    tolerance = (relative_tolerance * 2 * half_width * predictive_scale + summation_error)[:, None]

    def build_expected_intervals(half_widths: Array) -> ExpectedValue:
        return ExpectedValue(_build_intervals(mean, half_widths), tolerance)

    expected = {
        "the prediction": ExpectedValue(mean, mean_tolerance),
        "the predictive sd": ExpectedValue(predictive_sd, _scale_finite(relative_tolerance, predictive_sd)),
        "the predictive interval": build_expected_intervals(half_width * predictive_scale),
        "the 50% predictive interval": build_expected_intervals(quartile_half_width * predictive_scale),
        "the curve's interval": build_expected_intervals(half_width * curve_scale),
    }
    if twin.basis.formula and twin.basis.formula.is_response_transformed:
        sd = expected.pop("the predictive sd")
        expected = {name: _invert_response(twin, value) for name, value in expected.items()}
        sd_intervals = ExpectedValue(_build_intervals(mean, sd.value), tolerance + sd.tolerance[:, None])
        ends = _invert_response(twin, sd_intervals)
        expected["the predictive sd"] = ExpectedValue(np.diff(ends.value)[:, 0] / 2, ends.tolerance.sum(axis=1))
    return CheckGroup("predictions", CheckReason.FIT_PREDICTIONS_MATCH, expected, {"point_count": len(x)})


def _invert_response(twin: RegressionTwin, fitted: ExpectedValue) -> ExpectedValue:
    """Return `fitted`, predictions (M,) or intervals (M, 2), in the user's units. The lower end stays first."""
    value = twin.basis.invert_response(fitted.value)
    low = twin.basis.invert_response(fitted.value - fitted.tolerance)
    high = twin.basis.invert_response(fitted.value + fitted.tolerance)
    tolerance = np.where(low == high, 0, np.abs(high - low))
    order = np.argsort(value) if value.ndim == 2 else np.arange(len(value))
    return ExpectedValue(np.take_along_axis(value, order, -1), np.take_along_axis(tolerance, order, -1))


def _build_loo_group(
    twin: RegressionTwin, posterior: IntegratedPosterior, rows: RowBlock, rounding: float
) -> CheckGroup:
    design = twin.basis.build_design(rows.x)
    residuals = rows.y - twin.basis.y_centre - design @ posterior.mean
    leverages = np.square(design @ posterior.scale_matrix).sum(axis=1)
    value = posterior.compute_loo_log_density(residuals, leverages)
    # A row that nearly determines a coefficient, or nearly all the noise, loses digits. Perturbing it measures that.
    residual_error = rounding * posterior.noise_scale
    high = posterior.compute_loo_log_density(np.abs(residuals) + residual_error, leverages + rounding)
    low = posterior.compute_loo_log_density(np.abs(residuals) - residual_error, leverages - rounding)
    tolerance = EXACT + rounding + np.nan_to_num(np.abs(high - low))
    tolerance[np.isfinite(high) != np.isfinite(low)] = np.inf
    tolerance[tolerance > _MAX_RELATIVE_TOLERANCE * (1 + np.abs(value))] = np.inf
    tolerance[(leverages > _MAX_CHECKED_LEVERAGE) & np.isfinite(value)] = np.inf
    average = ExpectedValue(np.average(value, weights=rows.weights), np.average(tolerance, weights=rows.weights))
    expected = {
        "the leave-one-out log density": ExpectedValue(value, tolerance),
        "the mean leave-one-out log density": average,
        "the number of rows left out": ExpectedValue(len(value)),
    }
    return CheckGroup("leave-one-out", CheckReason.FIT_LEAVE_ONE_OUT_MATCHES, expected, {"row_count": len(value)})


def _to_raw_units(twin: RegressionTwin, weights: Array, scale_matrix: Array) -> tuple[Array, Array, Array]:
    """Return `weights` and `scale_matrix` in the user's units, and each coefficient's error from cancellation."""
    basis = twin.basis
    cancellation_error = ROUNDING_FACTOR * EPSILON * (np.abs(basis.to_raw) @ np.abs(weights) + np.abs(basis.shift))
    return basis.to_coefficients(weights), basis.to_raw @ scale_matrix, cancellation_error


def _build_intervals(centres: Array, half_widths: Array) -> Array:
    return np.column_stack([centres - half_widths, centres + half_widths])


def _scale_finite(factor: float, values: Array) -> Array:
    """Return the tolerance `factor` × `values`. It is 0 for an infinite value, so that a finite one cannot match."""
    return np.asarray(factor * np.nan_to_num(values, posinf=0))


def _build_terms_group(fitted: BasisRegression, twin: RegressionTwin) -> CheckGroup:
    requested = fitted.formula_ if fitted.formula is not None else _build_formula_from_options(fitted, twin)
    sizes = _compute_input_sizes(fitted, twin, requested)
    expected = {
        "the number of rows": ExpectedValue(twin.n_rows),
        "the number of terms": ExpectedValue(_count_terms(requested, twin)),
        "the term": ExpectedValue(_list_term_names(fitted, twin, requested)),
        "the number of an input's functions": sizes,
        "the range of the basis": _compute_basis_ranges(fitted, twin, requested),
    }
    if fitted.selection_:
        chosen_size = _get_best_size(fitted) if fitted.formula is None else len(twin.basis.terms)
        expected["the size that was chosen"] = ExpectedValue(chosen_size)
        curve_sizes = [
            math.ceil(twin_input.size / 2) if term.family == "fourier" else twin_input.size
            for term, twin_input in zip(fitted.formula_.inputs, twin.basis.inputs, strict=True)
            if term.is_open
        ]
        expected["the size of a curve"] = ExpectedValue(curve_sizes)
    return CheckGroup("terms", CheckReason.FIT_TERMS_MATCH, expected, {"row_count": twin.n_rows})


def _build_formula_from_options(fitted: BasisRegression, twin: RegressionTwin) -> Formula:
    """Return the formula that the estimator's parameters imply: a sum of the columns.

    A column is linear if `linear_columns` names it, or if it has two distinct values and `fit` saw them all.
    """
    names = list(
        map(str, getattr(fitted, "feature_names_in_", [f"x{index}" for index in range(fitted.n_features_in_)]))
    )
    linear_indices = {
        names.index(column) if column in names else int(column) % len(names) for column in fitted.linear_columns
    }
    inputs = []
    for index, name in enumerate(fitted.custom_basis_.names if fitted.custom_basis_ else names):
        may_be_linear = not fitted.n_batches_ or twin.basis.inputs[index][:2] == ("polynomial", 1)
        is_binary = twin.distinct_value_counts[index] <= 2 and twin.distinct_row_count > 2 and may_be_linear
        if fitted.levels_[index]:
            inputs.append(Input(name, "levels"))
        elif fitted.custom_basis_ or fitted.basis == "linear" or index in linear_indices or is_binary:
            inputs.append(Input(name))
        else:
            terms = (
                min(_get_best_size(fitted), twin.distinct_value_counts[index])
                if fitted.selection_
                else int(fitted.terms)
            )
            period = fitted.period if fitted.basis == "fourier" else None
            inputs.append(Input(name, str(fitted.basis), terms - 1, period))
    return Formula(None, tuple(inputs), tuple((index,) for index in range(len(inputs))), twin.basis.intercept)


def _get_best_size(fitted: BasisRegression) -> int:
    return max(fitted.selection_, key=lambda row: row[1])[0]


def _compute_input_sizes(fitted: BasisRegression, twin: RegressionTwin, requested: Formula) -> ExpectedValue:
    """Return the expected number of functions of each input.

    A category has one for each level in the rows. A curve of unstated size has that of the candidate with the highest
    evidence.
    """
    chosen_sizes = iter(max(fitted.candidates_, key=lambda sizes: fitted.candidates_[sizes].log_evidence, default=()))

    def count_functions(term: Input, value_count: int, levels: tuple[str, ...] | None) -> int:
        if term.family == "levels":  # a boolean has both levels, even if the rows show one
            return max(value_count, 2) if set(levels or ()) == {"False", "True"} else value_count
        if not term.is_curve:
            return 1
        return next(chosen_sizes) if term.size is None else term.size

    return ExpectedValue(
        list(map(count_functions, requested.inputs, twin.distinct_value_counts, fitted.levels_, strict=True))
    )


def _count_terms(requested: Formula, twin: RegressionTwin) -> int:
    """Return the dimension of the `requested` model. A category contributes a constant, and its levels' contrasts."""
    subspaces: set[frozenset[int]] = {frozenset()} if twin.basis.intercept else set()
    is_category = [term.family == "levels" for term in requested.inputs]
    for product in requested.products:
        choices = itertools.product(*([(), (i,)] if is_category[i] else [(i,)] for i in product))
        subspaces |= {frozenset(itertools.chain(*choice)) for choice in choices}
    return sum(math.prod(twin.basis.inputs[i].size - is_category[i] for i in subspace) for subspace in subspaces)


def _list_term_names(fitted: BasisRegression, twin: RegressionTwin, requested: Formula) -> list[str]:
    """Return the expected name of each term.

    The name is empty, and so cannot match, for a product that is not `requested` or a level with a wrong baseline.
    """
    labels = requested.labels
    requested_products = [set(product) for product in requested.products]

    def format_factor(index: int, k: int, is_alone: bool) -> str:
        """Return the name of function `k` of the input at `index`."""
        term = requested.inputs[index]
        levels = fitted.levels_[index]
        if levels:
            has_valid_baseline = term.baseline in {None, levels[0]} or fitted.n_batches_ > 0
            return f"{labels[index]}={levels[k]}" if has_valid_baseline else ""
        if term.family in {"linear", "polynomial"}:
            return f"{labels[index]}^{k + 1}" if k else labels[index]
        function = f"{('sin', 'cos')[k % 2]} {k // 2 + 1}" if term.family == "fourier" else f"{term.family} {k + 1}"
        return f"{labels[index]}: {function}" if is_alone else f"({labels[index]}: {function})"

    @functools.cache
    def is_requested(inputs: frozenset[int]) -> bool:
        return any(
            inputs <= product and all(fitted.levels_[index] for index in product - inputs)
            for product in requested_products
        )

    names = []
    for factors in twin.basis.terms:
        if not factors:
            names.append("constant")
        elif is_requested(frozenset(index for index, _ in factors)):
            names.append(":".join(format_factor(index, k, len(factors) == 1) for index, k in factors))
        else:
            names.append("")
    return names


def _compute_basis_ranges(fitted: BasisRegression, twin: RegressionTwin, requested: Formula) -> ExpectedValue:
    """Return the ranges (2, any) of the inputs that have a Gaussian, spline or Fourier basis."""
    ranges = []
    for index, term in enumerate(requested.inputs):
        if twin.basis.inputs[index].family in {"polynomial", "levels"}:
            continue
        low, high = twin.ranges[:, index]
        if isinstance(fitted.domain, Mapping):
            low, high = (to_floats(end).item() for end in fitted.domain.get(format_label(term.expression), (low, high)))
        elif fitted.domain is not None:
            low, high = (np.broadcast_to(to_floats(end), len(requested.inputs))[index] for end in fitted.domain)
        high = high if term.period is None else low + term.period
        ranges.append((low, high) if high > low else (low - 1, high + 1))
    ends = np.reshape(ranges, (-1, 2)).T
    is_from_first_batch = fitted.n_batches_ > 0 and (fitted.domain is None or isinstance(fitted.domain, Mapping))
    return ExpectedValue(
        ends, np.inf if is_from_first_batch else ROUNDING_FACTOR * EPSILON * np.abs(ends).sum(axis=0), _BATCH_REASON
    )


def _build_quality_group(twin: RegressionTwin, posterior: IntegratedPosterior, rounding: float) -> CheckGroup:
    """Return the expected R² and leave-one-out RMSE, over all rows. `rounding` is in posterior sds."""
    basis = twin.basis

    @np.errstate(all="ignore")
    def sum_block(block: RowBlock) -> Array:
        """Return the block's mean of y, followed by seven weighted sums."""
        design = basis.build_design(block.x)
        y = basis.invert_response(block.y)
        residuals = block.y - basis.y_centre - design @ posterior.mean
        one_minus_h = 1 - np.square(design @ posterior.scale_matrix).sum(axis=1)
        is_predictable = one_minus_h > _MIN_ONE_MINUS_LEVERAGE
        is_ambiguous = np.abs(one_minus_h - _MIN_ONE_MINUS_LEVERAGE) <= rounding
        errors = y - basis.invert_response(block.y - residuals / one_minus_h)
        perturbed_residuals = residuals + np.copysign(rounding * posterior.noise_scale, residuals)
        perturbed_errors = y - basis.invert_response(block.y - perturbed_residuals / (one_minus_h - rounding))
        mean = np.average(block.y, weights=block.weights)
        summands = [
            np.ones(len(y)),
            (block.y - mean) ** 2,
            residuals**2,
            is_predictable,
            is_ambiguous,
            np.where(is_predictable, errors**2, 0),
            np.where(is_predictable, (perturbed_errors - errors) ** 2, 0),
        ]
        return np.append(mean, np.array(summands) @ block.weights)

    block_sums = twin.data.map_blocks(sum_block, choose_block_size(len(posterior.mean)))
    means, weights, *other_sums = np.transpose(block_sums)
    sums = np.sum(other_sums, axis=1)
    within_squares, residual_squares, predictable_weight, ambiguous_weight, error_squares, change_squares = sums
    between_squares = weights @ (means - np.average(means, weights=weights)) ** 2
    unexplained_fraction = residual_squares / (within_squares + between_squares)
    r_squared_tolerance = (EXACT + 4 * rounding) * np.nan_to_num(unexplained_fraction) + EPSILON
    rmse = np.sqrt(error_squares / predictable_weight)
    rmse_tolerance = np.nan_to_num(EXACT * rmse + np.sqrt(change_squares / predictable_weight), posinf=np.inf)
    expected = {
        "R²": ExpectedValue(1 - unexplained_fraction, r_squared_tolerance),
        "the leave-one-out error": ExpectedValue(rmse, np.inf if ambiguous_weight else rmse_tolerance),
    }
    return CheckGroup("quality", CheckReason.FIT_QUALITY_MATCHES, expected, {"row_count": twin.n_rows})
