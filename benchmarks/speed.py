"""Speed and memory beside other tools, as Markdown tables: `make bench`, or `make bench ARGS="em regression"`."""

import importlib
import subprocess
import sys
import warnings

PARTS = {
    "sampling": ("sampling", "benchmark_sampling"),
    "exact": ("sampling", "benchmark_exact"),
    "em": ("estimators", "benchmark_em"),
    "mixture": ("estimators", "benchmark_mixtures"),
    "regression": ("estimators", "benchmark_regressions"),
    "growth": ("estimators", "benchmark_growth"),
    "dask": ("estimators", "benchmark_dask"),
    "methods": ("everyday", "benchmark_methods"),
    "commands": ("everyday", "benchmark_commands"),
}
"""Each part's module and function."""


def main(names):
    for name in names:
        if name not in PARTS:
            return f"there is no part '{name}'; choose from {', '.join(PARTS)}"
    if len(names) > 1:  # a process each, so that one part's memory and compiled code do not affect the next
        return max(subprocess.call([sys.executable, "-m", "benchmarks.speed", name]) for name in names)
    warnings.simplefilter("ignore")
    module_name, function_name = PARTS[names[0]]
    return getattr(importlib.import_module(f"benchmarks.{module_name}"), function_name)()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(PARTS)))
