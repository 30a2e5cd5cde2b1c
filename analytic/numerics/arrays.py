"""Array types, and the small numerical helpers that every model uses."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special
from scipy.linalg import lapack

type Array = NDArray[np.float64]
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]
type Index = int | slice | Indices | Mask | tuple[int | slice | Indices | Mask | None, ...] | None
"""A NumPy subscript."""
type Seed = int | np.integer | np.random.Generator | np.random.RandomState | None
"""scikit-learn's `random_state`."""
type Values = Mapping[str, Array]
"""Values of named variables, with the draws along the first axis."""

LOG_2PI = float(np.log(2 * np.pi))
EPSILON = float(np.finfo(float).eps)
TINY = 1e-300  # stands in for 0 under a division or a logarithm
_MAX_ASYMMETRY = 1e-8  # the asymmetry, relative to the diagonal, that rounding can cause
_MIN_EIGENVALUE = 1e-13  # relative to the largest: enough for Cholesky to succeed in float64


def to_floats(values: object) -> Array:
    """Return `values` as a float64 array, without a copy if they already are one."""
    return np.asarray(values, dtype=np.float64)


def get_diagonal(matrices: Array) -> Array:
    """Return the diagonals (..., D) of `matrices` (..., D, D)."""
    return np.diagonal(matrices, 0, -2, -1)


def compute_outer(vectors: Array) -> Array:
    """Return vvᵀ, (..., D, D), for each v of `vectors` (..., D)."""
    return vectors[..., :, None] * vectors[..., None, :]


def log_det(triangular: Array) -> Array:
    """Return log |det T|, (...), for each T of the `triangular` matrices (..., D, D)."""
    return to_floats(np.log(np.abs(get_diagonal(triangular))).sum(axis=-1))


def log_determinant(covariance: Array) -> float:
    """Return log|Σ| of one `covariance` (D, D). Raise `LinAlgError` unless it is positive definite."""
    return float(2 * log_det(to_floats(np.linalg.cholesky(covariance))))


def invert_upper(triangular: Array, from_left: bool = False) -> Array:
    """Return C with TC = I to rounding, for an upper `triangular` T (K, K); or with CT = I if `from_left`.

    LAPACK's own inverse makes only CT that accurate, and TC can then be off by the condition number squared.
    """
    identity = np.eye(len(triangular), order="F")
    inverse, zero_pivot = lapack.dtrtrs(triangular, identity, trans=int(from_left), overwrite_b=True)
    if zero_pivot:
        raise np.linalg.LinAlgError("a triangular factor has a zero on its diagonal")
    return to_floats(inverse.T if from_left else inverse)


def require_positive(**arguments: Array | float) -> None:
    """Raise `ValueError`, naming the keyword, unless each of the `arguments` is finite and positive."""
    for name, value in arguments.items():
        if not np.all(np.isfinite(value) & (np.asarray(value) > 0)):
            raise ValueError(f"{name} must be positive and finite; got {value}")


def validate_rows(x: ArrayLike, column_count: int | None = None) -> Array:
    """Return `x` as floats. Raise `ValueError` unless its shape is (N, D), with D = `column_count` if that is given."""
    rows = to_floats(x)
    if rows.ndim != 2 or column_count not in (None, rows.shape[1]):
        raise ValueError(f"x must have shape (N, {column_count or 'D'}); got {rows.shape}")
    return rows


def factor_user_matrix(matrix: Array, name: str) -> Array:
    """Return the lower Cholesky factor of a user's `matrix` (..., D, D), or raise `ValueError` with its `name`."""
    scale = np.sqrt(np.abs(compute_outer(get_diagonal(matrix))))
    if not np.all(np.abs(matrix - matrix.mT) <= _MAX_ASYMMETRY * scale):
        raise ValueError(f"{name} must be finite and symmetric")
    try:
        return to_floats(np.linalg.cholesky(matrix))
    except np.linalg.LinAlgError:
        raise ValueError(f"{name} must be positive definite") from None


def factor_semidefinite(matrices: Array) -> Array:
    """Return the lower Cholesky factors of `matrices` (..., D, D).

    If rounding has left a matrix slightly indefinite, its eigenvalues are first raised to a positive floor.
    """
    try:
        return to_floats(np.linalg.cholesky(matrices))
    except np.linalg.LinAlgError:
        sds = np.sqrt(np.abs(get_diagonal(matrices)) + TINY)
        eigenvalues, eigenvectors = np.linalg.eigh(matrices / compute_outer(sds))
        magnitudes = np.abs(eigenvalues)
        clipped = np.maximum(magnitudes, _MIN_EIGENVALUE * magnitudes.max(axis=-1, keepdims=True))
        return to_floats(sds[..., None] * np.linalg.cholesky((eigenvectors * clipped[..., None, :]) @ eigenvectors.mT))


def to_normal_from_gamma(values: Array, shape: Array | float) -> Array:
    """Return Φ⁻¹(F(x)), which is standard normal if the `values` x are Gamma(`shape`, 1)."""
    return to_floats(special.ndtri(special.gammainc(shape, values)))
