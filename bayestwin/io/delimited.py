"""Reading delimited text, such as CSV, into cells: detecting its separator, its comments and its unclosed quotes."""

import hashlib
import io
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bayestwin.io import numerals
from bayestwin.io.decoding import decode_text, is_stream, read_bytes
from bayestwin.io.format import Format
from bayestwin.io.matching import contains, is_full_match
from bayestwin.io.raw_table import MAX_CELLS, RawTable, RowReport, require_shape, set_row_numbers

COMMENT_PLACEHOLDER = "#"  # replaces a comment's line, so that the rows keep their numbers
_COMMENT = r"#+(?: .*)?$"  # a space must follow, so #N/A and #3 are cells
_QUOTED_CELL = r'(?<![^\s,;|])"[^"]*+(?:""[^"]*+)*+"'
_NON_COMMENT = f'(?:[^"#]++|{_QUOTED_CELL}|"|(?<=.)#)++'
_BRACKETED = r"[(\[][^()\[\]]*[)\]]"
_DATE_CELL = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:[ T][0-9:.]+)?"
_SPACE_DELIMITED_NUMBER = r"(?:^|\s)[-+]?[.0-9]+(?:[eE]\S+)?(?:\s|$)"
_SEPARATORS = "\t;|,"  # in order of preference: a comma is last, as it may be a decimal mark


@dataclass(frozen=True)
class DelimitedConfig:
    """The sample sizes and thresholds that decide a text's separator, column count and unclosed quotes."""

    sample_lines: int = 200  # at each end: enough to outnumber titles and notes
    max_scanned_lines: int = 2000  # searched for those lines, since comments and blank lines do not count
    sample_characters: int = 2**22  # at each end, which bounds the cost of very long lines
    min_run_fraction: float = 0.5  # of the longest run of lines with one separator: a shorter run is a title or a note
    min_numbers_per_line: float = 0.75  # a quoted cell with so many holds rows of data; below 1, for missing values


CONFIG = DelimitedConfig()


