"""Measure convergence where the default init score is suboptimal, and plot the docs' figures."""

import numpy as np
from boosters import BOOSTERS
from datasets import load_dataset
from objectives import focal_loss, focal_objective, log_loss, log_objective
from publish import ROOT, describe_machine, format_table, parse_write_flag, publish

from basescore import (
    InitScoreClassifier,
    ScorecardInitEstimator,
    compare_starts,
    plot_constant_loss,
)

IMAGE_DIRECTORY = ROOT / "docs" / "images"


def compare_inits(make_estimator, X, y, loss=None, **params):
    booster = InitScoreClassifier(
        make_estimator(learning_rate=0.05, n_estimators=150, **params), regularize=False
    )
    return compare_starts(booster, X, y, starts=("default", "log_odds"), loss=loss, cv=3)


def benchmark_suboptimal_defaults():
    cases = {
        "`scale_pos_weight=10`": {"scale_pos_weight": 10},
        "`is_unbalance`": {"is_unbalance": True},
        "hand-written log loss": {"objective": log_objective, "loss": log_loss},
        "focal loss": {"objective": focal_objective, "loss": focal_loss},
    }
    names, rows = ("taxi", "covid", "hospital", "nlswork", "Chem97"), []
    for library, make_estimator in BOOSTERS.items():
        for case, params in cases.items():
            if library == "LightGBM" or "is_unbalance" not in params:
                rows.append([library, case])
                for name in names:
                    result = compare_inits(make_estimator, *load_dataset(name), **params)
                    speedup = result.speedup("log_odds")
                    ratio = "none" if np.isnan(speedup.rounds) else f"{speedup.rounds:.1f}x"
                    rows[-1].append(f"{ratio}, {np.divide(*speedup.best_losses) - 1:+.1%}")
    return format_table(["Booster", "Training", *names], rows)


def save_figures():
    plot_constant_loss([0, 0, 0, 0, 1]).figure.savefig(
        IMAGE_DIRECTORY / "constant-loss.png", dpi=90
    )
    scorecard = ScorecardInitEstimator(monotonic_cst={"Seniority": -1, "Income": -1})
    scale = {"pdo": 20, "base_points": 600, "base_odds": 50}
    figure = scorecard.fit(*load_dataset("credit_data")).plot(
        ["Seniority", "Income", "Job"], **scale
    )
    figure.savefig(IMAGE_DIRECTORY / "scorecard.png", dpi=80)


if __name__ == "__main__":
    write = parse_write_flag(__doc__)
    publish("machine", describe_machine(), write=write)
    publish("wrong defaults", benchmark_suboptimal_defaults(), write=write)
    if write:
        save_figures()
