"""Penalized curves: their penalties, their smoothing parameters, and their variance past the data.

Each product of inputs that has a spline, Gaussian or Fourier basis has its own quadratic penalty ‖Dw‖².
A spline's penalty is ∫ f″(u)² du over −1 ≤ u ≤ 1 (O'Sullivan 1986), so its straight line is not penalized.
A Fourier basis has Σ k²wₖ² over the harmonics k, which is proportional to ∫ f′(u)² du. A Gaussian basis has a ridge
penalty, Σ w². A product sums the penalties of its inputs.

A curve that is crossed with categories is a sum of independent components, each with its own smoothing parameter: one
for each combination of levels in each product. So spline(x) * g has a shared curve, and a departure from it for every
level. The baseline has one too, so the prior does not depend on which level that is.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from bayestwin.analytic.numerics.arrays import Array, Indices, log_det, to_floats
from bayestwin.analytic.regression.basis import DOMAIN_FAMILIES, Basis, Part, Product, build_bspline, multiply_functions
from bayestwin.analytic.regression.extent import Extent

_UNDERSMOOTHING = 3  # the λⱼ that are used are this many times smaller than the optimum
_MIN_RELATIVE_STRENGTH = 1e-18  # λⱼ/‖Zⱼ‖²: below it, rounding would set the directions that no row determines
_MIN_START = 1e-10  # the same ratio, at the start
_MIN_RELATIVE_NORM = 1e-18  # of a block's squared norm: if the projection leaves less, that is rounding
_MIN_DOF = 0.5  # stands in for n − 1 where that is less
_QR_BLOCK_SIZE = 8
_POOLING_DOF = 1.0  # κ, the weight of the prior that draws a group's λⱼ together
_MAX_RATE = 0.8  # of convergence, as Aitken's extrapolation estimates it
_MAX_EXTRAPOLATION = 2.0  # in log λⱼ
_EXTRAPOLATED_ITERATIONS = range(1, 60, 2)  # the later ones are all plain, so that extrapolation cannot make a cycle


class Penalty(NamedTuple):
    """The penalty, of rank R, on the M functions of a product of numeric inputs, in all its products with categories.

    Those categories have C columns together, and the curve has J components. With no category, C = J = 1.
    """

    curve: Product  # the numeric inputs
    crossings: tuple[Product, ...]  # the categories of each of the design's products that has this curve
    columns: Indices  # of the design, (C, M)
    loadings: Array  # the indicator of each component's levels, as a combination of the categories' columns, (J, C)
    matrix: Array  # D, (R, M)
    inverse: Array  # a right inverse of D, (M, R)
    null_space: Array  # orthonormal columns that D maps to zero, (M, M − R)

    def build_ridge_columns(self, design: Array) -> Array:
        """Return each component's columns Zⱼ of the `design` (N, K), (J, N, R). On their weights, D is the identity."""
        blocks = design.T[self.columns].mT @ self.inverse
        return to_floats(self.loadings @ blocks.reshape(len(blocks), -1)).reshape(-1, *blocks.shape[1:])

    def build_rows(self, strengths: Array, term_count: int) -> Array:
        """Return P (CR, K) such that ‖Pw‖² is the least Σ λⱼ‖Dwⱼ‖² over components wⱼ that sum to w.

        The `strengths` are λⱼ, (J,).
        """
        covariance_factor = np.linalg.qr(self.loadings / np.sqrt(strengths)[:, None], mode="r")
        rows = np.zeros((len(self.columns) * len(self.matrix), term_count))
        rows[:, self.columns.ravel()] = np.kron(np.linalg.inv(covariance_factor).T, self.matrix)
        return rows


