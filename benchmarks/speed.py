"""Time each public feature against an alternative (the peer), interleaved in one run.

A ratio is the peer's median time divided by basescore's, so above 1 basescore is faster. Memory is
the peak that Python and NumPy allocate during one basescore call.
"""

import argparse
from functools import partial

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import xgboost as xgb
from boosters import BOOSTERS
from datasets import EVALUATION_SETS, load_dataset, make_synthetic
from objectives import focal_objective
from publish import format_table, publish
from scipy import sparse
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import gmean
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GroupShuffleSplit, StratifiedGroupKFold, StratifiedKFold
from timing import format_duration, measure_peak_mb, time_interleaved

import basescore as bs

ROW_COUNTS = (1_000, 100_000, 10_000_000)
NUMERIC_DTYPES = ("int64", "bool", "float64")
CONTAINERS = {"NumPy": np.asarray, "pandas": pd.Series, "Polars": pl.Series}


def make_labels(kind, container, outcomes):
    if kind in NUMERIC_DTYPES:
        return CONTAINERS[container](outcomes.astype(kind))
    strings = np.where(outcomes, "yes", "no")
    if kind == "string":
        return CONTAINERS[container](strings)
    return (
        pd.Series(strings, dtype="category")
        if container == "pandas"
        else pl.Series(strings).cast(pl.Categorical)
    )


def make_label_cases(y, weights, proba, raw, pos_label):
    """Return (basescore call, peer call) for each feature that reads labels."""
    X, label_kwargs = np.empty((len(y), 0)), {} if pos_label is None else {"pos_label": pos_label}

    def get_binary_labels():
        return np.asarray(y if pos_label is None else y == pos_label)

    return {
        "`log_odds`, weighted": (
            lambda: bs.log_odds(y, weights, **label_kwargs),
            lambda: np.average(get_binary_labels(), weights=np.asarray(weights)),
        ),
        "`LogOddsInitEstimator.fit`": (
            lambda: bs.LogOddsInitEstimator().fit(X, y),
            lambda: DummyClassifier().fit(X, y),
        ),
        "`log_loss(proba)`": (
            lambda: bs.log_loss(y, proba, **label_kwargs),
            lambda: metrics.log_loss(y, proba),
        ),
        "`log_loss(raw=)`": (
            lambda: bs.log_loss(y, raw=raw, **label_kwargs),
            lambda: np.mean(
                np.logaddexp(0, np.asarray(raw)) - get_binary_labels() * np.asarray(raw)
            ),
        ),
    }


def benchmark_label_functions(sizes):
    results = {}
    for n_rows in sizes:
        rng = np.random.default_rng(0)
        raw = rng.normal(-3, 1, n_rows)
        outcomes, weights = rng.random(n_rows) < expit(raw), rng.random(n_rows)
        for container, make_container in CONTAINERS.items():
            columns = make_container(weights), make_container(expit(raw)), make_container(raw)
            for kind in (*NUMERIC_DTYPES, "string", *["categorical"] * (container != "NumPy")):
                group = "numeric" if kind in NUMERIC_DTYPES else f"{kind}, {container}"
                pos_label = None if kind in NUMERIC_DTYPES else "yes"
                y = make_labels(kind, container, outcomes)
                calls = list(make_label_cases(y, *columns, pos_label).items())
                for feature, (basescore_call, peer_call) in (
                    calls if pos_label is None else calls[:1]
                ):
                    basescore_seconds, peer_seconds = time_interleaved(
                        basescore_call, peer_call, seconds=0.15
                    )
                    entry = results.setdefault(feature, {}).setdefault(group, {})
                    entry.setdefault(n_rows, []).append(
                        (
                            peer_seconds / basescore_seconds,
                            basescore_seconds,
                            measure_peak_mb(basescore_call),
                        )
                    )

    rows = []
    for feature, groups in results.items():
        for group, by_size in groups.items():
            ratios, times, peaks = np.transpose(by_size[sizes[-1]])
            cells = [f"{gmean(np.array(runs)[:, 0]):.3g}" for runs in by_size.values()]
            cells[-1] += f" (min {ratios.min():.3g})" if group == "numeric" else ""
            rows.append(
                [feature, group, *cells, format_duration(gmean(times)), f"{peaks.max():.1f}"]
            )
    return format_table(["Call", "Labels", *(f"x at {n:,}" for n in sizes), "Time", "MB"], rows)


