"""`GaussianMixture`, with scikit-learn's interface.

`fit` reads the table and stores the result. `_select_model` is the algorithm: starts, EM and model selection.
"""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags

from bayestwin.analytic.clustering import em, model_selection, outliers, search
from bayestwin.analytic.clustering.collinearity import CollinearColumns
from bayestwin.analytic.clustering.config import SearchConfig
from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.data_summary import MAX_OUTLIER_GROUP, DataSummary, NoMaximumError
from bayestwin.analytic.clustering.expectation import Data, drop_empty_rows, sort_by_missing_cells
from bayestwin.analytic.clustering.fitted import FittedMixture
from bayestwin.analytic.clustering.initialization import ExplicitStart, Initializer
from bayestwin.analytic.clustering.model_selection import CandidateModel, SelectedModel, SelectionTable
from bayestwin.analytic.clustering.parameters import MixturePrior
from bayestwin.analytic.numerics.arrays import Array, Mask, Seed, to_floats
from bayestwin.analytic.numerics.threads import limit_blas_threads
from bayestwin.analytic.validation import tables
from bayestwin.analytic.validation.settings import require_choice, require_count, require_number
from bayestwin.analytic.validation.tables import encode_labels, find_classes

MAX_COMPONENTS = 200
MAX_AUTO_COMPONENTS = 20
MAX_COLUMNS = 500
_VARIANCE_FLOOR = 1e-20  # of a column's variance: it moves no real fit, and keeps a collapsing one finite
_OUTLIER_WARNING = "Some rows are far from every cluster. A noise component takes them as outliers."


