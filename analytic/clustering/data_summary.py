"""A summary of a table, made before any fit: its columns' scales, its extreme values, and subsamples to search on."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayestwin.analytic.clustering.expectation import Data, prepare_data
from bayestwin.analytic.numerics.arrays import TINY, Array, Mask, to_floats
from bayestwin.analytic.numerics.blocks import Partitions, Rows, add
from bayestwin.analytic.numerics.moments import Moments
from bayestwin.analytic.numerics.threads import reduce_in_threads

_MIN_RELATIVE_SD = 4e-16  # a column whose sd is under this fraction of its mean varies only by rounding
_MIN_STEP = 1e-12  # in sds: values that are closer are one value, rounded in two ways
_NEGLIGIBLE_STEP = 1e-3  # in sds: a finer step hardly matters
_MAX_STEP_MULTIPLE = 50  # of a step. In a longer gap, the step's rounding error accumulates
_GRID_TOLERANCE = 0.05  # of a step
_SUBSAMPLE_GROWTH = 10  # from one subsample to the next
# Extreme values:
MAX_OUTLIER_GROUP = 5  # rows, which are too few to be a cluster if they are far from the rest
_TAIL_FRACTION = 0.05  # of the rows at each end of a column, which are not its bulk
_MAX_TAIL_FRACTION = 0.12  # in a small table, the tail grows up to this fraction to hold `MAX_OUTLIER_GROUP` rows
_FAR_BULK_WIDTHS = 2  # widths of the bulk beyond it, which for a normal column is 8 sds from the mean
_MAX_SENTINEL_FRACTION = 1 / 3  # of the rows. A more frequent value is a group, not a marker of missing cells


class NoMaximumError(ValueError):
    """The likelihood is unbounded: a component can shrink onto some rows and increase it without limit."""


class RepeatedValuesError(NoMaximumError):
    """A component collapses onto the rows that repeat a value of one column."""


@dataclass(frozen=True)
class DataSummary:
    """The statistics of a table that the search needs. It is small, even if the table is on Dask."""

    names: list[str]
    label_counts: Array  # the total weight of the rows that have no label, and then of each label's
    mean: Array  # (D,)
    variance: Array  # (D,)
    step: Array  # what each column's values were rounded to, (D,)
    subsamples: list[Rows]  # of distinct rows; each is ten times the last, and weighted to represent the table
    exact: bool  # whether the one subsample holds the whole table
    types_compete: bool  # whether the covariance type is still to be chosen

    @classmethod
    def from_table(
        cls,
        table: Partitions[Rows],
        subsample_size: int,
        rng: np.random.Generator,
        names: list[str],
        n_labels: int = 0,
        types_compete: bool = False,
    ) -> DataSummary:
        """Summarize a table. Raise `ValueError` if it has under two rows, or a constant or infinite column.

        The subsamples do not depend on how the table is partitioned; nor, if it is small, on its order.

        Parameters
        ----------
        table : Partitions of Rows
        subsample_size : int
            The approximate size of the first subsample. A table of up to twice as many rows is used whole.
        rng : numpy.random.Generator
        names : list of str
            The columns' names, for messages.
        n_labels : int
            The number of known classes.
        types_compete : bool
            Whether the covariance type is still to be chosen.

        Returns
        -------
        DataSummary
        """
        parts = table.reduce(
            lambda rows: [(len(rows.x), _count_labels(rows, n_labels), _compute_column_moments(rows))], add
        )
        lengths = [part[0] for part in parts]
        counts = to_floats(sum(part[1] for part in parts))
        total = counts.sum()
        if total < 2:
            raise ValueError(f"a mixture needs more than 1 sample, and row weights are counts; they total {total:g}")
        columns = sum((part[2] for part in parts[1:]), start=parts[0][2])
        mean = columns.mean[:, 0]
        variance = columns.scatter[:, 0, 0] / np.maximum(columns.n, TINY)
        overflows = ~np.isfinite(variance)
        if overflows.any():
            raise ValueError(f"column {names[overflows.argmax()]} contains infinity, or values too large to square")
        is_constant = np.sqrt(variance) <= _MIN_RELATIVE_SD * np.abs(mean)
        if is_constant.any():
            name = names[is_constant.argmax()]
            raise NoMaximumError(f"no maximum exists: column {name} is constant or empty, so its variance is zero")

        seed = int(rng.integers(2**63))
        exact = sum(lengths) <= 2 * subsample_size
        levels = (subsample_size, _SUBSAMPLE_GROWTH * subsample_size)
        sizes = [np.inf] if exact else [float(n) for n in levels if 2 * n < sum(lengths)]
        samples = draw_subsamples(table, lengths, sizes, seed, mean, variance, counts)
        steps = _estimate_rounding_steps(samples[-1].x, np.sqrt(variance))
        return cls(names, counts, mean, variance, steps, samples, exact, types_compete)

    @property
    def total_weight(self) -> float:
        """The sum of the row weights, N."""
        return float(self.label_counts.sum())

    @functools.cached_property
    def sorted_subsamples(self) -> list[Data]:
        """The subsamples, in the row order that the E step needs."""
        return [prepare_data(rows.x, rows.weights, rows.y) for rows in self.subsamples]

    @functools.cached_property
    def sentinels(self) -> list[SentinelValue]:
        """The likely sentinel values in the first subsample."""
        return find_sentinels(self.subsamples[0])

    @functools.cached_property
    def far_cells(self) -> Mask:
        """Which cells of the first subsample are sentinel values, or lie far beyond the bulk of their column."""
        far = find_far_cells(self.subsamples[0], self.mean)
        for sentinel in self.sentinels:
            far[:, sentinel.column] |= self.subsamples[0].x[:, sentinel.column] == sentinel.value
        return far

    @functools.cached_property
    def far_rows(self) -> Mask:
        """Which unlabelled rows of the first subsample have one of the `far_cells`."""
        far = self.far_cells.any(axis=1)
        labels = self.subsamples[0].y
        return np.asarray(far if labels is None else far & (labels < 0))

    @functools.cached_property
    def core(self) -> Rows:
        """The first subsample without its far rows."""
        return self.subsamples[0].take(np.flatnonzero(~self.far_rows)) if self.far_rows.any() else self.subsamples[0]

    @functools.cached_property
    def core_scales(self) -> tuple[Array, Array]:
        """The columns' means and variances (D,), computed without the far rows."""
        if not self.far_rows.any():
            return self.mean, self.variance
        columns = _compute_column_moments(self.core)
        variance = columns.scatter[:, 0, 0] / np.maximum(columns.n, TINY)
        return columns.mean[:, 0], np.where(variance > 0, variance, self.variance)


