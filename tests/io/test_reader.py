"""Every row of a file is the header, data, or dropped for a reason. An ambiguous row is an error."""

import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from bayestwin.io.errors import InputError
from bayestwin.io.format import Format
from bayestwin.io.reader import read_table

SALES = [f"{city},{3 * i + 1},{i * i + 2}\n" for i, city in enumerate("aaabbbb")]
HEADER = "city,x,y\n"
FIRST_GROUP = "".join(SALES[:3])
SECOND_GROUP = "".join(SALES[3:])
ALL_ROWS = FIRST_GROUP + SECOND_GROUP


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, **format):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        table = read_table(tmp_path / "t.csv", Format(**format))
        table.require_unambiguous_rows(table.names[-2:], needs_all=True)
        return table

    return write_and_read


def get_dropped_rows(table):
    return {reason: list(rows) for reason, rows in table.row_report.left_out.items()}


@pytest.mark.parametrize(
    ("rows", "summaries"),
    [
        (f"{ALL_ROWS}Total,70,105\n", [9]),
        (f"TOTAL:,70,105\n{ALL_ROWS}", [2]),
        (f"{ALL_ROWS}SD,6,12.49\n", [9]),
        (f"{ALL_ROWS}Total (n = 7),70,15\n", [9]),
        (f"{ALL_ROWS}Mean,10,15.0\nSD,6.48,13.5\nMin,1,2\nMax,19,38\nN,7,7\n", [9, 10, 11, 12, 13]),
        (f"{FIRST_GROUP}a Total,12,11\n{SECOND_GROUP}b Total,58,94\nGrand Total,70,105\n", [5, 10, 11]),
        (f"Subtotal,12,11\n{FIRST_GROUP}Subtotal,58,94\n{SECOND_GROUP}Summe,70,105\n", [2, 6, 11]),
        (f"{FIRST_GROUP}Average,4,3.7\n{SECOND_GROUP}Average,14.5,23.5\n", [5, 10]),
    ],
)
def test_a_summary_is_detected_by_its_label_and_its_arithmetic(read, rows, summaries):
    table = read(HEADER + rows)
    assert list(table.parse_numbers("x")) == list(range(1, 20, 3))
    assert get_dropped_rows(table) == {"summaries": summaries}


@pytest.mark.parametrize(
    "row", [",70,105", "Razem,70,105", "Total,71,110", "Total Energies,5,9", "Mean,3,3", "Source: the lab,1,2024"]
)
def test_a_label_or_arithmetic_alone_is_ambiguous_until_an_option_is_passed(read, row):
    text = f"{HEADER}{ALL_ROWS}{row}\n"
    with pytest.raises(InputError, match=r"row 9.*--skip-rows 9 or --keep-rows 9"):
        read(text)
    assert len(read(text, keep_rows=["9"]).cells) == 8
    assert get_dropped_rows(read(text, skip_rows=["9"])) == {"skipped on request": [9]}


@pytest.mark.parametrize(
    ("rows", "summaries"),
    [
        ("E,AL,1,5\nE,SD,2,7\nE,TX,6,12\nE,NY,7,16\n,Mean,4,10\n,SD,2.94,4.97", [6, 7]),
        ("E,DK,1,5\nE,SE,2,7\nE,All,3,12\nW,ES,4,11\nW,IT,7,17\nW,All,11,28\nAll,All,14,40", [4, 7, 8]),
        ("N,DK,1,5\nN,NL,2,7\nN,Total,3,12\nS,ES,4,11\nS,IT,7,17\nS,Total,11,28", [4, 7]),
        ("a,a,1,5\nb,b,2,7\nc,c,6,12\nd,d,7,16\nOverall,,4,10", [6]),
    ],
)
def test_summaries_are_detected_among_levels_that_resemble_labels(read, rows, summaries):
    assert get_dropped_rows(read(f"region,land,x,y\n{rows}\n")) == {"summaries": summaries}


@pytest.mark.parametrize(
    ("rows", "ambiguous_rows"),
    [
        (f"{ALL_ROWS}Mean,10,15\nCV%,64.8,89.9\nRange,18,36\n", "10,11"),
        (f"{ALL_ROWS}h,70,105\ni,10,15\n", "9,10"),
        (f"{FIRST_GROUP},12,11\n{SECOND_GROUP},58,94\n", "5,10"),
    ],
)
def test_statistics_without_a_summary_label_are_ambiguous(read, rows, ambiguous_rows):
    with pytest.raises(InputError, match=f"--skip-rows {ambiguous_rows} or"):
        read(HEADER + rows)
    assert len(read(HEADER + rows, skip_rows=[ambiguous_rows]).cells) == 7


def test_with_spaces_a_short_row_is_an_error(read):
    with pytest.raises(InputError, match="row 3: the row lacks a cell"):
        read("x  z  y\n1  5  2.1\n2     3.9\n3  4  6.2\n4  1  8.1\n")


