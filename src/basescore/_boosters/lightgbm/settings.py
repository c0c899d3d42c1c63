"""Fitting an `LGBMClassifier` from an `init_score`, whose intercept is stored in the first tree."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse
from typing import Any, Self

import lightgbm as lgb
import numpy as np

from basescore._boosters import callables
from basescore._boosters.callables import RoundRecorder, TrainingLossMetric
from basescore._boosters.lightgbm import threads
from basescore._boosters.lightgbm.callbacks import (
    InterceptCallback,
    TrainingProbaRecorder,
    apply_plan,
    make_recording_callback,
)
from basescore._boosters.lightgbm.model import LightGBMModel
from basescore._boosters.lightgbm.model_file import LightGBMModelFile
from basescore._boosters.lightgbm.params import (
    LOG_LOSS,
    Params,
    get_aliases,
    is_early_stopping_callback,
)
from basescore._boosters.lightgbm.pilot import LightGBMPilotTrainer
from basescore._boosters.lightgbm.validation import Metric, configure_validation
from basescore._boosters.run import TrainedModel, TrainingRun
from basescore._boosters.settings import BoosterSettings, ClusterSettings
from basescore._input.columns import to_list
from basescore._input.feature_constraints import (
    FeatureConstraints,
    InputEncoding,
    parse_monotone_constraints,
    resolve_column_indices,
)
from basescore._input.features import Features
from basescore._input.rows import LabeledData, Rows
from basescore._input.weights import compute_class_weights
from basescore._math.loss import Derivatives, Loss
from basescore._math.regularization import TreeSettings
from basescore._typing import Array, Estimator, Floats

# The classifier's defaults for the regularization parameters.
_CLASSIFIER_DEFAULTS = {
    name: getattr(lgb.LGBMClassifier(), name)
    for name in (
        "reg_lambda",
        "min_split_gain",
        "min_child_weight",
        "min_child_samples",
        "colsample_bytree",
    )
}
# The values of `metric` that disable the built-in metrics.
_DISABLED_METRIC_NAMES = ("", "none", "null", "custom", "na")
# LightGBM's `kZeroThreshold`: values up to this magnitude are treated as zero.
_ZERO_THRESHOLD = float(np.float32(1e-35))


class Settings(BoosterSettings):
    """The parameters of a `lightgbm.LGBMClassifier`, and the arguments of its `fit`."""

    model_type = LightGBMModel
    init_arguments = ("init_score", "eval_init_score", "init_model")
    eval_arguments = ("eval_set", "eval_X", "eval_y", "eval_sample_weight", "eval_class_weight")
    monotone_params = get_aliases("monotone_constraints")
    per_feature_params = get_aliases(
        "monotone_constraints",
        "feature_contri",
        "max_bin_by_feature",
        "feature_name",
        "cegb_penalty_feature_lazy",
        "cegb_penalty_feature_coupled",
    )
    index_params = get_aliases("categorical_feature", "interaction_constraints")

    @cached_property
    def resolved(self) -> Params:
        """The parameters, with `objective` resolved as the classifier resolves it."""
        # Unlike in the native API, an alias of `objective` takes precedence over the main name.
        alias_value = Params(self.params, objective=None).get_value("objective")
        return Params(self.params, objective=alias_value or self.params.get("objective"))

    @property
    def custom_objective(self) -> Any:
        objective = self.resolved["objective"]
        return objective if callable(objective) else None

    @property
    def eval_sets(self) -> list[LabeledData]:
        pairs = self._get_eval_pairs()
        return self.build_validation_sets(pairs, "eval_sample_weight", "eval_class_weight")

    def _get_eval_pairs(self) -> Sequence[tuple[Any, Any]]:
        """Return each validation set's X and y, from `eval_set` or from `eval_X` and `eval_y`."""
        pairs: Sequence[Any] = self.fit_params.get("eval_set", [])
        if isinstance(pairs, tuple):
            pairs = [pairs]
        X = self.fit_params.get("eval_X")
        y = self.fit_params.get("eval_y")
        if X is None and y is None:
            return pairs
        has_both = X is not None and y is not None
        have_same_type = isinstance(X, tuple) == isinstance(y, tuple)
        if pairs or not has_both or not have_same_type:
            raise ValueError(
                "Pass eval_X with eval_y, both single or both tuples, and no eval_set."
            )
        if isinstance(X, tuple) and isinstance(y, tuple):
            return list(zip(X, y, strict=True))
        return [(X, y)]

    @property
    def metrics(self) -> list[Metric]:
        eval_metrics = to_list(self.fit_params.get("eval_metric"))
        functions = [metric for metric in eval_metrics if callable(metric)]
        built_in = [metric for metric in eval_metrics if not callable(metric)]
        from_fit = _get_metric_names(Params(metric=built_in))
        from_params = _get_metric_names(self.resolved)
        # This is LightGBM's order, which matters under `first_metric_only`.
        names = [name for name in from_fit if name not in from_params] + from_params
        return [*names, *functions]

    @cached_property
    def tree_settings(self) -> TreeSettings:
        # An explicitly passed default is indistinguishable from an unset parameter.
        explicit_params = Params(self.params)
        for name, default in _CLASSIFIER_DEFAULTS.items():
            if name in explicit_params and explicit_params[name] == default:
                del explicit_params[name]
        return explicit_params.get_tree_settings(self._get_user_callbacks())

    def _get_user_callbacks(self) -> list[Any]:
        return to_list(self.fit_params.get("callbacks"))

    def build_loss(self, y: Array, weights: Floats | None, class_counts: Floats) -> Loss:
        # The classifier infers these parameters from the number of classes.
        n_classes = len(class_counts)
        params = Params(self.resolved)
        if n_classes > 2:
            params["num_class"] = n_classes
            params["objective"] = params.get_value("objective", "multiclass")
        else:
            params["objective"] = params.get_value("objective", "binary")
        params.check_supports_init(self.is_local)

        loss = params.build_loss(y, weights, class_counts)
        if self.custom_objective is None:
            return loss
        label_weights = params.get_label_weights(class_counts) if n_classes == 2 else (1, 1)
        return self.attach_custom_objective(loss, label_weights)

    def compute_derivatives(
        self, y: Array, raw_scores: Floats, weights: Array | None
    ) -> Derivatives:
        objective = self.custom_objective
        # LightGBM passes two, three or four arguments. The fourth is the query groups.
        arguments = (y, raw_scores, weights, None)
        n_arguments = max(callables.count_positional_args(objective), 2)
        output = objective(*arguments[:n_arguments])
        # An objective that receives the weights applies them itself.
        row_weights = weights if n_arguments == 2 else None
        return callables.reshape_derivatives(raw_scores, output, order="F", weights=row_weights)

    def get_feature_constraints(self, names: Sequence[str]) -> FeatureConstraints:
        params = self.resolved
        feature_name = self.fit_params.get("feature_name", "auto")
        if not isinstance(feature_name, str):
            names = list(feature_name)
        monotone = [float(entry) for entry in params.get_list("monotone_constraints")]
        categorical = params.get_categorical_columns(self.fit_params.get("categorical_feature"))
        excluded = _get_excluded_features(params, n_features=len(names))
        uses_missing = params.get_bool("use_missing", True)
        zero_is_missing = uses_missing and params.get_bool("zero_as_missing")
        return FeatureConstraints(
            monotone=parse_monotone_constraints(monotone, names, "monotone_constraints"),
            coded=frozenset(resolve_column_indices(categorical, names, "categorical_feature")),
            excluded=frozenset(resolve_column_indices(excluded, names, "feature_contri")),
            encoding=InputEncoding(
                missing=0.0 if zero_is_missing else None,
                precision="float64",
                integer_arrays_as_float32=True,
                nan_is_zero=not uses_missing,
                unseen_is_missing=True,
                zero_up_to=_ZERO_THRESHOLD,
                negative_codes_are_missing=True,
            ),
        )

    def make_pilot_trainer(self, X: Features) -> LightGBMPilotTrainer:
        declared_indices = sorted(self.get_feature_constraints(X.column_names).coded)
        n_threads = threads.resolve_thread_count(self.resolved.get_value("num_threads"))
        return LightGBMPilotTrainer(
            params=self.resolved.override({"num_threads": n_threads}),
            source=X.take_numeric,
            n_features=X.shape[1],
            categorical=declared_indices or X.unordered_category_indices,
        )

    def resolve_class_weights(
        self, rows: Rows, class_counts: Floats, is_summary: bool
    ) -> tuple[Self, Floats]:
        # LightGBM balances by row count, regardless of the sample weights.
        factors = compute_class_weights(self.params.get("class_weight"), rows.classes, class_counts)
        objective = self.resolved.get_string("objective", "binary")
        is_binary = len(class_counts) == 2 and objective == "binary"
        # These parameters become sample weights where LightGBM would apply them wrongly.
        if is_binary and self.resolved.uses_cuda:
            # See `Params.build_loss`.
            names = ["is_unbalance", "scale_pos_weight"]
        elif is_binary and is_summary:
            # LightGBM would count rows instead of observations.
            names = ["is_unbalance"]
        else:
            return self, factors
        factors *= Params(self.resolved.select(*names)).get_label_weights(class_counts)
        return replace(self, params=Params(self.params).drop(*names)), factors

    def with_zero_init(self, n_classes: int) -> Self:
        return self.with_params(boost_from_average=False)

    def with_no_op_round(self) -> Self:
        dropped_names = ["early_stopping_round"]
        if self.custom_objective is not None:
            dropped_names.append("objective")
        params = Params(self.params).drop(*dropped_names)
        column_arguments = self.fit_params.keys() & {"categorical_feature", "feature_name"}
        fit_params = {name: self.fit_params[name] for name in column_arguments}
        settings = replace(self, params=params, fit_params=fit_params)
        return settings.with_params(num_iterations=1, n_estimators=1)

    def with_recorder(self, record: RoundRecorder, metric: TrainingLossMetric | None) -> Self:
        params = Params(self.params).drop("metric", "early_stopping_round") | {"metric": "None"}
        callbacks = list(filterfalse(is_early_stopping_callback, self._get_user_callbacks()))
        callbacks.append(make_recording_callback(record))
        fit_params = {**self.fit_params, "eval_metric": metric, "callbacks": callbacks}
        return replace(self, params=params, fit_params=fit_params)

    def train(self, run: TrainingRun) -> TrainedModel:
        loss = run.loss
        extra_params, arguments = configure_validation(
            self.resolved, self.fit_params, self.metrics, run
        )
        # `class_weight` is in the sample weights already.
        extra_params["class_weight"] = None
        if loss.custom_objective is not None:
            objective = self.make_weighted_objective(loss.label_weights)
            for name in self.params.keys() & get_aliases("objective"):
                extra_params[name] = objective

        plan = run.plan
        if plan.intercept is None and loss.sampling_shift:
            # LightGBM would compute its intercept on the sample, and not on all the rows.
            plan = plan._replace(intercept=self.resolved.compute_default_intercept(loss))
        needs_init_score = not self.is_local or run.train.offset is not None
        callbacks, intercept_callback = apply_plan(plan, self.resolved, needs_init_score)
        extra_params |= plan.params
        if intercept_callback is not None:
            intercept = intercept_callback.intercept
            arguments["init_score"] = run.train.compute_init_scores(intercept)
            arguments["eval_init_score"] = run.compute_eval_init_scores(intercept)
            # On a cluster, each worker would run a copy, whose state `finalize_model` cannot read.
            if self.is_local:
                callbacks.append(intercept_callback)
        recorder = TrainingProbaRecorder()
        if self.is_local and plan.needs_class_shift(stopped_early=False):
            callbacks.append(recorder)
        arguments["callbacks"] = [*arguments["callbacks"], *callbacks]

        classifier = self._build_output_classifier(loss)
        with LightGBMModel.lock_thread_count(classifier, is_fit=True) as thread_params:
            self.fit_into(classifier, run.train, extra_params | thread_params, arguments)
        model = LightGBMModel.from_estimator(classifier)
        _store_intercept_and_link(model.booster, intercept_callback, loss)
        if plan.intercept is None:
            return TrainedModel(model, self.resolved.compute_default_intercept(loss))
        return TrainedModel(model, plan.intercept, recorder.proba_by_round.get(model.n_iter))

    def _build_output_classifier(self, loss: Loss) -> Estimator:
        """Return the unfitted classifier that will store the trained model."""
        if loss.custom_objective is None:
            return self.build_estimator()
        # A classifier constructed with a callable would return raw scores as probabilities.
        built_in = "multiclass" if loss.n_softmax_classes else "binary"
        classifier = self.with_params(objective=built_in).build_estimator()
        classifier.objective = self.params.get("objective")
        return classifier


