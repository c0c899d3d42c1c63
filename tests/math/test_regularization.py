"""Trees are regularized toward the init score by max_delta_step, L2 penalty and minimum gain."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import real_data
import xgboost as xgb
from conftest import ESTIMATOR_FACTORIES, make_lightgbm, make_xgboost, predict_native, predict_raw
from numpy.testing import assert_allclose
from objectives import focal_loss, focal_objective, log_objective
from scipy.special import expit, logit
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss, roc_auc_score

import basescore
from basescore import InitScoreClassifier, Offset, ScorecardInitEstimator

ROUND_PARAMS = {"n_estimators": 30}


@pytest.fixture(scope="module")
def rare_event_data():
    """Return training and test halves of real data with 0.3% positives."""
    X, y = real_data.thinned("movies", 0.003)
    X = X[["year", "length", "rating", "votes", "Comedy", "Drama", "Short"]]
    return (X[::2], y[::2]), (X[1::2], y[1::2])


def compute_loss_ratio(y, proba, weights=None):
    class_priors = np.bincount(y, weights) / np.bincount(y, weights).sum()
    constant_loss = log_loss(y, np.tile(class_priors, (len(y), 1)), sample_weight=weights)
    return log_loss(y, proba, sample_weight=weights) / constant_loss


def test_default_init_diverges_on_rare_events(rare_event_data):
    train, (X, y) = rare_event_data
    model = InitScoreClassifier(make_lightgbm(**ROUND_PARAMS), "default").fit(*train)
    assert model.added_params_.get("max_delta_step") is None
    assert compute_loss_ratio(y, model.predict_proba(X)) > 0.8
    assert np.abs(model.decision_function(X)).max() > 30


@pytest.mark.parametrize("flip_labels", [False, True])
@pytest.mark.parametrize(
    ("init", "params"),
    [
        ("log_odds", {}),
        ("log_odds", {"objective": log_objective}),
        ("log_odds", {"learning_rate": 0.3, "n_estimators": 8}),
        (ScorecardInitEstimator(), {}),
        (7.0, {}),
    ],
)
def test_rare_event_loss_is_lower_than_constant(
    make_estimator, rare_event_data, init, params, flip_labels
):
    (X, y), (X_test, y_test) = ((X, 1 - y if flip_labels else y) for X, y in rare_event_data)
    init = -init if isinstance(init, float) and not flip_labels else init
    model = InitScoreClassifier(make_estimator(**ROUND_PARAMS | params), init).fit(X, y)
    assert model.added_params_.get("max_delta_step") == pytest.approx(
        -np.log(min(y.mean(), 1 - y.mean()))
    )
    assert np.abs(model.decision_function(X_test)).max() < 30
    assert compute_loss_ratio(y_test, model.predict_proba(X_test)) < 0.75


def test_max_delta_step_accounts_for_sigmoid_and_class_weights(rare_event_data):
    (X, y), (X_test, y_test) = rare_event_data
    unscaled, scaled = (
        InitScoreClassifier(make_lightgbm(**ROUND_PARAMS, sigmoid=sigmoid, scale_pos_weight=2)).fit(
            X, y
        )
        for sigmoid in (1, 4)
    )
    assert unscaled.added_params_.get("max_delta_step") == pytest.approx(
        np.log((1 + y.mean()) / (2 * y.mean()))
    )
    assert (
        scaled.added_params_.get("max_delta_step")
        == unscaled.added_params_.get("max_delta_step") / 4
    )
    assert compute_loss_ratio(y_test, scaled.predict_proba(X_test), 1 + y_test) < 0.75
    assert (
        InitScoreClassifier(make_lightgbm(is_unbalance=True))
        .fit(X, y)
        .added_params_.get("max_delta_step")
        is None
    )


def test_softmax_with_minority_class_does_not_diverge(make_estimator, rare_event_data):
    (X, y), (X_test, y_test) = (
        (X.drop(columns="Drama"), np.where(y, 2, X.Drama)) for X, y in rare_event_data
    )
    model = InitScoreClassifier(make_estimator(**ROUND_PARAMS)).fit(X, y)
    assert np.abs(model.decision_function(X_test)).max() < 30
    assert compute_loss_ratio(y_test, model.predict_proba(X_test)) < 0.95


def test_focal_loss_on_rare_events_is_lower_than_constant(make_estimator, rare_event_data):
    train, (X, y) = rare_event_data
    model = InitScoreClassifier(make_estimator(**ROUND_PARAMS, objective=focal_objective)).fit(
        *train
    )
    assert roc_auc_score(y, model.decision_function(X)) > 0.9
    assert focal_loss(y, model.decision_function(X)) < 0.8 * focal_loss(y, model.init_score_)


def test_native_train_matches_wrapper_on_rare_events(rare_event_data):
    (X, y), (X_test, _) = rare_event_data
    params = {"objective": "binary", "verbose": -1, "num_threads": 1}
    boosters = {"lightgbm": basescore.lightgbm.train(params, lgb.Dataset(X, y), 15)}
    params = [("objective", "binary:logistic"), ("eta", 0.1), ("nthread", 1)]
    boosters["xgboost"] = basescore.xgboost.train(params, xgb.QuantileDMatrix(X, y), 15)
    for name, booster in boosters.items():
        expected = (
            InitScoreClassifier(ESTIMATOR_FACTORIES[name]()).fit(X, y).predict_proba(X_test)[:, 1]
        )
        assert_allclose(predict_native(booster, X_test), expected, atol=1e-6)


@pytest.mark.parametrize("max_delta_step", [0, 1.5])
@pytest.mark.parametrize(
    ("make_estimator", "name"),
    [
        (make_xgboost, "max_delta_step"),
        *((make_lightgbm, f"max_{name}") for name in ("delta_step", "tree_output", "leaf_output")),
    ],
)
def test_explicit_max_delta_step_takes_precedence(
    rare_event_data, make_estimator, name, max_delta_step
):
    (X, y), _ = rare_event_data
    booster = make_estimator(n_estimators=3, **{name: max_delta_step})
    assert InitScoreClassifier(booster).fit(X, y).added_params_.get("max_delta_step") is None
    model = InitScoreClassifier(booster, regularize=False).fit(X, y)
    assert_allclose(model.predict_proba(X), booster.fit(X, y).predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("params", [{}, {"objective": log_objective}])
def test_max_delta_step_is_set_below_five_percent_event_rate(make_estimator, data, params):
    def fit_max_delta_step(n_positives):
        y = np.arange(1600) < n_positives
        return (
            InitScoreClassifier(make_estimator(n_estimators=20, learning_rate=0.1, **params))
            .fit(data.X, y)
            .added_params_.get("max_delta_step")
        )

    assert (fit_max_delta_step(80), fit_max_delta_step(79), fit_max_delta_step(1)) == (None, 4, 7)


def test_extreme_init_score_sets_max_delta_step_at_any_event_rate(make_estimator, data):
    def fit_max_delta_step(init, X=data.frame):
        return (
            InitScoreClassifier(make_estimator(n_estimators=20, learning_rate=0.1), init)
            .fit(X, data.y)
            .added_params_.get("max_delta_step")
        )

    assert fit_max_delta_step(-4.0) == fit_max_delta_step(Offset("known")) == 4
    assert (
        fit_max_delta_step(-1.0)
        is fit_max_delta_step(Offset("known"), data.frame.assign(known=data.known / 10))
        is None
    )


@pytest.mark.parametrize("params", [{}, {"reg_lambda": 1e3}])
def test_zero_init_matches_unwrapped_booster(make_estimator, rare_event_data, params):
    (X, y), _ = rare_event_data
    model = InitScoreClassifier(make_estimator(**params), "zero").fit(X, y)
    assert model.added_params_.get("max_delta_step") is None
    assert_allclose(
        model.predict_proba(X),
        make_estimator(**params, **make_estimator.zero).fit(X, y).predict_proba(X),
        atol=1e-6,
    )


@pytest.mark.parametrize("init", [-34.5, -13.8, -8.5, -7, -5, 0, 4, 6, 13.8])
def test_numeric_init_converges_or_raises(make_estimator, data, init):
    model = InitScoreClassifier(make_estimator(n_estimators=80, max_depth=2), init)
    try:
        outcome = compute_loss_ratio(
            data.y_val, model.fit(data.X, data.y).predict_proba(data.X_val)
        )
    except ValueError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert abs(init - logit(data.y.mean())) > 5
        assert f"optimal intercept is {logit(data.y.mean()):.3f}" in outcome
    else:
        assert outcome < 0.9


def test_numeric_init_that_lightgbm_cannot_correct_raises(data):
    with pytest.raises(ValueError, match=r"cannot recover from init=0\.0"):
        InitScoreClassifier(make_lightgbm(reg_lambda=1e5), 0.0).fit(data.X[:, 2:], data.y)


def make_noisy_data(n_rows=8000, intercept=-5.0, seed=0, n_categories=50):
    """Return two informative features and four noise features, one of them categorical."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 5)), columns=list("abcde"))
    X["kind"] = pd.Categorical(rng.integers(0, n_categories, n_rows), range(n_categories))
    return X, (rng.random(n_rows) < expit(intercept + 0.8 * X.a - 0.5 * X.b)).to_numpy(int)


