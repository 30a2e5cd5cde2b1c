"""The exact posterior of a small mixture, summed over every labelling of its points."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bayestwin.analytic import mixture
from bayestwin.analytic.clustering.enumeration import ExactPosterior, compute_log_joint
from bayestwin.analytic.clustering.expectation import compute_log_densities
from bayestwin.analytic.clustering.gibbs import gibbs, relabel
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.numerics.arrays import Array, Values
from bayestwin.comparisons import Claim, Result, check, style
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.estimators.mixtures import draw_statistics, identities
from bayestwin.comparisons.estimators.mixtures.identities import verify_gibbs
from bayestwin.comparisons.estimators.mixtures.twin import MixtureProblem
from bayestwin.comparisons.monte_carlo.moments import check_expectations
from bayestwin.comparisons.monte_carlo.nuts_check import (
    CHAIN_COUNT,
    MAX_DRAWS,
    PILOT_LENGTH,
    build_datatree,
    draw_until_resolved,
)
from bayestwin.comparisons.reporting.figures import clusters, curves
from bayestwin.comparisons.result import FINE_RESOLUTION
from bayestwin.comparisons.studies import ALPHA, Lesson, StudySettings, run_as_script, setting
from bayestwin.comparisons.workflow.context import REDUCED_MAX_DRAWS, DisplayOptions, WorkflowContext
from bayestwin.comparisons.workflow.steps.loo import CandidateModel
from bayestwin.comparisons.workflow.workflow import Workflow
from bayestwin.models import mixture as twin


class Settings(StudySettings):
    points: int = setting(12, "N, the number of points: the sum has 2ᴺ terms", ge=3, le=16)
    gap: float = setting(2.4, "the distance between the two groups' means; their sd is 0.9", ge=0, le=8)
    concentration: float = setting(4, "α: the Dirichlet prior's pseudo-count for each component", ge=1)
    count: float = setting(0.5, "κ₀: the prior sample size of each mean, in points", gt=0)

    @property
    def prior(self) -> MixturePrior:
        return MixturePrior(self.concentration, centre=np.zeros(1), count=self.count, scale=np.array([[4.0]]), dof=5.0)


PREDICTIVE_POINTS = np.linspace(-4, 4, 17)[:, None]  # at which the predictive density is checked
_MAX_STATISTIC_DRAWS = 40_000  # about this many draws estimate the co-clustering and the predictive density
_GIBBS_CHAIN_FACTOR = 16  # Gibbs runs this many times as many chains as NUTS, each that much shorter
_GIBBS_PILOT_LENGTH = 1000


def sort_components(draws: Mixture) -> Values:
    """Return the weights, means and sds of `draws`, sorted by the means so that label switching has no effect."""
    order = draws.means[..., 0].argsort(axis=-1)
    columns = {"weights": draws.weights, "means": draws.means[..., 0], "sds": draws.cholesky_factors[..., 0, 0]}
    return {name: np.take_along_axis(column, order, axis=-1) for name, column in columns.items()}


def compare_with_exact(
    exact: ExactPosterior, x: Array, draws: Mixture, rng: np.random.Generator, divergences: int = 0
) -> Result:
    """Compare a sampler's `draws` (chain, draw) for the data `x` with the `exact` posterior.

    The parameters, the co-clustering probabilities and the predictive density are all compared. `rng` draws from the
    exact posterior, and `divergences` is the sampler's count of them.
    """
    claim = Claim(sample=lambda size, rng: sort_components(exact.sample(size, rng)))
    result = check(
        claim, Draws(sort_components(draws), divergences), alpha=ALPHA / 2, resolution=FINE_RESOLUTION, seed=rng
    )
    stride = max(draws.weights[..., 0].size // _MAX_STATISTIC_DRAWS, 1)
    thinned = draws[:, ::stride]
    pair_probabilities = exact.co_clustering[np.tril_indices(len(x), -1)]
    densities = np.exp(draw_statistics.compute_log_predictive(PREDICTIVE_POINTS, thinned))
    checks = [
        check_expectations(
            "co-clustering", pair_probabilities, draw_statistics.compute_co_clustering(x, thinned), ALPHA / 4
        ),
        check_expectations("predictive density", exact.predictive(PREDICTIVE_POINTS), densities, ALPHA / 4),
    ]
    return replace(result, checks=result.checks + checks)


def list_largest_terms(x: Array, exact: ExactPosterior, term_count: int = 4) -> list[list[str | float]]:
    """Return the `term_count` most probable labellings of `x` under `exact`, with their probabilities and means."""
    concentration = np.full(2, exact.prior.concentration)
    prior = exact.prior.component_prior
    labellings = exact.membership.argmax(axis=1)[np.argsort(-exact.probabilities)]
    rows: list[list[str | float]] = []
    for labels in labellings[labellings[:, 0] == 0][:term_count]:
        probability = np.exp(compute_log_joint(x, labels, concentration, prior) - exact.log_evidence)
        _, components = mixture.posterior(x, np.eye(2)[labels], concentration, prior)
        rows.append([" ".join(map(str, labels)), probability, *(component.centre.item() for component in components)])
    return rows


def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "The exact posterior of a tiny mixture",
        "What would a mixture's posterior be, if we could try every way to label the points?",
        r"x_n \sim \pi_1\, \mathcal{N}(\mu_1, \sigma_1^2) + \pi_2\, \mathcal{N}(\mu_2, \sigma_2^2)",
        r"p(\theta \mid x) = \sum_z p(z \mid x)\, p(\theta \mid x, z), \quad p(x) = \sum_z p(x, z)",
        summary=f"{settings.points} points have {2**settings.points:,} labellings z, which assign each "
        "point to a component. Given one, the posterior of the parameters θ has a closed form. Their weighted sum is "
        "the exact posterior, against which two samplers are tested: NUTS, and a Gibbs sampler, which draws z and θ "
        "in turn.",
    )
    lesson.show_twins([mixture.posterior, compute_log_joint], twin.model)
    prior = settings.prior
    rng = lesson.rng
    signs = np.where(np.arange(settings.points) < settings.points // 2, -1, 1)
    x = np.sort(rng.normal(signs * settings.gap / 2, 0.9))[:, None]
    exact = ExactPosterior.from_data(x, 2, prior)
    problem = MixtureProblem(x, 2, prior)
    sampler = problem.build_sampler(None, rng)
    nuts_draws: list[Mixture] = []  # of each run

    def run_nuts(chain_length: int | None) -> Result:
        run = sampler.sample(chain_length or PILOT_LENGTH)
        draws = problem.to_mixtures(run.points)
        nuts_draws.append(draws)
        result = compare_with_exact(exact, x, draws, rng, int(run.stats["diverging"].sum()))
        density_checks = identities.compare_densities(problem, run, rng, exact.log_evidence)
        pivot = Mixture.of(np.full(2, 0.5), np.array([[-1.0], [1.0]]), np.ones((2, 1, 1)))
        tree = build_datatree(problem.model, dict(relabel(draws, pivot).to_values(prior.covariance_type)), run)
        return replace(result, checks=density_checks + result.checks, draws=tree)

    def run_gibbs(nuts_chain_length: int | None) -> Result:
        chain_length = nuts_chain_length // _GIBBS_CHAIN_FACTOR if nuts_chain_length else _GIBBS_PILOT_LENGTH
        initial_states = prior.to_distribution(2).sample(rng, (_GIBBS_CHAIN_FACTOR * CHAIN_COUNT,))
        return compare_with_exact(exact, x, gibbs(x, prior, initial_states, chain_length, rng), rng)

    result = lesson.record("NUTS", draw_until_resolved(run_nuts, MAX_DRAWS, margin=1.15))
    lesson.record("Gibbs", draw_until_resolved(run_gibbs, 2 * MAX_DRAWS, margin=1.15))
    lesson.record("Gibbs steps", verify_gibbs(x, 2, prior, alpha=ALPHA, seed=rng))

    stride = nuts_draws[-1].weights.shape[1] // 2000 + 1
    plotted_draws = nuts_draws[-1][:, ::stride]
    _plot_co_clustering(lesson, exact, x, plotted_draws)
    _plot_predictive(lesson, exact, x, plotted_draws)
    lesson.say(f"The log evidence, log p(x), is {exact.log_evidence:.6f}.")
    lesson.table(
        "The largest terms of the sum. Each has an equal term with 0 and 1 swapped",
        ["labels z", "p(z | x)", "mean of group 0", "mean of group 1"],
        list_largest_terms(x, exact),
    )
    if lesson.with_workflow:
        candidates = [_build_candidate(x, k, prior, rng) for k in (1, 2)]
        context = WorkflowContext.from_draws(
            problem.model,
            result.draws,
            rng,
            REDUCED_MAX_DRAWS,
            exact_loo=candidates[1].exact_loo,
            display=DisplayOptions(["x"]),
        )
        lesson.attach_workflow(Workflow.run_steps(context, result, candidates), case=0)


def calibration(settings: Settings, rng: np.random.Generator) -> dict[str, Any]:
    """Return the arguments of `calibrate` for the exact sum, under the prior in `settings`."""
    prior = settings.prior

    def sample(x: Array, size: int, rng: np.random.Generator) -> Mixture:
        return ExactPosterior.from_data(x, 2, prior).sample(size, rng)

    return build_calibration_arguments(sample, prior, row_count=10)


def build_calibration_arguments(sample: Callable[..., Mixture], prior: MixturePrior, row_count: int) -> dict[str, Any]:
    """Return the arguments of `calibrate` for a sampler `sample(x, size, rng)`, under `prior`, on `row_count` points.

    The order of the components is arbitrary, so the ranked quantities do not depend on it.
    """

    def compute_quantities(values: Values) -> Values:
        densities = compute_log_densities(
            np.array([[-2.0], [0.0], [2.0]]), Mixture.from_values(values, prior.covariance_type)
        )
        return {"largest weight": values["weights"].max(axis=1), "log density": densities.T}

    return {
        "model": MixtureProblem(np.zeros((row_count, 1)), 2, prior).model,
        "posterior": lambda data: Claim(
            sample=lambda size, rng: sample(data["x"], size, rng).to_values(prior.covariance_type)
        ),
        "quantities": compute_quantities,
    }


def _build_candidate(x: Array, components: int, prior: MixturePrior, rng: np.random.Generator) -> CandidateModel:
    """Return the model with this many `components`. Its exact LOO is the evidence with each row over that without."""
    posterior = ExactPosterior.from_data(x, components, prior)
    loo_posteriors = (ExactPosterior.from_data(np.delete(x, row, axis=0), components, prior) for row in range(len(x)))
    exact_loo = posterior.log_evidence - np.array([loo_posterior.log_evidence for loo_posterior in loo_posteriors])
    log_likelihood = compute_log_densities(x, posterior.sample(4000, rng)).T
    return CandidateModel(f"K = {components}", posterior.log_evidence, exact_loo, log_likelihood)


def _plot_co_clustering(lesson: Lesson, exact: ExactPosterior, x: Array, draws: Mixture) -> None:
    sampled = np.eye(len(x))
    pairs = np.tril_indices(len(x), -1)
    sampled[pairs] = draw_statistics.compute_co_clustering(x, draws).mean(axis=(0, 1))
    sampled.T[pairs] = sampled[pairs]
    caption = "The co-clustering probability: that two points, in order of x, belong to the same component."
    with lesson.figure("co-clustering", caption, 1, 2) as axes:
        clusters.plot_matrix(exact.co_clustering, "exact", axes[0])
        clusters.plot_matrix(sampled, "NUTS", axes[1])
        axes[1].figure.colorbar(axes[1].images[0], ax=axes, label="probability")


def _plot_predictive(lesson: Lesson, exact: ExactPosterior, x: Array, draws: Mixture) -> None:
    grid = np.linspace(-5, 5, 61)[:, None]
    with lesson.figure("predictive", "The posterior predictive density: that of a new point, given the data.") as ax:
        densities = {
            "exact": exact.predictive(grid),
            "NUTS": np.exp(draw_statistics.compute_log_predictive(grid, draws)).mean(axis=(0, 1)),
        }
        curves.plot_lines(grid[:, 0], densities, ax)
        curves.plot_points(x[:, 0], np.zeros(len(x)), ax)
        ax.set(xlabel="x", ylabel="density")
        style.add_legend_above(ax)


if __name__ == "__main__":
    run_as_script()
