"""A model's feature constraints and input encoding."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np

from basescore._input.feature_column import FeatureColumn
from basescore._input.features import Features
from basescore._messages import format_values
from basescore._pickling import PickledAsDict


@dataclass(frozen=True)
class InputEncoding(PickledAsDict):
    """Which values of X a model treats as equal or as missing.

    An init score with the booster's encoding can be written into the booster's model file.
    """

    missing: float | None = None  # A missing value code, in addition to NaN.
    precision: Literal["input", "float32", "float64"] = "input"  # Of values and bin edges.
    integer_arrays_as_float32: bool = False
    nan_is_zero: bool = False
    unstored_is_missing: bool = False  # An unstored sparse entry is missing, not zero.
    unseen_is_missing: bool = False  # A category that was not in training is missing.
    zero_up_to: float = 0.0  # Numbers up to this absolute value are read as zero.
    negative_codes_are_missing: bool = False  # Regardless of `missing` and `nan_is_zero`.

    kind = "reading"

    def merge(self, booster: Self) -> Self:
        """Return the `booster` encoding, with this scorecard's `missing` if it has none."""
        if booster.missing is None:
            return replace(booster, missing=self.missing)
        if self.missing is not None and self.missing != booster.missing:
            raise ValueError(
                f"The scorecard has missing_values={self.missing:g}, but the booster takes "
                f"{booster.missing:g} as its missing code. Set the code on the booster only."
            )
        return booster

    def cast_table(self, X: Features) -> Features:
        """Return `X`, cast to float32 if `integer_arrays_as_float32` applies."""
        if not self.integer_arrays_as_float32 or X.is_frame:
            return X
        if X.native.dtype.kind in "iu":
            return Features(X.native.astype(np.float32))
        return X

    def iter_columns(
        self, X: Features, indices: Sequence[int]
    ) -> Iterator[tuple[int, FeatureColumn]]:
        """Yield (index, column) for each of `indices`."""
        fill = np.nan if self.unstored_is_missing else 0.0
        return zip(indices, X.iter_columns(indices, fill), strict=True)

    def encode_numeric(self, feature: FeatureColumn) -> FeatureColumn:
        """Return a numeric column, as floats with NaN for every missing value."""
        values = feature.to_floats()
        fill = feature.fill
        if self.precision != "input":
            with np.errstate(over="ignore"):
                values = values.astype(self.precision, copy=False)
        if self.zero_up_to:
            is_near_zero = np.abs(values) <= self.zero_up_to
            if is_near_zero.any():
                values = np.where(is_near_zero, 0, values)
        if self.missing is not None:
            values = np.where(values == self.missing, np.nan, values)
            if fill == self.missing:
                fill = np.nan
        if self.nan_is_zero:
            values = np.where(np.isnan(values), 0, values)
        return FeatureColumn(values, rows=feature.rows, fill=fill)

    def encode_categorical(self, feature: FeatureColumn, are_codes: bool) -> FeatureColumn:
        """Return a categorical column, from categories, numbers or a booster's codes."""
        if feature.categories is not None:
            return feature
        if not are_codes:
            precision = "float64" if self.precision == "input" else self.precision
            return replace(self, precision=precision).encode_numeric(feature)

        # LightGBM's settings for zeros and missing values apply only to numeric columns. In a
        # categorical column, it reads negative codes as missing instead.
        encoding = replace(self, nan_is_zero=False)
        if self.negative_codes_are_missing:
            encoding = replace(encoding, missing=None)
        feature = encoding.encode_numeric(feature)
        codes = np.floor(feature.values)
        if self.negative_codes_are_missing:
            codes = np.where(codes < 0, np.nan, codes)
        return feature._replace(values=codes)


@dataclass(frozen=True)
class FeatureConstraints:
    """Constraints on the columns of X, by index.

    `monotone` holds 1 or -1 for each monotone column. `categorical` columns have a category for
    each unique number, and `coded` columns for each integer, as in a booster. The `special` values
    are codes, which are excluded from a column's order.
    """

    monotone: Mapping[int, int] = field(default_factory=dict)
    categorical: frozenset[int] = frozenset()
    coded: frozenset[int] = frozenset()
    excluded: frozenset[int] = frozenset()
    encoding: InputEncoding = field(default_factory=InputEncoding)
    special: tuple[float, ...] = ()

    def merge(self, booster: Self, names: Sequence[str]) -> Self:
        """Return these constraints combined with the booster's. Raise ValueError on a conflict."""
        for index, direction in self.monotone.items():
            if booster.monotone.get(index, direction) != direction:
                raise ValueError(
                    "The scorecard's monotonic_cst and the booster's monotone_constraints have "
                    f"opposite directions for {names[index]!r}. Set only the booster's constraint."
                )
        return replace(
            booster,
            monotone={**self.monotone, **booster.monotone},
            categorical=self.categorical,
            encoding=self.encoding.merge(booster.encoding),
            special=self.special,
        )


