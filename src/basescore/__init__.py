"""Optimal init scores for gradient-boosted classifiers, included in every prediction."""

from importlib import import_module
from types import ModuleType

from basescore._classifier import InitScoreClassifier
from basescore._compare.result import Speedup, StartComparison
from basescore._compare.run import compare_starts
from basescore._init_scores.offset import Offset
from basescore._log_loss import log_loss
from basescore._log_odds import LogOddsInitEstimator, log_odds, positive_rate
from basescore._messages import BasescoreWarning
from basescore._plots import plot_constant_loss
from basescore._scorecard.estimator import ScorecardInitEstimator
from basescore._table import Table

__version__ = "0.5.0"

__all__ = [
    "BasescoreWarning",
    "InitScoreClassifier",
    "LogOddsInitEstimator",
    "Offset",
    "ScorecardInitEstimator",
    "Speedup",
    "StartComparison",
    "Table",
    "compare_starts",
    "log_loss",
    "log_odds",
    "plot_constant_loss",
    "positive_rate",
]

# Pickles name a function by its module, and this one never moves. A class keeps its own module,
# where `inspect` looks for its source, and is pickled through `_restore`.
for _function in (compare_starts, log_loss, log_odds, plot_constant_loss, positive_rate):
    _function.__module__ = __name__


def _restore(name: str, *arguments: object) -> object:
    """Return an uninitialized instance of the public class `name`. Pickles call this."""
    cls = globals()[name]
    return cls.__new__(cls, *arguments)


def __getattr__(name: str) -> ModuleType:
    # Imported lazily, because each of these modules imports its booster library.
    if name in ("lightgbm", "xgboost"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
