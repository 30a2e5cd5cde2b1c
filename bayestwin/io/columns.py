"""Encoding a table's columns as a model's inputs, identically when fitting and when predicting.

A category's cells become *codes*, the indices of its levels. Known classes become codes in the same way.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bayestwin.analytic.clustering.estimator import MAX_COMPONENTS
from bayestwin.analytic.regression.basis import MAX_TERMS
from bayestwin.analytic.regression.formula.encoding import is_mostly_distinct
from bayestwin.analytic.validation.tables import UNKNOWN
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.io.errors import InputError
from bayestwin.io.format import normalize_name, normalize_spacing
from bayestwin.io.matching import Mask
from bayestwin.io.raw_table import RawTable
from bayestwin.io.reader import Source
from bayestwin.io.table import ColumnKind, TypedTable

MAX_LEVELS = 200
_DAYS_PER_YEAR = 365.2425
_NEW_YEAR_MARGIN = 0.005  # years: 1 January can fall over a day before the start of a mean year
_PUNCTUATION = " .,;:!?*'\"…"  # not signs or brackets, which can be meaningful: B and B-
_NUMERAL = re.compile(r"(-?)0*([0-9]+)(?:[.,]([0-9]+))?")
_MAX_QUOTED_CHARACTERS = 30  # of a level, in a message


@dataclass(frozen=True)
class LevelConfig:
    """When spellings that differ in case are one level, and when a class may be misspelled."""

    min_word_length: int = 3  # in distinct letters. With fewer it is an abbreviation, whose case may matter: Co and CO
    max_typo_fraction: float = 0.05  # of an abbreviation's rows: a case that is more frequent is deliberate
    min_large_class_rows: int = 10  # beside so large a class, a class of one row may be a misspelling
    max_spellings_per_class: int = 10  # with more for each allowed class, the remaining partitions are not read


CONFIG = LevelConfig()


@dataclass(frozen=True)
class Column:
    """How one column is encoded: a number unchanged, a date as days since 1970-01-01, and text as its level's code.

    The fields are stored in fit.json.
    """

    name: str
    kind: ColumnKind
    levels: list[str] = field(default_factory=list)
    middle_year: int = 2018  # of the fitted dates. A two-digit year is expanded to the year nearest this one
    marks: str = ""  # "," if the fitted numbers had decimal commas, and "%" if they had percent signs
    exact_name: bool = False  # the fitted table had a name that differs only in case or spacing, as t and T do

    @classmethod
    def from_table(
        cls, table: TypedTable, name: str, rows: Mask | slice = slice(None), kind: ColumnKind | None = None
    ) -> Column:
        """Learn the encoding of one column from the table that is fitted.

        Parameters
        ----------
        table
            The table, of N rows.
        name
            The column.
        rows
            The rows from which a category's levels are taken: a mask (N,), or all rows by default.
        kind
            The column's type, or None to infer it from the cells.

        Returns
        -------
        Column
            The encoding, which `encode` applies to this table or another.
        """
        kind = kind or table.infer_kind(name)
        exact_name = table.has_similar_name(name)
        if kind == "number":
            return cls(name, "number", marks=table.detect_number_marks(name), exact_name=exact_name)
        if kind == "date":
            years = 1970 + np.floor(table.parse_days(name) / _DAYS_PER_YEAR + _NEW_YEAR_MARGIN)
            middle_year = int(np.nanmin(years) + np.nanmax(years)) // 2
            return cls(name, "date", middle_year=middle_year, exact_name=exact_name)
        if table.is_all_numbers(name):
            return cls(name, "text", _find_numeric_levels(table, name, rows), exact_name=exact_name)
        return cls(name, "text", _find_text_levels(table, name, rows), exact_name=exact_name)

    @property
    def label(self) -> str:
        """The name, followed by the unit if this is a date column."""
        return f"{self.name} (days)" if self.kind == "date" else self.name

    def encode(self, table: TypedTable) -> Array:
        """Return this column of `table` as floats (N,), with NaN for a missing cell or a level that was not fitted."""
        name = table.find_column(self.name, self.exact_name)
        table.require_unambiguous_numbers(name, self.marks)
        if self.kind == "number":
            return table.parse_numbers(name)
        if self.kind == "date":
            return table.parse_days(name, self.middle_year)
        codes = self._compute_codes(table)
        return np.where(codes >= 0, codes, np.nan)

    def find_unseen_levels(self, table: TypedTable, values: Array) -> Mask:
        """Return which rows of `table` have a level that was not fitted (N,), given the encoded `values` (N,)."""
        if self.kind != "text" or not np.isnan(values).any():
            return np.zeros(len(values), dtype=bool)
        return self._compute_codes(table) < 0

    def _compute_codes(self, table: TypedTable) -> Array:
        """Return each cell's code (N,): NaN if it is missing, and −1 for a level that was not fitted."""
        cells = table.parse_text(table.find_column(self.name, self.exact_name), self.levels)
        indices, distinct_cells = pd.factorize(cells)
        distinct_codes = np.where(distinct_cells == "", np.nan, find_level_codes(distinct_cells.tolist(), self.levels))
        return np.asarray(distinct_codes.take(indices))


