"""Compare boosting from a per-sample init score with that score alone."""

import numpy as np
from boosters import BOOSTERS, compute_relative_loss, split_two_folds
from datasets import EVALUATION_SETS, RARE_EVENT_SETS, load_dataset, load_undersampled
from publish import format_table, parse_write_flag, publish
from scipy.stats import gmean
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from basescore import InitScoreClassifier, Offset, ScorecardInitEstimator

MAX_ROWS = 120_000


def shuffle_rows(X, y):
    indices = np.random.default_rng(0).permutation(len(y))[:MAX_ROWS]
    return X.iloc[indices], y[indices]


def load_common_event_sets():
    return [
        shuffle_rows(*load_dataset(name))
        for name in EVALUATION_SETS
        if load_dataset(name)[1].mean() >= 0.05
    ]


def format_changes(ratios):
    return f"{gmean(ratios) - 1:+.1%}, {np.max(ratios) - 1:+.1%}"


def make_linear_model():
    numeric_pipeline = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
    preprocessor = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        remainder=numeric_pipeline,
    )
    return make_pipeline(preprocessor, LogisticRegression(alpha=10, max_iter=1000))


def compute_loss_ratios(make_estimator, X, y):
    """Return, for each kind of init model, the loss after boosting divided by the loss before."""
    (X, y), (X_test, y_test) = split_two_folds(X, y)[0]
    (first_half, second_half), _ = split_two_folds(X, y)
    scorecard, linear = (
        ScorecardInitEstimator().fit(*first_half),
        make_linear_model().fit(*first_half),
    )
    pretrained = InitScoreClassifier(make_estimator(), regularize=True).fit(*first_half)

    def compute_ratio(init, init_model, train=second_half, transform=lambda X: X):
        model = InitScoreClassifier(make_estimator(), init).fit(transform(train[0]), train[1])
        return compute_relative_loss(model, transform(X_test), y_test) / compute_relative_loss(
            init_model, X_test, y_test
        )

    return {
        "scorecard": compute_ratio(
            ScorecardInitEstimator(), ScorecardInitEstimator().fit(X, y), (X, y)
        ),
        "offset": compute_ratio(
            Offset("known"),
            scorecard,
            transform=lambda X: X.assign(known=scorecard.decision_function(X)),
        ),
        "frozen linear model": compute_ratio(FrozenEstimator(linear), linear),
        "cross-fitted linear model": compute_ratio(make_linear_model(), linear, first_half),
        "pretrained booster": compute_ratio(pretrained.to_native(), pretrained),
    }


def benchmark_per_sample_inits():
    datasets = load_common_event_sets() + [
        shuffle_rows(*load_undersampled(*case)) for case in RARE_EVENT_SETS["evaluation"][3:]
    ]
    cells = {}
    for make_estimator in BOOSTERS.values():
        loss_ratios = [compute_loss_ratios(make_estimator, *data) for data in datasets]
        for kind in loss_ratios[0]:
            cells.setdefault(kind, []).append(
                format_changes([ratios_by_kind[kind] for ratios_by_kind in loss_ratios])
            )
    rows = [[kind, *by_booster] for kind, by_booster in cells.items()]
    return format_table([f"Init score, on {len(datasets)} sets", *BOOSTERS], rows)


if __name__ == "__main__":
    write = parse_write_flag(__doc__)
    publish("any start", benchmark_per_sample_inits(), write=write)
