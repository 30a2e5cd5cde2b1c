"""Results in a terminal. Users' text is printed as text, never as markup or control codes."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from bayestwin.comparisons.reporting.section import Section, Table, build_verdict_table
from bayestwin.comparisons.reporting.wording import LEGEND, list_warnings
from bayestwin.text import escape_controls

_COLOURS = {"agree": "green", "disagree": "bold red", "inconclusive": "yellow"}


def print_line(text: object, *, error: bool = False) -> None:
    """Print `text` as one line, to standard error if `error`."""
    Console(stderr=error).print(Text(escape_controls(text)), soft_wrap=True)


def notify(*notices: str) -> None:
    """Print `notices` and progress to standard error, which leaves standard output to the results."""
    for notice in notices:
        print_line(notice, error=True)


def print_table(table: Table) -> None:
    """Print `table` under its title. If standard output is not a terminal, rows are not wrapped."""
    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, heading in enumerate(table.header):
        rich_table.add_column(Text(escape_controls(heading)), justify="right" if index else "left", overflow="fold")
    for row in table.rows:
        rich_table.add_row(*(Text(escape_controls(value), _COLOURS.get(value, "")) for value in row))
    if table.title:
        print_line(table.title)
    console = Console()
    (console if console.is_terminal else Console(width=400)).print(rich_table)
    console.print()


def print_body(section: Section) -> None:
    """Print the paragraphs and tables of `section`."""
    for item in section.body:
        if isinstance(item, Table):
            print_table(item)
        elif isinstance(item, str):
            print_line(item)


def print_warnings(sections: Sequence[Section], *, error: bool = False) -> None:
    """Print a line for each failed diagnostic in the `sections`, to standard error if `error`."""
    for warning in list_warnings(sections):
        Console(stderr=error).print(Text.assemble(("Warning: ", "yellow"), escape_controls(warning)), soft_wrap=True)


def print_verdicts(sections: Sequence[Section]) -> None:
    """Print the table of verdicts of the `sections`, and then each case's checks.

    With several sections, the checks are printed only for the cases that do not agree.
    """
    print_table(build_verdict_table(sections))
    Console().print(Text(LEGEND, "dim"))
    for section in sections:
        for case in section.cases:
            if len(sections) == 1 or not case.result:
                print_line(f"{section.name} {case.name}".strip() + ":")
                for line in case.result.summarize():
                    print_line(f"  {line}")
    if len(sections) > 1:
        print_line("The report lists what was checked in each case, and what was not. So does a run of one study.")
