"""A regression on the QR factor of its rows: its prior and its posterior, in the scaled basis and in raw units."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from bayestwin.analytic.numerics.arrays import EPSILON, Array, to_floats
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma, RegressionDistribution
from bayestwin.analytic.numerics.qr import QRFactor
from bayestwin.analytic.numerics.threads import limit_blas_threads
from bayestwin.analytic.regression.basis import Basis
from bayestwin.analytic.regression.extent import CellSupport, Extent, InputSupport
from bayestwin.analytic.regression.formula.expressions import Response
from bayestwin.analytic.regression.least_squares import LeastSquares
from bayestwin.analytic.regression.posterior import solve_improper, solve_known_noise, solve_unknown_noise
from bayestwin.analytic.regression.predictor import Predictor
from bayestwin.analytic.regression.priors import NOISE_POWERS, AutoPrior, GaussianPrior, Prior, fit_auto_prior
from bayestwin.analytic.regression.smoothing import Penalty, Tail, build_penalties, build_tails

_EXACT_FIT_TOLERANCE = 1e-11  # of the norm of the centred y: a smaller residual is QR's rounding error
_CANCELLATION_TOLERANCE = 1e-4  # of y's root mean square: a larger error in the curve shows in printed predictions


@dataclass(frozen=True)
class RegressionFit:
    """The sufficient statistics of a fit, from which its prior and posterior are computed on demand."""

    basis: Basis
    y_centre: float
    data: QRFactor  # of the scaled basis and the centred y
    choice: Prior  # the estimator's parameter `prior`
    extent: Extent
    response: Response
    mle: LeastSquares | None = None  # None where it is not unique

    @property
    def noise_sd(self) -> float | None:
        """The noise sd if the prior states it, and otherwise None."""
        return self.choice.noise_sd if isinstance(self.choice, GaussianPrior) else None

    @property
    def is_noninformative(self) -> bool:
        """Whether the prior is "flat" or "reference", which need a unique MLE and have no evidence."""
        return isinstance(self.choice, str) and self.choice in NOISE_POWERS

    @functools.cached_property
    def rounding_sd(self) -> float:
        """The noise sd that floating-point rounding alone gives y."""
        magnitude = abs(self.y_centre) + math.hypot(*self.data.factor[:, -1].tolist()) / math.sqrt(self.data.n_rows)
        return float(EPSILON * (magnitude or 1.0))

    @property
    def is_noiseless(self) -> bool:
        """Whether the curve passes through every point, to working precision, despite residual degrees of freedom."""
        y_norm = np.linalg.norm(self.data.factor[int(self.basis.intercept) :, -1])
        tolerance = _EXACT_FIT_TOLERANCE * y_norm + 4 * self.rounding_sd * math.sqrt(self.data.n_rows)
        if self.data.residual_norm > tolerance:
            return False
        rank, residual = self.data.compute_rank_and_residual()
        has_residual_dof = self.data.n_rows > rank and not self.extent.is_underdetermined(rank, self.data.terms)
        return bool(residual <= tolerance and (has_residual_dof or y_norm == 0))

    @property
    def effective_weight_fraction(self) -> float:
        """The fraction of the total weight that model selection uses: see `Repeats`. A stated prior uses all of it."""
        return self.extent.repeats.effective_fraction if isinstance(self.choice, str) else 1.0

    @property
    def is_selected_by_reported_evidence(self) -> bool:
        """Whether model selection compares the evidence that this fit reports."""
        return not self.is_noninformative and self.effective_weight_fraction == 1

    @property
    def is_determined_by_penalties(self) -> bool:
        """Whether the default prior's penalties cover every combination of terms that the rows leave undetermined."""
        return bool(self.penalties) and not len(self.auto_prior.null_rows)

    @property
    def raw_weights_cancel(self) -> bool:
        """Whether rounding the raw coefficients would visibly move the curve, as for x = 1.7e9 + small."""
        if "polynomial" not in self.basis.families:
            return False
        errors = EPSILON * np.abs(np.linalg.inv(self._to_raw)) @ np.abs(self._to_raw @ self.predictor.posterior.mean)
        return bool(
            errors.sum() > _CANCELLATION_TOLERANCE * np.linalg.norm(self.data.factor[:, -1]) / np.sqrt(self.data.n_rows)
        )

    @functools.cached_property
    def supports(self) -> list[InputSupport]:
        """The support of each numeric input. Only a curve's input has gaps, as a line interpolates across them."""
        extent = self.extent
        supports = []
        for index, family in enumerate(self.basis.families):
            if family == "linear":
                supports.append(InputSupport(index, to_floats([[extent.low[index], extent.high[index]]])))
            elif family != "levels":
                supports.append(InputSupport(index, extent.find_intervals(index)))
        return supports

    @functools.cached_property
    def cell_supports(self) -> list[CellSupport]:
        """Where each curve that is crossed with categories has fitted rows, in each combination of their levels."""
        return self.extent.build_cell_supports(self.basis.counts)

    @property
    def max_leverage(self) -> float | None:
        """If the MLE is not unique, the leverage above which the prior determines a prediction; otherwise None.

        A fitted row's leverage is at most 1, or 1/weight.
        """
        return None if self.mle else 2 / min(self.extent.min_weight, 1)

    @functools.cached_property
    def penalties(self) -> list[Penalty]:
        """The default prior's penalties. Any other prior has none."""
        return build_penalties(self.basis, self.extent) if self.choice == "auto" else []

    @functools.cached_property
    def auto_prior(self) -> AutoPrior:
        """The default prior. Under "flat" and "reference" it has no penalties, and its evidence chooses the sizes."""
        return fit_auto_prior(self.data, self.basis, self.extent, self.penalties, self.rounding_sd)

    @functools.cached_property
    def prior(self) -> RegressionDistribution | None:
        """A stated prior, transformed exactly to the scaled basis's weights; None for an improper prior."""
        if isinstance(self.choice, str):
            return None
        raw = Normal.of(self.choice.mean, self.choice.covariance, self.basis.term_count)
        from_raw = self.basis.from_raw()
        weights = raw.transform_affine(from_raw, -from_raw @ self._shift)
        if isinstance(self.choice, GaussianPrior):
            return weights
        return NormalInverseGamma(weights, self.choice.shape, self.choice.scale)

    @functools.cached_property
    @limit_blas_threads()
    def predictor(self) -> Predictor:
        """The posterior in the scaled basis, with all else that prediction needs."""
        tails: tuple[Tail, ...] = ()
        if self.penalties:
            tails = build_tails(self.basis, self.extent, self.penalties, self.auto_prior.strengths)
        return Predictor(self.basis, self.y_centre, self._compute_posterior(), self.noise_sd, self.response, tails)

    def _compute_posterior(self) -> RegressionDistribution:
        if isinstance(self.prior, Normal):
            return solve_known_noise(self.data, self.prior, float(self.noise_sd or 0))
        if self.prior is not None:
            return solve_unknown_noise(self.data, self.prior)
        if self.choice == "auto":
            return self.auto_prior.compute_posterior(self.data)
        posterior = solve_improper(self.data, NOISE_POWERS[str(self.choice)])
        return replace(posterior, scale=max(posterior.scale, self.data.n_rows * self.rounding_sd**2 / 2))

    @functools.cached_property
    @limit_blas_threads()
    def raw_posterior(self) -> RegressionDistribution:
        """The posterior in the user's units. If the weights' prior is flat, its centre is the refined MLE."""
        posterior = self.to_raw_units(self.predictor.posterior)
        if self.prior is None and not self.penalties and self.mle and isinstance(posterior, NormalInverseGamma):
            return replace(posterior, weights=replace(posterior.weights, mean=self.mle.coefficients))
        return posterior

    def to_raw_units(self, distribution: RegressionDistribution) -> RegressionDistribution:
        """Return the `distribution` of the scaled basis's weights as one of coefficients in the user's units."""
        return distribution.transform_affine(self._to_raw, self._shift)

    @functools.cached_property
    def _to_raw(self) -> Array:
        return to_floats(self.basis.to_raw)

    @property
    def _shift(self) -> Array:
        return to_floats(self.y_centre * (np.arange(self.basis.term_count) == 0))
