"""A search for other modes of the posterior and of the likelihood. A chain or an optimizer finds only its own."""

from dataclasses import dataclass, replace

import numpy as np

from bayestwin.analytic import NoMaximumError
from bayestwin.analytic.clustering.data_summary import DataSummary
from bayestwin.analytic.clustering.em import EMProblem
from bayestwin.analytic.clustering.expectation import compute_responsibilities
from bayestwin.analytic.clustering.gibbs import relabel
from bayestwin.analytic.clustering.initialization import Initializer
from bayestwin.analytic.clustering.intervals import MAX_OVERFITTING, measure_overlap
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.clustering.search import find_modes, plan_search, run_batch
from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.comparisons.estimators.mixtures.twin import MixtureProblem
from bayestwin.comparisons.partitions import compute_rand_index

MIN_GAIN = 0.05  # in log-likelihood: a smaller gain is under a tenth of a unit of BIC
_MAX_ALTERNATIVE_DROP = 3.0  # in log density: a mode with a twentieth of the density still matters
_MAX_ALTERNATIVE_RAND_INDEX = 0.9  # below this it is another clustering, and not the same one with a few rows moved
_EM_STEPS = 600  # from each mode
_EM_TOLERANCE = 1e-7  # per row


@dataclass(frozen=True)
class Modes:
    """The result of a search for other modes, on a problem's rows."""

    highest: Mixture  # of the posterior, numbered like the fit
    alternative_note: str | None  # describes another clustering that the posterior gives weight to
    better: Mixture | None  # a fit that beats the given one on these rows, by its own objective
    was_searched: bool = True
    is_better_overfitted: bool = False  # whether every better fit is a spurious maximum

    @classmethod
    def from_search(
        cls, problem: MixtureProblem, fit: Mixture, fit_prior: MixturePrior | None, rng: np.random.Generator
    ) -> Modes:
        """Run EM on `problem` from dispersed starts, drawn from `rng`, and compare the modes with `fit`.

        The twin's prior keeps the components from collapsing. Each mode is then refined under the fit's own objective,
        whose prior is `fit_prior`, or None for maximum likelihood.
        """
        x = problem.x
        covariance_type = problem.prior.covariance_type
        names = [f"x{index}" for index in range(x.shape[1])]
        n_labels = 0 if problem.labels is None else int(problem.labels.max()) + 1
        try:
            data_summary = DataSummary.from_table(problem.data, len(x), rng, names, n_labels)
            em_problem = EMProblem(
                problem.data, data_summary, problem.n_components, covariance_type, to_floats(0), problem.prior, fit.box
            )
            initializer = Initializer(data_summary, rng, covariance_type.correlated, em_problem.config)
            budget = plan_search(em_problem)
            starts = initializer.draw_starts(em_problem, budget.start_count)
            other_modes = find_modes(em_problem, starts, budget, initializer)
            modes = problem.find_mode(fit)[None].concatenate(other_modes)
        except NoMaximumError:  # a subsample can leave a column constant
            return cls(problem.find_mode(fit), None, None, was_searched=False)
        log_densities = problem.log_joint(modes.to_values(covariance_type))
        highest = modes[0]
        if log_densities.max() > log_densities[0] + MIN_GAIN:
            highest = problem.find_mode(modes[int(log_densities.argmax())])

        fit_problem = replace(em_problem, floor=np.finfo(float).eps * data_summary.core_scales[1], prior=fit_prior)
        starts = fit[None].concatenate(modes)
        fits = run_batch(
            fit_problem,
            problem.data,
            starts,
            fit_problem.make_codes(len(starts.weights)),
            _EM_STEPS,
            tol=_EM_TOLERANCE,
        )
        gains = np.where(fits.is_valid, fits.objectives - fits.objectives[0], -np.inf)
        better_fits = [fits.mixture[index] for index in np.argsort(-gains) if gains[index] > MIN_GAIN]

        def is_well_determined(mixture: Mixture) -> bool:
            overlap = measure_overlap(problem.data, mixture, covariance_type, data_summary.total_weight)
            return overlap.overfitting <= MAX_OVERFITTING

        well_determined = better_fits if fit_prior else list(filter(is_well_determined, better_fits))
        better = next(iter(well_determined or better_fits), None)
        if not n_labels:
            highest = relabel(highest[None], fit)[0]
        is_overfitted = bool(better_fits and not well_determined)
        return cls(
            highest, _describe_alternative_mode(x, modes, log_densities), better, is_better_overfitted=is_overfitted
        )


def _describe_alternative_mode(x: Array, modes: Mixture, log_densities: Array) -> str | None:
    """Return a note on the highest of `modes` (M,) that clusters `x` differently from the first, if it matters.

    The first mode is the one nearest to the fit.
    """
    fit_labels, *other_labels = compute_responsibilities(x, modes).argmax(axis=2).T
    gains = log_densities[1:] - log_densities[0]
    for gain, labels in sorted(zip(gains, other_labels, strict=True), key=lambda pair: -pair[0]):
        if not gain > -_MAX_ALTERNATIVE_DROP:
            continue
        index = compute_rand_index(fit_labels, labels)
        if index < _MAX_ALTERNATIVE_RAND_INDEX:
            prefix = f"Under the twin's prior, other clusters (Rand index {index:.2f} against these) have a mode"
            if gain > MIN_GAIN:
                return f"{prefix} that is higher, by {gain:.3g} in log density. The samplers started there."
            return f"{prefix} nearly as high: its log density is lower by {abs(gain):.2g}."
    return None
