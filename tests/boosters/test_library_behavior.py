"""The behavior of each library that basescore depends on, and the cases where it has changed."""

import json
import pickle
import subprocess
import sys

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from conftest import make_lightgbm, make_xgboost, predict_native
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

import basescore
from basescore import InitScoreClassifier
from basescore._boosters import get_settings
from basescore._input.rows import read_labels

CATEGORIES = [["Köln", "Oslo", "Åre", "京都", "zürich"], [7, 0, 1, -3, 2], list("abcde")]


def make_category_data(n_categories, n_rows):
    rng = np.random.default_rng(0)
    codes = rng.integers(n_categories, size=n_rows)
    X = pd.DataFrame({"shop": pd.Categorical(codes), "noise": rng.normal(size=n_rows)})
    effects = 1.2 * rng.normal(size=n_categories)
    return X, rng.random(n_rows) < expit(effects[codes] - 2)


def make_three_class_data(n_rows=3000):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 5))
    scores = np.column_stack([np.zeros(n_rows), X[:, 0] - 2, 1.5 * X[:, 1] - 4.5])
    y = (rng.random((n_rows, 1)) > softmax(scores, axis=1).cumsum(axis=1)).sum(axis=1)
    return X, y, rng.uniform(0.5, 2, n_rows)


@pytest.mark.parametrize("seed", range(30))
def test_wrapper_estimator_pickle_and_model_file_agree(make_estimator, seed, tmp_path):
    rng = np.random.default_rng(seed)
    categories = CATEGORIES[seed % 3]
    codes = rng.integers(-1, 5, size=600)
    X = pd.DataFrame(
        {
            "kind": pd.Categorical.from_codes(codes, categories),
            "count": rng.choice([0, 1, 2, 0.1, -999, np.nan], size=600),
            "x": rng.normal(size=600),
        }
    )
    y = rng.random(600) < expit(2 * rng.normal(size=6)[codes] + (X["count"] == 0) + X.x)
    missing = rng.choice([np.nan, 0, 1, 2, 0.1, -999])
    params = (
        {"missing": missing}
        if make_estimator is make_xgboost
        else {"zero_as_missing": missing == 0}
    )
    init = ["log_odds", "default", "scorecard", "booster"][rng.integers(4)]
    if init == "booster":
        init = (
            InitScoreClassifier(make_estimator(n_estimators=2, **params))
            .fit(X[::2], y[::2])
            .to_native()
        )
    model = InitScoreClassifier(
        make_estimator(**params),
        init,
        n_iter_no_change=[None, 3][rng.integers(2)],
        target_rate=[None, 0.2][rng.integers(2)],
        regularize=["auto", True, False][rng.integers(3)],
    ).fit(X, y)

    expected = model.predict_proba(X)[:, 1]
    assert_allclose(pickle.loads(pickle.dumps(model)).predict_proba(X)[:, 1], expected)
    booster_proba = model.estimator_.predict_proba(X).astype(float)
    booster_log_odds = np.log(booster_proba[:, 1] / booster_proba[:, 0])
    assert_allclose(expit(booster_log_odds + model.predict_offset(X)), expected, atol=1e-5)
    native = model.to_native()
    native.save_model(tmp_path / "model.json")
    loaded = type(native)(model_file=tmp_path / "model.json")
    reordered = X.assign(kind=X.kind.cat.reorder_categories(categories[::-1]))
    assert_allclose(predict_native(loaded, reordered, missing=missing), expected, atol=1e-5)


def test_loss_with_300_categories_is_at_most_that_of_unwrapped_booster(make_estimator):
    X, y = make_category_data(300, n_rows=16_000)
    booster = make_estimator(n_estimators=100, learning_rate=make_estimator.learning_rate)
    unwrapped_loss, wrapped_loss = (
        log_loss(y[1::2], model.fit(X[::2], y[::2]).predict_proba(X[1::2]))
        for model in (booster, InitScoreClassifier(booster))
    )
    assert wrapped_loss <= unwrapped_loss


def test_split_type_is_written_even_if_it_is_the_library_default(make_estimator):
    model = InitScoreClassifier(make_estimator()).fit(*make_category_data(30, n_rows=2000))
    assert {"max_cat_to_onehot", "reg_lambda", "min_child_weight"} <= model.added_params_.keys()


