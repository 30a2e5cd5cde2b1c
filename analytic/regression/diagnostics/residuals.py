"""Unweighted least-squares residuals and their F tests. Their distribution does not depend on the prior."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import scipy
from scipy import special

from bayestwin.analytic.numerics.arrays import TINY, Array, Indices, to_floats
from bayestwin.analytic.regression.basis import FAMILIES, Basis
from bayestwin.analytic.regression.formula.formula import Formula

if TYPE_CHECKING:
    from pandas import DataFrame


_RANK_TOLERANCE = 1e-9  # of a column's norm: if projecting out the others leaves less, the column is redundant


@dataclass(frozen=True)
class Residuals:
    """The least-squares fit of y to a model's design and any extra columns, computed on demand."""

    formula: Formula
    basis: Basis
    frame: DataFrame  # the user's columns
    x: Array  # the inputs, (n, D)
    y: Array  # on the scale that was fitted, (n,)
    extra_columns: tuple[Array, ...] = ()  # (n, q) each

    def select_rows(self, indices: Indices) -> Residuals:
        """Return the fit to the rows at these `indices`. Call it before adding extra columns."""
        return replace(self, frame=self.frame.iloc[indices], x=self.x[indices], y=self.y[indices])

    def with_columns(self, *columns: Array) -> Residuals:
        """Return the fit with these `columns`, (n, q) each, added to the design."""
        if not any(block.size for block in columns):
            return self
        return replace(self, extra_columns=(*self.extra_columns, *columns))

    @functools.cached_property
    def orthonormal_design(self) -> Array:
        """Q (n, rank), whose orthonormal columns span the design's."""
        design = np.hstack([self.basis.build_design(self.x), *self.extra_columns])
        return _compute_orthonormal_basis(design, np.linalg.norm(design, axis=0))

    @functools.cached_property
    def values(self) -> Array:
        """The residuals e = y − QQᵀy, (n,)."""
        y = self.y - self.basis.intercept * np.median(self.y)
        return to_floats(y - self.orthonormal_design @ (y @ self.orthonormal_design))

    @property
    def fitted_values(self) -> Array:
        """y − e, (n,)."""
        return self.y - self.values

    @functools.cached_property
    def leverages(self) -> Array:
        """The diagonal of the hat matrix QQᵀ, (n,)."""
        return to_floats(np.einsum("nk,nk->n", self.orthonormal_design, self.orthonormal_design))

    @property
    def sum_of_squares(self) -> float:
        """Σe²."""
        return float(self.values @ self.values)

    @property
    def dof(self) -> int:
        """The residual degrees of freedom, n − rank."""
        return len(self.y) - len(self.orthonormal_design.T)

    def test_columns(self, columns: Array) -> tuple[float, float]:
        """Return the F test's p-value for adding `columns` (n, q) to the design, and the fraction of Σe² explained."""
        design = self.orthonormal_design
        added = _compute_orthonormal_basis(columns - design @ (design.T @ columns), np.linalg.norm(columns, axis=0))
        return _run_f_test(float(np.sum((self.values @ added) ** 2)), self.sum_of_squares, added.shape[1], self.dof)


def _run_f_test(explained: float, total: float, added_dof: int, dof: int) -> tuple[float, float]:
    """Return the p-value, and the fraction of the `total` sum of squares `explained` beyond its null expectation.

    F = (explained / added_dof) / ((total − explained) / (dof − added_dof)).
    """
    if not 0 < added_dof <= dof - 2:
        return 1.0, 0.0
    variance = max((total - explained) / (dof - added_dof), TINY)
    p_value = special.fdtrc(added_dof, dof - added_dof, explained / added_dof / variance)
    return float(p_value), (explained - added_dof * variance) / max(total, TINY)


def run_anova(values: Array, groups: Indices, dof: int) -> tuple[float, float]:
    """Return the p-value and explained fraction of a one-way ANOVA of `values` (n,).

    `groups` (n,) holds each row's group index, and `dof` is the values' degrees of freedom.
    """
    sizes = np.bincount(groups)
    values = values - values.mean()
    explained = np.sum(np.bincount(groups, values) ** 2 / np.maximum(sizes, 1))
    return _run_f_test(float(explained), float(values @ values), int(np.count_nonzero(sizes)) - 1, dof)


def compute_ranks(values: Array) -> Array:
    """Return the ranks of `values` (n,), scaled to (0, 1). Ties get their mean rank."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return to_floats((np.cumsum(counts) - counts / 2)[indices] / len(values))


def build_rank_spline(values: Array, size: int) -> Array:
    """Return `size` B-splines in the ranks of `values`, (n, size). Its knots are quantiles, which suits skewed data."""
    return FAMILIES["spline"](2 * compute_ranks(values) - 1, size).T


def _compute_orthonormal_basis(columns: Array, norms: Array) -> Array:
    """Return a basis (n, rank) of `columns` (n, q) by pivoted QR. The rank is relative to their original `norms`."""
    if not columns.size:
        return columns
    basis, factor, _ = scipy.linalg.qr(columns / np.maximum(norms, TINY), mode="economic", pivoting=True)
    return to_floats(basis[:, np.abs(np.diag(factor)) > _RANK_TOLERANCE])
