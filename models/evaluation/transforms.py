"""The blocks of a state, and their transforms to unconstrained coordinates u.

A state (Q,) holds every entry of every free variable, in the model's own units. A batch of S states is (S, Q). Unlike
PyMC's transforms, these never depend on another variable, so one block can change while the others are held fixed.

One of PyMC's transforms may also *restrict* a variable to part of its distribution's support, as `ordered` does.
PyMC then samples the restricted distribution, but it neither renormalises the density nor restricts prior draws.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.dims.distributions.transforms import DimTransform
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.transforms import LogExpM1, Ordered, _default_transform
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform, Transform
from pytensor.graph.basic import equal_computations
from scipy import special

from bayestwin.models.numerics.arrays import Array, Tensor

type Columns = NDArray[np.int_]
type Mask = NDArray[np.bool_]

_MIN_EIGENVALUE = 1e-12  # of a correlation matrix; the inverse of one nearer to singular has few significant digits
_MAX_ABS_LOG = 600.0  # beyond e⁻⁶⁰⁰ or e⁶⁰⁰, arithmetic soon underflows or overflows
BOUNDING_TRANSFORMS = Ordered | IntervalTransform | LogTransform | LogExpM1 | LogOddsTransform
"""PyMC's transforms whose range is a region of positive volume, and whose forward map is NaN outside it."""


@dataclass(frozen=True, eq=False)
class Block:
    """One variable, or some of its entries, with a bijection between entries x (S, n) and coordinates u (S, size).

    Attributes
    ----------
    name, shape
        The variable's name and shape.
    columns
        The indices (n,) of its entries in a state.
    """

    name: str
    shape: tuple[int, ...]
    columns: Columns

    @property
    def size(self) -> int:
        """The number of continuous coordinates."""
        raise NotImplementedError

    @property
    def is_log_scale(self) -> Mask:
        """A mask (size,) of the coordinates that are logarithms or log odds."""
        return np.ones(self.size, dtype=bool)

    def unconstrain(self, x: Array) -> Array:
        """Return the coordinates u of the entries `x`. They are infinite on the boundary, and NaN outside it."""
        raise NotImplementedError

    def constrain(self, u: Array) -> tuple[Array, Array]:
        """Return the entries x at the coordinates `u`, and the log Jacobian log|∂x/∂u| (S,) of the free entries."""
        raise NotImplementedError

    def transform_gradient(self, x: Array, gradient: Array, jacobian_weight: float) -> Array:
        """Return the gradient in u of f + `jacobian_weight` · log|∂x/∂u|, given the `gradient` of f at `x`."""
        raise NotImplementedError

    def is_on_boundary(self, x: Array) -> Mask:
        """Return a mask (S,) of the rows of `x` that float64 cannot distinguish from the boundary."""
        return np.asarray((np.abs(self.unconstrain(x)[:, self.is_log_scale]) > _MAX_ABS_LOG).any(axis=1))

    def select_entries(self, mask: Mask) -> Self:
        """Return a block of only the entries in `mask` (n,). A simplex or a matrix cannot be split."""
        columns = self.columns[mask]
        if len(columns) > 1:
            return replace(self, name=f"part of {self.name}", shape=columns.shape, columns=columns)
        index = ",".join(map(str, np.argwhere(mask.reshape(self.shape))[0]))
        return replace(self, name=f"{self.name}[{index}]", shape=(), columns=columns)


class Integers(Block):
    """A discrete variable, which has no continuous coordinates."""

    @property
    def size(self) -> int:
        return 0


