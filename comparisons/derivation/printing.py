"""Formatting a solution in textbook notation, such as `rate | y ~ Gamma(shape=19, rate=5)`, and arrays for messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from bayestwin.comparisons.derivation.distributions import Distribution, Gamma, Wishart
from bayestwin.comparisons.derivation.elimination import Factor
from bayestwin.comparisons.derivation.solution import Solution
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.models.evaluation.transforms import Block, get_columns

PARAMETER_TOLERANCE = 1e-9  # relative, between two fits of one parameter
_MAX_AXIS_LENGTH = 10  # of a vector that is printed in full; an array of k axes may have 1/k as many rows
_MAX_MESSAGE_NUMBERS = 16  # in one formula or state, within a hint or an error
_MAX_MESSAGE_ITEMS = 6  # factors or variables, in the same


@dataclass(frozen=True)
class Statement:
    """One factor as it is printed: `name | parents, data ~ family(parameters)`."""

    name: str
    parents: list[str]
    family: str
    parameters: dict[str, Array]  # the constants that are printed
    affixes: dict[str, tuple[str, str]] = field(default_factory=dict)  # the text before and after such a constant
    dependent_parameters: list[str] = field(default_factory=list)  # those that are other functions of the parents

    def format(self, data_names: Sequence[str], max_entries: int | None = None) -> str:
        """Return the line of text, conditioned on `data_names`. Arrays of over `max_entries` are abbreviated."""
        arguments = []
        for name, value in self.parameters.items():
            prefix, suffix = self.affixes.get(name, (f"{name}=", ""))
            if prefix.endswith(" + ") and not value.any():
                arguments.append(prefix.removesuffix(" + "))
            else:
                arguments.append(prefix + format_array(value, max_entries=max_entries) + suffix)
        arguments += [f"{name}=a function of {' and '.join(self.parents)}" for name in self.dependent_parameters]
        condition = _format_condition([*self.parents, *data_names])
        return f"{_format_name(self.name, data_names)}{condition} ~ {self.family}({', '.join(arguments)})"


def build_statement(factor: Factor, solution: Solution) -> Statement:
    """Return the printed form of `factor`, which is one of the factors of `solution`."""
    distribution = factor.conditional(solution.typical_state[None])
    family, parameters = distribution.describe()
    names = ", ".join(block.name for block in factor.blocks)
    if len(factor.blocks) > 1:
        names = f"({names})"
    statement = Statement(
        names + format_exponent(distribution),
        [block.name for block in factor.parents],
        family,
        {name: _reshape_parameter(name, value, factor.blocks) for name, value in parameters.items()},
    )
    if factor.scaling is not None:
        return _factor_covariance(statement, factor, solution)
    return _extract_offsets(statement, factor, solution) if factor.parents else statement


def _factor_covariance(statement: Statement, factor: Factor, solution: Solution) -> Statement:
    """Return the `statement` of a normal, with its covariance written as a multiple of its parent."""
    parent_factor = next(other for other in solution.factors if other.blocks == factor.parents)
    parent = parent_factor.conditional(solution.typical_state[None])
    assert isinstance(parent, Gamma | Wishart) and factor.scaling is not None
    parent_name = statement.parents[0] + format_exponent(parent)
    is_precision = parent.power > 0
    mean = statement.parameters["mean"]
    scaling = factor.scaling
    if isinstance(parent, Wishart):
        key = "κ"
        covariance = f"{parent_name}⁻¹" if is_precision else parent_name
        affixes = (f"covariance={covariance} / ", "")
    else:
        label = "covariance"
        if statement.family == "Normal":
            label = "variance"
            scaling = np.diag(scaling).reshape(mean.shape)
        key = f"{label} factor"
        affixes = (f"{label}=", f" / {parent_name}") if is_precision else (f"{label}={parent_name} · ", "")
    return replace(statement, parameters={"mean": mean, key: scaling}, affixes={key: affixes})


def _extract_offsets(statement: Statement, factor: Factor, solution: Solution) -> Statement:
    """Return `statement` with each parameter as a constant or as one parent plus a constant, where it is one.

    That must hold at every state in the solution's bulk.
    """
    fits = [factor.conditional(state[None]).describe()[1] for state in solution.bulk]
    scalar_parents = [block for block in factor.parents if block.size and not block.shape]
    parent_values = {"": np.zeros(len(fits))}  # the empty name stands for no parent
    parent_values |= {block.name: solution.bulk[:, block.columns[0]] for block in scalar_parents}
    has_discrete_parent = not all(block.size for block in factor.parents)  # the bulk has too few of its values

    parameters = {}
    affixes = {}
    dependent_parameters = []
    for name in statement.parameters:
        has_constant_shape = all(name in fit and fit[name].shape == fits[0][name].shape for fit in fits)
        if has_discrete_parent or not has_constant_shape:
            dependent_parameters.append(name)
            continue
        values = np.array([fit[name] for fit in fits])
        magnitudes = np.abs(values)
        for parent, parent_value in parent_values.items():
            offsets = (values.T - parent_value).T
            if np.all(np.abs(offsets - offsets[0]) <= PARAMETER_TOLERANCE * np.maximum(magnitudes, magnitudes[0])):
                key = f"{name} offset" if parent else name
                offset = np.where(np.abs(offsets[0]) > PARAMETER_TOLERANCE * magnitudes[0], offsets[0], 0)
                parameters[key] = _reshape_parameter(name, offset, factor.blocks)
                affixes[key] = (f"{name}={parent} + " if parent else f"{name}=", "")
                break
        else:
            dependent_parameters.append(name)
    return replace(statement, parameters=parameters, affixes=affixes, dependent_parameters=dependent_parameters)


def format_lines(solution: Solution, data_names: Sequence[str], is_brief: bool = False) -> list[str]:
    """Format a solution: first the variables on its grid, and then each factor given those before it.

    Parameters
    ----------
    solution : Solution
    data_names : sequence of str
        What the posterior is conditioned on.
    is_brief : bool
        Whether to abbreviate the lines for a hint, so that they show few numbers.

    Returns
    -------
    list of str
    """
    statements = [build_statement(factor, solution) for factor in solution.factors]
    sizes = [value.size for statement in statements for value in statement.parameters.values()]
    if solution.grid:
        sizes += [len(get_columns(solution.remaining_blocks))] * 2  # the mean and the sd
    max_entries = _allocate_entries(sizes) if is_brief else None
    lines = [statement.format(data_names, max_entries) for statement in statements]
    if solution.grid:
        lines.insert(0, _format_grid(solution, data_names, max_entries))
    return _truncate_items(lines, "factors") if is_brief else lines


def _format_grid(solution: Solution, data_names: Sequence[str], max_entries: int | None) -> str:
    """Return the line for the variables that are summed or integrated numerically, with their means and sds."""
    grid = solution.grid
    assert grid is not None
    blocks = solution.remaining_blocks
    names = ", ".join(_format_name(block.name, data_names) for block in blocks)
    methods = []
    if not all(block.size for block in blocks):
        methods.append(f"a sum over {grid.term_count:,} values")
    if grid.ticks:
        methods.append("quadrature")
    accuracy = f"to within {max(solution.error, 1e-12):.1g}" if grid.ticks or solution.error else "exactly"
    moments = replace(solution, factors=[]).mean_and_sd
    mean, sd = (format_array(moment[get_columns(blocks)].squeeze(), max_entries=max_entries) for moment in moments)
    return f"{names}{_format_condition(data_names)}: by {' and '.join(methods)}, {accuracy} (mean={mean}, sd={sd})"


def format_exponent(distribution: Distribution) -> str:
    """Return "²" if `distribution` is printed as that of the variable's square, and otherwise ""."""
    return "²" if isinstance(distribution, Gamma) and abs(distribution.power) == 2 else ""


