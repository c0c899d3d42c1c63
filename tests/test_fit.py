"""Tests for `with_mean_rate` and the calibration slope of custom objectives."""

import numpy as np
import pytest
from conftest import fit_logistic_regression, predict_native, predict_raw
from numpy.testing import assert_allclose, assert_array_equal
from objectives import focal_objective
from scipy.special import expit

from basescore import InitScoreClassifier, Offset, ScorecardInitEstimator


@pytest.mark.parametrize("rate", [1e-7, 0.03, 0.99])
@pytest.mark.parametrize("init", ["log_odds", ScorecardInitEstimator()])
def test_with_mean_rate_returns_copy_with_requested_mean(make_estimator, data, init, rate):
    booster = make_estimator(n_estimators=99, **make_estimator.rescaled)
    model = InitScoreClassifier(booster, init, target_rate=0.2, n_iter_no_change=2)
    original_scores = model.fit(data.X, data.y).decision_function(data.X_val)
    shifted = model.with_mean_rate(data.X_val, rate, data.w_val)

    proba = shifted.predict_proba(data.X_val)[:, 1]
    assert np.average(proba, weights=data.w_val) == pytest.approx(rate, rel=1e-4)
    assert_allclose(predict_native(shifted.to_native(), data.X_val), proba, atol=1e-6)
    shift_difference = shifted.intercept_shift_ - model.intercept_shift_
    assert_allclose(
        shifted.decision_function(data.X_val), original_scores + shift_difference, atol=1e-4
    )
    assert_array_equal(model.decision_function(data.X_val), original_scores)


def test_with_mean_rate_with_invalid_rate_or_multiclass_model_raises(make_estimator, data):
    with pytest.raises(ValueError, match="rate must lie between"):
        InitScoreClassifier(make_estimator()).fit(data.X, data.y).with_mean_rate(data.X, 5)
    with pytest.raises(ValueError, match="needs two classes"):
        InitScoreClassifier(make_estimator()).fit(data.X, data.three).with_mean_rate(data.X, 0.1)


@pytest.mark.parametrize("init_kind", ["constant", "offset", "scorecard", "booster"])
def test_target_rate_calibrates_focal_scores_to_log_odds(make_estimator, data, init_kind):
    inits = {
        "constant": "log_odds",
        "offset": Offset("known"),
        "scorecard": ScorecardInitEstimator(),
    }
    inits["booster"] = (
        InitScoreClassifier(make_estimator()).fit(data.frame[:500], data.y[:500]).to_native()
    )
    booster = make_estimator(objective=focal_objective, max_depth=2, n_estimators=30)
    model = InitScoreClassifier(booster, inits[init_kind], target_rate=data.y_val.mean())
    model.fit(data.frame, data.y, X_val=data.frame_val, y_val=data.y_val)

    scores = model.decision_function(data.frame_val)
    assert_allclose(fit_logistic_regression(scores, data.y_val), [1, 0], atol=2e-3)
    assert model.calibration_slope_ > 1.1
    booster_features = (
        data.frame_val.drop(columns="known") if init_kind == "offset" else data.frame_val
    )
    summed_scores = predict_raw(model.estimator_, booster_features) + model.predict_offset(
        data.frame_val
    )
    assert_allclose(summed_scores, scores, atol=1e-5)
    assert_allclose(model.contributions(data.frame_val).sum(axis=1), scores, atol=1e-4)
    if init_kind != "offset":
        assert_allclose(
            predict_native(model.to_native(), booster_features), expit(scores), atol=1e-6
        )
