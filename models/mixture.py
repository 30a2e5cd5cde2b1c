"""A mixture of Gaussians.

π ~ Dirichlet(α)                `weights`       α: `concentration`
Σₖ ~ InverseWishart(Ψ₀, ν₀)     `covariances`   Ψ₀: `scale`, ν₀: `dof`
μₖ ~ N(m₀, Σₖ/κ₀)               `means`         m₀: `centre`, κ₀: `count`
xₙ ~ ∑ₖ πₖ N(μₖ, Σₖ)            `x`
"""

import pymc as pm

from bayestwin.models.numerics.arrays import Array
from bayestwin.models.numerics.inverse_wishart import GaussianHyperparameters, InverseWishart


def model(x: Array, concentration: Array, prior: GaussianHyperparameters) -> pm.Model:
    """xₙ ~ ∑ₖ πₖ N(μₖ, Σₖ) for `x` (N, D). `concentration` is (K,), and all K components have the same `prior`."""
    with pm.Model() as mixture:
        weights = pm.Dirichlet("weights", concentration)
        covariances = InverseWishart("covariances", prior.scale, prior.dof, size=(len(concentration),))
        means = pm.MvNormal("means", prior.centre, covariances / prior.count)
        pm.Mixture("x", weights, pm.MvNormal.dist(means, covariances), observed=x)
    return mixture
