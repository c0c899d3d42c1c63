"""The validation sets, metrics and early stopping of an `LGBMClassifier`."""

from collections.abc import Callable, Mapping
from typing import Any

import lightgbm as lgb

from basescore._boosters import callables
from basescore._boosters.lightgbm.callbacks import LogLossOrderCallback, SingleSetEarlyStopping
from basescore._boosters.lightgbm.params import LOG_LOSS, Params, is_early_stopping_callback
from basescore._boosters.run import TrainingRun
from basescore._input.columns import to_list
from basescore._math.loss import Loss, RawMetric
from basescore._typing import Array, Floats, Kwargs

# The name of a built-in metric, or a function.
type Metric = str | Callable[..., Any]

# These metrics depend only on the ranking, so raw scores and probabilities give the same value.
_RANKING_METRICS = ("auc", "average_precision")


def configure_validation(
    params: Params, fit_params: Mapping[str, Any], metrics: list[Metric], run: TrainingRun
) -> tuple[Kwargs, Kwargs]:
    """Return the extra parameters, and the arguments of `fit`, that evaluate `run.evals`.

    `params`, `fit_params` and `metrics` are the user's. With no metric, log loss is evaluated.
    """
    callbacks = to_list(fit_params.get("callbacks"))
    if not run.evals:
        return {}, {"callbacks": callbacks}
    monitored = metrics[:1] if _stops_on_first_metric(params, callbacks) else metrics
    with_class_weights = not metrics or any(
        is_training_loss(metric, run.loss) for metric in monitored
    )
    is_custom = run.loss.custom_objective is not None
    has_n_iter_no_change = run.n_iter_no_change is not None
    stops_early = has_n_iter_no_change or params.get_tree_settings(callbacks).stops_early

    if run.n_iter_no_change is not None and run.stopping_set_index is not None:
        index = run.stopping_set_index
        names = to_list(fit_params.get("eval_names"))
        early_stopping = lgb.early_stopping(
            stopping_rounds=int(run.n_iter_no_change),
            first_metric_only=params.get_bool("first_metric_only"),
            verbose=False,
            min_delta=params.get_value("early_stopping_min_delta", 0.0),
        )
        set_name = names[index] if index < len(names) else f"valid_{index}"
        callbacks.append(SingleSetEarlyStopping(set_name, early_stopping))
    if is_custom and metrics and metrics[0] in LOG_LOSS:
        callbacks.append(LogLossOrderCallback())

    if metrics and not (stops_early or is_custom):
        extra_params = {}
        metrics = to_list(fit_params.get("eval_metric"))
    else:
        # LightGBM would add its default metric, and stop when any metric stops improving.
        extra_params = {"metric": "None"}
        metrics = metrics or ["logloss"]
    arguments: Kwargs = {
        "callbacks": callbacks,
        "eval_sample_weight": run.get_eval_weights(with_class_weights),
    }
    arguments["eval_metric"] = [
        convert_eval_metric(metric, run.loss, stops_early, is_monitored=metric in monitored)
        for metric in metrics
    ]
    if "eval_set" in fit_params:
        arguments["eval_set"] = run.eval_pairs
    else:
        arguments["eval_X"], arguments["eval_y"] = zip(*run.eval_pairs, strict=True)
    return extra_params, arguments


def _stops_on_first_metric(params: Params, callbacks: list[Any]) -> bool:
    """Return True if early stopping monitors only the first metric."""
    if stopping_callbacks := list(filter(is_early_stopping_callback, callbacks)):
        # A callback has its own `first_metric_only`, and ignores the parameter.
        return all(callback.first_metric_only for callback in stopping_callbacks)
    return params.get_bool("first_metric_only")


def convert_eval_metric(
    metric: Metric, loss: Loss, stops_early: bool, is_monitored: bool
) -> Metric:
    """Return `metric` in a form that LightGBM evaluates correctly under `loss`.

    A function may return a scalar, as scikit-learn's metrics do. `is_monitored` is True if any
    early stopping monitors `metric`.
    """
    if isinstance(metric, callables.TrainingLossMetric):
        return make_raw_score_metric("loss", metric, loss)
    if callable(metric):
        return _add_direction(metric, loss, stops_early)
    if loss.custom_objective is None:
        return metric
    # A built-in metric would interpret a custom objective's raw scores as probabilities.
    if metric in LOG_LOSS:
        name = "multi_logloss" if loss.n_softmax_classes else "binary_logloss"
        return make_raw_score_metric(name, loss.compute_log_loss, loss)
    if stops_early and is_monitored and metric not in _RANKING_METRICS:
        raise ValueError(
            f"With a custom objective, LightGBM's metric {metric!r} interprets raw scores as "
            "probabilities, so early stopping on it would be misleading. Use 'auc' or a callable."
        )
    return metric


def make_raw_score_metric(name: str, metric: RawMetric, loss: Loss) -> Metric:
    """Return a LightGBM metric called `name` that evaluates `metric` on the raw scores."""
    compute_metric = callables.make_prediction_metric(
        metric, receives_raw=loss.custom_objective is not None, scale=loss.scale
    )

    def evaluate_metric(y: Array, predictions: Floats, weights: Floats | None) -> object:
        is_higher_better = False
        return name, compute_metric(y, predictions, weights), is_higher_better

    return evaluate_metric


def is_training_loss(metric: Metric, loss: Loss) -> bool:
    """Return True if `metric` is treated as the training `loss`, and so needs its class weights.

    That applies to log loss and, under a custom objective, to a function that accepts weights.
    """
    if not callable(metric):
        return metric in LOG_LOSS
    if loss.custom_objective is None:
        return isinstance(metric, callables.TrainingLossMetric)
    return callables.accepts_sample_weight(metric) or callables.count_positional_args(metric) > 2


def _add_direction(metric: Callable[..., Any], loss: Loss, stops_early: bool) -> Metric:
    """Wrap `metric` so that it always returns `(name, value, is_higher_better)`."""
    name = callables.get_metric_name(metric)
    takes_sample_weight = callables.accepts_sample_weight(metric)
    n_arguments = callables.count_positional_args(metric)
    # Only early stopping needs the direction. None means that the first call infers it.
    is_higher_better = None if stops_early else False

    def compute_metric(y: Array, predictions: Floats, weights: Floats | None = None) -> Any:
        if takes_sample_weight:
            return metric(y, predictions, sample_weight=weights)
        # LightGBM's fourth argument is the query groups.
        arguments = (y, predictions, weights, None)
        return metric(*arguments[:n_arguments])

    # An error about the direction then names the user's function.
    compute_metric.__name__ = name

    def evaluate_metric(y: Array, predictions: Floats, weights: Floats | None) -> object:
        nonlocal is_higher_better
        result = compute_metric(y, predictions, weights)
        if isinstance(result, tuple | list):
            return result
        if is_higher_better is None:
            is_higher_better = callables.infer_higher_is_better(
                compute_metric,
                y,
                n_scores=loss.n_softmax_classes,
                receives_raw=loss.custom_objective is not None,
            )
        return name, result, is_higher_better

    return evaluate_metric
