"""The coal-mining change point: a discrete variable, which NUTS cannot sample but a finite sum can marginalize."""

import functools
from collections.abc import Callable

import numpy as np
import pymc as pm
from scipy import special, stats

from bayestwin.analytic.numerics.arrays import Array, Values
from bayestwin.comparisons import Claim, derive, style, verify_conditionals
from bayestwin.comparisons.distributions import SciPyDistribution
from bayestwin.comparisons.reporting.figures import curves
from bayestwin.comparisons.studies import ALPHA, Lesson, StudySettings, data, run_as_script, setting


class Settings(StudySettings):
    a: float = setting(1, "the shape of each rate's gamma prior, as a number of disasters", ge=0.1, le=1e4)
    b: float = setting(1, "the rate of that prior, as a number of years", ge=0.001, le=1e4)


YEARS, COUNTS = data.load_coal_mining()
# Both are (2, years). For each possible last year s of the early period, row 0 describes the early period and row 1
# the late one: its length in years, and its total number of disasters.
LENGTHS = np.array([YEARS - YEARS[0] + 1, YEARS[-1] - YEARS])
TOTALS = np.array([COUNTS.cumsum(), COUNTS.sum() - COUNTS.cumsum()])


def model(a: float, b: float) -> pm.Model:
    """Return the PyMC model, with a Gamma(a, b) prior for each rate."""
    with pm.Model() as mines:
        switch = pm.DiscreteUniform("switch", YEARS[0], YEARS[-1])
        early = pm.Gamma("early", a, b)
        late = pm.Gamma("late", a, b)
        pm.Poisson("y", pm.math.switch(switch >= YEARS, early, late), observed=COUNTS)
    return mines


def build_year_distribution(log_weights: Array) -> SciPyDistribution:
    """Return the distribution over `YEARS` whose probabilities are proportional to exp(`log_weights`)."""
    return stats.rv_discrete(values=(YEARS, special.softmax(log_weights)))


def compute_log_joint(a: float, b: float) -> Array:
    """Return log p(s, y) for each year s.

    Each rate integrates out to bᵃ Γ(a + total) / (Γ(a) (b + length)^(a + total)).
    """
    log_integrals = special.gammaln(a + TOTALS) - (a + TOTALS) * np.log(b + LENGTHS)
    log_integrals += a * np.log(b) - special.gammaln(a)
    log_joint: Array = log_integrals.sum(axis=0) - special.gammaln(COUNTS + 1).sum() - np.log(len(YEARS))
    return log_joint


def compute_rate_conditional(a: float, b: float, period: int, state: Values) -> SciPyDistribution:
    """Return p(λ | s, y) for the early (0) or the late (1) `period`."""
    index = state["switch"] - YEARS[0]
    return stats.gamma(a + TOTALS[period, index], scale=1 / (b + LENGTHS[period, index]))


def compute_switch_conditional(state: Values) -> SciPyDistribution:
    """Return p(s | λ₁, λ₂, y), for the rates in `state`."""
    rates = np.array([state["early"], state["late"]])
    return build_year_distribution(np.log(rates) @ TOTALS - rates @ LENGTHS)


def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "A change point",
        "In which year did Britain's coal mines become safer?",
        r"s \sim \mathrm{Uniform}(1851, \ldots, 1961), \quad \lambda_1, \lambda_2 \sim \mathrm{Gamma}(a, b)",
        r"y_t \sim \mathrm{Poisson}(\lambda_1) \text{ up to } s, \quad \mathrm{Poisson}(\lambda_2) \text{ after}",
        summary="The counts y are of disasters in each year (Jarrett, 1979). Given the change point s, both rates have "
        "gamma posteriors. So they can be marginalized (integrated out), which leaves a sum over s. "
        "NUTS cannot sample a discrete variable, and is not used here.",
    )
    lesson.show_twins([compute_log_joint, compute_rate_conditional, compute_switch_conditional], model)
    a = settings.a
    b = settings.b
    mines = model(a, b)
    posterior = derive(mines, seed=lesson.rng)
    lesson.verify(posterior, mines, case="derived")

    log_joint = compute_log_joint(a, b)
    claim = Claim.of({"switch": build_year_distribution(log_joint)}, log_evidence=special.logsumexp(log_joint))
    lesson.verify(claim, mines, "exact", case="year by hand")

    steps: dict[str, Callable[[Values], SciPyDistribution]] = {
        "early": functools.partial(compute_rate_conditional, a, b, 0),
        "late": functools.partial(compute_rate_conditional, a, b, 1),
        "switch": compute_switch_conditional,
    }
    lesson.record("Gibbs steps", verify_conditionals(steps, mines, alpha=ALPHA, seed=lesson.rng))

    _plot_posterior(lesson, special.softmax(log_joint), (a + TOTALS) / (b + LENGTHS))
    lesson.say(f"    {posterior}", f"The log evidence, log p(y), is {posterior.log_evidence:.6f}.")
    rows = ([name, posterior.mean[name], posterior.sd[name]] for name in posterior.mean)
    lesson.table("The posterior", ["variable", "mean", "sd"], rows)

    wrong_steps = {"early": lambda state: steps["early"]({"switch": max(state["switch"] - 1, YEARS[0])})}
    result = verify_conditionals(wrong_steps, mines, seed=lesson.rng)
    lesson.say(
        "A Gibbs sampler draws each variable in turn from its full conditional: its distribution given all the others. "
        f"A step that leaves year s out of the early period gets “{result.verdict}”. {' '.join(result.hints[:1])}"
    )


def _plot_posterior(lesson: Lesson, probabilities: Array, mean_rates: Array) -> None:
    """Plot p(s | y), which is `probabilities` (years,), and its average of `mean_rates` (2, years) given each s."""
    early, late = mean_rates
    rate = np.where(YEARS[:, None] <= YEARS, early, late) @ probabilities
    caption = "The yearly counts with the posterior mean of their rate, and the posterior of the year s."
    with lesson.figure("change", caption, 2, sharex=True, height=4.4) as (top_ax, bottom_ax):
        curves.plot_points(YEARS.astype(float), COUNTS.astype(float), top_ax)
        curves.plot_lines(YEARS, {"mean rate": rate}, top_ax)
        top_ax.set(ylabel="disasters")
        bottom_ax.bar(YEARS, probabilities, color=style.EXACT)
        bottom_ax.set(xlabel="year", ylabel="probability of s")
        style.add_legend_above(top_ax)


if __name__ == "__main__":
    run_as_script()