def benchmark_lower_bounds():
    rng = np.random.default_rng(0)
    weights, offset = rng.random(ROW_COUNTS[-1]), rng.normal(-3, 1, ROW_COUNTS[-1])
    y = (rng.random(ROW_COUNTS[-1]) < expit(offset + 1)).astype(np.int64)

    def compute_gradient(c):
        return np.sum(weights * (expit(offset + c) - y))

    log_odds_seconds, read_seconds = time_interleaved(
        lambda: bs.log_odds(y, weights), lambda: (y.max(), weights.max())
    )
    rows = [
        [
            "`log_odds`, weighted int64, against one bare read",
            f"{log_odds_seconds / read_seconds:.1f} times as long",
        ]
    ]
    solve_seconds, gradient_seconds, brentq_seconds = time_interleaved(
        lambda: bs.log_odds(y, weights, offset=offset),
        partial(compute_gradient, 0),
        lambda: brentq(compute_gradient, -20, 20),
    )
    rows.append(
        [
            "`log_odds(offset=)` against one NumPy gradient",
            f"{solve_seconds / gradient_seconds:.1f} times as long",
        ]
    )
    rows.append(
        [
            "the same against `brentq` on that gradient",
            f"{brentq_seconds / solve_seconds:.1f}x faster",
        ]
    )

    calls = []

    def counting_objective(raw, dataset):
        calls.append(None)
        return focal_objective(dataset.get_label(), raw)

    bs.xgboost.base_score({}, xgb.DMatrix(offset[:100_000, None], y[:100_000]), counting_objective)
    rows.append(["calls of a focal gradient to solve its intercept", len(calls)])

    y, p = np.tile(y.astype(np.int8), 10), np.tile(weights.astype(np.float32), 10)
    peak = max(measure_peak_mb(call) for call, _ in make_label_cases(y, p, p, p, None).values())
    rows.append([f"peak memory of the four calls above at {len(y):,} rows", f"{peak:.1f} MB"])
    return format_table(["Measure", "Result"], rows)


def generate_native_cases(library, X, y):
    """Yield (name, basescore call, library call) for `train` and `cv`."""
    if library == "LightGBM":
        basescore_module, library_module = bs.lightgbm, lgb
        params = {"objective": "binary", "verbose": -1}
        data_types = {"train": lgb.Dataset, "cv": lgb.Dataset}
    else:
        basescore_module, library_module = bs.xgboost, xgb
        params = {"objective": "binary:logistic"}
        data_types = {"train": xgb.QuantileDMatrix, "cv": xgb.DMatrix}
    options = {"train": {"num_boost_round": 100}, "cv": {"num_boost_round": 50, "nfold": 3}}

    def call_function(module, name, **kwargs):
        return getattr(module, name)(params, data_types[name](X, y), **options[name], **kwargs)

    for name in options:
        basescore_call = partial(call_function, basescore_module, name, regularize=False)
        yield (
            f"native `{name}`, {len(y):,} rows",
            basescore_call,
            partial(call_function, library_module, name),
        )


def fit_bare_folds(make_estimator, X, y):
    """Train a model from zero and from the default, which is the log-odds, on five folds."""
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
        train_data, held_out = (X.iloc[train], y[train]), (X.iloc[test], y[test])
        for from_zero in (True, False):
            if make_estimator is BOOSTERS["XGBoost"]:
                make_estimator(base_score=0.5 if from_zero else None).fit(
                    *train_data, eval_set=[held_out], verbose=False
                )
            else:
                make_estimator(boost_from_average=not from_zero).fit(
                    *train_data, eval_X=held_out[0], eval_y=held_out[1]
                )


