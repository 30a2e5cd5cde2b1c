"""Batching rules: PyTensor's commonest operations on NumPy arrays, of which some have a first axis of states.

PyTensor's own `vectorize_graph` takes longer to build such a graph than a whole check may take, and then loops in
Python over each small matrix. A rule that returns None or raises an exception leaves its node to PyTensor.
"""

import functools
import math
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pytensor import scalar
from pytensor.graph import Apply, Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape, SpecifyShape
from scipy import sparse
from scipy.linalg import solve_triangular

from bayestwin.models.evaluation.batches import count_states, draw_batch
from bayestwin.models.evaluation.transforms import compute_cholesky
from bayestwin.models.numerics.arrays import Array

type Rule = Callable[[Apply, list[Any], list[bool]], Any]
"""A function from a node, its input values, and which of those are batched, to its output."""

_ELEMENTWISE_FUNCTIONS: dict[type, Any] = {
    scalar.Add: lambda *terms: functools.reduce(np.add, terms),
    scalar.Mul: lambda *factors: functools.reduce(np.multiply, factors),
    scalar.Second: lambda template, value: np.broadcast_arrays(template, value)[1],
    scalar.Cast: lambda value: value,
    scalar.Identity: lambda value: value,
    scalar.Clip: lambda value, low, high: np.where(value < low, low, np.where(value > high, high, value)),
    scalar.Softplus: lambda value: np.logaddexp(0, value),
}


def find_rule(operation: Op) -> Rule | None:
    """Return the batching rule for `operation`, or None if it has none."""
    rules = _MATRIX_RULES if isinstance(operation, Blockwise) else _RULES | _MATRIX_RULES
    core_operation = getattr(operation, "core_op", operation)
    return next((rule for types, rule in rules.items() if isinstance(core_operation, types)), None)


