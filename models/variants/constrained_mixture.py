"""The mixture with any of the 14 covariance types, any number of components, and weighted rows.

A covariance type's three-letter code says whether the volume λ, the shape A and the orientation F of Σₖ = λₖ Fₖ Aₖ Fₖᵀ
are Equal in all components, Variable, or the Identity (Celeux and Govaert, 1995). With "full" covariances this is the
model in `models/mixture.py`.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayestwin.models.numerics.arrays import Array, Tensor
from bayestwin.models.numerics.inverse_wishart import InverseWishart, log_kernel

_CODES_BY_ALIAS = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}
_CODES = [volume + suffix for suffix in ("II", "EI", "VI", "EE", "VE", "EV", "VV") for volume in "EV"]


def model(
    x: Array,
    n_components: int,
    *,
    concentration: float,
    centre: Array,
    count: float,
    scale: Array,
    dof: float,
    covariance_type: str = "full",
    reference_axes: Array | None = None,
    row_weights: Array | None = None,
) -> pm.Model:
    """Return the Gaussian mixture with constrained covariances.

    Parameters
    ----------
    x
        The rows, (N, D).
    n_components
        K.
    concentration
        α, of the weights' symmetric Dirichlet prior.
    centre, count, scale, dof
        m₀ (D,), κ₀, Ψ₀ (D, D) and ν₀, of each component's normal-inverse-Wishart prior.
    covariance_type
        "full", "tied", "diag", "spherical", or a three-letter code.
    reference_axes
        Orthogonal matrices (1 or K, D, D), from which orientations are measured. The default is the identity.
    row_weights
        How many times each row counts, (N,).

    Returns
    -------
    pm.Model
    """
    with pm.Model() as mixture:
        weights = declare_weights(n_components, concentration)
        covariances = declare_covariances(covariance_type, n_components, scale, dof, reference_axes)
        means = pm.MvNormal("means", centre, covariances / count)
        rows = pm.Mixture("x", weights, pm.MvNormal.dist(means, covariances), observed=x)
        if row_weights is not None:  # each row has been counted once already
            pm.Potential("row_weights", (row_weights - 1) * pm.logp(rows, x))
    return mixture


def declare_weights(weight_count: int, concentration: float) -> Tensor:
    """Declare (`weight_count`,) Dirichlet weights with one `concentration`. A single weight is the constant 1."""
    return pm.Dirichlet("weights", np.full(weight_count, concentration)) if weight_count > 1 else np.ones(1)


def declare_covariances(
    covariance_type: str, n_components: int, scale: Array, dof: float, reference_axes: Array | None = None
) -> Tensor:
    """Declare variables for the covariances' free parameters, and return each Σₖ, (K, D, D).

    The parameters are those of `model`. In one dimension, InverseWishart(Ψ, ν) is InverseGamma(ν/2, Ψ/2).
    """
    code = get_covariance_code(covariance_type)
    volume, shape, orientation = tuple(code)
    dimension = len(scale)
    identity = np.eye(dimension)
    batch_shape = (n_components,) if volume == "V" else ()
    if "E" in code and "V" in code:
        axes = identity if reference_axes is None else reference_axes
        matrices = _declare_factored_covariances(code, n_components, scale, dof, axes)
    elif orientation != "I":
        matrices = InverseWishart("covariances", scale, dof, size=batch_shape)
    elif shape != "I":
        variances = pm.InverseGamma("covariances", dof / 2, np.diag(scale) / 2, shape=(*batch_shape, dimension))
        matrices = variances[..., None] * identity
    else:
        variances = pm.InverseGamma("covariances", dof / 2, np.diag(scale).mean() / 2, shape=batch_shape)
        matrices = variances[..., None, None] * identity
    return matrices if matrices.ndim == 3 else matrices * np.ones((n_components, 1, 1))


def _declare_factored_covariances(
    code: str, n_components: int, scale: Array, dof: float, reference_axes: Array
) -> Tensor:
    """Declare Σₖ = λₖ Fₖ Aₖ Fₖᵀ, (K, D, D), with one copy of a factor that is Equal and K of one that is Variable.

    No standard distribution has such matrices as its support. So the factors have flat priors, and a Potential adds the
    likelihood of ν₀ pseudo-observations with the scatter matrix Ψ₀. Rotations are measured from `reference_axes`, and
    reach every orientation from any.
    """
    _, shape, orientation = tuple(code)
    volume_count, shape_count, orientation_count = (n_components if letter == "V" else 1 for letter in code)
    dimension = len(scale)
    pair_count = dimension * (dimension - 1) // 2

    log_variances = pm.Flat("log_volumes", shape=(volume_count, 1)) * np.ones((n_components, 1))
    if dimension > 1:
        log_shapes = pm.Flat("log_shapes", shape=(shape_count, dimension - 1))
        last_log_shape = -log_shapes.sum(axis=1, keepdims=True)  # so that |A| = 1
        log_variances = log_variances + pt.concatenate([log_shapes, last_log_shape], axis=1)

    if orientation == "I" or dimension == 1:
        orientations = np.eye(dimension)
    elif orientation == shape:  # only FAFᵀ matters, so F need not be orthogonal
        shears = pm.Flat("shears", shape=(orientation_count, pair_count))
        orientations = np.eye(dimension) + _fill_lower_triangles(shears, dimension)
    else:
        angles = pm.Uniform("angles", -2, 2, shape=(orientation_count, pair_count))
        orientations = reference_axes @ _apply_cayley_transform(_fill_lower_triangles(angles, dimension))

    square_roots = orientations * pt.exp(log_variances / 2)[:, None, :]
    matrices = square_roots @ square_roots.mT
    pm.Deterministic("covariances", pt.exp(log_variances) if orientation == "I" else matrices)
    pm.Potential("imagined_rows", log_kernel(matrices, np.linalg.cholesky(scale), dof))
    return matrices


def get_covariance_code(covariance_type: str) -> str:
    """Return the three-letter code of `covariance_type`, such as "VVV" for "full", or raise ValueError."""
    code = _CODES_BY_ALIAS.get(covariance_type, str(covariance_type))
    if code not in _CODES:
        choices = ", ".join([*_CODES_BY_ALIAS, *_CODES])
        raise ValueError(f"covariance_type must be one of {choices}; got {covariance_type!r}")
    return code


def _fill_lower_triangles(entries: Tensor, dimension: int) -> Tensor:
    """Return matrices (M, D, D) that have `entries` (M, D(D − 1)/2) below the diagonal, by rows, and 0 elsewhere."""
    indices = np.zeros((dimension, dimension), dtype=int)
    indices[np.tril_indices(dimension, -1)] = np.arange(dimension * (dimension - 1) // 2)
    return entries[:, indices] * np.tri(dimension, k=-1)


def _apply_cayley_transform(lower: Tensor) -> Tensor:
    """Return the rotations (I − Θ/2)⁻¹(I + Θ/2), where Θ = `lower` − `lower`ᵀ. Small entries are angles in radians.

    Up to the signs of its axes, every rotation has a Θ with entries from −2 to 2 (O'Dorney, 2014).
    """
    half_theta = (lower - lower.mT) / 2
    identity = np.eye(lower.type.shape[-1])
    return pt.linalg.solve(identity - half_theta, identity + half_theta, b_ndim=2)


def decompose_covariances(covariances: Array, covariance_type: str) -> tuple[dict[str, Array], Array | None]:
    """Return the factors' values by variable name, and the `reference_axes` or None, that give `covariances` (K, D, D).

    The `covariances` must satisfy the constraint of `covariance_type`.
    """
    code = get_covariance_code(covariance_type)
    _, shape, orientation = tuple(code)
    volume_rows, shape_rows, orientation_rows = (slice(None if letter == "V" else 1) for letter in code)
    dimension = covariances.shape[-1]
    factors = np.linalg.cholesky(covariances)
    sds = np.diagonal(factors, axis1=1, axis2=2)
    values = {}
    axes = None
    if dimension > 1 and orientation == shape:
        values["shears"] = (factors / sds[:, None])[orientation_rows, *np.tril_indices(dimension, -1)]
    elif dimension > 1 and orientation != "I":
        # The concatenated factors' left singular vectors are the common axes. Unequal weights prevent tied values.
        weights = np.sqrt(np.arange(2, len(factors) + 2))
        concatenated = np.hstack(list(factors * weights[:, None, None]))[None]
        axes = np.linalg.svd(concatenated if orientation == "E" else factors, full_matrices=False)[0]
        sds = np.linalg.norm(axes.mT @ factors, axis=2)
        values["angles"] = np.zeros((len(axes), dimension * (dimension - 1) // 2))
    log_variances = 2 * np.log(sds)
    log_volumes = log_variances.mean(axis=1, keepdims=True)
    values["log_volumes"] = log_volumes[volume_rows]
    if dimension > 1:
        values["log_shapes"] = (log_variances - log_volumes)[shape_rows, :-1]
    return values, axes
