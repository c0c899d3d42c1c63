"""Stage 6: choose the intercept, the regularization, and when to stop."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from basescore._boosters.pilot import PilotTrainer
from basescore._boosters.run import Plan
from basescore._data.dask_dataset import MAX_SAMPLE_SIZE
from basescore._fit.config import FitConfig
from basescore._fit.encode import EncodedData
from basescore._input.duplicates import UniqueRows
from basescore._input.features import Features
from basescore._input.rows import Rows, SplitKeys, add_split_keys, detect_frequency_weights
from basescore._input.sampling import Stream
from basescore._math.loss import MAX_INTERCEPT_GAP, Loss
from basescore._math.regularization import (
    SLIGHT_STRENGTH,
    Regularize,
    Regularizer,
    TreeSettings,
    compute_step_limit,
    relax_step_limit,
)
from basescore._pilot.cross_validation import Pilot
from basescore._pilot.path import choose_regularization
from basescore._pilot.sample import MAX_PILOT_SIZE, compute_pilot_fractions
from basescore._typing import Array, Floats, Intercept

# With a lower total learning rate, a multiclass booster ends with its class rates still biased.
_MIN_UNBIASED_TOTAL_RATE = 5


def plan_training(config: FitConfig, data: EncodedData) -> Plan:
    """Return the intercept and the parameters with which the wrapper trains on `data`."""
    init_score, settings, *_ = data.init
    intercept = init_score.fit_intercept(data.loss, data.offset)
    if intercept is None:
        return Plan()
    trees = settings.tree_settings._replace(stops_early=data.sample.split.stops_early)
    loss = data.loss
    rows = data.init_rows
    if rows.n_observations is not None:
        mean_frequency = data.train.sum(Rows.count_classes).sum() / data.train.sum(len)
        loss = replace(loss, mean_frequency=float(mean_frequency))
    needs_pilot = config.regularize or rows.timestamps is not None
    if needs_pilot and not data.train.is_local:
        rows = _collect_pilot_rows(data, config.seed)
    trainer = settings.make_pilot_trainer(rows.X)
    if init_score.has_in_sample_scores:
        # No row is held out from such an offset, so it would hide how much there is to learn.
        rows = replace(rows, offset=None)
    pilot = Pilot(rows, trainer, config.splitter)
    return _choose_params(loss, trees, config.regularize, pilot, intercept, data.offset)


def plan_native_training(
    loss: Loss,
    trees: TreeSettings,
    regularize: Regularize,
    trainer: PilotTrainer,
    take_rows: Callable[[Array | slice], Features],
    keys: SplitKeys,
) -> Plan:
    """Return the intercept and the parameters with which a native function trains `loss`.

    `take_rows` returns some rows of X, and is called only to find equal rows.
    """
    has_rates = loss.y.dtype.kind == "f" and (loss.y % 1).any()
    y = loss.y.astype(np.float64 if has_rates else np.intp)
    classes = np.arange(loss.n_softmax_classes or 2)
    unique_rows = UniqueRows.from_table(take_rows, len(y))
    rows = Rows(y, loss.sample_weight, classes=classes, unique_rows=unique_rows)
    rows = detect_frequency_weights(add_split_keys(rows, keys))
    if rows.n_observations is not None:
        mean_frequency = float(rows.n_observations.mean())
        loss = replace(loss, n_observations=rows.n_observations, mean_frequency=mean_frequency)
    plan = _choose_params(loss, trees, regularize, Pilot(rows, trainer), loss.fit_intercept_only())
    return plan if loss.n_softmax_classes else plan._replace(timestamps=rows.timestamps)


def _collect_pilot_rows(data: EncodedData, seed: int) -> Rows:
    """Return a bounded sample of a cluster's encoded training rows."""
    class_counts = data.train.sum(Rows.count_classes)
    fractions = compute_pilot_fractions(class_counts, MAX_PILOT_SIZE)
    has_frequencies = data.init_rows.n_observations is not None
    if has_frequencies and data.train.sum(len) <= MAX_SAMPLE_SIZE:
        # A small frequency table is sent whole, however many observations it represents.
        fractions = np.ones(len(class_counts))
    return data.train.collect(fractions, seed, Stream.PILOT_SAMPLE)


def _choose_params(
    loss: Loss,
    trees: TreeSettings,
    regularize: Regularize,
    pilot: Pilot,
    intercept: Intercept,
    offset: Floats | None = None,
) -> Plan:
    """Return the plan for training `loss` from `offset + intercept`."""
    is_auto = regularize == "auto"
    if trees.is_linear and regularize and not is_auto:
        raise ValueError(
            f"regularize={regularize!r} needs trees, and booster='gblinear' has none. Leave "
            "regularize at 'auto', and set the booster's reg_lambda."
        )
    limit = compute_step_limit(loss, intercept, offset, trees.learning_rate)
    plan = Plan(intercept, _get_step_limit_params(trees, limit), loss)
    # The distance of `intercept` from the optimal one, as a log ratio of probabilities.
    gap = 0.0 if offset is not None else np.abs(loss.compute_log_ratios(intercept)).max()
    # Far from the optimal intercept, the trees have to move it, which regularization would slow.
    if trees.is_linear or (is_auto and gap > MAX_INTERCEPT_GAP):
        return plan
    if not regularize:
        if pilot.rows.timestamps is None:
            return plan
        choice, _ = choose_regularization(pilot, loss, trees, strength=0.0)
        return plan._replace(slope=choice.slope)

    choice, path = choose_regularization(pilot, loss, trees, None if is_auto else float(regularize))
    limit = relax_step_limit(limit, trees)
    regularizer = Regularizer(
        trees, loss, loss.estimate_dispersion(), pilot.trainer.n_features, limit
    )

    # A round with no split does not end training if the next may differ by chance, or if early
    # stopping decides. Nor from a suboptimal intercept, which XGBoost's one-leaf trees still move.
    is_random = trees.is_random or choice.is_randomized
    must_continue = trees.n_rounds == 1 or is_random or trees.stops_early or gap != 0
    stops_on_no_split = choice.strength > SLIGHT_STRENGTH and not must_continue
    # A user who has set both penalties gets no strength.
    applies_strength = bool(trees.unset.keys() & {"l2_penalty", "min_gain"})
    return Plan(
        intercept,
        regularizer.get_params(choice),
        loss,
        strength=choice.strength if applies_strength else 0.0,
        path=[(point.choice.strength, point.loss) for point in path],
        slope=choice.slope,
        stops_on_no_split=stops_on_no_split,
        max_rounds=choice.n_rounds,
        may_bias_classes=choice.strength > 0 or trees.total_rate < _MIN_UNBIASED_TOTAL_RATE,
    )


def _get_step_limit_params(trees: TreeSettings, limit: float) -> dict[str, float]:
    """Return the parameter for `limit`, unless that is 0 or the user has set the parameter."""
    parameter = trees.unset.get("step_limit")
    if parameter is None or not limit:
        return {}
    return {parameter.names[0]: limit}
