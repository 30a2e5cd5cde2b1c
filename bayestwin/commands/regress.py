"""`bayestwin regress`: fit a Bayesian regression to a table, verify it, and write the results."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayestwin.analytic import BasisRegression, GaussianPrior, NormalInverseGammaPrior, RegressionWarning
from bayestwin.analytic.regression.basis import MAX_TERMS
from bayestwin.analytic.regression.diagnostics.finding import MAX_TESTED_INPUTS, Finding
from bayestwin.analytic.regression.priors import Prior
from bayestwin.commands.invocation import Invocation, prepare_fit_output
from bayestwin.commands.publish import FitReport, publish_fit, save_fit_if_interrupted
from bayestwin.comparisons.estimators.regression.summary import RegressionSummary
from bayestwin.comparisons.reporting import regression_report, terminal
from bayestwin.io import table_formula
from bayestwin.io.column_selection import select_columns
from bayestwin.io.dataset import Dataset
from bayestwin.io.errors import InputError, add_error_context
from bayestwin.io.fit_file import StoredRegression
from bayestwin.io.reader import Source
from bayestwin.io.table import TypedTable

MAX_VERIFIED_TERMS = 400
_SAMPLE_ROWS = 2000  # for the figures and the leave-one-out log density
_DEFAULT_NOISE_ROWS = 2.0  # the weight of the prior estimate --noise-sd, in rows
_NOISELESS_NOTE = "With no noise the posterior is a single point, so there is nothing for NUTS to verify."


@dataclass(frozen=True)
class RegressOptions:
    """The command's options. Column names are as the user typed them."""

    formula: str | None
    y: str | None
    x: list[str]
    excluded: list[str]
    weights: str | None
    estimator_parameters: Mapping[str, Any]  # of `BasisRegression`, except for `formula`
    verify: bool


def run(invocation: Invocation, source: Source, options: RegressOptions) -> int:
    """Fit a regression to the table in `source`, verify it, and write the results. Return the exit status.

    `invocation` has the options that all commands share, and `options` this command's own.
    """
    rng = np.random.default_rng(invocation.seed)
    table = source.read_first_partition()
    output = prepare_fit_output(invocation, "regress", source.path, table.stream_digest, options.verify)
    data, formula = _select_data(source, table, options)
    terminal.notify(*table.notices)
    sample = data.sample(_SAMPLE_ROWS, rng)
    _require_verifiable(options, _count_min_terms(sample, options))
    model = _fit_regression(table, data, formula, options)
    _require_verifiable(options, len(model.terms_))

    findings = _diagnose_fit(model, source, table, data, options.excluded)
    summary = RegressionSummary.from_fit(model, data.summarize(table.notices), data.rows, sample.rows, findings)
    report = _render_report(summary, model, sample)
    fit_json = StoredRegression.from_estimator(model, data).model_dump_json(indent=1)
    report.files["fit.json"] = fit_json
    if not invocation.as_json:
        terminal.print_body(report.section)
    report.section.say(*summary.table.notices)  # the terminal has printed them already

    if options.verify and summary.is_noiseless and isinstance(model.prior, str):
        report.section.say(_NOISELESS_NOTE)
        terminal.notify(_NOISELESS_NOTE)
    elif options.verify:
        with save_fit_if_interrupted(invocation, output, report):
            from bayestwin.commands import regress_verification as verification
            from bayestwin.commands.twin_rows import TwinRows

            raw_options = dict(invocation.raw_options)
            raw_options["noise_rows"] = raw_options["noise_rows"] or _DEFAULT_NOISE_ROWS
            twin_rows = TwinRows.from_table(source, table, data, raw_options | {"y": data.y.name})
            results = verification.RegressResults(model, sample, summary, fit_json)
            report.result.update(verification.verify_fit(results, twin_rows, raw_options, report.section, rng))
    return publish_fit(invocation, output, report)


