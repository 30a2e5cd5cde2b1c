"""The families of distributions that a full conditional can be recognized as.

An instance is a batch of distributions, one for each of S states. The first axis of each parameter has length S, or 1
if all states share it. The second counts the variable's independent parts: its entries, simplexes or matrices.
Values x are flattened, (S, n). NaN parameters mark a state at which the family could not be fitted.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayestwin.comparisons.parameters.layout import TINY, Array
from bayestwin.models.evaluation.transforms import compute_cholesky

_LOG_2PI = float(np.log(2 * np.pi))
ZERO_TOLERANCE = 1e-10  # a fitted shape, correlation or mean (in sds) below this is rounding error


class Distribution(ABC):
    """A batch of S distributions of one family, each over n entries."""

    @property
    @abstractmethod
    def center(self) -> Array:
        """A typical value (S, n), away from any bound of the support."""

    @abstractmethod
    def compute_moments(self) -> tuple[Array, Array]:
        """Return each entry's mean and variance, each (S, n). A moment that does not exist is infinite."""

    @abstractmethod
    def log_density(self, x: Array) -> Array:
        """Return the normalized log density (S,) at `x` (S, n)."""

    @abstractmethod
    def sample(self, size: int, rng: np.random.Generator) -> Array:
        """Return draws (size, n) from `rng`: one for each state, or `size` of them if S = 1."""

    @abstractmethod
    def describe(self) -> tuple[str, dict[str, Array]]:
        """Return the family's name, and its parameters at the first state, as they are printed."""


class ScaleDistribution(Distribution):
    """The distribution of a variable x that can be a normal's variance, sd or precision."""

    @abstractmethod
    def to_variance(self, x: Array) -> Array:
        """Return the variance or flattened covariance (S, n) that corresponds to `x` (S, n)."""

    @abstractmethod
    def from_variance(self, variance: Array) -> Array:
        """Return the x (S, n) that corresponds to `variance`. This is the inverse of `to_variance`."""

    @property
    @abstractmethod
    def expected_variance(self) -> Array:
        """The mean (S, n) of `to_variance(x)`, or NaN where it does not exist."""

    @property
    @abstractmethod
    def student_dof(self) -> Array:
        """The degrees of freedom (S, parts) of the Student-t that results from marginalizing x out of a normal."""


@dataclass(frozen=True)
class Gamma(ScaleDistribution):
    """xᵖ ~ Gamma(a, b). With p = −1, x is inverse gamma; with p = −2, x² is."""

    shape: Array  # a, (S, n)
    rate: Array  # b, (S, n)
    power: int  # p

    @property
    def center(self) -> Array:
        return np.asarray((np.maximum(self.shape, 1) / self.rate) ** (1 / self.power))

    def compute_moments(self) -> tuple[Array, Array]:
        """Return the mean and the variance, from E[xʳ] = Γ(a + r/p) / (Γ(a) b^(r/p))."""
        a = self.shape
        q = 1 / self.power
        mean = np.where(a + q > ZERO_TOLERANCE, special.poch(a, q) / self.rate**q, np.inf)
        if self.power == 1:
            relative_variance = 1 / a
        elif self.power == -1:
            relative_variance = 1 / (a - 2)
        else:
            relative_variance = special.poch(a + q, q) / special.poch(a, q) - 1
        return mean, np.where(a + 2 * q > ZERO_TOLERANCE, mean**2 * relative_variance, np.inf)

    def log_density(self, x: Array) -> Array:
        scaled = self.rate * x**self.power
        terms = self.shape * np.log(scaled) - scaled - special.gammaln(self.shape) + np.log(abs(self.power) / x)
        return _sum_log_terms(terms, in_support=x > 0)

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        draws = rng.gamma(self.shape, size=(size, self.shape.shape[1])) / self.rate
        return np.asarray(np.maximum(draws, TINY) ** (1 / self.power))

    def describe(self) -> tuple[str, dict[str, Array]]:
        if self.power > 0:
            return "Gamma", {"shape": self.shape[0], "rate": self.rate[0]}
        return "InverseGamma", {"shape": self.shape[0], "scale": self.rate[0]}

    def to_variance(self, x: Array) -> Array:
        return x**-self.power

    def from_variance(self, variance: Array) -> Array:
        return np.asarray(variance ** (-1 / self.power))

    @property
    def expected_variance(self) -> Array:
        return np.where(self.shape > 1, self.rate / (self.shape - 1), np.nan)

    @property
    def student_dof(self) -> Array:
        return 2 * self.shape


