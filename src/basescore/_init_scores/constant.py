"""Init scores that are the same for every row."""

from dataclasses import replace

import numpy as np
from scipy.special import logit
from sklearn.base import clone

from basescore._boosters.model import Model
from basescore._boosters.settings import BoosterSettings
from basescore._init_scores.base import FittedInitAndScores, InitScore
from basescore._input.features import Features
from basescore._input.rows import Rows
from basescore._input.splits import Splitter
from basescore._log_odds import EPS, check_eps, to_proba
from basescore._math.loss import MAX_INTERCEPT_GAP, Loss
from basescore._math.regularization import TreeSettings
from basescore._typing import Floats, Intercept

# A numeric init raises before training if it underestimates a class's probability over 1,000-fold.
_MAX_LOG_RATIO = np.log(1_000)
# Each round should reduce the gap to the optimal intercept by about the learning rate. Training
# must achieve at least this fraction of that progress.
_MIN_PROGRESS_FRACTION = 0.25
# In log-odds. Subtracted from the required progress, so that a very short fit requires none.
_PROGRESS_TOLERANCE = 0.01


class LogOddsInit(InitScore):
    """The intercept that minimizes the training loss."""

    kind = "best constant"

    def fit(
        self, rows: Rows, loss: Loss, settings: BoosterSettings, splitter: Splitter
    ) -> FittedInitAndScores:
        if isinstance(self.init, str):
            return self, 0.0
        check_eps(self.init.eps)
        minority_fraction = loss.totals.min() / loss.totals.sum()
        eps_would_clip = EPS < minority_fraction < self.init.eps
        if self.init.class_weight is not None or eps_would_clip:
            raise ValueError(
                "As `init`, LogOddsInitEstimator fits the intercept to the booster's own loss, so "
                "its class_weight and eps cannot be applied. Weight the classes on the booster "
                "(class_weight or scale_pos_weight), or pass a number as `init`."
            )
        rows = rows.apply_inverse_sampling_weights()
        fitted = clone(self.init).fit(rows.X.native, rows.classes[rows.y], rows.weights)
        return replace(self, init=fitted), 0.0


class DefaultInit(InitScore):
    """The booster's own default init score."""

    kind = "default"
    fits_intercept = False

    def configure_booster(
        self, settings: BoosterSettings, X: Features, n_classes: int
    ) -> BoosterSettings:
        return settings

    def fit_intercept(self, loss: Loss, offset: Floats | None) -> None:
        return None


class ZeroInit(DefaultInit):
    """A raw score of zero, set through the booster's own parameters."""

    kind = "zero"

    def configure_booster(
        self, settings: BoosterSettings, X: Features, n_classes: int
    ) -> BoosterSettings:
        # Bypasses `DefaultInit`, so that a base_score on the booster raises.
        settings = InitScore.configure_booster(self, settings, X, n_classes)
        return settings.with_zero_init(n_classes)


class NumericInit(InitScore):
    """A user-supplied raw score, or one for each class."""

    kind = "number"
    fits_intercept = False

    def fit_intercept(self, loss: Loss, offset: Floats | None) -> Intercept:
        init_values = np.asarray(self.init, dtype=np.float64)
        n_classes = loss.n_softmax_classes
        is_one_per_class = bool(n_classes) and init_values.shape == (n_classes,)
        if init_values.ndim > 0 and not is_one_per_class:
            raise ValueError(
                "A numeric init must be a scalar, or one per class if multiclass, but it has "
                f"shape {init_values.shape}. For a score per row, put it in X and use Offset."
            )
        intercept: Intercept = np.full(n_classes, init_values) if n_classes else float(init_values)
        if loss.has_finite_intercept and loss.compute_log_ratios(intercept).max() > _MAX_LOG_RATIO:
            raise self._make_recovery_error(loss)
        return intercept

    def check_trained(self, model: Model, trees: TreeSettings, rows: Rows, loss: Loss) -> None:
        # Far from the optimal intercept, XGBoost's Hessians are too small for an update, and
        # LightGBM stops once every leaf would reach the step limit.
        init_scores = rows.compute_init_scores(self.fit_intercept(loss, offset=None))
        gap_before = _compute_log_odds_gap(loss, init_scores)
        if not (gap_before > MAX_INTERCEPT_GAP and loss.has_finite_intercept):
            return
        expected_progress = min(trees.learning_rate * trees.n_rounds, gap_before)
        required_progress = expected_progress * _MIN_PROGRESS_FRACTION - _PROGRESS_TOLERANCE
        gap_after = _compute_log_odds_gap(loss, model.predict_with_offset(rows))
        if gap_after > max(MAX_INTERCEPT_GAP, gap_before - required_progress):
            raise self._make_recovery_error(loss)

    def _make_recovery_error(self, loss: Loss) -> ValueError:
        init_values = np.round(self.init, 3)
        # Adding zero turns -0.0 into 0.0.
        optimum = np.round(loss.fit_intercept_only(), 3) + 0
        return ValueError(
            f"The booster cannot recover from init={init_values.tolist()}: the optimal intercept "
            f"is {optimum.tolist()}. Use init='log_odds', or a number close to that."
        )


def _compute_log_odds_gap(loss: Loss, raw: Floats) -> float:
    """Return the largest underestimate of a class's mean probability, in log-odds.

    `raw` holds the raw scores of the rows of `loss`, of shape (n_rows,) or (n_rows, n_classes).
    """
    proba = to_proba(raw * loss.scale, loss.totals)
    mean_proba = np.average(proba, axis=0, weights=loss.weights)
    # The optimum of a custom objective may give a class a probability below its prior.
    optimal_proba = np.exp(loss.compute_log_proba(loss.fit_intercept_only(quiet=True)))
    class_prior = loss.totals / loss.totals.sum()
    target_proba = np.minimum(class_prior, optimal_proba)
    with np.errstate(invalid="ignore"):
        return float(np.nanmax(logit(target_proba) - logit(mean_proba)))
