"""The verdict's error rates, as Markdown tables: `make error-rates`. All tables take about an hour of one core.

Each `measure_*` function returns one row, and each `print_*` function prints one table.
"""

import argparse
import itertools
import zlib

import numpy as np
from joblib import Parallel, delayed
from scipy import stats

from bayestwin.comparisons import check, check_samplers
from benchmarks.synthetic import AUTOCORRELATIONS, SyntheticPosterior, simulate_normal_chains
from benchmarks.timing import print_header, print_row

LOOSE_ALPHA = 0.01
STRICT_ALPHA = 0.001


def make_rng(*settings):
    """Return a generator whose seed is a hash of one row's `settings`."""
    return np.random.default_rng(zlib.crc32(repr(settings).encode()))


def format_rate(count, run_count):
    """Return `count` / `run_count` in percent, with its 95% Clopper–Pearson interval."""
    low, high = stats.binomtest(int(count), run_count).proportion_ci()
    return f"{100 * count / run_count:.2f} ({100 * low:.2f}–{100 * high:.2f})"


def print_rows(pool, scale, measure, cases):
    """Print `measure(*case)` for each of the `cases`, on `pool`. A case's last item, its run count, is scaled."""
    for cells in pool(delayed(measure)(*settings, int(run_count * scale)) for *settings, run_count in cases):
        print_row(*cells)


def count_alarms(run_test):
    """Return three flags for `run_test(alpha)`: the draws passed screening, and it disagrees at each of the two alphas.

    The strict alpha can disagree only if the loose one does.
    """
    result = run_test(LOOSE_ALPHA)
    has_loose_alarm = result.verdict == "disagree"
    has_strict_alarm = has_loose_alarm and run_test(STRICT_ALPHA).verdict == "disagree"
    return np.array([bool(result.statistics), has_loose_alarm, has_strict_alarm], dtype=int)


def measure_false_alarms(size, claim_type, is_skewed, chain_type, run_count):
    """Test correct claims about random posteriors of `size` parameters, on 4 × 1,000 simulated draws."""
    rng = make_rng(size, claim_type, is_skewed, chain_type)

    def simulate_draws(posterior):
        normals = simulate_normal_chains(AUTOCORRELATIONS[chain_type], 1000, size, rng)
        return posterior.to_points(posterior.to_standardized(normals))

    def run_once():
        posterior = SyntheticPosterior.generate(size, is_skewed, rng)
        draws = simulate_draws(posterior)
        reference = simulate_draws(posterior)
        if claim_type == "two samplers":
            return count_alarms(lambda alpha: check_samplers(reference, draws, alpha=alpha))
        seed = int(rng.integers(2**32))
        return count_alarms(lambda alpha: check(posterior.to_claim(claim_type), draws, alpha=alpha, seed=seed))

    tested_count, *alarm_counts = sum(run_once() for _ in range(run_count))
    rates = [format_rate(count, run_count) for count in alarm_counts]
    return size, claim_type, "skewed" if is_skewed else "normal", chain_type, run_count, tested_count, *rates


def print_false_alarms(pool, scale):
    print_header("parameters", "claim", "target", "chains", "runs", "tested", "% at 0.01", "% at 0.001")
    grid = itertools.product(((8, 5000), (44, 500)), ("full", "moments only"), (False, True), AUTOCORRELATIONS)
    cases = [(size, *settings, run_count) for (size, run_count), *settings in grid]
    two_sample_grid = itertools.product(("sampler only", "two samplers"), AUTOCORRELATIONS)
    cases += [(8, claim_type, True, chain_type, 500) for claim_type, chain_type in two_sample_grid]
    print_rows(pool, scale, measure_false_alarms, cases)