class GaussianMixture(FittedMixture):
    """A Gaussian mixture fitted by EM. NaN marks a missing cell, and row weights are counts.

    Parameters
    ----------
    n_components : int or "auto"
        K, or "auto" to choose. With labels, "auto" is the number of classes.
    covariance_type : str, optional
        One of mclust's 14 names, such as "VVE"; scikit-learn's "full", "tied", "diag" or "spherical"; or "auto".
        By default it is "auto" if K is, and else "full".
    criterion : str
        "bic" or "icl", by which "auto" chooses.
    noise : bool or "auto"
        Whether a uniform component takes the outliers. "auto" adds one only for a few gross outliers.
    prior : MixturePrior or "auto", optional
        None for maximum likelihood; "auto" or a `MixturePrior` for the MAP.
    n_init : int or "auto"
        The number of starts. "auto" chooses it by the cost of an EM step.
    init_params : str
        "varied" alternates among four start methods, and "kmeans" is scikit-learn's start.
    weights_init, means_init, precisions_init : array, optional
        One explicit start, in scikit-learn's shapes.
    stopping : str
        "projected": accelerated EM, until the projected remaining gain in log-likelihood is under `tol` per row.
        "gain": plain EM, until a step gains under `tol` per row, as in scikit-learn.
        "means": plain EM, until no mean moves by `tol` of its sd.
    tol : float
        With 0, EM takes exactly `max_iter` plain steps.
    max_iter : int
        The maximum number of EM steps in the final run.
    reg_covar : float, optional
        Added to each variance, in the data's units. By default only a floor far below the data's scale is.
    keep_path : bool
        Keep the mixture before each step of the last run in `path_`, and its objective per row in `lower_bounds_`.
    random_state : int, Generator or RandomState, optional
        The seed of the search and of `sample`.
    """

    search_config = SearchConfig()

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        covariance_type: str | None = None,
        criterion: model_selection.Criterion = "bic",
        noise: bool | str = "auto",
        prior: MixturePrior | str | None = None,
        n_init: int | str = "auto",
        init_params: str = "varied",
        weights_init: ArrayLike | None = None,
        means_init: ArrayLike | None = None,
        precisions_init: ArrayLike | None = None,
        stopping: em.Stopping = "projected",
        tol: float = 1e-9,
        max_iter: int = 3000,
        reg_covar: float | None = None,
        keep_path: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.criterion = criterion
        self.noise = noise
        self.prior = prior
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.stopping = stopping
        self.tol = tol
        self.max_iter = max_iter
        self.reg_covar = reg_covar
        self.keep_path = keep_path
        self.random_state = random_state

    @limit_blas_threads()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, labels: Any = None) -> GaussianMixture:
        """Search for the best fit, and choose K and the covariance type if they are "auto".

        Parameters
        ----------
        X : (N, D) array, DataFrame or Dask collection
            NaN marks a missing cell.
        y : ignored
        sample_weight : (N,) array, optional
            The number of times that each row counts.
        labels : (N,) array, optional
            Each row's known class. None, NaN, "" and −1 mark a row whose class is unknown.

        Returns
        -------
        GaussianMixture
            This estimator.
        """
        self._check_settings()
        classes = [] if labels is None else _validate_classes(find_classes(labels))
        label_indices = None if labels is None else encode_labels(labels, classes)
        table = tables.read_numeric(self, X, label_indices, sample_weight, finite="allow-nan").map(drop_empty_rows)
        if self.n_features_in_ > MAX_COLUMNS:
            raise ValueError(f"a mixture may have at most {MAX_COLUMNS} columns; got {self.n_features_in_}")
        rng = np.random.default_rng(self.random_state)
        component_counts = self._list_component_counts(len(classes))
        collinear_columns, table, summary = self._summarize_data(table, len(classes), rng)
        data = table.map(sort_by_missing_cells)
        _check_label_counts(summary, classes, component_counts[0])

        # The default noise component may need several fits, which all use one seed.
        select = functools.partial(self._select_model, data, summary, component_counts, int(rng.integers(2**63)))
        if self.noise == "auto" and self._explicit_start is None:
            selected = outliers.fit_with_default_noise(select, data, summary)
        else:
            selected = select(outliers.compute_box(data) if self.noise is True else None)

        self.collinear_columns_ = collinear_columns
        self.known_classes_ = classes
        self._store_fit(selected, summary.total_weight)
        for message in [*_describe_extreme_values(summary), *_describe_selection(selected)]:
            warnings.warn(message, UserWarning, stacklevel=3)
        if self.noise == "auto" and self.mixture_.box is not None:
            warnings.warn(_OUTLIER_WARNING, UserWarning, stacklevel=3)
        if not self.converged_ and self.tol > 0:
            warnings.warn(
                f"EM had not converged after {self.n_iter_} steps; raise max_iter={self.max_iter} or tol={self.tol:g}",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def _select_model(
        self, data: Data, summary: DataSummary, component_counts: list[int], seed: int, box: Array | None
    ) -> SelectedModel:
        """Fit the candidate models and return the best. With a `box` of widths (D,), each has a noise component."""
        types = self._list_covariance_types(len(summary.mean))
        n_init = None if self.n_init == "auto" else int(self.n_init)
        stopping = em.StoppingRule(self.stopping, self.tol, self.max_iter, self.keep_path, not self.reg_covar)
        make_problem = functools.partial(self._make_problem, data, summary, box)
        correlated = any(covariance_type.correlated for covariance_type in types)
        initializer = Initializer(summary, np.random.default_rng(seed), correlated, self.search_config)
        table = SelectionTable(summary, self.criterion, box is not None, self.search_config)

        # Screening: if there is a choice, give each model a rough fit, for as long as raising K helps.
        if len(component_counts) == len(types) == 1:
            table.record(CandidateModel(component_counts[0], types[0]))
        else:
            for n_components in component_counts:
                types = table.prune_types(types, n_components)
                if not types:
                    break
                problems = [make_problem(n_components, covariance_type) for covariance_type in types]
                model_selection.screen_models(table, problems, initializer, n_init)

        # Search: for each leading model, draw starts, find EM's modes from them, and converge the best on all rows.
        for candidate, effort in table.schedule_searches():
            problem = make_problem(*candidate.model)
            try:
                if self._explicit_start is None:
                    budget = search.plan_search(problem, n_init, effort)
                    starts = initializer.draw_starts(problem, budget.start_count)
                    modes = search.find_modes(problem, starts, budget, initializer, candidate.fit)
                else:
                    modes = self._explicit_start.build_mixture(problem)[None]
                if effort < 1:
                    table.record_alternative(problem, modes)
                else:
                    run = em.run_final_em(problem, modes, stopping)
                    table.record_final_run(problem, self._sort_components(run, summary))
            except NoMaximumError as error:
                table.record(CandidateModel.from_error(candidate.model, error))

        # Selection: the lowest BIC or ICL.
        return table.select_best()

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None, *, labels: Any = None) -> Any:
        """Call `fit` with these arguments, and return each row's cluster, (N,). A row that has a label keeps it."""
        return self.fit(X, sample_weight=sample_weight, labels=labels).predict(X, labels=labels)

    @property
    def _explicit_start(self) -> ExplicitStart | None:
        """The settings for a single start in scikit-learn's manner, or None if the fit is a search."""
        parts = (self.weights_init, self.means_init, self.precisions_init)
        if self.init_params != "kmeans" and all(part is None for part in parts):
            return None
        return ExplicitStart(*parts, 1 if self.n_init == "auto" else int(self.n_init), self.random_state)

    def _make_problem(
        self, data: Data, summary: DataSummary, box: Array | None, n_components: int, covariance_type: CovarianceType
    ) -> em.EMProblem:
        """Return one model's problem. Beside a noise component, far rows do not scale the prior or the floor."""
        mean, variance = (summary.mean, summary.variance) if box is None else summary.core_scales
        prior = None
        if isinstance(self.prior, MixturePrior):
            prior = replace(self.prior, box=box)
        elif self.prior == "auto":
            prior = replace(MixturePrior.default(mean, variance, n_components, covariance_type), box=box)
        floor = _VARIANCE_FLOOR * variance + (self.reg_covar or 0)
        return em.EMProblem(data, summary, n_components, covariance_type, floor, prior, box, self.search_config)

    def _sort_components(self, run: em.EMRun, summary: DataSummary) -> em.EMRun:
        """Order a search's unlabelled components by their first column's mean, so that the seed does not decide."""
        if self._explicit_start is not None:
            return run
        class_count = len(summary.label_counts) - 1
        order = np.r_[:class_count, class_count + np.argsort(run.mixture.means[class_count:, 0], kind="stable")]
        return replace(run, mixture=run.mixture[order], path=[mixture[order] for mixture in run.path])

    def _store_fit(self, selected: SelectedModel, total_weight: float) -> None:
        self.mixture_ = selected.run.mixture
        self.covariance_type_ = selected.final.covariance_type
        self.prior_ = selected.prior
        self.path_ = selected.run.path
        self.lower_bounds_ = selected.run.objectives / total_weight
        self.lower_bound_ = self.lower_bounds_[-1]
        self.n_iter_ = len(self.lower_bounds_)
        self.converged_ = bool(selected.run.converged)
        self.log_likelihood_ = selected.final.log_likelihood
        self.bic_ = selected.final.bic
        self.icl_ = selected.final.icl
        self.selection_ = selected.candidates
        self.noise_box_scale_ = selected.box_scale

    def _check_settings(self) -> None:
        require_count("n_components", self.n_components, MAX_COMPONENTS)
        if self.covariance_type not in ("auto", None):
            CovarianceType(self.covariance_type)
        require_choice("criterion", self.criterion, get_args(model_selection.Criterion))
        if not isinstance(self.noise, bool) and self.noise != "auto":
            raise ValueError(f"noise must be one of True, False, 'auto'; got {self.noise!r}")
        require_choice("prior", self.prior, ["auto", None], MixturePrior)
        require_count("n_init", self.n_init)
        require_choice("init_params", self.init_params, ["varied", "kmeans"])
        require_choice("stopping", self.stopping, get_args(em.Stopping))
        require_number("tol", self.tol)
        require_count("max_iter", self.max_iter, allow_auto=False)
        require_number("reg_covar", 0 if self.reg_covar is None else self.reg_covar)
        if self._explicit_start and "auto" in (self.n_components, self.covariance_type):
            raise ValueError("explicit and k-means starts need one n_components and one covariance_type")

    def _list_component_counts(self, n_classes: int) -> list[int]:
        """Return the values of K to try, given the number of known classes."""
        if self.n_components == "auto":
            return [n_classes] if n_classes else list(range(1, MAX_AUTO_COMPONENTS + 1))
        if int(self.n_components) < n_classes:
            raise ValueError(f"the labels have {n_classes} classes, too many for {self.n_components} components")
        return [int(self.n_components)]

    def _list_covariance_types(self, column_count: int) -> list[CovarianceType]:
        """Return the covariance types to try. Raise `ValueError` if the prior is for another type or `column_count`."""
        default = "auto" if self.n_components == "auto" else "full"
        name = self.covariance_type or default
        prior = self.prior
        if isinstance(prior, MixturePrior):
            is_unspecified = self.covariance_type in {None, "auto"}
            is_compatible = is_unspecified or CovarianceType(name).code == prior.covariance_type.code
            if len(prior.centre) != column_count or not is_compatible:
                raise ValueError(
                    f"the prior is for {prior.covariance_type} covariances of {len(prior.centre)} columns; "
                    f"got covariance_type={self.covariance_type!r} and {column_count} columns"
                )
            name = prior.covariance_type if is_unspecified else name
        return CovarianceType.list_distinct(column_count) if name == "auto" else [CovarianceType(name)]

    def _summarize_data(
        self, data: Data, n_classes: int, rng: np.random.Generator
    ) -> tuple[CollinearColumns, Data, DataSummary]:
        """Return the collinear columns, and the data and its summary without them.

        They are dropped only where they would make the likelihood unbounded.
        """
        config = self.search_config
        max_components = config.assumed_components if self.n_components == "auto" else int(self.n_components)
        min_rows = config.subsample_rows_per_dimension * max_components * (self.n_features_in_ + 1)
        subsample_size = max(config.subsample_rows, min_rows)
        names = tables.get_column_names(self)
        types = self._list_covariance_types(len(names))
        correlated = any(covariance_type.correlated for covariance_type in types)
        has_type_choice = len(types) > 1
        summary = DataSummary.from_table(data, subsample_size, rng, names, n_classes, has_type_choice)
        can_be_singular = correlated and not self.prior and not self._explicit_start
        collinear_columns = CollinearColumns.from_summary(summary) if can_be_singular else None
        if collinear_columns is None:
            return CollinearColumns.make_identity(len(names)), data, summary
        dependent_names = ", ".join(names[column] for column in collinear_columns.dependent_indices)
        warnings.warn(f"Left out, as collinear with the other columns: {dependent_names}.", UserWarning, stacklevel=4)
        data = data.map(lambda rows: drop_empty_rows(rows._replace(x=collinear_columns.drop_dependent(rows.x))))
        independent_names = [names[column] for column in collinear_columns.independent_indices]
        summary = DataSummary.from_table(data, subsample_size, rng, independent_names, n_classes, has_type_choice)
        return collinear_columns, data, summary

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _validate_classes(classes: list[Any]) -> list[Any]:
    """Return the known `classes`. Raise `ValueError` if there are too few or too many."""
    if not 2 <= len(classes) <= MAX_COMPONENTS:
        detail = f", {classes[0]!r} (−1 marks a row with no label)" if len(classes) == 1 else ""
        raise ValueError(f"the known labels must have from 2 to {MAX_COMPONENTS} classes; got {len(classes):,}{detail}")
    return classes