def encode_columns(table: TypedTable, columns: Sequence[Column]) -> Array:
    """Return the D `columns` of `table`, encoded as floats, (N, D)."""
    return np.reshape([column.encode(table) for column in columns], (len(columns), len(table.cells))).T


def to_frame(values: Array, columns: Sequence[Column]) -> pd.DataFrame:
    """Return the encoded `values` (N, D) as a DataFrame, named by the `columns`, with text as categoricals."""
    frame = pd.DataFrame(values, columns=[column.name for column in columns], copy=False)
    for column in columns:
        if column.kind == "text":
            frame[column.name] = pd.Categorical.from_codes(frame[column.name].fillna(-1).astype(int), column.levels)
    return frame


# Levels


def _find_text_levels(table: TypedTable, name: str, rows: Mask | slice) -> list[str]:
    """Return the levels in alphabetical order. A boolean's are False and True, in whichever case they were saved."""
    counts = table.parse_text(name)[rows].value_counts().drop("", errors="ignore")
    if len(counts) > MAX_LEVELS:
        problem = f"is text with {len(counts):,} distinct values; the limit is {MAX_LEVELS}"
        raise InputError(f"{table.source}: column '{name}' {problem}")
    if is_mostly_distinct(len(counts), counts.sum()):
        example = counts.index[0][:_MAX_QUOTED_CHARACTERS]
        problem = f"is text that differs in most rows, such as '{example}', so it is not categorical"
        raise InputError(f"{table.source}: column '{name}' {problem}")
    spellings = _merge_spellings(table, name, counts.to_dict())
    if set(map(normalize_name, spellings)) == {"false", "true"} and len(spellings) == 2:
        return ["False", "True"]
    return list(spellings)


def _find_numeric_levels(table: TypedTable, name: str, rows: Mask | slice) -> list[str]:
    """Return the levels of a category that is written as numbers: spelled as in the file, and ordered by value."""
    values = pd.Series(table.parse_numbers(name), index=table.parse_text(name))[rows]
    values = values[~values.index.duplicated()].drop("", errors="ignore")
    if len(values) > MAX_TERMS:
        problem = f"has {len(values):,} distinct values, too many for a category; the limit is {MAX_TERMS:,}"
        raise InputError(f"{table.source}: column '{name}' {problem}")
    values = values.sort_index().sort_values(kind="stable")
    equal_levels = values.index[values.duplicated(keep=False)]
    if len(equal_levels):
        notice = f"Levels of '{name}' are as typed, so '{equal_levels[0]}' and '{equal_levels[1]}' were kept apart."
        table.add_notice_once(("equal levels", name), notice)
    return list(values.index)


def _merge_spellings(table: TypedTable, name: str, counts: Mapping[str, int]) -> dict[str, list[str]]:
    """Return the spellings of each level of column `name`, with notices of those that were merged or kept apart."""
    spellings = _group_spellings(counts)
    merged_groups = [" = ".join(cells) for cells in spellings.values() if len(cells) > 1]
    if merged_groups:
        table.add_notice_once(("merged levels", name), f"Read as one level of '{name}': {'; '.join(merged_groups)}.")
    if len(set(map(normalize_name, spellings))) < len(spellings):
        table.add_notice_once(("level case", name), f"Levels of '{name}' that differ only in case were kept apart.")
    variant_groups = _find_punctuation_variants(list(spellings))
    if variant_groups:
        phrases = [" and ".join(f"'{level}'" for level in group) for group in variant_groups]
        notice = f"Levels of '{name}' that differ only in punctuation were kept apart: {'; '.join(phrases)}."
        table.add_notice_once(("level punctuation", name), notice)
    return spellings


