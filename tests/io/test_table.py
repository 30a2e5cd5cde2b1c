"""Each variant of a table is parsed to the same values as the clean file, or raises an error that says why not."""

import bz2
import gzip
import io
import itertools
import re
import sys
from compression import zstd
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from bayestwin.io.column_selection import select_columns
from bayestwin.io.columns import Column, KnownClasses, encode_columns
from bayestwin.io.decoding import read_text
from bayestwin.io.errors import InputError
from bayestwin.io.format import Format
from bayestwin.io.reader import Source, read_table

CLEAN = pd.DataFrame(
    {
        "größe": [1.5, -2.25, np.nan, 1234.5],
        "count": [950, 1200, 3, 4],
        "day": ["2024-01-13", "2024-02-01", "2023-12-31", "2024-03-05"],
        "kind": list("abab"),
    }
)
TEXT = CLEAN.to_csv(index=False)


def format_with_date_layout(layout):
    return CLEAN.assign(day=pd.to_datetime(CLEAN["day"]).dt.strftime(layout)).to_csv(index=False)


VARIANTS = {
    "semicolons and decimal commas": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "spaces": CLEAN.to_csv(index=False, sep=" ", na_rep="NA"),
    "aligned with spaces": "A title of four words\n" + CLEAN.to_string(index=False),
    "pandas's printout": CLEAN.to_string(),
    "NumPy's header": "# " + CLEAN.to_csv(index=False, sep=" ", na_rep="nan"),
    "comments": '# made by "us, on a, b, c, d\n#\n' + TEXT.replace("\n,3", "\n# 1,2,3,4\n#later\n,3"),
    "units": TEXT.replace("\n", "\nm,pieces,,\n", 1),
    "groups above the names": "sizes,,other,x\n" + TEXT,
    "the header again": TEXT.replace("\n,3", "\ngröße,count,day,kind\n,3"),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "Windows-1252": TEXT.encode("cp1252"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "quoted thousands": TEXT.replace("1234.5", '"1,234.5"').replace("1200", '"1,200"'),
    "German thousands": (
        CLEAN.to_csv(index=False, sep=";", decimal=",").replace("1234,5", "1.234,5").replace("1200", "1.200")
    ),
    "title": "Overview of 2024\nExported by the lab, January\n\n" + TEXT,
    "padded title": "Overview,,,\n,,,\n" + TEXT,
    "blank rows": TEXT.replace("\n", "\n\n,,,\n"),
    "trailing columns": TEXT.replace("\n", ",,\n"),
    "spaces and case": TEXT.replace("größe,count", " GRÖSSE ,Count").replace(",", ", ").replace(" a\n", " A\n", 1),
    "index": CLEAN.to_csv(),
    "R's row names": "".join(f"{row},{line}" if row else line for row, line in enumerate(TEXT.splitlines(True))),
    "totals": TEXT + "Total,2157,,\n",
    "totals and notes": TEXT + "Total,2157,,\nAverage,539,,\n\nSource: the lab\nAll rights reserved\n",
    "a note": TEXT + "Provisional figures\n",
    "percentages": TEXT.replace("1.5,", "150%,").replace("-2.25", "-225 %").replace("1234.5", "123450%"),
    **{
        f"missing as {word}": CLEAN.to_csv(index=False, na_rep=word) for word in ("NA", "n/a", "#N/A", "null", "-", "?")
    },
    **{
        f"dates as {layout}": format_with_date_layout(layout)
        for layout in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y")
    },
}


def write_and_read(tmp_path, content, format=None, name="t.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / name, format)


def assert_clean(table):
    assert [name.lower() for name in select_columns(table, [], [], [], "--x", 10)][1:] == ["count"]
    values = encode_columns(table, [Column.from_table(table, table.find_column(name)) for name in CLEAN])
    assert_array_equal(values, np.c_[CLEAN.iloc[:, :2], [19735, 19754, 19722, 19787], [0, 1, 0, 1]])


@pytest.mark.parametrize("name", VARIANTS)
def test_text_variants_match_the_clean_table(tmp_path, name):
    assert_clean(write_and_read(tmp_path, VARIANTS[name]))


def test_spreadsheets_parquet_and_standard_input_match_the_clean_table(tmp_path, monkeypatch):
    with_dates = CLEAN.assign(day=pd.to_datetime(CLEAN["day"]))
    with_dates.to_excel(tmp_path / "t.xlsx", startrow=2, startcol=1, index=False)
    with_dates.to_parquet(tmp_path / "t.parquet")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    for path in (tmp_path / "t.xlsx", tmp_path / "t.parquet", Path("-")):
        assert_clean(read_table(path))


@pytest.mark.parametrize("name", ["面积", "é", "Größe (m²)", "цена"])
def test_names_in_any_script_are_kept(tmp_path, name):
    assert write_and_read(tmp_path, f"{name},y\n1,2\n3,4\n").names == [name, "y"]


@pytest.mark.parametrize("text", ["x\n1.5\n2\n", "x\n1,5\n2,0\n", 'x\n"1,5"\n2\n', "My title\n\nx\n1.5\n2\n"])
def test_a_single_column_is_not_split(tmp_path, text):
    assert list(write_and_read(tmp_path, text).parse_numbers("x")) == [1.5, 2]


def test_an_id_is_unused_only_if_it_identifies_the_rows(tmp_path):
    table = write_and_read(tmp_path, "Id,PassengerId,t,lipid,shop id,NO\n1,8,1,1,4,0.5\n2,7,2,2,4,1.5\n")
    assert select_columns(table, [], [], [], "--x", 10) == ["t", "lipid", "shop id", "NO"]
    assert select_columns(table, [], [], ["T", "no"], "--x", 10) == ["lipid", "shop id"]
    assert select_columns(table, ["id"], [], [], "--x", 10) == ["Id"]


@pytest.mark.parametrize(("name", "first_value"), [("NO", 12), ("Pipe ID", 50), ("", 0.5), ("Unnamed: 1", 0.5)])
def test_a_column_that_may_be_a_measurement_is_ambiguous(tmp_path, name, first_value):
    table = write_and_read(tmp_path, f"x,{name},y\n1.5,{first_value},2\n2.5,75,3\n0.5,100,5\n")
    with pytest.raises(InputError, match=f"column '{name}'.*--exclude"):
        select_columns(table, [], ["y"], [], "--x", 10)
    assert select_columns(table, [], ["y"], [name], "--x", 10) == ["x"]


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        ("AA Aa aa AA Aa aa", "AA Aa aa"),
        ("AA " * 40 + "Aa Aa aa", "AA Aa aa"),
        ("AA " * 40 + "Aa unknown", "AA Aa unknown"),
        ("RRYY RrYy rryy RRYY", "RRYY RrYy rryy"),
        ("CO Co CO Co Ni", "CO Co Ni"),
        ("Male male MALE Male Female", "Female Male"),
        ("yes Yes yes no No no No no", "no yes"),
        ("M F " * 30 + "m", "F M"),
        ("EU NA APAC EU NA APAC", "APAC EU NA"),
        ("north NA south north", "north south"),
        ("YES NO NA YES", "NO YES"),
        ("K Na Ca Na", "Ca K Na"),
        ("+ - ++ -", "+ ++ -"),
    ],
)
def test_spellings_are_grouped_into_levels(tmp_path, cells, levels):
    table = write_and_read(tmp_path, "g,y\n" + "".join(f"{cell},{i % 7}.5\n" for i, cell in enumerate(cells.split())))
    column = Column.from_table(table, "g")
    assert column.levels == levels.split()
    assert table.notices
    for cell, code in zip(cells.split(), column.encode(table), strict=True):
        assert (cell == "NA" and np.isnan(code)) or column.levels[int(code)].lower() == cell.lower()
        assert cell not in column.levels or column.levels[int(code)] == cell


