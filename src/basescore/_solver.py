"""Root finding for intercepts that have no closed form."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.optimize import brentq, least_squares
from scipy.special import logit

from basescore._input.columns import compute_weighted_sum, iter_blocks
from basescore._typing import Floats

# In log-odds. The tolerance of a root, and the log ratio below which a gradient counts as zero.
_TOLERANCE = 1e-11
# In log-odds. A saturated gradient has a large log ratio, which overestimates the distance.
_MAX_FIRST_STEP = 4.0
# Under log loss the distance to the root equals the log ratio, so a longer step brackets it.
_FIRST_STEP_FACTOR = 1.25
# Each step that fails to bracket the root is followed by one this many times as long.
_STEP_GROWTH_FACTOR = 3
# Enough for bisection alone to narrow any bracket of float64 numbers to the tolerance.
_MAX_ITERATIONS = 2_000
# exp() overflows float64 a little above 709.
_MAX_EXPONENT = 700.0
# The log of the ratio of two positive float64 numbers is below 1,455.
_LOG_RATIO_BOUND = 1_500.0
# The median is only an initial guess, so a sample of this many rows is enough.
_MEDIAN_SAMPLE_SIZE = 1_000
# A step, and a residual, that an objective computed in float32 can still resolve.
_FLOAT32_RESOLUTION = 1e-4
# Relative error at which a class's summed probability counts as equal to its total weight.
_CLASS_RTOL = 0.005
_MAX_SCALING_STEPS = 100


def compute_log_ratio(numerator: float, denominator: float) -> float:
    """Return log(numerator / denominator), kept finite, and zero if both are zero.

    With the positive and the negative part of a summed gradient, this has the gradient's root.
    Unlike the gradient it is scale-invariant and nearly linear (under log loss, exactly),
    so a few secant steps find that root.
    """
    if numerator > 0 and denominator > 0:
        return math.log(numerator) - math.log(denominator)
    return _LOG_RATIO_BOUND * float(np.sign(numerator - denominator))


def find_root(
    gradient: Callable[[float], float], guess: float, *, max_distance: float
) -> float | None:
    """Return a minimum found by descent from `guess`, or None if none lies within `max_distance`.

    `gradient` needs only the sign of the loss's derivative, and is zero where the loss is
    flat. No second derivative is used, because a custom objective's Hessian is often approximate.
    """

    # Cached, because Brent's method evaluates the ends of the bracket again.
    @cache
    def get_gradient(score: float) -> float:
        value = gradient(score)
        # An exact zero ends Brent's method at once, which saves passes over the data.
        return value if abs(value) >= _TOLERANCE else 0.0

    initial_gradient = get_gradient(guess)
    if initial_gradient == 0:
        return guess
    distance = min(_FIRST_STEP_FACTOR * abs(initial_gradient), _MAX_FIRST_STEP)
    step = -math.copysign(distance, initial_gradient)
    start = guess
    while abs(start - guess) < max_distance:
        end = guess + step
        if not math.isfinite(end):
            break
        # Only a sign change proves a root: at extreme scores, any gradient may round to zero.
        if get_gradient(end) * initial_gradient < 0:
            return float(brentq(get_gradient, start, end, xtol=_TOLERANCE, maxiter=_MAX_ITERATIONS))
        start = end
        step *= _STEP_GROWTH_FACTOR
    return None


def find_roots(compute_residuals: Callable[[Floats], Floats], guess: Floats) -> Floats | None:
    """Return scores near `guess` at which every residual is zero, or None if there are none.

    Scores and residuals have shape (n_classes,). Scores that sum to zero are preferred.
    """
    if np.abs(compute_residuals(guess)).max() < _TOLERANCE:
        return guess

    # SciPy's finite differences are relative to the unknowns, so these start at 1 and not at 0.
    def evaluate_shift(one_plus_shift: Floats) -> Floats:
        return compute_residuals(guess + one_plus_shift - 1)

    # Least squares, because a softmax has a whole line of roots, and its Jacobian is singular.
    result = least_squares(evaluate_shift, np.ones(len(guess)), diff_step=_FLOAT32_RESOLUTION)
    roots: Floats = guess + result.x - 1
    centered: Floats = roots - roots.mean()
    for candidate in (centered, roots):
        if np.abs(compute_residuals(candidate)).max() < _FLOAT32_RESOLUTION:
            return candidate
    return None


def solve_log_odds_shift(offset: Floats, weights: Floats | None, target: float) -> float:
    """Return the c at which the weighted mean of sigmoid(offset + c) has the log-odds `target`.

    If `target` is the log-odds of the labels, this c also minimizes log loss.
    """

    def compute_residual(shift: float) -> float:
        return _compute_log_odds_of_mean(offset, weights=weights, shift=shift) - target

    # A median, because one extreme offset would move the mean far from the root.
    stride = 1 + len(offset) // _MEDIAN_SAMPLE_SIZE
    sample = np.sort(offset[::stride])
    median = float(sample[len(sample) // 2])
    shift = find_root(compute_residual, guess=target - median, max_distance=math.inf)
    if shift is None:
        raise ValueError("offset is too large to solve for an intercept in float64. Pass log-odds.")
    return shift


def solve_rate_shift(scores: Floats, weights: Floats | None, rate: float) -> float:
    """Return the log-odds to add so that the weighted mean probability is `rate`."""
    return solve_log_odds_shift(scores, weights=weights, target=float(logit(rate)))


def solve_softmax_shift(sum_proba: Callable[[Floats], Floats], totals: Floats) -> Floats:
    """Return the softmax scores to add so that each class's summed probability is its total.

    `sum_proba` maps a shift to those sums. All arrays have shape (n_classes,). This is iterative
    proportional fitting, whose steps stay small even where the probabilities are saturated.
    """
    shift = np.zeros(len(totals))
    is_present = totals > 0
    for _ in range(_MAX_SCALING_STEPS):
        log_ratios = np.log(totals[is_present] / sum_proba(shift)[is_present])
        if np.abs(log_ratios).max() < _CLASS_RTOL:
            break
        shift[is_present] += log_ratios
    return shift


def sum_shifted_proba(proba: Floats, weights: Floats | None, shift: Floats) -> Floats:
    """Return the weighted column sums of `proba`, after `shift` is added to its softmax scores."""
    factors = np.exp(shift)
    row_weights = 1.0 if weights is None else weights
    return np.asarray((row_weights / (proba @ factors)) @ proba * factors)


def _compute_log_odds_of_mean(offset: Floats, weights: Floats | None, shift: float) -> float:
    """Return the log-odds of the weighted mean of sigmoid(offset + shift).

    Each class's probability is summed separately, since 1 - p would lose precision near p = 1.
    """
    positive_total = 0.0
    negative_total = 0.0
    # In blocks and in place, because this runs over every row at each step of the search.
    for rows in iter_blocks(len(offset)):
        exponent = np.subtract(-shift, offset[rows])
        exponent.clip(-_MAX_EXPONENT, _MAX_EXPONENT, out=exponent)
        inverse_odds = np.exp(exponent, out=exponent)
        positive = 1 / (1 + inverse_odds)
        negative = np.multiply(inverse_odds, positive, out=inverse_odds)
        block_weights = None if weights is None else weights[rows]
        positive_total += compute_weighted_sum(positive, block_weights)
        negative_total += compute_weighted_sum(negative, block_weights)
    return compute_log_ratio(positive_total, negative_total)
