"""Features with validated labels and weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.utils import column_or_1d

from basescore._input import duplicates
from basescore._input.column_names import check_names
from basescore._input.columns import LabelColumn, is_missing
from basescore._input.duplicates import UniqueRows
from basescore._input.features import NO_FEATURES, Features, to_dense
from basescore._input.labels import Target, compute_class_totals
from basescore._input.timestamps import read_timestamps
from basescore._input.weights import WeightColumn
from basescore._typing import Array, Floats, Intercept

# Two tables with equal labels are considered equal if this many evenly spaced rows are.
_N_COMPARED_ROWS = 64
# The arrays of `Rows` that have one entry for each row.
_COLUMNS = ("y", "weights", "offset", "groups", "timestamps", "n_observations", "indices")


class LabeledData(NamedTuple):
    """Features, labels and weights, as the user gave them."""

    X: Any
    y: Any
    sample_weight: Any = None
    class_weight: object = None
    timestamps: Any = None


class SplitKeys(NamedTuple):
    """The `groups` and `timestamps` that decide the splits, as the user gave them."""

    groups: Any = None
    timestamps: Any = None

    def check_unused(self) -> None:
        """Raise ValueError if either is set, for a native call that is forwarded unchanged."""
        if self.groups is not None or self.timestamps is not None:
            raise ValueError(
                "groups and timestamps would be ignored, because this call sets an init score, "
                "continues a model or has an unsupported objective. Remove them, or use "
                "InitScoreClassifier."
            )


@dataclass(frozen=True, eq=False)
class Rows:
    """Features with validated labels and weights.

    A subset is described by `row_fractions`, of shape (n_rows,): the fraction of each row's
    observations that it includes. Without frequency weights, that is a mask of 0 and 1.
    """

    y: Array  # Each row's index in `classes`.
    weights: Floats | None
    X: Features = NO_FEATURES
    offset: Floats | None = None  # A raw score for each row, to which the intercept is added.
    groups: Array | None = None  # Rows with the same ID stay on one side of any split.
    timestamps: Floats | None = None  # If set, every split tests on later rows.
    n_observations: Floats | None = None  # Each row's frequency, if the weights are frequencies.
    indices: Array | None = None  # Each row's index in a larger table, if the caller tracks it.
    sampling_fractions: Floats | None = None  # The fraction of each class's weight in a sample.
    classes: Array = field(default_factory=lambda: np.arange(2))  # Of all the training data.
    unique_rows: UniqueRows | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def has_rates(self) -> bool:
        """Whether y holds rates from 0 to 1, as only the native functions allow."""
        return self.y.dtype.kind == "f"

    def take(self, indices: Array) -> Rows:
        """Return the rows at `indices`."""
        columns = {}
        for name in (*_COLUMNS, "unique_rows"):
            if (values := getattr(self, name)) is not None:
                columns[name] = values[indices]
        return replace(self, X=self.X.take_lazily(indices), **columns)

    def select(self, row_fractions: Array) -> Rows:
        """Return a fraction of each row's observations, without the rows whose fraction is 0."""
        if (row_fractions == 1).all():
            return self
        # NumPy searches a boolean array faster than a numeric one.
        indices = np.flatnonzero(row_fractions != 0)
        subset = self.take(indices)
        if subset.n_observations is None or subset.weights is None:
            return subset
        fractions = row_fractions[indices]
        n_observations = np.rint(subset.n_observations * fractions)
        return replace(subset, weights=subset.weights * fractions, n_observations=n_observations)

    def with_hash_cache(self) -> Rows:
        """Return these rows with a cache of the hashes of `X`, which their subsets share."""
        return replace(self, unique_rows=UniqueRows.from_table(self.X.take, len(self)))

    def find_unique_row_ids(self) -> Array | None:
        """Return an ID for each row that equal rows share, or None if all rows differ."""
        unique_rows = self.unique_rows or UniqueRows.from_table(self.X.take, len(self))
        return unique_rows.find_ids()

    def with_frequency_unit(self, unit: float) -> Rows:
        """Return these rows with frequency weights, of which `unit` is one observation."""
        if self.weights is None:
            return self
        return replace(self, n_observations=duplicates.count_observations(self.weights, unit))

    def with_strata_as_labels(self) -> Rows:
        """Return rows that can be stratified by y. Rates all form one stratum."""
        if not self.has_rates:
            return self
        return replace(self, y=np.zeros(len(self), dtype=np.intp))

    def expand_rates(self) -> Rows:
        """Return two rows for each rate and number of trials: its non-events and its events."""
        row_fractions = np.column_stack([1 - self.y, self.y]).ravel()
        pairs = self.take(np.arange(len(self)).repeat(2))
        pairs = replace(pairs, y=np.tile([0, 1], len(self)))
        return pairs.select(row_fractions.astype(np.float64))

    def multiply_weights(self, class_weights: Floats) -> Floats:
        """Return each row's weight, multiplied by its entry in `class_weights`."""
        if self.weights is None:
            return class_weights[self.y]
        return class_weights[self.y] * self.weights

    def apply_inverse_sampling_weights(self) -> Rows:
        """Return a sample with the weights under which it represents the unsampled rows."""
        if self.sampling_fractions is None:
            return self
        weights = 1 if self.weights is None else self.weights
        weights = weights / self.sampling_fractions[self.y]
        return replace(self, weights=weights, sampling_fractions=None)

    def equals(self, other: Rows) -> bool:
        """Return True if `other` holds the same rows, even if they were selected a second time."""
        if not np.array_equal(self.y, other.y):
            return False
        if self.n_observations is not None and (self.n_observations != other.n_observations).any():
            # The frequency tables of two periods can have the same features and labels.
            return False
        if self.X.native is other.X.native:
            return True
        compared = np.linspace(0, len(self) - 1, num=_N_COMPARED_ROWS, dtype=np.intp)
        own_values = to_dense(self.X.take(compared).native).flat
        other_values = to_dense(other.X.take(compared).native).flat
        return all(map(_are_equal_or_missing, own_values, other_values, strict=True))

    def count_classes(self) -> Floats:
        """Return the number of observations in each class."""
        return compute_class_totals(self.y, self.n_observations, n_classes=len(self.classes))

    def count_weighted_rows(self) -> Floats:
        """Return the number of observations in each class that have a positive weight."""
        if self.weights is None or self.n_observations is not None:
            return self.count_classes()
        return compute_class_totals(self.y[self.weights > 0], None, n_classes=len(self.classes))

    def sum_class_weights(self) -> Floats:
        """Return the total weight of each class."""
        return compute_class_totals(self.y, self.weights, n_classes=len(self.classes))

    def compute_init_scores(self, intercept: Intercept) -> Floats:
        """Return `offset + intercept`, of shape (n_rows,) or (n_rows, n_classes)."""
        offset = self.offset
        if offset is None:
            # Unlike `np.zeros`, this keeps a Dask array lazy.
            offset = self.y * 0.0
        if np.ndim(intercept) > 0:
            offset = offset[:, None]
        return offset + intercept


