"""Compare the regularized model with alternative models on every kind of table."""

import argparse
import cProfile
import pstats
import sys
import warnings
from functools import partial
from time import perf_counter

import lightgbm as lgb
import numpy as np
import pandas as pd
import xgboost as xgb
from boosters import BOOSTERS, predict_raw
from datasets import LOADERS_BY_KIND, make_synthetic
from publish import ROOT, format_table, publish
from scipy.stats import gmean
from sklearn.model_selection import StratifiedKFold

from basescore import InitScoreClassifier, ScorecardInitEstimator, log_loss

BARE = "bare"
BARE_STOPPING = "bare, early stopping"
WRAPPED = "**basescore**"
WRAPPED_STOPPING = "basescore, early stopping"
FLAML = "FLAML's zero-shot defaults"
CATBOOST = "CatBoost's defaults"

N_ITER_NO_CHANGE = 10
L2_PENALTY = 10
CV_PARAMS = {"num_boost_round": 1000, "nfold": 3, "stratified": True, "seed": 0}
# A fit that takes fewer seconds than this is timed three times.
SHORT_FIT_SECONDS = 0.05
# Shift of the geometric mean, so that losses near zero do not dominate it.
GMEAN_SHIFT = 0.02
# CatBoost and FLAML train thousands of trees, which takes minutes above either limit.
MAX_PEER_ROWS = 20_000
MAX_PEER_ELEMENTS = 400_000

SCALE = "scale"
SCALE_INTERCEPTS = {"rare": -7.4, "common": -2.0}
PILOT_FUNCTION_NAME = "choose_regularization"
RESULTS_PATH = ROOT / "build" / "regularization.csv"


# Each fit function takes the training rows and returns a function from features to raw scores.
def fit_model(model, train):
    model.fit(train.X, train.y, sample_weight=train.weights)
    return partial(predict_raw, model)


def fit_bare(library, train, **params):
    return fit_model(BOOSTERS[library](**params), train)


def fit_wrapped(library, train, **options):
    return fit_model(InitScoreClassifier(BOOSTERS[library](), **options), train)


def select_lightgbm_rounds(train):
    n_classes = train.y.max() + 1
    params = {"objective": "binary", "reg_lambda": L2_PENALTY, "verbose": -1}
    if n_classes > 2:
        params |= {"objective": "multiclass", "num_class": n_classes}
    data = lgb.Dataset(train.X, train.y, weight=train.weights)
    early_stopping_callback = lgb.early_stopping(N_ITER_NO_CHANGE, verbose=False)
    history = lgb.cv(params, data, callbacks=[early_stopping_callback], **CV_PARAMS)
    return len(next(iter(history.values())))


def select_xgboost_rounds(train):
    n_classes = train.y.max() + 1
    params = {"objective": "binary:logistic", "reg_lambda": L2_PENALTY}
    if n_classes > 2:
        params |= {"objective": "multi:softprob", "num_class": n_classes}
    data = xgb.DMatrix(train.X, train.y, weight=train.weights, enable_categorical=True)
    return len(xgb.cv(params, data, early_stopping_rounds=N_ITER_NO_CHANGE, **CV_PARAMS))


def fit_cross_validated(library, train):
    select_rounds = select_lightgbm_rounds if library == "LightGBM" else select_xgboost_rounds
    return fit_bare(library, train, n_estimators=select_rounds(train), reg_lambda=L2_PENALTY)


def fit_flaml(library, train):
    # FLAML's classifiers skip their preprocessing when LightGBM predicts raw scores.
    from flaml.default import preprocess_and_suggest_hyperparams

    learner = "lgbm" if library == "LightGBM" else "choose_xgb"
    suggestion = preprocess_and_suggest_hyperparams("classification", train.X, train.y, learner)
    params, _, X_transformed, _, transformer, _ = suggestion
    predict = fit_bare(library, train._replace(X=X_transformed), **params)
    return lambda X: predict(transformer.transform(X))


