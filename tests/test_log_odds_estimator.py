import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import make_weighted_scorer
from scipy import sparse
from sklearn import config_context
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from basescore import BasescoreWarning, LogOddsInitEstimator


@pytest.mark.filterwarnings("ignore:.*was clipped")
@parametrize_with_checks([LogOddsInitEstimator()])
def test_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("target", ["y", "three"])
def test_matches_gradient_boosting_init_score(data, target):
    y = getattr(data, target)
    model = LogOddsInitEstimator().fit(data.X, y, data.w)
    prior = DummyClassifier().fit(data.X, y, data.w)
    np.testing.assert_allclose(model.predict_proba(data.X), prior.predict_proba(data.X))
    np.testing.assert_array_equal(model.predict(data.X), prior.predict(data.X))

    expected = GradientBoostingClassifier(n_estimators=1, learning_rate=0).fit(data.X, y, data.w)
    np.testing.assert_allclose(model.decision_function(data.X), expected.decision_function(data.X))
    actual = GradientBoostingClassifier(
        n_estimators=1, learning_rate=0, init=LogOddsInitEstimator()
    )
    actual.fit(data.X, y, data.w)
    np.testing.assert_allclose(actual.predict_proba(data.X), expected.predict_proba(data.X))


def test_class_weight_multiplies_sample_weight():
    y, weights = ["no", "no", "yes"], [1, 2, 4]
    model = LogOddsInitEstimator(class_weight={"yes": 3}).fit(None, y, weights)
    assert model.init_score_ == pytest.approx(math.log(12 / 3))
    balanced = LogOddsInitEstimator(class_weight="balanced").fit(None, y, weights)
    assert balanced.init_score_ == pytest.approx(0)


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [({1: 3}, "keys 1"), ({"yes": -1}, "negative"), ("auto", "'balanced'")],
)
def test_invalid_class_weight_raises(class_weight, message):
    with pytest.raises(ValueError, match=message):
        LogOddsInitEstimator(class_weight=class_weight).fit(None, ["no", "yes"])


class UnreadableArray:
    shape = (3, 2)

    def __array__(self, *args, **kwargs):
        raise AssertionError("X was read")


@pytest.mark.parametrize(
    "X",
    [
        UnreadableArray(),
        ["some", "plain", "text"],
        np.full((3, 2), np.nan),
        sparse.eye_array(3),
        pd.DataFrame({"a": ["x", None, "z"]}),
        pl.DataFrame({"a": ["x", None, "z"]}),
    ],
)
def test_accepts_any_x_without_reading_it(X):
    model = pickle.loads(pickle.dumps(LogOddsInitEstimator().fit(X, [0, 0, 1])))
    np.testing.assert_allclose(model.predict_proba(X), [[2 / 3, 1 / 3]] * 3)


@pytest.mark.parametrize(("label", "sign"), [(0, -1), (1, 1), (-1, -1), ("only", 1)])
def test_single_class_warns_and_clips_init_score(label, sign):
    with pytest.warns(BasescoreWarning, match="one class"):
        model = LogOddsInitEstimator().fit(None, [label] * 3)
    assert model.init_score_ == pytest.approx(sign * 34.53878)
    assert model.predict([[0]]).tolist() == model.classes_.tolist() == [label]
    assert model.predict_proba([[0]]).tolist() == [[1]]


@pytest.mark.filterwarnings("ignore:The scoring .* does not support sample_weight")
@pytest.mark.parametrize("routing", [False, True])
def test_grid_search_passes_sample_weight(data, routing):
    pipeline = make_pipeline(FunctionTransformer(), LogOddsInitEstimator())
    grid = {"logoddsinitestimator__eps": [1e-9, 1e-3]}
    weight_key = "sample_weight" if routing else "logoddsinitestimator__sample_weight"
    with config_context(enable_metadata_routing=routing):
        search = GridSearchCV(pipeline, grid, cv=2, scoring=make_weighted_scorer(routing))
        search.fit(data.X, data.y, **{weight_key: data.w})
    rate = np.average(data.y, weights=data.w)
    assert search.predict_proba(data.X)[0, 1] == pytest.approx(rate)


@pytest.mark.parametrize(
    ("y", "message"),
    [([0.5, 1.5], "continuous"), (np.arange(200), "ID column"), (np.arange(9000) % 1001, "1000")],
)
def test_continuous_or_high_cardinality_target_raises(y, message):
    with pytest.raises(ValueError, match=message):
        LogOddsInitEstimator().fit(None, y)
