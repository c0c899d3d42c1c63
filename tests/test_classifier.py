"""Tests that `InitScoreClassifier` is a drop-in replacement for the wrapped classifier."""

import inspect
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost as xgb
from conftest import (
    ZERO_STEP_PARAMS,
    make_lightgbm,
    make_weighted_scorer,
    predict_native,
    predict_raw,
)
from numpy.testing import assert_allclose, assert_array_equal
from objectives import focal_objective
from scipy import sparse
from scipy.special import logit
from sklearn import config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import basescore
from basescore import BasescoreWarning, InitScoreClassifier, LogOddsInitEstimator, Offset


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("init", ["log_odds", "default", LogOddsInitEstimator()])
def test_unregularized_model_matches_bare_booster_on_loans(make_estimator, loans, init, weighted):
    X, y = loans
    weights = np.random.default_rng(0).lognormal(size=len(y)) if weighted else None
    model = InitScoreClassifier(make_estimator(), init, regularize=False).fit(X, y, weights)
    bare_model = make_estimator().fit(X, y, sample_weight=weights)
    assert_allclose(model.predict_proba(X), bare_model.predict_proba(X), atol=1e-6)
    assert_allclose(model.feature_importances_, bare_model.feature_importances_, atol=1e-6)
    assert model.init_score_ == pytest.approx(logit(np.average(y, weights=weights)), abs=1e-6)
    assert model.feature_names_in_.tolist() == X.columns.tolist()
    assert model.n_iter_ == 15


@pytest.mark.parametrize(("init", "score"), [("zero", 0), (0, 0), (-1.5, -1.5), (np.int8(2), 2)])
def test_numeric_init_is_stored_as_raw_score_in_inner_estimator(make_estimator, data, init, score):
    model = InitScoreClassifier(make_estimator(**ZERO_STEP_PARAMS), init).fit(data.X, data.y)
    assert model.init_score_ == score
    assert_allclose(model.decision_function(data.X), score, atol=1e-6)
    assert_allclose(predict_raw(model.estimator_, data.X), score, atol=1e-6)


@pytest.mark.parametrize("target", ["y", "three"])
def test_string_labels_match_integer_labels(make_estimator, data, target):
    codes = getattr(data, target)
    labels = np.array(["a", "b", "c"])
    index = np.random.default_rng(0).permutation(len(codes))
    model = InitScoreClassifier(make_estimator()).fit(
        data.X, pd.Series(labels[codes], index, "category")
    )
    integer_model = InitScoreClassifier(make_estimator()).fit(data.X, codes)
    assert_array_equal(model.predict(data.X), labels[integer_model.estimator_.predict(data.X)])
    assert_allclose(
        model.predict_proba(data.X), integer_model.estimator_.predict_proba(data.X), atol=1e-6
    )


@pytest.mark.parametrize(
    "make_container", [sparse.csr_matrix, sparse.csc_matrix, pl.DataFrame, np.ndarray.tolist]
)
def test_sparse_polars_and_list_inputs_match_dense_input(make_estimator, data, make_container):
    params = {"validation_fraction": 0.2, "n_iter_no_change": 3}
    model = InitScoreClassifier(make_estimator(), **params).fit(make_container(data.X), data.y)
    dense_model = InitScoreClassifier(make_estimator(), **params).fit(data.X, data.y)
    assert_allclose(
        model.predict_proba(make_container(data.X)), dense_model.predict_proba(data.X), atol=1e-6
    )
    contributions = sparse.csr_array(model.contributions(make_container(data.X))).toarray()
    assert_allclose(contributions, dense_model.contributions(data.X), atol=1e-5)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.filterwarnings("ignore:The scoring .* does not support sample_weight")
def test_grid_search_over_init_passes_sample_weight_through_pipeline(make_estimator, data, routing):
    pipeline = make_pipeline(FunctionTransformer(), InitScoreClassifier(make_estimator()))
    grid = {
        "initscoreclassifier__init": [1.0, "log_odds"],
        "initscoreclassifier__estimator__max_depth": [2, 3],
    }
    weight_key = "sample_weight" if routing else "initscoreclassifier__sample_weight"
    with config_context(enable_metadata_routing=routing):
        search = GridSearchCV(pipeline, grid, cv=2, scoring=make_weighted_scorer(routing))
        search.fit(data.X, data.y, **{weight_key: data.w})
    expected = logit(np.average(data.y, weights=data.w))
    assert search.best_estimator_[-1].init_score_ == pytest.approx(expected)


def test_calibrated_classifier_matches_positive_rate_after_pickling(make_estimator, data):
    booster = make_estimator(scale_pos_weight=8)
    model = CalibratedClassifierCV(InitScoreClassifier(booster), cv=3).fit(data.X, data.y)
    proba = pickle.loads(pickle.dumps(model)).predict_proba(data.X_val)
    assert_array_equal(proba, model.predict_proba(data.X_val))
    assert proba[:, 1].mean() == pytest.approx(data.y.mean(), rel=0.1)