def fit_catboost(train):
    from catboost import CatBoostClassifier

    categorical_columns = list(train.X.select_dtypes("category"))

    def encode_categories(X):
        return X.assign(**{name: X[name].cat.codes for name in categorical_columns})

    model = CatBoostClassifier(
        cat_features=categorical_columns, verbose=False, allow_writing_files=False
    )
    model.fit(encode_categories(train.X), train.y, sample_weight=train.weights)
    return lambda X: model.predict(encode_categories(X), prediction_type="RawFormulaVal")


def make_candidates(library, is_binary, with_peers):
    fit_wrapper = partial(fit_wrapped, library)
    fits = {
        BARE: partial(fit_bare, library),
        BARE_STOPPING: partial(fit_wrapper, init="default", n_iter_no_change=N_ITER_NO_CHANGE),
        "cross-validated rounds": partial(fit_cross_validated, library),
        WRAPPED: fit_wrapper,
        WRAPPED_STOPPING: partial(fit_wrapper, n_iter_no_change=N_ITER_NO_CHANGE),
    }
    if is_binary:
        fits["basescore, from a scorecard"] = partial(fit_wrapper, init=ScorecardInitEstimator())
    if with_peers:
        fits[FLAML] = partial(fit_flaml, library)
    return fits


def time_call(call, *args):
    start_time = perf_counter()
    result = call(*args)
    return result, perf_counter() - start_time


def compute_constant_loss(train, test):
    """Return the held-out loss of the constant model fitted on the training rows."""
    class_totals = np.bincount(train.y, train.weights)
    class_priors = np.tile(class_totals / class_totals.sum(), (len(test.y), 1))
    return log_loss(test.y, class_priors, sample_weight=test.weights)


def measure_fit(fit, folds):
    """Return the mean held-out loss relative to the constant model, and the minimum fit time."""
    losses = []
    times = []
    for train, test in folds:
        predict, seconds = time_call(fit, train)
        loss = log_loss(test.y, raw=predict(test.X), sample_weight=test.weights)
        losses.append(loss / compute_constant_loss(train, test))
        times.append(seconds)
    if min(times) < SHORT_FIT_SECONDS:
        _, seconds = time_call(fit, train)
        times.append(seconds)
    return {"loss": np.mean(losses), "seconds": min(times)}


def is_within_peer_limits(sample):
    n_classes = sample.y.max() + 1
    n_scores = n_classes if n_classes > 2 else 1
    return len(sample.y) <= MAX_PEER_ROWS and sample.X.size * n_scores <= MAX_PEER_ELEMENTS


def measure_table(sample, with_peers):
    """Return a record per booster and candidate. CatBoost is compared with both boosters."""
    splits = StratifiedKFold(2, shuffle=True, random_state=0).split(sample.X, sample.y)
    folds = [(sample.take(train), sample.take(test)) for train, test in splits]
    catboost = {CATBOOST: measure_fit(fit_catboost, folds)} if with_peers else {}
    records = []
    for library in BOOSTERS:
        fits = make_candidates(library, sample.y.max() == 1, with_peers)
        results = {name: measure_fit(fit, folds) for name, fit in fits.items()} | catboost
        for name, metrics in results.items():
            baseline = BARE_STOPPING if name == WRAPPED_STOPPING else BARE
            excess = metrics["loss"] - results[baseline]["loss"]
            speed = results[BARE]["seconds"] / metrics["seconds"]
            records.append(
                {"booster": library, "model": name, **metrics, "excess": excess, "speed": speed}
            )
    return records


def measure_kinds(kinds, should_run_peers):
    records = []
    RESULTS_PATH.parent.mkdir(exist_ok=True)
    for kind in kinds:
        for name, load_sample in LOADERS_BY_KIND[kind].items():
            sample = load_sample()
            with_peers = should_run_peers(sample)
            table_records, seconds = time_call(measure_table, sample, with_peers)
            metadata = {
                "kind": kind,
                "table": name,
                "rows": len(sample.y),
                "rarest_class": np.bincount(sample.y).min(),
                "with_peers": with_peers,
            }
            records += [metadata | record for record in table_records]
            pd.DataFrame(records).to_csv(RESULTS_PATH, index=False)
            print(f"{kind}: {name}, {len(sample.y):,} rows, {seconds:.1f} s", file=sys.stderr)
    return pd.DataFrame(records)


