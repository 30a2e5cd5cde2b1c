"""Mean-field variational Bayes, q(labels) q(parameters), for the textbook mixture (Bishop, 2006, section 10.2).

Treating the labels as independent of the parameters makes q too narrow wherever components overlap.
"""

import numpy as np
from scipy import special

from bayestwin.analytic import gaussian, mixture
from bayestwin.analytic.gaussian import NormalInverseWishart
from bayestwin.analytic.numerics.arrays import Array, to_floats


def update_responsibilities(x: Array, concentration: Array, components: list[NormalInverseWishart]) -> Array:
    """Return q(labels), (N, K), for rows `x` (N, D), given q's `concentration` (K,) and K `components`.

    rₙₖ ∝ exp E_q[log πₖ N(xₙ | μₖ, Σₖ)]. With ψ the digamma function and i = 0…D − 1,

    log rₙₖ = ψ(αₖ) + log N(xₙ | mₖ, Ψₖ/νₖ) − D/2κₖ + ½ ∑ᵢ [ψ((νₖ − i)/2) − log(νₖ/2)] + constant
    """
    d = x.shape[1]
    logs = []
    for alpha, q in zip(concentration, components, strict=True):
        log_normal = gaussian.log_density(x, q.centre, q.scale / q.dof)
        correction = np.sum(special.digamma((q.dof - np.arange(d)) / 2) - np.log(q.dof / 2))
        logs.append(special.digamma(alpha) + log_normal - d / (2 * q.count) + correction / 2)
    return to_floats(special.softmax(np.column_stack(logs), axis=1))


def fit_variational(
    x: Array,
    responsibilities: Array,
    concentration: Array,
    prior: NormalInverseWishart,
    tol: float = 1e-10,
    max_iter: int = 10_000,
) -> tuple[Array, list[NormalInverseWishart]]:
    """Run coordinate ascent variational inference, and return q(parameters).

    Parameters
    ----------
    x : (N, D) array
    responsibilities : (N, K) array
        The initial q(labels).
    concentration : (K,) array
        The weights' Dirichlet prior.
    prior : NormalInverseWishart
        Each component's prior.
    tol : float
        The updates stop when no Nₖ moves by `tol` · N.
    max_iter : int
        `RuntimeError` is raised after this many updates.

    Returns
    -------
    concentration : (K,) array
    components : list of NormalInverseWishart
    """
    for _ in range(max_iter):
        counts = responsibilities.sum(axis=0)
        q = mixture.posterior(x, responsibilities, concentration, prior)
        responsibilities = update_responsibilities(x, *q)
        if np.abs(responsibilities.sum(axis=0) - counts).max() < tol * len(x):
            return q
    raise RuntimeError(f"variational Bayes had not converged after {max_iter} steps; raise max_iter or tol={tol:g}")
