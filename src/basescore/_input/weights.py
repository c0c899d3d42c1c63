"""Sample weights and class weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from basescore._input.columns import NumericColumn
from basescore._messages import format_values
from basescore._typing import Array, Floats


class WeightColumn:
    """The weights of `n_rows` rows. A slice is a float64 array, or None for equal weights."""

    def __init__(self, values: Any, n_rows: int, name: str = "sample_weight") -> None:
        self.name = name
        self._column: NumericColumn | None = None
        if values is not None:
            self._column = NumericColumn(values, name)
            self._column.check_length(n_rows, "the labels")

    def __getitem__(self, rows: slice) -> Floats | None:
        if self._column is None:
            return None
        block = self._column[rows]
        if not block.min() >= 0:
            # NaN fails the comparison too, and `get_finite` raises the specific error for it.
            self._column.get_finite(rows)
            raise ValueError(
                f"{self.name} has negative values, such as {block.min():g}. "
                "Use a weight of 0 to exclude a row."
            )
        return block

    def get_validated(self) -> Floats | None:
        """Return every weight, after checking that their sum is finite and positive."""
        weights = self[:]
        if weights is not None:
            with np.errstate(over="ignore"):
                self.check_total(weights.sum())
        return weights

    def check_total(self, total: float) -> None:
        """Raise ValueError if `total` is zero or not finite, which covers infinite weights."""
        if not np.isfinite(total):
            raise ValueError(
                f"{self.name} has missing (NaN) or infinite values, or its sum overflows. Drop "
                "those rows, or divide the weights by their maximum."
            )
        if total == 0:
            raise ValueError(f"{self.name} sums to zero. At least one weight must be positive.")


def compute_class_weights(class_weight: object, classes: Array, totals: Floats) -> Floats:
    """Return the weight of each class. "balanced" equalizes `totals`."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        mean_total = totals.sum() / len(classes)
        return np.asarray(mean_total / np.where(totals > 0, totals, mean_total))
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            "class_weight must be None, 'balanced' or a dict from label to weight, "
            f"not {class_weight!r}."
        )

    labels = classes.tolist()
    unknown_keys = [label for label in class_weight if label not in labels]
    # A fold may lack a class, so an unknown key is an error only if some class has no key.
    if unknown_keys and len(labels) > 1 and any(label not in class_weight for label in labels):
        raise ValueError(
            f"class_weight has the keys {format_values(unknown_keys)}, but y has the labels "
            f"{format_values(labels)}. Use those labels as keys."
        )
    class_weights = np.array([class_weight.get(label, 1.0) for label in labels], dtype=np.float64)
    are_valid = np.isfinite(class_weights).all() and class_weights.min() >= 0
    has_positive_weight = class_weights[totals > 0].any()
    if not (are_valid and has_positive_weight):
        raise ValueError(
            "class_weight must be finite, non-negative, and not zero for every row, "
            f"but it is {class_weight!r}."
        )
    return class_weights


def round_to_float32(weights: Floats | None) -> Floats | None:
    """Return `weights` rounded to float32, so that the init score fits the booster's own loss."""
    if weights is None:
        return None
    with np.errstate(over="ignore"):
        rounded = weights.astype(np.float32)
    if not np.finfo(np.float32).tiny <= rounded.max() < np.inf:
        raise ValueError(
            f"The largest weight is {weights.max():g}, which is zero or infinite in the float32 "
            "that boosters use. Divide the weights by their mean."
        )
    return rounded.astype(np.float64)
