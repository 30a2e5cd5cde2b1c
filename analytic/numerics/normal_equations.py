"""Linear algebra for the textbook regressions: checking their arrays, and solving with ΦᵀΦ by Cholesky's method.

Forming ΦᵀΦ squares the design's condition number, so a system that would lose almost every digit is refused.
`BasisRegression` uses QR instead.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import cho_solve

from bayestwin.analytic.numerics.arrays import EPSILON, Array, require_positive, to_floats

_MAX_CONDITION_NUMBER = 1e13  # times the machine epsilon, it bounds the covariance's relative error at about 0.2%
_MIN_LEVERAGE_COMPLEMENT = 1e-10  # a smaller 1 − h is mostly rounding


class SingularPrecisionError(ValueError):
    """The data and the prior do not determine the weights to working precision."""


def validate_data(
    design: ArrayLike, y: ArrayLike, weight_count: int | None = None, noise_sd: float = 1.0
) -> tuple[Array, Array]:
    """Return `design` (N, K) and `y` (N,) as finite float64 arrays.

    Raise ValueError unless K is the prior's `weight_count`, where that is given, and `noise_sd` is positive.
    """
    require_positive(noise_sd=noise_sd)
    design = to_floats(design)
    y = to_floats(y)
    if design.ndim != 2 or not design.shape[1] or y.shape != design.shape[:1]:
        raise ValueError(f"design must have shape (N, K) and y shape (N,); got {design.shape} and {y.shape}")
    if weight_count not in {None, design.shape[1]}:
        raise ValueError(f"design has {design.shape[1]} columns, so the prior needs as many; it has {weight_count}")
    if not (np.isfinite(design).all() and np.isfinite(y).all()):
        raise ValueError("design and y must not contain NaN or infinity")
    return design, y


def solve(precision: Array, vector: Array) -> Array:
    """Return `precision`⁻¹ `vector`, (K,), for a positive definite `precision` (K, K)."""
    return to_floats(cho_solve((factor_precision(precision), False), vector))


def factor_precision(precision: Array) -> Array:
    """Return the upper triangular U (K, K) with UᵀU = `precision`, or raise `SingularPrecisionError`."""
    condition_number = compute_condition_number(precision)
    if condition_number > _MAX_CONDITION_NUMBER:
        raise SingularPrecisionError(
            f"the precision matrix of the {len(precision)} weights is singular or nearly so (condition number "
            f"{condition_number:.1g}, limit {_MAX_CONDITION_NUMBER:.1g}); use fewer terms, more rows or a tighter prior"
        )
    return to_floats(np.linalg.cholesky(precision, upper=True))


def compute_condition_number(precision: Array) -> float:
    """Return the condition number of `precision` (K, K) after scaling it to a unit diagonal.

    That number decides the accuracy of Cholesky's method (van der Sluis, 1969).
    """
    scales = np.sqrt(np.diag(precision))
    if not (np.isfinite(precision).all() and scales.all()):
        return np.inf
    return float(np.linalg.cond(precision / scales / scales[:, None]))


def estimate_rounding_error(mean: Array, precision: Array) -> float:
    """Return a first-order estimate of the error, in sds, of a normal that was solved for with this `precision`.

    With the condition number κ, the covariance contributes εκ, and the mean ε√κ times its norm in the scaled units.
    """
    condition_number = compute_condition_number(precision)
    scaled_norm = np.linalg.norm(np.sqrt(np.diag(precision)) * mean)
    return float(EPSILON * (condition_number + np.sqrt(condition_number) * scaled_norm))


def complement_leverages(leverages: Array) -> Array:
    """Return 1 − h for the `leverages` h (N,), or NaN where a row alone determines a weight and so has h = 1."""
    return np.where(1 - leverages > _MIN_LEVERAGE_COMPLEMENT, 1 - leverages, np.nan)
