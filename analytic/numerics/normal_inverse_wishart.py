"""The normal-inverse-Wishart distribution: Σ ~ InverseWishart(Ψ, ν) and μ | Σ ~ N(m, Σ/κ).

It is the conjugate prior of one Gaussian, and has the methods that `verify` needs from a claim.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy.linalg import block_diag

from bayestwin.analytic.numerics import inverse_wishart
from bayestwin.analytic.numerics.arrays import (
    LOG_2PI,
    Array,
    Values,
    factor_user_matrix,
    log_det,
    require_positive,
    to_floats,
)


@dataclass(frozen=True)
class NormalInverseWishart:
    """A distribution of one Gaussian's `mean` and `covariance`.

    Parameters
    ----------
    centre : (D,) array
        The location m of the mean.
    count : float
        κ, the number of rows that `centre` is worth.
    scale : (D, D) array
        The inverse Wishart's scale matrix Ψ.
    dof : float
        Its degrees of freedom, ν > D − 1.
    log_evidence : float, optional
        For a posterior, the log marginal likelihood of its data.
    """

    centre: Array  # m, (D,)
    count: float  # κ: the centre is worth this many rows
    scale: Array  # Ψ, (D, D)
    dof: float  # ν
    log_evidence: float | None = None

    def __post_init__(self) -> None:
        require_positive(count=self.count, **{"dof − (D − 1)": self.dof - len(self.centre) + 1})
        factor_user_matrix(self.scale, "scale")

    @property
    def mode(self) -> Values:
        """The joint MAP: μ = m and Σ = Ψ / (ν + D + 2)."""
        return {"mean": self.centre, "covariance": self.scale / (self.dof + len(self.centre) + 2)}

    @property
    def tail_index(self) -> float:
        """Moments of Σ exist below this order."""
        return (self.dof - len(self.centre) + 1) / 2

    def moments(self) -> tuple[Values, Array]:
        """Return the mean of (μ, Σ) and a factor of their covariance, for ν > D + 3.

        Cov[μ] = E[Σ]/κ, and μ and Σ are uncorrelated.
        """
        expected, covariance_factor = inverse_wishart.compute_moments(self.scale, self.dof)
        factor = block_diag(np.linalg.cholesky(expected / self.count), covariance_factor)
        return {"mean": self.centre, "covariance": expected}, factor

    def interval(self, probability: float = 0.9) -> Array:
        """Return the equal-tailed intervals of μ that have this `probability`, (2, D).

        Each entry of μ is Student-t(ν − D + 1) with squared scale Ψᵢᵢ / κ(ν − D + 1).
        """
        dof = self.dof - len(self.centre) + 1
        scales = np.sqrt(np.diag(self.scale) / (self.count * dof))
        return to_floats(scipy.stats.t.interval(probability, dof, self.centre, scales))

    def sample(self, size: int, rng: np.random.Generator) -> Values:
        """Return `size` draws of μ (size, D) and Σ (size, D, D), using `rng`."""
        cholesky_factors = inverse_wishart.sample_cholesky_factors(self.scale, np.full(size, self.dof), rng)
        deviations = np.matvec(cholesky_factors, rng.standard_normal((size, len(self.centre))))
        return {
            "mean": self.centre + deviations / np.sqrt(self.count),
            "covariance": cholesky_factors @ cholesky_factors.mT,
        }

    def log_density(self, values: Values) -> Array:
        """Return log N(μ | m, Σ/κ) + log InverseWishart(Σ | Ψ, ν), (S,), at the S `values`."""
        cholesky_factors = to_floats(np.linalg.cholesky(values["covariance"]))
        log_mean = compute_normal_log_density(values["mean"] - self.centre, cholesky_factors / np.sqrt(self.count))
        return log_mean + inverse_wishart.log_density(cholesky_factors, self.scale, self.dof)

    def normal_scores(self, values: Values) -> Array:
        """Map the S `values` to independent standard normals: D for μ given Σ, then D(D + 1)/2 for Σ."""
        cholesky_factors = to_floats(np.linalg.cholesky(values["covariance"]))
        mean = (
            np.sqrt(self.count) * np.linalg.solve(cholesky_factors, (values["mean"] - self.centre)[..., None])[..., 0]
        )
        return np.column_stack([mean, inverse_wishart.to_normal_scores(cholesky_factors, self.scale, self.dof)])

    @property
    def log_normalizer(self) -> float:
        """The log normalizing constant without its factors of 2π: log [κ^(−D/2) 2^(νD/2) Γ_D(ν/2) |Ψ|^(−ν/2)]."""
        return float(inverse_wishart.log_normalizer(self.scale, self.dof) - len(self.centre) * np.log(self.count) / 2)


def compute_normal_log_density(deviations: Array, cholesky_factors: Array) -> Array:
    """Return log N(d | 0, LLᵀ), (...), for `deviations` d (..., D) and `cholesky_factors` L (..., D, D)."""
    whitened = np.linalg.solve(cholesky_factors, deviations[..., None])[..., 0]
    return to_floats(-0.5 * (whitened**2 + LOG_2PI).sum(axis=-1) - log_det(cholesky_factors))
