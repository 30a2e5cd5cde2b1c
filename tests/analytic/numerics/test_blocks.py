"""The estimators and commands on a cluster of two worker processes."""

import os
import threading
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

from bayestwin.analytic import BasisRegression, GaussianMixture
from bayestwin.analytic.clustering import em
from helpers import simulate_clusters, simulate_curve

CHUNKS = (0, 7, 12_000, 0, 7993)


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        yield client


def to_uneven_chunks(array):
    return da.from_array(array, chunks=(CHUNKS, *[1] * (array.ndim - 1)))


@pytest.mark.parametrize("basis", ["linear", "spline"])
def test_regression_equals_the_in_memory_one(client, basis):
    (x, y) = simulate_curve(0, 20_000, 2)
    weights = np.random.default_rng(0).integers(0, 3, 20_000)
    local = BasisRegression(basis, terms=6).fit(x, y, weights)
    on_dask = BasisRegression(basis, terms=6).fit(
        to_uneven_chunks(x), da.from_array(y, chunks=999), to_uneven_chunks(weights)
    )
    assert_allclose(on_dask.posterior_.covariance, local.posterior_.covariance, atol=1e-12)
    assert_allclose(on_dask.predict_interval(to_uneven_chunks(x)).compute(), local.predict_interval(x))
    with pytest.raises(ValueError, match="NaN"):
        BasisRegression(basis, terms=6).fit(to_uneven_chunks(np.where(x > 2.9, np.nan, x)), to_uneven_chunks(y))


def test_columns_picked_from_a_parquet_directory_stay_aligned(client, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).random((1200, 8)), columns=list("abcdefwy"))
    dd.from_pandas(table, npartitions=12).to_parquet(tmp_path)
    local, on_dask = (
        BasisRegression().fit(frame[list("abcde")], frame["y"], frame["w"])
        for frame in (table, dd.read_parquet(tmp_path))
    )
    assert_allclose(on_dask.coef_, local.coef_)
    scores = [local.score(frame[list("abcde")], frame["y"], frame["w"]) for frame in (table, dd.read_parquet(tmp_path))]
    assert_allclose(*scores)


def test_a_merge_on_the_cluster_keeps_rows_paired(client):
    table = pd.DataFrame({"x": np.arange(2000.0), "key": np.arange(2000) % 40})
    keys = dd.from_pandas(pd.DataFrame({"key": range(40), "z": np.linspace(-1, 1, 40)}), npartitions=4)
    merged = dd.from_pandas(table, npartitions=4).merge(keys, on="key")
    x = merged[["x"]]
    y = 3 * merged["x"] + merged["z"]
    assert BasisRegression().fit(x, y).coef_[0] == pytest.approx(3, abs=1e-3)
    with pytest.raises(ValueError, match="cannot be paired"):
        BasisRegression().fit(x.values, y.values)
    fit = BasisRegression().fit(table[["x"]], 3 * table["x"])
    for frame in (merged, dd.from_pandas(table, npartitions=4).shuffle("key")):
        with pytest.raises(ValueError, match="cannot be paired"):
            fit.predict(frame[["x"]])
        persisted = frame.persist()
        assert_allclose(fit.predict(persisted[["x"]]).compute(), 3 * persisted["x"].compute(), atol=1e-3)


def test_a_mixture_of_a_dataframe_with_missing_cells(client):
    table = pd.DataFrame(simulate_clusters(1, 20_000), columns=["a", "b"])
    table.loc[::9, "a"] = np.nan
    table["keep"] = ~table.index.isin(range(5000, 10_000))
    lazy = dd.from_pandas(table, npartitions=4).query("keep")[["a", "b"]]
    local, on_dask = (GaussianMixture(3, random_state=0).fit(x) for x in (table.query("keep")[["a", "b"]], lazy))
    assert list(on_dask.feature_names_in_) == ["a", "b"]
    assert_allclose(on_dask.covariances_, local.covariances_, atol=1e-8)
    assert_allclose(on_dask.predict_proba(lazy).compute(), local.predict_proba(lazy.compute()), atol=1e-8)
    assert on_dask.bic(lazy) == pytest.approx(local.bic_)


def test_commands_on_a_parquet_directory(client, cli):
    x, y = simulate_curve(2, 5000, 2)
    table = pd.DataFrame({"a": x[:, 0], "b": np.where(x[:, 1] > 2.9, np.nan, x[:, 1]), "y": y})
    table.to_parquet("one.parquet")
    dd.from_pandas(table, npartitions=3).to_parquet("partitions")
    for command, key in (
        (["regress", "--y", "y", "--terms", 4], "log_evidence"),
        (["cluster", "--components", 2, "--covariance", "diag"], "bic"),
    ):
        sources = (
            ["one.parquet", "--out", "local"],
            ["partitions", "--scheduler", client.scheduler.address, "--out", "on_dask"],
        )
        local, on_dask = (cli(*command, *source, "--no-verify", "--json").json for source in sources)
        assert on_dask["rows_used"] == local["rows_used"] and on_dask[key] == pytest.approx(local[key], abs=1e-6)
    local, on_dask = (pd.read_csv(Path(name, "assignments.csv")).astype(float) for name in ("local", "on_dask"))
    assert_allclose(local, on_dask, atol=1e-6)


@pytest.mark.long
def test_calibration_on_the_cluster_equals_the_local_one(client, cli):
    local, on_dask = (
        cli("calibrate", "coin", "--replications", 120, *options, "--json").json
        for options in ([], ["--scheduler", client.scheduler.address])
    )
    assert on_dask["verdict"] == "agree" and on_dask["studies"][0]["ranks"] == local["studies"][0]["ranks"]


def test_a_worker_stopped_mid_fit(client, monkeypatch):
    x = simulate_clusters(3, 20_000)
    start = {
        "weights_init": np.full(3, 1 / 3),
        "means_init": x[:3],
        "precisions_init": np.array([np.eye(2)] * 3),
        "tol": 0,
        "max_iter": 12,
    }
    local = GaussianMixture(3, **start).fit(x)
    steps = []
    step = em.EMStep.__call__
    worker_pid = next(iter(client.run(os.getpid).values()))

    def run_step_and_stop_worker(self, mixture, covariance_codes):
        steps.append(mixture)
        if len(steps) == 4:
            threading.Timer(0.01, os.kill, (worker_pid, 9)).start()
        return step(self, mixture, covariance_codes)

    monkeypatch.setattr(em.EMStep, "__call__", run_step_and_stop_worker)
    assert_allclose(GaussianMixture(3, **start).fit(to_uneven_chunks(x)).means_, local.means_, atol=1e-10)
    assert worker_pid not in client.run(os.getpid).values()
