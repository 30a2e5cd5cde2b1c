"""One study's or one fit's results as data: verdicts, tables, figures, source listings and failed diagnostics.

`terminal.py` prints a `Section`, `page.py` renders it as HTML, and `wording.py` makes the sentences.
"""

import inspect
import math
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup

from bayestwin.comparisons.result import Result, Verdict

if TYPE_CHECKING:
    from xarray import DataTree

SAVED_DRAWS = 2500  # per chain; longer runs are thinned


class Listing(NamedTuple):
    """A function's source code, for the report."""

    file: str  # within the package, or else its bare name
    code: str

    @classmethod
    def from_function(cls, function: Callable[..., Any]) -> Listing:
        """Return the source of `function`, with the name of its file."""
        package, _, module = function.__module__.partition(".")
        file = module.replace(".", "/") + ".py" if package == "bayestwin" else Path(inspect.getfile(function)).name
        return cls(file, textwrap.dedent(inspect.getsource(function)))

    def highlight_lines(self) -> list[tuple[int, Markup]]:
        """Return each line's indentation, and the rest of it as highlighted HTML.

        They are separate so that the page can wrap a long line under its own indentation.
        """
        from pygments import highlight
        from pygments.formatters.html import HtmlFormatter
        from pygments.lexers.python import PythonLexer

        lines = self.code.splitlines()
        stripped_code = "\n".join(line.lstrip() for line in lines)
        highlighted = highlight(stripped_code, PythonLexer(), HtmlFormatter(nowrap=True))
        pairs = zip(lines, highlighted.splitlines(), strict=True)
        return [(len(line) - len(line.lstrip()), Markup(html)) for line, html in pairs]


class Reason(StrEnum):
    """The diagnostic that failed."""

    DIVERGENCES = "divergences"
    BFMI = "bfmi"
    RHAT = "rhat"
    ESS_BULK = "ess_bulk"
    ESS_TAIL = "ess_tail"
    INVALID_DRAWS = "invalid_draws"
    TAIL_PROBABILITY = "tail_probability"
    POSTERIOR_PREDICTIVE = "posterior_predictive"
    PARETO_K = "pareto_k"
    PRIOR_SENSITIVITY = "prior_sensitivity"


@dataclass(frozen=True)
class Failure:
    """A diagnostic that is past its threshold.

    Attributes
    ----------
    reason : Reason
        The diagnostic.
    value : float
        Its worst value.
    threshold : float
        The limit that `value` is past. For a tail probability, this is the exact probability.
    total : int
        How many draws, parameters, features or rows were tested.
    items : dict
        The value of each parameter, feature or row that failed, worst first.
    detail : str
        Why the draws are invalid, where no figure can say it.
    """

    reason: Reason
    value: float
    threshold: float
    total: int = 1
    items: dict[str, float] = field(default_factory=dict)
    detail: str = ""


def find_failures(
    reason: Reason, values: Mapping[str, float], threshold: float, *, is_minimum: bool = False
) -> list[Failure]:
    """Return one failure of this `reason` for all the `values` past `threshold`, or none. NaN never fails.

    `threshold` is the largest value that passes or, if `is_minimum`, the smallest.
    """
    sign = -1 if is_minimum else 1
    names = [name for name, value in values.items() if sign * value > sign * threshold]
    if not names:
        return []
    names.sort(key=lambda name: -sign * values[name])
    items = {name: float(values[name]) for name in names}
    return [Failure(reason, items[names[0]], threshold, len(values), items)]


@dataclass(frozen=True)
class Case:
    """One named comparison within a section, and the time that it took."""

    name: str
    result: Result
    seconds: float
    serialized_draws: bytes | None = None  # a netCDF file, if it has replaced `result.draws`

    def to_netcdf(self) -> bytes | None:
        """Return the draws as the bytes of a netCDF file, or None if there are no draws."""
        if self.result.draws is None:
            return self.serialized_draws
        return bytes(self.result.draws.to_netcdf(engine="netcdf4"))

    def serialize_draws(self) -> Case:
        """Return a copy that holds the draws only as bytes, so another process can unpickle it without xarray."""
        return replace(self, result=replace(self.result, draws=None), serialized_draws=self.to_netcdf())


class RenderedFigure(NamedTuple):
    """A figure as a PNG image. `name` becomes part of its file name."""

    name: str
    caption: str  # also the alt text
    png: bytes
    is_wide: bool  # whether it has panels side by side, which a phone cannot shrink to its width


class Table(NamedTuple):
    """A table whose cells are already formatted as text."""

    title: str
    header: list[str]
    rows: list[list[str]]


