"""The default sampler: BlackJAX's NUTS in whitened coordinates, with a thread for each chain."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState
from blackjax.mcmc.hmc import HMCState
from jax.stages import Compiled

from bayestwin.models.numerics.arrays import Array
from bayestwin.models.sampling.kernels import MAX_CHUNK_SIZE, ChainState, DeviceData, Kernels, Trace, compile_kernels
from bayestwin.models.sampling.run import STATS, Run, SamplerSettings, find_starting_point, stack_chains
from bayestwin.models.sampling.target import Target
from bayestwin.models.sampling.translation import Translation, UntranslatableError, translate
from bayestwin.models.sampling.whitening import Whitening, find_normal_approximation, refine_scale_matrix

_WINDOW_FRACTIONS = (0.1, 0.15, 0.2, 0.3)  # of the warm-up; each ends in a new whitening, and the rest tunes the step
_MIN_WINDOW_SIZE = 10  # fewer draws cannot improve a whitening
_MAX_HALVINGS = 100  # of the offset from an approximation's centre to a chain's first point
_PLAUSIBLE_DROP = 5  # for each parameter, from the centre's log density to a start's; a normal's is ½
_PROBE_COUNT = 16  # points for each chain at which the gradient is checked
_PROBE_SD = 3  # in whitened coordinates; four chains' probes then cover both tails
_CHUNK_SECONDS = 0.25  # compiled code cannot be interrupted, so Ctrl-C waits about this long
_MAX_GRADIENTS_PER_DRAW = 128  # on average over one warm-up; a whitened posterior takes about 10, and NUTS allows 1,023
_MIN_GRADIENT_BUDGET = 50_000  # a short warm-up spends most of its gradients in the first draws
_DENSITY_TOLERANCE = 1e-6  # between JAX and PyTensor, which differ either by rounding error or by far more
_BULK_DENSITY_TOLERANCE = 0.1  # absolute; in the bulk, cancellation makes rounding error large beside the log density
_translations: WeakKeyDictionary[Target, Translation] = WeakKeyDictionary()


class GradientBudgetError(Exception):
    """A warm-up needed more gradient evaluations than its budget."""


class Chain:
    """One Markov chain, which runs the compiled `kernels` on `data` and takes its seeds from `rng`.

    Its methods raise KeyboardInterrupt soon after `stop_event` is set.
    """

    _state: ChainState

    def __init__(
        self, kernels: Kernels, data: DeviceData, rng: np.random.Generator, stop_event: threading.Event
    ) -> None:
        self._kernels = kernels
        self._data = data
        self._rng = rng
        self._stop_event = stop_event
        self._chunk_size = 1  # adapted so that a chunk takes about _CHUNK_SECONDS
        self._remaining_gradients = 0  # of the current warm-up's budget

    @property
    def approximation(self) -> Whitening:
        """The chain's whitening, centred at its current point."""
        centre, scale_matrix = self._whitening
        return Whitening(centre + scale_matrix @ self._state.hmc_state.position, scale_matrix)

    def compute_derivatives(self, point: Array, direction: Array) -> tuple[float, Array, Array]:
        """Return the log density at `point` (P,), its gradient, and its Hessian times `direction` (P,)."""
        packed = self._call_kernel(self._kernels.compute_derivatives, point, direction)
        return float(packed[0]), packed[1 : 1 + len(point)], packed[1 + len(point) :]

    def approximate_posterior(self, settings: SamplerSettings) -> Whitening:
        """Return a normal approximation, found by Newton's method from near `settings.start`."""
        point = find_starting_point(self._is_valid_start, settings, self._rng)
        return find_normal_approximation(self.compute_derivatives, point)

    def run_warm_up(self, approximation: Whitening, settings: SamplerSettings) -> bool:
        """Run window adaptation from a draw of `approximation`, and return whether it kept to its gradient budget.

        The whitening is refitted after each window, and the rest of the `settings.tune` draws tune the step size.
        """
        self._target_accept = float(settings.target_accept)
        self._remaining_gradients = max(_MAX_GRADIENTS_PER_DRAW * settings.tune, _MIN_GRADIENT_BUDGET)
        self._reset_state(self._draw_plausible_point(approximation), approximation.scale_matrix)
        window_sizes = [int(fraction * settings.tune) for fraction in _WINDOW_FRACTIONS]
        window_sizes = [size for size in window_sizes if size >= _MIN_WINDOW_SIZE]
        remaining_draws = settings.tune - sum(window_sizes)
        try:
            for size in window_sizes:
                trace = self._run_chunks(size, is_tuning=True)
                scale_matrix = refine_scale_matrix(self._whitening.scale_matrix, trace.position, trace.gradient)
                self._reset_state(self._to_points(trace)[-1], scale_matrix)
            if remaining_draws:
                self._run_chunks(remaining_draws, is_tuning=True)
        except GradientBudgetError:
            return False
        return True

    def sample(self, draws: int) -> tuple[Array, dict[str, Array]]:
        """Return the next points (`draws`, P), and their statistics under ArviZ's names."""
        trace = self._run_chunks(draws, is_tuning=False)
        return self._to_points(trace), {name: getattr(trace, name) for name in STATS}

    def has_nan_gradient_nearby(self) -> bool:
        """Return whether the gradient is NaN at a plausible random point, which the chain could then never reach.

        JAX's gradient of a `switch` is NaN wherever the branch that is not taken is NaN.
        """
        centre, scale_matrix = self._whitening
        min_log_density = self.compute_derivatives(centre, centre)[0] - _PLAUSIBLE_DROP * len(centre) * _PROBE_SD**2
        for z in self._rng.normal(0, _PROBE_SD, (_PROBE_COUNT, len(centre))):
            log_density, gradient, _ = self.compute_derivatives(centre + scale_matrix @ z, z)
            if log_density > min_log_density and np.isnan(gradient).any():
                return True
        return False

    def reduce_step_size(self) -> None:
        """Halve the step size of later draws."""
        step_size_state = self._state.step_size_state
        halved_state = step_size_state._replace(log_step_size_avg=step_size_state.log_step_size_avg - np.log(2))
        self._state = self._state._replace(step_size_state=halved_state)

    def _draw_plausible_point(self, approximation: Whitening) -> Array:
        """Draw from `approximation`, and move the draw towards the centre until its log density is plausible."""
        centre, scale_matrix = approximation
        min_log_density = self.compute_derivatives(centre, centre)[0] - _PLAUSIBLE_DROP * len(centre)
        offset = scale_matrix @ self._rng.standard_normal(len(centre))
        candidates = (centre + 0.5**halvings * offset for halvings in range(_MAX_HALVINGS))
        return next((point for point in candidates if self._is_valid_start(point, min_log_density)), centre)

    def _is_valid_start(self, point: Array, min_log_density: float = -np.inf) -> bool:
        """Return whether the log density at `point` exceeds `min_log_density`, and it and its gradient are finite."""
        log_density, gradient, _ = self.compute_derivatives(point, point)
        return bool(min_log_density < log_density < np.inf and np.isfinite(gradient).all())

    def _reset_state(self, point: Array, scale_matrix: Array) -> None:
        """Whiten around `point`, and restart the step size's adaptation from P^(−1/4), which suits a normal."""
        self._whitening = Whitening(point, scale_matrix)
        z = np.zeros(len(point))
        log_density, gradient, _ = self.compute_derivatives(point, z)
        hmc_state = HMCState(z, np.float64(log_density), gradient @ scale_matrix)
        log_step = -np.log(len(z)) / 4
        step_size_state = DualAveragingAdaptationState(log_step, log_step, np.int64(1), np.float64(0), mu=log_step)
        seed = self._rng.integers(2**32, size=2, dtype=np.uint32)
        self._state = ChainState(hmc_state, step_size_state, seed, np.int64(0))

    def _run_chunks(self, draws: int, is_tuning: bool) -> Trace:
        """Return the next `draws` draws, made in chunks between which the chain can be interrupted."""
        chunks = []
        while draws:
            size = min(self._chunk_size, draws)
            start_time = time.perf_counter()
            self._state, trace = self._call_kernel(
                self._kernels.sample_chunk, self._whitening, self._state, size, self._target_accept, is_tuning
            )
            chunks.append([rows[:size].copy() for rows in trace])  # a view would retain all MAX_CHUNK_SIZE rows
            draws -= size
            elapsed_seconds = time.perf_counter() - start_time
            self._chunk_size = int(np.clip(size * _CHUNK_SECONDS / elapsed_seconds, 1, MAX_CHUNK_SIZE))
            if is_tuning:
                self._remaining_gradients -= int(trace.n_steps[:size].sum())
                if self._remaining_gradients < 0:
                    raise GradientBudgetError
        return Trace(*map(np.concatenate, zip(*chunks, strict=True)))

    def _to_points(self, trace: Trace) -> Array:
        return np.asarray(self._whitening.centre + trace.position @ self._whitening.scale_matrix.T)

    def _call_kernel(self, kernel: Compiled, *arguments: object) -> Any:
        """Return the result of `kernel` for the data and `arguments`, with NumPy's arrays for JAX's."""
        if self._stop_event.is_set():
            raise KeyboardInterrupt
        with jax.enable_x64():
            return jax.tree.map(np.asarray, kernel(self._data, *arguments))


