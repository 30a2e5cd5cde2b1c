"""Draws in a DataFrame: which rows are posterior draws, of which chain, and in what order."""

import math
import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype
from xarray import DataArray, Dataset

from bayestwin.comparisons.draws.diagnostics import CONVERGENCE
from bayestwin.comparisons.draws.names import infer_role
from bayestwin.comparisons.parameters.digits import is_integer_valued

ROW_SELECTION_COLUMNS = {"stepsize__", "log_g__", "lp_approx__", ".log_weight"}
"""The columns, besides chain and draw numbers, that determine which rows are posterior draws."""
_MIN_CONSTANT_STEP_SIZE_DRAWS = 20  # in a row, after warm-up: during it, Stan changes the step size at every draw
_GROUPS = r"(?:warmup_)?(?:posterior|prior)(?:_predictive)?|(?:warmup_)?sample_stats(?:_prior)?|log_likelihood"
_TUPLE_NAME = re.compile(rf"\((?:'({_GROUPS})', )?'([^']*)'[,)].*")


def parse_column_name(column: object) -> str:
    """Return the name in a `column` label, which ArviZ may write as a tuple such as ("posterior", "b[0]", "Choate").

    A column of any group but the posterior gets the suffix of a sampler statistic, unless it flags divergences.
    """
    match = _TUPLE_NAME.fullmatch(str(column))
    if not match:
        return str(column)
    group, name = match.groups()
    return name if group in {None, "posterior"} or infer_role(name) == "diverging" else f"{group}.{name}__"


def normalize_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with string column names, and with any index of chain or draw numbers as its first columns."""
    if table.empty:
        raise ValueError("there are no draws")
    table = table.set_axis(list(map(parse_column_name, table.columns)), axis=1)
    if not table.columns.is_unique:
        raise ValueError(f"more than one column is called '{table.columns[table.columns.duplicated()][0]}'")
    if not any(infer_role(str(name)) in {"chain", "draw"} for name in table.index.names):
        return table.reset_index(drop=True)
    return table.drop(columns=table.index.names, errors="ignore").reset_index().rename(columns=str)


def find_index_columns(table: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Return the column of `table` that labels chains, in a list of at most one, and those that number draws.

    A column with such a name is a parameter if its values are not labels or counters.
    """

    def is_integer_column(name: str) -> bool:
        return is_numeric_dtype(table[name]) and is_integer_valued(to_array(table[name]))

    candidates = [name for name in table if infer_role(name) == "chain"]
    chain_columns = [name for name in candidates if is_integer_column(name) or not is_numeric_dtype(table[name])][:1]
    min_chain_length = table.groupby(chain_columns).size().min() if chain_columns else len(table)
    min_distinct = min(CONVERGENCE.min_draws, min_chain_length)
    candidates = [name for name in table if infer_role(name) == "draw"]
    draw_columns = [name for name in candidates if is_integer_column(name) and not table[name].nunique() < min_distinct]
    if table[chain_columns + draw_columns].isna().any(axis=None):
        raise ValueError("some rows have no chain or draw number")
    return chain_columns, draw_columns


def to_array(column: pd.Series) -> NDArray[Any]:
    """Return `column` as an array: of floats, with NaN for missing values, unless it is not numeric."""
    return np.asarray(column.to_numpy(dtype=float, na_value=np.nan) if is_numeric_dtype(column) else column)


def convert_long_table(table: pd.DataFrame, chain_columns: list[str], draw_columns: list[str]) -> Dataset | None:
    """Invert xarray's `Dataset.to_dataframe()`, or return None if `table` does not have that long format.

    It has a row for each combination of `chain_columns`, `draw_columns` and the other dimensions' labels. A variable
    is repeated along the dimensions that it lacks.
    """
    if not (chain_columns and draw_columns and table.duplicated(chain_columns + draw_columns).any()):
        return None
    sample_dims = {*chain_columns, draw_columns[0]}
    dims: list[str] = []
    for name in table:
        if math.prod(table[dims].nunique()) < len(table):
            dims.append(name)
    if math.prod(table[dims].nunique()) != len(table) or not sample_dims < set(dims):
        return None

    dataset: Dataset = table.set_index(dims).to_xarray().reindex({dim: table[dim].unique() for dim in dims})
    variable_dims = [dim for dim in dims if dim not in sample_dims]
    for name, array in list(dataset.data_vars.items()):
        values = DataArray(array.variable)  # without coordinates, which differ along a dimension
        broadcast_dims = [dim for dim in variable_dims if values.broadcast_equals(values.isel({dim: 0}))]
        dataset[name] = array.isel(dict.fromkeys(broadcast_dims, 0), drop=True)

    # The table lists dimensions in the order in which any variable first has them, which may not be each one's own.
    dims_by_name = {name: [dim for dim in variable_dims if dim in dataset[name].dims] for name in dataset.data_vars}
    for name, array_dims in dims_by_name.items():
        other_dim_lists = [other_dims for other_dims in dims_by_name.values() if other_dims != array_dims]
        if any(dim in other_dims for dim in array_dims[:-1] for other_dims in other_dim_lists):
            raise ValueError(f"a long table does not say in which order '{name}' has its axes; give ArviZ's DataTree")
    return dataset.rename({chain_columns[0]: "chain", draw_columns[0]: "draw"}).sortby("draw")


def index_rows_by_chain(table: pd.DataFrame, chain_columns: list[str], draw_columns: list[str]) -> NDArray[np.intp]:
    """Return the positions (chain, draw) of the posterior draws in `table`, truncated to the shortest chain.

    Without `chain_columns` there is one chain, and without `draw_columns` the rows are in order.
    """
    if ".log_weight" in table and table[".log_weight"].nunique() > 1:
        raise ValueError("these draws have unequal weights ('.log_weight'); give unweighted draws")
    if draw_columns and table.duplicated(chain_columns + draw_columns).any():
        problem = "the same chain and draw numbers" if chain_columns else "the same draw number, and no 'chain' column"
        raise ValueError(f"some rows have {problem}")
    keys = table[[name for name in table if name in ROW_SELECTION_COLUMNS]].reset_index(drop=True)
    keys["chain"] = table[chain_columns[0]].to_numpy() if chain_columns else 0
    keys["draw"] = table[draw_columns[0]].to_numpy() if draw_columns else keys.index
    if "lp_approx__" in table:  # Pathfinder resamples, and only adjacent duplicates lower the ESS
        keys["draw"] = pd.util.hash_array(to_array(table["lp_approx__"]))
    chains = _select_posterior_rows(keys.sort_values(["chain", "draw"], kind="stable")).groupby("chain")
    draw_count = int(chains.size().min()) if chains.ngroups else 0
    return np.asarray(chains.head(draw_count).index, dtype=np.intp).reshape(chains.ngroups, draw_count)


def _select_posterior_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` without Stan's warm-up, and without the mean that its variational method writes as a first row."""
    if "log_g__" in table:
        table = table[(table["log_g__"] != 0) | table.duplicated("chain")]
    if "stepsize__" in table:
        run_ids = (table["stepsize__"] != table["stepsize__"].shift()).cumsum()
        is_after_warmup = run_ids.groupby(run_ids).transform("size") >= _MIN_CONSTANT_STEP_SIZE_DRAWS
        if is_after_warmup.any():
            table = table[is_after_warmup]
    return table
