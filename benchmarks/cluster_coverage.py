"""The availability and the coverage of a mixture's 90% intervals: `python -m benchmarks.cluster_coverage`."""

import warnings
from typing import NamedTuple

import numpy as np

from bayestwin.analytic import GaussianMixture, NoIntervalsError, NoMaximumError
from bayestwin.analytic.clustering.gibbs import match_components
from bayestwin.analytic.clustering.parameters import Mixture
from benchmarks.timing import print_header, print_row


class Design(NamedTuple):
    """Tables to simulate, and the covariance type to fit to them."""

    true_mixture: Mixture
    covariance_type: str
    row_count: int
    gap: float  # between the means, in sds
    missing_fraction: float = 0
    run_count: int = 400


class Coverage(NamedTuple):
    """The fraction of tables with intervals, and the coverage of each kind of interval: NaN if there was none."""

    fraction_with_intervals: float
    weights: float
    means: float
    sds: float


def make_two_clusters(gap):
    """Return two clusters in three columns, with a common orientation and means `gap` sds apart."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    covariances = (rotation * np.array([[1, 4, 0.25], [1, 0.5, 3]])[:, None]) @ rotation.T
    return Mixture.of(np.array([0.4, 0.6]), np.outer([0, gap], rotation[:, 0]), covariances)


def make_three_clusters(column_count, gap):
    """Return three clusters with identity covariances, whose means are all `gap` sds apart."""
    means = gap / np.sqrt(2) * np.eye(3, column_count)
    return Mixture.of(np.array([0.25, 0.35, 0.4]), means, np.tile(np.eye(column_count), (3, 1, 1)))


def measure_coverage(design, rng):
    """Fit `design.run_count` simulated tables, and return their `Coverage`."""
    true_mixture = design.true_mixture
    true_values = (
        true_mixture.weights,
        true_mixture.means,
        np.sqrt(np.diagonal(true_mixture.covariances, axis1=1, axis2=2)),
    )
    hit_rates = []
    for _ in range(design.run_count):
        is_missing = rng.random((design.row_count, true_mixture.means.shape[1])) < design.missing_fraction
        x = np.where(is_missing, np.nan, true_mixture.sample(design.row_count, rng)[0])
        model = GaussianMixture(
            len(true_mixture.weights), covariance_type=design.covariance_type, n_init=10, random_state=rng
        )
        try:
            intervals = model.fit(x).intervals(x)
        except NoMaximumError, NoIntervalsError:
            continue
        order = match_components(model.mixture_[None], true_mixture)[0]
        pairs = zip((intervals.weights, intervals.means, intervals.sds), true_values, strict=True)
        hit_rates.append(
            [np.mean((bounds[order, ..., 0] < value) & (value < bounds[order, ..., 1])) for bounds, value in pairs]
        )
    if not hit_rates:
        return Coverage(0, np.nan, np.nan, np.nan)
    return Coverage(len(hit_rates) / design.run_count, *np.mean(hit_rates, axis=0))


def make_designs():
    """Return the designs of the table in docs/mixtures.md."""
    small = [("VVV", 40, 8, 0), ("VVE", 40, 8, 0), ("VVE", 300, 4, 0.2), ("VVV", 1000, 2, 0), ("VVV", 100, 3, 0)]
    wide = [("VVV", 2000, 10, 4, 100), ("VVV", 2000, 10, 3, 100), ("VVV", 6000, 31, 8, 40)]
    wide += [("VVV", 6000, 31, 5, 20), ("VVV", 6000, 31, 3, 20), ("EEE", 6000, 31, 3, 20)]
    designs = []
    for covariance_type, row_count, gap, missing_fraction in small:
        designs.append(Design(make_two_clusters(gap), covariance_type, row_count, gap, missing_fraction))
    for covariance_type, row_count, column_count, gap, run_count in wide:
        true_mixture = make_three_clusters(column_count, gap)
        designs.append(Design(true_mixture, covariance_type, row_count, gap, run_count=run_count))
    return designs


def main():
    print_header(
        "type", "K", "rows × columns", "gap in sds", "cells missing", "tables", "given", "weights", "means", "sds"
    )
    for design in make_designs():
        coverage = measure_coverage(design, np.random.default_rng(0))
        component_count, column_count = design.true_mixture.means.shape
        print_row(
            design.covariance_type,
            component_count,
            f"{design.row_count:,} × {column_count}",
            design.gap,
            f"{design.missing_fraction:.0%}",
            design.run_count,
            f"{coverage.fraction_with_intervals:.0%}",
            *("" if np.isnan(fraction) else f"{fraction:.2f}" for fraction in coverage[1:]),
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
