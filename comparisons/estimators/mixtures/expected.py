"""The twin's value of each number that follows from a mixture's parameters, on all rows, and the audit of a fit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import stats

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering.intervals import Intervals
from bayestwin.analytic.clustering.model_selection import CandidateModel, Criterion, rank_models
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.comparisons.estimators.audit import (
    EPSILON,
    EXACT,
    ROUNDING_FACTOR,
    Audit,
    CheckGroup,
    ExpectedValue,
    ReportedValues,
    audit_values,
)
from bayestwin.comparisons.estimators.mixtures import likelihood
from bayestwin.comparisons.estimators.mixtures.likelihood import Objective, Point, Totals
from bayestwin.comparisons.estimators.mixtures.modes import MIN_GAIN, Modes
from bayestwin.comparisons.estimators.mixtures.summary import LEADING_MODEL_COUNT
from bayestwin.comparisons.estimators.rows import CHECKED_ROWS, UserRows, add_feature_names
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Verdict
from bayestwin.models.variants.constrained_mixture import get_covariance_code

_MAX_OPTIMIZED_PARAMETERS = 2000  # the optimizer's preconditioner is a square matrix of this size
_MAX_SELECTION_CELLS = 3e7  # rows × columns × the components of all the candidate models: a second or two
_COPY_TOLERANCE = 1e-9  # in sds, or of a weight, for parameters that are only copied
_FACTOR_TOLERANCE = 1e-6  # the same, for covariances that were decomposed into their axes and multiplied out again
_MAX_HESSIAN_CELLS = 2e8  # rows × means × parameters, for the twin's Hessian: a few seconds
_FAR_TAIL_PROBABILITY = 1e-9  # of the χ² distribution, beyond which a row is far from a component
_SCORE_TOLERANCE = 0.1  # in BIC or ICL: how closely the models that were not chosen are fitted

_INTERVAL_QUANTITIES = ("the weight's interval", "the mean's interval", "the sd's interval")
_INTERVAL_TOLERANCE = 0.005  # as a fraction of the width, since both twins take finite differences of a gradient
_MAX_INTERVAL_ERROR = 0.1  # the same: an interval that the twin knows less precisely is not checked
_MIN_NOISE_ROWS = 0.1  # a noise weight of fewer rows is on its bound, where its curvature says nothing
_MIN_DOF_FRACTION = 0.1  # of a cluster's rows that remain as degrees of freedom once its mean is fitted


@dataclass(frozen=True)
class ReportedFit:
    """A mixture's parameters, and the values that are reported for them."""

    mixture: Mixture
    prior: MixturePrior | None  # under which it is a MAP, if any
    reported: Sequence[ReportedValues]
    estimator: GaussianMixture | None = None  # whose attributes and predictions are audited too
    candidates: Sequence[CandidateModel] = ()  # the selection table
    is_regularized: bool = False  # whether `reg_covar` moved the variances away from the maximum
    criterion: Criterion = "bic"
    intervals: Intervals | None = None
    box_scale: float = 1.0  # the widths of the noise component's box, over the columns' ranges

    @classmethod
    def from_estimator(
        cls, fitted: GaussianMixture, reported: Sequence[ReportedValues] = (), intervals: Intervals | None = None
    ) -> ReportedFit:
        """Return the fit of the estimator `fitted`, with any further `reported` values and its `intervals`."""
        covariances = fitted.covariance_type_.sklearn_layout.unpack(fitted.covariances_, *fitted.means_.shape)
        mixture = Mixture.of(fitted.weights_, fitted.means_, covariances, fitted.mixture_.box)
        return cls(
            mixture,
            fitted.prior_,
            reported,
            estimator=fitted,
            candidates=fitted.selection_,
            is_regularized=bool(fitted.reg_covar),
            criterion=fitted.criterion,
            intervals=intervals,
            box_scale=fitted.noise_box_scale_,
        )


