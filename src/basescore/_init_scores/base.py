"""An init score is `slope * f(x) + c`. Each subclass defines f and the intercept c."""

import copy
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Self, final

import numpy as np
from sklearn.frozen import FrozenEstimator

from basescore._boosters.model import Model, UnexplainableError
from basescore._boosters.settings import BoosterSettings
from basescore._init_scores import constraints
from basescore._input.feature_constraints import FeatureConstraints
from basescore._input.features import Features, Scorer
from basescore._input.rows import Rows
from basescore._input.splits import Splitter
from basescore._math.loss import Loss
from basescore._math.regularization import TreeSettings
from basescore._pickling import PickledAsDict, Versioned
from basescore._typing import Array, ColumnCategories, Estimator, Floats, Intercept, Label, Numeric

type FittedInitAndScores = tuple[InitScore, Floats | float]
type FittedPerSampleInitAndScores = tuple[PerSampleInitScore, Floats | float]


@dataclass(frozen=True)
class InitScore(PickledAsDict):
    """The base class of init scores. By default f is zero, and c minimizes the loss."""

    init: Any  # The `init` parameter or, after `fit`, its fitted copy.
    slope: float = 1.0  # The coefficient of f.

    is_per_sample: ClassVar[bool] = False
    fits_intercept: ClassVar[bool] = True  # False if c is given or left to the booster.

    @property
    def is_frozen(self) -> bool:
        """Whether f was fitted on other data, so that it has an intercept of its own."""
        return isinstance(self.init, FrozenEstimator)

    @property
    def is_pretrained_booster(self) -> bool:
        """Whether f is an earlier booster, so that training from it is a refresh."""
        return False

    @property
    def has_in_sample_scores(self) -> bool:
        """Whether the training rows' scores are in-sample, that is, fitted on their own labels."""
        return False

    def configure_booster(
        self, settings: BoosterSettings, X: Features, n_classes: int
    ) -> BoosterSettings:
        """Return the booster's settings for training from this init score."""
        base_score = settings.params.get("base_score")
        if base_score is not None:
            raise ValueError(
                f"base_score={base_score!r} on the booster would be a second init score besides "
                "`init`. Remove base_score, or keep it and use init='default'."
            )
        return settings

    def get_known_classes(self, label: Label) -> Array | None:
        """Return the classes to use when y holds only `label`: a pretrained model's, or None."""
        if self.is_frozen:
            return np.asarray(self.init.classes_)
        return None

    def fit(
        self, rows: Rows, loss: Loss, settings: BoosterSettings, splitter: Splitter
    ) -> FittedInitAndScores:
        """Return the fitted init score, and the log-odds that it assigns to the training `rows`.

        `rows` has sample weights but no class weights. `loss` has both.
        """
        return self, self.predict_log_odds(rows.X)

    def fit_intercept(self, loss: Loss, offset: Floats | None) -> Intercept | None:
        """Return c as a raw score, or None to leave it to the booster."""
        # A refitted slope has moved the mean of f, so its own intercept no longer holds.
        if offset is not None and self.is_frozen and self.slope == 1:
            return loss.fit_shrunk_intercept(offset)
        return loss.fit_intercept_only(offset)

    def check_trained(self, model: Model, trees: TreeSettings, rows: Rows, loss: Loss) -> None:
        """Raise ValueError if `model` failed to train from this init score."""

    def recalibrate_init(self, rate: float, solve_shift: Callable[[Scorer], float]) -> Self:
        """Return this init score with `init` recalibrated to `rate`, if users read `init` alone.

        `solve_shift` takes a function that returns log-odds, and returns the intercept shift that
        makes their mean probability `rate`. The result of `predict_log_odds` does not change.
        """
        return self

    def predict_log_odds(self, X: Features) -> Floats | float:
        """Return `slope * f(x)` in log-odds."""
        return 0.0

    def select_booster_columns(self, X: Features) -> Features:
        """Return the columns of `X` that are passed to the booster."""
        return X

    def insert_offset_column(self, feature_values: Numeric) -> Numeric:
        """Insert a zero, along the last axis, for each column not passed to the booster."""
        return feature_values

    def compute_contributions(self, X: Features) -> Numeric | None:
        """Return each column's contribution to the log-odds, or None if no column contributes."""
        return None

    def compute_gains(self) -> Floats | None:
        """Return each feature's total gain in f, in a booster's units, or None if f has none."""
        return None

    def export_booster(self, model: Model, categories: ColumnCategories | None) -> Any:
        """Return one native model for this init score and the booster trained from it.

        `categories` are those of the training frame, or None for a stored model that lacks them.
        """
        if categories:
            model.check_categories_stored(categories)
        return model.export_booster().booster


