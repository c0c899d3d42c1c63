"""A feature's bins and their points. The last bin of each feature is for missing values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from basescore._input.columns import iter_blocks
from basescore._input.feature_column import FeatureColumn
from basescore._input.feature_constraints import InputEncoding
from basescore._math.step_trees import StepFunction
from basescore._pickling import PickledAsDict
from basescore._typing import Array, Floats, Label, Names

# Bin edges are estimated from a sample of at most this many rows.
EDGE_SAMPLE_SIZE = 2_048
# A value that occurs this often in that sample gets a separate bin.
_MIN_FREQUENT_COUNT = 10
# Rows are compared with the edges in blocks, to keep the (n_edges, n_rows) result small.
_BLOCK_ROWS = 2**14
# A safe bound on the relative error of rounding to float32.
_FLOAT32_ERROR = 2.0**-22
# Below this, float32 represents the midpoint of adjacent integers with a safety margin.
_MAX_MIDPOINT_INTEGER = 2**20
# Above this, float32 cannot represent a number between two integers.
_MAX_FRACTIONAL_FLOAT32 = 2**23
# Rounding a wider gap could overflow.
_MAX_ROUNDED_GAP = 1e290
_MAX_FLOAT = float(np.finfo(np.float64).max)
# LightGBM treats absolute values below 1e-35 as zero.
_BELOW_ZERO = -1e-30

# A bin's name, lower bound and upper bound.
type _BinDescription = tuple[str, float, float]
# The columns feature, bin, share, points, lower, upper, rows and event_rate.
type _TableRow = tuple[str, str, float, float, float, float, int | None, float]

_ALL_ROWS: _BinDescription = ("all", math.nan, math.nan)


class BinnedColumn(NamedTuple):
    """Bin indices of all rows, or only of `rows` if set. Unstored rows are in the bin `fill`."""

    codes: Array
    n_bins: int
    rows: Array | None = None
    fill: int = 0

    def sum_stored_by_bin(self, values: Floats | None, total: float) -> Floats:
        """Return per-bin sums, given the stored rows' `values` and the `total` over all rows."""
        stored_sums = np.bincount(self.codes, weights=values, minlength=self.n_bins)
        sums = stored_sums.astype(np.float64, copy=False)
        if self.rows is not None:
            sums[self.fill] += total - sums.sum()
        return sums

    def sum_by_bin(self, values: Floats | None, n_rows: int) -> Floats:
        """Return per-bin sums of `values`, which cover all rows, or row counts if it is None."""
        if values is None:
            return self.sum_stored_by_bin(None, total=n_rows)
        stored = values if self.rows is None else values[self.rows]
        return self.sum_stored_by_bin(stored, total=values.sum())

    def select_rows(self, rows: Array | None, new_indices: Array | None) -> BinnedColumn:
        """Return `rows`, or all rows if None. `new_indices` maps old indices to new ones or -1."""
        if rows is None or new_indices is None:
            return self
        if self.rows is None:
            return self._replace(codes=self.codes[rows])
        new_rows = new_indices[self.rows]
        is_kept = new_rows >= 0
        return self._replace(codes=self.codes[is_kept], rows=new_rows[is_kept])

    def add_points(self, points: Floats, scores: Floats) -> float:
        """Add each row's points to `scores` in place, minus a common term, and return that term.

        The caller adds it once for all features, so a sparse column updates only its stored rows.
        """
        if self.rows is None:
            scores += points.take(self.codes)
            return 0.0
        fill_points = points[self.fill]
        scores[self.rows] += (points - fill_points).take(self.codes)
        return float(fill_points)


