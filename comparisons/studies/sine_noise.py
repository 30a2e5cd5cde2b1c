"""Bayesian polynomial regression with unknown noise, and the evidence for each number of terms."""

from typing import Any

import numpy as np
from scipy import stats
from xarray import DataTree

from bayestwin.analytic import unknown_noise
from bayestwin.analytic.numerics.arrays import Array, Values
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma
from bayestwin.comparisons import Claim, style
from bayestwin.comparisons.reporting.figures import curves
from bayestwin.comparisons.studies import Lesson, StudySettings, run_as_script, setting
from bayestwin.comparisons.studies.data import build_polynomial_design, generate_sine
from bayestwin.comparisons.studies.sine_grid import (
    PolynomialFit,
    Sizes,
    Terms,
    add_workflow,
    refuse_singular_settings,
    verify_fits,
)
from bayestwin.models import unknown_noise as twin


class Settings(StudySettings):
    sizes: Sizes = setting((10, 30, 60), "the number of points in each data set")
    terms: Terms = setting((2, 4, 8), "the number of terms in each polynomial")
    noise_sd: float = setting(0.2, "the sd of the noise that is added to x and to y", ge=1e-6, le=2)
    reach: float = setting(30, "each term's prior sd at x = ±5, in units of σ", gt=0)
    shape: float = setting(2, "a₀, the shape of the inverse-gamma prior of σ²", gt=0)
    scale: float = setting(0.1, "b₀, the scale of that prior", gt=0)

    def build_prior(self, terms: int) -> NormalInverseGamma:
        """Return the prior of σ² and of `terms` weights. The weight of xᵏ has sd `reach` σ / 5ᵏ."""
        weights = Normal.of(0, (self.reach / 5.0 ** np.arange(terms)) ** 2, terms)
        return NormalInverseGamma(weights, self.shape, self.scale)


def fit_twice(x: Array, y: Array, terms: int, settings: Settings) -> PolynomialFit[NormalInverseGamma]:
    """Return the closed-form posterior and the PyMC model of a polynomial with `terms` terms, for `x` and `y` (N,)."""
    design = build_polynomial_design(x, terms)
    prior = settings.build_prior(terms)
    posterior = unknown_noise.posterior(design, y, prior)
    model = twin.model(
        design,
        y,
        prior_mean=prior.mean,
        prior_covariance=prior.weights.covariance,
        shape=prior.shape,
        scale=prior.scale,
    )
    return PolynomialFit(x, y, posterior, model, unknown_noise.leave_one_out(design, y, posterior))


@refuse_singular_settings()
def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "Regression with unknown noise",
        "Can the data say how many terms they need, and how noisy they are?",
        r"\sigma^2 \sim \mathrm{InvGamma}(a_0, b_0), \quad w \sim \mathcal{N}(\mu_0, \sigma^2 V_0), "
        r"\quad y \sim \mathcal{N}(\Phi w, \sigma^2 I)",
        r"V = (\Phi^\top \Phi + V_0^{-1})^{-1}, \quad \mu = V (\Phi^\top y + V_0^{-1} \mu_0), \quad a = a_0 + N/2",
        r"2b = 2b_0 + \| y - \Phi \mu \|^2 + (\mu - \mu_0)^\top V_0^{-1} (\mu - \mu_0)",
        r"p(y) = (2\pi)^{-N/2} \frac{|V|^{1/2}\, \Gamma(a)\, b_0^{a_0}}{|V_0|^{1/2}\, \Gamma(a_0)\, b^{a}}",
        summary="The evidence, or marginal likelihood, p(y) is the density of the data averaged over the prior. "
        "A model with needless terms spreads that density over more data sets, so the evidence penalizes complexity.",
    )
    lesson.show_twins([unknown_noise.posterior, unknown_noise.compute_log_evidence], twin.model)

    datasets = [generate_sine(size, lesson.seed, settings.noise_sd) for size in settings.sizes]
    fits = [fit_twice(x, y, terms, settings) for x, y in datasets for terms in settings.terms]
    results = verify_fits(lesson, fits)

    _plot_evidence(lesson, datasets, settings)
    lower, upper = fits[-1].posterior.noise_interval(0.9)
    lesson.say(
        f"At {fits[-1].name}, the noise sd lies between {lower:.3g} and {upper:.3g} with 90% probability."
        f" The noise in y has sd {settings.noise_sd:g}, and that in x adds to it."
    )
    _plot_noise(lesson, fits[-len(settings.terms) :], results[-1].draws)
    add_workflow(lesson, fits)


@refuse_singular_settings()
def calibration(settings: Settings, rng: np.random.Generator) -> dict[str, Any]:
    """Return the arguments of `calibrate` for the closed form, under the prior in `settings`."""
    x = np.linspace(-5, 5, 30)
    terms = max(settings.terms)

    def build_claim(data: Values) -> Claim:
        posterior = unknown_noise.posterior(build_polynomial_design(x, terms), data["y"], settings.build_prior(terms))

        def sample(size: int, rng: np.random.Generator) -> Values:
            draws = posterior.sample(size, rng)
            return {"variance": draws["sigma"] ** 2, "w": draws["w"]}

        return Claim(sample=sample)

    return {"model": fit_twice(x, np.zeros_like(x), terms, settings).model, "posterior": build_claim}


def _plot_evidence(lesson: Lesson, datasets: list[tuple[Array, Array]], settings: Settings) -> None:
    terms = range(1, 13)
    lines = {}
    for x, y in datasets:
        posteriors = [unknown_noise.posterior(build_polynomial_design(x, k), y, settings.build_prior(k)) for k in terms]
        log_evidence = np.array([posterior.log_evidence for posterior in posteriors])
        lines[f"N = {len(x)}"] = log_evidence - log_evidence.max()
    caption = "The log evidence against the number of terms K. For each number of points N, its best K is at 0."
    with lesson.figure("evidence", caption) as ax:
        curves.plot_lines(terms, lines, ax, markers=True)
        ax.set(xlabel="K", ylabel="log evidence minus its maximum")
        style.add_legend_above(ax)


def _plot_noise(lesson: Lesson, fits: list[PolynomialFit[NormalInverseGamma]], draws: DataTree) -> None:
    """Plot the posterior of σ for each of the `fits`, with NUTS's `draws` for the last."""
    posteriors = {f"K = {fit.terms}": fit.posterior for fit in fits}
    intervals = np.array([posterior.noise_interval(0.999) for posterior in posteriors.values()])
    sds = np.linspace(intervals.min(), intervals.max(), 400)
    densities = {  # σ² is inverse gamma, and dσ²/dσ = 2σ
        name: 2 * sds * stats.invgamma.pdf(sds**2, posterior.shape, scale=posterior.scale)
        for name, posterior in posteriors.items()
    }
    caption = (
        f"The noise sd at N = {len(fits[0].x)}. With too few terms, the model attributes its lack of fit to noise."
    )
    with lesson.figure("noise", caption) as ax:
        curves.plot_histogram(np.asarray(draws["posterior"]["sigma"]), ax, f"NUTS, K = {fits[-1].terms}")
        curves.plot_lines(sds, densities, ax)
        ax.set(xlabel="σ", ylabel="posterior density")
        style.add_legend_above(ax)


if __name__ == "__main__":
    run_as_script()
