"""One column of X, read from an array or from a frame of any library."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_pyarrow_chunked_array

from basescore._input.columns import iter_blocks
from basescore._typing import Array, Label

# Arrays are transposed in tiles of this size, so that each cache line is fetched once.
_TILE_COLUMNS = 16
_TILE_ROWS = 2**11


class FeatureColumn(NamedTuple):
    """One column of X: numeric or categorical, and if numeric, dense or sparse."""

    values: Array  # Numbers with NaN for missing, or indices into `categories` with -1 for missing.
    categories: list[Label] | None = None  # None for a numeric column.
    rows: Array | None = None  # If sparse, the row index of each value. Other rows hold `fill`.
    fill: float = 0.0  # Zero or NaN.
    is_ordered: bool = False  # Whether the categories have an order.

    def to_floats(self) -> Array:
        """Return `values` as floats. Categories are decoded, and must be numbers."""
        if self.categories is not None:
            # The code -1 selects the NaN at the end.
            return np.array([*self.categories, np.nan], dtype=np.float64)[self.values]
        if self.values.dtype == np.float32:
            return np.ascontiguousarray(self.values)
        return np.ascontiguousarray(self.values, dtype=np.float64)

    def to_categorical(self) -> FeatureColumn:
        """Return the column as categorical, with a category for each unique number."""
        if self.categories is not None:
            return self
        unique_values, codes = np.unique(self.values, return_inverse=True)
        numbers = unique_values[~np.isnan(unique_values)].tolist()
        categories = [int(number) if number.is_integer() else number for number in numbers]
        codes = np.where(np.isnan(self.values), -1, codes)
        return FeatureColumn(codes, categories)

    def to_dense(self, n_rows: int) -> FeatureColumn:
        """Return the column with a value for every row."""
        if self.rows is None:
            return self
        values = np.full(n_rows, self.fill, dtype=np.result_type(self.values, np.float32))
        values[self.rows] = self.values
        return FeatureColumn(values)

    def to_compact(self, n_rows: int) -> FeatureColumn:
        """Return the column as sparse if most rows hold `fill`, and as dense otherwise.

        The choice depends on the values alone, so sparse and dense X give the same fit.
        """
        if self.categories is not None:
            return self
        is_stored = self.values != self.fill
        if 2 * np.count_nonzero(is_stored) >= n_rows:
            return self.to_dense(n_rows)
        stored_indices = np.flatnonzero(is_stored)
        rows = stored_indices if self.rows is None else self.rows[stored_indices]
        return FeatureColumn(self.values[stored_indices], rows=rows, fill=self.fill)


def iter_array_columns(table: Array, indices: Sequence[int]) -> Iterator[FeatureColumn]:
    """Yield the columns of `table` at `indices`, each contiguous in memory."""
    for tile in iter_blocks(len(indices), size=_TILE_COLUMNS):
        tile_indices = indices[tile]
        columns = np.empty((len(tile_indices), len(table)), dtype=table.dtype)
        for rows in iter_blocks(len(table), size=_TILE_ROWS):
            columns[:, rows] = table[rows, tile_indices].T
        yield from map(FeatureColumn, columns)


def read_pandas_column(series: Any) -> FeatureColumn:
    dtype = series.dtype
    if dtype.kind in "biuf":
        if isinstance(dtype, np.dtype):
            return FeatureColumn(series.values)
        float_type = np.float32 if dtype.type is np.float32 else float
        return FeatureColumn(series.to_numpy(float_type, na_value=np.nan))
    if dtype.kind not in "OSU":
        raise _make_dtype_error(series)
    if dtype.name == "category":
        codes = series.array.codes
        return FeatureColumn(codes, dtype.categories.tolist(), is_ordered=dtype.ordered)

    codes, categories = series.factorize(sort=True)
    smallest_signed_type = np.min_scalar_type(-1 - len(categories))
    feature = FeatureColumn(codes.astype(smallest_signed_type), categories.tolist())
    # Numbers read from a database often arrive as Python objects.
    is_numeric = all(isinstance(category, Real | Decimal) for category in categories)
    if is_numeric and len(categories) > 0:
        return FeatureColumn(feature.to_floats())
    return feature


def read_narwhals_column(series: nw.Series[Any]) -> FeatureColumn:
    """Return a column of any frame library other than pandas."""
    dtype = series.dtype
    if dtype == nw.Float32:
        return FeatureColumn(series.to_numpy())
    if dtype.is_numeric() or dtype == nw.Boolean:
        return FeatureColumn(series.cast(nw.Float64).to_numpy())
    if series.null_count() == len(series):
        return FeatureColumn(np.full(len(series), np.nan))
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        raise _make_dtype_error(series)
    return _read_narwhals_categorical(series)


def _read_narwhals_categorical(series: nw.Series[Any]) -> FeatureColumn:
    """Return a column whose categories are sorted, except in an enum or an ordered dictionary."""
    dtype = series.dtype
    native = series.to_native()
    categories: list[Any] | None = None
    is_ordered = False
    if isinstance(dtype, nw.Enum):
        categories = list(dtype.categories)
    if is_pyarrow_chunked_array(native) and dtype == nw.Categorical:
        # An Arrow dictionary may have an order, and need not hold strings.
        is_ordered = native.type.ordered
        if is_ordered:
            categories = native.combine_chunks().dictionary.to_pylist()
        decoded = nw.from_native(native.cast(native.type.value_type), series_only=True)
    else:
        decoded = series.cast(nw.String)
    if categories is None:
        categories = decoded.drop_nulls().unique().sort().to_list()
    codes = decoded.replace_strict(categories, list(range(len(categories))), return_dtype=nw.Int32)
    return FeatureColumn(codes.fill_null(-1).to_numpy(), categories, is_ordered=is_ordered)


def _make_dtype_error(series: Any) -> ValueError:
    return ValueError(
        f"The column {series.name!r} has the type {series.dtype}, which is neither a number nor a "
        "category. Convert it to one, or drop it."
    )