class JaxSampler:
    """NUTS on JAX. The constructor compiles the log density and runs the warm-up.

    Parameters
    ----------
    target
        The model's log density.
    rng
        The source of all seeds.
    settings
        The start, the number of chains and the warm-up.

    Raises
    ------
    UntranslatableError
        If JAX cannot compute the log density or its gradient as PyTensor does.
    GradientBudgetError
        If the warm-up needs too many gradient evaluations.
    """

    def __init__(self, target: Target, rng: np.random.Generator, settings: SamplerSettings) -> None:
        probe = settings.start + settings.jitter * rng.uniform(-1, 1, len(settings.start))
        self._stop_event = threading.Event()
        try:
            if target not in _translations:
                _translations[target] = translate(target)
            log_density, read_data = _translations[target]
            with jax.enable_x64():
                data = jax.device_put(tuple(read_data()), jax.devices("cpu")[0])
            data_types = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in data)
            kernels = compile_kernels(log_density, data_types, len(probe))
        except Exception as error:  # PyTensor and JAX raise various exceptions for an unsupported operation
            raise UntranslatableError(error) from error
        seeds = rng.integers(2**63, size=settings.chains)
        self._chains = [Chain(kernels, data, np.random.default_rng(seed), self._stop_event) for seed in seeds]
        self._require_same_density(target, probe, _DENSITY_TOLERANCE)

        self._run_warm_up(settings)
        for chain in self._chains:
            self._require_same_density(target, chain.approximation.centre, _BULK_DENSITY_TOLERANCE)
        if any(self._map_in_threads(Chain.has_nan_gradient_nearby, self._chains)):
            raise UntranslatableError("JAX's gradient is NaN in part of the posterior")

    def sample(self, draws: int) -> Run:
        """Return the next `draws` draws of each chain. If too many diverge, later runs have half the step size."""
        run = stack_chains(self._map_in_threads(lambda chain: chain.sample(draws), self._chains))
        if run.needs_smaller_steps:
            for chain in self._chains:
                chain.reduce_step_size()
        return run

    def _run_warm_up(self, settings: SamplerSettings) -> None:
        """Warm up each chain from its own approximation, or if that exceeds its budget, from a chain that did not.

        Raises `GradientBudgetError` if no chain keeps to its budget, or if one exceeds it twice.
        """
        approximate = functools.partial(Chain.approximate_posterior, settings=settings)
        warm_up = functools.partial(Chain.run_warm_up, settings=settings)
        approximations = self._map_in_threads(approximate, self._chains if settings.jitter else self._chains[:1])
        within_budget = self._map_in_threads(warm_up, self._chains, itertools.cycle(approximations))
        adapted = [chain.approximation for chain in itertools.compress(self._chains, within_budget)]
        failed = [chain for chain, is_adapted in zip(self._chains, within_budget, strict=True) if not is_adapted]
        if not adapted or not all(self._map_in_threads(warm_up, failed, itertools.cycle(adapted))):
            raise GradientBudgetError

    def _require_same_density(self, target: Target, point: Array, absolute_tolerance: float) -> None:
        """Raise `UntranslatableError` unless JAX reproduces PyTensor's log density at `point`, with a gradient."""
        expected = target.log_density_at(point)
        actual, gradient, _ = self._chains[0].compute_derivatives(point, point)
        is_same = np.isclose(actual, expected, _DENSITY_TOLERANCE, absolute_tolerance) and np.isfinite(gradient).all()
        if np.isfinite(expected) and not is_same:
            raise UntranslatableError(f"JAX's log density is {actual}, not {expected}, or its gradient is not finite")

    def _map_in_threads[Out](self, function: Callable[..., Out], *arguments: Iterable[object]) -> list[Out]:
        """Return `map(function, *arguments)` as a list, with a thread for each chain. An exception stops all chains."""
        with ThreadPoolExecutor(len(self._chains)) as pool:
            try:
                return list(pool.map(np.errstate(all="ignore")(function), *arguments))  # a trial point may overflow
            except BaseException:  # Ctrl-C, or one chain's failure
                self._stop_event.set()
                raise