@pytest.mark.filterwarnings("ignore")
def test_fails_no_estimator_check_that_bare_booster_passes(make_estimator):
    def get_check_names(estimator, status):
        results = check_estimator(estimator, on_fail=None, on_skip=None)
        return {result["check_name"] for result in results if result["status"] == status}

    wrapper = InitScoreClassifier(make_estimator(n_estimators=30, min_child_weight=1e-3))
    assert len(get_check_names(wrapper, "passed")) > 45
    bare_failures = get_check_names(wrapper.estimator, "failed")
    # A weighted row is one observation, so it is less evidence than its repetitions.
    extra_failures = get_check_names(wrapper, "failed") - bare_failures
    assert all("sample_weight_equivalence" in name for name in extra_failures)
    assert get_check_names(wrapper.set_params(regularize=False), "failed") <= bare_failures


def test_single_class_warns_and_fits_constant_model(make_estimator, data):
    with pytest.warns(BasescoreWarning, match="one class"):
        model = InitScoreClassifier(make_estimator()).fit(data.X, ["good"] * len(data.X))
    assert model.classes_.tolist() == model.predict(data.X[:1]).tolist() == ["good"]
    assert model.predict_proba(data.X[:1]).tolist() == [[1]]
    assert_allclose(model.contributions(data.X).sum(axis=1), model.decision_function(data.X))
    with pytest.raises(ValueError, match="one class"):
        model.to_native()


def test_reordered_columns_raise(make_estimator, data):
    model = InitScoreClassifier(make_estimator())
    reversed_frame = data.frame_val.iloc[:, ::-1]
    with pytest.raises(ValueError, match="another order"):
        model.fit(data.frame, data.y, X_val=reversed_frame, y_val=data.y_val)
    with pytest.raises(ValueError, match="another order"):
        model.fit(data.frame, data.y).predict(reversed_frame)


def test_fit_does_not_mutate_arguments(make_estimator, data):
    booster, random_state = make_estimator(), np.random.RandomState(0)
    expected = pickle.dumps((booster, random_state, data.frame))
    model = InitScoreClassifier(
        booster, target_rate=0.1, n_iter_no_change=2, random_state=random_state
    )
    model.fit(data.frame, data.y, data.w)
    assert pickle.dumps((booster, random_state, data.frame)) == expected


def test_unsupported_estimator_raises_listing_supported_types(data):
    with pytest.raises(TypeError, match=r"LGBMClassifier or xgboost\.XGBClassifier"):
        InitScoreClassifier(LogisticRegression()).fit(data.X, data.y)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        *(({"init": init}, "init must be") for init in ("logodds", None, np.nan, True)),
        ({"init": np.zeros(1600)}, "use Offset"),
        ({"validation_fraction": 1}, "validation_fraction"),
        ({"n_iter_no_change": 0}, "n_iter_no_change"),
        *(({"target_rate": rate}, "target_rate") for rate in (0, 5, "auto")),
    ],
)
def test_invalid_parameters_raise(data, params, message):
    with pytest.raises(ValueError, match=message):
        InitScoreClassifier(make_lightgbm(), **params).fit(data.X, data.y)


def test_float32_weight_overflow_and_multilabel_target_raise(make_estimator, data):
    with pytest.raises(ValueError, match="float32"):
        InitScoreClassifier(make_estimator()).fit(data.X, data.y, data.w * 1e300)
    with pytest.raises(ValueError, match="Multilabel"):
        InitScoreClassifier(make_estimator()).fit(data.X, np.column_stack([data.y, data.y]))


def test_booster_metadata_requests_are_routed(data):
    with config_context(enable_metadata_routing=True):
        booster = make_lightgbm().set_fit_request(feature_name=True)
        pipeline = make_pipeline(FunctionTransformer(), InitScoreClassifier(booster))
        pipeline.fit(data.X, data.y, feature_name=list("wxyz"))
    assert pipeline[-1].to_native().feature_name() == list("wxyz")


