"""Detection of equal rows, which indicate frequency weights, duplicates or coincidences.

A pair is a unique combination of a row of X and a label. A unique row is mixed if it occurs with
several labels, and pure otherwise.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from basescore._input.features import Features
from basescore._typing import Array, Floats, Numeric

# A table with fewer rows than this per pair has almost no repeated rows.
_MIN_REPEAT_RATIO = 1.25
# A unique row that exceeds this fraction of the table is a frequent value, not duplicates.
_MAX_DUPLICATE_FRACTION = 0.01
# Weights vary if more than this fraction of some class's rows differ from its median.
_MIN_VARYING_FRACTION = 0.1
# The minimum number of weights from which to estimate the frequency unit.
_MIN_ROWS_FOR_UNIT = 20
# The candidate units are this many of the smallest weights, and of their smallest differences.
_N_CANDIDATE_UNITS = 8
# A candidate is the unit if this fraction of the weights are its multiples.
_MIN_MULTIPLE_FRACTION = 0.9
# A weight is a multiple if it is within this many units of an integer multiple.
_MULTIPLE_TOLERANCE = 0.02
# Above this, float64 cannot represent every integer.
_MAX_FREQUENCY = 2**53
# Hashes are compared after this many columns, since a few usually show that all rows differ.
_CHECKPOINT_COLUMNS = (4, 16, 64)
# 2**64 divided by the golden ratio, as in Fibonacci hashing.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class EqualRows(NamedTuple):
    """The result of `classify_equal_rows`. Both fields are None for coincidences."""

    # The weight of one observation, if the weights are frequencies.
    frequency_unit: float | None = None
    # For each class, the maximum fraction of the table that is duplicates of one row.
    duplicate_limits: Floats | None = None


def classify_equal_rows(row_ids: Array | None, y: Array, weights: Floats | None) -> EqualRows:
    """Return whether equal rows indicate frequency weights, duplicates or coincidences.

    `row_ids` holds the unique row ID of each row, or is None if all rows differ. `y` holds class
    indices. Every test compares a fraction, so a few outliers do not change the result.
    """
    if row_ids is None:
        return EqualRows()
    n_classes = int(y.max()) + 1
    row_pairs = np.sort(row_ids * n_classes + y)
    pairs = row_pairs[np.diff(row_pairs, prepend=-1) > 0]
    pair_row_ids, pair_labels = np.divmod(pairs, n_classes)
    n_unique_by_class = np.bincount(pair_labels)
    # Counted in unique rows, which duplication does not increase.
    majority_class = n_unique_by_class.argmax()
    is_mixed = np.bincount(pair_row_ids)[pair_row_ids] > 1
    is_minority_pair_mixed = is_mixed[pair_labels != majority_class]

    # Duplicates have the same label, so their unique rows are pure.
    are_mostly_pure = 2 * is_minority_pair_mixed.sum() <= len(is_minority_pair_mixed)
    if are_mostly_pure:
        limits = np.full(n_classes, _MAX_DUPLICATE_FRACTION)
        n_majority = np.count_nonzero(y == majority_class)
        majority_has_repeats = n_majority >= _MIN_REPEAT_RATIO * n_unique_by_class[majority_class]
        if not majority_has_repeats:
            # Coincidences would occur in the majority class too, so other repeats are duplicates.
            limits[np.arange(n_classes) != majority_class] = 1
        return EqualRows(duplicate_limits=limits)

    # A frequency table has one row for each pair.
    is_aggregated = len(y) < _MIN_REPEAT_RATIO * len(pairs)
    if is_aggregated and weights is not None and has_varying_weights(y, weights):
        return EqualRows(frequency_unit=estimate_frequency_unit(y, weights))
    return EqualRows()


def has_varying_weights(y: Array, weights: Floats) -> bool:
    """Return True if the positive `weights` vary within some class, in more than a few rows."""
    for label in np.flatnonzero(np.bincount(y, weights=weights)):
        class_weights = weights[(y == label) & (weights > 0)]
        if np.mean(class_weights != np.median(class_weights)) > _MIN_VARYING_FRACTION:
            return True
    return False


def estimate_frequency_unit(y: Array, weights: Floats) -> float:
    """Return the weight of one observation, for frequencies that may have been rescaled or decayed.

    It is the largest candidate that divides nearly all small weights of the class with the least
    total weight. If there is none, it is 1 for integer weights. Other weights, such as summed
    amounts, have no unit of their own, so it is that class's lower quartile.
    """
    totals = np.bincount(y, weights=weights)
    minority_class = np.where(totals > 0, totals, np.inf).argmin()
    class_weights = np.sort(weights[(y == minority_class) & (weights > 0)])
    median = float(class_weights[len(class_weights) // 2])
    if len(class_weights) >= _MIN_ROWS_FOR_UNIT:
        # Rescaled frequencies are multiples of the unit, and adjacent ones often differ by it.
        small_weights = class_weights[class_weights <= median]
        unique_weights = np.unique(small_weights)
        diffs = np.unique(np.diff(unique_weights, prepend=0))
        candidates = np.union1d(diffs[:_N_CANDIDATE_UNITS], unique_weights[:_N_CANDIDATE_UNITS])
        for unit in candidates[::-1]:
            multiples = small_weights / unit
            nearest = np.rint(multiples).clip(min=1)
            is_multiple = np.abs(multiples - nearest) < _MULTIPLE_TOLERANCE
            if is_multiple.mean() >= _MIN_MULTIPLE_FRACTION:
                return float(unit)
    are_integers = not (class_weights % 1).any()
    return 1.0 if are_integers else float(class_weights[len(class_weights) // 4])


def count_observations(weights: Floats, unit: float) -> Floats:
    """Return `weights / unit`, rounded to an integer that is at least 1 for a positive weight."""
    n_observations = np.rint(weights / unit).clip(1, _MAX_FREQUENCY)
    return np.where(weights > 0, n_observations, 0.0)


def _iter_row_hashes(X: Features) -> Iterator[Array]:
    """Yield uint64 row hashes of increasingly many columns of `X`, and finally of all."""
    table = X if X.is_cuda else X.to_table()
    if table.is_sparse:
        yield _hash_sparse_rows(table.native)
        return
    n_columns = table.shape[1]
    hashes = np.zeros(1, dtype=np.uint64)
    for n_read, feature in enumerate(table.iter_columns(range(n_columns)), start=1):
        hashes = _mix_bits(hashes + _to_bits(feature.values))
        if n_read in _CHECKPOINT_COLUMNS or n_read == n_columns:
            yield hashes


def hash_rows(X: Features) -> Array:
    """Return a uint64 hash of each row of `X`, which is the same in every process."""
    *_, hashes = _iter_row_hashes(X)
    return hashes


def hash_to_uniform(hashes: Array, seed: int = 0) -> Floats:
    """Return a number in [0, 1) for each of `hashes`, which is uniform and depends on `seed`."""
    mixed_hashes = _mix_bits(_mix_bits(hashes))
    return _mix_bits(_mix_bits(mixed_hashes + np.uint64(seed))) / 2.0**64


def _hash_sparse_rows(matrix: Numeric) -> Array:
    """Return a hash of each row of a CSC matrix: the sum of the hashes of its nonzero entries."""
    n_rows, n_columns = matrix.shape
    column_ids = np.arange(1, n_columns + 1, dtype=np.uint64)
    entry_columns = column_ids.repeat(np.diff(matrix.indptr))
    entry_hashes = _mix_bits(_mix_bits(_to_bits(matrix.data)) + _mix_bits(entry_columns))
    # A stored zero must hash like an absent entry.
    entry_hashes = _mix_bits(entry_hashes) * (matrix.data != 0)
    hashes = np.zeros(n_rows, dtype=np.uint64)
    np.add.at(hashes, matrix.indices, entry_hashes)
    return hashes


@dataclass(eq=False)
class _HashCache:
    """The unique row IDs of the rows of a table that were hashed last."""

    take_rows: Callable[[Array | slice], Features]
    indices: Array = field(default_factory=lambda: np.empty(0, dtype=np.intp))
    ids: Array | None = None


@dataclass(frozen=True)
class UniqueRows:
    """Finds the equal rows among some rows of a table. Its subsets reuse the table's hashes."""

    _cache: _HashCache
    _n_table_rows: int
    _indices: Array | None = None  # None means every row.

    @classmethod
    def from_table(cls, take_rows: Callable[[Array | slice], Features], n_rows: int) -> Self:
        """Return an instance for a whole table. `take_rows` is called only when IDs are needed."""
        return cls(_HashCache(take_rows), n_rows)

    def __getitem__(self, indices: Array) -> Self:
        if self._indices is not None:
            indices = self._indices[indices]
        return replace(self, _indices=indices)

    def find_ids(self) -> Array | None:
        """Return an ID for each row, from 0, that equal rows share. None means that all differ."""
        cache = self._cache
        indices = np.arange(self._n_table_rows) if self._indices is None else self._indices
        matches = cache.indices.searchsorted(indices)
        is_cached = matches.max() < len(cache.indices) and (cache.indices[matches] == indices).all()
        if is_cached:
            return None if cache.ids is None else factorize_values(cache.ids[matches])
        cache.ids = _hash_to_ids(cache.take_rows(slice(None) if self._indices is None else indices))
        cache.indices = indices
        return cache.ids


