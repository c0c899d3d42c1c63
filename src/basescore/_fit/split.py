"""Stage 2: hold out validation rows."""

from typing import NamedTuple

from basescore._data.dataset import Dataset
from basescore._fit.config import FitConfig
from basescore._fit.validate import ValidationSet
from basescore._input.rows import Rows
from basescore._typing import Floats

# Held out when early stopping or `target_rate` needs validation rows, and none were given.
_DEFAULT_VALIDATION_FRACTION = 0.2


class Split(NamedTuple):
    """The data, divided between training and validation."""

    train: Dataset
    validation_sets: list[ValidationSet]
    held_out_index: int | None  # The set that stops and calibrates. Never the training set.
    stops_early: bool
    observed_totals: Floats | None  # Each class's weight before the split, if it is the target.


def split_data(config: FitConfig, data: Dataset, validation_sets: list[ValidationSet]) -> Split:
    """Return `data` and `validation_sets`, with a further held-out set if one is needed."""
    train = data
    fraction = _get_validation_fraction(config, validation_sets)
    if fraction:
        train, held_out = data.hold_out(config.splitter, fraction)
        validation_sets = [*validation_sets, ValidationSet(held_out, is_split_off=True)]

    unseen = [index for index, item in enumerate(validation_sets) if item.data is not None]
    held_out_index = max(unseen, default=None)
    stops_early = config.settings.check_early_stopping(config.n_iter_no_change, bool(unseen))
    totals = data.sum(Rows.sum_class_weights) if config.target_rate == "observed" else None
    return Split(train, validation_sets, held_out_index, stops_early, totals)


def _get_validation_fraction(config: FitConfig, given: list[ValidationSet]) -> float | None:
    """Return the fraction of the rows to hold out, if any, beside the `given` sets."""
    unseen = [item for item in given if item.data is not None]
    if any(item.is_x_val for item in unseen):
        return None
    if config.validation_fraction:
        return config.validation_fraction
    needs_validation = config.target_rate or config.n_iter_no_change
    if needs_validation and not unseen:
        return _DEFAULT_VALIDATION_FRACTION
    return None
