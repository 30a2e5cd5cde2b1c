"""The report: one HTML file that needs no network and runs no script."""

import base64
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
from latex2mathml.converter import convert
from markupsafe import Markup

from bayestwin import __version__
from bayestwin.comparisons.reporting import wording
from bayestwin.comparisons.reporting.section import (
    RenderedFigure,
    Section,
    Table,
    build_verdict_table,
    get_overall_outcome,
    get_overall_verdict,
)


def write(path: str | Path, title: str, sections: Sequence[Section], **options: Any) -> Path:
    """Write `render(title, sections, **options)` to `path`, creating its directory if necessary. Return the path."""
    path = Path(path)
    html = render(title, sections, **options)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(html, encoding="utf-8", errors="replace")
    return path


def render(
    title: str, sections: Sequence[Section], command: str = "", seed: int | None = None, calibration: bool = False
) -> str:
    """Render a report.

    Parameters
    ----------
    title : str
        The page's title.
    sections : sequence of Section
        The page's content.
    command : str
        The command that reproduces the report, for the footer.
    seed : int, optional
        The run's seed, for the footer.
    calibration : bool
        Whether to explain the verdict as that of a calibration.

    Returns
    -------
    str
        The HTML page.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bayestwin.comparisons.reporting", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters |= {
        "mathml": _convert_to_mathml,
        "sentence": wording.describe_verdict,
        "warning": wording.describe_failure,
    }
    environment.filters |= {
        "outcome": lambda section: wording.format_headline([section]),
        "verdicts": lambda section: build_verdict_table([section]),
    }
    environment.tests |= {
        "figure": lambda item: isinstance(item, RenderedFigure),
        "table": lambda item: isinstance(item, Table),
    }
    packages = ["pymc", "jax", "blackjax", "arviz", "numpy", "scipy", "scikit-learn"]
    if find_spec("nutpie"):  # it has no build for Python 3.15
        packages.append("nutpie")
    versions = {"Python": platform.python_version(), "bayestwin": __version__} | {
        package: version(package) for package in packages
    }
    meanings: Mapping[Any, str] = wording.CALIBRATION_MEANINGS if calibration else wording.MEANINGS
    warnings = wording.list_warnings(sections)
    if warnings:
        meanings = {**meanings, "agree": wording.AGREE_WITH_WARNINGS}
    return environment.get_template("page.html").render(
        title=title,
        sections=sections,
        verdict=get_overall_verdict(sections),
        headline=wording.format_headline(sections),
        warnings=warnings,
        meaning=meanings.get(get_overall_outcome(sections), wording.KNOWN_GAP),
        legend="" if calibration else wording.LEGEND,
        command=command,
        seed=seed,
        versions=", ".join(f"{name} {number}" for name, number in versions.items()),
    )


def _convert_to_mathml(latex: str) -> Markup:
    """Return `latex` as MathML. It is marked as safe, so it must be a study's own text and never a user's data.

    Browsers space the tilde operator ∼ as a relation, but not the ASCII tilde, so that is replaced.
    """
    return Markup(convert(latex.replace(r"\sim", "∼"), display="block").replace("<mi>∼</mi>", "<mo>∼</mo>"))