def _group_spellings(counts: Mapping[str, int]) -> dict[str, list[str]]:
    """Return each level, in alphabetical order, with its spellings. The most frequent spelling names it.

    `counts` gives each spelling's row count, in descending order. Spellings that differ in spacing are always merged.
    Those that differ in case are merged if any word in the column varies in case, or if the other cases are rare.
    """
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for cell in counts:
        groups[normalize_name(cell)][normalize_spacing(cell)].append(cell)
    has_inconsistent_case = any(len(cases) > 1 and _is_word(list(cases)) for cases in groups.values())

    spellings_by_level = {}
    for key, cells_by_case in sorted(groups.items()):
        case_counts = [sum(counts[cell] for cell in cells) for cells in cells_by_case.values()]
        minority_count = sum(case_counts) - max(case_counts)
        is_typo = len(groups) > 1 and minority_count <= max(1, CONFIG.max_typo_fraction * sum(case_counts))
        if (has_inconsistent_case or is_typo) and not _is_genotype(key):
            spellings = [cell for cells in cells_by_case.values() for cell in cells]
            spellings_by_level[spellings[0]] = spellings
        else:
            spellings_by_level |= {cells[0]: cells for _, cells in sorted(cells_by_case.items())}
    return spellings_by_level


def _find_punctuation_variants(levels: Sequence[str]) -> list[list[str]]:
    """Return the groups of `levels` that differ only in leading or trailing punctuation."""
    groups = defaultdict(list)
    for level in levels:
        groups[normalize_name(level.strip(_PUNCTUATION))].append(level)
    return [group for group in groups.values() if len(set(map(normalize_name, group))) > 1]


def find_level_codes(cells: Sequence[str], levels: Sequence[str]) -> list[int]:
    """Return the index in `levels` of each of the `cells`, or −1.

    A cell with no exact match takes the only level that differs from it in case. If the levels are distinct numbers,
    it takes the one that differs in padding, as 6.0 and 06 do from 6.
    """
    exact_codes = {normalize_spacing(level): code for code, level in enumerate(levels)}
    distinct_numerals = {_strip_padding(level) for level in levels if _NUMERAL.fullmatch(level)}
    normalize = _strip_padding if len(distinct_numerals) == len(levels) else normalize_name
    fallback_codes: dict[str, int] = {}
    for code, key in enumerate(map(normalize, levels)):
        is_ambiguous = key in fallback_codes or _is_genotype(key)
        fallback_codes[key] = -1 if is_ambiguous else code
    return [exact_codes.get(normalize_spacing(cell), fallback_codes.get(normalize(cell), -1)) for cell in cells]


def _strip_padding(cell: str) -> str:
    """Return a numeral without leading zeros or a zero fraction, and with a decimal point. Other text is unchanged.

    1.10 keeps its zero, as it may follow version 1.9. So does 1,000, which may be a thousand.
    """
    match = _NUMERAL.fullmatch(cell)
    if match is None:
        return cell
    sign, integer, fraction = match.groups("")
    return sign + integer if fraction in {"", "0", "00"} else f"{sign}{integer}.{fraction}"


def _is_genotype(key: str) -> bool:
    """Return whether the case-folded `key` is pairs of letters, like the genotypes Aa and RrYy, whose case matters."""
    return re.fullmatch(r"(?:([a-z])[/|]?\1 ?)+", key) is not None


def _is_word(cases: list[str]) -> bool:
    """Return whether `cases` are one word in conventional cases: Harbour and HARBOUR are, but not ABc and aBC."""
    irregular = [case for case in cases if case not in (case.lower(), case.upper(), case.capitalize(), case.title())]
    key = cases[0].casefold()
    letter_count = len(set(filter(str.isalpha, key)))
    return letter_count >= CONFIG.min_word_length and len(irregular) < 2 and not _is_genotype(key)


