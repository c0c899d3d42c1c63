"""Compare ways to regularize after SMOTE, on the numeric columns of rare-event tables."""

import warnings

import numpy as np
from boosters import BOOSTERS, compute_relative_loss, split_two_folds
from datasets import load_undersampled
from imblearn.over_sampling import SMOTE
from publish import format_table, parse_write_flag, publish
from scipy.stats import gmean

from basescore import BasescoreWarning, InitScoreClassifier

TABLES = [
    *(("gss_wages", 0.005), ("nlswork", 0.01), ("hospital", 0.01)),
    *(("taxi", 0.03), ("late_loans", None), ("drinking", None)),
]


def fit_candidates(make_estimator, X, y):
    """Return each model by name. All have the event rate of `y` as their mean probability."""
    real = InitScoreClassifier(make_estimator()).fit(X, y)
    resampled = SMOTE(random_state=0).fit_resample(X, y)
    candidates = {
        "SMOTE": InitScoreClassifier(make_estimator()),
        "SMOTE, `regularize=10`": InitScoreClassifier(make_estimator(), regularize=10),
    }
    models = {
        name: model.fit(*resampled).with_mean_rate(X, y.mean())
        for name, model in candidates.items()
    }
    return models | {"**no SMOTE**": real}


def benchmark_smote():
    losses = {}
    for name, rate in TABLES:
        X, y = load_undersampled(name, rate)
        X = X.select_dtypes("number").astype(float)
        train, test = split_two_folds(X.fillna(X.median()), y)[0]
        for make_estimator in BOOSTERS.values():
            for label, model in fit_candidates(make_estimator, *train).items():
                losses.setdefault(label, []).append(compute_relative_loss(model, *test))
    rows = [[label, f"{gmean(loss):.3f}", f"{np.max(loss):.3f}"] for label, loss in losses.items()]
    return format_table(["Model", "Loss", "Worst"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", BasescoreWarning)
    publish("smote", benchmark_smote(), write=parse_write_flag(__doc__))
