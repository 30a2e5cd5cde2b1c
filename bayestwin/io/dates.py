"""Parsing dates: with separators or month names, or *compact*, as one number such as 20231220.

Times of day are parsed in one vectorised pass, and each distinct date only once.
"""

import calendar
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute as arrow

from bayestwin.comparisons.parameters.layout import Array
from bayestwin.io.matching import Indices, Mask, contains, is_full_match, is_quantity_name, replace_matches, split_words

# Each month's English name, in full and cut to 3 or 4 letters
_MONTH_NUMBERS = {month.name.lower()[:length]: month.value for month in calendar.Month for length in (3, 4, None)}
_MONTH_NAME = f"(?:{'|'.join(_MONTH_NUMBERS)})"
_WEEKDAY = "(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_IGNORED_WORD = re.compile(f"{_WEEKDAY}|st|nd|rd|th|of|at|t")
_ISO_DATE = r"[0-9]{4}-[0-9]{2}(?:-[0-9]{2}.*)?"
_ORDINAL = r"\d{1,4}(?:st|nd|rd|th)?"
_SEPARATED_LAYOUTS = [
    _ISO_DATE,
    r"(?:0[1-9]|1[0-2])[-/](?:19|20)\d\d|[1-9]/(?:19|20)\d\d",  # 04/2021
    r"\d{4}[-/.]\d{1,2}[-/.]\d.*",  # 2024/1/13
    r"\d{1,2}[-/.] ?\d{1,2}[-/.] ?\d{2}.*",  # 13/01/24
    # 13 Jan 2024; January 13th, 2024
    rf"(?:{_ORDINAL}[-/., ]*(?:of )?)?{_MONTH_NAME}[-/., ']*{_ORDINAL}(?:[-/.,: ]+(?:at )?\d.*)?",
    rf"\d{{2,4}}[-/., ]+{_MONTH_NAME}",  # 2024 Jan
]
DATE_LIKE = f"(?i:(?:{_WEEKDAY}[.,]* )?(?:{'|'.join(_SEPARATED_LAYOUTS)}))"
_TIME_OF_DAY = (
    r"(?i)^(?P<before>.*?)(?P<hour>\d{1,2})"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?| ?(?P<hour_meridiem>[ap])\.?m\.?)"  # 15:04:05.6, or 3 pm
    r"(?:\pZ?(?P<meridiem>[ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)?(?: ?(?P<offset_sign>[-+])(?P<offset_hours>\d\d?):?(?P<offset_minutes>\d\d)?)?"
    r"(?P<after>| .*)$"
)
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()

# Compact dates
_MIN_COMPACT_VALUE = 100_000  # six digits
_YEAR = r"((?:19|20)\d\d)"
_TWO_DIGIT_YEAR = r"(\d\d)"
_MONTH = "(0[1-9]|1[0-2])"
_DAY = r"(0[1-9]|[12]\d|3[01])"
_HOUR = r"([01]\d|2[0-3])"
_MINUTE = r"([0-5]\d)"
_SECOND = _MINUTE
_YEAR_FIRST_LAYOUTS = {  # each layout, and the template that rewrites it in ISO 8601
    _YEAR + _MONTH + _DAY: r"\1-\2-\3",
    _YEAR + _MONTH + _DAY + _HOUR: r"\1-\2-\3T\4:00",
    _YEAR + _MONTH + _DAY + _HOUR + _MINUTE: r"\1-\2-\3T\4:\5",
    _YEAR + _MONTH + _DAY + _HOUR + _MINUTE + _SECOND: r"\1-\2-\3T\4:\5:\6",
    _YEAR + _MONTH: r"\1-\2",
}
_AMBIGUOUS_LAYOUTS = [
    _TWO_DIGIT_YEAR + _MONTH + _DAY,
    _DAY + _MONTH + _TWO_DIGIT_YEAR,
    _DAY + _MONTH + _YEAR,
    _MONTH + _DAY + _TWO_DIGIT_YEAR,
    _MONTH + _DAY + _YEAR,
]
_YEAR_AND_PERIOD = _YEAR + r"[0-5]\d"
_COMPACT_DIGITS = r"\d{5,14}(?:\.0)?"

# Column names
_DATE_NAME = re.compile(r"(date|datum|fecha)\b|^(day|dt|ymd)$")
_TIME_NAME = re.compile(r"\b(day|dt|month|period|time|timestamp|ymd|yyyymm(dd)?)\b")
_PERIOD_NAME = re.compile(r"(week|wk|quarter|qtr|semester)\b")


