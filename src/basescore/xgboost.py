"""XGBoost's native API, with the optimal intercept stored in the model."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from basescore._messages import import_optional

if TYPE_CHECKING:
    import xgboost as xgb
else:
    xgb = import_optional("xgboost", extra="xgboost")

from basescore._boosters import get_classifier_settings
from basescore._boosters.callables import reshape_derivatives
from basescore._boosters.run import Plan
from basescore._boosters.xgboost.callbacks import apply_plan
from basescore._boosters.xgboost.model import XGBoostModel
from basescore._boosters.xgboost.params import Params, to_base_score
from basescore._boosters.xgboost.pilot import XGBoostPilotTrainer
from basescore._boosters.xgboost.settings import Settings
from basescore._fit.drift import fit_native_shift
from basescore._fit.fit_init import fit_classifier_intercept
from basescore._fit.plan import plan_native_training
from basescore._fit.train import warn_if_no_split
from basescore._input.columns import NumericColumn, to_list
from basescore._input.features import Features
from basescore._input.rows import SplitKeys
from basescore._input.weights import WeightColumn
from basescore._math.loss import Derivatives, Loss, UnsupportedObjectiveError
from basescore._math.regularization import Regularize, check_regularize
from basescore._typing import Array, Floats, Intercept, Kwargs

__all__ = ["add_intercept", "base_score", "cv", "train"]

# The attribute that marks a model whose `base_score` was not used in training.
_TRAINED_ON_MARGIN = "trained_on_base_margin"


def train(
    params: Any,
    dtrain: xgb.DMatrix,
    num_boost_round: int = 10,
    evals: Sequence[tuple[xgb.DMatrix, str]] | None = None,
    obj: Callable[..., Any] | None = None,
    *,
    regularize: Regularize = "auto",
    groups: ArrayLike | None = None,
    timestamps: ArrayLike | None = None,
    **kwargs: Any,
) -> xgb.Booster:
    """Run `xgboost.train` from the intercept that minimizes the training loss.

    The arguments are those of `xgboost.train`. The result is a plain Booster with the intercept as
    its `base_score`. `regularize`, `groups` and `timestamps` work as they do on
    `InitScoreClassifier`. No weight, metric or link is added.

    The call is forwarded unchanged if you set an init score (`base_score`, `base_margin`), continue
    training a model, or use an objective that the function `base_score` does not support.
    """
    check_regularize(regularize)
    settings = Params(params or {})
    is_new_model = kwargs.get("xgb_model") is None
    keys = SplitKeys(groups, timestamps)
    plan = Plan()
    added_params: Kwargs = {}
    if is_new_model and isinstance(dtrain, xgb.DMatrix):
        plan = _plan_training(settings, dtrain, obj, regularize, num_boost_round, kwargs, keys)
        added_params, callbacks = apply_plan(plan, settings, dtrain.num_col())
        kwargs["callbacks"] = [*callbacks, *to_list(kwargs.get("callbacks"))]
    if plan.loss is None:
        keys.check_unused()
    if isinstance(params, list | tuple):
        # A list of pairs remains a list, because it may contain `eval_metric` more than once.
        params = [*params, *added_params.items()]
    else:
        params = settings | added_params
    booster = xgb.train(params, dtrain, num_boost_round, evals=evals, obj=obj, **kwargs)

    estimates_base_score = is_new_model and settings.get("base_score") is None
    if estimates_base_score and dtrain.get_base_margin().size:
        booster.set_attr(**{_TRAINED_ON_MARGIN: "1"})
    if plan.loss is None:
        return booster
    model = XGBoostModel(booster)
    # gblinear takes no range of rounds.
    rounds = (0, 0 if settings.is_linear else model.n_iter)
    predict_raw = partial(booster.predict, dtrain, output_margin=True, iteration_range=rounds)
    if plan.timestamps is not None:
        model.rescale_scores(plan.slope, fit_native_shift(plan, predict_raw().astype(np.float64)))
    if settings.is_linear:
        return booster
    warn_if_no_split(model)
    if plan.needs_class_shift(stopped_early=model.n_iter < num_boost_round):
        model.add_intercept(plan.loss.solve_class_shift(softmax(predict_raw(), axis=1)))
    return booster


def cv(
    params: Any,
    dtrain: xgb.DMatrix,
    num_boost_round: int = 10,
    *args: Any,
    regularize: Regularize = "auto",
    **kwargs: Any,
) -> Any:
    """Run `xgboost.cv`, with each fold trained as `train` would train it.

    The arguments and the result are those of `xgboost.cv`. Each fold's intercept and parameters are
    computed from its training rows, after any `fpreproc`. Its validation scores and the booster
    passed to callbacks include the intercept. Every round is run, so curves keep their length.
    """
    check_regularize(regularize)
    # `args` are the parameters of xgboost.cv that follow num_boost_round.
    names = list(inspect.signature(xgb.cv).parameters)[3:]
    arguments = dict(zip(names, args, strict=False), **kwargs)
    obj = arguments.get("obj")
    fpreproc = arguments.get("fpreproc")
    fold_callbacks: list[list[xgb.callback.TrainingCallback]] = []

    def prepare_fold(
        train_set: xgb.DMatrix, test_set: xgb.DMatrix, fold_params: Kwargs
    ) -> tuple[xgb.DMatrix, xgb.DMatrix, Kwargs]:
        if fpreproc is not None:
            train_set, test_set, fold_params = fpreproc(train_set, test_set, fold_params)
        settings = Params(fold_params)
        plan = _plan_training(
            settings, train_set, obj, regularize, num_boost_round, arguments, SplitKeys()
        )
        plan = plan._replace(stops_on_no_split=False, max_rounds=None)
        added_params, callbacks = apply_plan(plan, settings, train_set.num_col())
        fold_callbacks.append(callbacks)
        return train_set, test_set, fold_params | added_params

    class InitializeFolds(xgb.callback.TrainingCallback):
        def before_training(self, model: Any) -> Any:
            for callbacks, fold in zip(fold_callbacks, model.cvfolds, strict=True):
                for callback in callbacks:
                    callback.before_training(fold.bst)
            return model

    callbacks = [InitializeFolds(), *to_list(arguments.get("callbacks"))]
    cv_arguments = arguments | {"fpreproc": prepare_fold, "callbacks": callbacks}
    return xgb.cv(params, dtrain, num_boost_round, **cv_arguments)


def base_score(
    params: Any,
    dtrain: Any,
    obj: Callable[..., Any] | None = None,
    *,
    sample_weight: ArrayLike | None = None,
) -> float | list[float]:
    """Return the `base_score` that minimizes XGBoost's training loss.

    XGBoost stores it in the model. For rare events, `train` also adds the required regularization.

    Parameters
    ----------
    params : dict or XGBClassifier
        The parameters of `xgboost.train`, or a classifier, or its `get_params()`.
    dtrain : xgboost.DMatrix or array-like of shape (n_samples,)
        The data, or only the labels. The `base_margin` of a matrix is ignored.
    obj : callable, optional
        The custom objective of `xgboost.train`.
    sample_weight : array-like of shape (n_samples,), optional
        The sample weights, if `dtrain` is an array of labels.

    Returns
    -------
    float or list of float
        A probability under `binary:logistic` and `reg:logistic`, clipped to [1e-6, 1 - 1e-6].
        Otherwise a raw score, or one for each class.

    Raises
    ------
    ValueError
        For regression, ranking and multilabel targets.

    Examples
    --------
    >>> from xgboost import XGBClassifier
    >>> base_score(XGBClassifier(scale_pos_weight=4), [0, 0, 0, 0, 1])
    0.5
    """
    settings = cast("Settings | None", get_classifier_settings(params, xgb.sklearn.XGBClassifier))
    is_classifier = settings is not None
    is_matrix = isinstance(dtrain, xgb.DMatrix)
    if is_matrix and sample_weight is not None:
        raise ValueError("sample_weight requires an array of labels. Set weight on the DMatrix.")
    if obj is not None and (is_classifier or not callable(obj)):
        raise TypeError("obj is xgboost.train's custom objective. Pass weights as sample_weight=.")

    if settings is not None:
        if is_matrix:
            intercept = fit_classifier_intercept(settings, dtrain.get_label(), _get_weights(dtrain))
        else:
            intercept = fit_classifier_intercept(settings, dtrain, sample_weight)
        return to_base_score(intercept, settings.get_objective(n_classes=np.size(intercept)))

    if not is_matrix:
        y = NumericColumn(dtrain, "y").get_finite()
        weights = WeightColumn(sample_weight, len(y))[:]
        dtrain = xgb.DMatrix(np.zeros((len(y), 1)), label=y, weight=weights)
    params = Params(params or {})
    intercept = _build_loss(params, dtrain, obj).fit_intercept_only()
    return to_base_score(intercept, params.get("objective"))


def add_intercept(booster: xgb.Booster, c: Intercept) -> xgb.Booster:
    """Return a copy of a trained Booster with the raw score `c` added to every prediction.

    A multiclass model takes one number for each class.

    This restores the intercept of a model trained with `base_margin=c`. XGBoost then also estimates
    an unused `base_score`, which is removed if the model came from this module's `train`. With
    `xgboost.train`, set a zero init score instead: `base_score=0.5` under a logistic objective.
    """
    if not isinstance(booster, xgb.Booster):
        raise TypeError(
            f"booster must be an xgboost.Booster, not a {type(booster).__name__}. "
            "Pass a classifier's get_booster()."
        )
    shifted = XGBoostModel(booster.copy())
    if booster.attr(_TRAINED_ON_MARGIN):
        # The estimated `base_score` was not used in training, so it is removed.
        shifted.add_intercept(-shifted.intercept)
        shifted.booster.set_attr(**{_TRAINED_ON_MARGIN: None})
    shifted.add_intercept(c)
    return shifted.booster


def _plan_training(
    params: Params,
    matrix: xgb.DMatrix,
    obj: Callable[..., Any] | None,
    regularize: Regularize,
    n_rounds: int,
    arguments: Kwargs,
    keys: SplitKeys,
) -> Plan:
    """Return the plan for `matrix`, given the other `arguments` of `train` or `cv`.

    It is the default plan if the user has set an init score, or the objective supports none.
    """
    if params.get("base_score") is not None or matrix.get_base_margin().size:
        return Plan()
    try:
        loss = _build_loss(params, matrix, obj)
    except UnsupportedObjectiveError:
        return Plan()

    def take_rows(indices: Array | slice) -> Features:
        # The result is a CSR matrix. XGBoost treats its unstored entries as missing values.
        if isinstance(indices, slice) or _is_quantized(matrix):
            return Features(matrix.get_data()[indices])
        return Features(matrix.slice(indices, allow_groups=True).get_data())

    trainer = XGBoostPilotTrainer(
        params=params,
        source=take_rows,
        feature_types=matrix.feature_types or ["q"] * matrix.num_col(),
        feature_names=matrix.feature_names,
    )
    tree_settings = params.get_tree_settings(n_rounds, arguments)
    return plan_native_training(loss, tree_settings, regularize, trainer, take_rows, keys)


def _is_quantized(matrix: xgb.DMatrix) -> bool:
    """Return True if `matrix` stores only binned values, in which case it cannot be sliced."""
    return isinstance(matrix, xgb.QuantileDMatrix | xgb.ExtMemQuantileDMatrix)


def _get_weights(matrix: xgb.DMatrix) -> Array | None:
    """Return the weights of `matrix`, or None if it has none."""
    weights = matrix.get_weight()
    return weights if weights.size else None


def _build_loss(params: Params, dtrain: xgb.DMatrix, obj: Callable[..., Any] | None) -> Loss:
    """Return the training loss of `params` or `obj`, or raise UnsupportedObjectiveError."""
    is_custom = obj is not None
    params.check_supports_init(is_custom)
    y = dtrain.get_label()
    if y.size == 0 or y.size != dtrain.num_row():
        raise UnsupportedObjectiveError(
            "dtrain must have one label per row. Multilabel is not supported."
        )

    input_weights = _get_weights(dtrain)
    has_groups = dtrain.get_uint_info("group_ptr").size > 0
    has_group_weights = input_weights is not None and input_weights.size != y.size
    # A built-in classification objective ignores the groups, but a custom one may be a ranker.
    if has_groups and (is_custom or has_group_weights):
        raise UnsupportedObjectiveError("dtrain has query groups. Ranking is not supported.")
    weights = WeightColumn(input_weights, y.size, "weight").get_validated()
    loss = params.build_loss(y.ravel(), weights, is_custom)
    if obj is None:
        return loss

    def compute_derivatives(raw_scores: Floats) -> Derivatives:
        return reshape_derivatives(raw_scores, obj(raw_scores, dtrain), order="C")

    return replace(loss, custom_objective=compute_derivatives)
