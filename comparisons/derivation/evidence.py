"""From the integral of a model's density, its *normaliser*, to the evidence p(data).

The two are equal only if the prior integrates to 1. In general, the evidence is the normaliser over the prior's mass.
"""

import math
from dataclasses import dataclass
from enum import Enum

import numpy as np
import pymc as pm
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.multivariate import ICARRV
from pymc.distributions.transforms import Ordered
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from bayestwin.comparisons.derivation.solution import solve_or_none
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.mode_search import find_model_modes
from bayestwin.models.evaluation.transforms import get_restrictions
from bayestwin.models.numerics.arrays import Tensor


class NoEvidenceReason(Enum):
    """Why a model has a normaliser and no known evidence. Each value is a clause."""

    IMPROPER_PRIOR = "the prior is improper"
    AMBIGUOUS_POTENTIAL = "a Potential may belong to the prior or to the likelihood"
    UNKNOWN_PRIOR_MASS = "the prior is not known to integrate to 1, and its integral was not found"


@dataclass(frozen=True)
class PriorMass:
    """The log of the prior's integral, with the error of its quadrature if there was one."""

    log_mass: float
    error: float = 0.0


UNIT_MASS = PriorMass(0.0)


def compute_prior_mass(model: pm.Model) -> PriorMass | NoEvidenceReason:
    """Compute the integral of a model's prior.

    A Potential counts as the likelihood only if it is the only one and no variable is observed.

    Parameters
    ----------
    model : pymc.Model

    Returns
    -------
    PriorMass or NoEvidenceReason
        The integral, or the reason that it is unknown or infinite.
    """
    operations = [variable.owner.op for variable in ancestors(model.basic_RVs) if variable.owner]
    if any(isinstance(operation, FlatRV | HalfFlatRV | ICARRV) for operation in operations):
        return NoEvidenceReason.IMPROPER_PRIOR
    if model.potentials and len(model.potentials) + len(model.observed_RVs) > 1:
        return NoEvidenceReason.AMBIGUOUS_POTENTIAL

    unnormalized = [variable for variable in model.free_RVs if _may_be_unnormalized(model, variable)]
    log_mass = 0.0
    for variable in reversed(unnormalized.copy()):
        is_parent = variable in ancestors([other for other in unnormalized if other is not variable])
        if _is_ordered_and_exchangeable(model, variable) and not is_parent:
            unnormalized.remove(variable)
            *leading_shape, length = model.eval_rv_shapes()[variable.name]
            log_mass -= math.prod(leading_shape) * math.lgamma(length + 1)
    if not unnormalized:
        return PriorMass(log_mass)

    # Every other variable integrates to 1, given its parents.
    required = set(ancestors(unnormalized))
    if not required.isdisjoint(model.observed_RVs):
        return NoEvidenceReason.UNKNOWN_PRIOR_MASS
    excluded = [term for term in [*model.basic_RVs, *model.potentials] if term not in required]
    prior = JointLogDensity(model, excluded=excluded)
    rng = np.random.default_rng(0)
    solution = solve_or_none(find_model_modes(prior, prior.initial_state[None], rng), rng)
    if solution is None:
        return NoEvidenceReason.UNKNOWN_PRIOR_MASS
    return PriorMass(log_mass + solution.log_normalizer, solution.error)


def _may_be_unnormalized(model: pm.Model, variable: Tensor) -> bool:
    """Return whether a transform restricts `variable`, or its density is user-defined, and so may lack a constant."""
    return bool(get_restrictions(model, variable)) or isinstance(variable.owner.op, CustomDistRV)


def _is_ordered_and_exchangeable(model: pm.Model, variable: Tensor) -> bool:
    """Return whether `variable` has K i.i.d. entries and only an ordering constraint, which keeps 1/K! of the mass."""
    operation = variable.owner.op
    if not isinstance(operation, RandomVariable) or isinstance(operation, CustomDistRV) or operation.ndim_supp:
        return False
    restrictions = get_restrictions(model, variable)
    is_ordered = len(restrictions) == 1 and isinstance(restrictions[0], Ordered) and not restrictions[0].positive
    return is_ordered and all(parameter.type.broadcastable[-1] for parameter in operation.dist_params(variable.owner))
