"""A mixture of Gaussians.

π ~ Dirichlet(α)                `weights`       α: `concentration`
Σₖ ~ InverseWishart(Ψ₀, ν₀)     `covariances`   Ψ₀: `scale`, ν₀: `dof`
μₖ ~ N(m₀, Σₖ/κ₀)               `means`         m₀: `centre`, κ₀: `count`
xₙ ~ ∑ₖ πₖ N(μₖ, Σₖ)            `x`
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from bayestwin.analytic import gaussian
from bayestwin.analytic.gaussian import NormalInverseWishart
from bayestwin.analytic.numerics.arrays import TINY, Array, require_positive, validate_rows


class MixtureParameters(NamedTuple):
    """The parameters of K components in D columns."""

    weights: Array  # π, (K,)
    means: Array  # μ, (K, D)
    covariances: Array  # Σ, (K, D, D)


def e_step(x: Array, weights: Array, means: Array, covariances: Array) -> tuple[Array, float]:
    """Responsibilities (N, K) for x (N, D), and ∑ₙ log p(xₙ).

    p(xₙ) = ∑ₖ πₖ N(xₙ | μₖ, Σₖ)
    rₙₖ = πₖ N(xₙ | μₖ, Σₖ) / p(xₙ)
    """
    log_normals = [gaussian.log_density(x, means[k], covariances[k]) for k in range(len(weights))]
    log_joint = np.log(weights) + np.column_stack(log_normals)
    log_density = special.logsumexp(log_joint, axis=1, keepdims=True)
    responsibilities = np.exp(log_joint - log_density)
    return responsibilities, float(log_density.sum())


def m_step(x: Array, responsibilities: Array) -> MixtureParameters:
    """The MLE for x (N, D), given responsibilities (N, K).

    Nₖ = ∑ₙ rₙₖ,    πₖ = Nₖ/N,    μₖ = ∑ₙ rₙₖxₙ / Nₖ,
    Σₖ = ∑ₙ rₙₖ(xₙ − μₖ)(xₙ − μₖ)ᵀ / Nₖ
    """
    x = validate_rows(x)
    counts = responsibilities.sum(axis=0)
    require_positive(**{"each component's Nₖ": counts})
    weights = counts / counts.sum()
    means = responsibilities.T @ x / counts[:, None]
    scatters = [(r * (x - means[k]).T) @ (x - means[k]) for k, r in enumerate(responsibilities.T)]
    covariances = np.array(scatters) / counts[:, None, None]
    return MixtureParameters(weights, means, covariances)


def em(
    x: Array, weights: Array, means: Array, covariances: Array, tol: float = 1e-10, max_iter: int = 10_000
) -> list[tuple[MixtureParameters, float]]:
    """Each step's parameters and log-likelihood, until a step gains under `tol` per row. The last is the fit."""
    parameters = MixtureParameters(weights, means, covariances)
    path: list[tuple[MixtureParameters, float]] = []
    for step in range(max_iter):
        responsibilities, log_likelihood = e_step(x, *parameters)
        path.append((parameters, log_likelihood))
        if step > 0 and log_likelihood - path[-2][1] < tol * len(x):
            break
        parameters = m_step(x, responsibilities)
    return path


def posterior(
    x: Array, responsibilities: Array, concentration: Array, prior: NormalInverseWishart
) -> tuple[Array, list[NormalInverseWishart]]:
    """The weights' concentration (K,) and each component's posterior, given responsibilities (N, K).

    αₖ + Nₖ,    κₖ = κ₀ + Nₖ,    mₖ = (κ₀m₀ + Nₖx̄ₖ)/κₖ,    νₖ = ν₀ + Nₖ,
    Ψₖ = Ψ₀ + Sₖ + (κ₀Nₖ/κₖ)(x̄ₖ − m₀)(x̄ₖ − m₀)ᵀ

    It is exact for known labels, whose responsibilities are 0 and 1.
    """
    x = validate_rows(x, len(prior.centre))
    components = []
    for r in responsibilities.T:
        n = r.sum()
        mean = r @ x / max(n, TINY)  # an empty component keeps the prior
        scatter = (r * (x - mean).T) @ (x - mean)
        shift = mean - prior.centre
        count = prior.count + n
        centre = (prior.count * prior.centre + n * mean) / count
        scale = prior.scale + scatter + prior.count * n / count * np.outer(shift, shift)
        components.append(NormalInverseWishart(centre, count, scale, dof=prior.dof + n))
    return concentration + responsibilities.sum(axis=0), components
