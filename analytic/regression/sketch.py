"""An approximate QR factor for every size of a model's curves, from one pass over a large table.

Each open curve gets a fine cubic spline F, of which only four functions are nonzero in a row, so FᵀF is cheap. Any
smooth basis is nearly FM, with M found by interpolation. So if RᵀR = FᵀF, the small matrix RM can replace its rows.
That ranks the sizes. The chosen one is then fitted to the real rows by QR, and its evidence must match the sketch's.
"""

import functools
import itertools
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

import numpy as np
import scipy
from scipy.linalg import lapack

from bayestwin.analytic.numerics.arrays import Array, Indices, to_floats
from bayestwin.analytic.numerics.blocks import Partitions, Rows, add
from bayestwin.analytic.numerics.qr import QRFactor
from bayestwin.analytic.numerics.threads import reduce_in_threads
from bayestwin.analytic.regression.basis import Basis, Part, Product, multiply_functions
from bayestwin.analytic.regression.least_squares import build_weighted_rows

_INTERVALS_PER_FUNCTION = 2.5  # knot intervals of F, for each function of the largest candidate basis
_MIN_INTERVALS = 16
_MAX_COLUMNS = 3000  # of F. With more, factoring FᵀF costs more than the passes that it saves
_BLOCK_NONZEROS = 2**20  # each block makes a full FᵀF, so blocks are larger than elsewhere
# The four B-splines on a knot interval, as coefficients of 1, s, s² and s³.
_CUBIC = np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6


class _SparseColumns(NamedTuple):
    """`width` functions at N rows. In a row, only those at `first` + `offsets` can be nonzero."""

    first: Indices  # (N,); or () if it is the same in every row
    offsets: Indices  # (m,)
    values: Array  # (m, N)
    width: int


