"""A mixture's data and prior, in the forms that the closed-form code and the PyMC twin each take."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering import em
from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.expectation import Data, compute_totals, prepare_data
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.numerics.arrays import Array, Values, get_diagonal, to_floats
from bayestwin.comparisons.estimators.rows import RowBlock
from bayestwin.models import mixture as textbook_mixture
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.sampling.nuts import Sampler, start_nuts
from bayestwin.models.sampling.target import Target
from bayestwin.models.variants import constrained_mixture, irregular_rows
from bayestwin.models.variants.constrained_mixture import decompose_covariances

_TARGET_ACCEPT = 0.85  # a small component's mean lies in a funnel, where PyMC's usual 0.8 can diverge
_MAX_REPEATED_ROWS = 10_000  # rows that weights may add, each of which costs the samplers as much as any other
_MODE_TOLERANCE = 1e-11  # of EM: far finer than the check that the mode is stationary
_MODE_STEPS = 30_000


def get_hyperparameters(prior: MixturePrior) -> dict[str, Any]:
    """Return `prior` as the keyword arguments of the PyMC models."""
    numbers = {name: getattr(prior, name) for name in ("concentration", "centre", "count", "scale", "dof")}
    return numbers | {"covariance_type": prior.covariance_type}


def get_free_values(mixture: Mixture, covariance_type: CovarianceType) -> tuple[Values, Array | None]:
    """Return the twin's free variables at one `mixture` of this `covariance_type`, and its reference axes.

    The twin measures rotations from those axes, which are None if it has no rotations.
    """
    values = dict(mixture.to_values(covariance_type))
    if covariance_type.conjugate:
        return values, None
    del values["covariances"]
    factors, axes = decompose_covariances(mixture.covariances, covariance_type)
    return values | factors, axes


@dataclass(frozen=True)
class MixtureProblem:
    """The rows and the prior of a mixture with `n_components`, from which both twins are built."""

    x: Array  # (N, D), with NaN for missing cells
    n_components: int
    prior: MixturePrior
    row_weights: Array | None = None
    labels: Array | None = None  # each row's known component, or −1, (N,)
    origin: Mixture | None = None  # where NUTS starts, if the twin has rotations to measure from it

    @classmethod
    def from_estimator(
        cls, fitted: GaussianMixture, rows: RowBlock, prior: MixturePrior | None = None
    ) -> MixtureProblem:
        """Return the problem of `fitted` on `rows`, under `prior`, or else the fit's own prior, or else a weak one.

        `rows.y` is each row's known component, counted from 1, or 0. Integer weights become repeated rows, which
        Gibbs can label one by one, unless that makes too many.
        """
        has_value = ~np.isnan(rows.x).all(axis=1)
        x = rows.x[has_value]
        labels = rows.y[has_value] - 1
        weights = rows.weights[has_value]
        can_repeat = np.all(weights == np.round(weights)) and weights.sum() <= len(x) + _MAX_REPEATED_ROWS
        if can_repeat:
            x = np.repeat(x, weights.astype(int), axis=0)
            labels = np.repeat(labels, weights.astype(int))

        fit = fitted.mixture_
        covariance_type = fitted.covariance_type_
        n_components = len(fit.weights)
        mean = np.average(fit.means, axis=0, weights=fit.weights)
        variance = fit.weights / fit.weights.sum() @ (get_diagonal(fit.covariances) + (fit.means - mean) ** 2)
        varies = np.fmax.reduce(x, axis=0) > np.fmin.reduce(x, axis=0)  # in a subsample, a column may be constant
        if varies.all() and fit.box is None:  # outliers would widen the prior
            mean = np.nanmean(x, axis=0)
            variance = np.nanvar(x, axis=0)
        default_prior = MixturePrior.default(mean, variance, n_components, covariance_type)
        prior = prior or fitted.prior_ or default_prior
        if prior.covariance_type.code != covariance_type.code:
            raise ValueError(
                f"the prior is for {prior.covariance_type} covariances, but the fit has {covariance_type} ones"
            )
        row_weights = None if can_repeat else weights
        known_labels = labels if labels.max() >= 0 else None
        return cls(x, n_components, replace(prior, box=fit.box), row_weights, known_labels)

    @property
    def variables(self) -> list[str]:
        """The names of the twin's parameters. A single component with no noise has no weights."""
        if self.n_components == 1 and self.prior.box is None:
            return ["means", "covariances"]
        return ["weights", "means", "covariances"]

    @property
    def rows(self) -> RowBlock:
        """The rows, as `from_estimator` takes them."""
        known = np.zeros(len(self.x)) if self.labels is None else self.labels + 1
        weights = np.ones(len(self.x)) if self.row_weights is None else self.row_weights
        return RowBlock(self.x, known, weights)

    @functools.cached_property
    def data(self) -> Data:
        """The rows, as EM and Gibbs take them."""
        return prepare_data(self.x, self.row_weights, self.labels)

    @functools.cached_property
    def model(self) -> pm.Model:
        """The PyMC twin."""
        axes = get_free_values(self.origin, self.prior.covariance_type)[1] if self.origin else None
        settings: dict[str, Any] = get_hyperparameters(self.prior) | {
            "reference_axes": axes,
            "row_weights": self.row_weights,
        }
        if np.isnan(self.x).any() or self.labels is not None or self.prior.box is not None:
            return irregular_rows.model(self.x, self.n_components, **settings, labels=self.labels, box=self.prior.box)
        if self.prior.covariance_type.code != "VVV" or self.n_components == 1 or self.row_weights is not None:
            return constrained_mixture.model(self.x, self.n_components, **settings)
        return textbook_mixture.model(self.x, np.full(self.n_components, self.prior.concentration), self.prior)

    @functools.cached_property
    def target(self) -> Target:
        """The twin's log density in NUTS's unconstrained coordinates."""
        return Target(self.model)

    @functools.cached_property
    def joint(self) -> JointLogDensity:
        """The twin's log density in its own variables."""
        return JointLogDensity(self.model)

    def to_states(self, points: Array) -> Array:
        """Return the states of `joint` at NUTS's `points` (S, P)."""
        return self.joint.to_states(self.target.compute_variables([block.name for block in self.joint.blocks], points))

    def build_sampler(self, start: Mixture | None, rng: np.random.Generator) -> Sampler:
        """Return a NUTS sampler for the twin that draws from `rng`, and starts at `start` if that is given."""
        values = None if start is None else get_free_values(start, self.prior.covariance_type)[0]
        return start_nuts(self.target, rng, start=values, target_accept=_TARGET_ACCEPT)

    def to_point(self, mixture: Mixture) -> Array:
        """Return NUTS's point (P,) for one `mixture`, which must be `origin` if the twin has rotations."""
        return self.target.to_point(get_free_values(mixture, self.prior.covariance_type)[0])

    def to_mixtures(self, points: Array) -> Mixture:
        """Return the batch of mixtures (...) at NUTS's `points` (..., P)."""
        return Mixture.from_values(
            self.target.compute_variables(self.variables, points), self.prior.covariance_type, self.prior.box
        )

    def log_joint(self, values: Values) -> Array:
        """Return log p(parameters, rows) at `values` by the closed forms, (S,).

        Each rotation angle has a uniform prior on an interval of length 4.
        """
        covariance_type = self.prior.covariance_type
        column_count = self.x.shape[1]
        mixtures = Mixture.from_values(values, covariance_type, self.prior.box)
        n_angles = 0
        if covariance_type.rotated:
            n_angles = covariance_type.count_free_factors(self.n_components)[2] * math.comb(column_count, 2)
        log_prior = self.prior.to_distribution(self.n_components).log_density(mixtures) - n_angles * np.log(4)
        return to_floats(compute_totals(self.data, mixtures).log_likelihood + log_prior)

    def find_mode(self, start: Mixture) -> Mixture:
        """Return the posterior mode that EM reaches from `start`."""
        step = em.EMStep(self.data, to_floats(0), self.prior)
        covariance_codes = np.array([self.prior.covariance_type.code])
        run = em.run_squarem(step, start[None], covariance_codes, _MODE_STEPS, _MODE_TOLERANCE)
        return run.mixture[0]
