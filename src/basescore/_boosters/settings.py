"""The abstract interface to a booster's settings, which each adapter implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from basescore._boosters.callables import RoundRecorder, TrainingLossMetric, reshape_derivatives
from basescore._boosters.model import BY_REFERENCE_PARAMS, Model
from basescore._boosters.pilot import PilotTrainer
from basescore._boosters.run import TrainedModel, TrainingRun
from basescore._input.feature_constraints import (
    FeatureConstraints,
    check_indices_before,
    drop_entry,
)
from basescore._input.features import Features
from basescore._input.rows import LabeledData, Rows
from basescore._math.loss import Derivatives, Loss, multiply_label_weights
from basescore._math.regularization import TreeSettings
from basescore._messages import import_optional
from basescore._typing import Array, Estimator, Floats, Kwargs


@dataclass(frozen=True)
class BoosterSettings(ABC):
    """The user's configuration: a classifier's parameters and the arguments of its `fit`."""

    classifier: type[Estimator]
    params: Mapping[str, Any]
    fit_params: Mapping[str, Any]

    model_type: ClassVar[type[Model]]
    is_local: ClassVar[bool] = True  # False for a classifier that trains on a cluster.
    needs_every_class: ClassVar[bool] = False  # Whether each worker needs rows of every class.
    init_arguments: ClassVar[tuple[str, ...]]  # The arguments of `fit` that set an init score.
    eval_arguments: ClassVar[tuple[str, ...]]  # The arguments of `fit` that define `eval_sets`.
    per_feature_params: ClassVar[tuple[str, ...]] = ()  # Parameters with one entry per feature.
    monotone_params: ClassVar[tuple[str, ...]] = ()  # The monotone constraints among them.
    index_params: ClassVar[tuple[str, ...]] = ()  # Parameters that may contain feature indices.

    @classmethod
    def from_estimator(cls, estimator: Estimator, fit_params: Mapping[str, object]) -> Self:
        """Copy the settings of `estimator`. Raise ValueError if `fit_params` set an init score."""
        non_null_params = {name: value for name, value in fit_params.items() if value is not None}
        if init_names := non_null_params.keys() & cls.init_arguments:
            raise ValueError(
                f"{min(init_names)} would be a second init score in addition to init, and "
                "predictions would omit it. Pass a number or an Offset as init. To continue "
                "training a model, pass it as init, or use the native train function."
            )
        params = {}
        for name, value in estimator.get_params().items():
            if name in BY_REFERENCE_PARAMS:
                params[name] = value
            else:
                params[name] = clone(value, safe=False)
        return cls(type(estimator), params=params, fit_params=non_null_params)

    def with_params(self, **params: object) -> Self:
        """Return a copy with `params` overridden."""
        return replace(self, params={**self.params, **params})

    def resolve_class_weights(
        self, rows: Rows, class_counts: Floats, is_summary: bool
    ) -> tuple[Self, Floats]:
        """Return the settings, and a weight per class to multiply into the sample weights.

        `class_counts` is the number of observations in each class. `is_summary` is True if `rows`
        represent more observations than their row count, so the booster would miscount the classes.
        """
        return self, np.ones(len(class_counts))

    def drop_column(self, column_index: int, n_columns: int) -> Self:
        """Return the settings for X without its offset column, which is at `column_index`."""

        def drop_column_entries(original: Mapping[str, Any]) -> Kwargs:
            values = dict(original)
            for name in values.keys() & self.index_params:
                check_indices_before(name, values[name], column_index)
            for name in values.keys() & self.per_feature_params:
                is_monotone = name in self.monotone_params
                values[name] = drop_entry(name, values[name], column_index, n_columns, is_monotone)
            return values

        params = drop_column_entries(self.params)
        fit_params = drop_column_entries(self.fit_params)
        return type(self)(self.classifier, params=params, fit_params=fit_params)

    def check_early_stopping(self, n_iter_no_change: int | None, has_validation: bool) -> bool:
        """Return True if early stopping is enabled. Raise ValueError if it is misconfigured."""
        tree_settings = self.tree_settings
        if n_iter_no_change is None and not tree_settings.stops_early:
            return False
        if n_iter_no_change is not None and tree_settings.stops_early:
            raise ValueError(
                "Early stopping is set both by n_iter_no_change and on the booster. Remove one."
            )
        if (cause := tree_settings.cannot_stop_early) is not None:
            raise ValueError(
                f"Early stopping does not work with {cause}, whose model cannot be truncated at "
                "its best iteration. Select n_estimators by cross-validation instead."
            )
        if not has_validation:
            raise ValueError(
                "The booster's early stopping needs validation data other than the training rows. "
                "Set validation_fraction, or pass X_val and y_val."
            )
        if self.custom_objective is not None and not self.metrics:
            raise ValueError(
                "Early stopping with a custom objective requires an explicit metric, because the "
                "training loss is not log loss. Pass the training loss as eval_metric."
            )
        return True

    def takes_validation(self, has_categories: bool) -> bool:
        """Return True if the library receives the validation sets and does the early stopping."""
        return self.is_local

    def build_estimator(self) -> Estimator:
        """Return an unfitted classifier that predicts in memory, with the user's parameters."""
        return self.classifier(**self.params)

    def fit_into(self, result: Estimator, rows: Rows, overrides: Kwargs, fit_args: Kwargs) -> Any:
        """Fit a classifier with `overrides` and `fit_args`, and copy its state to `result`.

        A separate classifier is trained so that `result` has only the user's parameters: neither
        library can unset one after a fit.
        """
        trainer = self.classifier(**_drop_keys(self.params, ["client"]))
        trainer = trainer.set_params(**overrides)
        initial_attributes = dict(vars(trainer))
        arguments = _drop_keys(self.fit_params, self.eval_arguments) | fit_args
        trainer.fit(rows.X.native, rows.y, sample_weight=rows.weights, **arguments)

        for name, value in vars(trainer).items():
            is_fitted = name not in initial_attributes or initial_attributes[name] is not value
            # A fitted Dask classifier also has its workers' copies of the parameters.
            is_param = name in self.params or name in overrides or name.endswith("_params")
            is_property = isinstance(getattr(type(result), name, None), property)
            if is_fitted and not is_param and not is_property:
                setattr(result, name, value)
        return result

    def build_validation_sets(self, pairs: Sequence[Any], *names: str) -> list[LabeledData]:
        """Return a validation set for each (X, y) in `pairs`.

        `names` are optional arguments of `fit`, such as weights, with one entry per pair. They set
        the fields of `LabeledData` that follow X and y, in order.
        """
        arguments = []
        for name in names:
            values = self.fit_params.get(name, [None] * len(pairs))
            if not isinstance(values, list | tuple) or len(values) != len(pairs):
                raise ValueError(f"{name} must be a list, with one entry for each validation set.")
            arguments.append(values)

        entries_by_set = zip(pairs, *arguments, strict=True)
        return [LabeledData(X, y, *entries) for (X, y), *entries in entries_by_set]

    def make_weighted_objective(self, factors: tuple[float, float]) -> Callable[..., Derivatives]:
        """Return the custom objective with class weights `factors`, which both libraries ignore."""

        def weight_derivatives(
            y: Array, raw_scores: Floats, sample_weight: Array | None = None
        ) -> Derivatives:
            derivatives = self.compute_derivatives(y, raw_scores, sample_weight)
            row_factors = multiply_label_weights(y, weights=None, factors=factors)
            return reshape_derivatives(raw_scores, derivatives, order="C", weights=row_factors)

        return weight_derivatives

    def attach_custom_objective(self, loss: Loss, factors: tuple[float, float]) -> Loss:
        """Return `loss` with the custom objective and the class weights `factors`."""
        objective = self.make_weighted_objective(factors)
        # Both libraries pass float32 labels and weights to an objective.
        y = loss.y.astype(np.float32)
        weights = None
        if loss.sample_weight is not None:
            weights = loss.sample_weight.astype(np.float32)
        bound_objective = partial(objective, y, sample_weight=weights)
        return replace(loss, custom_objective=bound_objective, label_weights=factors)

    @property
    def cuda_ordinal(self) -> int | None:
        """The index of the GPU whose arrays `fit` takes, or None if X must be on the host."""
        return None

    @property
    def custom_objective(self) -> Any:
        """The custom objective function, or None for a built-in objective."""
        objective = self.params.get("objective")
        return objective if callable(objective) else None

    @abstractmethod
    def build_loss(self, y: Array, weights: Floats | None, class_counts: Floats) -> Loss:
        """Return the training loss, or raise UnsupportedObjectiveError.

        `class_counts` is the number of observations in each class, since `y` may be only a summary.
        """

    @abstractmethod
    def compute_derivatives(
        self, y: Array, raw_scores: Floats, weights: Array | None
    ) -> Derivatives:
        """Return the custom objective's derivatives, with `weights` applied exactly once."""

    @abstractmethod
    def get_feature_constraints(self, names: Sequence[str]) -> FeatureConstraints:
        """Return the booster's constraints and input encoding for the columns `names`."""

    @abstractmethod
    def make_pilot_trainer(self, X: Features) -> PilotTrainer:
        """Return the pilot trainer for the training features `X`."""

    @abstractmethod
    def with_no_op_round(self) -> Self:
        """Return settings for one round with the same encoding, no custom loss and no eval set."""

    @abstractmethod
    def with_zero_init(self, n_classes: int) -> Self:
        """Return a copy in which the booster's default init score is a raw score of zero."""

    @abstractmethod
    def with_recorder(self, record: RoundRecorder, metric: TrainingLossMetric | None) -> Self:
        """Return a copy with no early stopping, and a callback that calls `record`.

        Its only validation metric is `metric`, or log loss if that is None.
        """

    @abstractmethod
    def train(self, run: TrainingRun) -> TrainedModel:
        """Train the booster on the rows of `run`, under its plan."""

    @property
    @abstractmethod
    def tree_settings(self) -> TreeSettings:
        """The tree parameters, including those that the user left unset."""

    @property
    @abstractmethod
    def eval_sets(self) -> list[LabeledData]:
        """The validation sets among the arguments of `fit`."""

    @property
    @abstractmethod
    def metrics(self) -> list[Any]:
        """The user's metrics, as names and callables."""


class ClusterSettings(BoosterSettings):
    """The settings of a Dask classifier."""

    is_local = False
    local_classifier: ClassVar[type[Estimator]]  # The same library's in-memory classifier.

    def build_estimator(self) -> Estimator:
        return self.local_classifier(**_drop_keys(self.params, ["client", "coll_cfg"]))

    def check_cluster(self) -> None:
        """Raise ValueError if the objective or a metric is a callable."""
        has_custom_code = self.custom_objective is not None or any(map(callable, self.metrics))
        if has_custom_code:
            raise ValueError(
                "A custom objective or metric is not supported on a cluster, where each worker "
                "has only its local rows. Use a built-in one, or train in memory."
            )

    def get_client(self) -> Any:
        """Return the classifier's Dask client, or else the default one."""
        return self.params["client"] or import_optional("distributed", extra="dask").get_client()

    def fit_into(self, result: Estimator, rows: Rows, overrides: Kwargs, fit_args: Kwargs) -> Any:
        with self.get_client().as_current():
            return super().fit_into(result, rows, overrides, fit_args)


def _drop_keys(params: Mapping[str, Any], names: Sequence[str]) -> Kwargs:
    return {name: value for name, value in params.items() if name not in names}
