"""A pretrained booster as the init score, such as the previous model in production."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from basescore._boosters import get_model, is_native_booster
from basescore._boosters.model import Model
from basescore._boosters.settings import BoosterSettings
from basescore._init_scores import checks
from basescore._init_scores.base import (
    FittedPerSampleInitAndScores,
    PerSampleInitScore,
    unwrap_frozen,
)
from basescore._input.features import Features
from basescore._input.labels import are_conventional_labels
from basescore._input.rows import Rows
from basescore._input.splits import Splitter
from basescore._math.loss import Loss
from basescore._typing import Array, ColumnCategories, Floats, Label, Numeric


@dataclass(frozen=True)
class PretrainedBoosterInit(PerSampleInitScore):
    """A native Booster, frozen or not, or a frozen LGBMClassifier or XGBClassifier."""

    booster: Any = None  # A native copy, truncated at its best round. Raw scores are log-odds.
    missing: float = np.nan
    n_jobs: int | None = None
    # The categories that encode X for `booster`. If None (an old pickle), the booster's are used.
    categories: ColumnCategories | None = None

    kind = "booster"
    is_frozen = True
    is_pretrained_booster = True

    def get_known_classes(self, label: Label) -> Array | None:
        if not is_native_booster(unwrap_frozen(self.init)):
            return super().get_known_classes(label)
        if not are_conventional_labels([label]):
            raise ValueError(
                f"y has only the label {label!r}, and the init Booster does not store which class "
                "is positive. Pass y as the 0/1 labels that it was trained on."
            )
        negative_label = -1 if label == -1 else 0
        return np.array([negative_label, 1], dtype=np.asarray(label).dtype)

    def fit_scores(
        self, rows: Rows, loss: Loss, settings: BoosterSettings, splitter: Splitter
    ) -> FittedPerSampleInitAndScores:
        init = unwrap_frozen(self.init)
        is_native = is_native_booster(init)
        if not is_native:
            checks.check_frozen(self.init, rows.classes)
        pretrained = get_model(init, missing=settings.params.get("missing", np.nan))
        if not pretrained.is_binary:
            raise ValueError(
                "A Booster as init must be a binary classifier, and this one has another "
                "objective. If its raw scores are log-odds, put them in a column and use Offset."
            )
        pretrained = pretrained.export_booster()
        pretrained.check_columns(rows.X)

        fitted = PretrainedBoosterInit(
            init=self.init,
            booster=pretrained.booster,
            missing=pretrained.missing,
            n_jobs=settings.params.get("n_jobs"),
            categories=pretrained.match_categories(rows.X.categories),
        )
        scores = fitted.predict_log_odds(rows.X)
        checks.check_skill(
            scores, rows.apply_inverse_sampling_weights(), knows_classes=not is_native
        )
        checks.warn_if_memorized(scores, rows.y)
        return fitted, scores

    def predict_log_odds(self, X: Features) -> Floats:
        return self.slope * self.model.predict_raw(self._encode_features(X))

    def compute_contributions(self, X: Features) -> Numeric:
        contributions = self.model.compute_contributions(self._encode_features(X))[0]
        # The last column is the intercept.
        return self.slope * contributions[:, :-1]

    def compute_gains(self) -> Floats:
        return self.slope**2 * self.model.gains

    def export_booster(self, model: Model, categories: ColumnCategories | None) -> Any:
        pretrained_categories = self.categories
        if not pretrained_categories:
            pretrained_categories = self.model.match_categories(categories or {})
        return self.merge_boosters(
            self.model, model, pretrained_categories=pretrained_categories, categories=categories
        )

    def _encode_features(self, X: Features) -> Numeric:
        """Return `X` as a numeric matrix, with the category codes that `booster` expects."""
        categories = self.categories
        if categories is None:
            categories = self.model.match_categories(X.inferred_categories)
        return self.model.encode_features(
            X.with_categories(categories), "X, unlike for the pretrained model,"
        )

    @cached_property
    def model(self) -> Model:
        return get_model(self.booster, missing=self.missing, n_jobs=self.n_jobs)
