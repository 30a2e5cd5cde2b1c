"""The 14 constraints on a mixture's covariances, Σₖ = λₖ Fₖ Aₖ Fₖᵀ (Celeux and Govaert, 1995).

A three-letter code says whether the volume λ, the shape A and the orientation F are Equal in all components, Variable,
or the Identity. Six types do not mix E with V. Those keep B free blocks of size b × b, and every formula for one
covariance applies to a block:

    VVV, "full"         K blocks of D × D    EEE, "tied"     1 block of D × D
    VVI, "diag"        KD blocks of 1 × 1    EEI             D blocks of 1 × 1
    VII, "spherical"    K blocks of 1 × 1    EII             1 block of 1 × 1

The M step, `fit_covariances`, finds the covariances that best fit scatters Sₖ of Nₖ rows under any of the constraints.
They minimise Σₖ [Nₖ log|Σₖ| + tr(Σₖ⁻¹Sₖ)], where A is diagonal and |A| = |F| = 1. A sweep improves each factor in turn:

    orientation     Fₖ, and along its axes the sums of squares ωₖ = diag(Fₖ⁻¹SₖFₖ⁻ᵀ)
    shape           Aₖ ∝ ωₖ if it is Variable,  Σₖ ωₖ/λₖ if it is Equal,  1 if it is the Identity
    volume          λₖ = mean(ωₖ/Aₖ)/Nₖ, with numerator and denominator summed over k if it is Equal

One sweep is exact for nine of the models. VEI, VEE, VEV, EVE and VVE need it repeated.
Arrays hold S mixtures, each with its own covariance code, so that one call serves all the models.
"""

from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from bayestwin.analytic.numerics.arrays import TINY, Array, Mask, factor_semidefinite, get_diagonal, log_det, to_floats

type CovarianceCodes = NDArray[np.str_]
"""The code of each mixture's covariance type, such as "VVE", (S,)."""

_SKLEARN_CODES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}
MAX_SWEEPS = 1000  # a few dozen reach rounding, unless two axes are nearly interchangeable
_SWEEP_TOLERANCE = 1e-12  # the largest change of a Cholesky factor's entry in the last sweep, in sds
_MAX_HALVINGS = 6  # of a rotation that does not lower the objective
_MIN_SQUARES_FRACTION = 1e-16  # of an axis's sum of squares without correlations; a smaller one is rounding error