def build_prior(
    name: str, means: list[float], sds: list[float], noise_sd: float | None, noise_rows: float | None
) -> Prior:
    """Return the prior that the command's options state.

    Parameters
    ----------
    name : str
        The value of --prior.
    means, sds : list of float
        The prior means and sds of the coefficients: one value for all, or one for each. No `means` stands for 0.
    noise_sd : float or None
        The known noise sd, or under the normal-inverse-gamma prior a prior estimate s of it.
    noise_rows : float or None
        The weight n of that estimate, in rows, which gives σ² ~ InverseGamma(n/2, ns²/2).

    Returns
    -------
    Prior
        A proper prior, or the name of an improper or default one.
    """
    if name in {"auto", "flat", "reference"}:
        if means or sds or noise_sd is not None or noise_rows is not None:
            options = "--prior-mean, --prior-sd, --noise-sd and --noise-rows"
            raise InputError(f"{options} go with --prior gaussian or normal-inverse-gamma")
        return name
    if not sds or noise_sd is None:
        raise InputError(f"--prior {name} needs --prior-sd and --noise-sd")
    rows = _DEFAULT_NOISE_ROWS if noise_rows is None else noise_rows
    if not all(1e-100 < value < 1e100 for value in (*sds, noise_sd, rows)) or not np.isfinite(means).all():
        raise InputError("--prior-sd, --noise-sd and --noise-rows must be positive, and all of a prior's values finite")

    mean = np.squeeze(means or 0.0)
    variance = np.squeeze(sds) ** 2
    if name == "gaussian":
        return GaussianPrior(mean=mean, covariance=variance, noise_sd=noise_sd)
    relative_variance = variance / noise_sd**2
    return NormalInverseGammaPrior(
        mean=mean, covariance=relative_variance, shape=rows / 2, scale=rows * noise_sd**2 / 2
    )


def _select_data(source: Source, table: TypedTable, options: RegressOptions) -> tuple[Dataset, str | None]:
    """Return the rows to fit, and any formula in the table's own spelling."""
    y = options.y and table.find_column(options.y)
    weights = options.weights and table.find_column(options.weights)
    if options.formula is None:
        y = str(y)
        if y == weights:
            raise InputError(f"{table.source}: column '{y}' cannot have two roles")
        names = select_columns(table, options.x, [y, weights], options.excluded, "--x", MAX_TERMS)
        return Dataset.from_table(source, table, names, y, weights), None

    formula = table_formula.resolve_formula(table, options.formula, y, weights, options.excluded)
    y, *other_responses = sorted(formula.response_columns, key=lambda name: name in formula.columns)
    names = list(dict.fromkeys([*formula.columns, *other_responses]))
    names = [name for name in names if name != y or name in formula.columns]
    data = Dataset.from_table(source, table, names, y, weights, kinds=table_formula.infer_column_kinds(table, formula))
    return data, str(table_formula.resolve_baselines(formula, data.columns))


def _count_min_terms(sample: Dataset, options: RegressOptions) -> int:
    """Return a lower bound on the number of terms, which is known before the fit."""
    terms = options.estimator_parameters["terms"]
    extra_terms_per_curve = 0 if terms == "auto" else int(terms) - 2
    curve_count = int((sample.x.select_dtypes(float).nunique() > 2).sum())
    return len(sample.x.columns) + extra_terms_per_curve * curve_count


def _require_verifiable(options: RegressOptions, term_count: int) -> None:
    if options.verify and term_count > MAX_VERIFIED_TERMS:
        raise InputError(
            f"at most {MAX_VERIFIED_TERMS} terms can be verified, and this model has at least {term_count:,}; "
            "add --no-verify"
        )


def _fit_regression(table: TypedTable, data: Dataset, formula: str | None, options: RegressOptions) -> BasisRegression:
    """Return the fitted model. An error about one row gives that row's number in the file."""
    model = BasisRegression(**options.estimator_parameters, formula=formula)
    context = table.source
    if data.sparsest_column:
        context = f"{table.source} (rows used: {data.rows_used:,}; most gaps are in '{data.sparsest_column}')"
    x = data.x.set_axis(table.cells.index[data.x.index]) if data.row_report else data.x
    with add_error_context(context), warnings.catch_warnings(action="ignore", category=RegressionWarning):
        return model.fit(x, data.y, data.weights)


def _diagnose_fit(
    model: BasisRegression, source: Source, table: TypedTable, data: Dataset, excluded: list[str]
) -> list[Finding]:
    """Return the findings. In a file, the residuals are also tested against the columns neither used nor excluded."""
    if source.path.is_dir():
        return model.diagnose(data.x, data.y, data.weights)
    used_or_excluded = {
        *data.x.columns,
        data.y.name,
        getattr(data.weights, "name", None),
        *map(table.find_column, excluded),
    }
    unused = [name for name in table.names if name not in used_or_excluded]
    x = table_formula.add_context_columns(table, data, unused)
    for name in [name for name in unused[:MAX_TESTED_INPUTS] if name not in x and table.infer_kind(name) == "number"]:
        x[name] = table.coerce_numbers(name)[x.index]  # integers may label groups
    return model.diagnose(x.set_axis(table.cells.index[x.index]), data.y, data.weights)


def _render_report(summary: RegressionSummary, model: BasisRegression, sample: Dataset) -> FitReport:
    figures = regression_report.render_figures(summary, model, sample.x, sample.y)
    section = regression_report.render_section(summary, figures)
    return FitReport(f"Regression of {summary.response}", section, regression_report.render_json(summary))
