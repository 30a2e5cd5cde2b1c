"""The inverse Wishart as a PyMC distribution. PyMC has none, and its Wishart rounds ν down to an integer."""

from typing import Protocol

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.distributions.transforms import CholeskyCovTransform

from bayestwin.models.numerics.arrays import Array, Tensor


class GaussianHyperparameters(Protocol):
    """The parameters of a normal-inverse-Wishart prior: Σ ~ InverseWishart(Ψ₀, ν₀) and μ ~ N(m₀, Σ/κ₀)."""

    @property
    def centre(self) -> Array:
        """m₀, (D,)."""

    @property
    def count(self) -> float:
        """κ₀."""

    @property
    def scale(self) -> Array:
        """Ψ₀, (D, D)."""

    @property
    def dof(self) -> float:
        """ν₀."""


def InverseWishart(name: str, scale: Array, dof: float, size: tuple[int, ...] = ()) -> Tensor:
    """Declare Σ ~ InverseWishart(Ψ, ν) in the current PyMC model.

    Parameters
    ----------
    name
        The variable's name.
    scale
        Ψ, a positive definite matrix (D, D).
    dof
        ν, the degrees of freedom, which exceed D − 1 and need not be an integer.
    size
        The shape of a batch of independent matrices.

    Returns
    -------
    Tensor
        The random variable, (*size, D, D).
    """
    return pm.CustomDist(
        name,
        np.linalg.cholesky(scale),
        np.float64(dof),
        logp=_log_density,
        dist=_draw_matrices,
        support_point=_compute_mode,
        signature="(d,d),()->(d,d)",
        default_transform=CholeskyCovTransform(len(scale)),
        size=size,
        class_name="InverseWishart",
    )


def _log_density(covariance: Tensor, scale_cholesky: Tensor, dof: Tensor) -> Tensor:
    """Return (ν/2) log|Ψ| − ((ν + D + 1)/2) log|Σ| − ½ tr(ΨΣ⁻¹) − (νD/2) log 2 − log Γ_D(ν/2)."""
    dimension = scale_cholesky.type.shape[-1]
    log_gammas = pt.gammaln((dof[..., None] - np.arange(dimension)) / 2)
    log_multigamma = dimension * (dimension - 1) / 4 * np.log(np.pi) + log_gammas.sum(axis=-1)
    log_normaliser = dof * dimension / 2 * np.log(2) + log_multigamma - dof / 2 * _log_det(scale_cholesky)
    return log_kernel(covariance, scale_cholesky, dof + dimension + 1) - log_normaliser


def log_kernel(covariance: Tensor, scale_cholesky: Tensor, dof: Tensor) -> Tensor:
    """Return −(ν/2) log|Σ| − ½ tr(ΨΣ⁻¹), for Σ = `covariance`, ν = `dof` and Ψ's factor `scale_cholesky`."""
    factor = pt.linalg.cholesky(covariance)
    trace = pt.square(pt.linalg.solve_triangular(factor, scale_cholesky, lower=True, b_ndim=2)).sum(axis=(-2, -1))
    return -dof / 2 * _log_det(factor) - trace / 2


def _log_det(factor: Tensor) -> Tensor:
    """Return log|LLᵀ| for the Cholesky `factor` L."""
    return 2 * pt.log(pt.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)


def _draw_matrices(scale_cholesky: Tensor, dof: Tensor, size: Tensor) -> Tensor:
    """Return a draw Σ = G(AAᵀ)⁻¹Gᵀ for Ψ = GGᵀ, by the Bartlett decomposition.

    A is lower triangular, with Aᵢᵢ² ~ χ²(ν − i) for i = 0…D − 1, and Aᵢⱼ ~ N(0, 1) below the diagonal.
    """
    batch_shape = () if rv_size_is_none(size) else size
    dimension = scale_cholesky.type.shape[-1]
    squares = pm.ChiSquared.dist(dof - np.arange(dimension), size=(*batch_shape, dimension))
    normals = pm.Normal.dist(size=(*batch_shape, dimension, dimension))
    bartlett = pt.tril(normals, -1) + pt.sqrt(squares)[..., None] * np.eye(dimension)
    factor = pt.linalg.solve_triangular(bartlett, scale_cholesky.mT, lower=True, b_ndim=2).mT
    return factor @ factor.mT


def _compute_mode(covariance: Tensor, size: Tensor, scale_cholesky: Tensor, dof: Tensor) -> Tensor:
    """Return the mode, Ψ / (ν + D + 1)."""
    mode = scale_cholesky @ scale_cholesky.mT / (dof[..., None, None] + scale_cholesky.shape[-1] + 1)
    return mode if rv_size_is_none(size) else pt.broadcast_to(mode, (*size, *scale_cholesky.type.shape[-2:]))
