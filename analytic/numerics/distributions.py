"""The distributions that are the priors and the posteriors of the coin and the regressions.

Each serves as a claim: it has `sample`, `log_density`, `normal_scores`, `moments` and `log_evidence`.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np
import scipy
from numpy.typing import ArrayLike
from scipy import special
from scipy.linalg import block_diag, solve_triangular

from bayestwin.analytic.numerics.arrays import (
    LOG_2PI,
    Array,
    Values,
    factor_user_matrix,
    invert_upper,
    log_det,
    require_positive,
    to_floats,
    to_normal_from_gamma,
)
from bayestwin.analytic.numerics.normal_equations import factor_precision

_ASYMPTOTIC_SHAPE = 1e7  # E[σ²] − E[σ]² would cancel, and its limit E[σ²]/4a is as accurate


@dataclass(frozen=True)
class Beta:
    """The Beta(`a`, `b`) distribution of a probability `p`. A posterior also has its model's `log_evidence`."""

    a: float
    b: float
    log_evidence: float | None = None

    def __post_init__(self) -> None:
        require_positive(a=self.a, b=self.b)

    @property
    def mode(self) -> float:
        """The mode (a − 1) / (a + b − 2), or the end of [0, 1] towards which the density rises."""
        if min(self.a, self.b) <= 1:
            return float(np.nan if self.a == self.b else self.a > self.b)
        return (self.a - 1) / (self.a + self.b - 2)

    def moments(self) -> tuple[Values, Array]:
        """Return the mean m = a / (a + b), and the square root (1, 1) of the variance m(1 − m) / (a + b + 1)."""
        mean = self.a / (self.a + self.b)
        return {"p": to_floats(mean)}, np.sqrt([[mean * (1 - mean) / (self.a + self.b + 1)]])

    def interval(self, probability: float = 0.9) -> Array:
        """Return the equal-tailed interval (2,) that has this `probability`."""
        return to_floats(scipy.stats.beta.interval(probability, self.a, self.b))

    def sample(self, size: int, rng: np.random.Generator) -> Values:
        """Return `size` draws of p, using `rng`."""
        return {"p": rng.beta(self.a, self.b, size)}

    def log_density(self, values: Values) -> Array:
        """Return (a − 1) log p + (b − 1) log(1 − p) − log B(a, b), (S,), at the S `values` of p."""
        p = values["p"]
        kernel = special.xlogy(self.a - 1, p) + special.xlog1py(self.b - 1, -p)
        return to_floats(kernel - special.betaln(self.a, self.b))

    def normal_scores(self, values: Values) -> Array:
        """Return Φ⁻¹(F(p)), (S, 1), which is standard normal if the `values` have this distribution."""
        return to_floats(special.ndtri(special.betainc(self.a, self.b, values["p"])))[:, None]


