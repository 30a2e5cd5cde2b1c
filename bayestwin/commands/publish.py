"""The last step of a command: write the files, print the result, and return the exit status.

A fit whose verification was interrupted is published too.
"""

import logging
import shlex
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from bayestwin.commands.invocation import Invocation
from bayestwin.comparisons.reporting import page, terminal
from bayestwin.comparisons.reporting.section import Section, get_overall_verdict
from bayestwin.comparisons.reporting.wording import format_headline
from bayestwin.io.output import MANIFEST_NAME, Content, Output, make_slug
from bayestwin.text import to_json

EXIT_STATUS = {None: 0, "agree": 0, "disagree": 1, "inconclusive": 3}
_INTERRUPTED_NOTICE = "Unverified: the verification was stopped before it ended. The fit is kept."

PROGRESS_INTERVAL = 15.0  # seconds


@dataclass(frozen=True)
class FitReport:
    """What `regress` or `cluster` writes."""

    title: str
    section: Section
    result: dict[str, Any]  # for result.json
    files: dict[str, Content] = field(default_factory=dict)  # the others, by name


def publish(
    invocation: Invocation,
    output: Output,
    title: str,
    sections: Sequence[Section],
    result: Mapping[str, Any],
    files: Mapping[str, Content] | None = None,
    *,
    print_table: bool = True,
    calibration: bool = False,
) -> int:
    """Write a run's files, and print its verdict or its JSON.

    Parameters
    ----------
    invocation : Invocation
        The common options, and the arguments that the report shows.
    output : Output
        The output directory.
    title : str
        The report's title.
    sections : sequence of Section
        The report's sections. Their figures and draws are written as files too.
    result : mapping
        The command's own entries in result.json.
    files : mapping, optional
        The content of any other files, by name.
    print_table : bool
        Whether to print the table of verdicts, which has a row for each case.
    calibration : bool
        Whether the report explains the verdict as that of a calibration.

    Returns
    -------
    int
        The exit status.
    """
    verdict = get_overall_verdict(sections)
    command = shlex.join(["bayestwin", *invocation.arguments])
    files = {**(files or {}), **_collect_draws_files(sections)}
    files |= {
        f"figures/{make_slug(section.name, figure.name)}.png": figure.png
        for section in sections
        for figure in section.figures
    }
    files["report.html"] = page.render(title, sections, command, invocation.seed, calibration)
    result_json = to_json(
        {"verdict": verdict, **result, "seed": invocation.seed, "files": sorted([*files, MANIFEST_NAME])}
    )
    files["result.json"] = result_json
    output.write(files)

    if invocation.as_json:
        print(result_json)
        terminal.print_warnings(sections, error=True)
    elif verdict:
        if print_table:
            terminal.print_verdicts(sections)
        terminal.print_warnings(sections)
        terminal.print_line(f"Verdict: {format_headline(sections)}")
    terminal.print_line(f"Report: {output.directory / 'report.html'}", error=invocation.as_json)
    return EXIT_STATUS[verdict]


def publish_fit(invocation: Invocation, output: Output, report: FitReport) -> int:
    """Write `report` to `output`, print it as `invocation` requests, and return the exit status."""
    return publish(invocation, output, report.title, [report.section], report.result, report.files)


@contextmanager
def save_fit_if_interrupted(invocation: Invocation, output: Output, report: FitReport) -> Iterator[None]:
    """Print the progress of a verification. On Ctrl-C or an exception, publish `report` as unverified and re-raise.

    `invocation` and `output` are passed to `publish_fit`.
    """
    try:
        with _report_progress():
            yield
    except KeyboardInterrupt, Exception:
        terminal.notify(_INTERRUPTED_NOTICE)
        section = replace(report.section, body=[_INTERRUPTED_NOTICE, *report.section.body], cases=[], steps=[])
        result = report.result | {"notices": [_INTERRUPTED_NOTICE, *report.result["notices"]]}
        publish_fit(invocation, output, replace(report, section=section, result=result))
        raise


def _collect_draws_files(sections: Sequence[Section]) -> dict[str, Content]:
    """Return the netCDF file of each case that has draws, by file name. A single one is named draws.nc."""
    contents = {}
    for section in sections:
        for case in section.cases:
            if content := case.to_netcdf():
                contents[make_slug(section.name, case.name)] = content
    return {"draws.nc" if len(contents) == 1 else f"draws/{name}.nc": content for name, content in contents.items()}


class _StageHandler(logging.Handler):
    """Keeps the last message that the library logged."""

    stage = "starting"

    def emit(self, record: logging.LogRecord) -> None:
        self.stage = record.getMessage()


@contextmanager
def _report_progress() -> Iterator[None]:
    """Print the current stage every `PROGRESS_INTERVAL` seconds, so that a quick run prints none."""
    logger = logging.getLogger("bayestwin")
    handler = _StageHandler()
    start = time.monotonic()
    done = threading.Event()

    def print_stages() -> None:
        while not done.wait(PROGRESS_INTERVAL):
            terminal.notify(f"{time.monotonic() - start:.0f} s: {handler.stage}. Ctrl-C stops, and keeps the fit.")

    previous_level = logger.level
    previous_propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    threading.Thread(target=print_stages, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate
