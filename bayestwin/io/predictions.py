"""Applying a stored fit to a table: the columns that it adds, and the CSV of the user's rows with those columns."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
from pandas.api.typing.aliases import ArrayLike

from bayestwin.analytic.clustering import assignment
from bayestwin.analytic.clustering.assignment import is_far_from_clusters
from bayestwin.analytic.clustering.expectation import compute_responsibilities
from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.analytic.regression.formula.encoding import explain_undefined
from bayestwin.analytic.regression.formula.expressions import list_columns
from bayestwin.analytic.regression.formula.parsing import read_expression
from bayestwin.io import numerals
from bayestwin.io.columns import Column, KnownClasses, encode_columns, to_frame
from bayestwin.io.errors import InputError
from bayestwin.io.fit_file import StoredMixture, StoredRegression
from bayestwin.io.format import to_column_key
from bayestwin.io.matching import Mask, contains, is_full_match
from bayestwin.io.raw_table import as_text
from bayestwin.io.table import TypedTable
from bayestwin.text import format_rows

type AddedColumns = dict[str, ArrayLike]  # NumPy or pandas arrays (N,), by column name

_MAX_LISTED_LEVELS = 5
_MAX_QUOTED_CHARACTERS = 30  # of a level, in a notice
_PROBABILITY_DECIMALS = 15  # so that a probability such as 1e-200 is written as 0

# A fit of format version 1 does not record how its dates and numbers were parsed, and they may have been misread.
_AMBIGUOUS_YEARS = range(1969, 1978)  # with two digits, their century depended on their layout and on the current date
_MIN_PLAUSIBLE_DAYS = -300_000  # Jan-21 was read as 21 January of year 1, which puts a column's centre below this
_MAX_PLAUSIBLE_RATIO = 100  # a spreadsheet's 1.125 was read as 1125 if a text column had decimal commas


class RegressionPredictions(NamedTuple):
    """A stored regression's results for a table of N rows."""

    columns: AddedColumns
    has_unseen_level: Mask  # (N,): the row is blank because it has a level that was not fitted
    is_undefined: Mask  # (N,): the row is blank because the formula is not defined for it, and has no unseen level


def compute_added_columns(
    fit: StoredRegression | StoredMixture,
    table: TypedTable,
    probability: float = 0.9,
    known: KnownClasses | None = None,
) -> AddedColumns:
    """Compute the columns that a fit adds to a table in predictions.csv or assignments.csv.

    Parameters
    ----------
    fit
        The stored fit.
    table
        The N rows to predict.
    probability
        The probability of a regression's prediction interval.
    known
        A mixture's known classes, or None. A row with a known class is assigned to it.

    Returns
    -------
    dict
        An array (N,) for each added column, by name.
    """
    if isinstance(fit, StoredRegression):
        return predict_regression(fit, table, probability).columns
    x = encode_columns(table, fit.columns)
    labels = known.encode(table) if known else None
    return _predict_mixture(fit, x, labels)


def list_numeric_columns(fit: StoredRegression | StoredMixture) -> list[str]:
    """Return the names of the columns that the `fit` reads as numbers, including a regression's response."""
    names = [column.name for column in fit.columns if column.kind == "number"]
    if isinstance(fit, StoredRegression):
        names.extend(list_columns(read_expression(fit.response)))
    return names


def predict_regression(fit: StoredRegression, table: TypedTable, probability: float) -> RegressionPredictions:
    """Predict a table's rows with a stored regression.

    Parameters
    ----------
    fit
        The stored regression.
    table
        The N rows. It receives notices that list the rows that are blank, infinite or extrapolated.
    probability
        The probability of the prediction interval for a new response.

    Returns
    -------
    RegressionPredictions
        The columns `prediction` (the predictive median), `lower`, `upper` and, if the fit stores its ranges,
        `outside_range`; and why rows are blank.
    """
    values = encode_columns(table, fit.columns)
    predictor = fit.to_predictor()
    frame = to_frame(values, fit.columns)
    x = fit.to_encoding().encode(frame)
    is_complete = ~np.isnan(x).any(axis=1)
    results = np.full((3, len(x)), np.nan)
    with np.errstate(over="ignore", invalid="ignore"):
        results[0, is_complete] = predictor.predict_median(x[is_complete])
        results[1:, is_complete] = predictor.predict_interval(x[is_complete], probability).T
    added: AddedColumns = dict(zip(["prediction", "lower", "upper"], results, strict=True))

    is_infinite = np.isinf(results).any(axis=0)
    if is_infinite.any():
        cause = f"the predictive distribution extends beyond the range of {fit.response}"
        table.add_notice_once("infinite", f"Infinite, as {cause}: {format_rows(table.cells.index[is_infinite])}.")
    if fit.ranges is not None:
        is_outside = _find_extrapolated_rows(fit, table, frame, x, is_complete)
        added["outside_range"] = pd.arrays.BooleanArray(is_outside, mask=~is_complete)
    return RegressionPredictions(added, *_diagnose_blank_rows(fit, table, frame, values, x))


