"""The summary of a fitted regression: all that `bayestwin regress` reports, as data.

`reporting/regression_report.py` renders it, and verification audits its `to_reported_values` against the twin.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayestwin.analytic import BasisRegression
from bayestwin.analytic.numerics.arrays import Array
from bayestwin.analytic.numerics.distributions import NormalInverseGamma
from bayestwin.analytic.regression.diagnostics.finding import Finding
from bayestwin.analytic.regression.formula.expressions import format_label
from bayestwin.analytic.regression.least_squares import LeastSquares
from bayestwin.comparisons.estimators.audit import ReportedValues
from bayestwin.comparisons.estimators.rows import TableSummary

_INTERVAL_PROBABILITY = 0.9

type RegressionRows = tuple[Any, Any, Any]
"""x, y and the weights or None, as `BasisRegression.fit` takes them."""


@dataclass(frozen=True)
class CandidateSize:
    """One basis size that model selection tried."""

    term_count: int
    curve_sizes: Mapping[str, int]  # by curve, as a formula would state them
    log_evidence: float


@dataclass(frozen=True)
class RegressionSummary:
    """The results of a regression with K terms."""

    table: TableSummary
    response_column: str
    response: str  # as it was fitted, such as "log(y)"
    quantity: str  # in the user's units, such as "y"
    is_response_transformed: bool
    formula: str | None
    basis: str | None  # None if there is a formula
    prior: str

    term_names: Sequence[str]
    mle: LeastSquares | None
    posterior_mean: Array  # (K,), which is also the MAP
    posterior_sd: Array  # (K,)
    covariance: Array  # (K, K)
    probability: float  # of `interval` and `noise_interval`
    interval: Array  # (K, 2)
    degrees_of_freedom: float | None  # None if the noise is known
    noise_interval: Array | None  # (2,), of σ; None if the noise is known

    is_noiseless: bool
    r_squared: float
    log_evidence: float | None
    loo_rmse: float
    loo_mean_log_density: float
    loo_row_count: int  # of the rows in that mean

    candidates: Sequence[CandidateSize]
    candidates_use_zellner_prior: bool
    candidates_discount_copies: bool
    findings: Sequence[Finding]
    notes: Sequence[str]

    @classmethod
    def from_fit(
        cls,
        model: BasisRegression,
        table: TableSummary,
        rows: RegressionRows,
        sample: RegressionRows,
        findings: Sequence[Finding],
    ) -> RegressionSummary:
        """Compute the summary of a fitted `model`.

        Parameters
        ----------
        model : BasisRegression
            The fitted estimator.
        table : TableSummary
            The columns and the row counts.
        rows : tuple
            The fitted x, y and weights. y is a named Series.
        sample : tuple
            All or some of `rows`, in memory, for the leave-one-out log density.
        findings : sequence of Finding
            The result of `model.diagnose`.

        Returns
        -------
        RegressionSummary
        """
        posterior = model.posterior_
        degrees_of_freedom = None
        noise_interval = None
        if isinstance(posterior, NormalInverseGamma):
            degrees_of_freedom = 2 * posterior.shape
            noise_interval = np.asarray(posterior.noise_interval(_INTERVAL_PROBABILITY))

        sample_x, sample_y, sample_weights = sample
        with np.errstate(all="ignore"):
            loo_mean_log_density = float(np.average(model.leave_one_out(sample_x, sample_y), weights=sample_weights))
        x, y, weights = rows
        quality = model.quality(x, y, weights)
        response = format_label(model.formula_.response or y.name)
        return cls(
            table=table,
            response_column=y.name,
            response=response,
            quantity=format_label(model.fit_.response.quantity) if model.formula else response,
            is_response_transformed=model.fit_.response.is_transformed,
            formula=model.formula,
            basis=None if model.formula else str(model.basis),
            prior=_get_prior_name(model),
            term_names=model.terms_,
            mle=model.mle_,
            posterior_mean=posterior.mean,
            posterior_sd=np.sqrt(np.diag(posterior.covariance)),
            covariance=posterior.covariance,
            probability=_INTERVAL_PROBABILITY,
            interval=posterior.interval(_INTERVAL_PROBABILITY).T,
            degrees_of_freedom=degrees_of_freedom,
            noise_interval=noise_interval,
            is_noiseless=model.fit_.is_noiseless,
            r_squared=quality.r_squared,
            log_evidence=model.log_evidence_,
            loo_rmse=quality.loo_rmse,
            loo_mean_log_density=loo_mean_log_density,
            loo_row_count=len(sample_x),
            candidates=_list_candidates(model),
            candidates_use_zellner_prior=model.fit_.is_noninformative,
            candidates_discount_copies=model.fit_.effective_weight_fraction < 1,
            findings=findings,
            notes=model.notes_,
        )

    def to_reported_values(self, chosen_by_own_evidence: bool) -> ReportedValues:
        """Return the numbers to audit. If `chosen_by_own_evidence`, the best size's evidence must be the fit's."""
        values: dict[str, object] = {
            "the term": self.term_names,
            "the posterior mean": self.posterior_mean,
            "the posterior sd": self.posterior_sd,
            "the covariance": self.covariance,
            "the intervals' probability": self.probability,
            "the interval": self.interval,
            "the degrees of freedom": self.degrees_of_freedom,
            "the noise's interval": self.noise_interval,
            "the MLE": self.mle and self.mle.coefficients,
            "the standard error": self.mle and self.mle.standard_errors,
            "the residual sd": self.mle and self.mle.residual_sd,
            "R²": self.r_squared,
            "the log evidence": self.log_evidence,
            "the leave-one-out error": self.loo_rmse,
            "the mean leave-one-out log density": self.loo_mean_log_density,
            "the number of rows left out": self.loo_row_count,
        }
        if self.candidates:
            best = max(self.candidates, key=lambda candidate: candidate.log_evidence)
            values["the size that was chosen"] = best.term_count
            values["the size of a curve"] = list(best.curve_sizes.values())
            if chosen_by_own_evidence:
                values["the best size's log evidence"] = best.log_evidence
        return ReportedValues("in the summary", values)


def _get_prior_name(model: BasisRegression) -> str:
    if isinstance(model.prior, str):
        return model.prior
    return "gaussian" if model.fit_.noise_sd else "normal-inverse-gamma"


def _list_candidates(model: BasisRegression) -> list[CandidateSize]:
    curves = [term for term in model.formula_.inputs if term.is_open]
    candidates = []
    for (term_count, log_evidence), sizes in zip(model.selection_, model.candidates_, strict=True):
        pairs = zip(curves, sizes, strict=True)
        curve_sizes = {str(curve): curve._replace(size=size).stated_size for curve, size in pairs}
        candidates.append(CandidateSize(term_count, curve_sizes, log_evidence))
    return candidates
