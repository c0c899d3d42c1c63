"""The booster's feature constraints and declarations also apply to the init model."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import make_lightgbm, make_xgboost
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from basescore import InitScoreClassifier, Offset, ScorecardInitEstimator


def make_non_monotone_data(seed=0, n_rows=2000):
    """Return data in which no feature's effect is monotone. Column c holds category codes."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 2)), columns=["a", "b"])
    X["c"] = rng.integers(0, 30, n_rows).astype(float)
    effects = X.a + 1.2 * np.sin(2.5 * X.a) - X.b + np.cos(3 * X.b) + 1.5 * (X.c % 2)
    return X, (rng.random(n_rows) < expit(effects - 2)).to_numpy(int)


def compute_ice_curves(model, X, column):
    """Return the log-odds of 20 rows over an increasing grid of values of `column`."""
    grid = np.linspace(X[column].min() - 1, X[column].max() + 1, 150)
    probes = X.iloc[np.arange(20).repeat(len(grid))].assign(**{column: np.tile(grid, 20)})
    return model.decision_function(probes).reshape(20, -1)


def compute_max_monotonicity_violation(model, X, column, direction=1):
    return -np.diff(compute_ice_curves(model, X, column) * direction).min()


@pytest.mark.parametrize("seed", range(14))
def test_predictions_are_monotone_for_every_init_type(make_estimator, seed):
    rng = np.random.default_rng(seed)
    X, y = make_non_monotone_data(seed, 1000)
    X["a"] = X.a.mask(rng.random(len(y)) < rng.choice([0, 0.2]))
    X["b"] = X.b.mask(rng.random(len(y)) < rng.choice([0, 0.7]), 0)
    signs = [*rng.choice([-1, 1], 2).tolist(), int(rng.integers(-1, 2))]
    constrained_model = HistGradientBoostingClassifier(max_iter=5, monotonic_cst=signs)
    init = [
        *(
            "log_odds",
            "zero",
            -1.0,
            Offset("known"),
            constrained_model,
            FrozenEstimator(constrained_model.fit(X, y)),
        ),
        FrozenEstimator(ScorecardInitEstimator(monotonic_cst=signs).fit(X, y)),
        *(ScorecardInitEstimator(max_bins=int(rng.integers(2, 60))) for _ in range(7)),
    ][seed]
    X = X.assign(known=y + rng.normal(size=len(y))) if isinstance(init, Offset) else X
    booster = make_estimator(monotone_constraints=tuple(signs), scale_pos_weight=rng.choice([1, 5]))
    model = InitScoreClassifier(booster, init, target_rate=[None, 0.02][seed % 2])
    model.fit(X, y, [None, rng.integers(1, 4, len(y)), rng.random(len(y))][seed % 3])
    for column, sign in zip("abc", signs, strict=True):
        assert compute_max_monotonicity_violation(model, X, column, sign) < 1e-6


@pytest.mark.parametrize(
    "booster",
    [
        *(
            make_lightgbm(monotone_constraints=constraints)
            for constraints in ("1,-1,0", np.array([1, -1, 0]))
        ),
        *(
            make_lightgbm(**{name: [1, -1, 0]})
            for name in ("mc", "monotone_constraint", "monotonic_cst")
        ),
        *(
            make_xgboost(monotone_constraints=constraints)
            for constraints in ("(1,-1,0)", (1, -1), {"b": -1, "a": 1})
        ),
    ],
)
def test_scorecard_init_follows_every_monotone_constraint_format(booster):
    X, y = make_non_monotone_data()
    model = InitScoreClassifier(booster, ScorecardInitEstimator()).fit(X, y)
    assert model.init_.get_params() == ScorecardInitEstimator().get_params()
    assert (
        max(
            compute_max_monotonicity_violation(model, X, "a"),
            compute_max_monotonicity_violation(model, X, "b", -1),
        )
        < 1e-6
    )
    X, y = make_non_monotone_data(1)
    assert log_loss(y, model.predict_proba(X)) < 0.85 * log_loss(y, np.full(len(y), y.mean()))


