"""The `InitScore` subclasses, and the parser of the `init` parameter."""

import math
from numbers import Real

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from basescore._boosters import get_model, is_booster_classifier, is_native_booster
from basescore._init_scores.base import InitScore, unwrap_frozen
from basescore._init_scores.booster import PretrainedBoosterInit
from basescore._init_scores.classifier import CrossFittedInit, FrozenClassifierInit
from basescore._init_scores.constant import DefaultInit, LogOddsInit, NumericInit, ZeroInit
from basescore._init_scores.offset import Offset, OffsetInit
from basescore._init_scores.scorecard import ScorecardInit
from basescore._log_odds import LogOddsInitEstimator
from basescore._scorecard.estimator import ScorecardInitEstimator

_INIT_CLASSES_BY_NAME = {"log_odds": LogOddsInit, "zero": ZeroInit, "default": DefaultInit}


def parse_init(init: object) -> InitScore:
    """Return the unfitted `InitScore` for `init`. Raise ValueError if `init` is invalid."""
    if isinstance(init, str):
        if init == "scorecard":
            return ScorecardInit(ScorecardInitEstimator())
        if init in _INIT_CLASSES_BY_NAME:
            return _INIT_CLASSES_BY_NAME[init](init)
    if isinstance(init, LogOddsInitEstimator):
        return LogOddsInit(init)
    if isinstance(init, Offset):
        return OffsetInit(init)
    if (init_score := _parse_model(init)) is not None:
        return init_score
    if _is_numeric(init):
        return NumericInit(init)
    raise ValueError(
        "init must be 'log_odds', 'scorecard', 'zero', 'default', a finite number, an Offset, a "
        f"classifier or a trained Booster, not {init!r}."
    )


def _parse_model(init: object) -> InitScore | None:
    """Return the `InitScore` if `init` is a scorecard, a booster or a classifier, else None."""
    model = unwrap_frozen(init)
    is_frozen = isinstance(init, FrozenEstimator)
    if isinstance(model, ScorecardInitEstimator):
        return ScorecardInit(init)
    if is_frozen and is_booster_classifier(model):
        check_is_fitted(model)
        if get_model(model).is_binary:
            return PretrainedBoosterInit(init)
        return FrozenClassifierInit(init)
    if is_native_booster(model):
        return PretrainedBoosterInit(init)
    if isinstance(init, BaseEstimator) and is_classifier(init):
        return FrozenClassifierInit(init) if is_frozen else CrossFittedInit(init)
    return None


def _is_numeric(init: object) -> bool:
    """Return True if `init` is a finite number, or a sequence of them."""
    if isinstance(init, list | tuple | np.ndarray):
        return all(_is_finite_number(value) for value in init)
    return _is_finite_number(init)


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
