"""A mixture's parameters, their prior and its conjugate update, in the general form that the estimator uses.

These extend the textbook model of `analytic/mixture.py` in four ways:

- Covariances are stored as Cholesky factors, and may have any of the 14 types in `covariance.py`.
- Leading axes "..." hold many mixtures at once, such as EM's starts or the Gibbs sampler's chains.
- The update takes sufficient statistics, so it serves weighted rows, missing cells and partitioned tables.
- An optional noise component adds π₀/V to the density, where V is the volume of a `box` around the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from bayestwin.analytic.clustering.covariance import MAX_SWEEPS, CovarianceType, fit_covariances
from bayestwin.analytic.numerics import inverse_wishart
from bayestwin.analytic.numerics.arrays import (
    TINY,
    Array,
    Index,
    Indices,
    Values,
    factor_user_matrix,
    require_positive,
    to_floats,
)
from bayestwin.analytic.numerics.moments import Moments
from bayestwin.analytic.numerics.normal_inverse_wishart import NormalInverseWishart, compute_normal_log_density

MIN_NOISE_WEIGHT = 1e-14  # a noise weight is 1 − Σ π, so rounding hides a smaller one


@dataclass(frozen=True)
class Mixture:
    """The parameters of one mixture, or of many along leading axes."""

    weights: Array  # π, (..., K)
    means: Array  # μ, (..., K, D)
    cholesky_factors: Array  # lower triangular L with Σ = LLᵀ, (..., K, D, D)
    box: Array | None = None  # the widths (D,) over which a noise component is uniform. Its weight is 1 − Σ π

    @classmethod
    def of(cls, weights: Array, means: Array, covariances: Array, box: Array | None = None) -> Mixture:
        """Build a mixture from its covariance matrices.

        Parameters
        ----------
        weights : (..., K) array
        means : (..., K, D) array
        covariances : (..., K, D, D) array
        box : (D,) array, optional
            The widths over which a noise component is uniform. Its weight is 1 minus the sum of `weights`.

        Returns
        -------
        Mixture
        """
        return cls(weights, means, to_floats(np.linalg.cholesky(covariances)), box)

    @classmethod
    def from_counts(cls, counts: Array, means: Array, factors: Array, box: Array | None) -> Mixture:
        """Build a mixture whose weights are proportional to `counts` (..., K), or (..., K + 1) with a noise `box`."""
        return cls((counts / counts.sum(axis=-1, keepdims=True))[..., : means.shape[-2]], means, factors, box)

    @classmethod
    def from_values(cls, values: Values, covariance_type: CovarianceType, box: Array | None = None) -> Mixture:
        """Build a mixture from the named `values` that `to_values` gives for this `covariance_type`."""
        means = values["means"]
        weights = values.get("weights", np.ones(means.shape[:-1]))[..., : means.shape[-2]]
        return cls.of(weights, means, covariance_type.unpack(values["covariances"], *means.shape[-2:]), box)

    @property
    def all_weights(self) -> Array:
        """The weights π, followed by π₀ if there is a noise component."""
        if self.box is None:
            return self.weights
        noise_weight = np.maximum(1 - self.weights.sum(axis=-1, keepdims=True), MIN_NOISE_WEIGHT)
        return np.concatenate([self.weights, noise_weight], axis=-1)

    @property
    def covariances(self) -> Array:
        """The covariance matrices Σ, (..., K, D, D)."""
        return self.cholesky_factors @ self.cholesky_factors.mT

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        """The weights, the means and the Cholesky factors."""
        return self.weights, self.means, self.cholesky_factors

    def __getitem__(self, index: Index) -> Mixture:
        """Index the leading axes, or a single mixture's components."""
        return self.map(lambda array: array[index])

    def map(self, function: Callable[..., Array], *others: Mixture) -> Mixture:
        """Apply `function` to each of `arrays`, together with the corresponding array of each of the `others`."""
        weights, means, factors = map(function, self.arrays, *(other.arrays for other in others), strict=True)
        return Mixture(weights, means, factors, self.box)

    def concatenate(self, *others: Mixture) -> Mixture:
        """Return this batch of mixtures followed by the `others`, along the first axis."""
        return self.map(lambda *arrays: np.concatenate(arrays), *others)

    def to_values(self, covariance_type: CovarianceType) -> Values:
        """Return the named variables, with covariances packed for `covariance_type`. A weight of 1 is omitted."""
        weights = {"weights": self.all_weights} if self.all_weights.shape[-1] > 1 else {}
        return weights | {"means": self.means, "covariances": covariance_type.pack(self.covariances)}

    def sample(self, size: int, rng: np.random.Generator) -> tuple[Array, Indices]:
        """Draw `size` rows from a single mixture's Gaussians. Return them, (size, D), and their components, (size,)."""
        labels = rng.choice(len(self.weights), size, p=self.weights / self.weights.sum())
        rows = rng.standard_normal((size, self.means.shape[1]))
        for k, (mean, factor) in enumerate(zip(self.means, self.cholesky_factors, strict=True)):
            rows[labels == k] = mean + rows[labels == k] @ factor.T
        return rows, labels


