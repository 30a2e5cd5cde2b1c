"""An interpreter that evaluates a PyTensor graph at many states at once, with nothing compiled.

A value is *batched* if its first axis counts states. The others are the same at every state, and are computed once.
Each value is the one that PyTensor would compute, except that small constants keep float64's precision. Where
PyTensor would raise an exception, so does the interpreter.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional import IfElse
from pytensor.graph import Apply, Constant, Op
from pytensor.graph.traversal import ancestors, graph_inputs, toposort, walk
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from bayestwin.models.evaluation.batches import (
    GeneratorBatch,
    RaggedBatch,
    count_states,
    get_state,
    select_states,
    stack_states,
)
from bayestwin.models.evaluation.graphs import NUMPY_MODE, create_numpy_function, without_compiler
from bayestwin.models.evaluation.rules import find_rule, perform_node
from bayestwin.models.numerics.arrays import Array, Tensor

_MAX_CHUNK_ENTRIES = 2_000_000  # over all of a graph's intermediate values: 16 MB, which a processor's cache can hold
_FIRST_CHUNK_SIZE = 2  # states, from which `entries_per_state` is measured
_SCAN_MODE = NUMPY_MODE.including("ShapeOpt", "canonicalize", "scan")

type Outputs = tuple[list[Any], list[bool]]
"""Values, and whether each is batched."""


class Program:
    """A function from the values of a graph's inputs to those of its outputs.

    Parameters
    ----------
    inputs
        The variables whose values each call supplies.
    outputs
        The variables to compute. Any subgraph that depends on no input is computed once, here.

    Attributes
    ----------
    entries_per_state : int
        The number of intermediate array entries for one state, or 0 until a call has measured it.
    """

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._inputs = list(inputs)
        self._outputs = list(outputs)
        self._constants = {
            source: copy.copy(source.data) if isinstance(source, Constant) else source.get_value()
            for source in graph_inputs(outputs, blockers=inputs)
            if source not in self._inputs
        }
        self.entries_per_state = 0
        self._steps: list[_Step] = []
        for step in _create_steps(self._inputs, self._outputs):
            if all(source in self._constants for source in step.inputs):
                arguments = [self._constants[source] for source in step.inputs]
                with np.errstate(all="ignore"):
                    results, _ = step.run(arguments, [False] * len(arguments))
                self._constants.update(zip(step.node.outputs, results, strict=True))
            else:
                self._steps.append(step)
        last_consumers = {source: step for step in self._steps for source in step.inputs}
        for source, step in last_consumers.items():
            if source not in self._outputs:
                step.released.append(source)

    def __call__(self, values: Sequence[Any], common_values: Sequence[Any] = ()) -> list[Array]:
        """Return the outputs, each (S, ...), from the first inputs' `values`, each (S, ...).

        The remaining inputs have the `common_values` at every state.
        """
        state_count = len(values[0])
        chunks: list[list[Array]] = []
        start = 0
        while start < state_count or not chunks:
            chunk_size = _FIRST_CHUNK_SIZE
            if self.entries_per_state:
                chunk_size = max(_MAX_CHUNK_ENTRIES // self.entries_per_state, 1)
            chunks.append(self._run_chunk([value[start : start + chunk_size] for value in values], common_values))
            start += chunk_size
        outputs = list(zip(*chunks, strict=True))
        for variable, parts in zip(self._outputs, outputs, strict=True):
            if any(isinstance(part, RaggedBatch) or part.shape[1:] != parts[0].shape[1:] for part in parts):
                raise ValueError(f"the shape of '{variable}' depends on the variables' values, so it is not one array")
        return [np.concatenate(parts) for parts in outputs]

    def run(self, inputs: list[Any], batched: list[bool]) -> Outputs:
        """Return the outputs and whether each is batched. `batched` says which `inputs` have an axis of states."""
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        batched_variables = {source for source, is_batched in zip(self._inputs, batched, strict=True) if is_batched}
        entry_count = 1
        for step in self._steps:
            arguments = [values[source] for source in step.inputs]
            results, output_batched = step.run(arguments, [source in batched_variables for source in step.inputs])
            for output, result, is_batched in zip(step.node.outputs, results, output_batched, strict=True):
                values[output] = result
                if is_batched:
                    batched_variables.add(output)
                    if not self.entries_per_state:
                        entry_count += math.prod(result.shape[1:])
            for source in step.released:  # allocating new memory would cost more than the arithmetic does
                del values[source]
        self.entries_per_state = self.entries_per_state or entry_count
        return [values[output] for output in self._outputs], [output in batched_variables for output in self._outputs]

    def _run_chunk(self, values: list[Any], common_values: Sequence[Any]) -> list[Any]:
        """Return batched outputs. An input that is the same at every state is passed once."""
        batched = [not self.entries_per_state or _is_varying(value) for value in values]
        inputs = [value if is_batched else value[0, ...] for value, is_batched in zip(values, batched, strict=True)]
        with np.errstate(all="ignore"):
            results, output_batched = self.run([*inputs, *common_values], batched + [False] * len(common_values))
        return [
            result if is_batched else np.broadcast_to(result, (len(values[0]), *np.shape(result)))
            for result, is_batched in zip(results, output_batched, strict=True)
        ]


def _is_varying(values: Any) -> bool:
    """Return whether a batch of `values` may differ between states."""
    return isinstance(values, GeneratorBatch) or not len(values) or bool((values != values[0]).any())


def _create_steps(inputs: list[Tensor], outputs: list[Tensor]) -> Iterable[_Step]:
    """Return a step for each node in topological order, except the nodes that only an `ifelse` branch needs.

    A random draw is always a step, so that all branches see the same value.
    """
    nodes = list(toposort(outputs, blockers=inputs))
    if not any(isinstance(node.op, IfElse) for node in nodes):
        return map(_Step, nodes)

    def get_required_inputs(variable: Tensor) -> list[Tensor]:
        if variable in inputs or variable.owner is None:
            return []
        return list(variable.owner.inputs[:1] if isinstance(variable.owner.op, IfElse) else variable.owner.inputs)

    random_nodes = [node for node in nodes if any(isinstance(source.type, RandomType) for source in node.inputs)]
    draws = [output for node in random_nodes for output in node.outputs]
    required = {*inputs, *walk([*outputs, *draws], get_required_inputs)}
    return [
        _ConditionalStep(node, required) if isinstance(node.op, IfElse) else _Step(node)
        for node in nodes
        if not required.isdisjoint(node.outputs)
    ]


class _Step:
    """One node of a graph. It runs by a batching rule where there is one, and otherwise by PyTensor, state by state."""

    def __init__(self, node: Apply) -> None:
        self.node = node
        self.inputs: list[Tensor] = list(node.inputs)
        self.released: list[Tensor] = []  # the values that no later step needs
        self._rule = find_rule(node.op)

    def run(self, inputs: list[Any], batched: list[bool]) -> Outputs:
        """Return the node's outputs and whether each is batched, as `Program.run` does."""
        operation = self.node.op
        if self._inner_program:
            return self._inner_program.run(inputs, batched)
        output_batched = [any(batched)] * len(self.node.outputs)
        if RaggedBatch in map(type, inputs):
            return self._run_each_state(inputs, batched), output_batched
        if isinstance(operation, Shape | Shape_i) and batched[0]:
            return perform_node(self.node, [np.empty(inputs[0].shape[1:])]), [False]
        with contextlib.suppress(IndexError, ValueError):  # PyTensor then decides whether it is an error
            results = self._run_batch(inputs, batched)
            if results is not None:
                return results, output_batched
        if any(batched):
            return self._run_each_state(inputs, batched), output_batched
        return self._run_single_state(inputs), output_batched

    def _run_batch(self, inputs: list[Any], batched: list[bool]) -> list[Any] | None:
        """Return the outputs at all states, or None if no rule applies."""
        if self._rule and (any(batched) or isinstance(self.node.op, Elemwise)):
            result = self._rule(self.node, inputs, batched)
            if result is not None:
                return list(result) if len(self.node.outputs) > 1 else [np.asarray(result)]
        return self._run_blockwise(inputs, batched) if isinstance(self.node.op, Blockwise) else None

    def _run_blockwise(self, inputs: list[Any], batched: list[bool]) -> list[Any] | None:
        """Run the core operation, with the node's own leading axes counted as more states."""
        signatures = self.node.op.inputs_sig
        leading_shapes = [value.shape[: value.ndim - len(core)] for value, core in zip(inputs, signatures, strict=True)]
        shape = np.broadcast_shapes(*leading_shapes)
        arguments = []
        core_batched = []
        for value, leading_shape, is_batched in zip(inputs, leading_shapes, batched, strict=True):
            core_shape = value.shape[len(leading_shape) :]
            core_batched.append(is_batched or math.prod(leading_shape) != 1)
            if core_batched[-1]:
                arguments.append(np.broadcast_to(value, shape + core_shape).reshape(math.prod(shape), *core_shape))
            else:
                arguments.append(value.reshape(core_shape))
        results, output_batched = self._core_program.run(arguments, core_batched)
        if RaggedBatch in map(type, results):
            return None
        return [
            result.reshape(shape + result.shape[1:]) if is_batched else np.broadcast_to(result, shape + result.shape)
            for result, is_batched in zip(results, output_batched, strict=True)
        ]

    def _run_each_state(self, inputs: list[Any], batched: list[bool]) -> list[Any]:
        by_state = []
        for index in range(count_states(inputs, batched)):
            pairs = zip(inputs, batched, strict=True)
            state = [get_state(value, index) if is_batched else value for value, is_batched in pairs]
            by_state.append(self.run(state, [False] * len(state))[0])
        generators = next((value for value in inputs if isinstance(value, GeneratorBatch)), None)
        return [
            generators if isinstance(output.type, RandomType) else stack_states(values)
            for output, values in zip(self.node.outputs, zip(*by_state, strict=True), strict=True)
        ]

    def _run_single_state(self, inputs: list[Any]) -> list[Any]:
        try:
            return self._pytensor_function(inputs)
        except Exception as error:
            sources = ancestors(self.inputs, blockers=[source for source in self.inputs if source.name])
            names = ", ".join(sorted({source.name for source in sources if source.name})) or "constants"
            error.add_note(f"The model raised this in its {type(self.node.op).__name__} operation, on {names}.")
            raise

    @functools.cached_property
    def _inner_program(self) -> Program | None:
        """The program of the operation's subgraph, or None if it has none or contains a scan.

        PyTensor runs a subgraph with a scan, as it stores only the iterations that are needed.
        """
        operation = self.node.op
        if not isinstance(operation, OpFromGraph):
            return None
        if any(isinstance(node.op, Scan) for node in toposort(operation.inner_outputs)):
            return None
        return Program(operation.inner_inputs, operation.inner_outputs)

    @functools.cached_property
    def _core_program(self) -> Program:
        """The program of the operation that a `Blockwise` node vectorizes."""
        batch_ndim = self.node.op.batch_ndim(self.node)
        arguments = [source.type.clone(shape=source.type.shape[batch_ndim:])() for source in self.node.inputs]
        return Program(arguments, self.node.op.core_op.make_node(*arguments).outputs)

    @functools.cached_property
    def _pytensor_function(self) -> Callable[[list[Any]], list[Any]]:
        """The operation's own `perform`, or a PyTensor function if it has none or holds a graph, as a scan does."""
        node = self.node
        if type(node.op).perform is not Op.perform and not hasattr(node.op, "inner_outputs"):
            return functools.partial(perform_node, node)
        arguments = [source.type() for source in node.inputs]
        if isinstance(node.op, OpFromGraph):
            outputs = node.op.fgraph.bind(arguments)
            function = without_compiler(pytensor.function)(arguments, outputs, _SCAN_MODE, on_unused_input="ignore")
        else:
            function = create_numpy_function(arguments, node.op.make_node(*arguments).outputs)

        def call_function(inputs: list[Any]) -> list[Any]:
            pairs = zip(arguments, inputs, strict=True)
            return list(function(*(argument.type.filter(value, allow_downcast=True) for argument, value in pairs)))

        return call_function


