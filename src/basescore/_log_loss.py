"""Log loss, of probabilities or of raw scores."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from basescore._input.columns import NumericColumn, compute_weighted_sum, iter_blocks
from basescore._input.devices import to_host
from basescore._input.labels import BinaryTarget, Target, are_conventional_labels
from basescore._log_odds import EPS, check_eps
from basescore._messages import format_values, warn
from basescore._typing import Array, Floats, Label

_RAW_SCORES_HINT = "If these are raw scores (log-odds), pass them as raw=."
# Wide enough for probabilities that were stored as float16 or rounded to three decimals.
_ROW_SUM_TOLERANCE = 0.01


def log_loss(
    y: ArrayLike,
    proba: ArrayLike | None = None,
    *,
    raw: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    pos_label: Label | None = None,
    eps: float = EPS,
    labels: ArrayLike | None = None,
) -> float:
    """Return the weighted mean log loss, in nats.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        Labels or rates, as for `log_odds`.
    proba : array-like of shape (n_samples,) or (n_samples, n_classes), optional
        The probability of the positive class, or the output of `predict_proba`, whose columns
        follow the sorted labels.
    raw : array-like of shape (n_samples,) or (n_samples, n_classes), optional
        Log-odds, or softmax scores, instead of `proba`. They need no clipping.
    sample_weight : array-like of shape (n_samples,), optional
        Finite, non-negative weights.
    pos_label : optional
        The positive class, to which a single column of predictions refers.
    eps : float, default=1e-15
        `proba` is clipped to [eps, 1 - eps], with a warning if that caps a row's loss.
    labels : array-like of shape (n_classes,), optional
        The label of each column, such as a model's `classes_`, for a `y` that lacks some class.
        Without it, the classes are inferred if the labels fit 0/1, -1/1, or 0 to n_classes - 1
        with a 0 among them. Any other incomplete labels raise ValueError.

    Notes
    -----
    A row's loss is `-y * log(p) - (1 - y) * log(1 - p)`, which is `log(1 + exp(F)) - y * F` for a
    raw score `F`.

    Examples
    --------
    >>> round(log_loss([1], [0.9]), 5)
    0.10536
    >>> log_loss([0], raw=[1000])
    1000.0
    """
    check_eps(eps)
    if (proba is None) == (raw is None):
        raise ValueError("Pass either proba (probabilities) or raw= (log-odds), and not both.")
    if raw is None:
        values = NumericColumn(proba, "proba", matrix=True)
    else:
        values = NumericColumn(raw, "raw", matrix=True)
    target = _read_target(y, sample_weight, shape=values.shape, pos_label=pos_label, labels=labels)
    values.check_length(len(target))

    predictions = _Predictions(values, is_raw=raw is not None, eps=eps)
    loss = predictions.compute_mean_loss(target)
    if predictions.was_clipped:
        warn(
            f"Some labels were given a probability below eps={eps:g}, so their loss was clipped. "
            "Raw scores, passed as raw=, are scored exactly."
        )
    return loss


def compute_pointwise_loss(raw: Floats, codes: Array | int) -> Floats:
    """Return each row's log loss, from its log-odds or softmax scores and its class index."""
    if raw.ndim == 2:
        log_proba = log_softmax(raw, axis=1)
        class_indices = np.asarray(codes, dtype=int)
        return -np.asarray(log_proba[np.arange(len(raw)), class_indices])

    # With z the negative margin of the row's class, the loss is log(1 + e^z). That equals
    # log(1 + e^-|z|) + max(z, 0), in which nothing overflows or cancels. In place, for speed.
    negative_margin = (1 - 2 * codes) * raw
    losses = np.abs(raw)
    np.negative(losses, out=losses)
    np.exp(losses, out=losses)
    np.log1p(losses, out=losses)
    losses += np.maximum(negative_margin, 0, out=negative_margin)
    return losses


