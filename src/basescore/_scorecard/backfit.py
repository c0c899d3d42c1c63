"""Fitting an additive logistic model to binned features, one feature at a time.

Each feature's points have a normal prior whose variance maximizes the marginal likelihood. A noise
feature gets no points, and a strong feature is shrunk only slightly.

A feature's evidence is the log ratio of its marginal likelihood to that of no effect. It gets
points only above `evidence_threshold`. Gradients and Hessians are those of the log loss.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import isotonic_regression
from scipy.special import expit

from basescore._input.columns import compute_weighted_sum
from basescore._log_loss import compute_pointwise_loss
from basescore._scorecard.bins import BinnedColumn
from basescore._scorecard.sampling import CategoryEvidence
from basescore._typing import Array, Floats

_MAX_SWEEPS = 4
# Limit on each bin's update, because the Newton step overshoots for rare events.
_MAX_STEP = 2.0
# A feature has converged once a step gains less than this fraction of the constant model's loss.
_MIN_RELATIVE_GAIN = 5e-4
# The candidates for the prior variance of a feature's coefficients.
_PRIOR_VARIANCES = 2.0 ** np.arange(-12, 5)
# Squared z-score above which a bin is fitted separately from the smooth curve.
_OUTLIER_THRESHOLD = 10
# At least this many non-empty bins stay on the smooth curve.
_MIN_SMOOTH_BINS = 2
# Keeps divisors and weights positive, and prevents rounding errors from counting as evidence.
_EPSILON = 1e-6
# The largest Newton step of the intercept that sparse updates may defer.
_MAX_INTERCEPT_DRIFT = 0.05

# The smooth prior has at most this many basis functions: one linear, the others cosines.
_MAX_BASIS_FUNCTIONS = 10
# A cosine's amplitude decays as this power of its frequency.
_AMPLITUDE_DECAY = 1.4
_LINE_AMPLITUDE = 1.3

# Interactions are measured between this many features, on at most about this many rows.
_MAX_INTERACTION_TERMS = 6
_MAX_INTERACTION_ROWS = 2**14
# For that, each feature's bins are merged into groups at these quantiles of its points.
_GROUP_QUANTILES = np.array([0.25, 0.5, 0.75, 0.92])
# Tuned on the benchmark data: the shrinkage is about 0.5 if interactions explain 10% of the loss.
_SHRINKAGE_RATE = 7.5


@dataclass(eq=False)
class Term:
    """A binned feature and its points. Exactly one of `basis` and `category_evidence` is set."""

    column: BinnedColumn
    # 1 or -1 if the points of the first `n_ordered` bins must be non-decreasing or non-increasing.
    direction: int = 0
    n_ordered: int = 0
    category_evidence: CategoryEvidence | None = None
    # Shape (n_bins, n_functions). A numeric feature's points are a sum of these columns, with
    # coefficients of equal prior variance.
    basis: Floats | None = None
    # From the latest update. It is 0 if the feature did not exceed `evidence_threshold`.
    evidence: float = 0.0

    def __post_init__(self) -> None:
        self.points: Floats = np.zeros(self.column.n_bins)

    @property
    def is_high_cardinality(self) -> bool:
        """Whether there are so few rows per category that the points fit noise."""
        return self.category_evidence is not None and self.category_evidence.is_high_cardinality

    def estimate_points(
        self, negative_gradients: Floats, hessians: Floats, evidence_threshold: float
    ) -> Floats:
        """Return the posterior mean of the points, and set `evidence`.

        The arrays and the result have shape (n_bins,). Numeric bins that are outliers from the
        smooth curve are removed from it, largest first, and get independent effects.
        """
        # The negative gradients without this term's points, to first order.
        signal = negative_gradients + hessians * self.points
        target = self._compute_posterior_mean(signal, hessians, evidence_threshold)
        if self.category_evidence is not None:
            return target

        is_smooth = np.ones(len(hessians))
        outlier_evidence = 0.0
        while True:
            excess = signal - hessians * target
            # The second term is Bernstein's correction, for bins with few expected events.
            variance = hessians + np.abs(excess) / 3 + _EPSILON
            squared_z = is_smooth * excess**2 / variance
            outlier_index = squared_z.argmax()
            is_inlier = squared_z[outlier_index] <= _OUTLIER_THRESHOLD + 2 * evidence_threshold
            if is_inlier or np.count_nonzero(is_smooth * hessians) <= _MIN_SMOOTH_BINS:
                break
            is_smooth[outlier_index] = 0
            target = self._compute_posterior_mean(
                signal * is_smooth, hessians * is_smooth, evidence_threshold
            )
            outlier_evidence += squared_z[outlier_index] / 2
        self.evidence += outlier_evidence
        return target + (1 - is_smooth) * excess / (hessians + 1)

    def assign_groups(self, n_rows: int, rows: slice, weights: Floats) -> Array:
        """Return each selected row's group index. A group is a set of bins with similar points.

        `rows` slices all `n_rows` rows. `weights` and the result cover only that slice.
        """
        column = self.column
        if column.rows is None:
            codes = column.codes
        else:
            codes = np.full(n_rows, column.fill)
            codes[column.rows] = column.codes
        codes = codes[rows]
        order = self.points.argsort(kind="stable")
        sizes = np.bincount(codes, weights=weights, minlength=column.n_bins)[order]
        mid_quantiles = (sizes.cumsum() - sizes / 2) / sizes.sum()
        sorted_groups = _GROUP_QUANTILES.searchsorted(mid_quantiles)
        group_by_bin = sorted_groups[order.argsort()]
        return np.asarray(group_by_bin.take(codes))

    def _compute_posterior_mean(
        self, signal: Floats, hessians: Floats, evidence_threshold: float
    ) -> Floats:
        """Return the posterior mean under a quadratic model of the loss, and set `evidence`.

        The arrays and the result have shape (n_bins,). The mean of the points is unregularized.
        If the evidence does not exceed `evidence_threshold`, every bin gets only that mean.
        """
        mean = signal.sum() / hessians.sum()
        signal = signal - mean * hessians
        basis = self.basis
        if basis is not None:
            # In the eigenbasis the coefficients are independent, like those of categories.
            basis = basis - (hessians / hessians.sum()) @ basis
            information, eigenvectors = np.linalg.eigh((basis.T * hessians) @ basis)
            basis = basis @ eigenvectors
            signal = signal @ basis
        elif self.category_evidence is not None:
            information = hessians * self.category_evidence.reliability
            signal = signal * self.category_evidence.reliability

        # Ratio of prior to posterior variance, with shape (n_variances, n_coefficients).
        ratios = 1 + np.multiply.outer(_PRIOR_VARIANCES, information)
        data_fit = _PRIOR_VARIANCES * ((1 / ratios) @ signal**2)
        complexity = np.log(ratios).sum(axis=1)
        evidence = (data_fit - complexity) / 2
        if self.category_evidence is not None:
            evidence[self.category_evidence.max_variance < _PRIOR_VARIANCES] = -np.inf
        best_index = evidence.argmax()
        if not evidence[best_index] > evidence_threshold + _EPSILON:
            self.evidence = 0.0
            return np.full(len(hessians), mean)

        self.evidence = evidence[best_index]
        coefficients = _PRIOR_VARIANCES[best_index] * signal / ratios[best_index]
        # Make the points continuous at the threshold.
        coefficients *= 1 - evidence_threshold / self.evidence
        effects = coefficients if basis is None else basis @ coefficients
        return np.asarray(mean + effects)


class Backfit:
    """Fits the points of `terms` in place on construction.

    It stores odds instead of log-odds, to avoid one exponential per row in every update.
    """

    def __init__(
        self, terms: list[Term], y: Floats, weights: Floats | None, evidence_threshold: float
    ) -> None:
        rate = float(np.average(y, weights=weights))
        self._terms = terms
        self._y = y
        self._weights = weights
        self._odds: Floats = np.full(len(y), rate / (1 - rate))
        # The negative gradient and the Hessian summed over all rows, or None if stale.
        self._totals: Floats | None = None

        total_weight = len(y) if weights is None else float(weights.sum())
        entropy = -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate))
        min_gain = _MIN_RELATIVE_GAIN * total_weight * entropy
        active_terms = terms
        for _ in range(_MAX_SWEEPS):
            unconverged_terms = []
            for term in active_terms:
                gain = self._update_term(term, evidence_threshold)
                if gain > min_gain:
                    unconverged_terms.append(term)
            active_terms = _sort_by_evidence(unconverged_terms)

    def estimate_shrinkage(self) -> float:
        """Return a factor in (0, 1] for the points of a scorecard that is used as an init model.

        If features interact, the trees must first correct the additive main effects. So the factor
        decreases with the fraction of the loss that interactions could remove.
        """
        n_rows = len(self._y)
        rows = slice(None, None, 1 + n_rows // _MAX_INTERACTION_ROWS)
        y = self._y[rows]
        scores = np.log(self._odds[rows])
        weights = np.ones(len(y)) if self._weights is None else self._weights[rows]
        proba = expit(scores)
        row_gradients = weights * (y - proba)
        row_hessians = weights * proba * (1 - proba)

        # Noise fitted by a high-cardinality feature would be measured as an interaction.
        reliable = [term for term in self._terms if term.evidence and not term.is_high_cardinality]
        strongest = _sort_by_evidence(reliable)[:_MAX_INTERACTION_TERMS]
        groups = [term.assign_groups(n_rows, rows, weights) for term in strongest]
        n_groups = len(_GROUP_QUANTILES) + 1
        interaction_gain = 0.0
        for first, second in combinations(groups, 2):
            pair_codes = first * n_groups + second
            negative_gradients = np.bincount(pair_codes, weights=row_gradients)
            hessians = np.bincount(pair_codes, weights=row_hessians)
            # The gain from one coefficient per pair of groups, minus its expected value for noise.
            gains = (negative_gradients**2 - hessians) / (hessians + 1)
            interaction_gain += max(float(gains.sum()) / 2, 0)
        if not interaction_gain:
            return 1.0
        loss = compute_weighted_sum(compute_pointwise_loss(scores, y), weights)
        interaction_fraction = min(interaction_gain / loss, 1)
        return float(np.exp(-_SHRINKAGE_RATE * interaction_fraction))

    def _update_term(self, term: Term, evidence_threshold: float) -> float:
        """Take one damped Newton step in `term.points`, and return the approximate gain."""
        # Cast once, because NumPy would cast narrow integer codes on every use.
        column = term.column._replace(codes=term.column.codes.astype(np.intp))
        # Only a sparse column needs the totals, to derive the sums over its unstored rows.
        totals = np.zeros(2) if column.rows is None else self._recenter_totals()
        row_gradients, row_hessians = self._compute_derivatives(column.rows)
        negative_gradients = column.sum_stored_by_bin(row_gradients, total=totals[0])
        hessians = column.sum_stored_by_bin(row_hessians, total=totals[1])
        # A sum derived by subtraction can be negative from rounding.
        np.maximum(hessians, 0, out=hessians)

        target = term.estimate_points(negative_gradients, hessians, evidence_threshold)
        if term.direction and term.n_ordered:
            ordered = slice(term.n_ordered)
            target[ordered] = isotonic_regression(
                target[ordered],
                weights=hessians[ordered] + _EPSILON,
                increasing=term.direction > 0,
            ).x
        # A clipped step between two monotone functions gives a monotone function.
        step = np.minimum(np.maximum(target - term.points, -_MAX_STEP), _MAX_STEP)
        gain = float(hessians @ step**2 / 2)
        if column.rows is None:
            self._odds *= np.exp(step).take(column.codes)
            self._totals = None
        else:
            # Keep the bin of the unstored rows fixed, so that only stored rows need an update.
            step -= step[column.fill]
            self._odds[column.rows] *= np.exp(step).take(column.codes)
            # In place, since this array is `self._totals`.
            totals += np.sum(self._compute_derivatives(column.rows), axis=1)
            totals -= (row_gradients.sum(), row_hessians.sum())
        term.points += step
        return gain

    def _recenter_totals(self) -> Floats:
        """Return the negative gradient and the Hessian summed over all rows, with shape (2,).

        Sparse updates let the intercept drift. Beyond `_MAX_INTERCEPT_DRIFT`, correct it first.
        """
        if self._totals is not None:
            negative_gradient, hessian = self._totals
            if abs(negative_gradient) > _MAX_INTERCEPT_DRIFT * hessian:
                self._odds *= np.exp(np.clip(negative_gradient / hessian, -1, 1))
                self._totals = None
        if self._totals is None:
            self._totals = np.sum(self._compute_derivatives(rows=None), axis=1)
        return self._totals

    def _compute_derivatives(self, rows: Array | None) -> tuple[Floats, Floats]:
        """Return the weighted negative gradients and Hessians of `rows`, or of all rows if None."""
        index = slice(None) if rows is None else rows
        complement = 1 / (1 + self._odds[index])
        proba = 1 - complement
        # This runs in every update, so reuse both arrays instead of allocating.
        hessians = np.multiply(complement, proba, out=complement)
        negative_gradients = np.subtract(self._y[index], proba, out=proba)
        if self._weights is not None:
            negative_gradients *= self._weights[index]
            hessians *= self._weights[index]
        return negative_gradients, hessians


def _sort_by_evidence(terms: list[Term]) -> list[Term]:
    return sorted(terms, key=lambda term: -term.evidence)


@cache
def build_smooth_basis(n_ordered: int, n_unordered: int) -> Floats:
    """Return basis functions as columns, with rows for the ordered and then the unordered bins.

    Ordered bins use a linear function and cosines whose amplitude decays with frequency. Each
    unordered bin has an indicator. The result is cached, so it must not be modified.
    """
    frequencies = np.arange(1, min(n_ordered, _MAX_BASIS_FUNCTIONS + 1))
    phases = np.outer(np.arange(n_ordered) + 0.5, frequencies) / n_ordered
    curves = np.cos(np.pi * phases) / frequencies**_AMPLITUDE_DECAY
    # The linear function replaces the lowest-frequency cosine.
    curves[:, :1] = np.linspace(-_LINE_AMPLITUDE, _LINE_AMPLITUDE, n_ordered)[:, None]
    return np.asarray(block_diag(curves, np.eye(n_unordered)))
