"""Inference of the chain and draw axes of arrays that do not name them, from their shape and autocorrelation.

With chains and draws confused, dependent draws would count as independent.
"""

import math
from dataclasses import dataclass

import numpy as np

from bayestwin.comparisons.draws.diagnostics import CONVERGENCE
from bayestwin.comparisons.parameters.layout import TINY, Array, Values


@dataclass(frozen=True)
class AxisInference:
    """The thresholds with which unnamed axes are inferred from an array's values."""

    max_obvious_chains: int = 16  # a first axis as short as this counts chains, whatever the values
    max_values: int = 20_000  # inspected for each parameter: enough to detect an autocorrelation that matters
    max_parameters: int = 8  # that are inspected: one autocorrelated parameter is enough
    min_z_score: float = 5  # of an autocorrelation, so that no lag reaches it by chance


_AXES = AxisInference()


def is_draw_axis_first(values: Values) -> bool:
    """Return whether the two leading axes of `values` are (draw, chain), as emcee and cmdstanpy order them."""
    first_length, second_length = next(iter(values.values())).shape[:2]
    if first_length <= min(second_length, _AXES.max_obvious_chains) or not second_length:
        return False
    min_length = math.isqrt(_AXES.max_values)
    row_count = max(min_length, _AXES.max_values // second_length)
    column_count = max(min_length, _AXES.max_values // first_length)
    scores = _standardize_values({name: value[-row_count:, -column_count:] for name, value in values.items()})
    first_autocorrelation = _compute_max_autocorrelation(scores)
    second_autocorrelation = _compute_max_autocorrelation(scores.swapaxes(0, 1))
    if not (first_autocorrelation or second_autocorrelation):  # independent draws are valid in either order
        return bool(second_length < min(first_length, CONVERGENCE.min_draws))
    return first_autocorrelation > second_autocorrelation


def split_interleaved_chains(values: Values) -> dict[str, Array]:
    """Split `values` (1, draw, ...) into (chain, draw, ...) if they interleave chains, as emcee's `flat=True` does.

    The autocorrelation is then higher at a lag of the chain count than at lag 1. Other values are returned unchanged.
    """
    length = next(iter(values.values())).shape[1]
    if length < 2 * CONVERGENCE.min_draws:
        return dict(values)
    scores = _standardize_values({name: value[:, -_AXES.max_values :] for name, value in values.items()})[0]
    spectrum = np.square(np.abs(np.fft.rfft(scores, 2 * len(scores), axis=0))).mean(axis=1)
    autocorrelation = np.fft.irfft(spectrum)[: len(scores) // 2] / len(scores)
    chain_count = 2 + int(autocorrelation[2:].argmax())
    draw_count = length // chain_count
    threshold = 2 * abs(autocorrelation[1]) + _AXES.min_z_score / math.sqrt(len(scores))
    if autocorrelation[chain_count] <= threshold or draw_count < CONVERGENCE.min_draws:
        return dict(values)
    return {
        name: value[0, : draw_count * chain_count].reshape(draw_count, chain_count, *value.shape[2:]).swapaxes(0, 1)
        for name, value in values.items()
    }


def _standardize_values(values: Values) -> Array:
    """Return the first few parameters of `values` as (m, n, d), winsorised against outliers and standardised."""
    limit = _AXES.max_parameters
    blocks = [value.reshape(*value.shape[:2], -1)[..., :limit] for value in values.values()]
    points = np.concatenate(blocks[:limit], axis=2)[..., :limit]
    points = np.nan_to_num(points, posinf=0, neginf=0)
    points = np.clip(points, *np.quantile(points, [0.05, 0.95], axis=(0, 1)))
    return np.asarray((points - points.mean(axis=(0, 1))) / (points.std(axis=(0, 1)) + TINY))


def _compute_max_autocorrelation(scores: Array) -> float:
    """Return the largest significant lag-1 autocorrelation along the first axis of `scores` (m, n, d), or 0.

    Adjacent rows that are identical are copies, and do not count.
    """
    is_distinct = (scores[1:] != scores[:-1]).any(axis=(1, 2))
    if not is_distinct.any():
        return 0
    # NUTS's draws can be uncorrelated while their magnitudes are not.
    magnitudes = np.abs(scores) - np.abs(scores).mean(axis=(0, 1))
    series = np.concatenate([scores, magnitudes / (magnitudes.std(axis=(0, 1)) + TINY)], axis=2)
    products = (series[1:] * series[:-1])[is_distinct].reshape(-1, series.shape[2])
    autocorrelation = np.abs(products.mean(axis=0))
    is_significant = autocorrelation > _AXES.min_z_score * products.std(axis=0) / len(products) ** 0.5
    return float(np.max(autocorrelation, where=is_significant, initial=0))
