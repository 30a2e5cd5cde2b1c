"""Synthetic posteriors whose distribution is known, and chains with a chosen autocorrelation."""

from dataclasses import dataclass

import numpy as np
from scipy import signal

from bayestwin.comparisons import Claim

AUTOCORRELATIONS = {"independent": 0.0, "ρ = 0.9": 0.9, "antithetic": -0.5}
LOG_SD = 0.5  # of the skewed posterior's log-normal coordinates: skew 1.75, excess kurtosis 5.9


def simulate_normal_chains(rho, draw_count, size, rng):
    """Return stationary AR(1) chains of standard normals (4, `draw_count`, `size`), with autocorrelation `rho`."""
    innovations = rng.standard_normal((4, draw_count, size))
    innovations[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], innovations, axis=1)


@dataclass(frozen=True)
class SyntheticPosterior:
    """The distribution of mean + Lu, where u has independent standardised entries: normal, or log-normal if skewed."""

    mean: np.ndarray  # (d,)
    cholesky_factor: np.ndarray  # L, (d, d)
    is_skewed: bool

    @classmethod
    def generate(cls, size, is_skewed, rng):
        """Return a random posterior of `size` correlated parameters, whose sds span four orders of magnitude."""
        factor = rng.standard_normal((size, size + 2)) * 10 ** rng.uniform(-2, 2, (size, 1))
        return cls(rng.standard_normal(size), np.linalg.cholesky(factor @ factor.T), is_skewed)

    def to_standardized(self, normals):
        """Return u (..., d) for the standard `normals` (..., d)."""
        if not self.is_skewed:
            return normals
        return np.expm1(LOG_SD * normals - LOG_SD**2 / 2) / np.sqrt(np.expm1(LOG_SD**2))

    def to_points(self, standardized):
        """Return mean + Lu for the `standardized` values u (..., d)."""
        return self.mean + standardized @ self.cholesky_factor.T

    def sample(self, size, rng):
        """Return `size` independent draws (size, d)."""
        return self.to_points(self.to_standardized(rng.standard_normal((size, len(self.mean)))))

    def to_normal_scores(self, points):
        """Return the standard normals (S, d) behind the `points` (S, d) of a skewed posterior."""
        standardized = (points - self.mean) @ np.linalg.inv(self.cholesky_factor).T
        return np.log1p(standardized * np.sqrt(np.expm1(LOG_SD**2))) / LOG_SD + LOG_SD / 2

    def to_claim(self, claim_type):
        """Return a correct claim of the `claim_type` "full", "moments only" or "sampler only"."""
        if claim_type == "sampler only":
            return Claim(sample=self.sample)
        if claim_type == "full" and self.is_skewed:
            return Claim(sample=self.sample, normal_scores=self.to_normal_scores)
        covariance = self.cholesky_factor @ self.cholesky_factor.T
        return Claim(self.mean, covariance, family="normal" if claim_type == "full" else None)
