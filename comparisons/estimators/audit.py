"""Comparing the numbers and labels that a fit reports with the values that its twin expects."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayestwin.comparisons.parameters.layout import TINY
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Result, Verdict

EXACT = 1e-4
"""How closely a reported number must match: in posterior sds, as a fraction of an sd, or in a log density."""
EPSILON = float(np.finfo(float).eps)
ROUNDING_FACTOR = 100  # machine epsilons allowed in each term of a sum, which covers a chain of factorisations


class ExpectedValue(NamedTuple):
    """The twin's value of one quantity."""

    value: Any  # a scalar or an array, of numbers or of labels
    tolerance: Any = 0.0  # for all entries, or for each. An entry whose tolerance is infinite is not checked
    unchecked_reason: str = "its rounding error is too large"


@dataclass(frozen=True)
class CheckGroup:
    """The quantities that make one check. `reason` and `figures` are that check's if all of them match."""

    name: str
    reason: CheckReason
    expected: Mapping[str, ExpectedValue]
    figures: Mapping[str, object] = field(default_factory=dict)


class ReportedValues(NamedTuple):
    """The values that one source reports, by quantity."""

    source: str  # such as "in the summary"
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Audit:
    """Some checks, and a description of each item that could not be checked."""

    checks: list[CheckResult] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    def __add__(self, other: Audit) -> Audit:
        return Audit(self.checks + other.checks, self.not_checked + other.not_checked)

    def add_to(self, result: Result) -> Result:
        """Return a copy of `result` that ends with these checks."""
        return replace(result, checks=result.checks + self.checks, not_checked=result.not_checked + self.not_checked)


class _Mismatch(NamedTuple):
    reason: CheckReason
    figures: Mapping[str, object]


def audit_values(groups: Iterable[CheckGroup], reported: Iterable[ReportedValues]) -> Audit:
    """Compare each reported value with its expected value.

    Parameters
    ----------
    groups : iterable of CheckGroup
        Every reported quantity that is not None must belong to one.
    reported : iterable of ReportedValues
        Several sources may report the same quantity.

    Returns
    -------
    Audit
        One check for each group of which anything is reported. A check that fails names its first mismatch.
    """
    groups = list(groups)
    group_by_quantity = {quantity: group for group in groups for quantity in group.expected}
    audited_names = set[str]()
    mismatches = dict[str, _Mismatch]()
    not_checked = dict[str, str]()
    for source, values in reported:
        for quantity, value in values.items():
            if value is None and quantity not in group_by_quantity:
                continue
            group = group_by_quantity[quantity]
            expected = group.expected[quantity]
            audited_names.add(group.name)
            mismatch, unchecked_count = _compare_value(value, expected)
            if mismatch:
                figures = {"source": source, "quantity": quantity, **mismatch.figures}
                mismatches.setdefault(group.name, _Mismatch(mismatch.reason, figures))
            if unchecked_count:
                size = np.size(value)
                extent = f" in {unchecked_count:,} of {size:,} entries" if unchecked_count < size else ""
                not_checked.setdefault(quantity, f"{quantity}{extent}, as {expected.unchecked_reason}")
    audited = {group.name: group for group in groups if group.name in audited_names}
    checks = [_build_check(group, mismatches.get(name)) for name, group in audited.items()]
    return Audit(checks, list(not_checked.values()))


def _build_check(group: CheckGroup, mismatch: _Mismatch | None) -> CheckResult:
    if mismatch:
        return CheckResult(CheckType.REPORTED_VALUES, Verdict.DISAGREE, mismatch.reason, mismatch.figures, group.name)
    return CheckResult(CheckType.REPORTED_VALUES, Verdict.AGREE, group.reason, group.figures, group.name)


def _compare_value(value: object, expected: ExpectedValue) -> tuple[_Mismatch | None, int]:
    """Return the first entry that differs, and the number of unchecked entries. None, NaN and ±inf match each other."""
    reported = np.asarray(value)
    reference, tolerance = np.broadcast_arrays(expected.value, expected.tolerance)
    if reported.shape != reference.shape:
        figures = {"reported": reported.shape, "expected": reference.shape}
        return _Mismatch(CheckReason.REPORTED_SHAPE_DIFFERS, figures), 0
    if reference.dtype.kind == "U":
        reported = reported.astype(str)
        return _find_mismatch(CheckReason.REPORTED_LABEL_DIFFERS, reported != reference, reported, reference), 0

    reported = reported.astype(float)
    reference = reference.astype(float)
    is_unchecked = tolerance == np.inf
    with np.errstate(invalid="ignore"):
        is_close = np.abs(reported - reference) <= tolerance + ROUNDING_FACTOR * EPSILON * np.abs(reference) + TINY
    differs = np.where(np.isfinite(reference), ~is_close, np.isfinite(reported)) & ~is_unchecked
    mismatch = _find_mismatch(CheckReason.REPORTED_NUMBER_DIFFERS, differs, reported, reference)
    return mismatch, int(np.sum(is_unchecked & np.isfinite(reported)))


def _find_mismatch(
    reason: CheckReason, differs: NDArray[np.bool], reported: NDArray[Any], reference: NDArray[Any]
) -> _Mismatch | None:
    if not np.any(differs):
        return None
    index = tuple(np.argwhere(differs)[0].tolist())
    return _Mismatch(reason, {"index": index, "reported": reported[index].item(), "expected": reference[index].item()})
