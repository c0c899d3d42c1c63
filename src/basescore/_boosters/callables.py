"""Adapters from custom objectives and metrics to the signatures that the boosters call."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import numpy as np
from scipy.special import logit

from basescore._log_odds import to_proba
from basescore._math.loss import Derivatives, RawMetric
from basescore._typing import Array, Floats

# Raw score magnitudes at which a metric's direction is probed. The larger one is for a metric with
# a very low probability threshold, such as a fraud cost.
_PROBE_MAGNITUDES = (2.0, 15.0)

# Called after each round with the last validation metric.
type RoundRecorder = Callable[[float], None]


@dataclass(frozen=True)
class TrainingLossMetric:
    """A metric that takes raw scores and the training weights, class weights included."""

    loss: RawMetric

    def __call__(self, y: Array, raw_scores: Floats, sample_weight: Floats | None = None) -> float:
        return self.loss(y, raw_scores, sample_weight)


def reshape_derivatives(
    raw_scores: Floats, output: Derivatives, order: Literal["C", "F"], weights: Array | None = None
) -> Derivatives:
    """Return an objective's gradient and Hessian in the shape of `raw_scores`, times `weights`.

    `raw_scores` has shape (n_rows,) or (n_rows, n_classes), and `weights` has shape (n_rows,). A
    flat `output` is row-major if `order` is "C", and class-major if it is "F".
    """
    gradient, hessian = map(np.asarray, output)
    if gradient.size != raw_scores.size:
        raise ValueError(
            f"The custom objective returned {gradient.size} gradients for {raw_scores.size} "
            "scores. It must return (gradient, hessian), each with one value per row and class."
        )
    gradient = gradient.reshape(raw_scores.shape, order=order)
    hessian = hessian.reshape(raw_scores.shape, order=order)
    if weights is None:
        return gradient, hessian
    if raw_scores.ndim == 2:
        weights = weights[:, np.newaxis]
    return gradient * weights, hessian * weights


def accepts_sample_weight(function: Callable[..., Any]) -> bool:
    """Return True if `function` has a `sample_weight` parameter."""
    return "sample_weight" in inspect.signature(function).parameters


def make_prediction_metric(
    loss: RawMetric, receives_raw: bool, scale: float = 1.0
) -> Callable[..., float]:
    """Return a booster metric that evaluates `loss`, a function of raw scores.

    The booster passes raw scores if `receives_raw`, and otherwise probabilities. `scale` is the
    log-odds per unit of raw score.
    """

    # The booster logs the metric under this function's name.
    def logloss(y: Array, predictions: Floats, sample_weight: Floats | None = None) -> float:
        if receives_raw:
            return loss(y, predictions.astype(np.float64), sample_weight)
        # A probability that was rounded to 0 or 1 would have an infinite score.
        limits = np.finfo(predictions.dtype)
        proba = np.clip(predictions, limits.tiny, 1 - limits.epsneg).astype(np.float64)
        scores = np.log(proba) if proba.ndim == 2 else logit(proba)
        return loss(y, scores / scale, sample_weight)

    return logloss


def infer_higher_is_better(
    metric: Callable[..., float], y: Array, n_scores: int, receives_raw: bool
) -> bool:
    """Return True if `metric` scores correct predictions of `y` higher than incorrect ones.

    `n_scores` is the number of softmax classes, or 0 for a binary loss. `metric` takes raw scores
    if `receives_raw`, and otherwise probabilities.
    """

    def evaluate_metric(raw_scores: Floats) -> float:
        if receives_raw:
            return float(metric(y, raw_scores))
        proba = to_proba(raw_scores, classes=range(2))
        if n_scores:
            return float(metric(y, proba))
        return float(metric(y, proba[:, 1]))

    # Raw scores of magnitude 1 that favor each row's true class.
    correct = np.eye(n_scores)[y.astype(np.intp)] if n_scores else 2.0 * y - 1
    # A symmetric metric, such as KS, gives negated and correct scores the same value.
    shuffled = np.random.default_rng(0).permutation(correct)
    for incorrect, magnitude in product([-correct, shuffled], _PROBE_MAGNITUDES):
        correct_value = evaluate_metric(magnitude * correct)
        incorrect_value = evaluate_metric(magnitude * incorrect)
        is_tie = math.isclose(correct_value, incorrect_value)
        if not is_tie and not np.isnan(correct_value - incorrect_value):
            return correct_value > incorrect_value
    raise ValueError(
        f"The metric {get_metric_name(metric)!r} is {correct_value:g} for correct and "
        f"{incorrect_value:g} for incorrect predictions, so early stopping cannot infer its "
        "direction. For XGBoost, pass EarlyStopping(maximize=...). For LightGBM, return "
        "(name, value, is_higher_better)."
    )


def get_metric_name(metric: object) -> str:
    """Return the name under which `metric` is logged."""
    if isinstance(metric, str):
        return metric
    return getattr(metric, "__name__", type(metric).__name__)


def count_positional_args(function: Callable[..., Any]) -> int:
    """Return the positional parameter count, from which LightGBM selects the arguments to pass."""
    parameters = inspect.signature(function).parameters.values()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return sum(parameter.kind in positional for parameter in parameters)
