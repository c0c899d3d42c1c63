"""The part of calibration that prepares a model for later rows."""

from dataclasses import replace
from functools import partial

import numpy as np

from basescore._boosters.model import Model
from basescore._boosters.run import Plan
from basescore._data.dask_dataset import MAX_SAMPLE_SIZE
from basescore._data.dataset import Dataset
from basescore._fit.config import FitConfig, FitResult
from basescore._fit.encode import EncodedData
from basescore._fit.fit_init import build_loss
from basescore._input.features import NO_FEATURES
from basescore._input.rows import Rows, concatenate_rows
from basescore._input.sampling import Stream
from basescore._math.drift import estimate_latest_shift, fit_supported_slope
from basescore._typing import Floats

# The factor on the new trees of a refresh. No split of a batch can validate them, because a
# transient pattern can last as long as the batch does.
_REFRESH_DAMPING = 0.3


def damp_new_trees(result: FitResult) -> FitResult:
    """Return `result` with its trees, but not its intercept, multiplied by the damping factor."""
    result.model.rescale_scores(_REFRESH_DAMPING, (1 - _REFRESH_DAMPING) * result.intercept)
    return replace(result, damping=_REFRESH_DAMPING)


def apply_later_slope(config: FitConfig, result: FitResult, data: EncodedData) -> FitResult:
    """Return `result` scaled by the slope that the held-out rows, or else the pilot's, support.

    The slope applies to what was learned from the training labels: the trees, and a scorecard.
    """
    scales_init = result.init_score.has_in_sample_scores
    slope = result.plan.slope
    held_out = _get_later_rows(data)
    if held_out is not None:
        rows, scores = _sample_scores(config, result.model, held_out)
        offset = rows.compute_init_scores(0.0)
        if scales_init:
            scores, offset = scores + offset, 0 * offset
        weights = data.loss.apply_label_weights(rows)
        rows = replace(rows, weights=weights, offset=offset * result.scale)
        slope = fit_supported_slope(scores * result.scale, rows)
    if slope == 1:
        return result
    result.model.rescale_scores(slope, 0.0)
    init_score = result.init_score
    if scales_init:
        init_score = replace(init_score, slope=slope * init_score.slope)
    return replace(result, init_score=init_score, calibration_slope=slope)


def get_offset_factor(result: FitResult) -> float:
    """Return the factor that `apply_later_slope` has put on the offsets of the encoded rows."""
    return result.calibration_slope if result.init_score.has_in_sample_scores else 1.0


def shift_to_latest_rate(config: FitConfig, result: FitResult, data: EncodedData) -> FitResult:
    """Return `result` with the intercept of the latest rows, filtered over time."""
    datasets = [item for item in (data.train, _get_later_rows(data)) if item is not None]
    samples, raw_scores = zip(
        *(_sample_scores(config, result.model, dataset) for dataset in datasets), strict=True
    )
    rows = concatenate_rows(samples)
    scores = np.concatenate(raw_scores) + get_offset_factor(result) * rows.compute_init_scores(0.0)
    loss = build_loss(data.init.settings, rows, data.sample.class_counts)
    if result.init_score.is_frozen and result.init_score.slope == result.calibration_slope == 1:
        shift = loss.fit_shrunk_intercept(scores)
    else:
        shift = float(loss.fit_intercept_only(scores, quiet=True))
    drift = estimate_latest_shift(loss, scores + shift, np.asarray(rows.timestamps))
    result.model.rescale_scores(1.0, shift + drift)
    return replace(
        result, intercept_shift=(shift + drift) * result.scale, rate_drift=drift * result.scale
    )


def fit_native_shift(plan: Plan, scores: Floats) -> float:
    """Return the raw score that takes `plan.slope * scores` to the latest rate."""
    assert plan.loss is not None
    assert plan.timestamps is not None
    scores = plan.slope * scores
    shift = float(plan.loss.fit_intercept_only(scores, quiet=True))
    return shift + estimate_latest_shift(plan.loss, scores + shift, plan.timestamps)


def _get_later_rows(data: EncodedData) -> Dataset | None:
    """Return the encoded rows that were held out of the training data, if there are any."""
    sets = data.sample.split.validation_sets
    return data.validation_sets[-1] if sets and sets[-1].is_split_off else None


def _sample_scores(config: FitConfig, model: Model, encoded: Dataset) -> tuple[Rows, Floats]:
    """Return a weighted sample of the `encoded` rows, and the raw scores of `model` alone."""
    n_rows = encoded.sum(lambda rows: np.bincount(rows.y, minlength=2).astype(np.float64))
    fractions = np.minimum(MAX_SAMPLE_SIZE / n_rows.clip(min=1), 1)
    if fractions.min() < 1:
        encoded = encoded.sample(fractions, config.seed, Stream.CALIBRATION_SAMPLE)
    parts, scores = zip(*encoded.gather(partial(_predict_partition, model)), strict=True)
    return concatenate_rows(parts), np.concatenate(scores)


def _predict_partition(model: Model, rows: Rows) -> tuple[Rows, Floats]:
    """Return `rows` without X and with explicit inverse sampling weights, and their raw scores."""
    scores = model.predict_raw(model.encode_features(rows.X))
    rows = rows.apply_inverse_sampling_weights()
    weights = rows.multiply_weights(np.ones(2))
    return replace(rows, X=NO_FEATURES, weights=weights, unique_rows=None), scores
