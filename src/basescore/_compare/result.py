"""The result of `compare_starts`: learning curves, speed-ups and a summary table."""

from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from basescore._compare.plots import create_two_panels, draw_curves, draw_rates
from basescore._messages import format_values
from basescore._pickling import Versioned, reduce_by_public_name
from basescore._plots import get_or_create_axes
from basescore._table import Table
from basescore._typing import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TARGET_MARGIN = 0.01
# There is no speed-up if the best skill is below the baseline's by more than this fraction.
_MAX_SKILL_DEFICIT = 0.25
# A smaller skill is rounding error.
_MIN_SKILL = 1e-6
_HEADINGS = (
    *("start", "score", "round 0", "best loss", "best round", "final loss"),
    *("skill", "Gini", "Brier", "x rounds"),
)


class Speedup(NamedTuple):
    """How much faster one init score reaches a held-out loss than another. Below 1 is slower.

    Attributes
    ----------
    rounds, seconds : float
        The other init score's cost, divided by this one's. Both are NaN if this one's best loss
        is much higher than the other's, or if the other never beats the constant model.
    level : float
        The held-out loss that both had to reach.
    best_losses : (float, float)
        The best loss of this init score and of the other.
    rounds_needed : (int, int)
        The rounds that this init score and the other needed.
    """

    rounds: float
    seconds: float
    level: float
    best_losses: tuple[float, float]
    rounds_needed: tuple[int, int]

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return reduce_by_public_name(self, *self)


