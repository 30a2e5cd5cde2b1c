"""Conversion between named variables of any shape and one vector of their free entries."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from bayestwin.comparisons.parameters.covariance import Subspace

type Array = NDArray[np.float64]
type Values = Mapping[str, Array]
"""Values of named variables. Leading axes count draws, or chains and draws."""
TINY = 1e-300  # replaces 0 in a denominator or a logarithm
NORMAL_IQR = 1.349  # a normal's interquartile range, in sds
_CONSTRAINT_TOLERANCE = 1e-10  # for values that were computed, and never saved with fewer digits


@dataclass(frozen=True)
class Variable:
    """A named array and its constraint.

    A simplex's last entry and a symmetric matrix's upper triangle are functions of the other entries, the free ones.
    """

    name: str
    shape: tuple[int, ...]
    kind: Literal["plain", "simplex", "symmetric"] = "plain"

    @classmethod
    def from_examples(cls, name: str, examples: Array) -> Variable:
        """Return the variable `name`, with the shape of `examples` (S, ...) and any constraint that all satisfy."""
        shape = examples.shape[1:]
        if np.all(examples == np.round(examples)):
            return cls(name, shape)  # a few counts can satisfy a constraint by chance
        symmetric = cls(name, shape, "symmetric")
        if len(shape) >= 2 and shape[-1] == shape[-2] > 1 and symmetric.is_satisfied_by(examples):
            return symmetric
        simplex = cls(name, shape, "simplex")
        if len(shape) >= 1 and shape[-1] > 1 and simplex.is_satisfied_by(examples):
            return simplex
        return cls(name, shape)

    def is_satisfied_by(self, values: Array, tolerance: float = _CONSTRAINT_TOLERANCE) -> bool:
        """Return whether all `values` (..., *shape) satisfy the constraint, to the relative `tolerance`."""
        if self.kind == "symmetric":
            scale = np.abs(values).reshape(-1, *self.shape).max(axis=0)
            return bool(np.all(np.abs(values - values.mT) <= tolerance * scale))
        if self.kind == "simplex":
            return bool(np.all(np.abs(values.sum(axis=-1) - 1) <= tolerance))
        return True

    @functools.cached_property
    def free_mask(self) -> NDArray[np.bool_]:
        """The mask of the free entries, in the variable's shape."""
        mask = np.ones(self.shape, dtype=bool)
        if self.kind == "simplex":
            mask[..., -1] = False
        return np.tril(mask) if self.kind == "symmetric" else mask

    @property
    def labels(self) -> list[str]:
        """The labels of the free entries, such as "w[0]"."""
        if not self.shape:
            return [self.name]
        return [f"{self.name}[{','.join(map(str, index))}]" for index in np.argwhere(self.free_mask)]

    def unflatten(self, entries: Array) -> Array:
        """Return the values (S, *shape) that have these free `entries` (S, d)."""
        values = np.zeros((len(entries), math.prod(self.shape)))
        values[:, self.free_mask.ravel()] = entries
        values = values.reshape(len(entries), *self.shape)
        if self.kind == "simplex":
            values[..., -1] = 1 - values.sum(axis=-1)
        return values + np.tril(values, -1).mT if self.kind == "symmetric" else values


@dataclass(frozen=True)
class Layout:
    """The position of each variable's free entries in one vector.

    Attributes
    ----------
    variables : tuple of Variable
        In the vector's order. Together they have n free entries.
    subspace : Subspace, optional
        Linear constraints among those n entries, which leave d of them free. Without one, d = n.
    angle_centers : mapping of arrays
        For each variable that is an angle, the centre of the interval of width 2π into which it is wrapped.
    """

    variables: tuple[Variable, ...]
    subspace: Subspace | None = None
    angle_centers: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def from_examples(cls, examples: Values) -> Layout:
        """Return the layout with the shapes and constraints of the `examples`, each (S, ...)."""
        return cls(tuple(Variable.from_examples(name, values) for name, values in examples.items()))

    @property
    def names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @functools.cached_property
    def labels(self) -> list[str]:
        """The labels of the d free entries."""
        return self._list_labels(select_free=True)

    @property
    def implied_labels(self) -> list[str]:
        """The labels of the n − d entries that the subspace determines."""
        return self._list_labels(select_free=False)

    @property
    def free_mask(self) -> NDArray[np.bool_]:
        """The mask of the d free entries among all entries of all variables, flattened and concatenated."""
        mask = np.concatenate([variable.free_mask.ravel() for variable in self.variables])
        if self.subspace:
            mask[np.flatnonzero(mask)] = self.subspace.free_mask
        return mask

    def flatten(self, values: Values) -> Array:
        """Return the free entries (..., d) of `values`."""
        entries = self.flatten_with_implied(values)
        return entries[..., self.subspace.free_mask] if self.subspace else entries

    def flatten_with_implied(self, values: Values) -> Array:
        """Return the entries (..., n) of `values` that would be free without the subspace."""
        blocks = []
        for variable in self.variables:
            value = np.asarray(values[variable.name], dtype=float)
            if variable.name in self.angle_centers:
                value = value - 2 * np.pi * np.round((value - self.angle_centers[variable.name]) / (2 * np.pi))
            leading_shape = value.shape[: value.ndim - len(variable.shape)]
            flat = value.reshape(*leading_shape, math.prod(variable.shape))
            blocks.append(flat if variable.kind == "plain" else flat[..., variable.free_mask.ravel()])
        return np.concatenate(blocks, axis=-1)

    def unflatten(self, entries: Array) -> dict[str, Array]:
        """Return the variables' values, each (S, ...), that have these free `entries` (S, d)."""
        if self.subspace:
            entries = self.subspace.complete_points(entries)
        ends = np.cumsum([variable.free_mask.sum() for variable in self.variables])
        blocks = np.split(entries, ends[:-1], axis=1)
        return {
            variable.name: variable.unflatten(block) for variable, block in zip(self.variables, blocks, strict=True)
        }

    def _list_labels(self, select_free: bool) -> list[str]:
        labels = [label for variable in self.variables for label in variable.labels]
        free_mask = self.subspace.free_mask if self.subspace else [True] * len(labels)
        return [label for label, is_free in zip(labels, free_mask, strict=True) if is_free == select_free]


def split_variables(entries: Array, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """Split the last axis of `entries` into variables with the given `shapes`."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    blocks = np.split(entries, ends[:-1], axis=-1)
    return {name: block.reshape(entries.shape[:-1] + shapes[name]) for name, block in zip(shapes, blocks, strict=True)}


def merge_chains(draws: Values) -> dict[str, Array]:
    """Reshape each variable's `draws` from (chain, draw, ...) to (S, ...)."""
    return {name: value.reshape(-1, *value.shape[2:]) for name, value in draws.items()}


def split_chains(draws: Values, chain_count: int) -> dict[str, Array]:
    """Reshape each variable's `draws` from (S, ...) to (`chain_count`, draw, ...)."""
    return {name: value.reshape(chain_count, -1, *value.shape[1:]) for name, value in draws.items()}
