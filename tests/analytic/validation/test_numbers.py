"""Dates, durations and masks are converted identically in every container, by both twins."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import StandardScaler

from bayestwin.analytic import BasisRegression, GaussianMixture
from bayestwin.comparisons import verify_regression
from bayestwin.comparisons.estimators.rows import UserRows
from helpers import simulate_clusters

DAYS = np.arange(18_000, 18_040)
DATES = DAYS.astype("M8[D]")
TABLE = pd.DataFrame({"t": DATES.astype("M8[ns]")})
Y = DAYS - 18_000 + np.random.default_rng(0).normal(0, 0.1, 40)
CONTAINERS = {
    "array": DATES[:, None],
    "array of nanoseconds": DATES[:, None].astype("M8[ns]"),
    "array of durations": DAYS[:, None].astype("m8[D]").astype("m8[s]"),
    "masked array": np.ma.array(DATES[:, None]),
    "list": DATES[:, None].tolist(),
    "array of objects": TABLE.astype(object).to_numpy(),
    "pandas": TABLE,
    "pandas, with a zone": pd.DataFrame({"t": TABLE["t"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")}),
    "pandas, as objects": pd.DataFrame({"t": DATES.tolist()}),
    "pandas, as categories": TABLE.astype("category"),
    "pandas, as periods": pd.DataFrame({"t": TABLE["t"].dt.to_period("D")}),
    "pandas, on Arrow": pa.table({"t": DATES}).to_pandas(types_mapper=pd.ArrowDtype),
    "Arrow dates": pa.table({"t": DATES}),
    "Arrow timestamps": pa.table({"t": DATES.astype("M8[ms]")}),
    "Arrow durations": pa.table({"t": DAYS.astype("m8[D]").astype("m8[us]")}),
    "Dask array": da.from_array(DATES[:, None].astype("M8[s]"), chunks=20),
    "Dask frame": dd.from_pandas(TABLE, npartitions=2),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_dates_are_days(name):
    x = CONTAINERS[name]
    y = da.from_array(Y, chunks=20) if "Dask" in name else Y
    fit = BasisRegression().fit(x, y)
    expected = BasisRegression().fit(DAYS[:, None], Y)
    assert_allclose([fit.intercept_, *fit.coef_], [expected.intercept_, *expected.coef_])
    assert_allclose(np.asarray(fit.predict(x)), expected.predict(DAYS[:, None]), atol=1e-8)
    assert_array_equal(UserRows(x, y).collect().x[:, 0], DAYS)


@pytest.mark.parametrize("container", [np.asarray, pd.Series, lambda values: pa.chunked_array([values])])
def test_a_response_of_durations_is_days(container):
    x = Y[:, None]
    y = container(DAYS.astype("m8[D]").astype("m8[ms]"))
    fit = BasisRegression().fit(x, y)
    assert fit.coef_[0] == pytest.approx(1, abs=0.01)
    assert fit.score(x, y) > 0.99
    assert verify_regression(fit, x, y, method="exact").verdict == "agree"


@pytest.mark.parametrize("as_date", [lambda day: day, pd.Timestamp, np.datetime64.item])
def test_a_domain_of_dates_is_days(as_date):
    bounds = (17_995, 18_044)
    fit = BasisRegression("spline", terms=5, domain=[as_date(np.datetime64(day, "D")) for day in bounds]).fit(TABLE, Y)
    expected = BasisRegression("spline", terms=5, domain=bounds).fit(DAYS[:, None], Y)
    assert_allclose(fit.coef_, expected.coef_)
    assert verify_regression(fit, TABLE, Y, method="exact").verdict == "agree"


@pytest.mark.parametrize("container", [lambda data: data, lambda data: da.from_array(data, chunks=100, asarray=False)])
def test_a_mask_means_missing(container):
    x = simulate_clusters(0, 200)
    mask = np.zeros(x.shape, dtype=bool)
    mask[::7, 0] = True
    masked = np.ma.array(np.where(mask, -9999, x), mask=mask)
    with_nan = np.where(mask, np.nan, x)
    fit = GaussianMixture(3, random_state=0).fit(container(masked))
    expected = GaussianMixture(3, random_state=0).fit(container(with_nan))
    assert_allclose(fit.means_, expected.means_)
    assert_allclose(np.asarray(fit.score_samples(container(masked))), expected.score_samples(with_nan))
    assert_array_equal(UserRows(container(masked)).collect().x, with_nan)
    for arguments in ([masked, x[:, 1]], [x, masked[:, 0]], [x, x[:, 1], np.abs(masked[:, 0])]):
        with pytest.raises(ValueError, match=r"NaN|finite"):
            BasisRegression().fit(*map(container, arguments))


def test_a_list_of_masked_rows_keeps_its_masks():
    rows = list(np.ma.masked_equal([[1.0, -9], [2, 4], [4, 5], [3, 9]], -9))
    assert GaussianMixture(1, covariance_type="diag").fit(rows).means_[0] == pytest.approx([2.5, 6], abs=1e-3)
    assert np.isnan(UserRows(rows).collect().x[0, 1])


def multiply_in_place(x):
    x *= 2
    return x


@pytest.mark.parametrize("basis", [StandardScaler(copy=False), multiply_in_place, "linear", "spline"])
def test_the_callers_arrays_are_never_modified(basis):
    rng = np.random.default_rng(0)
    x = rng.normal(50, 10, (60, 2))
    weights = rng.uniform(1, 2, 60)
    y = x @ [2, 1] + rng.normal(0, 0.1, 60)
    originals = [array.copy() for array in (x, y, weights)]
    fit = BasisRegression(basis, terms=4).fit(x, y, weights).partial_fit(x, y, weights)
    fit.leave_one_out(x, y)
    assert_allclose(fit.predict(x), y, atol=0.5)
    GaussianMixture(2, random_state=0).fit(x, sample_weight=weights).predict(x)
    for array, original in zip((x, y, weights), originals, strict=True):
        assert_array_equal(array, original)
