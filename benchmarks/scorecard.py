"""Compare the scorecard with optbinning and an EBM, and as `init` with a tuned booster."""

import warnings
from time import perf_counter

import numpy as np
import optuna
from boosters import BOOSTERS, compute_held_out_loss, split_two_folds
from datasets import LOADERS_BY_KIND, load_dataset
from interpret.glassbox import ExplainableBoostingClassifier
from optbinning import BinningProcess
from publish import format_table, parse_write_flag, publish
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from basescore import InitScoreClassifier, ScorecardInitEstimator, log_loss

CREDIT_DATASETS = ("lending_club", "credit_data", "Default", "HMDA")
INITS = ("log_odds", "scorecard")
N_TRIALS = 20


def infer_monotonic_constraints(X, y):
    """Return the sign of each numeric feature's rank covariance with `y`, and 0 for the rest."""
    numeric_features = X.select_dtypes("number")
    signs_by_feature = np.sign(
        numeric_features.rank().apply(lambda ranks: ranks.cov(type(ranks)(y, ranks.index)))
    )
    return signs_by_feature.reindex(X.columns, fill_value=0).astype(int).to_dict()


def make_models(X, constraints):
    trends = {-1: "descending", 1: "ascending"}
    binning = BinningProcess(
        list(X),
        categorical_variables=list(X.select_dtypes("category")),
        binning_fit_params={
            name: {"monotonic_trend": trends[sign]} for name, sign in constraints.items() if sign
        },
    )
    return {
        "basescore": ScorecardInitEstimator(monotonic_cst=constraints),
        "optbinning": make_pipeline(binning, LogisticRegression(max_iter=1000)),
        "EBM": ExplainableBoostingClassifier(
            interactions=0, outer_bags=1, n_jobs=1, monotone_constraints=[*constraints.values()]
        ),
    }


def benchmark_standalone():
    rows = []
    for name in (*CREDIT_DATASETS, "HI", "TV16"):
        X, y = load_dataset(name)
        for constrained in (False, True):
            results, violates_constraints = {}, False
            for train, test in StratifiedKFold(3, shuffle=True, random_state=0).split(X, y):
                X_train = X.iloc[train]
                constraints = (
                    infer_monotonic_constraints(X_train, y[train])
                    if constrained
                    else dict.fromkeys(X, 0)
                )
                for model_name, model in make_models(X, constraints).items():
                    start_time = perf_counter()
                    fitted = clone(model).fit(X_train, y[train])
                    seconds = perf_counter() - start_time
                    loss = log_loss(y[test], fitted.predict_proba(X.iloc[test]))
                    if model_name == "optbinning":
                        # Weight of evidence decreases with risk, so coefficients must be <= 0.
                        is_constrained = np.array([*constraints.values()]) != 0
                        violates_constraints |= bool(
                            (fitted[-1].coef_[0][is_constrained] > 0).any()
                        )
                    results.setdefault(model_name, []).append((seconds, loss))
            times = [np.median(np.array(runs)[:, 0]) for runs in results.values()]
            losses = [f"{np.mean(np.array(runs)[:, 1]):.4f}" for runs in results.values()]
            losses[1] += "†" * violates_constraints
            ratios = (f"{seconds / times[0]:.0f}x" for seconds in times[1:])
            rows.append(
                [name, "yes" if constrained else "no", f"{times[0] * 1e3:.1f} ms", *ratios, *losses]
            )
    headings = ["Data", "Monotone", "Fit time", "Faster than optbinning", "Faster than EBM"]
    return format_table([*headings, "Loss: basescore", "optbinning", "EBM"], rows)


def fit_tuned_booster(X, y):
    """Return LightGBM after a small Optuna search, on three folds."""
    make_estimator = BOOSTERS["LightGBM"]

    def compute_cv_loss(trial):
        booster = make_estimator(
            learning_rate=trial.suggest_float("learning_rate", 0.01, 0.2, log=True),
            num_leaves=trial.suggest_int("num_leaves", 2, 64, log=True),
            min_child_samples=trial.suggest_int("min_child_samples", 5, 100, log=True),
            reg_lambda=trial.suggest_float("reg_lambda", 0.01, 100, log=True),
            colsample_bytree=trial.suggest_float("colsample_bytree", 0.3, 1),
        )
        folds = StratifiedKFold(3, shuffle=True, random_state=0)
        return -cross_val_score(booster, X, y, cv=folds, scoring="neg_log_loss").mean()

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(compute_cv_loss, n_trials=N_TRIALS)
    return make_estimator(**study.best_params).fit(X, y)


def benchmark_against_search():
    tables = {name: LOADERS_BY_KIND["small"][name]()[:2] for name in ("german", "australian")}
    tables["late_loans"] = load_dataset("late_loans")
    for name in ("lending_club", "credit_data", "wa_churn", "mlc_churn"):
        tables[f"{name} (tuning)"] = load_dataset(name)
    make_estimator = BOOSTERS["LightGBM"]
    fits = [
        make_estimator().fit,
        *(InitScoreClassifier(make_estimator(), init).fit for init in INITS),
        fit_tuned_booster,
    ]
    rows = []
    for name, table in tables.items():
        losses = []
        seconds = []
        for fit in fits:
            start_time = perf_counter()
            losses.append(compute_held_out_loss(fit, split_two_folds(*table)))
            seconds.append(perf_counter() - start_time)
        rows.append(
            [name, *(f"{loss:.3f}" for loss in losses), f"{seconds[-1] / seconds[-2]:.0f}x"]
        )
    headings = ["Data", "Bare", "From the log-odds", "**From a scorecard**", "Optuna"]
    return format_table([*headings, "Faster than Optuna"], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Missing values detected")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    write = parse_write_flag(__doc__)
    publish("scorecard and search", benchmark_against_search(), write=write)
    publish("scorecard alone", benchmark_standalone(), write=write)