def perform_node(node: Apply, inputs: list[Any]) -> list[Any]:
    """Return the outputs of `node` at one state's `inputs`, by the operation's own Python code."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, inputs, storage)
    return [cell[0] for cell in storage]


def _apply_elementwise(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    """Apply an elementwise operation in float64, though PyTensor stores small constants in lower precision."""
    function = _ELEMENTWISE_FUNCTIONS.get(type(node.op.scalar_op)) or _find_numpy_function(node.op.scalar_op)
    if function is None:
        return None
    if node.outputs[0].dtype.startswith("float"):
        condition_count = 1 if function is np.where else 0  # a condition keeps its type
        operands = [np.asarray(value, dtype=float) for value in inputs[condition_count:]]
        result = function(*inputs[:condition_count], *operands)
    else:
        result = np.asarray(function(*inputs), dtype=node.outputs[0].dtype)
    return None if _is_broadcast_at_runtime(node, inputs, result) else result


def _is_broadcast_at_runtime(node: Apply, inputs: list[Any], result: Array) -> bool:
    """Return whether NumPy broadcast an axis that is not statically of length 1, which PyTensor rejects."""
    for variable, value in zip(node.inputs, inputs, strict=True):
        if None in variable.type.shape:
            for axis, static_length in enumerate(variable.type.shape, start=-variable.type.ndim):
                if static_length is None and value.shape[axis] != result.shape[axis]:
                    return True
    return False


def _find_numpy_function(operation: Op) -> Callable[..., Any] | None:
    """Return the NumPy or SciPy function that `operation` names as its own, if any."""
    name, _, output_count = getattr(operation, "nfunc_spec", None) or (None, 0, 0)
    return _import_function(name) if output_count == 1 else None


@functools.cache
def _import_function(name: str) -> Any:
    return pkgutil.resolve_name(name if "." in name else f"numpy.{name}")


def _shuffle_axes(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    (value,) = inputs
    retained_axes = [0] + [axis + 1 for axis in node.op.new_order if axis != "x"]
    dropped_axes = [axis for axis in range(value.ndim) if axis not in retained_axes]
    shape = [1 if axis == "x" else value.shape[axis + 1] for axis in node.op.new_order]
    return value.transpose(retained_axes + dropped_axes).reshape(len(value), *shape)


def _reduce_axes(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    (value,) = inputs
    function = _find_numpy_function(node.op)
    if function is None:
        return None
    axes = range(value.ndim - 1) if node.op.axis is None else node.op.axis
    result = function(value, axis=tuple(axis + 1 for axis in axes))
    return result if result.dtype.kind == np.dtype(node.outputs[0].dtype).kind else None


def _accumulate_axis(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    function = np.cumsum if node.op.mode == "add" else np.cumprod
    return function(inputs[0], axis=node.op.axis + 1)


def _gather_entries(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    """Run an operation that only moves entries once, on their positions, and then gather the entries."""
    state_count = count_states(inputs, batched)
    if isinstance(node.op, subtensor.Subtensor | subtensor.AdvancedSubtensor) and any(batched[1:]):
        source = inputs[0] if batched[0] else np.broadcast_to(inputs[0], (state_count, *inputs[0].shape))
        batch_index = _create_batch_index(node.op, state_count, inputs[1:], batched[1:])
        return None if batch_index is None else source[batch_index]
    source_count = len(inputs) if isinstance(node.op, basic.Join | basic.MakeVector) else 1
    if any(batched[source_count:]):
        return None
    arguments = list(inputs)
    columns = []
    offset = 0
    for index in range(source_count):
        shape = inputs[index].shape[1:] if batched[index] else inputs[index].shape
        size = math.prod(shape)
        arguments[index] = np.arange(offset, offset + size).reshape(shape)
        columns.append(np.broadcast_to(inputs[index], (state_count, *shape)).reshape(state_count, size))
        offset += size
    source = columns[0] if len(columns) == 1 else np.hstack(columns)
    results = tuple(
        source[:, _to_flat_index(positions)].reshape(state_count, *np.shape(positions))
        for positions in perform_node(node, arguments)
    )
    return results if len(results) > 1 else results[0]


def _scatter_entries(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    """Compute x[index] = y, or x[index] += y."""
    x, y, *indices = inputs
    state_count = count_states(inputs, batched)
    shape = x.shape[1:] if batched[0] else x.shape
    result = np.broadcast_to(x, (state_count, *shape)).astype(np.result_type(x, y), order="C")
    adds_duplicates = not (node.op.set_instead_of_inc or getattr(node.op, "ignore_duplicates", False))
    if result.dtype.kind != x.dtype.kind:
        return None
    if any(batched[2:]):
        index = _create_batch_index(node.op, state_count, indices, batched[2:])
        y_ndim = y.ndim - 1 if batched[1] else y.ndim  # at one state
        if index is None or not adds_duplicates or y_ndim != result[index].ndim - 1:
            return None
        np.add.at(result, index, y)
        return result

    reader = _create_reader(node.op, node.inputs[0].type, *(source.type for source in node.inputs[2:]))
    (positions,) = perform_node(reader, [np.arange(math.prod(shape)).reshape(shape), *indices])
    if batched[1]:
        y = _expand_batch(y, np.ndim(positions) + 1)
    y = np.broadcast_to(y, (state_count, *np.shape(positions))).reshape(state_count, np.size(positions))
    flat_result = result.reshape(state_count, math.prod(shape))
    flat_index = _to_flat_index(positions)
    if node.op.set_instead_of_inc:
        flat_result[:, flat_index] = y
    elif isinstance(flat_index, slice) or not adds_duplicates:
        flat_result[:, flat_index] += y
    else:
        flat_result += y @ sparse.eye_array(flat_result.shape[1], dtype=result.dtype, format="csr")[flat_index]
    return result


@functools.cache  # a search runs the same few nodes thousands of times
def _create_reader(operation: Op, *input_types: Any) -> Apply:
    """Return a node that reads the entries which `operation` writes."""
    reader = subtensor.Subtensor if isinstance(operation, subtensor.IncSubtensor) else subtensor.AdvancedSubtensor
    return reader(operation.idx_list).make_node(*(input_type() for input_type in input_types))


def _to_flat_index(positions: NDArray[np.int_]) -> slice | NDArray[np.int_]:
    """Return flat `positions` as an index: a slice if they are consecutive."""
    flat = np.ravel(positions).astype(int)
    return slice(flat[0], flat[-1] + 1) if len(flat) and (np.diff(flat) == 1).all() else flat


def _create_batch_index(
    operation: Op, state_count: int, indices: list[Any], batched: list[bool]
) -> tuple[Any, ...] | None:
    """Return an index that applies each state's own integer `indices` to its leading axes, as in `means[labels]`."""
    leading = operation.idx_list[: len(indices)]
    trailing = operation.idx_list[len(indices) :]
    if list(leading) != list(range(len(indices))) or any(entry != slice(None) for entry in trailing):
        return None
    if any(np.asarray(index).dtype == bool for index in indices):
        return None
    arrays = [np.arange(state_count)]
    arrays += [
        index if is_batched else np.asarray(index)[None] for index, is_batched in zip(indices, batched, strict=True)
    ]
    ndim = max(array.ndim for array in arrays)
    return tuple(_expand_batch(array, ndim) for array in arrays)


