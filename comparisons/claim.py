"""A claim: a statement of what a posterior is, as moments, a sampler or a density.

The checks know only `Claim`. `Claim.of` makes one from a closed form, through the protocols below, or from SciPy's
distributions, through `distributions.py`.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayestwin.comparisons import distributions
from bayestwin.comparisons.distributions import Key, SciPyDistribution, is_frozen
from bayestwin.comparisons.parameters.covariance import MAX_PARAMETERS, RoundedMoments, Whitener, validate_moments
from bayestwin.comparisons.parameters.layout import TINY, Array, Layout, Values, split_variables
from bayestwin.comparisons.reasons import format_labels

UNNAMED = "θ"  # the name of a claim's variable, if it gives none
SCORE_CAP = 9.0  # replaces an infinite normal score: a CDF rounds to 1 from about 8.3 sds
_MIN_TAIL_INDEX = 8  # the standard error of a variance is itself stable only with eight moments
_EXAMPLE_DRAW_COUNT = 8  # from a sampler, to find its shapes and constraints


@runtime_checkable
class Posterior(Protocol):
    """A distribution q(θ) in closed form. Values of θ are dicts of arrays (S, ...), by variable."""

    def sample(self, size: int, rng: np.random.Generator, /) -> Values:
        """Return `size` independent draws θ ~ q."""

    def log_density(self, values: Values, /) -> Array:
        """Return log q(θ), (S,), where ∫ q(θ) dθ = 1."""

    def normal_scores(self, values: Values, /) -> Array:
        """Return z(θ), (S, d): a one-to-one map of θ's d free entries, with z ~ N(0, I) if θ ~ q."""

    def moments(self) -> tuple[Values, Array]:
        """Return E[θ] by variable, and a matrix R with RRᵀ = Cov[θ], over all entries flattened in that order."""

    @property
    def log_evidence(self) -> float | None:
        """log p(y) = log ∫ p(y | θ) p(θ) dθ, or None if it is undefined or not claimed."""


@runtime_checkable
class HeavyTailedPosterior(Posterior, Protocol):
    """A posterior whose moments are finite only up to some order, as a Student-t's are."""

    @property
    def tail_index(self) -> float:
        """The ν for which E[|θ|ᵏ] is finite if and only if k < ν."""


@runtime_checkable
class FittedEstimator(Protocol):
    """An estimator such as `BasisRegression`, after `fit`."""

    @property
    def posterior_(self) -> Posterior:
        """p(θ | y), for the data y that it was fitted to."""


@runtime_checkable
class SupportsClaim(Protocol):
    """A posterior that has only some of the methods of `Posterior`, such as the result of `derive`."""

    def as_claim(self) -> Claim:
        """Return a claim of the same distribution, with the parts that it has."""


type ClaimLike = Claim | Posterior | FittedEstimator | SupportsClaim | SciPyDistribution
"""Anything that `Claim.of` takes. That includes a dict of SciPy's distributions, by variable."""


class BadClaimError(ValueError):
    """A claim is malformed, whatever the point at which it is evaluated."""


