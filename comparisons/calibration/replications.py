"""A calibration's replications: draw parameters and data from the prior, sample the posterior, and rank."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
from arviz_stats.base import array_stats

from bayestwin.comparisons import distributions
from bayestwin.comparisons.claim import Claim, FittedEstimator, Posterior, SupportsClaim
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.draws.names import normalize_variable_name
from bayestwin.comparisons.monte_carlo.nuts_check import list_claimed_variables
from bayestwin.comparisons.parameters.layout import Array, Layout, Values, Variable, merge_chains, split_chains
from bayestwin.comparisons.verify import create_claim_for_model
from bayestwin.models.evaluation.graphs import is_random
from bayestwin.models.evaluation.model_graph import add_data
from bayestwin.models.evaluation.simulator import Simulator
from bayestwin.models.sampling.nuts import start_nuts
from bayestwin.models.sampling.target import Target

type PosteriorFunction = Callable[[dict[str, Array]], object]
"""A function from the observed variables, by name, to a claim or a sampler's draws."""
type QuantitiesFunction = Callable[[Values], Values]
"""A function from draws (S, ...) of the variables to draws (S, ...) of the quantities to rank."""

LOG_LIKELIHOOD = "log-likelihood"
_RANKED_DRAWS = 63  # independent draws to rank among: more would add little power
_THINNING_FACTOR = 2  # autocorrelation times between ranked draws: correlated draws would mimic a narrow posterior
_MIN_CHAIN_LENGTH = 8  # from which an ESS can be estimated
_EXAMPLE_DRAWS = 20  # from the prior, to detect which entries are free
_TIE_TOLERANCE = 1e-12  # relative: values that are nearer than this differ only by rounding
_TUNING_STEPS = 250  # few, because there are hundreds of data sets
_INITIAL_CHAIN_LENGTH = 4 * _RANKED_DRAWS
_EXTENDED_CHAIN_LENGTH = 4 * _INITIAL_CHAIN_LENGTH
_MAX_PRINTED_VALUES = 10  # of each observed variable, in an exception's note


class RankBatch(NamedTuple):
    """The ranks from some of a calibration's replications."""

    names: list[str]
    ranks: Array  # (replication, quantity)
    draw_counts: Array  # (replication,)
    not_checked: list[str]


@dataclass(frozen=True)
class Experiment:
    """All that a worker process needs to run replications."""

    create_model: Callable[[], pm.Model]
    posterior: PosteriorFunction | None  # None for NUTS
    quantities: QuantitiesFunction | None
    seed: int

    def run(self, indices: list[int]) -> RankBatch:
        """Run the replications with these `indices`, and return their ranks.

        Each replication has a separate random stream, so the result does not depend on the number of workers.
        """
        model = self.create_model()
        simulator = Simulator(model)
        deterministic_names = [variable.name for variable in model.deterministics if not is_random(variable, model)]
        prior_draws = simulator.sample_prior(_EXAMPLE_DRAWS, np.random.default_rng([self.seed, 0]))
        examples = simulator.compute_variables(simulator.free_names + deterministic_names, prior_draws.parameters)
        shapes = {name: value.shape[1:] for name, value in examples.items()}
        sampler = _UserSampler(self.posterior, model, shapes) if self.posterior else _NutsSampler(model, simulator.data)

        ranks = []
        draw_counts = []
        quantities = None
        for index in indices:
            rng = np.random.default_rng([self.seed, index + 1])
            true_parameters, datasets = simulator.sample_prior(1, rng)
            data = {name: value[0] for name, value in datasets.items()}
            try:
                draws = sampler.sample(data, rng)
                if quantities is None:  # the first draws show which variables the posterior covers
                    covered = {name: examples[name] for name in draws}
                    quantities = _RankedQuantities(simulator, covered, self.quantities, sampler.is_joint)
                series = quantities.evaluate(draws, data)
                draw_count = _RANKED_DRAWS if sampler.is_independent else _count_independent_draws(series)
                if draw_count < _RANKED_DRAWS // 2 and isinstance(sampler, _NutsSampler):
                    series = quantities.evaluate(sampler.extend_chain(), data)
                    draw_count = _count_independent_draws(series)
            except Exception as error:
                with np.printoptions(threshold=_MAX_PRINTED_VALUES):
                    error.add_note(f"This was in replication {index}, whose simulated data are {data}.")
                raise
            true_variables = simulator.compute_variables(list(draws), true_parameters | datasets)
            true_values = quantities.evaluate({name: value[None] for name, value in true_variables.items()}, data)
            ranks.append(_compute_ranks(true_values[0, 0], series, draw_count, rng))
            draw_counts.append(draw_count)
        assert quantities is not None
        return RankBatch(quantities.names, np.array(ranks), np.array(draw_counts), quantities.not_checked)


