"""Comparing a fitted regression with its twin: its posterior, and then each number that follows from it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bayestwin.analytic import BasisRegression, ExtrapolationWarning
from bayestwin.analytic.numerics.distributions import NormalInverseGamma, RegressionDistribution
from bayestwin.analytic.regression.fit import RegressionFit
from bayestwin.comparisons.draws.draws import extract_arrays
from bayestwin.comparisons.estimators.audit import Audit, ReportedValues, audit_values
from bayestwin.comparisons.estimators.regression.default_prior import DefaultPrior, audit_smoothing
from bayestwin.comparisons.estimators.regression.expected import PROBABILITY, build_check_groups
from bayestwin.comparisons.estimators.regression.integration import (
    IntegratedPosterior,
    estimate_prior_rounding,
    estimate_row_rounding,
    integrate,
)
from bayestwin.comparisons.estimators.regression.twin import RegressionTwin
from bayestwin.comparisons.estimators.rows import CHECKED_ROWS, RowBlock, add_feature_names
from bayestwin.comparisons.monte_carlo.check import Seed
from bayestwin.comparisons.parameters.layout import Array, Values
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import COARSE_RESOLUTION, FINE_RESOLUTION, CheckResult, CheckType, Result, Verdict
from bayestwin.comparisons.verify import verify

if TYPE_CHECKING:
    from xarray import DataTree

_MIN_VISIBLE_ROUNDING = 1e-7  # in sds: a few sds into the tails, less stays under the density test's 1e-6
_MIN_SAMPLED_DOF = 1  # with fewer, σ spans many orders of magnitude, and the weights form a funnel with it
_MAX_ROUNDING = 1.0  # in sds: with more, nothing can be checked
_EXTRAPOLATION_FRACTION = 0.1  # of each input's range: predictions are also checked this far outside it


def verify_regression(
    fitted: BasisRegression, X: Any, y: Any = None, sample_weight: Any = None, **options: Any
) -> Result:
    """Check a fitted `BasisRegression` against its PyMC twin: the posterior, and every result in the user's units.

    A NUTS step costs the same however many rows there are.

    Parameters
    ----------
    fitted : BasisRegression
        The fitted estimator.
    X, y, sample_weight
        The same as were passed to `fit`.
    **options
        Passed to `verify`. The default `resolution` is coarser for models with more than 20 terms.

    Returns
    -------
    Result
        Its draws, if any, are in the user's units.
    """
    twin = RegressionTwin.from_estimator(fitted, X, y, sample_weight)
    result = compare_regression(fitted, twin, twin.data.subsample(CHECKED_ROWS), **options)
    if result.draws is None:
        return result
    values = extract_arrays(result.draws)
    draws = _build_datatree(fitted, values | {"w": twin.basis.to_coefficients(values["w"])})
    draws["sample_stats"] = result.draws["sample_stats"]
    return replace(result, draws=draws)


def compare_regression(
    fitted: BasisRegression,
    twin: RegressionTwin,
    rows: RowBlock,
    x: Array | None = None,
    reported: Sequence[ReportedValues] = (),
    **options: Any,
) -> Result:
    """Verify the posterior of a fit, and audit the values that are reported for it.

    Parameters
    ----------
    fitted : BasisRegression
        The fitted estimator.
    twin : RegressionTwin
        Its twin, on all rows.
    rows : RowBlock
        The fitted rows on which leave-one-out is checked.
    x : (M, D) array, optional
        Where predictions are checked. By default, at `rows` and just outside the inputs' ranges.
    reported : sequence of ReportedValues
        Values to audit besides the estimator's own.
    **options
        Passed to `verify`.

    Returns
    -------
    Result
        Its draws are in the twin's centred basis, since powers of raw x can be too ill-conditioned for any sampler.
    """
    fit = fitted.fit_
    if fit.is_noiseless and isinstance(fit.choice, str):
        raise ValueError("the fit is exact, so the posterior is a single point and there is nothing to sample")
    options.setdefault("resolution", _choose_resolution(len(fitted.terms_)))
    integrated, rounding = _integrate_twin(fit, twin)
    result = _verify_posterior(replace(fit.predictor.posterior, log_evidence=None), twin, rounding, options)
    if integrated is None or not rounding < _MAX_ROUNDING:
        failure = CheckResult(CheckType.PRECISION, Verdict.INCONCLUSIVE, CheckReason.ILL_CONDITIONED_FIT)
        return replace(result, checks=[failure], diagnostics=replace(result.diagnostics, failure=failure), hints=[])
    if x is None:
        outside = twin.ranges + _EXTRAPOLATION_FRACTION * (twin.ranges - twin.ranges[::-1])
        x = rows.x if twin.basis.custom or twin.basis.formula else np.vstack([rows.x, outside])
    groups = build_check_groups(fitted, twin, integrated, rounding, rows, x)
    audit = audit_values(groups, [_collect_estimator_values(fitted, twin, rows, x), *reported])
    if isinstance(twin.prior, DefaultPrior) and twin.prior.penalties:
        audit += audit_smoothing(twin.prior, rounding)
    return (audit + Audit(not_checked=_list_unchecked_items(fitted))).add_to(result)


def _choose_resolution(term_count: int) -> tuple[float, float]:
    if term_count <= 20:
        return FINE_RESOLUTION
    return (0.1, 0.1) if term_count <= 100 else COARSE_RESOLUTION


@np.errstate(all="ignore")
def _integrate_twin(fit: RegressionFit, twin: RegressionTwin) -> tuple[IntegratedPosterior | None, float]:
    """Return the twin's posterior, or None if it is singular, and its rounding error in posterior sds.

    The closed-form `fit` only gives the starting point and its scale.
    """
    posterior = fit.predictor.posterior
    weights = fit.predictor.weights
    if isinstance(posterior, NormalInverseGamma):
        noise_sd = float(posterior.mode["sigma"])
        scale_matrix = weights.covariance_factor
    else:
        noise_sd = twin.noise_sd or 1
        scale_matrix = weights.covariance_factor / noise_sd
    try:
        integrated = integrate(twin.model, twin.noise_sd, weights.mean, scale_matrix, noise_sd)
        row_rounding = estimate_row_rounding(twin, integrated.mean, integrated.scale_matrix, integrated.noise_scale)
        prior_rounding = 0 if isinstance(fit.choice, str) else estimate_prior_rounding(twin, integrated)
    except np.linalg.LinAlgError:
        return None, np.inf
    return integrated, row_rounding / integrated.noise_scale + prior_rounding


def _verify_posterior(
    posterior: RegressionDistribution, twin: RegressionTwin, rounding: float, options: dict[str, Any]
) -> Result:
    """Return `verify` of `posterior` against the twin, by whichever tests are valid.

    The density test allows for its own rounding error, but not for `rounding`, that of the twin's rows in sds.
    """
    if (
        isinstance(posterior, NormalInverseGamma)
        and posterior.tail_index < _MIN_SAMPLED_DOF
        and "method" not in options
    ):
        result = verify(posterior, twin.model, "exact", **options)
        omitted = f"draws by NUTS, which cannot mix over a σ with {posterior.tail_index:.2g} degrees of freedom"
        return replace(result, not_checked=[*result.not_checked, omitted])
    result = verify(posterior, twin.model, **options)
    if result.get_verdict(CheckType.DENSITY) != Verdict.DISAGREE or rounding < _MIN_VISIBLE_ROUNDING:
        return result
    draws_options = {key: value for key, value in options.items() if key != "method"}
    result = verify(posterior, twin.model, "draws", **draws_options)
    omitted = f"the density point by point, as rounding can move this posterior by {rounding:.1g} sd"
    return replace(result, not_checked=[*result.not_checked, omitted])


def exact_draws(fitted: BasisRegression, chains: int = 4, draws: int = 1000, seed: Seed = 0) -> DataTree:
    """Return independent draws from a regression's closed-form posterior.

    Parameters
    ----------
    fitted : BasisRegression
        The fitted estimator.
    chains, draws : int
        The number of chains, and of draws in each.
    seed : int or Generator
        For the draws.

    Returns
    -------
    xarray.DataTree
        In ArviZ's layout, with the coefficients labelled by term.
    """
    values = fitted.posterior_.sample(chains * draws, np.random.default_rng(seed))
    return _build_datatree(
        fitted, {name: value.reshape(chains, draws, *value.shape[1:]) for name, value in values.items()}
    )


@np.errstate(all="ignore")
def _collect_estimator_values(
    fitted: BasisRegression, twin: RegressionTwin, rows: RowBlock, x: Array
) -> ReportedValues:
    posterior = fitted.posterior_
    basis = fitted.fit_.basis
    formula = twin.basis.formula
    points = formula.to_frame(x) if formula else add_feature_names(fitted, x)
    fitted_rows = formula.to_frame(rows.x) if formula else add_feature_names(fitted, rows.x)
    quality = fitted.quality(*twin.data.inputs)
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):  # some points are meant to be outside
        mean, sd = fitted.predict(points, return_std=True)
        predictions = {
            "the prediction": mean,
            "the predictive sd": sd,
            "the predictive interval": fitted.predict_interval(points, PROBABILITY),
            "the 50% predictive interval": fitted.predict_interval(points, 0.5),
            "the curve's interval": fitted.predict_interval(points, PROBABILITY, noise=False),
        }
    has_range = np.array([family not in {"linear", "polynomial", "levels"} for family in basis.families], dtype=bool)
    values = {
        "the term": fitted.terms_,
        "the number of terms": basis.term_count,
        "the number of an input's functions": basis.counts,
        "the range of the basis": (basis.centre + np.outer([-1, 1], basis.half_width))[:, has_range],
        "the posterior mean": np.r_[fitted.intercept_, fitted.coef_] if basis.intercept else fitted.coef_,
        "the covariance": posterior.covariance,
        "the interval": posterior.interval(PROBABILITY).T,
        **predictions,
        "the leave-one-out log density": fitted.leave_one_out(
            fitted_rows, None if fitted.formula_.response else rows.y
        ),
        "R²": quality.r_squared,
        "the leave-one-out error": quality.loo_rmse,
    }
    if isinstance(posterior, NormalInverseGamma):
        values["the noise's interval"] = posterior.noise_interval(PROBABILITY)
    if fitted.log_evidence_ is not None:
        values["the log evidence"] = fitted.log_evidence_
    if mle := fitted.mle_:
        values["the MLE"] = mle.coefficients
        values["the standard error"] = mle.standard_errors
        values["the residual sd"] = mle.residual_sd
    return ReportedValues("in the fit", values)


def _list_unchecked_items(fitted: BasisRegression) -> list[str]:
    items = {
        "the evidence of the sizes that were tried and not chosen": len(fitted.selection_) > 1,
        "the chosen size's evidence too, which is under Zellner's prior, or with mere copies of a row discounted": (
            fitted.selection_ and not fitted.fit_.is_selected_by_reported_evidence
        ),
        "how the formula's text was parsed: both twins start from the same products of the same inputs": fitted.formula,
        "your own basis functions: both twins call them": fitted.custom_basis_,
    }
    return [item for item, applies in items.items() if applies]


def _build_datatree(fitted: BasisRegression, posterior: Values) -> DataTree:
    from arviz_base import from_dict

    return from_dict({"posterior": posterior}, dims={"w": ["term"]}, coords={"term": fitted.terms_})
