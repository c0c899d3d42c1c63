"""Measure the wrapper's time and client memory overhead in a distributed fit on two workers."""

import socket
import sys
from functools import partial

import dask.dataframe as dd
import lightgbm as lgb
import pandas as pd
from datasets import make_synthetic
from distributed import Client, LocalCluster, wait
from publish import format_table, parse_write_flag, publish
from timing import format_duration, measure_peak_mb, time_interleaved
from xgboost.dask import DaskXGBClassifier

from basescore import InitScoreClassifier, ScorecardInitEstimator

CLASSIFIERS = {
    "LightGBM": partial(lgb.DaskLGBMClassifier, verbose=-1),
    "XGBoost": DaskXGBClassifier,
}
PARTITION_ROWS = 50_000
PARTITION_COUNTS = (4, 40)


def make_partition(seed):
    X, y = make_synthetic(PARTITION_ROWS, 10, intercept=-1, seed=seed)
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


def make_frames(n_partitions):
    frame = dd.from_map(make_partition, range(n_partitions))
    X, y = frame.drop(columns="y").persist(), frame.y.persist()
    wait([X, y])
    return X, y


def benchmark_overhead():
    small, large = map(make_frames, PARTITION_COUNTS)
    rows = []
    for library, make_estimator in CLASSIFIERS.items():
        wrapped_seconds, bare_seconds = time_interleaved(
            partial(InitScoreClassifier(make_estimator()).fit, *large),
            partial(make_estimator().fit, *large),
            seconds=2,
        )
        rows.append(
            [library, format_duration(bare_seconds), f"{wrapped_seconds / bare_seconds - 1:+.1%}"]
        )
        for init in ("log_odds", ScorecardInitEstimator()):
            fit = InitScoreClassifier(make_estimator(n_estimators=5), init).fit
            rows[-1].append(
                " / ".join(f"{measure_peak_mb(partial(fit, *data)):.0f}" for data in (small, large))
            )
    headings = [
        "Booster",
        "Bare fit",
        "Wrapper overhead",
        "Client MB, constant",
        "Client MB, scorecard",
    ]
    return format_table(headings, rows)


if __name__ == "__main__":
    write = parse_write_flag(__doc__)
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The workers would listen on every interface. Run this with only loopback.")
    cluster_kwargs = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **cluster_kwargs) as cluster, Client(cluster):
        publish("cluster", benchmark_overhead(), write=write)
