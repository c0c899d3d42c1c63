"""Operations on a scorecard as an init model. They are not methods, so that they stay private."""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logit
from sklearn.base import clone

from basescore._input.feature_constraints import FeatureConstraints, InputEncoding
from basescore._input.features import Features
from basescore._input.rows import Rows
from basescore._math.step_trees import StepFunction, Steps
from basescore._scorecard.bins import Categories
from basescore._scorecard.estimator import ScorecardInitEstimator
from basescore._typing import ColumnCategories, Floats


class StepModel(NamedTuple):
    """A scorecard as an intercept and one step function for each feature that has points."""

    intercept: float
    steps: Steps
    categories: ColumnCategories  # The categories that the step functions distinguish.


def fit_clone(
    scorecard: ScorecardInitEstimator, rows: Rows, booster_constraints: FeatureConstraints
) -> tuple[ScorecardInitEstimator, Floats, float]:
    """Fit a clone of `scorecard` under its own constraints and `booster_constraints`.

    Return the clone, the log-odds of `rows`, and the shrinkage that the caller must apply to them.
    """
    fitted = clone(scorecard)
    scores, shrinkage = fitted._fit(replace(rows, X=rows.X.to_table()), booster_constraints)
    return fitted, scores, shrinkage


def fit_default(rows: Rows) -> ScorecardInitEstimator:
    """Return a scorecard with default parameters, fitted on the validated `rows`."""
    scorecard = ScorecardInitEstimator()
    scorecard._fit(replace(rows, X=rows.X.to_table()))
    return scorecard


def copy_with_encoding(
    scorecard: ScorecardInitEstimator, encoding: InputEncoding
) -> ScorecardInitEstimator:
    """Return a copy of the fitted `scorecard` that encodes X with the booster's `encoding`."""
    copied = copy.copy(scorecard)
    copied._encoding = scorecard._encoding.merge(encoding)
    return copied


def get_special_codes(scorecard: ScorecardInitEstimator, X: Features) -> tuple[float, ...]:
    """Return the values that have separate bins, which monotone constraints do not apply to."""
    return scorecard._parse_constraints(X).special


def predict_log_odds(scorecard: ScorecardInitEstimator, X: Features) -> Floats:
    """Return `scorecard.decision_function` for `X`, of shape (n_rows,)."""
    if type(scorecard) is ScorecardInitEstimator:
        return scorecard._predict_log_odds(X)
    # A subclass may override `decision_function`.
    return scorecard.decision_function(X.native)


def compute_points_variances(scorecard: ScorecardInitEstimator) -> Floats:
    """Return the variance of each feature's points on the training rows, shape (n_features,)."""
    return scorecard._compute_variances()


def recalibrate_to_rate(
    scorecard: ScorecardInitEstimator, *, rate: float, shift: float
) -> ScorecardInitEstimator:
    """Return a copy with `shift` added to `intercept_`, and bin statistics reweighted to `rate`."""
    copied = copy.copy(scorecard)
    copied.intercept_ = scorecard.intercept_ + shift
    odds_ratio = np.exp(logit(rate) - logit(scorecard._training_event_rate))
    # Unused features reference a single array. Preserve that in the copy.
    by_id = {id(array): array for array in scorecard._bin_statistics}
    reweighted = {key: _reweight_events(array, odds_ratio) for key, array in by_id.items()}
    copied._bin_statistics = [reweighted[id(array)] for array in scorecard._bin_statistics]
    return copied


def _reweight_events(bin_statistics: Floats, odds_ratio: float) -> Floats:
    """Return the (3, n_bins) `bin_statistics` with event weights multiplied by `odds_ratio`."""
    n_observations, fractions, event_rates = bin_statistics
    # The factor on each bin's weight. The event rate of an empty bin is NaN.
    factors = np.nan_to_num(1 + (odds_ratio - 1) * event_rates, nan=1)
    weights = fractions * factors
    return np.array([n_observations, weights / weights.sum(), odds_ratio * event_rates / factors])


def to_step_model(scorecard: ScorecardInitEstimator, slope: float) -> StepModel:
    """Return `slope` times the scorecard's log-odds, as step functions for a model file."""
    if scorecard._used_features:
        # Store the intercept-only optimum, which is a valid base score for a leaf refresh.
        intercept = float(logit(scorecard._training_event_rate))
    else:
        intercept = scorecard.intercept_

    characteristics = {}
    categories = {}
    for index in scorecard._used_features:
        # The first feature absorbs the remainder of the scorecard's intercept.
        is_first = index == scorecard._used_features[0]
        remainder = scorecard.intercept_ - intercept if is_first else 0.0
        characteristic = scorecard._get_characteristic(index, factor=slope, intercept=remainder)
        characteristics[index] = characteristic
        if isinstance(characteristic.bins, Categories):
            categories[index] = list(characteristic.bins.bin_indices)

    def build_steps(file_categories: ColumnCategories) -> list[StepFunction]:
        return [
            characteristic.to_step_function(index, scorecard._encoding, file_categories.get(index))
            for index, characteristic in characteristics.items()
        ]

    return StepModel(intercept=slope * intercept, steps=build_steps, categories=categories)