class _RankedQuantities:
    """Each free entry of the variables, or of the user's `quantities`, and last the log-likelihood.

    The log-likelihood depends on the data. So it exposes a posterior that ignores them, which no parameter's rank can.
    """

    def __init__(
        self, simulator: Simulator, examples: Values, quantities: QuantitiesFunction | None, is_joint: bool
    ) -> None:
        self._simulator = simulator
        self._quantities = quantities or dict
        self._layout = Layout.from_examples(
            {name: np.asarray(value) for name, value in self._quantities(examples).items()}
        )
        missing_names = [name for name in simulator.free_names if name not in examples]
        self._has_log_likelihood = is_joint and not missing_names
        self.names = list(self._layout.labels)
        self.not_checked: list[str] = []
        if self._has_log_likelihood:
            self.names.append(LOG_LIKELIHOOD)
        else:
            cause = f"it omits {', '.join(missing_names)}" if missing_names else "only marginals are claimed"
            self.not_checked.append(f"whether the posterior uses the data at all, as {cause}")

    def evaluate(self, draws: Values, data: Values) -> Array:
        """Return the quantities (chain, draw, quantity) at `draws` (chain, draw, ...), given the observed `data`."""
        values = merge_chains(draws)
        columns = [self._layout.flatten(self._quantities(values))]
        if self._has_log_likelihood:
            columns.append(self._simulator.sum_data_terms(add_data(values, data))[:, None])
        if np.isnan(columns[0]).any():
            raise ValueError("the posterior's draws include NaN, which cannot be ranked")
        chain_count, chain_length = next(iter(draws.values())).shape[:2]
        return np.hstack(columns).reshape(chain_count, chain_length, -1)


def _count_independent_draws(series: Array) -> int:
    """Return how many draws of `series` (chain, draw, quantity) are nearly independent, up to `_RANKED_DRAWS`."""
    total = series.shape[0] * series.shape[1]
    is_varying = (series != series[:1, :1]).any(axis=(0, 1))
    if series.shape[1] < _MIN_CHAIN_LENGTH or not is_varying.any():
        return min(total, _RANKED_DRAWS)
    finite = np.nan_to_num(np.moveaxis(series[..., is_varying], 2, 0))
    ess = min(np.nan_to_num(array_stats.ess(finite, method="bulk"), nan=1).min(), total)
    return int(np.clip(ess / _THINNING_FACTOR, 1, _RANKED_DRAWS))


def _compute_ranks(true_values: Array, series: Array, draw_count: int, rng: np.random.Generator) -> Array:
    """Return the ranks of `true_values` (Q,) among `draw_count` evenly spaced draws of `series`, scaled to (0, 1).

    Ties are broken at random.
    """
    draws = series.reshape(-1, len(true_values))
    stride = len(draws) // draw_count
    draws = draws[len(draws) - 1 - np.arange(draw_count) * stride]
    is_tied = np.isclose(draws, true_values, rtol=_TIE_TOLERANCE, atol=0)
    is_below = ~(draws >= true_values) & ~is_tied  # an impossible draw's NaN log-likelihood counts as lowest
    jitter = rng.random(len(true_values)) * (is_tied.sum(axis=0) + 1)
    return np.asarray((is_below.sum(axis=0) + jitter) / (draw_count + 1))