@dataclass(frozen=True)
class Normal:
    """A normal distribution of the weights `w`, with the covariance stored as a triangular factor: Σ = CCᵀ."""

    mean: Array  # (K,); also the mode
    covariance_factor: Array  # C, upper triangular, (K, K)
    log_evidence: float | None = None

    @classmethod
    def of(cls, mean: ArrayLike, covariance: ArrayLike, terms: int) -> Normal:
        """Build the distribution from its mean and covariance.

        Parameters
        ----------
        mean : float or (K,) array
        covariance : float, (K,) array or (K, K) array
            A number or a vector stands for a diagonal matrix.
        terms : int
            The number of weights, K.

        Returns
        -------
        Normal
        """
        mean = to_floats(mean)
        covariance = to_floats(covariance)
        if mean.shape not in {(), (terms,)} or covariance.shape not in {(), (terms,), (terms, terms)}:
            raise ValueError(
                f"the prior must describe {terms} weights, the constant first; "
                f"got a mean of shape {mean.shape} and a covariance of shape {covariance.shape}"
            )
        matrix = covariance if covariance.ndim == 2 else covariance * np.eye(terms)
        return cls(mean + np.zeros(terms), np.flip(factor_user_matrix(np.flip(matrix), "the prior covariance")))

    @classmethod
    def from_precision(cls, mean: Array, precision: Array) -> Normal:
        """Return N(`mean`, `precision`⁻¹), for a mean (K,) and a precision (K, K)."""
        return cls(mean, invert_upper(factor_precision(precision)))

    @property
    def covariance(self) -> Array:
        """The covariance Σ, (K, K)."""
        return self.covariance_factor @ self.covariance_factor.T

    @functools.cached_property
    def precision(self) -> Array:
        """The precision Σ⁻¹, (K, K)."""
        inverse_factor = invert_upper(self.covariance_factor, from_left=True)
        return inverse_factor.T @ inverse_factor

    @property
    def sd(self) -> Array:
        """The standard deviation of each weight, (K,)."""
        return to_floats(np.hypot.reduce(self.covariance_factor, axis=1, initial=0))

    def moments(self) -> tuple[Values, Array]:
        """Return the mean and the factor C (K, K) of the covariance."""
        return {"w": self.mean}, self.covariance_factor

    def interval(self, probability: float = 0.9) -> Array:
        """Return each weight's equal-tailed interval that has this `probability`, (2, K)."""
        return to_floats(scipy.stats.norm.interval(probability, self.mean, self.sd))

    def sample(self, size: int, rng: np.random.Generator) -> Values:
        """Return `size` joint draws μ + Cε of the weights, (size, K), with ε standard normal from `rng`."""
        return {"w": self.mean + rng.standard_normal((size, len(self.mean))) @ self.covariance_factor.T}

    def log_density(self, values: Values) -> Array:
        """Return −½‖C⁻¹(w − μ)‖² − log|C| − (K/2) log 2π, (S,), at the S `values` of w."""
        return to_floats(
            -0.5 * (self.normal_scores(values) ** 2 + LOG_2PI).sum(axis=1) - log_det(self.covariance_factor)
        )

    def normal_scores(self, values: Values) -> Array:
        """Return C⁻¹(w − μ), (S, K): independent standard normals if the `values` have this distribution."""
        return to_floats(solve_triangular(self.covariance_factor, (values["w"] - self.mean).T, check_finite=False).T)

    def curve(self, design: Array) -> tuple[Array, Array]:
        """Return the mean φᵀμ and the variance φᵀΣφ of the curve, each (N,), at the rows φ of `design` (N, K)."""
        scaled_design = design @ self.covariance_factor
        return design @ self.mean, np.einsum("nk,nk->n", scaled_design, scaled_design)

    def transform_affine(self, matrix: Array, shift: Array) -> Normal:
        """Return the distribution of Tw + s, for an upper triangular `matrix` T (K, K) and a `shift` s (K,)."""
        return replace(
            self,
            mean=to_floats(matrix @ self.mean + shift),
            covariance_factor=to_floats(matrix @ self.covariance_factor),
        )

    @property
    def log_normalizer(self) -> float:
        """The log normalizing constant without its factors of 2π: log |Σ|^½."""
        return float(log_det(self.covariance_factor))


