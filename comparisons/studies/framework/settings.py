"""A study's settings: their declaration with defaults and bounds, and the validation of new values."""

from collections.abc import Mapping
from typing import Any, Self, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bayestwin.text import suggest_name

_ERROR_MESSAGES = {  # by pydantic's error code. The fields are that error's context
    "int_type": "it should be an integer",
    "int_parsing": "it should be an integer",
    "int_from_float": "it should be an integer",
    "float_type": "it should be a number",
    "float_parsing": "it should be a number, with a point for its decimals",
    "finite_number": "it should be a finite number",
    "bool_type": "it should be true or false",
    "bool_parsing": "it should be true or false",
    "string_type": "it should be text",
    "literal_error": "it should be {expected}",
    "enum": "it should be {expected}",
    "greater_than": "it should be greater than {gt}",
    "greater_than_equal": "it should be greater than or equal to {ge}",
    "less_than": "it should be less than {lt}",
    "less_than_equal": "it should be less than or equal to {le}",
    "missing": "it needs more values, with commas between them",
    "too_short": "it needs at least {min_length} value",
    "too_long": "it takes at most {max_length} values",
    "value_error": "{error}",
    "assertion_error": "{error}",
}


class SettingError(ValueError):
    """An unknown setting, or a value that it cannot take."""


def setting(default: object, meaning: str, **bounds: float) -> Any:
    """Declare one field of a study's `Settings`.

    Parameters
    ----------
    default : object
        The value to use unless the user sets another.
    meaning : str
        The description that `bayestwin compare --list` shows.
    **bounds : float
        Any of `gt`, `ge`, `lt` and `le`: greater than, at least, less than and at most.

    Returns
    -------
    pydantic.fields.FieldInfo
        The field, to assign to an annotated class attribute.
    """
    constraints: dict[str, Any] = bounds
    return Field(default, description=meaning, **constraints)


class StudySettings(BaseModel):
    """The base class of a study's `Settings`. Each field is one `setting`; as text, a tuple is comma-separated."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, validate_default=True, extra="forbid")

    @classmethod
    def from_overrides(cls, overrides: Mapping[str, object]) -> Self:
        """Return the settings with `overrides`, as values or text, in place of the defaults. Raise `SettingError`."""
        values = {}
        for name, value in overrides.items():
            if name not in cls.model_fields:
                hint = suggest_name(name, list(cls.model_fields)) if cls.model_fields else "this study has none"
                raise SettingError(f"there is no setting '{name}'; {hint}")
            annotation = cls.model_fields[name].annotation
            if isinstance(value, bool) and annotation in {int, float}:
                raise SettingError(f"{name} cannot be {value}: it should be a number")
            values[name] = _to_tuple(value) if get_origin(annotation) is tuple else value
        try:
            return cls(**values)
        except ValidationError as error:
            details = error.errors()[0]
            problem = _describe_error(details)
            if not details["loc"]:  # the error concerns several settings together
                raise SettingError(problem) from None
            name = str(details["loc"][0])
            text = format_setting(overrides.get(name, details["input"]))
            raise SettingError(f"{name} cannot be '{text}': {problem}") from None

    @property
    def are_defaults(self) -> bool:
        """Whether every setting has its default value."""
        return all(getattr(self, name) == field.default for name, field in type(self).model_fields.items())


def format_setting(value: object) -> str:
    """Return `value` as it is written after `--set NAME=`."""
    if isinstance(value, tuple | list):
        return ",".join(map(format_setting, value))
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _describe_error(error: Mapping[str, Any]) -> str:
    """Return a clause for one of pydantic's errors: that in `_ERROR_MESSAGES`, or else pydantic's own message."""
    if error["type"] not in _ERROR_MESSAGES:
        return str(error["msg"])
    context = {name: format_setting(value) for name, value in error.get("ctx", {}).items()}
    return _ERROR_MESSAGES[error["type"]].format(**context)


def _to_tuple(value: Any) -> tuple[object, ...]:
    """Convert comma-separated text, a sequence or a single value to a tuple."""
    entries = value.strip("()[] ").split(",") if isinstance(value, str) else value
    return tuple(entries) if hasattr(entries, "__len__") else (entries,)
