"""The init score minimizes the effective training loss, including all class weighting."""

import pickle
from functools import partial
from itertools import product

import numpy as np
import pytest
from conftest import (
    ESTIMATOR_FACTORIES,
    ZERO_STEP_PARAMS,
    make_lightgbm,
    make_xgboost,
    predict_native,
    predict_raw,
)
from numpy.testing import assert_allclose
from objectives import focal_loss, focal_objective, log_loss, log_objective
from scipy.special import expit, log_softmax, logit

from basescore import BasescoreWarning, InitScoreClassifier, Offset, log_odds

BAGGING = {"neg_bagging_fraction": 0.2, "pos_bagging_fraction": 0.8, "bagging_freq": 1}
# (library, params, weight_ratio), where params weight a positive weight_ratio times a negative.
WEIGHTING_CASES = [
    ("lightgbm", {}, 1),
    ("lightgbm", {"scale_pos_weight": 7}, 7),
    ("lightgbm", {"scale_pos_weight": "7", "class_weight": {0: 2, 1: 3}}, 10.5),
    ("lightgbm", {"class_weight": "balanced"}, "ratio"),
    ("lightgbm", {"is_unbalance": True}, "ratio"),
    ("lightgbm", {"unbalanced_sets": "true"}, "ratio"),
    ("lightgbm", {"is_unbalance": False, "unbalance": True}, 1),
    ("lightgbm", BAGGING, 4),
    ("lightgbm", {"neg_subsample": 0.5, "subsample_freq": 1, "scale_pos_weight": 3}, 6),
    ("lightgbm", {"neg_bagging_fraction": 0.2}, 1),
    ("lightgbm", {**BAGGING, "data_sample_strategy": "goss"}, 1),
    ("lightgbm", {"sigmoid": 2, "scale_pos_weight": 7}, 7),
    ("lightgbm", {**BAGGING, "objective": "cross_entropy", "scale_pos_weight": 7}, 1),
    ("lightgbm", {"application": "xentropy", "objective": "binary", "scale_pos_weight": 7}, 1),
    ("lightgbm", {"boosting_type": "dart", "scale_pos_weight": 7}, 7),
    ("lightgbm", {"linear_tree": True, "scale_pos_weight": 7}, 7),
    ("lightgbm", {"objective": log_objective, "scale_pos_weight": 7, "sigmoid": 2}, 7),
    ("lightgbm", {"objective": focal_objective, "is_unbalance": True, **BAGGING}, "ratio"),
    ("lightgbm", {"scale_pos_weight": [7]}, 7),
    ("lightgbm", {"is_unbalance": (True,)}, "ratio"),
    ("lightgbm", {"objective": focal_objective, "class_weight": {1: 5}}, 5),
    ("xgboost", {}, 1),
    ("xgboost", {"scale_pos_weight": 7}, 7),
    ("xgboost", {"objective": "binary:logitraw", "scale_pos_weight": 7}, 7),
    ("xgboost", {"objective": "reg:logistic", "scale_pos_weight": 7}, 7),
    ("xgboost", {"booster": "dart", "scale_pos_weight": 7}, 7),
    ("xgboost", {"booster": "gblinear", "scale_pos_weight": 7}, 7),
    ("xgboost", {"objective": log_objective, "scale_pos_weight": 7}, 7),
    ("xgboost", {"objective": focal_objective}, 1),
]


@pytest.mark.parametrize(("weighted", "use_offset"), list(product([False, True], repeat=2)))
@pytest.mark.parametrize(("library", "params", "weight_ratio"), WEIGHTING_CASES)
def test_perturbing_intercept_increases_training_loss(
    data, library, params, weight_ratio, weighted, use_offset
):
    y, sample_weight = data.y, data.w if weighted else None
    weight_ratio = (1 - y.mean()) / y.mean() if weight_ratio == "ratio" else weight_ratio
    weights = np.where(y, weight_ratio, 1) * (data.w if weighted else 1)
    loss = focal_loss if params.get("objective") is focal_objective else log_loss

    model = InitScoreClassifier(
        ESTIMATOR_FACTORIES[library](**ZERO_STEP_PARAMS, **params),
        Offset("known") if use_offset else "log_odds",
    ).fit(data.frame, y, sample_weight)
    init_score = model.decision_function(data.frame)
    sigmoid = 1 if "objective" in params else params.get("sigmoid", 1)
    assert_allclose(init_score, sigmoid * model.init_score_ + use_offset * data.known, atol=1e-5)
    for perturbation in (-1e-3, 1e-3):
        assert loss(y, init_score + perturbation, weights) > loss(y, init_score, weights)


