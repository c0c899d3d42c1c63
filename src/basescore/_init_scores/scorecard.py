"""A scorecard as the init model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sklearn.frozen import FrozenEstimator

from basescore._boosters.model import Model
from basescore._boosters.settings import BoosterSettings
from basescore._init_scores import checks
from basescore._init_scores.base import (
    FittedPerSampleInitAndScores,
    PerSampleInitScore,
    copy_frozen,
    unwrap_frozen,
)
from basescore._input.feature_constraints import FeatureConstraints
from basescore._input.features import Features, Scorer
from basescore._input.rows import Rows
from basescore._input.splits import Splitter
from basescore._math.loss import Loss
from basescore._scorecard import as_init
from basescore._scorecard.estimator import ScorecardInitEstimator
from basescore._typing import ColumnCategories, Floats, Numeric


@dataclass(frozen=True)
class ScorecardInit(PerSampleInitScore):
    """A frozen or newly fitted scorecard. It is regularized, so it is not cross-fitted."""

    # The scorecard that produced the training init scores. It uses the booster's input encoding.
    scorecard: ScorecardInitEstimator = field(default_factory=ScorecardInitEstimator)
    # The constant model's total training Hessian, which converts gains to the booster's units.
    hessian: float = 0.0

    kind = "scorecard"

    @property
    def has_in_sample_scores(self) -> bool:
        return not self.is_frozen

    @property
    def satisfies_constraints(self) -> bool:
        # Only an unfrozen scorecard is fitted under the booster's constraints.
        return not self.is_frozen

    def fit_scores(
        self, rows: Rows, loss: Loss, settings: BoosterSettings, splitter: Splitter
    ) -> FittedPerSampleInitAndScores:
        rows = rows.apply_inverse_sampling_weights()
        constraints = settings.get_feature_constraints(rows.X.column_names)
        hessian = float(loss.totals.prod() / loss.totals.sum())
        if self.is_frozen:
            checks.check_frozen(self.init, rows.classes)
            scorecard = as_init.copy_with_encoding(self.init.estimator, constraints.encoding)
            frozen = copy_frozen(self.init)
            fitted = replace(self, init=frozen, scorecard=scorecard, hessian=hessian)
            return fitted, fitted.predict_log_odds(rows.X)

        scorecard, scores, slope = as_init.fit_clone(self.init, rows, constraints)
        if loss.custom_objective is not None:
            # The points are log-odds, but a custom objective may use another scale.
            slope *= loss.fit_slope(slope * scores)
        fitted = replace(self, init=scorecard, slope=slope, scorecard=scorecard, hessian=hessian)
        return fitted, slope * scores

    def check_constraints(self, X: Features, feature_constraints: FeatureConstraints) -> None:
        special = as_init.get_special_codes(self.scorecard, X)
        super().check_constraints(X, replace(feature_constraints, special=special))

    def recalibrate_init(self, rate: float, solve_shift: Callable[[Scorer], float]) -> Self:
        scorecard = unwrap_frozen(self.init)
        shift = solve_shift(lambda X: scorecard.decision_function(X.native))
        recalibrated = as_init.recalibrate_to_rate(scorecard, rate=rate, shift=shift)
        return replace(self, init=FrozenEstimator(recalibrated) if self.is_frozen else recalibrated)

    def predict_log_odds(self, X: Features) -> Floats:
        return self.slope * as_init.predict_log_odds(self.scorecard, X)

    def compute_contributions(self, X: Features) -> Numeric:
        # The last column is the intercept.
        return self.slope * self.scorecard.contributions(X.native)[:, :-1]

    def compute_gains(self) -> Floats:
        return self.hessian * self.slope**2 * as_init.compute_points_variances(self.scorecard)

    def export_booster(self, model: Model, categories: ColumnCategories | None) -> Any:
        step_model = as_init.to_step_model(self.scorecard, self.slope)
        categories = self.get_exportable_categories(model, categories)
        return model.export_booster().prepend_steps(
            steps=step_model.steps,
            intercept=step_model.intercept,
            hessian=self.hessian,
            categories=categories,
            extra_categories=step_model.categories,
        )
