"""Writing results. A file is replaced or removed only if bayestwin wrote it for the same inputs and it is unedited.

The directory's manifest records which files bayestwin wrote there, for which inputs, and with what content.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, StringConstraints, ValidationError

from bayestwin.io.decoding import is_stream
from bayestwin.io.errors import InputError, add_error_context

MANIFEST_NAME = ".bayestwin.json"

# A name cannot start with a dot or a slash, so an entry never points outside the directory.
type FileName = Annotated[str, StringConstraints(pattern=r"^(\w+/)?[^./\\][^/\\]*$")]
type Content = str | bytes | Callable[[Path], object]
"""A file's text, its bytes, or a function that writes it."""


class ManifestEntry(BaseModel):
    """The origin of one file.

    `inputs` holds paths relative to the output directory, or the digest of a stream's content.
    `digests` holds the file's SHA-256. While the file is being replaced, it holds both the old and the new one.
    """

    inputs: list[str]
    digests: list[str]


class Manifest(BaseModel):
    """The schema of the manifest: an entry for each file, by its path relative to the output directory."""

    format: Literal["bayestwin manifest"]
    version: Literal[1]
    files: dict[FileName, ManifestEntry]


def read_manifest(directory: Path) -> dict[str, ManifestEntry]:
    """Return the manifest entries of `directory`, by file name. A directory without a manifest has none."""
    path = directory / MANIFEST_NAME
    if not path.exists():
        return {}
    try:
        return Manifest.model_validate_json(path.read_bytes()).files
    except ValidationError as error:
        raise InputError(f"{path} is not a valid manifest; move or delete it, or choose another --out") from error


def serialize_manifest(entries: dict[str, ManifestEntry]) -> str:
    """Return the JSON of a manifest with these `entries`, by file name."""
    return Manifest(format="bayestwin manifest", version=1, files=entries).model_dump_json(indent=1)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Conflict(Enum):
    """Why an existing path must not be replaced, from the most serious reason to the least."""

    INPUT = auto()
    NOT_REGULAR_FILE = auto()
    UNRECORDED = auto()
    OTHER_INPUT = auto()
    EDITED = auto()


_CONFLICT_DESCRIPTIONS = {
    Conflict.INPUT: "would overwrite the input",
    Conflict.NOT_REGULAR_FILE: "would replace a directory, a symbolic link or a special file",
    Conflict.UNRECORDED: "would overwrite a file that bayestwin has no record of writing",
    Conflict.OTHER_INPUT: "would overwrite the results for another input",
    Conflict.EDITED: "would overwrite a file that was edited after bayestwin wrote it",
}


