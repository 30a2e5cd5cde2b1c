"""Starting NUTS on any PyMC model, with the fastest sampler that can run it."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from arviz_stats.base import array_stats
from numpy.typing import ArrayLike

from bayestwin.models.sampling.jax_sampler import GradientBudgetError, JaxSampler
from bayestwin.models.sampling.pymc_sampler import PymcSampler
from bayestwin.models.sampling.run import CannotSampleError, Run, SamplerSettings, find_starting_point
from bayestwin.models.sampling.target import Target
from bayestwin.models.sampling.translation import UntranslatableError

_JITTER = 1.0  # around the initial point, as in PyMC, so that chains can find different modes
_MAX_WHITENED_PARAMETERS = 512  # with more, estimating their correlations costs far more than it saves
_MIXING_TEST_DRAWS = 1000
_MIN_CHAIN_ESS = 5  # in _MIXING_TEST_DRAWS draws; a stuck or drifting chain has about 2


class Sampler(Protocol):
    """Several chains of NUTS on one target."""

    def sample(self, draws: int) -> Run:
        """Return `draws` new draws for each chain."""


def start_nuts(
    target: Target,
    rng: np.random.Generator,
    *,
    start: Mapping[str, ArrayLike] | None = None,
    chains: int = 4,
    tune: int = 600,
    target_accept: float = 0.8,
    **nutpie_options: Any,
) -> Sampler:
    """Start NUTS (Hoffman and Gelman, 2014) on JAX, or else as `pm.sample` runs it.

    Parameters
    ----------
    target
        The model's log density.
    rng
        The only source of randomness: every choice of sampler is made from counts and draws, never from a clock.
    start
        Free variables' values. All chains then begin near them, or at the nearest mode if there is one.
    chains, tune, target_accept
        The number of chains, the warm-up draws in each, and the acceptance rate that sets the step size.
    **nutpie_options
        Passed to nutpie, which then does the sampling.

    Returns
    -------
    Sampler

    Raises
    ------
    CannotSampleError
        If NUTS cannot run on this model: it has no gradient, or no starting point (`NoStartError`).
    IndexError
        If the model has an index out of range. `Sampler.sample` raises it if the index depends on a free variable.
    """
    if start is None:
        settings = SamplerSettings(target.initial_point, _JITTER, chains, tune, target_accept)
    else:
        settings = SamplerSettings(target.to_point(start), 0.0, chains, tune, target_accept)
    create_fallback = functools.partial(_create_fallback, target, rng, settings, nutpie_options)

    if len(settings.start) > _MAX_WHITENED_PARAMETERS:
        return create_fallback(adaptation="diag")
    if nutpie_options or target.needs_bounds_checks(settings.start):
        return create_fallback(adaptation="low_rank")
    try:
        sampler = JaxSampler(target, rng, settings)
    except UntranslatableError:
        return create_fallback(adaptation="low_rank")
    except GradientBudgetError:
        logging.getLogger(__name__).info("warm-up exceeded its gradient budget; sampling as pm.sample does")
        return create_fallback(adaptation="diag")
    return SamplerWithFallback(sampler, functools.partial(create_fallback, adaptation="diag"))


class SamplerWithFallback:
    """A `sampler` whose first long run is tested for mixing.

    If it fails, and the sampler from `create_fallback` passes, that one replaces it.
    """

    def __init__(self, sampler: Sampler, create_fallback: Callable[[], Sampler]) -> None:
        self.sampler = sampler
        self._create_fallback = create_fallback
        self._is_tested = False

    def sample(self, draws: int) -> Run:
        """Return `draws` new draws for each chain."""
        run = self.sampler.sample(draws)
        if self._is_tested or draws < _MIXING_TEST_DRAWS:
            return run
        self._is_tested = True
        ess = _compute_min_chain_ess(run)
        if ess >= _MIN_CHAIN_ESS:
            return run

        logging.getLogger(__name__).info(f"a chain has an ESS of {ess:.1f}; sampling as pm.sample does")
        try:
            fallback = self._create_fallback()
        except CannotSampleError:  # JAX can differentiate some operations that PyTensor cannot
            return run
        fallback_run = fallback.sample(draws)
        if _compute_min_chain_ess(fallback_run) < _MIN_CHAIN_ESS:
            return run
        self.sampler = fallback
        return fallback_run


def _compute_min_chain_ess(run: Run) -> float:
    """Return the smallest ESS of the log density within one chain, over its last `_MIXING_TEST_DRAWS` draws.

    The log density mixes slowly in a funnel, and is unaffected by label switching. Chains are not compared with each
    other: if they are in different modes, a sampler that found only one would appear to be better.
    """
    log_densities = run.stats["lp"][:, -_MIXING_TEST_DRAWS:]
    if not np.ptp(log_densities, axis=1).all():  # ArviZ gives a constant chain full ESS
        return 0.0
    return float(array_stats.ess(log_densities[:, None, :]).min())


def _create_fallback(
    target: Target, rng: np.random.Generator, settings: SamplerSettings, options: dict[str, Any], adaptation: str
) -> Sampler:
    """Return the sampler that `pm.sample` uses: nutpie if it is installed, or else PyMC's own NUTS."""
    find_starting_point(lambda point: bool(np.isfinite(target.log_density_at(point))), settings, rng)
    target.require_gradient()
    if target.needs_bounds_checks(settings.start) or not importlib.util.find_spec("nutpie"):
        return PymcSampler(target, rng, settings, options)
    from bayestwin.models.sampling.nutpie_sampler import NutpieSampler

    return NutpieSampler(target, rng, settings, {"adaptation": adaptation} | options)