@dataclass(frozen=True, repr=False, eq=False)
class StartComparison(Versioned):
    """The result of `compare_starts`. It prints as a table, in a notebook too.

    Attributes
    ----------
    curves : dict of ndarray of shape (folds, rounds + 1)
        The held-out loss of each init score. Column 0 is before the first round. A fit that stops
        because no split reaches the minimum gain keeps its last value.
    seconds : dict of ndarray of shape (folds, rounds + 1)
        The time from the beginning of a fit to the end of each round, with any pilot run and
        validation. It is wall-clock time, so other load on the machine affects it.
    init_scores : dict of ndarray
        The intercept that each fold started from.
    final_loss : dict of ndarray of shape (folds,)
        The held-out loss of the finished model, after any early stopping and calibration.
    gini, brier : dict of ndarray of shape (folds,)
        Both for the finished model, with sample weights but no class weights.
    constant_loss : ndarray of shape (folds,)
        The held-out loss of the constant model, fitted on the training rows.
    added_params : dict of list of dict
        The booster parameters that were added for each init score, in each fold.
    rates_by_period : dict of list, or None
        With `timestamps`, a table of up to ten periods of the test rows. Its columns are "from",
        "to", "class", "rows", "observed", and "predicted NAME" for each init score. The rates have
        sample weights and four significant digits. More than two classes have rows for each class.
    """

    curves: dict[str, Floats]
    seconds: dict[str, Floats]
    init_scores: dict[str, Floats]
    gini: dict[str, Floats]
    brier: dict[str, Floats]
    constant_loss: Floats
    per_row: list[str]
    loss_name: str
    added_params: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    # These class-level defaults also apply to pickles that lack the attributes.
    final_loss: dict[str, Floats] | None = None
    rates_by_period: Table | None = None

    @property
    def skill(self) -> dict[str, float]:
        """For each finished model, 1 - mean loss / mean loss of the constant model."""
        return {
            name: float(1 - losses.mean() / self.constant_loss.mean())
            for name, losses in self._get_final_losses().items()
        }

    def speedup(self, name: str, over: str | None = None) -> Speedup:
        """Return how many times fewer rounds and seconds `name` needs than `over`.

        The target loss is the higher of their best mean losses, plus 1% of its distance to the
        loss of the constant model. Each init score counts at least one round.

        The speed-up is NaN if `over` has no gain over the constant model, or if `name` achieves
        less than three quarters of that gain. By default `over` is the table's baseline: "zero",
        or else "default", or else the first init score.
        """
        over = self._baseline if over is None else over
        for compared_name in (name, over):
            if compared_name not in self.curves:
                raise ValueError(
                    f"{compared_name!r} was not compared. Choose from {format_values(self.curves)}."
                )
        curve = self.curves[name].mean(axis=0)
        other_curve = self.curves[over].mean(axis=0)
        best_losses = (float(curve.min()), float(other_curve.min()))
        gain = max(float(self.constant_loss.mean()) - max(best_losses), 0)
        level = max(best_losses) + _TARGET_MARGIN * gain
        n_rounds = _count_rounds_to_target(curve, level)
        other_n_rounds = _count_rounds_to_target(other_curve, level)
        if self._explain_missing_speedup(name, over):
            rounds = seconds = np.nan
        else:
            rounds = other_n_rounds / n_rounds
            # Medians over folds, so that warm-up time does not penalize the first fit.
            median_seconds = np.median(self.seconds[name][:, n_rounds])
            seconds = float(np.median(self.seconds[over][:, other_n_rounds]) / median_seconds)
        return Speedup(rounds, seconds, level, best_losses, (n_rounds, other_n_rounds))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each mean curve, with a dot at the finished model's loss, and return the Axes.

        A band is one standard error of the difference from the constant model, paired by fold.
        With `timestamps` and no `ax`, the new figure has `plot_rates` as a second panel.
        """
        if ax is None and self.rates_by_period is not None:
            ax, rate_ax = create_two_panels()
            self.plot_rates(rate_ax)
        ax = get_or_create_axes(ax)
        draw_curves(self.curves, self._get_final_losses(), self.constant_loss, self.loss_name, ax)
        return ax

    def plot_rates(self, ax: Axes | None = None) -> Axes:
        """Draw `rates_by_period`, for the rarest class if it has several, and return the Axes."""
        if self.rates_by_period is None:
            raise ValueError(
                "There are no rates by period. Pass compare_starts timestamps= with two or more "
                "distinct values."
            )
        ax = get_or_create_axes(ax)
        draw_rates(self.rates_by_period, list(self.curves), ax)
        return ax

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self._build_tables()))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self._build_tables())

    def _build_tables(self) -> list[Table]:
        headings = list(_HEADINGS)
        if self.final_loss is None:
            headings[headings.index("final loss")] = "last loss"
        summary = Table(headings, map(self._format_row, self.curves), self._format_notes())
        return [summary] if self.rates_by_period is None else [summary, self.rates_by_period]

    def _get_final_losses(self) -> dict[str, Floats]:
        return self.final_loss or {name: folds[:, -1] for name, folds in self.curves.items()}

    @property
    def _baseline(self) -> str:
        preferred = (name for name in ("zero", "default") if name in self.curves)
        return next(preferred, next(iter(self.curves)))

    def _explain_missing_speedup(self, name: str, over: str) -> str:
        """Return why `name` has no speed-up relative to `over`, or "" if it has one."""
        skill = self._compute_best_skill(name)
        other_skill = self._compute_best_skill(over)
        if other_skill > _MIN_SKILL:
            if skill >= (1 - _MAX_SKILL_DEFICIT) * other_skill:
                return ""
            return (
                f"its skill at the best round is {skill:z.1%}, against {other_skill:.1%} "
                f"for {over!r}"
            )
        if abs(skill - other_skill) <= _MIN_SKILL:
            return f"neither it nor {over!r} ever beats the best constant"
        worse = over if skill > other_skill else name
        return f"{over!r} never beats the best constant, and {worse!r} has the higher best loss"

    def _compute_best_skill(self, name: str) -> float:
        return float(1 - self.curves[name].mean(axis=0).min() / self.constant_loss.mean())

    def _find_best_round(self, name: str) -> int:
        return int(self.curves[name].mean(axis=0).argmin())

    def _format_row(self, name: str) -> tuple[str, ...]:
        curves = self.curves[name]
        best_round = self._find_best_round(name)
        is_decreasing = best_round == curves.shape[1] - 1
        speedup = self.speedup(name).rounds
        score = " ".join(f"{c:.3f}" for c in np.ravel(self.init_scores[name].mean(axis=0)))
        if name in self.per_row:
            score = f"f(x) + {score}".replace("+ -", "- ")
        # Without `final_loss`, the stored Gini and Brier are at the best round, so skill is too.
        skill = self._compute_best_skill(name) if self.final_loss is None else self.skill[name]
        ginis = self.gini[name][~np.isnan(self.gini[name])]
        return (
            str(name),
            score,
            f"{curves[:, 0].mean():#.4g}",
            f"{curves[:, best_round].mean():#.4g} +/- {curves[:, best_round].std():#.2g}",
            f"{best_round}*" if is_decreasing else str(best_round),
            f"{self._get_final_losses()[name].mean():#.4g}",
            f"{skill:z.1%}",
            f"{ginis.mean():.3f}" if len(ginis) else "n/a",
            f"{self.brier[name].mean():#.4g}",
            "none" if np.isnan(speedup) else f"{speedup:.2f}",
        )

    def _format_notes(self) -> list[str]:
        n_folds, n_points = next(iter(self.curves.values())).shape
        notes = [
            f"Held-out {self.loss_name}: mean +/- standard deviation over {n_folds} folds. "
            f"Speed-ups (x) are over {self._baseline!r}."
        ]
        notes += self._format_metric_notes()
        for name, fold_params in self.added_params.items():
            if any(fold_params):
                notes.append(f"{name!r} adds {_format_params(fold_params)}.")
        for name in self.curves:
            reason = self._explain_missing_speedup(name, self._baseline)
            if reason and name != self._baseline:
                notes.append(f"{name!r} has no speed-up: {reason}.")
        for first, second in combinations(self.curves, 2):
            if self._are_tied(first, second):
                notes.append(f"{first!r} and {second!r} are the same start here, so they tie.")
        if any(self._find_best_round(name) == n_points - 1 for name in self.curves):
            notes.append("* Still falling at the last round. Raise n_estimators to see its best.")
        return notes

    def _format_metric_notes(self) -> list[str]:
        """Return which model the metrics describe, and a warning for each with negative skill."""
        if self.final_loss is None:
            notes = ["Skill, Gini and Brier are at the best round. Rerun for the finished model's."]
        else:
            notes = [
                "Final loss, skill, Gini and Brier are the finished model's. "
                "The best round is chosen on the test folds, so its loss is optimistic."
            ]
        for name, skill in self.skill.items():
            if skill < -_MIN_SKILL:
                notes.append(
                    f"Warning: {name!r} ends {-100 * skill:.3g}% worse than the best constant."
                )
        return notes

    def _are_tied(self, first: str, second: str) -> bool:
        return all(
            np.allclose(losses[first], losses[second], rtol=1e-6, atol=0)
            for losses in (self.curves, self._get_final_losses())
        )


def _count_rounds_to_target(curve: Floats, level: float) -> int:
    """Return the first round at which `curve` is at or below `level`, and at least 1."""
    return max(1, int(np.argmax(curve <= level)))


def _format_params(fold_params: list[dict[str, float]]) -> str:
    """Return "name=value" for each parameter, with its median over the folds that set it."""
    names = dict.fromkeys(name for params in fold_params for name in params)
    entries = []
    for name in names:
        median = np.median([params[name] for params in fold_params if name in params])
        number_format = ".0f" if median >= 100 else ".3g"
        entries.append(f"{name}={median:{number_format}}")
    return ", ".join(entries)
