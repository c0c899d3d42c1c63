"""Local case-control sampling of the majority class (Fithian and Hastie, 2014).

The most informative majority rows are those that resemble the minority class. So each is kept with
a probability s(x) that grows with its risk: a scorecard's probability of the minority class. That
moves its log-odds by log s(x), which the offset corrects.

Under unequal weights, a row's inclusion probability is also proportional to its weight, and its
weight in the sample undoes that. So the sample still has the fraction s(x) of the weight at x.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from basescore._input.rows import Rows
from basescore._input.sampling import Stream
from basescore._math.loss import get_observation_divisor
from basescore._scorecard import as_init
from basescore._typing import Array, Floats

# Added to each row's risk, as a fraction of the mean risk, so that rows whose risk the scorecard
# underestimates are still drawn.
_UNIFORM_FRACTION = 0.25
# A lighter row is drawn as if it had this weight, so that float32 can hold its priority.
_MIN_RELATIVE_WEIGHT = 1e-6
# The size of the calibration sample.
_CALIBRATION_ROWS_PER_MINORITY_ROW = 10
_MIN_CALIBRATION_ROWS = 10_000


class RiskSample(NamedTuple):
    """Training rows, and the log-odds that sampling added to each."""

    rows: Rows
    added_log_odds: Floats


class RiskSampler:
    """Draws from the majority class of `rows`, by a scorecard fitted on `uniform_sample`."""

    def __init__(self, rows: Rows, uniform_sample: Rows, seed: int) -> None:
        self._rows = rows
        self._rng = Stream.RISK_SAMPLE.make_rng(seed)
        self._majority = int(rows.count_weighted_rows().argmax())
        self._sample_counts = uniform_sample.count_weighted_rows()
        self._is_eligible = rows.y == self._majority
        self._risk = _predict_risk(rows, uniform_sample, minority=1 - self._majority)
        self._risk += _UNIFORM_FRACTION * self._risk.mean()
        self._priority = self._risk
        if rows.weights is not None:
            self._is_eligible &= rows.weights > 0
            self._priority = self._risk * _compute_relative_weights(rows, self._is_eligible)

    def draw_training_sample(self) -> RiskSample:
        """Return every minority row, and as many majority rows as the uniform sample has."""
        drawn, multiplier = self._draw_majority(self._sample_counts[self._majority])
        row_fractions = np.where(self._rows.y == self._majority, drawn, 1)
        indices = np.flatnonzero(row_fractions)
        rows = self._rows.select(row_fractions)
        fractions_at_x = _compute_inclusion_proba(self._risk[indices], multiplier)
        if rows.weights is not None:
            inclusion_proba = _compute_inclusion_proba(self._priority[indices], multiplier)
            factors = np.where(rows.y == self._majority, fractions_at_x / inclusion_proba, 1)
            rows = replace(rows, weights=rows.weights * factors)
        sign = 1 if self._majority == 1 else -1
        return RiskSample(rows, sign * np.log(fractions_at_x))

    def draw_calibration_sample(self) -> Rows:
        """Return an independent sample of the majority class, with inverse probability weights."""
        n_minority = self._sample_counts[1 - self._majority]
        size = max(_CALIBRATION_ROWS_PER_MINORITY_ROW * n_minority, _MIN_CALIBRATION_ROWS)
        row_fractions, multiplier = self._draw_majority(size)
        rows = self._rows.select(row_fractions)
        inclusion_proba = _compute_inclusion_proba(self._priority[row_fractions > 0], multiplier)
        return replace(rows, weights=rows.multiply_weights(np.ones(2)) / inclusion_proba)

    def _draw_majority(self, size: float) -> tuple[Array, float]:
        """Return the `row_fractions` of `size` observations, and the multiplier of the priorities.

        Whole rows are drawn by priority sampling (Duffield, Lund and Thorup, 2007). Each row's key
        is a uniform number over its priority. The smallest keys are drawn, and the next one is the
        multiplier.
        """
        n_observations = self._rows.n_observations
        if n_observations is not None:
            n_eligible = (self._is_eligible * n_observations).astype(np.int64)
            multiplier = size / float(n_eligible @ self._priority)
            inclusion_proba = _compute_inclusion_proba(self._priority, multiplier)
            n_drawn = self._rng.binomial(n_eligible, inclusion_proba)
            return n_drawn / np.maximum(n_observations, 1), multiplier

        n_rows = round(size)
        if n_rows >= np.count_nonzero(self._is_eligible):
            return self._is_eligible.view(np.int8), math.inf
        keys = self._rng.random(len(self._priority), dtype=np.float32)
        keys /= self._priority
        keys[~self._is_eligible] = np.inf
        next_key = np.partition(keys, n_rows)[n_rows]
        return (keys < next_key).view(np.int8), float(next_key)


def _compute_inclusion_proba(priorities: Array, multiplier: float) -> Floats:
    return np.minimum(multiplier * priorities.astype(np.float64), 1)


def _compute_relative_weights(rows: Rows, is_eligible: Array) -> Array:
    """Return each eligible row's weight per observation over their mean, and 1 elsewhere."""
    weights = np.asarray(rows.weights) / get_observation_divisor(rows.n_observations)
    relative = np.where(is_eligible, weights / weights[is_eligible].mean(), 1)
    return np.asarray(relative.clip(min=_MIN_RELATIVE_WEIGHT), dtype=np.float32)


def _predict_risk(rows: Rows, uniform_sample: Rows, minority: int) -> Array:
    """Return a scorecard's probability of the class `minority`, for each of `rows`."""
    scorecard = as_init.fit_default(uniform_sample.apply_inverse_sampling_weights())
    # In float32 and a block at a time, so that memory stays far below the size of X.
    risk = np.empty(len(rows), dtype=np.float32)
    for block in rows.X.iter_row_blocks():
        log_odds = scorecard.decision_function(rows.X.take(block).native)
        risk[block] = expit(log_odds if minority == 1 else -log_odds)
    return risk
