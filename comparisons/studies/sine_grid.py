"""The code that the three sine studies share: a fit for each data size and number of terms, and their workflow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NamedTuple

import numpy as np
import pymc as pm
from pydantic import AfterValidator, Field

from bayestwin.analytic.numerics.arrays import Array
from bayestwin.analytic.numerics.distributions import Normal, NormalInverseGamma
from bayestwin.analytic.numerics.normal_equations import SingularPrecisionError, estimate_rounding_error
from bayestwin.comparisons.result import Result
from bayestwin.comparisons.studies.framework.lesson import Lesson
from bayestwin.comparisons.studies.framework.settings import SettingError
from bayestwin.comparisons.workflow.context import MAX_ROWS, REDUCED_MAX_DRAWS, WorkflowContext
from bayestwin.comparisons.workflow.steps.loo import CandidateModel
from bayestwin.comparisons.workflow.steps.predictive import compute_p_values, list_flagged

_MAX_PANELS = 4  # in each direction of a figure's grid
_MAX_TERMS = 12  # x¹¹ reaches 5e7, and raw powers beyond it lose too many digits
_MAX_ROUNDING_ERROR = 1e-7  # in posterior sds: a few sds out, more would exceed the density check's tolerance of 1e-6


def _sort_unique(values: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(values)))


_LENGTH = Field(min_length=1, max_length=_MAX_PANELS)
Sizes = Annotated[tuple[Annotated[int, Field(ge=2, le=MAX_ROWS)], ...], _LENGTH, AfterValidator(_sort_unique)]
Terms = Annotated[tuple[Annotated[int, Field(ge=1, le=_MAX_TERMS)], ...], _LENGTH, AfterValidator(_sort_unique)]


class PolynomialFit[Posterior: Normal | NormalInverseGamma](NamedTuple):
    """One data set, with the closed-form posterior and the PyMC model of one polynomial."""

    x: Array
    y: Array
    posterior: Posterior
    model: pm.Model
    exact_loo: Array  # log p(yᵢ | the others) in closed form, (N,)

    @property
    def terms(self) -> int:
        return len(self.posterior.mean)

    @property
    def name(self) -> str:
        return f"N={len(self.x)} K={self.terms}"

    @property
    def is_accurate(self) -> bool:
        """Whether the rounding error of the closed form is too small for the density check to detect."""
        posterior = self.posterior
        if isinstance(posterior, NormalInverseGamma):
            noise_sd = np.sqrt(posterior.scale / posterior.shape)
            error = estimate_rounding_error(posterior.mean / noise_sd, posterior.weights.precision)
        else:
            assert isinstance(posterior, Normal)
            error = estimate_rounding_error(posterior.mean, posterior.precision)
        return error < _MAX_ROUNDING_ERROR


@contextmanager
def refuse_singular_settings() -> Iterator[None]:
    """Report a precision matrix that is too ill-conditioned to solve as an error in the settings."""
    try:
        yield
    except SingularPrecisionError as error:
        raise SettingError(f"with these settings, {error}") from None


def verify_fits[Posterior: Normal | NormalInverseGamma](
    lesson: Lesson, fits: list[PolynomialFit[Posterior]]
) -> list[Result]:
    """Verify each of the `fits` as a case of `lesson`, and return the results.

    Where rounding could fail the density check, only draws are compared.
    """
    if names := [fit.name for fit in fits if not fit.is_accurate]:
        lesson.say(
            f"At {', '.join(names)}, the closed form is checked against NUTS's draws only. Solving with ΦᵀΦ loses too "
            "many digits there to compare densities or the evidence. "
            "BasisRegression uses a QR decomposition, which loses fewer."
        )
    return [
        lesson.verify(fit.posterior, fit.model, "both" if fit.is_accurate else "draws", case=fit.name) for fit in fits
    ]


def add_workflow[Posterior: Normal | NormalInverseGamma](lesson: Lesson, fits: list[PolynomialFit[Posterior]]) -> None:
    """Add to `lesson` the workflow of the last of the `fits`, and compare the numbers of terms on its data set."""
    if not lesson.with_workflow:
        return
    last_fit = fits[-1]
    candidates = []
    rows = []
    for fit, case in zip(fits, lesson.cases, strict=True):
        if len(fit.x) == len(last_fit.x):
            context = WorkflowContext.from_draws(
                fit.model, case.result.draws, lesson.rng, REDUCED_MAX_DRAWS, sort_key=fit.x
            )
            name = f"K = {fit.terms}"
            candidates.append(
                CandidateModel(name, fit.posterior.log_evidence, fit.exact_loo, context.pointwise_log_likelihood)
            )
            flagged = list_flagged(compute_p_values(context))
            rows.append([fit.terms, "; ".join(flagged) or "nothing"])
    lesson.table("Failed posterior predictive checks, on the largest data set", ["K", "flagged"], rows)
    exact_loo = last_fit.exact_loo if last_fit.is_accurate else None
    lesson.workflow(last_fit.model, exact_loo=exact_loo, candidates=candidates, sort_key=last_fit.x)
