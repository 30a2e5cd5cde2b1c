"""A Gaussian's sufficient statistics: the count, the mean and the scatter of its rows."""

from dataclasses import dataclass

import numpy as np

from bayestwin.analytic.numerics.arrays import TINY, Array, Index, compute_outer


@dataclass(frozen=True)
class Moments:
    """The sufficient statistics of a set of rows. Leading axes, if any, hold separate groups."""

    n: Array  # n, (...)
    mean: Array  # x̄, (..., D)
    scatter: Array  # S = Σ (x − x̄)(x − x̄)ᵀ, (..., D, D)

    @classmethod
    def from_rows(cls, x: Array, membership: Array | None = None) -> Moments:
        """Return the moments of rows `x` (..., N, D), each counted `membership` (..., N) times."""
        membership = np.ones(x.shape[-2]) if membership is None else membership
        n = membership.sum(axis=-1)
        mean = (membership[..., None, :] @ x)[..., 0, :] / np.maximum(n, TINY)[..., None]
        deviations = x - mean[..., None, :]
        return cls(n, mean, (deviations.mT * membership[..., None, :]) @ deviations)

    def add_variance(self, variance: Array) -> Moments:
        """Return the moments as if each row had independent noise of this `variance` (D,)."""
        scatter = self.scatter.copy()
        np.einsum("...ii->...i", scatter)[:] += self.n[..., None] * variance
        return Moments(self.n, self.mean, scatter)

    def __getitem__(self, index: Index) -> Moments:
        """Index the leading axes."""
        return Moments(self.n[index], self.mean[index], self.scatter[index])

    def __add__(self, other: Moments) -> Moments:
        """Return the moments of both sets of rows. With d = x̄₂ − x̄₁,

        n = n₁ + n₂,    x̄ = x̄₁ + (n₂/n) d,    S = S₁ + S₂ + (n₁n₂/n) ddᵀ
        """
        n = self.n + other.n
        difference = other.mean - self.mean
        fraction = other.n / np.maximum(n, TINY)
        between = (self.n * fraction)[..., None, None] * compute_outer(difference)
        return Moments(n, self.mean + fraction[..., None] * difference, self.scatter + other.scatter + between)
