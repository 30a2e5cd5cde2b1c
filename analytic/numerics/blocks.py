"""Reductions over blocks of a table's rows: on threads in memory, and on workers with Dask."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bayestwin.analytic.numerics.arrays import Array, Indices
from bayestwin.analytic.numerics.threads import reduce_in_threads

BLOCK_CELLS = 2**19  # small enough for the processor's cache, large enough that threads seldom wait for Python
MIN_BLOCK_ROWS = 256  # with fewer, Python's call overhead dominates
_FAN_IN = 8  # summaries that one Dask task combines: the tree stays shallow, and each task small


class Rows(NamedTuple):
    """Rows of a table: x (N, D), and optionally a response (N,) and row weights (N,)."""

    x: Array
    y: Array | None = None
    weights: Array | None = None

    def take(self, index: slice | Indices) -> Rows:
        """Return the rows that `index` selects."""
        y = None if self.y is None else self.y[index]
        weights = None if self.weights is None else self.weights[index]
        return Rows(self.x[index], y, weights)

    def split(self, cells_per_row: int, min_rows: int = MIN_BLOCK_ROWS) -> list[Rows]:
        """Return views of about `BLOCK_CELLS / cells_per_row` rows each, and at least `min_rows`.

        An empty table gives one empty block.
        """
        block_rows = max(BLOCK_CELLS // cells_per_row, min_rows)
        return [self.take(slice(start, start + block_rows)) for start in range(0, max(len(self.x), 1), block_rows)]

    def without_zero_weights(self) -> Rows:
        """Return the rows of positive weight. Raise `ValueError` for a negative or non-finite weight."""
        if self.weights is None:
            return self
        if not np.all(np.isfinite(self.weights) & (self.weights >= 0)):
            raise ValueError("row weights must be finite and not negative")
        return self if self.weights.all() else self.take(np.flatnonzero(self.weights))

    @property
    def total_weight(self) -> float:
        """The sum of the row weights, or N if there are none."""
        return float(len(self.x) if self.weights is None else self.weights.sum())


def map_blocks(function: Callable[[Array], Array], x: Array, cells_per_row: int) -> Array:
    """Apply a row-wise `function` to `x` (N, D) in blocks sized by `cells_per_row`, and concatenate the results."""
    chunks = reduce_in_threads(lambda block: [function(block.x)], Rows(x).split(cells_per_row), list.__iadd__)
    return np.concatenate(chunks)


def add[Summary](first: Summary, second: Summary) -> Summary:
    """Return `first + second`, which is how most summaries combine."""
    total: Summary = operator.add(first, second)
    return total


@dataclass(frozen=True)
class Partitions[Part]:
    """A table as one part in memory, or as Dask's delayed parts, which are never gathered."""

    parts: Sequence[Any]  # each is a Part, or a Dask Delayed that computes one
    delayed: bool = False

    @staticmethod
    def from_rows(rows: Rows) -> Partitions[Rows]:
        """Return a table with one in-memory partition, which holds the `rows` of positive weight."""
        return Partitions([rows.without_zero_weights()])

    def map[Out](self, function: Callable[[Part], Out]) -> Partitions[Out]:
        """Return the table with `function` applied to each part: now if in memory, and on every pass on Dask."""
        return Partitions([self._wrap_task(function)(part) for part in self.parts], self.delayed)

    def find_first(self, predicate: Callable[[Part], bool]) -> Part:
        """Return the first part that satisfies `predicate`, or else the last, in memory."""
        for part in self.parts:
            computed: Part = part.compute() if self.delayed else part
            if predicate(computed):
                break
        return computed

    def zip[Extra](self, extras: Sequence[Extra]) -> Partitions[tuple[Part, Extra]]:
        """Return the table with each part paired with its entry of `extras`."""
        pair = self._wrap_task(lambda part, extra: (part, extra))
        return Partitions([pair(part, extra) for part, extra in zip(self.parts, extras, strict=True)], self.delayed)

    def reduce[Out](self, function: Callable[[Part], Out], combine: Callable[[Out, Out], Out]) -> Out:
        """Apply `function` to each part on its worker, and return the results merged in order by `combine`."""
        level = list(self.map(function).parts)
        while len(level) > 1:
            groups = itertools.batched(level, _FAN_IN, strict=False)
            level = [self._wrap_task(functools.reduce)(combine, group) for group in groups]
        total: Out = level[0].compute() if self.delayed else level[0]
        return total

    def _wrap_task(self, function: Callable[..., Any]) -> Any:
        """Return `function`, wrapped as a Dask task if the parts are delayed."""
        if not self.delayed:
            return function
        import dask

        return dask.delayed(function)
