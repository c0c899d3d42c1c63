"""Read-only access to a user's `lightgbm.Dataset`.

Constructing a data set fixes its bins and may free its raw data, so only copies are constructed. A
subset has `used_indices`, which are row indices into its `reference`. A validation set may also
have a `reference`, from which it takes only the bins.
"""

import copy
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightgbm as lgb
import numpy as np

from basescore._boosters.callables import reshape_derivatives
from basescore._boosters.lightgbm import internals
from basescore._boosters.lightgbm.internals import is_constructed, was_continued
from basescore._boosters.lightgbm.params import Params
from basescore._boosters.lightgbm.pilot import LightGBMPilotTrainer
from basescore._input.feature_constraints import resolve_column_indices
from basescore._input.features import NO_FEATURES, Features
from basescore._input.weights import WeightColumn, round_to_float32
from basescore._math.loss import Derivatives, Loss, UnsupportedObjectiveError
from basescore._typing import Array, Floats, Intercept, Kwargs


def has_init_score(dataset: lgb.Dataset) -> bool:
    """Return True if the user set an `init_score` on `dataset` or on its parent."""
    if was_continued(dataset):
        return False
    if is_constructed(dataset):
        return dataset.get_field("init_score") is not None
    if dataset.init_score is not None:
        return True
    parent = _get_parent(dataset)
    return parent is not None and has_init_score(parent)


def get_labels_and_weights(dataset: lgb.Dataset, params: Params) -> tuple[Array, Any]:
    """Return the labels, of shape (n_rows,), and the unvalidated weights or None."""
    if is_constructed(dataset):
        y = np.asarray(dataset.get_field("label")).ravel()
        return y, dataset.get_field("weight")
    if (parent := _get_parent(dataset)) is not None:
        y, weights = get_labels_and_weights(parent, params)
        indices = np.asarray(dataset.used_indices)
        if weights is not None:
            weights = np.asarray(weights)[indices]
        return y[indices], weights
    if dataset.label is None:
        # The labels are in a file, which LightGBM reads when it constructs the data set.
        return get_labels_and_weights(_construct_copy(dataset, params), params)
    y = np.asarray(dataset.label, dtype=np.float32).ravel()
    return y, dataset.weight


def take_raw_rows(dataset: lgb.Dataset, indices: Array | slice) -> Features:
    """Return the rows of the raw data at `indices`, or no features if it is a file or was freed."""
    if (parent := _get_parent(dataset)) is not None:
        return take_raw_rows(parent, np.asarray(dataset.used_indices)[indices])
    if dataset.data is None or isinstance(dataset.data, str | Path):
        return NO_FEATURES
    return Features(dataset.data).take(indices)


def count_columns(dataset: lgb.Dataset, params: Params) -> int:
    """Return the number of features. A copy of `dataset` is constructed only as a fallback."""
    shape = _get_raw_shape(dataset)
    if len(shape) == 2:
        return int(shape[1])
    if dataset.reference is not None and not is_constructed(dataset):
        return count_columns(dataset.reference, params)
    return _construct_copy(dataset, params).num_feature()


def build_loss(dataset: lgb.Dataset, params: Kwargs) -> Loss:
    """Return the training loss of `params` on `dataset`, or raise UnsupportedObjectiveError."""
    # The main name takes precedence over an alias even if its value is None.
    has_null_objective = "objective" in params and params["objective"] is None
    resolved = Params() if has_null_objective else Params(params)
    resolved.check_supports_init()
    objective = resolved.get_value("objective")
    if callable(objective):
        # A custom objective reads its labels from a constructed data set.
        dataset = _construct_copy(dataset, resolved)
        if dataset.get_group() is not None:
            raise UnsupportedObjectiveError("train_set has query groups. Ranking is not supported.")

    y, input_weights = get_labels_and_weights(dataset, resolved)
    weights = WeightColumn(input_weights, len(y), "weight").get_validated()
    loss = resolved.build_loss(y, round_to_float32(weights))
    if not callable(objective):
        return loss

    def compute_derivatives(raw_scores: Floats) -> Derivatives:
        return reshape_derivatives(raw_scores, objective(raw_scores, dataset), order="F")

    return replace(loss, custom_objective=compute_derivatives)


