"""A PyMC model as the workflow's steps evaluate it: imputed cells are neither data nor prior."""

import contextlib

import numpy as np
import pymc as pm

from bayestwin.comparisons.parameters.layout import Array, Values
from bayestwin.comparisons.workflow import imputation
from bayestwin.comparisons.workflow.priors import select_prior_names
from bayestwin.models.evaluation.simulator import CannotSimulateError, Simulator
from bayestwin.models.numerics.arrays import Tensor

_RETRY_BATCH_SIZE = 20


class PointwiseModel(Simulator):
    """A model to evaluate at draws `values`, each (S, ...), on up to `max_rows` random rows of each observed variable.

    A *term* is one entry of an observed variable's log density in PyMC.

    Attributes
    ----------
    term_masks : dict
        By observed variable, a mask of the terms that are kept, along their first axis. Absent if all are kept.
    """

    def __init__(self, model: pm.Model, max_rows: int, rng: np.random.Generator) -> None:
        super().__init__(model)
        lengths = {name: len(data) for name, data in self.data.items() if data.ndim}
        self.rows = {name: rng.permutation(length) < max_rows for name, length in lengths.items() if length > max_rows}
        self.data |= {name: self.data[name][mask] for name, mask in self.rows.items()}
        self.term_masks = dict(self.rows)
        for variable in filter(imputation.has_incomplete_rows, model.observed_RVs):
            mask = imputation.get_observed_mask(variable).any(axis=1)
            if len(mask) > max_rows:
                mask &= rng.permutation(len(mask)) < max_rows
            self.term_masks[variable.name] = mask

    def compute_log_likelihood(self, values: Values) -> dict[str, Array]:
        """Return each observation's log-likelihood (S, ...) at the draws `values`, by variable.

        Missing cells are integrated out. A variable for which that has no formula is absent.
        """
        variables = [
            variable
            for variable in self.model.observed_RVs
            if not imputation.has_incomplete_rows(variable) or imputation.has_marginal_density(variable)
        ]
        if not variables:
            return {}

        def build_terms() -> list[Tensor]:
            terms = self.build_log_terms(values)
            return [self._build_observed_terms(variable, terms[variable.name]) for variable in variables]

        log_likelihoods = self.evaluate_log_densities("pointwise likelihood", build_terms, values)
        return {variable.name: terms for variable, terms in zip(variables, log_likelihoods, strict=True)}

    def compute_log_prior(self, values: Values) -> dict[str, Array]:
        """Return the log density (S,) at the draws `values` of each prior that power scaling varies, by variable."""
        names = select_prior_names(self.model)
        terms = self.compute_log_terms(names, values) if names else {}
        return {name: entries.reshape(len(entries), -1).sum(axis=1) for name, entries in terms.items()}

    def draw_prior_predictive(self, size: int, rng: np.random.Generator) -> dict[str, Array]:
        """Return up to `size` prior draws (S, ...) of the free and the observed variables, using `rng`.

        One extreme draw can make NumPy refuse a whole batch, as a Poisson rate over 1e19 does. The draws are then made
        in small batches, and those that fail are dropped.
        """
        try:
            batches = [self.sample_prior(size, rng)]
        except CannotSimulateError as error:
            if not isinstance(error.__cause__, ValueError | OverflowError):
                raise
            batches = []
            for _ in range(size // _RETRY_BATCH_SIZE):
                with contextlib.suppress(CannotSimulateError):
                    batches.append(self.sample_prior(_RETRY_BATCH_SIZE, rng))
            if not batches:
                raise
        draws = [batch.parameters | batch.data for batch in batches]
        return {name: np.concatenate([batch[name] for batch in draws]) for name in draws[0]}

    def draw_variables(self, names: list[str], values: Values, rng: np.random.Generator) -> dict[str, Array]:
        """Return the free variables and Deterministics (S, ...) in `names`. `rng` draws any randomness in the latter.

        An observed variable has its observed data, unless `values` has simulated data for all of its rows.
        """
        inputs = {name: value for name, value in values.items() if name not in self.rows}
        return self.draw({name: self.model[name] for name in names}, inputs, rng)

    def _build_observed_terms(self, variable: Tensor, terms: Tensor) -> Tensor:
        """Return the kept `terms` of an observed variable, or if its rows lack cells, those of its observed cells."""
        if not imputation.has_incomplete_rows(variable):
            return self.select_rows(variable.name, terms)
        marginal = imputation.build_marginal_log_density(variable, self.model.rvs_to_values[variable])
        (marginal,) = self.substitute([marginal], self.free_names)
        return marginal[np.flatnonzero(self.term_masks[variable.name])]
