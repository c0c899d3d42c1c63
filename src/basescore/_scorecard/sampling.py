"""Row sampling for a scorecard, and the effective number of observations in each row.

A row with weight 3, or duplicated three times, is one observation. Counting it as three would
overstate the evidence for noise, most of all for an ID column.
"""

from typing import NamedTuple

import numpy as np

from basescore._input.columns import compute_weighted_sum
from basescore._input.duplicates import find_duplicate_groups, has_varying_weights
from basescore._input.rows import Rows
from basescore._input.sampling import Stream, sample_by_class
from basescore._scorecard.bins import EDGE_SAMPLE_SIZE
from basescore._typing import Array, Floats

# The minority class limits the information, so further majority rows add little.
_ROWS_PER_MINORITY_ROW = 6
# Bounds on the number of rows per class that results from this ratio.
_MIN_ROWS_PER_CLASS = 10_000
_MAX_ROWS_PER_CLASS = 50_000
# Lower bound on each class's target sample size, as a fraction of all rows.
_MIN_SAMPLE_FRACTION = 1 / 16
# Every float64 above this is an integer, so an integer test is uninformative there.
_MAX_EXACT_INTEGER = 2**53

# The repeated-label test needs this many categories, and this many expected to have both labels.
# With fewer, labels can agree by chance, or because the category determines them.
_MIN_CATEGORIES = 30
_MIN_EXPECTED_MIXED = 5
# Labels repeat if less than this fraction of the expected number of categories have both labels.
_MIN_MIXED_RATIO = 1 / 3
# Categories with at most this many observations, on average, may be IDs, such as of customers.
_MAX_OBSERVATIONS_PER_ID = 32
# One observation is no evidence for its category. A threshold of 1.5 tolerates rounding errors.
_SINGLETON_THRESHOLD = 1.5
# Class weights are unequal if their typical values differ by this fraction of the smaller one.
_CLASS_WEIGHT_TOLERANCE = 0.5
# A feature's conditional effect can be larger than its marginal effect.
_VARIANCE_MARGIN = 2
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class CategoryEvidence(NamedTuple):
    """The statistical reliability of a feature's categories."""

    # A factor on each bin's gradient and Hessian, of shape (n_bins,). It is below 1 where the
    # weight is concentrated on few observations, and 0 for a category that must get no points.
    reliability: Floats
    # Upper bound on the variance of the categories' true effects.
    max_variance: float = np.inf
    # Whether there are so few rows per category that the points fit noise.
    is_high_cardinality: bool = False


class Sample(NamedTuple):
    """The rows to fit on. Each array has shape (n_sampled,), and None means 1 for every row."""

    # Indices into the full dataset, or None for all rows.
    rows: Array | None
    y: Array
    # Scaled so that the gradient's variance equals the Hessian, as it does for unweighted rows.
    weights: Floats | None
    # The number of observations that each row represents, including duplicates.
    n_observations: Floats | None
    # The same, but the duplicates of one observation sum to 1.
    n_independent: Floats | None
    # Sampling weights for the rows that bin edges are estimated from.
    edge_weights: Floats | None

    def sample_edge_indices(self) -> Array:
        """Return up to `EDGE_SAMPLE_SIZE` dataset indices, in proportion to `edge_weights`."""
        if self.edge_weights is None:
            cumulative: Array = np.arange(1, len(self.y) + 1)
        else:
            cumulative = self.edge_weights.cumsum()
        total = cumulative[-1]
        if total <= EDGE_SAMPLE_SIZE:
            # One draw for each unit of weight. A rounding error in the total must not add another.
            n_draws = np.ceil(total * (1 - 1e-9))
            fractions = np.arange(0.5, n_draws) / n_draws
        else:
            # Multiples of the golden ratio are evenly spread and do not alias with periodic rows.
            fractions = np.sort(np.arange(1, EDGE_SAMPLE_SIZE + 1) * _GOLDEN_RATIO % 1)
        indices: Array = cumulative.searchsorted(fractions * total)
        return indices if self.rows is None else self.rows[indices]

    def compute_category_evidence(self, codes: Array, n_bins: int) -> CategoryEvidence:
        """Return the reliability of each category. `codes` has each sampled row's bin."""
        sizes = np.bincount(codes, weights=self.n_independent, minlength=n_bins)
        n_categories = np.count_nonzero(sizes)
        is_high_cardinality = bool(sizes.sum() <= _MAX_OBSERVATIONS_PER_ID * n_categories)
        if is_high_cardinality and self._has_repeated_labels(codes):
            # Each category is one entity with a single label, which does not generalize.
            return CategoryEvidence(np.zeros(n_bins))
        is_repeated = sizes > _SINGLETON_THRESHOLD
        if self.weights is None or not is_high_cardinality:
            reliability = is_repeated.astype(np.float64)
            return CategoryEvidence(reliability, is_high_cardinality=is_high_cardinality)

        # Weights above the typical weight of their class make a category less reliable.
        y = self.y
        weights = self.weights
        squared_weights = weights * _get_observation_weights(weights, self.n_independent)
        typical_weights = np.bincount(y, weights=squared_weights) / np.bincount(y, weights=weights)
        totals = np.bincount(codes, weights=weights, minlength=n_bins)
        noise = np.bincount(codes, weights=squared_weights / typical_weights[y], minlength=n_bins)
        reliability = np.zeros(n_bins)
        np.divide(totals, noise, out=reliability, where=is_repeated & (noise > 0))
        if np.ptp(typical_weights) <= _CLASS_WEIGHT_TOLERANCE * typical_weights.min():
            return CategoryEvidence(reliability, is_high_cardinality=True)
        max_variance = _bound_effect_variance(codes, y, weights, squared_weights)
        return CategoryEvidence(reliability, max_variance, is_high_cardinality=True)

    def _has_repeated_labels(self, codes: Array) -> bool:
        """Return True if labels agree within the categories in `codes` far more than by chance."""
        y = self.y
        sizes = np.bincount(codes, weights=self.n_observations)
        if np.count_nonzero(sizes) < _MIN_CATEGORIES:
            return False
        class_fractions = np.bincount(y, weights=self.n_observations) / sizes.sum()
        single_label_proba = np.power.outer(class_fractions, sizes[sizes > 1]).sum(axis=0)
        expected_mixed = (1 - single_label_proba).sum()
        positives = np.bincount(codes, weights=y)
        negatives = np.bincount(codes, weights=1 - y)
        n_mixed = np.count_nonzero(positives * negatives)
        has_enough_data = expected_mixed >= _MIN_EXPECTED_MIXED
        return bool(has_enough_data and n_mixed < _MIN_MIXED_RATIO * expected_mixed)


