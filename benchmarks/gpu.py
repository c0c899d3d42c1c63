"""Fit time and held-out log loss of bare and wrapped classifiers on a CUDA device."""

import argparse
import sys
from functools import partial
from itertools import product
from time import perf_counter

import numpy as np
from sklearn.base import clone
from xgboost import XGBClassifier

from basescore import InitScoreClassifier, log_loss

N_COLUMNS = 50
N_TEST_ROWS = 1_000_000
INTERCEPTS = {"rare": -8.0, "common": -1.0}


def import_cupy():
    """Return the cupy module, or exit if it is not installed or finds no GPU."""
    try:
        import cupy
    except ImportError:
        sys.exit("This benchmark needs CuPy and a CUDA device, and CuPy is not installed.")
    if not cupy.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and CuPy found none.")
    return cupy


def make_cuda_lightgbm():
    """Return a CUDA LGBMClassifier, or None unless LightGBM's CUDA build is installed."""
    try:
        import lightgbm as lgb
    except ImportError:
        return None
    classifier = lgb.LGBMClassifier(device_type="cuda", verbosity=-1)
    try:
        clone(classifier).fit(np.arange(200.0).reshape(-1, 2), np.arange(100) % 2)
    except lgb.basic.LightGBMError:
        return None
    return classifier


def make_data(cupy, n_rows, intercept, seed):
    rng = cupy.random.default_rng(seed)
    X = rng.standard_normal((n_rows, N_COLUMNS), dtype=cupy.float32)
    scores = intercept + X[:, 0] + 0.5 * X[:, 1] * X[:, 2] + cupy.sin(2 * X[:, 3])
    y = rng.random(n_rows) < 1 / (1 + cupy.exp(-scores))
    return X, y.astype(cupy.int32)


def measure_fit(model, train, test):
    """Return the fit time in seconds and the held-out log loss, after a small warm-up fit."""
    X, y = train
    clone(model).fit(X[:100_000], y[:100_000])
    start_time = perf_counter()
    model.fit(X, y)
    seconds = perf_counter() - start_time
    X_test, y_test = test
    return seconds, log_loss(y_test, model.predict_proba(X_test)[:, 1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    arguments = parser.parse_args()
    cupy = import_cupy()
    # Each classifier with its input conversion. Bare LightGBM takes only host arrays.
    boosters = {"XGBoost": (XGBClassifier(device="cuda"), cupy.asarray)}
    if (lightgbm := make_cuda_lightgbm()) is not None:
        boosters["LightGBM"] = (lightgbm, cupy.asnumpy)

    print("| Booster | Rows | Events | Bare fit | Wrapped fit | Bare loss | Wrapped loss |")
    print("| --- " * 7 + "|")
    for name, n_rows, events in product(boosters, arguments.rows, INTERCEPTS):
        classifier, convert = boosters[name]
        train = tuple(map(convert, make_data(cupy, n_rows, INTERCEPTS[events], seed=0)))
        test = tuple(map(convert, make_data(cupy, N_TEST_ROWS, INTERCEPTS[events], seed=1)))
        cupy.cuda.Device().synchronize()
        measure = partial(measure_fit, train=train, test=test)
        bare_seconds, bare_loss = measure(clone(classifier))
        seconds, loss = measure(InitScoreClassifier(classifier, random_state=0))
        print(
            f"| {name} | {n_rows:,} | {events} ({float(train[1].mean()):.2%}) "
            f"| {bare_seconds:.2f} s | {seconds:.2f} s | {bare_loss:.5f} | {loss:.5f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
