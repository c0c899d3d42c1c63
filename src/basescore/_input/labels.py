"""Validation of labels: their classes, the total weight of each, and the positive class."""

from typing import Any, Self

import numpy as np

from basescore._input.columns import LabelColumn, NumericColumn, compute_weighted_sum, iter_blocks
from basescore._input.weights import WeightColumn
from basescore._messages import format_values
from basescore._typing import Array, Floats, Label

# More labels than this indicate IDs or a continuous target.
_MAX_CLASSES = 1_000
# Up to this many rows, a valid target can have more than one class for every two rows.
_MAX_ROWS_WITHOUT_ID_CHECK = 100


class Target:
    """Validated labels and weights. A slice holds each row's index in `classes`.

    `classes` are the sorted labels, and `totals` the weight of each. Reading stops once there are
    more than `max_classes` labels.
    """

    has_rates = False

    def __init__(self, y: Any, sample_weight: Any = None, max_classes: int = _MAX_CLASSES) -> None:
        self.labels = LabelColumn(y)
        self.weights = WeightColumn(sample_weight, len(self))
        total_by_label, dtypes = self._sum_by_label(max_classes)
        try:
            sorted_labels = sorted(total_by_label)
        except TypeError:
            raise ValueError(
                f"y mixes labels of different types: {format_values(total_by_label)}. "
                "Cast them to one type."
            ) from None
        self.classes = np.array(sorted_labels)
        self.totals = np.array([total_by_label[label] for label in sorted_labels])
        # The labels were converted to Python objects, so restore the dtype of y. If that is object,
        # restore it only for strings: numbers keep the dtype that NumPy inferred.
        is_string = self.classes.dtype.kind == "U"
        if is_string or np.dtype(object) not in dtypes:
            self.classes = self.classes.astype(np.result_type(*dtypes))

    def _sum_by_label(self, max_classes: int) -> tuple[dict[Any, float], set[np.dtype[Any]]]:
        """Return the total weight of each label, and the dtypes of the blocks of y."""
        total_by_label: dict[Any, float] = {}
        dtypes = set()
        with np.errstate(over="ignore", invalid="ignore"):
            for rows in iter_blocks(len(self)):
                labels, codes = self.labels.factorize(rows)
                dtypes.add(labels.dtype)
                totals = compute_class_totals(codes, self.weights[rows], n_classes=len(labels))
                for label, total in zip(labels.tolist(), totals, strict=True):
                    total_by_label[label] = total_by_label.get(label, 0.0) + total
                if len(total_by_label) > max_classes:
                    return total_by_label, dtypes
            self.weights.check_total(sum(total_by_label.values()))
        return total_by_label, dtypes

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice) -> Array:
        return self.labels.encode(self.classes, rows)

    def check_classes(self) -> Self:
        """Return self. Raise ValueError if the labels are continuous or too many."""
        classes = self.classes
        is_float = classes.dtype.kind == "f"
        if is_float and not (np.isfinite(classes).all() and (classes % 1 == 0).all()):
            raise ValueError(
                "Unknown label type: continuous. y has values such as "
                f"{format_values(classes.tolist())}, and a classifier needs class labels. "
                "For rates in [0, 1], use log_odds or the native train functions."
            )
        is_id_column = len(self) > _MAX_ROWS_WITHOUT_ID_CHECK and len(classes) > len(self) / 2
        if len(classes) > _MAX_CLASSES or is_id_column:
            raise ValueError(
                f"y has too many distinct labels: {format_values(classes.tolist())}. The limit is "
                f"{_MAX_CLASSES} classes, and one per two rows. Check that y is not an ID column."
            )
        return self

    def are_rates(self, pos_label: Label | None) -> bool:
        """Return True if the labels are rates, as opposed to classes."""
        if pos_label is not None or self.classes.dtype.kind != "f":
            return False
        are_in_range = self.classes[0] >= 0 and self.classes[-1] <= 1
        return bool(are_in_range and (self.classes % 1).any())


def compute_class_totals(y: Array, weights: Floats | None, n_classes: int) -> Floats:
    """Return the weight of each class, from class indices or, for two classes, from rates."""
    if n_classes > 2:
        codes = y.astype(np.intp, copy=False)
        return np.bincount(codes, weights=weights, minlength=n_classes).astype(np.float64)
    if weights is None and y.dtype.kind != "f":
        positive = float(np.count_nonzero(y))
        negative = len(y) - positive
        return np.array([negative, positive][:n_classes])

    outcomes = y.astype(np.float64, copy=False)
    # einsum uses SIMD instructions, at twice the speed of `sum`.
    total = len(y) if weights is None else float(np.einsum("i->", weights))
    positive = compute_weighted_sum(outcomes, weights)
    if positive <= total / 2:
        negative = total - positive
    else:
        # Subtraction could round a very small class total to zero.
        negative = compute_weighted_sum(1 - outcomes, weights)
    return np.array([negative, positive][:n_classes])


class BinaryTarget(Target):
    """A slice holds each row's outcome, from 0 to 1. `totals` is [negative, positive]."""

    def __init__(self, y: Any, sample_weight: Any, pos_label: Label | None) -> None:
        super().__init__(y, sample_weight, max_classes=2)
        self.has_rates = self.are_rates(pos_label)
        if self.has_rates:
            self._rates = NumericColumn(y, "y")
            with np.errstate(over="ignore", invalid="ignore"):
                block_totals = [
                    compute_class_totals(self[rows], self.weights[rows], n_classes=2)
                    for rows in iter_blocks(len(self))
                ]
                self.totals = np.sum(block_totals, axis=0)
                self.weights.check_total(self.totals.sum())
        else:
            self._is_positive = np.array(_get_positive_mask(self.classes.tolist(), pos_label))
            negative = self.totals @ ~self._is_positive
            positive = self.totals @ self._is_positive
            self.totals = np.array([negative, positive])

    def __getitem__(self, rows: slice) -> Array:
        if self.has_rates:
            return self._rates.get_probabilities(rows, remedy="Floats in y are read as rates.")
        is_first_class = self.labels.equals(self.classes.item(0), rows)
        return is_first_class if self._is_positive[0] else 1 - is_first_class


def are_conventional_labels(labels: list[Label]) -> bool:
    """Return True if `labels` are 0/1, boolean or -1/1, for which `pos_label` defaults to 1."""
    return set(labels) <= {0, 1} or set(labels) <= {-1, 1}


def _get_positive_mask(labels: list[Label], pos_label: Label | None) -> list[bool]:
    """Return whether each of `labels` is the positive class. Raise ValueError if ambiguous."""
    if len(labels) > 2:
        raise ValueError(
            f"y must hold two labels, or rates in [0, 1] with no pos_label, but it has the labels "
            f"{format_values(labels)} (for one-vs-rest, pass y == label)."
        )
    if pos_label is None:
        if not are_conventional_labels(labels):
            raise ValueError(
                f"y has the labels {format_values(labels)}. Specify which label is the positive "
                f"class, for example pos_label={labels[0]!r}."
            )
        pos_label = 1
    # If y has one class, the positive label may be absent, but both or neither must be strings.
    may_be_absent = len(labels) == 1 and isinstance(pos_label, str) == isinstance(labels[0], str)
    if pos_label not in labels and not may_be_absent:
        raise ValueError(
            f"pos_label={pos_label!r} is not in y, which has the labels {format_values(labels)}. "
            "Pass one of those."
        )
    return [label == pos_label for label in labels]
