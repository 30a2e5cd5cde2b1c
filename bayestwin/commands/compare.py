"""`bayestwin compare`: run studies, each of which compares the twins of one model."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import fields

from bayestwin.commands.invocation import Invocation, list_draws_patterns, list_report_patterns, prepare_output
from bayestwin.commands.studies import (
    find_studies,
    list_study_files,
    map_in_processes,
    parse_settings,
    report_study_errors,
)
from bayestwin.comparisons.reporting.section import Section
from bayestwin.comparisons.reporting.terminal import notify, print_body, print_line
from bayestwin.comparisons.reporting.wording import format_headline
from bayestwin.comparisons.studies.framework import running
from bayestwin.comparisons.studies.framework.catalogue import STUDIES, StudyDescription, get_study_name
from bayestwin.comparisons.studies.framework.settings import format_setting
from bayestwin.text import to_json


def list_studies(names: Sequence[str], as_json: bool) -> int:
    """Print the studies in `names`, or all, with their settings, as JSON if `as_json`. Return the exit status."""
    entries = list(find_studies(names, list(STUDIES)).values())
    if as_json:
        print(to_json({"studies": [_describe_entry(entry) for entry in entries]}))
        return 0
    for entry in entries:
        print_line(f"{entry.name:14} {entry.summary}")
        for name, (default, meaning) in entry.settings.items():
            print_line(f"    {f'{name}={format_setting(default)}':21} {meaning}")
    return 0


def run(invocation: Invocation, names: Sequence[str], assignments: Sequence[str], workflow: bool) -> int:
    """Run the studies in `names`, or all, and return the exit status.

    `invocation` has the common options, and `assignments` the values of --set. With `workflow`, the report includes the
    steps of the Bayesian workflow.
    """
    entries = find_studies(names, list(STUDIES))
    settings = parse_settings(entries, assignments)
    study_names = [entry.name for entry in entries.values()]
    patterns = list_report_patterns(study_names) + list_draws_patterns(study_names)
    output = prepare_output(invocation, "compare", list_study_files(entries), patterns)
    notify(f"Running {', '.join(study_names)}. Each model compiles first, which is slow only the first time.")
    longest_first = sorted(entries, key=lambda study: -STUDIES.get(study, 0))
    run_study = functools.partial(_run_study, settings=settings, seed=invocation.seed, workflow=workflow)
    with map_in_processes(run_study, longest_first) as finished:
        from bayestwin.commands.publish import publish  # loaded while the studies run

        sections = sorted(finished, key=lambda section: study_names.index(section.name))
    if len(sections) == 1 and not invocation.as_json:
        (section,) = sections
        setting_list = ", ".join(f"{name}={value}" for name, value in section.settings.items())
        print_line(f"{section.title}: {setting_list}" if setting_list else section.title)
        print_body(section)
    result = {"studies": [section.to_dict() for section in sections]}
    title = "One model, solved twice" if len(sections) == 1 else "Each model, solved twice"
    return publish(invocation, output, title, sections, result)


def _run_study(study: str, settings: Mapping[str, Mapping[str, str]], seed: int, workflow: bool) -> Section:
    """Run `study` with its entry of `settings`, and return a section that is cheap to send between processes."""
    with report_study_errors(study):
        section = running.run_with_overrides(study, settings[study], seed, workflow)
    section.cases = [case.serialize_draws() for case in section.cases]
    notify(f"  {get_study_name(study)}: {format_headline([section]) or 'nothing was verified'}")
    # Unpickling a Lesson would cost the parent process its seconds of importing PyMC.
    return Section(**{field.name: getattr(section, field.name) for field in fields(Section)})


def _describe_entry(entry: StudyDescription) -> dict[str, object]:
    settings = [
        {"name": name, "default": default, "meaning": meaning} for name, (default, meaning) in entry.settings.items()
    ]
    return {"name": entry.name, "summary": entry.summary, "settings": settings}
