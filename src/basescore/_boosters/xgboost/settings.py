"""Fitting an `XGBClassifier` from an intercept (`base_score`) or per-row scores (`base_margin`)."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from xgboost.callback import EarlyStopping, TrainingCallback
from xgboost.sklearn import XGBClassifier, XGBRFClassifier

from basescore._boosters.callables import (
    RoundRecorder,
    TrainingLossMetric,
    accepts_sample_weight,
    reshape_derivatives,
)
from basescore._boosters.run import TrainedModel, TrainingRun
from basescore._boosters.settings import BoosterSettings, ClusterSettings
from basescore._boosters.xgboost.callbacks import RecordingCallback, apply_plan
from basescore._boosters.xgboost.model import XGBoostModel
from basescore._boosters.xgboost.params import (
    LOGISTIC,
    SOFTMAX,
    Params,
    convert_to_log_odds,
    parse_cuda_ordinal,
    to_base_score,
)
from basescore._boosters.xgboost.pilot import XGBoostPilotTrainer
from basescore._boosters.xgboost.validation import Metric, configure_validation
from basescore._input.columns import to_list
from basescore._input.feature_constraints import (
    FeatureConstraints,
    InputEncoding,
    parse_monotone_constraints,
    resolve_column_indices,
)
from basescore._input.features import Features
from basescore._input.rows import LabeledData
from basescore._math.loss import Derivatives, Loss
from basescore._math.regularization import TreeSettings
from basescore._typing import Array, Estimator, Floats, Intercept

# The maximum float32 rounding error of an intercept. A larger difference indicates clipping.
_ROUNDING_TOLERANCE = 1e-5
# The number of rounds for n_estimators=None.
_DEFAULT_N_ESTIMATORS = 100
# XGBRFClassifier's default for reg_lambda, which is treated as unset.
_FOREST_DEFAULT_L2_PENALTY = 1e-5


class Settings(BoosterSettings):
    """The parameters of an `xgboost.XGBClassifier`, and the arguments of its `fit`."""

    model_type = XGBoostModel
    init_arguments = ("base_margin", "base_margin_eval_set", "xgb_model")
    eval_arguments = ("eval_set", "sample_weight_eval_set")
    per_feature_params = ("monotone_constraints", "feature_types", "feature_weights")
    monotone_params = ("monotone_constraints",)
    index_params = ("interaction_constraints",)

    @property
    def callbacks(self) -> list[TrainingCallback]:
        return to_list(self.params.get("callbacks"))

    @property
    def cuda_ordinal(self) -> int | None:
        params = Params(self.params)
        return None if params.is_linear else parse_cuda_ordinal(params.get("device"))

    def get_objective(self, n_classes: int) -> str | None:
        """Return the built-in objective that the classifier passes to XGBoost."""
        objective: str | None = self.params["objective"]
        if n_classes > 2 and objective not in SOFTMAX:
            return "multi:softprob"
        if self.custom_objective is not None:
            return "binary:logistic"
        return objective

    @property
    def eval_sets(self) -> list[LabeledData]:
        pairs = self.fit_params.get("eval_set", [])
        return self.build_validation_sets(pairs, "sample_weight_eval_set")

    @property
    def metrics(self) -> list[Metric]:
        return to_list(self.params.get("eval_metric"))

    @cached_property
    def tree_settings(self) -> TreeSettings:
        params = Params(self.params)
        requested = params["n_estimators"]
        n_estimators = _DEFAULT_N_ESTIMATORS if requested is None else int(requested)
        if not issubclass(self.classifier, XGBRFClassifier):
            return params.get_tree_settings(n_rounds=n_estimators, arguments=params)

        if params["reg_lambda"] == _FOREST_DEFAULT_L2_PENALTY:
            del params["reg_lambda"]
        params["num_parallel_tree"] = n_estimators
        tree_settings = params.get_tree_settings(n_rounds=1, arguments=params)
        return tree_settings._replace(cannot_stop_early="XGBRFClassifier")

    def build_loss(self, y: Array, weights: Floats | None, class_counts: Floats) -> Loss:
        n_classes = len(class_counts)
        is_custom = self.custom_objective is not None
        # Check the user's objective, which the classifier replaces for more than two classes.
        Params(objective=self.get_objective(n_classes=2)).check_supports_init(is_custom)

        params = Params(self.params, objective=self.get_objective(n_classes))
        if n_classes > 2:
            params["num_class"] = n_classes
        positive_weight = params.get_float("scale_pos_weight") if n_classes == 2 else 1.0
        loss = params.build_loss(y, weights, is_custom)
        if is_custom:
            return self.attach_custom_objective(loss, (1.0, positive_weight))
        return loss

    def compute_derivatives(
        self, y: Array, raw_scores: Floats, weights: Array | None
    ) -> Derivatives:
        objective = self.custom_objective
        if weights is not None and accepts_sample_weight(objective):
            output = objective(y, raw_scores, sample_weight=weights)
            return reshape_derivatives(raw_scores, output, order="C")
        return reshape_derivatives(raw_scores, objective(y, raw_scores), order="C", weights=weights)

    def get_feature_constraints(self, names: Sequence[str]) -> FeatureConstraints:
        params = Params(self.params)
        monotone = params.get("monotone_constraints")
        if monotone is None:
            monotone = []
        elif isinstance(monotone, str):
            # Such as "(1, 0, -1)".
            monotone = [int(direction) for direction in re.findall(r"-?\d+", monotone)]
        categorical = _get_categorical_indices(params, n_features=len(names))
        # Unlike LightGBM, XGBoost still uses a feature that `interaction_constraints` omits.
        excluded = _get_excluded_features(params)
        missing = params.get("missing")
        has_missing_code = missing is not None and not np.isnan(missing)
        return FeatureConstraints(
            parse_monotone_constraints(monotone, names, "monotone_constraints"),
            coded=frozenset(resolve_column_indices(categorical, names, "feature_types")),
            excluded=frozenset(resolve_column_indices(excluded, names, "feature_weights")),
            encoding=InputEncoding(
                missing=float(params["missing"]) if has_missing_code else None,
                precision="float32",
                unstored_is_missing=True,
                unseen_is_missing=True,
            ),
        )

    def make_pilot_trainer(self, X: Features) -> XGBoostPilotTrainer:
        constraints = self.get_feature_constraints(X.column_names)
        categorical = constraints.coded.union(X.categories)
        missing = np.nan if constraints.encoding.missing is None else constraints.encoding.missing
        return XGBoostPilotTrainer(
            params=Params(self.params),
            source=partial(X.take_numeric, missing=missing),
            feature_types=["c" if index in categorical else "q" for index in range(X.shape[1])],
            feature_names=None if X.column_labels is None else X.column_names,
        )

    def with_zero_init(self, n_classes: int) -> Self:
        return self.with_params(base_score=to_base_score(0.0, self.get_objective(n_classes)))

    def with_no_op_round(self) -> Self:
        # A model with no trees stores no categories, so one zero-valued tree is trained.
        zero_rate = {name: 0 for name in ("eta", "learning_rate") if name in self.params}
        unset = dict.fromkeys({"early_stopping_rounds", "callbacks"} & self.params.keys())
        settings = replace(self, fit_params={})
        return settings.with_params(
            n_estimators=1, objective=self.get_objective(n_classes=2), **zero_rate, **unset
        )

    def with_recorder(self, record: RoundRecorder, metric: TrainingLossMetric | None) -> Self:
        if issubclass(self.classifier, XGBRFClassifier):
            raise ValueError("XGBRFClassifier has one round and no loss curve. Use XGBClassifier.")
        callbacks = [item for item in self.callbacks if not isinstance(item, EarlyStopping)]
        callbacks = [*deepcopy(callbacks), RecordingCallback(record)]
        return self.with_params(eval_metric=metric, early_stopping_rounds=None, callbacks=callbacks)

    def train(self, run: TrainingRun) -> TrainedModel:
        intercept = run.plan.intercept
        if intercept is None and run.loss.sampling_shift:
            intercept = self._compute_default_intercept(run.loss)
        model = self._fit_classifier(run, intercept)
        stored = model.intercept if run.loss.n_softmax_classes else float(model.intercept[0])
        model.add_link()
        model.update_estimator_params()

        if intercept is None:
            return TrainedModel(model, stored)
        if run.train.offset is not None:
            # The margin is not saved with the model, so its intercept is added now.
            model.rescale_scores(factor=1.0, intercept=intercept)
            return TrainedModel(model, intercept)
        is_in_biases = Params(self.params).needs_biases(intercept)
        was_clipped = not is_in_biases and np.abs(stored - intercept).max() >= _ROUNDING_TOLERANCE
        return TrainedModel(model, stored if was_clipped else intercept)

    def _fit_classifier(self, run: TrainingRun, intercept: Intercept | None) -> XGBoostModel:
        """Fit from `intercept` and the rows' offset, or from XGBoost's default if that is None."""
        params = Params(self.params, objective=self.get_objective(run.loss.n_softmax_classes))
        extra_params, fit_args = configure_validation(params, run)
        # XGBoost prints each round's metric. Enable that by default only for the user's `eval_set`.
        fit_args["verbose"] = self.fit_params.get("verbose", "eval_set" in self.fit_params)
        if run.train.X.categories:
            extra_params["enable_categorical"] = True
        if run.loss.custom_objective is not None:
            extra_params["objective"] = self.make_weighted_objective(run.loss.label_weights)
        if intercept is not None and run.train.offset is not None:
            fit_args["base_margin"] = run.train.compute_init_scores(intercept)
            fit_args["base_margin_eval_set"] = run.compute_eval_init_scores(intercept)
            # A margin replaces `base_score` in training, so `base_score` is a raw score of zero.
            intercept = 0.0

        plan_params, callbacks = apply_plan(
            run.plan._replace(intercept=intercept), params, run.n_features
        )
        user_callbacks = extra_params.get("callbacks", self.callbacks)
        extra_params |= plan_params
        extra_params["callbacks"] = [*callbacks, *user_callbacks] or None
        fitted = self.fit_into(self.build_estimator(), run.train, extra_params, fit_args)
        return XGBoostModel.from_estimator(fitted)

    def _compute_default_intercept(self, loss: Loss) -> Intercept:
        """Return XGBoost's default intercept for `loss` on the rows before sampling."""
        base_score = self.params["base_score"]
        if base_score is None:
            return loss.fit_intercept_only()
        if self.get_objective(n_classes=2) in LOGISTIC:
            return float(convert_to_log_odds(np.ravel(base_score))[0])
        return float(np.ravel(base_score)[0])


