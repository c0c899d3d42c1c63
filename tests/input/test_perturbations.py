"""Results are robust to a few perturbed rows and to the scale of the weights."""

from functools import cache

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from conftest import ESTIMATOR_FACTORIES, predict_native
from scipy.special import expit

import basescore
from basescore import InitScoreClassifier, ScorecardInitEstimator, log_loss

# A fraction of the constant model's loss. Any perturbation resamples the pilot folds, which
# changes the loss.
LOSS_TOLERANCE = 0.035
DATASET_TYPES = ["plain", "weighted", "counted", "copied", "repeating"]
DATASET_IDS = {"counted": "aggregated", "copied": "duplicated", "repeating": "discrete"}
PERTURBATIONS = ["add", "blank", "repeat", "split", "rescale", "decay"]


def compute_true_proba(X):
    return expit(-3.8 + X @ [1, -0.7, 0.5])


@cache
def make_dataset(dataset_type):
    rng = np.random.default_rng(0)
    X = rng.normal(size=({"counted": 400, "copied": 4000}.get(dataset_type, 10_000), 3))
    if dataset_type == "repeating":
        X = X.round()
    if dataset_type == "counted":
        impressions = rng.integers(20, 2000, len(X))
        clicks = rng.binomial(impressions, compute_true_proba(X))
        frequency_weights = np.append(clicks, impressions - clicks)
        return (
            np.vstack([X, X])[frequency_weights > 0],
            np.repeat([1, 0], len(X))[frequency_weights > 0],
            frequency_weights[frequency_weights > 0],
        )
    y = (rng.random(len(X)) < compute_true_proba(X)).astype(int)
    if dataset_type == "copied":
        X = X.repeat(3, axis=0)
        y = y.repeat(3)
    weights = (
        np.ceil(rng.lognormal(6, 0.5, len(y))) if dataset_type == "weighted" else np.ones(len(y))
    )
    return X, y, weights


def perturb_dataset(X, y, weights, perturbation):
    rng = np.random.default_rng(1)
    X = X.copy()
    weights = weights.astype(float)
    indices = rng.choice(len(y), len(y) // 100, replace=False)
    # Include a row of each class.
    indices[:2] = y.argmax(), y.argmin()
    if perturbation == "rescale":
        return X, y, weights * 0.0037
    if perturbation == "decay":
        return X, y, weights * rng.uniform(0.5, 1, len(y))
    if perturbation == "blank":
        X[indices] = np.nan
        return X, y, weights
    if perturbation == "split":
        weights[indices] /= 2
    extra_rows = np.full((len(indices), 3), np.nan) if perturbation == "add" else X[indices]
    return (
        np.vstack([X, extra_rows]),
        np.append(y, y[indices]),
        np.append(weights, weights[indices]),
    )


def make_fit_function(library, **options):
    def fit_model(X, y, weights):
        model = InitScoreClassifier(
            ESTIMATOR_FACTORIES[library](n_estimators=60, max_depth=4), **options
        )
        return lambda X_test: model.fit(X, y, weights).predict_proba(X_test)[:, 1]

    return fit_model


def fit_native_lightgbm(X, y, weights):
    params = {"objective": "binary", "verbose": -1, "num_threads": 1, "max_depth": 4}
    return basescore.lightgbm.train(params, lgb.Dataset(X, y, weight=weights), 60).predict


def fit_native_xgboost(X, y, weights):
    params = {"objective": "binary:logistic", "nthread": 1, "max_depth": 4}
    booster = basescore.xgboost.train(params, xgb.DMatrix(X, y, weight=weights), 30)
    return lambda X_test: predict_native(booster, X_test)


def fit_scorecard(X, y, weights):
    return lambda X_test: ScorecardInitEstimator().fit(X, y, weights).predict_proba(X_test)[:, 1]


FIT_FUNCTIONS = {
    "LightGBM": make_fit_function("lightgbm"),
    "XGBoost": make_fit_function("xgboost"),
    "early stopping": make_fit_function("lightgbm", n_iter_no_change=10),
    "target_rate": make_fit_function("xgboost", target_rate="observed"),
    "max_class_ratio": make_fit_function("lightgbm", max_class_ratio=10),
    "native LightGBM": fit_native_lightgbm,
    "native XGBoost": fit_native_xgboost,
    "scorecard": fit_scorecard,
}


@pytest.mark.parametrize("fit_name", FIT_FUNCTIONS)
@pytest.mark.parametrize("dataset_type", DATASET_TYPES, ids=DATASET_IDS.get)
def test_perturbation_changes_loss_within_tolerance(dataset_type, fit_name):
    X_test = np.random.default_rng(2).normal(size=(5000, 3))
    X_test = X_test.round() if dataset_type == "repeating" else X_test
    true_proba = compute_true_proba(X_test)
    constant_loss = log_loss(true_proba, np.full(len(X_test), true_proba.mean()))

    def compute_loss_ratio(dataset):
        return log_loss(true_proba, FIT_FUNCTIONS[fit_name](*dataset)(X_test)) / constant_loss

    original_ratio = compute_loss_ratio(make_dataset(dataset_type))
    assert original_ratio < 0.95
    perturbed_ratios = {
        perturbation: compute_loss_ratio(perturb_dataset(*make_dataset(dataset_type), perturbation))
        for perturbation in PERTURBATIONS
    }
    assert perturbed_ratios == pytest.approx(
        dict.fromkeys(PERTURBATIONS, original_ratio), abs=LOSS_TOLERANCE
    )


@pytest.mark.parametrize("perturbation", [None, *PERTURBATIONS])
@pytest.mark.parametrize("dataset_type", ["weighted", "counted"], ids=DATASET_IDS.get)
def test_only_frequency_weights_lower_min_child_samples(dataset_type, perturbation):
    dataset = (
        make_dataset(dataset_type)
        if perturbation is None
        else perturb_dataset(*make_dataset(dataset_type), perturbation)
    )
    model = InitScoreClassifier(
        ESTIMATOR_FACTORIES["lightgbm"](n_estimators=1), regularize=True
    ).fit(*dataset)
    assert ("min_child_samples" in model.added_params_) == (dataset_type == "counted")


@pytest.mark.parametrize("weight", [1e-3, 1e-8, 1e-20])
def test_xgboost_splits_on_very_small_weights(weight):
    X, y, unit_weights = make_dataset("plain")
    for fit_model in (FIT_FUNCTIONS["XGBoost"], fit_native_xgboost):
        expected, actual = (
            log_loss(compute_true_proba(X), fit_model(X, y, unit_weights * scale)(X))
            for scale in (1, weight)
        )
        assert actual == pytest.approx(expected, rel=0.01)
    matrix = xgb.QuantileDMatrix(X, y, weight=unit_weights * 1e-8)
    booster = basescore.xgboost.train({"objective": "binary:logistic"}, matrix)
    assert booster.get_score()