class CovarianceType(StrEnum):
    """A covariance constraint, by scikit-learn's name or by mclust's. Two names with the same `code` are one model."""

    FULL = "full"
    TIED = "tied"
    DIAG = "diag"
    SPHERICAL = "spherical"
    EII = "EII"
    VII = "VII"
    EEI = "EEI"
    VEI = "VEI"
    EVI = "EVI"
    VVI = "VVI"
    EEE = "EEE"
    VEE = "VEE"
    EVE = "EVE"
    VVE = "VVE"
    EEV = "EEV"
    VEV = "VEV"
    EVV = "EVV"
    VVV = "VVV"

    @classmethod
    def _missing_(cls, value: object) -> CovarianceType:
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(f"covariance_type must be one of {', '.join(cls)}; got {value!r}")

    @classmethod
    def list_distinct(cls, column_count: int) -> list[CovarianceType]:
        """Return the distinct types for `column_count` columns, by scikit-learn's name if they have one."""
        if column_count == 1:
            return [cls.FULL, cls.TIED]
        return [member for member in cls if member not in _SKLEARN_CODES.values()]

    @property
    def code(self) -> str:
        """The mclust code: one letter each for the volume, the shape and the orientation."""
        return _SKLEARN_CODES.get(self, self.value)

    @property
    def correlated(self) -> bool:
        """Whether the covariances may have off-diagonal entries."""
        return self.code[2] != "I"

    @property
    def conjugate(self) -> bool:
        """Whether its covariances are made of free blocks, which a Gibbs sampler can draw."""
        return not {"E", "V"} <= set(self.code)

    @property
    def rotated(self) -> bool:
        """Whether the shape and the orientation are shared differently, so that the axes must be orthogonal."""
        return self.correlated and self.code[1] != self.code[2]

    @property
    def depends_on_units(self) -> bool:
        """Whether rescaling a column changes the model, as it does for orthogonal axes and for spheres."""
        return self.rotated or self.code[1] == "I"

    @property
    def description(self) -> str:
        """A description such as "same orientation, different shapes and sizes"."""
        volume, shape, orientation = tuple(self.code)
        parts = {"orientation": orientation, "shape": shape, "size": volume}
        fixed = []
        if orientation == "I":
            fixed.append("spheres" if shape == "I" else "no correlations")
        same = _format_phrase("same", [part for part, letter in parts.items() if letter == "E"])
        different = _format_phrase("different", [f"{part}s" for part, letter in parts.items() if letter == "V"])
        return ", ".join(fixed + same + different)

    def count_free_factors(self, n_components: int) -> tuple[int, ...]:
        """Return the numbers of free volumes, shapes and orientations among `n_components` components."""
        return tuple({"I": 0, "E": 1, "V": n_components}[letter] for letter in self.code)

    def count_parameters(self, n_components: int, column_count: int, noise: bool = False) -> int:
        """Return the number of free parameters of `n_components` components in `column_count` columns.

        As in mclust, a `noise` component adds two: a weight and a volume.
        """
        volumes, shapes, orientations = self.count_free_factors(n_components)
        covariances = volumes + shapes * (column_count - 1) + orientations * column_count * (column_count - 1) // 2
        noise_parameters = 2 if noise else 0
        return n_components - 1 + n_components * column_count + covariances + noise_parameters

    # Blocks. A type that is not conjugate is held as VVV is, or as VVI if it has no correlations.

    def pool(self, scatter: Array, n: Array) -> tuple[Array, Array]:
        """Pool `scatter` (..., K, D, D) and counts `n` (..., K) into those of the blocks: (..., B, b, b), (..., B)."""
        volume, shape, orientation = self._block_code
        blocks = scatter.sum(axis=-3, keepdims=True) if volume == "E" else scatter
        if orientation == "I":
            variances = get_diagonal(blocks).sum(axis=-1) if shape == "I" else get_diagonal(blocks)
            blocks = variances.reshape(*scatter.shape[:-3], -1, 1, 1)
        return blocks, self.pool_counts(n, scatter.shape[-1])

    def pool_counts(self, n: Array, column_count: int) -> Array:
        """Pool the components' counts `n` (..., K) into those of the blocks, (..., B)."""
        volume, shape, orientation = self._block_code
        n = to_floats(n.sum(axis=-1, keepdims=True)) if volume == "E" else n
        if orientation == "I":
            return n * column_count if shape == "I" else np.repeat(n, column_count, axis=-1)
        return n

    def extract_blocks(self, matrices: Array) -> Array:
        """Return the free blocks of `matrices` (..., K, D, D), averaged where they do not obey the constraint."""
        sums, n = self.pool(matrices, np.ones(matrices.shape[:-2]))
        return sums / n[..., None, None]

    def expand(self, blocks: Array, n_components: int, column_count: int) -> Array:
        """Return the matrices (..., K, D, D) that have these free `blocks` (..., B, b, b)."""
        volume, _, orientation = self._block_code
        if orientation == "I":
            matrix_count = 1 if volume == "E" else n_components
            blocks = blocks.reshape(*blocks.shape[:-3], matrix_count, -1, 1) * np.eye(column_count)
        return np.repeat(blocks, n_components, axis=-3) if volume == "E" else blocks

    def get_packed_shape(self, n_components: int, column_count: int) -> tuple[int, ...]:
        """Return the shape that `pack` gives one mixture's covariances. It is scikit-learn's for its four types."""
        volume, shape, orientation = self._block_code
        lengths = []
        if volume == "V":
            lengths.append(n_components)
        if shape != "I":
            lengths.append(column_count)
        if orientation != "I":
            lengths.append(column_count)
        return tuple(lengths)

    def pack(self, matrices: Array) -> Array:
        """Return the free entries of `matrices` (..., K, D, D), with the shape (..., *get_packed_shape(K, D))."""
        return self.extract_blocks(matrices).reshape(
            matrices.shape[:-3] + self.get_packed_shape(*matrices.shape[-3:-1])
        )

    def unpack(self, values: Array, n_components: int, column_count: int) -> Array:
        """Return the matrices (..., K, D, D) for `values` from `pack`."""
        leading = values.shape[: values.ndim - len(self.get_packed_shape(n_components, column_count))]
        width = 1 if self._block_code[2] == "I" else column_count
        return self.expand(values.reshape(*leading, -1, width, width), n_components, column_count)

    @property
    def sklearn_layout(self) -> CovarianceType:
        """The type that packs an estimator's attributes: "full", unless scikit-learn has this type."""
        return self if self.code in _SKLEARN_CODES.values() else CovarianceType.FULL

    @property
    def _block_code(self) -> tuple[str, ...]:
        if self.conjugate:
            return tuple(self.code)
        return tuple("VVV" if self.correlated else "VVI")


def _format_phrase(adjective: str, nouns: list[str]) -> list[str]:
    """Return a phrase such as "same shape and size" in a list, which is empty if there are no `nouns`."""
    if not nouns:
        return []
    if len(nouns) == 1:
        return [f"{adjective} {nouns[0]}"]
    return [f"{adjective} {', '.join(nouns[:-1])} and {nouns[-1]}"]


