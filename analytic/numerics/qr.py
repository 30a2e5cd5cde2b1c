"""A regression's sufficient statistic: the triangular factor from the QR decomposition of [Φ y].

A large fit is bound by LAPACK's QR, which SciPy runs on one thread at a time.
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import blas, lapack

from bayestwin.analytic.numerics.arrays import TINY, Array, Mask, invert_upper, to_floats

_RANK_TOLERANCE = 1e-11  # the residual of a linearly dependent column after rounding, relative to its norm
_NARROW_PANEL = 4  # columns factored at once
_WIDE_PANEL = 16  # faster only with many columns


def compute_r_factor(matrix: Array) -> Array:
    """Return R (K, K) of `matrix` (N, K) = QR, with zero rows if N < K. A column-major `matrix` is overwritten.

    LAPACK's recursive QR is up to three times as fast on tall matrices as the usual one.
    """
    factor = np.zeros((matrix.shape[1],) * 2)
    size = min(matrix.shape)
    if size:
        panel = min(size, _NARROW_PANEL if size < 2 * _WIDE_PANEL else _WIDE_PANEL)
        packed = lapack.dgeqrt(panel, matrix, overwrite_a=True)[0]
        np.copyto(factor[:size], packed[:size], where=_get_upper_mask(len(factor))[:size])
    return factor


@functools.lru_cache(maxsize=8)
def _get_upper_mask(size: int) -> Mask:
    """Return a mask of the upper triangle. It is cached because on a small table it costs as much as the QR."""
    return np.tri(size, dtype=bool).T


@dataclass(frozen=True)
class QRFactor:
    """The triangular factor in [Φ y] = Q [[R, z], [0, ρ]], so that ‖y − Φw‖² = ‖z − Rw‖² + ρ² for every w.

    The sum of two factors is the factor of both sets of rows. ΦᵀΦ is never formed,
    because that would square the condition number.
    """

    factor: Array  # (K + 1, K + 1)
    n_rows: float  # N, or the total weight of the rows

    @classmethod
    def from_arrays(cls, design: ArrayLike, y: ArrayLike) -> QRFactor:
        """Factor a `design` matrix (N, K) and a response `y` (N,)."""
        rows = to_floats(np.column_stack([design, y]))
        return cls.from_rows(rows, len(rows))

    @classmethod
    def from_rows(cls, rows: Array, n_rows: float) -> QRFactor:
        """Factor the `rows` (N, K + 1) of [Φ y], whose total weight is `n_rows`. They may be overwritten."""
        return cls(compute_r_factor(rows), n_rows)

    def __add__(self, other: QRFactor) -> QRFactor:
        rows = np.concatenate([self.factor, other.factor])
        # With the largest rows first, QR stays accurate when a prior and the data differ widely in scale.
        largest_first = (-np.abs(rows[:, :-1]).max(axis=1)).argsort(kind="stable")
        return self.from_rows(rows[largest_first], self.n_rows + other.n_rows)

    @property
    def terms(self) -> int:
        """The number of columns of Φ, K."""
        return len(self.factor) - 1

    @property
    def residual_norm(self) -> float:
        """The square root of the minimum sum of squares, |ρ|."""
        return abs(float(self.factor[-1, -1]))

    def solve(self) -> tuple[Array, Array]:
        """Return the least-squares weights R⁻¹z, (K,), and R⁻¹, (K, K), which is a factor of (ΦᵀΦ)⁻¹."""
        inverse = invert_upper(self.factor[:-1, :-1])
        return to_floats(blas.dtrsv(self.factor[:-1, :-1], self.factor[:-1, -1])), inverse

    def find_redundant_terms(self) -> list[int]:
        """Return the indices of the columns of Φ that are linear combinations of earlier ones, to within rounding."""
        norms = np.hypot.reduce(self.factor[:, :-1], axis=0)
        is_redundant = np.abs(self.factor.diagonal()[:-1]) <= _RANK_TOLERANCE * norms
        return [int(index) for index in is_redundant.nonzero()[0]]

    def compute_rank_and_residual(self) -> tuple[int, float]:
        """Return the rank of Φ and the norm of the least-squares residual, which exceeds |ρ| if Φ is rank-deficient."""
        if not self.find_redundant_terms():
            return self.terms, self.residual_norm
        design = self.factor[:, :-1]
        y = self.factor[:, -1]
        left_vectors, singular_values, _ = np.linalg.svd(design / np.maximum(np.hypot.reduce(design, axis=0), TINY))
        rank = int(np.count_nonzero(singular_values > _RANK_TOLERANCE))
        return rank, float(np.linalg.norm(y @ left_vectors[:, rank:]))

    def require_unique_fit(self) -> None:
        """Raise `ValueError` if the columns of Φ are linearly dependent."""
        redundant = self.find_redundant_terms()
        if redundant:
            raise ValueError(f"least squares has no unique answer: columns {redundant} of the design are redundant")
