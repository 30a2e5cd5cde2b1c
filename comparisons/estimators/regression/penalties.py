"""The twin's own penalties on the weights of splines, bumps and waves."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bayestwin.comparisons.parameters.layout import Array
from bayestwin.models.variants import bases

type Product = Sequence[tuple[int, int]]
"""The inputs that are multiplied, each with the first function that is taken of it."""


@dataclass(frozen=True)
class TwinPenalty:
    """The penalty wᵀSw on the M weights of one component of a curve: that of one combination of levels, or of all."""

    product: Product  # the curve's numeric inputs
    levels: bases.Term  # the indicators that multiply it
    columns: NDArray[np.intp]  # of the design: the curve's functions times each of its categories' C terms, (C, M)
    loadings: Array  # the product of the `levels`, as a combination of those terms, (C,)
    rows: Array  # D with DᵀD = S and full row rank, (R, M)
    inputs: Sequence[bases.TwinInput]
    ranges: Array  # each input's fitted minimum and maximum, (2, D)

    def build_ridge_columns(self, design: Array) -> Array:
        """Return the columns (N, R) of the `design` (N, K) on whose weights this penalty is a ridge."""
        return np.asarray(self.loadings @ design[:, self.columns] @ np.linalg.pinv(self.rows, rtol=0))

    def compute_tail_variance(self, features: Array) -> Array:
        """Return λ/σ² times the variance of the curve about its straight tails, (N,), at the `features` (N, D).

        At a distance d past an end, that is ∫₀ᵈ (d − t)² dt for each function that multiplies the spline.
        """
        variance = np.zeros(len(features))
        for index, _ in self.product:
            family, size, centre, half_width, _ = self.inputs[index]
            if family != "spline" or size < 2:
                continue
            low = min(self.ranges[0, index], centre - half_width)
            high = max(self.ranges[1, index], centre + half_width)
            distances = np.maximum(np.maximum(low - features[:, index], features[:, index] - high), 0) / half_width
            others = [part for part in self.product if part[0] != index]
            terms = bases.create_terms(self.inputs, [others], intercept=False)
            scales = _compute_power_scales(terms, self.inputs, self.ranges)
            variance += (
                distances**3
                / 3
                * np.sum((bases.build_design_matrix(features, self.inputs, terms) / scales) ** 2, axis=1)
            )
        return np.asarray(variance * bases.build_design_matrix(features, self.inputs, [self.levels])[:, 0])


def build_twin_penalties(
    inputs: Sequence[bases.TwinInput], products: Sequence[Product], intercept: bool, ranges: Array
) -> list[TwinPenalty]:
    """Return a penalty for each combination of levels, the baselines included, in each penalized product.

    The design has the `products` of the `inputs`, and a constant if `intercept`. `ranges` (2, D) are the inputs'.
    """
    term_indices = {
        tuple(sorted(term)): index for index, term in enumerate(bases.create_terms(inputs, products, intercept))
    }
    crossings: dict[Product, list[Product]] = {}
    for product in products:
        categories = [part for part in product if inputs[part[0]].family == "levels"]
        if bases.create_terms(inputs, [product], intercept=False):
            crossings.setdefault(tuple(part for part in product if part not in categories), []).append(categories)

    penalties = []
    for curve, coded_products in crossings.items():
        stacked, null_space = decompose_product_penalty(inputs, curve)
        rank = len(null_space) - null_space.shape[1]
        if not rank:
            continue
        functions = bases.create_terms(inputs, [curve], intercept=False)
        stacked = stacked * _compute_power_scales(functions, inputs, ranges)
        rows = np.linalg.svd(stacked, full_matrices=False).U[:, :rank].T @ stacked
        coded = bases.create_terms(inputs, coded_products, intercept=False)
        full_products = [[(index, 0) for index, _ in categories] for categories in coded_products]
        components = bases.create_terms(inputs, full_products, intercept=False)
        points = np.array([[dict(term).get(index, 0) for index in range(len(inputs))] for term in components], float)
        loadings = np.linalg.lstsq(
            bases.build_design_matrix(points, inputs, coded), bases.build_design_matrix(points, inputs, components)
        )[0]
        columns = np.array([[term_indices[tuple(sorted([*term, *factor]))] for factor in functions] for term in coded])
        for levels, component_loadings in zip(components, loadings.T.round(), strict=True):  # they are integers
            penalties.append(TwinPenalty(curve, levels, columns, component_loadings, rows, inputs, ranges))
    return penalties


def decompose_product_penalty(inputs: Sequence[bases.TwinInput], product: Product) -> tuple[Array, Array]:
    """Return the rows (any, M) of the summed penalties of the `inputs` in `product`, and their null space (M, any)."""
    parts = [_build_part_penalty(inputs[index], first) for index, first in reversed(product)]
    identities = [np.eye(len(null_space)) for _, null_space in parts]
    null_space = _multiply([null_space for _, null_space in parts])
    blocks = [
        _multiply([*identities[:position], rows, *identities[position + 1 :]])
        for position, (rows, _) in enumerate(parts)
    ]
    return np.vstack([np.empty((0, len(null_space))), *blocks]), null_space


def build_penalty_rows(penalties: list[TwinPenalty], strengths: Array, term_count: int) -> list[Array]:
    """Return, for each curve, a square root (any, `term_count`) of the precision of its components' sum.

    `strengths` are the λ of the `penalties`.
    """
    blocks = []
    for curve, penalty in {penalty.product: penalty for penalty in penalties}.items():
        pairs = zip(penalties, strengths, strict=True)
        covariance_root = np.array(
            [component.loadings / np.sqrt(strength) for component, strength in pairs if component.product == curve]
        )
        _, sds, directions = np.linalg.svd(covariance_root, full_matrices=False)
        rows = np.zeros((len(sds) * len(penalty.rows), term_count))
        rows[:, penalty.columns.ravel()] = np.kron(directions / sds[:, None], penalty.rows)
        blocks.append(rows)
    return blocks


def _multiply(factors: list[Array]) -> Array:
    """Return the Kronecker product."""
    return np.asarray(np.kron(factors[0], _multiply(factors[1:]))) if factors else np.eye(1)


def _build_part_penalty(curve: bases.TwinInput, first: int) -> tuple[Array, Array]:
    """Return the rows (any, M) of one input's penalty, and its null space (M, any)."""
    count = curve.size - first
    if curve.family == "gaussian":
        return np.eye(count), np.empty((count, 0))
    if curve.family == "fourier":
        harmonics = np.ceil(np.arange(1, count + 1) / 2)
        return np.diag(harmonics), np.empty((count, 0))
    if curve.family != "spline" or count < 2:
        return np.empty((0, count)), np.eye(count)
    interval_count = max(count - 2, 1)
    nodes = np.linspace(-1, 1, 2 * interval_count + 1)  # Simpson's rule is exact for f″², which is piecewise quadratic
    weights = np.r_[1, np.resize([4, 2], len(nodes) - 2), 1] / (3 * interval_count)
    rows = np.transpose(bases.compute_spline_derivatives(nodes, count, 2) * np.sqrt(weights))
    return rows, np.linalg.svd(rows).Vh[-1:].T


def _compute_power_scales(terms: Sequence[bases.Term], inputs: Sequence[bases.TwinInput], ranges: Array) -> Array:
    """Return, for each term, the product of the greatest sizes that its powers reach over the `ranges`."""
    scales = np.ones(len(terms))
    for position, term in enumerate(terms):
        for index, order in term:
            family, _, centre, half_width, is_linear = inputs[index]
            if family == "polynomial" and not is_linear:
                scales[position] *= (np.abs(ranges[:, index] - centre).max() / half_width or 1) ** (order + 1)
    return scales
