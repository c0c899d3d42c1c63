"""Stage 5: convert each data set to what the booster trains on."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from basescore._boosters.model import Model
from basescore._data.dataset import Dataset, LocalDataset
from basescore._fit.fit_init import FittedInit, apply_class_weights, build_loss
from basescore._fit.sample import Sample
from basescore._init_scores.base import InitScore
from basescore._input.rows import Rows
from basescore._input.weights import compute_class_weights
from basescore._math.loss import Loss
from basescore._typing import Floats


class Encoder(NamedTuple):
    """Converts rows for the booster. It is small enough to send to a cluster's workers.

    Encoded rows have the booster's columns, the class weights multiplied into their weights, and
    any per-sample init score as their offset.
    """

    init_score: InitScore
    model_type: type[Model]
    scale: float  # The log-odds per unit of raw score.
    class_weights: Floats | None  # Those of the training rows, of shape (n_classes,).

    def encode_rows(self, rows: Rows, class_weight: object = None) -> Rows:
        """Return `rows`, encoded. A `class_weight` replaces that of the training rows."""
        class_weights = self.class_weights
        if class_weight is not None:
            class_weights = compute_class_weights(class_weight, rows.classes, rows.count_classes())
        # One partition of many may have no weight at all.
        if rows.weights is None or rows.weights.any():
            rows = apply_class_weights(rows, class_weights)
        return self.encode_features(rows, self.init_score.predict_log_odds(rows.X))

    def encode_features(self, rows: Rows, log_odds: Floats | float) -> Rows:
        """Return `rows` with the booster's columns, and with `log_odds` as their offset."""
        frame = rows.X.to_training_frame(self.model_type.can_store)
        offset = np.asarray(log_odds / self.scale) if self.init_score.is_per_sample else None
        return replace(rows, X=self.init_score.select_booster_columns(frame), offset=offset)


class EncodedData(NamedTuple):
    """The encoded data sets, with the results of the earlier stages."""

    sample: Sample
    init: FittedInit
    encoder: Encoder
    init_rows: Rows  # `init.rows`, encoded.
    train: Dataset  # `sample.split.train`, encoded.
    booster_train: Dataset  # What the booster trains on, with the offset corrected for sampling.
    validation_sets: list[Dataset]
    loss: Loss  # On all of `train`.
    offset: Floats | None  # Of the rows of `loss`.


def encode_data(sample: Sample, init: FittedInit) -> EncodedData:
    """Return every data set of `sample`, encoded for a booster that starts from `init`."""
    encoder = Encoder(
        init.init_score, init.settings.model_type, init.loss.scale, init.class_weights
    )
    init_rows = encoder.encode_features(init.rows, init.log_odds)
    train: Dataset = LocalDataset(init_rows)
    loss = init.loss
    summary = init_rows
    if not sample.split.train.is_local:
        train = sample.split.train.map(encoder.encode_rows)
        summary = train.summarize()
        loss = build_loss(init.settings, summary, sample.class_counts)

    booster_train = train
    if sample.risk_sample is not None:
        rows = encoder.encode_rows(sample.risk_sample.rows)
        correction = sample.risk_sample.added_log_odds / loss.scale
        booster_train = LocalDataset(add_offset(rows, correction))
    elif loss.sampling_shift:
        booster_train = train.map(partial(add_offset, raw_score=loss.sampling_shift))

    validation_sets = []
    for data, class_weight, *_ in sample.split.validation_sets:
        encode_rows = partial(encoder.encode_rows, class_weight=class_weight)
        validation_sets.append(train if data is None else data.map(encode_rows))
    return EncodedData(
        sample,
        init,
        encoder,
        init_rows,
        train,
        booster_train,
        validation_sets,
        loss,
        summary.offset,
    )


def add_offset(rows: Rows, raw_score: Floats | float) -> Rows:
    """Return `rows` with `raw_score`, one value or one for each row, added to their offset."""
    return replace(rows, offset=rows.compute_init_scores(0.0) + raw_score)
