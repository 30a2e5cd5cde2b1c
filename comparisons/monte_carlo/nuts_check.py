"""The test of a claim against NUTS's draws from a PyMC model, sampled until they reach a target resolution."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from arviz_base import from_dict
from arviz_stats.base import array_stats

from bayestwin.comparisons.claim import Claim
from bayestwin.comparisons.draws.diagnostics import CONVERGENCE
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.draws.names import format_coordinate, normalize_label
from bayestwin.comparisons.monte_carlo.check import compare_with_draws, find_draws_obstacle
from bayestwin.comparisons.parameters.layout import Array, Values, merge_chains, split_chains
from bayestwin.comparisons.result import Resolution, Result
from bayestwin.text import escape_controls

if TYPE_CHECKING:
    from pymc import Model
    from xarray import DataTree

    from bayestwin.models.evaluation.simulator import Replicate
    from bayestwin.models.sampling.run import Run

FREE_VARIABLES_GROUP = "free_variables"  # the DataTree group of the free variables, if the posterior group lacks some
CHAIN_COUNT = 4
PILOT_LENGTH = 1500  # draws per chain in the first run
MAX_DRAWS = 1_000_000
_MIN_PILOT_LENGTH = 50  # draws per chain
_MAX_GROWTH_FACTOR = 40  # from one run to the next: a short run says little about a run so much longer
_EXTRA_MARGIN_AFTER_PILOT = 0.15  # a pilot run underestimates the smallest ESS, which is a margin that later runs lack
_MAX_RETRIES = 2  # unmixed chains may just be too short
_RETRY_GROWTH_FACTOR = 3


class NutsCheck:
    """The test of a claim against NUTS's draws from a model, which continue until the `target` resolution.

    Parameters
    ----------
    claim : Claim
        The claimed posterior.
    model : pymc.Model
        The model to sample.
    target : Resolution
        The resolution at which sampling stops.
    rng : numpy.random.Generator
        The source of randomness for NUTS and for the claim's sampler.
    options : mapping
        Keyword arguments for NUTS.

    Attributes
    ----------
    replicates : dict
        New data for each observed variable that the claim names.
    obstacle : str or None
        The error message if NUTS cannot test this claim.
    """

    def __init__(
        self, claim: Claim, model: Model, target: Resolution, rng: np.random.Generator, options: Mapping[str, Any]
    ) -> None:
        self._claim = claim
        self._model = model
        self._target = target
        self._rng = rng
        self._options = options
        self.replicates = _create_replicates(claim, model)
        self.obstacle = _find_sampling_obstacle(claim, model)

    def run(
        self, alpha: float, max_draws: int, find_start: Callable[[], Values | None], search_first: bool = False
    ) -> Result:
        """Sample up to `max_draws`, over all chains, and test the claim at the false-alarm rate `alpha`.

        `find_start` returns free variables' values at which the density is positive. Unless the options have a
        start, it is called if NUTS finds no initial point, or before sampling with `search_first`.
        """
        from bayestwin.models.sampling.run import NoStartError

        if self.obstacle:
            raise ValueError(self.obstacle)
        options = {"start": find_start(), **self._options} if search_first else self._options
        try:
            return self._sample_and_test(alpha, max_draws, options)
        except NoStartError:
            if options.get("start") is not None:
                raise
            return self._sample_and_test(alpha, max_draws, {**options, "start": find_start()})

    def _sample_and_test(self, alpha: float, max_draws: int, options: Mapping[str, Any]) -> Result:
        from bayestwin.models.sampling.nuts import start_nuts
        from bayestwin.models.sampling.target import Target

        model = self._model
        target = Target(model)
        free_names = [variable.name for variable in model.free_RVs]
        names = [name for name in list_claimed_variables(self._claim, model) if name not in self.replicates]
        logging.getLogger(__name__).info("compiling and tuning NUTS")
        sampler = start_nuts(target, self._rng, chains=CHAIN_COUNT, **options)
        pilot_length = max(min(PILOT_LENGTH, max_draws // CHAIN_COUNT), _MIN_PILOT_LENGTH)

        def test_run(chain_length: int | None) -> Result:
            run = sampler.sample(chain_length or pilot_length)
            values = target.compute_variables(names, run.points) if names else {}
            free_values = None if set(free_names) <= set(names) else target.compute_variables(free_names, run.points)
            if self.replicates:
                values |= split_chains(self._simulate_new_data(merge_chains(free_values or values)), CHAIN_COUNT)
            tree = build_datatree(model, values, run, free_values)
            result = compare_with_draws(self._claim, Draws.from_container(tree), alpha, self._target, self._rng)
            return replace(result, draws=tree)

        return draw_until_resolved(test_run, max_draws)

    def _simulate_new_data(self, values: Values) -> Values:
        """Return the `replicates`' draws (S, ...), given the free variables' `values` (S, ...)."""
        from bayestwin.models.evaluation.simulator import Simulator

        variables = {name: replicate.variable for name, replicate in self.replicates.items()}
        return Simulator(self._model).draw(variables, values, self._rng)


def is_pymc_model(source: object) -> bool:
    """Return whether `source` is a PyMC model, without importing PyMC."""
    return hasattr(source, "free_RVs")


def _create_replicates(claim: Claim, model: Model) -> dict[str, Replicate]:
    """Return a posterior predictive replicate of each observed variable of `model` that `claim` names."""
    from bayestwin.models.evaluation.simulator import create_replicate

    observed = {variable.name for variable in model.observed_RVs}
    variables = () if claim.is_density_only else claim.layout.variables
    sizes = {variable.name: math.prod(variable.shape) for variable in variables}
    return {name: create_replicate(model, name, sizes.get(name)) for name in claim.names or () if name in observed}


def _find_sampling_obstacle(claim: Claim, model: Model) -> str | None:
    """Return the error message if NUTS's draws from `model` cannot test `claim`, or None."""
    if discrete := [variable.name for variable in model.discrete_value_vars]:
        return f"NUTS cannot sample discrete variables, such as '{discrete[0]}'"
    transformed = [variable.name for variable in model.value_vars if variable.name not in model]
    if claimed := [name for name in transformed if name in (claim.names or ())]:
        return f"NUTS's draws do not include the transformed variable '{claimed[0]}'"
    return find_draws_obstacle(claim)


