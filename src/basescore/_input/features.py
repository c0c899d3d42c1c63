"""A wrapper for X that caches its shape, column names and categories."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_pandas_dataframe
from scipy import sparse
from sklearn.utils import check_array

from basescore._input import feature_column
from basescore._input.categories import build_stored_categories, encode_column, make_dtype_error
from basescore._input.columns import iter_blocks
from basescore._input.devices import is_cuda_array, replace_cuda_missing, take_cuda_rows, to_host
from basescore._input.feature_column import FeatureColumn, read_narwhals_column, read_pandas_column
from basescore._messages import import_optional
from basescore._typing import Array, ColumnCategories, Floats, Label, Names, Numeric

# The maximum number of values to copy at once: 2 MiB of float64.
_VALUES_PER_BLOCK = 2**18


class Features:
    """X in its native container, with lazily computed and cached properties.

    Categories are matched by value to `categories`, and an unseen category is a missing value.
    Otherwise XGBoost would raise on an unseen category, and LightGBM abort on Polars categoricals.
    """

    def __init__(self, native: Any, categories: ColumnCategories | None = None) -> None:
        self.native = native
        self._training_categories = categories
        self.is_frame: bool = not isinstance(native, np.ndarray) and is_into_dataframe(native)
        self.is_pandas: bool = self.is_frame and is_pandas_dataframe(native)
        self.is_sparse: bool = sparse.issparse(native)
        self.is_cuda: bool = is_cuda_array(native)
        # The categorical columns read so far, by index, because factorizing strings is slow.
        self._categorical_cache: dict[int, FeatureColumn] = {}

    def __reduce__(self) -> tuple[type[Features], tuple[object, ColumnCategories | None]]:
        # Omit the caches, so that the values are sent to another process only once.
        return Features, (self.native, self._training_categories)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array or frame, or of a list of rows, without reading the values."""
        X = self.native
        if hasattr(X, "__dask_graph__"):
            raise TypeError(
                "X is a Dask collection. Fit it with DaskLGBMClassifier or DaskXGBClassifier "
                "inside InitScoreClassifier, or compute it first."
            )
        if hasattr(X, "shape"):
            return tuple(X.shape)
        if not hasattr(X, "__len__"):
            if hasattr(X, "__array__"):
                return tuple(np.asarray(X).shape)
            raise TypeError(
                f"X must be an array, a sparse matrix or a data frame, not a {type(X).__name__}. "
                "Collect a lazy frame first."
            )
        has_rows = len(X) > 0 and isinstance(X[0], list | tuple | np.ndarray)
        if has_rows:
            return (len(X), len(X[0]))
        return (len(X),)

    def count_columns(self) -> int:
        """Return the number of columns. Raise ValueError unless X is 2D and has a column."""
        shape = self.shape
        if len(shape) != 2:
            raise ValueError(
                f"X must have rows and columns, but its shape is {shape}. Reshape your data: "
                "X.reshape(1, -1) for one row, or X.reshape(-1, 1) for one feature."
            )
        if shape[1] == 0:
            raise ValueError(f"X has 0 feature(s) ({shape=}) while a minimum of 1 is required.")
        return shape[1]

    @cached_property
    def column_labels(self) -> list[Label] | None:
        """The labels of a frame's columns, which in pandas need not be strings."""
        if not self.is_frame:
            return None
        if self.is_pandas:
            return list(self.native.columns.tolist())
        return list(self._frame.columns)

    @property
    def has_names(self) -> bool:
        """Whether the columns have labels other than the default 0, 1, 2 and so on."""
        return self.column_labels is not None and not are_default_labels(self.column_labels)

    @cached_property
    def column_names(self) -> list[str]:
        """A name for each column: its label as a string, or else x0, x1 and so on."""
        if self.column_labels is not None and self.has_names:
            return [str(label) for label in self.column_labels]
        return [f"x{index}" for index in range(self.shape[1])]

    @cached_property
    def inferred_categories(self) -> ColumnCategories:
        """The categories of the string and categorical columns: as declared, or else sorted."""
        categories = {}
        for index in self._non_numeric_dtypes:
            feature = self._read_column(index)
            if feature.categories is not None:
                categories[index] = feature.categories
        return categories

    @property
    def categories(self) -> ColumnCategories:
        """The categories that encode X: those passed to it, or else `inferred_categories`."""
        if self._training_categories is None:
            return self.inferred_categories
        return self._training_categories

    def with_categories(self, categories: ColumnCategories) -> Features:
        """Return X with `categories` as the encoding of it and its subsets."""
        features = Features(self.native)
        # Share the caches, so that no column is read twice.
        vars(features).update(vars(self), _categorical_cache=self._categorical_cache)
        features._training_categories = categories
        return features

    def check_rows(self, n_rows: int, names: str = "X and y") -> None:
        """Raise ValueError unless X has `n_rows` rows."""
        if self.shape[0] != n_rows:
            raise ValueError(
                f"{names} have inconsistent numbers of samples: {self.shape[0]} and {n_rows}. "
                "They must describe the same rows."
            )

    def to_table(self) -> Features:
        """Return a frame unchanged, and anything else as a NumPy array or a CSC matrix."""
        if self.is_frame:
            return self
        table = check_array(to_host(self.native), accept_sparse="csc", ensure_all_finite=False)
        if self.is_sparse and not table.has_canonical_format:
            table = table.copy()
            table.sum_duplicates()
        return Features(table)

    def iter_columns(self, indices: Sequence[int], fill: float = 0.0) -> Iterator[FeatureColumn]:
        """Yield columns of a `to_table` result or a CUDA array. Unstored entries are `fill`."""
        if self.is_cuda:
            # One column at a time, because the caller may stop after the first few.
            return (FeatureColumn(to_host(self.native[:, index])) for index in indices)
        if self.is_frame:
            return map(self._read_column, indices)
        if not self.is_sparse:
            return feature_column.iter_array_columns(self.native, indices)
        X = self.native
        stored = (slice(X.indptr[index], X.indptr[index + 1]) for index in indices)
        return (FeatureColumn(X.data[part], rows=X.indices[part], fill=fill) for part in stored)

    def get_column(self, index: int) -> Any:
        """Return the column at `index`, in its native container."""
        if self.is_sparse:
            return self.native.tocsr()[:, [index]].toarray()
        if self.is_frame:
            return self._frame[:, index].to_native()
        return np.asarray(self.native)[:, index]

    def drop_column(self, index: int) -> Features:
        if self.is_sparse:
            return Features(self.native.tocsr()[:, np.arange(self.shape[1]) != index])
        if self.is_frame:
            return Features(self._frame.drop([self._frame.columns[index]]).to_native())
        return Features(np.delete(np.asarray(self.native), index, axis=1))

    def take(self, rows: Array | slice) -> Features:
        """Return `rows` of X, in the same type of container."""
        if self.is_pandas:
            table = self.native.iloc[rows] if isinstance(rows, slice) else self.native.take(rows)
        elif self.is_frame:
            table = self._frame[rows].to_native()
        elif self.is_sparse:
            table = self.native.tocsr()[rows]
        elif self.is_cuda:
            table = take_cuda_rows(self.native, rows)
        else:
            table = np.asarray(self.native)[rows]
        subset = Features(table, self._training_categories)
        for index, column in self._categorical_cache.items():
            subset._categorical_cache[index] = column._replace(values=column.values[rows])
        return subset

    def iter_row_blocks(self) -> Iterator[slice]:
        """Yield slices that cover the rows, each small enough to copy."""
        n_rows, n_columns = self.shape
        block_size = n_rows if self.is_sparse else 1 + _VALUES_PER_BLOCK // n_columns
        return iter_blocks(n_rows, block_size)

    def take_lazily(self, indices: Array) -> Features:
        """Return the rows at `indices`, which are copied only if their values are read."""
        if self.native is None:
            return self
        return _RowView(self, indices)

    def to_layout(self, is_sparse: bool) -> Features:
        """Return the same values as a sparse matrix with no stored zeros, or else as dense."""
        if not is_sparse:
            return (
                Features(self.native.toarray(), self._training_categories)
                if self.is_sparse
                else self
            )
        if not self.is_sparse:
            return Features(sparse.csr_matrix(self.to_numeric()), self._training_categories)
        matrix = self.native.tocsr()
        if matrix.data.all():
            return self
        matrix = matrix.copy()
        matrix.eliminate_zeros()
        return Features(matrix, self._training_categories)

    def take_numeric(self, rows: Array, missing: float = np.nan) -> Features:
        """Return `rows` of X, converted by `to_numeric`, on the host."""
        numbers = self.take(rows).to_numeric(missing=missing)
        return Features(to_host(numbers))

    @property
    def unordered_category_indices(self) -> list[int]:
        """The indices of the string and unordered categorical columns."""
        return [index for index in self.categories if not self._read_column(index).is_ordered]

    def take_with_swapped_columns(self, rows: Array, source_rows: Mapping[int, Array]) -> Features:
        """Return `rows` of X, with the values of some columns taken from other rows.

        `source_rows` maps a column index to the rows that supply its values, shaped like `rows`.
        """
        table = self.take(rows).native
        if self.is_sparse:
            return Features(_replace_sparse_columns(table, self.native, source_rows))
        if self.is_pandas:
            for index, indices in source_rows.items():
                table.isetitem(index, self._series[index].array.take(indices))
        elif self.is_frame:
            columns = [self._series[index][indices] for index, indices in source_rows.items()]
            table = nw.from_native(table).with_columns(columns).to_native()
        else:
            for index, indices in source_rows.items():
                table[:, index] = np.asarray(self.native)[indices, index]
        return Features(table)

    def to_numeric(self, name: str = "X", missing: float = np.nan) -> Numeric:
        """Return X for prediction, with categories replaced by codes and `missing` by NaN.

        As in XGBoost, `missing` is compared in float32, and does not apply to a frame's categories:
        https://github.com/dmlc/xgboost/blob/master/src/data/entry.h
        """
        numbers = self._encode_columns(name)
        if np.isnan(missing):
            return numbers
        if self.is_cuda:
            return replace_cuda_missing(numbers, missing)
        if self.is_sparse:
            matrix = numbers.tocsr().astype(np.float32)
            matrix.data[matrix.data == np.float32(missing)] = np.nan
            return matrix
        with np.errstate(over="ignore"):
            numbers = np.array(numbers, dtype=np.float32)
        is_missing = numbers == np.float32(missing)
        is_missing[:, list(self.categories)] = False
        numbers[is_missing] = np.nan
        return numbers

    def _encode_columns(self, name: str) -> Numeric:
        """Return X as an array or a sparse matrix, with categories replaced by codes."""
        X = self.native
        if not self.is_frame:
            if self.categories:
                column_name = self.column_names[min(self.categories)]
                raise make_dtype_error(column_name, name, was_categorical=True)
            return X if hasattr(X, "shape") else np.asarray(X)
        if self.is_pandas and not self.categories:
            # pandas converts NumPy numeric dtypes in one step, often without a copy.
            dtypes = set(X.dtypes)
            are_numpy = all(isinstance(dtype, np.dtype) for dtype in dtypes)
            if dtypes and are_numpy and all(dtype.kind in "biuf" for dtype in dtypes):
                return X.to_numpy(np.result_type(np.float32, *dtypes))
        columns = [self._encode_column(index, name) for index in range(self.shape[1])]
        dtypes = {column.dtype for column in columns}
        return np.array(columns, dtype=np.result_type(np.float32, *dtypes)).T

    def to_training_frame(self, can_store: Callable[[Names], bool]) -> Features:
        """Return X for training: numeric input unchanged, and otherwise a pandas frame.

        The frame has exactly `categories`, which the booster stores in its model. Categories that
        fail `can_store` are replaced by their codes.
        """
        if self._is_ready_to_train(can_store):
            return self
        pd = import_optional("pandas", extra="lightgbm")
        if self.is_pandas:
            frame = self.native.copy(deep=False)
            to_convert = {*self.categories, *self._non_numeric_dtypes}
        else:
            frame = pd.DataFrame(self.to_numeric(), columns=self.column_labels)
            to_convert = set(self.categories)

        for index in sorted(to_convert):
            column = self._encode_column(index, "X")
            categories = self.categories.get(index)
            if categories is not None:
                stored = build_stored_categories(categories, frame.iloc[:, index].dtype, can_store)
                codes = np.nan_to_num(column, nan=-1).astype(np.int32)
                is_ordered = self._read_column(index).is_ordered
                column = pd.Categorical.from_codes(codes, stored, ordered=is_ordered)
            frame.isetitem(index, column)
        return Features(frame)

    def _is_ready_to_train(self, can_store: Callable[[Names], bool]) -> bool:
        """Return True if X is numeric, or already has the categories that a booster needs."""
        dtypes = self._non_numeric_dtypes.values()
        if not dtypes and not self.categories:
            return True
        are_categories = self.is_pandas and all(dtype.name == "category" for dtype in dtypes)
        can_store_all = all(values and can_store(values) for values in self.categories.values())
        return are_categories and can_store_all and self.inferred_categories == self.categories

    def stack_contributions(self, contributions: Numeric, baseline: Floats) -> Numeric:
        """Return `contributions` with `baseline` as the last column, sparse if X is."""
        if not self.is_sparse:
            return np.column_stack([to_dense(contributions), baseline])
        csr_type = type(self.native.tocsr())
        parts = [csr_type(contributions), csr_type(baseline[:, None])]
        return csr_type(sparse.hstack(parts, format="csr"))

    @cached_property
    def _frame(self) -> Any:
        return nw.from_native(self.native, eager_only=True)

    @cached_property
    def _series(self) -> list[Any]:
        if self.is_pandas:
            return [series for _, series in self.native.items()]
        return list(self._frame.iter_columns())

    @cached_property
    def _non_numeric_dtypes(self) -> dict[int, Any]:
        """The dtype of each frame column that a booster cannot read as numbers, by index."""
        if not self.is_frame:
            return {}
        if self.is_pandas:
            dtypes = enumerate(self.native.dtypes)
            return {index: dtype for index, dtype in dtypes if dtype.kind not in "biuf"}
        return {
            index: dtype
            for index, dtype in enumerate(self._frame.schema.dtypes())
            if not (dtype.is_integer() or dtype.is_float())
        }

    def _read_column(self, index: int) -> FeatureColumn:
        """Return the frame column at `index`, with its own categories if it is categorical."""
        if index in self._categorical_cache:
            return self._categorical_cache[index]
        series = self._series[index]
        feature = read_pandas_column(series) if self.is_pandas else read_narwhals_column(series)
        if feature.categories is not None:
            self._categorical_cache[index] = feature
        return feature

    def _encode_column(self, index: int, name: str) -> Array:
        feature = self._read_column(index)
        return encode_column(feature, self.categories.get(index), self.column_names[index], name)