def _hash_to_ids(X: Features) -> Array | None:
    """Return an ID for each row of `X` that equal rows share, or None if all rows differ."""
    try:
        for hashes in _iter_row_hashes(X):
            all_differ = np.diff(np.sort(hashes)).all()
            if all_differ:
                return None
    except TypeError, ValueError:
        # X has columns such as dates, which only the first steps of a pipeline can read.
        return None
    return factorize_values(hashes)


def mark_duplicates(row_ids: Array, y: Array, duplicate_limits: Floats) -> Array:
    """Return a mask of the pure rows whose repeats are within their class's `duplicate_limits`."""
    n_occurrences = np.bincount(row_ids)
    # Assign each unique row the label of any occurrence. It is pure if all others have that label.
    labels = np.empty(len(n_occurrences), dtype=y.dtype)
    labels[row_ids] = y
    has_other_label = y != labels[row_ids]
    is_pure = np.ones(len(n_occurrences), dtype=bool)
    is_pure[row_ids[has_other_label]] = False
    max_occurrences = np.maximum(duplicate_limits[y] * len(y), 1)
    is_within_limit = n_occurrences[row_ids] <= max_occurrences
    return np.asarray(is_pure[row_ids] & is_within_limit)


def find_duplicate_groups(row_ids: Array | None, y: Array) -> Array | None:
    """Return a group ID for each row that its duplicates share, or None if there are none."""
    limits = classify_equal_rows(row_ids, y, weights=None).duplicate_limits
    if row_ids is None or limits is None:
        return None
    is_duplicate = mark_duplicates(row_ids, y, limits)
    n_duplicates = np.bincount(row_ids, weights=is_duplicate)
    if n_duplicates.max() < 2:
        return None
    # Groups are numbered by first occurrence, so that a split does not depend on category codes.
    # The last assignment to an index is kept, so assigning in reverse keeps the first occurrence.
    row_indices = np.arange(len(y))
    first_occurrences = np.empty(row_ids.max() + 1, dtype=np.intp)
    first_occurrences[row_ids[::-1]] = row_indices[::-1]
    first_in_group = np.where(is_duplicate, first_occurrences[row_ids], row_indices)
    is_first_in_group = first_in_group == row_indices
    return np.asarray(np.cumsum(is_first_in_group)[first_in_group] - 1)


def factorize_values(values: Array) -> Array:
    """Return the index of each of `values` among the sorted unique values."""
    return np.unique(values, return_inverse=True)[1]


def _mix_bits(bits: Array) -> Array:
    """Return a hash of the uint64 `bits`, which is the same in every process."""
    hashes: Array = (bits ^ (bits >> np.uint64(32))) * _HASH_MULTIPLIER
    return hashes


def _to_bits(values: Array) -> Array:
    """Return the bits of each value as a float64, in a uint64 array."""
    # Adding zero turns -0.0 into 0.0.
    return np.add(values, 0.0, dtype=np.float64).view(np.uint64)
