"""Detecting collinear columns, such as a total and its parts. Their rows lie in a subspace, and so have no density."""

from dataclasses import dataclass

import numpy as np

from bayestwin.analytic.clustering.data_summary import DataSummary
from bayestwin.analytic.numerics.arrays import Array, Indices, to_floats

_EXACT_RESIDUAL = 1e-7  # in sds: the residual of an exactly collinear column that was saved in single precision
_MAX_RESIDUAL = 0.1  # in sds: a column with a larger residual is independent, however coarsely it was rounded
_INLIER_FRACTION = 0.85  # of the rows. The rest may have data entry errors
_MAX_CONTAMINATED_RESIDUAL = 0.3  # in sds: the residual that those errors may cause
_MIN_ROWS_PER_COLUMN = 10  # with fewer, nearly all rows could lie in a hyperplane by chance
_TRIMMING_ROUNDS = 4  # rounds of fitting a hyperplane and keeping the nearest rows
_ROUNDING_MARGIN = 1.25  # on the sd that rounding alone would leave


@dataclass(frozen=True)
class CollinearColumns:
    """All D columns as an affine function of d independent ones: x = offset + coefficients · x[independent_indices]."""

    independent_indices: Indices  # (d,)
    offset: Array  # (D,)
    coefficients: Array  # (D, d)

    @classmethod
    def from_summary(cls, summary: DataSummary) -> CollinearColumns | None:
        """Return the collinear columns of the table that `summary` describes, or None if there are none.

        A column is dependent if earlier ones determine it: to within their rounding, or exactly in nearly all rows.
        """
        x = summary.core.x[~np.isnan(summary.core.x).any(axis=1)]
        sd = np.sqrt(summary.core_scales[1])
        if len(x) < 2 * x.shape[1] + 2:
            return None
        min_sd = _find_minor_axis(x / sd)[0]
        if min_sd < _MAX_RESIDUAL:
            collinear_columns = cls._from_rows(x, sd, summary.step)
            if collinear_columns is not None:
                return collinear_columns
        if min_sd > _MAX_CONTAMINATED_RESIDUAL or len(x) < _MIN_ROWS_PER_COLUMN * x.shape[1]:
            return None
        inliers = x
        for _ in range(_TRIMMING_ROUNDS):
            distances = np.abs((x - inliers.mean(axis=0)) / sd @ _find_minor_axis(inliers / sd)[1])
            inliers = x[np.argsort(distances, kind="stable")[: int(_INLIER_FRACTION * len(x))]]
        return cls._from_rows(inliers, sd, np.zeros_like(sd))

    @classmethod
    def _from_rows(cls, x: Array, sd: Array, step: Array) -> CollinearColumns | None:
        """Find dependent columns by Gram-Schmidt on rows `x` (N, D), which were rounded to `step` (D,)."""
        mean = x.mean(axis=0)
        factor = np.linalg.qr((x - mean) / (sd * np.sqrt(len(x))), mode="r")
        steps = step / sd
        independent = list[int]()
        matrix = np.zeros((len(sd), len(sd)))
        basis = np.empty((len(sd), 0))  # Q of the independent columns
        inverse = np.empty((0, 0))  # and their R⁻¹
        for j, column in enumerate(factor.T):
            projection = basis.T @ column
            residual = column - basis @ projection
            coefficients = inverse @ projection
            residual -= basis @ (basis.T @ residual)
            residual_norm = np.linalg.norm(residual)
            column_norm = np.linalg.norm(column)
            rounding = np.linalg.norm([steps[j], *(coefficients * steps[independent])]) / np.sqrt(12)
            tolerance = min(max(_EXACT_RESIDUAL, _ROUNDING_MARGIN * rounding), _MAX_RESIDUAL * column_norm)
            if residual_norm < tolerance and np.ptp(x[:, j]):
                matrix[j, independent] = coefficients * sd[j] / sd[independent]
                continue
            residual_norm = max(residual_norm, np.float64(_EXACT_RESIDUAL))
            inverse = np.block(
                [[inverse, -coefficients[:, None] / residual_norm], [np.zeros(len(independent)), 1 / residual_norm]]
            )
            basis = np.c_[basis, residual / residual_norm]
            matrix[j, j] = 1
            independent.append(j)
        if len(independent) == len(sd):
            return None
        return cls(np.array(independent), mean - matrix @ mean, matrix[:, independent])

    @classmethod
    def make_identity(cls, column_count: int) -> CollinearColumns:
        """Return the identity map, in which all `column_count` columns are independent."""
        return cls(np.arange(column_count), np.zeros(column_count), np.eye(column_count))

    @property
    def dependent_indices(self) -> Indices:
        """The indices of the dependent columns, (D − d,)."""
        return np.setdiff1d(np.arange(len(self.offset)), self.independent_indices)

    def drop_dependent(self, x: Array) -> Array:
        """Return the independent columns (N, d) of `x` (N, D)."""
        return x[:, self.independent_indices] if len(self.independent_indices) < len(self.offset) else x

    def restore_dependent(self, x: Array) -> Array:
        """Return all columns (..., D) from the independent ones, `x` (..., d)."""
        return to_floats(self.offset + x @ self.coefficients.T)


def _find_minor_axis(x: Array) -> tuple[float, Array]:
    """Return the smallest sd of rows `x` (N, D) in any direction, and that direction (D,)."""
    deviations = x - x.mean(axis=0)
    variances, directions = np.linalg.eigh(deviations.T @ deviations / len(x))
    return float(np.sqrt(max(variances[0], 0))), directions[:, 0]
