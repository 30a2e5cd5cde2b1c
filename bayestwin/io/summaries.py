"""Summary rows, such as Total and Mean.

A row is dropped if its label and its arithmetic both show a summary. With only one of them it is ambiguous, and
the user must keep or skip it.

In this module an index counts the table's rows from 0, and a row number is the file's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pandas as pd

from bayestwin.comparisons.parameters.layout import Array
from bayestwin.io.matching import Indices, is_full_match
from bayestwin.io.numerals import is_note_start
from bayestwin.io.table import Ambiguity, TypedTable


@dataclass(frozen=True)
class SummaryConfig:
    """Where summaries are searched for, and how closely their numbers must match."""

    label_columns: int = 3  # a pivot table has its labels in the first columns
    labelled_columns: int = 20  # numeric columns that are compared in a labelled row, which bounds the cost
    unlabelled_columns: int = 5  # fewer, since this test runs on every table
    last_rows: int = 3  # tested as unlabelled summaries or notes: a total, and a few rows below it
    max_footer_rows: int = 10  # so few rows below the last summary may be statistics with unknown labels
    sum_tolerance: float = 1e-3  # relative: rounded terms do not add up to their rounded total
    max_rounding_in_sds: float = 0.1  # a mean that is rounded more coarsely would match by coincidence
    unlabelled_sum_tolerance: float = 1e-4  # relative; stricter, since no label supports the match
    max_unlabelled_error: float = 0.01  # of a sum, or in sds for a mean, however coarsely it is rounded
    min_unlabelled_rows: int = 3  # with fewer, as in 1, 2, 3, a sum matches by coincidence


CONFIG = SummaryConfig()
_FLOAT_TOLERANCE = 1e-12  # relative
_MAX_DECIMALS = 12

_TOTAL = "(?:(?:grand|sub)[- ]?)?(?:totale?s?|totaal|sum|summe|suma|gesamt|insgesamt|gesamtergebnis)|[合总小]计"
_MEAN = "means?|averages?|avg|mittelwert|durchschnitt|moyenne|promedio"
_LABELS = {  # by the pandas statistic that each stands for. A row with two labels takes the earlier
    "sum": f"(?:\\S+ ){{0,3}}(?:{_TOTAL})|(?:{_TOTAL})(?: \\S+){{1,3}}|all|overall",
    "mean": f"(?:\\S+ ){{0,3}}(?:{_MEAN})|(?:{_MEAN})(?: \\S+){{1,3}}",
    "median": "median",
    "std": r"s\.?d|st(?:d|andard)?\.? ?dev(?:iation)?|std",
    "sem": r"sem?|st(?:d|andard)\.? err(?:or)?",
    "var": "var(?:iance)?",
    "min": "min(?:imum)?",
    "max": "max(?:imum)?",
    "count": "count|n",
}
_MAJOR_STATISTICS = ["sum", "mean"]  # the others' labels are also common as data: Max, SD, N
_DEFINITIONS: dict[str, list[str | Callable[[pd.Series], float]]] = {
    "sum": ["sum", "mean"],  # "Overall" and "All" label either
    "std": ["std", lambda column: column.std(ddof=0)],
}

_LABEL_ONLY = "is labelled as a summary or a note, but its numbers do not follow from the other rows"
_ARITHMETIC_ONLY = "is the sum or the mean of other rows, or is below such a row, but has no summary label"
_BELOW_SUMMARIES = "is below the summaries at the end of the table, but has no summary label"


class _Scope(IntEnum):
    """The rows of which a row is a statistic."""

    NONE = 0
    PRECEDING_GROUP = 1
    OTHER = 2  # the following group, or the whole table


def find_summaries(table: TypedTable, forced_rows: pd.Index) -> tuple[pd.Index, dict[int, Ambiguity]]:
    """Find the rows that are statistics of other rows.

    Parameters
    ----------
    table
        The rows below the header, without blank rows, comments and notes.
    forced_rows
        The row numbers that --keep-rows selects. They are always data.

    Returns
    -------
    summary_rows : pandas.Index
        The row numbers of the summaries.
    ambiguities : dict
        The rows that may be either summaries or data, by row number.
    """
    rows = table.cells.index
    is_forced = rows.isin(forced_rows)
    labels = _find_labels(table)
    labels = labels[~is_forced[labels.index]]
    labels, scopes = _drop_level_labels(labels, _read_numbers(table, labels.index))
    is_summary = scopes != _Scope.NONE
    unlabelled = np.delete(np.arange(len(rows)), labels.index)

    unlabelled_summaries = _find_unlabelled_summaries(table, labels, unlabelled)
    ambiguities = {index: Ambiguity("", _ARITHMETIC_ONLY) for index in unlabelled_summaries}
    major_scopes = scopes[is_summary & labels["statistic"].isin(_MAJOR_STATISTICS)]
    if len(major_scopes) and major_scopes.iloc[-1] == _Scope.PRECEDING_GROUP:
        footer = unlabelled[unlabelled > major_scopes.index[-1]]
        if len(footer) <= CONFIG.max_footer_rows:
            ambiguities |= {index: Ambiguity("", _BELOW_SUMMARIES) for index in footer}
    unconfirmed_labels = labels.loc[~is_summary, "label"]
    ambiguities |= {index: Ambiguity(label, _LABEL_ONLY) for index, label in unconfirmed_labels.items()}
    ambiguities_by_row = {rows[index]: ambiguity for index, ambiguity in ambiguities.items() if not is_forced[index]}
    return rows[labels.index[is_summary]], ambiguities_by_row


def _is_label(cells: pd.Series, words: str) -> pd.Series:
    """Return whether each cell matches the pattern `words`, in any case and with a suffix such as " (n = 7):"."""
    return is_full_match(cells, rf"(?i:{words})\.?(?: ?\(.*\))? ?:?")


def _read_numbers(table: TypedTable, indices: pd.Index) -> pd.DataFrame:
    """Return all rows of the first numeric columns that have a cell at any of the `indices`."""
    names = table.list_numeric_names(CONFIG.labelled_columns, indices) if len(indices) else []
    return pd.DataFrame({name: table.coerce_numbers(name) for name in names}, index=range(len(table.cells)))


def _find_labels(table: TypedTable) -> pd.DataFrame:
    """Return each labelled row's `label` and the `statistic` that it names, by index. A note's statistic is ""."""
    candidates = [pd.Series(dtype="str", index=pd.Index([], dtype=int))]
    for column in table.list_label_columns(CONFIG.label_columns):
        column = column.reset_index(drop=True)
        candidates.append(column[_is_label(column, "|".join(_LABELS.values()))])
        last_cells = column.iloc[-CONFIG.last_rows :]  # "Source: the lab, 2024" splits into a row of data
        notes = last_cells[is_note_start(last_cells)]
        if len(notes) and not is_note_start(column.iloc[: -CONFIG.last_rows]).any():
            candidates.append(notes)
    labels = pd.concat(candidates).to_frame("label")
    codes, distinct_labels = pd.factorize(labels["label"])
    conditions = [_is_label(distinct_labels.to_series(), words) for words in _LABELS.values()]
    ranks = np.select(conditions, list(range(len(_LABELS))), len(_LABELS))[codes]
    labels = labels.assign(statistic=np.array([*_LABELS, ""])[ranks]).iloc[np.argsort(ranks, kind="stable")]
    return labels[~labels.index.duplicated()].sort_index()


def _drop_level_labels(labels: pd.DataFrame, values: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """Return the `labels` that are not levels of a category, and the `_Scope` of each of their rows."""

    def find_scopes_given(is_data: pd.Series) -> pd.Series:
        scopes = _find_scopes(values, labels.loc[~is_data, "statistic"])
        return scopes.reindex(labels.index, fill_value=_Scope.NONE)

    data_rows_above = labels.index.to_numpy() - np.arange(len(labels))
    is_interior = (data_rows_above > 0) & (data_rows_above < len(values) - len(labels))
    is_major = labels["statistic"].isin(_MAJOR_STATISTICS)

    # Among the data, Max may be a name and SD a state, unless it directly follows a total or a mean.
    is_data = is_interior & ~is_major.groupby(data_rows_above).cummax()
    scopes = find_scopes_given(is_data)

    # A repeated label that mostly does not add up is a level: "Total cholesterol", or a rating of "average".
    matches_by_label = (scopes != _Scope.NONE).groupby(labels["label"])
    is_unreliable = (matches_by_label.transform("size") > 1) & (matches_by_label.transform("mean") <= 0.5)
    is_level = is_unreliable & ~_is_label(labels["label"], _TOTAL)
    is_new_data = is_interior & ~is_data & (is_level | ((scopes == _Scope.NONE) & ~is_major))
    if is_new_data.any():
        is_data = is_data | is_new_data
        scopes = find_scopes_given(is_data)

    # At either end of the table, a level's label is still a summary's if the row adds up.
    is_new_data = is_level & ~is_data & (scopes == _Scope.NONE)
    if is_new_data.any():
        is_data = is_data | is_new_data
        scopes = find_scopes_given(is_data)
    return labels[~is_data], scopes.mask(is_unreliable & is_interior, _Scope.NONE)[~is_data]


def _find_scopes(values: pd.DataFrame, statistics: pd.Series) -> pd.Series:
    """Return the `_Scope` of each of L labelled rows.

    `values` (N, D) holds the table's numbers, and `statistics` (L,) names a pandas statistic for each labelled index.
    A group is a run of rows between labelled rows.
    """
    is_labelled = np.isin(values.index, statistics.index)
    data = values[~is_labelled]
    if data.empty:
        return pd.Series(_Scope.NONE, statistics.index)
    reported = values[is_labelled].to_numpy()  # (L, D)
    group_keys = np.cumsum(is_labelled)
    groups = data.groupby(group_keys[~is_labelled])
    following_groups = np.searchsorted(groups.size().index, group_keys[is_labelled])  # (L,)
    candidates = [
        (_Scope.OTHER, data.groupby(np.zeros(len(data))), np.zeros_like(following_groups)),
        (_Scope.OTHER, groups, following_groups),
        (_Scope.PRECEDING_GROUP, groups, following_groups - 1),
    ]

    rounding_error = _compute_rounding_error(reported)
    tolerance = np.fmin(rounding_error, CONFIG.max_rounding_in_sds * data.std().to_numpy())
    scopes = np.where(np.isnan(reported).all(axis=1), _Scope.OTHER, _Scope.NONE)  # as in: Average, #DIV/0!
    is_copy = np.zeros(len(reported), dtype=bool)  # of its group's only row
    for scope, grouped, group_indices in candidates:
        has_group = (group_indices >= 0) & (group_indices < grouped.ngroups)
        group_indices = group_indices.clip(0, grouped.ngroups - 1)
        has_several_rows = grouped.size().to_numpy()[group_indices, None] > 1
        # A number that every row of the group has, such as a year, is no evidence.
        minima = grouped.min().to_numpy()[group_indices]
        maxima = grouped.max().to_numpy()[group_indices]
        is_evidence = (reported != minima) | (reported != maxima)
        evidence_counts = np.sum(is_evidence & ~np.isnan(reported), axis=1)
        for statistic in set(statistics) - {""}:
            definitions = _DEFINITIONS.get(statistic, [statistic])
            expected = np.array([grouped.agg(definition).to_numpy()[group_indices] for definition in definitions])
            max_errors = tolerance + _FLOAT_TOLERANCE * np.abs(expected)  # (definitions, L, D)
            if statistic == "sum":
                max_errors[0] = rounding_error + CONFIG.sum_tolerance * np.abs(expected[0])
            is_close = is_evidence & has_several_rows & (np.abs(reported - expected) <= max_errors)
            match_counts = is_close.any(axis=0).sum(axis=1)
            is_match = match_counts == evidence_counts
            if statistic == "sum":  # a total's row may hold rates beside its sums
                is_match |= is_close[0].any(axis=1) & (2 * match_counts >= evidence_counts)
            is_tested = has_group & (statistics == statistic).to_numpy()
            scopes[is_tested & (evidence_counts > 0) & is_match] = scope
            is_copy |= is_tested & (evidence_counts == 0)
    is_copy &= scopes == _Scope.NONE
    if is_copy.sum() <= np.count_nonzero(scopes):  # groups of one row, among others that add up
        scopes[is_copy] = _Scope.OTHER
    return pd.Series(scopes, statistics.index)


def _find_unlabelled_summaries(table: TypedTable, labels: pd.DataFrame, unlabelled: Indices) -> list[int]:
    """Return the `unlabelled` indices that add up: the first, the last few, or those with a blank label."""
    if not len(unlabelled):
        return []
    names = table.list_numeric_names(CONFIG.unlabelled_columns, unlabelled[[0, -1]])
    columns = [table.coerce_numbers(name)[unlabelled] for name in names]
    indices = []
    if _is_sum_or_mean(columns, 0, slice(1, None)):
        indices.append(unlabelled[0])
    for start in range(max(len(unlabelled) - CONFIG.last_rows, 0), len(unlabelled)):
        if _is_sum_or_mean(columns, start, slice(start)):
            indices.extend(unlabelled[start:])
    for column in table.list_label_columns(0):
        blank_indices = unlabelled[(column == "").to_numpy()[unlabelled]]
        if 0 < 2 * len(blank_indices) < len(unlabelled):
            statistics = labels["statistic"].combine_first(pd.Series("sum", blank_indices)).sort_index()
            is_subtotal = (
                _find_scopes(_read_numbers(table, blank_indices), statistics)[blank_indices] == _Scope.PRECEDING_GROUP
            )
            if is_subtotal.mean() > 0.5:
                indices.extend(blank_indices[is_subtotal])
    return indices


@np.errstate(over="ignore", invalid="ignore")
def _is_sum_or_mean(columns: list[Array], index: int, other_rows: slice) -> bool:
    """Return whether the row at `index` is the sum of the `other_rows` in most `columns`, or their mean in all."""
    is_sum = []
    is_mean = []
    for column in columns:
        reported = column[index]
        terms = column[other_rows]
        if not np.isfinite(terms.sum()):
            terms = terms[np.isfinite(terms)]
        if not np.isfinite(reported) or np.count_nonzero(terms) < CONFIG.min_unlabelled_rows:
            continue
        rounding_error = _compute_rounding_error(reported)
        sum_tolerance = rounding_error + CONFIG.unlabelled_sum_tolerance * abs(reported)
        is_sum.append(abs(reported - terms.sum()) < min(sum_tolerance, CONFIG.max_unlabelled_error * abs(reported)))
        mean_error = abs(reported - terms.mean())
        is_mean.append(mean_error < rounding_error and mean_error < CONFIG.max_unlabelled_error * terms.std())
    return bool(2 * sum(is_sum) > len(is_sum) or (len(is_mean) > 1 and all(is_mean)))


@np.errstate(over="ignore", invalid="ignore")
def _compute_rounding_error(values: Array) -> Array:
    """Return half a unit of each number's last decimal place."""
    decimal_counts = sum(np.round(values, digits) != values for digits in range(_MAX_DECIMALS))
    return np.asarray(0.5 * 10.0**-decimal_counts + _FLOAT_TOLERANCE * np.abs(values))
