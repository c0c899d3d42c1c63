"""A trained `lightgbm.Booster`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any, Self

import lightgbm as lgb
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from basescore._boosters.lightgbm import threads
from basescore._boosters.lightgbm.internals import build_classifier
from basescore._boosters.lightgbm.model_file import LightGBMModelFile, build_tree
from basescore._boosters.lightgbm.params import Params
from basescore._boosters.model import Model, UnexplainableError, merge_categories
from basescore._input.features import Features
from basescore._math.step_trees import Steps
from basescore._typing import Array, ColumnCategories, Estimator, Floats, Intercept, Kwargs, Numeric


def convert_input(X: Numeric) -> Numeric:
    """Return `X` as an array or sparse matrix that LightGBM accepts without a warning."""
    if sparse.issparse(X):
        # LightGBM converts any other sparse type, with a warning.
        return sparse.csr_matrix(X)
    if isinstance(X, np.ndarray) and X.dtype.kind == "f":
        return X
    return check_array(X, ensure_all_finite=False)


def capture_predictions(evaluate: Callable[..., object]) -> Floats:
    """Return the probabilities that `evaluate`, a Booster's `eval_train` or `eval_valid`, scores.

    LightGBM updates them during training, but passes them only to a custom metric.
    """
    captured = []

    def capture_proba(proba: Floats, _: lgb.Dataset) -> tuple[str, float, bool]:
        captured.append(proba)
        return "", 0.0, False

    evaluate(capture_proba)
    return captured[0]


class LightGBMModel(Model):
    """A `lightgbm.Booster`."""

    booster: lgb.Booster
    space_replacement = "_"

    @classmethod
    def from_estimator(cls, estimator: Estimator) -> Self:
        n_jobs = Params(vars(estimator)).get_value("num_threads")
        return cls(estimator.booster_, estimator, n_jobs=n_jobs)

    @staticmethod
    @contextmanager
    def lock_thread_count(estimator: Estimator, is_fit: bool) -> Iterator[Kwargs]:
        params = Params(vars(estimator))
        requested_threads = threads.resolve_thread_count(params.get_value("num_threads"))
        lock_threads = threads.lock_for_fit if is_fit else threads.lock_for_prediction
        with lock_threads(requested_threads) as n_threads:
            yield threads.get_thread_params(params, requested_threads, n_threads)

    @property
    def is_binary(self) -> bool:
        header = LightGBMModelFile.from_booster(self.booster, rounds=1).header
        # The header omits a custom objective.
        objective = header.get("objective", "custom").split()[0]
        return header["num_class"] == "1" and objective in ("binary", "cross_entropy", "custom")

    @property
    def n_iter(self) -> int:
        if self.booster.best_iteration > 0:
            return self.booster.best_iteration
        return self.booster.current_iteration()

    @property
    def feature_names(self) -> list[str] | None:
        names = self.booster.feature_name()
        default_names = [f"Column_{index}" for index in range(len(names))]
        if names == default_names:
            return None
        return names

    @property
    def gains(self) -> Floats:
        return np.asarray(self.booster.feature_importance("gain"))

    def get_stored_categories(self, columns: Iterable[int]) -> ColumnCategories:
        # The file stores each categorical column's categories, but not the column indices.
        stored = self.booster.pandas_categorical or []
        columns = list(columns)
        if len(stored) != len(columns):
            raise ValueError(
                f"The pretrained model has {len(stored)} categorical columns, but X has "
                f"{len(columns)}, so values could be misread as codes. Use the training dtypes."
            )
        return dict(zip(columns, stored, strict=True))

    def predict_raw(self, X: Numeric, rounds: int | None = None) -> Floats:
        return np.asarray(self._predict(X, raw_score=True, num_iteration=rounds))

    def compute_contributions(self, X: Numeric) -> list[Numeric]:
        # Reading the trees is slow, so check the parameters first. A loaded model may lack them.
        params = Params(self.booster.params)
        may_be_linear = not params or params.get_bool("linear_tree")
        if may_be_linear and LightGBMModelFile.from_booster(self.booster).is_linear:
            raise UnexplainableError(
                "LightGBM has no feature contributions for linear_tree=True. "
                "Train without it, or use a model-agnostic explainer."
            )
        values = self._predict(X, pred_contrib=True)
        if isinstance(values, np.ndarray):
            # Dense output concatenates the classes along the columns.
            return np.hsplit(values, self.booster.num_model_per_iteration())
        if isinstance(values, list):
            # Sparse output has one matrix per class.
            return values
        return [values]

    def rescale_scores(self, factor: float, intercept: Intercept) -> None:
        model_file = LightGBMModelFile.from_booster(self.booster)
        model_file.scale_scores(factor)
        model_file.add_intercept(intercept)
        self.booster.model_from_string(str(model_file))

    def set_background(self, X: Features) -> None:
        leaves = self._predict(self.encode_features(X), pred_leaf=True, num_iteration=-1)
        model_file = LightGBMModelFile.from_booster(self.booster)
        model_file.set_row_counts(np.reshape(leaves, (X.shape[0], -1)))
        self.booster.model_from_string(str(model_file))

    def drop_class_weights(self) -> None:
        params = Params(self.booster.params)
        if params.get_float("scale_pos_weight", 1) == 1 and not params.get_bool("is_unbalance"):
            return
        model_file = LightGBMModelFile.from_booster(self.booster)
        model_file.set_parameter("scale_pos_weight", "1")
        model_file.set_parameter("is_unbalance", "0")
        self.booster.model_from_string(str(model_file))
        self.booster.params = params.drop("scale_pos_weight", "is_unbalance")

    def staged_predict_raw(self, X: Numeric) -> Iterator[Floats]:
        # A cumulative sum, so that each round's trees are evaluated only once.
        increments = (
            self._predict(X, raw_score=True, start_iteration=index, num_iteration=1)
            for index in range(self.n_iter)
        )
        return accumulate(increments)

    def truncate_rounds(self, rounds: int) -> None:
        truncated = self.booster.model_to_string(num_iteration=rounds)
        self.booster.model_from_string(truncated)
        self.booster.best_iteration = rounds

    def export_booster(self) -> Self:
        model_file = LightGBMModelFile.from_booster(self.booster, rounds=None)
        # The header has, for instance, "objective=binary sigmoid:2".
        _, _, sigmoid = model_file.header.get("objective", "").partition("sigmoid:")
        factor = float(sigmoid or 1)
        if "average_output" in model_file.header:
            # A random forest's mean becomes a sum.
            del model_file.header["average_output"]
            factor /= len(model_file.trees)
        model_file.scale_scores(factor)
        params = model_file.set_link(self.booster.params)
        return replace(self, booster=model_file.to_booster(params), estimator=None)

    def prepend_steps(
        self,
        steps: Steps,
        intercept: float,
        hessian: float,
        categories: ColumnCategories,
        extra_categories: ColumnCategories,
    ) -> lgb.Booster:
        all_categories = merge_categories(categories, extra_categories)
        model_file = LightGBMModelFile.from_booster(self.booster)
        model_file.set_categories(all_categories)
        step_trees = [build_tree(function, hessian) for function in steps(all_categories)]
        model_file.prepend_trees(step_trees, intercept)
        return model_file.to_booster(self.booster.params)

    def prepend_model(
        self,
        pretrained: Self,
        slope: float,
        categories: ColumnCategories,
        extra_categories: ColumnCategories,
    ) -> lgb.Booster:
        all_categories = merge_categories(categories, extra_categories)
        model_file = LightGBMModelFile.from_booster(self.booster)
        model_file.set_categories(all_categories)

        pretrained_file = LightGBMModelFile.from_booster(pretrained.booster)
        pretrained_file.set_categories(all_categories)
        pretrained_file.scale_scores(slope)
        model_file.prepend_trees(pretrained_file.trees)

        params = self.booster.params
        if pretrained_file.is_linear:
            model_file.set_parameter("linear_tree", "1")
            params = params | {"linear_tree": True}
        return model_file.to_booster(params)

    def to_classifier(self, booster: lgb.Booster, classes: Array) -> Estimator:
        return build_classifier(booster, template=self.estimator, classes=classes)

    def _predict(self, X: Numeric, **options: Any) -> Any:
        """Return the classifier's predictions for `X`, without its slow parameter processing."""
        X = convert_input(X)
        requested_threads = threads.resolve_thread_count(self.n_jobs)
        with threads.lock_for_prediction(requested_threads) as n_threads:
            return self.booster.predict(X, num_threads=n_threads, **options)