@pytest.mark.parametrize(("library", "params", "weight_ratio"), WEIGHTING_CASES)
def test_boosting_round_on_noise_does_not_move_intercept(data, library, params, weight_ratio):
    """With an uninformative feature, a full step from the optimal intercept is close to zero."""
    if params.get("booster") == "gblinear":
        params = {**params, "reg_alpha": 1e9}
    X = np.random.default_rng(0).integers(0, 2, size=(40 * len(data.y), 1))
    booster = ESTIMATOR_FACTORIES[library](n_estimators=1, learning_rate=1, **params)
    model = InitScoreClassifier(booster).fit(X, np.tile(data.y, 40))
    assert predict_raw(model.estimator_, X).mean() == pytest.approx(model.init_score_, abs=0.03)


@pytest.mark.parametrize(("library", "params", "weight_ratio"), WEIGHTING_CASES)
def test_default_init_reports_intercept_of_unwrapped_booster(data, library, params, weight_ratio):
    booster = ESTIMATOR_FACTORIES[library](**ZERO_STEP_PARAMS, **params)
    model = InitScoreClassifier(booster, "default").fit(data.X, data.y)
    if callable(params.get("objective")):
        booster.set_params(**{"class_weight": None} if library == "lightgbm" else {})
    expected = predict_raw(booster.fit(data.X, data.y), data.X)
    assert_allclose(expected, model.init_score_, atol=1e-5)
    assert_allclose(predict_raw(model.estimator_, data.X), expected, atol=1e-5)


@pytest.mark.parametrize("params", [{"boosting_type": "dart"}, {"linear_tree": True}, {}])
def test_lightgbm_prediction_equals_unwrapped_booster_plus_init_score(data, params):
    booster = make_lightgbm(scale_pos_weight=5, n_estimators=40, **params)
    model = InitScoreClassifier(booster).fit(data.X, data.y)
    booster.set_params(n_estimators=model.n_iter_, **model.added_params_)
    booster.fit(data.X, data.y, init_score=np.full(len(data.y), model.init_score_))
    X = np.where(data.X_val > 1.5, np.nan, data.X_val)
    assert_allclose(model.decision_function(X), predict_raw(booster, X) + model.init_score_)


@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("lightgbm", {}),
        ("lightgbm", {"linear_tree": True}),
        ("xgboost", {}),
        ("xgboost", {"objective": "multi:softmax"}),
    ],
)
def test_multiclass_intercepts_are_centered_log_priors(data, library, params):
    model = InitScoreClassifier(ESTIMATOR_FACTORIES[library](**ZERO_STEP_PARAMS, **params)).fit(
        data.X, data.three, data.w
    )
    class_priors = np.bincount(data.three, data.w) / data.w.sum()
    assert_allclose(log_softmax(model.init_score_), np.log(class_priors), atol=1e-6)
    assert model.init_score_.sum() == pytest.approx(0, abs=1e-9)
    assert_allclose(model.predict_proba(data.X)[0], class_priors, atol=1e-6)
    assert_allclose(predict_native(model.to_native(), data.X)[0], class_priors, atol=1e-6)


@pytest.mark.parametrize(
    "booster",
    [
        make_lightgbm(objective="multiclass", num_class=2),
        make_xgboost(objective="multi:softprob", num_class=2),
    ],
)
def test_two_class_softmax_returns_one_score_per_row(data, booster):
    model = InitScoreClassifier(booster).fit(data.X, data.y)
    scores = model.decision_function(data.X)
    assert_allclose(expit(scores), model.estimator_.predict_proba(data.X)[:, 1], atol=1e-6)
    assert_allclose(model.contributions(data.X).sum(axis=1), scores, atol=1e-4)


@pytest.mark.parametrize("weight", [1e-8, 1e9])
def test_xgboost_warns_and_reports_clipped_intercept(data, weight):
    booster = make_xgboost(**ZERO_STEP_PARAMS, scale_pos_weight=weight)
    with pytest.warns(BasescoreWarning, match="clipped"):
        model = InitScoreClassifier(booster).fit(data.X, data.y)
    assert abs(model.init_score_) == pytest.approx(13.8, abs=0.1)
    assert_allclose(predict_raw(model.estimator_, data.X), model.init_score_, atol=1e-4)
    model.set_params(estimator__objective="binary:logitraw").fit(data.X, data.y)
    expected = logit(data.y.mean()) + np.log(weight)
    assert_allclose(model.decision_function(data.X), expected, atol=1e-4)


