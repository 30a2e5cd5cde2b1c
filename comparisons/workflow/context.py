"""The input of the workflow's steps: a PyMC model, its posterior draws, and the quantities computed from both."""

import functools
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pymc as pm
from arviz_base import from_dict
from numpy.typing import ArrayLike, NDArray
from xarray import DataArray, DataTree

from bayestwin.comparisons.draws.draws import extract_arrays
from bayestwin.comparisons.monte_carlo.nuts_check import FREE_VARIABLES_GROUP
from bayestwin.comparisons.parameters.layout import Array, Layout, Values, merge_chains, split_chains
from bayestwin.comparisons.reporting.section import thin_draws
from bayestwin.comparisons.result import ALPHA
from bayestwin.comparisons.workflow.counterparts import Counterparts
from bayestwin.comparisons.workflow.pointwise import PointwiseModel
from bayestwin.models.evaluation.simulator import CannotSimulateError

MAX_ROWS = 2000  # of an observed variable; above this, the steps use a random sample
PRIOR_DRAWS = 1000
REDUCED_MAX_DRAWS = 2000  # for a study or a mixture, whose steps mostly describe the fit
_MIN_DRAWS = 1000  # PSIS needs about this many
_MAX_DRAWS = 4000
_MAX_ARRAY_SIZE = 1_200_000  # draws times observed values, for which each step takes a fraction of a second


@dataclass(frozen=True)
class DisplayOptions:
    """The user's names and units for a model's values, which the report and the saved draws use."""

    column_names: list[str] | None = None  # of the observed variable
    offset: float = 0.0  # added to observed and simulated values
    to_user_units: Callable[[Values], Values] = dict  # converts the parameters
    dims: Mapping[str, list[str]] = field(default_factory=dict)  # ArviZ's dimension names, by variable
    coords: Mapping[str, ArrayLike] = field(default_factory=dict)  # ArviZ's coordinates, by dimension


