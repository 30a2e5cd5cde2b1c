"""A sampler's draws, converted from any container to arrays (chain, draw, ...) and matched to a claim's variables."""

import math
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from xarray import DataArray, Dataset, DataTree

from bayestwin.comparisons.claim import UNNAMED
from bayestwin.comparisons.draws import tables
from bayestwin.comparisons.draws.axes import is_draw_axis_first, split_interleaved_chains
from bayestwin.comparisons.draws.diagnostics import CONVERGENCE
from bayestwin.comparisons.draws.names import (
    SAMPLER_SOURCE,
    DrawArray,
    EntryIndex,
    ValueSource,
    count_divergences,
    format_coordinate,
    infer_role,
    normalize_label,
    normalize_variable_name,
    select_by_name,
)
from bayestwin.comparisons.parameters.digits import is_integer_valued
from bayestwin.comparisons.parameters.layout import Array, Layout, split_variables

_AXES_SUGGESTION = "give (chain, draw, parameter), or (chain, draw, ...) by name, as NumPyro's group_by_chain=True does"
_STAN_COLUMNS = ["lp__", "accept_stat__", "stepsize__", "treedepth__", "n_leapfrog__", "divergent__", "energy__"]


@dataclass(frozen=True)
class Draws:
    """A sampler's output, as arrays by variable.

    Attributes
    ----------
    variables : mapping of arrays (chain, draw, ...)
        The parameters' draws.
    divergences : int
        The number of divergent transitions, over all chains.
    coordinates : mapping, optional
        For each variable, the labels along each axis after chain and draw.
    extras : mapping of arrays (chain, draw, ...)
        Sampler statistics such as Stan's lp__, which are matched by name and never by order.
    has_unnamed_axes : bool
        Whether the container did not name the leading axes, so that `select` must infer them.
    source : ValueSource
        How error messages refer to these values.
    """

    variables: Mapping[str, DrawArray]
    divergences: int = 0
    coordinates: Mapping[str, list[list[str]]] | None = None
    extras: Mapping[str, DrawArray] = field(default_factory=dict)
    has_unnamed_axes: bool = False
    source: ValueSource = SAMPLER_SOURCE

    @classmethod
    def from_container(cls, source: Any) -> Draws:
        """Convert `source`, which is any container that `check` takes: xarray's, a DataFrame, a dict or an array."""
        if isinstance(source, Draws):
            return source
        if hasattr(source, "data_vars"):
            return cls._from_xarray(source)
        if hasattr(source, "columns"):
            return cls._from_table(source.to_pandas() if hasattr(type(source), "to_pandas") else source)
        if isinstance(source, Mapping):
            return cls._from_arrays({str(name): np.asarray(value) for name, value in source.items()})
        if hasattr(source, "to_dataset") and "draw" in {*source.dims, *source.coords}:  # one variable, from az.extract
            draws = cls._from_xarray(source.to_dataset(name=UNNAMED))
            coordinates = {str(source.name): (draws.coordinates or {})[UNNAMED]}
            return replace(draws, coordinates=coordinates, extras={str(source.name): draws.variables[UNNAMED]})
        array = np.asarray(source)
        if array.dtype.kind == "f" and _has_stan_columns(array):
            return cls._from_stan_array(array)
        return cls._from_arrays({UNNAMED: array})

    @classmethod
    def _from_arrays(cls, arrays: Mapping[str, Array]) -> Draws:
        """Convert `arrays` by name, each (chain, draw, ...) or (draw, ...)."""
        divergence_counts = count_divergences(arrays)
        parameter_names = [name for name in arrays if not _is_sampler_statistic(name, divergence_counts)]
        shapes = [arrays[name].shape for name in parameter_names or arrays]
        if not (shapes and all(shapes)):
            raise ValueError(f"these are not arrays of draws; {_AXES_SUGGESTION}")
        lacks_chain_axis = len({shape[:2] for shape in shapes}) > 1 or len(shapes[0]) == 1
        if lacks_chain_axis:
            has_unequal_chains = len(set(shapes)) > 1 and shapes[0][0] < CONVERGENCE.min_draws
            if len({shape[0] for shape in shapes}) > 1 or has_unequal_chains:
                raise ValueError("every variable's draws must start with the same (chain, draw) axes")
            arrays = {name: array[None] for name, array in arrays.items()}
        draws = cls._from_named_arrays(arrays, parameter_names, divergence_counts)
        return replace(draws, has_unnamed_axes=True)

    @classmethod
    def _from_stan_array(cls, array: Array) -> Draws:
        """Convert cmdstanpy's `array`: (draw, chain, column), or (draw, column) with the chains concatenated."""
        array = array.reshape(len(array), -1, array.shape[-1])
        array = array.swapaxes(0, 1) if len(array) > array.shape[1] else array
        statistics, points = np.split(array.reshape(-1, array.shape[2]), [len(_STAN_COLUMNS)], axis=1)
        table = pd.DataFrame(statistics, columns=_STAN_COLUMNS)
        rows = tables.index_rows_by_chain(table.assign(chain=table.index // array.shape[1]), ["chain"], [])
        return cls({UNNAMED: points[rows]}, int(table["divergent__"].to_numpy()[rows].sum()))

    @classmethod
    def _from_xarray(cls, source: DataTree | Dataset) -> Draws:
        """Convert ArviZ's DataTree, or its posterior group alone."""
        groups = getattr(source, "children", {})
        posterior = groups.get("posterior", source)
        arrays = {
            str(name): _move_sample_axes_first(array)
            for name, array in posterior.data_vars.items()
            if _get_sample_dims(array)
        }
        if not arrays:
            raise ValueError("the draws need a posterior group with chain and draw dimensions")
        warmup_count = int(posterior.attrs.get("num_draws_warmup", 0))  # cmdstanpy sets it if warm-up is included
        if warmup_count and warmup_count + posterior.attrs.get("num_draws_sampling", 0) == posterior.sizes["draw"]:
            arrays = {name: array[:, warmup_count:] for name, array in arrays.items()}
        coordinates = {
            name: [list(map(format_coordinate, posterior[dim].values)) for dim in _get_variable_dims(posterior[name])]
            for name in arrays
        }
        has_sample_stats = "sample_stats" in groups
        divergence_counts = count_divergences(groups["sample_stats"].data_vars if has_sample_stats else arrays)
        counts_in_posterior = {} if has_sample_stats else divergence_counts
        parameter_names = [name for name in arrays if not _is_sampler_statistic(name, counts_in_posterior)]
        return replace(cls._from_named_arrays(arrays, parameter_names, divergence_counts), coordinates=coordinates)

    @classmethod
    def _from_table(cls, table: pd.DataFrame) -> Draws:
        """Convert a `table` with one row for each draw, or xarray's long format."""
        table = tables.normalize_table(table)
        chain_columns, draw_columns = tables.find_index_columns(table)
        dataset = tables.convert_long_table(table, chain_columns, draw_columns)
        if dataset is not None:
            return cls._from_xarray(dataset)
        rows = tables.index_rows_by_chain(table, chain_columns, draw_columns)
        arrays = {name: tables.to_array(table[name])[rows] for name in table}
        divergence_counts = count_divergences(arrays)
        statistic_columns = [name for name in table if infer_role(name) == "statistic"]
        excluded = {*chain_columns, *draw_columns, *divergence_counts, *statistic_columns}
        parameter_names = [
            name for name in table if name not in excluded and table[name].infer_objects().dtype.kind in "biuf"
        ]
        draws = cls._from_named_arrays(arrays, parameter_names, divergence_counts)
        return replace(draws, has_unnamed_axes=not chain_columns)

    @classmethod
    def _from_named_arrays(
        cls, arrays: Mapping[str, DrawArray], parameter_names: list[str], divergence_counts: Mapping[str, int]
    ) -> Draws:
        """Partition `arrays` into the `variables`, which `parameter_names` lists, and the `extras`."""
        variables = {name: arrays[name] for name in parameter_names}
        extras = {name: array for name, array in arrays.items() if name not in variables}
        return cls(variables, max(divergence_counts.values(), default=0), extras=extras)

    @property
    def arrays(self) -> dict[str, DrawArray]:
        """All arrays that a claim may name: the `variables` and the `extras`."""
        return {**self.variables, **self.extras}

    @property
    def _is_unnamed(self) -> bool:
        return list(self.variables) == [UNNAMED]

    def select(self, layout: Layout) -> dict[str, Array]:
        """Match the draws to a claim's variables: by name, or by order if either has no names.

        Parameters
        ----------
        layout : Layout
            The claim's variables.

        Returns
        -------
        dict of arrays (chain, draw, *shape)
            The draws of each variable of `layout`.
        """
        if not self.has_unnamed_axes:
            return self._match_variables(layout)
        shape = next(iter(self.arrays.values())).shape
        try:
            values = self._match_variables(layout)
        except ValueError as error:
            values = self._match_as_single_chain(layout, error, shape)
        first_length, second_length = next(iter(values.values())).shape[:2]
        is_transposed = is_draw_axis_first(values)
        has_only_two_axes = second_length > 1 and all(array.ndim == 2 for array in self.arrays.values())
        if has_only_two_axes and (is_transposed or second_length < CONVERGENCE.min_draws <= first_length):
            raise ValueError(f"the axes {shape} could be (draw, chain) or (draw, parameter); {_AXES_SUGGESTION}")
        if is_transposed:
            values = {name: value.swapaxes(0, 1) for name, value in values.items()}
        chain_count = len(next(iter(values.values())))
        return split_interleaved_chains(values) if chain_count == 1 else values

    def _match_as_single_chain(self, layout: Layout, error: ValueError, shape: tuple[int, ...]) -> dict[str, Array]:
        """Match arrays of this `shape` as (draw, ...), after matching them as (chain, draw, ...) raised `error`."""
        if shape[0] >= CONVERGENCE.min_draws:
            variables = {name: array[None] for name, array in self.variables.items()}
            extras = {name: array[None] for name, array in self.extras.items()}
            try:
                return Draws(variables, extras=extras)._match_variables(layout)
            except ValueError as single_chain_error:
                error = single_chain_error if len(shape) == 2 else error
        if shape[0] == 1 or (shape[0] < CONVERGENCE.min_draws and not self._is_unnamed):
            raise error
        raise ValueError(f"{error}, with axes {shape}; {_AXES_SUGGESTION}") from None

    def _match_variables(self, layout: Layout) -> dict[str, Array]:
        """Return the draws of each variable of `layout`, taking the leading axes as (chain, draw)."""
        arrays = self.arrays
        available_names = {normalize_variable_name(name) for name in (self.extras if self._is_unnamed else arrays)}
        has_all_names = all(normalize_variable_name(name) in available_names for name in layout.names)
        size = sum(math.prod(np.shape(value)[2:]) for value in self.variables.values())
        if layout.names == [UNNAMED]:  # which may also be a real name
            use_order = not has_all_names or size == len(layout.free_mask)
        else:
            use_order = not has_all_names and self._is_unnamed
        if use_order:
            return self._match_by_order(layout, size)
        entries = {} if all(name in arrays for name in layout.names) else self._index_entries(layout)
        return {variable.name: select_by_name(variable, arrays, entries, self.source) for variable in layout.variables}

    def _match_by_order(self, layout: Layout, size: int) -> dict[str, Array]:
        """Assign the `size` entries of all `variables` to those of `layout`, in order."""
        claimed_size = len(layout.free_mask)
        if size != claimed_size:
            message = f"the claim has {claimed_size} parameters but {self.source.name} {self.source.verb} {size}"
            suggestion = f"; name the claim's parameters from {list(self.variables)[:8]}"
            raise ValueError(message if self._is_unnamed else message + suggestion)
        names = list(self.variables)
        is_single_matrix = len(layout.variables[0].shape) > 1 and len(set(map(normalize_variable_name, names))) == 1
        if is_single_matrix:  # Stan lists a matrix by columns
            names.sort(key=lambda name: [int(index) for index in re.findall(r"\d+", name)])
        arrays = [np.asarray(self.variables[name], dtype=float) for name in names]
        blocks = [array.reshape(*array.shape[:2], math.prod(array.shape[2:])) for array in arrays]
        shapes = {variable.name: variable.shape for variable in layout.variables}
        return split_variables(np.concatenate(blocks, axis=2), shapes)

    def _index_entries(self, layout: Layout) -> EntryIndex:
        """Index the scalars of the variables that `layout` names; or of all, for the error, if one is absent."""
        claimed_names = set(map(normalize_variable_name, layout.names))
        arrays = {name: value for name, value in self.arrays.items() if normalize_variable_name(name) in claimed_names}
        if not claimed_names <= set(map(normalize_variable_name, arrays)):
            arrays = self.arrays
        entries = {}
        for name, value in arrays.items():
            shape = np.shape(value)[2:]
            axis_labels = (self.coordinates or {}).get(name) or [list(map(str, range(length))) for length in shape]
            for index in np.ndindex(shape):
                subscript = ",".join(labels[i] for labels, i in zip(axis_labels, index, strict=True))
                entries[normalize_label(f"{name}[{subscript}]" if shape else name)] = (name, index)
        return entries


def extract_arrays(tree: DataTree, group: str = "posterior") -> dict[str, Array]:
    """Return one `group` of ArviZ's `tree` as NumPy arrays (chain, draw, ...), by variable."""
    return {str(name): array.values for name, array in tree.children[group].data_vars.items()}


def _is_sampler_statistic(name: str, divergence_counts: Mapping[str, int]) -> bool:
    """Return whether the array `name` is not a parameter.

    A name such as "energy" counts as a statistic only if the same container has the `divergence_counts` too.
    """
    if name.endswith("__") or name in divergence_counts:
        return True
    return bool(divergence_counts) and infer_role(name) == "statistic"


def _get_sample_dims(array: DataArray) -> tuple[Hashable, ...]:
    """Return the dimensions of `array` that count draws, or () if it holds none.

    `az.extract` stacks chain and draw into one dimension, and selecting one chain leaves only draw.
    """
    if "draw" in array.dims:
        return ("chain", "draw") if "chain" in array.dims else ("draw",)
    return tuple(array.coords["draw"].dims) if {"chain", "draw"} <= set(array.coords) else ()


def _get_variable_dims(array: DataArray) -> list[Hashable]:
    """Return the dimensions of one draw of `array`."""
    sample_dims = _get_sample_dims(array)
    return [dim for dim in array.dims if dim not in sample_dims]


def _move_sample_axes_first(array: DataArray) -> DrawArray:
    """Return `array` as (chain, draw, ...), without loading its values where possible."""
    dims = _get_sample_dims(array)
    if len(dims) == 2 and len(set(array.dims)) == array.ndim:
        return array.transpose(*dims, ...)
    values = np.moveaxis(array.values, [array.dims.index(dim) for dim in dims], range(len(dims)))
    if "draw" in dims:
        return values if len(dims) == 2 else values[None]
    table = pd.DataFrame({name: array.coords[name].values for name in ("chain", "draw")})
    return values[tables.index_rows_by_chain(table, ["chain"], ["draw"])]


def _has_stan_columns(array: Array) -> bool:
    """Return whether the last axis of `array` starts with Stan's seven NUTS columns, as in cmdstanpy's `draws()`."""
    if array.ndim not in {2, 3} or array.shape[-1] <= len(_STAN_COLUMNS) or not array.size:
        return False
    columns = np.moveaxis(array[..., : len(_STAN_COLUMNS)], -1, 0)
    _, acceptance, step_size, tree_depth, leapfrog_count, divergent, _ = columns
    is_in_range = (acceptance >= 0) & (acceptance <= 1) & (step_size > 0)
    is_in_range &= np.isin(divergent, [0, 1]) & (leapfrog_count >= tree_depth)
    return (
        bool(is_in_range.all())
        and is_integer_valued(tree_depth)
        and is_integer_valued(leapfrog_count)
        and not is_integer_valued(acceptance)
    )
