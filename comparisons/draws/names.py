"""Names in a sampler's output: which are sampler statistics, and which are a claim's variables, in any spelling."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from xarray import DataArray

from bayestwin.comparisons.parameters.digits import is_integer_valued
from bayestwin.comparisons.parameters.layout import Array, Variable

type DrawArray = Array | DataArray
"""One variable's draws (chain, draw, ...). A DataArray may not have been loaded from its file yet."""
type EntryIndex = Mapping[str, tuple[str, tuple[Any, ...]]]
"""For each scalar's label, the name of its array and its index in one draw."""
type Role = Literal["chain", "draw", "diverging", "statistic"]
_ROLES: dict[str, Role] = {
    "chain": "chain",
    **dict.fromkeys(["draw", "iteration", "iter"], "draw"),
    **dict.fromkeys(["diverging", "divergent", "numerical_error"], "diverging"),
}
_STATISTICS = {
    *("lp", "logprior", "loglikelihood", "logjoint", "log_density", "log_weight", "logevidence"),  # Turing, and R
    *("n_steps", "is_accept", "accepted", "acceptance_rate", "step_size", "nom_step_size", "is_adapt", "tree_depth"),
    *("hamiltonian_energy", "hamiltonian_energy_error", "max_hamiltonian_energy_error"),
    *("potential_energy", "energy", "num_steps", "accept_prob", "mean_accept_prob", "adapt_state.step_size"),  # NumPyro
}
_SAVED_INDEX_NAME = re.compile(r"|unnamed:_\d+")  # pandas's name for an index that was saved as a column


class ValueSource(NamedTuple):
    """How an error message refers to the values that a claim is matched with."""

    name: str
    verb: str
    pronoun: str


SAMPLER_SOURCE = ValueSource("the draws", "have", "they")
MODEL_SOURCE = ValueSource("the model", "has", "it")


def select_by_name(
    variable: Variable, arrays: Mapping[str, DrawArray], entries: EntryIndex, source: ValueSource
) -> Array:
    """Return the draws (chain, draw, *shape) of `variable`: one of the `arrays`, or scalars that `entries` locates.

    Raise a ValueError that refers to `source` if the variable is missing or has another shape.
    """
    if variable.name in arrays:
        values = np.asarray(arrays[variable.name], dtype=float)
        if _squeeze_shape(values.shape[2:]) != _squeeze_shape(variable.shape):
            raise ValueError(
                f"'{variable.name}' has shape {variable.shape} in the claim but {values.shape[2:]} in {source.name}"
            )
        return values.reshape(values.shape[:2] + variable.shape)
    labels = _list_entry_labels(variable, entries, source)
    if missing := [label for label in labels if label not in entries]:
        candidates = difflib.get_close_matches(missing[0], entries, n=3) or list(entries)[:8]
        raise ValueError(
            f"{source.name} {source.verb} no '{variable.name}'; {source.pronoun} {source.verb} {', '.join(candidates)}"
        )
    locations = [entries[label] for label in labels]
    columns = [np.asarray(arrays[name][..., *index]) for name, index in locations]
    return np.stack(columns, axis=-1).astype(float).reshape(columns[0].shape + variable.shape)


def normalize_label(label: str) -> str:
    """Return the canonical spelling of `label`: CmdStan's "b.1.2" and ArviZ's "b[1, 2]" are both "b[1,2]"."""
    label = re.sub(r"(\.\d+)+$", lambda match: f"[{match[0][1:].replace('.', ',')}]", label.strip())
    return re.sub(r"\s*,\s*", ",", label)


def normalize_variable_name(label: str) -> str:
    """Return the case-folded name of the variable that `label` belongs to: "b" for "B[1]"."""
    return normalize_label(label).partition("[")[0].casefold()


def format_coordinate(coordinate: object) -> str:
    """Return an xarray `coordinate` as text. A MultiIndex's ("a", 1) is "a, 1"."""
    return ", ".join(map(str, coordinate)) if isinstance(coordinate, tuple) else str(coordinate)


def infer_role(name: str) -> Role | None:
    """Return the role that the column `name` has in common samplers' output, or None for a parameter.

    Stan ends such names with two underscores, and R's posterior package starts them with a dot.
    """
    name = name.strip().casefold()
    normalized = re.sub(r"[\s-]+", "_", name).strip("._")
    if normalized in _ROLES:
        return _ROLES[normalized]
    is_statistic = name.endswith("__") or normalized in _STATISTICS or _SAVED_INDEX_NAME.fullmatch(normalized)
    return "statistic" if is_statistic else None


def count_divergences(columns: Mapping[Any, DrawArray]) -> dict[str, int]:
    """Return the count in each of the `columns` that flags divergences. A non-integer column is a parameter."""
    counts = {}
    for name in columns:
        if infer_role(str(name)) != "diverging":
            continue
        flags = np.asarray(columns[name])
        if flags.dtype.kind not in "biuf":
            flags = np.isin(np.strings.lower(flags.astype(str)), ["true", "1", "1.0"])
        flags = np.nan_to_num(flags.astype(float))
        if is_integer_valued(flags):
            counts[str(name)] = int(np.count_nonzero(flags))
    return counts


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _list_entry_labels(variable: Variable, entries: EntryIndex, source: ValueSource) -> list[str]:
    """Return the labels that `entries` should have for `variable`. A table's indices may start at 0 or at 1."""
    if not variable.shape:
        expected = normalize_label(variable.name)
        matches = [label for label in entries if label.casefold() == expected.casefold()]
        return matches if len(matches) == 1 else [expected]
    zero_label = f"{variable.name}[{','.join('0' * len(variable.shape))}]"
    base = 0 if zero_label in entries else 1
    labels = [f"{variable.name}[{','.join(str(i + base) for i in index)}]" for index in np.ndindex(variable.shape)]
    entry_count = sum(label.startswith(variable.name + "[") for label in entries)
    if entry_count not in {0, len(labels)}:
        raise ValueError(f"'{variable.name}' has {len(labels)} entries in the claim but {entry_count} in {source.name}")
    return labels