@dataclass(frozen=True)
class NormalInverseGamma:
    """A distribution of the weights `w` and the noise sd `sigma`: σ² ~ InverseGamma(a, b), w | σ ~ N(μ, σ²V)."""

    weights: Normal  # N(μ, V), the distribution of w given σ = 1
    shape: float  # a
    scale: float  # b
    log_evidence: float | None = None

    @property
    def mean(self) -> Array:
        """The centre of the weights, (K,): their mode, and their mean where one exists."""
        return self.weights.mean

    @property
    def noise_variance(self) -> float:
        """The mean of the noise variance: E[σ²] = b / (a − 1)."""
        return self.scale / (self.shape - 1) if self.shape > 1 else np.inf

    @property
    def covariance(self) -> Array:
        """The covariance of the weights: E[σ²] V, (K, K)."""
        with np.errstate(invalid="ignore"):
            return self.noise_variance * self.weights.covariance

    @property
    def mode(self) -> Values:
        """The joint MAP of (w, σ): w = μ and σ² = 2b / (2a + K + 1)."""
        return {"w": self.mean, "sigma": np.sqrt(2 * self.scale / (2 * self.shape + len(self.mean) + 1))}

    @property
    def tail_index(self) -> float:
        """Moments exist below this order, the Student-t's 2a degrees of freedom."""
        return 2 * self.shape

    def moments(self) -> tuple[Values, Array]:
        """Return the mean of (w, σ) and a factor (K + 1, K + 1) of their covariance, for a > 1.

        E[σ] = √b Γ(a − ½) / Γ(a), and w and σ are uncorrelated.
        """
        noise_sd = np.sqrt(self.scale) * special.poch(self.shape, -0.5)
        if self.shape < _ASYMPTOTIC_SHAPE:
            sigma_variance = self.noise_variance - noise_sd**2
        else:
            sigma_variance = self.noise_variance / 4 / self.shape
        factors = np.sqrt(self.noise_variance) * self.weights.covariance_factor, np.sqrt(sigma_variance)
        return {"w": self.mean, "sigma": noise_sd}, block_diag(*factors)

    def interval(self, probability: float = 0.9) -> Array:
        """Return each weight's equal-tailed interval that has this `probability`, (2, K).

        Each weight is Student-t with squared scale (b/a) Vₖₖ.
        """
        scales = np.sqrt(self.scale / self.shape) * self.weights.sd
        return to_floats(scipy.stats.t.interval(probability, 2 * self.shape, self.mean, scales))

    def noise_interval(self, probability: float = 0.9) -> Array:
        """Return the equal-tailed interval of σ that has this `probability`, (2,)."""
        return to_floats(np.sqrt(scipy.stats.invgamma.interval(probability, self.shape, scale=self.scale)))

    def sample(self, size: int, rng: np.random.Generator) -> Values:
        """Return `size` draws of w (size, K) and σ (size,), using `rng`."""
        sigma = np.sqrt(self.scale / rng.gamma(self.shape, size=size))
        deviations = rng.standard_normal((size, len(self.mean))) @ self.weights.covariance_factor.T
        return {"w": self.mean + sigma[:, None] * deviations, "sigma": sigma}

    def log_density(self, values: Values) -> Array:
        """Return log N(w | μ, σ²V) + log p(σ), (S,), at the S `values`.

        Here g = b/σ² is Gamma(a, 1), and |dg/dσ| = 2g/σ.
        """
        sigma = values["sigma"]
        scores = self.weights.normal_scores(values) / sigma[:, None]
        gamma = self.scale / sigma**2
        log_weights = -(scores**2 / 2 + LOG_2PI / 2 + np.log(sigma)[:, None]).sum(axis=1)
        log_noise = self.shape * np.log(gamma) - gamma - special.gammaln(self.shape) + np.log(2 / sigma)
        return to_floats(log_weights - log_det(self.weights.covariance_factor) + log_noise)

    def normal_scores(self, values: Values) -> Array:
        """Map the S `values` to independent standard normals (S, K + 1): those of w given σ, then that of σ."""
        sigma = np.where(values["sigma"] > 0, values["sigma"], np.nan)
        noise = -to_normal_from_gamma(self.scale / sigma**2, self.shape)
        return np.column_stack([self.weights.normal_scores(values) / sigma[:, None], noise])

    def transform_affine(self, matrix: Array, shift: Array) -> NormalInverseGamma:
        """Return the distribution of (Tw + s, σ), for an upper triangular `matrix` T (K, K) and a `shift` s (K,)."""
        return replace(self, weights=self.weights.transform_affine(matrix, shift))

    @property
    def log_normalizer(self) -> float:
        """The log normalizing constant without its factors of 2π: log [|V|^½ Γ(a) / bᵃ]."""
        return float(self.weights.log_normalizer + special.gammaln(self.shape) - self.shape * np.log(self.scale))


type RegressionDistribution = Normal | NormalInverseGamma
"""A regression's prior or posterior, with known or with unknown noise."""


type FrozenDistribution = scipy.stats.distributions.rv_frozen
"""A SciPy distribution with its parameters set."""