@dataclass(frozen=True, eq=False)
class Interval(Block):
    """Entries between `low` and `high`, each (n,) and possibly infinite.

    A coordinate is the entry itself if it has no bound, ± the log of its distance from one bound, or its log odds
    between two.
    """

    low: Array
    high: Array

    @property
    def size(self) -> int:
        return len(self.columns)

    @functools.cached_property
    def is_log_scale(self) -> Mask:
        return np.isfinite(self.low) | np.isfinite(self.high)

    @functools.cached_property
    def is_bounded(self) -> bool:
        """Whether any entry has a finite bound."""
        return bool(self.is_log_scale.any())

    def unconstrain(self, x: Array) -> Array:
        if not self.is_bounded:
            return x
        log_lower_distance = np.where(np.isfinite(self.low), np.log(x - self.low), 0)
        log_upper_distance = np.where(np.isfinite(self.high), np.log(self.high - x), 0)
        return np.where(self.is_log_scale, log_lower_distance - log_upper_distance, x)

    def constrain(self, u: Array) -> tuple[Array, Array]:
        if not self.is_bounded:
            return u, np.zeros(len(u))
        cases = self._bound_cases
        width = self.high - self.low
        two_sided_x = np.where(u < 0, self.low + width * special.expit(u), self.high - width * special.expit(-u))
        x = np.select(cases, [two_sided_x, self.low + np.exp(u), self.high - np.exp(-u)], u)
        log_derivatives = np.select(cases, [np.log(width) + special.log_expit(u) + special.log_expit(-u), u, -u], 0)
        return x, log_derivatives.sum(axis=1)

    def transform_gradient(self, x: Array, gradient: Array, jacobian_weight: float) -> Array:
        if not self.is_bounded:
            return gradient
        lower_distance = x - self.low
        upper_distance = self.high - x
        width = self.high - self.low
        jacobian_term = jacobian_weight * (upper_distance - lower_distance)
        gradients_by_case = [
            (gradient * lower_distance * upper_distance + jacobian_term) / width,
            gradient * lower_distance + jacobian_weight,
            gradient * upper_distance - jacobian_weight,
        ]
        return np.select(self._bound_cases, gradients_by_case, gradient)

    def select_entries(self, mask: Mask) -> Self:
        return replace(super().select_entries(mask), low=self.low[mask], high=self.high[mask])

    @property
    def _bound_cases(self) -> list[Mask]:
        """Masks (n,) for `np.select`: the entries with both bounds, with a lower bound, and with an upper bound."""
        return [np.isfinite(self.low) & np.isfinite(self.high), np.isfinite(self.low), np.isfinite(self.high)]


@dataclass(frozen=True, eq=False)
class OrderedPair(Block):
    """Two entries in a fixed order. With v their coordinates in one `interval`, u = (v₀, log(`sign` · (v₁ − v₀))).

    Quadrature uses it, as its error falls slowly if a boundary is not parallel to a coordinate axis. It has no
    `transform_gradient`, as so few coordinates are differentiated by finite differences.
    """

    interval: Interval
    sign: float  # 1 if the entries ascend, and −1 if they descend

    @property
    def size(self) -> int:
        return 2

    @property
    def is_log_scale(self) -> Mask:
        return np.array([self.interval.is_bounded, True])

    def unconstrain(self, x: Array) -> Array:
        v = self.interval.unconstrain(x)
        return np.column_stack([v[:, 0], np.log(self.sign * (v[:, 1] - v[:, 0]))])

    def constrain(self, u: Array) -> tuple[Array, Array]:
        v = np.column_stack([u[:, 0], u[:, 0] + self.sign * np.exp(u[:, 1])])
        x, log_jacobian = self.interval.constrain(v)
        return x, log_jacobian + u[:, 1]


class Simplex(Block):
    """Entries that sum to 1 along the last axis, with the additive log-ratio transform uₖ = log(xₖ / x_K)."""

    @property
    def size(self) -> int:
        return len(self.columns) // self.shape[-1] * (self.shape[-1] - 1)

    def unconstrain(self, x: Array) -> Array:
        log_x = np.log(x).reshape(-1, self.shape[-1])
        return (log_x[:, :-1] - log_x[:, -1:]).reshape(len(x), self.size)

    def constrain(self, u: Array) -> tuple[Array, Array]:
        logits = np.pad(u.reshape(-1, self.shape[-1] - 1), [(0, 0), (0, 1)])
        log_x = special.log_softmax(logits, axis=1).reshape(len(u), len(self.columns))
        return np.exp(log_x), log_x.sum(axis=1)

    def transform_gradient(self, x: Array, gradient: Array, jacobian_weight: float) -> Array:
        log_x_gradient = (x * gradient + jacobian_weight).reshape(-1, self.shape[-1])
        logit_gradient = log_x_gradient - x.reshape(log_x_gradient.shape) * log_x_gradient.sum(axis=1, keepdims=True)
        return np.asarray(logit_gradient[:, :-1].reshape(len(x), self.size))


