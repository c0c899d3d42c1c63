"""One adapter package per supported library, and the lookup of an object's adapter."""

import sys
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from basescore._boosters.model import Model
from basescore._boosters.settings import BoosterSettings
from basescore._typing import Estimator

# Module name to class name. Each adapter package is named after its library.
_CLASSIFIERS = {"lightgbm": "LGBMClassifier", "xgboost": "XGBClassifier"}
_NATIVE_BOOSTERS = dict.fromkeys(_CLASSIFIERS, "Booster")
_DASK_CLASSIFIERS = {"lightgbm.dask": "DaskLGBMClassifier", "xgboost.dask": "DaskXGBClassifier"}


def get_settings(estimator: Estimator, fit_params: Mapping[str, object]) -> BoosterSettings:
    """Return the settings of `estimator` and `fit_params`. Raise TypeError if unsupported."""
    # Dask comes first, because a Dask classifier may be a subclass of the local one.
    if adapter := _find_adapter(estimator, _DASK_CLASSIFIERS):
        settings_type = adapter.DaskSettings
    elif adapter := _find_adapter(estimator, _CLASSIFIERS):
        settings_type = adapter.Settings
    else:
        supported = " or ".join(f"{library}.{name}" for library, name in _CLASSIFIERS.items())
        raise TypeError(
            f"estimator must be a {supported}, not a {type(estimator).__name__}. Put preprocessing "
            "in a Pipeline around InitScoreClassifier; for GradientBoostingClassifier, use "
            "init=LogOddsInitEstimator()."
        )
    settings: BoosterSettings = settings_type.from_estimator(estimator, fit_params)
    return settings


def get_model(booster: object, **options: Any) -> Model:
    """Return the `Model` of a fitted classifier, or of a native Booster with `options` fields."""
    model_type = get_model_type(booster)
    if is_native_booster(booster):
        return model_type(booster, **options)
    return model_type.from_estimator(booster)


def get_model_type(booster: object) -> type[Model]:
    """Return the `Model` subclass for `booster`, which is a classifier or a native Booster."""
    adapter = _find_adapter(booster, _CLASSIFIERS) or _find_adapter(booster, _NATIVE_BOOSTERS)
    assert adapter is not None, "Only a supported library's classifier or Booster has a Model."
    model_type: type[Model] = adapter.Settings.model_type
    return model_type


def get_classifier_settings(params: object, classifier: type[Estimator]) -> BoosterSettings | None:
    """Return the settings of a classifier or its `get_params()`, or None for native `params`."""
    # Both libraries' classifiers have `importance_type`, which is not a native parameter.
    if isinstance(params, Mapping) and "importance_type" in params:
        return get_settings(classifier(**params), fit_params={})
    if hasattr(params, "get_params"):
        return get_settings(params, fit_params={})
    return None


def is_booster_classifier(candidate: object) -> bool:
    """Return True if `candidate` is a supported library's classifier."""
    return _find_adapter(candidate, _CLASSIFIERS) is not None


def is_native_booster(candidate: object) -> bool:
    """Return True if `candidate` is a supported library's Booster."""
    return _find_adapter(candidate, _NATIVE_BOOSTERS) is not None


def _find_adapter(candidate: object, classes: Mapping[str, str]) -> ModuleType | None:
    """Return the `settings` module for `candidate`, or None if its type is not in `classes`."""
    for module_name, class_name in classes.items():
        # An instance can exist only if its library is loaded, so no library is imported here.
        module = sys.modules.get(module_name)
        if module is not None and isinstance(candidate, getattr(module, class_name)):
            library = module_name.partition(".")[0]
            return import_module(f"{__name__}.{library}.settings")
    return None
