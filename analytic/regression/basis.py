"""The design matrix Φ: a constant, then the products of the inputs' basis functions. Most products have one input.

Each input is first centred and scaled to u, or a cubic in calendar years would lose every significant digit.
A family evaluates `count` functions of u (N,), as (count, N), on the domain −1 ≤ u ≤ 1.
`build_basis` makes a `Basis` from a formula and the ranges of its inputs.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from bayestwin.analytic.numerics.arrays import Array, Indices, to_floats
from bayestwin.analytic.regression.formula.encoding import Levels
from bayestwin.analytic.regression.formula.expressions import format_label
from bayestwin.analytic.regression.formula.formula import Formula, Input
from bayestwin.analytic.validation.numbers import as_numbers

if TYPE_CHECKING:
    from scipy.interpolate import BSpline

MAX_TERMS = 2000
MAX_DEGREE = 40


def _evaluate_powers(u: Array, count: int) -> Array:
    """Return u, u², …, (count, N)."""
    return np.cumprod(np.broadcast_to(u, (count, len(u))), axis=0)


def _evaluate_gaussians(u: Array, count: int) -> Array:
    """Return exp(−(u − c)²/2s²), (count, N), with the centres c evenly spaced over [−1, 1] and s their spacing."""
    centres = np.linspace(-1, 1, count) if count > 1 else np.zeros(1)
    spacing = 2 / (count - 1) if count > 1 else 1.0
    return np.exp(-0.5 * np.minimum(((u - centres[:, None]) / spacing) ** 2, 600))


@functools.lru_cache(maxsize=128)
def build_bspline(count: int) -> BSpline:
    """Return `count` B-splines on even knots, cubic from 3 on. The first is left out, as all sum to the constant."""
    degree = min(count, 3)
    knots = np.pad(np.linspace(-1, 1, count - degree + 2), degree, mode="edge")
    return scipy.interpolate.BSpline(knots, np.eye(count + 1)[:, 1:], degree)


def _evaluate_splines(u: Array, count: int) -> Array:
    """Return B-splines (count, N) that are extrapolated linearly past −1 and 1."""
    spline = build_bspline(count)
    inside = np.clip(to_floats(u), -1, 1)
    values = to_floats(spline(inside))
    outside = np.flatnonzero(np.abs(u) > 1)
    values[outside] += spline(inside[outside], nu=1) * (u - inside)[outside, None]
    return values.T


def _evaluate_fourier(u: Array, count: int) -> Array:
    """Return sin θ, cos θ, sin 2θ, …, (count, N), where θ runs from 0 to 2π over [−1, 1]."""
    return np.array([(np.cos if k % 2 else np.sin)((k // 2 + 1) * np.pi * (u + 1)) for k in range(count)])


FAMILIES: dict[str, Callable[[Array, int], Array]] = {
    "linear": _evaluate_powers,
    "polynomial": _evaluate_powers,
    "gaussian": _evaluate_gaussians,
    "spline": _evaluate_splines,
    "fourier": _evaluate_fourier,
}
_POWER_FAMILIES = frozenset({"linear", "polynomial"})
DOMAIN_FAMILIES = frozenset(FAMILIES) - _POWER_FAMILIES  # the space that they span depends on their domain


type ExtendedArray = NDArray[np.longdouble]
type Domain = Iterable[ArrayLike] | Mapping[str, Iterable[ArrayLike]]
"""(low, high) for the curves' inputs, or such pairs by input."""
type Sizes = tuple[int, ...]
"""The function count of each open curve, which is one whose size the evidence chooses."""


class Part(NamedTuple):
    """One input as a factor of a product."""

    input: int  # its index
    skipped: int = 0  # 1 if it is a category whose baseline has no column


type Product = tuple[Part, ...]


@functools.lru_cache(maxsize=32)
def encode_products(
    products: tuple[tuple[int, ...], ...], categories: frozenset[int], intercept: bool
) -> tuple[Product, ...]:
    """Choose each category's coding in each product so that the design has full rank, by the algorithm of patsy.

    A level gets a column only if the other columns do not span it. In a main effect, the constant spans the baseline.
    In x:g, x's own slope spans it, if the model has that; otherwise each level gets a slope. In general, a product of
    the categories g and h spans four subspaces: the constant, g's contrasts, h's contrasts, and their products. It
    takes those that no earlier product spans.

    Parameters
    ----------
    products
        Those of a formula, each as input indices.
    categories
        The indices of the inputs that are categories.
    intercept
        Whether the design has a constant.

    Returns
    -------
    tuple of Product
        In order of their number of inputs.
    """
    spanned = {frozenset[int]()} if intercept else set()
    coded_products: list[Product] = []
    for inputs in sorted(products, key=len):
        categorical = [i for i in inputs if i in categories]
        numeric = frozenset(inputs).difference(categorical)
        subsets = (
            subset for size in range(len(categorical) + 1) for subset in itertools.combinations(categorical, size)
        )
        subspaces = [subspace for subspace in map(numeric.union, subsets) if subspace not in spanned]
        spanned.update(subspaces)
        coded_products += _merge_subspaces(
            [frozenset(Part(i, int(i in categories)) for i in subspace) for subspace in subspaces]
        )
    return tuple(coded_products)