def generate_training_cases(library):
    make_estimator = BOOSTERS[library]
    for n_rows in (1_000, 100_000, 1_000_000):
        X, y = make_synthetic(n_rows, intercept=-3)
        wrapped, bare = bs.InitScoreClassifier(make_estimator(), regularize=False), make_estimator()
        yield f"`fit`, {n_rows:,} rows", partial(wrapped.fit, X, y), partial(bare.fit, X, y)
        if n_rows == 100_000:
            yield from generate_native_cases(library, X, y)
            weighted = make_estimator(scale_pos_weight=5)
            fit_with_weights = partial(make_estimator().fit, X, y, sample_weight=np.where(y, 5, 1))
            yield (
                f"`fit` with `scale_pos_weight`, {n_rows:,} rows",
                partial(bs.InitScoreClassifier(weighted, regularize=False).fit, X, y),
                fit_with_weights,
            )
    for name, rows in (("a million rows", X), ("one row", X[:1])):
        yield (
            f"`predict_proba`, {name}",
            *(partial(model.predict_proba, rows) for model in (wrapped, bare)),
        )

    X, y = load_dataset("lending_club")
    wrapped, bare = wrapped.fit(X, y), bare.fit(X, y)
    yield (
        "`predict_proba`, one row of a frame",
        *(partial(model.predict_proba, X[:1]) for model in (wrapped, bare)),
    )
    if library == "LightGBM":
        native_contributions = partial(bare.predict, X[:1000], pred_contrib=True)
    else:
        make_matrix = partial(xgb.DMatrix, X[:1000], enable_categorical=True)
        native_contributions = lambda: bare.get_booster().predict(make_matrix(), pred_contribs=True)  # noqa: E731
    yield (
        "`contributions`, 1,000 rows",
        partial(wrapped.contributions, X[:1000]),
        native_contributions,
    )
    yield (
        "`compare_starts`, lending_club",
        partial(
            bs.compare_starts, bs.InitScoreClassifier(make_estimator(), regularize=False), X, y
        ),
        partial(fit_bare_folds, make_estimator, X, y),
    )


def benchmark_training():
    cells = {}
    for library in BOOSTERS:
        for name, basescore_call, peer_call in generate_training_cases(library):
            basescore_seconds, peer_seconds = time_interleaved(
                basescore_call, peer_call, seconds=2, min_repeats=11
            )
            cells.setdefault(name, []).append(
                f"{basescore_seconds / peer_seconds - 1:+.1%} of {format_duration(peer_seconds)}"
            )
    return format_table(
        ["Call", *BOOSTERS], [[name, *row_cells] for name, row_cells in cells.items()]
    )


def generate_scorecard_inputs():
    rng = np.random.default_rng(0)
    for shape in ((200_000, 50), (2_000_000, 50), (5_000, 2_000)):
        yield "{:,} x {:,}".format(*shape), *make_synthetic(*shape, intercept=-3)
    codes, effects = rng.integers(0, 50_000, 1_000_000), rng.normal(-2, 1, 50_000)
    X = pd.DataFrame({"merchant": pd.Categorical(codes)})
    yield "1,000,000 rows, 50,000 levels", X, rng.random(len(X)) < expit(effects[codes])
    X = sparse.random_array((20_000, 100_000), density=0.0005, format="csr", rng=rng)
    y = rng.random(20_000) < expit(3 * X[:, :200].sum(axis=1) - 2)
    yield "20,000 x 100,000, sparse", X, y


def benchmark_five_trees():
    """Return the fit time of five trees from a scorecard relative to bare, on mid-size data."""
    datasets = [
        data for data in map(load_dataset, EVALUATION_SETS) if 4_000 <= len(data[1]) <= 60_000
    ]
    rows = []
    for library, make_estimator in BOOSTERS.items():
        booster = make_estimator(n_estimators=5)
        cells = []
        for regularize in (False, "auto"):
            models = bs.InitScoreClassifier(booster, "scorecard", regularize=regularize), booster
            times = [
                time_interleaved(*(partial(model.fit, *data) for model in models), seconds=1)
                for data in datasets
            ]
            ratios = [wrapped_seconds / bare_seconds for wrapped_seconds, bare_seconds in times]
            cells.append(f"{gmean(ratios):.2f} (max {max(ratios):.2f})")
        rows.append([library, *cells])
    return format_table([f"On {len(datasets)} sets", "`regularize=False`", "With the pilot"], rows)


