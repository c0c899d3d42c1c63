"""Prediction on Dask collections, one partition at a time."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from basescore._data.dask_dataset import Collection, get_delayed_partitions, pool_rows
from basescore._input.rows import Rows, concatenate_rows
from basescore._input.weights import WeightColumn
from basescore._messages import import_optional
from basescore._typing import Array, Floats


def pool_scores(scores: Collection, weights: Collection | None) -> tuple[Floats, Floats | None]:
    """Return a small in-memory summary of the lazy `scores` and `weights`."""
    dask = import_optional("dask", extra="dask")
    partitioned = [get_delayed_partitions(scores)]
    if weights is not None:
        partitioned.append(get_delayed_partitions(weights))
    delayed_pool = dask.delayed(_pool_partition)
    tasks = [delayed_pool(*partition) for partition in zip(*partitioned, strict=True)]
    pooled = pool_rows(concatenate_rows(dask.compute(*tasks)))
    return np.asarray(pooled.offset), pooled.weights


def _pool_partition(scores: Floats, sample_weight: ArrayLike | None = None) -> Rows:
    """Return the scores of one partition as the offsets of pooled rows, all of one class."""
    weights = None
    if len(scores):
        weights = WeightColumn(sample_weight, len(scores))[:]
    y = np.zeros(len(scores), dtype=np.intp)
    return pool_rows(Rows(y=y, weights=weights, offset=scores))


def map_rows(
    method: Callable[[Any], Array], X: Collection, shape: tuple[int, ...], dtype: DTypeLike = float
) -> Array:
    """Apply `method` to each partition of X, and return a lazy array of shape (n_rows, *shape)."""
    dask = import_optional("dask", extra="dask")
    dask_array = import_optional("dask.array", extra="dask")
    empty = np.empty((0, *shape), dtype)

    def apply_method(method: Callable[[Any], Array], partition: Any) -> Array:
        return method(partition) if partition.shape[0] else empty

    # The method is a separate task, so that the graph holds the model only once.
    delayed_method = dask.delayed(method, traverse=False)
    delayed_apply = dask.delayed(apply_method)
    # An array knows the lengths of its partitions, and a frame does not.
    lengths = X.chunks[0] if hasattr(X, "chunks") else [np.nan] * X.npartitions
    chunks = []
    for partition, length in zip(get_delayed_partitions(X), lengths, strict=True):
        result = delayed_apply(delayed_method, partition)
        chunks.append(dask_array.from_delayed(result, (length, *shape), meta=empty))
    return cast(Array, dask_array.concatenate(chunks))