def test_monotone_scorecard_leaves_missing_bin_unconstrained():
    X, y = make_non_monotone_data()
    assert compute_max_monotonicity_violation(ScorecardInitEstimator().fit(X, y), X, "a") > 0.1
    X["a"] = X.a.mask(np.arange(len(y)) % 4 == 0).mask((y == 0) & (X.b > 0.5))
    model = ScorecardInitEstimator(monotonic_cst={"a": 1}).fit(X, y)
    assert compute_max_monotonicity_violation(model, X, "a") <= 0
    assert model.points_[0][-1] < model.points_[0][-2] - 1


def test_ordered_categories_follow_monotone_constraint():
    X, y = make_non_monotone_data()
    X["c"] = pd.Categorical(X.c + 10 * (X.a > 0), np.arange(45.0), ordered=True)
    model = InitScoreClassifier(
        make_lightgbm(monotone_constraints=[0, 0, 1]), ScorecardInitEstimator()
    ).fit(X, y)
    scores = model.decision_function(X.iloc[[0] * 45].assign(c=pd.Categorical(X.c.cat.categories)))
    assert np.diff(scores).min() >= 0
    assert np.ptp(scores) > 0.2


@pytest.mark.parametrize(
    ("booster", "arguments"),
    [
        (make_lightgbm(), {"categorical_feature": ["c"]}),
        (make_lightgbm(), {"categorical_feature": [2]}),
        (make_lightgbm(), {"categorical_feature": ["z"], "feature_name": list("xyz")}),
        (make_lightgbm(cat_feature=[2]), {}),
        (make_lightgbm(categorical_column="2"), {}),
        (make_xgboost(feature_types=["q", "q", "c"]), {}),
    ],
)
def test_declared_categorical_feature_gets_one_bin_per_category(booster, arguments):
    X, y = make_non_monotone_data()
    model = InitScoreClassifier(booster, ScorecardInitEstimator()).fit(X, y, **arguments)
    table = pd.DataFrame(model.init_.table()).query("feature == 'c'")
    assert table.bin.tolist() == [str(code) for code in range(30)]
    assert table.points[1::2].mean() - table.points[::2].mean() > 0.8


@pytest.mark.parametrize("categorical_features", [["c"], [2], [False, False, True], np.array([2])])
def test_categorical_features_param_matches_categorical_dtype(categorical_features):
    X, y = make_non_monotone_data()
    X_categorical = X.astype({"c": "category"})
    expected = ScorecardInitEstimator().fit(X_categorical, y).decision_function(X_categorical)
    assert_allclose(
        ScorecardInitEstimator(categorical_features=categorical_features)
        .fit(X, y)
        .decision_function(X),
        expected,
    )
    X_sparse = sparse.csr_array(X.to_numpy())
    assert_allclose(
        ScorecardInitEstimator(categorical_features=[2])
        .fit(X_sparse, y)
        .decision_function(X_sparse),
        expected,
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(
    ("booster", "missing_value"),
    [
        (make_xgboost(missing=-999), -999),
        (make_xgboost(missing=0), 0),
        (make_lightgbm(zero_as_missing=True), 0),
        (make_lightgbm(use_missing=False), 0),
    ],
)
def test_booster_missing_value_is_treated_as_nan(data, booster, missing_value, container):
    missing_mask = (data.X[:, 2:3] > 0.5) & [True, False, False, False]
    X_sentinel, X_nan = (
        container(np.where(missing_mask, value, data.X)) for value in (missing_value, np.nan)
    )
    sentinel_model, nan_model = (
        InitScoreClassifier(booster, ScorecardInitEstimator()).fit(X, data.y)
        for X in (X_sentinel, X_nan)
    )
    assert_array_equal(
        sentinel_model.predict_proba(X_sentinel), sentinel_model.predict_proba(X_nan)
    )
    assert_allclose(
        sentinel_model.predict_offset(X_sentinel), nan_model.predict_offset(X_nan), atol=0.2
    )


def test_standalone_scorecard_treats_missing_values_as_nan(data):
    missing_mask = data.X > 1
    X_sentinel, X_nan = (np.where(missing_mask, value, data.X) for value in (-999, np.nan))
    expected = ScorecardInitEstimator().fit(X_nan, data.y).decision_function(X_nan)
    assert_allclose(
        ScorecardInitEstimator(missing_values=-999)
        .fit(X_sentinel, data.y)
        .decision_function(X_sentinel),
        expected,
    )


@pytest.mark.parametrize(
    "booster",
    [
        *(make_lightgbm(**{name: [1, 0, 1]}) for name in ("feature_contri", "fp")),
        *(
            make_lightgbm(interaction_constraints=constraints)
            for constraints in ([[0], [2]], "[0,2]")
        ),
        make_xgboost(feature_weights=[1, 0, 1], colsample_bytree=0.67),
    ],
)
def test_excluded_feature_has_no_effect(booster):
    X, y = make_non_monotone_data()
    model = InitScoreClassifier(booster, ScorecardInitEstimator()).fit(X, y)
    assert not np.ptp(compute_ice_curves(model, X, "b"), axis=1).any()
    with pytest.raises(ValueError, match="Feature 'b' is excluded"):
        model.set_params(init=LogisticRegression()).fit(X, y)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, np.asarray, sparse.csr_matrix])
