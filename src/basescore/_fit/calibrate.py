"""Stage 8: adjust the trained model's intercept and slope.

Each function edits the model in place, and returns a result that records the adjustment.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import softmax

from basescore._boosters.model import Model
from basescore._data.dask_dataset import MAX_SAMPLE_SIZE
from basescore._data.dataset import Dataset
from basescore._fit import drift
from basescore._fit.config import FitConfig, FitResult
from basescore._fit.encode import EncodedData, Encoder
from basescore._input.features import Scorer
from basescore._input.rows import Rows, concatenate_rows
from basescore._input.sampling import Stream
from basescore._math.loss import Loss
from basescore._solver import solve_rate_shift, solve_softmax_shift, sum_shifted_proba
from basescore._typing import Floats

# Held-out rows can be few, or perfectly separated. The lower bound keeps the order of the rows.
_SLOPE_BOUNDS = (0.1, 10.0)


def calibrate_model(config: FitConfig, result: FitResult, data: EncodedData) -> FitResult:
    """Return `result` at `target_rate`, at the latest rate, or else at the training rates."""
    if data.sample.background is not None:
        rows = data.sample.background.collect(np.ones(2), config.seed, Stream.BACKGROUND_SAMPLE)
        result.model.set_background(data.encoder.encode_features(rows, log_odds=0.0).X)
    if result.init_score.is_pretrained_booster and config.regularize:
        result = drift.damp_new_trees(result)
    is_binary = not data.loss.n_softmax_classes
    has_timestamps = data.init_rows.timestamps is not None
    follows_time = is_binary and result.init_score.fits_intercept and has_timestamps
    if follows_time:
        result = drift.apply_later_slope(config, result, data)
    if config.target_rate is not None:
        return _calibrate_to_target_rate(config, result, data)
    if follows_time:
        return drift.shift_to_latest_rate(config, result, data)
    if data.sample.calibration_sample is not None:
        return _correct_for_sampling(result, data, data.sample.calibration_sample)
    stopped_early = result.model.n_iter < data.init.settings.tree_settings.n_rounds
    if result.plan.needs_class_shift(stopped_early) and result.init_score.fits_intercept:
        return _restore_class_rates(result, data)
    return result


def _calibrate_to_target_rate(config: FitConfig, result: FitResult, data: EncodedData) -> FitResult:
    """Return `result` calibrated on the held-out rows, reweighted to `config.target_rate`."""
    split = data.sample.split
    assert config.target_rate is not None
    assert split.held_out_index is not None
    held_out = split.validation_sets[split.held_out_index].data
    assert held_out is not None
    if split.observed_totals is None:
        rate = float(config.target_rate)
    else:
        rate = float(split.observed_totals[1] / split.observed_totals.sum())

    encoded = data.validation_sets[split.held_out_index]
    if (factor := drift.get_offset_factor(result)) != 1:
        encoded = encoded.map(lambda rows: replace(rows, offset=factor * np.asarray(rows.offset)))
    scored = _predict_summary(result.model, encoded, weighted_like=held_out)
    scores = np.asarray(scored.offset)
    weights = _reweight_to_rate(scored, rate)
    slope = 1.0
    if data.loss.custom_objective is not None and np.ptp(scores):
        # The scores of a custom objective need not be log-odds.
        slope = Loss(scored.y, weights).fit_slope(scores, *_SLOPE_BOUNDS)
    shift = solve_rate_shift(slope * result.scale * scores, weights, rate)
    result.model.rescale_scores(slope, shift / result.scale)
    result.model.drop_class_weights()

    def solve_init_shift(predict_log_odds: Scorer) -> float:
        fractions = np.minimum(MAX_SAMPLE_SIZE / held_out.sum(Rows.count_classes), 1)
        rows = held_out.collect(fractions, config.seed, Stream.CALIBRATION_SAMPLE)
        return solve_rate_shift(predict_log_odds(rows.X), _reweight_to_rate(rows, rate), rate)

    init_score = result.init_score.recalibrate_init(rate, solve_init_shift)
    if init_score.is_per_sample:
        init_score = replace(init_score, slope=slope * init_score.slope)
    slope *= result.calibration_slope
    return replace(result, init_score=init_score, calibration_slope=slope, intercept_shift=shift)


def _correct_for_sampling(
    result: FitResult, data: EncodedData, majority_sample: Dataset
) -> FitResult:
    """Return `result` with its intercept refitted on the minority rows and `majority_sample`.

    The offset corrects the true log-odds exactly, but those of a regularized model are shrunk.
    """
    loss = data.loss
    majority = majority_sample.map(
        partial(_predict_in_blocks, result.model, data.encoder)
    ).summarize()
    label = int(majority.y[0])
    minority_rows = data.train.select(lambda rows, _: rows.y != label)
    minority = _predict_summary(result.model, minority_rows, weighted_like=minority_rows)

    # The weight of the whole majority class, without the booster's own factor on its label.
    majority_total = loss.unsampled_totals[label] / loss.label_weights[label]
    factors = np.ones(2)
    factors[label] = majority_total / majority.sum_class_weights()[label]
    population_loss = Loss(
        y=np.concatenate([minority.y, majority.y]),
        sample_weight=np.concatenate(
            [rows.multiply_weights(factors) for rows in (minority, majority)]
        ),
        label_weights=loss.label_weights,
        scale=loss.scale,
    )
    scores = np.concatenate([np.asarray(minority.offset), np.asarray(majority.offset)])
    if result.init_score.is_frozen:
        shift = population_loss.fit_shrunk_intercept(scores)
    else:
        shift = float(population_loss.fit_intercept_only(scores))
    result.model.rescale_scores(1.0, shift)
    return replace(result, intercept_shift=shift * loss.scale)


def _restore_class_rates(result: FitResult, data: EncodedData) -> FitResult:
    """Return a multiclass `result` whose mean training probabilities are the class rates."""
    if result.training_proba is None:
        shift = _solve_class_shift(result.model, data)
    else:
        shift = data.loss.solve_class_shift(result.training_proba)
    result.model.rescale_scores(1.0, shift)
    return replace(result, intercept_shift=shift)


def _solve_class_shift(model: Model, data: EncodedData) -> Floats:
    """Return `Loss.solve_class_shift` of the predictions of `model` on every partition."""
    scored = data.train.map(partial(_predict_rows, model), data.train)
    predicted = scored.map(lambda rows: replace(rows, offset=softmax(rows.offset, axis=1)))

    def sum_proba(shift: Floats) -> Floats:
        return predicted.sum(
            lambda rows: sum_shifted_proba(np.asarray(rows.offset), rows.weights, shift)
        )

    return solve_softmax_shift(sum_proba, data.loss.totals)


def _predict_summary(model: Model, encoded: Dataset, weighted_like: Dataset) -> Rows:
    """Return `_predict_rows` of every partition, summarized in memory."""
    return encoded.map(partial(_predict_rows, model), weighted_like).summarize()


def _predict_rows(model: Model, encoded: Rows, weighted_like: Rows) -> Rows:
    """Return the labels and weights of `weighted_like`, with the model's raw scores as offset."""
    return Rows(encoded.y, weighted_like.weights, offset=model.predict_with_offset(encoded))


def _predict_in_blocks(model: Model, encoder: Encoder, rows: Rows) -> Rows:
    """Return `_predict_rows` of `rows`, which are encoded a block at a time to bound the memory."""
    indices = np.arange(len(rows))
    blocks = (encoder.encode_rows(rows.take(indices[block])) for block in rows.X.iter_row_blocks())
    return concatenate_rows([_predict_rows(model, block, weighted_like=block) for block in blocks])


def _reweight_to_rate(rows: Rows, rate: float) -> Floats:
    """Return weights under which `rows` represent a population with the positive `rate`."""
    totals = rows.sum_class_weights()
    if not totals.all():
        raise ValueError(
            "target_rate needs both classes among the held-out rows, and they have only one. "
            "Hold out more rows."
        )
    return rows.multiply_weights(np.array([1 - rate, rate]) / totals)
