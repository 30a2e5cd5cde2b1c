"""Reported values against expected ones."""

import numpy as np
import pytest

from bayestwin.comparisons.estimators.audit import Audit, CheckGroup, ExpectedValue, ReportedValues, audit_values
from bayestwin.comparisons.reasons import CheckReason


def audit_value(value, expected):
    group = CheckGroup("rows", CheckReason.FIT_ROWS_MATCH, {"x": expected}, {"row_count": 7})
    return audit_values([group], [ReportedValues("here", {"x": value})])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1.05, ExpectedValue(1, 0.1)),
        (["a", "b"], ExpectedValue(["a", "b"])),
        (np.nan, ExpectedValue(np.inf)),
        (None, ExpectedValue(np.nan)),
        (None, ExpectedValue(1, np.inf)),
    ],
)
def test_a_match_has_the_groups_reason_and_figures(value, expected):
    (check,) = audit_value(value, expected).checks
    assert (check.verdict, check.reason, check.figures) == ("agree", CheckReason.FIT_ROWS_MATCH, {"row_count": 7})


@pytest.mark.parametrize(
    ("value", "expected", "detail"),
    [
        (1.15, ExpectedValue(1, 0.1), "here, x is 1.15; it should be 1"),
        ([[1, 2]], ExpectedValue([[1, 3]]), "here, x [0, 1] is 2; it should be 3"),
        ([123_456], ExpectedValue([123_456, 7]), "here, x has shape (1,); the twin's has (2,)"),
        (["a"], ExpectedValue(["a", "b"]), "here, x has shape (1,); the twin's has (2,)"),
        (["b", "a"], ExpectedValue(["a", "b"]), "here, x [0] is 'b'; it should be 'a'"),
        (None, ExpectedValue(1), "here, x is nan; it should be 1"),
        (1, ExpectedValue(np.inf), "here, x is 1; it should be inf"),
    ],
)
def test_a_mismatch_names_its_first_entry(value, expected, detail):
    (check,) = audit_value(value, expected).checks
    assert (check.verdict, check.detail) == ("disagree", detail)


def test_a_mismatchs_figures_are_data():
    (check,) = audit_value([1, 2], ExpectedValue([1, 3])).checks
    assert check.to_dict()["figures"] == {"source": "here", "quantity": "x", "index": [1], "reported": 2, "expected": 3}


def test_a_group_that_is_not_reported_gets_no_check():
    assert audit_values([CheckGroup("options", CheckReason.FIT_OPTIONS_MATCH, {"x": ExpectedValue(1)})], []) == Audit()


def test_an_entry_with_infinite_tolerance_is_listed_as_not_checked():
    audit = audit_value([1, 9], ExpectedValue([1, 2], [0, np.inf], "it is a tie"))
    assert audit.not_checked == ["x in 1 of 2 entries, as it is a tie"]