class DaskSettings(ClusterSettings, Settings):
    """The settings of a `DaskLGBMClassifier`, whose workers evaluate only their local rows."""

    local_classifier = lgb.LGBMClassifier
    needs_every_class = True

    def check_early_stopping(self, n_iter_no_change: int | None, has_validation: bool) -> bool:
        if self.tree_settings.stops_early:
            raise ValueError(
                "LightGBM's built-in early stopping is not supported on a cluster, where each "
                "worker evaluates only its local rows. Use n_iter_no_change."
            )
        if n_iter_no_change and any(metric not in LOG_LOSS for metric in self.metrics):
            raise ValueError(
                "On a cluster, n_iter_no_change supports only log loss for LightGBM. Remove the "
                "other metrics."
            )
        return super().check_early_stopping(n_iter_no_change, has_validation)


def _get_metric_names(params: Params) -> list[str]:
    """Return the lowercase names of the built-in metrics in `params`."""
    names = [entry.lower() for entry in params.get_list("metric")]
    return [name for name in names if name not in _DISABLED_METRIC_NAMES]


def _get_excluded_features(params: Params, n_features: int) -> set[int]:
    """Return the indices of the features that `params` exclude from all splits."""
    gain_factors = [float(entry) for entry in params.get_list("feature_contri")]
    excluded = {index for index, factor in enumerate(gain_factors) if factor <= 0}
    # If there are interaction constraints, a feature that is in none of them is never used.
    allowed = {int(entry) for entry in params.get_list("interaction_constraints")}
    if allowed:
        excluded |= set(range(n_features)) - allowed
    return excluded


def _store_intercept_and_link(
    booster: lgb.Booster, callback: InterceptCallback | None, loss: Loss
) -> None:
    """Reload `booster` in place with the intercept of `callback` and a custom `loss`'s link."""
    is_custom = loss.custom_objective is not None
    if callback is not None:
        model_file = callback.finalize_model(booster)
    elif is_custom:
        model_file = LightGBMModelFile.from_booster(booster)
    else:
        return
    if is_custom:
        booster.params = model_file.set_link(booster.params)
    booster.model_from_string(str(model_file))
