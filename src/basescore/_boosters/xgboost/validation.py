"""The validation sets, metrics and early stopping of an `XGBClassifier`."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
from xgboost.callback import EarlyStopping

from basescore._boosters.callables import (
    TrainingLossMetric,
    accepts_sample_weight,
    get_metric_name,
    infer_higher_is_better,
    make_prediction_metric,
)
from basescore._boosters.run import TrainingRun
from basescore._boosters.xgboost.callbacks import RestoreBestIteration
from basescore._boosters.xgboost.params import Params
from basescore._input.columns import to_list
from basescore._typing import Kwargs

# The name of one of XGBoost's metrics, or a function of the labels and the predictions.
type Metric = str | Callable[..., float]

_LOG_LOSS = ("logloss", "mlogloss")


def configure_validation(params: Params, run: TrainingRun) -> tuple[Kwargs, Kwargs]:
    """Return the extra parameters, and the arguments of `fit`, that evaluate `run.evals`.

    `params` are the classifier's, with the built-in objective that it passes to XGBoost.
    """
    if not run.evals:
        return {}, {}
    is_custom = run.loss.custom_objective is not None
    is_logitraw = params["objective"] == "binary:logitraw"
    receives_raw = is_custom or is_logitraw

    # The early stopping callbacks are modified below, so they are copied.
    callbacks = [
        deepcopy(callback) if isinstance(callback, EarlyStopping) else callback
        for callback in to_list(params.get("callbacks"))
    ]
    if n_iter_no_change := run.n_iter_no_change or params.get("early_stopping_rounds"):
        callbacks.append(EarlyStopping(rounds=n_iter_no_change))
    stopping_callbacks = [item for item in callbacks if isinstance(item, EarlyStopping)]
    if params.uses_dropout:
        callbacks.append(RestoreBestIteration())

    # Log loss is set explicitly, because the default metric of `reg:logistic` is a squared error.
    default_metric = "mlogloss" if run.loss.n_softmax_classes else "logloss"
    metrics: list[Metric] = to_list(params.get("eval_metric")) or [default_metric]
    monitored = _configure_early_stopping(stopping_callbacks, metrics, run, receives_raw)
    monitors_log_loss = any(metric in _LOG_LOSS for metric in monitored)
    monitors_custom_loss = all(
        isinstance(metric, TrainingLossMetric)
        or (is_custom and callable(metric) and accepts_sample_weight(metric))
        for metric in monitored
    )

    if is_logitraw and "logloss" in metrics:
        # XGBoost's built-in log loss would interpret raw scores as probabilities.
        metrics = [metric for metric in metrics if metric != "logloss"]
        if monitors_log_loss:
            metrics.append(TrainingLossMetric(run.loss.compute_log_loss))
    # `callbacks` already includes any early stopping.
    extra_params: Kwargs = {"callbacks": callbacks, "early_stopping_rounds": None}
    if isinstance(metrics[-1], TrainingLossMetric):
        metrics[-1] = make_prediction_metric(metrics[-1], receives_raw)
        extra_params["disable_default_eval_metric"] = True
    extra_params["eval_metric"] = metrics if len(metrics) > 1 else metrics[0]

    # If the training loss is monitored, its class weights also apply to the validation rows.
    weights = run.get_eval_weights(with_class_weights=monitors_log_loss or monitors_custom_loss)
    return extra_params, {"eval_set": run.eval_pairs, "sample_weight_eval_set": weights}


def _configure_early_stopping(
    callbacks: list[EarlyStopping], metrics: list[Metric], run: TrainingRun, receives_raw: bool
) -> list[Metric]:
    """Set each callback's validation set and direction in place, and return their metrics.

    With no callback, return the last metric. That is XGBoost's default, and callables come last.
    """
    metric_by_name = {get_metric_name(metric): metric for metric in sorted(metrics, key=callable)}
    *_, last_metric = metric_by_name.values()
    monitored = []
    for callback in callbacks:
        metric = metric_by_name.get(callback.metric_name or "", last_metric)
        monitored.append(metric)
        if not callback.data:
            # XGBoost's default is the last set, which may contain training rows.
            callback.data = f"validation_{run.stopping_set_index}"
        if callable(metric) and callback.maximize is None:
            y = run.evals[-1].y.astype(np.float32)
            n_scores = run.loss.n_softmax_classes
            callback.maximize = infer_higher_is_better(metric, y, n_scores, receives_raw)
    return monitored or [last_metric]
