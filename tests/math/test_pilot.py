"""The pilot estimates a regularization strength that is no worse than the unwrapped booster."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from conftest import make_lightgbm, make_xgboost, predict_native
from numpy.testing import assert_array_equal
from objectives import log_objective
from scipy import sparse
from scipy.special import expit, logit
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss, roc_auc_score

import basescore
from basescore import BasescoreWarning, InitScoreClassifier, ScorecardInitEstimator


def make_noisy_data(n_rows, intercept, slope=1.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 6))
    y = rng.random(n_rows) < expit(intercept + slope * (X[:, 0] - 0.6 * X[:, 1]))
    return X, y.astype(int), None


def make_deterministic_data(n_rows=16_000):
    """Return data whose rare label is a deterministic interaction of six features."""
    X = np.random.default_rng(0).integers(0, 8, (n_rows, 6))
    is_adjacent = (abs(X[:, 0] - X[:, 2]) <= 1) & (abs(X[:, 1] - X[:, 3]) <= 1)
    return X, (is_adjacent & (X[:, 4] > X[:, 5] + 1)).astype(int), None


def load_imbalanced_digits():
    X, y = load_digits(return_X_y=True)
    row_mask = (y > 5) & ((y < 9) | (np.arange(len(y)) % 6 == 0))
    return X[row_mask], y[row_mask] - 6, None


def make_high_cardinality_data():
    rng = np.random.default_rng(0)
    shop = rng.integers(0, 400, 12_000)
    X = pd.DataFrame({"shop": pd.Categorical(shop), "x": rng.normal(size=len(shop))})
    return X, (rng.random(len(shop)) < np.where(shop % 10 == 0, 0.7, 0.1)).astype(int), None


def make_single_high_weight_event_data():
    X, y, _ = make_noisy_data(12_000, -7, slope=3)
    weights = np.ones(len(y))
    weights[2 * y[::2].argmax()] = 1000
    return X, y, weights


def make_high_weight_negatives_data():
    rng = np.random.default_rng(0)
    y = (np.arange(20_000) >= 1600).astype(int)
    X = rng.normal(size=(len(y), 4)) + y[:, None] * [1, 0.8, 0, 0]
    return X, y, np.where(y, 1e-3, 10)


def make_downsampled_segment_data(n_rows, intercept, sampling_interval):
    """Return data with one segment's negatives downsampled, and inverse sampling weights."""
    X, y, _ = make_noisy_data(n_rows, intercept)
    is_downsampled = (X[:, 5] > 0) & (y == 0)
    row_mask = ~is_downsampled | (np.arange(len(y)) % sampling_interval == 0)
    return X[row_mask], y[row_mask], np.where(is_downsampled, sampling_interval, 1.0)[row_mask]


DATASET_FACTORIES = {
    "rare": lambda: make_noisy_data(16_000, -5),
    "common": lambda: make_noisy_data(4000, -1),
    "small": lambda: make_noisy_data(600, -1),
    "no signal": lambda: make_noisy_data(3000, -1, slope=0),
    "a rule": make_deterministic_data,
    "many classes": load_imbalanced_digits,
    "small levels": make_high_cardinality_data,
    "one heavy event": make_single_high_weight_event_data,
    "few heavy negatives": make_high_weight_negatives_data,
    "sampled segment": lambda: make_downsampled_segment_data(60_000, -4.5, sampling_interval=101),
    "sampled segment, very rare": lambda: make_downsampled_segment_data(
        300_000, -8, sampling_interval=701
    ),
}


def make_default_estimator(make_estimator, **params):
    return make_estimator(
        **{"n_estimators": 100, "learning_rate": make_estimator.learning_rate} | params
    )


def compute_held_out_loss_ratio(model, X, y, weights):
    """Fit on even rows, and return the loss on odd rows divided by the constant model's loss."""
    weights = np.ones(len(y)) if weights is None else weights
    model.fit(X[::2], y[::2], sample_weight=weights[::2])
    class_priors = np.bincount(y[::2], weights[::2]) / weights[::2].sum()
    constant_loss = np.average(-np.log(class_priors[y[1::2]]), weights=weights[1::2])
    return (
        log_loss(y[1::2], model.predict_proba(X[1::2]), sample_weight=weights[1::2]) / constant_loss
    )


@pytest.mark.parametrize("name", DATASET_FACTORIES)
def test_held_out_loss_is_no_worse_than_unwrapped_booster_or_constant(make_estimator, name):
    dataset = DATASET_FACTORIES[name]()
    max_loss_ratio = min(
        compute_held_out_loss_ratio(make_default_estimator(make_estimator), *dataset) + 0.03, 1.02
    )
    assert (
        compute_held_out_loss_ratio(
            InitScoreClassifier(make_default_estimator(make_estimator)), *dataset
        )
        < max_loss_ratio
    )
    if dataset[1].max() == 1:
        scorecard_model = InitScoreClassifier(
            make_default_estimator(make_estimator), ScorecardInitEstimator()
        )
        assert compute_held_out_loss_ratio(scorecard_model, *dataset) < max_loss_ratio