# ---- The constrained M step ----


def fit_covariances(
    scatter: Array,
    n: Array,
    covariance_codes: CovarianceCodes | str,
    previous: Array | None = None,
    sweeps: int = MAX_SWEEPS,
) -> Array:
    """Return the Cholesky factors of the maximum-likelihood covariances under a constraint.

    This is the M step of Celeux and Govaert (1995).

    Parameters
    ----------
    scatter : (..., K, D, D) array
    n : (..., K) array
        Each component's total responsibility.
    covariance_codes : str or (...) array of str
    previous : (..., K, D, D) array, optional
        Cholesky factors to start from. If they obey the constraint, no sweep fits worse than they do.
    sweeps : int
        The maximum number of sweeps.

    Returns
    -------
    (..., K, D, D) array
    """
    shape = scatter.shape
    scatter = scatter.reshape(-1, *shape[-3:])
    n = n.reshape(-1, shape[-3])
    covariance_codes = np.broadcast_to(covariance_codes, shape[:-3]).reshape(-1)
    factors = None if previous is None else previous.reshape(scatter.shape)
    for _ in range(sweeps if is_iterative(covariance_codes).any() else 1):
        before = factors
        factors = _run_sweep(scatter, n, covariance_codes, factors)
        if sweeps == 1 or before is None:
            continue
        if np.all(np.abs(factors - before) <= _SWEEP_TOLERANCE * compute_sds(factors)[..., None]):
            break
    return to_floats(factors).reshape(shape)


def _run_sweep(scatter: Array, n: Array, covariance_codes: CovarianceCodes, previous: Array | None) -> Array:
    """Update the orientation, the shape and the volume once each, and return Cholesky factors (S, K, D, D)."""
    volume, shape, orientation = split_codes(covariance_codes)
    column_count = scatter.shape[-1]
    rotated = (orientation != "I") & (orientation != shape)
    volumes = np.ones_like(n) if previous is None else np.exp(2 * log_det(previous) / column_count)
    volumes = np.where(volume[:, None] == "V", volumes, 1)[..., None]

    axes = np.zeros_like(scatter)
    squares = get_diagonal(scatter).copy()
    np.einsum("...ii->...i", axes)[:] = 1
    mask = (orientation == "V") & ~rotated
    if mask.any():
        axes[mask], squares[mask] = compute_triangular_axes(factor_semidefinite(scatter[mask]))
    mask = (orientation == "E") & ~rotated
    if mask.any():
        pooled = (scatter[mask] / volumes[mask, ..., None]).sum(axis=1, keepdims=True)
        shared = compute_triangular_axes(factor_semidefinite(pooled))[0]
        axes[mask] = shared
        squares[mask] = _project_scatter(to_floats(np.linalg.inv(shared)).mT, scatter[mask])
    mask = (orientation == "V") & rotated
    if mask.any():
        eigenvectors = compute_principal_axes(scatter[mask])
        axes[mask] = eigenvectors
        squares[mask] = _project_scatter(eigenvectors, scatter[mask])
    mask = (orientation == "E") & rotated
    if mask.any():
        shared = _update_common_axes(scatter[mask], None if previous is None else previous[mask])
        axes[mask] = shared
        squares[mask] = _project_scatter(shared, scatter[mask])

    squares = np.maximum(squares, TINY)
    pooled = (squares / volumes).sum(axis=1, keepdims=True)
    log_shapes = np.log(np.where(shape[:, None, None] == "V", squares, pooled)) * (shape[:, None, None] != "I")
    shapes = np.exp(log_shapes - log_shapes.mean(axis=-1, keepdims=True))

    totals = (squares / shapes).mean(axis=-1)
    volumes = np.where(volume[:, None] == "V", totals / n, (totals.sum(axis=1) / n.sum(axis=1))[:, None])

    axes *= np.sqrt(volumes[..., None] * shapes)[..., None, :]
    if rotated.any():
        factors = axes[rotated]
        axes[rotated] = factor_semidefinite(factors @ factors.mT)
    return axes


