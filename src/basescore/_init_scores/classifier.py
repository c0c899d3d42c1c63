"""Any other classifier as the init score, either frozen or cross-fitted."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.base import OneToOneFeatureMixin, clone
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import Normalizer
from sklearn.utils.validation import has_fit_parameter

from basescore._boosters import get_model, get_model_type, is_booster_classifier
from basescore._boosters.model import Model, UnexplainableError
from basescore._boosters.settings import BoosterSettings
from basescore._init_scores import checks
from basescore._init_scores.base import (
    FittedPerSampleInitAndScores,
    PerSampleInitScore,
    copy_frozen,
    unwrap_frozen,
)
from basescore._input.columns import NumericColumn
from basescore._input.feature_constraints import FeatureConstraints
from basescore._input.features import Features, to_dense
from basescore._input.rows import Rows
from basescore._input.splits import Splitter
from basescore._math.loss import Loss
from basescore._typing import ColumnCategories, Estimator, Floats, Kwargs, Label, Numeric

# As in scikit-learn's cross-validation.
_N_FOLDS = 5
# The maximum deviation of a linear model's log-odds from the sum of its terms and intercept.
_LINEAR_TOLERANCE = 1e-3
# Beyond this, float32 probabilities do not determine the log-odds to within that tolerance.
_MAX_PRECISE_LOG_ODDS = 6


@dataclass(frozen=True)
class FrozenClassifierInit(PerSampleInitScore):
    """A fitted classifier, which is not refitted."""

    positive: Label = None  # The label whose log-odds are the scores.
    bounds: checks.Bounds = checks.MAX_BOUNDS
    center: Floats | None = None  # Each column's mean term, if the model is linear.
    # The categories of a cross-fitted booster's training frame, used to recode X.
    categories: ColumnCategories = field(default_factory=dict)

    kind = "frozen"

    @property
    def is_init_score_classifier(self) -> bool:
        """Whether the classifier is an `InitScoreClassifier`."""
        # That class is in a layer above this one, so it cannot be imported here.
        return hasattr(self.init, "to_native") and hasattr(self.init, "predict_offset")

    @property
    def is_pretrained_booster(self) -> bool:
        return self.is_frozen and self.is_init_score_classifier

    def fit_scores(
        self, rows: Rows, loss: Loss, settings: BoosterSettings, splitter: Splitter
    ) -> FittedPerSampleInitAndScores:
        checks.check_frozen(self.init, rows.classes)
        positive = rows.classes[1]
        scores = _predict_log_odds(self.init, rows.X, positive)
        checks.warn_if_memorized(scores, rows.y)
        unsampled_rows = rows.apply_inverse_sampling_weights()
        bounds = checks.find_bounds(scores, unsampled_rows, is_pretrained=True)
        model = copy_frozen(self.init)
        center = _compute_linear_center(model, rows.X)
        fitted = replace(self, init=model, positive=positive, bounds=bounds, center=center)
        scores = checks.replace_infinite(scores, bounds)
        if self.is_pretrained_booster:
            checks.check_skill(scores, unsampled_rows, knows_classes=True)
        return fitted, scores

    def predict_log_odds(self, X: Features) -> Floats:
        scores = _predict_log_odds(self.init, X, self.positive)
        return self.slope * checks.replace_infinite(scores, self.bounds)

    def compute_contributions(self, X: Features) -> Numeric:
        model = unwrap_frozen(self.init)
        X = self._recode_categories(X)
        # The last column of a model's contributions is its intercept.
        if self.is_init_score_classifier:
            terms = model.contributions(X.native)[:, :-1]
        elif is_booster_classifier(model) and get_model(model).is_binary:
            booster = get_model(model).export_booster()
            contributions = booster.compute_contributions(booster.encode_features(X))[0]
            terms = contributions[:, :-1]
        elif self.center is not None:
            terms = _compute_linear_terms(model, X)
            if self.center.any():
                terms = np.asarray(terms - self.center)
        else:
            raise UnexplainableError(f"{type(model).__name__} has no per-feature contributions.")

        sign = 1 if model.classes_[1] == self.positive else -1
        return terms * (sign * self.slope)

    def compute_gains(self) -> Floats | None:
        if not self.is_init_score_classifier:
            return None
        return np.asarray(self.slope**2 * self.init.total_gains_)

    def export_booster(self, model: Model, categories: ColumnCategories | None) -> Any:
        if not self.is_pretrained_booster or not get_model(self.init.estimator_).is_binary:
            return super().export_booster(model, categories)
        pretrained = replace(get_model(self.init.estimator_), booster=self.init.to_native())
        exportable = self.get_exportable_categories(model, categories)
        pretrained_categories = pretrained.match_categories(exportable)
        return self.merge_boosters(
            pretrained, model, pretrained_categories=pretrained_categories, categories=categories
        )

    def _recode_categories(self, X: Features) -> Features:
        """Return `X` with the categories that a cross-fitted booster was trained on."""
        if not self.categories:
            return X
        can_store = get_model_type(self.init).can_store
        return X.with_categories(self.categories).to_training_frame(can_store)


class CrossFittedInit(FrozenClassifierInit):
    """A classifier that `fit` trains. Out-of-fold scores set the init scores and the slope."""

    kind = "cross-fitted"

    def fit_scores(
        self, rows: Rows, loss: Loss, settings: BoosterSettings, splitter: Splitter
    ) -> FittedPerSampleInitAndScores:
        categories = rows.X.categories if is_booster_classifier(self.init) else {}
        init_score = replace(self, categories=categories)
        rows = replace(rows, X=init_score._recode_categories(rows.X))

        scores = _predict_out_of_fold(self.init, rows, splitter)
        bounds = checks.find_bounds(scores, rows, is_pretrained=False)
        scores = scores.clip(*bounds)
        slope = loss.fit_slope(scores / loss.scale)

        model = _fit_clone(self.init, rows)
        fitted = replace(
            init_score,
            init=model,
            slope=slope,
            positive=rows.classes[1],
            bounds=bounds,
            center=_compute_linear_center(model, rows.X),
        )
        return fitted, slope * scores

    def check_constraints(self, X: Features, feature_constraints: FeatureConstraints) -> None:
        super().check_constraints(self._recode_categories(X), feature_constraints)

    def predict_log_odds(self, X: Features) -> Floats:
        scores = _predict_log_odds(self.init, self._recode_categories(X), self.positive)
        lower, upper = self.bounds
        return self.slope * np.clip(scores, lower, upper)


def _predict_out_of_fold(model: Estimator, rows: Rows, splitter: Splitter) -> Floats:
    """Return each row's log-odds of `classes[1]`, from a clone that was fitted on the other folds.

    The result has shape (n_rows,), and may be infinite. A row that represents several observations
    can be in several folds, and gets the mean score of its observations.
    """
    n_minority = int(rows.count_classes().min())
    if n_minority < 2:
        raise ValueError(
            "A class has only one row, so the init model cannot be cross-fitted. "
            "Use more data, or fit it elsewhere and wrap it in FrozenEstimator."
        )
    scores = np.zeros(len(rows))
    splits = splitter.split_cross_fitting(rows, min(_N_FOLDS, n_minority))
    for train_fractions, test_fractions in splits:
        fitted = _fit_clone(model, rows.select(train_fractions))
        test_indices = np.flatnonzero(test_fractions)
        with np.errstate(invalid="ignore"):
            fold_scores = _predict_log_odds(fitted, rows.X.take(test_indices), rows.classes[1])
            scores[test_indices] += test_fractions[test_indices] * fold_scores
    # A row that scored inf in one fold and -inf in another has summed to NaN.
    scores[np.isnan(scores)] = 0
    return scores


def _predict_log_odds(model: Estimator, X: Features, positive: Label) -> Floats:
    """Return the log-odds of the label `positive`, infinite for probabilities of 0 and 1."""
    class_index = np.asarray(model.classes_).tolist().index(positive)
    if not hasattr(model, "predict_proba"):
        predicted = model.decision_function(X.native)
        scores = NumericColumn(predicted, "The init model's score").get_finite()
        return -scores if class_index == 0 else scores

    with _manage_threads(model, is_fit=False) as thread_params:
        predicted = model.predict_proba(X.native, **thread_params)
    proba = NumericColumn(predicted, "The init model's predict_proba", matrix=True)
    if proba.shape[1:] != (2,):
        raise ValueError(f"{proba.name} must have shape (n_samples, 2), not {proba.shape}.")
    values = proba.get_probabilities(remedy="Use a classifier that returns probabilities.")
    with np.errstate(divide="ignore"):
        log_proba = np.log(values)
    return log_proba[:, class_index] - log_proba[:, 1 - class_index]


def _fit_clone(model: Estimator, rows: Rows) -> Estimator:
    fit_params = {}
    if rows.weights is not None:
        fit_params[_get_weight_parameter(model)] = rows.weights
    with (
        # The weights are passed as `step__sample_weight`, which metadata routing rejects.
        config_context(enable_metadata_routing=False),
        _manage_threads(model, is_fit=True) as thread_params,
    ):
        unfitted = clone(model).set_params(**thread_params)
        return unfitted.fit(rows.X.native, rows.classes[rows.y], **fit_params)


def _manage_threads(model: Estimator, is_fit: bool) -> AbstractContextManager[Kwargs]:
    """Return a context that yields safe thread parameters if `model` is a booster, else none."""
    model = unwrap_frozen(model)
    if not is_booster_classifier(model):
        return nullcontext({})
    return get_model_type(model).lock_thread_count(model, is_fit)


def _get_weight_parameter(model: Estimator) -> str:
    """Return the keyword for sample weights in `model.fit`. Raise ValueError if it has none."""
    if isinstance(model, Pipeline):
        name, last_step = model.steps[-1]
        return f"{name}__{_get_weight_parameter(last_step)}"
    is_ensemble = hasattr(model, "estimators")
    if has_fit_parameter(model, "sample_weight") or is_ensemble:
        return "sample_weight"
    if getattr(model, "estimator", None) is not None:
        # A meta-estimator such as GridSearchCV forwards keyword arguments to its estimator.
        return _get_weight_parameter(model.estimator)
    raise ValueError(
        f"The init model {type(model).__name__} does not take sample_weight, so its scores would "
        "ignore the weights. Use one that does, or fit it yourself and wrap it in FrozenEstimator."
    )


def _compute_linear_center(model: Estimator, X: Features) -> Floats | None:
    """Return the mean of each column's term, of shape (n_features,), or None if not linear."""
    terms = _compute_linear_terms(unwrap_frozen(model), X)
    if terms is None:
        return None

    # A model can have `coef_` and yet a link other than the logit. If its log-odds are linear,
    # they differ from the sum of the terms by the same intercept in every row.
    log_odds = _predict_log_odds(model, X, model.classes_[1])
    intercepts = log_odds - np.ravel(terms.sum(axis=1))
    intercepts = intercepts[np.abs(log_odds) < _MAX_PRECISE_LOG_ODDS]
    if len(intercepts):
        tolerance = _LINEAR_TOLERANCE * (1 + np.abs(intercepts).max())
        if np.ptp(intercepts) > tolerance:
            return None

    if sparse.issparse(terms):
        # Subtracting means would densify a sparse matrix, whose natural baseline is zero.
        return np.zeros(terms.shape[1])
    return np.asarray(terms.mean(axis=0))


def _compute_linear_terms(model: Estimator, X: Features) -> Numeric:
    """Return each column times its coefficient, of shape (n_rows, n_features).

    The result is None unless the model has one coefficient for each column of X, and any steps
    before it only scale or impute.
    """
    steps = [model]
    if isinstance(model, Pipeline):
        steps = [step for _, step in model.steps]
    *transformers, classifier = (step for step in steps if step not in (None, "passthrough"))
    coef_shape = np.shape(getattr(classifier, "coef_", ()))
    if coef_shape != (1, X.shape[1]):
        return None
    if not all(_is_columnwise(transformer) for transformer in transformers):
        return None

    values = X.native
    for transformer in transformers:
        values = transformer.transform(values)
    coefficients = to_dense(classifier.coef_).ravel()
    if sparse.issparse(values):
        return sparse.csr_array(values) @ sparse.diags_array(coefficients)
    return np.asarray(values, dtype=np.float64) * coefficients


def _is_columnwise(transformer: Estimator) -> bool:
    """Return True if each output column of `transformer` depends only on the same input column."""
    if isinstance(transformer, SimpleImputer):
        return not transformer.add_indicator
    if isinstance(transformer, Normalizer):
        return False
    return isinstance(transformer, OneToOneFeatureMixin)