def _merge_subspaces(subspaces: list[frozenset[Part]]) -> list[Product]:
    """Repeatedly replace a subspace, and its product with a category's contrasts, by its product with every level."""
    while True:
        for (i, smaller), (j, larger) in itertools.combinations(enumerate(subspaces), 2):
            extra_parts = list(larger - smaller) if smaller < larger else []
            if len(extra_parts) == 1 and extra_parts[0].skipped:
                subspaces[j] = smaller | {Part(extra_parts[0].input)}
                del subspaces[i]
                break
        else:
            return [tuple(sorted(subspace)) for subspace in subspaces]


@functools.lru_cache(maxsize=32)
def _find_centrable_inputs(products: tuple[Product, ...], input_count: int, intercept: bool) -> tuple[bool, ...]:
    """Return, for each input, whether centring it leaves the design's column space unchanged.

    (x − c) z = xz − cz, so each product that has x must come after the same product without it.
    """
    earlier: set[Product] = {()} if intercept else set()
    is_centrable = [True] * input_count
    for product in products:
        for part in product:
            is_centrable[part.input] &= tuple(other for other in product if other != part) in earlier
        earlier.add(product)
    return tuple(is_centrable)


@functools.lru_cache(maxsize=32)
def _build_main_effects(input_count: int) -> tuple[Product, ...]:
    """Return the products of a model in which each input appears once, alone."""
    return tuple((Part(i),) for i in range(input_count))