class FitAuditor:
    """Checks a reported `fit` against the twin's likelihood on all the rows of `data`.

    `data`'s y is each row's known component, counted from 1, or 0. `prior` gives the twin its covariance type.
    A prior density is part of the objective only if the fit is a MAP, and then it is the fit's own.
    """

    def __init__(self, fit: ReportedFit, data: UserRows, prior: MixturePrior) -> None:
        self._fit = fit
        self._data = data
        self._prior = fit.prior or prior
        self._covariance_type = prior.covariance_type
        self._box = None if fit.mixture.box is None else fit.box_scale * likelihood.compute_ranges(data)
        self._objective, self._totals, self._fit_value = self._evaluate_mixture(fit.mixture)
        self.point = self._objective.point

    def audit(self, rng: np.random.Generator) -> Audit:
        """Compare every reported value with the twin's, and check from a start drawn by `rng` that it is a maximum."""
        x = self._data.subsample(CHECKED_ROWS).x
        x = x[~np.isnan(x).all(axis=1)]
        assignments = compute_expected_assignments(self.point, x)
        groups = [
            self._build_likelihood_group(),
            CheckGroup("assignments", CheckReason.FIT_ASSIGNMENTS_MATCH, assignments, {"row_count": len(x)}),
            self._build_selection_group(),
        ]
        reported = list(self._fit.reported)
        if self._fit.estimator is not None:
            reported.insert(0, _collect_estimator_values(self._fit.estimator, x))
        audit = audit_values(groups, reported)
        not_checked = []
        if self._fit.intervals:
            audit += self._audit_intervals(self._fit.intervals)
            not_checked.append(
                "how near the intervals are to the exact posterior's, as both twins take Laplace's approximation"
            )
        if len(self._fit.candidates) > 1:
            not_checked.append("whether the models that were tried and not chosen have better fits")
        return audit + self._audit_maximum(rng) + Audit(not_checked=not_checked)

    def check_best_mode(self, modes: Modes) -> Audit:
        """Check whether `modes.better`, which was found on a subsample, is better than the fit on all rows too.

        An overfitted model has many spurious maxima, and no search finds them all. So a higher one is reported,
        but only a well-determined one counts against the fit.
        """
        if not modes.was_searched:
            return Audit(
                not_checked=["whether a better fit exists, as the subsample has too few different values to search"]
            )
        gain = 0.0
        if modes.better is not None:
            _, _, better_value = self._evaluate_mixture(modes.better)
            gain = better_value - self._fit_value
        if not gain > MIN_GAIN:
            return Audit([CheckResult(CheckType.BEST_MODE, Verdict.AGREE, CheckReason.NO_BETTER_MODE)])
        if modes.is_better_overfitted:
            reason = f"a second search found an overfitted one whose log-likelihood is higher by {gain:.3g}"
            return Audit(not_checked=[f"whether the fit is the highest of the likelihood's maxima: {reason}"])
        objective_name = "log posterior density" if self._fit.prior else "log-likelihood"
        figures = {"objective": objective_name, "gain": gain}
        return Audit([CheckResult(CheckType.BEST_MODE, Verdict.INCONCLUSIVE, CheckReason.BETTER_MODE, figures)])

    def _evaluate_mixture(self, mixture: Mixture) -> tuple[Objective, Totals, float]:
        """Return the twin's objective near `mixture`, and its totals and its value at `mixture`."""
        objective = Objective(self._data, replace(mixture, box=self._box), self._prior, self._fit.prior is not None)
        (totals,) = likelihood.compute_totals([objective.point], self._data)
        return objective, totals, totals.log_likelihood + objective.log_prior

    def _audit_intervals(self, intervals: Intervals) -> Audit:
        total_weight = self._totals.total_weight
        reason = CheckReason.FIT_INTERVALS_MATCH_GIVEN_LABELS
        variances = None
        if intervals.allow_for_overlap:
            parameter_count = _count_parameters(self._covariance_type, self.point)
            if parameter_count * self._totals.n_rows * self.point.means.size > _MAX_HESSIAN_CELLS:
                return Audit(not_checked=[f"{name}, as the rows are too many" for name in _INTERVAL_QUANTITIES])
            variances = self._objective.compute_posterior_variances(total_weight)
            reason = CheckReason.FIT_INTERVALS_MATCH
        equal_volumes = self._covariance_type.code[0] == "E"
        expected = _compute_expected_intervals(
            self.point, variances, equal_volumes, total_weight, intervals.probability
        )
        return audit_values([CheckGroup("intervals", reason, expected)], [collect_interval_values(intervals)])

    def _audit_maximum(self, rng: np.random.Generator) -> Audit:
        if _count_parameters(self._covariance_type, self.point) > _MAX_OPTIMIZED_PARAMETERS:
            omitted = f"whether the fit is a maximum, as it has over {_MAX_OPTIMIZED_PARAMETERS:,} parameters"
            return Audit(not_checked=[omitted])
        check = self._objective.check_maximum(self._fit_value, self._totals.total_weight, rng)
        if self._fit.is_regularized and check.verdict == Verdict.DISAGREE:
            check = check.wrap(CheckReason.REGULARIZED_FIT, Verdict.INCONCLUSIVE)
        return Audit([check])

    def _build_likelihood_group(self) -> CheckGroup:
        """Return the expected parameters, log-likelihood, BIC and ICL."""
        weights, means, covariances, box = self.point
        sds = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
        relative_tolerance = _FACTOR_TOLERANCE if self._covariance_type.rotated else _COPY_TOLERANCE
        expected = {
            "the weight": ExpectedValue(weights / self.point.all_weights.sum(), _COPY_TOLERANCE),
            "the noise weight": ExpectedValue(0.0 if box is None else self.point.all_weights[-1], _COPY_TOLERANCE),
            "the mean": ExpectedValue(means, _COPY_TOLERANCE * sds),
            "the sd": ExpectedValue(sds, relative_tolerance * sds),
            "the covariance": ExpectedValue(covariances, relative_tolerance * sds[:, None] * sds[..., None]),
            "the covariance type": ExpectedValue(get_covariance_code(self._covariance_type)),
            "the number of components": ExpectedValue(len(weights)),
        }
        criteria, tolerance = _compute_criteria(self._covariance_type, self.point, self._totals)
        expected |= {f"the {name}": ExpectedValue(value, tolerance) for name, value in criteria.items()}
        figures = {"row_count": int(self._totals.n_rows)}
        return CheckGroup("likelihood", CheckReason.FIT_LIKELIHOOD_MATCHES, expected, figures)

    def _get_candidate_point(self, model: CandidateModel) -> Point:
        """Return the parameters of the candidate `model`. Those of the chosen one are the reported fit's."""
        has_same_type = get_covariance_code(model.covariance_type) == get_covariance_code(self._covariance_type)
        is_chosen = has_same_type and model.components == len(self.point.means)
        if is_chosen or not model.fit:
            return self.point
        return Point(model.fit.weights, model.fit.means, model.fit.covariances, self._box)

    def _build_selection_group(self) -> CheckGroup:
        """Return the expected log-likelihood, BIC and ICL of each candidate that was fitted, in the table's order."""
        models = [model for model in self._fit.candidates if not model.problem]
        points = [self._get_candidate_point(model) for model in models]
        is_affordable = self._totals.n_rows * sum(point.means.size for point in points) <= _MAX_SELECTION_CELLS
        all_totals: Sequence[Totals | None] = [None] * len(models)
        if is_affordable and len(models) > 1:
            all_totals = likelihood.compute_totals(points, self._data)
        values = np.full((len(models), 3), np.nan)
        tolerances = np.full((len(models), 1), np.inf)
        for index, (model, point, model_totals) in enumerate(zip(models, points, all_totals, strict=True)):
            totals = self._totals if point is self.point else model_totals
            if totals:
                criteria, tolerances[index] = _compute_criteria(model.covariance_type, point, totals)
                values[index] = list(criteria.values())

        unchecked_reason = "the rows are too many"
        criterion = self._fit.criterion.upper()
        chosen_criteria, _ = _compute_criteria(self._covariance_type, self.point, self._totals)
        pairs = zip(models, points, strict=True)
        names = np.array(
            [f"{len(point.weights)} {get_covariance_code(model.covariance_type)}" for model, point in pairs]
        )
        leading = [models.index(model) for model in rank_models(models, self._fit.criterion)[:LEADING_MODEL_COUNT]]
        rejected_sizes = [model.components for model in self._fit.candidates if model.problem]
        expected = {
            "a tried model": ExpectedValue(names),
            "a tried model's log-likelihood": ExpectedValue(values[:, 0], tolerances[:, 0], unchecked_reason),
            "a tried model's BIC or ICL": ExpectedValue(values[:, 1:], tolerances, unchecked_reason),
            "the size of a model that was set aside": ExpectedValue(rejected_sizes),
            "a leading model": ExpectedValue(names[leading]),
            "a leading model's numbers": ExpectedValue(values[leading], tolerances[leading], unchecked_reason),
            "the chosen model's score": ExpectedValue(chosen_criteria[criterion], _SCORE_TOLERANCE),
        }
        if len(models) < 2:  # nothing was chosen, so these only repeat the fit's own numbers
            return replace(self._build_likelihood_group(), expected=expected)
        reason = CheckReason.FIT_CANDIDATES_MATCH if is_affordable else CheckReason.FIT_CHOICE_MATCHES
        return CheckGroup("choice of model", reason, expected, {"model_count": len(models), "criterion": criterion})


