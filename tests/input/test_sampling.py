"""`max_class_ratio` trains on a sample, and all outputs reflect the original class rate."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from conftest import ZERO_STEP_PARAMS, make_lightgbm, make_xgboost, predict_native
from numpy.testing import assert_allclose, assert_array_equal
from objectives import focal_objective
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from sklearn.neighbors import KNeighborsClassifier

from basescore import (
    InitScoreClassifier,
    LogOddsInitEstimator,
    Offset,
    ScorecardInitEstimator,
    compare_starts,
)


def make_rare_events(seed, n_rows=60_000):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "known"])
    return X, (rng.random(n_rows) < expit(X.a + 0.7 * X.known - 5.3)).to_numpy(int)


X, Y = make_rare_events(0)
X_NEW, Y_NEW = make_rare_events(1)
WEIGHTS = np.random.default_rng(2).uniform(0.5, 2, len(Y))
CONSTANT_LOSS = log_loss(Y_NEW, np.full(len(Y_NEW), Y.mean()))


def make_sampling_model(booster, init="log_odds", **params):
    return InitScoreClassifier(booster, init, **{"max_class_ratio": 10} | params)


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(
    "init",
    [
        "log_odds",
        "default",
        -4.5,
        LogOddsInitEstimator(),
        Offset("known", scale="score"),
        ScorecardInitEstimator(),
        KNeighborsClassifier(50),
        FrozenEstimator(ScorecardInitEstimator().fit(*make_rare_events(3))),
    ],
    ids=lambda init: type(init).__name__,
)
def test_mean_prediction_matches_original_rate_for_every_init(make_estimator, init, flipped):
    if flipped and isinstance(init, float | FrozenEstimator):
        init = 4.5
    model = make_sampling_model(make_estimator(n_estimators=30, **make_estimator.rescaled), init)
    if isinstance(init, float):
        model.set_params(init=init / make_estimator.rescaled.get("sigmoid", 1))
    proba = model.fit(X, Y ^ flipped).predict_proba(X_NEW[:20_000])[:, 1 - flipped]
    assert proba.mean() == pytest.approx(Y.mean(), rel=0.15)
    assert log_loss(Y_NEW[:20_000], proba) < 0.95 * log_loss(Y_NEW[:20_000], [Y.mean()] * 20_000)


@pytest.mark.parametrize("init", ["log_odds", "default", "zero"])
@pytest.mark.parametrize(
    "booster",
    [
        make_lightgbm(**ZERO_STEP_PARAMS),
        make_lightgbm(**ZERO_STEP_PARAMS, is_unbalance=True),
        make_lightgbm(**ZERO_STEP_PARAMS, class_weight="balanced", sigmoid=2),
        make_lightgbm(**ZERO_STEP_PARAMS, scale_pos_weight=5),
        make_xgboost(**ZERO_STEP_PARAMS),
        make_xgboost(**ZERO_STEP_PARAMS, scale_pos_weight=5),
        make_xgboost(**ZERO_STEP_PARAMS, objective="binary:logitraw"),
    ],
)
def test_init_score_matches_unsampled_fit(booster, init):
    if init == "default" and getattr(booster, "is_unbalance", False):
        init = "log_odds"
    sampled, unsampled = (
        make_sampling_model(booster, init, max_class_ratio=ratio).fit(X, Y) for ratio in (10, None)
    )
    assert sampled.init_score_ == pytest.approx(unsampled.init_score_, abs=1e-5)
    unshifted_scores = sampled.decision_function(X[:5]) - sampled.intercept_shift_
    assert_allclose(unshifted_scores, unsampled.decision_function(X[:5]), atol=1e-5)
    assert init != "log_odds" or sampled.intercept_shift_ == pytest.approx(0, abs=1e-5)


def test_weighted_fit_keeps_rate_and_matches_export_and_contributions(make_estimator):
    model = make_sampling_model(make_estimator(n_estimators=30)).fit(X, Y, WEIGHTS * (1 + Y))
    rate = np.average(Y, weights=WEIGHTS * (1 + Y))
    assert expit(model.init_score_) == pytest.approx(rate, rel=1e-5)
    proba = model.predict_proba(X_NEW)[:, 1]
    assert np.average(proba, weights=1 + Y_NEW) == pytest.approx(rate, rel=0.1)
    assert_allclose(predict_native(model.to_native(), X_NEW), proba, atol=1e-6)
    assert_allclose(expit(model.contributions(X_NEW[:50]).sum(axis=1)), proba[:50], atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_single_large_weight_does_not_bias_mean_prediction(make_estimator, seed):
    weights = np.ones(len(Y))
    weights[np.where(Y, np.inf, abs(X.a + 1)).argmin()] = len(Y)
    model = make_sampling_model(make_estimator(n_estimators=30), random_state=seed).fit(
        X, Y, weights
    )
    mean = np.average(model.predict_proba(X)[:, 1], weights=weights)
    assert mean == pytest.approx(np.average(Y, weights=weights), rel=0.05)


def test_nonuniform_weights_keep_positive_rate_per_segment(make_estimator):
    weights = np.where((Y == 0) & (X.b > 0), 5.0, 1.0)
    proba = (
        make_sampling_model(make_estimator(n_estimators=60))
        .fit(X, Y, weights)
        .predict_proba(X)[:, 1]
    )
    for segment in (X.b > 0, X.b <= 0):
        mean = np.average(proba[segment], weights=weights[segment])
        assert mean == pytest.approx(np.average(Y[segment], weights=weights[segment]), rel=0.25)


def test_zero_weight_rows_are_excluded_from_class_ratio(make_estimator):
    weights = np.maximum(Y, np.arange(len(Y)) % 50 == 0)
    sampled, unsampled = (
        make_sampling_model(make_estimator(), max_class_ratio=ratio).fit(X, Y, weights)
        for ratio in (10, None)
    )
    assert_array_equal(sampled.decision_function(X), unsampled.decision_function(X))


def test_sample_has_all_minority_rows_and_ten_majority_rows_for_each():
    n_rows = []

    def record_row_count(env):
        n_rows.append(env.model.train_set.num_data())

    make_sampling_model(make_lightgbm()).fit(X, Y, callbacks=[record_row_count])
    assert set(n_rows) == {11 * Y.sum()}


def test_sampling_is_seeded_and_skipped_below_max_class_ratio(make_estimator):
    def compute_scores(**params):
        return (
            make_sampling_model(make_estimator(n_estimators=3), **params)
            .fit(X, Y)
            .decision_function(X[:99])
        )

    assert_array_equal(compute_scores(random_state=1), compute_scores(random_state=1))
    assert not np.allclose(compute_scores(random_state=1), compute_scores(random_state=2))
    assert_array_equal(compute_scores(max_class_ratio=500), compute_scores(max_class_ratio=None))


@pytest.mark.parametrize("metric", [None, "callable"])
def test_validation_metrics_use_original_class_rate(make_estimator, metric):
    def compute_unweighted_loss(y, proba):
        return log_loss(y, proba)

    params, arguments = make_estimator.with_metric(compute_unweighted_loss) if metric else ({}, {})
    model = make_sampling_model(make_estimator(n_estimators=4, **params))
    model.fit(X, Y, X_val=X_NEW, y_val=Y_NEW, eval_set=[(X, Y)], **arguments)
    for curves, eval_set in zip(
        model.evals_result_.values(), [(X, Y), (X_NEW, Y_NEW)], strict=True
    ):
        loss = log_loss(eval_set[1], model.predict_proba(eval_set[0]))
        assert [*curves.values()][-1][-1] == pytest.approx(loss, rel=0.01)


def test_early_stopping_with_class_weights_reaches_target_rate(make_estimator):
    booster = make_estimator(n_estimators=300, scale_pos_weight=20)
    model = make_sampling_model(booster, n_iter_no_change=10, target_rate="observed").fit(X, Y)
    proba = model.predict_proba(X_NEW)[:, 1]
    assert model.n_iter_ < 200
    assert proba.mean() == pytest.approx(Y.mean(), rel=0.15)
    assert log_loss(Y_NEW, proba) < 0.92 * CONSTANT_LOSS


def test_compare_starts_samples_only_training_folds(make_estimator):
    sampled, unsampled = (
        compare_starts(
            make_sampling_model(make_estimator(), max_class_ratio=ratio),
            X,
            Y,
            starts="log_odds",
            cv=2,
        )
        for ratio in (10, None)
    )
    assert_allclose(sampled.curves["log_odds"][:, 0], unsampled.constant_loss)
    assert_allclose(
        sampled.curves["log_odds"][:, -1], unsampled.curves["log_odds"][:, -1], rtol=0.04
    )
    assert (sampled.curves["log_odds"][:, -1] != unsampled.curves["log_odds"][:, -1]).all()


def test_only_sampled_rows_of_frame_are_copied(make_estimator):
    X_wide = pd.DataFrame(np.ones((len(Y), 100), dtype=np.int64)).add_prefix("x").assign(a=X.a)
    tracemalloc.start()
    make_sampling_model(make_estimator(n_estimators=1), max_class_ratio=3).fit(X_wide, Y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X_wide.memory_usage().sum() / 4


def test_custom_objective_multiclass_or_ratio_below_one_raises(make_estimator, data):
    with pytest.raises(ValueError, match="exact only for log loss"):
        make_sampling_model(make_estimator(objective=focal_objective)).fit(X, Y)
    with pytest.raises(ValueError, match="needs two classes"):
        make_sampling_model(make_estimator()).fit(data.X, data.three)
    with pytest.raises(ValueError, match="at least 1"):
        make_sampling_model(make_estimator(), max_class_ratio=0.1).fit(X, Y)


@pytest.mark.parametrize("ratio", [1, 5, 30])
def test_mean_prediction_and_loss_are_close_to_unsampled_fit(make_estimator, ratio):
    unsampled, sampled = (
        make_sampling_model(make_estimator(n_estimators=100), max_class_ratio=max_ratio)
        .fit(X, Y)
        .predict_proba(X_NEW)[:, 1]
        for max_ratio in (None, ratio)
    )
    assert sampled.mean() == pytest.approx(unsampled.mean(), rel=0.05)
    assert log_loss(Y_NEW, sampled) < (1.02 if ratio == 30 else 1.06) * log_loss(Y_NEW, unsampled)
