"""A booster's actual training loss, and the intercept that minimizes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_expit, log_softmax

from basescore._input.columns import compute_weighted_sum
from basescore._input.labels import compute_class_totals
from basescore._input.rows import Rows
from basescore._log_loss import log_loss
from basescore._log_odds import EPS, compute_centered_log_prior, compute_clipped_log_odds
from basescore._messages import warn
from basescore._solver import (
    compute_log_ratio,
    find_root,
    find_roots,
    solve_log_odds_shift,
    solve_softmax_shift,
    sum_shifted_proba,
)
from basescore._typing import Array, Floats, Intercept

# The gradient and the Hessian that an objective returns.
type Derivatives = tuple[Array, Array]
# loss(y, raw, sample_weight)
type RawMetric = Callable[[Array, Floats, Floats | None], float]

# In raw scores: beyond any classifier's score, but below where exp() overflows in an objective.
_MAX_SEARCH_DISTANCE = 150.0
# A difference within this many standard errors is not significant.
STANDARD_ERRORS = 2
# An intercept counts as optimal if its probabilities are within a factor of two of the optimum's.
MAX_INTERCEPT_GAP = math.log(2)
# The largest weights of a class are outliers, up to this fraction of its rows and this many rows.
# More rows than that represent a subpopulation, such as a segment that was sampled.
_MAX_OUTLIER_FRACTION = 0.05
_MAX_OUTLIERS = 9
# Each trial slope requires a search for its intercept, so the slope is solved to four digits only.
_SLOPE_RTOL = 1e-4
_SLOPE_ATOL = 1e-6
# Boosters round weights to float32, which keeps about seven digits.
_FLOAT32_RTOL = 1e-6


class UnsupportedObjectiveError(ValueError):
    """Raised for an objective or boosting mode that does not support an init score."""


def multiply_label_weights(
    y: Array, weights: Floats | None, factors: tuple[float, float]
) -> Floats | None:
    """Multiply each row's weight by its label's factor. `factors` is (negative, positive)."""
    if factors == (1, 1):
        return weights
    negative, positive = factors
    row_factors = np.where(y == 1, positive, negative)
    return row_factors if weights is None else row_factors * weights


def round_to_one(factor: float) -> float:
    """Return `factor`, or exactly 1 if it differs from 1 only by float32 rounding error."""
    return 1.0 if math.isclose(factor, 1, rel_tol=_FLOAT32_RTOL) else factor


def clip_outlier_weights(y: Array, weights: Floats, n_observations: Floats | None) -> Floats:
    """Return `weights` with the few largest observation weights of each class capped.

    All arrays have shape (n_rows,). A row's weight is divided equally among its observations, and
    the cap applies per observation. A rate in `y` belongs to the nearer class.
    """
    divisor = get_observation_divisor(n_observations)
    per_observation = weights / divisor
    labels = np.rint(y).astype(np.intp)
    caps = np.zeros(labels.max(initial=0) + 1)
    labels_with_weight = np.flatnonzero(np.bincount(labels, weights=per_observation))
    for label in labels_with_weight:
        class_weights = per_observation[(labels == label) & (per_observation > 0)]
        capped_fraction = min(_MAX_OUTLIER_FRACTION, _MAX_OUTLIERS / len(class_weights))
        caps[label] = np.quantile(class_weights, 1 - capped_fraction, method="lower")
    return np.asarray(np.minimum(per_observation, caps[labels]) * divisor)


def get_observation_divisor(n_observations: Floats | None) -> Floats | float:
    """Return each row's number of observations, clipped to at least 1 for use as a divisor."""
    return 1.0 if n_observations is None else n_observations.clip(min=1)


