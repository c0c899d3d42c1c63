"""The stored format: a public class's name, a version, and plain data.

A pickle names no private module, so code can move without breaking users' saved models.
"""

import sys
from dataclasses import fields
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar, SupportsIndex

import numpy as np
from sklearn.frozen import FrozenEstimator

FORMAT = 5
KIND = "basescore kind"

# Removed modules that old pickles import. The other modules that they import still exist.
_REMOVED_MODULES = [
    *("_bins", "_comparison", "_constant", "_offset", "_report", "_row_start"),
    *("_math.log_loss", "_math.log_odds", "_compare.constant_loss"),
]


class PickledAsDict:
    """A private dataclass, which is stored as a dict of its fields under the name `kind`."""

    kind: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]
    _by_kind: ClassVar[dict[str, type[PickledAsDict]]] = {}

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            PickledAsDict._by_kind[cls.kind] = cls


class Versioned:
    """A public class, whose pickles carry a format number and are migrated as they are loaded."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        reduced = super().__reduce_ex__(max(int(protocol), 2))
        if not _is_basescore_class(type(self)):
            # A user's subclass is found under its own name.
            return reduced
        return (*reduce_by_public_name(self), *reduced[2:])

    def __getstate__(self) -> dict[str, Any]:
        state = {name: _pack_value(value) for name, value in vars(self).items()}
        return {"_format": FORMAT} | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_format", 1)
        if version > FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was saved by a newer basescore. Upgrade to load it."
            )
        class_name = next(filter(_is_basescore_class, type(self).__mro__)).__name__
        migrations = (migrate_from_0_1, migrate_from_0_2, migrate_from_0_3, migrate_from_0_4)
        for migrate in migrations[version - 1 :]:
            migrate(class_name, state)
        vars(self).update({name: _unpack_value(value) for name, value in state.items()})


def reduce_by_public_name(
    instance: object, *arguments: object
) -> tuple[object, tuple[object, ...]]:
    """Return the call that reconstructs `instance` without naming the module of its class."""
    restore = sys.modules["basescore"]._restore
    return restore, (type(instance).__name__, *arguments)


def _is_basescore_class(cls: type) -> bool:
    return cls.__module__.startswith("basescore.")


def _pack_value(value: object) -> object:
    if isinstance(value, PickledAsDict):
        state = {field.name: getattr(value, field.name) for field in fields(value)}
        return {KIND: value.kind, **state}
    if type(value) is list:
        return [_pack_value(item) for item in value]
    return value


def _unpack_value(value: object) -> object:
    if type(value) is dict and KIND in value:
        field_values = dict(value)
        return PickledAsDict._by_kind[field_values.pop(KIND)](**field_values)
    if type(value) is list:
        return [_unpack_value(item) for item in value]
    return value


class _RemovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name in ("RowStart", "Intervals", "Categories"):
            return SimpleNamespace
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(sys.modules["basescore"], name)


for _name in _REMOVED_MODULES:
    sys.modules[f"basescore.{_name}"] = _RemovedModule(f"basescore.{_name}")


def migrate_from_0_4(class_name: str, state: dict[str, Any]) -> None:
    """Convert `state` in place from the format of 0.4.0 to the current one."""
    if class_name == "InitScoreClassifier" and "estimator_" in state:
        _rename_keys(state, _start="_init_score", _levels="_categories")
        state |= {"_is_sparse": None, "damping_": 1.0, "rate_drift_": 0.0}
        state["regularization_path_"] = sys.modules["basescore"].Table(("strength", "loss"), [])
        state["_init_score"] = dict(state["_init_score"])
        _rename_keys(
            state["_init_score"],
            position="column_index",
            levels="categories",
            card="scorecard",
            centre="center",
        )
    if class_name == "ScorecardInitEstimator" and "_bins" in state:
        _rename_keys(state, _tallies="_bin_statistics", _used="_used_features")
        state["_bins"] = [dict(bins) for bins in state["_bins"]]
        for bins in state["_bins"]:
            _rename_keys(bins, position="bin_indices")


def _rename_keys(state: dict[str, Any], **new_names: str) -> None:
    """Rename, in place, each key of `state` that is in `new_names`."""
    for old_name in new_names.keys() & state.keys():
        state[new_names[old_name]] = state.pop(old_name)


def migrate_from_0_3(class_name: str, state: dict[str, Any]) -> None:
    """Convert `state` in place from the format of 0.3.0 to that of 0.4.0."""
    if class_name == "InitScoreClassifier" and "estimator_" in state:
        # The regularization strength was either 1 or 0.
        is_regularized = state["added_params_"].keys() - {"max_delta_step"}
        state["regularization_strength_"] = 1.0 if is_regularized else 0.0


def migrate_from_0_2(class_name: str, state: dict[str, Any]) -> None:
    """Convert `state` in place from the format of 0.2.0 to that of 0.3.0."""
    if class_name == "InitScoreClassifier":
        state |= {"regularize": "auto", "max_class_ratio": None}
        if "estimator_" in state:
            limit = state.pop("max_step_")
            state["added_params_"] = {} if limit is None else {"max_delta_step": limit}
            if state["_levels"]:
                # Only the categories of pandas frames were stored.
                state["_levels"] = {i: values or None for i, values in state["_levels"].items()}
    if class_name == "ScorecardInitEstimator" and "_reading" in state:
        state["_used"] = [index for index, points in enumerate(state["points_"]) if points.any()]
        encoding = state.pop("_reading")
        encoding["negative_codes_are_missing"] = encoding.get("unseen_is_missing", False)
        state["_encoding"] = encoding
    if class_name == "StartComparison":
        state["added_params"] = {}


def migrate_from_0_1(class_name: str, state: dict[str, Any]) -> None:
    """Convert `state` in place from 0.1.0, which held private objects, to the format of 0.2.0."""
    if class_name == "InitScoreClassifier" and "_row_start" in state:
        state["_start"] = _convert_row_start(state.pop("_row_start"), state["init_"])
        state["_scale"] = state.pop("_sigmoid")
        state |= {"max_step_": None, "_levels": None, "calibration_slope_": 1.0}
    if class_name == "Offset":
        state["check"] = True
    if class_name == "Table":
        state["_exact"] = ()
    if class_name == "ScorecardInitEstimator":
        state |= dict.fromkeys(["monotonic_cst", "categorical_features", "missing_values"])
    if class_name == "ScorecardInitEstimator" and "_bins" in state:
        state["_reading"] = {KIND: "reading", "precision": "float64"}
        # Row counts and event rates were not stored.
        state["_tallies"] = [np.array([s * np.nan, s, s * np.nan]) for s in state.pop("_shares")]
        state["_bins"] = [
            {KIND: "intervals" if hasattr(bins, "edges") else "categories", **vars(bins)}
            for bins in state["_bins"]
        ]


def _convert_row_start(old: SimpleNamespace | None, init: object) -> dict[str, Any]:
    """Return the packed `InitScore` that is equivalent to a `RowStart` of 0.1.0."""
    if old is None:
        # Once fitted, all constant init scores behave the same.
        return {KIND: "best constant", "init": init}
    state = {"init": old.init, "slope": old.slope}
    if old.position is not None:
        return {KIND: "offset", **state, "bounds": old.bounds, "position": old.position}
    model = init.estimator if isinstance(init, FrozenEstimator) else init
    if isinstance(model, sys.modules["basescore"].ScorecardInitEstimator):
        return {KIND: "scorecard", **state, "card": model}
    kind = "cross-fitted" if old.clip else "frozen"
    return {KIND: kind, **state, "bounds": old.bounds, "positive": old.positive}
