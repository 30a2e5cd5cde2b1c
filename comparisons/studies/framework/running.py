"""Running a study: a built-in one by its name, or any other by its file."""

import importlib
import linecache
import numbers
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import cloudpickle

from bayestwin.comparisons.studies.framework.catalogue import STUDIES, get_study_name
from bayestwin.comparisons.studies.framework.settings import StudySettings, format_setting
from bayestwin.text import suggest_name

if TYPE_CHECKING:
    from bayestwin.comparisons.studies.framework.lesson import Lesson


def run_study(study: str | Path, /, *, seed: int = 0, workflow: bool = True, **settings: object) -> Lesson:
    """Run a study, which solves one model in closed form and in PyMC, and compares the two.

    Parameters
    ----------
    study : str or Path
        A built-in study's name, or the path of a study's file. A file is run as a program.
    seed : int
        The seed of the simulated data and of the samplers.
    workflow : bool
        Whether to run the workflow's steps too.
    **settings
        The settings that replace the study's defaults.

    Returns
    -------
    Lesson
        The result. It prints, and has `verdict`, `cases`, `warnings` and `write_report(path)`.
    """
    if not (isinstance(seed, numbers.Integral) and seed >= 0):
        raise ValueError(f"seed must be an integer of at least 0; got {seed!r}")
    return run_with_overrides(str(study), settings, seed, workflow)


def run_with_overrides(study: str, overrides: Mapping[str, object], seed: int, workflow: bool) -> Lesson:
    """Do the work of `run_study`, with the settings in `overrides`, whose names may include "seed" and "workflow".

    The random numbers depend only on `seed`, so a copy of a `study` has the original's data.
    """
    # Imported here so that the command line can check the settings before NumPy and PyMC load.
    import numpy as np

    from bayestwin.comparisons.studies.framework.lesson import Lesson

    module = load_study(study)
    name = get_study_name(study)
    settings = get_settings_class(module).from_overrides(overrides)
    (rng,) = np.random.default_rng(seed).spawn(1)  # independent of the streams that generate the shared data sets
    lesson = Lesson(name, name, seed=seed, rng=rng, with_workflow=workflow)
    lesson.settings = {key: format_setting(value) for key, value in settings}
    lesson.facts["settings"] = settings.model_dump()
    if not hasattr(module, "run"):
        raise TypeError("a study needs a function run(settings, lesson)")
    module.run(settings, lesson)
    return lesson


def get_settings_class(module: ModuleType) -> type[StudySettings]:
    """Return the class `Settings` of a study's `module`, or `StudySettings` if it defines none."""
    cls = getattr(module, "Settings", StudySettings)
    if not (isinstance(cls, type) and issubclass(cls, StudySettings)):
        raise TypeError("a study's Settings must be a subclass of StudySettings")
    return cls


def load_study(study: str) -> ModuleType:
    """Import a built-in `study` by its name. Or execute its file, at every call, except for its `__main__` block."""
    if study in STUDIES:
        return importlib.import_module(f"bayestwin.comparisons.studies.{study.replace('-', '_')}")
    path = Path(study)
    if not (path.suffix == ".py" and path.is_file()):
        hint = "no such file" if path.suffix == ".py" else suggest_name(study, list(STUDIES))
        raise ValueError(f"there is no study '{study}'; {hint}")
    module = ModuleType(f"study_{path.stem}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    directory = str(path.resolve().parent)
    if directory not in sys.path:
        sys.path.append(directory)  # so that the study can import the modules beside it
    linecache.checkcache(module.__file__)  # so that the report shows the current source
    exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    cloudpickle.register_pickle_by_value(module)  # a calibration's workers could not import it
    return module


def run_as_script() -> None:
    """Run the calling script as `bayestwin compare SCRIPT`, which parses the options and writes the results."""
    sys.argv[1:1] = ["compare", sys.argv[0]]
    runpy.run_module("bayestwin", run_name="__main__")
