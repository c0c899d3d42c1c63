"""Training on the past to predict later rows: `timestamps`, and refreshing a pretrained booster."""

import pickle

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost as xgb
from conftest import fit_logistic_regression, make_lightgbm, predict_native
from numpy.testing import assert_allclose, assert_array_equal
from objectives import log_objective
from scipy.special import expit
from sklearn import config_context
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import basescore
from basescore import BasescoreWarning, InitScoreClassifier, Offset
from basescore._input.rows import Rows
from basescore._input.splits import Splitter
from basescore._math.drift import fit_supported_slope

DAYS = np.arange(200).repeat(60)


def make_data(daily_log_odds, seed=0, slope=1.0):
    """Return rows whose last feature is the day of the month, and whose rate depends on the day."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(len(DAYS), 3)), DAYS % 30])
    y = rng.random(len(X)) < expit(slope * X[:, 0] + np.broadcast_to(daily_log_odds, 200)[DAYS])
    return X, y.astype(int)


def make_default(make_estimator, **params):
    return make_estimator(n_estimators=100, learning_rate=make_estimator.learning_rate, **params)


STEP_LOG_ODDS = np.where(np.arange(200) < 140, -3.0, -1.5)
X, Y = make_data(STEP_LOG_ODDS)
LATEST_RATE = Y[DAYS >= 140].mean()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init": "scorecard"},
        {"init": LogisticRegression()},
        {"init": Offset(0)},
        {"regularize": False},
        {"regularize": 2},
        {"n_iter_no_change": 5},
        {"validation_fraction": 0.3, "init": "scorecard"},
        {"max_class_ratio": 3},
    ],
    ids=str,
)
def test_mean_probability_is_latest_rate(make_estimator, options):
    model = InitScoreClassifier(make_estimator(), **options).fit(X, Y, timestamps=DAYS)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(LATEST_RATE, rel=0.15)
    assert model.rate_drift_ > 0.5


@pytest.mark.parametrize("params", [{"objective": log_objective}, {"sigmoid": 2}])
def test_latest_rate_under_other_objectives(params):
    model = InitScoreClassifier(make_lightgbm(**params)).fit(X, Y, timestamps=DAYS)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(LATEST_RATE, rel=0.15)


@pytest.mark.parametrize("init", ["log_odds", "scorecard"])
def test_target_rate_overrides_latest_rate(make_estimator, init):
    model = InitScoreClassifier(make_estimator(), init, target_rate=0.02)
    model.fit(X, Y, timestamps=DAYS)
    later = DAYS >= 160
    weights = np.where(Y[later], 0.02 / Y[later].mean(), 0.98 / (1 - Y[later].mean()))
    mean_proba = np.average(model.predict_proba(X[later])[:, 1], weights=weights)
    assert mean_proba == pytest.approx(0.02, rel=1e-3)


def test_stationary_rows_lose_little_from_timestamps(make_estimator):
    model = InitScoreClassifier(make_default(make_estimator))
    X_test, y_test = make_data(-2, seed=1)
    plain, timed = (
        log_loss(y_test, model.fit(*make_data(-2), timestamps=times).predict_proba(X_test))
        for times in (None, DAYS)
    )
    assert timed < 1.01 * plain
    assert abs(model.rate_drift_) < 0.1


def test_daily_shocks_are_not_memorized(make_estimator):
    shocks = 1.2 * np.random.default_rng(4).normal(size=200) - 3
    X, y = make_data(shocks, slope=0.7)
    X = np.column_stack([X, DAYS // 30])
    past = DAYS < 140
    model = InitScoreClassifier(make_default(make_estimator))
    model.fit(X[past], y[past], timestamps=DAYS[past])
    constant_loss = log_loss(y[~past], np.full((~past).sum(), y[past].mean()))
    assert log_loss(y[~past], model.predict_proba(X[~past])) < 1.02 * constant_loss


@pytest.mark.parametrize("init", ["log_odds", "scorecard"])
def test_fading_signal_gets_lower_slope_in_every_output(make_estimator, init):
    X, y = make_data(-1, slope=np.where(DAYS < 90, 2.5, 0.3))
    model = InitScoreClassifier(make_default(make_estimator), init).fit(X, y, timestamps=DAYS)
    assert model.calibration_slope_ < 0.7
    proba = model.predict_proba(X)[:, 1]
    assert_allclose(predict_native(model.to_native(), X), proba, atol=1e-5)
    assert_allclose(expit(model.contributions(X[:50]).sum(axis=1)), proba[:50], atol=1e-5)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X)[:, 1], proba)
    if init == "log_odds":
        assert_allclose(model.estimator_.predict_proba(X)[:, 1], proba, atol=1e-5)


def test_supported_slope_matches_logistic_regression_given_strong_evidence():
    rng = np.random.default_rng(0)
    scores = 3 * rng.normal(size=20_000)
    y = (rng.random(len(scores)) < expit(0.4 * scores - 1)).astype(int)
    slope, _ = fit_logistic_regression(scores, y)
    assert fit_supported_slope(scores, Rows(y, None)) == pytest.approx(slope, abs=0.002)


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        lambda dates: pd.Series(dates).dt.tz_localize("Asia/Tokyo"),
        pl.Series,
        pa.array,
        lambda dates: dates.tolist(),
    ],
)
def test_dates_give_same_model_as_numbers(convert):
    model = InitScoreClassifier(make_lightgbm())
    expected = model.fit(X, Y, timestamps=DAYS).predict_proba(X)
    dates = convert(np.datetime64("2020-01-01") + DAYS.astype("timedelta64[D]"))
    assert_allclose(model.fit(X, Y, timestamps=dates).predict_proba(X), expected)


def test_row_order_does_not_matter():
    order = np.random.default_rng(0).permutation(len(Y))
    model = InitScoreClassifier(make_lightgbm())
    expected = model.fit(X, Y, timestamps=DAYS).predict_proba(X)
    actual = model.fit(X[order], Y[order], timestamps=DAYS[order]).predict_proba(X)
    assert_allclose(actual, expected, atol=1e-3)


def test_constant_timestamps_are_ignored():
    model = InitScoreClassifier(make_lightgbm(), n_iter_no_change=3)
    expected = model.fit(X, Y).predict_proba(X)
    assert_array_equal(model.fit(X, Y, timestamps=0 * DAYS).predict_proba(X), expected)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("n_groups", [None, 20, 400])
def test_held_out_rows_are_later_and_of_other_groups(seed, n_groups):
    rng = np.random.default_rng(seed)
    times = rng.integers(rng.integers(2, 50), size=600).astype(float)
    groups = None if n_groups is None else rng.integers(n_groups, size=600)
    rows = Rows(rng.integers(2, size=600), None, groups=groups, timestamps=times)
    splitter = Splitter(seed)
    for split in [splitter.split_validation(rows, 0.2), *splitter.split_pilot(rows, 2)]:
        train, test = (mask.astype(bool) for mask in split)
        assert times[train].max() < times[test].min()
        assert groups is None or set(groups[train]).isdisjoint(groups[test])


def test_cross_fitting_tests_every_row_once_and_trains_on_earlier_blocks():
    splits = Splitter().split_cross_fitting(Rows(Y, None, timestamps=DAYS.astype(float)), 5)
    assert (sum(split.test for split in splits) == 1).all()
    for train, test in splits[1:]:
        assert DAYS[train == 1].max() < DAYS[test == 1].min()


def test_multiclass_holds_out_latest_rows(make_estimator, data):
    times = np.arange(len(data.three))[::-1]
    model = InitScoreClassifier(make_estimator(), validation_fraction=0.25)
    model.fit(data.X, data.three, timestamps=times)
    log_counts = np.log(np.bincount(data.three[len(times) // 4 :]))
    assert_allclose(model.init_score_, log_counts - log_counts.mean(), atol=1e-6)


def test_class_that_occurs_only_in_latest_rows_raises():
    with pytest.raises(ValueError, match="only at the last timestamps"):
        InitScoreClassifier(make_lightgbm(), n_iter_no_change=3).fit(X, DAYS > 190, timestamps=DAYS)


def test_frequency_table_by_day_gets_latest_rate(make_estimator):
    rows = pd.DataFrame({"x": X[:, 0].round(), "day": DAYS, "y": Y})
    table = rows.value_counts().reset_index()
    model = InitScoreClassifier(make_estimator())
    model.fit(table[["x"]], table.y, table["count"], timestamps=table.day)
    assert model.predict_proba(rows[["x"]])[:, 1].mean() == pytest.approx(LATEST_RATE, rel=0.15)


def test_timestamps_are_routed_through_pipeline_and_search():
    pipeline = make_pipeline(StandardScaler(), InitScoreClassifier(make_lightgbm()))
    search = GridSearchCV(pipeline, {"initscoreclassifier__regularize": [1, 2]}, cv=2)
    with config_context(enable_metadata_routing=True):
        search.fit(X, Y, timestamps=DAYS)
    assert search.best_estimator_[-1].rate_drift_ > 0.5


def train_native(make_estimator, X, y, **options):
    if make_estimator is make_lightgbm:
        params = {"objective": "binary", "verbose": -1}
        return basescore.lightgbm.train(params, lgb.Dataset(X, y), 100, **options)
    params = {"objective": "binary:logistic"}
    return basescore.xgboost.train(params, xgb.DMatrix(X, y), 100, **options)


@pytest.mark.parametrize("keys", [{"timestamps": DAYS}, {"groups": DAYS}], ids=["time", "groups"])
def test_native_train_matches_wrapper(make_estimator, keys):
    X, y = make_data(STEP_LOG_ODDS, slope=np.where(DAYS < 90, 2.5, 0.3))
    X = X.astype(np.float32)
    wrapper = InitScoreClassifier(make_default(make_estimator)).fit(X, y, **keys)
    native_proba = predict_native(train_native(make_estimator, X, y, **keys), X)
    assert_allclose(native_proba, wrapper.predict_proba(X)[:, 1], atol=1e-3)


def test_native_train_raises_if_timestamps_would_be_ignored(make_estimator):
    name = "init_model" if make_estimator is make_lightgbm else "xgb_model"
    with pytest.raises(ValueError, match="would be ignored"):
        train_native(make_estimator, X, Y, timestamps=DAYS, **{name: "unread"})


@pytest.mark.parametrize("freeze", [FrozenEstimator, InitScoreClassifier.to_native])
def test_refresh_refits_slope_and_damps_new_trees(make_estimator, freeze):
    earlier = InitScoreClassifier(make_default(make_estimator)).fit(*make_data(-1, slope=2))
    X, y = make_data(-2, seed=1)
    model = InitScoreClassifier(make_estimator(), freeze(earlier)).fit(X, y)
    slope, _ = fit_logistic_regression(earlier.decision_function(X), y)
    assert (model.init_slope_, model.damping_) == pytest.approx((slope, 0.3), abs=0.01)
    proba = model.predict_proba(X)[:, 1]
    assert proba.mean() == pytest.approx(y.mean(), rel=0.02)
    assert_allclose(predict_native(model.to_native(), X), proba, atol=1e-5)

    model.set_params(regularize=False).fit(X, y)
    assert model.init_slope_ == model.damping_ == 1


def test_pretrained_booster_without_skill_warns_and_gets_slope_near_zero(make_estimator):
    earlier = InitScoreClassifier(make_default(make_estimator)).fit(*make_data(-1, slope=2))
    model = InitScoreClassifier(make_estimator(), earlier.to_native())
    with pytest.warns(BasescoreWarning, match="no skill.*drifted.*reversed"):
        model.fit(*make_data(-1, seed=1, slope=-0.4))
    assert model.init_slope_ < 0.01
    with pytest.raises(ValueError, match="inverted"):
        model.fit(*make_data(-1, seed=1, slope=-2))


@pytest.mark.parametrize("odd_row", [-1, 1])
def test_one_row_at_another_time_does_not_decide_strength(make_estimator, odd_row):
    times = np.zeros(len(Y))
    times[0] = odd_row
    model = InitScoreClassifier(make_default(make_estimator))
    expected = model.fit(X, Y).regularization_strength_
    assert model.fit(X, Y, timestamps=times).regularization_strength_ == expected > 0


def test_probability_labels_with_timestamps_are_fitted():
    rates = expit(X[:, 0] - 2)
    params = {"objective": "cross_entropy", "verbose": -1}
    booster = basescore.lightgbm.train(params, lgb.Dataset(X, rates), timestamps=DAYS)
    assert np.abs(booster.predict(X) - rates).mean() < 0.005
