"""Two labelled groups in one dimension. With the labels known, each group is one Gaussian."""

from typing import Any

import numpy as np

from bayestwin.analytic import gaussian, mixture
from bayestwin.analytic.numerics.arrays import Array, Indices
from bayestwin.comparisons import style
from bayestwin.comparisons.reporting.figures import clusters
from bayestwin.comparisons.studies import Lesson, StudySettings, data, run_as_script, setting
from bayestwin.models import gaussian as twin


class Settings(StudySettings):
    size: int = setting(200, "the number of points in each group", ge=5, le=1000)
    gap: float = setting(5, "the distance between the groups' means; their sds are 1.5 and 2", ge=0, le=100)
    centre: float = setting(0, "m₀, the prior mean of each group's mean")
    count: float = setting(0.1, "κ₀: the prior sample size of each mean, in points", gt=0)
    dof: float = setting(3, "ν₀: the degrees of freedom of each variance's prior", gt=0)
    scale: float = setting(3, "Ψ₀, the scale of that prior, as a sum of squares", gt=0)

    @property
    def prior(self) -> dict[str, Any]:
        """The normal-inverse-Wishart prior, as keyword arguments for either twin."""
        return {
            "centre": np.array([self.centre]),
            "count": self.count,
            "scale": np.array([[self.scale]]),
            "dof": self.dof,
        }


def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "Two labelled groups",
        "When we know each point's group, what is left to learn?",
        r"\sigma_k^2 \sim \mathrm{InvGamma}(\nu_0 / 2, \Psi_0 / 2), \quad \mu_k \sim \mathcal{N}(m_0, "
        r"\sigma_k^2 / \kappa_0)",
        r"x_n \sim \mathcal{N}(\mu_k, \sigma_k^2) \text{ for each point of group } k",
        summary="Only each group's mean and variance. The groups are two separate problems. The prior is conjugate: "
        "each posterior has the same form, with updated parameters. The table compares it with the maximum-likelihood "
        "estimate (MLE).",
    )
    lesson.show_twins([gaussian.mle, gaussian.posterior], twin.model)
    x, labels, group_names = data.generate_two_groups(lesson.seed, settings.size, settings.gap)
    prior = gaussian.NormalInverseWishart(**settings.prior)
    rows = []
    for group, name in enumerate(group_names):
        members = x[labels == group]
        posterior = gaussian.posterior(members, prior)
        model = twin.model(members, **settings.prior)
        lesson.verify(posterior, model, case=name)

        mean, variance = gaussian.mle(members)
        lower, upper = posterior.interval(0.9)[:, 0]
        expected_variance = posterior.moments()[0]["covariance"]
        rows.append([name, mean.item(), lower, upper, variance.item(), expected_variance.item()])

    _plot_densities(lesson, x, labels, group_names)
    lesson.table("Estimates", ["group", "mean: MLE", "5%", "95%", "variance: MLE", "posterior mean"], rows)
    lesson.workflow(model, exact_loo=gaussian.leave_one_out(members, posterior), column_names=["x"])


def calibration(settings: Settings, rng: np.random.Generator) -> dict[str, Any]:
    """Return the arguments of `calibrate` for the closed form, under the prior in `settings`."""
    prior = gaussian.NormalInverseWishart(**settings.prior)
    return {
        "model": twin.model(np.zeros((30, 1)), **settings.prior),
        "posterior": lambda data: gaussian.posterior(data["x"], prior),
        "replications": 600,
    }


def _plot_densities(lesson: Lesson, x: Array, labels: Indices, group_names: list[str]) -> None:
    indicators = np.eye(2)[labels]
    weights, means, covariances = mixture.m_step(x, indicators)  # with known labels, this is each group's MLE
    caption = "Each group's fitted density, weighted by its fraction of the data, above its points."
    with lesson.figure("densities", caption) as ax:
        clusters.plot_densities(x[:, 0], indicators, weights, means[:, 0], covariances[:, 0, 0], ax, group_names)
        ax.set(xlabel="x", ylabel="density")
        style.add_legend_above(ax)


if __name__ == "__main__":
    run_as_script()