class DaskSettings(ClusterSettings, Settings):
    """The parameters of a `DaskXGBClassifier`, and the arguments of its `fit`."""

    local_classifier = XGBClassifier

    @classmethod
    def from_estimator(cls, estimator: Estimator, fit_params: Mapping[str, object]) -> Self:
        settings = super().from_estimator(estimator, fit_params)
        # `get_params` omits `client`, and `objective` is None before the fit.
        objective = estimator.objective or "binary:logistic"
        return settings.with_params(client=estimator.client, objective=objective)

    def make_pilot_trainer(self, X: Features) -> XGBoostPilotTrainer:
        # The pilot runs on the client, which need not have the workers' GPUs.
        return Settings.make_pilot_trainer(self.with_params(device=None), X)

    def takes_validation(self, has_categories: bool) -> bool:
        # With categorical columns, XGBoost fails if a worker has no validation rows. In that case
        # it receives validation sets only if the user's settings require them.
        user_validates = (
            self.eval_sets or self.metrics or self.callbacks or self.tree_settings.stops_early
        )
        is_needed = bool(user_validates) or Params(self.params).uses_dropout
        return is_needed or not has_categories


def _get_categorical_indices(params: Params, n_features: int) -> list[int]:
    """Return the indices of the columns that `feature_types` declares categorical."""
    feature_types = params.get("feature_types")
    if feature_types is None:
        return []
    if isinstance(feature_types, str):
        feature_types = [feature_types] * n_features
    return [index for index, feature_type in enumerate(feature_types) if feature_type == "c"]


def _get_excluded_features(params: Params) -> list[int]:
    """Return the indices of the columns that a zero in `feature_weights` excludes."""
    feature_weights = params.get("feature_weights")
    # The weights are column sampling probabilities, and have no effect without column sampling.
    if feature_weights is not None and params.column_fraction < 1:
        return np.flatnonzero(np.asarray(feature_weights) == 0).tolist()
    return []
