"""A summary of a table's rows: each input's range, distinct values and gaps, and the duplicate rows.

`Extent` holds all of them. It sets the basis's range, and marks a prediction elsewhere as an extrapolation.
A curve that is crossed with categories has its own range and gaps in each *cell*, or combination of their levels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayestwin.analytic.numerics.arrays import Array, Indices, to_floats
from bayestwin.analytic.numerics.blocks import Partitions, Rows, add
from bayestwin.analytic.regression.basis import MAX_TERMS
from bayestwin.analytic.regression.formula.encoding import Levels, reindex_levels
from bayestwin.analytic.regression.formula.formula import Formula
from bayestwin.analytic.regression.least_squares import RowSummary

_MAX_DISTINCT_ROWS = 1000  # with more, no candidate basis has enough terms to interpolate them
_MIN_GAP = 0.05  # bounds on the fraction of an input's range from which an empty interval is a gap
_MAX_GAP = 0.35
_GAP_SPACINGS = 8  # between those bounds, a gap is this many times the mean spacing of the distinct values
_SAMPLE_SIZE = 1000
_MAX_DISTINCT_VALUES = 100  # of an input, that are counted exactly
_MEDIAN_SAMPLE_SIZE = 64


@dataclass(frozen=True)
class Repeats:
    """The distinct rows [x, y], sorted, (M, D + 1), and the total weight of each, (M,). Both are None if M is large.

    Copies of a row agree perfectly, which looks like zero noise, so the evidence would choose a curve that interpolates
    every point. An x that occurs with only one y therefore counts once in that choice, whatever its weight.
    """

    rows: Array | None = None
    weights: Array | None = None

    @classmethod
    def from_rows(cls, rows: Rows) -> Repeats:
        """Count the distinct `rows`. For most large tables a subsample already has too many, which saves the sort."""

        def count_rows(sample: Rows) -> Repeats:
            weights = np.ones(len(sample.x)) if sample.weights is None else sample.weights
            return cls._merge_duplicates(np.column_stack([sample.x, to_floats(sample.y)]), weights)

        stride = len(rows.x) // (2 * _MAX_DISTINCT_ROWS)
        if stride > 1 and count_rows(rows.take(slice(None, None, stride))).rows is None:
            return cls()
        return count_rows(rows)

    def __add__(self, other: Repeats) -> Repeats:
        if self.rows is None or other.rows is None:
            return Repeats()
        return self._merge_duplicates(np.vstack([self.rows, other.rows]), np.r_[self.weights, other.weights])

    @property
    def distinct_count(self) -> float:
        """The number of distinct rows, or infinity if they were not counted."""
        return np.inf if self.rows is None else len(self.rows)

    @property
    def effective_fraction(self) -> float:
        """The fraction of the total weight that remains when an x with only one y counts at most once."""
        if self.rows is None or self.weights is None:
            return 1.0
        starts = _find_run_starts(self.rows[:, :-1])
        totals = np.add.reduceat(self.weights, starts)
        response_counts = np.diff(starts, append=len(self.rows))
        return float(np.where(response_counts > 1, totals, np.minimum(totals, 1)).sum() / totals.sum())

    @classmethod
    def _merge_duplicates(cls, rows: Array, weights: Array) -> Repeats:
        order = np.lexsort(rows.T[::-1])
        starts = _find_run_starts(rows[order])
        if len(starts) > _MAX_DISTINCT_ROWS:
            return cls()
        return cls(rows[order[starts]], np.add.reduceat(weights[order], starts))


def _find_run_starts(rows: Array) -> Indices:
    """Return the index at which each run of equal `rows` begins."""
    return np.flatnonzero(np.r_[True, np.any(rows[1:] != rows[:-1], axis=1)][: len(rows)])


class InputSupport(NamedTuple):
    """The closed intervals that hold one input's fitted values."""

    input: int
    intervals: Array  # disjoint and in order, (M, 2)

    def excludes(self, x: Array) -> NDArray[np.bool_]:
        """Return whether each row of the inputs x (N, D) has this input in none of the intervals, (N,)."""
        values = x[:, self.input]
        excluded: NDArray[np.bool_] = (values < self.intervals[0, 0]) | (values > self.intervals[-1, 1])
        for start, end in zip(self.intervals[:-1, 1], self.intervals[1:, 0], strict=True):
            excluded |= (start < values) & (values < end)
        return excluded


