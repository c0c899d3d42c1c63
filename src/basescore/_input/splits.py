"""Splitting rows between training and validation.

Only this module decides which rows may be separated. A group stays on one side, as do the
duplicates of a row. The observations of a row with a frequency weight are split independently.
Rows with timestamps are split forward in time.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from sklearn.model_selection import StratifiedKFold, train_test_split

from basescore._input import duplicates, forward_splits
from basescore._input.forward_splits import RowSplit
from basescore._input.rows import Rows
from basescore._input.sampling import Stream, sample_by_class
from basescore._typing import Array, Floats

# The pilot's forward folds test on these fractions of the rows, counted back from the latest.
_PILOT_TEST_BOUNDS = (0.5, 0.25)
# A forward fold with less than this fraction of the rows on either side is too noisy to use.
_MIN_PILOT_SIDE_FRACTION = 0.03


@dataclass(frozen=True)
class Splitter:
    """Seeded splits: forward in time if the rows have timestamps, and otherwise stratified.

    A random split alone is returned as the `row_fractions` of the held-out rows.
    """

    seed: int = 0

    def split_validation(self, rows: Rows, fraction: float) -> RowSplit:
        """Return a split that holds out `fraction` of the observations."""
        if rows.timestamps is None:
            return _with_complement(self.hold_out(rows, fraction))
        cutoff = forward_splits.find_cutoff(rows.timestamps, rows.n_observations, fraction)
        split = self.split_at(rows, cutoff)
        _check_forward_split(rows, split)
        return split

    def split_at(self, rows: Rows, cutoff: float, end: float = np.inf) -> RowSplit:
        """Return a split that tests on the timestamps from `cutoff` until `end`."""
        return forward_splits.split_at(rows, cutoff, end, self.seed)

    def split_cross_fitting(self, rows: Rows, n_folds: int) -> list[RowSplit]:
        """Return splits that test every observation once."""
        if rows.timestamps is None:
            return [_with_complement(fold) for fold in self.split_folds(rows, n_folds)]
        splits = forward_splits.split_every_row(rows, n_folds, self.seed)
        for split in splits:
            _check_forward_split(rows, split)
        return splits

    def split_pilot(self, rows: Rows, n_folds: int) -> list[RowSplit]:
        """Return `n_folds` random splits, unless there are forward ones. A side may be empty."""
        splits = [] if rows.timestamps is None else self._split_pilot_forward(rows, rows.timestamps)
        return splits or list(map(_with_complement, self.split_folds(rows, n_folds, strict=False)))

    def _split_pilot_forward(self, rows: Rows, timestamps: Floats) -> list[RowSplit]:
        """Return up to two forward splits, or none if nearly all rows have one timestamp."""
        # The classes count equally, so that each side has its part of the rare events.
        weights = 1 / rows.count_classes()[rows.y].clip(min=1)
        if rows.n_observations is not None:
            weights *= rows.n_observations
        find_cutoff = partial(forward_splits.find_cutoff, timestamps, weights)
        cutoffs = sorted({*map(find_cutoff, _PILOT_TEST_BOUNDS), np.inf})
        splits = [self.split_at(rows, cutoff, end) for cutoff, end in pairwise(cutoffs)]
        min_weight = _MIN_PILOT_SIDE_FRACTION * weights.sum()
        return [
            split
            for split in splits
            if min(weights[side > 0].sum() for side in split) >= min_weight
        ]

    def hold_out(self, rows: Rows, fraction: float) -> Array:
        """Return a split that holds out `fraction` of each class."""
        smallest = rows.count_classes().min()
        if smallest < 2 or smallest * (1 - fraction) < 1:
            raise ValueError(
                f"A class has only {smallest:g} rows, too few to hold out {fraction:g} of them. "
                "Pass X_val and y_val, or use more data."
            )
        groups = _find_groups(rows)
        if groups is not None:
            held_out = self._hold_out_groups(rows, groups, fraction)
        elif rows.n_observations is not None:
            held_out = self.hold_out_partition(rows, partition=0, fraction=fraction)
        else:
            _, indices = train_test_split(
                np.arange(len(rows)), test_size=fraction, stratify=rows.y, random_state=self.seed
            )
            held_out = np.zeros(len(rows), dtype=np.int8)
            held_out[indices] = 1
        _check_split(rows, held_out)
        return held_out

    def hold_out_partition(
        self, rows: Rows, partition: int, fraction: float, duplicate_limits: Floats | None = None
    ) -> Array:
        """Return a split of one `partition` of a table, without seeing the others.

        `duplicate_limits` are those of `duplicates.classify_equal_rows` for the whole table.
        """
        n_classes = len(rows.classes)
        rng = Stream.HOLD_OUT.make_rng(self.seed, partition)
        held_out = sample_by_class(rows, np.full(n_classes, fraction), rng)
        if duplicate_limits is None:
            return held_out
        # A duplicate's side depends only on its values, so it is the same in every partition.
        hashes = duplicates.hash_rows(rows.X)
        is_held_out_by_value = duplicates.hash_to_uniform(hashes, self.seed + 1) < fraction
        # The sample that gave the limits may have lacked the last classes.
        limits = np.resize(duplicate_limits, n_classes)
        row_ids = duplicates.factorize_values(hashes)
        is_duplicate = duplicates.mark_duplicates(row_ids, rows.y, limits)
        return np.where(is_duplicate, is_held_out_by_value, held_out)

    def split_folds(self, rows: Rows, n_folds: int, *, strict: bool = True) -> list[Array]:
        """Return a split for each of `n_folds` folds, or for each group if there are fewer.

        With `strict`, raise ValueError if a fold leaves a class with no training rows.
        """
        if n_folds < 2:
            raise ValueError(f"Cross-validation needs at least two folds, not {n_folds}.")
        groups = _find_groups(rows)
        if groups is not None:
            folds = self._assign_groups_to_folds(rows, groups, n_folds)
        elif rows.n_observations is not None:
            rng = np.random.default_rng(self.seed)
            probabilities = np.full(n_folds, 1 / n_folds)
            n_by_fold = rng.multinomial(rows.n_observations.astype(np.int64), probabilities)
            folds = list(n_by_fold.T / np.maximum(rows.n_observations, 1))
        elif strict:
            cv = StratifiedKFold(n_folds, shuffle=True, random_state=self.seed)
            folds = [np.zeros(len(rows), dtype=np.int8) for _ in range(n_folds)]
            for fold, (_, indices) in zip(folds, cv.split(rows.y, rows.y), strict=True):
                fold[indices] = 1
        else:
            # Unlike StratifiedKFold, this accepts a class with fewer rows than folds.
            folds = self._assign_groups_to_folds(rows, np.arange(len(rows)), n_folds)
        if strict:
            for held_out in folds:
                _check_split(rows, held_out)
        return folds

    def _hold_out_groups(self, rows: Rows, groups: Array, fraction: float) -> Array:
        """Return a split that holds out about `fraction` of each stratum's observations.

        A stratum keeps at least one group for training, and holds out at least one if it has two.
        """
        group_sizes = np.bincount(groups, weights=rows.n_observations)
        is_held_out = np.zeros(len(group_sizes), dtype=np.int8)
        for stratum in self._shuffle_strata(groups, rows.y):
            sizes = group_sizes[stratum]
            midpoints = (sizes.cumsum() - sizes / 2) / sizes.sum()
            n_held_out = max(midpoints.searchsorted(fraction), 1)
            n_held_out = min(n_held_out, len(stratum) - 1)
            is_held_out[stratum[:n_held_out]] = 1
        return is_held_out[groups]

    def _assign_groups_to_folds(self, rows: Rows, groups: Array, n_folds: int) -> list[Array]:
        """Return folds to which `groups` are assigned round-robin, one stratum after another."""
        order = np.concatenate(self._shuffle_strata(groups, rows.y))
        fold_of_row = (order.argsort() % n_folds)[groups]
        return [(fold_of_row == fold).view(np.int8) for fold in range(min(n_folds, len(order)))]

    def _shuffle_strata(self, groups: Array, y: Array) -> list[Array]:
        """Return the group IDs of each stratum in random order, the smallest class's first.

        A group's stratum is the smallest class among its rows.
        """
        class_ranks = np.bincount(y).argsort(kind="stable").argsort()
        strata = np.full(groups.max() + 1, len(class_ranks))
        np.minimum.at(strata, groups, class_ranks[y])
        order = np.random.default_rng(self.seed).permutation(len(strata))
        return [order[strata[order] == stratum] for stratum in np.unique(strata)]


def _find_groups(rows: Rows) -> Array | None:
    """Return each row's group ID, from 0, or None if any two of `rows` may be separated.

    These are the user's groups if there are any. Otherwise the duplicates of a row form a group.
    """
    if rows.groups is not None:
        return duplicates.factorize_values(rows.groups)
    if rows.n_observations is not None:
        return None
    return duplicates.find_duplicate_groups(rows.find_unique_row_ids(), rows.y)


def _check_split(rows: Rows, held_out: Array) -> None:
    """Raise ValueError if `held_out` is empty, or leaves a class with no training rows."""
    is_present = np.bincount(rows.y) > 0
    n_training_rows = np.bincount(rows.y, weights=1 - held_out)
    if not (held_out.any() and n_training_rows[is_present].all()):
        raise ValueError(
            "A class has all its rows in too few groups, or in duplicates of too few rows, to "
            "hold any out. Use more data, or pass X_val and y_val."
        )


def _check_forward_split(rows: Rows, split: RowSplit) -> None:
    """Raise ValueError if `split` tests no rows, or leaves a class with no training rows."""
    is_present = np.bincount(rows.y) > 0
    if not (split.test.any() and np.bincount(rows.y, weights=split.train)[is_present].all()):
        raise ValueError(
            "Later rows cannot be held out: a class occurs only at the last timestamps, or there "
            "are too few groups. Use a longer history, or pass X_val and y_val."
        )


def _with_complement(held_out: Array) -> RowSplit:
    return RowSplit(1 - held_out, held_out)
