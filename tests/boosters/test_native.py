"""The native training APIs and exported model files."""

import copy
import inspect
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from conftest import make_lightgbm, make_xgboost, predict_native
from numpy.testing import assert_allclose, assert_array_equal
from objectives import focal_loss, focal_objective, log_objective
from scipy.special import expit, logit
from sklearn.metrics import log_loss

import basescore
from basescore import InitScoreClassifier, ScorecardInitEstimator
from basescore._boosters.lightgbm import internals

LGB_PARAMS = {"objective": "binary", "verbose": -1, "num_threads": 1, "scale_pos_weight": 5}
XGB_PARAMS = {"objective": "binary:logistic", "nthread": 1, "scale_pos_weight": 5, "eta": 0.1}


def to_native_objective(objective):
    return lambda raw, dataset: objective(dataset.get_label(), raw)


@pytest.fixture
def init_score(data):
    return logit(data.y.mean()) + np.log(5)


@pytest.mark.parametrize("constructed", [False, True])
@pytest.mark.parametrize(
    "extra_params", [{}, {"max_bin": 31, "min_data_in_leaf": 3}, {"linear_tree": True}]
)
def test_lightgbm_train_matches_explicit_init_score(data, init_score, extra_params, constructed):
    params = {**LGB_PARAMS, **extra_params, "metric": "auc", "early_stopping_round": 5}

    def make_datasets(score):
        rows = (data.X, data.y), (data.X_val, data.y_val)
        scores = [None if score is None else np.full(len(y), score) for _, y in rows]
        dataset_params = params if constructed else {"data_random_seed": 3}
        train = lgb.Dataset(*rows[0], init_score=scores[0], params=dataset_params)
        valid = lgb.Dataset(*rows[1], train, init_score=scores[1], params=dataset_params)
        return (train.construct(), valid.construct()) if constructed else (train, valid)

    train, valid = make_datasets(None)
    explicit_train, explicit_valid = make_datasets(init_score)
    original_params = copy.deepcopy(params)
    actual = basescore.lightgbm.train(params, train, 200, [train, valid], regularize=False)
    reference = lgb.train(params, explicit_train, 200, [explicit_train, explicit_valid])

    assert type(actual) is lgb.Booster
    assert 1 < actual.best_iteration == reference.best_iteration < 190
    assert actual.best_score["valid_1"] == pytest.approx(reference.best_score["valid_1"], abs=1e-4)
    expected = expit(reference.predict(data.X_val, raw_score=True) + init_score)
    assert_allclose(actual.predict(data.X_val), expected, atol=1e-7)
    assert params == original_params
    for dataset in train, valid:
        assert dataset.init_score is None
        assert (dataset.data is None) == constructed


def test_lightgbm_validation_metrics_and_checkpoints_include_init_score(data):
    checkpoints = []
    evals_result = {}
    full_dataset = lgb.Dataset(data.X, data.y)
    train = full_dataset.subset(range(1000))
    valid = full_dataset.subset(range(1000, 1600))
    callbacks = [
        lambda env: checkpoints.append(env.model.predict(data.X)),
        lgb.record_evaluation(evals_result),
    ]
    booster = basescore.lightgbm.train(LGB_PARAMS, train, 3, valid, callbacks=callbacks)
    assert_allclose(checkpoints[0], booster.predict(data.X, num_iteration=1))
    loss = log_loss(data.y[1000:], booster.predict(data.X[1000:]))
    assert evals_result["valid_0"]["binary_logloss"][-1] == pytest.approx(loss)


def test_lightgbm_dataset_is_unchanged_after_exception(data):
    def raise_interrupt(env):
        raise KeyboardInterrupt

    train = lgb.Dataset(data.X, data.y)
    with pytest.raises(KeyboardInterrupt):
        basescore.lightgbm.train(LGB_PARAMS, train, callbacks=[raise_interrupt])
    expected = lgb.train(LGB_PARAMS, lgb.Dataset(data.X, data.y), 3).predict(data.X)
    assert_array_equal(lgb.train(LGB_PARAMS, train, 3).predict(data.X), expected)