def make_default_estimator(make_estimator, **params):
    return make_estimator(
        **{"n_estimators": 100, "learning_rate": make_estimator.learning_rate} | params
    )


def compute_held_out_loss_ratio(model, **arguments):
    X, y = make_noisy_data(40_000, seed=1, **arguments)
    return compute_loss_ratio(y, model.predict_proba(X))


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"learning_rate": 0.01},
        {"learning_rate": 0.02, "n_estimators": 600},
        {"colsample_bytree": 0.3},
        {"subsample": 0.5},
        {"objective": log_objective},
    ],
)
def test_regularized_loss_is_lower_than_constant(make_estimator, params):
    if "subsample" in params and make_estimator is make_lightgbm:
        params = params | {"subsample_freq": 1}
    model = InitScoreClassifier(make_default_estimator(make_estimator, **params))
    model.fit(*make_noisy_data())
    assert compute_held_out_loss_ratio(model) < 0.97


def test_unregularized_loss_is_higher_than_constant(make_estimator):
    model = InitScoreClassifier(make_default_estimator(make_estimator), regularize=False).fit(
        *make_noisy_data()
    )
    assert (list(model.added_params_), model.n_iter_) == (["max_delta_step"], 100)
    assert compute_held_out_loss_ratio(model) > 1.05


