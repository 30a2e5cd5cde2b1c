"""The options that commands share, and reading their values. Nothing slow is imported here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from bayestwin.io.errors import InputError
from bayestwin.io.format import Format


def build_option(metavar: str | None, help: str, **settings: Any) -> Any:
    """Return a case-insensitive Typer option with this `metavar` and `help`. `settings` are passed to Typer."""
    return Option(metavar=metavar, help=help, case_sensitive=False, **settings)


def build_argument(metavar: str, help: str) -> Any:
    """Return a positional Typer argument with this `metavar` and `help`."""
    return Argument(metavar=metavar, help=help)


Studies = Annotated[
    list[str] | None, build_argument("[STUDY]...", "Names, or .py files to run. Default: all the studies.")
]
Set = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Change a setting; repeatable.")]
Data = Annotated[Path, build_argument("DATA", "CSV, TSV, xlsx, Parquet, a Parquet directory, or - for standard input.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of tables.")]
Seed = Annotated[int, build_option("N", "The same seed gives the same result.", min=0)]
Out = Annotated[Path | None, build_option("DIR", "The output directory. Default: one under results/.")]
Weights = Annotated[str | None, build_option("COL", "How many times each row counts.")]
Verify = Annotated[bool, Option(help="Check the fit against its PyMC twin, and run the workflow.")]
Separator = Annotated[str | None, build_option("CHAR", "The delimiter: a character, tab or space.")]
Encoding = Annotated[
    str | None, build_option("NAME", "Of text that is not UTF-8, UTF-16 or Windows-1252, as in cp1251.")
]
Decimal = Annotated[Literal[".", ","] | None, build_option(None, "The decimal mark, if it is ambiguous.")]
Dates = Annotated[Literal["dmy", "mdy", "ymd"] | None, build_option(None, "The order in 03/04/24, if it is ambiguous.")]
Sheet = Annotated[str | None, build_option("NAME", "Of a spreadsheet. Default: the largest visible one.")]
Header = Annotated[int | None, build_option("ROW", "The row of column names, if it is not detected.", min=1)]
KeepRows = Annotated[list[str] | None, build_option("ROWS", "Rows to read as data: 7,12-14 or a label.")]
SkipRows = Annotated[list[str] | None, build_option("ROWS", "Rows to skip: 7,12-14 or a label.")]
Na = Annotated[Literal["level", "missing"] | None, build_option(None, "What NA and the like are in a text column.")]
Exclude = Annotated[list[str] | None, build_option("COL", "A column not to use; repeatable.")]
Scheduler = Annotated[str | None, build_option("ADDRESS", "Of a Dask cluster to work on.")]


def parse_count(name: str, text: str, maximum: int) -> int | str:
    """Return `text`, the value of the option `name`, as "auto" or as an integer from 1 to `maximum`."""
    if text.lower() == "auto":
        return "auto"
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= maximum):
        raise InputError(f"{name} must be auto or an integer from 1 to {maximum}; got '{text}'")
    return int(text)


def parse_format(raw_options: Mapping[str, Any], column_names: Sequence[str | None] = ()) -> Format:
    """Return the file format that `raw_options` state. `column_names` are the columns that the command names."""
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(raw_options["separator"], raw_options["separator"])
    if separator is not None and (len(separator) != 1 or not separator.isascii() or separator in '"\r\n'):
        raise InputError(
            f"--separator must be one ASCII character (not a quote or newline), tab or space; got '{separator}'"
        )
    stated: dict[str, Any] = {name: raw_options[name] for name in vars(Format()) if raw_options.get(name)}
    return replace(Format(**stated), separator=separator, requested_columns=[name for name in column_names if name])
