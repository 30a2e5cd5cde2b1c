"""Data with missing cells, which PyMC splits into an observed `NAME_observed` and a free `NAME_unobserved`."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.distributions.distribution import PartialObservedRV

from bayestwin.models.evaluation.graphs import create_numpy_function
from bayestwin.models.numerics.arrays import Tensor


def find_imputed_names(model: pm.Model) -> set[str]:
    """Return the names of the variables of `model` with imputed cells: each `NAME_unobserved` and joined `NAME`."""
    free_names = {variable.name for variable in model.free_RVs}
    names = set()
    for variable in model.observed_RVs:
        stem = variable.name.removesuffix("_observed")
        if stem != variable.name and f"{stem}_unobserved" in free_names:
            names |= {stem, f"{stem}_unobserved"}
    return names


def has_incomplete_rows(variable: Tensor) -> bool:
    """Return whether PyMC's density of the observed `variable` is that of its observed and imputed cells together."""
    return isinstance(variable.owner.op, PartialObservedRV) and variable.owner.op.ndim_supp > 0


def get_observed_mask(variable: Tensor) -> NDArray[np.bool_]:
    """Return which cells were observed, (rows, cells of a row), for a `variable` with incomplete rows."""
    (missing,) = create_numpy_function([], [variable.owner.inputs[1]])()
    row_shape = missing.shape[-variable.owner.op.ndim_supp :]
    return np.asarray(~missing.reshape(-1, np.prod(row_shape)))


def has_marginal_density(variable: Tensor) -> bool:
    """Return whether `build_marginal_log_density` supports this `variable` with incomplete rows."""
    return isinstance(variable.owner.inputs[0].owner.op, pm.MvNormal.rv_type | pm.MvStudentT.rv_type)


def build_marginal_log_density(variable: Tensor, data: Tensor) -> Tensor:
    """Build the log density (rows,) of each row's observed cells, with the missing ones integrated out.

    A multivariate normal's or Student t's marginal keeps the observed entries of its location and scale matrix. For
    one shape in all rows, a missing cell gets a residual of 0 and a row and column of the identity matrix, which
    changes neither the determinant nor the Mahalanobis distance.

    Parameters
    ----------
    variable : Tensor
        An observed MvNormal or MvStudentT with incomplete rows.
    data : Tensor
        Its observed cells, as one vector.

    Returns
    -------
    Tensor
        A function of the model's random variables. It is 0 for a row with no observed cell.
    """
    distribution, missing = variable.owner.inputs[:2]
    *degrees_of_freedom, location, scale = distribution.owner.op.dist_params(distribution.owner)

    observed = ~missing
    column_count = get_observed_mask(variable).shape[1]
    table = pt.set_subtensor(pt.zeros(missing.shape)[observed], data)
    residuals = pt.where(observed, table - location, 0)
    both_observed = observed[..., :, None] & observed[..., None, :]
    cholesky_factor = pt.linalg.cholesky(pt.where(both_observed, scale, np.eye(column_count)))
    whitened = pt.linalg.solve_triangular(cholesky_factor, residuals, lower=True, b_ndim=1)
    squared_distance = pt.square(whitened).sum(axis=-1)
    half_log_determinant = pt.log(pt.diagonal(cholesky_factor, axis1=-2, axis2=-1)).sum(axis=-1)
    half_count = observed.sum(axis=-1) / 2

    if degrees_of_freedom:
        (nu,) = degrees_of_freedom
        constant = pt.gammaln(nu / 2 + half_count) - pt.gammaln(nu / 2) - half_count * pt.log(nu * np.pi)
        kernel = -(nu / 2 + half_count) * pt.log1p(squared_distance / nu)
    else:
        constant = -half_count * np.log(2 * np.pi)
        kernel = -squared_distance / 2
    return (constant + kernel - half_log_determinant).ravel()
