"""The posteriors of `known_noise` and `unknown_noise`, from the QR factor of [Φ y].

A normal prior acts as K more rows, so each posterior is one least-squares problem. ΦᵀΦ is never formed, and the rows
may be weighted, or reduced a block at a time. Tests hold each function equal to its textbook form.
"""

from dataclasses import replace

import numpy as np

from bayestwin.analytic import unknown_noise
from bayestwin.analytic.numerics.arrays import LOG_2PI, invert_upper
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma
from bayestwin.analytic.numerics.qr import QRFactor


def solve_known_noise(data: QRFactor, prior: Normal, noise_sd: float) -> Normal:
    """Return `known_noise.posterior`: least squares on the `data` over σ, with the `prior`'s rows below them.

    Q is the residual sum of squares of that problem.
    """
    rows = QRFactor(data.factor / noise_sd, data.n_rows) + _convert_to_rows(prior)
    fitted = Normal(*rows.solve())
    log_fit = -data.n_rows * (LOG_2PI / 2 + np.log(noise_sd)) - rows.residual_norm**2 / 2
    return replace(fitted, log_evidence=float(log_fit + fitted.log_normalizer - prior.log_normalizer))


def solve_unknown_noise(data: QRFactor, prior: NormalInverseGamma) -> NormalInverseGamma:
    """Return `unknown_noise.posterior`: least squares on the `data`, with the `prior`'s rows below them.

    Q is the residual sum of squares of that problem.
    """
    rows = data + _convert_to_rows(prior.weights)
    shape = prior.shape + data.n_rows / 2
    scale = prior.scale + rows.residual_norm**2 / 2
    fitted = NormalInverseGamma(Normal(*rows.solve()), shape, scale)
    return replace(fitted, log_evidence=unknown_noise.compute_log_evidence(data.n_rows, prior, fitted))


def solve_improper(data: QRFactor, noise_power: int) -> NormalInverseGamma:
    """Return `unknown_noise.improper_posterior`: least squares on the `data` alone."""
    shape = unknown_noise.compute_improper_shape(data.n_rows, data.terms, noise_power)
    data.require_unique_fit()
    return NormalInverseGamma(Normal(*data.solve()), shape, data.residual_norm**2 / 2)


def _convert_to_rows(prior: Normal) -> QRFactor:
    """Return the K pseudo-observations C⁻¹μ = C⁻¹w + unit noise, which are equivalent to the prior N(μ, CCᵀ)."""
    inverse_root = invert_upper(prior.covariance_factor, from_left=True)
    factor = np.zeros((len(prior.mean) + 1,) * 2)
    factor[:-1, :-1] = inverse_root
    factor[:-1, -1] = inverse_root @ prior.mean
    return QRFactor(factor, n_rows=0)