@dataclass(frozen=True)
class DateConfig:
    """The century of two-digit years, and the evidence that a column of numbers holds dates."""

    latest_year: int = 2049  # that two digits stand for if nothing else shows their century, as in X.509
    sample_size: int = 200  # numbers: enough to estimate `min_valid_fraction`, and fast on a wide table
    min_valid_fraction: float = 0.9  # below 1, so that a mistyped date is an error and the column is not numeric
    min_distinct_days: int = 3  # rules out a coincidence in a column that is not named as a date
    min_distinct_months: int = 13  # six digits are valid by coincidence more often, so they must span over a year


CONFIG = DateConfig()


class ParsedDates(NamedTuple):
    """A column of N cells, parsed as dates."""

    days: Array  # (N,), since 1970-01-01, in UTC; NaN for a cell that is not a date
    is_ambiguous: Mask  # (N,): the order of the cell's fields matters, and the column does not show it
    expanded_years: list[int]  # the sorted, distinct years that two-digit years were read as
    is_compact: bool = False  # the dates were written as numbers, such as 20231220


class _DateFields(NamedTuple):
    year: int
    month: int
    day: int
    has_two_digit_year: bool = False
    is_swappable: bool = False  # the fields may be in another order, as in 03/04/2024; they are stored month first


_INVALID_DATE = _DateFields(0, 0, 0)


def is_date_like(cells: pd.Series) -> pd.Series:
    """Return whether each of the text `cells` has the layout of a date with separators, valid or not."""
    return is_full_match(cells, DATE_LIKE)


def to_days(timestamps: pd.Series) -> Array:
    """Return `timestamps`, stored as dates or as ISO 8601 text, as days since 1970-01-01 (N,); NaN where invalid."""
    timestamps = pd.to_datetime(timestamps, format="ISO8601", errors="coerce", utc=True)
    days = (timestamps - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1)
    return np.array(days.to_numpy(dtype=float, na_value=np.nan))


def parse_dates(cells: pd.Series, order: str | None, middle_year: int | None) -> ParsedDates:
    """Parse a column of text as dates.

    Parameters
    ----------
    cells
        The N cells.
    order
        The order of the fields: "dmy", "mdy" or "ymd", or None to infer it from the cells.
    middle_year
        A two-digit year is expanded to the year nearest this one. With None, the century is chosen so that the
        column's years are as close together as possible.

    Returns
    -------
    ParsedDates
        The days since 1970-01-01, and what was assumed or remains ambiguous.
    """
    separated_cells = _insert_separators(cells, order)
    if separated_cells is None:
        return _parse_separated_dates(cells, order, middle_year)
    return _parse_separated_dates(separated_cells, order, middle_year)._replace(is_compact=True)


def _parse_separated_dates(cells: pd.Series, order: str | None, middle_year: int | None) -> ParsedDates:
    days = np.full(len(cells), np.nan)
    is_ambiguous = np.zeros(len(cells), dtype=bool)
    is_iso = is_full_match(cells, _ISO_DATE).to_numpy()
    days[is_iso] = to_days(cells[is_iso])
    remaining = np.flatnonzero(np.isnan(days))
    remaining = remaining[is_date_like(cells.iloc[remaining]).to_numpy()]
    if not len(remaining):
        return ParsedDates(days, is_ambiguous, [])

    date_cells, times = _split_time_of_day(cells.iloc[remaining])
    codes, distinct_dates = pd.factorize(date_cells)
    fields = np.array([_parse_date_fields(text) for text in distinct_dates.tolist()])  # (distinct dates, 5)
    year, month, day = fields[:, :3].T
    has_two_digit_year, is_swappable = fields[:, 3:].T.astype(bool)

    if order is None:
        order = _infer_order(month[is_swappable], day[is_swappable], year[is_swappable], distinct_dates[is_swappable])
    if order is None:
        is_ambiguous[remaining] = (is_swappable & (month != day))[codes]
    elif order == "dmy":
        month, day = np.where(is_swappable, [day, month], [month, day])
    elif order == "ymd":
        year, month, day = np.where(is_swappable & has_two_digit_year, [month, day, year], [year, month, day])

    if has_two_digit_year.any():
        if middle_year:
            window_start = middle_year - 49
        else:
            window_start = _choose_window_start(year[has_two_digit_year], year[~has_two_digit_year & (year > 0)])
        year = np.where(has_two_digit_year, window_start + (year - window_start) % 100, year)

    distinct_days = list(map(_count_days_since_epoch, year.tolist(), month.tolist(), day.tolist(), strict=True))
    days[remaining] = np.array(distinct_days)[codes] + times
    return ParsedDates(days, is_ambiguous, np.unique(year[has_two_digit_year]).tolist())