@dataclass(frozen=True)
class BetaDistribution(Distribution):
    """x ~ Beta(a, b)."""

    a: Array  # (S, n)
    b: Array  # (S, n)

    @property
    def center(self) -> Array:
        return np.asarray(1 / (1 + np.maximum(self.b, 1) / np.maximum(self.a, 1)))

    def compute_moments(self) -> tuple[Array, Array]:
        total = self.a + self.b
        return self.a / total, self.a * self.b / total**2 / (total + 1)

    def log_density(self, x: Array) -> Array:
        terms = special.xlogy(self.a - 1, x) + special.xlog1py(self.b - 1, -x) - special.betaln(self.a, self.b)
        return _sum_log_terms(terms, in_support=(x >= 0) & (x <= 1))

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        return rng.beta(self.a, self.b, (size, self.a.shape[1]))

    def describe(self) -> tuple[str, dict[str, Array]]:
        return "Beta", {"a": self.a[0], "b": self.b[0]}


@dataclass(frozen=True)
class LogNormal(Distribution):
    """log x ~ N(μ, σ²)."""

    mu: Array  # (S, n)
    sigma: Array  # (S, n)

    @property
    def center(self) -> Array:
        return np.exp(self.mu)

    def compute_moments(self) -> tuple[Array, Array]:
        mean = np.exp(self.mu + self.sigma**2 / 2)
        return mean, mean**2 * np.expm1(self.sigma**2)

    def log_density(self, x: Array) -> Array:
        z = (np.log(x) - self.mu) / self.sigma
        return _sum_log_terms(-(z**2 + _LOG_2PI) / 2 - np.log(self.sigma * x), in_support=x > 0)

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        return rng.lognormal(self.mu, self.sigma, (size, self.mu.shape[1]))

    def describe(self) -> tuple[str, dict[str, Array]]:
        return "LogNormal", {"mu": self.mu[0], "sigma": self.sigma[0]}


@dataclass(frozen=True)
class Pareto(Distribution):
    """p(x) = a mᵃ / x^(a + 1), for x ≥ m."""

    shape: Array  # a, (S, n)
    minimum: Array  # m, (S, n)

    @property
    def center(self) -> Array:
        return np.asarray(self.minimum * 2 ** (1 / np.maximum(self.shape, 1)))

    def compute_moments(self) -> tuple[Array, Array]:
        a = self.shape
        mean = np.where(a > 1 + ZERO_TOLERANCE, a * self.minimum / (a - 1), np.inf)
        return mean, np.where(a > 2 + ZERO_TOLERANCE, mean**2 / (a * (a - 2)), np.inf)

    def log_density(self, x: Array) -> Array:
        terms = np.log(self.shape / x) - self.shape * np.log(x / self.minimum)
        return _sum_log_terms(terms, in_support=x >= self.minimum)

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        return np.asarray(self.minimum * (1 + rng.pareto(self.shape, (size, self.shape.shape[1]))))

    def describe(self) -> tuple[str, dict[str, Array]]:
        return "Pareto", {"shape": self.shape[0], "minimum": self.minimum[0]}


@dataclass(frozen=True)
class Dirichlet(Distribution):
    """x ~ Dirichlet(α), for each part: a simplex of K entries."""

    concentration: Array  # α, (S, parts, K)

    @property
    def center(self) -> Array:
        return Dirichlet(np.maximum(self.concentration, 1)).compute_moments()[0]

    def to_marginals(self) -> BetaDistribution:
        """Return the marginal of each entry: xₖ ~ Beta(αₖ, ∑α − αₖ)."""
        alpha = self.concentration
        complement = alpha.sum(axis=2, keepdims=True) - alpha
        return BetaDistribution(alpha.reshape(len(alpha), -1), complement.reshape(len(alpha), -1))

    def compute_moments(self) -> tuple[Array, Array]:
        return self.to_marginals().compute_moments()

    def log_density(self, x: Array) -> Array:
        alpha = self.concentration
        x = x.reshape(len(x), *alpha.shape[1:])
        terms = (special.xlogy(alpha - 1, x) - special.gammaln(alpha)).sum(axis=2) + special.gammaln(alpha.sum(axis=2))
        return _sum_log_terms(terms, in_support=(x >= 0).all(axis=2))

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        """Normalize gamma draws. Gamma(α) is drawn as Gamma(α + 1) · U^(1/α), whose log does not underflow."""
        alpha = np.broadcast_to(self.concentration, (size, *self.concentration.shape[1:]))
        log_draws = np.log(rng.gamma(alpha + 1)) - rng.exponential(size=alpha.shape) / alpha
        return np.asarray(special.softmax(log_draws, axis=2).reshape(size, -1))

    def describe(self) -> tuple[str, dict[str, Array]]:
        return "Dirichlet", {"concentration": self.concentration[0]}