def compute_expected_assignments(point: Point, x: Array, known: Array | None = None) -> dict[str, ExpectedValue]:
    """Return, by quantity, the expected cluster, probabilities and scores of the rows `x` (N, D) under `point`.

    `known` (N,) is each row's component, counted from 1, or 0. All quantities are NaN for a row with no value.
    """
    component_count = len(point.weights)
    probabilities, log_densities = _compute_row_probabilities(point, x, known)
    gaussian_probabilities = probabilities
    gaussian_log_densities = log_densities
    if point.box is not None:
        gaussian_probabilities, gaussian_log_densities = _compute_row_probabilities(point._replace(box=None), x, known)
    tolerance = EXACT + _estimate_rounding_error(point, np.nan_to_num(log_densities))
    gaussian_tolerance = EXACT + _estimate_rounding_error(point, np.nan_to_num(gaussian_log_densities))

    max_probabilities = probabilities.max(axis=1)
    is_tied = (probabilities > (max_probabilities - 2 * tolerance)[:, None]).sum(axis=1) > 1
    components = probabilities.argmax(axis=1)
    clusters = np.where(components < component_count, components, -1)
    is_empty = np.isnan(x).all(axis=1)
    return {
        "the probability": ExpectedValue(gaussian_probabilities, gaussian_tolerance[:, None]),
        "the cluster": ExpectedValue(
            np.where(is_empty, np.nan, clusters), np.where(is_tied, np.inf, 0), "two are tied"
        ),
        "the uncertainty": ExpectedValue(1 - max_probabilities, tolerance),
        "the outlier score": ExpectedValue(probabilities[:, component_count:].sum(axis=1), tolerance),
        "the log density": ExpectedValue(log_densities, tolerance),
        "the far-row flag": _compute_far_flags(point, x),
    }


