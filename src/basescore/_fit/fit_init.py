"""Stage 4: resolve the class weights and the loss, and fit f in the init score `f(x) + c`."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from basescore._boosters.settings import BoosterSettings
from basescore._data.dask_dataset import MAX_SAMPLE_SIZE
from basescore._fit.config import FitConfig
from basescore._fit.sample import Sample
from basescore._init_scores.base import InitScore
from basescore._input.rows import Rows, read_labels
from basescore._input.sampling import Stream
from basescore._input.weights import round_to_float32
from basescore._log_odds import log_odds
from basescore._math.drift import fit_supported_slope
from basescore._math.loss import Loss
from basescore._typing import Floats, Intercept

# A constant init score needs a cluster's rows only for the names and types of the columns.
_SMALL_SAMPLE_SIZE = 500


class FittedInit(NamedTuple):
    """A fitted init score, and the rows that it was fitted on."""

    init_score: InitScore
    settings: BoosterSettings  # Adapted to the init score.
    class_weights: Floats | None  # To multiply into the sample weights.
    rows: Rows  # The training rows with their class weights or, from a cluster, a sample.
    log_odds: Floats | float  # f on those rows: out of fold, if it was cross-fitted.
    loss: Loss  # On those rows.


def fit_init_score(config: FitConfig, sample: Sample) -> FittedInit:
    """Return `config.init_score`, fitted on the training rows of `sample`."""
    rows = _collect_rows(config, sample)
    class_counts = sample.class_counts
    is_local = sample.split.train.is_local
    is_summary = rows.sampling_fractions is not None or rows.n_observations is not None

    settings = config.init_score.configure_booster(config.settings, rows.X, len(class_counts))
    settings, factors = settings.resolve_class_weights(
        rows, class_counts, is_summary or not is_local
    )
    class_weights = None if (factors == 1).all() else factors
    weighted = apply_class_weights(rows, class_weights)
    loss = build_loss(settings, weighted, class_counts)
    _check_options(config, loss)
    init_score, scores = config.init_score.fit(rows, loss, settings, config.splitter)
    if init_score.is_pretrained_booster and config.regularize:
        # The batch is later than the booster's training rows, so it shows the slope that holds.
        batch = replace(weighted, weights=loss.weights)
        slope = fit_supported_slope(np.asarray(scores), batch)
        init_score = replace(init_score, slope=slope)
        scores = slope * scores
    return FittedInit(init_score, settings, class_weights, weighted, scores, loss)


def build_loss(settings: BoosterSettings, rows: Rows, class_counts: Floats) -> Loss:
    """Return the loss that `settings` train on `rows`, which have their class weights."""
    loss = settings.build_loss(rows.y, rows.weights, class_counts)
    added_log_odds = 0.0
    if rows.sampling_fractions is not None:
        added_log_odds = math.log(rows.sampling_fractions[1] / rows.sampling_fractions[0])
    sampling_shift = added_log_odds / loss.scale
    return replace(loss, n_observations=rows.n_observations, sampling_shift=sampling_shift)


def apply_class_weights(rows: Rows, class_weights: Floats | None) -> Rows:
    """Return `rows` with `class_weights` multiplied in, rounded as the booster rounds weights."""
    weights = rows.weights if class_weights is None else rows.multiply_weights(class_weights)
    return replace(rows, weights=round_to_float32(weights))


def fit_classifier_intercept(
    settings: BoosterSettings, y: ArrayLike, sample_weight: ArrayLike | None
) -> Intercept:
    """Return the optimal intercept for an unwrapped classifier with `settings`."""
    rows = read_labels(y, sample_weight)
    class_counts = rows.count_classes()
    _, class_weights = settings.resolve_class_weights(rows, class_counts, is_summary=False)
    rows = apply_class_weights(rows, class_weights)
    if len(rows.classes) == 1:
        return log_odds(y)
    loss = build_loss(settings, rows, class_counts)
    if loss.custom_objective is not None and loss.weights is not None and np.ptp(loss.weights):
        raise ValueError(
            "Under a custom objective, a bare classifier ignores some weights, so its init score "
            "is not the weighted one. Use InitScoreClassifier, which applies them, or native "
            "parameters."
        )
    return loss.fit_intercept_only()


def _collect_rows(config: FitConfig, sample: Sample) -> Rows:
    """Return the training rows or, from a cluster, a weighted sample that represents them."""
    train = sample.split.train
    if train.is_local:
        return train.summarize()
    class_counts, totals = train.sum(
        lambda rows: np.array([rows.count_classes(), rows.sum_class_weights()])
    )
    if not (class_counts.all() and totals.any()):
        raise ValueError("Every class needs training rows, and sample_weight must not sum to zero.")
    size = MAX_SAMPLE_SIZE if config.init_score.is_per_sample else _SMALL_SAMPLE_SIZE
    rows = train.collect(np.minimum(size / class_counts, 1), config.seed, Stream.INIT_SAMPLE)
    return rows.apply_inverse_sampling_weights()


def _check_options(config: FitConfig, loss: Loss) -> None:
    """Raise ValueError for an option that needs a binary or built-in objective, unlike `loss`."""
    binary_options = {
        "A per-row init score": config.init_score.is_per_sample,
        "target_rate": config.target_rate,
        "max_class_ratio": config.max_class_ratio,
    }
    for name, is_used in binary_options.items():
        if is_used and loss.n_softmax_classes:
            raise ValueError(
                f"{name} needs two classes and a binary objective, but this is a multiclass "
                f"model of {loss.n_softmax_classes} classes."
            )
    if loss.custom_objective is not None and config.max_class_ratio:
        raise ValueError(
            "max_class_ratio does not work with a custom objective, since its correction is "
            "exact only for log loss. Remove it, or sample the rows and set target_rate."
        )
