"""The optimal intercept under log loss: as a raw score, as a probability and as an estimator."""

import math
from collections.abc import Mapping, Sized
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from narwhals.typing import IntoFrame
from numpy.typing import ArrayLike
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from basescore._input.column_names import record_columns
from basescore._input.columns import NumericColumn
from basescore._input.devices import DeviceClassifierMixin
from basescore._input.features import Features
from basescore._input.labels import BinaryTarget, Target
from basescore._input.lazy import compute_binary_totals
from basescore._input.weights import compute_class_weights
from basescore._messages import warn
from basescore._pickling import Versioned
from basescore._solver import solve_log_odds_shift
from basescore._typing import Array, Floats, Intercept, Label, Matrix

# The default clip on a probability. In float64, 1 - EPS is still distinct from 1.
EPS = 1e-15


def log_odds(
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    pos_label: Label | None = None,
    eps: float = EPS,
    offset: ArrayLike | None = None,
    data: IntoFrame | None = None,
) -> float:
    """Return the constant raw score that minimizes log loss.

    Parameters
    ----------
    y : array-like of shape (n_samples,), or str
        Labels. 0/1, booleans and -1/1 need no `pos_label`, floats in [0, 1] are rates, and any
        other pair requires it. With `data`, the name of a column.
    sample_weight : array-like of shape (n_samples,), or str, optional
        Finite, non-negative weights. With `data`, the name of a column.
    pos_label : optional
        The label of the positive class.
    eps : float, default=1e-15
        The positive rate is clipped to [eps, 1 - eps], with a warning if that changes it.
    offset : array-like of shape (n_samples,), optional
        Log-odds already known for each row. The result is then the optimal intercept to add.
    data : data frame, optional
        A pandas, Polars, Arrow, DuckDB, Dask or PySpark frame. A lazy frame is aggregated by its
        own engine, in one pass.

    Returns
    -------
    float
        A raw score: LightGBM's `init_score`, XGBoost's `base_margin`. Neither is saved with the
        model, so add it with the library's `add_intercept`.

    Notes
    -----
    The result is `log(q / (1 - q))` with `q = sum(w * y) / sum(w)`. With an offset it is the root
    in `c` of `sum(w * (sigmoid(offset + c) - y))`.

    Examples
    --------
    >>> round(log_odds([0, 0, 0, 0, 1]), 5)
    -1.38629
    >>> log_odds(["good", "good", "bad"], [1, 1, 2], pos_label="bad")
    0.0
    >>> round(log_odds([0, 0, 0, 0, 1], offset=[1, 1, 1, 1, 1]), 5)
    -2.38629
    """
    check_eps(eps)
    if offset is None:
        totals = compute_binary_totals(y, sample_weight, pos_label, data)
        return compute_clipped_log_odds(totals, eps)
    if data is not None:
        raise ValueError(
            "offset cannot be combined with data: solving for it takes several passes. "
            "Collect the columns, or a sample of them, and pass them as arrays."
        )
    target = BinaryTarget(y, sample_weight, pos_label)
    offset_column = NumericColumn(offset, "offset")
    offset_column.check_length(len(target))
    offsets = offset_column.get_finite()
    label_log_odds = compute_clipped_log_odds(target.totals, eps)
    return solve_log_odds_shift(offsets, weights=target.weights[:], target=label_log_odds)


def positive_rate(
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    pos_label: Label | None = None,
    eps: float = EPS,
    data: IntoFrame | None = None,
) -> float:
    """Return the constant probability that minimizes log loss.

    The arguments are those of `log_odds`.

    Returns
    -------
    float
        The weighted fraction of positives, clipped to [eps, 1 - eps]: XGBoost's `base_score`.

    Examples
    --------
    >>> positive_rate([0, 0, 0, 0, 1])
    0.2
    """
    check_eps(eps)
    totals = compute_binary_totals(y, sample_weight, pos_label, data)
    _, positive = compute_class_prior(totals, eps)
    return float(positive)


def check_eps(eps: object) -> None:
    """Raise ValueError unless `eps` is a number strictly between 0 and 0.5."""
    # Not check_scalar, which accepts NaN.
    if not (isinstance(eps, Real) and 0 < float(eps) < 0.5):
        raise ValueError(f"eps must be a number strictly between 0 and 0.5, not {eps!r}.")


def compute_class_prior(totals: Floats, eps: float = EPS) -> Floats:
    """Return each class's fraction of `totals`, clipped to [eps, 1 - eps] with a warning."""
    class_prior: Floats = totals / totals.sum()
    if class_prior.min() >= eps:
        return class_prior
    if totals.min() != 0:
        cause = f"A class has only {class_prior.min():.3g} of the weight"
    elif len(totals) == 2:
        cause = "Only one class is present"
    else:
        cause = "A class has no weight"
    warn(f"{cause}, so its rate was clipped at eps={eps:g} to keep the score finite.")
    return np.clip(class_prior, eps, 1 - float(eps))


def compute_clipped_log_odds(totals: Floats, eps: float = EPS) -> float:
    """Return log(positive / negative) from the two classes' weights."""
    # Both fractions are used, because 1 - positive is rounded, and would make the clip asymmetric.
    negative, positive = compute_class_prior(totals, eps)
    return math.log(positive) - math.log(negative)


