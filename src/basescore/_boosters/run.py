"""The input and the output of one training run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from basescore._boosters.model import Model
from basescore._input.rows import Rows
from basescore._math.loss import Loss
from basescore._typing import Array, Floats, Intercept


class Plan(NamedTuple):
    """The intercept and the parameters to add. The default plan does not modify the booster."""

    intercept: Intercept | None = None
    params: Mapping[str, Any] = {}
    loss: Loss | None = None  # The loss for which `intercept` was fitted.
    strength: float = 0.0  # The strength of the regularization in `params`.
    path: Sequence[tuple[float, float]] = ()  # The pilot's strengths and held-out losses.
    slope: float = 1.0  # The slope on the log-odds that the pilot's later rows support.
    timestamps: Floats | None = None  # Those of `loss`, if a native function is to follow them.
    stops_on_no_split: bool = False  # Whether training ends at the first round with no split.
    max_rounds: int | None = None  # Fewer rounds than the user's, if the pilot chose them.
    may_bias_classes: bool = False  # Whether even a full run may end away from the class rates.

    def needs_class_shift(self, stopped_early: bool) -> bool:
        """Return True if a multiclass model's intercepts are to be refitted after training."""
        is_softmax = self.loss is not None and self.loss.is_softmax_log_loss
        return is_softmax and (stopped_early or self.may_bias_classes)


class TrainingRun(NamedTuple):
    """The encoded rows and the training configuration.

    Early stopping monitors `evals[stopping_set_index]` for `n_iter_no_change` rounds.
    """

    train: Rows
    n_features: int
    evals: list[Rows]
    loss: Loss
    plan: Plan
    n_iter_no_change: int | None
    stopping_set_index: int | None

    @property
    def eval_pairs(self) -> list[tuple[Any, Array]]:
        """Each validation set's X and y."""
        return [(rows.X.native, rows.y) for rows in self.evals]

    def compute_eval_init_scores(self, intercept: Intercept) -> list[Floats] | None:
        """Return each validation set's init scores, or None if there are no validation sets."""
        if not self.evals:
            return None
        return [rows.compute_init_scores(intercept) for rows in self.evals]

    def get_eval_weights(self, with_class_weights: bool) -> list[Floats | None]:
        """Return each validation set's weights, optionally times the booster's class weights."""
        if with_class_weights:
            return [self.loss.apply_label_weights(rows) for rows in self.evals]
        return [rows.weights for rows in self.evals]


class TrainedModel(NamedTuple):
    """The result of a `TrainingRun`."""

    model: Model  # It stores its intercept and its link function.
    intercept: Intercept
    # A multiclass model's probabilities for the training rows, if the library exposed them.
    training_proba: Floats | None = None
