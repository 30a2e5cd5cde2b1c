"""`BasisRegression`, with scikit-learn's interface. Its fitted attributes and predictions follow from `fit_`."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.analytic.numerics.blocks import Partitions, Rows, add
from bayestwin.analytic.numerics.distributions import RegressionDistribution
from bayestwin.analytic.numerics.qr import QRFactor
from bayestwin.analytic.numerics.threads import limit_blas_threads
from bayestwin.analytic.regression.basis import FAMILIES, MAX_TERMS, Basis, Domain, Sizes, build_basis, validate_basis
from bayestwin.analytic.regression.diagnostics.diagnosis import diagnose
from bayestwin.analytic.regression.diagnostics.finding import Finding
from bayestwin.analytic.regression.extent import Extent, Repeats, find_crossed_inputs
from bayestwin.analytic.regression.fit import RegressionFit
from bayestwin.analytic.regression.formula.encoding import Levels
from bayestwin.analytic.regression.formula.expressions import Response
from bayestwin.analytic.regression.formula.formula import Formula, Input
from bayestwin.analytic.regression.inputs import CustomBasis, FormulaEncoder, parse_formula
from bayestwin.analytic.regression.least_squares import (
    LeastSquares,
    convert_factor,
    solve_least_squares,
    summarize_rows,
)
from bayestwin.analytic.regression.model_selection import Curve, SizeCandidate, raise_min_sizes, select_best_fit
from bayestwin.analytic.regression.predictor import Predictor, Quality, compute_quality, compute_r_squared
from bayestwin.analytic.regression.priors import NOISE_POWERS, GaussianPrior, NormalInverseGammaPrior, Prior
from bayestwin.analytic.validation import tables
from bayestwin.analytic.validation.numbers import as_numbers
from bayestwin.analytic.validation.on_dask import is_dask
from bayestwin.analytic.validation.settings import require_choice, require_count, require_number

_IDENTITY_RESPONSE = Response()
_UNIDENTIFIED_SUGGESTION = (
    "The rows do not identify the coefficients or the predictions. Use fewer inputs or terms, or state a ridge prior: "
    "prior=GaussianPrior(covariance=..., noise_sd=...), or --prior gaussian with --prior-sd and --noise-sd."
)
_MAX_LISTED_TERMS = 5  # in a message


class RegressionWarning(UserWarning):
    """The fit is valid, but the data have a property that affects its interpretation."""


class ExtrapolationWarning(RegressionWarning):
    """A curve is evaluated past the ends of its input's fitted values, or in a gap between them."""


