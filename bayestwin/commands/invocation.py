"""One invocation of a command: its common options, and its output directory, which is checked before the slow work."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bayestwin.comparisons.reporting import terminal
from bayestwin.io.errors import add_error_context
from bayestwin.io.output import Output, make_slug


@dataclass(frozen=True)
class Invocation:
    """The options that every command has."""

    arguments: tuple[str, ...]  # as typed, for the report
    out: Path | None
    as_json: bool
    seed: int = 0
    raw_options: Mapping[str, Any] = field(default_factory=dict)  # as Typer parsed them, for verification


def prepare_output(
    invocation: Invocation,
    default_name: str,
    inputs: Sequence[Path],
    patterns: Sequence[str],
    stream_digest: str | None = None,
) -> Output:
    """Choose and check the output directory of a run.

    Parameters
    ----------
    invocation : Invocation
        Its `out` is the directory, if --out was given.
    default_name : str
        Without --out the directory is results/`default_name`, with a numeric suffix if that holds the results for
        another input.
    inputs : sequence of Path
        The run's input files.
    patterns : sequence of str
        Glob patterns for the files that the run may write. `InputError` is raised if one cannot be written.
    stream_digest : str, optional
        The digest of the inputs that are streams, such as standard input.

    Returns
    -------
    Output
    """
    default_directory = Path("results", default_name)
    output = Output(invocation.out or default_directory, inputs, stream_digest)
    if invocation.out is None and output.has_other_results(patterns):
        candidates = (Output(Path(f"{default_directory}-{n}"), inputs, stream_digest) for n in itertools.count(2))
        output = next(candidate for candidate in candidates if not candidate.has_other_results(patterns))
        terminal.notify(f"{default_directory} holds the results for another input, so these go to {output.directory}.")
    output.require_writable(patterns)
    return output


def prepare_fit_output(
    invocation: Invocation, command: str, data: Path, stream_digest: str | None, verify: bool
) -> Output:
    """Return `prepare_output` for the `invocation` of the `command` regress or cluster on the table at `data`.

    `stream_digest` identifies a table that is a stream. With `verify`, the draws are among the files.
    """
    patterns = [*list_report_patterns([command]), "fit.json"]
    if command == "cluster":
        patterns.append("assignments.csv")
    if verify:
        patterns.append("draws.nc")
    return prepare_output(invocation, f"{command}-{make_slug(data.stem)}", [data], patterns, stream_digest)


@contextmanager
def stage_file(output: Output, name: str) -> Iterator[Path]:
    """Yield a temporary path for the file `name`, which is written before the other files of `output`.

    The path is in a hidden directory on the same file system as `output`, which is removed however the block ends. The
    directory's name is random and nothing else reads it, so one that a killed process leaves affects no later run.
    """
    directory = output.directory.absolute()
    parent = next(path for path in (directory, *directory.parents) if path.is_dir())
    with add_error_context(f"cannot write to {output.directory}"):
        staging = tempfile.TemporaryDirectory(prefix=".writing-", dir=parent)
    with staging as staging_name:
        yield Path(staging_name, name)


def list_report_patterns(section_names: Sequence[str]) -> list[str]:
    """Return glob patterns for the files of a report. Its figures are named after the `section_names`."""
    return ["report.html", "result.json", *(f"figures/{make_slug(name)}-*.png" for name in section_names)]


def list_draws_patterns(section_names: Sequence[str]) -> list[str]:
    """Return glob patterns for the files of draws: a single one, or one for each case of `section_names`."""
    return ["draws.nc", *(f"draws/{make_slug(name)}{suffix}.nc" for name in section_names for suffix in ("", "-*"))]