def _expand_batch(batch: NDArray[Any], ndim: int) -> NDArray[Any]:
    """Return `batch` with axes of length 1 inserted after the axis of states, until it has `ndim` axes."""
    new_axes = (1,) * (ndim - batch.ndim)
    return batch.reshape(len(batch), *new_axes, *batch.shape[1:])


def _check_conditions(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    value, *conditions = inputs
    if not all(map(np.all, conditions)):
        return None
    return value if batched[0] else np.broadcast_to(value, (count_states(inputs, batched), *np.shape(value)))


def _check_shape(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    value, *lengths = inputs
    if any(batched[1:]):
        return None
    pairs = zip(lengths, value.shape[1:], strict=True)
    return value if all(expected is None or expected == length for expected, length in pairs) else None


def _multiply_matrices(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    a, b = inputs
    if not batched[0] and a.ndim == 2 and b.shape[-1] == 1:  # one large product, not many small ones
        return (b[..., 0] @ a.T)[..., None]
    if not batched[1] and b.ndim == 2:
        return np.tensordot(a, b, 1)
    return a @ b


def _factor_cholesky(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    is_lower = getattr(node.op, "core_op", node.op).lower
    return compute_cholesky(inputs[0]) if is_lower else compute_cholesky(inputs[0].mT).mT


def _solve_triangular_system(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    operation = getattr(node.op, "core_op", node.op)
    a, b = inputs
    b = b[..., None] if operation.b_ndim == 1 else b
    size = a.shape[-1]
    if operation.unit_diagonal or b.shape[-2] != size:
        return None
    is_regular = np.diagonal(a, axis1=-2, axis2=-1).all(axis=-1)
    if not batched[0] and a.size == size**2 and is_regular.all():
        columns = np.moveaxis(b, -2, 0)
        matrix = a.reshape(size, size)
        solution = solve_triangular(matrix, columns.reshape(size, -1), lower=operation.lower, check_finite=False)
        x = np.moveaxis(solution.reshape(columns.shape), 0, -2)
    else:  # forward or back substitution, on one row of every system at a time
        x = np.zeros(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
        for row in range(size) if operation.lower else reversed(range(size)):
            known = slice(row) if operation.lower else slice(row + 1, None)
            known_sum = np.einsum("...j,...jk->...k", a[..., row, known], x[..., known, :])
            x[..., row, :] = (b[..., row, :] - known_sum) / a[..., row, row, None]
        x[np.broadcast_to(~is_regular, x.shape[:-2])] = np.nan
    return x[..., 0] if operation.b_ndim == 1 else x


def _solve_general_system(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    operation = getattr(node.op, "core_op", node.op)
    a, b = inputs
    if operation.assume_a != "gen":  # only one triangle of the matrix may then be meant
        return None
    x = np.linalg.solve(_mask_singular(a), b[..., None] if operation.b_ndim == 1 else b)
    return x[..., 0] if operation.b_ndim == 1 else x


def _invert_matrices(node: Apply, inputs: list[Any], batched: list[bool]) -> Any:
    return np.linalg.inv(_mask_singular(inputs[0]))


def _mask_singular(matrices: Array) -> Array:
    """Return `matrices` with NaN for those that are singular, for which NumPy would reject the whole batch."""
    is_singular = np.linalg.slogdet(matrices)[0] == 0
    return np.where(is_singular[..., None, None], np.nan, matrices)


_GATHERING_OPERATIONS = (
    subtensor.Subtensor,
    subtensor.AdvancedSubtensor,
    Reshape,
    basic.Alloc,
    basic.ExtractDiag,
    basic.Join,
    basic.MakeVector,
    basic.Split,
)
_RULES: dict[Any, Rule] = {
    Elemwise: _apply_elementwise,
    DimShuffle: _shuffle_axes,
    CAReduce: _reduce_axes,
    RandomVariable: draw_batch,
    extra_ops.CumOp: _accumulate_axis,
    _GATHERING_OPERATIONS: _gather_entries,
    (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor): _scatter_entries,
    CheckAndRaise: _check_conditions,
    SpecifyShape: _check_shape,
    (basic.ScalarFromTensor, basic.TensorFromScalar): lambda node, inputs, batched: inputs[0],
}
_MATRIX_RULES: dict[Any, Rule] = {  # these take any leading axes
    Dot: _multiply_matrices,
    Cholesky: _factor_cholesky,
    SolveTriangular: _solve_triangular_system,
    Solve: _solve_general_system,
    MatrixInverse: _invert_matrices,
}