class BasisRegression(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Bayesian regression on basis functions. All results are in the user's units, and row weights are counts.

    Parameters
    ----------
    basis
        "linear", "polynomial", "gaussian", "spline", "fourier"; or a function or scikit-learn
        transformer from X (N, D) to features (N, M).
    formula
        Such as "log(y) ~ a * b + C(g) + spline(t)", on the columns of a data frame. With no left side, pass y.
        `basis`, `terms`, `period` and `linear_columns` are a shorter way to give every column one basis.
    terms
        K for each input, counting the constant, or "auto" to choose by evidence. Only the four nonlinear bases use it.
    prior
        "auto", "flat" (on w and σ), "reference" (1/σ), a `GaussianPrior` or a `NormalInverseGammaPrior`.
    fit_intercept
        Whether the model has a constant term.
    domain
        (low, high), the interval that a Gaussian, spline or Fourier basis covers; by default each input's range.
        With a formula, it may be a dict of such pairs by input.
    period
        Of the Fourier basis; by default the domain's width.
    linear_columns
        Names or indices of inputs that get only a slope. `fit` adds those that have only two values.
    """

    fit_: RegressionFit
    formula_: Formula  # the one that was given, or that the options stand for
    candidates_: dict[Sizes, SizeCandidate]  # the sizes that were compared for the open curves
    encoder_: FormulaEncoder | None  # None if the columns are read by position
    custom_basis_: CustomBasis | None
    _extent: Extent
    n_batches_: int  # the calls of `partial_fit` since the last `fit`

    def __init__(
        self,
        basis: str | Callable[[Array], object] | BaseEstimator = "linear",
        *,
        formula: str | None = None,
        terms: int | str = "auto",
        prior: Prior = "auto",
        fit_intercept: bool = True,
        domain: Domain | None = None,
        period: float | None = None,
        linear_columns: Collection[str | int] = (),
    ) -> None:
        self.basis = basis
        self.formula = formula
        self.terms = terms
        self.prior = prior
        self.fit_intercept = fit_intercept
        self.domain = domain
        self.period = period
        self.linear_columns = linear_columns

    @limit_blas_threads()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> BasisRegression:
        """Fit the model, and give a `RegressionWarning` for each of the `notes_`.

        Parameters
        ----------
        X
            The inputs (N, D): an array, a DataFrame, or a Dask array or DataFrame.
        y
            The response (N,). It may be None if the formula's left side names columns of X.
        sample_weight
            How many times each row was observed, (N,).

        Returns
        -------
        BasisRegression
            This estimator.
        """
        table = self._start_fit(X, y, sample_weight)
        if self.encoder_:
            self.encoder_.require_contrasts(self._extent.row_count)
        value_counts = [len(values) for values in self._extent.distinct_values]
        if self.formula is None and value_counts and self._extent.repeats.distinct_count > 2:
            pairs = zip(self.formula_.inputs, value_counts, strict=True)  # through two values, a curve is a line
            inputs = tuple(Input(term.expression) if term.is_curve and count <= 2 else term for term, count in pairs)
            self.formula_ = replace(self.formula_, inputs=inputs)
        curves = {
            i: Curve(term.family, value_counts[i] - 1) for i, term in enumerate(self.formula_.inputs) if term.is_open
        }
        fit = self._select_sizes(table, curves) if curves else self._fit_rows(table)
        self.fit_ = self._with_mle(fit, table)
        if self.fit_.mle is None and self.fit_.is_noninformative:
            raise ValueError(f"{self._explain_nonunique_mle()} This prior then has no posterior; use the default prior")
        self.fit_.predictor  # noqa: B018 (solved now, so that its errors surface here)
        for note in self.notes_:
            warnings.warn(note, RegressionWarning, stacklevel=3)
        return self

    @limit_blas_threads()
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> BasisRegression:
        """Add rows, which may bring new levels. The result is that of one `fit` on all the rows so far.

        The first batch sets the domain of a Gaussian, spline or Fourier basis, unless `domain` is given, and fits a
        transformer. Without a formula, indicators must be named in `linear_columns`.

        Parameters
        ----------
        X, y, sample_weight
            The batch, as for `fit`.

        Returns
        -------
        BasisRegression
            This estimator.
        """
        if not hasattr(self, "fit_"):
            table = self._start_fit(X, y, sample_weight)
            if any(term.is_open for term in self.formula_.inputs):
                raise ValueError("partial_fit needs a fixed number of terms, not 'auto': give each curve its size")
            self.fit_ = self._with_mle(self._fit_rows(table), table)
            self.n_batches_ = 1
            return self
        old_fit = self.fit_
        old_levels = self.levels_
        X = tables.prepare_table(X) if self.encoder_ else X
        encoder = self.encoder_ and self.encoder_.with_new_levels(X, y, sample_weight)
        table = encoder.read_rows(X, y, sample_weight) if encoder else self.read_rows(X, y, sample_weight)
        levels = encoder.encoding.levels if encoder else old_levels
        batch_extent = Extent.from_table(table, bool(self._extent.distinct_values), list(self._extent.cells))
        extent = self._extent.reindex_levels(old_levels, levels) + batch_extent
        counts = tuple(
            len(names) if names else count for names, count in zip(levels, old_fit.basis.counts, strict=True)
        )
        basis = validate_basis(old_fit.basis.extend(counts, extent.low, extent.high))
        summary = summarize_rows(table, basis, old_fit.y_centre)
        data = convert_factor(old_fit.data, old_fit.basis, basis, old_levels, levels) + summary.triangle
        self.encoder_ = encoder
        self._extent = extent.include_ranges(summary)
        self.n_batches_ += 1
        self.fit_ = self._with_mle(self._build_fit(basis, data), None)
        return self

    @property
    def terms_(self) -> list[str]:
        """The names of the K terms, the constant first."""
        return self.fit_.basis.list_term_names(self.formula_.labels, self.levels_)

    @property
    def levels_(self) -> Levels:
        """For each input, its level names with the baseline first, or None if it is not a category."""
        return self.encoder_.encoding.levels if self.encoder_ else (None,) * len(self.formula_.inputs)

    @property
    def selection_(self) -> list[tuple[int, float]]:
        """(terms, log evidence) of each model tried: the `terms` option, or under a formula the whole model's."""
        if self.formula is None:
            return [(max(sizes) + 1, candidate.log_evidence) for sizes, candidate in self.candidates_.items()]
        return [(candidate.term_count, candidate.log_evidence) for candidate in self.candidates_.values()]

    @property
    def mle_(self) -> LeastSquares | None:
        """Least squares with standard errors, or None where it is not unique."""
        return self.fit_.mle

    @property
    def posterior_(self) -> RegressionDistribution:
        """The posterior of the K coefficients `w` and, unless it is known, the noise sd `sigma`. It can be a claim."""
        return self.fit_.raw_posterior

    @property
    def prior_(self) -> RegressionDistribution | None:
        """A stated prior in the user's units. None for "auto", "flat" and "reference", which are improper."""
        return self.fit_.prior and self.fit_.to_raw_units(self.fit_.prior)

    @property
    def coef_(self) -> Array:
        """The coefficients' posterior centre, which is also the MAP, without the constant."""
        return self.posterior_.mean[self.fit_.basis.intercept :]

    @property
    def intercept_(self) -> float:
        """The constant's posterior centre, or 0 if the model has none."""
        return float(self.posterior_.mean[0]) if self.fit_.basis.intercept else 0.0

    @property
    def log_evidence_(self) -> float | None:
        """The log marginal likelihood, log p(y). None under the priors "flat" and "reference"."""
        return self.fit_.predictor.posterior.log_evidence

    @property
    def notes_(self) -> list[str]:
        """The messages that `fit` gives as warnings."""
        notes = [] if self.fit_.mle else [self._explain_nonunique_mle()]
        if self.fit_.is_noiseless:
            notes.append("The fit is exact: the noise is zero, to working precision.")
        if self.fit_.raw_weights_cancel:
            notes.append(
                "The coefficients of raw powers cancel beyond float64's precision: use predict, not the coefficients."
            )
        return notes

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict y, and give an `ExtrapolationWarning` for each curve that is evaluated outside its fitted rows.

        Parameters
        ----------
        X
            New rows (N, D), with the columns that were fitted. Dask input gives Dask output.
        return_std
            Whether to return the predictive sd too.

        Returns
        -------
        mean : (N,)
            The predictive mean. If the formula transforms y, it is the median, in y's own units.
        sd : (N,)
            With `return_std`, the sd of a new y, which includes the noise.
        """
        median = self._predict_rows(X, Predictor.predict_median)
        return (median, self._map_rows(X, Predictor.predict_sd)) if return_std else median

    def predict_interval(self, X: Any, probability: float = 0.9, noise: bool = True) -> Any:
        """Compute equal-tailed posterior intervals, in y's own units.

        Parameters
        ----------
        X
            Rows as for `predict`.
        probability
            The probability of each interval, between 0 and 1.
        noise
            True for intervals of a new y, and False for those of the curve.

        Returns
        -------
        Array (N, 2)
            The lower and the upper ends.
        """
        return self._predict_rows(X, lambda predictor, x: predictor.predict_interval(x, probability, noise))

    def is_outside_range(self, X: Any) -> Any:
        """Mark the rows whose prediction is an extrapolation.

        Parameters
        ----------
        X
            Rows as for `predict`.

        Returns
        -------
        Booleans (N,)
            True where an input is past its fitted range, where a curve's input is in a gap of the fitted rows, or where
            the fitted rows do not determine the prediction, as for a new combination of levels. A curve that is
            crossed with a category has its own range and gaps in each level.
        """
        check_is_fitted(self, "fit_")
        supports = self.fit_.supports + self.fit_.cell_supports
        max_leverage = self.fit_.max_leverage

        def compute_mask(predictor: Predictor, x: Array) -> NDArray[np.bool_]:
            is_outside = np.zeros(len(x), dtype=bool)
            for support in supports:
                is_outside |= support.excludes(x)
            return is_outside | (predictor.compute_leverages(x) > max_leverage) if max_leverage else is_outside

        return self._map_rows(X, compute_mask)

    @limit_blas_threads()
    def leave_one_out(self, X: Any, y: Any = None) -> Array:
        """Compute each row's exact leave-one-out log density. Of a weighted row, one count is left out.

        Parameters
        ----------
        X, y
            The rows that were fitted.

        Returns
        -------
        Array (N,)
            log p(yᵢ | the other rows), on the scale that was fitted.
        """
        predictor = self.fit_.predictor
        return np.concatenate(
            self.read_rows(X, y).reduce(lambda rows: [predictor.leave_one_out(rows.x, to_floats(rows.y))], add)
        )

    @limit_blas_threads()
    def quality(self, X: Any, y: Any = None, sample_weight: Any = None) -> Quality:
        """Measure the goodness of fit.

        Parameters
        ----------
        X, y, sample_weight
            The rows that were fitted.

        Returns
        -------
        Quality
            `r_squared` on the scale that was fitted, and the leave-one-out error `loo_rmse` in y's own units.
        """
        return compute_quality(self.fit_.predictor, self.read_rows(X, y, sample_weight))

    @limit_blas_threads()
    def diagnose(self, X: Any, y: Any = None, sample_weight: Any = None) -> list[Finding]:
        """Test the residuals for signs that the model is misspecified.

        Parameters
        ----------
        X, y, sample_weight
            The rows that were fitted. A frame's other columns are tested too. Of a Dask table, only the first
            partition is tested.

        Returns
        -------
        list of Finding
            Each states what was measured, and suggests a change.
        """
        partition = tables.read_frames(X, y, sample_weight, []).find_first(lambda part: len(part.columns) > 0)
        frame = partition.columns
        if self.encoder_:
            inputs = frame
        elif hasattr(self, "feature_names_in_"):
            inputs = frame[tables.get_column_names(self)]
        else:
            inputs = frame.to_numpy()
        (rows,) = self.read_rows(inputs, partition.y, partition.weights).parts
        formula = replace(self.formula_, response=self.formula_.response or str(getattr(y, "name", None) or "y"))
        if not self.custom_basis_:
            return diagnose(self.fit_, formula, frame, rows)
        features = frame.iloc[:, :0].assign(**dict(zip(formula.columns, rows.x.T, strict=False)))
        return [finding._replace(formula=None) for finding in diagnose(self.fit_, formula, features, rows)]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Score the predictions on any rows.

        Parameters
        ----------
        X, y, sample_weight
            Rows as for `fit`.

        Returns
        -------
        float
            R² = 1 − Σ(y − ŷ)² / Σ(y − ȳ)², in y's own units.
        """
        if is_dask(X) or self.encoder_:
            return compute_r_squared(self.fit_.predictor, self.read_rows(X, y, sample_weight))
        return float(super().score(X, as_numbers(y), as_numbers(sample_weight)))

    def encode_inputs(self, X: Any) -> Any:
        """Return the basis's inputs (N, inputs): X validated, and encoded by the formula or the custom basis."""
        return self._map_rows(X, lambda predictor, x: x)

    def read_rows(self, X: Any, y: Any = None, sample_weight: Any = None) -> Partitions[Rows]:
        """Return the encoded inputs of X, with y on the fitted scale and the `sample_weight`, by partition."""
        if self.encoder_:
            return self.encoder_.read_rows(X, y, sample_weight)
        table = tables.read_numeric(self, X, y, sample_weight, reset=False)
        return self.custom_basis_.transform_table(table) if self.custom_basis_ else table

    def _validate_parameters(self) -> None:
        if not (callable(self.basis) or (hasattr(self.basis, "fit") and hasattr(self.basis, "transform"))):
            require_choice("basis, unless a function or a transformer,", self.basis, FAMILIES)
        require_count("terms", self.terms, MAX_TERMS)
        require_choice("prior", self.prior, ["auto", *NOISE_POWERS], GaussianPrior, NormalInverseGammaPrior)
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise ValueError(f"fit_intercept must be True or False; got {self.fit_intercept!r}")
        if self.period is not None:
            require_number("period", self.period, positive=True)
        if self.formula is None:
            return
        if not isinstance(self.formula, str):
            raise ValueError(f"formula must be text; got {self.formula!r}")
        if (self.basis, self.terms, self.period, len(self.linear_columns)) != ("linear", "auto", None, 0):
            raise ValueError(
                "a formula gives each input its own basis: leave out basis, terms, period and linear_columns"
            )

    def _start_fit(self, X: Any, y: Any, sample_weight: Any) -> Partitions[Rows]:
        """Reset the fitted attributes, set the formula and the extent, and return the encoded rows."""
        self._validate_parameters()
        self.encoder_ = None
        self.custom_basis_ = None
        self.candidates_ = {}
        self.n_batches_ = 0
        family = self.basis if isinstance(self.basis, str) else None
        if self.formula is not None or (family and tables.has_named_categories(X)):
            table = self._read_by_name(tables.prepare_table(X), y, sample_weight)
        else:
            # With a linear basis a NaN shows in the QR factor, which saves a pass over X.
            table = tables.read_numeric(self, X, y, sample_weight, finite=family != "linear")
            if not family:
                self.custom_basis_ = CustomBasis.from_table(
                    self.basis, table, tables.get_column_names(self), self.fit_intercept
                )
                table = self.custom_basis_.transform_table(table)
            self.formula_ = self._build_formula(
                self.custom_basis_.names if self.custom_basis_ else tables.get_column_names(self)
            )
        has_curve = any(term.is_curve for term in self.formula_.inputs)
        self._extent = Extent.from_table(table, has_curve, find_crossed_inputs(self.formula_, self.levels_))
        return table

    def _read_by_name(self, X: Any, y: Any, sample_weight: Any) -> Partitions[Rows]:
        """Set the formula and its encoder from the named columns of X, and return the encoded rows."""
        header = tables.get_header(X)
        names = header.columns.tolist()
        tables.store_columns(self, len(names), names)
        if self.formula is None:
            formula = self._build_formula(names, text_columns=[name for name in names if tables.is_text(header[name])])
        else:
            formula = parse_formula(self.formula, names, y is not None)
            formula = formula if self.fit_intercept else replace(formula, intercept=False)
        self.encoder_ = FormulaEncoder.from_formula(formula, X).with_new_levels(X, y, sample_weight)
        self.formula_ = self.encoder_.formula
        return self.encoder_.read_rows(X, y, sample_weight)

    def _build_formula(self, names: list[str], text_columns: Collection[str] = ()) -> Formula:
        """Return the formula that the options stand for: the sum of the columns in `names`, each in the one basis."""
        positions = tables.find_column_indices(self, [*self.linear_columns, *text_columns], "linear_columns")
        linear_indices = {position % len(names) for position in positions}
        inputs = list(map(Input, names))
        if isinstance(self.basis, str) and self.basis != "linear":
            size = None if isinstance(self.terms, str) else self.terms - 1
            period = self.period if self.basis == "fourier" else None
            for index, name in enumerate(names):
                if index not in linear_indices:
                    inputs[index] = Input(name, self.basis, size, period)
        return Formula(None, tuple(inputs), tuple((i,) for i in range(len(names))), bool(self.fit_intercept))

    def _select_sizes(self, table: Partitions[Rows], curves: dict[int, Curve]) -> RegressionFit:
        """Choose the sizes of the open `curves` by evidence, set `candidates_`, and return the best fit."""
        allow_unequal_sizes = self.formula is not None  # the options give every input one size
        gap_indices = self._find_splines_over_gaps(curves)
        if gap_indices:
            indices = gap_indices if allow_unequal_sizes else set(curves)
            curves = raise_min_sizes(curves, indices, self._build_basis, self._extent.distinct_row_count)
        fit, self.candidates_ = select_best_fit(
            table,
            self._build_basis,
            self._build_fit,
            curves,
            self._y_centre,
            self._extent.row_count,
            allow_unequal_sizes,
        )
        return fit

    def _find_splines_over_gaps(self, curves: dict[int, Curve]) -> set[int]:
        """Return the inputs of those `curves` that are penalized splines with a gap in their rows."""
        splines = [index for index, curve in curves.items() if curve.family == "spline" and self.prior == "auto"]
        return {index for index in splines if self._extent.has_gap(index)}

    def _build_basis(self, sizes: Sizes = ()) -> Basis:
        ranges = np.array([self._extent.low, self._extent.high])
        return build_basis(self.formula_, self.levels_, ranges, self.domain, sizes)

    @property
    def _y_centre(self) -> float:
        return self._extent.y_centre * self.formula_.intercept

    def _build_fit(self, basis: Basis, data: QRFactor) -> RegressionFit:
        response = self.encoder_.response if self.encoder_ else _IDENTITY_RESPONSE
        return RegressionFit(basis, self._y_centre, data, self.prior, self._extent, response)

    def _fit_rows(self, table: Partitions[Rows]) -> RegressionFit:
        """Fit a model whose sizes are all stated."""
        basis = self._build_basis()
        summary = summarize_rows(table, basis, self._y_centre)
        self._extent = self._extent.include_ranges(summary)
        fit = self._build_fit(basis, summary.triangle)
        if fit.is_noiseless:  # duplicate rows may be the cause; they are slow to count, so that is done only now
            self._extent = replace(self._extent, repeats=table.reduce(Repeats.from_rows, add))
            fit = self._build_fit(basis, summary.triangle)
        return fit

    def _with_mle(self, fit: RegressionFit, table: Partitions[Rows] | None) -> RegressionFit:
        """Return the `fit` with its MLE, if that is unique. The `table`, if given, is for iterative refinement."""
        if fit.data.find_redundant_terms():
            return fit
        return replace(fit, mle=solve_least_squares(fit.data, fit.basis, fit.y_centre, table, self._extent.row_count))

    def _explain_nonunique_mle(self) -> str:
        """Return why the design is rank deficient, and what that means under the default prior."""
        data = self.fit_.data
        row_count = self._extent.row_count
        if row_count < data.terms:
            reason = f"there are {row_count} rows for {data.terms} terms"
        else:
            names = ", ".join(f"'{self.terms_[k]}'" for k in data.find_redundant_terms()[:_MAX_LISTED_TERMS])
            reason = f"on the fitted rows, these terms are constant or linear combinations of earlier terms: {names}"
        message = f"The MLE is not unique: {reason}."
        if self.fit_.is_determined_by_penalties:
            return f"{message} The posterior is unique, as the default prior's penalty also constrains the curve."
        if self.prior == "auto" and row_count < data.terms:
            return f"{message} {_UNIDENTIFIED_SUGGESTION}"
        return message

    def _predict_rows(self, X: Any, predict: Callable[[Predictor, Array], Array]) -> Any:
        """Apply `predict` to the inputs of X, and warn of each curve that it extrapolates."""
        check_is_fitted(self, "fit_")
        curves = [index for index, term in enumerate(self.formula_.inputs) if term.is_curve]
        supports = self.fit_.supports + self.fit_.cell_supports if curves else []
        labels = self.formula_.labels if curves else []

        def predict_block(predictor: Predictor, x: Array) -> Array:
            for index in curves:
                excluded = np.any([support.excludes(x) for support in supports if support.input == index], axis=0)
                if outside_count := np.count_nonzero(excluded):
                    message = (
                        f"'{labels[index]}' is past the fitted range or in a gap in {outside_count:,} of "
                        f"{len(x):,} rows, so the curve is extrapolated there; is_outside_range(X) marks them"
                    )
                    warnings.warn(message, ExtrapolationWarning, stacklevel=1)  # on Dask, no caller is on the stack
            return predict(predictor, x)

        return self._map_rows(X, predict_block)

    def _map_rows(self, X: Any, function: Callable[[Predictor, Array], Any]) -> Any:
        """Return `function(predictor, x)` for the encoded inputs x of X; on Dask, lazily for each partition."""
        check_is_fitted(self, "fit_")
        predictor = self.fit_.predictor
        custom_basis = self.custom_basis_
        if self.encoder_:
            return self.encoder_.map_rows(X, lambda x: function(predictor, x))
        return tables.map_rows(self, X, lambda x: function(predictor, custom_basis(x) if custom_basis else x))