def make_pilot_trainer(dataset: lgb.Dataset, params: Params) -> LightGBMPilotTrainer:
    """Return a pilot trainer that samples the raw rows of `dataset`, or else its binned rows."""
    is_full_matrix = len(_get_raw_shape(dataset)) == 2 and dataset.used_indices is None
    if is_full_matrix and not is_constructed(dataset):
        return _make_raw_data_trainer(dataset, params)
    return _make_binned_trainer(_construct_copy(dataset, params), params)


def copy_with_init_score(
    datasets: list[lgb.Dataset], intercept: Intercept, cleanup: ExitStack
) -> list[lgb.Dataset]:
    """Return copies of `datasets` whose `init_score` is `intercept` until `cleanup` closes."""
    copies = copy_datasets(datasets)
    for dataset in copies:
        cleanup.enter_context(internals.inject_init_score(dataset, intercept))
    return copies


def copy_datasets(datasets: list[lgb.Dataset]) -> list[lgb.Dataset]:
    """Return copies of `datasets` that can be trained on without changing the originals.

    The copies reference each other as the originals do. A data set that is listed twice is copied
    once, because LightGBM detects the training set among the validation sets by identity.
    """
    copies: dict[int, lgb.Dataset] = {}

    def copy_once(dataset: lgb.Dataset) -> lgb.Dataset:
        if id(dataset) in copies:
            return copies[id(dataset)]
        dataset_copy = internals.copy_dataset(dataset)
        copies[id(dataset)] = dataset_copy
        reference = dataset_copy.reference
        # Any other reference is already constructed, so training does not modify it.
        if reference is not None and (reference in datasets or not is_constructed(reference)):
            dataset_copy.reference = copy_once(reference)
        return dataset_copy

    return [copy_once(dataset) for dataset in datasets]


def _make_raw_data_trainer(dataset: lgb.Dataset, params: Params) -> LightGBMPilotTrainer:
    X = Features(dataset.data)
    # A string can only be "auto".
    names = X.column_names if isinstance(dataset.feature_name, str) else dataset.feature_name
    declared = params.get_categorical_columns(dataset.categorical_feature)
    declared_indices = resolve_column_indices(declared, names, "categorical_feature")
    return LightGBMPilotTrainer(
        params=params,
        source=X.with_categories(X.categories).take_numeric,
        n_features=X.shape[1],
        categorical=declared_indices or X.unordered_category_indices,
    )


def _make_binned_trainer(binned: lgb.Dataset, params: Params) -> LightGBMPilotTrainer:
    # Construction writes the categorical column indices into the parent data set's parameters.
    parent = binned if binned.used_indices is None else binned.reference
    categorical: list[Any] = []
    if parent is not None:
        categorical = Params(parent.params or {}).get_categorical_columns()

    def take_rows(indices: Array) -> Features:
        return Features(internals.take_binned_rows(binned, indices))

    return LightGBMPilotTrainer(
        params=params, source=take_rows, n_features=binned.num_feature(), categorical=categorical
    )


def _get_parent(dataset: lgb.Dataset) -> lgb.Dataset | None:
    """Return the parent of `dataset`, or None if it is not a subset."""
    if dataset.used_indices is None:
        return None
    return dataset.reference


def _get_raw_shape(dataset: lgb.Dataset) -> tuple[int, ...]:
    """Return the shape of the raw data, or () if it is a file or a list, or has been freed."""
    return getattr(dataset.data, "shape", ())


def _construct_copy(dataset: lgb.Dataset, params: Params) -> lgb.Dataset:
    """Return `dataset` if it is constructed, or else a copy constructed with `params`."""
    if is_constructed(dataset):
        return dataset
    merged = {**(dataset.params or {}), **params.drop("objective")}
    dataset_copy = copy.copy(dataset)
    dataset_copy.params = copy.deepcopy(merged)
    # `lightgbm.train` also replaces a custom objective with "none".
    objective = params.get_value("objective")
    dataset_copy.params["objective"] = "none" if callable(objective) else objective
    if dataset.reference is not None:
        dataset_copy.reference = _construct_copy(dataset.reference, params)
    return internals.construct_dataset(dataset_copy)
