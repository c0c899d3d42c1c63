"""Time the default fit against the bare booster on long, wide and many-class synthetic tables."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
from boosters import BOOSTERS
from datasets import make_synthetic
from publish import format_table, parse_write_flag, publish

from basescore import InitScoreClassifier

N_REPEATS = 3
MAX_PAIR_SECONDS = 60


def make_many_classes(n_rows=50_000, n_classes=100):
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=n_rows)
    centers = 0.5 * rng.standard_normal((n_classes, 20), dtype=np.float32)
    return centers[y] + rng.standard_normal((n_rows, 20), dtype=np.float32), y


# {name: (function that returns X and y, booster parameters)}
CASES = {
    **{
        f"{n_rows:,} rows, {events} events": (partial(make_synthetic, n_rows, 20, intercept), {})
        for n_rows in (1_000_000, 10_000_000)
        for events, intercept in (("rare", -7.4), ("common", -2))
    },
    "100 classes, 20 rounds": (make_many_classes, {"n_estimators": 20}),
    "2,000 columns, 50 rounds": (
        partial(make_synthetic, 10_000, 2_000, intercept=-2),
        {"n_estimators": 50},
    ),
}


def read_memory_mb(field):
    """Return a field of /proc, because getrusage would count the parent's memory too."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1000


def measure_fit(case, library, is_wrapped):
    """Return the seconds and the extra peak memory of one fit."""
    make_data, params = CASES[case]
    X, y = make_data()
    booster = BOOSTERS[library](**params)
    model = InitScoreClassifier(booster) if is_wrapped else booster
    Path("/proc/self/clear_refs").write_text("5")
    baseline_mb = read_memory_mb("VmRSS")
    start_time = perf_counter()
    model.fit(X, y)
    return perf_counter() - start_time, read_memory_mb("VmHWM") - baseline_mb


def format_case(case, library):
    """Return the medians over alternating fits: three of each, unless they take over a minute."""
    context = multiprocessing.get_context("spawn")
    pairs = []
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for _ in range(N_REPEATS):
            pairs.append(list(pool.map(partial(measure_fit, case, library), [False, True])))
            if sum(seconds for seconds, _ in pairs[0]) > MAX_PAIR_SECONDS:
                break
    bare, wrapped = np.median(pairs, axis=0)
    time_ratio, memory_ratio = np.divide(wrapped, bare)
    return f"{time_ratio:.2f} of {bare[0]:.1f} s, {memory_ratio:.2f} of {bare[1]:,.0f} MB"


if __name__ == "__main__":
    write = parse_write_flag(__doc__)
    rows = [[case, *(format_case(case, library) for library in BOOSTERS)] for case in CASES]
    publish("fit at scale", format_table(["Table", *BOOSTERS], rows), write=write)
