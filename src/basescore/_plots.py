"""Plotting functions. matplotlib is imported on first use."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from basescore._input.labels import BinaryTarget
from basescore._log_loss import compute_pointwise_loss
from basescore._log_odds import EPS, check_eps, compute_clipped_log_odds
from basescore._messages import import_optional
from basescore._typing import Floats, Kwargs, Label

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend


# Labels come from user data, where "$" must not be parsed as math text.
PLAIN_TEXT: Kwargs = {"parse_math": False, "usetex": False}
# Red and blue, in matplotlib's default cycle.
_HIGH_RISK_COLOR = "C3"
_LOW_RISK_COLOR = "C0"
# More bars than this do not fit in a panel.
_MAX_CATEGORIES = 20
_MAX_PANELS_PER_ROW = 3
# In inches.
_PANEL_WIDTH = 4.2
_PANEL_HEIGHT = 3.6
# In log-odds. The default ticks overlap on a wider axis, which uses powers of ten instead.
_MAX_NARROW_AXIS_WIDTH = 16
_DEFAULT_TICKS = (1e-5, 1e-4, 0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99, 0.999, 0.9999)
# Approximate number of power-of-ten ticks on a wide axis.
_N_POWER_TICKS = 7
# The smallest tick is the default `eps`, 1e-15.
_MAX_POWER = 15


def plot_constant_loss(
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    pos_label: Label | None = None,
    eps: float = EPS,
    scores: Mapping[str, float] | Sequence[float] | float = (),
    ax: Axes | None = None,
) -> Axes:
    """Draw the log loss against the raw score of a constant model.

    The optimum and zero are marked, and a second axis shows the probability. With one class the
    loss has no minimum, and the marker shows where `eps` clips the score.

    Parameters
    ----------
    y, sample_weight, pos_label, eps
        As for `log_odds`.
    scores : float, sequence of float, or mapping from a name to a float
        Additional raw scores to mark.
    ax : matplotlib Axes, optional
        The axes to draw on.

    Returns
    -------
    matplotlib Axes
    """
    check_eps(eps)
    totals = BinaryTarget(y, sample_weight, pos_label).totals
    class_fractions = totals / totals.sum()
    optimum = compute_clipped_log_odds(totals, eps)
    is_clipped = class_fractions.min() < eps
    optimum_label = f"clip at eps={eps:g}" if is_clipped else "optimum"
    markers = [(optimum_label, optimum), ("zero", 0.0), *_parse_scores(scores)]

    def compute_loss(raw_scores: Floats) -> Floats:
        loss_by_class = [compute_pointwise_loss(raw_scores, label) for label in (0, 1)]
        return np.asarray(class_fractions @ loss_by_class)

    ax = get_or_create_axes(ax)
    marked_scores = np.array([score for _, score in markers], dtype=np.float64)
    low = min(marked_scores) - 2
    high = max(marked_scores) + 2
    grid = np.linspace(low, high, num=400)
    ax.plot(grid, compute_loss(grid), color="0.35")

    points = []
    labels = []
    for (name, score), score_loss in zip(markers, compute_loss(marked_scores), strict=True):
        points += ax.plot(score, score_loss, "o", markersize=8)
        labels.append(f"{name}: {score:.3f}, loss {score_loss:.4g}")
    add_legend(ax, points, labels)
    if is_clipped:
        ax.axvline(optimum, color=points[0].get_color(), linestyle=":")
    ax.set(xlabel="raw score shared by every row", ylabel="mean log loss", xlim=(low, high))
    _add_probability_axis(ax, low, high)
    return ax


def draw_points(
    feature_rows: Mapping[str, Iterable[Sequence[Any]]], numeric_features: set[str], is_scaled: bool
) -> Figure:
    """Draw one bar chart per feature, with a common x axis. Red means higher risk.

    `feature_rows` holds rows of the scorecard's table. `numeric_features` keep their bin order,
    and the others are sorted by points. If `is_scaled`, more points mean lower risk.
    """
    n_columns = min(len(feature_rows), _MAX_PANELS_PER_ROW)
    n_rows = math.ceil(len(feature_rows) / n_columns)
    size = (_PANEL_WIDTH * n_columns, _PANEL_HEIGHT * n_rows)
    pyplot = import_optional("matplotlib.pyplot", extra="plot")
    figure: Figure = pyplot.figure(figsize=size, layout="constrained")
    grid = figure.subplots(n_rows, n_columns, sharex=True, squeeze=False)
    for ax in grid.flat[len(feature_rows) :]:
        ax.set_visible(False)

    for ax, (name, table_rows) in zip(grid.flat, feature_rows.items(), strict=False):
        title = name
        bars = [_Bar(label, points) for _, label, _, points, *_ in table_rows]
        if name not in numeric_features:
            if len(bars) > _MAX_CATEGORIES:
                title = f"{name} (largest {_MAX_CATEGORIES} of {len(bars)})"
            largest_first = sorted(bars, key=lambda bar: -abs(bar.points))
            bars = sorted(largest_first[:_MAX_CATEGORIES], key=lambda bar: bar.points)
        _draw_panel(ax, bars, title, is_scaled)
    figure.supxlabel("points (more is safer)" if is_scaled else "points (log-odds)")
    return figure


class _Bar(NamedTuple):
    label: str
    points: float


def _draw_panel(ax: Axes, bars: Sequence[_Bar], title: str, is_scaled: bool) -> None:
    """Draw `bars` on `ax`, from top to bottom."""
    labels, points = zip(*bars, strict=True)
    positive_color = _LOW_RISK_COLOR if is_scaled else _HIGH_RISK_COLOR
    negative_color = _HIGH_RISK_COLOR if is_scaled else _LOW_RISK_COLOR
    colors = [positive_color if value > 0 else negative_color for value in points]
    bar_indices = range(len(bars))
    ax.barh(bar_indices, points, color=colors)
    ax.set_yticks(bar_indices, labels, fontsize=8, **PLAIN_TEXT)
    ax.set_title(title, **PLAIN_TEXT)
    ax.axvline(0, color="0.35", linewidth=0.8)
    ax.tick_params(labelbottom=True)
    ax.invert_yaxis()


def _parse_scores(scores: Mapping[str, float] | Sequence[float] | float) -> list[tuple[str, float]]:
    """Return `scores` as (legend label, score) pairs. Raise ValueError if one is not finite."""
    if isinstance(scores, Mapping):
        named_scores = list(scores.items())
    else:
        named_scores = [("score", score) for score in np.ravel(scores)]
    are_finite = all(isinstance(score, Real) and np.isfinite(score) for _, score in named_scores)
    if not are_finite:
        raise ValueError(f"scores must be finite raw scores, not {scores!r}.")
    return named_scores


def get_or_create_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax:
        return ax
    pyplot = import_optional("matplotlib.pyplot", extra="plot")
    figure: Figure = pyplot.figure(layout="constrained")
    return figure.add_subplot()


def add_legend(ax: Axes, handles: Sequence[Artist], labels: list[str], **options: Any) -> Legend:
    """Add a legend that shows `labels` verbatim."""
    # The labels are set afterwards, because matplotlib hides "_name" and parses "$...$".
    placeholders = ["name"] * len(handles)
    legend = ax.legend(handles, placeholders, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **PLAIN_TEXT)
    return legend


def _add_probability_axis(ax: Axes, low: float, high: float) -> None:
    """Add a top axis that labels the log-odds from `low` to `high` as probabilities."""
    # The axis stays in log-odds and only its labels change, since logit overflows near 1.
    top = ax.secondary_xaxis("top")
    if high - low > _MAX_NARROW_AXIS_WIDTH:
        ticks = _compute_power_ticks(width=high - low)
    else:
        ticks = [(score, f"{expit(score):g}") for score in logit(_DEFAULT_TICKS)]
    visible = [(score, label) for score, label in ticks if low <= score <= high]
    top.set_xticks(*zip(*visible, strict=True))
    top.set_xlabel("probability")


def _compute_power_ticks(width: float) -> list[tuple[float, str]]:
    """Return (log-odds, label) ticks at 0.5, 1e-k and 1 - 1e-k, spaced for an axis of `width`."""
    n_decades = width / np.log(10)
    step = math.ceil(n_decades / _N_POWER_TICKS)
    powers = np.arange(step, _MAX_POWER + 1, step)
    scores = logit(10.0**-powers)
    near_zero = [(score, f"1e-{power}") for score, power in zip(scores, powers, strict=True)]
    near_one = [(-score, f"1 - 1e-{power}") for score, power in zip(scores, powers, strict=True)]
    return [(0.0, "0.5"), *near_zero, *near_one]
