"""Forward sampling of a PyMC model, for many draws at once: its prior, its data, and replicated data."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.distributions.moments.means import mean
from pymc.distributions.shape_utils import change_dist_size
from pymc.exceptions import UndefinedMomentException
from pymc.logprob.transforms import CircularTransform
from pytensor.graph import graph_replace
from pytensor.graph.traversal import ancestors

from bayestwin.models.evaluation import graphs
from bayestwin.models.evaluation.batches import GeneratorBatch, rewrite_multivariate_normals
from bayestwin.models.evaluation.graphs import create_numpy_function, without_compiler
from bayestwin.models.evaluation.model_graph import ModelGraph
from bayestwin.models.evaluation.transforms import BOUNDING_TRANSFORMS, get_restrictions
from bayestwin.models.numerics.arrays import Array, Tensor, Values

_MAX_ATTEMPTS_PER_DRAW = 1000  # six i.i.d. entries are in order once in 720 attempts
_GRACE_DRAWS = 20  # counted as accepted in that limit, so that an unlucky start does not end the sampling
_MAX_BATCH_SIZE = 4096


class PriorDraws(NamedTuple):
    """Draws from the joint distribution of a model's variables, each (S, ...), by name."""

    parameters: dict[str, Array]
    data: dict[str, Array]


class CannotSimulateError(ValueError):
    """Forward sampling cannot run on this model. The message is a clause about the model, for use after "as"."""


class Simulator(ModelGraph):
    """A `ModelGraph` that also draws from the model. Draws of an observed variable keep only its `rows`."""

    def sample_prior(self, size: int, rng: np.random.Generator) -> PriorDraws:
        """Draw the free and the observed variables together, by ancestral sampling.

        A transform such as `ordered` restricts the prior, unknown to PyMC's own draws. Those outside it are rejected.

        Parameters
        ----------
        size
            S, the number of draws.
        rng
            The source of randomness.

        Returns
        -------
        PriorDraws

        Raises
        ------
        CannotSimulateError
            If the prior is improper or has a Potential, or if nearly all draws are rejected.
        """
        batches: list[dict[str, Array]] = []
        accepted_count = 0
        attempt_count = 0
        while accepted_count < size:
            if attempt_count > _MAX_ATTEMPTS_PER_DRAW * (accepted_count + _GRACE_DRAWS):
                raise CannotSimulateError(
                    f"under 1 in {_MAX_ATTEMPTS_PER_DRAW:,} prior draws satisfies the order or the bounds "
                    "that its transforms set"
                )
            batch_size = min(max(size, attempt_count), max(size, _MAX_BATCH_SIZE))
            attempt_count += batch_size
            batch = self._draw_prior_batch(batch_size, size - accepted_count, rng)
            if batch:
                batches.append(batch)
                accepted_count += len(batch[self.free_names[0]])
        if self.model.potentials:
            raise CannotSimulateError(f"drawing from it would ignore its Potential '{self.model.potentials[0].name}'")
        draws = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        parameters = {name: draws[name] for name in self.free_names}
        return PriorDraws(parameters, {name: draws[name] for name in self.data})

    def simulate(self, values: Values, rng: np.random.Generator) -> dict[str, Array]:
        """Return a data set (S, ...) by name, drawn with `rng`, for each draw of the free variables in `values`.

        Each observed variable is drawn given the real data of any other on which it depends. So a response is
        replicated at its real covariates, even where those have a distribution of their own.
        """
        copies = {
            variable.name: self.select_rows(variable.name, variable.owner.clone().outputs[variable.index])
            for variable in self.model.observed_RVs
        }
        return self.draw(copies, values, rng)

    def draw(self, variables: Mapping[str, Tensor], values: Values, rng: np.random.Generator) -> dict[str, Array]:
        """Return a draw (S, ...) of each of `variables`, by name, conditional on `values` and using `rng`."""
        build = functools.partial(self.substitute, list(variables.values()), values)
        draws = self._evaluate_random(("draw", *variables), build, values, len(values[self.free_names[0]]), rng)
        return dict(zip(variables, draws, strict=True))

    def compute_means(self, name: str, values: Values) -> Array | None:
        """Return the mean (S, ...) of the observed variable `name` given `values`.

        If PyMC has no formula for it, its support point is returned, and None if there is neither.
        """

        def build_mean() -> list[Tensor]:
            try:
                centre = mean(self.model[name])
            except NotImplementedError, UndefinedMomentException:
                centre = support_point(self.model[name])
            return self.substitute([self.select_rows(name, centre)], values)

        with contextlib.suppress(NotImplementedError, ValueError, TypeError):
            (centres,) = self.evaluate(("mean", name), build_mean, values)
            return np.broadcast_to(centres, (len(centres), *self.data[name].shape))
        return None

    def _draw_prior_batch(self, size: int, max_accepted: int, rng: np.random.Generator) -> dict[str, Array]:
        """Return the accepted draws, by variable, out of `size` attempts. The dict is empty if none was accepted.

        A restricted variable's draws are rejected before its children are drawn, as they may be invalid parameters.
        """
        draws: dict[str, Array] = {}
        for index, (restricted, variables) in enumerate(self._stages):
            if not variables:
                continue
            if restricted is None:
                size = min(size, max_accepted)
                draws = {name: value[:size] for name, value in draws.items()}
            build = functools.partial(self._build_stage_graph, restricted, variables)
            *values, is_rejected = self._evaluate_random(("prior", index), build, draws, size, rng)
            draws |= {variable.name: value for variable, value in zip(variables, values, strict=True)}
            if is_rejected.all():
                return {}
            accepted = np.flatnonzero(np.logical_not(is_rejected))
            draws = {name: value[accepted] for name, value in draws.items()}
            size = len(accepted)
        early_data = {variable.name for _, variables in self._stages[:-1] for variable in variables} & set(self.rows)
        draws |= {name: draws[name][:, self.rows[name]] for name in early_data}
        return {name: value[:max_accepted] for name, value in draws.items()}

    @functools.cached_property
    def _stages(self) -> list[tuple[Tensor | None, list[Tensor]]]:
        """The stages of sampling: each restricted variable with its undrawn ancestors, then None with all others."""
        stages: list[tuple[Tensor | None, list[Tensor]]] = []
        remaining = list(self.model.basic_RVs)
        for restricted in self.model.free_RVs:
            restrictions = get_restrictions(self.model, restricted)
            if not all(isinstance(transform, BOUNDING_TRANSFORMS | CircularTransform) for transform in restrictions):
                raise CannotSimulateError(f"its prior draws would not satisfy the transform of '{restricted.name}'")
            if restrictions:
                nodes = {variable.owner for variable in ancestors([restricted])}  # a node may draw two variables
                stages.append((restricted, [variable for variable in remaining if variable.owner in nodes]))
                remaining = [variable for variable in remaining if variable.owner not in nodes]
        return [*stages, (None, remaining)]

    def _build_stage_graph(self, restricted: Tensor | None, variables: list[Tensor]) -> list[Tensor]:
        """Return `variables` given those of earlier stages, and last whether `restricted` violates its transform."""
        if restricted is None:
            outputs = [
                *(self.select_rows(variable.name, variable) for variable in variables),
                pt.as_tensor(np.array(False)),
            ]
        else:
            transform = self.model.rvs_to_transforms[restricted]
            outputs = [*variables, pt.isnan(transform.forward(restricted, *restricted.owner.inputs)).any()]
        earlier = {variable: given for variable, given in self.inputs.items() if variable not in variables}
        return list(graph_replace(outputs, earlier, strict=False))

    def _evaluate_random(
        self, key: Hashable, build: Callable[[], list[Tensor]], values: Values, size: int, rng: np.random.Generator
    ) -> list[Array]:
        """Return `size` draws of the graphs that `build` returns, as `evaluate` does, or raise CannotSimulateError."""

        def build_with_cholesky_factors() -> list[Tensor]:
            return rewrite_multivariate_normals(graphs.lower_graphs(build(), self.model.check_bounds))

        try:
            return self.evaluate(key, build_with_cholesky_factors, values, GeneratorBatch(rng, size))
        except NotImplementedError as error:
            raise CannotSimulateError("one of its distributions is improper, or has no random generator") from error
        except (ValueError, OverflowError) as error:
            raise CannotSimulateError(f"drawing from it fails with the error '{error}'") from error


