"""The rows that the pilot runs on, and their folds."""

from dataclasses import replace

import numpy as np

from basescore._boosters.pilot import PilotFold
from basescore._input.features import NO_FEATURES
from basescore._input.rows import Rows
from basescore._input.sampling import Stream, sample_by_class
from basescore._input.splits import Splitter
from basescore._math.loss import Loss
from basescore._typing import Array, Floats

# The minority classes limit what can be learned, so more of the majority adds little.
_MAJORITY_ROWS_PER_MINORITY_ROW = (2, 30)
# The sample is this fraction of the table, within these bounds.
_SAMPLE_FRACTION = 1 / 8
MIN_PILOT_SIZE = 20_000
MAX_PILOT_SIZE = 60_000


def compute_pilot_fractions(class_counts: Floats, min_size: int) -> Floats:
    """Return the fraction of each class that the pilot samples, if it needs `min_size` rows."""
    max_size = np.clip(_SAMPLE_FRACTION * class_counts.sum(), min_size, MAX_PILOT_SIZE)
    n_minority = class_counts.sum() - class_counts.max()
    kept = class_counts
    if n_minority:
        # The majority class is reduced first, and then all classes in proportion.
        low, high = n_minority * np.array(_MAJORITY_ROWS_PER_MINORITY_ROW)
        kept = np.minimum(class_counts, np.clip(max_size - n_minority, low, high))
    kept = kept * min(1, max_size / kept.sum())
    return np.asarray(kept / np.maximum(class_counts, 1))


def draw_pilot_sample(rows: Rows, seed: int, min_size: int) -> Rows:
    """Return a sample of the `rows` that have weight, whose `indices` refer to `rows`."""
    sample = replace(rows, indices=np.arange(len(rows)), sampling_fractions=None)
    if sample.has_rates and sample.n_observations is not None:
        sample = sample.expand_rates()
    if sample.weights is not None:
        sample = sample.select(sample.weights > 0)
    if sample.n_observations is not None:
        # Fewer observations would leave about as many rows, so there is no time to save.
        return sample

    strata = sample.with_strata_as_labels()
    fractions = compute_pilot_fractions(strata.count_classes(), min_size)
    is_drawn = sample_by_class(strata, fractions, Stream.PILOT_SAMPLE.make_rng(seed))
    if sample.weights is None or sample.has_rates:
        return sample.select(is_drawn)
    sample = _select_with_heavy_rows(sample, is_drawn, fractions)
    if rows.sampling_fractions is not None:
        fractions = fractions * rows.sampling_fractions
    return replace(sample, weights=sample.multiply_weights(_rebalance_classes(sample, fractions)))


def split_pilot_folds(sample: Rows, n_folds: int, splitter: Splitter) -> list[PilotFold]:
    """Return the folds that have training and test rows. Their `indices` refer to `sample`."""
    sample = replace(sample, indices=np.arange(len(sample)))
    splits = splitter.split_pilot(sample.with_strata_as_labels(), n_folds)
    sample = replace(sample, X=NO_FEATURES)
    tests = [sample.select(split.test) for split in splits]
    if sample.timestamps is not None:
        trains = [_refit_intercept(sample.select(split.train)) for split in splits]
    elif len(tests) == 2:
        # Each is the other's training set, so the trainer bins it only once.
        trains = tests[::-1]
    else:
        trains = [sample.select(split.train) for split in splits]
    return [PilotFold(*pair) for pair in zip(trains, tests, strict=True) if all(map(len, pair))]


def _refit_intercept(rows: Rows) -> Rows:
    """Return `rows` with a binary init score moved to their own rate, as the final fit's is."""
    offset = np.asarray(rows.offset)
    if offset.ndim == 2 or not rows.sum_class_weights().all():
        return rows
    return replace(rows, offset=offset + Loss(rows.y, rows.weights).fit_intercept_only(offset))


def _select_with_heavy_rows(rows: Rows, is_drawn: Array, class_fractions: Floats) -> Rows:
    """Return the rows that were drawn, and every row that is too heavy to be sampled.

    Such a row's weight is multiplied by its class's fraction, and is still over the class's mean.
    """
    mean_weights = rows.sum_class_weights() / np.maximum(rows.count_classes(), 1)
    expected_weights = rows.multiply_weights(class_fractions)
    is_heavy = expected_weights > mean_weights[rows.y]
    weights = np.where(is_heavy, expected_weights, np.asarray(rows.weights))
    return replace(rows, weights=weights).select(is_drawn | is_heavy)


def _rebalance_classes(sample: Rows, class_fractions: Floats) -> Floats:
    """Return class weights that undo the sampling, up to the weight of the heaviest class."""
    class_counts = sample.count_classes()
    is_present = class_counts > 0
    mean_weights = sample.sum_class_weights()[is_present] / class_counts[is_present]
    factors = np.ones(len(class_counts))
    factors[is_present] = np.minimum(
        mean_weights.max() / mean_weights, class_fractions.max() / class_fractions[is_present]
    )
    return factors
