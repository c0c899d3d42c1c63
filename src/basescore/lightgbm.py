"""LightGBM's native API, with the optimal intercept stored in the model."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit

from basescore._messages import import_optional
from basescore._mlflow import pause_autologging

if TYPE_CHECKING:
    import lightgbm as lgb
else:
    lgb = import_optional("lightgbm", extra="lightgbm")

from basescore._boosters import get_classifier_settings
from basescore._boosters.lightgbm import datasets, threads
from basescore._boosters.lightgbm.callbacks import (
    CVInterceptCallback,
    InterceptCallback,
    apply_plan,
)
from basescore._boosters.lightgbm.internals import is_constructed, was_continued
from basescore._boosters.lightgbm.model import LightGBMModel, capture_predictions
from basescore._boosters.lightgbm.model_file import LightGBMModelFile, write_fields
from basescore._boosters.lightgbm.params import DEFAULT_ROUNDS, Params
from basescore._boosters.run import Plan
from basescore._fit.drift import fit_native_shift
from basescore._fit.fit_init import fit_classifier_intercept
from basescore._fit.plan import plan_native_training
from basescore._fit.train import warn_if_no_split
from basescore._input.columns import NumericColumn, to_list
from basescore._input.rows import SplitKeys
from basescore._input.weights import WeightColumn
from basescore._log_odds import EPS
from basescore._math.loss import UnsupportedObjectiveError
from basescore._math.regularization import Regularize, check_regularize
from basescore._typing import Intercept, Kwargs

__all__ = ["add_intercept", "cv", "init_score", "train"]


def train(
    params: dict[str, Any],
    train_set: lgb.Dataset,
    *args: Any,
    regularize: Regularize = "auto",
    groups: ArrayLike | None = None,
    timestamps: ArrayLike | None = None,
    **kwargs: Any,
) -> lgb.Booster:
    """Run `lightgbm.train` from the intercept that minimizes the training loss.

    The arguments are those of `lightgbm.train`. Every validation set gets the intercept, and the
    result is a plain Booster that stores it in its first tree. `regularize`, `groups` and
    `timestamps` work as they do on `InitScoreClassifier`, and the Booster's `params` show what was
    added. No weight, metric or link is added, so a custom objective's model still predicts raw
    scores. With `keep_training_booster`, the intercept is a separate round, like an `init_model`.

    The call is forwarded unchanged if you set an init score (`init_score`,
    `boost_from_average=False`), continue training a model, or use an objective that the function
    `init_score` does not support.
    """
    check_regularize(regularize)
    arguments = inspect.signature(lgb.train).bind(params, train_set, *args, **kwargs).arguments
    with _lock_thread_count(params) as locked_params:
        arguments["params"] = locked_params
        return _run_train(arguments, regularize, SplitKeys(groups, timestamps))


def _run_train(arguments: Kwargs, regularize: Regularize, keys: SplitKeys) -> lgb.Booster:
    """Run `train`, given the arguments of `lightgbm.train` by name."""
    params = arguments["params"]
    sets = [arguments["train_set"], *to_list(arguments.get("valid_sets"))]
    plan = Plan()
    if arguments.get("init_model") is None:
        plan = _plan_training(params, sets, regularize, arguments, keys, has_stale_init=False)
    if plan.loss is None:
        keys.check_unused()
        return lgb.train(**arguments)
    follows_time = plan.timestamps is not None
    if follows_time and arguments.get("keep_training_booster"):
        raise ValueError(
            "timestamps rescales the trained trees, which ends training. Remove "
            "keep_training_booster=True, or timestamps."
        )

    # LightGBM computes no intercept while a data set has an `init_score`, even of zeros.
    needs_init_score = follows_time or any(map(was_continued, sets))
    callbacks, intercept_callback = apply_plan(plan, Params(params), needs_init_score)
    callbacks = [*to_list(arguments.get("callbacks")), *callbacks]
    arguments = arguments | {"params": {**params, **plan.params}, "callbacks": callbacks}
    if intercept_callback is None:
        if not (is_constructed(sets[0]) or arguments.get("keep_training_booster")):
            # LightGBM would free the raw data, in which the next call looks for duplicate rows.
            train_set, *valid_sets = datasets.copy_datasets(sets)
            arguments |= {"train_set": train_set, "valid_sets": valid_sets or None}
        booster = lgb.train(**arguments)
    else:
        booster = _train_from_intercept(intercept_callback, plan, sets, arguments)
    warn_if_no_split(LightGBMModel(booster))
    return booster


def _train_from_intercept(
    callback: InterceptCallback, plan: Plan, sets: list[lgb.Dataset], arguments: Kwargs
) -> lgb.Booster:
    """Run `lightgbm.train` from `callback.intercept`, and return a model that stores it.

    `sets` is the training set, followed by the validation sets. Training uses copies.
    """
    params = Params(arguments["params"])
    original = sets[0]
    with ExitStack() as cleanup:
        train_set, *valid_sets = datasets.copy_with_init_score(sets, callback.intercept, cleanup)
        arguments = arguments | {"train_set": train_set, "valid_sets": valid_sets or None}
        if arguments.get("keep_training_booster"):
            # `rollback_one_iter` and dart can change a trained tree, but not an `init_model`.
            n_columns = datasets.count_columns(original, params)
            arguments["init_model"] = _build_constant_model(callback.intercept, n_columns)
            return lgb.train(**arguments)

        arguments["callbacks"] = [callback, *arguments["callbacks"]]
        is_linear = Params(original.get_params() | params).get_bool("linear_tree")
        if params.is_dart or is_linear:
            # The intercept is added after training, so MLflow would log a model without it.
            cleanup.enter_context(pause_autologging())
        arguments["keep_training_booster"] = True
        booster = lgb.train(**arguments)

    n_rounds = params.get_float("num_iterations", arguments.get("num_boost_round", DEFAULT_ROUNDS))
    n_iter = LightGBMModel(booster).n_iter
    while booster.current_iteration() > n_iter:
        booster.rollback_one_iter()
    model_file = callback.finalize_model(booster)
    if plan.loss is not None and plan.needs_class_shift(stopped_early=n_iter < n_rounds):
        # The raw data may have been freed, but LightGBM still has the training predictions.
        model_file.add_intercept(
            plan.loss.solve_class_shift(capture_predictions(booster.eval_train))
        )
    if plan.loss is not None and plan.timestamps is not None:
        scores = capture_predictions(booster.eval_train)
        if plan.loss.custom_objective is None:
            scores = logit(scores.clip(EPS, 1 - EPS)) / plan.loss.scale
        model_file.scale_scores(plan.slope)
        model_file.add_intercept(fit_native_shift(plan, scores))
    return booster.model_from_string(str(model_file)).free_dataset()


def cv(
    params: dict[str, Any],
    train_set: lgb.Dataset,
    *args: Any,
    regularize: Regularize = "auto",
    **kwargs: Any,
) -> dict[str, Any]:
    """Run `lightgbm.cv`, with each fold trained as `train` would train it.

    The arguments and the result are those of `lightgbm.cv`. Each fold's intercept and parameters
    are computed from its training rows, after any `fpreproc`. Its validation scores and its booster
    under `return_cvbooster` include the intercept. Every round is run, so curves keep their length.
    """
    check_regularize(regularize)
    arguments = inspect.signature(lgb.cv).bind(params, train_set, *args, **kwargs).arguments
    with _lock_thread_count(params) as locked_params:
        arguments["params"] = locked_params
        return _run_cv(arguments, regularize)


def _run_cv(arguments: Kwargs, regularize: Regularize) -> dict[str, Any]:
    """Run `cv`, given the arguments of `lightgbm.cv` by name."""
    if arguments.get("init_model") is not None:
        return lgb.cv(**arguments)
    user_fpreproc = arguments.get("fpreproc")
    objective = Params(arguments["params"]).get_value("objective")
    # Read first, because `lightgbm.cv` resets the data set's predictor before it creates the folds.
    has_stale_init = was_continued(arguments["train_set"])
    all_rows = arguments["train_set"]
    raw_data = getattr(all_rows, "data", None)
    if raw_data is not None and not is_constructed(all_rows):
        # LightGBM would free the raw data, in which each fold looks for duplicate rows.
        (all_rows,) = datasets.copy_datasets([all_rows])
    cv_callback = CVInterceptCallback()
    cleanup = ExitStack()

    def prepare_fold(
        train_set: lgb.Dataset, valid_set: lgb.Dataset, params: Kwargs
    ) -> tuple[lgb.Dataset, lgb.Dataset, Kwargs]:
        all_rows.data = raw_data
        if user_fpreproc is not None:
            train_set, valid_set, params = user_fpreproc(train_set, valid_set, params)
        sets = [train_set, valid_set]
        # At this point LightGBM has removed a custom objective from the parameters.
        full_params = dict(params)
        if callable(objective):
            full_params["objective"] = objective
        plan = _plan_training(full_params, sets, regularize, arguments, SplitKeys(), has_stale_init)
        needs_init_score = has_stale_init or any(map(was_continued, sets))
        _, callback = apply_plan(plan, Params(full_params), needs_init_score)
        if callback is not None:
            train_set, valid_set = datasets.copy_with_init_score(sets, callback.intercept, cleanup)
        cv_callback.fold_callbacks.append(callback)
        return train_set, valid_set, {**params, **plan.params}

    callbacks = [cv_callback, *to_list(arguments.get("callbacks"))]
    arguments = arguments | {
        "train_set": all_rows,
        "fpreproc": prepare_fold,
        "callbacks": callbacks,
    }
    with cleanup:
        result = lgb.cv(**arguments)
    folds = result.get("cvbooster")
    if isinstance(folds, lgb.CVBooster):
        cv_callback.finalize_model(folds)
    return result


def init_score(params: Any, train_set: Any, sample_weight: ArrayLike | None = None) -> Intercept:
    """Return the constant raw score that minimizes LightGBM's training loss.

    Pass it as the `init_score` of every row. LightGBM does not save that, so also add it to the
    model with `add_intercept`. For rare events, `train` also adds the required regularization.

    Parameters
    ----------
    params : dict or LGBMClassifier
        The parameters of `lightgbm.train`, or a classifier, or its `get_params()`.
    train_set : lightgbm.Dataset or array-like of shape (n_samples,)
        The data, or only the labels. The `init_score` of a data set is ignored.
    sample_weight : array-like of shape (n_samples,), optional
        The sample weights, if `train_set` is an array of labels.

    Returns
    -------
    float or ndarray of shape (num_class,)
        The raw score.

    Raises
    ------
    ValueError
        For regression, ranking, one-vs-all and `boosting="rf"`.

    Examples
    --------
    >>> from lightgbm import LGBMClassifier
    >>> init_score(LGBMClassifier(scale_pos_weight=4), [0, 0, 0, 0, 1])
    0.0
    """
    is_dataset = isinstance(train_set, lgb.Dataset)
    if is_dataset and sample_weight is not None:
        raise ValueError("sample_weight requires an array of labels. Set weight on the Dataset.")
    settings = get_classifier_settings(params, lgb.LGBMClassifier)
    if settings is not None:
        if is_dataset:
            y, weights = datasets.get_labels_and_weights(train_set, Params())
            return fit_classifier_intercept(settings, y, weights)
        return fit_classifier_intercept(settings, train_set, sample_weight)
    if not is_dataset:
        y = NumericColumn(train_set, "y").get_finite()
        weights = WeightColumn(sample_weight, len(y))[:]
        # A custom objective needs a data set, though not its features.
        train_set = lgb.Dataset(np.zeros((len(y), 1)), label=y, weight=weights)
    return datasets.build_loss(train_set, params).fit_intercept_only()


def add_intercept(booster: lgb.Booster, c: Intercept) -> lgb.Booster:
    """Return a copy of a trained Booster with the raw score `c` added to every prediction.

    Use it on a model that was trained with `init_score=c` by other means. A
    multiclass model takes one number for each class.
    """
    if not isinstance(booster, lgb.Booster):
        raise TypeError(
            f"booster must be a lightgbm.Booster, not a {type(booster).__name__}. "
            "Pass a classifier's booster_, or each of a CVBooster's boosters."
        )
    model_file = LightGBMModelFile.from_booster(booster)
    model_file.add_intercept(c)
    shifted = model_file.to_booster(booster.params)
    shifted.best_iteration = booster.best_iteration
    shifted.best_score = copy.deepcopy(booster.best_score)
    return shifted


@contextmanager
def _lock_thread_count(params: Kwargs) -> Iterator[Kwargs]:
    """Yield a copy of `params` with a thread count that is safe for concurrent calls."""
    resolved = Params(params)
    requested_threads = int(resolved.get_float("num_threads", 0))
    with threads.lock_for_fit(requested_threads) as n_threads:
        yield resolved | threads.get_thread_params(resolved, requested_threads, n_threads)


def _plan_training(
    params: Kwargs,
    sets: list[lgb.Dataset],
    regularize: Regularize,
    arguments: Kwargs,
    keys: SplitKeys,
    has_stale_init: bool,
) -> Plan:
    """Return the training plan, or the default plan if the call is to be forwarded unchanged.

    `sets` is the training set, followed by the validation sets. `arguments` are those of
    `lightgbm.train` or `lightgbm.cv`. `has_stale_init` is True if any `init_score` of the sets was
    set by a previous `init_model`, not by the user.
    """
    if not all(isinstance(dataset, lgb.Dataset) for dataset in sets):
        # LightGBM will raise its own error.
        return Plan()
    has_user_init = not has_stale_init and any(map(datasets.has_init_score, sets))
    if has_user_init or not Params(params).get_bool("boost_from_average", True):
        return Plan()
    train_set = sets[0]
    try:
        loss = datasets.build_loss(train_set, params)
    except UnsupportedObjectiveError:
        return Plan()

    all_params = Params(train_set.get_params() | params)
    trees = all_params.get_tree_settings(
        callbacks=to_list(arguments.get("callbacks")),
        n_rounds=arguments.get("num_boost_round", DEFAULT_ROUNDS),
    )
    if is_constructed(train_set) and train_set.data is None:
        # Binning has dropped columns by `min_data_in_leaf`, so LightGBM raises if it is lowered.
        unset = dict(trees.unset)
        unset.pop("min_leaf_rows", None)
        trees = trees._replace(unset=unset)
    trainer = datasets.make_pilot_trainer(train_set, all_params)
    take_rows = partial(datasets.take_raw_rows, train_set)
    return plan_native_training(loss, trees, regularize, trainer, take_rows, keys)


def _build_constant_model(intercept: Intercept, n_columns: int) -> lgb.Booster:
    """Return a one-round model that predicts the raw score `intercept` for every row."""
    scores = np.ravel(intercept)
    header = {
        "tree": "",
        "num_class": str(len(scores)),
        "label_index": "0",
        "max_feature_idx": str(n_columns - 1),
        "feature_names": " ".join(f"Column_{index}" for index in range(n_columns)),
        "feature_infos": " ".join(["none"] * n_columns),
    }
    trees = [
        write_fields({}, num_leaves=1, num_cat=0, leaf_value=score, shrinkage=1) for score in scores
    ]
    model_file = LightGBMModelFile(header=header, trees=trees, footer="", categories=None)
    return model_file.to_booster(params={})
