"""Train on earlier rows and score later ones: one fit, and a series of refreshes."""

import warnings
from functools import partial
from time import perf_counter

import numpy as np
import pandas as pd
from boosters import BOOSTERS, predict_raw
from publish import format_table, parse_write_flag, publish
from scipy.stats import gmean
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import TimeSeriesSplit
from time_ordered_datasets import EVALUATION_LOADERS, TUNING_LOADERS

from basescore import BasescoreWarning, InitScoreClassifier, log_loss

TRAINING_FRACTIONS = (0.6, 0.85)
TEST_FRACTION = 0.15
N_ITER_NO_CHANGE = 10
BATCH_BOUNDS = np.linspace(0.5, 0.8, 6)
LOADERS_BY_USE = {"tuning": TUNING_LOADERS, "untouched": EVALUATION_LOADERS}


def fit_bare(make_estimator, train):
    return make_estimator().fit(train.X, train.y)


def fit_with_early_stopping(make_estimator, train):
    """Choose the number of rounds on the last quarter, and refit on all rows."""
    earlier, later = train.take_between(0, 0.75), train.take_between(0.75, 1)
    model = make_estimator(early_stopping_rounds=N_ITER_NO_CHANGE)
    if make_estimator is BOOSTERS["XGBoost"]:
        model.fit(earlier.X, earlier.y, eval_set=[later[:2]], verbose=False)
        n_rounds = model.best_iteration + 1
    else:
        n_rounds = model.fit(earlier.X, earlier.y, eval_X=later.X, eval_y=later.y).best_iteration_
    return make_estimator(n_estimators=n_rounds).fit(train.X, train.y)


def fit_calibrated(make_estimator, train):
    return CalibratedClassifierCV(make_estimator(), cv=TimeSeriesSplit(3)).fit(train.X, train.y)


def fit_wrapped(make_estimator, train, init="log_odds", **params):
    return InitScoreClassifier(make_estimator(), init, **params).fit(train.X, train.y)


def fit_with_timestamps(make_estimator, train):
    return InitScoreClassifier(make_estimator()).fit(train.X, train.y, timestamps=train.timestamps)


FITS = {
    "bare": fit_bare,
    "bare, early stopping on the last quarter, refitted": fit_with_early_stopping,
    "bare, in `CalibratedClassifierCV`": fit_calibrated,
    "basescore": fit_wrapped,
    "**basescore, with `timestamps`**": fit_with_timestamps,
}


def compute_loss_ratio(model, train, test):
    """Return the loss on `test`, relative to predicting the rate of `train`."""
    constant_loss = log_loss(test.y, np.full(len(test.y), train.y.mean()))
    return log_loss(test.y, raw=predict_raw(model, test.X)) / constant_loss


def measure_fits(make_estimator, sample):
    for fraction in TRAINING_FRACTIONS:
        train = sample.take_between(0, fraction)
        test = sample.take_between(fraction, fraction + TEST_FRACTION)
        seconds = {}
        for name, fit in FITS.items():
            start_time = perf_counter()
            model = fit(make_estimator, train)
            seconds[name] = perf_counter() - start_time
            loss = compute_loss_ratio(model, train, test)
            yield {"model": name, "loss": loss, "speed": seconds["bare"] / seconds[name]}


def measure_refreshes(make_estimator, sample):
    fit = partial(fit_wrapped, make_estimator)
    first_half = sample.take_between(0, BATCH_BOUNDS[0])
    history = sample.take_between(0, BATCH_BOUNDS[-1])
    models = dict.fromkeys(["no refresh", "**five refreshes**"], fit(first_half))
    for batch in map(sample.take_between, BATCH_BOUNDS[:-1], BATCH_BOUNDS[1:], strict=True):
        models["**five refreshes**"] = fit(batch, models["**five refreshes**"].to_native())
    models["retrained with `timestamps`"] = fit_with_timestamps(make_estimator, history)
    test = sample.take_between(BATCH_BOUNDS[-1], 1)
    for name, model in models.items():
        yield {"model": name, "loss": compute_loss_ratio(model, history, test)}


def measure_tables(measure):
    records = []
    for use, loaders in LOADERS_BY_USE.items():
        for load_sample in loaders.values():
            sample = load_sample()
            for library, make_estimator in BOOSTERS.items():
                column = f"{library}, {len(loaders)} {use}"
                records += [item | {"column": column} for item in measure(make_estimator, sample)]
    return pd.DataFrame(records)


def format_cell(results):
    cell = f"{gmean(results.loss):.3f}, {results.loss.max():.2f}"
    return f"{cell}, {results.speed.median():.1f}x" if "speed" in results else cell


def format_results(results):
    rows = [
        [name, *(format_cell(cell) for _, cell in group.groupby("column", sort=False))]
        for name, group in results.groupby("model", sort=False)
    ]
    return format_table(["Model", *results.column.unique()], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", BasescoreWarning)
    write = parse_write_flag(__doc__)
    publish("later rows", format_results(measure_tables(measure_fits)), write=write)
    publish("refreshes", format_results(measure_tables(measure_refreshes)), write=write)
