"""A binned additive logistic model, fast enough to be a booster's init model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from basescore._input.column_names import check_columns, get_recorded_labels, record_columns
from basescore._input.devices import DeviceClassifierMixin
from basescore._input.feature_constraints import FeatureConstraints
from basescore._input.features import Features
from basescore._input.rows import Rows, read_rows
from basescore._log_odds import to_labels, to_proba
from basescore._messages import format_values
from basescore._pickling import Versioned
from basescore._plots import draw_points
from basescore._scorecard.bins import BinnedColumn, Bins, Characteristic, Intervals
from basescore._scorecard.fitting import fit_scorecard, parse_feature_constraints
from basescore._solver import solve_rate_shift
from basescore._table import Table
from basescore._typing import Array, Floats, Matrix, Numeric

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A numeric feature's bin indices must fit in one byte.
_MAX_BINS = 250
_HEADINGS = ("feature", "bin", "share", "points", "lower", "upper", "rows", "event_rate")
# The default number of features in `plot`.
_N_PLOTTED_FEATURES = 9


class ScorecardInitEstimator(Versioned, DeviceClassifierMixin, BaseEstimator):
    """A scorecard: each feature is cut into bins, and a row's log-odds is the sum of their points.

    As the `init` of an `InitScoreClassifier` it learns, in a few passes, the main effects on which
    a booster would spend most of its early rounds. It accepts numbers, missing values,
    infinities, categories and sparse matrices without preprocessing, and tunes its regularization.

    As an `init` it also applies the booster's constraints, categories, missing code and excluded
    features, so set those only on the booster.

    Parameters
    ----------
    max_bins : int, default=20
        The maximum number of bins per numeric feature, from 2 to 250.
    shrinkage : "auto" or float, default="auto"
        A factor in (0, 1] on all points. As an `init`, it is stored in `init_slope_` and the
        points are not scaled. "auto" is 1 for a standalone scorecard. For an `init`, it decreases
        with the strength of feature interactions.
    monotonic_cst : array-like of shape (n_features,) or dict, optional
        1 for non-decreasing points, -1 for non-increasing points, and 0 for no constraint.
        A dict gives these by column name. The points for a missing value are unconstrained.
    categorical_features : array-like of bool, int or str, optional
        Numeric columns to treat as categories, as a mask, by index or by name. Text and
        categorical columns of a frame always are.
    missing_values : float or list of float, optional
        Codes in numeric columns. A single number maps to the NaN bin. Each number in a list gets
        its own bin. Monotone constraints do not apply to these codes.

    Attributes
    ----------
    intercept_ : float
        The log-odds of a row with no points.
    points_ : list of ndarray
        The log-odds points of each feature's bins, with a mean of zero over the training rows.
        `table` names the bins.
    shrinkage_ : float
        The factor that `points_` include.
    classes_ : ndarray of shape (2,)
        The sorted labels. Points count towards `classes_[1]`.

    Examples
    --------
    >>> X, y = [[0], [1]] * 100, [0, 1] * 80 + [1, 0] * 20
    >>> ScorecardInitEstimator().fit(X, y).table()
    feature              bin  share  points  lower  upper  rows  event_rate
    x0           (-inf, 0.5]  0.500  -1.361   -inf    0.5   100       0.200
    x0            (0.5, inf]  0.500   1.361    0.5    inf   100       0.800
    (intercept)          all  1.000   0.000                 200       0.500
    """

    __metadata_request__fit: ClassVar = {"sample_weight": True}
    __metadata_request__score: ClassVar = {"sample_weight": True}

    def __init__(
        self,
        *,
        max_bins: int = 20,
        shrinkage: float | str = "auto",
        monotonic_cst: ArrayLike | Mapping[str, int] | None = None,
        categorical_features: ArrayLike | None = None,
        missing_values: ArrayLike | None = None,
    ) -> None:
        self.max_bins = max_bins
        self.shrinkage = shrinkage
        self.monotonic_cst = monotonic_cst
        self.categorical_features = categorical_features
        self.missing_values = missing_values

    def fit(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Bin the features and fit their points.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Numbers, which may be missing or infinite. A frame may also hold text and categories.
        y : array-like of shape (n_samples,)
            Two labels of any type.
        sample_weight : array-like of shape (n_samples,), optional
            Finite, non-negative weights. In a table of (unique row, label, count) they are
            frequency weights. Otherwise only their ratios matter.

        Returns
        -------
        self
        """
        rows = read_rows(Features(X).to_table(), y, sample_weight)
        self._fit(rows)
        return self

    def decision_function(self, X: Matrix) -> Floats:
        """Return the log-odds of `classes_[1]`.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The training columns, in their order.

        Returns
        -------
        ndarray of shape (n_samples,)
            `intercept_` plus each row's points.
        """
        return self._predict_log_odds(Features(X))

    def predict_proba(self, X: Matrix) -> Floats:
        """Return the probability of each class.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The training columns, in their order.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The columns follow `classes_`.
        """
        return to_proba(self.decision_function(X), self.classes_)

    def predict(self, X: Matrix) -> Array:
        """Return the most probable label of each row.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The training columns, in their order.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        return to_labels(self.decision_function(X), self.classes_)

    def contributions(self, X: Matrix) -> Numeric:
        """Split each row's log-odds among the features.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The training columns, in their order.

        Returns
        -------
        ndarray or sparse matrix of shape (n_samples, n_features + 1)
            Each feature's points, and `intercept_` in a last column. It is sparse if X is.
        """
        table = check_columns(self, Features(X).to_table())
        n_rows = table.shape[0]
        # Only the features that have points get a column here. Each column is contiguous.
        points = np.zeros((n_rows, len(self._used_features)), order="F")
        for output_index, (index, column) in enumerate(self._iter_binned_columns(table)):
            common_points = column.add_points(self.points_[index], points[:, output_index])
            points[:, output_index] += common_points

        if table.is_sparse:
            csr = sparse.csr_array(points)
            indices = np.array(self._used_features, dtype=np.intp)[csr.indices]
            contributions = sparse.csr_array((csr.data, indices, csr.indptr), shape=table.shape)
        else:
            contributions = np.zeros(table.shape)
            contributions[:, self._used_features] = points
        return Features(X).stack_contributions(contributions, np.full(n_rows, self.intercept_))

    def table(
        self,
        *,
        pdo: float | None = None,
        base_points: float | None = None,
        base_odds: float | None = None,
    ) -> Table:
        """Return the scorecard as a table, with a row for each bin and a last for the intercept.

        Parameters
        ----------
        pdo, base_points, base_odds : float, optional
            Give all three for scaled points, where more is safer. A total of `base_points` means
            odds of `base_odds` to 1 against `classes_[1]`, and each `pdo` more doubles those odds.
            By default the points are the log-odds of `classes_[1]`.

        Returns
        -------
        Table
            A dict of columns, which `pandas.DataFrame` takes. `share` and `event_rate` are
            weighted, and `rows` is not. A numeric bin holds `lower < x <= upper`, excluding special
            codes. A bin that is not listed has no points.
        """
        check_is_fitted(self)
        factor, base = _compute_points_scale(pdo=pdo, base_points=base_points, base_odds=base_odds)
        table_rows: list[tuple[Any, ...]] = []
        for index in range(self.n_features_in_):
            table_rows.extend(self._iter_table_rows(index, factor))

        # Every feature's bins cover all rows. The counts are NaN in old pickles.
        rows_by_bin, _, _ = self._bin_statistics[0]
        total = rows_by_bin.sum()
        n_rows = None if np.isnan(total) else round(total)
        points = base + factor * self.intercept_
        rate = self._training_event_rate
        table_rows.append(("(intercept)", "all", 1.0, points, np.nan, np.nan, n_rows, rate))
        return Table(_HEADINGS, table_rows, exact=("lower", "upper"))

    def total_points(
        self, X: Matrix, *, pdo: float, base_points: float, base_odds: float
    ) -> Floats:
        """Return each row's total on the scale of `table`, which documents the parameters."""
        factor, base = _compute_points_scale(pdo=pdo, base_points=base_points, base_odds=base_odds)
        return base + factor * self.decision_function(X)

    def plot(
        self,
        features: Sequence[str] | None = None,
        *,
        pdo: float | None = None,
        base_points: float | None = None,
        base_odds: float | None = None,
    ) -> Figure:
        """Draw the points of the named features, or of the nine strongest, scaled as in `table`."""
        check_is_fitted(self)
        factor, _ = _compute_points_scale(pdo=pdo, base_points=base_points, base_odds=base_odds)
        names = [self._get_feature_name(index) for index in range(self.n_features_in_)]
        if features is None:
            sorted_indices = np.argsort(self._compute_variances())[::-1]
            features = [names[index] for index in sorted_indices[:_N_PLOTTED_FEATURES]]
        elif isinstance(features, str):
            features = [features]
        else:
            features = list(features)
        if not features or not set(features).issubset(names):
            raise ValueError(
                f"features must name some of {format_values(names)}, not {features!r}."
            )

        rows_by_feature = {}
        numeric_features = set()
        for name in features:
            index = names.index(name)
            rows_by_feature[name] = self._iter_table_rows(index, factor)
            if isinstance(self._bins[index], Intervals):
                numeric_features.add(name)
        # Scaled points decrease as the log-odds increase.
        return draw_points(rows_by_feature, numeric_features, is_scaled=factor < 0)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _parse_constraints(self, X: Features) -> FeatureConstraints:
        """Return the constraints that this estimator's parameters set on the columns of `X`."""
        return parse_feature_constraints(
            self.monotonic_cst, self.categorical_features, self.missing_values, X
        )

    def _check_params(self) -> None:
        is_integer = isinstance(self.max_bins, int | Integral)
        if not (is_integer and 2 <= self.max_bins <= _MAX_BINS):
            raise ValueError(
                f"max_bins must be an integer from 2 to {_MAX_BINS}, not {self.max_bins!r}."
            )
        is_fraction = isinstance(self.shrinkage, Real) and 0 < float(self.shrinkage) <= 1
        if not is_fraction and self.shrinkage != "auto":
            raise ValueError(f"shrinkage must be 'auto' or in (0, 1], not {self.shrinkage!r}.")

    def _fit(
        self, rows: Rows, booster_constraints: FeatureConstraints | None = None
    ) -> tuple[Floats, float]:
        """Fit standalone, or as an init model if `booster_constraints` is given.

        `rows.X` must come from `to_table`. Return the log-odds of `rows` and the shrinkage. The
        points and log-odds of an init model exclude the shrinkage, which the caller applies.
        """
        is_init = booster_constraints is not None
        constraints = self._parse_constraints(rows.X)
        if booster_constraints is not None:
            constraints = constraints.merge(booster_constraints, rows.X.column_names)
        self._check_params()
        rate = _compute_event_rate(rows)

        encoded = replace(rows, X=constraints.encoding.cast_table(rows.X))
        characteristics, scores, backfit = fit_scorecard(encoded, constraints, self.max_bins)
        if self.shrinkage != "auto":
            shrinkage = float(self.shrinkage)
        elif is_init:
            shrinkage = float(backfit.estimate_shrinkage())
        else:
            shrinkage = 1.0
        self.shrinkage_ = 1.0 if is_init else shrinkage

        self._store_points(characteristics, encoded, rate)
        scores = self.shrinkage_ * scores
        self.intercept_ = solve_rate_shift(scores, rows.weights, rate)
        self._used_features = list(characteristics)
        self._encoding = constraints.encoding
        self.classes_ = rows.classes
        record_columns(self, rows.X)
        return scores + self.intercept_, shrinkage

    def _store_points(
        self, characteristics: Mapping[int, Characteristic], rows: Rows, rate: float
    ) -> None:
        """Set `_bins`, `points_` and `_bin_statistics`, each with one entry per column of X."""
        # An unused feature has one bin for all rows, and an empty bin for missing values.
        # All unused features reference the same objects, which keeps a wide model small.
        n_features = rows.X.shape[1]
        unused_statistics = np.array([[rows.count_classes().sum(), 0], [1, 0], [rate, np.nan]])
        self._bins: list[Bins] = [Intervals(np.empty(0))] * n_features
        self.points_: list[Floats] = [np.zeros(2)] * n_features
        self._bin_statistics: list[Floats] = [unused_statistics] * n_features
        for index, (bins, points, bin_statistics) in characteristics.items():
            self._bins[index] = bins
            self.points_[index] = self.shrinkage_ * points
            self._bin_statistics[index] = bin_statistics

    def _predict_log_odds(self, X: Features) -> Floats:
        """Return the log-odds of `classes_[1]`, of shape (n_rows,)."""
        X = check_columns(self, X.to_table())
        scores = np.zeros(X.shape[0])
        common_points = self.intercept_
        for index, column in self._iter_binned_columns(X):
            common_points += column.add_points(self.points_[index], scores)
        return np.asarray(scores + common_points)

    def _compute_variances(self) -> Floats:
        """Return the variance of each feature's points over the training rows."""
        variances = np.zeros(self.n_features_in_)
        for index in self._used_features:
            fractions = self._bin_statistics[index][1]
            # The points have a mean of zero.
            variances[index] = fractions @ self.points_[index] ** 2
        return variances

    @property
    def _training_event_rate(self) -> float:
        """The weighted event rate of the training rows, from the first feature's statistics."""
        bin_statistics = self._bin_statistics[0]
        has_weight = bin_statistics[1] > 0
        fractions, rates = bin_statistics[1:, has_weight]
        return float(fractions @ rates)

    def _get_characteristic(
        self, index: int, factor: float, intercept: float = 0.0
    ) -> Characteristic:
        """Return the feature at `index`, with the points `factor * (points + intercept)`."""
        # Adding zero turns -0.0 into 0.0.
        points = 0.0 + factor * (self.points_[index] + intercept)
        return Characteristic(self._bins[index], points, self._bin_statistics[index])

    def _iter_binned_columns(self, X: Features) -> Iterator[tuple[int, BinnedColumn]]:
        """Yield the index and the binned column of each feature that has points."""
        table = self._encoding.cast_table(X)
        for index, feature in self._encoding.iter_columns(table, self._used_features):
            try:
                column = self._bins[index].encode_column(feature, self._encoding)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"Column {self._get_feature_name(index)!r} has changed type since `fit` "
                    f"({error}). Convert it to its training dtype."
                ) from error
            yield index, column

    def _get_feature_name(self, index: int) -> str:
        """Return the label of column `index`, or "x0", "x1" and so on for an unnamed column."""
        labels = get_recorded_labels(self)
        if labels is None or labels[index] == index:
            return f"x{index}"
        return str(labels[index])

    def _iter_table_rows(self, index: int, factor: float) -> Iterator[tuple[Any, ...]]:
        """Return the `table` rows of the feature at `index`, with points multiplied by `factor`."""
        name = self._get_feature_name(index)
        return self._get_characteristic(index, factor).iter_table_rows(name)


