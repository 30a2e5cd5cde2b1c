"""A PyMC model's log joint density, as a function of its free variables in their own units."""

import contextlib
import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol, Self

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions import transforms
from pymc.initial_point import make_initial_point_fn
from pymc.logprob.transforms import CircularTransform, IntervalTransform, LogOddsTransform, SimplexTransform
from pytensor.graph import Constant
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.subtensor import AdvancedSubtensor

from bayestwin.models.evaluation import graphs
from bayestwin.models.evaluation.graphs import without_compiler
from bayestwin.models.evaluation.program import Program
from bayestwin.models.evaluation.simulator import Replicate
from bayestwin.models.evaluation.support import Support
from bayestwin.models.evaluation.transforms import (
    Block,
    Integers,
    Interval,
    PositiveDefinite,
    Simplex,
    get_bound_graphs,
)
from bayestwin.models.numerics.arrays import Array, Tensor, Values

type _Bounds = tuple[Array | float, Array | float]

_PRIOR_DRAW_COUNT = 12  # enough to reach each component of a mixture prior
_UNBOUNDED = (-np.inf, np.inf)
_BOUNDS_BY_TRANSFORM: dict[type, _Bounds] = {
    type(None): _UNBOUNDED,
    transforms.LogTransform: (0, np.inf),
    transforms.LogExpM1: (0, np.inf),
    LogOddsTransform: (0, 1),
    CircularTransform: (-np.pi, np.pi),
}


class LogDensityFunction(Protocol):
    """A log density of states, up to a constant."""

    def __call__(self, states: Array) -> Array:
        """Return the log density (S,) at `states` (S, Q), with −∞ outside the support."""

    def gradient(self, states: Array) -> Array | None:
        """Return the log density's gradient (S, Q) at `states` (S, Q), or None if it has no formula."""


