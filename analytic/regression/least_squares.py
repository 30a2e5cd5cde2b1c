"""Least squares by QR, in memory or on Dask.

`summarize_rows` reduces a table to the triangular factor of [Φ y], a block at a time. `convert_factor` converts that
factor to a basis that a later batch has changed. `solve_least_squares` solves it in the user's units, with iterative
refinement.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from bayestwin.analytic.numerics.arrays import EPSILON, Array, to_floats
from bayestwin.analytic.numerics.blocks import Partitions, Rows, add
from bayestwin.analytic.numerics.qr import QRFactor
from bayestwin.analytic.numerics.threads import reduce_in_threads
from bayestwin.analytic.regression.basis import Basis, ExtendedArray
from bayestwin.analytic.regression.formula.encoding import Levels, reindex_levels

_FOLDED_ROWS = 64
_ZERO_TOLERANCE = 1e-9  # of a column's norm: a smaller coefficient on another column is rounding error
_EXTRA_PROBE_COUNT = 16
_ALWAYS_REFINE_CELLS = 50_000  # for a design of up to this size, refinement costs about a millisecond
# A rounding error under the sum of these fractions of a coefficient and of its standard error changes no printed digit.
_VALUE_TOLERANCE = 1e-12
_STANDARD_ERROR_TOLERANCE = 1e-9
_MAX_REFINEMENT_STEP = 1e-4  # of ‖y‖: a larger step means that the design is too ill-conditioned to refine


@dataclass(frozen=True)
class RowSummary:
    """The QR factor of [Φ y], and each input's range."""

    triangle: QRFactor
    low: Array  # (D,)
    high: Array

    def __add__(self, other: RowSummary) -> RowSummary:
        triangle = self.triangle + other.triangle
        return RowSummary(triangle, np.minimum(self.low, other.low), np.maximum(self.high, other.high))


def build_weighted_rows(block: Rows, basis: Basis, y_centre: float) -> Array:
    """Return √weight · [Φ, y − `y_centre`], (n, K + 1), for a `block` of rows in this `basis`."""
    rows = basis.build_design(block.x, extra_columns=1)
    np.subtract(to_floats(block.y), y_centre, out=rows[:, -1])
    if block.weights is not None:
        rows *= np.sqrt(block.weights)[:, None]
    return rows


