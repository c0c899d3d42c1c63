"""What later rows say about a model: the slope of its log-odds, and the latest intercept."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from basescore._input.columns import compute_weighted_sum
from basescore._input.rows import Rows
from basescore._input.timestamps import assign_periods
from basescore._math.loss import Loss, get_observation_divisor
from basescore._typing import Array, Floats

_MAX_NEWTON_STEPS = 30
# In log-odds.
_MAX_STEP = 1.0
_TOLERANCE = 0.01
# The variance of a weak prior on a period's intercept, which keeps it finite with only one class.
_PRIOR_VARIANCE = 9.0
_N_PERIODS = 20
# The standard deviations that the filter averages over, for the lasting change in a period and for
# the transient one.
_LASTING_SCALES = np.array([0, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64])
_TRANSIENT_SCALES = np.array([0, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28])


def fit_supported_slope(scores: Floats, rows: Rows, periods: Array | None = None) -> float:
    """Return the slope on the log-odds `scores` that `rows` support, with a free intercept.

    `rows.offset` keeps a slope of 1, and each of `periods` has its own intercept. If the gradient
    at a slope of 1 is z standard errors from zero, the slope moves 1 - 1 / z^2 of the way from 1
    to its optimum.
    """
    problem = _SlopeProblem(scores, rows, periods)
    log_odds = problem.fit_intercepts(1.0)
    gradient, _, variance = problem.compute_slope_derivatives(log_odds)
    if gradient <= 0 or gradient**2 <= variance:
        return 1.0

    # From 0, because saturated probabilities at a slope of 1 would have no curvature.
    slope = 0.0
    for _ in range(_MAX_NEWTON_STEPS):
        slope_gradient, hessian, _ = problem.compute_slope_derivatives(
            problem.fit_intercepts(slope)
        )
        previous_slope = slope
        slope = float(np.clip(slope - slope_gradient / hessian, 0, 1))
        if abs(slope - previous_slope) < _TOLERANCE:
            break
    return 1 - (1 - slope) * (1 - variance / gradient**2)


def refit_intercepts(scores: Floats, rows: Rows, periods: Array) -> Floats:
    """Return the log-odds `scores` of `rows`, with the optimal intercept in each of `periods`."""
    return _SlopeProblem(scores, replace(rows, offset=None), periods).fit_intercepts(1.0)


class _SlopeProblem:
    """Logistic regression on one score, with an intercept for each period."""

    def __init__(self, scores: Floats, rows: Rows, periods: Array | None) -> None:
        self._loss = Loss(rows.y, rows.weights, n_observations=rows.n_observations)
        self._dispersion = self._loss.estimate_dispersion()
        self._periods = np.zeros(len(rows), dtype=np.intp) if periods is None else periods
        self._mean_score = np.average(scores, weights=rows.weights)
        self._scores = scores - self._mean_score
        self._offset = rows.compute_init_scores(self._mean_score)
        self._intercepts = np.zeros(self._periods.max() + 1)

    def fit_intercepts(self, slope: float) -> Floats:
        """Return the log-odds under `slope` and the optimal intercepts."""
        log_odds = self._offset + slope * self._scores
        self._intercepts, _ = _solve_period_intercepts(
            self._loss, log_odds, self._periods, self._dispersion, self._intercepts
        )
        return np.asarray(log_odds + self._intercepts[self._periods])

    def compute_slope_derivatives(self, log_odds: Floats) -> tuple[float, float, float]:
        """Return the slope's gradient, Hessian and gradient variance, with free intercepts."""
        gradient, hessian = self._loss.compute_derivatives(0.0, log_odds)
        hessian = hessian + np.finfo(np.float64).tiny
        sums = np.bincount(self._periods, hessian * self._scores)
        means = sums / np.bincount(self._periods, hessian).clip(min=np.finfo(np.float64).tiny)
        centered = self._scores - means[self._periods]
        curvatures = hessian * centered**2
        weights = 1.0 if self._loss.weights is None else self._loss.weights
        variances = curvatures * weights / get_observation_divisor(self._loss.n_observations)
        slope_gradient = compute_weighted_sum(gradient, centered)
        return slope_gradient, float(curvatures.sum()), float(variances.sum())


def estimate_latest_shift(loss: Loss, scores: Floats, timestamps: Floats) -> float:
    """Return the raw score to add to `scores`, calibrated on all rows, to fit the latest ones.

    Each period's intercept is a level that follows a random walk, plus a transient term, plus
    sampling noise. A Kalman filter estimates the last level under each pair of variances, and the
    estimates are averaged by likelihood.
    """
    periods = assign_periods(timestamps, _N_PERIODS)
    intercepts, noise_variances = _solve_period_intercepts(
        loss, scores, periods, loss.estimate_dispersion(), np.zeros(periods.max() + 1)
    )
    lasting, transient = np.meshgrid(_LASTING_SCALES**2, _TRANSIENT_SCALES**2)
    level = np.zeros_like(lasting)
    variance = np.full_like(lasting, _PRIOR_VARIANCE)
    log_likelihood = np.zeros_like(lasting)
    for intercept, noise_variance in zip(intercepts * loss.scale, noise_variances, strict=True):
        variance = variance + lasting
        total_variance = variance + transient + noise_variance
        innovation = intercept - level
        log_likelihood -= (np.log(total_variance) + innovation**2 / total_variance) / 2
        gain = variance / total_variance
        level = level + gain * innovation
        variance = (1 - gain) * variance
    # With no lasting change, the intercept of all rows is the best estimate.
    level[lasting == 0] = 0
    return float((softmax(log_likelihood) * level).sum()) / loss.scale


def _solve_period_intercepts(
    loss: Loss, scores: Floats, periods: Array, dispersion: float, intercepts: Floats
) -> tuple[Floats, Floats]:
    """Return each period's intercept and its variance, by Newton's method from `intercepts`."""
    penalty = dispersion / _PRIOR_VARIANCE
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, hessian = loss.compute_derivatives(0.0, scores + intercepts[periods])
        precisions = np.bincount(periods, np.maximum(hessian, 0)) + penalty
        steps = (np.bincount(periods, gradient) + penalty * intercepts) / precisions
        intercepts = intercepts - steps.clip(-_MAX_STEP, _MAX_STEP) / loss.scale
        if np.abs(steps).max() < _TOLERANCE:
            break
    return intercepts, dispersion / precisions
