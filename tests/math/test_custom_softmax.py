"""Custom objectives for multiclass targets."""

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from conftest import ZERO_STEP_PARAMS, make_lightgbm, make_xgboost, predict_native
from numpy.testing import assert_allclose
from objectives import softmax_objective
from scipy.special import expit, softmax

import basescore
from basescore import BasescoreWarning, InitScoreClassifier


def xgboost_softmax_objective(y, raw):
    gradient, _ = softmax_objective(1)(y, raw)
    return gradient, np.abs(gradient)


# Python equivalents of each library's built-in softmax objective, for three classes.
SOFTMAX_OBJECTIVE_CASES = [
    (make_lightgbm, softmax_objective(1.5)),
    (make_xgboost, xgboost_softmax_objective),
]
CLASS_COSTS = np.array([1, 3, 20])


def cost_weighted_softmax_objective(y, raw):
    gradient, hessian = softmax_objective(2)(y, raw)
    return gradient * CLASS_COSTS[y.astype(int), None], hessian * CLASS_COSTS[y.astype(int), None]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("make_estimator", "built_in_objective"), SOFTMAX_OBJECTIVE_CASES)
def test_custom_softmax_objective_matches_built_in_objective(
    data, make_estimator, built_in_objective, weighted
):
    weights, validation_args = (
        data.w if weighted else None,
        {"X_val": data.X_val, "y_val": data.three_val},
    )
    metric = make_estimator.with_metric(
        "multi_logloss" if make_estimator is make_lightgbm else "mlogloss"
    )
    custom_model, built_in_model = (
        InitScoreClassifier(
            make_estimator(n_estimators=99, max_depth=3, **metric[0], **objective),
            n_iter_no_change=3,
            regularize=make_estimator is make_lightgbm and "auto",
        ).fit(data.X, data.three, weights, **validation_args, **metric[1])
        for objective in ({"objective": built_in_objective}, {})
    )
    # Only the built-in objective has its class rates restored after early stopping.
    expected = softmax(
        built_in_model.decision_function(data.X_val) - built_in_model.intercept_shift_, axis=1
    )
    assert 5 < custom_model.n_iter_ == built_in_model.n_iter_ < 90
    for model in (custom_model, custom_model.estimator_):
        assert_allclose(model.predict_proba(data.X_val), expected, atol=1e-5)
    assert_allclose(predict_native(custom_model.to_native(), data.X_val), expected, atol=1e-5)


def test_intercepts_are_root_of_summed_gradient(make_estimator, data):
    class_totals = np.bincount(data.three) * CLASS_COSTS
    model = InitScoreClassifier(
        make_estimator(**ZERO_STEP_PARAMS, objective=cost_weighted_softmax_objective)
    ).fit(data.X, data.three)
    assert_allclose(model.predict_proba(data.X)[0], class_totals / class_totals.sum(), atol=1e-6)
    assert model.init_score_.sum() == pytest.approx(0, abs=1e-9)


def test_intercepts_of_non_softmax_loss_are_not_centered(make_estimator, data):
    def one_vs_rest_objective(y, raw):
        return expit(raw) - np.eye(3)[y.astype(int)], expit(raw) * expit(-raw)

    model = InitScoreClassifier(
        make_estimator(**ZERO_STEP_PARAMS, objective=one_vs_rest_objective)
    ).fit(data.X, data.three)
    assert_allclose(expit(model.init_score_), np.bincount(data.three) / 1600, atol=1e-6)


def test_loss_without_finite_intercept_warns_and_uses_log_priors(make_estimator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    y = np.digitize(1.5 * X[:, 0] + rng.logistic(size=3000), [0, 2, 4])
    distance, log_priors = (
        abs(np.arange(4)[:, None] - np.arange(4)),
        np.log(np.bincount(y) / len(y)),
    )

    def ordinal_objective(y, raw):
        p = softmax(raw, axis=1)
        weighted_odds = distance[y.astype(int)] * p / (1 - p)
        return weighted_odds - p * weighted_odds.sum(axis=1, keepdims=True), np.maximum(
            4 * p * (1 - p), 1e-6
        )

    model = InitScoreClassifier(make_estimator(objective=ordinal_objective))
    with pytest.warns(BasescoreWarning, match="No finite constant"):
        assert_allclose(model.fit(X, y).init_score_, log_priors - log_priors.mean(), atol=1e-6)
    assert_allclose(model.set_params(init=log_priors).fit(X, y).init_score_, log_priors, atol=1e-6)
    assert np.abs(model.predict(X) - y).mean() < np.abs(np.median(y) - y).mean()


@pytest.mark.parametrize("objective", [{}, {"objective": "multi:softprob"}])
def test_native_train_fits_intercepts_of_custom_softmax(data, objective):
    def native_objective(raw, dataset):
        return cost_weighted_softmax_objective(dataset.get_label(), raw)

    def flattened_objective(raw, dataset):
        return [np.ravel(derivative, order="F") for derivative in native_objective(raw, dataset)]

    class_totals, params = np.bincount(data.three) * CLASS_COSTS, {"num_class": 3, "eta": 1e-12}
    boosters = [
        basescore.xgboost.train(
            params | objective, xgb.DMatrix(data.X, data.three), 1, obj=native_objective
        )
    ]
    for custom_objective in (native_objective, flattened_objective):
        lightgbm_params = params | {"objective": custom_objective, "verbose": -1}
        boosters.append(
            basescore.lightgbm.train(lightgbm_params, lgb.Dataset(data.X, data.three), 1)
        )
    for booster in boosters:
        raw = predict_native(booster, data.X, raw=True)
        assert_allclose(softmax(raw[0]), class_totals / class_totals.sum(), atol=1e-6)
