"""Validation sets receive the init score, and early stopping monitors the correct loss."""

import tracemalloc

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from conftest import make_lightgbm, make_xgboost, predict_native
from numpy.testing import assert_allclose
from objectives import focal_loss, focal_objective, log_objective
from scipy import sparse
from scipy.special import logit
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import basescore
from basescore import BasescoreWarning, InitScoreClassifier, Offset

MANY_ROUNDS = {"n_estimators": 300}


def get_metric_history(model, set_index=-1):
    """Return the history of the only metric recorded for the validation set at `set_index`."""
    (curve,) = list(model.estimator_.evals_result_.values())[set_index].values()
    return np.array(curve)


def assert_stopped_at_best_iteration(model, expected, find_best=np.argmin, set_index=-1):
    curve = get_metric_history(model, set_index)
    assert model.n_iter_ == find_best(curve) + 1 < len(curve) < 300
    assert curve[model.n_iter_ - 1] == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("init", ["log_odds", "zero", Offset("known"), LogisticRegression()])
def test_early_stopping_uses_log_loss_with_training_class_weights(make_estimator, data, init):
    model = InitScoreClassifier(
        make_estimator(**MANY_ROUNDS, scale_pos_weight=3), init, n_iter_no_change=5
    )
    model.fit(
        data.frame, data.y, X_val=data.frame_val, y_val=data.y_val, sample_weight_val=data.w_val
    )
    weights = data.w_val * np.where(data.y_val, 3, 1)
    loss = log_loss(data.y_val, model.predict_proba(data.frame_val), sample_weight=weights)
    assert_stopped_at_best_iteration(model, loss)


@pytest.mark.parametrize(
    ("booster", "target"),
    [
        (make_lightgbm(**MANY_ROUNDS, sigmoid=2), "y"),
        (make_lightgbm(**MANY_ROUNDS, objective="cross_entropy"), "y"),
        (make_lightgbm(**MANY_ROUNDS, objective=log_objective, metric="binary_logloss"), "y"),
        (make_lightgbm(**MANY_ROUNDS), "three"),
        (make_xgboost(**MANY_ROUNDS, objective="binary:logitraw"), "y"),
        (make_xgboost(**MANY_ROUNDS, objective="reg:logistic"), "y"),
        (make_xgboost(**MANY_ROUNDS, objective=log_objective, eval_metric="logloss"), "y"),
        (make_xgboost(**MANY_ROUNDS), "three"),
        (make_xgboost(**MANY_ROUNDS, booster="dart", rate_drop=0.3, max_depth=8), "y"),
    ],
)
def test_early_stopping_uses_correct_log_loss_for_every_objective(data, booster, target):
    y_val = getattr(data, f"{target}_val")
    model = InitScoreClassifier(booster, n_iter_no_change=5)
    model.fit(data.X, getattr(data, target), X_val=data.X_val, y_val=y_val)
    uncalibrated = model.decision_function(data.X_val) - model.intercept_shift_
    assert_stopped_at_best_iteration(model, basescore.log_loss(y_val, raw=uncalibrated))


def test_validation_rows_use_the_class_weights_of_training(data):
    model = InitScoreClassifier(
        make_lightgbm(**MANY_ROUNDS, class_weight="balanced"), n_iter_no_change=5
    )
    model.fit(data.X, data.y, X_val=data.X_val, y_val=data.y_val)
    weights = 1 / np.bincount(data.y)[data.y_val]
    loss = log_loss(data.y_val, model.predict_proba(data.X_val), sample_weight=weights)
    assert_stopped_at_best_iteration(model, loss)


def test_scale_pos_weight_does_not_stop_after_one_tree_on_loan_data(loans):
    booster = make_lightgbm(**MANY_ROUNDS, scale_pos_weight=18, learning_rate=0.03, num_leaves=8)
    model = InitScoreClassifier(booster, validation_fraction=0.25, n_iter_no_change=10).fit(*loans)
    assert 20 < model.n_iter_ < 290


def test_init_score_depends_only_on_training_rows(make_estimator, data):
    model = InitScoreClassifier(make_estimator()).fit(
        data.X, data.y, X_val=data.X_val, y_val=1 - data.y_val
    )
    assert model.init_score_ == pytest.approx(logit(data.y.mean()))

    def fit_init_score(seed):
        model = InitScoreClassifier(make_estimator(), validation_fraction=0.5, random_state=seed)
        return model.fit(data.X, data.y, data.w).init_score_

    assert fit_init_score(1) == fit_init_score(1) != fit_init_score(2)
    assert fit_init_score(None) == fit_init_score(0)
    full_data_score = logit(np.average(data.y, weights=data.w))
    assert 1e-3 < abs(fit_init_score(None) - full_data_score) < 0.1