def read_delimited(path: Path, format: Format) -> RawTable:
    """Read delimited text as cells.

    Parameters
    ----------
    path
        The file, or "-" for standard input.
    format
        The reading options, of which `encoding`, `separator` and `decimal` apply.

    Returns
    -------
    RawTable
        The cells as stripped text. Every line outside quotes is a row, even a blank line or a comment.
    """
    text, encoding = decode_text(read_bytes(path), format.encoding)
    stream_digest = hashlib.sha256(text.encode()).hexdigest() if is_stream(path) else None
    notices = []
    if format.encoding is None and encoding == "cp1252":
        notices.append("Read as Windows-1252, as it is not valid UTF-8; pass --encoding for another encoding.")

    text, comments = _extract_comments(text.replace("\r\n", "\n").replace("\r", "\n"))
    first_lines, last_lines = _sample_lines(text)
    if not first_lines:
        raise ValueError("the file is empty")
    separator = format.separator or _detect_separator(first_lines, format.decimal)
    column_count = max(len(split_line(line, separator)) for line in first_lines + last_lines)
    line_count = text.count("\n")
    if not text.endswith("\n"):
        line_count += 1
    require_shape(line_count, column_count, max(MAX_CELLS, len(text)))

    cells = _parse_cells(text, separator, column_count + 1)  # a cell in the extra column shows a row that is too long
    unclosed_quote_rows = []
    if len(cells) < line_count:  # some quoted cell spans several lines
        unclosed_quote_rows = _find_unclosed_quotes(cells, separator, first_lines[len(first_lines) // 2])
    return RawTable(
        cells.apply(lambda column: column.str.strip()),
        RowReport(len(cells)),
        separator,
        comments=comments,
        notices=notices,
        unclosed_quote_rows=unclosed_quote_rows,
        stream_digest=stream_digest,
    )


def split_line(line: str, separator: str) -> list[str]:
    """Return the cells of a `line` that has no quotes. If the `separator` is a space, any run of whitespace is one."""
    return line.split(None if separator == " " else separator)


def _extract_comments(text: str) -> tuple[str, list[str]]:
    """Return the `text` with each comment reduced to `COMMENT_PLACEHOLDER`, and the comments above the table."""
    preamble = next(re.finditer(r"(?:#.*\n|\n)*+", text))[0]
    has_later_comments = text.find("\n#", max(len(preamble) - 1, 0)) >= 0
    end = len(text) if has_later_comments else len(preamble)
    reduced = re.sub(f"(?m)^{_COMMENT}|({_NON_COMMENT})", lambda match: match[1] or COMMENT_PLACEHOLDER, text[:end])
    return reduced + text[end:], re.findall("#.*", preamble)


def _sample_lines(text: str) -> tuple[list[str], list[str]]:
    """Return the first and the last lines of `text`, each simplified by `_simplify_lines`."""
    head = text[: CONFIG.sample_characters].split("\n", CONFIG.max_scanned_lines)[: CONFIG.max_scanned_lines]
    tail = text[-CONFIG.sample_characters :].rsplit("\n", CONFIG.sample_lines)[-CONFIG.sample_lines :]
    return _simplify_lines(head)[: CONFIG.sample_lines], _simplify_lines(tail)


def _simplify_lines(lines: list[str]) -> list[str]:
    """Drop blank `lines` and comments, and replace each quoted cell, which may hold separators, by one letter."""
    lines = re.sub(_QUOTED_CELL, "q", "\n".join(lines)).split("\n")
    return [line for line in lines if line.strip() not in {"", COMMENT_PLACEHOLDER}]


def _detect_separator(lines: list[str], decimal_mark: str | None) -> str:
    """Return the separator whose long run of consecutive `lines` starts first: one within cells is not in the header.

    A separator inside brackets, as in "tags (a;b)", does not count. Ties go to the best `_score_split`. Spaces occur in
    any text, so they count only where no other separator does, and only beside numbers. A single column gives a tab.
    """
    unbracketed = [re.sub(_BRACKETED, "q", line) for line in lines]
    runs = {separator: _find_longest_run([separator in line for line in unbracketed]) for separator in _SEPARATORS}
    max_run_length = max(map(len, runs.values()))

    stripped_lines = pd.Series(lines, dtype="str").str.strip()
    is_single_value = numerals.is_value(stripped_lines)
    space_run = _find_longest_run(list(contains(stripped_lines, _SPACE_DELIMITED_NUMBER)))
    has_several_columns = (~is_single_value[space_run]).sum() > is_single_value.sum() / 2
    if max_run_length < CONFIG.min_run_fraction * len(space_run) and has_several_columns:
        return " "

    candidates = [separator for separator, run in runs.items() if len(run) >= CONFIG.min_run_fraction * max_run_length]
    start = min(runs[separator].start for separator in candidates)
    candidates = [separator for separator in candidates if runs[separator].start == start]
    best = candidates[0]
    if len(candidates) > 1:
        best = max(candidates, key=lambda separator: _score_split(lines[start:], separator))

    # Numbers such as 1,5 are one column if the header has no comma, or if --decimal says that commas are decimal.
    tested_lines = runs[best][1:] if decimal_mark == "," else runs[best]
    is_single_column = not max_run_length or (best == "," and is_single_value[tested_lines].all())
    return "\t" if is_single_column else best


def _score_split(lines: list[str], separator: str) -> tuple[int, int]:
    """Return how many characters fall in cells that are numbers or dates, and how many lines have the modal width.

    The wrong separator joins a number to its neighbour, as in "2,red", or splits it at a decimal comma.
    """
    rows = [line.split(separator) for line in lines]
    cells = pd.Series([cell.strip() for row in rows for cell in row], dtype="str")
    is_value = numerals.is_number(cells) | is_full_match(cells, _DATE_CELL)
    return int(cells[is_value].str.len().sum()), max(Counter(map(len, rows)).values())


def _find_longest_run(mask: list[bool]) -> range:
    """Return the indices of the longest run of True in `mask`: the first such run, if several tie."""
    runs = [list(indices) for is_set, indices in itertools.groupby(range(len(mask)), mask.__getitem__) if is_set]
    longest = max(runs, key=len, default=None)
    return range(longest[0], longest[-1] + 1) if longest else range(0)


def _parse_cells(text: str, separator: str, column_count: int) -> pd.DataFrame:
    """Return the cells of `text` as strings, indexed by row number, with each row padded to `column_count`."""
    try:
        chunks = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=r"\s+" if separator == " " else separator,
            header=None,
            names=range(column_count),
            index_col=False,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            chunksize=max(2**19 // column_count, 1000),  # so that not every cell is a Python object at once
        )
        return set_row_numbers(pd.concat(chunks).fillna(""))
    except pd.errors.ParserError as error:
        # pandas gives the row only in its message.
        if match := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            raise ValueError(f"row {int(match[1]) + 1}: a quote is opened and never closed") from error
        if match := re.search(r"fields in line (\d+)", str(error)):
            raise ValueError(f"row {match[1]}: the row has more cells than the header has names") from error
        raise


def _find_unclosed_quotes(cells: pd.DataFrame, separator: str, typical_line: str) -> list[int]:
    """Return the numbers of the rows in which a quoted cell spans lines of data.

    Such lines have numbers, and over half as many cells as the `typical_line`.
    """
    # A separator before a space, as in "Springfield, IL", is punctuation, unless the data are written in that way too.
    ignores_punctuation = separator != " " and separator + " " not in typical_line
    column_count = len(split_line(typical_line, separator))
    rows = []
    for _, column in cells.items():
        for row, cell in column[column.str.contains("\n", regex=False)].items():
            line_break_count = cell.count("\n")
            content = cell.replace(separator + " ", " ") if ignores_punctuation else cell
            inner_cells = split_line(content.replace("\n", separator), separator)
            if len(inner_cells) <= line_break_count * (column_count + 1) / 2:
                continue
            if sum(map(_is_number_like, inner_cells)) >= CONFIG.min_numbers_per_line * line_break_count:
                rows.append(row)
    return sorted(rows)


def _is_number_like(cell: str) -> bool:
    return re.fullmatch(numerals.NUMBER_LIKE, cell.strip()) is not None
