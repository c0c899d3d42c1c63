"""Compare the optimal init score with the booster's default and basescore's, per configuration.

SciPy finds the optimum of an independent implementation of the loss. The other two scores are read
from a model trained for one round at a negligible learning rate.

The second table checks `target_rate`.
"""

import numpy as np
from boosters import BOOSTERS, predict_raw
from datasets import load_dataset
from objectives import focal_loss, focal_objective, log_loss, log_objective
from publish import format_table, parse_write_flag, publish
from scipy.optimize import minimize_scalar
from sklearn.model_selection import StratifiedShuffleSplit

from basescore import InitScoreClassifier


def make_training_cases(class_ratio):
    """Return (name, parameters, effective positive class weight) cases for each booster."""
    bagging = {"neg_bagging_fraction": 0.1, "bagging_freq": 1}
    common_cases = [
        ("plain", {}, 1),
        ("`scale_pos_weight=10`", {"scale_pos_weight": 10}, 10),
        ("hand-written log loss", {"objective": log_objective}, 1),
        ("focal loss", {"objective": focal_objective}, 1),
    ]
    return {
        "LightGBM": [
            *common_cases,
            ("`class_weight={1: 10}`", {"class_weight": {1: 10}}, 10),
            ("`is_unbalance=True`", {"is_unbalance": True}, class_ratio),
            ("`neg_bagging_fraction=0.1`", bagging, 10),
            ("`sigmoid=2`", {"sigmoid": 2}, 1),
            ("`cross_entropy`", {"objective": "cross_entropy"}, 1),
        ],
        "XGBoost": [
            *common_cases,
            ("`reg:logistic`", {"objective": "reg:logistic"}, 1),
        ],
    }


def find_optimal_intercept(y, params, positive_weight):
    loss = focal_loss if params.get("objective") is focal_objective else log_loss
    weights, sigmoid = np.where(y, positive_weight, 1), params.get("sigmoid", 1)
    return minimize_scalar(lambda c: loss(y, np.full(len(y), c * sigmoid), weights)).x


def benchmark_init_scores():
    X, y = load_dataset("lending_club")
    rows = []
    for library, cases in make_training_cases(class_ratio=(1 - y.mean()) / y.mean()).items():
        for name, params, positive_weight in cases:
            booster = BOOSTERS[library](n_estimators=1, learning_rate=1e-12, **params)
            actual = predict_raw(InitScoreClassifier(booster).fit(X, y).estimator_, X).mean()
            default = predict_raw(booster.fit(X, y), X).mean()
            expected = find_optimal_intercept(y, params, positive_weight)
            cells = [f"{round(score, 3) + 0:.3f}" for score in (expected, default, actual)]
            formatted_cells = [cell if cell == cells[0] else f"**{cell}**" for cell in cells]
            rows.append([library, name, *formatted_cells])
    return format_table(
        ["Booster", "Training", "Optimal intercept", "Booster default", "basescore"], rows
    )


def compute_mean_probabilities(make_estimator, X, y, is_sampled, is_weighted):
    """Return the mean test probability without and with `target_rate`, over ten splits."""
    rng, means = np.random.default_rng(0), []
    for train, test in StratifiedShuffleSplit(10, test_size=0.3, random_state=0).split(X, y):
        if is_sampled:
            train = train[(y[train] == 1) | (rng.random(len(train)) < 0.1)]
        booster = make_estimator(
            scale_pos_weight=(1 - y[train].mean()) / y[train].mean() if is_weighted else 1
        )
        models = (
            booster,
            InitScoreClassifier(booster, target_rate=y.mean() if is_sampled else "observed"),
        )
        fitted = (model.fit(X.iloc[train], y[train]) for model in models)
        means.append([model.predict_proba(X.iloc[test])[:, 1].mean() for model in fitted])
    return np.mean(means, axis=0)


def benchmark_target_rates():
    cases = {"10% of negatives": (True, False), "balanced": (False, True), "both": (True, True)}
    rows = []
    for name in ("lending_club", "nassCDS"):
        X, y = load_dataset(name)
        for case, flags in cases.items():
            row = [name, case, f"{y.mean():.2%}"]
            for make_estimator in BOOSTERS.values():
                bare_mean, wrapped_mean = compute_mean_probabilities(make_estimator, X, y, *flags)
                row.append(f"{bare_mean:.2%}, **{wrapped_mean:.2%}**")
            rows.append(row)
    return format_table(["Data", "Training", "True rate", *BOOSTERS], rows)


if __name__ == "__main__":
    write = parse_write_flag(__doc__)
    publish("starts", benchmark_init_scores(), write=write)
    publish("target rate", benchmark_target_rates(), write=write)
