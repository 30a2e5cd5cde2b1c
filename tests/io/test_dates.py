"""Dates in each layout, compared with pandas's parser."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bayestwin.io import dates
from bayestwin.io.dates import is_date_column
from bayestwin.io.errors import InputError
from bayestwin.io.format import Format
from bayestwin.io.reader import read_table
from helpers import FAST_OPTIONS, write_table

DATE_LAYOUTS = [
    "%d/%m/%Y",
    "%m/%d/%y",
    "%d.%m.%y",
    "%Y/%m/%d",
    "%Y-%m-%d",
    "%d %b %Y",
    "%d-%b-%y",
    "%d%b%Y",
    "%A, %B %d, %Y",
]
TIME_LAYOUTS = ["", " %H:%M", " %H:%M:%S", ", %I:%M:%S %p", " at %I %p", " %H:%M:%S.%f %z", " %H:%M UTC"]
CONSECUTIVE_DAYS = pd.date_range("2023-12-20", periods=30)


def parse_cells(*cells, middle_year=None):
    return dates.parse_dates(pd.Series(cells, dtype="str"), None, middle_year)


@pytest.mark.parametrize("date_layout", DATE_LAYOUTS)
def test_random_timestamps_match_pandas(date_layout):
    seconds = np.random.default_rng(0).uniform(0, 1.9e9, 60).round(3)
    timestamps = pd.to_datetime(seconds, unit="s", utc=True).tz_convert("America/St_Johns")
    for layout in [date_layout + time_layout for time_layout in TIME_LAYOUTS] + ["%a %b %d %H:%M:%S %Y"]:
        cells = timestamps.strftime(layout)
        elapsed = pd.to_datetime(cells, format=layout, utc=True) - pd.Timestamp(0, tz="UTC")
        expected = elapsed / pd.Timedelta(days=1)
        assert_allclose(parse_cells(*cells).days, expected, rtol=0, atol=1e-9, err_msg=layout)


def test_months_are_parsed_and_invalid_dates_are_nan():
    assert list(parse_cells("Jan-21", "DEC-99", "March 2020", "1st of Sept 2020").days) == [18628, 10926, 18322, 18506]
    assert np.isnan(
        parse_cells("Jan 21", "31/02/2024", "13/01/2024 25:00", "Market 2024", "13/01/2024 9:00 EST").days
    ).all()


@pytest.mark.parametrize(("first", "last"), [(1965, 1976), (1995, 2005), (2020, 2035), (1930, 2020), (1945, 1980)])
def test_two_digit_years_keep_their_order(first, last):
    years = list(range(first, last + 1))
    assert parse_cells(*(f"13/01/{year % 100:02}" for year in years)).expanded_years == years


def test_a_two_digit_year_is_expanded_to_the_year_nearest_the_fitted_dates():
    assert [parse_cells("13/01/45", middle_year=year).expanded_years for year in (1960, 2020)] == [[1945], [2045]]


def test_both_orders_in_one_column_are_an_error():
    with pytest.raises(ValueError, match=r"13/01/2024.*01/13/2024"):
        parse_cells("13/01/2024", "01/13/2024")


def test_a_two_digit_year_that_may_come_first_is_ambiguous():
    cells = pd.Series(["21-03-01", "21-03-15", "21-04-22"], dtype="str")
    assert parse_cells(*cells).is_ambiguous.all()
    assert list(dates.parse_dates(cells, "ymd", None).days) == [18687, 18701, 18739]
    assert list(parse_cells("04/2021", "12/2021").days) == [18718, 18962]


def count_days(times):
    return (times - pd.Timestamp(0)) / pd.Timedelta(days=1)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_the_slope_is_per_day(cli, suffix):
    table = pd.DataFrame(
        {"date": CONSECUTIVE_DAYS.strftime("%Y%m%d").astype(int), "y": np.arange(30) + np.resize([0.01, 0], 30)}
    )
    outcome = cli("regress", write_table(table, suffix), "--formula", "y ~ date", *FAST_OPTIONS, "--json")
    assert outcome.json["mle"]["coefficients"][1] == pytest.approx(1, abs=1e-3)
    assert "read as dates" in outcome.err
    for cell in ("20240201", "2024-02-01"):
        Path("new.csv").write_text(f"date\n{cell}\n")
        predictions = cli("predict", "out", "new.csv", "--json").json["predictions"]
        assert predictions[0]["prediction"] == pytest.approx(43, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "layout", "frequency", "order"),
    [
        ("sold", "%Y%m%d", "D", None),
        ("sold", "%Y%m%d.0", "D", None),
        ("sold", "%Y%m", "MS", None),
        ("t", "%Y%m%d%H", "5h", None),
        ("t", "%Y%m%d%H%M", "700min", None),
        ("t", "%Y%m%d%H%M%S", "40001s", None),
        ("OrderDate", "%d%m%Y", "D", "dmy"),
        ("date", "%-m%d%Y", "D", "mdy"),
        ("date", "%y%m%d", "D", "ymd"),
    ],
)
def test_layouts_match_pandas(tmp_path, name, layout, frequency, order):
    times = pd.date_range("2023-12-20", periods=30, freq=frequency)
    path = tmp_path / "t.csv"
    path.write_text(f"{name},y\n" + "".join(f"{cell},1\n" for cell in [*times.strftime(layout), "n/a"]))
    table = read_table(path, Format(dates=order))
    assert table.infer_kind(name) == "date"
    assert_allclose(table.parse_days(name), [*count_days(times), np.nan], rtol=1e-12)
    if order is not None:
        with pytest.raises(InputError, match="--dates"):
            read_table(path).parse_days(name)


def test_a_mistyped_date_is_an_error(cli):
    cells = [*CONSECUTIVE_DAYS.strftime("%Y%m%d"), "20241301"]
    write_table(pd.DataFrame({"date": cells, "y": np.arange(31) % 7}), "csv")
    assert cli("regress", "t.csv", "--formula", "y ~ date").is_input_error("row 32", "'20241301' is not a date")


def test_amounts_are_not_dates():
    rng = np.random.default_rng(0)
    for low, high in [(19e6, 21e6), (19e4, 21e4), (20_230_000, 20_231_300)] * 100:
        assert not is_date_column("amount", rng.integers(low, high, rng.integers(5, 50)).astype(float))
    assert not is_date_column("date", np.arange(41_101.0, 41_130))  # a spreadsheet's serial numbers are days already
    assert not is_date_column("time", np.arange(101_001.0, 101_030))