# Known classes


@dataclass(frozen=True)
class KnownClasses:
    """The column `name` of `cluster --known`, which gives the class of some rows, and its `classes` in order."""

    name: str
    classes: list[str]

    @classmethod
    def from_source(cls, source: Source, first_partition: TypedTable, name: str) -> KnownClasses:
        """Collect the classes. Spellings are one class where they would be one level of a category.

        Parameters
        ----------
        source
            The data, all of whose partitions are read.
        first_partition
            The partition that was read already. It receives the notices.
        name
            The column of classes.

        Returns
        -------
        KnownClasses
            The classes: ordered by value if all are numbers, and alphabetically otherwise.
        """
        counts = Counter[str]()
        for table in source.iter_all_partitions(first_partition):
            counts.update(get_class_cells(table, name).value_counts().drop("", errors="ignore").to_dict())
            if len(counts) > CONFIG.max_spellings_per_class * MAX_COMPONENTS:
                break

        unknown_cell = str(UNKNOWN)
        other_cells = counts.keys() - {unknown_cell}
        if unknown_cell in counts and len(other_cells) >= 2 and all(map(str.isdecimal, other_cells)):
            unknown_count = counts.pop(unknown_cell)
            notice = f"Read as unknown, as in scikit-learn: {UNKNOWN} in '{name}', {unknown_count:,} times."
            first_partition.add_notice(notice)

        spellings = _merge_spellings(first_partition, name, dict(counts.most_common()))
        classes = list(spellings)
        if not 2 <= len(classes) <= MAX_COMPONENTS:
            problem = f"has {_describe_class_count(classes)}; --known needs from 2 to {MAX_COMPONENTS}"
            raise InputError(f"{source.path}: column '{name}' {problem}")

        row_counts = {level: sum(counts[cell] for cell in cells) for level, cells in spellings.items()}
        singletons = [level for level, row_count in row_counts.items() if row_count == 1]
        if singletons and max(row_counts.values()) >= CONFIG.min_large_class_rows:
            notice = f"Only one row has the class '{singletons[0][:_MAX_QUOTED_CHARACTERS]}' in '{name}'."
            first_partition.add_notice(f"{notice} If it is misspelled, correct it: each class takes a component.")

        numbers = pd.to_numeric(pd.Series(classes, index=classes), errors="coerce")
        return cls(name, classes if numbers.isna().any() else list(numbers.sort_values().index))

    def encode(self, table: TypedTable) -> Array:
        """Return the index in `classes` of each row of `table`, as floats (N,), with −1 where it is unknown."""
        indices, distinct_cells = pd.factorize(get_class_cells(table, self.name, self.classes))
        return np.asarray(np.take(find_level_codes(distinct_cells.tolist(), self.classes), indices), dtype=float)

    def encode_partition(self, partition: pd.DataFrame, source: Source) -> pd.DataFrame:
        """Return a `partition` of the Parquet directory `source`, with this column's classes replaced by codes."""
        table = TypedTable(str(source.path), RawTable.from_frame(partition[[self.name]]), source.format)
        return partition.assign(**{self.name: self.encode(table)})

    def list_cluster_names(self, component_count: int) -> list[str]:
        """Return a name for each of `component_count` clusters: the classes, and then "cluster k" for the others."""
        names = list(self.classes)
        for index in range(len(names), component_count):
            name = f"cluster {index}"
            while name in self.classes:
                name += "_"
            names.append(name)
        return names


def _describe_class_count(classes: list[str]) -> str:
    """Return the phrase for a number of `classes` that is out of range."""
    if not classes:
        return "no class"
    if len(classes) == 1:
        return f"one class, '{classes[0][:_MAX_QUOTED_CHARACTERS]}'"
    return "too many classes"


def get_class_cells(table: TypedTable, name: str, classes: list[str] | None = None) -> pd.Series:
    """Return column `name` of `table` as text, in which a missing-value marker among the `classes` is a class.

    pandas saves integers as 2.0 when some are missing, so that cell becomes "2".
    """
    return table.parse_text(name, classes).str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