def _compute_row_probabilities(point: Point, x: Array, known: Array | None) -> tuple[Array, Array]:
    """Return the components' probabilities (N, K) and the log densities (N,), which are NaN for an empty row."""
    has_value = ~np.isnan(x).all(axis=1)
    probabilities = np.full((len(x), len(point.all_weights)), np.nan)
    log_densities = np.full(len(x), np.nan)
    known = None if known is None else known[has_value]
    probabilities.T[:, has_value], log_densities[has_value] = likelihood.compute_responsibilities(
        point, x[has_value], known
    )
    return probabilities, log_densities


def _compute_far_flags(point: Point, x: Array) -> ExpectedValue:
    """Return 1 for each row of `x` (N, D) that is far from every component, 0 for another, and NaN for an empty one."""
    has_value = ~np.isnan(x).all(axis=1)
    distances = likelihood.compute_squared_distances(point, x[has_value])
    thresholds = stats.chi2.isf(_FAR_TAIL_PROBABILITY, np.arange(1, x.shape[1] + 1))
    observed_counts = np.count_nonzero(~np.isnan(x[has_value]), axis=1)
    excess = np.full(len(x), np.nan)
    excess[has_value] = distances / thresholds[observed_counts - 1] - 1
    tolerance = np.where(np.abs(excess) < EXACT, np.inf, 0)
    return ExpectedValue(np.where(has_value, excess > 0, np.nan), tolerance, "the row lies on the threshold")


