"""The regularization path, and the inputs on which a wrong strength gives a wrong model."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from conftest import make_lightgbm, make_xgboost
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn.metrics import log_loss

import basescore
from basescore import InitScoreClassifier


def make_default(make_estimator, **params):
    defaults = {"n_estimators": 100, "learning_rate": make_estimator.learning_rate}
    return make_estimator(**defaults | params)


def make_logistic_data(n_rows, intercept, slope=1.0, seed=1):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 8))
    return X, rng.random(n_rows) < expit(intercept + slope * X[:, 0])


def compute_loss_ratio(model, X, y, n_train):
    """Return the loss on the rows after `n_train`, divided by that of the constant model."""
    model.fit(X[:n_train], y[:n_train])
    constant = np.full(len(y) - n_train, y[:n_train].mean())
    proba = model.predict_proba(X[n_train:])[:, 1]
    return log_loss(y[n_train:], proba) / log_loss(y[n_train:], constant)


def test_applied_strength_has_lowest_loss_on_path(make_estimator):
    model = InitScoreClassifier(make_default(make_estimator)).fit(*make_logistic_data(4000, -1))
    strengths, losses = (model.regularization_path_[name] for name in ("strength", "loss"))
    assert (np.diff(strengths) < 0).all()
    assert model.regularization_strength_ == strengths[np.argmin(losses)] > 0


@pytest.mark.parametrize("strength", [0, 0.5, 3])
def test_numeric_strength_is_applied_without_path(make_estimator, strength):
    model = InitScoreClassifier(make_default(make_estimator), regularize=strength)
    model.fit(*make_logistic_data(1000, 0))
    assert model.regularization_strength_ == strength
    assert len(model.regularization_path_["strength"]) == 0
    if strength:
        expected = strength * 30 * make_estimator.learning_rate
        assert model.added_params_["reg_lambda"] == pytest.approx(expected)
    else:
        assert model.added_params_ == {}


@pytest.mark.parametrize("strength", [-1, np.nan, np.inf, "1"])
def test_invalid_strength_raises(strength):
    with pytest.raises(ValueError, match="a number of at least 0"):
        InitScoreClassifier(make_lightgbm(), regularize=strength).fit(*make_logistic_data(100, 0))


def test_fixed_strength_keeps_many_small_categories(make_estimator):
    rng = np.random.default_rng(0)
    codes = rng.integers(300, size=16_000)
    y = rng.random(len(codes)) < expit(rng.normal(size=300)[codes] - 1)
    X = pd.DataFrame({"shop": pd.Categorical(codes)})
    model = InitScoreClassifier(make_default(make_estimator), regularize=True)
    assert compute_loss_ratio(model, X, y, 8000) < 0.95


def test_rare_flag_that_always_marks_event_gets_high_probability(make_estimator):
    rng = np.random.default_rng(1)
    is_flagged = rng.random(20_000) < 0.003
    X = np.column_stack([is_flagged, rng.normal(size=(len(is_flagged), 6))])
    y = is_flagged | (rng.random(len(X)) < 0.001)
    model = InitScoreClassifier(make_default(make_estimator)).fit(X, y)
    assert model.predict_proba(X[is_flagged])[:, 1].mean() > 0.8


@pytest.mark.parametrize(("order", "n_train"), [(2, 2000), (3, 10_000)])
@pytest.mark.parametrize("seed", range(3))
def test_interaction_without_main_effect_is_learned(make_estimator, order, n_train, seed):
    X = np.random.default_rng(seed).normal(size=(n_train + 3000, 8))
    y = (X[:, :order] > 0).sum(axis=1) % 2
    bare = make_default(make_estimator)
    wrapped = InitScoreClassifier(bare, random_state=seed)
    max_ratio = compute_loss_ratio(bare, X, y, n_train) + 0.03
    assert compute_loss_ratio(wrapped, X, y, n_train) < max_ratio


@pytest.mark.parametrize("n_train", [30, 59, 60])
def test_tiny_table_is_no_worse_than_constant(make_estimator, n_train):
    model = InitScoreClassifier(make_default(make_estimator))
    tables = (make_logistic_data(2000, 0, seed=seed) for seed in range(9))
    assert np.median([compute_loss_ratio(model, X, y, n_train) for X, y in tables]) < 1.02


@pytest.mark.parametrize(
    "booster",
    [
        make_default(make_xgboost, gamma=0, reg_lambda=1),
        make_default(make_lightgbm, min_split_gain=1e-8, reg_lambda=1e-8, n_estimators=500),
    ],
    ids=["xgboost", "lightgbm"],
)
def test_fixed_penalties_get_fewer_rounds_and_no_strength(booster):
    model = InitScoreClassifier(booster)
    assert compute_loss_ratio(model, *make_logistic_data(25_000, -4), 5000) < 1.02
    assert model.n_iter_ < booster.n_estimators
    assert model.regularization_strength_ == 0


@pytest.mark.parametrize("params", [{"n_estimators": 5}, {"learning_rate": 0.01}])
def test_step_limit_does_not_slow_short_booster(make_estimator, params):
    X, _ = make_logistic_data(40_000, 0)
    y = X[:, 0] > 2.6
    bare = make_default(make_estimator, **params)
    max_ratio = compute_loss_ratio(bare, X, y, 20_000) + 0.03
    assert compute_loss_ratio(InitScoreClassifier(bare), X, y, 20_000) < max_ratio


@pytest.mark.parametrize("to_training_layout", [csr_array, np.asarray])
def test_sparse_and_dense_input_predict_the_same(make_estimator, to_training_layout):
    rng = np.random.default_rng(0)
    X = rng.random((3000, 12)) * (rng.random((3000, 12)) < 0.15)
    y = rng.random(len(X)) < expit(3 * (X[:, 0] > 0) - 3)
    model = InitScoreClassifier(make_default(make_estimator)).fit(to_training_layout(X), y)
    proba = model.predict_proba(X)
    assert_allclose(model.predict_proba(csr_array(X)), proba, atol=1e-6)
    assert proba[:, 1].mean() == pytest.approx(y.mean(), rel=0.05)


@pytest.mark.parametrize("params", [{"objective": "binary"}, {"objective": "xentropy"}])
def test_second_native_training_on_dataset_gives_same_model(params):
    X, y = make_logistic_data(1500, -2)
    dataset = lgb.Dataset(np.tile(X, (3, 1)), np.tile(y, 3))
    first, second = (basescore.lightgbm.train(params | {"verbose": -1}, dataset) for _ in range(2))
    assert_allclose(second.predict(X), first.predict(X))


def test_weight_unit_does_not_change_model(make_estimator):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(5, size=(5000, 4))).add_prefix("x")
    features = list(rows)
    rows["y"] = rng.random(len(rows)) < expit(rows.x0 / 2 - 3)
    rows["amount"] = rng.lognormal(4, 0.4, len(rows))
    totals = rows.groupby([*features, "y"], as_index=False).amount.sum()

    def predict_in_unit(unit):
        model = InitScoreClassifier(make_default(make_estimator))
        model.fit(totals[features], totals.y, totals.amount / unit)
        return model.predict_proba(rows[features])

    assert np.abs(predict_in_unit(1) - predict_in_unit(128)).mean() < 0.003


@pytest.mark.parametrize("init", ["default", "zero"])
def test_mean_probability_after_sampling_is_event_rate(make_estimator, init):
    X, y = make_logistic_data(50_000, -6, slope=1.5)
    model = InitScoreClassifier(make_default(make_estimator), init, max_class_ratio=5).fit(X, y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.15)


def test_contribution_baseline_after_sampling_matches_unsampled_fit(make_estimator):
    X, y = make_logistic_data(50_000, -6, slope=1.5)
    model = InitScoreClassifier(make_default(make_estimator), max_class_ratio=5).fit(X, y)
    baseline = model.contributions(X[:1])[0, -1]
    expected = model.set_params(max_class_ratio=None).fit(X, y).contributions(X[:1])[0, -1]
    assert baseline == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize("weight", [-1, 0])
def test_non_positive_scale_pos_weight_raises(make_estimator, weight):
    model = InitScoreClassifier(make_estimator(scale_pos_weight=weight))
    with pytest.raises(ValueError, match="scale_pos_weight"):
        model.fit(*make_logistic_data(200, 0))
