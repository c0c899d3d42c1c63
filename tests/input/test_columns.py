"""Columns are interpreted as specified, and ambiguous or inconsistent input raises."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from conftest import ZERO_STEP_PARAMS, fit_logistic_regression, make_lightgbm, make_xgboost
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from basescore import (
    BasescoreWarning,
    InitScoreClassifier,
    LogOddsInitEstimator,
    Offset,
    ScorecardInitEstimator,
    log_odds,
)


def fit_model(init, X, y, booster=None, **arguments):
    return InitScoreClassifier(booster or make_lightgbm(**ZERO_STEP_PARAMS), init).fit(
        X, y, **arguments
    )


def test_offset_or_booster_for_opposite_class_raises(data):
    y = np.where(data.y, "bad", "good")
    X = data.frame.assign(pd=expit(data.known))
    for offset in (Offset("known"), Offset("pd", scale="probability")):
        with pytest.raises(ValueError, match=rf"'{offset.column}'.*'good'.*is inverted.*check="):
            fit_model(offset, X, y)
    assert_allclose(fit_model(Offset("known", check=False), X, y).predict_offset(X), data.known)
    with pytest.raises(ValueError, match=r"are inverted.*'good'"):
        fit_model(fit_model("log_odds", X, data.y, make_lightgbm()).to_native(), X, y)


@pytest.mark.parametrize("seed", range(10))
def test_weakly_predictive_offset_is_accepted(data, seed):
    rng = np.random.default_rng(seed)
    X = data.frame.assign(known=rng.standard_t(3, 1600) / 4)
    y = rng.random(1600) < expit(X.known / 2 + [-5.5, -1][seed % 2])
    assert_allclose(fit_model(Offset("known"), X, y).predict_offset(X), X.known)


def test_offset_with_higher_loss_than_constant_raises(data):
    for points in (600 + 29 * data.known, 600 - 72 * data.known, 100 * expit(data.known)):
        with pytest.raises(ValueError, match=r"worse than a constant.*scale='score'"):
            fit_model(Offset("known"), data.frame.assign(known=points), data.y)


def test_large_offset_with_lower_loss_than_constant_is_accepted(data):
    large_offset = 10 * data.X[:, 0]
    fit_model(
        Offset("known"),
        data.frame.assign(known=large_offset),
        large_offset + np.random.default_rng(0).logistic(size=1600) > 0,
    )


def test_probabilities_given_as_log_odds_warn(data):
    X = data.frame.assign(known=expit(data.known))
    with pytest.warns(BasescoreWarning, match="scale='probability'"):
        fit_model(Offset("known"), X, data.y)
    fit_model(Offset("known", check=False), X, data.y)


@pytest.mark.parametrize("score_scale", [-72, 0.01, 1e4, 1e-6])
def test_score_offset_slope_matches_logistic_regression(make_estimator, data, score_scale):
    X = data.frame.assign(known=600 + score_scale * data.known)
    slope, intercept = fit_logistic_regression(data.known, data.y)
    model = fit_model(
        Offset("known", scale="score"),
        X,
        data.y,
        make_estimator(**ZERO_STEP_PARAMS, **make_estimator.rescaled),
    )
    assert model.init_slope_ * score_scale == pytest.approx(slope, rel=1e-3)
    assert_allclose(model.decision_function(X), slope * data.known + intercept, atol=2e-3)


def test_missing_value_sentinel_in_offset_raises(data):
    model = InitScoreClassifier(make_xgboost(missing=-999), Offset("known"))
    X_missing = data.frame.copy()
    X_missing.loc[3, "known"] = -999
    with pytest.raises(ValueError, match="holds -999"):
        model.fit(X_missing, data.y)
    with pytest.raises(ValueError, match="holds -999"):
        model.fit(data.frame, data.y).predict(X_missing)


def test_integer_column_names_resolve_unless_ambiguous_or_reordered(data):
    X = data.frame.set_axis([1, 2, 3, 2024, "known"], axis=1)
    assert_allclose(fit_model(Offset(2024, check=False), X, data.y).predict_offset(X), X[2024])
    assert_allclose(fit_model(Offset("1", check=False), X, data.y).predict_offset(X), X[1])
    for init in (Offset(1), ScorecardInitEstimator(categorical_features=[1])):
        with pytest.raises(ValueError, match="has 1, which is ambiguous"):
            fit_model(init, X, data.y)
    for frame in (X, pd.DataFrame(data.X)):
        for model in (
            fit_model("log_odds", frame, data.y),
            ScorecardInitEstimator().fit(frame, data.y),
        ):
            with pytest.raises(ValueError, match="another order"):
                model.predict(frame.iloc[:, ::-1])


@pytest.mark.parametrize(
    ("booster", "arguments"),
    [
        (make_lightgbm(), {"categorical_feature": [1]}),
        (make_lightgbm(cat_feature="1"), {}),
        (make_lightgbm(interaction_constraints=[[0], [1, 2]]), {}),
        (make_xgboost(interaction_constraints="[[0], [1, 2]]"), {}),
    ],
)
def test_column_index_after_offset_column_raises(data, booster, arguments):
    X = np.column_stack([data.known, data.three, data.X[:, 1], data.known])
    with pytest.raises(ValueError, match="ambiguous: the booster does not see the offset"):
        fit_model(Offset(0), X, data.y, booster, **arguments)
    fit_model(Offset(3), X, data.y, booster, **arguments)


def test_monotone_constraints_accept_only_zero_for_offset_column(make_estimator, data):
    X = data.frame[["known", "a", "b"]]
    with_entry, without_entry = (
        fit_model(
            Offset("known"), X, data.y, make_estimator(monotone_constraints=signs)
        ).predict_proba(X)
        for signs in ((0, 0, -1), (0, -1))
    )
    assert_allclose(with_entry, without_entry)
    with pytest.raises(ValueError, match="constrains the offset column"):
        fit_model(Offset("known"), X, data.y, make_estimator(monotone_constraints=(-1, 0, 0)))


def test_column_changing_between_categorical_and_numeric_raises(make_estimator, data):
    X_numeric = data.frame.assign(c=data.three + 1)
    X_categorical = X_numeric.astype({"c": "category"})
    model = fit_model("log_odds", X_categorical, data.y, make_estimator())
    for X in (X_numeric, X_numeric.to_numpy()):
        with pytest.raises(ValueError, match="was categorical in training"):
            model.predict(X)
        with pytest.raises(ValueError, match="was categorical in training"):
            fit_model(
                "log_odds", X_categorical, data.y, make_estimator(), X_val=X[:99], y_val=data.y[:99]
            )
    with pytest.raises(ValueError, match="had categories like 1"):
        model.predict(X_categorical.assign(c=X_categorical.c.cat.rename_categories(str)))
    with pytest.raises(ValueError, match="'c' was not categorical"):
        fit_model("log_odds", X_numeric, data.y, make_estimator()).predict(X_categorical)


@pytest.mark.parametrize("variant", ["yes", "Yes ", " YES"])
def test_labels_differing_in_case_or_whitespace_are_distinct_classes(data, variant):
    y = np.array(["No", "Yes", variant])[data.three]
    assert set(fit_model("log_odds", data.X, y).classes_) == {"No", "Yes", variant}
    with pytest.raises(ValueError, match="must hold two labels"):
        log_odds(y, pos_label="Yes")


def test_continuous_decimal_labels_raise(data):
    with pytest.raises(ValueError, match="continuous"):
        fit_model("log_odds", data.X, [Decimal(index % 10) / 10 for index in range(1600)])


@pytest.mark.parametrize("params", [{"class_weight": "balanced"}, {"eps": 0.3}])
def test_log_odds_init_with_class_weight_or_eps_raises(data, params):
    with pytest.raises(ValueError, match="cannot be applied"):
        fit_model(LogOddsInitEstimator(**params), data.X, data.y)


def test_int8_offset_index_matches_python_int_with_301_columns(make_estimator, data):
    X = np.column_stack([data.frame["known"], np.zeros((len(data.y), 300))])
    int8_model, int_model = (
        InitScoreClassifier(make_estimator(), Offset(index)).fit(X, data.y)
        for index in (np.int8(0), 0)
    )
    assert_array_equal(int8_model.predict_proba(X), int_model.predict_proba(X))
