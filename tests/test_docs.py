"""The manual's examples and the tutorials run, and its links resolve."""

import re
import runpy
import shlex

import jupytext
import pytest

from helpers import EXAMPLES, ROOT

PAGES = [ROOT / "README.md", EXAMPLES / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_examples_run_and_its_links_resolve(page, cli, tmp_path):
    text = page.read_text()
    (tmp_path / "examples").symlink_to(EXAMPLES)
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, {})
        for command in re.findall(r"^bayestwin (.*)", code, re.MULTILINE):
            outcome = cli(*shlex.split(command, comments=True))
            assert outcome.status == 0, outcome
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", ["mle_map_bayes", "em_and_labels", "check_a_derivation"])
def test_a_tutorial_runs_and_its_exercises_get_the_expected_verdicts(name, capsys):
    path = EXAMPLES / f"{name}.py"
    namespace = runpy.run_path(str(path))  # each tutorial asserts its own results
    cells = jupytext.read(path).cells
    assert {cell.cell_type for cell in cells} == {"markdown", "code"}
    assert "with pm.Model()" in path.read_text()
    assert re.findall(r"Verdict: (\w+)", capsys.readouterr().out)[-2:] == ["disagree"] * 2

    answers = (EXAMPLES / "answers.md").read_text().partition(f"## {name}")[2].partition("##")[0]
    exercises = [cell.source for cell in cells if cell.cell_type == "code" and "# exercise" in cell.source]
    for exercise, answer in zip(exercises, re.findall(r"^ +`(.*)`$", answers, re.MULTILINE), strict=True):
        exec(re.sub(r"\S.*# exercise.*", answer, exercise), namespace)
        assert capsys.readouterr().out.startswith("Verdict: agree")