@pytest.mark.parametrize("n_iter_no_change", [None, 3])
def test_multiclass_fit_that_stops_early_keeps_class_rates(make_estimator, n_iter_no_change):
    X, y, weights = make_three_class_data()
    booster = make_estimator(n_estimators=300, learning_rate=make_estimator.learning_rate)
    model = InitScoreClassifier(booster, n_iter_no_change=n_iter_no_change)
    model.fit(X[500:], y[500:], weights[500:], X_val=X[:500], y_val=y[:500])
    assert n_iter_no_change is None or model.n_iter_ < 300
    expected = np.bincount(y[500:], weights[500:])
    assert_allclose(weights[500:] @ model.predict_proba(X[500:]), expected, rtol=0.02)
    assert_allclose(weights[500:] @ predict_native(model.to_native(), X[500:]), expected, rtol=0.02)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"subsample": 0.5, "subsample_freq": 1},
        {"boosting_type": "dart"},
        {"linear_tree": True},
        {"min_split_gain": 20},
        {"class_weight": {0: 3, 1: 1, 2: 1}},
    ],
    ids=str,
)
def test_short_multiclass_lightgbm_keeps_class_rates(params):
    X, y, weights = make_three_class_data()
    model = InitScoreClassifier(make_lightgbm(n_estimators=8, **params), regularize=1)
    model.fit(X, y, weights)
    if "class_weight" in params:
        weights = weights * np.where(y == 0, 3, 1)
    assert np.abs(model.intercept_shift_).max() > 0
    assert_allclose(weights @ model.predict_proba(X), np.bincount(y, weights), rtol=1e-3)


@pytest.mark.parametrize("n_iter_no_change", [None, 3])
def test_native_multiclass_fit_that_stops_early_keeps_class_rates(make_estimator, n_iter_no_change):
    X, y, _ = make_three_class_data()
    if make_estimator is make_lightgbm:
        params = {"objective": "multiclass", "num_class": 3, "verbose": -1}
        params["early_stopping_round"] = n_iter_no_change
        train_set = lgb.Dataset(X[500:], y[500:], params={"verbose": -1}).construct()
        valid_sets = [train_set.create_valid(X[:500], y[:500])]
        booster = basescore.lightgbm.train(params, train_set, 300, valid_sets=valid_sets)
    else:
        booster = basescore.xgboost.train(
            {"objective": "multi:softprob", "num_class": 3},
            xgb.DMatrix(X[500:], y[500:]),
            300,
            evals=[(xgb.DMatrix(X[:500], y[:500]), "validation")],
            early_stopping_rounds=n_iter_no_change,
        )
        if n_iter_no_change:
            booster = booster[: booster.best_iteration + 1]
    assert_allclose(predict_native(booster, X[500:]).sum(axis=0), np.bincount(y[500:]), rtol=0.02)


def test_evals_result_is_absent_without_validation_set(data):
    model = InitScoreClassifier(make_xgboost()).fit(data.X, data.y)
    assert not hasattr(model, "evals_result_")


def test_assumed_xgboost_defaults_match_the_library(data):
    booster = xgb.train({}, xgb.DMatrix(data.X, data.y), 1)
    config = json.loads(booster.save_config())["learner"]["gradient_booster"]["tree_train_param"]
    expected = {"eta": 0.3, "lambda": 1, "gamma": 0, "min_child_weight": 1, "max_delta_step": 0}
    assert {name: float(config[name]) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("library", "version"), [("xgboost", "3.4.1"), ("lightgbm", "4.6.0")])
def test_unsupported_library_version_raises(library, version):
    script = f"import {library}; {library}.__version__ = {version!r}; import basescore.{library}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"but {version} is installed" in result.stderr


@pytest.mark.parametrize("class_weights", [{"scale_pos_weight": 20}, {"unbalance": True}])
def test_native_lightgbm_rejects_class_weight_params_on_cuda(data, class_weights):
    params = {"objective": "binary", "device": "cuda", "verbose": -1} | class_weights
    with pytest.raises(ValueError, match="wrong gradients under scale_pos_weight"):
        basescore.lightgbm.train(params, lgb.Dataset(data.X, data.y))


def test_class_weight_params_become_sample_weights_on_cuda():
    booster = make_lightgbm(device="cuda", scale_pos_weight=20, class_weight={0: 2, 1: 1})
    rows = read_labels([0, 0, 0, 1], None)
    settings, class_weights = get_settings(booster, {}).resolve_class_weights(
        rows, rows.count_classes(), is_summary=False
    )
    assert class_weights.tolist() == [2, 20]
    assert "scale_pos_weight" not in settings.build_estimator().get_params()