class Claim:
    """A claimed posterior: moments, a sampler, a density, or several of them.

    `Claim.of` makes one from a bayestwin posterior or from SciPy's distributions. `Claim.marginals` makes one that
    says nothing of how the variables depend on each other.

    Parameters
    ----------
    mean : array or dict of arrays by variable, optional
        The posterior mean. It needs `covariance` too.
    covariance : array, optional
        The covariance of all entries of `mean`, flattened in that order. It may be singular.
    names : str or sequence of str, optional
        A name for each entry of a vector, or one for the whole vector.
    family : {None, "normal"}
        "normal" claims that shape too. Otherwise `mean` and `covariance` claim only moments.
    sample : callable, optional
        `sample(size, rng)` returns independent draws: a dict of arrays (size, ...) by variable, or one array.
    log_density : callable, optional
        `log_density(values)` returns (S,), for values structured as `sample` returns them. Given alone, it gets a dict
        of the model's free variables, or of those in `names`.
    normal_scores : callable, optional
        `normal_scores(values)` maps the claim to independent standard normals (S, d), as conditional CDFs do. It
        makes the test on draws more powerful.
    log_evidence : float, optional
        log p(y). If it is claimed, the density must be normalised.
    """

    def __init__(
        self,
        mean: ArrayLike | Mapping[str, ArrayLike] | None = None,
        covariance: ArrayLike | None = None,
        *,
        names: str | Sequence[str] | None = None,
        family: str | None = None,
        sample: Callable[[int, np.random.Generator], Any] | None = None,
        log_density: Callable[[Any], ArrayLike] | None = None,
        normal_scores: Callable[[Any], ArrayLike] | None = None,
        log_evidence: float | None = None,
    ) -> None:
        has_moments = mean is not None and covariance is not None
        has_partial_moments = (mean is None) != (covariance is None)
        if has_partial_moments or (not has_moments and sample is None and log_density is None):
            raise ValueError("a claim needs both a mean and a covariance, or a sampler, or a log_density")
        if family not in {None, "normal"} or (family and (mean is None or sample or log_density)):
            raise ValueError(f"family must be None, or 'normal' with only a mean and a covariance; got {family!r}")
        if log_evidence is not None and not (log_density or family):
            raise ValueError("the evidence is checked through the density: give log_density or family='normal' too")
        self.log_evidence = log_evidence
        self._names = names
        self._sample = sample
        self._log_density = log_density
        self._normal_scores = normal_scores

        self.is_normal = family == "normal"
        self.has_sampler = sample is not None
        self.can_draw = self.is_normal or self.has_sampler
        self.has_density = self.is_normal or log_density is not None
        self.has_scores = self.is_normal or normal_scores is not None
        self.is_density_only = mean is None and sample is None
        self.is_from_library = self.is_normal  # then it is normalised, and its sampler matches its density
        self.factors: Mapping[Key, SciPyDistribution] = {}  # if it is a product of SciPy's distributions
        self.marginal_factors: Mapping[Key, SciPyDistribution] | None = None  # the same, if only marginals are claimed
        self.moments: Whitener | None = None  # of the layout's free entries
        self.layout: Layout  # a claim that is only a density gets one from `with_layout`
        self._stated_moments: RoundedMoments | None = None  # of all entries, before any subspace is removed

        if sample is not None:
            draws = sample(_EXAMPLE_DRAW_COUNT, np.random.default_rng(0))
            self._set_shapes(draws, leading_shape=(_EXAMPLE_DRAW_COUNT,))
            self.layout = Layout.from_examples(self._from_user_format(draws))
        elif mean is not None:
            self._set_shapes(mean, leading_shape=())
        if mean is not None and covariance is not None:
            self._set_moments(mean, covariance)

    # Alternative constructors

    @classmethod
    def of(cls, source: ClaimLike, *, names: Any = None, log_evidence: float | None = None) -> Claim:
        """Make a claim from a posterior, or from SciPy's distributions.

        Parameters
        ----------
        source
            A bayestwin posterior, a fitted `BasisRegression`, the result of `derive`, a SciPy distribution, or a
            dict of independent ones by variable. A key that is a tuple names the entries of one distribution.
        names : str, sequence of str or dict, optional
            The name of a SciPy distribution's variable, or of each entry; or new names for a posterior's variables,
            as in {"w": "beta"}.
        log_evidence : float, optional
            The claimed log p(y). By default a posterior's own.

        Returns
        -------
        Claim
            `source` itself, if it is one already.
        """
        match source:
            case Claim():
                return source
            case SupportsClaim():
                return source.as_claim()
            case FittedEstimator():
                return cls.of(source.posterior_, names=names, log_evidence=log_evidence)
            case Posterior():
                return cls._from_posterior(source, names or {}, log_evidence)
            case Mapping() if source and all(map(is_frozen, source.values())):
                return cls._from_scipy(distributions.normalize_keys(source), None, log_evidence)
            case _ if is_frozen(source):
                return cls._from_scipy(source, names, log_evidence)
        values = source.values() if isinstance(source, Mapping) else ()
        invalid = next((value for value in values if not is_frozen(value)), source)
        expected = "a Claim, a posterior, or a SciPy distribution with its parameters, as in stats.gamma(2, scale=3)"
        raise TypeError(f"expected {expected}; got {type(invalid).__name__}")

    @classmethod
    def marginals(cls, distributions: Mapping[Any, SciPyDistribution]) -> Claim:
        """Make a claim of each variable's marginal distribution, and not of their dependence.

        Parameters
        ----------
        distributions : dict of SciPy distributions, by variable
            One with vector parameters claims the marginal of each entry.

        Returns
        -------
        Claim
            Its marginals are tested one at a time.
        """
        if not (isinstance(distributions, Mapping) and distributions):
            raise TypeError("Claim.marginals() takes a dict of SciPy distributions, by variable")
        claim = cls.of(dict(distributions))
        claim.marginal_factors = claim.factors
        return claim

    @classmethod
    def _from_posterior(cls, posterior: Posterior, new_names: Mapping[str, str], log_evidence: float | None) -> Claim:
        old_names = {new: old for old, new in new_names.items()}
        claim = cls(
            sample=lambda size, rng: _rename_variables(posterior.sample(size, rng), new_names),
            log_density=lambda values: posterior.log_density(_rename_variables(values, old_names)),
            normal_scores=lambda values: posterior.normal_scores(_rename_variables(values, old_names)),
            log_evidence=posterior.log_evidence if log_evidence is None else log_evidence,
        )
        if not isinstance(posterior, HeavyTailedPosterior) or posterior.tail_index > _MIN_TAIL_INDEX:
            mean, factor = posterior.moments()
            free_mean = claim.layout.flatten(_rename_variables(mean, new_names))
            claim.moments = Whitener.from_factor(free_mean, factor[claim.layout.free_mask])
        return claim

    @classmethod
    def _from_scipy(
        cls, source: SciPyDistribution, names: str | Sequence[str] | None, log_evidence: float | None
    ) -> Claim:
        claim = cls(**distributions.to_claim_arguments(source), names=names, log_evidence=log_evidence)
        variables = claim.layout.names
        key = variables[0] if len(variables) == 1 else tuple(variables)
        claim.factors = source if isinstance(source, Mapping) else {key: source}
        claim.is_from_library = distributions.is_builtin(source)
        claim.layout = replace(claim.layout, angle_centers=distributions.find_angle_centers(claim.factors))
        return claim

    # The interface that the checks use

    @property
    def names(self) -> list[str] | None:
        """The variables that it names. None stands for all of a model's free variables, in their order."""
        if not self.is_density_only:
            return None if self.layout.names == [UNNAMED] else self.layout.names
        if isinstance(self._names, str):
            return [self._names]
        return list(self._names or ()) or None

    def draw(self, size: int, rng: np.random.Generator) -> Values:
        """Return `size` independent draws from `rng` by variable, each (size, ...); normal if it has no sampler."""
        if self._sample is not None:
            return self._from_user_format(self._sample(size, rng))
        assert self.moments is not None
        return self.layout.unflatten(self.moments.sample(size, rng))

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        """Return `size` independent draws of the free entries from `rng`, (size, d)."""
        return self.layout.flatten(self.draw(size, rng))

    def log_density(self, values: Values) -> Array:
        """Return the log density (S,) at `values` by variable, each (S, ...)."""
        if self._log_density is None:
            assert self.moments is not None
            return self.moments.log_density(self.layout.flatten(values))
        size = len(next(iter(values.values())))
        log_densities = np.asarray(self._log_density(self._to_user_format(values)), dtype=float)
        if log_densities.size != size:
            raise BadClaimError(
                f"log_density must return one number for each of {size} points; got {log_densities.shape}"
            )
        return log_densities.ravel()

    def compute_scores(self, points: Array) -> Array:
        """Return the normal scores of the free entries `points` (S, d), or if it has none, the whitened entries."""
        if self._normal_scores is None:
            assert self.moments is not None
            return self.moments(points)
        values = self._to_user_format(self.layout.unflatten(points))
        with np.errstate(all="ignore"):
            scores = np.asarray(self._normal_scores(values), dtype=float).reshape(points.shape)
        return np.where(np.isinf(scores), SCORE_CAP * np.sign(scores), scores)

    def find_finite(self, draws: Values) -> NDArray[np.bool_]:
        """Return a mask (S,) of its finite `draws`. Only SciPy's may overflow, as half of InverseGamma(0.001)'s do."""
        entries = np.hstack([np.reshape(value, (len(value), -1)) for value in draws.values()])
        mask = np.isfinite(entries).all(axis=1)
        if not (mask.all() or (self.is_from_library and mask.any())):
            raise BadClaimError("the claim's sampler returned values that are not finite")
        return np.asarray(mask)

    def with_layout(self, examples: Values) -> Claim:
        """Return a claim that is only a density, with the shapes of a model's `examples` (S, ...).

        The density is called with a dict, or if that raises an error, with one array.
        """
        claim = copy.copy(self)
        claim.layout = Layout.from_examples(examples)
        claim._shapes = {name: value.shape[1:] for name, value in examples.items()}
        vector_shape = (len(claim.layout.free_mask),)
        claim._array_shape = next(iter(claim._shapes.values())) if len(examples) == 1 else vector_shape
        claim._takes_dict = True
        try:
            claim.log_density(examples)
        except (TypeError, KeyError, IndexError, AttributeError) as error:
            claim._takes_dict = False
            try:
                claim.log_density(examples)
            except TypeError, KeyError, IndexError, AttributeError:
                if not isinstance(error, KeyError):
                    raise error from None
                raise ValueError(f"log_density asks for {error}, but gets {', '.join(examples)}: set names") from None
        return claim

    def with_precision_of(self, points: Array) -> Claim:
        """Return the claim without the directions whose variance is below the rounding of `points` (..., n)."""
        if self._stated_moments is None or self._normal_scores:
            return self
        claim = copy.copy(self)
        claim._restrict_to_subspace(self._stated_moments.with_rounding_of(points))
        return claim

    # Conversion between the user's arrays and variables by name

    def _set_shapes(self, example: ArrayLike | Mapping[str, ArrayLike], leading_shape: tuple[int, ...]) -> None:
        """Set the variables' shapes from `example`, a mean or draws, whose shapes start with `leading_shape`."""
        self._takes_dict = isinstance(example, Mapping)
        self._shapes = _infer_shapes(example, self._names, leading_shape)
        self._array_shape = () if isinstance(example, Mapping) else np.shape(example)[len(leading_shape) :]
        size = _count_entries(self._shapes)
        if size > MAX_PARAMETERS:
            raise ValueError(f"a claim may have at most {MAX_PARAMETERS:,} parameters; got {size:,}")

    def _set_moments(self, mean: ArrayLike | Mapping[str, ArrayLike], covariance: ArrayLike) -> None:
        """Validate and store the stated `mean` and `covariance`. Without a sampler, they also give the layout."""
        blocks = [mean[name] for name in self._shapes] if isinstance(mean, Mapping) else [mean]
        vector = np.concatenate([np.ravel(np.asarray(block, dtype=float)) for block in blocks])
        matrix = np.atleast_2d(np.asarray(covariance, dtype=float))
        validate_moments(vector, matrix, _count_entries(self._shapes))
        if not self.has_sampler:  # steps along the covariance's columns preserve the variables' constraints
            steps = matrix / np.sqrt(np.maximum(np.diag(matrix), TINY))[:, None]
            self.layout = Layout.from_examples(split_variables(np.vstack([vector, vector + steps]), self._shapes))
        free = self.layout.free_mask
        self._stated_moments = RoundedMoments.from_covariance(vector[free], matrix[np.ix_(free, free)])
        self._restrict_to_subspace(self._stated_moments)

    def _restrict_to_subspace(self, moments: RoundedMoments) -> None:
        """Set the layout's subspace from `moments`, and keep the moments of the entries that remain free."""
        self.layout = replace(self.layout, subspace=moments.find_subspace())
        free = self.layout.subspace.free_mask if self.layout.subspace else slice(None)
        self.moments = Whitener.from_factor(moments.mean[free], moments.factor[free])

    def _to_user_format(self, values: Values) -> Values | Array:
        if self._takes_dict:
            return dict(values)
        entries = np.concatenate([value.reshape(len(value), -1) for value in values.values()], axis=1)
        return entries.reshape(len(entries), *self._array_shape)

    def _from_user_format(self, draws: Values | Array) -> Values:
        if isinstance(draws, Mapping):
            return {name: np.asarray(draws[name], dtype=float) for name in self._shapes}
        return split_variables(np.asarray(draws, dtype=float).reshape(len(draws), -1), self._shapes)


def _rename_variables(values: Values, new_names: Mapping[str, str]) -> Values:
    return {new_names.get(name, name): value for name, value in values.items()}


def _count_entries(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))


def _infer_shapes(
    example: ArrayLike | Mapping[str, ArrayLike], names: str | Sequence[str] | None, leading_shape: tuple[int, ...]
) -> dict[str, tuple[int, ...]]:
    """Return each variable's shape in `example`, after `leading_shape`. A list of `names` makes scalars."""
    array_name = names if isinstance(names, str) else UNNAMED
    arrays = example if isinstance(example, Mapping) else {array_name: example}
    if any(np.shape(array)[: len(leading_shape)] != leading_shape for array in arrays.values()):
        raise ValueError("sample(size, rng) must return arrays whose first axis has length size")
    shapes = {name: np.shape(array)[len(leading_shape) :] for name, array in arrays.items()}
    if names is None or isinstance(names, str):
        return shapes
    size = _count_entries(shapes)
    if isinstance(example, Mapping) or len(set(names)) != len(names) or len(names) != size:
        raise ValueError(
            f"names must give a different name to each of a vector's {size} entries; "
            f"got {len(set(names))} distinct names: {format_labels(list(map(str, names)))}"
        )
    return dict.fromkeys(names, ())
