"""The Monte Carlo checks of a mixture: NUTS against the conjugate update, and against Gibbs.

The conjugate update. Give each draw labels for the rows, from their probabilities under it. If both twins are right,
the draw then follows the closed-form posterior given those labels, so its normal scores are standard normal. That
holds in any mode, but only for the draws as they come: relabelling the components would bias the scores.

Gibbs. A chain sometimes visits a minor mode, whose components no relabelling matches. So the two samplers are
compared on the mixture's log density at some rows, which needs no labels. No draw is left out.
"""

import itertools
from dataclasses import replace

import numpy as np
from scipy import linalg

from bayestwin.analytic.clustering.expectation import run_e_step
from bayestwin.analytic.clustering.gibbs import gibbs
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.arrays import Array
from bayestwin.comparisons.claim import SCORE_CAP, Claim
from bayestwin.comparisons.draws.diagnostics import CONVERGENCE, diagnose_chains
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.estimators.mixtures import draw_statistics
from bayestwin.comparisons.estimators.mixtures.draw_statistics import map_draws
from bayestwin.comparisons.estimators.mixtures.modes import Modes
from bayestwin.comparisons.estimators.mixtures.twin import MixtureProblem
from bayestwin.comparisons.monte_carlo.check import check, check_samplers
from bayestwin.comparisons.parameters.layout import Layout
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Resolution, Result, Verdict, merge_results

UPDATE = "NUTS against the conjugate update"
GIBBS = "Gibbs against NUTS"
_MAX_GROWTH = 2  # a factor on the number of draws: with a larger one, the check would take minutes
_GROUP_SIZE = 8  # scores that are tested together: a search among more directions would need more draws

_GIBBS_CHAINS = 32
_PILOT_DRAWS = 500  # per chain
_WARM_UP_SWEEPS = 100  # to leave the mode, and the same number again to choose the rows by
_MAX_COMPARED_ROWS = 5  # each further row costs resolution, and adds little
_MAX_CANDIDATE_ROWS = 2000
_MIN_UNEXPLAINED_FRACTION = 0.7  # of the sd of a row's log density, given the rows that were chosen before it
_TARGET_ESS_RATIO = 2  # of Gibbs to NUTS: Gibbs's draws are cheaper, and the test has the Monte Carlo error of both
_MAX_DRAW_RATIO = 16  # Gibbs draws for each NUTS draw
_MAX_CELLS = 120_000  # that those Gibbs draws may process: under a millisecond
_MAX_GIBBS_DRAWS = 15_000  # per chain
_CHUNK_DRAWS = 1000  # per chain at a time, which bounds the memory


class MonteCarloCheck:
    """The two Monte Carlo checks of NUTS's draws for `problem`. The Gibbs chains start at `modes.highest`.

    The checks split `alpha` equally, and each aims for `resolution`. The result has the coarser of the two that they
    reach. `rng` draws the labels and the Gibbs chains.
    """

    def __init__(
        self, problem: MixtureProblem, modes: Modes, alpha: float, resolution: Resolution, rng: np.random.Generator
    ) -> None:
        self._problem = problem
        self._is_multimodal = bool(modes.alternative_note)
        self._rng = rng
        self._alpha = alpha
        self._resolution = resolution
        self._gibbs = GibbsReference(problem, modes.highest, rng)

    def run(self, draws: Mixture, divergences: int) -> Result:
        """Test NUTS's `draws` (chain, draw), which must not be relabelled and have this many `divergences`."""
        update_result = self._check_conjugate_update(draws, divergences)
        if update_result.diagnostics.failure:
            return update_result
        gibbs_result = self._gibbs.compare(draws, divergences, self._alpha / 2, self._resolution)
        worst = gibbs_result.worst_check
        is_nearly_resolved = (
            gibbs_result.growth_factor < _MAX_GROWTH and gibbs_result.diagnostics.rhat <= CONVERGENCE.max_rhat_to_agree
        )
        # If neither holds, the chains have not converged and nothing explains it.
        mixes_slowly = self._is_multimodal or bool(gibbs_result.statistics)
        if mixes_slowly and gibbs_result.verdict == Verdict.INCONCLUSIVE and not is_nearly_resolved:
            omitted = f"{GIBBS}, as the chains move too slowly between groupings of the rows ({worst.detail})"
            return replace(update_result, not_checked=[omitted], alpha=self._alpha)
        if self._is_multimodal and gibbs_result.verdict == Verdict.DISAGREE:
            worst = worst.wrap(CheckReason.MULTIMODAL, Verdict.INCONCLUSIVE)
        elif gibbs_result.verdict == Verdict.AGREE:
            worst = worst.wrap(CheckReason.SAMPLERS_MATCH, row_count=len(self._gibbs.points))
        gibbs_result = _report_as(gibbs_result, replace(worst, type=CheckType.GIBBS, label=GIBBS))
        return merge_results([update_result, gibbs_result], self._alpha)

    def _check_conjugate_update(self, draws: Mixture, divergences: int) -> Result:
        scores = compute_conditional_scores(self._problem, draws, self._rng)
        groups = [dict(group) for group in itertools.batched(scores.items(), _GROUP_SIZE, strict=False)]
        alpha = self._alpha / 2 / len(groups)
        results = []
        for group in groups:
            standard_normal = Claim(dict.fromkeys(group, 0.0), np.eye(len(group)), family="normal")
            results.append(check(standard_normal, Draws(group, divergences), alpha=alpha, resolution=self._resolution))
        result = merge_results(results, self._alpha)
        worst = result.worst_check
        if result.verdict == Verdict.AGREE:
            worst = worst.wrap(CheckReason.CONJUGATE_UPDATE_MATCHES, count=len(scores))
        return _report_as(result, replace(worst, type=CheckType.CONJUGATE_UPDATE, label=UPDATE))


