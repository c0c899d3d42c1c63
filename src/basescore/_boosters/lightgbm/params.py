"""LightGBM's parameter resolution, and the loss that the parameters define."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from basescore._input.labels import compute_class_totals
from basescore._log_odds import compute_class_prior
from basescore._math.loss import Loss, UnsupportedObjectiveError
from basescore._math.regularization import Parameter, Setting, TreeSettings, get_unset_params
from basescore._typing import Array, Floats, Intercept, Kwargs

# The aliases of each main name, in LightGBM's order of precedence: the main name, then the shorter
# alias, then alphabetical order.
_ALIASES = {
    "objective": ("app", "loss", "application", "objective_type"),
    "boosting": ("boost", "boosting_type"),
    "is_unbalance": ("unbalance", "unbalanced_sets"),
    "pos_bagging_fraction": ("pos_bagging", "pos_sub_row", "pos_subsample"),
    "neg_bagging_fraction": ("neg_bagging", "neg_sub_row", "neg_subsample"),
    "bagging_freq": ("subsample_freq",),
    "num_class": ("num_classes",),
    "metric": ("metrics", "metric_types"),
    "early_stopping_round": ("early_stopping", "n_iter_no_change", "early_stopping_rounds"),
    "linear_tree": ("linear_trees",),
    "num_machines": ("num_machine",),
    "max_delta_step": ("max_leaf_output", "max_tree_output"),
    "learning_rate": ("eta", "shrinkage_rate"),
    "num_iterations": (
        "n_iter",
        "nrounds",
        "max_iter",
        "num_tree",
        "num_round",
        "num_trees",
        "num_rounds",
        "num_iteration",
        "num_boost_round",
        "n_estimators",
    ),
    "monotone_constraints": ("mc", "monotonic_cst", "monotone_constraint"),
    "feature_contri": ("fc", "fp", "feature_contrib", "feature_penalty"),
    "categorical_feature": (
        "cat_column",
        "cat_feature",
        "categorical_column",
        "categorical_features",
    ),
    "machines": ("nodes", "workers"),
    "lambda_l2": ("lambda", "reg_lambda", "l2_regularization"),
    "min_gain_to_split": ("min_split_gain",),
    "min_sum_hessian_in_leaf": (
        "min_hessian",
        "min_sum_hessian",
        "min_child_weight",
        "min_sum_hessian_per_leaf",
    ),
    "min_data_in_leaf": ("min_data", "min_samples_leaf", "min_child_samples", "min_data_per_leaf"),
    "bagging_fraction": ("bagging", "sub_row", "subsample"),
    "feature_fraction": ("sub_feature", "colsample_bytree"),
    "feature_fraction_bynode": ("colsample_bynode", "sub_feature_bynode"),
    "extra_trees": ("extra_tree",),
    "device_type": ("device",),
    "num_threads": ("nthread", "nthreads", "num_thread", "n_jobs"),
    "num_leaves": ("max_leaf", "num_leaf", "max_leaves", "max_leaf_nodes"),
    "lambda_l1": ("reg_alpha", "l1_regularization"),
    "max_bin": ("max_bins",),
    "verbosity": ("verbose",),
}
_BINARY_OBJECTIVES = ("binary", "cross_entropy", "xentropy")
_SOFTMAX_OBJECTIVES = ("multiclass", "softmax")
_LOG_LOSS_METRICS = ("logloss", "binary_logloss", "multi_logloss", "kullback_leibler", "kldiv")
# Every metric name for log loss. An objective's name is also an alias of its metric.
LOG_LOSS = (*_LOG_LOSS_METRICS, *_BINARY_OBJECTIVES, *_SOFTMAX_OBJECTIVES)
# LightGBM's default for `num_iterations`.
DEFAULT_ROUNDS = 100

_CATEGORICAL_PARAMS = ("max_cat_threshold", "cat_smooth", "cat_l2", "min_data_per_group")
# The regularization parameters, with LightGBM's defaults. The first name, the classifier's, is the
# one written. A parameter is not overridden if the user set any of its names.
_REGULARIZATION_PARAMS: dict[Setting, Parameter] = {
    "step_limit": Parameter(0, ["max_delta_step"]),
    "l2_penalty": Parameter(0, ["reg_lambda", "lambda_l2"]),
    "linear_l2_penalty": Parameter(0, ["linear_lambda"]),
    "min_gain": Parameter(0, ["min_split_gain", "min_gain_to_split"]),
    "min_hessian": Parameter(1e-3, ["min_child_weight", "min_sum_hessian_in_leaf"]),
    "min_leaf_rows": Parameter(20, ["min_child_samples", "min_data_in_leaf"]),
    "min_bin_rows": Parameter(3, ["min_data_in_bin"]),
    "max_one_hot": Parameter(4, ["max_cat_to_onehot", *_CATEGORICAL_PARAMS]),
    "column_fraction": Parameter(1, ["feature_fraction_bynode", "feature_fraction"]),
}


class Params(dict[str, Any]):
    """LightGBM's parameters. The methods take a main name, and read it under any of its aliases."""

    def get_value(self, name: str, default: Any = None) -> Any:
        """Return the value of `name` under its highest-precedence alias, or `default`."""
        for alias in get_aliases(name):
            value = self.get(alias)
            if value is not None:
                return value
        return default

    def get_list(self, name: str) -> list[str]:
        """Return the flattened entries of the list parameter `name`, which may be a string."""
        text = _format_value(self.get_value(name, ""))
        entries = [entry.strip("[] ") for entry in text.split(",")]
        return [entry for entry in entries if entry]

    def get_string(self, name: str, default: object = "") -> str:
        """Return the parameter `name` as a lowercase string."""
        return _format_value(self.get_value(name, default)).strip().lower()

    def get_bool(self, name: str, default: bool = False) -> bool:
        """Return the boolean parameter `name`, which may be a string."""
        return self.get_string(name, default) in ("true", "+")

    def get_float(self, name: str, default: float) -> float:
        """Return the numeric parameter `name`, which may be a string."""
        return float(self.get_string(name, default))

    def drop(self, *names: str) -> Kwargs:
        """Return the parameters without `names` and their aliases."""
        aliases = get_aliases(*names)
        return {key: value for key, value in self.items() if key not in aliases}

    def select(self, *names: str) -> Kwargs:
        """Return those of `names` that are set, keyed by main name."""
        values = {name: self.get_value(name) for name in names}
        return {name: value for name, value in values.items() if value is not None}

    def override(self, overrides: Mapping[str, object]) -> Params:
        """Return a copy in which `overrides` replace the same parameters under any alias."""
        replaced = [name for name in _ALIASES if overrides.keys() & get_aliases(name)]
        return Params(self.drop(*replaced), **overrides)

    @property
    def is_dart(self) -> bool:
        """Whether each round shrinks some earlier trees."""
        return self.get_string("boosting") == "dart"

    @property
    def uses_cuda(self) -> bool:
        """Whether training runs on LightGBM's CUDA learner."""
        return self.get_string("device_type") == "cuda"

    @property
    def uses_goss(self) -> bool:
        """Whether rows are sampled by gradient magnitude instead of by bagging."""
        return "goss" in (self.get_string("boosting"), self.get_string("data_sample_strategy"))

    @property
    def _is_bagged(self) -> bool:
        return self.get_float("bagging_freq", 0) > 0

    @property
    def _is_random(self) -> bool:
        tree_fraction = self.get_float("feature_fraction", 1)
        node_fraction = self.get_float("feature_fraction_bynode", 1)
        samples_columns = tree_fraction * node_fraction < 1
        samples_rows = self._is_bagged or self.uses_goss
        has_random_splits = self.get_bool("extra_trees") or self.get_bool("use_quantized_grad")
        return self.is_dart or samples_columns or samples_rows or has_random_splits

    def check_supports_init(self, is_local: bool = True) -> None:
        """Raise UnsupportedObjectiveError if these parameters support no init score.

        `is_local` is False for a Dask classifier, whose labels are gathered from all workers.
        """
        if self.get_string("boosting") in ("rf", "random_forest"):
            raise UnsupportedObjectiveError(
                "LightGBM's boosting='rf' cannot use an init score. Use 'gbdt', or the unwrapped "
                "classifier."
            )
        if is_local and (self.get_float("num_machines", 1) > 1 or self.get_value("machines")):
            raise UnsupportedObjectiveError(
                "With num_machines > 1 or machines, each machine has only its local labels. "
                "Compute the init score with log_odds(data=...)."
            )
        if self.get_string("objective") in ("cross_entropy_lambda", "xentlambda"):
            raise UnsupportedObjectiveError(
                "The objective 'cross_entropy_lambda' cannot use an init score: its weights "
                "change the link, so its scores are not log-odds. Use 'cross_entropy'."
            )
        objective = self.get_value("objective")
        is_log_loss = self.get_string("objective") in _BINARY_OBJECTIVES + _SOFTMAX_OBJECTIVES
        if not (is_log_loss or callable(objective)):
            raise UnsupportedObjectiveError(
                f"The objective {objective!r} cannot use an init score: regression, ranking and "
                "one-vs-all are not supported. Use 'binary', 'cross_entropy', 'multiclass' or a "
                "callable."
            )

    def get_tree_settings(
        self, callbacks: Iterable[object], n_rounds: int = DEFAULT_ROUNDS
    ) -> TreeSettings:
        """Return the tree settings. `n_rounds` is the default for `num_iterations`."""
        unset = get_unset_params(_REGULARIZATION_PARAMS, self.get_value)
        if not self.get_bool("linear_tree"):
            unset.pop("linear_l2_penalty", None)
        if self.uses_cuda:
            # The CUDA learner never reads `max_delta_step`:
            # https://github.com/microsoft/LightGBM/blob/master/src/treelearner/cuda/cuda_leaf_splits.hpp
            unset.pop("step_limit", None)
        if self.is_dart:
            # After a round with no split, dart leaves the trees that it dropped negated:
            # https://github.com/microsoft/LightGBM/blob/master/src/boosting/dart.hpp
            unset.pop("min_gain", None)
        stops_by_parameter = self.get_float("early_stopping_round", 0) > 0
        return TreeSettings(
            unset,
            learning_rate=self.get_float("learning_rate", 0.1),
            row_fraction=self.get_float("bagging_fraction", 1) if self._is_bagged else 1.0,
            is_random=self._is_random,
            n_rounds=int(self.get_float("num_iterations", n_rounds)),
            stops_early=stops_by_parameter or any(map(is_early_stopping_callback, callbacks)),
            alters_earlier_rounds=self.is_dart,
            cannot_stop_early="LightGBM's dart" if self.is_dart else None,
        )

    def get_categorical_columns(
        self, argument: Collection[int | str] | None = None
    ) -> list[int | str]:
        """Return the names or indices of the columns that are declared categorical.

        `argument` is the `categorical_feature` of `fit` or of a `Dataset`. Unless it is "auto" or
        empty, it takes precedence over the parameter.
        """
        if argument is not None and not isinstance(argument, str) and len(argument) > 0:
            return list(argument)
        columns: list[int | str] = []
        for entry in self.get_list("categorical_feature"):
            if entry.isdigit():
                columns.append(int(entry))
            elif entry != "auto":
                columns.append(entry.removeprefix("name:"))
        return columns

    def build_loss(
        self, y: Array, weights: Floats | None, class_counts: Floats | None = None
    ) -> Loss:
        """Return the loss on the labels `y`. The caller attaches any custom objective.

        Pass `class_counts`, of shape (n_classes,), if `y` is only a summary of the training rows.
        """
        objective = self.get_string("objective")
        n_classes = int(self.get_float("num_class", 1))
        is_custom = callable(self.get_value("objective"))
        is_softmax = objective in _SOFTMAX_OBJECTIVES or (is_custom and n_classes > 1)
        if is_softmax:
            # n_scores=0 would select a binary loss, whereas 1 raises an error for too few classes.
            loss = Loss.from_labels(y, weights, n_scores=max(n_classes, 1))
            return replace(loss, hessian_factor=n_classes / (n_classes - 1))
        if n_classes > 1:
            raise UnsupportedObjectiveError(
                "A multiclass target needs objective='multiclass', or a custom one."
            )
        if objective != "binary":
            return Loss.from_labels(y, weights, is_custom=is_custom)

        # This objective treats any label above zero as positive.
        is_positive = y > 0
        if class_counts is None:
            class_counts = compute_class_totals(is_positive, None, 2)
        if self.uses_cuda and self._get_objective_weights(class_counts) != (1, 1):
            # For a negative row, the kernel reads `cuda_label_weights[-1]`, which is out of bounds:
            # https://github.com/microsoft/LightGBM/blob/master/src/objective/cuda/cuda_binary_objective.cu
            raise ValueError(
                "With device_type='cuda', LightGBM computes wrong gradients under scale_pos_weight "
                "or is_unbalance. Multiply them into the Dataset's weight, or use "
                "InitScoreClassifier, which does so."
            )
        return Loss(
            is_positive,
            sample_weight=weights,
            label_weights=self.get_label_weights(class_counts),
            scale=self.get_float("sigmoid", 1.0),
        )

    def _get_objective_weights(self, class_counts: Floats) -> tuple[float, float]:
        """Return the negative and the positive class's weights in the binary objective."""
        negative = 1.0
        positive = self.get_float("scale_pos_weight", 1.0)
        n_negative, n_positive = class_counts.tolist()
        if self.get_bool("is_unbalance") and n_positive and n_negative:
            # The minority class is upweighted by the row count ratio, ignoring sample weights.
            negative *= max(n_positive / n_negative, 1.0)
            positive *= max(n_negative / n_positive, 1.0)
        return negative, positive

    def get_label_weights(self, class_counts: Floats) -> tuple[float, float]:
        """Return LightGBM's weight multipliers for the negative and the positive class."""
        negative, positive = self._get_objective_weights(class_counts)
        bags_rows = self._is_bagged and not self.get_bool("bagging_by_query") and not self.uses_goss
        if bags_rows and self.get_string("objective") == "binary":
            # Sampled rows are not reweighted, so each class is weighted by its sampling fraction.
            negative *= self.get_float("neg_bagging_fraction", 1.0)
            positive *= self.get_float("pos_bagging_fraction", 1.0)
        return negative, positive

    def compute_default_intercept(self, loss: Loss) -> Intercept:
        """Return the intercept that LightGBM uses for `loss` when it has no `init_score`."""
        if loss.custom_objective is not None or not self.get_bool("boost_from_average", True):
            return np.zeros(loss.n_softmax_classes) if loss.n_softmax_classes else 0.0
        if loss.n_softmax_classes:
            return np.log(compute_class_prior(loss.totals))
        # LightGBM's intercept ignores the label weights. `loss` is copied only if it has any,
        # because a copy recomputes the class totals.
        if loss.label_weights != (1, 1):
            loss = replace(loss, label_weights=(1, 1))
        return loss.fit_intercept_only()

    def is_default_intercept(self, intercept: Intercept, loss: Loss) -> bool:
        """Return True if LightGBM would compute and store `intercept` for `loss` by default."""
        if loss.custom_objective is not None or loss.n_softmax_classes or self.is_dart:
            return False
        boosts_from_average = self.get_bool("boost_from_average", True)
        return boosts_from_average and bool(self.compute_default_intercept(loss) == intercept)


def get_aliases(*names: str) -> tuple[str, ...]:
    """Return each of the main `names`, followed by its aliases."""
    return tuple(alias for name in names for alias in (name, *_ALIASES.get(name, ())))


def is_early_stopping_callback(callback: object) -> bool:
    """Return True if `callback` is a `lightgbm.early_stopping`, whose class is private."""
    return getattr(callback, "stopping_rounds", 0) > 0


def _format_value(value: object) -> str:
    """Return `value` as a string, with the entries of any list joined by commas."""
    if isinstance(value, list | tuple | set) or (isinstance(value, np.ndarray) and value.ndim > 0):
        return ",".join(map(_format_value, value))
    return str(value)