def draw_until_resolved(
    sample_and_test: Callable[[int | None], Result], max_draws: int, margin: float = 1.05
) -> Result:
    """Test a pilot run, and then longer runs until one reaches the target resolution.

    Only a run's ESS and diagnostics decide whether there is another, never its errors. So the one run that is reported
    has the stated false-alarm rate.

    Parameters
    ----------
    sample_and_test : callable
        It takes the number of draws per chain, or None for the pilot run, and returns that run's result.
    max_draws : int
        The limit on one run's draws, over all chains.
    margin : float
        The factor on the number of draws that is estimated to just reach the target.

    Returns
    -------
    Result
        The last run's.
    """
    logger = logging.getLogger(__name__)
    logger.info("drawing a first sample")
    result = sample_and_test(None)
    retry_count = 0
    has_reduced_step_size = False
    while True:
        diagnostics = result.diagnostics
        draw_count = diagnostics.draws
        has_diverged = diagnostics.divergences > CONVERGENCE.max_divergent_fraction * draw_count
        if has_diverged and not has_reduced_step_size:  # the sampler now takes smaller steps: rerun at any budget
            has_reduced_step_size = True
            required_count = float(draw_count)
        elif draw_count >= max_draws - CHAIN_COUNT:
            return result
        elif diagnostics.failure is None and diagnostics.rhat <= CONVERGENCE.max_rhat_to_agree:
            if not result.growth_factor > 1:
                return result
            is_after_pilot = draw_count > CHAIN_COUNT * PILOT_LENGTH
            run_margin = margin + _EXTRA_MARGIN_AFTER_PILOT if is_after_pilot else margin
            required_count = draw_count * min(result.growth_factor, _MAX_GROWTH_FACTOR) * run_margin
        elif retry_count < _MAX_RETRIES:
            retry_count += 1
            required_count = draw_count * _RETRY_GROWTH_FACTOR
        else:
            return result
        allowed_count = min(required_count, max_draws // CHAIN_COUNT * CHAIN_COUNT)
        chain_length = math.ceil(max(allowed_count, draw_count) / CHAIN_COUNT)
        logger.info(f"drawing {CHAIN_COUNT * chain_length:,} times, as {draw_count:,} draws were too few")
        result = sample_and_test(chain_length)


def build_datatree(
    model: Model, values: dict[str, Array], run: Run | None = None, free_values: Values | None = None
) -> DataTree:
    """Convert draws to ArviZ's DataTree, with the model's named dimensions.

    Parameters
    ----------
    model : pymc.Model
        It gives the dimensions and coordinates.
    values : dict of arrays (chain, draw, ...)
        The posterior group, by variable.
    run : Run, optional
        The NUTS run, for the group sample_stats.
    free_values : dict of arrays (chain, draw, ...), optional
        The free variables as they were sampled, if `values` lacks some. They get a group of their own.

    Returns
    -------
    xarray.DataTree
    """
    observed_names = {variable.name for variable in model.observed_RVs}  # new data may have other rows
    dims = {
        name: list(variable_dims)
        for name, variable_dims in model.named_vars_to_dims.items()
        if name in values and name not in observed_names and all(variable_dims)
    }
    coords = {
        dim: [format_coordinate(label) if isinstance(label, tuple) else label for label in labels]
        for dim, labels in model.coords.items()
        if labels is not None
    }
    for variable_dims in dims.values():  # xarray cannot repeat a dimension, so ("k", "k") becomes ("k", "k_bis")
        for axis, dim in enumerate(list(variable_dims)):
            while variable_dims[axis] in variable_dims[:axis]:
                variable_dims[axis] += "_bis"
            if dim in coords:
                coords.setdefault(variable_dims[axis], coords[dim])

    groups = {"posterior": values, "sample_stats": run.stats} if run else {"posterior": values}
    tree = from_dict(groups, dims=dims, coords=coords)
    if free_values:
        tree[FREE_VARIABLES_GROUP] = from_dict({"posterior": free_values})["posterior"]
    if run:  # BFMI depends on successive draws' energies, so it cannot be computed after thinning
        tree["sample_stats"].attrs["bfmi"] = float(array_stats.bfmi(run.stats["energy"]).min())
    return tree


def list_claimed_variables(claim: Claim, model: Model, extra_names: Sequence[str] = ()) -> list[str]:
    """Return the variables of `model`, or of `extra_names`, that `claim` names; all free ones if it has no names.

    Raise a ValueError if it names any other.
    """
    free_names = [variable.name for variable in model.free_RVs]
    if claim.names is None:
        return free_names
    model_names = free_names + [variable.name for variable in [*model.deterministics, *model.observed_RVs]]
    valid_names = {*model_names, *extra_names}
    claimed_names = [name if name in valid_names else normalize_label(name).partition("[")[0] for name in claim.names]
    if unknown := [name for name in claimed_names if name not in valid_names]:
        available = escape_controls(", ".join(model_names))
        raise ValueError(f"the model has no variable '{escape_controls(unknown[0])}'; it has {available}")
    return list(dict.fromkeys(claimed_names))
