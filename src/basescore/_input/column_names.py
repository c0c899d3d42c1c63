"""Recording the training columns on an estimator, and checking later input against them."""

import numpy as np
from sklearn.utils.validation import check_is_fitted

from basescore._input.features import Features, are_default_labels
from basescore._messages import format_values
from basescore._typing import Estimator, Names


def record_columns(estimator: Estimator, X: Features) -> None:
    """Set `n_features_in_` and `feature_names_in_` on `estimator`, as far as `X` has them."""
    for stale in ("n_features_in_", "feature_names_in_", "_column_labels"):
        estimator.__dict__.pop(stale, None)
    if len(X.shape) > 1:
        estimator.n_features_in_ = X.shape[1]
    if X.column_labels is None:
        return
    if all(isinstance(label, str) for label in X.column_labels):
        estimator.feature_names_in_ = np.array(X.column_labels, dtype=object)
    else:
        estimator._column_labels = X.column_labels


def get_recorded_labels(estimator: Estimator) -> Names | None:
    """Return the column labels that `record_columns` stored on `estimator`."""
    other_labels = getattr(estimator, "_column_labels", None)
    return getattr(estimator, "feature_names_in_", other_labels)


def check_columns(estimator: Estimator, X: Features) -> Features:
    """Return `X`. Raise unless `estimator` is fitted, and was fitted on the same columns."""
    check_is_fitted(estimator)
    check_names(X.column_labels, expected=get_recorded_labels(estimator))
    if X.count_columns() != estimator.n_features_in_:
        raise ValueError(
            f"X has {X.shape[1]} features, but {type(estimator).__name__} is expecting "
            f"{estimator.n_features_in_} features as input."
        )
    return X


def check_names(names: Names | None, expected: Names | None, name: str = "X") -> None:
    """Raise ValueError unless `names` match `expected`. LightGBM would silently match by index."""
    if names is None or expected is None or list(names) == list(expected):
        return
    has_default_labels = are_default_labels(names) or are_default_labels(expected)
    if has_default_labels and set(names).isdisjoint(expected):
        # A frame with default labels is matched by index, like an array.
        return

    differences = []
    if missing := set(expected) - set(names):
        differences.append(f"lacks {format_values(sorted(missing, key=str))}")
    if new := set(names) - set(expected):
        differences.append(f"has the new columns {format_values(sorted(new, key=str))}")
    if not differences:
        differences.append("has them in another order")
    raise ValueError(
        f"The feature names should match those that were passed during fit, but {name} "
        f"{' and '.join(differences)}. Select the training columns, in their order."
    )
