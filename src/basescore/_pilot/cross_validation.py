"""The pilot's boosters, trained in step on the folds of a sample."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from basescore._boosters.pilot import PilotTrainer
from basescore._input.rows import Rows, concatenate_rows
from basescore._input.splits import Splitter
from basescore._log_loss import compute_pointwise_loss
from basescore._math.drift import fit_supported_slope, refit_intercepts
from basescore._math.loss import Loss, clip_outlier_weights
from basescore._math.regularization import (
    NEGLIGIBLE_GAIN,
    Regularization,
    Regularizer,
    TreeSettings,
    compute_step_limit,
)
from basescore._pilot.sample import draw_pilot_sample, split_pilot_folds
from basescore._typing import Floats

# A table with up to this many rows gets more than two folds, as far as their trees stay few.
_SMALL_TABLE_ROWS = 3_000
_MAX_FOLDS = 5
_MAX_TREES_PER_ROUND = 15
# With this many minority observations in the sample, one of two folds is evidence enough.
_SINGLE_FOLD_MINORITY = 1_500
# The L2 penalty of a slower booster would be too small for the pilot's long steps.
_MIN_L2_LEARNING_RATE = 0.1
# In log-odds. Scores that all changed by the same amount, to within this, had no split.
_SCORE_TOLERANCE = 1e-4


class Pilot(NamedTuple):
    """What the pilot runs on."""

    rows: Rows  # The encoded training rows, or a sample of them.
    trainer: PilotTrainer
    splitter: Splitter = Splitter()


class CrossValidator:
    """Adds rounds to every fold's booster, and keeps their mean held-out log loss in `loss`.

    With timestamps, each fold's test rows get their own intercept, as the final model's will.

    A strength has no unit, so it is measured on log loss even if the booster's is a custom one.
    """

    def __init__(self, pilot: Pilot, loss: Loss, trees: TreeSettings, min_sample_size: int) -> None:
        rows = pilot.rows
        offset = None if rows.offset is None else rows.offset * loss.scale
        rows = replace(rows, weights=loss.apply_label_weights(rows), offset=offset)
        sample = draw_pilot_sample(rows, pilot.splitter.seed, min_sample_size)
        log_loss = Loss(
            sample.y,
            sample.weights,
            n_softmax_classes=loss.n_softmax_classes,
            n_observations=sample.n_observations,
            mean_frequency=loss.mean_frequency,
            hessian_factor=loss.hessian_factor,
        )
        intercept = log_loss.fit_intercept_only(sample.offset)
        learning_rate = max(trees.learning_rate, _MIN_L2_LEARNING_RATE)
        self._regularizer = Regularizer(
            trees._replace(row_fraction=1.0, stops_early=False, learning_rate=learning_rate),
            log_loss,
            dispersion=log_loss.estimate_dispersion(),
            n_features=pilot.trainer.n_features,
            step_limit=compute_step_limit(log_loss, intercept, sample.offset, learning_rate),
            min_gain_floor=NEGLIGIBLE_GAIN,
        )

        self.is_small = len(rows) <= _SMALL_TABLE_ROWS
        n_folds = 2
        if self.is_small:
            n_trees = loss.n_softmax_classes or 1
            n_folds = int(np.clip(_MAX_TREES_PER_ROUND // n_trees, 2, _MAX_FOLDS))
        sample = replace(sample, offset=sample.compute_init_scores(intercept))
        self.folds = split_pilot_folds(sample, n_folds, pilot.splitter)
        self.n_minority = _count_minority(sample)
        if self.n_minority >= _SINGLE_FOLD_MINORITY and not self.is_small:
            self.folds = self.folds[-1:] if rows.timestamps is not None else self.folds[:1]
        # The final fit's minority observations, over those of one fold.
        self.data_ratio = _count_minority(rows) / (self.n_minority * (1 - 1 / n_folds))
        self._follows_time = rows.timestamps is not None and not loss.n_softmax_classes
        self._trainer = pilot.trainer
        self._indices = np.asarray(sample.indices)

    @contextmanager
    def build_datasets(self, choice: Regularization) -> Iterator[None]:
        """Bin the sample under the parameters of `choice`, and allocate threads for training."""
        test = concatenate_rows([fold.test for fold in self.folds])
        if test.weights is not None:
            # Otherwise one heavy row would outweigh the evidence of all the others.
            weights = clip_outlier_weights(test.y, test.weights, test.n_observations)
            test = replace(test, weights=weights)
        self._test = test
        self._initial_scores = [np.asarray(fold.test.offset) for fold in self.folds]
        fold_sizes = [len(fold.test) for fold in self.folds]
        self._periods = np.repeat(np.arange(len(self.folds)), fold_sizes)
        self.initial_loss = self._compute_loss(np.asarray(test.offset))

        params = self._regularizer.get_params(choice)
        with (
            self._trainer.allocate_fold_workers(len(self.folds)) as n_workers,
            ThreadPoolExecutor(n_workers) as pool,
        ):
            self._trainer.build_datasets(self._indices, self.folds, params)
            self._map = pool.map if n_workers > 1 else map
            yield

    def reset_boosters(self) -> None:
        """Discard all trees."""
        self._trainer.reset_boosters()
        self._scores = self._initial_scores
        self.loss = self.initial_loss

    def train_rounds(self, choice: Regularization, n_rounds: int, learning_rate: float) -> bool:
        """Add `n_rounds` rounds under `choice`, and return True if any of them had a split."""
        params = self._regularizer.get_params(choice) | {"learning_rate": learning_rate}
        train_fold = partial(self._trainer.train_rounds, params=params, n_rounds=n_rounds)
        previous_scores = self._scores
        self._scores = list(self._map(train_fold, range(len(previous_scores))))
        has_split = any(map(_has_split, previous_scores, self._scores, strict=True))
        if has_split:
            self.loss = self._compute_loss(np.concatenate(self._scores))
        return has_split

    @property
    def tree_scores(self) -> Floats:
        """What the trees add to the init scores of the test rows."""
        return np.asarray(np.concatenate(self._scores) - np.asarray(self._test.offset))

    def compute_shrunk_loss(self, factor: float) -> float:
        """Return the loss with the trees' scores multiplied by `factor`."""
        return self._compute_loss(np.asarray(self._test.offset) + factor * self.tree_scores)

    def fit_slope(self, tree_scores: Floats) -> float:
        """Return the slope on `tree_scores` that later rows support, or 1 with no timestamps."""
        if not self._follows_time:
            return 1.0
        return fit_supported_slope(tree_scores, self._test, self._periods)

    def _compute_loss(self, scores: Floats) -> float:
        test = self._test
        if self._follows_time:
            scores = refit_intercepts(scores, test, self._periods)
        if test.has_rates:
            losses = np.logaddexp(0, scores) - test.y * scores
        else:
            losses = compute_pointwise_loss(scores, test.y)
        return float(np.average(losses, weights=test.weights))


def _count_minority(rows: Rows) -> float:
    """Return the observations outside the majority class of `rows` before sampling, at least 1."""
    counts = rows.count_classes()
    if rows.sampling_fractions is not None:
        counts = counts / rows.sampling_fractions
    return max(float(counts.sum() - counts.max()), 1.0)


def _has_split(before: Floats, after: Floats) -> bool:
    """Return True if the scores of some rows changed by more than those of others."""
    change = after - before
    if change.ndim == 2:
        # Softmax scores are defined only up to a constant in each row.
        change = change - change[:, :1]
    return bool(np.ptp(change, axis=0).max() > _SCORE_TOLERANCE)
