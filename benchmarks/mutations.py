"""Mutation testing: apply each mutation to a copy of the source, run the real command, and report its verdict.

A mutation survives if the command still says "agree". One in a renderer runs the renderers' tests instead, and is
caught if they fail.

`python -m benchmarks.mutations [WORDS ...]` prints a row for each mutation whose name has any of the words, or for all.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from benchmarks.mutants import MUTANTS, RENDERER_TESTS
from benchmarks.timing import print_header, print_row

ROOT = Path(__file__).parent.parent
RUNS = {
    "line": "regress curve.csv --y y --x x --x t",
    "cubic": "regress curve.csv --y y --x gappy --x group --terms 4 --weights weight",
    "sizes": "regress curve.csv --y y --x x --basis polynomial",
    "spline": "regress curve.csv --y y --x x --basis spline --terms 6 --prior flat",
    "knots": "regress curve.csv --y y --x x --x group --basis spline --terms 6",
    "waves": "regress curve.csv --y y --x x --basis fourier --terms 3 --period 6 --prior gaussian --prior-sd 30"
    " --noise-sd 0.4",
    "bumps": "regress curve.csv --y y --x x --basis gaussian --terms 4 --prior normal-inverse-gamma --prior-sd 30"
    " --noise-sd 0.4 --noise-rows 4",
    "levels": "regress curve.csv --y y --x x --x group --basis polynomial --prior reference --no-intercept",
    "formula": "regress curve.csv --formula log(y)~t*C(group,b)+spline(x) --weights weight",
    "crossed": "regress curve.csv --formula y~poly(x,2)*group",
    "choice": "cluster blobs.csv --columns a --columns b --labels kind",
    "tied": "cluster blobs.csv --columns a --columns gappy --components 2 --covariance tied --weights weight",
    "wild": "cluster blobs.csv --columns a --columns wild --components 2 --covariance diag --noise",
    "known": "cluster blobs.csv --columns a --columns b --known some --covariance VEV",
}
TYPES = ["EII", "EEI", "VEI", "EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV"]
RUNS |= {code: f"cluster unlike.csv --components 2 --covariance {code}" for code in TYPES}
OUTCOMES = {0: "agree", 1: "disagree", 2: "refused", 3: "inconclusive", 4: "crashed"}
RENDERER_TEST_FILE = ROOT / "tests/comparisons/reporting/test_fit_reports.py"
PYTEST_OUTCOMES = {0: "agree", 1: "tests fail"}


class Outcome(NamedTuple):
    """The result of one run, with the names of the checks or tests that failed."""

    verdict: str
    caught_by: list[str]
    numbers: np.ndarray | None = None  # every number that was reported, if it agreed


def write_tables(directory):
    """Write the three tables that `RUNS` read to `directory`."""
    rng = np.random.default_rng(0)
    x = rng.uniform(10, 16, 60)
    group = rng.integers(3, size=60)
    curve = pd.DataFrame({"x": x, "t": rng.normal(5, 2, 60), "group": np.array(list("abc"))[group]})
    curve["y"] = 20 + np.sin(x) + 0.3 * group + rng.normal(0, 0.3, 60)
    curve["gappy"] = curve["x"].mask(curve.index < 2)
    curve["weight"] = rng.uniform(0.5, 3, 60)
    curve.to_csv(directory / "curve.csv")

    components = (rng.random(120) < 0.3).astype(int)
    factors = np.array([[[1, 0], [0.8, 0.6]], [[0.7, 0], [-1, 1.2]]])
    points = np.matvec(factors[components], rng.normal(size=(120, 2))) + [4, -1] * components[:, None]
    blobs = pd.DataFrame(points, columns=["a", "b"])
    blobs["gappy"] = blobs["b"].mask(blobs.index % 6 == 0)
    blobs["kind"] = np.array(["left", "right"])[components]
    blobs.loc[12, "a"] = np.nan  # so this row has no value in either "a" or "gappy"
    blobs["wild"] = blobs["b"].mask(blobs.index == 7, 90)
    blobs["some"] = blobs["kind"].where(blobs.index % 3 == 0)
    blobs.loc[0, "some"] = "right" if blobs["kind"][0] == "left" else "left"  # a label that EM would not assign
    blobs["weight"] = rng.integers(1, 3, 120)
    blobs.to_csv(directory / "blobs.csv")
    pd.DataFrame(make_dissimilar_clusters(), columns=["a", "b", "c"]).to_csv(directory / "unlike.csv")


def make_dissimilar_clusters():
    """Return two clusters (150, 3) that differ in weight, volume, shape and orientation, so every constraint binds."""
    rng = np.random.default_rng(1)
    small = [[1, 0, 0], [0.8, 0.5, 0], [0.1, 0.3, 0.3]]
    large = [[2, 0, 0], [-2, 3, 0], [3, 1, 2]]
    return np.r_[rng.normal(size=(100, 3)) @ np.transpose(small), 12 + rng.normal(size=(50, 3)) @ np.transpose(large)]


def run_mutation(run, mutation=None):
    """Return the `Outcome` of `run` on a copy of the package that has the named `mutation`, or none.

    `run` is a key of `RUNS`, or `RENDERER_TESTS`. It runs in a new process.
    """
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shutil.copytree(ROOT / "bayestwin", directory / "bayestwin")
        if mutation:
            path, (_, _, old, new) = MUTANTS[mutation]
            file = directory / "bayestwin" / path.removeprefix("bayestwin/")
            file.write_text(file.read_text().replace(old, new, 1))
        if run == RENDERER_TESTS:
            return run_renderer_tests(directory)
        write_tables(directory)
        process = run_command(directory, *RUNS[run].split(), "--out", "out")
        if not (directory / "out").exists():
            return Outcome(OUTCOMES[process.returncode], process.stderr.splitlines()[-1:])
        result = json.loads((directory / "out/result.json").read_text())
        if process.returncode:
            checks = [check for check in result["verification"]["checks"] if check["verdict"] == result["verdict"]]
            return Outcome(OUTCOMES[process.returncode], [check["name"] for check in checks])
        predicted = run_command(directory, "predict", "out", RUNS[run].split()[1], "--json").stdout
    fit = json.dumps({key: value for key, value in result.items() if key not in {"verification", "workflow"}})
    numbers = re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", process.stdout.partition("\ncase ")[0] + fit + predicted)
    return Outcome("agree", [], np.array(numbers, dtype=float))


def run_renderer_tests(directory):
    """Return the `Outcome` of the renderers' tests, on the copy of the package in `directory`."""
    shutil.copy(RENDERER_TEST_FILE, directory)
    command = [sys.executable, "-m", "pytest", "-q", "--junit-xml=results.xml", RENDERER_TEST_FILE.name]
    process = subprocess.run(command, cwd=directory, capture_output=True)
    failed_tests = ElementTree.parse(directory / "results.xml").iterfind(".//testcase[failure]")
    return Outcome(PYTEST_OUTCOMES.get(process.returncode, "crashed"), [test.get("name") for test in failed_tests])


