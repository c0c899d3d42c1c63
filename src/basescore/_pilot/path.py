"""The regularization path: warm starts along decreasing strengths, as in `LassoCV`.

Each fold's booster continues from one strength to the next, and the lowest held-out loss wins.
The constants were chosen on the benchmark's tuning sets.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from basescore._math.loss import Loss
from basescore._math.regularization import (
    FEW_CATEGORIES,
    Regularization,
    TreeSettings,
)
from basescore._pilot.cross_validation import CrossValidator, Pilot
from basescore._pilot.sample import MAX_PILOT_SIZE, MIN_PILOT_SIZE
from basescore._typing import Floats

_STRENGTHS = (22.0, 11.0, 5.6, 2.8, 2.0, 1.4, 1.0, 0.7, 0.5, 0.35, 0.2, 0.1, 0.0)
# A path begins at the first of these that is no worse than the init score. Partition splits skip
# the first: on noise, the best subset of k categories gains about k.
_FIRST_STRENGTHS = (1.4, 5.6, 22.0)
# Used if no row can be held out.
_DEFAULT_STRENGTH = 1.0
_LEARNING_RATE = 0.5
# At each strength, rounds are added in steps, for as long as they split and reduce the loss by
# this fraction of the initial loss.
_ROUNDS_PER_STEP = 3
_MIN_IMPROVEMENT = 0.003
_MAX_STEPS = 3
# A search ends once the loss is above the lowest one by this fraction, over the square root of the
# number of minority observations.
_LOSS_TOLERANCE = 0.1
# Only unregularized trees find an interaction with no main effect, and only after some rounds. They
# get those if the lowest loss is over this fraction of the initial one.
_INTERACTION_ROUNDS = 24
_WEAK_SIGNAL_RATIO = 0.96
_WEAK_SIGNAL_RATIO_IF_SMALL = 0.5
# A final fit with more than this times a fold's rows finds higher orders, so the rounds increase.
_INTERACTION_DATA_RATIO = 3
_MAX_INTERACTION_FACTOR = 3
# They have found one if, shrunk by this factor, they reach this fraction of the lowest loss.
_INTERACTION_SHRINKAGE = 0.4
_INTERACTION_RATIO = 0.92
# With fewer categories, partition splits beat one-hot splits only where the best strength is low,
# or where a fixed strength may be too high for one-hot splits.
_MANY_CATEGORIES = 100
_MANY_CATEGORIES_AT_FIXED_STRENGTH = 32
_LOW_STRENGTH = 0.5
_LOW_STRENGTH_IF_SMALL = 0.2
# With many categories the final fit's extra rows can reverse a close result, so the library's
# default type of split is kept unless the other reduces the loss by this multiple.
_SPLIT_TYPE_MARGIN = 1.07
# Column sampling needs this many columns, and this total learning rate. With two classes it helps
# only on small tables, where the best strength is at most this, and must gain this fraction.
_MIN_RANDOMIZED_FEATURES = 4
_MIN_RANDOMIZED_TOTAL_RATE = 5
_MAX_RANDOMIZED_STRENGTH = 0.35
_MIN_RANDOMIZED_GAIN = 0.01
# Where the pilot chooses the number of rounds: its lowest learning rate, each step's length as a
# fraction of the rounds so far, and the strength of any L2 penalty that the user left unset.
_MIN_CURVE_LEARNING_RATE = 0.2
_CURVE_GROWTH = 0.4
_CURVE_STRENGTH = 0.5


class PathPoint(NamedTuple):
    """The mean held-out log loss under one choice of regularization."""

    choice: Regularization
    loss: float
    tree_scores: Floats  # On the held-out rows.


type Path = list[PathPoint]


def choose_regularization(
    pilot: Pilot, loss: Loss, trees: TreeSettings, strength: float | None
) -> tuple[Regularization, Path]:
    """Return the regularization with the lowest held-out loss, and the path that it is on.

    With a fixed `strength`, only the split type and the slope are chosen, and the path is empty.
    """
    n_categories = 0
    if "max_one_hot" in trees.unset:
        n_categories = pilot.trainer.count_categories(len(pilot.rows))
    many = _MANY_CATEGORIES if strength is None else _MANY_CATEGORIES_AT_FIXED_STRENGTH
    has_many_categories = n_categories > many
    base = Regularization(
        _DEFAULT_STRENGTH if strength is None else strength, one_hot=True if n_categories else None
    )
    base = base._replace(has_many_categories=has_many_categories)
    needs_slope = pilot.rows.timestamps is not None and not loss.n_softmax_classes
    if strength is not None and not (has_many_categories or needs_slope):
        return base, []
    # Which type of split is better depends on the rows in each category.
    cv = CrossValidator(
        pilot, loss, trees, MAX_PILOT_SIZE if has_many_categories else MIN_PILOT_SIZE
    )
    if not cv.folds:
        return base, []

    trace: Callable[[Regularization], Path]
    can_randomize = False
    if strength is not None:
        trace = partial(_trace_one_strength, cv, total_rate=trees.total_rate)
    elif "min_gain" in trees.unset or trees.stops_early or trees.alters_earlier_rounds:
        trace = partial(_trace_strengths, cv, total_rate=trees.total_rate)
        can_randomize = _can_randomize(trees, pilot.trainer.n_features)
    else:
        trace = partial(_trace_rounds, cv, trees=trees)
    base = base._replace(is_randomized=can_randomize and loss.n_softmax_classes > 2)

    with cv.build_datasets(base):
        path = trace(base)
        low_strength = _LOW_STRENGTH_IF_SMALL if cv.is_small else _LOW_STRENGTH
        is_clean = _get_best(path).choice.strength <= low_strength
        if has_many_categories or (is_clean and n_categories > FEW_CATEGORIES):
            path = _select_split_type(cv, path, trace(base._replace(one_hot=False)), trees)
        best = _get_best(path).choice
        may_gain = cv.is_small and best.strength <= _MAX_RANDOMIZED_STRENGTH
        if can_randomize and may_gain and not best.is_randomized:
            randomized_path = trace(best._replace(is_randomized=True))
            gain = _get_min_loss(path) - _get_min_loss(randomized_path)
            if gain > _MIN_RANDOMIZED_GAIN * cv.initial_loss:
                path = randomized_path
    choice, _, tree_scores = _get_best(path)
    return choice._replace(slope=cv.fit_slope(tree_scores)), path if strength is None else []


def _make_point(cv: CrossValidator, choice: Regularization) -> PathPoint:
    return PathPoint(choice, cv.loss, cv.tree_scores)


def _get_best(path: Path) -> PathPoint:
    return min(path, key=lambda point: point.loss)


def _get_min_loss(path: Path) -> float:
    return _get_best(path).loss


def _select_split_type(
    cv: CrossValidator, one_hot: Path, partition: Path, trees: TreeSettings
) -> Path:
    """Return the path of the library's default split type, unless the other is clearly better."""
    if _add_tolerance(cv, _get_min_loss(partition)) > cv.initial_loss:
        # With no clear signal, partition splits can only overfit, and more so on more rows.
        return one_hot
    default, other = one_hot, partition
    if trees.unset["max_one_hot"].default <= FEW_CATEGORIES:
        default, other = other, default
    default_gain = cv.initial_loss - _get_min_loss(default)
    other_gain = cv.initial_loss - _get_min_loss(other)
    return other if other_gain > _SPLIT_TYPE_MARGIN * default_gain else default


