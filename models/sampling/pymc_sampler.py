"""PyMC's own NUTS, which needs no other library and propagates the model's exceptions."""

from typing import Any

import numpy as np
import pymc as pm

from bayestwin.models.numerics.arrays import Array
from bayestwin.models.sampling.run import STATS, Run, SamplerSettings, increase_target_accept, stack_chains
from bayestwin.models.sampling.target import Target, shorten_index_errors

_PYMC_STAT_NAMES = {"tree_depth": "depth", "n_steps": "tree_size", "lp": "model_logp"}


class PymcSampler:
    """PyMC's NUTS on `target`, with these `settings` and with seeds from `rng`.

    Of nutpie's `options`, only `maxdepth` has a counterpart here.
    """

    def __init__(
        self, target: Target, rng: np.random.Generator, settings: SamplerSettings, options: dict[str, Any]
    ) -> None:
        unsupported = sorted(options.keys() - {"maxdepth"})
        if unsupported:
            raise TypeError(
                f"PyMC's own NUTS samples this model, as nutpie is not installed or cannot check its indices, "
                f"and it has no option '{unsupported[0]}'"
            )
        self._model = target.build_unconstrained_model(settings.start)
        self._rng = rng
        self._settings = settings
        self._target_accept = settings.target_accept
        self._nuts_options = {"max_treedepth": options["maxdepth"]} if options else {}

    @shorten_index_errors()
    def sample(self, draws: int) -> Run:
        """Return `draws` draws of new chains. If too many diverge, later runs have a higher `target_accept`."""
        settings = self._settings
        starts, step = pm.init_nuts(
            init="jitter+adapt_diag" if settings.jitter else "adapt_diag",
            chains=settings.chains,
            model=self._model,
            random_seed=self._rng.integers(2**30, size=settings.chains).tolist(),
            quiet=True,
            target_accept=self._target_accept,
            **self._nuts_options,
        )
        run = stack_chains([self._run_chain(step, start, draws) for start in starts])
        if run.needs_smaller_steps:
            self._target_accept = increase_target_accept(self._target_accept)
        return run

    def _run_chain(self, step: pm.NUTS, state: dict[str, Array], draws: int) -> tuple[Array, dict[str, Array]]:
        """Return points (draws, P) and their statistics. `pm.sample` would run this loop, but it catches Ctrl-C."""
        step.setup_chain(np.random.default_rng(self._rng.integers(2**63)), self._settings.tune, draws)
        step.reset_tuning()
        for _ in range(self._settings.tune):
            state, _ = step.step(state)
        step.stop_tuning()
        points = np.empty((draws, len(state["point"])))
        stats: dict[str, list[float]] = {name: [] for name in STATS}
        for index in range(draws):
            state, (draw_stats,) = step.step(state)
            points[index] = state["point"]
            for name, values in stats.items():
                values.append(draw_stats[_PYMC_STAT_NAMES.get(name, name)])
        return points, {name: np.array(values) for name, values in stats.items()}
