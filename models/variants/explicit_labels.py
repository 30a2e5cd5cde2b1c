"""The mixture with each row's label as a variable, which is the model that the Gibbs sampler works on.

zₙ ~ Categorical(π)             `labels`
xₙ ~ N(μ_zₙ, Σ_zₙ)              `x`
"""

import numpy as np
import pymc as pm

from bayestwin.models.numerics.arrays import Array
from bayestwin.models.variants.constrained_mixture import declare_covariances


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
) -> pm.Model:
    """Return the labelled mixture for `n_components` ≥ 2. The parameters are those of `constrained_mixture.model`."""
    with pm.Model() as mixture:
        weights = pm.Dirichlet("weights", np.full(n_components, concentration))
        covariances = declare_covariances(covariance_type, n_components, scale, dof)
        means = pm.MvNormal("means", centre, covariances / count)
        labels = pm.Categorical("labels", weights, shape=len(x))
        pm.MvNormal("x", means[labels], covariances[labels], observed=x)
    return mixture