class JointLogDensity:
    """The log joint density log p(θ, data) of a PyMC model, with −∞ outside the support.

    A variable that has fewer degrees of freedom than entries, such as one that sums to zero, is stored in PyMC's own
    coordinates, under PyMC's name for them. Simplexes and covariance matrices are stored untransformed.

    Parameters
    ----------
    model
        The PyMC model, in float64.
    replicates
        New data, which are added to the free variables under their observed variables' names.
    excluded
        Variables and Potentials whose terms are omitted. No other term may depend on them.

    Attributes
    ----------
    blocks : list of Block
        The variables, in the order of their entries in a state.
    circular_blocks : list of Block
        The blocks that hold angles.
    initial_state : array, (Q,)
        PyMC's initial point.
    """

    @without_compiler
    def __init__(
        self, model: pm.Model, replicates: Mapping[str, Replicate] | None = None, excluded: Sequence[Tensor] = ()
    ) -> None:
        graphs.require_float64(model)
        free_variables = [variable for variable in model.free_RVs if variable not in excluded]
        if not free_variables:
            raise ValueError("the model has no free variable, so it has no posterior")
        self.model = model
        self.blocks: list[Block] = []
        self.circular_blocks: list[Block] = []
        self._inputs: list[Tensor] = []  # one for each block
        self._free_values: dict[Tensor, Tensor] = {}  # by random variable, as graphs of the inputs
        self._observed_values = {
            variable: model.rvs_to_values[variable] for variable in model.observed_RVs if variable not in excluded
        }
        self._potentials = [potential for potential in model.potentials if potential not in excluded]
        self._transform_terms: list[Tensor] = []  # constraints and Jacobians
        self._variables_by_name = dict(model.named_vars)
        self._variable_programs: dict[tuple[str, ...], Program] = {}
        self._gradient_programs: dict[Hashable, Program | None] = {}

        initial_point = make_initial_point_fn(model=model, return_transformed=False)(0)
        initial_values = [
            self._add_block(variable.name, variable, np.asarray(initial_point[variable.name]))
            for variable in free_variables
        ]
        for name, replicate in (replicates or {}).items():
            initial_values.append(self._add_block(name, replicate.variable, replicate.example))
            self._variables_by_name[name] = replicate.variable
        self.initial_state: Array = np.concatenate([value.ravel() for value in initial_values], dtype=float)
        self._check_constant_indices()
        self._terms = self._build_terms()
        self._discrete_names = [block.name for block in self.blocks if not block.size and block.name in self._terms]
        self._set_log_density(self._terms)

    def __call__(self, states: Array) -> Array:
        """Return the log density (S,) at `states` (S, Q).

        The discrete variables' own terms come first: outside its support, such a variable may size a huge array.
        """
        arguments = self._to_arguments(states)
        is_possible = self._support.contains(arguments, self._discrete_names)
        for block in self.blocks:
            if not block.size:
                entries = states[:, block.columns]
                is_possible &= (entries == np.round(entries)).all(axis=1)
        log_densities = np.full(len(states), -np.inf)
        for indices, (values,) in self._support.run(self._program, arguments, np.flatnonzero(is_possible)):
            log_densities[indices] = np.where(np.isnan(values), -np.inf, values)
        return log_densities

    def gradient(self, states: Array) -> Array | None:
        """Return the log density's gradient (S, Q) at `states` (S, Q), or None if PyTensor cannot build it."""
        return self._differentiate("log density", lambda: (self._log_density, []), states, [])

    def count_violations(self, states: Array) -> Array:
        """Return (S,): how many entries of the density's terms are impossible at each of `states` (S, Q)."""
        return self._support.count_violations(self._to_arguments(states))

    def explain_zero_density(self) -> str:
        """Return an error message for a model that no state is known to satisfy."""
        return self._support.explain_exclusion(self._to_arguments(self.initial_state[None]))

    @property
    def cost(self) -> int:
        """The number of intermediate array entries that one state's log density takes."""
        if not self._program.entries_per_state:
            self(self.initial_state[None])
        return max(self._program.entries_per_state, 1)

    @without_compiler
    def with_powers(self, powers: Mapping[str, ArrayLike]) -> Self:
        """Return a copy in which the densities of the named variables or Potentials are raised to `powers`.

        Each power is a scalar, or an array with one for each entry of the term.
        """
        terms = dict(self._terms)
        for name, power in powers.items():
            terms[name] = pt.switch(np.equal(power, 0), 0, np.asarray(power, dtype=float) * terms[name])
        return self._copy_with_terms(terms)

    @without_compiler
    def add_term(self, term: Tensor) -> Self:
        """Return a copy whose log density also has `term`, an expression of the model's variables."""
        (stable_term,) = graphs.stabilize_graphs(self._substitute_inputs([term]))
        return self._copy_with_terms(self._terms | {term: stable_term})

    def sample_prior_states(self, rng: np.random.Generator) -> Array:
        """Return up to 12 prior draws (S, Q), seeded from `rng`. An improper prior gives none."""
        states = []
        variables = list(self._free_values)
        generators = [source for source in graph_inputs(variables) if isinstance(source.type, RandomType)]
        # Libraries raise various exceptions for an improper prior, or for parameters that a vague prior has drawn.
        with contextlib.suppress(Exception), pytensor.config.change_flags(cxx=""):
            outputs = [pt.as_tensor(variable, allow_xtensor_conversion=True) for variable in variables]
            program = Program(generators, outputs)
            for _ in range(_PRIOR_DRAW_COUNT):
                rngs = [np.random.default_rng(seed) for seed in rng.integers(2**63, size=len(generators))]
                values, _ = program.run(rngs, [False] * len(generators))
                states.append(np.concatenate([np.ravel(value) for value in values]).reshape(self.initial_state.shape))
        return np.array(states, dtype=float).reshape(len(states), len(self.initial_state))

    def compute_variables(self, names: Sequence[str], states: Array) -> dict[str, Array]:
        """Return the variables or Deterministics with these `names`, each (S, ...), at `states` (S, Q)."""
        key = tuple(names)
        if key not in self._variable_programs:
            self._variable_programs[key] = Program(self._inputs, self._build_variable_graphs(names))
        return dict(zip(names, self._run_program(self._variable_programs[key], states), strict=True))

    def differentiate_variables(self, names: Sequence[str], states: Array, weights: Array) -> Array | None:
        """Return the gradient (S, Q) at `states` (S, Q) of a weighted sum of the entries of the variables in `names`.

        That is their vector-Jacobian product with `weights` (S, entries). It is None if PyTensor cannot build it.
        """

        def build_weighted_sum() -> tuple[Tensor, list[Tensor]]:
            weight_input = pt.tensor(shape=weights.shape[1:], dtype="float64")
            entries = pt.concatenate([graph.ravel() for graph in self._build_variable_graphs(names)])
            return (weight_input * entries).sum(), [weight_input]

        return self._differentiate(("weighted sum", *names), build_weighted_sum, states, [weights])

    def find_source_blocks(self, names: Sequence[str]) -> list[Block]:
        """Return the blocks from which the variables in `names` are computed."""
        sources = set(ancestors(self._build_variable_graphs(names)))
        return [block for block, argument in zip(self.blocks, self._inputs, strict=True) if argument in sources]

    def to_values(self, states: Array) -> dict[str, Array]:
        """Return each block's values (S, ...) in `states` (S, Q), by name."""
        return {block.name: value for block, value in zip(self.blocks, self._to_arguments(states), strict=True)}

    def to_states(self, values: Values) -> Array:
        """Return the states (S, Q) that hold each block's `values` (S, ...). It is the inverse of `to_values`."""
        entries = [np.reshape(values[block.name], (-1, len(block.columns))) for block in self.blocks]
        return np.hstack(entries, dtype=float)

    def _to_arguments(self, states: Array) -> list[Array]:
        """Return the value (S, ...) of each input at `states` (S, Q), as integers for a discrete block."""
        arguments = []
        for block in self.blocks:
            entries = states[:, block.columns[0] : block.columns[-1] + 1]
            value = entries.reshape(len(states), *block.shape)
            arguments.append(value if block.size else value.astype(int))
        return arguments

    def _run_program(self, program: Program, states: Array, extra_arguments: Sequence[Array] = ()) -> list[Array]:
        """Return the outputs of `program`, with NaN at the states outside the support at which it cannot run."""
        arguments = [*self._to_arguments(states), *extra_arguments]
        groups = list(self._support.run(program, arguments, np.arange(len(states))))
        if len(groups) == 1 and len(groups[0][0]) == len(states):
            return list(groups[0][1])
        example = [*self._to_arguments(self.initial_state[None]), *(argument[:1] for argument in extra_arguments)]
        outputs = [np.full((len(states), *value.shape[1:]), np.nan) for value in program(example)]
        for indices, values in groups:
            for output, value in zip(outputs, values, strict=True):
                output[indices] = value
        return outputs

    def _add_block(self, name: str, variable: Tensor, initial_value: Array) -> Array:
        """Add a block and an input for the random `variable`, and return the block's initial entries."""
        transform = self.model.rvs_to_transforms.get(variable)
        is_discrete = not variable.dtype.startswith("float")
        argument = pt.TensorType("int64" if is_discrete else "float64", initial_value.shape)(name)
        value = variable.type.filter_variable(argument.astype(variable.dtype))
        parameters = variable.owner.inputs
        bounds = self._find_fixed_bounds(variable, initial_value.shape)
        block_type: type[Block] | None = None  # None stands for Interval
        if is_discrete:
            block_type = Integers
        elif isinstance(transform, SimplexTransform):
            block_type = Simplex
        elif isinstance(transform, transforms.CholeskyCovTransform):
            block_type = PositiveDefinite
        elif bounds is None:
            unconstrained = pt.as_tensor(transform.forward(value, *parameters), allow_xtensor_conversion=True)
            initial_coordinates = self._evaluate_graph(unconstrained, argument, initial_value)
            if initial_coordinates.size == initial_value.size:  # the transform may restrict it, as `ordered` does
                self._transform_terms.append(pt.switch(pt.isfinite(unconstrained).all(), 0.0, -np.inf))
            else:
                value_variable = self.model.rvs_to_values[variable]
                name = value_variable.name
                initial_value = initial_coordinates
                argument = pt.TensorType("float64", initial_value.shape)(name)
                value = transform.backward(value_variable.type.filter_variable(argument), *parameters)
                log_jacobian = transform.log_jac_det(value_variable.type.filter_variable(argument), *parameters)
                self._transform_terms.append(log_jacobian)
        if transform is not None and bounds is not None and np.isfinite(np.asarray(bounds)).any():
            is_inside = (argument >= bounds[0]) & (argument <= bounds[1])
            self._transform_terms.append(pt.switch(is_inside.all(), 0.0, -np.inf))

        shape = initial_value.shape
        columns = sum(len(block.columns) for block in self.blocks) + np.arange(initial_value.size)
        low, high = (np.broadcast_to(bound, shape).ravel().astype(float) for bound in bounds or _UNBOUNDED)
        block = block_type(name, shape, columns) if block_type else Interval(name, shape, columns, low, high)
        self.blocks.append(block)
        if isinstance(transform, CircularTransform):
            self.circular_blocks.append(block)
        self._inputs.append(argument)
        self._free_values[variable] = value
        return initial_value

    def _find_fixed_bounds(self, variable: Tensor, shape: tuple[int, ...]) -> _Bounds | None:
        """Return the bounds that the transform of `variable` sets, or None if they are unknown or are not constant."""
        transform = self.model.rvs_to_transforms.get(variable)
        if not isinstance(transform, IntervalTransform):
            return _BOUNDS_BY_TRANSFORM.get(type(transform))
        bound_graphs = get_bound_graphs(transform, variable)
        if not set(ancestors(bound_graphs)).isdisjoint(self.model.free_RVs):
            return None
        low, high = Program([], bound_graphs).run([], [])[0]
        return np.broadcast_to(low, shape), np.broadcast_to(high, shape)

    def _evaluate_graph(self, graph: Tensor, argument: Tensor, value: Array) -> Array:
        """Return `graph` at one `value` of its `argument`. Earlier variables are 1, which does not alter its shape."""
        (graph,) = self._substitute_inputs([graph])
        earlier_values = [np.ones(source.type.shape, dtype=source.dtype) for source in self._inputs]
        program = Program([*self._inputs, argument], [graph])
        (outputs,) = program([array[None] for array in [*earlier_values, value]])
        return np.asarray(outputs[0])

    def _check_constant_indices(self) -> None:
        """Raise IndexError for constant indices that are out of range. PyMC may rewrite them to a slice, hiding it."""
        indexed_values = [
            variable
            for variable in ancestors([*self._free_values, *self._observed_values, *self._potentials])
            if variable.owner and isinstance(variable.owner.op, AdvancedSubtensor)
            if all(isinstance(index, Constant) for index in variable.owner.inputs[1:])
        ]
        if indexed_values:
            program = Program(self._inputs, self._substitute_inputs(indexed_values))
            program(self._to_arguments(self.initial_state[None]))

    def _build_terms(self) -> dict[Hashable, Tensor]:
        """Return the log density's terms, by the name of their variable or Potential where they have one."""
        terms = graphs.build_log_terms(self.model, self._free_values | self._observed_values, self._potentials)
        if self._transform_terms:
            terms |= dict(enumerate(self._substitute_inputs(self._transform_terms)))
        return dict(zip(terms, graphs.stabilize_graphs(list(terms.values())), strict=True))

    def _set_log_density(self, terms: Mapping[Hashable, Tensor]) -> None:
        """Make the sum of `terms` the log density."""
        self._support = Support(self._inputs, terms)
        self._log_density = graphs.sum_terms(terms.values())
        graphs.require_no_randomness(self._log_density)
        self._program = Program(self._inputs, [self._log_density])

    def _copy_with_terms(self, terms: Mapping[Hashable, Tensor]) -> Self:
        duplicate = copy.copy(self)
        duplicate._variable_programs = {}
        duplicate._gradient_programs = {}
        duplicate._set_log_density(terms)
        return duplicate

    def _substitute_inputs(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return `outputs` as graphs of the inputs and the data, with no random variables."""
        return graphs.substitute_values(self.model, outputs, self._free_values | self._observed_values)

    @without_compiler
    def _build_variable_graphs(self, names: Sequence[str]) -> list[Tensor]:
        return self._substitute_inputs([self._variables_by_name[name] for name in names])

    @without_compiler
    def _differentiate(
        self,
        key: Hashable,
        build: Callable[[], tuple[Tensor, list[Tensor]]],
        states: Array,
        extra_arguments: list[Array],
    ) -> Array | None:
        """Return the gradient (S, Q) of a scalar graph at `states`, or None if PyTensor cannot build it.

        `build` is called once for each `key`. It returns the graph, and the inputs that take `extra_arguments`.
        """
        if key not in self._gradient_programs:
            output, extra_inputs = build()
            continuous_inputs = [source for source, block in zip(self._inputs, self.blocks, strict=True) if block.size]
            try:
                gradient_graphs = pytensor.grad(output, continuous_inputs, disconnected_inputs="ignore")
                self._gradient_programs[key] = Program([*self._inputs, *extra_inputs], gradient_graphs)
            except NotImplementedError, pytensor.gradient.NullTypeGradError:
                self._gradient_programs[key] = None
        program = self._gradient_programs[key]
        if program is None:
            return None
        gradient = np.zeros(states.shape)
        continuous_blocks = [block for block in self.blocks if block.size]
        block_gradients = self._run_program(program, states, extra_arguments)
        for block, block_gradient in zip(continuous_blocks, block_gradients, strict=True):
            gradient[:, block.columns] = block_gradient.reshape(len(states), math.prod(block.shape))
        return gradient