def _split_time_of_day(cells: pd.Series) -> tuple[pd.Series, Array]:
    """Return the `cells` without their time of day, and that time in days, in UTC (N,). An invalid time is NaN."""
    has_time = contains(cells, r"(?i):|[ap]\.?m\b").to_numpy()
    times = np.zeros(len(cells))
    if not has_time.any():
        return cells, times
    groups = arrow.extract_regex(pyarrow.array(cells[has_time]), _TIME_OF_DAY)

    def get_group(name: str) -> pd.Series:
        return pd.Series(arrow.struct_field(groups, name), dtype="str").fillna("")

    def parse_group(name: str) -> Array:
        return np.asarray(pyarrow.array(get_group(name).replace("", "0")).cast("float64"))

    hour = parse_group("hour")
    minute = parse_group("minute")
    second = parse_group("second")
    meridiem = (get_group("meridiem") + get_group("hour_meridiem")).str.lower()  # "a", "p" or ""
    is_24_hour = meridiem == ""
    is_valid = (hour <= np.where(is_24_hour, 23, 12)) & (minute < 60) & (second < 61)
    hour = np.where(is_24_hour, hour, hour % 12 + np.where(meridiem == "p", 12, 0))
    offset_sign = np.where(get_group("offset_sign") == "-", -1, 1)
    utc_offset = offset_sign * (parse_group("offset_hours") + parse_group("offset_minutes") / 60)
    times[has_time] = np.where(is_valid, (hour - utc_offset + minute / 60 + second / 3600) / 24, np.nan)
    cells = cells.copy()
    cells[has_time] = (get_group("before") + get_group("after")).array
    return cells, times


def _parse_date_fields(text: str) -> _DateFields:
    """Return the fields of the date `text`, or `_INVALID_DATE` if it is not a date or has no year."""
    tokens = re.findall(r"[0-9]{1,5}|[^\W0-9_]+", text.lower())
    tokens = [token for token in tokens if not _IGNORED_WORD.fullmatch(token)]
    numbers = [token for token in tokens if token.isascii() and token.isdigit()]
    named_months = [_MONTH_NUMBERS.get(token, 0) for token in tokens if token not in numbers]
    if len(numbers) > 1 and len(numbers[0]) == 4:
        year, *other_numbers = numbers
    else:
        *other_numbers, year = numbers or ["0"]
    if len(year) not in (2, 4):
        return _INVALID_DATE

    has_two_digit_year = len(year) == 2
    month_and_day = [*named_months, *map(int, other_numbers)]
    if len(month_and_day) == 2 and len(named_months) < 2:
        is_swappable = not named_months and len(numbers[0]) < 4
        return _DateFields(int(year), month_and_day[0], month_and_day[1], has_two_digit_year, is_swappable)
    if len(month_and_day) != 1:
        return _INVALID_DATE
    # A month and a year. Excel writes January 2021 as Jan-21, but Jan 21 is a day without a year.
    if not has_two_digit_year or (named_months and re.search(r"[a-zA-Z](-| ?')\d\d$", text)):
        return _DateFields(int(year), month_and_day[0], 1, has_two_digit_year)
    return _INVALID_DATE


def _infer_order(first: Indices, second: Indices, third: Indices, texts: pd.Index) -> str | None:
    """Return "dmy" or "mdy", or None if ambiguous, for dates `texts` with the fields `first`, `second` and `third`."""
    could_be_year_first = len(third) and texts.str.contains("-").all() and third.max() <= 31 and second.max() <= 12
    if could_be_year_first and np.ptp(first) < np.ptp(third):  # as in 21-03-01 to 21-04-22
        return None
    is_day_first = first > 12
    is_month_first = second > 12
    if is_day_first.any() and is_month_first.any():
        day_first = texts[np.argmax(is_day_first)].strip()
        month_first = texts[np.argmax(is_month_first)].strip()
        raise ValueError(
            f"some dates have the day first, as '{day_first}', and others the month, as '{month_first}'; "
            "write them all in one order"
        )
    if is_month_first.any():
        return "mdy"
    if is_day_first.any() or texts.str.contains(".", regex=False).all():  # dates with points are day first by custom
        return "dmy"
    return None


