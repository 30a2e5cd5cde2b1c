"""Validation of an estimator's settings. Each error names the setting, what is allowed and what was received."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def require_choice(name: str, value: object, choices: Collection[str | None], *classes: type) -> None:
    """Raise `ValueError` unless the `value` of setting `name` is among the `choices`, or an instance of `classes`."""
    if isinstance(value, classes) or _is_choice(value, choices):
        return
    allowed = [*map(repr, choices), *(f"a {allowed_class.__name__}" for allowed_class in classes)]
    raise ValueError(f"{name} must be one of {', '.join(allowed)}; got {value!r}")


def require_count(name: str, value: object, max_value: float = math.inf, *, allow_auto: bool = True) -> None:
    """Raise `ValueError` unless the `value` of setting `name` is an integer from 1 to `max_value`.

    With `allow_auto`, the string "auto" is valid too.
    """
    if isinstance(value, Integral) and 1 <= int(value) <= max_value:
        return
    if allow_auto and _is_choice(value, ["auto"]):
        return
    limits = f"from 1 to {max_value}" if max_value < math.inf else "of at least 1"
    alternative = ", or 'auto'" if allow_auto else ""
    raise ValueError(f"{name} must be an integer {limits}{alternative}; got {value!r}")


def require_number(name: str, value: object, *, positive: bool = False) -> None:
    """Raise `ValueError` unless the `value` of setting `name` is finite and at least 0, or above 0 if `positive`."""
    if isinstance(value, Real) and 0 <= float(value) < math.inf and (value != 0 or not positive):
        return
    limit = "above 0" if positive else "of at least 0"
    raise ValueError(f"{name} must be a finite number {limit}; got {value!r}")


def _is_choice(value: object, choices: Collection[str | None]) -> bool:
    """Return whether `value` is among the `choices`. The type test keeps `in` from comparing an array elementwise."""
    return isinstance(value, str | None) and value in choices