@dataclass(frozen=True)
class Intervals(PickledAsDict):
    """The bins of a numeric feature.

    In order: one up to and including each edge, one above the last edge, one for each special
    code, and one for missing values.
    """

    edges: Floats
    special: tuple[float, ...] = ()

    kind = "intervals"

    def __len__(self) -> int:
        return len(self.edges) + len(self.special) + 2

    def encode_column(self, feature: FeatureColumn, encoding: InputEncoding) -> BinnedColumn:
        """Apply `encoding` to `feature`, and return its bin indices."""
        return self.assign_bins(encoding.encode_numeric(feature), encoding)

    def assign_bins(self, feature: FeatureColumn, encoding: InputEncoding) -> BinnedColumn:
        """Return the bin indices of `feature`, which must already be encoded."""
        values = feature.values
        edges = self.cast_edges(values.dtype)
        n_bins = len(self)
        missing_bin = n_bins - 1
        codes = np.empty(len(values), dtype=np.min_scalar_type(n_bins))
        for rows in iter_blocks(len(values), _BLOCK_ROWS):
            # With few edges, vectorized comparisons are several times faster than binary search.
            is_above = np.greater(values[rows], edges[:, None]).view(np.uint8)
            np.add.reduce(is_above, axis=0, out=codes[rows])
        codes[np.isnan(values)] = missing_bin

        # The unstored rows of a sparse column are either missing or zero.
        fill = missing_bin if math.isnan(feature.fill) else int(edges.searchsorted(0))
        for special_bin, value in enumerate(self.special, start=len(edges) + 1):
            codes[values == value] = special_bin
            if value == feature.fill:
                fill = special_bin
        return BinnedColumn(codes, n_bins, rows=feature.rows, fill=fill)

    def cast_edges(self, dtype: DTypeLike) -> Array:
        """Return the edges cast to the values' `dtype`, so a value equal to an edge stays equal."""
        if dtype == np.float64:
            return self.edges
        max_float32 = np.finfo(np.float32).max
        return self.edges.clip(-max_float32, max_float32).astype(dtype)

    def describe_bins(self) -> list[_BinDescription]:
        """Return each bin's name, lower bound and upper bound."""
        bounds = pairwise([-math.inf, *self.edges.tolist(), math.inf])
        ranges = [(f"({low:.15g}, {high:.15g}]", low, high) for low, high in bounds]
        special = [(f"= {code:.15g}", code, code) for code in self.special]
        return [*ranges, *special, ("missing", math.nan, math.nan)]


@dataclass(frozen=True)
class Categories(PickledAsDict):
    """The bins of a categorical feature: one per category, one for unseen and one for missing."""

    bin_indices: dict[Label, int]
    are_codes: bool = False  # Whether numbers are rounded down to integers, as in a booster.

    kind = "categories"

    def __len__(self) -> int:
        return len(self.bin_indices) + 2

    def encode_column(self, feature: FeatureColumn, encoding: InputEncoding) -> BinnedColumn:
        """Apply `encoding` to `feature`, and return its bin indices."""
        feature = encoding.encode_categorical(feature, self.are_codes)
        # The unstored rows of a sparse column are either missing or zero.
        if math.isnan(feature.fill):
            fill = len(self) - 1
        else:
            fill = self.bin_indices.get(0, self.get_unseen_bin(encoding))
        stored = self.assign_bins(feature.to_categorical(), encoding)
        return stored._replace(rows=feature.rows, fill=fill)

    def assign_bins(self, feature: FeatureColumn, encoding: InputEncoding) -> BinnedColumn:
        """Return the bin indices of `feature`, matching categories by value instead of by code."""
        categories = feature.categories or []
        n_bins = len(self)
        unseen_bin = self.get_unseen_bin(encoding)
        bin_by_code = [self.bin_indices.get(category, unseen_bin) for category in categories]
        # A missing value has the code -1, which selects this last entry.
        bin_by_code.append(n_bins - 1)

        are_all_unseen = min(bin_by_code) >= len(self.bin_indices)
        if self.bin_indices and are_all_unseen:
            has_values = feature.values.max(initial=-1) >= 0
            example = next(iter(self.bin_indices))
            if has_values and isinstance(example, str) != isinstance(categories[0], str):
                raise ValueError(f"expected a category like {example!r}, got {categories[0]!r}")
        lookup = np.array(bin_by_code, dtype=np.min_scalar_type(n_bins))
        return BinnedColumn(lookup.take(feature.values), n_bins)

    def get_unseen_bin(self, encoding: InputEncoding) -> int:
        """Return the bin index for categories that are not in the training data."""
        return len(self) - 1 if encoding.unseen_is_missing else len(self.bin_indices)

    def describe_bins(self) -> list[_BinDescription]:
        """Return each bin's name, with NaN for its bounds."""
        names = [*map(str, self.bin_indices), "unseen", "missing"]
        return [(name, math.nan, math.nan) for name in names]


