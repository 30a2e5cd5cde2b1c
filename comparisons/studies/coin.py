"""A coin's bias: its maximum-likelihood estimate, its posterior mode, and the whole posterior."""

from typing import Any

import numpy as np
from xarray import DataTree

from bayestwin.analytic import coin
from bayestwin.analytic.numerics.arrays import Array
from bayestwin.comparisons import style
from bayestwin.comparisons.reporting.figures import curves
from bayestwin.comparisons.studies import Lesson, StudySettings, run_as_script, setting
from bayestwin.comparisons.workflow.context import MAX_ROWS
from bayestwin.models import coin as twin


class Settings(StudySettings):
    tosses: int = setting(20, "how many times the coin is tossed", ge=1, le=1_000_000)
    bias: float = setting(0.7, "the true probability of heads", ge=0, le=1)
    a: float = setting(4, "the Beta prior's pseudo-count of heads", gt=0)
    b: float = setting(4, "the Beta prior's pseudo-count of tails", gt=0)


def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "A coin's bias",
        "After some tosses, what should we believe about a coin's probability of heads?",
        r"p \sim \mathrm{Beta}(a, b), \quad h \sim \mathrm{Binomial}(N, p)",
        r"p \mid h \sim \mathrm{Beta}(a + h,\ b + N - h)",
        summary="We see h heads in N tosses. The Beta prior is conjugate: the posterior is a Beta distribution too. "
        "Its a and b act as pseudo-counts, or tosses already seen, so the data soon outweigh it.",
    )
    lesson.show_twins(coin.posterior, twin.model)

    tosses = settings.tosses
    all_outcomes = (lesson.rng.random(max(tosses, 1000)) < settings.bias).astype(float)  # a figure shows 1,000
    outcomes = all_outcomes[:tosses]
    heads = int(outcomes.sum())

    prior = coin.Beta(settings.a, settings.b)
    posterior = coin.posterior(heads, tosses, prior)
    model = twin.model(heads, tosses, a=prior.a, b=prior.b)
    result = lesson.verify(posterior, model)

    likelihood = coin.posterior(heads, tosses, coin.Beta(1, 1))  # under a uniform prior, it is the scaled likelihood
    _plot_posterior(lesson, likelihood, prior, posterior, result.draws)
    lesson.table(
        f"Heads: {heads:,} of {tosses:,}",
        ["MLE", "MAP", "posterior mean", "5%", "95%", "log evidence"],
        [[*_compute_estimates(outcomes, prior), *posterior.interval(0.9), posterior.log_evidence]],
    )
    _plot_estimates(lesson, all_outcomes, prior)
    if tosses <= MAX_ROWS:  # each toss is then a row, which can be left out
        per_toss_model = twin.model(outcomes, 1, a=prior.a, b=prior.b)
        lesson.workflow(per_toss_model, exact_loo=coin.leave_one_out(outcomes, posterior))
    else:
        lesson.workflow(model)


def calibration(settings: Settings, rng: np.random.Generator) -> dict[str, Any]:
    """Return the arguments of `calibrate` for the closed form, under the prior in `settings`."""
    tosses = settings.tosses
    prior = coin.Beta(settings.a, settings.b)
    return {
        "model": twin.model(0, tosses, a=prior.a, b=prior.b),
        "posterior": lambda data: coin.posterior(data["heads"], tosses, prior),
        "replications": 1000,  # with one parameter, a wrong width shows only slowly
    }


def _compute_estimates(outcomes: Array, prior: coin.Beta) -> tuple[float, float, float]:
    """Return the MLE, the MAP and the posterior mean."""
    heads = int(outcomes.sum())
    tosses = len(outcomes)
    posterior = coin.posterior(heads, tosses, prior)
    return coin.mle(heads, tosses), posterior.mode, float(posterior.moments()[0]["p"])


def _plot_posterior(
    lesson: Lesson, likelihood: coin.Beta, prior: coin.Beta, posterior: coin.Beta, draws: DataTree
) -> None:
    lower, upper = posterior.interval(0.999)  # a narrow posterior needs a finer grid
    grid = np.union1d(np.linspace(0, 1, 250), np.linspace(lower, upper, 100)).clip(0.002, 0.998)
    densities = {"posterior": posterior, "prior": prior, "likelihood, scaled": likelihood}
    caption = "The posterior combines the prior and the likelihood, and the histogram of NUTS's draws matches it."
    with lesson.figure("posterior", caption) as ax:
        curves.plot_histogram(np.asarray(draws["posterior"]["p"]), ax)
        curves.plot_lines(grid, {name: np.exp(beta.log_density({"p": grid})) for name, beta in densities.items()}, ax)
        ax.set(xlabel="p", ylabel="density")
        style.add_legend_above(ax)


def _plot_estimates(lesson: Lesson, outcomes: Array, prior: coin.Beta) -> None:
    sizes = np.unique(np.geomspace(1, len(outcomes), 60).astype(int))
    estimates = np.array([_compute_estimates(outcomes[:size], prior) for size in sizes])
    caption = (
        "The maximum-likelihood estimate (MLE) maximizes the likelihood, and the maximum a posteriori estimate (MAP) "
        "maximizes the posterior density. They converge as the tosses increase."
    )
    with lesson.figure("estimates", caption) as ax:
        curves.plot_lines(sizes, dict(zip(["MLE", "MAP", "posterior mean"], estimates.T, strict=True)), ax)
        ax.set(xscale="log", xlabel="tosses", ylabel="estimate of p")
        style.add_legend_above(ax)


if __name__ == "__main__":
    run_as_script()
