"""Converting dates, durations and masked entries to floats, in any container.

A date becomes days since 1970-01-01, a duration becomes days, and a masked entry becomes NaN. A direct cast would give
dates in ticks of whichever unit they are stored in, and would discard the mask.
"""

from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np
from scipy import sparse

from bayestwin.analytic.numerics.arrays import Array, to_floats

if TYPE_CHECKING:
    import pandas as pd

type Data = Any
"""An unvalidated argument: an array-like, a sparse matrix, any library's frame or series, or a Dask collection."""

# Values of NumPy's `dtype.kind`
NUMERIC_KINDS = "fiub"  # float, signed integer, unsigned integer, boolean
TIME_KINDS = "Mm"  # datetime64, timedelta64


def as_numbers(data: Data) -> Data:
    """Convert the dates, durations and masked entries of in-memory data to floats.

    Parameters
    ----------
    data
        An array-like, a sparse matrix, a frame or a series, or None. It is not modified.

    Returns
    -------
    Data
        The same shape; a frame stays a frame. Text is not converted, so that scikit-learn's validation rejects it.
    """
    if data is None or sparse.issparse(data) or (type(data) is np.ndarray and data.dtype.kind in NUMERIC_KINDS):
        return data
    if not hasattr(data, "iloc"):
        wrapped = nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)
        if not isinstance(wrapped, nw.DataFrame | nw.Series):
            has_masked_rows = isinstance(data, list | tuple) and np.ma.MaskedArray in set(map(type, data))
            return _convert_array(np.ma.array(data) if has_masked_rows else np.asanyarray(data))
        if isinstance(wrapped, nw.DataFrame) and all(dtype.is_numeric() for dtype in wrapped.schema.values()):
            return data
        data = wrapped.to_pandas()
    return _convert_frame(data) if data.ndim == 2 else _convert_column(data)


def _convert_array(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in TIME_KINDS:
        values = np.ma.array(_to_days(np.asarray(values)), mask=np.ma.getmask(values))
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(values.mask, np.nan, values.data)
    if values.dtype == object and values.ndim in (1, 2):
        import pandas as pd

        return np.asarray(_convert_frame(pd.DataFrame(values, dtype=object))).reshape(values.shape)
    return values


def _convert_frame(frame: pd.DataFrame) -> pd.DataFrame:
    non_numeric_indices = [index for index, dtype in enumerate(frame.dtypes) if dtype.kind not in NUMERIC_KINDS]
    if non_numeric_indices:
        frame = frame.copy(deep=False)
        for index in non_numeric_indices:
            frame.isetitem(index, _convert_column(frame.iloc[:, index]))
    return frame


def _convert_column(column: pd.Series) -> pd.Series | Array:
    import pandas as pd  # imported late, so that fitting NumPy arrays does not load it

    if column.dtype.kind not in NUMERIC_KINDS + TIME_KINDS:
        values = np.asarray(column)
        match pd.api.types.infer_dtype(values):
            case "date" | "datetime" | "datetime64":
                column = pd.to_datetime(values, utc=True)
            case "timedelta" | "timedelta64":
                column = pd.to_timedelta(values)
            case "period":
                column = pd.PeriodIndex(values).to_timestamp()
    if column.dtype.kind in TIME_KINDS:
        return _to_days(column.to_numpy(f"{column.dtype.kind}8[us]"))
    return column


def _to_days(times: np.ndarray) -> Array:
    """Return datetime64 `times` as days since 1970-01-01, and timedelta64 `times` as days."""
    microseconds = times.astype(f"{times.dtype.kind}8[us]").view("m8[us]")
    return to_floats(microseconds / np.timedelta64(1, "D"))
