"""Random call sequences on one dataset match the unwrapped library with the same init score."""

import copy
import pickle

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from conftest import make_lightgbm
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from sklearn.metrics import log_loss

import basescore
from basescore import InitScoreClassifier

BASE_PARAMS = {"objective": "binary", "verbose": -1, "num_threads": 1}
LIGHTGBM_PARAM_GRID = {
    "min_data_in_leaf": [40, 20, 10],
    "max_bin": [255, 31],
    "num_leaves": [4, 15],
    "sigmoid": [1, 2],
    "feature_fraction": [1, 0.7],
    "bagging_freq": [0, 1],
    "bagging_fraction": [0.7],
    "lambda_l2": [0, 1],
}
XGBOOST_PARAM_GRID = {
    "max_depth": [2, 4],
    "subsample": [1, 0.7],
    "num_parallel_tree": [1, 2],
    "tree_method": ["hist", "approx", "exact"],
    "scale_pos_weight": [1, 4],
}


def sample_params(rng, choices):
    return {name: options[rng.integers(len(options))] for name, options in choices.items()}


def collect_lightgbm_outputs(booster, X, y):
    """Return the output of each public `Booster` method."""
    table = booster.trees_to_dataframe()
    refitted = booster.refit(X, y, decay_rate=0.5)
    shuffled = copy.deepcopy(booster).shuffle_models()
    return {
        "predict": booster.predict(X),
        "first round": booster.predict(X, num_iteration=1, raw_score=True),
        "later rounds": booster.predict(X, start_iteration=1, raw_score=True),
        "leaves": booster.predict(X, pred_leaf=True),
        "contributions": booster.predict(X, pred_contrib=True),
        "refit": refitted.predict(X),
        "shuffled": shuffled.predict(X),
        "pickled": pickle.loads(pickle.dumps(booster)).predict(X),
        "saved": lgb.Booster(model_str=booster.model_to_string()).predict(X),
        "table": table[["value", "weight", "count", "threshold"]].astype(float),
        "shrinkage": [tree["shrinkage"] for tree in booster.dump_model()["tree_info"]],
        "importance": [
            booster.feature_importance(importance_type) for importance_type in ("split", "gain")
        ],
        "histogram": booster.get_split_value_histogram(0)[1],
        "numbers": [
            *(booster.lower_bound(), booster.upper_bound(), booster.get_leaf_output(0, 0)),
            *(booster.current_iteration(), booster.num_trees(), booster.num_feature()),
            *(booster.num_model_per_iteration(), booster.best_iteration),
        ],
    }


def assert_outputs_close(actual, expected):
    for name in expected:
        assert_allclose(actual[name], expected[name], rtol=2e-5, atol=2e-5, err_msg=name)


@pytest.mark.filterwarnings("ignore:Overriding the parameters")
@pytest.mark.parametrize("seed", range(16))
def test_lightgbm_tuning_loop_matches_library_and_leaves_dataset_unchanged(data, seed):
    """LightGBM's init score includes sample weights, so they emulate `scale_pos_weight`."""
    rng = np.random.default_rng(seed)
    weights = np.where(data.y, 4, 1)

    def make_datasets(weights):
        def make_dataset(row_slice, **arguments):
            selected_weights = None if weights is None else weights[row_slice]
            return lgb.Dataset(
                data.X[row_slice],
                data.y[row_slice],
                weight=selected_weights,
                free_raw_data=False,
                **arguments,
            )

        if seed % 2:
            full_dataset = make_dataset(slice(None))
            return full_dataset.subset(list(range(1200))), full_dataset.subset(
                list(range(1200, 1600))
            )
        train = make_dataset(slice(1200))
        return train, make_dataset(slice(1200, None), reference=train)

    train, valid = make_datasets(None)
    weighted_train, weighted_valid = make_datasets(weights)
    if seed % 4 < 2:
        train.construct(), valid.construct(), weighted_train.construct(), weighted_valid.construct()
    original_state = dict(vars(train), params=dict(train.params or {}))
    for _ in range(4):
        if seed % 4 >= 2:
            weighted_train, weighted_valid = make_datasets(weights)
        params = BASE_PARAMS | sample_params(rng, LIGHTGBM_PARAM_GRID)
        evals_result = {}
        callbacks = [lgb.record_evaluation(evals_result)]
        actual = basescore.lightgbm.train(
            params | {"scale_pos_weight": 4},
            train,
            5,
            [valid],
            callbacks=callbacks,
            regularize=False,
        )
        expected = lgb.train(params, weighted_train, 5, [weighted_valid])
        # `refit` receives no sample weights here, so it needs `scale_pos_weight`.
        expected.params["scale_pos_weight"] = 4
        assert_outputs_close(
            *(
                collect_lightgbm_outputs(booster, data.X_val, data.y_val)
                for booster in (actual, expected)
            )
        )
        proba = actual.predict(data.X[1200:])
        assert evals_result["valid_0"]["binary_logloss"][-1] == pytest.approx(
            log_loss(data.y[1200:], proba)
        )
        assert train.init_score is valid.init_score is None
        assert vars(train).keys() == original_state.keys()
        assert (train.params or {}, train._handle) == (
            original_state["params"],
            original_state["_handle"],
        )


