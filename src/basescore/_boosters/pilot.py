"""The interface through which the pilot trains a library's boosters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from basescore._input.features import Features, to_dense
from basescore._input.rows import Rows
from basescore._typing import Array, Floats

_CATEGORY_SAMPLE_SIZE = 1_000


class PilotFold(NamedTuple):
    """One fold of the pilot's sample. A row with a frequency weight may be on both sides.

    The rows' `indices` are increasing, and their `offset` is the whole init score: log-odds of
    shape (n_rows,), or softmax scores of shape (n_rows, n_classes).
    """

    train: Rows
    test: Rows

    @property
    def n_softmax_classes(self) -> int:
        """The number of scores in a row under a softmax, and 0 otherwise."""
        offset = np.asarray(self.train.offset)
        return offset.shape[1] if offset.ndim == 2 else 0


def compute_training_fraction(folds: Sequence[PilotFold]) -> float:
    """Return the fraction of the sample that each of `folds` trains on. A lone one has half."""
    return 1 - 1 / max(len(folds), 2)


class PilotTrainer(ABC):
    """A booster for each fold. Different folds may be trained in different threads.

    They train log loss, with the user's parameters for the shape of a tree and with no others: no
    callback, metric, log or row sampling. Minimum leaf sizes shrink with the training rows.
    """

    source: Callable[[Array], Features]  # Returns the training rows at some indices, as numbers.
    n_features: int
    categorical: Sequence[int]  # The indices of the categorical columns.

    def count_categories(self, n_rows: int) -> int:
        """Return the most categories in a column, among some of the `n_rows` training rows."""
        if not self.categorical:
            return 0
        X = self.source(np.arange(0, n_rows, 1 + n_rows // _CATEGORY_SAMPLE_SIZE))
        return max(self._count_column_categories(X, index) for index in self.categorical)

    def _count_column_categories(self, X: Features, index: int) -> int:
        return len(np.unique(to_dense(X.get_column(index))))

    @abstractmethod
    def allocate_fold_workers(self, n_folds: int) -> AbstractContextManager[int]:
        """Return a context around all other calls, which gives how many folds to run at once."""

    @abstractmethod
    def build_datasets(
        self, indices: Array, folds: Sequence[PilotFold], params: Mapping[str, float]
    ) -> None:
        """Bin the training rows at `indices`. `params` are added to the user's."""

    @abstractmethod
    def reset_boosters(self) -> None:
        """Discard all trees."""

    @abstractmethod
    def train_rounds(self, fold_index: int, params: Mapping[str, float], n_rounds: int) -> Floats:
        """Add `n_rounds` rounds to one fold's booster, and return its raw test scores."""
