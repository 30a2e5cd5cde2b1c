"""Reading a file as text: decompression, the size limit, and the encoding."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import pyarrow

MAX_MEGABYTES = 4096
_CHUNK_BYTES = 2**20
_BUFFER_BYTES = 2**28  # the maximum held in memory until the input's size is known to be within the limit
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


class DecodedText(NamedTuple):
    """A file's text, and the encoding that it was decoded from."""

    text: str
    encoding: str  # the name of the Python codec


def read_text(path: Path, max_megabytes: int = MAX_MEGABYTES) -> str:
    """Return the text of the file at `path`, in the detected encoding. Its size limit is `max_megabytes`."""
    return decode_text(read_bytes(path, max_megabytes)).text


def read_bytes(path: Path, max_megabytes: int = MAX_MEGABYTES) -> bytes:
    """Return the content of `path`, decompressed by its suffix. "-" is standard input.

    Content over `max_megabytes` raises `ValueError` without being held in memory.
    """
    if is_stream(path):
        with tempfile.SpooledTemporaryFile(_BUFFER_BYTES) as spool:
            spool.writelines(_read_chunks(path, max_megabytes))
            spool.seek(0)
            return spool.read()
    require_size(path.stat().st_size, max_megabytes)
    chunks = []
    size = 0
    for chunk in _read_chunks(path, max_megabytes):
        size += len(chunk)
        if size <= _BUFFER_BYTES:
            chunks.append(chunk)
    if size <= _BUFFER_BYTES:
        return b"".join(chunks)
    return b"".join(
        _read_chunks(path, max_megabytes)
    )  # a second pass, now that the size is known to be within the limit


def _read_chunks(path: Path, max_megabytes: int) -> Iterator[bytes]:
    size = 0
    with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
        stream = pyarrow.input_stream(file, compression=_CODECS.get(path.suffix.lower()))
        while chunk := stream.read(_CHUNK_BYTES):
            size += len(chunk)
            require_size(size, max_megabytes)
            yield chunk


def decode_text(data: bytes, encoding: str | None = None) -> DecodedText:
    """Decode `data` in `encoding`, or else in the first of UTF-8, UTF-16 and Windows-1252 in which it is valid."""
    decoded = _decode_by_validity(data) if encoding is None else _decode_as(data, encoding)
    if "\0" in decoded.text:
        suggestion = "for a table in UTF-16 without a byte-order mark, pass --encoding utf-16-le or utf-16-be"
        raise ValueError(f"this is not text, as it has zero bytes; {suggestion}")
    return decoded


def _decode_by_validity(data: bytes) -> DecodedText:
    # An empty sample disables the library's ranking by resemblance to prose, which misjudges tables.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise ValueError("this is not text in UTF-8, UTF-16 or Windows-1252; for a table, pass its --encoding")
    return DecodedText(str(match), match.encoding)


def _decode_as(data: bytes, encoding: str) -> DecodedText:
    try:
        return DecodedText(data.decode(encoding).removeprefix("\ufeff"), encoding)
    except LookupError as error:
        raise ValueError(f"--encoding must name a text encoding, such as cp1251; got '{encoding}'") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"the byte at offset {error.start} is not valid for --encoding {encoding}") from error


def is_stream(path: Path) -> bool:
    """Return whether `path` is standard input or a pipe, which can be read only once."""
    return str(path) == "-" or path.is_fifo() or path.is_char_device()


def require_size(size: int, max_megabytes: int = MAX_MEGABYTES) -> None:
    """Raise `ValueError` if `size`, in bytes, exceeds `max_megabytes`."""
    if size > max_megabytes * 2**20:
        raise ValueError(f"the file is too large: its content may be at most {max_megabytes:,} MB")