@dataclass(frozen=True)
class Wishart(ScaleDistribution):
    """Y = Xᵖ has density ∝ |Y|^((ν − D − 1)/2) exp(−½ tr BY). With p = −1, X is inverse Wishart with scale B."""

    dof: Array  # ν, (S, parts)
    rate: Array  # B, (S, parts, D, D)
    power: int  # p

    @property
    def center(self) -> Array:
        return self.from_variance(self.rate / np.maximum(self.dof, self._dimension + 1)[..., None, None])

    def compute_moments(self) -> tuple[Array, Array]:
        nu = self.dof[..., None, None]
        scale = self._scale
        diagonal = np.diagonal(scale, axis1=2, axis2=3)
        products = diagonal[..., None] * diagonal[..., None, :]
        if self.power > 0:
            mean = nu * scale
            variance = nu * (scale**2 + products)
        else:
            m = nu - self._dimension
            mean = np.where(m > 1 + ZERO_TOLERANCE, scale / (m - 1), np.inf)
            variance = ((m + 1) * scale**2 + (m - 1) * products) / (m * (m - 1) ** 2 * (m - 3))
            variance = np.where(m > 3 + ZERO_TOLERANCE, variance, np.inf)
        return mean.reshape(len(nu), -1), variance.reshape(len(nu), -1)

    def log_density(self, x: Array) -> Array:
        nu = self.dof
        d = self._dimension
        matrices = self._to_matrices(x)
        log_det = _compute_log_det(matrices)
        y = matrices if self.power > 0 else invert_positive_definite(matrices)
        trace = (self.rate * y).sum(axis=(2, 3))
        log_gamma = special.gammaln((nu[..., None] - np.arange(d)) / 2).sum(axis=2) + d * (d - 1) / 4 * np.log(np.pi)
        log_normalizer = log_gamma + nu / 2 * (d * np.log(2) - _compute_log_det(self.rate))
        terms = (self.power * nu - d - 1) / 2 * log_det - trace / 2 - log_normalizer
        return _sum_log_terms(terms, in_support=~np.isnan(log_det))

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        """Draw by the Bartlett decomposition: Y = G⁻ᵀAAᵀG⁻¹ for B = GGᵀ, with Aᵢᵢ² ~ χ²(ν − i) and N(0, 1) below."""
        shape = (size, *self.rate.shape[1:])
        d = self._dimension
        squares = rng.chisquare(np.broadcast_to(self.dof[..., None] - np.arange(d), shape[:-1]))
        a = np.tril(rng.standard_normal(shape), -1) + np.sqrt(squares)[..., None] * np.eye(d)
        g = np.linalg.cholesky(self.rate)
        factor = np.linalg.solve(g.mT, a) if self.power > 0 else np.linalg.solve(a, g.mT).mT
        return np.asarray((factor @ factor.mT).reshape(size, -1))

    def describe(self) -> tuple[str, dict[str, Array]]:
        family = "Wishart" if self.power > 0 else "InverseWishart"
        return family, {"dof": self.dof[0], "scale": self._scale[0]}

    def to_variance(self, x: Array) -> Array:
        covariance = invert_positive_definite(self._to_matrices(x)) if self.power > 0 else x
        return covariance.reshape(len(x), -1)

    def from_variance(self, variance: Array) -> Array:
        return self.to_variance(variance)

    @property
    def expected_variance(self) -> Array:
        excess_dof = (self.dof - self._dimension - 1)[..., None, None]
        return np.where(excess_dof > 0, self.rate / excess_dof, np.nan).reshape(len(excess_dof), -1)

    @property
    def student_dof(self) -> Array:
        return self.dof - self._dimension + 1

    @property
    def _dimension(self) -> int:
        return int(self.rate.shape[-1])

    @property
    def _scale(self) -> Array:
        return invert_positive_definite(self.rate) if self.power > 0 else self.rate

    def _to_matrices(self, x: Array) -> Array:
        return x.reshape(len(x), *self.rate.shape[1:])


