"""Arrays on array-api-strict's second device, which raise on an implicit conversion to NumPy."""

import array_api_strict as xp
import numpy as np
import pyarrow as pa
import pytest
import xgboost as xgb
from numpy.testing import assert_array_equal
from sklearn.model_selection import GroupKFold

import basescore.xgboost
from basescore import (
    InitScoreClassifier,
    LogOddsInitEstimator,
    Offset,
    ScorecardInitEstimator,
    compare_starts,
    log_loss,
    log_odds,
    positive_rate,
)
from basescore._boosters import get_settings
from basescore._boosters.xgboost.params import parse_cuda_ordinal
from basescore._input.features import Features

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 4))
Y = (X[:, 0] + RNG.logistic(size=600) > 1.5).astype(np.int64)
WEIGHTS = RNG.uniform(0.5, 2, size=600)
GROUPS = np.arange(600) // 3


def to_device(values):
    return xp.asarray(values, device=xp.Device("device1"), copy=True)


def assert_matches_numpy(compute):
    """Assert that `compute(convert)` gives the same NumPy result for device and NumPy input."""
    actual = compute(to_device)
    expected = compute(np.asarray)
    assert type(actual) is type(expected)
    assert_array_equal(actual, expected)


@pytest.mark.parametrize("function", [log_odds, positive_rate])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
def test_label_statistics_match_numpy(function, dtype):
    assert_matches_numpy(lambda convert: function(convert(Y.astype(dtype)), convert(WEIGHTS)))


def test_log_loss_matches_numpy():
    proba = np.column_stack([WEIGHTS / 3, 1 - WEIGHTS / 3])
    assert_matches_numpy(
        lambda convert: log_loss(
            convert(Y), convert(proba), sample_weight=convert(WEIGHTS), labels=convert([0, 1])
        )
    )


@pytest.mark.parametrize("estimator_type", [LogOddsInitEstimator, ScorecardInitEstimator])
def test_init_estimators_match_numpy(estimator_type):
    def predict_proba(convert):
        model = estimator_type().fit(convert(X), convert(Y), convert(WEIGHTS))
        return model.predict_proba(convert(X))

    assert_matches_numpy(predict_proba)


@pytest.mark.parametrize(
    "options",
    [{}, {"init": "scorecard"}, {"init": Offset(0)}, {"max_class_ratio": 2}, {"target_rate": 0.1}],
    ids=str,
)
def test_classifier_matches_numpy(make_estimator, options):
    def predict_all(convert):
        model = InitScoreClassifier(make_estimator(), random_state=0, **options)
        features = convert(X)
        model.fit(features, convert(Y), convert(WEIGHTS), groups=convert(GROUPS))
        model = model.with_mean_rate(features, 0.2, convert(WEIGHTS))
        methods = (model.predict, model.predict_proba, model.predict_offset, model.contributions)
        return np.column_stack([method(features) for method in methods])

    assert_matches_numpy(predict_all)


@pytest.mark.parametrize("argument", ["X_val", "eval_set", "timestamps"])
def test_validation_matches_numpy(make_estimator, argument):
    def predict_scores(convert):
        X_val, y_val = convert(X[400:]), convert(Y[400:])
        fit_params = {
            "X_val": {"X_val": X_val, "y_val": y_val, "sample_weight_val": convert(WEIGHTS[400:])},
            "eval_set": {"eval_set": [(X_val, y_val)]},
            "timestamps": {"timestamps": convert(GROUPS[:400])},
        }
        model = InitScoreClassifier(make_estimator(), n_iter_no_change=3, random_state=0)
        model.fit(convert(X[:400]), convert(Y[:400]), **fit_params[argument])
        return model.decision_function(X_val)

    assert_matches_numpy(predict_scores)


def test_compare_starts_matches_numpy(make_estimator):
    def compute_curves(convert):
        result = compare_starts(
            make_estimator(),
            convert(X),
            convert(Y),
            sample_weight=convert(WEIGHTS),
            groups=convert(GROUPS),
            cv=GroupKFold(2),
            random_state=0,
        )
        return np.array(list(result.curves.values()))

    assert_matches_numpy(compute_curves)


@pytest.mark.parametrize("params", [{"objective": "binary:logistic"}, xgb.XGBClassifier()])
def test_base_score_matches_numpy(params):
    assert_matches_numpy(
        lambda convert: basescore.xgboost.base_score(
            params, convert(Y), sample_weight=convert(WEIGHTS)
        )
    )


def test_native_split_keys_match_numpy():
    matrix = xgb.DMatrix(X, Y)

    def predict_proba(convert):
        keys = {"groups": convert(GROUPS), "timestamps": convert(GROUPS)}
        booster = basescore.xgboost.train({"objective": "binary:logistic"}, matrix, **keys)
        return booster.predict(matrix)

    assert_matches_numpy(predict_proba)


def test_invalid_device_weights_raise_value_error():
    with pytest.raises(ValueError, match="sample_weight has negative values"):
        log_odds(to_device(Y), to_device(-WEIGHTS))


def test_arrow_strings_are_not_exported_with_dlpack():
    assert positive_rate(pa.array(["a", "b", "b", "b"]), pos_label="b") == 0.75


def test_array_without_host_export_raises_type_error():
    class LegacyArray:
        shape = (2,)

        def __dlpack__(self, stream=None):
            raise BufferError("The array is not on the CPU.")

        def __array__(self, dtype=None, copy=None):
            raise TypeError("Implicit conversion is not allowed.")

    with pytest.raises(TypeError, match="LegacyArray cannot be copied to the host"):
        log_odds(LegacyArray())


@pytest.mark.parametrize(
    ("device", "expected"), [(None, None), ("cpu", None), ("cuda", 0), ("gpu", 0), ("cuda:1", 1)]
)
def test_cuda_ordinal_is_parsed(device, expected):
    assert parse_cuda_ordinal(device) == expected


@pytest.mark.parametrize(("device", "expected_workers"), [("cpu", 2), ("cuda", 1)])
def test_xgboost_pilot_runs_gpu_folds_sequentially(device, expected_workers):
    settings = get_settings(xgb.XGBClassifier(device=device, n_jobs=2), {})
    with settings.make_pilot_trainer(Features(X)).allocate_fold_workers(n_folds=2) as n_workers:
        assert n_workers == expected_workers


@pytest.mark.parametrize(
    "model",
    [LogOddsInitEstimator(), ScorecardInitEstimator(), InitScoreClassifier(xgb.XGBClassifier())],
    ids=lambda model: type(model).__name__,
)
def test_score_takes_device_labels(model):
    model.fit(X, Y)
    expected = np.average(model.predict(X) == Y, weights=WEIGHTS)
    assert model.score(to_device(X), to_device(Y), to_device(WEIGHTS)) == pytest.approx(expected)
