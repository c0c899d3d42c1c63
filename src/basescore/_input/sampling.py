"""Random sampling by class, and the random streams of a fit."""

from copy import deepcopy
from enum import IntEnum
from numbers import Integral

import numpy as np
from sklearn.utils import check_random_state

from basescore._input.rows import Rows
from basescore._typing import Array, Floats, Seed


class Stream(IntEnum):
    """The purposes of a fit's random draws. Each has its own stream, so they are independent."""

    TRAINING_SAMPLE = 0
    VALIDATION_SAMPLE = 1
    HOLD_OUT = 2
    RISK_SAMPLE = 3
    PILOT_SAMPLE = 4
    CALIBRATION_SAMPLE = 5
    INIT_SAMPLE = 6
    SCORECARD_SAMPLE = 7
    BACKGROUND_SAMPLE = 8

    def make_rng(self, seed: int, partition: int = 0) -> np.random.Generator:
        """Return this stream's generator for one `partition` of the data."""
        return np.random.default_rng([seed, self, partition])


def resolve_seed(random_state: Seed) -> int:
    """Return an integer seed, without drawing from the caller's generator. None means 0."""
    if random_state is None:
        return 0
    if isinstance(random_state, int | Integral):
        return int(random_state)
    generator = check_random_state(deepcopy(random_state))
    return int(generator.randint(2**31 - 1))


def sample_by_class(rows: Rows, class_fractions: Floats, rng: np.random.Generator) -> Array:
    """Return the `row_fractions` of a sample with `class_fractions` of each class."""
    if rows.n_observations is not None:
        n_drawn = rng.binomial(rows.n_observations.astype(np.int64), class_fractions[rows.y])
        return np.asarray(n_drawn / np.maximum(rows.n_observations, 1))
    is_drawn = np.ones(len(rows), dtype=bool)
    for label in np.flatnonzero(class_fractions < 1):
        is_member = rows.y == label
        members = np.flatnonzero(is_member)
        # Rounded up or down at random, so that the expected fraction is exact.
        n_kept = int(class_fractions[label] * len(members) + rng.random())
        is_drawn &= ~is_member
        is_drawn[rng.choice(members, n_kept, replace=False, shuffle=False)] = True
    return is_drawn.view(np.int8)
