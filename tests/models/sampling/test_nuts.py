"""The sampler, on models other than the five twins."""

import os
import signal
import threading
import weakref

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.graph import Apply, Op
from scipy import stats

from bayestwin.comparisons import check, verify
from bayestwin.comparisons.result import COARSE_RESOLUTION
from bayestwin.models.sampling import jax_sampler
from bayestwin.models.sampling.jax_sampler import JaxSampler
from bayestwin.models.sampling.nuts import start_nuts
from bayestwin.models.sampling.target import Target
from bayestwin.models.sampling.translation import translate
from helpers import list_failed_checks


def create_rng(seed=0):
    return np.random.default_rng(seed)


def build_normal_model(mean=(0.1, 0.2), sd=(1.5, 2.5)):
    with pm.Model() as model:
        pm.Normal("x", np.array(mean), np.array(sd))
    return model


@pytest.mark.parametrize(
    ("mean", "sd"), [((0.1, 0.2), (1.5, 2.5)), ((1e9, -3e-12), (0.01, 1e-15)), ((7, 3), (1e20, 3))]
)
def test_the_sampler_works_in_any_units(mean, sd):
    sampler = start_nuts(Target(build_normal_model(np.array(mean, dtype=float), sd)), create_rng())
    assert isinstance(sampler.sampler, JaxSampler)
    standard = (sampler.sample(1500).points - mean) / sd
    assert check(stats.multivariate_normal(np.zeros(2)), standard).verdict == "agree"


def test_the_model_is_sampled_with_its_current_data():
    """Compiled code is shared by value-free graphs, so an earlier model's data cannot be reused."""
    mean = np.array([0.1, 0.2])
    sd = (1.5, 2.5)
    first = Target(build_normal_model(mean, sd))
    log_density = translate(first).log_density
    first_points = start_nuts(first, create_rng()).sample(500).points
    mean[0] = 50
    second = Target(build_normal_model(mean, sd))
    assert translate(second).log_density is log_density
    assert translate(Target(build_normal_model((0.1, 0.2, 0.3), (1.5, 2.5, 3.5)))).log_density is not log_density
    second_points = start_nuts(second, create_rng()).sample(500).points
    assert_allclose((second_points - first_points).mean(axis=(0, 1)), [49.9, 0], atol=0.3)


def test_a_seed_gives_the_same_draws_for_any_chunk_size(monkeypatch):
    target = Target(build_normal_model())
    expected = start_nuts(target, create_rng()).sample(60)
    monkeypatch.setattr(jax_sampler, "_CHUNK_SECONDS", 1e-9)
    sampler = start_nuts(target, create_rng())
    assert_array_equal(np.concatenate([sampler.sample(n).points for n in (25, 35)], axis=1), expected.points)
    assert len(np.unique(expected.points[:, -1, 0])) == 4


def test_a_chain_releases_the_output_buffer_of_each_chunk(monkeypatch):
    monkeypatch.setattr(jax_sampler, "_CHUNK_SECONDS", 0)  # one draw a chunk
    sampler = start_nuts(Target(build_normal_model()), create_rng())
    call_kernel = jax_sampler.Chain._call_kernel
    references = []
    live_counts = []

    def track_buffers(chain, *arguments):
        live_counts.append(sum(reference() is not None for reference in references))
        state, trace = call_kernel(chain, *arguments)
        positions = trace.position.copy()
        references.append(weakref.ref(positions))
        return state, trace._replace(position=positions)

    monkeypatch.setattr(jax_sampler.Chain, "_call_kernel", track_buffers)
    sampler.sample(50)
    assert len(references) > 100
    assert max(live_counts) <= 8  # two for each chain