@dataclass(frozen=True)
class Loss:
    """A booster's objective on its training rows.

    An `intercept` is a raw score common to all rows: a float, or one per class under a softmax.
    An `offset` is a raw score for each row, of shape (n_rows,), and is for binary losses only.
    """

    y: Array  # Outcomes from 0 to 1, or class indices under a softmax.
    sample_weight: Floats | None  # The weights that are passed to the booster.
    label_weights: tuple[float, float] = (1.0, 1.0)  # Its own factors on negatives and positives.
    scale: float = 1.0  # The log-odds per unit of raw score: LightGBM's `sigmoid`.
    n_softmax_classes: int = 0  # The number of scores in a row under a softmax, and 0 otherwise.
    custom_objective: Callable[[Floats], Derivatives] | None = None  # Includes the weights.
    n_observations: Floats | None = None  # The number of observations in each row, if not one.
    mean_frequency: float = 1.0  # The mean number of observations in the booster's training rows.
    hessian_factor: float = 1.0  # The factor on the Hessian of the booster's built-in softmax.
    sampling_shift: float = 0.0  # The raw score that sampling added. Intercepts do not include it.

    def __post_init__(self) -> None:
        if not all(0 < factor < math.inf for factor in self.label_weights):
            raise ValueError(
                "scale_pos_weight and the bagging fractions must be positive and finite, but they "
                f"weight the two classes by {self.label_weights}."
            )

    @classmethod
    def from_labels(
        cls, y: Array, weights: Floats | None, n_scores: int = 0, is_custom: bool = False
    ) -> Self:
        """Check the labels, and return a softmax loss, or with `n_scores=0` a binary one."""
        if n_scores:
            are_class_indices = n_scores >= 2 and y.min() >= 0 and y.max() < n_scores
            if not are_class_indices:
                raise UnsupportedObjectiveError(
                    "A multiclass objective needs num_class, and labels below it."
                )
            return cls(y, weights, n_softmax_classes=n_scores)

        # A custom objective may be written for the labels -1 and 1.
        are_signs = is_custom and y.min() == -1 and (np.abs(y) == 1).all()
        if are_signs:
            y = y > 0
        are_in_unit_interval = y.min() >= 0 and y.max() <= 1
        if not are_in_unit_interval:
            raise UnsupportedObjectiveError(
                f"The labels range from {y.min():g} to {y.max():g}, so this is not binary "
                "classification. Use labels in [0, 1]."
            )
        return cls(y, weights)

    def apply_label_weights(self, rows: Rows) -> Floats | None:
        """Return the weights that `rows` would have in training."""
        return multiply_label_weights(rows.y, rows.weights, self.label_weights)

    def compute_log_loss(self, y: Array, raw: Floats, weights: Floats | None) -> float:
        """Return the log loss of raw booster scores."""
        labels = range(self.n_softmax_classes) if self.n_softmax_classes else None
        return log_loss(y, raw=raw * self.scale, sample_weight=weights, labels=labels)

    def fit_intercept_only(self, offset: Floats | None = None, *, quiet: bool = False) -> Intercept:
        """Return the raw score that, added to `offset` on every row, minimizes this loss.

        If no finite score does, warn unless `quiet`, and return the one that minimizes log loss.
        """
        optimum = self._optimal_intercept if offset is None else self._solve_intercept(offset)
        if optimum is not None:
            return optimum
        if not quiet:
            warn(
                "No finite constant minimizes the custom objective, so training starts from the "
                "log-odds. If this is unexpected, check the sign of its gradient."
            )
        return self._solve_log_loss_intercept(offset)

    @property
    def has_finite_intercept(self) -> bool:
        """Whether a finite intercept minimizes this loss."""
        return self._optimal_intercept is not None

    def fit_shrunk_intercept(self, offset: Floats) -> float:
        """Return the optimal intercept for `offset`, shrunk toward zero by its uncertainty.

        The result is 0 if the summed gradient at `offset` is within two standard errors of zero.
        If it is z standard errors away, the result reduces it to 4 / z^2 of its size.
        """
        gradient, hessian = self.compute_derivatives(0.0, offset)
        observed_variance = (gradient**2 / get_observation_divisor(self.n_observations)).sum()
        expected_variance = self.estimate_dispersion() * np.maximum(hessian, 0).sum()
        squared_threshold = STANDARD_ERRORS**2 * max(expected_variance, observed_variance)
        total = gradient.sum()
        if total**2 <= squared_threshold:
            return 0.0
        target = squared_threshold / total

        def compute_excess_gradient(intercept: float) -> float:
            excess = self._compute_gradient(intercept, offset).sum() - target
            return float(excess / abs(total))

        root = find_root(compute_excess_gradient, guess=0.0, max_distance=_MAX_SEARCH_DISTANCE)
        return root or 0.0

    def solve_class_shift(self, proba: Floats) -> Floats:
        """Return the softmax scores to add so that the mean of `proba` is each class's rate."""
        return solve_softmax_shift(partial(sum_shifted_proba, proba, self.weights), self.totals)

    @property
    def is_softmax_log_loss(self) -> bool:
        """Whether this is the built-in multiclass objective."""
        return self.n_softmax_classes > 0 and self.custom_objective is None

    def compute_log_ratios(self, intercept: Intercept) -> Floats:
        """Return the log ratio of each class's optimal probability to that under `intercept`."""
        optimum = self.fit_intercept_only(quiet=True)
        return self.compute_log_proba(optimum) - self.compute_log_proba(intercept)

    def estimate_dispersion(self) -> float:
        """Return the gradient's variance over the Hessian, at the optimal intercept.

        It is 1 for unweighted log loss, and grows in proportion to the weights. Outlying weights
        are capped first, or one large weight would dominate the variance.
        """
        are_rates = self.n_observations is None and self.y.dtype.kind == "f" and (self.y % 1).any()
        has_closed_form = self.custom_objective is None and not are_rates
        if has_closed_form and self.weights is None:
            return 1 / self.hessian_factor

        weights = np.ones(len(self.y)) if self.weights is None else self.weights
        clipped = clip_outlier_weights(self.y, weights, self.n_observations)
        if has_closed_form:
            variance, hessian_sum = self._compute_log_loss_moments(clipped)
        else:
            variance, hessian_sum = self._compute_generic_moments(clipped, weights)
        if variance > 0 and hessian_sum > 0:
            return round_to_one(float(variance / hessian_sum))
        return 1.0

    def _compute_log_loss_moments(self, clipped: Floats) -> tuple[float, float]:
        """Return log loss's summed squared gradient and Hessian under the `clipped` weights.

        At the optimal intercept every row predicts the class prior p. So an observation of class k
        has the squared gradient 1 - 2 p[k] + p @ p, and the Hessian 1 - p @ p, summed over scores.
        """
        prior = self.totals / self.totals.sum()
        per_observation = 1 / get_observation_divisor(self.n_observations)
        squared_weights = compute_class_totals(self.y, clipped**2 * per_observation, len(prior))
        variance = squared_weights @ (1 - 2 * prior + prior @ prior)
        hessian_sum = self.hessian_factor * clipped.sum() * (1 - prior @ prior)
        return variance, hessian_sum

    def _compute_generic_moments(self, clipped: Floats, weights: Floats) -> tuple[float, float]:
        """Return any loss's summed squared gradient and Hessian under the `clipped` weights.

        The derivatives already include `weights`, so each row is rescaled by clipped / weights.
        """
        gradient, hessian = self.compute_derivatives(self.fit_intercept_only(quiet=True), None)
        factors = np.divide(clipped, weights, out=np.ones(len(weights)), where=weights > 0)
        per_observation = 1 / get_observation_divisor(self.n_observations)
        # Transposed, so that a softmax's (n_rows, n_classes) broadcasts against (n_rows,).
        variance = ((gradient.T * factors) ** 2 * per_observation).sum()
        hessian_sum = (np.maximum(hessian, 0).T * factors).sum()
        return variance, hessian_sum

    def fit_slope(self, offset: Floats, low: float = 0.0, high: float = 1.0) -> float:
        """Return the slope in [low, high] that minimizes the loss of slope * offset + intercept."""
        centered = offset - offset.mean()

        # Cached, because Brent's method evaluates the ends of the bracket again.
        @cache
        def compute_derivative(slope: float) -> float:
            scaled = slope * offset
            intercept = self.fit_intercept_only(scaled, quiet=True)
            return compute_weighted_sum(self._compute_gradient(intercept, scaled), centered)

        if compute_derivative(low) >= 0:
            return low
        # Widen the bracket by steps, since a custom objective may overflow at a very large slope.
        lower = low
        upper = min(1.0, high)
        while compute_derivative(upper) < 0:
            if upper == high:
                return high
            lower = upper
            upper = min(2 * upper, high)
        return float(brentq(compute_derivative, lower, upper, xtol=_SLOPE_ATOL, rtol=_SLOPE_RTOL))

    def compute_max_step(self, intercept: Intercept, offset: Floats | None = None) -> float:
        """Return the largest Newton step that a leaf could take from `intercept` + `offset`."""
        if self.custom_objective is not None:
            gradient, hessian = self.compute_derivatives(intercept, offset)
            with np.errstate(all="ignore"):
                steps = np.abs(gradient) / np.maximum(hessian, 0)
                return float(np.nanmax(steps, initial=0))

        # Under log loss, a row whose own class has the probability p takes a step of 1 / p.
        if offset is None:
            is_present = self.totals > 0
            min_log_proba = self.compute_log_proba(intercept)[is_present].min()
        else:
            raw = offset + intercept + self.sampling_shift
            min_margin = np.min((2.0 * self.y - 1) * raw)
            min_log_proba = log_expit(min_margin * self.scale)
        with np.errstate(over="ignore"):
            return float(np.exp(-min_log_proba))

    def compute_log_proba(self, intercept: Intercept) -> Floats:
        """Return the log probability of each class under `intercept`, on the sampled rows."""
        if self.n_softmax_classes:
            return np.asarray(log_softmax(intercept))
        log_odds = (intercept + self.sampling_shift) * self.scale
        return np.asarray(log_softmax([0, log_odds]))

    @cached_property
    def totals(self) -> Floats:
        """The weight of each class in this loss."""
        n_classes = self.n_softmax_classes or 2
        return compute_class_totals(self.y, self.weights, n_classes)

    @property
    def unsampled_totals(self) -> Floats:
        """`totals`, as they were before the majority class was sampled."""
        if not self.sampling_shift:
            return self.totals
        # Dropping negatives raises the log-odds, and dropping positives lowers them.
        shift = self.sampling_shift * self.scale
        factors = np.exp([max(shift, 0), max(-shift, 0)])
        return np.asarray(self.totals * factors)

    @cached_property
    def weights(self) -> Floats | None:
        """The weight of each row in this loss."""
        return multiply_label_weights(self.y, self.sample_weight, self.label_weights)

    @cached_property
    def min_class_mean_weight(self) -> float:
        """The mean weight of an observation, in the class where it is smallest."""
        if self.weights is None:
            return 1.0
        # A row with no weight counts as no observation.
        n_observations = (self.weights > 0).astype(np.float64)
        if self.n_observations is not None:
            n_observations *= self.n_observations
        class_counts = compute_class_totals(self.y, n_observations, len(self.totals))
        is_present = class_counts > 0
        mean_weights = self.totals[is_present] / class_counts[is_present]
        return float(mean_weights.min())

    @cached_property
    def _optimal_intercept(self) -> Intercept | None:
        """The optimal intercept with no offset, or None if no finite one exists."""
        return self._solve_intercept(offset=None)

    def _solve_intercept(self, offset: Floats | None) -> Intercept | None:
        """Return the optimal intercept for `offset`, or None if no finite one exists."""
        if self.n_softmax_classes:
            log_prior = compute_centered_log_prior(self.totals)
            if self.custom_objective is None:
                return log_prior
            return find_roots(partial(self._compute_gradient_ratios, offset=None), guess=log_prior)
        if self.custom_objective is None:
            return self._match_log_odds(compute_clipped_log_odds(self.totals), offset)

        def compute_signed_ratio(intercept: float) -> float:
            return float(self._compute_gradient_ratios(intercept, offset)[0])

        guess = float(self._solve_log_loss_intercept(offset))
        return find_root(compute_signed_ratio, guess=guess, max_distance=_MAX_SEARCH_DISTANCE)

    def _solve_log_loss_intercept(self, offset: Floats | None) -> Intercept:
        """Return the optimal intercept under log loss, with no warning if a class is empty.

        It is close to the optimal intercept of most custom objectives.
        """
        floored_totals = np.maximum(self.totals, EPS * self.totals.sum())
        log_totals = np.log(floored_totals)
        if self.n_softmax_classes:
            return np.asarray(log_totals - log_totals.mean())
        return self._match_log_odds(float(log_totals[1] - log_totals[0]), offset)

    def _match_log_odds(self, target: float, offset: Floats | None) -> float:
        """Return the intercept at which the weighted mean probability has the log-odds `target`."""
        if offset is None:
            shift = target
        else:
            shift = solve_log_odds_shift(offset * self.scale, weights=self.weights, target=target)
        return shift / self.scale - self.sampling_shift

    def compute_derivatives(self, intercept: Intercept, offset: Floats | None) -> Derivatives:
        """Return each row's weighted gradient and Hessian, at the raw score `intercept` + `offset`.

        Both have shape (n_rows,), or (n_rows, n_classes) for a custom softmax. Those of the
        built-in loss are for two classes only, and are per unit of log-odds.
        """
        raw = np.full((len(self.y), *np.shape(intercept)), intercept)
        if offset is not None:
            raw = raw + offset
        if self.custom_objective is None:
            proba = expit((raw + self.sampling_shift) * self.scale)
            weights = 1 if self.weights is None else self.weights
            gradient = (proba - self.y) * weights
            hessian = proba * weights * (1 - proba)
            return gradient, hessian
        with np.errstate(all="ignore"):
            gradient, hessian = self.custom_objective(raw)
        return np.asarray(gradient, dtype=np.float64), np.asarray(hessian, dtype=np.float64)

    def _compute_gradient(self, intercept: Intercept, offset: Floats | None) -> Floats:
        gradient, _ = self.compute_derivatives(intercept, offset)
        return gradient

    def _compute_gradient_ratios(self, intercept: Intercept, offset: Floats | None) -> Floats:
        """Return the log ratio of positive to negative gradient sums, of shape (n_scores,).

        It has the sign of the summed gradient, and is zero where that is.
        """
        gradient = self._compute_gradient(intercept, offset)
        absolute_sums = np.ravel(np.abs(gradient).sum(axis=0))
        sums = np.ravel(gradient.sum(axis=0))
        if not np.isfinite(absolute_sums).all():
            raise ValueError(
                f"The gradient of the custom objective is not finite at intercept {intercept}. "
                "Check it for overflow, log(0) and division by zero."
            )
        # Each is twice the part that it names. Only their ratio matters.
        positive_parts = (absolute_sums + sums).tolist()
        negative_parts = (absolute_sums - sums).tolist()
        return np.array(list(map(compute_log_ratio, positive_parts, negative_parts, strict=True)))
