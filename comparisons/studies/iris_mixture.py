"""Three Gaussians on iris: EM, Gibbs and NUTS."""

from dataclasses import replace

import numpy as np

from bayestwin.analytic import GaussianMixture, MixturePrior, gaussian, mixture
from bayestwin.analytic.numerics.arrays import Array
from bayestwin.comparisons import style
from bayestwin.comparisons.estimators.mixtures.compare import compare_mixture
from bayestwin.comparisons.estimators.mixtures.draw_statistics import check_label_recovery
from bayestwin.comparisons.partitions import build_contingency_table
from bayestwin.comparisons.reporting.figures import clusters
from bayestwin.comparisons.studies import ALPHA, Lesson, StudySettings, data, run_as_script, setting
from bayestwin.comparisons.workflow.fits import run_mixture_workflow
from bayestwin.models import mixture as twin

SEPAL_WIDTH = 1  # column indices
PETAL_LENGTH = 2


class Settings(StudySettings):
    components: int = setting(3, "K, the number of Gaussians", ge=2, le=5)
    concentration: float = setting(4, "α: the Dirichlet prior's pseudo-count for each component", ge=1)
    count: float = setting(0.1, "κ₀: the prior sample size of each mean, in flowers", gt=0)


def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "A mixture on iris",
        "Do the measurements alone reveal the three species?",
        r"x_n \sim \sum_k \pi_k\, \mathcal{N}(\mu_k, \Sigma_k), \quad \pi \sim \mathrm{Dirichlet}(\alpha)",
        r"\Sigma_k \sim \mathrm{InvWishart}(\mathrm{diag}(s^2) / K^2,\ D + 2), "
        r"\quad \mu_k \sim \mathcal{N}(\bar x,\ \Sigma_k / \kappa_0)",
        summary="The D = 4 columns have means x̄ and variances s². "
        "Expectation–maximisation (EM) finds the K Gaussians, or components, of maximum likelihood without seeing the "
        "species. The posterior has a closed form only given each flower's label: its component. A Gibbs sampler uses "
        "that: it draws the labels and the parameters in turn. NUTS must agree with it.",
    )
    lesson.show_twins([mixture.e_step, mixture.m_step, mixture.posterior], twin.model)
    flowers = data.load_iris()
    x, species, species_names = flowers
    prior = MixturePrior.default(x.mean(axis=0), x.var(axis=0), settings.components)
    prior = replace(prior, concentration=settings.concentration, count=settings.count)

    # EM finds only a local maximum, so it starts from the best of the estimator's restarts.
    estimator = GaussianMixture(settings.components, random_state=lesson.rng).fit(x)
    start = mixture.m_step(x, estimator.predict_proba(x))
    fit, log_likelihood = mixture.em(x, *start)[-1]
    responsibilities, _ = mixture.e_step(x, *fit)
    concentration = np.full(settings.components, prior.concentration)
    _, components = mixture.posterior(x, responsibilities, concentration, prior.component_prior)

    comparison = compare_mixture(estimator, x, prior=prior, alpha=ALPHA, seed=lesson.rng)
    em_labels = responsibilities.argmax(axis=1)
    nuts_labels = comparison.membership.argmax(axis=1)
    em_check = check_label_recovery("NUTS against EM", em_labels, nuts_labels, 0.95)
    species_check = check_label_recovery("NUTS against species", species, nuts_labels, 0.88)
    result = lesson.record(
        "", comparison.to_strict_result(em_check, species_check) if settings.are_defaults else comparison.result
    )

    _plot_fits(lesson, flowers, fit, responsibilities)
    _plot_uncertainty(lesson, responsibilities, comparison.membership)
    lesson.say(f"EM's log-likelihood is {log_likelihood:.4f}.")
    counts = build_contingency_table(np.array(species_names)[species], em_labels)
    lesson.table("Species against EM's clusters", ["species", *(f"cluster {k}" for k in counts)], counts.itertuples())
    petal_lengths = zip(
        range(settings.components),
        fit.means[:, PETAL_LENGTH],
        [component.centre[PETAL_LENGTH] for component in components],
        comparison.draws.means[..., PETAL_LENGTH].mean(axis=(0, 1)),
        strict=True,
    )
    lesson.table("Mean petal length, in cm", ["cluster", "EM", "posterior given EM's clusters", "NUTS"], petal_lengths)
    if lesson.with_workflow:
        lesson.attach_workflow(run_mixture_workflow(comparison.problem, result, data.IRIS_COLUMNS, lesson.rng))


def _plot_fits(
    lesson: Lesson, flowers: data.LabelledData, fit: mixture.MixtureParameters, responsibilities: Array
) -> None:
    x, species, species_names = flowers
    columns = [PETAL_LENGTH, SEPAL_WIDTH]
    mean, covariance = gaussian.mle(x)
    majority_species = (responsibilities.T @ np.eye(3)[species]).argmax(axis=1)
    panels = {
        "one Gaussian": (mean[None], covariance[None], [style.GREY]),
        f"{len(fit.weights)} Gaussians": (fit.means, fit.covariances, [style.PALETTE[k] for k in majority_species]),
    }
    caption = (
        "One Gaussian beside the mixture, with ellipses that hold 90% of each Gaussian's probability. "
        "Each has the colour of its majority species."
    )
    with lesson.figure("fits", caption, 1, 2, sharex=True, sharey=True) as axes:
        for ax, (title, (means, covariances, colours)) in zip(axes, panels.items(), strict=True):
            clusters.plot_groups(x[:, columns], species, species_names, ax)
            clusters.plot_ellipses(means[:, columns], covariances[:, columns][:, :, columns], ax, colours=colours)
            ax.set(title=title, xlabel="petal length (cm)", ylabel="sepal width (cm)")
            ax.label_outer()
        style.add_legend_above(axes[0])


def _plot_uncertainty(lesson: Lesson, responsibilities: Array, membership: Array) -> None:
    caption = (
        "The uncertainty of each flower's label. The first 50 are setosa. Unlike EM, "
        "the posterior includes the uncertainty in the components' parameters."
    )
    with lesson.figure("uncertainty", caption) as ax:
        style.add_legend_above(clusters.plot_uncertainty(membership, responsibilities, ax))


if __name__ == "__main__":
    run_as_script()