@dataclass
class _Predictions:
    """Probabilities or raw scores, which are scored a block at a time to save memory."""

    values: NumericColumn  # Of shape (n_rows,) or (n_rows, n_classes).
    is_raw: bool
    eps: float
    was_clipped: bool = False  # Whether `eps` has capped the loss of a row scored so far.

    def compute_mean_loss(self, target: Target) -> float:
        total_weight = float(target.totals.sum())
        block_losses: list[float] = []
        for rows in iter_blocks(len(target)):
            outcomes = target[rows]
            weights = target.weights[rows]
            if target.has_rates:
                losses = self._compute_rate_losses(rows, outcomes)
            else:
                losses = self._compute_class_losses(rows, outcomes)
            if weights is None:
                block_losses.append(losses.sum() / total_weight)
            else:
                # Dividing first keeps very large and very small weights within range.
                block_losses.append(compute_weighted_sum(losses, weights / total_weight))
        return float(sum(block_losses))

    def _compute_rate_losses(self, rows: slice, rates: Floats) -> Floats:
        """Return the loss of each of `rows`, as the mean of both classes' losses under `rates`."""
        # Ceil and floor replace the codes 1 and 0, so that a rate of exactly 0 or 1 is not also
        # scored as the opposite class, which could warn about clipping that has no effect.
        losses = rates * self._compute_class_losses(rows, np.ceil(rates))
        losses += (1 - rates) * self._compute_class_losses(rows, np.floor(rates))
        return losses

    def _compute_class_losses(self, rows: slice, codes: Array) -> Floats:
        """Return the loss of each row of a block, given its class index."""
        if self.is_raw:
            return compute_pointwise_loss(self.values.get_finite(rows), codes)
        proba = self.values.get_probabilities(rows, remedy=_RAW_SCORES_HINT)
        # This is a new array, so the steps below can work in place.
        likelihood = _compute_likelihood(proba, codes)
        is_below_eps = likelihood.min() < self.eps
        if is_below_eps:
            self.was_clipped = True
        if is_below_eps or likelihood.max() > 1 - self.eps:
            likelihood.clip(self.eps, 1 - self.eps, out=likelihood)
        log_likelihood = np.log(likelihood, out=likelihood)
        return np.negative(log_likelihood, out=log_likelihood)


def _compute_likelihood(proba: Floats, codes: Array) -> Floats:
    """Return the predicted probability of each row's true class, of shape (n_rows,)."""
    if proba.ndim == 1:
        # |y - 1 + p| is p for a positive and 1 - p for a negative, with no branch.
        signed_likelihood: Floats = proba + (codes - 1)
        return np.abs(signed_likelihood, out=signed_likelihood)
    # Adding a few whole columns is faster than NumPy's sum along each short row.
    row_sums = sum(proba.T)
    if np.abs(row_sums - 1).max() > _ROW_SUM_TOLERANCE:
        raise ValueError(f"Each row of proba must sum to 1, and some do not. {_RAW_SCORES_HINT}")
    return proba[np.arange(len(proba)), codes.astype(np.intp)]


def _read_target(
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    *,
    shape: tuple[int, ...],
    pos_label: Label | None,
    labels: ArrayLike | None,
) -> Target:
    """Return the labels and weights, encoded to match predictions of `shape`.

    For one column of predictions, and for rates, a row's code is its outcome from 0 to 1.
    Otherwise it is the index of the column that predicts the row's class.
    """
    if len(shape) != 2:
        return BinaryTarget(y, sample_weight, pos_label)
    n_columns = shape[1]
    target = Target(y, sample_weight, max_classes=n_columns)
    if n_columns == 2 and labels is None and target.are_rates(pos_label):
        return BinaryTarget(y, sample_weight, pos_label)
    y_labels = target.classes.tolist()
    target.classes = _resolve_column_labels(y_labels, n_columns, pos_label=pos_label, labels=labels)
    return target


def _resolve_column_labels(
    y_labels: list[Label], n_columns: int, pos_label: Label | None, labels: ArrayLike | None
) -> Array:
    """Return the label of each column of predictions. `y_labels` may lack some classes."""
    if labels is not None:
        classes = np.asarray(to_host(labels)).tolist()
    elif pos_label is not None and pos_label not in y_labels:
        # y may hold only negatives, if both labels or neither are strings.
        is_other_type = isinstance(pos_label, str) != isinstance(y_labels[0], str)
        if len(y_labels) > 1 or is_other_type:
            raise ValueError(
                f"pos_label={pos_label!r} is not among the labels {format_values(y_labels)}."
            )
        classes = sorted([*y_labels, pos_label])
    elif len(y_labels) == 1 and n_columns == 2 and are_conventional_labels(y_labels):
        # y holds one class of 0/1 or of -1/1.
        negative = 0 if y_labels == [1] else y_labels[0]
        classes = [negative, 1]
    elif 0 in y_labels and set(y_labels) <= set(range(n_columns)):
        # y holds class indices.
        classes = list(range(n_columns))
    else:
        classes = y_labels
    if len(classes) != n_columns or len(set(classes)) != n_columns:
        raise ValueError(
            f"The predictions have {n_columns} columns, but the labels are "
            f"{format_values(classes)}. Pass the class of each column, as in labels=model.classes_."
        )
    return np.array(classes)