def measure_nuts_false_alarms(name, run_count):
    """Test a regression's correct posterior, with new data and a new NUTS run of 4 × 1,000 draws each time."""
    from bayestwin.analytic import known_noise, unknown_noise
    from bayestwin.comparisons.studies import data, sine_bayes
    from bayestwin.models import unknown_noise as twin
    from bayestwin.models.sampling.nuts import start_nuts
    from bayestwin.models.sampling.target import Target

    rng = make_rng(name)

    def run_once(seed):
        x, y = data.generate_sine(10, seed)
        _, _, posterior, model, _ = sine_bayes.fit_twice(x, y, 8, sine_bayes.Settings())
        if name != "normal":
            posterior = unknown_noise.improper_posterior(data.build_polynomial_design(x, 8), y, noise_power=1)
            model = twin.improper_model(data.build_polynomial_design(x, 8), y, noise_power=1)
        target = Target(model)
        names = ["w"] if isinstance(posterior, known_noise.Normal) else ["w", "sigma"]
        draws = target.compute_variables(names, start_nuts(target, rng).sample(1000).points)
        return count_alarms(lambda alpha: check(posterior, draws, alpha=alpha, seed=seed))

    tested_count, *alarm_counts = sum(run_once(seed) for seed in range(run_count))
    return name, run_count, tested_count, *(format_rate(count, run_count) for count in alarm_counts)


def print_nuts_false_alarms(pool, scale):
    print_header("posterior, N = 10 and K = 8", "runs", "tested", "% at 0.01", "% at 0.001")
    print_rows(pool, scale, measure_nuts_false_alarms, [("normal", 2500), ("Student-t, 2 degrees of freedom", 500)])


def measure_power(size, claim_type, is_skewed, run_count):
    """Inject errors as large as the resolution that the correct draws report. The chain types alternate."""
    rng = make_rng(size, claim_type, is_skewed)
    detection_counts = np.zeros((2, 2), dtype=int)  # (mean or sd, axis or random direction)
    for run, rho in zip(range(run_count), itertools.cycle(AUTOCORRELATIONS.values())):
        posterior = SyntheticPosterior.generate(size, is_skewed, rng)
        standardized = posterior.to_standardized(simulate_normal_chains(rho, 2500, size, rng))
        claim = posterior.to_claim(claim_type)
        resolution = check(claim, posterior.to_points(standardized), seed=rng).resolution
        sd_ratio = 1 + resolution.sd if run % 2 else 1 / (1 + resolution.sd)
        for index, direction in enumerate([np.eye(size)[rng.integers(size)], rng.standard_normal(size)]):
            unit = direction / np.linalg.norm(direction)
            shifted = standardized + resolution.mean * unit
            rescaled = standardized + (min(sd_ratio, 100) - 1) * (standardized @ unit)[..., None] * unit
            results = [check(claim, posterior.to_points(values), seed=rng) for values in (shifted, rescaled)]
            detection_counts[:, index] += [result.verdict == "disagree" for result in results]
    rates = [format_rate(count, run_count) for count in detection_counts.ravel()]
    return size, claim_type, "skewed" if is_skewed else "normal", run_count, *rates


def print_power(pool, scale):
    print_header("parameters", "claim", "target", "runs", "mean, axis", "mean, random", "sd, axis", "sd, random")
    cases = [(size, "full", False, run_count) for size, run_count in ((1, 300), (8, 240), (44, 75))]
    cases += [(8, "moments only", False, 120), (8, "moments only", True, 75), (8, "sampler only", True, 60)]
    print_rows(pool, scale, measure_power, cases)


def measure_workflow_false_alarms(row_count, term_count, run_count):
    """Run the workflow's comparisons for a correct regression on new data each time, with exact draws for NUTS's."""
    from bayestwin.analytic import BasisRegression
    from bayestwin.comparisons.estimators.regression.twin import build_twin_model
    from bayestwin.comparisons.monte_carlo.nuts_check import build_datatree
    from bayestwin.comparisons.parameters.layout import split_chains
    from bayestwin.comparisons.workflow.context import WorkflowContext
    from bayestwin.comparisons.workflow.counterparts import Counterparts
    from bayestwin.comparisons.workflow.steps import loo, predictive, sensitivity

    rng = make_rng(row_count, term_count)
    alpha = STRICT_ALPHA / 20
    alarm_counts = np.zeros(3, dtype=int)
    for _ in range(run_count):
        x = rng.standard_t(4, (row_count, term_count - 1))
        y = x @ rng.normal(size=term_count - 1) + rng.standard_t(4, row_count)
        fit = BasisRegression().fit(x, y)
        model = build_twin_model("reference", None, np.column_stack([np.ones(row_count), x]), y)
        draws = build_datatree(model, split_chains(fit.posterior_.sample(4000, rng), 4))
        context = WorkflowContext.from_draws(
            model, draws, rng, exact=Counterparts.from_model(model, rng), exact_loo=fit.leave_one_out(x, y), alpha=alpha
        )
        step_functions = (predictive.check_posterior_predictive, loo.run_loo, sensitivity.check_prior_sensitivity)
        steps = [run_step(context) for run_step in step_functions]
        alarm_counts += [
            step.closed_form_check is not None and step.closed_form_check.verdict == "disagree" for step in steps
        ]
    return row_count, term_count, run_count, *(format_rate(count, run_count) for count in alarm_counts)