@dataclass(frozen=True)
class WorkflowContext:
    """A model with its posterior draws, and the cached quantities that the steps share.

    An array of shape (S, ...) has the draws of all chains along its first axis. N counts the observations.

    Attributes
    ----------
    model : PointwiseModel
        The model, restricted to at most `MAX_ROWS` rows of each observed variable.
    draws : DataTree
        The posterior draws, thinned.
    diagnostic_draws : DataTree
        The same draws, thinned less, because few draws cannot show that the ESS is high enough.
    rng : numpy.random.Generator
        The source of random numbers for every step.
    exact : Counterparts or None
        The model's closed form, if it has one.
    exact_loo : array of shape (N,) or None
        log p(yᵢ | y₋ᵢ) from a formula, to compare with PSIS-LOO.
    sort_key : array of shape (N,) or None
        The values by which residuals are sorted to test for autocorrelation. By default, the fitted values.
    display : DisplayOptions
        The user's names and units.
    alpha : float
        The false-alarm rate of each comparison with a closed form.
    has_reliable_draws : bool
        Whether the draws passed their diagnostics. If not, the steps skip those comparisons.
    """

    model: PointwiseModel
    draws: DataTree
    diagnostic_draws: DataTree
    rng: np.random.Generator
    exact: Counterparts | None = None
    exact_loo: Array | None = None
    sort_key: Array | None = None
    display: DisplayOptions = field(default_factory=DisplayOptions)
    alpha: float = ALPHA
    has_reliable_draws: bool = True

    @classmethod
    def from_draws(
        cls,
        model: pm.Model,
        draws: DataTree,
        rng: np.random.Generator,
        max_draws: int = _MAX_DRAWS,
        *,
        exact: Counterparts | None = None,
        exact_loo: Array | None = None,
        sort_key: Array | None = None,
        display: DisplayOptions | None = None,
        alpha: float = ALPHA,
    ) -> Self:
        """Subsample the rows of `model` using `rng`, and thin `draws` to at most `max_draws`.

        The keyword arguments become the attributes of the same names.
        """
        pointwise_model = PointwiseModel(model, MAX_ROWS, rng)
        if pointwise_model.rows and exact_loo is not None:
            row_mask = next(iter(pointwise_model.rows.values()))
            exact_loo = exact_loo[row_mask]
        cell_count = sum(data.size for data in pointwise_model.data.values())
        draw_count = np.clip(_MAX_ARRAY_SIZE // max(cell_count, 1), _MIN_DRAWS, max_draws)
        chain_count = draws["posterior"].sizes["chain"]
        return cls(
            model=pointwise_model,
            draws=thin_draws(draws, draw_count // chain_count),
            diagnostic_draws=thin_draws(draws, _MAX_DRAWS // chain_count),
            rng=rng,
            exact=exact,
            exact_loo=exact_loo,
            sort_key=sort_key,
            display=display or DisplayOptions(),
            alpha=alpha,
        )

    @property
    def chain_count(self) -> int:
        return int(self.draws["posterior"].sizes["chain"])

    @functools.cached_property
    def values(self) -> Values:
        """The draws (S, ...) of the free variables."""
        return merge_chains(self._get_free_draws(self.draws))

    @property
    def diagnostic_values(self) -> Values:
        """The free variables (chain, draw, ...) in `diagnostic_draws`."""
        return self._get_free_draws(self.diagnostic_draws)

    @functools.cached_property
    def log_likelihoods(self) -> Values:
        """The log-likelihood (S, ...) of each observation, by observed variable."""
        return self.model.compute_log_likelihood(self.values)

    @functools.cached_property
    def pointwise_log_likelihood(self) -> Array:
        """The `log_likelihoods` of all observed variables as one matrix, (S, N)."""
        draw_count = len(self.log_prior)
        blocks = [terms.reshape(draw_count, -1) for terms in self.log_likelihoods.values()]
        return np.hstack([np.empty((draw_count, 0)), *blocks])

    @property
    def observation_labels(self) -> list[str]:
        """The label of each column of `pointwise_log_likelihood`, such as `y[3]`. It indexes the full data."""
        labels = []
        for name, terms in self.log_likelihoods.items():
            indices = np.argwhere(np.ones(terms.shape[1:]))
            if name in self.model.term_masks and terms.ndim > 1:
                indices[:, 0] = np.flatnonzero(self.model.term_masks[name])[indices[:, 0]]
            labels += [f"{name}{index or ''}" for index in indices.tolist()]
        return labels

    def locate_observation(self, column: int) -> tuple[str, NDArray[np.bool_]]:
        """Return the observed variable of a `column` of `pointwise_log_likelihood`, and its mask in the full data."""
        for name, terms in self.log_likelihoods.items():
            if column < terms[0].size:
                mask = np.arange(terms[0].size).reshape(terms[0].shape) == column
                if name not in self.model.term_masks or not mask.ndim:
                    return name, mask
                subsample_mask = self.model.term_masks[name]
                full_mask = np.zeros((len(subsample_mask), *mask.shape[1:]), dtype=bool)
                full_mask[subsample_mask] = mask
                return name, full_mask
            column -= terms[0].size
        raise IndexError(column)

    @functools.cached_property
    def log_priors(self) -> Values:
        """The log density (S,) of each prior that power scaling varies."""
        return self.model.compute_log_prior(self.values)

    @property
    def log_prior(self) -> Array:
        """The sum of `log_priors`, (S,)."""
        return sum(self.log_priors.values(), np.zeros(self.chain_count * self.draws["posterior"].sizes["draw"]))

    @functools.cached_property
    def replicated_data(self) -> Values | str:
        """The posterior predictive data sets (S, ...), or a clause that says why none can be simulated."""
        return self._simulate_or_explain(lambda: self.model.simulate(self.values, self.rng))

    @functools.cached_property
    def prior_draws(self) -> Values | str:
        """Prior draws of the free and the observed variables, or a clause that says why none can be simulated."""
        return self._simulate_or_explain(lambda: self.model.draw_prior_predictive(PRIOR_DRAWS, self.rng))

    @functools.cached_property
    def tree(self) -> DataTree:
        """ArviZ's DataTree, with the groups and dimensions that `az.summary`, `az.loo` and `az.compare` expect."""
        groups = {
            "posterior": self.display.to_user_units(extract_arrays(self.draws)),
            "sample_stats": extract_arrays(self.draws, "sample_stats") if "sample_stats" in self.draws else {},
            "observed_data": self._add_offset(self.model.data),
        }
        if not isinstance(self.replicated_data, str):
            groups["posterior_predictive"] = split_chains(self._add_offset(self.replicated_data), self.chain_count)
        if not isinstance(self.prior_draws, str):
            names = [str(name) for name in self.draws["posterior"].data_vars if name not in self.model.data]
            parameters = self.model.draw_variables(names, self.prior_draws, self.rng)
            groups["prior"] = self.display.to_user_units(split_chains(parameters, 1))
            groups["prior_predictive"] = split_chains(self._add_offset(self.prior_draws), 1)
        groups = {name: group for name, group in groups.items() if group}
        dims = self._dims
        tree: DataTree = from_dict(groups, dims=dims, coords=self._coords)

        if self.log_priors:
            tree["log_prior"] = from_dict({"log_prior": split_chains(self.log_priors, self.chain_count)})["log_prior"]
        if self.log_likelihoods:
            row_dims = {
                name: dims[name][: terms.ndim - 1] for name, terms in self.log_likelihoods.items() if name in dims
            }
            log_likelihoods = split_chains(self.log_likelihoods, self.chain_count)
            tree["log_likelihood"] = from_dict({"log_likelihood": log_likelihoods}, dims=row_dims)["log_likelihood"]
        return tree

    @functools.cached_property
    def diagnostic_tree(self) -> DataTree:
        """The posterior in `diagnostic_draws`, with the units and labels of `tree`."""
        values = self.display.to_user_units(extract_arrays(self.diagnostic_draws))
        tree: DataTree = from_dict({"posterior": values}, dims=self._dims, coords=self._coords)
        return tree

    def get_column_names(self, name: str) -> list[str]:
        """Return the column names of the observed variable `name`. If it has several axes, the last is the columns."""
        if self.display.column_names:
            return self.display.column_names
        data = self.model.data[name]
        if data.ndim < 2:
            return [name]
        return [f"{name}[:, {column}]" for column in range(data.shape[-1])]

    def to_tables(self, name: str, datasets: Array) -> Array:
        """Reshape `datasets` (S, ...) of the observed variable `name` to (S, rows, columns)."""
        return np.asarray(datasets, dtype=float).reshape(len(datasets), -1, len(self.get_column_names(name)))

    @property
    def _dims(self) -> dict[str, list[str]]:
        variables = self.draws["posterior"].data_vars
        dims = {
            str(name): [str(dim) for dim in array.dims[2:]]
            for name, array in variables.items()
            if name not in self.model.data
        }
        return {**dims, **self.display.dims}

    @property
    def _coords(self) -> dict[str, ArrayLike]:
        posterior_coords = self.draws["posterior"].coords
        coords = {str(dim): array.values for dim, array in posterior_coords.items() if dim not in {"chain", "draw"}}
        return {**coords, **self.display.coords}

    def _get_free_draws(self, tree: DataTree) -> Values:
        values = extract_arrays(tree, FREE_VARIABLES_GROUP if FREE_VARIABLES_GROUP in tree else "posterior")
        return {name: values[name] for name in self.model.free_names}

    def _add_offset(self, values: Values) -> Values:
        """Return the observed variables in `values`, in the user's units. With no offset, integers stay integers."""
        offset = self.display.offset
        return {name: values[name] + offset if offset else values[name] for name in self.model.data}

    def _simulate_or_explain(self, simulate: Callable[[], Values]) -> Values | str:
        if not self.model.data:
            return "it has no observed variable"
        try:
            return simulate()
        except CannotSimulateError as error:
            return str(error)


def select_scalars(tree: DataTree, max_count: int = sys.maxsize, excluded: Collection[str] = ()) -> dict[str, Array]:
    """Return the draws (chain, draw) of the entries that vary in the posterior of `tree`, by label.

    If there are more than `max_count`, take each variable's first entry, then each one's second, and so on.
    The variables in `excluded` are skipped.
    """
    variables = {str(name): array for name, array in tree["posterior"].data_vars.items() if name not in excluded}
    entries = [_list_entries(name, array, max_count) for name, array in variables.items()]
    indices = [(variable, entry) for variable, pairs in enumerate(entries) for entry in range(len(pairs))]
    selected = sorted(indices, key=lambda index: index[1])[:max_count]
    return dict(entries[variable][entry] for variable, entry in sorted(selected))


def _list_entries(name: str, array: DataArray, max_count: int) -> list[tuple[str, Array]]:
    """Return the label and the draws (chain, draw) of the first `max_count` entries that are free and vary."""
    values = np.asarray(array.values, dtype=float)
    is_free = Layout.from_examples({name: values[0, :20]}).variables[0].free_mask
    is_varying = np.ptp(values, axis=(0, 1)) > 0
    coordinates = [array[dim].values for dim in array.dims[2:]]
    entries = []
    for index in np.argwhere(is_free & is_varying)[:max_count]:
        subscript = ", ".join(str(labels[i]) for labels, i in zip(coordinates, index, strict=True))
        label = f"{name}[{subscript}]" if subscript else name
        entries.append((label, values[:, :, *index]))
    return entries