def get_cluster_indices(clusters: Iterable[object], names: Iterable[object]) -> Array:
    """Return the index in `names` of each of `clusters`: −1 for an outlier, and NaN for an unknown name."""
    indices: dict[object, int] = {-1: -1, "-1": -1, "outlier": -1}
    indices |= {name: index for index, name in enumerate(names)}
    return np.array([indices.get(cluster, np.nan) for cluster in clusters])


def _compute_criteria(covariance_type: str, point: Point, totals: Totals) -> tuple[dict[str, float], float]:
    """Return the log-likelihood, BIC and ICL by name, and their tolerance.

    BIC = −2 log L + p log N, and ICL = BIC − 2 Σ log(each row's largest probability).
    """
    bic = -2 * totals.log_likelihood + _count_parameters(covariance_type, point) * np.log(totals.total_weight)
    criteria = {"log-likelihood": totals.log_likelihood, "BIC": bic, "ICL": bic - 2 * totals.log_certainty}
    mean_log_density = np.array(totals.log_likelihood / totals.total_weight)
    rounding = totals.total_weight * float(_estimate_rounding_error(point, mean_log_density))
    return criteria, EXACT + rounding


def _count_parameters(covariance_type: str, point: Point) -> int:
    """Return the number of free parameters of `point`. A noise component has a weight and a volume."""
    component_count, column_count = point.means.shape
    factor_sizes = (1, column_count - 1, math.comb(column_count, 2))  # of one volume, one shape and one orientation
    copies = {"I": 0, "E": 1, "V": component_count}
    pairs = zip(factor_sizes, get_covariance_code(covariance_type), strict=True)
    covariance_count = sum(size * copies[code] for size, code in pairs)
    return len(point.all_weights) - 1 + point.means.size + covariance_count + int(point.box is not None)


def _estimate_rounding_error(point: Point, log_densities: Array) -> Array:
    """Return the rounding error of `log_densities`. A nearly singular covariance loses digits when multiplied out."""
    sds = np.sqrt(np.diagonal(point.covariances, axis1=1, axis2=2))
    condition = np.linalg.cond(point.covariances / sds[:, None] / sds[..., None]).max()
    separation = (np.ptp(point.means, axis=0) / sds).max()
    return np.asarray(ROUNDING_FACTOR * EPSILON * (condition + separation) * (1 + np.abs(log_densities)))


