"""The interface through which the stages of a fit read their data, and its local implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from basescore._input.rows import LabeledData, Rows, read_validation_rows
from basescore._input.sampling import Stream, sample_by_class
from basescore._input.splits import Splitter
from basescore._typing import Array, Floats


class Dataset(ABC):
    """Rows in one or more partitions, which may be on other machines."""

    is_local: ClassVar[bool]

    @abstractmethod
    def map(self, function: Callable[..., Rows], *others: Self) -> Self:
        """Return `function` of each partition, and of the matching partitions of `others`."""

    @abstractmethod
    def gather[T](self, function: Callable[[Rows], T]) -> list[T]:
        """Return the result of `function`, which must be small, for each partition."""

    @abstractmethod
    def select(self, get_row_fractions: Callable[[Rows, int], Array]) -> Self:
        """Return a subset, given a function of a partition and its index."""

    @abstractmethod
    def hold_out(self, splitter: Splitter, fraction: float) -> tuple[Self, Self]:
        """Return the training rows and a held-out `fraction`."""

    @abstractmethod
    def read_validation(self, given: LabeledData) -> Self | None:
        """Return a validation set for these training rows, or None if it is the same data."""

    @abstractmethod
    def collect(self, class_fractions: Floats, seed: int, stream: Stream) -> Rows:
        """Return rows in memory: all if they are local, and otherwise a sample by class."""

    @abstractmethod
    def summarize(self) -> Rows:
        """Return rows in memory on which the loss is the same function of the intercept."""

    @abstractmethod
    def to_booster_input(self, needs_every_class: bool) -> Rows:
        """Return the rows as the booster's `fit` takes them."""

    def sum(self, function: Callable[[Rows], Floats | int]) -> Floats:
        """Return the sum of `function` over the partitions."""
        return np.asarray(np.sum(self.gather(function), axis=0))

    def sample(self, class_fractions: Floats, seed: int, stream: Stream) -> Self:
        """Return `class_fractions` of each class, with `sampling_fractions` set on the rows."""

        def draw_sample(rows: Rows, partition: int) -> Array:
            return sample_by_class(rows, class_fractions, stream.make_rng(seed, partition))

        sample = self.select(draw_sample)
        totals = self.sum(Rows.sum_class_weights)
        sample_totals = sample.sum(Rows.sum_class_weights)
        fractions = np.divide(
            sample_totals, totals, out=np.ones(len(totals)), where=sample_totals > 0
        )

        def record_fractions(rows: Rows) -> Rows:
            previous = 1.0 if rows.sampling_fractions is None else rows.sampling_fractions
            return replace(rows, sampling_fractions=previous * fractions)

        return sample.map(record_fractions)


@dataclass(frozen=True)
class LocalDataset(Dataset):
    """One partition, in memory."""

    rows: Rows

    is_local = True

    def map(self, function: Callable[..., Rows], *others: Self) -> Self:
        return replace(self, rows=function(self.rows, *(other.rows for other in others)))

    def gather[T](self, function: Callable[[Rows], T]) -> list[T]:
        return [function(self.rows)]

    def select(self, get_row_fractions: Callable[[Rows, int], Array]) -> Self:
        return self.map(lambda rows: rows.select(get_row_fractions(rows, 0)))

    def hold_out(self, splitter: Splitter, fraction: float) -> tuple[Self, Self]:
        train, test = splitter.split_validation(self.rows, fraction)
        return self.select(lambda *_: train), self.select(lambda *_: test)

    def read_validation(self, given: LabeledData) -> Self | None:
        rows = read_validation_rows(given, self.rows)
        return None if rows.equals(self.rows) else replace(self, rows=rows)

    def collect(self, class_fractions: Floats, seed: int, stream: Stream) -> Rows:
        return self.rows

    def summarize(self) -> Rows:
        return self.rows

    def to_booster_input(self, needs_every_class: bool) -> Rows:
        return self.rows
