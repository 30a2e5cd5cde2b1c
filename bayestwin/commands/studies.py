"""The studies that a command names: checking them and their settings, and running them in parallel processes."""

import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import joblib

from bayestwin.comparisons.studies.framework import running
from bayestwin.comparisons.studies.framework.catalogue import STUDIES, StudyDescription
from bayestwin.comparisons.studies.framework.settings import SettingError
from bayestwin.io.errors import InputError
from bayestwin.text import suggest_name

_MAX_WORKERS = 6  # each holds about a gigabyte of libraries and compiled code
_GC_THRESHOLD = 1_000_000  # allocations. At Python's default, garbage collection takes 5% of the time


def find_studies(names: Sequence[str], known: Sequence[str]) -> dict[str, StudyDescription]:
    """Return the studies and study files in `names`, or else all that are `known`."""
    entries: dict[str, StudyDescription] = {}
    for name in names or known:
        study = name if name.endswith(".py") else name.lower().replace("_", "-")
        if study not in known and not (name.endswith(".py") and Path(name).is_file()):
            hint = "no such file" if name.endswith(".py") else suggest_name(name, known)
            raise InputError(f"there is no study '{name}' here; {hint}")
        with report_study_errors(study):
            entries[study] = StudyDescription.from_source(study)
    if len({entry.name for entry in entries.values()}) < len(entries):
        raise InputError("two of these studies have the same name, and would write the same files; rename a copy")
    return entries


def list_study_files(entries: Mapping[str, StudyDescription]) -> list[Path]:
    """Return the user's own study files among `entries`, which are a run's inputs. The built-in studies have none."""
    return [Path(study) for study in entries if study not in STUDIES]


def parse_settings(entries: Mapping[str, StudyDescription], assignments: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the settings of each study in `entries`, validated but still as text.

    Each NAME=VALUE in `assignments` applies to every study that has a setting of that name.
    """
    settings: dict[str, dict[str, str]] = {study: {} for study in entries}
    if not assignments:
        return settings
    names_by_study = {study: _list_setting_names(study, entry) for study, entry in entries.items()}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not (key and equals and value):
            raise InputError(f"--set takes NAME=VALUE, as in --set tosses=200; got '{assignment}'")
        matches = {study: _match_setting_name(key, names) for study, names in names_by_study.items()}
        if not any(matches.values()):
            all_names = list(dict.fromkeys(name for names in names_by_study.values() for name in names))
            prefix = f"{next(iter(entries.values())).name} has" if len(entries) == 1 else "these studies have"
            hint = f"; {suggest_name(key, all_names)}" if all_names else ""
            raise InputError(f"{prefix} no setting '{key}'{hint}")
        for study, name in matches.items():
            if name:
                settings[study][name] = value
    for study, values in settings.items():
        if values:
            with report_study_errors(study):
                running.get_settings_class(running.load_study(study)).from_overrides(values)
    return settings


@contextmanager
def report_study_errors(study: str) -> Iterator[None]:
    """Raise a bad setting, or an exception in the user's file `study`, as an `InputError` with its location."""
    try:
        yield
    except SettingError as error:
        raise InputError(f"{study}: {error}") from None
    except Exception as error:
        if study in STUDIES or os.environ.get("BAYESTWIN_DEBUG"):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(Path(study).resolve())]
        line = lines[-1] if lines else None
        text = str(error)
        if isinstance(error, SyntaxError):
            line = error.lineno
            text = error.msg
        location = f"{study}, line {line}" if line else study
        raise InputError(f"{location}: {type(error).__name__}: {text}") from None


def _list_setting_names(study: str, entry: StudyDescription) -> list[str]:
    """Return the names of the settings of `study`. A user's study may inherit some, so it is loaded."""
    if study in STUDIES:
        return list(entry.settings)
    with report_study_errors(study):
        return list(running.get_settings_class(running.load_study(study)).model_fields)


def _match_setting_name(key: str, names: Sequence[str]) -> str | None:
    """Return the name that `key` spells, in any letter case and with hyphens for underscores."""
    names_by_casefold = {name.casefold(): name for name in names}
    return key if key in names else names_by_casefold.get(key.casefold().replace("-", "_"))


@contextmanager
def map_in_processes[Job, Output](function: Callable[[Job], Output], jobs: Sequence[Job]) -> Iterator[Iterator[Output]]:
    """Yield `function` of each of `jobs`, in order, from worker processes. Ctrl-C or a failure stops all workers."""
    worker_count = min(len(jobs), joblib.cpu_count(), _MAX_WORKERS)
    if worker_count == 1:
        yield map(function, jobs)
        return
    existing_children = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")  # JAX cannot be forked
    pool = ProcessPoolExecutor(worker_count, context, _start_worker, (context.Value("i"), worker_count))
    try:
        yield pool.map(function, jobs)
    finally:
        for worker in set(multiprocessing.active_children()) - existing_children:
            worker.terminate()
        pool.shutdown(cancel_futures=True)


def _start_worker(started_count: Synchronized[int], worker_count: int) -> None:
    """Pin the worker to its own cores where possible, so that its idle threads do not spin on the others'."""
    with started_count.get_lock():
        index = started_count.value
        started_count.value += 1
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[index::worker_count])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    gc.set_threshold(_GC_THRESHOLD)