@pytest.mark.parametrize("params", [{}, {"scale_pos_weight": 4}])
def test_dataset_reused_after_init_model_gives_same_predictions(data, params):
    def train_booster(dataset, **arguments):
        return basescore.lightgbm.train(BASE_PARAMS | params, dataset, 3, **arguments)

    dataset = lgb.Dataset(data.X, data.y, free_raw_data=False)
    first_booster = train_booster(dataset)
    train_booster(dataset, init_model=first_booster)
    for _ in range(2):
        assert_allclose(train_booster(dataset).predict(data.X), first_booster.predict(data.X))


@pytest.mark.filterwarnings("ignore:categorical_", "ignore:Overriding the parameters")
@pytest.mark.parametrize(
    "params",
    [
        *({"categorical_feature": form} for form in ([1], ["kind"], "auto")),
        {"objective": None, "application": "binary"},
        {"bagging_by_query": True, "bagging_freq": 1, "neg_bagging_fraction": 0.1},
    ],
)
def test_lightgbm_params_are_parsed_as_in_library(data, params):
    X = pd.DataFrame({"num_leaves": data.X[:, 0], "kind": pd.Categorical(data.three)})

    def make_dataset(weight):
        return lgb.Dataset(X, data.y, weight=weight, group=[10] * 160)

    is_binary = params.get("objective", "binary")
    actual = basescore.lightgbm.train(
        BASE_PARAMS | params | {"scale_pos_weight": 4}, make_dataset(None), 3, regularize=False
    )
    expected = lgb.train(
        BASE_PARAMS | params, make_dataset(np.where(data.y, 4, 1) if is_binary else None), 3
    )
    assert_allclose(actual.predict(X), expected.predict(X), atol=1e-6)


def test_exported_lightgbm_boosters_refit_as_classifiers(data):
    model = InitScoreClassifier(make_lightgbm(scale_pos_weight=4)).fit(data.X, data.y)
    inner_booster = model.estimator_.booster_
    expected = collect_lightgbm_outputs(inner_booster, data.X_val, data.y_val)
    for booster in (model.to_native(), basescore.lightgbm.add_intercept(inner_booster, 0)):
        actual = collect_lightgbm_outputs(booster, data.X_val, data.y_val)
        assert_outputs_close(
            actual, {name: expected[name] for name in expected if name != "numbers"}
        )
    assert expected["refit"].mean() == pytest.approx(expected["predict"].mean(), rel=0.1)


def collect_xgboost_outputs(booster, matrix):
    return {
        "predict": booster.predict(matrix),
        "first round": booster[:1].predict(matrix, output_margin=True),
        "in place": booster.inplace_predict(matrix.get_data().toarray()),
        "leaves": booster.predict(matrix, pred_leaf=True),
        "contributions": booster.predict(matrix, pred_contribs=True),
        "interactions": booster.predict(matrix, pred_interactions=True),
        "copied": booster.copy().reset().predict(matrix),
        "pickled": pickle.loads(pickle.dumps(booster)).predict(matrix),
        "saved": xgb.Booster(model_file=booster.save_raw("json")).predict(matrix),
        "trained on": xgb.train({}, matrix, 1, xgb_model=booster).predict(matrix),
        "table": booster.trees_to_dataframe()[["Gain", "Cover", "Split"]]
        .astype("Float64")
        .fillna(0)
        .astype(float),
        "importance": list(booster.get_score(importance_type="gain").values()),
        "eval": float(booster.eval(matrix).rpartition(":")[2]),
        "numbers": [
            booster.num_boosted_rounds(),
            booster.num_features(),
            len(booster.attributes()),
        ],
    }


@pytest.mark.parametrize("seed", range(6))
def test_xgboost_tuning_loop_matches_library_and_leaves_dmatrix_unchanged(data, seed):
    rng = np.random.default_rng(seed)
    test_matrix = xgb.DMatrix(data.X_val[:200], data.y_val[:200])
    train, reference_train = (xgb.DMatrix(data.X, data.y) for _ in range(2))
    for _ in range(3):
        params = {"objective": "binary:logistic", "nthread": 1} | sample_params(
            rng, XGBOOST_PARAM_GRID
        )
        base_score = expit(logit(data.y.mean()) + np.log(params["scale_pos_weight"]))
        actual = collect_xgboost_outputs(
            basescore.xgboost.train(params, train, 3, regularize=False), test_matrix
        )
        assert_outputs_close(
            actual,
            collect_xgboost_outputs(
                xgb.train(params | {"base_score": base_score}, reference_train, 3), test_matrix
            ),
        )
        assert not train.get_base_margin().size
