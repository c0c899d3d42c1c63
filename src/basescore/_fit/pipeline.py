"""One fit, from top to bottom, for data in memory or on a cluster.

validate -> split -> sample -> fit_init -> encode -> plan -> train -> calibrate

Each stage is a function of the configuration and of earlier results. Results are immutable, except
that calibration edits the trained model in place.
"""

from dataclasses import replace

import numpy as np

from basescore._boosters.run import Plan
from basescore._data.dataset import Dataset, LocalDataset
from basescore._fit.calibrate import calibrate_model
from basescore._fit.config import FitConfig, FitResult
from basescore._fit.encode import EncodedData, encode_data
from basescore._fit.fit_init import fit_init_score
from basescore._fit.plan import plan_training
from basescore._fit.sample import sample_majority_class
from basescore._fit.split import split_data
from basescore._fit.train import check_trained_model, train_booster
from basescore._fit.validate import read_validation_sets
from basescore._input.rows import LabeledData, Rows
from basescore._messages import warn

# The rows of a booster that is to learn nothing: enough that row sampling leaves some.
_N_NO_OP_ROWS = 256


def run_fit(config: FitConfig, data: Dataset, validation: LabeledData | None) -> FitResult:
    """Return the calibrated model for validated training `data`. `validation` is `X_val`."""
    encoded, plan = prepare_training(config, data, validation)
    trained = train_booster(config, encoded, plan)
    check_trained_model(trained, encoded)
    return calibrate_model(config, trained, encoded)


def prepare_training(
    config: FitConfig, data: Dataset, validation: LabeledData | None
) -> tuple[EncodedData, Plan]:
    """Run the stages before training, and return the booster's data and its plan."""
    validation_sets = read_validation_sets(config, data, validation)
    split = split_data(config, data, validation_sets)
    sample = sample_majority_class(config, split)
    init = fit_init_score(config, sample)
    encoded = encode_data(sample, init)
    return encoded, plan_training(config, encoded)


def keep_pretrained_model(config: FitConfig, rows: Rows) -> FitResult:
    """Return the init model under a booster that adds nothing, for `rows` of one class."""
    # One row with both labels gives no split, and no evidence for an intercept. Its other
    # duplicates have no weight, and are there so that row sampling leaves something.
    duplicates = rows.take(np.zeros(_N_NO_OP_ROWS, dtype=np.intp))
    y = np.arange(_N_NO_OP_ROWS) % 2
    weights = np.zeros(_N_NO_OP_ROWS)
    weights[:2] = 1.0
    no_op_rows = replace(duplicates, y=y, weights=weights, n_observations=None)

    no_op_config = FitConfig(
        config.settings.with_no_op_round(), config.init_score, regularize=False
    )
    result = run_fit(no_op_config, LocalDataset(no_op_rows), validation=None)
    warn(
        "y has only one class, which gives no information on the odds, so the pretrained model "
        "was kept."
    )
    return result
