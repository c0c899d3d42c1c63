"""Encoding a column with the training categories."""

from collections.abc import Callable
from typing import Any

import numpy as np

from basescore._input.columns import lookup_codes
from basescore._input.feature_column import FeatureColumn
from basescore._messages import import_optional
from basescore._typing import Array, Names


def encode_column(
    feature: FeatureColumn, categories: Names | None, column_name: str, input_name: str
) -> Array:
    """Return `feature` as numbers. `categories` is None if it was numeric in training.

    A category becomes its index in `categories`, as float32, or NaN if it is missing or unseen.
    Raise ValueError if only one of the two is categorical, unless all values are missing.
    """
    actual = feature.categories
    if actual is None:
        if categories is not None and not np.isnan(feature.to_floats()).all():
            raise make_dtype_error(column_name, input_name, was_categorical=True)
        return feature.values
    if categories is None and feature.values.max(initial=-1) >= 0:
        raise make_dtype_error(column_name, input_name, was_categorical=False)

    if actual == categories:
        codes = np.arange(len(actual))
    else:
        codes = lookup_codes(known=categories or [], values=actual)
    if categories and actual:
        is_new_type = isinstance(categories[0], str) != isinstance(actual[0], str)
        if is_new_type and codes.max() < 0:
            raise ValueError(
                f"The column {column_name!r} had categories like {categories[0]!r} in training, "
                f"but in {input_name} they are like {actual[0]!r}. Cast them to the training type."
            )
    float_codes = np.where(codes < 0, np.nan, codes)
    # A missing value has the code -1, which selects the NaN at the end.
    lookup = np.append(float_codes, np.nan).astype(np.float32)
    return lookup.take(feature.values)


def make_dtype_error(column_name: str, input_name: str, *, was_categorical: bool) -> ValueError:
    """Return the error for a column that changed between numeric and categorical."""
    was, now = ("was", "is not") if was_categorical else ("was not", "is")
    return ValueError(
        f"The column {column_name!r} {was} categorical in training, but in {input_name} it {now}, "
        "so numbers and category codes would be confused. Pass a frame with the training dtypes."
    )


def build_stored_categories(
    categories: Names, dtype: object, can_store: Callable[[Names], bool]
) -> Any:
    """Return the pandas index that a booster stores as the `categories` of a column of `dtype`."""
    pd = import_optional("pandas", extra="lightgbm")
    if not (categories and can_store(categories)):
        return pd.RangeIndex(max(len(categories), 1))
    current = getattr(dtype, "categories", None)
    if current is not None and current.dtype.kind in "iu":
        # XGBoost's model file accepts integer categories only in their training dtype.
        return pd.Index(categories, dtype=current.dtype)
    return pd.Index(categories)