def print_workflow_false_alarms(pool, scale):
    print_header("rows", "terms", "runs", "predictive density", "PSIS-LOO", "power-scaled prior")
    print_rows(pool, scale, measure_workflow_false_alarms, [(8, 3, 300), (30, 12, 300), (120, 4, 300), (300, 20, 100)])


def measure_calibration_rejections(name, shift, sd_ratio, run_count):
    """Calibrate a normal mean's posterior, moved by `shift` sds and scaled by `sd_ratio`, on 400 replications."""
    import pymc as pm

    from bayestwin.comparisons import Claim, calibrate

    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean"), observed=np.zeros(3))

    def compute_posterior(data):
        mean = data["y"].sum() / 4 + shift / 2
        sd = sd_ratio / 2
        return Claim(sample=lambda size, rng: {"mean": rng.normal(mean, sd, size)})

    results = [calibrate(model, 400, posterior=compute_posterior, seed=seed).result for seed in range(run_count)]
    return name, run_count, format_rate(sum(result.verdict == "disagree" for result in results), run_count)


def print_calibration_rejections(pool, scale):
    print_header("posterior", "runs", "% rejected")
    cases = [("correct", 0, 1, 400), ("0.1 sd off", 0.1, 1, 40), ("0.3 sd off", 0.3, 1, 40)]
    cases += [("10% too narrow", 0, 0.9, 40), ("20% too narrow", 0, 0.8, 40), ("30% too wide", 0, 1.3, 40)]
    print_rows(pool, scale, measure_calibration_rejections, cases)


def measure_mixture_verdicts(name, component_count, run_count):
    """Compare a correct fit with its twin, with a new seed each time. The two groups are new data each time too."""
    from bayestwin.analytic import GaussianMixture
    from bayestwin.comparisons import compare_mixture
    from bayestwin.comparisons.studies import data

    verdicts = []
    for seed in range(run_count):
        x = data.load_iris().x if name == "iris" else data.generate_two_groups(seed).x[::4]
        fitted = GaussianMixture(component_count, random_state=seed).fit(x)
        verdicts.append(compare_mixture(fitted, x, max_draws=100_000, seed=seed).result.verdict)
    return name, run_count, *map(verdicts.count, ("agree", "inconclusive", "disagree"))


def print_mixture_verdicts(pool, scale):
    print_header("data", "runs", "agree", "inconclusive", "disagree")
    cases = [("iris", 3, 40), ("100 points of two groups, K = 2", 2, 60), ("100 points of two groups, K = 3", 3, 60)]
    print_rows(pool, scale, measure_mixture_verdicts, cases)


def print_mistakes(pool, scale):
    from benchmarks.mistakes import MISTAKES, run_trial

    print_header("model", "injected mistake", "verdict", "detected by", "10% tolerance")
    for model, name in MISTAKES:
        result, is_within_tolerance = run_trial(model, name)
        failed_checks = ", ".join(item.name for item in result.checks if item.verdict == "disagree")
        print_row(model, name, result.verdict, failed_checks, "accepts" if is_within_tolerance else "rejects")


TABLES = {
    "false_alarms": print_false_alarms,
    "nuts": print_nuts_false_alarms,
    "power": print_power,
    "workflow": print_workflow_false_alarms,
    "calibration": print_calibration_rejections,
    "mixtures": print_mixture_verdicts,
    "mistakes": print_mistakes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of runs")
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    for name in options.tables or TABLES:
        TABLES[name](Parallel(options.jobs, return_as="generator", batch_size=1), options.scale)