def run_command(directory, *arguments):
    """Run the command line with `arguments` in `directory`. Python imports any copy of the package that is there."""
    command = [sys.executable, "-m", "bayestwin", *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, env=environment)


def main(words):
    """Print the outcome of each mutation whose name has any of `words`, or of all, and of each run without one.

    Return 1 if a mutation survives or an unmutated run does not agree, and 0 otherwise.
    """
    names = [name for name in MUTANTS if not words or any(word in name for word in words)]
    mutated_jobs = [(MUTANTS[name][1].run, name) for name in names]
    baseline_jobs = dict.fromkeys((run, None) for run, _ in mutated_jobs)
    jobs = [*baseline_jobs, *mutated_jobs]
    outcomes = Parallel(-1, prefer="threads", return_as="generator")(delayed(run_mutation)(*job) for job in jobs)
    counts = Counter()
    baseline_numbers = {}
    print_header("run", "mutation", "outcome", "caught by")
    for (run, name), (verdict, caught_by, numbers) in zip(jobs, outcomes, strict=True):
        expected = baseline_numbers.setdefault(run, numbers)
        is_comparable = name and numbers is not None and np.shape(expected) == numbers.shape
        if is_comparable and np.allclose(expected, numbers, 1e-9):
            verdict = "moves no number"
        counts[bool(name), verdict] += 1
        print_row(run, name or "none", verdict, ", ".join(caught_by))
    for (is_mutated, verdict), count in sorted(counts.items()):
        print(f"{'With' if is_mutated else 'Without'} a mutation, {verdict}: {count}")
    return int(any(is_mutated == (verdict == "agree") for is_mutated, verdict in counts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