class Replicate(NamedTuple):
    """New data from the distribution of an observed variable."""

    variable: Tensor  # random, with an observed variable's distribution
    example: Array  # a value that it can take


@without_compiler
def create_replicate(model: pm.Model, name: str, size: int | None) -> Replicate:
    """Return new data like the observed variable `name` of `model`, for a claim of `size` entries (None if unknown).

    They are one row if all rows have the same parameters and the claim is smaller than the data, and otherwise a
    whole data set.
    """
    observed = model[name]
    data_graph = pt.as_tensor(model.rvs_to_values[observed], allow_xtensor_conversion=True)
    (data,) = create_numpy_function([], [data_graph])()
    operation = observed.owner.op
    if not hasattr(operation, "ndims_params"):
        raise ValueError(
            f"'{name}' cannot be replicated: add the new data to the model, as a variable that is not observed"
        )
    batch_ndim = data.ndim - operation.ndim_supp
    parameters = zip(operation.dist_params(observed.owner), operation.ndims_params or (), strict=False)
    has_identical_rows = bool(operation.ndims_params) and all(
        all(parameter.type.broadcastable[: parameter.ndim - core_ndim]) for parameter, core_ndim in parameters
    )
    is_single_row = has_identical_rows and (size or 0) < data.size
    example = data[(slice(1),) * batch_ndim] if is_single_row else data
    if size not in {None, example.size}:
        message = f"a claim about new '{name}' must have {example.size} entries"
        if not has_identical_rows:
            message += ", as its rows may differ; for one row, add it to the model as a variable"
        raise ValueError(message)
    return Replicate(change_dist_size(observed, example.shape[:batch_ndim]), example)
