"""Least squares on noisy sine data, and how it overfits."""

from typing import Self

import numpy as np
from pydantic import model_validator

from bayestwin.analytic import known_noise
from bayestwin.analytic.numerics.arrays import Array
from bayestwin.comparisons import style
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

    @model_validator(mode="after")
    def require_more_points_than_terms(self) -> Self:
        """Raise unless every fit has a residual from which to estimate the noise."""
        if min(self.sizes) <= max(self.terms):
            raise ValueError(
                f"least squares needs more points than terms, but sizes has {min(self.sizes)} and terms has "
                f"{max(self.terms)}; raise sizes or lower terms"
            )
        return self


def fit_twice(x: Array, y: Array, terms: int) -> PolynomialFit[known_noise.Normal]:
    """Return the closed-form posterior and the PyMC model of a polynomial with `terms` terms, for `x` and `y` (N,)."""
    design = build_polynomial_design(x, terms)
    _, noise_variance = known_noise.mle(design, y)
    noise_sd = np.sqrt(noise_variance)
    posterior = known_noise.flat_posterior(design, y, noise_sd)
    model = twin.flat_model(design, y, noise_sd=noise_sd)
    return PolynomialFit(x, y, posterior, model, known_noise.leave_one_out(design, y, posterior, noise_sd))


@refuse_singular_settings()
def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "Least squares on a sine",
        "Does a polynomial with more terms always predict better?",
        r"y \sim \mathcal{N}(\Phi w, \sigma^2 I)",
        r"\hat w = (\Phi^\top \Phi)^{-1} \Phi^\top y, \quad \hat\sigma^2 = \| y - \Phi \hat w \|^2 / N",
        r"w \mid y \sim \mathcal{N}(\hat w,\ \hat\sigma^2 (\Phi^\top \Phi)^{-1})",
        summary="Polynomials of K terms are fitted to N noisy points. Each row of the design matrix Φ holds "
        "1, x, x², … for one point. The least-squares weights are the maximum-likelihood estimate. With a flat prior "
        "and the noise variance fixed at its estimate, they are also the posterior mean.",
    )
    lesson.show_twins([known_noise.mle, known_noise.flat_posterior], twin.flat_model)

    datasets = [generate_sine(size, lesson.seed, settings.noise_sd) for size in settings.sizes]
    fits = [fit_twice(x, y, terms) for x, y in datasets for terms in settings.terms]
    verify_fits(lesson, fits)

    _plot_errors(lesson, datasets, generate_sine(1000, lesson.seed + 1, settings.noise_sd))
    _plot_fits(lesson, datasets, settings.terms)
    add_workflow(lesson, fits)


def _predict_mle(x: Array, y: Array, terms: int, new_x: Array) -> Array:
    """Return the least-squares polynomial of (x, y) at `new_x`."""
    weights, _ = known_noise.mle(build_polynomial_design(x, terms), y)
    return build_polynomial_design(new_x, terms) @ weights


def _compute_rmse(training_data: tuple[Array, Array], terms: int, data: tuple[Array, Array]) -> float:
    """Return the root mean square error on `data` of the least-squares polynomial of `training_data`."""
    x, y = data
    return float(np.sqrt(np.mean((_predict_mle(*training_data, terms, x) - y) ** 2)))


def _plot_errors(lesson: Lesson, datasets: list[tuple[Array, Array]], test_data: tuple[Array, Array]) -> None:
    caption = (
        "More terms always lower the training error, on the points that were fitted. They can raise the test error, "
        "on 1,000 new points: this is overfitting."
    )
    with lesson.figure("errors", caption, 1, len(datasets), sharey=True, squeeze=False) as axes:
        for ax, training_data in zip(axes[0], datasets, strict=True):
            size = len(training_data[0])
            terms = range(1, min(size, 10))
            errors = {
                "training error": [_compute_rmse(training_data, k, training_data) for k in terms],
                "test error": [_compute_rmse(training_data, k, test_data) for k in terms],
            }
            curves.plot_lines(terms, errors, ax, markers=True)
            ax.set(title=f"N = {size}", xlabel="K", ylabel="root mean square error", xticks=terms[1::2])
            ax.label_outer()
        style.add_legend_above(axes[0, 0])


def _plot_fits(lesson: Lesson, datasets: list[tuple[Array, Array]], term_counts: tuple[int, ...]) -> None:
    caption = "The data sets around sin x, with the least-squares fit for each K."
    with lesson.figure("fits", caption, 1, len(datasets), sharey=True, squeeze=False) as axes:
        for ax, (x, y) in zip(axes[0], datasets, strict=True):
            curves.plot_points(x, y, ax)
            ax.plot(SINE_GRID, np.sin(SINE_GRID), color=style.GREY, linewidth=0.8, label="sin x")
            predictions = {f"K = {terms}": _predict_mle(x, y, terms, SINE_GRID) for terms in term_counts}
            curves.plot_lines(SINE_GRID, predictions, ax)
            ax.set(title=f"N = {len(x)}", xlabel="x", ylabel="y", ylim=(-2, 2))
            ax.label_outer()
        style.add_legend_above(axes[0, 0])


if __name__ == "__main__":
    run_as_script()
