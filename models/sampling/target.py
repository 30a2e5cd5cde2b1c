"""A PyMC model as a density over one unconstrained vector, and the map from that vector to its variables.

It also finds the indexing operations that only PyTensor's own backends evaluate correctly. PyTensor raises IndexError
for an index out of range. JAX clamps the index, and nutpie turns the exception into a divergence, so both would sample
a distribution that the model does not define.
"""

import contextlib
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.initial_point import make_initial_point_fn
from pytensor.compile import SharedVariable
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Apply, graph_replace, rewrite_graph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import applys_between, graph_inputs, toposort
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor

from bayestwin.models.evaluation import graphs
from bayestwin.models.evaluation.batches import GeneratorBatch
from bayestwin.models.evaluation.graphs import without_compiler
from bayestwin.models.evaluation.program import Program
from bayestwin.models.numerics.arrays import Array, Tensor
from bayestwin.models.sampling.run import CannotSampleError


@contextlib.contextmanager
def shorten_index_errors() -> Iterator[None]:
    """Keep the first line of an IndexError, which names the index, and drop the graph dump that PyTensor appends."""
    try:
        yield
    except IndexError as error:
        summary, _, _ = str(error).partition("\n")
        raise IndexError(summary) from None


class Target:
    """A model's log density over a point of P unconstrained parameters, which is the distribution that NUTS samples.

    It follows later changes to the model's `pm.Data`, as long as their shapes are unchanged.

    Parameters
    ----------
    model
        The PyMC model. A discrete free variable raises `CannotSampleError`.

    Attributes
    ----------
    initial_point : array, (P,)
        PyMC's initial point.
    point : Tensor
        The input of `log_density`, (P,).
    log_density : Tensor
        The log joint density, including the transforms' log Jacobians.
    """

    @shorten_index_errors()
    @without_compiler
    def __init__(self, model: pm.Model) -> None:
        discrete_names = [variable.name for variable in model.discrete_value_vars]
        if discrete_names:
            raise CannotSampleError(
                f"NUTS cannot sample the discrete variables {discrete_names}: sum them out, or pass draws to check()"
            )
        graphs.require_float64(model)
        self.model = model
        self._initial_values = self._unconstrain_values({})
        self.initial_point: Array = np.concatenate([value.ravel() for value in self._initial_values])
        self.point: Tensor = pt.tensor("point", shape=self.initial_point.shape, dtype="float64")
        self.log_density: Tensor = graphs.stabilize_graphs(self._substitute_point([model.logp()]))[0]
        graphs.require_no_randomness(self.log_density)
        self._programs: dict[Hashable, tuple[Program, int, list[SharedVariable]]] = {}

    @property
    def data(self) -> list[SharedVariable]:
        """The shared variables, such as `pm.Data`, that the log density reads."""
        return [variable for variable in graph_inputs([self.log_density]) if isinstance(variable, SharedVariable)]

    def to_point(self, values: Mapping[str, ArrayLike]) -> Array:
        """Return the point (P,) where the free variables have these `values`, and any others their initial values."""
        free_names = [variable.name for variable in self.model.free_RVs]
        for name in values:
            if name not in free_names:
                raise ValueError(f"the model has no free variable '{name}'; it has {', '.join(free_names)}")
        for name, value in values.items():
            shape = np.shape(value)
            static_shape = self.model[name].type.shape  # None for a length that PyMC has not inferred
            lengths = zip(static_shape, shape, strict=False)
            if len(shape) != len(static_shape) or any(expected not in {None, actual} for expected, actual in lengths):
                raise ValueError(f"'{name}' has shape {static_shape}; got a value of shape {shape}")
        with np.errstate(all="ignore"):
            unconstrained_values = self._unconstrain_values(values)
        for name, coordinates in zip(free_names, unconstrained_values, strict=True):
            if not np.isfinite(coordinates).all():
                raise ValueError(f"the value for '{name}' lies outside its support")
        return np.concatenate([coordinates.ravel() for coordinates in unconstrained_values])

    def log_density_at(self, point: Array) -> float:
        """Return the log density at `point` (P,)."""
        return float(self._evaluate_graphs("log density", lambda: [self.log_density], point[None])[0][0])

    @without_compiler
    def require_gradient(self) -> None:
        """Raise `CannotSampleError` if PyTensor cannot differentiate the log density."""
        try:
            pt.grad(self.log_density, self.point, disconnected_inputs="ignore")
        except (NotImplementedError, NullTypeGradError) as error:
            raise CannotSampleError("NUTS needs a gradient, and an operation in the model has none") from error

    def needs_bounds_checks(self, point: Array) -> bool:
        """Return whether an index depends on the point, so that no one `point` (P,) shows it to be in range.

        Any other index that is out of range raises IndexError, in whichever branch of an `ifelse` it is.
        """
        if has_dependent_index([self.log_density], [self.point]):
            return True
        self._evaluate_graphs("indexing", lambda: find_indexed_values(self.log_density), point[None])
        return False

    def build_unconstrained_model(self, start: Array, data: Mapping[Tensor, Tensor] | None = None) -> pm.Model:
        """Return a model with this log density and one variable, "point", whose initial value is `start` (P,).

        `data` maps the model's shared variables to any replacements.
        """
        with pm.Model(model=None) as model:
            point = pm.Flat("point", shape=len(start), initval=start)
            replacements = {self.point: point, **(data or {})}
            pm.Potential("log_density", graph_replace(self.log_density, replacements, strict=False))
        return model

    def compute_variables(self, names: Sequence[str], points: Array) -> dict[str, Array]:
        """Return the variables in `names` at `points` (..., P). A random Deterministic is drawn anew at each point."""
        flat_points = points.reshape(-1, points.shape[-1])
        values = self._evaluate_graphs(("values", *names), lambda: self._build_variable_graphs(names), flat_points)
        return {
            name: value.reshape(points.shape[:-1] + value.shape[1:]) for name, value in zip(names, values, strict=True)
        }

    @without_compiler
    def _unconstrain_values(self, values: Mapping[str, ArrayLike]) -> list[Array]:
        """Return each free variable's unconstrained value: that of its entry in `values`, or else its initial value."""
        point = make_initial_point_fn(model=self.model, overrides=dict(values), return_transformed=True)(0)
        return [np.asarray(point[variable.name]) for variable in self.model.value_vars]

    @without_compiler
    def _evaluate_graphs(self, key: Hashable, build: Callable[[], list[Tensor]], points: Array) -> list[Array]:
        """Evaluate the graphs that `build` returns, once for each `key`, at `points` (S, P) and the current data.

        The points also seed any random draws, so that equal runs give equal values.
        """
        if key not in self._programs:
            outputs = build()
            shared = [source for source in graph_inputs(outputs) if isinstance(source, SharedVariable)]
            generators = [source for source in shared if isinstance(source.type, RandomType)]
            data = [source for source in shared if source not in generators]
            self._programs[key] = (Program([self.point, *generators, *data], outputs), len(generators), data)
        program, generator_count, data = self._programs[key]
        seed = zlib.crc32(points.tobytes()) if generator_count else 0
        generator_batches = [GeneratorBatch(np.random.default_rng(seed), len(points))] * generator_count
        return program([points, *generator_batches], [source.get_value(borrow=True) for source in data])

    def _build_variable_graphs(self, names: Sequence[str]) -> list[Tensor]:
        outputs = self._substitute_point(self.model.replace_rvs_by_values([self.model[name] for name in names]))
        return list(rewrite_graph(outputs, include=["ShapeOpt", "canonicalize", "specialize"], clone=True))

    def _substitute_point(self, outputs: list[Tensor]) -> list[Tensor]:
        """Return `outputs`, which are graphs of the model's value variables, as graphs of `point`."""
        outputs = [pt.as_tensor(output, allow_xtensor_conversion=True) for output in outputs]
        inputs = {data: _set_static_shape(data) for data in graph_inputs(outputs) if isinstance(data, SharedVariable)}
        start = 0
        for variable, value in zip(self.model.value_vars, self._initial_values, strict=True):
            inputs[variable] = self.point[start : start + value.size].reshape(value.shape)
            start += value.size
        return graphs.lower_graphs(graph_replace(outputs, inputs, strict=False), self.model.check_bounds)