@dataclass
class Section:
    """The results of one study, fit or workflow step. The methods append to it."""

    name: str
    title: str
    summary: str = ""
    equations: Sequence[str] = ()  # LaTeX
    question: str = ""  # a section that has one is laid out as a lesson
    twins: Sequence[Sequence[Listing]] = ()  # the closed form's code, and PyMC's
    settings: dict[str, str] = field(default_factory=dict)  # as they would be typed
    cases: list[Case] = field(default_factory=list)
    body: list[str | RenderedFigure | Table] = field(default_factory=list)
    steps: list[Section] = field(default_factory=list)  # of the workflow
    failures: list[Failure] = field(default_factory=list)  # if the section is itself a workflow step
    facts: dict[str, Any] = field(default_factory=dict)  # additional entries for the JSON
    answer_first: bool = False  # whether the report shows the body ahead of the verdict
    steps_expanded: bool = False  # whether the report shows the steps expanded
    _last_record_time: float = field(default_factory=time.perf_counter)

    @property
    def verdict(self) -> Verdict | None:
        """The worst of the cases' verdicts; None if nothing was verified."""
        return Verdict.find_worst(case.result.verdict for case in self.cases) if self.cases else None

    @property
    def step_failures(self) -> list[Failure]:
        """The failed diagnostics of all the workflow steps."""
        return [failure for step in self.steps for failure in step.failures]

    @property
    def figures(self) -> list[RenderedFigure]:
        """The figures in the body and in the steps."""
        return [item for part in (self, *self.steps) for item in part.body if isinstance(item, RenderedFigure)]

    def record(self, name: str, result: Result) -> Result:
        """Add `result` as the case `name`, timed since the previous case, and return it with its draws thinned."""
        if result.draws is not None:
            result = replace(result, draws=thin_draws(result.draws, SAVED_DRAWS))
        now = time.perf_counter()
        self.cases.append(Case(name, result, now - self._last_record_time))
        self._last_record_time = now
        return result

    def say(self, *paragraphs: str) -> None:
        """Append `paragraphs` of plain text to the body."""
        self.body += paragraphs

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Append a table with this `title`, `header` and `rows`. Floats are shown to six significant digits."""
        self.body.append(Table(title, list(header), [[format_cell(value) for value in row] for row in rows]))

    @contextmanager
    def figure(self, name: str, caption: str, rows: int = 1, columns: int = 1, **options: Any) -> Iterator[Any]:
        """Yield new matplotlib axes, and append the figure that is drawn on them.

        Parameters
        ----------
        name : str
            Part of the figure's file name.
        caption : str
            The caption, which is also the image's alt text.
        rows, columns : int
            The shape of the grid of axes.
        **options
            `height` in inches, and keywords of `Figure.subplots`.

        Yields
        ------
        Axes or array of Axes
        """
        from bayestwin.comparisons import style

        with style.apply_style():
            figure, axes = style.create_offscreen_figure(rows, columns, **options)
            yield axes
            self.body.append(RenderedFigure(name, caption, style.render_png(figure), columns > 1))

    def add_error_figure(self, result: Result) -> None:
        """Append the figure of the errors in `result`, if it has any Monte Carlo statistics."""
        from bayestwin.comparisons.estimates import CAPTION

        if result.statistics:
            with self.figure("agreement", CAPTION, 1, 2) as axes:
                result.plot(axes)

    def to_dict(self) -> dict[str, Any]:
        """Return the section's entry in result.json."""
        cases = [{"name": case.name, "seconds": case.seconds} | case.result.to_dict() for case in self.cases]
        return {
            "name": self.name,
            "verdict": self.verdict,
            "outcome": get_overall_outcome([self]),
            "checks": cases,
        } | self.facts


def format_cell(value: Any, spec: str = ".6g") -> str:
    """Return `value` as text: a float in the format `spec`, and None or a non-finite float as a dash."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return "–"
    return format(value, spec) if isinstance(value, float) else str(value)


def thin_draws(tree: DataTree, max_draws: int) -> DataTree:
    """Return a copy of `tree` with at most `max_draws` evenly spaced draws per chain."""
    stride = math.ceil(tree["posterior"].sizes["draw"] / max_draws)
    return tree.isel(draw=slice(None, None, stride), missing_dims="ignore").copy(deep=True)


def get_overall_verdict(sections: Iterable[Section]) -> Verdict | None:
    """Return the worst verdict of the `sections`, or None if nothing was verified."""
    verdicts = [section.verdict for section in sections if section.verdict]
    return Verdict.find_worst(verdicts) if verdicts else None


def get_overall_outcome(sections: Sequence[Section]) -> str | None:
    """Return the outcome that all cases of the `sections` have in common, or else their overall verdict."""
    outcomes = {case.result.outcome for section in sections for case in section.cases}
    return outcomes.pop() if len(outcomes) == 1 else get_overall_verdict(sections)


def build_verdict_table(sections: Iterable[Section]) -> Table:
    """Return a table with a row for each case of the `sections`: its verdict, resolution and diagnostics."""
    rows = []
    for section in sections:
        for case in section.cases:
            result = case.result
            diagnostics = result.diagnostics
            mean, sd = result.resolution
            row = [
                f"{section.name} {case.name}".strip(),
                result.outcome,
                format_cell(result.largest_error, ".3f"),
                f"{mean:.3f}, {sd:.1%}" if math.isfinite(sd) else "–",
                format_cell(diagnostics.ess, ",.0f"),
                format_cell(diagnostics.rhat, ".3f"),
                format_cell(diagnostics.divergences if diagnostics.draws else None),
                f"{case.seconds:.1f}s",
            ]
            rows.append(row)
    return Table("", ["case", "verdict", "error", "resolution", "ESS", "R-hat", "div.", "time"], rows)
