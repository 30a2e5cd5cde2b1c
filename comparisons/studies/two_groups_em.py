"""The two groups without their labels: expectation–maximisation (EM), iteration by iteration."""

import contextlib
from typing import Any

import numpy as np

from bayestwin.analytic.clustering.gibbs import gibbs
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.mixture import MixtureParameters, e_step, em, m_step
from bayestwin.analytic.numerics.arrays import Array
from bayestwin.comparisons import style
from bayestwin.comparisons.estimators.mixtures.compare import compare_em_fit
from bayestwin.comparisons.partitions import compute_rand_index
from bayestwin.comparisons.reporting.figures import clusters
from bayestwin.comparisons.studies import (
    ALPHA,
    Lesson,
    SettingError,
    StudySettings,
    data,
    run_as_script,
    setting,
    tiny_mixture,
)
from bayestwin.comparisons.workflow.fits import run_mixture_workflow
from bayestwin.models import mixture as twin


class Settings(StudySettings):
    size: int = setting(200, "the number of points in each group", ge=30, le=1000)
    gap: float = setting(5, "the distance between the groups' means; their sds are 1.5 and 2", ge=2, le=100)
    start: tuple[float, float] = setting((-5, -3), "the two initial means of EM")


def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "The same points without labels",
        "Can we find two groups without being told which point is in which?",
        r"x_n \sim \sum_k \pi_k\, \mathcal{N}(\mu_k, \Sigma_k)",
        r"r_{nk} \propto \pi_k\, \mathcal{N}(x_n \mid \mu_k, \Sigma_k), \quad N_k = \sum_n r_{nk}",
        r"\pi_k = \frac{N_k}{N}, \quad \mu_k = \frac{1}{N_k} \sum_n r_{nk} x_n, "
        r"\quad \Sigma_k = \frac{1}{N_k} \sum_n r_{nk} (x_n - \mu_k)(x_n - \mu_k)^\top",
        summary="EM (expectation–maximisation) alternates two steps. The E step computes each point's "
        "responsibilities r: its probability of belonging to each Gaussian, or component. The M step refits each "
        "component to the points, weighted by r. PyMC instead marginalizes the labels: it sums over them.",
    )
    lesson.show_twins([e_step, m_step, em], twin.model)
    rng = lesson.rng
    x, labels, _ = data.generate_two_groups(lesson.seed, settings.size, settings.gap)
    path = _run_em(x, settings.start)
    parameters, log_likelihood = path[-1]
    responsibilities, _ = e_step(x, *parameters)

    comparison = compare_em_fit(x, parameters, log_likelihood, alpha=ALPHA, seed=rng)
    result = lesson.record("", comparison.to_strict_result() if settings.are_defaults else comparison.result)

    _plot_iterations(lesson, x, path)
    _plot_log_likelihood(lesson, path)
    em_rand_index = compute_rand_index(labels, responsibilities.argmax(axis=1))
    nuts_rand_index = compute_rand_index(labels, comparison.membership.argmax(axis=1))
    lesson.say(
        f"EM took {len(path) - 1} iterations. The adjusted Rand index compares two partitions: it is 1 for the true "
        f"groups, and about 0 for random ones. EM's is {em_rand_index:.3f} and NUTS's {nuts_rand_index:.3f}: where the "
        "groups overlap, no method can recover every label."
    )
    if lesson.with_workflow:
        lesson.attach_workflow(run_mixture_workflow(comparison.problem, result, ["x"], rng))


def calibration(settings: Settings, rng: np.random.Generator) -> dict[str, Any]:
    """Return the arguments of `calibrate` for the Gibbs sampler.

    It uses the prior of tiny-mixture, because this study's own depends on the data.
    """
    prior = tiny_mixture.Settings().prior

    def sample(x: Array, size: int, rng: np.random.Generator) -> Mixture:
        initial_states = prior.to_distribution(2).sample(rng, (size,))
        return gibbs(x, prior, initial_states, 1, rng, warm_up=60)[:, 0]

    return tiny_mixture.build_calibration_arguments(sample, prior, row_count=24)


def _run_em(x: Array, initial_means: tuple[float, float]) -> list[tuple[MixtureParameters, float]]:
    """Return EM's path from equal weights and unit variances. Raise `SettingError` if the start is degenerate."""
    if initial_means[0] == initial_means[1]:
        raise SettingError(
            f"start has {initial_means[0]:g} twice, and EM cannot separate identical components; "
            "give two different means"
        )
    weights = np.full(2, 0.5)
    means = np.array(initial_means)[:, None]
    covariances = np.ones((2, 1, 1))
    with np.errstate(all="ignore"), contextlib.suppress(ValueError):  # an empty or singular component
        path = em(x, weights, means, covariances, tol=1e-13)
        fit, log_likelihood = path[-1]
        if np.isfinite(log_likelihood) and fit.weights.min() * len(x) > 2:
            return path
    raise SettingError(
        f"with start={initial_means[0]:g},{initial_means[1]:g}, one component collapses onto at most two points; "
        "choose means nearer to the data"
    )


def _plot_iterations(lesson: Lesson, x: Array, path: list[tuple[MixtureParameters, float]]) -> None:
    iterations = np.minimum([0, 1, 5, 20, 50, len(path)], len(path) - 1)
    caption = "EM from its initial values to convergence. Each point is shaded by its responsibilities."
    with lesson.figure("steps", caption, 2, 3, sharex=True) as axes:
        for ax, iteration in zip(axes.flat, iterations, strict=True):
            (weights, means, covariances), _ = path[iteration]
            responsibilities, _ = e_step(x, weights, means, covariances)
            clusters.plot_densities(x[:, 0], responsibilities, weights, means[:, 0], covariances[:, 0, 0], ax)
            ax.set(title=f"iteration {iteration}", xlabel="x", ylabel="density")
        style.add_legend_above(axes[0, 0])


def _plot_log_likelihood(lesson: Lesson, path: list[tuple[MixtureParameters, float]]) -> None:
    with lesson.figure("likelihood", "The log-likelihood never decreases, though it can converge slowly.") as ax:
        ax.plot(range(1, len(path)), [log_likelihood for _, log_likelihood in path[1:]], ".-")
        ax.set(xscale="log", xlabel="iteration", ylabel="log-likelihood")


if __name__ == "__main__":
    run_as_script()
