"""Callbacks for LightGBM, which runs them after each round in ascending `order`.

`order` must be an instance attribute, because LightGBM overrides a class attribute:
https://github.com/microsoft/LightGBM/blob/master/python-package/lightgbm/engine.py
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import lightgbm as lgb
import numpy as np
from lightgbm.callback import CallbackEnv, EarlyStopException

from basescore._boosters.callables import RoundRecorder
from basescore._boosters.lightgbm.model import capture_predictions
from basescore._boosters.lightgbm.model_file import LightGBMModelFile, Tree, read_field
from basescore._boosters.lightgbm.params import LOG_LOSS, Params
from basescore._boosters.run import Plan
from basescore._typing import Floats, Intercept

type Callback = Callable[[CallbackEnv], None]
# A round's `evaluation_result_list`, whose entries begin with (set name, metric name, value).
type _Results = list[Any]


def apply_plan(
    plan: Plan, params: Params, needs_init_score: bool
) -> tuple[list[Callback], InterceptCallback | None]:
    """Return the callbacks that, with `plan.params`, apply `plan` to a booster with `params`.

    If an `InterceptCallback` is returned, the caller sets its intercept as every data set's
    `init_score`. None is returned for LightGBM's default intercept, unless `needs_init_score`.
    """
    callbacks: list[Callback] = [StopOnNoSplit()] if plan.stops_on_no_split else []
    if plan.max_rounds is not None:
        callbacks.append(StopAfterRounds(plan.max_rounds))
    if plan.intercept is None:
        return callbacks, None
    is_default = plan.loss is not None and params.is_default_intercept(plan.intercept, plan.loss)
    if is_default and not needs_init_score:
        return callbacks, None
    return callbacks, InterceptCallback(plan.intercept, is_deferred=params.is_dart)


@dataclass(eq=False)
class InterceptCallback:
    """Stores the intercept in the model, because LightGBM never saves `init_score`.

    It updates the leaves after the first round, so that other callbacks see and save a model that
    predicts correctly. In two cases the update is deferred to `finalize_model`: dart would shrink
    the updated leaves, and a linear leaf cannot be modified during training.
    """

    intercept: Intercept
    is_deferred: bool
    _first_round: list[Tree] | None = None  # Set after the intercept is added.

    def __post_init__(self) -> None:
        self.order = -np.inf

    def __call__(self, env: CallbackEnv) -> None:
        self.update_leaves(_get_booster(env))

    def update_leaves(self, booster: lgb.Booster) -> None:
        """Add the intercept to the first round's leaves, unless already added or deferred."""
        if self.is_deferred or self._first_round is not None:
            return
        first_round = LightGBMModelFile.from_booster(booster, rounds=1)
        if first_round.is_linear:
            self.is_deferred = True
            return
        first_round.add_intercept(self.intercept)
        for index, tree in enumerate(first_round.trees):
            for leaf, value in enumerate(read_field(tree, "leaf_value").tolist()):
                booster.set_leaf_output(index, leaf, value)
        self._first_round = first_round.trees

    def finalize_model(self, booster: lgb.Booster) -> LightGBMModelFile:
        """Return the model file of `booster`, with the intercept stored as LightGBM stores it."""
        model_file = LightGBMModelFile.from_booster(booster)
        if self._first_round is None:
            model_file.add_intercept(self.intercept)
            return model_file
        # The leaves include the intercept. These two fields cannot be set during training.
        for tree, updated_tree in zip(model_file.trees, self._first_round, strict=False):
            tree["internal_value"] = updated_tree["internal_value"]
            tree["shrinkage"] = updated_tree["shrinkage"]
        return model_file


