"""A regression's basis functions and their conversion to raw units, written independently for the twin.

Each input x enters as u = (x − centre) / half_width. Gaussian centres, spline knots and the Fourier period span
−1 ≤ u ≤ 1. For polynomials, any centre and width give the same model: they only keep the arithmetic accurate.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayestwin.models.numerics.arrays import Array


class TwinInput(NamedTuple):
    """One input of a regression, with its family of basis functions and its scaling."""

    family: str  # "polynomial", "gaussian", "spline", "fourier", or "levels" for the codes 0, 1, … of a category
    size: int  # the number of basis functions
    centre: float
    half_width: float
    is_linear: bool = False  # a polynomial of degree 1 that the formula gives as a linear term, and so is not scaled


type Term = tuple[tuple[int, int], ...]
"""The basis functions whose product is one column, each as (input index, function index). The constant has none."""


def create_terms(
    inputs: Sequence[TwinInput], products: Sequence[Sequence[tuple[int, int]]], intercept: bool
) -> list[Term]:
    """Return the design matrix's terms: the constant if `intercept`, and then each of the tensor `products`.

    A product lists pairs of an index in `inputs` and the index of the first function that it uses of that input. The
    first input's function varies fastest.
    """
    terms: list[Term] = [()] if intercept else []
    for product in products:
        product_terms: list[Term] = [()]
        for input_index, first_index in product:
            function_indices = range(first_index, inputs[input_index].size)
            product_terms = [(*term, (input_index, k)) for k in function_indices for term in product_terms]
        terms += product_terms
    return terms


def build_design_matrix(x: Array, inputs: Sequence[TwinInput], terms: Sequence[Term]) -> Array:
    """Return Φ (N, K), with a column for each of `terms`, at the values `x` (N, D) of the `inputs`."""
    functions = [
        _FAMILIES[family]((values - centre) / half_width, count) if count else []
        for values, (family, count, centre, half_width, _) in zip(x.T, inputs, strict=True)
    ]
    columns = [math.prod((functions[i][k] for i, k in term), start=np.ones(len(x))) for term in terms]
    return np.array(columns).T


def to_raw(inputs: Sequence[TwinInput], terms: Sequence[Term]) -> Array:
    """Return T (K, K), for which Tw are the coefficients of powers of the unscaled `inputs`.

    Column k is the polynomial expansion of `terms[k]`.
    """
    matrix = np.zeros((len(terms), len(terms)))
    row_indices = {term: row for row, term in enumerate(terms)}
    for column, term in enumerate(terms):
        for summands in itertools.product(*(_expand_function(i, k, inputs[i]) for i, k in term)):
            raw_term = tuple(function for functions, _ in summands for function in functions)
            matrix[row_indices[raw_term], column] = math.prod(coefficient for _, coefficient in summands)
    return matrix


def _expand_function(input_index: int, function_index: int, twin_input: TwinInput) -> list[tuple[Term, float]]:
    """Return one basis function as a sum of raw terms with their coefficients. Only a power has more than one."""
    if twin_input.family != "polynomial":
        return [(((input_index, function_index),), 1.0)]
    u_coefficients = [-twin_input.centre / twin_input.half_width, 1 / twin_input.half_width]
    coefficients = np.ones(1)  # of 1, x, x², …
    for _ in range(function_index + 1):
        coefficients = np.convolve(coefficients, u_coefficients)
    summands: list[tuple[Term, float]] = [((), coefficients[0])] if twin_input.centre else []
    return summands + [(((input_index, k),), coefficient) for k, coefficient in enumerate(coefficients[1:])]


def from_raw(inputs: Sequence[TwinInput], terms: Sequence[Term]) -> Array:
    """Return T⁻¹ (K, K), the inverse of `to_raw(inputs, terms)`. It is `to_raw` with x and u exchanged."""
    inverse_inputs = [
        twin_input._replace(centre=-twin_input.centre / twin_input.half_width, half_width=1 / twin_input.half_width)
        for twin_input in inputs
    ]
    return to_raw(inverse_inputs, terms)


def _compute_powers(u: Array, count: int) -> list[Array]:
    """Return u, u², …, up to the power `count`."""
    powers = [u]
    while len(powers) < count:
        powers.append(powers[-1] * u)
    return powers


def _compute_gaussians(u: Array, count: int) -> list[Array]:
    """Return `count` evenly spaced Gaussians, each with an sd equal to the spacing. A single one is centred at 0."""
    if count == 1:
        return [np.exp(-(u**2) / 2)]
    position = (u + 1) / 2 * (count - 1)
    return [np.exp(-((position - k) ** 2) / 2) for k in range(count)]


def compute_spline_derivatives(u: Array, count: int, order: int) -> list[Array]:
    """Return the derivatives of this `order` of `count` B-splines, at −1 ≤ u ≤ 1. The constant replaces the first.

    They are cubic from a count of 3 on. The Cox-de Boor recursion raises the degree, and the derivative formula
    replaces its last `order` steps.
    """
    degree = min(count, 3)
    interval_count = count + 1 - degree
    position = (u + 1) / 2 * interval_count
    knots = np.clip(np.arange(-degree, interval_count + degree + 1), 0, interval_count)
    interval = np.clip(np.floor(position), 0, interval_count - 1)
    splines = [(interval + degree == j).astype(float) for j in range(len(knots) - 1)]
    for d in range(1, degree + 1):
        widths = np.maximum(knots[d:] - knots[:-d], 1)
        if d > degree - order:
            pairs = zip(splines, widths, strict=True)
            scaled_splines = [d * interval_count / 2 * spline / width for spline, width in pairs]
            splines = [left - right for left, right in itertools.pairwise(scaled_splines)]
        else:
            fractions = [(position - knots[j]) / widths[j] for j in range(len(splines))]
            splines = [
                fractions[j] * splines[j] + (1 - fractions[j + 1]) * splines[j + 1] for j in range(len(splines) - 1)
            ]
    return splines[1:]


def _compute_splines(u: Array, count: int) -> list[Array]:
    """Return `count` B-splines, extrapolated linearly beyond −1 and 1."""
    low_derivatives, high_derivatives = np.transpose(compute_spline_derivatives(np.array([-1.0, 1.0]), count, 1))
    values = compute_spline_derivatives(np.clip(u, -1, 1), count, 0)
    below = np.minimum(u + 1, 0)
    above = np.maximum(u - 1, 0)
    return [
        value + low * below + high * above
        for value, low, high in zip(values, low_derivatives, high_derivatives, strict=True)
    ]


def _compute_sinusoids(u: Array, count: int) -> list[Array]:
    """Return the first `count` of sin θ, cos θ, sin 2θ, …, where θ runs from 0 to 2π over −1 ≤ u ≤ 1."""
    theta = np.pi * (u + 1)
    harmonics = range(1, count // 2 + 2)
    return [sinusoid(harmonic * theta) for harmonic in harmonics for sinusoid in (np.sin, np.cos)][:count]


def _compute_indicators(codes: Array, count: int) -> list[Array]:
    """Return the indicator of each of the `count` levels of a category."""
    return [(codes == level).astype(float) for level in range(count)]


_FAMILIES = {
    "levels": _compute_indicators,
    "polynomial": _compute_powers,
    "gaussian": _compute_gaussians,
    "spline": _compute_splines,
    "fourier": _compute_sinusoids,
}
