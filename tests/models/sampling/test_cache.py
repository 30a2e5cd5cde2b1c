"""The cache of compiled code is private, bounded and never needed, and the user's JAX settings stay as they are."""

import os
import subprocess
import sys

import jax
import numpy as np
import pymc as pm
import pytest

from bayestwin.models.sampling import cache
from bayestwin.models.sampling.jax_sampler import JaxSampler
from bayestwin.models.sampling.nuts import start_nuts
from bayestwin.models.sampling.target import Target

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the directory is moved with XDG_CACHE_HOME")

USER_PROGRAM = """
import importlib, os, pkgutil
from pathlib import Path
import jax

def get_settings():
    return dict(jax.config.values), {name: os.environ[name] for name in os.environ if name.startswith(("JAX", "XLA"))}

def list_cache_entries():
    return sorted(Path(os.environ["XDG_CACHE_HOME"]).glob("bayestwin/*"))

initial_settings = get_settings()
import bayestwin
for module in pkgutil.walk_packages(bayestwin.__path__, "bayestwin."):
    if module.name != "bayestwin.__main__":
        importlib.import_module(module.name)
assert get_settings() == initial_settings

import pymc as pm, pytensor
from scipy import stats
from bayestwin.comparisons import calibrate, run_workflow, verify
with pm.Model() as model:
    pm.Normal("y", pm.Normal("x"), 1, observed=[1.0, 1.0, 2.0])
assert verify({"x": stats.norm(1, 0.5)}, model, resolution=0.3).verdict == "agree"
run_workflow(model)
calibrate(model, 20)
assert get_settings() == initial_settings
assert jax.numpy.ones(1).dtype == "float32"

entries = list_cache_entries()
assert entries
jax.jit(lambda x: jax.lax.fori_loop(0, 9, lambda _, y: jax.numpy.linalg.inv(y), x))(jax.numpy.eye(3))
assert list_cache_entries() == entries

# The user's own use of PyTensor's JAX backend still gets the float64 that PyTensor sets up.
x = pytensor.tensor.dvector()
assert pytensor.function([x], x + 1e-12, mode="JAX")([1.0])[0] == 1 + 1e-12
assert get_settings() != initial_settings
"""


@pytest.mark.long
def test_the_users_jax_settings_and_functions_are_untouched(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    process = subprocess.run([sys.executable, "-c", USER_PROGRAM], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "bayestwin"


def add_with_cache(increment):
    argument = np.float32(1)
    return cache.compile_with_cache(jax.jit(lambda x: x + increment).trace(argument))(argument)


def test_a_stored_function_is_loaded_without_compiling(directory, monkeypatch):
    directory.mkdir(mode=0o755)
    assert add_with_cache(1) == 2
    assert directory.stat().st_mode & 0o777 == 0o700
    monkeypatch.delattr(jax.stages.Lowered, "compile")
    assert add_with_cache(1) == 2
    with pytest.raises(AttributeError, match="compile"):
        add_with_cache(2)


def test_functions_that_differ_in_one_entry_of_a_large_constant_have_different_entries(directory):
    increments = np.arange(5000, dtype="float32")
    assert add_with_cache(increments)[2500] == 2501
    assert add_with_cache(np.where(increments == 2500, 0, increments))[2500] == 1


def test_models_that_differ_only_in_a_long_index_have_different_entries(directory):
    for seed in range(2):
        groups = np.random.default_rng(seed).integers(3, size=2000)
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("means", shape=3)[groups], observed=np.linspace(0, 1, 2000))
        assert isinstance(start_nuts(Target(model), np.random.default_rng(0), tune=0).sampler, JaxSampler)
    assert len(list(directory.iterdir())) == 4


def test_a_damaged_entry_is_replaced(directory):
    add_with_cache(1)
    (entry,) = directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:20])
    assert add_with_cache(1) == 2
    assert entry.stat().st_size > 20


def test_the_least_recently_used_entry_is_evicted(directory, monkeypatch):
    add_with_cache(1)
    (first,) = directory.iterdir()
    add_with_cache(2)
    (second,) = set(directory.iterdir()) - {first}
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    add_with_cache(1)
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * first.stat().st_size)
    add_with_cache(3)
    assert first.exists()
    assert not second.exists()


def test_a_directory_that_cannot_be_created_is_not_needed(directory):
    directory.touch()
    assert add_with_cache(1) == 2


def test_the_users_own_cache_directory_is_used_instead(directory, tmp_path):
    program = "import jax; from bayestwin.models.sampling import cache; cache.compile_with_cache(jax.jit(abs).trace(1))"
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "user"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)
    assert list((tmp_path / "user").iterdir())
    assert not directory.exists()
