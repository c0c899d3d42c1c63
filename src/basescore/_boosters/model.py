"""The abstract interface to a trained model, which each adapter implements."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from basescore._input.column_names import check_names
from basescore._input.features import Features
from basescore._input.rows import Rows
from basescore._math.step_trees import Steps
from basescore._messages import format_values
from basescore._typing import (
    Array,
    ColumnCategories,
    Estimator,
    Floats,
    Intercept,
    Kwargs,
    Names,
    Numeric,
)

# Parameters that are passed by reference when a classifier is copied. The user reads results from
# the original callback objects, and a Dask client is a live connection.
BY_REFERENCE_PARAMS = ("callbacks", "client")


class UnexplainableError(ValueError):
    """Raised for a model whose scores cannot be decomposed into feature contributions."""


@dataclass(frozen=True)
class Model(ABC):
    """A library's trained Booster. Its methods take arrays and sparse matrices, not DataFrames."""

    booster: Any
    estimator: Estimator = None  # The fitted classifier that holds the Booster, if there is one.
    missing: float = np.nan  # The missing value sentinel in XGBoost's input.
    n_jobs: int | None = None  # The thread count for LightGBM's predictions.

    space_replacement: ClassVar[str] = " "  # The library's substitute for a space in a column name.
    absent_is_missing: ClassVar[bool] = False  # For the entries of a sparse matrix.

    def encode_features(self, X: Features, name: str = "X") -> Numeric:
        """Return `X` as the array or sparse matrix that this model's other methods take."""
        return X.to_numeric(name, missing=self.missing)

    def predict_with_offset(self, rows: Rows, rounds: int | None = None) -> Floats:
        """Return the raw scores of the encoded `rows`, plus their offset."""
        raw_scores = self.predict_raw(self.encode_features(rows.X), rounds)
        if rows.offset is None:
            return raw_scores
        return raw_scores + rows.offset

    def copy(self) -> Self:
        """Return the model of a deep copy of the classifier."""
        # deepcopy's memo maps the id of an object to its copy.
        memo = {}
        # Pickled, because LightGBM's `Booster.__deepcopy__` drops `best_iteration` and `params`.
        memo[id(self.booster)] = pickle.loads(pickle.dumps(self.booster))
        for name in BY_REFERENCE_PARAMS:
            value = getattr(self.estimator, name, None)
            memo[id(value)] = value
        return self.from_estimator(deepcopy(self.estimator, memo))

    def check_columns(self, X: Features) -> None:
        """Raise ValueError if the columns of `X` differ from the training columns."""
        if X.has_names:
            stored_names = [name.replace(" ", self.space_replacement) for name in X.column_names]
            check_names(stored_names, self.feature_names, "X, compared with the pretrained model,")
        n_features = len(self.gains)
        if X.shape[1] != n_features:
            raise ValueError(
                f"The pretrained model was trained on {n_features} columns, but X has "
                f"{X.shape[1]}. Use the same columns, or pass the model's scores as an Offset."
            )

    def check_categories_stored(self, categories: ColumnCategories) -> None:
        """Raise ValueError if the model file does not store `categories` by value."""
        stored = self.get_stored_categories(categories)
        for index, expected in categories.items():
            if expected and expected != stored.get(index):
                raise ValueError(
                    f"The model file cannot store the categories {format_values(expected)}, so "
                    "their codes would be mismatched. Convert them to strings or signed integers "
                    "and refit, or serve this estimator without exporting it."
                )

    def match_categories(self, input_categories: ColumnCategories) -> ColumnCategories:
        """Return the categories with which to encode a DataFrame that has `input_categories`."""
        return self.get_stored_categories(input_categories)

    def set_background(self, X: Features) -> None:  # noqa: B027
        """Make the rows of `X` the reference of SHAP values, in place, if that is a row count.

        XGBoost's reference is weighted by the Hessian, which sampling the majority hardly changes.
        """

    def migrate_missing_code(self) -> None:  # noqa: B027
        """Make a loaded model treat the category whose code is `missing` as missing, in place.

        This was the behavior of basescore up to 0.4.0, and of XGBoost up to 3.4.
        """

    @staticmethod
    @contextmanager
    def lock_thread_count(estimator: Estimator, is_fit: bool) -> Iterator[Kwargs]:
        """Yield parameters that make an unwrapped `estimator` safe to call concurrently."""
        yield {}

    @staticmethod
    def can_store(categories: Names) -> bool:
        """Return True if the library's model file can store `categories`."""
        return all(isinstance(category, str | int | float) for category in categories)

    @classmethod
    @abstractmethod
    def from_estimator(cls, estimator: Estimator) -> Self:
        """Return the model of the fitted classifier `estimator`."""

    @property
    @abstractmethod
    def is_binary(self) -> bool:
        """Whether this is a classifier with one score."""

    @property
    @abstractmethod
    def n_iter(self) -> int:
        """The number of rounds that the model predicts with."""

    @property
    def cuda_ordinal(self) -> int | None:
        """The index of the GPU whose arrays `predict_raw` takes, or None for host arrays only."""
        return None

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the training columns, if they had any."""
        return None

    @property
    @abstractmethod
    def gains(self) -> Floats:
        """The total gain of each feature's splits."""

    def get_stored_categories(self, columns: Iterable[int]) -> ColumnCategories:
        """Return the stored categories. `columns` are the indices of X's categorical columns."""
        return {}

    @abstractmethod
    def predict_raw(self, X: Numeric, rounds: int | None = None) -> Floats:
        """Return the raw scores after `rounds` rounds, or at the best iteration if it is None."""

    @abstractmethod
    def compute_contributions(self, X: Numeric) -> list[Numeric]:
        """Return each score's SHAP values, of shape (n, n_features + 1), and sparse if X is."""

    @abstractmethod
    def rescale_scores(self, factor: float, intercept: Intercept) -> None:
        """Multiply the raw scores by `factor` and add `intercept`, in place."""

    @abstractmethod
    def drop_class_weights(self) -> None:
        """Remove the class weights in place. A refit with them would undo a calibration."""

    @abstractmethod
    def staged_predict_raw(self, X: Numeric) -> Iterator[Floats]:
        """Yield the raw scores after each round."""

    @abstractmethod
    def truncate_rounds(self, rounds: int) -> None:
        """Limit predictions to the first `rounds` rounds, in place."""

    @abstractmethod
    def export_booster(self) -> Self:
        """Return a copy, truncated at the best iteration, whose raw scores are log-odds."""

    @abstractmethod
    def prepend_steps(
        self,
        steps: Steps,
        intercept: float,
        hessian: float,
        categories: ColumnCategories,
        extra_categories: ColumnCategories,
    ) -> Any:
        """Return a Booster with `intercept` and one tree per step function prepended.

        `categories` are the training data's, and `extra_categories` those that `steps` uses.
        """

    @abstractmethod
    def prepend_model(
        self,
        pretrained: Self,
        slope: float,
        categories: ColumnCategories,
        extra_categories: ColumnCategories,
    ) -> Any:
        """Return a Booster with the trees of `pretrained`, multiplied by `slope`, prepended.

        `categories` are this model's, and `extra_categories` those of `pretrained`.
        """

    @abstractmethod
    def to_classifier(self, booster: Any, classes: Array) -> Estimator:
        """Return a classifier with this model's parameters, `booster` and the labels `classes`."""


def merge_categories(first: ColumnCategories, second: ColumnCategories) -> ColumnCategories:
    """Return each column's categories in `first`, with codes preserved, then those in `second`."""
    merged = {}
    for index, categories in first.items():
        combined = [*categories, *second.get(index, ())]
        # A dict removes duplicates and preserves the order.
        merged[index] = list(dict.fromkeys(combined))
    return merged


def check_intercept(intercept: ArrayLike, n_scores: int) -> Floats:
    """Return `intercept` broadcast to (n_scores,). Raise ValueError if invalid or not finite."""
    values = np.asarray(intercept, dtype=np.float64)
    has_valid_shape = values.ndim == 0 or values.shape == (n_scores,)
    if not has_valid_shape or not np.isfinite(values).all():
        raise ValueError(
            f"c must be a finite number, or one for each of the model's {n_scores} scores, "
            f"not {intercept!r}."
        )
    return np.full(n_scores, values)
