"""The inputs of `check`: a claim's JSON, and draws from ArviZ's netCDF, CmdStan's CSV, NumPy's files or any table."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib import format as npy_format
from pydantic import BaseModel, ConfigDict, ValidationError

from bayestwin.comparisons.claim import Claim
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.draws.names import infer_role, normalize_label, normalize_variable_name
from bayestwin.comparisons.draws.tables import ROW_SELECTION_COLUMNS, parse_column_name
from bayestwin.comparisons.monte_carlo.check import find_draws_obstacle
from bayestwin.comparisons.parameters.layout import Array, Layout
from bayestwin.io.decoding import read_text, require_size
from bayestwin.io.errors import InputError, add_error_context
from bayestwin.io.format import Format
from bayestwin.io.reader import read_table
from bayestwin.io.table import TypedTable

type Notify = Callable[[str], object]
MAX_VALUES = 200_000_000  # chains × draws × claimed parameters
MAX_ENTRIES = 1_000_000  # of one variable in one draw
_MAX_UNCLAIMED_ENTRIES = 1000  # a larger netCDF variable is loaded only if the claim names it
_NETCDF_SUFFIXES = {".nc", ".nc4", ".netcdf", ".h5"}
_NUMPY_SUFFIXES = {".npy", ".npz"}
_MAX_LABEL_COLUMNS = 12  # a long table has the labels of its axes among its first columns
_MAX_SUGGESTED_COLUMNS = 100  # named in the error for a claimed name that matches no column
_MAX_CLAIM_MEGABYTES = 20  # the largest valid claim takes 10, at full precision and indented


class _StoredClaim(BaseModel):
    model_config = ConfigDict(extra="allow")

    names: list[str]
    mean: list[float]
    covariance: list[list[float]]
    family: Literal["normal"] | None = None


def read_claim(path: Path) -> Claim:
    """Read the claim in the JSON file at `path`. An invalid or untestable claim raises `InputError`."""
    with add_error_context(path):
        try:
            stored = _StoredClaim.model_validate_json(read_text(path, _MAX_CLAIM_MEGABYTES))
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "the claim"
            raise ValueError(f"{location}: {first_error['msg']}") from error
        if any(len(row) != len(stored.mean) for row in stored.covariance):
            raise ValueError(f"each row of the covariance must have {len(stored.mean)} entries, as the mean has")
        claim = Claim(stored.mean, stored.covariance, names=stored.names, family=stored.family)
        if reason := find_draws_obstacle(claim):
            raise ValueError(reason)
        return claim


def read_draws(paths: Sequence[Path], layout: Layout, format: Format, notify: Notify) -> Draws:
    """Read a sampler's draws of the claimed variables.

    Parameters
    ----------
    paths
        The files, each with one or more chains: netCDF or NumPy by their suffix, and otherwise tables.
    layout
        The claim's variables and their shapes.
    format
        The reading options for tables.
    notify
        Called with each notice about a table, such as which rows were dropped.

    Returns
    -------
    Draws
        The chains of all files, truncated to the shortest: (chain, draw, ...) for each variable.
    """
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("a file of draws is given twice, which would count its draws twice")
    arrays_by_file = []
    divergence_count = 0
    for path in paths:
        with add_error_context(path):
            draws = _read_file(path, layout, format, notify)
            shape = next(iter(draws.arrays.values())).shape[:2]
            # The second axis of an array without names may hold parameters.
            draw_count = max(shape) if draws.has_unnamed_axes else math.prod(shape)
            _require_value_count(draw_count * len(layout.labels) * len(paths))
            arrays_by_file.append(draws.select(layout))
            divergence_count += draws.divergences
    chain_length = min(next(iter(arrays.values())).shape[1] for arrays in arrays_by_file)
    concatenated = {}
    for name in layout.names:
        concatenated[name] = np.concatenate([arrays[name][:, :chain_length] for arrays in arrays_by_file])
    return Draws(concatenated, divergence_count)


def _read_file(path: Path, layout: Layout, format: Format, notify: Notify) -> Draws:
    if path.suffix.lower() in _NETCDF_SUFFIXES:
        return _read_netcdf(path, layout)
    if path.suffix.lower() in _NUMPY_SUFFIXES:
        return _read_numpy(path, layout)
    return _convert_table(read_table(path, format), layout, notify)


def _read_numpy(path: Path, layout: Layout) -> Draws:
    """Read one array, or several by name. The limits are checked on the headers, before any array is loaded."""
    with _reject_unreadable_numpy():
        headers = _read_array_headers(path)
    claimed_stems = set(map(normalize_variable_name, layout.names))
    claimed_count = sum(
        header.value_count
        for name, header in headers.items()
        if len(headers) == 1 or normalize_variable_name(name) in claimed_stems
    )
    _require_value_count(claimed_count)
    require_size(sum(header.byte_count for header in headers.values()))
    with _reject_unreadable_numpy(), path.open("rb") as file:
        stored = np.load(file, allow_pickle=False)  # pickled objects could run code
        arrays = stored if isinstance(stored, np.ndarray) else dict(stored)
    return Draws.from_container(arrays)


@contextmanager
def _reject_unreadable_numpy() -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError("this is not a readable file of numbers from np.save or np.savez") from error


class _ArraySize(NamedTuple):
    value_count: int
    byte_count: int


def _read_array_headers(path: Path) -> dict[str, _ArraySize]:
    """Return the size of each array of a .npy or .npz file, by name."""
    with path.open("rb") as file:
        is_single_array = file.read(len(npy_format.MAGIC_PREFIX)) == npy_format.MAGIC_PREFIX
        file.seek(0)
        if is_single_array:
            return {path.stem: _read_array_header(file)}
        with zipfile.ZipFile(file) as archive:
            return {name.removesuffix(".npy"): _read_array_header(archive.open(name)) for name in archive.namelist()}


def _read_array_header(file: IO[bytes]) -> _ArraySize:
    version = npy_format.read_magic(file)
    read_header = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return _ArraySize(math.prod(shape), math.prod(shape) * dtype.itemsize)


def _require_value_count(value_count: int) -> None:
    if value_count > MAX_VALUES:
        raise ValueError(f"draws × parameters may be at most {MAX_VALUES:,}; got {value_count:,}, so thin the draws")


def _read_netcdf(path: Path, layout: Layout) -> Draws:
    """Open the draws lazily, without the large variables that the claim does not name, such as one value a row."""
    import xarray

    path.stat()  # a missing file raises its own error here
    claimed_stems = set(map(normalize_variable_name, layout.names))
    try:
        tree = xarray.open_datatree(path, engine="netcdf4")
        if "mcmc" in tree.children:
            raise ValueError("emcee's own file includes the burn-in; save get_chain(discard=…) with np.save instead")
        posterior = tree.children.get("posterior", tree)
        for name, array in list(posterior.data_vars.items()):
            entry_count = math.prod(size for dim, size in array.sizes.items() if dim not in {"chain", "draw"})
            is_needed = str(name).casefold() in claimed_stems or len(posterior.data_vars) == 1
            if entry_count > _MAX_UNCLAIMED_ENTRIES and not is_needed:
                del posterior[str(name)]
            elif entry_count > MAX_ENTRIES:
                raise ValueError(f"a variable may have at most {MAX_ENTRIES:,} entries; '{name}' has {entry_count:,}")
        return Draws.from_container(tree)
    except (OSError, KeyError, RuntimeError) as error:
        raise ValueError(f"this is not a readable netCDF file ({error})") from error


def _convert_table(table: TypedTable, layout: Layout, notify: Notify) -> Draws:
    """Return the draws in a `table`. Only the claimed columns and the sampler's own are parsed, and validated."""
    table.require_unambiguous_rows(table.names, needs_all=False)
    claimed_keys = {
        spelling
        for name in layout.names
        for spelling in (normalize_label(name).casefold(), normalize_variable_name(name))
    }
    columns: dict[str, Array | pd.Series | int] = {}
    for index, header_name in enumerate(table.names):
        name = parse_column_name(header_name)
        if (
            normalize_label(name).casefold() in claimed_keys
            or name in ROW_SELECTION_COLUMNS
            or infer_role(name) == "diverging"
        ):
            columns[name] = table.parse_numbers(table.find_column(header_name), allow_infinite=True)
        elif infer_role(name) in {"chain", "draw"}:
            columns[name] = _parse_index_column(table, table.find_column(header_name))
        elif index < _MAX_LABEL_COLUMNS:
            columns[name] = table.cells.loc[:, [header_name]].iloc[:, 0]  # the first, if the name is repeated
        elif index < _MAX_SUGGESTED_COLUMNS:
            columns[name] = 0  # only the name is used
    for notice in table.notices:
        notify(f"{table.source}: {notice}")
    frame = pd.DataFrame(columns, index=table.cells.index)
    warmup_count = _count_warmup_rows("\n".join(table.comments))
    return Draws.from_container(frame.iloc[warmup_count:])


def _parse_index_column(table: TypedTable, name: str) -> Array | pd.Series:
    """Return the column `name`, which gives each row's chain or draw. A draw is a number, and a chain may be text."""
    cells = table.parse_text(name)
    table.reject_cells(name, (cells == "").to_numpy(), f"names no {infer_role(name)}")
    return table.parse_numbers(name) if infer_role(name) == "draw" or cells.str.fullmatch(r"[-+.\d]+").all() else cells


def _count_warmup_rows(comments: str) -> int:
    """Return how many rows of a CmdStan file are warm-up, according to the settings in its `comments`."""
    settings = dict(re.findall(r"(?m)^#\s*(save_warmup|num_warmup|warmup|thin|algorithm)\s*=\s*(\w+)", comments))
    if settings.get("save_warmup", "0").lower() not in {"1", "true"} or settings.get("algorithm") == "fixed_param":
        return 0
    warmup_iterations = int(settings.get("num_warmup", settings.get("warmup", 0)))
    return math.ceil(warmup_iterations / int(settings.get("thin", 1)))
