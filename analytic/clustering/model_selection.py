"""Choosing the number of components and the covariance type, by BIC or ICL.

A full search for every model would cost too much. So `screen_models` gives each a rough fit, and the `SelectionTable`
decides which of them are searched further.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from bayestwin.analytic.clustering import degeneracy, em, search
from bayestwin.analytic.clustering.config import SearchConfig
from bayestwin.analytic.clustering.covariance import CovarianceCodes, CovarianceType
from bayestwin.analytic.clustering.data_summary import DataSummary, NoMaximumError, RepeatedValuesError
from bayestwin.analytic.clustering.em import EMProblem, EMRun, PruningRule
from bayestwin.analytic.clustering.expectation import compute_totals
from bayestwin.analytic.clustering.initialization import Initializer
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.clustering.search import FitBatch
from bayestwin.analytic.numerics.arrays import Array

Criterion = Literal["bic", "icl"]
type ModelKey = tuple[int, CovarianceType]
"""A number of components and a covariance type."""

_TOO_FEW_ROWS = "there are too few rows for BIC to compare components that each have their own correlations"
_TIE_DIGITS = 4  # of scores that agree to this many decimals, the one that was tried first is chosen


@dataclass(frozen=True)
class CandidateModel:
    """One row of the selection table. Lower BIC and ICL are better."""

    components: int
    covariance_type: CovarianceType
    log_likelihood: float = np.nan
    bic: float = np.inf
    icl: float = np.inf
    problem: str | None = None  # why it was rejected
    on_repeated_values: bool = field(default=False, repr=False)  # whether one column's repeated values are the cause
    fit: Mixture | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_error(cls, model: ModelKey, error: NoMaximumError) -> CandidateModel:
        """Return the row of a `model` that was rejected with this `error`."""
        return cls(*model, problem=str(error), on_repeated_values=isinstance(error, RepeatedValuesError))

    @property
    def model(self) -> ModelKey:
        """The number of components and the covariance type."""
        return self.components, self.covariance_type

    def score(self, criterion: Criterion) -> float:
        """Return the BIC or the ICL, as `criterion` says."""
        return self.bic if criterion == "bic" else self.icl


@dataclass(frozen=True)
class SelectedModel:
    """The model with the best score, and its final run of EM."""

    run: EMRun
    final: CandidateModel
    prior: MixturePrior | None
    candidates: list[CandidateModel]
    box_scale: float = 1.0  # the widths of the noise component's box, over the columns' ranges


def rank_models(rows: Sequence[CandidateModel], criterion: Criterion) -> list[CandidateModel]:
    """Return the `rows` that were not rejected, sorted by `criterion` with the best first."""
    fitted = [row for row in rows if not row.problem]
    best_score = min((row.score(criterion) for row in fitted), default=0)
    return sorted(fitted, key=lambda row: round(row.score(criterion) - best_score, _TIE_DIGITS))


def score_fits(problems: Sequence[EMProblem], fits: Mixture) -> list[CandidateModel]:
    """Score `fits` (S,) on all rows. Their S `problems` differ only in covariance type.

    BIC = −2 log L + p log N, and ICL = BIC − 2 Σ log(each row's largest responsibility).
    """
    sums = compute_totals(problems[0].data, fits)
    rows = []
    for i, problem in enumerate(problems):
        log_likelihood = float(sums.log_likelihood[i])
        bic = float(-2 * log_likelihood + problem.parameter_count * np.log(problem.summary.total_weight))
        icl = bic - 2 * float(sums.log_certainty[i])
        rows.append(CandidateModel(*problem.model, log_likelihood, bic, icl, fit=fits[i]))
    return rows


class SelectionTable:
    """The best fit so far of each model. A model whose every fit collapses has an infinite score and a reason."""

    def __init__(self, summary: DataSummary, criterion: Criterion, has_noise: bool, config: SearchConfig) -> None:
        self._summary = summary
        self._criterion: Criterion = criterion
        self._has_noise = has_noise
        self._config = config
        self._rows: dict[ModelKey, CandidateModel] = {}
        self._final_runs: dict[ModelKey, tuple[EMRun, MixturePrior | None]] = {}

    @property
    def rows(self) -> list[CandidateModel]:
        """All rows, in the order in which their models were first tried."""
        return list(self._rows.values())

    @property
    def ranking(self) -> list[CandidateModel]:
        """The rows that were not rejected, best first."""
        return rank_models(self.rows, self._criterion)

    @property
    def best_score(self) -> float:
        """The lowest value of the criterion so far."""
        return min((row.score(self._criterion) for row in self.rows), default=np.inf)

    def record(self, row: CandidateModel) -> None:
        """Add the row of a new model, or replace that of a known one."""
        self._rows[row.model] = row

    def record_alternative(self, problem: EMProblem, modes: Mixture) -> None:
        """Score the best of the `modes` (S,), after a few steps on all rows if they were found on a subsample."""
        fit = modes[0]
        if not self._summary.exact:
            fit = em.run_to_convergence(
                problem, modes, self._config.alternative_steps, self._config.ranking_tol
            ).mixture
        self.record(*score_fits([problem], fit[None]))

    def record_final_run(self, problem: EMProblem, run: EMRun) -> None:
        """Score a model's final run, which makes it eligible for selection."""
        self._final_runs[problem.model] = (run, problem.prior)
        self.record(*score_fits([problem], run.mixture[None]))

    def prune_types(self, covariance_types: list[CovarianceType], n_components: int) -> list[CovarianceType]:
        """Return the `covariance_types` that are still worth screening with `n_components`."""
        if not self._rows:
            return covariance_types
        if n_components * self._config.min_rows_per_component > self._summary.total_weight:
            return []
        return [covariance_type for covariance_type in covariance_types if not self._should_abandon(covariance_type)]

    def schedule_searches(self) -> Iterator[tuple[CandidateModel, float]]:
        """Yield each model to search next, with the effort to spend. The caller records each result before going on.

        The leader and its close alternatives get a reduced effort. Then the leader gets a full search, until the
        leader is a model that has had one.
        """
        contenders = [row for row in self.ranking if self._is_contender(row)][: self._config.max_alternatives + 1]
        if len(contenders) > 1:
            for row in contenders:
                yield row, self._config.alternative_effort
        while self.ranking and self.ranking[0].model not in self._final_runs:
            yield self.ranking[0], 1.0

    def select_best(self) -> SelectedModel:
        """Return the leader after `schedule_searches` ends. Raise `NoMaximumError` if every model was rejected."""
        ranking = self.ranking
        if not ranking:
            raise NoMaximumError(self.rows[0].problem)
        run, prior = self._final_runs[ranking[0].model]
        return SelectedModel(run, ranking[0], prior, self.rows)

    def _is_contender(self, row: CandidateModel) -> bool:
        """Return whether a better search could make this row the leader. A subsample's fit has more to gain."""
        margin = self._config.alternative_margin
        if not self._summary.exact:
            parameter_count = row.covariance_type.count_parameters(
                row.components, len(self._summary.mean), self._has_noise
            )
            overfit = self._config.subsample_overfit_factor * parameter_count / len(self._summary.subsamples[-1].x)
            margin += self._summary.total_weight * (overfit + self._config.early_stop_loss)
        return row.score(self._criterion) - self.best_score < margin

    def _should_abandon(self, covariance_type: CovarianceType) -> bool:
        """Return whether this type's score has stopped falling with K, or falls too slowly to reach the best."""
        rows = [row for row in self.rows if row.covariance_type == covariance_type]
        scores = [row.score(self._criterion) for row in rows]
        if len(scores) - 1 - np.argmin(scores) >= self._config.max_stalled_counts:
            return True
        if len(scores) < 3 or not np.isfinite(scores[-3:]).all():
            return False
        best = min(self.rows, key=lambda row: row.score(self._criterion))
        deficit = min(scores) - best.score(self._criterion)
        projected_gain = self._config.max_stalled_counts * (scores[-3] - scores[-1])
        return rows[-1].components > best.components and deficit > max(projected_gain, self._config.min_abandon_margin)


def screen_models(
    table: SelectionTable, problems: list[EMProblem], initializer: Initializer, n_init: int | None
) -> None:
    """Record a rough fit for each covariance type of one K, at far less than the cost of a search for each.

    Parameters
    ----------
    table : SelectionTable
        Holds the rows for smaller K, and receives the new ones.
    problems : list of EMProblem
        One for each covariance type, all with the same number of components.
    initializer : Initializer
    n_init : int or None
        The user's number of starts, or None to choose it by cost.
    """
    # A batch shares one prior, and each type has its own.
    batches = [problems] if problems[0].prior is None else [[problem] for problem in problems]
    for batch in batches:
        rows = {row.model: row for row in map(_reject_infeasible, batch) if row is not None}
        feasible = [problem for problem in batch if problem.model not in rows]
        if feasible:
            fits = _fit_all_types(table, feasible, initializer, n_init)
            rows |= {row.model: row for row in _score_screening_fits(table, feasible, fits)}
        for problem in batch:
            table.record(rows[problem.model])


def _reject_infeasible(problem: EMProblem) -> CandidateModel | None:
    """Return a row that rejects the model if there are too few rows to fit it or to judge it, and otherwise None.

    A few rows always lie near some hyperplane, so a type that can rotate each component finds clusters in noise.
    """
    try:
        problem.require_enough_rows()
    except NoMaximumError as error:
        return CandidateModel.from_error(problem.model, error)
    summary = problem.summary
    covariance_type = problem.covariance_type
    column_count = len(summary.mean)
    correlations_vary = covariance_type.correlated and "V" in covariance_type.code[1:]
    can_rotate = correlations_vary and problem.n_components > 1 and column_count > 1
    min_rows = problem.config.min_rows_per_dimension * (column_count + 1)
    has_few_rows = summary.total_weight / problem.n_components <= min_rows
    if can_rotate and has_few_rows and summary.types_compete and summary.label_counts[0]:
        return CandidateModel(*problem.model, problem=_TOO_FEW_ROWS)
    return None


def _fit_all_types(
    table: SelectionTable, problems: list[EMProblem], initializer: Initializer, n_init: int | None
) -> FitBatch:
    """Return one fit for each of the `problems`, in order: the best valid one, if there is any.

    A good partition is good under most types. So a few scout types try the starts, and every type begins from the best.
    """
    problem = problems[0]
    config = problem.config
    summary = problem.summary
    covariance_codes = np.array([other.covariance_type.code for other in problems])
    log_row_count = np.log(summary.total_weight)
    penalties = {other.covariance_type.code: other.parameter_count * log_row_count / 2 for other in problems}
    best_score = -table.best_score / 2 if summary.exact and problem.prior is None else -np.inf

    def get_penalties(batch_codes: CovarianceCodes) -> Array:
        return np.array([penalties[code] for code in batch_codes])

    def make_pruning(batch_codes: CovarianceCodes) -> PruningRule:
        return replace(problem.pruning, penalties=get_penalties(batch_codes), best_score=best_score)

    starts, start_codes = _draw_screening_starts(problems, initializer, n_init)
    scouts = search.start_batch(problem, starts, start_codes, make_pruning(start_codes))

    order = np.lexsort([get_penalties(scouts.covariance_codes) - scouts.objectives, ~scouts.is_valid])
    best_of_each_scout = np.unique(scouts.covariance_codes[order], return_index=True)[1]
    seeds = order[np.union1d(best_of_each_scout, np.arange(min(config.overall_seed_count, len(order))))]
    partitions = search.relax_covariances(problem, scouts.mixture[seeds])
    seed_indices = np.repeat(np.arange(len(seeds)), len(covariance_codes))
    fits = scouts + search.evaluate_batch(problem, partitions[seed_indices], np.tile(covariance_codes, len(seeds)))

    order = np.lexsort([-fits.objectives, ~fits.is_valid])
    best_of_each_type = (fits.covariance_codes[order] == covariance_codes[:, None]).argmax(axis=1)
    fits = fits[order[best_of_each_type]]
    for level, subsample in enumerate(summary.sorted_subsamples):
        steps = config.short_run_steps if level else config.long_run_steps
        fits = search.run_batch(
            problem, subsample, fits.mixture, covariance_codes, steps, make_pruning(covariance_codes)
        )
    return fits


def _draw_screening_starts(
    problems: list[EMProblem], initializer: Initializer, n_init: int | None
) -> tuple[Mixture, CovarianceCodes]:
    """Return starts (S,), and the scout type that each is run with, (S,)."""
    problem = problems[0]
    config = problem.config
    covariance_codes = [other.covariance_type.code for other in problems]
    correlated = any(other.covariance_type.correlated for other in problems)
    affordable_count = search.count_affordable_starts(problem, correlated, config.screening_effort)
    starts = initializer.draw_starts(problem, n_init or min(affordable_count, config.max_screening_starts))
    scout_codes = [code for code in config.scout_types if code in covariance_codes] or covariance_codes
    return starts, np.resize(scout_codes, len(starts.weights))


def _score_screening_fits(table: SelectionTable, problems: list[EMProblem], fits: FitBatch) -> list[CandidateModel]:
    """Return a row for each of the `problems`. A degenerate fit's row gives the reason instead of a score."""
    problem = problems[0]
    is_first_size = all(row.components == problem.n_components for row in table.rows)
    if problem.prior is not None and not is_first_size:  # a prior keeps even an empty component from collapsing
        sizes = compute_totals(problem.data, fits.mixture).n[0, : problem.n_components]
        if sizes.min() < degeneracy.COUNT_TOLERANCE:
            return [CandidateModel(*problem.model, problem=degeneracy.EMPTIED)]
    rows = score_fits(problems, fits.mixture)
    for i in np.flatnonzero(~fits.is_valid):
        rows[i] = CandidateModel.from_error(rows[i].model, problems[i].diagnose_collapse(fits.mixture[i : i + 1]))
    return rows