def test_na_is_missing_where_the_file_writes_it_for_numbers(tmp_path):
    text = "sex,y\nMAN,1\nNA,2\nWOMAN,NA\n"
    assert list(write_and_read(tmp_path, text).parse_text("sex")) == ["MAN", "", "WOMAN"]
    assert list(write_and_read(tmp_path, text, Format(na="level")).parse_text("sex")) == ["MAN", "NA", "WOMAN"]


def test_stored_numbers_are_not_read_again_as_text(tmp_path):
    numbers = [1.125, 2.125, 3.125, 4.125]
    frame = pd.DataFrame({"x": numbers, "t": ["3,5", "4,5", "1,25", "2,0"], "mixed": [1.125, "3,5", 2.125, "n/a"]})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    frame.assign(x=[Decimal(str(x)) for x in numbers], mixed=[b"\xff\x00"] * 4).to_parquet(tmp_path / "t.parquet")
    for name, format in itertools.product(["t.parquet", "t.xlsx"], [None, Format(decimal=",")]):
        table = read_table(tmp_path / name, format)
        assert list(table.parse_numbers("x")) == numbers
    assert list(table.parse_numbers("t")) == [3.5, 4.5, 1.25, 2]
    assert_array_equal(table.parse_numbers("mixed"), [1.125, 3.5, 2.125, np.nan])


@pytest.mark.parametrize("cell", ["($3.00)", "$(3.00)", "-$3.00", "$-3", "(3.00 €)", "3.00-", "−3", "(300%)"])
def test_each_format_of_a_negative_number_is_parsed(tmp_path, cell):
    assert write_and_read(tmp_path, f"x,y\n{cell},1\n0.5,2\n").parse_numbers("x")[0] == -3