def _get_observation_weights(weights: Floats, n_independent: Floats | None) -> Floats:
    """Return the weight of one independent observation in each row."""
    return weights if n_independent is None else weights / n_independent


def _bound_effect_variance(
    codes: Array, y: Array, weights: Floats, squared_weights: Floats
) -> float:
    """Return a method-of-moments upper bound on the variance of category effects in log-odds.

    With class weights, a small category with only the low-weight class resembles a large effect.
    Without category effects, products of different observations' gradients have mean zero for any
    weights. Each array has shape (n_sampled,). `squared_weights` is the sum of the squared weights
    of a row's independent observations.
    """

    def sum_cross_products(values: Floats, squares: Floats) -> float:
        """Return the sum of products over pairs of different observations in one category."""
        by_category = np.bincount(codes, weights=values)
        return float((by_category**2).sum() - squares.sum())

    rate = np.average(y, weights=weights)
    negative_gradients = weights * (y - rate)
    squared_gradients = squared_weights * (y - rate) ** 2
    null_variance = 2 * sum_cross_products(squared_gradients, squared_gradients**2)
    standard_error = np.sqrt(max(null_variance, 0))
    excess = sum_cross_products(negative_gradients, squared_gradients) - standard_error
    scale = sum_cross_products(weights, squared_weights) * (rate * (1 - rate)) ** 2
    if excess > 0 and scale > 0:
        return float(_VARIANCE_MARGIN * excess / scale)
    return 0.0


def sample_rows(dataset: Rows) -> Sample:
    """Return a per-class sample of `dataset`, or all rows if it has frequency weights.

    Rows with zero weight are dropped. The weights are corrected for the sampling fractions.
    """
    fractions = _compute_sampling_fractions(dataset)
    rows = _sample_row_indices(dataset, fractions)
    index = slice(None) if rows is None else rows
    y = dataset.y[index]
    weights = None if dataset.weights is None else dataset.weights[index]
    if dataset.n_observations is not None:
        return _build_frequency_sample(rows, y, weights, dataset.n_observations[index])

    unique_row_ids = (dataset if rows is None else dataset.take(rows)).find_unique_row_ids()
    group_ids = find_duplicate_groups(unique_row_ids, y)
    sample = _build_weighted_sample(rows, y, weights, group_ids, fractions)
    if unique_row_ids is None or 2 * unique_row_ids.max() > len(y):
        # Too few rows are identical for merging to save time.
        return sample
    return _merge_identical_rows(sample, unique_row_ids)