class _RowView(Features):
    """A lazy subset of a table's rows. Splitting and then sampling it copies only the sample."""

    def __init__(self, table: Features, indices: Array) -> None:
        self._table = table
        self._indices = indices
        self._training_categories = table._training_categories
        self.is_frame = table.is_frame
        self.is_pandas = table.is_pandas
        self.is_sparse = table.is_sparse
        self.is_cuda = table.is_cuda
        self.shape = (len(indices), *table.shape[1:])

    @cached_property
    def _subset(self) -> Features:
        return self._table.take(self._indices)

    @cached_property
    def native(self) -> Any:
        return self._subset.native

    @cached_property
    def _categorical_cache(self) -> dict[int, FeatureColumn]:  # type: ignore[override]
        return self._subset._categorical_cache

    def take(self, rows: Array | slice) -> Features:
        return self._table.take(self._indices[rows])

    def take_lazily(self, indices: Array) -> Features:
        return _RowView(self._table, self._indices[indices])


# For rows that have only labels and weights.
NO_FEATURES = Features(None)

# Maps X to log-odds.
type Scorer = Callable[[Features], Floats]


def _replace_sparse_columns(
    subset: Numeric, source: Numeric, source_rows: Mapping[int, Array]
) -> Numeric:
    """Return `subset` as a CSR array, with some columns read from other rows of `source`.

    `source_rows` maps a column index to its rows in `source`, one for each row of `subset`.
    """
    csc_source = source.tocsc()
    new_columns = [csc_source[:, [index]].tocsr()[rows] for index, rows in source_rows.items()]
    new = sparse.hstack(new_columns, format="coo")
    old = subset.tocoo()
    replaced_indices = np.array(list(source_rows))
    is_kept = ~np.isin(old.col, replaced_indices)

    values = np.append(old.data[is_kept], new.data)
    row_indices = np.append(old.row[is_kept], new.row)
    column_indices = np.append(old.col[is_kept], replaced_indices[new.col])
    # Many estimators raise on 64-bit indices.
    indices = np.array([row_indices, column_indices], dtype=np.int32)
    return sparse.csr_array((values, indices), shape=old.shape)


def to_dense(table: Any) -> Array:
    if sparse.issparse(table):
        table = table.toarray()
    return np.asarray(to_host(table))


def are_default_labels(labels: Names) -> bool:
    """Return True if column `labels` are 0, 1, 2 and so on, the pandas default."""
    return list(labels) == list(range(len(labels)))