def _are_equal_or_missing(first: object, second: object) -> bool:
    if is_missing(first):
        return is_missing(second)
    return not is_missing(second) and first == second


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    """Return `parts` as one table, in order."""
    first = parts[0]
    tables = [part.X.native for part in parts]
    if first.X.is_frame:
        frame = nw.concat([nw.from_native(table) for table in tables])
        X = Features(frame.to_native(), first.X.categories)
    elif first.X.is_sparse:
        X = Features(sparse.vstack(tables, format="csr"))
    elif first.X.native is None:
        X = NO_FEATURES
    else:
        X = Features(np.concatenate(tables))
    columns = {}
    for name in _COLUMNS:
        if getattr(first, name) is not None:
            columns[name] = np.concatenate([getattr(part, name) for part in parts])
    return replace(first, X=X, unique_rows=None, **columns)


def read_labels(y: Any, sample_weight: Any) -> Rows:
    """Return validated labels and weights, as rows with no features."""
    target = Target(y, sample_weight).check_classes()
    codes = target.labels.encode(target.classes)
    return Rows(codes, target.weights[:], classes=target.classes)


def read_rows(
    X: Features, y: Any, sample_weight: Any, groups: Any = None, timestamps: Any = None
) -> Rows:
    """Return validated training rows, with `n_observations` if the weights are frequencies."""
    rows = replace(read_labels(y, sample_weight), X=X)
    X.count_columns()
    X.check_rows(len(rows))
    if isinstance(y, np.ndarray):
        # Called only for scikit-learn's warning about a column vector.
        column_or_1d(y, warn=True)
    rows = add_split_keys(rows, SplitKeys(groups, timestamps))
    return detect_frequency_weights(rows.with_hash_cache())