@dataclass(frozen=True)
class Categorical(Distribution):
    """Each entry independently takes one of K consecutive integers."""

    categories: Array  # (K,)
    log_probabilities: Array  # (S, n, K)

    @property
    def center(self) -> Array:
        return np.asarray(self.categories[self.log_probabilities.argmax(axis=2)])

    def compute_moments(self) -> tuple[Array, Array]:
        probabilities = np.exp(self.log_probabilities)
        mean = probabilities @ self.categories
        return mean, (probabilities * (self.categories - mean[..., None]) ** 2).sum(axis=2)

    def log_density(self, x: Array) -> Array:
        index = np.clip(np.nan_to_num(x - self.categories[0]), 0, len(self.categories) - 1).astype(int)
        table = np.broadcast_to(self.log_probabilities, (*x.shape, len(self.categories)))
        terms = np.take_along_axis(table, index[..., None], axis=2)[..., 0]
        return _sum_log_terms(terms, in_support=self.categories[index] == x)

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        cumulative = np.cumsum(np.exp(self.log_probabilities), axis=2)
        uniform = rng.random((size, cumulative.shape[1], 1)) * cumulative[..., -1:]
        return np.asarray(self.categories[(cumulative < uniform).sum(axis=2)])

    def describe(self) -> tuple[str, dict[str, Array]]:
        probabilities = np.exp(self.log_probabilities[0])
        support = np.flatnonzero((self.log_probabilities[0] > -np.inf).any(axis=0))
        if self.categories[support].tolist() == [0, 1]:
            return "Bernoulli", {"p": probabilities[:, support[1]]}
        return "Categorical", {"values": self.categories[support], "p": probabilities[:, support]}


@dataclass(frozen=True)
class NormalDistribution(Distribution):
    """x = μ + f ∘ (Rz), for standard normal z. The multiplier f lets many states share one scale matrix R."""

    mean: Array  # μ, (S, n)
    scale_matrix: Array  # R, (S, n, n)
    whitening_matrix: Array  # R⁻¹
    log_det: Array  # log|R|, (S,)
    multiplier: Array = field(default_factory=lambda: np.ones((1, 1)))  # f, (S, n) or (S, 1)

    @classmethod
    def from_mean_and_sd(cls, mean: Array, sd: Array) -> NormalDistribution:
        """Return the normal for one state whose entries are independent, with this `mean` (n,) and `sd` (n,)."""
        return cls(mean[None], np.diag(sd)[None], np.diag(1 / sd)[None], np.log(sd).sum(keepdims=True))

    @property
    def center(self) -> Array:
        return self.mean

    @property
    def covariance(self) -> Array:
        """The covariance matrices, (S, n, n)."""
        scale_matrix = self.multiplier[..., None] * self.scale_matrix
        return scale_matrix @ scale_matrix.mT

    def compute_moments(self) -> tuple[Array, Array]:
        return self.mean, self.multiplier**2 * np.square(self.scale_matrix).sum(axis=2)

    def log_density(self, x: Array) -> Array:
        z = _multiply_batch(self.whitening_matrix, (x - self.mean) / self.multiplier)
        return np.asarray(-((z**2 + _LOG_2PI) / 2 + np.log(self.multiplier)).sum(axis=1) - self.log_det)

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        z = rng.standard_normal((size, self.mean.shape[1]))
        return self.mean + self.multiplier * _multiply_batch(self.scale_matrix, z)

    def describe(self) -> tuple[str, dict[str, Array]]:
        covariance = self.covariance[0]
        sd = np.sqrt(np.diag(covariance))
        mean = np.where(np.abs(self.mean[0]) > ZERO_TOLERANCE * sd, self.mean[0], 0)
        covariance = np.where(np.abs(covariance) > ZERO_TOLERANCE * np.outer(sd, sd), covariance, 0)
        if np.count_nonzero(covariance) == len(sd):
            return "Normal", {"mean": mean, "sd": sd}
        return "MultivariateNormal", {"mean": mean, "covariance": covariance}


def invert_positive_definite(matrices: Array) -> Array:
    """Return the inverses of `matrices` (..., D, D) by their Cholesky factors, or NaN where there is no factor."""
    inverse_factor = np.linalg.inv(compute_cholesky(matrices))
    return np.asarray(inverse_factor.mT @ inverse_factor)


def _compute_log_det(matrices: Array) -> Array:
    return np.asarray(2 * np.log(np.diagonal(compute_cholesky(matrices), axis1=-2, axis2=-1)).sum(axis=-1))


def _sum_log_terms(terms: Array, in_support: NDArray[np.bool_]) -> Array:
    """Return the sum (S,) of `terms` (S, parts), which is −∞ if any part is outside its support."""
    return np.asarray(np.where(in_support, terms, -np.inf).sum(axis=1))


def _multiply_batch(matrices: Array, vectors: Array) -> Array:
    """Return each of `vectors` (S, n) times its matrix. A single shared matrix takes one matrix product."""
    return np.asarray(vectors @ matrices[0].T if len(matrices) == 1 else np.matvec(matrices, vectors))
