"""The attributes and methods of a fitted `GaussianMixture`, under scikit-learn's names."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import check_is_fitted

from bayestwin.analytic.clustering import assignment
from bayestwin.analytic.clustering.collinearity import CollinearColumns
from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.expectation import compute_log_densities, drop_empty_rows, sort_by_missing_cells
from bayestwin.analytic.clustering.intervals import Intervals, compute_intervals
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.numerics.arrays import Array, Seed, to_floats
from bayestwin.analytic.numerics.threads import limit_blas_threads
from bayestwin.analytic.validation import on_dask, tables
from bayestwin.analytic.validation.tables import encode_labels


class FittedMixture(DensityMixin, BaseEstimator):  # type: ignore[misc]
    """A fitted mixture. Everything is derived from `mixture_`, which omits the collinear columns."""

    mixture_: Mixture
    covariance_type_: CovarianceType
    prior_: MixturePrior | None
    collinear_columns_: CollinearColumns
    known_classes_: list[Any]
    random_state: Seed
    n_features_in_: int
    feature_names_in_: NDArray[np.object_]

    @property
    def n_components_(self) -> int:
        """The number of Gaussian components, K."""
        return len(self.weights_)

    @property
    def classes_(self) -> NDArray[np.generic]:
        """The components' names, (K,): the known labels, and then numbers for the rest."""
        known = self.known_classes_
        n_components = self.n_components_
        if any(isinstance(label, str) for label in known):
            return np.array([*known, *(f"cluster {k}" for k in range(len(known), n_components))], dtype=object)
        first_unused = max(known, default=-1) + 1
        return np.array([*known, *(first_unused + k for k in range(n_components - len(known)))])

    @property
    def weights_(self) -> Array:
        """The components' weights, (K,). With `noise_weight_` they sum to 1."""
        return self.mixture_.weights

    @property
    def noise_weight_(self) -> float:
        """The noise component's weight, or 0 if there is none."""
        return float(self.mixture_.all_weights[self.n_components_ :].sum())

    @property
    def means_(self) -> Array:
        """The components' means, (K, D)."""
        return self.collinear_columns_.restore_dependent(self.mixture_.means)

    @property
    def covariances_(self) -> Array:
        """The covariances, in scikit-learn's shape for its four types, and otherwise (K, D, D)."""
        return self._pack(self.mixture_.covariances, self.collinear_columns_.coefficients)

    @property
    def precisions_cholesky_(self) -> Array:
        """Upper triangular U with UUᵀ equal to each precision matrix, shaped like `covariances_`."""
        return self._pack(
            to_floats(np.linalg.inv(self.mixture_.cholesky_factors).mT)
            * np.tri(len(self.collinear_columns_.independent_indices)).T
        )

    @property
    def precisions_(self) -> Array:
        """The inverses of the covariances, shaped like `covariances_`."""
        inverses = np.linalg.inv(self.mixture_.cholesky_factors)
        return self._pack(to_floats(inverses.mT @ inverses))

    def predict(self, X: Any, *, labels: Any = None) -> Any:
        """Return each row's most probable component.

        An outlier gets −1, or "outlier" if the classes are text.

        Parameters
        ----------
        X : (N, D) array, DataFrame or Dask collection
        labels : (N,) array, optional
            Known classes, as in `fit`. A row that has one keeps it.

        Returns
        -------
        (N,) array
            Entries of `classes_`.
        """
        check_is_fitted(self, "mixture_")
        names = self.classes_
        if self.mixture_.box is not None:
            names = np.append(names, assignment.OUTLIER_NAME if names.dtype == object else assignment.OUTLIER)
        if labels is None:
            return self._map_rows(X, lambda x, mixture: names[assignment.assign_clusters(x, mixture)])
        if on_dask.is_dask(X):
            raise ValueError("on Dask, predict takes no labels; set them beside its result instead")
        label_indices = encode_labels(labels, self.known_classes_)
        return self._map_rows(X, lambda x, mixture: names[assignment.assign_clusters(x, mixture, label_indices)])

    def predict_proba(self, X: Any) -> Any:
        """Return each row's probability of each component, given that it is not an outlier.

        Parameters
        ----------
        X : (N, D) array, DataFrame or Dask collection

        Returns
        -------
        (N, K) array
        """
        return self._map_rows(X, assignment.compute_probabilities)

    def outlier_scores(self, X: Any) -> Any:
        """Return each row's probability of the noise component.

        Parameters
        ----------
        X : (N, D) array, DataFrame or Dask collection

        Returns
        -------
        (N,) array
            All zeros if there is no noise component.
        """
        return self._map_rows(X, assignment.compute_outlier_scores)

    def is_far_from_clusters(self, X: Any) -> Any:
        """Return whether each row is far from every cluster, so that its cluster probabilities are an extrapolation.

        A row is far if its Mahalanobis distance to each cluster has a χ² tail probability under 1e-9.

        Parameters
        ----------
        X : (N, D) array, DataFrame or Dask collection
            NaN marks a missing cell.

        Returns
        -------
        (N,) boolean array
            False for an empty row.
        """
        return self._map_rows(X, assignment.is_far_from_clusters)

    def score_samples(self, X: Any) -> Any:
        """Return the log density of each row's observed cells.

        Parameters
        ----------
        X : (N, D) array, DataFrame or Dask collection

        Returns
        -------
        (N,) array
        """
        return self._map_rows(X, compute_log_densities)

    @limit_blas_threads()
    def intervals(
        self, X: Any, probability: float = 0.9, sample_weight: Any = None, *, labels: Any = None
    ) -> Intervals:
        """Return credible intervals for the weights, the means and the sds.

        Raises `NoIntervalsError`, with the reason, where they would not have the stated coverage.

        Parameters
        ----------
        X : (N, D) array, DataFrame or Dask collection
            The rows that were fitted.
        probability : float
            The posterior probability of each interval.
        sample_weight, labels : (N,) array, optional
            As they were given to `fit`.

        Returns
        -------
        Intervals
        """
        check_is_fitted(self, "mixture_")
        if not 0 < probability < 1:
            raise ValueError(f"probability must be between 0 and 1; got {probability!r}")
        if self.prior_ is not None:
            raise ValueError("these intervals are for fits with no prior; draw from a prior's posterior with `gibbs`")
        label_indices = None if labels is None else encode_labels(labels, self.known_classes_)
        collinear_columns = self.collinear_columns_
        table = tables.read_numeric(self, X, label_indices, sample_weight, reset=False, finite="allow-nan")
        data = table.map(
            lambda rows: sort_by_missing_cells(
                drop_empty_rows(rows._replace(x=collinear_columns.drop_dependent(rows.x)))
            )
        )
        return compute_intervals(data, self.mixture_, self.covariance_type_, collinear_columns, probability)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log-likelihood per row of `X` (N, D). `y` is ignored."""
        return float(self._map_rows(X, compute_log_densities, ordered=False).mean())

    def bic(self, X: Any) -> float:
        """Return the Bayesian information criterion on `X` (N, D): −2 log L + p log N, for p free parameters."""
        return float(-2 * self._sum_log_densities(X) + self._count_parameters() * np.log(len(X)))

    def aic(self, X: Any) -> float:
        """Return Akaike's information criterion on `X` (N, D): −2 log L + 2p, for p free parameters."""
        return float(-2 * self._sum_log_densities(X) + 2 * self._count_parameters())

    def sample(self, n_samples: int = 1) -> tuple[Array, NDArray[np.generic]]:
        """Draw `n_samples` rows from the Gaussian components. Return them, (n_samples, D), and their classes."""
        check_is_fitted(self, "mixture_")
        rows, components = self.mixture_.sample(n_samples, np.random.default_rng(self.random_state))
        return self.collinear_columns_.restore_dependent(rows), self.classes_[components]

    def drop_collinear_columns(self) -> Self:
        """Return a copy of this estimator whose inputs omit the collinear columns."""
        estimator = copy.copy(self)
        indices = self.collinear_columns_.independent_indices
        estimator.collinear_columns_ = CollinearColumns.make_identity(len(indices))
        estimator.n_features_in_ = len(indices)
        if hasattr(self, "feature_names_in_"):
            estimator.feature_names_in_ = self.feature_names_in_[indices]
        return estimator

    def _count_parameters(self) -> int:
        return self.covariance_type_.count_parameters(
            self.n_components_, len(self.collinear_columns_.independent_indices), self.mixture_.box is not None
        )

    def _pack(self, matrices: Array, coefficients: Array | None = None) -> Array:
        """Extend `matrices` to all columns by `coefficients`, or else by zeros, and pack them as scikit-learn does."""
        if len(self.collinear_columns_.dependent_indices) and self.covariance_type_.code != "VII":
            if coefficients is None:
                identity = np.eye(len(self.collinear_columns_.offset))
                coefficients = identity[:, self.collinear_columns_.independent_indices]
            matrices = coefficients @ matrices @ coefficients.T
        return self.covariance_type_.sklearn_layout.pack(matrices)

    def _sum_log_densities(self, X: Any) -> float:
        return float(self._map_rows(X, compute_log_densities, ordered=False).sum())

    def _map_rows(self, X: Any, function: Callable[[Array, Mixture], Any], ordered: bool = True) -> Any:
        """Validate `X`, drop its collinear columns, and apply `function` to its rows and the mixture."""
        check_is_fitted(self, "mixture_")
        mixture = self.mixture_
        collinear_columns = self.collinear_columns_
        return tables.map_rows(
            self,
            X,
            lambda x: function(collinear_columns.drop_dependent(x), mixture),
            finite="allow-nan",
            ordered=ordered,
        )
