"""A target's log density as a JAX function of the point and the data.

The data are arguments, so compiled code holds none of them, and serves every model of the same graph and shapes.
Two rewrites make it faster:

- A solve with a constant triangular factor becomes a product. A call to LAPACK stops XLA from compiling a whole chain
  as one loop, which makes a small model three times as slow.
- A small table is padded to a fixed number of rows. JAX compiles for each shape, and on a small table compiling takes
  longer than sampling.
"""

import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import pytensor.tensor as pt
from pytensor.compile import get_mode
from pytensor.graph import Apply, Constant, FunctionGraph, Op, clone_replace
from pytensor.graph.basic import equal_computations
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot, Sum

from bayestwin.models.evaluation.graphs import create_numpy_function, without_compiler
from bayestwin.models.evaluation.transforms import Mask
from bayestwin.models.numerics.arrays import Array, Tensor
from bayestwin.models.sampling.jax_dispatch import jax_funcify
from bayestwin.models.sampling.target import Target, has_ignored_duplicates

_PADDED_ROW_COUNT = 64  # up to this many, the cost of a row is negligible beside that of NUTS itself


class UntranslatableError(Exception):
    """JAX lacks one of the model's operations or its derivatives, or gives it another value than PyTensor does."""


@dataclass(frozen=True, eq=False)
class JaxLogDensity:
    """A log density that takes its data as arguments. JAX compiles once for each instance."""

    graph: FunctionGraph  # from the point and the data
    function: Callable[..., Sequence[jax.Array]]

    def __call__(self, point: jax.Array, data: Sequence[jax.Array]) -> jax.Array:
        """Return the log density at `point` (P,), given the arrays in `data`."""
        return self.function(point, *data)[0]


class Translation(NamedTuple):
    """A target's log density on JAX, and a function that returns the current values of its data arguments."""

    log_density: JaxLogDensity
    read_data: Callable[[], Sequence[Array | Mask]]


_recent_densities: deque[JaxLogDensity] = deque(maxlen=32)  # enough for a study's grid, and little memory


@without_compiler
def translate(target: Target) -> Translation:
    """Translate a log density from PyTensor to JAX.

    Parameters
    ----------
    target
        The model's log density.

    Returns
    -------
    Translation
        Its `log_density` is a recent target's if their graphs are equal, so that compiled code is reused.
    """
    if has_ignored_duplicates([target.log_density]):
        raise UntranslatableError("JAX has no inc_subtensor with ignore_duplicates=True")
    graph = FunctionGraph(outputs=[target.log_density], copy_inputs=False)
    get_mode("JAX").optimizer.rewrite(graph)
    _replace_constant_solves(graph, target.point)
    data = _find_data(graph, target.point)
    arguments = [variable.type() for variable in data]
    outputs = clone_replace(graph.outputs, dict(zip(data, arguments, strict=True)))
    graph = FunctionGraph([target.point, *arguments], outputs)
    read_data = create_numpy_function([], data)
    row_count = max((length or 0 for variable in data for length in variable.type.shape), default=0)
    padded_graph = _pad_graph(graph, row_count)
    if padded_graph is None:
        return Translation(_get_or_create_density(graph), read_data)
    return Translation(_get_or_create_density(padded_graph), lambda: _pad_data(read_data(), row_count))


def _find_data(graph: FunctionGraph, point: Tensor) -> list[Tensor]:
    """Return the last values in `graph` that do not depend on `point`. They are computed once, not at every step.

    An integer constant may be a shape, so it stays in the graph unless only elementwise operations use it.
    """
    dependent: set[Tensor] = {point}
    consumers: dict[Tensor, list[Op]] = {}
    for node in graph.toposort():
        if not dependent.isdisjoint(node.inputs):
            dependent.update(node.outputs)
            for variable in node.inputs:
                if variable not in dependent and isinstance(variable.type, TensorType):
                    consumers.setdefault(variable, []).append(node.op)

    def is_static(variable: Tensor) -> bool:
        is_integer_constant = isinstance(variable, Constant) and not variable.dtype.startswith("float")
        return is_integer_constant and not all(isinstance(op, Elemwise) for op in consumers[variable])

    return [variable for variable in consumers if not is_static(variable)]


def _get_or_create_density(graph: FunctionGraph) -> JaxLogDensity:
    """Return a recent log density whose graph equals `graph`, or else a new one."""
    input_types = [source.type for source in graph.inputs]
    for density in list(_recent_densities):
        recent = density.graph
        has_same_inputs = [source.type for source in recent.inputs] == input_types
        if has_same_inputs and equal_computations(recent.outputs, graph.outputs, recent.inputs, graph.inputs):
            return density
    with warnings.catch_warnings(), jax.enable_x64():
        warnings.filterwarnings("ignore", "Skipping .* Op")  # assertions on shapes, which JAX checks as it traces
        density = JaxLogDensity(graph, jax_funcify(graph))
    _recent_densities.append(density)
    return density


