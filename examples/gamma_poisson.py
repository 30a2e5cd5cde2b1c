"""Calls to a help desk: a Poisson rate with a gamma prior."""

import numpy as np
import pymc as pm
from scipy import stats

from bayestwin.comparisons.studies import StudySettings, run_as_script, setting


class Settings(StudySettings):
    days: int = setting(10, "how many days are counted", ge=1, le=100_000)
    rate: float = setting(4, "the true number of calls a day", gt=0, le=1e9)
    a: float = setting(3, "the gamma prior's shape, as a number of calls", gt=0)
    b: float = setting(2, "its rate, as a number of days", gt=0)


def compute_posterior(y, a, b):
    return stats.gamma(a + y.sum(), scale=1 / (b + len(y)))


def model(y, a, b):
    with pm.Model() as calls:
        rate = pm.Gamma("rate", a, b)
        pm.Poisson("y", rate, observed=y)
    return calls


def run(settings, lesson):
    lesson.introduce(
        "Calls to a help desk",
        "How many calls should we expect in a day?",
        r"\lambda \sim \mathrm{Gamma}(a, b), \quad y_n \sim \mathrm{Poisson}(\lambda)",
        r"\lambda \mid y \sim \mathrm{Gamma}(a + y_1 + \dots + y_N,\ b + N)",
    )
    lesson.show_twins(compute_posterior, model)
    y = lesson.rng.poisson(settings.rate, settings.days)
    exact = compute_posterior(y, settings.a, settings.b)
    calls = model(y, settings.a, settings.b)
    result = lesson.verify({"rate": exact}, calls)

    with lesson.figure("posterior", "The histogram of NUTS's draws matches the gamma density.") as ax:
        grid = np.linspace(*exact.interval(0.9999), 200)
        ax.hist(result.draws["posterior"]["rate"].values.ravel(), 50, density=True, alpha=0.3, label="NUTS")
        ax.plot(grid, exact.pdf(grid), label="closed form")
        ax.set(xlabel="calls a day", ylabel="posterior density")
        ax.legend()
    lesson.table(f"{y.sum()} calls in {len(y)} days", ["mean", "sd"], [[exact.mean(), exact.std()]])
    lesson.workflow(calls)


def calibration(settings, rng):
    calls = model(np.zeros(settings.days), settings.a, settings.b)
    return {"model": calls, "posterior": lambda data: compute_posterior(data["y"], settings.a, settings.b)}


if __name__ == "__main__":
    run_as_script()