@dataclass(frozen=True)
class Basis:
    """The K terms of a regression on D inputs, with the scaling of each input."""

    families: tuple[str, ...]  # each input's; "levels" for a category, whose values are 0, 1, …
    counts: tuple[int, ...]  # how many functions, or levels, each input has
    centre: Array  # u = (x − centre) / half_width, (D,)
    half_width: Array
    products: tuple[Product, ...]
    intercept: bool
    straight_tails: bool = True  # False in stored fits whose splines extrapolate their outermost cubics

    @classmethod
    def from_ranges(
        cls,
        families: tuple[str, ...],
        counts: tuple[int, ...],
        low: Array,
        high: Array,
        products: tuple[Product, ...],
        intercept: bool,
    ) -> Basis:
        """Return the basis scaled for inputs between `low` and `high` (D,). The other parameters are its fields."""
        centre = low / 2 + high / 2
        half_width = np.ones(len(low))
        centrable = _find_centrable_inputs(products, len(low), intercept)
        for i, (family, is_centrable) in enumerate(zip(families, centrable, strict=True)):
            if family not in {"linear", "levels"} and high[i] > low[i]:
                half_width[i] = high[i] / 2 - low[i] / 2
            if family == "polynomial":  # dividing by a power of two is exact
                magnitude = half_width[i] if is_centrable else half_width[i] + abs(centre[i])
                half_width[i] = 2.0 ** np.round(np.log2(magnitude))
            if (not is_centrable and family in _POWER_FAMILIES) or family == "levels":
                centre[i] = 0
        return cls(families, counts, centre, half_width, products, intercept)

    def extend(self, counts: tuple[int, ...], low: Array, high: Array) -> Basis:
        """Return this basis with new level `counts`, and only its polynomials rescaled to `low` and `high` (D,)."""
        rescaled = self.from_ranges(self.families, counts, low, high, self.products, self.intercept)
        is_polynomial = np.array(self.families) == "polynomial"
        centre = np.where(is_polynomial, rescaled.centre, self.centre)
        half_width = np.where(is_polynomial, rescaled.half_width, self.half_width)
        return replace(rescaled, centre=centre, half_width=half_width)

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Each product's columns of the design."""
        widths = (math.prod([self.counts[i] - skipped for i, skipped in product]) for product in self.products)
        return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(widths, initial=int(self.intercept)))]

    @functools.cached_property
    def term_count(self) -> int:
        """K, the number of columns of the design."""
        if self.is_linear:
            return self.intercept + len(self.counts)
        return self.spans[-1].stop if self.products else int(self.intercept)

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether each input has only a slope, which allows vectorized fast paths."""
        return set(self.families) <= {"linear"} and self.products == _build_main_effects(len(self.counts))

    @property
    def slope_indices(self) -> tuple[slice | Indices, slice | Indices]:
        """An index to the design's columns that are a single linear input, and an index to those inputs."""
        if self.is_linear:
            return slice(self.intercept, self.term_count), slice(None)
        pairs = [
            (span.start, product[0].input)
            for product, span in zip(self.products, self.spans, strict=True)
            if len(product) == 1 and self.families[product[0].input] == "linear"
        ]
        columns, inputs = np.array(pairs, int).reshape(-1, 2).T
        return columns, inputs

    def build_design(self, x: Array, extra_columns: int = 0) -> Array:
        """Return Φ for x (N, D), column-major and in x's dtype: (N, K + `extra_columns`), the last uninitialized."""
        columns = np.empty((self.term_count + extra_columns, len(x)), dtype=x.dtype)
        columns[: self.intercept] = 1
        if self.is_linear:
            np.subtract(x.T, self.centre[:, None], out=columns[self.intercept : self.term_count])
            return columns.T
        evaluate_cached = functools.cache(lambda part: self.evaluate_part(part, x[:, part.input]))
        for product, span in zip(self.products, self.spans, strict=True):
            if columns[span].size:
                columns[span] = functools.reduce(multiply_functions, map(evaluate_cached, product))
        return columns.T

    def evaluate_part(self, part: Part, values: Array) -> Array:
        """Return the `part`'s functions (count, N) at its input's `values` (N,). Indicators are booleans."""
        i = part.input
        family = self.families[i]
        functions: Array
        if family == "levels":
            functions = values == np.arange(part.skipped, self.counts[i], dtype=float)[:, None]
        elif family == "linear":
            functions = (values - self.centre[i])[None]
        else:
            u = (values - self.centre[i]) / self.half_width[i]
            has_cubic_tails = family == "spline" and not self.straight_tails
            functions = build_bspline(self.counts[i])(u).T if has_cubic_tails else FAMILIES[family](u, self.counts[i])
        return functions

    @functools.cached_property
    def to_raw(self) -> ExtendedArray:
        """The upper triangular T (K, K), in extended precision, for which Tw are the coefficients of powers of x."""
        return self._compute_rescaling(0 * self.centre, 1.0)

    def from_raw(self) -> Array:
        """Return T⁻¹ (K, K) by binomial expansion. Inverting T would cancel most of a high power's digits."""
        unscaled = replace(self, centre=0 * self.centre, half_width=np.ones_like(self.half_width))
        return to_floats(unscaled.compute_change_of_basis(self))

    def compute_change_of_basis(self, other: Basis) -> ExtendedArray:
        """Return M (K, K) with Φ = Φ_other M, for an `other` basis that differs only in the scaling of its powers."""
        return self._compute_rescaling(other.centre, other.half_width)

    def _compute_rescaling(self, centre: Array, half_width: Array | float) -> ExtendedArray:
        """Return M with Φ(u) = Φ(v) M, for v = (x − `centre`) / `half_width`.

        With u = av + b, uᵏ = Σⱼ C(k, j) aʲ bᵏ⁻ʲ vʲ. The term j = 0 goes to the product without that input.
        """
        matrix = np.eye(self.term_count, dtype=np.longdouble)
        width = self.half_width.astype(np.longdouble)
        a = half_width / width
        b = (centre.astype(np.longdouble) - self.centre) / width
        if self.is_linear:  # the same as below, for all inputs at once
            matrix[: self.intercept, self.intercept :] = b
            return matrix
        spans = {(): slice(0, 1), **dict(zip(self.products, self.spans, strict=True))}
        for product, span in zip(self.products, self.spans, strict=True):
            expansions = [self._expand_part(part, a[part.input], b[part.input]) for part in product]
            for factors in itertools.product(*expansions):
                margin = tuple(part for parts, _ in factors for part in parts)
                matrix[spans[margin], span] = functools.reduce(np.kron, [block for _, block in reversed(factors)])
        return matrix

    def _expand_part(self, part: Part, a: np.longdouble, b: np.longdouble) -> list[tuple[Product, ExtendedArray]]:
        """Return the coefficients of a `part`'s functions of av + b on its functions of v, and any on the constant."""
        count = self.counts[part.input] - part.skipped
        if self.families[part.input] not in _POWER_FAMILIES:
            return [((part,), np.eye(count, dtype=np.longdouble))]
        coefficients = np.zeros((count + 1, count), dtype=np.longdouble)
        for k in range(1, count + 1):
            coefficients[: k + 1, k - 1] = [math.comb(k, j) * a**j * b ** (k - j) for j in range(k + 1)]
        blocks: list[tuple[Product, ExtendedArray]] = [((part,), coefficients[1:])]
        if b != 0:
            blocks.append(((), coefficients[:1]))
        return blocks

    def list_term_names(self, inputs: Sequence[str], levels: Sequence[Sequence[str] | None]) -> list[str]:
        """Return the K terms' names, from the names of the `inputs` and the `levels` of those that are categories."""
        names = ["constant"] if self.intercept else []
        for product in self.products:
            part_names = [
                self._list_part_names(part, inputs[part.input], levels[part.input], len(product) > 1)
                for part in product
            ]
            names += [":".join(reversed(parts)) for parts in itertools.product(*reversed(part_names))]
        return names

    def _list_part_names(self, part: Part, name: str, levels: Sequence[str] | None, is_interaction: bool) -> list[str]:
        family = self.families[part.input]
        orders = range(1, self.counts[part.input] + 1)
        if levels is not None:
            return [f"{name}={level}" for level in levels[part.skipped :]]
        if family not in DOMAIN_FAMILIES:
            return [name if k == 1 else f"{name}^{k}" for k in orders]
        if family == "fourier":
            functions = [f"{'sin' if k % 2 else 'cos'} {(k + 1) // 2}" for k in orders]
        else:
            functions = [f"{family} {k}" for k in orders]
        return [f"({name}: {function})" if is_interaction else f"{name}: {function}" for function in functions]