def _replace_constant_solves(graph: FunctionGraph, point: Tensor) -> None:
    """Rewrite (sL)⁻¹b in `graph` as L⁻¹b / s, if L does not depend on `point`. L⁻¹ is then computed once."""

    def is_fixed(variable: Tensor) -> bool:
        return point not in ancestors([variable])

    def build_product(graph: FunctionGraph, node: Apply) -> list[Tensor] | None:
        matrix, right_side = node.inputs
        factors = matrix.owner.inputs if matrix.owner and matrix.owner.op == pt.mul else [matrix]
        scalars = [factor.squeeze() for factor in factors if factor.type.shape == (1, 1)]
        matrices = [factor for factor in factors if factor.type.shape != (1, 1)]
        if len(matrices) != 1 or not is_fixed(matrices[0]) or is_fixed(right_side) or node.op.unit_diagonal:
            return None
        inverse = pt.linalg.solve_triangular(matrices[0], pt.identity_like(matrices[0]), lower=node.op.lower)
        return [inverse @ right_side / math.prod(scalars)]

    in2out(node_rewriter([SolveTriangular])(build_product)).rewrite(graph)


def _pad_graph(graph: FunctionGraph, row_count: int) -> FunctionGraph | None:
    """Return `graph` as a function of the point and of the arrays from `_pad_data`.

    The result is None unless the table is small and sums are the only operations that combine its rows.
    """
    lengths = {length for variable in graph.variables for length in getattr(variable.type, "shape", ())}
    if not 1 < row_count < _PADDED_ROW_COUNT or not lengths.isdisjoint({_PADDED_ROW_COUNT, None}):
        return None
    # From here on, an axis holds rows if and only if its length is _PADDED_ROW_COUNT.
    point, *data = graph.inputs
    row_mask = pt.tensor("row_mask", shape=(_PADDED_ROW_COUNT,), dtype="bool")
    padded = {}
    for variable in data:
        shape = [_PADDED_ROW_COUNT if length == row_count else length for length in variable.type.shape]
        padded[variable] = variable.type.clone(shape=shape)()
    for node in graph.toposort():
        inputs = [padded.get(variable, variable) for variable in node.inputs]
        if isinstance(node.op, Sum):
            inputs = [_mask_padding(inputs[0], node.op.axis, row_mask)]
        elif not _is_rowwise(node.op, [getattr(variable.type, "shape", ()) for variable in inputs]):
            return None
        padded.update(zip(node.outputs, node.op.make_node(*inputs).outputs, strict=True))
    outputs = [padded.get(output, output) for output in graph.outputs]
    return FunctionGraph([point, *map(padded.get, data), row_mask], outputs)


def _pad_data(data: list[Array], row_count: int) -> list[Array | Mask]:
    """Return `data` padded with copies of the last row, which keep every value finite, and then the real rows' mask."""
    row_indices = np.minimum(np.arange(_PADDED_ROW_COUNT), row_count - 1)
    padded_data = []
    for array in data:
        indices = [row_indices if length == row_count else np.arange(length) for length in np.shape(array)]
        padded_data.append(array[np.ix_(*indices)])
    return [*padded_data, np.arange(_PADDED_ROW_COUNT) < row_count]


def _is_rowwise(operation: Op, shapes: list[tuple[int, ...]]) -> bool:
    """Return whether `operation`, on padded inputs of these `shapes`, treats each row separately."""
    if not any(_PADDED_ROW_COUNT in shape for shape in shapes) or isinstance(operation, DimShuffle):
        return True
    if isinstance(operation, Elemwise):  # unless the rows are paired with a parameter of their unpadded length
        return all(len(set(lengths) - {1}) <= 1 for lengths in zip(*shapes, strict=True))
    return isinstance(operation, Dot) and _PADDED_ROW_COUNT not in {shapes[0][-1], shapes[1][0]}


def _mask_padding(terms: Tensor, summed_axes: tuple[int, ...] | None, row_mask: Tensor) -> Tensor:
    """Return `terms` with 0 outside `row_mask`, along any of the `summed_axes` (None for all) that holds rows."""
    for axis in range(terms.ndim) if summed_axes is None else summed_axes:
        if terms.type.shape[axis] == _PADDED_ROW_COUNT:
            aligned_mask = row_mask.dimshuffle([0 if index == axis else "x" for index in range(terms.ndim)])
            terms = pt.switch(aligned_mask, terms, 0)
    return terms