def build_penalties(basis: Basis, extent: Extent) -> list[Penalty]:
    """Return the penalty of each product of numeric inputs in the `basis` that has one, scaled by the `extent`."""
    if DOMAIN_FAMILIES.isdisjoint(basis.families):
        return []
    columns_by_curve: dict[Product, dict[Product, Indices]] = {}
    for product, span in zip(basis.products, basis.spans, strict=True):
        if span.stop > span.start and any(_is_penalized(basis.families[i], basis.counts[i]) for i, _ in product):
            categories = tuple(part for part in product if basis.families[part.input] == "levels")
            curve = tuple(part for part in product if part not in categories)
            widths = [basis.counts[index] - skipped for index, skipped in product]
            columns = np.arange(span.start, span.stop).reshape(widths, order="F")
            columns = columns.transpose([product.index(part) for part in categories + curve])
            function_count = math.prod(basis.counts[index] for index, _ in curve)
            columns_by_curve.setdefault(curve, {})[categories] = columns.reshape(-1, function_count, order="F")

    penalties = []
    for curve, by_crossing in columns_by_curve.items():
        matrix, inverse, null_space = _decompose_penalty(tuple((basis.families[i], basis.counts[i]) for i, _ in curve))
        scales = compute_term_scales(basis, extent, curve)
        crossings = tuple(by_crossing)
        level_counts = tuple(sorted({(index, basis.counts[index]) for parts in crossings for index, _ in parts}))
        penalty = Penalty(
            curve=curve,
            crossings=crossings,
            columns=np.concatenate(list(by_crossing.values())),
            loadings=_compute_loadings(crossings, level_counts),
            matrix=matrix * scales,
            inverse=inverse / scales[:, None],
            null_space=null_space,
        )
        penalties.append(penalty)
    return penalties


@functools.lru_cache(maxsize=16)
def _compute_loadings(crossings: tuple[Product, ...], level_counts: tuple[tuple[int, int], ...]) -> Array:
    """Return `Penalty.loadings`, (J, C). `level_counts` pairs each category's input index with its number of levels.

    Each of the C columns names a combination of levels, with any other category at its baseline. The values at those C
    combinations determine a function that the columns span.
    """

    def list_levels(has_baselines: bool) -> Indices:
        """Return each indicator's level of each category, or −1 where it takes any, (indicators, categories)."""
        indicators: list[tuple[int, ...]] = []
        for crossing in crossings:
            starts = {index: 0 if has_baselines else skipped for index, skipped in crossing}
            choices = [range(starts[index], count) if index in starts else [-1] for index, count in level_counts[::-1]]
            indicators += itertools.product(*choices)
        return np.array(indicators, dtype=np.intp)

    def evaluate_indicators(levels: Indices) -> Array:
        return to_floats(((levels == combinations[:, None]) | (levels < 0)).all(axis=2))

    coded_levels = list_levels(has_baselines=False)
    combinations = np.maximum(coded_levels, 0)
    component_values = evaluate_indicators(list_levels(has_baselines=True))
    return to_floats(np.linalg.solve(evaluate_indicators(coded_levels), component_values).T)


def count_components(basis: Basis, crossing: Product) -> int:
    """Return the number of combinations of levels of the categories in a `crossing`, the baselines included."""
    return math.prod(basis.counts[index] for index, _ in crossing)


def compute_term_scales(basis: Basis, extent: Extent, product: Product) -> Array:
    """Return the factors (M,) that make a penalty independent of the units of the `product`'s polynomial inputs.

    The factor of the power uᵏ is its maximum absolute value over the fitted range.
    """

    def compute_part_scales(part: Part) -> Array:
        index = part.input
        if basis.families[index] != "polynomial":
            return np.ones(basis.counts[index] - part.skipped)
        ends = to_floats([extent.low[index], extent.high[index]])
        maxima = np.abs(basis.evaluate_part(part, ends)).max(axis=1)
        return np.where(maxima > 0, maxima, 1.0)

    return _multiply_factors([compute_part_scales(part) for part in product], np.ones(1))


def _is_penalized(family: str, count: int) -> bool:
    return family in DOMAIN_FAMILIES and (family, count) != ("spline", 1)


