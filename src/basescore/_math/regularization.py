"""The booster parameters that regularize the trees, at any strength.

The init score is a prior mean, the L2 penalty is that prior's precision, and the minimum gain is
the evidence that a split must show. The step limit keeps Newton's method from overshooting.
docs/mathematics.md derives all three.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from basescore._math.loss import Loss, round_to_one
from basescore._typing import Floats, Intercept

type Regularize = float | Literal["auto"]
type Setting = Literal[
    "step_limit",
    "l2_penalty",
    "linear_l2_penalty",
    "min_gain",
    "min_hessian",
    "max_one_hot",
    "min_leaf_rows",
    "min_bin_rows",
    "column_fraction",
]

# In log-odds. If all Newton steps are within this, no step limit is needed. The margin is for
# weights rounded to float32.
_MAX_SAFE_STEP = 20 * (1 + 1e-6)
# In log-odds. A tighter step limit slows learning, and a much looser one allows overshooting.
_STEP_LIMIT_BOUNDS = (4.0, 7.0)
# Below this learning rate the step limit rises, so that a round can move a leaf just as far.
_REFERENCE_LEARNING_RATE = 0.1
# With a smaller `total_rate`, a booster can fit deterministic labels only by very long steps.
_SHORT_TOTAL_RATE = 2.0
# A round moves a small leaf by the learning rate over the L2 penalty, so the two rise together.
_L2_PER_LEARNING_RATE = 30
# At a strength of 1, under weights of 1.
_L2_BOUNDS = (1.0, 10.0)
# LightGBM's default. XGBoost's is 1, under which a leaf at the probability p needs 1 / p rows.
_MIN_HESSIAN = 1e-3
# Wider tables are mostly sparse, and their columns offer few splits each.
_MAX_FEATURES = 400
# The minimum gain is divided by the fraction of rows sampled, and this keeps it bounded.
_MIN_ROW_FRACTION = 0.01
# A randomized booster samples this fraction of the columns at each node, and has smaller leaves.
_COLUMN_FRACTION = 0.5
_LEAF_SIZE_FRACTION = 0.25
# More categories than any column has, so that all splits are one-hot.
_ALWAYS_ONE_HOT = 1_000_000
# With up to this many categories, a partition split adds nothing to one-hot splits.
FEW_CATEGORIES = 4
# Up to this strength there is no minimum gain. The last splits of an exact rule gain very little.
SLIGHT_STRENGTH = 0.1
# With a minimum gain of 0, LightGBM can pick a split that leaves one side empty, and then aborts.
NEGLIGIBLE_GAIN = 1e-3


class Parameter(NamedTuple):
    """A library's parameter: its default, and the names under which a user can set it."""

    default: float
    names: Sequence[str]  # The first is the one that basescore writes.


class TreeSettings(NamedTuple):
    """What a booster's parameters say about its trees."""

    unset: Mapping[Setting, Parameter]  # What the user did not set, and is safe to set.
    learning_rate: float
    row_fraction: float  # The fraction of the rows that a tree is trained on.
    is_random: bool  # Rounds differ by chance, so one with no split may be followed by splits.
    n_rounds: int
    stops_early: bool  # Validation rows decide when to stop.
    alters_earlier_rounds: bool = False  # A round changes earlier trees, so none can be removed.
    cannot_stop_early: str | None = None  # The setting, if any, that rules out early stopping.
    is_linear: bool = False  # The booster is a linear model, with no trees.

    @property
    def total_rate(self) -> float:
        """The learning rate, summed over all rounds."""
        return self.learning_rate * self.n_rounds


class Regularization(NamedTuple):
    """A choice of regularization, independent of the library and of the scale of the weights."""

    strength: float
    one_hot: bool | None = None  # One-hot or partition splits. None if there are no categories.
    has_many_categories: bool = False  # If so, a split can isolate a category of a few rows.
    is_randomized: bool = False  # Whether to sample columns, with smaller leaves.
    slope: float = 1.0  # The factor on the trees that the pilot's later rows support.
    n_rounds: int | None = None  # Fewer rounds than the user's, in place of a minimum gain.