def test_censored_numbers_are_not_notes(read):
    assert len(read("x,y\n<0.1,<0.1\n1,5\n2,7\n4,11\n7*,16*\n").cells) == 5


def test_ambiguous_rows_can_be_selected_by_their_label(read):
    text = f"{HEADER}{FIRST_GROUP}Total,1,1\n{SECOND_GROUP}Total,2,2\n"
    with pytest.raises(InputError, match="--skip-rows 'Total'"):
        read(text)
    assert len(read(text, skip_rows=["total"]).cells) == 7
    assert len(read(text, keep_rows=["total"]).cells) == 9
    with pytest.raises(InputError, match="matches no row"):
        read(text, skip_rows=["Totals"])


@pytest.mark.parametrize(
    "rows", ["c,70,9", "Bob,,", "average,1,1\naverage,2,2", "Max,3,4\nSD,4,1\nc,1,1", "Total,5,", "#N/A,1,2\n#3,4,5"]
)
def test_rows_that_only_resemble_summaries_or_notes_are_data(read, rows):
    table = read(f"{HEADER}{ALL_ROWS}{rows}\n")
    assert len(table.cells) == 8 + rows.count("\n")
    assert not table.notices


def test_words_in_a_partly_numeric_column_are_data(read):
    assert len(read("card,suit\n" + "".join(f"{card},clubs\n" for card in "23456789JQK")).cells) == 11


def test_a_level_with_total_in_its_name_is_data(read):
    rows = [f"{i},HDL,{40 + i % 9}\n{i},Total cholesterol,{180 + i % 31}\n" for i in range(1, 51)]
    assert len(read("patient,test,value\n" + "".join(rows)).cells) == 100


def test_a_level_that_adds_up_by_coincidence_is_data(read):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"kind": rng.choice(["ALL", "AML", "average", "N"], 500), "y": rng.integers(0, 4, 500)})
    assert len(read(table.to_csv(index=False)).cells) == 500


def test_a_last_dose_that_equals_the_sum_is_ambiguous(read):
    with pytest.raises(InputError, match="row 7 is the sum"):
        read("dose,y\n10,1\n20,2\n30,3\n40,4.5\n50,4.5\n150,15\n")


@pytest.mark.parametrize("index", [0, 60, 99])
def test_a_row_of_dashes_is_never_the_header(read, index):
    rows = [f"${20 + i}.00,$5.00\n" if i != index else "-,-\n" for i in range(100)]
    table = read("price,tip\n" + "".join(rows))
    assert np.isfinite(table.parse_numbers("price")).sum() == 99
    assert len(table.cells) == 100


@pytest.mark.parametrize("cells", [('"big', '"small'), ('"big', 'small 5"'), ('"', '"'), ('"big', "small")])
@pytest.mark.parametrize("row_distance", [1, 11])
def test_an_unclosed_quote_is_an_error_with_its_row(read, cells, row_distance):
    notes = {3: cells[0], 3 + row_distance: cells[1]}
    with pytest.raises(InputError, match="row 5: a quote"):
        read("x,note,y\n" + "".join(f"{i},{notes.get(i, 'ok')},{i * i}\n" for i in range(20)))


def test_a_cell_may_have_several_lines(read):
    note = "12 Main St\nSpringfield, IL\n# not a comment"
    table = read(f'x,note,y\n1,"{note}",2\n# a comment\n3,b,4\n')
    assert list(table.parse_text("note")) == [note, "b"]
    assert get_dropped_rows(table) == {"comments": [3]}


@pytest.mark.parametrize(
    ("text", "format", "row"),
    [
        ("Sales, 2024\nx,y\n1,2\n3,4\n", {}, 2),
        ("x,y\nkg,cm\n1,2\n3,4\n", {"requested_columns": ["y"]}, 1),
        ("Made by,us\nRows,2\n\nx,y\n1,2\n3,4\n", {}, 4),
        ("Prices\nland,2019,2020\na,1.5,2.5\nb,3,4\n", {}, 2),
        ("land,2024-01\n\na,1\nb,3\n", {}, 1),
        ("0,1,2\n-1.5,2.5,1\n3.5,-1.5,2\n", {}, 1),
        ("Site:,12,3\nDepth:,4,5\nx,y,z\n1,2,3\n4,5,7\n", {}, 3),
        ("size,size,time\nx,y,z\n1,2,3\n4,5,7\n", {}, 2),
        ("# made,by,hand\nx,y,z\n1,2,3\n4,5,7\n", {}, 2),
        ("Made by,the lab,May\n\nx,y,z\n1,2,3\n4,5,7\n", {}, 3),
        ("a,b\nu,v\nw,z\n", {}, 1),
        ("1.5,2.5\n1,2\n3,4\n", {"header": 1}, 1),
    ],
)
def test_the_header_row_is_detected(read, text, format, row):
    table = read(text, **format)
    assert table.row_report.header == row
    assert len(table.cells) == 2


