"""The parameters and callbacks that apply a `Plan` to XGBoost."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost as xgb
from xgboost.callback import TrainingCallback

from basescore._boosters.callables import RoundRecorder
from basescore._boosters.run import Plan
from basescore._boosters.xgboost.model_file import XGBoostModelJSON
from basescore._boosters.xgboost.params import Params, to_base_score
from basescore._typing import Intercept, Kwargs

# gblinear's training parameters, with their aliases.
_LINEAR_PARAMS = (
    *("eta", "learning_rate", "lambda", "reg_lambda", "alpha", "reg_alpha"),
    *("updater", "feature_selector", "top_k", "tolerance"),
)


def apply_plan(
    plan: Plan, params: Params, n_features: int
) -> tuple[Kwargs, list[TrainingCallback]]:
    """Return the parameters and callbacks that apply `plan` to a booster with `params`."""
    added_params = dict(plan.params)
    callbacks: list[TrainingCallback] = []
    if plan.stops_on_no_split:
        callbacks.append(StopOnNoSplit())
    if plan.max_rounds is not None:
        callbacks.append(StopAfterRounds(plan.max_rounds))
    if plan.intercept is None:
        return added_params, callbacks
    if params.needs_biases(plan.intercept):
        added_params["base_score"] = 0.0
        callbacks.append(LinearBiasCallback(plan.intercept, params, n_features))
    else:
        added_params["base_score"] = to_base_score(plan.intercept, params.get("objective"))
    return added_params, callbacks


@dataclass(eq=False)
class LinearBiasCallback(TrainingCallback):
    """Initializes the biases of a multiclass gblinear model with one intercept per class."""

    intercept: Intercept
    params: Mapping[str, Any]
    n_features: int

    def before_training(self, model: xgb.Booster) -> xgb.Booster:
        # XGBoost serializes a model only after a round, so one is run on a gradient of zero.
        zeros = np.zeros((1, np.size(self.intercept)))
        one_row = xgb.DMatrix(np.zeros((1, self.n_features)), feature_names=model.feature_names)
        model.boost(one_row, iteration=0, grad=zeros, hess=zeros)
        model_json = XGBoostModelJSON(model)
        model_json.model["boosted_rounds"] = 0
        model_json.add_intercept(np.asarray(self.intercept))
        model_json.load_into(model)
        # Loading a model resets its training parameters.
        names = self.params.keys() & _LINEAR_PARAMS
        model.set_param({name: self.params[name] for name in names})
        return model


class StopOnNoSplit(TrainingCallback):
    """Stops training after the first round in which no tree has a split."""

    # The split count at the last check. -1 ensures that the first check never stops training.
    _n_splits = -1

    def before_iteration(self, model: xgb.Booster, epoch: int, evals_log: object) -> bool:
        """Return True if no split was added. All other callbacks have seen the previous round."""
        # Counting is slower for a larger model, so the interval increases with `epoch`.
        interval = 1 + epoch // 100
        if epoch % interval != 0:
            return False
        n_splits_before = self._n_splits
        # XGBoost cannot read a model before its first round.
        self._n_splits = int(np.sum(list(model.get_score().values()))) if epoch else 0
        return self._n_splits == n_splits_before


@dataclass(eq=False)
class StopAfterRounds(TrainingCallback):
    """Stops training after `n_rounds` rounds."""

    n_rounds: int

    def before_iteration(self, model: xgb.Booster, epoch: int, evals_log: object) -> bool:
        return epoch >= self.n_rounds


class RestoreBestIteration(TrainingCallback):
    """Restores dart's model from its best iteration, because later rounds rescale its trees."""

    _best_model: xgb.Booster | None = None

    def before_iteration(self, model: xgb.Booster, epoch: int, evals_log: object) -> bool:
        """Copy `model` if the previous round is the best iteration."""
        if model.attr("best_iteration") == str(epoch - 1):
            self._best_model = model.copy()
        return False

    def after_training(self, model: xgb.Booster) -> xgb.Booster:
        """Return the copy, or `model` if the last round is the best iteration."""
        if self._best_model is not None and self._best_model.best_iteration == model.best_iteration:
            return self._best_model
        return model


@dataclass(eq=False)
class RecordingCallback(TrainingCallback):
    """Passes the last metric of the first validation set to `record`, after each round."""

    record: RoundRecorder

    def after_iteration(self, model: xgb.Booster, epoch: int, evals_log: Any) -> bool:
        *_, last_metric = evals_log["validation_0"].values()
        self.record(last_metric[-1])
        return False
