"""Mean-field variational Bayes. The study passes if the check finds its posterior too narrow."""

from dataclasses import replace

import numpy as np
from scipy import stats
from xarray import DataTree

from bayestwin.analytic import GaussianMixture, mixture
from bayestwin.analytic.clustering.gibbs import relabel
from bayestwin.analytic.clustering.parameters import Conjugate, MixturePrior
from bayestwin.analytic.clustering.variational import fit_variational, update_responsibilities
from bayestwin.comparisons import Claim, check, style
from bayestwin.comparisons.estimators.mixtures.twin import MixtureProblem
from bayestwin.comparisons.monte_carlo.nuts_check import build_datatree
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.reporting.figures import curves
from bayestwin.comparisons.result import CheckResult, CheckType, Result, Verdict
from bayestwin.comparisons.studies import ALPHA, Lesson, StudySettings, data, run_as_script, setting
from bayestwin.models import mixture as twin


class Settings(StudySettings):
    size: int = setting(200, "the number of points in each group", ge=50, le=1000)
    gap: float = setting(5, "the distance between the groups' means; their sds are 1.5 and 2", ge=4, le=100)


_MIN_SD_DEFICIT = 0.05  # the relative error in an sd that the default groups must show; others may overlap less


def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "Variational Bayes is too narrow",
        "What does a fast approximation to the posterior lose?",
        r"x_n \sim \sum_k \pi_k\, \mathcal{N}(\mu_k, \Sigma_k), \quad p(z, \theta \mid x) \approx q(z)\, q(\theta)",
        r"\log q(\theta) = \mathbb{E}_{q(z)} \log p(x, z, \theta) + \text{constant}",
        summary="Variational Bayes approximates the posterior by a simpler distribution q. Its mean-field form treats "
        "the points' labels z and the parameters θ as independent, so it underestimates the posterior variance where "
        "the groups overlap. This study passes if the comparison with NUTS detects that error.",
    )
    lesson.show_twins([mixture.posterior, update_responsibilities, fit_variational], twin.model)
    rng = lesson.rng
    x = data.generate_two_groups(lesson.seed, settings.size, settings.gap).x
    prior = MixturePrior.default(x.mean(axis=0), x.var(axis=0), 2)
    estimator = GaussianMixture(2, prior=prior, random_state=rng).fit(x)
    concentration, components = fit_variational(
        x, estimator.predict_proba(x), np.full(2, prior.concentration), prior.component_prior
    )
    q = Conjugate.from_components(concentration, components)

    problem = MixtureProblem(x, 2, prior)
    run = problem.build_sampler(estimator.mixture_, rng).sample(4000)
    sampled = relabel(problem.to_mixtures(run.points), estimator.mixture_)
    draws = build_datatree(problem.model, dict(sampled.to_values(prior.covariance_type)), run)
    claim = Claim(sample=lambda size, rng: q.sample(rng, (size,)).to_values(prior.covariance_type))
    comparison = check(claim, draws, alpha=ALPHA, seed=rng)
    is_undetectable = comparison.verdict == Verdict.AGREE and not settings.are_defaults  # the groups barely overlap
    if is_undetectable:
        result = comparison
    else:
        min_deficit = _MIN_SD_DEFICIT if settings.are_defaults else 0
        checks = [check_too_narrow(comparison, min_deficit)]
        result = replace(comparison, checks=checks, hints=[], passing="too narrow, as expected")
    lesson.record("", replace(result, draws=draws))

    _plot_weight(lesson, q, draws)
    if is_undetectable:
        lesson.say(
            "These groups barely overlap. Each label is then nearly certain, and the approximation nearly exact."
        )
    rows = []
    for parameter in comparison.parameters:
        deficit = 1 - parameter.claimed_sd / parameter.sampled_sd
        rows.append([parameter.name, parameter.claimed_sd, parameter.sampled_sd, f"{deficit:.0%}"])
    lesson.table("Posterior sds", ["parameter", "variational", "NUTS", "too narrow by"], rows)


def _plot_weight(lesson: Lesson, q: Conjugate, draws: DataTree) -> None:
    weights = np.asarray(draws["posterior"]["weights"])[..., 0]
    caption = (
        "The left group's weight. The more the groups overlap, "
        "the more the variational posterior underestimates its sd."
    )
    with lesson.figure("weight", caption) as ax:
        grid = np.linspace(weights.min(), weights.max(), 200)
        curves.plot_histogram(weights, ax)
        curves.plot_lines(grid, {"variational": stats.beta.pdf(grid, *q.concentration)}, ax)
        ax.set(xlabel="weight of the left group", ylabel="density")
        style.add_legend_above(ax)


def check_too_narrow(comparison: Result, min_deficit: float = _MIN_SD_DEFICIT) -> CheckResult:
    """Check that the `comparison` with NUTS rejected the variational posterior as too narrow, and not as biased.

    At least one sd must be too small by more than the fraction `min_deficit`.
    """
    if comparison.verdict == Verdict.INCONCLUSIVE:
        return comparison.worst_check
    parameters = comparison.parameters
    min_sd_ratio = min(parameter.claimed_sd / parameter.sampled_sd for parameter in parameters)
    is_centred = all(
        abs(parameter.claimed_mean - parameter.sampled_mean) < parameter.sampled_sd for parameter in parameters
    )
    if not (comparison.verdict == Verdict.DISAGREE and min_sd_ratio < 1 - min_deficit and is_centred):
        return CheckResult(
            CheckType.KNOWN_GAP, Verdict.DISAGREE, CheckReason.KNOWN_GAP_NOT_FOUND, {"cause": comparison.worst_check}
        )
    return CheckResult(CheckType.KNOWN_GAP, Verdict.AGREE, CheckReason.KNOWN_GAP_FOUND, {"deficit": 1 - min_sd_ratio})


if __name__ == "__main__":
    run_as_script()