@pytest.mark.parametrize("constructed", [False, True])
@pytest.mark.parametrize(
    "extra_params", [{}, {"linear_tree": True}, {"boosting": "dart", "drop_rate": 0.5}]
)
def test_lightgbm_training_booster_supports_update_and_rollback(data, extra_params, constructed):
    def train_booster(n_rounds, **arguments):
        dataset = lgb.Dataset(data.frame, data.y, params=LGB_PARAMS | extra_params)
        dataset = dataset.construct() if constructed else dataset
        valid = lgb.Dataset(data.frame_val, data.y_val, reference=dataset)
        return basescore.lightgbm.train(
            LGB_PARAMS | extra_params, dataset, n_rounds, [valid], **arguments
        )

    training_booster = train_booster(1, keep_training_booster=True)
    if "boosting" not in extra_params:
        training_booster.rollback_one_iter()
        training_booster.update()
    for _ in range(9):
        training_booster.update()
    proba = lgb.Booster(model_str=training_booster.model_to_string()).predict(data.frame_val)
    expected = train_booster(10).predict(data.frame_val)
    if "linear_tree" in extra_params:
        # LightGBM never makes its first tree linear, and here that tree stores the init score.
        assert proba.mean() == pytest.approx(expected.mean(), rel=0.03)
    else:
        assert_allclose(proba, expected)
    assert training_booster.eval_valid()[0][2] == pytest.approx(
        log_loss(data.y_val, proba), rel=1e-4
    )


def test_lightgbm_keep_training_booster_on_subsets_gives_same_predictions(data):
    def train_booster(**arguments):
        full_dataset = lgb.Dataset(data.X, data.y)
        return basescore.lightgbm.train(
            LGB_PARAMS,
            full_dataset.subset(range(1000)),
            3,
            [full_dataset.subset(range(1000, 1600))],
            **arguments,
        )

    assert_allclose(
        train_booster(keep_training_booster=True).predict(data.X), train_booster().predict(data.X)
    )


def test_lightgbm_continued_training_matches_single_run(data):
    def train_booster(n_rounds, **arguments):
        return basescore.lightgbm.train(
            LGB_PARAMS, lgb.Dataset(data.X, data.y), n_rounds, regularize=False, **arguments
        )

    assert_allclose(
        train_booster(1, init_model=train_booster(2)).predict(data.X),
        train_booster(3).predict(data.X),
    )


def test_concurrent_training_never_modifies_shared_dataset(data):
    shared_dataset = lgb.Dataset(data.X, data.y, params={"verbose": -1}).construct()
    observed_init_scores = []

    def compute_mean_proba(weight):
        params = LGB_PARAMS | {"scale_pos_weight": weight, "num_threads": 1}
        callbacks = [
            lambda env: observed_init_scores.append(shared_dataset.get_field("init_score"))
        ]
        return (
            basescore.lightgbm.train(params, shared_dataset, 10, callbacks=callbacks)
            .predict(data.X)
            .mean()
        )

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(compute_mean_proba, range(2, 8))) == list(
            map(compute_mean_proba, range(2, 8))
        )
    assert observed_init_scores == [None] * 120


