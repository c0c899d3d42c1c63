"""Pickle one object of each type that users store, with its outputs: `python write.py NAME`.

Run it with the release's own code and dependencies. Never overwrite an existing file.
"""

import gzip
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from objectives import focal_objective
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer
from xgboost import XGBClassifier

import basescore as bs

ROW_INDICES = np.arange(300)
X = pd.DataFrame(
    {"a": np.sin(ROW_INDICES), "b": pd.Categorical(ROW_INDICES % 3), "known": np.cos(ROW_INDICES)}
)
Y = np.where((X.a + ROW_INDICES % 3 / 2 + np.sin(ROW_INDICES * 2.4)) > 1, "yes", "no")
FUNCTION_NAMES = "log_odds", "positive_rate", "log_loss", "compare_starts", "plot_constant_loss"


def make_estimators():
    """Return one unfitted estimator of each kind, keyed by name."""
    estimators = {"constant": bs.LogOddsInitEstimator(), "scorecard": bs.ScorecardInitEstimator()}
    for library, make_estimator in {
        "lightgbm": lambda **params: LGBMClassifier(
            n_estimators=3, verbose=-1, sigmoid=2, **params
        ),
        "xgboost": lambda **params: XGBClassifier(
            n_estimators=3, enable_categorical=True, **params
        ),
    }.items():
        inits = {
            "log_odds": "log_odds",
            "default": "default",
            "number": -0.5,
            "estimator": bs.LogOddsInitEstimator(),
            "offset": bs.Offset("known", check=False),
            "scorecard": bs.ScorecardInitEstimator(),
            "cross-fitted": LogisticRegression(),
            "frozen": FrozenEstimator(LogisticRegression().fit(X[::2], Y[::2])),
            "frozen scorecard": FrozenEstimator(bs.ScorecardInitEstimator().fit(X, Y)),
            "frozen wrapper": FrozenEstimator(
                bs.InitScoreClassifier(make_estimator()).fit(X[::2], Y[::2])
            ),
        }
        for name, init in inits.items():
            estimators[f"{library}, {name}"] = bs.InitScoreClassifier(
                make_estimator(), init, target_rate=0.1
            )
        estimators[f"{library}, custom"] = bs.InitScoreClassifier(
            make_estimator(objective=focal_objective)
        )
    return estimators


def fit_calibrated_models():
    """Return models with a slope, an intercept shift or damping, keyed by name."""
    three_classes = np.digitize(X.a + np.sin(ROW_INDICES * 2.4), [-0.5, 1])
    models = {}
    for booster in (LGBMClassifier(n_estimators=5, verbose=-1), XGBClassifier(n_estimators=5)):
        library = type(booster).__name__
        multiclass = bs.InitScoreClassifier(booster).fit(X, three_classes)
        timed = bs.InitScoreClassifier(booster, "scorecard").fit(X, Y, timestamps=ROW_INDICES)
        refreshed = bs.InitScoreClassifier(booster, timed.to_native()).fit(X[::3], Y[::3])
        models[f"{library}, multiclass"] = multiclass
        models[f"{library}, timestamps"] = timed
        models[f"{library}, refreshed"] = refreshed
    return models


def collect_calibration(model):
    names = ("calibration_slope_", "init_slope_", "intercept_shift_", "rate_drift_", "damping_")
    attributes = [np.ravel(getattr(model, name)) for name in names]
    return np.concatenate([*attributes, model.predict_proba(X).ravel()]).tolist()


def collect_predictions(model):
    methods = ("predict_proba", "decision_function", "predict_offset", "contributions")
    return {name: getattr(model, name)(X).tolist() for name in methods if hasattr(model, name)}


def build_fixture():
    models = {name: model.fit(X, Y) for name, model in make_estimators().items()}
    starts = ["zero", "log_odds", bs.Offset("known", check=False)]
    comparison = bs.compare_starts(LGBMClassifier(n_estimators=9, verbose=-1), X, Y, starts=starts)
    timed_comparison = bs.compare_starts(
        LGBMClassifier(n_estimators=9, verbose=-1), X, Y, timestamps=ROW_INDICES
    )
    scorer = make_scorer(bs.log_loss, response_method="predict_proba", pos_label="yes")
    table, speedup = models["scorecard"].table(), comparison.speedup("log_odds")
    return {
        "models": {name: (model, collect_predictions(model)) for name, model in models.items()},
        "calibrated models": {
            name: (model, collect_calibration(model))
            for name, model in fit_calibrated_models().items()
        },
        "timed comparison": (timed_comparison, dict(timed_comparison.rates_by_period)),
        "unfitted": make_estimators(),
        "comparison": (comparison, str(comparison)),
        "speedup": (speedup, tuple(speedup)),
        "table": (table, dict(table), str(table)),
        "scorer": (scorer, scorer(models["scorecard"], X, Y)),
        "functions": {name: getattr(bs, name) for name in FUNCTION_NAMES},
    }


if __name__ == "__main__":
    with Path(__file__).with_name(f"{sys.argv[1]}.pkl.gz").open("xb") as file:
        file.write(gzip.compress(pickle.dumps(build_fixture())))
