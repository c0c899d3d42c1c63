"""An init score that is read from a column of X."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import logit
from sklearn.base import BaseEstimator, clone

from basescore._boosters.settings import BoosterSettings
from basescore._init_scores import checks
from basescore._init_scores.base import FittedPerSampleInitAndScores, PerSampleInitScore
from basescore._input.columns import NumericColumn
from basescore._input.feature_constraints import find_column_index
from basescore._input.features import Features
from basescore._input.rows import Rows
from basescore._input.splits import Splitter
from basescore._math.loss import Loss
from basescore._messages import format_values, warn
from basescore._pickling import Versioned
from basescore._typing import Floats, Numeric

_SCALES = ("log_odds", "probability", "score")
# In log-odds per standard deviation. Only a score that separates the classes reaches it.
_MAX_SLOPE = 16.0
# In log-odds. A larger mean is subtracted, or XGBoost's float32 intercept would have to cancel it.
_MAX_UNCENTERED_MEAN = 100.0
# A value is an outlier if it is this many interquartile ranges beyond the nearer quartile.
_OUTLIER_IQRS = 5


class Offset(Versioned, BaseEstimator):
    """Start each row from a score that one column of X holds, such as a bureau score.

    Because the score is a column, it reaches every fold, scorer and prediction with its row. The
    booster does not use it as a feature. It must be passed untransformed.

    Parameters
    ----------
    column : str or int
        The column's name, or its index in X.
    scale : {"log_odds", "probability", "score"}, default="log_odds"
        What the column holds: the log-odds or the probability of `classes_[1]`, or any score that
        is linear in the log-odds. A score's slope, of either sign, is fitted as `init_slope_`.
    check : bool, default=True
        Raise ValueError if the column is clearly worse than a constant on the training rows.

    Examples
    --------
    >>> Offset("bureau_pd", scale="probability")
    Offset(column='bureau_pd', scale='probability')
    """

    def __init__(self, column: str | int, *, scale: str = "log_odds", check: bool = True) -> None:
        self.column = column
        self.scale = scale
        self.check = check


@dataclass(frozen=True)
class OffsetInit(PerSampleInitScore):
    """A column of X as the init score. That column is not passed to the booster."""

    column_index: int = 0
    bounds: checks.Bounds = checks.MAX_BOUNDS
    missing: float | None = None  # The booster's code for a missing value.
    center: float = 0.0  # Subtracted from the column's values.
    # The training rows' mean after that subtraction. None for a stored model that lacks it.
    mean: float | None = None

    kind = "offset"
    # It reads none of the booster's features.
    satisfies_constraints = True

    def configure_booster(
        self, settings: BoosterSettings, X: Features, n_classes: int
    ) -> BoosterSettings:
        settings = super().configure_booster(settings, X, n_classes)
        return settings.drop_column(_find_offset_column(self.init, X), X.shape[1])

    def fit_scores(
        self, rows: Rows, loss: Loss, settings: BoosterSettings, splitter: Splitter
    ) -> FittedPerSampleInitAndScores:
        rows = rows.apply_inverse_sampling_weights()
        index = _find_offset_column(self.init, rows.X)
        booster_names = rows.X.column_names[:index] + rows.X.column_names[index + 1 :]
        missing = settings.get_feature_constraints(booster_names).encoding.missing
        init_score = replace(self, init=clone(self.init), column_index=index, missing=missing)

        scores = init_score._read_scores(rows.X)
        is_score = self.init.scale == "score"
        if is_score:
            slope = _fit_slope(scores, loss)
            bounds = checks.MAX_BOUNDS
        else:
            slope = 1.0
            bounds = checks.find_bounds(scores, rows, is_pretrained=True)
            scores = checks.replace_infinite(scores, bounds)
        if self.init.check:
            _check_column(self.init, scores, rows)

        mean = float(np.average(scores, weights=rows.weights))
        needs_centering = is_score and abs(slope * mean) > _MAX_UNCENTERED_MEAN
        center = mean if needs_centering else 0.0
        fitted = replace(init_score, slope=slope, bounds=bounds, center=center, mean=mean - center)
        return fitted, slope * (scores - center)

    def predict_log_odds(self, X: Features) -> Floats:
        values = checks.replace_infinite(self._read_scores(X), self.bounds)
        return self.slope * (values - self.center)

    def compute_contributions(self, X: Features) -> Numeric | None:
        if self.mean is None:
            return None
        contributions = self.predict_log_odds(X) - self.slope * self.mean
        # Each row has one entry, in the offset's column.
        n_rows = len(contributions)
        indices = np.full(n_rows, self.column_index)
        indptr = np.arange(n_rows + 1)
        return sparse.csr_array((contributions, indices, indptr), shape=X.shape)

    def select_booster_columns(self, X: Features) -> Features:
        return X.drop_column(self.column_index)

    def insert_offset_column(self, feature_values: Numeric) -> Numeric:
        if not sparse.issparse(feature_values):
            return np.insert(feature_values, self.column_index, values=0, axis=-1)
        n_rows, n_columns = feature_values.shape
        csr = sparse.csr_array(feature_values)
        # Column indices at or after the offset's increase by one.
        indices = csr.indices + (csr.indices >= self.column_index)
        return sparse.csr_array((csr.data, indices, csr.indptr), shape=(n_rows, n_columns + 1))

    def _read_scores(self, X: Features) -> Floats:
        """Return the offset column. Probabilities become log-odds, infinite at 0 and 1."""
        column = NumericColumn(
            X.get_column(self.column_index), f"The offset column {self.init.column!r}"
        )
        has_missing_code = self.missing is not None and (column[:] == self.missing).any()
        if has_missing_code:
            raise ValueError(
                f"{column.name} holds {self.missing:g}, which is the booster's code for a missing "
                "value. Every row needs an offset, so fill these in."
            )
        if self.init.scale != "probability":
            return column.get_finite()
        remedy = "Pass the column through untransformed, or use scale='log_odds' or 'score'."
        return np.asarray(logit(column.get_probabilities(remedy=remedy)))


def _find_offset_column(offset: Offset, X: Features) -> int:
    """Return the index of `offset.column` in `X`. Raise ValueError if `offset` is invalid."""
    if offset.scale not in _SCALES:
        raise ValueError(f"scale must be one of {format_values(_SCALES)}, not {offset.scale!r}.")
    n_columns = X.shape[1]
    names = X.column_names if X.has_names else [""] * n_columns
    index = find_column_index(offset.column, names, "Offset")
    if index is not None:
        return index

    if X.has_names and names:
        # Likely matches first: a ColumnTransformer puts a prefix on each name.
        sorted_names = sorted(names, key=lambda name: str(offset.column) not in name)
        columns = f"the columns {format_values(sorted_names)}"
    else:
        columns = f"{n_columns} unnamed columns"
    raise ValueError(
        f"The offset column {offset.column!r} is not in X, which has {columns}. After a "
        "ColumnTransformer, pass the column through, with verbose_feature_names_out=False and "
        "set_output(transform='pandas')."
    )


def _fit_slope(scores: Floats, loss: Loss) -> float:
    """Return the slope, of either sign, that converts `scores` to log-odds."""
    if np.ptp(scores) == 0:
        return 0.0
    std = scores.std()
    standardized = (scores - scores.mean()) / std / loss.scale
    slope = loss.fit_slope(standardized, high=_MAX_SLOPE)
    if slope == 0:
        # The search covers only positive slopes, so try the other direction.
        slope = -loss.fit_slope(-standardized, high=_MAX_SLOPE)
    return slope / float(std)


def _check_column(offset: Offset, scores: Floats, rows: Rows) -> None:
    """Raise ValueError if `scores` are worse than a constant, and warn of a suspect `scale`."""
    causes = _diagnose_column(offset, scores, rows)
    if causes is not None:
        raise ValueError(
            f"The offset column {offset.column!r}, with scores from {scores.min():g} to "
            f"{scores.max():g}, is clearly worse than a constant on the training rows. {causes} "
            "To use it anyway, set check=False."
        )
    may_be_probabilities = offset.scale == "log_odds" and 0 <= scores.min() < scores.max() <= 1
    if may_be_probabilities:
        warn(
            f"The offset column {offset.column!r} is read as log-odds, but all its values lie in "
            "[0, 1]. If they are probabilities, use scale='probability'. If not, set check=False."
        )


def _diagnose_column(offset: Offset, scores: Floats, rows: Rows) -> str | None:
    """Return the likely causes if `scores` are clearly worse than a constant, else None."""
    if offset.scale == "score":
        has_outliers = _has_harmful_outliers(scores, rows)
        return "It may hold a code for missing values." if has_outliers else None
    if not checks.is_worse_than_constant(scores, rows):
        return None

    scale = offset.scale.replace("_", "-")
    requirement = f"It must hold the {scale} of {rows.classes.item(1)!r}."
    if checks.is_reversed(scores, rows):
        return (
            f"{requirement} It is inverted. Pass y as a boolean that is True for the event, "
            "or use scale='score'."
        )
    return (
        f"{requirement} It may be in percent, a grade or points, which need scale='probability' or "
        "scale='score', or it may hold a code for missing values."
    )


def _has_harmful_outliers(scores: Floats, rows: Rows) -> bool:
    """Return True if a few outliers in `scores` would shrink the fitted slope toward zero.

    The test is whether the slope fitted without the outliers is worse than a constant on all rows.
    """
    lower_quartile, upper_quartile = np.quantile(scores, [0.25, 0.75])
    if lower_quartile == upper_quartile:
        return False
    margin = _OUTLIER_IQRS * (upper_quartile - lower_quartile)
    is_inlier = scores == scores.clip(lower_quartile - margin, upper_quartile + margin)
    if is_inlier.all():
        return False
    inliers = rows.select(is_inlier)
    if not inliers.sum_class_weights().all():
        return False
    slope = _fit_slope(scores[is_inlier], Loss(inliers.y, inliers.weights))
    return checks.is_worse_than_constant(slope * scores, rows)