@pytest.mark.filterwarnings("ignore:Early stopping ended with no gain")
@pytest.mark.parametrize("name", ["rare", "a rule", "many classes"])
def test_early_stopping_loss_is_no_worse_than_default_init(make_estimator, name):
    loss_ratio, baseline_loss_ratio = (
        compute_held_out_loss_ratio(
            InitScoreClassifier(make_default_estimator(make_estimator), init, n_iter_no_change=10),
            *DATASET_FACTORIES[name](),
        )
        for init in ("log_odds", "default")
    )
    assert loss_ratio < baseline_loss_ratio + 0.03


@pytest.mark.parametrize("name", ["rare", "common", "small"])
def test_noisy_labels_get_lower_loss_at_any_event_rate(make_estimator, name):
    dataset = DATASET_FACTORIES[name]()
    loss_ratio = compute_held_out_loss_ratio(
        InitScoreClassifier(make_default_estimator(make_estimator)), *dataset
    )
    assert loss_ratio < 0.95 * compute_held_out_loss_ratio(
        make_default_estimator(make_estimator), *dataset
    )


@pytest.mark.parametrize("params", [{}, {"objective": log_objective}, {"scale_pos_weight": 5}])
def test_regularization_strength_increases_with_label_noise(make_estimator, params):
    model = InitScoreClassifier(make_estimator(**params))
    assert model.fit(*make_deterministic_data()).regularization_strength_ < 0.1
    assert model.fit(*make_noisy_data(8000, -3)).regularization_strength_ > 0.4
    assert (
        model.set_params(regularize=True).fit(*make_deterministic_data()).regularization_strength_
        == 1
    )
    assert (
        model.set_params(regularize=False).fit(*make_deterministic_data()).regularization_strength_
        == 0
    )


def test_duplicates_and_grouped_rows_keep_regularization_strong(make_estimator):
    X, y, _ = make_noisy_data(1500, -2)
    model = InitScoreClassifier(make_estimator())
    X, y, groups = X.repeat(4, axis=0), y.repeat(4), np.arange(len(y)).repeat(4)
    assert model.fit(X, y).regularization_strength_ > 1
    X = X + np.random.default_rng(1).normal(scale=1e-3, size=X.shape)
    assert model.fit(X, y, groups=groups).regularization_strength_ > 1


def test_pilot_is_deterministic_and_skips_callbacks_and_logging(capfd):
    X, y, _ = make_noisy_data(2000, -2, slope=3)
    iterations = []
    booster = lgb.LGBMClassifier(n_estimators=4, n_jobs=1)
    first_model = InitScoreClassifier(booster).fit(
        X, y, callbacks=[lambda env: iterations.append(env.iteration)]
    )
    assert iterations == [0, 1, 2, 3]
    assert capfd.readouterr().out.count("Number of data points in the train set") == 1
    assert InitScoreClassifier(booster).fit(X, y).added_params_ == first_model.added_params_


@pytest.mark.parametrize("repeat_count", [1, 10])
@pytest.mark.parametrize("is_one_group", [False, True])
@pytest.mark.parametrize("trailing_labels", [[1, 1, 1], [0, 0, 1], [1, 1, 2]])
def test_fit_succeeds_with_too_few_rows_for_pilot(
    make_estimator, trailing_labels, is_one_group, repeat_count
):
    y = np.append(np.zeros(8 * repeat_count, int), trailing_labels)
    groups = np.zeros(len(y)) if is_one_group else None
    model = InitScoreClassifier(make_estimator()).fit(np.arange(len(y))[:, None], y, groups=groups)
    assert model.predict([[3]]) == 0


def make_lightgbm_dataset(X, y, data_format, path):
    if data_format == "file":
        np.savetxt(path, np.column_stack([y, X]), delimiter=",")
        return lgb.Dataset(path, params={"verbose": -1})
    dataset = lgb.Dataset(
        sparse.csr_matrix(X) if data_format == "sparse" else X, y, params={"verbose": -1}
    )
    if data_format == "subset":
        return dataset.subset(list(range(len(y))))
    return dataset.construct() if data_format == "binned" else dataset


@pytest.mark.parametrize("data_format", ["array", "sparse", "binned", "subset", "file"])
def test_native_lightgbm_runs_pilot_on_every_dataset_format(data_format, tmp_path):
    def fit_l2_penalty(X, y, _):
        dataset = make_lightgbm_dataset(X.astype(float), y, data_format, tmp_path / "rows.csv")
        booster = basescore.lightgbm.train({"objective": "binary", "verbose": -1}, dataset, 2)
        assert dataset.init_score is None
        return booster.params.get("reg_lambda", 0)

    assert (
        fit_l2_penalty(*make_deterministic_data())
        < 0.3
        < 1.2
        < fit_l2_penalty(*make_noisy_data(8000, -3))
    )