type Bins = Intervals | Categories


def find_intervals(
    feature: FeatureColumn, sample_indices: Array, max_bins: int, special: tuple[float, ...]
) -> tuple[Intervals, Array]:
    """Return the bins of a numeric `feature`, with edges from the rows in `sample_indices`.

    A frequent value is split from its quantile, so there may be more than `max_bins` intervals.
    The second result is each interval's quantile index, with shape (n_edges + 1,).
    """
    values = _sample_sorted_values(feature, sample_indices, special)
    # Each infinity that occurs gets a bin beyond the largest float.
    edge_below = [-_MAX_FLOAT] if -np.inf in values[:1] else []
    edge_above = [_MAX_FLOAT] if np.inf in values else []
    # NaN sorts last, so this drops it too.
    finite = values[values.searchsorted(-np.inf, side="right") : values.searchsorted(np.inf)]

    gaps, ends_quantile = _choose_gaps(finite, max_bins, isolate_zero=feature.rows is not None)
    lower_values = finite[gaps].tolist()
    upper_values = finite[gaps + 1].tolist()
    inner_edges = map(_find_shortest_decimal, lower_values, upper_values, strict=True)
    edges = np.array([*edge_below, *inner_edges, *edge_above])
    increments = [1] * len(edge_below) + ends_quantile.tolist() + [1] * len(edge_above)
    return Intervals(edges, special), np.cumsum([0, *increments])


def _sample_sorted_values(
    feature: FeatureColumn, sample_indices: Array, special: tuple[float, ...]
) -> Floats:
    """Return the sorted values for estimating edges, excluding the `special` codes.

    A sparse column ignores `sample_indices` and uses evenly spaced stored values plus `fill` once.
    """
    if feature.rows is None:
        values = feature.values[sample_indices]
    else:
        stride = 1 + len(feature.values) // EDGE_SAMPLE_SIZE
        stored = feature.values[::stride]
        values = np.append(stored, stored.dtype.type(feature.fill))
    if special:
        is_special = np.isin(values, np.array(special, dtype=values.dtype))
        values = values[~is_special]
    return np.sort(values).astype(np.float64, copy=False)


def _choose_gaps(values: Floats, max_bins: int, isolate_zero: bool) -> tuple[Array, Array]:
    """Return the edge indices and a quantile mask for the sorted, finite `values`.

    Both have shape (n_edges,). Index `i` is an edge between `values[i]` and `values[i + 1]`. The
    mask is True if that edge ends a quantile, and False if it only isolates a frequent value.
    """
    gaps = np.flatnonzero(values[1:] != values[:-1])
    if len(gaps) < max_bins:
        return gaps, np.ones(len(gaps), dtype=bool)

    # The quantiles are denser in the tails, where rare events are concentrated.
    angles = np.linspace(0, np.pi / 2, max_bins + 1)[1:-1]
    last = len(values) - 1
    ranks = np.sin(angles) ** 2 * last
    if isolate_zero:
        zero_rank = values.searchsorted(0)
        ranks = np.append(ranks, [zero_rank - 1, zero_rank])
    next_gaps = np.minimum(gaps.searchsorted(ranks), len(gaps) - 1)
    ends_quantile = np.zeros(len(gaps), dtype=bool)
    ends_quantile[next_gaps] = True

    frequencies = np.diff(np.concatenate([[-1], gaps, [last]]))
    is_frequent = frequencies >= _MIN_FREQUENT_COUNT
    is_edge = ends_quantile | is_frequent[:-1] | is_frequent[1:]
    return gaps[is_edge], ends_quantile[is_edge]


