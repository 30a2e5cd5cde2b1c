"""A model as a JAX function: the same density, with none of the data inside it."""

import jax
import numpy as np
import pymc as pm
import pytest

from bayestwin.models.sampling.target import Target
from bayestwin.models.sampling.translation import translate


@pytest.mark.parametrize("seed", range(2))
def test_the_density_is_pytensors_and_the_data_are_arguments(seed):
    rng = np.random.default_rng(seed)
    factor = np.tril(rng.normal(size=(3, 3)), -1) + np.diag([1, 2, 3])
    counts = 4321 + np.arange(5)
    with pm.Model() as model:
        effects = pm.MvNormal("effects", np.ones(3), chol=pm.HalfNormal("size", 1.2345) * factor)
        pm.MvNormal("fixed", effects, factor @ factor.T)
        pm.Poisson("counts", 4000 * pm.math.exp(effects[[0, 1, 2, 0, 1]]), observed=counts)
    target = Target(model)
    log_density, read_data = translate(target)
    point = rng.normal(size=7)
    with jax.enable_x64():
        assert log_density(point, read_data()) == pytest.approx(target.log_density_at(point), rel=1e-12)
        program = jax.jit(log_density).lower(point, read_data()).as_text()
    assert not any(word in program for word in ("4321", "1.2345", "4.000000e+03", "trsm", "triangular_solve"))