def _estimate_rounding_steps(x: Array, sd: Array) -> Array:
    """Return the step (D,) to which each column of `x` was rounded, capped at its `sd`.

    It is the approximate greatest common divisor of the gaps between sorted values, by Euclid's algorithm.
    """
    gaps = np.diff(np.sort(x.T.copy()))
    steps = gaps.min(axis=1, where=gaps > _MIN_STEP * sd[:, None], initial=np.inf)
    for j in np.flatnonzero(np.isfinite(steps) & (steps > _NEGLIGIBLE_STEP * sd)):
        while steps[j] > _NEGLIGIBLE_STEP * sd[j]:
            multiples = gaps[j, gaps[j] < _MAX_STEP_MULTIPLE * steps[j]] / steps[j]
            remainders = np.abs(multiples - np.round(multiples))
            is_off_grid = remainders > _GRID_TOLERANCE
            if not is_off_grid.any():
                break
            steps[j] *= remainders[is_off_grid].min()
    return to_floats(np.minimum(steps, sd))


def _count_labels(rows: Rows, n_labels: int) -> Array:
    """Return the total weight of the unlabelled `rows`, and then that of each of the `n_labels` classes."""
    if rows.y is None:
        return to_floats([rows.total_weight])
    return to_floats(np.bincount(rows.y.astype(int) + 1, rows.weights, minlength=n_labels + 1))