def _collect_estimator_values(fitted: GaussianMixture, x: Array) -> ReportedValues:
    rows = add_feature_names(fitted, x)
    candidates = [model for model in fitted.selection_ if not model.problem]
    values: dict[str, Any] = {
        "the weight": fitted.weights_,
        "the noise weight": fitted.noise_weight_,
        "the covariance": fitted.mixture_.covariances,
        "the log-likelihood": fitted.log_likelihood_,
        "the BIC": fitted.bic_,
        "the ICL": fitted.icl_,
        "the probability": fitted.predict_proba(rows),
        "the cluster": get_cluster_indices(fitted.predict(rows), fitted.classes_),
        "the outlier score": fitted.outlier_scores(rows),
        "the far-row flag": fitted.is_far_from_clusters(rows),
        "the log density": fitted.score_samples(rows),
        "a tried model's log-likelihood": [model.log_likelihood for model in candidates],
        "a tried model's BIC or ICL": [[model.bic, model.icl] for model in candidates],
    }
    if fitted.prior_ is None:  # a MAP's likelihood can fall as its search goes on
        values["the chosen model's score"] = min(model.score(fitted.criterion) for model in candidates)
    return ReportedValues("in the fit", values)


def collect_interval_values(intervals: Intervals) -> ReportedValues:
    """Return the ends of the `intervals`, by quantity."""
    ends = (intervals.weights, intervals.means, intervals.sds)
    return ReportedValues("in the fit", dict(zip(_INTERVAL_QUANTITIES, ends, strict=True)))


def _compute_expected_intervals(
    point: Point,
    posterior_variances: list[list[Array]] | None,
    equal_volumes: bool,
    total_weight: float,
    probability: float,
) -> dict[str, ExpectedValue]:
    """Return the beta, Student t and inverse-gamma intervals of the weights, means and sds, by quantity.

    `posterior_variances` are from `Objective.compute_posterior_variances`, or None to take the labels as known.
    """
    variances = np.diagonal(point.covariances, axis1=1, axis2=2)
    cluster_sizes = total_weight * point.weights[:, None]
    binomial_variance = point.weights * (1 - point.weights)
    if posterior_variances is None:
        log_variance_variance = np.broadcast_to(2 / cluster_sizes, variances.shape)
        given_labels = [binomial_variance / total_weight, variances / cluster_sizes, log_variance_variance]
        posterior_variances = [given_labels, given_labels, given_labels]
    dof_fraction = np.maximum(1 - 1 / (cluster_sizes.mean() if equal_volumes else cluster_sizes), _MIN_DOF_FRACTION)
    is_weight_on_bound = len(point.weights) == 1 and total_weight * (1 - point.weights[0]) < _MIN_NOISE_ROWS

    def compute_intervals(weight_variance: Array, mean_variance: Array, log_variance_variance: Array) -> list[Array]:
        trials = total_weight if is_weight_on_bound else np.minimum(binomial_variance / weight_variance, total_weight)
        effective_rows = np.maximum(2 / log_variance_variance, 1 / dof_fraction)
        dof = dof_fraction * effective_rows
        weights = stats.beta.interval(probability, trials * point.weights + 0.5, trials * (1 - point.weights) + 0.5)
        means = stats.t.interval(probability, dof, point.means, np.sqrt(mean_variance / dof_fraction))
        sds = np.sqrt(stats.invgamma.interval(probability, dof / 2, scale=effective_rows * variances / 2))
        if len(point.all_weights) == 1:
            weights = np.ones((2, 1))
        return [np.moveaxis(np.asarray(ends), 0, -1) for ends in (weights, means, sds)]

    intervals = [compute_intervals(*estimate) for estimate in posterior_variances]
    expected = {}
    for name, ends, *bounding_ends in zip(_INTERVAL_QUANTITIES, *intervals, strict=True):
        error = np.abs(np.array(bounding_ends) - ends).max(axis=(0, -1))[..., None]
        width = np.diff(ends)
        tolerance = np.where(error > _MAX_INTERVAL_ERROR * width, np.inf, error + _INTERVAL_TOLERANCE * width)
        expected[name] = ExpectedValue(ends, tolerance, "the likelihood is too flat to measure its curvature")
    return expected