def _check_label_counts(summary: DataSummary, classes: list[Any], n_components: int) -> None:
    """Raise `ValueError` if a class has no rows, or if no row is left for a component without a class."""
    unlabelled_weight = summary.label_counts[0]
    class_weights = summary.label_counts[1:]
    if not class_weights.all():
        raise ValueError(f"every row of class {classes[class_weights.argmin()]!r} is empty or has no weight")
    if not unlabelled_weight and n_components > len(classes):
        raise ValueError(f"every row has a label, so there must be {len(classes)} components; got {n_components}")


def _describe_extreme_values(summary: DataSummary) -> Iterator[str]:
    """Yield a warning for each likely sentinel value, and for a labelled row that is far from the rest."""
    for sentinel in summary.sentinels:
        name = summary.names[sentinel.column]
        description = f"Many rows have {sentinel.value:.12g} in column {name}, far from its other values"
        yield f"{description}. If that stands for a missing value, mark it as missing, so that those rows still count."
    x, labels, weights = summary.subsamples[0]
    if labels is not None:
        far: Mask = summary.far_cells & (labels >= 0)[:, None]
        counts = np.bincount(labels.astype(int) + 1, to_floats(weights) * far.any(axis=1), len(summary.label_counts))
        is_minority = counts < summary.label_counts / 2  # otherwise the whole class lies there
        has_stray_rows = (counts <= MAX_OUTLIER_GROUP) & is_minority
        for row, column in np.argwhere(far & has_stray_rows[labels.astype(int) + 1, None])[:1]:
            description = f"Column {summary.names[column]} has {x[row, column]:.12g}, far from its other values"
            yield f"{description}. That row has a label, so it stays in its class: check it."


def _describe_selection(selected: SelectedModel) -> Iterator[str]:
    """Yield a warning if a simpler or the next larger model collapsed onto repeated values, or K is at its limit."""
    n_components = selected.final.components
    for row in selected.candidates:
        if row.on_repeated_values and row.components <= n_components + 1:
            yield f"The model selection is unreliable, since {row.problem}."
            break
    if n_components == MAX_AUTO_COMPONENTS > selected.candidates[0].components:
        yield (
            f"The search reached its limit of {MAX_AUTO_COMPONENTS} components. Skewed or heavy-tailed columns "
            "take many Gaussians: try their logs, or the criterion icl."
        )
