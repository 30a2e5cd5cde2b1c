"""The workflow for a fitted estimator: its PyMC twin on the rows, the user's units, and the alternative models."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.base import clone

from bayestwin.analytic import BasisRegression, GaussianMixture, NoMaximumError
from bayestwin.analytic.clustering.expectation import compute_log_densities
from bayestwin.analytic.clustering.gibbs import gibbs
from bayestwin.analytic.clustering.parameters import MixturePrior
from bayestwin.analytic.numerics.arrays import Array, Indices
from bayestwin.analytic.regression.basis import MAX_DEGREE
from bayestwin.analytic.regression.formula.expressions import format_label
from bayestwin.analytic.validation import tables
from bayestwin.analytic.validation.numbers import Data
from bayestwin.comparisons.estimators.mixtures.compare import compare_mixture
from bayestwin.comparisons.estimators.mixtures.draw_statistics import subsample_draws
from bayestwin.comparisons.estimators.mixtures.twin import MixtureProblem
from bayestwin.comparisons.estimators.regression.compare import compare_regression
from bayestwin.comparisons.estimators.regression.twin import RegressionTwin, build_twin_model
from bayestwin.comparisons.estimators.rows import CHECKED_ROWS, to_floats
from bayestwin.comparisons.result import Result
from bayestwin.comparisons.workflow.context import MAX_ROWS, REDUCED_MAX_DRAWS, DisplayOptions, WorkflowContext
from bayestwin.comparisons.workflow.counterparts import Counterparts
from bayestwin.comparisons.workflow.steps.loo import CandidateModel
from bayestwin.comparisons.workflow.workflow import AGREEMENT_ALPHA, Workflow

type TrainingData = tuple[Data, Data | None, Data | None]
"""The arguments X, y and sample_weight of an estimator's `fit`."""

MAX_MIXTURE_DRAWS = 100_000
_SUBSAMPLE_SIZE = 500  # rows, of a table that has more than MAX_ROWS
_MAX_DERIVED_TERMS = 20  # with more, `derive` takes seconds to find a posterior that the twin has already verified
_MAX_CANDIDATE_TERMS = 200
_CANDIDATE_DRAWS = 1000
_GIBBS_CHAINS = 8
_GIBBS_CHAIN_LENGTH = 250
_GIBBS_WARM_UP = 100


def run_estimator_workflow(
    estimator: BasisRegression | GaussianMixture, data: TrainingData, labels: ArrayLike | None, rng: np.random.Generator
) -> Workflow:
    """Verify an `estimator` fitted to `data` and any known `labels`, then run the workflow's steps using `rng`."""
    X, _, weights = data
    if isinstance(estimator, GaussianMixture):
        comparison = compare_mixture(
            estimator,
            X,
            sample_weight=weights,
            labels=labels,
            alpha=AGREEMENT_ALPHA,
            max_draws=MAX_MIXTURE_DRAWS,
            seed=rng,
        )
        return run_mixture_workflow(
            comparison.problem, comparison.result, tables.get_column_names(estimator.drop_collinear_columns()), rng
        )
    twin = RegressionTwin.from_estimator(estimator, *data)
    result = compare_regression(estimator, twin, twin.data.subsample(CHECKED_ROWS), alpha=AGREEMENT_ALPHA, seed=rng)
    return run_regression_workflow(estimator, twin, result, data, data, rng)


