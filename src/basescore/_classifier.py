"""A boosted classifier that trains from an init score and includes it in every prediction."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils import Tags, check_scalar, get_tags
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object
from sklearn.utils.validation import check_is_fitted

from basescore._boosters import get_model, get_settings, is_booster_classifier, is_native_booster
from basescore._data.dask_dataset import is_dask
from basescore._data.dask_predict import map_rows, pool_scores
from basescore._data.dataset import LocalDataset
from basescore._explain import add_init_contributions, combine_importances, stack_blocks
from basescore._fit.config import FitConfig, FitResult
from basescore._fit.pipeline import keep_pretrained_model, run_fit
from basescore._fit.validate import read_training_data
from basescore._init_scores import parse_init
from basescore._init_scores.base import InitScore
from basescore._init_scores.booster import PretrainedBoosterInit
from basescore._init_scores.constant import LogOddsInit
from basescore._input.column_names import check_columns, record_columns
from basescore._input.columns import iter_blocks
from basescore._input.devices import DeviceClassifierMixin, is_cuda_array, to_booster_array, to_host
from basescore._input.features import Features, Scorer
from basescore._input.rows import LabeledData, Rows
from basescore._input.sampling import resolve_seed
from basescore._input.weights import WeightColumn
from basescore._log_odds import LogOddsInitEstimator, to_labels, to_proba
from basescore._math.regularization import Regularize, check_regularize
from basescore._pickling import Versioned
from basescore._solver import solve_rate_shift
from basescore._table import Table
from basescore._typing import Array, Estimator, Floats, Kwargs, Matrix, Numeric, Seed

_NATIVE_HINT = "Use to_native(), which returns a native Booster that includes the init score."
# The alternative to each unsupported attribute, or argument of predict, of the boosters.
_ATTRIBUTE_HINTS = {
    **dict.fromkeys(["booster_", "get_booster", "save_model", "pred_leaf", "apply"], _NATIVE_HINT),
    **dict.fromkeys(["start_iteration", "pred_early_stop", "validate_features"], _NATIVE_HINT),
    **dict.fromkeys(["raw_score", "output_margin"], "Use decision_function(X)."),
    **dict.fromkeys(["pred_contrib", "pred_contribs"], "Use contributions(X)."),
    "base_margin": "Put it in a column of X, and fit with init=Offset(column).",
    "feature_name_": "Use feature_names_in_.",
    "evals_result": "Use evals_result_.",
    "best_iteration": "Use best_iteration_.",
}
# The most values of a sparse matrix to make dense at once: 32 MiB of float64.
_DENSE_BLOCK_SIZE = 2**22


class InitScoreClassifier(Versioned, DeviceClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """A LightGBM or XGBoost classifier, trained from an init score that every prediction includes.

    The init score is `f(x) + c`: the log-odds that `init` gives a row, if any, plus the intercept
    that minimizes the booster's actual training loss.

    Parameters
    ----------
    estimator : LGBMClassifier or XGBClassifier
        The booster, or its Dask version. It is copied, never changed. Its callbacks are shared.
    init : str, float, Offset, Booster or classifier, default="log_odds"
        - "log_odds": the intercept that minimizes the training loss, including its weights.
        - "zero": the unmodified booster, from a raw score of 0.
        - "default": the unmodified booster, from its default init score.
        - "scorecard": the same as `ScorecardInitEstimator()`.
        - a number: that raw score. More than two classes take one number each.
        - an `Offset`: a column of X.
        - a trained `Booster` of either library: its log-odds, up to its best round. Unless
          `regularize=False`, they get a slope of at most 1, and the new trees are damped.
        - a classifier: its log-odds. It is cloned, cross-fitted, and given a slope of at most 1.
          A `FrozenEstimator` is used as it is, unless it holds a booster or this class.
    validation_fraction : float, optional
        The fraction of rows to hold out when `X_val` is not given: stratified, or the latest.
    n_iter_no_change : int, optional
        Stop once the validation metric has not improved for this many rounds, and predict from
        the best round. The metric is the booster's if you set one, and otherwise log loss,
        weighted as training is. With no validation data, a fifth of the rows is held out.
    target_rate : float or "observed", optional
        The population's positive rate, if the classes were sampled at different rates.
        It undoes down-sampling and class weights: the held-out rows are reweighted to this rate,
        and the model is calibrated on them. "observed" is the rate in `y`, with `sample_weight`.
        With no validation data, a fifth of the rows is held out. To set the mean probability on
        given rows, use `with_mean_rate`.
    regularize : "auto", bool or float, default="auto"
        Regularize the trees, with an L2 penalty on the leaves and a minimum gain for a split, and
        stop once no split reaches it. "auto" chooses the strength on held-out rows, in a short
        pilot run. A number is a fixed strength, and True is 1. False or 0 only limits the size of
        a step. Your own booster parameters take precedence, and "zero" and "default" stay bare.
    max_class_ratio : float, optional
        Train on every minority-class row, and on about this many majority-class rows for each.
        The init score corrects for the sampling, so all outputs are at the original rate. It
        needs two classes and a built-in objective.
    random_state : int or RandomState, optional
        Seeds the held-out split, the pilot, sampling and cross-fitting. None uses a fixed seed.

    Attributes
    ----------
    init_score_ : float or ndarray of shape (n_classes,)
        The intercept `c` that training started from, as a raw booster score.
    added_params_ : dict
        The booster parameters that were set automatically, by name.
    regularization_strength_ : float
        The strength behind `added_params_`. 0 adds no regularization. Noisy labels get about 1.
    regularization_path_ : Table
        The pilot's mean held-out log `loss` at each `strength` that it tried, on a sample that may
        have fewer rows of the majority class. It has no rows if no strength was searched for.
    init_ : object
        The fitted init model, or else `init` itself. A scorecard's points are not multiplied by
        `init_slope_`, and its intercept is at `target_rate`.
    init_slope_ : float
        The coefficient of the scores of the init model or offset.
    damping_ : float
        The factor on the new trees of a refresh, where `init` is a pretrained booster. Otherwise 1.
    estimator_ : LGBMClassifier or XGBClassifier
        The fitted booster, which holds `c` and `intercept_shift_`. Its labels are indices into
        `classes_`. If `y` has one class, it is a `LogOddsInitEstimator`, unless `init` is a fitted
        model.
    calibration_slope_ : float
        The factor on the booster's scores: the slope that later `timestamps` support, times the
        one by which `target_rate` converted a custom objective's scores to log-odds.
    intercept_shift_ : float or ndarray of shape (n_classes,)
        The log-odds added after that factor: to reach `target_rate` or the latest rate, or to keep
        each class's rate under `max_class_ratio` or in a multiclass fit.
    rate_drift_ : float
        With `timestamps`, the intercept of the latest rows minus that of all rows, in log-odds.
        It is part of `intercept_shift_`.
    n_iter_ : int
        The number of rounds that predictions use.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels. A binary score is that of `classes_[1]`.

    Examples
    --------
    >>> from lightgbm import LGBMClassifier
    >>> X, y = [[row] for row in range(100)], [0] * 80 + [1] * 20
    >>> booster = LGBMClassifier(scale_pos_weight=2, verbose=-1)
    >>> round(InitScoreClassifier(booster).fit(X, y).init_score_, 5)  # log(2 * 20 / 80)
    -0.69315
    """

    __metadata_request__fit: ClassVar = dict.fromkeys(
        ["sample_weight", "X_val", "y_val", "sample_weight_val", "groups", "timestamps"], True
    )
    __metadata_request__score: ClassVar = {"sample_weight": True}

    def __init__(
        self,
        estimator: Estimator,
        init: object = "log_odds",
        *,
        validation_fraction: float | None = None,
        n_iter_no_change: int | None = None,
        target_rate: float | str | None = None,
        regularize: Regularize = "auto",
        max_class_ratio: float | None = None,
        random_state: Seed = None,
    ) -> None:
        self.estimator = estimator
        self.init = init
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.target_rate = target_rate
        self.regularize = regularize
        self.max_class_ratio = max_class_ratio
        self.random_state = random_state

    def fit(
        self,
        X: Matrix,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Matrix | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        timestamps: ArrayLike | None = None,
        **fit_params: object,
    ) -> Self:
        """Fit the init score on the training rows, and train the booster from it.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Anything that the booster takes. The text and categories of a pandas, Polars or Arrow
            frame are matched by value. A Dask booster needs Dask frames or arrays. A CUDA array
            stays on the GPU of an XGBoost classifier, unless a step needs all of it on the host.
        y : array-like of shape (n_samples,)
            Labels of any type.
        sample_weight : array-like of shape (n_samples,), optional
            Finite, non-negative weights for the booster and an init model. In a table with one
            row for each unique pair of features and label, they are frequency weights. Otherwise
            each row is one observation.
        X_val, y_val, sample_weight_val : optional
            Validation rows, for early stopping and `target_rate`.
        groups : array-like of shape (n_samples,), optional
            Such as a customer ID. A group is never split when rows are held out or cross-fitted.
        timestamps : array-like of shape (n_samples,), optional
            Numbers or dates, in any order, if the model is to predict later rows. Every internal
            hold-out is then of later rows. With two classes, the log-odds get the slope that those
            support, and the intercept is that of the latest rows.
        **fit_params
            Passed to the booster's `fit`. Its own validation sets get the init score too.

        Returns
        -------
        self
            If the fit fails, the previous model is left as it was.
        """
        config = self._build_config(fit_params)
        validation = _make_validation_data(X_val, y_val, sample_weight_val)
        given = LabeledData(X, y, sample_weight, timestamps=timestamps)
        data = read_training_data(config, given, groups)
        if isinstance(data, LocalDataset):
            rows = data.rows
            weighted_labels = rows.classes[rows.sum_class_weights() > 0].tolist()
            if len(weighted_labels) == 1:
                known_classes = config.init_score.get_known_classes(weighted_labels[0])
                if known_classes is not None:
                    if len(rows.classes) == 1:
                        rows = replace(rows, classes=np.sort(known_classes))
                    return self._store_result(keep_pretrained_model(config, rows))
            if len(rows.classes) == 1:
                return self._fit_one_class(rows, y)
        return self._store_result(run_fit(config, data, validation))

    def with_mean_rate(
        self, X: Matrix, rate: float, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Return a copy whose mean probability on these rows is `rate`.

        Use it to calibrate to a long-run default rate, or after resampling such as SMOTE. Only the
        intercept changes, so the ranking of the rows is unchanged. No labels are needed.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Rows that represent the population, as it was before any resampling.
        rate : float
            The mean probability of `classes_[1]`, between 0 and 1.
        sample_weight : array-like of shape (n_samples,), optional
            The weights of the mean.

        Returns
        -------
        InitScoreClassifier
            A fitted copy, whose `intercept_shift_`, `estimator_` and `to_native()` have the shift.
            A scorecard in `init_` has the new rate too.
        """
        if not _is_fraction(rate):
            raise ValueError(f"rate must lie between 0 and 1, not {rate!r}.")
        check_is_fitted(self)
        if len(self.classes_) != 2 or np.ndim(self.init_score_):
            raise ValueError("with_mean_rate needs two classes and a binary objective.")

        def solve_shift(scorer: Scorer) -> float:
            if is_dask(X):
                lazy_scores = map_rows(lambda partition: scorer(Features(partition)), X, ())
                return solve_rate_shift(*pool_scores(lazy_scores, sample_weight), rate)
            scores = scorer(self._read_features(X))
            weights = WeightColumn(sample_weight, len(scores)).get_validated()
            return solve_rate_shift(scores, weights, rate)

        shift = solve_shift(lambda features: self.decision_function(features.native))
        model = get_model(self.estimator_).copy()
        model.rescale_scores(1.0, shift / self._scale)
        model.drop_class_weights()
        recalibrated = copy.copy(self)
        recalibrated.estimator_ = model.estimator
        recalibrated._init_score = self._init_score.recalibrate_init(rate, solve_shift)
        recalibrated.init_ = recalibrated._init_score.init
        recalibrated.intercept_shift_ += shift
        return recalibrated

    def decision_function(
        self,
        X: Matrix,
        *,
        num_iteration: int | None = None,
        iteration_range: tuple[int, int] | None = None,
        **kwargs: object,
    ) -> Floats:
        """Return the log-odds of `classes_[1]`, including the init score.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The training columns, in their order. Dask input gives a lazy Dask array.
        num_iteration : int, optional
            How many rounds to use, with either booster. The default is `n_iter_`.
        iteration_range : (0, int), optional
            XGBoost's equivalent of `num_iteration`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For more than two classes, a softmax score for each.
        """
        n_rounds = _get_n_rounds(num_iteration, iteration_range, kwargs)
        return self._predict(X, n_rounds, lambda scores, classes: scores)

    def predict_proba(
        self,
        X: Matrix,
        *,
        num_iteration: int | None = None,
        iteration_range: tuple[int, int] | None = None,
        **kwargs: object,
    ) -> Floats:
        """Return the probability of each class.

        Parameters
        ----------
        X, num_iteration, iteration_range
            As for `decision_function`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow `classes_`.
        """
        return self._predict(X, _get_n_rounds(num_iteration, iteration_range, kwargs), to_proba)

    def predict(
        self,
        X: Matrix,
        *,
        num_iteration: int | None = None,
        iteration_range: tuple[int, int] | None = None,
        **kwargs: object,
    ) -> Array:
        """Return the most probable label of each row.

        Parameters
        ----------
        X, num_iteration, iteration_range
            As for `decision_function`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        return self._predict(X, _get_n_rounds(num_iteration, iteration_range, kwargs), to_labels)

    def predict_offset(self, X: Matrix) -> Floats:
        """Return the per-row part of the init score, which `estimator_` does not include.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The training columns, in their order. Dask input gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,)
            Log-odds. They are zero for a constant init score.
        """
        if is_dask(X):
            return map_rows(self.predict_offset, X, ())
        features = check_columns(self, self._read_features(X))
        blocks = self._iter_blocks(features)
        return np.concatenate(
            [np.zeros(X.shape[0]) + self._init_score.predict_log_odds(X) for X in blocks]
        )

    def contributions(self, X: Matrix) -> Numeric:
        """Split each row's log-odds among the features, for reason codes.

        A feature gets the booster's SHAP value, plus its contribution to an `init` that is a
        scorecard, a booster, a linear model or an `Offset`. The scores of any other init model
        are added to the last column, with a warning.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The training columns, in their order.

        Returns
        -------
        ndarray or sparse matrix of shape (n_samples, n_features + 1)
            The last column holds the remainder, so each row sums to
            `decision_function`. It is sparse if X is. More than two classes give an array of shape
            (n_samples, n_classes, n_features + 1), or a list of sparse matrices, one for each.
        """
        check_is_fitted(self)
        is_multiclass = len(self.classes_) > 2
        row_shape: tuple[int, ...] = (self.n_features_in_ + 1,)
        if is_multiclass:
            row_shape = (len(self.classes_), *row_shape)
        if is_dask(X):
            return map_rows(self.contributions, X, row_shape)
        features = check_columns(self, Features(to_host(X)))
        if not features.shape[0]:
            return np.zeros((0, *row_shape))
        if len(self.classes_) == 1:
            return features.stack_contributions(
                sparse.csr_array(features.shape), self.decision_function(X)
            )
        model = get_model(self.estimator_)
        by_block = []
        for block in self._iter_blocks(features):
            by_score = model.compute_contributions(self._encode_features(block))
            if not is_multiclass:
                by_score = [add_init_contributions(self._init_score, block, by_score, self._scale)]
            by_block.append(by_score)
        by_score = [stack_blocks(blocks, like=features) for blocks in zip(*by_block, strict=True)]
        if not is_multiclass:
            return by_score[0]
        return by_score if features.is_sparse else np.stack(by_score, axis=1)

    def to_native(self, *, classifier: bool = False) -> Any:
        """Return the whole model as a native model, which needs no basescore to load.

        Parameters
        ----------
        classifier : bool, default=False
            Return the library's scikit-learn class with your labels, for tools that take only
            that, such as skl2onnx. XGBoost's can have no labels but 0, 1 and so on.

        Returns
        -------
        Booster, LGBMClassifier or XGBClassifier
            It is truncated at the best round, and includes the init score, any calibration and the
            link. It predicts the same probabilities, and its raw scores are log-odds. Pass it text
            as categorical dtypes and, with XGBoost, unseen categories as missing values.

        Raises
        ------
        ValueError
            If `init` is an `Offset`, or a model other than a scorecard or a frozen booster of
            the same library.
        """
        check_is_fitted(self)
        if len(self.classes_) == 1:
            raise ValueError("y had one class, so there is no booster. Fit on both classes.")
        model = get_model(self.estimator_)
        categories = self._categories
        if categories is not None and None in categories.values():
            categories = model.get_stored_categories(categories)
        booster = self._init_score.export_booster(model, categories)
        if classifier:
            return model.to_classifier(booster, self.classes_)
        return booster

    @property
    def feature_importances_(self) -> Array:
        """The booster's importances, one for each column of X. An offset's is zero.

        A scorecard or booster as `init` is included, weighted by its fraction of the total gain.
        """
        check_is_fitted(self)
        if len(self.classes_) == 1:
            return np.zeros(self.n_features_in_)
        importances = np.asarray(self.estimator_.feature_importances_)
        return combine_importances(self._init_score, importances, get_model(self.estimator_))

    @property
    def total_gains_(self) -> Floats:
        """Each column's total gain, in the booster and in an `init` that has gains."""
        check_is_fitted(self)
        if len(self.classes_) == 1:
            return np.zeros(self.n_features_in_)
        gains: Floats = self._init_score.insert_offset_column(get_model(self.estimator_).gains)
        init_gains = self._init_score.compute_gains()
        return gains if init_gains is None else gains + init_gains

    @property
    def evals_result_(self) -> dict[str, dict[str, list[float]]]:
        """The booster's metrics after each round, by validation set, before any calibration."""
        results = self.estimator_.evals_result_
        if results is None:
            raise AttributeError("evals_result_ requires a validation set.")
        return dict(results)

    @property
    def best_iteration_(self) -> int:
        """The best round as its library counts it: from 1 in LightGBM, and from 0 in XGBoost."""
        return int(self._booster.best_iteration)

    @property
    def best_score_(self) -> object:
        """The validation result at the best round, in its library's own form."""
        return self._booster.best_score

    def __getattr__(self, name: str) -> Any:
        if name in _ATTRIBUTE_HINTS:
            raise AttributeError(f"InitScoreClassifier has no {name}. {_ATTRIBUTE_HINTS[name]}")
        return object.__getattribute__(self, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        has_booster = is_booster_classifier(vars(self).get("estimator_"))
        if has_booster and state.get("_format", 1) < 5:
            get_model(self.estimator_).migrate_missing_code()
            if isinstance(self._init_score, PretrainedBoosterInit):
                self._init_score.model.migrate_missing_code()

    def __sklearn_clone__(self) -> Self:
        cloned: Self = super().__sklearn_clone__()
        if is_native_booster(self.init):
            # Not copied: it is never mutated, and a copied LightGBM Booster loses its best round.
            cloned.init = self.init
        return cloned

    def get_metadata_routing(self) -> MetadataRequest:
        """Return this estimator's requests, with the booster's requests for its own `fit`."""
        routing = super().get_metadata_routing()
        for name, alias in get_routing_for_object(self.estimator).fit.requests.items():
            is_new = alias is not None and name not in routing.fit.requests
            is_alias = isinstance(alias, str) and routing.fit.requests.get(name) is True
            if is_new or is_alias:
                routing.fit.add_request(param=name, alias=alias)
        return routing

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if isinstance(self.estimator, BaseEstimator):
            tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def _build_config(self, fit_params: Mapping[str, object]) -> FitConfig:
        """Return this estimator's parameters, validated."""
        check_regularize(self.regularize)
        fraction = self.validation_fraction
        if fraction is not None and not _is_fraction(fraction):
            raise ValueError(f"validation_fraction must lie between 0 and 1, not {fraction!r}.")
        if self.n_iter_no_change is not None:
            check_scalar(self.n_iter_no_change, "n_iter_no_change", Integral, min_val=1)
        ratio = self.max_class_ratio
        if ratio is not None and not (isinstance(ratio, Real) and float(ratio) >= 1):
            raise ValueError(f"max_class_ratio must be a number of at least 1, not {ratio!r}.")
        rate = self.target_rate
        if rate not in (None, "observed") and not _is_fraction(rate):
            raise ValueError(f"target_rate must be 'observed' or between 0 and 1, not {rate!r}.")
        return FitConfig(
            init_score=parse_init(self.init),
            settings=get_settings(self.estimator, fit_params),
            validation_fraction=fraction,
            n_iter_no_change=self.n_iter_no_change,
            target_rate=rate,
            regularize=self.regularize,
            max_class_ratio=ratio,
            seed=resolve_seed(self.random_state),
        )

    def _store_result(self, result: FitResult) -> Self:
        """Set the fitted attributes. None is set earlier, so a failed fit changes nothing."""
        self._store_model(result.rows, result.model.estimator, result.init_score, result.scale)
        self.init_score_ = result.intercept
        self.added_params_ = dict(result.plan.params)
        self.regularization_strength_ = result.plan.strength
        self.regularization_path_ = Table(
            ("strength", "loss"), result.plan.path, exact=("strength",)
        )
        self._is_sparse = result.rows.X.is_sparse if result.model.absent_is_missing else None
        self.calibration_slope_ = result.calibration_slope
        self.intercept_shift_ = result.intercept_shift
        self.rate_drift_ = result.rate_drift
        self.damping_ = result.damping
        self.n_iter_ = result.model.n_iter
        return self

    def _fit_one_class(self, rows: Rows, y: ArrayLike) -> Self:
        constant_model = LogOddsInitEstimator().fit(rows.X.native, y)
        self._store_model(rows, constant_model, LogOddsInit(self.init), scale=1.0)
        self.init_score_ = constant_model.init_score_
        self.added_params_ = {}
        self.regularization_strength_ = 0.0
        self.regularization_path_ = Table(("strength", "loss"), rows=[])
        self._is_sparse = None
        self.calibration_slope_ = 1.0
        self.intercept_shift_ = 0.0
        self.rate_drift_ = 0.0
        self.damping_ = 1.0
        self.n_iter_ = 0
        return self

    def _store_model(self, rows: Rows, model: Estimator, init: InitScore, scale: float) -> None:
        record_columns(self, rows.X)
        self.classes_ = rows.classes
        self.estimator_ = model
        self.init_ = init.init
        self.init_slope_ = init.slope
        self._init_score = init
        self._scale = scale
        self._categories = rows.X.categories

    def _read_features(self, X: Matrix) -> Features:
        """Return `X` for prediction: on the host, unless only a booster on its GPU reads it."""
        if not is_cuda_array(X):
            return Features(to_host(X))
        check_is_fitted(self)
        needs_host = len(self.classes_) == 1 or self._init_score.is_per_sample or self._is_sparse
        cuda_ordinal = None if needs_host else get_model(self.estimator_).cuda_ordinal
        return Features(to_booster_array(X, cuda_ordinal))

    def _encode_features(self, X: Features) -> Numeric:
        """Return `X` as the numeric matrix that the booster takes."""
        model = get_model(self.estimator_)
        if self._categories is not None and None not in self._categories.values():
            encoded = model.encode_features(X.with_categories(self._categories))
            return self._init_score.select_booster_columns(Features(encoded)).native
        # An old pickle may lack `_categories`, which the booster still stores.
        X = self._init_score.select_booster_columns(X)
        return model.encode_features(X.with_categories(model.match_categories(X.categories)))

    @property
    def _booster(self) -> Any:
        check_is_fitted(self)
        if len(self.classes_) == 1:
            raise AttributeError("y had one class, so there is no booster.")
        return get_model(self.estimator_).booster

    def _predict(self, X: Matrix, n_rounds: int | None, convert: Callable[..., Array]) -> Array:
        """Return `convert(log_odds, classes_)` for `X`, using the first `n_rounds` rounds."""
        if is_dask(X):
            check_is_fitted(self)
            shape = (1, len(self.classes_)) if len(self.classes_) > 2 else (1,)
            example = convert(np.zeros(shape), self.classes_)
            method = partial(self._predict, n_rounds=n_rounds, convert=convert)
            return map_rows(method, X, example.shape[1:], example.dtype)
        features = check_columns(self, self._read_features(X))
        if len(self.classes_) == 1:
            return convert(self.estimator_.decision_function(X), self.classes_)
        scores = [self._predict_log_odds(block, n_rounds) for block in self._iter_blocks(features)]
        return convert(np.concatenate(scores) if len(scores) > 1 else scores[0], self.classes_)

    def _iter_blocks(self, X: Features) -> Iterator[Features]:
        """Yield the rows of `X`, sparse or dense as in training if that matters to the booster."""
        if self._is_sparse is None or self._categories or not X.shape[0]:
            yield X
        elif X.is_sparse and not self._is_sparse:
            rows = Features(X.native.tocsr())
            for block in iter_blocks(X.shape[0], 1 + _DENSE_BLOCK_SIZE // X.shape[1]):
                yield rows.take(block).to_layout(is_sparse=False)
        else:
            yield X.with_categories({}).to_layout(self._is_sparse)

    def _predict_log_odds(self, features: Features, n_rounds: int | None) -> Floats:
        raw = get_model(self.estimator_).predict_raw(self._encode_features(features), n_rounds)
        if raw.ndim == 2 and len(self.classes_) == 2:
            # A softmax over two classes has two scores, where scikit-learn expects one.
            raw = raw[:, 1] - raw[:, 0]
        return raw * self._scale + self._init_score.predict_log_odds(features)


def _make_validation_data(
    X: Matrix | None, y: ArrayLike | None, weights: ArrayLike | None
) -> LabeledData | None:
    if X is not None and y is not None:
        return LabeledData(X, y, weights)
    if X is None and y is None and weights is None:
        return None
    raise ValueError("X_val and y_val must be passed together. sample_weight_val requires both.")


def _get_n_rounds(
    num_iteration: int | None, iteration_range: tuple[int, int] | None, kwargs: Kwargs
) -> int | None:
    """Return the number of rounds from either library's argument. Raise TypeError for `kwargs`."""
    if kwargs:
        name = next(iter(kwargs))
        remedy = _ATTRIBUTE_HINTS.get(name, "It takes num_iteration or iteration_range.")
        raise TypeError(f"InitScoreClassifier takes no {name}=. {remedy}")
    if iteration_range is None:
        return num_iteration
    if num_iteration is not None or iteration_range[0] != 0:
        raise ValueError(
            "Pass either num_iteration, or an iteration_range from 0. A later range would omit "
            "the init score. Use to_native() to predict with a subset of the trees."
        )
    return iteration_range[1]


def _is_fraction(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < 1