def test_pipeline_transforms_x_val(make_estimator, data):
    model = InitScoreClassifier(make_estimator(**MANY_ROUNDS), n_iter_no_change=5)
    pipeline = Pipeline([("scale", StandardScaler()), ("model", model)], transform_input=["X_val"])
    with config_context(enable_metadata_routing=True):
        pipeline.fit(data.X * 50, data.y, X_val=data.X_val * 50, y_val=data.y_val)
    loss = log_loss(data.y_val, pipeline.predict_proba(data.X_val * 50))
    assert_stopped_at_best_iteration(model, loss)


@pytest.mark.parametrize(
    ("booster", "arguments"),
    [
        (make_lightgbm(**MANY_ROUNDS, early_stopping_rounds=5), {}),
        (make_lightgbm(**MANY_ROUNDS), {"callbacks": [lgb.early_stopping(5, verbose=False)]}),
        (make_xgboost(**MANY_ROUNDS, early_stopping_rounds=5), {"verbose": False}),
        (
            make_xgboost(**MANY_ROUNDS, callbacks=[xgb.callback.EarlyStopping(rounds=5)]),
            {"verbose": 0},
        ),
    ],
)
def test_library_early_stopping_supports_string_labels(data, booster, arguments):
    y = np.array(["no", "yes"])[data.y]
    y_val = np.array(["no", "yes"])[data.y_val]
    model = InitScoreClassifier(booster, -1.0)
    model.fit(data.X, y, eval_set=[(data.X, y), (data.X_val, y_val)], **arguments)
    assert_stopped_at_best_iteration(model, log_loss(y_val, model.predict_proba(data.X_val)))
    assert get_metric_history(model, 0)[model.n_iter_ - 1] == pytest.approx(
        log_loss(y, model.predict_proba(data.X))
    )


def test_lightgbm_early_stopping_uses_eval_x_and_its_weights(data):
    model = InitScoreClassifier(make_lightgbm(**MANY_ROUNDS), n_iter_no_change=5).fit(
        data.X,
        data.y,
        eval_X=(data.X_val, data.X),
        eval_y=(data.y_val, data.y),
        eval_names=["held out", "seen"],
        eval_sample_weight=[data.w_val, None],
        eval_class_weight=[{1: 2}, None],
    )
    weights = data.w_val * (1 + data.y_val)
    loss = log_loss(data.y_val, model.predict_proba(data.X_val), sample_weight=weights)
    set_index = list(model.estimator_.evals_result_).index("held out")
    assert_stopped_at_best_iteration(model, loss, set_index=set_index)


def test_eval_set_does_not_affect_early_stopping_on_x_val(make_estimator, data):
    model = InitScoreClassifier(make_estimator(**MANY_ROUNDS), n_iter_no_change=5)
    validation_data = {"X_val": data.X_val, "y_val": data.y_val}
    expected = model.fit(data.X, data.y, **validation_data).n_iter_
    assert (
        model.fit(
            data.X, data.y, eval_set=[(data.X_val, 1 - data.y_val)], **validation_data
        ).n_iter_
        == expected
    )


def make_booster_with_metric(make_estimator, metric, **params):
    """Return a booster and the fit arguments that make it evaluate `metric`."""
    metric_params, arguments = make_estimator.with_metric(metric)
    return make_estimator(**params, **metric_params), arguments


def test_user_metric_overrides_default_stopping_metric(make_estimator, data):
    booster, arguments = make_booster_with_metric(
        make_estimator, "auc", **MANY_ROUNDS, scale_pos_weight=3
    )
    model = InitScoreClassifier(booster, n_iter_no_change=5)
    model.fit(data.X, data.y, X_val=data.X_val, y_val=data.y_val, **arguments)
    auc = roc_auc_score(data.y_val, model.decision_function(data.X_val))
    assert_stopped_at_best_iteration(model, auc, np.argmax)


