"""X, y and the weights stay paired, or are rejected."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bayestwin.analytic import BasisRegression, GaussianMixture
from bayestwin.comparisons import verify_regression

rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": rng.normal(size=600), "key": rng.integers(0, 40, 600), "w": rng.uniform(1, 5, 600)})
TABLE["y"] = 3 * TABLE["x"] + rng.normal(size=600) / TABLE["w"]
KEYS = dd.from_pandas(pd.DataFrame({"key": range(40), "z": 1.0}), npartitions=3)
OPERATIONS = {
    "shuffle": lambda frame: frame.shuffle("key"),
    "merge": lambda frame: frame.merge(KEYS, on="key"),
    "set_index": lambda frame: frame.set_index("key"),
    "sort_values": lambda frame: frame.sort_values("key"),
    "a random order": lambda frame: frame.map_partitions(lambda partition: partition.sample(frac=1, ignore_index=True)),
}


def make_dask_frame():
    return dd.from_pandas(TABLE, npartitions=4)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_columns_of_one_frame_stay_paired(operation):
    frame = OPERATIONS[operation](make_dask_frame())
    dask_data = (frame[["x"]], 2 * frame["y"], frame["w"])
    pandas_data = (TABLE[["x"]], 2 * TABLE["y"], TABLE["w"])
    fit = BasisRegression().fit(*dask_data)
    expected = BasisRegression().fit(*pandas_data)
    assert_allclose(fit.posterior_.interval(0.9), expected.posterior_.interval(0.9))
    assert fit.score(*dask_data) == pytest.approx(expected.score(*pandas_data))
    assert verify_regression(fit, *dask_data, method="exact").verdict == "agree"


def test_rows_that_were_shuffled_separately_are_rejected():
    frame = make_dask_frame().shuffle("key")
    merged = OPERATIONS["merge"](make_dask_frame())
    reversed_frame = dd.from_pandas(TABLE[:150][::-1], npartitions=1, sort=False)
    for x, y in [
        (frame[["x"]].to_dask_array(lengths=True), frame["y"].to_dask_array(lengths=True)),
        (merged[["x"]].values, merged["y"].values),
        (merged[["x"]], merged["y"].values),
        (make_dask_frame()[["x", "key"]].shuffle("key")[["x"]], make_dask_frame()[["y", "key"]].shuffle("key")["y"]),
        (frame[["x"]], make_dask_frame()["y"]),
        (make_dask_frame().partitions[0][["x"]], reversed_frame["y"]),
    ]:
        with pytest.raises(ValueError, match="cannot be paired"):
            BasisRegression().fit(x, y)


def test_a_frame_that_was_shuffled_and_persisted_can_be_passed_as_arrays():
    frame = make_dask_frame().shuffle("key").persist()
    fit = BasisRegression().fit(frame[["x"]].values, frame["y"].values)
    assert_allclose(fit.coef_, BasisRegression().fit(TABLE[["x"]], TABLE["y"]).coef_)


REORDERINGS = {name: OPERATIONS[name] for name in ("shuffle", "merge", "set_index", "sort_values")} | {
    "broadcast": lambda frame: frame.merge(KEYS, on="key", broadcast=True),
    "shuffle, then assign": lambda frame: frame.shuffle("key").assign(z=1.0).optimize(),
}


@pytest.fixture(scope="module")
def row_methods():
    table = TABLE[["x", "w"]]
    mixture = GaussianMixture(2, covariance_type="full", random_state=0).fit(table)
    methods = [mixture.predict, mixture.predict_proba, mixture.outlier_scores, mixture.score_samples]
    for regression in (BasisRegression(), BasisRegression(formula="~ x + w")):
        regression.fit(table, TABLE["y"])
        methods += [regression.predict, regression.predict_interval, regression.encode_inputs]
    return methods


@pytest.mark.parametrize("shuffle_method", ["disk", "tasks"])
@pytest.mark.parametrize("reordering", REORDERINGS)
def test_row_results_are_rejected_until_a_reordered_frame_is_persisted(row_methods, reordering, shuffle_method):
    with dask.config.set({"dataframe.shuffle.method": shuffle_method}):
        frame = REORDERINGS[reordering](make_dask_frame())
        for method in row_methods:
            with pytest.raises(ValueError, match=r"cannot be paired.*persist\(\)"):
                method(frame[["x", "w"]])
        table = frame.persist()[["x", "w"]]
    for method in row_methods:
        assert_allclose(method(table).compute(), method(table.compute()))


def test_row_results_need_no_persist_where_the_order_is_stable(row_methods):
    table = make_dask_frame().query("key > 3").merge(KEYS.compute(), on="key").repartition(npartitions=2)[["x", "w"]]
    for method in row_methods:
        assert_allclose(method(table).compute(), method(table.compute()))
    with pytest.raises(ValueError, match="cannot be paired"):
        row_methods[-1](make_dask_frame().shuffle("key")[["x", "w"]].values)


def test_a_mixtures_scores_accept_a_shuffled_frame():
    mixture = GaussianMixture(2, covariance_type="full", random_state=0).fit(TABLE[["x", "w"]])
    for score in (mixture.score, mixture.bic, mixture.aic):
        assert score(make_dask_frame().shuffle("key")[["x", "w"]]) == pytest.approx(score(TABLE[["x", "w"]]))
