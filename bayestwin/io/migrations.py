"""Converting a stored regression of format version 1, 2 or 3 to the current fields.

Those versions had one basis family for all inputs. A text column had one input for each of its indicators, which was
centred and scaled like any other input.
"""

from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat
from scipy.linalg import block_diag, rq

from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.analytic.regression.basis import FAMILIES
from bayestwin.analytic.regression.formula.expressions import format_term


class _LegacyModel(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _LegacyColumn(_LegacyModel):
    name: str
    kind: str
    levels: list[str] = []
    baseline: bool = True  # whether the first level had no indicator

    @property
    def input_count(self) -> int:
        """The number of inputs that the column had: its indicators if it is text, and otherwise 1."""
        return len(self.levels) - int(self.baseline) if self.kind == "text" else 1


class _LegacyBasis(_LegacyModel):
    """Each list has one entry for each input."""

    family: str
    counts: list[NonNegativeInt]
    curved: list[bool]
    centre: list[float]
    half_width: list[PositiveFloat]
    intercept: bool

    def get_family(self, index: int) -> str:
        return self.family if self.curved[index] else "linear"


class _LegacyRegression(_LegacyModel):
    columns: list[_LegacyColumn]
    y: str
    basis: _LegacyBasis
    mean: list[float]
    root: list[list[float]]


def migrate_regression(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert a regression of format version 1 to 3. Its weights are mapped linearly, so predictions do not change.

    Parameters
    ----------
    fields
        The parsed fit.json.

    Returns
    -------
    dict
        The `fields`, with those of `StoredRegression` added or replaced.
    """
    legacy = _LegacyRegression.model_validate(fields)
    basis = legacy.basis
    input_counts = [column.input_count for column in legacy.columns]
    if {len(basis.counts), len(basis.curved), len(basis.centre), len(basis.half_width)} != {sum(input_counts)}:
        raise ValueError("the basis does not match the columns")
    posterior_sizes = {len(legacy.mean), len(legacy.root), *map(len, legacy.root)}
    if basis.family not in FAMILIES or posterior_sizes != {sum(basis.counts) + int(basis.intercept)}:
        raise ValueError("the posterior does not match the basis")

    starts = np.cumsum([0, *input_counts[:-1]]).tolist()
    inputs = []
    blocks = [np.eye(int(basis.intercept))]
    for column, start in zip(legacy.columns, starts, strict=True):
        if column.kind == "text":
            input_fields, block = _migrate_text_column(column, start, basis)
        else:
            input_fields, block = _migrate_numeric_input(start, basis)
        inputs.append({"expression": format_term(column.name)} | input_fields)
        blocks.append(block)
    weight_map = block_diag(*blocks)  # (new weights, old weights)

    # The mapped factor is rectangular. Zero columns make it wide, so that its RQ decomposition gives a square triangle.
    padding = np.zeros((len(weight_map), len(weight_map)))
    covariance_factor, _ = rq(np.hstack([padding, weight_map @ to_floats(legacy.root)]), mode="economic")
    return fields | {
        "response": format_term(legacy.y),
        "inputs": inputs,
        "products": [[(index, 0)] for index in range(len(inputs))],
        "intercept": basis.intercept,
        "mean": (weight_map @ legacy.mean).tolist(),
        "root": covariance_factor.tolist(),
    }


def _migrate_numeric_input(index: int, basis: _LegacyBasis) -> tuple[dict[str, Any], Array]:
    """Return the new fields of the old input at `index`, and the identity matrix, as its weights do not change."""
    input_fields = {
        "family": basis.get_family(index),
        "count": basis.counts[index],
        "centre": basis.centre[index],
        "half_width": basis.half_width[index],
    }
    return input_fields, np.eye(basis.counts[index])


def _migrate_text_column(column: _LegacyColumn, start: int, basis: _LegacyBasis) -> tuple[dict[str, Any], Array]:
    """Return the fields of a text `column`'s new input, and the matrix from its old weights to its new ones.

    Its old inputs begin at index `start`. Each level gets one weight: the old weighted basis functions, summed there.
    """
    level_count = len(column.levels)
    indicators = np.eye(level_count)[int(column.baseline) :]
    function_values = [np.empty((0, level_count))]  # each is (functions, levels)
    for index, indicator in enumerate(indicators, start):
        if basis.counts[index]:
            scaled = (indicator - basis.centre[index]) / basis.half_width[index]
            function_values.append(FAMILIES[basis.get_family(index)](scaled, basis.counts[index]))
    input_fields = {"family": "levels", "count": level_count, "centre": 0, "half_width": 1, "levels": column.levels}
    return input_fields, np.vstack(function_values).T
