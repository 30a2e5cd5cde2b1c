"""The two functions that JAX compiles: a log density's derivatives, and a chunk of draws by BlackJAX's NUTS."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc.hmc import HMCState
from jax.stages import Compiled

from bayestwin.models.sampling.cache import compile_with_cache
from bayestwin.models.sampling.translation import JaxLogDensity
from bayestwin.models.sampling.whitening import Whitening

type DeviceData = tuple[jax.Array, ...]
"""The data arguments of a `JaxLogDensity`."""

MAX_CHUNK_SIZE = 1024  # draws in one call: enough to make the call's overhead negligible
_STEP_JITTER = 0.2  # relative; on a whitened normal, one fixed step size can resonate and hide every U-turn
_INVERSE_GOLDEN_RATIO = 0.6180339887498949  # its multiples modulo 1 are a low-discrepancy sequence


class ChainState(NamedTuple):
    """All that passes from one draw to the next, so that a chain does not depend on where its chunks end."""

    hmc_state: HMCState  # in whitened coordinates
    step_size_state: DualAveragingAdaptationState
    seed: jax.Array
    draw_count: jax.Array  # so far; it indexes the random keys


class Trace(NamedTuple):
    """The positions and statistics of n draws, each with one row for a draw."""

    position: jax.Array  # whitened, (n, P)
    gradient: jax.Array  # whitened, (n, P)
    diverging: jax.Array
    energy: jax.Array
    tree_depth: jax.Array
    step_size: jax.Array
    n_steps: jax.Array  # leapfrog steps, each one gradient evaluation
    lp: jax.Array  # the log density


class Kernels(NamedTuple):
    """`compute_derivatives` and `sample_chunk`, compiled for one log density. They take the remaining arguments."""

    compute_derivatives: Compiled
    sample_chunk: Compiled


@functools.lru_cache(maxsize=32)  # as many log densities as `translation` caches
def compile_kernels(log_density: JaxLogDensity, data_types: tuple[jax.ShapeDtypeStruct, ...], size: int) -> Kernels:
    """Return the kernels of `log_density` in float64 for the CPU, for `data_types` and a point of `size` parameters."""
    scalar = jax.ShapeDtypeStruct((), "float64")
    integer = jax.ShapeDtypeStruct((), "int64")
    boolean = jax.ShapeDtypeStruct((), "bool")
    vector = jax.ShapeDtypeStruct((size,), "float64")
    whitening = Whitening(vector, jax.ShapeDtypeStruct((size, size), "float64"))
    step_size_state = DualAveragingAdaptationState(scalar, scalar, integer, scalar, scalar)
    state = ChainState(HMCState(vector, scalar, vector), step_size_state, jax.ShapeDtypeStruct((2,), "uint32"), integer)
    with jax.enable_x64(), jax.default_device("cpu"):
        return Kernels(
            compile_with_cache(compute_derivatives.trace(log_density, data_types, vector, vector)),
            compile_with_cache(sample_chunk.trace(log_density, data_types, whitening, state, integer, scalar, boolean)),
        )


@functools.partial(jax.jit, static_argnames="log_density", inline=True)
def _compute_value_and_gradient(
    log_density: JaxLogDensity, data: DeviceData, point: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the log density and its gradient (P,). It is jitted so that both kernels share one trace."""
    value, gradient = jax.value_and_grad(log_density)(point, data)
    return value, gradient


@functools.partial(jax.jit, static_argnames="log_density")
def compute_derivatives(
    log_density: JaxLogDensity, data: DeviceData, point: jax.Array, direction: jax.Array
) -> jax.Array:
    """Return one array (1 + 2P,): `log_density` at `point` and `data`, its gradient, and its Hessian · `direction`."""
    function = functools.partial(_compute_value_and_gradient, log_density, data)
    (value, gradient), (_, hessian_product) = jax.jvp(function, [point], [direction])
    return jnp.concatenate([value[None], gradient, hessian_product])


@functools.partial(jax.jit, static_argnames="log_density")
def sample_chunk(
    log_density: JaxLogDensity,
    data: DeviceData,
    whitening: Whitening,
    state: ChainState,
    draws: jax.Array,
    target_accept: jax.Array,
    is_tuning: jax.Array,
) -> tuple[ChainState, Trace]:
    """Continue a chain of NUTS in whitened coordinates.

    Parameters
    ----------
    log_density, data
        The target distribution.
    whitening
        The map from the chain's coordinates to a point.
    state
        The chain after its last draw.
    draws
        The number of draws, up to `MAX_CHUNK_SIZE`.
    target_accept, is_tuning
        If `is_tuning`, dual averaging (Hoffman and Gelman, 2014) adapts the step size towards that acceptance rate.

    Returns
    -------
    ChainState, Trace
        The trace has `MAX_CHUNK_SIZE` rows, of which the first `draws` are filled.
    """
    transition = blackjax.nuts.build_kernel()
    _, update_step_size, _ = dual_averaging_adaptation(target_accept)
    key = jax.random.wrap_key_data(state.seed, impl="threefry2x32")
    centre, scale_matrix = whitening
    size = len(centre)

    @jax.custom_gradient
    def compute_whitened_log_density(z: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        value, gradient = _compute_value_and_gradient(log_density, data, centre + scale_matrix @ z)
        return value, lambda cotangent: cotangent * (gradient @ scale_matrix)

    def draw_row(row_index: jax.Array, carry: tuple[ChainState, Trace]) -> tuple[ChainState, Trace]:
        (hmc_state, step_size_state, seed, draw_count), trace = carry
        step_size = jnp.exp(jnp.where(is_tuning, step_size_state.log_step_size, step_size_state.log_step_size_avg))
        jittered_step_size = step_size * (1 + _STEP_JITTER * (2 * (draw_count * _INVERSE_GOLDEN_RATIO % 1) - 1))
        draw_key = jax.random.fold_in(key, draw_count)
        hmc_state, info = transition(
            draw_key, hmc_state, compute_whitened_log_density, jittered_step_size, jnp.ones(size)
        )
        adapted_state = update_step_size(step_size_state, info.acceptance_rate)
        step_size_state = jax.tree.map(functools.partial(jnp.where, is_tuning), adapted_state, step_size_state)
        row = Trace(
            position=hmc_state.position,
            gradient=hmc_state.logdensity_grad,
            diverging=info.is_divergent,
            energy=info.energy,
            tree_depth=info.num_trajectory_expansions,
            step_size=step_size,
            n_steps=info.num_integration_steps,
            lp=hmc_state.logdensity,
        )
        next_state = ChainState(hmc_state, step_size_state, seed, draw_count + 1)
        return next_state, jax.tree.map(lambda rows, value: rows.at[row_index].set(value), trace, row)

    vectors = jnp.zeros((MAX_CHUNK_SIZE, size))
    floats = jnp.zeros(MAX_CHUNK_SIZE)
    integers = floats.astype(int)
    empty_trace = Trace(vectors, vectors, floats.astype(bool), floats, integers, floats, integers, floats)
    result: tuple[ChainState, Trace] = jax.lax.fori_loop(0, draws, draw_row, (state, empty_trace))
    return result
