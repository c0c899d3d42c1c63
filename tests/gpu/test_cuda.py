"""CuPy input on a CUDA device. These tests are skipped without CuPy or a GPU."""

import json
import tracemalloc

import numpy as np
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal

import basescore.xgboost
from basescore import (
    InitScoreClassifier,
    LogOddsInitEstimator,
    compare_starts,
    log_loss,
    log_odds,
    positive_rate,
)
from basescore._boosters import get_settings
from basescore._boosters.pilot import PilotFold
from basescore._input.features import Features
from basescore._input.rows import Rows

cp = pytest.importorskip("cupy")
pytestmark = pytest.mark.skipif(not cp.cuda.is_available(), reason="needs a CUDA device")


def make_data(n_rows=6_000, n_columns=8, n_classes=2):
    """Return X, y and weights. X has few unique values, so CPU and GPU sketches find equal bins."""
    rng = np.random.default_rng(0)
    X = rng.integers(-20, 21, size=(n_rows, n_columns)).astype(np.float32)
    scores = (X[:, 0] - X[:, 1]) / 10 + rng.logistic(size=n_rows)
    y = np.digitize(scores, [2, 3.5][: n_classes - 1])
    return X, y, rng.uniform(0.5, 2, size=n_rows)


def make_model(booster_params=None, **options):
    params = {"device": "cuda", "n_estimators": 20, "max_depth": 3} | (booster_params or {})
    return InitScoreClassifier(xgb.XGBClassifier(**params), random_state=0, **options)


def assert_matches_numpy(compute):
    """Assert that `compute(convert)` gives the same NumPy result for CuPy and NumPy input."""
    actual = compute(cp.asarray)
    expected = compute(np.asarray)
    assert type(actual) is type(expected)
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_label_functions_match_numpy():
    X, y, weights = make_data()
    assert_matches_numpy(lambda convert: log_odds(convert(y), convert(weights)))
    assert_matches_numpy(lambda convert: positive_rate(convert(y == 1), convert(weights)))
    assert_matches_numpy(lambda convert: log_loss(convert(y), convert(weights / 3)))
    assert_matches_numpy(
        lambda convert: LogOddsInitEstimator().fit(convert(X), convert(y)).predict_proba(convert(X))
    )


@pytest.mark.parametrize(
    ("booster_params", "options"),
    [
        ({}, {}),
        ({}, {"n_iter_no_change": 3}),
        ({}, {"target_rate": 0.1}),
        ({}, {"init": "scorecard"}),
        ({}, {"max_class_ratio": 2}),
        ({"missing": 0}, {}),
        ({"device": "cpu"}, {}),
    ],
    ids=str,
)
def test_classifier_matches_numpy(booster_params, options):
    X, y, weights = make_data()

    def predict_all(convert):
        features = convert(X.copy())
        model = make_model(booster_params, **options).fit(features, convert(y), convert(weights))
        methods = (model.predict_proba, model.predict_offset, model.contributions)
        predictions = np.column_stack([method(features) for method in methods])
        assert_array_equal(cp.asnumpy(features), X)
        return predictions

    assert_matches_numpy(predict_all)


def test_multiclass_matches_numpy():
    X, y, _ = make_data(n_classes=3)
    assert_matches_numpy(
        lambda convert: make_model().fit(convert(X), convert(y)).predict_proba(convert(X))
    )


@pytest.mark.parametrize("argument", ["X_val", "host_X_val", "eval_set", "groups", "timestamps"])
def test_validation_matches_numpy(argument):
    X, y, _ = make_data()
    keys = np.arange(4_000) // 10

    def predict_scores(convert):
        X_val, y_val = convert(X[4_000:]), convert(y[4_000:])
        fit_params = {
            "X_val": {"X_val": X_val, "y_val": y_val},
            "host_X_val": {"X_val": X[4_000:], "y_val": y_val},
            "eval_set": {"eval_set": [(X_val, y_val)], "verbose": False},
            "groups": {"groups": convert(keys)},
            "timestamps": {"timestamps": convert(keys)},
        }
        model = make_model(n_iter_no_change=3)
        model.fit(convert(X[:4_000]), convert(y[:4_000]), **fit_params[argument])
        return model.decision_function(X_val)

    assert_matches_numpy(predict_scores)


def test_duplicate_rows_match_numpy():
    X, y, _ = make_data(n_rows=2_000)
    X, y = X.repeat(3, axis=0), y.repeat(3)

    def predict_scores(convert):
        model = make_model(n_iter_no_change=3).fit(convert(X), convert(y))
        return model.decision_function(convert(X))

    assert_matches_numpy(predict_scores)


def test_x_is_not_copied_whole_to_host():
    X, y, _ = make_data(n_rows=500_000, n_columns=200)
    X_device, y_device = cp.asarray(X), cp.asarray(y)
    model = make_model(n_iter_no_change=3)
    # NumPy reports its allocations to tracemalloc, including the target of a copy from the GPU.
    tracemalloc.start()
    try:
        model.fit(X_device, y_device).predict_proba(X_device)
        _, fit_peak_bytes = tracemalloc.get_traced_memory()
        np.from_dlpack(X_device, device="cpu")
        _, copy_peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert fit_peak_bytes < X.nbytes / 2
    assert copy_peak_bytes >= X.nbytes


def test_pilot_trains_on_gpu():
    X, y, _ = make_data()
    indices = np.arange(len(y))
    rows = Rows(y, None, offset=np.zeros(len(y)), indices=indices)
    settings = get_settings(xgb.XGBClassifier(device="cuda"), {})
    trainer = settings.make_pilot_trainer(Features(cp.asarray(X)))
    with trainer.allocate_fold_workers(n_folds=1):
        trainer.build_datasets(indices, [PilotFold(rows, rows)], {})
        trainer.reset_boosters()
        trainer.train_rounds(0, {}, n_rounds=1)
    config = json.loads(trainer._boosters[0].save_config())
    assert config["learner"]["generic_param"]["device"].startswith("cuda")


def test_compare_starts_matches_numpy():
    X, y, _ = make_data()

    def compute_curves(convert):
        result = compare_starts(make_model(), convert(X), convert(y), cv=2, random_state=0)
        return np.array(list(result.curves.values()))

    assert_matches_numpy(compute_curves)


@pytest.mark.parametrize("matrix_type", [xgb.DMatrix, xgb.QuantileDMatrix])
def test_native_train_matches_numpy(matrix_type):
    X, y, _ = make_data()
    params = {"objective": "binary:logistic", "device": "cuda", "max_depth": 3}

    def predict_proba(convert):
        matrix = matrix_type(convert(X), convert(y))
        booster = basescore.xgboost.train(params, matrix, groups=convert(np.arange(len(y)) // 10))
        return booster.predict(xgb.DMatrix(X))

    assert_matches_numpy(predict_proba)
