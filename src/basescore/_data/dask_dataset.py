"""Rows that stay on a cluster's workers. The client sees only sums and bounded samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from basescore._data.dataset import Dataset
from basescore._input import duplicates
from basescore._input.column_names import check_names
from basescore._input.columns import LabelColumn
from basescore._input.features import NO_FEATURES, Features
from basescore._input.forward_splits import find_cutoff
from basescore._input.labels import Target
from basescore._input.rows import LabeledData, Rows, concatenate_rows
from basescore._input.sampling import Stream
from basescore._input.splits import Splitter
from basescore._input.timestamps import read_timestamps
from basescore._input.weights import WeightColumn
from basescore._math.loss import clip_outlier_weights, get_observation_divisor
from basescore._messages import import_optional
from basescore._typing import Array, ColumnCategories, Floats, Matrix, Names

# The most rows, or rows of each class, that are sent to the client as a sample.
MAX_SAMPLE_SIZE = 50_000
# Offsets this close together are pooled at their mean, which moves an intercept by under 1e-6.
_POOL_WIDTH = 2.0**-9

# Dask is optional, so its types cannot be imported.
type Client = Any
type Future = Any
type Delayed = Any
type Collection = Any  # A Dask frame, series or array.


class _Schema(NamedTuple):
    """The labels and columns of a partition, or of all of them."""

    classes: Array
    categories: ColumnCategories
    column_labels: Names | None


@dataclass(frozen=True)
class DaskDataset(Dataset):
    """A future for each partition that is not empty, which holds its `Rows`."""

    client: Client
    futures: list[Future]
    schema: _Schema
    source_id: int  # The identity of the user's X.
    equal_rows: duplicates.EqualRows | None = None  # None until they have been classified.

    is_local = False

    @classmethod
    def read(cls, client: Client, data: LabeledData, schema: _Schema | None = None) -> Self:
        """Load training data on the workers or, given the training `schema`, validation data."""
        name = "y" if schema is None else "the validation y"
        futures = client.compute(_make_loading_tasks(data, name))
        schemas = client.gather(client.map(_read_schema, futures, pure=False))
        merged = _merge_schemas([item for item in schemas if item is not None], name)
        if schema is not None:
            check_names(merged.column_labels, schema.column_labels, "the validation X")
            dataset = cls(client, list(compress(futures, schemas)), schema, id(data.X))
            return dataset.map(partial(_apply_schema, schema=schema, name=name))

        classes = Target(merged.classes).check_classes().classes
        if len(classes) < 2:
            raise ValueError("y has only one class, so there is nothing to train on a cluster.")
        schema = merged._replace(classes=classes)
        dataset = cls(client, list(compress(futures, schemas)), schema, id(data.X))
        dataset = dataset.map(partial(_apply_schema, schema=schema, name=name))
        if data.timestamps is not None:
            dataset = dataset._drop_constant_timestamps()
        if data.sample_weight is None:
            return dataset
        return dataset._with_equal_rows(dataset._classify_equal_rows())

    def read_validation(self, given: LabeledData) -> Self | None:
        if given.class_weight is not None:
            raise ValueError(
                "eval_class_weight does not work on a cluster. Use eval_sample_weight."
            )
        if id(given.X) == self.source_id:
            return None
        return self.read(self.client, given, self.schema)._with_equal_rows(self.equal_rows)

    def map(self, function: Callable[..., Rows], *others: Self) -> Self:
        arguments = [other.futures for other in others]
        futures = self.client.map(function, self.futures, *arguments, pure=False)
        return replace(self, futures=futures)

    def gather[T](self, function: Callable[[Rows], T]) -> list[T]:
        return list(self.client.gather(self.client.map(function, self.futures, pure=False)))

    def select(self, get_row_fractions: Callable[[Rows, int], Array]) -> Self:
        def select_rows(rows: Rows, partition: int) -> Rows:
            return rows.select(get_row_fractions(rows, partition))

        futures = self.client.map(select_rows, self.futures, range(len(self.futures)), pure=False)
        lengths = replace(self, futures=futures).gather(len)
        return replace(self, futures=list(compress(futures, lengths)))

    def hold_out(self, splitter: Splitter, fraction: float) -> tuple[Self, Self]:
        has_timestamps = any(self.gather(lambda rows: rows.timestamps is not None))
        if has_timestamps:
            return self._hold_out_latest(splitter, fraction)
        limits = (self.equal_rows or self._classify_equal_rows()).duplicate_limits
        split = partial(splitter.hold_out_partition, fraction=fraction, duplicate_limits=limits)
        train = self.select(lambda rows, partition: 1 - split(rows, partition))
        return train, self.select(split)

    def collect(self, class_fractions: Floats, seed: int, stream: Stream) -> Rows:
        sample = self if class_fractions.min() == 1 else self.sample(class_fractions, seed, stream)
        return concatenate_rows(self.client.gather(sample.futures))

    def summarize(self) -> Rows:
        pooled = self.map(pool_rows).futures
        # Merged on a worker, so that what reaches the client does not grow with the partitions.
        merged = self.client.submit(lambda parts: pool_rows(concatenate_rows(parts)), pooled)
        return cast(Rows, merged.result())

    def to_booster_input(self, needs_every_class: bool) -> Rows:
        dataset = self
        if needs_every_class and not all(self.gather(lambda rows: rows.count_classes().all())):
            dataset = self.map(_pad_missing_classes)
        described = dataset.gather(lambda rows: (len(rows), rows.take(np.arange(0))))
        lengths, (empty, *_) = zip(*described, strict=True)
        columns = {
            name: dataset._to_collection(name, empty, lengths)
            for name in ("y", "weights", "offset")
            if getattr(empty, name) is not None
        }
        X = Features(dataset._to_collection("X.native", empty, lengths), empty.X.categories)
        return Rows(columns["y"], columns.get("weights"), X, offset=columns.get("offset"))

    def _hold_out_latest(self, splitter: Splitter, fraction: float) -> tuple[Self, Self]:
        """Return the rows before and from a cutoff, which is found on a bounded sample."""
        stride = 1 + int(self.sum(len)) // MAX_SAMPLE_SIZE

        def sample_timestamps(rows: Rows) -> Rows:
            rows = replace(rows, X=NO_FEATURES)
            return rows.take(np.argsort(np.asarray(rows.timestamps))[::-stride])

        sample = concatenate_rows(self.gather(sample_timestamps))
        cutoff = find_cutoff(np.asarray(sample.timestamps), sample.n_observations, fraction)
        train = self.select(lambda rows, _: splitter.split_at(rows, cutoff).train)
        return train, self.select(lambda rows, _: splitter.split_at(rows, cutoff).test)

    def _drop_constant_timestamps(self) -> Self:
        """Return this data set, without its timestamps if they are all equal."""
        bounds = self.gather(lambda rows: np.quantile(np.asarray(rows.timestamps), [0, 1]))
        if np.ptp(bounds):
            return self
        return self.map(partial(replace, timestamps=None))

    def _to_collection(self, attribute: str, empty: Rows, lengths: Sequence[int]) -> Collection:
        """Return one `attribute` of every partition as a Dask frame or array, typed by `empty`."""
        get_attribute = attrgetter(attribute)
        meta = get_attribute(empty)
        dask = import_optional("dask", extra="dask")
        parts = [dask.delayed(get_attribute)(future) for future in self.futures]
        is_frame = hasattr(meta, "iloc")
        if is_frame:
            dask_frame = import_optional("dask.dataframe", extra="dask")
            return dask_frame.from_delayed(parts, meta=meta, verify_meta=False)
        dask_array = import_optional("dask.array", extra="dask")
        chunks = [
            dask_array.from_delayed(part, (length, *meta.shape[1:]), meta=meta)
            for part, length in zip(parts, lengths, strict=True)
        ]
        return dask_array.concatenate(chunks)

    def _classify_equal_rows(self) -> duplicates.EqualRows:
        """Return whether equal rows are duplicates or a frequency table, from a bounded sample.

        Rows are sampled by their hash, so equal rows are taken together from every partition.
        """
        fraction = MAX_SAMPLE_SIZE / self.sum(len)

        def sample_by_hash(rows: Rows) -> Rows:
            hashes = duplicates.hash_rows(rows.X)
            if rows.timestamps is not None:
                # Equal rows at different times count as different.
                hashes = hashes ^ duplicates.hash_rows(Features(rows.timestamps[:, None]))
            is_drawn = duplicates.hash_to_uniform(hashes) < fraction
            return Rows(rows.y, rows.weights, groups=hashes).select(is_drawn)

        sample = concatenate_rows(self.gather(sample_by_hash))
        if not len(sample):
            return duplicates.EqualRows()
        row_ids = duplicates.factorize_values(np.asarray(sample.groups))
        return duplicates.classify_equal_rows(row_ids, sample.y, sample.weights)

    def _with_equal_rows(self, equal_rows: duplicates.EqualRows | None) -> Self:
        """Return this data set with `equal_rows` recorded, and any frequency unit applied."""
        dataset = replace(self, equal_rows=equal_rows)
        if equal_rows is None or equal_rows.frequency_unit is None:
            return dataset
        return dataset.map(partial(Rows.with_frequency_unit, unit=equal_rows.frequency_unit))


def pool_rows(rows: Rows) -> Rows:
    """Return one row, without X, for each pool: a class and a narrow bin of offsets.

    A pool has the total weight of its rows and their mean offset, which preserves the optimal
    intercept. Pools of zero weight are dropped. `rows` with an offset must have two classes.
    """
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    if rows.offset is None:
        pool_indices = rows.y
        pool_labels = np.arange(rows.y.max() + 1)
    else:
        bin_indices = np.rint(rows.offset / _POOL_WIDTH).astype(np.int64)
        # The lowest bit of a key is the label.
        keys, pool_indices = np.unique(2 * bin_indices + rows.y, return_inverse=True)
        pool_labels = keys % 2
    totals = np.bincount(pool_indices, weights).astype(np.float64)
    has_weight = totals > 0

    def compute_pool_means(values: Floats, weights: Floats) -> Floats:
        sums = np.bincount(pool_indices, weights * values)[has_weight]
        return np.asarray(sums / np.bincount(pool_indices, weights)[has_weight])

    # A pool counts as the number of equal observations that would have its variance, as
    # `Loss.estimate_dispersion` measures it.
    clipped_weights = clip_outlier_weights(rows.y, weights, rows.n_observations)
    observation_weights = clipped_weights / get_observation_divisor(rows.n_observations)
    n_observations = totals[has_weight] / compute_pool_means(observation_weights, clipped_weights)
    offset = None if rows.offset is None else compute_pool_means(rows.offset, weights)
    return Rows(
        y=pool_labels[has_weight],
        weights=totals[has_weight],
        offset=offset,
        sampling_fractions=rows.sampling_fractions,
        n_observations=n_observations,
    )


def is_dask(X: object) -> bool:
    """Return True if `X` is a Dask frame, series or array."""
    return hasattr(X, "__dask_graph__") and hasattr(X, "npartitions")


def get_delayed_partitions(collection: Collection) -> list[Delayed]:
    """Return a delayed value for each partition of the rows of `collection`."""
    is_matrix = hasattr(collection, "chunks") and collection.ndim == 2
    if is_matrix:
        # Each chunk must have all the columns.
        collection = collection.rechunk({1: -1})
    # A frame gives a list, and an array gives a grid.
    delayed = np.array(collection.to_delayed(), dtype=object)
    return list(delayed.ravel())


def _make_loading_tasks(data: LabeledData, name: str) -> list[Delayed]:
    """Return a task for each partition, which builds its `Rows`. Messages call y `name`."""
    optional = {"sample_weight": data.sample_weight, "timestamps": data.timestamps}
    collections = {"X": data.X, "y": data.y}
    collections |= {key: value for key, value in optional.items() if value is not None}
    if not all(map(is_dask, collections.values())):
        raise TypeError(
            f"On a cluster, the features, {name} and any weights or timestamps must all be Dask "
            "frames, series or arrays. For data in memory, use the booster's ordinary classifier."
        )
    partitioned = [get_delayed_partitions(collection) for collection in collections.values()]
    n_partitions = [len(parts) for parts in partitioned]
    if len(set(n_partitions)) > 1:
        raise ValueError(
            f"The features, {name} and any weights or timestamps must be partitioned alike, but "
            f"they have {n_partitions} partitions. Take them from one frame."
        )
    load = import_optional("dask", extra="dask").delayed(partial(_load_partition, name=name))
    partitions = zip(*partitioned, strict=True)
    return [load(**dict(zip(collections, parts, strict=True))) for parts in partitions]


def _load_partition(
    X: Matrix,
    y: Array,
    name: str,
    sample_weight: ArrayLike | None = None,
    timestamps: ArrayLike | None = None,
) -> Rows:
    """Return one partition as validated rows, whose labels are not yet encoded."""
    features = Features(X)
    features.check_rows(len(y), f"In one partition, the features and {name}")
    if not len(y):
        return Rows(y, None, features)
    weights = WeightColumn(sample_weight, len(y))[:]
    if weights is not None and not np.isfinite(weights).all():
        raise ValueError("sample_weight has infinite values. Fill them or drop their rows.")
    times = None if timestamps is None else read_timestamps(timestamps, len(y))
    return Rows(y, weights, features, timestamps=times)


def _read_schema(rows: Rows) -> _Schema | None:
    """Return the schema of one partition, or None if it is empty."""
    if not len(rows):
        return None
    return _Schema(Target(rows.y).classes, rows.X.categories, rows.X.column_labels)


def _merge_schemas(schemas: list[_Schema], name: str) -> _Schema:
    """Return the columns that `schemas` have in common, and all their labels, with repeats."""
    if not schemas:
        raise ValueError(f"{name} has no rows. At least one labeled sample is needed.")
    if any(schema.categories != schemas[0].categories for schema in schemas):
        raise ValueError(
            "The partitions of X have different categories, which the booster would mix up. "
            "Call X.categorize() first."
        )
    labels = np.concatenate([schema.classes for schema in schemas])
    # Repeated, because `Target` rejects labels that all differ as an ID column.
    return schemas[0]._replace(classes=np.tile(labels, 2))


def _apply_schema(rows: Rows, schema: _Schema, name: str) -> Rows:
    """Return one partition with the class indices and the categories of `schema`."""
    y = LabelColumn(rows.y, name).encode(schema.classes)
    return replace(rows, X=rows.X.with_categories(schema.categories), y=y, classes=schema.classes)


def _pad_missing_classes(rows: Rows) -> Rows:
    """Return `rows` with a row of zero weight for each absent class, so none is renumbered."""
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    rows = replace(rows, weights=weights, n_observations=None)
    absent = np.flatnonzero(rows.count_classes() == 0)
    if not len(absent):
        return rows
    padding = rows.take(np.zeros_like(absent))
    padding = replace(padding, y=absent.astype(rows.y.dtype), weights=np.zeros(len(absent)))
    return concatenate_rows([rows, padding])
