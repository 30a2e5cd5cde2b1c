"""The settings, results and errors that all samplers share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayestwin.models.numerics.arrays import Array

STATS = ("diverging", "energy", "tree_depth", "step_size", "n_steps", "lp")  # as ArviZ names them
_MAX_START_ATTEMPTS = 100
_MAX_DIVERGENCE_RATE = 5e-4  # half of what a verdict allows, and too rare for a warm-up to detect


class CannotSampleError(ValueError):
    """NUTS cannot run on this model: it has a discrete variable, no gradient, or no starting point.

    The model itself may be valid. An invalid one, such as one with an index out of range, raises another error.
    """


class NoStartError(CannotSampleError):
    """The density is zero or undefined at every starting point that was tried."""


@dataclass(frozen=True)
class SamplerSettings:
    """Where the chains start, and how they are tuned. `start_nuts` describes the last three."""

    start: Array  # unconstrained, (P,)
    jitter: float  # the largest offset from `start` in each coordinate
    chains: int
    tune: int
    target_accept: float

    def __post_init__(self) -> None:
        if not 0 < self.target_accept < 1:
            raise ValueError(f"target_accept must be between 0 and 1; got {self.target_accept}")
        if not isinstance(self.tune, int | np.integer) or self.tune < 0:
            raise ValueError(f"tune must be an integer of at least 0; got {self.tune}")


@dataclass(frozen=True)
class Run:
    """The draws of all chains, with the sampler's statistics."""

    points: Array  # unconstrained, (chain, draw, P)
    stats: dict[str, Array]  # by the names in STATS, each (chain, draw)

    @property
    def needs_smaller_steps(self) -> bool:
        """Whether so many draws diverged that the next run should have a smaller step size."""
        return bool(self.stats["diverging"].mean() > _MAX_DIVERGENCE_RATE)


def stack_chains(chains: Sequence[tuple[Array, dict[str, Array]]]) -> Run:
    """Return the run of `chains`, each of which is its points (draw, P) and its statistics by name."""
    points, chain_stats = zip(*chains, strict=True)
    return Run(np.stack(points), {name: np.stack([stats[name] for stats in chain_stats]) for name in STATS})


def find_starting_point(
    is_valid: Callable[[Array], bool], settings: SamplerSettings, rng: np.random.Generator
) -> Array:
    """Return the first point (P,) that `is_valid`, or raise NoStartError.

    The candidates are draws from `rng` within `settings.jitter` of `settings.start`, and last that point itself.
    """
    offsets = rng.uniform(-settings.jitter, settings.jitter, (_MAX_START_ATTEMPTS, len(settings.start)))
    for point in [*(settings.start + offsets), settings.start]:
        if is_valid(point):
            return np.asarray(point)
    raise NoStartError("the model's density is zero or undefined around its starting point: pass `start`")


def increase_target_accept(target_accept: float) -> float:
    """Return a `target_accept` that about halves the step size. The rejection rate grows with the step's square."""
    return 1 - (1 - target_accept) / 4
