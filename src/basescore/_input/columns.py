"""Input columns, converted in blocks that fit the CPU cache, so that memory use is constant."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import repeat
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import (
    is_into_dataframe,
    is_pandas_series,
    is_polars_series,
    is_pyarrow_chunked_array,
)

from basescore._input.devices import to_host
from basescore._messages import format_values
from basescore._typing import Array, Floats, Label

# With much larger blocks, the allocator releases each temporary array to the operating system,
# and must request the memory again for the next block.
_BLOCK_ROWS = 2**16
# BLAS starts threads for a dot product longer than 10,000, which costs more than it saves.
_DOT_BLOCK_ROWS = 2**13


def iter_blocks(n_rows: int, size: int = _BLOCK_ROWS) -> Iterator[slice]:
    """Yield slices that cover `n_rows` rows."""
    return (slice(start, start + size) for start in range(0, n_rows, size))


def compute_weighted_sum(values: Floats, weights: Floats | None) -> float:
    """Return the sum of `values * weights`, or of `values` if `weights` is None."""
    if weights is None:
        return float(values.sum())
    if len(values) < _DOT_BLOCK_ROWS:
        return float(values @ weights)
    # Many short dot products in one call, so that BLAS stays on one thread.
    n_in_blocks = len(values) - len(values) % _DOT_BLOCK_ROWS
    value_blocks = values[:n_in_blocks].reshape(-1, _DOT_BLOCK_ROWS)
    weight_blocks = weights[:n_in_blocks].reshape(-1, _DOT_BLOCK_ROWS)
    block_sums = np.vecdot(value_blocks, weight_blocks)
    remainder = values[n_in_blocks:] @ weights[n_in_blocks:]
    return float(sum(block_sums.tolist()) + remainder)


class NumericColumn:
    """A numeric column, or with `matrix=True` several, whose slices are float64 arrays."""

    def __init__(self, values: Any, name: str, *, matrix: bool = False) -> None:
        self.name = name
        self._values = _to_sliceable(values, name, matrix=matrix)
        self.shape: tuple[int, ...] = getattr(self._values, "shape", (len(self._values),))

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, rows: slice) -> Floats:
        try:
            return np.asarray(self._values[rows]).astype(np.float64, copy=False)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{self.name} must hold numbers, with none missing (NaN, None or NA): {error}"
            ) from error

    def check_length(self, n_rows: int, other: str = "y") -> None:
        """Raise ValueError unless the column has `n_rows` rows."""
        if len(self) != n_rows:
            raise ValueError(
                f"{self.name} and {other} differ in length: {len(self)} rows and {n_rows}. "
                "They must describe the same rows."
            )

    def get_finite(self, rows: slice = slice(None)) -> Floats:
        """Return the values of `rows`. Raise ValueError if any is not finite."""
        block = self[rows]
        if not np.isfinite(block).all():
            raise ValueError(
                f"{self.name} has missing (NaN) or infinite values. Fill them or drop their rows."
            )
        return block

    def get_probabilities(self, rows: slice = slice(None), *, remedy: str) -> Floats:
        """Return the values of `rows`. Raise ValueError if any is NaN or outside [0, 1]."""
        block = self[rows]
        minimum, maximum = block.min(), block.max()
        if np.isnan(minimum):
            raise _make_missing_values_error(self.name)
        if minimum < 0 or maximum > 1:
            invalid_value = minimum if minimum < 0 else maximum
            raise ValueError(
                f"{self.name} must hold probabilities in [0, 1], but it has the value "
                f"{invalid_value:g}. {remedy}"
            )
        return block


class LabelColumn:
    """A column of class labels of any type."""

    def __init__(self, values: Any, name: str = "y") -> None:
        self.name = name
        # For a pandas Categorical, its categories. `_values` then holds the codes.
        self._categories: Array | None = None
        column = _to_sliceable(values, name)
        if not len(column):
            raise ValueError(f"{name} has no rows. At least one labeled sample is required.")
        # Strings stay in their native library, which compares them far faster than NumPy can.
        is_pandas_string = hasattr(column, "isna") and column.dtype.type is str
        self._is_string = is_pandas_string or isinstance(column, nw.Series)
        if self._is_string:
            has_missing = column.isna().any() if is_pandas_string else column.null_count()
            if has_missing:
                raise _make_missing_values_error(name)
        elif hasattr(column, "categories"):
            self._categories = np.asarray(column.categories)
            column = column.codes
        self._values = column

    def __len__(self) -> int:
        return len(self._values)

    def factorize(self, rows: slice) -> tuple[Array, Array]:
        """Return the unique labels of `rows`, and each row's index among them."""
        block = self._get_block(rows)
        factorized = _factorize_binary(block)
        if factorized is None:
            factorized = _factorize_any(np.asarray(block))
        labels, indices = factorized
        if self._categories is not None:
            if labels.min() < 0:
                raise _make_missing_values_error(self.name)
            labels = self._categories[labels]
        can_be_missing = labels.dtype.kind not in "biuU"
        if can_be_missing and any(map(is_missing, labels.tolist())):
            raise _make_missing_values_error(self.name)
        return labels, indices

    def encode(self, classes: Array, rows: slice | None = None) -> Array:
        """Return the index in `classes` of each label in `rows`, by default all rows."""
        if rows is None:
            return np.concatenate([self.encode(classes, block) for block in iter_blocks(len(self))])
        labels, indices = self.factorize(rows)
        codes = lookup_codes(known=classes.tolist(), values=labels.tolist())
        if codes.min() < 0:
            raise ValueError(
                f"{self.name} has the labels {format_values(labels[codes < 0].tolist())}, which "
                f"are not among the classes {format_values(classes.tolist())}. Use the same labels "
                "throughout."
            )
        return codes.astype(np.int32).take(indices)

    def equals(self, label: Label, rows: slice) -> Array:
        """Return an int8 mask of the `rows` that have `label`."""
        if self._categories is not None:
            label = self._categories.tolist().index(label)
        return np.asarray(self._get_block(rows) == label).view(np.int8)

    def _get_block(self, rows: slice) -> Any:
        """Return `rows`: strings in their native container, and anything else as an array."""
        if self._is_string:
            return self._values[rows]
        block = np.asarray(self._values[rows])
        if isinstance(block[0], Decimal) and not any(map(is_missing, block)):
            return block.astype(np.float64)
        return block