def multiply_functions(first: Array, second: Array) -> Array:
    """Return each function in `first` (A, N) times each in `second` (B, N): (AB, N), with the first running fastest."""
    return (second[:, None] * first).reshape(len(first) * len(second), first.shape[1])


def build_basis(formula: Formula, levels: Levels, ranges: Array, domain: Domain | None, sizes: Sizes = ()) -> Basis:
    """Build the basis of a formula.

    Parameters
    ----------
    formula
        The model, with D inputs.
    levels
        The levels of each input that is a category.
    ranges
        Each input's minimum and maximum, (2, D).
    domain
        Replaces the ranges of the curves' inputs, if it is given.
    sizes
        The function count of each open curve.

    Returns
    -------
    Basis
    """
    open_sizes = iter(sizes)
    counts = []
    for term, level_names in zip(formula.inputs, levels, strict=True):
        size = next(open_sizes) if term.is_open else term.size
        if level_names:
            size = len(level_names)
        counts.append(1 if size is None else size)
    families = tuple(term.family for term in formula.inputs)
    categories = frozenset(i for i, family in enumerate(families) if family == "levels")
    for product in formula.products:  # checked before its subspaces are listed, as they double with each category
        if math.prod(max(counts[i], 2) for i in categories.intersection(product)) > MAX_TERMS:
            raise ValueError(f"a model may have at most {MAX_TERMS} terms; a product of its categories has more")
    products = encode_products(formula.products, categories, formula.intercept)
    low, high = _resolve_domain(formula.inputs, ranges, domain)
    return validate_basis(Basis.from_ranges(families, tuple(counts), low, high, products, formula.intercept))


def validate_basis(basis: Basis) -> Basis:
    """Return the `basis`, or raise a ValueError if it is empty or exceeds `MAX_TERMS` or `MAX_DEGREE`."""
    if not basis.term_count:
        raise ValueError("the model has no terms, not even a constant")
    if basis.term_count > MAX_TERMS:
        raise ValueError(f"a model may have at most {MAX_TERMS} terms; this has {basis.term_count:,}")
    for family, count in zip(basis.families, basis.counts, strict=True):
        if family == "polynomial" and count > MAX_DEGREE:
            raise ValueError(f"a polynomial's degree may be at most {MAX_DEGREE}; got {count}. Use a spline instead")
    return basis


def _resolve_domain(inputs: tuple[Input, ...], ranges: Array, domain: Domain | None) -> Array:
    """Return the ends (2, D) of each input's basis: its range, unless a `domain` or a period overrides that."""
    ends = ranges.copy()
    curves = [i for i, term in enumerate(inputs) if term.is_curve]
    if isinstance(domain, Mapping):
        for name, pair in domain.items():
            matches = [i for i in curves if format_label(inputs[i].expression) == name]
            if not matches:
                raise ValueError(f"domain names {name!r}, which is not the input of a curve")
            ends[:, matches] = _parse_domain(pair, 1)
    elif domain is not None and curves:
        ends[:, curves] = _parse_domain(domain, len(inputs))[:, curves]
    for i in curves:
        if (period := inputs[i].period) is not None:
            ends[1, i] = ends[0, i] + period
    return ends


def _parse_domain(domain: Iterable[ArrayLike], input_count: int) -> Array:
    """Return the `domain` as (2, D). Its low and its high end are each one value, or one for each input."""
    ends = np.array([to_floats(as_numbers([np.atleast_1d(end)]))[0] + np.zeros(input_count) for end in domain])
    if len(ends) != 2 or not np.all(ends[0] < ends[1]):
        raise ValueError(f"domain must be (low, high) with low < high; got {domain}")
    return ends
