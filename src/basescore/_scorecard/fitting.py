"""Fitting a scorecard: bin every row, fit the points on a sample, and compute bin statistics."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from basescore._input import feature_constraints
from basescore._input.columns import to_list
from basescore._input.feature_constraints import FeatureConstraints, InputEncoding
from basescore._input.features import Features
from basescore._input.labels import compute_class_totals
from basescore._input.rows import Rows
from basescore._scorecard.backfit import Backfit, Term, build_smooth_basis
from basescore._scorecard.bins import (
    BinnedColumn,
    Bins,
    Categories,
    Characteristic,
    Intervals,
    find_intervals,
)
from basescore._scorecard.sampling import CategoryEvidence, Sample, sample_rows
from basescore._typing import Array, Floats

# A feature whose points span no more than this is dropped.
_NEGLIGIBLE_RANGE = 1e-9
_EVIDENCE_THRESHOLD_SCALE = 1.5
# A sparse table with more columns than this is screened before it is binned.
_MAX_UNSCREENED_COLUMNS = 1_000
# A column with more stored values always passes, because its effect may be nonlinear.
_MAX_SCREENED_VALUES = 200
# The minimum number of observations in a screened column or a numeric bin.
_MIN_OBSERVATIONS = 20
# Adjacent bins this close in log-odds are merged. That is under 2 points at pdo=20.
_MERGE_TOLERANCE = 0.06
# The tolerance grows by this factor until at most `max_bins` bins remain.
_TOLERANCE_GROWTH = 1.5


class _BinnedFeature(NamedTuple):
    column_index: int
    bins: Bins
    column: BinnedColumn  # For all rows.
    term: Term  # For the sampled rows.


def fit_scorecard(
    rows: Rows, constraints: FeatureConstraints, max_bins: int
) -> tuple[dict[int, Characteristic], Floats, Backfit]:
    """Bin the features and fit their points.

    Return the characteristics with nonzero points by column index, the sum of each row's points
    without an intercept, and the backfit on the sample. Each feature's points have mean zero.
    """
    sample = sample_rows(rows)
    y = sample.y.astype(np.float64)
    totals = compute_class_totals(y, sample.weights, 2)
    # Multiple testing: with more features per event, each feature needs more evidence.
    features_per_event = rows.X.shape[1] * totals.sum() / totals.prod()
    evidence_threshold = _EVIDENCE_THRESHOLD_SCALE * math.log1p(features_per_event**2)

    screened = _screen_sparse_columns(rows, sample, constraints, evidence_threshold)
    indices = [index for index in screened if index not in constraints.excluded]
    features = list(_bin_features(rows.X, indices, sample, constraints, max_bins))
    backfit = Backfit([feature.term for feature in features], y, sample.weights, evidence_threshold)

    characteristics = {}
    scores = np.zeros(len(rows.y))
    common_points = 0.0
    weights = None if rows.weights is None else rows.weights / rows.weights.max()
    for index, bins, column, term in features:
        if not _has_effect(term.points):
            continue
        statistics = _compute_bin_statistics(column, rows.y, weights, rows.n_observations)
        centered = Characteristic(bins, _center_points(term, fractions=statistics[1]), statistics)
        merged, new_codes = _merge_similar_bins(centered, term, sample, max_bins)
        if _has_effect(merged.points):
            characteristics[index] = merged
            common_points += column.add_points(merged.points[new_codes], scores)
    return characteristics, scores + common_points, backfit


def _has_effect(points: Floats) -> bool:
    return bool(np.ptp(points) > _NEGLIGIBLE_RANGE)


def _screen_sparse_columns(
    rows: Rows, sample: Sample, constraints: FeatureConstraints, evidence_threshold: float
) -> list[int]:
    """Return the indices of the columns to bin.

    All columns pass unless X is wide, sparse and numeric. Then a column with few stored values
    must pass a score test against y, for either the magnitude or the presence of its values.
    """
    n_features = rows.X.shape[1]
    is_wide_and_sparse = rows.X.is_sparse and n_features > _MAX_UNSCREENED_COLUMNS
    if not is_wide_and_sparse or constraints.coded or constraints.categorical:
        return list(range(n_features))

    sampled = rows.X if sample.rows is None else rows.X.take(sample.rows)
    # This is a copy, so its values can be replaced.
    matrix = sampled.native.astype(np.float64)
    weights = np.ones(len(sample.y)) if sample.weights is None else sample.weights
    rate = np.average(sample.y, weights=weights)
    negative_gradients = weights * (sample.y - rate)
    magnitudes = np.nan_to_num(np.arcsinh(matrix.data), posinf=0, neginf=0)
    presence = np.ones(len(matrix.data))
    column_mask = np.zeros(n_features, dtype=bool)
    for values in (magnitudes, presence):
        matrix.data = values
        variance = rate * (1 - rate) * (weights @ matrix.power(2))
        column_mask |= (negative_gradients @ matrix) ** 2 >= evidence_threshold * variance

    n_stored = np.diff(rows.X.native.indptr)
    # With frequency weights, one row can represent enough observations.
    min_stored = _MIN_OBSERVATIONS if rows.n_observations is None else 1
    column_mask &= n_stored >= min_stored
    column_mask |= n_stored > _MAX_SCREENED_VALUES
    return list(np.flatnonzero(column_mask).tolist())


def _bin_features(
    X: Features, indices: list[int], sample: Sample, constraints: FeatureConstraints, max_bins: int
) -> Iterator[_BinnedFeature]:
    """Yield the columns of `X` at `indices`, each with its bins and a term with zero points."""
    n_rows = X.shape[0]
    encoding = constraints.encoding
    edge_rows = sample.sample_edge_indices()
    sample_indices = None
    if sample.rows is not None:
        sample_indices = np.full(n_rows, -1, dtype=np.int32)
        sample_indices[sample.rows] = np.arange(len(sample.rows))

    for index, feature in encoding.iter_columns(X, indices):
        direction = constraints.monotone.get(index, 0)
        are_codes = index in constraints.coded
        is_declared_categorical = are_codes or index in constraints.categorical
        if feature.categories is None and not is_declared_categorical:
            numbers = encoding.encode_numeric(feature.to_compact(n_rows))
            intervals, quantiles = find_intervals(numbers, edge_rows, max_bins, constraints.special)
            column = intervals.assign_bins(numbers, encoding)
            sampled = column.select_rows(sample.rows, sample_indices)
            term = _build_numeric_term(intervals, sampled, quantiles, direction)
            yield _BinnedFeature(index, intervals, column, term)
        elif direction and (is_declared_categorical or not feature.is_ordered):
            raise ValueError(
                f"Feature {X.column_names[index]!r} is both categorical and monotone, but its "
                "categories have no order. Remove one of the two settings, or convert the column "
                "to numbers or an ordered Categorical."
            )
        else:
            encoded = encoding.encode_categorical(feature.to_dense(n_rows), are_codes)
            coded = encoded.to_categorical()
            bin_indices = {category: code for code, category in enumerate(coded.categories or [])}
            categories = Categories(bin_indices, are_codes)
            column = categories.assign_bins(coded, encoding)
            sampled = column.select_rows(sample.rows, sample_indices)
            term = _build_categorical_term(categories, sampled, sample, direction)
            yield _BinnedFeature(index, categories, column, term)


def _build_numeric_term(
    bins: Intervals, column: BinnedColumn, quantiles: Array, direction: int
) -> Term:
    """Return a term with a smooth prior. Intervals in one quantile use the same basis row."""
    n_quantiles = quantiles[-1] + 1
    # A bin for each special code, and one for missing values.
    n_unordered = len(bins.special) + 1
    basis_rows = np.append(quantiles, n_quantiles + np.arange(n_unordered))
    basis = build_smooth_basis(n_quantiles, n_unordered)[basis_rows]
    return Term(column, direction=direction, n_ordered=len(quantiles), basis=basis)


def _build_categorical_term(
    bins: Categories, column: BinnedColumn, sample: Sample, direction: int
) -> Term:
    """Return a term in which each category has an independent prior."""
    if not direction:
        evidence = sample.compute_category_evidence(column.codes, len(bins))
        return Term(column, category_evidence=evidence)
    evidence = CategoryEvidence(reliability=np.ones(len(bins)))
    n_ordered = len(bins.bin_indices)
    return Term(column, direction=direction, n_ordered=n_ordered, category_evidence=evidence)


def _compute_bin_statistics(
    column: BinnedColumn, y: Array, weights: Floats | None, n_observations: Floats | None
) -> Floats:
    """Return each bin's observation count, weight fraction and event rate, with shape (3, n_bins).

    The arguments cover all rows, not only the sample. A bin with no weight has a rate of NaN.
    """
    n_rows = len(y)
    if weights is None and column.rows is None:
        # One pass over the rows counts both classes.
        keys = y + np.multiply(column.codes, 2, dtype=np.intp)
        class_counts = np.bincount(keys, minlength=2 * column.n_bins).astype(float)
        non_events, events = class_counts.reshape(-1, 2).T
        sizes = non_events + events
    else:
        events = column.sum_by_bin(y * (1.0 if weights is None else weights), n_rows)
        sizes = column.sum_by_bin(n_observations, n_rows)
    if weights is None:
        bin_weights = sizes
    else:
        # In a sparse column, subtraction can leave a rounding error in an empty bin.
        bin_weights = np.where(sizes > 0, column.sum_by_bin(weights, n_rows), 0)
    rates = np.full(len(sizes), np.nan)
    np.divide(events, bin_weights, out=rates, where=bin_weights > 0)
    return np.array([sizes, bin_weights / bin_weights.sum(), rates.clip(0, 1)])


def _center_points(term: Term, fractions: Floats) -> Floats:
    """Return points with a weighted mean of zero. An empty or unreliable unordered bin gets 0."""
    has_points = fractions > 0
    if term.category_evidence is not None:
        has_points &= term.category_evidence.reliability > 0
    has_points[: term.n_ordered] = True
    mean = np.average(term.points, weights=fractions * has_points)
    return np.where(has_points, term.points - mean, 0.0)


def _merge_similar_bins(
    feature: Characteristic, term: Term, sample: Sample, max_bins: int
) -> tuple[Characteristic, Array]:
    """Merge adjacent intervals with similar points into at most `max_bins` intervals.

    The second result has each old bin's new code, with shape (n_old_bins,). Merged points are
    weighted means, so the mean over the rows stays zero. Categories are never merged.
    """
    bins, points, bin_statistics = feature
    if isinstance(bins, Categories):
        return feature, np.arange(len(bins))

    n_ordered = term.n_ordered
    n_independent = term.column.sum_by_bin(sample.n_independent, len(sample.y))
    run_starts = _find_runs(points[:n_ordered], n_independent[:n_ordered], max_bins)
    # The bins of special codes and of missing values are never merged.
    starts = np.array([*run_starts, *range(n_ordered, len(bins))])

    sizes, fractions, rates = bin_statistics
    additive = [sizes, fractions, fractions * np.nan_to_num(rates), fractions * points]
    new_sizes, new_fractions, rate_sums, point_sums = np.add.reduceat(additive, starts, axis=1)
    has_weight = new_fractions > 0
    new_rates = np.full(len(starts), np.nan)
    np.divide(rate_sums, new_fractions, out=new_rates, where=has_weight)
    # A special code that is absent from the training data gets the points of a missing value.
    new_points = np.full(len(starts), points[-1])
    np.divide(point_sums, new_fractions, out=new_points, where=has_weight)

    new_bins = replace(bins, edges=bins.edges[starts[1 : len(run_starts)] - 1])
    new_statistics = np.array([new_sizes, new_fractions, new_rates])
    new_codes = starts.searchsorted(np.arange(len(bins)), side="right") - 1
    return Characteristic(new_bins, new_points, new_statistics), new_codes


def _find_runs(points: Floats, sizes: Floats, max_bins: int) -> list[int]:
    """Split ordered bins into at most `max_bins` runs, and return the first index of each."""
    tolerance = _MERGE_TOLERANCE
    while len(starts := _find_runs_within(points, sizes, tolerance)) > max_bins:
        tolerance *= _TOLERANCE_GROWTH
    return starts


def _find_runs_within(points: Floats, sizes: Floats, tolerance: float) -> list[int]:
    """Return the first index of each run of adjacent bins whose `points` are within `tolerance`.

    `sizes` has each bin's observation count. A run may exceed `tolerance` if ending it would leave
    fewer than `_MIN_OBSERVATIONS` in it or after it.
    """
    starts = [0]
    low, high = math.inf, -math.inf
    n_in_run = 0
    n_remaining = sizes.sum()
    for index, (value, size) in enumerate(zip(points.tolist(), sizes.tolist(), strict=True)):
        low = min(low, value)
        high = max(high, value)
        if high - low > tolerance and min(n_in_run, n_remaining) >= _MIN_OBSERVATIONS:
            starts.append(index)
            low = high = value
            n_in_run = 0
        n_in_run += size
        n_remaining -= size
    return starts


def parse_feature_constraints(
    monotone: object, categorical: object, missing: object, X: Features
) -> FeatureConstraints:
    """Validate and parse `monotonic_cst`, `categorical_features` and `missing_values`."""
    names = X.column_names
    constraints = _parse_monotonic_cst(monotone, names)
    categorical_columns = _parse_categorical_features(categorical, names)
    missing_code, special_codes = _parse_missing_values(missing)
    directions = feature_constraints.parse_monotone_constraints(constraints, names, "monotonic_cst")
    indices = feature_constraints.resolve_column_indices(
        categorical_columns, names, "categorical_features"
    )
    return FeatureConstraints(
        monotone=directions,
        categorical=frozenset(indices),
        encoding=InputEncoding(missing=missing_code),
        special=special_codes,
    )


def _parse_monotonic_cst(monotone: object, names: Sequence[str]) -> object:
    """Return `monotonic_cst` as a sequence by column index, or as a mapping."""
    if monotone is None:
        return []
    if not isinstance(monotone, Mapping):
        _check_one_per_feature(monotone, names, "monotonic_cst")
        return monotone
    constraints = {}
    for column, direction in monotone.items():
        # A number is a column's label if X has that label, and otherwise an index.
        key = str(column) if str(column) in names else column
        constraints[key] = direction
    return constraints


def _parse_categorical_features(categorical: Any, names: Sequence[str]) -> list[object]:
    """Return the columns in `categorical_features`, each as a name or an index."""
    is_from_dtype = isinstance(categorical, str) and categorical == "from_dtype"
    if categorical is None or is_from_dtype:
        return []
    if np.ndim(categorical) != 1:
        raise ValueError(
            "categorical_features must be a list of column names, a list of column indices or a "
            f"boolean mask, not {categorical!r}."
        )
    if np.asarray(categorical).dtype == bool:
        _check_one_per_feature(categorical, names, "A boolean categorical_features")
        categorical = np.flatnonzero(categorical)
    for column in categorical:
        # This raises if a number is one column's label and another's index.
        feature_constraints.find_column_index(column, names, "categorical_features")
    return list(categorical)


def _parse_missing_values(missing: Any) -> tuple[float | None, tuple[float, ...]]:
    """Return the code that maps to the NaN bin, or None, and the codes with separate bins."""
    values = to_list(missing)
    if np.ndim(missing) > 1 or not all(isinstance(value, Real) for value in values):
        raise ValueError(f"missing_values must be a number or a list of numbers, not {missing!r}.")
    codes = sorted({float(value) for value in values if not np.isnan(value)})
    is_list = np.ndim(missing) == 1
    if is_list or not codes:
        return None, tuple(codes)
    return codes[0], ()


def _check_one_per_feature(values: Any, names: Sequence[str], param_name: str) -> None:
    if np.shape(values) != (len(names),):
        raise ValueError(
            f"{param_name} must have one entry for each of the {len(names)} features, but it has "
            f"shape {np.shape(values)}."
        )
