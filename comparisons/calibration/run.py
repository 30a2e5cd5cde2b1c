"""`calibrate`: simulation-based calibration of any PyMC model, or of a study's twins."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cloudpickle
import joblib
import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph.traversal import ancestors

from bayestwin.comparisons.calibration.ranks import Calibration
from bayestwin.comparisons.calibration.replications import Experiment, PosteriorFunction, QuantitiesFunction, RankBatch
from bayestwin.comparisons.monte_carlo.check import Seed
from bayestwin.comparisons.studies.framework.running import get_settings_class, load_study
from bayestwin.models.evaluation.simulator import CannotSimulateError

REPLICATIONS = 300
_NUTS_REPLICATIONS_PER_WORKER = 100  # with fewer, starting a process costs more than it saves


def calibrate(
    model: pm.Model | str,
    replications: int = REPLICATIONS,
    *,
    posterior: PosteriorFunction | None = None,
    quantities: QuantitiesFunction | None = None,
    seed: Seed = 0,
    jobs: int | None = None,
) -> Any:
    """Run simulation-based calibration (Talts et al., 2018).

    Each replication draws parameters and data from the prior, and ranks those true parameters among draws from their
    posterior. The ranks are uniform if the posterior is correct.

    Parameters
    ----------
    model : pm.Model or str
        A PyMC model with a proper prior, or a study's name or file.
    replications : int
        The number of simulated data sets. The verdict "agree" needs at least 50.
    posterior : callable, optional
        The inference to test. It takes a dict of the simulated observed variables, and returns a claim or draws.
        By default, NUTS is tested.
    quantities : callable, optional
        It takes a dict of draws (S, ...), and returns a dict of the quantities to rank in their place.
        A mixture needs it, because the order of its components is arbitrary.
    seed : int or numpy.random.Generator
        The source of random numbers.
    jobs : int, optional
        The number of processes. By default, NUTS uses every core, and a `posterior` runs in this process.

    Returns
    -------
    Calibration or list of Calibration
        The ranks and their verdict. For a study, a list of two: the closed form's, then NUTS's.
    """
    if isinstance(model, str):
        if posterior or quantities:
            raise TypeError(f"the study '{model}' defines posterior and quantities itself; omit those arguments")
        return calibrate_study(model, {}, replications, seed, jobs)
    if not hasattr(model, "free_RVs"):
        raise TypeError(f"calibrate() takes a PyMC model or a study's name; got {type(model).__name__}")
    if not (isinstance(replications, int | np.integer) and replications >= 2):
        raise ValueError(f"replications must be an integer of at least 2; got {replications!r}")
    if posterior is not None and not callable(posterior):
        raise TypeError(
            "posterior must be a function, which takes each simulated data set and returns a claim or draws; "
            f"got {type(posterior).__name__}"
        )
    if not model.observed_RVs:
        raise ValueError("the model has no observed variable, so there are no data to simulate")
    if posterior is None and model.discrete_value_vars:
        name = model.discrete_value_vars[0].name
        raise ValueError(f"NUTS cannot sample the discrete variable '{name}'; pass a function as posterior=")

    experiment = Experiment(lambda: model, posterior, quantities, _draw_seed(seed))
    return _run_experiment(experiment, replications, jobs if _is_picklable(model) else 1)


def calibrate_study(
    study: str, overrides: Mapping[str, object], replications: int | None, seed: Seed, jobs: int | None = None
) -> list[Calibration]:
    """Calibrate both twins of a study, whose `calibration(settings, rng)` returns the arguments of `calibrate`.

    Parameters
    ----------
    study : str
        The study's name or file.
    overrides : mapping
        The settings that replace its defaults.
    replications : int or None
        The number of simulated data sets. If None, the study's number, or else `REPLICATIONS`.
    seed : int or numpy.random.Generator
        The source of random numbers.
    jobs : int, optional
        The number of processes for NUTS. By default, one for each core.

    Returns
    -------
    list of Calibration
        The closed form's calibration, then NUTS's.
    """
    module = load_study(study)
    study_seed = _draw_seed(seed)
    if not hasattr(module, "calibration"):
        raise ValueError(f"the study '{study}' has no calibration; it needs a function calibration(settings, rng)")

    def build_arguments() -> dict[str, Any]:
        settings = get_settings_class(module).from_overrides(overrides)
        return dict(module.calibration(settings, np.random.default_rng(study_seed)))

    arguments = build_arguments()
    arguments["replications"] = replications or arguments.get("replications", REPLICATIONS)
    closed_form = replace(calibrate(**arguments, seed=study_seed), twin="closed form")
    nuts_experiment = Experiment(
        create_model=lambda: build_arguments()["model"],
        posterior=None,
        quantities=arguments.get("quantities"),
        seed=_draw_seed(study_seed),
    )
    return [closed_form, _run_experiment(nuts_experiment, arguments["replications"], jobs)]


def _draw_seed(seed: Seed) -> int:
    return int(np.random.default_rng(seed).integers(2**63))


def _is_picklable(model: pm.Model) -> bool:
    """Return whether `model` can be sent to another process. A `pm.CustomDist` would lose its log density."""
    nodes = (variable.owner for variable in ancestors(model.basic_RVs) if variable.owner)
    return not any(isinstance(node.op, CustomDistRV | CustomSymbolicDistRV) for node in nodes)


def _run_experiment(experiment: Experiment, replications: int, jobs: int | None) -> Calibration:
    if experiment.posterior:
        twin = "your posterior"
        jobs = jobs or 1
        max_workers = replications
    else:
        twin = "NUTS"
        jobs = jobs or -1  # every core
        max_workers = math.ceil(replications / _NUTS_REPLICATIONS_PER_WORKER)
    worker_count = min(joblib.effective_n_jobs(jobs), max_workers)
    index_batches = [indices.tolist() for indices in np.array_split(np.arange(replications), worker_count)]
    try:
        batches = _run_batches(experiment, index_batches, jobs)
    except CannotSimulateError as error:
        raise ValueError(f"no data can be simulated from this model's prior, as {error}") from None
    ranks = np.vstack([batch.ranks for batch in batches])
    draw_counts = np.concatenate([batch.draw_counts for batch in batches])
    return Calibration(twin, batches[0].names, ranks, draw_counts, batches[0].not_checked)


def _run_batches(experiment: Experiment, index_batches: list[list[int]], jobs: int) -> list[RankBatch]:
    """Run each batch of replications in a worker. joblib cannot pickle a PyMC model, so cloudpickle does it first."""
    if len(index_batches) == 1:
        return [experiment.run(index_batches[0])]
    pickled = cloudpickle.dumps(experiment)
    return list(joblib.Parallel(jobs)(joblib.delayed(_run_pickled)(pickled, indices) for indices in index_batches))


def _run_pickled(pickled: bytes, indices: list[int]) -> RankBatch:
    experiment: Experiment = cloudpickle.loads(pickled)
    return experiment.run(indices)
