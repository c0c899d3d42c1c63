"""Third-party tools reproduce the outputs of an exported booster. Run by `make test-tools`."""

import lightgbm as lgb
import numpy as np
import onnxmltools
import onnxruntime
import pytest
import real_data
import shap
import skl2onnx
import treelite
import xgboost as xgb
from mlflow.utils import autologging_utils
from numpy.testing import assert_allclose
from objectives import focal_objective
from onnxmltools.convert.common.data_types import FloatTensorType
from onnxmltools.convert.lightgbm.operator_converters.LightGbm import convert_lightgbm
from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost
from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from basescore import InitScoreClassifier, ScorecardInitEstimator


@pytest.fixture(params=["constant", "custom objective", "scorecard", "earlier booster"])
def fit_model(request, make_estimator):
    def fit_classifier(X, y):
        init, params = "log_odds", {"scale_pos_weight": 3, **make_estimator.rescaled}
        if request.param == "custom objective":
            params = {"objective": focal_objective}
        elif request.param == "scorecard":
            init = ScorecardInitEstimator()
        elif request.param == "earlier booster":
            pretrained = InitScoreClassifier(make_estimator(), ScorecardInitEstimator())
            init = pretrained.fit(X[::2], y[::2]).to_native()
        return InitScoreClassifier(make_estimator(**params), init, target_rate=0.1).fit(
            X[1::2], y[1::2]
        )

    return fit_classifier


@pytest.fixture(scope="module")
def numeric_data():
    X, y = real_data.load("credit_data")
    return X.select_dtypes("number").to_numpy(np.float32), y


def test_shap_values_match_contributions(fit_model):
    X, y = real_data.load("credit_data")
    model = fit_model(X, y)
    booster = model.to_native()
    explainer = shap.TreeExplainer(booster)
    shap_input = X if isinstance(booster, lgb.Booster) else xgb.DMatrix(X, enable_categorical=True)
    shap_values = explainer.shap_values(shap_input)
    contributions = np.column_stack([shap_values, np.full(len(y), explainer.expected_value)])
    assert_allclose(contributions, model.contributions(X), atol=2e-5)


def test_onnx_predictions_match_predict_proba(fit_model, numeric_data):
    X, y = numeric_data
    model, inputs = fit_model(X, y), [("X", FloatTensorType([None, X.shape[1]]))]
    if isinstance(booster := model.to_native(), lgb.Booster):
        converted = onnxmltools.convert_lightgbm(booster, initial_types=inputs, zipmap=False)
    else:
        converted = onnxmltools.convert_xgboost(booster, initial_types=inputs)
    session = onnxruntime.InferenceSession(converted.SerializeToString())
    assert_allclose(session.run(None, {"X": X})[1], model.predict_proba(X), atol=2e-6)


def test_treelite_predictions_match_predict_proba(fit_model, numeric_data):
    X, y = numeric_data
    model = fit_model(X, y)
    if isinstance(booster := model.to_native(), lgb.Booster):
        converted = treelite.frontend.from_lightgbm(booster)
    else:
        converted = treelite.frontend.from_xgboost(booster)
    proba = treelite.gtil.predict(converted, X).ravel()
    assert_allclose(proba, model.predict_proba(X)[:, 1], atol=1e-6)


def test_onnx_pipeline_predictions_match_predict_proba(fit_model, numeric_data):
    X, y = numeric_data
    scaler = StandardScaler().fit(X := np.nan_to_num(X))
    model = fit_model(scaler.transform(X), y)
    pipeline = make_pipeline(scaler, native := model.to_native(classifier=True))
    converter = convert_lightgbm if isinstance(native, lgb.LGBMClassifier) else convert_xgboost
    options = {"nocl": [True, False], "zipmap": [True, False]}
    skl2onnx.update_registered_converter(
        type(native),
        type(native).__name__,
        calculate_linear_classifier_output_shapes,
        converter,
        options=options,
    )
    converted = skl2onnx.to_onnx(
        pipeline, X[:1], options={"zipmap": False}, target_opset={"": 15, "ai.onnx.ml": 2}
    )
    onnx_proba = onnxruntime.InferenceSession(converted.SerializeToString()).run(None, {"X": X})[1]
    # ONNX orders the scaling operations differently, so a few values cross a split threshold.
    assert np.quantile(np.abs(onnx_proba - model.predict_proba(scaler.transform(X))), 0.5) < 1e-5
    assert onnx_proba[:, 1].mean() == pytest.approx(
        model.predict_proba(scaler.transform(X))[:, 1].mean(), rel=0.02
    )


def test_fit_restores_previous_mlflow_autologging_state(make_estimator, data):
    disabled_states = []

    def objective(y, raw):
        InitScoreClassifier(make_estimator(n_estimators=1)).fit(data.X, data.y)
        disabled_states.append(autologging_utils._AUTOLOGGING_GLOBALLY_DISABLED)
        return focal_objective(y, raw)

    InitScoreClassifier(make_estimator(n_estimators=1, objective=objective)).fit(data.X, data.y)
    assert (disabled_states[-1], autologging_utils._AUTOLOGGING_GLOBALLY_DISABLED) == (True, False)
    with autologging_utils.disable_autologging():
        InitScoreClassifier(make_estimator()).fit(data.X, data.y)
        assert autologging_utils._AUTOLOGGING_GLOBALLY_DISABLED