def test_high_cardinality_noise_feature_adds_little_loss(make_estimator):
    model = InitScoreClassifier(make_default_estimator(make_estimator)).fit(
        *make_noisy_data(30_000, n_categories=2000)
    )
    assert compute_held_out_loss_ratio(model, n_categories=2000) < 0.94


@pytest.mark.parametrize("seed", range(3))
def test_many_noise_features_add_little_loss(make_estimator, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(24_000, 40)), rng.random(24_000) < 0.02
    model = InitScoreClassifier(make_default_estimator(make_estimator)).fit(X[:6000], y[:6000])
    assert compute_loss_ratio(y[6000:], model.predict_proba(X[6000:])) < 1.025


def test_linear_trees_are_regularized():
    booster = make_default_estimator(make_lightgbm, linear_tree=True)
    model = InitScoreClassifier(booster).fit(*make_noisy_data())
    assert model.added_params_["linear_lambda"] == model.added_params_["reg_lambda"]
    assert compute_held_out_loss_ratio(model) < 0.97


@pytest.mark.parametrize("intercept", [-5, -1])
def test_scorecard_init_loss_is_no_worse_than_scorecard(make_estimator, intercept):
    X, y = make_noisy_data(intercept=intercept)
    model = InitScoreClassifier(
        make_default_estimator(make_estimator), ScorecardInitEstimator()
    ).fit(X, y)
    scorecard_loss_ratio = compute_held_out_loss_ratio(
        ScorecardInitEstimator().fit(X, y), intercept=intercept
    )
    assert compute_held_out_loss_ratio(model, intercept=intercept) < 1.015 * scorecard_loss_ratio


def test_refresh_preserves_loss_and_adapts_to_drift(make_estimator):
    initial_model = model = InitScoreClassifier(
        make_default_estimator(make_estimator), regularize=True
    ).fit(*make_noisy_data(20_000, -2))
    for month in range(2, 7):
        model = InitScoreClassifier(make_default_estimator(make_estimator), model.to_native()).fit(
            *make_noisy_data(2000, -2, month)
        )
    assert compute_held_out_loss_ratio(model, intercept=-2) < 1.003 * compute_held_out_loss_ratio(
        initial_model, intercept=-2
    )

    (X, y), (X_new, y_new) = (
        (X.assign(b=-X.b), y) for X, y in (make_noisy_data(8000, -2, seed) for seed in (8, 9))
    )
    refreshed_model = InitScoreClassifier(
        make_default_estimator(make_estimator), FrozenEstimator(initial_model)
    ).fit(X, y)
    loss_before, loss_after = (
        log_loss(y_new, candidate.predict_proba(X_new))
        for candidate in (initial_model, refreshed_model)
    )
    assert loss_after < 0.93 * loss_before