def test_numbers_above_the_header_are_ambiguous(read):
    with pytest.raises(InputError, match="--header 4"):
        read("Study,first\nRows,2\n\nname,y\na,2\nb,4\n", requested_columns=["y"])


TITLES = ["Survey of 2024", "Sales, by region, in euros", "Exported: 13 Jan 2024", "# made by hand", "Total report"]
NOTES = ["Source: the lab", "* provisional", "# the end", "Note: rounded, as usual"]
LEVELS = ["north", "south", "Total cholesterol", "old town", "average"]
STATISTICS = {"Total": "sum", "Mean": "mean", "SD": "std"}


def generate_table(rng):
    row_count = rng.integers(6, 40)
    column_count = rng.integers(2, 5)
    values = rng.normal(50, 100, (row_count, column_count)).round(rng.choice([0, 1, 2]))
    frame = pd.DataFrame(values).add_prefix("v")
    frame.iloc[rng.integers(row_count), -1] = np.nan
    if rng.random() < 0.7:
        frame.insert(rng.integers(3), "kind", np.resize(rng.choice(LEVELS, 3, replace=False), row_count))
    return frame


def add_summaries(frame, rng):
    """Return `frame` with up to two summary rows, each above or below it."""
    blocks = [frame]
    label_column = "kind" if "kind" in frame else "v0"
    for label in rng.choice(list(STATISTICS), rng.integers(3), replace=False):
        row = frame.filter(like="v").agg([STATISTICS[label]]).round(2).astype(object)
        row[label_column] = str(label)
        blocks.insert(0 if rng.random() < 0.2 else len(blocks), row)
    return pd.concat(blocks)[frame.columns]


def write_untidy_file(frame, directory, rng):
    """Write `frame` in a random format, with titles, summaries and notes. Return the path and the file's row count."""
    body = add_summaries(frame, rng)
    titles = list(rng.choice(TITLES, rng.integers(3)))
    lines_above = titles + [""] * rng.integers(2)
    lines_below = [""] * rng.integers(2)
    lines_below.extend(rng.choice(NOTES, rng.integers(1, 3)))
    if rng.integers(2) == 0:
        lines_below = []
    row_count = len(lines_above) + 1 + len(body) + len(lines_below)

    file_format = rng.choice([",", ";", "\t", "|", " ", "xlsx", "parquet"])
    if file_format == "parquet":
        if "kind" not in frame:  # a numeric Parquet column cannot hold a summary's label
            body = frame
        body.infer_objects().to_parquet(directory / "t.parquet", index=False)
        return directory / "t.parquet", len(body)
    if file_format == "xlsx":
        rows = [[line] for line in lines_above]
        rows += [list(body), *body.to_numpy().tolist()]
        rows += [[line] for line in lines_below]
        pd.DataFrame(map(pd.Series, rows)).to_excel(directory / "t.xlsx", header=False, index=False)
        return directory / "t.xlsx", row_count

    separator = str(file_format)
    if separator in ";\t" and rng.random() < 0.5:
        body = body.map(lambda cell: str(cell).replace(".", ","), na_action="ignore")
    lines = body.to_csv(index=False, sep=separator, na_rep="NA" if separator == " " else "").splitlines()
    newline = str(rng.choice(["\n", "\r\n"]))
    data = newline.join([*lines_above, *lines, *lines_below]).encode(rng.choice(["utf-8", "utf-16"]))
    path = directory / rng.choice(["t.csv", "t.csv.gz"])
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path, row_count


def check_round_trip(seed, directory):
    """Assert that a random table is read back exactly. Return False if an error names a row and an option instead."""
    rng = np.random.default_rng(seed)
    frame = generate_table(rng)
    path, row_count = write_untidy_file(frame, directory, rng)
    try:
        table = read_table(path, Format(requested_columns=["v1"]))
        table.require_unambiguous_rows(table.names, needs_all=False)
    except InputError as error:
        assert "row " in str(error), seed
        assert " --" in str(error), seed
        return False
    assert table.names == list(frame), seed
    for name, column in frame.items():
        assert_array_equal(
            table.parse_text(name) if name == "kind" else table.parse_numbers(name), column, f"seed {seed}"
        )
    report = table.row_report
    header_rows = [report.header] if report.header else []
    all_rows = np.concatenate([header_rows, table.cells.index, *report.left_out.values()])
    assert sorted(all_rows) == list(range(1, row_count + 1))
    return True


def test_random_tables_round_trip(tmp_path):
    assert np.mean([check_round_trip(seed, tmp_path) for seed in range(100)]) > 0.95


def test_the_round_trip_check_detects_a_summary_that_is_read_as_data(tmp_path, monkeypatch):
    monkeypatch.setattr("bayestwin.io.reader.find_summaries", lambda table, forced_rows: ([], {}))
    with pytest.raises((AssertionError, InputError)):
        for seed in range(20):
            check_round_trip(seed, tmp_path)