def _update_common_axes(scatter: Array, previous: Array | None) -> Array:
    """Return a shared rotation (S, 1, D, D) that lowers Σₖ Σᵢ pₖᵢ Tₖᵢᵢ at the `previous` precisions p.

    With T = FᵀSF, rotating axes i and j by θ makes that a constant + a cos 2θ + b sin 2θ, where

        a = ½ Σₖ (pᵢ − pⱼ)(Tᵢᵢ − Tⱼⱼ),    b = Σₖ (pᵢ − pⱼ) Tᵢⱼ.

    All pairs rotate to their best θ at once. Browne and McNicholas (2014) minimise the same sum by a bound on it,
    whose steps are tiny when the columns' scales differ.
    """
    if previous is None:
        return compute_principal_axes(scatter.sum(axis=1, keepdims=True))
    axes = compute_common_axes(previous)
    precisions = 1 / np.maximum(np.square(axes.mT @ previous).sum(axis=-1), TINY)
    rotated_scatter = axes.mT @ scatter @ axes
    squares = get_diagonal(rotated_scatter)
    differences = precisions[..., :, None] - precisions[..., None, :]
    a = (differences * (squares[..., :, None] - squares[..., None, :])).sum(axis=1, keepdims=True) / 2
    b = (differences * rotated_scatter).sum(axis=1, keepdims=True)
    angles = np.tril(np.arctan2(b, -a), -1) / 2

    cost = (precisions * squares).sum(axis=(1, 2))
    pending = np.arange(len(axes))
    for halving in range(_MAX_HALVINGS):
        step = make_rotation(angles[pending] / 2**halving)
        new_cost = (precisions[pending] * _project_scatter(step, rotated_scatter[pending])).sum(axis=(1, 2))
        improves = new_cost <= cost[pending] * (1 + _SWEEP_TOLERANCE)
        axes[pending[improves]] = axes[pending[improves]] @ step[improves]
        pending = pending[~improves]
        if not len(pending):
            break
    return axes


def split_codes(covariance_codes: CovarianceCodes) -> CovarianceCodes:
    """Split the `covariance_codes` (S,) into those of the volumes, the shapes and the orientations, (3, S)."""
    return np.ascontiguousarray(covariance_codes, dtype="U3").view("U1").reshape(-1, 3).T


def is_iterative(covariance_codes: CovarianceCodes) -> Mask:
    """Return whether the M step for each of the `covariance_codes` is iterative, (S,).

    It is so where a shared factor is fitted through one that varies.
    """
    volume, shape, orientation = split_codes(covariance_codes)
    return np.asarray(((volume == "V") & (shape == "E")) | ((shape == "V") & (orientation == "E")))


def is_linear(covariance_codes: CovarianceCodes) -> Mask:
    """Return whether each of the `covariance_codes` (S,) is a constraint that sums of Cholesky factors preserve."""
    factor_codes = split_codes(covariance_codes)
    return np.asarray(~((factor_codes == "E").any(axis=0) & (factor_codes == "V").any(axis=0)))


def compute_sds(factors: Array) -> Array:
    """Return the standard deviations (..., D) of covariances with these `factors` (..., D, D)."""
    return to_floats(np.sqrt(np.vecdot(factors, factors)))


def compute_triangular_axes(factors: Array) -> tuple[Array, Array]:
    """Return a unit triangular F and variances e with LLᵀ = F diag(e) Fᵀ, for the `factors` L.

    Where shape and orientation are shared alike, only their product matters. This LDL decomposition then replaces an
    eigendecomposition, which would depend on the columns' units.
    """
    scales = get_diagonal(factors)
    return factors / scales[..., None, :], scales**2


def compute_principal_axes(matrices: Array) -> Array:
    """Return the eigenvectors of `matrices` (..., D, D) as columns, by ascending eigenvalue.

    The columns are first sorted by decreasing variance, which keeps LAPACK accurate for the small eigenvalues.
    """
    order = np.argsort(-get_diagonal(matrices).reshape(-1, matrices.shape[-1]).sum(axis=0))
    return to_floats(np.linalg.eigh(matrices[..., order[:, None], order])[1][..., np.argsort(order), :])


def compute_common_axes(factors: Array) -> Array:
    """Return the eigenvectors (..., 1, D, D) shared by covariances with these `factors`.

    They are those of a weighted sum, whose unequal weights prevent tied eigenvalues.
    """
    weights = np.sqrt(np.arange(1, factors.shape[-3] + 1))[:, None, None]
    return compute_principal_axes((weights * (factors @ factors.mT)).sum(axis=-3, keepdims=True))


def make_rotation(angles: Array) -> Array:
    """Return the Cayley transform (I − Θ/2)⁻¹(I + Θ/2), for the antisymmetric Θ with lower triangle `angles`."""
    half = (angles - angles.mT) / 2
    identity = np.eye(angles.shape[-1])
    return to_floats(np.linalg.solve(identity - half, identity + half))


def _project_scatter(directions: Array, scatter: Array) -> Array:
    """Return diag(VᵀSV), (..., D), for the `directions` V and the `scatter` S."""
    squares = np.einsum("...ji,...ji->...i", directions, scatter @ directions)
    return to_floats(np.maximum(squares, _MIN_SQUARES_FRACTION * np.vecmat(get_diagonal(scatter), directions**2)))
