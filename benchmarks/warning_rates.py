"""How often the workflow warns about a model that generated its own data, under weakly informative priors.

python -m benchmarks.warning_rates [RUNS] [MODEL ...]
"""

import sys
from collections import Counter

import numpy as np
import pymc as pm
from scipy import special

from bayestwin.analytic import BasisRegression, GaussianMixture
from bayestwin.comparisons import run_workflow


def simulate_poisson(rng):
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 0.5), observed=rng.poisson(4, 50))
    return [model]


def simulate_logistic(rng):
    x = rng.normal(size=(200, 3))
    y = rng.binomial(1, special.expit(x @ [0.5, -1, 0]))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 5) + x @ pm.Normal("b", 0, 2.5, shape=3), observed=y)
    return [model]


def simulate_hierarchy(rng):
    group = np.repeat(np.arange(20), 8)
    y = rng.normal(rng.normal(1, 1, 20)[group], 1)
    with pm.Model() as model:
        effects = pm.Normal("mu", 0, 10) + pm.HalfNormal("tau", 5) * pm.Normal("z", shape=20)
        pm.Normal("y", effects[group], pm.HalfNormal("sigma", 5), observed=y)
    return [model]


def simulate_regression(rng):
    x = rng.normal(size=(100, 3))
    y = rng.normal(x @ [0.5, -1, 2], 1)
    return [BasisRegression().fit(x, y), x, y]


def simulate_mixture(rng):
    x = rng.normal(size=(300, 2)) + 6 * rng.integers(2, size=(300, 1))
    return [GaussianMixture(2, random_state=0).fit(x), x]


SIMULATORS = {
    "poisson": simulate_poisson,
    "logistic": simulate_logistic,
    "hierarchy": simulate_hierarchy,
    "regression": simulate_regression,
    "mixture": simulate_mixture,
}
"""Each takes a generator, simulates a data set, and returns the positional arguments of `run_workflow`."""


def count_warnings(name, run_count):
    """Return how many of `run_count` runs of the model `name` had any warning, and how many had each reason."""
    warned_count = 0
    reasons = Counter()
    for seed in range(run_count):
        arguments = SIMULATORS[name](np.random.default_rng([1, seed]))
        failures = run_workflow(*arguments, seed=seed).failures
        warned_count += bool(failures)
        reasons.update(str(failure.reason) for failure in failures)
    return warned_count, reasons


def main(run_count="20", *names):
    print("| model | runs | with a warning | reasons |\n| --- | --- | --- | --- |")
    for name in names or SIMULATORS:
        warned_count, reasons = count_warnings(name, int(run_count))
        counts = ", ".join(f"{reason} {count}" for reason, count in reasons.most_common())
        print(f"| {name} | {run_count} | {warned_count} | {counts} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