class CVInterceptCallback:
    """Runs an `InterceptCallback` for each fold of `lightgbm.cv`."""

    def __init__(self) -> None:
        self.order = -np.inf
        # One per fold, in order. None for a fold that uses LightGBM's default intercept.
        self.fold_callbacks: list[InterceptCallback | None] = []

    def __call__(self, env: CallbackEnv) -> None:
        folds = cast(lgb.CVBooster, env.model)
        for callback, booster in zip(self.fold_callbacks, folds.boosters, strict=True):
            if callback is not None:
                callback.update_leaves(booster)

    def finalize_model(self, folds: lgb.CVBooster) -> None:
        """Reload each booster of `folds` in place, with its intercept."""
        for callback, booster in zip(self.fold_callbacks, folds.boosters, strict=True):
            if callback is not None:
                booster.model_from_string(str(callback.finalize_model(booster)))
                booster.free_dataset()


class StopOnNoSplit:
    """Stops training at the first round in which no tree has a split."""

    def __init__(self) -> None:
        self.order = np.inf
        self._n_rounds_kept = 0

    def __call__(self, env: CallbackEnv) -> None:
        # LightGBM discards a round that has no split, so the round count does not increase.
        n_rounds_kept = _get_booster(env).current_iteration()
        if n_rounds_kept == self._n_rounds_kept:
            # -1 leaves `best_iteration` unset, as if training had completed.
            raise EarlyStopException(best_iteration=-1, best_score=_get_results(env))
        self._n_rounds_kept = n_rounds_kept


class StopAfterRounds:
    """Stops training after `n_rounds` rounds."""

    def __init__(self, n_rounds: int) -> None:
        self.order = np.inf
        self._n_rounds = n_rounds

    def __call__(self, env: CallbackEnv) -> None:
        if env.iteration + 1 - env.begin_iteration >= self._n_rounds:
            raise EarlyStopException(best_iteration=-1, best_score=_get_results(env))


class TrainingProbaRecorder:
    """Records the training rows' probabilities after the last round, if training reaches it.

    Predicting them again would take up to half as long as training.
    """

    def __init__(self) -> None:
        self.order = np.inf
        # Keyed by the number of rounds in the model, which early stopping may then reduce.
        self.proba_by_round: dict[int, Floats] = {}

    def __call__(self, env: CallbackEnv) -> None:
        if env.iteration + 1 == env.end_iteration:
            booster = _get_booster(env)
            proba = capture_predictions(booster.eval_train)
            self.proba_by_round[booster.current_iteration()] = proba


class SingleSetEarlyStopping:
    """Runs `lightgbm.early_stopping` on the validation set `set_name`. Others are only logged."""

    def __init__(self, set_name: str, early_stopping: Any) -> None:
        self.order = early_stopping.order
        self._set_name = set_name
        self._early_stopping = early_stopping
        self._history: list[_Results] = []

    def __call__(self, env: CallbackEnv) -> None:
        results = _get_results(env)
        self._history.append(results)
        set_results = [result for result in results if result[0] == self._set_name]
        try:
            self._early_stopping(replace(env, evaluation_result_list=set_results))
        except EarlyStopException as stop:
            # `best_score` must include every validation set.
            stop.best_score = self._history[stop.best_iteration]
            raise


class LogLossOrderCallback:
    """Moves log loss first in each set's results, because LightGBM lists callable metrics last."""

    def __init__(self) -> None:
        self.order = -np.inf

    def __call__(self, env: CallbackEnv) -> None:
        results = _get_results(env)
        set_names = [result[0] for result in results]

        def get_sort_key(result: tuple[Any, ...]) -> tuple[int, bool]:
            set_name, metric_name = result[:2]
            return set_names.index(set_name), metric_name not in LOG_LOSS

        results.sort(key=get_sort_key)


def make_recording_callback(record: RoundRecorder) -> Callback:
    """Return a callback that records the last metric on the last validation set."""

    def record_round(env: CallbackEnv) -> None:
        last_result = _get_results(env)[-1]
        record(last_result[2])

    return record_round


def _get_booster(env: CallbackEnv) -> lgb.Booster:
    """Return the model in training. Not valid in `lightgbm.cv`."""
    return cast(lgb.Booster, env.model)


def _get_results(env: CallbackEnv) -> _Results:
    """Return the round's results, which are None only in a `before_iteration` callback."""
    return cast(_Results, env.evaluation_result_list)