class Regularizer(NamedTuple):
    """Converts a `Regularization` to a library's parameters, for one loss on one table."""

    trees: TreeSettings
    loss: Loss
    dispersion: float
    n_features: int
    step_limit: float
    min_gain_floor: float = 0.0  # In units of the dispersion.

    def get_params(self, choice: Regularization) -> dict[str, float]:
        """Return a value for every unset parameter that applies, even if it is the default."""
        l2_penalty = self._compute_l2_penalty(choice.strength)
        values: dict[Setting, float] = {
            "l2_penalty": l2_penalty,
            "linear_l2_penalty": l2_penalty,
            "min_hessian": self._compute_min_hessian(choice),
        }
        if self.step_limit:
            values["step_limit"] = self.step_limit
        if not self.trees.stops_early:
            # Early stopping replaces the minimum gain.
            values["min_gain"] = self._compute_min_gain(choice.strength)
        if choice.one_hot is not None:
            values["max_one_hot"] = _ALWAYS_ONE_HOT if choice.one_hot else FEW_CATEGORIES
        # The library's minimum numbers of rows are meant as observations.
        leaf_factor = 1 / self.loss.mean_frequency
        if leaf_factor != 1:
            values["min_bin_rows"] = math.ceil(self._get_default("min_bin_rows") * leaf_factor)
        if choice.is_randomized:
            values["column_fraction"] = _COLUMN_FRACTION
            leaf_factor *= _LEAF_SIZE_FRACTION
        if leaf_factor != 1:
            values["min_leaf_rows"] = math.ceil(self._get_default("min_leaf_rows") * leaf_factor)
        return {
            parameter.names[0]: values[setting]
            for setting, parameter in self.trees.unset.items()
            if setting in values
        }

    def _compute_l2_penalty(self, strength: float) -> float:
        """Return the L2 penalty on leaf values. It is never below the library's scaled default."""
        at_unit_strength = np.clip(_L2_PER_LEARNING_RATE * self.trees.learning_rate, *_L2_BOUNDS)
        # On clean labels, a short booster needs long steps more than it needs shrinkage.
        length_factor = min(max(strength, self.trees.total_rate / _SHORT_TOTAL_RATE), 1) ** 2
        penalty = float(strength * length_factor * self._hessian_unit * at_unit_strength)
        return max(penalty, self._get_default("l2_penalty") * self._default_factor)

    def _compute_min_gain(self, strength: float) -> float:
        """Return the minimum gain of a split: that of the best split on noise at a strength of 1.

        One split on noise gains the dispersion times a chi-squared variable. The best grows with
        the log of the number of columns, and row sampling brings new noise to every round.
        """
        row_fraction = max(self.trees.row_fraction, _MIN_ROW_FRACTION)
        noise_gain = (1 + math.log(min(self.n_features, _MAX_FEATURES))) / row_fraction
        factor = (strength**2 - SLIGHT_STRENGTH**2) / (1 - SLIGHT_STRENGTH**2)
        return self.dispersion * max(factor * noise_gain, self.min_gain_floor)

    def _compute_min_hessian(self, choice: Regularization) -> float:
        """Return the minimum summed Hessian in a leaf."""
        min_hessian = _MIN_HESSIAN * self._default_factor
        if choice.has_many_categories:
            # The library's default is meant for even odds, where a row's Hessian is 1/4.
            rate = float(self.loss.totals.min() / self.loss.totals.sum())
            default = self._get_default("min_hessian") * self._default_factor
            min_hessian = max(min_hessian, default * 4 * rate * (1 - rate))
        has_linear_leaves = "linear_l2_penalty" in self.trees.unset
        if has_linear_leaves and self.step_limit:
            # A linear leaf ignores the step limit, but a whole unit of Hessian shortens its step.
            return max(min_hessian, min(2 * choice.strength, 1) * self._typical_weight)
        return min_hessian

    def _get_default(self, setting: Setting) -> float:
        """Return the library's default for `setting`, or 0 if it is not one to set."""
        if setting not in self.trees.unset:
            return 0
        return self.trees.unset[setting].default

    @property
    def _hessian_unit(self) -> float:
        """The unit of the L2 penalty, in raw scores. It is 1 for unweighted binary log loss."""
        return self.dispersion * self.loss.scale**2

    @property
    def _typical_weight(self) -> float:
        """The factor by which the weights and the link's scale multiply a typical Hessian."""
        return round_to_one(self._hessian_unit * self.loss.hessian_factor)

    @property
    def _default_factor(self) -> float:
        """The factor on parameters whose defaults are meant for weights of 1."""
        lightest_weight = self.loss.min_class_mean_weight * self.loss.scale**2
        return round_to_one(min(self._typical_weight, lightest_weight))


def get_unset_params(
    parameters: Mapping[Setting, Parameter], get: Callable[[str], object]
) -> dict[Setting, Parameter]:
    """Return the `parameters` for which `get` returns None under all their names."""
    return {
        setting: parameter
        for setting, parameter in parameters.items()
        if all(get(name) is None for name in parameter.names)
    }


def check_regularize(regularize: object) -> None:
    """Raise ValueError unless `regularize` is "auto", a boolean or a non-negative number."""
    is_strength = isinstance(regularize, Real | np.bool_) and 0 <= float(regularize) < math.inf
    is_auto = isinstance(regularize, str) and regularize == "auto"
    if not (is_strength or is_auto):
        raise ValueError(
            f"regularize must be 'auto', True, False or a number of at least 0, not {regularize!r}."
        )


def compute_step_limit(
    loss: Loss, intercept: Intercept, offset: Floats | None, learning_rate: float
) -> float:
    """Return the most that a leaf may step before the learning rate, or 0 for no limit.

    Where the init score gives a row's class the probability p, a leaf of such rows steps by 1 / p,
    though log(1 / p) would take them to even odds.
    """
    totals = loss.unsampled_totals
    # From any init score, the trees come to predict the smallest class's rate, so that counts too.
    minority_step = float(totals.sum() / totals[totals > 0].min())
    if (
        minority_step <= _MAX_SAFE_STEP
        and loss.compute_max_step(intercept, offset) <= _MAX_SAFE_STEP
    ):
        return 0.0
    limit = float(np.clip(math.log(minority_step), *_STEP_LIMIT_BOUNDS)) / loss.scale
    if 0 < learning_rate < _REFERENCE_LEARNING_RATE:
        return limit * _REFERENCE_LEARNING_RATE / learning_rate
    return limit


def relax_step_limit(limit: float, trees: TreeSettings) -> float:
    """Return `limit`, raised for a short booster whose labels or L2 penalty prevent overshooting.

    One round may then move a leaf at most to the opposite log-odds.
    """
    if not 0 < trees.total_rate < _SHORT_TOTAL_RATE:
        return limit
    max_factor = 2 / max(trees.learning_rate, _REFERENCE_LEARNING_RATE)
    return limit * min((_SHORT_TOTAL_RATE / trees.total_rate) ** 2, max_factor)