def test_init_model_violating_monotone_constraint_raises(make_estimator, container):
    X, y = make_non_monotone_data()
    X, name = container(X), "'b'" if container in (pd.DataFrame, pl.DataFrame) else "'x1'"
    forest = RandomForestClassifier(5, max_depth=5, random_state=0)
    for init in (forest, FrozenEstimator(ScorecardInitEstimator().fit(X, y))):
        with pytest.raises(ValueError, match=f"constraint on {name}.*same constraint"):
            InitScoreClassifier(make_estimator(monotone_constraints=(0, -1, 0)), init).fit(X, y)
    InitScoreClassifier(make_estimator(monotone_constraints=(1, -1, 0)), LogisticRegression()).fit(
        X, y
    )


@pytest.mark.parametrize(
    ("params", "scorecard_params", "message"),
    [
        (
            {"monotone_constraints": (1, 0, 0)},
            {"monotonic_cst": {"a": -1}},
            "opposite directions for 'a'",
        ),
        ({"monotone_constraints": (0, 0, 1)}, {"categorical_features": ["c"]}, "'c' is both"),
        ({"missing": -999}, {"missing_values": -1}, "booster takes -999"),
        ({}, {"monotonic_cst": [1]}, "one entry for each of the 3"),
        ({}, {"monotonic_cst": [2, 0, 0]}, "only -1, 0 and 1"),
        ({}, {"monotonic_cst": {"z": 1}}, "'z', which is not a column"),
        ({}, {"categorical_features": "c"}, "must be a list"),
        ({}, {"missing_values": "NA"}, "a list of numbers"),
    ],
)
def test_conflicting_or_invalid_scorecard_params_raise(params, scorecard_params, message):
    with pytest.raises(ValueError, match=message):
        InitScoreClassifier(make_xgboost(**params), ScorecardInitEstimator(**scorecard_params)).fit(
            *make_non_monotone_data()
        )


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, pl.DataFrame, sparse.csr_array])
def test_single_violation_among_400_constraints_raises(container):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 400)), np.arange(300) % 2
    linear_model, booster = (
        LogisticRegression().fit(container(X), y),
        make_lightgbm(monotone_constraints=[1] * 400),
    )
    linear_model.coef_ = np.abs(linear_model.coef_) / 10
    InitScoreClassifier(booster, FrozenEstimator(linear_model)).fit(container(X), y)
    linear_model.coef_[0, 333] = -0.01
    with pytest.raises(ValueError, match=r"constraint on '(x|column_)333'"):
        InitScoreClassifier(booster, FrozenEstimator(linear_model)).fit(container(X), y)
