"""The splitter's rules for rows with timestamps: train on earlier rows, and test on later ones.

Equal timestamps stay on one side. That keeps duplicates and frequency-weighted rows whole too.
"""

from typing import NamedTuple

import numpy as np

from basescore._input.duplicates import factorize_values
from basescore._input.rows import Rows
from basescore._input.timestamps import assign_periods
from basescore._typing import Array, Floats


class RowSplit(NamedTuple):
    """The `row_fractions` of the training rows and of the test rows. A row may be in neither."""

    train: Array
    test: Array


def find_cutoff(timestamps: Floats, weights: Floats | None, fraction: float) -> float:
    """Return the first timestamp of the latest rows that have about `fraction` of `weights`.

    It is never the earliest timestamp, unless that is the only one.
    """
    unique, inverse = np.unique(timestamps, return_inverse=True)
    totals = np.bincount(inverse, weights)
    later_fractions = totals[::-1].cumsum()[::-1] / totals.sum()
    errors = np.abs(later_fractions - fraction)
    errors[0] = np.inf
    return float(unique[errors.argmin()])


def split_at(rows: Rows, cutoff: float, end: float, seed: int) -> RowSplit:
    """Return a split that trains on the rows before `cutoff`, and tests from there until `end`.

    A group with rows on both sides is assigned to one at random, in proportion to its rows there.
    Its rows on the other side are left out.
    """
    timestamps = np.asarray(rows.timestamps)
    is_train = timestamps < cutoff
    is_test = ~is_train & (timestamps < end)
    if rows.groups is not None:
        groups = factorize_values(rows.groups)
        n_test = np.bincount(groups, is_test)
        test_fractions = n_test / np.bincount(groups, is_train | is_test).clip(min=1)
        order = np.random.default_rng(seed).permutation(len(n_test))
        # Systematic sampling: a group is drawn where the running total passes a half-integer.
        is_drawn = np.diff(np.floor(test_fractions[order].cumsum() + 0.5), prepend=0) > 0
        is_test_group = is_drawn[order.argsort()][groups]
        is_train &= ~is_test_group
        is_test &= is_test_group
    return RowSplit(is_train.view(np.int8), is_test.view(np.int8))


def split_every_row(rows: Rows, n_folds: int, seed: int) -> list[RowSplit]:
    """Return splits that test each row once, by consecutive blocks of time.

    A block whose earlier rows lack a class, as the first block's do, trains on all other blocks.
    With groups, the blocks are of whole groups, in the order of their mean timestamps.
    """
    order = np.asarray(rows.timestamps)
    if rows.groups is not None:
        groups = factorize_values(rows.groups)
        mean_times = np.bincount(groups, order) / np.bincount(groups)
        tie_breakers = np.random.default_rng(seed).random(len(mean_times))
        order = np.lexsort([tie_breakers, mean_times]).argsort()[groups]
    blocks = assign_periods(order, n_folds)
    splits = []
    for block in range(blocks.max() + 1):
        is_test = blocks == block
        is_train = blocks < block
        if len(np.unique(rows.y[is_train])) < len(rows.classes):
            is_train = ~is_test
        splits.append(RowSplit(is_train.view(np.int8), is_test.view(np.int8)))
    return splits
