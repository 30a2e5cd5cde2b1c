"""The summary of a fitted mixture: all that `bayestwin cluster` reports, as data.

`reporting/mixture_report.py` renders it, and verification audits its `to_reported_values` against the twin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayestwin.analytic import GaussianMixture, NoIntervalsError
from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.intervals import Intervals
from bayestwin.analytic.clustering.model_selection import CandidateModel, Criterion, rank_models
from bayestwin.analytic.numerics.arrays import Array, Indices
from bayestwin.comparisons.estimators.audit import ReportedValues
from bayestwin.comparisons.estimators.rows import TableSummary
from bayestwin.comparisons.partitions import compute_rand_index_from_counts

LEADING_MODEL_COUNT = 8
_MAX_LABELS = 200

type MixtureRows = tuple[Any, Any, Any]
"""x, the known labels or None, and the weights or None, as `GaussianMixture.fit` takes them."""


@dataclass(frozen=True)
class ConfusionTable:
    """The number of rows that each of a column's L labels has in each of C clusters."""

    column: str
    labels: Sequence[str]
    clusters: Sequence[int]  # −1 for the outliers
    counts: Indices  # (L, C)
    adjusted_rand_index: float

    @classmethod
    def from_parts(cls, column: str, part_counts: Sequence[pd.DataFrame]) -> ConfusionTable:
        """Return the table of `column` from `part_counts`, the `partitions.confusion` of each part of the input."""
        counts = pd.concat(part_counts).groupby(level=0).sum().astype(int).sort_index(axis=1)
        if not 0 < len(counts) <= _MAX_LABELS:
            raise ValueError(
                f"column '{column}' has {len(counts):,} different labels; it needs from 1 to {_MAX_LABELS}"
            )
        labels = counts.index.tolist()
        clusters = counts.columns.to_numpy(dtype=int).tolist()
        return cls(column, labels, clusters, counts.to_numpy(), compute_rand_index_from_counts(counts))


@dataclass(frozen=True)
class MixtureSummary:
    """The results of a mixture with K components in D columns."""

    table: TableSummary
    column_labels: Sequence[str]  # (D,): the names, with the unit of any dates
    cluster_names: Sequence[str] | None  # (K,), if classes were known
    covariance_type: CovarianceType

    weights: Array  # (K,)
    means: Array  # (K, D)
    sds: Array  # (K, D)
    covariances: Array  # (K, D, D)
    noise_weight: float
    intervals: Intervals | None
    no_intervals_reason: str | None

    converged: bool
    log_likelihood: float
    bic: float
    icl: float
    criterion: Criterion
    candidates: Sequence[CandidateModel]  # every model that was tried
    leading_candidates: Sequence[CandidateModel]  # the best few by `criterion`, the chosen one first

    outlier_rows: Indices | None  # row numbers; None if there is no noise component
    confusion: ConfusionTable | None

    @classmethod
    def from_fit(
        cls,
        model: GaussianMixture,
        table: TableSummary,
        rows: MixtureRows,
        cluster_names: Sequence[str] | None,
        outlier_rows: Indices | None,
        confusion: ConfusionTable | None,
    ) -> MixtureSummary:
        """Compute the summary of a fitted `model`.

        Parameters
        ----------
        model : GaussianMixture
            The fitted estimator.
        table : TableSummary
            The columns and the row counts.
        rows : tuple
            The fitted x, which is a DataFrame, and its known labels and weights.
        cluster_names, outlier_rows, confusion
            The fields of those names.

        Returns
        -------
        MixtureSummary
        """
        x, labels, weights = rows
        intervals = None
        no_intervals_reason = None
        try:
            intervals = model.intervals(x, sample_weight=weights, labels=labels)
        except NoIntervalsError as error:
            no_intervals_reason = str(error)
        covariances = model.mixture_.covariances
        return cls(
            table=table,
            column_labels=list(x.columns),
            cluster_names=cluster_names,
            covariance_type=model.covariance_type_,
            weights=model.weights_,
            means=model.means_,
            sds=np.sqrt(np.diagonal(covariances, axis1=1, axis2=2)),
            covariances=covariances,
            noise_weight=model.noise_weight_,
            intervals=intervals,
            no_intervals_reason=no_intervals_reason,
            converged=model.converged_,
            log_likelihood=model.log_likelihood_,
            bic=model.bic_,
            icl=model.icl_,
            criterion=model.criterion,
            candidates=model.selection_,
            leading_candidates=rank_models(model.selection_, model.criterion)[:LEADING_MODEL_COUNT],
            outlier_rows=outlier_rows,
            confusion=confusion,
        )

    @property
    def component_count(self) -> int:
        return len(self.weights)

    def to_reported_values(self) -> ReportedValues:
        """Return the parameters and scores to audit. Intervals, outliers and `confusion` are audited separately."""
        fitted = [model for model in self.candidates if not model.problem]
        leading = self.leading_candidates
        values = {
            "the number of components": self.component_count,
            "the covariance type": self.covariance_type.code,
            "the weight": self.weights,
            "the mean": self.means,
            "the sd": self.sds,
            "the covariance": self.covariances,
            "the noise weight": self.noise_weight,
            "the log-likelihood": self.log_likelihood,
            "the BIC": self.bic,
            "the ICL": self.icl,
            "a tried model": [_get_model_name(model) for model in fitted],
            "a tried model's log-likelihood": [model.log_likelihood for model in fitted],
            "a tried model's BIC or ICL": [[model.bic, model.icl] for model in fitted],
            "the size of a model that was set aside": [model.components for model in self.candidates if model.problem],
            "a leading model": [_get_model_name(model) for model in leading],
            "a leading model's numbers": [[model.log_likelihood, model.bic, model.icl] for model in leading],
            "the chosen model's score": leading[0].score(self.criterion),
        }
        return ReportedValues("in the summary", values)


def _get_model_name(model: CandidateModel) -> str:
    return f"{model.components} {model.covariance_type.code}"
