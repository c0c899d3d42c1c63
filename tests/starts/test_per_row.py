"""Per-row init scores, target_rate and contributions."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import ZERO_STEP_PARAMS, make_lightgbm, make_xgboost, predict_native, predict_raw
from numpy.testing import assert_allclose, assert_array_equal
from objectives import focal_objective
from scipy import sparse
from scipy.special import expit, logit
from sklearn import config_context
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from basescore import (
    BasescoreWarning,
    InitScoreClassifier,
    Offset,
    ScorecardInitEstimator,
    log_odds,
)


@pytest.mark.parametrize("offset_shift", [0, 40])
def test_offset_matches_unwrapped_booster_with_base_margin(make_estimator, data, offset_shift):
    frame, frame_val = (
        X.assign(known=X.known + offset_shift) for X in (data.frame, data.frame_val)
    )
    model = InitScoreClassifier(make_estimator(), Offset("known")).fit(frame, data.y, data.w)
    intercept = log_odds(data.y, data.w.astype(np.float32), offset=frame.known)
    assert model.init_score_ == pytest.approx(intercept)

    margin_args = {make_estimator.margin_argument: frame.known + intercept}
    unwrapped_model = make_estimator(
        n_estimators=model.n_iter_, **model.added_params_, **make_estimator.zero
    )
    unwrapped_model.fit(data.X, data.y, sample_weight=data.w, **margin_args)
    expected = predict_raw(unwrapped_model, data.X_val) + frame_val.known + intercept
    assert_allclose(
        pickle.loads(pickle.dumps(model)).decision_function(frame_val), expected, atol=5e-5
    )
    booster_scores = predict_raw(model.estimator_, frame_val.drop(columns="known"))
    assert_allclose(booster_scores + model.predict_offset(frame_val), expected, atol=5e-5)
    with pytest.raises(ValueError, match="predict_offset"):
        model.to_native()


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, pd.DataFrame, pl.DataFrame])
def test_offset_column_by_index_is_excluded_from_booster_features(make_estimator, data, container):
    X = np.insert(data.X, 1, expit(data.known), axis=1)
    booster = make_estimator(monotone_constraints=(1, -1, 0, 0))
    model = InitScoreClassifier(booster, Offset(1, scale="probability")).fit(container(X), data.y)
    model_by_name = InitScoreClassifier(booster, Offset("known")).fit(data.frame, data.y)
    assert_allclose(
        model.predict_proba(container(X)), model_by_name.predict_proba(data.frame), atol=1e-6
    )
    assert model.n_features_in_ == 5
    assert model.feature_importances_[1] == 0
    column_order = [0, 4, 1, 2, 3, 5]
    contributions = sparse.csr_array(model.contributions(container(X))).toarray()
    assert_allclose(
        contributions, model_by_name.contributions(data.frame)[:, column_order], atol=1e-5
    )


def test_cross_validation_scores_include_offset(make_estimator, data):
    X, folds = data.frame[["c", "known"]], KFold(2)
    model = InitScoreClassifier(make_estimator(**ZERO_STEP_PARAMS), Offset("known"))
    expected = [roc_auc_score(data.y[test], data.known[test]) for _, test in folds.split(X)]
    assert_allclose(cross_val_score(model, X, data.y, cv=folds, scoring="roc_auc"), expected)


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (Offset("pd"), 0.5, "'pd' is not in X"),
        (Offset(9), 0.5, "9 is not in X"),
        (Offset("known"), np.nan, "'known' has missing"),
        (Offset("known"), "high", "'known' must hold numbers"),
        (Offset("known", scale="probability"), 1.5, "'known' must hold probabilities"),
        (Offset("known", scale="percent"), 0.5, "scale must be"),
    ],
)
def test_invalid_offset_raises_with_column_name(data, offset, value, message):
    with pytest.raises(ValueError, match=message):
        InitScoreClassifier(make_lightgbm(), offset).fit(data.frame.assign(known=value), data.y)


def test_offset_probabilities_rounded_to_zero_add_little_loss(make_estimator, data):
    def compute_validation_loss(decimals):
        X, X_val = (
            X.assign(known=expit(X.known).round(decimals)) for X in (data.frame, data.frame_val)
        )
        model = InitScoreClassifier(make_estimator(), Offset("known", scale="probability")).fit(
            X, data.y
        )
        return log_loss(data.y_val, model.predict_proba(X_val))

    assert compute_validation_loss(1) < 1.05 * compute_validation_loss(9)


def test_frozen_model_is_not_refitted_and_classes_are_matched_by_label(make_estimator, data):
    class ReversedClassesClassifier(LogisticRegression):
        def fit(self, X, y):
            super().fit(X, y)
            self.classes_, self.coef_, self.intercept_ = (
                self.classes_[::-1],
                -self.coef_,
                -self.intercept_,
            )
            return self

    y, y_val = (np.array(["no", "yes"])[codes] for codes in (data.y, data.y_val))
    expected = LogisticRegression().fit(data.X_val, y_val).decision_function(data.X)
    for estimator_class in (LogisticRegression, ReversedClassesClassifier):
        frozen = FrozenEstimator(estimator_class().fit(data.X_val, y_val))
        model = InitScoreClassifier(make_estimator(**ZERO_STEP_PARAMS), frozen).fit(
            data.X, y, data.w
        )
        assert_allclose(model.decision_function(data.X) - model.init_score_, expected, atol=1e-5)
    with pytest.raises(ValueError, match="'no', but y has 0, 1"):
        model.fit(data.X, data.y)


@pytest.mark.parametrize("routing", [False, True])
def test_init_model_receives_sample_weight_but_not_class_weight(data, routing):
    init = make_pipeline(StandardScaler(), LogisticRegression())
    model = InitScoreClassifier(make_lightgbm(class_weight={1: 9}), init)
    with config_context(enable_metadata_routing=routing):
        model.fit(data.X, data.y, data.w)
    assert not hasattr(init[-1], "coef_")
    init.fit(data.X, data.y, logisticregression__sample_weight=data.w)
    assert_allclose(model.init_.decision_function(data.X), init.decision_function(data.X))
    assert model.init_slope_ > 0.9
    with pytest.raises(ValueError, match="does not take sample_weight"):
        model.set_params(init=KNeighborsClassifier()).fit(data.X, data.y, data.w)


@pytest.mark.filterwarnings("ignore:Early stopping ended with no gain")
@pytest.mark.parametrize("noise_only", [False, True])
@pytest.mark.parametrize(
    "init",
    [
        RandomForestClassifier(20, random_state=0),
        DecisionTreeClassifier(random_state=0),
        KNeighborsClassifier(1),
        LinearSVC(),
    ],
)
def test_overfitting_init_model_is_shrunk_and_keeps_loss_low(
    make_estimator, data, init, noise_only
):
    columns = [2, 3] if noise_only else [0, 1, 2, 3]
    model = InitScoreClassifier(make_estimator(), init, validation_fraction=0.2, n_iter_no_change=3)
    model.fit(data.X[:, columns], data.y)
    loss = log_loss(data.y_val, model.predict_proba(data.X_val[:, columns]))
    constant_loss = log_loss(data.y_val, np.full(len(data.y_val), data.y.mean()))
    assert loss < constant_loss * (1.01 if noise_only else 0.92)
    assert model.init_slope_ < 0.5 if noise_only else model.init_slope_ > 0.1


def test_frozen_model_with_hard_probabilities_helps_on_new_rows_and_warns_on_training_rows(
    make_estimator, data
):
    tree = DecisionTreeClassifier(random_state=0).fit(data.X[:800], data.y[:800])
    model = InitScoreClassifier(make_estimator(), FrozenEstimator(tree)).fit(
        data.X[800:], data.y[800:]
    )
    constant_loss = log_loss(data.y_val, np.full(len(data.y_val), data.y.mean()))
    assert log_loss(data.y_val, model.predict_proba(data.X_val)) < constant_loss
    with pytest.warns(BasescoreWarning, match="unfrozen"):
        model.fit(data.X[:800], data.y[:800])


@pytest.mark.parametrize("settings", [{"init": Offset(0)}, {"target_rate": 0.1}])
def test_multiclass_with_offset_or_target_rate_raises(make_estimator, data, settings):
    with pytest.raises(ValueError, match="needs two classes"):
        InitScoreClassifier(make_estimator(), **settings).fit(data.X, data.three)


@pytest.mark.parametrize("init", ["log_odds", Offset("known")])
@pytest.mark.parametrize("rate", [1e-7, 0.02, "observed"])
def test_mean_prediction_on_reweighted_validation_rows_equals_target_rate(
    make_estimator, data, init, rate
):
    booster = make_estimator(scale_pos_weight=6, **make_estimator.rescaled)
    validation_args = {
        "X_val": data.frame_val,
        "y_val": data.y_val,
        "sample_weight_val": data.w_val,
    }
    model = InitScoreClassifier(booster, init, target_rate=rate).fit(
        data.frame, data.y, data.w, **validation_args
    )

    rate = np.average(data.y, weights=data.w) if rate == "observed" else rate
    proba = model.predict_proba(data.frame_val)[:, 1]
    negative_mean, positive_mean = (
        np.average(proba, weights=data.w_val * (data.y_val == k)) for k in (0, 1)
    )
    assert (1 - rate) * negative_mean + rate * positive_mean == pytest.approx(rate, rel=1e-4)
    unshifted = InitScoreClassifier(booster, init).fit(data.frame, data.y, data.w)
    score_difference = model.decision_function(data.frame) - unshifted.decision_function(data.frame)
    assert_allclose(score_difference, model.intercept_shift_, atol=1e-4)


def test_target_rate_corrects_downsampling_of_loan_data(make_estimator, loans):
    X, y = loans
    row_mask = (y == 1) | (np.arange(len(y)) % 10 == 0)
    model = InitScoreClassifier(make_estimator(), target_rate=y.mean()).fit(
        X[row_mask], y[row_mask]
    )
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.15)


def test_set_params_on_inner_xgboost_keeps_intercept_shift(data):
    model = InitScoreClassifier(make_xgboost(), target_rate=0.01).fit(data.X, data.y)
    expected = model.predict_proba(data.X)
    model.estimator_.set_params(n_jobs=2)
    assert_array_equal(model.predict_proba(data.X), expected)


@pytest.mark.parametrize("init", ["log_odds", Offset("known"), LogisticRegression()])
@pytest.mark.parametrize("params", [{"scale_pos_weight": 4}, {"objective": focal_objective}])
def test_contributions_sum_to_decision_function(make_estimator, data, init, params):
    n_iter_no_change = None if "objective" in params else 2
    booster = make_estimator(n_estimators=60, **params)
    model = InitScoreClassifier(booster, init, target_rate=0.05, n_iter_no_change=n_iter_no_change)
    contributions = model.fit(data.frame, data.y).contributions(data.frame_val)
    assert contributions.shape == (800, 6)
    assert_allclose(contributions.sum(axis=1), model.decision_function(data.frame_val), atol=1e-4)


def test_lightgbm_contributions_equal_pred_contrib_in_log_odds(data):
    model = InitScoreClassifier(make_lightgbm(sigmoid=2)).fit(data.X, data.y)
    assert_allclose(
        model.contributions(data.X), 2 * model.estimator_.predict(data.X, pred_contrib=True)
    )
    assert_allclose(
        model.decision_function(data.X), logit(predict_native(model.to_native(), data.X))
    )
    with pytest.raises(ValueError, match="linear_tree"):
        model.set_params(estimator__linear_tree=True).fit(data.X, data.y).contributions(data.X)


def test_multiclass_contributions_sum_to_decision_function(make_estimator, data):
    model = InitScoreClassifier(make_estimator()).fit(data.X, data.three)
    assert_allclose(
        model.contributions(data.X).sum(axis=2), model.decision_function(data.X), atol=1e-4
    )


@pytest.mark.parametrize("is_one_in_training", [False, True])
def test_offset_probabilities_of_zero_and_one_stay_extreme(
    make_estimator, data, is_one_in_training
):
    known = expit(data.known / 4 - 2)
    known[data.y.argmax()] = 1 if is_one_in_training else 0.1
    model = InitScoreClassifier(
        make_estimator(**ZERO_STEP_PARAMS), Offset("known", scale="probability")
    )
    model.fit(data.frame.assign(known=known), data.y)
    proba_at_zero, proba_at_one = model.predict_proba(data.frame[:2].assign(known=[0, 1]))[:, 1]
    assert proba_at_zero < 1e-6 < 0.99 < proba_at_one


def test_sample_weight_is_passed_to_ensemble_and_search_init(data):
    pipeline = make_pipeline(LogisticRegression())
    search = GridSearchCV(pipeline, {"logisticregression__max_iter": [100]}, cv=2)
    expected = LogisticRegression().fit(data.X, data.y, data.w).predict_proba(data.X)
    for init in (VotingClassifier([("only", LogisticRegression())], voting="soft"), search):
        model = InitScoreClassifier(make_lightgbm(), init).fit(data.X, data.y, data.w)
        assert_allclose(model.init_.predict_proba(data.X), expected)


class ClippedScorecard(ScorecardInitEstimator):
    def decision_function(self, X):
        return super().decision_function(X).clip(-3, -2)


def test_frozen_scorecard_subclass_uses_overridden_decision_function(make_estimator, data):
    scorecard = ClippedScorecard().fit(data.X_val, data.y_val)
    model = InitScoreClassifier(make_estimator(), FrozenEstimator(scorecard)).fit(data.X, data.y)
    assert_allclose(model.predict_offset(data.X), scorecard.decision_function(data.X))
