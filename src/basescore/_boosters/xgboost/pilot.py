"""The pilot's boosters, for XGBoost."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import xgboost as xgb
from joblib import cpu_count

from basescore._boosters.pilot import PilotFold, PilotTrainer, compute_training_fraction
from basescore._boosters.xgboost.params import Params, parse_cuda_ordinal
from basescore._input.features import Features
from basescore._input.rows import Rows
from basescore._typing import Array, Floats, Kwargs

# The user's parameters that the pilot trains with.
_INHERITED = (
    *("max_depth", "max_leaves", "grow_policy", "max_bin", "max_delta_step", "multi_strategy"),
    *("lambda", "reg_lambda", "alpha", "reg_alpha", "gamma", "min_split_loss"),
    *("max_cat_to_onehot", "max_cat_threshold", "monotone_constraints", "interaction_constraints"),
    "device",
)
_DEFAULT_BINS = 256
_MIN_MULTICLASS_BINS = 64


@dataclass(eq=False)
class XGBoostPilotTrainer(PilotTrainer):
    """`source` returns the rows at some indices, with codes where `feature_types` has "c"."""

    params: Params
    source: Callable[[Array], Features]
    feature_types: Sequence[str]
    feature_names: Sequence[str] | None

    _n_threads: int = field(init=False)  # For each booster.
    _booster_params: Kwargs = field(init=False)
    _folds: Sequence[PilotFold] = field(init=False)
    _matrices: dict[Rows, xgb.DMatrix] = field(init=False)
    _boosters: list[xgb.Booster] = field(init=False)

    def __post_init__(self) -> None:
        self.n_features = len(self.feature_types)
        self.categorical = [index for index, kind in enumerate(self.feature_types) if kind == "c"]

    @contextmanager
    def allocate_fold_workers(self, n_folds: int) -> Iterator[int]:
        n_threads = int(self.params.get_float("nthread", "n_jobs", default=0))
        if n_threads <= 0:
            n_threads = int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or cpu_count())
        # Folds share matrices, which XGBoost copies to the GPU on first use, and one GPU.
        uses_gpu = parse_cuda_ordinal(self.params.get("device")) is not None
        n_workers = 1 if uses_gpu else min(n_threads, n_folds)
        self._n_threads = n_threads // n_workers
        yield n_workers

    def build_datasets(
        self, indices: Array, folds: Sequence[PilotFold], params: Mapping[str, float]
    ) -> None:
        given = Params(self.params, **params)
        self._booster_params = _get_fold_params(given, folds) | {"nthread": self._n_threads}
        # XGBoost compares the names in every round, and only constraints can refer to them.
        needs_names = (
            given.get("monotone_constraints") is not None
            or given.get("interaction_constraints") is not None
        )
        X = self.source(indices)
        self._folds = folds
        self._matrices = {}
        for rows in dict.fromkeys(chain.from_iterable(folds)):
            self._matrices[rows] = xgb.QuantileDMatrix(
                X.take(np.asarray(rows.indices)).native,
                label=rows.y,
                weight=rows.weights,
                base_margin=rows.offset,
                feature_names=self.feature_names if needs_names else None,
                feature_types=self.feature_types if self.categorical else None,
                enable_categorical=True,
                max_bin=self._booster_params.get("max_bin"),
                nthread=self._n_threads,
                # All are binned as the first one is.
                ref=self._matrices.get(folds[0].train),
            )

    def reset_boosters(self) -> None:
        self._boosters = [
            xgb.Booster(self._booster_params, cache=[self._matrices[rows] for rows in fold])
            for fold in self._folds
        ]

    def train_rounds(self, fold_index: int, params: Mapping[str, float], n_rounds: int) -> Floats:
        booster = self._boosters[fold_index]
        train, test = (self._matrices[rows] for rows in self._folds[fold_index])
        # `build_datasets` has set min_child_weight.
        booster.set_param({name: params[name] for name in params.keys() - {"min_child_weight"}})
        first_round = booster.num_boosted_rounds()
        for index in range(first_round, first_round + n_rounds):
            booster.update(train, index)
        return booster.predict(test, output_margin=True, validate_features=False).astype(np.float64)


def _get_fold_params(given: Params, folds: Sequence[PilotFold]) -> Kwargs:
    """Return the parameters that train log loss on the training rows of one of `folds`."""
    params = {name: given[name] for name in _INHERITED if given.get(name) is not None}
    fraction = compute_training_fraction(folds)
    params["min_child_weight"] = given.get_float("min_child_weight") * fraction
    if n_classes := folds[0].n_softmax_classes:
        params["objective"] = "multi:softprob"
        params["num_class"] = n_classes
        # On small classes, a round's time is spent on bins that their rows cannot tell apart.
        useful_bins = max(folds[0].train.count_classes().mean(), _MIN_MULTICLASS_BINS)
        params["max_bin"] = int(min(given.get_float("max_bin", default=_DEFAULT_BINS), useful_bins))
    else:
        params["objective"] = "binary:logistic"
    # The margins replace it. Unless it is set, XGBoost takes the time to estimate one.
    params["base_score"] = 0.5
    return params
