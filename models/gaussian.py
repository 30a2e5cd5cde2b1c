"""One Gaussian of unknown mean and covariance.

Σ ~ InverseWishart(Ψ₀, ν₀)      `covariance`    Ψ₀: `scale`, ν₀: `dof`
μ ~ N(m₀, Σ/κ₀)                 `mean`          m₀: `centre`, κ₀: `count`
xₙ ~ N(μ, Σ)                    `x`
"""

import pymc as pm

from bayestwin.models.numerics.arrays import Array
from bayestwin.models.numerics.inverse_wishart import InverseWishart


def model(x: Array, *, centre: Array, count: float, scale: Array, dof: float) -> pm.Model:
    """Σ ~ InverseWishart(Ψ₀, ν₀), μ ~ N(m₀, Σ/κ₀), and xₙ ~ N(μ, Σ) for the rows of `x` (N, D)."""
    with pm.Model() as gaussian:
        covariance = InverseWishart("covariance", scale, dof)
        mean = pm.MvNormal("mean", centre, covariance / count)
        pm.MvNormal("x", mean, covariance, observed=x)
    return gaussian