class PositiveDefinite(Block):
    """Matrices X = LLᵀ (..., D, D), with the log-Cholesky transform: u is L's lower triangle, with log Lᵢᵢ for Lᵢᵢ.

    |∂X/∂u| = 2ᴰ ∏ᵢ Lᵢᵢ^(D − i + 1), for i = 0…D − 1.
    """

    @property
    def size(self) -> int:
        return len(self.columns) // self.shape[-1] * (self.shape[-1] + 1) // 2

    @property
    def is_log_scale(self) -> Mask:
        return np.resize(self._is_diagonal[np.tril_indices(self.shape[-1])], self.size)

    def unconstrain(self, x: Array) -> Array:
        factors = compute_cholesky(x.reshape(-1, *self.shape[-2:]))
        return self._pack_lower_triangles(np.where(self._is_diagonal, np.log(factors), factors))

    def constrain(self, u: Array) -> tuple[Array, Array]:
        dimension = self.shape[-1]
        triangle_size = dimension * (dimension + 1) // 2
        triangles = np.zeros((u.size // triangle_size, dimension, dimension))
        triangles[:, *np.tril_indices(dimension)] = u.reshape(len(triangles), triangle_size)
        jacobian_terms = np.diagonal(triangles, axis1=1, axis2=2) * self._jacobian_exponents + np.log(2)
        log_jacobian = jacobian_terms.reshape(len(u), len(self.columns) // dimension).sum(axis=1)
        factors = np.where(self._is_diagonal, np.exp(triangles), triangles)
        return (factors @ factors.mT).reshape(len(u), len(self.columns)), log_jacobian

    def transform_gradient(self, x: Array, gradient: Array, jacobian_weight: float) -> Array:
        factors = compute_cholesky(x.reshape(-1, *self.shape[-2:]))
        matrix_gradient = gradient.reshape(factors.shape)
        factor_gradient = (matrix_gradient + matrix_gradient.mT) @ factors
        diagonal_gradient = factor_gradient * factors + jacobian_weight * self._jacobian_exponents
        return self._pack_lower_triangles(np.where(self._is_diagonal, diagonal_gradient, factor_gradient))

    def is_on_boundary(self, x: Array) -> Mask:
        matrices = x.reshape(-1, *self.shape[-2:])
        sd = np.sqrt(np.diagonal(matrices, axis1=1, axis2=2))
        correlations = np.nan_to_num(matrices / sd[:, None] / sd[..., None], posinf=0, neginf=0)
        is_regular = (np.linalg.eigvalsh(correlations) > _MIN_EIGENVALUE) & (np.abs(np.log(sd)) < _MAX_ABS_LOG / 2)
        return np.asarray(~is_regular.reshape(len(x), len(self.columns) // self.shape[-1]).all(axis=1))

    @property
    def _is_diagonal(self) -> Mask:
        return np.eye(self.shape[-1], dtype=bool)

    @property
    def _jacobian_exponents(self) -> NDArray[np.int_]:
        return self.shape[-1] + 1 - np.arange(self.shape[-1])

    def _pack_lower_triangles(self, matrices: Array) -> Array:
        return matrices[:, *np.tril_indices(self.shape[-1])].reshape(-1, self.size)


class StateTransform:
    """The bijection between several `blocks` of a state and their d unconstrained coordinates.

    A state's other entries, and those of discrete blocks, are held fixed.

    Attributes
    ----------
    size : int
        d, the number of coordinates.
    integer_columns : array of int
        The indices in a state of the discrete blocks' entries.
    is_log_scale : array of bool, (d,)
        Which coordinates are logarithms or log odds.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = list(blocks)
        self.size = sum(block.size for block in blocks)
        self.integer_columns = get_columns([block for block in blocks if not block.size])
        self.is_log_scale = np.concatenate([np.empty(0, dtype=bool), *(block.is_log_scale for block in blocks)])
        self._continuous_blocks = [block for block in blocks if block.size]

    def unconstrain(self, states: Array) -> Array:
        """Return the coordinates (S, d) of `states` (S, Q)."""
        coordinates = [block.unconstrain(states[:, block.columns]) for block in self._continuous_blocks]
        return np.hstack([states[:, :0], *coordinates])

    def constrain(self, states: Array, u: Array) -> tuple[Array, Array]:
        """Return the states (S, Q) with the coordinates `u` (S, d), and the log Jacobian log|∂x/∂u| (S,).

        The fixed entries are copied from `states`, which is (S, Q), or (Q,) if they are the same in all.
        """
        states = np.array(np.broadcast_to(states, (len(u), states.shape[-1])))
        log_jacobian = np.zeros(len(u))
        start = 0
        for block in self._continuous_blocks:
            stop = start + block.size
            states[:, block.columns], block_log_jacobian = block.constrain(u[:, start:stop])
            log_jacobian += block_log_jacobian
            start = stop
        return states, log_jacobian

    def transform_gradient(self, states: Array, gradient: Array, jacobian_weight: float = 1.0) -> Array:
        """Return the gradient (S, d) in u of f + `jacobian_weight` · log|∂x/∂u|.

        `gradient` (S, Q) is that of f at `states` (S, Q). With a weight of 0, this is a vector-Jacobian product.
        """
        block_gradients = [
            block.transform_gradient(states[:, block.columns], gradient[:, block.columns], jacobian_weight)
            for block in self._continuous_blocks
        ]
        return np.hstack(block_gradients)

    def is_on_boundary(self, states: Array) -> Mask:
        """Return a mask (S,) of the `states` (S, Q) that are not finite, or are numerically on a block's boundary.

        The density of such a state depends on convention or on rounding error.
        """
        block_masks = [block.is_on_boundary(states[:, block.columns]) for block in self._continuous_blocks]
        return np.asarray(np.any([~np.isfinite(states).all(axis=1), *block_masks], axis=0))

    def log_jacobian(self, states: Array) -> Array:
        """Return log|∂x/∂u| (S,) at `states` (S, Q), with NaN outside the bounds."""
        return self.constrain(states, self.unconstrain(states))[1]


def get_columns(blocks: Sequence[Block]) -> Columns:
    """Return the indices in a state of all entries of `blocks`."""
    return np.concatenate([np.empty(0, dtype=int), *(block.columns for block in blocks)])


def compute_cholesky(matrices: Array) -> Array:
    """Return the lower Cholesky factors of `matrices` (..., D, D), with NaN for any that is not positive definite.

    NumPy would raise an exception for the whole batch.
    """
    try:
        return np.asarray(np.linalg.cholesky(matrices))
    except np.linalg.LinAlgError:
        factors = np.zeros(matrices.shape)
        for j in range(matrices.shape[-1]):
            column = matrices[..., j:, j] - np.matvec(factors[..., j:, :j], factors[..., j, :j])
            factors[..., j:, j] = column / np.sqrt(column[..., :1])
        return np.where(np.isfinite(factors).all(axis=(-2, -1), keepdims=True), factors, np.nan)


def get_restrictions(model: pm.Model, variable: Tensor) -> list[Transform]:
    """Return the transforms that restrict the free `variable` of `model` to part of its distribution's support."""
    transform = model.rvs_to_transforms.get(variable)
    if transform is None or isinstance(transform, DimTransform):  # `pymc.dims` declares its own supports this way
        return []
    first, *others = getattr(transform, "transform_list", [transform])
    return others if _is_support_transform(first, variable) else [first, *others]


def _is_support_transform(transform: Transform, variable: Tensor) -> bool:
    """Return whether `transform` only maps onto the support that the distribution of `variable` already has."""
    operation = variable.owner.op
    if isinstance(operation, CustomDistRV | CustomSymbolicDistRV):  # it has no default, and must be given one
        return not isinstance(transform, BOUNDING_TRANSFORMS)
    default = _default_transform(operation, variable)
    if isinstance(transform, IntervalTransform) and isinstance(default, IntervalTransform):
        return bool(equal_computations(get_bound_graphs(transform, variable), get_bound_graphs(default, variable)))
    positive_transforms = LogTransform | LogExpM1
    both_positive = isinstance(transform, positive_transforms) and isinstance(default, positive_transforms)
    return both_positive or type(transform) is type(default)


def get_bound_graphs(transform: IntervalTransform, variable: Tensor) -> list[Tensor]:
    """Return the lower and the upper bound that `transform` sets for `variable`, as PyTensor graphs."""
    return [pt.as_tensor(bound) for bound in transform.get_a_and_b(variable.owner.inputs)[:2]]
