"""The sampler, the exact check and `derive`, beside `pm.sample` on the same PyMC models.

Each run is a new process. Its clock starts once the model is built, so imports, compiling and warm-up all count.
"""

import os
import time

import numpy as np

from benchmarks import hierarchies, textbook
from benchmarks.timing import call_in_subprocess, create_cold_environment, format_seconds, print_header, print_row

CHAIN_COUNT = 4
DRAW_COUNT = 1000  # in each chain, as `pm.sample` takes by default
TEXTBOOK_MODELS = {
    "polynomial regression, 8": textbook.build_polynomial_regression,
    "Gaussian process, 60": textbook.build_gaussian_process,
    "logistic regression, 6": textbook.build_logistic_regression,
    "mixture of two normals, 5": textbook.build_mixture,
    "eight schools, 10": textbook.build_eight_schools,
    "rat tumours, 73": textbook.build_rat_tumours,
}
HIERARCHIES = {
    "radon, 89": hierarchies.build_radon,
    "rat growth, 65": hierarchies.build_rat_growth,
    "pilots, 18": hierarchies.build_pilots,
    "seeds, 26": hierarchies.build_seeds,
}
MODELS = TEXTBOOK_MODELS | HIERARCHIES
GALLERY_MODELS = {
    "gamma and Poisson, 1": "poisson_gamma",
    "normal-inverse-Wishart, 9": "normal_inverse_wishart",
    "30 gamma rates": "rates_of_many_groups",
    "Gaussian process, 40": "gaussian_process",
    "eight schools, 10": "eight_schools_centred",
}


def measure_sampler(name, sampler):
    """Return the seconds, the minimum bulk ESS and each parameter's mean and sd, for one run on a model."""
    model = MODELS[name]()
    names = [variable.name for variable in model.free_RVs]
    start = time.perf_counter()
    if sampler == "pymc":
        values = textbook.sample_with_pymc(model, 0, draws=DRAW_COUNT)["posterior"]
    else:
        from bayestwin.models.sampling.nuts import start_nuts
        from bayestwin.models.sampling.target import Target

        target = Target(model)
        values = target.compute_variables(names, start_nuts(target, np.random.default_rng(0)).sample(DRAW_COUNT).points)
    seconds = time.perf_counter() - start

    from arviz_stats.base import array_stats

    columns = [np.asarray(values[name]).reshape(CHAIN_COUNT, DRAW_COUNT, -1) for name in names]
    draws = np.concatenate(columns, axis=2).transpose(2, 0, 1)
    moments = {"mean": draws.mean(axis=(1, 2)).tolist(), "sd": draws.std(axis=(1, 2)).tolist()}
    return {"seconds": seconds, "ess": float(array_stats.ess(draws).min()), **moments}


def benchmark_sampling():
    """Print each sampler's time and minimum ESS with no compiled code cached. Their means must agree."""
    print_header("model, parameters", "bayestwin: time", "ESS", "`pm.sample`: time", "ESS", "ratio of ESS a second")
    for name in MODELS if os.environ.get("BAYESTWIN_REFERENCE_DATA") else TEXTBOOK_MODELS:
        with create_cold_environment() as environment:
            run, _ = call_in_subprocess(measure_sampler, name, "bayestwin", environment=environment)
            reference, _ = call_in_subprocess(measure_sampler, name, "pymc", environment=environment)
        errors = np.abs(np.subtract(run["mean"], reference["mean"])) / np.maximum(run["sd"], reference["sd"])
        assert errors.max() < 6 / np.sqrt(min(run["ess"], reference["ess"])) + 0.05
        cells = []
        for result in (run, reference):
            cells += [format_seconds(result["seconds"]), f"{result['ess']:,.0f}"]
        ratio = run["ess"] / run["seconds"] / (reference["ess"] / reference["seconds"])
        print_row(name, *cells, f"{ratio:.1f}×")


def measure_method(name, method):
    """Return the seconds of one `method` on a model, and whether it gave an answer. Imports are not counted."""
    from bayestwin.comparisons import NoClosedFormError, derive, verify
    from benchmarks.gallery import build_example

    model, answer = build_example(GALLERY_MODELS[name]) if name in GALLERY_MODELS else (HIERARCHIES[name](), None)
    start = time.perf_counter()
    if method == "pymc":
        textbook.sample_with_pymc(model, 0)
    elif method == "verify":
        assert verify(answer.claim, model, "exact")
    else:
        try:
            str(derive(model))
        except NoClosedFormError:
            return time.perf_counter() - start, False
    return time.perf_counter() - start, True


def benchmark_exact():
    """Print the times of the exact check and of `derive`, beside that of `pm.sample` once its code is compiled."""
    print_header("model, parameters", "`pm.sample`", "exact check", "`derive`")
    real_models = ["radon, 89", "pilots, 18"] if os.environ.get("BAYESTWIN_REFERENCE_DATA") else []
    for name in [*GALLERY_MODELS, *real_models]:
        call_in_subprocess(measure_method, name, "pymc")
        (pymc_seconds, _), _ = call_in_subprocess(measure_method, name, "pymc")
        cells = {"verify": ""}
        for method in ("verify", "derive") if name in GALLERY_MODELS else ("derive",):
            (seconds, is_solved), _ = call_in_subprocess(measure_method, name, method)
            outcome = f"{pymc_seconds / seconds:.1f}×" if is_solved else "refused"
            cells[method] = f"{format_seconds(seconds)} ({outcome})"
        print_row(name, format_seconds(pymc_seconds), cells["verify"], cells["derive"])