def weighted_objective(y, raw, sample_weight=None):
    gradient, hessian = log_objective(y, raw)
    weights = 1 if sample_weight is None else sample_weight
    return gradient * weights, hessian * weights


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("params", [{}, {"scale_pos_weight": 4}])
@pytest.mark.parametrize("objective", [log_objective, weighted_objective])
def test_custom_log_loss_matches_built_in_objective(
    make_estimator, data, objective, params, weighted
):
    weights = data.w if weighted else None
    model = InitScoreClassifier(make_estimator(objective=objective, **params)).fit(
        data.X, data.y, weights
    )
    model = pickle.loads(pickle.dumps(model))
    unwrapped_model = (
        InitScoreClassifier(make_estimator(**params)).fit(data.X, data.y, weights).estimator_
    )
    assert_allclose(model.predict_proba(data.X), unwrapped_model.predict_proba(data.X), atol=1e-5)
    assert_allclose(
        model.estimator_.predict_proba(data.X), unwrapped_model.predict_proba(data.X), atol=1e-5
    )
    assert (model.predict(data.X) == unwrapped_model.predict(data.X)).all()


def cost_weighted_objective(y, raw, *, cost, hessian):
    return (expit(raw) - y) * np.where(y, cost, 1), np.full(len(y), hessian)


@pytest.mark.parametrize("hessian", [-1.0, 0.0, 1e6])
@pytest.mark.parametrize("cost", [1e-4, 9, 1e5])
def test_intercept_is_found_with_invalid_hessian(data, cost, hessian):
    booster = make_lightgbm(
        **ZERO_STEP_PARAMS, objective=partial(cost_weighted_objective, cost=cost, hessian=hessian)
    )
    init_score = InitScoreClassifier(booster).fit(data.X, data.y).init_score_
    assert init_score == pytest.approx(logit(data.y.mean()) + np.log(cost))


@pytest.mark.parametrize("init", ["log_odds", Offset("known")])
def test_intercept_solver_bounds_objective_call_count(make_estimator, data, init):
    calls = []

    def counting_objective(y, raw):
        calls.append(None)
        return focal_objective(y, raw)

    InitScoreClassifier(make_estimator(**ZERO_STEP_PARAMS, objective=counting_objective), init).fit(
        data.frame, data.y
    )
    # An offset needs two intercepts: its own, and the one that scales the L2 penalty.
    assert len(calls) - 1 <= (12 if init == "log_odds" else 18)


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda y, raw: raw * np.nan, "not finite"),
        (lambda y, raw: raw[:1], "one value per row"),
    ],
)
def test_invalid_gradient_raises(make_estimator, data, gradient, message):
    booster = make_estimator(objective=lambda y, raw: (gradient(y, raw), np.ones(len(y))))
    with pytest.raises(ValueError, match=message):
        InitScoreClassifier(booster).fit(data.X, data.y)


@pytest.mark.parametrize("target", [0, 1])
def test_gradient_without_root_warns_and_uses_log_odds(make_estimator, data, target):
    booster = make_estimator(
        **ZERO_STEP_PARAMS, objective=lambda y, raw: (expit(raw) - target, np.ones(len(y)))
    )
    with pytest.warns(BasescoreWarning, match="No finite constant"):
        model = InitScoreClassifier(booster).fit(data.X, data.y)
    assert model.init_score_ == pytest.approx(logit(data.y.mean()), abs=1e-6)


@pytest.mark.parametrize(
    ("booster", "target", "arguments", "message"),
    [
        (make_lightgbm(boosting="rf"), "y", {}, "boosting='rf' cannot"),
        (make_lightgbm(objective="regression"), "y", {}, "regression"),
        (make_lightgbm(objective="lambdarank"), "y", {}, "ranking"),
        (make_lightgbm(objective="multiclassova"), "three", {}, "one-vs-all"),
        (make_lightgbm(objective="binary"), "three", {}, "multiclass target needs"),
        (make_lightgbm(), "y", {"init_score": np.zeros(1600)}, "second init score"),
        (make_lightgbm(), "y", {"init_model": "model.txt"}, "second init score"),
        (make_xgboost(objective="reg:squarederror"), "y", {}, "regression"),
        (make_xgboost(objective="rank:ndcg"), "three", {}, "ranking"),
        (make_xgboost(objective=None), "y", {}, "None cannot use an init score"),
        (make_xgboost(base_score=0.5), "y", {}, "second init score"),
        (make_xgboost(), "y", {"base_margin": np.zeros(1600)}, "second init score"),
        (make_xgboost(), "y", {"xgb_model": "model.json"}, "second init score"),
    ],
)
def test_booster_incompatible_with_init_score_raises(data, booster, target, arguments, message):
    with pytest.raises(ValueError, match=message):
        InitScoreClassifier(booster).fit(data.X, getattr(data, target), **arguments)


def test_default_init_keeps_base_score_and_class_weight_is_keyed_by_label(data):
    model = InitScoreClassifier(make_xgboost(base_score=0.25), "default").fit(data.X, data.y)
    assert model.init_score_ == pytest.approx(logit(0.25))
    labels = np.where(data.y, "bad", "good")
    model = InitScoreClassifier(make_lightgbm(class_weight={"bad": 4})).fit(data.X, labels)
    assert model.init_score_ == pytest.approx(-log_odds(data.y) - np.log(4))
