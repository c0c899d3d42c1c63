"""The input and the result of a fit."""

from dataclasses import dataclass

from basescore._boosters.model import Model
from basescore._boosters.run import Plan
from basescore._boosters.settings import BoosterSettings
from basescore._init_scores.base import InitScore
from basescore._input.rows import Rows
from basescore._input.splits import Splitter
from basescore._math.regularization import Regularize
from basescore._typing import Floats, Intercept


@dataclass(frozen=True)
class FitConfig:
    """The validated parameters of an `InitScoreClassifier`."""

    settings: BoosterSettings
    init_score: InitScore
    validation_fraction: float | None = None
    n_iter_no_change: int | None = None
    target_rate: float | str | None = None
    regularize: Regularize = "auto"
    max_class_ratio: float | None = None
    samples_validation: bool = True  # Whether `max_class_ratio` applies to validation sets.
    seed: int = 0

    @property
    def splitter(self) -> Splitter:
        """The splitter of every stage that holds rows out."""
        return Splitter(self.seed)

    @property
    def cuda_ordinal(self) -> int | None:
        """The index of the GPU on which X may stay, or None if a stage needs X on the host."""
        needs_host = self.init_score.is_per_sample or self.max_class_ratio is not None
        return None if needs_host else self.settings.cuda_ordinal


@dataclass(frozen=True)
class FitResult:
    """A trained model, and what `InitScoreClassifier` stores with it."""

    model: Model
    init_score: InitScore
    intercept: Intercept  # The raw score that training began from.
    scale: float  # The log-odds per unit of raw score.
    plan: Plan
    rows: Rows  # Some training rows, for their classes and columns.
    training_proba: Floats | None = None  # See `TrainedModel`.
    calibration_slope: float = 1.0
    intercept_shift: Intercept = 0.0
    damping: float = 1.0  # The factor on the new trees of a refresh.
    rate_drift: float = 0.0  # The part of `intercept_shift` that leads to the latest rate.