def _find_extrapolated_rows(
    fit: StoredRegression, table: TypedTable, frame: pd.DataFrame, x: Array, is_complete: Mask
) -> Mask:
    """Return which complete rows lie outside the fitted data (N,), with a notice for each cause.

    `frame` holds the encoded columns, and `x` (N, D) the inputs that are computed from them.
    """
    is_outside = np.zeros_like(is_complete)

    def record_rows(mask: Mask, key: Hashable, cause: str) -> None:
        is_outside[mask] = True
        if mask.any():
            rows = format_rows(table.cells.index[mask])
            table.add_notice_once(key, f"{cause}, so the prediction is an extrapolation: {rows}.")

    for name, (low, high) in (fit.ranges or {}).items():
        is_out_of_range = is_complete & ((frame[name] < low) | (frame[name] > high)).to_numpy()
        record_rows(is_out_of_range, ("range", name), f"Outside the fitted range of '{name}'")
    for support in fit.get_supports():
        cause = f"In a gap of the fitted values of '{fit.inputs[support.input].expression}'"
        record_rows(is_complete & ~is_outside & support.excludes(x), ("gap", support.input), cause)
    if fit.most_leverage:
        has_high_leverage = is_complete & ~is_outside
        leverages = fit.to_predictor().compute_leverages(x[has_high_leverage])
        has_high_leverage[has_high_leverage] = leverages > fit.most_leverage
        record_rows(has_high_leverage, "leverage", "A combination of values unlike any that was fitted")
    for stored in fit.cell_supports:
        cell_support = stored.to_support(fit.inputs)
        is_excluded = is_complete & ~is_outside
        is_excluded[is_excluded] = cell_support.excludes(x[is_excluded])
        categories = " and ".join(f"'{fit.inputs[index].expression}'" for index in stored.categories)
        cause = f"Outside the values of '{fit.inputs[stored.input].expression}' fitted for this level of {categories}"
        record_rows(is_excluded, ("cell", stored.input, *stored.categories), cause)
    return is_outside


def _diagnose_blank_rows(
    fit: StoredRegression, table: TypedTable, frame: pd.DataFrame, values: Array, x: Array
) -> tuple[Mask, Mask]:
    """Return which rows have an unseen level, and which others have an undefined input, with a notice for each cause.

    `values` (N, columns) and `frame` hold the encoded columns, and `x` (N, D) the inputs that are computed from them.
    """
    rows = table.cells.index
    unseen_masks = {}
    for column, column_values in zip(fit.columns, values.T, strict=True):
        unseen_masks[column.name] = column.find_unseen_levels(table, column_values)

    is_undefined = np.zeros(len(x), dtype=bool)
    has_all_cells = ~np.isnan(values).any(axis=1)
    encoding = fit.to_encoding()
    for expression, levels, input_values in zip(encoding.expressions, encoding.levels, x.T, strict=True):
        is_blank = has_all_cells & np.isnan(input_values)
        if not is_blank.any():
            continue
        if levels and isinstance(expression, str):
            unseen_masks[expression] = unseen_masks[expression] | is_blank
        else:
            cause = explain_undefined(expression, frame[is_blank][:1])
            table.add_notice_once(("undefined", expression), f"Left blank, as {cause}: {format_rows(rows[is_blank])}.")
            is_undefined |= is_blank

    has_unseen_level = np.zeros(len(x), dtype=bool)
    for name, is_unseen in unseen_masks.items():
        if is_unseen.any():
            cells = table.cells.loc[is_unseen, table.find_column(name)].unique()[:_MAX_LISTED_LEVELS]
            level_list = ", ".join(f"'{str(cell)[:_MAX_QUOTED_CHARACTERS]}'" for cell in cells)
            notice = f"Left blank, as the fit has no level {level_list} of '{name}': {format_rows(rows[is_unseen])}."
            table.add_notice_once(("unseen level", name), notice)
            has_unseen_level |= is_unseen
    return has_unseen_level, is_undefined & ~has_unseen_level


def _predict_mixture(fit: StoredMixture, x: Array, labels: Array | None) -> AddedColumns:
    """Return the added columns for the rows `x` (N, D) with known `labels` (N,). All are blank for an empty row.

    They are the most probable cluster, the probability that it is wrong, each cluster's probability, any outlier score,
    and whether the row is far from every cluster.
    """
    mixture = fit.to_mixture()
    is_empty = np.isnan(x).all(axis=1)
    names = fit.names or range(len(fit.weights))
    # The responsibilities have a last column for any noise component. The clusters' probabilities do not.
    posterior = compute_responsibilities(x, mixture, labels).round(_PROBABILITY_DECIMALS)
    cluster_probabilities = posterior
    if mixture.box is not None:
        cluster_probabilities = assignment.compute_probabilities(x, mixture, labels).round(_PROBABILITY_DECIMALS)
    best_components = posterior.argmax(axis=1)
    posterior[is_empty] = np.nan
    cluster_probabilities[is_empty] = np.nan

    outlier_name = assignment.OUTLIER_NAME if fit.names else assignment.OUTLIER
    component_names = pd.array([*names, outlier_name])
    added = {
        "cluster": component_names.take(np.where(is_empty, -1, best_components), allow_fill=True),
        "uncertainty": 1 - posterior.max(axis=1),
    }
    for name, probabilities in zip(names, cluster_probabilities.T, strict=True):
        added[f"probability_{name}"] = probabilities
    if mixture.box is not None:
        added["outlier_score"] = posterior[:, -1]
    added["far_from_clusters"] = pd.arrays.BooleanArray(is_far_from_clusters(x, mixture), mask=is_empty)
    return added


