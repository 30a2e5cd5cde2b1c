"""A disk cache of compiled JAX functions, in the user's cache directory. A run never depends on it.

JAX's own persistent cache is one setting for the whole process, so it would also store the user's functions.
"""

import contextlib
import hashlib
import os
import pickle
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import platformdirs
from jax.experimental import serialize_executable
from jax.extend.core import Jaxpr, subjaxprs
from jax.stages import Compiled, Lowered, Traced
from llvmlite import binding as llvm

MAX_BYTES = 128 * 2**20  # several hundred models
_COMPILER_OPTIONS = {"xla_backend_optimization_level": 1}  # higher levels compile more slowly, and ran no faster


def compile_with_cache(traced: Traced) -> Compiled:
    """Return the executable of the `traced` function: loaded from the cache, or else compiled and stored.

    If the user has configured or disabled JAX's own persistent cache, that setting applies instead.
    """
    lowered = traced.lower()
    uses_jax_cache = jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache
    directory = None if uses_jax_cache else _create_private_directory()
    if directory is None:
        return lowered.compile(_COMPILER_OPTIONS)

    path = directory / f"{_compute_key(traced, lowered)}-cache"
    with contextlib.suppress(OSError, zlib.error):  # a missing entry, or one that fails zlib's checksum
        return _load_entry(path, lowered)
    compiled = lowered.compile(_COMPILER_OPTIONS)
    with contextlib.suppress(OSError, pickle.PicklingError, jax.errors.JaxRuntimeError):
        _store_entry(path, compiled)
        _evict_old_entries(directory)
    return compiled


def _create_private_directory() -> Path | None:
    """Return the cache directory, or None if it cannot be made private to this user."""
    directory = platformdirs.user_cache_path("bayestwin")
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if hasattr(os, "getuid") and directory.stat().st_uid != os.getuid():  # its code would run as this user
            return None
        directory.chmod(0o700)
    except OSError:
        return None
    return directory


def _compute_key(traced: Traced, lowered: Lowered) -> str:
    """Hash all that the executable depends on: the program, the compiler, its options and the instruction set."""
    compiler = [jax.__version__, jax.lib.__version__, os.environ.get("XLA_FLAGS"), _COMPILER_OPTIONS]
    processor = [llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()]
    signature = [lowered.in_tree, traced.jaxpr.in_avals]  # the program omits unused arguments
    digest = hashlib.sha256(repr([compiler, processor, signature, lowered.as_text()]).encode())
    for constant in _iterate_constants(traced.jaxpr):  # the text omits large ones, which are stored with the executable
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()


def _iterate_constants(jaxpr: Jaxpr) -> Iterator[jax.Array]:
    yield from jaxpr.consts
    for inner_jaxpr in subjaxprs(jaxpr):
        yield from _iterate_constants(inner_jaxpr)


def _load_entry(path: Path, lowered: Lowered) -> Compiled:
    serialized = zlib.decompress(path.read_bytes())
    os.utime(path)
    devices = jax.devices("cpu")[:1]
    return serialize_executable.deserialize_and_load(serialized, lowered.in_tree, lowered.out_tree, "cpu", devices)


def _store_entry(path: Path, compiled: Compiled) -> None:
    """Write atomically, as other processes may be reading the same entry."""
    serialized, _, _ = serialize_executable.serialize(compiled)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix="-cache", delete=False) as file:
        file.write(zlib.compress(serialized, level=1))
    Path(file.name).replace(path)


def _evict_old_entries(directory: Path) -> None:
    """Delete the least recently used entries of `directory`, until the rest fit in `MAX_BYTES`."""
    statuses = {path: path.stat() for path in directory.glob("*-cache")}
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime, reverse=True):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_BYTES:
            path.unlink(missing_ok=True)
