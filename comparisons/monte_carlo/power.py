"""The power of the test in `moments.py`: the smallest errors that it detects, and the draws that a target needs.

The power depends only on the ESS and the null variances, never on the errors that were found.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from bayestwin.comparisons.estimates import Statistic, StatisticFamily, StatisticKind
from bayestwin.comparisons.monte_carlo.moments import SAFETY_FACTOR, STAGE_COUNT
from bayestwin.comparisons.result import Resolution

_POWER_QUANTILE = 2.05  # of a normal: 1.64 gives 95% power, and the rest covers the noise in the learned direction


@dataclass(frozen=True)
class DetectableErrors:
    """The errors in the scores' mean and variance that are detected with 95% power. Both fall as 1/√draws."""

    mean: float
    variance: float
    sd_sensitivity: float  # the fraction of a relative error in an sd that appears in the scores; 1 for normal claims

    @classmethod
    def from_statistics(cls, statistics: list[Statistic], size: int, sd_sensitivity: float) -> DetectableErrors:
        """Return the errors that the `statistics` of `size` parameters detect, given the scores' `sd_sensitivity`."""
        noise = (size - 1) / SAFETY_FACTOR**2
        mean = _compute_detectable_error(statistics, "mean", "means", noise)
        variance = _compute_detectable_error(statistics, "variance", "variances", noise / 2)
        return cls(mean, variance, sd_sensitivity)

    @property
    def resolution(self) -> Resolution:
        """The same errors in a mean and in an sd.

        An sd too large by ε raises the variance by θ = (1 + ε)² − 1, and its standard error by the factor 1 + θ.
        """
        sd = (1 - self.variance) ** -0.5 - 1 if self.variance < 1 else np.inf
        return Resolution(self.mean, sd / self.sd_sensitivity)

    def compute_growth_factor(self, target: Resolution) -> float:
        """Return the factor by which the number of draws must grow to reach the `target` resolution."""
        target_variance = 1 - (1 + target.sd * self.sd_sensitivity) ** -2
        return max(self.mean / target.mean, self.variance / target_variance) ** 2


def _compute_detectable_error(
    statistics: list[Statistic], kind: StatisticKind, family: StatisticFamily, noise: float
) -> float:
    """Return the detectable error of this `kind`, whose statistics along the parameters' axes are those of `family`.

    An error in an unknown direction is the hardest to detect, so the learned directions set it, if there are any.
    """
    on_axes = [statistic for statistic in statistics if statistic.family == family]
    learned = [statistic for statistic in statistics if statistic.family == "directions" and statistic.kind == kind]
    required_z_score = (learned or on_axes)[0].critical_value + _POWER_QUANTILE / SAFETY_FACTOR
    standard_error = max(statistic.null_standard_error for statistic in on_axes)
    return standard_error * (_solve_for_signal(required_z_score, noise, kind) if learned else required_z_score)


def _solve_for_signal(required_z_score: float, noise: float, kind: StatisticKind) -> float:
    """Return the error, in standard errors of the whole run, at which the learned directions reach `required_z_score`.

    After a fraction f of the draws, an error of s standard errors and a direction learned among `noise` others have
    cos² = fs² / (fs² + noise) for a mean, and 1 − noise / fs² for a variance (the spiked covariance model).
    """
    fractions = np.arange(1, STAGE_COUNT) / STAGE_COUNT

    def compute_z_score(signal: float) -> float:
        squared_signals = fractions * signal**2
        if kind == "mean":
            alignments = np.sqrt(squared_signals / (squared_signals + noise))
        else:
            alignments = np.maximum(1 - noise / squared_signals, 0)
        return float(signal * alignments.mean() * np.sqrt(fractions[-1]))

    return float(optimize.brentq(lambda signal: compute_z_score(signal) - required_z_score, required_z_score, 1e3))
