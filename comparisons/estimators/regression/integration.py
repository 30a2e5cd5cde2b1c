"""The twin's posterior with no Monte Carlo error, computed from the PyMC model's density, and its rounding error.

At any σ that density is a normal in w, whose mean and covariance follow from its gradient. Once w is integrated out,
what remains is c · σ^(−ν−1) exp(−β/σ²), and three of its values give c, ν and β.
Its integral, the evidence, is c · ½Γ(ν/2) β^(−ν/2).
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import special, stats

from bayestwin.comparisons.estimators.audit import EPSILON, ROUNDING_FACTOR
from bayestwin.comparisons.estimators.regression.twin import RegressionTwin
from bayestwin.comparisons.parameters.layout import Array

if TYPE_CHECKING:
    import pymc as pm

_GRADIENT_STEP = 1e3  # sds between two gradients: any length is exact for a normal, and a long one limits rounding
_NOISE_FACTORS = np.array([0.5, 1, 2])  # on σ, for the three values
_DOF_DECIMALS = 9  # so that rounding does not decide whether ν exceeds 2, and a variance exists

_SAFETY_FACTOR = 16  # on a rounding error that is measured from one random perturbation


@dataclass(frozen=True)
class IntegratedPosterior:
    """A normal-inverse-gamma posterior: w | σ ~ N(mean, σ² SSᵀ), where S is `scale_matrix`, and 2β/σ² ~ χ²(ν).

    A known σ has an infinite ν.
    """

    mean: Array  # (K,)
    scale_matrix: Array  # (K, K)
    dof: float  # ν
    noise_scale: float  # √(2β/ν), or the known σ
    log_evidence: float

    @property
    def noise_rms(self) -> float:
        """The root mean square of σ, √E[σ²]."""
        return self.noise_scale / np.sqrt(1 - 2 / self.dof) if self.dof > 2 else np.inf

    def compute_half_width(self, probability: float) -> float:
        """Return the half-width of the central interval of this `probability` for σε, where ε is standard normal."""
        return float(self.noise_scale * stats.t.isf((1 - probability) / 2, self.dof))

    def compute_noise_interval(self, probability: float) -> Array:
        """Return the ends (2,) of the central interval of this `probability` for σ."""
        squares = stats.chi2.isf([(1 - probability) / 2, (1 + probability) / 2], self.dof)
        return np.asarray(self.noise_scale * np.sqrt(self.dof / squares))

    def compute_loo_log_density(self, residuals: Array, leverages: Array) -> Array:
        """Return the leave-one-out log densities (N,) of rows with these `residuals` e and `leverages` h.

        Each is the log of the density's integral with the row over its integral without. Dividing out a row's
        likelihood widens the normal by 1/√(1 − h) in one direction, leaves one power fewer of 1/σ, and takes e²/2(1 −
        h) from β.
        """
        squares = np.square(residuals / self.noise_scale) / (1 - leverages)
        log_normalizer = np.log((1 - leverages) / (2 * np.pi)) / 2 - np.log(self.noise_scale)
        if self.dof == np.inf:
            return np.asarray(log_normalizer - squares / 2)
        shape = (self.dof - 1) / 2 if self.dof > 1 else np.nan  # otherwise the remaining posterior is improper
        log_gamma_ratio = np.log(special.poch(shape, 0.5) / np.sqrt(self.dof / 2))
        return np.asarray(log_normalizer + log_gamma_ratio + shape * np.log1p(-squares / self.dof))


def integrate(
    model: pm.Model, noise_sd: float | None, start: Array, start_scale: Array, start_noise: float
) -> IntegratedPosterior:
    """Integrate a regression's PyMC density exactly.

    Parameters
    ----------
    model : pymc.Model
        It has the weights "w" and, unless the noise is known, "sigma" or "variance".
    noise_sd : float or None
        σ, if it is known.
    start, start_scale, start_noise : (K,) array, (K, K) array, float
        Estimates of `mean`, `scale_matrix` and σ. They affect only the rounding error of the result.

    Returns
    -------
    IntegratedPosterior
    """
    from bayestwin.models.evaluation.log_density import JointLogDensity

    joint = JointLogDensity(model)
    term_count = len(start)
    sigma = noise_sd or start_noise
    (columns,) = (block.columns for block in joint.blocks if block.name == "w")

    def to_states(w: Array, sigmas: Array) -> Array:
        return joint.to_states({"w": w, "sigma": sigmas, "variance": np.square(sigmas)})

    points = np.vstack([start, start + _GRADIENT_STEP * sigma * start_scale.T])
    states = to_states(points, np.full(term_count + 1, sigma))
    gradients = np.asarray(joint.gradient(states))[:, columns] @ (sigma * start_scale)
    curvatures, directions = np.linalg.eigh((gradients[0] - gradients[1:]) / _GRADIENT_STEP)
    correction = directions / np.sqrt(np.abs(curvatures))
    scale_matrix = start_scale @ correction
    mean = start + sigma * scale_matrix @ (gradients[0] @ correction)

    sigmas = sigma * _NOISE_FACTORS
    log_volumes = term_count * np.log(np.sqrt(2 * np.pi) * sigmas)
    log_volumes = log_volumes + np.linalg.slogdet(start_scale)[1] + np.linalg.slogdet(correction)[1]
    log_marginals = joint(to_states(np.tile(mean, (len(sigmas), 1)), sigmas)) + log_volumes
    if noise_sd:
        return IntegratedPosterior(mean, scale_matrix, np.inf, noise_sd, float(log_marginals[1]))
    log_jacobians = np.log(2 * sigmas**2) if "variance" in model else np.log(sigmas)  # to a density in log σ
    features = np.column_stack([np.ones(len(sigmas)), -np.log(_NOISE_FACTORS), -(_NOISE_FACTORS**-2)])
    constant, dof, beta = np.linalg.solve(features, log_marginals + log_jacobians)
    log_evidence = float(constant + special.gammaln(dof / 2) - dof / 2 * np.log(beta) - np.log(2))
    noise_scale = sigma * np.sqrt(2 * beta / dof)
    return IntegratedPosterior(mean, scale_matrix, round(dof, _DOF_DECIMALS), noise_scale, log_evidence)


def estimate_row_rounding(twin: RegressionTwin, weights: Array, scale_matrix: Array, noise_scale: float) -> float:
    """Return the rounding error of the rows of `twin`, in y's units, from large and from nearly collinear terms.

    `weights` (K,) are the fitted ones, and their covariance is `noise_scale`² SSᵀ, where S is `scale_matrix` (K, K).
    """
    sizes = np.abs(weights) + noise_scale * np.sqrt(twin.total_weight) * np.abs(scale_matrix).sum(axis=1)
    lengths = np.hypot.reduce(twin.rows, axis=0, initial=0)
    return float(ROUNDING_FACTOR * EPSILON * (lengths[:-1] @ sizes + lengths[-1]))


def estimate_prior_rounding(twin: RegressionTwin, integrated: IntegratedPosterior) -> float:
    """Return how far `integrated` moves, in posterior sds, when the last digits of the prior of `twin` change.

    A prior on raw powers of a large x can be that ill-conditioned.
    """
    perturbed_twin = twin.perturb_prior(np.random.default_rng(0))
    scale_matrix = integrated.scale_matrix
    noise_scale = integrated.noise_scale
    perturbed = integrate(perturbed_twin.model, twin.noise_sd, integrated.mean, scale_matrix, noise_scale)
    mean_shift = np.linalg.norm(np.linalg.solve(scale_matrix, perturbed.mean - integrated.mean)) / noise_scale
    singular_values = np.linalg.svd(np.linalg.solve(scale_matrix, perturbed.scale_matrix), compute_uv=False)
    sd_ratios = singular_values * perturbed.noise_scale / noise_scale
    evidence_shift = abs(perturbed.log_evidence - integrated.log_evidence) / (1 + np.sqrt(abs(integrated.log_evidence)))
    changes = np.r_[mean_shift, np.abs(sd_ratios - 1), evidence_shift]
    return float(_SAFETY_FACTOR * np.nan_to_num(changes, nan=np.inf).max())
