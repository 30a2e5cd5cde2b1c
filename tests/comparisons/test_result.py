"""Checks as data, their sentences, and the merging of results."""

import json
import string

import numpy as np
import pytest
from scipy import stats

from bayestwin.comparisons import check
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import (
    NO_RESOLUTION,
    CheckResult,
    CheckType,
    Diagnostics,
    Resolution,
    Result,
    Verdict,
    merge_results,
)
from given_draws import NORMAL_DRAWS, make_scalar_claim


def make_result(check_type, verdict, label=None, **fields):
    return Result([CheckResult(check_type, Verdict(verdict), CheckReason.DRAWS_MATCH, label=label)], **fields)


@pytest.mark.parametrize(
    ("draws", "verdict", "reason"),
    [
        (NORMAL_DRAWS, "agree", CheckReason.DRAWS_MATCH),
        (NORMAL_DRAWS + 0.5, "disagree", CheckReason.MEAN_DIFFERS),
        (NORMAL_DRAWS * 1.3, "disagree", CheckReason.SD_DIFFERS),
        (NORMAL_DRAWS[:, :50], "inconclusive", CheckReason.RESOLUTION_NOT_REACHED),
        (NORMAL_DRAWS[[0, 0, 1, 2]], "inconclusive", CheckReason.CORRELATED_CHAINS),
        (NORMAL_DRAWS + np.arange(4)[:, None], "inconclusive", CheckReason.NOT_MIXED),
    ],
)
def test_a_check_has_a_type_and_a_reason_in_python_and_in_json(draws, verdict, reason):
    result = check(stats.norm(), draws)
    actual = result.worst_check
    assert (actual.type, actual.verdict, actual.reason) == (CheckType.DRAWS, verdict, reason)
    saved = json.loads(result.to_json())["checks"][0]
    assert saved.pop("figures").keys() == actual.figures.keys()
    assert saved == {
        "name": "draws",
        "verdict": verdict,
        "detail": actual.detail,
        "type": "draws",
        "reason": reason.code,
    }


def test_figures_hold_the_size_of_the_error():
    assert check(make_scalar_claim(0, 1), NORMAL_DRAWS + 0.5).worst_check.figures["size"] == pytest.approx(
        0.5 + NORMAL_DRAWS.mean()
    )
    assert check(make_scalar_claim(0, 1), NORMAL_DRAWS * 1.3).worst_check.figures["size"] == pytest.approx(
        1.3 * NORMAL_DRAWS.std(ddof=1)
    )


def test_every_template_can_be_formatted():
    cause = CheckResult(CheckType.DENSITY, Verdict.INCONCLUSIVE, CheckReason.NO_DENSITY)
    examples = {"list": ["a"], "direction": {"a": 1.0}, "within": {"a": 1.0}, "index": [0]}
    for reason in CheckReason:
        fields = [(name, spec) for _, name, spec, _ in string.Formatter().parse(reason.value) if name]
        assert "{" not in reason.format({name: examples.get(spec, 2) for name, spec in fields} | {"cause": cause})


def test_a_wrapped_check_keeps_its_cause_and_braces_in_names_stay_text():
    cause = CheckResult(CheckType.DRAWS, Verdict.INCONCLUSIVE, CheckReason.STUCK_CHAIN, {"label": "{x}"})
    wrapped = cause.wrap(CheckReason.FOR_MODEL, name="{0}")
    assert wrapped.detail == "for {0}, the draws of {x} are constant in a chain"
    assert wrapped.to_dict()["figures"]["cause"]["reason"] == "stuck_chain"


def test_merging_keeps_the_worst_verdict_of_each_check_in_any_order():
    rng = np.random.default_rng(0)
    severities = ["agree", "inconclusive", "disagree"]
    for _ in range(200):
        rows = list(zip(rng.choice(["a", "b", "c"], 5).tolist(), rng.integers(3, size=5), strict=True))
        results = [
            make_result(CheckType.CONDITIONAL, severities[index], label, diagnostics=Diagnostics(rng.choice([0, 100])))
            for label, index in rows
        ]
        expected = {label: severities[max(index for other, index in rows if other == label)] for label, _ in rows}
        actual = [(check.name, check.verdict) for check in merge_results(results, 0.01).checks]
        assert actual == list(expected.items())


def test_a_displaced_result_loses_its_hints():
    results = [
        make_result(CheckType.DRAWS, "agree", hints=["displaced"]),
        make_result(CheckType.DRAWS, "disagree", hints=["first"]),
        make_result(CheckType.DENSITY, "agree", hints=["second"]),
        Result([], not_checked=["evidence"]),
    ]
    merged = merge_results(results, 0.01)
    assert (merged.hints, merged.not_checked, merged.alpha) == (["first", "second"], ["evidence"], 0.01)


def test_a_merged_result_has_the_worst_diagnostics_and_resolution_of_those_with_draws():
    exact = make_result(CheckType.DENSITY, "disagree")
    first = make_result(CheckType.DRAWS, "agree", diagnostics=Diagnostics(900, 500, 1.005), resolution=Resolution(1, 4))
    second = make_result(CheckType.DRAWS, "agree", diagnostics=Diagnostics(900, 300, 1.0), resolution=Resolution(2, 3))
    merged = merge_results([exact, first, second], 0.01)
    assert (merged.diagnostics, merged.resolution) == (Diagnostics(900, 300, 1.005), Resolution(2, 4))
    assert merge_results([exact], 0.01).resolution == NO_RESOLUTION