def test_tune_and_target_accept_take_effect():
    def get_step_size(**settings):
        return start_nuts(Target(build_normal_model()), create_rng(), **settings).sample(1).stats["step_size"].mean()

    assert get_step_size(target_accept=0.99) < 0.6 * get_step_size(target_accept=0.6)
    assert get_step_size(tune=0) == pytest.approx(2**-0.25)
    for settings in ({"target_accept": 80}, {"tune": -1}, {"tune": 100.0}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            get_step_size(**settings)


def test_steps_shorten_only_after_divergences():
    with pm.Model() as skewed:
        pm.Gamma("x", 0.5, 3.5)
    for model, ratio in ((skewed, 0.5), (build_normal_model(), 1)):
        sampler = start_nuts(Target(model), create_rng())
        first = sampler.sample(10_000).stats
        second = sampler.sample(10_000).stats
        assert_allclose(second["step_size"], ratio * first["step_size"])
        assert second["diverging"].sum() <= first["diverging"].sum() / 3


def test_a_start_picks_the_mode_and_without_one_the_chains_spread():
    with pm.Model() as model:
        pm.NormalMixture("x", [0.5, 0.5], [-30.0, 30.0], 3.0)
    target = Target(model)
    assert set(np.sign(start_nuts(target, create_rng(), start={"x": 5}, chains=8).sample(50).points).ravel()) == {1}
    assert set(np.sign(start_nuts(target, create_rng(), chains=8).sample(50).points).ravel()) == {-1, 1}
    with pytest.raises(ValueError, match="no free variable 'y'"):
        start_nuts(target, create_rng(), start={"y": 5})


def test_a_bad_start_and_a_random_density_are_rejected():
    with pm.Model() as model:
        pm.Gamma("t", 2, 1, shape=2)
    for value in (1.0, [1.0, -1.0], [1.0, 2.0, 3.0]):
        with pytest.raises(ValueError, match="'t'"):
            Target(model).to_point({"t": value})
    with model:
        pm.Normal("y", model["t"][0], observed=pm.Minibatch(np.arange(50.0), batch_size=5), total_size=50)
    with pytest.raises(ValueError, match="random"):
        Target(model)


def test_a_model_with_no_density_near_its_start_asks_for_one():
    with pm.Model() as model:
        pm.Potential("far", pm.math.switch(pm.Normal("x", 0, 5) > 20, 0, -np.inf))
    with pytest.raises(ValueError, match="pass `start`"):
        start_nuts(Target(model), create_rng())
    run = start_nuts(Target(model), create_rng(), start={"x": 21}).sample(200)
    assert run.points.min() > 20
    assert run.stats["diverging"].any()


class Halve(Op):
    """x / 2, in Python, which JAX cannot translate."""

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(inputs[0] / 2)

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] / 2]


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_an_operation_that_jax_lacks_runs_on_nutpie():
    with pm.Model() as model:
        pm.Normal("y", Halve()(pt.as_tensor(pm.Flat("x"))), 1, observed=3.0)
    result = verify({"x": stats.norm(6, 2)}, model, resolution=COARSE_RESOLUTION, start={"x": 5}, tune=200)
    assert [check_result.verdict for check_result in result.checks][:2] == ["agree", "agree"]
    assert list_failed_checks(check({"x": stats.norm(3, 2)}, result.draws)) == ["draws"]


def test_models_that_jax_miscomputes_and_nutpie_options_select_nutpie(monkeypatch):
    monkeypatch.setattr("bayestwin.models.sampling.nutpie_sampler.NutpieSampler", lambda *arguments: arguments[-1])
    default_options = {"adaptation": "low_rank"}
    assert start_nuts(Target(build_normal_model()), create_rng(), maxdepth=12) == default_options | {"maxdepth": 12}
    assert start_nuts(Target(build_normal_model(np.zeros(513), np.ones(513))), create_rng()) == {"adaptation": "diag"}
    with pm.Model() as model:  # JAX's gradient takes the NaN of the branch that is not chosen
        x = pm.Normal("x")
        threshold = pm.Data("threshold", 0.0)
        pm.Potential("tail", pm.math.switch(x > threshold, -(pm.math.sqrt(x - threshold) ** 3), 0))
    for threshold in (100, -2):  # everywhere, and in one tail
        model.set_data("threshold", threshold)
        assert start_nuts(Target(model), create_rng()) == default_options
    monkeypatch.setattr(jax_sampler, "translate", lambda target: translate(Target(build_normal_model((0.1, 0.3)))))
    assert start_nuts(Target(build_normal_model()), create_rng()) == default_options


def test_ctrl_c_stops_every_chain():
    sampler = start_nuts(Target(build_normal_model()), create_rng())
    threads = set(threading.enumerate())
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            sampler.sample(10**9)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert set(threading.enumerate()) <= threads | {timer}
