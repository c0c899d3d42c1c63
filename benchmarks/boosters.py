"""Booster factories (default parameters, no logging, categorical support) and loss helpers."""

from functools import partial

import lightgbm as lgb
import numpy as np
import xgboost as xgb
from scipy.special import logit
from sklearn.model_selection import StratifiedKFold

from basescore import log_loss, log_odds

BOOSTERS = {
    "LightGBM": partial(lgb.LGBMClassifier, verbose=-1),
    "XGBoost": partial(xgb.XGBClassifier, enable_categorical=True),
}


def predict_raw(model, X):
    """Return any classifier's raw scores, which do not saturate as its probabilities do."""
    if isinstance(model, lgb.LGBMClassifier):
        return model.predict(X, raw_score=True)
    if isinstance(model, xgb.XGBClassifier):
        return model.predict(X, output_margin=True)
    if hasattr(model, "decision_function"):
        return model.decision_function(X)
    return logit(model.predict_proba(X)[:, 1])


def split_two_folds(X, y):
    """Return two ((X, y), (X, y)) pairs, in which each half is held out once."""
    splits = StratifiedKFold(2, shuffle=True, random_state=0).split(X, y)
    return [[(X.iloc[indices], y[indices]) for indices in split] for split in splits]


def compute_relative_loss(model, X, y):
    """Return a fitted model's log loss divided by that of the optimal constant model."""
    model_loss = log_loss(y, raw=predict_raw(model, X))
    return model_loss / log_loss(y, raw=np.full(len(y), log_odds(y)))


def compute_held_out_loss(fit, folds):
    """Return the mean relative loss over `folds` of the model that `fit(X, y)` returns."""
    return np.mean([compute_relative_loss(fit(*train), *test) for train, test in folds])
