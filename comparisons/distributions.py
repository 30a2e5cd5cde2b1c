"""Conversion of SciPy's frozen distributions, those with their parameters given, to the arguments of `Claim`.

`Univariate` gives one interface to SciPy's two kinds: the classic `stats.norm()` and the newer `stats.Normal()`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from bayestwin.comparisons.parameters.covariance import MAX_PARAMETERS, RoundedMoments, Whitener
from bayestwin.comparisons.parameters.layout import Array, Values

type SciPyDistribution = Any
"""A frozen distribution. SciPy's kinds of distribution have no common base class."""
type Key = str | tuple[str, ...]
"""A variable's name, or a name for each entry along a distribution's last axis."""

_RANDOMIZATION_SEED = 0x5EED_F111  # a small seed could repeat the random stream that made the user's draws
_ABSOLUTE_BOUND_WIDTH = 1e-290  # values so near a bound underflow
_RELATIVE_BOUND_WIDTH = 1e-13  # values so near a bound differ from it only in their last digits


class ClaimArguments(TypedDict, total=False):
    """Keyword arguments of `Claim`. The functions take and return one array, or a dict of arrays by variable."""

    mean: Array | Values
    covariance: Array
    family: str
    sample: Callable[[int, np.random.Generator], Any]
    log_density: Callable[[Any], Array]
    normal_scores: Callable[[Any], Array]