def _compute_sampling_fractions(dataset: Rows) -> Floats:
    """Return the fraction of each class to sample, with shape (2,)."""
    class_sizes = np.bincount(dataset.y)
    if dataset.n_observations is not None:
        return np.ones(len(class_sizes))
    target_size = _ROWS_PER_MINORITY_ROW * float(class_sizes.min())
    target_size = np.clip(target_size, _MIN_ROWS_PER_CLASS, _MAX_ROWS_PER_CLASS)
    target_size = max(target_size, len(dataset.y) * _MIN_SAMPLE_FRACTION)
    return np.asarray(np.minimum(target_size / class_sizes, 1))


def _sample_row_indices(dataset: Rows, fractions: Floats) -> Array | None:
    """Return the indices of a random sample with per-class `fractions`, or None for all rows."""
    row_mask = np.ones(len(dataset), dtype=bool) if dataset.weights is None else dataset.weights > 0
    if fractions.min() < 1:
        row_mask &= sample_by_class(dataset, fractions, Stream.SCORECARD_SAMPLE.make_rng(0)) > 0
    return None if row_mask.all() else np.flatnonzero(row_mask)


def _build_frequency_sample(
    rows: Array | None, y: Array, weights: Floats | None, n_observations: Floats
) -> Sample:
    """Return a sample of rows that each represent `n_observations` independent observations."""
    relative_weights = np.ones(len(y)) if weights is None else weights / weights.max()
    return Sample(
        rows=rows,
        y=y,
        weights=_scale_weights(y, relative_weights, n_independent=n_observations),
        n_observations=n_observations,
        n_independent=n_observations,
        # Not rescaled, so that frequency weights and repeated rows give the same edges.
        edge_weights=n_observations,
    )


def _build_weighted_sample(
    rows: Array | None, y: Array, weights: Floats | None, group_ids: Array | None, fractions: Floats
) -> Sample:
    """Return a sample of rows that are each one observation or a duplicate of one.

    `group_ids` is equal for duplicates, or None if there are none. `fractions` has the sampling
    fraction of each class.
    """
    is_subsampled = fractions.min() < 1
    if weights is None and group_ids is None and not is_subsampled:
        return Sample(rows, y, None, n_observations=None, n_independent=None, edge_weights=None)

    relative_weights = np.ones(len(y)) if weights is None else weights / weights.max()
    n_independent = None
    if group_ids is not None:
        group_weights = np.bincount(group_ids, weights=relative_weights)
        n_independent = relative_weights / group_weights[group_ids]
    edge_weights = weights
    if is_subsampled:
        relative_weights = relative_weights / fractions[y]
        edge_weights = relative_weights
    scaled_weights = _scale_weights(y, relative_weights, n_independent=n_independent)

    # Integer weights must give the same edges as repeated rows. Otherwise only ratios matter.
    is_frequency_like = weights is not None and _is_frequency_like(y, weights)
    if edge_weights is not None and not is_frequency_like:
        edge_weights = scaled_weights
    return Sample(
        rows=rows,
        y=y,
        weights=scaled_weights,
        n_observations=None,
        n_independent=n_independent,
        edge_weights=edge_weights,
    )


def _is_frequency_like(y: Array, weights: Floats) -> bool:
    """Return True if `weights` could represent repeated rows. This affects only the bin edges."""
    are_integers = not (weights % 1).any() and weights.max() < _MAX_EXACT_INTEGER
    return bool(are_integers) and has_varying_weights(y, weights)


def _scale_weights(y: Array, weights: Floats, n_independent: Floats | None) -> Floats:
    """Return `weights` scaled so that the gradient's variance equals the Hessian."""
    rate = np.average(y, weights=weights)
    squared_errors = weights * (y - rate) ** 2
    observation_weights = _get_observation_weights(weights, n_independent)
    gradient_variance = compute_weighted_sum(squared_errors, observation_weights)
    return np.asarray(weights * squared_errors.sum() / gradient_variance)


def _merge_identical_rows(sample: Sample, unique_row_ids: Array) -> Sample:
    """Return `sample` with one row per unique row and label, which is faster to fit.

    The first row of each group is kept, with the group's summed weights and observations.
    """
    keys = 2 * unique_row_ids + sample.y
    n_rows = len(keys)
    first_rows = np.full(keys.max() + 1, n_rows)
    np.minimum.at(first_rows, keys, np.arange(n_rows))
    kept_indices = np.sort(first_rows[first_rows < n_rows])

    def sum_by_key(values: Floats | None) -> Floats:
        sums = np.bincount(keys, weights=values)
        return np.asarray(sums[keys[kept_indices]], dtype=np.float64)

    return Sample(
        rows=kept_indices if sample.rows is None else sample.rows[kept_indices],
        y=sample.y[kept_indices],
        weights=sum_by_key(sample.weights),
        n_observations=sum_by_key(sample.n_observations),
        n_independent=sum_by_key(sample.n_independent),
        edge_weights=sum_by_key(sample.edge_weights),
    )
