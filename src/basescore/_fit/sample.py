"""Stage 3: sample the majority class, under `max_class_ratio`.

Keeping a fraction s of one class moves every row's log-odds by log(s), whatever its features are.
So a sample is not reweighted: that term is added to its offset, and the model keeps the real rate.
"""

from typing import NamedTuple

import numpy as np

from basescore._data.dataset import Dataset, LocalDataset
from basescore._fit.config import FitConfig
from basescore._fit.risk_sampling import RiskSample, RiskSampler
from basescore._fit.split import Split
from basescore._init_scores.classifier import CrossFittedInit
from basescore._input.rows import Rows
from basescore._input.sampling import Stream
from basescore._typing import Floats

# Evaluating fewer rows of a class than this takes no time worth saving.
_MIN_VALIDATION_ROWS = 10_000
# A uniform calibration sample is large, since a few rows can hold most of the probability.
_MIN_CALIBRATION_ROWS = 100_000
_MIN_CALIBRATION_FRACTION = 0.1
_BACKGROUND_ROWS = 2_000


class Sample(NamedTuple):
    """The data after sampling."""

    split: Split  # Its training set is a uniform sample of the majority class, and all the rest.
    class_counts: Floats  # The training observations in each class, before sampling.
    risk_sample: RiskSample | None = None  # What the booster trains on, if not `split.train`.
    calibration_sample: Dataset | None = None  # An independent sample of the majority class.
    background: Dataset | None = None  # A small sample at the real class rates, for SHAP values.


def sample_majority_class(config: FitConfig, split: Split) -> Sample:
    """Return the samples for training, validation and calibration, or else `split` unchanged."""
    class_counts = split.train.sum(Rows.count_classes)
    fractions = _get_class_fractions(split.train, config.max_class_ratio)
    if fractions is None:
        return Sample(split, class_counts)

    train = _sample_dataset(split.train, fractions, config.seed, Stream.TRAINING_SAMPLE)
    validation_sets = [
        item._replace(data=_sample_validation(config, item.data or split.train, fractions))
        for item in split.validation_sets
    ]
    background_fractions = np.full(2, min(_BACKGROUND_ROWS / class_counts.sum(), 1))
    sample = Sample(
        split._replace(train=train, validation_sets=validation_sets),
        class_counts,
        background=split.train.sample(background_fractions, config.seed, Stream.BACKGROUND_SAMPLE),
    )
    if train.is_local and config.init_score.fits_intercept:
        sampler = RiskSampler(
            split.train.summarize(), uniform_sample=train.summarize(), seed=config.seed
        )
        # Out-of-fold scores exist only for the rows that the init model was fitted on.
        if not isinstance(config.init_score, CrossFittedInit):
            sample = sample._replace(risk_sample=sampler.draw_training_sample())
        return sample._replace(calibration_sample=LocalDataset(sampler.draw_calibration_sample()))

    calibration_fractions = np.clip(
        _MIN_CALIBRATION_ROWS / class_counts, _MIN_CALIBRATION_FRACTION, 1
    )
    calibration_fractions[fractions == 1] = 0
    calibration = split.train.sample(calibration_fractions, config.seed, Stream.CALIBRATION_SAMPLE)
    return sample._replace(calibration_sample=calibration)


def _get_class_fractions(train: Dataset, max_class_ratio: float | None) -> Floats | None:
    """Return the fraction of each class to keep, or None if no sampling is needed."""
    if max_class_ratio is None:
        return None
    class_counts = train.sum(Rows.count_weighted_rows)
    max_count = max_class_ratio * class_counts.min()
    fractions: Floats = np.minimum(max_count / np.maximum(class_counts, 1), 1)
    if len(fractions) == 2 and 0 < fractions.min() < 1:
        return fractions
    return None


def _sample_validation(config: FitConfig, data: Dataset, train_fractions: Floats) -> Dataset:
    """Return a weighted sample of `data`, with at least `train_fractions` of each class."""
    # A callable metric may take no weights, and would then see the sample's rate.
    if not config.samples_validation or any(map(callable, config.settings.metrics)):
        return data
    sufficient = _MIN_VALIDATION_ROWS / np.maximum(data.sum(Rows.count_classes), 1)
    fractions = np.clip(sufficient, train_fractions, 1)
    sample = _sample_dataset(data, fractions, config.seed, Stream.VALIDATION_SAMPLE)
    return sample.map(Rows.apply_inverse_sampling_weights)


def _sample_dataset(data: Dataset, class_fractions: Floats, seed: int, stream: Stream) -> Dataset:
    """Return a sample of `data`. Raise ValueError if a class has lost all its weight."""
    sample = data.sample(class_fractions, seed, stream)
    is_empty = sample.sum(Rows.sum_class_weights) == 0
    if is_empty.any() and data.sum(Rows.sum_class_weights)[is_empty].any():
        raise ValueError(
            "The sample of a class has no weight. Drop the rows of zero weight, or sample less."
        )
    return sample