def _compute_column_moments(rows: Rows) -> Moments:
    """Return each column's count, mean and scatter over its observed cells, as one-dimensional Moments (D,)."""

    def compute_block_moments(block: Rows) -> Moments:
        weights = np.ones(len(block.x)) if block.weights is None else block.weights
        column_count = block.x.shape[1]
        with np.errstate(invalid="ignore", over="ignore"):
            # Measured from one of its own values, a constant column has a scatter of exactly 0.
            origin = block.x[:1].sum(axis=0)
            n = np.full(column_count, weights.sum())
            deviations = block.x - origin
            sums = weights @ deviations
            if np.isnan(sums).any():
                is_observed = ~np.isnan(block.x)
                origin = np.nan_to_num(
                    block.x[is_observed.argmax(axis=0), np.arange(column_count)], posinf=np.inf, neginf=-np.inf
                )
                deviations = np.where(is_observed, block.x - origin, 0)
                n = weights @ is_observed
                sums = weights @ deviations
            shift = sums / np.maximum(n, TINY)
            scatter = weights @ np.square(deviations, out=deviations) - shift * sums
            return Moments(n, (origin + shift)[:, None], scatter[:, None, None])

    return reduce_in_threads(compute_block_moments, rows.split(4 * rows.x.shape[1]), add)


# ---- Values that lie far from the rest of their column ----


class SentinelValue(NamedTuple):
    """A likely marker of missing cells, such as 999: many rows have exactly this value, and no other is near."""

    column: int
    value: float
    gap: float  # to the nearest other value


def find_far_cells(rows: Rows, mean: Array) -> Mask:
    """Return which cells (N, D) of `rows` lie far beyond the bulk of their column, given the columns' `mean` (D,)."""
    x = rows.x
    weights = to_floats(rows.weights)
    far = np.zeros(rows.x.shape, dtype=bool)
    # Beside a far cell, the bulk is a small part of the range. Most columns' tails show at once that it is not.
    half_width = (np.fmax.reduce(x) - np.fmin.reduce(x)) / (1 + _FAR_BULK_WIDTHS) / 2
    tails = np.minimum(weights @ (x < mean - half_width), weights @ (x > mean + half_width))
    tail = float(np.clip((MAX_OUTLIER_GROUP + 1) / weights.sum(), _TAIL_FRACTION, _MAX_TAIL_FRACTION))
    for j in np.flatnonzero(tails <= tail * weights.sum()):
        is_observed = ~np.isnan(x[:, j])
        if is_observed.any():
            low, high = np.quantile(
                x[is_observed, j], [tail, 1 - tail], weights=weights[is_observed], method="inverted_cdf"
            )
            far[:, j] = (high > low) & (np.maximum(low - x[:, j], x[:, j] - high) > _FAR_BULK_WIDTHS * (high - low))
    return far


def find_sentinels(rows: Rows) -> list[SentinelValue]:
    """Return the likely sentinel values among each column's maximum and minimum, in the unlabelled `rows`."""
    weights = to_floats(rows.weights) * (1 if rows.y is None else rows.y < 0)
    sentinels = []
    for extremes in (np.fmax.reduce(rows.x), np.fmin.reduce(rows.x)):
        is_extreme = rows.x == extremes
        counts = weights @ is_extreme
        for j in np.flatnonzero((counts > MAX_OUTLIER_GROUP) & (counts < _MAX_SENTINEL_FRACTION * weights.sum())):
            distances = np.abs(rows.x[~is_extreme[:, j] & ~np.isnan(rows.x[:, j]), j] - extremes[j])
            if len(np.unique(distances)) > MAX_OUTLIER_GROUP:
                gap = distances.min()
                bulk = np.diff(np.quantile(distances, [_TAIL_FRACTION, 1 - _TAIL_FRACTION]))[0]
                if gap > _FAR_BULK_WIDTHS * bulk:
                    sentinels.append(SentinelValue(int(j), float(extremes[j]), float(gap)))
    return sentinels


