from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import lightgbm as lgb
import matplotlib
import numpy as np
import pandas as pd
import pytest
import real_data
import xgboost as xgb
from scipy.optimize import root
from scipy.special import expit
from sklearn.metrics import get_scorer

matplotlib.use("Agg")


@dataclass(frozen=True)
class EstimatorFactory:
    """Test configuration for one library. A call returns a small classifier with no logging."""

    name: str
    classifier: type
    defaults: dict
    learning_rate: float
    # Parameters for a zero init score, for dart, and for raw scores that are not log-odds.
    zero: dict
    dart: dict
    rescaled: dict
    margin_argument: str
    # Maps a metric name or a loss(y, raw) to (constructor parameters, fit arguments).
    with_metric: Callable

    def __call__(self, **params):
        return self.classifier(**{"n_estimators": 15, "n_jobs": 1, **self.defaults, **params})


make_lightgbm = EstimatorFactory(
    "lightgbm",
    lgb.LGBMClassifier,
    {"verbose": -1},
    learning_rate=0.1,
    zero={"boost_from_average": False},
    dart={"boosting": "dart"},
    rescaled={"sigmoid": 2},
    margin_argument="init_score",
    with_metric=lambda metric: ({}, {"eval_metric": metric}),
)
make_xgboost = EstimatorFactory(
    "xgboost",
    xgb.XGBClassifier,
    {"enable_categorical": True, "learning_rate": 0.1},
    learning_rate=0.3,
    zero={"base_score": 0.5},
    dart={"booster": "dart", "rate_drop": 0.2},
    rescaled={},
    margin_argument="base_margin",
    with_metric=lambda metric: ({"eval_metric": metric}, {}),
)
ESTIMATOR_FACTORIES = {factory.name: factory for factory in (make_lightgbm, make_xgboost)}
# One round at a negligible learning rate, so that predictions equal the init score.
ZERO_STEP_PARAMS = {"n_estimators": 1, "learning_rate": 1e-12}


def predict_raw(model, X):
    """Return raw scores from the unwrapped classifier, independently of basescore."""
    if isinstance(model, lgb.LGBMClassifier):
        return model.predict(X, raw_score=True)
    return model.predict(X, output_margin=True)


def predict_native(booster, X, raw=False, missing=np.nan, validate_features=True):
    if isinstance(booster, lgb.Booster):
        return booster.predict(X, raw_score=raw)
    matrix = xgb.DMatrix(X, missing=missing, enable_categorical=True)
    return booster.predict(matrix, output_margin=raw, validate_features=validate_features)


def fit_logistic_regression(x, y):
    """Return the slope and intercept of an unregularized logistic regression, using SciPy."""

    def compute_gradient(coefficients):
        residuals = expit(coefficients[0] * x + coefficients[1]) - y
        return residuals @ x, residuals.sum()

    return root(compute_gradient, [0.0, 0.0]).x


def make_weighted_scorer(routing):
    scorer = get_scorer("neg_log_loss")
    return scorer.set_score_request(sample_weight=True) if routing else scorer


@pytest.fixture(params=list(ESTIMATOR_FACTORIES))
def make_estimator(request):
    """Parametrize over the boosters. Tests that use this fixture are contract tests."""
    return ESTIMATOR_FACTORIES[request.param]


@pytest.fixture(scope="session")
def data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2400, 4))
    known = 1.2 * X[:, 0] - 2
    y = (rng.random(len(X)) < expit(known + 0.8 * X[:, 1] - 0.6)).astype(int)
    three = np.digitize(X[:, 0] + rng.normal(size=len(X)), [0.8, 2.2])
    weights = rng.uniform(0.5, 2, len(X)) * (1 + y)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(known=known)
    arrays = {"X": X, "y": y, "three": three, "w": weights, "known": known}
    for array in arrays.values():
        array.setflags(write=False)
    return SimpleNamespace(
        **{name: array[:1600] for name, array in arrays.items()},
        **{f"{name}_val": array[1600:] for name, array in arrays.items()},
        frame=frame[:1600],
        frame_val=frame[1600:],
    )


@pytest.fixture(scope="session")
def loans():
    return real_data.load("lending_club")
