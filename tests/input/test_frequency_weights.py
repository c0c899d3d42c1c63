"""Unique rows with frequency weights give the same results as the expanded rows."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from conftest import make_lightgbm
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import basescore.lightgbm
import basescore.xgboost
from basescore import InitScoreClassifier, ScorecardInitEstimator, compare_starts, log_loss


@pytest.fixture(scope="module")
def clicks():
    rng = np.random.default_rng(0)
    unique_rows = rng.normal(size=(600, 3))
    rates = expit(-5 + unique_rows @ [1, -0.7, 0.8])
    row_indices = rng.integers(0, len(unique_rows), 60_000)
    X = pd.DataFrame(unique_rows[row_indices], columns=list("abc"))
    y = rng.random(len(row_indices)) < rates[row_indices]
    table = X.assign(y=y).value_counts().reset_index()

    def compute_ratios(model):
        proba = model.predict_proba(pd.DataFrame(unique_rows, columns=list("abc")))[:, 1]
        return log_loss(rates, proba) / log_loss(rates, rates), proba.mean() / rates.mean()

    return (X, y), (table[list("abc")], table.y, table["count"]), compute_ratios


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_rate": "observed"},
        {"n_iter_no_change": 10},
        {"max_class_ratio": 10},
        {"init": ScorecardInitEstimator()},
        {"init": LogisticRegression()},
    ],
    ids=str,
)
def test_aggregated_data_gives_same_loss_as_expanded_rows(make_estimator, clicks, options):
    *datasets, compute_ratios = clicks
    model = InitScoreClassifier(make_estimator(n_estimators=60, max_depth=3), **options)
    (expected, _), (loss_ratio, mean_ratio) = (
        compute_ratios(model.fit(*data)) for data in datasets
    )
    # Ordinary weights would give a similar loss, but would not allow a leaf with one unique row.
    if make_estimator is make_lightgbm:
        assert model.added_params_["min_child_samples"] <= 2
    else:
        assert model.added_params_["min_child_weight"] <= 1
    assert loss_ratio == pytest.approx(expected, abs=0.015)
    assert mean_ratio == pytest.approx(1, abs=0.1)


def test_aggregated_data_gives_same_cv_curves_and_l2_penalty(make_estimator, clicks):
    (X, y), (unique_rows, labels, frequency_weights), _ = clicks
    model = InitScoreClassifier(make_estimator(), regularize=True)
    expanded = compare_starts(model, X, y, starts="log_odds", cv=3)
    aggregated = compare_starts(
        model, unique_rows, labels, sample_weight=frequency_weights, starts="log_odds", cv=3
    )
    assert_allclose(
        *(
            result.curves["log_odds + regularization"].mean(axis=0)
            for result in (expanded, aggregated)
        ),
        rtol=0.02,
    )
    assert (
        expanded.added_params["log_odds + regularization"][0]["reg_lambda"]
        == aggregated.added_params["log_odds + regularization"][0]["reg_lambda"]
    )


def test_class_balancing_uses_frequency_weights(clicks):
    for params in ({"class_weight": "balanced"}, {"is_unbalance": True}):
        model = InitScoreClassifier(make_lightgbm(**params)).fit(*clicks[1])
        assert model.init_score_ == pytest.approx(0, abs=1e-6)


def test_very_large_frequency_weights_reproduce_observed_rates(make_estimator):
    X = np.arange(6).repeat(2)[:, None]
    rates = np.array([1, 5, 2, 8, 3, 4]) / 1000
    frequency_weights = np.rint(1e12 * np.column_stack([1 - rates, rates]).ravel())
    booster = make_estimator(n_estimators=100, learning_rate=0.3)
    for model in (InitScoreClassifier(booster, target_rate="observed"), ScorecardInitEstimator()):
        assert_allclose(
            model.fit(X, [0, 1] * 6, frequency_weights).predict_proba(X[::2])[:, 1],
            rates,
            rtol=0.02,
        )


def test_scorecard_auc_is_unchanged_by_aggregation():
    rng = np.random.default_rng(0)
    effects = rng.normal(-2, 1, 400)
    users = rng.integers(0, 400, 60_000)
    X = pd.DataFrame({"user": pd.Categorical(users)})
    y = rng.random(len(users)) < expit(effects[users])
    table = X.assign(y=y).groupby(["user", "y"], observed=True).size().reset_index(name="count")
    expanded_auc, aggregated_auc = (
        roc_auc_score(y, ScorecardInitEstimator().fit(*data).decision_function(X))
        for data in ((X, y), (table[["user"]], table.y, table["count"]))
    )
    assert aggregated_auc == pytest.approx(expanded_auc, abs=0.005)


def test_native_train_gives_same_l2_penalty_for_frequency_weights_and_rates(clicks):
    (X, y), (unique_rows, labels, frequency_weights), _ = clicks
    rates = X.assign(y=y).groupby(list("abc")).y.agg(["mean", "size"]).reset_index()
    tables = (
        (X, y, None),
        (unique_rows, labels, frequency_weights),
        (rates[list("abc")], rates["mean"], rates["size"]),
    )
    for X, y, weights in tables:
        params = {"objective": "cross_entropy", "verbose": -1}
        booster = basescore.lightgbm.train(
            params, lgb.Dataset(X, y, weight=weights), 2, regularize=True
        )
        assert booster.params["reg_lambda"] == pytest.approx(3)
        booster = basescore.xgboost.train(
            {"objective": "binary:logistic"}, xgb.DMatrix(X, y, weight=weights), 2, regularize=True
        )
        assert '"lambda":"9"' in booster.save_config()


def test_sampling_weights_are_not_treated_as_frequency_weights(data):
    recorded_weights = []

    def record_weights(y, proba, weights):
        recorded_weights.append(weights)
        return "spy", 0.0, False

    # One unique row has both labels by coincidence.
    X = np.vstack([data.X, data.X[:1]])
    y = np.append(data.y, 1 - data.y[0])
    model = InitScoreClassifier(make_lightgbm(n_estimators=1), validation_fraction=0.25)
    model.fit(X, y, np.where(y, 1, 10), eval_metric=record_weights)
    assert set(recorded_weights[0]) == {1, 10}


def test_frequency_weights_are_detected_within_groups(clicks):
    X, y = clicks[0]
    table = X.assign(y=y, region=np.arange(len(y)) % 7).value_counts().reset_index()
    model = InitScoreClassifier(make_lightgbm(), regularize=True)
    model.fit(table[list("abc")], table.y, table["count"], groups=table.region)
    assert model.added_params_["reg_lambda"] == pytest.approx(3)
