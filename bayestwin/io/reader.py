"""Reading a table: from a file's bytes to a `TypedTable`, or from a Parquet directory to one for each partition."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bayestwin.io import rows
from bayestwin.io.delimited import read_delimited
from bayestwin.io.errors import InputError, add_error_context
from bayestwin.io.format import Format
from bayestwin.io.raw_table import RawTable, RowReason, read_parquet, read_sheet
from bayestwin.io.summaries import find_summaries
from bayestwin.io.table import TypedTable

if TYPE_CHECKING:
    import dask.dataframe

_PARQUET_SUFFIXES = {".parquet", ".pq"}
_SPREADSHEET_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}


def read_table(path: Path, format: Format | None = None) -> TypedTable:
    """Read a file's table. Each row ends as the header, as data, or in `row_report` with the reason it was dropped.

    Parameters
    ----------
    path
        Parquet or a spreadsheet, by its suffix. Any other file is delimited text, and "-" is standard input.
    format
        The reading options that the user passed. The others are inferred from the file.

    Returns
    -------
    TypedTable
        The rows of data. A column is parsed when it is first requested.
    """
    format = format or Format()
    source = "standard input" if str(path) == "-" else path
    with add_error_context(source):
        raw = _read_cells(path, format)
        forced_rows, skipped_rows = rows.parse_row_options(raw, format)
        raw = raw.drop_rows(skipped_rows, RowReason.SKIPPED)
        rows.require_closed_quotes(raw, forced_rows)

        if path.suffix.lower() not in _PARQUET_SUFFIXES:  # Parquet stores its column names
            blank_rows, comment_rows = rows.find_blank_rows_and_comments(raw)
            raw = raw.drop_rows(blank_rows, RowReason.BLANK)
            header = rows.find_header(raw, comment_rows, format)
            raw = raw.drop_rows(comment_rows.difference([header.row]), RowReason.COMMENT)
            raw = rows.drop_through_header(raw, header)
            raw = raw.drop_rows(rows.find_notes(raw, header).difference(forced_rows), RowReason.NOTE)
            raw = rows.set_column_names(raw, header.names)

    table = TypedTable(source, raw, format)
    summary_rows, ambiguities = find_summaries(table, forced_rows)
    if len(summary_rows):  # the columns' types are inferred again without them
        table = TypedTable(source, raw.drop_rows(summary_rows, RowReason.SUMMARY), format)
    table.ambiguities = ambiguities
    return table


def _read_cells(path: Path, format: Format) -> RawTable:
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return read_parquet(path)
    if path.suffix.lower() in _SPREADSHEET_SUFFIXES:
        return read_sheet(path, format.sheet)
    return read_delimited(path, format)


@dataclass(frozen=True)
class Source:
    """A command's data: one file, which is a single partition, or a directory of Parquet files.

    Parameters
    ----------
    path
        The file or the directory.
    format
        The reading options that the user passed.
    scheduler
        The address of a Dask scheduler for a directory, or None to compute locally.
    """

    path: Path
    format: Format
    scheduler: str | None = None

    @contextmanager
    def open_client(self) -> Iterator[None]:
        """Run Dask's computations on the `scheduler` within this context, if there is one."""
        if self.scheduler and not self.path.is_dir():
            raise InputError(f"{self.path}: --scheduler needs a directory of Parquet files")
        with open_scheduler(self.scheduler):
            yield

    def iter_partitions(self) -> Iterator[TypedTable]:
        """Yield the file's table, or each partition of the directory that has rows."""
        if not self.path.is_dir():
            yield read_table(self.path, self.format)
            return
        for index, partition in enumerate(self.read_directory().to_delayed()):
            with add_error_context(self.path):
                frame = partition.compute()
            if len(frame):
                yield TypedTable(f"{self.path} (partition {index})", RawTable.from_frame(frame), self.format)

    def read_first_partition(self) -> TypedTable:
        """Return the file's table, or the first partition of the directory that has rows."""
        for table in self.iter_partitions():
            return table
        raise InputError(f"{self.path}: the directory has no rows of Parquet data")

    def iter_all_partitions(self, first: TypedTable) -> Iterable[TypedTable]:
        """Return all partitions, given the `first`. A single file is not read again, as standard input cannot be."""
        return self.iter_partitions() if self.path.is_dir() else [first]

    def read_directory(self, columns: list[str] | None = None) -> dask.dataframe.DataFrame:
        """Return the directory as a lazy Dask DataFrame, with only the `columns` if they are given."""
        with _require_dask(), add_error_context(self.path):
            import dask.dataframe

            return dask.dataframe.read_parquet(self.path.absolute(), columns)


@contextmanager
def _require_dask() -> Iterator[None]:
    """Re-raise an `ImportError` as an `InputError` that says how to install Dask."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            "Parquet directories and --scheduler need Dask: install bayestwin with its [dask] extra"
        ) from error


def open_scheduler(scheduler: str | None) -> AbstractContextManager[object]:
    """Return a context that runs Dask's computations on the `scheduler` at this address, or locally if it is None."""
    if scheduler is None:
        return nullcontext()
    with _require_dask(), add_error_context(f"scheduler {scheduler}"):
        from distributed import Client

        client: AbstractContextManager[object] = Client(scheduler, timeout=10)
        return client