@pytest.mark.parametrize(
    ("params", "target", "arguments"),
    [
        (LGB_PARAMS, "y", {"init_score": np.ones(1600)}),
        ({**LGB_PARAMS, "boost_from_average": False}, "y", {}),
        ({**LGB_PARAMS, "objective": "regression"}, "y", {}),
        ({"verbose": -1}, "y", {}),
        ({**LGB_PARAMS, "objective": "ova", "num_class": 3}, "three", {}),
        ({**LGB_PARAMS, "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}, "y", {}),
        (
            {**LGB_PARAMS, "objective": to_native_objective(lambda y, raw: (raw - y, raw * 0 + 1))},
            "known",
            {},
        ),
        (
            {**LGB_PARAMS, "objective": to_native_objective(log_objective)},
            "y",
            {"group": [800, 800]},
        ),
    ],
)
def test_lightgbm_train_is_unchanged_when_no_init_score_applies(data, params, target, arguments):
    actual, expected = (
        train(params, lgb.Dataset(data.X, getattr(data, target), **arguments), 3)
        for train in (basescore.lightgbm.train, lgb.train)
    )
    assert actual.model_to_string() == expected.model_to_string()


def test_lightgbm_init_score_leaves_dataset_unconstructed(data, init_score):
    dataset = lgb.Dataset(data.X, data.y)
    assert basescore.lightgbm.init_score(LGB_PARAMS, dataset) == pytest.approx(init_score)
    focal_score = basescore.lightgbm.init_score(
        {**LGB_PARAMS, "objective": to_native_objective(focal_objective)}, dataset
    )
    assert focal_objective(data.y, np.full(1600, focal_score))[0].sum() == pytest.approx(
        0, abs=1e-6
    )
    subset_score = basescore.lightgbm.init_score(LGB_PARAMS, dataset.subset(range(800)))
    assert subset_score == pytest.approx(logit(data.y[:800].mean()) + np.log(5))
    assert dataset.data is data.X
    assert not dataset.params
    with pytest.raises(ValueError, match="regression"):
        basescore.lightgbm.init_score({"objective": "l2"}, dataset)


def test_soft_labels_are_interpreted_per_objective():
    X = np.zeros((4, 1))
    y = np.array([0, 0, 0.5, 1])
    compute_init_score = basescore.lightgbm.init_score
    assert compute_init_score({"objective": "binary"}, lgb.Dataset(X, y)) == 0
    assert compute_init_score({"objective": "xentropy"}, lgb.Dataset(X, y)) == pytest.approx(
        logit(1.5 / 4)
    )
    assert basescore.xgboost.base_score(XGB_PARAMS, xgb.DMatrix(X, y)) == pytest.approx(5.5 / 8)


def test_add_intercept_restores_init_score_of_lightgbm_cv_booster(data, init_score):
    dataset = lgb.Dataset(data.X, data.y, init_score=np.full(1600, init_score))
    cv_booster = lgb.cv(LGB_PARAMS, dataset, 5, nfold=2, return_cvbooster=True)["cvbooster"]
    booster = cv_booster.boosters[0]
    original_raw = booster.predict(data.X, raw_score=True)
    shifted = basescore.lightgbm.add_intercept(booster, init_score)
    assert_allclose(shifted.predict(data.X), expit(original_raw + init_score))
    assert_array_equal(booster.predict(data.X, raw_score=True), original_raw)
    with pytest.raises(TypeError, match="CVBooster"):
        basescore.lightgbm.add_intercept(cv_booster, init_score)


def test_xgboost_train_matches_explicit_base_score(data, init_score):
    train = xgb.DMatrix(data.X, data.y)
    valid = xgb.DMatrix(data.X_val, data.y_val)
    arguments = {"evals": [(valid, "valid")], "early_stopping_rounds": 5, "verbose_eval": False}
    actual = basescore.xgboost.train(XGB_PARAMS, train, 200, regularize=False, **arguments)
    expected = xgb.train({**XGB_PARAMS, "base_score": expit(init_score)}, train, 200, **arguments)
    assert type(actual) is xgb.Booster
    assert (actual.best_iteration, actual.best_score) == (
        expected.best_iteration,
        expected.best_score,
    )
    assert_array_equal(actual.predict(valid), expected.predict(valid))
    assert "base_score" not in XGB_PARAMS
    assert not train.get_base_margin().size


def test_xgboost_keeps_repeated_parameters(data):
    train = xgb.DMatrix(data.X, data.y)
    evals_result = {}
    pairs = [*XGB_PARAMS.items(), ("eval_metric", "auc"), ("eval_metric", "error")]
    basescore.xgboost.train(
        pairs, train, 1, [(train, "t")], evals_result=evals_result, verbose_eval=False
    )
    assert list(evals_result["t"]) == ["auc", "error"]


@pytest.mark.parametrize("objective", [None, "binary:logistic", "binary:logitraw"])
def test_native_custom_objective_init_score_minimizes_its_loss(data, objective):
    params = {"eta": 0, **({"objective": objective} if objective else {})}
    train = xgb.DMatrix(data.X, data.y)
    booster = basescore.xgboost.train(params, train, 1, obj=to_native_objective(focal_objective))
    raw = booster.predict(train, output_margin=True).astype(float)
    assert focal_loss(data.y, raw) < min(focal_loss(data.y, raw + step) for step in (-1e-3, 1e-3))

    params = {
        **LGB_PARAMS,
        "objective": to_native_objective(focal_objective),
        "learning_rate": 1e-12,
    }
    booster = basescore.lightgbm.train(params, lgb.Dataset(data.X, data.y), 1)
    assert_allclose(booster.predict(data.X), raw, atol=1e-6)


def test_native_multiclass_init_score_matches_class_prior(data):
    class_prior = np.bincount(data.three) / 1600
    params = {"objective": "softmax", "num_classes": 3, "eta": 1e-12, "verbose": -1}
    booster = basescore.lightgbm.train(params, lgb.Dataset(data.X, data.three), 1)
    assert_allclose(booster.predict(data.X)[0], class_prior)
    params = {"objective": "multi:softprob", "num_class": 3, "eta": 0}
    booster = basescore.xgboost.train(params, xgb.DMatrix(data.X, data.three), 1)
    assert_allclose(predict_native(booster, data.X)[0], class_prior, atol=1e-6)
    shifted = basescore.xgboost.add_intercept(booster, -np.log(class_prior))
    assert_allclose(predict_native(shifted, data.X)[0], 1 / 3, atol=1e-6)


def test_xgboost_train_is_unchanged_when_no_init_score_applies(data):
    matrix = xgb.DMatrix(data.X, data.y)
    for params, train, arguments in [
        ({**XGB_PARAMS, "base_score": 0.3}, matrix, {}),
        (
            {**XGB_PARAMS, "base_score": 0.3},
            xgb.DMatrix(data.X, data.y, base_margin=data.known),
            {},
        ),
        (XGB_PARAMS, matrix, {"xgb_model": xgb.train(XGB_PARAMS, matrix, 2)}),
        (XGB_PARAMS, xgb.DMatrix(data.X, np.column_stack([data.y, 1 - data.y])), {}),
        ({"objective": "count:poisson"}, matrix, {}),
        ({}, matrix, {}),
    ]:
        actual = basescore.xgboost.train(params, train, 2, **arguments)
        assert actual.save_raw() == xgb.train(params, train, 2, **arguments).save_raw()


@pytest.mark.parametrize("intercept", [-1.5, -30, 8])
@pytest.mark.parametrize(
    "extra_params",
    [
        {},
        {"objective": "binary:logitraw"},
        {"booster": "dart", "rate_drop": 0.5},
        {"booster": "gblinear"},
        {"num_parallel_tree": 2},
    ],
)
def test_xgboost_add_intercept_is_exact_at_any_magnitude(data, extra_params, intercept):
    booster = xgb.train({**XGB_PARAMS, **extra_params}, xgb.DMatrix(data.frame, data.y), 6)
    original_raw = predict_native(booster, data.frame, raw=True)
    shifted = xgb.Booster(model_file=basescore.xgboost.add_intercept(booster, intercept).save_raw())
    assert_allclose(
        predict_native(shifted, data.frame, raw=True), original_raw + intercept, atol=2e-5
    )
    assert_array_equal(predict_native(booster, data.frame, raw=True), original_raw)
    with pytest.raises(ValueError, match="finite"):
        basescore.xgboost.add_intercept(booster, np.nan)


PREDICT_SCRIPT = """
import json, sys
sys.modules["basescore"] = None
import lightgbm, pandas, xgboost
X = pandas.read_pickle(sys.argv[1])
print(json.dumps([
    lightgbm.Booster(model_file=path).predict(X).tolist() if path.endswith(".txt") else
    xgboost.Booster(model_file=path).predict(xgboost.DMatrix(X, enable_categorical=True)).tolist()
    for path in sys.argv[2:]
]))
"""


def test_saved_models_predict_in_process_without_basescore(loans, tmp_path):
    X, y = loans
    stopping_params = {"n_iter_no_change": 3, "target_rate": 0.02}
    models = [
        InitScoreClassifier(
            make_lightgbm(n_estimators=99, scale_pos_weight=9, sigmoid=2), **stopping_params
        ),
        InitScoreClassifier(make_lightgbm(objective=focal_objective), target_rate="observed"),
        InitScoreClassifier(make_lightgbm(linear_tree=True, is_unbalance=True), target_rate=0.1),
        InitScoreClassifier(make_lightgbm(sigmoid=2), ScorecardInitEstimator(), **stopping_params),
        InitScoreClassifier(make_xgboost(), ScorecardInitEstimator(), **stopping_params),
        InitScoreClassifier(make_xgboost(n_estimators=99, scale_pos_weight=9), **stopping_params),
        InitScoreClassifier(make_xgboost(objective=focal_objective), target_rate="observed"),
        InitScoreClassifier(make_xgboost(objective="binary:logitraw"), target_rate=0.95),
    ]
    paths = [tmp_path / f"{i}.{'txt' if i < 4 else 'json'}" for i in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        model.fit(X, y).to_native().save_model(path)
    X[:500].to_pickle(tmp_path / "X.pkl")

    command = [sys.executable, "-c", PREDICT_SCRIPT, tmp_path / "X.pkl", *paths]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    for model, actual in zip(models, json.loads(output.splitlines()[-1]), strict=True):
        assert_allclose(actual, model.predict_proba(X[:500])[:, 1], atol=1e-6)


@pytest.mark.parametrize("save_best", [False, True])
def test_model_truncated_at_best_iteration_matches_categories_by_value(
    make_estimator, loans, save_best
):
    X, y = loans
    booster = make_estimator(n_estimators=200)
    n_iter_no_change = 3
    if save_best and make_estimator is make_xgboost:
        booster.callbacks = [xgb.callback.EarlyStopping(rounds=3, save_best=True)]
        n_iter_no_change = None
    model = InitScoreClassifier(booster, validation_fraction=0.2, n_iter_no_change=n_iter_no_change)
    expected = model.fit(X, y).decision_function(X[:40])

    categorical_columns = list(X.select_dtypes("category"))
    batch = (
        X[:40]
        .astype(dict.fromkeys(categorical_columns, object))
        .astype(dict.fromkeys(categorical_columns, "category"))
    )
    assert_allclose(model.decision_function(batch), expected)
    assert_allclose(predict_native(model.to_native(), batch, raw=True), expected, atol=1e-5)
    assert_allclose(model.contributions(batch).sum(axis=1), expected, atol=1e-4)


def test_linear_tree_in_dataset_params_matches_train_params(data):
    linear_params = {"linear_tree": True}
    by_params = basescore.lightgbm.train(LGB_PARAMS | linear_params, lgb.Dataset(data.X, data.y), 5)
    by_dataset = basescore.lightgbm.train(
        LGB_PARAMS, lgb.Dataset(data.X, data.y, params=linear_params), 5
    )
    assert_array_equal(by_dataset.predict(data.X), by_params.predict(data.X))


def test_add_intercept_restores_constant_base_margin(data):
    train = xgb.DMatrix(data.X, data.y, base_margin=np.full(1600, -1.5))
    booster = xgb.Booster(model_file=basescore.xgboost.train(XGB_PARAMS, train, 3).save_raw())
    assert_array_equal(
        predict_native(booster, data.X), predict_native(xgb.train(XGB_PARAMS, train, 3), data.X)
    )
    restored = basescore.xgboost.add_intercept(basescore.xgboost.add_intercept(booster, -1), -0.5)
    assert_allclose(predict_native(restored, data.X), booster.predict(train), atol=1e-6)


def test_multiclass_gblinear_keeps_init_score(data):
    class_prior = np.bincount(data.three) / 1600
    params = {"booster": "gblinear", "learning_rate": 0}
    model = InitScoreClassifier(xgb.XGBClassifier(n_estimators=2, **params)).fit(data.X, data.three)
    params |= {"objective": "multi:softprob", "num_class": 3}
    booster = basescore.xgboost.train(params, xgb.DMatrix(data.X, data.three), 2)
    for proba in (model.predict_proba(data.X), predict_native(booster, data.X)):
        assert_allclose(proba[0], class_prior, atol=1e-6)
    shifted = basescore.xgboost.add_intercept(booster, -np.log(class_prior))
    assert_allclose(predict_native(shifted, data.X), 1 / 3, atol=1e-6)
    model.set_params(init="default").fit(data.X, data.three)
    assert_allclose(model.decision_function(data.X)[0], model.init_score_, atol=1e-6)


def test_xgboost_random_forest_exports_but_early_stopping_raises(data):
    forest = xgb.XGBRFClassifier(n_estimators=5, n_jobs=1)
    model = InitScoreClassifier(forest, target_rate=0.05).fit(data.X, data.y)
    assert_allclose(
        predict_native(model.to_native(), data.X), model.predict_proba(data.X)[:, 1], atol=1e-6
    )
    with pytest.raises(ValueError, match="does not work with XGBRFClassifier"):
        model.set_params(n_iter_no_change=2).fit(data.X, data.y)


def test_lightgbm_has_every_private_attribute_used_by_internals(data):
    source = inspect.getsource(internals)
    instances = (
        lgb.Dataset(data.X),
        lgb.LGBMClassifier(n_estimators=1, verbose=-1).fit(data.X, data.y),
    )
    names = set(re.findall(r'(?<!basescore)[."](_[A-Za-z]\w*)', source))
    assert {"_handle", "_Booster", "_set_predictor"} <= names
    assert [
        name for name in names if not any(hasattr(instance, name) for instance in instances)
    ] == []


@pytest.mark.parametrize("weighted", [False, True])
def test_score_functions_accept_classifier_params_and_label_arrays(make_estimator, data, weighted):
    weights = data.w if weighted else None
    booster = make_estimator(scale_pos_weight=3)
    odds = 3 * np.average(data.y, weights=weights) / np.average(1 - data.y, weights=weights)
    if make_estimator.name == "lightgbm":
        compute_score = basescore.lightgbm.init_score
        expected = np.log(odds)
        native_params = {"objective": "binary", "verbose": -1}
        matrix = lgb.Dataset(data.X, data.y, weight=weights)
    else:
        compute_score = basescore.xgboost.base_score
        expected = odds / (1 + odds)
        native_params = {"objective": "binary:logistic"}
        matrix = xgb.DMatrix(data.X, data.y, weight=weights)
    for params in (booster, booster.get_params(), native_params | {"scale_pos_weight": 3}):
        assert compute_score(params, matrix) == pytest.approx(expected, abs=1e-6)
        for y in (data.y, data.y.tolist(), pd.Series(data.y == 1)):
            assert compute_score(params, y, sample_weight=weights) == pytest.approx(
                expected, abs=1e-6
            )
    with pytest.raises(ValueError, match="requires an array of labels"):
        compute_score(booster, matrix, sample_weight=data.w)


def test_score_functions_interpret_classifier_like_wrapper(data):
    string_labels = np.array(["no", "yes"])[data.y]
    for params, y in [
        ({"class_weight": {"yes": 7}}, string_labels),
        ({"objective": focal_objective}, data.y),
        ({}, data.three),
    ]:
        booster = lgb.LGBMClassifier(n_estimators=1, verbose=-1, **params)
        expected = InitScoreClassifier(booster).fit(data.X, y).init_score_
        assert_allclose(basescore.lightgbm.init_score(booster, y), expected)
    with pytest.raises(ValueError, match="bare classifier ignores some weights"):
        basescore.xgboost.base_score(
            xgb.XGBClassifier(objective=log_objective, scale_pos_weight=9), data.y
        )
    booster = xgb.XGBClassifier(n_estimators=1, learning_rate=0)
    booster.set_params(base_score=basescore.xgboost.base_score(booster, data.three))
    assert_allclose(
        booster.fit(data.X, data.three).predict_proba(data.X)[0],
        np.bincount(data.three) / 1600,
        atol=1e-6,
    )
