"""The plots of a `StartComparison`: loss by round, and rate by period."""

from collections.abc import Mapping, Sequence
from datetime import date
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from basescore._messages import import_optional
from basescore._plots import PLAIN_TEXT, add_legend
from basescore._table import Table
from basescore._typing import Floats

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

# Curves often overlap, so different line styles keep each one visible.
_LINE_STYLES = ("-", "-", (0, (3, 3)), "-.", ":")
# In inches.
_TWO_PANEL_SIZE = (11, 5)


def create_two_panels() -> tuple[Axes, Axes]:
    """Return the left and right axes of a new figure."""
    pyplot = import_optional("matplotlib.pyplot", extra="plot")
    _, (left, right) = pyplot.subplots(1, 2, figsize=_TWO_PANEL_SIZE, layout="constrained")
    return left, right


def draw_curves(
    curves: Mapping[str, Floats],
    final_losses: Mapping[str, Floats],
    constant_losses: Floats,
    loss_name: str,
    ax: Axes,
) -> None:
    """Draw each init's mean loss by round, and mark the loss of its finished model.

    Each array in `curves` has shape (n_folds, n_rounds), and the others have shape (n_folds,).
    """
    constant_loss = float(constant_losses.mean())
    means = {name: folds.mean(axis=0) for name, folds in curves.items()}
    finals = {name: float(folds.mean()) for name, folds in final_losses.items()}
    bottom, top = _compute_loss_limits(means, finals, constant_loss)

    lines = []
    labels = []
    for (name, mean), style in zip(means.items(), cycle(_LINE_STYLES)):
        rounds = np.arange(len(mean))
        (line,) = ax.plot(rounds, mean, linestyle=style, linewidth=2, label=str(name))
        color = line.get_color()
        error = _compute_paired_error(curves[name], constant_losses)
        ax.fill_between(rounds, mean - error, mean + error, color=color, alpha=0.12, linewidth=0)
        ax.plot(rounds[-1], finals[name], "o", color=color, markersize=5)
        lines.append(line)
        is_clipped = finals[name] > top
        labels.append(f"{name} (ends at {finals[name]:.3g})" if is_clipped else str(name))
    lines.append(ax.axhline(constant_loss, color="0.3", linewidth=1, linestyle=":"))
    labels.append("best constant")

    ax.set(xlabel="boosting round", ylabel=f"held-out {loss_name}", ylim=(bottom, top))
    ax.margins(x=0.02)
    _add_legend_below(ax, lines, labels)


def draw_rates(table: Table, names: Sequence[str], ax: Axes) -> None:
    """Draw the observed and predicted rates of `table`. Of several classes, the rarest is drawn."""
    labels = list(dict.fromkeys(table["class"]))
    observed = np.reshape(table["observed"], (len(labels), -1))
    class_index = int(np.nanmean(observed, axis=1).argmin())
    period_starts = table["from"][: observed.shape[1]]

    lines = []
    for name, style in zip(names, cycle(_LINE_STYLES)):
        predicted = np.reshape(table[f"predicted {name}"], observed.shape)[class_index]
        lines += ax.plot(period_starts, predicted, linestyle=style, linewidth=2, marker=".")
    lines += ax.plot(period_starts, observed[class_index], "o-", color="black", linewidth=1)
    if isinstance(period_starts[0], date):
        # The default date labels overlap on a narrow axis.
        dates = import_optional("matplotlib.dates", extra="plot")
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.set_xlabel("start of test period")
    ax.set_ylabel(f"rate of class {labels[class_index]}", **PLAIN_TEXT)
    _add_legend_below(ax, lines, [*map(str, names), "observed"])


def _compute_loss_limits(
    means: Mapping[str, Floats], finals: Mapping[str, float], constant_loss: float
) -> tuple[float, float]:
    """Return y limits that show the gain over the constant model, and every moderate final loss.

    The loss of a zero or diverging init is high enough to flatten the other curves.
    """
    min_loss = min(constant_loss, *finals.values(), *(mean.min() for mean in means.values()))
    gain = max(constant_loss - min_loss, 0.02 * abs(constant_loss))
    max_excess = 0.5 * abs(constant_loss)
    excesses = [final - constant_loss for final in finals.values()]
    visible_excess = max((excess for excess in excesses if excess < max_excess), default=0)
    top = constant_loss + max(1.5 * gain, 1.2 * visible_excess)
    return min_loss - 0.12 * (top - min_loss), top


def _compute_paired_error(curves: Floats, constant_losses: Floats) -> Floats:
    """Return, for each round, the standard error of the mean difference from the constant model.

    The difference removes each fold's loss level, which varies with its event rate.
    """
    differences = curves - constant_losses[:, None]
    return np.asarray(differences.std(axis=0) / np.sqrt(max(len(curves) - 1, 1)))


def _add_legend_below(ax: Axes, handles: Sequence[Artist], labels: list[str]) -> None:
    """Add a legend below the axis label, because curves can cross any corner of `ax`."""
    transforms = import_optional("matplotlib.transforms", extra="plot")
    shifted = transforms.offset_copy(ax.transAxes, ax.get_figure(root=True), y=-30, units="points")
    # A legend wider than `ax` would overlap that of the next panel.
    for n_columns in (2, 1):
        legend = add_legend(
            ax,
            handles,
            labels,
            ncols=n_columns,
            frameon=False,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=shifted,
        )
        if legend.get_window_extent().width <= ax.get_window_extent().width:
            return