def find_column_index(column: object, names: Sequence[str], param: str) -> int | None:
    """Return the index of `column`, a label or an index, or None if it is not in `names`."""
    label = str(column)
    label_index = names.index(label) if label in names else None
    if not isinstance(column, Integral) or isinstance(column, bool):
        return label_index
    if not -len(names) <= int(column) < len(names):
        return label_index
    literal_index = int(column) % len(names)
    if label_index is not None and label_index != literal_index:
        raise ValueError(
            f"{param} has {column!r}, which is ambiguous: the column with that label is at "
            f"index {label_index}. To select by label, pass {label!r}."
        )
    return literal_index


def resolve_column_indices(columns: Iterable[Any], names: Sequence[str], param: str) -> list[int]:
    """Return the indices of `columns`, which are names or indices. Raise ValueError if unknown."""
    index_by_name = {name: index for index, name in enumerate(names)}
    indices = []
    for column in columns:
        index = int(column) if isinstance(column, Integral) else index_by_name.get(column, -1)
        if not 0 <= index < len(names):
            raise ValueError(
                f"{param} has {column!r}, which is not a column of X. X has {len(names)} "
                f"columns: {format_values(names)}."
            )
        indices.append(index)
    return indices


def parse_monotone_constraints(
    constraints: Any, names: Sequence[str], param: str
) -> dict[int, int]:
    """Return monotone constraints by column index, from a sequence or from a mapping by name."""
    is_mapping = isinstance(constraints, Mapping)
    directions = dict(constraints) if is_mapping else dict(enumerate(constraints))
    if not all(direction in (-1, 0, 1) for direction in directions.values()):
        raise ValueError(f"{param} must hold only -1, 0 and 1, but it is {constraints!r}.")
    indices = resolve_column_indices(directions, names, param)
    pairs = zip(indices, directions.values(), strict=True)
    return {index: int(direction) for index, direction in pairs if direction}


def check_indices_before(name: str, value: object, offset_index: int) -> None:
    """Raise ValueError if `value` has a column index that dropping the offset column changes."""
    max_index = max(_iter_column_indices(value), default=-1)
    if max_index >= offset_index:
        raise ValueError(
            f"{name} has the index {max_index}, which is ambiguous: the booster does not see the "
            f"offset, at index {offset_index}. Use column names, or put the offset last in X."
        )


def drop_entry(name: str, value: Any, index: int, n_columns: int, is_monotone: bool) -> Any:
    """Return `value` without the offset's entry at `index`, if it has one for every column of X."""
    if value is None or isinstance(value, Mapping):
        return value
    if isinstance(value, str) and "," not in value:
        return value
    entries = value.strip("()[] ").split(",") if isinstance(value, str) else list(value)
    if len(entries) != n_columns:
        return value
    dropped = entries.pop(index)
    if is_monotone and float(dropped):
        raise ValueError(
            f"{name} constrains the offset column, which the booster does not see. The prediction "
            "is already monotone in it, so set its entry to 0."
        )
    # The result has the type of `value`.
    if isinstance(value, str):
        text = ",".join(entries)
        return f"({text})" if value.startswith("(") else text
    return tuple(entries) if isinstance(value, tuple) else entries


def _iter_column_indices(value: object) -> Iterator[int]:
    """Yield the column indices in an integer, a string such as "[0,1],[2]", or nested lists.

    A string inside a list is a column name, and is skipped.
    """
    if isinstance(value, Integral):
        yield int(value)
    elif isinstance(value, str) and re.fullmatch(r"[\d\s,\[\]]*", value):
        yield from map(int, re.findall(r"\d+", value))
    elif isinstance(value, list | tuple | set | np.ndarray):
        for item in value:
            if not isinstance(item, str):
                yield from _iter_column_indices(item)