def format_averages(metrics):
    loss = gmean(metrics.loss + GMEAN_SHIFT) - GMEAN_SHIFT
    speed = float(f"{metrics.speed.median():.2g}")
    return f"{loss:.3f}, {speed:g}x"


def format_grid(title, results):
    """Return a row for each model and a column for each kind, headed by its number of tables."""
    table_counts = results.groupby("kind", sort=False).table.nunique()
    rows = []
    for model, group in results.groupby("model", sort=False):
        cells = {kind: format_averages(metrics) for kind, metrics in group.groupby("kind")}
        rows.append([model, *(cells.get(kind, "") for kind in table_counts.index)])
    return format_table(
        [title, *(f"{kind} ({count})" for kind, count in table_counts.items())], rows
    )


def format_summary(results):
    """Return a grid for each booster, then one for the tables on which the peers ran."""
    is_peer = results.model.isin([FLAML, CATBOOST])
    by_booster = results[~is_peer].groupby("booster", sort=False)
    grids = [format_grid(library, group) for library, group in by_booster]
    if is_peer.any():
        is_shown = is_peer | (results.model == WRAPPED)
        peer_results = results[is_shown & results.with_peers]
        labeled_results = peer_results.assign(
            model=peer_results.booster + ": " + peer_results.model
        )
        grids.append(format_grid("Beside the peers", labeled_results))
    return "\n\n".join(grids)


def format_worst_cases(results):
    """Return each model's largest excess on each kind of table, and its highest loss on any."""
    kinds = results.kind.unique()
    rows = []
    for model, group in results.groupby("model", sort=False):
        excess = group.groupby("kind").excess.max().map("{:+.3f}".format)
        rows.append([model, *excess.reindex(kinds, fill_value=""), f"{group.loss.max():.3f}"])
    return format_table(["Either booster", *kinds, "Highest loss"], rows)


def get_pilot_seconds(profile):
    functions = pstats.Stats(profile).get_stats_profile().func_profiles
    return functions[PILOT_FUNCTION_NAME].cumtime


def benchmark_pilot_overhead(n_rows=1_000_000):
    rows = []
    for kind, intercept in SCALE_INTERCEPTS.items():
        X, y = make_synthetic(n_rows, intercept=intercept)
        for library, make_estimator in BOOSTERS.items():
            _, bare_seconds = time_call(make_estimator().fit, X, y)
            with cProfile.Profile() as profile:
                _, wrapped_seconds = time_call(InitScoreClassifier(make_estimator()).fit, X, y)
            pilot_fraction = get_pilot_seconds(profile) / bare_seconds
            rows.append(
                [
                    library,
                    f"{y.mean():.1%}",
                    f"{bare_seconds:.2f} s",
                    f"{wrapped_seconds:.2f} s",
                    f"{pilot_fraction:.1%}",
                ]
            )
            print(
                f"{SCALE}: {kind}, {library}, {bare_seconds + wrapped_seconds:.1f} s",
                file=sys.stderr,
            )
    return format_table(["Booster", "Positives", "Bare", WRAPPED, "Pilot time / bare"], rows)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update the docs")
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=[*LOADERS_BY_KIND, SCALE],
        default=[*LOADERS_BY_KIND, SCALE],
        help=f"the kinds of table to run; '{SCALE}' times the pilot on a million rows",
    )
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--no-peers", action="store_true", help="skip CatBoost and FLAML")
    peers.add_argument("--all-peers", action="store_true", help="run them on large tables too")
    return parser.parse_args()


def main():
    warnings.filterwarnings("ignore", "Early stopping ended with no gain")
    options = parse_options()

    def should_run_peers(sample):
        if options.no_peers:
            return False
        return options.all_peers or is_within_peer_limits(sample)

    kinds = [kind for kind in LOADERS_BY_KIND if kind in options.kinds]
    if kinds:
        results = measure_kinds(kinds, should_run_peers)
        publish("regularization", format_summary(results), write=options.write)
        publish("regularization worst cases", format_worst_cases(results), write=options.write)
    if SCALE in options.kinds:
        publish("pilot at scale", benchmark_pilot_overhead(), write=options.write)


if __name__ == "__main__":
    main()