def _set_static_shape(data: Tensor) -> Tensor:
    """Return shared `data` with a static shape. Dense data stay changeable, and others become constants."""
    if isinstance(data.type, RandomType):
        return data
    if type(data.type) is pt.TensorType:
        return pt.specify_shape(data, data.get_value(borrow=True).shape)
    return data.type.make_constant(data.get_value())


def find_indexed_values(output: Tensor) -> list[Tensor]:
    """Return the result of each indexing operation in the graph of `output`, in every branch of an `ifelse`."""
    return [node.outputs[0] for node in applys_between([], [output]) if _get_indices(node)]


def has_dependent_index(outputs: list[Tensor], inputs: Iterable[Tensor]) -> bool:
    """Return whether the graph of `outputs` has an index whose value depends on the values of `inputs`."""
    dependent = set(inputs)
    for node in toposort(outputs):
        op = _get_core_op(node)
        if isinstance(op, Shape | Shape_i) or dependent.isdisjoint(node.inputs):
            continue
        if not dependent.isdisjoint(_get_indices(node)):
            return True
        if isinstance(op, HasInnerGraph):
            # The inner inputs' order differs by operation, so every one that could be dependent is taken to be.
            has_dependent_integer = any(map(_is_integer, dependent.intersection(node.inputs)))
            inner_inputs = [source for source in op.inner_inputs if has_dependent_integer or not _is_integer(source)]
            if has_dependent_index(list(op.inner_outputs), inner_inputs):
                return True
        dependent.update(node.outputs)
    return False


def has_ignored_duplicates(outputs: list[Tensor]) -> bool:
    """Return whether `outputs` use `inc_subtensor(..., ignore_duplicates=True)`, where JAX adds every duplicate."""
    increments = (op for op in _iterate_ops(outputs) if isinstance(op, AdvancedIncSubtensor))
    return any(op.ignore_duplicates and not op.set_instead_of_inc for op in increments)


def _iterate_ops(outputs: list[Tensor]) -> Iterator[Op]:
    for op in map(_get_core_op, applys_between([], outputs)):
        yield op
        if isinstance(op, HasInnerGraph):
            yield from _iterate_ops(list(op.inner_outputs))


def _get_indices(node: Apply) -> list[Tensor]:
    op = _get_core_op(node)
    if isinstance(op, Subtensor | AdvancedSubtensor):
        return list(node.inputs[1:])
    if isinstance(op, IncSubtensor | AdvancedIncSubtensor):
        return list(node.inputs[2:])
    return []


def _get_core_op(node: Apply) -> Op:
    """Return the node's operation, or for a `Blockwise` node the operation that it vectorizes."""
    return getattr(node.op, "core_op", node.op)


def _is_integer(variable: Tensor) -> bool:
    return not getattr(variable.type, "dtype", "float").startswith("float")
