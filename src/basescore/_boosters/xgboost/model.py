"""A trained `xgboost.Booster`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import xgboost as xgb
from scipy import sparse
from xgboost.sklearn import XGBClassifier

from basescore._boosters.model import Model, check_intercept, merge_categories
from basescore._boosters.xgboost import params
from basescore._boosters.xgboost.model_file import Tree, XGBoostModelJSON, build_tree
from basescore._input.columns import iter_blocks
from basescore._input.devices import is_cuda_array, to_host
from basescore._math.step_trees import Steps
from basescore._messages import format_values
from basescore._typing import Array, ColumnCategories, Estimator, Floats, Intercept, Names, Numeric

# The approximate number of dense SHAP values per score in one block of a sparse X: 32 MiB.
_SHAP_BLOCK_SIZE = 2**22
# XGBoost stores `missing` with the data. This attribute stores it in the model, for a refresh.
_MISSING_ATTRIBUTE = "missing_value"
# The objectives that support an added intercept and whose `base_score` is a raw score.
_RAW_SCALE_OBJECTIVES = ("binary:logitraw", "reg:squarederror", *params.SOFTMAX)
# The log-odds that a float32 probability represents to about 1e-6. Precision is low near 1.
_EXACT_LOG_ODDS_RANGE = (-13.0, 2.0)


class XGBoostModel(Model):
    """An `xgboost.Booster`."""

    booster: xgb.Booster
    absent_is_missing = True

    @classmethod
    def from_estimator(cls, estimator: Estimator) -> Self:
        return cls(estimator.get_booster(), estimator=estimator, missing=float(estimator.missing))

    @property
    def is_binary(self) -> bool:
        has_binary_objective = self.objective in (*params.LOGISTIC, "binary:logitraw")
        return has_binary_objective and len(self.base_score) == 1

    @property
    def objective(self) -> str:
        """The name of the model's objective."""
        return str(self._config["objective"]["name"])

    @property
    def base_score(self) -> Floats:
        """The model's `base_score`, of shape (n_scores,)."""
        text = self._config["learner_model_param"]["base_score"]
        return np.array(json.loads(text), np.float64)

    @property
    def intercept(self) -> Floats:
        """`base_score` converted to raw scores, of shape (n_scores,)."""
        base_score = self.base_score
        if self.objective in params.LOGISTIC:
            return params.convert_to_log_odds(base_score)
        if self._is_linear:
            # gblinear uses the first entry for every score.
            return np.full_like(base_score, base_score[0])
        return base_score

    @property
    def n_iter(self) -> int:
        best_iteration = self.booster.attr("best_iteration")
        if best_iteration is None:
            return self.booster.num_boosted_rounds()
        return int(best_iteration) + 1

    @property
    def cuda_ordinal(self) -> int | None:
        if self.estimator is None or self._is_linear:
            return None
        return params.parse_cuda_ordinal(self.estimator.device)

    @property
    def feature_names(self) -> list[str] | None:
        names = self.booster.feature_names
        return None if names is None else list(names)

    @property
    def gains(self) -> Floats:
        n_features = self.booster.num_features()
        if self._is_linear:
            return np.zeros(n_features)
        gain_by_name = self.booster.get_score(importance_type="total_gain")
        names = self.feature_names or (f"f{index}" for index in range(n_features))
        return np.array([gain_by_name.get(name, 0.0) for name in names])

    @staticmethod
    def can_store(categories: Names) -> bool:
        are_strings = all(isinstance(category, str) for category in categories)
        # isinstance would accept booleans.
        return are_strings or all(type(category) is int for category in categories)

    def get_stored_categories(self, columns: Iterable[int]) -> ColumnCategories:
        decoded = {}
        for index, categories in self._raw_categories.items():
            # Skip a column whose strings were truncated. See `_truncate_categories`.
            with suppress(UnicodeDecodeError):
                decoded[index] = [
                    category.decode() if isinstance(category, bytes) else category
                    for category in categories
                ]
        return decoded

    def match_categories(self, input_categories: ColumnCategories) -> ColumnCategories:
        categories = dict(self.get_stored_categories(input_categories))
        for index, raw_categories in self._raw_categories.items():
            if raw_categories == _truncate_categories(input_categories.get(index, ())):
                categories[index] = input_categories[index]
            elif index not in categories:
                raise ValueError(
                    "This model was trained with XGBoost before 3.4, which truncated non-ASCII "
                    f"categories. Column {index} must have exactly its training categories."
                )
        return categories

    def migrate_missing_code(self) -> None:
        if np.isnan(self.missing) or not self._raw_categories:
            return
        model_json = XGBoostModelJSON(self.booster)
        model_json.treat_code_as_missing(self.missing)
        model_json.load_into(self.booster)

    def predict_raw(self, X: Numeric, rounds: int | None = None) -> Floats:
        # inplace_predict avoids a DMatrix, but supports neither gblinear nor sparse arrays.
        if self._is_linear:
            return self._predict(X, rounds=0, output_margin=True)
        # For host data and a GPU booster, it would warn and then build a DMatrix.
        is_device_mismatch = self.cuda_ordinal is not None and not is_cuda_array(X)
        if isinstance(X, sparse.sparray) or is_device_mismatch:
            return self._predict(X, rounds, output_margin=True)
        margins = self.booster.inplace_predict(
            X.tocsr() if sparse.issparse(X) else X,
            iteration_range=self._get_iteration_range(rounds),
            predict_type="margin",
            validate_features=False,
        )
        return np.asarray(to_host(margins), dtype=np.float64)

    def compute_contributions(self, X: Numeric) -> list[Numeric]:
        if sparse.issparse(X):
            return self._compute_sparse_shap(X)
        return list(self._compute_dense_shap(X))

    def rescale_scores(self, factor: float, intercept: Intercept) -> None:
        if factor != 1:
            model_json = XGBoostModelJSON(self.booster)
            model_json.scale_scores(factor)
            model_json.load_into(self.booster)
            # `scale_scores` does not scale `base_score`.
            self.add_intercept((factor - 1) * self.intercept)
        self.add_intercept(intercept)
        if self.estimator is not None:
            self.update_estimator_params()

    def drop_class_weights(self) -> None:
        if self.estimator.scale_pos_weight is not None:
            self.booster.set_param("scale_pos_weight", "1")

    def add_intercept(self, intercept: Intercept) -> None:
        """Add `intercept` to the raw scores, in place.

        It is stored in `base_score` if that can represent the sum, or else in leaves or biases.
        """
        objective = self.objective
        old_intercept = self.intercept
        n_scores = len(old_intercept)
        is_raw_scale = objective in _RAW_SCALE_OBJECTIVES
        is_binary_logistic = objective in params.LOGISTIC and n_scores == 1
        if not (is_raw_scale or is_binary_logistic):
            raise ValueError(
                "An intercept can be added only to a binary or multiclass model, but this model "
                f"has the objective {objective!r} and {n_scores} outputs."
            )

        shifts = check_intercept(intercept, n_scores)
        new_intercept = old_intercept + shifts
        low, high = _EXACT_LOG_ODDS_RANGE
        is_exact = is_raw_scale or low <= new_intercept[0] <= high
        # gblinear reads only the first entry of `base_score`.
        needs_biases = n_scores > 1 and self._is_linear
        if is_exact and not needs_biases:
            score = new_intercept if n_scores > 1 else float(new_intercept[0])
            base_score = params.to_base_score(score, objective)
            self.booster.set_param("base_score", str(base_score))
        else:
            model_json = XGBoostModelJSON(self.booster)
            model_json.add_intercept(shifts)
            model_json.load_into(self.booster)

    def add_link(self) -> None:
        """Convert a model that predicts raw scores or labels to predict probabilities, in place."""
        if self.objective == "multi:softmax":
            self.booster.set_param("objective", "multi:softprob")
        elif self.objective == "binary:logitraw":
            # `base_score` becomes a probability, so it is reset to a raw score of 0 and shifted.
            intercept = self.intercept
            self.booster.set_param({"objective": "binary:logistic", "base_score": 0.5})
            self.add_intercept(intercept)

    def update_estimator_params(self) -> None:
        """Synchronize the classifier's `objective` and `base_score` with its Booster.

        Its `set_params` writes them into the Booster, so stale ones would change the model.
        """
        if self.estimator.objective == "binary:logitraw":
            self.estimator.objective = "binary:logistic"
        if self.estimator.base_score is not None:
            base_score = self.base_score.tolist()
            self.estimator.base_score = base_score if len(base_score) > 1 else base_score[0]

    def staged_predict_raw(self, X: Numeric) -> Iterator[Floats]:
        # XGBoost caches a DMatrix's scores, so each call adds just one round to the last.
        matrix = xgb.DMatrix(X)
        all_rounds = range(1, self.booster.num_boosted_rounds() + 1)
        return (self._predict(matrix, rounds, output_margin=True) for rounds in all_rounds)

    def truncate_rounds(self, rounds: int) -> None:
        self.booster.best_iteration = rounds - 1

    def export_booster(self) -> Self:
        booster = self._copy_to_best_iteration()
        XGBoostModel(booster).add_link()
        missing = float(booster.attr(_MISSING_ATTRIBUTE) or self.missing)
        if not np.isnan(missing):
            booster.set_attr(**{_MISSING_ATTRIBUTE: repr(missing)})
        return replace(self, booster=booster, estimator=None, missing=missing)

    def prepend_steps(
        self,
        steps: Steps,
        intercept: float,
        hessian: float,
        categories: ColumnCategories,
        extra_categories: ColumnCategories,
    ) -> xgb.Booster:
        model_json = self._parse_tree_model()
        all_categories = dict(self._merge_storable_categories(categories, extra_categories))
        model_json.recode_categories(categories, all_categories)
        for index, feature_type in enumerate(self.booster.feature_types or ()):
            # In a column declared categorical only by `feature_types`, the values are the codes.
            contains_codes = feature_type == "c" and index not in all_categories
            if contains_codes and index in extra_categories:
                codes = np.array(extra_categories[index], dtype=np.float64)
                all_categories[index] = range(int(codes.max(initial=0)) + 1)
        n_features = self.booster.num_features()
        trees = [build_tree(function, hessian, n_features) for function in steps(all_categories)]
        return _prepend_init_score(model_json, trees, intercept)

    def prepend_model(
        self,
        pretrained: Self,
        slope: float,
        categories: ColumnCategories,
        extra_categories: ColumnCategories,
    ) -> xgb.Booster:
        if not np.array_equal(pretrained.missing, self.missing, equal_nan=True):
            raise ValueError(
                f"The pretrained model has missing={pretrained.missing:g} and this model has "
                f"missing={self.missing:g}, so they cannot be merged. Use the same value for both."
            )
        model_json = self._parse_tree_model()
        pretrained_json = pretrained._parse_tree_model()
        all_categories = self._merge_storable_categories(categories, extra_categories)
        model_json.recode_categories(categories, all_categories)
        pretrained_json.recode_categories(extra_categories, all_categories)
        trees = pretrained_json.fold_tree_weights(slope)
        intercept = slope * float(pretrained.intercept[0])
        return _prepend_init_score(model_json, trees, intercept)

    def to_classifier(self, booster: xgb.Booster, classes: Array) -> Estimator:
        if classes.tolist() != list(range(len(classes))):
            raise ValueError(
                "XGBClassifier supports only the labels 0 to n_classes - 1, but the classes are "
                f"{format_values(classes.tolist())}. Fit on encoded labels, or on y == label."
            )
        # The model file defines the objective, the class weight and the intercept.
        unset = dict.fromkeys(["objective", "scale_pos_weight", "base_score", "callbacks"])
        classifier_params = self.estimator.get_params() | unset
        classifier = XGBClassifier(**classifier_params)
        classifier.load_model(booster.save_raw())
        return classifier

    @property
    def _config(self) -> dict[str, Any]:
        config: dict[str, Any] = json.loads(self.booster.save_config())["learner"]
        return config

    @cached_property
    def _is_linear(self) -> bool:
        if self.estimator is None:
            return bool(self._config["gradient_booster"]["name"] == "gblinear")
        return bool(self.estimator.booster == "gblinear")

    @cached_property
    def _raw_categories(self) -> dict[int, list[Any]]:
        has_categories = "c" in (self.booster.feature_types or ())
        return XGBoostModelJSON(self.booster).categories if has_categories else {}

    def _merge_storable_categories(
        self, base: ColumnCategories, added: ColumnCategories
    ) -> ColumnCategories:
        """Return this model's `base` categories, codes preserved, then the init score's `added`."""
        extra = {index: categories for index, categories in added.items() if base.get(index)}
        merged = dict(merge_categories(base, extra))
        for index, categories in merged.items():
            if not self.can_store(categories):
                # The additional categories are omitted, so XGBoost raises an error for them.
                merged[index] = base[index]
        return merged

    def _copy_to_best_iteration(self) -> xgb.Booster:
        """Return a copy of the Booster, truncated at its best iteration unless it is gblinear."""
        uses_all_rounds = self.n_iter >= self.booster.num_boosted_rounds()
        if uses_all_rounds or self._is_linear:
            return self.booster.copy()
        return self.booster[: self.n_iter]

    def _get_iteration_range(self, rounds: int | None) -> tuple[int, int]:
        """Return the range of the first `rounds`: up to the best iteration for None, all for 0."""
        if rounds is None:
            rounds = self.n_iter
        if 0 < rounds < self.booster.num_boosted_rounds():
            return 0, rounds
        return 0, 0

    def _predict(self, X: Numeric, rounds: int | None = None, **options: bool) -> Floats:
        """Return `Booster.predict` with `options` on `X`, which may also be a DMatrix."""
        matrix = X if isinstance(X, xgb.DMatrix) else xgb.DMatrix(X)
        predictions = self.booster.predict(
            matrix,
            iteration_range=self._get_iteration_range(rounds),
            validate_features=False,
            **options,
        )
        return predictions.astype(np.float64)

    def _compute_dense_shap(self, X: Numeric) -> Floats:
        """Return dense SHAP values of shape (n_scores, n_rows, n_features + 1), the bias last."""
        by_row = self._predict(X, pred_contribs=True, strict_shape=True)
        return by_row.swapaxes(0, 1)

    def _compute_sparse_shap(self, X: Numeric) -> list[Numeric]:
        """Return a CSR array of SHAP values for each score, of shape (n_rows, n_features + 1).

        XGBoost returns only dense arrays. To bound memory use, it receives only the columns that
        its trees use, in blocks of rows.
        """
        n_rows, n_features = X.shape
        if self._is_linear:
            model = self
            used_indices = np.arange(n_features)
        else:
            model_json = XGBoostModelJSON(self.booster)
            used_indices = model_json.drop_unused_features(n_features)
            model = replace(self, booster=model_json.load_into(xgb.Booster()))
        X_used = X.tocsr()[:, used_indices]
        # The result index of each column of XGBoost's output. The last is the bias.
        columns = np.append(used_indices, n_features)

        block_size = 1 + _SHAP_BLOCK_SIZE // len(columns)
        by_block = [
            [sparse.csr_array(values) for values in model._compute_dense_shap(X_used[rows])]
            for rows in iter_blocks(n_rows, block_size)
        ]

        by_score = []
        for score_blocks in zip(*by_block, strict=True):
            used_values = sparse.vstack(score_blocks)
            parts = (used_values.data, columns[used_values.indices], used_values.indptr)
            by_score.append(sparse.csr_array(parts, shape=(n_rows, n_features + 1)))
        return by_score

    def _parse_tree_model(self) -> XGBoostModelJSON:
        """Return an editable copy of the model. Raise ValueError for gblinear."""
        if self._is_linear:
            raise ValueError(
                "A gblinear model has no trees, so it cannot be merged with an init score. Use "
                "booster='gbtree', or serve estimator_ and add predict_offset(X) to its log-odds."
            )
        return XGBoostModelJSON(self.booster)


def _truncate_categories(categories: Names) -> list[bytes]:
    """Return the string `categories` as XGBoost before 3.4 stored them.

    It concatenated their UTF-8 bytes, and sliced them by each category's length in characters.
    """
    texts = [str(category) for category in categories]
    concatenated = "".join(texts).encode()
    offsets = np.cumsum([0, *map(len, texts)])
    return [concatenated[start:stop] for start, stop in pairwise(offsets)]


def _prepend_init_score(
    model_json: XGBoostModelJSON, trees: list[Tree], intercept: float
) -> xgb.Booster:
    """Return the binary model `model_json` with `trees` prepended and `intercept` added."""
    dropped_leaf_sum = model_json.prepend_trees(trees)
    booster = model_json.load_into(xgb.Booster())
    XGBoostModel(booster).add_intercept(intercept + dropped_leaf_sum)
    return booster
