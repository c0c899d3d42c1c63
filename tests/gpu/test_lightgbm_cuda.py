"""LightGBM's CUDA learner against its CPU learner. These tests are skipped without a CUDA build."""

import lightgbm as lgb
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import basescore.lightgbm
from basescore import InitScoreClassifier, log_loss


def can_train_on_cuda():
    dataset = lgb.Dataset(np.arange(200.0).reshape(-1, 2), np.arange(100) % 2)
    try:
        lgb.train({"device_type": "cuda", "verbosity": -1}, dataset, num_boost_round=1)
    except lgb.basic.LightGBMError:
        return False
    return True


pytestmark = pytest.mark.skipif(not can_train_on_cuda(), reason="needs LightGBM's CUDA build")


def make_data(seed, thresholds=(3.5,), n_rows=40_000):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, 8))
    scores = X[:, 0] + X[:, 1] * X[:, 2] + rng.logistic(size=n_rows)
    return X, np.digitize(scores, thresholds)


def predict_on_each_device(booster_params, options, thresholds=(3.5,)):
    """Return the held-out labels, and the probabilities after training on CUDA and on the CPU."""
    X, y = make_data(0, thresholds)
    X_test, y_test = make_data(1, thresholds)
    predictions = []
    for device in ("cuda", "cpu"):
        booster = lgb.LGBMClassifier(device_type=device, verbosity=-1, **booster_params)
        model = InitScoreClassifier(booster, **options).fit(X, y)
        predictions.append(model.predict_proba(X_test))
    return y_test, *predictions


@pytest.mark.parametrize(
    ("booster_params", "options"),
    [
        ({}, {}),
        ({}, {"regularize": False}),
        ({}, {"n_iter_no_change": 5}),
        ({}, {"init": "scorecard"}),
        ({}, {"max_class_ratio": 5}),
        ({"sigmoid": 2.0}, {}),
        ({"class_weight": "balanced"}, {}),
        ({"is_unbalance": True}, {}),
        ({"scale_pos_weight": 20}, {}),
        ({"scale_pos_weight": 20}, {"target_rate": "observed"}),
    ],
    ids=str,
)
def test_binary_model_matches_cpu(booster_params, options):
    y, cuda_proba, cpu_proba = predict_on_each_device(booster_params, options)
    assert cuda_proba[:, 1].mean() == pytest.approx(cpu_proba[:, 1].mean(), rel=0.03)
    assert log_loss(y, cuda_proba[:, 1]) == pytest.approx(log_loss(y, cpu_proba[:, 1]), rel=0.02)


@pytest.mark.parametrize("thresholds", [(7.5,), (0, 3)], ids=["rare", "multiclass"])
def test_held_out_loss_matches_cpu(thresholds):
    y, cuda_proba, cpu_proba = predict_on_each_device({}, {}, thresholds)
    assert log_loss(y, cuda_proba) == pytest.approx(log_loss(y, cpu_proba), rel=0.03)


def test_native_model_includes_the_intercept():
    X, y = make_data(0)
    weights = np.where(y, 20.0, 1.0)
    params = {"objective": "binary", "device_type": "cuda", "verbosity": -1}
    booster = basescore.lightgbm.train(params, lgb.Dataset(X, y, weight=weights))
    proba = expit(booster.predict(X, raw_score=True))
    assert_allclose(np.average(proba, weights=weights), np.average(y, weights=weights), rtol=0.02)
