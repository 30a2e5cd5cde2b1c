"""Posterior draws for a model that `verify` did not sample: it has no closed form, or NUTS cannot sample it."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
from xarray import DataTree

from bayestwin.comparisons.draws.diagnostics import diagnose_chains
from bayestwin.comparisons.draws.draws import Draws, extract_arrays
from bayestwin.comparisons.monte_carlo.nuts_check import CHAIN_COUNT, PILOT_LENGTH, build_datatree, draw_until_resolved
from bayestwin.comparisons.parameters.layout import Layout, Values, split_chains
from bayestwin.comparisons.result import Result
from bayestwin.comparisons.workflow.context import WorkflowContext
from bayestwin.comparisons.workflow.counterparts import Counterparts
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.sampling.nuts import start_nuts
from bayestwin.models.sampling.run import CannotSampleError, NoStartError
from bayestwin.models.sampling.target import Target

_MAX_DRAWS = 9 * CHAIN_COUNT * PILOT_LENGTH  # allows two longer runs, for chains that have not mixed
_MAX_DETERMINISTIC_SIZE = 100  # a larger Deterministic usually has a value for each row, and is not reported
_CLOSED_FORM_NOTE = "NUTS cannot sample this model, so the steps use independent draws from its closed form."
_PYMC_NOTE = "NUTS cannot sample this model, so the steps use the draws of PyMC's own pm.sample."


def sample_posterior(
    model: pm.Model, exact: Counterparts | None, alpha: float, rng: np.random.Generator, nuts_options: dict[str, Any]
) -> Result:
    """Sample a model's posterior with NUTS; failing that, from its closed form; failing that, with `pm.sample`.

    Parameters
    ----------
    model : pm.Model
        The model to sample.
    exact : Counterparts or None
        Its closed form, if it has one.
    alpha : float
        The false-alarm rate to record in the result.
    rng : numpy.random.Generator
        The source of random numbers.
    nuts_options : dict
        Keyword arguments for `nuts`.

    Returns
    -------
    Result
        The draws and their diagnostics, with no checks.
    """
    try:
        return _sample_with_nuts(model, alpha, rng, nuts_options)
    except NoStartError:
        if nuts_options.get("start") is not None:
            raise
        raise NoStartError(JointLogDensity(model).explain_zero_density()) from None
    except CannotSampleError:  # the model has a discrete variable, or no gradient
        pass

    free_names = [variable.name for variable in model.free_RVs]
    if exact:
        values = exact.posterior.sample(CHAIN_COUNT * PILOT_LENGTH, rng)
        if set(free_names) <= set(values):
            result = _diagnose_draws(build_datatree(model, split_chains(values, CHAIN_COUNT)), alpha)
            diagnostics = replace(result.diagnostics, failure=None)  # a point mass has constant exact draws
            return replace(result, diagnostics=diagnostics, notes=[_CLOSED_FORM_NOTE])

    logging.getLogger(__name__).info("sampling with pm.sample")
    tree = pm.sample(
        PILOT_LENGTH,
        chains=CHAIN_COUNT,
        cores=1,
        model=model,
        random_seed=rng,
        var_names=free_names,
        progressbar=False,
        quiet=True,
        compute_convergence_checks=False,
    )
    result = _diagnose_draws(build_datatree(model, extract_arrays(tree)), alpha, Draws.from_container(tree).divergences)
    return replace(result, notes=[_PYMC_NOTE])


def attach_draws(verified: Result, sampled: Result) -> Result:
    """Return the result `verified` of an exact check, with the draws, diagnostics and notes of `sampled`."""
    return replace(verified, draws=sampled.draws, diagnostics=sampled.diagnostics, notes=verified.notes + sampled.notes)


def add_model_variables(context: WorkflowContext) -> WorkflowContext:
    """Return `context` with draws of every free variable and small Deterministic, whichever ones a claim named."""
    simulator = context.model
    model = simulator.model
    all_names = simulator.free_names + [variable.name for variable in model.deterministics]
    first_draw = {name: value[:1] for name, value in context.values.items()}
    examples = simulator.draw_variables(all_names, first_draw, context.rng)
    names = [
        name
        for name, value in examples.items()
        if name in simulator.free_names or value.size <= _MAX_DETERMINISTIC_SIZE
    ]
    values = simulator.draw_variables(names, context.values, context.rng)
    tree = build_datatree(model, split_chains(values, context.chain_count))
    if "sample_stats" in context.draws:
        tree["sample_stats"] = context.draws["sample_stats"]
    return replace(context, draws=tree, diagnostic_draws=build_datatree(model, dict(context.diagnostic_values)))


def _sample_with_nuts(model: pm.Model, alpha: float, rng: np.random.Generator, nuts_options: dict[str, Any]) -> Result:
    target = Target(model)
    sampler = start_nuts(target, rng, chains=CHAIN_COUNT, **nuts_options)
    names = [variable.name for variable in model.free_RVs]

    def run_chains(chain_length: int | None) -> Result:
        run = sampler.sample(chain_length or PILOT_LENGTH)
        return _diagnose_draws(build_datatree(model, target.compute_variables(names, run.points), run), alpha)

    return draw_until_resolved(run_chains, _MAX_DRAWS)


def _diagnose_draws(tree: DataTree, alpha: float, divergences: int | None = None) -> Result:
    """Return a result with the draws in `tree`, their diagnostics and no checks.

    The diagnostics omit constant entries, such as a discrete variable with one possible value, unless all are constant.
    """
    values: Values = extract_arrays(tree)
    layout = Layout.from_examples({name: value[0] for name, value in values.items()})
    points = layout.flatten(values)  # (chain, draw, entry)
    mask = np.ptp(points, axis=(0, 1)) > 0
    if not mask.any():
        mask[:] = True
    labels = [label for label, is_included in zip(layout.labels, mask, strict=True) if is_included]
    if divergences is None:
        divergences = Draws.from_container(tree).divergences
    return Result([], diagnose_chains(points[..., mask], labels, divergences), alpha, draws=tree)