def _can_randomize(trees: TreeSettings, n_features: int) -> bool:
    """Return True if column sampling is unset, and the booster has enough columns and rounds."""
    return (
        "column_fraction" in trees.unset
        and n_features >= _MIN_RANDOMIZED_FEATURES
        and trees.total_rate >= _MIN_RANDOMIZED_TOTAL_RATE
    )


def _add_tolerance(cv: CrossValidator, loss: float) -> float:
    """Return the highest loss that is not clearly worse than `loss`."""
    return loss * (1 + _LOSS_TOLERANCE / math.sqrt(cv.n_minority))


def _trace_one_strength(cv: CrossValidator, choice: Regularization, total_rate: float) -> Path:
    """Return a path of one point, for `choice`."""
    cv.reset_boosters()
    n_rounds = min(math.ceil(total_rate / _LEARNING_RATE), _INTERACTION_ROUNDS)
    cv.train_rounds(choice, n_rounds, min(total_rate, _LEARNING_RATE))
    return [_make_point(cv, choice)]


def _trace_strengths(cv: CrossValidator, base: Regularization, total_rate: float) -> Path:
    """Return the loss of `base` at decreasing strengths until it rises, and then at 0.

    A path of partition splits reaches 0 only if its loss has not risen.
    """
    is_partition = base.one_hot is False
    max_loss = _add_tolerance(cv, cv.initial_loss)
    for first_strength in _FIRST_STRENGTHS[is_partition:]:
        cv.reset_boosters()
        choice = base._replace(strength=first_strength)
        _train_while_improving(cv, choice, _MAX_STEPS, max_loss)
        if cv.loss <= max_loss:
            break
    path = [_make_point(cv, choice)]

    for strength in _STRENGTHS[_STRENGTHS.index(choice.strength) + 1 : -1]:
        max_loss = _add_tolerance(cv, _get_best(path).loss)
        has_risen = cv.loss > max_loss
        if has_risen and is_partition:
            # The path of one-hot splits has searched for an interaction already.
            return path
        if has_risen:
            break
        choice = base._replace(strength=strength)
        _train_while_improving(cv, choice, _MAX_STEPS, max_loss)
        if cv.loss == path[-1].loss:
            # No split was added. The final fit has more rows, so the lower strength is kept.
            path.pop()
        path.append(_make_point(cv, choice))

    choice = base._replace(strength=0.0)
    best = _get_best(path)
    weak_ratio = _WEAK_SIGNAL_RATIO_IF_SMALL if cv.is_small else _WEAK_SIGNAL_RATIO
    may_hide_interaction = best.loss > weak_ratio * cv.initial_loss
    if may_hide_interaction and not is_partition:
        factor = min(max(cv.data_ratio / _INTERACTION_DATA_RATIO, 1), _MAX_INTERACTION_FACTOR)
        cv.train_rounds(choice, round(_INTERACTION_ROUNDS * factor), _LEARNING_RATE)
    # With no minimum gain, the final fit splits in all its rounds.
    max_steps = math.ceil(total_rate / _LEARNING_RATE / _ROUNDS_PER_STEP / 2)
    _train_while_improving(cv, choice, max(max_steps, 1), math.inf)
    # At the pilot's learning rate these trees overfit, which can hide what they found.
    shrunk_loss = cv.compute_shrunk_loss(_INTERACTION_SHRINKAGE)
    has_interaction = shrunk_loss < min(cv.loss, _INTERACTION_RATIO * best.loss)
    if has_interaction:
        return [*path, PathPoint(choice, shrunk_loss, _INTERACTION_SHRINKAGE * cv.tree_scores)]
    return [*path, _make_point(cv, choice)]


