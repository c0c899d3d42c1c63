from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from basescore._input.timestamps import read_timestamps

DATES = [date(2000, 1, 1), date(1969, 12, 31), date(1970, 1, 3)]
SECONDS = [946_684_800, -86_400, 172_800]
NAIVE = [datetime(day.year, day.month, day.day) for day in DATES]
AWARE = [value.replace(tzinfo=UTC).astimezone(ZoneInfo("Asia/Tokyo")) for value in NAIVE]
CONTAINERS = {
    "list": list,
    "numpy": np.array,
    "pandas": pd.Series,
    "pandas index": pd.Index,
    "pandas frame": lambda values: pd.DataFrame({"t": values}),
    "pandas categorical": lambda values: pd.Series(values, dtype="category"),
    "pandas nullable": lambda values: pd.Series(values).convert_dtypes(),
    "pandas arrow": lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values))),
    "polars": pl.Series,
    "polars frame": lambda values: pl.DataFrame({"t": values}),
    "arrow": pa.array,
    "arrow chunked": lambda values: pa.chunked_array([values]),
    "arrow table": lambda values: pa.table({"t": values}),
}


@pytest.fixture(params=CONTAINERS)
def make_column(request):
    return CONTAINERS[request.param]


@pytest.mark.parametrize("values", [SECONDS, list(map(float, SECONDS)), DATES, NAIVE, AWARE])
def test_numbers_and_dates_become_epoch_seconds(make_column, values):
    result = read_timestamps(make_column(values), 3)
    assert result.dtype == np.float64
    assert result.tolist() == SECONDS
    assert read_timestamps(make_column(values[2:]), 1).tolist() == SECONDS[2:]


@pytest.mark.parametrize(
    "values",
    [
        np.array(DATES, dtype="datetime64[D]"),
        np.array(DATES, dtype="datetime64[ns]"),
        list(np.array(DATES, dtype="datetime64[ns]")),
        np.array(SECONDS, dtype="timedelta64[s]").astype("timedelta64[ms]"),
        [DATES[0], NAIVE[1], pd.Timestamp(AWARE[2])],
        list(map(Decimal, SECONDS)),
    ],
)
def test_result_does_not_depend_on_unit_or_scalar_type(values):
    assert read_timestamps(values, 3).tolist() == SECONDS


@pytest.mark.parametrize("base", [2**53, 2**63 - 9, -(2**62)])
def test_large_integers_keep_their_order_and_ties(make_column, base):
    offsets = [3, 0, 1, 3, 2]
    result = read_timestamps(make_column([base + offset for offset in offsets]), 5)
    assert np.unique(result, return_inverse=True)[1].tolist() == offsets
    assert result == pytest.approx(base, rel=1e-14)


def test_result_does_not_share_memory_with_input():
    values = np.array([2.0, 1.0])
    read_timestamps(values, 2).sort()
    assert_array_equal(values, [2, 1])


@pytest.mark.parametrize("values", [SECONDS, DATES, NAIVE, AWARE])
def test_missing_value_raises(make_column, values):
    with pytest.raises(ValueError, match=r"timestamps has missing.*drop their rows"):
        read_timestamps(make_column([*values, None]), 4)


def test_text_raises(make_column):
    with pytest.raises(ValueError, match=r"timestamps holds text.*to_datetime"):
        read_timestamps(make_column(["2024-01-01", "20240102"]), 2)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, np.inf], "infinite"),
        (np.ma.array([1, 2], mask=[0, 1]), "missing"),
        ([1, 2, 3], "has 3 values, but there are 2 rows"),
        (np.ones((2, 2)), r"one column.*\(2, 2\)"),
        (pl.DataFrame({"a": [1, 2], "b": [1, 2]}), "one column"),
        ("month", "one column, but it is a str"),
        ([1, DATES[0]], "holds date, int"),
        (pd.period_range("2024-01", periods=2, freq="M"), "holds Period"),
    ],
)
def test_invalid_timestamps_raise(values, message):
    with pytest.raises(ValueError, match=f"timestamps.*{message}"):
        read_timestamps(values, 2)
