"""Any expression of a PyMC model's variables, evaluated at many draws of them."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, graph_replace
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.type import RandomType

from bayestwin.models.evaluation import graphs
from bayestwin.models.evaluation.batches import GeneratorBatch
from bayestwin.models.evaluation.graphs import without_compiler
from bayestwin.models.evaluation.program import Program
from bayestwin.models.evaluation.transforms import Mask
from bayestwin.models.numerics.arrays import Array, Tensor, Values


class ModelGraph:
    """A PyMC model with a graph input for each variable, so that its expressions can be evaluated at S draws.

    In every method, `values` holds the draws by name, each (S, ...), and so does each result. An observed variable has
    the model's own data, unless `values` has an entry for it.

    Parameters
    ----------
    model
        The PyMC model.
    rows
        By observed variable, a mask of the rows that `data` and `select_rows` keep. Absent if all are kept.

    Attributes
    ----------
    free_names : list of str
        The free variables' names.
    data : dict
        The observed values, by name.
    """

    @without_compiler
    def __init__(self, model: pm.Model, rows: Mapping[str, Mask] | None = None) -> None:
        self.model = model
        self.rows = dict(rows or {})
        self.free_names = [variable.name for variable in model.free_RVs]
        self.inputs = {variable: variable.type(name=variable.name) for variable in model.basic_RVs}
        self._programs: dict[Hashable, tuple[list[Tensor], Program]] = {}
        names = [variable.name for variable in model.observed_RVs]
        tensors = [self.select_rows(variable.name, model.rvs_to_values[variable]) for variable in model.observed_RVs]
        self.data: dict[str, Array] = dict(zip(names, graphs.create_numpy_function([], tensors)(), strict=True))

    def compute_variables(self, names: Sequence[str], values: Values) -> dict[str, Array]:
        """Return the free variables and Deterministics in `names` at `values`. None may be random given those."""
        variables = [self.model[name] for name in names]
        outputs = self.evaluate(("variables", *names), lambda: self.substitute(variables, values), values)
        return dict(zip(names, outputs, strict=True))

    def compute_log_terms(self, names: Sequence[str], values: Values) -> dict[str, Array]:
        """Return the log density at `values` of each entry of the variables and Potentials in `names`."""

        def build_terms() -> list[Tensor]:
            terms = self.build_log_terms(values)
            return [self.select_rows(name, terms[name]) for name in names]

        return dict(zip(names, self.evaluate_log_densities(("terms", *names), build_terms, values), strict=True))

    def sum_data_terms(self, values: Values) -> Array:
        """Return (S,): the sum of the log joint density's terms that depend on the data in `values`.

        That is the log-likelihood, and the log density of any free variable that has an observed parent.
        """

        def build_sum() -> list[Tensor]:
            data = {self.inputs[variable] for variable in self.model.observed_RVs}
            terms = [term for term in self.build_log_terms(values).values() if not data.isdisjoint(ancestors([term]))]
            return [graphs.sum_terms(terms)]

        return self.evaluate_log_densities("data terms", build_sum, values)[0]

    def build_log_terms(self, given: Container[str]) -> dict[Hashable, Tensor]:
        """Return the log density's terms by name, as graphs of the inputs of the `given` variables."""
        return graphs.build_log_terms(self.model, self._get_replacements(given), self.model.potentials)

    def substitute(self, outputs: Sequence[Tensor], given: Container[str]) -> list[Tensor]:
        """Return `outputs` with inputs for the `given` variables, and the data for the other observed ones."""
        return list(graph_replace(list(outputs), self._get_replacements(given), strict=False))

    def select_rows(self, name: str, value: Tensor) -> Tensor:
        """Return the rows of `value` that are kept of the observed variable `name`."""
        value = pt.as_tensor(value, allow_xtensor_conversion=True)
        return value[np.flatnonzero(self.rows[name])] if name in self.rows and value.ndim else value

    def evaluate_log_densities(self, key: Hashable, build: Callable[[], list[Tensor]], values: Values) -> list[Array]:
        """Return `evaluate(key, build, values)`, with the graphs rewritten to forms that do not overflow."""

        def build_stable_graphs() -> list[Tensor]:
            return graphs.stabilize_graphs(graphs.lower_graphs(build(), self.model.check_bounds))

        return self.evaluate(key, build_stable_graphs, values)

    @without_compiler
    def evaluate(
        self, key: Hashable, build: Callable[[], list[Tensor]], values: Values, generators: GeneratorBatch | None = None
    ) -> list[Array]:
        """Return the graphs that `build` returns, evaluated at `values`. Any random draws come from `generators`.

        `build` is called once for each `key` and set of names in `values`.
        """
        key = (key, frozenset(values))
        if key not in self._programs:
            outputs = graphs.lower_graphs(build(), self.model.check_bounds)
            given = [source for source in self.inputs.values() if source.name in values]
            inputs = list(dict.fromkeys([*given, *filter(_needs_value, graph_inputs(outputs))]))
            self._programs[key] = (inputs, Program(inputs, outputs))
        inputs, program = self._programs[key]
        return program(
            [
                generators if isinstance(source.type, RandomType) else np.asarray(values[source.name])
                for source in inputs
            ]
        )

    def _get_replacements(self, given: Container[str]) -> dict[Tensor, Tensor]:
        data = {variable: self.model.rvs_to_values[variable] for variable in self.model.observed_RVs}
        return data | {variable: source for variable, source in self.inputs.items() if variable.name in given}


def add_data(values: Values, data: Values) -> Values:
    """Return `values`, each (S, ...), with the one data set `data` repeated for each draw."""
    size = len(next(iter(values.values())))
    return {**values, **{name: np.broadcast_to(value, (size, *np.shape(value))) for name, value in data.items()}}


def _needs_value(source: Tensor) -> bool:
    """Return whether a graph's input is a random generator, or holds no value of its own."""
    return isinstance(source.type, RandomType) or not isinstance(source, Constant | SharedVariable)
