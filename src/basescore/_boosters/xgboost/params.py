"""The loss that XGBoost's parameters define, and the scale of its `base_score`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import xgboost as xgb
from scipy.special import expit

from basescore._math.loss import Loss, UnsupportedObjectiveError
from basescore._math.regularization import Parameter, Setting, TreeSettings, get_unset_params
from basescore._messages import warn
from basescore._typing import Array, Floats, Intercept, Kwargs

# Under these objectives `base_score` is a probability. Under all others it is a raw score.
LOGISTIC = ("binary:logistic", "reg:logistic")
SOFTMAX = ("multi:softprob", "multi:softmax")
# XGBoost silently clips a probability to this distance from 0 and from 1.
_EPSILON = 1e-6
_COLUMN_SAMPLING_PARAMS = ("colsample_bynode", "colsample_bylevel", "colsample_bytree")
# The regularization parameters, with XGBoost's defaults. The first name, the classifier's, is the
# one written. A parameter is not overridden if the user set any of its names.
_REGULARIZATION_PARAMS: dict[Setting, Parameter] = {
    "step_limit": Parameter(0, ["max_delta_step"]),
    "l2_penalty": Parameter(1, ["reg_lambda", "lambda"]),
    "min_gain": Parameter(0, ["gamma", "min_split_loss"]),
    "min_hessian": Parameter(1, ["min_child_weight"]),
    "max_one_hot": Parameter(2**32 - 1, ["max_cat_to_onehot", "max_cat_threshold"]),
    "column_fraction": Parameter(1, [*_COLUMN_SAMPLING_PARAMS, "feature_weights"]),
}


class Params(dict[str, Any]):
    """XGBoost's parameters. A value of None means unset."""

    def get_float(self, *names: str, default: float = 1.0) -> float:
        """Return the value of the first of `names` that is set, or `default`."""
        for name in names:
            if self.get(name) is not None:
                return float(self[name])
        return float(default)

    @property
    def uses_dropout(self) -> bool:
        """Whether each round shrinks some earlier trees."""
        return bool(self.get("rate_drop") or self.get("one_drop"))

    @property
    def is_linear(self) -> bool:
        """Whether the booster is a linear model, with no trees."""
        return self.get("booster") == "gblinear"

    @property
    def column_fraction(self) -> float:
        """The fraction of the columns that is sampled for a split."""
        return math.prod(self.get_float(name) for name in _COLUMN_SAMPLING_PARAMS)

    def check_supports_init(self, is_custom: bool) -> None:
        """Raise UnsupportedObjectiveError if these parameters support no init score."""
        if xgb.collective.is_distributed():
            raise UnsupportedObjectiveError(
                "In distributed training, each worker has only its local labels. Compute "
                "base_score with positive_rate(data=...)."
            )
        objective = self.get("objective")
        if is_custom and objective is None:
            return
        supported = (*LOGISTIC, "binary:logitraw", *SOFTMAX)
        if objective not in supported:
            raise UnsupportedObjectiveError(
                f"The objective {objective!r} cannot use an init score: regression, ranking and "
                f"hinge loss are unsupported. Use {', '.join(map(repr, supported))} or a callable."
            )

    def needs_biases(self, intercept: Intercept | None) -> bool:
        """Return True if `intercept` is per class under gblinear, which reads one `base_score`."""
        return self.is_linear and isinstance(intercept, np.ndarray)

    def get_tree_settings(self, n_rounds: int, arguments: Kwargs) -> TreeSettings:
        """Return the tree settings for `n_rounds` rounds.

        `arguments` are those of `xgboost.train` or of a classifier. Only early stopping is read.
        """
        unset = {} if self.is_linear else get_unset_params(_REGULARIZATION_PARAMS, self.get)
        is_forest = n_rounds == 1 and self.get_float("num_parallel_tree") > 1
        if is_forest:
            # A random forest has one round, so `max_delta_step` would bound the entire model.
            unset.pop("step_limit", None)

        callbacks = arguments.get("callbacks") or ()
        has_early_stopping = any(isinstance(item, xgb.callback.EarlyStopping) for item in callbacks)
        row_fraction = self.get_float("subsample")
        is_subsampled = row_fraction * self.column_fraction < 1
        return TreeSettings(
            unset=unset,
            learning_rate=self.get_float("eta", "learning_rate", default=0.3),
            row_fraction=row_fraction,
            is_random=self.uses_dropout or is_subsampled,
            n_rounds=n_rounds,
            stops_early=has_early_stopping or bool(arguments.get("early_stopping_rounds")),
            alters_earlier_rounds=self.is_linear or self.uses_dropout,
            # Dart supports early stopping, because its best iteration is copied.
            cannot_stop_early="gblinear" if self.is_linear else None,
            is_linear=self.is_linear,
        )

    def build_loss(self, y: Array, weights: Floats | None, is_custom: bool) -> Loss:
        """Return the loss that XGBoost trains. The caller attaches any custom objective to it."""
        n_classes = int(self.get("num_class") or 1)
        is_multiclass = n_classes > 1 if is_custom else self.get("objective") in SOFTMAX
        if is_multiclass:
            loss = Loss.from_labels(y, weights, n_scores=n_classes)
            # XGBoost's softmax uses |p - y| as its Hessian, whose expected value is 2p(1 - p):
            # https://github.com/dmlc/xgboost/blob/master/src/objective/multiclass_obj.cc
            return replace(loss, hessian_factor=2.0)
        loss = Loss.from_labels(y, weights, is_custom=is_custom)
        if is_custom:
            # XGBoost applies scale_pos_weight only in its built-in objectives.
            return loss
        return replace(loss, label_weights=(1.0, self.get_float("scale_pos_weight")))


def parse_cuda_ordinal(device: str | None) -> int | None:
    """Return the GPU index in a `device` such as "cuda" or "cuda:1", or None for any other."""
    device_type, _, ordinal = (device or "cpu").partition(":")
    if device_type not in ("cuda", "gpu"):
        return None
    # XGBoost reports an invalid ordinal itself.
    return int(ordinal) if ordinal.isdecimal() else 0


def to_base_score(intercept: Intercept, objective: str | None) -> float | list[float]:
    """Return the `base_score` for the raw score `intercept`. Warn if it is clipped."""
    if objective not in LOGISTIC:
        return intercept.tolist() if isinstance(intercept, np.ndarray) else intercept
    probability = float(expit(intercept))
    if not _EPSILON <= probability <= 1 - _EPSILON:
        warn(f"The intercept {intercept:g} was clipped to the probability limit {_EPSILON:g}.")
    return min(max(probability, _EPSILON), 1 - _EPSILON)


def convert_to_log_odds(base_score: Floats) -> Floats:
    """Return the log-odds of a logistic objective's `base_score`.

    This reproduces XGBoost's float32 arithmetic, whose rounding error is large near 1.
    """
    probability = base_score.astype(np.float32).clip(_EPSILON, 1 - _EPSILON)
    inverse_odds = 1 / probability - 1
    # Negation would give -0.0 for a probability of one half.
    return 0.0 - np.log(inverse_odds.astype(np.float64))
