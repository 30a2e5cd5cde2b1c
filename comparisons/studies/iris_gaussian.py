"""One Gaussian on iris: the normal-inverse-Wishart posterior."""

from typing import Any

import numpy as np

from bayestwin.analytic import gaussian
from bayestwin.analytic.numerics.arrays import Array
from bayestwin.comparisons import style
from bayestwin.comparisons.reporting.figures import clusters
from bayestwin.comparisons.studies import Lesson, StudySettings, data, run_as_script, setting
from bayestwin.models import gaussian as twin


class Settings(StudySettings):
    flowers: int = setting(150, "how many of the 150 to use, evenly spaced through the table", ge=5, le=150)
    count: float = setting(0.1, "κ₀: the prior sample size of the mean, in flowers", gt=0)
    dof: float = setting(6, "ν₀: the degrees of freedom of the covariance's prior", gt=3)
    scale: float = setting(1, "the prior's scale matrix Ψ₀ is this times the identity", gt=0)

    @property
    def prior(self) -> dict[str, Any]:
        """The normal-inverse-Wishart prior, as keyword arguments for either twin."""
        centre = np.array([6.0, 3.0, 4.0, 1.0])
        return {"centre": centre, "count": self.count, "scale": self.scale * np.eye(4), "dof": self.dof}


def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "One Gaussian on iris",
        "If the twins agree, does the model fit?",
        r"\Sigma \sim \mathrm{InvWishart}(\Psi_0, \nu_0), \quad \mu \sim \mathcal{N}(m_0, \Sigma / \kappa_0), "
        r"\quad x_n \sim \mathcal{N}(\mu, \Sigma)",
        r"\kappa = \kappa_0 + N, \quad \nu = \nu_0 + N, \quad m = (\kappa_0 m_0 + N \bar x) / \kappa",
        r"\Psi = \Psi_0 + S + \frac{\kappa_0 N}{\kappa} (\bar x - m_0)(\bar x - m_0)^\top",
        summary="Four measurements of N flowers of three species have the mean x̄ and the scatter matrix S, which is "
        "N times their covariance. The prior is conjugate: the posterior has the same form, with updated parameters. "
        "One Gaussian is the wrong model for these data, and both twins solve it correctly.",
    )
    lesson.show_twins(gaussian.posterior, twin.model)
    iris = data.load_iris()
    indices = np.linspace(0, 149, settings.flowers).round().astype(int)
    x = iris.x[indices]

    prior = gaussian.NormalInverseWishart(**settings.prior)
    posterior = gaussian.posterior(x, prior)
    model = twin.model(x, **settings.prior)
    lesson.verify(posterior, model)

    mean, covariance = gaussian.mle(x)
    expected_covariance = posterior.moments()[0]["covariance"]
    _plot_contours(lesson, data.LabelledData(x, iris.labels[indices], iris.group_names), mean, covariance)
    lower, upper = posterior.interval(0.9)
    lesson.table(
        "Means and variances, in cm",
        ["column", "mean: MLE", "5%", "95%", "variance: MLE", "posterior mean"],
        zip(data.IRIS_COLUMNS, mean, lower, upper, np.diag(covariance), np.diag(expected_covariance), strict=True),
    )
    lesson.workflow(model, exact_loo=gaussian.leave_one_out(x, posterior), column_names=data.IRIS_COLUMNS)


def calibration(settings: Settings, rng: np.random.Generator) -> dict[str, Any]:
    """Return the arguments of `calibrate` for the closed form, under the prior in `settings`."""
    prior = gaussian.NormalInverseWishart(**settings.prior)
    return {
        "model": twin.model(np.zeros((30, 4)), **settings.prior),
        "posterior": lambda data: gaussian.posterior(data["x"], prior),
    }


def _plot_contours(lesson: Lesson, flowers: data.LabelledData, mean: Array, covariance: Array) -> None:
    columns = [2, 1]  # petal length and sepal width
    caption = "The ellipses hold 50% and 90% of the fitted Gaussian's probability. Few flowers are near its mean."
    with lesson.figure("contours", caption) as ax:
        clusters.plot_groups(flowers.x[:, columns], flowers.labels, flowers.group_names, ax)
        clusters.plot_ellipses(
            mean[None, columns], covariance[np.ix_(columns, columns)][None], ax, levels=(0.5, 0.9), colours=[style.GREY]
        )
        ax.set(xlabel="petal length (cm)", ylabel="sepal width (cm)")
        style.add_legend_above(ax)


if __name__ == "__main__":
    run_as_script()