def add_split_keys(rows: Rows, keys: SplitKeys) -> Rows:
    """Return `rows` with the user's `groups`, and with `timestamps` unless all are equal."""
    groups, timestamps = keys
    if groups is not None:
        column = LabelColumn(groups, "groups")
        if len(column) != len(rows):
            raise ValueError(
                f"X and groups have inconsistent numbers of samples: {len(rows)} and "
                f"{len(column)}. Pass one group for each row."
            )
        _, group_ids = column.factorize(slice(None))
        rows = replace(rows, groups=group_ids)
    if timestamps is not None:
        values = read_timestamps(timestamps, len(rows))
        rows = replace(rows, timestamps=values if np.ptp(values) else None)
    return rows


def detect_frequency_weights(rows: Rows) -> Rows:
    """Return `rows`, with `n_observations` if their weights are frequencies."""
    if rows.weights is None:
        return rows
    if rows.has_rates:
        # If the weights are numbers of trials, the events are integers, to float32's precision.
        events = rows.y * rows.weights
        is_integer = np.isclose(events, events.round(), rtol=1e-6)[events > 0]
        if is_integer.mean() > 0.5:
            return rows.with_frequency_unit(1.0)
        return rows
    if not duplicates.has_varying_weights(rows.y, rows.weights):
        return rows
    row_ids = rows.find_unique_row_ids()
    # Equal rows in different groups, or at different times, count as different.
    for keys in (rows.groups, rows.timestamps):
        if row_ids is not None and keys is not None:
            key_ids = np.unique(keys, return_inverse=True)[1]
            row_ids = duplicates.factorize_values(row_ids * (key_ids.max() + 1) + key_ids)
    unit = duplicates.classify_equal_rows(row_ids, rows.y, rows.weights).frequency_unit
    if unit is None:
        return rows
    return rows.with_frequency_unit(unit)


def read_validation_rows(given: LabeledData, train: Rows) -> Rows:
    """Return validated rows, with the classes and categories of `train`."""
    X = Features(given.X, train.X.categories)
    labels = LabelColumn(given.y, "The validation y")
    X.check_rows(len(labels), "The validation X and y")
    check_names(X.column_labels, expected=train.X.column_labels, name="the validation X")
    if X.count_columns() != train.X.shape[1]:
        raise ValueError(
            f"The validation X has {X.shape[1]} columns and X has {train.X.shape[1]}. "
            "Prepare both in the same way."
        )
    weight_column = WeightColumn(given.sample_weight, len(labels), "The validation sample_weight")
    weights = weight_column.get_validated()
    if isinstance(given.X, list):
        X = Features(np.asarray(given.X), X.categories)
    rows = Rows(labels.encode(train.classes), weights, X, classes=train.classes)
    if train.n_observations is None or weights is None:
        return rows
    return rows.with_frequency_unit(duplicates.estimate_frequency_unit(rows.y, weights))