class _ConditionalStep(_Step):
    """An `ifelse`. Each state evaluates only the branch that it takes, from variables that are `required` anyway."""

    def __init__(self, node: Apply, required: set[Tensor]) -> None:
        super().__init__(node)
        condition, *branches = node.inputs
        sources = [source for source in ancestors(branches, blockers=required) if source in required]
        self.inputs = list(dict.fromkeys([condition, *sources]))
        self._branch_outputs = {True: branches[: len(node.outputs)], False: branches[len(node.outputs) :]}
        self._branch_programs: dict[bool, Program] = {}

    def run(self, inputs: list[Any], batched: list[bool]) -> Outputs:
        conditions = np.ravel(inputs[0]).astype(bool)
        if conditions.all() or not conditions.any():
            return self._run_branch(bool(conditions.all()), inputs, batched)
        by_output: list[list[Any]] = [[None] * len(conditions) for _ in self.node.outputs]
        for condition in (True, False):
            indices = np.flatnonzero(conditions == condition)
            pairs = zip(inputs, batched, strict=True)
            subset = [select_states(value, indices) if is_batched else value for value, is_batched in pairs]
            results, output_batched = self._run_branch(condition, subset, batched)
            for values, result, is_batched in zip(by_output, results, output_batched, strict=True):
                for position, index in enumerate(indices):
                    values[index] = get_state(result, position) if is_batched else result
        return list(map(stack_states, by_output)), [True] * len(by_output)

    def _run_branch(self, condition: bool, inputs: list[Any], batched: list[bool]) -> Outputs:
        if condition not in self._branch_programs:  # on first use, as even its constants may raise an exception
            self._branch_programs[condition] = Program(self.inputs, self._branch_outputs[condition])
        return self._branch_programs[condition].run(inputs, batched)