def run_regression_workflow(
    estimator: BasisRegression,
    twin: RegressionTwin,
    result: Result,
    data: TrainingData,
    in_memory_data: TrainingData,
    rng: np.random.Generator,
) -> Workflow:
    """Run the workflow's steps for a regression that has been compared with its twin.

    Parameters
    ----------
    estimator : BasisRegression
        The fitted regression.
    twin : RegressionTwin
        Its twin.
    result : Result
        Their agreement test. If it has no draws, no step runs.
    data : tuple
        X, y and the weights, to which the alternative models are fitted.
    in_memory_data : tuple
        The same, or a sample of their rows, in memory. The steps use these.
    rng : numpy.random.Generator
        The source of random numbers.

    Returns
    -------
    Workflow
    """
    if result.draws is None:
        return Workflow(result, {})
    fit = estimator.fit_
    X, y, weights = in_memory_data
    indices, is_complete = _select_row_indices(len(X), weights, fit.data.n_rows, rng)
    X = _select_rows(X, indices)
    if y is not None:
        y = to_floats(y).ravel()[indices]
    (rows,) = estimator.read_rows(X, y).parts
    model = build_twin_model(twin.prior, twin.noise_sd, twin.basis.build_feature_design(rows.x), rows.y - fit.y_centre)

    response = estimator.formula_.response
    response_name = format_label(response) if response else str(getattr(data[1], "name", "y"))
    display = DisplayOptions(
        column_names=[response_name],
        offset=fit.y_centre,
        to_user_units=lambda values: {**values, "w": twin.basis.to_coefficients(values["w"])},
        dims={"w": ["term"], "y": ["row"]},
        coords={"term": estimator.terms_},
    )
    should_derive = is_complete and len(estimator.terms_) <= _MAX_DERIVED_TERMS
    context = WorkflowContext.from_draws(
        model,
        result.draws,
        rng,
        exact=Counterparts.from_model(model, rng) if should_derive else None,
        exact_loo=fit.predictor.leave_one_out(rows.x, rows.y),
        sort_key=rows.x[:, 0] if rows.x.shape[1] == 1 else None,
        display=display,
    )
    if len(indices) < round(fit.data.n_rows):
        note = f"NUTS used all the rows. The predictive checks and PSIS-LOO use a random sample of {len(indices):,}."
        result = replace(result, notes=[*result.notes, note])
    candidates = list(_fit_regression_candidates(estimator, data, X, rows.y, rng))
    if candidates:
        result = replace(result, not_checked=[*result.not_checked, "the evidence of the workflow's alternative models"])
    return Workflow.run_steps(context, result, candidates, "log evidence, auto prior")


def run_mixture_workflow(
    problem: MixtureProblem, result: Result, column_names: list[str], rng: np.random.Generator
) -> Workflow:
    """Run the workflow's steps for a mixture. Its posterior has no closed form, so they use only Monte Carlo.

    Parameters
    ----------
    problem : MixtureProblem
        The data, the number of components and the prior.
    result : Result
        The agreement test, with NUTS's draws.
    column_names : list of str
        The names of the data's columns.
    rng : numpy.random.Generator
        The source of random numbers.

    Returns
    -------
    Workflow
    """
    if problem.row_weights is not None or len(problem.x) > MAX_ROWS:
        total_weight = len(problem.x) if problem.row_weights is None else problem.row_weights.sum()
        indices, _ = _select_row_indices(len(problem.x), problem.row_weights, total_weight, rng)
        labels = None if problem.labels is None else problem.labels[indices]
        problem = replace(problem, x=problem.x[indices], row_weights=None, labels=labels)

    covariance_type = problem.prior.covariance_type
    candidates = []
    # Gibbs needs a conjugate prior to sample the alternative models, and known labels would determine K.
    if covariance_type.conjugate and problem.labels is None:
        candidates = list(_fit_mixture_candidates(problem.x, problem.n_components, problem.prior, rng))
        result = replace(result, not_checked=[*result.not_checked, "the scores of the workflow's alternative models"])

    covariance_dims = ["column", "other_column"]
    if covariance_type.code[0] == "V" or not covariance_type.conjugate:
        covariance_dims.insert(0, "component")
    covariance_ndim = len(covariance_type.get_packed_shape(problem.n_components, len(column_names)))
    dims = {
        "weights": ["component" if problem.prior.box is None else "component_or_noise"],
        "means": ["component", "column"],
        "covariances": covariance_dims[:covariance_ndim],
        "x": ["row", "column"],
    }
    display = DisplayOptions(column_names, dims=dims, coords={"column": column_names, "other_column": column_names})
    context = WorkflowContext.from_draws(problem.model, result.draws, rng, REDUCED_MAX_DRAWS, display=display)
    return Workflow.run_steps(context, result, candidates, "−BIC/2")


def _select_row_indices(
    row_count: int, weights: Data | None, total_weight: float, rng: np.random.Generator
) -> tuple[Indices, bool]:
    """Return the indices of unweighted rows that represent a weighted table, and whether they represent it exactly.

    With integer weights that total at most `MAX_ROWS`, each row is repeated by its weight. Otherwise rows are sampled.
    """
    repeats = np.ones(row_count) if weights is None else to_floats(weights)
    if total_weight <= MAX_ROWS and np.all(repeats == np.round(repeats)):
        return np.repeat(np.arange(row_count), repeats.astype(int)), bool(repeats.sum() == total_weight)
    sample_size = min(_SUBSAMPLE_SIZE, int(total_weight))
    indices = rng.choice(row_count, sample_size, replace=weights is not None, p=repeats / repeats.sum())
    return np.sort(indices), False