class _UserSampler:
    """Draws from the user's function `posterior`. `shapes` are those of the model's variables and Deterministics."""

    def __init__(self, posterior: PosteriorFunction, model: pm.Model, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._posterior = posterior
        self._model = model
        self._shapes = shapes
        # These two describe the latest draws.
        self.is_independent = True
        self.is_joint = True

    def sample(self, data: Values, rng: np.random.Generator) -> Values:
        """Return posterior draws (chain, draw, ...) given `data`, by variable. A claim is sampled with `rng`."""
        output = self._posterior(dict(data))
        self.is_independent = _is_claim(output)
        if self.is_independent:
            return self._sample_claim(create_claim_for_model(output, self._model), rng)
        return self._convert_draws(output)

    def _sample_claim(self, claim: Claim, rng: np.random.Generator) -> Values:
        if not claim.can_draw:
            raise ValueError("calibration needs draws, so a claim must have a sampler, or family='normal'")
        self.is_joint = claim.marginal_factors is None or len(claim.layout.labels) == 1
        draws = claim.draw(_RANKED_DRAWS, rng)
        names = list_claimed_variables(claim, self._model)
        for name in names:
            if name not in self._shapes:
                role = "observed" if self._model[name] in self._model.observed_RVs else "random Deterministic"
                raise ValueError(f"calibration ranks parameters, but the claim is about the {role} '{name}'")
        shapes = {name: self._shapes[name] for name in names}
        if all(name in draws for name in names):
            return split_chains({name: _reshape_draws(name, draws[name], shapes[name]) for name in names}, 1)
        return Draws(split_chains(draws, 1)).select(_build_layout(shapes))

    def _convert_draws(self, output: object) -> Values:
        if output is None:
            raise TypeError("posterior(data) returned None; it must return a claim or draws")
        draws = Draws.from_container(output)
        stems = set(map(normalize_variable_name, draws.arrays))
        free_names = [variable.name for variable in self._model.free_RVs]
        names = [name for name in self._shapes if normalize_variable_name(name) in stems]
        if not names or set(free_names) <= set(names):
            names = free_names
        return draws.select(_build_layout({name: self._shapes[name] for name in names}))


class _NutsSampler:
    """Draws from one NUTS chain for each data set. The data are shared variables, so the model compiles only once."""

    is_independent = False
    is_joint = True

    def __init__(self, model: pm.Model, example_data: Values) -> None:
        model = copy.copy(model)
        model.rvs_to_values = dict(model.rvs_to_values)
        self._data = {name: pytensor.shared(np.array(value), name) for name, value in example_data.items()}
        for variable in model.observed_RVs:
            model.rvs_to_values[variable] = variable.type.filter_variable(self._data[variable.name])
        self._target = Target(model)
        self._free_names = [variable.name for variable in model.free_RVs]

    def sample(self, data: Values, rng: np.random.Generator) -> Values:
        """Return posterior draws (1, draw, ...) given `data`, by variable, using `rng`."""
        for name, value in data.items():
            self._data[name].set_value(np.array(value))
        self._sampler = start_nuts(self._target, rng, chains=1, tune=_TUNING_STEPS)
        return self._target.compute_variables(self._free_names, self._sampler.sample(_INITIAL_CHAIN_LENGTH).points)

    def extend_chain(self) -> Values:
        """Return a longer run on the latest data, for a chain that mixes slowly."""
        return self._target.compute_variables(self._free_names, self._sampler.sample(_EXTENDED_CHAIN_LENGTH).points)


def _is_claim(output: object) -> bool:
    if isinstance(output, Mapping):
        return any(map(distributions.is_frozen, output.values()))
    return distributions.is_frozen(output) or isinstance(output, Claim | Posterior | FittedEstimator | SupportsClaim)


def _reshape_draws(name: str, draws: Array, shape: tuple[int, ...]) -> Array:
    if np.size(draws[0]) != np.prod(shape, dtype=int):
        raise ValueError(f"'{name}' has shape {shape} in the model, but {np.shape(draws)[1:]} in the claim")
    return np.reshape(draws, (len(draws), *shape))


def _build_layout(shapes: Mapping[str, tuple[int, ...]]) -> Layout:
    return Layout(tuple(Variable(name, shape) for name, shape in shapes.items()))