# ---- Weighted subsamples ----


def draw_subsamples(
    table: Partitions[Rows],
    lengths: list[int],
    sizes: list[float],
    seed: int,
    mean: Array,
    variance: Array,
    counts: Array,
) -> list[Rows]:
    """Draw importance samples of distinct rows, with inverse-probability weights. They do not depend on the partitions.

    Parameters
    ----------
    table : Partitions of Rows
    lengths : list of int
        The number of rows in each partition.
    sizes : list of float
        The approximate size of each sample. Infinity takes every row.
    seed : int
    mean, variance : (D,) array
        Those of the columns.
    counts : array
        The total weight of the unlabelled rows, followed by each label's.

    Returns
    -------
    list of Rows
    """

    def sample_part(part: tuple[Rows, int]) -> list[list[Rows]]:
        rows, offset = part
        rng = np.random.Generator(np.random.PCG64(seed).advance(offset))
        block_samples = []
        for block in rows.split(rows.x.shape[1]):
            weights = np.ones(len(block.x)) if block.weights is None else block.weights
            probability = weights * _compute_inclusion_rates(block, mean, variance, counts)
            uniform = rng.random(len(weights))
            samples = []
            for size in sizes:
                weighted = block._replace(weights=weights / np.minimum(size * probability, 1))
                samples.append(weighted.take(np.flatnonzero(uniform < size * probability)))
            block_samples.append(samples)
        return block_samples

    chunks = table.zip(np.cumsum([0, *lengths[:-1]]).tolist()).reduce(sample_part, add)
    return [_merge_duplicate_rows(list(level)) for level in zip(*chunks, strict=True)]


def _compute_inclusion_rates(rows: Rows, mean: Array, variance: Array, counts: Array) -> Array:
    """Return each row's inclusion probability per unit of weight and of sample size, (N,).

    Half of it grows with the distance from the `mean`, so that small distant clusters are not missed.
    Each label gets an equal additional amount.
    """
    squares = np.square(rows.x - mean)
    distance = squares @ (1 / variance / len(mean))
    is_incomplete = np.isnan(distance)
    if is_incomplete.any():
        distance[is_incomplete] = np.nan_to_num(squares[is_incomplete]) @ (1 / variance / len(mean))
    rates = (1 + distance) / (2 * counts.sum())
    if rows.y is not None:
        rates += (rows.y >= 0) / (2 * len(counts) * counts[rows.y.astype(int) + 1])
    return to_floats(rates)


def _merge_duplicate_rows(chunks: list[Rows]) -> Rows:
    """Return the sorted distinct rows of `chunks` with their total weights, so repeating a row equals weighting it."""
    x = np.concatenate([chunk.x for chunk in chunks])
    weights = np.concatenate([to_floats(chunk.weights) for chunk in chunks])
    labels = None if chunks[0].y is None else np.concatenate([to_floats(chunk.y) for chunk in chunks])
    rows = Rows(x, labels, weights)
    order = np.argsort(x[:, 0])
    if np.all(np.diff(x[order, 0]) > 0):  # the first column has no ties
        return rows.take(order)
    keys = np.nan_to_num(x if rows.y is None else np.c_[x, rows.y], nan=np.inf)
    order = np.lexsort(keys.T[::-1])
    firsts = np.flatnonzero(np.r_[True, (keys[order[1:]] != keys[order[:-1]]).any(axis=1)])
    return rows.take(order[firsts])._replace(weights=np.add.reduceat(weights[order], firsts))
