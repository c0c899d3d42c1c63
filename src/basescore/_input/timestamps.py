"""Conversion of timestamps to numbers and periods."""

from datetime import UTC, date, datetime
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_into_series

from basescore._input.columns import is_missing
from basescore._input.devices import to_host
from basescore._typing import Array, Floats

_EPOCH = np.datetime64(0, "s")
_SECOND = np.timedelta64(1, "s")
# Above this magnitude, float64 cannot represent every integer.
_MAX_EXACT_INTEGER = 2**53


def read_timestamps(timestamps: object, n_rows: int) -> Floats:
    """Return `timestamps` as a new float64 array, on a scale that does not depend on the rows.

    Numbers keep their values. Dates become seconds since the Unix epoch, and those without a time
    zone are read as UTC. Durations become seconds.
    """
    array = _to_array(timestamps)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"timestamps must be one column, but it is a {type(timestamps).__name__} of shape "
            f"{array.shape}. Pass one number or date for each row."
        )
    if len(array) != n_rows:
        raise ValueError(
            f"timestamps has {len(array)} values, but there are {n_rows} rows. "
            "Pass one number or date for each row."
        )
    values = _to_floats(array)
    if np.ma.is_masked(timestamps) or not np.isfinite(values).all():
        raise ValueError(
            "timestamps has missing (NaN, NaT, None or NA) or infinite values. "
            "Fill them or drop their rows."
        )
    return values


def holds_dates(timestamps: object) -> bool:
    """Return True if `timestamps`, which `read_timestamps` accepts, are dates or datetimes."""
    return isinstance(_to_array(timestamps).flat[0], date | np.datetime64)


def assign_periods(timestamps: Floats, n_periods: int) -> Array:
    """Return each row's period, from 0, among at most `n_periods` of about equal row count.

    Equal timestamps share the period of their middle row. Unless all are equal, there are at least
    two periods.
    """
    _, inverse, counts = np.unique(timestamps, return_inverse=True, return_counts=True)
    quantiles = (counts.cumsum() - counts / 2) * n_periods // len(timestamps)
    return np.asarray(np.unique(quantiles, return_inverse=True)[1][inverse])


def _to_array(timestamps: Any) -> Array:
    """Return `timestamps` as an array, with a time-zone-aware series converted to UTC."""
    has_one_column = getattr(timestamps, "shape", ())[1:] == (1,)
    if has_one_column and is_into_dataframe(timestamps):
        timestamps = nw.from_native(timestamps, eager_only=True)[:, 0].to_native()
    if is_into_series(timestamps):
        series = nw.from_native(timestamps, series_only=True)
        if getattr(series.dtype, "time_zone", None):
            # NumPy would otherwise get one Python object for each row.
            in_utc = series.dt.convert_time_zone("UTC")
            return np.asarray(in_utc.dt.replace_time_zone(None).to_numpy())
    if isinstance(timestamps, list | tuple):
        # NumPy would convert a mix of numbers and strings to strings, and raise if it is ragged.
        return np.array(timestamps, dtype=object)
    return np.asarray(to_host(timestamps))


def _to_floats(array: Array) -> Floats:
    """Return a 1d array as float64, with NaN for missing values."""
    match array.dtype.kind:
        case "M":
            return np.asarray((array - _EPOCH) / _SECOND)
        case "m":
            return np.asarray(array / _SECOND)
        case "i" | "u":
            return _convert_integers(array)
        case "f" | "b":
            return array.astype(np.float64)
    return _convert_objects(array)


def _convert_objects(array: Array) -> Floats:
    """Return Python or NumPy scalars as float64. Raise ValueError unless they have one kind."""
    if any(map(is_missing, array)):
        return np.full(len(array), np.nan)
    types = set(map(type, array))
    if all(issubclass(value_type, Integral) for value_type in types):
        return _convert_integers(array)
    if all(issubclass(value_type, Real | Decimal) for value_type in types):
        return array.astype(np.float64)
    if all(issubclass(value_type, date | np.datetime64) for value_type in types):
        return np.fromiter(map(_to_epoch_seconds, array), dtype=np.float64)
    if any(issubclass(value_type, str | bytes) for value_type in types):
        raise ValueError(
            "timestamps holds text, which has no defined time order. Parse it to dates or "
            "numbers first, for example with pandas.to_datetime."
        )
    type_names = ", ".join(sorted(value_type.__name__ for value_type in types))
    raise ValueError(
        f"timestamps must hold only numbers or only dates, but it holds {type_names}. "
        "Convert it to a numeric or datetime dtype."
    )


def _to_epoch_seconds(value: date | np.datetime64) -> float:
    if not isinstance(value, datetime):
        return float((np.datetime64(value) - _EPOCH) / _SECOND)
    if value.tzinfo is None:
        # `timestamp` would assume the local time zone.
        value = value.replace(tzinfo=UTC)
    return value.timestamp()


def _convert_integers(array: Array) -> Floats:
    """Return integers as float64. Those that round to the same float get consecutive floats."""
    values = array.astype(np.float64)
    if (np.abs(values) < _MAX_EXACT_INTEGER).all():
        return values
    unique, inverse = np.unique(array, return_inverse=True)
    rounded = unique.astype(np.float64)
    # The bit patterns of consecutive non-negative floats are consecutive integers.
    ordinals = np.abs(rounded).view(np.int64) * np.where(rounded < 0, -1, 1)
    ranks = np.arange(len(unique))
    increasing = np.maximum.accumulate(ordinals - ranks) + ranks
    distinct = np.copysign(np.abs(increasing).view(np.float64), rounded)
    return np.asarray(distinct[inverse])