def _to_sliceable(values: Any, name: str, *, matrix: bool = False) -> Any:
    """Return `values` in a container whose slices are positional and cheap to convert.

    The result has shape (n_rows,), or with `matrix=True` it may have (n_rows, n_columns). A series
    is not copied: it stays in its native library if NumPy cannot view it.
    """
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise _make_missing_values_error(name)
    values = to_host(values)
    if isinstance(values, np.ndarray | list | tuple):
        return _to_array(values, name, matrix=matrix)

    has_one_column = getattr(values, "shape", ())[1:] == (1,)
    if has_one_column and is_into_dataframe(values):
        values = nw.from_native(values, eager_only=True)[:, 0].to_native()
    if is_pandas_series(values):
        return values.values if isinstance(values.dtype, np.dtype) else values.array
    if is_polars_series(values) or is_pyarrow_chunked_array(values):
        # Prefer a NumPy view. Otherwise strings become a narwhals series, and the rest stay native.
        with suppress(RuntimeError, ValueError):
            return np.asarray(values, copy=False)
        series = nw.from_native(values, series_only=True)
        return series if series.dtype in (nw.String, nw.Categorical, nw.Enum) else values
    if hasattr(values, "categories"):
        return values
    return _to_array(values, name, matrix=matrix)


def _to_array(values: object, name: str, *, matrix: bool) -> Array:
    """Return an array of shape (n_rows,), or if `matrix` allows it of (n_rows, n_columns)."""
    array = np.asarray(values)
    if array.dtype.kind == "U" and isinstance(values, list | tuple):
        # NumPy converts any NaN or number in a list of strings to a string, which would hide it.
        are_all_strings = set(map(type, values)) == {str}
        if not are_all_strings:
            array = np.array(values, dtype=object)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must hold real numbers or labels.")
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim == 1 or (matrix and array.ndim == 2):
        return array
    description = f"has shape {array.shape}" if array.ndim else f"is a {type(values).__name__}"
    raise ValueError(
        f"{name} should be a 1d array or a single column, with one value per row, but it "
        f"{description}. Multilabel and multi-output targets are not supported."
    )


def _factorize_binary(block: Any) -> tuple[Array, Array] | None:
    """Factorize one or two labels with two comparisons, where `np.unique` would sort.

    Return the labels in order of appearance, and each row's index among them as uint8. Return
    None if there are more labels, or if they are Python objects, which are slow to compare.
    """
    is_array = isinstance(block, np.ndarray)
    if is_array and block.dtype == object:
        return None
    labels = [block[0]]
    is_other = ~np.asarray(block == labels[0])
    n_other = np.count_nonzero(is_other)
    if n_other:
        labels.append(block[int(is_other.argmax())])
        n_second = np.count_nonzero(np.asarray(block == labels[1]))
        if n_second != n_other:
            return None
    dtype = block.dtype if is_array else object
    return np.array(labels, dtype=dtype), is_other.view(np.uint8)


def _factorize_any(block: Array) -> tuple[Array, Array]:
    """Return the unique labels of `block`, and each row's index among them."""
    if block.dtype != object:
        return np.unique(block, return_inverse=True)
    # Python objects hash quickly, but sort slowly or not at all.
    labels = np.fromiter(dict.fromkeys(block), dtype=object)
    return labels, lookup_codes(known=labels, values=block)


def lookup_codes(known: Iterable[Label], values: Iterable[Label]) -> Array:
    """Return the index in `known` of each of `values`, or -1 if it is absent."""
    code_by_label = {label: code for code, label in enumerate(known)}
    # `map` calls `code_by_label.get(value, -1)` without a Python loop.
    return np.fromiter(map(code_by_label.get, values, repeat(-1)), dtype=np.intp)


def is_missing(label: object) -> bool:
    """Return True if `label` is None, NaN or NA."""
    # NaN differs from itself, and a comparison with pandas' NA returns NA.
    equals_itself: object = label == label
    return label is None or not (equals_itself is True or equals_itself is np.True_)


def _make_missing_values_error(name: str) -> ValueError:
    return ValueError(f"{name} has missing values (NaN, None or NA). Fill them or drop their rows.")


def to_list(value: object) -> list[Any]:
    """Return `value`, which may be None, a scalar or a collection, as a list."""
    if value is None:
        return []
    if isinstance(value, list | tuple | set | np.ndarray):
        return list(value)
    return [value]
