"""The pilot's boosters, for LightGBM."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

import lightgbm as lgb
import numpy as np
from scipy.special import logit

from basescore._boosters.lightgbm import threads
from basescore._boosters.lightgbm.internals import take_binned_rows
from basescore._boosters.lightgbm.model import capture_predictions, convert_input
from basescore._boosters.lightgbm.params import Params
from basescore._boosters.pilot import PilotFold, PilotTrainer, compute_training_fraction
from basescore._input.features import Features
from basescore._input.rows import Rows
from basescore._typing import Array, Floats, Kwargs

# The parameters that change along the path.
_VARYING = (
    *("learning_rate", "lambda_l2", "min_gain_to_split", "max_cat_to_onehot"),
    "feature_fraction_bynode",
)
# The user's parameters that the pilot trains with. `device_type` is omitted, so it runs on the CPU.
# The CUDA split finder's `ResetConfig` does not read `feature_fraction_bynode`, which changes along
# the path, and the CUDA learner silently ignores `max_depth`:
# https://github.com/microsoft/LightGBM/blob/master/src/treelearner/cuda/cuda_best_split_finder.cpp
# https://github.com/lightgbm-org/LightGBM/issues/6969
_INHERITED = (
    *("num_leaves", "max_depth", "path_smooth", "lambda_l1", "max_delta_step", "max_cat_threshold"),
    *("cat_l2", "monotone_constraints", "interaction_constraints", "feature_contri", "num_threads"),
    *_VARYING,
)
# Those that it bins the sample with.
_BINNING = ("max_bin", "max_bin_by_feature", "min_data_in_bin", "use_missing", "zero_as_missing")
# Minimum numbers of rows, with LightGBM's defaults. A category with fewer rows than `cat_smooth`
# is left out of every partition split.
_MIN_ROWS = {"min_data_in_leaf": 20, "min_data_per_group": 100, "cat_smooth": 10}
# Without `force_col_wise`, LightGBM times two ways of building histograms for every new booster.
_FIXED_PARAMS = {"metric": "None", "verbosity": -1, "force_col_wise": True}


@dataclass(eq=False)
class LightGBMPilotTrainer(PilotTrainer):
    """`source` returns the rows at some indices: numbers, or a `Dataset` if only bins remain."""

    params: Params
    source: Callable[[Array], Features]
    n_features: int
    categorical: Sequence[int]

    _booster_params: Kwargs = field(init=False)
    _can_split: bool = field(init=False)  # False if binning has dropped every column.
    _folds: Sequence[PilotFold] = field(init=False)
    _datasets: dict[Rows, lgb.Dataset] = field(init=False)
    _boosters: list[lgb.Booster] = field(init=False)

    @contextmanager
    def allocate_fold_workers(self, n_folds: int) -> Iterator[int]:
        n_threads = threads.resolve_thread_count(
            int(self.params.get_float("num_threads", 0)) or None
        )
        n_workers = min(n_threads, n_folds)
        with threads.lock_for_fit(n_threads // n_workers) as threads_per_booster:
            self.params = self.params.override({"num_threads": threads_per_booster})
            try:
                yield n_workers
            finally:
                _restore_logging(self.params)

    def build_datasets(
        self, indices: Array, folds: Sequence[PilotFold], params: Mapping[str, float]
    ) -> None:
        given = self.params.override(params)
        self._booster_params = _get_fold_params(given, folds)
        sample = self.source(indices).native
        if not isinstance(sample, lgb.Dataset):
            sample = lgb.Dataset(
                convert_input(sample),
                # Each fold sets its own labels.
                label=np.zeros(len(indices)),
                params=given.select(*_BINNING) | self._booster_params,
                categorical_feature=list(self.categorical),
            )
        sample.construct()
        self._can_split = any(sample.feature_num_bin(index) for index in range(self.n_features))
        self._folds = folds
        all_rows = dict.fromkeys(chain.from_iterable(folds))
        self._datasets = {rows: _take_dataset(sample, rows) for rows in all_rows}

    def _count_column_categories(self, X: Features, index: int) -> int:
        if isinstance(X.native, lgb.Dataset):
            return X.native.feature_num_bin(index)
        return super()._count_column_categories(X, index)

    def reset_boosters(self) -> None:
        self._boosters = [
            lgb.Booster(self._booster_params, self._datasets[train]).add_valid(
                self._datasets[test], "test"
            )
            for train, test in self._folds
        ]

    def train_rounds(self, fold_index: int, params: Mapping[str, float], n_rounds: int) -> Floats:
        if not self._can_split:
            # With no columns, LightGBM raises if its parameters change.
            return np.asarray(self._folds[fold_index].test.offset)
        booster = self._boosters[fold_index]
        booster.reset_parameter(Params(params).select(*_VARYING) | _FIXED_PARAMS)
        for _ in range(n_rounds):
            booster.update()
        limits = np.finfo(np.float64)
        proba = capture_predictions(booster.eval_valid).clip(limits.tiny, 1 - limits.epsneg)
        return np.asarray(np.log(proba) if proba.ndim == 2 else logit(proba))


def _get_fold_params(given: Params, folds: Sequence[PilotFold]) -> Kwargs:
    """Return the parameters that train log loss on the training rows of one of `folds`."""
    params = given.select(*_INHERITED) | _FIXED_PARAMS
    fraction = compute_training_fraction(folds)
    for name, default in _MIN_ROWS.items():
        params[name] = math.ceil(given.get_float(name, default) * fraction)
    params["min_sum_hessian_in_leaf"] = given.get_float("min_sum_hessian_in_leaf", 1e-3) * fraction
    if n_classes := folds[0].n_softmax_classes:
        params["objective"] = "multiclass"
        params["num_class"] = n_classes
    else:
        params["objective"] = "cross_entropy"
    return params


def _take_dataset(sample: lgb.Dataset, rows: Rows) -> lgb.Dataset:
    """Return some `rows` of the binned `sample`, with their labels, weights and init scores."""
    dataset = take_binned_rows(sample, np.asarray(rows.indices))
    dataset.set_field("label", rows.y.astype(np.float32))
    dataset.set_field("weight", rows.weights)
    dataset.set_field("init_score", rows.offset)
    return dataset


def _restore_logging(params: Params) -> None:
    """Restore LightGBM's default log level, unless the user's `params` will set one.

    The level outlives the pilot's boosters, and changes only when a call passes `verbosity`:
    https://github.com/microsoft/LightGBM/blob/master/src/io/config.cpp
    """
    if params.get_value("verbosity") is not None:
        return
    # Any such call will do. This table has enough rows that binning it gives no warning.
    table = np.arange(60.0).reshape(-1, 1)
    lgb.Dataset(table, params={"verbosity": 1} | params.select("num_threads")).construct()
