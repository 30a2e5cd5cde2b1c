"""The list of studies and of their settings. It parses their source, because importing them takes seconds."""

import ast
from pathlib import Path
from typing import NamedTuple, Self

STUDIES = {  # each one's approximate run time in seconds with an empty cache, so that the slowest can start first
    "coin": 3,
    "sine-mle": 8,
    "sine-bayes": 11,
    "sine-noise": 17,
    "iris-gaussian": 19,
    "two-groups": 4,
    "two-groups-em": 13,
    "iris-mixture": 18,
    "ellipses": 12,
    "tiny-mixture": 16,
    "variational": 2,
    "eight-schools": 14,
    "change-point": 6,
}


class StudyDescription(NamedTuple):
    """The description of a study, as parsed from its source."""

    name: str
    summary: str  # the first line of its docstring
    settings: dict[str, tuple[object, str]]  # each one's default and description
    can_calibrate: bool

    @classmethod
    def from_source(cls, study: str) -> Self:
        """Parse the source of `study`, a built-in study's name or a file's path, without running it."""
        module = ast.parse(_get_source_path(study).read_bytes(), study)
        definitions = {node.name: node for node in module.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
        statements = definitions["Settings"].body if "Settings" in definitions else []
        fields = [node for node in statements if isinstance(node, ast.AnnAssign)]
        settings = {ast.unparse(field.target): _parse_setting(field.value) for field in fields}
        summary = (ast.get_docstring(module) or "").partition("\n")[0]
        return cls(get_study_name(study), summary, settings, "calibration" in definitions)


def get_study_name(study: str) -> str:
    """Return the name of `study`, which is a built-in study's name or a file's path."""
    return study if study in STUDIES else Path(study).stem


def _get_source_path(study: str) -> Path:
    return Path(__file__).parent.with_name(f"{study.replace('-', '_')}.py") if study in STUDIES else Path(study)


def _parse_setting(node: ast.expr | None) -> tuple[object, str]:
    """Return the default and the description in `setting(default, meaning)`, or in a bare default."""
    arguments = node.args if isinstance(node, ast.Call) else [node]
    default = _parse_literal(arguments[0]) if arguments else ""
    description = _parse_literal(arguments[1]) if len(arguments) > 1 else ""
    return default, str(description)


def _parse_literal(node: ast.expr | None) -> object:
    """Return the value of a literal, the source text of any other expression, or "" for None."""
    if node is None:
        return ""
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)