@dataclass(frozen=True)
class Univariate:
    """An array of independent univariate distributions. The functions take and return values (S, *shape)."""

    shape: tuple[int, ...]
    is_discrete: bool
    sample: Callable[[int, np.random.Generator], Array]
    log_density: Callable[[Array], Array]
    cdf: Callable[[Array], Array]
    support: tuple[Array, Array]
    classic: SciPyDistribution = None  # the same distribution in SciPy's classic interface, if there is one

    @classmethod
    def from_scipy(cls, source: SciPyDistribution) -> Univariate:
        """Wrap `source`, a univariate distribution in either of SciPy's interfaces."""
        if isinstance(source, Univariate):
            return source
        if isinstance(source, stats.Normal):
            source = stats.norm(source.mu, source.sigma)
        shape = np.shape(source.cdf(0))
        if hasattr(source, "ppf"):
            is_discrete = isinstance(getattr(source, "dist", source), stats.rv_discrete)
            classic = source

            def sample(size: int, rng: np.random.Generator) -> Any:
                return source.rvs(size=(size, *shape), random_state=rng)
        else:  # SciPy exports no base class, and `pmf` never returns for a transformed distribution
            is_discrete = any(base.__name__ == "DiscreteDistribution" for base in type(source).__mro__)
            classic = None

            def sample(size: int, rng: np.random.Generator) -> Any:
                return source.sample(size, rng=rng)

        log_density = source.logpmf if is_discrete else source.logpdf
        return cls(shape, is_discrete, sample, log_density, source.cdf, source.support(), classic)

    def has_family(self, family: stats.rv_continuous) -> bool:
        """Return whether this is a distribution of the classic `family`, such as `stats.norm`."""
        generator: Any = getattr(self.classic, "dist", None)
        return type(generator) is type(family) and generator.name == family.name

    def select_entry(self, index: tuple[Any, ...]) -> Univariate:
        """Return the distribution of the entry at `index`."""

        def select_parameter(parameter: ArrayLike) -> Any:
            return np.broadcast_to(parameter, self.shape)[index]

        def restrict_to_entry(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
            return lambda values: function(np.reshape(values, (-1, *[1] * len(index))))[:, *index]

        if self.classic:
            args = [select_parameter(value) for value in self.classic.args]
            kwargs = {name: select_parameter(value) for name, value in self.classic.kwds.items()}
            return self.from_scipy(self.classic.dist(*args, **kwargs))
        return Univariate(
            shape=(),
            is_discrete=self.is_discrete,
            sample=lambda size, rng: self.sample(size, rng)[:, *index],
            log_density=restrict_to_entry(self.log_density),
            cdf=restrict_to_entry(self.cdf),
            support=(select_parameter(self.support[0]), select_parameter(self.support[1])),
        )

    def normal_scores(self, values: Array, stream: int = 0) -> Array:
        """Return Φ⁻¹(CDF) at `values` (S, *shape), as randomised quantile residuals (Dunn and Smyth, 1996).

        Where the CDF jumps, a uniform point of the jump makes the score exactly normal. Each variable of a claim needs
        a different random `stream`, or their scores would be correlated.
        """
        upper = self.cdf(values)
        if self.is_discrete:
            log_mass = self.log_density(values)
            lower = np.where(log_mass > -np.inf, np.maximum(upper - np.exp(log_mass), 0), np.nan)
        else:
            lower, upper = self._find_jumps_at_bounds(values, upper)
        if lower is upper:  # the CDF has no jump
            return np.asarray(special.ndtri(upper))
        uniforms = np.random.default_rng([_RANDOMIZATION_SEED, stream]).random(values.shape)
        return np.asarray(special.ndtri(upper - (upper - lower) * uniforms))

    def _find_jumps_at_bounds(self, values: Array, cdf_values: Array) -> tuple[Array, Array]:
        """Return the CDF's lower and upper limits at `values`. Both are the array `cdf_values` if there is no jump.

        Values round to a bound where float64 runs out of precision, as half of Gamma(0.001)'s draws round to 0. That
        is a jump only if some also lie just inside the bound: otherwise they were rounded more coarsely, or clipped.
        """
        lower = upper = cdf_values
        for bound, direction in zip(self.support, (1, -1), strict=True):
            width = np.maximum(_ABSOLUTE_BOUND_WIDTH, _RELATIVE_BOUND_WIDTH * np.abs(bound))
            is_near = np.isfinite(bound) & (np.abs(values - bound) <= width)
            is_near &= (is_near & (values != bound)).any(axis=0)
            if is_near.any():
                inner_cdf = self.cdf(np.broadcast_to(bound + direction * width, (1, *self.shape)))
                lower = np.where(is_near, 0 if direction > 0 else inner_cdf, lower)
                upper = np.where(is_near, inner_cdf if direction > 0 else 1, upper)
        return lower, upper


def is_univariate(source: object) -> bool:
    """Return whether the distribution `source` is univariate, with scalar or array parameters."""
    return isinstance(source, Univariate) or hasattr(source, "ppf") or hasattr(source, "icdf")


class Marginal(NamedTuple):
    """One of the independent distributions whose product is a claim."""

    label: Key
    key: Key
    entry: tuple[Any, ...]  # the index in that variable; () for all of it
    distribution: SciPyDistribution

    def select_values(self, values: Values) -> dict[str, Array]:
        """Return a view of this marginal's part of `values`, under its label."""
        if self.entry:
            return {str(self.label): values[str(self.key)][..., *self.entry]}
        return {name: values[name] for name in get_key_names(self.key)}


def get_key_names(key: Key) -> tuple[str, ...]:
    """Return the variable names in `key`."""
    return key if isinstance(key, tuple) else (key,)


def normalize_keys(distributions: Mapping[Any, SciPyDistribution]) -> dict[Key, SciPyDistribution]:
    """Return `distributions` with each PyMC variable in a key replaced by its name."""

    def to_key(key: Any) -> Any:
        return tuple(map(to_key, key)) if isinstance(key, tuple) else getattr(key, "name", key)

    return {to_key(key): distribution for key, distribution in distributions.items()}


def is_frozen(source: object) -> bool:
    """Return whether `source` is a distribution with all its parameters, as a table of probabilities is too."""
    has_density = hasattr(source, "logpdf") or hasattr(source, "logpmf")
    can_draw = any(hasattr(source, name) for name in ("rvs", "icdf", "alpha"))
    has_parameters = not callable(source) or hasattr(source, "pk")
    return (has_density and can_draw and has_parameters) or isinstance(source, Univariate)


def is_builtin(source: SciPyDistribution) -> bool:
    """Return whether `source`, or each of a dict of distributions, is one that SciPy itself defines.

    A user's subclass is not, as its sampler may contradict its density. Nor is a transformed one, which may wrap it.
    """
    if isinstance(source, Mapping):
        return all(map(is_builtin, source.values()))
    if hasattr(source, "icdf"):
        return isinstance(source, stats.Normal | stats.Uniform | stats.Logistic | stats.Binomial)
    source = source.classic if isinstance(source, Univariate) else source
    return type(getattr(source, "dist", source)).__module__.startswith("scipy.")


def to_claim_arguments(source: SciPyDistribution) -> ClaimArguments:
    """Return the keyword arguments of `Claim` for `source`: one distribution, or a dict of independent ones by key."""
    if not isinstance(source, Mapping):
        if moments := _get_normal_moments(source):
            return {"mean": moments[0], "covariance": moments[1], "family": "normal"}
        return _convert_distribution(source)
    if len(source) == 1:
        ((key, distribution),) = source.items()
        if moments := _get_normal_moments(distribution):
            return {"mean": _split_by_key(key, moments[0]), "covariance": moments[1], "family": "normal"}
    return _convert_product(source)


def iter_marginals(distributions: Mapping[Key, SciPyDistribution]) -> Iterator[Marginal]:
    """Yield the marginals of independent `distributions`: each entry of a univariate one, and all of any other."""
    for key, distribution in distributions.items():
        univariate = Univariate.from_scipy(distribution) if is_univariate(distribution) else None
        if univariate is None or not univariate.shape or (isinstance(key, tuple) and len(univariate.shape) > 1):
            yield Marginal(key, key, (), distribution)
        elif isinstance(key, tuple):
            for i, name in enumerate(key):
                yield Marginal(name, name, (), univariate.select_entry((i,)))
        else:
            for index in np.ndindex(univariate.shape):
                yield Marginal(f"{key}[{','.join(map(str, index))}]", key, index, univariate.select_entry(index))


def find_angle_centers(distributions: Mapping[Key, SciPyDistribution]) -> dict[str, Array]:
    """Return the location of each von Mises distribution among `distributions`, by variable."""
    centers: dict[str, Array] = {}
    for key, distribution in distributions.items():
        if not is_univariate(distribution):
            continue
        univariate = Univariate.from_scipy(distribution)
        if univariate.has_family(stats.vonmises):
            location = _get_von_mises_location(*univariate.classic.args, **univariate.classic.kwds)
            centers |= _split_by_key(key, location)
    return centers


def _get_von_mises_location(kappa: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """Return `loc` in the distribution's shape. The signature is that of `stats.vonmises`."""
    return np.broadcast_arrays(loc, kappa, scale)[0]


def _split_by_key(key: Key, values: Array) -> dict[str, Array]:
    """Return `values` by variable. A tuple `key` names the entries along their last axis."""
    if isinstance(key, str):
        return {key: values}
    if np.shape(values)[-1] != len(key):
        raise ValueError(
            f"{', '.join(key)} must name each entry of their distribution, which has {np.shape(values)[-1]}"
        )
    return {name: values[..., i] for i, name in enumerate(key)}


def _join_by_key(key: Key, values: Values) -> Array:
    """Return the array of `values` that `key` names. This inverts `_split_by_key`."""
    return np.stack([values[name] for name in key], axis=-1) if isinstance(key, tuple) else values[key]


def _get_normal_moments(distribution: SciPyDistribution) -> tuple[Array, Array] | None:
    """Return the mean and covariance of a normal `distribution` of several entries, or None for any other.

    A claim made from these has a gradient, and its covariance is not factored again at each draw.
    """
    if hasattr(distribution, "cov_object") and len(distribution.mean) > 1:
        return distribution.mean, distribution.cov
    if not is_univariate(distribution):
        return None
    univariate = Univariate.from_scipy(distribution)
    if univariate.has_family(stats.norm) and 1 < np.prod(univariate.shape) <= MAX_PARAMETERS:
        return univariate.classic.mean(), np.diag(univariate.classic.var().ravel())
    return None


def _convert_product(distributions: Mapping[Key, SciPyDistribution]) -> ClaimArguments:
    """Return the functions of a product of independent `distributions`: those that all of its factors have."""
    factors = {
        key: _convert_distribution(distribution, stream)
        for stream, (key, distribution) in enumerate(distributions.items())
    }

    def sample(size: int, rng: np.random.Generator) -> Values:
        draws: dict[str, Array] = {}
        for key, factor in factors.items():
            draws |= _split_by_key(key, factor["sample"](size, rng))
        return draws

    def evaluate_factors(function_name: Literal["log_density", "normal_scores"], values: Values) -> list[Array]:
        columns = []
        for key, factor in factors.items():
            value = _join_by_key(key, values)
            columns.append(np.reshape(factor[function_name](value), (len(value), -1)))
        return columns

    arguments: ClaimArguments = {"sample": sample}
    if all("log_density" in factor for factor in factors.values()):
        arguments["log_density"] = lambda values: np.asarray(sum(evaluate_factors("log_density", values)))
    if all("normal_scores" in factor for factor in factors.values()):
        arguments["normal_scores"] = lambda values: np.hstack(evaluate_factors("normal_scores", values))
    return arguments


def _convert_distribution(distribution: SciPyDistribution, stream: int = 0) -> ClaimArguments:
    """Return the sampler and log density of `distribution`, and its normal scores if it is univariate or normal."""
    if is_univariate(distribution):
        univariate = Univariate.from_scipy(distribution)
        return {
            "sample": univariate.sample,
            "log_density": lambda values: univariate.log_density(values).reshape(len(values), -1).sum(axis=1),
            "normal_scores": lambda values: univariate.normal_scores(values, stream),
        }
    if hasattr(distribution, "cov_object"):
        return _convert_normal(RoundedMoments.from_covariance(distribution.mean, distribution.cov))
    sample = _create_sampler(distribution)
    example = sample(2, np.random.default_rng(0))
    log_density = getattr(distribution, "logpdf", None) or distribution.logpmf
    if isinstance(example, tuple):  # as from `normal_inverse_gamma`, whose density takes one argument for each entry
        return {
            "sample": lambda size, rng: np.stack(sample(size, rng), axis=-1),
            "log_density": lambda values: log_density(*np.moveaxis(values, -1, 0)),
        }
    return {
        "sample": lambda size, rng: np.reshape(sample(size, rng), (size, *np.shape(example)[1:])),
        # One point at a time: SciPy's multivariate distributions differ on which axis counts the points.
        "log_density": lambda values: np.array([np.sum(log_density(value)) for value in values]),
    }


def _create_sampler(distribution: SciPyDistribution) -> Callable[[int, np.random.Generator], Any]:
    """Return the function `sample(size, rng)` of a multivariate `distribution`."""
    if isinstance(distribution, type(stats.multinomial(1, [1]))):  # its `rvs` needs the batch shape in `size`
        batch_shape = np.shape(distribution.mean())[:-1]
        return lambda size, rng: rng.multinomial(distribution.n, distribution.p, (size, *batch_shape))
    if hasattr(distribution, "rvs"):
        return lambda size, rng: distribution.rvs(size=size, random_state=rng)

    def sample_dirichlet_multinomial(size: int, rng: np.random.Generator) -> Any:  # SciPy has no sampler for it
        alpha = np.broadcast_to(distribution.alpha, np.shape(distribution.mean()))
        probabilities = np.stack([rng.dirichlet(row, size) for row in alpha.reshape(-1, alpha.shape[-1])], axis=1)
        return rng.multinomial(np.asarray(distribution.n, dtype=int), probabilities.reshape(size, *alpha.shape))

    return sample_dirichlet_multinomial


def _convert_normal(moments: RoundedMoments) -> ClaimArguments:
    """Return the functions of a normal with these `moments`. If it is singular, it has only a sampler."""
    whitener = Whitener.from_factor(moments.mean, moments.factor)
    entry_count = len(moments.mean)
    shape = (entry_count,) if entry_count > 1 else ()

    def sample(size: int, rng: np.random.Generator) -> Array:
        return whitener.sample(size, rng).reshape(size, *shape)

    if moments.find_subspace():
        return {"sample": sample}
    return {
        "sample": sample,
        "log_density": lambda values: whitener.log_density(values.reshape(len(values), entry_count)),
        "normal_scores": lambda values: whitener(values.reshape(len(values), entry_count)),
    }
