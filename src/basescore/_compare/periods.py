"""Division of rows into consecutive periods, for forward folds and for rates by period."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, time, timedelta

import numpy as np

from basescore._input.rows import Rows
from basescore._input.timestamps import assign_periods
from basescore._table import Table
from basescore._typing import Array, Floats

_N_RATE_PERIODS = 10
_EPOCH = datetime.fromtimestamp(0, UTC)


def make_forward_splits(rows: Rows, timestamps: Floats, n_folds: int) -> list[tuple[Array, Array]]:
    """Return expanding-window (train, test) indices, skipping windows that lack a class."""
    if n_folds < 2:
        raise ValueError(f"Cross-validation needs at least two folds, not {n_folds}.")
    periods = assign_periods(timestamps, n_folds + 1)
    has_weight = np.full(len(rows), True) if rows.weights is None else rows.weights > 0
    splits = []
    for period in range(1, periods.max() + 1):
        is_train = periods < period
        is_test = periods == period
        has_every_class = len(np.unique(rows.y[is_train & has_weight])) == len(rows.classes)
        if has_every_class and has_weight[is_test].any():
            splits.append((np.flatnonzero(is_train), np.flatnonzero(is_test)))
    if not splits:
        raise ValueError(
            "The rows before the last period of timestamps lack a class, so no forward fold can "
            "be trained. Use more data, or a larger cv."
        )
    return splits


def build_rate_table(
    test: Rows, timestamps: Floats, proba_by_name: Mapping[str, Floats], *, are_dates: bool
) -> Table:
    """Return the observed rate and each model's mean probability, by period of the `test` rows.

    Two classes give the rates of the positive class, and more give one row per class and period.
    """
    periods = assign_periods(timestamps, _N_RATE_PERIODS)
    masks = [periods == period for period in range(periods.max() + 1)]
    bounds = [bound for mask in masks for bound in np.sort(timestamps[mask])[[0, -1]].tolist()]
    if are_dates:
        bounds = _to_dates(bounds)
    weights = np.ones(len(test)) if test.weights is None else test.weights
    labels = test.classes.tolist()
    class_indices = [1] if len(labels) == 2 else range(len(labels))

    table_rows = []
    for class_index in class_indices:
        predictions = [proba[:, class_index] for proba in proba_by_name.values()]
        values = np.array([test.y == class_index, *predictions])
        for mask, first, last in zip(masks, bounds[::2], bounds[1::2], strict=True):
            rates = _compute_rates(values[:, mask], weights[mask])
            table_rows.append([first, last, labels[class_index], int(mask.sum()), *rates])
    predicted_headings = [f"predicted {name}" for name in proba_by_name]
    headings = ["from", "to", "class", "rows", "observed", *predicted_headings]
    return Table(headings, table_rows, exact=headings)


def _compute_rates(values: Floats, weights: Floats) -> list[float]:
    """Return the weighted mean of each row of `values`, to four significant digits."""
    if not weights.any():
        return [np.nan] * len(values)
    # Significant digits, because fixed decimals would print a rare event's rate as 0.
    return [float(f"{rate:.4g}") for rate in np.average(values, axis=1, weights=weights)]


def _to_dates(epoch_seconds: Sequence[float]) -> list[object]:
    """Return UTC datetimes, or dates if all are at midnight."""
    datetimes = [_EPOCH + timedelta(seconds=seconds) for seconds in epoch_seconds]
    if all(value.time() == time.min for value in datetimes):
        return [value.date() for value in datetimes]
    return list(datetimes)