@pytest.mark.parametrize("suffix", ["gz", "bz2", "zst"])
def test_compressed_files_are_read(tmp_path, suffix):
    compressed = {"gz": gzip, "bz2": bz2, "zst": zstd}[suffix].compress(TEXT.encode())
    assert_clean(write_and_read(tmp_path, compressed, name=f"t.csv.{suffix}"))
    with pytest.raises(InputError, match=r"t\.csv"):
        write_and_read(tmp_path, compressed[:-20], name=f"t.csv.{suffix}")


def test_merged_cells_are_copied_to_each_row(tmp_path):
    frame = pd.DataFrame({"g": list("aabb"), "k": range(4), "y": [1.5, 2, 7, 4], "": [None, 9, None, None]})
    frame.set_index(["g", "k"]).to_excel(tmp_path / "t.xlsx", merge_cells=True)
    assert list(read_table(tmp_path / "t.xlsx").parse_text("g")) == list("aabb")


def test_a_stated_decimal_comma_does_not_split_one_column(tmp_path):
    assert list(write_and_read(tmp_path, "mass, kg\n70,5\n81,2\n", Format(decimal=",")).parse_numbers("mass, kg")) == [
        70.5,
        81.2,
    ]


@pytest.mark.parametrize(
    ("fitted", "new", "message"),
    [("x;y\n1.200;5,1\n2.400;6,9\n", "5.200", "--decimal"), ("x,y\n10%,1\n20%,2\n", "30", "percent")],
)
def test_new_numbers_that_are_ambiguous_in_the_fitted_format_are_rejected(tmp_path, fitted, new, message):
    column = Column.from_table(write_and_read(tmp_path, fitted), "x")
    assert column.encode(write_and_read(tmp_path, "x\n0.25\n")).item() == 0.25
    with pytest.raises(InputError, match=f"row 2.*{message}"):
        column.encode(write_and_read(tmp_path, f"x\n{new}\n"))


def test_decompression_stops_at_the_limit(tmp_path):
    (tmp_path / "t.gz").write_bytes(gzip.compress(b"1\n" * 2**22))
    with pytest.raises(ValueError, match="at most 2 MB"):
        read_text(tmp_path / "t.gz", max_megabytes=2)


def test_numbers_with_units_are_not_categories(tmp_path):
    table = write_and_read(tmp_path, "area,y\n" + "".join(f"{i}.5 m2,1\n" for i in range(30)))
    with pytest.raises(InputError, match="differs in most rows"):
        Column.from_table(table, "area")


def test_the_largest_or_the_named_sheet_is_read(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        CLEAN[:2].to_excel(workbook, sheet_name="New", index=False)
        CLEAN.to_excel(workbook, sheet_name="old", index=False)
    assert "'old'; --sheet" in read_table(tmp_path / "t.xlsx").notices[0]
    assert len(read_table(tmp_path / "t.xlsx", Format(sheet="new")).cells) == 2
    with pytest.raises(InputError, match="did you mean 'New'"):
        read_table(tmp_path / "t.xlsx", Format(sheet="news"))


def test_every_digit_is_kept(tmp_path):
    values = np.random.default_rng(0).normal(size=500) * 1e-7
    assert_array_equal(
        write_and_read(tmp_path, "x\n" + "\n".join(map(repr, values.tolist()))).parse_numbers("x"), values
    )


def test_the_error_for_an_ambiguous_cell_names_the_option(tmp_path):
    text = "x;day\n1.234;01/02/2024\n5.678;03/04/2024\n"
    with pytest.raises(InputError, match=r"row 2, column 'x'.*--decimal"):
        write_and_read(tmp_path, text).parse_numbers("x")
    with pytest.raises(InputError, match=r"row 2, column 'day'.*--dates"):
        write_and_read(tmp_path, text).parse_days("day")
    table = write_and_read(tmp_path, text, Format(decimal=",", dates="dmy"))
    assert table.parse_numbers("x")[0] == 1234
    assert table.parse_days("day")[0] == 19754


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\nx,y\n1,2\n\nabout 3,4\n5,6\n", "row 6, column 'x': 'about 3' is not a number"),
        ("x,y\n1,2\n５,4\n3,4\n", "row 3, column 'x': '５' is not a number"),
        ("x,y\n" + "1,2\n" * 300 + "3,5,4\n", "row 302, column 3"),
        ("x,y\n5%,2\n12,4\n", "row 3, column 'x': '12' has no percent sign"),
        ("x,y\n1,2\n-inf,4\n", "row 3, column 'x': '-inf' is infinite"),
        ("x,y\n1,2\n3,4\n3,4\n3,5,4\n", "row 5, column 3"),
        ("x,x\n1,2\n", "more than one column"),
        ("1.5,2.5\n3,4\n", "numbers where the column names should be"),
        ("", "empty"),
        ("x,y\n", "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x81", "not text"),
    ],
)
def test_invalid_tables_are_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        table = write_and_read(tmp_path, text)
        table.parse_numbers(select_columns(table, [], [], [], "--x", 10)[0])