@pytest.mark.parametrize("matrix_class", [xgb.DMatrix, xgb.QuantileDMatrix])
def test_native_xgboost_matches_wrapper_on_every_matrix_type(matrix_class):
    for X, y, _ in (make_deterministic_data(), make_noisy_data(8000, -3)):
        matrix = matrix_class(X[::2], y[::2])
        booster = basescore.xgboost.train({"objective": "binary:logistic"}, matrix, 100)
        wrapper = InitScoreClassifier(make_default_estimator(make_xgboost)).fit(X[::2], y[::2])
        expected = log_loss(y[1::2], wrapper.predict_proba(X[1::2]))
        actual = log_loss(y[1::2], predict_native(booster, X[1::2]))
        assert actual == pytest.approx(expected, abs=0.003)


def test_probability_labels_are_not_overregularized():
    X = np.random.default_rng(0).normal(size=(8000, 4))
    scores = -4 + X[:, 0] + 0.5 * X[:, 1] * X[:, 2]
    params = {"objective": "cross_entropy", "verbose": -1, "num_threads": 1}
    score_error, baseline_score_error = (
        np.std(logit(train(params, lgb.Dataset(X[::2], expit(scores[::2]))).predict(X)) - scores)
        for train in (basescore.lightgbm.train, lgb.train)
    )
    assert score_error < 1.05 * baseline_score_error


def test_model_without_splits_warns(make_estimator):
    X, y = np.zeros((100, 2)), np.arange(100) % 2
    with pytest.warns(BasescoreWarning, match="no split"):
        InitScoreClassifier(make_estimator()).fit(X, y)
    with pytest.warns(BasescoreWarning, match="no split"):
        basescore.xgboost.train({"objective": "binary:logistic"}, xgb.DMatrix(X, y))
    with pytest.warns(BasescoreWarning, match="no split"):
        basescore.lightgbm.train({"objective": "binary", "verbose": -1}, lgb.Dataset(X, y))


@pytest.mark.parametrize("name", ["reg_lambda", "min_split_gain"])
def test_lightgbm_int_and_float_zero_both_count_as_unset(name):
    X, y, _ = make_noisy_data(2000, -2)
    added_params = [
        InitScoreClassifier(make_lightgbm(**{name: 0 * k})).fit(X, y).added_params_
        for k in (1, 1.0)
    ]
    assert added_params[0] == added_params[1]
    assert added_params[0][name] > 0


def test_dart_tree_shrinkage_stays_positive():
    booster = make_default_estimator(
        make_lightgbm, boosting_type="dart", colsample_bytree=0.5, learning_rate=0.3
    )
    model = InitScoreClassifier(booster).fit(*make_noisy_data(3000, -4))
    assert min(tree["shrinkage"] for tree in model.to_native().dump_model()["tree_info"]) > 0


def test_extra_trees_match_booster_trained_for_all_rounds():
    rng = np.random.default_rng(0)
    category_codes = rng.integers(0, 50, 10_000)
    X = pd.DataFrame(
        {"x": rng.normal(size=len(category_codes)), "level": pd.Categorical(category_codes)}
    )
    y = rng.random(len(category_codes)) < np.where(category_codes == 7, 0.4, 0.01)
    booster = make_lightgbm(extra_trees=True, n_estimators=300)
    model = InitScoreClassifier(booster).fit(X, y)
    all_rounds_model = booster.set_params(**model.added_params_).fit(X, y)
    assert_array_equal(model.predict(X), all_rounds_model.predict(X))
    assert roc_auc_score(y, model.decision_function(X)) > 0.7


def test_max_delta_step_does_not_weaken_l1_penalty():
    X, y, _ = make_noisy_data(20_000, -4, slope=0)
    split_counts, unlimited_split_counts = (
        InitScoreClassifier(make_xgboost(reg_alpha=5, **params)).fit(X, y).to_native().get_score()
        for params in ({}, {"max_delta_step": 0})
    )
    assert sum(split_counts.values()) <= sum(unlimited_split_counts.values())


def test_softmax_min_split_gain_equals_mean_gain_on_noise():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 3000, p=[0.6, 0.3, 0.1])
    for make_estimator, name in ((make_lightgbm, "min_split_gain"), (make_xgboost, "gamma")):
        booster = make_estimator(n_estimators=1, reg_lambda=1e-9)
        gains = [
            InitScoreClassifier(booster, regularize=False).fit(X, y).total_gains_[0] / 3
            for X in rng.integers(0, 2, (100, len(y), 1))
        ]
        added_params = (
            InitScoreClassifier(booster, regularize=True).fit(y[:, None], y).added_params_
        )
        assert np.mean(gains) == pytest.approx(added_params[name], rel=0.25)


def test_gblinear_with_regularize_true_raises(data):
    with pytest.raises(ValueError, match="needs trees"):
        InitScoreClassifier(xgb.XGBClassifier(booster="gblinear"), regularize=True).fit(
            data.X, data.y
        )
