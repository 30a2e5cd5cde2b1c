"""Rewrites that prepare a model's PyTensor graphs for NumPy, and checks that they define a single posterior."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import local_check_parameter_to_ninf_switch, local_remove_check_parameter, replace_rvs_by_values
from pytensor.compile import Mode
from pytensor.compile.ops import ViewOp
from pytensor.graph import FunctionGraph, graph_replace, rewrite_graph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from bayestwin.models.numerics.arrays import Tensor

_remove_copy = node_rewriter([ViewOp])(lambda graph, node: node.inputs)
NUMPY_MODE = Mode("py", "merge")


def require_float64(model: pm.Model) -> None:
    """Raise ValueError unless every continuous variable of `model` is float64."""
    for variable in model.continuous_value_vars:
        if variable.dtype != "float64":
            raise ValueError(
                f"the model must be in float64, or rounding error would look like a disagreement; got {variable.dtype}"
            )


def require_no_randomness(log_density: Tensor) -> None:
    """Raise ValueError if the graph `log_density` draws random numbers."""
    if any(isinstance(variable.type, RandomType) for variable in graph_inputs([log_density])):
        raise ValueError(
            "the model's log density is random, as with pm.Minibatch, so it defines no single posterior: "
            "pass the full data"
        )


def is_random(variable: Tensor, model: pm.Model) -> bool:
    """Return whether `variable` is random even given the free and observed variables of `model`."""
    inputs = graph_inputs([variable], blockers=model.basic_RVs)
    return any(isinstance(source.type, RandomType) for source in inputs)


def build_log_terms(
    model: pm.Model, values: Mapping[Tensor, Tensor], potentials: Sequence[Tensor]
) -> dict[Hashable, Tensor]:
    """Return the terms of the log joint density, in the variables' own units and so with no transform's Jacobian.

    Parameters
    ----------
    model
        Its observed variables may be among the `values`.
    values
        The value of each random variable that has a term.
    potentials
        The model's Potentials that are included.

    Returns
    -------
    dict
        An array of log densities for each variable and Potential, by name, with parents before their children. The key
        of a random variable that is not the model's own is that variable.
    """
    observed = {variable: value for variable, value in values.items() if variable in model.observed_RVs}
    placeholders = {variable: variable.type(name=variable.name) for variable in values if variable not in observed}
    keys_by_value = {
        value: variable.name if variable in model.basic_RVs else variable
        for variable, value in (placeholders | observed).items()
    }
    densities = conditional_logp(placeholders | observed, warn_rvs=False)
    keys = [keys_by_value[value] for value in densities]
    replacements = {placeholder: values[variable] for variable, placeholder in placeholders.items()}
    terms = graph_replace(list(densities.values()), replacements, strict=False)
    terms = substitute_values(model, [*terms, *potentials], values)
    return dict(zip([*keys, *(potential.name for potential in potentials)], terms, strict=True))


def substitute_values(model: pm.Model, outputs: Sequence[Tensor], values: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """Return `outputs` with `values` for the random variables of `model`. A value may depend on other variables."""
    tensors = [pt.as_tensor(output, allow_xtensor_conversion=True) for output in outputs]
    return lower_graphs(replace_rvs_by_values(tensors, rvs_to_values=dict(values)), model.check_bounds)


def sum_terms(terms: Iterable[Tensor]) -> Tensor:
    """Return the sum of all entries of all `terms`."""
    return functools.reduce(pt.add, [term.sum() for term in terms])


def stabilize_graphs(outputs: list[Tensor]) -> list[Tensor]:
    """Return `outputs` in numerically stable forms, which neither overflow nor multiply out a Cholesky factor."""
    return list(rewrite_graph(outputs, include=["canonicalize", "stabilize"], clone=True))


def lower_graphs(outputs: list[Tensor], check_bounds: bool) -> list[Tensor]:
    """Return `outputs` as plain tensor graphs, with no named dimensions and no parameter checks that raise.

    With `check_bounds`, a parameter that is out of bounds gives a log density of −∞. The copies that
    `pm.Deterministic` makes are removed, as they would be made one state at a time.
    """
    bounds_rewrite = local_check_parameter_to_ninf_switch if check_bounds else local_remove_check_parameter
    tensors = [pt.as_tensor(output, allow_xtensor_conversion=True) for output in outputs]
    graph = FunctionGraph(outputs=tensors, copy_inputs=False)
    rewrites = in2out(bounds_rewrite, _remove_copy)
    return list(rewrite_graph(graph, include=["lower_xtensor"], custom_rewrite=rewrites).outputs)


def without_compiler[**Arguments, Out](function: Callable[Arguments, Out]) -> Callable[Arguments, Out]:
    """Return `function` with PyTensor's C compiler disabled, which would take seconds to fold a few constants."""

    @functools.wraps(function)
    def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Out:
        with pytensor.config.change_flags(cxx=""):
            return function(*args, **kwargs)

    return call_function


@without_compiler
def create_numpy_function(inputs: list[Tensor], outputs: list[Tensor]) -> Callable[..., list[Any]]:
    """Return a PyTensor function from the values of `inputs` to those of `outputs`, which runs on NumPy."""
    return without_compiler(pytensor.function(inputs, outputs, mode=NUMPY_MODE, on_unused_input="ignore"))
