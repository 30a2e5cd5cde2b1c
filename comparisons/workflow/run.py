"""The entry point of the workflow, for any PyMC model or a fitted estimator."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pymc.model.core import BaseModel

from bayestwin.comparisons.claim import ClaimLike
from bayestwin.comparisons.monte_carlo.check import Seed
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Resolution, Verdict
from bayestwin.comparisons.verify import verify
from bayestwin.comparisons.workflow.context import MAX_ROWS, WorkflowContext
from bayestwin.comparisons.workflow.counterparts import Counterparts
from bayestwin.comparisons.workflow.posterior import add_model_variables, attach_draws, sample_posterior
from bayestwin.comparisons.workflow.workflow import AGREEMENT_ALPHA, Workflow

if TYPE_CHECKING:
    from bayestwin.analytic import BasisRegression, GaussianMixture

_RESOLUTION = Resolution(0.1, 0.1)  # coarse, because the test on draws only confirms the exact check
_MAX_DRAWS = 40_000
_NO_CLOSED_FORM = CheckResult(CheckType.CLOSED_FORM, Verdict.INCONCLUSIVE, CheckReason.NO_CLOSED_FORM)


def run_workflow(
    model: pm.Model | BasisRegression | GaussianMixture,
    X: ArrayLike | None = None,
    y: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    *,
    labels: ArrayLike | None = None,
    claim: ClaimLike | None = None,
    seed: Seed = 0,
    **nuts_options: Any,
) -> Workflow:
    """Run the Bayesian workflow: predictive checks, sampler diagnostics, leave-one-out and prior sensitivity.

    Where the posterior has a closed form, it is verified, and each step's estimate is compared with its exact value.

    Parameters
    ----------
    model : pm.Model, BasisRegression or GaussianMixture
        A PyMC model, or a fitted estimator.
    X, y, sample_weight : array-like or data frame, optional
        For an estimator only: the in-memory data that it was fitted to. `X` is then required.
    labels : array-like of shape (N,), optional
        For a `GaussianMixture` only: the known labels that it was fitted with.
    claim : claim, optional
        For a PyMC model only: the posterior to verify, in any form that `verify` takes. By default, `derive`'s.
    seed : int or numpy.random.Generator
        The source of random numbers.
    **nuts_options
        For a PyMC model only: the sampler's settings, as in `verify`.

    Returns
    -------
    Workflow
        The verdict, the draws, the warnings and each step's results.
    """
    rng = np.random.default_rng(seed)
    if isinstance(model, BaseModel):
        arguments = {"X": X, "y": y, "sample_weight": sample_weight, "labels": labels}
        unexpected = [name for name, value in arguments.items() if value is not None]
        if unexpected:
            raise TypeError(
                f"run_workflow() got {', '.join(unexpected)}, but a PyMC model holds its own data; "
                "pass only the model, and any claim as claim="
            )
        return _run_for_model(model, claim, rng, nuts_options)

    # Imported here so that the workflow of a PyMC model does not load scikit-learn.
    from bayestwin.analytic import BasisRegression, GaussianMixture
    from bayestwin.comparisons.workflow import fits

    if not isinstance(model, BasisRegression | GaussianMixture):
        raise TypeError(f"run_workflow() takes a PyMC model or a fitted estimator; got {type(model).__name__}")
    if X is None:
        raise TypeError("run_workflow() needs X with an estimator: pass the data that it was fitted to")
    if claim is not None or nuts_options:
        name = next(iter(nuts_options), "claim")
        raise TypeError(f"run_workflow() takes {name}= only with a PyMC model; remove it for an estimator")
    return fits.run_estimator_workflow(model, (X, y, sample_weight), labels, rng)


def _run_for_model(
    model: pm.Model, claim: ClaimLike | None, rng: np.random.Generator, nuts_options: dict[str, Any]
) -> Workflow:
    exact = Counterparts.from_model(model, rng)
    closed_form = exact.posterior if exact else None
    if claim is None:
        claim = closed_form

    if claim is None:
        result = replace(sample_posterior(model, exact, AGREEMENT_ALPHA, rng, nuts_options), checks=[_NO_CLOSED_FORM])
    else:
        defaults: dict[str, Any] = {"alpha": AGREEMENT_ALPHA, "resolution": _RESOLUTION, "max_draws": _MAX_DRAWS}
        result = verify(claim, model, seed=rng, **defaults | nuts_options)
        if result.draws is None:
            result = attach_draws(result, sample_posterior(model, exact, AGREEMENT_ALPHA, rng, nuts_options))

    context = WorkflowContext.from_draws(model, result.draws, rng, exact=exact)
    if context.model.rows:
        note = f"The predictive checks and PSIS-LOO use a random sample of {MAX_ROWS:,} rows."
        result = replace(result, notes=[*result.notes, note])
    workflow = Workflow.run_steps(add_model_variables(context), result)
    return replace(workflow, closed_form=closed_form)