@dataclass(frozen=True)
class MixturePrior:
    """A Dirichlet prior on the weights, and the same normal-inverse-Wishart prior on every component.

    For "diag" and "spherical", each variance is inverse-gamma(ν₀/2, Ψ₀ᵢᵢ/2). For a type that is not conjugate, each Σₖ
    has the density |Σₖ|^(−ν₀/2) exp(−½ tr Ψ₀Σₖ⁻¹), as if ν₀ rows with the scatter Ψ₀ had been seen.

    Parameters
    ----------
    concentration : float
        The Dirichlet's α, the same for each weight.
    centre, count, scale, dof
        m₀ (D,), κ₀, Ψ₀ (D, D) and ν₀, as in `NormalInverseWishart`.
    covariance_type : CovarianceType or str
        The constraint on the covariances.
    box : (D,) array, optional
        The widths over which a noise component is uniform.
    """

    concentration: float  # α
    centre: Array  # m₀, (D,)
    count: float  # κ₀
    scale: Array  # Ψ₀, (D, D)
    dof: float  # ν₀
    covariance_type: CovarianceType = CovarianceType.FULL
    box: Array | None = None  # of a noise component, (D,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "covariance_type", CovarianceType(self.covariance_type))
        residual_dof = self.dof - (len(self.centre) - 1) if _has_free_correlations(self.covariance_type) else self.dof
        require_positive(concentration=self.concentration, count=self.count, **{"dof − (D − 1)": residual_dof})
        factor_user_matrix(self.scale, "scale")

    @classmethod
    def default(cls, mean: Array, variance: Array, components: int, covariance_type: str = "full") -> MixturePrior:
        """Return a weakly informative prior that does not depend on the columns' units.

        A component is expected to span 1/K of each column's sd. A scale as wide as the whole
        data's, with α = 1, lets components empty, and iris then has two clusters.

        Parameters
        ----------
        mean, variance : (D,) array
            Those of the columns.
        components : int
            The number of components, K.
        covariance_type : str

        Returns
        -------
        MixturePrior
        """
        covariance_type = CovarianceType(covariance_type)
        scale_blocks = covariance_type.extract_blocks(np.diag(variance / components**2)[None])
        scale = covariance_type.expand(scale_blocks, 1, len(mean))[0]
        block_size = len(mean) if _has_free_correlations(covariance_type) else 1
        dof = block_size + 2.0  # the smallest integer ν₀ for which Σ has a mean
        return cls(concentration=4.0, centre=mean, count=0.1, scale=scale, dof=dof, covariance_type=covariance_type)

    @property
    def component_prior(self) -> NormalInverseWishart:
        """The prior of one component with a full covariance, as the textbook functions take it."""
        return NormalInverseWishart(self.centre, self.count, self.scale, self.dof)

    def update(self, data: Moments) -> Conjugate:
        """Return the conjugate posterior, given the moments `data` (..., K) of each component's rows."""
        combined = Moments(to_floats(self.count), self.centre, np.zeros_like(self.scale)) + data
        scatter, rows = self.covariance_type.pool(combined.scatter, data.n)
        scale = self.covariance_type.extract_blocks(np.broadcast_to(self.scale, data.scatter.shape[-3:]))
        concentration = self.concentration + (data.n if self.box is None else append_noise_count(data.n, 0.0))
        return Conjugate(
            concentration, combined.mean, combined.n, scale + scatter, self.dof + rows, self.covariance_type, self.box
        )

    def to_distribution(self, n_components: int) -> Conjugate:
        """Return the prior as a distribution over `n_components` components: the update with no rows."""
        no_rows = np.empty((n_components, 0, len(self.centre)))
        return self.update(Moments.from_rows(no_rows, np.empty((n_components, 0))))


