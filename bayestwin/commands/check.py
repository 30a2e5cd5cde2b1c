"""`bayestwin check`: test a claimed mean and covariance against a sampler's draws."""

from collections.abc import Sequence
from pathlib import Path

import joblib

from bayestwin.commands.invocation import Invocation, list_report_patterns, prepare_output
from bayestwin.commands.publish import EXIT_STATUS, publish
from bayestwin.comparisons.monte_carlo.check import check, validate_settings
from bayestwin.comparisons.reporting import terminal
from bayestwin.comparisons.reporting.section import Section
from bayestwin.comparisons.result import Result
from bayestwin.io.claims_and_draws import read_claim, read_draws
from bayestwin.io.decoding import is_stream
from bayestwin.io.errors import add_error_context
from bayestwin.io.format import Format

_MAX_TABLE_ROWS = 30


def run(
    invocation: Invocation,
    claim_path: Path,
    paths: Sequence[Path],
    format: Format,
    alpha: float,
    resolution: float,
) -> int:
    """Test the claim at `claim_path` against the draws in `paths`, and return the exit status.

    `invocation` has the common options, and `format` describes any table of draws. `alpha` is the false-alarm rate, and
    `resolution` the smallest error that must be detectable for the verdict "agree".
    """
    with add_error_context("bad option"):
        target = validate_settings(alpha, resolution)
    claim = read_claim(claim_path)
    section = Section("check", f"{claim_path.name} against {', '.join(path.name for path in paths)}")
    notices: list[str] = []
    draws = read_draws(paths, claim.layout, format, notices.append)
    output = None
    if invocation.out is not None:
        streamed_claim = claim if is_stream(claim_path) else None
        streamed_draws = draws.arrays if any(map(is_stream, paths)) else None
        streamed = [streamed_claim, streamed_draws]
        stream_digest = joblib.hash(streamed) if any(streamed) else None
        output = prepare_output(
            invocation, "check", [claim_path, *paths], list_report_patterns(["check"]), stream_digest
        )
    terminal.notify(*notices)
    with add_error_context(paths[0]):
        result = section.record("", check(claim, draws, alpha=alpha, resolution=target, seed=invocation.seed))

    if result.parameters:
        _add_parameter_table(section, result)
    if not invocation.as_json:
        terminal.print_body(section)
        for line in result.summarize():
            terminal.print_line(line)
    if output is None:
        print(result.to_json() if invocation.as_json else f"Verdict: {result.verdict}")
        return EXIT_STATUS[result.verdict]
    section.add_error_figure(result)
    return publish(invocation, output, "A claim against draws", [section], result.to_dict(), print_table=False)


def _add_parameter_table(section: Section, result: Result) -> None:
    """Add to `section` a table of the parameters of `result` whose means differ most from the claim."""
    worst = sorted(result.parameters, key=lambda parameter: -abs(parameter.error))[:_MAX_TABLE_ROWS]
    rows = [
        [*vars(parameter).values(), f"{parameter.error:+.3f}"] for parameter in result.parameters if parameter in worst
    ]
    title = "Parameters"
    if len(worst) < len(result.parameters):
        title = f"The {_MAX_TABLE_ROWS} parameters whose means differ most"
    section.table(title, ["name", "claimed mean", "sampled", "claimed sd", "sampled", "error in sds"], rows)
