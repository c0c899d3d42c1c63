"""Validation splits do not leak training rows, duplicates or groups."""

import numpy as np
import pandas as pd
import pytest
from conftest import make_lightgbm
from scipy import sparse
from scipy.special import expit
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss

from basescore import InitScoreClassifier, compare_starts


def make_data(n_rows, seed, intercept=-3.5):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    return X, (rng.random(n_rows) < expit(intercept + X[:, 0] + 0.7 * X[:, 1])).astype(int)


def get_validation_mask(X, y, **arguments):
    """Return the mask of the rows that `fit` holds out, identified by their unique weights."""
    recorded_weights = []

    def record_weights(y, proba, weights):
        recorded_weights.append(weights)
        return "spy", 0.0, False

    model = InitScoreClassifier(make_lightgbm(n_estimators=1), validation_fraction=0.25)
    model.fit(X, y, np.arange(1, len(y) + 1), eval_metric=record_weights, **arguments)
    return np.isin(np.arange(1, len(y) + 1), recorded_weights[0])


def test_x_val_equal_to_training_data_does_not_affect_calibration(make_estimator, data):
    validation_data = {"X_val": data.frame.copy(), "y_val": data.y}
    model = InitScoreClassifier(make_estimator(scale_pos_weight=9), target_rate="observed")
    expected = model.fit(data.frame, data.y).intercept_shift_
    assert model.fit(data.frame, data.y, **validation_data).intercept_shift_ == expected


def test_x_val_with_same_features_and_new_labels_is_used_for_calibration(make_estimator, data):
    y_new = np.random.default_rng(0).random(1600) < expit(data.known)
    model = InitScoreClassifier(make_estimator(), target_rate=0.1).fit(
        data.X, data.y, X_val=data.X, y_val=y_new
    )
    weights = np.where(y_new, 0.1 / y_new.sum(), 0.9 / (~y_new).sum())
    assert model.predict_proba(data.X)[:, 1] @ weights == pytest.approx(0.1, abs=1e-6)


def test_early_stopping_defaults_to_20_percent_validation_split(make_estimator, data):
    model = InitScoreClassifier(make_estimator(n_estimators=200), n_iter_no_change=3)
    explicit_model = clone(model).set_params(validation_fraction=0.2).fit(data.X, data.y)
    assert model.fit(data.X, data.y).n_iter_ == explicit_model.n_iter_ < 100


def test_symmetric_metric_is_maximized(make_estimator, data):
    def compute_separation(y, proba):
        return abs(proba[y == 1].mean() - proba[y == 0].mean())

    params, arguments = make_estimator.with_metric(compute_separation)
    model = InitScoreClassifier(make_estimator(**params), n_iter_no_change=3)
    assert model.fit(data.X, data.y, **arguments).n_iter_ > 10


@pytest.mark.parametrize("seed", range(6))
def test_positives_in_few_categories_are_not_treated_as_duplicates(seed):
    rng = np.random.default_rng(seed)
    frequencies = [1 / (1 + rng.permutation(size)) for size in (20, 5)]
    X = np.column_stack([rng.choice(len(q), 10_000, p=q / q.sum()) for q in frequencies])
    y = rng.random(len(X)) < np.where(X[:, 0] < 3, rng.uniform(0.05, 0.8, 20)[X[:, 0]], 0.0005)
    assert (get_validation_mask(X, y) == get_validation_mask(rng.normal(size=X.shape), y)).all()


def test_split_of_duplicates_is_independent_of_category_names_and_codes():
    X, y = make_data(1000, 0, -2)
    names = np.array(["x", "y", "z"])
    row_indices = np.arange(len(y)).repeat(1 + 3 * y)
    categorical = pd.Categorical(names[np.arange(1000) % 3][row_indices], names)
    first_mask, second_mask = (
        get_validation_mask(pd.DataFrame({"x": X[row_indices, 0], "kind": column}), y[row_indices])
        for column in (
            categorical,
            categorical.rename_categories(["q", "p", "r"]).reorder_categories(list("pqr")),
        )
    )
    assert (first_mask == second_mask).all()


def test_x_val_with_coincidental_duplicates_is_used_for_early_stopping(make_estimator, data):
    model = InitScoreClassifier(make_estimator(n_estimators=200), n_iter_no_change=3)
    model.fit(data.X.round(), data.y, X_val=data.X_val.round(), y_val=data.y_val)
    assert 5 < model.n_iter_ < 100


def test_target_rate_is_reached_after_random_oversampling(make_estimator):
    X, y = make_data(8000, 0)
    X_new, y_new = make_data(20_000, 1)
    row_indices = np.r_[np.arange(len(y)), np.random.default_rng(0).choice(np.flatnonzero(y), 7000)]
    model = InitScoreClassifier(
        make_estimator(n_estimators=100), target_rate=y_new.mean(), n_iter_no_change=10
    )
    proba = model.fit(X[row_indices], y[row_indices]).predict_proba(X_new)[:, 1]
    assert proba.mean() == pytest.approx(y_new.mean(), rel=0.12)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, pd.DataFrame])
@pytest.mark.parametrize("intercept", [-2, -5.5])
def test_duplicates_stay_in_same_split(convert, intercept):
    X, y = make_data(2000, 0, intercept)
    row_indices = np.arange(len(y)).repeat(np.where(y, 1000 // y.sum(), 1))
    is_validation = get_validation_mask(convert(X[row_indices]), y[row_indices])
    assert not set(row_indices[is_validation]) & set(row_indices[~is_validation])
    for label in (0, 1):
        assert is_validation[y[row_indices] == label].mean() == pytest.approx(0.25, abs=0.04)


def test_coincidental_duplicates_do_not_change_split(data):
    assert (
        get_validation_mask(data.X.round(), data.y) == get_validation_mask(data.X, data.y)
    ).all()


def test_validation_split_keeps_groups_together(data):
    groups = np.random.default_rng(0).integers(0, 200, 1600)
    is_validation = get_validation_mask(
        data.X, data.y, groups=pd.Series(groups.astype(str), groups)
    )
    assert not set(groups[is_validation]) & set(groups[~is_validation])
    assert is_validation.mean() == pytest.approx(0.25, abs=0.02)
    with pytest.raises(ValueError, match="too few groups"):
        get_validation_mask(data.X, data.y, groups=np.zeros(1600))
    with pytest.raises(ValueError, match="X and groups have inconsistent"):
        get_validation_mask(data.X, data.y, groups=[1, 2])


@pytest.mark.parametrize("exact_duplicates", [False, True])
def test_cross_fitting_keeps_groups_and_duplicates_together(exact_duplicates):
    X, y = make_data(1000, 0, -2)
    X_new, y_new = make_data(5000, 1, -2)
    X = X.repeat(4, axis=0)
    y = y.repeat(4)
    groups = np.arange(4000) // 4
    X, groups = (
        (X, None)
        if exact_duplicates
        else (X + np.random.default_rng(0).normal(0, 0.01, X.shape), groups)
    )
    forest = RandomForestClassifier(10, random_state=0)
    booster = make_lightgbm(num_leaves=4)
    model = InitScoreClassifier(booster, forest).fit(X, y, groups=groups)
    assert log_loss(y_new, model.predict_proba(X_new)) < 0.92 * log_loss(y_new, [y.mean()] * 5000)
    result = compare_starts(booster, X, y, starts=forest, cv=2, groups=groups)
    assert (
        0.75
        < result.curves["RandomForestClassifier"][:, -1].mean() / result.constant_loss.mean()
        < 1
    )