def _report_as(result: Result, only_check: CheckResult) -> Result:
    """Return `result` with `only_check`. Its hints and notes are dropped, as they would refer to scores."""
    return replace(result, checks=[only_check], hints=[], notes=[], not_checked=[])


def compute_conditional_scores(problem: MixtureProblem, draws: Mixture, rng: np.random.Generator) -> dict[str, Array]:
    """Return each parameter's normal score (chain, draw), by name, for the `draws` of `problem`.

    The scores are under the conjugate posterior, given row labels that `rng` samples for each draw.
    """
    prior = problem.prior

    def compute_scores(chunk: Mixture) -> Array:
        sums = run_e_step(problem.data, chunk, rng, prior.covariance_type.correlated)
        posterior = prior.update(sums.to_moments(chunk)).with_noise_rows(sums.n_noise)
        return np.moveaxis(posterior.normal_scores(chunk), 2, 0)

    scores = np.clip(map_draws(compute_scores, draws), -SCORE_CAP, SCORE_CAP)
    labels = Layout.from_examples(draws[0, :50].to_values(prior.covariance_type)).labels
    return {f"z({label})": scores[..., index] for index, label in enumerate(labels)}


class GibbsReference:
    """Gibbs chains for `problem` that start at `mode`, and are extended until their ESS exceeds NUTS's."""

    def __init__(self, problem: MixtureProblem, mode: Mixture, rng: np.random.Generator) -> None:
        self._problem = problem
        self._rng = rng
        starts = mode[None][np.zeros(_GIBBS_CHAINS, dtype=int)]
        warm_up = gibbs(
            problem.x, problem.prior, starts, _WARM_UP_SWEEPS, rng, warm_up=_WARM_UP_SWEEPS, labels=problem.labels
        )
        self._state = warm_up[:, -1]
        self.points = _select_informative_rows(problem.x, warm_up)  # (M, D)
        self._labels = [f"log density {number}" for number in range(1, len(self.points) + 1)]
        self._log_densities = np.empty((_GIBBS_CHAINS, 0, len(self.points)))
        cell_count = len(problem.x) * (mode.means.size + len(mode.weights))
        self._max_draw_ratio = float(np.clip(_MAX_CELLS / cell_count, 1, _MAX_DRAW_RATIO))
        self._draw_ratio: float | None = None  # of Gibbs's draws to NUTS's

    def compare(self, draws: Mixture, divergences: int, alpha: float, resolution: Resolution) -> Result:
        """Compare NUTS's `draws` (chain, draw) with the Gibbs chains, on the log densities at `points`.

        `divergences` is NUTS's count. `alpha` and `resolution` are passed to `check_samplers`.
        """
        nuts_values = draw_statistics.compute_log_predictive(self.points, draws)
        if self._draw_ratio is None:
            gibbs_efficiency = self._measure_efficiency(self._extend_chains(_PILOT_DRAWS))
            nuts_efficiency = self._measure_efficiency(nuts_values)
            ratio = float(np.nan_to_num(_TARGET_ESS_RATIO * nuts_efficiency / gibbs_efficiency, nan=1))
            self._draw_ratio = min(ratio, self._max_draw_ratio)
        draw_count = int(self._draw_ratio * nuts_values[..., 0].size / _GIBBS_CHAINS)
        gibbs_values = self._extend_chains(min(draw_count, _MAX_GIBBS_DRAWS))
        sample = Draws(self._split_by_label(nuts_values), divergences)
        return check_samplers(self._split_by_label(gibbs_values), sample, alpha=alpha, resolution=resolution)

    def _measure_efficiency(self, values: Array) -> float:
        """Return the ESS per draw of `values` (chain, draw, M)."""
        diagnostics = diagnose_chains(values, self._labels)
        return diagnostics.ess / diagnostics.draws

    def _split_by_label(self, values: Array) -> dict[str, Array]:
        return dict(zip(self._labels, np.moveaxis(values, 2, 0), strict=True))

    def _extend_chains(self, draw_count: int) -> Array:
        """Return the log densities (chain, draw, M), after running each chain to at least `draw_count` draws."""
        problem = self._problem
        while self._log_densities.shape[1] < draw_count:
            chunk_size = min(draw_count - self._log_densities.shape[1], _CHUNK_DRAWS)
            run = gibbs(problem.x, problem.prior, self._state, chunk_size, self._rng, warm_up=0, labels=problem.labels)
            self._state = run[:, -1]
            new_values = draw_statistics.compute_log_predictive(self.points, run)
            self._log_densities = np.concatenate([self._log_densities, new_values], axis=1)
        return self._log_densities


def _select_informative_rows(x: Array, draws: Mixture) -> Array:
    """Return the rows of `x` whose log densities vary most independently over the `draws`, by pivoted QR."""
    candidates = x[:: len(x) // _MAX_CANDIDATE_ROWS + 1]
    log_densities = draw_statistics.compute_log_predictive(candidates, draws[:, ::10]).reshape(-1, len(candidates))
    centred = log_densities - log_densities.mean(axis=0)
    factor, order = linalg.qr(centred / np.linalg.norm(centred, axis=0), mode="r", pivoting=True)
    unexplained_fractions = np.abs(np.diag(factor))[:_MAX_COMPARED_ROWS]
    return np.asarray(candidates[order[: np.sum(unexplained_fractions > _MIN_UNEXPLAINED_FRACTION)]])
