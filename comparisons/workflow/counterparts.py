"""The exact counterparts of the workflow's Monte Carlo estimates.

Each comes from `derive`'s solution of the model with its factors raised to powers:

    Z(a, w) = ∫ p(θ)ᵃ ∏ᵢ p(yᵢ | θ)^wᵢ dθ

wᵢ = 0 leaves out observation i, wᵢ = 2 counts it twice, and a > 1 strengthens the prior.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pymc as pm
from numpy.typing import NDArray

from bayestwin.comparisons.derivation.derive import DerivedPosterior, ignore_float_errors
from bayestwin.comparisons.derivation.solution import Solution, solve_or_none
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.workflow import imputation
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.mode_search import NoSupportError, TooManyParametersError, find_model_modes, find_modes
from bayestwin.models.evaluation.transforms import StateTransform

_MAX_QUADRATURE_ERROR = 1e-3  # in a log density: a smaller error is negligible beside the Monte Carlo error

# Costs are counted in evaluated array entries.
_COST_BUDGET = 1e9  # a few seconds' work: the posterior has one budget, and all the reweighted models share another
_CALL_COST = 1e5  # Python's overhead for one traversal of the model's graph
_GRADIENT_COST_FACTOR = 4  # relative to the log density
_PRODUCTS_PER_ENTRY = 20  # multiplications as costly as one entry; the linear algebra takes dimension² for each state


class _BudgetExceededError(Exception):
    """A solution needs more evaluations than its `_CostBudget` allows."""


@dataclass
class _CostBudget:
    """A limit on work. The work is counted and not timed, so that a seed gives the same result on any machine."""

    remaining: float = _COST_BUDGET

    def subtract(self, cost: float) -> None:
        self.remaining -= cost
        if self.remaining < 0:
            raise _BudgetExceededError


class _BudgetedJoint(JointLogDensity):
    """A joint log density that subtracts each evaluation's cost from `budget`, which its reweighted copies share."""

    budget: _CostBudget

    def __call__(self, states: Array) -> Array:
        self._record_cost(states)
        return super().__call__(states)

    def gradient(self, states: Array) -> Array | None:
        self._record_cost(states, _GRADIENT_COST_FACTOR)
        return super().gradient(states)

    def reweight_row(self, name: str, row_mask: NDArray[np.bool_], power: float) -> Self:
        """Return a copy with the density of the observation at `row_mask` in the variable `name` raised to `power`."""
        variable = self.model[name]
        if not imputation.has_incomplete_rows(variable):
            return self.with_powers({name: np.where(row_mask, power, 1)})
        # PyMC's term is p(observed cells) p(imputed cells | observed cells). Only the first factor takes the power.
        marginal = imputation.build_marginal_log_density(variable, self.model.rvs_to_values[variable])
        return self.add_term((power - 1) * marginal[np.flatnonzero(row_mask)])

    def _record_cost(self, states: Array, factor: int = 1) -> None:
        cost_per_state = self._program.entries_per_state + states.shape[1] ** 2 / _PRODUCTS_PER_ENTRY
        self.budget.subtract(factor * (_CALL_COST + len(states) * cost_per_state))


class Counterparts:
    """A model's derived posterior, and the exact quantities that come from reweighting the model.

    The methods return NaN or None if the reweighted model has no closed form, or if the cost budget is exhausted.

    Attributes
    ----------
    posterior : DerivedPosterior
        The posterior of the unweighted model.
    """

    def __init__(self, joint: _BudgetedJoint, solution: Solution, rng: np.random.Generator) -> None:
        self._solution = solution
        self._rng = rng
        self._expected_cost = _COST_BUDGET - joint.budget.remaining  # of the next solution: that of the last one
        self._joint = joint
        self._budget = _CostBudget()
        joint.budget = _CostBudget(np.inf)  # the user may evaluate `posterior` without limit
        self.posterior = DerivedPosterior(joint, solution)

    @classmethod
    @ignore_float_errors
    def from_model(cls, model: pm.Model, rng: np.random.Generator) -> Counterparts | None:
        """Derive the posterior of `model`, drawing from `rng`. Return None if none is found within the cost budget."""
        joint = _BudgetedJoint(model)
        joint.budget = _CostBudget()
        try:
            modes = find_model_modes(joint, joint.initial_state[None], rng)
            solution = solve_or_none(modes, rng)
        except _BudgetExceededError, NoSupportError, TooManyParametersError:
            return None
        return None if solution is None else cls(joint, solution, rng)

    def compute_loo_log_density(self, name: str, row_mask: NDArray[np.bool_]) -> float:
        """Return log p(yᵢ | y₋ᵢ) = log Z − log Z(wᵢ = 0), for the observation at `row_mask` in the variable `name`."""
        return self._solution.log_normalizer - self._compute_log_normalizer(name, row_mask, 0)

    def compute_predictive_log_density(self, name: str, row_mask: NDArray[np.bool_]) -> float:
        """Return log p(ỹ = yᵢ | y) = log Z(wᵢ = 2) − log Z, for the observation at `row_mask` in `name`."""
        return self._compute_log_normalizer(name, row_mask, 2) - self._solution.log_normalizer

    def derive_power_scaled(self, names: Iterable[str], power: float) -> DerivedPosterior | None:
        """Return the posterior with the densities of the variables and Potentials in `names` raised to `power`."""
        solution = self._solve_reweighted(lambda: self._joint.with_powers(dict.fromkeys(names, power)))
        return None if solution is None else DerivedPosterior(self._joint, solution)

    def _compute_log_normalizer(self, name: str, row_mask: NDArray[np.bool_], power: float) -> float:
        solution = self._solve_reweighted(lambda: self._joint.reweight_row(name, row_mask, power))
        return np.nan if solution is None else solution.log_normalizer

    @ignore_float_errors
    def _solve_reweighted(self, create_joint: Callable[[], _BudgetedJoint]) -> Solution | None:
        """Solve a reweighted model. The mode search starts in the bulk of the unweighted posterior, which is near."""
        initial_budget = self._budget.remaining
        if initial_budget < self._expected_cost:
            return None
        joint = create_joint()
        joint.budget = self._budget
        try:
            modes = find_modes(joint, StateTransform(joint.blocks), self._solution.bulk, self._rng, max_starts=1)
            solution = solve_or_none(modes, self._rng)
        except _BudgetExceededError:
            return None
        self._expected_cost = initial_budget - self._budget.remaining
        joint.budget = _CostBudget(np.inf)
        if solution and solution.error + self._solution.error < _MAX_QUADRATURE_ERROR:
            return solution
        return None