def _select_rows(X: Data, indices: Indices) -> Data:
    """Return the rows of `X` at `indices`. A data frame of any library keeps its type and its column names."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame[indices].to_native() if isinstance(frame, nw.DataFrame) else np.asarray(X)[indices]


def _fit_regression_candidates(
    estimator: BasisRegression, data: TrainingData, loo_X: Data, loo_y: Array, rng: np.random.Generator
) -> Iterator[CandidateModel]:
    """Fit `data` with the same and with other numbers of terms, under the auto prior. LOO uses `loo_X` and `loo_y`.

    A linear fit is compared with polynomials. A fit with a formula or a custom basis has no alternatives.
    """
    if not isinstance(estimator.basis, str) or estimator.formula is not None:
        return
    basis = estimator.fit_.basis
    inputs = zip(estimator.encode_inputs(loo_X).T, basis.families, basis.counts, strict=True)
    # The number of basis functions of each input that is neither categorical nor binary.
    curve_sizes = [size for column, family, size in inputs if family != "levels" and len(np.unique(column)) > 2]
    if estimator.basis == "linear":
        family = "polynomial"
        fitted_terms = 2
    else:
        family = estimator.basis
        fitted_terms = max(curve_sizes, default=1) + 1

    term_counts = {max(fitted_terms // 2, 1), max(fitted_terms - 1, 1), *range(fitted_terms, fitted_terms + 3)}
    max_total_terms = min(len(loo_y) - 2, _MAX_CANDIDATE_TERMS)
    for terms in sorted(term_counts):
        total_terms = basis.term_count - sum(curve_sizes) + len(curve_sizes) * (terms - 1)
        is_feasible = bool(curve_sizes) and 0 < total_terms <= max_total_terms and terms <= MAX_DEGREE
        if terms != fitted_terms and not is_feasible:
            continue
        with warnings.catch_warnings(action="ignore"):
            candidate = clone(estimator).set_params(basis=family, terms=terms, prior="auto").fit(*data)
        predictor = candidate.fit_.predictor
        draws = predictor.posterior.sample(_CANDIDATE_DRAWS, rng)
        means = draws["w"] @ predictor.basis.build_design(candidate.encode_inputs(loo_X)).T + predictor.y_centre
        log_likelihood = stats.norm.logpdf(loo_y, means, draws["sigma"][:, None])
        exact_loo = candidate.leave_one_out(loo_X, loo_y)
        yield CandidateModel(f"{family}, K = {terms}", candidate.log_evidence_, exact_loo, log_likelihood)


def _fit_mixture_candidates(
    x: Array, fitted_count: int, fitted_prior: MixturePrior, rng: np.random.Generator
) -> Iterator[CandidateModel]:
    """Fit `x` (N, D) with `fitted_count` components, one fewer and one more, and sample each fit by Gibbs.

    Each has the default prior, with the covariance type and any noise component of `fitted_prior`.
    −BIC/2 approximates the log evidence.
    """
    covariance_type = fitted_prior.covariance_type
    has_noise = fitted_prior.box is not None
    for n_components in range(max(fitted_count - 1, 1), fitted_count + 2):
        candidate = GaussianMixture(
            n_components, covariance_type=covariance_type, noise=has_noise, tol=1e-6, random_state=rng
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                candidate.fit(x)
        except NoMaximumError:
            continue
        if len(
            candidate.collinear_columns_.dependent_indices
        ):  # it dropped collinear columns, so its likelihood is not comparable
            continue
        inliers = x[candidate.predict(x) >= 0]
        means = np.nanmean(inliers, axis=0)
        variances = np.nanvar(inliers, axis=0)
        prior = MixturePrior.default(means, variances, n_components, covariance_type)
        prior = replace(prior, box=candidate.mixture_.box)
        initial_states = candidate.mixture_[None][np.zeros(_GIBBS_CHAINS, dtype=int)]
        chains = gibbs(x, prior, initial_states, _GIBBS_CHAIN_LENGTH, rng, warm_up=_GIBBS_WARM_UP)
        log_likelihood = compute_log_densities(x, subsample_draws(chains, _CANDIDATE_DRAWS)).T
        yield CandidateModel(f"K = {n_components}", -candidate.bic_ / 2, None, log_likelihood)