@functools.lru_cache(maxsize=64)
def _decompose_penalty(factors: tuple[tuple[str, int], ...]) -> tuple[Array, Array, Array]:
    """Return D, its inverse and its null space, for a product whose inputs have these families and function counts."""
    identities = [np.eye(count) for _, count in factors]
    blocks = []
    null_spaces = list(identities)
    for index, (family, count) in enumerate(factors):
        if _is_penalized(family, count):
            matrix, null_spaces[index] = _build_input_penalty(family, count)
            blocks.append(_multiply_factors([*identities[:index], matrix, *identities[index + 1 :]], np.eye(1)))
    null_space = _multiply_factors(null_spaces, np.eye(1))
    rank = null_space.shape[0] - null_space.shape[1]
    _, singular_values, directions = np.linalg.svd(np.vstack(blocks), full_matrices=False)
    matrix = singular_values[:rank, None] * directions[:rank]
    return matrix, directions[:rank].T / singular_values[:rank], null_space


def _build_input_penalty(family: str, count: int) -> tuple[Array, Array]:
    """Return a matrix D (any, count) for one input's functions, and its null space."""
    if family == "gaussian":
        return np.eye(count), np.empty((count, 0))
    if family == "fourier":
        return np.diag(np.arange(count) // 2 + 1.0), np.empty((count, 0))
    spline = build_bspline(count)
    breakpoints = np.unique(spline.t)
    half_spacing = (breakpoints[1] - breakpoints[0]) / 2
    # Two Gauss-Legendre nodes in each knot interval integrate f″², a quadratic, exactly.
    nodes = np.add.outer(breakpoints[:-1] + half_spacing, half_spacing / np.sqrt(3) * np.array([-1, 1])).ravel()
    # The weights of the line u + 1 are the Greville abscissae plus 1.
    line = np.convolve(spline.t[2:-1], np.ones(spline.k) / spline.k, mode="valid") + 1
    return np.sqrt(half_spacing) * spline(nodes, nu=2), line[:, None] / np.linalg.norm(line)


def _multiply_factors(factors: list[Array], unit: Array) -> Array:
    """Return the Kronecker product in the design's column order, in which the first input runs fastest."""
    product = unit
    for factor in factors:
        product = to_floats(np.kron(factor, product))
    return product


class Smoothing(NamedTuple):
    """The penalized least-squares fit at the chosen smoothing parameters."""

    strengths: Array  # λⱼ, (blocks,)
    effective_dof: float  # the trace of the hat matrix
    residual_squares: float  # ‖y − Zu‖²
    penalized_squares: float  # Q
    log_determinant: float  # log det(I + ZΛ⁻¹Zᵀ)


class _Ridge(NamedTuple):
    factor: Array  # of [Z y] with the penalty's rows, (M + 1, M + 1)
    weights: Array  # u, (M,)
    dofs: Array  # each column's part of the trace of the hat matrix, (M,)


def estimate_smoothing(
    factor: Array,
    block_sizes: list[int],
    total_norms: Array,
    row_count: float,
    dof: float,
    min_squares: float,
    block_groups: Indices | None = None,
    tolerance: float = 1e-3,
    max_iterations: int = 200,
) -> Smoothing:
    """Choose each block's smoothing parameter by restricted maximum likelihood (REML), with MacKay's (1992) iteration.

    The model is y ~ N(Zu, σ²I) with uⱼ ~ N(0, σ²/λⱼ) for each block j of columns, after the unpenalized terms are
    projected out. With n degrees of freedom and Q = ‖y − Zu‖² + Σ λⱼ‖uⱼ‖² at its minimum, the λⱼ minimize

        log det(I + ZΛ⁻¹Zᵀ) + (n − 1) log Q + Σ λⱼ/‖Zⱼ‖².

    REML alone has n for n − 1, and no last sum. Those two changes are a weak prior that keeps λⱼ from 0, where the
    curve would interpolate the noise, and from infinity, where its intervals would ignore any curvature.

    The blocks of a group, which are one product's levels, share one term of that sum: their mean λ̄ over their total
    ‖Z‖². They also add κ Σ log(λ̄/λⱼ), a gamma prior that keeps a level with few rows near the others.

    The optimum is then divided by 3. Its own intervals ignore that λⱼ was estimated, and that smoothing flattens a
    curve at the edge of the data, so they are too narrow across a gap.

    Parameters
    ----------
    factor
        The upper triangular QR factor of [Z y], (M + 1, M + 1).
    block_sizes
        The column count of each block. They sum to M.
    total_norms
        The squared norm of each block's curve over all rows, before the unpenalized terms were projected out,
        (blocks,). It must be positive.
    row_count
        N. A block that those terms reproduce gets λⱼ = total norm / N, which makes its curve about as large as σ.
    dof
        n, the row count less the rank of the unpenalized terms.
    min_squares
        A positive lower bound on Q.
    block_groups
        Each block's group index, (blocks,). By default each block is a group of its own.
    tolerance, max_iterations
        The iteration stops once no log λⱼ changes by more than `tolerance`.

    Returns
    -------
    Smoothing
    """
    if not block_sizes:
        squares = float(factor[-1, -1] ** 2)
        return Smoothing(np.empty(0), 0.0, squares, squares, 0.0)
    starts = np.cumsum([0, *block_sizes[:-1]])
    column_norms = np.square(factor[:, :-1]).sum(axis=0)
    block_norms = np.add.reduceat(column_norms, starts)
    has_data = block_norms > _MIN_RELATIVE_NORM * total_norms
    block_norms = np.where(has_data, block_norms, total_norms)
    min_strengths = _MIN_RELATIVE_STRENGTH * block_norms
    medians = [np.median(norms) for norms in np.split(column_norms, starts[1:])]  # so half the columns start out fitted
    strengths = np.where(has_data, np.maximum(medians, _MIN_START * block_norms), total_norms / row_count)
    groups = np.arange(len(block_sizes)) if block_groups is None else block_groups
    is_pooled = np.bincount(groups).max() > 1
    group_scales = np.bincount(groups, has_data) * np.bincount(groups, has_data * block_norms)
    prior_scales = np.where(has_data, group_scales[groups], block_norms)
    step = np.zeros(len(strengths))
    for iteration in range(max_iterations):
        ridge = _solve_ridge(factor, np.repeat(strengths, block_sizes))
        noise_variance = max(ridge.factor[-1, -1] ** 2, min_squares) / max(dof - 1, _MIN_DOF)
        rates = np.add.reduceat(ridge.weights**2, starts) / noise_variance + 1 / prior_scales
        dofs = np.add.reduceat(ridge.dofs, starts)
        updated = dofs / rates
        if is_pooled:
            updated[has_data] = _pool_strengths(strengths[has_data], dofs[has_data], rates[has_data], groups[has_data])
        updated = np.where(has_data, np.maximum(updated, min_strengths), strengths)
        previous_step = step
        step = np.log(updated / strengths)
        strengths = updated
        if np.abs(step).max() < tolerance:
            break
        if is_pooled and iteration in _EXTRAPOLATED_ITERATIONS:
            strengths = np.maximum(strengths * np.exp(_extrapolate_steps(previous_step, step)), min_strengths)

    strengths = strengths / _UNDERSMOOTHING
    column_strengths = np.repeat(strengths, block_sizes)
    ridge = _solve_ridge(factor, column_strengths)
    residuals = factor[:, -1] - factor[:, :-1] @ ridge.weights
    return Smoothing(
        strengths=strengths,
        effective_dof=float(ridge.dofs.sum()),
        residual_squares=float(residuals @ residuals),
        penalized_squares=float(ridge.factor[-1, -1] ** 2),
        log_determinant=float(2 * log_det(ridge.factor[:-1, :-1]) - np.log(column_strengths).sum()),
    )


def _pool_strengths(strengths: Array, dofs: Array, rates: Array, groups: Indices) -> Array:
    """Return MacKay's update λⱼ = dofⱼ/rateⱼ, drawn towards the mean of the `strengths` in each of the `groups`.

    All arrays are (blocks,). The pooling prior does not depend on a group's common factor, so that takes a full step.
    """

    def sum_by_group(values: Array) -> Array:
        return to_floats(np.bincount(groups, values)[groups])

    means = sum_by_group(strengths) / sum_by_group(np.ones(len(groups)))
    pooled = (dofs + _POOLING_DOF) / (rates + _POOLING_DOF / means)
    return pooled * sum_by_group(dofs) / sum_by_group(pooled * rates)


def _extrapolate_steps(previous_step: Array, step: Array) -> Array:
    """Return the sum of all later steps, (blocks,), if they shrink geometrically (Aitken's extrapolation).

    A shared curve and its levels' departures compete for the same data, so their iteration converges slowly.
    """
    rate = np.clip(step @ previous_step / (previous_step @ previous_step), -1, _MAX_RATE)
    return to_floats(np.clip(step * rate / (1 - rate), -_MAX_EXTRAPOLATION, _MAX_EXTRAPOLATION))


def _solve_ridge(factor: Array, column_strengths: Array) -> _Ridge:
    """Solve least squares on the triangular `factor` of [Z y] with the rows [√Λ 0] below it."""
    rows = np.diag(np.sqrt(np.append(column_strengths, 0)))
    penalized = lapack.dtpqrt(len(factor), min(_QR_BLOCK_SIZE, len(factor)), factor, rows)[0]
    inverse = lapack.dtrtri(penalized[:-1, :-1])[0]
    return _Ridge(penalized, inverse @ penalized[:-1, -1], 1 - column_strengths * np.vecdot(inverse, inverse))


class Tail(NamedTuple):
    """The variance that one spline in one product gains past the ends of the data.

    The penalty λ ∫ f″² is the prior under which f″ is white noise of variance σ²/λ (Wahba 1978). Past an end, that
    prior's mean is the straight line that the basis gives. The curve's departure from it, at a distance d, has variance
    σ²d³/3λ.
    """

    input: int
    low: float  # the tails start where both the knots and the fitted rows end
    high: float
    multipliers: Product  # the product's other inputs, which have M functions together
    variances: Array  # of f″ over σ², for the curve that each of those functions multiplies, (M,)

    def compute_variance(self, basis: Basis, x: Array) -> Array:
        """Return the added variance of the curve over σ², (N,), at the inputs x (N, D)."""
        values = x[:, self.input]
        distances = np.abs(values - np.clip(values, self.low, self.high)) / basis.half_width[self.input]
        functions = np.ones((1, len(x)))
        for part in self.multipliers:
            functions = multiply_functions(functions, basis.evaluate_part(part, x[:, part.input]))
        return to_floats(distances**3 / 3 * (self.variances @ functions**2))


def build_tails(basis: Basis, extent: Extent, penalties: list[Penalty], strengths: Array) -> tuple[Tail, ...]:
    """Return the tails of every spline in the `penalties`. The `strengths` are their components' λ, in order."""
    tails = []
    end = 0
    for penalty in penalties:
        splines = [i for i, _ in penalty.curve if basis.families[i] == "spline" and basis.counts[i] > 1]
        for crossing in penalty.crossings:
            start = end
            end += count_components(basis, crossing)
            categories = tuple(Part(index) for index, _ in crossing)
            for index in splines:
                low = min(extent.low[index], basis.centre[index] - basis.half_width[index])
                high = max(extent.high[index], basis.centre[index] + basis.half_width[index])
                others = tuple(part for part in penalty.curve if part.input != index)
                variances = 1 / np.outer(strengths[start:end], compute_term_scales(basis, extent, others) ** 2)
                tails.append(Tail(index, float(low), float(high), others + categories, variances.ravel()))
    return tuple(tails)