def test_levels_that_differ_in_punctuation_get_a_notice(tmp_path):
    table = write_and_read(tmp_path, "g,y\nnorth,1\nnorth.,2\nB,3\nB-,5\nnorth,8\nB,4\n")
    Column.from_table(table, "g")
    assert table.notices == ["Levels of 'g' that differ only in punctuation were kept apart: 'north' and 'north.'."]


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_by_name(tmp_path, state):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        CLEAN[:2].to_excel(workbook, sheet_name="data", index=False)
        CLEAN.to_excel(workbook, sheet_name="lookup", index=False)
        workbook.sheets["lookup"].sheet_state = state
    assert len(read_table(tmp_path / "t.xlsx").cells) == 2
    assert len(read_table(tmp_path / "t.xlsx", Format(sheet="lookup")).cells) == 4


@pytest.mark.parametrize(("separator", "inner_separator"), list(itertools.permutations(",;|\t", 2)))
@pytest.mark.parametrize("header", ["tags (a{0}b)", "tags [a{0}b{0}c]", "tags a{0}b", "tags"])
def test_another_separator_within_one_column_is_ignored(tmp_path, separator, inner_separator, header):
    rng = np.random.default_rng(0)
    for position, tag_counts in itertools.product(range(3), [[2] * 8, rng.integers(2, 5, 8)]):
        expected = pd.DataFrame({"x": rng.integers(99, size=8), "y": rng.normal(size=8).round(2)})
        tags = [inner_separator.join(rng.choice(["red", "green"], count)) for count in tag_counts]
        expected.insert(position, header.format(inner_separator), tags)
        table = write_and_read(tmp_path, expected.to_csv(index=False, sep=separator))
        assert len(table.names) == 3
        assert_array_equal(table.parse_numbers("y"), expected["y"])


@pytest.mark.parametrize(
    "text", ["x, m;a;b;y, m\n1,5;p;q;2,5\n3,5;r;s;4,5\n", "a;x, m\np;1,5\nq;3,5\n", "x, m;y (a,b)\n1,5;2\n3,5;4\n"]
)
def test_commas_in_names_and_numbers_are_not_the_separator(tmp_path, text):
    assert list(write_and_read(tmp_path, text).parse_numbers("x, m")) == [1.5, 3.5]


def test_known_classes_that_differ_in_punctuation_get_a_notice(tmp_path):
    table = write_and_read(tmp_path, "g,y\nnorth,1\nnorth.,2\nsouth,3\nnorth,8\n")
    source = Source(tmp_path / "t.csv", Format())
    for _ in range(2):
        assert KnownClasses.from_source(source, table, "g").classes == ["north", "north.", "south"]
    assert table.notices == ["Levels of 'g' that differ only in punctuation were kept apart: 'north' and 'north.'."]


@pytest.fixture(params=["csv", "xlsx"])
def read_rows(request, tmp_path):
    """Save rows below the header x, y and read them. openpyxl stores #DIV/0! and the like as error cells."""

    def save_and_read(rows):
        path = tmp_path / f"t.{request.param}"
        frame = pd.DataFrame(rows, columns=["x", "y"])
        write = frame.to_csv if request.param == "csv" else frame.to_excel
        write(path, index=False)
        table = read_table(path)
        table.require_unambiguous_rows(table.names, needs_all=False)
        return table

    return save_and_read


@pytest.mark.parametrize("row", [["#DIV/0!", 4], ["#NAME?", "#VALUE!"], ["#REF!", None]])
@pytest.mark.parametrize("index", [0, 2, 4])
def test_an_error_cell_is_an_invalid_number(read_rows, row, index):
    rows = [[1.5, 2], [2.5, 7], [4.5, 3], [9.5, 1]]
    rows.insert(index, row)
    with pytest.raises(InputError, match=re.escape(f"row {index + 2}, column 'x': '{row[0]}' is not a number")):
        read_rows(rows).parse_numbers("x")


def test_the_not_available_error_is_a_missing_value(read_rows):
    table = read_rows([[1.5, 2], [2.5, 7], [4.5, 3], ["#N/A", 1]])
    assert_array_equal(table.parse_numbers("x"), [1.5, 2.5, 4.5, np.nan])


def test_an_error_cell_in_a_summary_is_dropped_with_it(read_rows):
    table = read_rows([["a", 2], ["b", 7], ["c", 3], ["Average", "#DIV/0!"]])
    assert_array_equal(table.parse_numbers("y"), [2, 7, 3])