@dataclass(frozen=True)
class PerSampleInitScore(InitScore):
    """An init score that differs by row.

    A subclass overrides `predict_log_odds`, and `fit_scores` if f has to be fitted. `fit` then
    checks f against the booster's constraints, unless `satisfies_constraints` is True.
    """

    is_per_sample = True

    @property
    def satisfies_constraints(self) -> bool:
        """Whether f satisfies the booster's constraints by construction, so it needs no check."""
        return False

    @final
    def fit(
        self, rows: Rows, loss: Loss, settings: BoosterSettings, splitter: Splitter
    ) -> FittedInitAndScores:
        fitted, scores = self.fit_scores(rows, loss, settings, splitter)
        if not fitted.satisfies_constraints:
            fitted.check_constraints(rows.X, settings.get_feature_constraints(rows.X.column_names))
        return fitted, scores

    def fit_scores(
        self, rows: Rows, loss: Loss, settings: BoosterSettings, splitter: Splitter
    ) -> FittedPerSampleInitAndScores:
        """Fit f. The arguments and the result are those of `InitScore.fit`."""
        return self, self.predict_log_odds(rows.X)

    def check_constraints(self, X: Features, feature_constraints: FeatureConstraints) -> None:
        """Raise ValueError if f violates a monotone constraint or uses an excluded feature."""
        constraints.check_constraints(self.predict_log_odds, X, feature_constraints)

    def compute_contributions(self, X: Features) -> Numeric | None:
        raise UnexplainableError(f"A {self.kind!r} init has no per-feature contributions.")

    def export_booster(self, model: Model, categories: ColumnCategories | None) -> Any:
        raise _make_export_error(
            "A native model file can store a scorecard, or a frozen booster of the same library, "
            "but not this `init`."
        )

    def merge_boosters(
        self,
        pretrained: Model,
        model: Model,
        *,
        pretrained_categories: ColumnCategories,
        categories: ColumnCategories | None,
    ) -> Any:
        """Return one native model for the `pretrained` booster and the `model` trained from it."""
        if type(pretrained) is not type(model):
            raise _make_export_error("`init` and `estimator` are from different libraries.")
        categories = self.get_exportable_categories(model, categories)
        return model.export_booster().prepend_model(
            pretrained, self.slope, categories, pretrained_categories
        )

    def get_exportable_categories(
        self, model: Model, categories: ColumnCategories | None
    ) -> ColumnCategories:
        """Return `categories`. Raise ValueError if they are None or `model` cannot store them."""
        if categories is None:
            raise _make_export_error(
                "This model was fitted by basescore 0.1.0, whose init scores cannot be exported "
                "exactly to a native model file. Refit it to export it."
            )
        model.check_categories_stored(categories)
        return categories


def _make_export_error(cause: str) -> ValueError:
    """Return the error for an init score that cannot be exported because of `cause`."""
    return ValueError(
        f"{cause} Serialize this estimator with pickle or joblib. Or save the booster of "
        "estimator_, and serve sigmoid(its log-odds + the offset), where predict_offset(X) "
        "returns the offset."
    )


def unwrap_frozen(model: Estimator) -> Estimator:
    """Return the estimator inside `model` if it is a `FrozenEstimator`, else `model`."""
    if isinstance(model, FrozenEstimator):
        return model.estimator
    return model


def copy_frozen(frozen: FrozenEstimator) -> FrozenEstimator:
    """Return a copy that refitting `frozen` cannot change, or `frozen` if it cannot be copied."""
    if isinstance(frozen.estimator, Versioned):
        # A shallow copy suffices, since basescore's estimators never mutate a fitted attribute.
        return FrozenEstimator(copy.copy(frozen.estimator))
    # Pickling comes first, because a deep copy of a LightGBM Booster loses its best round.
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        return pickle.loads(pickle.dumps(frozen))
    with suppress(TypeError):
        return copy.deepcopy(frozen)
    return frozen
