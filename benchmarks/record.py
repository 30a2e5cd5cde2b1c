"""Record what the commands and the public functions return, so that a change of structure can be held to it.

    python -m benchmarks.record write DIRECTORY [WORDS ...]    # one JSON file for each case, on the code as it is
    python -m benchmarks.record compare DIRECTORY [WORDS ...]  # run the cases again, and list what differs

With WORDS, only the cases whose name has one of them run. Only documented names are used, so a record can be written
in a checkout of an earlier commit. Numbers must match to 1e-6, and verdicts exactly. Other text is only counted, as
rewording changes no result. NUTS amplifies rounding, so the figures from its draws can differ where no others do.
"""

import contextlib
import csv
import functools
import json
import math
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats
from sklearn import datasets

from bayestwin import analytic, comparisons
from benchmarks import gallery, mutations

EXAMPLES = Path(__file__).parent.parent / "examples"
RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-9
VERDICTS = {"agree", "disagree", "inconclusive"}
MAX_LISTED = 8  # differences in one case
VERIFIED_RUNS = ["line", "knots", "formula", "choice", "tied", "wild", "known"]
STUDIES = [
    *("coin", "sine-mle", "sine-bayes", "sine-noise", "iris-gaussian", "two-groups", "two-groups-em"),
    *("iris-mixture", "ellipses", "tiny-mixture", "eight-schools", "change-point", "variational"),
]


def run_command(*arguments):
    """Return a command's exit status, its JSON and the cells of the CSV files that it wrote."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        mutations.write_tables(directory)
        (directory / "bayestwin").symlink_to(Path(analytic.__file__).parent.parent)
        process = mutations.run_command(directory, *map(str, arguments), "--json", "--out", "out")
        output = {"status": process.returncode, "json": json.loads(process.stdout or "null")}
        if (directory / "out/fit.json").exists():
            output["fit"] = json.loads((directory / "out/fit.json").read_text())
            output["predict"] = json.loads(
                mutations.run_command(directory, "predict", "out", arguments[1], "--json").stdout
            )
        for path in directory.glob("out/*.csv"):
            output[path.name] = [list(map(parse_cell, row)) for row in csv.reader(path.read_text().splitlines())]
    return output


def parse_cell(cell):
    """Return a CSV cell as a number if it is one, and otherwise as text."""
    with contextlib.suppress(ValueError):
        return float(cell)
    return cell


def derive_gallery_model(name):
    """Return a gallery model's derived posterior, and the exact check of a right and a wrong claim."""
    model, answer = gallery.build_example(name)
    posterior = comparisons.derive(model)
    return {
        "posterior": [posterior.mean, posterior.sd, posterior.log_evidence, posterior.parameters, str(posterior)],
        "right": comparisons.verify(answer.claim, model, "exact").to_dict(),
        "wrong": comparisons.verify(gallery.build_example(name, mutation=1)[1].claim, model, "exact").to_dict(),
    }


def check_draws(seed):
    """Return the results of right and wrong claims against sound, rounded, short and duplicated chains."""
    covariance = np.array([[0.25, 0.3], [0.3, 1.0]])
    draws = np.random.default_rng(seed).multivariate_normal([1, -2], covariance, (4, 2000))
    claims = [stats.multivariate_normal([1, -2], factor * covariance) for factor in (1, 1.3)]
    claims += [
        comparisons.Claim([1.1, -2], covariance),
        comparisons.Claim.marginals({"x": stats.norm([1, -2], [0.5, 1])}),
    ]
    variants = [draws, draws.round(2), draws[:, :50], draws[[0, 0, 1, 2]]]
    results = [comparisons.check(claim, {"x": variant}) for claim in claims for variant in variants]
    return [result.to_dict() for result in [*results, comparisons.check_samplers(draws[:2], draws[2:])]]


def check_user_model(seed):
    """Return the result of each public checker on a gamma-Poisson model."""
    y = np.random.default_rng(seed).poisson(5, 12)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 3, 2), observed=y)

    def update(data, prior_rate=2):
        return {"rate": stats.gamma(3 + data["y"].sum(), scale=1 / (prior_rate + len(y)))}

    workflow = comparisons.run_workflow(model, seed=seed)
    results = [
        *(comparisons.verify(update({"y": y}, prior_rate), model, seed=seed) for prior_rate in (2, 0)),
        comparisons.verify_conditionals({"rate": lambda state: update({"y": y})}, model, seed=seed),
        comparisons.calibrate(model, 60, posterior=update, seed=seed).result,
        workflow.result,
    ]
    return [[result.to_dict() for result in results], list(map(str, workflow.warnings))]