def test_eval_history_and_truncated_predictions_match_bare_booster(make_estimator, data):
    fit_params = {"eval_set": [(data.X, data.y), (data.X_val, data.y_val)]}
    model = InitScoreClassifier(
        make_estimator(n_estimators=200), n_iter_no_change=3, regularize=False
    ).fit(data.X, data.y, **fit_params)
    bare_model = make_estimator(n_estimators=200, early_stopping_rounds=3).fit(
        data.X, data.y, **fit_params
    )
    assert list(model.evals_result_) == list(bare_model.evals_result_)
    suffix = "_" if hasattr(bare_model, "best_iteration_") else ""
    assert model.best_iteration_ == getattr(bare_model, f"best_iteration{suffix}")
    assert model.best_score_ == getattr(bare_model, f"best_score{suffix}")

    expected = make_estimator(n_estimators=4).fit(data.X, data.y).predict_proba(data.X)
    for predict_params in ({"num_iteration": 4}, {"iteration_range": (0, 4)}):
        assert_allclose(model.predict_proba(data.X, **predict_params), expected, atol=1e-6)
        assert_array_equal(model.predict(data.X, **predict_params), expected.argmax(axis=1))
    with pytest.raises(ValueError, match="would omit the init score"):
        model.predict(data.X, iteration_range=(2, 4))
    assert not hasattr(InitScoreClassifier(make_estimator()), "best_iteration_")


@pytest.mark.parametrize("init", ["log_odds", Offset("known")])
@pytest.mark.parametrize("params", [{"scale_pos_weight": 0.1}, {"objective": focal_objective}])
def test_inner_estimator_keeps_user_parameters(make_estimator, data, init, params):
    metric_params, fit_params = make_estimator.with_metric("auc")
    booster = make_estimator(**params, **metric_params)
    model = InitScoreClassifier(booster, init, n_iter_no_change=5, target_rate=0.2)
    model.fit(data.frame, data.y, **fit_params)
    assert str(model.estimator_.get_params()) == str(booster.get_params())
    expected = model.predict_proba(data.frame)
    model.estimator_.set_params(n_jobs=2)
    assert_array_equal(model.predict_proba(data.frame), expected)


def test_booster_only_attributes_and_arguments_raise_with_alternative(make_estimator, data):
    model = InitScoreClassifier(make_estimator()).fit(data.X, data.y)
    for name in ("booster_", "get_booster"):
        with pytest.raises(AttributeError, match=rf"no {name}. Use to_native"):
            getattr(model, name)
    for name, alternative in {"raw_score": "decision_function", "pred_leaf": "to_native"}.items():
        with pytest.raises(TypeError, match=f"no {name}=. Use {alternative}"):
            model.predict(data.X, **{name: True})
    with pytest.raises(AttributeError, match="not fitted"):
        _ = InitScoreClassifier(make_estimator()).feature_importances_


def test_booster_sample_weight_alias_is_routed(make_estimator, data):
    with config_context(enable_metadata_routing=True):
        model = InitScoreClassifier(make_estimator().set_fit_request(sample_weight="w"))
        pipeline = make_pipeline(model).fit(data.X, data.y, w=data.w)
    assert pipeline[-1].init_score_ == pytest.approx(logit(np.average(data.y, weights=data.w)))


@pytest.mark.parametrize("name", basescore.__all__)
def test_getsource_finds_every_public_name(name):
    assert f" {name}(" in inspect.getsource(getattr(basescore, name))


def test_callback_predictions_include_init_score_in_first_round(data):
    predictions = []
    model = InitScoreClassifier(make_lightgbm(n_estimators=1, scale_pos_weight=2))
    model.fit(data.X, data.y, callbacks=[lambda env: predictions.append(env.model.predict(data.X))])
    assert_allclose(predictions[0], model.predict_proba(data.X)[:, 1])


def test_scorecard_string_matches_scorecard_estimator(make_estimator, data):
    string_model, estimator_model = (
        InitScoreClassifier(make_estimator(), init).fit(data.X, data.y)
        for init in ("scorecard", basescore.ScorecardInitEstimator())
    )
    assert_array_equal(string_model.predict_proba(data.X), estimator_model.predict_proba(data.X))
    assert str(string_model.init_.table()) == str(estimator_model.init_.table())


def test_unknown_predict_argument_raises_listing_valid_arguments(make_estimator, data):
    with pytest.raises(TypeError, match="takes num_iteration"):
        InitScoreClassifier(make_estimator()).fit(data.X, data.y).predict(data.X, num_iterations=3)


@pytest.mark.filterwarnings("ignore:(?s).*manually specified the `updater`")
def test_refitting_leaves_preserves_calibration(make_estimator, data):
    model = InitScoreClassifier(
        make_estimator(scale_pos_weight=5, max_depth=3), target_rate="observed"
    )
    booster = model.fit(data.X, data.y).to_native()
    if make_estimator.name == "lightgbm":
        refitted = booster.refit(data.X, data.y, decay_rate=0.5)
    else:
        params = {"process_type": "update", "updater": "refresh"}
        matrix = xgb.DMatrix(data.X, data.y)
        refitted = xgb.train(params, matrix, booster.num_boosted_rounds(), xgb_model=booster)
    assert predict_native(refitted, data.X).mean() == pytest.approx(data.y.mean(), rel=0.25)
