"""Which densities of a model are its prior, for power scaling.

Kallioinen et al. (2024) scale only the top-level priors of a hierarchy. The distribution of its group effects is part
of the model's structure: scaling it changes what the hyperparameters mean, so every hierarchy would seem sensitive.
"""

from collections.abc import Iterable

import pymc as pm
from pytensor.graph import Apply
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import Mul
from pytensor.tensor.math import Dot

from bayestwin.comparisons.workflow.imputation import find_imputed_names
from bayestwin.models.numerics.arrays import Tensor


def select_prior_names(model: pm.Model) -> list[str]:
    """Return the names of the Potentials and free variables of `model`, except group effects and imputed cells.

    In a model with no observed variable, the Potentials hold the data and are left out.
    """
    effects = _find_centered_effects(model) | _find_noncentered_effects(model)
    imputed = find_imputed_names(model)
    names = [variable.name for variable in model.free_RVs if variable not in effects and variable.name not in imputed]
    if model.observed_RVs:
        names += [potential.name for potential in model.potentials]
    return names


def _find_centered_effects(model: pm.Model) -> set[Tensor]:
    """Return the arrays whose distribution has a hyperparameter: a variable on which no data depend directly."""
    likelihood_inputs = [source for variable in model.observed_RVs for source in variable.owner.inputs]
    if not model.observed_RVs:
        likelihood_inputs = model.potentials
    hyperparameters = set(model.free_RVs) - _find_parents(model, likelihood_inputs)
    arrays = [variable for variable in model.free_RVs if variable.ndim]
    return {variable for variable in arrays if _find_parents(model, variable.owner.inputs) & hyperparameters}


def _find_noncentered_effects(model: pm.Model) -> set[Tensor]:
    """Return the normal arrays z that are multiplied by a function of other variables, as in `sigma * z` or `L @ z`."""
    normal_types = (pm.Normal.rv_type, pm.ZeroSumNormal.rv_type)
    # Each such array, and each tensor that only indexes, reshapes or sums it.
    views = {
        variable: variable
        for variable in model.free_RVs
        if variable.ndim
        and isinstance(_get_core_op(variable.owner), normal_types)
        and not _find_parents(model, variable.owner.inputs)
    }
    effects = set()
    for node in toposort([*model.basic_RVs, *model.potentials]):
        viewed = {views[source] for source in node.inputs if source in views}
        if not viewed:
            continue
        op = _get_core_op(node)
        if isinstance(op, Dot) or isinstance(getattr(op, "scalar_op", None), Mul):
            if _find_parents(model, [source for source in node.inputs if source not in views]) - viewed:
                effects |= viewed
        elif node.inputs[0] in views and not hasattr(op, "scalar_op"):
            views |= dict.fromkeys(node.outputs, views[node.inputs[0]])
    return effects


def _find_parents(model: pm.Model, tensors: Iterable[Tensor]) -> set[Tensor]:
    """Return the free variables on which the `tensors` depend through no other random variable of the model."""
    return set(ancestors(tensors, blockers=model.basic_RVs)) & set(model.free_RVs)


def _get_core_op(node: Apply) -> object:
    """Return the operation inside a batched one, or else the node's own."""
    return getattr(node.op, "core_op", node.op)