def test_custom_objective_stops_on_user_supplied_loss(make_estimator, data):
    booster, arguments = make_booster_with_metric(
        make_estimator, focal_loss, **MANY_ROUNDS, objective=focal_objective
    )
    model = InitScoreClassifier(booster, n_iter_no_change=5)
    model.fit(data.X, data.y, X_val=data.X_val, y_val=data.y_val, **arguments)
    *_, curve = next(iter(model.estimator_.evals_result_.values())).values()
    assert min(curve) == pytest.approx(
        focal_loss(data.y_val, model.decision_function(data.X_val)), abs=2e-6
    )
    native_proba = predict_native(model.to_native(), data.X_val)
    assert_allclose(native_proba, model.predict_proba(data.X_val)[:, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("booster", "fraction", "message"),
    [
        (make_lightgbm(objective=focal_objective), 0.2, "requires an explicit metric"),
        (make_xgboost(objective=focal_objective), 0.2, "requires an explicit metric"),
        (make_lightgbm(objective=focal_objective, metric="binary_error"), 0.2, "misleading"),
        (make_lightgbm(boosting_type="dart"), 0.2, "dart"),
        (make_xgboost(booster="gblinear"), 0.2, "gblinear"),
    ],
)
def test_early_stopping_with_unsuitable_metric_or_booster_raises(data, booster, fraction, message):
    model = InitScoreClassifier(booster, validation_fraction=fraction, n_iter_no_change=5)
    with pytest.raises(ValueError, match=message):
        model.fit(data.X, data.y)
    model.set_params(n_iter_no_change=None, estimator=type(booster)(**booster.get_params()))
    with pytest.raises(ValueError, match=message):
        model.set_params(estimator__early_stopping_rounds=5).fit(data.X, data.y)


def test_invalid_validation_data_raises(make_estimator, data):
    model = InitScoreClassifier(make_estimator())
    with pytest.raises(ValueError, match="must be passed together"):
        model.fit(data.X, data.y, X_val=data.X_val)
    with pytest.raises(ValueError, match="labels 2, which are not among"):
        model.fit(data.X, data.y, X_val=data.X_val, y_val=data.three_val)
    with pytest.raises(ValueError, match="negative"):
        model.fit(data.X, data.y, X_val=data.X_val, y_val=data.y_val, sample_weight_val=-data.w_val)
    with pytest.raises(ValueError, match="has 3 columns"):
        model.fit(data.X, data.y, X_val=data.X_val[:, :3], y_val=data.y_val)
    with pytest.raises(ValueError, match="too few"):
        model.set_params(validation_fraction=0.2).fit(data.X[:9], [0] * 8 + [1])


def test_eval_set_equal_to_training_data_does_not_affect_calibration(make_estimator, data):
    model = InitScoreClassifier(make_estimator(scale_pos_weight=9), target_rate="observed")
    expected = model.fit(data.frame, data.y).intercept_shift_
    model.fit(data.frame, data.y, eval_set=[(data.frame.copy(), data.y.tolist())])
    assert model.intercept_shift_ == expected


def test_log_loss_stays_weighted_when_auc_is_also_evaluated(data):
    def count_rounds(metric):
        booster = make_lightgbm(
            **MANY_ROUNDS, scale_pos_weight=9, metric=metric, first_metric_only=True
        )
        model = InitScoreClassifier(booster, validation_fraction=0.3, n_iter_no_change=5)
        return model.fit(data.X, data.y).n_iter_

    assert count_rounds(["binary_logloss", "auc"]) == count_rounds("binary_logloss")


def fit_and_count_rounds(booster, data, n_iter_no_change=5, **arguments):
    model = InitScoreClassifier(booster, n_iter_no_change=n_iter_no_change)
    return model.fit(data.X, data.y, X_val=data.X_val, y_val=data.y_val, **arguments).n_iter_


def compute_constant_metric(y, predictions):
    return "flat", 0.0, False


@pytest.mark.parametrize("objective", ["binary", log_objective])
@pytest.mark.parametrize(
    "metrics",
    [
        *("Binary_Logloss", " logloss ", "kldiv", "binary_logloss,auc"),
        *(
            ["binary_logloss", "auc"],
            [compute_constant_metric, "binary_logloss"],
            ["binary", "binary_error"],
        ),
    ],
)
def test_lightgbm_stops_on_first_metric_in_any_format(data, objective, metrics):
    params = {**MANY_ROUNDS, "scale_pos_weight": 9}
    expected = fit_and_count_rounds(make_lightgbm(**params), data)
    booster = make_lightgbm(**params, objective=objective, first_metric_only=True)
    assert fit_and_count_rounds(booster, data, eval_metric=metrics) == expected
    callbacks = [lgb.early_stopping(5, first_metric_only=True, verbose=False)]
    booster.set_params(first_metric_only=False)
    assert (
        fit_and_count_rounds(booster, data, None, eval_metric=metrics, callbacks=callbacks)
        == expected
    )


def test_lightgbm_min_delta_stops_training_earlier(data):
    booster = make_lightgbm(**MANY_ROUNDS, early_stopping_min_delta=0.02)
    n_rounds = fit_and_count_rounds(booster, data)
    assert n_rounds == fit_and_count_rounds(booster.set_params(early_stopping_rounds=5), data, None)
    assert n_rounds < fit_and_count_rounds(make_lightgbm(**MANY_ROUNDS), data)


@pytest.mark.parametrize(
    "metrics", [["auc", "logloss"], ["logloss", "auc"], [roc_auc_score, "logloss"]]
)
def test_xgboost_stops_on_callback_metric_name(data, metrics):
    params = {**MANY_ROUNDS, "scale_pos_weight": 9}
    early_stopping_callback = xgb.callback.EarlyStopping(rounds=5, metric_name="logloss")
    booster = make_xgboost(**params, eval_metric=metrics, callbacks=[early_stopping_callback])
    assert fit_and_count_rounds(booster, data, None) == fit_and_count_rounds(
        make_xgboost(**params), data
    )
    assert not early_stopping_callback.stopping_history


@pytest.mark.parametrize("objective", [{}, {"objective": log_objective}])
@pytest.mark.parametrize("library_stopping", [False, True])
def test_optimization_direction_of_callable_metric_is_inferred(
    make_estimator, data, library_stopping, objective
):
    def count_rounds(metric):
        params = {
            **MANY_ROUNDS,
            "max_depth": 2,
            **objective,
            **({"early_stopping_rounds": 5} if library_stopping else {}),
        }
        booster, arguments = make_booster_with_metric(make_estimator, metric, **params)
        return fit_and_count_rounds(booster, data, None if library_stopping else 5, **arguments)

    def compute_auc_loss(y, predictions):
        return 1 - roc_auc_score(y, predictions)

    assert count_rounds(roc_auc_score) == count_rounds(compute_auc_loss) == count_rounds("auc") > 1
    with pytest.raises(ValueError, match="cannot infer its direction"):
        count_rounds(lambda y, predictions: 1.0)


def test_xgboost_calls_user_callbacks(data):
    class RoundCounter(xgb.callback.TrainingCallback):
        round_count = 0

        def after_iteration(self, model, epoch, evals_log):
            self.round_count += 1
            return False

    callbacks = [RoundCounter()]
    fit_and_count_rounds(make_xgboost(callbacks=callbacks), data, None)
    assert [callback.round_count for callback in callbacks] == [15]


def test_early_stopping_without_improvement_warns(make_estimator, data):
    model = InitScoreClassifier(make_estimator(**MANY_ROUNDS), n_iter_no_change=5)
    with pytest.warns(BasescoreWarning, match="no gain over the init score.*transform_input"):
        model.fit(data.X, data.y, X_val=data.X_val + 100, y_val=data.y_val)


def test_library_early_stopping_ignores_training_data_in_eval_set(make_estimator, data):
    def count_rounds(*extra_eval_sets):
        model = InitScoreClassifier(make_estimator(**MANY_ROUNDS, early_stopping_rounds=5))
        return model.fit(
            data.X, data.y, eval_set=[(data.X_val, data.y_val), *extra_eval_sets]
        ).n_iter_

    assert count_rounds((data.X.copy(), data.y)) == count_rounds() < 100


def test_library_early_stopping_without_validation_data_raises(make_estimator, data):
    with pytest.raises(ValueError, match="needs validation data"):
        InitScoreClassifier(make_estimator(early_stopping_rounds=5)).fit(data.X, data.y)


def test_cost_metric_with_low_threshold_is_minimized(make_estimator, data):
    def compute_cost(y, proba):
        return float(((proba > 0.1) * (1 - y) + 9 * (proba <= 0.1) * y).sum())

    booster, arguments = make_booster_with_metric(make_estimator, compute_cost, **MANY_ROUNDS)
    model = InitScoreClassifier(booster, n_iter_no_change=10)
    model.fit(data.X, data.y, X_val=data.X_val, y_val=data.y_val, **arguments)
    *_, curve = next(iter(model.evals_result_.values())).values()
    assert curve[model.n_iter_ - 1] == min(curve) < curve[0]


def test_sparse_training_data_in_eval_set_is_not_densified():
    X = sparse.eye_array(200, 100_000, format="csr")
    y = np.arange(200) % 2
    tracemalloc.start()
    InitScoreClassifier(make_xgboost(n_estimators=1)).fit(X, y, eval_set=[(X, y)], verbose=False)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 40e6
