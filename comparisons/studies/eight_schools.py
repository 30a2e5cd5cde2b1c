"""Eight schools: a hierarchical model that is normal given one scale parameter, so it needs no sampler."""

import functools
from collections.abc import Callable

import numpy as np
import pymc as pm
from scipy import stats
from xarray import DataTree

from bayestwin.analytic.numerics.arrays import Array, Values
from bayestwin.comparisons import Claim, derive, style, verify_conditionals
from bayestwin.comparisons.derivation.derive import DerivedPosterior
from bayestwin.comparisons.distributions import SciPyDistribution
from bayestwin.comparisons.reporting.figures import curves
from bayestwin.comparisons.studies import ALPHA, Lesson, StudySettings, data, run_as_script, setting


class Settings(StudySettings):
    mu_sd: float = setting(5, "the prior sd of the schools' mean effect μ", ge=0.01, le=1e4)
    tau_scale: float = setting(5, "the scale of the half-Cauchy prior of the between-school sd τ", ge=0.01, le=1e3)


EFFECTS, ERRORS = data.load_eight_schools()  # each school's estimate y, and its standard error σ
SCHOOL_NAMES = list("ABCDEFGH")


def model(settings: Settings, centred: bool) -> pm.Model:
    """Return the model in its `centred` or its non-centred parameterization.

    NUTS diverges on the centred one, whose posterior is a funnel: θ narrows as τ shrinks.
    """
    with pm.Model() as schools:
        mu = pm.Normal("mu", 0, settings.mu_sd)
        tau = pm.HalfCauchy("tau", settings.tau_scale)
        if centred:
            theta = pm.Normal("theta", mu, tau, shape=8)
        else:
            theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=8))
        pm.Normal("y", theta, ERRORS, observed=EFFECTS)
    return schools


def compute_log_joint(settings: Settings, tau: Array) -> Array:
    """Return log p(τ) + log p(y | τ), for `tau` (S,). With θ and μ integrated out, y is normal."""
    variances = ERRORS**2 + tau[:, None] ** 2
    precision = settings.mu_sd**-2 + (1 / variances).sum(axis=1)  # of μ given τ and y
    mu = (EFFECTS / variances).sum(axis=1) / precision
    # p(y | τ) = p(y | μ, τ) p(μ) / p(μ | τ, y) at any μ.
    log_likelihood = stats.norm.logpdf(EFFECTS, mu[:, None], np.sqrt(variances)).sum(axis=1)
    log_likelihood += stats.norm.logpdf(mu, 0, settings.mu_sd)
    log_likelihood -= stats.norm.logpdf(0, 0, precision**-0.5)
    return np.asarray(stats.halfcauchy.logpdf(tau, scale=settings.tau_scale) + log_likelihood)


def compute_theta_conditional(state: Values) -> SciPyDistribution:
    """Return p(θ | μ, τ, y), for the values in `state`."""
    precision = ERRORS**-2 + state["tau"] ** -2
    mean = (EFFECTS / ERRORS**2 + state["mu"] / state["tau"] ** 2) / precision
    return stats.norm(mean, precision**-0.5)


def compute_mu_conditional(settings: Settings, state: Values) -> SciPyDistribution:
    """Return p(μ | θ, τ), for the values in `state`."""
    precision = settings.mu_sd**-2 + 8 / state["tau"] ** 2
    mean = state["theta"].sum() / state["tau"] ** 2 / precision
    return stats.norm(mean, precision**-0.5)


def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "Eight schools",
        "How much should the other seven schools' results change the estimate for one?",
        rf"\mu \sim \mathcal{{N}}(0, {settings.mu_sd:g}^2), "
        rf"\quad \tau \sim \mathrm{{HalfCauchy}}({settings.tau_scale:g})",
        r"\theta_j \sim \mathcal{N}(\mu, \tau^2), \quad y_j \sim \mathcal{N}(\theta_j, \sigma_j^2)",
        summary="Each school has a noisy estimate y of the effect θ of coaching on test scores (Rubin, 1981). "
        "The model is hierarchical: the effects share a prior whose own parameters are unknown. Given the "
        "between-school sd τ, all the other variables are normal. That leaves one integral, over τ, which derive() "
        "computes by quadrature: a weighted sum on a grid.",
    )
    lesson.show_twins([compute_log_joint, compute_theta_conditional, compute_mu_conditional], model)
    centred_model = model(settings, centred=True)
    noncentred_model = model(settings, centred=False)
    posterior = derive(centred_model, seed=lesson.rng)
    result = lesson.verify(posterior, noncentred_model, case="NUTS", resolution=0.1, target_accept=0.99)

    log_joint = functools.partial(compute_log_joint, settings)
    lesson.verify(Claim(log_density=log_joint, names="tau"), centred_model, "exact", case="τ by hand")

    steps: dict[str, Callable[[Values], SciPyDistribution]] = {
        "theta": compute_theta_conditional,
        "mu": functools.partial(compute_mu_conditional, settings),
    }
    lesson.record("Gibbs steps", verify_conditionals(steps, centred_model, alpha=ALPHA, seed=lesson.rng))

    log_evidence = posterior.log_evidence
    assert log_evidence is not None  # the prior is proper
    _plot_shrinkage(lesson, posterior)
    _plot_tau(lesson, lambda tau: log_joint(tau) - log_evidence, result.draws)
    lesson.say(f"    {posterior}", f"The log evidence, log p(y), is {log_evidence:.6f}.")
    header = ["school", "estimate", "standard error", "posterior mean", "posterior sd"]
    rows = zip(SCHOOL_NAMES, EFFECTS, ERRORS, posterior.mean["theta"], posterior.sd["theta"], strict=True)
    lesson.table("Each school's effect", header, rows)
    lesson.workflow(noncentred_model, case=0)


def _plot_shrinkage(lesson: Lesson, posterior: DerivedPosterior) -> None:
    positions = np.arange(8)
    means = posterior.mean["theta"]
    sds = posterior.sd["theta"]
    caption = "Shrinkage: each school's posterior lies between its own estimate and the common mean. Bars are one sd."
    with lesson.figure("shrinkage", caption) as ax:
        ax.errorbar(positions - 0.1, EFFECTS, ERRORS, fmt="s", color=style.GREY, label="its own estimate")
        ax.errorbar(positions + 0.1, means, sds, fmt="o", color=style.EXACT, label="posterior")
        ax.set(xticks=positions, xticklabels=SCHOOL_NAMES, xlabel="school", ylabel="effect")
        style.add_legend_above(ax)


def _plot_tau(lesson: Lesson, log_posterior: Callable[[Array], Array], draws: DataTree) -> None:
    taus = np.asarray(draws["posterior"]["tau"])
    grid = np.linspace(0, np.quantile(taus, 0.995), 200)
    with lesson.figure("tau", "The data cannot rule out τ = 0, where all schools have the same effect.") as ax:
        curves.plot_histogram(taus[taus < grid[-1]], ax)
        curves.plot_lines(grid, {"exact": np.exp(log_posterior(grid))}, ax)
        ax.set(xlabel="τ", ylabel="density")
        style.add_legend_above(ax)


if __name__ == "__main__":
    run_as_script()