def _train_while_improving(
    cv: CrossValidator, choice: Regularization, max_steps: int, max_loss: float
) -> None:
    """Add rounds under `choice` until they no longer split or help, or `max_loss` is exceeded."""
    # A small table's loss is too noisy to judge a single step by.
    min_steps = 2 if cv.is_small else 1
    for step in range(1, max_steps + 1):
        previous_loss = cv.loss
        has_split = cv.train_rounds(choice, _ROUNDS_PER_STEP, _LEARNING_RATE)
        is_improving = previous_loss - cv.loss > _MIN_IMPROVEMENT * cv.initial_loss
        if not has_split or cv.loss > max_loss or (step >= min_steps and not is_improving):
            return


def _trace_rounds(cv: CrossValidator, base: Regularization, trees: TreeSettings) -> Path:
    """Return the loss of `base` after more and more rounds, where the user set the minimum gain."""
    cv.reset_boosters()
    choice = base._replace(strength=_CURVE_STRENGTH if "l2_penalty" in trees.unset else 0.0)
    learning_rate = max(trees.learning_rate, _MIN_CURVE_LEARNING_RATE)
    path: Path = []
    n_rounds = 0
    while True:
        step = 1 + int(_CURVE_GROWTH * n_rounds)
        has_split = cv.train_rounds(choice, step, learning_rate)
        n_rounds += step
        # The final fit has more rows than a fold, so it overfits later.
        total_rate = n_rounds * learning_rate * math.sqrt(cv.data_ratio)
        if not has_split or total_rate >= trees.total_rate:
            # All the user's rounds come first, so that they win a tie.
            return [_make_point(cv, choice), *path]
        n_final_rounds = max(int(total_rate / trees.learning_rate), 1)
        path.append(_make_point(cv, choice._replace(n_rounds=n_final_rounds)))
        best_loss = _get_best(path).loss
        is_weak = best_loss > _WEAK_SIGNAL_RATIO * cv.initial_loss
        if cv.loss > _add_tolerance(cv, best_loss) and (
            n_rounds >= _INTERACTION_ROUNDS or not is_weak
        ):
            return path
