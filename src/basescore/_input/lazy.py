"""Class totals of a frame. A lazy frame is aggregated by its own engine."""

from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_dask_dataframe

from basescore._input.labels import BinaryTarget
from basescore._messages import MAX_SHOWN_VALUES, format_values, import_optional
from basescore._typing import Floats, Label

# For each kind of NumPy number, a pandas dtype that can also hold a missing label.
_NULLABLE_DTYPES = {"b": "boolean", "i": "Int64", "u": "Int64", "f": "Float64"}


def compute_binary_totals(y: Any, sample_weight: Any, pos_label: Label | None, data: Any) -> Floats:
    """Return the weight of the negative and of the positive class."""
    if data is None:
        return BinaryTarget(y, sample_weight, pos_label).totals
    if is_dask_dataframe(data):
        import_optional("narwhals_dask", extra="dask")
        data = _decode_dask_labels(data, y)
    frame = nw.from_native(data, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        raise TypeError(
            "data must be a pandas, Polars, Arrow, DuckDB, Dask or PySpark frame, "
            f"not a {type(data).__name__}."
        )
    names = frame.collect_schema().names()
    _check_column_name(y, names)
    if sample_weight is not None:
        _check_column_name(sample_weight, names)

    if isinstance(frame, nw.LazyFrame):
        return _compute_lazy_totals(frame, y=y, sample_weight=sample_weight, pos_label=pos_label)
    weights = None
    if sample_weight is not None:
        weights = frame.get_column(sample_weight).to_native()
    labels = frame.get_column(y).to_native()
    return BinaryTarget(labels, weights, pos_label).totals


def _check_column_name(name: object, names: list[str]) -> None:
    is_name = isinstance(name, str | int)
    if is_name and name in names:
        return
    description = repr(name) if is_name else f"a {type(name).__name__}"
    raise ValueError(
        f"With data, y and sample_weight are column names, but {description} is not one of "
        f"its columns: {format_values(names)}."
    )


def _compute_lazy_totals(
    frame: nw.LazyFrame[Any], y: str, sample_weight: str | None, pos_label: Label | None
) -> Floats:
    """Return the negative and positive class totals, from a single aggregation."""
    groups = _aggregate_by_label(frame, y, sample_weight, may_be_rates=pos_label is None)

    # Each group's minimum and maximum represent its rows in the in-memory checks.
    labels = groups["min_label"].to_list() + groups["max_label"].to_list()
    weights = groups["min_weight"].to_list() + groups["max_weight"].to_list()
    if groups["n_missing_weights"].sum():
        # `min` and `max` skip missing weights, so insert one for the checks to raise on.
        weights[0] = None
    extremes = BinaryTarget(labels, weights, pos_label)
    # An engine may return null for a sum that overflows.
    total_weight = sum(np.inf if total is None else total for total in groups["total"])
    extremes.weights.check_total(total_weight)

    if extremes.has_rates:
        return np.array([groups["negative"].sum(), groups["positive"].sum()])
    group_totals = groups["total"].to_numpy()
    outcomes = extremes[: len(groups)]
    return np.array([group_totals @ (1 - outcomes), group_totals @ outcomes])


def _decode_dask_labels(data: Any, y: object) -> Any:
    """Return `data` with a categorical `y` decoded. Only in Dask can its values be non-strings."""
    if not isinstance(y, str | int) or y not in data.columns:
        # The caller raises for an invalid name.
        return data
    column = data[y]
    if column.dtype.name == "category":
        if not column.cat.known:
            column = column.cat.as_known()
        kind = column.cat.categories.dtype.kind
        if kind in _NULLABLE_DTYPES:
            return data.astype({y: _NULLABLE_DTYPES[kind]})
        return data

    # An Arrow dictionary is cast to the type of its values.
    arrow_type = getattr(column.dtype, "pyarrow_dtype", None)
    if value_type := getattr(arrow_type, "value_type", None):
        arrow_dtype_class = type(column.dtype)
        return data.astype({y: arrow_dtype_class(value_type)})
    return data


def _aggregate_by_label(
    frame: nw.LazyFrame[Any], y: str, sample_weight: str | None, may_be_rates: bool
) -> nw.DataFrame[Any]:
    """Return one row for each of the first few labels, a missing label first.

    A row holds the group's total weight, its minimum and maximum label and weight, and its number
    of missing weights. With `may_be_rates`, it also holds the negative and positive weight.
    """
    schema = frame.collect_schema()
    names = schema.names()
    # Select by index, because Polars parses a name such as "^y$" as a regular expression.
    label = nw.nth(names.index(y))
    if sample_weight is None:
        weight = nw.lit(1.0)
    else:
        weight = nw.nth(names.index(sample_weight)).cast(nw.Float64)
    dtype = schema[y]
    is_float_or_decimal = dtype.is_float() or dtype.is_decimal()
    if is_float_or_decimal:
        label = label.cast(nw.Float64).fill_nan(None)
    elif dtype in (nw.Categorical, nw.Enum):
        label = label.cast(nw.String)
    rows = frame.select(label=label, weight=weight.fill_nan(None))

    label = nw.col("label")
    weight = nw.col("weight")
    key = label
    sums = {"total": weight}
    if is_float_or_decimal and may_be_rates:
        # Every rate strictly between 0 and 1 falls into one group.
        key = nw.when((label > 0) & (label < 1)).then(0.5).otherwise(label)
        sums["negative"] = weight * (1 - label)
        sums["positive"] = weight * label
    rows = rows.with_columns(key=key, missing=weight.is_null().cast(nw.Int64), **sums)
    groups = rows.group_by("key").agg(
        *(nw.col(name).sum() for name in sums),
        min_label=label.min(),
        max_label=label.max(),
        min_weight=weight.min(),
        max_weight=weight.max(),
        n_missing_weights=nw.col("missing").sum(),
    )
    # More than two labels are an error, so collect only as many as its message needs.
    return groups.sort("key").head(MAX_SHOWN_VALUES + 1).collect()