def fit_regressions(seed):
    """Return the estimates and predictions of each basis and of three formulas."""
    x, y = datasets.load_diabetes(return_X_y=True)
    rows = np.random.default_rng(seed).permutation(len(y))[: 30 + 150 * seed]
    outputs = {}
    for basis in ("linear", "polynomial", "spline", "gaussian", "fourier"):
        inputs = x[rows] if basis == "linear" else x[rows, 2:4]
        fit = analytic.BasisRegression(basis=basis).fit(inputs, y[rows])
        outputs[basis] = [fit.terms_, fit.coef_, fit.log_evidence_, fit.posterior_.interval(0.9), fit.selection_]
        outputs[basis] += [fit.predict_interval(1.2 * inputs[:9], 0.9), fit.leave_one_out(inputs, y[rows])]
    houses = pd.read_csv(EXAMPLES / "houses.csv")
    for formula in ("price ~ area * district + spline(age)", "log(price) ~ area", "price ~ age"):
        fit = analytic.BasisRegression(formula=formula).fit(houses)
        outputs[formula] = [fit.coef_, fit.log_evidence_, fit.predict(houses[:9]), list(map(str, fit.diagnose(houses)))]
    return outputs


def fit_mixtures(seed):
    """Return the mixtures of three tables, with the number of components chosen and given."""
    tables = {
        "iris": datasets.load_iris().data,
        "wine": datasets.load_wine().data[:, :6],
        "unlike": mutations.make_dissimilar_clusters(),
    }
    outputs = {}
    for name, x in tables.items():
        for component_count in ("auto", 2, 3, 5):
            options = {} if component_count == "auto" else {"n_components": component_count}
            fit = analytic.GaussianMixture(**options, random_state=seed).fit(x)
            outputs[f"{name}, {component_count}"] = [
                fit.covariance_type_,
                fit.log_likelihood_,
                fit.means_,
                fit.predict(x),
            ]
    return outputs


def list_cases():
    """Return the function of each case, by name."""
    commands = {f"fit {name}": [*run.split(), "--no-verify"] for name, run in mutations.RUNS.items()}
    commands |= {f"verified {name}": mutations.RUNS[name].split() for name in VERIFIED_RUNS}
    commands |= {f"study {name}": ["compare", name] for name in STUDIES}
    commands["check command"] = ["check", EXAMPLES / "claim.json", EXAMPLES / "draws.csv"]
    cases = {name: functools.partial(run_command, *arguments) for name, arguments in commands.items()}
    cases |= {f"gallery {name}": functools.partial(derive_gallery_model, name) for name in gallery.GALLERY}
    for function in (check_draws, check_user_model, fit_regressions, fit_mixtures):
        cases |= {f"{function.__name__} {seed}": functools.partial(function, seed) for seed in range(3)}
    return cases


def flatten_output(value, path=""):
    """Yield each scalar in nested dicts, lists and arrays, with its path."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_output(item, f"{path}/{key}")
    else:
        yield path, value


def are_equal(expected, actual):
    if isinstance(expected, float | int) and isinstance(actual, float | int):
        is_close = math.isclose(expected, actual, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)
        return is_close or (math.isnan(expected) and math.isnan(actual))
    return expected == actual


def report_differences(name, expected, actual):
    """Print what differs in one case, and return whether any number or verdict does."""
    differences = []
    reworded_count = 0
    for path in expected:  # a new key breaks no program
        pair = (expected[path], actual.get(path, "<absent>"))
        if are_equal(*pair):
            continue
        if all(isinstance(value, str) and value not in {*VERDICTS, "<absent>"} for value in pair):
            reworded_count += 1
        else:
            differences.append(f"    {path}: {pair[0]!r} became {pair[1]!r}")
    print(f"{name}: {len(differences)} of {len(expected)} values differ, and {reworded_count} texts", flush=True)
    print(*differences[:MAX_LISTED], sep="\n", end="\n" if differences else "")
    return bool(differences)


def main(action, directory, *words):
    if action not in {"write", "compare"}:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    Path(directory).mkdir(parents=True, exist_ok=True)
    differing_count = 0
    for name, run_case in list_cases().items():
        if words and not any(word in name for word in words):
            continue
        path = Path(directory, f"{name}.json")
        actual = dict(flatten_output(run_case()))
        if action == "write":
            path.write_text(json.dumps(actual, indent=0))
        else:
            differing_count += report_differences(name, json.loads(path.read_text()), actual)
    return int(differing_count > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
