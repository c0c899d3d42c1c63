"""`data=` gives the same results and errors as in-memory input, on real engines."""

import re
from decimal import Decimal

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from distributed import Client, LocalCluster

from basescore import BasescoreWarning, log_odds, positive_rate

get_nullable_dtype = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}.get


@pytest.fixture(scope="module")
def cluster():
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        LocalCluster(
            host="127.0.0.1", scheduler_kwargs=NO_DASHBOARD_KWARGS, **settings
        ) as local_cluster,
        Client(local_cluster),
    ):
        yield


NO_DASHBOARD_KWARGS = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def spark():
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    for setting in ("spark.driver.host", "spark.driver.bindAddress"):
        builder = builder.config(setting, "127.0.0.1")
    session = builder.config("spark.sql.shuffle.partitions", "2").getOrCreate()
    yield session
    session.stop()


@pytest.fixture(
    params=[
        *("pandas", "arrow", "polars", "lazy", "duckdb", "dask"),
        pytest.param("spark", marks=[pytest.mark.spark, pytest.mark.filterwarnings("ignore")]),
    ]
)
def engine(request):
    def to_pandas(table):
        return table.to_pandas(types_mapper=get_nullable_dtype)

    if request.param == "dask":
        request.getfixturevalue("cluster")
    convert = {
        "pandas": to_pandas,
        "arrow": lambda table: table,
        "polars": pl.DataFrame,
        "lazy": lambda table: pl.DataFrame(table).lazy(),
        "duckdb": duckdb.from_arrow,
        "dask": lambda table: dd.from_pandas(to_pandas(table), npartitions=4),
        "spark": lambda table: request.getfixturevalue("spark").createDataFrame(table),
    }[request.param]
    return lambda columns: convert(pa.table(columns))


SORTED_LABELS = np.repeat([0, 1], [980, 20])
WEIGHTS = np.random.default_rng(0).random(1000)


@pytest.mark.parametrize(
    ("y", "weights", "pos_label"),
    [
        (SORTED_LABELS, None, None),
        (SORTED_LABELS, WEIGHTS.astype(np.float32), None),
        (SORTED_LABELS.astype(bool), np.full(1000, 2**62), None),
        (SORTED_LABELS.astype(float), WEIGHTS * 1e300, None),
        (2 * SORTED_LABELS - 1, WEIGHTS, None),
        (SORTED_LABELS + 1.0, WEIGHTS, 1),
        (np.round(WEIGHTS, 2), WEIGHTS, None),
        (np.where(SORTED_LABELS, "bad", "good"), WEIGHTS, "bad"),
        (pa.array(np.where(SORTED_LABELS, "bad", "good")).dictionary_encode(), WEIGHTS, "bad"),
    ],
)
def test_sums_are_pooled_over_label_sorted_partitions(engine, y, weights, pos_label):
    # This column name would break a SQL query if it were interpolated without escaping.
    label = "is \"bad\"; -- 'x'"
    frame = engine({label: y, "weight": WEIGHTS if weights is None else weights})
    arguments = {"sample_weight": None if weights is None else "weight", "pos_label": pos_label}
    expected = log_odds(y, weights, pos_label=pos_label)
    assert log_odds(label, **arguments, data=frame) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    "labels",
    [
        *(
            pa.array(y).dictionary_encode()
            for y in ([0, 0, 0, 1], [-1, -1, -1, 1], [0, 0, 0.5, 0.5])
        ),
        pa.array([False, False, False, True]).dictionary_encode(),
        pa.array([Decimal(0), Decimal(0), Decimal("0.25"), Decimal("0.75")]),
    ],
)
def test_categorical_and_decimal_labels_give_correct_rate(labels):
    table = pa.table({"y": labels})
    frames = [table, table.to_pandas(), pl.DataFrame(table).lazy(), duckdb.from_arrow(table)]
    frames.append(dd.from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), npartitions=2))
    if pa.types.is_dictionary(labels.type):
        known_categories = dd.from_pandas(table.to_pandas(), npartitions=2)
        frames += known_categories, known_categories.assign(y=known_categories.y.cat.as_unknown())
    with dask.config.set({"scheduler": "synchronous", "dataframe.shuffle.method": "tasks"}):
        assert [positive_rate("y", data=frame) for frame in frames] == [0.25] * len(frames)


@pytest.mark.parametrize("name", ["^y$", "*"])
def test_column_name_is_not_interpreted_as_pattern(name):
    table = pa.table({"y": [1, 1, 1, 0], name: [0, 0, 0, 1]})
    for frame in (table, pl.DataFrame(table), pl.DataFrame(table).lazy()):
        assert positive_rate(name, data=frame) == 0.25


def test_single_class_rate_is_clipped_with_warning(engine):
    with pytest.warns(BasescoreWarning, match="one class"):
        assert positive_rate("y", data=engine({"y": [0, 0, 0]})) == 1e-15


@pytest.mark.parametrize(
    ("y", "weights", "message"),
    [
        (pa.array([], pa.int64()), pa.array([], pa.float64()), "y has no rows"),
        ([0, 1, None], [1, 1, 1], "y has missing"),
        ([0, 1, np.nan], [1, 1, 1], "y has missing"),
        (["a", "b", None], [1, 1, 1], "y has missing"),
        (["a", "b", "b"], [1, 1, 1], "which label is the positive"),
        ([0, 1, 2], [1, 1, 1], "y must hold two labels"),
        ([0, 0.5, 2], [1, 1, 1], "y must hold two labels"),
        (np.arange(20_000), np.ones(20_000), "y must hold two labels"),
        *(
            ([0, 1, 1], [1.0, 1.0, invalid], "weight has missing")
            for invalid in (None, np.nan, np.inf)
        ),
        ([0, 1, 1], [1.0, 1.0, -1.0], "sample_weight has negative"),
        ([0, 1, 1], [0, 0, 0], "sample_weight sums to zero"),
    ],
)
def test_errors_match_in_memory_errors(engine, y, weights, message):
    with pytest.raises(ValueError, match=message) as in_memory_error:
        log_odds(y, weights)
    with pytest.raises(ValueError, match=re.escape(str(in_memory_error.value))):
        log_odds("y", "w", data=engine({"y": y, "w": weights}))


def test_each_partition_is_read_once():
    read_indices = []

    def read_partition(index):
        read_indices.append(index)
        return pd.DataFrame({"y": [index % 2] * 3, "w": [1.0, 2.0, 3.0]})

    frame = dd.from_map(read_partition, range(4), meta={"y": int, "w": float})
    with dask.config.set(scheduler="synchronous"):
        assert log_odds("y", "w", data=frame) == 0
    assert sorted(read_indices) == [0, 1, 2, 3]


def test_invalid_arguments_with_data_raise():
    frame = pl.LazyFrame({"y": [0, 1]})
    with pytest.raises(ValueError, match="offset cannot be combined with data"):
        log_odds("y", offset="y", data=frame)
    with pytest.raises(ValueError, match=r"'bad' is not one of its columns: 'y'"):
        log_odds("bad", data=frame)
    with pytest.raises(ValueError, match="column names"):
        log_odds([0, 1], data=frame)
    with pytest.raises(TypeError, match="must be a pandas"):
        log_odds("y", data={"y": [0, 1]})
