"""`bayestwin calibrate`: simulation-based calibration of the studies' twins."""

from collections.abc import Sequence
from contextlib import nullcontext

import joblib

from bayestwin.commands.invocation import Invocation, list_report_patterns, prepare_output
from bayestwin.commands.publish import publish
from bayestwin.commands.studies import find_studies, list_study_files, parse_settings, report_study_errors
from bayestwin.comparisons.calibration.ranks import TITLE, build_calibration_section
from bayestwin.comparisons.calibration.run import calibrate_study
from bayestwin.comparisons.reporting import terminal
from bayestwin.comparisons.studies.framework.catalogue import STUDIES, StudyDescription
from bayestwin.io.reader import open_scheduler


def run(
    invocation: Invocation,
    names: Sequence[str],
    assignments: Sequence[str],
    replications: int | None,
    scheduler: str | None,
) -> int:
    """Calibrate the studies in `names`, or all that support it, and return the exit status.

    `invocation` has the common options, and `assignments` the values of --set. Each study simulates `replications` data
    sets (None: its default), on the Dask cluster at the address `scheduler` if there is one.
    """
    entries = find_studies(names, [study for study in STUDIES if StudyDescription.from_source(study).can_calibrate])
    settings = parse_settings(entries, assignments)
    patterns = list_report_patterns([entry.name for entry in entries.values()])
    output = prepare_output(invocation, "calibrate", list_study_files(entries), patterns)
    sections = []
    with open_scheduler(scheduler), joblib.parallel_config(backend="dask") if scheduler else nullcontext():
        for study, entry in entries.items():
            terminal.notify(f"Calibrating {entry.name}")
            with report_study_errors(study):
                sections.append(
                    build_calibration_section(
                        entry.name, calibrate_study(study, settings[study], replications, invocation.seed)
                    )
                )
    if not invocation.as_json:
        for section in sections:
            for case in section.cases:
                terminal.print_line(
                    f"{section.name}, {case.name}: {case.result.verdict}; {case.result.worst_check.detail}"
                )
                for hint in case.result.hints:
                    terminal.print_line(f"  {hint}")
    result = {"studies": [section.to_dict() for section in sections]}
    return publish(invocation, output, TITLE, sections, result, print_table=False, calibration=True)