@dataclass(frozen=True)
class Conjugate:
    """A mixture's conjugate family: Dirichlet weights, inverse-Wishart covariance blocks, and normal means.

    Where `covariance_type` is not conjugate, only `mode` and `log_density` apply.
    """

    concentration: Array  # α, (..., K), and then the noise component's
    centres: Array  # m, (..., K, D)
    counts: Array  # κ, (..., K)
    scales: Array  # Ψ, (..., B, b, b)
    dofs: Array  # ν, (..., B)
    covariance_type: CovarianceType
    box: Array | None = None

    @classmethod
    def from_components(cls, concentration: Array, components: Sequence[NormalInverseWishart]) -> Conjugate:
        """Stack the textbook posterior: the weights' `concentration` (K,) and K `components` with full covariances."""
        return cls(
            concentration,
            centres=to_floats([component.centre for component in components]),
            counts=to_floats([component.count for component in components]),
            scales=to_floats([component.scale for component in components]),
            dofs=to_floats([component.dof for component in components]),
            covariance_type=CovarianceType.FULL,
        )

    def with_noise_rows(self, n_noise: Array | float) -> Conjugate:
        """Return the update for `n_noise` (...) rows of the noise component, if there is one."""
        if self.box is None:
            return self
        return replace(self, concentration=self.concentration + append_noise_count(np.zeros_like(self.counts), n_noise))

    def mode(self, previous: Mixture | None = None, sweeps: int = MAX_SWEEPS) -> Mixture:
        """Return the mode: π ∝ α − 1,  μ = m,  Σ = Ψ / (ν + b + 1 + the number of means that Σ scales).

        For a type that is not conjugate, Σ is the M step's for ν + 1 rows with the scatter Ψ, after at most `sweeps`
        sweeps from the `previous` mixture.
        """
        weights = np.maximum(self.concentration - 1, TINY)
        if not self.covariance_type.conjugate:
            n = self.dofs.reshape(*self.counts.shape, -1)[..., 0] + 1
            initial_factors = previous.cholesky_factors if previous else None
            factors = fit_covariances(self._expand(self.scales), n, self.covariance_type.code, initial_factors, sweeps)
            return Mixture.from_counts(weights, self.centres, factors, self.box)
        n_means = self.covariance_type.pool_counts(np.ones_like(self.counts), self.centres.shape[-1])
        blocks = self.scales / (self.dofs + self.scales.shape[-1] + 1 + n_means)[..., None, None]
        return Mixture.from_counts(weights, self.centres, self._expand(to_floats(np.linalg.cholesky(blocks))), self.box)

    def sample(self, rng: np.random.Generator, size: tuple[int, ...] = ()) -> Mixture:
        """Draw mixtures (*size, ...), using `rng`. Raise `ValueError` if the type is not conjugate."""
        if not self.covariance_type.conjugate:
            raise ValueError(f"{self.covariance_type} covariances are not conjugate, so they have no closed-form draws")
        weights = np.maximum(rng.gamma(self.concentration, size=size + self.concentration.shape), TINY)
        dofs = np.broadcast_to(self.dofs, size + self.dofs.shape)
        factors = self._expand(inverse_wishart.sample_cholesky_factors(self.scales, dofs, rng))
        deviations = (
            np.matvec(factors, rng.standard_normal(size + self.centres.shape)) / np.sqrt(self.counts)[..., None]
        )
        return Mixture.from_counts(weights, self.centres + deviations, factors, self.box)

    def log_density(self, mixture: Mixture) -> Array:
        """Return log Dirichlet(π | α) + Σ log N(μₖ | mₖ, Σₖ/κₖ) + Σ log InverseWishart(block | Ψ, ν) at `mixture`."""
        weights = special.xlogy(self.concentration - 1, mixture.all_weights).sum(axis=-1) - self._log_beta
        means = compute_normal_log_density(
            mixture.means - self.centres, mixture.cholesky_factors / np.sqrt(self.counts)[..., None, None]
        )
        density = inverse_wishart.log_density if self.covariance_type.conjugate else inverse_wishart.log_kernel
        blocks = density(self.covariance_type.extract_blocks(mixture.cholesky_factors), self.scales, self.dofs)
        return to_floats(weights + means.sum(axis=-1) + blocks.sum(axis=-1))

    def normal_scores(self, mixture: Mixture) -> Array:
        """Map `mixture` to independent standard normals (..., P): the weights', the means' and the blocks'.

        By stick breaking, πₖ divided by the sum of πₖ and the later weights is Beta(αₖ, the sum of the later α).
        """
        remaining_concentration = np.cumsum(self.concentration[..., ::-1], axis=-1)[..., ::-1]
        remaining_weights = np.cumsum(mixture.all_weights[..., ::-1], axis=-1)[..., ::-1]
        fractions = (mixture.all_weights / remaining_weights)[..., :-1]
        weights = special.ndtri(
            special.betainc(self.concentration[..., :-1], remaining_concentration[..., 1:], fractions)
        )
        deviations = (mixture.means - self.centres) * np.sqrt(self.counts)[..., None]
        means = np.linalg.solve(mixture.cholesky_factors, deviations[..., None])
        blocks = inverse_wishart.to_normal_scores(
            self.covariance_type.extract_blocks(mixture.cholesky_factors), self.scales, self.dofs
        )
        return np.concatenate(
            [weights, *(part.reshape(*remaining_weights.shape[:-1], -1) for part in (means, blocks))], axis=-1
        )

    @property
    def log_normalizer(self) -> Array:
        """The log normalizing constant. Minus the prior's and (ND/2) log 2π, it is log p(rows, their components)."""
        blocks = inverse_wishart.log_normalizer(self.scales, self.dofs).sum(axis=-1)
        return to_floats(self._log_beta + blocks - self.centres.shape[-1] / 2 * np.log(self.counts).sum(axis=-1))

    @property
    def _log_beta(self) -> Array:
        alpha = self.concentration
        return to_floats(special.gammaln(alpha).sum(axis=-1) - special.gammaln(alpha.sum(axis=-1)))

    def _expand(self, blocks: Array) -> Array:
        return self.covariance_type.expand(blocks, *self.centres.shape[-2:])


def append_noise_count(n: Array, n_noise: Array | float) -> Array:
    """Return the components' counts `n` (..., K), followed by the noise component's, `n_noise` (...)."""
    return np.concatenate([n, np.broadcast_to(n_noise, n.shape[:-1])[..., None]], axis=-1)


def _has_free_correlations(covariance_type: CovarianceType) -> bool:
    """Return whether the prior needs ν₀ > D − 1 to be proper. Angles are bounded, so a rotated type does not."""
    return covariance_type.correlated and not covariance_type.rotated
