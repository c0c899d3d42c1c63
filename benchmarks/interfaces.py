"""Time each way to train, with default regularization, as a fraction of the bare booster's time."""

from functools import partial

import lightgbm as lgb
import numpy as np
import pandas as pd
import xgboost as xgb
from boosters import BOOSTERS
from datasets import make_synthetic
from publish import format_table, parse_write_flag, publish
from sklearn.frozen import FrozenEstimator
from timing import time_interleaved

import basescore.lightgbm
import basescore.xgboost
from basescore import InitScoreClassifier, Offset

ROW_COUNTS = (50_000, 500_000)
# {library: (basescore's module, the library's module, its data type, its parameters)}
NATIVE_APIS = {
    "LightGBM": (basescore.lightgbm, lgb, lgb.Dataset, {"objective": "binary", "verbose": -1}),
    "XGBoost": (basescore.xgboost, xgb, xgb.DMatrix, {"objective": "binary:logistic"}),
}


def generate_cases(library, n_rows):
    """Yield (the bare booster's call, {name: basescore call}) for each kind of input."""
    make_booster = BOOSTERS[library]
    X, y = make_synthetic(n_rows, intercept=-3)
    rng = np.random.default_rng(0)

    def make_fit(X=X, y=y, options=None, **fit_params):
        model = InitScoreClassifier(make_booster(), **options or {})
        return partial(model.fit, X, y, **fit_params)

    pretrained = InitScoreClassifier(make_booster()).fit(*make_synthetic(n_rows, 20, -3, seed=1))
    binary_fits = {
        "`fit`": make_fit(),
        "`sample_weight`": make_fit(sample_weight=rng.lognormal(size=n_rows)),
        "`timestamps`": make_fit(timestamps=np.arange(n_rows) // 100),
        "`groups`": make_fit(groups=rng.integers(n_rows // 10, size=n_rows)),
        "`n_iter_no_change=10`": make_fit(options={"n_iter_no_change": 10}),
        "`target_rate`": make_fit(options={"target_rate": 0.02}),
        '`init="scorecard"`': make_fit(options={"init": "scorecard"}),
        "an `Offset`": make_fit(options={"init": Offset(0)}),
        "a refresh": make_fit(options={"init": FrozenEstimator(pretrained)}),
    }
    yield partial(make_booster().fit, X, y), binary_fits

    frame = pd.DataFrame(X).add_prefix("x")
    frame["merchant"] = pd.Categorical(rng.integers(1_000, size=n_rows))
    yield partial(make_booster().fit, frame, y), {"1,000 categories": make_fit(frame)}

    classes = (X[:, :5] + rng.gumbel(size=(n_rows, 5))).argmax(axis=1)
    yield partial(make_booster().fit, X, classes), {"5 classes": make_fit(y=classes)}

    *modules, data_type, params = NATIVE_APIS[library]

    def call_native(module, name, **options):
        return getattr(module, name)(params, data_type(X, y), num_boost_round=100, **options)

    for name, options in (("train", {}), ("cv", {"nfold": 2})):
        call, bare_call = (partial(call_native, module, name, **options) for module in modules)
        yield bare_call, {f"native `{name}`": call}


def benchmark_interfaces():
    cells = {}
    columns = [(library, n_rows) for library in BOOSTERS for n_rows in ROW_COUNTS]
    for column in columns:
        for bare_call, calls in generate_cases(*column):
            bare_seconds, *times = time_interleaved(bare_call, *calls.values())
            for name, seconds in zip(calls, times, strict=True):
                cells.setdefault(name, []).append(f"{seconds / bare_seconds:.2f}")
    header = ["Training with", *(f"{library}, {n_rows:,} rows" for library, n_rows in columns)]
    return format_table(header, [[name, *ratios] for name, ratios in cells.items()])


if __name__ == "__main__":
    write = parse_write_flag(__doc__)
    publish("interfaces", benchmark_interfaces(), write=write)