class CellSupport(NamedTuple):
    """The closed intervals that hold one input's fitted values in each combination of the levels of some categories."""

    input: int
    categories: tuple[int, ...]  # their input indices
    level_counts: tuple[int, ...]
    intervals: list[Array]  # (M, 2) for each cell, the first category running fastest; M is 0 for a cell with no rows

    def excludes(self, x: Array) -> NDArray[np.bool_]:
        """Return whether each row of the inputs x (N, D) has this input in none of its cell's intervals, (N,)."""
        bounds = np.full((max(map(len, self.intervals)), 2, len(self.intervals)), np.nan)
        for cell, intervals in enumerate(self.intervals):
            bounds[: len(intervals), :, cell] = intervals
        cells = _compute_cell_indices(x, self.categories, self.level_counts)
        values = x[:, self.input]
        included = np.zeros(len(x), dtype=bool)
        for starts, ends in bounds:
            included |= (starts[cells] <= values) & (values <= ends[cells])
        return ~included


def _compute_cell_indices(x: Array, categories: Sequence[int], level_counts: Sequence[int]) -> NDArray[np.int16]:
    """Return the cell (N,) of each row of the inputs x (N, D). The first of the `categories` runs fastest."""
    cells = np.zeros(len(x), dtype=np.int16)  # there are at most `MAX_TERMS`, and NumPy sorts 16 bits by radix
    for position, index in enumerate(categories):
        cells += x[:, index].astype(np.int16) * math.prod(level_counts[:position])
    return cells