def _choose_window_start(two_digit_years: Indices, full_years: Indices) -> int:
    """Return the first year of the 100-year window that the `two_digit_years` are expanded into.

    The window is centred on any `full_years`. Without them, it starts in the widest gap between the two-digit years.
    """
    if len(full_years):
        return int(np.median(full_years)) - 49
    years = np.unique(two_digit_years)
    last_year = int(years[np.argmax(np.diff(years, append=years[0] + 100))])
    return CONFIG.latest_year - (CONFIG.latest_year - last_year) % 100 - 99


def _count_days_since_epoch(year: int, month: int, day: int) -> float:
    """Return the days since 1970-01-01, or NaN if there is no such date."""
    try:
        return date(year, month, day).toordinal() - _EPOCH_ORDINAL
    except ValueError:
        return np.nan


def is_date_column(name: str, values: Array) -> bool:
    """Return whether the numeric column `name`, with `values` (N,), holds compact dates.

    Digits that start with a four-digit year suffice. Any other layout also needs a name such as "date". A year
    followed by a week or a quarter counts too, so that it is rejected where it is used.
    """
    values = values[np.isfinite(values)]
    values = values[:: len(values) // CONFIG.sample_size + 1]
    if not len(values) or values.max() < _MIN_COMPACT_VALUE or np.any(values % 1):
        return False
    words = split_words(name)
    has_date_name = _DATE_NAME.search(words) is not None
    if not has_date_name and (is_quantity_name(name) or not re.match(_YEAR, f"{np.median(values):.0f}")):
        return False
    digits = _pad_digits(pd.Series([f"{value:.0f}" for value in values], dtype="str"))
    if is_period_name(name) and _match_any_layout(digits, [_YEAR_AND_PERIOD]):
        return bool(np.ptp(values // 100))  # within one year, such numbers are evenly spaced
    if has_date_name:
        return _match_any_layout(digits, [*_YEAR_FIRST_LAYOUTS, *_AMBIGUOUS_LAYOUTS])
    has_six_digits = values.max() < 10 * _MIN_COMPACT_VALUE
    min_distinct = CONFIG.min_distinct_months if has_six_digits else CONFIG.min_distinct_days
    has_enough_evidence = _TIME_NAME.search(words) is not None or digits.nunique() >= min_distinct
    return has_enough_evidence and _match_any_layout(digits, _YEAR_FIRST_LAYOUTS)


def is_period_name(name: str) -> bool:
    """Return whether a column's `name` says that it counts weeks or quarters, so that 202301 is not January."""
    return _PERIOD_NAME.search(split_words(name)) is not None


def is_period_code(cells: pd.Series) -> Mask:
    """Return which text `cells` are a year followed by two digits, (N,)."""
    return np.asarray(is_full_match(cells, _YEAR_AND_PERIOD + r"(?:\.0)?"))


def parse_digits(cells: pd.Series) -> Array:
    """Return the text `cells` as numbers (N,), with 0, which is no date, for those that are not all digits."""
    return np.asarray(cells.where(is_full_match(cells, _COMPACT_DIGITS), "0").astype(float))


def _insert_separators(cells: pd.Series, order: str | None) -> pd.Series | None:
    """Return the text `cells` with separators in their dates, or None if they hold no compact dates.

    A layout that does not start with a four-digit year is read only if the `order` is given.
    """
    is_compact = is_full_match(cells, _COMPACT_DIGITS)
    if not is_compact.any():
        return None
    digits = _pad_digits(cells[is_compact].str.removesuffix(".0"))
    for layout, iso_template in _YEAR_FIRST_LAYOUTS.items():
        if _match_any_layout(digits, [layout]):
            return cells.mask(is_compact, replace_matches(digits, f"^{layout}$", iso_template))
    if not _match_any_layout(digits, _AMBIGUOUS_LAYOUTS):
        return None
    if order is None:
        example = cells[is_compact].iloc[0]
        raise ValueError(f"'{example}' is a date in an ambiguous order; pass --dates dmy, mdy or ymd")
    return cells.mask(is_compact, replace_matches(digits, r"^(\d\d)(\d\d)(\d\d|\d{4})$", r"\1/\2/\3"))


def _pad_digits(digits: pd.Series) -> pd.Series:
    """Restore the leading zero that a number loses, as in 1022023 for 01022023."""
    return replace_matches(digits, r"^(\d{5}|\d{7})$", r"0\1")


def _match_any_layout(digits: pd.Series, layouts: Iterable[str]) -> bool:
    """Return whether at least `min_valid_fraction` of the `digits` match the same one of the `layouts`."""
    return any(is_full_match(digits, layout).mean() >= CONFIG.min_valid_fraction for layout in layouts)
