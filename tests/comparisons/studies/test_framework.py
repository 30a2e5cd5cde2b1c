"""Changing a study's settings, copying a study, and the lesson that it writes."""

import html
import inspect
import re
import subprocess
import sys

import pytest

from bayestwin.analytic import coin
from bayestwin.comparisons import run_study
from bayestwin.comparisons.studies import SettingError
from bayestwin.comparisons.studies.framework.catalogue import STUDIES, StudyDescription
from bayestwin.comparisons.studies.framework.running import load_study
from bayestwin.models import coin as twin
from helpers import EXAMPLES, ROOT

COIN_SOURCE = (ROOT / "comparisons/studies/coin.py").read_text()


def test_the_list_shows_the_settings_that_each_study_has(cli):
    for name in STUDIES:
        fields = load_study(name).Settings.model_fields
        assert fields
        assert StudyDescription.from_source(name).settings == {
            key: (field.default, field.description) for key, field in fields.items()
        }
    assert re.search(r"tosses=20 +how many", cli("compare", "--list").out)
    assert cli("compare", "coin", "--list", "--json").json["studies"][0]["settings"][0]["default"] == 20


def test_a_setting_reaches_both_twins(cli):
    (study,) = cli(
        "compare", "coin", "--set", "Tosses=200", "--set", "bias = 1", "--set", "a=1", "--no-workflow", "--json"
    ).json["studies"]
    (p,) = study["checks"][0]["parameters"]
    assert study["verdict"] == "agree"
    assert study["settings"] == {"tosses": 200, "bias": 1, "a": 1, "b": 4}
    assert (p["claimed_mean"], p["sampled_mean"]) == pytest.approx((201 / 205,) * 2, abs=1e-3)


@pytest.mark.parametrize(
    ("study", "assignment", "message"),
    [
        ("coin", "toses=3", "did you mean 'tosses'"),
        ("coin", "tosses=2.5", "tosses cannot be '2.5'"),
        ("two-groups-em", "start=1", "needs more values"),
        ("coin", "a=0", "greater than 0"),
        ("coin", "a=nan", "finite"),
        ("sine-mle", "sizes=10,x", "sizes cannot be '10,x'"),
        ("sine-mle", "sizes=8", "more points than terms"),
    ],
)
def test_a_bad_setting_is_refused_in_one_line(cli, tmp_path, study, assignment, message):
    assert cli("compare", study, "--set", assignment).is_input_error(study, message)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("assignment", ["tosses", "tosses="])
def test_a_setting_needs_a_value(cli, tmp_path, assignment):
    assert cli("compare", "coin", "--set", assignment).is_input_error("NAME=VALUE")
    assert not list(tmp_path.iterdir())


def test_run_study_takes_settings_as_keywords():
    lesson = run_study("sine-bayes", sizes=12, terms=[3], prior_precision=0.5, workflow=False)
    assert lesson
    assert [case.name for case in lesson.cases] == ["N=12 K=3"]
    with pytest.raises(SettingError, match="did you mean 'tosses'"):
        run_study("coin", toses=3)


def test_a_copy_runs_the_copy_and_writes_an_offline_lesson(tmp_path):
    (tmp_path / "coin.py").write_text(
        COIN_SOURCE.replace("a=prior.a, b=prior.b)\n    result", "a=prior.b, b=prior.a)\n    result")
    )
    command = [sys.executable, "coin.py", "--set", "a=9", "--no-workflow", "--out", "out"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 1, process.stderr
    assert "Verdict: disagree" in process.stdout, process.stderr

    page = (tmp_path / "out/report.html").read_text()
    assert "<script" not in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert page.count("<img") == len(re.findall(r'alt="[^"]{20}', page)) == len(list(tmp_path.glob("out/figures/*")))
    visible_html = re.sub(r"<details.*?</details>", "", page, flags=re.DOTALL)
    text = html.unescape(re.sub(r"<[^>]*>", "", visible_html))
    parts = [
        "what should we believe",
        inspect.getsource(coin.posterior),
        inspect.getsource(twin.model),
        "twins disagree",
    ]
    assert visible_html.count("<img") == 1
    assert sorted(parts, key=text.index) == parts


def test_a_failure_in_a_users_study_names_its_line(cli, tmp_path):
    (tmp_path / "typo.py").write_text("def run(settings, lesson):\n    lesson.introduce(1 / 0)\n")
    (tmp_path / "syntax.py").write_text("\n\ndef run(:")
    assert cli("compare", "typo.py").is_input_error("typo.py, line 2", "ZeroDivisionError")
    assert cli("compare", "syntax.py").is_input_error("syntax.py, line 3")
    assert cli("compare", "absent.py").is_input_error("no such file")


def test_the_example_study_is_short_and_agrees():
    path = EXAMPLES / "gamma_poisson.py"
    assert len(path.read_text().splitlines()) < 60
    assert run_study(path, days=5, workflow=False)