def format_values(values: Mapping[str, Array]) -> str:
    """Return the `values` by variable as "a = 1, b = [2, 3]", abbreviated so that few numbers are shown."""
    max_entries = _allocate_entries([value.size for value in values.values()])
    items = [f"{name} = {format_array(value, max_entries=max_entries)}" for name, value in values.items()]
    return ", ".join(_truncate_items(items, "variables"))


def format_array(value: ArrayLike, digits: int = 6, max_entries: int | None = None) -> str:
    """Format a number, or an array as nested lists.

    Parameters
    ----------
    value : array_like
        Of a long axis, only the first two entries and the last are printed.
    digits : int
        The number of significant digits.
    max_entries : int, optional
        No more numbers than this are printed. A larger array may be shown by its shape alone.

    Returns
    -------
    str
    """
    array = np.asarray(value)
    if not array.ndim:
        return f"{float(array) + 0:.{digits}g}"  # adding 0 turns −0 into 0
    if max_entries is not None and array.size > max_entries:
        if array.ndim > 1 or max_entries < 3:
            return f"<{'×'.join(map(str, array.shape))} values>"
    elif len(array) <= _MAX_AXIS_LENGTH // array.ndim:
        return f"[{', '.join(format_array(item, digits) for item in array)}]"
    return f"[{format_array(array[0], digits)}, {format_array(array[1], digits)}, …, {format_array(array[-1], digits)}]"


def _allocate_entries(sizes: Sequence[int]) -> int:
    """Return how many entries a message may show of each array, for arrays of these `sizes`."""
    if sum(sizes) <= _MAX_MESSAGE_NUMBERS:
        return _MAX_MESSAGE_NUMBERS
    return max(_MAX_MESSAGE_NUMBERS // len(sizes), 1)


def _truncate_items(items: list[str], plural_noun: str) -> list[str]:
    """Return `items`, or if there are many, the first few and a count of the others."""
    if len(items) <= _MAX_MESSAGE_ITEMS:
        return items
    listed = items[: _MAX_MESSAGE_ITEMS - 1]
    return [*listed, f"and {len(items) - len(listed)} more {plural_noun}"]


def _format_condition(names: Sequence[str]) -> str:
    return f" | {', '.join(names)}" if names else ""


def _format_name(name: str, data_names: Sequence[str]) -> str:
    """Return `name`, marked as new data if it is also an observed variable's."""
    return f"new {name}" if name in data_names else name


def _reshape_parameter(name: str, value: Array, blocks: Sequence[Block]) -> Array:
    """Return the parameter's `value` in the variable's shape, if it has one value for each entry or each part."""
    shape = blocks[0].shape if blocks[0].shape != (1,) else ()
    if len(blocks) > 1 or name in {"covariance", "values"}:
        return value
    if name == "dof":
        return value.reshape(shape[:-2])
    return value.reshape(shape) if value.size == len(blocks[0].columns) else value.reshape(*shape, -1)
