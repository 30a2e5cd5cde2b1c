"""Bayesian polynomial regression on noisy sine data, with a Gaussian prior and known noise."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats
from xarray import DataTree

from bayestwin.analytic import known_noise
from bayestwin.analytic.numerics.arrays import Array
from bayestwin.comparisons import Claim, check, style
from bayestwin.comparisons.reporting.figures import curves
from bayestwin.comparisons.studies import Lesson, StudySettings, run_as_script, setting
from bayestwin.comparisons.studies.data import SINE_GRID, build_polynomial_design, generate_sine
from bayestwin.comparisons.studies.sine_grid import (
    PolynomialFit,
    Sizes,
    Terms,
    add_workflow,
    refuse_singular_settings,
    verify_fits,
)
from bayestwin.models import known_noise as twin


class Settings(StudySettings):
    sizes: Sizes = setting((10, 30, 60), "the number of points in each data set")
    terms: Terms = setting((2, 4, 8), "the number of terms in each polynomial")
    noise_sd: float = setting(0.2, "the sd of the noise that is added to x and to y", ge=1e-6, le=2)
    prior_precision: float = setting(4, "λ: each weight's prior variance is 1/λ", gt=0)
    noise_variance: float = setting(0.2, "σ², the noise variance that the model assumes", gt=0)

    def build_prior(self, terms: int) -> known_noise.Normal:
        """Return the prior N(0, I/λ) of `terms` weights."""
        return known_noise.Normal.of(0, 1 / self.prior_precision, terms)


def fit_twice(x: Array, y: Array, terms: int, settings: Settings) -> PolynomialFit[known_noise.Normal]:
    """Return the closed-form posterior and the PyMC model of a polynomial with `terms` terms, for `x` and `y` (N,)."""
    design = build_polynomial_design(x, terms)
    prior = settings.build_prior(terms)
    noise_sd = np.sqrt(settings.noise_variance)
    posterior = known_noise.posterior(design, y, prior, noise_sd)
    model = twin.model(design, y, prior_mean=prior.mean, prior_covariance=prior.covariance, noise_sd=noise_sd)
    return PolynomialFit(x, y, posterior, model, known_noise.leave_one_out(design, y, posterior, noise_sd))


@refuse_singular_settings()
def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "Bayesian regression with known noise",
        "How sure can we be of a curve, and where?",
        r"w \sim \mathcal{N}(\mu_0, \Sigma_0), \quad y \sim \mathcal{N}(\Phi w, \sigma^2 I)",
        r"w \mid y \sim \mathcal{N}(\mu, \Sigma), \quad \Sigma = (\Phi^\top \Phi / \sigma^2 + \Sigma_0^{-1})^{-1}",
        r"\mu = \Sigma (\Phi^\top y / \sigma^2 + \Sigma_0^{-1} \mu_0)",
        summary="Each row of the design matrix Φ holds 1, x, x², … for one of N points, up to K terms. "
        "The prior has mean 0 and covariance I/λ. The posterior mean is then also the ridge estimate: "
        "least squares with a penalty on large weights.",
    )
    lesson.show_twins(known_noise.posterior, twin.model)

    datasets = [generate_sine(size, lesson.seed, settings.noise_sd) for size in settings.sizes]
    fits = [fit_twice(x, y, terms, settings) for x, y in datasets for terms in settings.terms]
    draws = [result.draws for result in verify_fits(lesson, fits)]

    _plot_posteriors(lesson, fits, draws, len(datasets))
    _show_two_mistakes(lesson, settings, fits[-1].posterior, draws[-1])
    add_workflow(lesson, fits)


@refuse_singular_settings()
def calibration(settings: Settings, rng: np.random.Generator) -> dict[str, Any]:
    """Return the arguments of `calibrate` for the closed form, under the prior in `settings`."""
    x = np.linspace(-5, 5, 30)
    terms = max(settings.terms)
    design = build_polynomial_design(x, terms)
    prior = settings.build_prior(terms)
    noise_sd = np.sqrt(settings.noise_variance)
    return {
        "model": fit_twice(x, np.zeros_like(x), terms, settings).model,
        "posterior": lambda data: known_noise.posterior(design, data["y"], prior, noise_sd),
    }


def _plot_posteriors(
    lesson: Lesson, fits: list[PolynomialFit[known_noise.Normal]], draws: list[DataTree], row_count: int
) -> None:
    caption = (
        "Twenty posterior draws of the curve for each N and K. The closed form's 90% credible band holds the curve at "
        "each x with 90% probability. NUTS's band is dashed."
    )
    layout: dict[str, Any] = {"height": 1 + 1.8 * row_count, "sharex": True, "sharey": True, "squeeze": False}
    with lesson.figure("posteriors", caption, row_count, len(fits) // row_count, **layout) as axes:
        for ax, fit, fit_draws in zip(axes.flat, fits, draws, strict=True):
            curves.plot_points(fit.x, fit.y, ax)
            _plot_curves(ax, fit.posterior, fit.posterior.sample(20, lesson.rng)["w"])
            weights = np.asarray(fit_draws["posterior"]["w"]).reshape(-1, fit.terms)
            curves.plot_sampled_band(SINE_GRID, weights @ build_polynomial_design(SINE_GRID, fit.terms).T, ax)
            ax.set_title(f"N = {len(fit.x)}, K = {fit.terms}")
        style.add_legend_above(axes[0, 0])


def _plot_curves(ax: Axes, posterior: known_noise.Normal, weights: Array) -> None:
    design = build_polynomial_design(SINE_GRID, len(posterior.mean))
    mean, variance = posterior.curve(design)
    curves.plot_band(SINE_GRID, np.array(stats.norm.interval(0.9, mean, np.sqrt(variance))), "closed form, 90%", ax)
    curves.plot_draws(SINE_GRID, weights @ design.T, ax).set(xlabel="x", ylabel="y", ylim=(-2.2, 2.2))
    ax.label_outer()


def _show_two_mistakes(lesson: Lesson, settings: Settings, posterior: known_noise.Normal, draws: DataTree) -> None:
    """Describe two common mistakes in this experiment, and show that `check` detects the second."""
    lesson.say(
        f"A common mistake is to confuse a variance with an sd. The data's noise has sd {settings.noise_sd:g}, and "
        f"this posterior assumes variance {settings.noise_variance:g}, "
        f"which is an sd of {np.sqrt(settings.noise_variance):.2f}. The twins agree under any assumed value, because "
        "both use it. The sine-noise study estimates the noise from the data."
    )

    def sample_independently(size: int, rng: np.random.Generator) -> Array:
        return rng.normal(posterior.mean, np.diag(posterior.covariance), (size, len(posterior.mean)))

    result = check(Claim(sample=sample_independently, names="w"), draws, seed=lesson.rng)
    lesson.say(
        "A second mistake is to draw each weight independently, with its variance passed as the sd. "
        f"Given that sampler, the verdict is “{result.verdict}”. {' '.join(result.hints)}"
    )
    caption = "Joint draws of the weights give curves that match the credible band. Independent draws do not."
    with lesson.figure("mistake", caption, 1, 2, sharey=True) as axes:
        _plot_curves(axes[0], posterior, posterior.sample(20, lesson.rng)["w"])
        _plot_curves(axes[1], posterior, sample_independently(20, lesson.rng))
        axes[0].set_title("right: drawn jointly")
        axes[1].set_title("wrong: independent, variance as sd")
        style.add_legend_above(axes[0])


if __name__ == "__main__":
    run_as_script()