def benchmark_scorecard():
    rows = []
    for name, X, y in generate_scorecard_inputs():
        fit = partial(bs.ScorecardInitEstimator().fit, X, y)
        trees = (
            partial(make_estimator(n_estimators=1).fit, X, y)
            for make_estimator in BOOSTERS.values()
        )
        times = time_interleaved(fit, partial(fit().decision_function, X), *trees, seconds=1)
        rows.append([name, *map(format_duration, times)])
    return format_table(
        ["Input", "`fit`", "Scoring", *(f"One {name} tree" for name in BOOSTERS)], rows
    )


def generate_feature_cases(X, y):
    booster = BOOSTERS["LightGBM"](n_estimators=20)
    model = bs.InitScoreClassifier(booster, bs.ScorecardInitEstimator()).fit(X, y)

    def solve_shift_manually():
        scores = model.decision_function(X)
        return brentq(lambda c: expit(scores + c).mean() - 0.01, -20, 20)

    yield (
        "`with_mean_rate`",
        "predicting, then `brentq`",
        partial(model.with_mean_rate, X, 0.01),
        solve_shift_manually,
    )
    yield (
        "`to_native`, scorecard init",
        "the bare `fit` of its 20 trees",
        model.to_native,
        partial(booster.fit, X, y),
    )

    groups, rows = np.arange(len(y)) // 10, np.arange(len(y)).repeat(np.where(y, 5, 1))
    validated_model = bs.InitScoreClassifier(booster, validation_fraction=0.2, regularize=False)

    def fit_with_splitter(splitter, X, y, groups):
        train, test = next(splitter.split(X, y, groups))
        booster.fit(X[train], y[train], eval_X=X[test], eval_y=y[test])

    def fit_with_hashed_groups(X, y):
        fit_with_splitter(
            GroupShuffleSplit(1), X, y, pd.util.hash_pandas_object(pd.DataFrame(X), index=False)
        )

    grouped = partial(validated_model.fit, X, y, groups=groups)
    for splitter in (StratifiedGroupKFold(5), GroupShuffleSplit(1)):
        peer = partial(fit_with_splitter, splitter, X, y, groups)
        yield "`fit(groups=)`", f"`{type(splitter).__name__}`, then `fit`", grouped, peer
    duplicated = X[rows], y[rows]
    yield (
        "`fit` on duplicate rows",
        "hashing, `GroupShuffleSplit`, `fit`",
        partial(validated_model.fit, *duplicated),
        partial(fit_with_hashed_groups, *duplicated),
    )


def benchmark_features():
    cells = {}
    for n_rows in (2_000, 200_000):
        for call, peer, *calls in generate_feature_cases(*make_synthetic(n_rows, intercept=-3)):
            basescore_seconds, peer_seconds = time_interleaved(*calls, seconds=1)
            cells.setdefault((call, peer), []).append(
                f"{format_duration(basescore_seconds)}, {peer_seconds / basescore_seconds:.2f}x"
            )
    rows = [[*names, *row_cells] for names, row_cells in cells.items()]
    return format_table(["Call, with LightGBM", "Against", "2,000 rows", "200,000 rows"], rows)


BENCHMARKS = {
    "numbers": partial(benchmark_label_functions, ROW_COUNTS),
    "floors": benchmark_lower_bounds,
    "training": benchmark_training,
    "features": benchmark_features,
    "scorecard": benchmark_scorecard,
    "five trees": benchmark_five_trees,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--write", action="store_true", help="update the docs")
    arguments = parser.parse_args()
    for section in arguments.parts or BENCHMARKS:
        publish(f"speed of {section}", BENCHMARKS[section](), write=arguments.write)