def _split_rows(rows: Rows, basis: Basis) -> list[Rows]:
    """Split `rows` into blocks with many more rows than terms, as far as memory allows, so merging factors is cheap."""
    return rows.split(
        3 * basis.term_count, min_rows=max(4 * basis.term_count, min(80 * basis.term_count, 2**21 // basis.term_count))
    )


def summarize_rows(table: Partitions[Rows], basis: Basis, y_centre: float) -> RowSummary:
    """Return the QR factor of [Φ, y − `y_centre`] in this `basis` and the inputs' ranges, in one pass over the `table`.

    The ranges are found here, while each block is in the processor's cache.
    """

    def summarize_block(block: Rows) -> RowSummary:
        low, high = _find_ranges(block.x)  # first, as its sequential read brings the block into the cache
        with np.errstate(invalid="ignore", over="ignore"):  # a non-finite factor raises below
            triangle = QRFactor.from_rows(build_weighted_rows(block, basis, y_centre), block.total_weight)
        return RowSummary(triangle, low, high)

    summary = table.reduce(lambda rows: reduce_in_threads(summarize_block, _split_rows(rows, basis), add), add)
    triangle = summary.triangle
    if not np.isfinite(triangle.factor).all():
        raise ValueError("the data contain NaN or infinity, or values too large to compute with")
    columns, inputs = basis.slope_indices  # an input that varies only in its last digit is treated as constant
    rounding = 4 * EPSILON * math.sqrt(triangle.n_rows) * np.abs(basis.centre[inputs])
    triangle.factor[:, columns] *= np.abs(triangle.factor[:, columns]).max(axis=0) > rounding
    return summary


def _find_ranges(x: Array) -> tuple[Array, Array]:
    """Return the minimum and the maximum of each column of x (N, D).

    NumPy reduces short rows slowly, so a row-major x is first reduced as rows that are `_FOLDED_ROWS` times as long.
    """
    if x.flags.c_contiguous and x.size and len(x) > 4 * _FOLDED_ROWS:
        count = len(x) - len(x) % _FOLDED_ROWS
        folded = x[:count].reshape(count // _FOLDED_ROWS, -1)
        x = np.vstack([np.reshape([folded.min(axis=0), folded.max(axis=0)], (2 * _FOLDED_ROWS, -1)), x[count:]])
    return x.min(axis=0, initial=np.inf), x.max(axis=0, initial=-np.inf)


def _compute_residual_products(
    table: Partitions[Rows], basis: Basis, y_centre: float, weights: ExtendedArray
) -> ExtendedArray:
    """Return [Φᵀr, rᵀr] for r = y − Φw, (K + 1,), in extended precision. It is slow, as BLAS has no such routine."""

    def compute_block_products(block: Rows) -> ExtendedArray:
        rows = basis.build_design(block.x.astype(np.longdouble), extra_columns=1)
        rows[:, -1] = to_floats(block.y).astype(np.longdouble) - y_centre - rows[:, :-1] @ weights
        return np.asarray((rows[:, -1] if block.weights is None else rows[:, -1] * block.weights) @ rows, np.longdouble)

    return table.reduce(lambda rows: reduce_in_threads(compute_block_products, _split_rows(rows, basis), add), add)


def convert_factor(data: QRFactor, old: Basis, new: Basis, old_levels: Levels, new_levels: Levels) -> QRFactor:
    """Convert the QR factor `data` from the `old` basis and `old_levels` to the `new` basis and `new_levels`.

    On the earlier rows Φ_new = Φ_old M, so their factor R becomes RM.
    """
    factor = data.factor[:, :-1]
    rescaled = replace(old, centre=new.centre, half_width=new.half_width)
    if "polynomial" in old.families:
        factor = to_floats(factor @ rescaled.compute_change_of_basis(old))
    if new_levels == old_levels:
        return QRFactor(np.column_stack([factor, data.factor[:, -1]]), data.n_rows)
    factor = factor @ _compute_level_map(rescaled, new, old_levels, new_levels)
    return QRFactor.from_rows(np.column_stack([factor, data.factor[:, -1]]), data.n_rows)


def _compute_level_map(old: Basis, new: Basis, old_levels: Levels, new_levels: Levels) -> Array:
    """Return M (K_old, K_new) with Φ_new = Φ_old M on rows that have only the `old_levels`.

    A new level's columns are zero. If it becomes the baseline, the old baseline needs columns too, which are linear
    combinations of the old ones. M is found by least squares on synthetic rows.
    """
    probes = _build_probe_inputs(old)
    old_design = old.build_design(probes)
    new_design = new.build_design(reindex_levels(probes, old_levels, new_levels))
    norms = np.linalg.norm(old_design, axis=0)
    coefficients = np.linalg.lstsq(old_design / norms, new_design)[0]
    coefficients[np.abs(coefficients) < _ZERO_TOLERANCE * np.linalg.norm(new_design, axis=0)] = 0
    return to_floats(coefficients / norms[:, None])


def _build_probe_inputs(basis: Basis) -> Array:
    """Return inputs (M, D) with every combination of each product's levels, at enough values to identify its terms."""
    rng = np.random.default_rng(0)
    counts = np.array(basis.counts)
    is_category = np.array(basis.families) == "levels"
    radius = basis.half_width + np.abs(basis.centre) * (np.array(basis.families) == "linear")
    blocks = []
    for product in basis.products:
        size = 4 * math.prod(counts[part.input] for part in product) + _EXTRA_PROBE_COUNT
        uniforms = rng.random((size, len(counts)))
        block = np.where(is_category, np.floor(uniforms * counts), basis.centre + radius * (2 * uniforms - 1))
        categories = [part.input for part in product if is_category[part.input]]
        if categories:
            cells = np.arange(size) % counts[categories].prod()
            block[:, categories] = np.transpose(np.unravel_index(cells, counts[categories]))
        blocks.append(block)
    return np.vstack(blocks)


@dataclass(frozen=True)
class LeastSquares:
    """The MLE of the coefficients, with classical standard errors. Those divide by N − K, and are NaN if it is 0."""

    coefficients: Array  # (K,), the constant first
    standard_errors: Array
    residual_sd: float


def solve_least_squares(
    data: QRFactor, basis: Basis, y_centre: float, table: Partitions[Rows] | None, row_count: int
) -> LeastSquares:
    """Solve least squares by QR, with one step of iterative refinement where that is cheap or rounding would show.

    Converting to powers of x can cancel many digits. So the step w += (RᵀR)⁻¹Φᵀ(y − Φw), with its residuals in extended
    precision, first makes w accurate to more digits than float64 holds.

    Parameters
    ----------
    data
        The QR factor of [Φ, y − `y_centre`] in the scaled `basis`. Φ must have full rank.
    basis, y_centre
        The scaling of the terms, and the offset of y.
    table
        The rows, or None to skip the refinement.
    row_count
        Their number, whatever their weights.

    Returns
    -------
    LeastSquares
        In the user's units.
    """
    to_raw = basis.to_raw
    solution, root = data.solve()
    weights = solution.astype(np.longdouble)
    shift = np.zeros(len(solution))
    shift[0] = y_centre
    squares = data.residual_norm**2
    residual_dof = data.n_rows - data.terms
    unit_errors = np.hypot.reduce(to_floats(to_raw) @ root, axis=1, initial=0)  # the standard errors for σ = 1
    y_norm = math.hypot(*data.factor[:, -1].tolist())

    def is_rounding_visible() -> bool:
        rounding = EPSILON * y_norm * (np.abs(to_floats(to_raw)) @ np.abs(root).sum(axis=1))
        tolerance = _VALUE_TOLERANCE * np.abs(to_floats(to_raw @ weights + shift))
        tolerance += _STANDARD_ERROR_TOLERANCE * unit_errors * np.sqrt(squares / data.n_rows)
        return bool(np.any(rounding > tolerance))

    if table is not None and (row_count * data.terms <= _ALWAYS_REFINE_CELLS or is_rounding_visible()):
        products = _compute_residual_products(table, basis, y_centre, weights)
        whitened_step = root.T @ to_floats(products[:-1])
        if math.hypot(*whitened_step.tolist()) < _MAX_REFINEMENT_STEP * y_norm:
            weights = weights + root @ whitened_step
            squares = max(float(products[-1] - whitened_step @ whitened_step), 0.0)
    residual_sd = math.sqrt(squares / residual_dof) if residual_dof > 0 else np.nan
    return LeastSquares(to_floats(to_raw @ weights + shift), residual_sd * unit_errors, residual_sd)