def compute_centered_log_prior(totals: Floats, eps: float = EPS) -> Floats:
    """Return the optimal softmax intercepts, centered to sum to zero."""
    log_prior = np.log(compute_class_prior(totals, eps))
    return log_prior - float(log_prior.mean())


class LogOddsInitEstimator(Versioned, DeviceClassifierMixin, BaseEstimator):
    """A classifier that predicts the weighted log-odds of the training labels for every row.

    It is the optimal init score for a boosted model among those that ignore the features. X may be
    anything with rows: it is never copied or read.

    Parameters
    ----------
    eps : float, default=1e-15
        Each class's rate is clipped to [eps, 1 - eps], with a warning if that changes it.
    class_weight : dict or "balanced", optional
        A weight for each label, which multiplies `sample_weight`. "balanced" gives every class
        the same total weight.

    Attributes
    ----------
    init_score_ : float or ndarray of shape (n_classes,)
        The log-odds of `classes_[1]`. For more classes, the log of each rate minus the mean of
        those logs. For one class, the clipped log-odds: negative if its label is 0, False or -1.
    class_prior_ : ndarray of shape (n_classes,)
        The weighted rate of each class, after clipping.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.

    Examples
    --------
    >>> model = LogOddsInitEstimator().fit([["any"]] * 5, [0, 0, 0, 0, 1])
    >>> round(model.init_score_, 5)
    -1.38629
    >>> model.predict_proba([["thing"]])
    array([[0.8, 0.2]])
    """

    __metadata_request__fit: ClassVar = {"sample_weight": True}
    __metadata_request__score: ClassVar = {"sample_weight": True}

    def __init__(
        self, *, eps: float = EPS, class_weight: Mapping[Any, float] | str | None = None
    ) -> None:
        self.eps = eps
        self.class_weight = class_weight

    def fit(self, X: Matrix | None, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the weighted log-odds of the labels.

        Parameters
        ----------
        X : anything with rows, or None
            Only its shape and its column names are used.
        y : array-like of shape (n_samples,)
            Labels of any type.
        sample_weight : array-like of shape (n_samples,), optional
            Finite, non-negative weights.

        Returns
        -------
        self
        """
        check_eps(self.eps)
        target = Target(y, sample_weight).check_classes()
        if X is None:
            X = range(len(target))
        features = Features(X)
        features.check_rows(len(target))

        classes = target.classes
        class_weights = compute_class_weights(self.class_weight, classes, target.totals)
        # Dividing first keeps very large weights from overflowing.
        totals = target.totals / target.totals.max() * class_weights
        intercept = _fit_intercept_only(totals, classes=classes, eps=self.eps)

        record_columns(self, features)
        self.classes_ = classes
        self.init_score_ = intercept
        self.class_prior_ = to_proba(np.array([intercept]), classes)[0]
        return self

    def decision_function(self, X: Matrix) -> Floats:
        """Return the same raw score for each row.

        Parameters
        ----------
        X : anything with rows
            Only its length is used.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            `init_score_`, repeated.
        """
        check_is_fitted(self)
        n_rows = Features(X).shape[0]
        shape = (n_rows, *np.shape(self.init_score_))
        return np.full(shape, self.init_score_)

    def predict_proba(self, X: Matrix) -> Floats:
        """Return the same probabilities for each row.

        Parameters
        ----------
        X : anything with rows
            Only its length is used.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            `class_prior_`, repeated.
        """
        check_is_fitted(self)
        n_rows = Features(X).shape[0]
        return np.asarray(np.tile(self.class_prior_, (n_rows, 1)))

    def predict(self, X: Matrix) -> Array:
        """Return the class with the largest total weight, for each row.

        Parameters
        ----------
        X : anything with rows
            Only its length is used.

        Returns
        -------
        ndarray of shape (n_samples,)
            One label from `classes_`, repeated.
        """
        check_is_fitted(self)
        n_rows = Features(X).shape[0]
        label = to_labels(np.array([self.init_score_]), self.classes_)
        return label.repeat(n_rows)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.no_validation = True
        tags.classifier_tags.poor_score = True
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        return tags


def _fit_intercept_only(totals: Floats, classes: Array, eps: float) -> Intercept:
    """Return the log-odds of up to two classes, or the softmax scores of more.

    A single class is treated as negative if its label is 0, False or -1.
    """
    if len(classes) > 2:
        return compute_centered_log_prior(totals, eps)
    if len(classes) == 1:
        is_negative = classes.item(0) in (0, -1)
        totals = np.array([is_negative, not is_negative], dtype=np.float64)
    return compute_clipped_log_odds(totals, eps)


def to_proba(scores: Floats, classes: Sized) -> Floats:
    """Return probabilities of shape (n_rows, n_classes), from log-odds or softmax scores."""
    if len(classes) == 1:
        return np.ones((len(scores), 1))
    if scores.ndim == 2:
        return np.asarray(softmax(scores, axis=1))
    proba = np.empty((len(scores), 2))
    # Computed separately, because 1 - p would lose the precision of a small probability.
    expit(-scores, out=proba[:, 0])
    expit(scores, out=proba[:, 1])
    return proba


def to_labels(scores: Floats, classes: Array) -> Array:
    """Return the most probable class of each row."""
    class_indices = scores.argmax(axis=1) if scores.ndim == 2 else scores > 0
    # With a single class, mode="clip" maps every row to it.
    return classes.take(class_indices, mode="clip")