class Output:
    """The output directory of one run. It is created only when there is something to write.

    Parameters
    ----------
    directory
        The output directory.
    inputs
        The run's input paths. An input is identified by its resolved path, so it may change between runs.
    stream_digest
        The digest of the inputs that are streams, such as standard input, which have no path to identify them.
    """

    def __init__(self, directory: Path, inputs: Sequence[Path] = (), stream_digest: str | None = None) -> None:
        self.directory = directory
        self._input_paths = [path for path in inputs if not is_stream(path)]
        self._input_ids = sorted(_identify_input(path, directory) for path in self._input_paths)
        if stream_digest is not None:
            self._input_ids.append(f"stream:{stream_digest}")

    def require_writable(self, patterns: Sequence[str]) -> None:
        """Raise `InputError` unless every file that matches the glob `patterns` can be written. Nothing is created."""
        with add_error_context(f"cannot write to {self.directory}"):
            for parent in {(self.directory / pattern).parent for pattern in patterns}:
                ancestors = [parent, *parent.parents]
                nearest = next(path for path in ancestors if path.exists(follow_symlinks=False))
                if not nearest.is_dir():
                    raise InputError(f"cannot write to {nearest}: not a directory; move it, or choose another --out")
                tempfile.TemporaryFile(dir=nearest).close()
            self._require_no_conflict(self._expand_patterns(patterns))

    def has_other_results(self, patterns: Sequence[str]) -> bool:
        """Return whether a file that matches the glob `patterns` was written for other inputs."""
        with add_error_context(f"cannot write to {self.directory}"):
            return Conflict.OTHER_INPUT in self._find_conflicts(self._expand_patterns(patterns)).values()

    def write(self, files: Mapping[str, Content]) -> None:
        """Write `files` by name, and remove the unedited files that only an earlier run on the same inputs wrote.

        All are staged first, so a failure while they are generated changes nothing.
        """
        with add_error_context(f"cannot write to {self.directory}"):
            self.directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".writing-", dir=self.directory) as staging_name:
                staging = Path(staging_name)
                for name, content in files.items():
                    _write_content(staging / name, content)
                digests = {name: hash_file(staging / name) for name in files}
                self._require_no_conflict(files)  # the directory may have changed during the run
                self._commit_files(staging, digests)

    def _commit_files(self, staging: Path, digests: Mapping[str, str]) -> None:
        """Move the staged files into the directory.

        The manifest is a write-ahead log: it accepts the old and the new content of each file before any is moved,
        so the run after an interruption recognises both.
        """
        old_entries = read_manifest(self.directory)
        new_entries = {name: ManifestEntry(inputs=self._input_ids, digests=[digests[name]]) for name in digests}
        same_input_entries = {name: entry for name, entry in old_entries.items() if entry.inputs == self._input_ids}
        other_entries = {name: entry for name, entry in old_entries.items() if name not in same_input_entries}

        pending_entries = old_entries | new_entries
        for name in same_input_entries.keys() & digests.keys():
            both_digests = [*same_input_entries[name].digests, digests[name]]
            pending_entries[name] = ManifestEntry(inputs=self._input_ids, digests=both_digests)
        self._write_manifest(staging, pending_entries)

        for name in digests:
            _replace_file(staging / name, self.directory / name)
        for name in same_input_entries.keys() - digests.keys():
            if self._find_conflict(name, same_input_entries[name]) is None:
                self._remove_file(name)
        self._write_manifest(staging, other_entries | new_entries)

    def _write_manifest(self, staging: Path, entries: dict[str, ManifestEntry]) -> None:
        _write_content(staging / MANIFEST_NAME, serialize_manifest(entries))
        _replace_file(staging / MANIFEST_NAME, self.directory / MANIFEST_NAME)

    def _remove_file(self, name: str) -> None:
        path = self.directory / name
        path.unlink(missing_ok=True)
        with suppress(OSError):  # the subdirectory is not empty
            path.parent.rmdir()

    def _expand_patterns(self, patterns: Sequence[str]) -> list[str]:
        paths = [path for pattern in patterns for path in sorted(self.directory.glob(pattern))]
        return [path.relative_to(self.directory).as_posix() for path in paths]

    def _require_no_conflict(self, names: Iterable[str]) -> None:
        conflicts = self._find_conflicts(names)
        if not conflicts:
            return
        name = min(conflicts, key=lambda name: conflicts[name].value)  # the most serious conflict
        message = f"writing {self.directory / name} {_CONFLICT_DESCRIPTIONS[conflicts[name]]}; choose another --out"
        if conflicts[name] is not Conflict.INPUT:
            message += f", or move or delete {', '.join(conflicts)} in {self.directory}"
        raise InputError(message)

    def _find_conflicts(self, names: Iterable[str]) -> dict[str, Conflict]:
        entries = read_manifest(self.directory)
        conflicts = {name: self._find_conflict(name, entries.get(name)) for name in names}
        return {name: conflict for name, conflict in conflicts.items() if conflict is not None}

    def _find_conflict(self, name: str, entry: ManifestEntry | None) -> Conflict | None:
        path = self.directory / name
        if not path.exists(follow_symlinks=False):
            return None
        if not path.is_file(follow_symlinks=False):
            return Conflict.NOT_REGULAR_FILE
        if any(input_path.exists() and path.samefile(input_path) for input_path in self._input_paths):
            return Conflict.INPUT
        if entry is None:
            return Conflict.UNRECORDED
        if entry.inputs != self._input_ids:
            return Conflict.OTHER_INPUT
        return None if hash_file(path) in entry.digests else Conflict.EDITED


def _identify_input(path: Path, directory: Path) -> str:
    """Return the resolved `path` relative to `directory`, which stays valid when a project moves with its results."""
    relative_path = os.path.relpath(os.path.realpath(path), os.path.realpath(directory))
    return os.fsencode(relative_path).decode(errors="backslashreplace")


def _write_content(path: Path, content: Content) -> None:
    path.parent.mkdir(exist_ok=True)
    if callable(content):
        content(path)
    elif isinstance(content, str):
        path.write_text(content, encoding="utf-8", errors="replace")
    else:
        path.write_bytes(content)


def _replace_file(source: Path, target: Path) -> None:
    """Move `source` to `target`, keeping the mode of an existing `target`."""
    target.parent.mkdir(exist_ok=True)
    if target.exists():
        shutil.copymode(target, source)
    shutil.move(source, target)  # an atomic rename, unless a linked subdirectory is on another file system


def make_slug(*parts: str) -> str:
    """Return a safe file name: the words of the `parts` in lower case, joined by hyphens, or "data" if none."""
    return re.sub(r"\W+", "-", " ".join(parts).replace("=", "")).strip("-").lower() or "data"
