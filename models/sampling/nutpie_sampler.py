"""The fallback sampler: nutpie, which runs models that JAX cannot, but takes longer to compile."""

import functools
from typing import Any

import numpy as np
import nutpie
import pytensor
from nutpie.compile_pymc import CompiledPyMCModel
from pytensor.compile import SharedVariable

from bayestwin.models.sampling.run import STATS, Run, SamplerSettings, increase_target_accept
from bayestwin.models.sampling.target import Target

_NUTPIE_STAT_NAMES = {"tree_depth": "depth", "lp": "logp"}


class NutpieSampler:
    """nutpie's NUTS on `target`, with these `settings` and with seeds from `rng`. `options` go to `nutpie.sample`."""

    def __init__(
        self, target: Target, rng: np.random.Generator, settings: SamplerSettings, options: dict[str, Any]
    ) -> None:
        compiled, data = _compile_target(target, tuple(settings.start), bool(settings.jitter))
        self._compiled = compiled.with_data(**{name: variable.get_value() for name, variable in data.items()})
        self._rng = rng
        self._options: dict[str, Any] = {
            "chains": settings.chains,
            "tune": settings.tune,
            "target_accept": settings.target_accept,
            "progress_bar": False,
            **options,
        }

    def sample(self, draws: int) -> Run:
        """Return `draws` draws of new chains. If too many diverge, later runs have a higher `target_accept`."""
        seed = int(self._rng.integers(2**32))
        try:  # when blocking, nutpie catches Ctrl-C and returns the draws so far
            sampler = nutpie.sample(self._compiled, draws=draws, seed=seed, blocking=False, **self._options)
        except AttributeError as error:
            raise TypeError(f"settings besides tune, target_accept and start must be nutpie's ({error})") from error
        try:
            tree = sampler.wait()
        except KeyboardInterrupt:
            sampler.cancel()
            raise
        stats = {name: tree["sample_stats"][_NUTPIE_STAT_NAMES.get(name, name)].values for name in STATS}
        run = Run(tree["posterior"]["point"].values, stats)
        if run.needs_smaller_steps:
            self._options["target_accept"] = increase_target_accept(self._options["target_accept"])
        return run


@functools.lru_cache(maxsize=1)  # calibration samples one target with hundreds of data sets
def _compile_target(
    target: Target, start: tuple[float, ...], has_jitter: bool
) -> tuple[CompiledPyMCModel, dict[str, SharedVariable]]:
    """Return the compiled model, and the target's data by their names in it, which must be unique."""
    data = {f"data_{index}": variable for index, variable in enumerate(target.data)}
    renamed_data = {
        variable: pytensor.shared(variable.get_value(), name, shape=variable.type.shape)
        for name, variable in data.items()
    }
    model = target.build_unconstrained_model(np.array(start), renamed_data)
    compiled = nutpie.compile_pymc_model(model, jitter_rvs=set(model.free_RVs) if has_jitter else set())
    used_names = {variable.name for variable in compiled.shared_var_keys}
    return compiled, {name: variable for name, variable in data.items() if name in used_names}