@pytest.mark.parametrize("weighted", [False, True])
def test_unwrapped_booster_with_added_params_matches_wrapper(make_estimator, weighted):
    X, y = make_noisy_data()
    weights = np.random.default_rng(0).uniform(1, 9, len(y)).astype("f4") if weighted else None
    model = InitScoreClassifier(make_default_estimator(make_estimator)).fit(X, y, weights)
    assert 1 < model.n_iter_ < 70
    unwrapped_model = make_default_estimator(
        make_estimator, n_estimators=model.n_iter_, **model.added_params_
    )
    assert_allclose(
        predict_raw(unwrapped_model.fit(X, y, sample_weight=weights), X),
        model.decision_function(X),
        atol=1e-5,
    )


def test_added_params_match_closed_form_values(make_estimator):
    X, y = make_noisy_data()
    gain_param = "min_split_gain" if make_estimator is make_lightgbm else "gamma"
    added_params = (
        InitScoreClassifier(make_estimator(learning_rate=0.04, n_estimators=50), regularize=True)
        .fit(X.iloc[:, :5], y)
        .added_params_
    )
    expected = {
        "max_delta_step": -np.log(y.mean()) * 0.1 / 0.04,
        "reg_lambda": 1.2,
        gain_param: 1 + np.log(5),
        "min_child_weight": 1e-3,
    }
    assert added_params == pytest.approx(expected)

    # With balanced classes, every row has a gradient of magnitude 0.5 and a Hessian of 0.25.
    class_ratio = (1 - y.mean()) / y.mean()
    added_params = (
        InitScoreClassifier(
            make_estimator(learning_rate=0.04, scale_pos_weight=class_ratio), regularize=True
        )
        .fit(X, y)
        .added_params_
    )
    assert (added_params["reg_lambda"], added_params[gain_param]) == pytest.approx(
        np.array([1.2, 1 + np.log(6)]) * (class_ratio + 1) / 2
    )


@pytest.mark.parametrize("params", [{}, {"objective": focal_objective}, {"scale_pos_weight": 8}])
@pytest.mark.parametrize("init", ["log_odds", ScorecardInitEstimator()], ids=str)
def test_predictions_are_invariant_to_weight_scale(make_estimator, params, init):
    X, y = make_noisy_data(4000, -4)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    small_weight_scores, large_weight_scores = (
        InitScoreClassifier(make_estimator(**params), init)
        .fit(X, y, weights * scale)
        .decision_function(X)
        for scale in (2.0**-6, 2.0**10)
    )
    assert np.ptp(small_weight_scores) > 0.1
    assert_allclose(small_weight_scores, large_weight_scores, atol=1e-4)


def test_lightgbm_sigmoid_does_not_change_decision_function():
    X, y = make_noisy_data()
    unscaled, scaled = (InitScoreClassifier(make_lightgbm(sigmoid=s)).fit(X, y) for s in (1, 4))
    assert_allclose(unscaled.decision_function(X), scaled.decision_function(X), atol=1e-6)


@pytest.mark.parametrize(
    ("make_estimator", "name", "overridden_param"),
    [
        *((make_lightgbm, name, "reg_lambda") for name in ("reg_lambda", "lambda", "lambda_l2")),
        *(
            (make_lightgbm, name, "min_split_gain")
            for name in ("min_split_gain", "min_gain_to_split")
        ),
        (make_lightgbm, "min_hessian", "min_child_weight"),
        (make_lightgbm, "cat_smooth", "max_cat_to_onehot"),
        *((make_xgboost, name, "reg_lambda") for name in ("reg_lambda", "lambda")),
        *((make_xgboost, name, "gamma") for name in ("gamma", "min_split_loss")),
        (make_xgboost, "min_child_weight", "min_child_weight"),
    ],
)
@pytest.mark.parametrize("value", [0, 7.0])
def test_explicit_regularization_param_takes_precedence(
    make_estimator, name, overridden_param, value
):
    if value == 0 and make_estimator is make_lightgbm and name in ("reg_lambda", "min_split_gain"):
        # 0 is the LGBMClassifier default, so it is treated as unset.
        value = 1e-9
    X, y = make_noisy_data(2000, -4)
    user_params = {name: value, "scale_pos_weight": 2}
    added_params = InitScoreClassifier(make_estimator(scale_pos_weight=2)).fit(X, y).added_params_
    model = InitScoreClassifier(make_estimator(**user_params)).fit(X, y)
    assert added_params.keys() - model.added_params_.keys() == {overridden_param}
    assert model.estimator_.get_params()[name] == value