def _find_shortest_decimal(low: float, high: float) -> float:
    """Return the shortest decimal that lies between `low` and `high`, also in float32."""
    # Halving first avoids overflow.
    middle = low / 2 + high / 2
    half_gap = high / 2 - low / 2
    are_adjacent_integers = half_gap == 0.5 and low % 1 == 0
    if are_adjacent_integers and abs(low) < _MAX_MIDPOINT_INTEGER:
        return middle
    if not 0 < half_gap < _MAX_ROUNDED_GAP:
        return min(middle, math.nextafter(high, low))

    float32_error = _FLOAT32_ERROR * max(abs(low), abs(high))
    max_distance = max(half_gap - float32_error, half_gap / 2)
    decimals = -math.floor(math.log10(half_gap)) - 2
    edge = round(middle, decimals)
    while abs(edge - middle) >= max_distance:
        decimals += 1
        edge = round(middle, decimals)
    if edge >= high:
        # `low` and `high` are adjacent floats.
        return low
    # Adding zero turns -0.0 into 0.0.
    return edge + 0.0


class Characteristic(NamedTuple):
    """A feature's bins, and their points."""

    bins: Bins
    # In log-odds, with shape (n_bins,).
    points: Floats
    # Each bin's observation count, weight fraction and event rate, with shape (3, n_bins).
    bin_statistics: Floats

    def iter_table_rows(self, feature: str) -> Iterator[_TableRow]:
        """Yield a table row for each bin that has training rows or nonzero points."""
        sizes, fractions, rates = self.bin_statistics.tolist()
        # An unused feature has one bin for all rows, and an empty bin for missing values.
        is_unused = len(self.bins) == 2 and not self.points.any() and not fractions[-1]
        descriptions = [_ALL_ROWS] * 2 if is_unused else self.bins.describe_bins()
        by_bin = zip(descriptions, self.points.tolist(), sizes, fractions, rates, strict=True)
        for (name, lower, upper), points, size, fraction, rate in by_bin:
            if fraction > 0 or points:
                # The size is NaN in old pickles, which did not store it.
                n_observations = None if math.isnan(size) else round(size)
                yield feature, name, fraction, points, lower, upper, n_observations, rate

    def to_step_function(
        self, index: int, encoding: InputEncoding, categories: Names | None
    ) -> StepFunction:
        """Return the points as a step function. `categories` are the booster's, if it has any."""
        # Bin one example of each case, through the same code path as prediction.
        if categories is None:
            cuts = self._compute_thresholds(encoding)
            examples = FeatureColumn(np.append(cuts, [np.inf, np.nan]))
        else:
            cuts = None
            category_codes = np.append(np.arange(len(categories)), [-1, -1])
            examples = FeatureColumn(category_codes, list(categories))
        codes = self.bins.encode_column(examples, encoding).codes
        if categories is not None and isinstance(self.bins, Categories):
            # Case -2 is an unknown category, which has no code to use as an example.
            codes[-2] = self.bins.get_unseen_bin(encoding)
        # Divide each bin's weight fraction equally among its cases.
        fractions = self.bin_statistics[1][codes] / np.bincount(codes)[codes]
        return StepFunction(index, values=self.points[codes], fractions=fractions, cuts=cuts)

    def _compute_thresholds(self, encoding: InputEncoding) -> Floats:
        """Return the sorted thresholds at which the bin of a numeric column can change."""
        bins = self.bins
        dtype = np.dtype(encoding.precision)
        # Values that need a threshold on each side.
        isolated: list[Label] = [] if encoding.missing is None else [encoding.missing]
        if isinstance(bins, Intervals):
            cuts = [bins.cast_edges(dtype)]
            isolated.extend(bins.special)
        elif bins.are_codes:
            # A code covers every number from itself to just below the next integer.
            codes = np.array(list(bins.bin_indices), dtype=dtype)
            cuts = [_step_below(codes), _step_below(codes + 1)]
        else:
            cuts = []
            isolated.extend(bins.bin_indices)
        values = np.array(isolated, dtype=dtype)
        cuts += [_step_below(values), values]
        return np.unique(np.concatenate(cuts)).astype(np.float64)


def _step_below(values: Array) -> Array:
    """Return numbers slightly below `values` that stay below them when rounded to float32."""
    as_float32 = values.clip(-_MAX_FRACTIONAL_FLOAT32, _MAX_FRACTIONAL_FLOAT32).astype(np.float32)
    is_exact = as_float32 == values
    below = np.where(is_exact, np.nextafter(as_float32, -np.inf), np.nextafter(values, -np.inf))
    return np.where(values == 0, _BELOW_ZERO, below).astype(values.dtype)
