"""The exception for invalid input, which the commands report differently from a bug in bayestwin."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """An invalid file or option. The command prints the message as one line, and exits with status 2."""


@contextmanager
def add_error_context(source: object) -> Iterator[None]:
    """Re-raise a `ValueError` or an `OSError` as an `InputError` whose message starts with `source`, such as a path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}") from error
    except ValueError as error:
        if type(error).__name__ == "LinAlgError":  # a numerical failure is a bug, and not invalid input
            raise
        first_line = str(error).strip().splitlines()[0]
        raise InputError(f"{source}: {first_line}") from error
