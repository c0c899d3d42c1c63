"""Validation of the classes and the scores of a user-supplied `init`."""

import numpy as np
from scipy.special import logit
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import roc_auc_score

from basescore._input.columns import compute_weighted_sum
from basescore._input.rows import Rows
from basescore._math.loss import Loss
from basescore._messages import format_values, warn
from basescore._typing import Array, Floats

# The finite log-odds that replace -inf and inf.
type Bounds = tuple[float, float]

# In log-odds: a probability of about 1e-7.
_MAX_SCORE = 16.0
MAX_BOUNDS: Bounds = (-_MAX_SCORE, _MAX_SCORE)
# Keyed by the sign of an infinite score. Its rows are smoothed with one pseudo-observation of this
# event rate, so that their observed rate is never exactly 0 or 1.
_PRIOR_RATES = {-1: 0.01, 1: 0.99}
# With fewer rows in a class, a perfect separation may occur by chance.
_MIN_CLASS_SIZE = 20
# Scores are clearly worse than a constant if their loss is over this multiple of the constant's.
_MAX_LOSS_RATIO = 1.02
# In nats. Correct scores exceed a constant's loss by this much with probability at most exp(-10).
_MAX_EXCESS_LOSS = 10
# Scores that are worse than a constant have no skill under the first AUC. Under the second, their
# negatives predict well.
_NO_SKILL_AUC = 0.55
_REVERSED_AUC = 0.3


def find_bounds(scores: Floats, rows: Rows, *, is_pretrained: bool) -> Bounds:
    """Return the log-odds that replace probabilities of 0 and 1.

    `scores`, of shape (n_rows,), are log-odds that may be infinite. Each bound is the log-odds of
    the event rate among the rows with that infinite score, unless a finite score is more extreme.
    With no such rows, the bound is the widest if `is_pretrained` (an offset, or a frozen model).
    """
    candidates: list[float] = []
    finite_scores = np.clip(scores[np.isfinite(scores)], *MAX_BOUNDS)
    if len(finite_scores):
        candidates = [finite_scores.min(), finite_scores.max()]

    # The pseudo-observation has the mean weight of the events.
    unit_weight = 1.0
    if rows.weights is not None:
        unit_weight = rows.weights[rows.y == 1].mean() or 1.0

    for sign, prior_rate in _PRIOR_RATES.items():
        non_events, events = rows.select(scores == sign * np.inf).sum_class_weights() / unit_weight
        if non_events or events:
            smoothed_rate = (events + prior_rate) / (non_events + events + 1)
            candidates.append(logit(smoothed_rate))
        elif is_pretrained:
            candidates.append(sign * _MAX_SCORE)
    return float(min(candidates)), float(max(candidates))


def replace_infinite(scores: Floats, bounds: Bounds) -> Floats:
    """Return `scores` with -inf and inf replaced by `bounds`."""
    return np.nan_to_num(scores, neginf=bounds[0], posinf=bounds[1])


def is_worse_than_constant(scores: Floats, rows: Rows) -> bool:
    """Return True if `scores`, with a refitted intercept, are clearly worse than a constant."""
    loss = Loss(rows.y, rows.weights, n_observations=rows.n_observations)
    shifted_scores = scores + loss.fit_intercept_only(scores)
    scores_loss = loss.compute_log_loss(rows.y, shifted_scores, rows.weights)
    constant_scores = np.full(len(scores), loss.fit_intercept_only())
    constant_loss = loss.compute_log_loss(rows.y, constant_scores, rows.weights)
    excess_nats = (scores_loss - constant_loss) * loss.totals.sum() / loss.estimate_dispersion()
    is_large = scores_loss > _MAX_LOSS_RATIO * constant_loss
    is_significant = excess_nats > _MAX_EXCESS_LOSS
    return bool(is_large and is_significant)


def is_reversed(scores: Floats, rows: Rows) -> bool:
    """Return True if `scores` are worse than a constant and rise with the negative class."""
    signs = np.sign(scores - np.median(scores))
    rate = np.average(rows.y, weights=rows.weights)
    covariance = compute_weighted_sum(signs * (rows.y - rate), rows.weights)
    return covariance < 0 and is_worse_than_constant(scores, rows)


def check_skill(scores: Floats, rows: Rows, *, knows_classes: bool) -> None:
    """Warn if a pretrained booster's `scores` have no skill on `rows`.

    Raise ValueError if their negatives predict well, unless the booster `knows_classes`.
    """
    if not is_worse_than_constant(scores, rows):
        return
    auc = roc_auc_score(rows.y, scores, sample_weight=rows.weights)
    positive = rows.classes.tolist()[1]
    if auc < _REVERSED_AUC and not knows_classes:
        raise ValueError(
            f"The init Booster's scores are inverted (AUC {auc:.2f}): they must rise with the "
            f"probability of classes_[1], which is {positive!r}. Pass y as the 0/1 labels that it "
            "was trained on. If y already is, the data have drifted, so retrain."
        )
    if auc < _NO_SKILL_AUC:
        warn(
            f"The pretrained model has no skill on these rows (AUC {auc:.2f}). Either the data "
            f"have drifted, so retrain, or the labels are reversed: {positive!r} must be the class "
            "that it predicts. init_slope_ is the factor that its scores were given."
        )


def check_frozen(frozen: FrozenEstimator, classes: Array) -> None:
    """Raise ValueError if `frozen` does not predict probabilities for exactly `classes`."""
    frozen_classes = np.asarray(getattr(frozen, "classes_", [])).tolist()
    if not frozen_classes or not hasattr(frozen, "predict_proba"):
        raise ValueError(
            "A frozen init model must be a fitted classifier with predict_proba, because its "
            "scores are used as they are. Fit or calibrate it before freezing it."
        )
    if set(frozen_classes) != set(classes.tolist()):
        raise ValueError(
            f"The frozen init model has the classes {format_values(frozen_classes)}, but y has "
            f"{format_values(classes.tolist())}. Pass y as the labels that it was fitted on."
        )


def warn_if_memorized(scores: Floats, y: Array) -> None:
    """Warn if `scores` separate `y` perfectly, as if the model was fitted on the same rows."""
    if np.bincount(y).min() < _MIN_CLASS_SIZE:
        return
    separates_classes = scores[y == 0].max() < scores[y == 1].min()
    if separates_classes:
        warn(
            "The frozen init model separates the training rows perfectly, which leaves nothing "
            "to boost. If it was fitted on these rows, pass it unfrozen to have it cross-fitted."
        )
