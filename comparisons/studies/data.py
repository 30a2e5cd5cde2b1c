"""The studies' data sets. Studies that share one get the same points from the same seed."""

from typing import NamedTuple

import numpy as np

from bayestwin.analytic.numerics.arrays import Array, Indices, to_floats

IRIS_COLUMNS = ["sepal length", "sepal width", "petal length", "petal width"]
SINE_GRID = np.linspace(-5, 5, 120)


class LabelledData(NamedTuple):
    """Points with the true group of each."""

    x: Array  # (N, D)
    labels: Indices  # into `group_names`, (N,)
    group_names: list[str]


def generate_sine(size: int, seed: int, noise_sd: float = 0.2) -> tuple[Array, Array]:
    """Return `size` evenly spaced x on [−5, 5] and y = sin x, with noise of sd `noise_sd` from `seed` added to both."""
    x = np.linspace(-5, 5, size)
    noise = np.random.default_rng([seed, size]).normal(0, noise_sd, (2, size))
    return x + noise[0], np.sin(x) + noise[1]


def build_polynomial_design(x: Array, terms: int) -> Array:
    """Return the design matrix [1, x, …, x^(K−1)] of `x` (N,), with K = `terms` columns."""
    return to_floats(np.vander(x, terms, increasing=True))


def generate_two_groups(seed: int, size: int = 200, gap: float = 5.0) -> LabelledData:
    """Return `size` points from N(−2, variance 2.2) and `size` from N(−2 + `gap`, variance 4), drawn from `seed`."""
    labels = np.repeat([0, 1], size)
    means = np.array([-2.0, gap - 2.0])
    sds = np.sqrt([2.2, 4.0])
    x = np.random.default_rng(seed).normal(means[labels], sds[labels])
    return LabelledData(x[:, None], labels, ["left", "right"])


def load_iris() -> LabelledData:
    """Return Anderson's measurements of 150 iris flowers, in cm. The columns are `IRIS_COLUMNS`."""
    from sklearn import datasets

    flowers = datasets.load_iris()
    return LabelledData(flowers.data, flowers.target, [str(name) for name in flowers.target_names])


def generate_ellipses(seed: int, size: int = 120, length: float = 3.0, width: float = 0.45) -> LabelledData:
    """Return three parallel, tilted clusters of `size` points from `seed`, with principal sds `length` and `width`."""
    labels = np.repeat([0, 1, 2], size)
    means = np.outer(labels - 1, [0.5, 2.7])
    unrotated = np.random.default_rng(seed).normal(0, [length, width], (len(labels), 2)) + means
    angle = 0.35
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return LabelledData(unrotated @ rotation, labels, ["lower", "middle", "upper"])


def load_eight_schools() -> tuple[Array, Array]:
    """Return the estimated effects of coaching in eight schools, and their standard errors (Rubin, 1981)."""
    return to_floats([28, 8, -3, 7, -1, 1, 18, 12]), to_floats([15, 10, 16, 11, 9, 11, 10, 18])


def load_coal_mining() -> tuple[Indices, Indices]:
    """Return the years 1851 to 1961, and each one's number of disasters in British coal mines (Jarrett, 1979)."""
    digits = "454014340633402633545314415534252234213221111300101100310322"  # one digit for each year
    digits += "011101010002100011023311211112420014000100000100101"
    return np.arange(1851, 1962), np.array(list(digits), dtype=int)
