"""The entry point. It makes printing safe, and maps each outcome of a command to an exit status."""

import atexit
import gc
import io
import os
import sys
import traceback
from collections.abc import Buffer

from bayestwin.cli.app import app
from bayestwin.io.errors import InputError
from bayestwin.text import escape_controls

BAD_INPUT = 2
CRASH = 4
_GC_THRESHOLD = 200_000  # allocations between collections. Imports allocate a million objects, none of them garbage


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (by default `sys.argv`), and exit with its status.

    Invalid input prints one line. A crash has its own status, so that it is never mistaken for "disagree".
    """
    os.environ["MPLBACKEND"] = "Agg"  # ArviZ draws through pyplot, which must not open windows
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # otherwise Python spends a second collecting PyMC's objects at exit
    _wrap_standard_streams()
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = app(arguments, prog_name="bayestwin", standalone_mode=False, obj=tuple(arguments))
    except InputError as error:
        status = _print_error(error, BAD_INPUT)
    except MemoryError:
        status = _print_error("there is not enough memory for this input", BAD_INPUT)
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error, or the help text if there are no arguments
            print(*map(escape_controls, error.format_message().splitlines()), sep="\n", file=sys.stderr)
            sys.exit(BAD_INPUT)
        if os.environ.get("BAYESTWIN_DEBUG"):
            traceback.print_exc()
        status = _print_error(f"unexpected {type(error).__name__}: {error} (BAYESTWIN_DEBUG=1 shows where)", CRASH)
    sys.exit(status)


def _print_error(message: object, status: int) -> int:
    print(f"error: {escape_controls(message)}", file=sys.stderr)
    return status


class _Pipe(io.FileIO):
    """A pipe that discards its output once the reader has closed it, as `head` does."""

    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return memoryview(data).nbytes


def _wrap_standard_streams() -> None:
    """Keep printing from stopping a command before its files are written. Redirected streams are unchanged."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout is sys.__stdout__:
        sys.stdout = _wrap_stream(sys.stdout)
    if isinstance(sys.stderr, io.TextIOWrapper) and sys.stderr is sys.__stderr__:
        sys.stderr = _wrap_stream(sys.stderr)


def _wrap_stream(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    """Return `stream`, made to escape the characters that its encoding lacks and to ignore a closed pipe."""
    stream.reconfigure(errors="backslashreplace")
    if stream.isatty():
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)
