"""Formatting for output: text that is safe to print in a terminal, strict JSON, and phrases for messages."""

import difflib
import itertools
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

_MAX_LISTED_ROWS = 10
_MAX_LISTED_NAMES = 12
# The C0 and C1 control codes, and Unicode's bidirectional embeddings, overrides and isolates.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: object) -> str:
    """Return `str(text)` with each control character, which a terminal would interpret, as a visible escape."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], str(text))


def to_json_types(value: object) -> Any:
    """Return `value` in JSON's types: arrays and tuples as lists, keys as strings, and NaN and infinity as None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def to_json(value: object) -> str:
    """Return `value` as indented, standard JSON, in which a number that is not finite is null."""
    return json.dumps(to_json_types(value), indent=1, allow_nan=False)


def suggest_name(unknown_name: str, valid_names: Sequence[str]) -> str:
    """Return a phrase that suggests the closest of the `valid_names` to `unknown_name`, or else lists the first few."""
    names_by_key = {name.casefold(): name for name in valid_names}
    close_keys = difflib.get_close_matches(unknown_name.casefold(), names_by_key, n=1)
    if close_keys:
        return f"did you mean '{names_by_key[close_keys[0]]}'?"
    ellipsis = ", …" if len(valid_names) > _MAX_LISTED_NAMES else ""
    return f"choose from {', '.join(valid_names[:_MAX_LISTED_NAMES])}{ellipsis}"


def format_rows(rows: Collection[int]) -> str:
    """Return the first of the row numbers `rows` as a phrase, such as "rows 3, 7", with the count of the rest."""
    noun = "row" if len(rows) == 1 else "rows"
    numbers = ", ".join(map(str, itertools.islice(rows, _MAX_LISTED_ROWS)))
    remainder = f" and {len(rows) - _MAX_LISTED_ROWS:,} more" if len(rows) > _MAX_LISTED_ROWS else ""
    return f"{noun} {numbers}{remainder}"
