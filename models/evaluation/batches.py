"""Batches, which hold one value for each of S states, and random draws for a batch.

A batch is an array (S, ...) if its values can be stacked, and otherwise a `RaggedBatch`. A random generator's batch is
a `GeneratorBatch`.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.distributions.custom import CustomDistRV
from pytensor.graph import Apply, FunctionGraph, rewrite_graph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor.random.basic import CategoricalRV, MvNormalRV

from bayestwin.models.numerics.arrays import Array, Tensor


@dataclass(frozen=True)
class GeneratorBatch:
    """One generator `rng` for a batch of `size` states. It is indexed as an array of generators would be."""

    rng: np.random.Generator
    size: int

    @property
    def shape(self) -> tuple[int]:
        return (self.size,)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int | slice) -> GeneratorBatch | np.random.Generator:
        if isinstance(index, slice):
            return replace(self, size=len(range(self.size)[index]))
        return self.rng.spawn(1)[0]  # PyTensor copies a generator before it draws, so each state needs its own


class RaggedBatch(list[Any]):
    """A list with a value for each state, for values that differ in shape or are not arrays, as sparse matrices."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of states, followed by the shape of the first state's value."""
        return (len(self), *getattr(self[0], "shape", ()))


def stack_states(values: Sequence[Any]) -> Array | RaggedBatch:
    """Return the batch that holds each of `values` as one state."""
    if all(isinstance(value, np.ndarray | np.generic) and value.shape == values[0].shape for value in values):
        return np.stack(values)
    return RaggedBatch(values)


def count_states(values: Sequence[Any], batched: Sequence[bool]) -> int:
    """Return the number of states, from the first of `values` that is marked in `batched`."""
    return len(values[batched.index(True)])


def get_state(batch: Any, index: int) -> Any:
    """Return the value of `batch` at the state `index`. A scalar is a 0-dimensional array, as PyTensor expects."""
    return batch[index, ...] if isinstance(batch, np.ndarray) else batch[index]


def select_states(batch: Any, indices: NDArray[np.intp]) -> Any:
    """Return the part of `batch` for the states at `indices`."""
    if isinstance(batch, GeneratorBatch):
        return batch[: len(indices)]
    if isinstance(batch, RaggedBatch):
        return stack_states([batch[index] for index in indices])
    return batch[indices]


def draw_batch(node: Apply, inputs: list[Any], batched: list[bool]) -> tuple[GeneratorBatch, Array] | None:
    """Return the generator and one draw for each state from a random variable's `node`, as its batching rule.

    `inputs` are the generator, the size and the parameters, and `batched` marks those with an axis of states. The
    result is None if the states must be drawn one at a time, as for a user's `random` function, which may not expect
    that axis.
    """
    operation = node.op
    generators, size, *parameters = inputs
    _, is_size_batched, *batched_parameters = batched
    if not isinstance(generators, GeneratorBatch) or is_size_batched or isinstance(operation, CustomDistRV):
        return None
    parameters = [
        np.asarray(parameter) if is_batched else np.asarray(parameter)[None]
        for parameter, is_batched in zip(parameters, batched_parameters, strict=True)
    ]
    if size is None:
        pairs = zip(parameters, operation.ndims_params, strict=True)
        size = np.broadcast_shapes(*(parameter.shape[1 : parameter.ndim - core_ndim] for parameter, core_ndim in pairs))
    shape = (len(generators), *map(int, size))
    if isinstance(operation, CategoricalRV):  # invert the CDF, as its own method loops in Python over every entry
        is_below = np.cumsum(parameters[0], axis=-1)[..., :-1] < generators.rng.random((*shape, 1))
        return generators, is_below.sum(axis=-1, dtype=operation.dtype)
    # After an exception, the draws are made one state at a time, which succeeds or raises PyTensor's own error.
    with contextlib.suppress(TypeError, ValueError, IndexError):
        draws = np.asarray(operation.rng_fn(generators.rng, *parameters, shape), dtype=operation.dtype)
        if draws.shape[: draws.ndim - operation.ndim_supp] == shape:
            return generators, draws
    return None


def rewrite_multivariate_normals(variables: list[Tensor]) -> list[Tensor]:
    """Return `variables` with each draw of N(μ, Σ) rewritten as μ + Lε, for the Cholesky factor L and ε ~ N(0, I).

    If the model supplied L, PyTensor then uses it, and does not factor LLᵀ again.
    """
    graph = FunctionGraph(outputs=variables, copy_inputs=False)
    if not any(isinstance(node.op, MvNormalRV) for node in graph.apply_nodes):
        return variables
    in2out(node_rewriter([MvNormalRV])(_build_affine_draw)).rewrite(graph)
    return list(rewrite_graph(graph).outputs)


def _build_affine_draw(graph: FunctionGraph, node: Apply) -> list[Tensor]:
    """Return the next generator and μ + Lε, to replace the outputs of a multivariate normal's `node`."""
    rng, _, mean, covariance = node.inputs
    shape = rewrite_graph(node.outputs[1].shape, include=["ShapeOpt", "canonicalize"], clone=True)
    next_rng, noise = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
    draw = mean + pt.matvec(pt.linalg.cholesky(covariance), noise)
    return [next_rng, pt.specify_shape(draw, node.outputs[1].type.shape)]