def _compute_event_rate(rows: Rows) -> float:
    """Return the weighted event rate. Raise ValueError unless exactly two classes have weight."""
    n_classes = len(rows.classes)
    if n_classes > 2:
        raise ValueError(f"Only binary classification is supported, not {n_classes} classes.")
    totals = rows.sum_class_weights()
    if np.count_nonzero(totals) < 2:
        raise ValueError("A scorecard needs two classes with nonzero weight, but y has one class.")
    return float(totals[1] / totals.sum())


def _compute_points_scale(
    *, pdo: float | None, base_points: float | None, base_odds: float | None
) -> tuple[float, float]:
    """Return `factor` and `base`, such that a total in points is `base + factor * log_odds`."""
    if pdo is None and base_points is None and base_odds is None:
        return 1.0, 0.0
    pdo = _to_float_or_nan(pdo)
    base_points = _to_float_or_nan(base_points)
    base_odds = _to_float_or_nan(base_odds)
    are_finite = all(math.isfinite(value) for value in (pdo, base_points, base_odds))
    if not (are_finite and pdo > 0 and base_odds > 0):
        raise ValueError(
            "Scaled points need all of pdo, base_points and base_odds, with pdo > 0 and "
            "base_odds > 0. For example: pdo=20, base_points=600, base_odds=50."
        )
    factor = -pdo / math.log(2)
    base = base_points - pdo * math.log2(base_odds)
    return factor, base


def _to_float_or_nan(value: object) -> float:
    return float(value) if isinstance(value, Real) else math.nan
