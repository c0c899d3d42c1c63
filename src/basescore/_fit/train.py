"""Stage 7: train the booster."""

from dataclasses import replace

import numpy as np

from basescore._boosters.model import Model
from basescore._boosters.run import Plan, TrainingRun
from basescore._data.dataset import Dataset
from basescore._fit.config import FitConfig, FitResult
from basescore._fit.encode import EncodedData, add_offset
from basescore._input.columns import compute_weighted_sum
from basescore._input.rows import Rows
from basescore._log_loss import compute_pointwise_loss
from basescore._math.loss import Loss
from basescore._messages import warn
from basescore._mlflow import pause_autologging
from basescore._typing import Floats


def train_booster(config: FitConfig, data: EncodedData, plan: Plan) -> FitResult:
    """Return the booster that `plan` trains on `data`, before any calibration."""
    settings = data.init.settings
    held_out_index = data.sample.split.held_out_index
    takes_validation = settings.takes_validation(has_categories=bool(data.init.rows.X.categories))
    validation_sets = data.validation_sets if takes_validation else []
    run = TrainingRun(
        train=data.booster_train.to_booster_input(settings.needs_every_class),
        n_features=data.init_rows.X.shape[1],
        evals=[dataset.to_booster_input(needs_every_class=False) for dataset in validation_sets],
        loss=data.loss,
        plan=plan,
        n_iter_no_change=config.n_iter_no_change,
        stopping_set_index=held_out_index,
    )
    with pause_autologging():
        model, intercept, training_proba = settings.train(run)
    if config.n_iter_no_change is not None and not takes_validation:
        _truncate_at_best_round(model, data.validation_sets[-1], data.loss, config.n_iter_no_change)
    return FitResult(
        model,
        data.init.init_score,
        intercept,
        data.loss.scale,
        plan,
        data.init.rows,
        training_proba,
    )


def check_trained_model(result: FitResult, data: EncodedData) -> None:
    """Raise ValueError if training failed from the init score, and warn of a useless model."""
    init = data.init
    trees = init.settings.tree_settings
    rows = data.init_rows
    if init.loss.sampling_shift:
        rows = add_offset(rows, init.loss.sampling_shift)
    init.init_score.check_trained(result.model, trees, rows, init.loss)
    if not (init.init_score.is_per_sample or trees.is_linear):
        warn_if_no_split(result.model)
    split = data.sample.split
    if split.stops_early and split.train.is_local and split.held_out_index is not None:
        held_out = data.validation_sets[split.held_out_index].summarize()
        _warn_if_no_gain(result.model, held_out, data.loss)


def warn_if_no_split(model: Model) -> None:
    """Warn if the trees of `model`, which started from a constant, have no split."""
    if not model.gains.any():
        warn(
            "The model has no split, so it gives every row the same score. The features may have "
            "no signal, or there may be too few rows or too little weight for the booster's "
            "smallest leaf (min_child_samples, min_child_weight). regularize=False accepts weaker "
            "splits."
        )


def _warn_if_no_gain(model: Model, held_out: Rows, loss: Loss) -> None:
    """Warn if early stopping kept one round, which is no better than a constant on `held_out`."""
    # A model with no split has had a warning of its own.
    is_constant = held_out.offset is None and not model.gains.any()
    if model.n_iter > 1 or is_constant:
        return
    # Compared with a constant, because trees often add nothing to a good per-sample init score.
    intercept = loss.fit_intercept_only(quiet=True)
    constant_scores = replace(held_out, offset=None).compute_init_scores(intercept)
    weights = loss.apply_label_weights(held_out)
    model_loss = loss.compute_log_loss(held_out.y, model.predict_with_offset(held_out), weights)
    constant_loss = loss.compute_log_loss(held_out.y, constant_scores, weights)
    if model_loss >= constant_loss:
        warn(
            "Early stopping ended with no gain over the init score: on the validation rows, the "
            "model is no better than a constant. They may have been prepared differently from the "
            "training rows: a Pipeline transforms X_val only with transform_input=['X_val']. "
            "Otherwise the features may have no signal, or the learning rate is too high."
        )


def _truncate_at_best_round(
    model: Model, held_out: Dataset, loss: Loss, n_iter_no_change: int
) -> None:
    """Truncate `model` where early stopping on the log loss of `held_out` would have."""

    def compute_loss_by_round(rows: Rows) -> Floats:
        weights = loss.apply_label_weights(rows)
        offset = 0.0 if rows.offset is None else rows.offset
        sums = []
        for raw in model.staged_predict_raw(model.encode_features(rows.X)):
            row_losses = compute_pointwise_loss((raw + offset) * loss.scale, rows.y)
            sums.append(compute_weighted_sum(row_losses, weights))
        return np.array(sums)

    curve = held_out.sum(compute_loss_by_round)
    best = 0
    for index, value in enumerate(curve):
        if value < curve[best]:
            best = index
        if index - best == n_iter_no_change:
            break
    model.truncate_rounds(best + 1)
