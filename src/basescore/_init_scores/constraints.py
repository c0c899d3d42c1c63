"""Check that an init score satisfies the booster's monotone constraints and excluded features.

The model is a black box, so the check is empirical. It samples training rows, sweeps one feature
at a time over its range, and inspects the resulting score curves, as an ICE plot does.
"""

from collections.abc import Callable

import numpy as np

from basescore._input.columns import iter_blocks
from basescore._input.feature_column import FeatureColumn
from basescore._input.feature_constraints import FeatureConstraints
from basescore._input.features import Features
from basescore._typing import Array, Floats

_MAX_CURVES_PER_FEATURE = 128
# Divided among the constrained features, because the cost of scoring a row grows with the columns.
_TOTAL_CURVES = 2_048
_GRID_SIZE = 48  # Points per curve.
# Features are swept in blocks of about this many values, to bound memory use.
_BLOCK_SIZE = 2**22
# In log-odds: slightly above the rounding error of float32.
_TOLERANCE = 1e-5


def check_constraints(
    scorer: Callable[[Features], Floats | float], X: Features, constraints: FeatureConstraints
) -> None:
    """Raise ValueError if `scorer` violates a monotone constraint or uses an excluded feature."""
    constrained = sorted({*constraints.monotone, *constraints.excluded})
    if not constrained:
        return
    table = X.to_table()
    n_rows, n_columns = table.shape
    grids = {
        column_index: _select_grid_rows(feature, column_index, n_rows, constraints)
        for column_index, feature in constraints.encoding.iter_columns(table, constrained)
    }

    n_curves = int(np.clip(_TOTAL_CURVES // len(constrained), 1, _MAX_CURVES_PER_FEATURE))
    base_rows = np.linspace(0, n_rows - 1, n_curves + 2, dtype=np.intp)[1:-1]
    values_per_feature = n_curves * _GRID_SIZE * n_columns
    for block in iter_blocks(len(constrained), 1 + _BLOCK_SIZE // values_per_feature):
        column_indices = constrained[block]
        swept = _sweep_features(X, base_rows, {index: grids[index] for index in column_indices})
        scores = np.reshape(scorer(swept), (-1, n_curves, _GRID_SIZE))
        for column_index, curves in zip(column_indices, scores, strict=True):
            _check_curves(curves, column_index, X.column_names[column_index], constraints)


def _select_grid_rows(
    feature: FeatureColumn, column_index: int, n_rows: int, constraints: FeatureConstraints
) -> Array:
    """Return row indices, of shape (_GRID_SIZE,), in ascending order of `feature`.

    The grid holds indices instead of values, so that a sweep preserves the column's dtype.
    """
    if feature.categories is None:
        values = constraints.encoding.encode_numeric(feature.to_dense(n_rows)).values
    else:
        values = np.where(feature.values < 0, np.nan, feature.values)

    if column_index in constraints.excluded:
        _, rows = np.unique(values, return_index=True)
    else:
        # Missing values and special codes are exempt from a monotone constraint.
        values = np.where(np.isin(values, constraints.special), np.nan, values)
        unique_values, rows = np.unique(values, return_index=True)
        if len(rows) > 1:
            rows = rows[~np.isnan(unique_values)]
    evenly_spaced = np.linspace(0, len(rows) - 1, _GRID_SIZE).round().astype(np.intp)
    return rows[evenly_spaced]


def _sweep_features(X: Features, base_rows: Array, grids: dict[int, Array]) -> Features:
    """Return duplicates of `base_rows`, in each of which one feature takes a value from its grid.

    `grids` maps a column index to its grid's row indices. The rows of the result are in the order
    of an array of shape (len(grids), len(base_rows), _GRID_SIZE).
    """
    rows = np.tile(base_rows.repeat(_GRID_SIZE), len(grids))
    source_rows = {}
    for grid_index, (column_index, grid) in enumerate(grids.items()):
        sources = rows.reshape(len(grids), len(base_rows), _GRID_SIZE).copy()
        sources[grid_index] = grid
        source_rows[column_index] = sources.ravel()
    return X.take_with_swapped_columns(rows, source_rows)


def _check_curves(curves: Floats, index: int, name: str, constraints: FeatureConstraints) -> None:
    """Raise ValueError if `curves`, of shape (n_curves, _GRID_SIZE), violate their constraint."""
    if index in constraints.excluded and np.ptp(curves, axis=1).max() > _TOLERANCE:
        raise ValueError(
            f"Feature {name!r} is excluded by the booster's parameters, but `init` depends on it. "
            "Remove it from `init`, stop excluding it, or use init='scorecard', which follows "
            "the booster's parameters."
        )
    signed_curves = curves * constraints.monotone.get(index, 0)
    running_max = np.maximum.accumulate(signed_curves, axis=1)
    max_violation = (running_max - signed_curves).max()
    if max_violation > _TOLERANCE:
        raise ValueError(
            f"`init` violates the monotone constraint on {name!r} by up to {max_violation:.3g} in "
            "log-odds. Give `init` the same constraint, remove the constraint from the booster, "
            "or use init='scorecard', which satisfies it."
        )