def test_regularization_is_enabled_according_to_init_and_regularize(make_estimator, data):
    def is_regularized(init="log_odds", y=data.y, regularize="auto", **params):
        model = InitScoreClassifier(make_estimator(**params), init, regularize=regularize)
        return model.fit(data.frame, y).regularization_strength_ > 0

    y_rare = data.y & (np.arange(1600) % 5 == 0)
    assert is_regularized()
    assert is_regularized(regularize=True)
    assert is_regularized(Offset("known"))
    assert not is_regularized(Offset("known"), regularize=False)
    assert is_regularized(y=y_rare, scale_pos_weight=30)
    assert is_regularized(scale_pos_weight=0.1)
    assert is_regularized(logit(y_rare.mean()) + 0.3, y=y_rare)
    assert not is_regularized(-1.0, y=y_rare)
    assert not any(
        is_regularized(init, y_rare, regularize_option)
        for init in ("zero", "default")
        for regularize_option in ("auto", True)
    )
    with pytest.raises(ValueError, match="regularize must be"):
        is_regularized(regularize="yes")


def test_early_stopping_replaces_min_split_gain(make_estimator):
    model = InitScoreClassifier(
        make_default_estimator(make_estimator), validation_fraction=0.3, n_iter_no_change=10
    )
    added_params = model.fit(*make_noisy_data()).added_params_
    assert "reg_lambda" in added_params
    assert not added_params.keys() & {"gamma", "min_split_gain"}
    assert compute_held_out_loss_ratio(model) < 0.99


def test_round_without_splits_does_not_stop_training_with_column_sampling(make_estimator):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=6000), rng.integers(0, 2, (6000, 9))])
    y = rng.random(6000) < expit(-5.5 + 2 * X[:, 0])
    model = InitScoreClassifier(make_estimator(n_estimators=200, colsample_bytree=0.1)).fit(X, y)
    assert compute_loss_ratio(y, model.predict_proba(X)) < 0.75


def test_random_forest_gets_no_max_delta_step():
    X = np.random.default_rng(0).normal(size=(40_000, 2))
    y = X[:, 0] > 2.33
    booster = make_xgboost(n_estimators=1, num_parallel_tree=5, learning_rate=1, subsample=0.8)
    model = InitScoreClassifier(booster).fit(X[::2], y[::2])
    assert model.added_params_.get("max_delta_step") is None
    assert model.predict(X[1::2])[y[1::2]].mean() > 0.9


@pytest.mark.parametrize("regularize", ["auto", False])
def test_native_train_and_cv_regularize_like_wrapper(regularize):
    X, y = make_noisy_data()
    regularize_args = {"regularize": regularize}
    params = {"objective": "binary", "verbose": -1, "num_threads": 1}
    boosters = {
        "lightgbm": basescore.lightgbm.train(params, lgb.Dataset(X, y), 100, **regularize_args)
    }
    curves = basescore.lightgbm.cv(params, lgb.Dataset(X, y), 100, nfold=2, **regularize_args)
    params, matrix = {"objective": "binary:logistic"}, xgb.DMatrix(X, y, enable_categorical=True)
    boosters["xgboost"] = basescore.xgboost.train(params, matrix, 100, **regularize_args)
    for name, booster in boosters.items():
        model = InitScoreClassifier(
            make_default_estimator(ESTIMATOR_FACTORIES[name]), **regularize_args
        ).fit(X, y)
        assert_allclose(predict_native(booster, X), model.predict_proba(X)[:, 1], atol=1e-6)
    assert boosters["lightgbm"].best_iteration == 0

    cv_results = basescore.xgboost.cv(params, matrix, 100, **regularize_args)
    for curve in (curves["valid binary_logloss-mean"], cv_results["test-logloss-mean"].tolist()):
        assert len(curve) == 100
        assert (curve[-1] < 1.03 * min(curve)) == bool(regularize)