@dataclass(frozen=True)
class Sketch:
    """The factor R of a table's rows, with each open curve in the fine spline basis F."""

    basis: Basis  # with no functions for the open curves
    curves: frozenset[int]  # their input indices
    interval_count: int  # between the knots of F
    y_centre: float
    factor: Array = field(default_factory=lambda: np.empty(0))  # R, of [F, the other terms, y]
    total_weight: float = 0.0
    _block_cache: dict[tuple[Product, tuple[int, ...]], Array] = field(default_factory=dict)

    @classmethod
    def from_table(
        cls, table: Partitions[Rows], basis: Basis, curves: list[int], y_centre: float, max_size: int, max_terms: int
    ) -> Sketch | None:
        """Sketch a table in one pass.

        Parameters
        ----------
        table
            The encoded rows.
        basis
            The model's basis, with any size for the open curves.
        curves
            The input indices of the open curves.
        y_centre
            Subtracted from y.
        max_size, max_terms
            The largest function count of one curve, and of all together, that the sketch must serve.

        Returns
        -------
        Sketch or None
            None if it would save no time, as for a product of two open curves, or if the rows are not finite.
        """
        counts = tuple(0 if i in curves else count for i, count in enumerate(basis.counts))
        sketch = cls(replace(basis, counts=counts), frozenset(curves), 0, y_centre)
        if any(sum(part.input in curves for part in product) > 1 for product in sketch._open_products):
            return None
        spline_count = sum(
            prod(basis.counts[i] - skipped for i, skipped in product if i not in curves)
            for product in sketch._open_products
        )
        interval_count = max(
            int(_INTERVALS_PER_FUNCTION * min(max_size, max_terms / max(spline_count, 1))), _MIN_INTERVALS
        )
        if not 0 < interval_count * spline_count <= _MAX_COLUMNS:
            return None
        sketch = replace(sketch, interval_count=interval_count)
        nonzeros_per_row = 4 * spline_count + sketch.basis.term_count + 1

        def summarize_partition(rows: Rows) -> tuple[Array, float]:
            blocks = rows.split(nonzeros_per_row, min_rows=_BLOCK_NONZEROS // nonzeros_per_row)
            return reduce_in_threads(sketch._compute_gram, blocks, add), rows.total_weight

        gram, total_weight = table.reduce(
            summarize_partition, lambda left, right: (left[0] + right[0], left[1] + right[1])
        )
        if not np.isfinite(gram).all():
            return None
        return replace(sketch, factor=_factor_gram(gram), total_weight=total_weight)

    def approximate_factor(self, basis: Basis) -> QRFactor:
        """Return the approximate QR factor of the table's rows in this `basis`, whose open curves may have any size."""
        rows = np.empty((len(self.factor), basis.term_count + 1), order="F")
        fixed_columns = self.factor[:, -self.basis.term_count - 1 :]
        rows[:, : basis.intercept] = fixed_columns[:, : basis.intercept]
        rows[:, -1] = fixed_columns[:, -1]
        end = 0
        for product, span, fixed_span in zip(basis.products, basis.spans, self.basis.spans, strict=True):
            if product not in self._open_products:
                rows[:, span] = fixed_columns[:, fixed_span]
                continue
            start = end
            end += prod(map(self._count_functions, product))
            key = (product, tuple(basis.counts[part.input] for part in product))
            if key not in self._block_cache:
                self._block_cache[key] = self._interpolate_product(self.factor[:, start:end], basis, product)
            rows[:, span] = self._block_cache[key]
        return QRFactor.from_rows(rows, self.total_weight)

    @functools.cached_property
    def _open_products(self) -> list[Product]:
        return [product for product in self.basis.products if any(part.input in self.curves for part in product)]

    def _count_functions(self, part: Part) -> int:
        return self.interval_count + 3 if part.input in self.curves else self.basis.counts[part.input] - part.skipped

    def _interpolate_product(self, fine: Array, basis: Basis, product: Product) -> Array:
        """Return a `product`'s columns in the `basis`, from its `fine` columns of R. M acts on its one open curve."""
        (position,) = (position for position, part in enumerate(product) if part.input in self.curves)
        widths = [self._count_functions(part) for part in product]
        by_input = fine.reshape(len(fine), *widths, order="F")
        mapped = np.tensordot(by_input, self._interpolate_part(basis, product[position]), (1 + position, 0))
        return np.moveaxis(mapped, -1, 1 + position).reshape(len(fine), -1, order="F")

    def _interpolate_part(self, basis: Basis, part: Part) -> Array:
        """Return M for an open curve, (its functions in F, its functions in the `basis`)."""
        if not basis.counts[part.input]:
            return np.empty((self._count_functions(part), 0))
        count = self.interval_count
        sites = np.r_[0, 0.5, 1:count, count - 0.5, count]  # one for each function of F
        radius = self._get_radius(part.input)
        values = basis.evaluate_part(part, basis.centre[part.input] + radius * (2 * sites / count - 1))
        return to_floats(scipy.interpolate.make_interp_spline(sites, values.T, t=np.arange(-3.0, count + 4)).c)

    def _get_radius(self, index: int) -> float:
        """Return the half width of F's domain for input `index`. A polynomial's scale is within √2 of its range's."""
        return float(self.basis.half_width[index] * (1.5 if self.basis.families[index] == "polynomial" else 1))

    def _compute_gram(self, block: Rows) -> Array:
        """Return the upper triangle of AᵀA, for A = √weight · [F, the other terms, y]."""
        products = [
            functools.reduce(_multiply_columns, (self._evaluate_part(part, block.x) for part in product))
            for product in self._open_products
        ]
        if block.weights is not None:
            products = [product._replace(values=product.values * np.sqrt(block.weights)) for product in products]
        dense = build_weighted_rows(block, self.basis, self.y_centre).T
        ends = np.cumsum([0, *(product.width for product in products), len(dense)])
        spans = [slice(*pair) for pair in itertools.pairwise(ends)]
        gram = np.zeros((ends[-1],) * 2)
        for (i, left), (j, right) in itertools.combinations_with_replacement(enumerate(products), 2):
            gram[spans[i], spans[j]] = _compute_upper_gram(left) if i == j else _compute_cross_gram(left, right)
        for span, product in zip(spans, products, strict=False):
            gram[span, spans[-1]] = _compute_cross_gram(product, _wrap_dense(dense))
        gram[spans[-1], spans[-1]] = dense @ dense.T
        return gram

    def _evaluate_part(self, part: Part, x: Array) -> _SparseColumns:
        """Return the `part`'s functions at the inputs x (N, D). Those of an open curve are F."""
        i = part.input
        width = self._count_functions(part)
        if i in self.curves:
            fraction = (x[:, i] - self.basis.centre[i]) / (2 * self._get_radius(i)) + 0.5
            if self.basis.families[i] == "fourier":
                fraction -= np.floor(fraction)
            position = self.interval_count * fraction
            interval = np.clip(position, 0, self.interval_count - 1).astype(np.intp)
            s = position - interval
            square = s * s
            return _SparseColumns(interval, np.arange(4), _CUBIC @ [np.ones(len(s)), s, square, square * s], width)
        if self.basis.families[i] == "levels" and width:
            level = x[:, i].astype(np.intp) - part.skipped
            return _SparseColumns(np.maximum(level, 0), np.arange(1), to_floats(level[None] >= 0), width)
        return _wrap_dense(to_floats(self.basis.evaluate_part(part, x[:, i])))


def _wrap_dense(values: Array) -> _SparseColumns:
    """Return dense functions, with these `values` (m, N), in the sparse format."""
    return _SparseColumns(np.zeros((), np.intp), np.arange(len(values)), values, len(values))


def _multiply_columns(left: _SparseColumns, right: _SparseColumns) -> _SparseColumns:
    """Return each function in `left` times each in `right`, with the left running fastest."""
    offsets = np.add.outer(left.width * right.offsets, left.offsets).ravel()
    values = multiply_functions(left.values, right.values)
    return _SparseColumns(left.width * right.first + left.first, offsets, values, left.width * right.width)


def _compute_cross_gram(left: _SparseColumns, right: _SparseColumns) -> Array:
    """Return AᵀB, as a histogram for each pair of offsets. SciPy's sparse product takes ten times as long."""
    gram = np.zeros(left.width * right.width)
    indices = right.width * left.first + right.first
    for left_offset, left_values in zip(left.offsets, left.values, strict=True):
        for right_offset, right_values in zip(right.offsets, right.values, strict=True):
            sums = np.bincount(indices, left_values * right_values)
            start = right.width * left_offset + right_offset
            gram[start : start + len(sums)] += sums
    return gram.reshape(left.width, right.width)


def _compute_upper_gram(columns: _SparseColumns) -> Array:
    """Return the upper triangle of AᵀA."""
    gram = np.zeros((columns.width, columns.width))
    functions = zip(columns.offsets, columns.values, strict=True)
    for (left_offset, left_values), (right_offset, right_values) in itertools.combinations_with_replacement(
        functions, 2
    ):
        sums = np.bincount(columns.first, left_values * right_values)
        gram[left_offset + np.arange(len(sums)), right_offset + np.arange(len(sums))] += sums
    return gram


def _factor_gram(gram: Array) -> Array:
    """Return R (rank, M) with RᵀR = `gram`, by pivoted Cholesky.

    The matrix is singular: F's functions sum to the constant, and some are zero in every row.
    """
    norms = np.sqrt(np.diag(gram))
    norms[norms == 0] = 1
    factor, order, rank, _ = lapack.dpstrf(gram / np.outer(norms, norms))
    return to_floats(np.asfortranarray(np.triu(factor[:rank])[:, np.argsort(order)] * norms))