@dataclass(frozen=True)
class ValueIntervals:
    """Intervals (M, 2) that hold an input's values, in order. No empty interval that could be a gap is inside one."""

    intervals: Array

    @classmethod
    def from_values(cls, values: Array) -> ValueIntervals:
        """Summarize `values` (N,). Most large inputs show in a sample that they have no gap, which saves the sort."""
        if not len(values):
            return cls(np.empty((0, 2)))
        sample = np.r_[values.min(), values.max(), values[:: len(values) // _SAMPLE_SIZE + 1]]
        coverage = cls._from_points(sample)
        return coverage if len(coverage.intervals) == 1 else cls._from_points(values)

    @classmethod
    def _from_points(cls, values: Array) -> ValueIntervals:
        points = np.unique(values)
        return cls(_merge_intervals(np.column_stack([points, points]), _MIN_GAP))

    def __add__(self, other: ValueIntervals) -> ValueIntervals:
        intervals = np.vstack([self.intervals, other.intervals])
        return ValueIntervals(_merge_intervals(intervals[intervals[:, 0].argsort()], _MIN_GAP))

    def split_at_gaps(self, value_count: int) -> Array:
        """Return the intervals (M, 2) between the gaps, for an input with `value_count` distinct values."""
        return _merge_intervals(self.intervals, float(np.clip(_GAP_SPACINGS / value_count, _MIN_GAP, _MAX_GAP)))


def _merge_intervals(intervals: Array, min_gap: float) -> Array:
    """Join `intervals` (M, 2), sorted by their starts, that are at most `min_gap` of their whole range apart."""
    if not len(intervals):
        return intervals
    starts = intervals[:, 0]
    ends = np.maximum.accumulate(intervals[:, 1])
    is_gap = starts[1:] - ends[:-1] > min_gap * (ends[-1] - starts[0])
    return to_floats(np.column_stack([starts[np.r_[True, is_gap]], ends[np.r_[is_gap, True]]]))


class CrossedInput(NamedTuple):
    """A curve's input, and the categories that multiply it in one product."""

    input: int
    categories: tuple[int, ...]


def find_crossed_inputs(formula: Formula, levels: Levels) -> list[CrossedInput]:
    """Return the `formula`'s crossed inputs, except in a product whose `levels` make over `MAX_TERMS` cells."""
    crossed_inputs = []
    for product in formula.products:
        level_counts = {index: len(names) for index in product if (names := levels[index])}
        if level_counts and math.prod(level_counts.values()) <= MAX_TERMS:
            curves = [index for index in product if formula.inputs[index].is_curve]
            crossed_inputs += [CrossedInput(index, tuple(level_counts)) for index in curves]
    return list(dict.fromkeys(crossed_inputs))


@dataclass(frozen=True)
class CellValues:
    """One input's values in one cell."""

    distinct: Array  # at most `_MAX_DISTINCT_VALUES` + 1 of them
    coverage: ValueIntervals

    def __add__(self, other: CellValues) -> CellValues:
        return CellValues(
            np.union1d(self.distinct, other.distinct)[: _MAX_DISTINCT_VALUES + 1], self.coverage + other.coverage
        )


type ValuesByCell = dict[tuple[int, ...], CellValues]
"""By each category's level index, for the cells that have rows."""


def _summarize_cells(x: Array, crossed: CrossedInput) -> ValuesByCell:
    """Summarize the `crossed` input of the rows x (N, D) in each of its cells."""
    level_counts = [int(x[:, index].max(initial=0)) + 1 for index in crossed.categories]
    cells = _compute_cell_indices(x, crossed.categories, level_counts)
    order = cells.argsort(kind="stable")
    starts = np.searchsorted(cells[order], np.arange(1, math.prod(level_counts), dtype=cells.dtype))
    values_by_cell = {}
    for row_indices in filter(len, np.split(order, starts)):
        values = x[:, crossed.input][row_indices]
        levels = tuple(int(x[row_indices[0], index]) for index in crossed.categories)
        values_by_cell[levels] = CellValues(_find_distinct_values(values), ValueIntervals.from_values(values))
    return values_by_cell


def _merge_cells(first: ValuesByCell, second: ValuesByCell) -> ValuesByCell:
    return first | second | {levels: first[levels] + second[levels] for levels in first.keys() & second.keys()}


def _reindex_cells(cells: ValuesByCell, categories: Sequence[int], old: Levels, new: Levels) -> ValuesByCell:
    """Return the `cells` keyed by indices into the `new` levels of the `categories`, in place of the `old`."""
    keys = to_floats(list(cells)).reshape(len(cells), len(categories))
    keys = reindex_levels(keys, tuple(old[index] for index in categories), tuple(new[index] for index in categories))
    return dict(zip(map(tuple, keys.astype(int).tolist()), cells.values(), strict=True))


@dataclass(frozen=True)
class Extent:
    """The ranges, gaps and duplicates of a table's rows. Those of two tables add."""

    row_count: int
    low: Array  # (D,); for a model with no curve, a typical value until `summarize_rows` has found the ranges
    high: Array
    distinct_values: list[Array]  # each input's, at most `_MAX_DISTINCT_VALUES` + 1 of them
    coverages: list[ValueIntervals]  # each input's; like `distinct_values`, empty for a model with no curve
    cells: dict[CrossedInput, ValuesByCell]
    y_centre: float  # subtracted before the QR, so that an offset in y costs no precision
    min_weight: float  # of a row
    repeats: Repeats

    def __add__(self, other: Extent) -> Extent:
        value_pairs = zip(self.distinct_values, other.distinct_values, strict=True)
        return Extent(
            row_count=self.row_count + other.row_count,
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
            distinct_values=[np.union1d(*pair)[: _MAX_DISTINCT_VALUES + 1] for pair in value_pairs],
            coverages=list(map(add, self.coverages, other.coverages, strict=True)),
            cells={crossed: _merge_cells(cells, other.cells[crossed]) for crossed, cells in self.cells.items()},
            y_centre=self.y_centre if self.row_count else other.y_centre,
            min_weight=min(self.min_weight, other.min_weight),
            repeats=self.repeats + other.repeats,
        )

    @property
    def distinct_row_count(self) -> float:
        """An upper bound on the number of distinct rows, which is exact if the `repeats` were counted."""
        return min(self.row_count, self.repeats.distinct_count)

    def is_underdetermined(self, rank: int, term_count: int) -> bool:
        """Return whether `term_count` terms of this `rank` outnumber the distinct rows and fit any y exactly."""
        return self.distinct_row_count <= rank < term_count

    def find_intervals(self, index: int) -> Array:
        """Return the intervals (M, 2) between the gaps of input `index`, in a model that has a curve."""
        return self.coverages[index].split_at_gaps(len(self.distinct_values[index]))

    def has_gap(self, index: int) -> bool:
        """Return whether the curve of input `index` spans a gap: in all rows, or in a cell's part of their range."""
        ends = ValueIntervals(to_floats([[self.low[index]] * 2, [self.high[index]] * 2]))
        cells = [cell for crossed in self.cells if crossed.input == index for cell in self.cells[crossed].values()]
        cell_intervals = [(cell.coverage + ends).split_at_gaps(len(cell.distinct)) for cell in cells]
        return any(len(intervals) > 1 for intervals in [self.find_intervals(index), *cell_intervals])

    def build_cell_supports(self, counts: Sequence[int]) -> list[CellSupport]:
        """Return the support of each crossed input. `counts` (D,) holds each category's number of levels."""
        supports = []
        for crossed, cells in self.cells.items():
            level_counts = tuple(counts[index] for index in crossed.categories)
            intervals = [np.empty((0, 2))] * math.prod(level_counts)
            for levels, cell in cells.items():
                cell_index = np.ravel_multi_index(levels, level_counts, order="F")
                intervals[cell_index] = cell.coverage.split_at_gaps(len(cell.distinct))
            supports.append(CellSupport(crossed.input, crossed.categories, level_counts, intervals))
        return supports

    def include_ranges(self, summary: RowSummary) -> Extent:
        """Return this extent, widened to the inputs' ranges in the `summary`."""
        return replace(self, low=np.minimum(self.low, summary.low), high=np.maximum(self.high, summary.high))

    def reindex_levels(self, old: Levels, new: Levels) -> Extent:
        """Return this extent with indices into each category's `new` levels in place of the `old`."""
        if old == new:
            return self
        cells = {crossed: _reindex_cells(self.cells[crossed], crossed.categories, old, new) for crossed in self.cells}
        if self.repeats.rows is None:
            return replace(self, cells=cells)
        rows = self.repeats.rows.copy()
        rows[:, :-1] = reindex_levels(rows[:, :-1], old, new)
        return replace(self, cells=cells, repeats=replace(self.repeats, rows=rows))

    @classmethod
    def from_table(cls, table: Partitions[Rows], has_curve: bool, crossed_inputs: Sequence[CrossedInput]) -> Extent:
        """Summarize a table.

        Parameters
        ----------
        table
            The encoded rows.
        has_curve
            Whether to find each input's range, distinct values and gaps, and the duplicate rows. Without a curve the
            basis needs only a typical value of each input, which is the median of a subsample.
        crossed_inputs
            The inputs whose values are also summarized in each cell.

        Returns
        -------
        Extent
        """

        def summarize_partition(rows: Rows) -> Extent:
            columns = list(rows.x.T) if has_curve else []
            distinct_values = [_find_distinct_values(column) for column in columns]
            coverages = [
                ValueIntervals.from_values(distinct if len(distinct) <= _MAX_DISTINCT_VALUES else column)
                for distinct, column in zip(distinct_values, columns, strict=True)
            ]
            cells = {crossed: _summarize_cells(rows.x, crossed) for crossed in crossed_inputs}
            repeats = Repeats.from_rows(rows) if has_curve else Repeats()
            if not len(rows.x):
                infinite = np.full(rows.x.shape[1], np.inf)
                return cls(0, infinite, -infinite, distinct_values, coverages, cells, 0.0, np.inf, repeats)
            sample = rows.take(slice(None, None, len(rows.x) // _MEDIAN_SAMPLE_SIZE + 1))
            medians = np.sort(np.column_stack([sample.x, to_floats(sample.y)]), axis=0)[len(sample.x) // 2]
            low = high = medians[:-1]
            if has_curve:
                low = to_floats([coverage.intervals[0, 0] for coverage in coverages])
                high = to_floats([coverage.intervals[-1, 1] for coverage in coverages])
            min_weight = 1.0 if rows.weights is None else float(rows.weights.min())
            return cls(
                len(rows.x), low, high, distinct_values, coverages, cells, float(medians[-1]), min_weight, repeats
            )

        extent = table.reduce(summarize_partition, add)
        if not extent.row_count:
            raise ValueError("there are no rows to fit: all weights are zero, or the table is empty")
        return extent


def _find_distinct_values(column: Array) -> Array:
    """Return at most `_MAX_DISTINCT_VALUES` + 1 of the `column`'s distinct values. Its first rows often suffice."""
    values = np.unique(column[:_SAMPLE_SIZE])
    if len(values) <= _MAX_DISTINCT_VALUES:
        values = np.unique(column)
    return values[: _MAX_DISTINCT_VALUES + 1]