def require_compatible_parsing(fit: StoredRegression | StoredMixture, table: TypedTable) -> None:
    """Raise `InputError` if a `fit` of format version 1 may have parsed its dates differently from those of `table`.

    Numbers that may have been misread only add a notice.
    """
    if fit.version > 1:
        return
    centres = to_floats(fit.weights) @ to_floats(fit.means) if isinstance(fit, StoredMixture) else fit.to_basis().centre
    for index, column in enumerate(fit.columns):
        if column.kind == "date":
            _require_compatible_dates(column, centres[index], table)
        elif column.kind == "number" and table.stores_numbers:
            magnitudes = np.abs(column.encode(table))
            if np.any(magnitudes % 1 > 0) and abs(centres[index]) > _MAX_PLAUSIBLE_RATIO * np.nanmax(magnitudes):
                table.add_notice(f"The fit's '{column.name}' was far larger than here: if it was misread, fit again.")


def _require_compatible_dates(column: Column, centre: float, table: TypedTable) -> None:
    """Raise `InputError` if a version 1 fit, whose date `column` has this `centre`, may have used another century."""
    years = table.coerce_dates(table.find_column(column.name), column.middle_year).expanded_years
    is_century_unknown = bool(years) and centre == 0  # without an intercept, the inputs were not centred
    if centre < _MIN_PLAUSIBLE_DAYS or is_century_unknown or set(years).intersection(_AMBIGUOUS_YEARS):
        problem = "may have put its two-digit years in another century; fit the model again"
        raise InputError(f"{table.source}: column '{column.name}': the older bayestwin that made this fit {problem}")


def write_rows(
    path: Path,
    tables: Iterable[TypedTable],
    compute_columns: Callable[[TypedTable], AddedColumns],
    numeric_names: Sequence[str],
) -> None:
    """Write the user's rows, followed by the added columns, as comma-separated UTF-8.

    Parameters
    ----------
    path
        The CSV file to write.
    tables
        The partitions of the user's table, in order.
    compute_columns
        Returns a partition's added columns. One whose name the table has already gets a trailing underscore.
    numeric_names
        The columns that were fitted as numbers. Their decimal commas are written as points.
    """
    numeric_keys = set(map(to_column_key, numeric_names))
    with path.open("wb") as file:
        for partition_index, table in enumerate(tables):
            added = compute_columns(table)
            names = list(table.cells.columns)
            arrays = []
            for index, name in enumerate(names):
                arrays.append(_copy_column(table, index, is_fitted_number=to_column_key(name) in numeric_keys))
            for name, values in added.items():
                while name in names:
                    name += "_"
                names.append(name)
                if pd.api.types.is_string_dtype(values):  # the user's names for the clusters
                    values = _escape_formulas(pd.Series(values, dtype="str").fillna("")).replace("", None)
                arrays.append(pyarrow.array(values, from_pandas=True))
            header = _escape_formulas(pd.Series(names, dtype="str")).tolist()
            options = pyarrow.csv.WriteOptions(include_header=partition_index == 0)
            pyarrow.csv.write_csv(pyarrow.table(arrays, names=header), file, options)


def _copy_column(table: TypedTable, index: int, is_fitted_number: bool) -> pyarrow.Array:
    """Return the column at `index` as it was typed, so that an identifier keeps its leading zeros.

    Decimal commas become points only if `is_fitted_number`.
    """
    column = table.cells.iloc[:, index]
    if pd.api.types.is_numeric_dtype(column):
        return pyarrow.array(column)
    cells = as_text(column)
    if is_fitted_number and table.has_decimal_commas(column.name):
        numbers = table.coerce_numbers(column.name)
        cells = cells.where(np.isnan(numbers), pd.Series(numbers, cells.index).astype("str"))
    if contains(cells, "[^0-9.-]|.-").any():  # a column of plain numbers needs no escaping
        cells = _escape_formulas(cells)
    return pyarrow.array(cells.replace("", None))


def _escape_formulas(cells: pd.Series) -> pd.Series:
    """Prevent CSV injection: put an apostrophe before the `cells` that a spreadsheet would evaluate as formulas.

    Those start with =, +, -, @, a tab or a carriage return, and are not signed numbers or missing-value markers.
    """
    is_formula = contains(cells, r"^(?:\s*[-=+@]|[\t\r])")
    is_literal = is_full_match(cells[is_formula], f"{numerals.NUMBER_LIKE}|[-+][ 0-9]*|--|-(?i:inf|nan)")
    is_formula[is_formula] = ~is_literal
    return cells.where(~is_formula, "'" + cells) if is_formula.any() else cells
