"""All uses of LightGBM's private attributes, for operations that have no public API.

https://github.com/microsoft/LightGBM/tree/master/python-package/lightgbm
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightgbm as lgb
import numpy as np
from sklearn.preprocessing import LabelEncoder

from basescore._boosters.lightgbm import threads
from basescore._boosters.lightgbm.params import Params
from basescore._typing import Array, Estimator, Intercept


def is_constructed(dataset: lgb.Dataset) -> bool:
    """Return True if LightGBM has binned `dataset`."""
    return dataset._handle is not None


def was_continued(dataset: lgb.Dataset) -> bool:
    """Return True if `dataset` was last used for training with an `init_model`.

    Its `init_score` is then that model's predictions, not the user's. The next call of
    `lightgbm.train` sets those scores to zero.
    """
    return dataset._predictor is not None


def take_binned_rows(dataset: lgb.Dataset, indices: Array) -> lgb.Dataset:
    """Return the binned rows of a constructed `dataset` at sorted `indices`, without raw data."""
    # `used_indices` is assigned directly, because `subset` sorts a Python list, which is slow.
    rows = dataset.subset([])
    rows.used_indices = indices  # type: ignore[assignment]
    rows.free_raw_data = True
    rows._predictor = None
    return construct_dataset(rows)


def construct_dataset(dataset: lgb.Dataset) -> lgb.Dataset:
    """Construct an internal `dataset`, with the thread count of any concurrent calls."""
    params = Params(dataset.params or {})
    requested_threads = int(params.get_float("num_threads", 0))
    with threads.lock_for_prediction(requested_threads) as n_threads:
        thread_params = threads.get_thread_params(params, requested_threads, n_threads)
        dataset.params = params | thread_params
        return dataset.construct()


def copy_dataset(dataset: lgb.Dataset) -> lgb.Dataset:
    """Return a copy of `dataset` with the same raw data and separate bins, fields and params."""
    handle = None
    if is_constructed(dataset):
        # LightGBM copies its bins only for a subset, so take a subset of all the rows.
        all_rows = take_binned_rows(dataset, np.arange(dataset.num_data()))
        handle = all_rows._handle
        # Otherwise the bins would be freed with the subset.
        all_rows._handle = None
    dataset_copy = copy.copy(dataset)
    dataset_copy._handle = handle
    dataset_copy.params = copy.copy(dataset.params)
    return dataset_copy


@contextmanager
def inject_init_score(dataset: lgb.Dataset, intercept: Intercept) -> Iterator[None]:
    """Set `init_score` to `intercept` whenever `dataset` is constructed, with any `init_model`.

    The scores cannot be set in advance. LightGBM rebuilds a data set whose parameters have changed,
    which drops a subset's `init_score`, and early construction changes what `train` accepts.
    """

    def construct_with_init_score() -> lgb.Dataset:
        # With a predictor, LightGBM would need the raw data, to compute these same scores.
        predictor = dataset._predictor
        dataset._predictor = None
        n_rows = type(dataset).construct(dataset).num_data()
        dataset._predictor = predictor
        scores = np.full((n_rows, *np.shape(intercept)), intercept)
        return dataset.set_init_score(scores)

    def set_predictor(predictor: Any) -> lgb.Dataset:
        dataset._predictor = predictor
        return dataset

    # Instance attributes shadow the methods of the class.
    hooks = {"construct": construct_with_init_score, "_set_predictor": set_predictor}
    vars(dataset).update(hooks)
    try:
        yield
    finally:
        for name in hooks:
            vars(dataset).pop(name, None)


def build_classifier(booster: lgb.Booster, template: Estimator, classes: Array) -> Estimator:
    """Return a copy of the fitted classifier `template`, with `booster` and labels `classes`."""
    classifier = copy.copy(template)
    classifier._Booster = booster
    classifier._best_iteration = 0

    objective = booster.params["objective"]
    classifier.objective = objective
    classifier._objective = objective
    classifier._other_params = Params(template._other_params).drop("objective", "sigmoid")

    classifier._le = LabelEncoder().fit(classes)
    classifier._classes = classes
    classifier._class_map = {label: code for code, label in enumerate(classes)}
    return classifier
