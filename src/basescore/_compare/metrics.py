"""Loss, Gini and Brier score of raw scores on the test rows of a fold."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax
from sklearn.metrics import brier_score_loss, roc_auc_score

from basescore._boosters.callables import TrainingLossMetric
from basescore._input.labels import compute_class_totals
from basescore._input.rows import Rows
from basescore._math.loss import Loss, RawMetric
from basescore._typing import Array, Floats


class Metrics(NamedTuple):
    """The test results of a fitted model."""

    loss: float
    gini: float
    brier: float
    proba: Floats  # Of shape (n_rows, n_classes).


class FoldScorer(NamedTuple):
    """Scores raw scores on `test`, with `metric` or else the log loss of `training_loss`."""

    test: Rows
    training_loss: Loss
    metric: TrainingLossMetric | None

    def compute_loss(self, raw: Floats) -> float:
        """Return the mean loss, with sample weights and class weights."""
        compute = self.metric or self.training_loss.compute_log_loss
        weights = self.training_loss.apply_label_weights(self.test)
        return float(compute(self.test.y, raw, weights))

    def compute_constant_loss(self) -> float:
        """Return the loss of the constant model that is optimal on the training rows."""
        intercept = self.training_loss.fit_intercept_only(quiet=True)
        return self.compute_loss(self.test.compute_init_scores(intercept))

    def compute_metrics(self, raw: Floats, *, is_calibrated: bool = False) -> Metrics:
        """Return the metrics of `raw`. If `is_calibrated`, `raw` excludes the class weights."""
        test = self.test
        scores = raw * self.training_loss.scale
        if scores.ndim == 1:
            proba = expit(np.column_stack([-scores, scores]))
        else:
            proba = softmax(scores, axis=1)
        brier = brier_score_loss(
            test.y,
            proba,
            sample_weight=test.weights,
            labels=np.arange(len(test.classes)),
            scale_by_half=True,
        )
        if is_calibrated:
            # The loss and the constant model are class-weighted, so the scores must be too.
            negative_weight, positive_weight = self.training_loss.label_weights
            raw = raw + np.log(positive_weight / negative_weight) / self.training_loss.scale
        gini = _compute_gini(test.y, scores, test.weights)
        return Metrics(self.compute_loss(raw), gini, float(brier), proba)


def call_user_loss(loss: RawMetric, y: Array, raw: Floats, weights: Floats | None) -> float:
    """Return `loss`, which is always given weights. Raise ValueError if it is not finite."""
    if weights is None:
        weights = np.ones(len(y))
    value = float(loss(y, raw, weights))
    if not np.isfinite(value):
        raise ValueError(f"loss returned {value}. It must return a finite mean over the rows.")
    return value


def _compute_gini(y: Array, scores: Floats, weights: Floats | None) -> float:
    """Return 2 * AUC - 1, averaged one-vs-rest over the classes in `y`, or NaN for one class."""
    if scores.ndim == 2:
        proba = softmax(scores, axis=1)
        return float(np.mean([_compute_gini(y == k, proba[:, k], weights) for k in np.unique(y)]))
    if not compute_class_totals(y, weights, 2).all():
        return float("nan")
    return float(2 * roc_auc_score(y, scores, sample_weight=weights) - 1)
